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
# # 9. Robustness and memory
#
# **Does alignment survive noise, hidden channels and other window lengths, and why do the families differ?**
#
# The paper ends with these questions. With `profile = None` this notebook tries each method on a small case
# and shows the full results from the published study. With a profile it runs them, after notebook 03.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import LogNorm
from torch import Tensor

import relalign as ra
from relalign.data import Dataset, Windows, draw_anchors, in_batches, sample_windows, window_starts
from relalign.errors import InputError
from relalign.grid import Run
from relalign.models import Config, build, family
from relalign.relative import embed, row_cosine, unit, zscore
from relalign.study import Study, plots
from relalign.study.controls import (
    describe,
    linear_mse,
    persistence_mse,
    r_squared,
    ridge_predict,
    seed_interval,
    verdict,
)
from relalign.study.plots import key
from relalign.training import Job

study = Study(profile, out, changes)
s = study.settings

# %% [markdown]
# ## How to read the results
#
# A result is a mean over seeds (geometric, for errors) with Student's 95% interval. A difference counts only
# if its interval excludes zero; otherwise it is *undecided*, as it always is with one seed. No correction is
# made for the number of comparisons. The data is the same for all seeds, so the intervals cover the chance in
# training alone. Diverged runs stay in the tables, are counted under each figure, and enter no mean.
#
# Every run takes the hyperparameters that notebook 03 chose on clean, fully observed windows. So these
# experiments ask how a tuned model copes, not how well it could do if it were tuned again.

# %% tags=["setup"]
ALIGNMENT = "alignment with the true state"


def diverged_note(table: pd.DataFrame) -> str:
    return f"{int(table.diverged.sum())} of {len(table)} runs here diverged"


def converged(table: pd.DataFrame) -> pd.DataFrame:
    """The same rows, with the scores of diverged runs blanked."""
    scores = table.select_dtypes("float").columns.difference(["noise"])
    return table.assign(**{column: table[column].mask(table.diverged) for column in scores})


def draw_means(
    ax: Any, x: Any, values: pd.Series, model: str, log: bool = False, band: bool = False, **style: Any
) -> None:
    """Means over seeds at each x. The intervals are bars or a band, and may run off the axes."""
    groups = (np.log(values) if log else values).groupby(np.broadcast_to(x, len(values)))
    summary = np.array([seed_interval(group.dropna()) for _, group in groups])
    (mean, low, high), at = (np.exp(summary) if log else summary).T, list(groups.groups)
    ax.plot(at, mean, **{"color": plots.colour(model), "marker": plots.marker(model), "ms": 4} | style)
    bars = np.stack([np.c_[at, low], np.c_[at, high]], 1)[np.isfinite(high)]
    if band:
        outline = np.concatenate([bars[:, 0], bars[::-1, 1]])
        intervals = PolyCollection([outline], color=plots.colour(model), lw=0, alpha=0.08)
    else:
        intervals = LineCollection(bars, color=plots.colour(model), lw=0.8, alpha=0.6)
    ax.add_collection(intervals, autolim=False)


def name_ticks(axis: Any, names: Sequence[str]) -> None:
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if axis.axis_name == "x" else {}
    axis.set_ticks(range(len(names)), map(plots.label, names), **slant)


def draw_sweep(table: pd.DataFrame, x: str, xlabel: str) -> Any:
    """Error, alignment and the seed-to-seed ceiling at each level of `x`. The levels are spaced evenly."""
    fig, axes = plots.panels(3 * table.system.nunique(), 3, (3.1, 2.9))
    for i, (system, rows) in enumerate(table.groupby("system", sort=False)):
        error, alignment, ceiling = axes[3 * i : 3 * i + 3]
        levels, names = np.unique(rows[x]), list(rows.model.unique())
        for model, own in converged(rows).groupby("model", sort=False):
            at = levels.searchsorted(own[x]) + 0.3 * ((names.index(model) + 0.5) / len(names) - 0.5)
            draw_means(error, at, own.test_mse, model, log=True)
            draw_means(alignment, at, own.alignment_true, model)
            style = {"color": plots.colour(model), "marker": plots.marker(model), "ms": 4}
            ceiling.plot(own.alignment_seeds.groupby(at).mean(), **style)
            alignment.plot(own.alignment_untrained.groupby(at).mean(), ":", color=style["color"])
            failed, edge = at[own.diverged], error.get_xaxis_transform()
            error.plot(failed, [0.98] * len(failed), "x", color=style["color"], transform=edge)
        shared = rows.groupby(x).first().reset_index()
        error.plot(shared.persistence_mse, "--", shared.linear_mse, "-.", color="0.3", lw=1)
        alignment.plot(shared.alignment_window, color="0.75", lw=3, zorder=0)
        error.set(yscale="log", ylabel="test MSE")
        alignment.set(ylabel=ALIGNMENT)
        ceiling.set(ylabel="alignment between seeds" + " (needs two)" * (rows.seed.nunique() < 2))
        for ax in (error, alignment, ceiling):
            ax.set_xticks(range(len(levels)), [f"{level:g}" for level in levels])
            ax.set(xlabel=xlabel, title=plots.label(system))
    controls = [key("persistence", "--"), key("linear forecast", "-."), key("untrained", ":")]
    controls += [key("raw window", "-", color="0.75", lw=3), key("diverged", marker="x")]
    plots.model_legend(fig, table.model.unique(), controls, ncols=5)
    return fig


