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
#     - stitching
#     - stitching_alignment
#     makes:
#     - stitching
#     name: 10_stitching
#     needs:
#     - tuning
# ---

# %% [markdown]
# # 10. Stitching
#
# **Can one model's encoder drive another's propagator and decoder, and does alignment predict how well?**
#
# A score says that two latent spaces look alike. Stitching asks whether one can stand in for the other:
#
# $$\hat{x}_{t+1:t+H} = \psi_b\big(\mathcal{P}_b\big(T(\phi_a(x_{t-L+1:t}))\big)\big),$$
#
# with the encoder of model $a$ (the *sender*), the propagator and decoder of model $b$ (the *receiver*), and a *join*
# $T$ between them. Nothing is retrained after the swap. With a profile, this runs after
# [notebook 03](../03_training.ipynb).
#
# *From the published study. The error of one model's encoder (row) with another's decoder (column), for each way to
# join them. Blue beats repeating the last state.* [The answer in words](#The-answer) is at the end.
#
# ![The error of each encoder with each decoder, for each way to join them](../../figures/stitching.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from scipy.linalg import helmert
from torch import Tensor, nn

import relalign as ra
from relalign.grid import Run, train
from relalign.models import PAPER_MODELS, Builder, Config
from relalign.relative import alignment, unit
from relalign.stats import PENALTIES, Ridge, interval_text, ridge_predict, verdict
from relalign.study import Study, plots, probing
from relalign.study.answers import direction, factor, one_system
from relalign.study.controls import linear_mse, persistence_mse
from relalign.study.panels import BASELINE_KEYS, LINEAR_FORECAST, PERSISTENCE, draw_means, panels_by_system
from relalign.study.reporting import diverged_note, say
from relalign.systems import Windows, in_batches, sample_windows
from relalign.training import Job

study = Study(profile, out, changes, by_cosine=True, of_latents=True)  # whatever the study's metric and measurement
print(study)

# %% [markdown]
# ## Raw latents
#
# The simplest join is none: $T(z) = z$, cut or padded with zeros to the receiver's width. Nothing ties the features
# of two runs together, so every other join should beat it. Of two seeds of a small MLP, only the receiver's own
# latents should forecast better than persistence.


# %%
def stitched_mse(z: Tensor, receiver: nn.Module, future: Tensor) -> float:
    forecast = in_batches(receiver.decode, z)
    return float((forecast - future).double().square().mean())


lorenz = ra.load_system("lorenz")
test = sample_windows(lorenz.test, L=16, H=20)
job_a = Job(lorenz, "mlp", Config(d=3, L=16, H=20, k=8), builder=PAPER_MODELS["mlp"], loss="mse", max_epochs=3)
job_b = replace(job_a, seed=1)
model_a, model_b = [run.model() for run in train([job_a, job_b], label="two models")]

z_a = in_batches(model_a.encode, test.past)
z_b = in_batches(model_b.encode, test.past)
raw_mse = stitched_mse(z_a, model_b, test.future)
assert stitched_mse(z_b, model_b, test.future) < persistence_mse(test) < raw_mse

# %% [markdown]
# ## A linear map, fitted on the anchors
#
# Both encoders see the same $m = 32$ anchors, windows of the training split. They serve the joins alone: alignment is
# scored with the study's anchors. From those pairs we fit $T(z) = zW + c$:
#
# $$\min_{W, c} \sum_{i=1}^{m} \lVert \phi_a(a_i) W + c - \phi_b(a_i) \rVert^2 + \lambda \lVert W \rVert^2 .$$
#
# The penalty $\lambda$ is chosen by leave-one-out cross-validation, which for a ridge regression needs no refitting.
# If the matrix $R$ maps the targets $y$ to their residuals, then anchor $i$, when left out, has the residual
# $(Ry)_i / R_{ii}$.


# %%
def anchor_windows(job: Job, m: int = 32) -> Tensor:  # (m, L, d)
    return sample_windows(job.data.train, job.config.L, job.config.H, m).past


