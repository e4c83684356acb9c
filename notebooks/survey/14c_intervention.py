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
#     - intervention
#     makes:
#     - intervention
#     name: 14c_intervention
#     needs:
#     - survey
# ---

# %% [markdown]
# # 14c. Is alignment a cause?
#
# **If training is made to raise a model's alignment with the state, or to lower it, does the error follow?**
#
# Accurate models may align well without being accurate *because* they do. So here the runs of
# [notebook 14](14_survey.ipynb) are trained again, from the same weights and on the same batches, with one more term in
# the loss. It is built as you would build yours, from `ra.add_method` and `ra.add_loss`.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from functools import partial
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import relalign as ra
from relalign.errors import InputError
from relalign.grid import Run
from relalign.stats import mean_interval, soft_whiten
from relalign.study import Study, survey
from relalign.study.claims import FAILS, HOLDS, UNDECIDED, Part
from relalign.study.reporting import diverged_note, say
from relalign.study.survey import ruled
from relalign.systems import Dataset
from relalign.training import Job, through_latent

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Two scores to push
#
# A linear map can move the paper's score at no cost to the forecast ([notebook 08f](../claims/08f_score.ipynb)). So we
# also push a score that such a map hardly moves: the same, on whitened latents. A batch has too few rows to whiten
# every direction, so those with a variance below $\varepsilon$ stay faint:
#
# $$z \mapsto z\,(\operatorname{cov} z + \varepsilon I)^{-1/2}.$$

# %%
METHODS = {"plain": ra.add_method("pushed"), "whitened": ra.add_method("pushed_white", normalize=soft_whiten)}

# %% [markdown]
# ## Three terms
#
# With $\alpha$ the alignment of a batch's latents with its last states, the loss is
#
# $$\mathcal L = \text{MSE} + w\,\overline{\text{MSE}}\;\ell, \qquad \ell = 1 - \alpha \ \text{ to raise it}, \qquad
# \ell = \alpha \ \text{ to lower it}.$$
#
# The bar marks a value without a gradient, so that one weight $w$ serves flows whose errors differ a thousandfold. The
# control *shuffled* raises the alignment with the states of other windows of the batch: a term of the same form, with a
# target that means nothing.

# %% tags=["setup"]
TERMS, SCORES = ("raise", "lower", "shuffled"), {"plain": "the paper's score", "whitened": "the whitened score"}


# %%
def pushed(model: nn.Module, past: Tensor, future: Tensor, *, term: str, method: object, w: float = 1) -> Tensor:
    state = past[:, -1].roll(1, 0) if term == "shuffled" else past[:, -1]  # a batch is in random order
    z = model.encode(past)
    forecast = model.decode(model.dropout(z)) if through_latent(model) else model(past)  # encodes once where it can
    alpha, error = ra.score(z, state, method=method), mse_loss(forecast, future)
    return error + w * error.detach() * (alpha if term == "lower" else 1 - alpha)


for score, term in product(SCORES, TERMS):
    ra.add_loss(f"{term}_{score}", partial(pushed, term=term, method=METHODS[score]))

# %% [markdown]
# A small case: on Lorenz, the terms move a small MLP's alignment in the directions that they name.

# %%
lorenz = ra.load_system("lorenz", n=5)
brief = {"L": 16, "max_epochs": 2, "device": "cpu"}  # runs this short gain nothing from a GPU
small = [ra.train("mlp", lorenz, loss=loss, **brief) for loss in ("lower_plain", "mse", "raise_plain")]
lowered, usual, raised = (float(ra.score(run.latents, run.scorer.past[:, -1])) for run in small)
assert lowered < usual < raised

# %% [markdown]
# ## The flows
#
# Every seventh flow of the catalogue is taken, if the survey kept it; of flows that were given by name, the first two.
# The ESN has no loss, and is left out. As always, the validation MSE alone chooses the weights that are kept.

# %%
LOSSES = ("mse", *(f"{term}_{score}" for score in SCORES for term in TERMS))


def plan(data: Dataset) -> list[Job]:
    jobs = {loss: survey.jobs_on(study, data, survey.choices_of(runs, data.name), loss=loss) for loss in LOSSES}
    return [job for own in jobs.values() for job in own if job.model in models]


