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
#     - latents
# ---

# %% [markdown]
# # 8b. Controls
#
# **How much of a score or an error is owed to training, and how much would be there without it?**
#
# A number means little alone. Each one that [notebook 08](08_claims.ipynb) rests on is set beside a control:
#
# | measure | its controls |
# |---|---|
# | alignment with the true system | the **untrained network**, and the **raw window** taken as a latent |
# | alignment with other models | the **same model under other seeds** (the column `ceiling`; it is no bound) |
# | test error | **persistence**, which repeats the last state, and a **linear forecast** from the window |
#
# *From the published study. A row is a system, and a point a trained model. In the first column, the cross is the same
# model before training.* [The answer in words](#The-answer) is at the end.
#
# ![Each run's alignment and error beside its controls](../../figures/controls.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import textwrap
from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import relalign as ra
from relalign.relative import Scorer
from relalign.stats import probe
from relalign.study import Study, plots
from relalign.study.answers import factor
from relalign.study.final_runs import all_systems
from relalign.study.latents import Latents
from relalign.study.panels import LINEAR_FORECAST, PERSISTENCE, RAW_WINDOW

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
# penalty is fixed, so that the test windows select nothing. The code is `probe` in
# [stats.py](../../lib/relalign/stats.py).
#
# A sheared copy of a round cloud has lost nothing, so its $R^2$ should be 1, however poorly it aligns. A copy without
# one of the three axes should give $2/3$.

# %%
cloud = np.random.default_rng(0).normal(size=(200, 3))
trial = np.arange(200) // 10
copies = {"sheared": cloud @ (np.eye(3) + 3), "one axis lost": cloud[:, :2]}
expected = {"sheared": 1, "one axis lost": 2 / 3}

for name, z in copies.items():
    r_squared = probe(z, cloud, trial)
    print(f"{name}: alignment {ra.alignment_score(z, cloud, np.arange(20)):.2f}, probe {r_squared:.2f}")
    assert abs(r_squared - expected[name]) < 0.03

# %% [markdown]
# ## Every run beside its controls
#
# [Notebook 03](../03_training.ipynb) has recorded the errors, and the alignment before and after training. The rest
# comes from the latents. The systems are those of [notebook 08](08_claims.ipynb), with the chaotic pendulum.

# %% tags=["result"]
RECORDED_COLUMNS = ["alignment_true", "alignment_untrained", "test_mse", "persistence_mse", "linear_mse"]


