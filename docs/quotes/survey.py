"""The survey of chaotic flows, in docs/findings.md and docs/survey.md.

A statistic with an interval is computed by the function of the notebook that reports it, so that the two agree.
"""

import numpy as np
import pandas as pd

from quotes.published import AUTHORS_RATE, networks, notebook
from quotes.writing import require
from relalign._runtime.results.folder import published
from relalign.relative import PAPER_METHOD


def table(name: str) -> pd.DataFrame:
    """A published table as the notebooks read it, since their functions are called on it here."""
    return published().table(name)


def _reservoirs() -> pd.DataFrame:
    return table("survey").query("model == 'esn'")


def why_a_survey() -> str:
    runs = networks("runs")
    limit = 4e-5
    is_solved = runs.linear_mse < limit
    is_worse = runs.test_mse > runs.linear_mse
    require(is_solved.any(), "A linear map of the window nearly solves some of the study's systems")

    surveyed = networks("survey")
    beats_linear = np.log(surveyed.linear_mse / surveyed.test_mse).groupby(surveyed.system).mean() > 0
    return f"""
        A linear map of the window nearly solves {runs.system[is_solved].nunique()} of the study's systems, with an
        error below {limit:g}. They account for {(is_worse & is_solved).sum()} of the {is_worse.sum()} runs that
        forecast worse than such a map, and Lorenz for {is_worse[runs.system == "lorenz"].sum()}. So
        [the survey](survey.md) trains an MLP, a GRU, a transformer and the ESN to forecast one Lyapunov time, on
        {len(beats_linear)} flows of the dysts catalogue. The networks beat a linear map on {beats_linear.sum()} of
        them. Intervals are over flows.
    """


def moving_apart() -> str:
    flows = networks("survey").groupby("system").mean(numeric_only=True)
    means = flows.mean()
    rose = flows.alignment_models > flows.alignment_models_untrained
    require(means.alignment_models < means.alignment_models_untrained, "The networks move apart")

    rates = table("rates")
    slow_flows = rates[rates.rate == AUTHORS_RATE].groupby("system").mean(numeric_only=True)
    rose_slowly = slow_flows.alignment_models > slow_flows.alignment_models_untrained
    require(rose_slowly.mean() > 0.5, "largely because of the learning rate")

    by_rate = rates.groupby("rate").mean(numeric_only=True)
    require(
        (by_rate.knn_models > by_rate.knn_models_untrained).all() and means.knn_models > means.knn_models_untrained,
        "Their share of mutual nearest neighbours rises at every rate",
    )
    on_the_same_flows = flows.loc[slow_flows.index].mean()
    for score in ("alignment_models", "knn_models"):
        require(
            by_rate[score].max() < on_the_same_flows[f"{score}_random"] and means[score] < means[f"{score}_random"],
            "At no rate does either score reach that of random projections",
        )
    return f"""
        - **The networks move apart in this picture, largely because of [the learning rate](#the-learning-rate).** At
          the tuned rates, training takes the paper's score between networks from
          {means.alignment_models_untrained:.2f} to {means.alignment_models:.2f}, and raises it on {rose.sum()} of
          {len(rose)} flows. At rates near {AUTHORS_RATE:g} it raises it on {rose_slowly.sum()} of {len(rose_slowly)}.
          Their share of mutual nearest neighbours rises at every rate, and from {means.knn_models_untrained:.2f} to
          {means.knn_models:.2f} at the tuned ones. At no rate does either score reach that of random projections,
          {means.alignment_models_random:.2f} and {means.knn_models_random:.2f}.
    """


def skill_or_difficulty() -> str:
    survey = notebook("14")
    trends = survey.trends(survey.by_flow(table("survey"))).loc["the study's score"]
    skill = trends.loc["skill"]
    difficulty = trends.loc["difficulty"]
    require(trends.plain.idxmax() != trends.estimate.idxmax(), "What that change goes with depends on the analysis")
    return f"""
        - **What that change goes with depends on the analysis.** Its plain rank correlation is {skill.plain:.2f} with
          skill (the factor by which the networks beat a linear map) and {difficulty.plain:.2f} with difficulty (that
          map's error). Given the untrained score, it is {skill.estimate:.2f} [{skill.low:.2f}, {skill.high:.2f}] with
          skill and {difficulty.estimate:.2f} [{difficulty.low:.2f}, {difficulty.high:.2f}] with difficulty.
    """


