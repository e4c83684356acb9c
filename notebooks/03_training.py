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
# # 3. Training
#
# **How is each forecaster tuned and trained, and what happens to its latent space on the way?**
#
# This notebook runs the study's sweep and its final runs, and writes the tables and latents that all later
# notebooks read. With `profile = None` it trains one small model and shows the rest from the published study.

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
import pandas as pd
import torch

import relalign as ra
from relalign._runtime.engine.workers import one_thread
from relalign._runtime.fast import make_trainer
from relalign.grid import Run, train
from relalign.models import PAPER_MODELS, SEARCHES, Config
from relalign.study import Study, plots
from relalign.study.controls import caveats, linear_mse, outside_share, persistence_mse
from relalign.study.latents import Latents
from relalign.systems import Dataset, in_batches, sample_windows
from relalign.training import Job, batches, learning_rate

study = Study(profile, out, changes, fresh=True)
s = study.settings
print(study)

# %% [markdown]
# ## The loss and the search space
#
# A model sees $L$ past states and is scored on the next $H$. The paper's loss is the mean squared error:
#
# $$\mathcal{L} = \frac{1}{Hd} \sum_{h=1}^{H} \lVert \hat{x}_{t+h} - x_{t+h} \rVert^2 .$$
#
# The cell below is a *definition*: the study trains on this loss, and its sweep tries these values, where `w` is the
# profile's width. Edit either and save the notebook. Only the models that the edit reaches are trained again: the
# ESN, or a model with a loss of its own, never sees this one.

# %% tags=["definition"]
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from relalign.study import define


def loss(model: nn.Module, past: Tensor, future: Tensor) -> Tensor:  # (B, L, d), (B, H, d) -> one number
    return mse_loss(model(past), future)


