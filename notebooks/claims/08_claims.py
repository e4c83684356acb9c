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
#     defines: claims
#     draws:
#     - claims
#     makes:
#     - chaotic_runs
#     - matching
#     - claim_evidence
#     - claim_parts
#     - claims
#     name: 08_claims
#     needs:
#     - runs
#     uses:
#     - systems
#     - models
#     - training
#     - method
#     - claims
# ---

# %% [markdown]
# # 8. Claims
#
# **Which of the paper's claims hold in this study, and how sure can we be?**
#
# Each claim becomes a statistic and a rule that could fail; [docs/claims.md](../../docs/claims.md) gives the paper's
# words, and says when the rules were fixed. Four stricter questions of our own are judged beside the claims, and
# counted apart. Further notebooks put the verdicts in context:
# [controls](08b_controls.ipynb), [protocol](08c_protocol.ipynb), [metrics](08d_metrics.ipynb),
# [calibration](08e_calibration.ipynb), [what the score measures](08f_score.ipynb) and
# [why we differ from the paper](08g_differences.ipynb).

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from relalign.study.results import latents_file, table_file

from relalign.errors import InputError
from relalign.study import Study, plots
from relalign.study.claims import (
    ALIGNMENT,
    Part,
    draw_verdicts,
    judge,
    match_evidence,
    pair_table,
    recorded_chance,
    tally,
    verdicts,
    weigh,
)
from relalign.study.final_runs import all_systems
from relalign.study.reporting import say

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## From runs to a verdict
#
# A statistic gives one value for each of the $S$ seeds. Its mean $\bar v$ would move with other seeds, and with other
# test trajectories and anchors. The second variance is that of $\bar v$ over 30 random halves of the trajectories,
# each with anchors of its own. For a claim that is judged on $n$ systems, the interval is
#
# $$\bar v \pm t_{1 - 0.025 / n}\,
# \sqrt{\operatorname{var}_\text{seeds}(v) / S + \operatorname{var}_\text{halves}(\bar v)}.$$
#
# A claim **holds** if the whole interval meets its rule. It **does not hold** if none of it does, or if the interval
# includes zero and lies within a margin too small to matter. Otherwise it is **undecided**, as always with one seed.

# %%
higher = Part("a difference in alignment", values=len, above=0, margin=0.05)
for low, high in [(0.01, 0.2), (-0.2, -0.01), (-0.02, 0.03), (-0.02, 0.2)]:
    print(f"is [{low}, {high}] above 0? {higher.decide(low, high)}")

# %% [markdown]
# The rules are written for the paper's method, by which unrelated latents score about 0. Another method
# ([notebook 04](../04_relative_embeddings.ipynb)) may score them at some chance level $c$, which is measured by pairing
# the windows of two models at random. A limit $a$ on an alignment then becomes $c + (1 - c)\,a$, and a limit or margin
# on a difference between alignments shrinks by the factor $1 - c$.

# %%
well_aligned = Part("an alignment", values=len, above=0.8, unit=ALIGNMENT)
for chance in (0, 0.86):
    print(f"where chance is {chance}, well aligned means {well_aligned.at_chance(chance).rule}")

# %% [markdown]
# ## The claims
#
# The next four cells are *definitions*: edit a rule, or add one, and [08g](08g_differences.ipynb) judges it too.
# A statistic takes one system's `Evidence`, three tables: `pairs` of models with one seed, the final `runs`, and the
# `sweep`. The paper's "RNNs" are the GRU family, and "the true system" is the method's reference.
#
# **Which families align with each other?** A cluster must be tighter than its distance to the *nearest* other family.

# %% tags=["definition"]
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import digamma, polygamma

from relalign.models import family
from relalign.study import define
from relalign.study.claims import ALIGNMENT, ALIGNMENT_GAP, Claim, Estimate, Evidence, Part
from relalign.systems.registry import CHAOTIC, PENDULUM

GRADIENT, LOGISTIC = ("mlp", "gru", "transformer"), "logistic_map"
ALIGNMENT_MARGIN, LOG2_MARGIN, CORRELATION_MARGIN = 0.05, float(np.log2(1.5)), 0.3
HIGHER = {"above": 0, "margin": ALIGNMENT_MARGIN, "unit": ALIGNMENT_GAP}
LOWER = {"below": 0, "margin": ALIGNMENT_MARGIN, "unit": ALIGNMENT_GAP}


