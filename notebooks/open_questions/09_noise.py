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
#     - input_length
#     makes:
#     - noise
#     - input_length
#     name: 09_noise
#     needs:
#     - tuning
# ---

# %% [markdown]
# # 9. Noise and input length
#
# **What becomes of the forecast and the alignment when the window is noisier, or longer?**
#
# With `profile = None`, this notebook and the next ones try their method on a small case, and show the full result from
# the published study. With a profile they run in full, after [notebook 03](../03_training.ipynb).
#
# *From the published study. As the noise grows: the error, the alignment with the true system, and that between seeds.*
# [The answer in words](#The-answer) is at the end.
#
# ![Error and alignment against the level of noise](../../figures/noise.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from torch import Tensor

import relalign as ra
from relalign.ablation.draws import trim
from relalign.errors import InputError
from relalign.relative import PAPER_METHOD, Method, Scorer
from relalign.study import Study, plots
from relalign.study.answers import factor, listing, name_of, one_system
from relalign.study.controls import persistence_mse, with_controls
from relalign.study.panels import draw_scores, panels_by_system
from relalign.study.reporting import diverged_note, report_sweep
from relalign.systems import Dataset, draw_anchors, sample_windows, with_splits

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## A noisy sensor
#
# Does a model that only ever sees noisy data still forecast, and align with, the clean system?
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

    def observe(x: Tensor) -> Tensor:
        epsilon = torch.from_numpy(rng.standard_normal(x.shape)).float()
        return x + sigma * epsilon

    return with_splits(data, observe)


# %% [markdown]
# Persistence repeats a noisy state, so noise of $\sigma = 0.5$ should add about $\sigma^2 = 0.25$ to its error.

# %%
lorenz = ra.load_system("lorenz")
noisy_lorenz = add_noise(lorenz, 0.5)
_, ax = plt.subplots(figsize=(7, 2))
ax.plot(noisy_lorenz.test[0, :, 0], ".", color="0.6", ms=3)
ax.plot(lorenz.test[0, :, 0], color="0.1")
ax.set(xlabel="step", ylabel="first channel")

clean = sample_windows(lorenz.test, L=8, H=10, N=5000)
noisy = sample_windows(noisy_lorenz.test, L=8, H=10, N=5000)
noisy_past_clean_future = replace(clean, past=noisy.past)
added_error = persistence_mse(noisy_past_clean_future) - persistence_mse(clean)
print(f"added error: {added_error:.2f}")
assert abs(added_error - 0.25) < 0.02

# %% [markdown]
# ## Every level of noise
#
# This is an [ablation](../your_work/15_ablation.ipynb) of the `sensor`, the function through which a model sees its
# data. A run forecasts from noisy windows, and is scored against the clean ones by the study's method. There are five
# controls: the untrained model, the model's other seeds, the raw window, persistence and a linear forecast.
#
# Every run takes the hyperparameters that [notebook 03](../03_training.ipynb) chose on clean windows. So this asks how
# a tuned model copes, not how well it could do if it were tuned again.


# %% tags=["result"]
def make_noise(
    tuning: pd.DataFrame, systems: object = None, models: object = None, levels: Sequence[float] = NOISE
) -> pd.DataFrame:
    jobs = study.tuned_jobs(tuning, *study.subset(systems, models))
    sensors = {sigma: partial(add_noise, sigma=sigma) for sigma in levels}
    ablation = study.ablate(jobs, {"noise": levels}, lambda job, noise: {"sensor": sensors[noise]}, "noise")
    return with_controls(ablation)


noise = study.result("noise", make_noise, systems=systems, models=models, smoke={"levels": (0, 0.3)})

# %% [markdown]
# The figure spaces the levels evenly, whatever their values.


