"""Training one model: Adam on windows, early stopping on validation, and a log of every epoch.

A `Trainer` can be stopped after any step and rebuilt from its `state()`. Batches and dropout masks are
functions of the seed and the step, so a resumed run continues exactly as if it had never stopped.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from relalign.data import Dataset, draw_anchors, sample_windows, window_starts
from relalign.models import MODELS, Builder, Config, build
from relalign.relative import embed, row_cosine

State = dict[str, Tensor]
HISTORY = ("train_mse", "val_mse", "test_mse", "alignment_true")


@dataclass(frozen=True, eq=False)
class Job:
    """Everything that determines one training run."""

    data: Dataset
    model: str
    config: Config
    seed: int = 0
    lr: float = 1e-2
    batch: int = 64
    steps_per_epoch: int = 50
    max_epochs: int = 10
    patience: int = 20
    windows: int = 1000  # of the test split; half as many of the validation split
    anchors: int = 80
    builder: Builder = field(default=None, repr=False)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", int(self.seed))  # torch refuses NumPy's integers as seeds
        if self.builder is None:  # the job carries its model's definition, so workers need no registry
            object.__setattr__(self, "builder", MODELS[self.model])


def learning_rate(job: Job, step: int) -> float:
    """A linear warm-up over 5% of the steps, times a cosine decay to 0."""
    total = job.max_epochs * job.steps_per_epoch
    return job.lr * min(1, (step + 1) / (0.05 * total)) * (1 + math.cos(math.pi * step / total)) / 2


def part(state: Mapping[str, Tensor], prefix: str) -> State:
    """The entries of a state under one prefix."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


