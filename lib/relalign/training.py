"""Training one model: the `Job` that describes a run, and the one loop that trains it.

Start with `training_loop`. Nothing here scores alignment: a run keeps its latents at a dozen epochs, so that any
method can score them afterwards.

Shapes: B windows in a batch, L past and H future steps, d channels, k latent features.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from relalign._runtime.limits import check_size
from relalign._runtime.seeds import seed_all, seeded
from relalign._runtime.tensors import Tensors, copies_on_cpu, copy_on_cpu
from relalign.errors import InputError, check_choice, check_new_name
from relalign.models import MODELS, Builder, Config, Forecaster, build, own_defaults
from relalign.models.base import Model
from relalign.systems import Dataset, sample_windows, window_starts

Loss = Callable[[Model, Tensor, Tensor], Tensor]  # the model, (B, L, d) and (B, H, d) -> one number
Step = Callable[[], None]
Evaluation = Callable[[], Tensor]
Accelerator = Callable[[Step, Evaluation], tuple[Step, Evaluation]]  # gives faster functions with the same effect
OptimizerFunction = Callable[..., Optimizer]  # (parameters, lr), and weight_decay if it has such an argument
Schedule = Callable[[int, int], float]  # (step, total_steps) -> the factor by which lr is multiplied
HISTORY = (  # what is logged after an epoch
    "train_mse",  # the mean over its batches; under another loss, the error on fixed training windows at its end
    "val_mse",
    "test_mse",  # in only a dozen epochs, and otherwise NaN
    "train_loss",  # the mean of the loss over its batches
)
CHUNK_SIZE = 512  # the number of windows that are evaluated at once


def mse(model: Any, past: Tensor, future: Tensor) -> Tensor:
    """The paper's loss: the mean squared error of the forecast.

    Args:
        model: maps (B, L, d) to (B, H, d).
        past: (B, L, d) observed states.
        future: (B, H, d) the states that follow.

    Returns:
        One number, as a tensor.

    Example:
        >>> mse(nn.Identity(), torch.zeros(1, 4, 3), torch.full((1, 4, 3), 2.0))
        tensor(4.)
    """
    return mse_loss(model(past), future)


LOSSES: dict[str, Loss] = {"default": mse, "mse": mse}  # notebook 03 sets the default


def add_loss(name: str, loss: Loss) -> None:
    """Register a loss, so that `loss=NAME` and `-p loss NAME` can choose it.

    Args:
        name: letters, digits and underscores.
        loss: a function of (model, past, future) that returns one number, as a tensor.

    Example:
        >>> add_loss("l1", lambda model, past, future: (model(past) - future).abs().mean())
        >>> "l1" in LOSSES
        True
    """
    check_new_name("loss", name, ("default", "mse", "own"))
    if not callable(loss):
        raise InputError(f"the loss {name} is a {type(loss).__name__}; give a function of (model, past, future)")
    LOSSES[name] = loss


OPTIMIZERS: dict[str, OptimizerFunction] = {
    "adam": partial(torch.optim.Adam, betas=(0.9, 0.98)),  # adds weight_decay * w to the clipped gradient
    "adamw": partial(torch.optim.AdamW, betas=(0.9, 0.98)),  # multiplies w by 1 - lr * weight_decay at each step
    "sgd": torch.optim.SGD,  # without momentum; adds weight_decay * w to the clipped gradient
}


def _warm_up_and_cosine(step: int, total_steps: int) -> float:
    """A linear warm-up over 5% of the steps, times a cosine decay to 0."""
    warm_up = min(1, (step + 1) / (0.05 * total_steps))
    decay = (1 + math.cos(math.pi * step / total_steps)) / 2
    return warm_up * decay


SCHEDULES: dict[str, Schedule] = {"cosine": _warm_up_and_cosine, "constant": lambda step, total_steps: 1.0}


@dataclass(frozen=True, eq=False)
class Job:
    """Everything that determines one training run. It carries its definitions, so workers need no registry.

    Args:
        data: the trajectories to learn from.
        model: the model's name.
        config: the model's sizes and options.
        seed: sets the initial weights, the order of the batches, and every random draw in training.
        lr: the learning rate, which the schedule multiplies.
        batch: the number of windows in a step.
        steps_per_epoch: the number of steps between two evaluations.
        max_epochs: training stops after this many epochs at the latest.
        patience: training stops after this many epochs without a better validation error.
        windows: how many test windows are evaluated. Half as many are taken from the validation split, and a model
            that is fitted in one call gets about as many from the training split.
        anchors: how many anchors score the finished run. Training does not read it.
        builder: makes the model from the config. By default, the one registered under the model's name.
        loss: a name, or a function like `mse`. A model's own method `loss` takes precedence.
        error: a function like `mse`, which is logged and validated in place of the forecast's MSE.
        optimizer: "adam", "adamw", "sgd", or a function of (parameters, lr) that returns a torch optimiser.
        weight_decay: applies to every parameter, as in torch's optimiser of that name: see `OPTIMIZERS`. A function
            receives it if it has an argument `weight_decay`, and is otherwise refused with any value but 0.
        schedule: "cosine" (with a warm-up), "constant", or a function of (step, total_steps) that returns a factor.

    Example:
        >>> import relalign as ra
        >>> job = Job(ra.load_system("hopf"), "gru", Config(d=2, L=8, H=4, k=5), lr=3e-3)
        >>> job.untrained_model().encode(torch.zeros(1, 8, 2)).shape
        torch.Size([1, 5])
    """

    data: Dataset
    model: str
    config: Config
    seed: int = 0
    lr: float = 1e-2
    batch: int = 64
    steps_per_epoch: int = 50
    max_epochs: int = 10
    patience: int = 20
    windows: int = 1000
    anchors: int = 80
    builder: Builder = field(default=None, repr=False)  # type: ignore[assignment]
    loss: Any = field(default="default", repr=False)  # a name is replaced by its function
    error: Loss | None = field(default=None, repr=False)
    optimizer: str | OptimizerFunction = "adam"
    weight_decay: float = 0.0
    schedule: str | Schedule = "cosine"

    def __post_init__(self) -> None:
        set_field = partial(object.__setattr__, self)  # a frozen dataclass refuses `self.name = value`
        check_size("seed", self.seed, least=0)
        set_field("seed", int(self.seed))  # torch refuses NumPy's integers as seeds
        if self.builder is None:
            check_choice("model", self.model, MODELS)
            set_field("builder", MODELS[self.model])
            set_field("config", replace(self.config, own=own_defaults(self.model) | self.config.own))
        if not callable(self.loss):
            check_choice("loss", self.loss, LOSSES)
            set_field("loss", LOSSES[self.loss])

    def untrained_model(self) -> Model:
        """Build the model. Every call gives a new one, with the same initial weights."""
        return build(self.model, self.builder, self.config, self.seed)


def torch_optimizer(job: Job, weights: list[nn.Parameter], lr: Tensor, **device_options: bool) -> Optimizer:
    """Make a job's optimiser.

    Args:
        job: what to train.
        weights: the model's parameters.
        lr: a tensor without axes. A named optimiser holds this very tensor, so that filling it sets the rate.
        device_options: further arguments for a named optimiser, such as `fused=True`.

    Returns:
        One of `OPTIMIZERS`, or what the job's function returns.

    Example:
        >>> import relalign as ra
        >>> job = Job(ra.load_system("hopf"), "mlp", Config(d=2), optimizer="adamw", weight_decay=0.1)
        >>> optimizer = torch_optimizer(job, [nn.Parameter(torch.ones(2))], torch.tensor(0.01))
        >>> type(optimizer).__name__, optimizer.defaults["weight_decay"]
        ('AdamW', 0.1)
    """
    if isinstance(job.optimizer, str):
        return OPTIMIZERS[job.optimizer](weights, lr, weight_decay=job.weight_decay, **device_options)

    # A user's function gets a plain number as its rate, since not every optimiser takes a tensor.
    with seeded(job.seed):
        if takes_weight_decay(job.optimizer):
            return job.optimizer(list(weights), job.lr, weight_decay=job.weight_decay)
        return job.optimizer(list(weights), job.lr)


def takes_weight_decay(function: OptimizerFunction) -> bool:
    """Say whether a function that makes an optimiser would receive the job's weight decay.

    Args:
        function: a function of (parameters, lr), or one of torch's classes.

    Returns:
        True if it has an argument called `weight_decay`.

    Example:
        >>> takes_weight_decay(torch.optim.RMSprop), takes_weight_decay(lambda parameters, lr: None)
        (True, False)
    """
    return "weight_decay" in inspect.signature(function).parameters


class TrainingState:
    """All that `training_loop` works on: the model, its optimiser, the data, and the record so far.

    The tensors keep their places in memory and are overwritten, so that a step can be recorded once and replayed.

    Args:
        job: what to train.
        model: the job's untrained model, already on the device.
        device: where the data go.
        make_optimizer: a function of (job, weights, lr), for an optimiser that suits the device.

    Example:
        >>> import relalign as ra
        >>> job = Job(ra.load_system("hopf"), "mlp", Config(d=2, L=8, H=4))
        >>> state = TrainingState(job, job.untrained_model())
        >>> state.step, state.history, state.done
        (0, [], False)
    """

    def __init__(
        self, job: Job, model: Model, device: str = "cpu", make_optimizer: Callable[..., Any] | None = None
    ) -> None:
        L, H = job.config.L, job.config.H
        self.device = torch.device(device)
        self.model = model.train()
        self.closed_form = hasattr(model, "fit")  # fitted by one call, like the ESN, and not by gradients

        # The data. A batch holds the row at which each of its windows starts.
        self.rows = job.data.train.flatten(0, 1).to(device)  # (n T, d)
        self.offsets = torch.arange(L + H, device=device)
        self.batch = torch.zeros(job.batch, dtype=torch.long, device=device)

        def fixed_windows(split: Tensor, count: int) -> tuple[Tensor, Tensor]:
            windows = sample_windows(split, L, H, count)
            return windows.past.to(device), windows.future.to(device)

        # The windows on which each epoch is evaluated. If the loss is the MSE, it is the training error already.
        half = max(1, job.windows // 2)
        self.val_windows = fixed_windows(job.data.val, half)
        self.test_windows = fixed_windows(job.data.test, job.windows)
        self.train_windows = None
        loss_is_the_error = job.loss is mse and job.error is None and not hasattr(model, "loss")
        if not self.closed_form and not loss_is_the_error:
            self.train_windows = fixed_windows(job.data.train, half)

        # The optimiser. Frozen weights are listed too: it leaves them alone until they have a gradient.
        self.lr = torch.zeros((), device=device)
        self.weights = [] if self.closed_form else list(model.parameters())
        self.optimizer: Any = None
        if self.weights:
            self.optimizer = (make_optimizer or torch_optimizer)(job, self.weights, self.lr)

        # A user's optimiser may give each group of weights a rate of its own. Each keeps its ratio to the job's.
        self.has_users_optimizer = self.optimizer is not None and callable(job.optimizer)
        self.lr_ratios: list[float] = []
        if self.has_users_optimizer:
            self.lr_ratios = [float(group["lr"]) / job.lr for group in self.optimizer.param_groups]

        # The record.
        self.step = 0  # the number of steps taken
        self.loss_sum = torch.zeros((), device=device)  # over the steps of this epoch
        self.history: list[list[float]] = []  # a row of HISTORY for each epoch
        self.latents: dict[int, Tensor] = {}  # by epoch, on the test windows
        self.best_weights: Tensors = {}
        self.done = False

    def set_learning_rate(self, lr: float) -> None:
        """Tell the optimiser the rate of the next step."""
        self.lr.fill_(lr)  # a named optimiser reads this tensor
        for number, ratio in enumerate(self.lr_ratios):
            self.optimizer.param_groups[number]["lr"] = ratio * lr


def training_loop(job: Job, state: TrainingState, accelerate: Accelerator | None = None) -> Iterator[None]:
    """Train a model. This generator pauses after each step and each epoch, so that its caller can save a checkpoint.

    Args:
        job: what to train.
        state: is updated in place. The loop goes on from wherever it stands. The result is `state.best_weights`, which
            need not be those that `state.model` ends with.
        accelerate: like `torch.compile`, exchanges the step and the evaluation for faster equivalents.

    Example:
        >>> import relalign as ra
        >>> job = Job(ra.load_system("hopf"), "mlp", Config(d=2, L=8, H=4), steps_per_epoch=5, max_epochs=2)
        >>> state = TrainingState(job, job.untrained_model())
        >>> for _ in training_loop(job, state):
        ...     pass
        >>> state.step, len(state.history)
        (10, 3)
    """
    model = state.model
    optimizer = state.optimizer
    L = job.config.L

    def gradient_step() -> None:
        windows = state.rows[state.batch[:, None] + state.offsets]  # (B, L + H, d)
        past, future = windows[:, :L], windows[:, L:]
        optimizer.zero_grad()
        loss = batch_loss(job, model, past, future)  # the forward pass
        loss.backward()
        clip_grad_norm_(state.weights, max_norm=1.0, foreach=True)
        optimizer.step()
        state.loss_sum += loss.detach()

    take_step: Step = gradient_step
    evaluate: Evaluation = partial(validate, job, state)
    if accelerate is not None:
        take_step, evaluate = accelerate(take_step, evaluate)

    last_epoch = 1 if state.closed_form else job.max_epochs
    for epoch in range(len(state.history), last_epoch + 1):
        # 1. Train. Epoch 0 skips this, and so measures the untrained model.
        if epoch > 0 and state.closed_form:
            _fit_in_closed_form(job, state)
        elif epoch > 0:
            steps_taken = state.step - (epoch - 1) * job.steps_per_epoch  # 0, unless the run was resumed
            for batch in batches(job, epoch - 1)[steps_taken:].to(state.device):
                seed_all(step_seed(job, state.step), state.device)
                state.batch.copy_(batch)
                state.set_learning_rate(learning_rate(job, state.step))
                take_step()
                state.step += 1
                yield

        # 2. Validate.
        seed_all(step_seed(job, state.step), state.device)
        train_mse, val_mse, train_loss = evaluate().tolist()
        if epoch == 0 or state.closed_form:  # there were no batches
            train_mse = train_loss = math.nan
        state.history.append([train_mse, val_mse, math.nan, train_loss])  # step 5 may fill in the test error
        state.loss_sum.zero_()

        # 3. Keep the weights with the lowest validation error.
        best = best_epoch(state.history)
        if epoch == best:
            state.best_weights = copies_on_cpu(model.state_dict())

        # 4. Stop early if the error no longer falls, or has blown up.
        state.done = epoch == last_epoch or epoch - best >= job.patience or not math.isfinite(val_mse)

        # 5. The test windows decide nothing, so they are looked at in only a dozen epochs, and with the best weights.
        if state.done or epoch in _kept_epochs(job.max_epochs):
            _log_test_windows(job, state, epoch)
        if state.done and best not in state.latents:
            model.load_state_dict(state.best_weights)
            _log_test_windows(job, state, best)
        if state.done:
            return
        yield


def batches(job: Job, earlier_epochs: int) -> Tensor:
    """Draw the batches of one epoch. Within it, no window comes twice before all have come once.

    Args:
        job: its seed sets the order.
        earlier_epochs: how many epochs of training came before this one.

    Returns:
        (steps_per_epoch, B): the row of the flattened training split at which each window starts.

    Example:
        >>> import relalign as ra
        >>> job = Job(ra.load_system("hopf"), "mlp", Config(d=2), batch=8, steps_per_epoch=5)
        >>> batches(job, 0).shape, len(batches(job, 0).unique())
        (torch.Size([5, 8]), 40)
    """
    starts = window_starts(job.data.train, job.config.L + job.config.H).numpy()
    shuffled = np.random.default_rng([job.seed, earlier_epochs]).permutation(starts)
    return torch.from_numpy(np.resize(shuffled, (job.steps_per_epoch, job.batch)))


def learning_rate(job: Job, step: int) -> float:
    """The rate of one step: the job's `lr`, times the factor that its schedule gives.

    Args:
        job: gives the rate, the schedule and the number of steps.
        step: counted from 0, across epochs.

    Returns:
        The learning rate.

    Example:
        >>> import relalign as ra
        >>> job = Job(ra.load_system("hopf"), "mlp", Config(d=2), lr=0.1, steps_per_epoch=100, max_epochs=1)
        >>> [round(learning_rate(job, step), 3) for step in (0, 4, 50, 99)]
        [0.02, 0.1, 0.05, 0.0]
    """
    total_steps = job.max_epochs * job.steps_per_epoch
    schedule = SCHEDULES[job.schedule] if isinstance(job.schedule, str) else job.schedule
    return job.lr * float(schedule(step, total_steps))


def step_seed(job: Job, step: int) -> int:
    """The seed of one step's random draws, such as dropout.

    Each step has its own, so that a resumed run draws exactly what it would have drawn without the stop.

    Args:
        job: gives the run's seed.
        step: counted from 0, across epochs.

    Returns:
        A seed for `torch`, `np.random` and `random`.

    Example:
        >>> import relalign as ra
        >>> step_seed(Job(ra.load_system("hopf"), "mlp", Config(d=2), seed=2), step=0)
        2000007
    """
    return job.seed * 1_000_003 + step + 1


def best_epoch(history: Sequence[Sequence[float]]) -> int:
    """Find the first epoch with the lowest validation error.

    Args:
        history: a row of `HISTORY` for each epoch.

    Returns:
        The number of its row. An error of NaN counts as infinite.

    Example:
        >>> best_epoch([[0, 0.9, 0, 0], [0, 0.2, 0, 0], [0, math.nan, 0, 0]])
        1
    """
    column = HISTORY.index("val_mse")
    errors = [row[column] if math.isfinite(row[column]) else math.inf for row in history]
    return errors.index(min(errors))


def through_latent(model: Model) -> bool:
    """Say whether `model(past)` is known to be `model.decode(model.encode(past))`, so that one encoding serves both.

    Args:
        model: any torch module.

    Returns:
        True for a plain `Forecaster` without hooks.

    Example:
        >>> through_latent(Forecaster(nn.Identity(), nn.Identity(), nn.Identity()))
        True
    """
    has_hooks = bool(model._forward_hooks or model._forward_pre_hooks)
    return type(model) is Forecaster and not has_hooks


def batch_loss(job: Job, model: Model, past: Tensor, future: Tensor) -> Tensor:
    """Compute the loss of one batch: the model's own if it has one, and otherwise the job's.

    Args:
        job: gives the loss.
        model: the job's model.
        past: (B, L, d) observed states.
        future: (B, H, d) the states that follow.

    Returns:
        A tensor without axes, even if the loss has the shape (1,).

    Example:
        >>> import relalign as ra
        >>> job = Job(ra.load_system("hopf"), "mlp", Config(d=2))
        >>> batch_loss(job, nn.Identity(), torch.zeros(1, 4, 2), torch.ones(1, 4, 2))
        tensor(1.)
    """
    if hasattr(model, "loss"):
        return model.loss(past, future).sum()
    return job.loss(model, past, future).sum()


def validate(job: Job, state: TrainingState) -> Tensor:
    """Measure the model as it is now. The result stays on the device, so that nothing waits for a GPU.

    Args:
        job: what is being trained.
        state: holds the model and the windows.

    Returns:
        The training error, the validation error, and the mean loss over the epoch's batches.

    Example:
        >>> import relalign as ra
        >>> job = Job(ra.load_system("hopf"), "mlp", Config(d=2, L=8, H=4, k=5), windows=20)
        >>> validate(job, TrainingState(job, job.untrained_model())).shape
        torch.Size([3])
    """
    train_loss = state.loss_sum / job.steps_per_epoch
    train_mse = train_loss
    if state.train_windows is not None:
        train_mse, _ = _error_and_latents(job, state.model, *state.train_windows)
    val_mse, _ = _error_and_latents(job, state.model, *state.val_windows)
    return torch.stack([train_mse, val_mse, train_loss])


def _log_test_windows(job: Job, state: TrainingState, epoch: int) -> None:
    """Note the test error and keep the latents of a model that has the weights of this epoch."""
    seed_all(step_seed(job, epoch * job.steps_per_epoch), state.device)
    test_mse, latents = _error_and_latents(job, state.model, *state.test_windows)
    state.history[epoch][HISTORY.index("test_mse")] = test_mse.item()
    state.latents[epoch] = copy_on_cpu(latents.float())


def _fit_in_closed_form(job: Job, state: TrainingState) -> None:
    """One call of the model's `fit` stands for a whole epoch of steps."""
    windows = sample_windows(job.data.train, job.config.L, job.config.H, job.windows // 2 + 1, job.seed)
    seed_all(step_seed(job, state.step), state.device)
    state.model.fit(windows.past.to(state.device), windows.future.to(state.device))
    state.step = job.steps_per_epoch


@torch.no_grad()
def _error_and_latents(job: Job, model: Model, past: Tensor, future: Tensor) -> tuple[Tensor, Tensor]:
    """The mean error on N windows, and their (N, k) latents, computed a chunk at a time."""
    model.eval()
    errors = []
    latents = []
    for past_chunk, future_chunk in zip(past.split(CHUNK_SIZE), future.split(CHUNK_SIZE), strict=True):
        z = model.encode(past_chunk)
        if job.error is not None:
            error = job.error(model, past_chunk, future_chunk)
        elif through_latent(model):
            error = mse_loss(model.decode(z), future_chunk)
        else:
            error = mse_loss(model(past_chunk), future_chunk)
        errors.append(error.float() * len(past_chunk) / len(past))
        latents.append(z)
    model.train()
    return torch.stack(errors).sum(), torch.cat(latents)


def _kept_epochs(max_epochs: int) -> set[int]:
    """The dozen epochs whose test error and latents are kept. They are denser early on, when the change is fastest."""
    return {max(i, round(max_epochs * (i / 11) ** 2)) for i in range(12)}
