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
#     - speed
#     makes:
#     - speed_models
#     - speed_grid
#     - speed_compare
#     name: 13_speed
# ---

# %% [markdown]
# # 13. Speed
#
# **How much faster than plain PyTorch does the study train, and how close is that to what a core can do?**
#
# The baseline is the textbook models of [notebook 02](../02_models.ipynb) in eager PyTorch, with the same sizes, solver
# and batches. With a profile this notebook times both on the machine that runs it, never on a cluster; otherwise it
# shows the published timings.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import psutil
import torch
from scipy.spatial import procrustes

import relalign as ra
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.engine.devices import count_devices, gpus_in_use
from relalign._runtime.engine.workers import one_thread
from relalign._runtime.fast import guard, launches
from relalign.grid import train
from relalign.models import PAPER_MODELS, Config, family
from relalign.models.transformer import TransformerEncoder
from relalign.study import Study, plots
from relalign.training import Job

study = Study(profile, out, changes)
s = study.settings
local_gpus = gpus_in_use(s.device, remote=False)  # there may be none, if the study's GPUs are those of a cluster
device = "cuda" if local_gpus else "cpu"
print(study)

# %% [markdown]
# ## The same numbers, with less overhead
#
# These models are so small that a step costs roughly
#
# $$\text{time} \approx \text{operations} \times \text{overhead} + \text{arithmetic},$$
#
# and in eager PyTorch the first term rules. On a CPU, each recurrent, ODE or transformer part therefore runs as a few
# compiled kernels, and so does Adam; a step's calls are recorded once, and replayed without autograd. On a GPU, a step
# is recorded as a CUDA graph, and many runs share the card. A part or a loss that you have changed runs as you wrote
# it: [the manual](../../docs/performance.md) says what applies when.
#
# Speed must not change the result. `node_gru` uses three of the kernels, and should train to the baseline's error.


# %%
def textbook(job: Job) -> Job:
    return replace(job, config=replace(job.config, fast=False))


lorenz, brief = ra.load_system("lorenz"), {"steps_per_epoch": 10, "max_epochs": 1, "windows": 100, "loss": "mse"}
small = Job(lorenz, "node_gru", Config(d=3, L=16), batch=16, builder=PAPER_MODELS["node_gru"], **brief)
slow, fast = (run.summary()["val_mse"] for run in train([textbook(small), small]))
assert abs(fast / slow - 1) < 1e-3

# %% [markdown]
# ## Measuring
#
# A step's time is the median over several, on one core. Its arithmetic is that of the matrix products, forward and
# backward, that the forecast depends on. The yardstick is the rate of one large product on the same core. Memory is the
# resident memory of this process and its workers together.


# %%
def measure(work: Callable[..., object], *args: object, **options: object) -> dict:
    me, finished, samples = psutil.Process(), threading.Event(), [0]

    def watch() -> None:
        while not finished.wait(0.05):
            with suppress(psutil.NoSuchProcess):
                samples.append(sum(p.memory_info().rss for p in [me, *me.children(recursive=True)]))

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    try:
        work(*args, **options)
    finally:
        finished.set()
    seconds = time.perf_counter() - start
    on_gpu = torch.cuda.max_memory_reserved() if device == "cuda" else 0
    return {"seconds": seconds, "peak_gb": max(samples) / 1e9, "gpu_gb": on_gpu / 1e9}