def report_sweep(table: pd.DataFrame, x: str) -> None:
    """What changes between the outermost levels of `x` that trained, and where the controls are beaten."""
    for (system, model), rows in converged(table).groupby(["system", "model"], sort=False):
        wide = rows.pivot(index="seed", columns=x)
        error, alignment = np.log(wide.test_mse), wide.alignment_true
        scored = error.columns[error.notna().any()]
        print(f"{plots.label(system)}, {plots.label(model)} ({diverged_note(rows)})")
        if len(scored) > 1:
            first, last = scored[[0, -1]]
            ratio, shift = error[last] - error[first], alignment[last] - alignment[first]
            print(f"  {x} {first:g} to {last:g}: error times {describe(ratio, log=True)}, {verdict(ratio)};")
            print(f"    alignment changes by {describe(shift)}, {verdict(shift)}")
        gains = {
            "error against persistence": error - np.log(wide.persistence_mse),
            "error against the linear forecast": error - np.log(wide.linear_mse),
            "alignment against the untrained network": alignment - wide.alignment_untrained,
        }
        for name, gain in gains.items():
            found = pd.Series([f"{level:g}" for level in gain]).groupby([*map(verdict, gain.T.to_numpy())])
            print(f"  {name}:", "; ".join(f"{word} at {', '.join(levels)}" for word, levels in found))


# %% [markdown]
# The experiments start from the main study's runs, which are stored, and train variants of them.


# %%
def train_on(variants: list[tuple[Dataset, int]], names: Sequence[str], label: str) -> list[list[Run]]:
    """For each data set and window length, a run of every model and seed."""
    tuned = {(system, m): study.tuned(system, m) for system in systems for m in names}
    plan = product(variants, names, range(s.seeds))
    runs = study.train([study.job(d, m, seed, L=L, **tuned[d.name, m]) for (d, L), m, seed in plan], label)
    size = len(names) * s.seeds
    return [runs[i : i + size] for i in range(0, len(runs), size)]


def with_splits(data: Dataset, change: Callable[[Tensor], Tensor]) -> Dataset:
    return replace(data, train=change(data.train), val=change(data.val), test=change(data.test))


