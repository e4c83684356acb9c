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
# # 10. Stitching
#
# **Does alignment let one model's encoder drive another's propagator and decoder?**
#
# A score says that two latent spaces look alike. Stitching asks whether one can stand in for the other:
#
# $$\hat{x}_{t+1:t+H} = \psi_b\big(\mathcal{P}_b\big(T(\phi_a(x_{t-L+1:t}))\big)\big),$$
#
# with the encoder of model $a$, the propagator and decoder of model $b$, and a join $T$ between them. Nothing
# is retrained after the swap. With `profile = None` this notebook stitches small models and shows the full
# results from the published study. With a profile it runs them, after notebook 03.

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
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.colors import CenteredNorm
from scipy.linalg import helmert
from torch import Tensor, nn

import relalign as ra
from relalign.data import draw_anchors, in_batches, sample_windows
from relalign.errors import InputError
from relalign.grid import Run, train
from relalign.models import Builder, Config, build
from relalign.relative import row_cosine, unit
from relalign.study import Study, plots
from relalign.study.controls import (
    PENALTIES,
    describe,
    linear_mse,
    persistence_mse,
    ridge_predict,
    seed_interval,
    verdict,
)
from relalign.study.plots import key
from relalign.training import Job

study = Study(profile, out, changes)
s = study.settings

# %% [markdown]
# ## Raw latents
#
# The simplest join is none: $T(z) = z$. Tuned models differ in latent width, so a latent that is too wide is
# cut to its first features, and one that is too narrow is padded with zeros. Nothing ties the features of two
# runs together, so this is the floor that the other joins have to beat.


# %%
def resize(z: Tensor, k: int) -> Tensor:
    return nn.functional.pad(z, (0, k - z.shape[1]))


def stitched_mse(z: Tensor, receiver: Any, future: Tensor) -> float:
    return float((in_batches(receiver.decode, z) - future).double().square().mean())


# %% [markdown]
# Two seeds of a small MLP make a case to check. Each should beat persistence with its own latents only.

# %%
lorenz = ra.load_system("lorenz")
test = sample_windows(lorenz.test, L=16, H=20)
persistence = persistence_mse(test)
small = [Job(lorenz, "mlp", Config(d=3, L=16, H=20, k=8), seed, max_epochs=6) for seed in (0, 1)]
a, b = (run.model() for run in train(small, label="two small models"))
z_a, z_b = (in_batches(model.encode, test.past) for model in (a, b))
print("its own latents beat persistence:", stitched_mse(z_b, b, test.future) < persistence)
print("the other seed's beat persistence:", stitched_mse(z_a, b, test.future) < persistence)

# %% [markdown]
# ## A linear map, fitted on the anchors
#
# Both encoders see the same $m = 32$ anchors, which are windows of the training split. From those pairs alone
# we fit $T(z) = zW + c$ by
#
# $$\min_{W, c} \sum_{i=1}^{m} \lVert \phi_a(a_i) W + c - \phi_b(a_i) \rVert^2 + \lambda \lVert W \rVert^2 .$$
#
# The penalty $\lambda$ is the one that best predicts each anchor from the others. The anchors span at most
# $m - 1$ directions, so a wider latent loses something even when it is mapped to itself. The results show
# that case too.

# %%
ANCHORS = 32


def anchor_windows(job: Job) -> Tensor:  # (m, L, d)
    return sample_windows(job.data.train, job.config.L, job.config.H, ANCHORS).past


def linear_map(source: Tensor, target: Tensor, z: Tensor) -> Tensor:
    """Fit the anchors' (m, k_a) latents to their (m, k_b) latents, and carry (N, k_a) across."""
    centre, y = source.double().mean(0), target.double()
    x, contrasts = source - centre, torch.from_numpy(helmert(len(source)))  # m - 1 directions of zero mean
    variances, U = torch.linalg.eigh(contrasts @ x @ x.T @ contrasts.T)
    U = contrasts.T @ U

    def left_out_error(penalty: Tensor) -> Tensor:
        residual = U * (penalty / (variances + penalty)) @ U.T
        return (residual @ y / residual.diag()[:, None]).square().mean()

    penalty = min(torch.from_numpy(PENALTIES) * variances.mean().clamp_min(1e-30), key=left_out_error)
    W = x.T @ (U / (variances + penalty)) @ U.T @ y
    return ((z - centre) @ W + y.mean(0)).to(target.dtype)