def score_pushed(trained: list[Run]) -> pd.DataFrame:
    state = trained[0].scorer.past[:, -1].double()
    scores = {
        name: [float(ra.score(run.latents.double(), state, method=m)) for run in trained] for name, m in METHODS.items()
    }
    table = pd.DataFrame(run.summary() | survey.size_of(run.job) | {"run": run.key} for run in trained)
    return table.assign(loss=np.repeat(LOSSES, len(trained) // len(LOSSES)), **scores)


if survey.must_run(study, "intervention", changes):
    runs = study.table("survey")
    models = set(runs.model[(runs.model != "esn") & (runs.loss != "own")])
    if not models:
        raise InputError("no model of the survey trains on the study's loss; run notebook 14 with one, such as mlp")
    datasets = survey.some_flows(study, runs)
    study.save_table("intervention", pd.concat(survey.train_by_flow(study, datasets, plan, score_pushed)))

table = study.table("intervention")
say(f"{survey.describe_survey(table)}: {', '.join(table.system.unique()).replace('dysts:', '')}.")
say(f"{diverged_note(table, 'runs diverged')}; they and their twins under the other losses enter no mean.")

# %% [markdown]
# ## The rule
#
# A run is compared with its twin on the plain MSE, and a flow gives the mean over its models and seeds. First, a term
# must have moved its own score. Then alignment **causes** accuracy if raising it lowers the error, against the plain
# loss and against the shuffled control, and if lowering it raises the error against both. The eight intervals on
# errors hold together, and the margin is a factor of 1.5.


# %% tags=["figure"]
def paired(table: pd.DataFrame, column: str, loss: str, against: str = "mse") -> pd.Series:
    """By flow, model and seed: the difference in a score, or in log2 of the error."""
    values = table.assign(error=np.log2(table.test_mse))[column].mask(table.diverged)
    wide = values.set_axis(pd.MultiIndex.from_frame(table[["system", "model", "seed", "loss"]])).unstack().dropna()
    return wide[loss] - wide[against] if len(wide) else pd.Series(index=wide.index, dtype=float)


def effects(table: pd.DataFrame) -> pd.DataFrame:
    rows, margin = {}, np.log2(1.5)
    for score, (term, up, down) in product(SCORES, [("raise", "above", "below"), ("lower", "below", "above")]):
        contrasts = {"its score, against the plain loss": (score, "mse", Part("", len, **{up: 0}, margin=0.05), 4)}
        for name, against in {"the plain loss": "mse", "shuffled": f"shuffled_{score}"}.items():
            contrasts[f"log2 error, against {name}"] = "error", against, Part("", len, **{down: 0}, margin=margin), 8
        for name, (column, against, part, tests) in contrasts.items():
            values = paired(table, column, f"{term}_{score}", against).groupby("system").mean()
            rows[score, term, name] = {"rule": part.rule} | ruled(part, mean_interval(values, tests=tests))
    return pd.DataFrame.from_dict(rows, orient="index")


table, STYLES = (
    study.table("intervention"),
    {"raise": ("^", "#0072e2"), "lower": ("v", "#d55e00"), "shuffled": ("o", "0.45")},
)
fig, axes = plt.subplots(1, 2, figsize=(9.5, 4), sharey=True)
for ax, (score, title), letter in zip(axes, SCORES.items(), "ab", strict=True):
    for term, (shape, ink) in STYLES.items():
        x, y = (paired(table, column, f"{term}_{score}").groupby("system").mean() for column in (score, "error"))
        (mid_x, *span_x), (mid_y, *span_y) = mean_interval(x, tests=4), 2 ** np.array(mean_interval(y, tests=8))
        ax.plot(x, 2**y, shape, color=ink, ms=4, mew=0, alpha=0.5)
        ax.plot(mid_x, mid_y, shape, color=ink, ms=9, mec="k", label=term if letter == "a" else None, zorder=3)
        for line in [(span_x, [mid_y] * 2), ([mid_x] * 2, span_y)] * (len(x) >= 5):  # else they fill the panel
            ax.add_artist(plt.Line2D(*line, color="k", lw=0.9))
    ax.axhspan(1 / 1.5, 1.5, color="0.94", lw=0, zorder=0)
    ax.axhline(1, color="0.3", lw=0.6)
    ax.axvline(0, color="0.3", lw=0.6)
    ax.set(title=f"({letter}) pushing {title}", xlabel=f"change in {title}, with the state")
axes[0].set_yscale("log", base=2)
axes[0].yaxis.set_major_formatter("{x:g}")
axes[0].set_ylabel("test error, over that with the plain loss")
fig.legend(loc="outside upper center", ncols=3)
note = f"{table.system.nunique()} flows and their mean · grey: a factor of 1.5"
study.save_figure(fig, "intervention", table, note)

# %% [markdown]
# ## What it shows


# %%
def conclusion(verdicts: pd.Series) -> str:
    """From the verdicts on one term: whether it moved its score, then those on the error."""
    moved, *errors = verdicts
    if moved != HOLDS:
        return "not tested, since the score did not clearly move"
    return FAILS if FAILS in errors else UNDECIDED if UNDECIDED in errors else HOLDS


found = effects(table)
for (score, term), own in found.groupby(level=[0, 1], sort=False):
    print(
        f"To {term} {SCORES[score]} {'lowers' if term == 'raise' else 'raises'} the error: {conclusion(own.verdict)}."
    )
found.round(2)

# %% [markdown]
# The control need not be idle: each row is also an anchor, so the term rewards latents that tell windows apart,
# whatever the target. That is why an effect counts only beyond the control's. Here is what the control itself does to
# the error.

# %%
for score, name in SCORES.items():
    values = paired(table, "error", f"shuffled_{score}").groupby("system").mean()
    print("With {}, log2 of the error changes by {:.2f} [{:.2f}, {:.2f}].".format(name, *mean_interval(values)))

# %% [markdown]
# A control that leaves the latent nearly where it was does not show what a strong constraint of any kind would cost. So
# a worse error under "lower" alone is weak evidence: look at whether "raise" makes it worse too. All of this is for one
# weight and one length of training.
#
# ## Your turn: another target
#
# Is it the future that a latent should align with? This loss is ready for `ra.train`. To put it through the whole
# test, let `pushed` take its target from `future`, and run with a profile.


# %%
def toward_the_future(model: nn.Module, past: Tensor, future: Tensor) -> Tensor:
    error = mse_loss(model(past), future)
    return error + error.detach() * (1 - ra.score(model.encode(past), future))


ra.add_loss("toward_the_future", toward_the_future)
losses = ("mse", "toward_the_future")
scoring = {"method": "cosine", "reference": "future"}
usual, mine = (ra.train("mlp", lorenz, loss=loss, **brief, **scoring).summary() for loss in losses)
assert mine["alignment_true"] > usual["alignment_true"]
