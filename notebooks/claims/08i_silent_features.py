# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,relalign,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
#   relalign:
#     draws:
#     - silent_features
#     makes:
#     - silent_runs
#     - silent_scores
#     name: 08i_silent_features
#     needs:
#     - runs
#     - tuning
# ---

# %% [markdown]
# # 8i. Silent features
#
# **Does the learning rate move the score by leaving features that are nearly silent?**
#
# A feature is *nearly silent* if it hardly varies from window to window. The paper's method divides each feature by its
# standard deviation, so such a feature counts as much as any other. If high rates leave more of them, the score falls
# with the rate although the models may be just as alike. This notebook measures how much of the rate's effect that
# explains, and how much it does not.
#
# *From the published study. At the higher rates, networks have more silent features (top, middle) and lower scores
# (bottom, black). The scores fall less without those features (purple), and least if no feature is magnified (grey).*
# [The answer in words](#The-answer) is at the end.
#
# ![Silent features, errors and scores at four learning rates](../../figures/silent_features.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from collections.abc import Sequence
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch

import relalign as ra
from relalign.grid import Run
from relalign.relative import PAPER_METHOD, Scorer, centre
from relalign.study import Study, plots
from relalign.study.answers import listing
from relalign.study.claims import mean_scores
from relalign.study.latents import ByRun
from relalign.study.reporting import diverged_note
from relalign.study.search import chosen_settings
from relalign.systems import Windows, in_batches, sample_windows
from relalign.training import Job

study = Study(profile, out, changes, by_cosine=True, of_latents=True)  # whatever the study's metric and measurement
print(study)

# %% [markdown]
# ## An exact case
#
# Take points on a circle, $z = (\cos\theta, \sin\theta)$, and a copy with a third feature $\pm\varepsilon$ that has
# nothing to do with $\theta$. Let $\Delta$ be the angle between a point and an anchor, and $s = \pm 1$ the product of
# their signs. The circle's relative embedding is $\cos\Delta$. Z-scoring multiplies the cosine and the sine by $\sqrt2$
# and the third feature by $1/\varepsilon$, so the copy's is proportional to $2\cos\Delta + s$. *Centring* subtracts
# each feature's mean and divides by nothing, which gives $\cos\Delta + \varepsilon^2 s$. With every point as an anchor,
# the alignments $\alpha$ of the circle with its copy are
#
# $$\alpha_\text{z-scored} = \sqrt{2/3} \approx 0.816, \qquad
# \alpha_\text{centred} = \frac{1}{\sqrt{1 + 2\varepsilon^4}}.$$
#
# The first does not depend on $\varepsilon$: however faint the feature is, it costs as much as a loud one.

# %%
angle = np.repeat(np.linspace(0, 2 * np.pi, 12, endpoint=False), 2)
sign = np.tile([1.0, -1.0], 12)
circle = np.column_stack([np.cos(angle), np.sin(angle)])
every_point = np.arange(len(circle))

for epsilon in (1, 0.1, 0.001):
    copy = np.column_stack([circle, epsilon * sign])
    z_scored = ra.alignment_score(circle, copy, every_point)
    centred = ra.alignment_score(circle, copy, every_point, method="centred")
    assert np.allclose([z_scored, centred], [np.sqrt(2 / 3), 1 / np.sqrt(1 + 2 * epsilon**4)])
    print(f"epsilon = {epsilon}: z-scored {z_scored:.3f}, centred {centred:.3f}")

# %% [markdown]
# ## Reading a latent in several ways
#
# A feature's *loudness* is its standard deviation as a share of the largest, $\sigma_j / \max_i \sigma_i$. Below 0.1 it
# counts as nearly silent. Each run is scored under these readings:
#
# | reading | what it tells |
# |---|---|
# | as it is | the paper's score |
# | below 0.1 dropped | the same without the silent features. If they are the cause, the rate no longer moves it |
# | below 0.03, or 0.3, dropped | whether the answer hangs on that limit |
# | as many dropped at random | whether dropping any features would have done as well |
# | centred | no feature is divided by its standard deviation, so faint ones stay faint and no limit is needed |

# %% tags=["setup"]
SILENT = 0.1
LIMITS = (0.03, SILENT, 0.3)
AS_IT_IS, CENTRED, AT_RANDOM = "as it is", "centred", "as many dropped at random"
DROPPED = {limit: f"below {limit:g} dropped" for limit in LIMITS}
QUANTILES = {f"loudness_{percent}": percent / 100 for percent in range(0, 100, 10)}  # the largest is always 1
SCORES = ["alignment_true", "alignment_seeds", "alignment_models"]


# %%
def loudness(z: np.ndarray) -> np.ndarray:  # (N, k) -> (k,)
    """If no feature varies, none is quieter than another."""
    deviations = z.astype(float).std(axis=0)
    return deviations / deviations.max() if deviations.max() > 0 else np.ones_like(deviations)


