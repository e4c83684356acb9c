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
#     name: 11_your_latents
#     settings: []
# ---

# %% [markdown]
# # 11. Your own latents
#
# **How aligned are my models, and is one closer than another?**
#
# All that is needed is one array per model, with a row for each sample, in the same order. Put your files into `files`
# below and run all: the notebook ends in a figure and a table for a paper. It takes a list, `["a.npy", "b.csv"]`, or a
# pattern, `"latents/*.npy"`, or names with a file or with seeds: `{"gru": "gru_*.npy", "mlp": ["m0.csv", "m1.csv"]}`.
# A path starts from this notebook's folder, from notebooks/ or from the repository. An array is taken as it is; a table
# may have columns of ids, times and trials, or a column of vectors
# ([the manual](../../docs/your-work.md#what-is-read)).
#
# [The answer](#The-answer) is at the end.

# %% tags=["parameters"]
profile = None  # with your own files, it only names the folder that is written to
out = None  # where compare/ is written; None means runs/<profile>, or without a profile, runs/
changes = {}  # this notebook has no settings
files = []  # two or more of your own; none compares the example

# %% tags=["setup"]
import numpy as np
import pandas as pd
import torch
from torch import Tensor

import relalign as ra
from relalign.errors import InputError
from relalign.study import plots
from relalign.study.answers import conclude
from relalign.study.paths import find_matches, find_source, output_folder
from relalign.toolkit.sources import read_spaces

if changes:
    raise InputError(f"this notebook has no setting {next(iter(changes))}; leave changes empty, and edit its cells")
plots.use_style()
METRICS = ["cosine", "cka", "knn"]  # or any of rank, top1, rsa, procrustes and dsa

# %% [markdown]
# ## Latents from every layer
#
# `ra.layers(model, x)` gives the output of each layer of any torch module, with a row for each input. Here two
# published forecasters see the same 400 windows of Lorenz, 20 from each of 20 trajectories.
#
# For a Hugging Face model, pass the tokenizer's output as `x`: each layer is then averaged over the real tokens, so
# that padding does not count. `blocks=True` gives whole blocks in place of their parts.


# %%
def twenty_windows_each(trajectories: Tensor, L: int) -> Tensor:
    """(n, T, d) -> (20 n, L, d): windows that start 15 steps apart."""
    windows = trajectories.unfold(1, L, 15)[:, :20]  # (n, 20, d, L)
    return windows.flatten(0, 1).mT.double()


mlp = ra.pretrained("lorenz", "mlp")
gru = ra.pretrained("lorenz", "gru")
lorenz = ra.load_system("lorenz")
past = twenty_windows_each(lorenz.test, mlp.job.config.L)
trials = np.repeat(np.arange(20), 20)  # the trajectory of each window

mlp_layers = ra.layers(mlp.model().double(), past)
gru_layers = ra.layers(gru.model().double(), past)
assert torch.allclose(mlp_layers["propagator"], mlp.model().double().encode(past))
print(f"{len(mlp_layers)} layers of the MLP and {len(gru_layers)} calls in the GRU:", *list(gru_layers)[:5], "...")

# %% [markdown]
# `against=` scores only the pairs across two sets, and `resamples=0` skips the intervals and p-values. The GRU's cell
# is called once for each step of the forecast; a few of its calls are enough. The MLP's layers run down, the GRU's
# across.

# %%
every_tenth_call = {name: z for name, z in gru_layers.items() if "#" not in name or name.endswith("0")}
by_layer = ra.compare(mlp_layers, against=every_tenth_call, metrics=["cosine", "cka"], resamples=0)
by_layer.plot()

# %% [markdown]
# ## The spaces
#
# A space is an array or a file, or a dict of them for several seeds of one model. In the example, three untrained
# encoders with five seeds each stand in for yours. A control comes from other trajectories, and so has nothing to do
# with them.


# %%
def read_all(paths: str | list) -> dict:
    """The files of a list, or those that match a pattern, by their names."""
    if isinstance(paths, list | tuple):
        return dict(read_spaces(find_source(path) for path in paths))
    return dict(read_spaces(find_matches(paths)))


@torch.no_grad()
def untrained_seeds(model: str, windows: Tensor) -> dict[int, Tensor]:
    _, L, d = windows.shape
    sizes = {"L": L} if model == "gru" else {"L": L, "width": 16}  # a GRU is as wide as its latent
    latents = {}
    for seed in range(5):
        encoder = ra.make_model(model, d, seed=seed, **sizes).double().eval()
        latents[seed] = encoder.encode(windows)
    return latents


if not files:
    spaces = {model: untrained_seeds(model, past) for model in ("mlp", "gru", "transformer")}
    spaces["control"] = untrained_seeds("mlp", twenty_windows_each(lorenz.val, mlp.job.config.L))
elif isinstance(files, dict):
    spaces = {name: read_all(paths) for name, paths in files.items()}
else:
    spaces = read_all(files)
print(*spaces, sep=", ")

