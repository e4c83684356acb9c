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
#     - choices
#     - measures
#     makes:
#     - choice_evidence
#     - choice_runs
#     - choice_pairs
#     - measure_evidence
#     - measure_pairs
#     - choice_verdicts
#     - measure_verdicts
#     name: 08h_choices
#     needs:
#     - runs
#     - claim_evidence
#     uses:
#     - systems
#     - models
#     - training
#     - method
#     - claims
# ---

# %% [markdown]
# # 8h. Choices
#
# **Which verdicts hold however they are asked?**
#
# The verdicts of [notebook 08](08_claims.ipynb) rest on the learning rates that the tuning chose, and on one score.
# Here the same claims are judged again, by the same rules, in two steps:
#
# 1. Every claim, at one fixed learning rate, and with latents that are centred in place of z-scored.
# 2. The claims about families, under ten measures of similarity.
#
# Other choices can reverse a verdict that survives these: [notebook 08c](08c_protocol.ipynb) tries teacher forcing and
# a shorter window.
#
# *From the published study. A row is a claim, and a square its verdict on one system. The first block sums up the next
# four, each of which asks in another way.* [The answer in words](#The-answer) is at the end.
#
# ![Each claim's verdict on each system, asked in four ways](../../figures/choices.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement, islice

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.patches import Patch

from relalign.errors import InputError
from relalign.grid import Run
from relalign.models import family
from relalign.relative import PAPER_METHOD, Method, Scorer, centre
from relalign.stats import whiten
from relalign.study import Study, define, plots
from relalign.study.answers import listing
from relalign.study.claims import (
    ALIGNMENT,
    FAILS,
    HOLDS,
    NO_VERDICT,
    UNDECIDED,
    Claim,
    PairScorer,
    Statistics,
    has_geometry,
    judge,
    match_evidence,
    mean_scores,
    recorded_chance,
    score_runs,
    tally,
    verdicts,
    weigh,
    weigh_pairs,
)
from relalign.study.final_runs import SystemRuns, all_systems, final_jobs
from relalign.study.latents import ByRun, Latents
from relalign.study.reporting import say
from relalign.training import Job

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Four ways to ask, and a control
#
# | condition | learning rate | latents | seeds |
# |---|---|---|---|
# | the study | tuned | normalised by the study's method | all |
# | centred | tuned | centred | all |
# | fixed rate | $10^{-3}$ | normalised by the study's method | the first five |
# | fixed rate, centred | $10^{-3}$ | centred | the first five |
# | fewer seeds (the control) | tuned | normalised by the study's method | the first five |
#
# The fixed rate is the median of those in the authors' public code. Every run keeps its tuned sizes, and the ESN, which
# has no rate, stays as it is. The sweep has no fixed rate, so the claim that needs it is not asked there.
#
# The paper's method z-scores each feature, $\tilde z_j = (z_j - \mu_j) / \sigma_j$, and the `centred` method stops at
# $z_j - \mu_j$. [Notebook 08i](08i_silent_features.ipynb) shows how the two choices meet. The rules on alignment follow
# the chance level of `centred`, which is measured on each system as notebook 08 describes.

# %% tags=["setup"]
FIXED_RATE = 1e-3
FIXED_RATE_SEEDS = 5
STUDY, CENTRED, FEWER_SEEDS, FIXED, BOTH = "the study", "centred", "fewer seeds", "fixed rate", "fixed rate, centred"


# %%
def at_the_fixed_rate(job: Job) -> Job:
    has_no_rate = hasattr(job.untrained_model(), "fit")  # as the ESN
    return job if has_no_rate else replace(job, lr=FIXED_RATE)


def train_at_the_fixed_rate(jobs: list[Job]) -> SystemRuns:
    """Runs that the tuning or the study has already made at this rate come from the store."""
    trained = study.train([at_the_fixed_rate(job) for job in jobs if job.seed < FIXED_RATE_SEEDS], "the fixed rate")
    summaries = pd.DataFrame([run.summary() for run in trained])
    history = pd.concat(run.history.assign(model=run.job.model, seed=run.job.seed) for run in trained)
    return SystemRuns(Latents.of(trained), summaries, history)


def first_seeds(final: SystemRuns) -> SystemRuns:
    latents = final.latents.of_runs(set(final.runs.model), FIXED_RATE_SEEDS)
    return SystemRuns(latents, final.runs[final.runs.seed < FIXED_RATE_SEEDS], final.history)


