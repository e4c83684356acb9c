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
#     - bifurcations
#     name: 09f_bifurcations
# ---

# %% [markdown]
# # 9f. Bifurcations
#
# **How do the forecast error and the alignment change as a system passes from rest to chaos, and back to order?**
#
# The study fixes Lorenz's $\rho$ at 28. Here it is swept. This notebook needs no other to have run.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
models = None  # which of your study's models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
from functools import partial
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import relalign as ra
from relalign.grid import train
from relalign.models import PAPER_MODELS, Config
from relalign.relative import PAPER_METHOD
from relalign.study import Study, plots
from relalign.study.variants import choose, converged, diverged_note, draw_scores, report_sweep, say, score_runs
from relalign.systems import Dataset, equations
from relalign.training import Job

study = Study(profile, out, changes)
s = study.settings
print(study)

# %% [markdown]
# ## The regimes
#
# $$\dot x = 10\,(y - x), \qquad \dot y = x\,(\rho - z) - y, \qquad \dot z = xy - \tfrac{8}{3} z .$$
#
# Below $\rho = 1$ every orbit falls to the origin, and above it to one of two fixed points at height $z = \rho - 1$.
# From about 13.9 it may wander chaotically before it settles. At about 24.7 the fixed points lose their stability and
# chaos remains, but for windows in which the attractor is a closed orbit. The widest runs from about 146 to 166.
#
# **Where the attractor is a point, there is nothing on it to forecast.** So below 24.7 the data is the transient from
# the random starts, and above it the transient is dropped, or a closed orbit would not be reached. The two sides of
# 24.7 therefore differ in more than $\rho$.

# %% tags=["setup"]
REGIMES = {"origin": 0, "fixed points": 1, "transient chaos": 13.93, "chaos": 24.74, "periodic": 146}  # by their start
RHOS = (0.5, 5, 12, 18, 23, 28, 60, 120, 160)


def lorenz_at(rho: float, T: int = 500, n: int = 20) -> Dataset:
    return ra.load_system("lorenz", rho=rho, T=T, n=n, warmup=1000 if rho > REGIMES["chaos"] else 0)


# %% [markdown]
# At $\rho = 5$ the orbits should end near $z = 4$. The right panel shows why their transient is kept. Z-scoring gives
# any data a variance of 1, so what is left of a decay after ten time units would be magnified until it looked alive.

# %%
early, late = lorenz_at(5, n=5), ra.load_system("lorenz", rho=5, n=5, warmup=1000)
assert abs((early.train * early.std + early.mean)[:, -1, 2].median() - 4) < 0.1
assert late.std[2] < early.std[2] / 100

fig, axes = plt.subplots(1, 2, figsize=(8, 2.3))
for ax, data, name in zip(axes, (early, late), ("from the start", "after ten time units"), strict=True):
    ax.plot(data.train[..., 2].T, lw=0.8)
    ax.set(xlabel="step", ylabel="z, z-scored", title=f"ρ = 5, {name}: one unit is {data.std[2]:.1g}")

# %% [markdown]
# Even from the start, the first moments of a quick decay set the scale, and most windows lie close to a fixed point.
# Those are easy to forecast, so read an error against persistence and the linear map, and not across $\rho$ alone.
# They also fall into one or two tight clumps, which any smooth encoder keeps apart, so read an alignment against the
# untrained one.
#
# ## The sweep
#
# Each model takes its default hyperparameters at every $\rho$, with no tuning, and half the study's epochs. The time
# step stays the same while the flow quickens with $\rho$, so the horizon covers more turns towards the right.