def claims_carried_over() -> str:
    claims = notebook("08").CLAIMS
    carried_over = notebook("14e").carried_over
    evidence = (table("survey"), table("survey_pairs"), PAPER_METHOD)
    verdicts = carried_over(claims, *evidence, with_untrained=False)
    theirs = verdicts[verdicts.of_the_paper]
    ours = verdicts[~verdicts.of_the_paper]
    holding = theirs[theirs.verdict == "holds"]
    met_untrained = carried_over({name: claims[name] for name in holding.index}, *evidence).met_untrained
    return f"""
        - **Of the paper's {len(theirs)} claims about models, {len(holding)} carry over**, and untrained models already
          meet the rules of {met_untrained.sum()} of these. Of our {len(ours)} stricter questions about
          models, {(ours.verdict == "holds").sum()} hold.
    """


def dynamics() -> str:
    predictions = notebook("14b").predictions(table("dynamics").dropna(subset="model"))
    by_alignment = predictions.xs("alignment with the state", level=1)
    by_error = predictions.xs("low error", level=1)
    require(set(by_alignment.verdict) == {"does not hold"}, "alignment with the state does not predict")
    require(set(by_error.verdict) == {"holds"}, "Low error does")

    three_values = "{:.2f}, {:.2f} and {:.2f}"
    return f"""
        - **Aligned geometry does not mean the same dynamics.** Given the family and the error, alignment with the state
          does not predict a closed loop's distance from the true flow in Lyapunov exponent, distribution or DSA
          (correlations of {three_values.format(*by_alignment.estimate)}). Low error does
          ({three_values.format(*by_error.estimate)}; [the figure](../figures/dynamics.png)).
    """


def intervention() -> str:
    runs = table("intervention")
    require(not runs.diverged.any(), "means over all flows, with no word of diverged runs")
    alignment = runs.groupby("loss").plain.mean()
    moved = alignment - alignment.mse
    require(moved.raise_plain > 0 > moved.lower_plain, "a loss that raises alignment, and one that lowers it")

    log_error = np.log(runs.test_mse).groupby(runs.loss).mean()
    factor = np.exp(log_error - log_error.mse)
    shuffled_factor = max(factor.shuffled_plain, factor.shuffled_whitened)
    require(min(factor.raise_plain, factor.raise_whitened) >= 1, "More alignment does not buy accuracy")
    return f"""
        - **More alignment does not buy accuracy.** On {runs.system.nunique()} flows, a loss that raises alignment with
          the state by {moved.raise_plain:.2f} gives {factor.raise_plain:.1f} times the error, and one that lowers it by
          {-moved.lower_plain:.2f} gives {factor.lower_plain:.1f} times. A loss that raises or lowers the whitened score
          gives {factor.raise_whitened:.1f} and {factor.lower_whitened:.1f} times, and one with a shuffled target
          {shuffled_factor:.1f} times ([the figure](../figures/intervention.png)).
    """


def limits() -> str:
    runs = networks("survey")
    require((runs.groupby("model").choices.nunique() == 1).all(), "one setting each for all flows")
    return f"""
        The last four findings are for the tuned rates alone; we added the check of the rate after seeing the first
        flows. The networks are small, with {runs.seed.nunique()} seeds, {runs.max_steps.iloc[0]:,} steps and one
        setting each for all flows, many of which are relatives. {reservoirs()}
    """


def reservoirs() -> str:
    runs = _reservoirs()
    alignment = f"{runs.alignment_true.mean():.2f} over all {runs.system.nunique()} flows"
    about_alignment = f"The ESN's alignment with the state needs no fit, and is {alignment}."
    if not runs.scored.all():
        about_alignment = f"Failed fits enter no other finding. {about_alignment}"
    is_lost = runs.groupby("system").diverged.all()
    failures = f"{runs.diverged.sum()} of the ESN's {len(runs)} fits failed"
    if not is_lost.any():
        return f"{failures}. {about_alignment}"

    network_runs = networks("survey")
    error = network_runs.groupby(network_runs.system.map(is_lost)).test_mse.median()
    return (
        f"{failures}, and on {is_lost.sum()} flows all did. The networks' median error is {error[True]:.3f} there, and "
        f"{error[False]:.3f} elsewhere. {about_alignment}"
    )


def findings() -> str:
    dropped = table("survey_flows").dropped.count()
    return f"""
        Its results are among [the findings](findings.md#across-a-hundred-chaotic-flows), and notebook 14 names the
        {dropped} flows that were dropped.
    """


def learning_rates() -> str:
    tuned = networks("survey").drop_duplicates(["model", "lr"])
    rates = ", ".join(f"{row.lr:g} for `{row.model}`" for row in tuned.itertuples())
    gains = notebook("14d").gain_by_rate(table("rates"), "alignment").mean()
    gain_at_each_rate = ", ".join(f"{gain:+z.2f} at {rate:g}" for rate, gain in gains.items())
    return f"""
        The learning rates are {rates}; [the authors'](protocol.md#the-authors-settings) median is {AUTHORS_RATE:g}. In
        notebook 14d, training changes the paper's score between networks by {gain_at_each_rate}.
    """