def minus(a: pd.Series, b: pd.Series) -> pd.Series:
    return (a - b)[a.index.intersection(b.index)]


def between(e: Evidence, one: str, other: str) -> pd.Series:
    """For each seed, the mean alignment of the pairs that join two families."""
    a, b = e.pairs.a.map(family), e.pairs.b.map(family)
    return e.pairs[((a == one) & (b == other)) | ((b == one) & (a == other))].groupby("seed").alignment.mean()


def among_rnns(e: Evidence) -> pd.Series:
    return between(e, "gru", "gru")


def cluster(e: Evidence, name: str) -> pd.Series:
    others = [between(e, name, other) for other in (*GRADIENT, "esn") if other != name]
    return minus(between(e, name, name), max(others, key=lambda v: (np.nan_to_num(v.mean(), nan=-2), len(v))))


def esn_gap(e: Evidence) -> pd.Series:
    """The ESN has no relatives, so it is set against the other pairs that cross families."""
    sides = [("esn", name) for name in GRADIENT], combinations(GRADIENT, 2)
    return minus(*(pd.concat([between(e, *pair) for pair in side], axis=1).mean(axis=1) for side in sides))


ON_FAMILIES = {
    "mlps_cluster": Claim("MLPs form a cluster", [
        Part("MLP-MLP minus MLP with the nearest family", lambda e: cluster(e, "mlp"), **HIGHER)]),
    "rnns_align": Claim("RNNs align well, but less on the logistic map", [
        Part("RNN-RNN alignment", among_rnns, above=0.8, unit=ALIGNMENT, applies=lambda system: system != LOGISTIC),
        Part("RNN-RNN alignment minus its lowest elsewhere", among_rnns, **LOWER, minus_lowest=True,
             applies=lambda system: system == LOGISTIC)]),
    "esn_aligns_less": Claim("The ESN aligns less with other families", [
        Part("ESN-other minus other cross-family alignment", esn_gap, **LOWER)],
        where=["lorenz", PENDULUM, CHAOTIC, "skew_product"]),
    "transformers_least": Claim("Transformers align least with other families", [
        Part("transformer-MLP minus RNN-MLP alignment",
             lambda e: minus(between(e, "transformer", "mlp"), between(e, "gru", "mlp")), **LOWER),
        Part("transformer-RNN minus MLP-RNN alignment",
             lambda e: minus(between(e, "transformer", "gru"), between(e, "gru", "mlp")), **LOWER)],
        where=["lorenz", PENDULUM, CHAOTIC]),
}  # fmt: skip

# %% [markdown]
# **How does each family align with the true system, and does that go with a low error?** A spread has no value for a
# single seed, so it gets its variance from the chi-squared law of each model's variance over seeds.


# %% tags=["definition"]
def of_family(e: Evidence, values: pd.Series, name: str) -> pd.Series:
    chosen = e.runs.model.map(family) == name
    return values[chosen].groupby(e.runs.seed[chosen]).mean()


def gap(e: Evidence, column: str, one: str, other: str) -> pd.Series:
    values = np.log2(e.runs.error.clip(1e-30)) if column == "error" else e.runs[column]
    return minus(of_family(e, values, one), of_family(e, values, other))


def rise(e: Evidence, name: str) -> pd.Series:
    return of_family(e, e.runs.alignment_true - e.runs.alignment_untrained, name)


def spread_ratio(e: Evidence) -> Estimate | None:
    models = e.runs.groupby("model").alignment_true.agg(["var", "count"])
    sides = [models[models.index.map(family).isin(kinds)] for kinds in (["transformer"], ["mlp", "gru"])]
    if not all(map(len, sides)):
        return None
    means, variance = [], 0.0
    for side in (side[side["var"] > 0] for side in sides):
        half = (side["count"] - 1) / 2
        means.append((np.log(side["var"] * half) - digamma(half)).mean() / np.log(4))  # log2 of a deviation, unbiased
        variance += pd.Series(polygamma(1, half)).mean() / max(1, len(side)) / np.log(4) ** 2
    return Estimate(means[0] - means[1], variance, max(1, (models["count"] - 1).clip(0).sum()))


