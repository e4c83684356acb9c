"""The survey of chaotic flows, in docs/findings.md and docs/survey.md.

A statistic with an interval is computed by the function of the notebook that reports it, so that the two agree.
"""

import numpy as np
import pandas as pd

from quotes.published import AUTHORS_RATE, networks, notebook
from quotes.writing import in_words, require
from relalign._runtime.results.folder import published
from relalign.relative import PAPER_METHOD


def table(name: str) -> pd.DataFrame:
    """A published table as the notebooks read it, since their functions are called on it here."""
    return published().table(name)


def why_a_survey() -> str:
    runs = networks("runs")
    limit = 4e-5
    is_solved = runs.linear_mse < limit
    loses = (runs.test_mse > runs.linear_mse).groupby(runs.system).mean() > 0.5
    require(
        set(loses.index[loses]) == {*runs.system[is_solved], "double_pendulum_chaotic"},
        "Most networks lose to it on those, and on the chaotic pendulum",
    )

    surveyed = networks("survey")
    beats_linear = np.log(surveyed.linear_mse / surveyed.test_mse).groupby(surveyed.system).mean() > 0
    return f"""
        A linear map of the window nearly solves {runs.system[is_solved].nunique()} of the study's systems, with an
        error below {limit:g}. Most networks lose to it on those, and on the chaotic pendulum, which none learns well.
        So [the survey](survey.md) trains an MLP, a GRU, a transformer and the ESN to forecast one Lyapunov time, on
        {len(beats_linear)} flows of the dysts catalogue. The networks beat a linear map on {beats_linear.sum()} of
        them. Intervals are over flows.
    """


def converging() -> str:
    flows = networks("survey").groupby("system").mean(numeric_only=True)
    means = flows.mean()
    scores = ("alignment_models", "centred_models", "knn_models")
    rises = {score: (flows[score] > flows[f"{score}_untrained"]).sum() for score in scores}
    paper, centred, neighbours = (rises[score] for score in scores)
    require(paper < len(flows) / 2 < min(centred, neighbours), "Whether the networks converge depends on the score")
    require(all(means[score] < means[f"{score}_random"] for score in scores), "Random projections agree better")

    pairs = table("survey_pairs").query("a != b and a != 'esn' and b != 'esn'")
    gains = (pairs.alignment - pairs.alignment_untrained).groupby([pairs.a, pairs.b]).mean()
    falling = [set(pair) for pair in gains.index[gains < 0]]
    require(falling == [{"gru", "transformer"}], "That fall is between the GRU and the transformer alone")

    rates = table("rates")
    slow_flows = rates[rates.rate == AUTHORS_RATE].groupby("system").mean(numeric_only=True)
    rose_slowly = slow_flows.alignment_models > slow_flows.alignment_models_untrained
    require(rose_slowly.mean() > 0.5, "and on the learning rate")
    log_error = np.log(rates.test_mse).groupby(rates.rate).mean()
    [tuned_rate] = networks("survey").lr.unique()
    error_factor = np.exp(log_error[AUTHORS_RATE] - log_error[tuned_rate])
    return f"""
        - **Whether the networks converge depends on the score and on [the learning rate](#the-learning-rate).** At the
          tuned rate, {tuned_rate:g}, training takes the paper's score between networks from
          {means.alignment_models_untrained:.2f} to {means.alignment_models:.2f}, and raises it on {paper} of
          {len(flows)} flows. That fall is between the GRU and the transformer alone. Training raises the centred score
          on {centred} flows, and the share of mutual nearest neighbours on {neighbours}.
          At the rate {AUTHORS_RATE:g}, where the errors are {error_factor:.1f} times as high, it raises
          the paper's score on {rose_slowly.sum()} of {len(rose_slowly)} flows ([the figure](../figures/rates.png)).
          Random projections of the window agree better than the tuned networks by all three scores, and by the paper's
          at {means.alignment_models_random:.2f}.
    """


