"""One run on one stream of the GPU. It trains by graphs that have passed a check, and otherwise eagerly."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from relalign._runtime.fast import make_trainer
from relalign._runtime.fast.cuda_graphs import Recording
from relalign._runtime.fast.cuda_rehearsal import (
    Rehearsal,
    explaining_errors,
    first_sentence,
    first_steps,
    is_out_of_memory,
    rehearse,
    what_differs,
)
from relalign._runtime.fast.cuda_settings import cudnn_allowed
from relalign._runtime.notices import say_once
from relalign.training import Job, State, Trainer

MAX_QUEUED = 32  # steps in flight on one stream


class Lane:
    """Call `start` once, `advance` whenever it is `ready`, and in the end `close`, even if `start` has failed."""

    trainer: Trainer

    def __init__(self, job: Job, stream: torch.cuda.Stream) -> None:
        self.job = job
        self.stream = stream
        self.launched_work = torch.cuda.Event()
        self.use_cudnn = False  # until a rehearsal has shown that it works
        self.recording: Recording | None = None
        self.pending_evaluation: tuple[Tensor, Tensor] | None = None  # launched, but not yet logged
        self.keeps_python_state = False

    @contextmanager
    def _on_its_stream(self) -> Iterator[None]:
        with torch.cuda.stream(self.stream), cudnn_allowed(self.use_cudnn), explaining_errors(self.job):
            yield

    def start(self, state: State | None) -> None:
        """Get ready to train from a checkpoint, or from the beginning."""
        if not hasattr(self.job.untrained_model(), "fit"):  # a fit in closed form has no step to record
            self._choose_how_to_train()
        with self._on_its_stream():
            if self.recording is None:
                # A new trainer, because `restore` could not undo what the rehearsal did to Python attributes.
                self.trainer = make_trainer(self.job, "cuda")
            if state is not None:
                self.trainer.restore(state)

    def _choose_how_to_train(self) -> None:
        with torch.cuda.stream(self.stream):
            rehearsal = rehearse(self.job)
        self.keeps_python_state = rehearsal.keeps_python_state
        self.use_cudnn = rehearsal.why_no_cudnn is None
        if not self.use_cudnn:
            say_once(f"{self.job.model} trains without cuDNN, which is slower, since {rehearsal.why_no_cudnn}")

        if not self.job.config.fast:  # the user has asked for the textbook
            return
        with self._on_its_stream():
            why_no_graph = rehearsal.why_no_graph or self._record_and_check(rehearsal)
            if why_no_graph is not None:
                self._drop_recording()
                say_once(f"{self.job.model} trains without CUDA graphs, which is slower, since {why_no_graph}")

    def _record_and_check(self, rehearsal: Rehearsal) -> str | None:
        """Record the rehearsed trainer, and take it back to step 0. Returns what is wrong with the graphs, or None."""
        self.trainer = rehearsal.trainer
        untrained = make_trainer(self.job, "cuda").state()
        self.recording = Recording(self.trainer)
        try:
            self.recording.capture()
            self.trainer.restore(untrained)
            replayed = first_steps(self.trainer, self.recording.step, self.recording.evaluate)
        except Exception as error:  # the same steps have just run eagerly, so the fault lies with the graph
            if is_out_of_memory(error):
                raise
            return f'recording it fails with "{first_sentence(error)}"'

        wrong_part = what_differs(rehearsal.outcome, replayed)
        if wrong_part is not None:
            return f"in its first steps, the graph gives other {wrong_part} than eager torch"
        self.trainer.restore(untrained)
        return None

    def ready(self) -> bool:
        """Whether the GPU has finished all that this lane launched."""
        return self.launched_work.query()

    def advance(self) -> None:
        """Launch the next piece of work. With graphs, this does not wait for the GPU."""
        with self._on_its_stream():
            if self.recording is None:
                self.trainer.advance()
            elif self.pending_evaluation is not None:
                self.trainer.log(*self.pending_evaluation)
                self.pending_evaluation = None
            elif self.trainer.evaluation_due:
                self.pending_evaluation = self.recording.evaluate()
            else:
                self._launch_steps(self.recording)
            self.launched_work.record()

    def _launch_steps(self, recording: Recording) -> None:
        """Enough of them to keep the stream busy while other lanes are set up."""
        for _ in range(MAX_QUEUED):
            self.trainer.load_batch()
            recording.step()
            self.trainer.step += 1
            if self.trainer.evaluation_due:
                break

    def can_checkpoint(self) -> bool:
        """Whether `state` holds all that is needed to go on. Once that has been false, it stays false."""
        if self.recording is None and not self.keeps_python_state:  # a replay runs no Python, so it changes none
            with self._on_its_stream():
                changed = self.trainer.unsaved_changes()
            if changed:
                self.keeps_python_state = True
                name = self.job.model
                say_once(f"{name} trains without checkpoints, since one would lose the changes to its {changed[0]!r}")
        return not self.keeps_python_state

    def state(self) -> State:
        if self.pending_evaluation is not None:
            self.advance()  # waits for the evaluation, and logs it
        with self._on_its_stream():
            return self.trainer.state()

    def close(self) -> None:
        """Free the stream for another run. A traceback may keep this lane alive for long after."""
        with torch.cuda.stream(self.stream):
            self._drop_recording()

    def _drop_recording(self) -> None:
        if self.recording is not None:
            self.recording.reset()
        self.recording = None
        self.pending_evaluation = None
