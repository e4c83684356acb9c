"""The README's verdicts on the paper's claims, and those of docs/findings.md on our own questions."""

import pandas as pd

from quotes.published import table
from quotes.writing import in_words, markdown_table, require

VERDICTS = ("holds", "does not hold", "undecided")
ON_THE_METHOD = ("relative_better", "anchors_settle", "disjoint_zero")


def _counts(claims: pd.DataFrame) -> list[int]:
    """How many rows hold, do not hold and are undecided."""
    return [(claims.verdict == verdict).sum() for verdict in VERDICTS]


def _tally(claims: pd.DataFrame) -> str:
    """The counts as a cell, such as "1 / 0 / 2". It is empty without rows."""
    if claims.empty:
        return ""
    return " / ".join(map(str, _counts(claims)))


def totals() -> str:
    claims = table("claims")
    of_the_paper = claims[claims.scope == "paper"]
    holding, failing, undecided = _counts(of_the_paper)
    holding_on_the_method, _, _ = _counts(of_the_paper[of_the_paper.claim.isin(ON_THE_METHOD)])

    central = claims.set_index(["claim", "system"]).loc["error_across", "lorenz"]
    require(central.verdict == "holds", "The paper's central result replicates on Lorenz")
    return f"""
        Each claim has [a rule that could fail](docs/claims.md), and gets a verdict on each system. Where the paper
        makes its claims, **{holding} verdicts hold, {failing} do not, and {undecided} are undecided**. The last
        {in_words(len(ON_THE_METHOD))} claims supply {holding_on_the_method} of those that hold. The paper's central
        result replicates on Lorenz: the rank correlation between a model's alignment and its error is
        {central.estimate:.2f}, with an interval from {central.low:.2f} to {central.high:.2f}, and the models' alignment
        before training gives {central.untrained:.2f}. The table counts systems as *holds / does not
        hold / undecided*, and [the figure](figures/claims.png) has every estimate.
    """


def claims_table() -> str:
    rows = []
    for statement, claim in table("claims").query("scope != 'ours'").groupby("statement", sort=False):
        rows.append([statement, _tally(claim[claim.scope == "paper"]), _tally(claim[claim.scope == "beyond"])])
    return markdown_table(["the paper's claim", "where the paper makes it", "on other systems"], rows)


def our_questions() -> str:
    count = table("claims").query("scope == 'ours'").statement.nunique()
    return f"""
        We also ask {in_words(count)} stricter questions, which the paper does not. We set them apart from its claims
        after seeing the results, and they count neither for it nor against it.
    """


def questions_table() -> str:
    questions = table("claims").query("scope == 'ours'").groupby("statement", sort=False)
    rows = [[statement, _tally(answers)] for statement, answers in questions]
    return markdown_table(["our question", "answers"], rows)
