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
# # 11. Your own latents
#
# **How aligned are my models, and could it be chance?**
#
# All that is needed is one array per model, with a row for each sample, in the same order. This notebook takes
# such arrays from the layers of ordinary torch modules and compares them, from Python and from the command line.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
files = []  # two or more of your own, such as ["a.npy", "b.csv"]; none compares the example

# %% tags=["setup"]
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from torch import nn

import relalign as ra
from relalign.study import plots

plots.use_style()

# %% [markdown]
# ## Latents from any layer
#
# A forward hook records what a layer puts out. `dict(model.named_modules())` lists the names of the layers.


# %%
def layer_output(model: nn.Module, layer: str, inputs: torch.Tensor, batch: int = 256) -> torch.Tensor:
    """(N, k): the flattened output of one layer for each of N inputs."""
    outputs, was_training = [], model.training

    def record(module: nn.Module, args: tuple, output: torch.Tensor | tuple) -> None:
        output = output[0] if isinstance(output, tuple) else output  # recurrent layers return a pair
        outputs.append(output.flatten(1).cpu().clone())

    with model.get_submodule(layer).register_forward_hook(record), torch.no_grad():
        model.eval()
        for chunk in inputs.split(batch):
            model(chunk)
    model.train(was_training)
    return torch.cat(outputs)


doubler = nn.Sequential(nn.Linear(1, 1, bias=False), nn.ReLU())
doubler[0].weight.data.fill_(2)
x = torch.tensor([[-1.0], [3.0]])
assert layer_output(doubler, "0", x).tolist() == [[-2], [6]]  # before the ReLU
assert layer_output(doubler, "1", x).tolist() == [[0], [6]]

# %% [markdown]
# Two untrained networks stand in for yours. Both see the same 600 Lorenz states, 30 from each of 20 trajectories.
# As a control, a third space comes from other trajectories, and so has nothing to do with them.

# %%
lorenz = ra.load_system("lorenz")
states, unrelated = (split[:, 200::10].flatten(0, 1) for split in (lorenz.test, lorenz.val))
trials = np.repeat(np.arange(20), 30)

torch.manual_seed(0)
narrow = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))
deep = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3))
spaces = {
    "narrow": layer_output(narrow, "1", states),
    "deep": layer_output(deep, "3", states),
    "control": layer_output(narrow, "1", unrelated),
}
print({name: tuple(z.shape) for name, z in spaces.items()})

# %% [markdown]
# ## Scores, intervals and p-values
#
# Rows of one trajectory resemble each other, so they are not 600 independent samples. `groups` tells `compare` which
# rows belong together. It then leaves out whole trajectories for the interval, and swaps whole trajectories for the
# p-value, the share of reorderings that score at least as high as the true order:
#
# $$p = \frac{1 + \#\{\text{reorderings that reach the score}\}}{1 + \#\{\text{reorderings}\}} .$$
#
# With `files` in the first cell, yours are compared from here on; their trials come from a column or an array's axis.

# %%
result = ra.compare({path: path for path in files}) if files else ra.compare(spaces, groups=trials)
print(*result.notes, sep="\n")
result.table.query("metric in ['cosine', 'cka']").round(3)

# %%
pairs = len(result.table) // result.table.metric.nunique()
fig, axes = plt.subplots(1, result.table.metric.nunique(), figsize=(10, 1.2 + 0.25 * pairs), sharex=True, sharey=True)
for ax, (metric, rows) in zip(axes, result.table.groupby("metric", sort=False), strict=True):
    ax.hlines(range(pairs), rows.low, rows.high)
    ax.plot(rows.score, range(pairs), "o")
    ax.axvline(0, color="0.7", lw=0.8)
    ax.set(title=metric, ylim=(pairs - 0.5, -0.5))
    ax.set_yticks(range(pairs), map(plots.label, rows.a + " and " + rows.b))
_ = fig.supxlabel("score with 95% interval", size=9)

# %% [markdown]
# Two things are worth carrying over to your own data. Networks that were never trained can align almost perfectly,
# because both are smooth functions of the same input: compare your trained models with their untrained selves. And
# unrelated spaces need not score 0, so read the p-value and the interval along with the score.
# [The page on statistics](../docs/statistics.md) defines the six metrics and says what each null assumes.
#
# ## From the command line
#
# The same comparison works on files, in any mix of formats ([this page](../docs/your-work.md) lists them).

# %%
with tempfile.TemporaryDirectory() as folder:
    np.save(Path(folder, "narrow.npy"), spaces["narrow"])
    pd.DataFrame(spaces["deep"].numpy()).add_prefix("unit").to_csv(Path(folder, "deep.csv"))
    pd.DataFrame({"trial": trials}).to_csv(Path(folder, "trials.csv"), index=False)
    command = "relalign compare narrow.npy deep.csv --groups trials.csv --metrics cosine --out results"
    printed = subprocess.check_output([sys.executable, "-m", *command.split()], cwd=folder, text=True)
    print("$", command)
    print(*printed.splitlines()[:3], "...", sep="\n")
    saved = pd.read_csv(Path(folder, "results", "alignment.csv"))
saved.round(3)

# %% [markdown]
# ## Your turn: the same information in another basis
#
# An invertible linear map loses nothing, yet it lowers the score. If you care about what a space contains and not
# about its geometry, set `whiten=True`.

# %%
mixed = {
    "states": states.double(),
    "mixed": states.double() @ torch.tensor([[1, 1, 1], [0, 0.1, 0], [0, 0, 0.1]]).double(),
}
for whiten in (False, True):
    table = ra.compare(mixed, groups=trials, metrics=["cosine"], whiten=whiten).table
    print(f"{'whitened' if whiten else 'as given'}: {table.score[0]:.2f}")
    assert (table.score[0] > 0.999) == whiten
