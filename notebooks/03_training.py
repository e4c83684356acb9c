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
#     defines: training
#     main: true
#     makes:
#     - sweep
#     - tuning
#     - latents
#     - history
#     - runs
#     name: 03_training
# ---

# %% [markdown]
# # 3. Training
#
# **How is each forecaster tuned and trained, and what happens to its latent space on the way?**
#
# This notebook tunes each model and trains its final runs, and writes the tables and latents that all later
# notebooks read. With `profile = None` it trains one small model and shows the rest from the published study.
#
# *From the published study. In (a), each line follows one model through its training on Lorenz, from an open circle:
# down is a lower error, and right a latent that is more like the true state.* [The answer in words](#The-answer) is at
# the end.
#
# ![Test error against alignment, during training and over the sweep](../figures/fig2_alignment_and_error.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import json
import sys
import zlib
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns

import relalign as ra
from relalign import training
from relalign.grid import Run, train, untrained_mse
from relalign.models import PAPER_MODELS, SEARCHES, Config
from relalign.study import Study, plots
from relalign.study.answers import networks_of
from relalign.study.controls import caveats, linear_mse, outside_share, persistence_mse
from relalign.study.latents import Latents
from relalign.study.search import best_choices, chosen_settings
from relalign.systems import Dataset, sample_windows
from relalign.training import Job

study = Study(profile, out, changes, fresh=True)
print(study)

# %% [markdown]
# ## The loss, the optimiser and the rules of tuning
#
# A model sees $L$ past states and is scored on the next $H$. The paper's loss is the mean squared error:
#
# $$\mathcal{L} = \frac{1}{Hd} \sum_{h=1}^{H} \lVert \hat{x}_{t+h} - x_{t+h} \rVert^2 .$$
#
# The cell below is a *definition*. The study trains on this loss with this optimiser. A sweep of short runs tries the
# values of `search` and chooses the sizes. Then full-length runs try each of the `RATES`, and `choose_rate` picks one.
#
# The optimiser may also be `"adamw"`, `"sgd"` or a function, and the schedule `"constant"` or a function
# ([the options](../docs/changing.md#optimisers-and-schedules)). Edit the cell and save the notebook. Only the models
# that the edit reaches are trained again: the ESN has no use for a loss or an optimiser.

# %% tags=["definition"]
import pandas as pd
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from relalign.study import define


def loss(model: nn.Module, past: Tensor, future: Tensor) -> Tensor:  # (B, L, d), (B, H, d) -> one number
    return mse_loss(model(past), future)


