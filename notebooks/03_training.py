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
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import relalign as ra
from relalign.data import Dataset, draw_anchors, in_batches, sample_windows
from relalign.grid import Run
from relalign.models import Config
from relalign.study import Study, plots
from relalign.study.controls import linear_mse, persistence_mse
from relalign.study.results import Latents
from relalign.training import Job, Trainer, best_epoch

study = Study(profile, out, changes)
s = study.settings

# %% [markdown]
# ## One run
#
# A model sees $L$ past states and is scored on the next $H$. The loss is the mean squared error over the horizon:
#
# $$\mathcal{L} = \frac{1}{Hd} \sum_{h=1}^{H} \lVert \hat{x}_{t+h} - x_{t+h} \rVert^2 .$$
#
# One step of Adam lowers it on a batch of windows. After each epoch the errors and the alignment with the true
# system are logged. Only the validation error (column 1 of the log) decides which weights are kept, and when to
# stop: after `patience` epochs without a new best.

# %%
plots.source(Trainer.update, best_epoch)

# %% [markdown]
# A `Job` holds everything that determines a run. Here is a small one. Its error should fall far below that of
# *persistence*, the forecast that repeats the last observed state.


# %%
lorenz = ra.load_system("lorenz")
persistence = persistence_mse(sample_windows(lorenz.test, L=32, H=50))
small = Job(lorenz, "mlp", Config(d=3, L=32, H=50), seed=0, max_epochs=8)
[run] = study.train([small], "one small model")

fig, (left, right) = plt.subplots(1, 2, figsize=(8, 2.6))
run.history.plot(x="epoch", y=["train_mse", "val_mse", "test_mse"], logy=True, ylabel="MSE", ax=left)
left.axhline(persistence, color="0.5", ls=":", label="persistence")
left.legend()
run.history.plot(x="epoch", y="alignment_true", ylabel="alignment with the true system", legend=False, ax=right)
print("ten times better than persistence:", run.summary()["test_mse"] < persistence / 10)

# %% [markdown]
# ## The sweep
#
# Each model is tuned on each system by a Latin hypercube search. The first trial takes the first value of every
# list, and the others share out the values at random. A trial is a shortened run, with a seed that no final run uses.


