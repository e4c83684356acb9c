"""The README's three findings, for a reader from outside the field. docs/findings.md has them in full."""

from quotes.published import networks, table
from quotes.writing import require


def alike_before_training() -> str:
    between = table("score_controls").groupby("spaces").between.mean()
    require(between.untrained > between.trained - 0.05, "Networks look alike before they have learnt anything")
    runs = networks("runs")
    return f"""
        1. **Networks look alike before they have learnt anything.** On the Lorenz system, different networks align at
           {between.untrained:.2f} before training and at {between.trained:.2f} after, on average. Training brings
           {(runs.change > 0).sum()} of {len(runs)} networks closer to the system's true state, and that depends much on
           [the size of our training steps](docs/findings.md#the-learning-rate).
    """


def score_is_not_behaviour() -> str:
    folds = table("folds")
    alignment = folds.groupby("fold").alignment.mean()
    require(folds.forecast_change.max() < 1e-10, "without changing any forecast")
    return f"""
        2. **The score does not measure what a network does.** Its latent can be rewritten without changing any
           forecast, and that moves the mean alignment with the true state from {alignment["none"]:.2f} to as little as
           {alignment.min():.2f} or as much as {alignment.max():.2f}.
    """


def choices_matter() -> str:
    claims = table("differences").query("scope != 'ours'")
    verdicts = claims.pivot(index="claim", columns="condition", values="verdict")
    decided = verdicts != "undecided"
    is_reversed = (verdicts.ne(verdicts["the study"], axis=0) & decided).any(axis=1) & decided["the study"]
    require(is_reversed.any(), "Some of the paper's conclusions turn on choices")
    return f"""
        3. **Some of the paper's conclusions turn on choices that it does not state**, such as how much of the past a
           network sees, or how long it trains. Changing one such choice reverses {is_reversed.sum()} of
           {len(verdicts)} claims on the Lorenz system.
    """
