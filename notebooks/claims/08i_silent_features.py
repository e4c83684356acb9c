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
# *From the published study. A row is a system. At the higher rates, most systems have more silent features (second
# column) and lower scores (black), less so without those features (purple).* [The answer in words](#The-answer) is at
# the end.
#
# ![Silent features, errors and scores at four learning rates](../../figures/silent_features.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import textwrap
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
from relalign.study.claims import mean_scores
from relalign.study.latents import ByRun
from relalign.study.reporting import diverged_note, say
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
# their signs. The circle's relative embedding is $\cos\Delta$. The copy's is proportional to $2\cos\Delta + s$ after
# z-scoring, and to $\cos\Delta + \varepsilon^2 s$ after centring. With every point as an anchor, the scores are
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
# | centred | every feature keeps its loudness, so that no limit is needed |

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
# [Notebook 03](../03_training.ipynb) chose each network's rate among full-length runs that differ in nothing else, and
# those come from the store. A study without them (`rate_seeds = 0`, as in `quick`) trains them here, on Lorenz and one
# model of each family unless `systems` or `models` is given. The ESN has no rate, and is left out. Scores between seeds
# and between models are taken among the runs of one rate.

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


def draw_one_system(axes: np.ndarray, runs: pd.DataFrame, scores: pd.DataFrame, rate_colours: dict) -> None:
    """Six panels: the spectrum at each rate; each model's silent share and error; and the three scores."""
    spectrum, share, error, *score_axes = axes
    for rate, rows in runs.groupby("lr"):
        spectrum.plot([*QUANTILES.values(), 1], [*rows[list(QUANTILES)].median(), 1], color=rate_colours[rate])
    spectrum.axhline(SILENT, color="0.5", ls=":", lw=0.8)
    spectrum.set(yscale="log", ylim=(0.003, 1.2))

    for model, rows in runs.groupby("model"):
        style = {"color": plots.colour(model), "marker": plots.marker(model), "ms": 2.5, "lw": 0.8}
        share.plot(rows.groupby("lr").silent_share.mean(), **style)
        error.plot(np.exp(np.log(rows.val_mse).groupby(rows.lr).mean()), **style)
    share.set_ylim(-0.04, 1)
    error.set_yscale("log")
    if np.ptp(np.log10(error.get_ylim())) > 1:  # a narrower axis may hold no power of ten, and needs the other labels
        error.tick_params(which="minor", labelleft=False)

    for reading, style in READING_STYLES.items():
        means = scores[scores.reading == reading].groupby("lr")[SCORES].mean()
        for ax, score in zip(score_axes, SCORES, strict=True):
            ax.plot(means[score], ms=3, **style)
    for ax in score_axes[1:]:
        ax.sharey(score_axes[0])
        ax.tick_params(labelleft=False)
    score_axes[0].autoscale(axis="y")

    rates = list(rate_colours)
    for ax in axes[1:]:
        ax.set(xscale="log", xlim=(rates[0] / 1.4, rates[-1] * 1.4))
        ax.set_xticks(rates, [f"{rate:g}" for rate in rates], rotation=90)
        ax.set_xticks([], minor=True)


