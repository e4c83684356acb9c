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
#     - survey_flows
# ---

# %% [markdown]
# # 14c. Is alignment a cause?
#
# **If training is made to raise a model's alignment with the state, or to lower it, does the error follow?**
#
# Accurate models may align well without being accurate *because* they do. So here the runs of
# [notebook 14](14_survey.ipynb) are trained again, from the same weights and on the same batches, with one more term in
# the loss. It is built as you would build yours, from `ra.add_method` and `ra.score`.
#
# *From the published study. How far a term in the loss moves the alignment (sideways), and what that does to the error
# (up is worse).* [The answer in words](#The-answer) is at the end.
#
# ![The change in error against the change in alignment that a loss term brings](../../figures/intervention.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # the settings that you gave notebook 14, if any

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
from relalign.relative import Method
from relalign.stats import mean_interval, soft_whiten
from relalign.study import Study, plots
from relalign.study.answers import factor
from relalign.study.claims import FAILS, HOLDS, UNDECIDED
from relalign.study.reporting import diverged_note, say
from relalign.study.survey import (
    PREFIX,
    describe_survey,
    judge_sign,
    size_of,
    some_flows,
    surveyed_data,
    surveyed_jobs,
    train_by_flow,
)
from relalign.systems import Dataset
from relalign.training import Job, through_latent

study = Study(profile, out, changes, by_cosine=True, of_latents=True)  # whatever the study's metric and measurement
print(study.title)

# %% [markdown]
# ## Two scores to push
#
# A linear map can move the paper's score at no cost to the forecast ([notebook 08f](../claims/08f_score.ipynb)). So we
# also push a score that such a map hardly moves: the same, on whitened latents. A batch has too few rows to whiten
# every direction, so those with a variance below $\varepsilon$ stay faint:
#
# $$z \mapsto z\,(\operatorname{cov} z + \varepsilon I)^{-1/2}.$$

# %% tags=["setup"]
SCORES = {"plain": "the paper's score", "whitened": "the whitened score"}
METHOD_OF = {"plain": ra.add_method("pushed"), "whitened": ra.add_method("pushed_white", normalize=soft_whiten)}

# %% [markdown]
# ## Three terms
#
# With $\alpha$ the alignment of a batch's latents with its last states, the loss is
#
# $$\mathcal L = \text{MSE} + w\,\overline{\text{MSE}}\;\ell, \qquad \ell = 1 - \alpha \ \text{ to raise it}, \qquad
# \ell = \alpha \ \text{ to lower it}.$$
#
# The bar marks a value without a gradient, so that one weight, $w = 1$, serves flows whose errors differ a
# thousandfold. The control *shuffled* raises the alignment with the states of other windows of the batch: a term of the
# same form, with a target that means nothing.

# %%
TERMS = ("raise", "lower", "shuffled")


def pushed(model: nn.Module, past: Tensor, future: Tensor, *, term: str, method: Method, w: float = 1) -> Tensor:
    """The loss of the equation, for one of the `TERMS`."""
    state = past[:, -1]
    if term == "shuffled":
        state = state.roll(1, 0)  # a batch is in random order, so each window gets a stranger's state
    z = model.encode(past)
    # Where the forecast comes from the latent, the window need not be encoded twice.
    forecast = model.decode(model.dropout(z)) if through_latent(model) else model(past)
    alpha = ra.score(z, state, method=method)
    error = mse_loss(forecast, future)
    penalty = alpha if term == "lower" else 1 - alpha
    return error + w * error.detach() * penalty


def all_losses() -> dict[str, object]:
    """The plain loss, and each term on each score, under the names that the table gives them."""
    losses = {"mse": "mse"}
    for score, term in product(SCORES, TERMS):
        losses[f"{term}_{score}"] = partial(pushed, term=term, method=METHOD_OF[score])
    return losses


# %% [markdown]
# A small case: on Lorenz, the terms move a small MLP's alignment in the directions that they name.

# %%
lorenz = ra.load_system("lorenz", n=5)
brief = {"L": 16, "max_epochs": 2, "device": "cpu"}  # runs this short gain nothing from a GPU
alignment_under = {}
for name in ("lower_plain", "mse", "raise_plain"):
    run = ra.train("mlp", lorenz, loss=all_losses()[name], **brief)
    alignment_under[name] = float(ra.score(run.latents, run.scorer.past[:, -1]))
assert alignment_under["lower_plain"] < alignment_under["mse"] < alignment_under["raise_plain"]

# %% [markdown]
# ## The flows
#
# Every seventh flow of the catalogue is taken, if the survey kept it. If you named your flows, the first two are taken.
# The ESN has no loss, and is left out. As always, the validation MSE alone chooses the weights that are kept.


