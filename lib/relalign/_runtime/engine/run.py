"""A finished run: its model, its history, its scores, and the file that holds it."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from relalign._runtime import notebooks
from relalign._runtime.engine import store
from relalign._runtime.engine.keys import job_settings
from relalign._runtime.engine.workers import one_thread
from relalign._runtime.fast import make_trainer
from relalign._runtime.fingerprint import fingerprint
from relalign._runtime.seeds import seeded
from relalign.errors import InputError, blame, check_choice, check_count
from relalign.models import MODELS, OPTIONS, ORIGINS, PAPER_MODELS, Config
from relalign.relative import METHODS, Method, Scorer
from relalign.systems import Dataset, in_batches, sample_windows
from relalign.training import HISTORY, Job, State, best_epoch, part


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A finished job. Its latents, errors and model are those of the epoch with the best validation error."""

    job: Job
    state: State
    method: Method = field(default_factory=lambda: METHODS["default"])  # how it is scored
    key: str = ""  # its name in a store

    def __repr__(self) -> str:
        found = "{model} on {system}, seed {seed}: test MSE {test_mse:.2g} at epoch {best_epoch} of {epochs}"
        return f"<Run of {found.format(**self.summary())}>"

    @property
    def history(self) -> pd.DataFrame:
        """One row per epoch, from the untrained epoch 0 on. `alignment_true` is NaN where no latents were kept."""
        table = pd.DataFrame(self.state["history"].numpy(), columns=HISTORY, copy=True).reset_index(names="epoch")
        table.insert(4, "alignment_true", self.alignments)
        return table

    @property
    def latents(self) -> Tensor:  # (N, k), on the evaluation windows
        return self.state["latents"]

    @property
    def untrained(self) -> Tensor:  # the same before training
        return self.state["untrained"]

    def latents_at(self, epoch: int) -> Tensor:
        if epoch not in (kept := kept_latents(self.state)):
            raise InputError(f"this run kept no latents of epoch {epoch}; choose from {', '.join(map(str, kept))}")
        return kept[epoch]

    @cached_property
    def scorer(self) -> Scorer:
        """The run's method on its evaluation windows."""
        job = self.job
        if not len(job.data.test):
            raise InputError("a loaded run has its scores but not its test windows; encode your own with run.encode")
        shape = job.config.L, job.config.H, job.windows
        return _scorer(job.data, shape, job.anchors, self.method, fingerprint(self.method))

    @cached_property
    def alignments(self) -> np.ndarray:
        """With the true system, at each epoch. A loaded run has the scores that it was saved with."""
        with one_thread():
            saved = self.state.get("alignment")
            return score_epochs(self.state, self.scorer) if saved is None else saved.numpy()

    @property
    def diverged(self) -> bool:
        """Its error became NaN or infinite, or never fell below the untrained one."""
        history = self.state["history"].tolist()
        return best_epoch(history) == 0 or not math.isfinite(history[-1][1])

    def summary(self) -> dict:
        history, job = self.state["history"].tolist(), self.job
        best = best_epoch(history)
        return {
            "system": job.data.name,
            "model": job.model,
            "seed": job.seed,
            "epochs": len(history) - 1,
            "best_epoch": best,
            "val_mse": history[best][1],
            "test_mse": history[best][2],
            "alignment_true": float(self.alignments[best]),
            "alignment_untrained": float(self.alignments[0]),
            "diverged": self.diverged,
        }

    def model(self) -> Any:
        """A torch module with the best weights. It works in z-scored units."""
        model = self.job.untrained_model()
        model.load_state_dict(part(self.state, "best."))
        return model.eval()

    @torch.no_grad()
    def window_errors(self) -> np.ndarray:
        """(N,): the error of the forecast from each evaluation window."""
        job = self.job
        windows = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
        model = make_trainer(replace(job, windows=2)).model.eval()
        model.load_state_dict(part(self.state, "best."))
        if job.error is None:
            return (in_batches(model, windows.past) - windows.future).square().mean((1, 2)).float().numpy()
        errors = []
        for trial in windows.trial.unique():
            rows = windows.trial == trial
            errors.append(job.error(model, windows.past[rows], windows.future[rows]).expand(int(rows.sum())))
        return torch.cat(errors).numpy()

    def encode(self, past: Any) -> Any:
        """(B, L, d) in the data's own units -> (B, k): a tensor for a tensor, otherwise a NumPy array.

        A run that was trained on differences takes L + 1 rows of the recording as it was, and differences them.
        """
        window = self._model_input(self._checked(past))
        return _like(past, _apply(self.model().encode, window))

    def forecast(self, past: Any, steps: int | None = None) -> Any:
        """(B, L, d) -> (B, steps, d), both in the data's own units. Beyond H steps the model is fed its forecasts.

        A run that was trained on differences takes L + 1 rows of the recording as it was, and continues those.
        """
        c, model = self.job.config, self.model()
        observed = self._checked(past)
        steps = c.H if steps is None else steps
        check_count("steps", steps)

        window, stretches = self._model_input(observed), []
        for _ in range(math.ceil(steps / c.H)):
            stretches.append(_apply(model, window))
            window = torch.cat([window, stretches[-1]], 1)[:, -c.L :]
        mean, std = self._scaling()
        future = torch.cat(stretches, 1)[:, :steps] * std + mean
        if self.job.data.differenced:
            future = observed[:, -1:] + future.cumsum(1)
        dtype = torch.float32 if str(getattr(past, "dtype", "")).endswith("float32") else torch.float64
        return _like(past, future.to(dtype))

    def save(self, path: str | os.PathLike) -> None:
        """Write one safetensors file, with the run's sizes and scaling, for `load`. It holds none of the data."""
        job, tensors = self.job, self.state | {"alignment": torch.tensor(self.alignments)}
        if len(job.data.std):
            tensors |= dict(zip(("mean", "std"), self._scaling(), strict=True))
        about: dict[str, Any] = {"system": job.data.name, "dt": job.data.dt, "origin": ORIGINS.get(job.model, "")}
        about["differenced"] = job.data.differenced
        tensors["probe"] = _probe(self)
        store.write(Path(path).expanduser(), tensors, job_settings(job) | about | {"own": job.config.own}, self.key)

    def _scaling(self) -> tuple[Tensor, Tensor]:
        data = self.job.data
        if not len(data.std):
            raise InputError("a run of format 1 has no scaling; give z-scored windows to run.model(), or train again")
        return data.mean.double() + data.remainder, data.std.double()

    def _checked(self, past: Any) -> Tensor:
        """A user's windows as a float64 tensor, once they have the shape that this run takes."""
        self._scaling()  # without one, no shape would do
        c = self.job.config
        with blame("reading past", "give an array of numbers"):
            x = past.detach().cpu().double() if isinstance(past, Tensor) else torch.tensor(np.array(past, float))
        if self.job.data.differenced:
            length, meaning = c.L + 1, "L + 1 undifferenced steps, since this run was trained on differences,"
        else:
            length, meaning = c.L, "L steps"
        if x.ndim != 3 or x.shape[1:] != (length, c.d) or not len(x):
            fix = f"give (B, {length}, {c.d}): B windows of {meaning} and d channels, such as x[None, -{length}:]"
            raise InputError(f"past has shape {tuple(x.shape)}; {fix}")
        if not x.isfinite().all():
            raise InputError(f"window {int((~x.isfinite()).nonzero()[0, 0])} of past has a NaN or an infinity; drop it")
        return x

    def _model_input(self, observed: Tensor) -> Tensor:
        """(B, L, d): what the training data went through."""
        mean, std = self._scaling()
        rows = observed.diff(dim=1) if self.job.data.differenced else observed
        return ((rows - mean) / std).float()


