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
#     - survey
#     makes:
#     - survey_sweep
#     - survey_flows
#     - survey_pairs
#     - survey
#     name: 14_survey
# ---

# %% [markdown]
# # 14. A survey of chaotic flows
#
# **Does training bring different forecasters closer to each other, across a hundred chaotic systems?**
#
# A linear map nearly solves most of the paper's systems. This notebook asks its question of the dysts catalogue
# (Gilpin, 2021), at a horizon where that is not so. [14b](14b_dynamics.ipynb) asks whether aligned models share their
# dynamics, [14c](14c_intervention.ipynb) whether alignment is a cause, and [14d](14d_learning_rate.ipynb) how much the
# answer here owes to the learning rate. [14e](14e_claims.ipynb) asks whether the paper's claims carry over. No notebook
# before 14 needs to have run. [docs/survey.md](../../docs/survey.md) lists every rule.
#
# *From the published study. What training does to the alignment between different networks, flow by flow.* [The answer
# in words](#The-answer) is at the end.
#
# ![What training does to the alignment between models, on each flow](../../figures/survey.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"flows": "Chen,Chua"}
models = None  # which of your study's models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
import json
import re
import textwrap
from collections.abc import Iterator
from itertools import compress, product
from string import ascii_lowercase

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from scipy.stats import norm
from torch import Tensor

from relalign.errors import InputError
from relalign.grid import Run
from relalign.relative import Method, Scorer, centre
from relalign.stats import mean_interval, probe, whiten
from relalign.study import Study, plots
from relalign.study.answers import yes_or_no
from relalign.study.claims import chance_level, embeds_like_the_paper
from relalign.study.controls import linear_mse, persistence_mse
from relalign.study.rate_runs import describe_rates, runs_at_each_rate
from relalign.study.reporting import diverged_note, say
from relalign.study.search import chosen_settings
from relalign.study.survey import (
    LYAPUNOV_STEPS,
    PREFIX,
    describe_survey,
    flow_data,
    judge_sign,
    mean_chance,
    measures_in,
    mutual_neighbours,
    normalizing_scorer,
    size_of,
    stretch_length,
    train_by_flow,
)
from relalign.systems import Dataset, Windows, sample_windows
from relalign.systems.catalogue import Flow, Unusable, select_flows
from relalign.training import Job

study = Study(profile, out, changes)
print(study.title)

# %% [markdown]
# ## One Lyapunov time
#
# Every flow is sampled so that 50 steps, the horizon $H$, are the time $1/\lambda$ in which a small error grows
# $e$-fold. We measure $\lambda$, since the catalogue's own is often too high. A flow is dropped unless both halves of
# a long orbit are chaotic, with similar exponents.


# %%
def lyapunov_time(flow: Flow, periods: int = 500) -> float:
    """1 / lambda, from the growth of a small gap. On a regular orbit the gap grows by less than about e^7."""
    transient = 50
    log_growth = flow.growth(flow.start, transient + periods, flow.period)[transient:]  # one value for each period
    by_half = log_growth.reshape(2, -1).sum(1)
    if by_half.max() < 10:
        raise Unusable("is not chaotic from the catalogue's start")
    if by_half.min() < max(10, by_half.max() / 2):
        raise Unusable("has no steady exponent")
    time = periods * flow.period / by_half.sum()
    return float(f"{time:.3g}")  # rounded, so that the table holds the very number that made the data


# %% [markdown]
# For Rössler's flow, the textbook value is $\lambda = 0.071$. `flow_data` cuts one long orbit into stretches, and deals
# them at random into the training, validation and test splits.

# %%
rossler = Flow("Rossler")
rossler_time = lyapunov_time(rossler)
assert abs(1 / rossler_time - 0.071) < 0.015
print(f"the catalogue lists {rossler.definition.maximum_lyapunov_estimated:.3f}")

example = flow_data(rossler, rossler_time, n=5)
window = sample_windows(example.test, L=32, H=50, N=1)
_, ax = plt.subplots(figsize=(7, 1.8))
ax.plot(range(-31, 1), window.past[0], ".-", color="0.6")
ax.plot(range(1, 51), window.future[0], ".-")
_ = ax.set(xlabel="steps from the present", title="A window of Rössler's flow, and what is to be forecast")

