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
#     - tuning
# ---

# %% [markdown]
# # 9d. Memory
#
# **Do the families differ mostly in how much of the window they keep?**
#
# An encoder that attends to the last few steps will resemble the last state, and one that weighs all steps alike will
# resemble the raw window, whatever either has learnt. That alone could explain the heatmap of
# [notebook 05](../05_alignment.ipynb). With a profile, this reads the runs of [notebook 03](../03_training.ipynb).
#
# *From the published study. If memory were all that sets the models apart, the two heatmaps would look alike, and the
# points would lie on the diagonal.* [The answer in words](#The-answer) is at the end.
#
# ![The measured alignments beside those that memory alone predicts](../../figures/memory_heatmap.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means all, since none is trained again

# %% tags=["setup"]
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from torch import Tensor

import relalign as ra
from relalign.grid import Run
from relalign.models import family
from relalign.relative import PAPER_METHOD, Scorer, alignment, embed, zscore
from relalign.stats import interval_text, r_squared, ridge_predict, verdict
from relalign.study import Study, plots, probing
from relalign.study.answers import one_system
from relalign.study.panels import RAW_WINDOW, RAW_WINDOW_KEY, panels_by_system
from relalign.study.reporting import blank_diverged, diverged_note, say
from relalign.systems import Windows, sample_windows

study = Study(profile, out, changes, by_cosine=True, of_latents=True)  # whatever the study's metric and measurement
print(study)

# %% [markdown]
# ## Two measures of memory
#
# $$P(\ell) = R^2 \text{ of a ridge probe } z \to x_{t-\ell}, \qquad
# S(\ell) \propto \mathbb{E}\, \lVert \partial z / \partial x_{t-\ell} \rVert_F^2 .$$
#
# Here $z$ is z-scored, so that every feature counts alike. $S$ is the sensitivity of the latent to each step, where the
# `sensitivity` of notebook 04 is that of the forecast. It sums to 1 over the lags, and takes one backward pass, since
# $\mathbb{E} \lVert v^\top J \rVert^2 = \lVert J \rVert_F^2$ for random signs $v$. $P$ also credits what the dynamics
# let one infer about the past, so the probe from the last state is drawn beside it.


# %%
def probe_lags(spaces: list[Tensor], pasts: list[Tensor]) -> np.ndarray:
    """(L,): P from lag 0 on. Both lists hold a training, a validation and a test part."""
    z_train, z_val, z_test = spaces
    past_train, past_val, past_test = pasts
    predicted = ridge_predict((z_train, past_train), (z_val, past_val), z_test).reshape(past_test.shape)
    L = past_test.shape[1]
    return np.array([r_squared(predicted[:, -1 - lag], past_test[:, -1 - lag]) for lag in range(L)])


def sensitivity(encode: Callable[[Tensor], Tensor], past: Tensor) -> np.ndarray:
    """(L,): S from lag 0 on; NaN for an encoder that passes no gradient to its input."""
    past = past.clone().requires_grad_()
    z = encode(past)
    std = z.detach().std(0)
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], z.shape))
    projection = (signs * z / torch.where(std > 0, std, 1)).sum()

    # Adding 0 * past makes the gradient 0, and not an error, if the encoder detaches its input.
    [gradient] = torch.autograd.grad(projection + 0 * past.sum(), past)  # (N, L, d)
    by_lag = gradient.double().square().sum((0, 2)).flip(0)
    return (by_lag / by_lag.sum()).numpy()


# %% [markdown]
# From $S$ we build a *stand-in* that has an encoder's memory and nothing else of it: the z-scored window, with step
# $t - \ell$ weighted by $\sqrt{S(\ell)}$. It is embedded without the normalisation, which would undo the weights.


# %%
def stand_in(S: np.ndarray, scorer: Scorer) -> Tensor:  # (L,) -> (N, m)
    weights = torch.from_numpy(S).flip(0).sqrt()  # oldest step first, as in a window
    weighted_window = zscore(scorer.past.double()) * weights[:, None]
    without_normalisation = replace(scorer.method, normalize=lambda z: z)
    return embed(weighted_window.flatten(1), scorer.anchors, without_normalisation).double()


# %% [markdown]
# An encoder that returns the state at lag 7 should make both measures peak there, and equal its own stand-in.