def kept_latents(state: State) -> dict[int, Tensor]:
    kept = {int(epoch): z for epoch, z in part(state, "epoch.").items()}
    return dict(
        sorted((kept | {0: state["untrained"], best_epoch(state["history"].tolist()): state["latents"]}).items())
    )


def score_epochs(state: State, scorer: Scorer) -> np.ndarray:
    """The alignment with the true system at each epoch; NaN where no latents were kept."""
    scores = np.full(len(state["history"]), np.nan)
    for epoch, z in kept_latents(state).items():
        scores[epoch] = scorer(z)
    return scores


@lru_cache(16)
def _scorer(data: Dataset, shape: tuple[int, int, int], m: int, method: Method, version: str) -> Scorer:
    windows = sample_windows(data.test, *shape)
    return Scorer(method.delayed(min(data.delays, shape[0])), windows.past, windows.future, m)


def load(path: str | os.PathLike) -> Run:
    """Open a file written by `Run.save`, or one of a study's store. An added model must be registered first."""
    return _open(path)


def pretrained(system: str, model: str) -> Run:
    """The first seed's run of the published study, with the paper's model whatever has been edited since."""
    folder = notebooks.CHECKOUT / "figures" / "weights" if notebooks.CHECKOUT else notebooks.PACKAGE / "weights"
    published = [path.name.split(".")[:2] for path in sorted(folder.glob("*.safetensors"))]
    check_choice("system with published weights", system, list(dict.fromkeys(name for name, _ in published)))
    check_choice("model with published weights", model, [name for own, name in published if own == system])
    return _open(folder / f"{system}.{model}.safetensors", unedited=True)


