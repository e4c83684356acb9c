"""Signs that a null does not suit a space. Shapes: n rows, k features, G trajectories.

A test stays valid while one of its two spaces suits the null, so a pair is marked only when both show a sign.
"""

import numpy as np
import pandas as pd
from numpy import ndarray as Array
from scipy.fft import dct
from scipy.special import fdtrc

from relalign.toolkit.similarity.resampling import Null
from relalign.toolkit.similarity.spaces import centre, narrow, positive

# What each sign says of a space, and the way out.
SIGNS = {
    "trials": (
        "not alike from trajectory to trajectory (neighbours resemble each other)",
        "remove the drift across trajectories, or shuffle them if they are independent and merely sorted",
    ),
    "drift": (
        "still correlated far apart in time (a trend, a drift or a transient)",
        "remove the trend or the transient, give independent trajectories as groups, or shuffle rows that are "
        "independent and merely sorted",
    ),
    "period": ("nearly periodic", "give trajectories with independent phases as groups"),
    "memory": (
        "slow to forget, for so many features and so few rows",
        "give a longer series, or independent trajectories as groups",
    ),
}
# What it means for a pair to share a sign, in few enough words for a footnote.
SHORT_REASONS = {
    "trials": "in both spaces, neighbouring trajectories resemble each other",
    "drift": "both spaces drift in time",
    "period": "both spaces are nearly periodic",
    "memory": "the series is too short for its memory",
}
LEEWAY = 2  # a harmless memory raises the slowest frequencies over the next by about this much
SHUFFLES = 1999


def signs(z: Array, null: Null, rng: np.random.Generator) -> dict[str, float]:
    """How strongly the rows that a test uses show each sign; from 1 on it counts."""
    z = centre(z[null.rows])
    scaled = narrow(z / positive(z.std(0)))
    views = [
        narrow(z),
        scaled,
        centre(np.linalg.norm(scaled, axis=1, keepdims=True)),
    ]  # the last finds a varying spread
    if null.name == "swap":
        return {"trials": _ordered([x.reshape(len(null.lengths), -1, x.shape[1]) for x in views], rng)}
    pieces = np.split(np.arange(len(z)), np.cumsum(null.lengths)[:-1])
    each = [_in_time([x[rows] for x in views]) for rows in pieces if len(rows) >= max(20, len(z) / 10)]
    return dict(zip(["drift", "period", "memory"], np.median(each or [[0, 0, 0]], 0), strict=True))


def _in_time(views: list[Array]) -> list[float]:
    views = [x - x.mean(0) for x in views]
    spectra = [dct(x, axis=0, norm="ortho")[1:] for x in views]
    drift = max(*map(_slow, spectra), *(_transient(x[::way]) for x in views for way in (1, -1)))
    return [drift, max(map(_line, spectra[:2])), max(map(_seam, views[:2]))]


def shared(a: dict[str, float], b: dict[str, float]) -> str | None:
    """The first sign that spoils the test of two spaces."""
    both = {sign: np.sqrt(a[sign] * b[sign]) if sign == "memory" else min(a[sign], b[sign]) for sign in a}
    return next((sign for sign, strength in both.items() if strength >= 1), None)


def describe_null(name: str, sign: str | None) -> str:
    """What the column `null` says of a test, such as "shift" or "shift, invalid: drift"."""
    return name if sign is None else f"{name}, invalid: {sign}"


def is_invalid(table: pd.DataFrame) -> pd.Series:
    """For each row of a comparison's table, whether its data allow no valid test."""
    return table["null"].str.contains("invalid")


def sign_in(null: str) -> str:
    """The sign that an entry of the column `null` names, or "" if its test is valid."""
    return null.partition("invalid: ")[2]


