"""The measurements behind the signs of `validity.py`. Each gives a strength, which counts from 1 on.

Most are small hypothesis tests, scaled so that a strength of 1 is their level. The levels are set so that a few percent
of sound data are marked. Shapes: n rows, k features, G trajectories of T steps.
"""

import numpy as np
from numpy import ndarray as Array
from scipy.fft import dct
from scipy.special import fdtrc

LEEWAY = 2  # a harmless memory raises the power of the slowest frequencies over the next by about this much


def order_of_trajectories(views: list[Array], rng: np.random.Generator) -> float:
    """Test whether trajectories resemble their neighbours more than they would in a random order.

    Args:
        views: Three (G, T, k) views of a space: as it is, z-scored, and each row's distance from the mean.
        rng: Draws the random orders.

    Returns:
        The strength: the largest of level / p over tests of the mean, the spread and the phase of the trajectories.

    Example:
        >>> ramp = np.arange(40.0).reshape(10, 4, 1)
        >>> order_of_trajectories([ramp, ramp, ramp], np.random.default_rng(0)) > 1
        True
    """
    plain, zscored, spread = views
    G = len(plain)
    shuffle_count = 1999 * 20 // max(G, 20) + 499  # fewer when each costs more
    shuffles = rng.permuted(np.tile(np.arange(G), (shuffle_count, 1)), axis=1)
    orders = np.vstack([np.arange(G), shuffles])  # the observed order is first

    def p_of_drift(view: Array) -> float:
        next_one, next_but_one = _resemblance_at_lags(view.mean(axis=1), orders, lags=2)
        return _share_reaching_first(2 * next_one + next_but_one)

    p_of_mean = min(p_of_drift(plain), p_of_drift(zscored))
    p_of_spread = p_of_drift(spread)
    # If a phase advances from one trajectory to the next, neighbours may be alike or opposite, so the sign is dropped.
    of_whole_trajectories = _resemblance_at_lags(zscored.reshape(G, -1), orders, lags=3)
    p_of_phase = _share_reaching_first(np.square(of_whole_trajectories).sum(axis=0))

    level_of_mean = 0.022 if G == 5 else 0.01  # five trajectories cannot give a p below 2 / 120
    return max(level_of_mean / p_of_mean, 0.005 / p_of_spread, 0.002 / p_of_phase)