def correlations(table: pd.DataFrame, by: str, error: str, given_untrained: bool = False) -> pd.Series:
    """Spearman's, between alignment with the true system and error, in each group of four rows or more."""
    found, columns = {}, ["alignment_true", error, "alignment_untrained"]
    for name, rows in table.groupby(by):
        (_, xy, xz), (_, _, yz), _ = rows[columns].astype(float).corr("spearman", min_periods=4).to_numpy()
        left = ((1 - xz**2) * (1 - yz**2)) ** 0.5
        if len(rows) >= 4:
            found[name] = xy if not given_untrained else (xy - xz * yz) / left if left > 1e-6 else np.nan
    return pd.Series(found, dtype=float)


NEGATIVE = {"below": 0, "margin": CORRELATION_MARGIN, "unit": "correlation"}
LOG2_RATIO = "log2 ratio"
FIGURE_2 = ["lorenz"]
ON_THE_TRUE_SYSTEM = {
    "rnns_start_high": Claim("RNNs start better aligned with the true system than MLPs", where=FIGURE_2, parts=[
        Part("untrained alignment, RNNs minus MLPs", lambda e: gap(e, "alignment_untrained", "gru", "mlp"), **HIGHER)]),
    "rnns_stay": Claim("RNN alignment is stable through training", where=FIGURE_2, parts=[
        Part("RNN alignment, trained minus untrained", lambda e: rise(e, "gru"),
             above=-ALIGNMENT_MARGIN, below=ALIGNMENT_MARGIN, unit=ALIGNMENT_GAP)]),
    "mlps_rise": Claim("MLP alignment rises in training", where=FIGURE_2, parts=[
        Part("MLP alignment, trained minus untrained", lambda e: rise(e, "mlp"), **HIGHER)]),
    "transformers_lower": Claim("Transformers align less with the true system", where=FIGURE_2, parts=[
        Part("alignment, transformers minus MLPs", lambda e: gap(e, "alignment_true", "transformer", "mlp"), **LOWER),
        Part("alignment, transformers minus RNNs", lambda e: gap(e, "alignment_true", "transformer", "gru"), **LOWER)]),
    "transformers_vary": Claim("Transformer alignment varies more between seeds", where=FIGURE_2, parts=[
        Part("log2 of the spread, transformers over MLPs and RNNs", spread_ratio,
             above=0, margin=LOG2_MARGIN, unit=LOG2_RATIO)]),
    "error_across": Claim("Across architectures, higher alignment goes with lower error", [
        Part("rank correlation over models", lambda e: correlations(e.runs, "seed", "test_mse"), **NEGATIVE)]),
    "error_within": Claim("Within an architecture, higher alignment goes with lower error", where=FIGURE_2, parts=[
        Part("rank correlation over the sweep", lambda e: correlations(e.sweep, "model", "val_mse"), **NEGATIVE)]),
    "transformers_accurate": Claim("Transformers forecast better than MLPs, and rival RNNs", where=FIGURE_2, parts=[
        Part("log2 of the error, transformers over MLPs", lambda e: gap(e, "error", "transformer", "mlp"),
             below=0, margin=LOG2_MARGIN, unit=LOG2_RATIO),
        Part("log2 of the error, transformers over RNNs", lambda e: gap(e, "error", "transformer", "gru"),
             below=LOG2_MARGIN, unit=LOG2_RATIO)]),
}  # fmt: skip

# %% [markdown]
# **Does the method behave?** Descriptions of the latents are judged on one task: find a window of one model among
# those of another. Their *mismatch* is the share of wrong windows that look more alike than the right one. *Absolute*
# latents are turned to their principal axes. The claims on anchors standardise each anchor's column, as the paper's
# Appendix C does. That puts the chance level of any method near 0, so their limits are the same for all methods.


# %% tags=["definition"]
def per_seed(e: Evidence, column: str) -> pd.Series:
    return e.pairs.groupby("seed")[column].mean()


def mismatch_over(e: Evidence, rival: str) -> pd.Series:
    return np.log2((1 + 1e-6 - per_seed(e, "relative")) / (1 + 1e-6 - per_seed(e, rival)))