# %%
def median_seconds(work: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    with one_thread():
        return float(np.median([once() for _ in range(2 + repeats)][2:]))


def step_ms(job: Job, on: str = device) -> float:
    loop = ActiveRun(replace(job, windows=2, steps_per_epoch=50), on).loop()
    next(loop)  # evaluates the untrained model; each further call takes one step
    return 1000 * median_seconds(lambda: next(loop), repeats=3 if profile == "smoke" else 20)


def step_flops(job: Job) -> int:
    model, c = job.untrained_model(), job.config
    guard.install(model, {part: path for part, path in launches.PATHS.items() if part[0] is TransformerEncoder})
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # the encoder's last token alone
        model(torch.zeros(job.batch, c.L, c.d)).sum().backward()
    return counter.get_total_flops()


# %% [markdown]
# ## Model by model
#
# At the profile's sizes. On a GPU, the fast path trains 32 seeds at once, and its time is a step's share.

# %%
if study.live:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    data, epochs = next(iter(study.data.values())), min(s.max_epochs, 8)
    models = [model for model in s.models if model != "esn"] or ["mlp"]

    def grid(models: list[str], seeds: int) -> list[Job]:
        choices = {"k": s.width, "lr": 3e-3, "max_epochs": epochs}
        return [study.job(data, model, seed, **choices) for model in models for seed in range(seeds)]

    def fast_ms(job: Job) -> float:
        if device == "cpu":
            return step_ms(job)
        return (
            1000 * measure(train, grid([job.model], 32), device=device)["seconds"] / (32 * epochs * s.steps_per_epoch)
        )

    size = 512 if device == "cpu" else 4096
    square = torch.ones(size, size, device=device)
    peak = 2 * size**3 / median_seconds(lambda: square @ square, 20)
    rows = {j.model: [step_ms(textbook(j)), fast_ms(j), step_flops(j) / 1e6] for j in grid(models, 1)}
    table = pd.DataFrame(rows, index=["baseline_ms", "fast_ms", "mflop"]).T.rename_axis("model")
    table.loc["all"] = table.sum()
    study.save_table(
        "speed_models", table.assign(ratio=table.baseline_ms / table.fast_ms, peak_gflops=peak / 1e9).reset_index()
    )

study.table("speed_models").drop(columns="profile").set_index("model").round(1)

# %% [markdown]
# ## The whole grid
#
# The same runs by both paths, with all overheads: starting the workers, and evaluating each epoch. On a CPU, both have
# every core. On a GPU, the baseline trains one run after another, and the fast path has one card.


# %%
def one_by_one(jobs: list[Job]) -> None:
    for job in jobs:
        ActiveRun(job, device).finish()


if study.live:
    jobs, workers = grid(models, 1 if profile == "smoke" else 2), s.workers if device == "cpu" else 1
    plain = [textbook(job) for job in jobs]
    timings = {
        "baseline": measure(one_by_one, plain) if device == "cuda" else measure(train, plain, workers=workers),
        "fast": measure(train, jobs, device=device, workers=workers),
    }
    sizes = {"runs": len(jobs), "steps": len(jobs) * epochs * s.steps_per_epoch}
    table = pd.DataFrame([{"path": path} | sizes | timing for path, timing in timings.items()])
    name = local_gpus[0] if device == "cuda" else "CPU core"
    setup = f"{workers or count_devices(device)} x {name}, L = {s.L}, width {s.width}, batch {s.batch}"
    rates = {"steps_per_second": table.steps / table.seconds, "ratio": table.seconds[0] / table.seconds}
    study.save_table("speed_grid", table.assign(**rates, setup=setup))
study.table("speed_grid").drop(columns=["setup", "profile"]).round(1)

# %% [markdown]
# ## Comparing large spaces
#
# The yardstick is plain CKA in NumPy with SciPy's Procrustes: two scores for each pair, with no interval or p-value.
# `compare` gives six, alone (`resamples=0`) or with both. The spaces are related, so no test stops early. With more
# features than rows the yardstick would take minutes, and is left out.


# %%
def plain_scores(spaces: dict[int, np.ndarray]) -> None:
    for x, y in combinations([z - z.mean(0, dtype=float) for z in spaces.values()], 2):
        np.square(x.T @ y).sum() / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y), procrustes(x, y)


def time_compare(n: int, N: int, k: int) -> dict:
    rng = np.random.default_rng(0)
    shared = rng.standard_normal((N, k), dtype=np.float32)
    spaces = {i: shared + rng.standard_normal((N, k), dtype=np.float32) for i in range(n)}
    del shared
    timings = {"spaces": n, "rows": N, "features": k} | measure(ra.compare, spaces)
    timings["scores_seconds"] = measure(ra.compare, spaces, resamples=0)["seconds"]
    return timings | {"plain_seconds": measure(plain_scores, spaces)["seconds"] if k < N else np.nan}


if study.live:
    cases = [(2, 10_000, 768), (2, 100_000, 768), (2, 1800, 7000), (30, 2000, 32)]
    rows = [time_compare(*case) for case in ([(2, 100, 8), (3, 50, 80)] if profile == "smoke" else cases)]
    study.save_table("speed_compare", pd.DataFrame(rows).drop(columns="gpu_gb"))