def control_table(latents: Latents, scorer: Scorer, runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each run on one system that did not diverge."""
    kept = runs[[(run.model, run.seed) in latents.trained for run in runs.itertuples()]]
    spaces = [latents.trained[run.model, run.seed] for run in kept.itertuples()]

    # These three are (runs, runs).
    scores = pd.DataFrame(scorer.matrix(spaces), kept.index)
    same_model = kept.model.to_numpy()[:, None] == kept.model.to_numpy()
    same_seed = kept.seed.to_numpy()[:, None] == kept.seed.to_numpy()

    return kept[["system", "model", "seed", *RECORDED_COLUMNS]].assign(
        alignment_raw=scorer(latents.past),
        alignment_others=scores.where(same_seed & ~same_model).mean(axis=1),
        ceiling=scores.where(same_model & ~same_seed).mean(axis=1),
        probe=[probe(z, latents.state, latents.trial) for z in spaces],
    )


def make_controls(
    latents: Mapping[str, Latents], runs: pd.DataFrame, history: pd.DataFrame, tuning: pd.DataFrame
) -> pd.DataFrame:
    tables = []
    for final in all_systems(study, latents, runs, history, tuning).values():
        tables.append(control_table(final.latents, study.scorer(final.latents), final.runs))
    return pd.concat(tables)


controls = study.result("controls", make_controls)

# %%
in_focus = controls[controls.system == study.focus].drop(columns=["system", "seed", "profile"])
means = in_focus.groupby("model", sort=False).mean()
errors_as_text = means.filter(like="_mse").map("{:.1e}".format)
print(f"The means over seeds on {study.focus}:")
means.round(3).assign(**errors_as_text)

# %% [markdown]
# The figure has a row for each system. A control that belongs to a model is a mark above or below its points, and one
# that belongs to the system is a line.

# %% tags=["figure"]
MARKS = {
    "alignment_untrained": {"label": "untrained", "marker": "x", "ls": "", "color": "0.2", "mew": 1},
    "ceiling": {"label": "its own other seeds", "marker": "_", "ls": "", "color": "0.2", "ms": 9, "mew": 1.3},
}
LINES = {
    "alignment_raw": {"label": "raw window"} | RAW_WINDOW,
    "persistence_mse": {"label": "persistence"} | PERSISTENCE,
    "linear_mse": {"label": "linear forecast"} | LINEAR_FORECAST,
}
CONTROLS_OF = {
    "alignment_true": ["alignment_untrained", "alignment_raw"],
    "alignment_others": ["ceiling"],
    "unexplained": [],
    "test_mse": ["persistence_mse", "linear_mse"],
}


def draw_measure(ax: plt.Axes, rows: pd.DataFrame, measure: str, models: list[str]) -> None:
    """One measure on one system: a point for each run, and its controls."""
    for model, values in rows.groupby("model")[measure]:
        ax.plot([models.index(model)] * len(values), values, plots.marker(model), color=plots.colour(model), ms=4)
    for control in CONTROLS_OF[measure]:
        if control in MARKS:
            by_model = rows.groupby("model")[control].mean().reindex(models)
            ax.plot(by_model.to_numpy(), **MARKS[control])
        else:
            ax.axhline(rows[control].mean(), **LINES[control])
    ax.set(xticks=[], xlim=(-0.7, len(models) - 0.3))
    if measure in ("unexplained", "test_mse"):
        ax.set_yscale("log")


# %% tags=["figure"]
def draw_controls(controls: pd.DataFrame) -> plt.Figure:
    controls = controls.assign(unexplained=(1 - controls.probe).clip(lower=1e-6))
    systems = list(controls.system.unique())
    models = list(controls.model.unique())
    titles = {
        "alignment_true": f"{study.score_name} with\n{textwrap.fill(study.reference_name(), 24)}",
        "alignment_others": f"{study.score_name} with\nother models",
        "unexplained": "probe: 1 − R²",
        "test_mse": "test MSE",
    }

    row_height = 1.25 if len(systems) > 2 else 2
    figure, axes = plots.panels(4 * len(systems), 4, size=(2.3, row_height))
    grid = np.reshape(axes, (len(systems), 4))
    for system, row_of_axes in zip(systems, grid, strict=True):
        for measure, ax in zip(titles, row_of_axes, strict=True):
            draw_measure(ax, controls[controls.system == system], measure, models)
            if system == systems[0]:
                ax.set_title(titles[measure])
        row_of_axes[0].set_ylabel(plots.label(system))

    figure.align_ylabels()
    plots.model_legend(figure, models, [plots.key(**style) for style in (MARKS | LINES).values()])
    plots.note(figure, "a point per seed; controls are means")
    return figure


study.figure("controls", draw_controls)

# %% [markdown]
# ## What it shows

# %%
align_better = f"align better with {study.reference_name()} than"
print(f"Of the {len(controls)} runs that did not diverge,")
print(f"  {(controls.alignment_true > controls.alignment_untrained).sum()} {align_better} before training,")
print(f"  {(controls.alignment_true > controls.alignment_raw).sum()} {align_better} the raw window does,")
print(f"  {(controls.probe > 0.99).sum()} give the probe an R² above 0.99,")
print(f"  {(controls.test_mse < controls.persistence_mse).sum()} beat persistence, and")
print(f"  {(controls.test_mse < controls.linear_mse).sum()} beat the linear forecast.")

gaps = (controls.ceiling - controls.alignment_others).dropna()
if len(gaps):
    print(f"{(gaps > 0).sum()} of {len(gaps)} align better with their own other seeds than with other models.")
else:
    print("Comparing a model's other seeds with other models needs two models and two seeds.")

# %% [markdown]
# Those counts pool very different systems. A run that starts above 0.9 has little room to rise, and where a linear map
# is almost exact, training by gradient will hardly beat it. Here are the gradient-trained runs by system.

# %%
networks = controls[controls.model != "esn"]
conditions = {
    "runs": networks.seed.notna(),
    "start above 0.9": networks.alignment_untrained > 0.9,
    "end no better aligned": networks.alignment_true <= networks.alignment_untrained,
    "lose to the linear map": networks.test_mse > networks.linear_mse,
}
counts = pd.DataFrame(conditions).groupby(networks.system, sort=False).sum()
counts.assign(linear_mse=networks.groupby("system").linear_mse.first().map("{:.1e}".format))

# %% [markdown]
# Training deserves credit only for the distance between a point and its cross, and the architecture only for that
# between the cross and the raw window's line. Where alignment is low and the probe's $1 - R^2$ is small, the state is
# there, in another geometry. A point below its dash is a difference between models that seeds alone do not explain.
# Where the linear forecast wins, either the task needs no nonlinear model or the networks have not learnt it. Both ways
# it says little about what such a model learns.
#
# ## How much is owed to the learning rate?
#
# The paper's authors train at rates near 0.001. The sweep of [notebook 03](../03_training.ipynb) tries rates from there
# to 0.1, so it can show how the change in alignment with the true system depends on the rate.


# %%
def change_by_rate(table: pd.DataFrame) -> pd.DataFrame:
    """For each learning rate, the number of runs, and their mean alignment after training minus that before."""
    kept = table[~table.diverged]
    rates = kept.get("lr", pd.Series(dtype=float))  # a study of the ESN alone has no such column
    change = kept.alignment_true - kept.alignment_untrained
    return change.groupby(rates).agg(runs="size", change="mean")


tables = {"the sweep's candidates": study.table("sweep"), "the final runs": study.table("runs")}
pd.concat({name: change_by_rate(table) for name, table in tables.items()}).round(2)

# %% [markdown]
# This is no controlled experiment. The candidates are shorter than a final run, and also differ in size and dropout.
# Each final run has the one rate that was chosen for its model and system, so a row of those mixes the rate with the
# model. [Notebook 08i](08i_silent_features.ipynb) changes the rate alone, and [14d](../survey/14d_learning_rate.ipynb)
# does so on other systems.
#
# ## Your turn: probe for something else
#
# The probe takes any target. Can the latent also give the oldest state of its window? A model that keeps it has a
# reason to align poorly with the last state alone.

# %%
latents = study.latents(study.focus)
spaces = {"last state itself": latents.state}
spaces |= {model: z for (model, seed), z in latents.trained.items() if seed == 0}

by_target = {}
for name, target in {"last state": latents.state, "oldest state": latents.past[:, 0]}.items():
    by_target[name] = {model: probe(z, target, latents.trial) for model, z in spaces.items()}
pd.DataFrame(by_target).round(2)

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(controls: pd.DataFrame) -> list[str]:
    networks = controls[controls.model != "esn"]
    before, after = networks.alignment_untrained.mean(), networks.alignment_true.mean()
    effect = "adds to" if after > before else "takes away from"
    gain_over_persistence = (networks.persistence_mse / networks.test_mse).median()
    by_system = networks.groupby("system")[["test_mse", "linear_mse"]].median()
    return [
        f"On average, training {effect} the networks' {study.score_name} with {study.reference_name()}: it is "
        f"{before:.2f} before and {after:.2f} after, and the raw window, with no model at all, has "
        f"{networks.alignment_raw.mean():.2f}.",
        f"The median network's error is {factor(gain_over_persistence)} times lower than that of repeating the last "
        f"state, and it loses to a linear map of the window on {(by_system.linear_mse < by_system.test_mse).sum()} of "
        f"{len(by_system)} systems.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [8c. Why do we differ from the paper?](08c_protocol.ipynb) — Which results turn on choices that the paper
# does not state?