def windows_of(data: Dataset, job: Job) -> list[Windows]:
    """Training and validation windows for probes, and the job's evaluation windows."""
    sizes = [(data.train, job.windows), (data.val, max(2, job.windows // 4)), (data.test, job.windows)]
    return [sample_windows(split, job.config.L, job.config.H, N) for split, N in sizes]


def identify(run: Run) -> dict:
    return {name: run.summary()[name] for name in ("system", "model", "seed", "diverged")}


def relative(z: Tensor, m: int) -> Tensor:
    return embed(z.flatten(1).double(), draw_anchors(len(z), min(m, len(z))))


def alpha(r1: Tensor, r2: Tensor) -> float:
    return float(row_cosine(r1, r2).mean())


def seed_ceilings(runs: list[Run]) -> list[float]:
    """Each run's mean alignment with the other seeds of its model."""
    r = {run: relative(run.latents, run.job.anchors) for run in runs if not run.summary()["diverged"]}
    peers = {a: [alpha(r[a], r[b]) for b in r if b is not a and b.job.model == a.job.model] for a in r}
    return [np.mean(peers.get(run) or np.nan) for run in runs]


lorenz = ra.load_system("lorenz")
if study.live:
    systems, models = study.subset(systems, models)
    datasets = [study.data[name] for name in systems]
    grid = train_on([(data, s.L) for data in datasets], s.models, "main study")
    main = [[run for m in models for run in runs if run.job.model == m] for runs in grid]
elif systems or models:
    raise InputError('the published study cannot be changed; set profile = "quick" to run your own')

# %% [markdown]
# ## Observation noise
#
# **Does a model that only ever sees noisy data still forecast, and align with, the clean state?**
#
# $$\tilde{x}_t = x_t + \sigma\,\varepsilon_t, \qquad \varepsilon_t \sim \mathcal{N}(0, I).$$
#
# The channels are z-scored, so $\sigma$ is in channel standard deviations. Inputs, training targets and the
# validation data that stops the training are all noisy. The clean test data is used for scoring alone. Every
# level scales the same draw of $\varepsilon$, and $\sigma = 0$ is the main study's run.

# %%
NOISE = (0, 0.01, 0.05, 0.1, 0.2, 0.3, 0.6, 0.8)


def add_noise(data: Dataset, sigma: float) -> Dataset:
    rng = np.random.default_rng(0)
    return with_splits(data, lambda x: x + sigma * torch.from_numpy(rng.standard_normal(x.shape)).float())


def score_runs(runs: list[Run], clean: Dataset) -> pd.DataFrame:
    """Runs on one data set, and their controls, scored against the same windows of `clean`."""
    job = runs[0].job
    (_, val, seen), truth = windows_of(job.data, job), windows_of(clean, job)[2]
    train = sample_windows(job.data.train, job.config.L, job.config.H, 5000)
    linear = ridge_predict((train.past, train.future), (val.past, val.future), seen.past)
    state, rows = relative(truth.state, job.anchors), []
    controls = {
        "alignment_window": alpha(relative(seen.past, job.anchors), state),
        "persistence_mse": persistence_mse(replace(truth, past=seen.past)),
        "linear_mse": np.square(linear - truth.future.flatten(1).numpy()).mean(),
    }
    for run, ceiling in zip(runs, seed_ceilings(runs), strict=True):
        scores = {
            "test_mse": run.summary()["test_mse"] if job.data is clean else window_errors(run, truth).mean(),
            "alignment_true": alpha(relative(run.latents, job.anchors), state),
            "alignment_untrained": alpha(relative(run.untrained, job.anchors), state),
            "alignment_seeds": ceiling,
        }
        rows.append(identify(run) | scores | controls)
    return pd.DataFrame(rows)


def window_errors(run: Run, truth: Windows) -> np.ndarray:
    """(N, d): the error of the run's forecast from each of its evaluation windows."""
    return (in_batches(run.model().decode, run.latents) - truth.future).square().mean(1).double().numpy()


# %% [markdown]
# Persistence repeats a noisy state, so noise of $\sigma = 0.5$ should add about $\sigma^2 = 0.25$ to its
# error.

# %%
clean, noisy = (sample_windows(data.test, L=8, H=10, N=5000) for data in (lorenz, add_noise(lorenz, 0.5)))
print(f"added error: {persistence_mse(replace(clean, past=noisy.past)) - persistence_mse(clean):.2f}")

# %%
if study.live:
    cases = list(product(datasets, NOISE[::5] if study.profile == "smoke" else NOISE))
    trained = train_on([(add_noise(data, sigma), s.L) for data, sigma in cases], models, "noise")
    tables = [score_runs(r, data).assign(noise=x) for (data, x), r in zip(cases, trained, strict=True)]
    study.save_table("noise", pd.concat(tables))

# %% tags=["figure"]
noise = study.table("noise")
fig = draw_sweep(noise, "noise", "noise (channel standard deviations)")
study.save_figure(fig, "noise", noise, diverged_note(noise))

# %% [markdown]
# ### What it shows

# %%
report_sweep(noise, "noise")

# %% [markdown]
# ## Partial observation
#
# **From the first channel alone, does a latent recover the full state, and better than a delay embedding
# does?**
#
# By Takens' theorem, enough delays of one generic channel $x$ determine the state:
#
# $$e_t = (x_t,\; x_{t-\tau},\; \dots,\; x_{t-(n-1)\tau}).$$
#
# They need not determine it *linearly*. So each space gets three scores: its alignment with the full state,
# and the $R^2$ on the hidden channels of a ridge probe and of a five-nearest-neighbour probe. Probes are
# fitted on training windows. For each score, the delay embedding takes the $n \le 2d + 1$ and $\tau$ that do
# best on validation windows. That choice sees the hidden channels and the models do not, so it favours the
# delay embedding.

# %%
RECOVERY = {"alignment": "alignment", "ridge_r2": "ridge probe, R²", "neighbour_r2": "neighbour probe, R²"}


def observe_first(data: Dataset) -> Dataset:
    return replace(with_splits(data, lambda x: x[..., :1].clone()), mean=data.mean[:1], std=data.std[:1])


def delay_embedding(past: Tensor, n: int, tau: int) -> Tensor:  # (N, L, d) -> (N, n), of the first channel
    return past[:, -1 - tau * torch.arange(n), 0]


def neighbour_predict(x: Tensor, y: Tensor, new: Tensor) -> Tensor:
    mean, std = x.mean(0), x.std(0, correction=0).clamp_min(1e-12)
    distances = torch.cdist(((new - mean) / std).double(), ((x - mean) / std).double())
    return y[distances.topk(min(5, len(x)), largest=False).indices].mean(1)


def recovery(spaces: list[Tensor], states: list[Tensor], m: int) -> dict[str, float]:
    """Both lists hold a training, a validation and a scored part."""
    (z, z_val, z_new), (y, y_val, y_new) = spaces, (state[:, 1:] for state in states)
    return {
        "alignment": alpha(relative(z_new, m), relative(states[2], m)),
        "ridge_r2": r_squared(ridge_predict((z, y), (z_val, y_val), z_new), y_new),
        "neighbour_r2": r_squared(neighbour_predict(z, y, z_new), y_new),
    }


def delay_recovery(windows: list[Windows], m: int) -> dict[str, float]:
    def scores(n: int, tau: int, parts: list[Windows]) -> dict[str, float]:
        return recovery([delay_embedding(w.past, n, tau) for w in parts], [w.state for w in parts], m)

    train, val, _ = windows
    _, L, d = train.past.shape
    shapes = product(sorted({1, 2, d, 2 * d + 1}), (1, 2, 4, 8, 16))
    tried = {(n, tau): scores(n, tau, [train, val, val]) for n, tau in shapes if (n - 1) * tau < L}
    best = {name: max(tried, key=lambda shape: tried[shape][name]) for name in RECOVERY}
    return {name: scores(*shape, windows)[name] for name, shape in best.items()}


# %% [markdown]
# Lorenz shows why two probes are needed. Its equations are unchanged by $(x, y, z) \to (-x, -y, z)$, so a
# linear function of past $x$ can give $y$ but not $z$. The neighbour probe should find both.

# %%
parts = windows_of(lorenz, Job(lorenz, "mlp", Config(d=3, L=32, H=10)))
e = [delay_embedding(w.past, n=3, tau=4) for w in parts]
for channel, name in [(1, "y"), (2, "z")]:
    found = recovery(e, [w.state[:, [0, channel]] for w in parts], m=80)
    print(f"R² of {name}: ridge {found['ridge_r2']:z.1f}, neighbours {found['neighbour_r2']:z.1f}")


# %%
def untrained_model(run: Run) -> Any:
    return build(run.job.model, run.job.builder, run.job.config, run.job.seed).eval()


def score_partial(runs: list[Run], full_runs: list[Run]) -> list[dict]:
    """Runs that see one channel, beside their twins that see all. Errors are those of the first channel."""
    job, rows = runs[0].job, []
    full, seen = windows_of(full_runs[0].job.data, job), windows_of(job.data, job)
    states = [w.state for w in full]

    def recovered(model: Any, windows: list[Windows], latents: Tensor) -> dict[str, float]:
        fitting = [in_batches(model.encode, w.past).float() for w in windows[:2]]
        return recovery([*fitting, latents], states, job.anchors)

    shared = {
        "_delay": delay_recovery(full, job.anchors),
        "_window": recovery([w.past.flatten(1) for w in seen], states, job.anchors),
    }
    baselines = {
        "persistence_mse": persistence_mse(seen[2]),
        "linear_mse": linear_mse(job.data, job.config.L, job.config.H, job.windows),
    }
    for run, twin, ceiling in zip(runs, full_runs, seed_ceilings(runs), strict=True):
        row = identify(run) | baselines | {"test_mse": run.summary()["test_mse"], "alignment_seeds": ceiling}
        spaces = shared | {
            "": recovered(run.model(), seen, run.latents),
            "_untrained": recovered(untrained_model(run), seen, run.untrained),
            "_full": dict.fromkeys([*RECOVERY, "test_mse"], np.nan),
        }
        if not twin.summary()["diverged"]:
            error = {"test_mse": window_errors(twin, full[2])[:, 0].mean()}
            spaces["_full"] = recovered(twin.model(), full, twin.latents) | error
        rows.append(row | {name + kind: v for kind, scores in spaces.items() for name, v in scores.items()})
    return rows


if study.live:
    for data in datasets:
        if data.d == 1:
            print(f"{data.name} is left out: it has one channel, so there is nothing to hide")
    twins = [runs for runs in main if runs[0].job.data.d > 1]
    trained = train_on([(observe_first(runs[0].job.data), s.L) for runs in twins], models, "partial")
    rows = [row for pair in zip(trained, twins, strict=True) for row in score_partial(*pair)]
    study.save_table("partial", pd.DataFrame(rows, columns=None if rows else list(identify(main[0][0]))))

# %% tags=["figure"]
partial = study.table("partial")
measures = {
    "alignment": "alignment with the full state",
    "ridge_r2": "hidden channels, ridge R²",
    "neighbour_r2": "hidden channels, neighbour R²",
    "test_mse": "test MSE of the first channel",
}
fig, axes = plots.panels(4 * partial.system.nunique(), 4, (2.35, 3.1))
for i, (system, rows) in enumerate(partial.groupby("system", sort=False)):
    for ax, (measure, ylabel) in zip(axes[4 * i :], measures.items(), strict=False):
        log = measure == "test_mse"
        for x, (model, own) in enumerate(converged(rows).groupby("model", sort=False)):
            draw_means(ax, x, own[measure], model, log, marker="o", ms=6)
            draw_means(ax, x + 0.25, own[f"{measure}_full"], model, log, marker="*", ms=7)
            if not log:
                draw_means(ax, x - 0.25, own[f"{measure}_untrained"], model, marker="o", mfc="white", ms=5)
            if measure == "alignment":
                ax.plot(x, own.alignment_seeds.mean(), "_", color=plots.colour(model), ms=12, mew=1.5)
        if log:
            ax.axhline(rows.persistence_mse.iloc[0], color="0.3", ls="--", lw=1)
            ax.axhline(rows.linear_mse.iloc[0], color="0.3", ls="-.", lw=1)
            ax.set_yscale("log")
        else:
            ax.axhline(rows[f"{measure}_delay"].iloc[0], color="0.1", lw=1)
            ax.axhline(rows[f"{measure}_window"].iloc[0], color="0.75", lw=3, zorder=0)
        name_ticks(ax.xaxis, rows.model.unique())
        ax.set(ylabel=ylabel, title=plots.label(system), xlim=(-0.6, rows.model.nunique() - 0.4))
if partial.empty:
    fig.text(0.5, 0.5, "No system here has a channel to hide.", ha="center")
else:
    keys = [key("sees the first channel", marker="o"), key("untrained", marker="o", mfc="white")]
    keys += [key("sees all channels", marker="*", ms=7), key("between seeds", marker="_", ms=12, mew=1.5)]
    keys += [key("delay embedding", "-", color="0.1"), key("raw window", "-", color="0.75", lw=3)]
    plots.model_legend(fig, [], [*keys, key("persistence", "--"), key("linear forecast", "-.")], ncols=4)
study.save_figure(fig, "partial", partial, diverged_note(partial))

# %% [markdown]
# ### What it shows

# %%
if partial.empty:
    print("Nothing: no system here has a channel to hide.")
for (system, model), rows in converged(partial).groupby(["system", "model"], sort=False):
    print(f"{plots.label(system)}, {plots.label(model)} ({diverged_note(rows)})")
    for measure, name in RECOVERY.items():
        score, delay, untrained = (rows[measure + kind] for kind in ("", "_delay", "_untrained"))
        print(
            f"  {name} {describe(score)}; against delays ({delay.mean():z.2f}): {verdict(score - delay)};",
            f"against untrained ({untrained.mean():z.2f}): {verdict(score - untrained)}",
        )

# %% [markdown]
# ## Input length
#
# **Does a longer window help the forecast, and what does it do to alignment?**
#
# A longer window starts forecasting later, so it would skip the early transients and face an easier test.
# Dropping the first $L_{\max} - L$ steps of every trajectory gives all lengths the same targets, in training
# as in testing.

# %%
LENGTHS = (5, 10, 15, 32, 64, 96, 144, 192)


def crop(data: Dataset, steps: int) -> Dataset:
    return with_splits(data, lambda x: x[:, steps:].clone())


def lengths_that_fit(data: Dataset, lengths: Sequence[int], H: int, anchors: int) -> list[int]:
    fitting = []
    for L in lengths:
        try:
            counts = [len(window_starts(split, L + H)) for split in (data.train, data.val, data.test)]
            draw_anchors(counts[-1], max(2, anchors))
            fitting.append(L)
        except InputError as error:
            print(f"L = {L} is left out on {data.name}: {str(error).partition(';')[0]}")
    return fitting


short, long = (sample_windows(crop(lorenz, 192 - L).test, L, H=50) for L in (5, 192))
print("same targets at L = 5 and L = 192:", torch.equal(short.future, long.future))

# %%
if study.live:
    cases = []
    for data in datasets:
        wanted = LENGTHS[:3:2] if study.profile == "smoke" else LENGTHS
        lengths = lengths_that_fit(data, wanted, s.H, s.anchors) or [s.L]
        cases += [(crop(data, max(lengths) - L), L) for L in lengths]
    trained = train_on(cases, models, "input length")
    tables = [score_runs(runs, data).assign(L=L) for (data, L), runs in zip(cases, trained, strict=True)]
    study.save_table("input_length", pd.concat(tables))

# %% tags=["figure"]
input_length = study.table("input_length")
fig = draw_sweep(input_length, "L", "input length L")
note = f"tuned at that L, trained at each · {diverged_note(input_length)}"
study.save_figure(fig, "input_length", input_length, note)

# %% [markdown]
# ### What it shows

# %%
report_sweep(input_length, "L")

# %% [markdown]
# ## Memory
#
# **Do the families differ mostly in how much of the window they keep?**
#
# The "true system" is the window's last state. An encoder that attends to the last few steps will resemble
# it, and one that weighs all steps alike will resemble the raw window, whatever either has learnt. Two
# measures of memory at lag $\ell$ put this to the test, on every model of the main study:
#
# $$P(\ell) = R^2 \text{ of a ridge probe } z \to x_{t-\ell}, \qquad
# S(\ell) \propto \mathbb{E}\, \lVert \partial z / \partial x_{t-\ell} \rVert_F^2 .$$
#
# Here $z$ is z-scored, as it is for alignment. $S$ sums to 1 over the lags, and takes one backward pass,
# since $\mathbb{E} \lVert v^\top J \rVert^2 = \lVert J \rVert_F^2$ for random signs $v$. $P$ also credits
# what the dynamics let one infer about the past, so the probe from the true state is drawn beside it.


# %%
def probe_lags(spaces: list[Tensor], pasts: list[Tensor]) -> np.ndarray:
    """(L,): P from lag 0 on. Both lists hold a training, a validation and a test part."""
    guess = ridge_predict((spaces[0], pasts[0]), (spaces[1], pasts[1]), spaces[2]).reshape(pasts[2].shape)
    return np.array([r_squared(guess[:, t], pasts[2][:, t]) for t in reversed(range(guess.shape[1]))])


def sensitivity(encode: Callable[[Tensor], Tensor], past: Tensor) -> np.ndarray:
    """(L,): S from lag 0 on."""
    z = encode(past := past.clone().requires_grad_())
    spread = z.detach().std(0)
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], z.shape))
    [gradient] = torch.autograd.grad((signs * z / torch.where(spread > 0, spread, 1)).sum(), past)
    energy = gradient.double().square().sum((0, 2)).flip(0)
    return (energy / energy.sum()).numpy()


