"""What a model keeps in memory, beyond the values in its `state_dict`.

A checkpoint holds the `state_dict` alone. A model that counts its calls in a plain attribute would start from zero
again after each one, and so its result would depend on the speed of the machine.
"""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from relalign._runtime.fingerprint import fingerprint

# Where torch lists a module's tensors. Those are looked at one by one.
TENSOR_LISTS = ("_parameters", "_buffers", "_flat_weights", "_flat_weight_refs")


class SpeedUp:
    """An attribute that makes a module faster and changes none of its results, so that nothing is lost with it."""


def unsaved_state(model: nn.Module) -> dict[str, str]:
    """A hash of each thing in a model that `load_state_dict` would not bring back, by its dotted name."""
    modules = dict(model.named_modules())
    saved = model.state_dict(keep_vars=True)
    by_name = modules | {name: value for name, value in saved.items() if isinstance(value, Tensor)}

    state = {}
    for module_name, module in modules.items():
        for name, value in vars(module).items():
            is_empty_table = isinstance(value, dict | set) and not value  # torch has a dozen of them for hooks
            if name in TENSOR_LISTS or is_empty_table or isinstance(value, SpeedUp):
                continue
            state[f"{module_name}.{name}".lstrip(".")] = fingerprint(value, known=by_name)

    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name in saved:
            state[name] = _form(tensor)
        else:  # a buffer with persistent=False
            state[name] = fingerprint(tensor)
    return state


def _form(tensor: Tensor) -> str:
    """All about a tensor but its values. The order in memory counts, since it changes how products are rounded."""
    if is_lazy(tensor):
        return "not yet made"
    if tensor.is_sparse or tensor.is_contiguous():
        return f"{tensor.shape} {tensor.dtype} {tensor.requires_grad}"
    return f"{tensor.shape} {tensor.dtype} {tensor.requires_grad} {tensor.stride()}"


def share_memory(weights: list[nn.Parameter]) -> bool:
    """Whether two different weights overlap, as after `decoder.weight = nn.Parameter(encoder.weight.t())`."""
    spans = sorted(_span(weight) for weight in weights if not is_lazy(weight) and weight.numel() > 0)
    return any(next_start < end for (_, end), (next_start, _) in pairwise(spans))


def _span(tensor: Tensor) -> tuple[int, int]:
    """The address of a tensor's first byte, and the address just after its last."""
    last_element = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return start, start + (last_element + 1) * tensor.element_size()
