"""`layers`: what each layer of a torch module puts out, with a row for each of N inputs.

Where an output holds the inputs is found by running three of them, and then two of those. Sizes that merely equal N
cannot mislead that, and an input's row must come out the same each time.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from relalign.errors import InputError, blame, enough_memory
from relalign.toolkit.readers.table import listing
from relalign.toolkit.tracing import Call, Trace, first_tensor, mapped, observed, trace


@dataclass(frozen=True)
class Layout:
    """An axis that runs over (outer, inputs, inner), as when time and inputs were flattened together."""

    axis: int
    outer: int
    inner: int

    def rows(self, output: Tensor, N: int) -> Tensor | None:
        if output.ndim <= self.axis or output.shape[self.axis] != self.outer * N * self.inner:
            return None
        output = torch.view_as_real(output) if output.is_complex() else output
        rows = output.unflatten(self.axis, (self.outer, N, self.inner)).movedim(self.axis + 1, 0).reshape(N, -1)
        return rows if rows.dtype == torch.float64 else rows.float()


@dataclass
class Probe:
    axis: int  # of x
    chosen: list[int]  # three inputs
    outputs: dict[Call, Tensor]  # for those
    layouts: dict[Call, Layout]
    agreeing: int  # calls in which an input's row does not depend on the other inputs
    loops: bool  # whether the model loops along this axis


def layers(model: nn.Module, x: Any, *, axis: int | None = None) -> dict[str, Tensor]:
    """{name: (N, k)}: the output of each call of a leaf module on the N inputs x, in the order of the calls.

    x: a tensor or an array; a tuple of them for several arguments, or a dict for named ones.
    axis: the axis of x, or of its first tensor, along which the inputs lie. By default the first, or the second for a
        time-first model.

    A module's second call is "name#2". Of several outputs the first is taken, and one that has no row for each input
    is left out. The model runs in eval mode, several times, and then gets its mode back.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; give a torch module, such as run.model()")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError("a TorchScript module takes no hooks; give the module that it was made from")

    holds_several_arguments = type(x) is tuple or isinstance(x, Mapping)
    with blame("x", "give a tensor or an array, or a tuple or a dict of them"):
        arguments = mapped(partial(_like, model), x if holds_several_arguments else (x,))
    first = first_tensor(arguments)
    if first is None or isinstance(x, PackedSequence):
        raise InputError(f"x is a {type(x).__name__}; give a tensor or an array, or a tuple or a dict of them")
    if not first.numel():
        raise InputError(f"x has shape {tuple(first.shape)}, with no inputs in it; give some")
    if axis is not None:
        _check_axis(axis, first)

    with observed(model), enough_memory("give fewer inputs"):
        if axis is None:  # noqa: SIM108
            probe = _guess(model, arguments, first)
        else:
            probe = _probe(model, arguments, first, axis % first.ndim)
        with blame("the model"):
            full_pass = trace(model, arguments)

    activations = {}
    unsteady = []  # layers in which an input's row was another in the trial pass
    for call, rows in _rows_of_leaves(full_pass, probe, N=first.shape[probe.axis]).items():
        name = _layer_name(call, model)
        # This tells `compare` that no column is a counter, and that a dict of these holds layers, not seeds.
        rows.from_layer = name  # type: ignore[attr-defined]
        activations[name] = rows
        if call in probe.outputs and _error(probe.outputs[call], probe.layouts[call], rows[probe.chosen]) > 1:
            unsteady.append(name)
    if not activations:
        raise InputError("no output of the model has a row for each input; give axis=, the inputs' axis")
    if unsteady:
        cause = "which is fine for noise or batch statistics; but if the model sorts them, its rows are out of order"
        warnings.warn(f"an input's row of {listing(unsteady)} changes with the other inputs, {cause}", stacklevel=2)
    return activations


def _check_axis(axis: Any, first: Tensor) -> None:
    is_whole_number = isinstance(axis, Integral) and not isinstance(axis, bool)  # True would pass for axis 1
    if not is_whole_number or not -first.ndim <= axis < first.ndim:
        problem = f"axis is {axis!r}, and x has shape {tuple(first.shape)}"
        raise InputError(f"{problem}; give the axis of the inputs as a whole number from 0 to {first.ndim - 1}")


def _rows_of_leaves(full_pass: Trace, probe: Probe, N: int) -> dict[Call, Tensor]:
    """(N, k) for each call that has a row for each input, and that makes no such call itself."""
    rows_by_call = {}
    for call in list(full_pass.outputs):
        output = full_pass.outputs.pop(call)  # so that its memory is freed once its rows are copied
        # A solver may take more steps than it did in the trial pass. Those are laid out as its first.
        probed_call = call if call in probe.outputs else (call[0], 1)
        layout = probe.layouts.get(probed_call)
        rows = layout.rows(output, N) if layout else None
        if rows is not None:
            rows_by_call[call] = rows
    callers = {caller for call in rows_by_call for caller in full_pass.callers[call]}
    return {call: rows for call, rows in rows_by_call.items() if call not in callers}


