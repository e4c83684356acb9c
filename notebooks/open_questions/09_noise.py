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
#     - noise
#     makes:
#     - noise
#     name: 09_noise
#     needs:
#     - runs
# ---

# %% [markdown]
# # 9. Observation noise
#
# **Does a model that only ever sees noisy data still forecast, and align with, the clean system?**
#
# This is the first of six questions on robustness. The others are on [hidden channels](09b_partial.ipynb),
# [input length](09c_input_length.ipynb), [memory](09d_memory.ipynb), [disagreement](09e_disagreement.ipynb) and
# [bifurcations](09f_bifurcations.ipynb). With `profile = None` each tries its method on a small case, and shows the
# full result from the published study. With a profile it runs in full, after [notebook 03](../03_training.ipynb).

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
from dataclasses import replace
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import relalign as ra
from relalign.grid import train
from relalign.models import PAPER_MODELS, Config
from relalign.relative import PAPER_METHOD
from relalign.study import Study, plots
from relalign.study.controls import persistence_mse
from relalign.study.variants import (
    choose,
    diverged_note,
    draw_sweep,
    report_sweep,
    score_runs,
    train_tuned,
    with_splits,
)
from relalign.systems import Dataset, sample_windows
from relalign.training import Job

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## A noisy sensor
#
# $$\tilde{x}_t = x_t + \sigma\,\varepsilon_t, \qquad \varepsilon_t \sim \mathcal{N}(0, I).$$
#
# The channels are z-scored, so $\sigma$ is in channel standard deviations. Inputs, training targets and the
# validation data that stops the training are all noisy. The clean test data is used for scoring alone. Every
# level scales the same draw of $\varepsilon$, and $\sigma = 0$ repeats the main study's run.

# %%
NOISE = (0, 0.01, 0.05, 0.1, 0.2, 0.3, 0.6, 0.8)


def add_noise(data: Dataset, sigma: float) -> Dataset:
    rng = np.random.default_rng(0)
    return with_splits(data, lambda x: x + sigma * torch.from_numpy(rng.standard_normal(x.shape)).float())


# %% [markdown]
# Persistence repeats a noisy state, so noise of $\sigma = 0.5$ should add about $\sigma^2 = 0.25$ to its error.

# %%
lorenz = ra.load_system("lorenz")
blurred = add_noise(lorenz, 0.5)
_, ax = plt.subplots(figsize=(7, 2))
ax.plot(blurred.test[0, :, 0], ".", color="0.6", ms=3)
ax.plot(lorenz.test[0, :, 0], color="0.1")
ax.set(xlabel="step", ylabel="first channel")

clean, noisy = (sample_windows(data.test, L=8, H=10, N=5000) for data in (lorenz, blurred))
added = persistence_mse(replace(clean, past=noisy.past)) - persistence_mse(clean)
print(f"added error: {added:.2f}")
assert abs(added - 0.25) < 0.02

# %% [markdown]
# ## Every level
#
# A run forecasts from noisy windows, and is scored against the clean ones by the study's method. Beside it stand its
# untrained self, the other seeds of its model, the raw window, persistence and a linear forecast.

# %%
plots.source(score_runs)

# %% [markdown]
# Every run takes the hyperparameters that [notebook 03](../03_training.ipynb) chose on clean windows. So this asks how
# a tuned model copes, not how well it could do if it were tuned again.

# %%
chosen, names = choose(study, systems, models)
if study.live:
    cases = list(product(map(study.data.get, chosen), NOISE[::5] if study.profile == "smoke" else NOISE))
    trained = train_tuned(study, [(add_noise(data, sigma), study.settings.L) for data, sigma in cases], names, "noise")
    tables = [score_runs(runs, data).assign(noise=sigma) for (data, sigma), runs in zip(cases, trained, strict=True)]
    study.save_table("noise", pd.concat(tables))

# %% tags=["figure"]
noise = study.table("noise")
fig = draw_sweep(noise, "noise", "noise (channel standard deviations)", study.reference)
study.save_figure(fig, "noise", noise, diverged_note(noise))

# %% [markdown]
# ## What it shows
#
# A result is a mean over seeds (geometric, for errors) with Student's 95% interval. A difference counts only if its
# interval excludes zero; otherwise it is *undecided*, as it always is with one seed. No correction is made for the
# number of comparisons. The data is the same for all seeds, so the intervals cover the chance in training alone.
# Diverged runs stay in the tables, are counted under each figure, and enter no mean.

# %%
report_sweep(noise, "noise")

# %% [markdown]
# If the error grows while the alignment holds, the score is blind to a loss that the forecast feels. If a model pulls
# ahead of its untrained self only at high noise, what it has learnt there is to filter. The ESN's latents are not
# trained, so they are identical to its untrained ones.
#
# ## Your turn: another sensor
#
# A variant of the data is any function of its splits. This sensor rounds to whole standard deviations. Its model is
# scored against the exact state, like the noisy ones. Try a sensor that saturates, or one that drifts.

# %%
coarse = with_splits(lorenz, torch.round)
job = Job(coarse, "mlp", Config(d=3, L=32, H=20), max_epochs=2, builder=PAPER_MODELS["mlp"], loss="mse")
[mine] = score_runs(train([job], label="coarse sensor", method=PAPER_METHOD), lorenz).itertuples()
assert mine.test_mse < mine.persistence_mse / 2
