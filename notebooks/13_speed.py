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
# # 13. Speed
#
# **How much faster than plain PyTorch does the study train, and how does the cost grow?**
#
# The baseline is the same models, sizes and batches, trained one after another in eager PyTorch with textbook loops
# and torchdiffeq. With a profile this notebook times both on your machine; otherwise it shows the published timings.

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

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import psutil
import torch

import relalign as ra
from relalign.engine.workers import count_devices, one_thread
from relalign.grid import train
from relalign.models import Config
from relalign.models.propagators import NeuralODE
from relalign.study import Study, plots
from relalign.training import Job, Trainer

study = Study(profile, out, changes)
s = study.settings

# %% [markdown]
# ## The same numbers, with fewer operations
#
# These models are so small that a step costs roughly
#
# $$\text{time} \approx \text{operations} \times \text{overhead} + \text{arithmetic},$$
#
# and the first term is large. So the fast paths cut operations: Koopman powers by doubling, a GRU whose gradient is
# written out, and an ODE solver that evaluates the field 41 times where torchdiffeq's `rk4` needs 200. On a GPU, each
# step is also recorded as a CUDA graph, and many runs share the card. Here is the solver:

# %%
plots.source(NeuralODE.fixed_steps)

# %% [markdown]
# Speed must not change the result. `node_gru` uses two of the fast paths, and should train to the baseline's error.


# %%
def baseline(job: Job, device: str = "cpu") -> Trainer:
    trainer = Trainer(replace(job, config=replace(job.config, fast=False, solver="rk4")), device)
    while not trainer.done:
        trainer.advance()
    return trainer


lorenz = ra.load_system("lorenz")
small = Job(lorenz, "node_gru", Config(d=3, L=16), batch=16, steps_per_epoch=10, max_epochs=1, windows=100)
slow, fast = baseline(small).history[-1][1], train([small])[0].summary()["val_mse"]
print("validation errors agree within 0.1%:", abs(fast / slow - 1) < 1e-3)

# %% [markdown]
# ## Measuring
#
# Memory is the resident memory of this process and its workers together, sampled as the work goes on.


# %%
def measure(work: Callable[..., object], *args: object, **options: object) -> dict:
    me, finished, samples = psutil.Process(), threading.Event(), [0]

    def watch() -> None:
        while not finished.wait(0.05):
            with suppress(psutil.NoSuchProcess):
                samples.append(sum(p.memory_info().rss for p in [me, *me.children(recursive=True)]))

    if s.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    try:
        work(*args, **options)
    finally:
        finished.set()
    seconds = time.perf_counter() - start
    on_gpu = torch.cuda.max_memory_reserved() if s.device == "cuda" else 0
    return {"seconds": seconds, "peak_gb": max(samples) / 1e9, "gpu_gb": on_gpu / 1e9}


# %% [markdown]
# ## Comparing large spaces
#
# `compare` should cost at most ten times as much for ten times the rows. It may cost less, since the anchor metrics
# and the p-values use a subsample.