NEAR_ZERO = {"above": -ALIGNMENT_MARGIN, "below": ALIGNMENT_MARGIN, "unit": "score (App. C)"}
ON_THE_METHOD = {
    "relative_better": Claim("Relative embeddings vary less across models than absolute ones", [
        Part("log2 of the mismatch, relative over absolute", lambda e: mismatch_over(e, "absolute"),
             below=0, margin=LOG2_MARGIN, unit=LOG2_RATIO)], of_the_method=True),
    "anchors_settle": Claim("The score is stable from 16 anchors on", [
        Part("the error of one draw of 16, as a share of the score",
             lambda e: per_seed(e, "miss") / per_seed(e, "limit").abs(),
             below=0.05, unit="relative error")], of_the_method=True),
    "disjoint_zero": Claim("Disjoint anchors give an alignment near zero", [
        Part("alignment with disjoint anchors", lambda e: per_seed(e, "disjoint"), **NEAR_ZERO)], of_the_method=True),
}  # fmt: skip

# %% [markdown]
# ## Four questions of our own
#
# Four of the claims could be true for a dull reason, so we ask a stricter question beside each. **The paper asks none
# of these**, and their answers count neither for it nor against it. We set them apart after seeing the results.
#
# | the claim | a dull reason for it | our question |
# |---|---|---|
# | `rnns_align` | all models align well | `rnns_cluster` |
# | `error_across` | some architectures are both aligned from the start and accurate | `error_given_untrained` |
# | `relative_better` | any use of the anchors helps, such as fitting a rotation on them | `rivals_rotation` |
# | `disjoint_zero` | disjoint anchors give zero even for a model with itself | `disjoint_is_chance` |
#
# In the last, *chance* is the score with shared anchors, after one model's windows were exchanged for those at the
# same time in another trajectory.

# %% tags=["definition"]
OUR_QUESTIONS = {
    "rnns_cluster": Claim("Do RNNs align better with each other than with any other family?", [
        Part("RNN-RNN minus RNN with the nearest family", lambda e: cluster(e, "gru"), **HIGHER,
             applies=lambda system: system != LOGISTIC)],
        of_the_paper=False),
    "error_given_untrained": Claim("Does alignment go with lower error, given the untrained alignment?", [
        Part("partial rank correlation over models",
             lambda e: correlations(e.runs, "seed", "test_mse", given_untrained=True), **NEGATIVE)],
        of_the_paper=False),
    "rivals_rotation": Claim("Do relative embeddings rival a fitted rotation?", [
        Part("log2 of the mismatch, relative over rotated", lambda e: mismatch_over(e, "rotated"),
             below=LOG2_MARGIN, unit=LOG2_RATIO)],
        of_the_paper=False, of_the_method=True),
    "disjoint_is_chance": Claim("Is the score with disjoint anchors the level of chance?", [
        Part("chance minus the disjoint score",
             lambda e: per_seed(e, "chance") - per_seed(e, "disjoint"), **NEAR_ZERO)],
        of_the_paper=False, of_the_method=True),
}  # fmt: skip

CLAIMS = ON_FAMILIES | ON_THE_TRUE_SYSTEM | ON_THE_METHOD | OUR_QUESTIONS
define.claims(CLAIMS)

# %% [markdown]
# A small case: the claims on families, on one system, from two seeds and four halves. Only a large and steady effect
# is decided.

# %%
SHOWN = ["claim", "statistic", "rule", "estimate", "low", "high", "verdict"]


def small_case(claims: dict[str, Claim]) -> pd.DataFrame | None:
    """Every part of some claims, judged quickly on one system. A merged study may lack the latents for it."""
    system = study.focus
    if not study.has(latents_file(system)):
        print(f"This study has no latents of {system}, so the small case is left out.")
        return None
    runs = study.table("runs").query("system == @system and seed < 2")
    history = study.table("history").query("system == @system")
    no_sweep = study.table("sweep")[:0]
    evidence = weigh(claims, study.latents(system), study.method, (runs, history, no_sweep), halves=4)
    return judge(claims, evidence.assign(system=system))[SHOWN].round(2)


small_case(ON_FAMILIES)

# %% [markdown]
# ## The verdicts
#
# The paper calls its pendulum chaotic, but releases it within ±20°, where the motion is regular. Both readings are
# judged. The `paper` profile tunes the chaotic one like any system; the others lend it the regular one's settings.
# A merged study that lacks some latents is judged on the evidence that its parts recorded.

