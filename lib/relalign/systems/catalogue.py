"""The flows of the dysts catalogue (Gilpin, 2021), integrated within a budget, and their Lyapunov exponents."""

import re
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
from numpy import ndarray as Array

from relalign._runtime.seeds import seeded
from relalign.errors import InputError, check_choice

BUDGET = 10_000_000  # evaluations of the field, for one `Flow`


class Unusable(Exception):
    """Why a flow gives no data."""


def flow_names() -> list[str]:
    """Every flow without a delay."""
    try:
        from dysts.systems import get_attractor_list
    except ImportError:
        raise InputError("the catalogue of flows needs the dysts package; run `pip install dysts`") from None
    return get_attractor_list("continuous_no_delay")


def select_flows(items: Iterable[str]) -> list[str]:
    """Names, in the catalogue's order. An item is a name, or a share such as 2/5: the second of five equal blocks."""
    names, chosen = flow_names(), set[str]()
    for item in items:
        if not (share := re.fullmatch(r"(\d+)\s*/\s*(\d+)", item)):
            check_choice("dysts flow", name := item.removeprefix("dysts:"), names)
            chosen.add(name)
        elif 1 <= (i := int(share[1])) <= (n := int(share[2])) <= len(names):
            chosen.update(names[(i - 1) * len(names) // n : i * len(names) // n])
        else:
            raise InputError(f"flows is {item}; write i/n for the i-th of n blocks, with 1 <= i <= n <= {len(names)}")
    return [name for name in names if name in chosen]


def equations(name: str) -> Any:
    """The catalogue's own object."""
    check_choice("dysts flow", name, flow_names())
    with seeded(0):  # a flow may reseed NumPy's global generator
        flow = getattr(import_module("dysts.flows"), name)()
    return flow


class Flow:
    """Its states are those of the equations, in which an angle grows without bound; `observe` folds such angles."""

    def __init__(self, name: str, budget: int = BUDGET) -> None:
        self.name, self.budget, self.evaluations = name, budget, 0
        self.own = own = equations(name)
        self.start, self.period = np.asarray(own.ic, dtype=float), float(own.period)
        self.parameters = [p.item() if np.ndim(p) == 0 else p for p in map(np.asarray, own.param_list)]
        self.plain = own.rhs.__qualname__ == "DynSys.rhs"  # then `_rhs` is the whole field, and several times faster

    def field(self, states: Array, t: float) -> list[float]:
        """For one or more states, end to end."""
        d, x, derivatives = len(self.start), states.tolist(), list[float]()
        self.evaluations += len(x) // d
        if self.evaluations > self.budget:
            raise Unusable(f"needs more than {self.budget:,} evaluations of its field")
        for i in range(0, len(x), d):
            derivatives.extend(
                self.own._rhs(*x[i : i + d], t, *self.parameters) if self.plain else self.own.rhs(states[i : i + d], t)
            )
        return derivatives

    def orbit(self, start: Array, steps: int, dt: float) -> Array:
        """(d,) -> (steps, d), or (B, d) -> (B, steps, d): the states that follow. A batch shares the solver's steps.

        Time starts at 0 in each call: a forced flow keeps its phase in its state, but for the regular Torus.
        """
        from scipy.integrate import ODEintWarning, odeint

        with warnings.catch_warnings(action="error", category=ODEintWarning), np.errstate(all="ignore"):
            try:
                x = odeint(self.field, start.ravel(), dt * np.arange(steps + 1), rtol=1e-8, atol=1e-10, mxstep=10**7)
            except (ODEintWarning, ArithmeticError):
                raise Unusable("cannot be integrated") from None
        if not np.abs(x).max() < 1e12:
            raise Unusable("grows without bound")
        return np.moveaxis(x[1:].reshape(steps, *start.shape), 0, -2)

    def observe(self, states: Array) -> Array:  # (..., d) -> (..., d)
        fold = getattr(self.own, "_postprocessing", lambda *x: x)
        return np.stack(fold(*states.reshape(-1, len(self.start)).T.copy()), -1).reshape(states.shape)

    @cached_property
    def scale(self) -> Array:
        """(d,): how far each coordinate moves in ten periods."""
        return self.orbit(self.start, 500, self.period / 50).std(0) + 1e-12

    def growth(self, start: Array, rounds: int, time: float) -> Array:
        """(rounds,): the logarithm of the growth of a small gap, in each stretch of that `time`."""
        return separate(lambda x: self.orbit(x, 1, time)[:, 0], start[None], rounds, 1e-6 * self.scale)[:, 0]


def separate(advance: Callable[[Array], Array], x: Array, rounds: int, gap: Any) -> Array:
    """Benettin's method. `advance` maps a batch of states (B, ...) to the states one round later.

    Each state gets a twin at a distance of `gap`, which is put back to that distance after every round. Gives the
    (rounds, B) logarithms of its growth, whose mean is the largest Lyapunov exponent, per round.
    """
    rng, growths = np.random.default_rng(0), []
    direction = rng.normal(size=x.shape)

    def size(v: Array) -> Array:
        return np.sqrt(np.square(v).mean(tuple(range(1, v.ndim)), keepdims=True))

    for _ in range(rounds):
        x, twin = np.split(advance(np.concatenate([x, x + gap * direction / size(direction)])), 2)
        direction = (twin - x) / gap + 1e-6 * rng.normal(size=x.shape)  # twins that have merged still need one
        growths.append(np.log(size(direction)).ravel())
    return np.array(growths)
