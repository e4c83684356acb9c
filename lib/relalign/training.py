"""Training one model: Adam on windows, early stopping on validation, and a log of every epoch.

Nothing here scores alignment: a run keeps its latents at a dozen epochs, to be scored afterwards by any method.
A `Trainer` without `unsaved_changes()` can be stopped after any step and rebuilt from its `state()`. Batches and
random draws are functions of the seed and the step, so a resumed run continues exactly as if it had never stopped.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from relalign._runtime.limits import check_size
from relalign._runtime.model_state import share_memory, unsaved_state
from relalign._runtime.seeds import seed_all
from relalign.errors import InputError, blame, check_choice, check_new_name
from relalign.models import MODELS, Builder, Config, Forecaster, build, own_defaults
from relalign.systems import Dataset, sample_windows, window_starts

State = dict[str, Tensor]
Loss = Callable[[Any, Tensor, Tensor], Tensor]  # the model, (B, L, d) and (B, H, d) -> one number
HISTORY = ("train_mse", "val_mse", "test_mse", "train_loss")
KEEP_IN_BUFFERS = "keep all that it draws, fits or counts in parameters, or in tensors given to register_buffer"


def mse(model: Any, past: Tensor, future: Tensor) -> Tensor:
    return mse_loss(model(past), future)


LOSSES: dict[str, Loss] = {"default": mse, "mse": mse}  # notebook 03 sets the default


def add_loss(name: str, loss: Loss) -> None:
    """Add a loss, for `-p loss NAME`: loss(model, past, future) returns one number, as a tensor."""
    check_new_name("loss", name, ("default", "mse", "own"))
    if not callable(loss):
        raise InputError(f"the loss {name} is a {type(loss).__name__}; give a function of (model, past, future)")
    LOSSES[name] = loss


@dataclass(frozen=True, eq=False)
class Job:
    """Everything that determines one training run. It carries its definitions, so workers need no registry."""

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
    anchors: int = 80  # for scoring the finished run; training does not read it
    builder: Builder = field(default=None, repr=False)  # type: ignore[assignment]
    loss: Any = field(default="default", repr=False)  # a name or a function; a model's own `loss` comes first
    error: Loss | None = field(default=None, repr=False)  # logged and validated in place of the forecast's MSE

    def __post_init__(self) -> None:
        check_size("seed", self.seed, least=0)
        object.__setattr__(self, "seed", int(self.seed))  # torch refuses NumPy's integers as seeds
        if self.builder is None:
            check_choice("model", self.model, MODELS)
            object.__setattr__(self, "builder", MODELS[self.model])
            object.__setattr__(self, "config", replace(self.config, own=own_defaults(self.model) | self.config.own))
        if not callable(self.loss):
            check_choice("loss", self.loss, LOSSES)
            object.__setattr__(self, "loss", LOSSES[self.loss])

    def untrained_model(self) -> Any:
        return build(self.model, self.builder, self.config, self.seed)


def learning_rate(job: Job, step: int) -> float:
    """A linear warm-up over 5% of the steps, times a cosine decay to 0."""
    total = job.max_epochs * job.steps_per_epoch
    return job.lr * min(1, (step + 1) / (0.05 * total)) * (1 + math.cos(math.pi * step / total)) / 2


def batches(job: Job, epoch: int) -> Tensor:
    """(steps, B): where each window of an epoch starts in the flattened training split, without replacement."""
    starts = window_starts(job.data.train, job.config.L + job.config.H).numpy()
    shuffled = np.random.default_rng([job.seed, epoch]).permutation(starts)
    return torch.from_numpy(np.resize(shuffled, (job.steps_per_epoch, job.batch)))


def kept_epochs(last: int) -> set[int]:
    """The dozen epochs whose latents are kept, denser early on. The best and the final one are kept as well."""
    return {max(i, round(last * (i / 11) ** 2)) for i in range(12)}


def best_epoch(history: Any) -> int:
    """The first epoch with the lowest validation error."""
    errors = [row[1] if math.isfinite(row[1]) else math.inf for row in history]
    return errors.index(min(errors))


class Trainer:
    """`update` and `evaluate` touch fixed tensors only and never wait for the device, so a GPU can record them.

    `advance` seeds the global generators, so drive a trainer inside `seeds.seeded`.
    """

    def __init__(self, job: Job, device: str = "cpu") -> None:
        self.job = job
        self.device = torch.device(device)
        model = job.untrained_model().train()
        self.state_at_start = unsaved_state(model)
        self.model = move_to(self.device, model, job.model)
        self.closed_form = hasattr(self.model, "fit")
        self.own_loss = hasattr(self.model, "loss")

        L, H = job.config.L, job.config.H
        self.rows = job.data.train.flatten(0, 1).to(device)  # (n T, d)
        self.offsets = torch.arange(L + H, device=device)

        def windows(split: Tensor, N: int) -> tuple[Tensor, Tensor]:
            chosen = sample_windows(split, L, H, N)
            return chosen.past.to(device), chosen.future.to(device)

        half = max(1, job.windows // 2)
        self.val = windows(job.data.val, half)
        self.test = windows(job.data.test, job.windows)
        loss_is_mse = self.closed_form or job.loss is mse and not self.own_loss
        self.seen = None if loss_is_mse else windows(job.data.train, half)  # on which the training MSE is measured

        self.batch = torch.zeros(job.batch, dtype=torch.long, device=device)
        self.lr = torch.zeros((), device=device)
        self.loss_sum = torch.zeros((), device=device)
        # Frozen weights are listed too: Adam leaves them alone until they have a gradient.
        self.weights = [] if self.closed_form else list(self.model.parameters())
        self.adam: Any = self.optimizer() if self.weights else None
        self.step = 0
        self.order = torch.empty(0)  # the batches of the current epoch
        self.history: list[list[float]] = []
        self.kept: State = {}  # the best weights and their latents; the latents of the kept epochs

    def optimizer(self) -> Any:
        if self.device.type != "cuda":
            return torch.optim.Adam(self.weights, self.lr, betas=(0.9, 0.98))
        # torch's fused Adam reads each weight as one flat array of real numbers.
        fused = all(weight.is_floating_point() and weight.is_contiguous() for weight in self.weights)
        return torch.optim.Adam(self.weights, self.lr, betas=(0.9, 0.98), fused=fused, capturable=True)

    def load_batch(self) -> None:
        """Point `batch` and `lr` at the current step."""
        epoch, i = divmod(self.step, self.job.steps_per_epoch)
        if i == 0 or not len(self.order):
            self.order = batches(self.job, epoch).to(self.device)
        self.batch.copy_(self.order[i])
        self.lr.fill_(learning_rate(self.job, self.step))

    def loss(self, past: Tensor, future: Tensor) -> Tensor:
        return self.model.loss(past, future) if self.own_loss else self.job.loss(self.model, past, future)

    def update(self) -> None:
        """One step of Adam on the loaded batch."""
        x, L = self.rows[self.batch[:, None] + self.offsets], self.job.config.L
        self.adam.zero_grad()
        loss = self.loss(x[:, :L], x[:, L:]).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        self.adam.step()
        self.loss_sum += loss.detach()

    def measure(self, past: Tensor, future: Tensor) -> tuple[Tensor, Tensor]:
        """The error on some windows, and their latents."""
        model, size, errors, latents = self.model, 128 if self.device.type == "cpu" else 500, [], []
        for x, y in zip(past.split(size), future.split(size), strict=True):
            latents.append(model.encode(x))
            if self.job.error:
                error = self.job.error(model, x, y)
            else:
                error = mse_loss(model.decode(latents[-1]) if through_latent(model) else model(x), y)
            errors.append(error.float() * len(x) / len(past))
        return torch.stack(errors).sum(), torch.cat(latents)

    @torch.no_grad()
    def evaluate(self) -> tuple[Tensor, Tensor]:
        """One row of the history, and the latents of the test windows."""
        self.model.eval()
        loss = self.loss_sum / self.job.steps_per_epoch
        train = loss if self.seen is None else self.measure(*self.seen)[0]
        (val, _), (test, z) = self.measure(*self.val), self.measure(*self.test)
        self.model.train()
        return torch.stack([train, val, test, loss]), z

    def log(self, row: Tensor, z: Tensor) -> None:
        """Close an epoch. Only the validation error decides which weights are kept."""
        epoch = len(self.history)
        self.history.append(row.tolist())
        if epoch == 0 or self.closed_form:
            self.history[-1][0] = self.history[-1][-1] = math.nan  # no training batches in this epoch
        self.loss_sum.zero_()
        if best_epoch(self.history) == epoch:
            self.kept |= _copy(self.model.state_dict(), "best.") | _copy({"latents": z.float()})
        if epoch in kept_epochs(self.job.max_epochs) or self.done:
            self.kept |= _copy({f"epoch.{epoch}" if epoch else "untrained": z.float()})

    def advance(self) -> None:
        """The next piece of work: an evaluation if one is due, otherwise a step."""
        job = self.job
        self.seed_generators()
        if self.evaluation_due:
            self.log(*self.evaluate())
        elif self.closed_form:
            windows = sample_windows(job.data.train, job.config.L, job.config.H, job.windows // 2 + 1, job.seed)
            self.model.fit(windows.past.to(self.device), windows.future.to(self.device))
            self.step = job.steps_per_epoch
        else:
            self.load_batch()
            self.update()
            self.step += 1

    def seed_generators(self) -> None:
        """What a step draws then depends on the run's seed and the step alone, and not on the steps before."""
        seed_all(self.noise_seed)
        self.generator().manual_seed(self.noise_seed)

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

    def unsaved_changes(self) -> list[str]:
        """The names of what training has changed in the model outside its `state_dict`.

        While there are any, a checkpoint would lose them, so the run must go on to its end without one.
        """
        before, now = self.state_at_start, unsaved_state(self.model)
        changed = [name for name in before | now if before.get(name) != now.get(name)]
        if not self.closed_form:
            trained = {id(weight) for weight in self.weights}
            changed += [name for name, weight in self.model.named_parameters() if id(weight) not in trained]
        return changed

    def check_best_weights(self) -> None:
        """A new model with the best weights, which is what a user gets, must have the error that was logged."""
        epoch = best_epoch(self.history)
        rebuilt = Trainer(self.job, str(self.device))
        rebuilt.step = epoch * self.job.steps_per_epoch
        rebuilt.seed_generators()
        with blame(f"{self.job.model}: a new model with its state_dict", KEEP_IN_BUFFERS):
            rebuilt.model.load_state_dict(part(self.kept, "best."))
            row, _ = rebuilt.evaluate()
        if not np.isclose(row[1].item(), self.history[epoch][1], rtol=1e-3, atol=1e-8, equal_nan=True):
            problem = f"its forecasts depend on {self.unsaved_changes()[0]!r}, which its state_dict does not hold"
            raise InputError(f"{self.job.model} cannot be saved: {problem}; {KEEP_IN_BUFFERS}")

    def state(self) -> State:
        """The result of a finished run; for an unfinished one, also all that is needed to go on."""
        history = torch.tensor(self.history, dtype=torch.float64).reshape(-1, len(HISTORY))
        state = self.kept | {"history": history, "step": torch.tensor(self.step), "done": torch.tensor(self.done)}
        if self.done:
            if self.unsaved_changes():
                self.check_best_weights()
            state.pop(f"epoch.{best_epoch(self.history)}", None)  # the same as "latents"
        else:
            state |= _copy(self.model.state_dict(), "model.") | _copy({"loss_sum": self.loss_sum})
            for i, weight in enumerate(self.weights):
                state |= _copy(self.adam.state.get(weight, {}), f"adam.{i}.")
        return state

    def restore(self, state: State) -> None:
        """Go back to an unfinished state. Tensors are overwritten in place, since a recording may use them."""
        self.step, self.history, self.order = int(state["step"]), state["history"].tolist(), torch.empty(0)
        self.kept = {k: v for k, v in state.items() if k.startswith(("best.", "epoch.", "latents", "untrained"))}
        self.model.load_state_dict(part(state, "model."))
        self.loss_sum.copy_(state["loss_sum"])
        for i, weight in enumerate(self.weights):
            saved, moments = part(state, f"adam.{i}."), self.adam.state[weight]
            for name in saved.keys() - moments.keys():
                moments[name] = torch.empty_like(saved[name], device=self.device)
            for name, value in moments.items():
                value.copy_(saved.get(name, torch.zeros(())))


def move_to(device: torch.device, model: Any, name: str) -> Any:
    """`model.to` copies each weight by itself, which would silently untie two that share their memory."""
    if device.type != "cpu" and share_memory(list(model.parameters())):
        fix = 'use one parameter in both places, as in linear(z, self.encoder.weight.T), or give device="cpu"'
        raise InputError(f"{name} has weights that share their memory, which a GPU would untie; {fix}")
    return model.to(device)


def through_latent(model: Any) -> bool:
    """Whether `model(past)` is known to be `model.decode(model.encode(past))`, so that one encoding serves both."""
    return type(model) is Forecaster and not (model._forward_hooks or model._forward_pre_hooks)


def part(state: Mapping[str, Tensor], prefix: str) -> State:
    """The entries of a state under one prefix."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def _copy(tensors: Mapping[str, Tensor], prefix: str = "") -> State:
    layout = torch.contiguous_format
    return {prefix + name: t.detach().to("cpu", memory_format=layout, copy=True) for name, t in tensors.items()}
