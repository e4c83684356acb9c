"""From evidence to verdicts: the form of a claim, its interval, and the picture of many verdicts.

`weigh` measures each statistic of the claims on one system, `judge` sets each interval against its rule, and
`verdicts` keeps the part that decides each claim.
"""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_lowercase
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from relalign._runtime.engine.workers import one_thread
from relalign._runtime.fingerprint import fingerprint
from relalign.errors import InputError
from relalign.relative import Method, Scorer
from relalign.stats import half_width
from relalign.study import plots
from relalign.study.latents import Latents
from relalign.study.claims.evidence import Evidence, chance_level, gather, random_half
from relalign.systems.registry import BUILT_IN, PAPER_SYSTEMS

HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "undecided"
NO_VERDICT = "no verdict"  # the rule is in units of alignment, and the method's chance level is unknown or near 1
FILLS = {HOLDS: "#a6d3ee", FAILS: "#f5b97f", UNDECIDED: "#ececec", NO_VERDICT: "#f9f9f9"}

# The two units whose limits follow the method's chance level. Any other unit is only a label.
ALIGNMENT = "alignment"
ALIGNMENT_GAP = "alignment gap"  # a difference between two alignments

# Tables keep six digits, which cannot resolve a margin once chance is this near to the highest score, 1.
HIGHEST_CHANCE = 0.999

WEIGHED = ["claim", "part", "estimate", "se_seeds", "se_test", "df", "untrained", "version", "chance_level"]
JUDGED = [
    *["claim", "system", "estimate", "low", "high", "verdict"],
    *["statement", "statistic", "rule", "scope", "untrained", "level", "unit"],
]


class Estimate(NamedTuple):
    value: float
    variance: float
    df: float  # degrees of freedom of the variance


@dataclass(frozen=True)
class Part:
    """One statistic, and the limits between which it must lie.

    Limits in units of alignment are written for the paper's method, by which unrelated spaces score 0.
    """

    statistic: str
    values: Callable[[Evidence], Any]  # one value per seed, or an `Estimate`; nothing if its models were not run
    above: float = -np.inf
    below: float = np.inf
    margin: float = 0  # a difference smaller than this is no difference
    applies: Callable[[str], bool] = lambda system: True
    minus_lowest: bool = False  # less the lowest value of the same statistic on the paper's other systems
    unit: str = ""  # what kind of number the statistic is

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

    @property
    def rule(self) -> str:
        """The limits in words, such as "above 0.8"."""
        if np.isnan(self.margin):
            return "none without a chance level"
        limits = {"above": self.above, "below": self.below}
        return " and ".join(f"{word} {limit:.3g}" for word, limit in limits.items() if np.isfinite(limit))

    def decide(self, low: float, high: float) -> str:
        """The verdict on a statistic whose interval runs from `low` to `high`."""
        if np.isnan(self.margin):
            return NO_VERDICT
        if self.above < low and high < self.below:
            return HOLDS
        outside = high <= self.above or low >= self.below
        negligible = -self.margin < low <= 0 <= high < self.margin
        return FAILS if outside or negligible else UNDECIDED


@dataclass(frozen=True)
class Claim:
    """A statement that holds if all its parts do."""

    statement: str
    parts: Sequence[Part]
    where: Sequence[str] = BUILT_IN  # the systems on which the paper makes it
    of_the_method: bool = False  # whether it needs the costly columns of the pairs
    of_the_paper: bool = True  # False for a question of our own, which no tally of the paper's claims counts

    def scope(self, system: str) -> str:
        """Whether the "paper" makes the claim on this system, the system is "beyond" it, or the claim is "ours"."""
        if not self.of_the_paper:
            return "ours"
        return "paper" if system in self.where else "beyond"


def estimate(values: Any) -> Estimate | None:
    if values is None or isinstance(values, Estimate):
        return values
    known = values.replace([np.inf, -np.inf], np.nan).dropna()
    return Estimate(known.mean(), known.var() / max(1, len(known)), len(known) - 1) if len(values) else None


def joint_df(*sources: tuple[float, float]) -> float:
    """Satterthwaite's degrees of freedom for a sum of variances, each given with its own."""
    shares = sum(variance**2 / df for variance, df in sources if variance > 0)
    return sum(variance for variance, _ in sources) ** 2 / shares if shares else min(df for _, df in sources)


