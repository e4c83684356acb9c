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
#     - dynamics
#     makes:
#     - dynamics
#     name: 14b_dynamics
#     needs:
#     - survey
#     - survey_flows
# ---

# %% [markdown]
# # 14b. Geometry and dynamics
#
# **Does a model whose latent aligns with the true system also move like it?**
#
# Fed its own forecasts, a model is a dynamical system. Here each run of [notebook 14](14_survey.ipynb) is compared with
# the flow that it learnt, in three ways that ignore where the orbit is at any one time.
#
# *From the published study. Above, how far each model's own motion is from the true flow's. Below, with the family held
# fixed, and for alignment the error too: an interval left of 0 means that more of it goes with a smaller distance.*
# [The answer in words](#The-answer) is at the end.
#
# ![Three distances from the true dynamics, against alignment](../../figures/dynamics.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # the settings that you gave notebook 14, if any

# %% tags=["setup"]
import math
from collections.abc import Callable
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from numpy import ndarray as Array

import relalign as ra
from relalign.errors import InputError
from relalign.grid import Run
from relalign.models import family
from relalign.study import Study, plots
from relalign.study.answers import listing, yes_or_no
from relalign.study.claims import HOLDS
from relalign.study.reporting import diverged_note, say
from relalign.study.survey import (
    LYAPUNOV_STEPS,
    PREFIX,
    describe_survey,
    flow_data,
    judge_sign,
    size_of,
    surveyed_data,
    surveyed_jobs,
    train_by_flow,
)
from relalign.systems import Dataset, sample_windows
from relalign.systems.catalogue import Flow, Unusable, separate
from relalign.training import Job

study = Study(profile, out, changes)
print(study.title)

# %% [markdown]
# ## Closed loops
#
# Ten orbits run for 40 Lyapunov times, of which the first ten are left out. Each has a twin a thousandth of a standard
# deviation away, whose growth gives the largest Lyapunov exponent. In these units the true one is 1.

# %%
ORBITS = 10
DURATION = 40  # in Lyapunov times
WARMUP = 10  # of those, the ones that are left out


class Loop(NamedTuple):
    exponent: float  # per Lyapunov time of the true flow
    states: Array  # (orbits, steps, d), z-scored


def closed_loop(advance: Callable, starts: Array, gap: float | Array, H: int, duration: int) -> Loop:
    """`advance` takes a batch H steps on. It returns the new batch, and the (B, H, d) states that it passed."""
    rounds = math.ceil(duration * LYAPUNOV_STEPS / H)
    warmup_rounds = WARMUP * LYAPUNOV_STEPS // H
    pieces = []

    def advance_and_record(orbits_and_twins: Array) -> Array:
        orbits_and_twins, passed = advance(orbits_and_twins)
        pieces.append(passed[: len(starts)])
        return orbits_and_twins

    with np.errstate(all="ignore"):  # a model's orbit may escape to infinity
        log_growth = separate(advance_and_record, starts, rounds, gap)[warmup_rounds:].mean()  # in one round
    return Loop(log_growth * LYAPUNOV_STEPS / H, np.concatenate(pieces[warmup_rounds:], axis=1))


# %% [markdown]
# The true flow and the models go through that same function, and differ only in how they advance.


# %%
def true_loop(flow: Flow, data: Dataset, seed: int, duration: int = DURATION) -> Loop:
    """Orbits of the flow's own equations. Each seed, from 1 on, has starts of its own."""

    def advance(orbits_and_twins: Array) -> tuple[Array, Array]:
        # Each orbit is solved together with its twin alone, so that the two share the solver's steps.
        pairs = np.stack(np.split(orbits_and_twins, 2), axis=1)  # (orbits, 2, d)
        solved = np.stack([flow.orbit(pair, LYAPUNOV_STEPS, data.dt) for pair in pairs])  # (orbits, 2, steps, d)
        states = np.concatenate([solved[:, 0], solved[:, 1]])
        z_scored = (flow.observe(states) - data.mean.numpy()) / data.std.numpy()
        return states[:, -1], z_scored

    starts = flow.orbit(flow.start, seed * ORBITS, 10 * LYAPUNOV_STEPS * data.dt)[-ORBITS:]  # ten Lyapunov times apart
    # The starts lie on one orbit. A nudge keeps each from retracing the way of the next.
    nudge_size = 1e-3 * np.minimum(np.abs(starts), flow.scale)
    starts = starts + nudge_size * np.random.default_rng(seed).normal(size=starts.shape)
    return closed_loop(advance, starts, 1e-3 * flow.scale, LYAPUNOV_STEPS, duration)