def search(model: str, width: int) -> dict[str, list]:
    if model == "esn":
        return {
            "k": [4 * width, 3 * width, 6 * width],
            "radius": [0.9, 0.5, 0.7, 1.1, 0.3, 1.3],
            "leak": [0.2, 0.1, 0.5, 0.9, 0.05, 0.02],
            "ridge": [1e-8, 1e-10, 1e-6, 1e-4, 1e-2, 1.0, 1e-12, 1e-14],
        }
    return {
        "width": [width, 3 * width // 4, 5 * width // 4, width // 2, 3 * width // 2],
        "k": [width, width // 2, 3 * width // 4, 5 * width // 4, 3 * width // 2],
        "dropout": [0.0, 0.0, 0.0, 0.01, 0.0, 0.05],
        "lr": [1e-2, 2e-2, 6e-3, 3e-3, 3e-2, 1.5e-2, 5e-2, 1e-3, 1e-1],
    }


RATES = [1e-3, 3e-3, 1e-2, 3e-2]


def choose_rate(errors: pd.Series) -> float:
    """The lowest rate whose validation error is within 1.5 times the best. `errors` is indexed by the rate."""
    good_enough = errors[errors <= 1.5 * errors.min()]
    return good_enough.index.min()


define.training(
    loss, search, rates=RATES, choose_rate=choose_rate, optimizer="adam", weight_decay=0.0, schedule="cosine"
)

# %% [markdown]
# ## One run
#
# A `Job` holds everything that determines a run, and this is the loop that trains it: Adam on batches of windows, and
# after each epoch a look at the validation error, which alone decides when to stop and which weights are kept. It
# yields after every step, so that a study can save a checkpoint in between.

# %%
plots.source(training.training_loop)

# %% [markdown]
# Here it trains one small model. The errors should fall far below that of *persistence*, the forecast that repeats the
# last observed state. The right panel has the *alignment with the true system*, which is 1 if the latents of the
# windows are arranged just as their last states are. Training never computes it: a run keeps its latents at a dozen
# epochs, and [notebook 04](04_relative_embeddings.ipynb)'s method scores them afterwards.

# %%
lorenz = ra.load_system("lorenz")
small_job = Job(lorenz, "mlp", Config(d=3, L=32, H=50), lr=3e-3, max_epochs=5, builder=PAPER_MODELS["mlp"], loss="mse")
[example] = train([small_job], label="one small model")

persistence = persistence_mse(sample_windows(lorenz.test, L=32, H=50))
assert example.summary()["test_mse"] < persistence / 4

figure, (left, right) = plt.subplots(1, 2, figsize=(8, 2.6))
example.history.plot(x="epoch", y=["train_mse", "val_mse", "test_mse"], logy=True, ylabel="MSE", ax=left)
left.axhline(persistence, color="0.5", ls=":", label="persistence")
left.legend()
figure.suptitle("A small MLP on Lorenz")
_ = example.history.plot(x="epoch", y="alignment_true", ylabel="alignment", legend=False, ax=right)

# %% [markdown]
# ## The sweep
#
# Each model is tuned on each system by a Latin hypercube search of its own. The first candidate takes the first value
# of every list, and the others share out the values at random; a small sweep reaches only the start of a long list.


# %%
def draw_candidates(system: str, model: str, hyperparameters: list[str]) -> list[dict]:
    """Each candidate's values of the hyperparameters that the model reads. A plain GRU, for one, has no width."""
    count = study.settings.trials
    if model == "esn":  # it needs no gradients, so it can afford more
        count *= 2
    for values in SEARCHES.get(model, {}).values():  # an added model tries every value that it brings
        count = max(count, len(values))

    rng = np.random.default_rng(zlib.crc32(f"{system} {model}".encode()))
    candidates = [{} for _ in range(count)]
    for name, values in study.search_space(model).items():
        order = [0, *rng.permutation(range(1, count))]
        if name in hyperparameters:
            for candidate, position in zip(candidates, order, strict=True):
                candidate[name] = values[position % len(values)]
    return candidates


pd.DataFrame(draw_candidates("lorenz", "gru", ["k", "dropout", "lr"]))

# %% [markdown]
# A candidate gets a shortened run, with a seed that no final run uses. The table `sweep` has a row for each, numbered
# in its column `trial`.
#
# `study.result` is how every table of the study is made. In a study of your own it calls the function and saves what
# that returns; in the published study it loads the table.

# %% tags=["result"]
SWEEP_SEED = 1000


def run_sweep() -> pd.DataFrame:
    print(study.check())  # refuses a bad definition before any training
    settings = study.settings
    steps = max(1, round(settings.trial_share * settings.max_epochs * settings.steps_per_epoch))
    hyperparameters = {model: study.hyperparameters(model) for model in settings.models}

    jobs, candidates = [], []
    for system, data in study.data.items():
        for model in settings.models:
            for number, choices in enumerate(draw_candidates(system, model, hyperparameters[model])):
                jobs.append(study.job(data, model, SWEEP_SEED, max_epochs=1, steps_per_epoch=steps, **choices))
                candidates.append((number, choices))
    runs = study.train(jobs, "sweep")

    rows = []
    for run, (number, choices) in zip(runs, candidates, strict=True):
        rows.append(run.summary() | {"trial": number} | choices)
    sweep = pd.DataFrame(rows).drop(columns=["seed", "epochs", "best_epoch", "test_mse"])
    sweep["choices"] = [json.dumps(choices) for _, choices in candidates]
    sweep["run"] = [run.key for run in runs]
    return sweep


sweep = study.result("sweep", run_sweep)

print(f"{len(sweep)} candidates, of which {sweep.diverged.sum()} diverged.")

# %% [markdown]
# ## The learning rate
#
# A short run favours a high rate, which may buy nothing at full length. So the best candidate is trained again at full
# length, at each of the `RATES` and with `rate_seeds` seeds. The error of a rate is the geometric mean over its seeds.
# Of the rates that forecast about equally well, the lowest is taken. Alignment plays no part in the choice.

# %%
errors = pd.Series({1e-3: 0.0040, 3e-3: 0.0014, 1e-2: 0.0010, 3e-2: 0.0012})
print(f"in this made-up case the lowest error is at {errors.idxmin()}, and the rule chooses {choose_rate(errors)}")

# %% [markdown]
# The table `tuning` has a row for each run among which the choice was made. The final runs have the same first seeds,
# so they reuse the chosen ones. The `quick` profile cannot afford these runs: it has `rate_seeds = 0`, and applies the
# rule to the sweep's candidates. The ESN has no rate, and simply takes its best candidate.

# %% tags=["result"]
TUNING_COLUMNS = ["system", "model", "seed", "lr", "val_mse", "diverged", "choices", "chosen", "run"]


def jobs_at_each_rate(sweep: pd.DataFrame) -> list[tuple[Job, dict]]:
    """The full-length jobs of each model that has a rate to choose, each with its hyperparameters."""
    planned = []
    for system, data in study.data.items():
        for model in study.settings.models:
            best = best_choices(sweep, system, model)
            if "lr" not in best or len(study.rates(model)) == 1:
                continue
            for rate in study.rates(model):
                choices = best | {"lr": rate}
                for seed in range(study.settings.rate_seeds):
                    planned.append((study.job(data, model, seed, **choices), choices))
    return planned


def choose_among_full_runs(runs: pd.DataFrame) -> pd.DataFrame:
    return runs.assign(chosen=runs.lr == study.chosen_rate(runs))


def choose_among_candidates(candidates: pd.DataFrame) -> pd.DataFrame:
    """A rate is judged by its best candidate."""
    ranked = candidates.sort_values(["diverged", "val_mse", "trial"])
    if "lr" in ranked and ranked.lr.notna().all():
        rate = study.chosen_rate(ranked.drop_duplicates("lr"))
        ranked = ranked[ranked.lr == rate]
    return candidates.assign(seed=SWEEP_SEED, chosen=candidates.trial == ranked.trial.iloc[0])


def run_tuning(sweep: pd.DataFrame) -> pd.DataFrame:
    planned = jobs_at_each_rate(sweep)
    runs = study.train([job for job, _ in planned], "learning rates") if planned else []
    rows = []
    for run, (job, choices) in zip(runs, planned, strict=True):
        rows.append(run.summary() | {"lr": job.lr, "choices": json.dumps(choices), "run": run.key})
    full_runs = pd.DataFrame(rows, columns=TUNING_COLUMNS)

    tuned = []
    for (system, model), candidates in sweep.groupby(["system", "model"], sort=False):
        of_this_model = full_runs[(full_runs.system == system) & (full_runs.model == model)]
        if len(of_this_model):
            tuned.append(choose_among_full_runs(of_this_model))
        else:
            tuned.append(choose_among_candidates(candidates))
    return pd.concat(tuned).reindex(columns=TUNING_COLUMNS)


tuning = study.result("tuning", run_tuning)

print(f"Chosen on {study.focus}:")
chosen = pd.DataFrame({model: chosen_settings(tuning, study.focus, model) for model in study.settings.models})
chosen.T.map(lambda value: f"{value:g}" if isinstance(value, float) else value, na_action="ignore").fillna("")

# %% [markdown]
# How often was each rate chosen? The table counts the systems for each model. A choice at the lowest rate says that a
# still lower one might have done as well.

# %%
chosen_rates = tuning[tuning.chosen].drop_duplicates(["system", "model"])
pd.crosstab(chosen_rates.model, chosen_rates.lr)

# %% [markdown]
# ## The final runs
#
# Each model is trained with its chosen settings, once per seed. The seed sets the initial weights and the order of
# the batches; the data is the same for all. Runs are stored under a key of their data, settings and code, so
# running this again trains nothing. `ra.load` opens the file `store/<run>.safetensors` of any row of the table `runs`.
#
# From each run, later notebooks need its latents of the evaluation windows. From the first seed they also need latents
# along a few trajectories, to draw, and of some further windows, which [notebook 06](06_ablations.ipynb) takes as
# anchors.


# %%
def collect_latents(data: Dataset, runs: list[Run], sweep: pd.DataFrame) -> Latents:
    latents = Latents.of(runs)
    is_in_focus = data.name == study.focus
    for run in runs:
        if run.job.seed == 0 and not run.diverged:
            latents.add_other_windows(run.job.model, run.model(), data, study.method.measurement, further=is_in_focus)

    for candidate in sweep[sweep.system == data.name].itertuples():
        latents.candidates[candidate.model, candidate.trial] = study.stored_latents(candidate.run, latents.past)
    return latents


# %% [markdown]
# Beside its own errors, each row of the table `runs` holds three errors to beat: that of persistence, that of a linear
# map from the window to the horizon, and that of untrained models.


# %% tags=["result"]
def errors_to_beat(data: Dataset, runs: list[Run], untrained_seeds: int = 20) -> dict[str, float]:
    settings = study.settings
    architectures = [run.job for run in runs if run.job.seed == 0]
    untrained_errors = []
    for seed in range(untrained_seeds):  # taking the architectures in turn
        untrained_errors.append(untrained_mse(replace(architectures[seed % len(architectures)], seed=seed)))
    return {
        "persistence_mse": persistence_mse(sample_windows(data.test, settings.L, settings.H, settings.windows)),
        "linear_mse": linear_mse(data, settings.L, settings.H, settings.windows),
        "untrained_mse": np.mean(untrained_errors),
    }


def describe_runs(data: Dataset, runs: list[Run], tuning: pd.DataFrame) -> list[dict]:
    """The rows of the table `runs` for one system."""
    settings = study.settings
    shared = errors_to_beat(data, runs)
    shared |= {"L": settings.L, "H": settings.H, "batch": settings.batch}
    shared["max_steps"] = settings.max_epochs * settings.steps_per_epoch
    if data.recorded:
        shared |= {"delays": data.delays, "outside": outside_share(data)}
    return [run.summary() | shared | chosen_settings(tuning, data.name, run.job.model) for run in runs]


def run_final(sweep: pd.DataFrame, tuning: pd.DataFrame) -> tuple[dict[str, Latents], pd.DataFrame, pd.DataFrame]:
    jobs = study.tuned_jobs(tuning, study.systems, study.settings.models)
    final_runs = study.train(jobs, "final runs")

    latents, rows = {}, []
    for system, data in study.data.items():
        runs_on_system = [run for run in final_runs if run.job.data is data]
        latents[system] = collect_latents(data, runs_on_system, sweep)
        rows += describe_runs(data, runs_on_system, tuning)
    runs = pd.DataFrame(rows)
    runs["loss"] = [study.loss_name(job) for job in jobs]
    runs["run"] = [run.key for run in final_runs]

    logs = {(run.job.data.name, run.job.model, run.job.seed): run.history.set_index("epoch") for run in final_runs}
    history = pd.concat(logs, names=["system", "model", "seed"]).reset_index()
    return latents, history, runs


_, history, runs = study.result(["latents", "history", "runs"], run_final)

print(f"{len(runs)} final runs, of which {runs.diverged.sum()} diverged")
for run in runs[runs.diverged].itertuples():
    print(f"  diverged: {run.model} on {run.system}, seed {run.seed}")
for warning in caveats(runs):
    print(warning, file=sys.stderr)

# %% [markdown]
# ## Did they learn?
#
# The curves show the validation error and the alignment of every final run on one system, from the untrained epoch 0
# on. The ESN is fitted in a single step. If you score
# [something other than the latent](04_relative_embeddings.ipynb#What-is-read-from-a-model), that needs weights, and is
# known only at epoch 0 and at the best epoch.


# %%
def draw_learning_curves(history: pd.DataFrame) -> plt.Figure:
    logs = history[history.system == study.focus]
    palette = {model: plots.colour(model) for model in logs.model.unique()}
    one_line_per_run = {"hue": "model", "units": "seed", "estimator": None, "palette": palette, "legend": False}

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8))
    sns.lineplot(logs, x="epoch", y="val_mse", lw=0.9, ax=left, **one_line_per_run)
    sns.lineplot(logs, x="epoch", y="alignment_true", lw=0.9, ax=right, **one_line_per_run)
    left.set(yscale="log", ylabel="validation MSE", title=plots.label(study.focus))
    right.set(ylabel=f"{study.score_name} with {study.reference_name()}", title=plots.label(study.focus))
    plots.model_legend(figure, list(palette))
    return figure


