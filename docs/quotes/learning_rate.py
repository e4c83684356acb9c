"""What the learning rate does, in docs/findings.md; and our settings beside the authors', in docs/protocol.md."""

import numpy as np
import pandas as pd

from quotes.published import AUTHORS_RATE, networks, provenance, table
from quotes.writing import markdown_table, require
from relalign.models import family


def median_rate() -> str:
    runs = table("choice_runs").query("model != 'esn' and method == 'study'")
    require(not runs.diverged.any(), "means over all runs, with no word of diverged ones")
    log_error = np.log(runs.test_mse).groupby(runs.rate).mean()
    return f"""
        Our tuning chose a median learning rate of {networks("runs").lr.median():g}; that of
        [the authors' code](protocol.md#the-authors-settings) is {AUTHORS_RATE:g}. At theirs our networks' test error is
        {np.exp(log_error["fixed"] - log_error["tuned"]):.1f} times as high, in the geometric mean, so neither is simply
        the right one. The tuning trains every network on every system at four rates, with two seeds. The table gives
        the means over those runs.
    """


def evidence_table() -> str:
    runs = table("silent_runs")
    require(not runs.diverged.any(), "means over all runs, with no word of diverged ones")
    silent_share = runs.groupby("lr").silent_share.mean()
    log_error = np.log(runs.val_mse).groupby(runs.lr).mean()
    error_factor = np.exp(log_error - log_error[AUTHORS_RATE])
    readings = ["as it is", "below 0.1 dropped", "centred"]
    scores = table("silent_scores").pivot_table("alignment_models", "lr", "reading")[readings]

    rows = []
    for rate, by_reading in scores.iterrows():
        alignments = [f"{score:.2f}" for score in by_reading]
        rows.append([f"{rate:g}", f"{error_factor[rate]:.2f}", f"{silent_share[rate]:.0%}", *alignments])
    header = ["rate", "validation error, as a factor", "nearly silent features", "alignment between networks"]
    return markdown_table([*header, "without those features", "centred"], rows)


def silent_features() -> str:
    scores = table("silent_scores").pivot_table("alignment_models", "lr", "reading")
    falls = scores.loc[AUTHORS_RATE] - scores.loc[[0.01, 0.03]]
    explained = 1 - falls.div(falls["as it is"], axis=0)
    dropped, centred = explained["below 0.1 dropped"], explained["centred"]
    require((falls["as it is"] > 0.05).all(), "High rates lower the score")
    require((dropped > 0).all() and (explained["as many dropped at random"] < 0).all(), "dropping others does not help")
    require((centred > 0.5).all(), "mostly through z-scoring")
    return f"""
        **High rates lower the score, mostly through z-scoring.** They leave features that vary less than a tenth as
        much as the loudest, and z-scoring magnifies those. At 0.01 and 0.03, dropping them undoes {dropped[0.01]:.0%}
        and {dropped[0.03]:.0%} of the fall, while dropping as many at random does not help. Centring, which magnifies
        no feature, undoes {centred[0.01]:.0%} and {centred[0.03]:.0%} ([the figure](../figures/silent_features.png)).
    """


def settings_table() -> str:
    runs = networks("runs")
    reservoirs = table("runs").query("model == 'esn'")
    rates = f"median {runs.lr.median():g} ({runs.lr.min():g} to {runs.lr.max():g})"
    sizes = f"{runs.k.min()} to {runs.k.max()}; {runs.width.min():g} to {runs.width.max():g}"
    units = f"{reservoirs.k.min()} to {reservoirs.k.max()}"
    rows = [
        ["learning rate", f"median {AUTHORS_RATE:g} (0.0001 to 0.006)", rates],
        ["latent size; width", "64 to 512; 64 to 1,024", sizes],
        ["layers of GRUs and transformers", "2 to 4", provenance()["parameters"]["layers"]],
        ["units of the reservoir", "2,500 to 3,000; 32 on the skew product and the wake", units],
        ["the plain transformer's decoder", "attends to all encoder tokens", "reads the latent alone"],
    ]
    return markdown_table(["", "the authors", "published here"], rows)


def alignments_beside_the_authors() -> str:
    tuned = networks("runs")
    fixed = networks("choice_runs").query("rate == 'fixed' and method == 'study'")
    columns = {"the authors": ["44 of 70", "0.73, 0.84, 0.62", "0.95"]}
    columns["here, tuned"] = _as_the_authors_log_it(tuned)
    columns[f"here, at {AUTHORS_RATE:g}"] = _as_the_authors_log_it(fixed)

    names = [
        "pairs of system and model that end no better aligned than they began",
        "final alignment on Lorenz: MLPs, RNNs, transformers",
        "final alignment of the MLPs on Hopf",
    ]
    return markdown_table(["", *columns], zip(names, *columns.values(), strict=True))


def _as_the_authors_log_it(runs: pd.DataFrame) -> list[str]:
    runs = runs[runs.system != "double_pendulum_chaotic"]
    no_better = runs.groupby(["system", "model"]).change.mean() <= 0
    final = runs.groupby(["system", runs.model.map(family)]).alignment_true.mean()
    on_lorenz = [f"{final['lorenz', name]:.2f}" for name in ("mlp", "gru", "transformer")]
    return [f"{no_better.sum()} of {len(no_better)}", ", ".join(on_lorenz), f"{final['hopf', 'mlp']:.2f}"]