def leave_one_out_penalty(source: Tensor, target: Tensor) -> float:
    """The λ with which the other anchors best predict the (m, k_b) targets from the (m, k_a) sources."""
    x = source - source.double().mean(0)
    y = target.double()
    # The intercept c fits the mean exactly, so the residuals lie in the m - 1 directions of zero mean.
    contrasts = torch.from_numpy(helmert(len(x)))  # (m - 1, m)
    eigenvalues, eigenvectors = torch.linalg.eigh(contrasts @ x @ x.T @ contrasts.T)
    U = contrasts.T @ eigenvectors  # (m, m - 1)

    def left_out_error(penalty: Tensor) -> Tensor:
        R = U * (penalty / (eigenvalues + penalty)) @ U.T
        return (R @ y / R.diag()[:, None]).square().mean()

    penalties = torch.from_numpy(PENALTIES) * eigenvalues.mean().clamp_min(1e-30)  # in the units of the latents
    return float(min(penalties, key=left_out_error))


def linear_map(source: Tensor, target: Tensor, z: Tensor) -> Tensor:
    """Fit the anchors' (m, k_a) latents to their (m, k_b) latents, and carry (N, k_a) across."""
    penalty_per_anchor = leave_one_out_penalty(source, target) / len(source)  # Ridge averages its errors
    return Ridge(source, target).predict(z, penalty_per_anchor).to(target.dtype)


# %% [markdown]
# The anchors span at most $m - 1$ directions, so a wider latent loses something even when mapped to itself. For our
# narrow one, a rotation should be undone, and the other seed's latents should become useful.

# %%
anchors_a = in_batches(model_a.encode, anchor_windows(job_a))
anchors_b = in_batches(model_b.encode, anchor_windows(job_a))
rotation = torch.linalg.qr(torch.randn(8, 8, generator=torch.Generator().manual_seed(0))).Q
assert torch.allclose(linear_map(anchors_b @ rotation, anchors_b, z_b @ rotation), z_b, atol=0.01)
assert stitched_mse(linear_map(anchors_a, anchors_b, z_a), model_b, test.future) < persistence_mse(test)

# %% [markdown]
# ## Models trained on relative embeddings
#
# If relative embeddings are a common language, models that are trained to speak it need no join at all. Each encodes
# the anchors, z-scores by them so that no window depends on the rest of its batch, and passes on nothing but
#
# $$r_i = \cos\big(\tilde\phi(x),\, \tilde\phi(a_i)\big), \qquad i = 1, \dots, m .$$
#
# This cosine is part of the architecture, whatever method scores the study, and these models train on the study's
# loss. A linear layer of the receiving half lifts $r$ to the latent's width. A cosine discards a latent's length, so
# these models have an unstitched error of their own.


# %%
class Relative(nn.Module):
    """Any model, with a relative embedding between its encoder and its propagator."""

    def __init__(self, builder: Builder, anchors: Tensor, config: Config) -> None:
        super().__init__()
        self.base = builder(config)
        self.dropout = nn.Dropout(config.dropout)
        self.ridge = config.ridge
        z = in_batches(self.base.eval().encode, anchors[:2])  # for its width and precision
        self.lift = nn.Linear(len(anchors), z.shape[1]).to(z.dtype)
        self.register_buffer("anchors", anchors, persistent=False)
        self.train()

    def encode(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, m)
        m = len(self.anchors)
        z = self.base.encode(torch.cat([self.anchors, past]))  # (m + B, k)
        centred = z - z[:m].mean(0)
        std = (z[:m].var(0, correction=0) + 1e-12).sqrt()
        directions = unit(centred / std)
        return directions[m:] @ directions[:m].T

    def decode(self, r: Tensor) -> Tensor:  # (B, m) -> (B, H, d)
        z = self.lift(r.to(self.lift.weight))
        return self.base.decode(self.dropout(z))

    def forward(self, past: Tensor) -> Tensor:
        return self.decode(self.encode(past))


# %% [markdown]
# The ESN takes no gradient steps, so it fits its lift by ridge regression. A small penalty there can amplify the
# differences between senders. Two relative MLPs should swap halves directly, and beat the raw latents.


