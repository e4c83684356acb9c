"""The verdicts on the paper's claims, how they stand up to other choices, and those on our own questions."""

import textwrap

import pandas as pd

from quotes.published import AUTHORS_RATE, link_with_error, table
from quotes.writing import in_words, markdown_table, require
from relalign.models import family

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
    of_the_paper = table("claims").query("scope == 'paper'")
    holding, failing, undecided = _counts(of_the_paper)
    on_the_models = _tally(of_the_paper[~of_the_paper.claim.isin(ON_THE_METHOD)])

    other_ways = table("choice_verdicts").query("claim == 'error_across' and verdict == 'holds'")
    systems_holding = other_ways.groupby("condition").size()
    link = link_with_error().correlation["the study"]
    return f"""
        Each claim is [tested](docs/claims.md) on [each system](figures/claims.png), with both pendulums.
        Where the paper makes its claims, **{holding} verdicts hold, {failing} do not, and {undecided} are undecided**,
        or {on_the_models} without the table's last {in_words(len(ON_THE_METHOD))} rows, which only check the method.
        Its [central claim](docs/findings.md#the-central-claim), that models which align better with the true system err
        less, holds on {systems_holding["the study"]} systems, and on {systems_holding["fixed rate"]} at the authors'
        typical learning rate. On Lorenz that rank correlation is {link["last state"]:.2f}, or
        {link["time average"]:.2f} if the ESN's latent is read as in their code. The table counts systems as
        *holds / does not hold / undecided*; [other readings](docs/findings.md#other-readings-of-the-paper) of the paper
        change some counts.
    """


def claims_table() -> str:
    outcomes = _outcomes()
    is_reversed = outcomes.outcome == "depends on a choice"
    reversals = is_reversed.groupby(outcomes.statement).sum()
    rows = []
    for statement, claim in table("claims").query("scope != 'ours'").groupby("statement", sort=False):
        as_made, elsewhere = (_tally(claim[claim.scope == scope]) for scope in ("paper", "beyond"))
        rows.append([statement, as_made, reversals[statement], elsewhere])
    reversed_by = "of those, reversed by [the rate or the scaling](docs/findings.md#which-verdicts-depend-on-a-choice)"
    return markdown_table(["the paper's claim", "where the paper makes it", reversed_by, "on other systems"], rows)


def central_claim() -> str:
    claims = table("claims").set_index(["claim", "system"])
    central = claims.loc["error_across", "lorenz"]
    given_untrained = claims.loc["error_given_untrained", "lorenz"]
    require(central.verdict == given_untrained.verdict == "holds", "holds on Lorenz, and part of the link remains")
    require(claims.verdict["error_across", "logistic_map"] == "holds", "One of the systems is the logistic map")

    runs = table("runs").query("system == 'lorenz'")
    within = [_error_correlation(rows) for name, rows in runs.groupby(runs.model.map(family)) if name != "esn"]
    require(min(within) > central.high / 2, "mostly an order of the families")
    link = link_with_error().correlation
    return f"""
        The paper's central claim is that models which align better with the true system err less. On Lorenz the rank
        correlation over models is {central.estimate:.2f} [{central.low:.2f}, {central.high:.2f}], so it holds. But:

        - It is mostly an order of the families. Among the models of one family it is {min(within):.2f} to
          {max(within):.2f}; without the ESN it is still {_error_correlation(runs[runs.model != "esn"]):.2f}.
        - The alignment before training predicts the error as well, at {central.untrained:.2f}. Given that, a link of
          {given_untrained.estimate:.2f} remains.
        - It turns on two choices of the authors' code. With the ESN's latent averaged over the window, it is
          {link["the study", "time average"]:.2f}. With teacher forcing it is
          {link["teacher forcing", "last state"]:.2f}, and with both {link["teacher forcing", "time average"]:+.2f},
          though a forced transformer's error is that of an easier task.
        - One of the other systems on which it holds is the logistic map, whose true system is only a sign.
    """


def _error_correlation(runs: pd.DataFrame) -> float:
    """The rank correlation of alignment and error over some models of one system, as a mean over seeds."""
    by_seed = [rows.alignment_true.corr(rows.test_mse, "spearman") for _, rows in runs.groupby("seed")]
    return pd.Series(by_seed).mean()


def other_readings() -> str:
    claims = table("claims").query("scope != 'ours'")
    accurate = claims[claims.claim == "transformers_accurate"]
    least = claims[claims.claim == "transformers_least"]
    on_lorenz = table("claim_parts").query("claim == 'transformers_accurate' and system == 'lorenz'")
    against_mlps = on_lorenz.statistic.str.contains("MLPs")
    require(list(on_lorenz.verdict == "holds") == list(against_mlps), "they beat the MLPs but do not rival the RNNs")
    require((accurate.verdict == "holds").mean() > 0.5, "which bears the paper out")

    candidates = table("sweep").query("system == 'lorenz' and not diverged")
    pooled = candidates.alignment_true.corr(candidates.val_mse, "spearman")
    within = [rows.alignment_true.corr(rows.val_mse, "spearman") for _, rows in candidates.groupby("model")]
    require(pooled < 0, "has the paper's sign")

    as_made = claims[claims.scope == "paper"]
    is_repeated = as_made.claim.isin(["anchors_settle", "disjoint_zero"]) & (as_made.system != "lorenz")
    is_not_drawn = (as_made.claim == "relative_better") & (as_made.system == "logistic_map")
    return f"""
        - That transformers "frequently" beat MLPs and "often" rival RNNs stands in a paragraph about Lorenz, where they
          beat the MLPs but do not rival the RNNs. Over all systems it is {_tally(accurate)}, which bears the paper out.
        - That transformers align least stands in the abstract too, with no system. Over all it is {_tally(least)}.
        - The paper links alignment and error within "several" architectures, and our rule takes the mean of all. On
          Lorenz {sum(rho < 0 for rho in within)} of the {len(within)} have its sign, and so do all the sweep's
          candidates together ({pooled:.2f}).
        - The paper names no system for its two claims on anchors, and its Figure 1 leaves out the logistic map. We
          count every system, and both pendulums. Counting those two claims on Lorenz alone, and Figure 1's without the
          map, the total is {_tally(as_made[~is_repeated & ~is_not_drawn])}.
    """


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
