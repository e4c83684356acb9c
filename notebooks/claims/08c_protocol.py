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
#     makes:
#     - protocol
#     name: 08c_protocol
#     needs:
#     - runs
# ---

# %% [markdown]
# # 8c. Protocol
#
# **Would the results differ if the paper had been read another way?**
#
# [docs/protocol.md](../../docs/protocol.md) lists the choices that the paper leaves open. Three could move the verdicts
# of [notebook 08](08_claims.ipynb): teacher forcing, what counts as the ESN's latent, and how far the pendulum swings.
# Each is tried both ways here.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import textwrap
from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from torch.nn.functional import mse_loss

import relalign as ra
from relalign._runtime.engine.workers import one_thread
from relalign.grid import Run, train
from relalign.models import PAPER_MODELS, Config, build, family
from relalign.relative import PAPER_METHOD, Scorer
from relalign.stats import interval_text, probe, verdict
from relalign.study import Study, plots
from relalign.study.final_runs import CHAOTIC, PENDULUM, all_systems, final_jobs
from relalign.study.forcing import Forced, forced_mse, twins
from relalign.study.latents import Latents
from relalign.systems import in_batches, sample_windows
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
# To measure what that changes, the paper's transformer gets one more input.

# %%
plots.source(Forced, forced_mse)

# %% [markdown]
# The free and the forced twin share their initial weights, settings, batches and budget. Both are the paper's
# transformer on the mean squared error, whatever the definition cells say, so that forcing is all that differs. The
# forced twin's best epoch is chosen by its own, forced, validation error. It is then scored both ways. In a small case
# the true states should at least halve its error.


# %%
def free_mse(run: Run) -> float:
    """The test error when the model is fed its own forecasts."""
    windows = sample_windows(run.job.data.test, run.job.config.L, run.job.config.H, run.job.windows)
    return float(mse_loss(in_batches(run.model(), windows.past), windows.future))


config = Config(d=3, L=8, H=20, k=16, width=16)
_, job = twins(Job(ra.load_system("lorenz"), "transformer", config, batch=16, max_epochs=2, windows=200))
[small] = train([job], label="one small model", method=PAPER_METHOD)
assert 2 * small.summary()["test_mse"] < free_mse(small)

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
def time_average(esn: Any, past: np.ndarray, steps: int | None = None) -> np.ndarray:  # (N, L, d) -> (N, k)
    """The mean of the reservoir's last `steps` states, or of all L."""
    skip = past.shape[1] - steps if steps else 0
    return in_batches(lambda x: esn.states(x, skip).mean(1), torch.as_tensor(past)).numpy()


focus, latents = study.focus, study.latents(study.focus)
reservoir = build("esn", PAPER_MODELS["esn"], Config(d=latents.past.shape[2], k=32), seed=0)
assert np.allclose(time_average(reservoir, latents.past[:5], 1), reservoir.encode(torch.as_tensor(latents.past[:5])))

# %% [markdown]
# ## The three experiments
#
# The third sets the pendulum as the paper writes it, within ±20°, beside the chaotic one of
# [notebook 08](08_claims.ipynb). Every latent is measured against the true system, and against the runs of the other
# families with its seed. A row holds a case, a condition, a seed and these measures; diverged runs give none.


# %%
def geometry(z: Any, model: str, seed: int, latents: Latents, scorer: Scorer) -> dict[str, float]:
    """How a latent that stands in for `model` aligns with the true system, and with the other families."""
    others = [x for (m, own), x in latents.trained.items() if own == seed and family(m) != family(model)]
    with_others = scorer.matrix([z, *others])[0, 1:]
    return {"alignment_true": scorer(z), "alignment_families": with_others.mean() if others else np.nan}


def forcing_rows(runs: list[Run], latents: Latents, scorer: Scorer) -> Iterator[tuple]:
    for run in (run for run in runs if not run.diverged):
        seed, error = run.job.seed, {"test_mse": run.summary()["test_mse"]}
        measures = geometry(run.latents, run.job.model, seed, latents, scorer)
        if run.job.error:
            yield "teacher-forced", "forecasts freely", seed, measures | {"test_mse": free_mse(run)}
            yield "teacher-forced", "given the true states", seed, error
        else:
            yield "trained freely", "forecasts freely", seed, measures | error


def esn_rows(system: str, jobs: list[Job], latents: Latents, scorer: Scorer) -> Iterator[tuple]:
    for job in jobs:  # fitting leaves the reservoir as it was built; a reader's own "esn" may have none
        if ("esn", job.seed) in latents.trained and hasattr(esn := job.untrained_model(), "states"):
            both = {"last state": latents.trained["esn", job.seed], "time average": time_average(esn, latents.past)}
            for condition, z in both.items():
                r2 = probe(z, latents.state, latents.trial)
                yield system, condition, job.seed, geometry(z, "esn", job.seed, latents, scorer) | {"probe": r2}


def pendulum_rows(condition: str, runs: pd.DataFrame, latents: Latents, scorer: Scorer) -> Iterator[tuple]:
    for r in runs[~runs.diverged].itertuples():
        measures = geometry(latents.trained[r.model, r.seed], r.model, r.seed, latents, scorer)
        yield r.model, condition, r.seed, measures | {"test_mse": r.test_mse}