# %%
names = study.table("runs").system.unique()
if study.live and all(study.has(latents_file(name)) for name in names):
    (everything, runs, history), evidence, matched = all_systems(study), [], []
    for name, latents in everything.items():
        own = [table[table.system == name] for table in (runs, history, study.table("sweep"))]
        halves = 3 if study.profile == "smoke" else 30
        evidence.append(weigh(CLAIMS, latents, study.method, own, halves).assign(system=name))
        pairs = pair_table(latents, study.scorer(latents), own[0]).assign(system=name)
        matched.append(pairs.groupby(["system", "seed"], as_index=False)[["relative", "absolute", "rotated"]].mean())
    columns = ["system", "model", "seed", "diverged", "val_mse", "test_mse", "persistence_mse", "linear_mse"]
    study.save_table("chaotic_runs", runs[runs.system == CHAOTIC][columns])
    study.save_table("matching", pd.concat(matched))
    study.save_table("claim_evidence", pd.concat(evidence))

if study.live:
    evidence = study.table("claim_evidence")
    if missing := sorted(set(names) - set(evidence.system)):
        raise InputError(f"no evidence was recorded on {missing[0]}; run notebook 08 on that part, and merge again")
    evidence = evidence.assign(chance_level=recorded_chance(evidence, "chance_level", study.method))
    parts = judge(CLAIMS, match_evidence(CLAIMS, evidence))
    study.save_table("claim_parts", parts, whole=True)
    study.save_table("claims", verdicts(parts), whole=True)

# %% tags=["figure"]
claims = study.table("claims")
systems = sorted(claims.system.unique(), key=[*plots.SYSTEM_NAMES, *claims.system].index)
notes = ["a cell shows the part that decides its claim, with its interval"]
if "scope" in claims:
    notes.append("framed: where the paper makes the claim")
if study.has(table_file("chaotic_runs")) and (diverged := study.table("chaotic_runs").diverged.sum()):
    notes.append(f"diverged runs on the chaotic pendulum: {diverged}")
study.save_figure(draw_verdicts(claims, "system", systems), "claims", claims, " · ".join(notes))

# %%
parts = study.table("claim_parts")
print(f"Every part, on {study.focus}:")
parts[parts.system == study.focus][[*SHOWN, "untrained"]].reset_index(drop=True).round(3)

# %% [markdown]
# ## What it shows
#
# There is one verdict for each claim and system, so a claim that the paper makes on every system weighs more in a
# tally than one that it makes on Lorenz alone. Each line therefore names the systems that it rests on.


# %%
def describe_claim(rows: pd.DataFrame) -> str:
    """One claim's verdicts in words, each with its systems."""
    if len(rows) > 1 and rows.verdict.nunique() == 1:
        return f"{rows.verdict.iloc[0]} on all {len(rows)} systems"
    phrases = [f"{verdict} on {', '.join(systems)}" for verdict, systems in rows.groupby("verdict").system]
    return "; ".join(phrases)


SCOPES = {
    "paper": "The paper's claims, where it makes them",
    "beyond": "The paper's claims, on systems where it does not make them",
    "ours": "Our own questions",
}
for scope, title in SCOPES.items():
    in_scope = claims[claims.scope == scope]
    print(f"{title}: {tally(in_scope)}.")
    for name, rows in in_scope.groupby("claim", sort=False):
        say(f"- {name}: {describe_claim(rows)}.")
    print()

# %% [markdown]
# A verdict speaks of this implementation, its training budget and its learning rates, which are far above the
# authors' ([notebook 08b](08b_controls.ipynb) shows what they change). Where the untrained models give the same
# statistic, the claim is one about architectures or data, and owes nothing to learning. With one channel, as in the
# logistic map, the cosine between last states is only a sign, so alignment with the true system says little there.
#
# ## Your turn: a claim of your own
#
# Does the propagator shape the latent space: across families, do two Koopman models, or two ODE models, align better
# than other pairs? Write the rule down before you look. Add the claim to `CLAIMS`, and run with a profile to judge it
# on every system and seed.


# %%
def propagator_gap(e: Evidence) -> pd.Series:
    crossing = e.pairs[e.pairs.a.map(family) != e.pairs.b.map(family)]
    a, b = (crossing[side].map(lambda model: model.split("_")[0]) for side in "ab")
    return minus(*(crossing[chosen].groupby("seed").alignment.mean() for chosen in (a == b, a != b)))


same_propagator = Part("same minus other propagator", propagator_gap, **HIGHER)
small_case({"mine": Claim("Does a shared propagator align two models?", [same_propagator], of_the_paper=False)})
