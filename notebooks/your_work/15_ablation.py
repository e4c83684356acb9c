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
#     - ablation
#     makes:
#     - ablation_runs
#     - ablation_effects
#     name: 15_ablation
#     needs:
#     - tuning
#     varies: true
# ---

# %% [markdown]
# # 15. An ablation
#
# **What does one setting do to the error and the alignment?**
#
# An *ablation* trains the same runs at several values of a setting, its *conditions*, and keeps all else the same. This
# notebook does a small one live. If you set a `profile` below, to run a study of your own, it also does the one in
# `vary`, on that study's tuned settings:
#
# ```
# ./run_all.sh --only 15 -p vary "lr=1e-3,1e-2"
# ```
#
# [docs/ablations.md](../../docs/ablations.md) lists all that can be varied.
#
# *From the published study. What weight decay does on Lorenz: each run above, and its effect with an interval below.*
# [The answer in words](#The-answer) is at the end.
#
# ![Errors and alignments at three strengths of weight decay](../../figures/ablation.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
vary = None  # such as "lr=1e-3,1e-2" or {"k": [8, 32]}, the baseline first; None means the weight decay
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import relalign as ra
from relalign.ablation import Ablation
from relalign.stats import mean_interval
from relalign.study import Study
from relalign.study.answers import factor, listing, name_of
from relalign.training import Job

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Paired by seed
#
# Two runs with one seed start from the same weights and see the same batches, and all runs are scored on the same
# windows with the same anchors. So the *effect* of a condition on a measure $y$ is its mean difference from the first
# condition, the *baseline*, seed by seed:
#
# $$\Delta = \frac1n \sum_{s=1}^{n} \big(y_s^{\text{later}} - y_s^{\text{first}}\big).$$
#
# Here two small models train briefly, at three strengths of weight decay. The figure has every run in its top row, and
# each $\Delta$ with its 95% interval below.

# %%
DECAYS = [0, 1e-4, 1e-2]
brief = {"L": 16, "H": 10, "k": 16, "batch": 32, "max_epochs": 2, "windows": 300, "loss": "mse"}
paper_score = {"method": "cosine", "reference": "state"}  # whatever notebook 04 defines
small = ra.ablate("lorenz", ["mlp", "gru"], vary={"weight_decay": DECAYS}, seeds=4, **brief, **paper_score)
small.plot()

# %% [markdown]
# Weight decay acts only in training, so its effect on the untrained models must be exactly 0. And the effect on the
# alignment with the true system should be the equation above, with Student's interval.

# %%
effects = small.effects.set_index(["model", "weight_decay", "measure"]).sort_index()
assert (effects.xs("alignment_untrained", level="measure").difference == 0).all()

by_seed = small.runs[small.runs.model == "gru"].pivot(index="seed", columns="weight_decay", values="alignment_true")
by_hand = mean_interval(by_seed[1e-2] - by_seed[0])
assert np.allclose(effects.loc["gru", 1e-2, "alignment_true"][["difference", "low", "high"]].astype(float), by_hand)

# %% [markdown]
# ## Runs that are compared with each other
#
# A run's alignment with its model's other seeds is no independent observation, since the score of seeds 1 and 2 enters
# the mean of each. Student's interval over such values is less than half as wide as it should be. So every interval is
# the *jackknife's*. With $\Delta_{-s}$ the effect when all runs of seed $s$ are left out,
#
# $$\operatorname{se}^2 = \frac{n-1}{n} \sum_{s=1}^{n} \big(\Delta_{-s} - \overline{\Delta_{-\cdot}}\big)^2, \qquad
#   \Delta \pm t_{n-1} \operatorname{se}.$$
#
# For a measure of single runs that is Student's interval, as the last cell asserted. For the alignment between $n$
# seeds, leaving one out removes all of its $n - 1$ pairs. That makes the interval $2(n-1)/(n-2)$ times as wide as
# Student's, or three times here.

# %%
between_seeds = small.runs[small.runs.model == "gru"].pivot(index="seed", columns="weight_decay").alignment_seeds
_, naive_low, naive_high = mean_interval(between_seeds[1e-2] - between_seeds[0])
effect = effects.loc["gru", 1e-2, "alignment_seeds"]
assert np.isclose(effect.high - effect.low, 3 * (naive_high - naive_low))

# %% [markdown]
# ## On your study
#
# Each model takes the hyperparameters that [notebook 03](../03_training.ipynb) chose for it, and only what `vary` names
# changes. So this asks how a tuned model copes, not how well it could do if it were tuned again. A condition that
# equals the tuned setting is the study's own run, and is not trained again. A model that does not read the setting is
# the same in every condition, as the ESN is under weight decay. Its alignment with the other models may still change,
# because they do.
#
# This part trains only with a `profile`. Without one it draws the published ablation, or the last one in the folder
# `out`.


