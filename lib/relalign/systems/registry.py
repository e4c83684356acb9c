"""The catalogue of systems: how each one's trajectories are started, observed and split."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy import cos, pi, sin
from numpy.random import Generator

from relalign._runtime.limits import check_size
from relalign._runtime.seeds import seeded
from relalign.errors import InputError, blame, check_choice, check_count, check_new_name
from relalign.systems import Dataset, catalogue, equations, make_dataset
from relalign.systems.equations import Rule, integrate, iterate
from relalign.systems.wake import wake_blocks

MAX_STATES = 30_000_000  # over all trajectories of one data set


@dataclass(frozen=True)
class System:
    """`sample(system, rng)` gives (3 n, warmup + T, d) trajectories, in the order train, val, test."""

    sample: Callable[["System", Generator], np.ndarray]
    equations: Callable[..., Any] | None = None  # its arguments with defaults are the system's parameters
    n: int = 20  # trajectories in each split
    T: int = 500
    dt: float = 0.01
    warmup: int = 0  # steps that are left out at the start
    parameters: dict[str, Any] = field(default_factory=dict)  # those that were set

    @property
    def rule(self) -> Any:
        return partial(self.equations, **self.parameters) if self.equations else None

    @property
    def steps(self) -> int:
        return self.warmup + self.T

    @property
    def options(self) -> dict[str, Any]:
        """All that can be set, with its present value."""
        arguments = list(inspect.signature(self.equations).parameters.values())[1:] if self.equations else []
        defaults = {a.name: a.default for a in arguments if a.default is not a.empty}
        return defaults | self.parameters | {"n": self.n, "T": self.T, "dt": self.dt, "warmup": self.warmup}


def lorenz(s: System, rng: Generator) -> np.ndarray:
    return integrate(s.rule, rng.uniform(-20, 20, (3, 3 * s.n)), s.steps, s.dt)


def limit_cycle(s: System, rng: Generator) -> np.ndarray:
    start = [rng.uniform(0, 20, 3 * s.n), rng.uniform(0, 2 * pi, 3 * s.n)]
    r, theta = np.moveaxis(integrate(s.rule, start, s.steps, s.dt), -1, 0)
    return np.stack([r * cos(theta), r * sin(theta)], -1)


def double_pendulum(s: System, rng: Generator) -> np.ndarray:
    start = [*np.radians(rng.uniform(-20, 20, (2, 3 * s.n))), *rng.uniform(-1, 1, (2, 3 * s.n))]
    return integrate(s.rule, start, s.steps, s.dt)


def double_pendulum_chaotic(s: System, rng: Generator) -> np.ndarray:
    states = integrate(s.rule, rng.uniform(-pi, pi, (4, 3 * s.n)), s.steps, s.dt)
    a, b = states[..., 0], states[..., 1]
    return np.stack([sin(a), -cos(a), sin(a) + sin(b), -cos(a) - cos(b)], -1)


def hopf(s: System, rng: Generator) -> np.ndarray:
    return integrate(s.rule, rng.uniform(-2, 2, (2, 3 * s.n)), s.steps, s.dt)


def logistic_map(s: System, rng: Generator) -> np.ndarray:
    return iterate(s.rule, rng.uniform(0, 1, 3 * s.n), s.steps).T[..., None]


def cylinder_wake(s: System, rng: Generator) -> np.ndarray:
    return wake_blocks(3 * s.n, s.steps, s.dt)


def skew_product(s: System, rng: Generator) -> np.ndarray:
    field, nominal = s.rule(rng)
    return np.array([skew_trajectory(s, field, nominal, rng) for _ in range(3 * s.n)])


def skew_trajectory(s: System, field: Rule, nominal: np.ndarray, rng: Generator) -> np.ndarray:
    """A rejected trajectory is resampled once."""
    for _ in range(2):
        start = nominal + rng.normal(0, 0.1, len(nominal))
        try:
            x = integrate(field, start, s.steps, s.dt, "DOP853", rtol=1e-6, atol=1e-8)
        except InputError:
            continue
        kept = x[s.warmup :]
        if np.isfinite(kept).all() and np.linalg.norm(kept, axis=1).max() <= 1e6 and kept.var(0).sum() >= 1e-6:
            return x
    raise InputError("this skew product blew up or stood still twice in a row; choose another seed")


def dysts_system(name: str) -> System:
    """A flow of the dysts catalogue, by default at 100 steps per dominant period."""
    flow = catalogue.equations(name)
    parameters = {key: value for key, value in flow.params.items() if np.isscalar(value)}
    return System(partial(dysts_orbit, name), dt=flow.period / 100, warmup=50, parameters=parameters)


def dysts_orbit(name: str, s: System, rng: Generator) -> np.ndarray:
    """Separate stretches of one long orbit on the attractor."""
    flow, count = catalogue.equations(name), 3 * s.n
    flow.transform_params(lambda key, value, system=None: s.parameters.get(key, value))
    start = np.asarray(flow.ic, dtype=float) * (1 + rng.normal(0, 1e-3, len(flow.ic)))
    options = {"pts_per_period": round(flow.period / s.dt, 9), "method": "LSODA", "rtol": 1e-8, "atol": 1e-10}
    orbit = flow.make_trajectory(count * s.steps, init_cond=start, **options)
    if orbit is None or len(orbit) != count * s.steps:
        raise InputError(f"dysts could not integrate {name}; choose another flow")
    return orbit.reshape(count, s.steps, -1)[rng.permutation(count)]


SYSTEMS = {
    "lorenz": System(lorenz, equations.lorenz),
    "double_pendulum": System(double_pendulum, equations.double_pendulum),
    "skew_product": System(skew_product, equations.draw_skew_product, warmup=50),
    "cylinder_wake": System(cylinder_wake, n=10, dt=0.02),
    "limit_cycle": System(limit_cycle, equations.limit_cycle),
    "hopf": System(hopf, equations.hopf),
    "logistic_map": System(logistic_map, equations.logistic_map, dt=0.1),
    "double_pendulum_chaotic": System(double_pendulum_chaotic, equations.double_pendulum),
}
BUILT_IN = tuple(SYSTEMS)
PAPER_SYSTEMS = BUILT_IN[:7]
PENDULUM, CHAOTIC = "double_pendulum", "double_pendulum_chaotic"


def find_system(name: str, **options: Any) -> System:
    """A system with some of its options set, once they are checked."""
    if str(name).startswith("dysts:"):
        system = dysts_system(name.removeprefix("dysts:"))
    else:
        check_choice("system", name, SYSTEMS)
        system = SYSTEMS[name]
    for key, value in options.items():
        if key not in (known := system.options):
            raise InputError(f"{name} has no parameter {key!r}; choose from {', '.join(known)}")
        if key in ("n", "T", "warmup"):
            check_count(f"{name}: {key}", value, {"n": 1, "T": 2, "warmup": 0}[key])
        elif isinstance(known[key], Real) and not (isinstance(value, Real) and math.isfinite(value)):
            raise InputError(f"{name}: {key} is {value!r}; give a number")
    sampling = {key: options.pop(key) for key in ("n", "T", "dt", "warmup") if key in options}
    system = replace(system, parameters=system.parameters | options, **sampling)
    if not system.dt > 0:
        raise InputError(f"{name}: dt is {system.dt}; give a positive time step")
    if 3 * system.n * system.steps > MAX_STATES:
        raise InputError(f"{name} would have more than {MAX_STATES:,} states; lower n, T or warmup")
    return system


def load_system(name: str, seed: int = 0, **options: Any) -> Dataset:
    """Simulate a system, or read the wake, as z-scored splits.

    options: any parameter of its equations, such as rho; and n trajectories in each split, of T steps that are dt
    apart, after warmup steps. For a map, dt only labels the steps.
    """
    system = find_system(name, **options)
    check_size("seed", seed, least=0)
    with blame(name, "check its equations and starting states"), np.errstate(all="ignore"), seeded(int(seed)):
        x = system.sample(system, np.random.default_rng(seed))[:, system.warmup :]
    if not np.abs(x).max() < 1e18:  # beyond that, a variance overflows float32
        raise InputError(f"{name} grows without bound or reaches NaN; check its equations, parameters and starts")
    train, val, test = (list(split) for split in np.split(x, 3))
    return make_dataset(name, train, val, test, system.dt)


def add_flow(name: str, field: Rule, start: Callable[[Generator], Any], dt: float) -> None:
    """Add the system dx/dt = field(x). `start(rng)` draws one initial state, and samples are `dt` apart.

    Further arguments of `field` that have defaults become the system's parameters.
    """
    if not dt > 0:
        raise InputError(f"{name}: dt is {dt}; give a positive time step")
    _add(name, start, System(partial(_flow_orbits, start), field, dt=dt))


def add_map(name: str, step: Rule, start: Callable[[Generator], Any]) -> None:
    """Add the system x <- step(x). `start(rng)` draws one initial state. Parameters are as for `add_flow`."""
    _add(name, start, System(partial(_map_orbits, start), step, dt=1.0))


def _flow_orbits(start: Callable, s: System, rng: Generator) -> np.ndarray:
    starts = (np.atleast_1d(start(rng)) for _ in range(3 * s.n))
    return np.array([integrate(s.rule, x0, s.steps, s.dt, "DOP853", rtol=1e-9, atol=1e-10) for x0 in starts])


def _map_orbits(start: Callable, s: System, rng: Generator) -> np.ndarray:
    return np.array([iterate(s.rule, start(rng), s.steps) for _ in range(3 * s.n)])


def _add(name: str, start: Callable[[Generator], Any], system: System) -> None:
    check_new_name("system", name, BUILT_IN)
    rng = np.random.default_rng(0)
    with blame(f"{name}: start(rng), or the rule on that state,"), seeded(0):
        x0, x1 = (np.atleast_1d(np.asarray(start(rng), dtype=float)) for _ in range(2))
        size = np.size(system.rule(x0.copy()))
    if np.array_equal(x0, x1):
        raise InputError(f"{name}: start(rng) always gives one state, so the splits would be equal; use rng")
    if size != x0.size:
        raise InputError(f"{name}: a state has {x0.size} values but its rule returns {size}; make them match")
    SYSTEMS[name] = system