# %% [markdown]
# An encoder that returns the state at lag 7 should be found out by both.


# %%
def lag_seven(past: Tensor) -> Tensor:
    return past[:, -8]


pasts = [w.past for w in parts]
print("P peaks at lag", probe_lags([lag_seven(past) for past in pasts], pasts).argmax())
print("S peaks at lag", sensitivity(lag_seven, pasts[0]).argmax())

# %% [markdown]
# Each measure then predicts the heatmap. From $S$ we build a *stand-in* that has an encoder's memory and
# nothing else of it: the raw window with step $t - \ell$ weighted by $\sqrt{S(\ell)}$. Two stand-ins have an
# alignment, with no fitted parameter. From $P$ we take the mean gap between two curves. A predictor's score
# is its squared correlation with the measured alignments of one seed, counted as negative if the slope has
# the wrong sign. "Mostly" means a score above one half. Knowing only whether two models share a family is the
# control.


# %%
def stand_in(past: Tensor, S: np.ndarray, m: int) -> Tensor:
    """The weighted window's relative embedding. Z-scoring comes first, or it would undo the weights."""
    weights = torch.from_numpy(S).flip(0).sqrt()[:, None]
    directions = unit((zscore(past.double()) * weights).flatten(1))
    return directions @ directions[draw_anchors(len(past), m)].T


