"""What the learning rate does, in docs/findings.md; and our settings beside the authors', in docs/protocol.md."""

import numpy as np

from quotes.published import AUTHORS_RATE, networks, provenance, table
from quotes.writing import markdown_table, require
from relalign.models import family


def median_rate() -> str:
    median = networks("runs").lr.median()
    require(median > 2 * AUTHORS_RATE, "None repeats the study at the authors' rate")
    return f"""
        Our tuning chose a median learning rate of {median:g}, about {median / AUTHORS_RATE:.0f} times that of
        [the authors' code](protocol.md#the-authors-settings). Three of our tables show what that does. None
        repeats the study at the authors' rate, so they cannot say which verdicts would change.
    """


def evidence_table() -> str:
    rows = [_in_the_final_runs(), _in_the_sweep(), _in_the_survey()]
    return markdown_table(["table", "what it shows", "what limits it"], rows)


def _in_the_final_runs() -> list[str]:
    runs = networks("runs")
    threshold = 0.01
    at_low_rates = runs.change[runs.lr < threshold].mean()
    at_high_rates = runs.change[runs.lr >= threshold].mean()
    return [
        "[final runs](../figures/data/runs.csv)",
        f"""training changes alignment with the true system by {at_low_rates:z.2f} at rates below {threshold:g}, and by
        {at_high_rates:z.2f} at the others""",
        "each model has one rate on a system, so rate and model are confounded",
    ]


def _in_the_sweep() -> list[str]:
    sweep = networks("sweep")
    change = sweep.groupby("lr").change.mean()
    highest_rate = change.index.max()
    cells = sweep.groupby(["system", "model"])
    falls = [cell.lr.corr(cell.alignment_true, method="spearman") < 0 for _, cell in cells]
    return [
        "[the sweep](../figures/data/sweep.csv)",
        f"""that change is {change[AUTHORS_RATE]:z.2f} at the authors' rate, and {change[highest_rate]:z.2f} at
        {highest_rate:g}. A higher rate goes with lower alignment in {sum(falls)} of {len(falls)} pairs of system and
        model""",
        "the runs are short, and differ in size too",
    ]


def _in_the_survey() -> list[str]:
    runs = table("rates")
    require(not runs.diverged.any(), "means over all flows, with no word of diverged runs")
    require(runs.seed.nunique() == 1, "one seed")
    lowest_rate = runs.lr[runs.divisor == 30].median()
    require(0.5 <= lowest_rate / AUTHORS_RATE <= 1.5, "a thirtieth, which is about the authors' rate")

    gain = (runs.alignment_models - runs.alignment_models_untrained).groupby(runs.divisor).mean()
    log_error = np.log(runs.test_mse).groupby(runs.divisor).mean()
    error_factor = np.exp(log_error - log_error[1])
    return [
        "[the survey's rates](../figures/rates.png)",
        f"""on {runs.system.nunique()} flows, training changes alignment between models by {gain[1]:z.2f} at the tuned
        rates, by {gain[3]:z.2f} at a third of them, and by {gain[30]:+.2f} at a thirtieth, which is about the authors'
        rate""",
        f"""one seed; the test error is {error_factor[3]:.2f} times as large at a third, but {error_factor[30]:.1f}
        times at a thirtieth""",
    ]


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
    runs = networks("runs").query("system != 'double_pendulum_chaotic'")
    no_better = runs.groupby(["system", "model"]).change.mean() <= 0
    final = runs.groupby(["system", runs.model.map(family)]).alignment_true.mean()
    on_lorenz = final["lorenz"][["mlp", "gru", "transformer"]]
    on_hopf = final["hopf", "mlp"]

    theirs_on_lorenz = [0.73, 0.84, 0.62]
    theirs_on_hopf = 0.95
    require((on_lorenz - theirs_on_lorenz).abs().max() < 0.05, "On Lorenz the two studies end close together")
    require(on_hopf < theirs_on_hopf - 0.15, "on Hopf our MLPs end far lower")

    rows = [
        [
            "pairs of system and model that end no better aligned than they began",
            "44 of 70",
            f"{no_better.sum()} of {len(no_better)}",
        ],
        [
            "final alignment on Lorenz: MLPs, RNNs, transformers",
            ", ".join(f"{alignment:.2f}" for alignment in theirs_on_lorenz),
            ", ".join(f"{alignment:.2f}" for alignment in on_lorenz),
        ],
        ["final alignment of the MLPs on Hopf", f"{theirs_on_hopf:.2f}", f"{on_hopf:.2f}"],
    ]
    conclusion = (
        "So training often fails to raise that alignment at their rates too. On Lorenz the two studies end close "
        "together, and on Hopf our MLPs end far lower."
    )
    return markdown_table(["", "the authors", "published here"], rows) + "\n\n" + conclusion
