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
#     name: 14e_claims
#     needs:
#     - survey
#     - survey_pairs
#     - rates
#     uses:
#     - systems
#     - models
#     - training
#     - method
#     - claims
# ---

# %% [markdown]
# # 14e. The claims on the flows
#
# **Do the paper's claims about its models carry over to a hundred chaotic flows?**
#
# The statistics and rules are the definition cells of [notebook 08](../claims/08_claims.ipynb), and the runs are those
# of [notebook 14](14_survey.ipynb). Nothing is trained or saved here, so a claim that you add to notebook 08 is judged
# on the published survey too.
#
# [The answer](#The-answer) is at the end.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # the settings that you gave notebook 14, if any

# %% tags=["setup"]
import numpy as np
import pandas as pd

from relalign.relative import Method
from relalign.stats import mean_interval
from relalign.study import Study, define
from relalign.study.answers import conclude, listing
from relalign.study.claims import FAILS, HOLDS, UNDECIDED, Claim, Evidence, Part, estimate, tally, verdicts
from relalign.study.survey import PREFIX, describe_survey, mean_chance, measures_in

study = Study(profile, out, changes)
print(f"{study.title}: a survey of {describe_survey(study.table('survey'))}")

# %% [markdown]
# ## Each flow's evidence
#
# A statistic reads the `Evidence` of one system: its runs, its pairs of models and its sweep. Here a family is one
# model, so "MLP-MLP" compares two seeds of it. The survey tries no sizes on a single flow, so the claim that compares
# the candidates of a sweep is not judged. Nor are the claims on the method itself, which need the latents.
#
# Every run that was `scored` counts. That includes an ESN whose fit failed, with the error of that fit. To leave it out
# would drop just the cases in which a well-aligned model forecasts badly. The claims use its error only by its rank, so
# a huge one weighs no more than a large one.


# %%
def evidence_by_flow(survey: pd.DataFrame, survey_pairs: pd.DataFrame) -> tuple[list[Evidence], list[Evidence]]:
    """Each flow's evidence after training, and before it."""
    trained = []
    untrained = []
    for system, runs in survey[survey.scored].groupby("system", sort=False):
        pairs = survey_pairs[survey_pairs.system == system].assign(seed=0)  # they are already means over seeds
        no_sweep = runs[:0]
        trained.append(Evidence(runs.assign(error=runs.test_mse), pairs, no_sweep))

        initial_runs = runs.assign(alignment_true=runs.alignment_untrained, error=np.nan)
        initial_pairs = pairs.assign(alignment=pairs.alignment_untrained)
        untrained.append(Evidence(initial_runs, initial_pairs, no_sweep))
    return trained, untrained


def values_by_flow(part: Part, flows: list[Evidence]) -> list[float]:
    """A part's statistic on each flow that has the models for it, as a mean over seeds."""
    estimates = [estimate(part.values(evidence)) for evidence in flows]
    return [over_seeds.value for over_seeds in estimates if over_seeds is not None]


# %% [markdown]
# ## One interval over flows
#
# Each part of a claim gets one 95% interval over flows, and is judged by its own rule. The column `untrained` gives the
# same statistic before training, and `met_untrained` says whether that value already meets the rule. It is False for a
# claim about a change in training, or about the error, which no untrained model can meet. A flow on which a statistic
# is undefined is not among its `flows`.


# %%
def judge_part(part: Part, trained: list[Evidence], untrained: list[Evidence], chance: float) -> dict | None:
    """None if the part is not meant for these flows, or the survey lacks what it needs."""
    if not part.applies(PREFIX):
        return None
    values = values_by_flow(part, trained)
    if not values:
        return None
    scaled = part.at_chance(chance)
    mean, low, high = mean_interval(values)
    mean_untrained, _, _ = mean_interval(values_by_flow(part, untrained))
    is_about_training = mean_untrained == 0  # "trained minus untrained" is exactly 0 before training, and says nothing
    return {
        "statistic": part.statistic,
        "rule": scaled.rule,
        "flows": np.isfinite(values).sum(),
        "estimate": mean,
        "low": low,
        "high": high,
        "verdict": scaled.decide(low, high),
        "untrained": mean_untrained,
        "met_untrained": scaled.decide(mean_untrained, mean_untrained) == HOLDS and not is_about_training,
    }


def carried_over(
    claims: dict[str, Claim], survey: pd.DataFrame, pairs: pd.DataFrame, method: Method, with_untrained: bool = True
) -> pd.DataFrame:
    """A row for each claim on the models that the survey can judge, with the part that decides it."""
    trained, untrained = evidence_by_flow(survey, pairs)
    if not with_untrained:  # no verdict needs that column, and it takes half of the time
        untrained = []
    chance = mean_chance(survey, "alignment", method)
    rows = []
    for name, claim in claims.items():
        if claim.of_the_method:
            continue
        for part in claim.parts:
            outcome = judge_part(part, trained, untrained, chance)
            if outcome is not None:
                rows.append({"claim": name, "of_the_paper": claim.of_the_paper} | outcome)
    if not rows:
        return pd.DataFrame(columns=["of_the_paper", "verdict", "met_untrained"]).astype({"of_the_paper": bool})
    parts = pd.DataFrame(rows).assign(system="all flows")
    parts["met_untrained"] = parts.groupby("claim").met_untrained.transform("all")  # a claim needs all its parts
    return verdicts(parts).drop(columns="system").set_index("claim")


