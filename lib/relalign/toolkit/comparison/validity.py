"""Whether a test is valid: the signs that a space does not suit the null, and how a table marks them.

    trials   swaps assume that the trajectories are alike, but neighbouring ones resemble each other
    drift    shifts assume a stationary series, but it has a trend or a transient
    period   shifts assume a short memory, but the series is nearly periodic
    memory   the series is too short for its memory, given its number of features

A test stays valid while one of its two spaces suits the null, so a pair is marked only when both show a sign.
`diagnostics.py` measures each sign.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from relalign._runtime.linalg import centred, narrowed, safe_divisor
from relalign.toolkit.comparison import diagnostics
from relalign.toolkit.comparison.nulls import Null

Signs = dict[str, float]  # the strength of each sign; from 1 on it counts


class Wording(NamedTuple):
    """How notes and footnotes speak of a sign."""

    of_a_space: str
    of_a_pair: str
    fix: str


WORDING = {
    "trials": Wording(
        of_a_space="not alike from trajectory to trajectory (neighbours resemble each other)",
        of_a_pair="in both spaces, neighbouring trajectories resemble each other",
        fix="remove the drift across trajectories, or shuffle them if they are independent and merely sorted",
    ),
    "drift": Wording(
        of_a_space="still correlated far apart in time (a trend, a drift or a transient)",
        of_a_pair="both spaces drift in time",
        fix="remove the trend or the transient, give independent trajectories as groups, or shuffle rows that are "
        "independent and merely sorted",
    ),
    "period": Wording(
        of_a_space="nearly periodic",
        of_a_pair="both spaces are nearly periodic",
        fix="give trajectories with independent phases as groups",
    ),
    "memory": Wording(
        of_a_space="slow to forget, for so many features and so few rows",
        of_a_pair="the series is too short for its memory",
        fix="give a longer series, or independent trajectories as groups",
    ),
}


def measure_signs(z: Array, null: Null, rng: np.random.Generator) -> Signs:
    """Measure how strongly the tested rows of a space show each sign that would spoil this null.

    Args:
        z: A space, (N, k).
        null: The null of the test.
        rng: Shuffles the trajectories, for the sign "trials".

    Returns:
        The strength of each sign. From 1 on it counts.

    Example:
        >>> from relalign.toolkit.comparison.nulls import choose_null
        >>> rng = np.random.default_rng(0)
        >>> walk = rng.normal(size=(300, 8)).cumsum(axis=0)
        >>> bool(measure_signs(walk, choose_null(np.array([300]), 1000, rng), rng)["drift"] > 1)
        True
    """
    # A sign may show in the space as it is, in its z-scored columns, or in how far its rows lie from their mean.
    z = centred(z[null.rows])
    plain = narrowed(z)
    zscored = narrowed(z / safe_divisor(z.std(axis=0)))
    spread = centred(np.linalg.norm(zscored, axis=1, keepdims=True))
    views = [plain, zscored, spread]

    if null.name == "swap":
        by_trajectory = [view.reshape(len(null.lengths), -1, view.shape[1]) for view in views]
        return {"trials": diagnostics.order_of_trajectories(by_trajectory, rng)}

    strengths = []
    for rows in np.split(np.arange(len(z)), np.cumsum(null.lengths)[:-1]):
        if len(rows) >= max(20, len(z) / 10):  # shorter trajectories show too little, and matter little
            series = [view[rows] - view[rows].mean(axis=0) for view in views]
            drift = max(diagnostics.drift(x) for x in series)
            period = max(diagnostics.periodicity(x) for x in series[:2])
            memory = max(diagnostics.memory(x) for x in series[:2])
            strengths.append([drift, period, memory])
    medians = np.median(strengths, axis=0) if strengths else np.zeros(3)
    return dict(zip(["drift", "period", "memory"], medians, strict=True))


def shared_sign(a: Signs, b: Signs) -> str | None:
    """Find the first sign that spoils the test of two spaces.

    Args:
        a: The signs of one space.
        b: The signs of the other.

    Returns:
        Its name, or None if the test is valid.

    Example:
        >>> shared_sign({"drift": 3.0, "period": 2.0}, {"drift": 0.1, "period": 1.5})
        'period'
    """
    for sign in a:
        # The harm of a long memory is a product of the two spaces' memories. For the other signs one sound space is
        # enough.
        strength = np.sqrt(a[sign] * b[sign]) if sign == "memory" else min(a[sign], b[sign])
        if strength >= 1:
            return sign
    return None


def describe_null(name: str, sign: str | None) -> str:
    """Write the entry of the column `null`.

    Args:
        name: "swap" or "shift".
        sign: The sign that spoils the test, if any.

    Returns:
        The entry.

    Example:
        >>> describe_null("shift", None), describe_null("shift", "drift")
        ('shift', 'shift, invalid: drift')
    """
    return name if sign is None else f"{name}, invalid: {sign}"


def sign_in(null: str) -> str:
    """Read the sign from an entry of the column `null`.

    Args:
        null: The entry.

    Returns:
        The sign, or "" if the test is valid.

    Example:
        >>> sign_in("shift, invalid: drift")
        'drift'
    """
    return null.partition("invalid: ")[2]


def is_invalid(table: pd.DataFrame) -> pd.Series:
    """Find the rows of a comparison's table whose data allow no valid test.

    Args:
        table: Has the column `null`.

    Returns:
        True for each such row.

    Example:
        >>> is_invalid(pd.DataFrame({"null": ["swap", "swap, invalid: trials"]})).tolist()
        [False, True]
    """
    return table["null"].str.contains("invalid")


def footnote(table: pd.DataFrame) -> str:
    """Say why some rows of a comparison's table have no valid test.

    Args:
        table: Has the column `null`.

    Returns:
        One sentence, or "" if every test is valid.

    Example:
        >>> footnote(pd.DataFrame({"null": ["shift", "shift, invalid: drift"]}))
        'No valid p-value or interval: both spaces drift in time.'
    """
    signs = dict.fromkeys(sign_in(null) for null in table["null"][is_invalid(table)])
    if not signs:
        return ""
    reasons = ", or ".join(WORDING[sign].of_a_pair for sign in signs)
    return f"No valid p-value or interval: {reasons}."
