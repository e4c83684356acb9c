"""Tensors by name: the form in which a run is kept, sent to a worker and written to a file."""

from collections.abc import Mapping

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def copy_on_cpu(tensor: Tensor) -> Tensor:
    """A contiguous copy that later steps of training cannot change."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def copies_on_cpu(tensors: Mapping[str, Tensor]) -> Tensors:
    """`copy_on_cpu` of each tensor."""
    return {name: copy_on_cpu(tensor) for name, tensor in tensors.items()}


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The same tensors, with a prefix before each name."""
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors whose names start with a prefix, by the rest of their names.

    >>> under_prefix("best.", {"best.bias": torch.ones(1), "step": torch.tensor(3)})
    {'bias': tensor([1.])}
    """
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