# %%
def search_space(model: str, w: int) -> dict[str, list]:
    if model == "esn":
        return {
            "k": [4 * w, 3 * w, 6 * w],
            "radius": [0.9, 0.5, 0.7, 1.1],
            "leak": [0.2, 0.1, 0.5, 0.9],
            "ridge": [1e-8, 1e-10, 1e-6, 1e-4],
        }
    return {
        "width": [w, 3 * w // 4, 5 * w // 4],
        "k": [w, w // 2, 3 * w // 4],
        "dropout": [0.0, 0.0, 0.01, 0.05],
        "lr": [1e-2, 3e-3, 6e-3, 2e-2],
    }


def draw_trials(model: str) -> list[dict]:
    """The ESN needs no gradients, so it can afford twice as many trials."""
    count, rng, columns = s.trials * (2 if model == "esn" else 1), np.random.default_rng(0), {}
    for name, values in search_space(model, s.width).items():
        first, *others = np.resize(values, count)
        columns[name] = [first, *rng.permutation(others)]
    return pd.DataFrame(columns).to_dict("records")


pd.DataFrame(draw_trials("gru"))

# %%
if study.live:
    steps = max(1, round(s.trial_share * s.max_epochs * s.steps_per_epoch))
    plan = [(data, m, i, t) for data in study.data.values() for m in s.models for i, t in enumerate(draw_trials(m))]
    jobs = [study.job(data, m, 1000, max_epochs=1, steps_per_epoch=steps, **t) for data, m, _, t in plan]
    rows = [r.summary() | {"trial": i} | t for r, (*_, i, t) in zip(study.train(jobs, "sweep"), plan, strict=True)]
    study.save_table("sweep", pd.DataFrame(rows).drop(columns=["seed", "epochs", "best_epoch", "test_mse"]))

sweep, focus = study.table("sweep"), study.focus
print(f"{len(sweep)} trials, of which {sweep.diverged.sum()} diverged. The best on {focus}, by validation error:")
pd.DataFrame([study.tuned(focus, m) for m in s.models], index=s.models)

# %% [markdown]
# ## The final runs
#
# Each model is trained with its best settings, once per seed. The seed sets the initial weights and the order of
# the batches; the data is the same for all. Runs are stored under a key of their data, settings and code, so
# running this cell again costs nothing, and editing a model trains that model anew.


# %%
def collect_latents(data: Dataset, runs: list[Run]) -> Latents:
    """The latents of the evaluation windows, which are the same for every model."""
    shown, more = (sample_windows(data.test, s.L, s.H, N) for N in (s.windows, 2 * s.windows))
    anchors = draw_anchors(len(shown.past), s.anchors)
    latents = Latents(*(x.numpy() for x in (shown.past, shown.trial, shown.time, anchors, data.train)))
    T = data.test.shape[1]
    further = more.past[~torch.isin(more.trial * T + more.time, shown.trial * T + shown.time)]
    for run in runs:
        name = run.job.model, run.job.seed
        latents.untrained[name] = run.untrained.numpy()
        if not run.summary()["diverged"]:
            latents.trained[name] = run.latents.numpy()
            if data.name == focus and run.job.seed == 0 and len(further):
                latents.further[name] = in_batches(run.model().encode, further).float().numpy()
    return latents


def untrained_mse(data: Dataset, seeds: int = 20) -> float:
    """The mean error of untrained models, one per seed, taking the architectures in turn."""
    windows, errors = sample_windows(data.test, s.L, s.H, s.windows), []
    for seed in range(seeds):
        model = s.models[seed % len(s.models)]
        untrained = Trainer(study.job(data, model, seed, **study.tuned(data.name, model))).model.eval()
        forecast = in_batches(untrained, windows.past)
        errors.append(float((forecast - windows.future).square().mean()))
    return float(np.mean(errors))


if study.live:
    tuned = {(name, m): study.tuned(name, m) for name in study.data for m in s.models}
    jobs = [study.job(study.data[name], m, seed, **t) for (name, m), t in tuned.items() for seed in range(s.seeds)]
    final = study.train(jobs, "final runs")
    sizes = {"L": s.L, "H": s.H, "batch": s.batch, "max_steps": s.max_epochs * s.steps_per_epoch}
    shared = {}
    with torch.no_grad():
        for name, data in study.data.items():
            study.save_latents(name, collect_latents(data, [r for r in final if r.job.data is data]))
            errors = {
                "persistence_mse": persistence_mse(sample_windows(data.test, s.L, s.H, s.windows)),
                "linear_mse": linear_mse(data, s.L, s.H, s.windows),
                "untrained_mse": untrained_mse(data),
            }
            shared[name] = errors | sizes
    rows = [r.summary() | shared[r.job.data.name] | tuned[r.job.data.name, r.job.model] for r in final]
    study.save_table("runs", pd.DataFrame(rows))
    logs = {(r.job.data.name, r.job.model, r.job.seed): r.history.set_index("epoch") for r in final}
    study.save_table("history", pd.concat(logs, names=["system", "model", "seed"]).reset_index())

runs, history = study.table("runs"), study.table("history")
print(f"{len(runs)} final runs, of which {runs.diverged.sum()} diverged")
for row in runs[runs.diverged].itertuples():
    print(f"  diverged: {row.model} on {row.system}, seed {row.seed}")

# %% [markdown]
# ## Did they learn?
#
# The curves show the validation error and the alignment of every final run on one system, from the untrained
# epoch 0 on. The ESN is fitted in a single step.

# %%
fig, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8))
for (model, _), log in history[history.system == focus].groupby(["model", "seed"], sort=False):
    left.semilogy(log.epoch, log.val_mse, color=plots.colour(model), lw=0.9)
    right.plot(log.epoch, log.alignment_true, color=plots.colour(model), lw=0.9)
left.set(xlabel="epoch", ylabel="validation MSE", title=plots.label(focus))
right.set(xlabel="epoch", ylabel="alignment with the true system", title=plots.label(focus))
plots.model_legend(fig, runs.model.unique())

# %% [markdown]
# Comparing latent spaces is worthwhile only if the models forecast well. The table gives each model's median test
# error as a percentage of persistence's.

# %%
share = (100 * runs.test_mse / runs.persistence_mse).groupby([runs.model, runs.system], sort=False).median()
print(f"runs that beat persistence: {(runs.test_mse < runs.persistence_mse).sum()} of {len(runs)}")
print(f"medians under a quarter of persistence: {(share < 25).sum()} of {len(share)}")
share.unstack().reindex(index=runs.model.unique(), columns=runs.system.unique()).round(2)

# %% [markdown]
# ## Your turn: another encoder
#
# A part of a model is any torch module that is built from the config. This encoder is a convolution over time.
# To put it through the whole study, move the class and the `add_model` line up to just after the imports, then set
# `profile = "quick"` and `changes = {"models": "mlp,gru,conv"}`.


# %%
class ConvEncoder(torch.nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.conv = torch.nn.Conv1d(c.d, 8, kernel_size=3, padding=1)
        self.mix = torch.nn.Linear(8 * c.L, c.k)

    def forward(self, past: torch.Tensor) -> torch.Tensor:  # (B, L, d) -> (B, k)
        return self.mix(self.conv(past.mT).tanh().flatten(1))


ra.add_model("conv", like="mlp", encoder=ConvEncoder)
[mine] = study.train([Job(lorenz, "conv", small.config, max_epochs=8)], "conv")
print("ten times better than persistence:", mine.summary()["test_mse"] < persistence / 10)