def draw_silent_features(silent_runs: pd.DataFrame, silent_scores: pd.DataFrame) -> plt.Figure:
    kept = silent_runs[~silent_runs.diverged.astype(bool)]
    if kept.empty:
        figure, [ax] = plots.panels(1, 1, size=(6, 0.5))
        ax.text(0.5, 0.5, "no model here has a learning rate at which it trains", ha="center")
        ax.set_axis_off()
        return figure

    systems, rates = list(kept.system.unique()), sorted(silent_runs.lr.unique())
    rate_colours = dict(zip(rates, sns.color_palette("viridis_r", len(rates)), strict=True))
    row_height = {1: 3.3, 2: 2}.get(len(systems), 1.15)  # the legend needs the same room under few rows
    figure, axes = plots.panels(6 * len(systems), 6, size=(1.6, row_height))
    grid = np.reshape(axes, (len(systems), 6))
    for system, row in zip(systems, grid, strict=True):
        draw_one_system(row, kept[kept.system == system], silent_scores[silent_scores.system == system], rate_colours)
        row[0].set_ylabel(textwrap.fill(plots.label(system), 13))
    for ax in grid[:-1].flat:
        ax.tick_params(labelbottom=False)

    titles = ["loudness of the features", "share that is nearly silent", "validation MSE"]
    titles += [f"score with {study.reference_name()}", "score between seeds", "score between models"]
    for top, bottom, title in zip(grid[0], grid[-1], titles, strict=True):
        top.set_title(textwrap.fill(title, 16))
        bottom.set_xlabel("learning rate")
    grid[-1, 0].set_xlabel("quantile of features")
    figure.align_ylabels()

    keys = [plots.key(f"rate {rate:g}", "-", colour) for rate, colour in rate_colours.items()]
    keys += [plots.key(reading, **style) for reading, style in READING_STYLES.items()]
    plots.model_legend(figure, kept.model.unique(), keys, ncols=5)
    plots.note(figure, f"loudness: the median over runs · scores: the mean · {diverged_note(silent_runs)}")
    return figure


study.figure("silent_features", draw_silent_features)

# %% [markdown]
# ## What it shows
#
# First the features. The last column is the median factor by which the test error grows when the silent features are
# held still, over the runs that have any.

# %%
kept = silent_runs[~silent_runs.diverged.astype(bool)]
growth = (kept.silenced_mse / kept.test_mse).where(kept.silent_share > 0)
by_rate = kept.assign(growth=growth).groupby("lr")
by_rate.agg(
    runs=("seed", "size"), silent_share=("silent_share", "mean"), error_when_silenced=("growth", "median")
).round(3)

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
mean_falls = by_system.groupby(["lr", "reading"], sort=False).mean()
mean_falls.round(3)

# %%
if mean_falls.alignment_models.isna().all():
    print("A fall between models needs two networks that train at two rates.")
for rate, rows in mean_falls.alignment_models.dropna().groupby("lr"):
    fall = rows.droplevel("lr")
    remains = by_system.alignment_models.xs((DROPPED[SILENT], rate), level=["reading", "lr"]).dropna()
    say(
        f"From the lowest rate to {rate:g}, the score between models falls by {fall[AS_IT_IS]:z.3f}.",
        f"Without the silent features it falls by {fall[DROPPED[SILENT]]:z.3f}",
        f"({remains.min():z.3f} to {remains.max():z.3f}, by system), and centred by {fall[CENTRED]:z.3f}.",
    )

# %% [markdown]
# What dropping recovers, beyond what dropping at random does, is owed to the silent features. What only centring
# recovers is owed to z-scoring features that are quiet, but above the limit. A fall that remains after centring is
# a change in the geometry of the loud features, for which this mechanism does not account.
# [Notebook 08h](08h_choices.ipynb) shows which verdicts the rate and the centring turn.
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
def answer(silent_runs: pd.DataFrame, silent_scores: pd.DataFrame) -> list[str]:
    kept = silent_runs[~silent_runs.diverged.astype(bool)]
    lowest, highest = kept.lr.min(), kept.lr.max()
    if not lowest < highest:
        return ["This needs networks that train at two rates."]

    silent_share = kept.groupby("lr").silent_share.mean()
    fall = falls(silent_scores).reset_index().query("lr == @highest").groupby("reading").alignment_models.mean()
    fall = fall.reindex([AS_IT_IS, DROPPED[SILENT], CENTRED])
    return [
        f"As the learning rate goes from {lowest:g} to {highest:g}, the share of a latent's features that are nearly "
        f"silent goes from {silent_share[lowest]:.0%} to {silent_share[highest]:.0%}.",
        f"The alignment between models changes by {-fall[AS_IT_IS]:+z.2f}.",
        f"With the silent features dropped it changes by {-fall[DROPPED[SILENT]]:+z.2f}, and with no feature "
        f"magnified by z-scoring, by {-fall[CENTRED]:+z.2f}; quiet features cannot explain that last part.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [9. Noise and input length](../open_questions/09_noise.ipynb) — What becomes of the forecast and the
# alignment when the window is noisier, or longer?