def toward_the_future() -> str:
    flows = networks("survey").groupby("system").mean(numeric_only=True)
    means = flows.mean()
    for score in ("alignment", "centred", "whitened", "knn"):
        require(means[f"{score}_future"] > means[f"{score}_future_untrained"], "toward the future, by all four scores")
        require(means[f"{score}_true"] < means[f"{score}_true_untrained"], "away from the state")

    fall = -networks("survey").groupby("model").change.mean()
    require(fall.transformer > fall.sum() / 2, "Most of the fall is the transformer's")
    slow_change = networks("rates").query("rate == @AUTHORS_RATE").change.mean()
    return f"""
        - **Training turns a latent from the present state toward the future.** Its alignment with the last state falls
          from {means.alignment_untrained:.2f} to {means.alignment_true:.2f}, and that with the next Lyapunov time rises
          from {means.alignment_future_untrained:.2f} to {means.alignment_future:.2f}. All four scores agree on both
          directions. Most of the fall is the transformer's, and at the rate {AUTHORS_RATE:g} it is only
          {-slow_change:.2f}.
    """


def skill_or_difficulty() -> str:
    survey = notebook("14")
    trends = survey.trends(survey.by_flow(table("survey"))).loc["the study's score"]
    skill = trends.loc["skill"]
    difficulty = trends.loc["difficulty"]
    require(skill.low < 0 and difficulty.low < 0, "does not clearly grow with skill or with difficulty")
    return f"""
        - **The gain between networks does not clearly grow with skill or with difficulty**, by the paper's score. Skill
          is the factor by which they beat a linear map, and difficulty is that map's error. The plain rank correlations
          are {skill.plain:.2f} and {difficulty.plain:.2f}; given the untrained score they are {skill.estimate:.2f}
          [{skill.low:.2f}, {skill.high:.2f}] and {difficulty.estimate:.2f}
          [{difficulty.low:.2f}, {difficulty.high:.2f}].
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
    expected = {"mlps_cluster", "rnns_align", "esn_aligns_less", "rnns_start_high", "transformers_vary", "error_across"}
    require(set(holding.index) == expected, "the list of claims that carry over")

    centred_tables = notebook("14e").scored_by("centred", table("survey"), table("survey_pairs"))
    centred = carried_over(claims, *centred_tables, PAPER_METHOD, with_untrained=False).verdict
    require(centred["transformers_vary"] != "holds", "though not by the centred score")

    rates = table("rates")
    by_rate = notebook("14e").verdicts_by_rate(claims, table("survey"), table("survey_pairs"), rates, PAPER_METHOD)
    at_their_rate = by_rate[AUTHORS_RATE]
    require((at_their_rate[["mlps_rise", "transformers_accurate"]] == "holds").all(), "two more hold")
    require(at_their_rate["error_across"] == "holds", "The link with the error holds there too")
    by_run = rates[rates.rate == AUTHORS_RATE].groupby(["system", "seed"])
    without_the_esn = np.mean([rows.alignment_true.corr(rows.test_mse, "spearman") for _, rows in by_run])
    require(without_the_esn > -0.1, "but only through the ESN")
    return f"""
        - **Of the paper's {len(theirs)} claims about models, {len(holding)} carry over**, with two seeds of one model
          for a family. MLPs cluster, RNNs align well and start better aligned than MLPs, the ESN aligns less, and
          higher alignment goes with lower error. Transformers vary more, though not by the centred score. Untrained
          models already meet the rules of {met_untrained.sum()} of these. At the rate {AUTHORS_RATE:g}, on
          {rates.system.nunique()} flows, two more hold: MLP alignment rises, and transformers rival RNNs. The link with
          the error holds there too, but only through the ESN: among the networks it is {without_the_esn:+.2f}. Of our
          {len(ours)} stricter questions about models, {(ours.verdict == "holds").sum()} hold.
    """


def dynamics() -> str:
    predictions = notebook("14b").predictions(table("dynamics").dropna(subset="model"))
    by_alignment = predictions.xs("alignment with the state", level=1)
    by_error = predictions.xs("low error", level=1)
    require(set(by_alignment.verdict) == {"does not hold"}, "alignment with the state does not predict")
    require(set(by_error.verdict) == {"holds"}, "Low error does")

    without_the_esn = notebook("14b").predictions(table("dynamics").dropna(subset="model").query("model != 'esn'"))
    among_networks = without_the_esn.xs("low error", level=1).verdict == "holds"

    three_values = "{:.2f}, {:.2f} and {:.2f}"
    return f"""
        - **Aligned geometry does not mean the same dynamics.** Given the family and the error, alignment with the state
          does not predict a closed loop's distance from the true flow in Lyapunov exponent, distribution or DSA
          (correlations of {three_values.format(*by_alignment.estimate)}). Low error does
          ({three_values.format(*by_error.estimate)}; [the figure](../figures/dynamics.png)), though without the ESN
          for only {in_words(among_networks.sum())} of the three.
    """


def intervention() -> str:
    runs = table("intervention")
    require(not runs.diverged.any(), "means over all flows, with no word of diverged runs")
    alignment = runs.groupby("loss").plain.mean()
    moved = alignment - alignment.mse
    require(moved.raise_plain > 0 > moved.lower_plain, "a loss that raises alignment, and one that lowers it")

    log_error = np.log(runs.test_mse).groupby(runs.loss).mean()
    factor = np.exp(log_error - log_error.mse)
    by_model = np.log(runs.test_mse).groupby([runs.model, runs.loss]).mean().unstack()
    raising, lowering = (np.exp(by_model[loss] - by_model.mse) for loss in ("raise_plain", "lower_plain"))
    shuffled_factor = max(factor.shuffled_plain, factor.shuffled_whitened)
    require(min(factor.raise_plain, factor.raise_whitened) >= 1, "More alignment does not buy accuracy")
    return f"""
        - **More alignment does not buy accuracy.** On {runs.system.nunique()} flows, a loss that raises alignment with
          the state by {moved.raise_plain:.2f} gives {factor.raise_plain:.1f} times the error ({raising.min():.2f} to
          {raising.max():.1f}, by model), and one that lowers it by {-moved.lower_plain:.2f} gives
          {factor.lower_plain:.1f} times ({lowering.min():.1f} to {lowering.max():.1f}). A loss that raises or lowers
          the whitened score
          gives {factor.raise_whitened:.1f} and {factor.lower_whitened:.1f} times, and one with a shuffled target
          {shuffled_factor:.1f} times ([the figure](../figures/intervention.png)).
    """


def limits() -> str:
    runs = networks("survey")
    require((runs.groupby("model").choices.nunique() == 1).all(), "one setting each for all flows")
    return f"""
        A finding that names no other rate is for the tuned one alone. The networks are small, with
        {runs.seed.nunique()} seeds, {runs.max_steps.iloc[0]:,} steps and one
        setting each for all flows, many of which are relatives. {reservoirs()}
    """


def reservoirs() -> str:
    runs = table("survey").query("model == 'esn'")
    return (
        f"The ESN is tuned on each flow, and {runs.diverged.sum()} of its {len(runs)} fits failed. It "
        f"aligns with the state at {runs.alignment_true.mean():.2f}, over all {runs.system.nunique()} flows."
    )


def findings() -> str:
    dropped = table("survey_flows").dropped.count()
    return f"""
        Its results are among [the findings](findings.md#across-a-hundred-chaotic-flows), and notebook 14 names the
        {dropped} flows that were dropped.
    """


def learning_rates() -> str:
    [rate] = networks("survey").lr.unique()
    gains = notebook("14d").gain_by_rate(table("rates"), "alignment").mean()
    gain_at_each_rate = ", ".join(f"{gain:+z.2f} at {lr:g}" for lr, gain in gains.items())
    return f"""
        The tuning chose the rate {rate:g} for all three networks;
        [the authors'](protocol.md#the-authors-settings) median is {AUTHORS_RATE:g}. In
        notebook 14d, training changes the paper's score between networks by {gain_at_each_rate}.
    """
