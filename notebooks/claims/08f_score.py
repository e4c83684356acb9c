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
# so $g \circ \phi$ is as good an encoder as $\phi$. This notebook folds such maps around trained latents, and watches
# the score.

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
import torch
from torch import Tensor

import relalign as ra
from relalign._runtime.engine.workers import one_thread
from relalign.grid import Run
from relalign.relative import PAPER_METHOD, Scorer, reference, zscore
from relalign.stats import Ridge, whiten
from relalign.study import Study, plots
from relalign.study.claims import matchings
from relalign.study.final_runs import final_jobs
from relalign.study.latents import Latents
from relalign.study.reporting import say
from relalign.systems import Dataset, in_batches, sample_windows

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Three folds
#
# Let $W$ read a target $y$ from the z-scored latent, $y \approx zW$, and write $W = U \Sigma V^\top$. Then
#
# $$A = I + s\,U \Sigma U^\top$$
#
# is invertible, and for a large $s$ the features of $zA$ are mostly a rotated copy of $y$. The fold *toward* takes the
# true system as its target. The fold *away* takes what the latent holds beside it: the three main directions of the
# part that the true system does not explain. Both are fitted on validation windows. The third, *bent*, is not linear:
# it takes $\sinh 2z$ of each feature.

# %%
Fold = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]  # a map and its inverse


def regress(x: Tensor, y: Tensor, penalty: float = 1e-4) -> Tensor:
    return Ridge(x, y).weights(penalty)


def stretch(z: Tensor, y: Tensor, s: float = 30) -> Tensor:  # (N, k), (N, j) -> (k, k)
    U, sigma, _ = torch.linalg.svd(regress(z, y), full_matrices=False)
    return torch.eye(z.shape[1]) + s * U * sigma @ U.T


def folds(z: Tensor, true: Tensor) -> dict[str, Fold]:
    mean, std = z.mean(0), z.std(0) + 1e-12
    z, true = (z - mean) / std, zscore(true)
    rest = zscore(torch.linalg.svd(z - true @ regress(true, z), full_matrices=False).U[:, :3])

    def linear(A: Tensor) -> Fold:
        return lambda x: (x - mean) / std @ A, lambda x: torch.linalg.solve(A, x.T).T * std + mean

    bent = lambda x: torch.sinh(2 * (x - mean) / std), lambda x: torch.asinh(x) / 2 * std + mean
    same = lambda x: x, lambda x: x
    return {"none": same, "toward": linear(stretch(z, true)), "away": linear(stretch(z, rest)), "bent": bent}


# %% [markdown]
# *Whitening* gives every direction of a latent the same variance. It undoes any invertible linear map, up to a
# rotation that the score ignores, so the first two folds should not move a whitened score.


