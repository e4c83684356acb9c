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
#     - controls
#     makes:
#     - controls
#     name: 08b_controls
#     needs:
#     - runs
# ---

# %% [markdown]
# # 8b. Controls
#
# **How much of a score or an error is owed to training, and how much would be there without it?**
#
# A number means little alone. Each one that [notebook 08](08_claims.ipynb) rests on is set beside a yardstick:
#
# | measure | its yardsticks |
# |---|---|
# | alignment with the true system | the **untrained network**, and the **raw window** taken as a latent |
# | alignment with other models | the **same model under other seeds** (the column `ceiling`; it is no bound) |
# | test error | **persistence**, which repeats the last state, and a **linear forecast** from the window |

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import textwrap
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import relalign as ra
from relalign._runtime.engine.workers import one_thread
from relalign.relative import Scorer
from relalign.stats import probe
from relalign.study import Study, plots
from relalign.study.final_runs import all_systems
from relalign.study.latents import Latents

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Lost, or only laid out differently?
#
# A low alignment can mean either. A **ridge probe** tells them apart. It reads the last state from the z-scored latent,
#
# $$\hat x_t = W z + b, \qquad
# R^2 = 1 - \frac{\sum_j \lVert \hat x_j - x_j \rVert^2}{\sum_j \lVert x_j - \bar x \rVert^2},$$
#
# and is scored on trajectories that it was not fitted on (on consecutive blocks, if there are fewer than five). Its
# penalty is fixed, so that the test windows select nothing.

# %%
plots.source(probe)

# %% [markdown]
# A sheared copy of a round cloud has lost nothing, so its $R^2$ should be 1, however poorly it aligns. A copy without
# one of the three axes should give $2/3$.

# %%
cloud, trial = np.random.default_rng(0).normal(size=(200, 3)), np.arange(200) // 10
for name, z, expected in [("sheared", cloud @ (np.eye(3) + 3), 1), ("one axis lost", cloud[:, :2], 2 / 3)]:
    score, r2 = ra.alignment_score(z, cloud, np.arange(20)), probe(z, cloud, trial)
    print(f"{name}: alignment {score:.2f}, probe {r2:.2f}")
    assert abs(r2 - expected) < 0.03

# %% [markdown]
# ## Every run beside its controls
#
# [Notebook 03](../03_training.ipynb) has recorded the errors, and the alignment before and after training. The rest
# comes from the latents. The systems are those of [notebook 08](08_claims.ipynb), with the chaotic pendulum.