def _open(path: str | os.PathLike, unedited: bool = False) -> Run:
    if not (file := Path(path).expanduser()).is_file():
        raise InputError(f"{path}: no such file; check the path")
    try:
        state, s, key = store.read(file)
    except InputError as error:
        raise InputError(f"{path} cannot be loaded: {error}") from None
    if not state["done"]:
        raise InputError(f"{path} is the checkpoint of an unfinished run; repeat the command that was training it")
    name, origin = s["model"], s.get("origin", "")
    cells = "run `from relalign.study import define; define.load()` for the notebooks' definition cells"
    source = f"import {Path(origin).stem}" if origin.endswith(".py") else f"import its plugin, or {cells}"
    if name not in MODELS:
        raise InputError(f"{path} holds the added model {name!r}; so that ra.add_model registers it, first {source}")

    training = {f.name: s[f.name] for f in fields(Job) if f.name in s and f.name != "model"}
    config = Config(s["d"], **{option: s[option] for option in OPTIONS}, own=s.get("own", {}))
    mean, std = (state.get(part, torch.empty(0)) for part in ("mean", "std"))
    none = torch.empty(0, 0, config.d)
    data = Dataset(s["system"], none, none, none, mean.float(), std.float(), s.get("dt", 1), "", mean - mean.float())
    data = replace(data, differenced=s.get("differenced") is True)
    if (unedited or s["format"] == 1) and name in PAPER_MODELS:  # in format 1, nobody could edit these
        training["builder"] = PAPER_MODELS[name]
    run = Run(Job(data, name, config, **training), state, key=key)
    try:
        found = _probe(run)
        saved = state.get("probe", found)
        same = bool((found - saved).norm() <= 1e-3 * saved.norm())
    except (RuntimeError, AttributeError):  # other weights, or other hyperparameters
        same = False
    if not same:
        other = f"another definition of {name!r} (an edit, or a variant that a notebook builds for itself)"
        raise InputError(f"{path} was trained with {other}; restore an edit, then {source}")
    return run


@torch.no_grad()
def _probe(run: Run) -> Tensor:
    """The latents and the start of the forecast of two made-up windows. Another definition would give others."""
    c, model = run.job.config, run.model()
    past = torch.sin(torch.arange(2 * c.d).reshape(2, 1, c.d) + torch.arange(c.L)[:, None] / 9)
    with seeded(0):
        outputs = model.encode(past), model(past)[:, : 1 if hasattr(model, "fit") else None]  # a closed loop drifts
    return torch.cat([x.flatten().float().nan_to_num(0, 0, 0) for x in outputs])


@torch.no_grad()
def _apply(function: Callable[[Tensor], Tensor], windows: Tensor) -> Tensor:
    """Unlike `in_batches`, this leaves the seed to the user, who may want many samples from a stochastic model."""
    return torch.cat([function(batch) for batch in windows.split(128)])


def _like(given: Any, result: Tensor) -> Any:
    return result.to(given.device) if isinstance(given, Tensor) else result.numpy()