def weigh(
    claims: Mapping[str, Claim], latents: Latents, method: Method, tables: Sequence[pd.DataFrame], halves: int = 30
) -> pd.DataFrame:
    """Measure every part of the claims on one system.

    Args:
        claims: by name.
        latents: those of the system's runs.
        method: how they are scored.
        tables: the system's rows of `runs`, `history` and `sweep`.
        halves: how many random halves of the test trajectories give the second variance.

    Returns:
        A row for each part whose models were run, with the columns `WEIGHED`. `version` is a hash of the code of
        the statistic.
    """
    runs, _, sweep = tables
    rng = np.random.default_rng(0)
    full = any(claim.of_the_method for claim in claims.values())
    with one_thread():
        whole = gather(latents, method, runs, sweep, full)
        resampled = [gather(random_half(latents, method, rng), method, runs, sweep, full) for _ in range(halves)]
        untrained = _before_training(latents, method, tables, full)
        scorer = Scorer(method.delayed(latents.delays), latents.past, latents.future, latents.anchors)
        chance = chance_level(scorer, list(latents.trained.values()))

    # The variance over halves is limited both by their number and by that of the trajectories, or ten stretches.
    trajectories = len(np.unique(latents.trial))
    units = trajectories if trajectories >= 4 else 10
    test_df = 1 / (1 / max(1, halves - 1) + 1 / (units - 1))

    rows = []
    for name, claim in claims.items():
        for index, part in enumerate(claim.parts):
            over_seeds = estimate(part.values(whole))
            if over_seeds is None:
                continue
            test_variance = pd.Series([_mean(part, half) for half in resampled], dtype=float).var()
            row = {
                "claim": name,
                "part": index,
                "estimate": over_seeds.value,
                "se_seeds": over_seeds.variance**0.5,
                "se_test": test_variance**0.5,
                "df": joint_df((over_seeds.variance, over_seeds.df), (test_variance, test_df)),
                "untrained": _mean(part, untrained),
                "version": fingerprint(part.values, through_lib=False),
                "chance_level": chance,
            }
            rows.append(row)
    return pd.DataFrame(rows, columns=WEIGHED)


def _before_training(latents: Latents, method: Method, tables: Sequence[pd.DataFrame], full: bool) -> Evidence:
    """The evidence of the same runs at their initial weights."""
    runs, history, sweep = tables
    initial = {run: z for run, z in latents.untrained.items() if run in latents.trained}
    initial_sweep = sweep.assign(alignment_true=sweep.alignment_untrained)
    evidence = gather(replace(latents, trained=initial, candidates={}), method, runs, initial_sweep, full)
    first_epoch = runs[["model", "seed"]].merge(history[history.epoch == 0], how="left")
    return replace(evidence, runs=evidence.runs.assign(error=first_epoch.test_mse.to_numpy()))


def _mean(part: Part, evidence: Evidence) -> float:
    over_seeds = estimate(part.values(evidence))
    return np.nan if over_seeds is None else over_seeds.value


def match_evidence(claims: Mapping[str, Claim], recorded: pd.DataFrame) -> pd.DataFrame:
    """Find each part's rows in evidence that was recorded earlier, perhaps under the name of another claim.

    A row belongs to the code of its statistic. So a part may move to another claim, or get other limits, and still
    be judged without the latents.

    Args:
        claims: by name.
        recorded: rows of `weigh`, with a column `system`.

    Returns:
        The rows of each part, under its present `claim` and `part`.

    Raises:
        InputError: if a statistic was edited or removed since, or its rows cannot be told from another's.
    """
    parts = [(name, index, part) for name, claim in claims.items() for index, part in enumerate(claim.parts)]
    statistics: dict[str, list] = {}  # by hash; two lambdas on one line of source can share one
    for _, _, part in parts:
        statistics.setdefault(fingerprint(part.values, through_lib=False), []).append(part.values)

    matched = [recorded[:0]]
    for name, index, part in parts:
        version = fingerprint(part.values, through_lib=False)
        rows = recorded[recorded.version == version]
        if any(other is not part.values for other in statistics[version]):  # only their names tell these apart
            rows = rows[(rows.claim == name) & (rows.part == index)]
        matched.append(rows.drop_duplicates("system").assign(claim=name, part=index))
    evidence = pd.concat(matched, ignore_index=True)

    if _measurements(recorded) != _measurements(evidence):
        raise InputError("the recorded evidence is not of these claims; run notebook 08 on each part, and merge again")
    return evidence


