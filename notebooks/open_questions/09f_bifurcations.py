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
#     - bifurcations
#     makes:
#     - bifurcation_tuning
#     - bifurcations
#     name: 09f_bifurcations
# ---

# %% [markdown]
# # 9f. Bifurcations
#
# **How do the forecast error and the alignment change as a system passes from rest to chaos, and back to order?**
#
# The study fixes Lorenz's $\rho$ at 28. Here it is swept. This notebook needs no other to have run.
#
# *From the published study. From left to right, Lorenz passes from rest through chaos to a closed orbit. Below are the
# models' errors and their alignment with the true system.* [The answer in words](#The-answer) is at the end.
#
# ![Error and alignment as Lorenz's parameter is swept](../../figures/bifurcations.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
models = None  # which of your study's models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
from collections.abc import Sequence
from functools import partial
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import relalign as ra
from relalign.study import Study, plots
from relalign.study.answers import factor, listing, name_of, networks_of
from relalign.study.controls import with_controls
from relalign.study.panels import draw_scores
from relalign.study.rate_runs import describe_rates, runs_at_each_rate
from relalign.study.reporting import diverged_note, report_sweep, say
from relalign.systems import Dataset, equations

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## The regimes
#
# $$\dot x = 10\,(y - x), \qquad \dot y = x\,(\rho - z) - y, \qquad \dot z = xy - \tfrac{8}{3} z .$$
#
# Below $\rho = 1$ every orbit falls to the origin, and above it to one of two fixed points at height $z = \rho - 1$.
# From about 13.9 it may wander chaotically before it settles. At about 24.7 the fixed points lose their stability and
# chaos remains, except for ranges of $\rho$ in which the attractor is a closed orbit. The widest runs from about 146
# to 166.
#
# **Where the attractor is a point, there is nothing on it to forecast.** So below 24.7 the data is the transient from
# the random starts, and above it the transient is dropped, or a closed orbit would not be reached. The two sides of
# 24.7 therefore differ in more than $\rho$.

# %% tags=["setup"]
REGIMES = {"origin": 0, "fixed points": 1, "transient chaos": 13.93, "chaos": 24.74, "periodic": 146}  # by their start
END_OF_PERIODIC = 166
RHOS = (0.5, 5, 12, 18, 23, 28, 60, 120, 160)


def lorenz_at(rho: float, T: int = 500, n: int = 20, n_test: int = 0) -> Dataset:
    warmup = 1000 if rho > REGIMES["chaos"] else 0
    return ra.load_system("lorenz", rho=rho, T=T, n=n, n_test=n_test, warmup=warmup)


# %% [markdown]
# At $\rho = 5$ the orbits should end near $z = 4$, before the z-scoring that the panels show. The right panel shows why
# their transient is kept. Z-scoring gives any data a variance of 1, so the trace that is left of a decay after ten time
# units would be magnified until it looked like the whole decay.

# %%
early = lorenz_at(5, n=5)
late = ra.load_system("lorenz", rho=5, n=5, warmup=1000)
in_own_units = early.train * early.std + early.mean
assert abs(in_own_units[:, -1, 2].median() - 4) < 0.1
assert late.std[2] < early.std[2] / 100

_, axes = plt.subplots(1, 2, figsize=(8, 2.3))
for ax, data, when in zip(axes, (early, late), ("from the start", "after ten time units"), strict=True):
    ax.plot(data.train[..., 2].T, lw=0.8)
    ax.set(xlabel="step", ylabel="z, z-scored", title=f"{when}: z has a deviation of {data.std[2]:.1g}")

# %% [markdown]
# Even from the start, the first moments of a quick decay set the scale, and most windows lie close to a fixed point.
# Those are easy to forecast, so read an error against those of *persistence*, which repeats the last state, and of the
# *linear forecast*, a linear map of the window. They also fall into one or two tight clumps, which any smooth encoder
# keeps apart, so read an alignment against the untrained one.
#
# ## One learning rate for each network
#
# Each model has its default sizes, and trains for half the study's epochs. A network gets the lowest rate that
# forecasts about as well as the best ([notebook 03](../03_training.ipynb)), by the geometric mean of its validation
# errors over all $\rho$. The rate itself moves the alignment, so a rate for each $\rho$ could put a jump into the
# curves. The ESN is not tuned here, and so forecasts far worse than in the main study.

# %% tags=["result"]
RUN_COLUMNS = ["system", "model", "seed", "val_mse", "test_mse", "alignment_true", "alignment_untrained", "diverged"]


def data_by_rho(rhos: Sequence[float]) -> dict[float, Dataset]:
    settings = study.settings
    T = max(500, 2 * (settings.L + settings.H))
    return {rho: lorenz_at(rho, T, n_test=settings.test_trajectories) for rho in rhos}


