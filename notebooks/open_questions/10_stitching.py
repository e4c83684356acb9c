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
#     makes:
#     - stitching
#     name: 10_stitching
#     needs:
#     - runs
# ---

# %% [markdown]
# # 10. Stitching
#
# **Can one model's encoder drive another's propagator and decoder?**
#
# A score says that two latent spaces look alike. Stitching asks whether one can stand in for the other:
#
# $$\hat{x}_{t+1:t+H} = \psi_b\big(\mathcal{P}_b\big(T(\phi_a(x_{t-L+1:t}))\big)\big),$$
#
# with the encoder of model $a$, the propagator and decoder of model $b$, and a join $T$ between them. Nothing is
# retrained after the swap. With a profile, this runs after [notebook 03](../03_training.ipynb).

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.linalg import helmert
from torch import Tensor, nn

import relalign as ra
from relalign.grid import Run, train
from relalign.models import PAPER_MODELS, Builder, Config
from relalign.relative import alignment, unit
from relalign.stats import PENALTIES, Ridge, interval_text, ridge_predict, verdict
from relalign.study import Study, plots, variants
from relalign.study.controls import linear_mse, persistence_mse
from relalign.systems import in_batches, sample_windows
from relalign.training import Job

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Raw latents
#
# The simplest join is none: $T(z) = z$, cut or padded with zeros to the receiver's width. Nothing ties the features
# of two runs together, so this is the floor. Of two seeds of a small MLP, only the receiver's own latents should do.


# %%
def stitched_mse(z: Tensor, receiver: Any, future: Tensor) -> float:
    return float((in_batches(receiver.decode, z) - future).double().square().mean())


lorenz, pinned = ra.load_system("lorenz"), {"builder": PAPER_MODELS["mlp"], "loss": "mse", "max_epochs": 3}
small = [Job(lorenz, "mlp", Config(d=3, L=16, H=20, k=8), seed, **pinned) for seed in (0, 1)]
test, (a, b) = sample_windows(lorenz.test, L=16, H=20), (run.model() for run in train(small, label="two models"))
z_a, z_b = (in_batches(model.encode, test.past) for model in (a, b))
assert stitched_mse(z_b, b, test.future) < persistence_mse(test) < (floor := stitched_mse(z_a, b, test.future))

# %% [markdown]
# ## A linear map, fitted on the anchors
#
# Both encoders see the same $m = 32$ anchors, windows of the training split. From those pairs we fit $T(z) = zW + c$:
#
# $$\min_{W, c} \sum_{i=1}^{m} \lVert \phi_a(a_i) W + c - \phi_b(a_i) \rVert^2 + \lambda \lVert W \rVert^2 .$$
#
# The penalty $\lambda$ is the one that best predicts each anchor from the others. The anchors span at most $m - 1$
# directions, so a wider latent loses something even when mapped to itself. A rotation should be undone.


# %%
def anchor_windows(job: Job, m: int = 32) -> Tensor:  # (m, L, d)
    return sample_windows(job.data.train, job.config.L, job.config.H, m).past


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
    return Ridge(source, target).predict(z, float(penalty) / len(source)).to(target.dtype)  # its penalty is per sample


at_a, at_b = (in_batches(model.encode, anchor_windows(small[0])) for model in (a, b))
rotation = torch.linalg.qr(torch.randn(8, 8, generator=torch.Generator().manual_seed(0))).Q
assert torch.allclose(linear_map(at_b @ rotation, at_b, z_b @ rotation), z_b, atol=0.01)
assert stitched_mse(linear_map(at_a, at_b, z_a), b, test.future) < persistence_mse(test)

# %% [markdown]
# ## Models trained on relative embeddings
#
# If relative embeddings are a common language, models that are trained to speak it need no join at all. Each encodes
# the anchors, z-scores by them so that no window depends on the rest of its batch, and passes on nothing but
#
# $$r_i = \cos\big(\tilde\phi(x),\, \tilde\phi(a_i)\big), \qquad i = 1, \dots, m .$$
#
# This cosine is architecture, whatever method scores the study, and these models train on the study's loss. A linear
# layer of the receiving half lifts $r$ to the latent's width. A cosine forgets length, so they get their own unstitched
# error. The ESN fits its lift by ridge regression, where a small penalty can amplify the differences between senders.


