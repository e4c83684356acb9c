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
#     - speed_peers
#     makes:
#     - speed_models
#     - speed_grid
#     - speed_peers
#     - speed_compare
#     name: 13_speed
# ---

# %% [markdown]
# # 13. Speed
#
# **How much faster than PyTorch and JAX does the study train, and how close is that to what a core can do?**
#
# The baseline is the textbook models of [notebook 02](../02_models.ipynb) in eager PyTorch, with the same sizes, solver
# and batches. With a profile this notebook times both on the machine that runs it, never on a cluster; otherwise it
# shows the published timings.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import combinations, product
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import psutil
import seaborn as sns
import torch
from scipy.spatial import procrustes

import relalign as ra
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.engine.devices import count_devices, gpus_in_use
from relalign._runtime.engine.workers import one_thread
from relalign._runtime.fast import lanes, products
from relalign._runtime.flops import product_flops
from relalign.grid import train
from relalign.models import PAPER_MODELS, Config
from relalign.models.transformer import HEADS
from relalign.study import Study, plots
from relalign.training import Job, batches, mse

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
def draw_both_paths(ax: plt.Axes, models: pd.Index, baseline: pd.Series, fast: pd.Series) -> None:
    ax.barh(models.map(plots.label), baseline, height=0.8, color="0.85")
    ax.barh(models.map(plots.label), fast, height=0.4, color=models.map(plots.colour))
    ax.invert_yaxis()
    ax.margins(x=0.2)


def draw_grid(ax: plt.Axes, speed_grid: pd.DataFrame) -> None:
    names = [f"{row.path}\n{row.runs} runs" for row in speed_grid.itertuples()]
    bars = ax.bar(names, speed_grid.steps_per_second, color=["0.85", "0.4"])
    ax.bar_label(bars, [f"{row.ratio:.1f}x, {row.peak_gb:.1f} GB" for row in speed_grid.itertuples()], fontsize=8)
    ax.set(ylabel="steps per second", title="the grid, with overheads")


def draw_compare(ax: plt.Axes, speed_compare: pd.DataFrame) -> None:
    kinds = [
        ("seconds", "with tests", "0.2"),
        ("scores_seconds", "scores alone", "C0"),
        ("plain_seconds", "plain", "0.75"),
    ]
    height = 0.27
    for offset, (column, name, colour) in zip([-height, 0, height], kinds, strict=True):
        bars = ax.barh(speed_compare.index + offset, speed_compare[column], height, color=colour, label=name)
        ax.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
    shapes = [f"{row.spaces} spaces of\n{row.rows:,} x {row.features:,}" for row in speed_compare.itertuples()]
    ax.set_yticks(speed_compare.index, shapes)
    ax.set(xlabel="seconds", title="compare", xlim=(0, 1.7 * speed_compare.seconds.max()))
    ax.set_ylim(len(speed_compare) - 0.5, -0.5)
    ax.legend(fontsize=7, handlelength=1)


# %% tags=["figure"]
def draw_speed(speed_models: pd.DataFrame, speed_grid: pd.DataFrame, speed_compare: pd.DataFrame) -> plt.Figure:
    figure, (model_ax, grid_ax, compare_ax) = plt.subplots(1, 3, figsize=(10, 3.4), width_ratios=[1.4, 0.9, 1.3])

    models = speed_models.set_index("model").drop("all")
    draw_both_paths(model_ax, models.index, models.baseline_ms, models.fast_ms)
    model_ax.bar_label(model_ax.containers[0], [f"{ratio:.1f}x" for ratio in models.ratio], padding=3, fontsize=8)
    model_ax.set(xlabel="ms per step (grey: baseline, colour: fast)", title="one model")

    draw_grid(grid_ax, speed_grid)
    draw_compare(compare_ax, speed_compare)
    plots.note(figure, f"{speed_grid.profile[0]} profile, timed on {speed_grid.setup[0]}")
    return figure


study.figure("speed", draw_speed, with_settings=False)

# %% [markdown]
# ## Against the fastest peers
#
# Eager PyTorch is easy to beat. The harder test is against `torch.compile`, and against JAX with a whole round of
# steps inside one `jit` and `scan`. Each peer gets the same weights and batches, and takes the same step: the MSE, its
# gradient, clipping, and Adam. A *trainer* below takes a round of steps, and returns their mean loss.


# %%
ROUND = 8  # steps
Trainer = Callable[[torch.Tensor], float]  # takes (ROUND, B): the row at which each window starts