class Trainer:
    """`update` and `evaluate` touch fixed tensors only and never wait for the device, so a GPU can record them."""

    def __init__(self, job: Job, device: str = "cpu") -> None:
        self.job, self.device = job, torch.device(device)
        L, H = job.config.L, job.config.H
        self.model = build(job.model, job.builder, job.config, job.seed).to(device)
        self.closed_form = hasattr(self.model, "fit")
        self.rows = job.data.train.flatten(0, 1).to(device)
        self.starts, self.offsets = window_starts(job.data.train, L + H), torch.arange(L + H, device=device)
        val = sample_windows(job.data.val, L, H, max(1, job.windows // 2))
        test = sample_windows(job.data.test, L, H, job.windows)
        self.val, self.test = ((w.past.to(device), w.future.to(device)) for w in (val, test))
        self.anchors = draw_anchors(len(test.past), job.anchors).to(device)
        self.truth = embed(test.state.to(device).double(), self.anchors)

        self.batch = torch.zeros(job.batch, dtype=torch.long, device=device)
        self.lr, self.loss_sum = (torch.zeros((), device=device) for _ in range(2))
        self.weights = [p for p in self.model.parameters() if p.requires_grad]
        if not self.closed_form:
            capturable = self.device.type == "cuda"
            self.adam = torch.optim.Adam(self.weights, self.lr, (0.9, 0.98), fused=True, capturable=capturable)
        self.step, self.order = 0, torch.empty(0)
        self.history: list[list[float]] = []
        self.kept: State = {}  # the best weights, their latents, and the untrained latents

    def load_batch(self) -> None:
        """Point `batch` and `lr` at the current step. An epoch draws windows without replacement."""
        job = self.job
        epoch, i = divmod(self.step, job.steps_per_epoch)
        if i == 0 or not len(self.order):
            shuffled = np.random.default_rng([job.seed, epoch]).permutation(self.starts.numpy())
            self.order = torch.from_numpy(np.resize(shuffled, (job.steps_per_epoch, job.batch))).to(self.device)
        self.batch.copy_(self.order[i])
        self.lr.fill_(learning_rate(job, self.step))

    def update(self) -> None:
        """One step of Adam on the loaded batch."""
        x, L = self.rows[self.batch[:, None] + self.offsets], self.job.config.L
        self.adam.zero_grad()
        loss = mse_loss(self.model(x[:, :L]), x[:, L:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        self.adam.step()
        self.loss_sum += loss.detach()

    @torch.no_grad()
    def evaluate(self) -> tuple[Tensor, Tensor]:
        """One row of the history, and the latents of the test windows."""
        model, size = self.model.eval(), 128 if self.device.type == "cpu" else 500
        val = torch.cat([model(past) for past in self.val[0].split(size)])
        z = torch.cat([model.encode(past) for past in self.test[0].split(size)])
        test = torch.cat([model.decode(chunk) for chunk in z.split(size)])
        model.train()
        alignment = row_cosine(embed(z.double(), self.anchors), self.truth).mean().float()
        errors = [mse_loss(val, self.val[1]), mse_loss(test, self.test[1])]
        return torch.stack([self.loss_sum / self.job.steps_per_epoch, *errors, alignment]), z

    def log(self, row: Tensor, z: Tensor) -> None:
        """Close an epoch. Only the validation error decides which weights are kept."""
        self.history.append(row.tolist())
        if len(self.history) == 1 or self.closed_form:
            self.history[-1][0] = math.nan  # no training batches in this epoch
        self.loss_sum.zero_()
        if best_epoch(self.history) == len(self.history) - 1:
            self.kept |= _copy(self.model.state_dict(), "best.") | _copy({"latents": z.float()})
            self.kept.setdefault("untrained", self.kept["latents"].clone())

    def advance(self) -> None:
        """The next piece of work: an evaluation if one is due, otherwise a step."""
        job = self.job
        if self.evaluation_due:
            self.log(*self.evaluate())
        elif self.closed_form:
            windows = sample_windows(job.data.train, job.config.L, job.config.H, job.windows // 2 + 1, job.seed)
            self.model.fit(windows.past.to(self.device), windows.future.to(self.device))
            self.step = job.steps_per_epoch
        else:
            self.load_batch()
            self.generator().manual_seed(self.noise_seed)
            self.update()
            self.step += 1

    def generator(self) -> torch.Generator:
        if self.device.type == "cuda":
            return torch.cuda.default_generators[torch.cuda.current_device()]
        return torch.default_generator

    @property
    def noise_seed(self) -> int:
        return self.job.seed * 1_000_003 + self.step + 1

    @property
    def evaluation_due(self) -> bool:
        return self.step == len(self.history) * self.job.steps_per_epoch

    @property
    def done(self) -> bool:
        epoch = len(self.history) - 1
        return epoch >= 0 and (
            epoch >= (1 if self.closed_form else self.job.max_epochs)
            or epoch - best_epoch(self.history) >= self.job.patience
            or not math.isfinite(self.history[-1][1])
        )

    def state(self) -> State:
        """The result of a finished run; for an unfinished one, also all that is needed to go on."""
        history = torch.tensor(self.history, dtype=torch.float64).reshape(-1, len(HISTORY))
        state = self.kept | {
            "history": history,
            "step": torch.tensor(self.step),
            "done": torch.tensor(self.done),
        }
        if not self.done:
            state |= _copy(self.model.state_dict(), "model.") | _copy({"loss_sum": self.loss_sum})
            for i, weight in enumerate([] if self.closed_form else self.weights):
                state |= _copy(self.adam.state.get(weight, {}), f"adam.{i}.")
        return state

    def restore(self, state: State) -> None:
        """Go back to an unfinished state. Tensors are overwritten in place, since a recording may use them."""
        self.step, self.history, self.order = int(state["step"]), state["history"].tolist(), torch.empty(0)
        self.kept = {k: v for k, v in state.items() if k.startswith(("best.", "latents", "untrained"))}
        self.model.load_state_dict(part(state, "model."))
        self.loss_sum.copy_(state["loss_sum"])
        for i, weight in enumerate([] if self.closed_form else self.weights):
            saved, moments = part(state, f"adam.{i}."), self.adam.state[weight]
            for name in saved.keys() - moments.keys():
                moments[name] = torch.empty_like(saved[name], device=self.device)
            for name, value in moments.items():
                value.copy_(saved.get(name, torch.zeros(())))


def best_epoch(history: Any) -> int:
    """The first epoch with the lowest validation error."""
    errors = [row[1] if math.isfinite(row[1]) else math.inf for row in history]
    return errors.index(min(errors))


def _copy(tensors: Mapping[str, Tensor], prefix: str = "") -> State:
    layout = torch.contiguous_format
    return {prefix + name: t.detach().to("cpu", memory_format=layout, copy=True) for name, t in tensors.items()}