# %%
class Relative(nn.Module):
    def __init__(self, builder: Builder, anchors: Tensor, c: Config) -> None:
        super().__init__()
        self.base, self.dropout, self.ridge = builder(c), nn.Dropout(c.dropout), c.ridge
        z = in_batches(self.base.eval().encode, anchors[:2])  # for its width and precision
        self.lift = nn.Linear(len(anchors), z.shape[1]).to(z.dtype)
        self.train().register_buffer("anchors", anchors, persistent=False)

    def encode(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, m)
        z, m = self.base.encode(torch.cat([self.anchors, past])), len(self.anchors)
        z = unit((z - z[:m].mean(0)) / (z[:m].var(0, correction=0) + 1e-12).sqrt())
        return z[m:] @ z[:m].T

    def decode(self, r: Tensor) -> Tensor:  # (B, m) -> (B, H, d)
        return self.base.decode(self.dropout(self.lift(r.to(self.lift.weight))))

    def forward(self, past: Tensor) -> Tensor:
        return self.decode(self.encode(past))


# %%
class RelativeESN(Relative):
    def fit(self, past: Tensor, future: Tensor) -> None:
        self.base.fit(past, future)
        r, z = self.encode(past).detach(), self.base.encode(past).detach()
        lift = Ridge(r, z)
        self.lift.load_state_dict({"weight": lift.weights(self.ridge).T, "bias": lift.bias(self.ridge)})


def relative_job(job: Job) -> Job:
    kind = RelativeESN if hasattr(job.untrained_model(), "fit") else Relative
    return replace(job, builder=partial(kind, job.builder, anchor_windows(job)))


sender, receiver = train([relative_job(job) for job in small], label="two relative models")
assert stitched_mse(sender.latents, receiver.model(), test.future) < floor  # they swap halves directly

# %% [markdown]
# ## Every pair
#
# The encoder of each seed drives the decoders of the next seed. Three controls say what a good linear map means:
#
# | control | what is mapped | if it does as well, then |
# |---|---|---|
# | untrained | the untrained encoder's latents, on the anchors | the encoder's training was not needed |
# | window | the raw window, on the anchors | no encoder was needed |
# | probe | the trained latents, by ridge regression on many training windows | the anchors were enough |


# %%
def joins(a: Run, b: Run, z: dict[Run, list[Tensor]], twin: Run) -> dict[str, tuple[Tensor, Tensor]]:
    """For each join, what the sender makes of the test windows, and what the receiver is given."""
    (at_a, train_a, val_a, z_a, fresh_a), (at_b, train_b, val_b, z_b, _) = z[a], z[b]
    anchors, window = anchor_windows(a.job).flatten(1), a.scorer.past.flatten(1)
    return {
        "raw": (z_a, nn.functional.pad(z_a, (0, z_b.shape[1] - z_a.shape[1])).to(z_b)),
        "relative": (twin.latents, twin.latents),
        "linear": (z_a, linear_map(at_a, at_b, z_a)),
        "untrained": (a.untrained, linear_map(fresh_a, at_b, a.untrained)),
        "probe": (z_a, torch.from_numpy(ridge_predict((train_a, train_b), (val_a, val_b), z_a)).to(z_b)),
    } | ({"window": (window, linear_map(anchors, at_b, window))} if a is b else {})


# %%
def stitch_all(plain: list[Run], relative: list[Run]) -> pd.DataFrame:
    """A row for each join, sender and receiver. The lists hold the same models and seeds, on one data set."""
    job, scorer, seeds, rows = plain[0].job, plain[0].scorer, 1 + max(run.job.seed for run in plain), []
    parts, anchors = variants.windows_of(job.data, job), anchor_windows(job)
    twin, nets = dict(zip(plain, relative, strict=True)), {run: run.model() for run in plain + relative}
    z = {run: [in_batches(nets[run].encode, x) for x in (anchors, *(w.past for w in parts))] for run in plain}
    z = {run: [*z[run], in_batches(run.job.untrained_model().eval().encode, anchors)] for run in plain}
    for a, b in [(a, b) for a in plain for b in plain if a is b or b.job.seed == (a.job.seed + 1) % seeds]:
        pair = "itself" if a is b else "across seeds" if a.job.model == b.job.model else "across models"
        for join, (sent, received) in joins(a, b, z, twin[a]).items():
            sender, receiver = (twin[a], twin[b]) if join == "relative" else (a, b)
            score = alignment if join == "relative" else scorer  # relative models exchange embeddings already
            row = {"system": job.data.name, "pair": pair, "encoder": "window" if join == "window" else a.job.model}
            row |= {"decoder": b.job.model, "method": join, "seed": a.job.seed, "decoder_seed": b.job.seed}
            row["diverged"] = receiver.diverged or sender.diverged and join not in ("untrained", "window")
            row["alignment"] = float(score(sent, receiver.latents))
            row["test_mse"] = stitched_mse(received, nets[receiver], parts[2].future)
            rows.append(row | {"unstitched_mse": receiver.summary()["test_mse"]})
    linear = linear_mse(job.data, job.config.L, job.config.H, job.windows)
    return pd.DataFrame(rows).assign(persistence_mse=persistence_mse(parts[2]), linear_mse=linear)


