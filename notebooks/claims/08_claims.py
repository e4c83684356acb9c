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
# words, and says when the rules were fixed. A *verdict* is that of one claim on one system. Four stricter questions of
# our own are judged beside the claims, and counted apart. Most of this notebook defines the rules: to skip them, go to
# [the verdicts](#The-verdicts).
#
# *From the published study. A row is a claim, and a column a system. Blue holds, orange does not, and grey is
# undecided. A frame marks where the paper makes its claim.* [The answer in words](#The-answer) is at the end.
#
# ![A verdict for each claim on each system](../../figures/claims.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from collections.abc import Mapping

import matplotlib.pyplot as plt
import pandas as pd

from relalign.errors import InputError
from relalign.study import Study, plots
from relalign.study.answers import listing
from relalign.study.claims import (
    ALIGNMENT,
    FAILS,
    HOLDS,
    UNDECIDED,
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
from relalign.study.latents import Latents
from relalign.study.reporting import say

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## From runs to a verdict
#
# A statistic gives one value for each of the $S$ seeds. Its mean $\bar v$ would move with other seeds, and with other
# test trajectories and anchors. The second variance is that of $\bar v$ over 30 random halves of the trajectories,
# each with anchors of its own. For a claim that is judged on $n$ systems, the Bonferroni-corrected interval is
#
# $$\bar v \pm t_{1 - 0.025 / n}\,
# \sqrt{\operatorname{var}_\text{seeds}(v) / S + \operatorname{var}_\text{halves}(\bar v)}.$$
#
# A claim **holds** if the whole interval meets its rule. It **does not hold** if none of it does, or if the interval
# includes zero and lies within a *margin* that is too small to matter: 0.05 for an alignment, 0.3 for a correlation,
# and a factor of 1.5 for a ratio, which is 0.585 in $\log_2$. Otherwise it is **undecided**, as always with one seed.

# %%
higher = Part("a difference in alignment", values=len, above=0, margin=0.05)
intervals = pd.DataFrame([(0.01, 0.2), (-0.2, -0.01), (-0.02, 0.03), (-0.02, 0.2)], columns=["low", "high"])
intervals["above 0?"] = [higher.decide(row.low, row.high) for row in intervals.itertuples()]
intervals

# %% [markdown]
# The rules are written for the paper's method, by which unrelated latents score about 0. Another method
# ([notebook 04](../04_relative_embeddings.ipynb)) may score them at some chance level $c$, which is measured by pairing
# the windows of two models at random. A limit $a$ on an alignment then becomes $c + (1 - c)\,a$, and a limit or margin
# on a difference between alignments shrinks by the factor $1 - c$. If $c$ is unknown, or nearly 1, such a rule gives
# **no verdict**.

# %%
well_aligned = Part("an alignment", values=len, above=0.8, unit=ALIGNMENT)
for chance in (0, 0.86):
    print(f"where chance is {chance}, well aligned means {well_aligned.at_chance(chance).rule}")

# %% [markdown]
# ## The claims
#
# The cells from here to `CLAIMS` are *definitions*: edit a rule, or add one, and [08c](08c_protocol.ipynb) and the
# [survey](../survey/14_survey.ipynb) judge it too. A statistic takes one system's `Evidence`, which is three tables:
#
# | table | a row for each | its columns |
# |---|---|---|
# | `pairs` | seed and pair of models | `seed`, `a`, `b`, `alignment` |
# | `runs` | final run | `model`, `seed`, `alignment_true`, `alignment_untrained`, `error` |
# | `sweep` | candidate of the sweep | `model`, `alignment_true`, `val_mse` |
#
# The paper's "RNNs" are the GRU family, and "the true system" is the method's reference. These rules recur:

# %% tags=["definition"]
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import special

from relalign.models import family
from relalign.study import define
from relalign.study.claims import ALIGNMENT, ALIGNMENT_GAP, Claim, Estimate, Evidence, Part, Statistics
from relalign.systems.registry import CHAOTIC, PENDULUM

# A difference within its margin is too small to matter.
ALIGNMENT_MARGIN = 0.05
LOG2_MARGIN = float(np.log2(1.5))  # a factor of 1.5
CORRELATION_MARGIN = 0.3

HIGHER = {"above": 0, "margin": ALIGNMENT_MARGIN, "unit": ALIGNMENT_GAP}
LOWER = {"below": 0, "margin": ALIGNMENT_MARGIN, "unit": ALIGNMENT_GAP}
NEGATIVE = {"below": 0, "margin": CORRELATION_MARGIN, "unit": "correlation"}
LOG2_RATIO = "log2 ratio"

# %% [markdown]
# ### Which families align with each other?
#
# "X-Y" is the mean alignment of the pairs of models that join two families. A cluster must be tighter than its tie to
# the *nearest* other family.

# %% tags=["definition"]
GRADIENT_FAMILIES = ("mlp", "gru", "transformer")


def seedwise_difference(first: pd.Series, second: pd.Series) -> pd.Series:
    """First minus second, for the seeds that have both."""
    shared_seeds = first.index.intersection(second.index)
    return first[shared_seeds] - second[shared_seeds]


def between_families(evidence: Evidence, one: str, other: str) -> pd.Series:
    """For each seed, the mean alignment of the pairs that join two families, or lie within one."""
    family_a = evidence.pairs.a.map(family)
    family_b = evidence.pairs.b.map(family)
    joins_them = ((family_a == one) & (family_b == other)) | ((family_a == other) & (family_b == one))
    return evidence.pairs[joins_them].groupby("seed").alignment.mean()


def among_rnns(evidence: Evidence) -> pd.Series:
    return between_families(evidence, "gru", "gru")


def cluster_gap(evidence: Evidence, name: str) -> pd.Series:
    """The alignment within a family, minus that with the nearest other family."""
    ties = [between_families(evidence, name, other) for other in (*GRADIENT_FAMILIES, "esn") if other != name]
    ties_with_scores = [tie for tie in ties if tie.notna().any()]
    # If every other family diverged, the claim stays undecided. If none was run, it has no row.
    nearest = max(ties_with_scores, key=np.nanmean) if ties_with_scores else max(ties, key=len)
    return seedwise_difference(between_families(evidence, name, name), nearest)


def esn_gap(evidence: Evidence) -> pd.Series:
    """The ESN has no relatives, so its ties to the three families are set against their ties to each other."""
    with_esn = [between_families(evidence, "esn", name) for name in GRADIENT_FAMILIES]
    without_esn = [between_families(evidence, one, other) for one, other in combinations(GRADIENT_FAMILIES, 2)]
    return seedwise_difference(pd.concat(with_esn, axis=1).mean(axis=1), pd.concat(without_esn, axis=1).mean(axis=1))


def transformer_gap(evidence: Evidence, partner: str) -> pd.Series:
    """The transformers' alignment with MLPs or RNNs, minus that of MLPs and RNNs with each other."""
    with_transformers = between_families(evidence, "transformer", partner)
    return seedwise_difference(with_transformers, between_families(evidence, "gru", "mlp"))


# %% tags=["definition"]
ON_FAMILIES = {
    "mlps_cluster": Claim(
        "MLPs form a cluster",
        [Part("MLP-MLP minus MLP with the nearest family", lambda evidence: cluster_gap(evidence, "mlp"), **HIGHER)],
    ),
    "rnns_align": Claim(
        "RNNs align well, but less on the logistic map",
        [
            Part(
                "RNN-RNN alignment",
                among_rnns,
                above=0.8,
                unit=ALIGNMENT,
                applies=lambda system: system != "logistic_map",
            ),
            Part(
                "RNN-RNN alignment minus its lowest elsewhere",
                among_rnns,
                minus_lowest=True,
                applies=lambda system: system == "logistic_map",
                **LOWER,
            ),
        ],
    ),
    "esn_aligns_less": Claim(
        "The ESN aligns less with other families",
        [Part("ESN-other minus other cross-family alignment", esn_gap, **LOWER)],
        where=["lorenz", PENDULUM, CHAOTIC, "skew_product"],
    ),
    "transformers_least": Claim(
        "Transformers align least with other families",
        [
            Part("transformer-MLP minus RNN-MLP alignment", lambda evidence: transformer_gap(evidence, "mlp"), **LOWER),
            Part("transformer-RNN minus MLP-RNN alignment", lambda evidence: transformer_gap(evidence, "gru"), **LOWER),
        ],
        where=["lorenz", PENDULUM, CHAOTIC],
    ),
}

# %% [markdown]
# ### How does each family align with the true system?
#
# The paper reads these claims from its Figure 2, which shows Lorenz.


# %% tags=["definition"]
def family_mean(evidence: Evidence, values: pd.Series, name: str) -> pd.Series:
    """For each seed, the mean over one family's models. `values` has one value for each row of `evidence.runs`."""
    in_family = evidence.runs.model.map(family) == name
    return values[in_family].groupby(evidence.runs.seed[in_family]).mean()


def family_gap(evidence: Evidence, values: pd.Series, one: str, other: str) -> pd.Series:
    """For each seed, one family's mean minus another's."""
    return seedwise_difference(family_mean(evidence, values, one), family_mean(evidence, values, other))


def rnn_head_start(evidence: Evidence) -> pd.Series:
    return family_gap(evidence, evidence.runs.alignment_untrained, "gru", "mlp")


def rise_in_training(evidence: Evidence, name: str) -> pd.Series:
    return family_mean(evidence, evidence.runs.alignment_true - evidence.runs.alignment_untrained, name)


def transformer_lead(evidence: Evidence, rival: str) -> pd.Series:
    """The transformers' alignment with the true system, minus a rival family's."""
    return family_gap(evidence, evidence.runs.alignment_true, "transformer", rival)


# %% [markdown]
# One claim is about the spread over seeds, which has no value for a single seed. So its variance comes from theory: if
# $s^2$ is the variance of $n$ normal values and $h = (n - 1) / 2$, then $\log(h s^2) - \psi(h)$ estimates
# $\log \sigma^2$ without bias, and has the variance $\psi'(h)$. Here $\psi$ is the digamma function.


# %% tags=["definition"]
def log2_spread(models: pd.DataFrame) -> tuple[float, float]:
    """The mean, over some models, of log2 of the standard deviation over seeds; and the variance of that mean."""
    models = models[models.variance > 0]
    h = (models.seeds - 1) / 2
    log_variances = np.log(h * models.variance) - special.digamma(h)
    variance_of_the_mean = pd.Series(special.polygamma(1, h)).mean() / max(1, len(models))
    return log_variances.mean() / np.log(4), variance_of_the_mean / np.log(4) ** 2  # log2(s) is log(s^2) / log(4)


def spread_ratio(evidence: Evidence) -> Estimate | None:
    """Log2 of the transformers' spread over that of MLPs and RNNs."""
    models = evidence.runs.groupby("model").alignment_true.agg(variance="var", seeds="count")
    families = models.index.map(family)
    transformers = models[families == "transformer"]
    others = models[families.isin(["mlp", "gru"])]
    if transformers.empty or others.empty:
        return None
    transformer_spread, transformer_variance = log2_spread(transformers)
    other_spread, other_variance = log2_spread(others)
    df = max(1, (models.seeds - 1).clip(lower=0).sum())
    return Estimate(transformer_spread - other_spread, transformer_variance + other_variance, df)


# %% tags=["definition"]
ON_THE_TRUE_SYSTEM = {
    "rnns_start_high": Claim(
        "RNNs start better aligned with the true system than MLPs",
        [Part("untrained alignment, RNNs minus MLPs", rnn_head_start, **HIGHER)],
        where=["lorenz"],
    ),
    "rnns_stay": Claim(
        "RNN alignment is stable through training",
        [
            Part(
                "RNN alignment, trained minus untrained",
                lambda evidence: rise_in_training(evidence, "gru"),
                above=-ALIGNMENT_MARGIN,
                below=ALIGNMENT_MARGIN,
                unit=ALIGNMENT_GAP,
            )
        ],
        where=["lorenz"],
    ),
    "mlps_rise": Claim(
        "MLP alignment rises in training",
        [Part("MLP alignment, trained minus untrained", lambda evidence: rise_in_training(evidence, "mlp"), **HIGHER)],
        where=["lorenz"],
    ),
    "transformers_lower": Claim(
        "Transformers align less with the true system",
        [
            Part("alignment, transformers minus MLPs", lambda evidence: transformer_lead(evidence, "mlp"), **LOWER),
            Part("alignment, transformers minus RNNs", lambda evidence: transformer_lead(evidence, "gru"), **LOWER),
        ],
        where=["lorenz"],
    ),
    "transformers_vary": Claim(
        "Transformer alignment varies more between seeds",
        [
            Part(
                "log2 of the spread, transformers over MLPs and RNNs",
                spread_ratio,
                above=0,
                margin=LOG2_MARGIN,
                unit=LOG2_RATIO,
            )
        ],
        where=["lorenz"],
    ),
}

# %% [markdown]
# ### Does a higher alignment go with a lower error?
#
# Correlations are Spearman's, between alignment with the true system and error. Each needs at least four rows.


# %% tags=["definition"]
def error_correlations(table: pd.DataFrame, by: str, error: str) -> pd.Series:
    """One correlation for each value of the column `by`. `error` names the column of errors."""
    correlations = {}
    for name, rows in table.groupby(by):
        if len(rows) >= 4:
            rho = rows[["alignment_true", error]].astype(float).corr("spearman", min_periods=4)
            correlations[name] = rho.loc["alignment_true", error]
    return pd.Series(correlations, dtype=float)


def correlation_over_models(evidence: Evidence) -> pd.Series:
    return error_correlations(evidence.runs, by="seed", error="test_mse")


def correlation_over_candidates(evidence: Evidence) -> pd.Series:
    """It has one value for each model, where other statistics have one for each seed."""
    return error_correlations(evidence.sweep, by="model", error="val_mse")


def transformer_error_ratio(evidence: Evidence, rival: str) -> pd.Series:
    """Log2 of the transformers' geometric mean error over a rival family's."""
    log2_error = np.log2(evidence.runs.error.clip(lower=1e-30))
    return family_gap(evidence, log2_error, "transformer", rival)


# %% tags=["definition"]
ON_ERRORS = {
    "error_across": Claim(
        "Across architectures, higher alignment goes with lower error",
        [Part("rank correlation over models", correlation_over_models, **NEGATIVE)],
    ),
    "error_within": Claim(
        "Within an architecture, higher alignment goes with lower error",
        [Part("rank correlation over the sweep", correlation_over_candidates, **NEGATIVE)],
        where=["lorenz"],
    ),
    "transformers_accurate": Claim(
        "Transformers forecast better than MLPs, and rival RNNs",
        [
            Part(
                "log2 of the error, transformers over MLPs",
                lambda evidence: transformer_error_ratio(evidence, "mlp"),
                below=0,
                margin=LOG2_MARGIN,
                unit=LOG2_RATIO,
            ),
            Part(
                "log2 of the error, transformers over RNNs",
                lambda evidence: transformer_error_ratio(evidence, "gru"),
                below=LOG2_MARGIN,
                unit=LOG2_RATIO,
            ),
        ],
        where=["lorenz"],
    ),
}

# %% [markdown]
# ### Does the method behave?
#
# Descriptions of the latents are judged on one task: find a window of one model among those of another. The *mismatch*
# is the share of wrong windows that look more alike than the right one: if 5 of 250 do, it is 0.02. The *matching* is 1
# minus that. A claim that is marked `of_the_method` gets these further columns in `pairs`:
#
# | column | what it holds |
# |---|---|
# | `relative` | the matching of relative embeddings |
# | `absolute`, `rotated` | that of latents in their principal axes, and after a rotation fitted on the anchors |
# | `limit`, `miss` | the score with all windows as anchors, and the root mean square by which 16 anchors miss it |
# | `disjoint` | the score when the two models have different anchors |
# | `chance` | the score after one model's windows were exchanged for those at the same time in another trajectory |
#
# The last four standardise each anchor's column, as the paper's Appendix C does. Randomly paired windows then score
# near 0 by any method, so the limits on them are the same for all methods. `chance` keeps the time, so it can be high
# where all trajectories run alike, as those of the skew product do.


# %% tags=["definition"]
def mean_over_pairs(evidence: Evidence, column: str) -> pd.Series:
    return evidence.pairs.groupby("seed")[column].mean()


def mismatch_ratio(evidence: Evidence, rival: str) -> pd.Series:
    """Log2 of the mismatch of relative embeddings over that of a rival description."""
    floor = 1e-6  # keeps the ratio finite when no window is mismatched
    relative_mismatch = 1 + floor - mean_over_pairs(evidence, "relative")
    rival_mismatch = 1 + floor - mean_over_pairs(evidence, rival)
    return np.log2(relative_mismatch / rival_mismatch)


def error_of_few_anchors(evidence: Evidence) -> pd.Series:
    return mean_over_pairs(evidence, "miss") / mean_over_pairs(evidence, "limit").abs()


# %% tags=["definition"]
NEAR_ZERO = {"above": -ALIGNMENT_MARGIN, "below": ALIGNMENT_MARGIN, "unit": "score (App. C)"}
ON_THE_METHOD = {
    "relative_better": Claim(
        "Relative embeddings vary less across models than absolute ones",
        [
            Part(
                "log2 of the mismatch, relative over absolute",
                lambda evidence: mismatch_ratio(evidence, "absolute"),
                below=0,
                margin=LOG2_MARGIN,
                unit=LOG2_RATIO,
            )
        ],
        of_the_method=True,
    ),
    "anchors_settle": Claim(
        "The score is stable from 16 anchors on",
        [
            Part(
                "the error of one draw of 16, as a share of the score",
                error_of_few_anchors,
                below=0.05,
                unit="relative error",
            )
        ],
        of_the_method=True,
    ),
    "disjoint_zero": Claim(
        "Disjoint anchors give an alignment near zero",
        [Part("alignment with disjoint anchors", lambda evidence: mean_over_pairs(evidence, "disjoint"), **NEAR_ZERO)],
        of_the_method=True,
    ),
}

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
# The second takes the partial correlation of alignment $x$ and error $y$, given the untrained alignment $u$:
#
# $$\rho_{xy \cdot u} = \frac{\rho_{xy} - \rho_{xu}\,\rho_{yu}}{\sqrt{(1 - \rho_{xu}^2)(1 - \rho_{yu}^2)}} .$$


# %% tags=["definition"]
def correlation_given_untrained(evidence: Evidence) -> pd.Series:
    x, y, u = "alignment_true", "test_mse", "alignment_untrained"
    correlations = {}
    for seed, rows in evidence.runs.groupby("seed"):
        if len(rows) < 4:
            continue
        rho = rows[[x, y, u]].astype(float).corr("spearman", min_periods=4)
        numerator = rho.loc[x, y] - rho.loc[x, u] * rho.loc[y, u]
        denominator = ((1 - rho.loc[x, u] ** 2) * (1 - rho.loc[y, u] ** 2)) ** 0.5
        # If u ranks the models just as x or y does, nothing is left to correlate.
        correlations[seed] = numerator / denominator if denominator > 1e-6 else np.nan
    return pd.Series(correlations, dtype=float)


def chance_minus_disjoint(evidence: Evidence) -> pd.Series:
    return mean_over_pairs(evidence, "chance") - mean_over_pairs(evidence, "disjoint")


# %% tags=["definition"]
OUR_QUESTIONS = {
    "rnns_cluster": Claim(
        "Do RNNs align better with each other than with any other family?",
        [
            Part(
                "RNN-RNN minus RNN with the nearest family",
                lambda evidence: cluster_gap(evidence, "gru"),
                applies=lambda system: system != "logistic_map",
                **HIGHER,
            )
        ],
        of_the_paper=False,
    ),
    "error_given_untrained": Claim(
        "Does alignment go with lower error, given the untrained alignment?",
        [Part("partial rank correlation over models", correlation_given_untrained, **NEGATIVE)],
        of_the_paper=False,
    ),
    "rivals_rotation": Claim(
        "Do relative embeddings rival a fitted rotation?",
        [
            Part(
                "log2 of the mismatch, relative over rotated",
                lambda evidence: mismatch_ratio(evidence, "rotated"),
                below=LOG2_MARGIN,
                unit=LOG2_RATIO,
            )
        ],
        of_the_paper=False,
        of_the_method=True,
    ),
    "disjoint_is_chance": Claim(
        "Is the score with disjoint anchors the level of chance?",
        [Part("chance minus the disjoint score", chance_minus_disjoint, **NEAR_ZERO)],
        of_the_paper=False,
        of_the_method=True,
    ),
}

# %% [markdown]
# `CLAIMS` is what the study judges. `STATISTICS` stands for their code alone, without limits, names or wording. After
# an edit to a cell above, run the cells from there to here again.

# %% tags=["definition"]
CLAIMS = ON_FAMILIES | ON_THE_TRUE_SYSTEM | ON_ERRORS | ON_THE_METHOD | OUR_QUESTIONS
STATISTICS = Statistics(CLAIMS)
define.claims(CLAIMS)

# %% [markdown]
# A small case: the claims on families, on one system, from two seeds and four halves. Its intervals are wide, and can
# differ from those of the study.

# %%
SHOWN_COLUMNS = ["claim", "statistic", "rule", "estimate", "low", "high", "verdict"]


def small_case(claims: dict[str, Claim]) -> pd.DataFrame | None:
    """Every part of some claims, judged quickly on one system."""
    system = study.focus
    try:
        latents = study.latents(system)
    except InputError as refusal:  # a merged study may have none
        print(f"The small case is left out, since it needs the latents: {refusal}")
        return None
    runs = study.table("runs").query("system == @system and seed < 2")
    history = study.table("history").query("system == @system")
    no_sweep = study.table("sweep")[:0]
    evidence = weigh(claims, latents, study.method, runs, history, no_sweep, halves=4)
    return judge(claims, evidence.assign(system=system))[SHOWN_COLUMNS].round(2)


small_case(ON_FAMILIES)

# %% [markdown]
# ## The evidence
#
# Each statistic is measured on every system. This is the costly step, and the only one that needs the latents.
#
# The paper calls its pendulum chaotic, but releases it within ±20°, where the motion is regular. Both readings are
# judged. The `paper` profile tunes the chaotic one like any system; the others lend it the regular one's settings.

# %% tags=["result"]
RUN_COLUMNS = ["system", "model", "seed", "diverged", "val_mse", "test_mse", "persistence_mse", "linear_mse"]


def make_evidence(
    latents: Mapping[str, Latents],
    runs: pd.DataFrame,
    history: pd.DataFrame,
    sweep: pd.DataFrame,
    tuning: pd.DataFrame,
    halves: int = 30,
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The measured statistics, each seed's mean matching, and the runs on the chaotic pendulum."""
    by_system = all_systems(study, latents, runs, history, tuning)
    evidence, matching = [], []
    for system, final in by_system.items():
        candidates = sweep[sweep.system == system]
        weighed = weigh(STATISTICS.claims, final.latents, study.method, final.runs, final.history, candidates, halves)
        evidence.append(weighed.assign(system=system))

        pairs = pair_table(final.latents, study.scorer(final.latents), final.runs).assign(system=system)
        matching.append(pairs.groupby(["system", "seed"], as_index=False)[["relative", "absolute", "rotated"]].mean())

    chaotic_runs = by_system[CHAOTIC].runs if CHAOTIC in by_system else runs[:0]
    return pd.concat(evidence), pd.concat(matching), chaotic_runs[RUN_COLUMNS]


_ = study.result(["claim_evidence", "matching", "chaotic_runs"], make_evidence, smoke={"halves": 3})

# %% [markdown]
# ## The verdicts
#
# Judging needs only that table. So a merged study that has no latents can be judged again after a limit was edited.
# An interval depends on how many systems are judged, which is why these two tables are marked `whole`.


# %% tags=["result"]
def make_verdicts(claim_evidence: pd.DataFrame, runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Every part of every claim with its verdict, and the parts that decide their claims."""
    for system, rows in runs.groupby("system"):
        could_be_weighed = len(claim_evidence) > 0 and not rows.diverged.any()  # too few runs give no statistic
        if could_be_weighed and system not in set(claim_evidence.system):
            raise InputError(f"no evidence was recorded on {system}; run notebook 08 on that part, and merge again")
    chance = recorded_chance(claim_evidence, "chance_level", study.method)
    evidence = match_evidence(CLAIMS, claim_evidence.assign(chance_level=chance))
    parts = judge(CLAIMS, evidence)
    return parts, verdicts(parts)


parts, deciding_parts = study.result(["claim_parts", "claims"], make_verdicts, whole=True)


# %% tags=["figure"]
def draw_claims(claims: pd.DataFrame, chaotic_runs: pd.DataFrame) -> plt.Figure:
    judged_systems = list(claims.system.unique())
    built_in = [system for system in plots.SYSTEM_NAMES if system in judged_systems]
    added = [system for system in judged_systems if system not in built_in]
    figure = draw_verdicts(claims, "system", built_in + added)

    notes = ["a cell shows the part that decides its claim, with its interval"]
    if (claims.scope == "paper").any():
        notes.append("framed: where the paper makes the claim")
    if chaotic_runs.diverged.any():
        notes.append(f"diverged runs on the chaotic pendulum: {chaotic_runs.diverged.sum()}")
    plots.note(figure, " · ".join(notes))
    return figure


study.figure("claims", draw_claims)

# %% tags=["figure"]
latex = study.verdicts_to_latex()  # for a paper: print it, or take claims.tex from beside the figure

# %%
print(f"Every part, on {study.focus}:")
parts[parts.system == study.focus][[*SHOWN_COLUMNS, "untrained"]].reset_index(drop=True).round(3)

# %% [markdown]
# ## What it shows
#
# There is one verdict for each claim and system, so a claim that the paper makes on every system weighs more in a tally
# than one that it makes on Lorenz alone. Each line therefore names the systems that it rests on.
# [The findings](../../docs/findings.md#Other-readings-of-the-paper) give the tallies under other readings of where the
# paper makes a claim.


# %%
def describe_claim(rows: pd.DataFrame, system_count: int) -> str:
    """One claim's verdicts in words, each with its systems. `system_count` is the number of systems in the study."""
    if len(rows) == system_count > 1 and rows.verdict.nunique() == 1:
        return f"{rows.verdict.iloc[0]} on all {system_count} systems"
    phrases = [f"{verdict} on {', '.join(systems)}" for verdict, systems in rows.groupby("verdict").system]
    return "; ".join(phrases)


SCOPES = {
    "paper": "The paper's claims, where it makes them",
    "beyond": "The paper's claims, on systems where it does not make them",
    "ours": "Our own questions",
}
for scope, title in SCOPES.items():
    in_scope = deciding_parts[deciding_parts.scope == scope]
    print(f"{title}: {tally(in_scope)}.")
    for name, rows in in_scope.groupby("claim", sort=False):
        say(f"- {rows.statement.iloc[0]} ({name}):", f"{describe_claim(rows, deciding_parts.system.nunique())}.")
    print()

# %% [markdown]
# A verdict speaks of this implementation, its training budget and its learning rates; [notebook 08h](08h_choices.ipynb)
# shows which depend on those rates. Where the untrained models give the same statistic, the claim is one about
# architectures or data, and owes nothing to learning. With one channel, as in the logistic map, the cosine between last
# states is only a sign, so alignment with the true system says little there.
#
# ## Your turn: a claim of your own
#
# Does the propagator shape the latent space: across families, do two Koopman models, or two ODE models, align better
# than other pairs? Write the rule down before you look. To judge it on every system and seed, move the statistic into a
# definition cell above `CLAIMS`, add the claim there, and run with a profile.


# %%
def propagator_gap(evidence: Evidence) -> pd.Series:
    """Among the pairs that cross families: those with the same kind of propagator, minus the others."""
    pairs = evidence.pairs
    crossing = pairs[pairs.a.map(family) != pairs.b.map(family)]
    prefix_a = crossing.a.map(lambda model: model.split("_")[0])  # such as "koopman" or "node"
    prefix_b = crossing.b.map(lambda model: model.split("_")[0])
    same = crossing[prefix_a == prefix_b].groupby("seed").alignment.mean()
    different = crossing[prefix_a != prefix_b].groupby("seed").alignment.mean()
    return seedwise_difference(same, different)


same_propagator = Part("same minus other propagator", propagator_gap, **HIGHER)
small_case({"mine": Claim("Does a shared propagator align two models?", [same_propagator], of_the_paper=False)})

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(claims: pd.DataFrame) -> list[str]:
    as_made = claims[claims.scope == "paper"]
    if as_made.empty:
        return ["The paper makes none of the claims that were judged here on these systems."]

    counts = as_made.verdict.value_counts()
    is_on_the_method = as_made.claim.isin([name for name, claim in CLAIMS.items() if claim.of_the_method])
    checks = (is_on_the_method & (as_made.verdict == HOLDS)).sum()
    given = as_made[~is_on_the_method].groupby("statement", sort=False).verdict.agg(set)
    supported = [f"“{claim}”" for claim, seen in given.items() if HOLDS in seen and FAILS not in seen]
    holds_elsewhere = claims[(claims.scope == "beyond") & (claims.verdict == HOLDS)].statement.value_counts()
    unsupported = []
    for claim, seen in given.items():
        if FAILS in seen and HOLDS not in seen:
            unsupported.append(f"“{claim}” (it holds on {holds_elsewhere.get(claim, 0)} of the other systems)")
    return [
        f"On the systems where the paper makes its claims, {counts.get(HOLDS, 0)} of {len(as_made)} verdicts hold "
        f"({checks} of them checks of the method), {counts.get(FAILS, 0)} do not, and {counts.get(UNDECIDED, 0)} are "
        f"undecided.",
        f"Claims about models that hold on some of those systems and fail on none: {listing(supported)}.",
        f"Claims that fail on some of them and hold on none: {listing(unsupported)}.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [8b. Controls](08b_controls.ipynb) — How much of a score or an error is owed to training, and how much would
# be there without it?
