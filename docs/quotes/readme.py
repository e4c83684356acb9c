"""The README's three findings and their limits, for a reader from outside the field."""

from quotes.findings import TRANSFORMER_CLAIMS, reversed_claims
from quotes.published import AUTHORS_RATE, ROUNDING, at_both_rates, networks, table, verdicts_by_condition
from quotes.writing import in_words, require


def alike_before_training() -> str:
    scores = at_both_rates()
    before = scores.untrained_models.mean()
    on_lorenz = scores.untrained_models["tuned", "lorenz"]
    after = scores.alignment_models.groupby("rate").mean()
    rises = (scores.alignment_models > scores.untrained_models).groupby("rate").sum()
    require(before > 0.5 and before > after.max() - 0.1, "Networks look alike before they have learnt anything")

    by_measure = table("measure_pairs").query("a != b").groupby(["measure", "system"])[["untrained", "score"]].mean()
    by_cka = by_measure.loc["cka"]
    return f"""
        1. **Networks look alike before they have learnt anything.** On average, two different forecasters align at
           {before:.2f} before training ({on_lorenz:.2f} on the chaotic Lorenz system).
           Training raises that on {rises["tuned"]} of the {len(by_cka)} systems at our tuned
           [learning rates](docs/findings.md#the-learning-rate), and on {rises["fixed"]} at the authors' typical
           {AUTHORS_RATE:g}. By another measure of similarity, CKA, it rises on
           {(by_cka.score > by_cka.untrained).sum()} at ours too.
    """


def score_is_not_behaviour() -> str:
    folds = table("folds")
    alignment = folds.groupby("fold").alignment.mean()
    require(folds.forecast_change.max() < ROUNDING, "no forecast changes")
    return f"""
        2. **Alignment does not measure what a network does.** Distort its latent, let the next layer undo that,
           and no forecast changes. On Lorenz, that moves the mean alignment with *the true system*, the last state that
           the network was shown, from {alignment["none"]:.2f} down to {alignment.min():.2f} or up to
           {alignment.max():.2f}.
    """


def choices_matter() -> str:
    verdicts = verdicts_by_condition()
    on_transformers = verdicts.loc[TRANSFORMER_CLAIMS]
    require((on_transformers["the study"] == "does not hold").all(), "claims about transformers fail here")
    require((on_transformers["teacher forcing"] == "holds").all(), "They hold if a transformer is shown each state")
    require(verdicts.loc["error_across", "teacher forcing"] == "does not hold", "the link with the error is lost")

    return f"""
        3. **Some of the paper's conclusions turn on choices that it does not state.** On Lorenz, one such choice or
           another reverses {len(reversed_claims())} of the {len(verdicts)} claims that we tried.
           {in_words(len(on_transformers)).capitalize()} of the claims about transformers fail there, but hold if a
           transformer is shown each true state before it forecasts the next, as in the authors' code. That is an easier
           task, and with it the link between alignment and error is lost.
    """


def limits() -> str:
    runs = networks("runs")
    beats_linear = (runs.test_mse < runs.linear_mse).groupby(runs.system).mean() > 0.5
    return f"""
        - A verdict speaks of this implementation: [the protocol](docs/protocol.md) lists each choice that the paper
          leaves open. Our networks are shallow, with latents of {runs.k.min()} to {runs.k.max()} numbers, and
          [the authors'](docs/protocol.md#the-authors-settings) are 2 to 30 times as wide, which
          [can change the alignment](docs/findings.md#width). On {(~beats_linear).sum()} of the {len(beats_linear)}
          systems, most of ours forecast worse than a linear map.
    """
