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
#     - memory
#     - memory_heatmap
#     makes:
#     - memory
#     - memory_lags
#     - memory_pairs
#     name: 09d_memory
#     needs:
#     - runs
# ---

# %% [markdown]
# # 9d. Memory
#
# **Do the families differ mostly in how much of the window they keep?**
#
# An encoder that attends to the last few steps will resemble the last state, and one that weighs all steps alike will
# resemble the raw window, whatever either has learnt. That alone could explain the heatmap of
# [notebook 05](../05_alignment.ipynb). With a profile, this reads the runs of [notebook 03](../03_training.ipynb).

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means all, since none is trained again

# %% tags=["setup"]
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import relalign as ra
from relalign.grid import Run
from relalign.models import family
from relalign.relative import PAPER_METHOD, Scorer, alignment, embed, zscore
from relalign.stats import interval_text, r_squared, ridge_predict, verdict
from relalign.study import Study, plots, variants
from relalign.study.variants import converged, diverged_note, draw_means, say
from relalign.systems import in_batches, sample_windows

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Two measures of memory
#
# $$P(\ell) = R^2 \text{ of a ridge probe } z \to x_{t-\ell}, \qquad
# S(\ell) \propto \mathbb{E}\, \lVert \partial z / \partial x_{t-\ell} \rVert_F^2 .$$
#
# Here $z$ is z-scored, so that every feature counts alike. $S$ sums to 1 over the lags, and takes one backward pass,
# since $\mathbb{E} \lVert v^\top J \rVert^2 = \lVert J \rVert_F^2$ for random signs $v$. $P$ also credits what the
# dynamics let one infer about the past, so the probe from the last state is drawn beside it.
#
# From $S$ we build a *stand-in* that has an encoder's memory and nothing else of it: the z-scored window, with step
# $t - \ell$ weighted by $\sqrt{S(\ell)}$. It is embedded without the normalisation, which would undo the weights.


# %%
def probe_lags(spaces: list[Tensor], pasts: list[Tensor]) -> np.ndarray:
    """(L,): P from lag 0 on. Both lists hold a training, a validation and a test part."""
    guess = ridge_predict((spaces[0], pasts[0]), (spaces[1], pasts[1]), spaces[2]).reshape(pasts[2].shape)
    return np.array([r_squared(guess[:, t], pasts[2][:, t]) for t in reversed(range(guess.shape[1]))])


def sensitivity(encode: Callable[[Tensor], Tensor], past: Tensor) -> np.ndarray:
    """(L,): S from lag 0 on; NaN for an encoder that passes no gradient to its input."""
    z = encode(past := past.clone().requires_grad_())
    spread, signs = z.detach().std(0), torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], z.shape))
    total = (signs * z / torch.where(spread > 0, spread, 1)).sum() + 0 * past.sum()  # so that a gradient exists
    energy = torch.autograd.grad(total, past)[0].double().square().sum((0, 2)).flip(0)
    return (energy / energy.sum()).numpy()


def stand_in(S: np.ndarray, scorer: Scorer) -> Tensor:  # (L,) -> (N, m)
    weighted = zscore(scorer.past.double()) * torch.from_numpy(S).flip(0).sqrt()[:, None]
    return embed(weighted.flatten(1), scorer.anchors, replace(scorer.method, normalize=lambda z: z)).double()


# %% [markdown]
# An encoder that returns the state at lag 7 should be found out by both measures, and equal its own stand-in.


# %%
def lag_seven(past: Tensor) -> Tensor:
    return past[:, -8]


lorenz = ra.load_system("lorenz")
pasts = [sample_windows(split, L=32, H=10).past for split in (lorenz.train, lorenz.val, lorenz.test)]
P, S = probe_lags([lag_seven(past) for past in pasts], pasts), sensitivity(lag_seven, pasts[0])
pd.DataFrame({"P": P, "S": S}).plot(marker=".", xlabel="lag", figsize=(5.5, 2))
paper = Scorer(PAPER_METHOD, pasts[2], None, 80)
assert P.argmax() == S.argmax() == 7
assert torch.allclose(stand_in(S, paper), paper.embed(lag_seven(pasts[2])))

# %% [markdown]
# ## Every model
#
# Each measure predicts the heatmap. Two stand-ins have an alignment, with no fitted parameter. From $P$ we take the
# mean gap between two curves.


