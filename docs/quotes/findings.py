"""The three main findings, in docs/findings.md."""

from quotes.published import networks, provenance, table
from quotes.writing import require
from relalign.models import family


def published_study() -> str:
    runs = table("runs")
    systems = list(runs.system.unique())
    require(systems[7:] == ["double_pendulum_chaotic"], "The eighth system is a chaotic pendulum")
    return f"""
        The published study is the `{provenance()["profile"]}` profile: {len(systems)} systems x
        {runs.model.nunique()} models x {runs.seed.nunique()} seeds at L = {runs.L[0]}, with {runs.max_steps[0]:,}
        batches of {runs.batch[0]} per run at most. The eighth system is a chaotic pendulum.
    """


def high_before_training() -> str:
    between = table("score_controls").groupby("spaces").between.mean()
    require(between.untrained > 0.5, "Alignment is high before training")
    require(abs(between.trained - between.untrained) < 0.02, "Trained models also average")

    pairs = table("alignment").query("system == 'lorenz' and a != b")
    by_families = pairs.groupby([pairs.a.map(family), pairs.b.map(family)])[["untrained", "score"]].mean()
    rising = by_families.loc["mlp", "gru"]
    falling = by_families.loc["transformer", "transformer"]
    require(rising.score > rising.untrained, "MLPs with RNNs rise")
    require(falling.score < falling.untrained, "transformers with each other fall")

    runs = networks("runs")
    no_better = runs.change <= 0
    starts_high = runs.alignment_untrained > 0.9
    require(no_better.mean() > 1 / 3, "our training often lowers it")
    sweep_change = networks("sweep").groupby("lr").change.mean()
    require(sweep_change.iloc[-1] < sweep_change.iloc[0], "That fall is largely an effect of our learning rate")
    return f"""
        1. **Alignment is high before training, and our training often lowers it. That fall is largely an effect of
           [our learning rate](#the-learning-rate).** On Lorenz, untrained models align at {between.untrained:.2f} with
           each other, and random projections of the window at {between["random projections"]:.2f}. Trained models also
           average {between.trained:.2f}, but only because changes cancel: MLPs with RNNs rise from
           {rising.untrained:.2f} to {rising.score:.2f}, while transformers with each other fall from
           {falling.untrained:.2f} to {falling.score:.2f}. Of {len(runs)} gradient-trained runs, {no_better.sum()} end
           no better aligned with the true system than they began; {starts_high.sum()} of the {len(runs)} start above
           0.9, with little room to rise ([controls](../figures/controls.png)).
    """


def what_the_score_measures() -> str:
    folds = table("folds")
    alignment = folds[folds.model == "mlp"].groupby("fold").alignment.mean()
    require(folds.forecast_change.max() < 1e-10, "leaves its forecasts unchanged")
    require(alignment.away < alignment["none"] < alignment.toward, "moves its alignment with the true system")
    return f"""
        2. **The score does not measure what a model computes.** An invertible map around a trained MLP's latent leaves
           its forecasts unchanged, and moves its alignment with the true system from {alignment["none"]:.2f} to
           {alignment.away:.2f} or to {alignment.toward:.2f} ([the figure](../figures/score.png)).
    """


def unstated_choices() -> str:
    claims = table("differences").query("scope != 'ours' and condition != 'no early stopping'")
    verdicts = claims.pivot(index="claim", columns="condition", values="verdict")
    moved = verdicts.ne(verdicts["the study"], axis=0)
    decided = verdicts != "undecided"
    is_reversed = (moved & decided).any(axis=1) & decided["the study"]
    only_crossed = moved.any(axis=1) & ~is_reversed
    require(is_reversed.any(), "Some differences between families depend on choices")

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
        3. **Some differences between families depend on choices that the paper does not state.** Teacher forcing, a
           shorter window or shorter training reverses {is_reversed.sum()} of {len(verdicts)} verdicts on Lorenz.
           Another {only_crossed.sum()} only cross into or out of undecided ([the figure](../figures/differences.png)).
           Averaging the ESN's latent over the window, as the authors' code does, takes its alignment with the other
           families from {on_lorenz["last state"]:.2f} to {on_lorenz["time average"]:.2f} there, and lowers it most on
           the very systems where the paper finds it low ([the figure](../figures/protocol.png)).
    """
