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
# [Notebook 14](14_survey.ipynb) gives each network one tuned learning rate. The paper's authors use about 0.001. Here
# some of its runs are trained again at each of the study's rates, from the same weights and on the same batches.
#
# *From the published study. At each learning rate, what training does to the agreement between networks, and the error
# that they reach. A grey line is a flow.* [The answer in words](#The-answer) is at the end.
#
# ![The gain in alignment and the error at each learning rate](../../figures/rates.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # the settings that you gave notebook 14, if any

# %% tags=["setup"]
from itertools import product
from string import ascii_lowercase

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from torch import Tensor

from relalign.errors import InputError
from relalign.grid import Run
from relalign.relative import Method, Scorer, centre
from relalign.stats import mean_interval, verdict
from relalign.study import Study, define, plots
from relalign.study.answers import factor
from relalign.study.claims import HOLDS, chance_level
from relalign.study.rate_runs import describe_rates
from relalign.study.reporting import diverged_note, say
from relalign.study.survey import (
    describe_survey,
    in_groups,
    judge_sign,
    mean_chance,
    measures_in,
    mutual_neighbours,
    normalizing_scorer,
    size_of,
    some_flows,
    surveyed_data,
    surveyed_jobs,
)
from relalign.systems import sample_windows

study = Study(profile, out, changes)
print(study.title)

# %% [markdown]
# ## The study's rates
#
# They are the `RATES` of [notebook 03](../03_training.ipynb). A run is scored against the other models' runs of the
# same seed, before and after training: by the study's score, by the `centred` one, which leaves a nearly silent feature
# faint, and by the share of mutual k-nearest neighbours (`knn`).

# %% tags=["setup"]
MEASURES = {"alignment": "the study's score", "centred": "centred", "knn": "mutual neighbours"}


# %%
def with_the_others(latents: list[Tensor], scorers: dict[str, Scorer], trial: Tensor) -> pd.DataFrame:
    """A row for each latent: its mean score with the rest, by each scorer and by mutual neighbours."""
    matrices = {measure: scorer.matrix(latents) for measure, scorer in scorers.items()}
    matrices["knn"] = mutual_neighbours(latents, trial)
    is_itself = np.eye(len(latents), dtype=bool)
    means = {measure: pd.DataFrame(matrix).mask(is_itself).mean(axis=1) for measure, matrix in matrices.items()}
    return pd.DataFrame(means)


def score_rate(runs: list[Run], rate: float) -> pd.DataFrame:
    """A row for each run on one flow, at one rate and with one seed."""
    job = runs[0].job
    windows = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
    scorers = {"alignment": runs[0].scorer, "centred": normalizing_scorer(runs[0].scorer, windows.future, centre)}
    trained = [run.latents for run in runs]
    untrained = [run.untrained for run in runs]

    table = pd.DataFrame([run.summary() | size_of(run.job) | {"lr": run.job.lr, "run": run.key} for run in runs])
    table = table.join(with_the_others(trained, scorers, windows.trial).add_suffix("_models"))
    table = table.join(with_the_others(untrained, scorers, windows.trial).add_suffix("_models_untrained"))
    chance = {f"{measure}_chance": chance_level(scorer, trained) for measure, scorer in scorers.items()}
    return table.assign(rate=rate, **chance)


# %% [markdown]
# The flows are those of [notebook 14c](14c_intervention.ipynb). The table below gives each model's rate in each
# condition.


# %% tags=["result"]
def make_rates(
    survey: pd.DataFrame, survey_flows: pd.DataFrame, min_T: int = 500, max_flows: int | None = None
) -> pd.DataFrame:
    if "lr" not in survey:
        raise InputError("no model of the survey has a learning rate; run notebook 14 with some, such as mlp,gru")
    chosen = some_flows(survey[survey.lr.notna()], study.settings.flows, max_flows)
    rates = define.current.rates or study.rates(chosen.model.iloc[0])

    tables = []
    for flows in in_groups(surveyed_data(chosen, survey_flows, min_T)):
        jobs = [job for data in flows for job in surveyed_jobs(study, chosen, data)]
        ablation = study.ablate(jobs, {"lr": rates}, label="rates")
        for cell, seed in product(ablation.cells, chosen.seed.unique()):
            tables.append(score_rate([run for run in cell.runs if run.job.seed == seed], cell.labels["lr"]))
    return pd.concat(tables)


rates = study.result("rates", make_rates, smoke={"min_T": 100, "max_flows": 1})
say(f"Each rate has {describe_survey(rates)}.")
say(f"{diverged_note(rates, 'runs diverged')}; a flow with one enters no mean.")
rates.pivot_table("lr", index="model", columns="rate", sort=False).round(4)

# %% [markdown]
# ## The gain at each rate
#
# The rule is the survey's: a flow gives the mean over its models and seeds, and training **raises** a score if the
# interval over flows lies above 0. The intervals for all scores and rates are Bonferroni-corrected.