study.show(draw_learning_curves)

# %% [markdown]
# Comparing latent spaces is worthwhile only if the models forecast well. The table gives each model's median test
# error as a percentage of persistence's.

# %%
percent = 100 * runs.test_mse / runs.persistence_mse
median_percent = percent.groupby([runs.model, runs.system], sort=False).median()
print(f"runs that beat persistence: {(percent < 100).sum()} of {len(runs)}")
print(f"medians under a quarter of persistence: {(median_percent < 25).sum()} of {len(median_percent)}")
median_percent.unstack().reindex(index=runs.model.unique(), columns=runs.system.unique()).map("{:.2g}".format)

# %% [markdown]
# Did the tuning carry over? A run at too high a rate can stall, and early stopping may then end it before the rate has
# decayed. So each network's median validation error is set against the lowest that any of its tuning runs reached.

# %%
networks = runs[runs.model != "esn"]
medians = networks.groupby(["system", "model"], sort=False)[["epochs", "val_mse"]].median()
lowest_in_tuning = pd.concat([sweep, tuning]).groupby(["system", "model"]).val_mse.min()
medians["over its tuning"] = medians.val_mse / lowest_in_tuning
stalled = medians[medians["over its tuning"] > 10]
print(f"{len(stalled)} of {len(medians)} pairs of system and model end at over ten times that error")
for (system, model), factor in stalled["over its tuning"].items():
    print(f"  {model} on {system}: {factor:.0f} times")