@torch.no_grad()
def model_loop(run: Run, duration: int = DURATION) -> Loop:
    """Orbits of a model that is fed its own forecasts. Its state is a whole window."""
    model = run.model()
    L = run.job.config.L
    H = run.job.config.H

    def advance(past: Array) -> tuple[Array, Array]:
        future = model(torch.from_numpy(past).float()).double().numpy()
        next_past = np.concatenate([past, future], axis=1)[:, -L:]
        return next_past, future

    starts = sample_windows(run.job.data.test, L, H, ORBITS).past.double().numpy()
    return closed_loop(advance, starts, 1e-3, H, duration)


# %% [markdown]
# ## Three distances
#
# | distance | what it is | its check on the true flow |
# |---|---|---|
# | `exponent` | the difference of the exponents | two orbits both give 1, within 0.3 |
# | `distribution` | Wasserstein's, between states, along 100 directions | Gaussian noise lies beyond the floor |
# | `dsa` | one minus [DSA's](../../docs/statistics.md) similarity | the flow at twice its speed lies beyond the floor |
#
# DSA, or dynamical similarity analysis, fits a linear map to each orbit and its delays, and compares their eigenvalues.
# An orbit that leaves ten times the range of the true one has *escaped*, and is infinitely far in all three.

# %% tags=["setup"]
DISTANCES = {"exponent": "Lyapunov exponent", "distribution": "distribution of states", "dsa": "DSA"}


# %%
def as_rows(states: Array) -> Array:
    """(orbits, steps, d) -> (orbits * steps, d)."""
    return states.reshape(-1, states.shape[-1])


def sliced_wasserstein(x: Array, y: Array) -> float:
    """Along one direction, Wasserstein's distance is the mean difference between the sorted samples."""
    directions = np.random.default_rng(0).normal(size=(x.shape[-1], 100))
    directions /= np.linalg.norm(directions, axis=0)
    x_sorted = np.sort((as_rows(x) @ directions).T)
    y_sorted = np.sort((as_rows(y) @ directions).T)
    return np.abs(x_sorted - y_sorted).mean()


def dsa_distance(x: Array, y: Array) -> float:
    moves = x.std(axis=1).max() > 1e-3
    if not moves:  # no dynamics can be fitted to orbits at rest
        return 1.0
    spaces = {"x": as_rows(x), "y": as_rows(y)}
    orbit_of_row = np.repeat(np.arange(len(x)), x.shape[1])
    return 1 - ra.compare(spaces, groups=orbit_of_row, metrics=["dsa"], resamples=0).table.score.item()


def distances(loop: Loop, truth: Loop) -> dict[str, float]:
    """A loop's own exponent, `lyapunov`, and its three distances from the truth."""
    stays_near = np.abs(loop.states).max() < 10 * np.abs(truth.states).max()  # False for NaN too
    if not stays_near:
        return {"lyapunov": np.nan} | dict.fromkeys(DISTANCES, np.inf)
    return {
        "lyapunov": loop.exponent,
        "exponent": abs(loop.exponent - truth.exponent),
        "distribution": sliced_wasserstein(loop.states, truth.states),
        "dsa": dsa_distance(loop.states, truth.states),
    }


# %% [markdown]
# A second set of true orbits gives the *floor* of each distance: what a perfect model would get. A distance is used
# only on flows where it passes its check. On Lorenz's flow, whose Lyapunov time is 1.10, all three do.


