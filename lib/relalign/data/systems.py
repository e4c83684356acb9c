"""The catalogue of systems: how each one's trajectories are started, observed and split."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import cos, pi, sin
from numpy.random import Generator

from relalign.data import Dataset, dynamics, make_dataset
from relalign.data.dynamics import Rule, integrate, iterate
from relalign.data.wake import wake_blocks
from relalign.errors import InputError, check_choice, check_new_name

COUNT, T, DT = 60, 500, 0.01  # 20 trajectories to a split
Sample = tuple[np.ndarray, float]  # (3 n, T, d) trajectories in the order train, val, test; and dt


def lorenz(rng: Generator) -> Sample:
    return integrate(dynamics.lorenz, rng.uniform(-20, 20, (3, COUNT)), T, DT), DT


def limit_cycle(rng: Generator) -> Sample:
    start = [rng.uniform(0, 20, COUNT), rng.uniform(0, 2 * pi, COUNT)]
    r, theta = np.moveaxis(integrate(dynamics.limit_cycle, start, T, DT), -1, 0)
    return np.stack([r * cos(theta), r * sin(theta)], -1), DT


def double_pendulum(rng: Generator) -> Sample:
    start = [*np.radians(rng.uniform(-20, 20, (2, COUNT))), *rng.uniform(-1, 1, (2, COUNT))]
    return integrate(dynamics.double_pendulum, start, T, DT), DT


def double_pendulum_chaotic(rng: Generator) -> Sample:
    states = integrate(dynamics.double_pendulum, rng.uniform(-pi, pi, (4, COUNT)), T, DT)
    a, b = states[..., 0], states[..., 1]
    return np.stack([sin(a), -cos(a), sin(a) + sin(b), -cos(a) - cos(b)], -1), DT


def hopf(rng: Generator, mu: float = 0) -> Sample:
    return integrate(partial(dynamics.hopf, mu=mu), rng.uniform(-2, 2, (2, COUNT)), T, DT), DT


def logistic_map(rng: Generator) -> Sample:
    return np.array([iterate(dynamics.logistic_map, x0, T) for x0 in rng.uniform(0, 1, COUNT)]), 0.1


def cylinder_wake(rng: Generator) -> Sample:
    return wake_blocks(T), 0.02


def skew_product(rng: Generator) -> Sample:
    field, nominal = dynamics.draw_skew_product(rng)
    return np.array([skew_trajectory(field, nominal, rng) for _ in range(COUNT)]), DT


def skew_trajectory(field: Rule, nominal: np.ndarray, rng: Generator) -> np.ndarray:
    """One trajectory after a 10% warm-up. A rejected one is resampled once."""
    for _ in range(2):
        start = nominal + rng.normal(0, 0.1, len(nominal))
        try:
            x = integrate(field, start, T + T // 10, DT, "DOP853", rtol=1e-6, atol=1e-8)[-T:]
        except InputError:
            continue
        if np.isfinite(x).all() and np.linalg.norm(x, axis=1).max() <= 1e6 and x.var(0).sum() >= 1e-6:
            return x
    raise InputError("this skew product blew up or stood still twice in a row; choose another seed")


def dysts_flow(name: str, rng: Generator) -> Sample:
    """Separate stretches of one long orbit on the attractor, at 100 steps per dominant period."""
    try:
        from dysts import flows
        from dysts.systems import get_attractor_list
    except ImportError:
        raise InputError(f"dysts:{name} needs the dysts package; run `pip install dysts`") from None
    check_choice("dysts flow", name, get_attractor_list("continuous_no_delay"))
    flow, stretch = getattr(flows, name)(), T + T // 10
    start = np.asarray(flow.ic, dtype=float) * (1 + rng.normal(0, 1e-3, len(flow.ic)))
    orbit = flow.make_trajectory(
        COUNT * stretch, init_cond=start, pts_per_period=100, method="LSODA", rtol=1e-8, atol=1e-10
    )
    if orbit is None or len(orbit) != COUNT * stretch:
        raise InputError(f"dysts could not integrate {name}; choose another flow")
    return orbit.reshape(COUNT, stretch, -1)[rng.permutation(COUNT), -T:], flow.period / 100


PAPER_SYSTEMS = (lorenz, double_pendulum, skew_product, cylinder_wake, limit_cycle, hopf, logistic_map)
SYSTEMS: dict[str, Callable[..., Sample]] = {f.__name__: f for f in (*PAPER_SYSTEMS, double_pendulum_chaotic)}
BUILT_IN = tuple(SYSTEMS)


def load_system(name: str, seed: int = 0, **parameters: float) -> Dataset:
    """Simulate a system, or read the wake, as z-scored splits. `hopf` takes the parameter `mu`."""
    if str(name).startswith("dysts:"):
        sample = partial(dysts_flow, name.removeprefix("dysts:"))
    else:
        check_choice("system", name, SYSTEMS)
        sample = partial(SYSTEMS[name])
    if unknown := set(parameters) - ({"mu"} if name == "hopf" else set()):
        raise InputError(f"{name} has no parameter {min(unknown)!r}; only hopf has one, mu")
    trajectories, dt = sample(np.random.default_rng(seed), **parameters)
    if not np.isfinite(trajectories).all():
        raise InputError(f"{name} reaches NaN or infinity; check its equations and starting states")
    train, val, test = (list(split) for split in np.split(trajectories, 3))
    return make_dataset(name, train, val, test, dt)


def add_flow(name: str, field: Rule, start: Callable[[Generator], Any], dt: float) -> None:
    """Add the system dx/dt = field(x). `start(rng)` draws one initial state, and samples are `dt` apart."""
    if not dt > 0:
        raise InputError(f"{name}: dt is {dt}; give a positive time step")
    _add(name, field, start, lambda x0: integrate(field, x0, T, dt, "DOP853", rtol=1e-9, atol=1e-10), dt)


def add_map(name: str, step: Rule, start: Callable[[Generator], Any]) -> None:
    """Add the system x <- step(x). `start(rng)` draws one initial state."""
    _add(name, step, start, lambda x0: iterate(step, x0, T), 1.0)


def _add(name: str, rule: Rule, start: Callable[[Generator], Any], orbit: Rule, dt: float) -> None:
    check_new_name("system", name, BUILT_IN)

    def draw(rng: Generator) -> np.ndarray:
        return np.atleast_1d(np.asarray(start(rng), dtype=float))

    rng = np.random.default_rng(0)
    x0 = draw(rng)
    if np.array_equal(x0, draw(rng)):
        raise InputError(f"{name}: start(rng) always gives one state, so the splits would be equal; use rng")
    if (size := np.size(rule(x0))) != x0.size:
        raise InputError(f"{name}: a state has {x0.size} values but its rule returns {size}; make them match")
    SYSTEMS[name] = lambda rng: (np.array([orbit(draw(rng)) for _ in range(COUNT)]), dt)
