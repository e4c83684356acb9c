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
#     - protocol
#     - differences
#     makes:
#     - protocol
#     - difference_parts
#     - differences
#     - difference_runs
#     name: 08c_protocol
#     needs:
#     - runs
#     - latents
#     uses:
#     - systems
#     - models
#     - training
#     - method
#     - claims
# ---

# %% [markdown]
# # 8c. Why do we differ from the paper?
#
# **Which results turn on choices that the paper does not state?**
#
# [docs/protocol.md](../../docs/protocol.md) lists the choices that the paper leaves open. This notebook tries those
# that could move the verdicts of [notebook 08](08_claims.ipynb), in two steps:
#
# 1. Three readings of the paper are each tried both ways, to see what they do to errors and alignments: teacher
#    forcing, what counts as the ESN's latent, and how far the pendulum swings.
# 2. On one system, the claims are judged again with teacher forcing, a short window and short training; and without
#    early stopping, if that ended any run there.
#
# *From the published study. A row is a claim, and a column a way to train on Lorenz. A row that is both blue and orange
# turns on that choice.* [The answer in words](#The-answer) is at the end.
#
# ![The verdicts on Lorenz under other conditions](../../figures/differences.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import textwrap
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from matplotlib.figure import SubFigure
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import relalign as ra
from relalign.ablation import with_options
from relalign.grid import Run, train
from relalign.models import PAPER_MODELS, Config, build, family
from relalign.relative import PAPER_METHOD, Scorer
from relalign.stats import interval_text, mean_interval, probe, verdict
from relalign.study import Study, define, plots
from relalign.study.answers import one_system
from relalign.study.claims import FAILS, HOLDS, draw_verdicts, judge, verdicts, weigh
from relalign.study.final_runs import SystemRuns, all_systems, final_jobs
from relalign.study.latents import Latents
from relalign.study.reporting import say
from relalign.systems import in_batches, sample_windows
from relalign.systems.registry import CHAOTIC, PENDULUM
from relalign.training import Job

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Teacher forcing
#
# The paper's models forecast freely here. In the authors' public code, which accompanies a longer version of the paper,
# a transformer's decoder is given the true previous state at each step of the horizon, also at test time:
#
# $$\hat x_{t+h} = \psi(z, x_t, \dots, x_{t+h-1}) \quad\text{in place of}\quad \hat x_{t+h} = \psi(z).$$
#
# To measure what that changes, each of the paper's three transformers gets one more input. It enters the stack of
# blocks that spans the horizon, which is the propagator of the plain transformer and the decoder of the other two.

# %%
FORCIBLE = ("transformer", "koopman_transformer", "node_transformer")


class Forced(nn.Module):
    """One of the paper's transformers, which is also given the previous state at each step of the horizon."""

    def __init__(self, config: Config, name: str = "transformer") -> None:
        super().__init__()
        self.base = PAPER_MODELS[name](config)
        self.feed = nn.Linear(config.d, config.width)
        self.H = config.H
        self.is_plain = name == "transformer"

    def encode(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, k)
        return self.base.encode(past)

    def next_states(self, z: Tensor, previous: Tensor) -> Tensor:  # (B, k), (B, h, d) -> (B, h, d)
        """The forecast of each of the first h steps, from the latent and the states before that step."""
        if self.is_plain:
            path = self.run_stack(self.base.propagator, z[:, None], previous)
            return self.base.decoder(path)
        path = self.base.propagator(z)[:, : previous.shape[1]]
        return self.run_stack(self.base.decoder, path, previous)

    def run_stack(self, stack: nn.Module, inputs: Tensor, previous: Tensor) -> Tensor:
        """The stack's usual steps, with the previous states added to its inputs."""
        x = stack.embed(inputs) + stack.position[: previous.shape[1]] + self.feed(previous)
        for block in stack.blocks:  # they are causal, so no step sees a later state
            x = block(x)
        return stack.project(x)

    def forced(self, past: Tensor, future: Tensor) -> Tensor:
        """The forecast when it is given the true states."""
        z = self.base.dropout(self.encode(past))
        previous = torch.cat([past[:, -1:], future[:, :-1]], dim=1)
        return self.next_states(z, previous)

    def forward(self, past: Tensor) -> Tensor:
        """The forecast when it is fed its own outputs."""
        z = self.encode(past)
        states = past[:, -1:]
        for _ in range(self.H):
            newest = self.next_states(z, states)[:, -1:]
            states = torch.cat([states, newest], dim=1)
        return states[:, 1:]


