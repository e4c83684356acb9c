"""The published forecasters' errors and the limits of their tuning, in docs/performance.md and the README."""

import numpy as np
import pandas as pd

from quotes.published import provenance, table
from quotes.writing import in_words, markdown_table, require

CELL = ["system", "model"]

# The validation error that the authors' code logs for its best freely forecasting model.
AUTHORS_ERRORS = {
    "lorenz": 3.2e-3,
    "cylinder_wake": 2.2e-3,
    "limit_cycle": 9.3e-5,
    "hopf": 2.7e-5,
    "logistic_map": 1.1e-4,
}


def _median_validation_errors() -> pd.Series:
    """For each system and gradient-trained model."""
    return table("runs").query("model != 'esn'").groupby(CELL).val_mse.median()


def _is_stalled() -> pd.Series:
    """For each system and gradient-trained model, whether it ended at over ten times the best error of its sweep."""
    best_of_the_sweep = table("sweep").groupby(CELL).val_mse.min()
    ratio = _median_validation_errors() / best_of_the_sweep
    return ratio.dropna() > 10


def repeated_runs() -> str:
    repeats = table("noise").query("noise == 0")
    both = table("runs").merge(repeats, on=[*CELL, "seed"], suffixes=("", "_repeated"))
    ratio = both.test_mse_repeated / both.test_mse
    factor = np.maximum(ratio, 1 / ratio)
    gap = (both.alignment_true_repeated - both.alignment_true).abs()
    require(factor.max() > 1, "rounds differently, and training magnifies that")
    return f"""
        Another processor, or another version of the kernels, rounds differently, and training magnifies that. Notebook
        09's runs without noise repeat {len(both)} of the study's in this way: their test errors differ by a factor of
        {factor.median():.2f} in the median and {factor.max():.2f} at most, and their alignments with the true system by
        {gap.median():.3f} and {gap.max():.3f}.
    """


def median_errors() -> str:
    runs = table("runs")
    rows = []
    for system, on_the_system in runs.groupby("system", sort=False):
        errors = on_the_system.groupby("model").test_mse.median()
        network_errors = errors.drop("esn")
        shares = errors / on_the_system.persistence_mse.iloc[0]
        best = f"{errors.min():.1e} (`{errors.idxmin()}`)"
        best_network = f"{network_errors.min():.1e} (`{network_errors.idxmin()}`)"
        worst = f"{shares.max():.2%} (`{shares.idxmax()}`)"
        rows.append([f"`{system}`", best, best_network, worst, on_the_system.diverged.sum()])

    header = ["system", "best model", "best trained by gradient", "worst, as a share of persistence's", "diverged runs"]
    return f"Median test errors over the {runs.seed.nunique()} seeds:\n\n" + markdown_table(header, rows)


def beside_the_authors() -> str:
    best = _median_validation_errors().groupby("system").min()
    comparisons = []
    for system, their_error in AUTHORS_ERRORS.items():
        require(best[system] < their_error, f"our best gradient-trained model is below their best, on {system}")
        comparisons.append(f"`{system}` {best[system]:.1e} against {their_error:.1e}")
    require(best["double_pendulum_chaotic"] > 0.05, "The chaotic pendulum is barely learnt")
    return f"""
        On all {in_words(len(AUTHORS_ERRORS))} systems for which the [authors' code](protocol.md) logs a validation
        error, our best gradient-trained model is below their best freely forecasting one: {", ".join(comparisons)}. The
        chaotic pendulum is barely learnt, so its verdicts speak of poor forecasters.
    """


def edges_of_the_search() -> str:
    chosen = table("runs").drop_duplicates(CELL).set_index(CELL)
    tried = table("sweep").groupby(CELL)
    has_highest_rate = (chosen.lr / tried.lr.max()).dropna() > 0.999
    has_largest_latent = (chosen.k / tried.k.max()).dropna() > 0.999
    has_lowest_ridge = (chosen.ridge / tried.ridge.min()).dropna() < 1.001
    return f"""
        - The highest learning rate is chosen in {has_highest_rate.sum()} of {len(has_highest_rate)} cells, the largest
          latent in {has_largest_latent.sum()} of {len(has_largest_latent)}, and the lowest ridge in
          {has_lowest_ridge.sum()} of {len(has_lowest_ridge)}. Larger models would often do better.
    """


def stalled_runs() -> str:
    runs = table("runs").query("model != 'esn'")
    stopped_early = runs.epochs < provenance()["parameters"]["max_epochs"]

    is_stalled = _is_stalled()
    stalled = is_stalled[is_stalled].reset_index()[CELL]
    elsewhere = stalled[stalled.system != "lorenz"]
    require(list(stalled.model[stalled.system == "lorenz"]) == ["node_gru"], "the NODE GRU on Lorenz")
    require(set(elsewhere.system) == {"hopf", "limit_cycle"}, "on Hopf and the limit cycle")

    verdicts = table("differences").pivot(index="claim", columns="condition", values="verdict")
    before = verdicts["the study"]
    after = verdicts["no early stopping"]
    is_now_decided = (after != before) & (after != "undecided")
    require((before[is_now_decided] == "undecided").all(), "training those runs to the end reverses no verdict")
    return f"""
        - The sweep's short runs favour high rates, at which a full run can stall before the rate has decayed. Early
          stopping ended {stopped_early.sum()} of the {len(runs)} runs, and {len(stalled)} of the {len(is_stalled)}
          gradient-trained cells end at over ten times their candidate's validation error: the NODE GRU on Lorenz, and
          {in_words(len(elsewhere))} on Hopf and the limit cycle. We added a condition to
          [notebook 08c](../notebooks/claims/08c_protocol.ipynb) after seeing this. On Lorenz, training those runs to
          the end reverses no verdict and decides {in_words(is_now_decided.sum())}; on the other systems it was not
          tried.
    """


def imperfect_tuning() -> str:
    is_stalled = _is_stalled()
    require(is_stalled.any(), "that tuning is imperfect")
    return f"""
        - The rules were revised after a smaller study. All seeds share one training set and one tuning, and that tuning
          is imperfect: {is_stalled.sum()} of {len(is_stalled)} pairs of system and network end at over ten times the
          error that their tuning had reached.
    """