# %%
def measure_memory(runs: list[Run]) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """A row per run; a row per run and (thinned) lag; and a row per pair of models and seed."""
    job, scorer, rows, curves, pairs, kept = runs[0].job, runs[0].scorer, [], [], [], defaultdict(list)
    pasts, lags = [w.past for w in variants.windows_of(job.data, job)], np.arange(job.config.L)
    sample, P_state = pasts[0][:: max(1, len(pasts[0]) // 128)], probe_lags([x[:, -1] for x in pasts], pasts)
    shown = np.unique(np.geomspace(1, len(lags), 24).round().astype(int) - 1)
    for run, seeds in zip(runs, variants.among_seeds(runs, scorer), strict=True):
        model, row = run.model(), variants.identify(run)
        P = probe_lags([*(in_batches(model.encode, x).float() for x in pasts[:2]), run.latents], pasts)
        S, S_untrained = (sensitivity(net.encode, sample) for net in (model, run.job.untrained_model().eval()))
        scores = {"mean_probe": P.mean(), "mean_lag": S @ lags, "mean_lag_untrained": S_untrained @ lags}
        r = {"alignment_true": scorer.embed(run.latents), "stand_in": stand_in(S, scorer)}
        r |= {"alignment_untrained": scorer.embed(run.untrained), "stand_in_untrained": stand_in(S_untrained, scorer)}
        scores |= {name: float(alignment(embedding, scorer.truth)) for name, embedding in r.items()}
        rows.append(row | scores | {"alignment_window": scorer(pasts[2]), "alignment_seeds": seeds})
        curves += [row | {"lag": i, "probe": P[i], "sensitivity": S[i], "probe_state": P_state[i]} for i in shown]
        for other, r_other, P_other in [] if run.diverged else kept[run.job.seed]:
            both = [float(alignment(r[name], r_other[name])) for name in ("alignment_true", "stand_in")]
            pairs.append((job.data.name, run.job.seed, other, run.job.model, *both, np.abs(P - P_other).mean()))
        kept[run.job.seed] += [] if run.diverged else [(run.job.model, r, P)]
    columns = ["system", "seed", "a", "b", "alignment", "stand_in", "probe_gap"]
    return pd.DataFrame(rows), pd.DataFrame(curves), pd.DataFrame(pairs, columns=columns)


# %%
chosen, names = variants.choose(study, systems, models)
if study.live:
    cases = [(study.data[name], study.settings.L) for name in chosen]
    main = variants.train_tuned(study, cases, names if models else study.settings.models, "main study")
    by_run, by_lag, by_pair = zip(*map(measure_memory, main), strict=True)
    study.save_table("memory", pd.concat(by_run))
    study.save_table("memory_lags", pd.concat(by_lag))
    study.save_table("memory_pairs", pd.concat(by_pair))

# %% tags=["figure"]
memory, curves, pairs = (study.table(name) for name in ("memory", "memory_lags", "memory_pairs"))
fig, axes = plots.panels(3 * memory.system.nunique(), 3, (3.1, 3.2))
for i, (system, rows) in enumerate(converged(memory).groupby("system", sort=False)):
    (probe, gradient, scatter), lagged = axes[3 * i : 3 * i + 3], curves[curves.system == system]
    for model, own in converged(lagged).groupby("model", sort=False):
        draw_means(probe, own.lag, own.probe, model, band=True, ms=2, lw=1)
        draw_means(gradient, own.lag, own.sensitivity.clip(1e-8), model, log=True, band=True, ms=2, lw=1)
        runs = rows[rows.model == model]
        style = {"color": plots.colour(model), "marker": plots.marker(model), "ls": "", "ms": 4}
        scatter.plot(runs.stand_in, runs.alignment_true, **style)
        scatter.plot(runs.stand_in_untrained, runs.alignment_untrained, mfc="none", mew=0.6, **style)
    probe.plot(lagged.groupby("lag").probe_state.first(), "--", color="0.3")
    scatter.axhline(memory[memory.system == system].alignment_window.iloc[0], color="0.75", lw=3, zorder=0)
    scatter.axline((1, 1), slope=1, color="0.3", lw=0.8)
    probe.set_ylim(max(-0.3, probe.get_ylim()[0]), 1.03)  # one stray test latent can make an R² very negative
    probe.set(xlabel="lag", ylabel="probe R², P (cut off at -0.3)", title=(title := plots.label(system)))
    gradient.set(xlabel="lag", ylabel="sensitivity S (floored at 1e-8)", yscale="log", title=title)
    scatter.set(xlabel="the same for its memory stand-in", ylabel=f"alignment with {study.reference}", title=title)
keys = [plots.key("from the last state", "--"), plots.key("untrained", marker="o", mfc="none", mew=0.6)]
plots.model_legend(fig, memory.model.unique(), [*keys, variants.RAW_WINDOW], ncols=5)
study.save_figure(fig, "memory", memory, diverged_note(memory))

# %% tags=["figure"]
fig, axes = plots.panels(3 * memory.system.nunique(), 3, (3.2, 3.2))
for i, (system, rows) in enumerate(converged(memory).groupby("system", sort=False)):
    (*maps, scatter), order, own = axes[3 * i : 3 * i + 3], rows.model.unique(), pairs[pairs.system == system]
    cells = {column: pd.DataFrame(np.nan, order, order) for column in ("alignment", "stand_in")}
    for (a, b), pair in own.groupby(["a", "b"]):
        for column, matrix in cells.items():
            matrix.loc[a, b] = matrix.loc[b, a] = pair[column].mean()
    for model, seeds in rows.groupby("model").alignment_seeds.mean().items():
        cells["alignment"].loc[model, model] = seeds
    for ax, matrix, title in zip(maps, cells.values(), ("measured", "memory stand-ins"), strict=True):
        image = plots.heatmap(ax, matrix, vmin=pd.concat(cells).fillna(0.99).min(axis=None), vmax=1, aspect="auto")
        ax.set_title(f"{plots.label(system)}: {title}")
    maps[1].set_yticks([])
    fig.colorbar(image, ax=maps[1])
    scatter.plot(own.stand_in, own.alignment, ".", color="0.3", alpha=0.6)
    scatter.axline((1, 1), slope=1, color="0.3", lw=0.8)
    scatter.set(xlabel="alignment of the stand-ins", ylabel="measured alignment", title="each pair and seed")
study.save_figure(fig, "memory_heatmap", memory, f"diagonal: between seeds · {diverged_note(memory)}")

# %% [markdown]
# ## What it shows
#
# A predictor's share is its squared correlation with the measured alignments of one seed, counted as negative if the
# slope has the wrong sign. "Mostly" means a share above one half. Knowing only whether two models are of one family is
# the control. Intervals and verdicts are read as in [notebook 09](09_noise.ipynb).


# %%
def explained(predictor: pd.Series, target: pd.Series) -> float:
    """The squared correlation, with its sign. It takes three points and some variation in both."""
    predictor, target = predictor[target.notna()], target[predictor.notna()]
    if target.count() < 3 or not min(predictor.std(), target.std()) > 1e-9:
        return np.nan
    return (r := predictor.corr(target)) * abs(r)


def share(predictor: pd.Series, rows: pd.DataFrame, target: str) -> str:
    found = pd.Series([explained(predictor[own.index], own[target]) for _, own in rows.groupby("seed")], dtype=float)
    word = verdict(found - 0.5, "most of it", "not most of it")
    return f"{interval_text(found)} ({word})" if found.count() else "an untestable share (too few models differ)"


# %%
for system, rows in converged(memory).groupby("system", sort=False):
    own = pairs[pairs.system == system]
    kin = (own.a.map(family) == own.b.map(family)).astype(float)
    say(f"{plots.label(system)}: {diverged_note(rows)}.")
    say(
        f"- Of the alignment with {study.reference},",
        f"the stand-ins explain {share(rows.stand_in, rows, 'alignment_true')},",
        f"and the mean of P {share(-rows.mean_probe, rows, 'alignment_true')}.",
        f"Before training, the stand-ins explain {share(rows.stand_in_untrained, rows, 'alignment_untrained')}.",
    )
    say(
        f"- Of the heatmap, the stand-ins explain {share(own.stand_in, own, 'alignment')},",
        f"the gap in P {share(-own.probe_gap, own, 'alignment')}, and family alone {share(kin, own, 'alignment')}.",
    )

# %% [markdown]
# A high share would show that memory and alignment go together across these models, not that one causes the other.
# With one channel and the paper's method, the last state's relative embedding is only a sign, and says little.
#
# The table says how far back each encoder looks, as the mean lag of $S$. Where the last column is near 0, the
# untrained encoder scores like the raw window.

# %%
lags = converged(memory).assign(untrained_minus_window=lambda t: t.alignment_untrained - t.alignment_window)
columns = ["mean_lag", "mean_lag_untrained", "untrained_minus_window"]
lags.groupby(["system", "model"], sort=False)[columns].agg(interval_text)

# %% [markdown]
# ## Your turn: a memory of your own design
#
# A stand-in needs no model. This one forgets exponentially, with $S(\ell) \propto e^{-\ell / \tau}$. The longer it
# remembers, the less it should look like the last state. Try a memory with a gap, or one of the oldest steps alone.

# %%
fading = {tau: stand_in(np.exp(-np.arange(32) / tau), paper) for tau in (1, 3, 10, 30, 100)}
scores = pd.Series({tau: float(alignment(r, paper.truth)) for tau, r in fading.items()})
assert scores.is_monotonic_decreasing
scores.round(2).rename_axis("tau").to_frame("alignment with the last state")
