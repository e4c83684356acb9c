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
#     - survey
#     makes:
#     - survey_sweep
#     - survey_flows
#     - survey_pairs
#     - survey
#     name: 14_survey
#     uses:
#     - systems
#     - models
#     - training
#     - method
#     - claims
# ---

# %% [markdown]
# # 14. A survey of chaotic flows
#
# **Does training bring different forecasters closer to each other, across a hundred chaotic systems?**
#
# A linear map nearly solves most of the paper's systems. This notebook asks its question of the dysts catalogue
# (Gilpin, 2021), at a horizon where that is not so. [14b](14b_dynamics.ipynb) asks whether aligned models share their
# dynamics, [14c](14c_intervention.ipynb) whether alignment is a cause, and [14d](14d_learning_rate.ipynb) how much the
# answer here owes to the learning rate: in the published survey, most of it. No notebook before 14 needs to have run.
# [docs/survey.md](../../docs/survey.md) lists every rule.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"flows": "Chen,Chua"}
models = None  # which of your study's models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.colors import LinearSegmentedColormap
from scipy.special import ndtri
from torch import Tensor

from relalign.errors import InputError
from relalign.grid import Run
from relalign.relative import Method, Scorer
from relalign.stats import mean_interval, probe, whiten
from relalign.study import Study, define, plots, survey
from relalign.study.claims import (
    ALIGNMENT_GAP,
    Claim,
    Evidence,
    Part,
    chance_level,
    embeds_like_the_paper,
    estimate,
    tally,
    verdicts,
)
from relalign.study.controls import linear_mse, persistence_mse
from relalign.study.reporting import diverged_note, say
from relalign.study.survey import ruled
from relalign.systems import Dataset, Windows, sample_windows
from relalign.systems.catalogue import Flow, Unusable, select_flows

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## One Lyapunov time
#
# Every flow is sampled so that 50 steps, the horizon $H$, are the time $1/\lambda$ in which a small error grows
# $e$-fold. We measure $\lambda$, since the catalogue's own is often too high. For Rössler's flow, the textbook value
# is 0.071.

# %%
plots.source(survey.lyapunov_time, survey.flow_data)

# %%
rossler = Flow("Rossler")
assert abs(1 / (time := survey.lyapunov_time(rossler)) - 0.071) < 0.015
print(f"the catalogue lists {rossler.own.maximum_lyapunov_estimated:.3f}")
window = sample_windows((example := survey.flow_data(rossler, time, n=5)).test, L=32, H=50, N=1)
_, ax = plt.subplots(figsize=(7, 1.8))
ax.plot(range(-31, 1), window.past[0], ".-", color="0.6")
ax.plot(range(1, 51), window.future[0], ".-")
_ = ax.set(xlabel="steps from the present", title="A window of Rössler's flow, and what is to be forecast")

# %% [markdown]
# ## The settings
#
# One setting of each model serves all flows: that with the lowest mean log validation error on three flows, which are
# then left out. So is HyperLu, on which a pilot was trained: some of its orbits escape after a long time, as rounding
# decides, so it cannot be relied on for tuning. Sizes are not tuned, because two of the scores below depend on the size
# of a latent. Blocks that run on different processors can [break a near tie](../../docs/survey.md#the-published-survey)
# differently.

# %%
TUNING = ("Rossler", "Halvorsen", "SprottB")


def candidates(model: str) -> list[dict]:
    space = {}
    for name in study.hyperparameters(model):
        values = study.search_space(model)[name]
        space[name] = values[:1] if name in ("width", "k", "dropout") else values
    first, *others = (dict(zip(space, values, strict=True)) for values in product(*space.values()))
    count = study.settings.trials * (2 if model == "esn" else 1)
    return [first, *(others[i] for i in sorted(np.random.default_rng(0).permutation(len(others))[: count - 1]))]


