"""`--publish`: copy a run into figures/, and execute the committed notebooks again so that they show it."""

import dataclasses
import io
import tempfile
from pathlib import Path

import jupytext
import nbformat
import numpy as np
from PIL import Image

from relalign._runtime import pairs
from relalign._runtime.atomic import write_atomic
from relalign._runtime.cli.execute import execute_together
from relalign._runtime.engine.run import load
from relalign.errors import InputError
from relalign.study.latents import Latents
from relalign.study.results import RUNS, SWEEP, Results, latents_file, published, sha256
from relalign.systems.registry import BUILT_IN

SYSTEM, SEEDS = "lorenz", 2  # whose latents are published, for the notebooks to work through
MAX_BYTES, LARGE_PICTURE = 30_000_000, 1_200_000
NEEDED = ("tables/runs.csv", "tables/alignment.csv", "tables/anchors.csv", "figures/fig8_logistic_map.png")
WIDGET = "application/vnd.jupyter.widget-view+json"


def check_publishable(profile: str, parameters: dict) -> None:
    published()
    if profile == "smoke" or SYSTEM not in parameters["systems"]:
        raise InputError(f"the committed notebooks need real results on {SYSTEM}; publish a quick or paper run")
    if parameters.get("plugins") or not set(parameters["systems"]) <= set(BUILT_IN):
        raise InputError("the committed notebooks must run in any clone; publish without plugins or recordings")


def publish(results: Results, notebooks: list[Path]) -> None:
    """Tables and figures that this run did not make stay as they are; each keeps its own settings and commit."""
    record, target = results.provenance(), published()
    files = [name for name in record["files"] if name.endswith((".csv", ".png"))]
    trained = SWEEP in files  # otherwise the folder holds only notebooks that stand alone
    if missing := [str(pairs.maker(name)) for name in NEEDED if name not in files and (trained or not files)]:
        raise InputError(f"{results.root} lacks notebooks {','.join(missing)}; run them before publishing")
    check_publishable(record["profile"], record["parameters"])
    contents = {name: results.read(name, record) for name in files}
    contents |= {name: paletted(c) for name, c in contents.items() if name.endswith(".png") and len(c) > LARGE_PICTURE}
    if trained:
        contents[latents_file(SYSTEM)] = compact(Latents.from_bytes(results.read(latents_file(SYSTEM)))).to_bytes(
            compressed=True
        )
        publish_weights(results, record, target.root / "weights")
    earlier = target.provenance()
    entries = {name: record["files"][name] | {"sha256": sha256(content)} for name, content in contents.items()}
    for name, content in contents.items():
        write_atomic(target.path(name), content)
    joined = {part: earlier[part] | record[part] for part in ("notebooks", "bases")}
    joined["files"] = {name: entry | {"inputs": []} for name, entry in (earlier["files"] | entries).items()}
    head = {k: v for k, v in (record if trained else earlier).items() if k != "paths"}
    target.save_provenance(head | joined)
    if (size := sum(path.stat().st_size for path in target.root.rglob("*.*"))) > MAX_BYTES:
        print(f"figures/ now holds {size / 1e6:.0f} MB; git keeps every version, so think before you commit it")
    print("executing the committed notebooks ...", flush=True)
    refresh(notebooks)


def publish_weights(results: Results, record: dict, folder: Path) -> None:
    """The first seed of each unedited model, for `ra.pretrained`. Those of an earlier study never stay behind."""
    runs, definitions = results.table("runs"), record["bases"][record["files"][RUNS]["basis"]]["definitions"]
    for old in folder.glob("*.safetensors"):
        old.unlink()
    for row in runs[(runs.system == SYSTEM) & (runs.seed == 0) & ~runs.diverged].to_dict("records"):
        if not (path := results.root / "store" / f"{row.get('run')}.safetensors").exists():
            print(f"{results.root / 'store'} lacks {row['model']}, so its weights are not published")
        elif definitions[f"model {row['model']}"] == "default":
            run = load(path)
            kept = {name: tensor for name, tensor in run.state.items() if not name.startswith("epoch.")}
            dataclasses.replace(run, state=kept).save(folder / f"{SYSTEM}.{row['model']}.safetensors")


def compact(latents: Latents) -> Latents:
    def half(runs: dict) -> dict:
        return {run: z.astype(np.float16) for run, z in runs.items() if run[1] < SEEDS}

    kept: dict = {name: half(getattr(latents, name)) for name in ("trained", "further", "paths")}
    return dataclasses.replace(latents, untrained={}, errors={}, candidates={}, **kept)


def paletted(png: bytes) -> bytes:
    """The same picture in 256 colours, which takes about a third of the room."""
    Image.open(io.BytesIO(png)).convert("RGB").quantize().save(small := io.BytesIO(), "png", optimize=True)
    return small.getvalue()


def refresh(paths: list[Path]) -> None:
    """Execute committed notebooks with their default parameters, and save both files of each pair."""
    with tempfile.TemporaryDirectory() as scratch:
        execute_together({Path(scratch, path.name): pairs.read(path) for path in paths}, {}, cwd=pairs.NOTEBOOKS)
        for path in paths:
            copy_outputs(Path(scratch, path.name), path)


def copy_outputs(executed: Path, committed: Path) -> None:
    """Timings, progress bars and widgets are dropped."""
    notebook, results = pairs.read(committed), nbformat.read(executed, as_version=4).cells
    for number, (cell, result) in enumerate(zip(notebook.cells, results, strict=True)):
        cell.id = f"cell-{number}"
        if cell.cell_type == "code":
            cell.execution_count = result.execution_count
            cell.outputs = [o for o in result.outputs if o.get("name") != "stderr" and WIDGET not in o.get("data", {})]
            for output in cell.outputs:
                output.get("data", {}).pop("text/latex", None)
    write_atomic(committed, (nbformat.writes(notebook) + "\n").encode())
    write_atomic(committed.with_suffix(".py"), jupytext.writes(notebook, "py:percent").encode())
