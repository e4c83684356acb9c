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
#     - rates
#     makes:
#     - rates
#     name: 14d_learning_rate
#     needs:
#     - survey
# ---

# %% [markdown]
# # 14d. The learning rate
#
# **Does the survey's answer belong to the flows, or to the optimiser?**
#
# [Notebook 14](14_survey.ipynb) gives each model the learning rate with the lowest validation error, and that rate is
# high: the paper's authors use about 0.001, which is what a thirtieth of the published survey's rates comes to. Here
# some of its runs are trained again at lower rates, from the same weights and on the same batches. We added this check
# after seeing the survey's first flows.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from torch import Tensor

from relalign.errors import InputError
from relalign.grid import Run
from relalign.relative import Method, Scorer
from relalign.stats import mean_interval
from relalign.study import Study, survey
from relalign.study.claims import ALIGNMENT_GAP, Part, chance_level
from relalign.study.reporting import diverged_note, say
from relalign.study.survey import ruled
from relalign.systems import Dataset, sample_windows
from relalign.training import Job

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Four rates
#
# Each model's own rate is divided by 30, 10, 3 and 1. The flows are those of [notebook 14c](14c_intervention.ipynb),
# and the first seed is used. As in the survey, a run is scored against the other models' runs, before and after
# training.

# %% tags=["setup"]
DIVISORS, MEASURES = (30, 10, 3, 1), {"alignment": "the study's score", "knn": "mutual neighbours"}


# %%
def plan(data: Dataset) -> list[Job]:
    own = {model: c for model, c in survey.choices_of(runs, data.name).items() if "lr" in c}
    slower = [{model: c | {"lr": c["lr"] / divisor} for model, c in own.items()} for divisor in DIVISORS]
    return [job for choices in slower for job in survey.jobs_on(study, data, choices) if job.seed == 0]


def with_the_others(latents: list[Tensor], scorer: Scorer, trial: Tensor) -> pd.DataFrame:
    """A row for each latent: its mean score with the rest, by each measure."""
    matrices = {"alignment": scorer.matrix(latents), "knn": survey.mutual_neighbours(latents, trial)}
    return pd.DataFrame({k: pd.DataFrame(m).mask(np.eye(len(m), dtype=bool)).mean(axis=1) for k, m in matrices.items()})


def score_rates(trained: list[Run]) -> pd.DataFrame:
    """A row for each run on one flow. `trained` holds the runs of one divisor after those of another."""
    job, scorer = trained[0].job, trained[0].scorer
    trial = sample_windows(job.data.test, job.config.L, job.config.H, job.windows).trial
    count = len(trained) // len(DIVISORS)
    tables = []
    for i, divisor in enumerate(DIVISORS):
        at_rate = trained[i * count : (i + 1) * count]
        rows = [run.summary() | survey.size_of(job) | {"lr": run.job.lr, "run": run.key} for run in at_rate]
        latents = [run.latents for run in at_rate]
        after = with_the_others(latents, scorer, trial).add_suffix("_models")
        before = with_the_others([run.untrained for run in at_rate], scorer, trial).add_suffix("_models_untrained")
        table = pd.DataFrame(rows).join(after).join(before)
        tables.append(table.assign(divisor=divisor, alignment_chance=chance_level(scorer, latents)))
    return pd.concat(tables)


if survey.must_run(study, "rates", changes):
    runs = study.table("survey")
    if not runs.choices.str.contains('"lr"').any():
        raise InputError("no model of the survey has a learning rate; run notebook 14 with some, such as mlp,gru")
    study.save_table("rates", pd.concat(survey.train_by_flow(study, survey.some_flows(study, runs), plan, score_rates)))

table = study.table("rates")
say(f"{survey.describe_survey(table)}. {diverged_note(table, 'runs diverged')}; a flow with one enters no mean.")
table.pivot_table("lr", "model", "divisor", sort=False).round(4)

# %% [markdown]
# ## The gain at each rate
#
# The rule is the survey's: a flow gives the mean over its models, and training **raises** a score if the interval over
# flows lies above 0. The eight intervals are Bonferroni-corrected.


# %% tags=["figure"]
def by_rate(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each flow; for each divisor, the two gains and log2 of the error over that at the survey's rate."""
    gains = {name: table[f"{name}_models"] - table[f"{name}_models_untrained"] for name in MEASURES}
    values = pd.DataFrame(gains | {"error": np.log2(table.test_mse)})
    values = values.mask(table.diverged.groupby(table.system).transform("any"), axis=0)
    wide = values.groupby([table.system, table.divisor]).mean().unstack()
    wide["error"] = wide.error.sub(wide.error[1], axis=0)
    return wide


table = study.table("rates")
wide, x = by_rate(table), 1 / np.array(DIVISORS)
fig, axes = plt.subplots(1, 3, figsize=(10, 3.4), sharex=True)
for ax, (name, title), letter in zip(axes, (MEASURES | {"error": "the test error"}).items(), "abc", strict=True):
    values, shown = wide[name][list(DIVISORS)], np.exp2 if name == "error" else np.asarray
    mean, low, high = shown(np.array([mean_interval(values[divisor], tests=8) for divisor in DIVISORS]).T)
    ax.plot(x, shown(values.to_numpy().T), color="0.75", lw=0.7)
    ax.plot(x, mean, "ko-", ms=4)
    ax.plot([x, x], [low, high], "k", lw=1.2, scaley=False)
    ax.axhline(shown(0), color="0.3", lw=0.6)
    ax.set(title=f"({letter}) {title}", xscale="log", xlabel="learning rate, as a share of the survey's")
    ax.set_xticks(x, [f"1/{divisor}".removesuffix("/1") for divisor in DIVISORS])
    ax.set_xticks([], minor=True)
axes[0].set_ylabel("between models: trained minus untrained")
axes[2].set_yscale("log", base=2)
axes[2].set_ylabel("over that at the survey's rate")
axes[2].yaxis.set_major_formatter("{x:g}")
study.save_figure(fig, "rates", table, f"{len(wide)} flows, their mean and its interval")

# %% [markdown]
# ## What it shows


# %%
def gains_by_rate(table: pd.DataFrame, method: Method) -> pd.DataFrame:
    """For each score and divisor, whether training raises the score between models."""
    wide = by_rate(table)
    higher = Part("trained minus untrained", len, above=0, margin=0.05, unit=ALIGNMENT_GAP)
    rows = {}
    for measure, divisor in product(MEASURES, DIVISORS):
        gain = wide[measure, divisor]
        about = {"error factor": 2 ** wide["error", divisor].mean(), "flows above": (gain > 0).sum()}
        rule = higher.at_chance(survey.mean_chance(table, measure, method))
        rows[MEASURES[measure], divisor] = about | ruled(rule, mean_interval(gain, tests=8))
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["score", "divisor"])


gains_by_rate(table, study.method).round(3)

# %% [markdown]
# In the published survey, the fall of the paper's score in notebook 14 is largely an effect of the learning rate. It is
# gone at a third of the rate, at the same error, and at lower rates the score rises. Mutual neighbours rise at each.
#
# All runs take the same number of steps, so a lower rate can also mean a model that has learnt less: panel (c) says
# how much. This does not tell whether a slow run that went on to the same error would end like the fast one.
#
# ## Your turn: with the state
#
# The table also has each run's alignment with the state. Which model does the rate move most?

# %%
(table.alignment_true - table.alignment_untrained).groupby([table.model, table.divisor]).median().unstack().round(2)
