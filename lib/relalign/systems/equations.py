"""The equations of Appendix B. A state is a (d,) array, or (d, n) for n trajectories at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import cos, sin

from relalign.errors import InputError

Rule = Callable[[np.ndarray], Any]  # state -> its derivative (a flow) or the next state (a map)
G = 9.81


def lorenz(state: np.ndarray, sigma: float = 10, rho: float = 28, beta: float = 8 / 3) -> list:
    x, y, z = state
    return [sigma * (y - x), x * (rho - z) - y, x * y - beta * z]


def rossler(state: np.ndarray, a: float = 0.2, b: float = 0.2, c: float = 5.7) -> list:
    x, y, z = state
    return [-y - z, x + a * y, b + z * (x - c)]


def chen(state: np.ndarray, a: float = 35, b: float = 3, c: float = 28) -> list:
    x, y, z = state
    return [a * (y - x), (c - a) * x - x * z + c * y, x * y - b * z]


def limit_cycle(state: np.ndarray, mu: float = 1, R: float = 1, omega: float = 1) -> list:
    r, theta = state
    return [mu * (R - r), np.full_like(theta, omega)]


def hopf(state: np.ndarray, mu: float = 0, omega: float = 1) -> list:
    x, y = state
    return [mu * x - omega * y - (x**2 + y**2) * x, omega * x + mu * y - (x**2 + y**2) * y]


def double_pendulum(state: np.ndarray, g: float = G) -> list:
    """Unit masses and lengths: solves [[2, c], [c, 1]] (dω1, dω2) = (f1, f2), with c = cos(θ1 - θ2)."""
    theta1, theta2, omega1, omega2 = state
    s, c = sin(theta1 - theta2), cos(theta1 - theta2)
    f1 = -s * omega2**2 - 2 * g * sin(theta1)
    f2 = s * omega1**2 - g * sin(theta2)
    return [omega1, omega2, (f1 - c * f2) / (2 - c**2), (2 * f2 - c * f1) / (2 - c**2)]


def logistic_map(x: np.ndarray, r: float = 3.57) -> np.ndarray:
    return r * x * (1 - x)


FOUNDERS: list[tuple[Callable, tuple, tuple]] = [  # field, parameters, nominal state
    (lorenz, (10, 28, 8 / 3), (1, 1, 1)),
    (rossler, (0.2, 0.2, 5.7), (0.1, 0, 0)),
    (chen, (35, 3, 28), (-10, 0, 37)),
]


def draw_skew_product(rng: np.random.Generator, epsilon: float = 0.05) -> tuple[Rule, np.ndarray]:
    """Two different founders with jittered parameters, the first driving the second; and their nominal state."""
    (drive, p, x0), (response, q, y0) = (FOUNDERS[i] for i in rng.choice(3, 2, replace=False))
    p_a, p_b = (np.multiply(nominal, rng.lognormal(0, 0.15, 3)) for nominal in (p, q))

    def skew_product(state: np.ndarray) -> list:
        x, y = state[:3], state[3:]
        dy1, dy2, dy3 = response(y, *p_b)
        return [*drive(x, *p_a), dy1 + epsilon * x[0], dy2, dy3]

    skew_product.__doc__ = f"{drive.__name__} drives {response.__name__}"
    return skew_product, np.concatenate([x0, y0])


def integrate(
    field: Rule, start: Any, T: int, dt: float, method: str = "RK45", rtol: float = 1e-11, atol: float = 1e-12
) -> np.ndarray:
    """T states, dt apart: (d,) -> (T, d), or (d, n) -> (n, T, d)."""
    from scipy.integrate import solve_ivp

    start, times = np.asarray(start, dtype=float), dt * np.arange(T)

    def flat(_: float, state: np.ndarray) -> np.ndarray:
        return np.ravel(field(state.reshape(start.shape)))

    solution = solve_ivp(flat, (0, times[-1]), start.ravel(), method, times, rtol=rtol, atol=atol)
    if not solution.success:
        raise InputError(f"the integration failed ({solution.message}); check the field and its start")
    return np.moveaxis(solution.y.reshape(*start.shape, T), 0, -1)


def iterate(step: Rule, start: Any, T: int) -> np.ndarray:
    """T states of a map: (d,) -> (T, d)."""
    states = [np.atleast_1d(np.asarray(start, dtype=float))]
    for _ in range(T - 1):
        states.append(np.asarray(step(states[-1].copy()), dtype=float).reshape(states[0].shape))
    return np.array(states)