# %% [markdown]
# The authors' public code logs validation errors on five of the systems. Their lowest, among the models that forecast
# freely, is set beside our best median over seeds. The splits and the budgets differ, and on the wake their training
# and validation data overlap.

# %%
LOGGED = {"lorenz": 3.2e-3, "limit_cycle": 9.3e-5, "hopf": 2.7e-5, "logistic_map": 1.1e-4, "cylinder_wake": 2.2e-3}
for system, theirs in LOGGED.items():
    if system in set(networks.system):
        ours = medians.val_mse[system]
        print(f"{system}: theirs {theirs:.1e}, ours by gradient {ours.min():.1e} ({ours.idxmin()})")

# %% [markdown]
# ## Your turn: a loss that rewards alignment
#
# A loss has the whole model, and `ra.score` has a gradient, so alignment can be trained for. To use this loss in the
# study, put its two lines into `loss` in the definition cell. From a plugin, it would be `-p loss aligned`.


# %%
def aligned(model: nn.Module, past: Tensor, future: Tensor) -> Tensor:
    alignment = ra.score(model.encode(past), past[:, -1])  # with the last state; the batch serves as anchors
    return mse_loss(model(past), future) + 0.3 * (1 - alignment)


ra.add_loss("aligned", aligned)
[pulled] = train([replace(small_job, loss="aligned")], label="aligned")

last_states = sample_windows(lorenz.test, L=32, H=50).state
assert ra.score(pulled.latents, last_states) > ra.score(example.latents, last_states)

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(runs: pd.DataFrame) -> list[str]:
    networks = networks_of(runs)
    beat_persistence = (runs.test_mse < runs.persistence_mse).sum()
    beat_linear = (runs.test_mse < runs.linear_mse).sum()
    before, after = networks.alignment_untrained, networks.alignment_true
    verb = "raises" if after.mean() > before.mean() else "lowers"
    return [
        "Each model's sizes and learning rate are chosen by its validation error alone.",
        f"Of the {len(runs)} final runs, {beat_persistence} forecast better than repeating the last state, and "
        f"{beat_linear} better than a linear map of the window.",
        f"Training {verb} the mean {study.score_name} with {study.reference_name()} from {before.mean():.2f} to "
        f"{after.mean():.2f}; it rises in {(after > before).sum()} of the {len(networks)} runs whose latent is "
        f"trained, which the ESN's is not.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [4. Relative embeddings](04_relative_embeddings.ipynb) — Two models never share coordinates. How can their
# latent spaces be compared?