# %% tags=["figure"]
def by_rate(rates: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """(flows, rates): the means of one value for each run. A flow on which any run diverged gets NaN."""
    flow_has_diverged = rates.diverged.groupby(rates.system).transform("any")
    return values.mask(flow_has_diverged).groupby([rates.system, rates.rate]).mean().unstack()


def gain_by_rate(rates: pd.DataFrame, measure: str) -> pd.DataFrame:
    return by_rate(rates, rates[f"{measure}_models"] - rates[f"{measure}_models_untrained"])


def log_error_by_rate(rates: pd.DataFrame) -> pd.DataFrame:
    """log2 of the test error, over that at the highest rate."""
    log_error = by_rate(rates, np.log2(rates.test_mse))
    return log_error.sub(log_error[rates.rate.max()], axis=0)


def interval_count(rates: pd.DataFrame) -> int:
    return len(measures_in(rates, MEASURES)) * rates.rate.nunique()


# %% tags=["figure"]
def draw_by_rate(ax: plt.Axes, values: pd.DataFrame, tests: int, is_log2: bool = False) -> None:
    """A grey line for each flow, and their mean with its intervals. Logarithms are drawn as factors."""
    undo_log = np.exp2 if is_log2 else np.asarray
    x = values.columns.to_numpy()
    intervals = np.array([mean_interval(values[rate], tests=tests) for rate in x])
    mean, low, high = undo_log(intervals.T)
    ax.plot(x, undo_log(values.to_numpy().T), color="0.75", lw=0.7)
    ax.plot(x, mean, "ko-", ms=4)
    ax.plot([x, x], [low, high], "k", lw=1.2, scaley=False)
    ax.axhline(undo_log(0), color="0.3", lw=0.6)
    ax.set(xscale="log", xlabel="learning rate")
    ax.set_xticks(x, [f"{rate:g}" for rate in x])
    ax.set_xticks([], minor=True)


def draw_rates(rates: pd.DataFrame) -> plt.Figure:
    measures = measures_in(rates, MEASURES)
    figure, (*score_axes, error_ax) = plt.subplots(1, len(measures) + 1, figsize=(10, 3.4))
    letters = iter(ascii_lowercase)
    for ax in score_axes[1:]:  # the gains are on one scale, so that the scores can be compared
        ax.sharey(score_axes[0])
    for ax, measure in zip(score_axes, measures, strict=True):
        draw_by_rate(ax, gain_by_rate(rates, measure), interval_count(rates))
        ax.set_title(f"({next(letters)}) {MEASURES[measure]}")
    score_axes[0].set_ylabel("between models: trained minus untrained")

    draw_by_rate(error_ax, log_error_by_rate(rates), interval_count(rates), is_log2=True)
    error_ax.set(title=f"({next(letters)}) the test error", ylabel="error / error at the highest rate")
    error_ax.set_yscale("log", base=2)
    error_ax.yaxis.set_major_formatter("{x:g}")
    plots.note(figure, f"{rates.system.nunique()} flows, their mean and its interval")
    return figure


study.figure("rates", draw_rates)

# %% [markdown]
# ## What it shows


# %%
def gains_by_rate(rates: pd.DataFrame, method: Method) -> pd.DataFrame:
    """For each score and rate, whether training raises the score between models."""
    error_factor = 2 ** log_error_by_rate(rates).mean()
    rows = {}
    for measure, rate in product(measures_in(rates, MEASURES), error_factor.index):
        gain = gain_by_rate(rates, measure)[rate]
        context = {"error factor": error_factor[rate], "flows above": (gain > 0).sum()}
        chance = mean_chance(rates, measure, method)
        outcome = judge_sign(mean_interval(gain, tests=interval_count(rates)), "above", margin=0.05, chance=chance)
        rows[MEASURES[measure], rate] = context | outcome
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["score", "rate"])


judged = gains_by_rate(rates, study.method)
for score, rows in judged.groupby("score", sort=False):
    raising_rates = [f"{rate:g}" for _, rate in rows.index[rows.verdict == HOLDS]]
    print(f"{score.capitalize()}: a rise between models is shown at {', '.join(raising_rates) or 'no rate'}.")
judged.round(3)

# %% [markdown]
# All runs take the same number of steps, so a lower rate can also mean a model that has learnt less: the last panel
# says how much. This does not tell whether a slow run that went on to the same error would end like the fast one.
#
# ## Would each flow choose the same rate?
#
# The survey gives a network one rate for all flows. Here notebook 03's rule is applied to each flow's own runs, and the
# table counts the flows that choose each rate. Where they choose another than the survey's, the gains above say what
# that would change.

# %%
print(f"The survey's {describe_rates(study.table('survey'))}")
own_choice = rates.groupby(["model", "system"], sort=False)[["lr", "val_mse", "diverged"]].apply(study.chosen_rate)
pd.crosstab(own_choice.index.get_level_values("model"), own_choice.round(4), rownames=["model"], colnames=["rate"])

# %% [markdown]
# ## Your turn: with the state
#
# The table also has each run's alignment with the state. Which model does the rate move most?

# %%
gain_with_the_state = rates.alignment_true - rates.alignment_untrained
gain_with_the_state.groupby([rates.model, rates.rate]).median().unstack().round(2)

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(rates: pd.DataFrame) -> list[str]:
    lowest, highest = rates.rate.min(), rates.rate.max()

    def at_both_ends(measure: str) -> str:
        gain = gain_by_rate(rates, measure).mean()
        return f"by {gain[lowest]:+z.2f} at the learning rate {lowest:g}, and by {gain[highest]:+z.2f} at {highest:g}"

    gain = gain_by_rate(rates, "alignment")
    signs = {verdict(gain[rate]) for rate in gain}
    lead = "The learning rate decides its sign" if {"higher", "lower"} <= signs else "No rate clearly reverses it"
    error_factor = 2 ** log_error_by_rate(rates)[lowest].mean()
    return [
        f"{lead}: on the same flows and from the same weights, training changes the alignment between networks "
        f"{at_both_ends('alignment')}.",
        f"It changes the share of nearest neighbours that they have in common {at_both_ends('knn')}.",
        f"At the lower rate, the test error is {factor(error_factor)} times that at the higher, so those models "
        f"also differ in how much they have learnt.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [14e. The claims on the flows](14e_claims.ipynb) — Do the paper's claims about its models carry over to a
# hundred chaotic flows?