def measure_memory(runs: list[Run]) -> dict[str, pd.DataFrame]:
    """Three tables: a row per run, a row per run and (thinned) lag, and a row per pair of models and seed."""
    job, m = runs[0].job, runs[0].job.anchors
    pasts = [w.past for w in windows_of(job.data, job)]
    sample, past, lags = pasts[0][:: max(1, len(pasts[0]) // 128)], pasts[2], np.arange(job.config.L)
    shown = np.unique(np.geomspace(1, len(lags), 24).round().astype(int) - 1)
    state, P_state = relative(past[:, -1], m), probe_lags([x[:, -1] for x in pasts], pasts)
    rows, curves, pairs, kept = [], [], [], {}
    for run, ceiling in zip(runs, seed_ceilings(runs), strict=True):
        model, row = run.model(), identify(run)
        P = probe_lags([*(in_batches(model.encode, x).float() for x in pasts[:2]), run.latents], pasts)
        S, S_untrained = (sensitivity(net.encode, sample) for net in (model, untrained_model(run)))
        r, r_memory = relative(run.latents, m), stand_in(past, S, m)
        scores = {
            "mean_probe": P.mean(),
            "mean_lag": S @ lags,
            "mean_lag_untrained": S_untrained @ lags,
            "alignment_true": alpha(r, state),
            "stand_in": alpha(r_memory, state),
            "alignment_untrained": alpha(relative(run.untrained, m), state),
            "stand_in_untrained": alpha(stand_in(past, S_untrained, m), state),
            "alignment_window": alpha(relative(past, m), state),
            "alignment_seeds": ceiling,
        }
        rows.append(row | scores)
        curves += [row | {"lag": i, "probe": P[i], "sensitivity": S[i], "probe_state": P_state[i]} for i in shown]
        if not row["diverged"]:
            kept.setdefault(run.job.seed, []).append((run.job.model, r, r_memory, P))
    for seed, group in kept.items():
        for (a, r_a, memory_a, P_a), (b, r_b, memory_b, P_b) in combinations(group, 2):
            scores = alpha(r_a, r_b), alpha(memory_a, memory_b), np.abs(P_a - P_b).mean()
            pairs.append((job.data.name, seed, a, b, *scores))
    columns = ["system", "seed", "a", "b", "alignment", "stand_in", "probe_gap"]
    return {
        "memory": pd.DataFrame(rows),
        "memory_lags": pd.DataFrame(curves),
        "memory_pairs": pd.DataFrame(pairs, columns=columns),
    }


if study.live:
    measured = [measure_memory(runs) for runs in grid]
    for name in measured[0]:
        study.save_table(name, pd.concat(tables[name] for tables in measured))

# %% tags=["figure"]
memory, curves, pairs = (study.table(name) for name in ("memory", "memory_lags", "memory_pairs"))
fig, axes = plots.panels(3 * memory.system.nunique(), 3, (3.1, 3.2))
for i, (system, rows) in enumerate(converged(memory).groupby("system", sort=False)):
    probe, gradient, scatter = axes[3 * i : 3 * i + 3]
    lagged = curves[curves.system == system]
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
    probe.set(xlabel="lag", ylabel="probe R², P", title=plots.label(system))
    gradient.set(xlabel="lag", ylabel="sensitivity S (floored at 1e-8)", yscale="log", title=plots.label(system))
    scatter.set(xlabel="the same for its memory stand-in", ylabel=ALIGNMENT, title=plots.label(system))
keys = [key("from the true state", "--"), key("untrained", marker="o", mfc="none", mew=0.6)]
plots.model_legend(fig, memory.model.unique(), [*keys, key("raw window", "-", color="0.75", lw=3)], ncols=5)
study.save_figure(fig, "memory", memory, diverged_note(memory))

# %% tags=["figure"]
fig, axes = plots.panels(3 * memory.system.nunique(), 3, (3.2, 3))
for i, (system, rows) in enumerate(converged(memory).groupby("system", sort=False)):
    names, own = list(rows.model.unique()), pairs[pairs.system == system]
    cells = {column: pd.DataFrame(np.nan, names, names) for column in ("alignment", "stand_in")}
    for (a, b), pair in own.groupby(["a", "b"]):
        for column, matrix in cells.items():
            matrix.loc[a, b] = matrix.loc[b, a] = pair[column].mean()
    for model, ceiling in rows.groupby("model").alignment_seeds.mean().items():
        cells["alignment"].loc[model, model] = ceiling
    *maps, scatter = axes[3 * i : 3 * i + 3]
    lowest = pd.concat(cells).fillna(0.99).min(axis=None)
    for ax, matrix, title in zip(maps, cells.values(), ("measured", "memory stand-ins"), strict=True):
        image = ax.imshow(matrix, vmin=lowest, vmax=1, cmap="viridis", aspect="auto")
        name_ticks(ax.xaxis, names)
        name_ticks(ax.yaxis, names if ax is maps[0] else [])
        ax.set_title(f"{plots.label(system)}: {title}")
    fig.colorbar(image, ax=maps[1])
    scatter.plot(own.stand_in, own.alignment, ".", color="0.3", alpha=0.6)
    scatter.axline((1, 1), slope=1, color="0.3", lw=0.8)
    scatter.set(xlabel="alignment of the stand-ins", ylabel="measured alignment", title="each pair and seed")
study.save_figure(fig, "memory_heatmap", memory, f"diagonal: between seeds · {diverged_note(memory)}")

# %% [markdown]
# ### What it shows


# %%
def explained(predictor: pd.Series, target: pd.Series) -> float:
    """The squared correlation, with its sign. It takes three points and some variation in both."""
    if target.count() < 3 or not min(predictor.std(), target.std()) > 1e-9:
        return np.nan
    return (r := predictor.corr(target)) * abs(r)


for system, rows in converged(memory).groupby("system", sort=False):
    own = pairs[pairs.system == system]
    kin = pd.Series([family(a) == family(b) != "other" for a, b in zip(own.a, own.b, strict=True)], own.index)
    tests = {
        "alignment with the true state, by the stand-in": (rows.stand_in, rows.alignment_true, rows.seed),
        "alignment with the true state, by the mean of P": (-rows.mean_probe, rows.alignment_true, rows.seed),
        "the same untrained, by the stand-in": (rows.stand_in_untrained, rows.alignment_untrained, rows.seed),
        "the heatmap, by the stand-ins": (own.stand_in, own.alignment, own.seed),
        "the heatmap, by the gap in P": (-own.probe_gap, own.alignment, own.seed),
        "the heatmap, by family alone": (kin.astype(float), own.alignment, own.seed),
    }
    print(f"{plots.label(system)} ({diverged_note(rows)}). The share explained of")
    for name, (predictor, target, seed) in tests.items():
        share = pd.Series([explained(predictor[seed == i], target[seed == i]) for i in seed.unique()])
        outcome = f"{describe(share)}, {verdict(share - 0.5, 'mostly explained', 'not mostly explained')}"
        print(f"  {name}: {outcome if share.count() else 'not testable: too few models, or no variation'}")
    for model, runs in rows.groupby("model", sort=False):
        print(
            f"  {plots.label(model)}: mean lag of S {describe(runs.mean_lag)}, untrained",
            f"{runs.mean_lag_untrained.mean():.2f}; untrained alignment minus the raw window's",
            describe(runs.alignment_untrained - runs.alignment_window),
        )

# %% [markdown]
# A high share would show that memory and alignment go together across these models, not that one causes the
# other. For a system with one channel the true state's relative embedding is only a sign, and says little.
#
# ## Where models disagree
#
# **Where in time and on the attractor do models disagree, and is that where they forecast badly?**
#
# Alignment is a mean over windows, so it can be taken apart. The disagreement of model $a$ at window $i$ is
#
# $$D_a(i) = 1 - \operatorname{mean}_{b \ne a} \cos\big(r_a(i),\, r_b(i)\big),$$
#
# over the other models of the same seed (or the other seeds, if there is one model). We rank-correlate it
# with the model's error on each window. Two controls ask whether that needs trained latents at all: the
# disagreement of the untrained networks, and the error of persistence, which marks the windows where the
# state moves far.


# %%
def disagreement_of(r: Tensor, others: list[Tensor]) -> np.ndarray:  # (N,)
    return 1 - torch.stack([row_cosine(r, other) for other in others]).mean(0).numpy()


state = parts[2].state
altered = torch.cat([-state[:10], state[10:]])
worst = disagreement_of(relative(state, 80), [relative(altered, 80)]).argsort()[-10:]
print("windows 0 to 9 were mirrored; the ten highest disagreements are at", np.sort(worst))


# %%
def locate_disagreement(runs: list[Run]) -> dict[str, pd.DataFrame]:
    """Two tables: rank correlations for each run, and each window's means over the runs."""
    job, rows, details = runs[0].job, [], []
    test = windows_of(job.data, job)[2]
    kept = [run for run in runs if not run.summary()["diverged"]]
    r = {run: [relative(z, job.anchors) for z in (run.latents, run.untrained)] for run in kept}
    persistence = (test.future - test.state[:, None]).square().mean((1, 2)).numpy()
    for run in runs:
        others = [other for other in kept if other is not run]
        peers = [other for other in others if other.job.seed == run.job.seed] or others
        scores = dict.fromkeys(["with_error", "untrained_with_error", "persistence_with_error", "with_time"])
        if run in kept and peers:
            D, D_untrained = (disagreement_of(r[run][i], [r[peer][i] for peer in peers]) for i in (0, 1))
            error = window_errors(run, test).mean(1)
            ranked = pd.DataFrame(np.c_[error, D, D_untrained, persistence, test.time.numpy()]).corr("spearman")
            scores = dict(zip(scores, [*ranked.loc[0, 1:3], ranked.loc[1, 4]], strict=True))
            details.append([D, np.log(error.clip(1e-30))])
        rows.append(identify(run) | scores)
    D, log_error = np.mean(details, 0) if details else (np.nan, np.nan)
    upright = test.state[:, -1] if job.data.d > 1 else test.future[:, 0, 0]
    places = {"trial": test.trial, "time": test.time, "x": test.state[:, 0], "y": upright}
    means = {"system": job.data.name, "channels": job.data.d, "disagreement": D, "error": np.exp(log_error)}
    return {"disagreement": pd.DataFrame(rows), "disagreement_windows": pd.DataFrame(places | means)}


if study.live:
    located = [locate_disagreement(runs) for runs in main]
    for name in located[0]:
        study.save_table(name, pd.concat(tables[name] for tables in located))

# %% tags=["figure"]
disagreement, places = study.table("disagreement"), study.table("disagreement_windows")
fig, axes = plots.panels(4 * disagreement.system.nunique(), 2, (4.3, 2.9))
for i, (system, rows) in enumerate(disagreement.groupby("system", sort=False)):
    *maps, course, ranks = axes[4 * i : 4 * i + 4]
    own = places[places.system == system].dropna()
    for ax in (*maps, course, ranks):
        ax.set_title(plots.label(system))
    if own.empty:
        maps[0].text(0.5, 0.5, "Disagreement takes two trained runs.", ha="center")
        continue
    for ax, column, name in zip(maps, ("disagreement", "error"), ("disagreement", "test MSE"), strict=True):
        values = own[column].clip(1e-12)
        dots = ax.scatter(own.x, own.y, c=values, s=8, lw=0, norm=LogNorm(), cmap="viridis")
        ax.set(xlabel="first channel", ylabel="last channel" if own.channels.max() > 1 else "its next value")
        fig.colorbar(dots, ax=ax, label=name)
    trial = own[own.trial == own.trial.mode()[0]]
    course.semilogy(trial.time, trial.disagreement.clip(1e-12), ".-", color="0.1", label="disagreement")
    course.semilogy(trial.time, trial.error, ".--", color="0.6", label="test MSE")
    course.set(xlabel="step of the test trajectory with the most windows")
    course.legend()
    for x, (model, runs) in enumerate(rows.groupby("model", sort=False)):
        draw_means(ranks, x, runs.with_error, model, marker="o", ms=6)
        draw_means(ranks, x - 0.2, runs.untrained_with_error, model, marker="o", mfc="white", ms=5)
        draw_means(ranks, x + 0.2, runs.persistence_with_error, model, marker="s")
    name_ticks(ranks.xaxis, rows.model.unique())
    ranks.axhline(0, color="0.3", lw=0.8)
    ranks.set(ylabel="rank correlation with the error", ylim=(-1, 1), xlim=(-0.6, rows.model.nunique() - 0.4))
keys = [key("disagreement", marker="o"), key("disagreement when untrained", marker="o", mfc="white")]
plots.model_legend(fig, [], [*keys, key("error of persistence", marker="s")])
study.save_figure(fig, "disagreement", disagreement, diverged_note(disagreement))

# %% [markdown]
# ### What it shows

# %%
for (system, model), rows in disagreement.groupby(["system", "model"], sort=False):
    print(f"{plots.label(system)}, {plots.label(model)} ({diverged_note(rows)})")
    if not rows.with_error.count():
        print("  nothing: disagreement takes two trained runs, and must vary between windows")
        continue
    found = verdict(rows.with_error, "errs more where it disagrees", "errs less where it disagrees")
    print(f"  disagreement and error: {describe(rows.with_error)}, {found}")
    for control in ("untrained", "persistence"):
        gain = rows.with_error - rows[f"{control}_with_error"]
        print(f"    minus the {control} control: {describe(gain)}, {verdict(gain)}")
    print(f"  disagreement and time: {describe(rows.with_time)}, {verdict(rows.with_time, 'grows', 'fades')}")

# %% [markdown]
# ## Your turn: another sensor
#
# A variant of the data is any function of its splits. This sensor rounds to whole standard deviations. Its
# model is scored against the exact state, like the noisy ones. Try a sensor that saturates, or one that
# drifts.

# %%
coarse = with_splits(lorenz, torch.round)
runs = study.train([Job(coarse, "mlp", Config(d=3, L=32, H=20), max_epochs=6)], "coarse sensor")
[mine] = score_runs(runs, lorenz).itertuples()
print("better than persistence:", mine.test_mse < mine.persistence_mse)
