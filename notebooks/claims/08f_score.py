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
#     - score
#     makes:
#     - folds
#     - score_controls
#     name: 08f_score
#     needs:
#     - runs
#     - tuning
# ---

# %% [markdown]
# # 8f. What does the score measure?
#
# **If two models forecast exactly alike, must they get the same alignment?**
#
# A latent is only defined up to what the decoder can undo. For any invertible map $g$,
#
# $$\psi(\mathcal P(\phi(x))) = \psi\big(\mathcal P(g^{-1}(\,g(\phi(x))\,))\big),$$
#
# so $g \circ \phi$ is as good an encoder as $\phi$. We call such a reparametrisation a *fold*, since $g$ could be
# folded into the encoder and its inverse into the rest. This notebook folds trained latents, and watches the score.
#
# *From the published study. In (a), each line spans the scores that one trained model can be given without changing its
# forecasts.* [The answer in words](#The-answer) is at the end.
#
# ![The range over which each model's score can be moved, and two controls](../../figures/score.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from matplotlib.figure import SubFigure
from torch import Tensor, nn

import relalign as ra
from relalign.grid import Run
from relalign.models import family
from relalign.relative import PAPER_METHOD, Scorer, reference, zscore
from relalign.stats import Ridge, whiten
from relalign.study import Study, plots
from relalign.study.answers import one_system
from relalign.study.claims import matchings
from relalign.study.final_runs import final_jobs
from relalign.study.latents import Latents
from relalign.study.reporting import say
from relalign.systems import Dataset, in_batches, sample_windows

study = Study(profile, out, changes, by_cosine=True, of_latents=True)  # whatever the study's metric and measurement
print(study)

# %% [markdown]
# ## Three folds
#
# Let $W$ read a target $y$ from the z-scored latent, $y \approx zW$, and write $W = U \Sigma V^\top$. Then
#
# $$A = I + s\,U \Sigma U^\top$$
#
# is invertible, and for a large $s$ the features of $zA$ are mostly a rotated copy of $y$.


# %%
def regress(x: Tensor, y: Tensor) -> Tensor:  # (N, k), (N, j) -> (k, j)
    return Ridge(x, y).weights(1e-4)


def stretch(z: Tensor, y: Tensor, s: float = 30) -> Tensor:  # (N, k), (N, j) -> (k, k)
    U, sigma, _ = torch.linalg.svd(regress(z, y), full_matrices=False)
    return torch.eye(z.shape[1]) + s * U * sigma @ U.T


# %% [markdown]
# The fold *toward* takes the true system as its target. The fold *away* takes what the latent holds beside it: the
# three main directions of the part that the true system does not explain. Both are fitted on validation windows. The
# third, *bent*, is not linear: it takes $\sinh 2z$ of each feature.


# %%
def fit_folds(z: Tensor, true: Tensor) -> dict[str, tuple[Callable, Callable]]:
    """Each fold by name, as a map and its inverse."""
    mean = z.mean(0)
    std = z.std(0) + 1e-12
    scaled = (z - mean) / std
    true = zscore(true)
    unexplained = scaled - true @ regress(true, scaled)
    main_directions = zscore(torch.linalg.svd(unexplained, full_matrices=False).U[:, :3])

    def linear_fold(A: Tensor) -> tuple[Callable, Callable]:
        def multiply(x: Tensor) -> Tensor:
            return (x - mean) / std @ A

        def divide(x: Tensor) -> Tensor:
            return torch.linalg.solve(A, x.T).T * std + mean  # A is symmetric

        return multiply, divide

    def bend(x: Tensor) -> Tensor:
        return torch.sinh(2 * (x - mean) / std)

    def unbend(x: Tensor) -> Tensor:
        return torch.asinh(x) / 2 * std + mean

    return {
        "none": (nn.Identity(), nn.Identity()),
        "toward": linear_fold(stretch(scaled, true)),
        "away": linear_fold(stretch(scaled, main_directions)),
        "bent": (bend, unbend),
    }