def our_trainer(job: Job) -> Trainer:
    run = ActiveRun(job)
    loop = run.loop()
    next(loop)  # evaluates the untrained model

    def take_round(starts: torch.Tensor) -> float:  # the loop draws the same batches by itself
        run.state.loss_sum.zero_()
        for _ in starts:
            next(loop)
        return run.state.loss_sum.item() / len(starts)

    return take_round


def torch_trainer(job: Job, compiled: bool) -> Trainer:
    model = job.untrained_model()
    optimizer = torch.optim.Adam(model.parameters(), job.lr, betas=(0.9, 0.98), fused=True)
    rows = job.data.train.flatten(0, 1)
    L, H = job.config.L, job.config.H
    loss_of = mse
    if compiled:
        torch.compiler.reset()  # so that each model is compiled for its own sizes
        loss_of = torch.compile(mse, dynamic=False)

    def take_round(starts: torch.Tensor) -> float:
        losses = []
        for batch in starts:
            windows = rows[batch[:, None] + torch.arange(L + H)]
            optimizer.zero_grad()
            loss = loss_of(model, windows[:, :L], windows[:, L:])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            losses.append(loss.item())
        return float(np.mean(losses))

    return take_round


# %% [markdown]
# JAX needs the three models written again, as functions of torch's `state_dict`. It is optional
# (`.venv/bin/pip install jax`), and nothing else here uses it. Like our kernels, this transformer's encoder computes
# only the last token's output, which is all that the forecast reads.

# %%
Array = Any  # JAX's
Weights = dict[str, Array]


def jax_linear(weights: Weights, layer: str, x: Array) -> Array:
    return x @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]


def jax_mlp(weights: Weights, past: Array, H: int) -> Array:
    from jax.nn import gelu

    def three_layers(net: str, x: Array) -> Array:
        x = gelu(jax_linear(weights, f"{net}.0", x), approximate=False)
        x = gelu(jax_linear(weights, f"{net}.2", x), approximate=False)
        return jax_linear(weights, f"{net}.4", x)

    B, L, d = past.shape
    z = three_layers("encoder.net", L**-0.5 * past.reshape(B, L * d))
    return three_layers("decoder.net", z).reshape(B, H, d)


def jax_gru(weights: Weights, past: Array, H: int) -> Array:
    import jax
    import jax.numpy as jnp

    def run(cell: str, start: Array, inputs: Array) -> tuple[Array, Array]:  # `cell` has a gap for "weight_ih"
        def step(h: Array, from_input: Array) -> tuple[Array, Array]:
            from_state = h @ weights[cell.format("weight_hh")].T + weights[cell.format("bias_hh")]
            x_r, x_u, x_n = jnp.split(from_input, 3, axis=1)
            h_r, h_u, h_n = jnp.split(from_state, 3, axis=1)
            n = jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n)
            h = n + jax.nn.sigmoid(x_u + h_u) * (h - n)
            return h, h

        from_inputs = inputs @ weights[cell.format("weight_ih")].T + weights[cell.format("bias_ih")]
        return jax.lax.scan(step, start, from_inputs)

    B, k = len(past), weights["decoder.weight"].shape[1]
    z, _ = run("encoder.gru.{}_l0", jnp.zeros((B, k)), past.swapaxes(0, 1))
    _, path = run("propagator.cell.{}", z, jnp.zeros((H, B, 1)))
    return jax_linear(weights, "decoder", path).swapaxes(0, 1)


def jax_transformer(weights: Weights, past: Array, H: int) -> Array:
    import jax
    import jax.numpy as jnp

    def norm(layer: str, x: Array) -> Array:
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{layer}.weight"] + weights[f"{layer}.bias"]

    def heads(x: Array) -> Array:  # (B, T, width) -> (B, HEADS, T, width / HEADS)
        return x.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)

    def one_block(net: str, x: Array, outputs: int) -> Array:
        """The outputs at the last few positions."""
        block = f"{net}.blocks.0"
        x = jax_linear(weights, f"{net}.embed", x) + weights[f"{net}.position"]
        normed = norm(f"{block}.norm", x)
        query = heads(jax_linear(weights, f"{block}.query", normed[:, -outputs:]))
        key, value = map(heads, jnp.split(jax_linear(weights, f"{block}.key_value", normed), 2, axis=2))
        scores = query @ key.swapaxes(2, 3) * query.shape[-1] ** -0.5
        is_visible = jnp.tri(x.shape[1], dtype=bool)[-outputs:]
        attended = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf)) @ value
        x = x[:, -outputs:]
        x = x + jax_linear(weights, f"{block}.mix", attended.swapaxes(1, 2).reshape(x.shape))
        hidden = jax.nn.gelu(jax_linear(weights, f"{block}.mlp.1", norm(f"{block}.mlp.0", x)), approximate=False)
        x = x + jax_linear(weights, f"{block}.mlp.3", hidden)
        return jax_linear(weights, f"{net}.project", x)

    z = one_block("encoder.net", past, outputs=1)
    return jax_linear(weights, "decoder", one_block("propagator", z, outputs=H))