# %% tags=["result"]
def make_ablation(
    tuning: pd.DataFrame, vary: object = None, systems: object = None, models: object = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    jobs = study.tuned_jobs(tuning, *study.subset(systems, models))
    if vary is None:  # models that are fitted in one call have no weight decay, so a study of those varies the horizon
        has_an_optimiser = any(not hasattr(job.untrained_model(), "fit") for job in jobs)
        vary = {"weight_decay": DECAYS} if has_an_optimiser else {"H": [study.settings.H, study.settings.H // 2]}
    ablation = study.ablate(jobs, vary)
    return ablation.runs, ablation.effects


if profile is not None or vary is not None:
    tables = study.result(
        ["ablation_runs", "ablation_effects"], make_ablation, vary=vary, systems=systems, models=models
    )
    print(Ablation(*tables), Ablation(*tables).to_latex(), sep="\n\n")


# %% tags=["figure"]
def draw_ablation(ablation_runs: pd.DataFrame, ablation_effects: pd.DataFrame) -> plt.Figure:
    figure = Ablation(ablation_runs, ablation_effects).plot()
    return plt.figure(figure)  # hands it to pyplot, so that the notebook shows it


study.figure("ablation", draw_ablation)

# %% [markdown]
# ## Reading it
#
# An effect counts if its interval excludes zero. One that includes zero is undecided, which is not the same as no
# effect: with two or three seeds most are. The intervals cover the chance in training. If you vary a parameter of the
# system, each seed also gets its own draw of trajectories, and they cover the luck of those too. They are not corrected
# for their number: among twenty settings that do nothing, expect one interval to exclude zero.
#
# ## Your turn: settings that move together
#
# `study.ablate` also takes a function that gives the options of each run. Here a wider ESN gets a stronger `ridge`
# penalty on its read-out. The function sees the job, so it could choose differently for each model. Training leaves an
# ESN's latent as it was, so the dotted line lies under the solid one. Three seeds decide little; try ten.


# %%
def sized(job: Job, size: int) -> dict:
    return {"k": size, "ridge": size * 1e-5}


jobs = [study.job(study.data[study.focus], "esn", seed) for seed in range(3)]
sizes = study.ablate(jobs, {"size": [16, 32, 64]}, sized)
sizes.plot(["test_mse", "alignment_true"])

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def on_one_measure(ablation: Ablation, measure: str) -> str:
    """Name the models and conditions whose interval on a measure lies above 0, and those below."""
    effects = ablation.effects[ablation.effects.measure == measure]
    values = [", ".join(map(str, row)) for row in effects[ablation.varied].to_numpy()]
    cases = effects.model.map(name_of) + " at " + values
    higher = listing(list(cases[effects.low > 0].unique()) or ["no model"])
    lower = listing(list(cases[effects.high < 0].unique()) or ["no model"])
    return f"is clearly higher for {higher}, and clearly lower for {lower}"


def largest_gain(ablation: Ablation) -> list[str]:
    """What the largest clear gain in alignment does to the error, if there is such a gain."""
    gains = ablation.effects.query("measure == 'alignment_true' and low > 0")
    if gains.empty:
        return []
    gain = gains.loc[gains.difference.idxmax()]
    runs = ablation.runs.query("system == @gain.system and model == @gain.model and not diverged")
    is_later = (runs[ablation.varied] == gain[ablation.varied]).all(axis=1)
    is_first = (runs[ablation.varied] == ablation.runs[ablation.varied].iloc[0]).all(axis=1)
    ratio = runs.test_mse[is_later].median() / runs.test_mse[is_first].median()
    return [
        f"The largest gain in alignment, {gain.difference:.2f} for {name_of(gain.model)}, comes with {factor(ratio)} "
        f"times its median error."
    ]


def answer(ablation_runs: pd.DataFrame, ablation_effects: pd.DataFrame) -> list[str]:
    ablation = Ablation(ablation_runs, ablation_effects)
    systems = listing(map(name_of, ablation_runs.system.unique()))
    baseline = listing(f"{name} = {ablation_runs[name].iloc[0]}" for name in ablation.varied)
    return [
        f"On {systems}, against {baseline}, the test error {on_one_measure(ablation, 'test_mse')}.",
        f"The alignment with the true system {on_one_measure(ablation, 'alignment_true')}.",
        *largest_gain(ablation),
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [14. A survey of chaotic flows](../survey/14_survey.ipynb) — Does training bring different forecasters
# closer to each other, across a hundred chaotic systems?