# %% [markdown]
# A job has a free and a forced twin, which share their initial weights, settings, batches and budget. Both are the
# paper's transformer on the mean squared error, whatever the definition cells say, so that forcing is all that differs.
# The forced twin's best epoch is chosen by its own, forced, validation error. It is then scored both ways.


# %%
def forced_mse(model: Forced, past: Tensor, future: Tensor) -> Tensor:
    return mse_loss(model.forced(past, future), future)


def twin(job: Job, forced: bool) -> dict:
    """The options that make a job its forced twin, or its free one."""
    if forced:
        return {"builder": partial(Forced, name=job.model), "loss": forced_mse, "error": forced_mse}
    return {"builder": PAPER_MODELS[job.model], "loss": "mse"}


def free_mse(run: Run) -> float:
    """The test error when the model is fed its own forecasts."""
    job = run.job
    windows = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
    return float(mse_loss(in_batches(run.model(), windows.past), windows.future))


# %% [markdown]
# In a small case, the true states should at least halve the error.

# %%
lorenz = ra.load_system("lorenz")
small_config = Config(d=3, L=8, H=20, k=16, width=16)
small_job = Job(lorenz, "transformer", small_config, batch=16, max_epochs=2, windows=200)
small_twin = with_options(small_job, twin(small_job, forced=True))
[small_run] = train([small_twin], label="one small model", method=PAPER_METHOD)
assert 2 * small_run.summary()["test_mse"] < free_mse(small_run)

# %% [markdown]
# ## The ESN's latent
#
# This study takes the reservoir's last state as the ESN's latent, like the last step of the GRUs and transformers. The
# authors' code takes its average over the window,
#
# $$\bar r = \frac1L \sum_{i=1}^{L} r_i .$$
#
# The reservoir and the forecast are the same either way, so any difference belongs to the measurement. Averaged over
# a single step, the two must be one.


# %%
def time_average(esn: nn.Module, past: np.ndarray, steps: int | None = None) -> np.ndarray:  # (N, L, d) -> (N, k)
    """The mean of the reservoir's last `steps` states, or of all L."""
    skipped = past.shape[1] - steps if steps else 0
    return in_batches(lambda batch: esn.states(batch, skipped).mean(1), torch.as_tensor(past)).numpy()


in_focus = study.latents(study.focus)
reservoir = build("esn", PAPER_MODELS["esn"], Config(d=in_focus.past.shape[2], k=32), seed=0)
few_windows = in_focus.past[:5]
assert np.allclose(time_average(reservoir, few_windows, steps=1), reservoir.encode(torch.as_tensor(few_windows)))

# %% [markdown]
# ## Three readings, each both ways
#
# The third sets the pendulum as the paper writes it, within ±20°, beside the chaotic one of
# [notebook 08](08_claims.ipynb). Teacher forcing is tried on the plain transformer here, and on all three further down.
# Every latent is measured against the true system, and against the runs of the other families with its seed. A row
# holds a case, a condition, a seed and these measures; diverged runs give none.


# %%
def alignments(z: np.ndarray, model: str, seed: int, latents: Latents, scorer: Scorer) -> dict[str, float]:
    """How a latent that stands in for a model aligns with the true system, and with the other families."""
    others = []
    for (other_model, other_seed), other_z in latents.trained.items():
        if other_seed == seed and family(other_model) != family(model):
            others.append(other_z)
    with_others = scorer.matrix([z, *others])[0, 1:]
    return {"alignment_true": scorer(z), "alignment_families": with_others.mean() if others else np.nan}