# %%
def check_estimators(first: Loop, second: Loop) -> dict[str, float]:
    """From two true loops: the floors, the distances of two wrong systems, and whether each distance passes."""
    floor = distances(second, first)

    states = as_rows(second.states)
    gaussian = np.random.default_rng(0).multivariate_normal(states.mean(0), np.cov(states.T), len(states))
    gaussian_distance = sliced_wasserstein(gaussian, first.states)

    twice_as_fast = second.states[:, 1::2]
    first_half = first.states[:, : first.states.shape[1] // 2]
    twice_as_fast_distance = dsa_distance(twice_as_fast, first_half)
    return {
        "lyapunov_true": first.exponent,
        "exponent_floor": floor["exponent"],
        "distribution_floor": floor["distribution"],
        "dsa_floor": floor["dsa"],
        "distribution_wrong": gaussian_distance,
        "dsa_wrong": twice_as_fast_distance,
        "exponent_checked": abs(first.exponent - 1) < 0.3 and abs(second.exponent - 1) < 0.3,
        "distribution_checked": floor["distribution"] < gaussian_distance,
        "dsa_checked": floor["dsa"] < twice_as_fast_distance,
    }


lorenz = Flow("Lorenz")
example = flow_data(lorenz, 1.1, n=2)
checks = check_estimators(true_loop(lorenz, example, seed=1), true_loop(lorenz, example, seed=2))
assert all(checks[f"{name}_checked"] for name in DISTANCES)

# %% [markdown]
# ## Every run of the survey
#
# The runs come from the study's store. Any that it lacks are trained again. A run that diverged is left out. So is an
# ESN whose fit failed: it has an alignment, but its run keeps no read-out that could close the loop.


# %% tags=["result"]
def score_dynamics(runs: list[Run], duration: int) -> pd.DataFrame:
    """A row for each run on one flow that did not diverge, or a single row that says why the flow is dropped."""
    job = runs[0].job
    data = job.data
    try:
        first = true_loop(Flow(data.name.removeprefix(PREFIX)), data, seed=1, duration=duration)
        second = true_loop(Flow(data.name.removeprefix(PREFIX)), data, seed=2, duration=duration)
    except Unusable as reason:
        return pd.DataFrame([{"system": data.name, "dropped": str(reason)}])

    future = sample_windows(data.test, job.config.L, job.config.H, job.windows).future
    rows = []
    for run in runs:
        if not run.diverged:
            row = {"run": run.key} | run.summary() | distances(model_loop(run, duration), first)
            rows.append(row | {"alignment_future": run.scorer(run.latents, future)})
    return pd.DataFrame(rows).assign(**check_estimators(first, second), **size_of(job), dropped=None)


def make_dynamics(
    survey: pd.DataFrame, survey_flows: pd.DataFrame, min_T: int = 500, duration: int = DURATION
) -> pd.DataFrame:
    def make_jobs(data: Dataset) -> list[Job]:
        return surveyed_jobs(study, survey, data)

    datasets = surveyed_data(survey, survey_flows, min_T)
    table = pd.concat(train_by_flow(study, datasets, make_jobs, lambda runs: score_dynamics(runs, duration)))
    if "model" not in table:
        raise InputError("no flow of the survey has both true orbits and a run that did not diverge; survey others")
    return table


dynamics = study.result("dynamics", make_dynamics, smoke={"min_T": 100, "duration": WARMUP + 2})
runs = dynamics[dynamics.dropped.isna()]
say(f"The closed loops are those of {describe_survey(runs)}.")

# %%
for row in dynamics.dropna(subset="dropped").itertuples():
    print(f"{row.system} is left out: a true orbit {row.dropped}")

flows = runs.drop_duplicates("system")
print(f"The true exponent comes out as {flows.lyapunov_true.median():.2f} in the median.")
for name in DISTANCES:
    failed = flows.system[~flows[f"{name}_checked"].astype(bool)].str.removeprefix(PREFIX)
    say(f"{name} passes on {len(flows) - len(failed)} flows, and is not used on: {', '.join(failed) or 'none'}.")

# %% [markdown]
# ## Does alignment predict them?
#
# Within each flow, the runs are ranked by alignment, by test error and by each distance. From the ranks we remove
# what the model's family and the error's rank explain, and correlate what is left. This needs only the matrix $C$ of
# the products between those columns. With $p$ the pair that is correlated and $g$ the columns that are given, what is
# left of it is
#
# $$C_{pp} - C_{pg}\,C_{gg}^{-1}\,C_{gp} .$$
#
# $C$ is a sum over flows, so resampling the flows only changes the weights in that sum.


# %% tags=["figure"]
def within_flows(runs: pd.DataFrame, x: str, y: str, controls: list[str], tests: int = 6) -> tuple[float, float, float]:
    """The rank correlation of x and y within flows, given the family and the controls, with a bootstrap interval."""
    ranks = runs.groupby("system")[[x, y, *controls]].rank(pct=True)
    families = pd.get_dummies(runs.model.map(family), dtype=float)
    columns = pd.concat([ranks, families], axis=1)
    centred = columns - columns.groupby(runs.system).transform("mean")
    blocks = [rows.to_numpy() for _, rows in centred.groupby(runs.system)]
    n = len(blocks)
    if n == 0:
        return np.nan, -1, 1

    products = np.array([block.T @ block for block in blocks])  # (flows, columns, columns)
    resampled_counts = np.random.default_rng(0).multinomial(n, [1 / n] * n, 5000)
    weights = np.vstack([np.ones(n), resampled_counts])  # the first row takes each flow once
    C = np.tensordot(weights, products, axes=1)

    explained = C[:, :2, 2:] @ np.linalg.pinv(C[:, 2:, 2:], 1e-10, hermitian=True) @ C[:, 2:, :2]
    residual = C[:, :2, :2] - explained
    r = residual[:, 0, 1] / np.sqrt(np.maximum(residual[:, 0, 0] * residual[:, 1, 1], 1e-12))
    if n < 10:  # too few flows to resample
        return r[0], -1, 1
    low, high = np.quantile(r[1:], [0.025 / tests, 1 - 0.025 / tests])
    return r[0], low, high


# %% [markdown]
# Alignment **predicts** a distance if the interval lies below 0. The six intervals are Bonferroni-corrected, and one
# that includes 0 and lies within ±0.3 "does not hold", as in [notebook 08](../claims/08_claims.ipynb). For comparison,
# the error is put to the same test, given the family alone.

# %% tags=["figure"]
PREDICTORS = {
    "alignment_true": "alignment with the state",
    "alignment_future": "with the future",
    "accuracy": "low error",
}


def checked(runs: pd.DataFrame, distance: str) -> pd.DataFrame:
    """The rows of the flows on which a distance passes its check."""
    return runs[runs[f"{distance}_checked"].eq(True)]


def predictions(runs: pd.DataFrame) -> pd.DataFrame:
    """For each distance and predictor, whether a higher predictor goes with a lower distance."""
    runs = runs.assign(accuracy=-runs.test_mse)
    rows = {}
    for distance, title in DISTANCES.items():
        usable = checked(runs, distance)
        for predictor, words in PREDICTORS.items():
            controls = [] if predictor == "accuracy" else ["accuracy"]
            interval = within_flows(usable, predictor, distance, controls)
            rows[title, words] = {"flows": usable.system.nunique()} | judge_sign(interval, "below", margin=0.3)
    return pd.DataFrame.from_dict(rows, orient="index")


# %% [markdown]
# The figure shows every run above, and those correlations below.

# %% tags=["figure"]
SMALLEST_DRAWN = 1e-3


def draw_distances(ax: plt.Axes, runs: pd.DataFrame, distance: str) -> None:
    """Each run's distance against its alignment, with each model's median, and the floor as a grey band."""
    runs = runs.assign(shown=runs[distance].clip(SMALLEST_DRAWN))
    medians = runs.groupby("model")[["alignment_true", "shown"]].median()
    above_the_axes = {"transform": ax.get_xaxis_transform(), "clip_on": False, "in_layout": False}
    for model, rows in runs.groupby("model", sort=False):
        style = {"color": plots.colour(model), "ms": 3, "mew": 0, "alpha": 0.45}
        escaped = np.isinf(rows.shown)
        ax.plot(rows.alignment_true[~escaped], rows.shown[~escaped], plots.marker(model), **style)
        ax.plot(rows.alignment_true[escaped], [1.02] * escaped.sum(), "^", **style, **above_the_axes)

    label_style = {"textcoords": "offset points", "ha": "center", "size": 8}
    for model, x, y in medians[np.isfinite(medians.shown)].itertuples():
        colour = plots.colour(model)
        ax.plot(x, y, plots.marker(model), color=colour, ms=9, mec="w", zorder=3)
        with_its_neighbour = (medians.alignment_true - x).abs().nsmallest(2).index
        is_the_upper = y == medians.shown[with_its_neighbour].max()
        offset = (0, 8) if is_the_upper else (0, -13)  # away from the neighbour, so that their labels do not meet
        backing = {"color": "w", "alpha": 0.8, "pad": 0.5}
        ax.annotate(plots.label(model), (x, y), offset, color=colour, bbox=backing, **label_style)

    floors = runs.drop_duplicates("system")[f"{distance}_floor"].clip(SMALLEST_DRAWN)
    if len(floors):
        ax.axhspan(floors.quantile(0.25), floors.quantile(0.75), color="0.88", lw=0, zorder=0)
        ax.set_yscale("log")


def draw_correlations(ax: plt.Axes, predicted: pd.DataFrame) -> None:
    for y, row in enumerate(predicted.itertuples()):
        is_the_comparison = row.Index == PREDICTORS["accuracy"]
        ax.plot([row.low, row.high], [y, y], "k")
        ax.plot(row.estimate, y, "ko", mfc="w" if is_the_comparison else "k")
    ax.axvline(0, color="0.3", lw=0.6)
    ax.set(xlim=(-0.8, 0.8), ylim=(2.6, -0.6), xlabel="its correlation with the distance")
    ax.set_xticks([-0.6, -0.3, 0, 0.3, 0.6])
    ax.set_yticks(range(len(predicted)), predicted.index)
    ax.tick_params(labelleft=ax.get_subplotspec().is_first_col())


# %% tags=["figure"]
def draw_dynamics(dynamics: pd.DataFrame) -> plt.Figure:
    runs = dynamics.dropna(subset="model")
    predicted = predictions(runs)
    reference = study.reference_name(runs.system.iloc[0])

    figure, axes = plt.subplots(2, 3, figsize=(10, 5.6), height_ratios=[3, 1.1])
    for (above, below), (distance, title), letter in zip(axes.T, DISTANCES.items(), "abc", strict=True):
        draw_distances(above, checked(runs, distance), distance)
        above.set_xlabel(f"alignment with {reference}")
        above.set_title(f"({letter}) {title}", pad=10)
        draw_correlations(below, predicted.loc[title])
    axes[0, 0].set_ylabel("distance from the true flow")

    keys = [
        plots.key("median", marker="o", ms=9),
        plots.key("escaped", marker="^"),
        plots.key("floor: the middle half of the flows", color="0.88", marker="s", ms=9),
    ]
    plots.model_legend(figure, runs.model.unique(), keys, ncols=7)
    plots.note(figure, f"{runs.system.nunique()} flows · distances below {SMALLEST_DRAWN} are drawn there")
    return figure


study.figure("dynamics", draw_dynamics)

# %% [markdown]
# ## What it shows

# %%
predictions(runs).round(2)

# %% [markdown]
# The ESN's latent is not trained, and a failed fit would drop it just where it forecasts worst. So here is the same
# test on the networks alone. A verdict that differs between the two tables rests on the ESN.

# %%
reservoirs = study.table("survey").query("model == 'esn'")
print(f"{diverged_note(reservoirs, 'fits of the ESN failed')}.")
predictions(runs[runs.model != "esn"]).round(2)

# %% [markdown]
# How near does each model come? The table gives medians over runs, beside the floor, and counts the runs that escape or
# that lose their chaos (an exponent below 0.1).

# %%
floors = [f"{name} {checked(flows, name)[f'{name}_floor'].median():.3f}" for name in DISTANCES]
print("The floors:", ", ".join(floors))

outcomes = pd.DataFrame({"runs": 1, "escape": runs.lyapunov.isna(), "lose their chaos": runs.lyapunov < 0.1})
by_model = outcomes.groupby(runs.model, sort=False).sum()
for name in DISTANCES:
    by_model[name] = checked(runs, name).groupby("model")[name].median()
by_model.round(3)

# %% [markdown]
# Forty Lyapunov times show a climate, but not a slow drift away from it. The ranks compare two seeds of a few models on
# one flow, so they speak of differences of that size.
#
# ## Your turn: without the controls
#
# Pooled over flows and families, alignment can look more telling than it is, or less. Compare this plain correlation
# with the table above, where a *low* error has the opposite sign.

# %%
correlations = runs[["alignment_true", "test_mse", *DISTANCES]].corr("spearman")
correlations.loc[["alignment_true", "test_mse"], list(DISTANCES)].round(2)

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(dynamics: pd.DataFrame) -> list[str]:
    runs = dynamics[dynamics.dropped.isna()]
    judged = predictions(runs)
    networks_by_error = predictions(runs[runs.model != "esn"]).xs(PREDICTORS["accuracy"], level=1)
    by_alignment = judged.xs(PREDICTORS["alignment_true"], level=1)
    by_error = judged.xs(PREDICTORS["accuracy"], level=1)
    verdicts = set(by_alignment.verdict)
    lead = yes_or_no(verdicts.pop()) if len(verdicts) == 1 else "it depends"

    def predicts(rows: pd.DataFrame) -> str:
        correlations = listing(f"{rho:z.2f}" for rho in rows.estimate)
        return f"predicts {(rows.verdict == HOLDS).sum()} of the {len(rows)} (rank correlations of {correlations})"

    return [
        f"{lead.capitalize()}: there are three distances between a model's own motion and the true flow's, and among "
        f"models of one family with the same error, alignment {predicts(by_alignment)}.",
        f"A low error {predicts(by_error)}.",
        f"Without the ESN, it {predicts(networks_by_error)}.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [14c. Is alignment a cause?](14c_intervention.ipynb) — If training is made to raise a model's alignment with
# the state, or to lower it, does the error follow?