study.table("speed_compare").round(1)

# %% tags=["figure"]
per_model, whole, sizes = (study.table(f"speed_{name}") for name in ("models", "grid", "compare"))
each = per_model[per_model.model != "all"].reindex(columns=[*per_model, *{"mflop", "peak_gflops"} - set(per_model)])
families = each.groupby(each.model.map(family), sort=False)[["mflop", "baseline_ms", "fast_ms"]].sum(min_count=1)
share = 100 * families[["baseline_ms", "fast_ms"]].rdiv(families.mflop, axis=0) / each.peak_gflops.max()

fig, (left, rate, middle, right) = plt.subplots(1, 4, figsize=(11.5, 3.4), width_ratios=[1.4, 1, 0.9, 1.3])
for ax, names, table in [(left, each.model, each), (rate, share.index, share)]:
    ax.barh(names.map(plots.label), table.baseline_ms, height=0.8, color="0.85")
    ax.barh(names.map(plots.label), table.fast_ms, height=0.4, color=names.map(plots.colour))
    ax.invert_yaxis()
    ax.margins(x=0.14)
left.bar_label(left.containers[0], [f"{ratio:.1f}x" for ratio in each.ratio], padding=3, fontsize=8)
left.set(xlabel="ms per step (grey: baseline, colour: fast)", title="one model")
rate.set(xlabel="% of the matrix-product rate", title="one family")
bars = middle.bar(whole.path + "\n" + whole.runs.astype(str) + " runs", whole.steps_per_second, color=["0.85", "0.4"])
middle.bar_label(bars, [f"{row.ratio:.1f}x, {row.peak_gb:.1f} GB" for row in whole.itertuples()], fontsize=8)
middle.set(ylabel="steps per second", title="the grid, with overheads")
shapes = [
    f"{row.get('spaces', 2)} spaces of\n{row['rows']:,} x {row['features']:,}" for row in sizes.to_dict("records")
]
kinds = {"seconds": ("with tests", "0.2"), "scores_seconds": ("scores alone", "C0"), "plain_seconds": ("plain", "0.75")}
for i, (column, (name, colour)) in enumerate(kinds.items()):
    bars = right.barh(sizes.index + 0.27 * (i - 1), sizes.get(column, np.nan), 0.27, color=colour, label=name)
    right.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
right.set_yticks(sizes.index, shapes)
right.set(xlabel="seconds", title="compare", xlim=(0, 1.7 * sizes.seconds.max()), ylim=(len(sizes) - 0.5, -0.5))
right.legend(fontsize=7, handlelength=1)
study.save_figure(fig, "speed", None, f"{whole.profile[0]} profile, timed on {whole.setup[0]}")

# %% [markdown]
# ## What it shows

# %%
print(f"On {whole.setup[0]}, the same {whole.runs[0]} runs train {whole.ratio[1]:.1f} times as fast as the baseline.")
for name, row in share.dropna().iterrows():
    print(f"  {plots.label(name)} family: {row.fast_ms:.0f}% of the matrix-product rate, from {row.baseline_ms:.0f}%")

# %% [markdown]
# What is missing from 100% goes to activations, to moving memory, and to the overhead that remains. The transformers'
# share is overstated, and can pass 100%: the count includes products that their kernels avoid, such as the masked half
# of attention.
# [The manual](../../docs/performance.md) gives these figures with their hardware, and says what has not run on a GPU.
#
# ## Your turn: what would a larger batch cost?
#
# Where the curve is flat, overhead rules and a larger batch is nearly free. Where it follows the dashed line,
# arithmetic rules.

# %%
batches = np.array([4, 16, 64, 256])
cost = np.array([step_ms(Job(lorenz, "gru", Config(d=3, L=32), batch=int(b)), on="cpu") for b in batches])
fig, ax = plt.subplots(figsize=(4.5, 2.8))
ax.loglog(batches, cost, "o-", color=plots.colour("gru"))
ax.loglog(batches[1:], cost[-1] * batches[1:] / batches[-1], "--", color="0.6")
_ = ax.set(xlabel="batch size", ylabel="ms per step", title="GRU, on one core")
