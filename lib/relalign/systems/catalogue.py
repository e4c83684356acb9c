"""The flows of the dysts catalogue (Gilpin, 2021), integrated within a budget, and their Lyapunov exponents."""

import re
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray as Array

from relalign._runtime.seeds import seeded
from relalign.errors import InputError, check_choice

if TYPE_CHECKING:  # dysts is optional
    from dysts.base import DynSys

BUDGET = 10_000_000  # evaluations of the field, for one `Flow`


class Unusable(Exception):
    """A flow gives no data. The message completes a sentence that begins with the flow's name.

    Example:
        >>> print("Torus", Unusable("is not chaotic"))
        Torus is not chaotic
    """


def flow_names() -> list[str]:
    """List the catalogue.

    Returns:
        The name of every flow without a delay, in the catalogue's order.

    Example:
        >>> "Lorenz" in flow_names()
        True
    """
    try:
        from dysts.systems import get_attractor_list
    except ImportError:
        raise InputError("the catalogue of flows needs the dysts package; run `pip install dysts`") from None
    return get_attractor_list("continuous_no_delay")


def select_flows(items: Iterable[str]) -> list[str]:
    """Choose flows by name, or by blocks of the catalogue, so that several machines can share a survey.

    Args:
        items: each is a name, with or without "dysts:", or a block such as "2/5", the second of five equal blocks.

    Returns:
        The names, each once, in the catalogue's order.

    Example:
        >>> select_flows(["Lorenz", "dysts:Chen"])
        ['Chen', 'Lorenz']
    """
    names = flow_names()
    chosen: set[str] = set()
    for item in items:
        block = re.fullmatch(r"(\d+)\s*/\s*(\d+)", item)
        if block is None:
            name = item.removeprefix("dysts:")
            check_choice("dysts flow", name, names)
            chosen.add(name)
            continue
        i, n = int(block[1]), int(block[2])
        if not 1 <= i <= n <= len(names):
            raise InputError(f"flows is {item}; write i/n for the i-th of n blocks, with 1 <= i <= n <= {len(names)}")
        first = (i - 1) * len(names) // n
        end = i * len(names) // n
        chosen.update(names[first:end])
    return [name for name in names if name in chosen]


def dysts_definition(name: str) -> "DynSys":
    """The object by which dysts defines a flow: its equations, parameters, starting state `ic` and `period`.

    Args:
        name: the flow's name in the catalogue.

    Returns:
        A new object, which may be changed freely.

    Example:
        >>> dysts_definition("Lorenz").params["rho"]
        28
    """
    check_choice("dysts flow", name, flow_names())
    with seeded(0):  # a flow may reseed NumPy's global generator, which this puts back
        flow_class = getattr(import_module("dysts.flows"), name)
        return flow_class()