def forcing_rows(twins: list[Run], latents: Latents, scorer: Scorer) -> list[dict]:
    rows = []
    for run in twins:
        if run.diverged:
            continue
        is_forced = run.job.error is not None
        case = "teacher-forced" if is_forced else "trained freely"
        labels = {"experiment": "forcing", "case": case, "seed": run.job.seed}
        scores = alignments(run.latents, run.job.model, run.job.seed, latents, scorer)
        logged_error = run.summary()["test_mse"]
        free_error = free_mse(run) if is_forced else logged_error
        rows.append(labels | scores | {"condition": "forecasts freely", "test_mse": free_error})
        if is_forced:  # its latent is the same, so only the error is new
            rows.append(labels | {"condition": "given the true states", "test_mse": logged_error})
    return rows


# %%
def esn_rows(system: str, jobs: list[Job], latents: Latents, scorer: Scorer) -> list[dict]:
    if study.method.measurement != "latent":  # both readings are latents
        return []
    rows = []
    for job in jobs:
        esn = job.untrained_model()  # fitting leaves the reservoir as it was built
        has_reservoir = hasattr(esn, "states")  # a reader's own "esn" may have none
        if not has_reservoir or ("esn", job.seed) not in latents.trained:
            continue
        readings = {"last state": latents.trained["esn", job.seed], "time average": time_average(esn, latents.past)}
        for condition, z in readings.items():
            labels = {"experiment": "esn", "case": system, "condition": condition, "seed": job.seed}
            scores = alignments(z, "esn", job.seed, latents, scorer)
            rows.append(labels | scores | {"probe": probe(z, latents.state, latents.trial)})
    return rows


def pendulum_rows(condition: str, final: SystemRuns, scorer: Scorer) -> list[dict]:
    rows = []
    for run in final.runs[~final.runs.diverged].itertuples():
        labels = {"experiment": "pendulum", "case": run.model, "condition": condition, "seed": run.seed}
        scores = alignments(final.latents.trained[run.model, run.seed], run.model, run.seed, final.latents, scorer)
        rows.append(labels | scores | {"test_mse": run.test_mse})
    return rows


# %% tags=["result"]
SWINGS = {PENDULUM: "as written", CHAOTIC: "chaotic"}
PROTOCOL_LABELS = ["experiment", "case", "condition", "seed"]
PROTOCOL_MEASURES = ["test_mse", "probe", "alignment_true", "alignment_families"]


def make_protocol(
    latents: Mapping[str, Latents], runs: pd.DataFrame, history: pd.DataFrame, tuning: pd.DataFrame
) -> pd.DataFrame:
    rows = []
    for system, final in all_systems(study, latents, runs, history, tuning).items():
        scorer = study.scorer(final.latents)
        system_rows = []
        jobs = final_jobs(study, runs, tuning, system, ["transformer"]) if system == study.focus else []
        if jobs and study.method.measurement == "latent":  # a forced twin has no `decode`
            # As a rule the free twin is a final run, and is stored.
            for cell in study.ablate(jobs, {"forced": [False, True]}, twin, "teacher forcing").cells:
                system_rows += forcing_rows(cell.runs, final.latents, scorer)
        system_rows += esn_rows(system, final_jobs(study, runs, tuning, system, ["esn"]), final.latents, scorer)
        if system in SWINGS:
            system_rows += pendulum_rows(SWINGS[system], final, scorer)
        rows += [row | {"system": system} for row in system_rows]
    return pd.DataFrame(rows, columns=[*PROTOCOL_LABELS, *PROTOCOL_MEASURES, "system"])


protocol = study.result("protocol", make_protocol)

# %% tags=["figure"]
EXPERIMENTS = {"forcing": "Teacher forcing", "esn": "The ESN's latent", "pendulum": "The pendulum"}


def forcing_in_focus(protocol: pd.DataFrame) -> pd.DataFrame:
    """Keep teacher forcing on one system only. A merged study has it on the system in focus of each of its parts."""
    other_systems = set(study.systems) - {study.focus}
    return protocol[~((protocol.experiment == "forcing") & protocol.system.isin(other_systems))]