# %%
class RelativeESN(Relative):
    def fit(self, past: Tensor, future: Tensor) -> None:
        self.base.fit(past, future)
        r = self.encode(past).detach()
        z = self.base.encode(past).detach()
        lift = Ridge(r, z)
        self.lift.load_state_dict({"weight": lift.weights(self.ridge).T, "bias": lift.bias(self.ridge)})


def relative_job(job: Job) -> Job:
    """The same job for the relative version of its model."""
    wrapper = RelativeESN if hasattr(job.untrained_model(), "fit") else Relative
    return replace(job, builder=partial(wrapper, job.builder, anchor_windows(job)))


relative_a, relative_b = train([relative_job(job_a), relative_job(job_b)], label="two relative models")
assert stitched_mse(relative_a.latents, relative_b.model(), test.future) < raw_mse

# %% [markdown]
# ## Every pair
#
# Three controls say what a good linear map means:
#
# | control | what is mapped | if it does as well, then |
# |---|---|---|
# | untrained | the untrained encoder's latents, on the anchors | the encoder's training was not needed |
# | window | the raw window, on the anchors | no encoder was needed |
# | probe | the trained latents, by ridge regression on many training windows | the anchors were enough |
#
# Every run sends and receives many times, so we encode all that the joins need once.


# %%
class Encoded(NamedTuple):
    """A plain run with its latents of each set of windows, and the relative version of the same model and seed."""

    run: Run
    model: nn.Module
    anchors: Tensor
    untrained_anchors: Tensor
    train: Tensor
    val: Tensor
    test: Tensor
    relative_run: Run
    relative_model: nn.Module


def encode_all(run: Run, relative_run: Run, splits: list[Windows]) -> Encoded:
    model = run.model()
    anchors = in_batches(model.encode, anchor_windows(run.job))
    untrained_anchors = in_batches(run.job.untrained_model().eval().encode, anchor_windows(run.job))
    train, val, test = [in_batches(model.encode, windows.past) for windows in splits]
    return Encoded(run, model, anchors, untrained_anchors, train, val, test, relative_run, relative_run.model())


def joins(a: Encoded, b: Encoded) -> dict[str, tuple[Tensor, Tensor]]:
    """For each join, what sender a makes of the test windows, and what receiver b is given."""
    extra_width = b.test.shape[1] - a.test.shape[1]  # padding by a negative number cuts
    probed = ridge_predict((a.train, b.train), (a.val, b.val), a.test)
    by_join = {
        "raw": (a.test, nn.functional.pad(a.test, (0, extra_width)).to(b.test)),
        "relative": (a.relative_run.latents, a.relative_run.latents),
        "linear": (a.test, linear_map(a.anchors, b.anchors, a.test)),
        "untrained": (a.run.untrained, linear_map(a.untrained_anchors, b.anchors, a.run.untrained)),
        "probe": (a.test, torch.from_numpy(probed).to(b.test)),
    }
    if a is b:  # the raw window has no sender, so it is tried once for each receiver
        window = b.run.scorer.past.flatten(1)
        by_join["window"] = (window, linear_map(anchor_windows(b.run.job).flatten(1), b.anchors, window))
    return by_join


# %% [markdown]
# Each stitch is a row of the table, with its error and the alignment of its two sides. For most joins that is the
# study's score between the two plain models. For the relative join it is the score between the two embeddings that the
# models themselves compute.


# %%
def relation(a: Run, b: Run) -> str:
    if a is b:
        return "itself"
    return "across seeds" if a.job.model == b.job.model else "across models"