# %% [markdown]
# *Whitening* gives every direction of a latent the same variance. It undoes any invertible linear map, up to a
# rotation that the score ignores, so the first two folds should not move a whitened score.


# %%
def forecast_change(model: nn.Module, z: Tensor, restored: Tensor) -> float:
    """The largest difference between the forecasts from two latents. NaN for a model that cannot start from one."""
    if not hasattr(model, "decode"):
        return np.nan
    return float((in_batches(model.decode, restored) - in_batches(model.decode, z)).abs().max())


def fold_table(run: Run, scorer: Scorer, data: Dataset) -> pd.DataFrame:
    """Each fold's alignment on the test windows, and the largest change that it makes to a forecast."""
    model = run.model().double()
    config = run.job.config
    val = sample_windows(data.val, config.L, config.H, run.job.windows // 2)
    val_latents = in_batches(model.encode, val.past.double())
    val_reference = reference(val.past, val.future, scorer.method.reference).double()

    whiten_all = partial(whiten, tolerance=1e-10)  # these latents are float64, so faint directions are real
    whitened_method = replace(scorer.method, normalize=whiten_all, reference=lambda past, future: scorer.true)
    whitened_scorer = Scorer(whitened_method, scorer.past, None, scorer.anchors)

    z = in_batches(model.encode, scorer.past.double())
    every_tenth = z[::10]
    rows = []
    for name, (fold, unfold) in fit_folds(val_latents, val_reference).items():
        change = forecast_change(model, every_tenth, unfold(fold(every_tenth)))
        rows.append([name, scorer(fold(z)), whitened_scorer(fold(z)), change])
    return pd.DataFrame(rows, columns=["fold", "alignment", "whitened", "forecast_change"])


# %% [markdown]
# A small case: the published MLP on Lorenz, in double precision.

# %%
mlp = ra.pretrained("lorenz", "mlp")
lorenz = ra.load_system("lorenz")
windows = sample_windows(lorenz.test, mlp.job.config.L, mlp.job.config.H)
mlp_scorer = Scorer(PAPER_METHOD, windows.past, windows.future, anchors=80)

mlp_folds = fold_table(mlp, mlp_scorer, lorenz).set_index("fold")
assert mlp_folds.forecast_change.max() < 1e-9
assert np.ptp(mlp_folds.whitened.drop("bent")) < 1e-6
mlp_folds[["alignment", "whitened"]].round(2)

# %% [markdown]
# ## Every run on one system


# %% tags=["result"]
def stored_runs(runs: pd.DataFrame, tuning: pd.DataFrame) -> list[Run]:
    """The final runs on the system in focus. They come from the store, so nothing is trained."""
    return study.train(final_jobs(study, runs, tuning, study.focus), "main study")


def make_folds(runs: pd.DataFrame, tuning: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for run in stored_runs(runs, tuning):
        if not run.diverged:
            table = fold_table(run, run.scorer, run.job.data)
            rows += table.assign(model=run.job.model, seed=run.job.seed).to_dict("records")
    columns = ["fold", "alignment", "whitened", "forecast_change", "model", "seed"]
    return pd.DataFrame(rows, columns=columns).assign(system=study.focus)


folds = study.result("folds", make_folds)

# %% [markdown]
# ## Two controls
#
# The controls have learnt nothing: the same networks before training, and random linear projections of the window, as
# many as there are models. Beside their alignment, each pair of spaces is asked to match windows, as in
# [notebook 08](08_claims.ipynb): by relative embeddings, and by a rotation fitted on the same anchors.


# %% tags=["result"]
def score_spaces(spaces: list[np.ndarray], scorer: Scorer) -> dict[str, float]:
    """The mean alignment of some spaces with the true system and with each other, and their mean matching."""
    pair_scores = scorer.matrix(spaces)[np.triu_indices(len(spaces), 1)]
    pair_matchings = pd.DataFrame(matchings(spaces, scorer), columns=["relative", "rotated"], dtype=float)
    return {
        "alignment": np.mean([scorer(z) for z in spaces]),
        "between": pd.Series(pair_scores).mean(),
        "relative": pair_matchings.relative.mean(),
        "rotated": pair_matchings.rotated.mean(),
    }


def make_score_controls(runs: pd.DataFrame, tuning: pd.DataFrame) -> pd.DataFrame:
    in_focus = Latents.of(stored_runs(runs, tuning))  # the table `latents` may hold another measurement
    scorer = study.scorer(in_focus)
    flat_windows = in_focus.past.reshape(len(in_focus.past), -1)  # (N, L d)
    projection_shape = (flat_windows.shape[1], study.settings.width)

    rows = []
    for seed in sorted({seed for _, seed in in_focus.trained}):
        models = [model for model, run_seed in in_focus.trained if run_seed == seed]
        rng = np.random.default_rng(seed)
        spaces_by_kind = {
            "trained": [in_focus.trained[model, seed] for model in models],
            "untrained": [in_focus.untrained[model, seed] for model in models],
            "random projections": [flat_windows @ rng.normal(size=projection_shape) for _ in models],
        }
        for kind, spaces in spaces_by_kind.items():
            rows.append({"spaces": kind, "seed": seed} | score_spaces(spaces, scorer))
    columns = ["spaces", "seed", "alignment", "between", "relative", "rotated"]
    return pd.DataFrame(rows, columns=columns).assign(system=study.focus)


score_controls = study.result("score_controls", make_score_controls)

# %% [markdown]
# The figure has the folds above, with a line over the range that they span, and the controls below.

# %% tags=["figure"]
FOLD_MARKERS = {"away": "<", "bent": "s", "toward": ">", "none": "o"}


def draw_folds(subfigure: SubFigure, folds: pd.DataFrame) -> None:
    models = list(folds.model.unique())
    titles = {"alignment": "(a) the alignment", "whitened": "(b) whitened"}
    axes = subfigure.subplots(1, 2, sharey=True)
    for ax, (column, title) in zip(axes, titles.items(), strict=True):
        for y, model in enumerate(models):
            means = folds[folds.model == model].groupby("fold")[column].mean()
            colour = plots.colour(model)
            ax.plot([means.min(), means.max()], [y, y], color=colour, lw=2, alpha=0.45)
            for fold, marker in FOLD_MARKERS.items():
                ax.plot(means[fold], y, marker, color=colour, mfc=colour if fold == "none" else "w", ms=6)
        lowest = min([0, *folds[column]])
        ax.set(title=title, xlabel=f"alignment with {study.reference_name()}", xlim=(lowest, 1.02))
        ax.set_yticks(range(len(models)), [plots.label(model) for model in models])
    axes[0].invert_yaxis()

    keys = [plots.key(fold, marker=FOLD_MARKERS[fold], mfc="w") for fold in ("away", "bent", "toward")]
    keys.append(plots.key("as trained", marker=FOLD_MARKERS["none"]))
    subfigure.legend(handles=keys, loc="outside upper center", ncols=4)


# %% tags=["figure"]
def draw_score_controls(subfigure: SubFigure, controls: pd.DataFrame) -> None:
    with_truth, with_each_other, mismatched = subfigure.subplots(1, 3, sharey=True)
    points = {"y": "spaces", "orient": "h", "jitter": False, "alpha": 0.7}
    sns.stripplot(controls, x="alignment", color="0.3", ax=with_truth, **points)
    with_truth.set(title="(c) the controls", xlabel=f"alignment with {study.reference_name()}", ylabel="")
    sns.stripplot(controls, x="between", color="0.3", ax=with_each_other, **points)
    with_each_other.set(title="(d)", xlabel="alignment with each other")

    named = controls.rename(columns={"relative": "relative embedding", "rotated": "fitted rotation"})
    matching = named.melt("spaces", ["relative embedding", "fitted rotation"], var_name="matched by")
    matching["mismatch"] = 100 * (1 - matching.value)
    sns.stripplot(matching, x="mismatch", hue="matched by", dodge=True, ax=mismatched, **points)
    mismatched.set(title="(e)", xlabel="mismatched windows (%)", xlim=(0, None))
    if matching.mismatch.notna().any():  # a single model has no pair
        mismatched.legend(fontsize=8, handletextpad=0, frameon=True, facecolor="0.95")


def draw_score(folds: pd.DataFrame, score_controls: pd.DataFrame) -> plt.Figure:
    folds = folds[folds.system == study.focus]
    folds_height = 1.1 + 0.26 * folds.model.nunique()
    figure = plt.figure(figsize=(9.5, folds_height + 2.1))
    top, bottom = figure.subfigures(2, 1, height_ratios=[folds_height, 2.1])
    draw_folds(top, folds)
    draw_score_controls(bottom, score_controls[score_controls.system == study.focus])
    plots.note(figure, f"{plots.label(study.focus)} · (a), (b): means over seeds · (c)-(e): each seed")
    return figure


study.figure("score", draw_score)

# %% [markdown]
# ## What it shows

# %%
folded = folds[folds.system == study.focus]
print(f"No fold changes a forecast by more than {folded.forecast_change.max():.0e}.")
for name, rows in folded.groupby(folded.model.map(family), sort=False):
    plain = rows.groupby("fold").alignment.mean()
    whitened = rows.groupby("fold").whitened.mean()
    say(
        f"The {name} family: its mean score of {plain['none']:.2f}",
        f"can be moved from {plain.min():.2f} to {plain.max():.2f}.",
        f"Whitened it is {whitened['none']:.2f}; the linear folds move that by {np.ptp(whitened.drop('bent')):.2f},",
        f"and bending by {abs(whitened['bent'] - whitened['none']):.2f}.",
    )

for kind, rows in score_controls[score_controls.system == study.focus].groupby("spaces", sort=False):
    say(
        f"{kind}: {rows.alignment.mean():.2f} with {study.reference_name()},",
        f"{rows.between.mean():.2f} with each other;",
        f"the rotation matches windows better in {(rows.rotated > rows.relative).sum()} of {len(rows)} seeds.",
    )

# %% [markdown]
# The score measures which directions of a latent happen to have the most variance, and forecasting does not fix
# those. Two models that differ in it may compute the same thing, so a difference between families that is small beside
# the range in (a) is a habit of their parametrisation. Whitening removes the linear part of that freedom, at a price:
# it counts faint directions as much as strong ones, so a wide latent scores low with a state of few dimensions.
#
# ## Your turn: how hard must one pull?
#
# The stretch $s$ above is 30. Here are milder ones, fitted and scored on the small case's windows.

# %%
z = zscore(ra.measure(mlp.model(), windows.past, "latent").double())
target = zscore(mlp_scorer.true.double())
assert abs(mlp_scorer(z) - mlp_folds.alignment["none"]) < 1e-3

for s in (0, 1, 3, 10):
    print(f"s = {s}: alignment {mlp_scorer(z @ stretch(z, target, s)):.2f}")

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(folds: pd.DataFrame, score_controls: pd.DataFrame) -> list[str]:
    system, folds = one_system(folds, study.focus)
    scores = folds.groupby("fold").alignment.mean()
    _, controls = one_system(score_controls, study.focus)
    between = controls.groupby("spaces").between.mean().reindex(["trained", "untrained", "random projections"])
    needs_no_learning = between.drop("trained").max() >= between["trained"]
    lead = "Nor does a high score need learning" if needs_no_learning else "Learning does add to the score"
    return [
        f"No: on {system}, rewriting the latents in ways that change no forecast moves the models' mean "
        f"{study.score_name} with {study.reference_name()} from {scores.get('none', np.nan):.2f} to as little as "
        f"{scores.min():.2f} and as much as {scores.max():.2f}.",
        f"{lead}: trained models score {between['trained']:.2f} with each other, untrained ones "
        f"{between['untrained']:.2f}, and random projections of the window {between['random projections']:.2f}.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [8h. Choices](08h_choices.ipynb) — Which verdicts hold however they are asked?
