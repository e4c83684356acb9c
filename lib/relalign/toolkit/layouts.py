"""Where the N inputs lie in each output within a model, so that `layers` can give a row for each.

A module may put the inputs along any axis, or flatten them together with time. So the model is run on three of the
inputs, and then on two of those. The axis that shrinks from three parts to two holds the inputs, and the right way to
split it gives an input the same row in both passes. A size that merely equals N cannot mislead this.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from relalign.errors import InputError, blame
from relalign.toolkit.tracing import Arguments, Call, map_nested, trace


@dataclass(frozen=True)
class Layout:
    """An axis of an output that runs over (outer, inputs, inner), as when time and inputs were flattened together.

    Args:
        axis: The axis of the output.
        outer: How many times it runs through all inputs.
        inner: How many successive entries belong to one input.

    Example:
        Two time steps of three inputs, with time first.

        >>> Layout(axis=0, outer=2, inner=1).rows(torch.tensor([1, 2, 3, 10, 20, 30]), N=3)
        tensor([[ 1., 10.],
                [ 2., 20.],
                [ 3., 30.]])
    """

    axis: int
    outer: int
    inner: int

    def fits(self, output: Tensor, N: int) -> bool:
        """Whether this output can hold N inputs in this layout."""
        return output.ndim > self.axis and output.shape[self.axis] == self.outer * N * self.inner

    def split(self, output: Tensor, N: int) -> Tensor:
        """(N, ...): the output as real floats, with the inputs first, and with `outer` and `inner` in their place."""
        if output.is_complex():
            output = torch.view_as_real(output)
        split = output.unflatten(self.axis, (self.outer, N, self.inner)).movedim(self.axis + 1, 0)
        return split if split.dtype == torch.float64 else split.float()

    def rows(self, output: Tensor, N: int) -> Tensor:
        """(N, k): all that an output holds for each input."""
        return self.split(output, N).reshape(N, -1)


@dataclass
class TrialPasses:
    """What the passes on three and on two inputs show. `find_layouts` makes it.

    Attributes:
        axis: The axis of x along which the inputs were taken.
        chosen: The three inputs. The second pass has the first and the last of them.
        outputs: The output of each call for the three.
        layouts: The layout of each call whose output holds the inputs.
        steady_calls: In how many calls an input's row does not depend on the other inputs.
        loops: Whether the model makes more calls for more inputs, as it would if this axis were time.
        cuts_squares: Whether an (N, N) argument has a row for each input.
    """

    axis: int
    chosen: list[int]
    outputs: dict[Call, Tensor]
    layouts: dict[Call, Layout]
    steady_calls: int
    loops: bool
    cuts_squares: bool

    def layout_of(self, call: Call) -> Layout | None:
        """A solver may take more steps on all inputs than it did here. Those are laid out as its first."""
        return self.layouts.get(call if call in self.outputs else Call(call.module, 1))

    def differs_from(self, call: Call, output: Tensor, N: int) -> bool:
        """Whether the three inputs had other rows here than they have in this output for all N inputs."""
        if call not in self.outputs:
            return False
        layout = self.layouts[call]
        among_all = layout.split(output, N)[self.chosen].flatten(1)
        return _mismatch(layout.rows(self.outputs[call], 3), among_all, output.dtype) > 1


def find_layouts(model: nn.Module, arguments: Arguments, x: Tensor, axis: int | None) -> TrialPasses:
    """Run a model on a few inputs, and find where each call's output holds them.

    Args:
        model: A model in eval mode.
        arguments: Its arguments, with all inputs.
        x: The first tensor among them.
        axis: The axis of x that holds the inputs. None takes the first or the second, whichever keeps the inputs apart
            in more calls, and asks the user if there is doubt.

    Returns:
        The axis and the layouts.

    Example:
        A GRU takes time first unless it is told otherwise.

        >>> x = torch.linspace(-1, 1, 70).reshape(5, 7, 2)
        >>> find_layouts(nn.GRU(2, 3), (x,), x, axis=None).axis
        1
    """
    if axis is not None:
        return _try_axis(model, arguments, x, axis % x.ndim)

    passes = {}
    failures = []
    for candidate in range(min(x.ndim, 2)):
        try:
            passes[candidate] = _try_axis(model, arguments, x, candidate)
        except InputError as error:
            failures.append(error)

    along_first = passes.get(0)
    along_second = passes.get(1)
    if along_first is None:
        if along_second is None or along_second.steady_calls == 0:
            raise failures[0]
        return along_second
    if along_second is None or not along_second.layouts or along_first.steady_calls > along_second.steady_calls:
        return along_first

    # The second axis does at least as well as the first. It is taken only if the model itself suggests that too.
    has_time_first_part = any(getattr(module, "batch_first", True) is False for module in model.modules())
    looks_time_first = along_first.loops or has_time_first_part
    second_does_better = along_second.steady_calls > along_first.steady_calls
    if looks_time_first and second_does_better:
        return along_second
    if not looks_time_first and not second_does_better:
        return along_first
    shape = tuple(x.shape)
    raise InputError(f"x of shape {shape} may hold {shape[0]} inputs or, time first, {shape[1]}; give axis=0 or axis=1")


def _try_axis(model: nn.Module, arguments: Arguments, x: Tensor, axis: int) -> TrialPasses:
    """Make the two trial passes, with the inputs taken along this axis of x."""
    chosen = _three_inputs(x, axis)

    def outputs_for(inputs: list[int], cut_squares: bool) -> dict[Call, Tensor]:
        with blame("the model", "it must also take a few inputs of x alone"):
            return trace(model, select_inputs(arguments, x, axis, inputs, cut_squares)).outputs

    cut_squares = True
    try:
        for_three = outputs_for(chosen, cut_squares)
        for_two = outputs_for(chosen[::2], cut_squares)
    except InputError:  # an (N, N) argument may be a mask over N time steps, which must stay whole
        cut_squares = False
        for_three = outputs_for(chosen, cut_squares)
        for_two = outputs_for(chosen[::2], cut_squares)

    layouts = {}
    steady_calls = 0
    for call in for_three.keys() & for_two.keys():
        mismatches = _candidate_layouts(for_three[call], for_two[call])
        if mismatches:
            layouts[call] = min(mismatches, key=mismatches.__getitem__)
            steady_calls += mismatches[layouts[call]] <= 1
    loops = len(for_three) > len(for_two)
    return TrialPasses(axis, chosen, for_three, layouts, steady_calls, loops, cut_squares)


def _three_inputs(x: Tensor, axis: int) -> list[int]:
    """The first input, the middle one, and the one that differs most from the first, so that a wrong layout shows."""
    N = x.shape[axis]
    inputs = x.movedim(axis, 0).reshape(N, -1)
    first_as_floats = inputs[0] * 1.0  # booleans cannot be subtracted
    distances = (inputs - first_as_floats).abs().nan_to_num().sum(dim=1)
    return [0, N // 2, int(distances.argmax())]


def select_inputs(arguments: Arguments, x: Tensor, axis: int, inputs: list[int], cut_squares: bool) -> Arguments:
    """The arguments for a few inputs. A further one, such as a mask or a state, may hold them along another axis."""
    N = x.shape[axis]

    def select(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        if value.shape == (N, N) and value is not x and not cut_squares:
            return value
        for candidate in (axis, 0, 1):
            if candidate < value.ndim and value.shape[candidate] == N:
                return value.index_select(candidate, torch.tensor(inputs, device=value.device))
        return value

    return map_nested(select, arguments)


def _candidate_layouts(for_three: Tensor, for_two: Tensor) -> dict[Layout, float]:
    """Each way to split the first axis that shrinks from three parts to two, with the mismatch of the two passes."""
    sizes = zip(for_three.shape, for_two.shape, strict=False)
    shrinking_axes = [axis for axis, (larger, smaller) in enumerate(sizes) if larger and 2 * larger == 3 * smaller]
    if not shrinking_axes:
        return {}

    axis = shrinking_axes[0]
    entries_per_input = for_three.shape[axis] // 3
    mismatches = {}
    for outer in range(1, entries_per_input + 1):
        if entries_per_input % outer == 0:
            layout = Layout(axis, outer, entries_per_input // outer)
            mismatch = _mismatch(layout.rows(for_three, 3), layout.rows(for_two, 2), for_three.dtype)
            mismatches[layout] = max(mismatch, 1)  # all that agree up to rounding tie, so the first of them wins
    return mismatches


def _mismatch(three_rows: Tensor, again: Tensor, dtype: torch.dtype) -> float:
    """How far the rows of three inputs are from those of another pass. Up to 1 is the rounding of this dtype.

    The other pass has the same three inputs, or the first and the last of them.
    """
    k = min(three_rows.shape[1], again.shape[1])  # packed sequences are padded to the longest that is present
    three_rows = three_rows[:, :k].nan_to_num(0, 0, 0)
    again = again[:, :k].nan_to_num(0, 0, 0)

    precision = torch.finfo(dtype).eps if dtype.is_floating_point else 0
    spread = (three_rows - three_rows.mean(dim=0)).norm()
    rounding = 1e-3 * spread + 4 * precision * three_rows.norm() + 1e-30
    same_inputs = three_rows if len(again) == 3 else three_rows[::2]
    return float((same_inputs - again).norm() / rounding)