def draw_experiment(subfigure: SubFigure, name: str, rows: pd.DataFrame) -> None:
    """Three panels, with a line for each case, a colour for each condition, and a point for each seed."""
    labels = {"probe": "probe R²"} if name == "esn" else {"test_mse": "test MSE"}
    labels["alignment_true"] = textwrap.fill(f"alignment with {study.reference_name()}", 36)
    labels["alignment_families"] = "alignment with other families"
    rows = rows.assign(case=rows.case.astype(str).map(plots.label))
    points = {"y": "case", "hue": "condition", "orient": "h", "dodge": True, "jitter": False, "size": 4, "alpha": 0.7}

    axes = subfigure.subplots(1, 3, sharey=True)
    for ax, (measure, label) in zip(axes, labels.items(), strict=True):
        sns.stripplot(rows, x=measure, log_scale=measure == "test_mse", legend=False, ax=ax, **points)
        if measure == "test_mse":  # whole decades, so that the axis has labels
            low, high = np.log10(ax.get_xlim())
            ax.set_xlim(10 ** np.floor(low), 10 ** np.ceil(high))
        else:
            ax.locator_params(axis="x", nbins=4)
        ax.set(xlabel=label, ylabel="")
        ax.tick_params(which="minor", labelbottom=False)
        ax.grid(axis="y", color="0.92")

    title = f"{EXPERIMENTS[name]}, on {plots.label(study.focus)}" if name == "forcing" else EXPERIMENTS[name]
    axes[0].set_title(title, loc="left")
    keys = [plots.key(condition, color=f"C{i}", marker="o") for i, condition in enumerate(rows.condition.unique())]
    legend = axes[2].legend(handles=keys, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    legend.set_in_layout(False)


def draw_protocol(protocol: pd.DataFrame) -> plt.Figure:
    protocol = forcing_in_focus(protocol)
    experiments = {name: protocol[protocol.experiment == name] for name in EXPERIMENTS}
    experiments = {name: rows for name, rows in experiments.items() if len(rows)}
    heights = [1 + 0.22 * rows.case.nunique() for rows in experiments.values()] or [1]
    figure = plt.figure(figsize=(9, sum(heights) + 0.2))
    subfigures = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)
    for index, (name, rows) in enumerate(experiments.items()):
        draw_experiment(subfigures[index, 0], name, rows)
    plots.note(figure, "a point per seed · teacher forcing: the paper's transformer, on the MSE")
    return figure


study.figure("protocol", draw_protocol)

# %%
shown = forcing_in_focus(protocol)
for name in sorted(set(EXPERIMENTS) - set(shown.experiment)):
    print(f"no {name} experiment: its model or system was not run, or diverged")
print(f"Means over seeds, and the number of runs that did not diverge. Teacher forcing is on {study.focus}.")
groups = shown[shown.experiment != "pendulum"].groupby(["experiment", "case", "condition"], sort=False)
means = groups[PROTOCOL_MEASURES].mean().assign(runs=groups.size())
means.round(3).assign(test_mse=means.test_mse.map("{:.1e}".format, na_action="ignore"))

# %% [markdown]
# ### What the readings change
#
# Each line compares two conditions seed by seed, with Student's 95% interval.


# %%
def report(title: str, new: pd.DataFrame, old: pd.DataFrame, paired_by: tuple[str, ...] = ("seed",)) -> None:
    """Print how each measure differs between two conditions. The pairs of one seed are averaged."""
    pairs = new.merge(old, on=list(paired_by), suffixes=("", "_old"))
    print(title if len(pairs) else f"{title} no runs to compare")
    names = {
        "test_mse": "test error",
        "alignment_true": f"alignment with {study.reference_name()}",
        "alignment_families": "with other families",
    }
    for measure, name in names.items():
        is_error = measure == "test_mse"  # errors are compared by their ratio
        new_values = pairs[measure].astype(float)
        old_values = pairs[f"{measure}_old"].astype(float)
        differences = np.log(new_values / old_values) if is_error else new_values - old_values
        by_seed = differences.groupby(pairs.seed).mean().dropna()
        if len(by_seed):
            kind = "ratio" if is_error else "difference"
            print(f"  {name}: {verdict(by_seed)}; {kind} {interval_text(by_seed, log=is_error)}")


