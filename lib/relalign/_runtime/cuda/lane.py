"""One run on one stream of the GPU. It trains by graphs that have passed a check, and otherwise eagerly."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from relalign._runtime.cuda.failures import explaining_errors, first_sentence, is_out_of_memory
from relalign._runtime.cuda.graphs import Recording
from relalign._runtime.cuda.rehearsal import Rehearsal, first_steps, rehearse, what_differs
from relalign._runtime.cuda.settings import cudnn_allowed
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.notices import say_once
from relalign._runtime.tensors import Tensors
from relalign.training import Job

MAX_QUEUED = 32  # steps in flight on one stream


class Lane:
    """Call `start` once, `launch` whenever it is `ready`, and in the end `close`, even if `start` has failed."""

    run: ActiveRun

    def __init__(self, job: Job, stream: torch.cuda.Stream) -> None:
        self.job = job
        self.stream = stream
        self.launched_work = torch.cuda.Event()
        self.use_cudnn = False  # until a rehearsal has shown that it works
        self.recording: Recording | None = None
        self.loop: Iterator[None] = iter(())  # the training loop, once the lane has started
        self.keeps_python_state = False

    @contextmanager
    def _on_its_stream(self) -> Iterator[None]:
        with torch.cuda.stream(self.stream), cudnn_allowed(self.use_cudnn), explaining_errors(self.job):
            yield

    def start(self, checkpoint: Tensors | None) -> None:
        """Get ready to train from a checkpoint, or from the beginning."""
        if not hasattr(self.job.untrained_model(), "fit"):  # a fit in closed form has no step to record
            self._choose_how_to_train()
        with self._on_its_stream():
            if self.recording is None:
                # A new run, because `restore` could not undo what the rehearsal did to Python attributes.
                self.run = ActiveRun(self.job, "cuda")
            if checkpoint is not None:
                self.run.restore(checkpoint)
            self.loop = self.run.loop(None if self.recording is None else self.recording.accelerate)

    def _choose_how_to_train(self) -> None:
        """Decide on cuDNN and on graphs, and tell the user of anything slower than the best."""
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
        """Record the rehearsed run, and take it back to step 0. Returns what is wrong with the graphs, or None."""
        self.run = rehearsal.run
        untrained = ActiveRun(self.job, "cuda").checkpoint()
        self.recording = Recording(self.job, self.run.state)
        try:
            self.recording.capture(rehearsal.step, rehearsal.evaluate)
            self.run.restore(untrained)
            replayed = first_steps(self.run, self.recording)
        except Exception as error:  # the same steps have just run eagerly, so the fault lies with the graph
            if is_out_of_memory(error):
                raise
            return f'recording it fails with "{first_sentence(error)}"'

        wrong_part = what_differs(rehearsal.outcome, replayed)
        if wrong_part is not None:
            return f"in its first steps, the graph gives other {wrong_part} than eager torch"
        self.run.restore(untrained)
        return None

    def ready(self) -> bool:
        """Whether the GPU has finished all that this lane launched."""
        return self.launched_work.query()

    def launch(self) -> None:
        """Take the training loop a little further. With graphs, this does not wait for the GPU."""
        with self._on_its_stream():
            if self.recording is None:
                next(self.loop, None)
            elif self._epoch_is_trained() and not self.recording.evaluation_is_launched:
                self.recording.launch_evaluation()  # the loop gets the results once they are there
            else:
                self._launch_steps()
            self.launched_work.record()

    def _launch_steps(self) -> None:
        """Enough of them to keep the stream busy while other lanes are set up."""
        for _ in range(MAX_QUEUED):
            next(self.loop, None)
            if self.run.state.done or self._epoch_is_trained():
                break

    def _epoch_is_trained(self) -> bool:
        """Whether the loop has taken all steps of its epoch, so that it evaluates next."""
        state = self.run.state
        return state.step == len(state.history) * self.job.steps_per_epoch

    def can_checkpoint(self) -> bool:
        """Whether a checkpoint holds all that is needed to go on. Once that has been false, it stays false."""
        if self.recording is None and not self.keeps_python_state:  # a replay runs no Python, so it changes none
            with self._on_its_stream():
                self.keeps_python_state = not self.run.can_checkpoint()
        return not self.keeps_python_state

    def checkpoint(self) -> Tensors:
        """The run's state, once the GPU has caught up."""
        with self._on_its_stream():
            if self.recording is not None and self.recording.evaluation_is_launched:
                next(self.loop, None)  # waits for the evaluation, and logs it
            return self.run.checkpoint()

    def close(self) -> None:
        """Free the stream for another run. A traceback may keep this lane alive for long after."""
        with torch.cuda.stream(self.stream):
            self._drop_recording()

    def _drop_recording(self) -> None:
        if self.recording is not None:
            self.recording.reset()
        self.recording = None
        self.loop = iter(())  # it held the graphs too
