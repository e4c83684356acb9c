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
# ---

# %% [markdown]
# # 14b. Geometry and dynamics
#
# **Does a model whose latent aligns with the true system also move like it?**
#
# Fed its own forecasts, a model is a dynamical system. Here each run of [notebook 14](14_survey.ipynb) is compared with
# the flow that it learnt, in three ways that ignore where the orbit is at any one time.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from numpy import ndarray as Array

import relalign as ra
from relalign.grid import Run
from relalign.study import Study, plots, survey
from relalign.study.claims import Part
from relalign.study.reporting import say
from relalign.study.survey import STEPS, ruled
from relalign.systems import Dataset, sample_windows
from relalign.systems.catalogue import Flow, Unusable, separate

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Closed loops
#
# Ten orbits run for 40 Lyapunov times, of which the first ten are left out. Each has a twin a thousandth of a standard
# deviation away, whose growth gives the largest Lyapunov exponent. In these units the true one is 1. The true flow and
# the models go through the same function, and differ only in how they advance.

# %%
ORBITS, WARMUP, TIMES = 10, 10, 40


class Loop(NamedTuple):
    exponent: float
    states: Array  # (orbits, steps, d), z-scored


def closed_loop(advance: Callable[[Array], tuple[Array, Array]], x: Array, gap: Array, H: int, times: int) -> Loop:
    """`advance` takes a batch H steps on, and also gives the (B, H, d) states that it passed."""
    paths, rounds, skipped = [], -(-times * STEPS // H), WARMUP * STEPS // H

    def step(both: Array) -> Array:
        both, passed = advance(both)
        paths.append(passed[: len(x)])
        return both

    with np.errstate(all="ignore"):
        growth = separate(step, x, rounds, gap)[skipped:].mean()
    return Loop(growth * STEPS / H, np.concatenate(paths[skipped:], 1))


def true_loop(flow: Flow, data: Dataset, seed: int, times: int = TIMES) -> Loop:
    def advance(x: Array) -> tuple[Array, Array]:
        states = np.concatenate([flow.orbit(twins, STEPS, data.dt) for twins in np.stack(np.split(x, 2), 1)])
        states = np.concatenate([states[::2], states[1::2]])  # each orbit was solved with its twin alone
        return states[:, -1], (flow.observe(states) - data.mean.numpy()) / data.std.numpy()

    x = flow.orbit(flow.start, seed * ORBITS, 10 * STEPS * data.dt)[-ORBITS:]  # each seed from 1 has its own starts
    x += 1e-3 * np.minimum(np.abs(x), flow.scale) * np.random.default_rng(seed).normal(size=x.shape)  # to part ways
    return closed_loop(advance, x, 1e-3 * flow.scale, STEPS, times)


@torch.no_grad()
def model_loop(run: Run, times: int = TIMES) -> Loop:
    model, c = run.model(), run.job.config

    def advance(past: Array) -> tuple[Array, Array]:
        future = model(torch.from_numpy(past).float()).double().numpy()
        return np.concatenate([past, future], 1)[:, -c.L :], future

    return closed_loop(
        advance, sample_windows(run.job.data.test, c.L, c.H, ORBITS).past.double().numpy(), 1e-3, c.H, times
    )


# %% [markdown]
# ## Three distances
#
# | distance | what it is | its check on the true flow |
# |---|---|---|
# | `exponent` | the difference of the exponents | two orbits both give 1, within 0.3 |
# | `distribution` | Wasserstein's, between states, along 100 directions | Gaussian noise lies beyond the floor |
# | `dsa` | one minus [DSA's](../../docs/statistics.md) similarity | the flow at twice its speed lies beyond the floor |
#
# A second true orbit gives the *floor* of each. An orbit that leaves ten times the range of the true one has *escaped*,
# and is infinitely far in all three.

# %% tags=["setup"]
DISTANCES = {"exponent": "Lyapunov exponent", "distribution": "distribution of states", "dsa": "DSA"}


# %%
def sliced_wasserstein(x: Array, y: Array) -> float:
    directions = np.random.default_rng(0).normal(size=(x.shape[-1], 100))
    directions /= np.linalg.norm(directions, axis=0)
    a, b = (np.sort((z.reshape(-1, z.shape[-1]) @ directions).T) for z in (x, y))
    return np.abs(a - b).mean()


def dsa_distance(x: Array, y: Array) -> float:
    if not x.std(1).max() > 1e-3:  # at rest, where nothing can be fitted
        return 1.0
    spaces = {name: ra.read(z.reshape(-1, z.shape[-1]), raw=True) for name, z in {"x": x, "y": y}.items()}
    groups = np.repeat(np.arange(len(x)), x.shape[1])
    return 1 - ra.compare(spaces, groups=groups, metrics=["dsa"], resamples=0).table.score.item()


def distances(loop: Loop, truth: Loop) -> dict[str, float]:
    (exponent, x), (true_exponent, y) = loop, truth
    if not np.abs(x).max() < 10 * np.abs(y).max():
        return {"lyapunov": np.nan} | dict.fromkeys(DISTANCES, np.inf)
    apart = [abs(exponent - true_exponent), sliced_wasserstein(x, y), dsa_distance(x, y)]
    return {"lyapunov": exponent} | dict(zip(DISTANCES, apart, strict=True))


def check_estimators(first: Loop, second: Loop) -> dict[str, float]:
    """The floors, the distances of the wrong systems, and whether each estimator passes on this flow."""
    floor, x, y = distances(second, first), second.states, first.states
    states = x.reshape(-1, x.shape[-1])
    noise = np.random.default_rng(0).multivariate_normal(states.mean(0), np.cov(states.T), len(states))
    wrong = {"distribution": sliced_wasserstein(noise, y), "dsa": dsa_distance(x[:, 1::2], y[:, : y.shape[1] // 2])}
    passes = {"exponent": all(abs(own.exponent - 1) < 0.3 for own in (first, second))} | {
        k: floor[k] < wrong[k] for k in wrong
    }
    parts = {"floor": {name: floor[name] for name in DISTANCES}, "wrong": wrong, "checked": passes}
    return {"lyapunov_true": first.exponent} | {f"{name}_{k}": v for k, own in parts.items() for name, v in own.items()}


# %% [markdown]
# A small case: all three pass on Lorenz's flow, whose Lyapunov time is 1.10.

# %%
lorenz = Flow("Lorenz")
example = survey.flow_data(lorenz, 1.1, n=2)
checks = check_estimators(*(true_loop(lorenz, example, seed) for seed in (1, 2)))
assert all(checks[f"{name}_checked"] for name in DISTANCES)

# %% [markdown]
# ## Every run of the survey


# %%
def score_dynamics(runs: list[Run], times: int) -> pd.DataFrame:
    job, data, kept = runs[0].job, runs[0].job.data, [run for run in runs if not run.diverged]
    try:
        first, second = (true_loop(Flow(data.name[6:]), data, seed, times) for seed in (1, 2))
    except Unusable as reason:
        return pd.DataFrame([{"system": data.name, "dropped": str(reason)}])
    future = sample_windows(data.test, job.config.L, job.config.H, job.windows).future
    table = pd.DataFrame({"run": run.key} | run.summary() | distances(model_loop(run, times), first) for run in kept)
    table["alignment_future"] = [run.scorer(run.latents, future) for run in kept]
    return table.assign(**check_estimators(first, second), **survey.size_of(job), dropped=None)


if survey.must_run(study, "dynamics", changes):
    runs, score = (
        study.table("survey"),
        partial(score_dynamics, times=WARMUP + 2 if study.profile == "smoke" else TIMES),
    )
    datasets = survey.surveyed(study, runs.system.unique())
    found = survey.train_by_flow(
        study, datasets, lambda d: survey.jobs_on(study, d, survey.choices_of(runs, d.name)), score
    )
    study.save_table("dynamics", pd.concat(found))

table = study.table("dynamics")
for row in table.dropna(subset="dropped").itertuples():
    print(f"{row.system} is left out: a true orbit {row.dropped}")
table = table[table.dropped.isna()]
flows = table.drop_duplicates("system")
say(
    f"{survey.describe_survey(table)}. The true exponent comes out as {flows.lyapunov_true.median():.2f} in the median."
)
for name in DISTANCES:
    failed = flows.system[~flows[f"{name}_checked"].astype(bool)].str[6:]
    say(f"{name} passes on {len(flows) - len(failed)} flows, and is not used on: {', '.join(failed) or 'none'}.")

# %% [markdown]
# ## Does alignment predict them?
#
# Within each flow, the runs are ranked by alignment, by test error and by each distance. From the ranks we remove
# what the model's family and the error's rank explain, and correlate what is left. Alignment **predicts** a distance
# if the interval, from resampling flows, lies below 0. Six intervals hold together, and the margin is 0.3. For
# comparison, the error is put to the same test, given the family alone.

# %% tags=["figure"]
PREDICTORS = {
    "alignment_true": "alignment with the state",
    "alignment_future": "with the future",
    "accuracy": "low error",
}
LABEL = {"textcoords": "offset points", "ha": "center", "size": 8, "bbox": {"color": "w", "alpha": 0.8, "pad": 0.5}}


def within_flows(table: pd.DataFrame, x: str, y: str, given: list[str], tests: int = 6) -> tuple[float, float, float]:
    """A partial rank correlation. Each flow contributes its own products of ranks, so flows can be resampled."""
    families = pd.get_dummies(table.model.map(ra.models.family), dtype=float)
    columns = pd.concat([table.groupby("system")[[x, y, *given]].rank(pct=True), families], axis=1)
    centred = columns - columns.groupby(table.system).transform("mean")
    products = np.array([own.T @ own for own in (rows.to_numpy() for _, rows in centred.groupby(table.system))])
    if not (n := len(products)):
        return np.nan, -1, 1
    weights = np.r_[np.ones((1, n)), np.random.default_rng(0).multinomial(n, [1 / n] * n, 5000)]
    C = np.tensordot(weights, products, 1)
    left = C[:, :2, :2] - C[:, :2, 2:] @ np.linalg.pinv(C[:, 2:, 2:], 1e-10, hermitian=True) @ C[:, 2:, :2]
    r = left[:, 0, 1] / np.sqrt(np.maximum(left[:, 0, 0] * left[:, 1, 1], 1e-12))
    return r[0], *(np.quantile(r[1:], [0.025 / tests, 1 - 0.025 / tests]) if n >= 10 else (-1, 1))


def checked(table: pd.DataFrame, name: str) -> pd.DataFrame:
    return table[table[f"{name}_checked"].eq(True)]


def predictions(table: pd.DataFrame) -> pd.DataFrame:
    negative, rows = Part("partial rank correlation", len, below=0, margin=0.3), {}
    for name, title in DISTANCES.items():
        own = checked(table, name).assign(accuracy=lambda t: -t.test_mse)
        for x, words in PREDICTORS.items():
            interval = within_flows(own, x, name, given=["accuracy"] * (x != "accuracy"))
            rows[title, words] = {"flows": own.system.nunique()} | ruled(negative, interval)
    return pd.DataFrame.from_dict(rows, orient="index")


table = study.table("dynamics").dropna(subset="model")
predicted, (fig, (above, below)) = predictions(table), plt.subplots(2, 3, figsize=(10, 5.6), height_ratios=[3, 1.1])
for ax, forest, (name, title), letter in zip(above, below, DISTANCES.items(), "abc", strict=True):
    own = checked(table, name)
    order = own.groupby("model").alignment_true.median().rank(method="first")  # neighbours' labels take turns
    for model, rows in own.groupby("model", sort=False):
        style, escaped = {"color": plots.colour(model), "ms": 3, "mew": 0, "alpha": 0.45}, np.isinf(rows[name])
        ax.plot(rows.alignment_true[~escaped], rows[name][~escaped].clip(1e-3), plots.marker(model), **style)
        on_top = {"transform": ax.get_xaxis_transform(), "clip_on": False, "in_layout": False}
        ax.plot(rows.alignment_true[escaped], [1.02] * escaped.sum(), "^", **on_top | style)
        if np.isfinite((middle := rows[["alignment_true", name]].clip(1e-3).median())[name]):
            ax.plot(*middle, plots.marker(model), color=style["color"], ms=9, mec="w", zorder=3)
            ax.annotate(plots.label(model), middle, (0, -13 if order[model] % 2 else 8), color=style["color"], **LABEL)
    if len(floors := own.drop_duplicates("system")[f"{name}_floor"].clip(1e-3)):
        ax.axhspan(*floors.quantile([0.25, 0.75]), color="0.88", lw=0, zorder=0)
        ax.set_yscale("log")
    ax.set(xlabel=f"alignment with {study.reference}", ylabel="distance from the true flow" * (letter == "a"))
    ax.set_title(f"({letter}) {title}", pad=10)
    for y, row in enumerate(predicted.loc[title].itertuples()):
        forest.plot([row.low, row.high], [y, y], "k", row.estimate, y, "ko", mfc="w" if y == 2 else "k")
    forest.axvline(0, color="0.3", lw=0.6)
    forest.set(xlim=(-0.8, 0.8), ylim=(2.6, -0.6), xlabel="its correlation with the distance")
    forest.set_xticks([-0.6, -0.3, 0, 0.3, 0.6])
    forest.set_yticks(range(3), PREDICTORS.values() if letter == "a" else [""] * 3)
keys = [
    plots.key("median", marker="o", ms=9),
    plots.key("escaped", marker="^"),
    plots.key("floor: the middle half of the flows", color="0.88", marker="s", ms=9),
]
plots.model_legend(fig, table.model.unique(), keys, ncols=7)
study.save_figure(fig, "dynamics", table, f"{table.system.nunique()} flows · distances below 0.001 are drawn at 0.001")

# %% [markdown]
# ## What it shows

# %%
predicted.round(2)

# %% [markdown]
# How near does each model come? The table gives medians over runs, beside the floor, and counts the runs that escape or
# that lose their chaos (an exponent below 0.1).

# %%
medians = {name: checked(table, name).groupby("model", sort=False)[name].median() for name in DISTANCES}
floors = {name: checked(flows, name)[f"{name}_floor"].median() for name in DISTANCES}
counts = {"runs": table.model.notna(), "escape": table.lyapunov.isna(), "lose their chaos": table.lyapunov < 0.1}
print("The floors:", ", ".join(f"{name} {floor:.3f}" for name, floor in floors.items()))
pd.DataFrame(counts).groupby(table.model, sort=False).sum().join(pd.DataFrame(medians)).round(3)

# %% [markdown]
# Forty Lyapunov times show a climate, but not a slow drift away from it. The ranks compare two seeds of a few models on
# one flow, so they speak of differences of that size.
#
# ## Your turn: without the controls
#
# Pooled over flows and families, alignment can look more telling than it is, or less. Compare this plain correlation
# with the table above.

# %%
table[["alignment_true", "test_mse", *DISTANCES]].corr("spearman").iloc[:2, 2:].round(2)