def stitch_pair(a: Encoded, b: Encoded, future: Tensor) -> list[dict]:
    """A row for each join from a to b."""
    rows = []
    for join, (sent, received) in joins(a, b).items():
        if join == "relative":
            sender, receiver, model = a.relative_run, b.relative_run, b.relative_model
            score = float(alignment(sent, receiver.latents))
        else:
            sender, receiver, model = a.run, b.run, b.model
            score = receiver.scorer(sent, receiver.latents)
        uses_trained_sender = join not in ("untrained", "window")
        row = {
            "system": receiver.job.data.name,
            "pair": relation(sender, receiver),
            "encoder": "window" if join == "window" else sender.job.model,
            "decoder": receiver.job.model,
            "method": join,
            "seed": sender.job.seed,
            "decoder_seed": receiver.job.seed,
            "diverged": receiver.diverged or (uses_trained_sender and sender.diverged),
            "alignment": score,
            "test_mse": stitched_mse(received, model, future),
            "unstitched_mse": receiver.summary()["test_mse"],
        }
        rows.append(row)
    return rows


# %% [markdown]
# The encoder of each seed drives the decoders of the next seed, and as a check its own.


# %% tags=["result"]
def stitch_all(plain_runs: list[Run], relative_runs: list[Run]) -> pd.DataFrame:
    """A row for each sender, receiver and join. The lists hold the same models and seeds, on one data set."""
    job = plain_runs[0].job
    seed_count = 1 + max(run.job.seed for run in plain_runs)
    splits = probing.probe_windows(job.data, job)
    test = splits[-1]
    encoded = [encode_all(plain, relative, splits) for plain, relative in zip(plain_runs, relative_runs, strict=True)]

    rows = []
    for a, b in product(encoded, encoded):
        next_seed = (a.run.job.seed + 1) % seed_count
        if a is b or b.run.job.seed == next_seed:
            rows += stitch_pair(a, b, test.future)
    table = pd.DataFrame(rows)
    table["persistence_mse"] = persistence_mse(test)
    table["linear_mse"] = linear_mse(job.data, job.config.L, job.config.H, job.windows)
    return table


def make_stitching(tuning: pd.DataFrame, systems: object = None, models: object = None) -> pd.DataFrame:
    systems, models = study.subset(systems, models)
    final_runs = study.train(study.tuned_jobs(tuning, systems, models), "main study")
    tables = []
    for runs in probing.by_system(final_runs):
        plain_runs = [run for run in runs if hasattr(run.model(), "decode")]
        for model in sorted(set(models) - {run.job.model for run in plain_runs}):
            print(f"{model} is left out: it has no method decode, so it cannot be cut at its latent")
        if plain_runs:
            relative_runs = study.train([relative_job(run.job) for run in plain_runs], "relative")
            tables.append(stitch_all(plain_runs, relative_runs))
    return pd.concat(tables) if tables else pd.DataFrame(columns=["system", "decoder", "diverged"])


stitching = study.result("stitching", make_stitching, systems=systems, models=models)

# %% [markdown]
# The ESN is fitted by ridge regression, and its errors can be many orders of magnitude below or above a network's. They
# would decide any mean that they entered. So we average the stitches between networks apart from those to or from the
# ESN. Errors are geometric means. Seeds share runs, so the intervals are approximate.

# %% tags=["figure"]
JOINS = {
    "raw": "raw latents",
    "relative": "relative embeddings",
    "linear": "a linear map on the anchors",
    "untrained": "the untrained control",
    "probe": "the probe control",
    "window": "the window control",
}
DIVERGED = "stitches had a diverged run"


