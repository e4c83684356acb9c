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
#     - speed_peers
#     makes:
#     - speed_peers
#     name: 13b_peers
# ---

# %% [markdown]
# # 13b. Against the fastest peers
#
# **Is a training step as fast as under `torch.compile` or in JAX, and how close is it to what a core can do?**
#
# [Notebook 13](13_speed.ipynb) measures against eager PyTorch, which is easy to beat. Two compilers might do better:
# `torch.compile`, and JAX with a whole round of steps inside one `jit` and `scan`. With a profile this notebook times
# them on one core of the machine that runs it; otherwise it shows the published timings.
#
# *From the published study. The time of one training step at three widths: lower is faster.* [The answer in
# words](#The-answer) is at the end.
#
# ![The time of a training step against the width, for four trainers](../../figures/speed_peers.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.ticker import LogLocator, NullLocator

import relalign as ra
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.engine.workers import one_thread
from relalign._runtime.fast import lanes, products
from relalign._runtime.flops import product_flops
from relalign.models import PAPER_MODELS, Config
from relalign.models.transformer import HEADS
from relalign.study import Study, plots
from relalign.study.answers import listing
from relalign.training import Job, batches, mse

study = Study(profile, out, changes)
print(study.title)

# %% [markdown]
# ## The same step, four ways
#
# Each peer gets the same weights and batches, and takes the same step: the MSE, its gradient, clipping, and Adam. A
# *trainer* below takes a round of steps, and returns their mean loss. Eager PyTorch gets its fused Adam here, and the
# clock is the CPU time, so the ratios differ from notebook 13's.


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
# ## The race
#
# The first round compiles, and is not timed. Its mean loss must be the same for all trainers, which tests their
# gradients and Adam as well. After that they take turns, so that a busy machine slows them alike. The clock is the CPU
# time of all threads, always on the CPU.
#
# We also count the floating-point operations in the matrix products that our kernels really compute, and so their rate.
# Its yardstick is the best rate of one product that fits into the core's cache, whether by torch, by NumPy or by our
# own kernel.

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


TRAINER_STYLES = {
    "relalign": {"color": "C0", "marker": "o"},
    "JAX": {"color": "C1", "marker": "s"},
    "torch.compile": {"color": "0.2", "marker": "x"},
    "eager PyTorch": {"color": "0.6", "marker": "D", "markerfacecolor": "none", "markersize": 8},
}


def draw_peers(speed_peers: pd.DataFrame) -> plt.Figure:
    ours = against_the_best_peer(speed_peers)
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.3))
    for ax, (model, rows) in zip(axes, speed_peers.groupby("model", sort=False), strict=True):
        for trainer, timings in rows.groupby("trainer", sort=False):
            ax.loglog(timings.width, timings.ms, **TRAINER_STYLES[trainer])
        for width, row in ours.loc[model].iterrows():
            gain = f"{row.ratio:.1f}×"
            ax.annotate(gain, (width, row.ms), (5, -14), textcoords="offset points", ha="center", color="C0")

        widths = rows.width.unique()
        ax.set_xticks(widths, map(str, widths))
        ax.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_locator=NullLocator())
        ax.xaxis.set_minor_locator(NullLocator())
        ax.set(title=plots.label(model), xlabel="width", ylabel="ms per step")
        ax.margins(x=0.12, y=0.15)

    keys = [plots.key(trainer, "-", **TRAINER_STYLES[trainer]) for trainer in speed_peers.trainer.unique()]
    plots.model_legend(figure, [], keys)
    plots.note(figure, "one core; a label is our speed over that of the best peer")
    return figure


study.figure("speed_peers", draw_peers, with_settings=False)

# %% [markdown]
# ## What it shows

# %%
ours = against_the_best_peer(speed_peers)
print("Our matrix products, in percent of the best rate of a single product:")
ours.pivot_table("percent_of_peak", "model", "width", sort=False).round()

# %% [markdown]
# What is missing from 100% goes to activations, to Adam, to moving memory, and to the overhead that remains.
# [The manual](../../docs/performance.md) gives these figures with their hardware.
#
# ## Your turn: a race at your own sizes
#
# Change the model or its sizes. Any name in `TRAINERS` may join, though JAX knows only the three models above.

# %%
sizes = Config(d=3, L=32, H=50, k=64, width=64, dropout=0)
brief = {"lr": 1e-3, "schedule": "constant", "batch": 32, "steps_per_epoch": 3 * ROUND, "windows": 2, "loss": "mse"}
mine = Job(ra.load_system("lorenz", n=2), "mlp", sizes, builder=PAPER_MODELS["mlp"], **brief)
with one_thread():
    timings = pd.DataFrame(race(mine, ["relalign", "eager PyTorch"]))

_, ax = plt.subplots(figsize=(4.5, 1.4))
ax.barh(timings.trainer, timings.ms, color="C0")
_ = ax.set(xlabel="ms per step, on one core")

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(speed_peers: pd.DataFrame) -> list[str]:
    ours = against_the_best_peer(speed_peers)
    peers = [trainer for trainer in speed_peers.trainer.unique() if trainer != "relalign"]
    return [
        f"{'Yes' if ours.ratio.min() >= 1 else 'Not at every size'}: a step is {ours.ratio.min():.1f} to "
        f"{ours.ratio.max():.1f} times as fast as the fastest of {listing(peers)}, and "
        f"{np.exp(np.log(ours.ratio).mean()):.1f} times in the geometric mean.",
        f"It does its matrix products at {ours.percent_of_peak.min():.0f}% to {ours.percent_of_peak.max():.0f}% of the "
        f"best rate that a single product reaches on this core.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [15. An ablation](15_ablation.ipynb) — What does one setting do to the error and the alignment?
