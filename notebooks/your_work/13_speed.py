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
# **How much faster than plain PyTorch does the study train, and how long does a comparison of large spaces take?**
#
# The baseline is the textbook models of [notebook 02](../02_models.ipynb) in eager PyTorch, with the same sizes, solver
# and batches. With a profile this notebook times both on the machine that runs it, never on a cluster; otherwise it
# shows the published timings. Those have the `quick` profile's short runs, but the full study's window.
#
# *From the published study. One training step (a) and whole runs (b), against plain PyTorch; and the time that
# `compare` takes (c).* [The answer in words](#The-answer) is at the end.
#
# ![The time of a step, of whole runs and of a comparison](../../figures/speed.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, product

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
from relalign.grid import train
from relalign.models import PAPER_MODELS, Config
from relalign.study import Study, plots
from relalign.study.answers import factor
from relalign.training import Job

study = Study(profile, out, changes)
print(study.title)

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


lorenz = ra.load_system("lorenz")
brief = {"steps_per_epoch": 10, "max_epochs": 1, "windows": 100, "loss": "mse"}
small = Job(lorenz, "node_gru", Config(d=3, L=16), batch=16, builder=PAPER_MODELS["node_gru"], **brief)
baseline_run, fast_run = train([textbook(small), small])
assert abs(fast_run.summary()["val_mse"] / baseline_run.summary()["val_mse"] - 1) < 1e-3

# %% [markdown]
# ## Measuring
#
# A step's time is the median over several, on one core. Memory is the resident memory of this process and its workers
# together.


# %%
def local_gpus() -> list[str]:
    """The GPUs that the study uses on this machine. There may be none, if its GPUs are those of a cluster."""
    return gpus_in_use(study.settings.device, remote=False)


def local_device() -> str:
    return "cuda" if local_gpus() else "cpu"


def measure(work: Callable[[], object], device: str = "cpu") -> dict[str, float]:
    """The time that some work takes, and the most memory in use meanwhile."""
    process = psutil.Process()
    finished = threading.Event()
    resident_bytes = [0]

    def watch_memory() -> None:
        while not finished.wait(0.05):
            with suppress(psutil.NoSuchProcess):  # a worker may end while it is being read
                processes = [process, *process.children(recursive=True)]
                resident_bytes.append(sum(each.memory_info().rss for each in processes))

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    threading.Thread(target=watch_memory, daemon=True).start()
    start = time.perf_counter()
    try:
        work()
    finally:
        finished.set()
    seconds = time.perf_counter() - start
    gpu_bytes = torch.cuda.max_memory_reserved() if device == "cuda" else 0
    return {"seconds": seconds, "peak_gb": max(resident_bytes) / 1e9, "gpu_gb": gpu_bytes / 1e9}


# %%
def median_seconds(work: Callable[[], object], device: str, repeats: int = 20) -> float:
    warm_up = 2  # the first calls compile and record
    durations = []
    with one_thread():
        for _ in range(warm_up + repeats):
            start = time.perf_counter()
            work()
            if device == "cuda":
                torch.cuda.synchronize()
            durations.append(time.perf_counter() - start)
    return float(np.median(durations[warm_up:]))


def step_ms(job: Job, device: str, repeats: int = 20) -> float:
    loop = ActiveRun(replace(job, windows=2, steps_per_epoch=50), device).loop()
    next(loop)  # evaluates the untrained model; each further call takes one step
    return 1000 * median_seconds(lambda: next(loop), device, repeats)


# %% [markdown]
# ## Model by model
#
# At the profile's sizes. On a GPU, the fast path trains 32 seeds at once, and its time is a step's share.


# %% tags=["result"]
def timed_jobs(seeds: int) -> list[Job]:
    """Short runs of each model that trains by gradient, on the study's first system."""
    settings = study.settings
    data = study.data[study.systems[0]]
    models = [model for model in settings.models if model != "esn"] or ["mlp"]
    choices = {"k": settings.width, "lr": 3e-3, "max_epochs": min(settings.max_epochs, 8)}
    return [study.job(data, model, seed, **choices) for model, seed in product(models, range(seeds))]


def count_steps(jobs: list[Job]) -> int:
    return sum(job.max_epochs * job.steps_per_epoch for job in jobs)


def shared_gpu_step_ms(job: Job) -> float:
    jobs = [replace(job, seed=seed) for seed in range(32)]
    timing = measure(lambda: train(jobs, device="cuda"), "cuda")
    return 1000 * timing["seconds"] / count_steps(jobs)


def make_speed_models(repeats: int = 20) -> pd.DataFrame:
    device = local_device()
    rows = {}
    for job in timed_jobs(seeds=1):
        rows[job.model] = {
            "baseline_ms": step_ms(textbook(job), device, repeats),
            "fast_ms": step_ms(job, device, repeats) if device == "cpu" else shared_gpu_step_ms(job),
        }
    table = pd.DataFrame.from_dict(rows, orient="index")
    table.loc["all"] = table.sum()
    table = table.assign(ratio=table.baseline_ms / table.fast_ms)
    return table.reset_index(names="model")