def swaps_by_group(stitches: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The stitches that enter a mean, in two groups. A run with itself is no swap, unless it gets the raw window."""
    is_swap = (stitches.pair != "itself") | (stitches.method == "window")
    swaps = stitches[is_swap & ~stitches.diverged]
    has_esn = (swaps.encoder == "esn") | (swaps.decoder == "esn")
    return {"between networks": swaps[~has_esn], "to or from the ESN": swaps[has_esn]}


def log_error_by_seed(stitches: pd.DataFrame, against: str | None = None) -> pd.Series:
    """One value for each seed: the mean log of its errors, or of their ratios to another column."""
    converged = stitches[~stitches.diverged]
    errors = converged.test_mse / converged[against] if against else converged.test_mse
    return np.log(errors).groupby(converged.seed).mean()


def draw_baselines(ax: plt.Axes, stitches: pd.DataFrame) -> None:
    ax.axhline(stitches.persistence_mse.iloc[0], **PERSISTENCE)
    ax.axhline(stitches.linear_mse.iloc[0], **LINEAR_FORECAST)


def draw_summary(ax: plt.Axes, swaps: pd.DataFrame) -> None:
    if swaps.empty:
        ax.text(0.5, 0.5, "no such stitch", ha="center", transform=ax.transAxes)
        ax.set_axis_off()
        return
    shifts = {"across seeds": -0.15, "across models": 0.15, "itself": 0}
    for (x, join), (pair, shift) in product(enumerate(JOINS), shifts.items()):
        errors = np.exp(log_error_by_seed(swaps[(swaps.method == join) & (swaps.pair == pair)]))
        face = "white" if pair == "across seeds" else "black"
        draw_means(ax, x + shift, errors, model=None, log=True, mfc=face, ms=5)
    draw_baselines(ax, swaps)
    ax.set_xticks(range(len(JOINS)), list(JOINS))
    ax.set(yscale="log", ylabel="test MSE", xlim=(-0.5, len(JOINS) - 0.5))


# %% [markdown]
# Under the two means, a matrix for each join gives the error of every sender (row) with every receiver (column). Its
# diagonal holds the stitches across seeds. Two rows are for comparison: *the same run* sends through the join to
# itself, and *unstitched* has no join. Blue cells beat persistence, and nearly white ones equal it. † marks a cell that
# had a diverged run, and the cell is grey if all did.

# %% tags=["figure"]
DECADES = 2  # the colours end this many powers of ten above and below persistence


def matrix_rows(stitches: pd.DataFrame, join: str, models: list[str]) -> dict[str, pd.DataFrame]:
    """The stitches behind each row of one join's matrix."""
    of_join = stitches[stitches.method == join]
    swaps = of_join[of_join.pair != "itself"]
    same_run = of_join[of_join.pair == "itself"]
    rows = {plots.label(model): swaps[swaps.encoder == model] for model in models}
    rows["the same run"] = same_run
    if join == "untrained":
        rows["raw window"] = stitches[stitches.method == "window"]
    rows["unstitched"] = same_run.assign(test_mse=same_run.unstitched_mse)
    return rows


def short_number(value: float) -> str:
    """Such as 0.048, 2e-3 or 6e5."""
    if 0.01 <= value < 100:
        return f"{value:.2g}"
    return np.format_float_scientific(value, precision=0, trim="-", exp_digits=1).replace("+", "")


def draw_matrix(ax: plt.Axes, stitches: pd.DataFrame, join: str) -> None:
    models = list(stitches.decoder.unique())
    rows = matrix_rows(stitches, join, models)
    errors = pd.DataFrame(np.nan, index=list(rows), columns=models)
    texts = pd.DataFrame("", index=list(rows), columns=models)
    for (name, row), model in product(rows.items(), models):
        cell = row[row.decoder == model]
        errors.loc[name, model] = np.exp(log_error_by_seed(cell).mean())
        dagger = "†" if cell.diverged.any() else ""
        texts.loc[name, model] = short_number(errors.loc[name, model]) + dagger

    decades = np.log10(errors / stitches.persistence_mse.iloc[0]).clip(-DECADES, DECADES)
    colours = {"cmap": "RdBu_r", "vmin": -DECADES, "vmax": DECADES, "cbar": False}
    labels = {"xticklabels": [plots.label(model) for model in models], "yticklabels": True}
    with plots.not_drawn(ax):
        sns.heatmap(decades, annot=texts, fmt="", annot_kws={"size": 8}, ax=ax, **colours, **labels)
    ax.axhline(len(models), color="white", lw=4)
    ax.set_facecolor("0.8")
    ax.tick_params(length=0)
    ax.tick_params("y", rotation=0)
    ax.tick_params("x", rotation=0 if len(models) <= 4 else 90)


# %% tags=["figure"]
def draw_colour_key(ax: plt.Axes, matrix_ax: plt.Axes, persistence: float) -> None:
    ax.set_axis_off()
    ax.text(0, 0.7, "Each cell is the test MSE of a sender (row)\nwith a receiver (column).", va="bottom")
    bar_ax = ax.inset_axes((0, 0.5, 1, 0.08))
    bar = ax.figure.colorbar(matrix_ax.collections[0], cax=bar_ax, orientation="horizontal", extend="both")
    powers = range(-DECADES, DECADES + 1)
    bar.set_ticks(powers, labels=[f"{10**power:g}" for power in powers])
    bar.set_label(f"as a multiple of persistence's, {persistence:.2g}")


def draw_stitching(stitching: pd.DataFrame) -> plt.Figure:
    matrix_joins = [join for join in JOINS if join != "window"]  # the window is a row of the untrained control
    titles = ["Means between networks", "Means to or from the ESN"]
    titles += [f"With {JOINS[join]}" for join in matrix_joins] + [""]
    model_count = stitching.decoder.nunique()
    size = (max(4.2, 1.5 + 0.5 * model_count), max(2.2, 1.1 + 0.28 * model_count))
    figure, panels = panels_by_system(stitching, titles, 2, size)
    for system, stitches in stitching.groupby("system", sort=False):
        networks_ax, esn_ax, *matrix_axes, key_ax = panels[system]
        for ax, swaps in zip([networks_ax, esn_ax], swaps_by_group(stitches).values(), strict=True):
            draw_summary(ax, swaps)
        for ax, join in zip(matrix_axes, matrix_joins, strict=True):
            draw_matrix(ax, stitches, join)
        draw_colour_key(key_ax, matrix_axes[0], stitches.persistence_mse.iloc[0])

    keys = [plots.key("across seeds", marker="o", mfc="white"), plots.key("across models", marker="o")]
    plots.model_legend(figure, [], [*keys, *BASELINE_KEYS])
    plots.note(figure, f"† {diverged_note(stitching, DIVERGED)}")
    return figure


study.figure("stitching", draw_stitching)

# %% [markdown]
# ## What it shows
#
# For each join we give its error as a multiple of the unstitched receiver's, count the stitches that beat persistence,
# and set it against the baselines and the other joins. Relative models have an unstitched error of their own, so two
# joins are compared by their errors and not by those multiples, on the pairs that both have. Verdicts are read as in
# [notebook 09](09_noise.ipynb).

# %%
RIVAL_JOINS = {"relative": ["raw"], "linear": ["raw", "relative", "untrained", "probe"]}
COMPARISONS = {"lower": "better than", "higher": "worse than", "identical": "identical to"}


def judge_join(stitches: pd.DataFrame, swaps: pd.DataFrame) -> str:
    """In words, how some stitches by one join do against the baselines, and against other joins among the swaps."""
    log_ratios = {
        "persistence": log_error_by_seed(stitches, against="persistence_mse"),
        "a linear forecast": log_error_by_seed(stitches, against="linear_mse"),
    }
    for rival in RIVAL_JOINS.get(stitches.method.iloc[0], []):
        rival_stitches = swaps[swaps.method == rival]
        both = stitches.merge(rival_stitches, on=["seed", "encoder", "decoder"], suffixes=("", "_rival"))
        log_ratios[JOINS[rival]] = log_error_by_seed(both, against="test_mse_rival")

    rivals_by_comparison = {}
    for rival, log_ratio in log_ratios.items():
        comparison = COMPARISONS.get(verdict(log_ratio), "undecided against")
        rivals_by_comparison.setdefault(comparison, []).append(rival)
    return "; ".join(f"{comparison} {', '.join(rivals)}" for comparison, rivals in rivals_by_comparison.items())


def report_swaps(swaps: pd.DataFrame) -> None:
    pair_names = {"across seeds": "across seeds", "across models": "across models", "itself": "to every model"}
    for join, pair in product(JOINS, pair_names):
        stitches = swaps[(swaps.method == join) & (swaps.pair == pair)]
        if stitches.empty:
            continue
        cost = interval_text(log_error_by_seed(stitches, against="unstitched_mse"), log=True)
        wins = (stitches.test_mse < stitches.persistence_mse).sum()
        say(
            f"- With {JOINS[join]}, {pair_names[pair]}: {cost} times the unstitched error,",
            f"and {wins} of {len(stitches)} beat persistence. It is {judge_join(stitches, swaps)}.",
        )


# %%
if stitching.empty:
    say("Nothing: no model here can be cut at its latent.")
for system, stitches in stitching.groupby("system", sort=False):
    say(f"{plots.label(system)}: {diverged_note(stitches, DIVERGED)}.")
    for pair in sorted({"across seeds", "across models"} - set(stitches.pair)):
        say(f"Nothing {pair}: that takes two.")
    for group, swaps in swaps_by_group(stitches).items():
        if not swaps.empty:
            print(f"\nStitches {group}:")
            report_swaps(swaps)

# %% [markdown]
# ## Does alignment predict the error?
#
# If alignment measures what makes two spaces interchangeable, better aligned pairs should stitch better:
#
# $$\rho = \operatorname{corr}(\operatorname{rank} \alpha(a, b),\; \operatorname{rank} \mathrm{MSE}(a \to b))$$
#
# should be negative. Some receivers are more fragile than others, whoever sends. So $\rho$ is taken over all pairs of
# a seed, and again among the senders to one receiver, averaged over receivers.


# %%
def rank_correlations(stitches: pd.DataFrame, by: list[str]) -> pd.Series:
    """Spearman's correlation of alignment and error in each group of three or more, averaged by seed."""
    swaps = stitches[(stitches.pair != "itself") & ~stitches.diverged]
    rows = []
    for _, group in swaps.groupby(by):
        matrix = group[["alignment", "test_mse"]].corr("spearman", min_periods=3)
        rows.append((group.seed.iloc[0], matrix.loc["alignment", "test_mse"]))
    correlations = pd.DataFrame(rows, columns=["seed", "rho"], dtype=float).dropna()
    return correlations.groupby("seed").rho.mean()


# %% [markdown]
# The two can differ in sign. In this made-up case each receiver does better with a better aligned sender, but the
# fragile one happens to be well aligned with everyone.

# %%
made_up = pd.DataFrame({"alignment": [0.1, 0.2, 0.3, 0.7, 0.8, 0.9], "test_mse": [3, 2, 1, 30, 20, 10]})
made_up = made_up.assign(decoder=np.repeat(["sturdy", "fragile"], 3), seed=0, pair="across models", diverged=False)
overall = rank_correlations(made_up, by=["seed"]).item()
per_receiver = rank_correlations(made_up, by=["seed", "decoder"]).item()
print(f"over all pairs {overall:.2f}, within a receiver {per_receiver:.2f}")
assert np.allclose([overall, per_receiver], [19 / 35, -1])

# %% [markdown]
# Here are the study's stitches, with a point for each.

# %% tags=["figure"]
MAIN_JOINS = ("raw", "relative", "linear")


def draw_stitching_alignment(stitching: pd.DataFrame) -> plt.Figure:
    titles = [f"With {JOINS[join]}" for join in MAIN_JOINS]
    figure, panels = panels_by_system(stitching, titles, 3, (3.1, 3.1))
    for system, stitches in stitching.groupby("system", sort=False):
        swaps = stitches[(stitches.pair != "itself") & ~stitches.diverged]
        first_ax, *other_axes = panels[system]
        for ax in other_axes:
            ax.sharey(first_ax)
        first_ax.set(yscale="log", ylabel="stitched test MSE")
        for ax, join in zip(panels[system], MAIN_JOINS, strict=True):
            for (model, pair), points in swaps[swaps.method == join].groupby(["decoder", "pair"]):
                colour = plots.colour(model)
                face = "white" if pair == "across seeds" else colour
                ax.plot(points.alignment, points.test_mse, plots.marker(model), color=colour, mfc=face, ms=5)
            draw_baselines(ax, stitches)
            ax.set_xlabel("alignment of the two encoders")

    keys = [plots.key("across seeds", marker="o", mfc="white"), *BASELINE_KEYS]
    plots.model_legend(figure, stitching.decoder.unique(), keys, ncols=7)
    plots.note(figure, f"colour: the receiving model · {diverged_note(stitching, DIVERGED)}; those are not drawn")
    return figure


study.figure("stitching_alignment", draw_stitching_alignment)


# %%
def describe_correlation(rho: pd.Series) -> str:
    if rho.empty:
        return "undefined (too few pairs)"
    meaning = verdict(rho, "better aligned pairs stitch worse", "better aligned pairs stitch better")
    return f"{interval_text(rho)} ({meaning})"


def report_correlations(stitching: pd.DataFrame, join_names: tuple[str, ...]) -> None:
    for system, join in product(stitching.system.unique(), join_names):
        stitches = stitching[(stitching.system == system) & (stitching.method == join)]
        overall = describe_correlation(rank_correlations(stitches, by=["seed"]))
        per_receiver = describe_correlation(rank_correlations(stitches, by=["seed", "decoder"]))
        say(
            f"{plots.label(system)}, with {JOINS[join]}:",
            f"rho is {overall} over all pairs, and {per_receiver} per receiver.",
        )


report_correlations(stitching, MAIN_JOINS)

# %% [markdown]
# Trust the correlation per receiver more. Both count the ESN, but only by its rank. The score is blind to a shuffling
# of the features, which ruins a raw stitch, so there it has no reason to predict anything. The other two joins undo
# such a shuffle, and are the fair test.
#
# If alignment predicts the error of the probe control as well, it reflects what the latents contain, and not only what
# a few anchors can carry across.

# %%
report_correlations(stitching, ("probe", "untrained"))

# %% [markdown]
# ## Your turn: another join
#
# Procrustes' join may only rotate, scale and shift. If it does as well as the linear map, the two spaces have the same
# shape. To put it through the study, move it above `joins`, add it there, and read its rows of the table.


# %%
def procrustes_map(source: Tensor, target: Tensor, z: Tensor) -> Tensor:
    centre = source.double().mean(0)
    x = source - centre
    y = target.double()
    U, singular_values, Vt = torch.linalg.svd(x.T @ y, full_matrices=False)
    scale = singular_values.sum() / x.square().sum()
    rotated = (z - centre) @ U @ Vt
    return (scale * rotated + y.mean(0)).to(target.dtype)


assert stitched_mse(procrustes_map(anchors_a, anchors_b, z_a), model_b, test.future) < raw_mse

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(stitching: pd.DataFrame) -> list[str]:
    system, stitches = one_system(stitching, study.focus)
    swaps = swaps_by_group(stitches)["between networks"]

    def outcome(join: str) -> str:
        joined = swaps[swaps.method == join]
        wins = (joined.test_mse < joined.persistence_mse).mean()
        cost = np.exp(np.log(joined.test_mse / joined.unstitched_mse).mean())
        result = "works" if wins > 0.5 else "fails"
        return f"{result} ({wins:.0%} of the swaps, at {factor(cost)} times the unstitched error)"

    def per_receiver(join: str) -> pd.Series:
        return rank_correlations(stitches[stitches.method == join], by=["seed", "decoder"])

    rho = per_receiver("linear")
    predicts = direction(rho, "stitch worse", "stitch better", "do not clearly stitch better")
    return [
        f"A swap of two networks' encoders works if its forecast still beats repeating the last state: on {system}, "
        f"passing on raw latents {outcome('raw')}.",
        f"Training both on relative embeddings {outcome('relative')}, and a linear map that is fitted on the anchors "
        f"{outcome('linear')}; from an encoder that was never trained, that map {outcome('untrained')}.",
        f"Through that map, better aligned encoders {predicts}, with a rank correlation of {rho.mean():z.2f} between "
        f"alignment and error; for untrained encoders it is {per_receiver('untrained').mean():z.2f}.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [11. Your own latents](../your_work/11_your_latents.ipynb) — How aligned are my models, and is one closer
# than another?