def drift(x: Array) -> float:
    """Test whether a series has a trend, or a transient at either end.

    Args:
        x: A centred series, (n, k).

    Returns:
        The strength.

    Example:
        >>> noise = np.random.default_rng(0).normal(size=(200, 3))
        >>> drift(noise) > 1, drift(noise + np.linspace(-2, 2, 200)[:, None]) > 1
        (False, True)
    """
    spectrum = _spectrum(x)
    end_of_next = np.clip(len(spectrum) // 8, 8, 20)
    trends = [_excess(spectrum[:slowest], spectrum[slowest:end_of_next], level=0.02) for slowest in (1, 3)]
    return max(*trends, _transient(x), _transient(x[::-1]))


def periodicity(x: Array) -> float:
    """Test whether one frequency stands out from those around it.

    Args:
        x: A centred series, (n, k).

    Returns:
        The strength.

    Example:
        >>> noise = np.random.default_rng(0).normal(size=(200, 1))
        >>> periodicity(noise) > 1, periodicity(noise + 3 * np.sin(np.arange(200))[:, None]) > 1
        (False, True)
    """
    spectrum = _spectrum(x)
    power = np.vecdot(spectrum, spectrum)
    peaks = power[:-1] + power[1:]  # a sine of any phase falls on two neighbouring cosines

    # The background of a peak is the mean power of ten frequencies on either side, past a gap of two.
    surroundings = np.arange(len(peaks))[:, None] + np.r_[-12:-2, 4:14]
    exists = (surroundings >= 0) & (surroundings < len(power))
    background = (power[surroundings.clip(0, len(power) - 1)] * exists).sum(axis=1) / exists.sum(axis=1)
    heights = peaks / (background + 1e-12 * power.sum() + 1e-300)
    heights[peaks <= 0.01 * power.sum()] = 0  # too faint to matter

    highest = 3 + heights[3:].argmax()  # the slowest three are a drift
    if heights[highest] == 0:
        return 0.0
    around_highest = surroundings[highest, exists[highest]]
    return _excess(spectrum[highest : highest + 2], spectrum[around_highest], level=0.01, tests=len(power))


def memory(x: Array) -> float:
    """Measure whether a series is too short for its memory.

    Rows that are close in time are similar in both spaces, and that adds to the observed score. A circular shift cuts
    the series in one place, so rows on either side of the cut no longer add to it, and every shifted score is a little
    too low. This compares that loss with the spread of the shifted scores, which many features make small.

    Args:
        x: A centred series, (n, k).

    Returns:
        The strength: the ratio of the two, over the 0.18 from which false alarms become too frequent.

    Example:
        >>> noise = np.random.default_rng(0).normal(size=(300, 400))
        >>> smoothed = sum(np.roll(noise, lag, axis=0) for lag in range(10))
        >>> memory(noise) > 1, memory(smoothed) > 1
        (False, True)
    """
    n = len(x)
    gram = x @ x.T
    variance = gram.trace() / n
    longest_lag = n // 20
    if longest_lag < 1 or variance <= 1e-18:
        return 0.0

    lags = np.arange(1, longest_lag + 1)
    squared_autocorrelations = np.array([gram.diagonal(lag).mean() / variance for lag in lags]) ** 2
    loss_at_cut = np.sqrt(2) * (lags @ squared_autocorrelations)  # the cut parts `lag` pairs of rows at each lag
    far_apart = gram[np.triu_indices(n, longest_lag + 1)] / variance
    spread_of_null = n * (1 + 2 * squared_autocorrelations.sum()) * (np.mean(np.square(far_apart)) + 1e-12)
    return float(loss_at_cut / spread_of_null / 0.18)


def _resemblance_at_lags(x: Array, orders: Array, lags: int) -> Array:
    """(lags, orders): the summed inner products of the rows of x that each order puts 1, 2, ... places apart."""
    G = len(x)
    x = x - x.mean(axis=0)
    gram = x @ x.T
    gram += gram.trace() / (G * (G - 1))  # so that a random order gives 0 on average
    return np.array([gram[orders[:, lag:], orders[:, :-lag]].sum(axis=1) for lag in range(1, lags + 1)])


def _share_reaching_first(values: Array) -> float:
    """The p-value of the first value among all. A tie counts, whatever its rounding."""
    return float(np.mean(values >= values[0] - 1e-9 * abs(values[0]) - 1e-20))


def _spectrum(x: Array) -> Array:
    """(n - 1, k): the weight of each cosine in a series, slowest first, without the constant one."""
    return dct(x, axis=0, norm="ortho")[1:]


def _transient(x: Array) -> float:
    """Whether the mean of the first 1, 2, 4, ... rows lies farther out than that of any later stretch as long."""
    strength = 0.0
    for width in 2 ** np.arange(int(np.log2(len(x) / 8)) + 1):
        stretch_count = len(x) // width
        means = x[: stretch_count * width].reshape(stretch_count, width, -1).mean(axis=1)
        if width > 1:  # one spike among the first rows is no transient
            first_rows = x[:width]
            spike = np.vecdot(first_rows, first_rows).argmax()
            means[0] = np.delete(first_rows, spike, axis=0).mean(axis=0)

        settled = max(stretch_count // 4, 1)  # the first stretch that is taken to be past any transient
        means = means - means[settled:].mean(axis=0)
        squared_distances = np.vecdot(means, means)
        if squared_distances[0] > squared_distances[settled:].max():
            step = max(stretch_count // 100, 1)  # about a hundred later stretches are enough
            strength = max(strength, _excess(means[:1], means[settled::step], level=0.002))
    return strength


def _excess(suspects: Array, usual: Array, level: float, tests: int = 1) -> float:
    """An F-test of whether some vectors are longer than the usual ones, as log p / log level.

    If the suspects are the most extreme of several, `tests` gives their number for Bonferroni's correction.
    """
    power = np.square(suspects).sum() / len(suspects)
    gram = usual @ usual.T
    if power <= 1e-18:
        return 0.0
    if gram.trace() <= 1e-18:
        return 2.0  # anything stands out from nothing

    usual_power = gram.trace() / len(usual)
    dimensions = gram.trace() ** 2 / np.square(gram).sum()  # how many independent features these vectors are worth
    p = tests * fdtrc(len(suspects) * dimensions, len(usual) * dimensions, power / usual_power / LEEWAY)
    return float(np.log(np.clip(p, 1e-300, 1)) / np.log(level))