# %% [markdown]
# ### A reversal, or only less certainty?
#
# A verdict is **reversed** if it goes from "holds" to "does not hold", or back. One that passes into or out of
# "undecided" may have moved by less than its interval. And five seeds give wider intervals than ten, so a verdict can
# become undecided although nothing has changed. The control tells: if the study's own first five seeds give that same
# verdict, the change is put down to the seeds.


# %% tags=["setup"]
ALWAYS_HOLDS, ALWAYS_FAILS, DEPENDS = "holds every way", "fails every way", "depends on a choice"
MAY_HOLD, MAY_FAIL = "holds, or is undecided", "fails, or is undecided"


def kind_of_change(verdict: str, in_the_study: str, with_as_many_seeds: str) -> str:
    """How a verdict differs from the study's. The last argument is the study's verdict from this condition's seeds."""
    if verdict == in_the_study:
        return "none"
    if {verdict, in_the_study} == {HOLDS, FAILS}:
        return "reversed"
    if verdict == with_as_many_seeds:
        return "as with fewer seeds"
    return "out of undecided" if verdict in (HOLDS, FAILS) else "into undecided"


def outcome(ways: Collection[str]) -> str:
    """One claim's verdicts on one system, summed up over the ways of asking."""
    given = set(ways)
    if {HOLDS, FAILS} <= given:
        return DEPENDS
    if HOLDS in given:
        return ALWAYS_HOLDS if given == {HOLDS} else MAY_HOLD
    if FAILS in given:
        return ALWAYS_FAILS if given == {FAILS} else MAY_FAIL
    return UNDECIDED


# %%
cases = pd.DataFrame(
    [(FAILS, HOLDS, HOLDS), (UNDECIDED, HOLDS, HOLDS), (UNDECIDED, HOLDS, UNDECIDED), (HOLDS, UNDECIDED, UNDECIDED)],
    columns=[FIXED, STUDY, FEWER_SEEDS],
)
cases.assign(change=[kind_of_change(*case) for case in cases.itertuples(index=False)])

# %% [markdown]
# ### The evidence
#
# The study's own evidence is notebook 08's, so if you choose among the trained models, run that with the same ones. The
# other conditions are weighed here in the same way, except that the claims on the method get 10 halves in place of 30.
#
# Two more tables set the tuned rates beside the fixed one, on the same seeds: `choice_runs` has each run's errors and
# mean alignments, and `choice_pairs` the mean alignment of each pair of models.

# %%
STATISTICS = Statistics(define.current.claims)


def weigh_conditions(
    claims: Mapping[str, Claim], tuned: SystemRuns, fixed: SystemRuns, sweep: pd.DataFrame, halves: int
) -> pd.DataFrame:
    """The evidence on one system under each condition but the study's own."""
    centred = replace(study.method, normalize=centre)
    unscored_sweep = sweep.assign(alignment_true=np.nan, alignment_untrained=np.nan)  # those were not centred
    conditions = {
        CENTRED: (tuned, centred, unscored_sweep),
        FEWER_SEEDS: (first_seeds(tuned), study.method, sweep),
        FIXED: (fixed, study.method, sweep[:0]),
        BOTH: (fixed, centred, sweep[:0]),
    }
    if tuned.runs.seed.nunique() <= FIXED_RATE_SEEDS:  # the study is then its own control
        del conditions[FEWER_SEEDS]

    tables = []
    for name, (final, method, candidates) in conditions.items():
        weighed = weigh(claims, final.latents, method, final.runs, final.history, candidates, halves)
        tables.append(weighed.assign(condition=name, seeds=final.runs.seed.nunique(), halves=halves))
    return pd.concat(tables)


def describe_runs(final: SystemRuns, scorer: Scorer) -> pd.DataFrame:
    """A row for each run, with its errors and its mean alignments. A diverged run has no alignments."""
    trained = final.latents.trained
    before = mean_scores(scorer, {run: z for run, z in final.latents.untrained.items() if run in trained})
    before = before.rename(columns={"alignment_true": "alignment_untrained", "alignment_models": "untrained_models"})
    scores = mean_scores(scorer, trained).merge(before.drop(columns="alignment_seeds"))
    errors = final.runs[["model", "seed", "diverged", "epochs", "val_mse", "test_mse"]]
    return errors.merge(scores, how="left")