# %% [markdown]
# ## What it shows
#
# The table gives the part that decides each claim.

# %% tags=["result"]
pd.options.display.max_colwidth = 80
carried = carried_over(define.current.claims, study.table("survey"), study.table("survey_pairs"), study.method)
papers_claims = carried[carried.of_the_paper].drop(columns="of_the_paper")
print(f"The paper's claims: {tally(papers_claims)}.")
papers_claims.round(2)

# %% [markdown]
# As in notebook 08, our own stricter questions are counted apart from the paper's claims.

# %%
our_questions = carried[~carried.of_the_paper].drop(columns="of_the_paper")
print(f"Our own questions: {tally(our_questions)}.")
our_questions.round(2)

# %% [markdown]
# A claim that untrained models already meet describes the architectures, and not what they learn.
#
# ## Do the verdicts depend on the score?
#
# The paper's score divides each feature by its standard deviation, which inflates a nearly silent one. The claims are
# judged again with `centred` in its place, if the survey has that score.


# %%
def scored_by(measure: str, survey: pd.DataFrame, pairs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The two tables, with one measure's scores in the columns that the claims read."""
    survey = survey.assign(
        alignment_true=survey[f"{measure}_true"],
        alignment_untrained=survey[f"{measure}_true_untrained"],
        alignment_chance=survey[f"{measure}_chance"],
    )
    return survey, pairs.assign(alignment=pairs[measure], alignment_untrained=pairs[f"{measure}_untrained"])


survey = study.table("survey")
pairs = study.table("survey_pairs")
by_score = {"the study's score": carried.verdict}
for measure in measures_in(survey, ["centred"]):
    tables = scored_by(measure, survey, pairs)
    by_score[measure] = carried_over(define.current.claims, *tables, study.method, with_untrained=False).verdict
pd.DataFrame(by_score)

# %% [markdown]
# ## Do they depend on the learning rate?
#
# [Notebook 14d](14d_learning_rate.ipynb) trained the networks of some flows at each rate. The ESN has no rate, and
# joins them as it is. That table has no pairs of models, so the claims about families are left out. With so few flows,
# more verdicts are undecided.


# %%
def verdicts_by_rate(
    claims: dict[str, Claim], survey: pd.DataFrame, pairs: pd.DataFrame, rates: pd.DataFrame, method: Method
) -> pd.DataFrame:
    """A row for each of the paper's claims that these runs can judge, and a column for each learning rate."""
    reservoirs = survey[(survey.model == "esn") & survey.system.isin(rates.system)]
    of_the_paper = {name: claim for name, claim in claims.items() if claim.of_the_paper}
    by_rate = {}
    for rate, networks in rates.groupby("rate"):
        runs = pd.concat([networks.assign(scored=~networks.diverged), reservoirs], ignore_index=True)
        by_rate[rate] = carried_over(of_the_paper, runs, pairs[:0], method, with_untrained=False).verdict
    return pd.DataFrame(by_rate)


rates = study.table("rates")
print(f"On {rates.system.nunique()} flows:")
by_rate = verdicts_by_rate(define.current.claims, survey, pairs, rates, study.method)
by_rate

# %% [markdown]
# ## Your turn: the hard flows alone
#
# Do the verdicts change on the flows that a linear map forecasts worst? Choose other rows of the survey here.

# %%
on_hard_flows = survey[survey.linear_mse >= survey.linear_mse.median()]
carried_on_hard_flows = carried_over(define.current.claims, on_hard_flows, pairs, study.method, with_untrained=False)
pd.DataFrame({"all flows": carried.verdict, "the harder half": carried_on_hard_flows.verdict})

# %% [markdown]
# ## The answer

# %% tags=["answer"]
holding = papers_claims[papers_claims.verdict == HOLDS]
statements = [f"“{define.current.claims[name].statement}”" for name in holding.index]
counts = papers_claims.verdict.value_counts()
turned_by_the_rate = by_rate.eq(HOLDS).any(axis=1) & by_rate.eq(FAILS).any(axis=1)
conclude(
    [
        f"Of the paper's {len(papers_claims)} claims about models that these flows can test, {len(holding)} carry "
        f"over, {counts.get(FAILS, 0)} do not, and {counts.get(UNDECIDED, 0)} are undecided.",
        f"Those that hold, leaving aside what they say of the logistic map: {listing(statements)}.",
        f"Untrained models already meet the rules of {holding.met_untrained.sum()} of these, and of the "
        f"{len(by_rate)} claims that were tried at several learning rates, {turned_by_the_rate.sum()} hold at one and "
        f"fail at another.",
    ]
)

# %% [markdown]
# **Next:** this is the last notebook. [The start page](../START.md) says how to run a study of your own.
