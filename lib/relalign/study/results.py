"""The files of a results folder: tables, latents, figures and provenance. `store` keeps the training runs."""

import io
import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from relalign.atomic import write_atomic
from relalign.errors import InputError

FORMAT = 1
PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = None if (PACKAGE / "notebooks").is_dir() else PACKAGE.parents[1]  # None for an installed wheel
NOTEBOOKS = (CHECKOUT or PACKAGE) / "notebooks"
NAMES = dict.fromkeys(("system", "model", "a", "b", "profile"), str)  # a recording may be called "007" or "NA"
ByRun = dict[tuple[str, int], np.ndarray]  # (model, seed) -> (N, k)


@dataclass
class Latents:
    """What the models of one system make of its N evaluation windows."""

    past: np.ndarray  # (N, L, d) the windows
    trial: np.ndarray  # (N,) the test trajectory of each
    time: np.ndarray  # (N,) the step of its last state
    anchors: np.ndarray  # (m,) row indices
    trajectories: np.ndarray  # (n, T, d) the training split
    trained: ByRun = field(default_factory=dict)  # diverged runs are left out
    untrained: ByRun = field(default_factory=dict)
    further: ByRun = field(default_factory=dict)  # on other test windows, for disjoint anchors

    @property
    def true(self) -> np.ndarray:  # (N, d) the last observed state
        return self.past[:, -1]


@dataclass(frozen=True)
class Results:
    """The output folder of a run, or the published copy, which keeps all its data in figures/data."""

    root: Path
    published: bool = False

    def path(self, kind: str, name: str) -> Path:
        if self.published:
            return self.root / ("" if kind == "figures" else "data") / name
        return self.root / kind / name

    def table(self, name: str) -> pd.DataFrame:
        path = self._existing("tables", f"{name}.csv")
        return pd.read_csv(path, dtype=NAMES, keep_default_na=False, na_values=[""])

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        text = table.to_csv(index=False, float_format="%.6g", lineterminator="\n")
        write_atomic(self.path("tables", f"{name}.csv"), text.encode())

    def latents(self, system: str) -> Latents:
        contents: dict[str, Any] = {}
        with np.load(self._existing("latents", f"{quote(system, safe='')}.npz")) as file:
            for name, array in file.items():
                array = array.astype(np.float32) if array.dtype == np.float16 else array
                if "/" in name:
                    kind, model, seed = name.split("/")
                    contents.setdefault(kind, {})[model, int(seed)] = array
                else:
                    contents[name] = array
        if (version := contents.pop("format")) > FORMAT:
            raise InputError(f"the latents in {self.root} have format {version}; upgrade relalign to read them")
        return Latents(**contents)

    def save_latents(self, system: str, latents: Latents) -> None:
        arrays: dict[str, Any] = {"format": FORMAT}
        for name, value in vars(latents).items():
            if isinstance(value, dict):
                arrays |= {f"{name}/{model}/{seed}": z for (model, seed), z in value.items()}
            else:
                arrays[name] = value
        np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **arrays)
        write_atomic(self.path("latents", f"{quote(system, safe='')}.npz"), buffer.getvalue())

    def save_figure(self, name: str, figure: Any) -> None:
        figure.draw_without_rendering()  # lay it out once, not for each format
        figure.set_layout_engine("none")
        box = figure.get_tightbbox().padded(0.08)
        for suffix, metadata in {"png": {}, "pdf": {"CreationDate": None}}.items():
            figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=150, bbox_inches=box, metadata=metadata)
            write_atomic(self.path("figures", f"{name}.{suffix}"), buffer.getvalue())

    def provenance(self) -> dict:
        """How the results were made; empty for a new folder."""
        path = self.path("", "provenance.json")
        try:
            record = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"format": None}
            version = record["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a relalign record; move it away or choose another --out") from error
        if version is not None and version > FORMAT:
            raise InputError(f"{path} has format {version}; upgrade relalign or choose another --out")
        return record if version else {}

    def save_provenance(self, record: dict) -> None:
        """The wall time is the sum over the record's notebooks."""
        done = dict(sorted(record["notebooks"].items()))
        record = record | {"notebooks": done, "wall_seconds": round(sum(entry["seconds"] for entry in done.values()))}
        text = json.dumps(record | {"format": FORMAT}, indent=2) + "\n"
        write_atomic(self.path("", "provenance.json"), text.encode())

    def runs_checksum(self) -> int | None:
        """Changes with the table of final runs; None if there is none."""
        path = self.path("tables", "runs.csv")
        return zlib.crc32(path.read_bytes()) if path.exists() else None

    def set_aside(self, older_than: float) -> None:
        """Move the results of earlier training to outdated/, so that they are never mixed with the new."""
        for kind in ("tables", "figures", "latents"):
            for path in self.path(kind, "").glob("*"):
                if path.stat().st_mtime < older_than:
                    (folder := self.root / "outdated" / kind).mkdir(parents=True, exist_ok=True)
                    path.replace(folder / path.name)

    def _existing(self, kind: str, name: str) -> Path:
        if not (path := self.path(kind, name)).is_file():
            raise InputError(f"{path} is missing; run the earlier notebooks on this folder first, from 03 on")
        return path


def published() -> Results:
    if CHECKOUT is None:
        raise InputError("the published results are in the git repository, not the package; use a clone")
    return Results(CHECKOUT / "figures", published=True)
