"""Which measure to report, in the README and docs/statistics.md. It follows from notebook 08d's scorecard."""

import pandas as pd

from quotes.published import notebook, table
from quotes.writing import in_words, require
from relalign.stats import mean_interval

WITHOUT_THE_LATENT = ["distance", "forecast", "sensitivity"]


def _graded(name: str) -> pd.DataFrame:
    """A table without the system on which the tests were fixed."""
    rows = table(name)
    return rows[rows.system != notebook("08d").PILOT]


def _card() -> pd.DataFrame:
    return notebook("08d").judge(_graded("metric_tests"))


def _of_latents(card: pd.DataFrame, test: str) -> pd.DataFrame:
    """One column of the scorecard, for the measures that read a latent."""
    return card.xs(test, level="test").drop(WITHOUT_THE_LATENT)


def _span(values: pd.Series) -> str:
    return f"{values.min():.2f} to {values.max():.2f}"


def _lead(measure: str, over: str, test: str) -> tuple[float, float, float]:
    """The difference between two measures' grades, paired by system, with its interval."""
    grades = _graded("metric_tests")
    by_system = grades[grades.test == test].pivot(index="system", columns="metric", values="value")
    return mean_interval(by_system[measure] - by_system[over])


def _grade_of(pairs: pd.DataFrame, measure: str, test: str) -> float:
    """The mean grade over systems, for a choice of pairs or for a column that was added to them."""
    scorecard = notebook("08d")
    grades = []
    for _, on_system in pairs.groupby("system"):
        grades.append(scorecard.share_right(scorecard.known_orders(on_system)[test], measure))
    return pd.Series(grades).mean()


def recommendation() -> str:
    card = _card()
    grade = card["mean"]
    ranking = notebook("08d").rank_measures(card)
    systems = _graded("metric_tests").system.nunique()

    require(ranking["count"].max() < 5, "No measure passes all five")
    require((_of_latents(card, "nonlinear").verdict == "fails").all(), "every measure of latents can be moved")
    require(ranking.index[0] == "distance" and not ranking.failed["distance"], "report the distance: it fails none")
    require(ranking["count"]["cosine"] == 0, "the paper's score passes none")
    require(_lead("distance", "cosine", "stitch")[1] < 0, "it is no better at telling whether an encoder can drive")
    require(ranking["count"]["sensitivity"] == ranking["count"]["distance"], "which also passes")
    require(ranking.index.drop(["distance", "forecast"])[0] == "sensitivity", "the best of those that look further")
    require(card.verdict["sensitivity", "untrained"] == "fails", "score above them in only")
    return f"""
        **No measure passes all five of our tests**, cases on {systems} chaotic systems whose right answer is known, and
        every measure of latents that we graded can be moved without changing a forecast. **Report the distance between
        the two models' forecasts**: it passes {in_words(ranking["count"]["distance"])} and fails none, where the
        paper's score passes none, though it is no better at telling whether one model's encoder can drive another's
        decoder. To look further, add the alignment of their `sensitivity`, how a forecast responds to the input, which
        also passes {in_words(ranking["count"]["sensitivity"])}; but give that of the untrained models beside it, since
        training raises it in only {grade["sensitivity", "untrained"]:.0%} of cases.
    """


def headline() -> str:
    recommendation()  # for its checks, on which these words rest too
    passes = notebook("08d").rank_measures(_card())["count"]
    return f"""
        **Which measure should you report?** The distance between two models' forecasts. It passes
        {in_words(passes["distance"])} of [five tests with known answers](docs/statistics.md#which-measure-to-report)
        and fails none, where the paper's alignment passes none. No measure passes all five.
    """


def pass_marks() -> str:
    card = _card()
    tests = ["parameter", "shuffle", "stitch"]
    require((card.verdict["cosine"][tests] == "undecided").all(), "is undecided in the others")
    leads = [_lead("distance", "cosine", test) for test in ("parameter", "shuffle")]
    require(all(low > 0 for _, low, _ in leads), "The distance leads it")
    require(all(_lead("sensitivity", "knn", test)[1] < 0 for test in tests), "is not clearly better than `knn`")
    in_test_3, in_test_4 = (f"{mean:.2f} [{low:.2f}, {high:.2f}]" for mean, low, high in leads)
    return f"""
        - **A count of passes hangs on the pass marks.** The paper's score fails tests 1 and 2, and is undecided in the
          others, with grades of {_span(card["mean"]["cosine"][tests])}. The distance leads it by {in_test_3} in test 3
          and by {in_test_4} in test 4, but earns only {card["mean"]["distance", "stitch"]:.2f} in test 5.
          In tests 3 to 5, `sensitivity` is not clearly better than `knn`.
    """


def controls() -> str:
    grades = _graded("metric_tests")
    easier = grades[~grades.test.isin(["untrained", "projection"])]
    easier = easier.assign(test=easier.test.str.removesuffix("_mixed"))
    ranking = notebook("08d").rank_measures(notebook("08d").judge(easier))
    passing = [2 in passed for passed in ranking.passed.drop(WITHOUT_THE_LATENT)]

    pairs = _graded("metric_pairs")
    of_one_architecture = pairs[pairs.model_a == pairs.model_b]
    cka_within = _grade_of(of_one_architecture, "cka", "projection")
    sensitivity = {}
    for model, its_pairs in of_one_architecture.groupby("model_a"):
        sensitivity[model] = _grade_of(its_pairs, "sensitivity", "untrained")

    require((_of_latents(_card(), "projection")["mean"] < 0.5).all(), "usually rate two random projections above")
    require(cka_within > 0.5, "not always for two seeds of one architecture")
    require(sensitivity["mlp"] < 0.25, "training nearly always lowers it for two MLPs")
    return f"""
        - **Test 2 depends on the pairs.** The measures of latents usually rate two random projections above two trained
          models, but not always for two seeds of one architecture, where `cka` earns {cka_within:.2f}. An easier form
          asks only that a trained model be closer to another than to a control, and {in_words(sum(passing))} of the
          {in_words(len(passing))} pass it. Against untrained pairs, `sensitivity` earns
          {sensitivity["transformer"]:.2f} for two transformers and {sensitivity["gru"]:.2f} for two GRUs, but training
          nearly always lowers it for two MLPs ({sensitivity["mlp"]:.2f}).
    """


def stitching() -> str:
    card = _card()
    beyond = _of_latents(card, "beyond")
    linear = _of_latents(card, "stitch")["mean"]
    pairs = _graded("metric_pairs")
    by_architecture = _grade_of(pairs.assign(same=pairs.model_a == pairs.model_b), "same", "stitch")

    require((beyond.low > 0).all(), "Latents say something about a stitch")
    require(by_architecture > linear.max() - 0.1, "mostly by telling architectures apart")
    return f"""
        - **Latents say something about a stitch, mostly by telling architectures apart.** Given the distance, their
          measures have partial rank correlations of {_span(beyond["mean"])} with the success of a linear stitch. Their
          grades are {_span(linear)}, but merely preferring an encoder of the decoder's own architecture earns
          {by_architecture:.2f}, and among encoders of one architecture they earn
          {_span(_of_latents(card, "stitch_seeds")["mean"])}. For a stitch by a rotation they earn
          {_span(_of_latents(card, "stitch_rotation")["mean"])}, and by the nearest neighbour
          {_span(_of_latents(card, "stitch_neighbour")["mean"])}.
    """
