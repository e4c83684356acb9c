"""The equations of the paper's Appendix B, and the solvers that follow them.

A flow gives the time derivative of a state, written x' below. A map gives the next state. A state is a (d,) array, or
(d, n) for n trajectories at once.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import cos, sin
from numpy.typing import ArrayLike

from relalign.errors import InputError

Rule = Callable[[np.ndarray], ArrayLike]  # state -> its derivative (a flow) or the next state (a map)
G = 9.81  # the acceleration of gravity


def lorenz(state: np.ndarray, sigma: float = 10, rho: float = 28, beta: float = 8 / 3) -> list:
    """Lorenz's flow:  x' = sigma (y - x),  y' = x (rho - z) - y,  z' = x y - beta z.

    Args:
        state: (x, y, z).
        sigma, rho, beta: the parameters. The defaults are chaotic.

    Returns:
        (x', y', z').

    Example:
        >>> lorenz([1, 2, 3])
        [10, 23, -6.0]
    """
    x, y, z = state
    return [sigma * (y - x), x * (rho - z) - y, x * y - beta * z]


def rossler(state: np.ndarray, a: float = 0.2, b: float = 0.2, c: float = 5.7) -> list:
    """Rössler's flow:  x' = -y - z,  y' = x + a y,  z' = b + z (x - c).

    Args:
        state: (x, y, z).
        a, b, c: the parameters. The defaults are chaotic.

    Returns:
        (x', y', z').

    Example:
        >>> rossler([1, 5, 0])
        [-5, 2.0, 0.2]
    """
    x, y, z = state
    return [-y - z, x + a * y, b + z * (x - c)]


def chen(state: np.ndarray, a: float = 35, b: float = 3, c: float = 28) -> list:
    """Chen's flow:  x' = a (y - x),  y' = (c - a) x - x z + c y,  z' = x y - b z.

    Args:
        state: (x, y, z).
        a, b, c: the parameters. The defaults are chaotic.

    Returns:
        (x', y', z').

    Example:
        >>> chen([1, 2, 3])
        [35, 46, -7]
    """
    x, y, z = state
    return [a * (y - x), (c - a) * x - x * z + c * y, x * y - b * z]


def limit_cycle(state: np.ndarray, mu: float = 1, R: float = 1, omega: float = 1) -> list:
    """A spiral onto a circle, in polar coordinates:  r' = mu (R - r),  theta' = omega.

    Args:
        state: (r, theta).
        mu: the rate at which the circle attracts.
        R: the radius of the circle.
        omega: the angular velocity.

    Returns:
        (r', theta').

    Example:
        >>> np.array(limit_cycle([3.0, 0.0])).tolist()
        [-2.0, 1.0]
    """
    r, theta = state
    return [mu * (R - r), np.full_like(theta, omega)]


def hopf(state: np.ndarray, mu: float = 0, omega: float = 1) -> list:
    """Hopf's normal form:  x' = mu x - omega y - r² x,  y' = omega x + mu y - r² y,  with r² = x² + y².

    Args:
        state: (x, y).
        mu: above 0, orbits approach a circle of radius sqrt(mu). Otherwise they decay to the origin.
        omega: the angular velocity.

    Returns:
        (x', y').

    Example:
        >>> hopf([1, 0], mu=1)  # on the circle, it only turns
        [0, 1]
    """
    x, y = state
    r_squared = x**2 + y**2
    return [mu * x - omega * y - r_squared * x, omega * x + mu * y - r_squared * y]


def double_pendulum(state: np.ndarray, g: float = G) -> list:
    """A double pendulum with unit masses and lengths. With delta = theta1 - theta2, Lagrange's equations are

        2 omega1' + cos(delta) omega2' = f1 = -sin(delta) omega2² - 2 g sin(theta1)
        cos(delta) omega1' +   omega2' = f2 =  sin(delta) omega1² -   g sin(theta2)

    Args:
        state: (theta1, theta2, omega1, omega2), the arms' angles from hanging straight down, and their velocities.
        g: the acceleration of gravity.

    Returns:
        (theta1', theta2', omega1', omega2').

    Example:
        >>> np.array(double_pendulum([np.pi / 2, np.pi / 2, 0, 0])).tolist()  # held level, it starts in free fall
        [0.0, 0.0, -9.81, 0.0]
    """
    theta1, theta2, omega1, omega2 = state
    sin_delta = sin(theta1 - theta2)
    cos_delta = cos(theta1 - theta2)
    f1 = -sin_delta * omega2**2 - 2 * g * sin(theta1)
    f2 = sin_delta * omega1**2 - g * sin(theta2)

    determinant = 2 - cos_delta**2
    acceleration1 = (f1 - cos_delta * f2) / determinant
    acceleration2 = (2 * f2 - cos_delta * f1) / determinant
    return [omega1, omega2, acceleration1, acceleration2]


def logistic_map(x: np.ndarray, r: float = 3.57) -> np.ndarray:
    """The logistic map:  x <- r x (1 - x).

    Args:
        x: states between 0 and 1.
        r: the growth rate. The default is just past the onset of chaos.

    Returns:
        The next states.

    Example:
        >>> logistic_map(0.5, r=4)
        1.0
    """
    return r * x * (1 - x)


class _Founder(NamedTuple):
    """A chaotic flow that can be one half of a skew product."""

    field: Callable[..., list]
    parameters: tuple[float, float, float]
    nominal_state: tuple[float, float, float]


FOUNDERS = [
    _Founder(lorenz, parameters=(10, 28, 8 / 3), nominal_state=(1, 1, 1)),
    _Founder(rossler, parameters=(0.2, 0.2, 5.7), nominal_state=(0.1, 0, 0)),
    _Founder(chen, parameters=(35, 3, 28), nominal_state=(-10, 0, 37)),
]


def draw_skew_product(rng: np.random.Generator, epsilon: float = 0.05) -> tuple[Rule, np.ndarray]:
    """Draw a flow in six dimensions, in which one chaotic flow drives another:  x' = f(x),  y' = g(y) + epsilon x1 e1.

    f and g are two different `FOUNDERS`, with each parameter multiplied by a log-normal factor.

    Args:
        rng: makes the draw.
        epsilon: how strongly the driver's first coordinate pushes the response's first coordinate.

    Returns:
        The field, whose docstring names f and g; and the (6,) state near which its trajectories start.

    Example:
        >>> field, nominal_state = draw_skew_product(np.random.default_rng(0))
        >>> field.__doc__
        'rossler drives chen'
    """
    first, second = rng.choice(len(FOUNDERS), 2, replace=False)
    driver, response = FOUNDERS[first], FOUNDERS[second]
    driver_parameters = np.multiply(driver.parameters, rng.lognormal(0, 0.15, 3)).tolist()
    response_parameters = np.multiply(response.parameters, rng.lognormal(0, 0.15, 3)).tolist()

    def skew_product(state: np.ndarray) -> list:
        x, y = state[:3], state[3:]
        dx1, dx2, dx3 = driver.field(x, *driver_parameters)
        dy1, dy2, dy3 = response.field(y, *response_parameters)
        return [dx1, dx2, dx3, dy1 + epsilon * x[0], dy2, dy3]

    skew_product.__doc__ = f"{driver.field.__name__} drives {response.field.__name__}"
    return skew_product, np.concatenate([driver.nominal_state, response.nominal_state])


def integrate(
    field: Rule, start: ArrayLike, T: int, dt: float, method: str = "RK45", rtol: float = 1e-11, atol: float = 1e-12
) -> np.ndarray:
    """Follow a flow from a starting state, with SciPy's `solve_ivp`.

    Args:
        field: maps a state to its derivative.
        start: (d,), or (d, n) for n trajectories at once.
        T: the number of states, including the start.
        dt: the time between them.
        method: the solver's name in SciPy.
        rtol, atol: its relative and absolute tolerance.

    Returns:
        (T, d), or (n, T, d).

    Example:
        >>> integrate(lambda x: -x, [1.0], T=3, dt=np.log(2)).round(6).tolist()
        [[1.0], [0.5], [0.25]]
    """
    from scipy.integrate import solve_ivp  # slow to import, and most commands never integrate

    start = np.asarray(start, dtype=float)
    times = dt * np.arange(T)

    def flat_field(time: float, flat_state: np.ndarray) -> np.ndarray:  # SciPy takes one vector
        return np.ravel(field(flat_state.reshape(start.shape)))

    solution = solve_ivp(flat_field, (0, times[-1]), start.ravel(), method, t_eval=times, rtol=rtol, atol=atol)
    if not solution.success:
        raise InputError(f"the integration failed ({solution.message}); check the field and its start")
    states = solution.y.reshape(*start.shape, T)  # (d, T) or (d, n, T)
    return np.moveaxis(states, 0, -1)


def iterate(step: Rule, start: ArrayLike, T: int) -> np.ndarray:
    """Follow a map from a starting state.

    Args:
        step: maps a state to the next.
        start: (d,).
        T: the number of states, including the start.

    Returns:
        (T, d).

    Example:
        >>> iterate(lambda x: 2 * x, [1.0], T=3).tolist()
        [[1.0], [2.0], [4.0]]
    """
    states = [np.atleast_1d(np.asarray(start, dtype=float))]
    for _ in range(T - 1):
        next_state = step(states[-1].copy())  # a copy, since a user's map may work in place
        states.append(np.asarray(next_state, dtype=float).reshape(states[0].shape))
    return np.array(states)