# %%
def lag_seven(past: Tensor) -> Tensor:
    return past[:, -8]


lorenz = ra.load_system("lorenz")
pasts = [sample_windows(split, L=32, H=10).past for split in (lorenz.train, lorenz.val, lorenz.test)]
scorer = Scorer(PAPER_METHOD, pasts[-1], None, anchors=80)

P = probe_lags([lag_seven(past) for past in pasts], pasts)
S = sensitivity(lag_seven, pasts[0])
pd.DataFrame({"P": P, "S": S}).plot(marker=".", xlabel="lag", figsize=(5.5, 2))
assert P.argmax() == S.argmax() == 7
assert torch.allclose(stand_in(S, scorer), scorer.embed(lag_seven(pasts[-1])))

# %% [markdown]
# ## Every model
#
# We measure $P$ and $S$ for every run, and $S$ also at its initial weights.


# %%
class Memory(NamedTuple):
    """The curves of one run. Each is (L,), from lag 0 on."""

    P: np.ndarray
    S: np.ndarray
    S_untrained: np.ndarray


def measure_memory(run: Run, splits: list[Windows]) -> Memory:
    pasts = [windows.past for windows in splits]
    stride = max(1, len(pasts[0]) // 128)
    some_windows = pasts[0][::stride]  # about 128 training windows, which keeps the backward pass small
    model = run.model()
    return Memory(
        P=probe_lags(probing.probe_latents(model.encode, splits, run.latents), pasts),
        S=sensitivity(model.encode, some_windows),
        S_untrained=sensitivity(run.job.untrained_model().eval().encode, some_windows),
    )


# %% [markdown]
# The table `memory` has a row for each run: how far back it looks, and its alignment with the reference beside that of
# its stand-in. The table `memory_lags` has the curves themselves, at up to 24 lags.


# %%
def tabulate_runs(memories: dict[Run, Memory], scorer: Scorer) -> pd.DataFrame:
    lags = np.arange(scorer.past.shape[1])
    between_seeds = probing.alignment_between_seeds(list(memories), scorer)
    window_alignment = scorer(scorer.past)
    rows = []
    for run, (P, S, S_untrained) in memories.items():
        scores = {
            "mean_probe": P.mean(),
            "mean_lag": S @ lags,
            "mean_lag_untrained": S_untrained @ lags,
            "alignment_true": scorer(run.latents),
            "stand_in": float(alignment(stand_in(S, scorer), scorer.truth)),
            "alignment_untrained": scorer(run.untrained),
            "stand_in_untrained": float(alignment(stand_in(S_untrained, scorer), scorer.truth)),
            "alignment_window": window_alignment,
            "alignment_seeds": between_seeds[run],
        }
        rows.append(probing.identify(run) | scores)
    return pd.DataFrame(rows)


def tabulate_lags(memories: dict[Run, Memory], splits: list[Windows]) -> pd.DataFrame:
    P_of_state = probe_lags([windows.state for windows in splits], [windows.past for windows in splits])
    L = len(P_of_state)
    lags = np.unique(np.geomspace(1, L, 24).round().astype(int) - 1)  # denser among the recent steps
    tables = []
    for run, (P, S, _) in memories.items():
        curves = {"lag": lags, "probe": P[lags], "sensitivity": S[lags], "probe_state": P_of_state[lags]}
        tables.append(pd.DataFrame(probing.identify(run) | curves))
    return pd.concat(tables)


# %% [markdown]
# Each measure also predicts the heatmap. Two stand-ins have an alignment, with no fitted parameter. From $P$ we take
# the mean gap between two curves. The table `memory_pairs` has both for each pair of models and each seed.


# %%
def tabulate_pairs(memories: dict[Run, Memory], scorer: Scorer) -> pd.DataFrame:
    runs = [run for run in memories if not run.diverged]
    embeddings = {run: scorer.embed(run.latents) for run in runs}
    stand_ins = {run: stand_in(memories[run].S, scorer) for run in runs}
    rows = []
    for i, b in enumerate(runs):
        for a in runs[:i]:
            if a.job.seed != b.job.seed:
                continue
            measured = float(alignment(embeddings[a], embeddings[b]))
            predicted = float(alignment(stand_ins[a], stand_ins[b]))
            probe_gap = np.abs(memories[a].P - memories[b].P).mean()
            rows.append((a.job.data.name, a.job.seed, a.job.model, b.job.model, measured, predicted, probe_gap))
    return pd.DataFrame(rows, columns=["system", "seed", "a", "b", "alignment", "stand_in", "probe_gap"])


# %% tags=["result"]
def memory_tables(runs: list[Run]) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The three tables for the runs on one system."""
    job = runs[0].job
    scorer = runs[0].scorer
    splits = probing.probe_windows(job.data, job)
    memories = {run: measure_memory(run, splits) for run in runs}
    return tabulate_runs(memories, scorer), tabulate_lags(memories, splits), tabulate_pairs(memories, scorer)


def make_memory(tuning: pd.DataFrame, systems: object = None, models: object = None) -> list[pd.DataFrame]:
    systems, models = study.subset(systems, study.settings.models if models is None else models)
    final_runs = study.train(study.tuned_jobs(tuning, systems, models), "main study")
    tables_by_system = [memory_tables(runs) for runs in probing.by_system(final_runs)]
    by_run, by_lag, by_pair = zip(*tables_by_system, strict=True)
    return [pd.concat(by_run), pd.concat(by_lag), pd.concat(by_pair)]


memory, _, memory_pairs = study.result(
    ["memory", "memory_lags", "memory_pairs"], make_memory, systems=systems, models=models
)

# %% [markdown]
# $R^2$ has no lower limit: a few test latents far outside the training range can make it hugely negative, and one such
# run would then decide a mean. So the curves are medians over seeds, with a band between the quartiles. We say that a
# probe *fails* if its mean $P$ is below 0, which is worse than predicting a constant. The figure counts such runs.


# %% tags=["figure"]
def failed_probes(memory: pd.DataFrame) -> pd.DataFrame:
    return memory[(memory.mean_probe < 0) & ~memory.diverged]


def draw_medians(ax: plt.Axes, curves: pd.DataFrame, column: str) -> None:
    for model, model_curves in curves.groupby("model", sort=False):
        style = {"color": plots.colour(model), "marker": plots.marker(model), "ms": 2.5, "mew": 0, "lw": 1}
        quartiles = {"errorbar": ("pi", 50), "err_kws": {"alpha": 0.12, "lw": 0}}
        sns.lineplot(model_curves, x="lag", y=column, estimator="median", ax=ax, **quartiles, **style)


def draw_against_stand_ins(ax: plt.Axes, runs: pd.DataFrame) -> None:
    for model, model_runs in blank_diverged(runs).groupby("model", sort=False):
        style = {"color": plots.colour(model), "marker": plots.marker(model), "ls": "", "ms": 4}
        ax.plot(model_runs.stand_in, model_runs.alignment_true, **style)
        ax.plot(model_runs.stand_in_untrained, model_runs.alignment_untrained, mfc="none", mew=0.6, **style)
    ax.axhline(runs.alignment_window.iloc[0], **RAW_WINDOW)
    ax.axline((1, 1), slope=1, color="0.3", lw=0.8)


# %% tags=["figure"]
def draw_memory(memory: pd.DataFrame, memory_lags: pd.DataFrame) -> plt.Figure:
    titles = ["What a probe recovers", "What the encoder responds to", "Does that predict the alignment?"]
    figure, panels = panels_by_system(memory, titles, 3, (3.1, 3.4))
    for system, runs in memory.groupby("system", sort=False):
        probe_ax, sensitivity_ax, scatter_ax = panels[system]
        curves = memory_lags[memory_lags.system == system]
        converged = curves[~curves.diverged]

        draw_medians(probe_ax, converged, "probe")
        probe_ax.plot(curves.groupby("lag").probe_state.first(), "--", color="0.3")
        lowest = max(-0.3, probe_ax.get_ylim()[0])  # with two seeds, a failed probe still moves the median
        probe_ax.set(xlabel="lag", ylabel="probe's R², P", ylim=(lowest, 1.03))

        draw_medians(sensitivity_ax, converged.assign(sensitivity=converged.sensitivity.clip(1e-8)), "sensitivity")
        sensitivity_ax.set(xlabel="lag", ylabel="sensitivity S (floored at 1e-8)", yscale="log")

        draw_against_stand_ins(scatter_ax, runs)
        scatter_ax.set(xlabel="alignment of its stand-in", ylabel=f"alignment with {study.reference_name(system)}")

    keys = [plots.key("from the last state", "--"), plots.key("untrained", marker="o", mfc="none", mew=0.6)]
    plots.model_legend(figure, memory.model.unique(), [*keys, RAW_WINDOW_KEY], ncols=5)
    failures = f"the probe fails (mean R² below 0) in {len(failed_probes(memory))}"
    plots.note(figure, f"medians and quartiles over seeds · {diverged_note(memory)}, and {failures}")
    return figure


study.figure("memory", draw_memory)

# %% [markdown]
# If memory were all that sets the models apart, the heatmap of their stand-ins would look like their own.


# %% tags=["figure"]
def pair_matrix(pairs: pd.DataFrame, column: str, models: Sequence[str]) -> pd.DataFrame:
    """The symmetric matrix of a column's means over seeds. Its diagonal is empty."""
    matrix = pd.DataFrame(np.nan, index=models, columns=models)
    for (a, b), mean in pairs.groupby(["a", "b"])[column].mean().items():
        matrix.loc[a, b] = matrix.loc[b, a] = mean
    return matrix


def draw_memory_heatmap(memory: pd.DataFrame, memory_pairs: pd.DataFrame) -> plt.Figure:
    titles = ["Measured", "Memory stand-ins", "Each pair and seed"]
    figure, panels = panels_by_system(memory, titles, 3, (3.2, 3.4))
    for system, runs in memory.groupby("system", sort=False):
        measured_ax, predicted_ax, scatter_ax = panels[system]
        pairs = memory_pairs[memory_pairs.system == system]
        measured = pair_matrix(pairs, "alignment", runs.model.unique())
        predicted = pair_matrix(pairs, "stand_in", runs.model.unique())
        for model, between_seeds in runs.groupby("model").alignment_seeds.mean().items():
            measured.loc[model, model] = between_seeds

        lowest = pd.concat([measured, predicted]).fillna(0.99).min(axis=None)
        plots.heatmap(measured_ax, measured, vmin=lowest, vmax=1, aspect="auto")
        cells = plots.heatmap(predicted_ax, predicted, vmin=lowest, vmax=1, aspect="auto")
        predicted_ax.set_yticks([])
        figure.colorbar(cells, ax=predicted_ax)

        scatter_ax.plot(pairs.stand_in, pairs.alignment, ".", color="0.3", alpha=0.6)
        scatter_ax.axline((1, 1), slope=1, color="0.3", lw=0.8)
        scatter_ax.set(xlabel="alignment of the stand-ins", ylabel="measured alignment")
    plots.note(figure, f"diagonal: between seeds · {diverged_note(memory)}")
    return figure


study.figure("memory_heatmap", draw_memory_heatmap)

# %% [markdown]
# ## What it shows
#
# A predictor's share is its squared correlation with the measured alignments of one seed, counted as negative if the
# slope has the wrong sign. "Mostly" means a share above one half. Knowing only whether two models are of one family is
# the control. Intervals and verdicts are read as in [notebook 09](09_noise.ipynb).


# %%
def explained(predictor: pd.Series, target: pd.Series) -> float:
    """The squared correlation, with its sign. It takes three points and some variation in both."""
    points = pd.DataFrame({"predictor": predictor, "target": target}).dropna()
    if len(points) < 3 or not points.std().min() > 1e-9:
        return np.nan
    correlation = points.predictor.corr(points.target)
    return correlation * abs(correlation)


def share(predictor: pd.Series, rows: pd.DataFrame, target: str) -> str:
    """In words, how much of the column `target` a predictor explains. The predictor has the index of the rows."""
    by_seed = [explained(predictor[seed_rows.index], seed_rows[target]) for _, seed_rows in rows.groupby("seed")]
    shares = pd.Series(by_seed, dtype=float).dropna()
    if shares.empty:
        return "an untestable share (too few models differ)"
    return f"{interval_text(shares)} ({verdict(shares - 0.5, 'most of it', 'not most of it')})"


# %% [markdown]
# A failed probe would decide its seed's correlation alone. Such a run is named, and left out wherever $P$ is the
# predictor. It stays in the tables, and in the other shares.


# %%
def without_failed_probes(runs: pd.DataFrame, pairs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Of one system's runs and pairs, those whose P can be used."""
    failed = failed_probes(runs)
    for run in failed.itertuples():
        involves_it = (pairs.seed == run.seed) & ((pairs.a == run.model) | (pairs.b == run.model))
        pairs = pairs[~involves_it]
    return runs.drop(failed.index), pairs


for system, runs in blank_diverged(memory).groupby("system", sort=False):
    pairs = memory_pairs[memory_pairs.system == system]
    probed_runs, probed_pairs = without_failed_probes(runs, pairs)
    same_family = (pairs.a.map(family) == pairs.b.map(family)).astype(float)

    say(f"{plots.label(system)}: {diverged_note(runs)}.")
    for run in failed_probes(runs).itertuples():
        say(f"- The probe fails for {plots.label(run.model)}, seed {run.seed}: its mean R² is {run.mean_probe:.3g}.")
    say(
        f"- Of the alignment with {study.reference_name(system)},",
        f"the stand-ins explain {share(runs.stand_in, runs, 'alignment_true')},",
        f"and the mean of P {share(-runs.mean_probe, probed_runs, 'alignment_true')}.",
        f"Before training, the stand-ins explain {share(runs.stand_in_untrained, runs, 'alignment_untrained')}.",
    )
    say(
        f"- Of the heatmap, the stand-ins explain {share(pairs.stand_in, pairs, 'alignment')},",
        f"the gap in P {share(-pairs.probe_gap, probed_pairs, 'alignment')},",
        f"and family alone {share(same_family, pairs, 'alignment')}.",
    )

# %% [markdown]
# A high share would show that memory and alignment go together across these models, not that one causes the other. If a
# system of yours has only one channel, then by the paper's method the last state's relative embedding is only a sign,
# and says little.
#
# The table says how far back each encoder looks, as the mean lag of $S$. Where the last column is near 0, the
# untrained encoder scores like the raw window.

# %%
runs = blank_diverged(memory)
runs["untrained_minus_window"] = runs.alignment_untrained - runs.alignment_window
columns = ["mean_lag", "mean_lag_untrained", "untrained_minus_window"]
runs.groupby(["system", "model"], sort=False)[columns].agg(interval_text)

# %% [markdown]
# ## Your turn: a memory of your own design
#
# A stand-in needs no model. This one forgets exponentially, with $S(\ell) \propto e^{-\ell / \tau}$. The longer it
# remembers, the less it should look like the last state. Try a memory with a gap, or one of the oldest steps alone.

# %%
scores = pd.Series(dtype=float)
for tau in (1, 3, 10, 30, 100):
    fading = np.exp(-np.arange(32) / tau)
    scores.loc[tau] = float(alignment(stand_in(fading, scorer), scorer.truth))
assert scores.is_monotonic_decreasing
scores.round(2).rename_axis("tau").to_frame("alignment with the last state")

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def mean_share(rows: pd.DataFrame, predictor: str, target: str) -> float:
    """The mean over seeds of what a predictor explains. With a slope of the wrong sign it explains nothing."""
    shares = [explained(of_seed[predictor], of_seed[target]) for _, of_seed in rows.groupby("seed")]
    return np.clip(pd.Series(shares, dtype=float).mean(), 0, 1)


def answer(memory: pd.DataFrame, memory_pairs: pd.DataFrame) -> list[str]:
    system, runs = one_system(blank_diverged(memory), study.focus)
    _, pairs = one_system(memory_pairs, study.focus)
    pairs = pairs.assign(same_family=(pairs.a.map(family) == pairs.b.map(family)).astype(float))
    by_family = mean_share(pairs, "same_family", "alignment")
    between_models = mean_share(pairs, "stand_in", "alignment")
    return [
        f"{'Yes' if between_models > 0.5 else 'No'}: on {system}, the weight that each encoder gives to each past step "
        f"explains {between_models:.0%} of the variance in how well two trained models align.",
        f"Knowing only whether the two are of one family explains {by_family:.0%}.",
        f"Of the variance in the models' alignment with {study.reference_name()}, those weights explain "
        f"{mean_share(runs, 'stand_in_untrained', 'alignment_untrained'):.0%} before training and "
        f"{mean_share(runs, 'stand_in', 'alignment_true'):.0%} after.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [9e. Where models disagree](09e_disagreement.ipynb) — Where in time and on the attractor do models disagree,
# and is that where they forecast badly?
