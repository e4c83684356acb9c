"""Whether wider models converge, in docs/findings.md."""

import pandas as pd

from quotes.published import AUTHORS_RATE, notebook, table
from quotes.writing import in_words, markdown_table, require

NAMES = {"lorenz": "Lorenz", "dysts:HyperXu": "HyperXu"}


def _narrow_to_wide(runs: pd.DataFrame, column: str) -> str:
    return notebook("09g").narrow_to_wide(runs, column)


def _changes(measure: str) -> pd.DataFrame:
    """The widest minus the narrowest, with a row for each system, rate and model."""
    effects = table("width_effects")
    return effects[(effects.comparison == "change") & (effects.measure == measure)]


def design() -> str:
    runs = table("width_runs")
    require(not runs.diverged.any(), "means over all runs, with no word of diverged ones")
    require(set(runs.system) == set(NAMES), "Lorenz and HyperXu")
    return f"""
        [Notebook 09g](../notebooks/open_questions/09g_width.ipynb) widens an MLP, a GRU and a transformer from
        {runs.width.min()} to {runs.width.max()}, with {in_words(runs.seed.nunique())} seeds, on Lorenz and on HyperXu,
        a flow that is harder to forecast. The table gives the mean score between different models, from the narrowest
        to the widest ([the figure](../figures/width.png)).
    """


def scores_table() -> str:
    columns = {
        "alignment_models": "alignment",
        "alignment_models_untrained": "before training",
        "alignment_models_random": "of random projections",
        "centred_models": "centred",
        "knn_models": "mutual neighbours",
    }
    rates = {"chosen": "chosen for each width", "fixed": f"{AUTHORS_RATE:g}"}
    rows = []
    for (system, rate), runs in table("width_runs").groupby(["system", "rate"], sort=False):
        rows.append([NAMES[system], rates[rate], *(_narrow_to_wide(runs, column) for column in columns)])
    return markdown_table(["system", "learning rate", *columns.values()], rows)


def convergence() -> str:
    alignment = _changes("alignment_models")
    falls = alignment[alignment.high < 0]
    other_rises = pd.concat([_changes("centred_models"), _changes("knn_models")]).query("low > 0")
    where_they_rise = set(zip(other_rises.system, other_rises.rate, strict=True))
    over_projections = table("width_effects").query("comparison == 'over_random' and measure.str.endswith('_models')")
    widest = table("width_runs").query("width == width.max() and system == 'dysts:HyperXu'")
    by_rate = widest.groupby("rate")[["alignment_models", "alignment_models_untrained"]].mean()

    require((_changes("log_test_mse").difference < 0).all(), "On average the widest forecast better")
    require(not (alignment.low > 0).any(), "no model's alignment with the other two clearly rises")
    require(where_they_rise == {("lorenz", "fixed")}, "The other two scores clearly rise only on Lorenz")
    require((over_projections.high < 0).all(), "agree less than random projections")
    require((by_rate.alignment_models < by_rate.alignment_models_untrained).all(), "less than before training")
    return f"""
        - **Wider models do not clearly converge.** On average the widest forecast better, but no model's alignment with
          the other two clearly rises. It clearly falls in {len(falls)} of the {len(alignment)} cases of system, rate
          and model, {in_words((falls.rate == "fixed").sum())} of them at {AUTHORS_RATE:g}. The other two scores clearly
          rise only on Lorenz at {AUTHORS_RATE:g}. The widest agree less than random projections of the window do, and
          on HyperXu they align less than before training.
    """


def pairs() -> str:
    all_pairs = table("width_pairs").query("a != b")
    with_transformer = all_pairs.query("b == 'transformer'")
    mlp_and_gru = all_pairs.query("b != 'transformer'")

    changes = notebook("09g").changes_by_pair(table("width_runs"), table("width_pairs")).query("score == 'alignment'")
    away = changes[changes.pair != "MLP-GRU"]
    closer = changes[changes.pair == "MLP-GRU"]
    require((away.widest < away.narrowest).all(), "the transformer moves away from the other two")
    require(not (closer.beyond_untrained == "higher").any(), "in none do they clearly gain more than untrained")
    return f"""
        - **By the paper's score, the transformer moves away from the other two.** Over both rates its pairs go from
          {_narrow_to_wide(with_transformer, "alignment")}, a clear fall in {(away.verdict == "lower").sum()} of
          {len(away)} cases, while their share of mutual neighbours goes from
          {_narrow_to_wide(with_transformer, "knn")}. The MLP and the GRU go from
          {_narrow_to_wide(mlp_and_gru, "alignment")}, a clear rise in {(closer.verdict == "higher").sum()} of
          {len(closer)}. But in none do they clearly gain more than when untrained
          ({_narrow_to_wide(mlp_and_gru, "alignment_untrained")}).
    """


def seeds() -> str:
    runs = table("width_runs").query("rate == 'chosen'")
    widest = runs[runs.width == runs.width.max()]
    changes = _changes("alignment_seeds").query("rate == 'chosen'")
    require(widest[["alignment_seeds", "alignment_seeds_untrained"]].mean().min() > 0.95, "almost perfectly")
    return f"""
        - **Two seeds of one wide model align almost perfectly, trained or not.** At the chosen rates they go from
          {_narrow_to_wide(runs, "alignment_seeds")}, a clear rise in {(changes.low > 0).sum()} of {len(changes)} cases,
          and untrained from {_narrow_to_wide(runs, "alignment_seeds_untrained")}.
    """
