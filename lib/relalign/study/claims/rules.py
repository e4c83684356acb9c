"""The form of a claim: a statement, its statistics, and the limits between which each must lie."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from relalign._runtime.fingerprint import fingerprint
from relalign.study.claims.evidence import Evidence
from relalign.systems.registry import BUILT_IN

HOLDS = "holds"
FAILS = "does not hold"
UNDECIDED = "undecided"
NO_VERDICT = "no verdict"  # the rule is in units of alignment, and the method's chance level is unknown or near 1

# The two units whose limits follow the method's chance level. Any other unit is only a label.
ALIGNMENT = "alignment"
ALIGNMENT_GAP = "alignment gap"  # a difference between two alignments

# Tables keep six digits, which cannot resolve a margin once chance is this near to the highest score, 1.
HIGHEST_CHANCE = 0.999


class Estimate(NamedTuple):
    """The value of a statistic, and how much it would vary with other seeds.

    Attributes:
        value: the statistic.
        variance: the square of its standard error.
        df: the degrees of freedom of that variance.

    Example:
        >>> Estimate(value=0.9, variance=0.04, df=4).variance ** 0.5
        0.2
    """

    value: float
    variance: float
    df: float


def estimate(values: pd.Series | Estimate | None) -> Estimate | None:
    """Sum up what a statistic returns.

    Args:
        values: one value for each seed, of which only the finite ones count; or an `Estimate`, which is kept as it is.

    Returns:
        The mean with its variance. None if there are no values, since the statistic's models were not run.

    Example:
        >>> value, variance, df = estimate(pd.Series([1.0, 3.0, np.nan]))
        >>> float(value), float(variance), df
        (2.0, 1.0, 1)
    """
    if values is None or isinstance(values, Estimate):
        return values
    if len(values) == 0:
        return None
    finite = values.replace([np.inf, -np.inf], np.nan).dropna()
    variance_of_the_mean = finite.var() / max(1, len(finite))
    return Estimate(finite.mean(), variance_of_the_mean, df=len(finite) - 1)


@dataclass(frozen=True)
class Part:
    """One statistic of a claim, and the limits between which it must lie.

    Limits in units of alignment are written for the paper's method, by which unrelated spaces score 0.

    Attributes:
        statistic: what is measured, in words.
        values: computes it from one system's `Evidence`: one value for each seed, or an `Estimate`.
        above: the lower limit.
        below: the upper limit.
        margin: a difference that is smaller than this counts as no difference.
        applies: says by a system's name whether the part is judged there.
        minus_lowest: whether to subtract the lowest value of the same statistic on the paper's other systems.
        unit: what kind of number the statistic is.

    Example:
        >>> part = Part("mean alignment", lambda evidence: evidence.pairs.groupby("seed").alignment.mean(), above=0.8)
        >>> part.decide(low=0.85, high=0.95), part.decide(low=0.75, high=0.95)
        ('holds', 'undecided')
    """

    statistic: str
    values: Callable[[Evidence], pd.Series | Estimate | None]
    above: float = -np.inf
    below: float = np.inf
    margin: float = 0
    applies: Callable[[str], bool] = lambda system: True
    minus_lowest: bool = False
    unit: str = ""

    @property
    def version(self) -> str:
        """A hash of the code of `values` and of the functions that it calls. Limits and wording do not enter it."""
        return fingerprint(self.values, through_lib=False)[:16]

    @property
    def rule(self) -> str:
        """The limits in words, such as "above 0.8"."""
        if np.isnan(self.margin):
            return "none without a chance level"
        limits = {"above": self.above, "below": self.below}
        return " and ".join(f"{word} {limit:.3g}" for word, limit in limits.items() if np.isfinite(limit))

    def at_chance(self, chance: float) -> "Part":
        """The same rule for a method whose scores run from `chance` to 1, where the paper's run from 0 to 1.

        Args:
            chance: the method's score between unrelated spaces, or NaN if it is unknown.

        Returns:
            A part with its limits and margin on that scale. They are NaN if there is no such scale.
        """
        if self.unit not in (ALIGNMENT, ALIGNMENT_GAP):
            return self
        span = 1 - chance if chance < HIGHEST_CHANCE else np.nan
        origin = chance if self.unit == ALIGNMENT else 0  # in a difference, the chance level cancels
        above = origin + span * self.above
        below = origin + span * self.below
        return replace(self, above=above, below=below, margin=span * self.margin)

    def decide(self, low: float, high: float) -> str:
        """The verdict on a statistic whose interval runs from `low` to `high`."""
        if np.isnan(self.margin):
            return NO_VERDICT
        if self.above < low and high < self.below:
            return HOLDS
        is_outside = high <= self.above or low >= self.below
        is_negligible = -self.margin < low <= 0 <= high < self.margin
        return FAILS if is_outside or is_negligible else UNDECIDED


@dataclass(frozen=True)
class Claim:
    """A statement that holds if all its parts do.

    Attributes:
        statement: the claim in words.
        parts: its statistics, each with a rule.
        where: the systems on which the paper makes it.
        of_the_method: whether it needs the costly columns of `Evidence.pairs`, on matching and on anchors.
        of_the_paper: False for a question of our own, which no tally of the paper's claims counts.

    Example:
        >>> claim = Claim("MLPs align well", parts=[], where=["lorenz"])
        >>> claim.scope("lorenz"), claim.scope("hopf")
        ('paper', 'beyond')
    """

    statement: str
    parts: Sequence[Part]
    where: Sequence[str] = BUILT_IN
    of_the_method: bool = False
    of_the_paper: bool = True

    def scope(self, system: str) -> str:
        """Whether the "paper" makes the claim on this system, the system is "beyond" it, or the claim is "ours"."""
        if not self.of_the_paper:
            return "ours"
        return "paper" if system in self.where else "beyond"


class Statistics:
    """Some claims, for a result that measures them and does not judge them.

    A result is out of date once a CONSTANT that it uses has changed. This one changes with the code of the statistics
    alone. So evidence outlives an edit to a limit, a name or a wording, and can be judged again without the latents.

    Args:
        claims: by name.

    Example:
        >>> lenient = Statistics({"a": Claim("MLPs align", [Part("alignment", len, above=0.5)])})
        >>> strict = Statistics({"b": Claim("MLPs align well", [Part("alignment", len, above=0.9)])})
        >>> fingerprint(lenient) == fingerprint(strict)
        True
    """

    def __init__(self, claims: Mapping[str, Claim]) -> None:
        self.claims = claims

    def __getstate__(self) -> tuple[list[str], bool]:
        """All that the hash of a result sees of this object."""
        versions = {part.version for claim in self.claims.values() for part in claim.parts}
        needs_costly_columns = any(claim.of_the_method for claim in self.claims.values())
        return sorted(versions), needs_costly_columns