# %% [markdown]
# ## The settings
#
# There are many flows, so the survey's runs are smaller than those of the `paper` profile.

# %%
CAPS = {"L": 32, "max_epochs": 32, "seeds": 2}


def capped_size(study: Study) -> dict[str, int]:
    """The profile's sizes, cut down to `CAPS`. One that you have set in `changes` is kept."""
    size = {}
    for name, cap in CAPS.items():
        value = getattr(study.settings, name)
        size[name] = value if name in study.changes else min(value, cap)
    return size


# %% [markdown]
# Each network has one learning rate for all flows, so that a difference between flows is not one between rates. It is
# chosen by [notebook 03](../03_training.ipynb)'s rule on Rossler, Halvorsen and SprottB, which are then left out of the
# survey. HyperLu is left out too, because a pilot was trained on it. It cannot serve for tuning, since some of its
# orbits escape after a long time. Sizes are not tuned, because some of the scores below depend on the size of a latent.

# %%
TUNING_FLOWS = ("Rossler", "Halvorsen", "SprottB")
LEFT_OUT = (*TUNING_FLOWS, "HyperLu")
NOT_TUNED = ("width", "k", "dropout")


def candidates(model: str) -> list[dict]:
    """The settings that are tried, but for the rate: the first of the search space, and a random choice of the others.

    The paper's networks have only one. The ESN has many, and so may a model that you add.
    """
    space = {}
    for name in study.hyperparameters(model):
        values = study.search_space(model)[name]
        if name != "lr":
            space[name] = values[:1] if name in NOT_TUNED else values
    first, *others = [dict(zip(space, values, strict=True)) for values in product(*space.values())]

    count = 2 * study.settings.trials if model == "esn" else study.settings.trials
    drawn = np.random.default_rng(0).permutation(len(others))[: count - 1]
    return [first] + [others[i] for i in sorted(drawn)]


def is_chosen(runs: pd.DataFrame) -> pd.Series:
    """Of one network's runs on the tuning flows: those of the best candidate, at the rate that the rule picks."""
    log_error = np.log(runs.val_mse.mask(runs.diverged, np.inf))
    best_candidate, _ = log_error.groupby([runs.candidate, runs.lr]).mean().idxmin()
    is_best_candidate = runs.candidate == best_candidate
    return is_best_candidate & (runs.lr == study.chosen_rate(runs[is_best_candidate]))


# %% [markdown]
# On each tuning flow, each rate gets full-length runs with two seeds (the setting `rate_seeds`), or in `quick` one
# short run. Its error is the geometric mean over these. The table `survey_sweep` keeps them all.
#
# Another processor follows another orbit, and may break a near tie differently. So a survey that is
# [run in blocks](../../docs/survey.md#in-blocks) must share one such table: with `once`, a block keeps the one that it
# was given.

# %% tags=["result"]
SWEEP_COLUMNS = ["system", "model", "seed", "candidate", "lr", "val_mse", "diverged", "choices", "chosen", "run"]


def make_survey_sweep(models: object = None, flows: tuple[str, ...] = TUNING_FLOWS, min_T: int = 500) -> pd.DataFrame:
    select_flows(study.settings.flows)  # refuses a misspelt flow before anything is trained
    size = capped_size(study)
    _, model_names = study.subset(models=models)
    networks = [model for model in model_names if model != "esn"]
    if not networks:
        return pd.DataFrame(columns=SWEEP_COLUMNS)

    planned = []  # for each run on a flow: its model, its keywords for `study.job`, and its labels in the table
    for model in networks:
        at_each_rate = runs_at_each_rate(study, model, size["max_epochs"])
        for (number, candidate), options in product(enumerate(candidates(model)), at_each_rate):
            choices = candidate | {"lr": options["lr"]} if "lr" in options else candidate
            planned.append((model, choices | options, {"candidate": number, "choices": json.dumps(choices)}))

    def make_jobs(data: Dataset) -> list[Job]:
        return [study.job(data, model, L=size["L"], **options) for model, options, _ in planned]

    def summarise(runs: list[Run]) -> pd.DataFrame:
        table = pd.DataFrame([run.summary() | {"lr": run.job.lr, "run": run.key} for run in runs])
        return table.join(pd.DataFrame([labels for _, _, labels in planned]))

    T = stretch_length(size["L"], study.settings.H, min_T)
    datasets = (flow_data(flow, lyapunov_time(flow), T=T) for flow in map(Flow, flows))
    table = pd.concat(train_by_flow(study, datasets, make_jobs, summarise), ignore_index=True)
    table["chosen"] = pd.concat([is_chosen(runs) for _, runs in table.groupby("model")])
    return table[SWEEP_COLUMNS]