# %% tags=["figure"]
def draw_sweep(table: pd.DataFrame, setting: str, xlabel: str) -> plt.Figure:
    """The error, the alignment and the alignment between seeds at each level of a setting."""
    between_seeds = "Alignment between seeds" if table.seed.nunique() > 1 else "Between seeds (needs two)"
    figure, panels = panels_by_system(table, ["Forecast error", "Alignment", between_seeds], 3, (3.1, 3.1))
    for system, runs in table.groupby("system", sort=False):
        error_ax, alignment_ax, seeds_ax = panels[system]
        levels, positions = np.unique(runs[setting], return_inverse=True)
        runs = runs.assign(position=positions)
        keys = draw_scores(error_ax, alignment_ax, runs, "position", study.reference_name(system), dodge=0.3)
        for model, model_runs in runs.groupby("model", sort=False):
            means = model_runs.groupby("position").alignment_seeds.mean()
            seeds_ax.plot(means, color=plots.colour(model), marker=plots.marker(model), ms=4)
        seeds_ax.set_ylabel("alignment")
        for ax in panels[system]:
            ax.set_xticks(range(len(levels)), [f"{level:g}" for level in levels])
            ax.set_xlabel(xlabel)
    plots.model_legend(figure, table.model.unique(), keys, ncols=5)
    return figure


def draw_noise(noise: pd.DataFrame) -> plt.Figure:
    figure = draw_sweep(noise, "noise", "noise (channel standard deviations)")
    plots.note(figure, diverged_note(noise))
    return figure


study.figure("noise", draw_noise)

# %% [markdown]
# ## What noise does
#
# A result is a mean over seeds (geometric, for errors) with Student's 95% interval. A difference counts only if its
# interval excludes zero; otherwise it is *undecided*, as it always is with one seed. No correction is made for the
# number of comparisons. The data is the same for all seeds, so the intervals cover the chance in training alone.
# Diverged runs stay in the tables, are counted under each figure, and enter no mean.

# %%
report_sweep(noise, "noise")

# %% [markdown]
# If the error grows while the alignment holds, the score misses a change that matters to the forecast. If a model
# aligns better than the untrained one only at high noise, what it has learnt there is to filter. The ESN's latents are
# not trained, so they are identical to its untrained ones.
#
# ## The same targets at every length
#
# Does a longer window help the forecast, and what does it do to alignment? The last state of a fully observed system
# already determines its future, so a longer window adds no information. It can still change what a model makes of it.
#
# A longer window starts forecasting later, so it would skip the early transients and face an easier test. Dropping
# the first $L_{\max} - L$ steps of every trajectory gives all lengths the same targets, in training as in testing:
#
# $$x_{t-L+1:t} \mapsto x_{t+1:t+H}, \qquad t \ge L_{\max} \text{ for every } L .$$

# %%
LENGTHS = (5, 10, 15, 32, 64, 96, 144, 192)

# %% [markdown]
# An ablation of $L$ does that by itself, with `trim`. The shortest window should then be the end of the longest, with
# the same future.

# %%
short = sample_windows(trim(lorenz, first=192 - 5, last=0).test, L=5, H=50)
long = sample_windows(lorenz.test, L=192, H=50)
assert torch.equal(short.future, long.future)
assert torch.equal(short.past, long.past[:, -5:])
print("windows:", tuple(short.past.shape), "and", tuple(long.past.shape), "with targets", tuple(long.future.shape))

# %% [markdown]
# ## Every length
#
# A length is left out if a trajectory is too short for it, if it leaves fewer windows than anchors, or if the study's
# reference looks further back.


# %%
def lengths_that_fit(data: Dataset, lengths: Sequence[int], H: int, anchors: int, method: Method) -> list[int]:
    needed = max(2, anchors)
    fitting = []
    for L in lengths:
        try:  # each of these steps refuses what it cannot do
            sample_windows(data.train, L, H, needed)
            sample_windows(data.val, L, H, needed)
            test = sample_windows(data.test, L, H, needed)
            draw_anchors(len(test.past), needed)
            Scorer(method, test.past, test.future, anchors=[0, 1])
        except InputError as refusal:
            cause = str(refusal).partition(";")[0]
            print(f"L = {L} is left out on {data.name}: {cause}")
        else:
            fitting.append(L)
    return fitting


# %% [markdown]
# The models keep the hyperparameters that were tuned at the study's own length.


