"""Reading a folder of format 1, whose provenance lists no files, and is missing if JupyterLab did the training."""

from pathlib import Path
from typing import Any
from urllib.parse import quote
from zipfile import ZipFile, is_zipfile

import numpy as np
import pandas as pd

TRAINING = "sweep runs history"
ANALYSES = (
    "alignment embeddings trajectories anchors claims claim_parts matching chaotic_runs controls protocol metrics "
    "noise partial input_length memory memory_lags memory_pairs disagreement disagreement_windows stitching"
)
STAND_ALONE = "systems calibration speed_compare speed_models speed_grid"
FIGURES = (
    "fig1_alignment fig2_alignment_and_error fig3_overview fig4_anchors fig5_training_paths fig6_sweep "
    "fig7_test_errors fig8_logistic_map claims controls protocol metrics calibration noise partial input_length "
    "memory memory_heatmap disagreement stitching stitching_alignment speed"
)
NOTEBOOKS = (
    "01_systems 02_models 03_training 04_relative_embeddings 05_alignment 06_ablations 07_figures 08_claims "
    "09_robustness 10_stitching 11_your_latents 12_your_recordings 13_speed"
)
GRID = ("systems", "models", "seeds", "plugins", "anchors")


def migrate(record: dict, results: Any) -> dict:
    """The record with a list of the files that format 1 could have made, all on the basis of its settings."""
    runs, sweep = (results.path(f"tables/{name}.csv") for name in ("runs", "sweep"))
    drawn = results.path("figures/fig1_alignment.pdf").exists() and not runs.exists()  # by --redraw
    if not ("profile" in record or drawn or sweep.exists() and (results.root / "store").is_dir()):
        return record
    if runs.exists() and "training" not in record:
        record = _settings_of(pd.read_csv(runs, dtype=str, keep_default_na=False), record, results)
    parameters = record.get("parameters", {})
    definitions = [f"{kind} {name}" for kind in ("system", "model") for name in parameters.get(f"{kind}s", ())]
    record["bases"]["format 1"] = {
        "settings": {"profile": record.get("profile")} | {k: v for k, v in parameters.items() if k not in GRID},
        "definitions": dict.fromkeys(["loss", *definitions], "format 1"),
        "scoring": {"method": "default", "reference": "state", "anchors": parameters.get("anchors")},
        "labels": {"method": "cosine", "reference": "state", "edited": []},
        "seeds": parameters.get("seeds"),
        "unfinished": record.pop("training", False),
    }
    own = [f"tables/{name}.csv" for name in TRAINING.split()]
    own += [f"latents/{path.name}" for path in _saved(results, "latents/*.npz")]
    later = [f"tables/{name}.csv" for name in ANALYSES.split()]
    names = dict.fromkeys([*FIGURES.split(), *(path.stem for path in _saved(results, "figures/*.pdf"))])
    figures = [f"figures/{name}.{suffix}" for name in names for suffix in ("png", "pdf")]
    alone = [f"tables/{name}.csv" for name in STAND_ALONE.split()]
    alone += [
        f"notebooks/{name}.ipynb" for name in NOTEBOOKS.split() if not results.path(f"notebooks/{name}.py").exists()
    ]
    later += [name for path in _saved(results, "tables/*.csv") if (name := f"tables/{path.name}") not in own + alone]
    tables = [(own[:1] + alone, []), (own[1:], own[:1]), (later, own)]
    for files, inputs in [*tables, (figures[:16], own + later[:4]), (figures[16:], own + later[4:])]:  # 8 of the paper
        entry = {"sha256": None, "basis": "format 1", "inputs": inputs, "commit": record.get("commit")}
        record["files"] |= {file: entry for file in files if results.path(file).exists()}
    return record


def _saved(results: Any, pattern: str) -> list[Path]:
    """Files of any name that a `Study` saved: its tables end in a column `profile`, and its PDFs carry no date."""

    def is_ours(path: Path) -> bool:
        if path.suffix == ".npz":
            return is_zipfile(path) and {"format.npy", "trajectories.npy"} <= set(ZipFile(path).namelist())
        content = path.read_bytes()
        if path.suffix == ".csv":
            return content.partition(b"\n")[0].endswith(b",profile")
        return b"/Creator (Matplotlib" in content and b"/CreationDate" not in content

    kind, name_pattern = pattern.split("/")
    return sorted(filter(is_ours, results.folder(kind).glob(name_pattern)))


def _settings_of(runs: pd.DataFrame, record: dict, results: Any) -> dict:
    """The table of final runs overrules the record, which JupyterLab never updated."""
    profile, names = runs.profile[0], list(runs.system.unique())
    found: dict[str, Any] = {name: int(runs[name][0]) for name in ("L", "H", "batch")}
    if record.get("profile") != profile or any(record["parameters"][k] != v for k, v in found.items()):
        found |= {"systems": names, "models": list(runs.model.unique()), "seeds": runs.seed.nunique()}
        if (path := results.path(f"latents/{quote(names[0], safe='')}.npz")).exists():
            with np.load(path) as latents:
                found |= {"windows": len(latents["trial"]), "anchors": len(latents["anchors"])}
        record |= {"profile": profile, "changes": found, "parameters": found}
    return record