# %%
JAX_MODELS = {"mlp": jax_mlp, "gru": jax_gru, "transformer": jax_transformer}


def jax_trainer(job: Job) -> Trainer:
    os.environ.update(JAX_PLATFORMS="cpu", PJRT_NPROC="1")  # one core, like the others
    import jax
    import jax.numpy as jnp

    rows = jnp.asarray(job.data.train.flatten(0, 1).numpy())
    L, H = job.config.L, job.config.H

    def loss_of(weights: Weights, windows: Array) -> Array:
        forecast = JAX_MODELS[job.model](weights, windows[:, :L], H)
        return jnp.square(forecast - windows[:, L:]).mean()

    def step(state: tuple, batch: Array) -> tuple[tuple, Array]:
        weights, means, squares, count = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, rows[batch[:, None] + jnp.arange(L + H)])
        norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in gradients.values()))
        clip = jnp.minimum(1, 1 / (norm + 1e-6))
        count = count + 1
        for name, gradient in gradients.items():
            means[name] = 0.9 * means[name] + 0.1 * clip * gradient
            squares[name] = 0.98 * squares[name] + 0.02 * jnp.square(clip * gradient)
            scale = jnp.sqrt(squares[name] / (1 - 0.98**count)) + 1e-8
            weights[name] -= job.lr / (1 - 0.9**count) * means[name] / scale
        return (weights, means, squares, count), loss

    weights = {name: jnp.array(weight.numpy()) for name, weight in job.untrained_model().state_dict().items()}
    state = (weights, jax.tree.map(jnp.zeros_like, weights), jax.tree.map(jnp.zeros_like, weights), jnp.zeros(()))
    take_steps = jax.jit(partial(jax.lax.scan, step), donate_argnums=0)

    def take_round(starts: torch.Tensor) -> float:
        nonlocal state
        state, losses = take_steps(state, starts.numpy())
        return float(np.mean(np.asarray(losses)))

    return take_round


# %% [markdown]
# The first round compiles, and is not timed. Its mean loss must be the same for all trainers, which tests their
# gradients and Adam as well. After that they take turns, so that a busy machine slows them alike. The clock is the CPU
# time of all threads, always on the CPU.
#
# Beside our time stands the arithmetic of the matrix products that our kernels really compute. Its yardstick is the
# best rate of one product that fits into the core's cache, whether by torch, by NumPy or by our own kernel.

# %% tags=["result"]
TRAINERS = {
    "relalign": our_trainer,
    "JAX": jax_trainer,
    "torch.compile": partial(torch_trainer, compiled=True),
    "eager PyTorch": partial(torch_trainer, compiled=False),
}


def cpu_ms(work: Callable, *arguments: object) -> float:
    start = time.process_time()
    work(*arguments)
    return 1000 * (time.process_time() - start)


def peak_gflops(size: int = 128, rows: int = 512) -> float:
    x, W = torch.ones(rows, size), torch.ones(size, size)
    candidates = [
        partial(torch.matmul, x, W),
        partial(np.matmul, x.numpy(), W.numpy()),
        partial(products.linear, lanes.pack(x), W.numpy(), W.numpy()[0]),
    ]
    fastest_ms = min(cpu_ms(multiply) for multiply in candidates for _ in range(500))
    return 2 * rows * size**2 / fastest_ms / 1e6


def our_mflop(job: Job) -> float:
    run = ActiveRun(job)
    run.fast_step()
    return product_flops(run.fast_step) / 1e6


def race(job: Job, names: list[str]) -> list[dict]:
    """Each trainer's loss in the first round, and its median time for a step in the others."""
    first_round, *later_rounds = batches(job, 0).split(ROUND)
    trainers, losses = {}, {}
    for name in names:
        trainers[name] = TRAINERS[name](job)
        losses[name] = trainers[name](first_round)
        assert np.isclose(losses[name], losses["relalign"], rtol=1e-3), f"{name} computes another loss: {losses}"

    times = pd.DataFrame([{name: cpu_ms(trainers[name], starts) for name in names} for starts in later_rounds])
    return [{"trainer": name, "loss": losses[name], "ms": times[name].median() / ROUND} for name in names]