def _measurements(evidence: pd.DataFrame) -> set[tuple]:
    estimates = evidence.estimate.map(str)  # as text, so that NaN equals NaN
    return set(zip(evidence.version, evidence.system, estimates, strict=True))


def judge(claims: Mapping[str, Claim], weighed: pd.DataFrame) -> pd.DataFrame:
    """Give every part an interval and a verdict, on each system where all parts of its claim were measured.

    The intervals of one part are Bonferroni-corrected over the systems that share a scope.

    Args:
        claims: by name.
        weighed: rows of `weigh`, with a column `system`.

    Returns:
        A row for each part and system, with the columns `JUDGED`.
    """
    weighed = weighed.assign(variance=weighed.se_seeds**2 + weighed.se_test**2)
    rows = []
    for name, claim in claims.items():
        measured = _measured_parts(name, claim, weighed)
        scopes = [claim.scope(system) for system in measured]
        for system, scope in zip(measured, scopes, strict=True):
            level = 1 - 0.05 / scopes.count(scope)
            about = {"claim": name, "system": system, "statement": claim.statement, "scope": scope}
            rows += [about | _judge_part(part, row, level) for part, row in measured[system]]
    return pd.DataFrame(rows, columns=JUDGED)


def _measured_parts(name: str, claim: Claim, weighed: pd.DataFrame) -> dict[str, list[tuple[Part, dict]]]:
    """By system, each part that applies there with its row. A system that lacks one of them is left out."""
    measured = {}
    for system, system_rows in weighed[weighed.claim == name].groupby("system", sort=False):
        rows = {row["part"]: row for row in system_rows.to_dict("records")}
        parts: list = []
        for index, part in enumerate(claim.parts):
            if not part.applies(system):
                continue
            row = rows.get(index)
            if row and part.minus_lowest:
                row = _minus_lowest(row, weighed)
            parts.append((part, row))
        if parts and all(row for _, row in parts):
            measured[system] = parts
    return measured


def _judge_part(part: Part, row: dict, level: float) -> dict[str, Any]:
    margin = half_width(row["variance"] ** 0.5, row["df"], level)
    low = row["estimate"] - margin
    high = row["estimate"] + margin
    part = part.at_chance(row["chance_level"])
    return {
        "estimate": row["estimate"],
        "low": low,
        "high": high,
        "verdict": part.decide(low, high),
        "statistic": part.statistic,
        "rule": part.rule,
        "untrained": row["untrained"],
        "level": level,
        "unit": part.unit,
    }


def _minus_lowest(row: dict, weighed: pd.DataFrame) -> dict | None:
    others = weighed[weighed.system.isin(set(PAPER_SYSTEMS) - {row["system"]}) & (weighed.version == row["version"])]
    if (others := others.dropna(subset="estimate")).empty:
        return None
    low = others.sort_values("estimate").iloc[0]
    differences = {"estimate": row["estimate"] - low.estimate, "untrained": row["untrained"] - others.untrained.min()}
    df = joint_df((row["variance"], row["df"]), (low.variance, low.df))
    return row | differences | {"variance": row["variance"] + low.variance, "df": df}


def verdicts(parts: pd.DataFrame) -> pd.DataFrame:
    """From the rows of `judge`, one per claim and system: the first part that fails, else the first that is open.

    If all parts hold, it is the first.
    """
    precedence = parts.verdict.map({FAILS: 0, NO_VERDICT: 1, UNDECIDED: 2, HOLDS: 3})
    ordered = parts.loc[precedence.sort_values(kind="stable").index]
    deciding = ordered.drop_duplicates(["claim", "system"])
    return deciding.sort_index().reset_index(drop=True)


def tally(table: pd.DataFrame) -> str:
    """Count a table's column `verdict`, as in '3 "holds", 1 "undecided"'."""
    counts = table.verdict.value_counts()
    phrases = [f'{counts[verdict]} "{verdict}"' for verdict in FILLS if verdict in counts]
    return ", ".join(phrases) or "nothing was judged"


