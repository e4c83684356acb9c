"""One pass of a torch module, with the output of every call inside it."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from relalign._runtime.seeds import seeded

Call = tuple[str, int]  # a module's name, and which of its calls it is


@dataclass
class Trace:
    outputs: dict[Call, Tensor]
    callers: dict[Call, list[Call]]


def mapped(f: Callable[[Any], Any], x: Any) -> Any:
    """f of everything within nested tuples, dicts and lists of tensors."""
    if isinstance(x, Mapping):
        return {key: mapped(f, value) for key, value in x.items()}
    if type(x) is tuple or isinstance(x, list) and x and isinstance(x[0], Tensor):
        return type(x)(mapped(f, value) for value in x)
    return f(x)


def first_tensor(x: Any) -> Tensor | None:
    if isinstance(x, PackedSequence):
        return pad_packed_sequence(x, batch_first=True)[0]
    if isinstance(x, Tensor):
        return x if x.ndim else None
    parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, tuple | list) else ()
    return next((tensor for tensor in map(first_tensor, parts) if tensor is not None), None)


@contextmanager
def observed(model: nn.Module) -> Iterator[None]:
    """Eval mode with seeded noise, without gradients, and without the fused attention that would skip the layers."""
    # `seeded` comes first, since it also keeps other threads out while the settings below are changed.
    with seeded(_seed_from_weights(model)), torch.no_grad():
        was_training = {module: module.training for module in model.modules()}
        was_fused = torch.backends.mha.get_fastpath_enabled()
        try:
            torch.backends.mha.set_fastpath_enabled(False)
            model.eval()
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fused)
            for module, training in was_training.items():
                module.training = training


def _seed_from_weights(model: nn.Module) -> int:
    """A seed of the model's own. With one seed for all, two noisy models would share their noise and seem aligned."""
    weights = [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)]
    first_values = [weight.detach().flatten()[:8].tolist() for weight in weights]
    return zlib.crc32(repr(first_values).encode())


def trace(model: nn.Module, arguments: tuple | dict) -> Trace:
    """Inputs and outputs are copied, since an in-place module would change them."""
    found, counts = Trace({}, {}), Counter[str]()
    stack: list[Call] = []

    def enter(name: str, *_: Any) -> None:
        counts[name] += 1
        stack.append((name, counts[name]))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        call = stack.pop()
        if (tensor := first_tensor(output)) is not None:
            found.outputs[call], found.callers[call] = tensor.detach().to("cpu", copy=True), list(stack)

    copies = mapped(lambda value: value.clone() if isinstance(value, Tensor) else value, arguments)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        model(**copies) if isinstance(copies, dict) else model(*copies)
    return found