_, names = study.subset(None, models)
if running := survey.must_run(study, "survey", changes):
    s, size = study.settings, survey.sizes(study)
    flows = [name for name in select_flows(s.flows) if name not in (*TUNING, "HyperLu")]
    steps = max(1, round(s.trial_share * size["max_epochs"] * s.steps_per_epoch))
    short, plan = (
        {"L": size["L"], "max_epochs": 1, "steps_per_epoch": steps},
        [(m, c) for m in names for c in candidates(m)],
    )
    tried = survey.train_by_flow(
        study,
        (
            survey.data_of(study, f, survey.lyapunov_time(f))
            for f in map(Flow, TUNING[-1:] if study.profile == "smoke" else TUNING)
        ),
        lambda data: [study.job(data, m, 1000, **short | c) for m, c in plan],
        lambda runs: pd.DataFrame(map(Run.summary, runs)).assign(choices=[json.dumps(c) for _, c in plan]),
    )
    study.save_table("survey_sweep", (tried := pd.concat(tried))[["system", "model", "choices", "val_mse", "diverged"]])
    errors = np.log(tried.val_mse.fillna(np.inf)).groupby([tried.model, tried.choices], sort=False).mean()
    chosen = {model: json.loads(errors[model].idxmin()) for model in names}

# %% [markdown]
# ## Three scores, three targets, two controls
#
# Each run is scored against the runs of the *other models*, the *true* state and the *future* window: by the study's
# score, by the same after whitening, which undoes linear maps ([notebook 08f](../claims/08f_score.ipynb)), and by the
# share of mutual neighbours. The same is done for the run before training, and for a random projection of the window as
# wide as its latent. The ESN's latent is not trained, so it is never among the other models.
#
# Whitened, a latent of $k$ features that holds a state of $d$ scores near $\sqrt{d/k}$ with it, so that score has
# little room to move. The table therefore also keeps each latent's `rank`, and the $R^2$ of a linear `probe` for the
# state.

# %% tags=["setup"]
MEASURES = {"alignment": "the study's score", "whitened": "whitened", "knn": "mutual neighbours"}
TARGETS = {"models": "other models", "true": "the state", "future": "the future"}


def score_spaces(
    latents: list, models: list[str], scorer: Scorer, future: Tensor, trial: Tensor
) -> tuple[dict, np.ndarray]:
    """For each measure and target, a score for each latent; and the study's score between every two."""
    spaces, n = [*latents, scorer.true, future.flatten(1)], len(latents)
    white = Scorer(replace(scorer.method, normalize=whiten), scorer.past, future, scorer.anchors)
    matrices = [scorer.matrix(spaces), white.matrix(spaces), survey.mutual_neighbours(spaces, trial)]
    peers, found = np.array([[b not in (a, "esn") for b in models] for a in models]), {}
    for measure, m in zip(MEASURES, matrices, strict=True):
        with_peers = pd.DataFrame(m[:n, :n]).where(peers).mean(axis=1).to_numpy()
        found |= {f"{measure}_{t}": v for t, v in zip(TARGETS, [with_peers, m[:n, n], m[:n, n + 1]], strict=True)}
    found["rank"] = [whiten(torch.as_tensor(z).double()).shape[1] for z in latents]
    found["probe"] = [probe(z, scorer.true.double().numpy(), trial.numpy()) for z in latents]
    return found, matrices[0][:n, :n]


# %%
def describe_runs(runs: list[Run], windows: Windows) -> pd.DataFrame:
    """A row for each run on one flow, with the columns of runs.csv."""
    job = runs[0].job
    table = pd.DataFrame(run.summary() | chosen[run.job.model] | survey.size_of(job) for run in runs)
    return table.assign(
        persistence_mse=persistence_mse(windows),
        linear_mse=linear_mse(job.data, job.config.L, job.config.H, job.windows),
        untrained_mse=np.mean([run.history.test_mse[0] for run in runs]),
        loss=[study.loss_name(run.job) for run in runs],
        run=[run.key for run in runs],
        choices=[json.dumps(chosen[run.job.model]) for run in runs],
    )


def chance_levels(latents: list, scorer: Scorer, future: Tensor) -> dict[str, float]:
    """What unrelated spaces score on one flow, by the two measures that follow the study's method."""
    if embeds_like_the_paper(scorer.method):
        return {"alignment_chance": 0.0, "whitened_chance": 0.0}
    whitened = Scorer(replace(scorer.method, normalize=whiten), scorer.past, future, scorer.anchors)
    return {"alignment_chance": chance_level(scorer, latents), "whitened_chance": chance_level(whitened, latents)}