# %% [markdown]
# A rotated copy of a latent space holds the same information, so the map should undo the rotation.

# %%
at_a, at_b = (in_batches(model.encode, anchor_windows(small[0])) for model in (a, b))
rotation = torch.linalg.qr(torch.randn(8, 8, generator=torch.Generator().manual_seed(0))).Q
undone, carried = linear_map(at_b @ rotation, at_b, z_b @ rotation), linear_map(at_a, at_b, z_a)
print("the rotation is undone:", torch.allclose(undone, z_b, atol=0.01))
print("the other seed's mapped latents beat persistence:", stitched_mse(carried, b, test.future) < persistence)

# %% [markdown]
# ## Models trained on relative embeddings
#
# If relative embeddings are a common language, models that are trained to speak it need no join at all. Each
# model carries the anchors, encodes them with its own encoder, and passes on nothing but
#
# $$r_i = \cos\big(\tilde\phi(x),\, \tilde\phi(a_i)\big), \qquad i = 1, \dots, m .$$
#
# The z-scoring $\tilde\phi$ uses the anchors' mean and deviation, so no window depends on the rest of its
# batch. A linear layer, which belongs to the receiving half, lifts $r$ to the width that the propagator
# expects. A cosine forgets the latent's length, so these models may forecast worse unstitched; they get their
# own reference error.
#
# The ESN has no gradients. Its read-out is fitted as usual, and its lift by ridge regression from $r$ to the
# reservoir's state on the same training windows. The lift takes the ESN's own penalty, and a small one can
# amplify the differences between two senders.


# %%
class Relative(nn.Module):
    def __init__(self, base: nn.Module, anchors: Tensor, c: Config) -> None:
        super().__init__()
        self.base, self.lift, self.dropout = base, nn.Linear(len(anchors), c.k), nn.Dropout(c.dropout)
        self.register_buffer("anchors", anchors, persistent=False)

    def encode(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, m)
        z, m = self.base.encode(torch.cat([self.anchors, past])), len(self.anchors)
        z = unit((z - z[:m].mean(0)) / (z[:m].var(0, correction=0) + 1e-12).sqrt())
        return z[m:] @ z[:m].T

    def decode(self, r: Tensor) -> Tensor:  # (B, m) -> (B, H, d)
        return self.base.decode(self.dropout(self.lift(r.to(self.lift.weight))))

    def forward(self, past: Tensor) -> Tensor:
        return self.decode(self.encode(past))


class RelativeESN(Relative):
    @torch.no_grad()
    def fit(self, past: Tensor, future: Tensor) -> None:
        self.base.fit(past, future)
        r, z = self.encode(past), self.base.encode(past)
        centred = r - r.mean(0)
        gram = centred.T @ centred / len(r) + self.base.c.ridge * torch.eye(r.shape[1]).to(r)
        W = torch.linalg.solve(gram, centred.T @ z / len(r))
        self.lift.weight.copy_(W.T)
        self.lift.bias.copy_(z.mean(0) - r.mean(0) @ W)


def build_relative(builder: Builder, anchors: Tensor, c: Config) -> nn.Module:
    if hasattr(base := builder(c), "fit"):
        model = RelativeESN(base, anchors, c)
        model.lift.double()
        return model
    return Relative(base, anchors, c)


def relative_job(job: Job) -> Job:
    return replace(job, builder=partial(build_relative, job.builder, anchor_windows(job)))


# %% [markdown]
# The same two small models, trained this way, swap halves directly.

