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
# # 12. Your own recordings
#
# **Do forecasters agree about a signal whose equations nobody knows?**
#
# One command runs notebooks [01](01_systems.ipynb) to [07](07_figures.ipynb) on a file, or on a folder of trials:
#
# ```
# relalign run -p systems my_data.csv
# ```
#
# This notebook follows its steps on a real recording, the membrane potential that ships with matplotlib.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib import cbook

import relalign as ra
from relalign.data import Dataset, sample_windows
from relalign.data.recordings import load_recording
from relalign.study import plots
from relalign.study.controls import linear_mse, persistence_mse

plots.use_style()
L, H = 32, 10

# %% [markdown]
# ## Reading and splitting
#
# Time runs along the rows. A column called `time` or `trial` is recognised and never taken for a channel. One long
# series is split in time, with gaps of $L + H$ steps, so that no window of one split touches another.


# %%
def through_a_file(table: pd.DataFrame, name: str) -> Dataset:
    """Save a table as CSV, and read it as `-p systems` would."""
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, name), index=False)
        return load_recording(str(Path(folder, name)), L, H)


ramp = through_a_file(pd.DataFrame({"time": np.arange(1000), "x": np.arange(1000)}), "ramp.csv")
for name, split in {"train": ramp.train, "val": ramp.val, "test": ramp.test}.items():
    steps = (split * ramp.std + ramp.mean).round().int()
    print(f"{name}: steps {steps.min()} to {steps.max()}")

# %% [markdown]
# Now the recording. Its scale comes from the training part alone, so the other parts need not have mean 0.

# %%
potential = np.fromfile(cbook.get_sample_data("membrane.dat", asfileobj=False), dtype="<f4")
data = through_a_file(pd.DataFrame({"potential": potential}), "membrane.csv")
print(data.note)

splits = {"training": data.train, "validation": data.val, "test": data.test}
fig, axes = plt.subplots(1, 3, figsize=(9, 2.2), sharey=True, width_ratios=[s.shape[1] for s in splits.values()])
for ax, (name, split) in zip(axes, splits.items(), strict=True):
    ax.plot(split[0], color="0.2", lw=0.5)
    ax.set(title=name, xlabel="step")
_ = axes[0].set_ylabel("potential (z-scored)")

# %% [markdown]
# ## Forecasting it
#
# One small model of each family trains for a few seconds. A real signal may be hard to forecast, so set each error
# beside two simple forecasts before reading anything into the latents.

# %%
steps = 30 if profile == "smoke" else 100
sizes = {"mlp": 32, "gru": 32, "transformer": 32, "esn": 100}
brief = {"L": L, "H": H, "ridge": 1e-4, "batch": 32, "steps_per_epoch": steps, "max_epochs": 3, "loss": "mse"}
runs = {model: ra.train(model, data, k=k, **brief) for model, k in sizes.items()}
windows = sample_windows(data.test, L, H)

errors = {model: run.summary()["test_mse"] for model, run in runs.items()}
fig, ax = plt.subplots(figsize=(6.5, 2))
ax.barh([*map(plots.label, errors)], list(errors.values()), color=[*map(plots.colour, errors)])
ax.barh(["linear map", "persistence"], [linear_mse(data, L, H), persistence_mse(windows)], color="0.7")
ax.invert_yaxis()
ax.set_xlabel("test MSE")
assert min(errors.values()) < persistence_mse(windows)

# %% [markdown]
# ## Comparing the latents
#
# A recording has no known true state, so **the reference is the observed state**: the last sample of each window.
# With one channel its cosine is only a sign, above or below the mean. The raw window is a more telling control: a
# model that aligns with it has kept the geometry of its input.

# %%
spaces = {plots.label(model): run.latents for model, run in runs.items()}
spaces |= {"raw window": windows.past.flatten(1), "observed state": windows.state}
result = ra.compare(spaces, groups=windows.trial, metrics=["cosine"])
table = result.table

fig, ax = plt.subplots(figsize=(7, 3.8))
ax.errorbar(
    table.score,
    table.a + " and " + table.b,
    xerr=[table.score - table.low, table.high - table.score],
    fmt="o",
)
ax.invert_yaxis()
ax.set_xlabel("alignment with 95% interval")
assert (table.p_value < 0.05).all()
print("null:", table.null[0])
print(*(note for note in result.notes if "raw window" in note), sep="\n")

# %% [markdown]
# The test part is a single series, so the p-values come from shifting one space in time against the other. That
# assumes a stationary signal, and this one is not: the firing stops halfway through the test part. `compare` notices
# and says so, and the intervals are wide. Do not rest a claim on these p-values; record several trials, which need no
# such assumption.
#
# ## Your turn: several channels and trials
#
# matplotlib also ships four channels of EEG. Cut into stretches of unequal length and given a `trial` column, whole
# trials go to each split. Put your own table in its place.

# %%
eeg = np.fromfile(cbook.get_sample_data("eeg.dat", asfileobj=False), dtype="<f8").reshape(-1, 4)
trial = np.repeat(list("abcde"), [150, 170, 140, 180, 160])
mine = through_a_file(pd.DataFrame(eeg).add_prefix("channel").assign(trial=trial), "eeg.csv")
print(mine.note)
print("test windows:", len(sample_windows(mine.test, L, H).past))