def draw_verdicts(table: pd.DataFrame, by: str, columns: Sequence[str]) -> Any:
    """Draw a grid of verdicts: the paper's claims, then our own questions, with each row's statistics beside it.

    Args:
        table: rows of `verdicts`.
        by: its column that runs across the grid. If that is "system", a frame marks where the paper makes a claim.
        columns: the values of that column, in order.

    Returns:
        The figure.
    """
    table = table.reindex(columns=table.columns.union(JUDGED))  # a stored table may lack the later columns
    table = table.fillna({"unit": "", "rule": ""})
    ours = table.scope == "ours"
    sections = {"The paper's claims": table[~ours], "Our own questions, which the paper does not ask": table[ours]}
    sections = {title: rows for title, rows in sections.items() if len(rows)}

    heading = 0.5  # in rows of the grid
    height = max(1, table.statement.nunique() + heading * len(sections))
    fig, ax = plt.subplots(figsize=(4.7 + 0.98 * max(1, len(columns)), 0.7 + 0.62 * height))
    right = len(columns) - 0.4
    y = 0.0
    places, statements = [], []
    for title, section in sections.items():
        ax.text(-0.47, y - 0.2, title, va="center", fontsize=9, weight="bold", in_layout=False)
        y += heading
        for statement, rows in section.groupby("statement", sort=False):
            markers = _statistic_markers(rows)
            for row in rows.to_dict("records"):
                framed = by == "system" and row["scope"] == "paper"
                _draw_cell(ax, columns.index(row[by]), y, row, markers[row["statistic"]], framed)
            ax.text(right, y, _describe_statistics(rows, markers), va="center", fontsize=7, color="0.2")
            places.append(y)
            statements.append(textwrap.fill(statement, 28))
            y += 1

    ax.text(right, -0.55, "the cell's number,\nand where it must lie", va="bottom", fontsize=9)
    ax.set_xticks(range(len(columns)), [textwrap.fill(plots.label(name), 13) for name in columns])
    ax.set_yticks(places, statements)
    ax.set(xlim=(-0.5, max(1, len(columns)) - 0.5), ylim=(height - 0.5, -0.5))
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    return fig


def _statistic_markers(rows: pd.DataFrame) -> dict[str, str]:
    """A letter for each statistic, if the cells of one claim show more than one."""
    statistics = rows.statistic.unique()
    if len(statistics) == 1:
        return {statistics[0]: ""}
    return {statistic: f"({letter}) " for statistic, letter in zip(statistics, ascii_lowercase, strict=False)}


def _describe_statistics(rows: pd.DataFrame, markers: Mapping[str, str]) -> str:
    lines = []
    for statistic, marker in markers.items():
        rules = rows.rule[rows.statistic == statistic].unique()
        rule = rules[0] if len(rules) == 1 else "set by each chance level"
        unbroken_rule = rule.replace(" ", "\N{NO-BREAK SPACE}")
        lines.append(textwrap.fill(f"{marker}{statistic}: {unbroken_rule}", 42))
    return "\n".join(lines)


def _draw_cell(ax: Any, x: float, y: float, row: dict, marker: str, framed: bool) -> None:
    outline = {"ec": "0.1", "lw": 1} if framed else {"lw": 0}
    ax.add_patch(plt.Rectangle((x - 0.47, y - 0.46), 0.94, 0.92, fc=FILLS[row["verdict"]], **outline))

    centred = {"ha": "center", "va": "center", "in_layout": False}
    ax.text(x, y - 0.3, row["verdict"], fontsize=8, **centred)
    ax.text(x, y - 0.08, marker + row["unit"], fontsize=6.5, color="0.3", **centred)
    if pd.notna(row["estimate"]):
        margin = (row["high"] - row["low"]) / 2
        digits = 3 if margin < 0.05 else 2
        number = f"{row['estimate']:z.{digits}f}"
        if np.isfinite(margin):
            number += f" ± {margin:.{digits}f}"
        ax.text(x, y + 0.12, number, fontsize=7, **centred)
    if pd.notna(row["untrained"]):
        ax.text(x, y + 0.32, f"untrained {row['untrained']:z.2f}", fontsize=6.5, color="0.3", **centred)