# %%
def control_table(latents: Latents, scorer: Scorer, runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each run on one system that did not diverge."""
    kept = runs[[(r.model, r.seed) in latents.trained for r in runs.itertuples()]]
    spaces = [latents.trained[r.model, r.seed] for r in kept.itertuples()]
    same_model, same_seed = (kept[c].to_numpy()[:, None] == kept[c].to_numpy() for c in ("model", "seed"))
    among = pd.DataFrame(scorer.matrix(spaces), kept.index)
    columns = "system model seed alignment_true alignment_untrained test_mse persistence_mse linear_mse"
    return kept[columns.split()].assign(
        alignment_raw=scorer(latents.past),
        alignment_others=among.where(same_seed & ~same_model).mean(axis=1),
        ceiling=among.where(same_model & ~same_seed).mean(axis=1),
        probe=[probe(z, latents.state, latents.trial) for z in spaces],
    )


if study.live:
    everything, runs, _ = all_systems(study)
    with one_thread():
        tables = [control_table(own, study.scorer(own), runs[runs.system == name]) for name, own in everything.items()]
    study.save_table("controls", pd.concat(tables))

controls, focus = study.table("controls"), study.focus
means = controls[controls.system == focus].drop(columns=["system", "seed", "profile"])
means = means.groupby("model", sort=False).mean()
print(f"The means over seeds on {focus}:")
means.round(3).assign(**means.filter(like="_mse").map("{:.1e}".format))

# %% tags=["figure"]
STYLES = {
    "alignment_untrained": {"label": "untrained", "marker": "x", "ls": "", "color": "0.2", "mew": 1},
    "ceiling": {"label": "its own other seeds", "marker": "_", "ls": "", "color": "0.2", "ms": 9, "mew": 1.3},
    "alignment_raw": {"label": "raw window", "ls": "-.", "color": "0.45"},
    "persistence_mse": {"label": "persistence", "ls": ":", "color": "0.2"},
    "linear_mse": {"label": "linear forecast", "ls": "--", "color": "0.45"},
}


def draw_controls(controls: pd.DataFrame, reference: str) -> plt.Figure:
    systems, models = controls.system.unique(), list(controls.model.unique())
    columns = {  # title: the score, its control per model, its controls per system
        f"alignment with\n{textwrap.fill(reference, 24)}": ("alignment_true", "alignment_untrained", ["alignment_raw"]),
        "alignment with\nother models": ("alignment_others", "ceiling", []),
        "probe: 1 − R²": ("unexplained", None, []),
        "test MSE": ("test_mse", None, ["persistence_mse", "linear_mse"]),
    }
    fig, axes = plots.panels(4 * len(systems), 4, size=(2.3, 1.25 if len(systems) > 2 else 2))
    for ax, (system, (title, (score, own, shared))) in zip(axes, product(systems, columns.items()), strict=True):
        rows = controls[controls.system == system].assign(unexplained=lambda t: (1 - t.probe).clip(1e-6))
        for model, values in rows.groupby("model")[score]:
            ax.plot([models.index(model)] * len(values), values, plots.marker(model), color=plots.colour(model), ms=4)
        if own:
            ax.plot(rows.groupby("model")[own].mean().reindex(models).to_numpy(), **STYLES[own])
        for name in shared:
            ax.axhline(rows[name].mean(), **STYLES[name])
        ax.set(xticks=[], xlim=(-0.7, len(models) - 0.3), yscale="linear" if own else "log")
        ax.set(title=title * (system == systems[0]), ylabel=plots.label(system) * (score == "alignment_true"))
    fig.align_ylabels()
    plots.model_legend(fig, models, [plots.key(**style) for style in STYLES.values()])
    return fig


controls, note = study.table("controls"), "a point per seed; controls are means"
study.save_figure(draw_controls(controls, study.reference), "controls", controls, note)

# %% [markdown]
# ## What it shows

# %%
better = f"align better with {study.reference} than"
print(f"Of the {len(controls)} runs that did not diverge,")
print(f"  {(controls.alignment_true > controls.alignment_untrained).sum()} {better} before training,")
print(f"  {(controls.alignment_true > controls.alignment_raw).sum()} {better} the raw window does,")
print(f"  {(controls.probe > 0.99).sum()} give the probe an R² above 0.99,")
print(f"  {(controls.test_mse < controls.persistence_mse).sum()} beat persistence, and")
print(f"  {(controls.test_mse < controls.linear_mse).sum()} beat the linear forecast.")
if len(gap := (controls.ceiling - controls.alignment_others).dropna()):
    print(f"{(gap > 0).sum()} of {len(gap)} align better with their own other seeds than with other models.")
else:
    print("That comparison needs two models and two seeds.")

# %% [markdown]
# Those counts pool very different systems. A run that starts above 0.9 has little room to rise, and where a linear map
# is almost exact, no network will beat it. Here are the gradient-trained runs by system.

# %%
networks = controls[controls.model != "esn"]
counted = {
    "runs": networks.seed.notna(),
    "start above 0.9": networks.alignment_untrained > 0.9,
    "end no better aligned": networks.alignment_true <= networks.alignment_untrained,
    "lose to the linear map": networks.test_mse > networks.linear_mse,
}
by_system = pd.DataFrame(counted).groupby(networks.system, sort=False).sum()
by_system.assign(linear_mse=networks.groupby("system").linear_mse.first().map("{:.1e}".format))

# %% [markdown]
# Training deserves credit only for the distance between a point and its cross, and the architecture only for that
# between the cross and the raw window's line. Where alignment is low and the probe's $R^2$ is near 1, the state is
# there, in another geometry. A point below its dash is a difference between models that seeds alone do not explain.
# Where the linear forecast wins, the task does not call for a nonlinear model, and says little about what one learns.
#
# ## How much is owed to the learning rate?
#
# The sweep of [notebook 03](../03_training.ipynb) chooses by the validation error after a short run, which favours high
# rates. The published runs have a median rate of 0.015, about fifteen times that of the paper's authors. The sweep
# also tried lower ones, so it can show how the change in alignment with the true system depends on the rate.


# %%
def change_by_rate(table: pd.DataFrame) -> pd.DataFrame:
    """For each learning rate, the number of runs, and their mean alignment after training less that before."""
    kept = table[~table.diverged]
    change = kept.alignment_true - kept.alignment_untrained
    return change.groupby(kept.get("lr", pd.Series(dtype=float))).agg(runs="size", change="mean")


tables = {"the sweep's candidates": study.table("sweep"), "the final runs": study.table("runs")}
pd.concat({name: change_by_rate(table) for name, table in tables.items()}).round(2)

# %% [markdown]
# In the published study, candidates at the authors' rate of 0.001 end about as aligned as they began, and those at
# higher rates lose alignment. So the size of the fall in the final runs is largely an effect of our rates.
#
# This is no controlled experiment. The candidates are a quarter as long as a final run, and also differ in size and
# dropout. Each final run has the one rate that was chosen for its model and system, so a row of those mixes the rate
# with the model: the highest rate was chosen only for GRUs, which lose less than the others at high rates.
# [Notebook 14d](../survey/14d_learning_rate.ipynb) changes the rate alone, on other systems.
#
# ## Your turn: probe for something else
#
# The probe takes any target. Can the latent also give the oldest state of its window? A model that keeps it has a
# reason to align poorly with the last state alone.

# %%
latents = study.latents(focus)
targets = {"last state": latents.state, "oldest state": latents.past[:, 0]}
spaces = {"last state itself": latents.state} | {m: z for (m, seed), z in latents.trained.items() if seed == 0}
pd.DataFrame({t: {m: probe(z, x, latents.trial) for m, z in spaces.items()} for t, x in targets.items()}).round(2)