speed_models = study.result("speed_models", make_speed_models, smoke={"repeats": 3})
speed_models.set_index("model")[["baseline_ms", "fast_ms", "ratio"]].round(1)

# %% [markdown]
# ## The whole grid
#
# The same runs by both paths, with all overheads: starting the workers, and evaluating each epoch. On a CPU, both have
# every core. On a GPU, the baseline trains one run after another, and the fast path has one card.


# %% tags=["result"]
def train_baseline(jobs: list[Job], device: str, workers: int) -> None:
    textbook_jobs = [textbook(job) for job in jobs]
    if device == "cpu":
        train(textbook_jobs, workers=workers)
        return
    for job in textbook_jobs:
        ActiveRun(job, device).finish()


def make_speed_grid(seeds: int = 2) -> pd.DataFrame:
    settings = study.settings
    device = local_device()
    workers = settings.workers if device == "cpu" else 1
    jobs = timed_jobs(seeds)
    baseline = measure(lambda: train_baseline(jobs, device, workers), device)
    fast = measure(lambda: train(jobs, device=device, workers=workers), device)

    size = {"runs": len(jobs), "steps": count_steps(jobs)}
    table = pd.DataFrame([{"path": "baseline"} | size | baseline, {"path": "fast"} | size | fast])
    processor = local_gpus()[0] if device == "cuda" else "CPU core"
    hardware = f"{workers or count_devices(device)} x {processor}"
    return table.assign(
        steps_per_second=table.steps / table.seconds,
        ratio=baseline["seconds"] / table.seconds,
        setup=f"{hardware}, L = {settings.L}, width {settings.width}, batch {settings.batch}",
    )


speed_grid = study.result("speed_grid", make_speed_grid, smoke={"seeds": 1})
speed_grid.drop(columns=["setup", "profile"]).round(1)

# %% [markdown]
# ## Comparing large spaces
#
# The yardstick is plain CKA in NumPy with SciPy's Procrustes: two scores for each pair, with no interval or p-value.
# `compare` gives six, alone (`resamples=0`) or with both. The spaces are related, so no test stops early. With more
# features than rows the yardstick would take minutes, and is left out.

# %% tags=["result"]
SHAPES = [(2, 10_000, 768), (2, 100_000, 768), (2, 1800, 7000), (30, 2000, 32)]  # spaces, rows and features


def plain_scores(spaces: dict[int, np.ndarray]) -> list[tuple[float, float]]:
    centred = [z - z.mean(0, dtype=float) for z in spaces.values()]
    scores = []
    for x, y in combinations(centred, 2):
        cka = np.square(x.T @ y).sum() / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)
        _, _, disparity = procrustes(x, y)
        scores.append((cka, disparity))
    return scores


def related_spaces(n: int, N: int, k: int) -> dict[int, np.ndarray]:
    rng = np.random.default_rng(0)
    shared = rng.standard_normal((N, k), dtype=np.float32)
    return {i: shared + rng.standard_normal((N, k), dtype=np.float32) for i in range(n)}


def time_compare(n: int, N: int, k: int) -> dict[str, float]:
    spaces = related_spaces(n, N, k)
    with_tests = measure(lambda: ra.compare(spaces))
    return {
        "spaces": n,
        "rows": N,
        "features": k,
        "seconds": with_tests["seconds"],
        "peak_gb": with_tests["peak_gb"],
        "scores_seconds": measure(lambda: ra.compare(spaces, resamples=0))["seconds"],
        "plain_seconds": measure(lambda: plain_scores(spaces))["seconds"] if k < N else np.nan,
    }


def make_speed_compare(shapes: Sequence[tuple[int, int, int]] = SHAPES) -> pd.DataFrame:
    # `study.result` keeps torch to one thread until this returns, but a user's `compare` has every core.
    torch.set_num_threads(count_devices("cpu"))
    return pd.DataFrame([time_compare(n, N, k) for n, N, k in shapes])


speed_compare = study.result("speed_compare", make_speed_compare, smoke={"shapes": [(2, 100, 8), (3, 50, 80)]})
speed_compare.round(1)

# %% [markdown]
# ## These timings in one figure


# %% tags=["figure"]
def draw_models(ax: plt.Axes, speed_models: pd.DataFrame) -> None:
    """The axis is logarithmic, so the length of a line is the gain."""
    models = speed_models[speed_models.model != "all"]
    names = models.model.map(plots.label)
    ax.hlines(names, models.fast_ms, models.baseline_ms, color="0.8", zorder=0)
    ax.scatter(models.fast_ms, names, color=models.model.map(plots.colour))
    ax.scatter(models.baseline_ms, names, color="white", edgecolor="0.3")
    for name, row in zip(names, models.itertuples(), strict=True):
        gain = f"{row.ratio:.1f}×"
        ax.annotate(gain, (row.baseline_ms, name), (6, 0), textcoords="offset points", va="center")

    ax.set(xscale="log", xlabel="ms per step (filled: fast, open: baseline)", title="(a) one training step")
    ax.set_xlim(models.fast_ms.min() / 2, models.baseline_ms.max() * 5)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.invert_yaxis()


