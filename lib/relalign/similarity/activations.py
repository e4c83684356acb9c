"""`layers`: what each layer of a torch module puts out, with a row for each input."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from relalign.errors import InputError, blame, enough_memory

Call = tuple[str, int]  # a module's name, and which of its calls it is
Layout = tuple[int, int]  # the axis that holds the inputs, and how many entries of that axis vary more slowly


@dataclass
class Trace:
    outputs: dict[Call, Tensor]
    callers: dict[Call, list[Call]]


def layers(model: nn.Module, x: Any, *, axis: int | None = None) -> dict[str, Tensor]:
    """{name: (N, k)}: the output of each call of a leaf module on the N inputs x, in the order of the calls.

    x: a tensor or an array; a tuple of them for several arguments, or a dict for named ones.
    axis: the axis of x along which the inputs lie. By default the first, or the second for a time-first model.

    A module's second call is "name#2". Of several outputs the first is taken, and one that does not vary with the
    inputs is left out. The model runs in eval mode, and is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; give a torch module, such as run.model()")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError("a TorchScript module takes no hooks; give the module that it was made from")
    given = dict(x) if isinstance(x, Mapping) else dict(enumerate(x if isinstance(x, tuple) else [x]))
    with blame("x", "give a tensor or an array, or a tuple or a dict of them"):
        given = {key: _like(model, value) for key, value in given.items()}
        first = next(value for value in given.values() if isinstance(value, Tensor) and value.ndim)
    if axis not in (None, *range(first.ndim)) or not first.numel():
        raise InputError(f"x has shape {tuple(first.shape)}, with no inputs along axis {axis or 0}; give some")

    with _observed(model), enough_memory("give fewer inputs"):
        axis, layouts = _probe(model, given, first.shape, axis)
        with blame("the model"):
            trace = _trace(model, given)
    N, own = first.shape[axis], {call: layouts.get(call, layouts.get((call[0], 1))) for call in trace.outputs}
    inner = {caller for call, layout in own.items() if layout for caller in trace.callers[call]}
    found = {}
    for (name, count), layout in own.items():
        if layout and (name, count) not in inner:
            rows = _rows(trace.outputs.pop((name, count)), layout, N)
            rows.from_layer = True  # type: ignore[attr-defined]  # tells compare that no column is a counter
            found[(name or type(model).__name__) + f"#{count}" * (count > 1)] = rows
    return found


def _like(model: nn.Module, value: Any) -> Any:
    """An array or a tensor on the model's device, and in its precision if it holds floats."""
    if not isinstance(value, Tensor | list) and not hasattr(value, "__array__"):
        return value
    value = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    weight = next((w for w in [*model.parameters(), *model.buffers()] if w.is_floating_point()), value)
    return value.to(weight.device, weight.dtype if value.is_floating_point() else None)


@contextmanager
def _observed(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, and without the fused attention that would skip the layers."""
    modes, fused = {module: module.training for module in model.modules()}, torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
        for module, mode in modes.items():
            module.training = mode


def _trace(model: nn.Module, given: dict[Any, Any]) -> Trace:
    """One pass. Inputs and outputs are copied, since an in-place module would change them."""
    trace, counts = Trace({}, {}), Counter[str]()
    stack: list[Call] = []

    def enter(name: str, *_: Any) -> None:
        counts[name] += 1
        stack.append((name, counts[name]))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        call = stack.pop()
        if (tensor := _first_tensor(output)) is not None:
            trace.outputs[call], trace.callers[call] = tensor.to("cpu", copy=True), list(stack)

    copies = {key: value.clone() if isinstance(value, Tensor) else value for key, value in given.items()}
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        model(*copies.values()) if 0 in copies else model(**copies)
    return trace


def _first_tensor(output: Any) -> Tensor | None:
    if isinstance(output, PackedSequence):
        return pad_packed_sequence(output, batch_first=True)[0]
    if isinstance(output, Tensor):
        return output if output.ndim else None
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else ()
    return next((tensor for tensor in map(_first_tensor, parts) if tensor is not None), None)


def _probe(model: nn.Module, given: dict, shape: torch.Size, axis: int | None) -> tuple[int, dict[Call, Layout]]:
    """Find where the inputs lie, in x and in each output, by running three of them and then two of those.

    Sizes that merely equal N cannot mislead this. The right axis of x is one on which an input's rows do not depend
    on the other inputs.
    """
    tried, failure = {}, InputError("no output of the model has a row for each input; give axis=, the inputs' axis")
    for candidate in range(min(len(shape), 2)) if axis is None else [axis]:
        N = shape[candidate]
        try:
            with blame("the model", "it must also take a few inputs of x alone"):
                three, two = (
                    _trace(model, {key: _some(value, candidate, N, rows) for key, value in given.items()}).outputs
                    for rows in ([0, N // 2, N - 1], [0, N - 1])
                )
        except InputError as error:
            failure = error if candidate in (0, axis) else failure
            continue
        found = {call: own for call in three if call in two and (own := _layout(three[call], two[call]))}
        if found:
            tried[candidate] = np.mean([same for _, same in found.values()]), {c: own[0] for c, own in found.items()}
            if tried[candidate][0] == 1:
                break
    if not tried or axis is None and 0 not in tried and tried[1][0] < 1:
        raise failure
    best = max(tried, key=lambda candidate: (tried[candidate][0] == 1, -candidate))
    return best, tried[best][1]


def _some(value: Any, axis: int, N: int, rows: list[int]) -> Any:
    """Some of the inputs. A further argument, such as a mask or a hidden state, may hold them along another axis."""
    axes = [a for a in (axis, 0, 1) if isinstance(value, Tensor) and a < value.ndim and value.shape[a] == N]
    return value.index_select(axes[0], torch.tensor(rows, device=value.device)) if axes else value


def _layout(three: Tensor, two: Tensor) -> tuple[Layout, bool] | None:
    """How an output holds the inputs, also in an axis that they share with time, and whether its rows agree."""
    axes = [a for a, (m, n) in enumerate(zip(three.shape, two.shape, strict=False)) if m and 2 * m == 3 * n]
    if not axes:
        return None
    errors, each = {}, three.shape[axes[0]] // 3
    for outer in (n for n in range(1, each + 1) if each % n == 0):
        a, b = _rows(three, (axes[0], outer), 3)[::2], _rows(two, (axes[0], outer), 2)
        errors[outer] = float((a - b).norm() / (a.norm() + 1e-30)) if a.shape == b.shape else 0
    outer = min(errors, key=lambda n: (errors[n] > 1e-3, n) if min(errors.values()) <= 1e-3 else (False, n))
    return (axes[0], outer), errors[outer] <= max(
        1e-3, 4 * torch.finfo(three.dtype).eps if three.is_floating_point() else 0
    )


def _rows(output: Tensor, layout: Layout, N: int) -> Tensor:
    axis, outer = layout
    output = torch.view_as_real(output) if output.is_complex() else output
    rows = output.unflatten(axis, (outer, N, -1)).movedim(axis + 1, 0).reshape(N, -1)
    return rows if rows.dtype == torch.float64 else rows.float()