# %%
if study.live:
    everything, runs, _ = all_systems(study)
    jobs = [twin for job in final_jobs(study, focus, "transformer") for twin in twins(job)]
    trained = study.train(jobs, "teacher forcing")  # as a rule the free twins are final runs, and already stored
    with one_thread():
        found = {("forcing", focus): list(forcing_rows(trained, latents, study.scorer(latents)))}
        for name, own in everything.items():
            found["esn", name] = list(esn_rows(name, final_jobs(study, name, "esn"), own, study.scorer(own)))
            if swing := {PENDULUM: "as written", CHAOTIC: "chaotic"}.get(name):
                found["pendulum", name] = list(pendulum_rows(swing, runs[runs.system == name], own, study.scorer(own)))
    keys = ["experiment", "system", "case", "condition", "seed"]
    rows = [dict(zip(keys, [*name, *key], strict=True)) | row for name in found for *key, row in found[name]]
    columns = ["experiment", *keys[2:], "test_mse", "probe", "alignment_true", "alignment_families", "system"]
    study.save_table("protocol", pd.DataFrame(rows, columns=columns))

protocol = (
    study.table("protocol").query("experiment != 'forcing' or system == @focus").drop(columns=["profile", "system"])
)
for name in sorted({"forcing", "esn", "pendulum"} - set(protocol.experiment)):
    print(f"no {name} experiment: its model or system was not run, or diverged")
print(f"Means over seeds, and the number of runs that did not diverge. Teacher forcing is on {focus}.")
groups = protocol[protocol.experiment != "pendulum"].groupby(["experiment", "case", "condition"], sort=False)
means = groups.mean().drop(columns="seed").assign(runs=groups.size())
means.round(3).assign(test_mse=means.test_mse.map("{:.1e}".format, na_action="ignore"))


# %% tags=["figure"]
def draw_protocol(protocol: pd.DataFrame, reference: str) -> plt.Figure:
    titles = {"forcing": "Teacher forcing", "esn": "The ESN's latent", "pendulum": "The pendulum"}
    labels = {"test_mse": "test MSE", "probe": "probe R²", "alignment_families": "alignment with other families"}
    labels["alignment_true"] = textwrap.fill(f"alignment with {reference}", 36)
    experiments = {name: protocol[protocol.experiment == name] for name in titles if name in set(protocol.experiment)}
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
            else:
                ax.locator_params(axis="x", nbins=4)
            ax.tick_params(which="minor", labelbottom=False)
            ax.grid(axis="y", color="0.92")
        axes[0].set_title(titles[name], loc="left")
        legend = axes[2].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0, handletextpad=0)
        legend.set_in_layout(False)
    return fig


protocol, note = study.table("protocol"), "a point per seed · teacher forcing: the paper's transformer, on the MSE"
protocol = protocol[(protocol.experiment != "forcing") | (protocol.get("system", study.focus) == study.focus)]
study.save_figure(draw_protocol(protocol, study.reference), "protocol", protocol, note)

# %% [markdown]
# ## What it shows
#
# Each line compares two conditions seed by seed, with Student's 95% interval.


# %%
def report(title: str, new: pd.DataFrame, old: pd.DataFrame, same: tuple[str, ...] = ("seed",)) -> None:
    """Rows are paired by the columns `same`, and the pairs of one seed are averaged."""
    pairs = new.merge(old, on=list(same), suffixes=("", "_old"))
    names = {"alignment_true": f"alignment with {study.reference}", "alignment_families": "with other families"}
    print(title if len(pairs) else f"{title} no runs to compare")
    for measure, name in ({"test_mse": "test error"} | names).items():
        a, b, ratio = pairs[measure].astype(float), pairs[f"{measure}_old"].astype(float), measure == "test_mse"
        if len(gaps := (np.log(a / b) if ratio else a - b).groupby(pairs.seed).mean().dropna()):
            print(f"  {name}: {verdict(gaps)}; {'ratio' if ratio else 'difference'} {interval_text(gaps, log=ratio)}")


def under(condition: str, case: str | None = None) -> pd.DataFrame:
    return protocol[(protocol.condition == condition) & (case is None or protocol.case == case)]


free = under("forecasts freely", "trained freely")
report("Teacher forcing in training alone, against none:", under("forecasts freely", "teacher-forced"), free)
report("Teacher forcing at test time too, against none:", under("given the true states"), free)
average, last = under("time average", focus), under("last state", focus)
report(f"The ESN's time average against its last state, on {focus}:", average, last)
report("The chaotic pendulum against the regular one:", under("chaotic"), under("as written"), ("case", "seed"))

# %% [markdown]
# A model that is given the true states solves an easier task, one step ahead, so its error cannot be ranked beside
# those of free forecasts. The ESN's two latents come from one model: whatever separates them belongs to the
# measurement, and says nothing about forecasting. Outside the `paper` profile the chaotic pendulum borrows its
# settings, so some of its error may be a lack of tuning. [Notebook 08g](08g_differences.ipynb) shows which claims
# teacher forcing turns.
#
# ## Your turn: between the last state and the average
#
# Averaging over the last few steps only leads from one latent to the other. Here is the small reservoir from above.

# %%
scorer, L = study.scorer(latents), latents.past.shape[1]
for steps in sorted({1, max(1, L // 4), L}):
    score = scorer(time_average(reservoir, latents.past, steps))
    print(f"the last {steps} of {L} steps: alignment with {study.reference} {score:.2f}")
