"""The README's three findings, for a reader from outside the field. docs/findings.md has them in full."""

from quotes.published import table
from quotes.writing import require


def alike_before_training() -> str:
    pairs = table("alignment").query("a != b")
    before, after = pairs.untrained.mean(), pairs.score.mean()
    require(before > 0.5 and before > after - 0.05, "Networks look alike before they have learnt anything")
    return f"""
        1. **Networks look alike before they have learnt anything.** Over all systems, two different forecasters align
           at {before:.2f} before training, and at {after:.2f} after it. That change depends much on
           [the learning rate](docs/findings.md#the-learning-rate).
    """


def score_is_not_behaviour() -> str:
    folds = table("folds")
    alignment = folds.groupby("fold").alignment.mean()
    require(folds.forecast_change.max() < 1e-10, "without changing any forecast")
    return f"""
        2. **The score does not measure what a network does.** Its latent can be rewritten without changing any
           forecast. On the Lorenz system, that moves the alignment between a latent and the system's own variables
           from {alignment["none"]:.2f} to as little as {alignment.min():.2f} or as much as {alignment.max():.2f}.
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
           the {len(verdicts)} claims that we tried this on, on the Lorenz system.
    """
