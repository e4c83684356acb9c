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
# # 8. Claims
#
# **Which of the paper's claims hold in this study, and how sure can we be?**
#
# Each claim becomes a statistic and a decision rule, both fixed from the paper's wording before the full
# results were seen. Controls, three experiments on the protocol, a comparison of metrics and the calibration
# of `relalign.compare` follow. With `profile = None` small cases run live, and the rest is read from the
# published study.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from matplotlib.lines import Line2D
from scipy.signal import lfilter
from torch import Tensor
from torch.nn.functional import mse_loss

import relalign as ra
from relalign.data import Dataset, draw_anchors, in_batches, sample_windows
from relalign.engine import store
from relalign.engine.workers import one_thread
from relalign.fingerprint import fingerprint
from relalign.grid import Run
from relalign.models import MODELS, Config, build, family
from relalign.relative import embed, row_cosine, unit, zscore
from relalign.similarity.comparison import point_scores
from relalign.similarity.metrics import METRICS
from relalign.study import Study, plots
from relalign.study.controls import linear_mse, persistence_mse, r_squared, seed_interval
from relalign.study.results import Latents
from relalign.training import Job, Trainer

study = Study(profile, out, changes)
s = study.settings

# %% [markdown]
# ## From seeds to a verdict
#
# Pairs of models share their members, so they are not independent; seeds are. A statistic therefore gives one
# value $v_s$ for each of the $S$ seeds, and its interval is Student's:
#
# $$\bar v \pm t_{0.975,\,S-1}\,\frac{\operatorname{sd}(v)}{\sqrt S}.$$
#
# A claim names a region, such as "above 0". It **holds** if the whole interval lies inside, **does not hold**
# if the whole interval lies outside, and is **undecided** otherwise, as it always is with one seed.

# %%
HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "undecided"


def decide(low: float, high: float, above: float = -np.inf, below: float = np.inf) -> str:
    if above < low and high < below:
        return HOLDS
    return FAILS if high <= above or low >= below else UNDECIDED


for values in [[0.2, 0.3, 0.25], [-0.2, -0.3, -0.25], [0.2, -0.1, 0.3], [0.9]]:
    _, low, high = seed_interval(values)
    print(f"is {values} above 0? ({low:.2f}, {high:.2f}): {decide(low, high, above=0)}")

# %% [markdown]
# ## Measuring pairs of models
#
# Two models with the same seed number form a pair; they share the order of their batches, but no initial
# weights. Their alignment is the paper's $\alpha_{\cos} = \frac1N \sum_j \cos(r_j^{(1)}, r_j^{(2)})$. With
# unit rows laid end to end that is one dot product, so one matrix product gives every pair.

# %%
CHAOTIC = "double_pendulum_chaotic"


def alignments(spaces: Iterable[Any], anchors: np.ndarray) -> np.ndarray:
    """The paper's score between every two of the (N, k) spaces."""
    r = torch.stack([unit(embed(torch.as_tensor(z).double(), torch.as_tensor(anchors))) for z in spaces])
    return (r.flatten(1) @ r.flatten(1).T / r.shape[1]).numpy()


def of_seed(by_run: dict, seed: int) -> dict[str, np.ndarray]:
    return {model: z for (model, own), z in by_run.items() if own == seed}


runs, history = study.table("runs"), study.table("history")
focus = study.focus
latents = study.latents(focus)
some = [latents.true, *of_seed(latents.trained, 0).values()]
one_by_one = [ra.alignment_score(latents.true, z, latents.anchors) for z in some]
print("the same as alignment_score:", np.allclose(alignments(some, latents.anchors)[0], one_by_one))

# %% [markdown]
# **Relative against absolute.** Absolute latents differ in width and basis, so comparing them coordinate by
# coordinate could only favour relative ones. They get the treatment of the paper's Figure 1 instead: each
# z-scored space is turned to its own principal axes, the narrower is padded with zeros, and the anchors
# settle the sign of each axis. A stronger rival, about which the paper claims nothing, fits a whole rotation
# on the anchors.
#
# Cosines in different spaces have different scales, so all are judged on one task: find a window of one model
# among the windows of the other. The *matching* score is the share of wrong windows that are less similar
# than the right one: 1 is perfect, and 0.5 is chance. Anchors are not scored.


# %%
def matching(a: Tensor, b: Tensor) -> float:
    """Rows are the same windows in a common basis. Both directions count, and a tie counts half."""
    similarity, N = unit(a) @ unit(b).T, len(a)
    right = similarity.diagonal()
    wins = (right[:, None] - similarity).sign().sum() + (right - similarity).sign().sum()
    return float(0.5 + wins / (4 * N * (N - 1)))


