"""The three main findings, in docs/findings.md."""

import pandas as pd

from quotes.published import ROUNDING, at_both_rates, provenance, table, verdicts_by_condition
from quotes.writing import require

TRANSFORMER_CLAIMS = ["transformers_least", "transformers_lower", "transformers_accurate"]


def published_study() -> str:
    runs = table("runs")
    systems = list(runs.system.unique())
    require(systems[7:] == ["double_pendulum_chaotic"], "The eighth system is a chaotic pendulum")
    return f"""
        The published study is the `{provenance()["profile"]}` profile: {len(systems)} systems x
        {runs.model.nunique()} models x {runs.seed.nunique()} seeds at L = {runs.L[0]}, with {runs.max_steps[0]:,}
        batches of {runs.batch[0]} per run at most. The eighth system is a chaotic pendulum.
        [The rule for the learning rate](protocol.md#training-and-scoring) was chosen after a first study, and fixed
        before this one ran.
    """


def high_before_training() -> str:
    scores = at_both_rates()
    means = scores.groupby("rate").mean()
    tuned, fixed = means.loc["tuned"], means.loc["fixed"]
    rises = (scores.alignment_models > scores.untrained_models).groupby("rate").sum()
    rises_with_the_truth = (scores.alignment_true > scores.alignment_untrained).groupby("rate").sum()
    require(tuned.untrained_models > 0.5, "Alignment is high before training")
    require(rises["fixed"] > rises["tuned"], "what training adds depends on the learning rate")

    elsewhere = scores.loc["tuned"].drop("logistic_map").mean()
    require(tuned.alignment_models < tuned.untrained_models, "The mean falls")
    require(elsewhere.alignment_models > elsewhere.untrained_models, "only because of the logistic map")

    on_lorenz = table("score_controls").groupby("spaces").between.mean()
    require(on_lorenz.trained > on_lorenz.untrained + 0.1, "On Lorenz the gain is clear")
    require(abs(on_lorenz.trained - on_lorenz["random projections"]) < 0.05, "about the level of random projections")
    return f"""
        1. **Alignment is high before training, and what training adds depends on
           [the learning rate](#the-learning-rate).** Over the first five seeds, untrained models align at
           {tuned.untrained_models:.2f} with each other. At the tuned rates they end at {tuned.alignment_models:.2f},
           higher than they began on {rises["tuned"]} of {len(scores.loc["tuned"])} systems; the mean falls only because
           of the logistic map. At the authors' median rate they end at {fixed.alignment_models:.2f}, higher on
           {rises["fixed"]}. With the true system they begin at {tuned.alignment_untrained:.2f}, and end at
           {tuned.alignment_true:.2f} or {fixed.alignment_true:.2f}, higher on {rises_with_the_truth["tuned"]} or
           {rises_with_the_truth["fixed"]} systems. On Lorenz the gain between models is clear, from
           {on_lorenz.untrained:.2f} to {on_lorenz.trained:.2f}, but that is about the level of random projections of
           the window, {on_lorenz["random projections"]:.2f} ([controls](../figures/controls.png)).
    """


def what_the_score_measures() -> str:
    folds = table("folds")
    alignment = folds[folds.model == "mlp"].groupby("fold").alignment.mean()
    require(folds.forecast_change.max() < ROUNDING, "leaves its forecasts unchanged")
    require(alignment.away < alignment["none"] < alignment.toward, "moves its alignment with the true system")
    return f"""
        2. **The score does not measure what a model computes.** On Lorenz, an invertible map around the plain MLP's
           latent leaves its forecasts unchanged, and moves its mean alignment with the true system from
           {alignment["none"]:.2f} to
           {alignment.away:.2f} or to {alignment.toward:.2f} ([the figure](../figures/score.png)).
    """


def reversed_claims() -> pd.Index:
    """The claims that hold on Lorenz in the study and fail under another condition, or the other way round."""
    verdicts = verdicts_by_condition()
    is_decided = verdicts != "undecided"
    differs = verdicts.ne(verdicts["the study"], axis=0)
    return verdicts.index[(differs & is_decided).any(axis=1) & is_decided["the study"]]


def unstated_choices() -> str:
    verdicts = verdicts_by_condition()
    turned = verdicts.loc[reversed_claims()]
    is_reversed = turned.ne(turned["the study"], axis=0) & (turned != "undecided")
    count = is_reversed.sum()
    forced = turned[is_reversed["teacher forcing"]]["teacher forcing"]
    require(set(forced.index[forced == "holds"]) == set(TRANSFORMER_CLAIMS), "three claims about transformers hold")
    require(
        set(forced.index[forced != "holds"]) == {"esn_aligns_less", "error_across"},
        "those on the ESN and on the link with error no longer do",
    )
    require(list(turned.index[is_reversed["L = 32"]]) == ["mlps_rise"], "MLP alignment no longer rises")
    require(count["512 steps"] == 0, "shorter training reverses none")

    reservoirs = table("protocol").query("experiment == 'esn'")
    alignment = reservoirs.groupby(["system", "condition"]).alignment_families.mean().unstack()
    on_lorenz = alignment.loc["lorenz"]
    fall = alignment["last state"] - alignment["time average"]
    low_in_the_paper = set(table("claims").query("claim == 'esn_aligns_less' and scope == 'paper'").system)
    largest_falls = fall.nlargest(len(low_in_the_paper))
    require(
        set(largest_falls.index) == low_in_the_paper and (largest_falls > 0).all(),
        "lowers it most on the very systems where the paper finds it low",
    )
    return f"""
        3. **Some differences between families depend on choices that the paper does not state.** On Lorenz, teacher
           forcing reverses {count["teacher forcing"]} of {len(verdicts)} verdicts. It gives a transformer's decoder
           the true previous state, also at test time, as the authors' code does, so its error is that of one step
           and not of fifty. With it three claims about transformers hold, and those on the ESN and on the link with
           error no longer do. With a window of 32 steps,
           MLP alignment no longer rises; shorter training reverses none ([the figure](../figures/differences.png)).
           Averaging the ESN's latent over the window, as the authors' code does, takes its alignment with the other
           families from {on_lorenz["last state"]:.2f} to {on_lorenz["time average"]:.2f} there, and lowers it most on
           the very systems where the paper finds it low ([the figure](../figures/protocol.png)).
    """