# %%
sender, receiver = train([relative_job(job) for job in small], label="two small relative models")
swapped = stitched_mse(sender.latents, receiver.model(), test.future)
print("the swap beats raw stitching:", swapped < stitched_mse(z_a, b, test.future))

# %% [markdown]
# ## Every pair
#
# The encoder of each seed drives the decoders of the next seed, so the diagonal of a matrix is stitching
# across seeds, and the rest is stitching across models. Three controls say what a successful linear map
# means:
#
# | control | what is mapped | if it does as well, then |
# |---|---|---|
# | untrained | the untrained encoder's latents, on the anchors | the encoder's training was not needed |
# | window | the raw window, on the anchors | no encoder was needed |
# | probe | the trained latents, by ridge regression on many training windows | the anchors were enough |


# %%
def stitch_all(plain: list[Run], relative: list[Run]) -> pd.DataFrame:
    """A row for each join, sender and receiver. The lists hold the same models and seeds, on one data set."""
    job = plain[0].job
    data, L, H, N = job.data, job.config.L, job.config.H, job.windows
    test, anchors = sample_windows(data.test, L, H, N), anchor_windows(job)
    fitting = [sample_windows(x, L, H, n).past for x, n in [(data.train, N), (data.val, max(2, N // 4))]]
    scored, seeds = draw_anchors(len(test.past), job.anchors), 1 + max(run.job.seed for run in plain)
    twin = dict(zip(plain, relative, strict=True))
    nets = {run: run.model() for run in plain + relative}
    z = {run: [in_batches(nets[run].encode, x) for x in (anchors, *fitting, test.past)] for run in plain}
    fresh = {run: build(run.job.model, run.job.builder, run.job.config, run.job.seed).eval() for run in plain}
    untrained = {run: in_batches(net.encode, anchors) for run, net in fresh.items()}

    def joins(a: Run, b: Run) -> dict[str, tuple[Tensor, Tensor]]:
        """For each join, what the sender makes of the test windows, and what the receiver is given."""
        (at_a, train_a, val_a, z_a), (at_b, train_b, val_b, z_b) = z[a], z[b]
        probed = torch.from_numpy(ridge_predict((train_a, train_b), (val_a, val_b), z_a))
        found = {
            "raw": (z_a, resize(z_a, z_b.shape[1]).to(z_b)),
            "relative": (twin[a].latents, twin[a].latents),
            "linear": (z_a, linear_map(at_a, at_b, z_a)),
            "untrained": (a.untrained, linear_map(untrained[a], at_b, a.untrained)),
            "probe": (z_a, probed.to(z_b)),
        }
        window = test.past.flatten(1)
        return found | ({"window": (window, linear_map(anchors.flatten(1), at_b, window))} if a is b else {})

    rows = []
    for a, b in product(plain, plain):
        if a is not b and b.job.seed != (a.job.seed + 1) % seeds:
            continue
        pair = "itself" if a is b else "across seeds" if a.job.model == b.job.model else "across models"
        names = {"system": data.name, "pair": pair, "encoder": a.job.model, "decoder": b.job.model}
        for method, (sent, received) in joins(a, b).items():
            sender, receiver = (twin[a], twin[b]) if method == "relative" else (a, b)
            needed = [receiver] if method in ("untrained", "window") else [sender, receiver]
            if method == "relative":  # already relative embeddings
                alignment = float(row_cosine(sent, receiver.latents).mean())
            else:
                alignment = ra.alignment_score(sent, receiver.latents, scored)
            scores = {
                "method": method,
                "seed": a.job.seed,
                "decoder_seed": b.job.seed,
                "diverged": any(run.summary()["diverged"] for run in needed),
                "alignment": alignment,
                "test_mse": stitched_mse(received, nets[receiver], test.future),
                "unstitched_mse": receiver.summary()["test_mse"],
            }
            rows.append(names | scores | ({"encoder": "window"} if method == "window" else {}))
    return pd.DataFrame(rows).assign(persistence_mse=persistence_mse(test), linear_mse=linear_mse(data, L, H, N))


# %%
if study.live:
    systems, models = study.subset(systems, models)
    plan = product(systems, models, range(s.seeds))
    jobs = [study.job(study.data[name], m, seed, **study.tuned(name, m)) for name, m, seed in plan]
    runs = study.train(jobs + [relative_job(job) for job in jobs], "plain and relative models")
    halves = runs[: len(jobs)], runs[len(jobs) :]
    tables = [stitch_all(*([r for r in half if r.job.data.name == name] for half in halves)) for name in systems]
    study.save_table("stitching", pd.concat(tables))
elif systems or models:
    raise InputError('the published study cannot be changed; set profile = "quick" to run your own')

# %% [markdown]
# Errors are geometric means over seeds, with Student's 95% interval. Neighbouring seeds share a run, so the
# interval is approximate; one seed gives none. A pair with a diverged run enters no mean, and its cell is
# marked †. Blue cells beat persistence and red ones do not.

# %% tags=["setup"]
METHODS = {
    "raw": "raw latents",
    "relative": "relative embeddings",
    "linear": "linear map on the anchors",
    "untrained": "control: untrained encoder",
    "probe": "control: probe, many windows",
    "window": "control: raw window",
}


def log_by_seed(rows: pd.DataFrame, against: str | None = None) -> pd.Series:
    """One value per seed: the mean log error of its pairs, or of their ratio to another column."""
    rows = rows[~rows.diverged]
    return np.log(rows.test_mse / (rows[against] if against else 1)).groupby(rows.seed).mean()


def groups_of(rows: pd.DataFrame) -> dict[tuple[str, str], pd.DataFrame]:
    """The rows of each join, across seeds and across models. The raw window has no sender to tell apart."""
    rows = rows.assign(pair=rows.pair.mask(rows.method == "window", "to every model"))
    found = dict(list(rows[rows.pair != "itself"].groupby(["method", "pair"])))
    order = product(METHODS, ("across seeds", "across models", "to every model"))
    return {name: found[name] for name in order if name in found}


def diverged_note(rows: pd.DataFrame) -> str:
    return f"{rows.diverged.sum()} of {len(rows)} stitches involve a diverged run"


# %% tags=["figure"]
def draw_matrix(ax: Any, rows: pd.DataFrame, names: list[str]) -> None:
    own = rows[(rows.pair == "itself") & (rows.encoder != "window")]
    lines = {plots.label(m): rows[(rows.encoder == m) & (rows.pair != "itself")] for m in names}
    lines["the same run"] = own
    if len(window := rows[rows.encoder == "window"]):
        lines["raw window"] = window
    lines["unstitched"] = own.assign(test_mse=own.unstitched_mse)
    lines["persistence"] = own.assign(test_mse=own.persistence_mse, diverged=False)
    cells = [[line[line.decoder == name] for name in names] for line in lines.values()]
    errors = np.exp([[log_by_seed(cell).mean() for cell in line] for line in cells])
    shade = np.log10(errors / rows.persistence_mse.iloc[0])
    ax.imshow(shade, cmap="RdBu_r", norm=CenteredNorm(halfrange=4), aspect="auto")
    for (y, x), error in np.ndenumerate(errors):
        number = f"{error:.2g}" if 0.01 <= error < 100 else f"{error:.0e}".replace("e-0", "e-").replace("+0", "")
        text = (number if np.isfinite(error) else "") + "†" * int(cells[y][x].diverged.any())
        ink = "white" if abs(shade[y, x]) > 2.4 else "black"
        ax.text(x, y, text, ha="center", va="center", color=ink, size=8)
    ax.axhline(len(names) - 0.5, color="white", lw=3)
    ax.set_xticks(range(len(names)), map(plots.label, names), rotation=30, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(lines)), lines)


def draw_summary(ax: Any, rows: pd.DataFrame) -> None:
    styles = {"across seeds": (-0.17, "o"), "across models": (0.17, "s"), "to every model": (0, "D")}
    means = [rows.persistence_mse.iloc[0], rows.linear_mse.iloc[0]]
    for (method, pair), own in groups_of(rows).items():
        (mean, low, high), (shift, marker) = np.exp(seed_interval(log_by_seed(own))), styles[pair]
        y = list(METHODS).index(method) + shift
        ax.plot(mean, y, marker, color="0.15", ms=4, mfc="white" if pair == "across seeds" else "0.15", zorder=3)
        ax.plot([low, high], [y, y], color="0.5", lw=0.8)
        means.append(mean)
    ax.axvline(means[0], color="0.3", ls="--", lw=1)
    ax.axvline(means[1], color="0.3", ls="-.", lw=1)
    ax.set_yticks(range(len(METHODS)), METHODS)
    ax.set(xscale="log", xlim=(np.nanmin(means) / 5, np.nanmax(means) * 5), ylim=(len(METHODS) - 0.5, -0.5))
    ax.set(xlabel="test MSE", title="all pairs, with intervals")


stitching = study.table("stitching")
count = stitching.decoder.nunique()
size = (max(3.1, 1.3 + 0.45 * count), max(2.9, 1.9 + 0.25 * count))
fig, axes = plots.panels(6 * stitching.system.nunique(), 3 if count < 6 else 2, size)
for i, (system, rows) in enumerate(stitching.groupby("system", sort=False)):
    for ax, method in zip(axes[6 * i :], list(METHODS)[:5], strict=False):
        shown = rows.method.isin([method, "window"] if method == "untrained" else [method])
        draw_matrix(ax, rows[shown], list(rows.decoder.unique()))
        ax.set_title(f"{plots.label(system)}\n{METHODS[method]}", size=9)
    draw_summary(axes[6 * i + 5], rows)
baselines = [key("persistence", "--"), key("linear forecast", "-.")]
keys = [key("across seeds", marker="o", mfc="white"), key("across models", marker="s"), *baselines]
plots.model_legend(fig, [], keys)
fig.suptitle("Test MSE of each encoder (row) with each propagator and decoder (column)", size=10)
study.save_figure(fig, "stitching", stitching, f"† {diverged_note(stitching)}")

# %% [markdown]
# ### What it shows
#
# A difference counts only if its interval excludes zero; otherwise it is *undecided*. Two joins are compared
# on the pairs that both have. One fragile receiver can dominate a mean, so the stitches that beat persistence
# are also counted.


# %%
for system, rows in stitching.groupby("system", sort=False):
    print(f"{plots.label(system)} ({diverged_note(rows)})")
    groups = groups_of(rows)
    for (method, pair), own in groups.items():
        cost = describe(log_by_seed(own, "unstitched_mse"), log=True)
        print(f"  {METHODS[method]}, {pair}: {cost} times the unstitched error")
        found = {
            "persistence": log_by_seed(own, "persistence_mse"),
            "linear forecast": log_by_seed(own, "linear_mse"),
        }
        for other in {"relative": ["raw"], "linear": ["raw", "relative", "untrained", "probe"]}.get(method, []):
            both = own.merge(groups[other, pair], on=["seed", "encoder", "decoder"], suffixes=("", "_other"))
            found[other] = log_by_seed(both[~both.diverged_other], "test_mse_other")
        print("    against", "; ".join(f"{name}: {verdict(gap, 'worse', 'better')}" for name, gap in found.items()))
        kept = own[~own.diverged]
        wins = (kept.test_mse < kept.persistence_mse).groupby(kept.decoder, sort=False)
        counts = [f"{plots.label(model)} {won.sum()} of {len(won)}" for model, won in wins]
        print("    beat persistence, by receiver:", ", ".join(counts) or "no value")
    for pair in sorted({"across seeds", "across models"} - set(rows.pair)):
        print(f"  nothing {pair}: that takes two")

# %% [markdown]
# ## Does alignment predict the stitched error?
#
# Each point is one pair. For raw and linear stitching, alignment is the paper's score between the two plain
# models. For relative models it is the same cosine, between the embeddings that they exchange.

# %% tags=["figure"]
fig, axes = plots.panels(3 * stitching.system.nunique(), 3, (3.1, 2.9), sharey="row")
for ax, (system, method) in zip(axes, product(stitching.system.unique(), list(METHODS)[:3]), strict=True):
    rows = stitching[(stitching.system == system) & (stitching.method == method)]
    for (model, pair), own in rows[(rows.pair != "itself") & ~rows.diverged].groupby(["decoder", "pair"]):
        face = "white" if pair == "across seeds" else plots.colour(model)
        ax.plot(own.alignment, own.test_mse, plots.marker(model), color=plots.colour(model), mfc=face, ms=5)
    ax.axhline(rows.persistence_mse.iloc[0], color="0.3", ls="--", lw=1)
    ax.axhline(rows.linear_mse.iloc[0], color="0.3", ls="-.", lw=1)
    ax.set(xlabel="alignment of the two encoders", yscale="log", ylabel="stitched test MSE" * (method == "raw"))
    ax.set_title(f"{plots.label(system)}: {METHODS[method]}", size=9)
keys = [key("across seeds", marker="o", mfc="white"), *baselines]
plots.model_legend(fig, stitching.decoder.unique(), keys, ncols=7)
note = f"colour: the receiving model · {diverged_note(stitching)}; those are not drawn"
study.save_figure(fig, "stitching_alignment", stitching, note)

# %% [markdown]
# ### What it shows
#
# Some receivers are more fragile than others, whoever sends. So the rank correlation is taken over all pairs
# of a seed, and again among the senders to one receiver, averaged over the receivers. Negative means that
# better aligned pairs stitch better.


# %%
def rank_correlations(rows: pd.DataFrame, by: list[str]) -> pd.Series:
    """Spearman's correlation of alignment and error in each group of three or more, averaged by seed."""
    groups = rows[(rows.pair != "itself") & ~rows.diverged].groupby(by)
    found = [(g.seed.iloc[0], g[["alignment", "test_mse"]].corr("spearman", 3).iloc[0, 1]) for _, g in groups]
    return pd.DataFrame(found, columns=["seed", "rho"], dtype=float).dropna().groupby("seed").rho.mean()


for system, method in product(stitching.system.unique(), list(METHODS)[:3]):
    print(f"{plots.label(system)}, {METHODS[method]}")
    rows = stitching[(stitching.system == system) & (stitching.method == method)]
    for name, by in {"all pairs": ["seed"], "within a receiver": ["seed", "decoder"]}.items():
        rho = rank_correlations(rows, by)
        outcome = verdict(rho, "better aligned pairs stitch worse", "better aligned pairs stitch better")
        print(f"  {name}:", f"{describe(rho)}, {outcome}" if len(rho) else "nothing: too few pairs")

# %% [markdown]
# ## Your turn: another join
#
# A join is any function from the two sets of anchor latents, and new latents, to the receiver's space. This
# one is Procrustes': it may only rotate, scale and shift. If it does as well as the linear map, the two
# spaces have the same shape. To put it through the study, move it above `stitch_all`, add it to `joins`, and
# read its rows of the table.


# %%
def procrustes_map(source: Tensor, target: Tensor, z: Tensor) -> Tensor:
    centre, y = source.double().mean(0), target.double()
    x = source - centre
    U, singular, Vt = torch.linalg.svd(x.T @ y, full_matrices=False)
    return (singular.sum() / x.square().sum() * (z - centre) @ U @ Vt + y.mean(0)).to(target.dtype)


rigid = stitched_mse(procrustes_map(at_a, at_b, z_a), b, test.future)
print("Procrustes beats raw stitching:", rigid < stitched_mse(z_a, b, test.future))