unforced = shown[shown.case == "trained freely"]
forced = shown[shown.case == "teacher-forced"]
report("Teacher forcing in training alone, against none:", forced[forced.condition == "forecasts freely"], unforced)
report("Teacher forcing at test time too, against none:", forced[forced.condition == "given the true states"], unforced)

esn = shown[(shown.experiment == "esn") & (shown.case == study.focus)]
title = f"The ESN's time average against its last state, on {study.focus}:"
report(title, esn[esn.condition == "time average"], esn[esn.condition == "last state"])

title = "The chaotic pendulum against the regular one:"
report(title, shown[shown.condition == "chaotic"], shown[shown.condition == "as written"], ("case", "seed"))

# %% [markdown]
# A model that is given the true states solves an easier task, one step ahead, so its error cannot be ranked beside
# those of free forecasts. The ESN's two latents come from one model: whatever separates them belongs to the
# measurement, and says nothing about forecasting. Outside the `paper` profile the chaotic pendulum borrows its
# settings, so some of its error may be a lack of tuning.
#
# ## The claims under other conditions
#
# The paper gives neither its window length nor its training budget. Each choice is changed here, one at a time, on the
# system in focus, and the claims of [notebook 08](08_claims.ipynb) are judged again. So are our own stricter questions,
# which are counted apart.
#
# | condition | what changes |
# |---|---|
# | teacher forcing | the three transformers are given the true previous state, in training and when tested |
# | a short window | $L$ falls to two ninths: from 144 to 32 in the `paper` profile, with the same targets |
# | short training | an eighth of the epochs, with the schedule of the rate shortened to match |
# | no early stopping | runs that the study stopped early, if there are any, go on to the end of their schedule |
#
# Every run keeps its seed and the settings that the study's tuning chose, so a condition is not tuned for itself. No
# published run on Lorenz stopped early, so the published study lacks the last condition.