# %% tags=["result"]
def score_pushed(runs: list[Run]) -> pd.DataFrame:
    """A row for each run on one flow. The runs come in the order of `all_losses`, equally many for each."""
    table = pd.DataFrame([run.summary() | size_of(run.job) | {"run": run.key} for run in runs])
    loss_names = list(all_losses())
    table["loss"] = np.repeat(loss_names, len(runs) // len(loss_names))
    state = runs[0].scorer.past[:, -1].double()
    for score, method in METHOD_OF.items():
        table[score] = [float(ra.score(run.latents.double(), state, method=method)) for run in runs]
    return table


def make_intervention(
    survey: pd.DataFrame, survey_flows: pd.DataFrame, min_T: int = 500, max_flows: int | None = None
) -> pd.DataFrame:
    takes_a_loss = (survey.model != "esn") & (survey.loss != "own")
    if not takes_a_loss.any():
        raise InputError("no model of the survey trains on the study's loss; run notebook 14 with one, such as mlp")
    chosen = some_flows(survey[takes_a_loss], study.settings.flows, max_flows)

    def make_jobs(data: Dataset) -> list[Job]:
        jobs = []
        for loss in all_losses().values():
            jobs += surveyed_jobs(study, chosen, data, loss=loss)
        return jobs

    return pd.concat(train_by_flow(study, surveyed_data(chosen, survey_flows, min_T), make_jobs, score_pushed))


intervention = study.result("intervention", make_intervention, smoke={"min_T": 100, "max_flows": 1})
flow_names = intervention.system.drop_duplicates().str.removeprefix(PREFIX)
say(f"Each loss has {describe_survey(intervention)}: {', '.join(flow_names)}.")
say(f"{diverged_note(intervention, 'runs diverged')}; they and their twins under the other losses enter no mean.")

# %% [markdown]
# ## The rule
#
# A run is compared with its twin on the plain MSE, and a flow gives the mean over its models and seeds. First, a term
# must have moved its own score. Then alignment **causes** accuracy if raising it lowers the error, against the plain
# loss and against the shuffled control, and if lowering it raises the error against both. The eight intervals on errors
# are Bonferroni-corrected, and one that includes no change and lies within a factor of 1.5 "does not hold". In the
# table, `plain` is the paper's score, and "the plain loss" is the MSE alone.

# %% tags=["figure"]
ERROR_MARGIN = 1.5  # a factor


def change_by_flow(intervention: pd.DataFrame, column: str, loss: str, against: str = "mse") -> pd.Series:
    """For each flow, the mean difference between twins under two losses: in a score, or for "error" in log2 of it."""
    table = intervention.assign(error=np.log2(intervention.test_mse))
    table[column] = table[column].mask(table.diverged)
    twins = table.pivot(index=["system", "model", "seed"], columns="loss", values=column).dropna()
    return (twins[loss] - twins[against]).groupby("system").mean()


def effects(intervention: pd.DataFrame) -> pd.DataFrame:
    """For each score and term: whether the score moved as intended, and whether the error moved the other way."""
    sides = {"raise": ("above", "below"), "lower": ("below", "above")}  # of 0: for the score, and for the error
    rows = {}
    for score, term in product(SCORES, sides):
        loss = f"{term}_{score}"
        score_side, error_side = sides[term]

        score_change = change_by_flow(intervention, score, loss)
        outcome = judge_sign(mean_interval(score_change, tests=4), score_side, margin=0.05)
        rows[score, term, "its score, against the plain loss"] = {"rule": f"{score_side} 0"} | outcome

        for name, against in {"the plain loss": "mse", "shuffled": f"shuffled_{score}"}.items():
            error_change = change_by_flow(intervention, "error", loss, against)
            outcome = judge_sign(mean_interval(error_change, tests=8), error_side, margin=np.log2(ERROR_MARGIN))
            rows[score, term, f"log2 error, against {name}"] = {"rule": f"{error_side} 0"} | outcome
    return pd.DataFrame.from_dict(rows, orient="index")


# %% [markdown]
# If alignment were a cause, the points would run from the upper left to the lower right.

# %% tags=["figure"]
TERM_STYLES = {"raise": ("^", "#0072e2"), "lower": ("v", "#d55e00"), "shuffled": ("o", "0.45")}


def draw_term(ax: plt.Axes, intervention: pd.DataFrame, term: str, score: str) -> None:
    """A small point for each flow, and a large one for their mean, with its intervals."""
    marker, colour = TERM_STYLES[term]
    score_change = change_by_flow(intervention, score, f"{term}_{score}")
    log_error_change = change_by_flow(intervention, "error", f"{term}_{score}")
    ax.plot(score_change, 2**log_error_change, marker, color=colour, ms=4, mew=0, alpha=0.5)

    x, x_low, x_high = mean_interval(score_change, tests=4)
    y, y_low, y_high = np.exp2(mean_interval(log_error_change, tests=8))
    ax.plot(x, y, marker, color=colour, ms=9, mec="k", label=term, zorder=3)
    if len(score_change) >= 5:  # the intervals of fewer flows would fill the panel
        ax.add_artist(plt.Line2D([x_low, x_high], [y, y], color="k", lw=0.9))
        ax.add_artist(plt.Line2D([x, x], [y_low, y_high], color="k", lw=0.9))


def draw_intervention(intervention: pd.DataFrame) -> plt.Figure:
    figure, axes = plt.subplots(1, 2, figsize=(9.5, 4), sharey=True)
    for ax, (score, title), letter in zip(axes, SCORES.items(), "ab", strict=True):
        for term in TERM_STYLES:
            draw_term(ax, intervention, term, score)
        ax.axhspan(1 / ERROR_MARGIN, ERROR_MARGIN, color="0.94", lw=0, zorder=0)
        ax.axhline(1, color="0.3", lw=0.6)
        ax.axvline(0, color="0.3", lw=0.6)
        ax.set(title=f"({letter}) pushing {title}", xlabel=f"change in {title}, with the state")
    axes[0].set_yscale("log", base=2)
    axes[0].yaxis.set_major_formatter("{x:g}")
    axes[0].set_ylabel("test error, over that with the plain loss")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    plots.note(figure, f"{intervention.system.nunique()} flows and their mean · grey: a factor of {ERROR_MARGIN}")
    return figure


study.figure("intervention", draw_intervention)

# %% [markdown]
# ## What it shows


# %%
def conclusion(verdicts: pd.Series) -> str:
    """From the verdicts on one term: whether it moved its score, then those on the error."""
    on_the_score, *on_the_error = verdicts
    if on_the_score != HOLDS:
        return "not tested, since the score did not clearly move"
    if FAILS in on_the_error:
        return FAILS
    return UNDECIDED if UNDECIDED in on_the_error else HOLDS


judged = effects(intervention)
for (score, term), rows in judged.groupby(level=[0, 1], sort=False):
    effect = "lowers" if term == "raise" else "raises"
    print(f"To {term} {SCORES[score]} {effect} the error: {conclusion(rows.verdict)}.")
judged.round(2)

# %% [markdown]
# The shuffled term may itself change the error. Each window of a batch is also an anchor, so the term rewards latents
# that tell windows apart, whatever the target. That is why an effect counts only beyond the control's. Here is what the
# control itself does to the error.

# %%
for score, title in SCORES.items():
    mean, low, high = mean_interval(change_by_flow(intervention, "error", f"shuffled_{score}"))
    print(f"With {title}, log2 of the error changes by {mean:.2f} [{low:.2f}, {high:.2f}].")

# %% [markdown]
# A control that leaves the latent nearly where it was does not show what a strong constraint of any kind would cost. So
# a worse error under "lower" alone is weak evidence: look at whether "raise" makes it worse too. All of this is for one
# weight and one length of training.
#
# ## Your turn: another target
#
# Is it the future that a latent should align with? `ra.add_loss` gives this loss a name for `ra.train`. To put it
# through the whole test, let `pushed` take its target from `future`, and run with a profile.


# %%
def toward_the_future(model: nn.Module, past: Tensor, future: Tensor) -> Tensor:
    error = mse_loss(model(past), future)
    return error + error.detach() * (1 - ra.score(model.encode(past), future))


ra.add_loss("toward_the_future", toward_the_future)
scoring = {"method": "cosine", "reference": "future"}
usual = ra.train("mlp", lorenz, loss="mse", **brief, **scoring)
mine = ra.train("mlp", lorenz, loss="toward_the_future", **brief, **scoring)
assert mine.summary()["alignment_true"] > usual.summary()["alignment_true"]

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(intervention: pd.DataFrame) -> list[str]:
    judged = effects(intervention)

    def error_factor(loss: str) -> str:
        return factor(2 ** change_by_flow(intervention, "error", loss).mean())

    def moved(loss: str) -> str:
        return f"{change_by_flow(intervention, 'plain', loss).mean():+.2f}"

    verdicts = {conclusion(judged.verdict.xs(("plain", term), level=[0, 1])) for term in ("raise", "lower")}
    lead = "These runs cannot tell"
    if FAILS in verdicts:
        lead = "No"
    elif verdicts == {HOLDS}:
        lead = "Yes"
    return [
        f"{lead}: if alignment were a cause of accuracy, raising it would lower the error, and lowering it would raise "
        f"the error.",
        f"Raising it (by {moved('raise_plain')}) multiplies the error by {error_factor('raise_plain')}, and lowering "
        f"it (by {moved('lower_plain')}) by {error_factor('lower_plain')}.",
        f"For the whitened score, the two factors are {error_factor('raise_whitened')} and "
        f"{error_factor('lower_whitened')}.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [14d. The learning rate](14d_learning_rate.ipynb) — Does the survey's answer belong to the flows, or to the
# optimiser?
