"""As much of `torch.cuda` as a lane uses, on the CPU.

A graph notes torch's operations with their tensors, and repeats them without the Python around them, as a real one
does. The rules that it enforces were read in torch's C++ sources. It shows that our logic is right under those rules,
and nothing about a GPU.
"""

import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from relalign import training
from relalign._runtime import seeds
from relalign._runtime.cuda import MAX_LANES, scheduler, setup
from relalign._runtime.fast import guard, launches
from relalign.training import TrainingState, training_loop

aten = torch.ops.aten


class Generator:
    """A GPU's generator is a handle on a state, and the state can be exchanged."""

    def __init__(self, state=None):
        self.state = state or SimpleNamespace(numbers=torch.Generator(), capturing=False)

    def manual_seed(self, seed):
        self.state.numbers.manual_seed(seed)

    def clone_state(self):
        return Generator()

    def graphsafe_get_state(self):
        return Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state


class Stream:
    def synchronize(self):
        pass


class Event:
    """Is done only at the second time of asking, so that the scheduler meets lanes that are busy."""

    busy = False

    def record(self):
        self.busy = True

    def query(self):
        was_busy, self.busy = self.busy, False
        return not was_busy


class Graph:
    def __init__(self, gpu):
        self.gpu = gpu
        self.operations = []
        self.spoilt = False

    def capture_begin(self, pool, capture_error_mode):
        gpu = self.gpu
        assert gpu.current_stream is not None, "a capture on the default stream"
        assert gpu.capturing is None, "a capture inside another"
        self.pool, self.stream, self.random_state = pool, gpu.current_stream, gpu.generator.state
        neighbours = [graph for graph in gpu.live_graphs if graph.stream is self.stream and graph.pool != pool]
        if neighbours:  # freeing those later would free this graph's cuBLAS workspace
            gpu.streams_reused_too_early += 1
        self.random_state.capturing = True
        gpu.capturing = self
        gpu.pools_capturing.add(pool)
        gpu.captures += 1

    def capture_end(self):
        gpu = self.gpu
        gpu.capturing = None
        if not (self.spoilt and gpu.is_torch_2_11):
            gpu.pools_capturing.remove(self.pool)
        if self.spoilt:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self.random_state.capturing = False
        self.operations = gpu.tamper(self.operations)
        gpu.live_graphs.append(self)

    @torch.no_grad()
    def replay(self):
        assert self in self.gpu.live_graphs, "a replay of a graph that was reset"
        self.gpu.replays += 1
        for operation, args, kwargs, outputs in self.operations:
            results = tensors_in(operation(*args, **kwargs))
            for output, result in zip(outputs, results, strict=True):
                if output.data_ptr() != result.data_ptr():  # neither a view nor changed in place
                    output.copy_(result)

    def reset(self):
        if self in self.gpu.live_graphs:
            self.gpu.live_graphs.remove(self)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class Kernels(TorchDispatchMode):
    """Dropout and `randn_like` count as draws on the GPU, and `torch.rand` and the like as draws on the CPU."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        gpu, graph, kwargs = self.gpu, self.gpu.capturing, dict(kwargs or {})
        reads_a_value = operation is aten._local_scalar_dense.default
        if reads_a_value and gpu.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if graph is not None and (reads_a_value or gpu.cannot_capture(operation)):
            graph.spoilt = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nSearch for it.")

        if operation is aten.randn_like.default:
            operation, args, kwargs = aten.normal_.default, (torch.empty_like(args[0]),), {}
        if operation in (aten.bernoulli_.float, aten.normal_.default):
            assert gpu.generator.state.capturing == (graph is not None), "the generator is stuck in capture mode"
            kwargs["generator"] = gpu.generator.state.numbers

        result = operation(*args, **kwargs)
        if graph is not None and tensors_in(result) + tensors_in(args) and torch.Tag.inplace_view not in operation.tags:
            # `detach` keeps the address and the shape as they are now.
            noted = tree_map_only(Tensor, Tensor.detach, (args, kwargs, tensors_in(result)))
            graph.operations.append((operation, *noted))
        return result


class StandInGpu:
    def __init__(self, monkeypatch):
        self.generator = Generator()
        self.current_stream = None
        self.sync_debug_mode = "default"
        self.capturing = None
        self.pools_capturing = set()
        self.pools_released = []
        self.live_graphs = []
        self.captures = self.replays = self.streams_reused_too_early = 0

        # What a test may change.
        self.is_torch_2_11 = False
        self.cannot_capture = lambda operation: False
        self.tamper = lambda operations: operations
        self.room = MAX_LANES

        streams = [Stream() for _ in range(MAX_LANES)]
        pools = itertools.count()
        replacements = {
            "CUDAGraph": lambda: Graph(self),
            "Event": Event,
            "stream": self.use_stream,
            "current_stream": lambda: self.current_stream,
            "current_device": lambda: 0,
            "graph_pool_handle": lambda: next(pools),
            "is_current_stream_capturing": lambda: self.capturing is not None,
            "get_sync_debug_mode": lambda: self.sync_debug_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_debug_mode", mode),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", self.end_allocating, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_releasePool", self.release_pool, raising=False)
        monkeypatch.setattr(scheduler, "_streams", lambda: streams)
        monkeypatch.setattr(scheduler, "OPEN_LANES", {})
        monkeypatch.setattr(scheduler, "has_room", lambda: len(scheduler.OPEN_LANES) < self.room)
        monkeypatch.setattr(setup, "prepare", self.prepare)
        monkeypatch.setattr(seeds, "generator_of", lambda device: self.generator)
        monkeypatch.setattr(training, "training_loop", self.training_loop)

    @contextmanager
    def use_stream(self, stream):
        before, self.current_stream = self.current_stream, stream
        try:
            yield
        finally:
            self.current_stream = before

    def end_allocating(self, device, pool):
        if pool not in self.pools_capturing:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.pools_capturing.remove(pool)

    def release_pool(self, device, pool):
        self.pools_released.append(pool)

    def prepare(self, job, model, device):
        state = TrainingState(job, model, "cpu", fused_optimizer)
        if job.config.fast:
            guard.install(model, launches.PATHS)
        return state

    def training_loop(self, job, state, accelerate):
        """The real loop, but the operations of its step and its evaluation count as the GPU's."""

        def on_the_gpu(work):
            def watched_work():
                with Kernels(self):
                    return work()

            return watched_work

        return training_loop(job, state, lambda step, evaluate: accelerate(on_the_gpu(step), on_the_gpu(evaluate)))

    def is_clean(self):
        """Whether all is as it was before any lane started."""
        in_capture_mode = self.capturing or self.pools_capturing or self.generator.state.capturing
        left_over = self.live_graphs or scheduler.OPEN_LANES or self.sync_debug_mode != "default"
        return not (in_capture_mode or left_over or self.streams_reused_too_early)


def fused_optimizer(job, weights, lr):
    """A fused optimiser is one operation, which reads its step and its rate from tensors, as on a GPU."""
    return training.torch_optimizer(job, weights, lr, fused=True)
