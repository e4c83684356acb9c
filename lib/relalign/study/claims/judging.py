"""From measured statistics to verdicts. Nothing here needs the latents."""

from collections.abc import Mapping

import pandas as pd

from relalign.errors import InputError
from relalign.stats import half_width
from relalign.study.claims.rules import FAILS, HOLDS, NO_VERDICT, UNDECIDED, Claim, Part
from relalign.study.claims.weighing import joint_df
from relalign.systems.registry import PAPER_SYSTEMS

JUDGED = [
    "claim", "system", "estimate", "low", "high", "verdict", "statement", "statistic", "rule", "scope", "untrained",
    "level", "unit",
]  # fmt: skip
PRECEDENCE = {FAILS: 0, NO_VERDICT: 1, UNDECIDED: 2, HOLDS: 3}  # the part with the lowest decides its claim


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
        InputError: if a statistic was edited or removed since.

    Example:
        >>> part = Part("alignment", len, above=0.8)
        >>> recorded = pd.DataFrame([{"claim": "old name", "part": 1, "system": "hopf", "version": part.version}])
        >>> match_evidence({"new name": Claim("", [part])}, recorded)[["claim", "part", "system"]].values.tolist()
        [['new name', 0, 'hopf']]
    """
    tables = [recorded[:0]]
    for name, claim in claims.items():
        for index, part in enumerate(claim.parts):
            rows = recorded[recorded.version == part.version]
            rows = rows.drop_duplicates("system")  # two parts may have shared a statistic
            tables.append(rows.assign(claim=name, part=index))
    matched = pd.concat(tables, ignore_index=True)

    unmatched = recorded[~recorded.version.isin(matched.version)]
    if len(unmatched):
        cause = f"the evidence on {unmatched.claim.iloc[0]} is of a statistic that these claims do not have"
        raise InputError(f"{cause}; run notebook 08 where the latents are, and if the study has parts, merge again")
    return matched


def judge(claims: Mapping[str, Claim], weighed: pd.DataFrame) -> pd.DataFrame:
    """Give every part an interval and a verdict, on each system where all parts of its claim were measured.

    The intervals of one part are Bonferroni-corrected over the systems that share a scope.

    Args:
        claims: by name.
        weighed: rows of `weigh`, with a column `system`.

    Returns:
        A row for each part and system, with the columns `JUDGED`.

    Example:
        >>> claims = {"mine": Claim("RNNs align well", [Part("alignment", len, above=0.8)])}
        >>> row = {"claim": "mine", "part": 0, "system": "hopf", "untrained": 0.5, "chance_level": 0}
        >>> row |= {"estimate": 0.9, "se_seeds": 0.03, "se_test": 0.04, "df": 1000}
        >>> judge(claims, pd.DataFrame([row]))[["low", "high", "verdict"]].round(3)
             low   high verdict
        0  0.802  0.998   holds
    """
    weighed = weighed.assign(variance=weighed.se_seeds**2 + weighed.se_test**2)
    rows = []
    for name, claim in claims.items():
        measured = _measured_parts(name, claim, weighed)
        scopes = [claim.scope(system) for system in measured]
        for system, scope in zip(measured, scopes, strict=True):
            level = 1 - 0.05 / scopes.count(scope)
            labels = {"claim": name, "system": system, "statement": claim.statement, "scope": scope}
            for part, measurement in measured[system]:
                rows.append(labels | _judge_part(part, measurement, level))
    return pd.DataFrame(rows, columns=JUDGED)


def verdicts(parts: pd.DataFrame) -> pd.DataFrame:
    """Keep the part that decides each claim: the first that fails, else the first that is open, else the first.

    Args:
        parts: rows of `judge`.

    Returns:
        One of those rows for each claim and system.

    Example:
        >>> parts = pd.DataFrame({"claim": "mine", "system": "hopf", "verdict": [HOLDS, FAILS, UNDECIDED]})
        >>> verdicts(parts).verdict.tolist()
        ['does not hold']
    """
    precedence = parts.verdict.map(PRECEDENCE)
    ordered = parts.loc[precedence.sort_values(kind="stable").index]
    deciding = ordered.drop_duplicates(["claim", "system"])
    return deciding.sort_index().reset_index(drop=True)


def tally(table: pd.DataFrame) -> str:
    """Count some verdicts.

    Args:
        table: any table with a column `verdict`.

    Returns:
        The counts in words.

    Example:
        >>> print(tally(pd.DataFrame({"verdict": [HOLDS, UNDECIDED, HOLDS]})))
        2 "holds", 1 "undecided"
    """
    counts = table.verdict.value_counts()
    order = (HOLDS, FAILS, UNDECIDED, NO_VERDICT)
    phrases = [f'{counts[verdict]} "{verdict}"' for verdict in order if verdict in counts]
    return ", ".join(phrases) or "nothing was judged"


def _measured_parts(name: str, claim: Claim, weighed: pd.DataFrame) -> dict[str, list[tuple[Part, dict]]]:
    """By system, each part that applies there with its row. A system that lacks one of them is left out."""
    measured = {}
    for system, system_rows in weighed[weighed.claim == name].groupby("system", sort=False):
        row_of_part = {row["part"]: row for row in system_rows.to_dict("records")}
        parts: list = []
        for index, part in enumerate(claim.parts):
            if not part.applies(system):
                continue
            row = row_of_part.get(index)
            if row is not None and part.minus_lowest:
                row = _minus_lowest(row, weighed)
            parts.append((part, row))
        if parts and all(row is not None for _, row in parts):
            measured[system] = parts
    return measured


def _minus_lowest(row: dict, weighed: pd.DataFrame) -> dict | None:
    """A row less the lowest value of its statistic on the paper's other systems. None if there is no other."""
    on_another_system = weighed.system.isin(PAPER_SYSTEMS) & (weighed.system != row["system"])
    others = weighed[on_another_system & (weighed.version == row["version"])].dropna(subset="estimate")
    if others.empty:
        return None
    lowest = others.sort_values("estimate").iloc[0]
    return row | {
        "estimate": row["estimate"] - lowest.estimate,
        "untrained": row["untrained"] - others.untrained.min(),
        "variance": row["variance"] + lowest.variance,
        "df": joint_df((row["variance"], row["df"]), (lowest.variance, lowest.df)),
    }


def _judge_part(part: Part, row: dict, level: float) -> dict:
    """The interval of one measured part, and its verdict."""
    half = half_width(row["variance"] ** 0.5, row["df"], level)
    low = row["estimate"] - half
    high = row["estimate"] + half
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