# %% tags=["result"]
def make_input_length(
    tuning: pd.DataFrame, systems: object = None, models: object = None, lengths: Sequence[int] = LENGTHS
) -> pd.DataFrame:
    systems, models = study.subset(systems, models)
    settings = study.settings
    tables = []
    for system in systems:
        fitting = lengths_that_fit(study.data[system], lengths, settings.H, settings.anchors, study.method)
        jobs = study.tuned_jobs(tuning, [system], models)
        ablation = study.ablate(jobs, {"L": fitting or [settings.L]}, label="input length")
        tables.append(with_controls(ablation))
    return pd.concat(tables)


input_length = study.result(
    "input_length", make_input_length, systems=systems, models=models, smoke={"lengths": (5, 15)}
)


# %% tags=["figure"]
def draw_input_length(input_length: pd.DataFrame) -> plt.Figure:
    figure = draw_sweep(input_length, "L", "input length L")
    plots.note(figure, f"tuned at that L, trained at each · {diverged_note(input_length)}")
    return figure


study.figure("input_length", draw_input_length)

# %% [markdown]
# ## What the length does

# %%
report_sweep(input_length, "L")

# %% [markdown]
# Follow the thick grey line of the middle panel: it is the raw window's own alignment, which changes with $L$ though
# nothing is trained. An encoder whose untrained curve follows it weighs all steps alike, and one whose curve stays
# flat ignores the distant past. [Notebook 09d](09d_memory.ipynb) measures that memory.
#
# ## Your turn: another sensor
#
# A sensor is any function of the data's splits. This one rounds to whole standard deviations. Its model is scored
# against the exact state, like the noisy ones. Try a sensor that saturates, or one that drifts.

# %%
sensors = {"exact": None, "coarse": lambda data: with_splits(data, torch.round)}
brief = {"L": 32, "H": 20, "max_epochs": 2, "loss": "mse", "method": "cosine", "reference": "state"}
coarse = ra.ablate(lorenz, "mlp", {"sensor": sensors}, seeds=1, **brief)
exact_scores, coarse_scores = with_controls(coarse).itertuples()
assert exact_scores.test_mse < coarse_scores.test_mse < coarse_scores.persistence_mse / 2

# %% [markdown]
# ## Your turn: another reference
#
# The longer a raw window is, the less it resembles its last state. Against a reference with a memory of its own, it
# should do best at that memory's length. Try `"future"`.

# %%
window_alignment = pd.DataFrame(index=LENGTHS)
for reference in ("state", "delay:32"):
    scorer = Scorer(replace(PAPER_METHOD, reference=reference), long.past, long.future, anchors=80)
    window_alignment[reference] = [scorer(long.past[:, -L:]) for L in LENGTHS]

ax = window_alignment.plot(marker="o", logx=True, figsize=(5.5, 2.4))
ax.set(xlabel="input length L", ylabel="alignment of the raw window")
assert window_alignment.idxmax().tolist() == [min(LENGTHS), 32]

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def over_the_levels(table: pd.DataFrame, setting: str) -> str:
    """What becomes of the errors and the alignment from the lowest level of a setting to the highest."""
    runs = table[~table.diverged]
    first = runs[runs[setting] == table[setting].min()]
    last = runs[runs[setting] == table[setting].max()]
    both = first.merge(last, on=["model", "seed"], suffixes=("_first", "_last"))
    growth = np.exp(np.log(both.test_mse_last / both.test_mse_first).groupby(both.model).mean())
    factors = [f"{factor(ratio)} for {name_of(model)}" for model, ratio in growth.sort_values().items()]
    return (
        f"multiplies the error by {listing(factors or [np.nan])}, while their mean {study.score_name} with "
        f"{study.reference_name()} goes from {both.alignment_true_first.mean():.2f} to "
        f"{both.alignment_true_last.mean():.2f}"
    )


def answer(noise: pd.DataFrame, input_length: pd.DataFrame) -> list[str]:
    system, noise = one_system(noise, study.focus)
    _, lengths = one_system(input_length, study.focus)
    return [
        f"On {system}, noise of {noise.noise.max():g} standard deviations {over_the_levels(noise, 'noise')}.",
        f"Lengthening the window from {lengths.L.min()} steps to {lengths.L.max()} {over_the_levels(lengths, 'L')}.",
        "No model is tuned again for a level, so this shows how each copes, and not how well it could do.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [9b. Partial observation](09b_partial.ipynb) — From the first channel alone, does a latent recover the full
# state, and better than a delay embedding does?