def half_the_epochs() -> int:
    return max(1, study.settings.max_epochs // 2)


def make_bifurcation_tuning(models: object = None, rhos: Sequence[float] = RHOS) -> pd.DataFrame:
    _, models = study.subset(models=models)
    datasets = data_by_rho(rhos)
    tables = []
    for model in models:
        if "lr" not in study.hyperparameters(model):
            continue
        planned = list(product(rhos, runs_at_each_rate(study, model, half_the_epochs())))
        runs = study.train([study.job(datasets[rho], model, **options) for rho, options in planned], f"{model}'s rates")
        table = pd.DataFrame([run.summary() for run in runs], columns=RUN_COLUMNS)
        table["rho"] = [rho for rho, _ in planned]
        table["lr"] = [run.job.lr for run in runs]
        tables.append(table.assign(chosen=table.lr == study.chosen_rate(table)))
    return pd.concat(tables) if tables else pd.DataFrame(columns=[*RUN_COLUMNS, "rho", "lr", "chosen"])


SMOKE = {"rhos": (0.5, 28, 160)}
bifurcation_tuning = study.result("bifurcation_tuning", make_bifurcation_tuning, models=models, smoke=SMOKE)
print(describe_rates(bifurcation_tuning.query("chosen == True")))

# %% [markdown]
# ## The sweep
#
# The tuning has already trained the first seeds at the chosen rates. The time step stays the same while the flow
# quickens with $\rho$, so the horizon covers more turns towards the right. All seeds at one $\rho$ share one draw of
# trajectories, so no interval below covers the luck of that draw.


# %% tags=["result"]
def make_bifurcations(
    bifurcation_tuning: pd.DataFrame, models: object = None, rhos: Sequence[float] = RHOS
) -> pd.DataFrame:
    _, models = study.subset(models=models)
    datasets = data_by_rho(rhos)
    tuned = {row.model: {"lr": row.lr} for row in bifurcation_tuning.itertuples() if row.chosen}

    jobs = []
    for model, seed in product(models, range(study.settings.seeds)):
        jobs.append(study.job(datasets[rhos[0]], model, seed, max_epochs=half_the_epochs(), **tuned.get(model, {})))
    ablation = study.ablate(jobs, {"rho": rhos}, lambda job, rho: {"data": datasets[rho]}, "bifurcations")
    return with_controls(ablation)


bifurcations = study.result("bifurcations", make_bifurcations, models=models, smoke=SMOKE)

# %% [markdown]
# The top panel follows one orbit at each of many $\rho$, and marks every peak of $z$: grey early in the orbit, and
# black later on. A single line is a fixed point, a few lines are a closed orbit, and a smear is chaos. In the bottom
# panel, the *raw window* is the alignment of the input itself, with no model at all.


# %% tags=["figure"]
def draw_diagram(ax: plt.Axes, rhos: np.ndarray, T: int = 6000) -> None:
    starts = np.random.default_rng(0).uniform(-20, 20, (3, len(rhos)))
    orbits = equations.integrate(partial(equations.lorenz, rho=rhos), starts, T, dt=0.004, rtol=1e-5, atol=1e-7)
    z = orbits[..., 2]  # (rhos, T)
    is_peak = (z >= np.roll(z, 1, axis=1)) & (z >= np.roll(z, -1, axis=1))
    is_at_rest = np.ptp(z[:, -250:], axis=1) < 0.01
    is_peak[:, -1] = is_at_rest  # an orbit at rest has no peaks, so its end stands for them

    for first, last, shade in [(T // 12, T // 2, "0.7"), (T // 2, T, "0.1")]:
        orbit, step = np.nonzero(is_peak[:, first:last])
        ax.plot(rhos[orbit], z[orbit, first + step] / rhos[orbit], ".", color=shade, ms=1.5, mew=0, rasterized=True)
    ax.set(ylabel="peaks of z / ρ", ylim=(-0.1, 1.9))


def mark_regimes(axes: Sequence[plt.Axes]) -> None:
    """Shade every other regime, and name them all above the first panel."""
    edges = [*REGIMES.values(), END_OF_PERIODIC]
    for i, name in enumerate(REGIMES):
        start, end = edges[i], edges[i + 1]
        middle = np.sqrt([start, end]).mean() ** 2  # on the square-root scale
        axes[0].text(middle, 1.95, name.replace(" ", "\n"), ha="center", va="bottom")
        for ax in axes:
            ax.axvspan(start, end, color="0.95" if i % 2 else "white", zorder=-1)


# %% tags=["figure"]
def draw_bifurcations(bifurcations: pd.DataFrame, bifurcation_tuning: pd.DataFrame) -> plt.Figure:
    figure, axes = plt.subplots(3, sharex=True, figsize=(9, 8), height_ratios=[0.8, 1, 1])
    diagram_ax, error_ax, alignment_ax = axes
    diagram_ax.set_xscale("function", functions=(lambda rho: np.sqrt(np.abs(rho)), np.square))
    draw_diagram(diagram_ax, np.linspace(0.2, END_OF_PERIODIC**0.5, 400) ** 2)
    keys = draw_scores(error_ax, alignment_ax, bifurcations, "rho", study.reference_name("lorenz"))
    mark_regimes(axes)

    rhos = bifurcations.rho.unique()
    alignment_ax.set_xticks(rhos, [f"{rho:g}" for rho in rhos])
    alignment_ax.set(xlabel="ρ, on a square-root scale", xlim=(0, max(END_OF_PERIODIC, *rhos)))
    plots.model_legend(figure, bifurcations.model.unique(), keys, ncols=5)
    rates = describe_rates(bifurcation_tuning.query("chosen == True"))
    plots.note(figure, f"{rates} · trained half as long, one draw of data at each ρ · {diverged_note(bifurcations)}")
    return figure


study.figure("bifurcations", draw_bifurcations)

# %% [markdown]
# ## What it shows
#
# The table gives each model's median error and mean alignment in each regime, beside its controls. The sentences after
# it compare the two highest values of $\rho$: the last in chaos, and the closed orbit. They call a difference higher or
# lower if its 95% interval over the seeds excludes 0.


# %%
def summarise_regimes(bifurcations: pd.DataFrame) -> pd.DataFrame:
    runs = bifurcations[~bifurcations.diverged]
    regime = pd.cut(runs.rho, [*REGIMES.values(), np.inf], labels=list(REGIMES)).rename("regime")
    by_regime = runs.groupby([regime, "model"], observed=True)
    errors = by_regime[["test_mse", "linear_mse", "persistence_mse"]].median()
    return errors.join(by_regime[["alignment_true", "alignment_untrained"]].mean())


say(f"These runs are of the {bifurcations.profile[0]} profile, at {bifurcations.rho.nunique()} values of rho.")
summarise_regimes(bifurcations).map("{:.2g}".format)

# %%
two_highest = np.unique(bifurcations.rho)[-2:]
report_sweep(bifurcations, "rho", start=two_highest[0])

# %% [markdown]
# Where the linear map is as good as the models, the data asks for no nonlinear latent, and alignment says little
# about what was learnt. A change of alignment with $\rho$ that the dotted, untrained curve shares belongs to the
# shape of the data, and not to training.
#
# How much of the picture belongs to the rate? The runs of the tuning give the networks' mean alignment at each rate
# that was tried. Read down a column for the effect of the rate, and along a row for that of $\rho$ at one rate.

# %%
converged = bifurcation_tuning.query("diverged == False")
converged.pivot_table("alignment_true", index="lr", columns="rho").round(2)

# %% [markdown]
# ## Your turn: another bifurcation
#
# Any parameter of a system in [notebook 01](../01_systems.ipynb) can be swept. The logistic map doubles its period at
# $r = 3$, and is chaotic from about 3.57. Here a small echo-state network, which needs no gradients, follows it.

# %%
growth_rates = (3.2, 3.5, 3.6, 3.8, 3.99)
small = {"L": 8, "H": 10, "k": 50, "windows": 300, "method": "cosine", "reference": "state"}
logistic = ra.ablate("logistic_map(T=100)", "esn", {"r": growth_rates}, seeds=1, **small)

errors = logistic.runs.set_index("r").test_mse
errors.plot(marker="o", logy=True, xlabel="r", ylabel="test MSE", figsize=(5, 2.2))
assert errors[3.2] < errors[3.99] / 10

# %% [markdown]
# ## The answer


# %% tags=["answer"]
REGIMES_IN_WORDS = {"origin": "rest at the origin", "fixed points": "rest", "transient chaos": "transient chaos"}


def answer(bifurcations: pd.DataFrame) -> list[str]:
    networks = networks_of(bifurcations)
    if networks.empty:
        return []
    errors = networks.groupby("rho").test_mse.median()
    lowest, worst, highest = errors.index[0], errors.idxmax(), errors.index[-1]
    course = [f"{factor(errors[rho])} at ρ = {rho:g}" for rho in dict.fromkeys([lowest, worst, highest])]
    sentences = [f"The networks' median error is {listing(course)}, and nowhere higher than at {worst:g}."]

    summary = summarise_regimes(networks)
    regimes = summary.index.unique("regime")
    if "chaos" not in regimes[1:]:
        return sentences
    at_first, in_chaos = summary.loc[regimes[0]], summary.loc["chaos"]
    changes, by_training = [], []
    for model in at_first.index.intersection(in_chaos.index):
        trained, untrained = in_chaos.loc[model, ["alignment_true", "alignment_untrained"]]
        changes.append(f"from {at_first.alignment_true[model]:.2f} to {trained:.2f} for {name_of(model)}")
        by_training.append(f"{trained - untrained:+.2f} for {name_of(model)}")
    return [
        *sentences,
        f"Between {REGIMES_IN_WORDS[regimes[0]]} and chaos, the {study.score_name} with the true system goes "
        f"{listing(changes)}.",
        f"In chaos, training changes it by {listing(by_training)}.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [9g. Width](09g_width.ipynb) — Do wider models converge on the same latent space?
