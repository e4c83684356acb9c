"""The training loop's step and its evaluation, recorded as two CUDA graphs.

A graph is a list of kernels with the addresses of their tensors. Replaying it launches them all with one call, and
runs no Python.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from relalign._runtime import seeds
from relalign.training import Evaluation, Job, Step, TrainingState, step_seed

# After a failed capture, the allocator for pinned memory of torch 2.11 and 2.12 still points to the graph, and Python
# has no way to tell it otherwise. Such a graph is empty, and is kept for good so that the pointer stays valid.
_FAILED_GRAPHS: list[torch.cuda.CUDAGraph] = []


class Recording:
    """Use it on one stream only, which is not the default one, and `reset` it before that stream serves another."""

    def __init__(self, job: Job, state: TrainingState) -> None:
        self.job = job
        self.state = state
        self.generator = seeds.generator_of(state.device).clone_state()  # its own, so no neighbour affects its draws
        self.pool = torch.cuda.graph_pool_handle()  # the two graphs never run at once, so they share their memory
        self.step_graph = torch.cuda.CUDAGraph()
        self.evaluation_graph = torch.cuda.CUDAGraph()
        self.evaluation: Any = None  # the tensor into which each replay of the evaluation writes
        self.evaluation_is_launched = False  # and not yet handed to the loop

    def capture(self, step: Step, evaluate: Evaluation) -> None:
        """Record both graphs. The two must have run eagerly, so that all that torch makes on first use exists."""
        self.state.model.zero_grad()
        torch.cuda.current_stream().synchronize()

        # A graph keeps drawing from the state that the default generator had during the capture. With our own state
        # in its place, a failed capture also cannot leave the user's generator in capture mode.
        default_generator = seeds.generator_of(self.state.device)
        users_state = default_generator.graphsafe_get_state()
        try:
            default_generator.graphsafe_set_state(self.generator)
            self._capture(self.step_graph, step)
            self.evaluation = self._capture(self.evaluation_graph, evaluate)
        finally:
            default_generator.graphsafe_set_state(users_state)

    def _capture(self, graph: torch.cuda.CUDAGraph, work: Callable[[], Any]) -> Any:
        # `torch.cuda.graph` would wait for every other stream, and empty the allocator's cache.
        try:
            graph.capture_begin(pool=self.pool, capture_error_mode="thread_local")
            result = work()
            graph.capture_end()
        except BaseException:
            self._abandon(graph)
            raise
        return result

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """Take the stream and the allocator out of capture mode."""
        _FAILED_GRAPHS.append(graph)
        if torch.cuda.is_current_stream_capturing():
            with suppress(RuntimeError):  # it ends a spoilt capture too, and then reports that it was spoilt
                graph.capture_end()

        # On torch 2.11 and 2.12 that report comes before the allocator has been told, which then never frees memory.
        device = torch.cuda.current_device()
        try:
            torch._C._cuda_endAllocateToPool(device, self.pool)
        except RuntimeError:
            return  # torch has told it already
        torch._C._cuda_releasePool(device, self.pool)

    def accelerate(self, step: Step, evaluate: Evaluation) -> tuple[Step, Evaluation]:
        """For the training loop: the graphs, in place of the functions that they were recorded from."""
        return self.step, self.evaluate

    def step(self) -> None:
        """Launch one step on the loaded batch."""
        self.generator.manual_seed(step_seed(self.job, self.state.step))
        self.step_graph.replay()

    def launch_evaluation(self) -> None:
        """Start the evaluation that the loop will ask for next, so that it need not wait for the results."""
        self.generator.manual_seed(step_seed(self.job, self.state.step))
        self.evaluation_graph.replay()
        self.evaluation_is_launched = True

    def evaluate(self) -> Tensor:
        """The errors. Read them before the next step, which uses their memory."""
        if not self.evaluation_is_launched:
            self.launch_evaluation()
        self.evaluation_is_launched = False
        return self.evaluation

    def reset(self) -> None:
        """Free the graphs now.

        Freeing a graph also frees the cuBLAS workspace of its stream. Left to the garbage collector, that could
        happen when the next run on this stream has recorded the workspace's address.
        """
        with suppress(RuntimeError):  # after an error on the GPU every call fails, and the first error is the news
            torch.cuda.current_stream().synchronize()
        self.evaluation = None
        self.step_graph.reset()
        self.evaluation_graph.reset()
