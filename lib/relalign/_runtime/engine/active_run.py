"""A run while it trains: the state of the training loop on a device, with its speed-ups and its checkpoints."""

from collections.abc import Iterator

import numpy as np

from relalign import training
from relalign._runtime import fast
from relalign._runtime.cuda import setup
from relalign._runtime.engine import checkpoints, optimizer_state
from relalign._runtime.model_state import unsaved_state
from relalign._runtime.notices import say_once
from relalign._runtime.seeds import seed_all
from relalign._runtime.tensors import Tensors
from relalign.errors import InputError, blame
from relalign.training import HISTORY, Accelerator, Evaluation, Job, Step, TrainingState, best_epoch

KEEP_IN_BUFFERS = "keep all that it draws, fits or counts in parameters, or in tensors given to register_buffer"


class ActiveRun:
    """A job that is ready to train. The loop seeds the global generators, so run it inside `seeds.seeded`.

    The speed-ups look at the model once, when this is made, so nobody but the loop may change the model afterwards.
    """

    def __init__(self, job: Job, device: str = "cpu") -> None:
        self.job = job
        model = job.untrained_model().train()
        self._unsaved_at_start = unsaved_state(model)
        self.fast_step: Step | None = None
        if device == "cpu":
            self.state, self.fast_step = fast.prepare(job, model)
        else:
            self.state = setup.prepare(job, model, device)
        if self.state.has_users_optimizer:
            self._unsaved_at_start |= optimizer_state.unsaved_state(self.state)

    def loop(self, accelerator: Accelerator | None = None) -> Iterator[None]:
        """The training loop, from where the run stands. A GPU's lane brings an accelerator of its own."""
        return training.training_loop(self.job, self.state, accelerator or self._swap_in_fast_step)

    def _swap_in_fast_step(self, step: Step, evaluate: Evaluation) -> tuple[Step, Evaluation]:
        return self.fast_step or step, evaluate

    def finish(self) -> Tensors:
        """Train to the end, and return the result."""
        for _ in self.loop():
            pass
        return self.checkpoint()

    def checkpoint(self) -> Tensors:
        """The result of a finished run, or all that an unfinished one needs to go on."""
        if self.state.done and self.unsaved_changes():
            self._check_best_weights()
        return checkpoints.to_tensors(self.state)

    def restore(self, checkpoint: Tensors) -> None:
        """Go back to a checkpoint. Start a new `loop` afterwards."""
        checkpoints.restore(self.state, checkpoint)

    def can_checkpoint(self) -> bool:
        """Whether a checkpoint would hold all that is needed to go on. If not, the user is told why."""
        changed = self.unsaved_changes()
        if changed:
            name = self.job.model
            say_once(f"{name} trains without checkpoints, since one would lose the changes to its {changed[0]!r}")
        return not changed

    def unsaved_changes(self) -> list[str]:
        """The names of what training has changed that no checkpoint holds, such as a counter in the model."""
        before = self._unsaved_at_start
        now = unsaved_state(self.state.model)
        if self.state.has_users_optimizer:
            now |= optimizer_state.unsaved_state(self.state)
        changed = [name for name in before | now if before.get(name) != now.get(name)]

        # The optimiser does not know a weight that has replaced another, but after a restore it would.
        if not self.state.closed_form:
            trained = {id(weight) for weight in self.state.weights}
            changed += [name for name, weight in self.state.model.named_parameters() if id(weight) not in trained]
        return changed

    def _check_best_weights(self) -> None:
        """A new model with the best weights, which is what a user gets, must have the error that was logged."""
        job = self.job
        device = self.state.device
        epoch = best_epoch(self.state.history)
        rebuilt = TrainingState(job, job.untrained_model().to(device), str(device))
        seed_all(training.step_seed(job, epoch * job.steps_per_epoch), device)
        with blame(f"{job.model}: a new model with its state_dict", KEEP_IN_BUFFERS):
            rebuilt.model.load_state_dict(self.state.best_weights)
            _, val_mse, _ = training.validate(job, rebuilt).tolist()

        logged_error = self.state.history[epoch][HISTORY.index("val_mse")]
        if not np.isclose(val_mse, logged_error, rtol=1e-3, atol=1e-8, equal_nan=True):
            problem = f"its forecasts depend on {self.unsaved_changes()[0]!r}, which its state_dict does not hold"
            raise InputError(f"{job.model} cannot be saved: {problem}; {KEEP_IN_BUFFERS}")