# %% [markdown]
# ## Scores, intervals and p-values
#
# Rows of one trajectory resemble each other, so they are not independent samples. `groups` tells `compare` which rows
# belong together. It then leaves out whole trajectories for the interval, and swaps whole trajectories for the p-value,
# the share of reorderings that score at least as high as the true order:
#
# $$p = \frac{1 + \#\{\text{reorderings that reach the score}\}}{1 + \#\{\text{reorderings}\}} .$$
#
# It stops early once ten reorderings have reached the score, so a large p-value is a rough one. Where your data allow
# no valid test, as when both spaces drift, the p-value and the interval are NaN. The column `null` names the reason,
# and the notes say what to do about it.

# %%
result = ra.compare(spaces, groups=None if files else trials, metrics=METRICS)
result

# %% [markdown]
# Networks that were never trained can align well, because all are smooth functions of the same input: compare your
# trained models with their untrained selves. And unrelated spaces need not score 0, so read the interval too.
# [The page on statistics](../../docs/statistics.md) defines the metrics and says what each null assumes.
#
# ## Is one closer than another?
#
# That p only says that two spaces are related, which models of the same data always are. And two intervals may overlap
# although one score is the higher on every trajectory. `closer` takes the difference within each fold of trajectories
# and each seed,
#
# $$\Delta = \text{score}(a, b) - \text{score}(a, c),$$
#
# and its p-value is small if $\Delta$ is clearly above 0, and near 1 if it is clearly below. Put your own three
# names into the cell, and choose them before you see the scores.

# %%
if len(spaces) > 2:
    a, b, c = list(spaces)[:3]
    print(f"Is {a} closer to {b} than to {c}?")
    print(result.closer(a, b, than=c).round(3).to_string(index=False))

# %% [markdown]
# ## What carries a score
#
# One large column can make a score on its own. Here two unrelated spaces are saved with the same scattered ids. In a
# table, the name shows that these are no features. An array is always data, so `compare` checks what its score rests
# on: it notes a column or a few rows that carry it, and refuses a column that is the same bookkeeping in both. Its
# message counts columns from 1, and the argument `ids` from 0.

# %%
rng = np.random.default_rng(0)
image_id = rng.choice(10**6, size=300, replace=False)
unrelated = {name: pd.DataFrame(rng.normal(size=(300, 4))).assign(image_id=image_id) for name in "ab"}
print(ra.compare(unrelated, metrics="cka", resamples=0), end="\n\n")

try:
    ra.compare({name: frame.to_numpy() for name, frame in unrelated.items()})
except InputError as refusal:
    print(f"As arrays: {refusal}")

# %% [markdown]
# ## Your turn: the same information in another basis
#
# An invertible linear map loses nothing, yet it lowers the score. If you care about what a space contains and not
# about its geometry, set `whiten=True`, here or above.

# %%
states = past[:, -1]
shear = torch.tensor([[1, 1, 1], [0, 0.1, 0], [0, 0, 0.1]]).double()
two_bases = {"states": states, "sheared": states @ shear}
for whiten in (False, True):
    score = ra.compare(two_bases, metrics="cosine", whiten=whiten, resamples=0).table.score.item()
    print(f"{'whitened' if whiten else 'as given'}: {score:.2f}")
    assert (score > 0.999) == whiten

# %% [markdown]
# ## For the paper
#
# A vector figure, and a table for LaTeX's `booktabs` (and `longtable`, if it is long). With your own files both are
# saved, as `relalign compare a.npy b.csv` would save them.

# %%
figure = result.plot()
table = result.to_latex(METRICS[:1])
if files:
    folder = output_folder(profile, out) / "compare"
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "alignment.pdf", bbox_inches="tight")
    (folder / "alignment.tex").write_text(table, encoding="utf-8")
    print(f"Wrote alignment.pdf and alignment.tex to {folder}")
print(table)
figure

# %% [markdown]
# ## The answer

# %% tags=["answer"]
by_first_metric = result.table[result.table.metric == METRICS[0]].sort_values("score")
lowest, highest = by_first_metric.iloc[0], by_first_metric.iloc[-1]
related_count = (by_first_metric.p_value < 0.05).sum()
whose = "your spaces" if files else "the example's untrained encoders and its unrelated control"
sentences = [
    f"Among {whose}, the {METRICS[0]} score is highest for {highest.a} and {highest.b} ({highest.score:z.2f}), and "
    f"lowest for {lowest.a} and {lowest.b} ({lowest.score:z.2f}).",
    f"For {related_count} of {len(by_first_metric)} pairs, it is higher than chance would give (p < 0.05).",
]
if len(spaces) > 2:
    gap = result.closer(a, b, than=c).set_index("metric").loc[METRICS[0]]
    nearer, further = (b, c) if gap.difference > 0 else (c, b)
    how_surely = "clearly" if gap.low > 0 or gap.high < 0 else "not clearly"
    sentences.append(
        f"By that score, {a} is {how_surely} closer to {nearer} than to {further}: the difference is "
        f"{abs(gap.difference):.2f}, judged by its two-sided interval."
    )
conclude(sentences)

# %% [markdown]
# **Next:** [12. Your own recordings](12_your_recordings.ipynb) — Do forecasters agree about a signal whose equations
# nobody knows?