def draw_grid(ax: plt.Axes, speed_grid: pd.DataFrame) -> None:
    names = [f"{row.path}\n{row.peak_gb:.1f} GB" for row in speed_grid.itertuples()]
    bars = ax.bar(names, speed_grid.steps_per_second, color=["0.8", "C0"])
    ax.bar_label(bars, [f"{ratio:.1f}×" for ratio in speed_grid.ratio], padding=2)
    ax.set(ylabel="steps per second", title=f"(b) {speed_grid.runs[0]} whole runs")
    ax.margins(y=0.1)


def draw_compare(ax: plt.Axes, speed_compare: pd.DataFrame) -> None:
    kinds = [
        ("seconds", "six scores with intervals and p-values", "0.2"),
        ("scores_seconds", "six scores alone", "C0"),
        ("plain_seconds", "two scores in NumPy and SciPy", "0.8"),
    ]
    height = 0.27
    for offset, (column, name, colour) in zip([-height, 0, height], kinds, strict=True):
        seconds = speed_compare[column]
        bars = ax.barh(speed_compare.index + offset, seconds.fillna(0), height, color=colour, label=name)
        labels = ["not timed" if np.isnan(value) else f"{value:.1f}" for value in seconds]
        ax.bar_label(bars, labels, padding=2, fontsize=plots.font_size(8))
    shapes = [f"{row.spaces} spaces of\n{row.rows:,} × {row.features:,}" for row in speed_compare.itertuples()]
    ax.set_yticks(speed_compare.index, shapes)
    ax.set(xlabel="seconds", title="(c) one call of compare")
    ax.margins(x=0.2)
    ax.set_ylim(len(speed_compare) - 0.5, -1.5)  # the first row is left free for the legend
    ax.legend(loc="upper left", fontsize=plots.font_size(8), handlelength=1, labelspacing=0.2, borderaxespad=0)


# %% tags=["figure"]
def draw_speed(speed_models: pd.DataFrame, speed_grid: pd.DataFrame, speed_compare: pd.DataFrame) -> plt.Figure:
    figure, (model_ax, grid_ax, compare_ax) = plt.subplots(1, 3, figsize=(10, 3.6), width_ratios=[1.4, 0.7, 1.5])
    draw_models(model_ax, speed_models)
    draw_grid(grid_ax, speed_grid)
    draw_compare(compare_ax, speed_compare)
    plots.note(figure, f"{speed_grid.profile[0]} profile, timed on {speed_grid.setup[0]}")
    return figure


study.figure("speed", draw_speed, with_settings=False)

# %% [markdown]
# [The manual](../../docs/performance.md) gives these figures with their hardware, and says what has not run on a GPU.
#
# ## Your turn: what would a larger batch cost?
#
# The dashed line is a cost in proportion to the batch. Where the curve follows it, arithmetic rules. Where the curve is
# flatter, a fixed overhead does, and a larger batch is cheap.

# %%
batch_sizes = np.array([4, 16, 64, 256])
jobs = [Job(lorenz, "gru", Config(d=3, L=32), batch=int(batch)) for batch in batch_sizes]
cost = np.array([step_ms(job, "cpu") for job in jobs])
_, ax = plt.subplots(figsize=(4.5, 2.8))
ax.loglog(batch_sizes, cost, "o-", color=plots.colour("gru"))
ax.loglog(batch_sizes[1:], cost[-1] * batch_sizes[1:] / batch_sizes[-1], "--", color="0.6")
_ = ax.set(xlabel="batch size", ylabel="ms per step", title="GRU, on one core")

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(speed_models: pd.DataFrame, speed_grid: pd.DataFrame, speed_compare: pd.DataFrame) -> list[str]:
    fast_path = speed_grid.set_index("path").loc["fast"]
    most_rows = speed_compare.sort_values("rows").iloc[-1]
    return [
        f"The same {fast_path.runs} runs train {fast_path.ratio:.1f} times as fast as in plain PyTorch "
        f"({fast_path.setup}).",
        f"A single step is {speed_models.ratio.min():.1f} to {speed_models.ratio.max():.1f} times as fast, depending "
        f"on the model.",
        f"Comparing {most_rows.spaces} spaces of {most_rows.rows:,} rows and {most_rows.features:,} features takes "
        f"{factor(most_rows.seconds)} seconds, for six scores with their intervals and p-values.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [13b. Against the fastest peers](13b_peers.ipynb) — Is a training step as fast as under `torch.compile` or
# in JAX, and how close is it to what a core can do?
