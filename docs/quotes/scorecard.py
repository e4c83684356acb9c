"""Which measure to report, in the README and docs/statistics.md. It follows from notebook 08d's scorecard."""

import pandas as pd

from quotes.published import notebook, table
from quotes.writing import in_words, require

WITHOUT_THE_LATENT = ["distance", "forecast", "sensitivity"]


def _grades() -> pd.DataFrame:
    """Without the system on which the tests were fixed."""
    grades = table("metric_tests")
    return grades[grades.system != notebook("08d").PILOT]


def _of_latents(card: pd.DataFrame, test: str) -> pd.DataFrame:
    """One column of the scorecard, for the measures that read a latent."""
    return card.xs(test, level="test").drop(WITHOUT_THE_LATENT)


def _span(values: pd.Series) -> str:
    return f"{values.min():.2f} to {values.max():.2f}"


def recommendation() -> str:
    grades = _grades()
    card = notebook("08d").judge(grades)
    ranking = notebook("08d").rank_measures(card)
    passed = ranking["count"]
    of_latents = ranking.drop(WITHOUT_THE_LATENT)

    require(passed.max() < 5, "No measure passes all five")
    require(all(1 in failed for failed in of_latents.failed), "changes when a latent is rewritten")
    require((_of_latents(card, "projection")["mean"] < 0.5).all(), "rates two random projections as more alike")
    require(passed["distance"] == passed["sensitivity"] == passed.max(), "each passes, and none passes more")
    require(card.verdict["sensitivity", "untrained"] == "fails", "which often score as high")
    require((_of_latents(card, "beyond").low > 0).all(), "it does help to predict")
    require(passed["cosine"] == 0, "the paper's score passes none")
    return f"""
        **No measure passes all five of our tests** on {grades.system.nunique()} chaotic flows: every measure of latents
        that we graded changes when a latent is rewritten without changing a forecast, and usually rates two random
        projections as more alike than two trained models. To ask whether two models compute the same thing, **report
        the distance between their forecasts, and the alignment of their `sensitivity`** (how a forecast responds to the
        input) beside that of the untrained models, which often score as high; each passes {in_words(passed.max())}
        tests, while the paper's score passes none and fails {in_words(len(ranking.failed["cosine"]))}. Use a measure of
        latents to ask whether one model's encoder can drive another's decoder, which it does help to predict, and give
        untrained models and random projections as controls.
    """


def other_forms() -> str:
    grades = _grades()
    card = notebook("08d").judge(grades)

    # The same scorecard with the easier form of test 2, and with nothing to be gained from test 1.
    easier = grades[~grades.test.isin(["untrained", "projection"])]
    easier = easier.assign(test=easier.test.str.removesuffix("_mixed"))
    ranking = notebook("08d").rank_measures(notebook("08d").judge(easier))
    passing_easier = [2 in passed for passed in ranking.passed.drop(WITHOUT_THE_LATENT)]
    other_passes = ranking.passed.map(lambda passed: len(set(passed) - {1}))
    best_of_latents = other_passes.drop(WITHOUT_THE_LATENT).max()
    require(other_passes[["distance", "sensitivity"]].min() >= best_of_latents, "none passes more tests than they")

    beyond = _of_latents(card, "beyond")["mean"]
    among_seeds = _of_latents(card, "stitch_seeds")["mean"]
    by_neighbour = _of_latents(card, "stitch_neighbour")["mean"]
    require(among_seeds.mean() < _of_latents(card, "stitch")["mean"].mean() - 0.1, "mostly tells architectures apart")
    return f"""
        - **Test 1 is hard, but free for a measure that never reads the latent.** Its linear map stretches an axis by up
          to ten times. It shows what a score can depend on, and not how far trained models differ in that way.
        - **Test 2 can be disputed**, since two random projections of one window do compute nearly the same function. An
          easier form asks only that a trained model be closer to another than to a control, and
          {sum(passing_easier)} of the {len(passing_easier)} measures of latents pass it. With that form, and without
          test 1, the distance passes {in_words(other_passes["distance"])} tests, `sensitivity`
          {in_words(other_passes["sensitivity"])}, and no measure of latents more than {in_words(best_of_latents)}.
        - **Test 5 is where latents help.** Given the distance, the measures of latents have partial rank correlations
          of {_span(beyond)} with the success of a linear stitch, and the paper's score has {beyond["cosine"]:.2f}. Much
          of that is telling architectures apart: among encoders of one architecture their grades are
          {_span(among_seeds)}, where guessing earns 0.5. For a stitch by the nearest neighbour they are
          {_span(by_neighbour)}.
    """
