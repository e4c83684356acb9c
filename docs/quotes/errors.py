"""The published forecasters' errors and the limits of their tuning, in docs/performance.md."""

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
    rates = table("tuning").lr
    chosen_rates = chosen.lr.dropna()
    has_largest_latent = (chosen.k / tried.k.max()).dropna() > 0.999
    has_lowest_ridge = (chosen.ridge / tried.ridge.min()).dropna() < 1.001
    return f"""
        - Of {len(chosen_rates)} cells, {(chosen_rates == rates.min()).sum()} take the lowest learning rate that was
          tried, and {(chosen_rates == rates.max()).sum()} the highest. The largest latent is chosen in
          {has_largest_latent.sum()} of {len(has_largest_latent)}, and the lowest ridge in {has_lowest_ridge.sum()} of
          {len(has_lowest_ridge)}. Larger models would often do better.
    """


def stalled_runs() -> str:
    runs = table("runs").query("model != 'esn'")
    stopped_early = runs.epochs < provenance()["parameters"]["max_epochs"]
    lowest_in_tuning = pd.concat([table("sweep"), table("tuning")]).groupby(CELL).val_mse.min()
    factors = (_median_validation_errors() / lowest_in_tuning).dropna()
    system, model = factors.idxmax()
    return f"""
        - Two seeds choose the rate, and others may do worse. In {(factors > 10).sum()} of the {len(factors)} cells, the
          median validation error is over ten times the lowest of any tuning run; the worst is `{model}` on `{system}`,
          at {factors.max():.0f} times. Early stopping ended {stopped_early.sum()} of the {len(runs)} runs.
    """
