"""The data of an ablation: which trajectories each seed gets under each condition.

As a rule all runs share one draw of trajectories, whose luck is the same on both sides of an effect. A parameter of the
system changes the trajectories themselves. With one draw for each condition, their luck would look like an effect that
all seeds agree on. So each seed then gets a draw of its own, and the spread over the seeds includes that luck.

Shapes: n trajectories of T steps and d channels. A window has L past and H future steps.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relalign._runtime.notices import say_once
from relalign._runtime.seeds import seeded
from relalign.errors import InputError, blame
from relalign.systems import Dataset, window_starts, with_splits
from relalign.systems.registry import find_system, load_draw

Recipe = tuple[str, dict[str, Any]]  # a system's name, and the options of `load_system`


class Request(NamedTuple):
    """What one condition asks of its data.

    Attributes:
        L: the length of its windows.
        H: that of its horizon.
        parameters: those of the system that it sets.
        data: a data set of its own, or None.
        sensor: through which its models see the data, or None.

    Example:
        >>> Request(L=8, H=4, parameters={"rho": 20}).sensor is None
        True
    """

    L: int
    H: int
    parameters: dict[str, Any]
    data: Dataset | None = None
    sensor: Callable[[Dataset], Dataset] | None = None


@dataclass(frozen=True, eq=False)
class Draw:
    """One draw of trajectories under one condition.

    Attributes:
        number: 0 for the usual data, and otherwise the seed whose own it is.
        clean: the data that runs are scored against.
        observed: the data that they train on. It is `clean` itself, except behind a `sensor`.

    Example:
        >>> import relalign as ra
        >>> result = ra.ablate("hopf(n=2)", "esn", {"mu": [0, 1]}, seeds=3, L=8, H=4, k=16, windows=100, ridge=1e-4)
        >>> [draw.number for draw in result.cells[0].draws]
        [0, 1, 2]
    """

    number: int
    clean: Dataset
    observed: Dataset


def make_draws(
    requests: Sequence[Request], seeds: Collection[int], usual: Dataset, recipe: Recipe | None = None
) -> list[dict[int, Draw]]:
    """Make the data of each condition on one system, aligned on the present moment.

    Args:
        requests: one for each condition.
        seeds: those of the runs.
        usual: the data without the ablation.
        recipe: how `usual` is simulated. Only a request that sets parameters needs it.

    Returns:
        For each condition, the draw of each seed. They are all one, unless the conditions differ in their parameters.

    Example:
        >>> from relalign import load_system
        >>> requests = [Request(L=8, H=4, parameters={}), Request(L=6, H=4, parameters={})]
        >>> _, shorter = make_draws(requests, [0, 1], load_system("hopf"))
        >>> shorter[0] is shorter[1], shorter[0].clean.test.shape[1]
        (True, 498)
    """
    longest_L = max(request.L for request in requests)
    longest_H = max(request.H for request in requests)
    varies_system = len({repr(request.parameters) for request in requests}) > 1
    simulations: dict[tuple[str, int], Dataset] = {}  # by parameters and number, which several conditions may share

    def simulate(parameters: dict[str, Any], number: int) -> Dataset:
        assert recipe is not None
        system, options = recipe
        key = (repr(parameters), number)
        if key not in simulations:
            simulations[key] = replace(load_draw(system, number, **options | parameters), name=usual.name)
        return simulations[key]

    def prepare(request: Request, number: int, data: Dataset) -> Draw:
        for split in (data.train, data.val, data.test):
            window_starts(split, longest_L + longest_H)  # refuses trajectories that are too short
        margins = (longest_L - request.L, longest_H - request.H)
        clean = trim(data, *margins)
        observed = clean if request.sensor is None else trim(_observe(data, request.sensor), *margins)
        return Draw(number, clean, observed)

    can_redraw = recipe is not None and find_system(recipe[0]).is_random
    if varies_system and not can_redraw:
        say_once(f"{usual.name} cannot be drawn again, so its intervals do not cover the luck of its trajectories.")

    draws = []
    for request in requests:
        brings_its_data = request.data is not None and not request.parameters
        if varies_system and can_redraw and not brings_its_data:
            draws.append({seed: prepare(request, seed, simulate(request.parameters, seed)) for seed in seeds})
        else:
            data = simulate(request.parameters, 0) if request.parameters else request.data or usual
            draws.append(dict.fromkeys(seeds, prepare(request, 0, data)))
    return draws


def trim(data: Dataset, first: int, last: int) -> Dataset:
    """Drop the first and the last steps of every trajectory.

    A window with `first` fewer past steps and `last` fewer future steps then fits at exactly the moments at which the
    longer one fits into the whole trajectory. So both lengths get the same batches and the same test windows.

    Args:
        data: the original.
        first: how many steps to drop at the start.
        last: how many to drop at the end.

    Returns:
        The shorter data set, or the original if nothing is dropped.

    Example:
        >>> from relalign import load_system
        >>> from relalign.systems import sample_windows
        >>> hopf = load_system("hopf")
        >>> long = sample_windows(hopf.test, L=30, H=10)
        >>> short = sample_windows(trim(hopf, 30 - 5, 10 - 2).test, L=5, H=2)
        >>> torch.equal(short.past, long.past[:, -5:]), torch.equal(short.future, long.future[:, :2])
        (True, True)
    """
    if first == last == 0:
        return data

    def trim_split(x: Tensor) -> Tensor:  # (n, T, d) -> (n, T - first - last, d)
        kept = x[:, first : x.shape[1] - last]
        is_near_the_end = x[:, first + last :].isnan()  # a short trajectory ends in NaN, before its split does
        return kept.masked_fill(is_near_the_end, torch.nan)

    return with_splits(data, trim_split)


def _observe(clean: Dataset, sensor: Callable[[Dataset], Dataset]) -> Dataset:
    advice = "a sensor maps a data set to one of the same shape, as with_splits does"
    with blame("the sensor", advice), seeded(0):
        observed = sensor(clean)
    if not isinstance(observed, Dataset) or not torch.equal(observed.test.isnan(), clean.test.isnan()):
        raise InputError(f"the sensor's result does not match the data row for row; {advice}")
    return observed
