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
# Each claim becomes a statistic and a rule, both fixed from the paper's wording before the full results were seen
# ([docs/claims.md](../docs/claims.md)). Four notebooks put the verdicts in context: [controls](08b_controls.ipynb),
# [protocol](08c_protocol.ipynb), [metrics](08d_metrics.ipynb) and [calibration](08e_calibration.ipynb).

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from torch import Tensor

import relalign as ra
from relalign.engine.workers import one_thread
from relalign.models import family
from relalign.relative import PAPER, Scorer, alignment, zscore
from relalign.study import Study, plots
from relalign.study.controls import seed_interval
from relalign.study.evidence import CHAOTIC, PENDULUM, all_systems
from relalign.study.latents import Latents

study = Study(profile, out, changes)
print(study)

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
# Two models with the same seed number form a pair; they share the order of their batches, but no initial weights.
# Besides their alignment, by [notebook 04](04_relative_embeddings.ipynb)'s method, the claims need two measures.
#
# **Relative against absolute.** Absolute latents differ in width and basis, so they get the treatment of the paper's
# Figure 1: each z-scored space is turned to its principal axes, the narrower is padded with zeros, and the anchors
# settle the sign of each axis. A stronger rival, about which the paper claims nothing, fits a whole rotation on the
# anchors. All are judged on one task: find a window of one model among those of the other. *Matching* is the share
# of wrong windows that are less similar than the right one: 1 is perfect, and 0.5 is chance. Anchors are not scored.


# %%
def matching(a: Tensor, b: Tensor) -> float:
    """Rows are the same windows in a common basis. Both directions count, and a tie counts half."""
    scores, N = alignment(a[:, None], b[:, None]), len(a)  # every window of a with every window of b
    right = scores.diagonal()
    return float(0.5 + ((right[:, None] - scores).sign() + (right - scores).sign()).sum() / (4 * N * (N - 1)))