_ = study.result(
    "survey_sweep", make_survey_sweep, models=models, once=True, smoke={"flows": ("SprottB",), "min_T": 100}
)

# %% [markdown]
# ## The ESN, on each flow
#
# No one setting of the ESN suits all flows: a read-out that is accurate on one makes the forecast blow up on another.
# It needs no gradients, so on each flow every candidate of radius, leak and ridge is fitted with every seed. The one
# that fails for the fewest seeds is kept, and among those the one with the lowest mean log validation error.
#
# A fit *fails*, and counts as `diverged`, if it forecasts worse than no read-out at all. The survey records the true
# error of such a fit.


# %%
def summary_of(run: Run) -> dict:
    """A run's summary. An ESN's errors are those after its fit, whether or not that failed."""
    if run.job.model != "esn":
        return run.summary()
    after_the_fit = run.history.iloc[-1]
    return run.summary() | {"val_mse": after_the_fit.val_mse, "test_mse": after_the_fit.test_mse}


def keep_the_best(runs: list[Run], choices: list[dict]) -> tuple[list[Run], dict[str, dict]]:
    """Of the runs on one flow, those of each model's best setting; and those settings. Each run has its `choices`."""
    table = pd.DataFrame([summary_of(run) for run in runs])
    table["choices"] = [json.dumps(of_run) for of_run in choices]
    table["log_error"] = np.log(table.val_mse.fillna(np.inf))

    settings = table.groupby(["model", "choices"], sort=False, as_index=False)[["diverged", "log_error"]].mean()
    best = settings.sort_values(["diverged", "log_error"]).drop_duplicates("model").set_index("model").choices
    is_best = table.choices == table.model.map(best)
    return list(compress(runs, is_best)), best.map(json.loads).to_dict()


# %% [markdown]
# ## The scores, their targets and two controls
#
# Each run is scored against the runs of the *other models*, the *true* state and the *future* window. The ESN's latent
# is not trained, so it is never among the other models.
#
# | score | what it is |
# |---|---|
# | `alignment` | the study's score |
# | `centred` | the same, without dividing a feature by its standard deviation, so a nearly silent one stays faint |
# | `whitened` | the same after whitening, which undoes linear maps ([notebook 08f](../claims/08f_score.ipynb)) |
# | `knn` | the share of mutual k-nearest neighbours |
#
# Whitened, a latent of $k$ features that holds a state of $d$ scores near $\sqrt{d/k}$ with it, so that score has
# little room to move. The table therefore also keeps each latent's `rank`, and the $R^2$ of a linear `probe` for the
# state.

# %% tags=["setup"]
MEASURES = {"alignment": "the study's score", "centred": "centred", "whitened": "whitened", "knn": "mutual neighbours"}
TARGETS = {"models": "other models", "true": "the state", "future": "the future"}


# %%
def scorers_by_measure(scorer: Scorer, future: Tensor) -> dict[str, Scorer]:
    """The measures that follow the study's method, on the same windows and anchors."""
    return {
        "alignment": scorer,
        "centred": normalizing_scorer(scorer, future, centre),
        "whitened": normalizing_scorer(scorer, future, whiten),
    }


def score_spaces(
    latents: list, models: list[str], scorer: Scorer, future: Tensor, trial: Tensor
) -> tuple[dict, dict[str, np.ndarray]]:
    """By column, a score for each of n latents; and by measure, the (n, n) matrix of scores between them."""
    n = len(latents)
    spaces = [*latents, scorer.true, future.flatten(1)]
    matrices = {measure: score.matrix(spaces) for measure, score in scorers_by_measure(scorer, future).items()}
    matrices["knn"] = mutual_neighbours(spaces, trial)
    names = np.array(models)
    is_other_model = (names[:, None] != names) & (names != "esn")  # (n, n)

    scores = {}
    for measure, matrix in matrices.items():
        with_other_models = pd.DataFrame(matrix[:n, :n]).where(is_other_model)
        scores[f"{measure}_models"] = with_other_models.mean(axis=1).to_numpy()
        scores[f"{measure}_true"] = matrix[:n, n]
        scores[f"{measure}_future"] = matrix[:n, n + 1]
    scores["rank"] = [whiten(torch.as_tensor(z).double()).shape[1] for z in latents]
    scores["probe"] = [probe(z, scorer.true.double().numpy(), trial.numpy()) for z in latents]
    return scores, {measure: matrix[:n, :n] for measure, matrix in matrices.items()}