def score_flow(runs: list[Run]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each run, with all its scores; and one for each pair of models, or of one model's seeds."""
    job, scorer = runs[0].job, runs[0].scorer
    windows = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
    kept = [run for run in runs if not run.diverged]
    models = [run.job.model for run in kept]

    rng = np.random.default_rng(0)
    flat = windows.past.flatten(1).numpy()
    latents_by_suffix = {
        "": [run.latents for run in kept],
        "_untrained": [run.untrained for run in kept],
        "_random": [flat @ rng.normal(size=(flat.shape[1], run.latents.shape[1])) for run in kept],
    }

    table = describe_runs(runs, windows).assign(**chance_levels(latents_by_suffix[""], scorer, windows.future))
    first, second = np.triu_indices(len(kept), 1)
    pairs = {"a": np.array(models)[first], "b": np.array(models)[second]}
    if kept:
        for suffix, latents in latents_by_suffix.items():
            scores, between = score_spaces(latents, models, scorer, windows.future, windows.trial)
            for column, values in scores.items():
                table.loc[~table.diverged, column + suffix] = values
            pairs["alignment" + suffix] = between[first, second]
    pairs = pd.DataFrame(pairs, columns=["a", "b", "alignment", "alignment_untrained"])
    return table, pairs.groupby(["a", "b"], sort=False, as_index=False).mean().assign(system=job.data.name)


def usable(names: list[str], log: list[dict]) -> Iterator[Dataset]:
    """Each flow is logged, with a sketch of its attractor or the reason why it is dropped."""
    for flow in map(Flow, names):
        log.append(row := {"system": f"dysts:{flow.name}", "d": len(flow.start), "period": flow.period})
        row["folded"] = not np.array_equal(flow.observe(flow.start), flow.start)
        try:
            data = survey.data_of(study, flow, time := survey.lyapunov_time(flow))
            x = flow.observe(flow.orbit(flow.start, 2000, flow.period / 40)[400:])
        except Unusable as reason:
            row["dropped"] = str(reason)
            continue
        plane = plots.principal_plane((x - x.mean(0)) / x.std(0))
        sketch = " ".join(map(str, (255 * (plane - plane.min(0)) / np.ptp(plane, axis=0)).astype(int).ravel()))
        row |= {"lyapunov_time": time, "listed_time": 1 / flow.definition.maximum_lyapunov_estimated, "sketch": sketch}
        yield data


if running:
    log = []
    found = survey.train_by_flow(study, usable(flows, log), lambda d: survey.jobs_on(study, d, chosen), score_flow)
    if not found:
        reasons = [f"{row['system']} {row['dropped']}" for row in log] or ["these flows are set aside"]
        raise InputError(f"no flow is left to survey ({'; '.join(reasons)}); choose others with -p flows")
    columns = ["system", "d", "period", "folded", "lyapunov_time", "listed_time", "dropped", "sketch"]
    study.save_table("survey_flows", pd.DataFrame(log, columns=columns))
    study.save_table("survey_pairs", pd.concat(pairs for _, pairs in found))
    study.save_table("survey", pd.concat(table for table, _ in found))

runs, catalogue = study.table("survey"), study.table("survey_flows")
say(f"{survey.describe_survey(runs)}. {diverged_note(runs, 'runs diverged')}.")
for reason, own in catalogue.groupby("dropped", sort=False):
    say(f"Dropped, because it {reason}: {', '.join(own.system.str.removeprefix('dysts:'))}.")
for (model, choices), own in runs.groupby(["model", "choices"], sort=False):
    print(f"{model} {choices}: {diverged_note(own, 'diverged')}")

# %% [markdown]
# A diverged run keeps its best weights, and the ESN's only other ones are those before its fit. Its row therefore
# holds the error of an unfitted model, about 1, and not the larger one of the fit that failed. The ESN is left out
# where that happened, so it matters which flows those are. Its alignment needs no fit, and is known on every flow.

# %%
reservoirs = runs[runs.model == "esn"]
networks = runs[runs.model != "esn"]
lost = reservoirs.groupby("system").diverged.all()
if lost.any():
    on_lost_flow = networks.system.map(lost)
    say(
        f"The ESN has no run left on {lost.sum()} of {len(lost)} flows. The networks' median test error is",
        f"{networks.test_mse[on_lost_flow].median():.3f} there, and {networks.test_mse[~on_lost_flow].median():.3f}",
        f"on the others. Over all flows, the ESN aligns with the state at {reservoirs.alignment_untrained.mean():.2f}.",
    )

# %% [markdown]
# ## Do they converge?
#
# A flow gives one value: the mean over its gradient-trained runs. Training **raises** a score if the interval over
# flows lies above 0. The verdicts and margins are those of [notebook 08](../claims/08_claims.ipynb), so they follow the
# method's chance level, and the nine intervals are Bonferroni-corrected. *The* gain is that of the study's score
# between models.
#
# **These runs have the learning rates that the tuning chose.** In the published survey they are 0.015 to 0.05, where
# the paper's authors use about 0.001. [Notebook 14d](14d_learning_rate.ipynb) lowers them, and the gain changes sign.


# %% tags=["figure"]
def by_flow(runs: pd.DataFrame) -> pd.DataFrame:
    kept = runs[~runs.diverged & (runs.model != "esn")]
    logs = {"difficulty": np.log10(kept.linear_mse), "skill": np.log10(kept.linear_mse / kept.test_mse)}
    return kept.assign(**logs).groupby("system", sort=False).mean(numeric_only=True)


def gains(means: pd.DataFrame, control: str, method: Method) -> pd.DataFrame:
    """For each measure and target, whether the trained score is above that of a control: "untrained" or "random"."""
    higher = Part("trained minus control", len, above=0, margin=0.05, unit=ALIGNMENT_GAP)
    rows = {}
    for measure, target in product(MEASURES, TARGETS):
        trained = means[f"{measure}_{target}"]
        baseline = means[f"{measure}_{target}_{control}"]
        levels = {"trained": trained.mean(), control: baseline.mean(), "flows above": (trained > baseline).sum()}
        rule = higher.at_chance(survey.mean_chance(means, measure, method))
        rows[MEASURES[measure], TARGETS[target]] = levels | ruled(rule, mean_interval(trained - baseline, tests=9))
    return pd.DataFrame.from_dict(rows, orient="index")


runs, sketches = study.table("survey"), study.table("survey_flows").set_index("system").sketch
means = by_flow(runs)
gain = (means.alignment_models - means.alignment_models_untrained).sort_values(ascending=False)
across = min(12, max(6, len(gain)))
down = max(1, -(-len(gain) // across))
fig = plt.figure(figsize=(10, 3.9 + 11 * down / across))
top, bottom = fig.subfigures(2, 1, height_ratios=[0.9 + 11 * down / across, 3])
inks = ["#3d0a2e", "#b3261e", "#e68a00", "0.55", "#3aa0e8", "#0050b0", "#001a4d"]  # none is too faint for a line
signed = LinearSegmentedColormap.from_list("signed", inks)
reach = np.nanmax([0.15, *gain.abs()])
ax, colours = top.subplots(), plt.cm.ScalarMappable(plt.Normalize(-reach, reach), signed)
for i, (system, value) in enumerate(gain.items()):
    (x, y), (row, column) = np.array(sketches[system].split(), float).reshape(-1, 2).T / 255, divmod(i, across)
    ax.plot(column + 0.1 + 0.8 * x, -row - 0.7 + 0.68 * y, color=colours.to_rgba(value), lw=0.25, rasterized=True)
    name = system[6:] if len(system) <= 21 else f"{system[6:15]}…{system[-4:]}"
    ax.text(column + 0.5, -row - 0.73, f"{name}\n{value:+z.2f}", ha="center", va="top", size=6, linespacing=1)
ax.set(xlim=(0, across), ylim=(-down, 0), title="(a) Each flow, by the gain in alignment between its models")
ax.axis("off")
bar = {"location": "bottom", "shrink": 0.4, "fraction": 0.1 / down, "aspect": 40, "pad": 0.01}
used = np.nanmin([-0.05, *gain]), np.nanmax([0.05, *gain])
top.colorbar(colours, ax=ax, label="trained minus untrained", **bar).ax.set_xlim(used)
*axes, scatter = bottom.subplots(1, 4, width_ratios=[1, 1, 1, 1.4])
for ax, (measure, title), letter in zip(axes, MEASURES.items(), "bcd", strict=True):
    for y, target in enumerate(TARGETS):
        values = means[f"{measure}_{target}"] - means[f"{measure}_{target}_untrained"]
        mean, low, high = mean_interval(values, tests=9)
        ax.plot(values, y + np.linspace(-0.25, 0.25, len(values)), ".", color="0.65", ms=3)
        ax.plot([low, high], [y, y], "k", mean, y, "ko", ms=4, scalex=False)
    ax.axvline(0, color="0.3", lw=0.6)
    ax.set(title=f"({letter}) {title}", xlabel="trained minus untrained", ylim=(2.5, -0.5))
    ax.locator_params("x", nbins=4)
    ax.set_yticks(range(3), TARGETS.values() if letter == "b" else [""] * 3)
scatter.scatter(10 ** means.skill[gain.index], gain, s=12, color=colours.to_rgba(gain))
scatter.axhline(0, color="0.3", lw=0.6)
scatter.set(title="(e) against skill", xscale="log", xlabel="a linear map's error over the models'", ylabel="gain")
scatter.xaxis.set(major_formatter="{x:g}", minor_formatter="")
study.save_figure(fig, "survey", runs, f"{len(gain)} flows · (b)-(d): flows, their mean and its interval")

# %%
gains(means, "untrained", study.method).round(3)

# %%
gains(means, "random", study.method).round(3)

# %% [markdown]
# Two checks. The probe says whether the state is still there to be read. And some flows are observed through a sine
# of an angle, so that one observation is not quite a state, or have fewer than 8 steps to a period: we leave those
# out.

# %%
print(
    "R² of the state:", ", ".join(f"{k[6:] or 'trained'} {v:.2f}" for k, v in means.filter(like="probe").mean().items())
)
plain = catalogue.system[~catalogue.folded & (survey.STEPS * catalogue.period >= 8 * catalogue.lyapunov_time)]
print(f"On the {means.index.isin(plain).sum()} other flows:")
gains(means[means.index.isin(plain)], "untrained", study.method).iloc[:, 3:].round(3)

# %% [markdown]
# ## Does the gain grow with difficulty, or with skill?
#
# *Difficulty* is the error of a linear map, and *skill* the factor by which the models beat it. A score that starts
# high has little room to rise, so the rule is on the *partial* rank correlation over flows, given the untrained score.
# The plain correlation is shown beside it. Where the two differ, the answer rests on that adjustment.


# %%
def rank_correlation(x: pd.Series, y: pd.Series, given: pd.Series, tests: int = 1) -> tuple[float, float, float]:
    """With Fisher's interval, at the variance that Bonett and Wright give for Spearman's coefficient."""
    if len(known := pd.concat([x, y, given], axis=1).dropna()) < 5:
        return np.nan, -1, 1
    (_, xy, xz), (_, _, yz), _ = known.corr("spearman").to_numpy()
    with np.errstate(all="ignore"):
        r = np.clip((xy - xz * yz) / np.sqrt((1 - xz**2) * (1 - yz**2)), -0.999, 0.999)
    half = ndtri(1 - 0.025 / tests) * np.sqrt((1 + r**2 / 2) / (len(known) - 4))
    return r, *np.tanh(np.arctanh(r) + [-half, half])


def trends(means: pd.DataFrame) -> pd.DataFrame:
    """The rank correlations of the gain between models with difficulty and skill: `plain`, then partial."""
    grows = Part("partial rank correlation", len, above=0, margin=0.3)
    rows = {}
    for measure, cause in product(MEASURES, ["difficulty", "skill"]):
        untrained = means[f"{measure}_models_untrained"]
        gain = means[f"{measure}_models"] - untrained
        plain = pd.concat([gain, means[cause]], axis=1).corr("spearman").iloc[0, 1]
        partial = rank_correlation(gain, means[cause], given=untrained, tests=6)
        rows[MEASURES[measure], cause] = {"plain": plain} | ruled(grows, partial)
    return pd.DataFrame.from_dict(rows, orient="index")


print(f"A linear map's error is above 0.1 on {(means.difficulty > -1).sum()} of {len(means)} flows.")
print(f"The models beat it on {(means.skill > 0).sum()}, and tenfold on {(means.skill > 1).sum()}.")
trends(means).round(2)

# %% [markdown]
# ## Do the paper's claims carry over?
#
# The statistics and rules are the definition cells of [notebook 08](../claims/08_claims.ipynb). Here a family is one
# model, so "MLP-MLP" compares two seeds of it. Each claim gets one 95% interval over flows; the table shows its
# deciding part. As there, our own stricter questions are counted apart from the paper's claims.


# %%
def evidence_by_flow(runs: pd.DataFrame, pairs: pd.DataFrame) -> tuple[list[Evidence], list[Evidence]]:
    """Each flow's evidence after training, and before it. The survey has no sweep for a single flow."""
    trained, untrained = [], []
    for system, flow_runs in runs[~runs.diverged].groupby("system", sort=False):
        flow_pairs = pairs[pairs.system == system].assign(seed=0)
        no_sweep = flow_runs[:0]
        trained.append(Evidence(flow_runs.assign(error=flow_runs.test_mse), flow_pairs, no_sweep))
        initial_runs = flow_runs.assign(alignment_true=flow_runs.alignment_untrained, error=np.nan)
        initial_pairs = flow_pairs.assign(alignment=flow_pairs.alignment_untrained)
        untrained.append(Evidence(initial_runs, initial_pairs, no_sweep))
    return trained, untrained


def values_by_flow(part: Part, flows: list[Evidence]) -> list[float]:
    estimates = [estimate(part.values(evidence)) for evidence in flows]
    return [over_seeds.value for over_seeds in estimates if over_seeds is not None]


def carried_over(claims: dict[str, Claim], runs: pd.DataFrame, pairs: pd.DataFrame, method: Method) -> pd.DataFrame:
    """A row for each claim on the models that the survey can judge, with the part that decides it."""
    trained, untrained = evidence_by_flow(runs, pairs)
    chance = survey.mean_chance(runs, "alignment", method)
    rows = []
    for name, claim in claims.items():
        if claim.of_the_method:
            continue
        for part in claim.parts:
            values = values_by_flow(part, trained) if part.applies("dysts:") else []
            if not values:
                continue
            rule = part.at_chance(chance)
            about = {"claim": name, "of_the_paper": claim.of_the_paper, "statistic": part.statistic, "rule": rule.rule}
            control, _, _ = mean_interval(values_by_flow(part, untrained))
            outcome = ruled(rule, mean_interval(values))
            rows.append(about | {"flows": np.isfinite(values).sum()} | outcome | {"untrained": control})
    if not rows:
        return pd.DataFrame(columns=["of_the_paper", "verdict"]).astype({"of_the_paper": bool})
    return verdicts(pd.DataFrame(rows).assign(system="all flows")).drop(columns="system").set_index("claim")


pd.options.display.max_colwidth = 80
carried = carried_over(define.current.claims, runs, study.table("survey_pairs"), study.method)
print(f"The paper's claims: {tally(carried[carried.of_the_paper])}.")
carried[carried.of_the_paper].drop(columns="of_the_paper").round(2)

# %%
print(f"Our own questions: {tally(carried[~carried.of_the_paper])}.")
carried[~carried.of_the_paper].drop(columns="of_the_paper").round(2)

# %% [markdown]
# Many flows are relatives, such as the variants of Lorenz's and Sprott's, so the intervals speak of this catalogue
# and not of all chaos. The future is what the models are trained on: a gain there shows that they learnt, and is the
# yardstick for the others.
#
# ## Your turn: which model gains?
#
# `survey.csv` has every score of every run. Split the gain by model, or by the dimension of the flow.

# %%
(runs.alignment_true - runs.alignment_untrained).groupby(runs.model, sort=False).median().round(2)