# %%
def fold_table(run: Run, scorer: Scorer, data: Dataset) -> pd.DataFrame:
    """Each fold's alignment on the test windows, and the largest change that it makes to a forecast."""
    model, c = run.model().double(), run.job.config
    val = sample_windows(data.val, c.L, c.H, run.job.windows // 2)
    true = reference(val.past, val.future, scorer.method.reference).double()
    z, rows = in_batches(model.encode, scorer.past.double()), []
    whiten_all = partial(whiten, tolerance=1e-10)  # these latents are float64, so faint directions are real
    whitened = replace(scorer.method, normalize=whiten_all, reference=lambda past, future: scorer.true)
    white = Scorer(whitened, scorer.past, None, scorer.anchors)
    decode = getattr(model, "decode", lambda z: z * np.nan)  # a whole model need not be cut at its latent
    for name, (there, back) in folds(in_batches(model.encode, val.past.double()), true).items():
        change = (in_batches(decode, back(there(z[::10]))) - in_batches(decode, z[::10])).abs().max()
        rows.append([name, scorer(there(z)), white(there(z)), float(change)])
    return pd.DataFrame(rows, columns=["fold", "alignment", "whitened", "forecast_change"])


# %% [markdown]
# A small case: the published MLP on Lorenz, in double precision.

# %%
mlp, lorenz = ra.pretrained("lorenz", "mlp"), ra.load_system("lorenz")
windows = sample_windows(lorenz.test, mlp.job.config.L, mlp.job.config.H)
small = fold_table(mlp, Scorer(PAPER_METHOD, windows.past, windows.future, 80), lorenz).set_index("fold")
assert small.forecast_change.max() < 1e-9 and np.ptp(small.whitened[:3]) < 1e-6
small[["alignment", "whitened"]].round(2)

# %% [markdown]
# ## Every run, and two controls
#
# The controls have learnt nothing: the same networks before training, and random linear projections of the window, as
# many as there are models. Beside their alignment, each pair of spaces is asked to match windows, as in
# [notebook 08](08_claims.ipynb): by relative embeddings, and by a rotation fitted on the same anchors.


# %%
def control_table(latents: Latents, scorer: Scorer, width: int) -> pd.DataFrame:
    rows, window = [], latents.past.reshape(len(latents.past), -1)
    for seed in sorted({seed for _, seed in latents.trained}):
        runs, rng = [run for run in latents.trained if run[1] == seed], np.random.default_rng(seed)
        kinds = {
            "trained": [latents.trained[run] for run in runs],
            "untrained": [latents.untrained[run] for run in runs],
            "random projections": [window @ rng.normal(size=(window.shape[1], width)) for _ in runs],
        }
        for kind, spaces in kinds.items():
            pairs = pd.DataFrame(matchings(spaces, scorer), columns=["relative", "rotated"], dtype=float)
            pairs["between"] = pd.Series(scorer.matrix(spaces)[np.triu_indices(len(spaces), 1)])
            rows.append({"spaces": kind, "seed": seed, "alignment": np.mean([*map(scorer, spaces)])} | {**pairs.mean()})
    return pd.DataFrame(rows, columns=["spaces", "seed", "alignment", "between", "relative", "rotated"])


if study.live:
    focus, columns = study.focus, ["fold", "alignment", "whitened", "forecast_change", "model", "seed"]
    latents, final = study.latents(focus), study.train(final_jobs(study, focus, *study.settings.models), "main study")
    with one_thread():
        scorer, kept = study.scorer(latents), [run for run in final if not run.diverged]
        tables = [fold_table(r, scorer, r.job.data).assign(model=r.job.model, seed=r.job.seed) for r in kept]
        study.save_table("folds", pd.concat(tables or [pd.DataFrame(columns=columns)]).assign(system=focus))
        study.save_table("score_controls", control_table(latents, scorer, study.settings.width).assign(system=focus))

# %% tags=["figure"]
STYLES = {"away": ("<", "away"), "bent": ("s", "bent"), "toward": (">", "toward"), "none": ("o", "as trained")}
folded, controls = (study.table(name).query("system == @study.focus") for name in ("folds", "score_controls"))
models, kinds = list(folded.model.unique()), list(controls.spaces.unique())
fig = plt.figure(figsize=(9.5, 3.2 + 0.26 * len(models)))
top, bottom = fig.subfigures(2, 1, height_ratios=[1.1 + 0.26 * len(models), 2.1])
axes = top.subplots(1, 2, sharey=True)
for ax, column, title in zip(axes, ["alignment", "whitened"], ["(a) the study's score", "(b) whitened"], strict=True):
    for y, model in enumerate(models):
        means, ink = folded[folded.model == model].groupby("fold")[column].mean(), plots.colour(model)
        ax.plot([means.min(), means.max()], [y, y], color=ink, lw=2, alpha=0.45)
        for fold, (shape, _) in STYLES.items():
            ax.plot(means[fold], y, shape, color=ink, mfc=ink if fold == "none" else "w", ms=6)
    ax.set(title=title, xlabel=f"alignment with {study.reference}", xlim=(min([0, *folded[column]]), 1.02))
    ax.set_yticks(range(len(models)), map(plots.label, models))
axes[0].invert_yaxis()
keys = [plots.key(name, marker=shape, mfc="0.3" if shape == "o" else "w") for shape, name in STYLES.values()]
top.legend(handles=keys, loc="outside upper center", ncols=4)

axes = bottom.subplots(1, 3, sharey=True)
place = controls.spaces.map(kinds.index)
axes[0].plot(controls.alignment, place, "o", color="0.3", alpha=0.6)
axes[1].plot(controls.between, place, "o", color="0.3", alpha=0.6)
for shift, column, name in [(-0.15, "relative", "relative embedding"), (0.15, "rotated", "fitted rotation")]:
    axes[2].plot(100 * (1 - controls[column]), place + shift, "o", alpha=0.7, label=name)
axes[0].set(title="(c) the controls", xlabel=f"alignment with {study.reference}", ylim=(len(kinds) - 0.5, -0.5))
axes[0].set_yticks(range(len(kinds)), kinds)
axes[1].set(title="(d)", xlabel="alignment with each other")
axes[2].set(title="(e)", xlabel="mismatched windows (%)", xlim=(0, None))
axes[2].legend(fontsize=8, loc="lower right", handletextpad=0, frameon=True, facecolor="0.95")
study.save_figure(fig, "score", folded, f"{plots.label(study.focus)} · (a), (b): means over seeds · (c)-(e): each seed")

# %% [markdown]
# ## What it shows

# %%
means = folded.groupby([folded.model.map(ra.models.family), "fold"], sort=False)[["alignment", "whitened"]].mean()
print(f"No fold changes a forecast by more than {folded.forecast_change.max():.0e}.")
for name, own in means.groupby(level=0, sort=False):
    plain, white = own.droplevel(0).alignment, own.droplevel(0).whitened
    say(
        f"{name}: the score of {plain['none']:.2f} can be moved from {plain.min():.2f} to {plain.max():.2f}.",
        f"Whitened it is {white['none']:.2f}; the linear folds move that by {np.ptp(white.drop('bent')):.2f},",
        f"and bending by {abs(white['bent'] - white['none']):.2f}.",
    )
better = (controls.rotated > controls.relative).groupby(controls.spaces, sort=False).agg(["sum", "size"])
for name, own in controls.groupby("spaces", sort=False):
    say(
        f"{name}: {own.alignment.mean():.2f} with {study.reference}, {own.between.mean():.2f} with each other;",
        f"the rotation matches windows better in {better['sum'][name]} of {better['size'][name]} seeds.",
    )

# %% [markdown]
# The score measures which directions of a latent happen to have the most variance, and forecasting does not fix
# those. Two models that differ in it may compute the same thing, so a difference between families that is small beside
# the range in (a) is a habit of their parametrisation. Whitening removes the linear part of that freedom, at a price:
# it counts faint directions as much as strong ones, so the score falls as a latent grows wider.
#
# ## Your turn: how hard must one pull?
#
# The stretch $s$ above is 30. Here are milder ones, fitted and scored on the small case's windows.

# %%
z, scorer = zscore(mlp.latents.double()), Scorer(PAPER_METHOD, windows.past, windows.future, 80)
for s in (0, 1, 3, 10):
    print(f"s = {s}: alignment {scorer(z @ stretch(z, zscore(scorer.true.double()), s)):.2f}")
