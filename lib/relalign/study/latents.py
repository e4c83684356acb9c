"""The latents of one system's runs, and the bytes of their file."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from relalign.errors import InputError
from relalign.grid import Run
from relalign.systems import sample_windows

FORMAT = 2
ByRun = dict[tuple[str, int], np.ndarray]  # (model, seed) -> (N, k)


@dataclass
class Latents:
    """What the models of one system make of its N evaluation windows."""

    past: np.ndarray  # (N, L, d) the windows
    trial: np.ndarray  # (N,) the test trajectory of each
    time: np.ndarray  # (N,) the step of its last state
    anchors: np.ndarray  # (m,) row indices, as the study's method chose them
    trajectories: np.ndarray  # (n, T, d) the training split
    trained: ByRun = field(default_factory=dict)  # diverged runs are left out
    untrained: ByRun = field(default_factory=dict)
    further: ByRun = field(default_factory=dict)  # on other test windows, for disjoint anchors
    future: np.ndarray | None = None  # (N, H, d) what follows each window; format 1 lacks it, and all below
    errors: ByRun = field(default_factory=dict)  # (N,) the error of the forecast from each window
    candidates: ByRun = field(default_factory=dict)  # of the sweep, by model and number
    paths: ByRun = field(default_factory=dict)  # (3, steps, k) along three test trajectories, to draw
    delays: int = 1  # how many states stand for the true one

    @property
    def state(self) -> np.ndarray:  # (N, d) the last observed state
        return self.past[:, -1]

    true = state  # its released name

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Latents":
        """From runs that share their data, their windows and their method."""
        job = runs[0].job
        w = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
        past, trial, time, anchors = (x.numpy() for x in (w.past, w.trial, w.time, runs[0].scorer.anchors))
        trained = {(run.job.model, run.job.seed): run.latents.numpy() for run in runs if not run.diverged}
        untrained = {(run.job.model, run.job.seed): run.untrained.numpy() for run in runs}
        errors = {(run.job.model, run.job.seed): run.window_errors() for run in runs if not run.diverged}
        training, future = job.data.train.numpy(), w.future.numpy()
        return cls(
            past,
            trial,
            time,
            anchors,
            training,
            trained,
            untrained,
            future=future,
            errors=errors,
            delays=min(job.data.delays, job.config.L),
        )

    def on(self, rows: np.ndarray, anchors: np.ndarray) -> "Latents":
        """The same for some of the windows."""
        parts = {name: getattr(self, name) for name in ("trained", "untrained", "errors", "candidates")}
        cut: dict[str, Any] = {name: {run: z[rows] for run, z in own.items()} for name, own in parts.items()}
        cut |= {name: x[rows] for name in ("past", "future", "trial", "time") if (x := getattr(self, name)) is not None}
        return replace(self, anchors=anchors, **cut)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Latents":
        contents: dict[str, Any] = {}
        with np.load(io.BytesIO(content)) as file:
            for name, array in file.items():
                array = array.astype(np.float32) if array.dtype == np.float16 else array
                if "/" in name:
                    kind, model, seed = name.split("/")
                    contents.setdefault(kind, {})[model, int(seed)] = array
                else:
                    contents[name] = array
        if (version := contents.pop("format")) > FORMAT:
            raise InputError(f"these latents have format {version}; upgrade relalign to read them")
        return cls(**contents)

    def to_bytes(self, compressed: bool = False) -> bytes:
        arrays: dict[str, Any] = {"format": FORMAT}
        for name, value in vars(self).items():
            if isinstance(value, dict):
                arrays |= {f"{name}/{model}/{seed}": z for (model, seed), z in value.items()}
            elif value is not None:
                arrays[name] = value
        (np.savez_compressed if compressed else np.savez)(buffer := io.BytesIO(), allow_pickle=False, **arrays)
        return buffer.getvalue()
