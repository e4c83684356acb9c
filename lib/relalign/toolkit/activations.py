"""`layers`: what each layer of a torch module puts out, with a row for each of N inputs.

`tracing.py` records the outputs, `layouts.py` finds where each of them holds the inputs, and `tokens.py` keeps padding
out of their rows.
"""

import warnings
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from numbers import Integral

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from relalign.errors import InputError, blame, enough_memory
from relalign.toolkit.layouts import find_layouts
from relalign.toolkit.readers.table import listing
from relalign.toolkit.tokens import TokenMeans, find_mask
from relalign.toolkit.tracing import Call, first_tensor, map_nested, observed, trace


def layers(
    model: nn.Module,
    x: Tensor | ArrayLike | tuple | Mapping,
    *,
    axis: int | None = None,
    blocks: bool | str | Sequence[str] = False,
    mask: Tensor | ArrayLike | bool | None = None,
) -> dict[str, Tensor]:
    """Record what each innermost module of a model, or each of its blocks, puts out for each of N inputs.

    The model runs in eval mode, several times, and then gets its mode back.

    Args:
        model: A torch module.
        x: The N inputs, as a tensor or an array. A tuple of them gives several arguments, and a dict named ones, such
            as a tokenizer returns.
        axis: The axis of x, or of its first tensor, along which the inputs lie. By default the first, or the second
            for a model that takes time first.
        blocks: True takes the whole blocks that the model stacks, such as the layers of a transformer. Names of
            modules take those, and may hold wildcards, as "encoder.layer.*" does.
        mask: (N, T), true for a token and false for padding. Each output is then averaged over an input's tokens. By
            default it is the `attention_mask` or the `src_key_padding_mask` in x. False keeps every position.

    Returns:
        The name of each module with its flattened output, (N, k), in the order of the calls. A module's second call is
        "name#2". Of several outputs the first is taken. One that has no row for each input, or the same row for all of
        them, is left out.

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
    mask, arguments = find_mask(mask, arguments)
    first = first_tensor(arguments)
    if first is None or isinstance(x, PackedSequence):
        raise InputError(f"x is a {type(x).__name__}; give a tensor or an array, or a tuple or a dict of them")
    if not first.numel():
        raise InputError(f"x has shape {tuple(first.shape)}, with no inputs in it; give some")
    if axis is not None:
        _check_axis(axis, first)
    elif isinstance(arguments, dict) and "input_ids" in arguments:
        axis = 0
    block_names = _block_names(model, blocks)

    unsteady = set()  # calls in which an input's row was another in the trial pass
    with observed(model), enough_memory("give fewer inputs"):
        trial_passes = find_layouts(model, arguments, first, axis)
        N = first.shape[trial_passes.axis]
        token_means = None if mask is None else TokenMeans(model, arguments, first, trial_passes, mask)

        def rows_of(call: Call, output: Tensor) -> Tensor | None:
            layout = trial_passes.layout_of(call)
            is_wanted = block_names is None or call.module in block_names
            if not is_wanted or layout is None or not layout.fits(output, N):
                return None
            if trial_passes.differs_from(call, output, N):
                unsteady.add(call)
            return layout.rows(output, N) if token_means is None else token_means.rows(call, output, layout)

        with blame("the model"):
            full_pass = trace(model, arguments, keep=rows_of)

    callers = {caller for callers in full_pass.callers.values() for caller in callers} if block_names is None else ()
    calls = [call for call, rows in full_pass.outputs.items() if call not in callers]
    calls = [call for call in calls if _varies(full_pass.outputs[call])] or calls
    if not calls:
        fix = "give axis=, the inputs' axis" if mask is None else "give mask=False, if its outputs are not by token"
        raise InputError(f"no output of the model has a row for each input; {fix}")
    unsteady_names = [_layer_name(call, model) for call in calls if call in unsteady]
    if unsteady_names:
        cause = "which is fine for noise or batch statistics; but if the model sorts them, its rows are out of order"
        message = f"an input's row of {listing(unsteady_names)} changes with the other inputs, {cause}"
        warnings.warn(message, stacklevel=2)

    activations = {_layer_name(call, model): full_pass.outputs[call] for call in calls}
    for name, rows in activations.items():
        rows.layer_name = name  # type: ignore[attr-defined]  # so that `compare` does not take this dict for seeds
    return activations


def _block_names(model: nn.Module, blocks: bool | str | Sequence[str]) -> set[str] | None:
    """The modules that `blocks` asks for, or None for the innermost ones. A block within another does not count."""
    if blocks is False:
        return None
    modules = dict(model.named_modules())
    if blocks is True:
        stacks = [name for name, module in modules.items() if isinstance(module, nn.ModuleList | nn.Sequential)]
        in_a_stack = [name for name in modules if name and name.rpartition(".")[0] in stacks]
        groups = {"True": [name for name in in_a_stack if list(modules[name].children())]}
    else:
        patterns = [str(pattern) for pattern in np.ravel(blocks)]
        groups = {repr(pattern): [name for name in modules if fnmatchcase(name, pattern)] for pattern in patterns}

    outermost = set()
    for asked, names in groups.items():
        names = [name for name in names if not isinstance(modules[name], nn.ModuleList)]  # a list is never called
        if not names:
            known = listing([name for name in modules if name and name.count(".") < 3], most=20)
            raise InputError(f"blocks={asked} finds no module; give names from {known or 'a model with parts'}")
        outermost |= {name for name in names if not any(name.startswith(f"{other}.") for other in names)}
    return outermost


def _varies(rows: Tensor) -> bool:
    """Whether the rows differ by more than the rounding of a mean."""
    return not torch.allclose(rows, rows[:1].expand_as(rows), rtol=1e-6, atol=0)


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


def _layer_name(call: Call, model: nn.Module) -> str:
    """The module's name, with the number of the call from the second on."""
    name = call.module or type(model).__name__  # torch gives the model itself no name
    return name if call.number == 1 else f"{name}#{call.number}"
