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
#     - input_length
#     makes:
#     - input_length
#     name: 09c_input_length
#     needs:
#     - runs
# ---

# %% [markdown]
# # 9c. Input length
#
# **Does a longer window help the forecast, and what does it do to alignment?**
#
# The last state of a fully observed system already determines its future, so a longer window brings no news. It can
# still change what a model makes of it. With a profile, this runs after [notebook 03](../03_training.ipynb).

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import torch

import relalign as ra
from relalign.errors import InputError
from relalign.relative import PAPER_METHOD, Method, Scorer
from relalign.study import Study
from relalign.study.variants import (
    choose,
    diverged_note,
    draw_sweep,
    report_sweep,
    score_runs,
    train_tuned,
    with_splits,
)
from relalign.systems import Dataset, draw_anchors, sample_windows

study = Study(profile, out, changes)
s = study.settings
print(study)

# %% [markdown]
# ## The same targets at every length
#
# A longer window starts forecasting later, so it would skip the early transients and face an easier test. Dropping
# the first $L_{\max} - L$ steps of every trajectory gives all lengths the same targets, in training as in testing:
#
# $$x_{t-L+1:t} \mapsto x_{t+1:t+H}, \qquad t \ge L_{\max} \text{ for every } L .$$

# %%
LENGTHS = (5, 10, 15, 32, 64, 96, 144, 192)


def crop(data: Dataset, steps: int) -> Dataset:
    return with_splits(data, lambda x: x[:, steps:].clone())


# %% [markdown]
# The shortest window should then be the end of the longest, with the same future.

# %%
lorenz = ra.load_system("lorenz")
short, long = (sample_windows(crop(lorenz, 192 - L).test, L, H=50) for L in (5, 192))
assert torch.equal(short.future, long.future) and torch.equal(short.past, long.past[:, -5:])
print("windows:", tuple(short.past.shape), "and", tuple(long.past.shape), "with targets", tuple(long.future.shape))

# %% [markdown]
# ## Every length
#
# A length is left out if a trajectory is too short for it, if it leaves fewer windows than anchors, or if the study's
# reference looks further back. The models keep the hyperparameters that were tuned at the study's own length.


# %%
def lengths_that_fit(data: Dataset, lengths: Sequence[int], H: int, anchors: int, method: Method) -> list[int]:
    fitting = []
    for L in lengths:
        try:
            *_, test = (sample_windows(split, L, H, max(2, anchors)) for split in (data.train, data.val, data.test))
            draw_anchors(len(test.past), max(2, anchors))
            Scorer(method, test.past, test.future, [0, 1])
            fitting.append(L)
        except InputError as error:
            print(f"L = {L} is left out on {data.name}: {str(error).partition(';')[0]}")
    return fitting


# %%
chosen, names = choose(study, systems, models)
if study.live:
    cases, wanted = [], LENGTHS[:3:2] if study.profile == "smoke" else LENGTHS
    for data in map(study.data.get, chosen):
        lengths = lengths_that_fit(data, wanted, s.H, s.anchors, study.method) or [s.L]
        cases += [(crop(data, max(lengths) - L), L) for L in lengths]
    trained = train_tuned(study, cases, names, "input length")
    tables = [score_runs(runs, data).assign(L=L) for (data, L), runs in zip(cases, trained, strict=True)]
    study.save_table("input_length", pd.concat(tables))

# %% tags=["figure"]
table = study.table("input_length")
fig = draw_sweep(table, "L", "input length L", study.reference)
study.save_figure(fig, "input_length", table, f"tuned at that L, trained at each · {diverged_note(table)}")

# %% [markdown]
# ## What it shows
#
# Intervals and verdicts are read as in [notebook 09](09_noise.ipynb).

# %%
report_sweep(table, "L")

# %% [markdown]
# Follow the thick grey line of the middle panel: it is the raw window's own alignment, which changes with $L$ though
# nothing is trained. An encoder whose untrained curve follows it weighs all steps alike, and one whose curve stays
# flat ignores the distant past. [Notebook 09d](09d_memory.ipynb) measures that memory.
#
# ## Your turn: another reference
#
# The longer a raw window is, the less it resembles its last state. Against a reference with a memory of its own, it
# should do best at that memory's length. Try `"future"`.

# %%
scorers = {
    kind: Scorer(replace(PAPER_METHOD, reference=kind), long.past, long.future, 80) for kind in ("state", "delay:32")
}
raw = pd.DataFrame({kind: {L: scorer(long.past[:, -L:]) for L in LENGTHS} for kind, scorer in scorers.items()})
raw.plot(marker="o", logx=True, xlabel="input length L", ylabel="alignment of the raw window", figsize=(5.5, 2.4))
assert raw.idxmax().tolist() == [min(LENGTHS), 32]