# %% [markdown]
# A run's row also holds its errors, beside those of simple forecasts, and the flow's chance levels, which set the scale
# of the verdicts if you use another method.


# %%
def describe_runs(runs: list[Run], choices: dict[str, dict], windows: Windows) -> pd.DataFrame:
    """A row for each run on one flow, with the columns of the study's table `runs`."""
    job = runs[0].job
    table = pd.DataFrame([summary_of(run) | choices[run.job.model] | size_of(run.job) for run in runs])
    return table.assign(
        persistence_mse=persistence_mse(windows),
        linear_mse=linear_mse(job.data, job.config.L, job.config.H, job.windows),
        untrained_mse=np.mean([run.history.test_mse[0] for run in runs]),
        loss=[study.loss_name(run.job) for run in runs],
        run=[run.key for run in runs],
        choices=[json.dumps(choices[run.job.model]) for run in runs],
    )


def chance_levels(latents: list, scorer: Scorer, future: Tensor) -> dict[str, float]:
    """What unrelated spaces score on one flow, by the measures that follow the study's method."""
    levels = {}
    for measure, of_measure in scorers_by_measure(scorer, future).items():
        levels[f"{measure}_chance"] = 0.0 if embeds_like_the_paper(scorer.method) else chance_level(of_measure, latents)
    return levels


# %% [markdown]
# There are two controls. Every score is also taken for the run *before training*, and for a *random projection* of the
# window that is as wide as the run's latent. A network that diverged is not scored. An ESN always is, since its latent
# does not depend on its read-out.


# %%
def is_scored(run: Run) -> bool:
    needs_no_fit = run.job.model == "esn" and run.method.measurement == "latent"  # others pass through the read-out
    return needs_no_fit or not run.diverged


