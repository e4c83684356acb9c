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
#     - differences
#     makes:
#     - difference_parts
#     - differences
#     - difference_runs
#     name: 08g_differences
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
# # 8g. Why do we differ from the paper?
#
# **Which verdicts turn on choices that the paper does not state?**
#
# The paper gives neither its window length nor its training budget, and the authors' public code uses teacher forcing
# where this study uses none. Each is changed here, one at a time, on one system, and the claims of
# [notebook 08](08_claims.ipynb) are judged again. So are our own stricter questions, which are counted apart.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from dataclasses import replace

import pandas as pd

import relalign as ra
from relalign.grid import Run
from relalign.models import Config
from relalign.study import Study, define, plots
from relalign.study.claims import FAILS, HOLDS, draw_verdicts, judge, verdicts, weigh
from relalign.study.final_runs import final_jobs
from relalign.study.forcing import FORCIBLE, twins
from relalign.study.latents import Latents
from relalign.study.reporting import say
from relalign.training import Job

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## The conditions
#
# | condition | what changes |
# |---|---|
# | teacher forcing | the three transformers are given the true previous state, in training and when tested |
# | a short window | $L$ falls to two ninths: from 144 to 32 in the `paper` profile |
# | short training | an eighth of the epochs, with the schedule of the rate shortened to match |
# | no early stopping | runs that the study stopped early, if there are any, go on to the end of their schedule |
#
# Every run keeps its seed and the settings that the study's sweep chose, so a condition is not tuned for itself.
# [Notebook 08c](08c_protocol.ipynb) shows how forcing is done. The last condition needs the finished runs, so it is
# made further down; it was added after [notebook 03](../03_training.ipynb) had shown that some runs were cut short.


# %%
def conditions(jobs: list[Job], shortest: int = 2) -> dict[str, list[Job]]:
    L, epochs = max(shortest, round(jobs[0].config.L * 2 / 9)), max(1, jobs[0].max_epochs // 8)
    return {
        "the study": jobs,
        "teacher forcing": [twins(job)[1] if job.model in FORCIBLE else job for job in jobs],
        f"L = {L}": [replace(job, config=replace(job.config, L=L)) for job in jobs],
        f"{epochs * jobs[0].steps_per_epoch} steps": [replace(job, max_epochs=epochs) for job in jobs],
    }


example = Job(ra.load_system("lorenz"), "transformer", Config(d=3, L=144), max_epochs=64, steps_per_epoch=64)
for name, [job] in conditions([example]).items():
    print(f"{name}: L = {job.config.L}, {job.max_epochs} epochs, {'forced' if job.error else 'free'}")

# %% [markdown]
# ## The claims under each
#
# The claims on the method itself are left out, and so is the one that needs a sweep. With one system to judge,
# an interval needs no correction, so the study's own column can be more decided here than in notebook 08.


# %%
def judge_runs(runs: list[Run], halves: int) -> pd.DataFrame:
    claims = {name: claim for name, claim in define.current.claims.items() if not claim.of_the_method}
    history = pd.concat(run.history.assign(model=run.job.model, seed=run.job.seed) for run in runs)
    tables = pd.DataFrame([run.summary() for run in runs]), history, study.table("sweep")[:0]
    evidence = weigh(claims, Latents.of(runs), study.method, tables, halves)
    return judge(claims, evidence.assign(system=runs[0].job.data.name))


if study.live:
    delay = str(study.method.reference).partition("delay:")[2]  # the window must hold the reference
    plan = conditions(final_jobs(study, study.focus, *study.settings.models), int(delay or 2))
    trained = {name: study.train(jobs, name) for name, jobs in plan.items()}
    by_gradient = [run for run in trained["the study"] if run.job.model != "esn"]
    if stopped := [run.job for run in by_gradient if run.summary()["epochs"] < run.job.max_epochs]:
        patient = [replace(job, patience=job.max_epochs) if job in stopped else job for job in plan["the study"]]
        trained["no early stopping"] = study.train(patient, "no early stopping")
    halves = 3 if study.profile == "smoke" else 30
    parts = [judge_runs(runs, halves).assign(condition=name) for name, runs in trained.items()]
    study.save_table("difference_parts", pd.concat(parts))
    study.save_table("differences", pd.concat(map(verdicts, parts)))
    rows = [run.summary() | {"condition": name} for name, runs in trained.items() for run in runs]
    study.save_table("difference_runs", pd.DataFrame(rows))

runs = study.table("difference_runs").query("system == @study.focus")
kept = runs[~runs.diverged].assign(family=lambda t: t.model.map(ra.models.family))
print(f"{runs.diverged.sum()} of {len(runs)} runs diverged. The medians of the others:")
medians = kept.groupby(["family", "condition"], sort=False)[
    ["alignment_untrained", "alignment_true", "test_mse"]
].median()
medians.round(2).assign(test_mse=medians.test_mse.map("{:.1e}".format)).sort_index(level=0, sort_remaining=False)

# %% tags=["figure"]
table = study.table("differences").query("system == @study.focus")
fig = draw_verdicts(table, "condition", list(table.condition.unique()))
note = f"{plots.label(study.focus)} · a cell shows the part that decides its claim, with its interval"
study.save_figure(fig, "differences", table, note)

# %% [markdown]
# ## What it shows
#
# A verdict is *reversed* if it goes from "holds" to "does not hold", or back. One that only passes into or out of
# "undecided" may have moved by less than its interval: the table `difference_parts` has every estimate.


# %%
def changed_verdicts(table: pd.DataFrame) -> pd.DataFrame:
    """The rows whose verdict differs from the study's own, with a column that says whether it is `reversed`."""
    in_the_study = table[table.condition == "the study"].set_index("claim").verdict
    usual = table.claim.map(in_the_study)
    both_decided = table.verdict.isin([HOLDS, FAILS]) & usual.isin([HOLDS, FAILS])
    return table.assign(reversed=both_decided)[table.verdict != usual]


def listed(rows: pd.DataFrame) -> str:
    return ", ".join(f"{row.claim} ({row.verdict})" for row in rows.itertuples()) or "none"


ours = table.scope == "ours"
for title, section in {"The paper's claims": table[~ours], "Our own questions": table[ours]}.items():
    changed = changed_verdicts(section)
    print(f"{title}, {section.claim.nunique()} in all:")
    for condition in section.condition.unique()[1:]:
        rows = changed[changed.condition == condition]
        say(
            f"- With {condition}, reversed: {listed(rows[rows.reversed])}.",
            f"Into or out of undecided: {listed(rows[~rows.reversed])}.",
        )

# %% [markdown]
# A claim that is reversed here is about the protocol as much as about the architecture. The forced transformers solve
# an easier task, one step ahead, so their errors cannot be ranked beside the others; the claims on error show what
# happens if they are. None of this says which choices the authors made for their figures.
#
# ## Your turn: another condition
#
# A condition is a list of jobs. Add this one to `conditions`, and run with a profile, to see what a tenth of the
# learning rate turns.

# %%
slower = [replace(job, lr=job.lr / 10) for job in [example]]
print(f"the rate falls from {example.lr:g} to {slower[0].lr:g}")