class Flow:
    """A flow of the catalogue that can be integrated from any state.

    A few flows are so stiff that a survey would never end. So a flow counts the evaluations of its field, and raises
    `Unusable` when they exceed a budget. A count, unlike a time limit, gives the same outcome on every machine.

    The states are those of the equations, in which an angle may grow without bound. `observe` folds such angles.

    Args:
        name: the flow's name in the catalogue.
        budget: the most evaluations of the field, over all calls.

    Attributes:
        definition: the object by which dysts defines the flow.
        start: (d,) the catalogue's state on the attractor.
        period: the dominant period.
        evaluations: how many have been spent.

    Example:
        >>> lorenz = Flow("Lorenz")
        >>> lorenz.orbit(lorenz.start, steps=10, dt=0.01).shape
        (10, 3)
    """

    def __init__(self, name: str, budget: int = BUDGET) -> None:
        self.name = name
        self.budget = budget
        self.evaluations = 0
        self.definition = dysts_definition(name)
        self.start = np.asarray(self.definition.ic, dtype=float)
        self.period = float(self.definition.period)

        # Unless a flow overrides `rhs`, its `_rhs` is the whole field. On Python's numbers it is several times faster.
        self._has_plain_field = self.definition.rhs.__qualname__ == "DynSys.rhs"
        parameters = [np.asarray(parameter) for parameter in self.definition.param_list]
        self._parameters = [parameter.item() if parameter.ndim == 0 else parameter for parameter in parameters]

    def field(self, states: Array, time: float) -> list[float]:
        """The derivatives of one or more states that are laid end to end, as the solver holds them."""
        d = len(self.start)
        numbers = states.tolist()
        self.evaluations += len(numbers) // d
        if self.evaluations > self.budget:
            raise Unusable(f"needs more than {self.budget:,} evaluations of its field")

        derivatives: list[float] = []
        for first in range(0, len(numbers), d):
            if self._has_plain_field:
                derivatives.extend(self.definition._rhs(*numbers[first : first + d], time, *self._parameters))
            else:
                derivatives.extend(self.definition.rhs(states[first : first + d], time))
        return derivatives

    def orbit(self, start: Array, steps: int, dt: float) -> Array:
        """The states that follow a start, `dt` apart: (d,) -> (steps, d), or (B, d) -> (B, steps, d).

        The B orbits of a batch share the solver's steps. Time starts at 0 in each call. That does no harm, since a
        forced flow keeps its phase in its state; the one exception, Torus, is not chaotic.
        """
        from scipy.integrate import ODEintWarning, odeint  # slow to import, and most commands never integrate

        times = dt * np.arange(steps + 1)
        with warnings.catch_warnings(action="error", category=ODEintWarning), np.errstate(all="ignore"):
            try:
                solution = odeint(self.field, start.ravel(), times, rtol=1e-8, atol=1e-10, mxstep=10**7)
            except (ODEintWarning, ArithmeticError):
                raise Unusable("cannot be integrated") from None
        if not np.abs(solution).max() < 1e12:  # NaN fails this too
            raise Unusable("grows without bound")
        states = solution[1:].reshape(steps, *start.shape)
        return np.moveaxis(states, 0, -2)

    def observe(self, states: Array) -> Array:
        """What the catalogue reports of (..., d) states: the same, with any unbounded angle folded."""
        fold = getattr(self.definition, "_postprocessing", None)
        if fold is None:
            return np.array(states, order="C")
        coordinates = states.reshape(-1, len(self.start)).T.copy()  # (d, N)
        return np.stack(fold(*coordinates), -1).reshape(states.shape)

    @cached_property
    def scale(self) -> Array:
        """(d,): the standard deviation of each coordinate over ten periods."""
        return self.orbit(self.start, 500, self.period / 50).std(0) + 1e-12

    def growth(self, start: Array, rounds: int, time: float) -> Array:
        """(rounds,): the logarithm of the growth of a small gap, in successive stretches of that `time`."""

        def advance(states: Array) -> Array:
            return self.orbit(states, 1, time)[:, 0]

        return separate(advance, start[None], rounds, gap=1e-6 * self.scale)[:, 0]


def separate(advance: Callable[[Array], Array], x: Array, rounds: int, gap: float | Array) -> Array:
    """Measure how fast nearby states separate, by Benettin's method.

    Each state gets a twin a small gap away. After every round the twin is moved back to that distance, along the
    direction in which it has strayed.

    Args:
        advance: maps a batch of states to the states one round later.
        x: (B, ...) starting states.
        rounds: how many times to advance them.
        gap: the distance to the twin: one number, or one for each coordinate.

    Returns:
        (rounds, B): the logarithm of the gap's growth in each round. Its mean is the largest Lyapunov exponent, per
        round.

    Example:
        >>> growth = separate(lambda x: 2 * x, np.zeros((1, 1)), rounds=3, gap=1e-3)
        >>> np.exp(growth).round(3).ravel().tolist()
        [2.0, 2.0, 2.0]
    """
    rng = np.random.default_rng(0)
    direction = rng.normal(size=x.shape)
    log_growths = []
    for _ in range(rounds):
        twins = x + gap * direction / _size(direction)
        x, twins = np.split(advance(np.concatenate([x, twins])), 2)
        nudge = 1e-6 * rng.normal(size=x.shape)  # so that twins that have merged still give a direction
        direction = (twins - x) / gap + nudge
        log_growths.append(np.log(_size(direction)).ravel())
    return np.array(log_growths)


def _size(vectors: Array) -> Array:
    """The root mean square of each of (B, ...) vectors, as (B, 1, ...)."""
    coordinate_axes = tuple(range(1, vectors.ndim))
    return np.sqrt(np.square(vectors).mean(coordinate_axes, keepdims=True))
