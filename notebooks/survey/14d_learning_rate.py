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
#     - survey_flows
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
changes = {}  # the settings that you gave notebook 14, if any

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
from relalign.study import Study, plots
from relalign.study.claims import chance_level
from relalign.study.reporting import diverged_note, say
from relalign.study.survey import (
    describe_survey,
    in_groups,
    judge_sign,
    mean_chance,
    mutual_neighbours,
    size_of,
    some_flows,
    surveyed_data,
    surveyed_jobs,
)
from relalign.systems import sample_windows

study = Study(profile, out, changes)
print(study.title)

# %% [markdown]
# ## Four rates
#
# Each model's own rate is divided by 30, 10, 3 and 1. As in the survey, a run is scored against the other models' runs,
# before and after training: by the study's score, and by the share of mutual k-nearest neighbours (`knn`).

# %% tags=["setup"]
DIVISORS = [30, 10, 3, 1]
MEASURES = {"alignment": "the study's score", "knn": "mutual neighbours"}


# %%
def with_the_others(latents: list[Tensor], scorer: Scorer, trial: Tensor) -> pd.DataFrame:
    """A row for each latent: its mean score with the rest, by each measure."""
    matrices = {"alignment": scorer.matrix(latents), "knn": mutual_neighbours(latents, trial)}
    is_itself = np.eye(len(latents), dtype=bool)
    means = {measure: pd.DataFrame(matrix).mask(is_itself).mean(axis=1) for measure, matrix in matrices.items()}
    return pd.DataFrame(means)


def score_rate(runs: list[Run], divisor: int) -> pd.DataFrame:
    """A row for each run on one flow at one rate."""
    job = runs[0].job
    scorer = runs[0].scorer
    trial = sample_windows(job.data.test, job.config.L, job.config.H, job.windows).trial
    trained = [run.latents for run in runs]
    untrained = [run.untrained for run in runs]

    table = pd.DataFrame([run.summary() | size_of(run.job) | {"lr": run.job.lr, "run": run.key} for run in runs])
    table = table.join(with_the_others(trained, scorer, trial).add_suffix("_models"))
    table = table.join(with_the_others(untrained, scorer, trial).add_suffix("_models_untrained"))
    return table.assign(divisor=divisor, alignment_chance=chance_level(scorer, trained))


# %% [markdown]
# The flows are those of [notebook 14c](14c_intervention.ipynb), and the first seed is used. The table below gives the
# learning rates.


# %% tags=["result"]
def make_rates(
    survey: pd.DataFrame, survey_flows: pd.DataFrame, min_T: int = 500, max_flows: int | None = None
) -> pd.DataFrame:
    if "lr" not in survey:
        raise InputError("no model of the survey has a learning rate; run notebook 14 with some, such as mlp,gru")
    first_seeds = survey[survey.lr.notna() & (survey.seed == 0)]
    chosen = some_flows(first_seeds, study.settings.flows, max_flows)

    tables = []
    for flows in in_groups(surveyed_data(chosen, survey_flows, min_T)):
        jobs = [job for data in flows for job in surveyed_jobs(study, chosen, data)]
        ablation = study.ablate(jobs, {"divisor": DIVISORS}, lambda job, divisor: {"lr": job.lr / divisor}, "rates")
        tables += [score_rate(cell.runs, cell.labels["divisor"]) for cell in ablation.cells]
    return pd.concat(tables)


rates = study.result("rates", make_rates, smoke={"min_T": 100, "max_flows": 1})
say(f"Each rate has {describe_survey(rates)}.")
say(f"{diverged_note(rates, 'runs diverged')}; a flow with one enters no mean.")
rates.pivot_table("lr", index="model", columns="divisor", sort=False).round(4)

# %% [markdown]
# ## The gain at each rate
#
# The rule is the survey's: a flow gives the mean over its models, and training **raises** a score if the interval over
# flows lies above 0. The eight intervals are Bonferroni-corrected.


# %% tags=["figure"]
def by_rate(rates: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """(flows, divisors): the means of one value for each run. A flow on which any run diverged gets NaN."""
    flow_has_diverged = rates.diverged.groupby(rates.system).transform("any")
    means = values.mask(flow_has_diverged).groupby([rates.system, rates.divisor]).mean()
    return means.unstack()[DIVISORS]


def gain_by_rate(rates: pd.DataFrame, measure: str) -> pd.DataFrame:
    return by_rate(rates, rates[f"{measure}_models"] - rates[f"{measure}_models_untrained"])


def log_error_by_rate(rates: pd.DataFrame) -> pd.DataFrame:
    """log2 of the test error, over that at the survey's own rate."""
    log_error = by_rate(rates, np.log2(rates.test_mse))
    return log_error.sub(log_error[1], axis=0)


# %% tags=["figure"]
def draw_by_rate(ax: plt.Axes, values: pd.DataFrame, is_log2: bool = False) -> None:
    """A grey line for each flow, and their mean with its intervals. Logarithms are drawn as factors."""
    undo_log = np.exp2 if is_log2 else np.asarray
    share = 1 / np.array(DIVISORS)
    intervals = np.array([mean_interval(values[divisor], tests=8) for divisor in DIVISORS])
    mean, low, high = undo_log(intervals.T)
    ax.plot(share, undo_log(values.to_numpy().T), color="0.75", lw=0.7)
    ax.plot(share, mean, "ko-", ms=4)
    ax.plot([share, share], [low, high], "k", lw=1.2, scaley=False)
    ax.axhline(undo_log(0), color="0.3", lw=0.6)
    ax.set(xscale="log", xlabel="learning rate, as a share of the survey's")
    ax.set_xticks(share, ["1" if divisor == 1 else f"1/{divisor}" for divisor in DIVISORS])
    ax.set_xticks([], minor=True)


def draw_rates(rates: pd.DataFrame) -> plt.Figure:
    figure, (score_ax, knn_ax, error_ax) = plt.subplots(1, 3, figsize=(10, 3.4))
    draw_by_rate(score_ax, gain_by_rate(rates, "alignment"))
    score_ax.set(title=f"(a) {MEASURES['alignment']}", ylabel="between models: trained minus untrained")
    draw_by_rate(knn_ax, gain_by_rate(rates, "knn"))
    knn_ax.set(title=f"(b) {MEASURES['knn']}")
    draw_by_rate(error_ax, log_error_by_rate(rates), is_log2=True)
    error_ax.set(title="(c) the test error", ylabel="over that at the survey's rate")
    error_ax.set_yscale("log", base=2)
    error_ax.yaxis.set_major_formatter("{x:g}")
    plots.note(figure, f"{rates.system.nunique()} flows, their mean and its interval")
    return figure


study.figure("rates", draw_rates)

# %% [markdown]
# ## What it shows


# %%
def gains_by_rate(rates: pd.DataFrame, method: Method) -> pd.DataFrame:
    """For each score and divisor, whether training raises the score between models."""
    error_factor = 2 ** log_error_by_rate(rates).mean()
    rows = {}
    for measure, divisor in product(MEASURES, DIVISORS):
        gain = gain_by_rate(rates, measure)[divisor]
        context = {"error factor": error_factor[divisor], "flows above": (gain > 0).sum()}
        chance = mean_chance(rates, measure, method)
        outcome = judge_sign(mean_interval(gain, tests=8), "above", margin=0.05, chance=chance)
        rows[MEASURES[measure], divisor] = context | outcome
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["score", "divisor"])


gains_by_rate(rates, study.method).round(3)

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
gain_with_the_state = rates.alignment_true - rates.alignment_untrained
gain_with_the_state.groupby([rates.model, rates.divisor]).median().unstack().round(2)