def matchings(spaces: list[np.ndarray], anchors: np.ndarray, most: int = 250) -> list[dict[str, float]]:
    """For every pair of spaces, the matching of up to `most` windows under each description."""
    others = np.setdiff1d(np.arange(len(spaces[0])), anchors)
    if len(others) < 2:
        return [{} for _ in combinations(spaces, 2)]
    rows, views = others[:: -(-len(others) // most)], []
    for z in (torch.as_tensor(z).double() for z in spaces):
        scaled = zscore(z)
        principal = scaled @ torch.linalg.eigh(scaled.T @ scaled).eigenvectors.flip(1)
        views.append((embed(z, torch.as_tensor(anchors))[rows], principal[rows], principal[anchors]))
    scores = []
    for (r1, x, x_anchors), (r2, y, y_anchors) in combinations(views, 2):
        cross = x_anchors.T @ y_anchors
        signs = torch.eye(*cross.shape) * cross.sign()
        U, _, Vh = torch.linalg.svd(cross, full_matrices=False)
        described = {"relative": (r1, r2), "absolute": (x @ signs, y), "rotated": (x @ U @ Vh, y)}
        scores.append({name: matching(*pair) for name, pair in described.items()})
    return scores


rng = np.random.default_rng(0)
cloud = rng.normal(size=(200, 3))
for name, other in {"a wider copy": np.tile(cloud, 2), "unrelated": rng.normal(size=(200, 5))}.items():
    print(name, {kind: round(value, 1) for kind, value in matchings([cloud, other], np.arange(20))[0].items()})

# %% [markdown]
# **Anchors.** As in the paper's Appendix C, each anchor's column is standardised and a score is the mean of
# 30 draws. The *drift* of a pair is the largest gap between that mean, at any $K$ from 16 to 128, and the
# score with every window as an anchor. The *disjoint* score gives the two models different anchors.


# %%
def anchor_effects(spaces: list[np.ndarray], m: int, seed: int, draws: int = 30) -> dict[str, np.ndarray]:
    """The drift and the disjoint score between every two spaces."""
    N, rng = len(spaces[0]), np.random.default_rng(seed)
    r = torch.stack([zscore(embed(torch.as_tensor(z).float(), torch.arange(N))).T for z in spaces])

    def described(anchors: np.ndarray) -> Tensor:  # (spaces, K N): unit rows, end to end
        chosen = r[:, anchors]
        return chosen.mul_(chosen.square().sum(1, keepdim=True).clamp(1e-12).rsqrt()).flatten(1)

    def shared(anchors: np.ndarray) -> np.ndarray:
        flat = described(anchors)
        return (flat @ flat.T).numpy() / N

    orders, m, limit = [rng.permutation(N) for _ in range(draws)], min(m, N // 2), shared(np.arange(N))
    means = [np.mean([shared(o[:K]) for o in orders], 0) for K in (16, 32, 64, 80, 128) if 2 * K <= N]
    disjoint = np.mean([(described(o[:m]) @ described(o[m : 2 * m]).T).numpy() / N for o in orders], 0)
    return {"drift": np.abs(means - limit).max(0) if means else limit * np.nan, "disjoint": disjoint}


def pair_table(latents: Latents, runs: pd.DataFrame, full: bool = True) -> pd.DataFrame:
    """A row for each seed and pair of models on one system. A pair with a diverged run has no scores."""
    rows = []
    for seed, models in runs.groupby("seed").model:
        trained = of_seed(latents.trained, seed)
        spaces, scores = {m: trained[m] for m in models if m in trained}, {}
        if len(spaces) > 1:
            z = list(spaces.values())
            matrices = {"alignment": alignments(z, latents.anchors)}
            matrices |= anchor_effects(z, len(latents.anchors), seed) if full else {}
            upper = {name: matrix[np.triu_indices(len(z), 1)] for name, matrix in matrices.items()}
            measured = pd.DataFrame(upper).join(pd.DataFrame(matchings(z, latents.anchors) if full else []))
            scores = dict(zip(combinations(spaces, 2), measured.to_dict("records"), strict=True))
        rows += [{"seed": seed, "a": a, "b": b} | scores.get((a, b), {}) for a, b in combinations(models, 2)]
    measures = ["alignment", "relative", "absolute", "rotated", "drift", "disjoint"]
    return pd.DataFrame(rows, columns=["seed", "a", "b", *measures]).astype(dict.fromkeys(measures, float))


# %% [markdown]
# ## The claims
#
# A statistic takes the evidence on one system and returns a value per seed. It returns nothing if the models
# that it needs were not run, and NaN for a seed whose runs diverged. The paper's "RNNs" are the four GRU
# models.

# %%
GRADIENT = ("mlp", "gru", "transformer")  # the families that are trained by gradient descent


@dataclass(frozen=True)
class Evidence:
    pairs: pd.DataFrame  # from pair_table
    runs: pd.DataFrame  # the final runs
    history: pd.DataFrame  # their epochs
    elsewhere: pd.DataFrame  # the pairs on the paper's other systems


def minus(a: pd.Series, b: pd.Series) -> pd.Series:
    return (a - b)[a.index.intersection(b.index)]


def between(pairs: pd.DataFrame, one: str, *others: str) -> pd.Series:
    """The mean alignment of the pairs that join the family `one` to any of `others`."""
    a, b = pairs.a.map(family), pairs.b.map(family)
    return pairs[((a == one) & b.isin(others)) | ((b == one) & a.isin(others))].groupby("seed").alignment.mean()


def average(*series: pd.Series) -> pd.Series:
    return pd.concat(series, axis=1).mean(axis=1)


def of_family(runs: pd.DataFrame, values: pd.Series, name: str) -> pd.Series:
    """A family's mean of one value per run."""
    chosen = runs.model.map(family) == name
    return values.mask(runs.diverged)[chosen].groupby(runs.seed[chosen]).mean()


def transformer_gap(runs: pd.DataFrame, values: pd.Series) -> pd.Series:
    mlp, gru, transformer = (of_family(runs, values, name) for name in GRADIENT)
    return minus(transformer, average(mlp, gru))


def esn_gap(e: Evidence) -> pd.Series:
    """The ESN has no relatives, so it is set against the other pairs that cross families."""
    crossing = average(*(between(e.pairs, a, b) for a, b in combinations(GRADIENT, 2)))
    return minus(average(*(between(e.pairs, "esn", name) for name in GRADIENT)), crossing)


def per_run(e: Evidence, measure: Callable[[pd.DataFrame], float]) -> pd.Series:
    """A measure of each run's epochs."""
    logs = dict(list(e.history.groupby(["model", "seed"])))
    return pd.Series([measure(logs[r.model, r.seed]) for r in e.runs.itertuples()], e.runs.index, float)


def departure(log: pd.DataFrame) -> float:
    return (log.alignment_true - log.alignment_true.iloc[0]).abs().max()


def error_correlation(table: pd.DataFrame, error: str = "test_mse") -> float:
    """Spearman's, between alignment with the true system and error, over three rows or more."""
    return table[["alignment_true", error]].corr("spearman", min_periods=3).iloc[0, 1]


def across_models(e: Evidence) -> pd.Series:
    seeds = e.runs.groupby("seed") if e.runs.model.nunique() >= 3 else []
    return pd.Series({seed: error_correlation(g[~g.diverged]) for seed, g in seeds}, dtype=float)


def within_models(e: Evidence) -> pd.Series:
    iterative = e.runs.model != "esn"
    return per_run(e, error_correlation).mask(e.runs.diverged)[iterative].groupby(e.runs.seed[iterative]).mean()


def variability(e: Evidence) -> pd.Series:
    """A spread is not a mean, so each seed gets its jackknife pseudo-value. That takes three seeds."""
    values = e.runs.assign(value=e.runs.alignment_true.mask(e.runs.diverged))
    table = values.pivot(index="seed", columns="model", values="value")
    kinds = table.columns.map(family)
    own, others = kinds == "transformer", kinds.isin(["mlp", "gru"])
    if not (own.any() and others.any()):
        return pd.Series(dtype=float)

    def log_ratio(rows: pd.DataFrame) -> float:
        a, b = rows.var()[own].mean(), rows.var()[others].mean()
        return np.log2(a / b) / 2 if a > 0 and b > 0 else np.nan

    table = table[table.loc[:, own].notna().any(axis=1) & table.loc[:, others].notna().any(axis=1)]
    S, whole = len(table), log_ratio(table)
    pseudo = pd.Series({seed: S * whole - (S - 1) * log_ratio(table.drop(seed)) for seed in table.index})
    return pseudo if S >= 3 and pseudo.notna().all() else pd.Series([whole])


# %% [markdown]
# A claim with two parts holds if both do, and does not hold if either does not. Where the paper compares
# ("lower", "increases"), any difference in its direction counts. Where it uses an adjective, the number is
# ours: 0.8 for "well aligned", 0.1 for "stable", a factor of two for "competitive", and 0.05 for "stabilize"
# and "near zero".


# %%
@dataclass(frozen=True)
class Part:
    statistic: str
    values: Callable[[Evidence], pd.Series]
    above: float = -np.inf
    below: float = np.inf
    applies: Callable[[str], bool] = lambda system: True

    @property
    def rule(self) -> str:
        limits = {"above": self.above, "below": self.below}
        return " and ".join(f"{word} {limit:g}" for word, limit in limits.items() if np.isfinite(limit))


LOWER = Part(
    "alignment with the true system, transformers minus MLPs and RNNs",
    lambda e: transformer_gap(e.runs, e.runs.alignment_true),
    below=0,
)
CLAIMS = {
    "mlps_cluster": (
        "MLPs form a cluster",
        Part(
            "MLP-MLP minus MLP-other alignment",
            lambda e: minus(between(e.pairs, "mlp", "mlp"), between(e.pairs, "mlp", "gru", "transformer", "esn")),
            above=0,
        ),
    ),
    "rnns_align": (
        "RNNs align well, but less on the logistic map",
        Part(
            "RNN-RNN alignment",
            lambda e: between(e.pairs, "gru", "gru"),
            above=0.8,
            applies=lambda system: system != "logistic_map",
        ),
        Part(
            "RNN-RNN alignment, here minus on the other systems",
            lambda e: minus(between(e.pairs, "gru", "gru"), between(e.elsewhere, "gru", "gru")),
            below=0,
            applies=lambda system: system == "logistic_map",
        ),
    ),
    "esn_aligns_less": (
        "The ESN aligns less on Lorenz, the pendulum and the skew product",
        Part(
            "ESN-other minus other cross-family alignment",
            esn_gap,
            below=0,
            applies=lambda system: system in ("lorenz", "double_pendulum", CHAOTIC, "skew_product"),
        ),
    ),
    "transformers_least": (
        "Transformers align least with other families",
        Part(
            "transformer-MLP minus RNN-MLP alignment",
            lambda e: minus(between(e.pairs, "transformer", "mlp"), between(e.pairs, "gru", "mlp")),
            below=0,
        ),
        Part(
            "transformer-RNN minus MLP-RNN alignment",
            lambda e: minus(between(e.pairs, "transformer", "gru"), between(e.pairs, "gru", "mlp")),
            below=0,
        ),
    ),
    "rnns_start_high": (
        "RNNs start better aligned with the true system than MLPs",
        Part(
            "untrained alignment with the true system, RNNs minus MLPs",
            lambda e: minus(*(of_family(e.runs, e.runs.alignment_untrained, name) for name in ("gru", "mlp"))),
            above=0,
        ),
    ),
    "rnns_stay": (
        "RNN alignment is stable through training",
        Part(
            "largest departure of an RNN's alignment from epoch 0",
            lambda e: of_family(e.runs, per_run(e, departure), "gru"),
            below=0.1,
        ),
    ),
    "mlps_rise": (
        "MLP alignment rises in training",
        Part(
            "MLP alignment with the true system, trained minus untrained",
            lambda e: of_family(e.runs, e.runs.alignment_true - e.runs.alignment_untrained, "mlp"),
            above=0,
        ),
    ),
    "transformers_lower": ("Transformers align less with the true system", LOWER),
    "transformers_vary": (
        "Transformer alignment varies more between seeds",
        Part("log2 of the spread over seeds, transformers over MLPs and RNNs", variability, above=0),
    ),
    "error_across": (
        "Across architectures, higher alignment goes with lower error",
        Part("rank correlation of alignment and test error over models", across_models, below=0),
    ),
    "error_within": (
        "Within an architecture, higher alignment goes with lower error",
        Part("rank correlation of alignment and test error over epochs", within_models, below=0),
    ),
    "transformers_accurate": (
        "Transformers are accurate despite lower alignment",
        Part(
            "log2 of the test error, transformers over MLPs and RNNs",
            lambda e: transformer_gap(e.runs, np.log2(e.runs.test_mse.clip(1e-30))),
            below=1,
        ),
        LOWER,
    ),
    "relative_better": (
        "Relative embeddings agree better than absolute ones",
        Part(
            "matching, relative minus absolute",
            lambda e: (e.pairs.relative - e.pairs.absolute).groupby(e.pairs.seed).mean(),
            above=0,
        ),
    ),
    "anchors_settle": (
        "Estimates settle from 16 anchors on",
        Part("drift from 16 anchors on", lambda e: e.pairs.groupby("seed").drift.mean(), below=0.05),
    ),
    "disjoint_zero": (
        "Disjoint anchors give an alignment near zero",
        Part("alignment with disjoint anchors", lambda e: e.pairs.groupby("seed").disjoint.mean(), -0.05, 0.05),
    ),
}


def judge(pairs: pd.DataFrame, runs: pd.DataFrame, history: pd.DataFrame, claims: dict) -> pd.DataFrame:
    """A row for each part of each claim, on each system where it applies and its models were run."""
    paper, rows = [system for system in plots.SYSTEM_NAMES if system != CHAOTIC], []
    for (claim, (statement, *parts)), system in product(claims.items(), runs.system.unique()):
        here = (table[table.system == system] for table in (pairs, runs, history))
        e = Evidence(*here, pairs[pairs.system.isin(paper) & (pairs.system != system)])
        measured = [(part, part.values(e)) for part in parts if part.applies(system)]
        if all(len(values) for _, values in measured):
            for part, values in measured:
                estimate, low, high = seed_interval(values.dropna())
                verdict = decide(low, high, part.above, part.below)
                rows.append([claim, system, estimate, low, high, verdict, statement, part.statistic, part.rule])
    columns = ["claim", "system", "estimate", "low", "high", "verdict", "statement", "statistic", "rule"]
    return pd.DataFrame(rows, columns=columns)


def verdicts(parts: pd.DataFrame) -> pd.DataFrame:
    """A row per claim and system: the first part that fails, else the first undecided, else the first."""
    order = parts.verdict.map({FAILS: 0, UNDECIDED: 1, HOLDS: 2}).sort_values(kind="stable").index
    return parts.loc[order].drop_duplicates(["claim", "system"]).sort_index().reset_index(drop=True)


# %% [markdown]
# A small case: the first four claims on one system, from two seeds alone. With two seeds $t = 12.7$, so only
# a large and steady effect is decided.

# %%
few_runs = runs[(runs.system == focus) & (runs.seed < 2)]
few_pairs = pair_table(latents, few_runs, full=False).assign(system=focus)
shown = ["claim", "statistic", "rule", "estimate", "low", "high", "verdict"]
judge(few_pairs, few_runs, history, dict(list(CLAIMS.items())[:4]))[shown].round(2)

# %% [markdown]
# ## The verdicts
#
# The paper calls its pendulum chaotic, but releases it within ±20°, where the motion is regular. Both
# readings are judged. Unless the main grid has the chaotic pendulum, it is trained here, with every model and
# seed and **the settings that were tuned for the pendulum as written**. The ESN is the exception: a read-out that
# suits regular motion can blow up in closed loop, so its trials are repeated and chosen on the new validation data.


# %%
def retune_esn(study: Study, data: Dataset) -> dict:
    trials = study.table("sweep").query("system == 'double_pendulum' and model == 'esn'")
    choices = trials[["k", "radius", "leak", "ridge"]].astype({"k": int}).to_dict("records")
    tried = study.train([study.job(data, "esn", 1000, **choice) for choice in choices], "ESN trials")
    return choices[np.argmin([run.summary()["val_mse"] for run in tried])]


def train_chaotic(study: Study, like: pd.DataFrame) -> tuple[Latents, pd.DataFrame, pd.DataFrame]:
    """The latents, runs and history of the runs `like`, repeated on the chaotic pendulum."""
    data, s = ra.load_system(CHAOTIC), study.settings
    tuned = {m: retune_esn(study, data) if m == "esn" else study.tuned("double_pendulum", m) for m in set(like.model)}
    jobs = [study.job(data, r.model, r.seed, **tuned[r.model]) for r in like.itertuples()]
    done = {(run.job.model, run.job.seed): run for run in study.train(jobs, "chaotic pendulum")}
    w = sample_windows(data.test, s.L, s.H, s.windows)
    latents = Latents(*(x.numpy() for x in (w.past, w.trial, w.time, draw_anchors(len(w.past), s.anchors), data.train)))
    latents.untrained = {name: run.untrained.numpy() for name, run in done.items()}
    latents.trained = {name: run.latents.numpy() for name, run in done.items() if not run.summary()["diverged"]}
    errors = {"persistence_mse": persistence_mse(w), "linear_mse": linear_mse(data, s.L, s.H, s.windows)}
    logs = [run.history.assign(system=CHAOTIC, model=model, seed=seed) for (model, seed), run in done.items()]
    return latents, pd.DataFrame([run.summary() | errors for run in done.values()]), pd.concat(logs)


if study.live:
    all_latents = {name: study.latents(name) for name in runs.system.unique()}
    all_runs, all_history = runs, history
    if "double_pendulum" in all_latents and CHAOTIC not in all_latents:
        all_latents[CHAOTIC], more_runs, more_history = train_chaotic(study, runs[runs.system == "double_pendulum"])
        all_runs = pd.concat([runs, more_runs], ignore_index=True)
        all_history = pd.concat([history, more_history], ignore_index=True)
    columns = ["system", "model", "seed", "diverged", "val_mse", "test_mse", "persistence_mse", "linear_mse"]
    study.save_table("chaotic_runs", all_runs[all_runs.system == CHAOTIC][columns])
    by_system = dict(list(all_runs.groupby("system", sort=False)))
    with one_thread():
        tables = [pair_table(all_latents[name], own).assign(system=name) for name, own in by_system.items()]
    pairs = pd.concat(tables, ignore_index=True)
    study.save_table("claim_parts", parts := judge(pairs, all_runs, all_history, CLAIMS))
    study.save_table("claims", verdicts(parts))
    matched = pairs.groupby(["system", "seed"], sort=False)[["relative", "absolute", "rotated"]].mean()
    study.save_table("matching", matched.reset_index())

claims = study.table("claims")
if not {"double_pendulum", CHAOTIC} & set(runs.system):
    print("The chaotic pendulum is skipped: it takes its settings from double_pendulum, which was not run.")
chaotic = study.table("chaotic_runs")
print(
    f"{chaotic.diverged.sum()} of {len(chaotic)} runs on the chaotic pendulum diverged",
    *chaotic.model[chaotic.diverged.astype(bool)].unique(),
)
counts = pd.crosstab(claims.claim, claims.verdict)
counts.reindex(index=claims.claim.unique(), columns=[HOLDS, FAILS, UNDECIDED], fill_value=0)


# %% tags=["figure"]
def draw_claims(claims: pd.DataFrame) -> plt.Figure:
    fills = {"holds": "#a6d3ee", "does not hold": "#f5b97f", "undecided": "#ececec"}
    statements = list(claims.statement.unique())
    order = [*plots.SYSTEM_NAMES, *claims.system]
    systems = sorted(claims.system.unique(), key=order.index)
    fig, ax = plt.subplots(figsize=(max(6, 2.6 + 0.9 * len(systems)), 0.9 + 0.44 * len(statements)))
    for row in claims.itertuples():
        x, y, half = systems.index(row.system), statements.index(row.statement), (row.high - row.low) / 2
        ax.add_patch(plt.Rectangle((x - 0.48, y - 0.46), 0.96, 0.92, color=fills[row.verdict], lw=0))
        digits = 3 if half < 0.05 else 2
        number = f"{row.estimate:z.{digits}f}" + (f" ± {half:.{digits}f}" if np.isfinite(half) else "")
        ax.text(x, y - 0.17, row.verdict, ha="center", va="center", fontsize=8)
        ax.text(x, y + 0.2, number if pd.notna(row.estimate) else "", ha="center", va="center", fontsize=7)
    ax.set_xticks(range(len(systems)), [textwrap.fill(plots.label(name), 12) for name in systems])
    ax.set_yticks(range(len(statements)), [textwrap.fill(text, 38) for text in statements])
    ax.set(xlim=(-0.5, max(len(systems), 1) - 0.5), ylim=(max(len(statements), 1) - 0.5, -0.5))
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    return fig


claims = study.table("claims")
note = "the deciding statistic with its 95% interval over seeds · blank: not claimed, or not run"
if failed := study.table("chaotic_runs").diverged.sum():
    note += f" · diverged runs on the chaotic pendulum: {failed}"
study.save_figure(draw_claims(claims), "claims", claims, note)

# %% [markdown]
# With one channel, as in the logistic map, the cosine between true states is only a sign, so alignment with
# the true system says little there.
#
# "Undecided" means that these seeds cannot tell, and a verdict speaks of this implementation and this
# training budget. The intervals are not corrected for the number of rows. Here is every part on one system:

# %%
parts = study.table("claim_parts")
parts[parts.system == focus][shown].reset_index(drop=True).round(3)

# %% [markdown]
# Two further results have no verdict. The first is the matching score of absolute latents after a fitted
# rotation. The second is the paper's Figure 2b, the link between alignment and error over the tuning trials
# of each architecture: all trials share one seed, so there is no interval over seeds, and `error_within` uses
# epochs instead.

# %%
sweep = study.table("sweep")
trials = sweep[~sweep.diverged].groupby(["system", "model"], sort=False)
signs = pd.DataFrame([(name, error_correlation(g, "val_mse")) for (name, _), g in trials], columns=["system", "rho"])
for name, rho in signs.dropna().groupby("system", sort=False).rho:
    print(f"{name}: better aligned trials have lower error in {(rho < 0).sum()} of {len(rho)} architectures")
study.table("matching").groupby("system", sort=False)[["relative", "absolute", "rotated"]].mean().round(3)

# %% [markdown]
# ## Controls
#
# A score means little alone. Alignment with the true system is set beside that of the **untrained network**
# and of the **raw window**; alignment with other models beside the **ceiling**, which is the same model under
# other seeds; and the error beside **persistence** and a **linear forecast**.
#
# A low alignment can mean that the state is lost, or only that it is laid out differently. A **ridge probe**
# tells these apart: $\hat x_t = W z + b$, scored by $R^2$ on trajectories that it was not fitted on (on
# consecutive blocks, if there are fewer than five). Its penalty is fixed, so that the test windows select
# nothing.


# %%
def probe(z: np.ndarray, true: np.ndarray, trial: np.ndarray, penalty: float = 1e-4) -> float:
    """R² of the true state from the latent, cross-validated over five folds."""
    names, codes = np.unique(trial, return_inverse=True)
    folds = codes % 5 if len(names) >= 5 else 5 * np.arange(len(z)) // len(z)
    z, predicted = zscore(torch.as_tensor(z).double()).numpy(), np.empty(true.shape)
    for held in (folds == fold for fold in np.unique(folds)):
        centre, y = z[~held].mean(0), true[~held]
        x = z[~held] - centre
        W = np.linalg.solve(x.T @ x + penalty * len(x) * np.eye(x.shape[1]), x.T @ y)
        predicted[held] = (z[held] - centre) @ W + y.mean(0)
    return r_squared(predicted, true)


for name, z in {"sheared": cloud @ (np.eye(3) + 3), "one axis lost": cloud[:, :2]}.items():
    score, r2 = ra.alignment_score(z, cloud, np.arange(20)), probe(z, cloud, np.arange(200) // 10)
    print(f"{name}: alignment {score:.2f}, probe {r2:.2f}")


# %%
def control_table(latents: Latents, runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each run on one system that did not diverge."""
    kept = runs[[(r.model, r.seed) in latents.trained for r in runs.itertuples()]]
    spaces = [latents.trained[r.model, r.seed] for r in kept.itertuples()]
    raw = latents.past.reshape(len(latents.past), -1)
    scores = alignments([latents.true, raw, *spaces], latents.anchors)
    same_model, same_seed = (kept[c].to_numpy()[:, None] == kept[c].to_numpy() for c in ("model", "seed"))
    among = pd.DataFrame(scores[2:, 2:], kept.index)
    columns = "system model seed alignment_true alignment_untrained test_mse persistence_mse linear_mse"
    return kept[columns.split()].assign(
        alignment_raw=scores[0, 1],
        alignment_others=among.where(same_seed & ~same_model).mean(axis=1),
        ceiling=among.where(same_model & ~same_seed).mean(axis=1),
        probe=[probe(z, latents.true, latents.trial) for z in spaces],
    )


def rounded(table: pd.DataFrame) -> pd.DataFrame:
    """Errors span many decades, so they are shown in powers of ten."""
    errors = table.filter(like="_mse").map("{:.1e}".format, na_action="ignore")
    return table.round(3).assign(**errors)


if study.live:
    with one_thread():
        study.save_table("controls", pd.concat(control_table(all_latents[n], own) for n, own in by_system.items()))

controls = study.table("controls")
print(f"{len(controls)} runs that did not diverge, of which")
print(f"  {(controls.alignment_true > controls.alignment_untrained).sum()} align better than before training")
print(f"  {(controls.alignment_true > controls.alignment_raw).sum()} align better than the raw window")
print(f"  {(controls.probe > 0.99).sum()} give the probe an R² above 0.99")
print(f"  {(controls.test_mse < controls.persistence_mse).sum()} beat persistence")
print(f"  {(controls.test_mse < controls.linear_mse).sum()} beat the linear forecast. The means on {focus}:")
means = controls[controls.system == focus].drop(columns=["system", "seed", "profile"])
rounded(means.groupby("model", sort=False).mean())


# %% tags=["figure"]
def draw_controls(controls: pd.DataFrame) -> plt.Figure:
    systems, models = controls.system.unique(), list(controls.model.unique())
    columns = {  # title: the score, its control per model, its controls per system
        "alignment: true system": ("alignment_true", "alignment_untrained", ["alignment_raw"]),
        "alignment: other models": ("alignment_others", "ceiling", []),
        "probe: 1 − R²": ("unexplained", None, []),
        "test MSE": ("test_mse", None, ["persistence_mse", "linear_mse"]),
    }
    styles = {
        "alignment_untrained": {"label": "untrained", "marker": "x", "ls": "", "color": "0.2", "mew": 1},
        "ceiling": {"label": "ceiling", "marker": "_", "ls": "", "color": "0.2", "ms": 9, "mew": 1.3},
        "alignment_raw": {"label": "raw window", "ls": "-.", "color": "0.45"},
        "persistence_mse": {"label": "persistence", "ls": ":", "color": "0.2"},
        "linear_mse": {"label": "linear forecast", "ls": "--", "color": "0.45"},
    }
    fig, axes = plots.panels(4 * len(systems), 4, size=(2.3, 1.25 if len(systems) > 2 else 2))
    for ax, (system, (title, (score, own, shared))) in zip(axes, product(systems, columns.items()), strict=True):
        rows = controls[controls.system == system].assign(unexplained=lambda t: (1 - t.probe).clip(1e-6))
        for model, group in rows.groupby("model"):
            x = models.index(model)
            ax.plot([x] * len(group), group[score], plots.marker(model), color=plots.colour(model), ms=4)
            if own:
                ax.plot(x, group[own].mean(), **styles[own])
        for name in shared:
            ax.axhline(rows[name].mean(), **styles[name])
        ax.set(xticks=[], xlim=(-0.7, len(models) - 0.3), yscale="linear" if own else "log")
        ax.set(title=title * (system == systems[0]), ylabel=plots.label(system) * (score == "alignment_true"))
    fig.align_ylabels()
    plots.model_legend(fig, models, [Line2D([], [], **style) for style in styles.values()])
    return fig


controls = study.table("controls")
study.save_figure(draw_controls(controls), "controls", controls, "a point per seed; controls are means")

# %% [markdown]
# ## Three choices of protocol
#
# ### Teacher forcing
#
# Every model of this study forecasts freely. In the authors' public code, which accompanies a longer version
# of the paper, a transformer's decoder is given the true previous state at each step of the horizon, also at
# test time:
#
# $$\hat x_{t+h} = \psi(z, x_t, \dots, x_{t+h-1}) \quad\text{in place of}\quad \hat x_{t+h} = \psi(z).$$
#
# To measure what that changes, the study's transformer gets one more input. It starts from the same weights,
# and has the same tuned settings, batches and budget. Its best epoch is chosen by its own, forced, validation
# error. It is then scored both ways: with the true previous states, and fed its own forecasts.


# %%
class Forced(torch.nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.base, self.feed, self.H = MODELS["transformer"](c), torch.nn.Linear(c.d, c.width), c.H

    def next_states(self, z: Tensor, previous: Tensor) -> Tensor:  # (B, k), (B, h, d) -> (B, h, d)
        net = self.base.propagator
        x = net.embed(z)[:, None] + net.position[: previous.shape[1]] + self.feed(previous)
        for block in net.blocks:
            x = block(x)
        return self.base.decoder(net.project(x))

    def forced(self, past: Tensor, future: Tensor) -> tuple[Tensor, Tensor]:  # the forecast and the latent
        z = self.base.encode(past)
        return self.next_states(self.base.dropout(z), torch.cat([past[:, -1:], future[:, :-1]], 1)), z

    def forward(self, past: Tensor) -> Tensor:  # fed its own forecasts
        z, states = self.base.encode(past), past[:, -1:]
        for _ in range(self.H):
            states = torch.cat([states, self.next_states(z, states)[:, -1:]], 1)
        return states[:, 1:]


class ForcedTrainer(Trainer):
    def update(self) -> None:
        x, L = self.rows[self.batch[:, None] + self.offsets], self.job.config.L
        self.adam.zero_grad()
        loss = mse_loss(self.model.forced(x[:, :L], x[:, L:])[0], x[:, L:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.adam.step()
        self.loss_sum += loss.detach()

    @torch.no_grad()
    def evaluate(self) -> tuple[Tensor, Tensor]:
        model, errors = self.model.eval(), []
        for past, future in (self.val, self.test):
            chunks = map(model.forced, past.split(128), future.split(128))
            forecast, z = map(torch.cat, zip(*chunks, strict=True))
            errors.append(mse_loss(forecast, future))
        model.train()
        alignment = row_cosine(embed(z.double(), self.anchors), self.truth).mean().float()
        return torch.stack([self.loss_sum / self.job.steps_per_epoch, *errors, alignment]), z


def train_forced(job: Job, folder: Any = None, device: str = "cpu") -> Run:
    """The teacher-forced twin of a transformer's job. A finished run is kept in `folder`, if given."""
    job = replace(job, builder=Forced)
    key = fingerprint([store.job_keys([job], device), ForcedTrainer])[:32]
    if folder is None or (state := store.load(folder, key)) is None:
        with one_thread():
            trainer = ForcedTrainer(job, device)
            while not trainer.done:
                trainer.advance()
        state = trainer.state()
        if folder is not None:
            store.save(folder, key, job, state)
    return Run(job, state)


@torch.no_grad()
def free_mse(run: Run) -> float:
    job, model = run.job, run.model()
    w = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
    return float(mse_loss(in_batches(model, w.past), w.future))


config = Config(d=3, L=8, H=20, k=16, width=16)
small = train_forced(Job(ra.load_system("lorenz"), "transformer", config, batch=16, max_epochs=3, windows=200))
print(
    "in a small case, the true states at least halve the error:",
    2 * small.summary()["test_mse"] < free_mse(small),
)

# %% [markdown]
# ### The ESN's latent, and the pendulum
#
# This study takes the reservoir's last state as the ESN's latent, like the last step of the GRUs and
# transformers. The authors' code takes its average over the window, $\bar r = \frac1L \sum_i r_i$. The
# reservoir and the forecast are the same either way, so any difference belongs to the measurement. The third
# experiment sets the two pendulums side by side; their verdicts are in the figure above.


# %%
def time_average(job: Job, past: np.ndarray) -> np.ndarray:
    esn = build(job.model, job.builder, job.config, job.seed)
    return torch.cat([esn.states(chunk).mean(1) for chunk in torch.as_tensor(past).split(128)]).numpy()


def geometry(z: Any, latents: Latents, model: str, seed: int) -> dict[str, float]:
    """How a latent that stands in for `model` aligns with the true system, and with the other families."""
    others = [x for m, x in of_seed(latents.trained, seed).items() if family(m) != family(model)]
    _, true, *rest = alignments([z, latents.true, *others], latents.anchors)[0]
    return {"alignment_true": true, "alignment_families": np.mean(rest) if rest else np.nan}


def forcing_rows(study: Study, data: Dataset, latents: Latents, runs: pd.DataFrame) -> Iterable[list]:
    device = study.settings.device if torch.cuda.is_available() else "cpu"  # the GPUs may be a cluster's
    for r in runs[runs.model == "transformer"].itertuples():
        if not r.diverged:
            measures = geometry(latents.trained[r.model, r.seed], latents, r.model, r.seed)
            yield ["trained freely", "forecasts freely", r.seed, measures | {"test_mse": r.test_mse}]
        job = study.job(data, r.model, r.seed, **study.tuned(r.system, r.model))
        run = train_forced(job, study.source.root / "store", device)
        if not (summary := run.summary())["diverged"]:
            measures = geometry(run.latents, latents, r.model, r.seed)
            yield ["teacher-forced", "forecasts freely", r.seed, measures | {"test_mse": free_mse(run)}]
            yield ["teacher-forced", "given the true states", r.seed, {"test_mse": summary["test_mse"]}]


def esn_rows(study: Study, system: str, latents: Latents, tuned_on: str) -> Iterable[list]:
    for (model, seed), last in latents.trained.items():
        if model == "esn":
            data = study.data[tuned_on]  # gives the number of channels, which both pendulums share
            mean = time_average(study.job(data, model, seed, **study.tuned(tuned_on, model)), latents.past)
            for condition, z in {"last state": last, "time average": mean}.items():
                r2 = probe(z, latents.true, latents.trial)
                yield [system, condition, seed, geometry(z, latents, model, seed) | {"probe": r2}]


def pendulum_rows(condition: str, latents: Latents, runs: pd.DataFrame) -> Iterable[list]:
    for r in runs[~runs.diverged].itertuples():
        measures = geometry(latents.trained[r.model, r.seed], latents, r.model, r.seed)
        yield [r.model, condition, r.seed, measures | {"test_mse": r.test_mse}]


if study.live:
    found = {"forcing": [], "esn": [], "pendulum": []}
    with one_thread():
        found["forcing"] += forcing_rows(study, study.data[focus], all_latents[focus], by_system[focus])
        for name, own in all_latents.items():
            found["esn"] += esn_rows(study, name, own, name if name in set(runs.system) else "double_pendulum")
        for name, condition in {"double_pendulum": "as written", CHAOTIC: "chaotic"}.items():
            if name in all_latents:
                found["pendulum"] += pendulum_rows(condition, all_latents[name], by_system[name])
    keys = ["experiment", "case", "condition", "seed"]
    rows = [dict(zip(keys, [name, *key], strict=True)) | row for name in found for *key, row in found[name]]
    measures = ["test_mse", "probe", "alignment_true", "alignment_families"]
    study.save_table("protocol", pd.DataFrame(rows, columns=keys + measures))

protocol = study.table("protocol").drop(columns="profile")
for name in sorted({"forcing", "esn", "pendulum"} - set(protocol.experiment)):
    print(f"no {name} experiment: its model or system was not run, or diverged")
print(f"Means over seeds, and the number of runs that did not diverge. Teacher forcing is on {focus}.")
groups = protocol[protocol.experiment != "pendulum"].groupby(["experiment", "case", "condition"], sort=False)
rounded(groups.mean().drop(columns="seed").assign(runs=groups.size()))


# %% tags=["figure"]
def draw_protocol(protocol: pd.DataFrame) -> plt.Figure:
    titles = {"forcing": "Teacher forcing", "esn": "The ESN's latent", "pendulum": "The pendulum"}
    labels = {"test_mse": "test MSE", "probe": "probe R²", "alignment_true": "alignment with the true system"}
    labels["alignment_families"] = "alignment with other families"
    experiments = dict(list(protocol.groupby("experiment", sort=False)))
    heights = [1 + 0.22 * rows.case.nunique() for rows in experiments.values()] or [1]
    fig = plt.figure(figsize=(9, sum(heights) + 0.2))
    strips = fig.subfigures(len(heights), 1, height_ratios=heights, squeeze=False).flat
    for strip, (name, rows) in zip(strips, experiments.items(), strict=False):
        cases, axes = list(rows.case.unique()), strip.subplots(1, 3, sharey=True)
        measures = ["probe" if name == "esn" else "test_mse", "alignment_true", "alignment_families"]
        for ax, measure in zip(axes, measures, strict=True):
            for i, (condition, own) in enumerate(rows.groupby("condition", sort=False)):
                y = own.case.map(cases.index) + 0.3 * i - 0.15
                ax.plot(own[measure], y, "os"[i], color=f"C{i}", ms=4, alpha=0.7, label=condition)
            ax.set(xlabel=labels[measure], xscale="log" if measure == "test_mse" else "linear")
            ax.set_yticks(range(len(cases)), [plots.label(str(case)) for case in cases])
            ax.set_ylim(len(cases) - 0.5, -0.5)
            if measure == "test_mse":  # whole decades, so that the axis has labels
                low, high = np.log10(ax.get_xlim())
                ax.set_xlim(10 ** np.floor(low), 10 ** np.ceil(high))
            ax.tick_params(which="minor", labelbottom=False)
            ax.grid(axis="y", color="0.92")
        axes[0].set_title(titles[name], loc="left")
        axes[2].legend(
            loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0, handletextpad=0
        ).set_in_layout(False)
    return fig


protocol = study.table("protocol")
study.save_figure(draw_protocol(protocol), "protocol", protocol, "a point per seed")

# %% [markdown]
# ## Does the metric matter?
#
# Each of the six metrics of `compare` ranks the pairs of models. Two metrics *agree* as far as their rankings
# correlate under the same seed. A metric is *steady* as far as its own rankings correlate between seeds,
# which does not depend on its scale.


# %%
def metric_scores(latents: Latents) -> pd.DataFrame:
    """The columns a, b, metric, score and seed. A constant latent has no geometry to score."""
    tables = [pd.DataFrame(columns=["a", "b", "metric", "score", "seed"])]
    for seed in sorted({seed for _, seed in latents.trained}):
        spaces = {m: z for m, z in sorted(of_seed(latents.trained, seed).items()) if np.ptp(z, axis=0).any()}
        if len(spaces) > 2 and len(latents.past) >= 10:
            tables.append(point_scores(spaces, anchors=max(2, len(latents.anchors))).assign(seed=seed))
    return pd.concat(tables[1:] or tables)


def metric_agreement(scores: pd.DataFrame) -> pd.DataFrame:
    """Mean rank correlations over the pairs of models: between two metrics, or one metric's between seeds."""
    wide = scores.pivot(index=["a", "b"], columns=["metric", "seed"], values="score")
    rho, seeds, rows = wide.corr("spearman", min_periods=3), scores.seed.unique(), []
    for a, b in product(scores.metric.unique(), repeat=2):
        which = combinations(seeds, 2) if a == b else zip(seeds, seeds, strict=True)
        rows.append([a, b, pd.Series([rho.loc[(a, i), (b, j)] for i, j in which], dtype=float).mean()])
    return pd.DataFrame(rows, columns=["a", "b", "correlation"])


if study.live:
    tables = [metric_agreement(metric_scores(own)).assign(system=name) for name, own in all_latents.items()]
    study.save_table("metrics", pd.concat([table for table in tables if len(table)] or tables))

metrics = study.table("metrics").dropna()
agreement = metrics[metrics.a < metrics.b].groupby(["a", "b"]).correlation.mean()
steadiness = metrics[metrics.a == metrics.b].groupby("a").correlation.mean()
if len(agreement):
    print(f"most alike: {' and '.join(agreement.idxmax())} ({agreement.max():.2f})")
    print(f"least alike: {' and '.join(agreement.idxmin())} ({agreement.min():.2f})")
if len(steadiness):
    print(f"steadiest: {steadiness.idxmax()} ({steadiness.max():.2f})")
    print(f"least steady: {steadiness.idxmin()} ({steadiness.min():.2f})")
else:
    print("steadiness needs three models and two seeds")


# %% tags=["figure"]
def draw_metrics(metrics: pd.DataFrame) -> plt.Figure:
    fig, axes = plt.subplots(1, 2, figsize=(9, 3.4))
    tables = {
        "Agreement between metrics, mean over systems": (metrics[metrics.a != metrics.b], "b", METRICS),
        "Steadiness between seeds": (metrics[metrics.a == metrics.b], "system", metrics.system.unique()),
    }
    for ax, (title, (rows, index, names)) in zip(axes, tables.items(), strict=True):
        if rows.correlation.notna().any():
            table = rows.pivot_table("correlation", index, "a").reindex(index=names, columns=METRICS)
            style = {"cmap": "RdBu", "vmin": -1, "vmax": 1, "annot": True, "fmt": ".2f", "cbar": False}
            sns.heatmap(table.rename(index=plots.label), ax=ax, **style)
            ax.tick_params(length=0, rotation=0)
        else:
            ax.text(0.5, 0.5, "too few models or seeds", ha="center")
            ax.set_axis_off()
        ax.set(title=title, xlabel="", ylabel="")
    return fig


metrics = study.table("metrics")
study.save_figure(draw_metrics(metrics), "metrics", metrics, "rank correlations over pairs of models")

# %% [markdown]
# ## Can `compare` be trusted?
#
# The verdicts above rest on seeds. With a single pair of spaces there are none, and `compare` draws its
# interval and its p-value from the trajectories. They can be checked where the truth is known. Space $a$ is
# autocorrelated noise,
#
# $$a_t = 0.8\,a_{t-1} + 0.6\,\varepsilon_t ,$$
#
# and $b$ is either independent noise of that kind, or a linear map of $a$ plus such noise. At most 8% of
# independent pairs should have $p < 0.05$, at least 95% of copies should, and at least 88% of the 95%
# intervals should cover the large-sample value. The small case shows why the null matters: shuffling rows
# ignores their order in time.

# %%
ROWS, ANCHORS = 200, 16
MIX = np.random.default_rng(0).normal(size=(5, 8)) / 5**0.5


def two_spaces(seed: int, G: int, T: int, copy: bool) -> dict[str, np.ndarray]:
    """G stationary trajectories of T steps, end to end."""
    shocks = np.random.default_rng([seed, G, copy]).normal(size=(G, T + 30, 13))
    a, noise = np.split(lfilter([0.6], [1, -0.8], shocks, axis=1)[:, 30:].reshape(G * T, -1), [5], axis=1)
    return {"a": a, "b": a @ MIX + 0.5 * noise if copy else noise}


def calibrate(trials: int) -> pd.DataFrame:
    """How often p < 0.05, and how often the interval covers the large-sample value, for each metric."""
    samples = [two_spaces(seed, 5000, 1, True) for seed in range(1 + trials // 15)]
    large = pd.concat(point_scores(x, anchors=ANCHORS, seed=i) for i, x in enumerate(samples))
    tables = []
    for G, copy, seed in product((20, 1), (False, True), range(trials)):
        options = {
            "groups": np.arange(ROWS) // (ROWS // G),
            "anchors": ANCHORS,
            "resamples": 99,
            "seed": seed,
        }
        t = ra.compare(two_spaces(seed, G, ROWS // G, copy), **options).table
        value = t.metric.map(large.groupby("metric").score.mean()) if copy else (t.metric == "top1") / ANCHORS
        t = t.assign(significant=t.p_value < 0.05, covered=value.between(t.low, t.high))
        tables.append(t.assign(trajectories=G, spaces="copy" if copy else "independent"))
    groups = pd.concat(tables).groupby(["spaces", "trajectories", "metric"], sort=False)
    return groups[["significant", "covered", "score"]].mean().assign(trials=trials).reset_index()


for null, labels in {"rows shuffled": np.arange(ROWS), "the series shifted": None}.items():
    results = [ra.compare(two_spaces(i, 1, ROWS, False), groups=labels, metrics="cka") for i in range(20)]
    print(f"{null}: {sum(r.table.p_value.item() < 0.05 for r in results)} of 20 independent pairs have p < 0.05")

# %%
if study.live:
    study.save_table("calibration", calibrate(4 if study.profile == "smoke" else 400))

calibration = study.table("calibration")
false, true = (calibration.significant[calibration.spaces == kind] for kind in ("independent", "copy"))
print(f"Spaces of {ROWS} rows, as 20 trajectories or one series, with {ANCHORS} anchors.")
remark = " (too few to judge by)" if calibration.trials[0] < 100 else ""
print(f"The worst metric and scenario, over {calibration.trials[0]} trials each{remark}:")
print(f"  false alarms {false.max():.1%}; at most 8%: {false.max() <= 0.08}")
print(f"  copies detected {true.min():.1%}; at least 95%: {true.min() >= 0.95}")
print(f"  coverage {calibration.covered.min():.1%}; at least 88%: {calibration.covered.min() >= 0.88}")


# %% tags=["figure"]
def draw_calibration(calibration: pd.DataFrame) -> plt.Figure:
    fig, axes = plots.panels(4, 4, size=(2.3, 2.2), sharey=True)
    panels = product([("significant", "p < 0.05"), ("covered", "interval covers")], ["independent", "copy"])
    for ax, ((column, title), kind), target in zip(axes, panels, [8, 95, 88, 88], strict=True):
        for i, (G, rows) in enumerate(calibration[calibration.spaces == kind].groupby("trajectories")):
            y, label = (
                rows.metric.map(METRICS.index) + 0.3 * i - 0.15,
                "one series" if G == 1 else f"{G} trajectories",
            )
            ax.plot(100 * rows[column], y, "os"[i], color=f"C{i}", label=label)
        ax.axvline(target, color="0.3", ls=":", label="limit")
        ax.set(title=f"{kind}:\n{title}", xlabel="% of trials", ylim=(len(METRICS) - 0.5, -0.5))
        ax.set_yticks(range(len(METRICS)), METRICS)
        ax.margins(x=0.15)
    axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return fig


calibration = study.table("calibration")
note = f"{calibration.profile[0]} profile · simulated spaces, {calibration.trials[0]} trials per scenario"
study.save_figure(draw_calibration(calibration), "calibration", None, note)

# %% [markdown]
# ## Your turn: a claim of your own
#
# A claim is a statement and one or more parts. This one asks whether the propagator shapes the latent space:
# across families, do two Koopman models, or two ODE models, align better than other pairs? Add it to `CLAIMS`
# and run with a profile to judge it on every system and seed. Write the rule down before you look.


# %%
def propagator_gap(e: Evidence) -> pd.Series:
    crossing = e.pairs[e.pairs.a.map(family) != e.pairs.b.map(family)]
    kinds = [crossing[side].map(lambda model: model.split("_")[0]) for side in "ab"]
    same = kinds[0] == kinds[1]
    return minus(*(crossing[chosen].groupby("seed").alignment.mean() for chosen in (same, ~same)))


mine = {"propagator": ("A shared propagator aligns", Part("same minus other propagator", propagator_gap, above=0))}
judge(few_pairs, few_runs, history, mine)[shown].round(2)
