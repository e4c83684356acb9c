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
# This notebook follows its steps in a minute. Put the path of your file into `recording` below, and run all.
#
# The example is the intensity of a chaotic far-infrared laser, from the Santa Fe time series competition (A. S. Weigend
# and N. A. Gershenfeld, eds., *Time Series Prediction: Forecasting the Future and Understanding the Past*, 1994). It is
# read from the package reservoirpy, whose copy comes from James McNames' collection.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
recording = None  # a path, perhaps with options, such as "co2.csv(difference=True)"; None takes the laser

# %% tags=["setup"]
from importlib.util import find_spec
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import relalign as ra
from relalign.data import sample_windows
from relalign.data.recordings import load_recording
from relalign.data.sources import load_source
from relalign.errors import InputError
from relalign.study import plots
from relalign.study.controls import caveats, linear_mse, outside_share, persistence_mse

plots.use_style()
L, H = 32, 10

# %% [markdown]
# ## What is read
#
# Time runs along the rows. Counters, dates and trial labels are recognised by their values, and are never taken for
# channels. `ra.read` shows what it has guessed, and its options overrule that
# ([the manual](../docs/your-work.md#what-is-read) lists them). Here is a small table, as R would write it.

# %%
months = pd.date_range("1990", periods=400, freq="MS").strftime("%Y-%m")
table = pd.DataFrame({"rownames": np.arange(400) + 1, "Monat": months, "x": np.sin(np.arange(400) / 3)})
print(ra.read(table))
assert ra.read(table).channels == ("x",)

# %% [markdown]
# ## The recording
#
# Three or more trials go whole to training, validation and test. One long series is split in time, with gaps of
# $L + H$ steps, so that no window of one split touches another. Its scale comes from the training part alone.

# %%
if not recording and not find_spec("reservoirpy"):
    raise InputError("the example needs the package reservoirpy; run `pip install reservoirpy`, or set recording")
source = recording or Path(find_spec("reservoirpy").origin).parent / "datasets" / "santafe_laser.npy"
data = load_source(str(source), L, H)
print(data.note)

splits = {"training": data.train, "validation": data.val, "test": data.test}
fig, axes = plt.subplots(1, 3, figsize=(9, 2.2), sharey=True, width_ratios=[s.shape[1] for s in splits.values()])
for ax, (name, split) in zip(axes, splits.items(), strict=True):
    ax.plot(split[0, :, :3], lw=0.3)
    ax.set(title=name, xlabel="step")
_ = axes[0].set_ylabel("z-score")

# %% [markdown]
# ## Forecasting it
#
# One small model of each family trains for a few seconds. A real signal may be hard to forecast, so set each error
# beside two simple forecasts before reading anything into the latents. A title in red says if a model loses to one.

# %%
choices = {"mlp": {"k": 32}, "gru": {"k": 32}, "transformer": {"k": 32}, "esn": {"k": 100}}
steps = 30 if profile == "smoke" else 100
brief = {"L": L, "H": H, "batch": 32, "steps_per_epoch": steps, "max_epochs": 3, "loss": "mse"}
brief["device"] = "cpu"  # runs this short gain nothing from a GPU
runs = {}
for model, options in choices.items():
    try:
        runs[model] = ra.train(model, data, **options, **brief)
    except InputError as refusal:  # on a signal that cannot be forecast, a model may learn nothing
        print(f"Left out: {refusal}")
if not runs:
    raise InputError("no model learnt anything; check above that the recording was read as you meant it")
windows = sample_windows(data.test, L, H)

simple = {"persistence_mse": persistence_mse(windows), "linear_mse": linear_mse(data, L, H)}
errors = pd.DataFrame([run.summary() | simple | {"outside": outside_share(data)} for run in runs.values()])
fig, ax = plt.subplots(figsize=(7.5, 2.2))
ax.barh([*map(plots.label, errors.model)], errors.test_mse, color=[*map(plots.colour, errors.model)])
ax.barh(["persistence", "linear map"], list(simple.values()), color="0.7")
ax.invert_yaxis()
ax.set(xlabel="test MSE", xscale="log")
ax.set_title("".join(caveats(errors)), color="#b00020", size=8, parse_math=False, wrap=True)
assert recording or errors.test_mse.min() < simple["linear_mse"]

# %% [markdown]
# ## Comparing the latents
#
# A recording has no known true state, so the observed one stands for it. With one channel that would be a mere sign,
# above or below the mean, so the reference is then a *delay embedding*, the last few samples:
#
# $$s_t = (x_{t-7}, \dots, x_t) .$$
#
# The raw window is a control: a model that aligns with it has kept the geometry of its input.

# %%
reference = "observed state" if data.delays == 1 else f"delay embedding of {data.delays}"
spaces = {plots.label(model): run.latents for model, run in runs.items()}
spaces |= {"raw window": windows.past.flatten(1), reference: next(iter(runs.values())).scorer.true}
result = ra.compare({name: ra.read(z, raw=True) for name, z in spaces.items()}, groups=windows.trial, metrics="cosine")
table = result.table

fig, ax = plt.subplots(figsize=(7, 3.8))
pairs = table.a + " and " + table.b + np.where(table["null"].str.contains("invalid"), " (no valid test)", "")
ax.hlines(pairs, table.low, table.high)
ax.plot(table.score, pairs, "o")
ax.invert_yaxis()
ax.set_xlabel("alignment with 95% interval")
assert recording or (table.p_value < 0.05).all()
print(*result.notes[: None if recording else 2], sep="\n")

# %% [markdown]
# Where the test part is a single series, the p-values come from shifting one space in time against the other, which
# assumes a stationary signal. Several trials need no such assumption.
#
# ## Your turn: a trend
#
# A series that keeps rising leaves its training range, and no model can follow it there. Its differences stay inside.

# %%
rising = pd.DataFrame({"level": np.arange(1000) / 50 + np.sin(np.arange(1000) / 2)})
for difference in (False, True):
    share = outside_share(load_recording(ra.read(rising, difference=difference), L, H))
    print(f"{'differences' if difference else 'levels'}: {share:.0%} of the test part is outside the training range")