# %%
if study.live:
    rng, rows = np.random.default_rng(0), []
    largest, k = (2000, 16) if profile == "smoke" else (100_000, 768)
    for N in (largest // 10, largest):
        a = rng.standard_normal((N, k), dtype=np.float32)
        spaces = {"a": a, "b": a + rng.standard_normal((N, k), dtype=np.float32)}
        rows.append({"rows": N, "features": k} | measure(ra.compare, spaces))
    del a, spaces
    study.save_table("speed_compare", pd.DataFrame(rows).drop(columns="gpu_gb"))
study.table("speed_compare").round(1)

# %% [markdown]
# ## Model by model
#
# Milliseconds per training step, at the profile's sizes. On a CPU, both paths have one core
# here. On a GPU, the fast path trains 32 seeds at once.

# %%
if study.live:
    data = next(iter(study.data.values()))
    models = [model for model in s.models if model != "esn"] or ["mlp"]
    seeds, epochs = (32, s.max_epochs) if s.device == "cuda" else (1, 1)

    def grid(models: list[str], seeds: int, epochs: int, **options: int) -> list[Job]:
        choices = {"k": s.width, "lr": 3e-3, "max_epochs": epochs, "patience": epochs} | options
        return [study.job(data, model, seed, **choices) for model in models for seed in range(seeds)]

    rows, unwatched = [], {"windows": 2, "anchors": 1}  # almost no evaluation
    for model in models:
        [job] = grid([model], 1, 1, **unwatched)
        with one_thread():
            baseline(replace(job, steps_per_epoch=2), s.device)  # a warm-up
            slow = measure(baseline, job, s.device)["seconds"]
        fast = measure(train, grid([model], seeds, epochs, **unwatched), device=s.device)["seconds"] / (seeds * epochs)
        rows.append({"model": model, "baseline_ms": slow, "fast_ms": fast})
    per_model = 1000 * pd.DataFrame(rows).set_index("model") / s.steps_per_epoch
    per_model.loc["all"] = per_model.sum()
    study.save_table("speed_models", per_model.assign(ratio=lambda t: t.baseline_ms / t.fast_ms).reset_index())
study.table("speed_models").set_index("model").round(1)

# %% [markdown]
# ## The whole grid, at 1x and 10x the runs
#
# Now with every core or GPU, and with all overheads: starting the workers, and evaluating each epoch. The baseline has
# torch's own threads. On a CPU the runs are one epoch long, so the overheads weigh more than they do in the study.

# %%
if study.live:
    few = grid(models, 1, 1)
    timing = measure(lambda: [baseline(job, s.device) for job in few])
    rows = [{"path": "baseline", "runs": len(few), "steps": len(few) * s.steps_per_epoch} | timing]
    for factor in (1, 10):
        jobs = grid(models, factor, epochs)
        timing = measure(train, jobs, device=s.device, workers=s.workers, scheduler=s.scheduler)
        rows.append({"path": "fast", "runs": len(jobs), "steps": len(jobs) * epochs * s.steps_per_epoch} | timing)
    table = pd.DataFrame(rows).assign(steps_per_second=lambda t: t.steps / t.seconds)
    name = torch.cuda.get_device_name() if s.device == "cuda" else "CPU core"
    setup = f"{s.workers or count_devices(s.device)} x {name}, L = {s.L}, width {s.width}, batch {s.batch}"
    study.save_table("speed_grid", table.assign(ratio=table.steps_per_second / table.steps_per_second[0], setup=setup))
study.table("speed_grid").drop(columns=["setup", "profile"]).round(1)

# %% tags=["figure"]
per_model, whole, sizes = (study.table(f"speed_{name}") for name in ("models", "grid", "compare"))
fig, (left, middle, right) = plt.subplots(1, 3, figsize=(10, 3.4), width_ratios=[1.5, 1, 1])
each = per_model[per_model.model != "all"]
left.barh(each.model.map(plots.label), each.baseline_ms, color="0.85", label="baseline")
left.barh(each.model.map(plots.label), each.fast_ms, height=0.45, color=each.model.map(plots.colour))
left.bar_label(left.containers[0], [f"{ratio:.1f}x" for ratio in each.ratio], padding=3, fontsize=8)
left.invert_yaxis()
left.margins(x=0.12)
left.set(xlabel="ms per step (grey: baseline, colour: fast)", title="one model")
bars = middle.bar(
    whole.path + "\n" + whole.runs.astype(str) + " runs", whole.steps_per_second, color=["0.85", "0.4", "0.4"]
)
middle.bar_label(bars, [f"{row.ratio:.1f}x, {row.peak_gb:.1f} GB" for row in whole.itertuples()], fontsize=8)
middle.set(ylabel="steps per second", title="the grid, with overheads")
bars = right.bar(sizes.rows.map("{:,} rows".format), sizes.seconds, color="0.4", width=0.6)
right.bar_label(bars, [f"{row.seconds:.0f} s, {row.peak_gb:.1f} GB" for row in sizes.itertuples()], fontsize=8)
right.set(ylabel="seconds", title=f"compare, {sizes.features[0]} features")
study.save_figure(fig, "speed", None, f"{whole.profile[0]} profile, timed on {whole.setup[0]}")

# %% [markdown]
# `docs/performance.md` gives these figures with their hardware, and says which paths have not run on a GPU.
#
# ## Your turn: what would a larger batch cost?
#
# Where the curve is flat, overhead rules and a larger batch is nearly free; stacking several seeds into one model
# would pay there too. Where it follows the dashed line, arithmetic rules.

# %%
batches = np.array([4, 16, 64, 256])
jobs = [
    Job(lorenz, "gru", Config(d=3, L=32), batch=int(b), steps_per_epoch=15, max_epochs=1, windows=2, anchors=1)
    for b in batches
]
cost = np.array([1000 * measure(train, [job])["seconds"] / 15 for job in jobs])
fig, ax = plt.subplots(figsize=(4.5, 2.8))
ax.loglog(batches, cost, "o-", color=plots.colour("gru"))
ax.loglog(batches[1:], cost[-1] * batches[1:] / batches[-1], "--", color="0.6")
_ = ax.set(xlabel="batch size", ylabel="ms per step", title="GRU, on one core")