def score_flow(runs: list[Run], choices: dict[str, dict]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each run, with all its scores; and one for each pair of models, or of one model's seeds."""
    job = runs[0].job
    scorer = runs[0].scorer
    windows = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
    kept = [run for run in runs if is_scored(run)]
    models = [run.job.model for run in kept]

    rng = np.random.default_rng(0)
    flat = windows.past.flatten(1).numpy()  # (N, L d)
    trained = [run.latents for run in kept]
    latents_by_suffix = {
        "": trained,
        "_untrained": [run.untrained for run in kept],
        "_random": [flat @ rng.normal(size=(flat.shape[1], z.shape[1])) for z in trained],
    }

    table = describe_runs(runs, choices, windows).assign(**chance_levels(trained, scorer, windows.future))
    table["scored"] = [is_scored(run) for run in runs]
    first, second = np.triu_indices(len(kept), 1)
    pairs = {"a": np.array(models)[first], "b": np.array(models)[second]}
    if kept:
        for suffix, latents in latents_by_suffix.items():
            scores, between_runs = score_spaces(latents, models, scorer, windows.future, windows.trial)
            for column, values in scores.items():
                table.loc[table.scored, column + suffix] = values
            pairs |= {measure + suffix: matrix[first, second] for measure, matrix in between_runs.items()}

    pair_scores = [measure + suffix for measure, suffix in product(MEASURES, ["", "_untrained"])]
    run_pairs = pd.DataFrame(pairs, columns=["a", "b", *pair_scores])
    model_pairs = run_pairs.groupby(["a", "b"], sort=False, as_index=False).mean()
    return table, model_pairs.assign(system=job.data.name)


# %% [markdown]
# ## Every flow
#
# The table `survey_flows` lists each flow, with a sketch of its attractor or the reason why it was dropped.

# %%
FLOW_COLUMNS = ["system", "d", "period", "folded", "lyapunov_time", "listed_time", "dropped", "sketch"]


def sketch(flow: Flow) -> str:
    """Forty periods in the attractor's principal plane, as text: x y x y ..., each from 0 to 255."""
    states = flow.observe(flow.orbit(flow.start, 2000, flow.period / 40)[400:])
    plane = plots.principal_plane((states - states.mean(0)) / states.std(0))
    pixels = 255 * (plane - plane.min(0)) / np.ptp(plane, axis=0)
    return " ".join(str(number) for number in pixels.astype(int).ravel())


def examine(flow: Flow, T: int) -> tuple[dict, Dataset | None]:
    """A flow's row of `survey_flows`, and its data unless it is dropped."""
    row = {"system": PREFIX + flow.name, "d": len(flow.start), "period": flow.period}
    row["folded"] = not np.array_equal(flow.observe(flow.start), flow.start)
    try:
        time = lyapunov_time(flow)
        data = flow_data(flow, time, T=T)
        row["sketch"] = sketch(flow)
    except Unusable as reason:
        return row | {"dropped": str(reason)}, None
    return row | {"lyapunov_time": time, "listed_time": 1 / flow.definition.maximum_lyapunov_estimated}, data


# %% [markdown]
# `train_by_flow` asks for a few flows at a time, trains on them, keeps their scores and lets their runs go.


# %% tags=["result"]
def settings_to_fit(survey_sweep: pd.DataFrame, model: str) -> list[dict]:
    """On each flow: all of the ESN's candidates, or a network's one tuned setting."""
    if model == "esn":
        return candidates(model)
    return [chosen_settings(survey_sweep, survey_sweep.system[0], model)]  # the tuning flows share one choice


def make_survey(
    survey_sweep: pd.DataFrame, models: object = None, min_T: int = 500
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    size = capped_size(study)
    seeds = range(size.pop("seeds"))
    T = stretch_length(size["L"], study.settings.H, min_T)
    names = [name for name in select_flows(study.settings.flows) if name not in LEFT_OUT]
    flow_rows = []

    planned = []
    _, model_names = study.subset(models=models)
    for model in model_names:
        planned += product([model], settings_to_fit(survey_sweep, model), seeds)

    def usable_data() -> Iterator[Dataset]:
        for name in names:
            row, data = examine(Flow(name), T)
            flow_rows.append(row)
            if data is not None:
                yield data

    def make_jobs(data: Dataset) -> list[Job]:
        return [study.job(data, model, seed, **size | choices) for model, choices, seed in planned]

    def score(runs: list[Run]) -> tuple[pd.DataFrame, pd.DataFrame]:
        best_runs, best_choices = keep_the_best(runs, [choices for _, choices, _ in planned])
        return score_flow(best_runs, best_choices)

    scored = train_by_flow(study, usable_data(), make_jobs, score)
    if not scored:
        reasons = [f"{row['system']} {row['dropped']}" for row in flow_rows] or ["these flows are set aside"]
        raise InputError(f"no flow is left to survey ({'; '.join(reasons)}); choose others with -p flows")
    run_tables, pair_tables = zip(*scored, strict=True)
    return pd.DataFrame(flow_rows, columns=FLOW_COLUMNS), pd.concat(pair_tables), pd.concat(run_tables)


survey_flows, _, survey = study.result(
    ["survey_flows", "survey_pairs", "survey"], make_survey, models=models, smoke={"min_T": 100}
)
say(f"The survey has {describe_survey(survey)}. {diverged_note(survey, 'runs diverged')}.")

# %%
for reason, dropped in survey_flows.groupby("dropped", sort=False):
    say(f"Dropped, because it {reason}: {', '.join(dropped.system.str.removeprefix(PREFIX))}.")
networks = survey[survey.model != "esn"]
for (model, choices), rows in networks.groupby(["model", "choices"], sort=False):
    print(f"{model} {choices}: {diverged_note(rows, 'diverged')}")

# %% [markdown]
# How did the ESN fare? Its alignment with the state is known on every flow, whatever became of its fit.

# %%
reservoirs = survey[survey.model == "esn"]
if len(reservoirs):
    failed_flows = reservoirs.groupby("system").diverged.all()
    say(
        f"{diverged_note(reservoirs, 'fits of the ESN failed')}, and on {failed_flows.sum()} of {len(failed_flows)}",
        f"flows all did. Of its candidates, {reservoirs.choices.nunique()} served on some flow. Over all flows, it",
        f"aligns with the state at {reservoirs.alignment_true.mean():.2f}.",
    )
    failed_errors = reservoirs.test_mse[reservoirs.diverged].dropna()
    if len(failed_errors):
        print(f"The failed fits have test errors from {failed_errors.min():.3g} to {failed_errors.max():.3g}.")

# %% [markdown]
# ## Do they converge?
#
# A flow gives one value: the mean over its gradient-trained runs. Training **raises** a score if the interval over
# flows lies above 0. The verdicts and margins are those of [notebook 08](../claims/08_claims.ipynb), so they follow the
# method's chance level, and the intervals of a table are Bonferroni-corrected. A *gain* is a score after training minus
# that before; unless a score is named, it is the study's, between models. A flow's *difficulty* is the error of a
# linear map, and *skill* is the factor by which the models beat that map.


# %% tags=["figure"]
def by_flow(survey: pd.DataFrame) -> pd.DataFrame:
    """A row for each flow: the means over its networks that did not diverge. Difficulty and skill are in log10."""
    networks = survey[~survey.diverged & (survey.model != "esn")]
    networks = networks.assign(
        difficulty=np.log10(networks.linear_mse),
        skill=np.log10(networks.linear_mse / networks.test_mse),
    )
    return networks.groupby("system", sort=False).mean(numeric_only=True)


def gain_of(means: pd.DataFrame, measure: str, target: str, control: str = "untrained") -> pd.Series:
    """For each flow, the trained score minus that of a control: "untrained" or "random"."""
    return means[f"{measure}_{target}"] - means[f"{measure}_{target}_{control}"]


def interval_of(gain: pd.Series, means: pd.DataFrame) -> tuple[float, float, float]:
    """The mean over flows and its interval, which is one of those for every measure and target."""
    return mean_interval(gain, tests=len(measures_in(means, MEASURES)) * len(TARGETS))


def gains(means: pd.DataFrame, control: str, method: Method) -> pd.DataFrame:
    """For each measure and target, whether the trained score is above the control's."""
    rows = {}
    for measure, target in product(measures_in(means, MEASURES), TARGETS):
        gain = gain_of(means, measure, target, control)
        levels = {
            "trained": means[f"{measure}_{target}"].mean(),
            control: means[f"{measure}_{target}_{control}"].mean(),
            "flows above": (gain > 0).sum(),
        }
        chance = mean_chance(means, measure, method)
        outcome = judge_sign(interval_of(gain, means), "above", margin=0.05, chance=chance)
        rows[MEASURES[measure], TARGETS[target]] = levels | outcome
    return pd.DataFrame.from_dict(rows, orient="index")


# %% [markdown]
# The figure has three kinds of panel. In the first two kinds, each point is a flow.

# %% tags=["figure"]
FLOW_COLOUR = "#0173b2"


def draw_before_and_after(ax: plt.Axes, means: pd.DataFrame) -> None:
    before = means.alignment_models_untrained
    after = means.alignment_models
    ax.scatter(before, after, s=18, color=FLOW_COLOUR, alpha=0.7, linewidth=0)
    limits = (np.nanmin([0.9, *before, *after]) - 0.03, np.nanmax([1, *before, *after]))
    ax.plot(limits, limits, color="0.3", lw=0.6)
    ax.text(0.03, 0.97, "above the line: training\nbrings the models closer", va="top", transform=ax.transAxes)
    ax.set(xlim=limits, ylim=limits, xlabel="before training", ylabel="after training")


def draw_gain_against_skill(ax: plt.Axes, means: pd.DataFrame) -> None:
    gain = gain_of(means, "alignment", "models")
    ax.scatter(10**means.skill, gain, s=18, color=FLOW_COLOUR, alpha=0.7, linewidth=0)
    ax.axhline(0, color="0.3", lw=0.6)
    if gain.notna().any():  # a logarithmic axis needs a point
        ax.set_xscale("log")
        ax.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    ax.set(xlabel="skill: a linear map's error over the models'", ylabel="trained minus untrained")


def draw_gains(ax: plt.Axes, means: pd.DataFrame, measure: str) -> None:
    for y, target in enumerate(TARGETS):
        gain = gain_of(means, measure, target)
        spread = np.linspace(-0.3, 0.3, len(gain))  # not random, so that the figure is the same each time
        ax.scatter(gain, y + spread, s=9, color=FLOW_COLOUR, alpha=0.45, linewidth=0)
        mean, low, high = interval_of(gain, means)
        # An artist does not widen the axes, which the interval of a few flows would do by far.
        ax.add_artist(plt.Line2D([low, high], [y, y], color="k", lw=1.6))
        ax.plot(mean, y, "ko", ms=5)
    ax.axvline(0, color="0.3", lw=0.6)
    ax.set(xlabel="trained minus untrained", ylim=(2.5, -0.5))
    ax.set_yticks(range(len(TARGETS)), TARGETS.values())
    ax.locator_params("x", nbins=5)


def draw_attractor(ax: plt.Axes, system: str, sketch: str, gain: float) -> None:
    x, y = np.array(sketch.split(), float).reshape(-1, 2).T
    ax.plot(x, y, color="0.25", lw=0.25, rasterized=True)
    ax.set_aspect("equal")
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", system.removeprefix(PREFIX))  # so that a long name can be wrapped
    name = textwrap.fill(words, 15, break_long_words=False)
    ax.text(0.5, -0.02, f"{name}\n{gain:+z.2f}", ha="center", va="top", size=9, transform=ax.transAxes)


# %% [markdown]
# **These runs have the learning rates that the tuning chose**, which the figure's corner gives. The paper's authors use
# about 0.001. [Notebook 14d](14d_learning_rate.ipynb) asks the same question at other rates.


# %% tags=["figure"]
def draw_survey(survey: pd.DataFrame, survey_flows: pd.DataFrame, examples: int = 8) -> plt.Figure:
    means = by_flow(survey)
    figure = plt.figure(figsize=(10, 8.6))
    top, middle, bottom = figure.subfigures(3, 1, height_ratios=[4, 2.8, 1.8])

    left, right = top.subplots(1, 2)
    draw_before_and_after(left, means)
    left.set_title("(a) alignment between a flow's models")
    draw_gain_against_skill(right, means)
    right.set_title("(b) its gain, against the models' skill")

    measures = measures_in(means, MEASURES)
    letters = iter(ascii_lowercase[2:])
    for ax, measure in zip(middle.subplots(1, len(measures), sharey=True), measures, strict=True):
        draw_gains(ax, means, measure)
        ax.set_title(f"({next(letters)}) {MEASURES[measure]}")

    ranked = gain_of(means, "alignment", "models").sort_values()
    evenly_spaced = np.linspace(0, len(ranked) - 1, min(examples, len(ranked))).round().astype(int)
    sketches = survey_flows.set_index("system").sketch
    axes = bottom.subplots(1, examples)
    for ax in axes:
        ax.axis("off")
    for ax, (system, gain) in zip(axes, ranked.iloc[evenly_spaced].items(), strict=False):
        draw_attractor(ax, system, sketches[system], gain)
    bottom.suptitle(f"({next(letters)}) some of the attractors, from the lowest gain to the highest", size=10)

    plots.note(figure, f"{len(means)} flows · {describe_rates(survey)} · black: the mean and its interval")
    return figure


study.figure("survey", draw_survey)

# %% [markdown]
# Does training raise each score? The `estimate` is the mean gain, `flows above` counts the flows on which it is
# positive, and "holds" means yes.

# %%
means = by_flow(survey)
gains(means, "untrained", study.method).round(3)

# %% [markdown]
# And do the trained networks score above random projections of the window?

# %%
gains(means, "random", study.method).round(3)

# %% [markdown]
# Two checks. The probe says whether the state is still there to be read. And some flows are observed through a sine
# of an angle, so that one observation is not quite a state, or have fewer than 8 steps to a period: we leave those
# out.

# %%
print(
    f"R² of the state: trained {means.probe.mean():.2f},",
    f"untrained {means.probe_untrained.mean():.2f}, random {means.probe_random.mean():.2f}",
)
steps_per_period = LYAPUNOV_STEPS * survey_flows.period / survey_flows.lyapunov_time
well_observed = survey_flows.system[~survey_flows.folded & (steps_per_period >= 8)]
other_means = means[means.index.isin(well_observed)]
print(f"On the {len(other_means)} other flows:")
gains(other_means, "untrained", study.method)[["estimate", "low", "high", "verdict"]].round(3)

# %% [markdown]
# ## Does the gain grow with difficulty, or with skill?
#
# A score that starts high has little room to rise, so the rule is on the *partial* rank correlation over flows, given
# the untrained score $z$:
#
# $$r_{xy \cdot z} = \frac{r_{xy} - r_{xz}\,r_{yz}}{\sqrt{(1 - r_{xz}^2)(1 - r_{yz}^2)}} .$$
#
# The plain correlation $r_{xy}$ is shown beside it. Where the two differ, the answer rests on that adjustment.


# %%
def partial_correlation(x: pd.Series, y: pd.Series, z: pd.Series, tests: int = 1) -> tuple[float, float, float]:
    """Spearman's, with Fisher's interval at the variance that Bonett and Wright give for that coefficient."""
    complete = pd.DataFrame({"x": x, "y": y, "z": z}).dropna()
    n = len(complete)
    if n < 5:
        return np.nan, -1, 1
    r = complete.corr("spearman")
    with np.errstate(all="ignore"):  # z may explain all of x or y
        partial = (r.x.y - r.x.z * r.y.z) / np.sqrt((1 - r.x.z**2) * (1 - r.y.z**2))
    partial = np.clip(partial, -0.999, 0.999)

    standard_error = np.sqrt((1 + partial**2 / 2) / (n - 4))  # of arctanh(partial)
    half_width = norm.ppf(1 - 0.025 / tests) * standard_error
    return partial, np.tanh(np.arctanh(partial) - half_width), np.tanh(np.arctanh(partial) + half_width)


def trends(means: pd.DataFrame) -> pd.DataFrame:
    """The rank correlations of the gain between models with difficulty and skill: `plain`, then partial."""
    questions = list(product(measures_in(means, MEASURES), ["difficulty", "skill"]))
    rows = {}
    for measure, cause in questions:
        gain = gain_of(means, measure, "models")
        plain = pd.DataFrame({"gain": gain, "cause": means[cause]}).corr("spearman").gain.cause
        partial = partial_correlation(gain, means[cause], means[f"{measure}_models_untrained"], len(questions))
        rows[MEASURES[measure], cause] = {"plain": plain} | judge_sign(partial, "above", margin=0.3)
    return pd.DataFrame.from_dict(rows, orient="index")


print(f"A linear map's error is above 0.1 on {(means.difficulty > -1).sum()} of {len(means)} flows.")
print(f"The models beat it on {(means.skill > 0).sum()}, and tenfold on {(means.skill > 1).sum()}.")
trends(means).round(2)

# %% [markdown]
# Many flows are relatives, such as the variants of Lorenz's and Sprott's, so the intervals speak of this catalogue
# and not of all chaos. The future is what the models are trained on: a gain there shows that they learnt, and is the
# yardstick for the others.
#
# ## Your turn: which model gains?
#
# The table `survey` has every score of every run. Here is the median gain in alignment with the state, by model. Split
# it by the dimension of the flow instead.

# %%
gain_with_the_state = survey.alignment_true - survey.alignment_untrained
gain_with_the_state.groupby(survey.model, sort=False).median().round(2)

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(survey: pd.DataFrame) -> list[str]:
    means = by_flow(survey)
    if means.empty:
        return []
    judged = gains(means, "untrained", study.method)

    def by_measure(measure: str) -> str:
        row = judged.loc[MEASURES[measure], TARGETS["models"]]
        return (
            f"{yes_or_no(row.verdict)}: it goes from {row.untrained:.2f} before training to {row.trained:.2f} after, "
            f"and rises on {row['flows above']} of {len(means)} flows"
        )

    other_measures = {
        "centred": "the same score with no feature magnified by z-scoring",
        "knn": "the share of nearest neighbours that two networks have in common",
    }
    others = [f"{other_measures[measure]}, {by_measure(measure)}" for measure in measures_in(means, other_measures)]
    return [
        f"By the alignment between different networks, at the tuned learning rates, {by_measure('alignment')}.",
        f"By {'; by '.join(others)}.",
        f"Random projections of the window, which have learnt nothing, align at "
        f"{means.alignment_models_random.mean():.2f} and share {means.knn_models_random.mean():.2f} of their "
        f"neighbours.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [14b. Geometry and dynamics](14b_dynamics.ipynb) — Does a model whose latent aligns with the true system
# also move like it?
