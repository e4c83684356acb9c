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
#     name: 12_your_recordings
#     settings:
#     - L
#     - H
#     - batch
#     - steps_per_epoch
#     - max_epochs
# ---

# %% [markdown]
# # 12. Your own recordings
#
# **Do forecasters agree about a signal whose equations nobody knows?**
#
# One command runs notebooks [01](../01_systems.ipynb) to [07](../07_figures.ipynb) on a file, or on a folder of trials:
#
# ```
# relalign run -p systems my_data.csv
# ```
#
# This notebook follows its steps in a minute. Put the path of your file into `recording` below, and run all. It starts
# from this notebook's folder, from notebooks/ or from the repository. An array, a DataFrame, a list of trials or a
# result of `ra.read` will do too.
#
# The example is the intensity of a chaotic far-infrared laser, from the Santa Fe time series competition (A. S. Weigend
# and N. A. Gershenfeld, eds., *Time Series Prediction: Forecasting the Future and Understanding the Past*, 1994). It is
# read from the package reservoirpy, whose copy comes from James McNames' collection.
#
# [The answer](#The-answer) is at the end.

# %% tags=["parameters"]
profile = None  # not used: this notebook has small sizes of its own
out = None  # not used: it saves nothing
changes = {}  # other values for any of `DEFAULTS` below, such as {"L": 8}
recording = None  # a path, perhaps with options, such as "co2.csv(difference=True)"; None takes the laser

# %% tags=["setup"]
import os
from importlib.util import find_spec
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import relalign as ra
from relalign.errors import InputError, check_choice
from relalign.study import plots
from relalign.study.answers import conclude, listing, name_of
from relalign.study.controls import caveats, linear_mse, outside_share, persistence_mse
from relalign.study.paths import find_source
from relalign.study.settings import check_changes
from relalign.systems import Dataset, sample_windows
from relalign.toolkit.comparison.inputs import MIN_ROWS
from relalign.toolkit.readers import Table
from relalign.toolkit.recordings import load_recording
from relalign.toolkit.sources import read_with, split_options

plots.use_style()

# Runs this short gain nothing from a GPU.
DEFAULTS = {"L": 32, "H": 10, "batch": 32, "steps_per_epoch": 100, "max_epochs": 3, "device": "cpu"}
for name in changes:
    check_choice("setting of this notebook", name, DEFAULTS)
settings = DEFAULTS | check_changes("quick", changes)  # which refuses a bad value, whatever the profile
L = settings["L"]
H = settings["H"]

# %% [markdown]
# ## What is read
#
# Time runs along the rows. An array is taken as it is. In a table, counters, dates and trial labels are known by their
# type, by their name, or because they count the rows, and are set aside
# ([the manual](../../docs/your-work.md#what-is-read)). `ra.read` shows what it has found. Here is a small table, as R
# would write it.

# %%
months = pd.date_range("1990", periods=400, freq="MS").strftime("%Y-%m")
table = pd.DataFrame({"rownames": np.arange(400) + 1, "Monat": months, "x": np.sin(np.arange(400) / 3)})
print(ra.read(table))
assert ra.read(table).channels == ("x",)

# %% [markdown]
# No window may reach across a gap. So a missing value or a jump in time is refused, unless you let it end a trial.

# %%
with_gaps = table.drop(range(100, 112))
with_gaps.loc[250, "x"] = np.nan
print(ra.read(with_gaps, gaps="split"))

# %% [markdown]
# ## The recording
#
# Three or more trials go whole to training, validation and test. One long series is split in time, with gaps of
# $L + H$ steps, so that no window of one split touches another. Its scale comes from the training part alone.


# %%
def read_recording(recording: object) -> Table:
    """Read a path with its options, or data in memory. None stands for the laser."""
    if recording is None:
        package = find_spec("reservoirpy")
        if package is None:
            raise InputError("the example needs reservoirpy; run `pip install reservoirpy`, or set recording")
        return ra.read(Path(package.origin).parent / "datasets" / "santafe_laser.npy")
    if isinstance(recording, str | os.PathLike):
        path, options = split_options(find_source(recording))
        return read_with(path, options)
    return ra.read(recording)


def split_recording(table: Table, L: int, H: int) -> Dataset:
    """Refuse, before any training, a recording whose test part has too few windows to compare latents on."""
    steps, channels = table.values.shape
    test_steps = L + H + MIN_ROWS - 1
    steps_needed = 5 * test_steps + 2 * (L + H)  # the test part is a fifth of what the two gaps leave
    lower = "lower L and H in `changes`"
    is_one_series = table.trial is None and steps >= channels  # with more channels, it may be transposed
    if is_one_series and steps < steps_needed:
        problem = f"{table.name} has {steps} steps, but with L = {L} and H = {H} this notebook needs {steps_needed}"
        raise InputError(f"{problem}; record more, or {lower}")

    data = load_recording(table, L, H)
    window_count = len(sample_windows(data.test, L, H).past)
    if window_count < MIN_ROWS:
        problem = f"the test part of {table.name} holds {window_count} windows, but comparing latents needs {MIN_ROWS}"
        raise InputError(f"{problem}; give more trials, or a test part of {test_steps} steps, or {lower}")
    return data


