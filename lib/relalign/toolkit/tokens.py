"""Padding must not count: with a mask, `layers` averages each output over an input's real tokens.

The axes that hold the tokens are those that shrink when the model is given half of them. A width that merely equals
the number of tokens cannot mislead this.
"""

import torch
from torch import Tensor, nn

from relalign.errors import InputError, blame
from relalign.toolkit.layouts import Layout, TrialPasses, select_inputs
from relalign.toolkit.tracing import Arguments, Call, map_nested, trace

OTHER_MASKS = ("decoder_attention_mask", "tgt_key_padding_mask")


def find_mask(mask: object, arguments: Arguments) -> tuple[Tensor | None, Arguments]:
    """Find which tokens are real, from the option `mask` of `layers` or else from the model's own arguments.

    Args:
        mask: That option.
        arguments: The model's arguments, with all inputs.

    Returns:
        An (N, T) mask that is true for a real token, or None; and the arguments. Padding before a tokenizer's tokens
        is moved behind them, since a model with absolute positions would count it.

    Example:
        >>> batch = {"input_ids": torch.tensor([[0, 7, 8]]), "attention_mask": torch.tensor([[0, 1, 1]])}
        >>> mask, batch = find_mask(None, batch)
        >>> mask.tolist(), batch["input_ids"].tolist()
        ([[True, True, False]], [[7, 8, 0]])
    """
    named = arguments if isinstance(arguments, dict) else {}
    if mask is False:
        return None, arguments
    for name in OTHER_MASKS:
        if named.get(name) is not None:
            raise InputError(f"x has a {name}, but only one sequence can be masked; give the model's encoder alone")

    is_from_tokenizer = mask is None and named.get("attention_mask") is not None
    if is_from_tokenizer:
        mask = named["attention_mask"]
    elif mask is None and named.get("src_key_padding_mask") is not None:
        mask = named["src_key_padding_mask"] == 0
    elif mask is None:
        return None, arguments

    with blame("mask", "give an (N, T) array that is true for each token"):
        is_real = torch.as_tensor(mask).cpu()
    if is_real.ndim != 2 or not ((is_real == 0) | (is_real == 1)).all() or not is_real.any(dim=1).all():
        problem = f"the mask of shape {tuple(is_real.shape)} is no table of 0 and 1 with a token in every row"
        raise InputError(f"{problem}; give mask= as an (N, T) array that is true for each token, or mask=False")
    is_real = is_real.bool()
    if not (is_from_tokenizer and "input_ids" in named):
        return is_real, arguments

    T = is_real.shape[1]
    places = (torch.arange(T) + is_real.int().argmax(dim=1, keepdim=True)) % T

    def tokens_first(value: object) -> object:
        if isinstance(value, Tensor) and value.shape == is_real.shape:
            return value.gather(1, places.to(value.device))
        return value

    return is_real.gather(1, places), map_nested(tokens_first, arguments)


class TokenMeans:
    """Averages the outputs of a model over the real tokens of each input.

    Args:
        model: A model in eval mode.
        arguments: Its arguments, with all inputs.
        x: The first tensor among them.
        trial_passes: What `find_layouts` has found for these.
        mask: (N, T), true for a real token.

    Example:
        >>> from relalign import layers
        >>> x = torch.tensor([[[1.0], [3.0], [99.0]], [[2.0], [4.0], [6.0]]])
        >>> layers(nn.Identity(), x, axis=0, mask=[[1, 1, 0], [1, 1, 1]])["Identity"]
        tensor([[2.],
                [4.]])
    """

    def __init__(
        self, model: nn.Module, arguments: Arguments, x: Tensor, trial_passes: TrialPasses, mask: Tensor
    ) -> None:
        self.mask = mask
        self.for_three = trial_passes.outputs
        axis = trial_passes.axis
        N, T = mask.shape
        if axis > 1 or x.ndim < 2 or (x.shape[axis], x.shape[1 - axis]) != (N, T):
            problem = f"the mask has shape {(N, T)}, and x has shape {tuple(x.shape)}"
            raise InputError(f"{problem}; give mask= with a row for each input and a column for each token, or False")
        self.half = (T + 1) // 2

        def first_half(value: object) -> object:
            if not isinstance(value, Tensor):
                return value
            if value.shape == (T, T) and T != 3:  # a mask between tokens
                return value[: self.half, : self.half]
            if value.ndim >= 2 and value.shape[:2] == (3, T) and (axis == 0 or value.ndim == 2):
                return value[:, : self.half]
            return value[: self.half] if value.shape[:2] == (T, 3) else value

        three_inputs = select_inputs(arguments, x, axis, trial_passes.chosen, cut_squares=trial_passes.cuts_squares)
        with blame("the model", "it must also take fewer tokens, or else give mask=False"):
            self.for_half = trace(model, map_nested(first_half, three_inputs)).outputs

    def rows(self, call: Call, output: Tensor, layout: Layout) -> Tensor | None:
        """(N, k), or None for an output whose size follows the tokens in another way, as after a strided layer."""
        N, T = self.mask.shape
        if call not in self.for_three or call not in self.for_half:  # one of the calls of a loop over the tokens
            return None
        values = layout.split(output, N)

        # `split` has put the inputs first, and left two axes, outer and inner, where they were.
        token_axes = []
        for axis, (size, halved) in enumerate(zip(self.for_three[call].shape, self.for_half[call].shape, strict=False)):
            if size == halved:
                continue
            if axis == layout.axis and T in (layout.outer, layout.inner):
                token_axes.append(axis + 1 if layout.outer == T else axis + 2)
            elif axis != layout.axis and (size, halved) == (T, self.half):
                token_axes.append(axis + 1 if axis < layout.axis else axis + 2)
            else:
                return None

        for axis in token_axes:
            shape = [N] + [1] * (values.ndim - 1)
            shape[axis] = T
            is_real = self.mask.reshape(shape)
            total = torch.where(is_real, values, 0).sum(dim=axis, keepdim=True, dtype=torch.float64)
            values = (total / is_real.sum(dim=axis, keepdim=True)).to(values.dtype)
        return values.reshape(N, -1)