def describe_pairs(scorer: Scorer, models: Sequence[str], trained: ByRun, **controls: ByRun) -> pd.DataFrame:
    """A row for each two models a and b, with their mean score under one seed; for a == b, that between seeds.

    `sd` is the standard deviation of that score over seeds. Each control adds a column of the same means.
    """

    def by_pair(spaces: ByRun) -> pd.api.typing.SeriesGroupBy:
        by_run = score_runs(scorer, spaces).groupby(["model", "other", "seed"], as_index=False).score.mean()
        return by_run.groupby(["model", "other"]).score

    pairs = pd.MultiIndex.from_tuples(combinations_with_replacement(models, 2), names=["a", "b"])
    table = by_pair(trained).agg(score="mean", sd="std", seeds="count").reindex(pairs)
    for name, spaces in controls.items():
        table[name] = by_pair(spaces).mean().reindex(pairs)
    return table.dropna(subset="score").round(6).reset_index()


# %% tags=["result"]
def make_choice_evidence(
    latents: Mapping[str, Latents],
    runs: pd.DataFrame,
    history: pd.DataFrame,
    sweep: pd.DataFrame,
    tuning: pd.DataFrame,
    halves: int = 30,
    method_halves: int = 10,
    most_systems: int | None = None,
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The measured statistics under each condition; and at both kinds of rate, the runs and the pairs of models.

    The claims on the method cost most, so they get only `method_halves` halves. With 0 they are left out.
    """
    on_models = {name: claim for name, claim in STATISTICS.claims.items() if not claim.of_the_method}
    on_the_method = {name: claim for name, claim in STATISTICS.claims.items() if claim.of_the_method}
    by_system = all_systems(study, latents, runs, history, tuning)
    evidence, described_runs, described_pairs = [], [], []
    for system, tuned in islice(by_system.items(), most_systems):
        fixed = train_at_the_fixed_rate(final_jobs(study, runs, tuning, system))
        candidates = sweep[sweep.system == system]
        for claims, count in [(on_models, halves), (on_the_method, method_halves)]:
            if count:
                evidence.append(weigh_conditions(claims, tuned, fixed, candidates, count).assign(system=system))

        scorers = {"study": study.scorer(tuned.latents), "centred": study.scorer(tuned.latents, normalize=centre)}
        for rate, final in {"tuned": first_seeds(tuned), "fixed": fixed}.items():
            for method, scorer in scorers.items():
                labels = {"system": system, "rate": rate, "method": method}
                pairs = describe_pairs(scorer, final.runs.model.unique(), final.latents.trained)
                described_runs.append(describe_runs(final, scorer).assign(**labels))
                described_pairs.append(pairs.assign(**labels))
    return pd.concat(evidence), pd.concat(described_runs), pd.concat(described_pairs)


_, choice_runs, _ = study.result(
    ["choice_evidence", "choice_runs", "choice_pairs"],
    make_choice_evidence,
    smoke={"halves": 2, "method_halves": 0, "most_systems": 1},
)

# %% [markdown]
# What does the fixed rate cost, and what does it do? The table pairs the runs by model and seed, and leaves out the ESN
# and any pair in which a run diverged. Errors are compared by the geometric mean of their ratio.


# %%
def effect_of_the_rate(choice_runs: pd.DataFrame) -> pd.DataFrame:
    networks = choice_runs[(choice_runs.method == "study") & (choice_runs.model != "esn") & ~choice_runs.diverged]
    tuned, fixed = networks[networks.rate == "tuned"], networks[networks.rate == "fixed"]
    paired = tuned.merge(fixed, on=["system", "model", "seed"], suffixes=(", tuned", ", fixed"))
    paired["log ratio"] = np.log(paired["test_mse, fixed"] / paired["test_mse, tuned"])

    by_system = paired.groupby("system", sort=False)
    effects = {"runs": by_system.size(), "test error, fixed / tuned": np.exp(by_system["log ratio"].mean())}
    for score in ("alignment_true", "alignment_models"):
        effects |= {f"{score}, {rate}": by_system[f"{score}, {rate}"].mean() for rate in ("tuned", "fixed")}
    return pd.DataFrame(effects)


effect_of_the_rate(choice_runs).round(2)

# %% [markdown]
# And does training bring different models closer at all? Here is their mean alignment with each other, the ESN among
# them, before training and at either rate.

# %%
by_the_study = choice_runs[(choice_runs.method == "study") & ~choice_runs.diverged]
between_models = by_the_study.pivot_table("alignment_models", "system", "rate", sort=False)
between_models["untrained"] = by_the_study.groupby("system").untrained_models.mean()
between_models.loc["mean over systems"] = between_models.mean()
between_models.round(3)

# %% [markdown]
# ### The verdicts
#
# Judging needs only the tables of evidence, so a merged study without latents or weights is judged too.
#
# A rule such as "above 0" holds for any steady difference, however slight. So the column `small` marks each verdict
# whose interval lies within the margin that notebook 08 calls too small to matter.

# %% tags=["result"]
CLAIMS = define.current.claims


def is_within_margin(row: pd.Series, chance: float) -> bool:
    part = next(part for part in CLAIMS[row.claim].parts if part.statistic == row.statistic)
    margin = part.at_chance(chance).margin
    return -margin < row.low and row.high < margin


def judge_once(evidence: pd.DataFrame) -> pd.DataFrame:
    """The part that decides each claim on each system, under one condition or measure."""
    parts = judge(CLAIMS, match_evidence(CLAIMS, evidence))
    by_system = evidence.groupby("system")[["chance_level", "seeds"]].first()
    parts = parts.join(by_system, on="system")
    is_small = pd.Series([is_within_margin(row, row.chance_level) for _, row in parts.iterrows()], dtype=bool)

    # A claim needs all its parts. So it holds by little if any of them does, and fails by little if all that fail do.
    alike = is_small.groupby([parts.claim, parts.system, parts.verdict])
    parts["small"] = alike.transform("any").where(parts.verdict == HOLDS, alike.transform("all"))
    return verdicts(parts)


def judge_each(evidence: pd.DataFrame, by: str) -> pd.DataFrame:
    """Judge the evidence apart for each value of its column `by`."""
    tables = [judge_once(rows).assign(**{by: name}) for name, rows in evidence.groupby(by, sort=False)]
    return pd.concat(tables, ignore_index=True) if tables else judge_once(evidence).assign(**{by: ""})


def make_choice_verdicts(
    claim_evidence: pd.DataFrame, choice_evidence: pd.DataFrame, runs: pd.DataFrame
) -> pd.DataFrame:
    """Each verdict under each condition, with its `change` from the study's, and the `outcome` over all four ways."""
    chance = recorded_chance(claim_evidence, "chance_level", study.method)
    of_the_study = claim_evidence.assign(condition=STUDY, chance_level=chance, seeds=runs.seed.nunique())
    table = judge_each(pd.concat([of_the_study, choice_evidence]), "condition")
    was_asked_again = table.groupby(["claim", "system"]).condition.transform("size") > 1
    table = table[was_asked_again]

    all_changes, outcomes = [], []
    for row in table.itertuples():
        alike = table[(table.claim == row.claim) & (table.system == row.system)]
        verdict_under = alike.set_index("condition").verdict
        in_the_study = verdict_under.get(STUDY, NO_VERDICT)
        has_all_seeds = row.condition == CENTRED
        with_as_many_seeds = in_the_study if has_all_seeds else verdict_under.get(FEWER_SEEDS, in_the_study)
        all_changes.append(kind_of_change(row.verdict, in_the_study, with_as_many_seeds))
        outcomes.append(outcome(verdict_under.drop(FEWER_SEEDS, errors="ignore")))
    return table.assign(change=all_changes, outcome=outcomes)


choice_verdicts = study.result("choice_verdicts", make_choice_verdicts, whole=True)

# %% tags=["figure"]
COLOURS = {HOLDS: "#0173b2", FAILS: "#de8f05", UNDECIDED: "#dcdcdc", NO_VERDICT: "#f6f6f6"}
OUTCOME_COLOURS = {MAY_HOLD: "#a6d3ee", MAY_FAIL: "#f8d9a6", DEPENDS: "#b0247e"}  # besides those of the verdicts
SQUARE_INCHES = 0.135
WHICH_SQUARES = "a square per system on which the paper makes the claim, or else on any"


def where_claimed(table: pd.DataFrame) -> pd.DataFrame:
    """Each claim on the systems where the paper makes it; if the study has none of those, on all."""
    is_claimed_somewhere = (table.scope == "paper").groupby(table.claim).transform("any").astype(bool)
    return table[(table.scope == "paper") | ~is_claimed_somewhere]


def draw_squares(ax: plt.Axes, squares: pd.DataFrame, blocks: Sequence[str], systems: Sequence[str]) -> None:
    """Blocks side by side, with a column for each system. A square has a block, a system, y, fill and small."""
    block_width = max(len(systems), 7) + 1  # which leaves room for a title
    first_x = {block: index * block_width + (block_width - len(systems)) / 2 for index, block in enumerate(blocks)}
    x = squares.block.map(first_x) + squares.system.map(systems.index)
    ax.bar(x, height=0.7, width=0.86, bottom=squares.y - 0.35, color=squares.fill.map(COLOURS | OUTCOME_COLOURS))
    ax.plot(x[squares.small], squares.y[squares.small], "o", color="white", ms=2.8, mew=0)

    for index, block in enumerate(blocks):
        middle = (index + 0.5) * block_width - 0.5
        ax.text(middle, 1.01, block, transform=ax.get_xaxis_transform(), ha="center", va="bottom", fontsize=8)
    ticks = [first_x[block] + index for block in blocks for index in range(len(systems))]
    ax.set_xticks(ticks, [plots.label(system) for system in systems] * len(blocks), rotation=90, fontsize=7)
    ax.set_xlim(-0.5, len(blocks) * block_width - 0.5)
    ax.tick_params(length=0)
    ax.grid(axis="y", color="0.93")
    ax.spines[:].set_visible(False)


def square_keys(fills: Collection[str]) -> list:
    """The legend of `draw_squares`."""
    colours = {name: colour for name, colour in (COLOURS | OUTCOME_COLOURS).items() if name in set(fills)}
    dot = plots.key("dot: too small to matter", marker="o", mfc="white", mec="0.5", ms=4)
    return [*(Patch(color=colour, label=name) for name, colour in colours.items()), dot]


def nothing_to_draw(reason: str) -> plt.Figure:
    figure, ax = plt.subplots(figsize=(6, 1))
    ax.text(0.5, 0.5, reason, ha="center")
    ax.set_axis_off()
    return figure


# %% tags=["figure"]
HEADINGS = [
    "Hold in all four ways",
    "Fail in all four ways",
    "Depend on a choice, on one system or more",
    "Never reversed, but undecided somewhere, or not alike on all systems",
    "Our own questions, which the paper does not ask",
]


def heading_of(rows: pd.DataFrame) -> str:
    """Where one claim belongs, given its outcomes on all its systems."""
    always_holds, always_fails, depends, mixed, ours = HEADINGS
    if (rows.scope == "ours").all():
        return ours
    if (rows.outcome == ALWAYS_HOLDS).all():
        return always_holds
    if (rows.outcome == ALWAYS_FAILS).all():
        return always_fails
    return depends if (rows.outcome == DEPENDS).any() else mixed


def draw_choices(choice_verdicts: pd.DataFrame) -> plt.Figure:
    if choice_verdicts.empty:
        return nothing_to_draw("no claim can be judged on these models")
    table = where_claimed(choice_verdicts)
    systems = list(choice_verdicts.system.unique())

    # From top to bottom: each heading, and under it its claims.
    headings = {statement: heading_of(rows) for statement, rows in table.groupby("statement", sort=False)}
    lines = []
    for heading in sorted(set(headings.values()), key=HEADINGS.index):
        lines += [heading, *(statement for statement in headings if headings[statement] == heading)]

    # From left to right: the four ways together, and then each condition.
    seeds = table.groupby("condition").seeds.max()
    names = {
        STUDY: "the study",
        CENTRED: "centred",
        FIXED: f"rate {FIXED_RATE:g}",
        BOTH: "both",
        FEWER_SEEDS: "control",
    }
    titles = {condition: f"{name}\n{seeds[condition]} seeds" for condition, name in names.items() if condition in seeds}
    each_way = table.assign(block=table.condition.map(titles), fill=table.verdict)
    together = table.drop_duplicates(["claim", "system"]).assign(block="all four\nways", small=False)
    together["fill"] = together.outcome.replace({ALWAYS_HOLDS: HOLDS, ALWAYS_FAILS: FAILS})
    squares = pd.concat([together, each_way], ignore_index=True)
    blocks = ["all four\nways", *titles.values()]

    width = 2.5 + SQUARE_INCHES * len(blocks) * (max(len(systems), 7) + 1)
    figure, ax = plt.subplots(figsize=(width, 2.1 + 0.29 * len(lines)))
    draw_squares(ax, squares.assign(y=squares.statement.map(lines.index)), blocks, systems)
    ax.set_yticks([lines.index(statement) for statement in headings], [textwrap.fill(text, 40) for text in headings])
    for heading in set(headings.values()):
        ax.text(0, lines.index(heading) + 0.1, heading, va="center", weight="bold", fontsize=8.5, in_layout=False)
    ax.set_ylim(len(lines) - 0.5, -0.5)
    plots.model_legend(figure, [], square_keys(squares.fill), ncols=4)

    notes = [WHICH_SQUARES, "both: the fixed rate, centred"]
    if FEWER_SEEDS in titles:
        notes.append("control: the study's first seeds")
    plots.note(figure, " · ".join(notes))
    return figure


study.figure("choices", draw_choices)

# %% [markdown]
# ### What it shows


# %%
def listed(rows: pd.DataFrame) -> str:
    """Such as "rnns_align on hopf, lorenz; mlps_rise on lorenz"."""
    phrases = [f"{claim} on {', '.join(systems)}" for claim, systems in rows.groupby("claim", sort=False).system]
    return "; ".join(phrases) or "none"


claimed = where_claimed(choice_verdicts).query("scope != 'ours'")
once = claimed.drop_duplicates(["claim", "system"])
print(f"Of {len(once)} verdicts on the paper's claims, one for each claim and system:")
for name, count in once.outcome.value_counts().items():
    print(f"  {name}: {count}")
say(f"These depend on a choice: {listed(once[once.outcome == DEPENDS])}.")

for condition, rows in claimed[claimed.condition != STUDY].groupby("condition", sort=False):
    counts = rows.change.value_counts()
    say(
        f"- With {condition}: {tally(rows)}. Reversed: {listed(rows[rows.change == 'reversed'])}.",
        f"{counts.get('into undecided', 0)} pass into undecided, {counts.get('out of undecided', 0)} out of it,",
        f"and {counts.get('as with fewer seeds', 0)} change as they do with fewer seeds alone.",
    )

# %% [markdown]
# ## The families under other measures
#
# A *measure* is a measurement, an embedding and a metric together ([notebook 04](../04_relative_embeddings.ipynb)).
# These ten are applied to the study's final runs, whatever the study's own score is. Add a line to judge by one of your
# own. DSA is not among them: it needs windows at even steps in time, and the evaluation windows are drawn at random.

# %%
MEASURES = {
    "cosine": PAPER_METHOD,
    "centred": Method(normalize=centre),
    "whitened": Method(normalize=whiten),
    "cka": Method(metric="cka"),
    "procrustes": Method(metric="procrustes"),
    "rsa": Method(metric="rsa"),
    "knn": Method(metric="knn"),
    "pullback": Method(measurement="pullback"),
    "sensitivity": Method(measurement="sensitivity"),
    "forecast": Method(measurement="forecast"),
}

# %% [markdown]
# Each gives 1 for a space with itself, and the rules follow its chance level $c$: a limit $a$ becomes $c + (1 - c)\,a$.
# That fixes the two ends of the scale, but not its middle. Here are a cloud and two noisy copies of it, by the measures
# that read the latent.

# %%
rng = np.random.default_rng(0)
cloud, noise = rng.normal(size=(2, 300, 8))
copies = {"a little noise": cloud + 0.3 * noise, "much noise": cloud + noise, "unrelated": noise}

ladder = {}
for name, method in MEASURES.items():
    if method.measurement == "latent":
        scorer = Scorer(method, cloud[:, None], None, anchors=40)
        ladder[name] = {copy: scorer(z) for copy, z in copies.items()}
pd.DataFrame(ladder).round(2)

# %% [markdown]
# The measures agree on the order, and not on the size. So the *sign* of a difference between families can be compared
# from one measure to the next. A limit such as "above 0.8", and the margin of a difference, mean something else under
# each.
#
# Every claim that reads only the scores between models is judged. The table `measure_pairs` keeps the mean score of
# each pair of models, and between the seeds of each. Its two controls come from the first `control_seeds` seeds: the
# same score before training, and after the windows of each run were shuffled, which is that pair's own chance level.


# %%
def measure_runs(runs: list[Run], measurement: str, untrained: bool = False) -> ByRun:
    """The array of each run. One that is constant or not finite is left out, as is a model that cannot give it."""
    spaces, refusals = {}, set()
    for run in runs:
        try:
            if measurement == "latent":  # which a run keeps
                of_latents = replace(run, method=PAPER_METHOD)
                z = of_latents.untrained if untrained else of_latents.latents
            else:
                z = run.measure(measurement, untrained=untrained)
        except InputError as refusal:  # an added model may have no `decode`, or no gradient
            refusals.add(str(refusal))
            continue
        if has_geometry(z.numpy()):
            spaces[run.job.model, run.job.seed] = z.numpy()
    for refusal in sorted(refusals):
        print(f"Left out of {measurement}: {refusal}")
    return spaces


def measure_latents(windows: Latents, runs: list[Run], measurement: str, control_seeds: int) -> Latents:
    """The same windows, with one measurement of the runs that did not diverge."""
    kept = [run for run in runs if not run.diverged]
    trained = measure_runs(kept, measurement)
    controls = [run for run in kept if run.job.seed < control_seeds and (run.job.model, run.job.seed) in trained]
    untrained = measure_runs(controls, measurement, untrained=True)
    return replace(windows, trained=trained, untrained=untrained, errors={}, candidates={})


def with_shuffled_windows(spaces: ByRun, seeds: int) -> ByRun:
    rng = np.random.default_rng(0)
    return {(model, seed): rng.permutation(z) for (model, seed), z in spaces.items() if seed < seeds}


# %% tags=["result"]
def make_measure_evidence(
    latents: Mapping[str, Latents],
    runs: pd.DataFrame,
    history: pd.DataFrame,
    tuning: pd.DataFrame,
    halves: int = 20,
    control_seeds: int = 2,
    most_systems: int | None = None,
    measures: Collection[str] = tuple(MEASURES),
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Under each measure: the statistics of the claims about families, and the scores between models."""
    by_system = all_systems(study, latents, runs, history, tuning)
    evidence, described_pairs = [], []
    for system, final in islice(by_system.items(), most_systems):
        final_runs = study.train(final_jobs(study, runs, tuning, system), "final runs")  # from the store
        for name in measures:
            method = MEASURES[name]
            measured = measure_latents(final.latents, final_runs, method.measurement, control_seeds)
            labels = {"system": system, "measure": name, "control_seeds": min(control_seeds, runs.seed.nunique())}

            weighed = weigh_pairs(STATISTICS.claims, measured, method, final.runs, halves)
            evidence.append(weighed.assign(**labels, seeds=runs.seed.nunique(), halves=halves))

            scorer = PairScorer(method, measured.past, measured.future, measured.anchors)
            controls = {
                "untrained": measured.untrained,
                "chance": with_shuffled_windows(measured.trained, control_seeds),
            }
            pairs = describe_pairs(scorer, final.runs.model.unique(), measured.trained, **controls)
            described_pairs.append(pairs.assign(**labels))
    return pd.concat(evidence), pd.concat(described_pairs)


_, measure_pairs = study.result(
    ["measure_evidence", "measure_pairs"],
    make_measure_evidence,
    smoke={"halves": 2, "most_systems": 1, "measures": ["cosine", "cka", "forecast"]},
)


# %% tags=["result"]
def make_measure_verdicts(measure_evidence: pd.DataFrame) -> pd.DataFrame:
    return judge_each(measure_evidence, "measure")


measure_verdicts = study.result("measure_verdicts", make_measure_verdicts, whole=True)

# %% tags=["figure"]
KINDS_OF_PAIR = {
    "seeds of one model": {"marker": "D", "color": "0.2"},
    "within a family": {"marker": "o", "color": "C2"},
    "across families": {"marker": "s", "color": "C4"},
}


def family_scores(measure_pairs: pd.DataFrame) -> pd.DataFrame:
    """On each system, the mean scores of each kind of pair. The ESN has no relatives, so it is left out."""
    pairs = measure_pairs[(measure_pairs.a != "esn") & (measure_pairs.b != "esn")]
    between_seeds, within, across = KINDS_OF_PAIR
    kind = np.select([pairs.a == pairs.b, pairs.a.map(family) == pairs.b.map(family)], [between_seeds, within], across)
    groups = pairs.assign(kind=kind).groupby(["measure", "system", "kind"], sort=False, as_index=False)
    return groups[["score", "untrained", "chance"]].mean()


def draw_scales(axes: Sequence[plt.Axes], measure_pairs: pd.DataFrame, measures: list[str]) -> None:
    """Three panels on one scale: the scores after training, before it, and by chance."""
    scores = family_scores(measure_pairs)
    titles = {"score": "trained", "untrained": "untrained", "chance": "chance: windows shuffled"}
    for ax, (column, title) in zip(axes, titles.items(), strict=True):
        for offset, (kind, style) in zip((-0.25, 0, 0.25), KINDS_OF_PAIR.items(), strict=True):
            over_systems = scores[scores.kind == kind].groupby("measure")[column].agg(["min", "mean", "max"])
            y = over_systems.index.map(measures.index).to_numpy() + offset
            ax.hlines(y, over_systems["min"], over_systems["max"], color=style["color"], lw=0.8)
            ax.plot(over_systems["mean"].to_numpy(), y, ls="", ms=3, label=kind, **style)
        ax.set(title=title, xlabel="score", yticks=range(len(measures)), yticklabels=measures)
    axes[0].set_ylim(len(measures) - 0.5, -0.5)
    axes[-1].legend(loc="center right", fontsize=8)


def draw_measures(measure_verdicts: pd.DataFrame, measure_pairs: pd.DataFrame) -> plt.Figure:
    if measure_verdicts.empty:
        return nothing_to_draw("no claim about families can be judged on these models")
    table = where_claimed(measure_verdicts)
    measures, systems = list(measure_pairs.measure.unique()), list(measure_verdicts.system.unique())

    titles = {}
    for claim, rows in table.groupby("claim", sort=False):
        remark = " (our question)" if (rows.scope == "ours").all() else ""
        remark += " *" if (rows.unit == ALIGNMENT).any() else ""
        titles[claim] = textwrap.fill(rows.statement.iloc[0] + remark, 22)
    squares = table.assign(block=table.claim.map(titles), y=table.measure.map(measures.index), fill=table.verdict)

    width = max(9, 1 + SQUARE_INCHES * len(titles) * (max(len(systems), 7) + 1))
    figure = plt.figure(figsize=(width, 3.2 + 0.48 * len(measures)))
    above, below = figure.subfigures(2, 1, height_ratios=[1.4, 1])
    ax = above.subplots()
    draw_squares(ax, squares, list(titles.values()), systems)
    ax.set(yticks=range(len(measures)), yticklabels=measures, ylim=(len(measures) - 0.5, -0.5))
    above.legend(handles=square_keys(squares.fill), loc="outside lower center", ncols=5)
    draw_scales(below.subplots(1, 3, sharex=True, sharey=True), measure_pairs, measures)

    notes = [WHICH_SQUARES, "* has a limit that means something else under each measure"]
    plots.note(figure, " · ".join([*notes, "scores: the mean and the range over systems, without the ESN"]))
    return figure


study.figure("measures", draw_measures)

# %% [markdown]
# ### What it shows

# %%
claimed = where_claimed(measure_verdicts).query("scope != 'ours'")
if claimed.empty:
    print("The claims about families need models of two families, or two RNNs.")
by_cosine = claimed[claimed.measure == "cosine"].set_index(["claim", "system"]).verdict.rename("by_cosine")
for measure, rows in claimed.join(by_cosine, on=["claim", "system"]).groupby("measure", sort=False):
    is_reversed = (
        rows.verdict.isin([HOLDS, FAILS]) & rows.by_cosine.isin([HOLDS, FAILS]) & (rows.verdict != rows.by_cosine)
    )
    slight = (rows.small & (rows.verdict == HOLDS)).sum()
    say(
        f"- {measure}: {tally(rows)}; {slight} hold by too little to matter.",
        f"Reversed from the paper's cosine: {listed(rows[is_reversed])}.",
    )

# %% [markdown]
# A claim that is reversed here is one about the measure as much as about the families. This notebook does not say which
# measure to believe; [notebook 08d](08d_scorecard.ipynb) grades them.
#
# ## Your turn: how far from the limit?
#
# Every verdict keeps its estimate and its interval. Pick a claim, and see how far each choice moves it.

# %%
claim = "transformers_least"
on_one_system = choice_verdicts[(choice_verdicts.claim == claim) & (choice_verdicts.system == study.focus)]
on_one_system.set_index("condition")[["statistic", "estimate", "low", "high", "verdict", "change"]].round(3)

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(choice_verdicts: pd.DataFrame, measure_verdicts: pd.DataFrame) -> list[str]:
    claimed = where_claimed(choice_verdicts).query("scope != 'ours'")
    outcomes = claimed.drop_duplicates(["claim", "system"]).outcome
    reversed_claims = [f"“{claim}”" for claim in claimed.statement[claimed.outcome == DEPENDS].unique()]

    on_families = where_claimed(measure_verdicts).query("scope != 'ours'")
    given = on_families.groupby(["claim", "system"]).verdict.agg(set)
    is_reversed = given.map(lambda seen: {HOLDS, FAILS} <= seen).astype(bool)
    on_a_limit = is_reversed[given.index.get_level_values("claim") == "rnns_align"]
    return [
        f"Of {len(outcomes)} verdicts on the paper's claims, {(outcomes == ALWAYS_HOLDS).sum()} hold and "
        f"{(outcomes == ALWAYS_FAILS).sum()} fail whether the learning rate is tuned or fixed, and whether features "
        f"are z-scored or only centred.",
        f"Those choices reverse {(outcomes == DEPENDS).sum()}, on these claims: {listing(reversed_claims)}.",
        f"Of the {len(given)} verdicts about families, {is_reversed.sum()} hold under one measure of similarity and "
        f"fail under another, though {on_a_limit.sum()} of those are on whether RNNs align well, whose limit means "
        f"something else under each.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [8i. Silent features](08i_silent_features.ipynb) — Does the learning rate move the score by leaving features
# that are nearly silent?
