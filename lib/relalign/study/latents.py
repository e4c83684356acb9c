"""What the models of one system make of its evaluation windows."""

import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from relalign.errors import InputError
from relalign.grid import Run
from relalign.measurements import measure
from relalign.models.base import Model
from relalign.systems import Dataset, sample_windows

FORMAT = 2  # of the file
ByRun = dict[tuple[str, int], np.ndarray]  # an array for each (model, seed)


@dataclass
class Latents:
    """The N evaluation windows of one system, and each run's latents of them.

    The windows are z-scored, as the models see them. `study.latents("lorenz").trained["gru", 0]` is the (N, k) array
    of the GRU with seed 0. In a study with another measurement than the latent, every run's array holds that.
    """

    past: np.ndarray  # (N, L, d) the windows
    trial: np.ndarray  # (N,) the test trajectory that each comes from
    time: np.ndarray  # (N,) the step of its last state
    anchors: np.ndarray  # (m,) row indices, as the study's method chose them
    trajectories: np.ndarray  # (n, T, d) the training split
    trained: ByRun = field(default_factory=dict)  # (N, k); diverged runs are left out
    untrained: ByRun = field(default_factory=dict)  # (N, k) at the initial weights
    further: ByRun = field(default_factory=dict)  # on other test windows, which serve as disjoint anchors
    future: np.ndarray | None = None  # (N, H, d) what follows each window
    errors: ByRun = field(default_factory=dict)  # (N,) the error of the forecast from each window
    candidates: ByRun = field(default_factory=dict)  # (N, k) of the sweep, by model and number
    paths: ByRun = field(default_factory=dict)  # (3, steps, k) along three test trajectories, to draw
    delays: int = 1  # how many successive states stand for the true one

    @property
    def state(self) -> np.ndarray:
        """(N, d): the last observed state of each window."""
        return self.past[:, -1]

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Latents":
        """Gather the latents of runs that share their data, their windows and their method."""
        job = runs[0].job
        windows = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
        latents = cls(
            past=windows.past.numpy(),
            trial=windows.trial.numpy(),
            time=windows.time.numpy(),
            anchors=runs[0].scorer.anchors.numpy(),
            trajectories=job.data.train.numpy(),
            future=windows.future.numpy(),
            delays=min(job.data.delays, job.config.L),
        )
        for run in runs:
            name = (run.job.model, run.job.seed)
            latents.untrained[name] = run.untrained.numpy()
            if not run.diverged:
                latents.trained[name] = run.latents.numpy()
                latents.errors[name] = run.window_errors()
        return latents

    def add_other_windows(self, name: str, model: Model, data: Dataset, measurement: str, further: bool) -> None:
        """Measure the trained model of seed 0 along the paths, and if asked, on the further windows."""
        paths = _windows_along_paths(data, L=self.past.shape[1])
        along_paths = measure(model, paths.flatten(0, 1), measurement, around=self.past)
        self.paths[name, 0] = along_paths.unflatten(0, paths.shape[:2]).float().numpy()

        windows = self._further_windows(data) if further else torch.empty(0)
        if len(windows):
            self.further[name, 0] = measure(model, windows, measurement, around=self.past).float().numpy()

    def _further_windows(self, data: Dataset) -> Tensor:
        """(N or fewer, L, d): test windows that are not among the evaluation windows."""
        N, L, _ = self.past.shape
        H = 0 if self.future is None else self.future.shape[1]
        twice_as_many = sample_windows(data.test, L, H, 2 * N)
        T = data.test.shape[1]
        is_evaluated = np.isin(twice_as_many.trial * T + twice_as_many.time, self.trial * T + self.time)
        return twice_as_many.past[torch.from_numpy(~is_evaluated)]

    def on(self, rows: np.ndarray, anchors: np.ndarray) -> "Latents":
        """The same for some of the windows, with `anchors` as indices into those."""

        def cut(by_run: ByRun) -> ByRun:
            return {run: values[rows] for run, values in by_run.items()}

        return replace(
            self,
            past=self.past[rows],
            trial=self.trial[rows],
            time=self.time[rows],
            anchors=anchors,
            trained=cut(self.trained),
            untrained=cut(self.untrained),
            future=None if self.future is None else self.future[rows],
            errors=cut(self.errors),
            candidates=cut(self.candidates),
        )

    def of_runs(self, models: Collection[str], seeds: int) -> "Latents":
        """The same for some of the models, and the first few seeds."""

        def keep(by_run: ByRun) -> ByRun:
            return {(model, seed): z for (model, seed), z in by_run.items() if model in models and seed < seeds}

        return replace(
            self,
            trained=keep(self.trained),
            untrained=keep(self.untrained),
            further=keep(self.further),
            errors=keep(self.errors),
            paths=keep(self.paths),
            candidates={(model, number): z for (model, number), z in self.candidates.items() if model in models},
        )

    def to_bytes(self, compressed: bool = False) -> bytes:
        """The content of an .npz file, in which a run's array is called "trained/gru/0"."""
        arrays: dict = {"format": FORMAT}
        for name, value in vars(self).items():
            if isinstance(value, dict):
                arrays |= {f"{name}/{model}/{seed}": array for (model, seed), array in value.items()}
            elif value is not None:
                arrays[name] = value
        file = io.BytesIO()
        save = np.savez_compressed if compressed else np.savez
        save(file, allow_pickle=False, **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Latents":
        """The inverse of `to_bytes`."""
        fields: dict = {}
        with np.load(io.BytesIO(content)) as file:
            for name, array in file.items():
                if array.dtype == np.float16:  # as the published latents are
                    array = array.astype(np.float32)
                if "/" in name:
                    kind, model, seed = name.split("/")
                    fields.setdefault(kind, {})[model, int(seed)] = array
                else:
                    fields[name] = array
        version = fields.pop("format")
        if version > FORMAT:
            raise InputError(f"these latents have format {version}; upgrade relalign to read them")
        return cls(**fields)


def _windows_along_paths(data: Dataset, L: int, count: int = 3, points: int = 100) -> Tensor:
    """(count, points, L, d): the last windows of the test trajectories that move most."""
    lengths = data.test.isfinite().all(-1).sum(1)  # the trials of a recording may differ in length
    trajectories = data.test[lengths >= lengths.median(), : int(lengths.median())]
    moves_slowly = (trajectories[:, 3:] - trajectories[:, :-3]).square().mean() < 0.2
    stride = 3 if moves_slowly else 1

    windows = trajectories.unfold(1, L, stride)[:, -points:].transpose(2, 3)
    movement = windows[:, :, -1].var(1).sum(1)
    return windows[movement.argsort(descending=True, stable=True)[:count]]