# %%
_, names = choose(study, None, models)
if study.live:
    rhos = (0.5, 28, 160) if study.profile == "smoke" else RHOS
    datasets = {rho: lorenz_at(rho, T=max(500, 2 * (s.L + s.H))) for rho in rhos}
    plan = product(datasets.values(), names, range(s.seeds))
    runs = study.train([study.job(*choice, max_epochs=max(1, s.max_epochs // 2)) for choice in plan], "bifurcations")
    tables = [score_runs([r for r in runs if r.job.data is d], d).assign(rho=rho) for rho, d in datasets.items()]
    study.save_table("bifurcations", pd.concat(tables))

# %% [markdown]
# The top panel follows one orbit at each of many $\rho$, and marks every peak of $z$: grey while it is young, and
# black later on. A single line is a fixed point, a few lines are a closed orbit, and a smear is chaos.


# %% tags=["figure"]
def draw_diagram(ax: plt.Axes, rhos: np.ndarray, T: int = 6000) -> None:
    starts = np.random.default_rng(0).uniform(-20, 20, (3, len(rhos)))
    z = equations.integrate(partial(equations.lorenz, rho=rhos), starts, T, dt=0.004, rtol=1e-5, atol=1e-7)[..., 2]
    peak = (z >= np.roll(z, 1, 1)) & (z >= np.roll(z, -1, 1))
    peak[:, -1] = np.ptp(z[:, -250:], axis=1) < 0.01  # an orbit at rest has no peaks, so its end stands for them
    for first, last, shade in [(T // 12, T // 2, "0.7"), (T // 2, T, "0.1")]:
        i, t = np.nonzero(peak[:, first:last])
        ax.plot(rhos[i], z[i, first + t] / rhos[i], ".", color=shade, ms=1.5, mew=0, rasterized=True)
    ax.set(ylabel="peaks of z / ρ", ylim=(-0.1, 1.9))


table = study.table("bifurcations")
fig, axes = plt.subplots(3, sharex=True, figsize=(9, 8), height_ratios=[0.8, 1, 1])
axes[0].set_xscale("function", functions=(lambda rho: np.sqrt(np.abs(rho)), np.square))
draw_diagram(axes[0], np.linspace(0.2, 166**0.5, 400) ** 2)
keys = draw_scores(axes[1], axes[2], table, "rho", study.reference)
edges = [*REGIMES.values(), 166]
for i, name in enumerate(REGIMES):
    axes[0].text(np.sqrt(edges[i : i + 2]).mean() ** 2, 1.95, name.replace(" ", "\n"), ha="center", va="bottom")
    for ax in axes:
        ax.axvspan(*edges[i : i + 2], color="0.95" if i % 2 else "white", zorder=-1)
axes[2].set_xticks(levels := table.rho.unique(), [f"{rho:g}" for rho in levels])
axes[2].set(xlabel="ρ, on a square-root scale", xlim=(0, max(166, *levels)))
plots.model_legend(fig, table.model.unique(), keys, ncols=5)
study.save_figure(fig, "bifurcations", table, f"untuned, and trained half as long · {diverged_note(table)}")

# %% [markdown]
# ## What it shows
#
# The table gives medians over the runs of each regime. The sentences after it set each model against its controls,
# and compare the two highest values of $\rho$: the last in chaos, and the closed orbit. Intervals and verdicts are
# read as in [notebook 09](09_noise.ipynb).

# %%
regime = pd.cut(table.rho, [*REGIMES.values(), np.inf], labels=list(REGIMES)).rename("regime")
columns = ["test_mse", "linear_mse", "persistence_mse", "alignment_true", "alignment_untrained"]
say(f"These runs are of the {table.profile[0]} profile, at {table.rho.nunique()} values of rho.")
converged(table, "rho").groupby(regime, observed=True)[columns].median().map("{:.2g}".format)

# %%
report_sweep(table, "rho", start=min(np.unique(table.rho)[-2:]))

# %% [markdown]
# Where the linear map is as good as the models, the data asks for no nonlinear latent, and alignment says little
# about what was learnt. A change of alignment with $\rho$ that the dotted, untrained curve shares belongs to the
# shape of the data, and not to training.
#
# ## Your turn: another bifurcation
#
# Any parameter of a system in [notebook 01](../01_systems.ipynb) can be swept. The logistic map doubles its period at
# $r = 3$, and is chaotic from about 3.57. Here a small echo-state network, which needs no gradients, follows it.

# %%
config, rates = Config(d=1, L=8, H=10, k=50), (3.2, 3.5, 3.6, 3.8, 3.99)
maps = [ra.load_system("logistic_map", r=r, T=100) for r in rates]
fitted = train(
    [Job(data, "esn", config, windows=300, builder=PAPER_MODELS["esn"], loss="mse") for data in maps],
    method=PAPER_METHOD,
)
errors = pd.Series([run.summary()["test_mse"] for run in fitted], rates)
errors.plot(marker="o", logy=True, xlabel="r", ylabel="test MSE", figsize=(5, 2.2))
assert errors[3.2] < errors[3.99] / 10
