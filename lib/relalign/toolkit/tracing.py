"""One pass of a torch module, with the output of every call inside it."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from relalign._runtime.seeds import seeded

Arguments = tuple | dict  # of a model: by position, or by name


class Call(NamedTuple):
    """One call of a module within a model: the module's name, and which of its calls this is, counted from 1."""

    module: str
    number: int


@dataclass
class Trace:
    """What `trace` records.

    Attributes:
        outputs: The first tensor that each call put out, in the order in which the calls ended.
        callers: For each call, the calls that were still running around it.
    """

    outputs: dict[Call, Tensor] = field(default_factory=dict)
    callers: dict[Call, list[Call]] = field(default_factory=dict)


def trace(model: nn.Module, arguments: Arguments, keep: Callable[[Call, Tensor], Tensor | None] | None = None) -> Trace:
    """Run a model once, and record the output of every module in it.

    Args:
        model: Any torch module that takes hooks.
        arguments: Its arguments. They and the outputs are copied, since an in-place module would change them.
        keep: Gives what is kept of an output, or None for nothing. By default all of it is.

    Returns:
        The outputs on the CPU, and which call made which.

    Example:
        >>> recorded = trace(nn.Sequential(nn.ReLU()), (torch.tensor([-1.0, 2.0]),))
        >>> recorded.outputs[Call("0", 1)]
        tensor([0., 2.])
    """
    recorded = Trace()
    call_counts: Counter[str] = Counter()
    running: list[Call] = []

    def on_start(name: str, module: nn.Module, inputs: tuple) -> None:
        call_counts[name] += 1
        running.append(Call(name, call_counts[name]))

    def on_end(module: nn.Module, inputs: tuple, output: object) -> None:
        call = running.pop()
        tensor = first_tensor(output)
        if tensor is not None:
            tensor = tensor.detach().to("cpu", copy=True)
            tensor = tensor if keep is None else keep(call, tensor)
        if tensor is not None:
            recorded.outputs[call] = tensor
            recorded.callers[call] = list(running)

    copies = map_nested(lambda value: value.clone() if isinstance(value, Tensor) else value, arguments)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(on_start, name)))
            hooks.enter_context(module.register_forward_hook(on_end, always_call=True))
        if isinstance(copies, dict):
            model(**copies)
        else:
            model(*copies)
    return recorded


@contextmanager
def observed(model: nn.Module) -> Iterator[None]:
    """Put a model in a state fit for tracing, and give it its own state back afterwards.

    That is eval mode with seeded noise, without gradients, and without the fused attention that would skip the layers.

    Args:
        model: Any torch module.

    Returns:
        A context manager.

    Example:
        >>> dropout = nn.Dropout()
        >>> with observed(dropout):
        ...     dropout(torch.ones(2))
        tensor([1., 1.])
        >>> dropout.training
        True
    """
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


def map_nested(function: Callable[[object], object], nested: object) -> Any:
    """Apply a function to everything within nested tuples, dicts and lists of tensors.

    Args:
        function: Takes one value, and gives what stands in its place.
        nested: The values. A list of numbers counts as one value, and so does a named tuple such as a packed sequence.

    Returns:
        The results, nested in the same way.

    Example:
        >>> map_nested(str, {"x": (1, [2, 3])})
        {'x': ('1', '[2, 3]')}
    """
    if isinstance(nested, Mapping):
        return {key: map_nested(function, value) for key, value in nested.items()}
    if type(nested) is tuple:
        return tuple(map_nested(function, value) for value in nested)
    if isinstance(nested, list) and nested and isinstance(nested[0], Tensor):
        return [map_nested(function, value) for value in nested]
    return function(nested)


def first_tensor(nested: object) -> Tensor | None:
    """Find the first tensor that has an axis, within nested tuples, lists and dicts.

    Args:
        nested: The arguments or the output of a module. A packed sequence is padded, with the inputs first.

    Returns:
        The tensor, or None if there is none.

    Example:
        >>> first_tensor({"loss": torch.tensor(0.5), "states": (torch.ones(2), torch.zeros(2))})
        tensor([1., 1.])
    """
    if isinstance(nested, PackedSequence):
        padded, _ = pad_packed_sequence(nested, batch_first=True)
        return padded
    if isinstance(nested, Tensor):
        return nested if nested.ndim else None
    if isinstance(nested, Mapping):
        nested = list(nested.values())
    if isinstance(nested, tuple | list):
        for part in nested:
            tensor = first_tensor(part)
            if tensor is not None:
                return tensor
    return None


def _seed_from_weights(model: nn.Module) -> int:
    """A seed of the model's own. With one seed for all, two noisy models would share their noise and seem aligned."""
    weights = [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)]
    first_values = [weight.detach().flatten()[:8].tolist() for weight in weights]
    return zlib.crc32(repr(first_values).encode())
