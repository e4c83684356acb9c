"""The survey of chaotic flows, in the README and docs/survey.md.

A statistic with an interval is computed by the function of the notebook that reports it, so that the two agree.
"""

import numpy as np
import pandas as pd

from quotes.published import AUTHORS_RATE, networks, notebook, table
from quotes.writing import require
from relalign.relative import PAPER_METHOD


def _reservoirs() -> pd.DataFrame:
    return table("survey").query("model == 'esn'")


def _errors_where_the_esn_is_missing() -> tuple[float, float]:
    """The networks' median test error on the flows where every ESN diverged, and on the other flows."""
    is_missing = _reservoirs().groupby("system").diverged.all()
    require(is_missing.any(), "the ESN is missing on some flows")
    runs = networks("survey")
    error = runs.groupby(runs.system.map(is_missing)).test_mse.median()
    require(error[True] > error[False], "the ESN is missing on the harder flows")
    return error[True], error[False]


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
        [the survey](docs/survey.md) trains an MLP, a GRU, a transformer and the ESN to forecast one Lyapunov time, on
        {len(beats_linear)} flows of the dysts catalogue. The networks beat a linear map on {beats_linear.sum()} of
        them. Intervals are over flows.
    """


def moving_apart() -> str:
    flows = networks("survey").groupby("system").mean(numeric_only=True)
    means = flows.mean()
    rose = flows.alignment_models > flows.alignment_models_untrained
    require(means.alignment_models < means.alignment_models_untrained, "The networks move apart")

    rates = table("rates")
    slow_flows = rates[rates.divisor == 30].groupby("system").mean(numeric_only=True)
    rose_slowly = slow_flows.alignment_models > slow_flows.alignment_models_untrained
    require(rose_slowly.mean() > 0.5, "largely because of the learning rate")

    by_rate = rates.groupby("divisor").mean(numeric_only=True)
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
          {len(rose)} flows. At a thirtieth of those rates it raises it on {rose_slowly.sum()} of {len(rose_slowly)}.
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
    untrained = carried_over({name: claims[name] for name in holding.index}, *evidence).get("untrained", {})
    untrained_verdicts = [claims[name].parts[0].decide(value, value) for name, value in untrained.items()]
    return f"""
        - **Of the paper's {len(theirs)} claims about models, {len(holding)} carry over**, and untrained models already
          meet the rules of {untrained_verdicts.count("holds")} of these. Of our {len(ours)} stricter questions about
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
          ({three_values.format(*by_error.estimate)}; [the figure](figures/dynamics.png)).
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
          {shuffled_factor:.1f} times ([the figure](figures/intervention.png)).
    """


def limits() -> str:
    runs = networks("survey")
    reservoirs = _reservoirs()
    is_missing = reservoirs.groupby("system").diverged.all()
    error_there, error_elsewhere = _errors_where_the_esn_is_missing()
    return f"""
        The last four findings are for the tuned rates alone; we added the check of the rate after seeing the first
        flows. The networks are small, with {runs.seed.nunique()} seeds, {runs.max_steps.iloc[0]:,} steps and one
        setting for all flows, many of which are relatives. That setting serves the ESN badly:
        {reservoirs.diverged.sum()} of its {len(reservoirs)} runs diverged and are left out, so it is missing on
        {is_missing.sum()} flows. These are the harder ones, where the networks' median error is {error_there:.3f}
        against {error_elsewhere:.3f}.
    """


def how_it_ran() -> str:
    dropped = table("survey_flows").dropped.count()
    flows_by_radius = _reservoirs().groupby("radius").system.nunique()
    require(set(flows_by_radius.index) == {0.5, 0.7}, "the ESN's radius was a near tie")
    require((networks("survey").groupby("model").lr.nunique() == 1).all(), "All chose the same learning rates")
    return f"""
        The [README](../README.md#across-a-hundred-chaotic-flows) has the findings, and notebook 14 names the {dropped}
        flows that were dropped. The survey ran as `-p flows i/12`, on two kinds of processor, which shows in two
        places.

        - Each block tunes for itself. All chose the same learning rates, but the ESN's radius was a near tie: it is 0.7
          on the {flows_by_radius[0.7]} flows of blocks 1 to 5, and 0.5 on the other {flows_by_radius[0.5]}.
          `survey_sweep` holds the first block's tuning.
    """


def learning_rates() -> str:
    rates = networks("survey").lr
    runs = table("rates")
    gain = (runs.alignment_models - runs.alignment_models_untrained).groupby(runs.divisor).mean()
    require(gain[1] < 0, "The fall in the paper's score")
    require(abs(gain[3]) < 0.02, "none at a third of them")
    require((gain[gain.index > 3] > 0).all(), "a rise below that")
    return f"""
        **Its learning rates are {rates.min():g} to {rates.max():g}**, where
        [the authors'](protocol.md#the-authors-settings) median is {AUTHORS_RATE:g}. The fall in the paper's score is
        largely their effect: notebook 14d finds none at a third of them, and a rise below that.
    """


def missing_reservoirs() -> str:
    _errors_where_the_esn_is_missing()  # requires that those flows are the harder ones
    reservoirs = _reservoirs()
    flows_with_a_run = reservoirs.system[~reservoirs.diverged].nunique()
    return f"""
        **The ESN is missing on the harder flows.** It has a run that did not diverge on {flows_with_a_run} flows, so
        the rules that need it are judged on those at most. A diverged ESN's row holds the error of the unfitted model,
        about 1, and not the larger error of its failed fit. Its alignment with the state needs no fit, and is
        {reservoirs.alignment_untrained.mean():.2f} over all {reservoirs.system.nunique()} flows.
    """