def search(model: str, w: int) -> dict[str, list]:
    if model == "esn":
        return {
            "k": [4 * w, 3 * w, 6 * w],
            "radius": [0.9, 0.5, 0.7, 1.1, 0.3, 1.3],
            "leak": [0.2, 0.1, 0.5, 0.9, 0.05, 0.02],
            "ridge": [1e-8, 1e-10, 1e-6, 1e-4, 1e-2, 1.0, 1e-12, 1e-14],
        }
    return {
        "width": [w, 3 * w // 4, 5 * w // 4, w // 2, 3 * w // 2],
        "k": [w, w // 2, 3 * w // 4, 5 * w // 4, 3 * w // 2],
        "dropout": [0.0, 0.0, 0.0, 0.01, 0.0, 0.05],
        "lr": [1e-2, 2e-2, 6e-3, 3e-3, 3e-2, 1.5e-2, 5e-2, 1e-3, 1e-1],
    }


define.training(loss, search)

# %% [markdown]
# ## One run
#
# A `Job` holds everything that determines a run. This is all that training does with it: Adam on batches of windows,
# and after each epoch a look at the validation error, which alone decides when to stop and which weights are kept.


# %%
def plain_training(job: Job) -> list[float]:
    """The validation error after each epoch."""
    model, L, H = job.untrained_model(), job.config.L, job.config.H
    adam = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98))
    states, val = job.data.train.flatten(0, 1), sample_windows(job.data.val, L, H, job.windows // 2)
    errors = []
    for epoch in range(job.max_epochs):
        for step, starts in enumerate(batches(job, epoch), epoch * job.steps_per_epoch):
            x = states[starts[:, None] + torch.arange(L + H)]  # (B, L + H, d)
            adam.param_groups[0]["lr"] = learning_rate(job, step)
            adam.zero_grad()
            job.loss(model, x[:, :L], x[:, L:]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adam.step()
        errors.append(mse_loss(in_batches(model.eval(), val.past), val.future).item())
        model.train()
        if epoch - np.argmin(errors) >= job.patience:
            break
    return errors


# %% [markdown]
# The study's trainer adds checkpoints, speed-ups and a log, and must arrive at the same errors. They should fall far
# below that of *persistence*, the forecast that repeats the last observed state. Training never computes alignment:
# a run keeps its latents at a dozen epochs, and [notebook 04](04_relative_embeddings.ipynb)'s method scores them.

# %%
lorenz = ra.load_system("lorenz")
small = Job(lorenz, "mlp", Config(d=3, L=32, H=50), lr=3e-3, max_epochs=5, builder=PAPER_MODELS["mlp"], loss="mse")
[example] = train([small], label="one small model")
assert np.allclose(plain_training(small), example.history.val_mse[1:], rtol=0.01)

persistence = persistence_mse(sample_windows(lorenz.test, L=32, H=50))
fig, (left, right) = plt.subplots(1, 2, figsize=(8, 2.6))
example.history.plot(x="epoch", y=["train_mse", "val_mse", "test_mse"], logy=True, ylabel="MSE", ax=left)
left.axhline(persistence, color="0.5", ls=":", label="persistence")
left.legend()
example.history.plot(x="epoch", y="alignment_true", ylabel="alignment", legend=False, ax=right)
assert example.summary()["test_mse"] < persistence / 4

# %% [markdown]
# ## The sweep
#
# Each model is tuned on each system by a Latin hypercube search of its own. The first candidate takes the first value
# of every list, and the others share out the values at random; a small sweep reaches only the start of a long list.
# A candidate gets a shortened run, with a seed that no final run uses.
# The table `sweep` numbers the candidates in its column `trial`.


# %%
def draw_candidates(system: str, model: str, applied: list[str]) -> list[dict]:
    """The candidates' values of the `applied` hyperparameters. A plain GRU, for one, has no width to tune."""
    count = 2 * s.trials if model == "esn" else s.trials  # the ESN needs no gradients, so it can afford more
    for values in SEARCHES.get(model, {}).values():  # an added model tries every value that it brings
        count = max(count, len(values))

    rng = np.random.default_rng(zlib.crc32(f"{system} {model}".encode()))
    candidates = [{} for _ in range(count)]
    for name, values in study.search_space(model).items():
        order = [0, *rng.permutation(range(1, count))]
        if name in applied:
            for candidate, i in zip(candidates, order, strict=True):
                candidate[name] = values[i % len(values)]
    return candidates


pd.DataFrame(draw_candidates("lorenz", "gru", applied=["k", "dropout", "lr"]))

# %%
if study.live:
    print(study.check())
    steps = max(1, round(s.trial_share * s.max_epochs * s.steps_per_epoch))
    cells = [(data, m) for data in study.data.values() for m in s.models]
    applied = {m: study.hyperparameters(m) for m in s.models}
    plan = [(data, m, i, c) for data, m in cells for i, c in enumerate(draw_candidates(data.name, m, applied[m]))]
    tried = study.train(
        [study.job(d, m, 1000, max_epochs=1, steps_per_epoch=steps, **c) for d, m, _, c in plan], "sweep"
    )
    rows = [r.summary() | {"trial": i} | c for r, (*_, i, c) in zip(tried, plan, strict=True)]
    table = pd.DataFrame(rows).drop(columns=["seed", "epochs", "best_epoch", "test_mse"])
    study.save_table("sweep", table.assign(choices=[json.dumps(c) for *_, c in plan], run=[r.key for r in tried]))
    candidates = {(d.name, m, i): r.latents.numpy() for r, (d, m, i, _) in zip(tried, plan, strict=True)}
    del tried

sweep, focus = study.table("sweep"), study.focus
print(f"{len(sweep)} candidates, of which {sweep.diverged.sum()} diverged. The best on {focus}, by validation error:")
pd.DataFrame([study.tuned(focus, m) for m in s.models], index=s.models)

# %% [markdown]
# A best value at an end of its range suggests that a better one lies beyond. Sizes are capped by the profile, and
# dropout cannot fall below 0, so it is the rates and the ESN's settings that should seldom be there.

# %%
ends = []
for (system, model), own in sweep.groupby(["system", "model"], sort=False):
    for name, value in study.tuned(system, model).items():
        if isinstance(value, int | float) and pd.api.types.is_numeric_dtype(own[name]):
            ends.append([name, *np.isclose(value, [own[name].min(), own[name].max()], atol=0), True])
pd.DataFrame(ends, columns=["setting", "lowest", "highest", "cells"]).groupby("setting", sort=False).sum()

# %% [markdown]
# ## The final runs
#
# Each model is trained with its best settings, once per seed. The seed sets the initial weights and the order of
# the batches; the data is the same for all. Runs are stored under a key of their data, settings and code, so
# running this again costs nothing. `ra.load` opens the file `store/<run>.safetensors` of any row of the table `runs`.


# %%
def along_paths(data: Dataset, count: int = 3, points: int = 100) -> Tensor:
    """(count, points, L, d): the last windows of the test trajectories that move most; every third, if slow."""
    lengths = data.test.isfinite().all(-1).sum(1)
    x = data.test[lengths >= lengths.median(), : lengths.median()]
    stride = 3 if (x[:, 3:] - x[:, :-3]).square().mean() < 0.2 else 1
    windows = x.unfold(1, s.L, stride)[:, -points:].transpose(2, 3)
    return windows[windows[:, :, -1].var(1).sum(1).argsort(descending=True, stable=True)[:count]]


def collect_latents(data: Dataset, runs: list[Run]) -> Latents:
    """On the evaluation windows. For the first seed also on paths to draw, and on windows that 06 needs as anchors."""
    latents, more, T = Latents.of(runs), sample_windows(data.test, s.L, s.H, 2 * s.windows), data.test.shape[1]
    further = more.past[~np.isin(more.trial * T + more.time, latents.trial * T + latents.time)]
    paths = along_paths(data)
    for run in (run for run in runs if run.job.seed == 0 and not run.diverged):
        name, encode = (run.job.model, 0), run.model().encode
        latents.paths[name] = in_batches(encode, paths.flatten(0, 1)).unflatten(0, paths.shape[:2]).float().numpy()
        if data.name == focus and len(further):
            latents.further[name] = in_batches(encode, further).float().numpy()
    latents.candidates = {(model, i): z for (system, model, i), z in candidates.items() if system == data.name}
    return latents


def baselines(data: Dataset, runs: list[Run], seeds: int = 20) -> dict[str, float]:
    """Three errors to beat. The untrained one is a mean over seeds, taking the architectures in turn."""
    windows, jobs = sample_windows(data.test, s.L, s.H, s.windows), [r.job for r in runs if r.job.seed == 0]
    models = (make_trainer(replace(jobs[i % len(jobs)], seed=i, windows=2)).model.eval() for i in range(seeds))
    return {
        "persistence_mse": persistence_mse(windows),
        "linear_mse": linear_mse(data, s.L, s.H, s.windows),
        "untrained_mse": np.mean(
            [mse_loss(in_batches(model, windows.past), windows.future).item() for model in models]
        ),
    }


# %%
if study.live:
    tuned = {(name, m): study.tuned(name, m) for name in study.data for m in s.models}
    jobs = [study.job(study.data[name], m, seed, **t) for (name, m), t in tuned.items() for seed in range(s.seeds)]
    final, rows = study.train(jobs, "final runs"), []
    sizes = {"L": s.L, "H": s.H, "batch": s.batch, "max_steps": s.max_epochs * s.steps_per_epoch}
    for name, data in study.data.items():
        own = [run for run in final if run.job.data is data]
        with one_thread():  # these models are too small to gain from more
            study.save_latents(name, collect_latents(data, own))
            shared = baselines(data, own) | sizes
        shared |= {"delays": data.delays, "outside": outside_share(data)} if data.recorded else {}
        rows += [run.summary() | shared | tuned[name, run.job.model] for run in own]
    logs = {(r.job.data.name, r.job.model, r.job.seed): r.history.set_index("epoch") for r in final}
    study.save_table("history", pd.concat(logs, names=["system", "model", "seed"]).reset_index())
    study.save_table("runs", pd.DataFrame(rows).assign(loss=[*map(study.loss_name, jobs)], run=[r.key for r in final]))

runs, history = study.table("runs"), study.table("history")
print(f"{len(runs)} final runs, of which {runs.diverged.sum()} diverged")
for row in runs[runs.diverged].itertuples():
    print(f"  diverged: {row.model} on {row.system}, seed {row.seed}")
for line in caveats(runs):
    print(line, file=sys.stderr)

# %% [markdown]
# ## Did they learn?
#
# The curves show the validation error and the alignment of every final run on one system, from the untrained
# epoch 0 on. The ESN is fitted in a single step.

# %%
fig, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8))
for (model, _), log in history[history.system == focus].groupby(["model", "seed"], sort=False):
    left.semilogy(log.epoch, log.val_mse, color=plots.colour(model), lw=0.9)
    right.plot(log.set_index("epoch").alignment_true.dropna(), color=plots.colour(model), lw=0.9)
