"""The verdicts on the paper's claims, how they stand up to other choices, and those on our own questions."""

import textwrap

import pandas as pd

from quotes.published import AUTHORS_RATE, table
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


def _outcomes() -> pd.DataFrame:
    """A row for each claim and system where the paper makes it, with its `outcome` over four ways of asking."""
    return table("choice_verdicts").query("scope == 'paper' and condition == 'the study'")


def totals() -> str:
    claims = table("claims")
    of_the_paper = claims[claims.scope == "paper"]
    holding, failing, undecided = _counts(of_the_paper)
    holding_on_the_method, _, _ = _counts(of_the_paper[of_the_paper.claim.isin(ON_THE_METHOD)])

    central = claims.set_index(["claim", "system"]).loc["error_across", "lorenz"]
    require(central.verdict == "holds", "The paper's central result replicates on Lorenz")
    require(central.untrained <= central.estimate, "the untrained models' alignment predicts the error as well")
    other_ways = table("choice_verdicts").query("claim == 'error_across' and verdict == 'holds'")
    systems_holding = other_ways.groupby("condition").size()
    return f"""
        Each claim has [a rule that could fail](docs/claims.md), and gets a verdict on each system. Where the paper
        makes its claims, counting both pendulums, **{holding} verdicts hold, {failing} do not, and {undecided} are
        undecided**; the last {in_words(len(ON_THE_METHOD))} claims supply {holding_on_the_method} of those that hold.
        Its central result replicates on Lorenz: models that align better with the true system err less (rank
        correlation {central.estimate:.2f}, from {central.low:.2f} to {central.high:.2f}), although their alignment
        before training predicts that as well ({central.untrained:.2f}). That result holds on
        {systems_holding["the study"]} systems, and on {systems_holding["fixed rate"]} at the authors' typical learning
        rate. The table counts systems as *holds / does not hold / undecided*, and then those on which
        [another rate or scaling](docs/findings.md#which-verdicts-depend-on-a-choice) reverses the verdict.
        [The figure](figures/claims.png) has every estimate.
    """


def claims_table() -> str:
    outcomes = _outcomes()
    is_reversed = outcomes.outcome == "depends on a choice"
    reversals = is_reversed.groupby(outcomes.statement).sum()
    rows = []
    for statement, claim in table("claims").query("scope != 'ours'").groupby("statement", sort=False):
        tallies = [_tally(claim[claim.scope == scope]) for scope in ("paper", "beyond")]
        rows.append([statement, tallies[0], tallies[1], reversals[statement] or ""])
    return markdown_table(["the paper's claim", "where the paper makes it", "on other systems", "reversible"], rows)


def under_other_choices() -> str:
    counts = _outcomes().outcome.value_counts()
    decided = counts[["holds every way", "fails every way", "depends on a choice"]]
    changes = table("choice_verdicts").query("scope == 'paper'")
    fewer_seeds = changes[changes.condition == "fewer seeds"]
    require((fewer_seeds.change != "reversed").all(), "Five seeds alone reverse none")

    reversals = changes[changes.change == "reversed"]
    in_the_study = changes[changes.condition == "the study"].set_index(["claim", "system"]).small
    is_slight = reversals.small | reversals.join(in_the_study, on=["claim", "system"], rsuffix="_before").small_before
    slight = is_slight.groupby([reversals.claim, reversals.system]).all().sum()
    return f"""
        Every claim is asked four ways: at the tuned learning rates or at {AUTHORS_RATE:g}, and with features that are
        z-scored, as in the paper, or only centred. Of the {counts.sum()} verdicts where the paper makes its claims,
        **{decided.iloc[0]} hold every way, {decided.iloc[1]} fail every way, and {decided.iloc[2]} hold one way and
        fail another**. The other {counts.sum() - decided.sum()} are undecided at least once. In {slight} of the
        {decided.iloc[2]}, the difference is too small to matter on one side of the reversal or the other.
        The fixed rate has five seeds, and five seeds alone reverse none.
    """


def _count_both_ways(verdicts: pd.DataFrame) -> int:
    """How many claims, on how many systems, hold under one of these measures and fail under another."""
    given = verdicts.groupby(["claim", "system"]).verdict.agg(set)
    return sum({"holds", "does not hold"} <= seen for seen in given)


def families_under_other_measures() -> str:
    verdicts = table("measure_verdicts").query("scope == 'paper'")
    measures = {"cosine": "the paper's score", "sensitivity": "`sensitivity`", "forecast": "`forecast`"}
    rows = []
    for statement, claim in verdicts.groupby("statement", sort=False):
        rows.append([statement, *(_tally(claim[claim.measure == measure]) for measure in measures)])

    by_forecast = verdicts[verdicts.measure == "forecast"]
    of_latents = verdicts[~verdicts.measure.isin(["pullback", "sensitivity", "forecast"])]
    scores = table("measure_pairs").query("a != b").groupby("measure")[["untrained", "score"]].mean()
    sensitivity = scores.loc["sensitivity"]
    require(sensitivity.score < scores.score["cosine"] - 0.2, "the RNNs' limit of 0.8 is a much harder one there")
    summary = f"""
        By their forecasts, two models align at {scores.score["forecast"]:.2f} on average, and
        {by_forecast.small.sum()} of the {len(by_forecast)} verdicts rest on a difference that is too small to matter.
        By `sensitivity` they align at {sensitivity.score:.2f}, and at {sensitivity.untrained:.2f} before training, so
        the RNNs' limit of 0.8 is a much harder one there. Over [all ten measures](../figures/measures.png),
        {_count_both_ways(verdicts)} verdicts hold under one and fail under another;
        {_count_both_ways(verdicts[~verdicts.small])} do if differences too small to matter are left out, and
        {_count_both_ways(of_latents)} among the seven measures that read the latent alone.
    """
    return markdown_table(["the paper's claim", *measures.values()], rows) + "\n\n" + textwrap.dedent(summary)


def our_questions() -> str:
    count = table("claims").query("scope == 'ours'").statement.nunique()
    return f"""
        We also ask {in_words(count)} stricter questions, which the paper does not. We set them apart from its claims
        after seeing the results of a first study, and they count neither for it nor against it.
    """


def questions_table() -> str:
    questions = table("claims").query("scope == 'ours'").groupby("statement", sort=False)
    rows = [[statement, _tally(answers)] for statement, answers in questions]
    return markdown_table(["our question", "answers"], rows)