def make_speed_peers(
    widths: Sequence[int] = (32, 128, 256), trainers: Sequence[str] = tuple(TRAINERS), L: int = 144, rounds: int = 10
) -> pd.DataFrame:
    names = list(trainers)
    if "JAX" in names and find_spec("jax") is None:
        print("JAX is not installed, so it is left out")
        names.remove("JAX")

    data = ra.load_system("lorenz")
    training = {"lr": 1e-3, "schedule": "constant", "batch": 32, "steps_per_epoch": rounds * ROUND, "loss": "mse"}
    rows = []
    for model, width in product(JAX_MODELS, widths):
        config = Config(d=3, L=L, H=50, k=width, width=width, dropout=0)
        job = Job(data, model, config, windows=2, builder=PAPER_MODELS[model], **training)
        rows += [{"model": model, "width": width} | row for row in race(job, names)]
        rows[-len(names)]["mflop"] = our_mflop(job)
    return pd.DataFrame(rows).assign(peak_gflops=peak_gflops())


small_race = {"widths": [8], "trainers": ["relalign", "JAX", "eager PyTorch"], "L": 8, "rounds": 2}
speed_peers = study.result("speed_peers", make_speed_peers, smoke=small_race)
speed_peers.pivot_table("ms", ["model", "width"], "trainer", sort=False).round(2)


# %% tags=["figure"]
def against_the_best_peer(speed_peers: pd.DataFrame) -> pd.DataFrame:
    """For each model and width: how many times as fast we are, and our share of the core's rate of products."""
    is_ours = speed_peers.trainer == "relalign"
    ours = speed_peers[is_ours].set_index(["model", "width"])
    best_peer_ms = speed_peers[~is_ours].groupby(["model", "width"]).ms.min()
    return ours.assign(ratio=best_peer_ms / ours.ms, percent_of_peak=100 * ours.mflop / ours.ms / ours.peak_gflops)


def draw_peers(speed_peers: pd.DataFrame) -> plt.Figure:
    ours = against_the_best_peer(speed_peers)
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.3))
    for ax, (model, rows) in zip(axes, speed_peers.groupby("model", sort=False), strict=True):
        palette = {"relalign": plots.colour(model), "JAX": "0.3", "torch.compile": "0.55", "eager PyTorch": "0.8"}
        ax.set_yscale("log")
        sns.barplot(rows, x="width", y="ms", hue="trainer", palette=palette, ax=ax)
        ax.bar_label(ax.containers[0], [f"{ratio:.1f}" for ratio in ours.ratio[model]], fontsize=7, padding=1)
        ax.set(title=plots.label(model), ylabel="ms per step", ylim=(rows.ms.min() / 2, rows.ms.max() * 3))
        ax.legend(fontsize=7, loc="upper left")
    plots.note(figure, "one core; a label is our speed over that of the best peer")
    return figure


study.figure("speed_peers", draw_peers, with_settings=False)

# %% [markdown]
# ## What it shows

# %%
fast_path = speed_grid.set_index("path").loc["fast"]
print(
    f"On {fast_path.setup}, the same {fast_path.runs} runs train {fast_path.ratio:.1f} times as fast as the baseline."
)
ours = against_the_best_peer(speed_peers)
print(f"A step is {ours.ratio.min():.1f} to {ours.ratio.max():.1f} times as fast as the best peer's,", end=" ")
print(f"and {np.exp(np.log(ours.ratio).mean()):.1f} times in the geometric mean.")
print("Our matrix products, in percent of the best rate of a single product:")
ours.percent_of_peak.unstack(sort=False).round()

# %% [markdown]
# What is missing from 100% goes to activations, to Adam, to moving memory, and to the overhead that remains.
# [The manual](../../docs/performance.md) gives these figures with their hardware, and says what has not run on a GPU.
#
# ## Your turn: what would a larger batch cost?
#
# Where the curve is flat, overhead rules and a larger batch is nearly free. Where it follows the dashed line,
# arithmetic rules.

# %%
batch_sizes = np.array([4, 16, 64, 256])
jobs = [Job(lorenz, "gru", Config(d=3, L=32), batch=int(batch)) for batch in batch_sizes]
cost = np.array([step_ms(job, "cpu") for job in jobs])
_, ax = plt.subplots(figsize=(4.5, 2.8))
ax.loglog(batch_sizes, cost, "o-", color=plots.colour("gru"))
ax.loglog(batch_sizes[1:], cost[-1] * batch_sizes[1:] / batch_sizes[-1], "--", color="0.6")
_ = ax.set(xlabel="batch size", ylabel="ms per step", title="GRU, on one core")