def without_silent(z: np.ndarray, limit: float = SILENT) -> np.ndarray:
    return z[:, loudness(z) >= limit]


def without_as_many(z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Keep as many features as `without_silent` does, whichever they are."""
    return z[:, rng.permutation(loudness(z) >= SILENT)]


def score_readings(spaces: ByRun, scorer: Scorer, centring_scorer: Scorer) -> pd.DataFrame:
    """A row for each run and reading: its mean scores, and the share of its features that the reading `kept`."""
    rng = np.random.default_rng(0)
    readings = {AS_IT_IS: spaces, CENTRED: spaces}
    for limit, name in DROPPED.items():
        readings[name] = {run: without_silent(z, limit) for run, z in spaces.items()}
    readings[AT_RANDOM] = {run: without_as_many(z, rng) for run, z in spaces.items()}

    tables = []
    for name, read in readings.items():
        scores = mean_scores(centring_scorer if name == CENTRED else scorer, read)
        kept = [read[run].shape[1] / spaces[run].shape[1] for run in spaces]
        tables.append(scores.assign(reading=name, kept=kept))
    return pd.concat(tables)


assert np.array_equal(without_silent(copy), circle)

# %% [markdown]
# Quiet need not mean unused, since a decoder may amplify a faint feature. So each model also forecasts with its silent
# features held at their means. If they do nothing, its error stays as it was.


# %%
def error_when_silenced(run: Run, windows: Windows) -> float:
    model = run.model()
    if not hasattr(model, "decode"):  # an added model may have none
        return np.nan
    z = run.latents
    is_silent = torch.from_numpy(loudness(z.numpy()) < SILENT)
    forecasts = in_batches(model.decode, torch.where(is_silent, z.mean(0), z))
    return float((forecasts - windows.future).square().mean())


def describe_run(run: Run, windows: Windows) -> dict:
    """A run's errors, and unless it diverged, the quantiles of its features' loudness and the share that is silent."""
    row = run.summary()
    if not run.diverged:
        spectrum = loudness(run.latents.numpy())
        row |= {name: np.quantile(spectrum, share) for name, share in QUANTILES.items()}
        row |= {"features": len(spectrum), "silent_share": np.mean(spectrum < SILENT)}
        row["silenced_mse"] = error_when_silenced(run, windows)
    return row


# %% [markdown]
# ## Every network at every rate
#
# [Notebook 03](../03_training.ipynb) chose each network's rate among full-length runs that differ in nothing else, with
# two seeds in the published study, and this notebook reads those saved runs. The `quick` profile has none, so it trains
# them here, on Lorenz and one model of each family unless `systems` or `models` is given. The ESN has no rate, and is
# left out. Scores between seeds and between models are taken among the runs of one rate.

# %% tags=["result"]
RUN_COLUMNS = ["system", "model", "seed", "lr", "diverged", "val_mse", "test_mse", "silenced_mse", "features"]


def jobs_at_each_rate(tuning: pd.DataFrame, system: str, models: list[str], seeds: int) -> list[Job]:
    jobs = []
    for model in models:
        settings = chosen_settings(tuning, system, model)
        if "lr" not in settings:
            continue
        for rate in study.rates(model):
            jobs += [study.job(study.data[system], model, seed, **settings | {"lr": rate}) for seed in range(seeds)]
    return jobs


def describe_one_rate(runs: list[Run]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The runs on one system at one rate, and their scores under each reading."""
    job, of_the_study = runs[0].job, runs[0].scorer
    windows = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
    scorers = []
    for normalize in (PAPER_METHOD.normalize, centre):
        method = replace(of_the_study.method, normalize=normalize)
        scorers.append(Scorer(method, windows.past, windows.future, of_the_study.anchors))

    spaces = {(run.job.model, run.job.seed): run.latents.numpy() for run in runs if not run.diverged}
    return pd.DataFrame([describe_run(run, windows) for run in runs]), score_readings(spaces, *scorers)


def make_silent_features(tuning: pd.DataFrame, own_seeds: int = 2) -> tuple[pd.DataFrame, pd.DataFrame]:
    """`own_seeds` are trained if the study has no full-length runs at each rate."""
    systems, models, seeds = study.systems, list(study.settings.models), study.settings.rate_seeds
    if seeds == 0:
        systems, models = study.subset()
        seeds = min(own_seeds, study.settings.seeds)

    run_rows, score_rows = [], []
    for system in systems:
        jobs = jobs_at_each_rate(tuning, system, models, seeds)
        runs = study.train(jobs, "each rate") if jobs else []
        for rate in sorted({job.lr for job in jobs}):
            described, scores = describe_one_rate([run for run in runs if run.job.lr == rate])
            run_rows += described.assign(lr=rate).to_dict("records")
            score_rows += scores.round(4).assign(system=system, lr=rate).to_dict("records")
    silent_runs = pd.DataFrame(run_rows, columns=[*RUN_COLUMNS, "silent_share", *QUANTILES])
    return silent_runs, pd.DataFrame(score_rows, columns=["system", "model", "seed", "lr", "reading", "kept", *SCORES])


silent_runs, silent_scores = study.result(
    ["silent_runs", "silent_scores"], make_silent_features, smoke={"own_seeds": 1}
)

# %% tags=["figure"]
READING_STYLES = {
    AS_IT_IS: {"color": "0.1", "marker": "o", "ls": "-"},
    DROPPED[SILENT]: {"color": "#b0247e", "marker": "s", "ls": "-"},
    AT_RANDOM: {"color": "#b0247e", "marker": "", "ls": ":"},
    CENTRED: {"color": "0.55", "marker": "^", "ls": "--"},
}


def draw_features(axes: Sequence[plt.Axes], runs: pd.DataFrame) -> None:
    """Three panels: the features' loudness at each rate, and each model's silent share and error."""
    spectrum, share, error = axes
    colours = sns.color_palette("rocket_r", runs.lr.nunique())
    for colour, (rate, rows) in zip(colours, runs.groupby("lr"), strict=True):
        spectrum.plot([*QUANTILES.values(), 1], [*rows[list(QUANTILES)].median(), 1], color=colour, label=f"{rate:g}")
    spectrum.axhline(SILENT, color="0.5", ls=":", lw=0.8)
    spectrum.set(title="loudness, in the median run", xlabel="features, from quietest to loudest", yscale="log")
    spectrum.legend(title="learning rate", loc="lower right")

    for model, rows in runs.groupby("model"):
        style = {"color": plots.colour(model), "marker": plots.marker(model), "ms": 3, "lw": 0.9}
        share.plot(rows.groupby("lr").silent_share.mean(), **style)
        error.plot(np.exp(np.log(rows.val_mse).groupby(rows.lr).mean()), **style)
    share.set(title="share that is nearly silent", ylim=(-0.04, 1))
    error.set(title="validation MSE", yscale="log")


def draw_readings(axes: Sequence[plt.Axes], scores: pd.DataFrame) -> None:
    """A panel for each score, with a line for each reading."""
    titles = [f"score with {study.reference_name()}", "score between seeds", "score between models"]
    for ax, score, title in zip(axes, SCORES, titles, strict=True):
        for reading, style in READING_STYLES.items():
            ax.plot(scores[scores.reading == reading].groupby("lr")[score].mean(), ms=3, **style)
        ax.set_title(title)
    for ax in axes[1:]:
        ax.sharey(axes[0])
    axes[0].autoscale(axis="y")


def draw_silent_features(
    silent_runs: pd.DataFrame, silent_scores: pd.DataFrame, system: str | None = None
) -> plt.Figure:
    """The means over all systems, unless one is named."""
    if system is not None:
        silent_runs = silent_runs[silent_runs.system == system]
        silent_scores = silent_scores[silent_scores.system == system]
    kept = silent_runs[~silent_runs.diverged.astype(bool)]
    if kept.empty:
        figure, [ax] = plots.panels(1, 1, size=(6, 0.5))
        ax.text(0.5, 0.5, "no model here has a learning rate at which it trains", ha="center")
        ax.set_axis_off()
        return figure

    figure, axes = plots.panels(6, 3, size=(3.1, 3))
    draw_features(axes[:3], kept)
    draw_readings(axes[3:], silent_scores)
    rates = sorted(silent_runs.lr.unique())
    for ax in axes[1:]:
        ax.set(xscale="log", xlim=(rates[0] / 1.4, rates[-1] * 1.4), xlabel="learning rate")
        ax.set_xticks(rates, [f"{rate:g}" for rate in rates])
        ax.set_xticks([], minor=True)

    keys = [plots.key(reading, **style) for reading, style in READING_STYLES.items()]
    plots.model_legend(figure, kept.model.unique(), keys, ncols=5)
    systems = kept.system.unique()
    shown = plots.label(systems[0]) if len(systems) == 1 else f"means over {len(systems)} systems"
    plots.note(figure, f"{shown} · {diverged_note(silent_runs)}")
    return figure


study.figure("silent_features", draw_silent_features)

# %% [markdown]
# Systems differ, and on some the score rises again at the highest rate. Here is one alone; try the others.

# %%
study.show(draw_silent_features, system=study.focus)

# %% [markdown]
# ## What it shows
#
# First the features. `error_factor` is the median factor by which the test error grows when the silent features are
# held still, over the runs that have any. Near 1, they do next to nothing. Well above 1, they are faint but in use.

# %%
kept = silent_runs[~silent_runs.diverged.astype(bool)]
growth = (kept.silenced_mse / kept.test_mse).where(kept.silent_share > 0)
by_rate = kept.assign(growth=growth).groupby("lr")
by_rate.agg(
    runs=("seed", "size"),
    silent_share=("silent_share", "mean"),
    runs_with_any=("growth", "count"),
    error_factor=("growth", "median"),
).round(2)

# %% [markdown]
# Then the scores. A run's *fall* is its model's score at the lowest rate, with the same seed, minus its own. If silent
# features were the whole story, no fall would remain once they are dropped.


# %%
def falls(silent_scores: pd.DataFrame) -> pd.DataFrame:
    """By system, reading and rate: the mean fall from the lowest rate, over the runs that diverged at neither."""
    scores = silent_scores.set_index(["system", "reading", "model", "seed", "lr"])[SCORES]
    is_lowest = silent_scores.lr == silent_scores.lr.min()
    at_lowest = scores[is_lowest.to_numpy()].droplevel("lr")
    higher = scores[~is_lowest.to_numpy()]
    fall = at_lowest.reindex(higher.index.droplevel("lr")).to_numpy() - higher
    return fall.groupby(["system", "reading", "lr"], sort=False).mean()


by_system = falls(silent_scores)
by_system.groupby(["lr", "reading"], sort=False).mean().round(3)

# %% [markdown]
# And the fall between models on each system, at the highest rate:

# %%
at_highest = by_system.reset_index().query("lr == lr.max()")
at_highest.pivot(index="system", columns="reading", values="alignment_models").reindex(columns=READING_STYLES).round(2)

# %% [markdown]
# What dropping the silent features recovers is owed to them, unless dropping at random recovers it too. What only
# centring recovers is owed to z-scoring features that are quiet, but above the limit. A fall that remains after
# centring is a change in the geometry of the loud features, for which this mechanism does not account.
# [Notebook 08h](08h_choices.ipynb) shows which verdicts the rate and the centring reverse.
#
# ## Your turn: more silent features
#
# What do several faint features cost the circle? Here they are Gaussian noise, about a thousandth as loud.

# %%
rng = np.random.default_rng(0)
angle = rng.uniform(0, 2 * np.pi, 400)
circle = np.column_stack([np.cos(angle), np.sin(angle)])
for count in (1, 4, 16):
    copy = np.column_stack([circle, 0.001 * rng.normal(size=(len(circle), count))])
    z_scored = ra.alignment_score(circle, copy, np.arange(80))
    dropped = ra.alignment_score(circle, without_silent(copy), np.arange(80))
    print(f"{count} added: {z_scored:.2f} as it is, {dropped:.2f} with the silent features dropped")

# %% [markdown]
# ## The answer


# %% tags=["answer"]
CLEAR_FALL = 0.05  # a share of a smaller fall would be mostly noise


def answer(silent_runs: pd.DataFrame, silent_scores: pd.DataFrame) -> list[str]:
    kept = silent_runs[~silent_runs.diverged.astype(bool)]
    lowest, highest = kept.lr.min(), kept.lr.max()
    if not lowest < highest:
        return ["This needs networks that train at two rates."]

    silent_share = kept.groupby("lr").silent_share.mean()
    on_features = (
        f"as the learning rate goes from {lowest:g} to {highest:g}, the share of a latent's features that are nearly "
        f"silent goes from {silent_share[lowest]:.0%} to {silent_share[highest]:.0%}."
    )
    fall = falls(silent_scores).alignment_models.groupby(["lr", "reading"]).mean().unstack()
    if fall.empty or not fall[AS_IT_IS].max() > CLEAR_FALL:
        return [f"Here, {on_features}", f"No rate is seen to lower the alignment between models by {CLEAR_FALL}."]

    fall = fall[fall[AS_IT_IS] > CLEAR_FALL]
    undone = 1 - fall.div(fall[AS_IT_IS], axis=0)
    by_dropping = undone[DROPPED[SILENT]]
    if by_dropping.min() > 0.9:
        verdict = "Yes"
    elif by_dropping.max() > 0.1:
        verdict = "In part"
    else:
        verdict = "Hardly"
    falls_in_words = listing(f"{size:.2f} at {rate:g}" for rate, size in fall[AS_IT_IS].items())
    return [
        f"{verdict}: {on_features}",
        f"The alignment between models falls by {falls_in_words}.",
        f"Dropping the silent features undoes {listing(map('{:.0%}'.format, by_dropping))} of that, and magnifying no "
        f"feature at all undoes {listing(map('{:.0%}'.format, undone[CENTRED]))}.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [9. Noise and input length](../open_questions/09_noise.ipynb) — What becomes of the forecast and the
# alignment when the window is noisier, or longer?