def _layer_name(call: Call, model: nn.Module) -> str:
    module_name, number = call
    name = module_name or type(model).__name__  # torch gives the model itself no name
    return name if number == 1 else f"{name}#{number}"


def _like(model: nn.Module, value: Any) -> Any:
    """An array or a tensor on the model's device, and in its precision if it holds floats."""
    if not isinstance(value, Tensor | list) and not hasattr(value, "__array__"):
        return value
    value = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    weight = next((w for w in [*model.parameters(), *model.buffers()] if w.is_floating_point()), value)
    return value.to(weight.device, weight.dtype if value.is_floating_point() else None)


def _guess(model: nn.Module, given: Any, first: Tensor) -> Probe:
    """The inputs lie along the axis that keeps them apart in more calls. Doubt is left to the user."""
    probes, failures = {}, []
    for axis in range(min(first.ndim, 2)):
        try:
            probes[axis] = _probe(model, given, first, axis)
        except InputError as error:
            failures.append(error)
    if not probes or 0 not in probes and not probes[1].agreeing:
        raise failures[0]
    if len(probes) == 1 or not probes[1].layouts or probes[0].agreeing > probes[1].agreeing:
        return probes[min(probes)]
    time_first = probes[0].loops or any(getattr(m, "batch_first", True) is False for m in model.modules())
    if time_first == (probes[1].agreeing > probes[0].agreeing):
        return probes[int(time_first)]
    shape = tuple(first.shape)
    raise InputError(f"x of shape {shape} may hold {shape[0]} inputs or, time first, {shape[1]}; give axis=0 or axis=1")


def _probe(model: nn.Module, given: Any, first: Tensor, axis: int) -> Probe:
    N = first.shape[axis]
    inputs = first.movedim(axis, 0).reshape(N, -1)
    chosen = [0, N // 2, int((inputs - inputs[0] * 1.0).abs().nan_to_num().sum(1).argmax())] if N > 1 else [0] * 3

    def outputs(rows: list[int], squares: bool) -> dict[Call, Tensor]:
        def some(value: Any) -> Any:
            """A further argument, such as a mask or a hidden state, may hold the inputs along another axis."""
            if not isinstance(value, Tensor) or not squares and value.shape == (N, N) and value is not first:
                return value
            axes = [a for a in (axis, 0, 1) if a < value.ndim and value.shape[a] == N]
            return value.index_select(axes[0], torch.tensor(rows, device=value.device)) if axes else value

        with blame("the model", "it must also take a few inputs of x alone"):
            return trace(model, mapped(some, given)).outputs

    try:
        three, two = outputs(chosen, True), outputs(chosen[::2], True)
    except InputError:  # an (N, N) argument may be a mask over N steps
        three, two = outputs(chosen, False), outputs(chosen[::2], False)
    found = {call: own for call in three if call in two and (own := _layout(three[call], two[call]))}
    layouts, agreeing = {call: own[0] for call, own in found.items()}, sum(own[1] <= 1 for own in found.values())
    return Probe(axis, chosen, three, layouts, agreeing, len(three) > len(two))


def _layout(three: Tensor, two: Tensor) -> tuple[Layout, float] | None:
    """The layout under which the two passes agree best, and its error."""
    axes = [a for a, (m, n) in enumerate(zip(three.shape, two.shape, strict=False)) if m and 2 * m == 3 * n]
    each = three.shape[axes[0]] // 3 if axes else 0
    layouts = [Layout(axes[0], outer, each // outer) for outer in range(1, each + 1) if each % outer == 0]
    errors = {layout: max(_error(three, layout, layout.rows(two, 2)), 1) for layout in layouts}
    return min(errors.items(), key=lambda item: item[1], default=None)


def _error(three: Tensor, layout: Layout, again: Any) -> float:
    """How far the rows of three inputs are from those of another pass, or two of them; up to 1 is rounding."""
    rows: Any = layout.rows(three, 3)
    k = min(rows.shape[1], again.shape[1])  # packed sequences are padded to the longest that is present
    rows, again = rows[:, :k].nan_to_num(0, 0, 0), again[:, :k].nan_to_num(0, 0, 0)
    eps = torch.finfo(three.dtype).eps if three.is_floating_point() else 0
    rounding = 1e-3 * (rows - rows.mean(0)).norm() + 4 * eps * rows.norm() + 1e-30
    return float((rows[:: 1 if len(again) == 3 else 2] - again).norm() / rounding)