def _ordered(views: list[Array], rng: np.random.Generator) -> float:
    """Whether (G, T, k) trajectories resemble their neighbours more than they would in a random order."""
    G = len(views[0])
    orders = np.vstack(
        [np.arange(G), rng.permuted(np.tile(np.arange(G), (SHUFFLES * 20 // max(G, 20) + 499, 1)), axis=1)]
    )

    def at_lags(x: Array, lags: int) -> Array:
        gram = (x := x - x.mean(0)) @ x.T
        gram = gram + gram.trace() / (G * (G - 1))  # so that a random order gives 0
        return np.array([gram[orders[:, lag:], orders[:, :-lag]].sum(1) for lag in range(1, lags + 1)])

    def p(values: Array) -> float:
        return float(np.mean(values >= values[0] - 1e-9 * abs(values[0]) - 1e-20))

    drifts = [p([2, 1] @ at_lags(x.mean(1), 2)) for x in views]
    turns = p(np.square(at_lags(views[1].reshape(G, -1), 3)).sum(0))  # a phase that advances from one to the next
    return max((0.022 if G == 5 else 0.01) / min(drifts[:2]), 0.005 / drifts[2], 0.002 / turns)


def _excess(some: Array, usual: Array, level: float, count: int = 1) -> float:
    """An F-test of whether `some` vectors are longer than `usual` ones, as -log p over -log level."""
    gram = usual @ usual.T
    if (power := np.square(some).sum() / len(some)) <= 1e-18 or gram.trace() <= 1e-18:
        return 2.0 * (power > 1e-18)
    dimensions, ratio = gram.trace() ** 2 / np.square(gram).sum(), power / (gram.trace() / len(usual))
    p = count * fdtrc(len(some) * dimensions, len(usual) * dimensions, ratio / LEEWAY)
    return float(np.log(np.clip(p, 1e-300, 1)) / np.log(level))


def _slow(spectrum: Array) -> float:
    """Do the slowest cosines stand out from the next?"""
    return max(
        _excess(spectrum[:count], spectrum[count : np.clip(len(spectrum) // 8, 8, 20)], 0.02) for count in (1, 3)
    )


def _line(spectrum: Array) -> float:
    """Does one frequency stand out from those around it?"""
    power, around = np.vecdot(spectrum, spectrum), np.r_[-12:-2, 4:14]
    peaks = power[:-1] + power[1:]
    places = np.arange(len(peaks))[:, None] + around
    inside = (places >= 0) & (places < len(power))
    floor = (power[places.clip(0, len(power) - 1)] * inside).sum(1) / inside.sum(1)
    heights = np.where(peaks > 0.01 * power.sum(), peaks / (floor + 1e-12 * power.sum() + 1e-300), 0)
    j = 3 + heights[3:].argmax()
    return _excess(spectrum[j : j + 2], spectrum[places[j, inside[j]]], 0.01, len(power)) * (heights[j] > 0)


def _transient(x: Array) -> float:
    """Do the first rows lie farther out than any later stretch as long?"""
    found = [0.0]
    for width in 2 ** np.arange(int(np.log2(len(x) / 8)) + 1):
        means = x[: len(x) // width * width].reshape(-1, width, x.shape[1]).mean(1)
        start = max(len(means) // 4, 1)
        if width > 1:  # one spike among the first rows is no transient
            means[0] = np.delete(x[:width], np.vecdot(x[:width], x[:width]).argmax(), 0).mean(0)
        means = means - means[start:].mean(0)
        if (lengths := np.vecdot(means, means))[0] > lengths[start:].max():
            found.append(_excess(means[:1], means[start :: max(len(means) // 100, 1)], 0.002))
    return max(found)


def _seam(x: Array) -> float:
    """A shift parts the rows where the ends meet. What that costs a kernel, against the spread of the null."""
    gram, n = x @ x.T, len(x)
    if (reach := n // 20) < 1 or (size := gram.trace() / n) <= 1e-18:
        return 0
    lags = np.arange(1, reach + 1)
    memory = np.array([gram.diagonal(lag).mean() / size for lag in lags]) ** 2
    spread = np.mean(np.square(gram[np.triu_indices(n, reach + 1)] / size)) + 1e-12
    return float(np.sqrt(2) * (lags @ memory) / (n * (1 + 2 * memory.sum()) * spread) / 0.18)