# %%
def conditions(usual: Job, stopped: Collection[tuple[str, int]], shortest_window: int = 2) -> dict[str, Callable]:
    """For each condition, a function from a job to the options that change. `stopped` holds models and seeds."""
    L = max(shortest_window, round(usual.config.L * 2 / 9))
    epochs = max(1, usual.max_epochs // 8)

    def to_the_end(job: Job) -> dict:  # a run that got there stays as it is, so that it comes from the store
        return {"patience": job.max_epochs} if (job.model, job.seed) in stopped else {}

    options = {
        "the study": lambda job: {},
        "teacher forcing": lambda job: twin(job, forced=True) if job.model in FORCIBLE else {},
        f"L = {L}": lambda job: {"L": L},
        f"{epochs * usual.steps_per_epoch} steps": lambda job: {"max_epochs": epochs},
    }
    if stopped:
        options["no early stopping"] = to_the_end
    return options


def stopped_early(runs: pd.DataFrame, max_epochs: int) -> set[tuple[str, int]]:
    """The model and the seed of each run that was cut short."""
    cut_short = runs[(runs.model != "esn") & (runs.epochs < max_epochs)]
    return set(zip(cut_short.model, cut_short.seed, strict=True))


example = Job(lorenz, "transformer", Config(d=3, L=144), max_epochs=64, steps_per_epoch=64)
for name, options in conditions(example, stopped={("transformer", 0)}).items():
    print(f"{name}: sets {', '.join(options(example)) or 'nothing'}")

# %% [markdown]
# The claims on the method itself are left out, and so is the one that needs a sweep. With one system to judge,
# an interval needs no correction, so the study's own column can be more decided here than in notebook 08.

# %% tags=["result"]
CLAIMS_ON_MODELS = {name: claim for name, claim in define.current.claims.items() if not claim.of_the_method}


def train_conditions(jobs: list[Job], runs: pd.DataFrame) -> dict[str, list[Run]]:
    """The finished runs of each condition."""
    _, _, delays = str(study.method.reference).partition("delay:")  # a window must hold the reference
    stopped = stopped_early(runs[runs.system == study.focus], study.settings.max_epochs)
    by_name = conditions(jobs[0], stopped, shortest_window=int(delays or 2))
    if study.method.measurement != "latent":  # a forced twin has no `decode`
        del by_name["teacher forcing"]
    ablation = study.ablate(jobs, {"change": by_name}, lambda job, change: change(job), "conditions")
    return {cell.labels["change"]: cell.runs for cell in ablation.cells}


def make_differences(
    runs: pd.DataFrame, tuning: pd.DataFrame, halves: int = 30
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Under each condition: every part of the claims, the parts that decide them, and the runs."""
    no_sweep = pd.DataFrame(columns=["model", "diverged", "alignment_untrained", "val_mse"])
    all_parts, all_verdicts, all_runs = [], [], []
    for name, trained in train_conditions(final_jobs(study, runs, tuning, study.focus), runs).items():
        summaries = pd.DataFrame([run.summary() for run in trained])
        history = pd.concat(run.history.assign(model=run.job.model, seed=run.job.seed) for run in trained)
        evidence = weigh(CLAIMS_ON_MODELS, Latents.of(trained), study.method, summaries, history, no_sweep, halves)
        parts = judge(CLAIMS_ON_MODELS, evidence.assign(system=study.focus)).assign(condition=name)
        all_parts.append(parts)
        all_verdicts.append(verdicts(parts))
        all_runs.append(summaries.assign(condition=name))
    return pd.concat(all_parts), pd.concat(all_verdicts), pd.concat(all_runs)


_, differences, difference_runs = study.result(
    ["difference_parts", "differences", "difference_runs"], make_differences, smoke={"halves": 3}
)

# %%
retrained = difference_runs[difference_runs.system == study.focus]
print(f"{retrained.diverged.sum()} of {len(retrained)} runs diverged. The medians of the others:")
kept = retrained[~retrained.diverged]
groups = kept.assign(family=kept.model.map(family)).groupby(["family", "condition"], sort=False)
medians = groups[["alignment_untrained", "alignment_true", "test_mse"]].median()
medians = medians.sort_index(level="family", sort_remaining=False)
medians.round(2).assign(test_mse=medians.test_mse.map("{:.1e}".format))


# %% tags=["figure"]
def draw_differences(differences: pd.DataFrame) -> plt.Figure:
    rows = differences[differences.system == study.focus]
    figure = draw_verdicts(rows, "condition", list(rows.condition.unique()))
    plots.note(figure, f"{plots.label(study.focus)} · a cell shows the part that decides its claim, with its interval")
    return figure


study.figure("differences", draw_differences)

# %% [markdown]
# ### Which verdicts turn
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


judged = differences[differences.system == study.focus]
is_ours = judged.scope == "ours"
for title, section in {"The paper's claims": judged[~is_ours], "Our own questions": judged[is_ours]}.items():
    changed = changed_verdicts(section)
    print(f"{title}, of which {section.claim.nunique()} are judged here:")
    for condition in section.condition.unique()[1:]:
        rows = changed[changed.condition == condition]
        say(
            f"- With {condition}, reversed: {listed(rows[rows.reversed])}.",
            f"Changed without a reversal: {listed(rows[~rows.reversed])}.",
        )

# %% [markdown]
# ### The central claim, with the authors' choices together
#
# That better aligned models err less is a rank correlation over eleven models, and the ESN stands at one end of it. Its
# forecasts do not depend on what we call its latent, so the correlation can be taken under either reading, with or
# without teacher forcing. These intervals cover the seeds alone.


# %%
def link_with_error(difference_runs: pd.DataFrame, protocol: pd.DataFrame, system: str) -> pd.DataFrame:
    """The rank correlation of alignment and error, for each condition and each reading of the ESN's latent."""
    runs = difference_runs[(difference_runs.system == system) & ~difference_runs.diverged]
    runs = runs[runs.condition.isin(["the study", "teacher forcing"])]
    readings = protocol[(protocol.experiment == "esn") & (protocol.case == system)]

    rows = []
    for (condition, of_condition), (reading, esn) in product(runs.groupby("condition"), readings.groupby("condition")):
        of_the_esn = of_condition.seed.map(esn.set_index("seed").alignment_true)
        alignment = of_condition.alignment_true.mask(of_condition.model == "esn", of_the_esn)
        by_seed = of_condition.assign(alignment=alignment).groupby("seed")[["alignment", "test_mse"]]
        correlations = [of_seed.corr("spearman", min_periods=4).iloc[0, 1] for _, of_seed in by_seed]
        rows.append([condition, reading, *mean_interval(correlations)])
    columns = ["condition", "the ESN's latent", "correlation", "low", "high"]
    return pd.DataFrame(rows, columns=columns).set_index(columns[:2]).sort_index(ascending=[False, True])


link_with_error(difference_runs, protocol, study.focus).round(2)

# %% [markdown]
# A claim that is reversed here is about the protocol as much as about the architecture. The errors of the forced
# transformers cannot be ranked beside the others; the claims on error show what happens if they are. None of this says
# which choices the authors made for their figures.
#
# ## Your turn: between the last state and the average
#
# Averaging over the last few steps only leads from one latent of the ESN to the other. Here is the small reservoir
# from above.

# %%
scorer = study.scorer(in_focus)
L = in_focus.past.shape[1]
for steps in sorted({1, max(1, L // 4), L}):
    score = scorer(time_average(reservoir, in_focus.past, steps))
    print(f"the last {steps} of {L} steps: alignment with {study.reference_name()} {score:.2f}")

# %% [markdown]
# A condition is a function from a job to its options. Add this one to `conditions`, and run with a profile, to see
# which verdicts a tenth of the learning rate turns. [Notebook 15](../your_work/15_ablation.ipynb) measures what it does
# to the errors and alignments themselves.


# %%
def slower(job: Job) -> dict:
    return {"lr": job.lr / 10}


print(f"the rate falls from {example.lr:g} to {with_options(example, slower(example)).lr:g}")

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(differences: pd.DataFrame, difference_runs: pd.DataFrame, protocol: pd.DataFrame) -> list[str]:
    system, judged = one_system(differences[differences.scope != "ours"], study.focus)
    changed = changed_verdicts(judged)
    reversals = changed[changed.reversed]
    by_condition = reversals.condition.value_counts()
    strongest = f"; {by_condition.idxmax()} alone reverses {by_condition.max()}" if len(reversals) else ""

    def median_of(column: str, experiment: str, case: str, condition: str) -> float:
        rows = forcing_in_focus(protocol).query("experiment == @experiment")
        return rows[(rows.case == case) & (rows.condition == condition)][column].median()

    last_state = median_of("alignment_families", "esn", study.focus, "last state")
    time_average = median_of("alignment_families", "esn", study.focus, "time average")
    link = link_with_error(difference_runs, protocol, study.focus).correlation
    ours = link.get(("the study", "last state"), np.nan)
    averaged = link.get(("the study", "time average"), np.nan)
    also_forced = link.get(("teacher forcing", "time average"), np.nan)
    return [
        f"On {system}, changing one thing about the training reverses {reversals.claim.nunique()} of the paper's "
        f"{judged.claim.nunique()} claims about models{strongest}.",
        f"Averaging the ESN's latent over the window, as the authors' code does, takes its {study.score_name} with the "
        f"other families from {last_state:.2f} to {time_average:.2f}.",
        f"It also takes the correlation of {study.score_name} and error from {ours:z.2f} to {averaged:z.2f}, and to "
        f"{also_forced:+z.2f} if the transformers are given the true states too, which makes their task far easier.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [8d. A scorecard of measures](08d_scorecard.ipynb) — Which measure of similarity gives the right answer
# where the answer is known?