def matchings(spaces: list[np.ndarray], scorer: Scorer, most: int = 250) -> list[dict[str, float]]:
    """For every pair of spaces, the matching of up to `most` windows under each description."""
    if len(others := np.setdiff1d(np.arange(len(spaces[0])), scorer.anchors)) < 2:
        return []
    rows, views, scores = others[:: -(-len(others) // most)], [], []
    for z in spaces:
        scaled = zscore(torch.as_tensor(z).double())
        principal = scaled @ torch.linalg.eigh(scaled.T @ scaled).eigenvectors.flip(1)
        views.append((scorer.embed(z)[rows], principal[rows], principal[scorer.anchors]))
    for (r1, x, x_anchors), (r2, y, y_anchors) in combinations(views, 2):
        U, _, Vh = torch.linalg.svd(cross := x_anchors.T @ y_anchors, full_matrices=False)
        signs = torch.eye(*cross.shape) * cross.sign()
        described = {"relative": (r1, r2), "absolute": (x @ signs, y), "rotated": (x @ U @ Vh, y)}
        scores.append({name: matching(*pair) for name, pair in described.items()})
    return scores


cloud, unrelated = np.split(np.random.default_rng(0).normal(size=(200, 8)), [3], axis=1)
spaces, paper = [cloud, np.tile(cloud, 2), unrelated], Scorer(PAPER, cloud[:, None], None, np.arange(20))
assert np.allclose(paper.matrix(spaces)[0], [ra.alignment_score(cloud, z, paper.anchors) for z in spaces])
pd.DataFrame(matchings(spaces, paper)[:2], ["a wider copy", "unrelated"]).round(1)

# %% [markdown]
# **Anchors.** As in [notebook 06](06_ablations.ipynb), each anchor's column is standardised and a score is the mean
# of 30 draws. The *drift* of a pair is the largest gap between that mean, at any $m$ from 16 to 128, and the score
# with every window as an anchor. The *disjoint* score gives the two models different anchors.


# %%
def anchor_effects(spaces: list[np.ndarray], scorer: Scorer, seed: int, draws: int = 30) -> dict[str, np.ndarray]:
    """The drift and the disjoint score between every two spaces."""
    N, rng = len(spaces[0]), np.random.default_rng(seed)
    every = torch.stack([scorer.embed(z, np.arange(N), standardize=True).float() for z in spaces])

    def described(anchors: np.ndarray) -> Tensor:  # (spaces, N, m)
        if scorer.method.similarity is PAPER.similarity:  # its columns do not depend on the other anchors
            return every.gather(2, torch.as_tensor(anchors).expand(len(spaces), N, -1))
        return torch.stack([scorer.embed(z, anchors, standardize=True).float() for z in spaces])

    orders, limit = [rng.permutation(N) for _ in range(draws)], alignment(every, every).numpy()
    counts, own = [m for m in (16, 32, 64, 80, 128) if 2 * m <= N], min(len(scorer.anchors), N // 2)
    means = [np.mean([alignment(r := described(o[:m]), r).numpy() for o in orders], 0) for m in counts]
    disjoint = np.mean([alignment(described(o[:own]), described(o[own : 2 * own])).numpy() for o in orders], 0)
    return {"drift": np.abs(means - limit).max(0) if means else limit * np.nan, "disjoint": disjoint}


def pair_table(latents: Latents, scorer: Scorer, runs: pd.DataFrame, full: bool = True) -> pd.DataFrame:
    """A row for each seed and pair of models on one system. A pair with a diverged run has no scores."""
    rows, measures = [], ["alignment", "relative", "absolute", "rotated", "drift", "disjoint"]
    for seed, models in runs.groupby("seed").model:
        kept, scores = [model for model in models if (model, seed) in latents.trained], {}
        if len(z := [latents.trained[model, seed] for model in kept]) > 1:
            matrices = {"alignment": scorer.matrix(z)} | (anchor_effects(z, scorer, seed) if full else {})
            upper = pd.DataFrame({name: matrix[np.triu_indices(len(z), 1)] for name, matrix in matrices.items()})
            measured = upper.join(pd.DataFrame(matchings(z, scorer) if full else []))
            scores = dict(zip(combinations(kept, 2), measured.to_dict("records"), strict=True))
        rows += [{"seed": seed, "a": a, "b": b} | scores.get((a, b), {}) for a, b in combinations(models, 2)]
    return pd.DataFrame(rows, columns=["seed", "a", "b", *measures]).astype(dict.fromkeys(measures, float))


# %% [markdown]
# ## The claims
#
# A claim is a statement and one or more parts. A part takes the evidence on one system and gives a value per seed:
# nothing if its models were not run, and NaN for a seed whose runs diverged. Where the paper compares ("lower"), any
# difference in its direction counts. Where it uses an adjective ("stable"), the number is ours. Its "RNNs" are the
# GRU family, and "the true system" is the method's reference.


# %%
@dataclass(frozen=True)
class Evidence:
    pairs: pd.DataFrame  # from pair_table
    runs: pd.DataFrame  # the final runs
    history: pd.DataFrame  # their epochs
    elsewhere: pd.DataFrame  # the pairs on the paper's other systems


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


def minus(a: pd.Series, b: pd.Series) -> pd.Series:
    return (a - b)[a.index.intersection(b.index)]


def average(*series: pd.Series) -> pd.Series:
    return pd.concat(series, axis=1).mean(axis=1)


# %% [markdown]
# **Which families align with each other?**

# %%
GRADIENT = ("mlp", "gru", "transformer")  # the families that are trained by gradient descent


def between(pairs: pd.DataFrame, one: str, *others: str) -> pd.Series:
    """The mean alignment of the pairs that join the family `one` to any of `others`."""
    a, b = pairs.a.map(family), pairs.b.map(family)
    return pairs[((a == one) & b.isin(others)) | ((b == one) & a.isin(others))].groupby("seed").alignment.mean()


def esn_gap(e: Evidence) -> pd.Series:
    """The ESN has no relatives, so it is set against the other pairs that cross families."""
    crossing = average(*(between(e.pairs, a, b) for a, b in combinations(GRADIENT, 2)))
    return minus(average(*(between(e.pairs, "esn", name) for name in GRADIENT)), crossing)


ON_FAMILIES = {
    "mlps_cluster": ("MLPs form a cluster",
        Part("MLP-MLP minus MLP-other alignment", above=0, values=lambda e:
             minus(between(e.pairs, "mlp", "mlp"), between(e.pairs, "mlp", "gru", "transformer", "esn")))),
    "rnns_align": ("RNNs align well, but less on the logistic map",
        Part("RNN-RNN alignment", above=0.8, applies=lambda system: system != "logistic_map",
             values=lambda e: between(e.pairs, "gru", "gru")),
        Part("RNN-RNN alignment, here minus on the other systems", below=0,
             applies=lambda system: system == "logistic_map",
             values=lambda e: minus(between(e.pairs, "gru", "gru"), between(e.elsewhere, "gru", "gru")))),
    "esn_aligns_less": ("The ESN aligns less on Lorenz, the pendulum and the skew product",
        Part("ESN-other minus other cross-family alignment", below=0, values=esn_gap,
             applies=lambda system: system in ("lorenz", PENDULUM, CHAOTIC, "skew_product"))),
    "transformers_least": ("Transformers align least with other families",
        Part("transformer-MLP minus RNN-MLP alignment", below=0,
             values=lambda e: minus(between(e.pairs, "transformer", "mlp"), between(e.pairs, "gru", "mlp"))),
        Part("transformer-RNN minus MLP-RNN alignment", below=0,
             values=lambda e: minus(between(e.pairs, "transformer", "gru"), between(e.pairs, "gru", "mlp")))),
}  # fmt: skip

# %% [markdown]
# **How does each family align with the true system, and does that go with a low error?**


# %%
def of_family(runs: pd.DataFrame, values: pd.Series, name: str) -> pd.Series:
    """A family's mean of one value per run."""
    chosen = runs.model.map(family) == name
    return values.mask(runs.diverged)[chosen].groupby(runs.seed[chosen]).mean()


def transformer_gap(runs: pd.DataFrame, values: pd.Series) -> pd.Series:
    mlp, gru, transformer = (of_family(runs, values, name) for name in GRADIENT)
    return minus(transformer, average(mlp, gru))


def per_run(e: Evidence, measure: Callable[[pd.DataFrame], float]) -> pd.Series:
    """A measure of each run's epochs. Those that kept no latents have no alignment, and are passed over."""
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


# %%
def variability(e: Evidence) -> pd.Series:
    """A spread is not a mean, so each seed gets its jackknife pseudo-value. That takes three seeds."""
    values = e.runs.assign(value=e.runs.alignment_true.mask(e.runs.diverged))
    table = values.pivot(index="seed", columns="model", values="value")
    own, others = (table.columns.map(family).isin(kinds) for kinds in (["transformer"], ["mlp", "gru"]))
    if not (own.any() and others.any()):
        return pd.Series(dtype=float)

    def log_ratio(rows: pd.DataFrame) -> float:
        a, b = rows.var()[own].mean(), rows.var()[others].mean()
        return np.log2(a / b) / 2 if a > 0 and b > 0 else np.nan

    table = table[table.loc[:, own].notna().any(axis=1) & table.loc[:, others].notna().any(axis=1)]
    S, whole = len(table), log_ratio(table)
    pseudo = pd.Series({seed: S * whole - (S - 1) * log_ratio(table.drop(seed)) for seed in table.index})
    return pseudo if S >= 3 and pseudo.notna().all() else pd.Series([whole])


# %%
LOWER = Part("alignment with the true system, transformers minus MLPs and RNNs", below=0,
             values=lambda e: transformer_gap(e.runs, e.runs.alignment_true))  # fmt: skip
ON_THE_TRUE_SYSTEM = {
    "rnns_start_high": ("RNNs start better aligned with the true system than MLPs",
        Part("untrained alignment with the true system, RNNs minus MLPs", above=0,
             values=lambda e: minus(*(of_family(e.runs, e.runs.alignment_untrained, f) for f in ("gru", "mlp"))))),
    "rnns_stay": ("RNN alignment is stable through training",
        Part("largest departure of an RNN's alignment from epoch 0", below=0.1,
             values=lambda e: of_family(e.runs, per_run(e, departure), "gru"))),
    "mlps_rise": ("MLP alignment rises in training",
        Part("MLP alignment with the true system, trained minus untrained", above=0,
             values=lambda e: of_family(e.runs, e.runs.alignment_true - e.runs.alignment_untrained, "mlp"))),
    "transformers_lower": ("Transformers align less with the true system", LOWER),
    "transformers_vary": ("Transformer alignment varies more between seeds",
        Part("log2 of the spread over seeds, transformers over MLPs and RNNs", above=0, values=variability)),
    "error_across": ("Across architectures, higher alignment goes with lower error",
        Part("rank correlation of alignment and test error over models", below=0, values=across_models)),
    "error_within": ("Within an architecture, higher alignment goes with lower error",
        Part("rank correlation of alignment and test error over epochs", below=0, values=within_models)),
    "transformers_accurate": ("Transformers are accurate despite lower alignment",
        Part("log2 of the test error, transformers over MLPs and RNNs", below=1,
             values=lambda e: transformer_gap(e.runs, np.log2(e.runs.test_mse.clip(1e-30)))), LOWER),
}  # fmt: skip

# %% [markdown]
# **Does the method behave?** With these three the list is complete, and can be judged. A claim with two parts holds
# if both do, and does not hold if either does not.

# %%
CLAIMS = ON_FAMILIES | ON_THE_TRUE_SYSTEM | {
    "relative_better": ("Relative embeddings agree better than absolute ones",
        Part("matching, relative minus absolute", above=0,
             values=lambda e: (e.pairs.relative - e.pairs.absolute).groupby(e.pairs.seed).mean())),
    "anchors_settle": ("Estimates settle from 16 anchors on",
        Part("drift from 16 anchors on", below=0.05, values=lambda e: e.pairs.groupby("seed").drift.mean())),
    "disjoint_zero": ("Disjoint anchors give an alignment near zero",
        Part("alignment with disjoint anchors", above=-0.05, below=0.05,
             values=lambda e: e.pairs.groupby("seed").disjoint.mean())),
}  # fmt: skip


def judge(pairs: pd.DataFrame, runs: pd.DataFrame, history: pd.DataFrame, claims: dict) -> pd.DataFrame:
    """A row for each part of each claim, on each system where it applies and its models were run."""
    paper, rows = [system for system in plots.SYSTEM_NAMES if system != CHAOTIC], []
    for (claim, (statement, *parts)), system in product(claims.items(), runs.system.unique()):
        here = (table[table.system == system] for table in (pairs, runs, history))
        e = Evidence(*here, pairs[pairs.system.isin(paper) & (pairs.system != system)])
        measured = [(part, part.values(e)) for part in parts if part.applies(system)]
        for part, values in measured if all(len(values) for _, values in measured) else ():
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
# A small case: the claims on families, on one system, from the first two seeds alone. With two seeds $t = 12.7$, so
# only a large and steady effect is decided.

# %%
runs, history, focus = study.table("runs"), study.table("history"), study.focus
latents, few_runs = study.latents(focus), runs[(runs.system == focus) & (runs.seed < 2)]
few_pairs = pair_table(latents, study.scorer(latents), few_runs, full=False).assign(system=focus)
shown = ["claim", "statistic", "rule", "estimate", "low", "high", "verdict"]
judge(few_pairs, few_runs, history, ON_FAMILIES)[shown].round(2)

# %% [markdown]
# ## The verdicts
#
# The paper calls its pendulum chaotic, but releases it within ±20°, where the motion is regular. Both readings are
# judged. Unless the main grid has the chaotic pendulum, `all_systems` trains it, with **the settings that were tuned
# for the pendulum as written**. Only the ESN, which can blow up with those, has its candidates tried again.

# %%
if study.live:
    everything, all_runs, all_history = all_systems(study)
    columns = ["system", "model", "seed", "diverged", "val_mse", "test_mse", "persistence_mse", "linear_mse"]
    study.save_table("chaotic_runs", all_runs[all_runs.system == CHAOTIC][columns])
    with one_thread():
        pairs = pd.concat(
            pair_table(own, study.scorer(own), all_runs[all_runs.system == name]).assign(system=name)
            for name, own in everything.items()
        ).reset_index(drop=True)
    matched = pairs.groupby(["system", "seed"], sort=False)[["relative", "absolute", "rotated"]].mean()
    study.save_table("matching", matched.reset_index())
    study.save_table("claim_parts", parts := judge(pairs, all_runs, all_history, CLAIMS), whole=True)
    study.save_table("claims", verdicts(parts), whole=True)

if len(chaotic := study.table("chaotic_runs")):
    lost = chaotic.model[chaotic.diverged]
    print(f"{len(lost)} of {len(chaotic)} runs on the chaotic pendulum diverged", *lost.unique())
else:
    print(f"The chaotic pendulum is skipped: it takes its settings from {PENDULUM}, which was not run.")


# %% tags=["figure"]
def draw_claims(claims: pd.DataFrame) -> plt.Figure:
    fills = {"holds": "#a6d3ee", "does not hold": "#f5b97f", "undecided": "#ececec"}
    statements = list(claims.statement.unique())
    systems = sorted(claims.system.unique(), key=[*plots.SYSTEM_NAMES, *claims.system].index)
    fig, ax = plt.subplots(figsize=(max(6, 2.6 + 0.9 * len(systems)), 0.9 + 0.44 * len(statements)))
    for row in claims.itertuples():
        x, y, half = systems.index(row.system), statements.index(row.statement), (row.high - row.low) / 2
        ax.add_patch(plt.Rectangle((x - 0.48, y - 0.46), 0.96, 0.92, color=fills[row.verdict], lw=0))
        digits = 3 if half < 0.05 else 2
        number = f"{row.estimate:z.{digits}f}" + (f" ± {half:.{digits}f}" if np.isfinite(half) else "")
        style = {"ha": "center", "va": "center", "in_layout": False}
        ax.text(x, y - 0.17, row.verdict, fontsize=8, **style)
        ax.text(x, y + 0.2, number if pd.notna(row.estimate) else "", fontsize=7, **style)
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

# %%
parts = study.table("claim_parts")
print(f"Every part, on {focus}:")
parts[parts.system == focus][shown].reset_index(drop=True).round(3)

# %% [markdown]
# Two results have no verdict. One is the paper's Figure 2b, alignment against error over each architecture's
# candidates in the sweep: they share one seed, and allow no interval. The other is matching after a fitted rotation.

# %%
candidates = study.table("sweep").query("not diverged").groupby(["system", "model"], sort=False)
signs = pd.DataFrame([(n, error_correlation(g, "val_mse")) for (n, _), g in candidates], columns=["system", "rho"])
for name, rho in signs.dropna().groupby("system", sort=False).rho:
    print(f"{name}: better aligned candidates have lower error in {(rho < 0).sum()} of {len(rho)} architectures")
study.table("matching").groupby("system", sort=False)[["relative", "absolute", "rotated"]].mean().round(3)

# %% [markdown]
# ## What it shows

# %%
print(f"Of {len(claims)} verdicts,", ", ".join(f'{n} read "{v}"' for v, n in claims.verdict.value_counts().items()))
found = claims.groupby("claim", sort=False).verdict.agg(lambda own: {HOLDS, FAILS} & set(own))
readings = {"Hold wherever decided": {HOLDS}, "Fail wherever decided": {FAILS}, "Depend on the system": {HOLDS, FAILS}}
for reading, decided in (readings | {"Never decided": set()}).items():
    names = [claim for claim, own in found.items() if own == decided]
    print(textwrap.fill(f"{reading}: {', '.join(names) or 'none'}.", 110, subsequent_indent="    "))

# %% [markdown]
# "Undecided" means that these seeds cannot tell, and a verdict speaks of this implementation and this training
# budget. The intervals are not corrected for the number of rows, so a lone verdict against the rest of its row may be
# chance. With one channel, as in the logistic map, the cosine between last states is only a sign, so the paper's
# alignment with the true system says little there.
#
# ## Your turn: a claim of your own
#
# Does the propagator shape the latent space: across families, do two Koopman models, or two ODE models, align better
# than other pairs? Add the claim to `CLAIMS` and run with a profile to judge it on every system and seed. Write the
# rule down before you look.


# %%
def propagator_gap(e: Evidence) -> pd.Series:
    crossing = e.pairs[e.pairs.a.map(family) != e.pairs.b.map(family)]
    a, b = (crossing[side].map(lambda model: model.split("_")[0]) for side in "ab")
    return minus(*(crossing[chosen].groupby("seed").alignment.mean() for chosen in (a == b, a != b)))


mine = {"propagator": ("A shared propagator aligns", Part("same minus other propagator", propagator_gap, above=0))}
judge(few_pairs, few_runs, history, mine)[shown].round(2)