# %%
chosen, names = variants.choose(study, systems, models)
if study.live:
    tables, cases = [], [(study.data[name], study.settings.L) for name in chosen]
    for main in variants.train_tuned(study, cases, names, "main study"):
        plain = [run for run in main if hasattr(run.model(), "decode")]
        for name in dict.fromkeys(run.job.model for run in main if run not in plain):
            print(f"{name} is left out: it has no method decode, so it cannot be cut at its latent")
        tables += [stitch_all(plain, study.train([relative_job(r.job) for r in plain], "relative"))] if plain else []
    study.save_table("stitching", pd.concat(tables or [pd.DataFrame(columns=["system", "decoder", "diverged"])]))

# %% [markdown]
# A diagonal holds stitches across seeds, and the rest those across models. Blue cells beat persistence, and † marks a
# cell that had a diverged run. Errors are geometric means. Seeds share runs, so the intervals are approximate.

# %% tags=["figure"]
JOINS = {"raw": "raw latents", "relative": "relative embeddings", "linear": "a linear map on the anchors"}
JOINS |= {"untrained": "the untrained control", "probe": "the probe control", "window": "the window control"}


def log_by_seed(rows: pd.DataFrame, against: str | None = None) -> pd.Series:
    """One value per seed: the mean log error of its pairs, or of their ratio to another column."""
    return np.log(rows.test_mse / (rows[against] if against else 1))[~rows.diverged].groupby(rows.seed).mean()


def draw_matrix(ax: Any, rows: pd.DataFrame, names: list[str]) -> None:
    own, window = rows[(rows.pair == "itself") & (rows.encoder != "window")], rows[rows.encoder == "window"]
    lines = {m: rows[(rows.encoder == m) & (rows.pair != "itself")] for m in names} | {"the same run": own}
    lines |= ({"raw window": window} if len(window) else {}) | {"unstitched": own.assign(test_mse=own.unstitched_mse)}
    lines["persistence"] = own.assign(test_mse=own.persistence_mse, diverged=False)
    cells = [[line[line.decoder == name] for name in names] for line in lines.values()]
    errors = np.exp([[log_by_seed(cell).mean() for cell in line] for line in cells])
    shade = np.log10(errors / rows.persistence_mse.iloc[0])
    plots.heatmap(ax, pd.DataFrame(shade, list(lines), names), cmap="RdBu_r", vmin=-4, vmax=4, aspect="auto")
    for (y, x), error in np.ndenumerate(errors):
        number = f"{error:.2g}" if 0.01 <= error < 100 else f"{error:.0e}".replace("e-0", "e-").replace("+0", "")
        text = (number if np.isfinite(error) else "") + "†" * int(cells[y][x].diverged.any())
        ax.text(x, y, text, ha="center", va="center", color="white" if abs(shade[y, x]) > 2.4 else "black", size=8)
    ax.axhline(len(names) - 0.5, color="white", lw=3)
    variants.name_ticks(ax.xaxis, names)


# %% tags=["figure"]
def swaps_of(rows: pd.DataFrame) -> pd.DataFrame:
    """The stitches that enter a mean. The raw window has no sender, so it stands in the rows "itself"."""
    return rows[((rows.pair != "itself") | (rows.method == "window")) & rows.method.isin(JOINS) & ~rows.diverged]