left.set(xlabel="epoch", ylabel="validation MSE", title=plots.label(focus))
right.set(xlabel="epoch", ylabel=f"alignment with {study.reference}", title=plots.label(focus))
plots.model_legend(fig, runs.model.unique())

# %% [markdown]
# Comparing latent spaces is worthwhile only if the models forecast well. The table gives each model's median test
# error as a percentage of persistence's.

# %%
share = (100 * runs.test_mse / runs.persistence_mse).groupby([runs.model, runs.system], sort=False).median()
print(f"runs that beat persistence: {(runs.test_mse < runs.persistence_mse).sum()} of {len(runs)}")
print(f"medians under a quarter of persistence: {(share < 25).sum()} of {len(share)}")
share.unstack().reindex(index=runs.model.unique(), columns=runs.system.unique()).map("{:.2g}".format)

# %% [markdown]
# A candidate of the sweep is a short run, which favours a high learning rate. A full run stays at that rate for
# longer, and early stopping may end it before the rate has decayed. These cells end at over ten times their own
# candidate's error.

# %%
cells = runs[runs.model != "esn"].groupby(["system", "model"], sort=False)[["epochs", "val_mse"]].median()
cells["over its candidate"] = cells.pop("val_mse") / sweep.groupby(["system", "model"]).val_mse.min()
cells[cells["over its candidate"] > 10].map("{:.0f}".format)

# %% [markdown]
# The authors' public code logs validation errors on five of the systems. Their lowest, among the models that forecast
# freely, is set beside our best median over seeds. The splits and the budgets differ, and on the wake theirs overlap.

# %%
LOGGED = {"lorenz": 3.2e-3, "limit_cycle": 9.3e-5, "hopf": 2.7e-5, "logistic_map": 1.1e-4, "cylinder_wake": 2.2e-3}
medians = runs[runs.model != "esn"].groupby(["system", "model"]).val_mse.median()
for system in (name for name in LOGGED if name in medians):
    best = medians[system].sort_values().head(1)
    print(f"{system}: theirs {LOGGED[system]:.1e}, ours by gradient {best.item():.1e} ({best.index[0]})")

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
[mine] = train([replace(small, loss="aligned")], label="aligned")
state = sample_windows(lorenz.test, L=32, H=50).state
assert ra.score(mine.latents, state) > ra.score(example.latents, state)
