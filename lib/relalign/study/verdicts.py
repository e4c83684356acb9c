"""From evidence to verdicts: the form of a claim, its interval, and the picture of many verdicts."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import stdtrit

from relalign.data.systems import BUILT_IN, PAPER_SYSTEMS
from relalign.engine.workers import one_thread
from relalign.fingerprint import digest
from relalign.relative import Method
from relalign.study import plots
from relalign.study.latents import Latents
from relalign.study.measures import Evidence, gather, random_half

HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "undecided"
WEIGHED = ["claim", "part", "estimate", "se_seeds", "se_test", "df", "untrained", "version"]
JUDGED = "claim system estimate low high verdict statement statistic rule scope untrained level".split()  # noqa: SIM905


class Estimate(NamedTuple):
    value: float
    variance: float
    df: float  # degrees of freedom of the variance


@dataclass(frozen=True)
class Part:
    """`values` gives one value per seed, or an `Estimate`; nothing if its models were not run."""

    statistic: str
    values: Callable[[Evidence], Any]
    above: float = -np.inf
    below: float = np.inf
    margin: float = 0  # a difference smaller than this is no difference
    applies: Callable[[str], bool] = lambda system: True
    minus_lowest: bool = False  # less the lowest value of the same statistic on the paper's other systems

    @property
    def rule(self) -> str:
        limits = {"above": self.above, "below": self.below}
        return " and ".join(f"{word} {limit:.3g}" for word, limit in limits.items() if np.isfinite(limit))

    def decide(self, low: float, high: float) -> str:
        if self.above < low and high < self.below:
            return HOLDS
        negligible = -self.margin < low <= 0 <= high < self.margin
        return FAILS if high <= self.above or low >= self.below or negligible else UNDECIDED


@dataclass(frozen=True)
class Claim:
    statement: str
    parts: Sequence[Part]
    where: Sequence[str] = BUILT_IN  # the systems on which the paper makes it
    of_the_method: bool = False  # whether it needs the costly columns of the pairs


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
    """A row for each part on one system, from its latents and its rows of `runs`, `history` and `sweep`."""
    (runs, history, sweep), rng = tables, np.random.default_rng(0)
    full = any(claim.of_the_method for claim in claims.values())
    with one_thread():
        whole = gather(latents, method, runs, sweep, full)
        again = [gather(random_half(latents, method, rng), method, runs, sweep, full) for _ in range(halves)]
        before = {run: z for run, z in latents.untrained.items() if run in latents.trained}
        first = sweep.assign(alignment_true=sweep.alignment_untrained)
        control = gather(replace(latents, trained=before, candidates={}), method, runs, first, full)
    start = runs[["model", "seed"]].merge(history[history.epoch == 0], how="left").test_mse.to_numpy()
    control = replace(control, runs=control.runs.assign(error=start))

    trajectories, rows = len(np.unique(latents.trial)), []
    test_df = 1 / (1 / max(1, halves - 1) + 1 / (trajectories - 1 if trajectories >= 4 else 9))
    for name, i, part in ((name, i, part) for name, claim in claims.items() for i, part in enumerate(claim.parts)):
        if found := estimate(part.values(whole)):
            untrained, *values = ((estimate(part.values(e)) or [np.nan])[0] for e in (control, *again))
            test = pd.Series(values, dtype=float).var()
            df = joint_df((found.variance, found.df), (test, test_df))
            rows.append([name, i, found.value, found.variance**0.5, test**0.5, df, untrained, digest(part.values)])
    return pd.DataFrame(rows, columns=WEIGHED)


def judge(claims: Mapping[str, Claim], weighed: pd.DataFrame) -> pd.DataFrame:
    """A row for each part and system. The intervals of one part hold together at 95%, within each scope."""
    weighed, rows = weighed.assign(variance=weighed.se_seeds**2 + weighed.se_test**2), []
    for name, claim in claims.items():
        found: dict[str, list] = {}
        for system, own in weighed[weighed.claim == name].groupby("system", sort=False):
            measured = {row["part"]: row for row in own.to_dict("records")}
            wanted: list = [(p, measured.get(i)) for i, p in enumerate(claim.parts) if p.applies(system)]
            wanted = [(p, _minus_lowest(row, weighed) if row and p.minus_lowest else row) for p, row in wanted]
            if wanted and all(row for _, row in wanted):
                found[system] = wanted
        for system, wanted in found.items():
            level = 1 - 0.05 / sum((other in claim.where) == (system in claim.where) for other in found)
            for part, row in wanted:
                half = stdtrit(row["df"], (1 + level) / 2) * row["variance"] ** 0.5
                value, half = row["estimate"], np.nan_to_num(half, nan=np.inf, posinf=np.inf)
                interval, scope = (value - half, value + half), "paper" if system in claim.where else "beyond"
                words = [part.decide(*interval), claim.statement, part.statistic, part.rule, scope]
                rows.append([name, system, value, *interval, *words, row["untrained"], level])
    return pd.DataFrame(rows, columns=JUDGED)


def _minus_lowest(row: dict, weighed: pd.DataFrame) -> dict | None:
    others = weighed[weighed.system.isin(set(PAPER_SYSTEMS) - {row["system"]}) & (weighed.version == row["version"])]
    if (others := others.dropna(subset="estimate")).empty:
        return None
    low = others.sort_values("estimate").iloc[0]
    differences = {"estimate": row["estimate"] - low.estimate, "untrained": row["untrained"] - others.untrained.min()}
    df = joint_df((row["variance"], row["df"]), (low.variance, low.df))
    return row | differences | {"variance": row["variance"] + low.variance, "df": df}


def verdicts(parts: pd.DataFrame) -> pd.DataFrame:
    """A row per claim and system: the first part that fails, else the first undecided, else the first."""
    order = parts.verdict.map({FAILS: 0, UNDECIDED: 1, HOLDS: 2}).sort_values(kind="stable").index
    return parts.loc[order].drop_duplicates(["claim", "system"]).sort_index().reset_index(drop=True)


def draw_verdicts(table: pd.DataFrame, by: str, columns: Sequence[str]) -> Any:
    """Claims against the values of the column `by`. A frame marks where the paper makes the claim."""
    fills, statements = {HOLDS: "#a6d3ee", FAILS: "#f5b97f", UNDECIDED: "#ececec"}, list(table.statement.unique())
    fig, ax = plt.subplots(figsize=(max(6, 2.7 + 0.98 * len(columns)), 0.9 + 0.56 * len(statements)))
    style: dict = {"ha": "center", "va": "center", "in_layout": False}
    for row in table.to_dict("records"):
        x, y, half = columns.index(row[by]), statements.index(row["statement"]), (row["high"] - row["low"]) / 2
        frame = {"ec": "0.1", "lw": 1} if row.get("scope") == "paper" and by == "system" else {"lw": 0}
        ax.add_patch(plt.Rectangle((x - 0.47, y - 0.45), 0.94, 0.9, fc=fills[row["verdict"]], **frame))
        digits = 3 if half < 0.05 else 2
        ax.text(x, y - 0.25, row["verdict"], fontsize=8, **style)
        if pd.notna(row["estimate"]):
            number = f"{row['estimate']:z.{digits}f}" + f" ± {half:.{digits}f}" * bool(np.isfinite(half))
            ax.text(x, y + 0.03, number, fontsize=7, **style)
        if pd.notna(row.get("untrained")):
            ax.text(x, y + 0.28, f"untrained {row['untrained']:z.2f}", fontsize=6.5, color="0.3", **style)
    ax.set_xticks(range(len(columns)), [textwrap.fill(plots.label(name), 13) for name in columns])
    ax.set_yticks(range(len(statements)), [textwrap.fill(text, 38) for text in statements])
    ax.set(xlim=(-0.5, max(len(columns), 1) - 0.5), ylim=(max(len(statements), 1) - 0.5, -0.5))
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    return fig
