# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 8e. Calibration
#
# **Can the p-values and the intervals of `compare` be trusted?**
#
# The verdicts of [notebook 08](08_claims.ipynb) rest on seeds. A single pair of spaces has none, so `ra.compare`
# ([notebook 11](11_your_latents.ipynb)) draws its interval and its p-value from the trajectories, as
# [docs/statistics.md](../docs/statistics.md) describes. Here they are checked where the truth is known. This notebook
# needs no trained model, and follows no definition cell.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import relalign as ra
from relalign.similarity.comparison import point_scores
from relalign.similarity.metrics import METRICS
from relalign.study import Study, plots

study = Study(profile, out, changes)
print(study)
FALSE_ALARMS, DETECTED, COVERED = 0.08, 0.95, 0.88  # the most, the least and the least that is accepted

# %% [markdown]
# ## Spaces with a known answer
#
# Space $a$ is noise with a memory $\phi = 0.8$, as the latents along a trajectory have:
#
# $$a_t = \phi\,a_{t-1} + \sqrt{1 - \phi^2}\,\varepsilon_t .$$
#
# Space $b$ is either *independent* noise of that kind, or a *copy*: a linear map of $a$ plus such noise.

# %%
ROWS, ANCHORS = 200, 16
MIX = np.random.default_rng(0).normal(size=(5, 8)) / 5**0.5


def two_spaces(seed: int, G: int, T: int, copy: bool, memory: float = 0.8) -> dict[str, np.ndarray]:
    """G trajectories of T steps, end to end. Each has had 30 steps to forget its start."""
    x = np.sqrt(1 - memory**2) * np.random.default_rng([seed, G, copy]).normal(size=(G, T + 30, 13))
    for t in range(1, T + 30):
        x[:, t] += memory * x[:, t - 1]
    a, noise = np.split(x[:, 30:].reshape(G * T, -1), [5], axis=1)
    return {"a": a, "b": a @ MIX + 0.5 * noise if copy else noise}


# %% [markdown]
# A small case shows why the null matters. Of 20 independent pairs, about one should have $p < 0.05$. Declaring every
# row a trajectory of its own makes `compare` shuffle the rows, which ignores their order in time. For one series it
# shifts them instead.


# %%
def false_alarms(G: int, groups: np.ndarray | None, memory: float = 0.8) -> int:
    """Among 20 pairs of independent spaces."""
    pairs = (two_spaces(seed, G, ROWS // G, False, memory) for seed in range(20))
    return sum(ra.compare(x, groups=groups, metrics="cka", resamples=39).table.p_value.item() < 0.05 for x in pairs)


shuffled, shifted = false_alarms(1, np.arange(ROWS)), false_alarms(1, None)
print(f"false alarms in 20 pairs: {shuffled} with the rows shuffled, {shifted} with the series shifted")
assert shuffled >= 15 and shifted <= 3

# %% [markdown]
# ## Every metric, in four scenarios
#
# The spaces are independent or copies, and come as 20 trajectories or as one series. An interval should cover the
# large-sample value: for independent spaces 0 (for `top1`, one in $m$), and for copies the mean score of large samples.


# %%
def calibrate(trials: int) -> pd.DataFrame:
    """How often p < 0.05, and how often the interval covers the large-sample value, for each metric."""
    samples = (two_spaces(seed, 5000, 1, True) for seed in range(1 + trials // 15))
    large = pd.concat(point_scores(x, anchors=ANCHORS, seed=i) for i, x in enumerate(samples))
    tables = []
    for G, copy, seed in product((20, 1), (False, True), range(trials)):
        spaces, groups = two_spaces(seed, G, ROWS // G, copy), np.arange(ROWS) // (ROWS // G)
        t = ra.compare(spaces, groups=groups, anchors=ANCHORS, resamples=99, seed=seed).table
        value = t.metric.map(large.groupby("metric").score.mean()) if copy else (t.metric == "top1") / ANCHORS
        t = t.assign(significant=t.p_value < 0.05, covered=value.between(t.low, t.high))
        tables.append(t.assign(trajectories=G, spaces="copy" if copy else "independent"))
    scenarios = pd.concat(tables).groupby(["spaces", "trajectories", "metric"], sort=False)
    return scenarios[["significant", "covered", "score"]].mean().assign(trials=trials).reset_index()


if study.live:
    study.save_table("calibration", calibrate(4 if study.profile == "smoke" else 400))


# %% tags=["figure"]
def draw_calibration(calibration: pd.DataFrame) -> plt.Figure:
    fig, axes = plots.panels(4, 4, size=(2.3, 2.2), sharey=True)
    panels = product([("significant", "p < 0.05"), ("covered", "interval covers")], ["independent", "copy"])
    limits = [FALSE_ALARMS, DETECTED, COVERED, COVERED]
    for ax, ((column, title), kind), limit in zip(axes, panels, limits, strict=True):
        for i, (G, rows) in enumerate(calibration[calibration.spaces == kind].groupby("trajectories")):
            y = rows.metric.map(METRICS.index) + 0.3 * i - 0.15
            ax.plot(100 * rows[column], y, "os"[i], color=f"C{i}", label=f"{G} trajectories" if G > 1 else "one series")
        ax.axvline(100 * limit, color="0.3", ls=":", label="limit")
        ax.set(title=f"{kind}:\n{title}", xlabel="% of trials", ylim=(len(METRICS) - 0.5, -0.5))
        ax.set_yticks(range(len(METRICS)), METRICS)
        ax.margins(x=0.15)
    axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return fig


calibration = study.table("calibration")
note = f"{calibration.profile[0]} profile · simulated spaces, {calibration.trials[0]} trials per scenario"
study.save_figure(draw_calibration(calibration), "calibration", None, note)

# %% [markdown]
# ## What it shows

# %%
false, true = (calibration.significant[calibration.spaces == kind] for kind in ("independent", "copy"))
print(f"At worst, over all metrics and scenarios, in {calibration.trials[0]} trials of {ROWS} rows each:")
print(f"  {false.max():.1%} of independent pairs have p < 0.05, where at most {FALSE_ALARMS:.0%} may;")
print(f"  {true.min():.1%} of copies do, where at least {DETECTED:.0%} must;")
print(f"  {calibration.covered.min():.1%} of the 95% intervals cover, where at least {COVERED:.0%} must.")
if calibration.trials[0] >= 100:
    assert false.max() <= FALSE_ALARMS and true.min() >= DETECTED and calibration.covered.min() >= COVERED
else:
    print("These are too few trials to judge by.")

# %% [markdown]
# The limits leave room for the chance error of a few hundred trials. Meeting them shows that `compare` is calibrated
# for series that forget their past well within their length. It says nothing about those that do not.
#
# ## Your turn: a longer memory
#
# With $\phi$ near 1 a series drifts, and no shift of it looks like an independent draw. Separate trajectories can
# still be swapped. Try other values, or put a process like your own data into `two_spaces`.

# %%
for G in (1, 20):
    count = false_alarms(G, np.arange(ROWS) // (ROWS // G), memory=0.999)
    print(f"false alarms in 20 pairs, as {'one series' if G == 1 else f'{G} trajectories'}: {count}")
