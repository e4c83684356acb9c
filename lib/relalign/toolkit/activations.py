"""`layers`: what each layer of a torch module puts out, with a row for each of N inputs.

`tracing.py` records the outputs, and `layouts.py` finds where each of them holds the inputs.
"""

import warnings
from collections.abc import Mapping
from functools import partial
from numbers import Integral

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from relalign.errors import InputError, blame, enough_memory
from relalign.toolkit.layouts import TrialPasses, find_layouts
from relalign.toolkit.readers.table import listing
from relalign.toolkit.tracing import Call, Trace, first_tensor, map_nested, observed, trace


def layers(model: nn.Module, x: Tensor | ArrayLike | tuple | Mapping, *, axis: int | None = None) -> dict[str, Tensor]:
    """Record what each innermost module of a model puts out for each of N inputs.

    The model runs in eval mode, several times, and then gets its mode back.

    Args:
        model: A torch module.
        x: The N inputs, as a tensor or an array. A tuple of them gives several arguments, and a dict named ones.
        axis: The axis of x, or of its first tensor, along which the inputs lie. By default the first, or the second
            for a model that takes time first.

    Returns:
        The name of each module with its flattened output, (N, k), in the order of the calls. A module's second call is
        "name#2". Of several outputs the first is taken, and one that has no row for each input is left out.

    Example:
        >>> model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> {name: tuple(z.shape) for name, z in layers(model, torch.rand(50, 3)).items()}
        {'0': (50, 8), '1': (50, 8), '2': (50, 2)}
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; give a torch module, such as run.model()")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError("a TorchScript module takes no hooks; give the module that it was made from")

    holds_several_arguments = type(x) is tuple or isinstance(x, Mapping)
    with blame("x", "give a tensor or an array, or a tuple or a dict of them"):
        arguments = map_nested(partial(_as_input_of, model), x if holds_several_arguments else (x,))
    first = first_tensor(arguments)
    if first is None or isinstance(x, PackedSequence):
        raise InputError(f"x is a {type(x).__name__}; give a tensor or an array, or a tuple or a dict of them")
    if not first.numel():
        raise InputError(f"x has shape {tuple(first.shape)}, with no inputs in it; give some")
    if axis is not None:
        _check_axis(axis, first)

    with observed(model), enough_memory("give fewer inputs"):
        trial_passes = find_layouts(model, arguments, first, axis)
        with blame("the model"):
            full_pass = trace(model, arguments)

    activations = {}
    unsteady = []  # layers in which an input's row was another in the trial pass
    for call, rows in _rows_of_leaves(full_pass, trial_passes, N=first.shape[trial_passes.axis]).items():
        name = _layer_name(call, model)
        # This tells `compare` that no column is a counter, and that a dict of these holds layers, not seeds.
        rows.from_layer = name  # type: ignore[attr-defined]
        activations[name] = rows
        if trial_passes.differs_from(call, rows):
            unsteady.append(name)
    if not activations:
        raise InputError("no output of the model has a row for each input; give axis=, the inputs' axis")
    if unsteady:
        cause = "which is fine for noise or batch statistics; but if the model sorts them, its rows are out of order"
        warnings.warn(f"an input's row of {listing(unsteady)} changes with the other inputs, {cause}", stacklevel=2)
    return activations


def _as_input_of(model: nn.Module, value: object) -> object:
    """An array, a list or a tensor, as a tensor on the model's device. Floats take the model's precision."""
    if isinstance(value, Tensor):
        tensor = value
    elif isinstance(value, list) or hasattr(value, "__array__"):
        tensor = torch.from_numpy(np.array(value))
    else:
        return value

    weights = [weight for weight in [*model.parameters(), *model.buffers()] if weight.is_floating_point()]
    if not weights:
        return tensor
    return tensor.to(weights[0].device, weights[0].dtype if tensor.is_floating_point() else None)


def _check_axis(axis: int, first: Tensor) -> None:
    """Refuse an axis that the first tensor of x does not have."""
    is_whole_number = isinstance(axis, Integral) and not isinstance(axis, bool)  # True would pass for axis 1
    if not is_whole_number or not -first.ndim <= axis < first.ndim:
        problem = f"axis is {axis!r}, and x has shape {tuple(first.shape)}"
        raise InputError(f"{problem}; give the axis of the inputs as a whole number from 0 to {first.ndim - 1}")


def _rows_of_leaves(full_pass: Trace, trial_passes: TrialPasses, N: int) -> dict[Call, Tensor]:
    """(N, k) for each call that has a row for each input, and that makes no such call itself."""
    rows_by_call = {}
    for call in list(full_pass.outputs):
        output = full_pass.outputs.pop(call)  # so that its memory is freed once its rows are copied
        layout = trial_passes.layout_of(call)
        if layout is not None and layout.fits(output, N):
            rows_by_call[call] = layout.rows(output, N)
    callers = {caller for call in rows_by_call for caller in full_pass.callers[call]}
    return {call: rows for call, rows in rows_by_call.items() if call not in callers}


def _layer_name(call: Call, model: nn.Module) -> str:
    """The module's name, with the number of the call from the second on."""
    name = call.module or type(model).__name__  # torch gives the model itself no name
    return name if call.number == 1 else f"{name}#{call.number}"