def draw_summary(ax: Any, rows: pd.DataFrame) -> None:
    for (join, pair), own in swaps_of(rows).groupby(["method", "pair"]):
        shift, face = {"across seeds": (-0.17, "white"), "across models": (0.17, "k"), "itself": (0, "k")}[pair]
        variants.draw_means(ax, list(JOINS).index(join) + shift, np.exp(log_by_seed(own)), None, True, mfc=face)
    ax.plot([-0.5, 5.5], rows.persistence_mse[:2], "--", [-0.5, 5.5], rows.linear_mse[:2], "-.", color="0.3", lw=1)
    variants.name_ticks(ax.xaxis, list(JOINS))
    ax.set(yscale="log", ylabel="test MSE", title="all pairs, with intervals")


count = (stitching := study.table("stitching")).decoder.nunique()
size = (max(3.1, 1.3 + 0.45 * count), max(3.1, 2.1 + 0.25 * count))
fig, axes = plots.panels(6 * stitching.system.nunique(), 3 if count < 6 else 2, size)
for i, (system, rows) in enumerate(stitching.groupby("system", sort=False)):
    for ax, join in zip(axes[6 * i :], list(JOINS)[:5], strict=False):
        draw_matrix(ax, rows[rows.method.replace("window", "untrained") == join], list(rows.decoder.unique()))
        ax.set_title(f"{plots.label(system)}\n{JOINS[join]}", size=9)
    draw_summary(axes[6 * i + 5], rows)
keys = [plots.key("across seeds", marker="o", mfc="white"), plots.key("across models", marker="o")]
plots.model_legend(fig, [], [*keys, *variants.BASELINES])
fig.suptitle("Test MSE of each encoder (row) with each propagator and decoder (column)", size=10)
study.save_figure(fig, "stitching", stitching, f"† {variants.diverged_note(stitching, 'stitches had a diverged run')}")

# %% [markdown]
# ## What it shows
#
# Verdicts are read as in [notebook 09](09_noise.ipynb), and two joins are compared on the pairs that both have. One
# fragile receiver can dominate a mean, so the stitches that beat persistence are also counted.
# [Notebook 10b](10b_prediction.ipynb) asks whether alignment predicts which pairs do well.

# %%
for system, rows in stitching.groupby("system", sort=False):
    print(f"{plots.label(system)}: {variants.diverged_note(rows, 'stitches had a diverged run')}.")
    swaps = swaps_of(rows).sort_values("method", key=lambda joins: joins.map(list(JOINS).index), kind="stable")
    for (join, pair), own in swaps.groupby(["method", "pair"], sort=False):
        gaps = {"persistence": log_by_seed(own, "persistence_mse"), "a linear forecast": log_by_seed(own, "linear_mse")}
        for rival in {"relative": ["raw"], "linear": ["raw", "relative", "untrained", "probe"]}.get(join, []):
            both = own.merge(swaps[swaps.method == rival], on=["seed", "encoder", "decoder"], suffixes=("", "2"))
            gaps[JOINS[rival]] = log_by_seed(both, "test_mse2")
        wins = (own.test_mse < own.persistence_mse).groupby(own.decoder.map(plots.label))
        variants.say(
            f"- With {JOINS[join]}, {pair.replace('itself', 'to every model')}, the error is",
            f"{interval_text(log_by_seed(own, 'unstitched_mse'), log=True)} times the unstitched one:",
            ", ".join(f"{verdict(gap, 'worse', 'better')} against {name}" for name, gap in gaps.items()) + ".",
            f"Stitches that beat persistence: {', '.join(f'{w.sum()} of {len(w)} into {m}' for m, w in wins)}.",
        )
    for pair in sorted({"across seeds", "across models"} - set(rows.pair)):
        print(f"- Nothing {pair}: that takes two.")
if stitching.empty:
    print("Nothing: no model here can be cut at its latent.")

# %% [markdown]
# ## Your turn: another join
#
# Procrustes' join may only rotate, scale and shift. If it does as well as the linear map, the two spaces have the same
# shape. To put it through the study, move it above `joins`, add it there, and read its rows of the table.


# %%
def procrustes_map(source: Tensor, target: Tensor, z: Tensor) -> Tensor:
    x, y = source - (centre := source.double().mean(0)), target.double()
    U, singular, Vt = torch.linalg.svd(x.T @ y, full_matrices=False)
    return (singular.sum() / x.square().sum() * (z - centre) @ U @ Vt + y.mean(0)).to(target.dtype)


assert stitched_mse(procrustes_map(at_a, at_b, z_a), b, test.future) < floor