data = split_recording(read_recording(recording), L, H)
print(data.note)

# %%
splits = {"training": data.train, "validation": data.val, "test": data.test}
lengths = [split.shape[1] for split in splits.values()]
_, axes = plt.subplots(1, 3, figsize=(9, 2.2), sharey=True, width_ratios=lengths)
for ax, (name, split) in zip(axes, splits.items(), strict=True):
    ax.plot(split[0, :, :3], lw=0.3)  # the first trial, and up to three channels
    ax.set(title=name, xlabel="step")
_ = axes[0].set_ylabel("z-score")

# %% [markdown]
# ## Forecasting it
#
# One small model of each family trains for a few seconds. On a signal that cannot be forecast, a model may learn
# nothing, and is then left out.

# %%
LATENT_SIZES = {"mlp": 32, "gru": 32, "transformer": 32, "esn": 100}

runs = {}
for model, k in LATENT_SIZES.items():
    try:
        runs[model] = ra.train(model, data, k=k, loss="mse", **settings)
    except InputError as refusal:
        print(f"Left out: {refusal}")
if not runs:
    raise InputError("no model learnt anything; check above that the recording was read as you meant it")

# %% [markdown]
# A real signal may be hard to forecast, so set each error beside two simple forecasts before reading anything into the
# latents. A title in red says if a model loses to one.

# %%
windows = sample_windows(data.test, L, H)
errors = pd.DataFrame([run.summary() for run in runs.values()])
errors = errors.assign(
    persistence_mse=persistence_mse(windows),
    linear_mse=linear_mse(data, L, H),
    outside=outside_share(data),
)

_, ax = plt.subplots(figsize=(7.5, 2.2))
ax.scatter(errors.test_mse, errors.model.map(plots.label), color=errors.model.map(plots.colour))
ax.scatter([errors.persistence_mse[0], errors.linear_mse[0]], ["persistence", "linear map"], color="0.5")
ax.grid(axis="y", color="0.92")
ax.set_axisbelow(True)
ax.margins(y=0.1)
ax.invert_yaxis()
ax.set(xlabel="test MSE", xscale="log")
ax.set_title("".join(caveats(errors)), color="#b00020", size=8, parse_math=False, wrap=True)

is_the_example = recording is None and settings == DEFAULTS
if is_the_example:
    assert errors.test_mse.min() < errors.linear_mse[0]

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
spaces = {plots.label(model): run.latents for model, run in runs.items()}
spaces["raw window"] = windows.past.flatten(1)
reference = "observed state" if data.delays == 1 else f"delay embedding of {data.delays}"
any_run = next(iter(runs.values()))
spaces[reference] = any_run.scorer.true

result = ra.compare(spaces, groups=windows.trial, metrics="cosine")
scores = result.table

has_no_test = scores["null"].str.contains("invalid")
pair_names = scores.a + " and " + scores.b + np.where(has_no_test, " (no valid test)", "")
_, ax = plt.subplots(figsize=(7, 3.8))
ax.hlines(pair_names, scores.low, scores.high)
ax.plot(scores.score, pair_names, "o")
ax.invert_yaxis()
ax.set_xlabel("alignment with 95% interval")

notes = result.notes
if is_the_example:
    assert (scores.p_value < 0.05).all()
    notes = notes[:2]  # the others depend on how the training went
print(*notes, sep="\n")

# %% [markdown]
# `result.table` also has p-values. Where the test part is a single series, they come from shifting one space in time
# against the other, which assumes a stationary signal. Several trials need no such assumption.
#
# ## Your turn: a trend
#
# A series that keeps rising leaves its training range, and no model can follow it there. Its differences stay inside.

# %%
rising = pd.DataFrame({"level": np.arange(1000) / 50 + np.sin(np.arange(1000) / 2)})
for difference in (False, True):
    rising_data = load_recording(ra.read(rising, difference=difference), L=32, H=10)
    kind = "differences" if difference else "levels"
    print(f"{kind}: {outside_share(rising_data):.0%} of the test part is outside the training range")

# %% [markdown]
# ## The answer

# %% tags=["answer", "nbval-ignore-output"]
model_names = [plots.label(model) for model in runs]
among_models = scores[scores.a.isin(model_names) & scores.b.isin(model_names)].score
with_the_window = scores[scores.a.isin(model_names) & (scores.b == "raw window")].score
with_the_reference = scores[scores.a.isin(model_names) & (scores.b == reference)].score
comparison = "more" if among_models.mean() > with_the_window.mean() else "no more"
winners = errors.model[errors.test_mse < errors.linear_mse]
conclude(
    [
        f"On this recording, the models agree {comparison} with each other than with their whole input: their latents "
        f"align at {among_models.min():.2f} to {among_models.max():.2f}, with the raw window at "
        f"{with_the_window.min():.2f} to {with_the_window.max():.2f}, and with the {reference} at "
        f"{with_the_reference.min():.2f} to {with_the_reference.max():.2f}.",
        f"Those that forecast better than a linear map: {listing(map(name_of, winners))}.",
    ]
)

# %% [markdown]
# **Next:** [13. Speed](13_speed.ipynb) — How much faster than plain PyTorch does the study train, and how long does a
# comparison of large spaces take?
