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
#     - width
#     - width_effects
#     makes:
#     - width_tuning
#     - width_pairs
#     - width_runs
#     - width_effects
#     name: 09g_width
# ---

# %% [markdown]
# # 9g. Width
#
# **Do wider models converge on the same latent space?**
#
# The study's networks have 16 to 48 features, and [the authors'](../../docs/protocol.md#the-authors-settings) are 2 to
# 30 times as wide. Here an MLP, a GRU and a transformer are widened, with a latent as large as the width. This notebook
# needs no other to have run. In the `paper` profile it takes hours, and it can be
# [run in parts](../../docs/ablations.md#width).
#
# *From the published study. Each row is a system and a choice of learning rate. On the left is the error, and beside it
# three scores of how well each model agrees with the other two. If width made them converge, the coloured solid lines
# would rise.*
# [The answer in words](#The-answer) is at the end.
#
# ![Error and agreement between models, at each width](../../figures/width.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"widths": "16,64", "systems": "hopf"}
models = None  # which of your study's models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
import zlib
from collections.abc import Collection
from dataclasses import replace
from itertools import combinations, product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from torch import Tensor

import relalign as ra
from relalign.ablation import with_options
from relalign.ablation.effects import Scores, mean_with_partners, paired_effects
from relalign.errors import InputError
from relalign.grid import Run
from relalign.relative import PAPER_METHOD, Scorer, centre
from relalign.study import Study, plots
from relalign.study.answers import listing, name_of
from relalign.study.controls import with_controls
from relalign.study.panels import BASELINE_KEYS, LINEAR_FORECAST, PERSISTENCE
from relalign.study.reporting import diverged_note, say
from relalign.study.survey import PREFIX, flow_data, mutual_neighbours, size_of, stretch_length
from relalign.systems import Dataset, Windows, sample_windows
from relalign.systems.catalogue import Flow
from relalign.training import Job

study = Study(profile, out, changes)
print(study.title)

# %% [markdown]
# ## Wide random maps agree
#
# Project two windows $x$ and $y$ by a random matrix $W$ with $k$ rows. Then
#
# $$\cos(Wx, Wy) = \cos(x, y) + O(1/\sqrt{k}) .$$
#
# So any two wide random maps have nearly the same relative embedding, that of the window itself, and a score can rise
# with the width though nothing was learnt. Every score is therefore also taken for two controls of the same width: the
# run before training, and a random projection of the window.
#
# There are three scores:
#
# - `alignment` is the study's: how well two spaces agree on each window's similarity to the anchors
#   ([notebook 04](../04_relative_embeddings.ipynb)).
# - `centred` is the same without dividing each feature by its standard deviation, so that a wide model's many faint
#   features stay faint.
# - `knn`, or *mutual neighbours*, is the share of a window's ten nearest neighbours that two spaces have in common. Its
#   chance level is the same at every width. But a wider projection also keeps neighbours better, so it needs the
#   controls too.

# %% tags=["setup"]
SCORES = {"alignment": "the study's score", "centred": "centred", "knn": "mutual neighbours"}
TARGETS = {"models": "between models", "seeds": "between seeds", "true": "with the true system"}


# %%
def score_matrices(spaces: list[Tensor], scorer: Scorer, windows: Windows) -> dict[str, np.ndarray]:
    """By each score, the (n, n) matrix between n spaces."""
    centring = Scorer(replace(scorer.method, normalize=centre), windows.past, windows.future, scorer.anchors)
    matrices = {
        "alignment": scorer.matrix(spaces),
        "centred": centring.matrix(spaces),
        "knn": mutual_neighbours(spaces, windows.trial),
    }
    return {score: (matrix + matrix.T) / 2 for score, matrix in matrices.items()}  # an added metric may be asymmetric


def random_projection(past: Tensor, k: int, name: str) -> Tensor:
    """(N, L, d) -> (N, k). Each name has a projection of its own, which is the same on every machine."""
    flat = past.flatten(1)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return flat @ flat.new_tensor(rng.normal(size=(flat.shape[1], k)))


# %% [markdown]
# Two projections of Lorenz's windows should agree better at each width, by all three scores.

# %%
windows = sample_windows(ra.load_system("lorenz").test, L=144, H=50, N=200)
scorer = Scorer(PAPER_METHOD, windows.past, windows.future, anchors=40)

agreement = {}
for k in (4, 16, 256):
    projections = [random_projection(windows.past, k, name) for name in ("one", "another")]
    agreement[k] = {score: matrix[0, 1] for score, matrix in score_matrices(projections, scorer, windows).items()}
agreement = pd.DataFrame(agreement).T.rename_axis("k")
assert (agreement.diff().dropna() > 0).all(axis=None)
agreement.round(2)

# %% [markdown]
# ## Two systems
#
# One is the study's Lorenz. Small networks already forecast it well, so the other is a flow on which they have much
# left to learn: HyperXu, in four dimensions. We chose it by the errors of an earlier run of
# [the survey](../survey/14_survey.ipynb), and not by any alignment. There its networks' median error, 0.10, was higher
# than on three quarters of the flows, yet a sixth of a linear map's, and none of its runs diverged. It is sampled as in
# the survey, with windows of 32 steps and a horizon of one *Lyapunov time*, in which a small error grows by a factor of
# $e$, but gets the study's full training.
#
# With `systems` in `changes`, those are taken instead. The hard flow is then called `dysts:HyperXu`.

# %%
HARD_FLOW = "HyperXu"
LYAPUNOV_TIME = 1.01  # as the survey measured it; a constant, so that every part of this experiment has the same
CAPS = {"seeds": 3, "L": 32}  # the cap on L is for the hard flow alone


def capped(name: str) -> int:
    """A setting of the profile, cut down to its cap. One that you have set in `changes` is kept."""
    value = getattr(study.settings, name)
    return value if name in study.changes else min(value, CAPS[name])


def data_and_window(system: str) -> tuple[Dataset, int]:
    """A system's data, and the length L of its windows."""
    if system != PREFIX + HARD_FLOW:
        return study.data[system], study.settings.L
    T = stretch_length(capped("L"), study.settings.H, min_T=500)
    return flow_data(Flow(HARD_FLOW), LYAPUNOV_TIME, T=T), capped("L")


# %% [markdown]
# ## A rate for each width
#
# A rate that suits a narrow model can be too high for a wide one. So [notebook 03](../03_training.ipynb)'s rule chooses
# one for each system, model and width: the lowest whose validation error, in full-length runs, is within 1.5 times the
# best. If it falls on an end of the study's list, the next rate beyond is tried and the rule is applied again: down to
# 0.0001, the authors' lowest, and up to 0.1.
#
# The rate moves the alignment too, and a rate that falls with the width could pass for an effect of the width. So every
# model is also trained at one fixed rate, the authors' median. That has a bias of its own: at so low a rate, narrow
# models may not finish learning.

# %% tags=["setup"]
FURTHER_RATES = (1e-4, 3e-4, 1e-1)
FIXED_RATE = 1e-3


# %%
def rate_beyond(chosen: float, tried: Collection[float]) -> float | None:
    """The next rate to try, if the chosen one is at an end of those tried. A single rate was no choice."""
    if len(tried) > 1 and chosen == min(tried):
        return max((rate for rate in FURTHER_RATES if rate < chosen), default=None)
    if len(tried) > 1 and chosen == max(tried):
        return min((rate for rate in FURTHER_RATES if rate > chosen), default=None)
    return None


def tune(jobs: list[Job]) -> pd.DataFrame:
    """Train the jobs at each rate. A row for each run says whether its rate `extends` the list, and was `chosen`."""
    rates_to_try = {job.model: study.rates(job.model) for job in jobs}
    rows = []
    while rates_to_try:
        at_rates = [with_options(job, {"lr": rate}) for job in jobs for rate in rates_to_try.get(job.model, [])]
        for run in study.train(at_rates, f"{jobs[0].data.name}, rates at width {jobs[0].config.k}"):
            extends = run.job.lr not in study.rates(run.job.model)
            rows.append(run.summary() | {"lr": run.job.lr, "extends": extends, "run": run.key})
        tuning = pd.DataFrame(rows)[["system", "model", "seed", "lr", "val_mse", "diverged", "extends", "run"]]

        rates_to_try = {}
        chosen_rates = {}
        for model, runs in tuning.groupby("model", sort=False):
            chosen_rates[model] = study.chosen_rate(runs)
            further_rate = rate_beyond(chosen_rates[model], set(runs.lr))
            if further_rate is not None:
                rates_to_try[model] = [further_rate]
    return tuning.assign(chosen=tuning.lr == tuning.model.map(chosen_rates))


# %% [markdown]
# ## The runs
#
# A run is scored against the runs of the other models at its width and rate, against its own other seeds, and against
# the true system. The scores of every pair are kept as well, since the intervals need them. The table `width_runs` also
# has the number of `dimensions` that a latent really uses: $(\sum_i \lambda_i)^2 / \sum_i \lambda_i^2$, over its
# principal variances.


# %%
def dimensions(z: Tensor) -> float:
    """The participation ratio of (N, k) latents: 1 if they lie on a line, and k if they fill their space evenly."""
    centred = centre(z.double())
    covariance = centred.T @ centred
    return float(covariance.trace() ** 2 / covariance.square().sum())


def describe_run(run: Run) -> dict:
    job, summary = run.job, run.summary()
    weights = sum(weight.numel() for weight in job.untrained_model().parameters())
    training = {"lr": job.lr, "epochs": summary["epochs"], "best_epoch": summary["best_epoch"]}
    return training | {"weights": weights, "dimensions": dimensions(run.latents)} | size_of(job) | {"run": run.key}


def score_runs(runs: list[Run]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each run on one system at one width and rate, and a row for each pair. A diverged run has no scores."""
    job, scorer = runs[0].job, runs[0].scorer
    windows = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
    models = np.array([run.job.model for run in runs])
    seeds = np.array([run.job.seed for run in runs])
    converged = np.array([not run.diverged for run in runs])

    def projection_for(run: Run) -> Tensor:
        return random_projection(windows.past, run.untrained.shape[1], f"{run.job.model} {run.job.seed}")

    spaces_by_suffix = {
        "": [run.untrained if run.diverged else run.latents for run in runs],  # a stand-in keeps a diverged run's row
        "_untrained": [run.untrained for run in runs],
        "_random": [projection_for(run) for run in runs],
    }

    first, second = np.triu_indices(len(runs), 1)
    of_runs = {}
    of_pairs = {"a": models[first], "seed_a": seeds[first], "b": models[second], "seed_b": seeds[second]}
    for suffix, spaces in spaces_by_suffix.items():
        for score, matrix in score_matrices([*spaces, scorer.true], scorer, windows).items():
            between, with_truth = matrix[:-1, :-1], matrix[:-1, -1]
            of_runs[f"{score}_models{suffix}"] = mean_with_partners(between, models, converged, same_model=False)
            of_runs[f"{score}_seeds{suffix}"] = mean_with_partners(between, models, converged, same_model=True)
            of_runs[f"{score}_true{suffix}"] = np.where(converged, with_truth, np.nan)
            of_pairs[score + suffix] = np.where(converged[first] & converged[second], between[first, second], np.nan)
    return pd.DataFrame(of_runs), pd.DataFrame(of_pairs)


# %% [markdown]
# At each width, the chosen and the fixed rate are the two conditions of an [ablation](../../docs/ablations.md). It
# reuses the runs of the tuning, and trains only the remaining seeds.


# %% tags=["result"]
ERRORS = ["val_mse", "test_mse", "diverged", "persistence_mse", "linear_mse"]


def at_width(data: Dataset, L: int, models: list[str], width: int) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The rows of the three tables for one system at one width. They depend on no other width."""

    def jobs(seeds: int) -> list[Job]:
        return [study.job(data, model, seed, L=L, width=width, k=width) for model in models for seed in range(seeds)]

    tuning = tune(jobs(max(1, study.settings.rate_seeds)))
    chosen_rates = tuning[tuning.chosen].groupby("model").lr.first().to_dict()

    def with_rate(job: Job, rate: str) -> dict[str, float]:
        return {"lr": chosen_rates[job.model] if rate == "chosen" else study.settings.lr or FIXED_RATE}

    label = f"{data.name}, width {width}"
    ablation = study.ablate(jobs(capped("seeds")), {"rate": ["chosen", "fixed"]}, with_rate, label)
    scores, pairs = [], []
    for cell in ablation.cells:
        of_runs, of_pairs = score_runs(list(cell.runs))
        scores.append(pd.DataFrame(map(describe_run, cell.runs)).join(of_runs))
        pairs.append(of_pairs.assign(system=data.name, rate=cell.labels["rate"]))

    errors = with_controls(ablation)[["system", "rate", "model", "seed", *ERRORS]]
    runs = errors.join(pd.concat(scores, ignore_index=True))
    labels = {"width": width, "merge_key": f"{data.name} at {width}"}  # by that key, `relalign merge` joins the widths
    return tuning.assign(**labels), pd.concat(pairs).assign(**labels), runs.assign(**labels)


def make_width(models: object = None, add_hard_flow: bool = True, max_models: int | None = None) -> list[pd.DataFrame]:
    systems, models = study.subset(models=models)
    if add_hard_flow and "systems" not in study.changes:
        systems = list(dict.fromkeys([*systems, PREFIX + HARD_FLOW]))
    datasets = [data_and_window(system) for system in systems]  # first, so that bad data costs no training

    # A model that is fitted in one call, as the ESN is, has no rate to choose.
    any_data, _ = datasets[0]
    networks = [model for model in models if not hasattr(study.job(any_data, model, 0).untrained_model(), "fit")]
    if not networks:
        raise InputError(f"none of {', '.join(models)} has a learning rate; choose models that do, such as mlp,gru")

    parts = []
    for (data, L), width in product(datasets, study.settings.widths):
        parts.append(at_width(data, L, networks[:max_models], width))
    return [pd.concat(tables).set_index(["system", "width"]) for tables in zip(*parts, strict=True)]


width_tuning, width_pairs, width_runs = study.result(
    ["width_tuning", "width_pairs", "width_runs"],
    make_width,
    models=models,
    smoke={"add_hard_flow": False, "max_models": 2},
)

# %% [markdown]
# The table gives the chosen rates. A plus marks a choice for which the list was extended, and a star one that is still
# at an end of the rates that were tried.


# %%
def describe_choice(tuning: pd.DataFrame) -> str:
    """The chosen rate of one system, model and width, with its marks."""
    rate = tuning.lr[tuning.chosen].iloc[0]
    is_at_an_end = tuning.lr.nunique() > 1 and rate in (tuning.lr.min(), tuning.lr.max())
    text = f"{rate:g}"
    if tuning.extends.any():
        text += "+"
    if is_at_an_end:
        text += "*"
    return text


by_choice = width_tuning.groupby(["system", "model", "width"])[["lr", "chosen", "extends"]]
by_choice.apply(describe_choice).unstack("width")

# %% [markdown]
# Each dot below is a run. A rise that the dotted or the grey line shares would be there without training.


# %% tags=["figure"]
RANDOM_PROJECTIONS = {"color": "0.75", "ls": "-", "lw": 3, "zorder": 0}


def rate_name(runs: pd.DataFrame) -> str:
    """The rate of some runs that share one, in words."""
    return "chosen rates" if runs.rate.iloc[0] == "chosen" else f"rate {runs.lr.iloc[0]:g}"


def draw_runs(ax: plt.Axes, runs: pd.DataFrame, column: str) -> None:
    """Every run as a dot, and each model's mean as a line."""
    if runs[column].isna().all():  # as between models, if there is only one
        ax.text(0.5, 0.5, "no value", ha="center", transform=ax.transAxes)
        return
    palette = {model: plots.colour(model) for model in runs.model.unique()}
    shared = {"x": "width", "y": column, "hue": "model", "palette": palette, "legend": False, "ax": ax}
    sns.lineplot(runs, errorbar=None, **shared)
    sns.scatterplot(runs, s=16, linewidth=0, **shared)


def draw_width(width_runs: pd.DataFrame, target: str = "models") -> plt.Figure:
    rows = width_runs.groupby(["system", "rate"], sort=False)
    size = (11, 2.2 * rows.ngroups + 0.9)
    figure, axes = plt.subplots(rows.ngroups, 1 + len(SCORES), figsize=size, sharex=True, squeeze=False)
    widths = sorted(width_runs.width.unique())
    axes[0, 0].set_xscale("log", base=2)
    first_row_of = {}

    for row, ((system, _), all_runs) in zip(axes, rows, strict=True):
        runs = all_runs[~all_runs.diverged]
        error_ax, *score_axes = row
        error_ax.set_yscale("log")
        draw_runs(error_ax, runs, "test_mse")
        error_ax.axhline(all_runs.persistence_mse.mean(), **PERSISTENCE)
        error_ax.axhline(all_runs.linear_mse.mean(), **LINEAR_FORECAST)

        for ax, score in zip(score_axes, SCORES, strict=True):
            column = f"{score}_{target}"
            draw_runs(ax, runs, column)
            for model, model_runs in runs.groupby("model", sort=False):
                ax.plot(model_runs.groupby("width")[f"{column}_untrained"].mean(), "_:", color=plots.colour(model))
            ax.plot(runs.groupby("width")[f"{column}_random"].mean(), marker="_", mew=3, **RANDOM_PROJECTIONS)

        for ax, at_first_rate in zip(row, first_row_of.setdefault(system, row), strict=True):
            ax.set(xlabel="width", ylabel="")
            ax.set_xticks(widths, [str(width) for width in widths])
            ax.sharey(at_first_rate)
            ax.autoscale(axis="y")
        error_ax.set_ylabel(f"{plots.label(system.removeprefix(PREFIX))}, {rate_name(all_runs)}", weight="bold")

    titles = ["test MSE", *(f"{name}\n{TARGETS[target]}" for name in SCORES.values())]
    for ax, title in zip(axes[0], titles, strict=True):
        ax.set_title(title)
    controls = [plots.key("untrained", ":"), plots.key("random projections", **RANDOM_PROJECTIONS), *BASELINE_KEYS]
    plots.model_legend(figure, width_runs.model.unique(), controls, ncols=7)
    own_lengths = width_runs[study.settings.L != width_runs.L].groupby("system").L.first()
    remarks = [f"L = {L} on {system.removeprefix(PREFIX)}" for system, L in own_lengths.items()]
    plots.note(figure, " · ".join([*remarks, diverged_note(width_runs)]))
    return figure


study.figure("width", draw_width)

# %% [markdown]
# ## The effect of the width
#
# For a score $s$ and a control $c$, three differences between the widest and the narrowest models ask three questions.
# The figure asks the last two for each of the two controls.
#
# | panels | difference | above 0 if |
# |---|---|---|
# | gain from width | $s_\text{wide} - s_\text{narrow}$ | wider models agree more |
# | that gain, beyond $c$ | $(s - c)_\text{wide} - (s - c)_\text{narrow}$ | they gain more than the control does |
# | the widest, beyond $c$ | $(s - c)_\text{wide}$ | the widest agree more than the control does |
#
# The second can be negative merely because $s$ is already near 1, so read it with the third. The intervals are the
# [ablations'](../../docs/ablations.md#the-intervals): paired by seed, by the jackknife, and not corrected for their
# number. They need only the tables, so the widths may have been trained on different machines.


# %% tags=["result"]
def as_scores(runs: pd.DataFrame, pairs: pd.DataFrame, score: str, suffix: str = "") -> Scores:
    """One score of the runs at one width and rate, in the form that the ablations' intervals take."""
    runs = runs.set_index(["model", "seed"]).sort_index()
    first = runs.index.get_indexer(list(zip(pairs.a, pairs.seed_a, strict=True)))
    second = runs.index.get_indexer(list(zip(pairs.b, pairs.seed_b, strict=True)))
    between = np.full((len(runs), len(runs)), np.nan)
    between[first, second] = between[second, first] = pairs[score + suffix]

    log_errors = np.log(runs[["val_mse", "test_mse"]])
    with_truth = {"alignment_true": runs[f"{score}_true{suffix}"], "alignment_untrained": np.nan}
    return Scores(log_errors.assign(diverged=runs.diverged, **with_truth).reset_index(), between)


def margin(trained: Scores, control: Scores) -> Scores:
    """By how much each score of the same runs exceeds its control's."""
    with_truth = trained.runs.alignment_true - control.runs.alignment_true
    return Scores(trained.runs.assign(alignment_true=with_truth), trained.between - control.between)


def effects_on(runs: pd.DataFrame, pairs: pd.DataFrame, score: str) -> pd.DataFrame:
    """The differences in one score, on one system at one rate. With a single width, only the third is known."""
    narrow, wide = runs.width.min(), runs.width.max()

    def at(width: int, suffix: str = "") -> Scores:
        return as_scores(runs[runs.width == width], pairs[pairs.width == width], score, suffix)

    compared = {"change": (at(narrow), at(wide))} if narrow < wide else {}
    for control in ("untrained", "random"):
        narrow_control, wide_control = at(narrow, f"_{control}"), at(wide, f"_{control}")
        if narrow < wide:
            compared[f"change_over_{control}"] = (margin(at(narrow), narrow_control), margin(at(wide), wide_control))
        compared[f"over_{control}"] = (wide_control, at(wide))

    rows = [{"comparison": name} | row for name, sides in compared.items() for row in paired_effects(*sides)]
    effects = pd.DataFrame(rows).assign(narrow=narrow, wide=wide)
    measures = {f"alignment_{target}": f"{score}_{target}" for target in TARGETS}
    is_the_error = (effects.measure == "test_mse") & (effects.comparison == "change")
    effects["measure"] = effects.measure.map(measures).mask(is_the_error, "log_test_mse")
    return effects.dropna(subset="measure")


def make_width_effects(width_runs: pd.DataFrame, width_pairs: pd.DataFrame) -> pd.DataFrame:
    tables = {}
    for (system, rate), runs in width_runs.groupby(["system", "rate"], sort=False):
        pairs = width_pairs[(width_pairs.system == system) & (width_pairs.rate == rate)]
        effects = pd.concat([effects_on(runs, pairs, score) for score in SCORES])
        tables[system, rate] = effects.drop_duplicates(["comparison", "model", "measure"])  # each score has the error
    return pd.concat(tables, names=["system", "rate"])


width_effects = study.result("width_effects", make_width_effects, whole=True)

# %% tags=["figure"]
COMPARISONS = {
    "change": "gain from width",
    "change_over_untrained": "that gain, beyond\nuntrained models",
    "change_over_random": "that gain, beyond\nprojections",
    "over_untrained": "the widest, beyond\nuntrained models",
    "over_random": "the widest, beyond\nprojections",
}


def draw_effects(ax: plt.Axes, effects: pd.DataFrame, target: str) -> None:
    """For each score, a point and an interval for each model and rate. Intervals are cut off at -1 and 1."""
    lines = list(product(effects.model.unique(), ["chosen", "fixed"]))
    for position, score in enumerate(SCORES):
        for effect in effects[effects.measure == f"{score}_{target}"].itertuples():
            y = position + 0.8 * ((lines.index((effect.model, effect.rate)) + 0.5) / len(lines) - 0.5)
            colour = plots.colour(effect.model)
            fill = colour if effect.rate == "chosen" else "white"
            ax.plot(np.clip([effect.low, effect.high], -1, 1), [y, y], color=colour, lw=0.8)
            ax.plot(effect.difference, y, plots.marker(effect.model), color=colour, mfc=fill, ms=4)
    ax.axvline(0, color="0.3", lw=0.6)
    ax.set_yticks(range(len(SCORES)), SCORES.values())
    ax.set_ylim(len(SCORES) - 0.5, -0.5)


def draw_width_effects(width_effects: pd.DataFrame, target: str = "models") -> plt.Figure:
    systems = width_effects.groupby("system", sort=False)
    titles = {name: title for name, title in COMPARISONS.items() if name in set(width_effects.comparison)}
    size = (11, 2.6 * systems.ngroups + 1)
    figure, axes = plt.subplots(systems.ngroups, len(titles), figsize=size, sharex="row", sharey=True, squeeze=False)

    for row, (system, effects) in zip(axes, systems, strict=True):
        for ax, comparison in zip(row, titles, strict=True):
            draw_effects(ax, effects[effects.comparison == comparison], target)
        widths = f"widths {effects.narrow.iloc[0]} and {effects.wide.iloc[0]}"
        row[0].set_ylabel(f"{plots.label(system.removeprefix(PREFIX))}\n{widths}", weight="bold")
    for top_ax, title in zip(axes[0], titles.values(), strict=True):
        top_ax.set_title(title)
    axes[-1, len(titles) // 2].set_xlabel(f"difference in the score {TARGETS[target]}")

    rates = [plots.key("chosen rate", marker="o"), plots.key("fixed rate", marker="o", mfc="white")]
    plots.model_legend(figure, width_effects.model.unique(), rates)
    plots.note(figure, "95% intervals over seeds, on one draw of the data")
    return figure


study.figure("width_effects", draw_width_effects)

# %% [markdown]
# ## In numbers
#
# The table gives the mean score between models, from the narrowest to the widest. Its last column calls a model's
# change higher or lower if the interval excludes 0.


# %%
def direction(change: pd.Series) -> str:
    """What the interval of one change shows."""
    if pd.isna(change.difference):
        return "unknown"
    if change.low > 0:
        return "higher"
    return "lower" if change.high < 0 else "undecided"


def verdicts_in_words(changes: pd.DataFrame) -> str:
    """Such as "higher for MLP and GRU, undecided for Transformer", from a row of `width_effects` for each model."""
    if changes.empty:  # as with a single width
        return "not compared"
    verdicts = changes.apply(direction, axis=1)
    if verdicts.nunique() == 1:
        return f"{verdicts.iloc[0]} for all"
    names = changes.model.map(plots.label).groupby(verdicts).agg(" and ".join)
    return ", ".join(f"{verdict} for {models}" for verdict, models in names.items())


def narrow_to_wide(runs: pd.DataFrame, column: str) -> str:
    means = runs.groupby("width")[column].mean()
    return f"{means.iloc[0]:.2f} to {means.iloc[-1]:.2f}"


def summary(width_runs: pd.DataFrame, width_effects: pd.DataFrame, target: str = "models") -> pd.DataFrame:
    rows = []
    for (system, rate), runs in width_runs.groupby(["system", "rate"], sort=False):
        changes = width_effects.query("system == @system and rate == @rate and comparison == 'change'")
        for score in SCORES:
            measure = f"{score}_{target}"
            row = {"system": system.removeprefix(PREFIX), "rate": rate, "score": score}
            row["trained"] = narrow_to_wide(runs, measure)
            row["untrained"] = narrow_to_wide(runs, f"{measure}_untrained")
            row["projections"] = narrow_to_wide(runs, f"{measure}_random")
            row["change with width"] = verdicts_in_words(changes[changes.measure == measure])
            rows.append(row)
    return pd.DataFrame(rows).set_index(["system", "rate", "score"])


pd.options.display.max_colwidth = 80
summary(width_runs, width_effects)

# %% [markdown]
# Those means are over a model's partners, so one model that drifts away lowers them all. The next table takes each pair
# of models by itself. The word after its scores says whether the interval of their change excludes 0. The last column
# says the same of the change in `alignment` minus that of the untrained pair.


# %%
def change_of_pair(runs: pd.DataFrame, pairs: pd.DataFrame, models: Collection[str], score: str) -> dict:
    """The score between two models at both ends, and the verdicts on its change: by itself, and beyond the control."""
    runs = runs[runs.model.isin(models)]
    pairs = pairs[pairs.a.isin(models) & pairs.b.isin(models)]
    by_width = pairs[pairs.a != pairs.b].groupby("width")[score].mean()

    effects = effects_on(runs, pairs, score)
    between = effects[effects.measure == f"{score}_models"]  # both models' rows are of the one pair
    verdicts = {effect.comparison: direction(effect) for _, effect in between.iterrows()}
    return {
        "narrowest": by_width.iloc[0],
        "widest": by_width.iloc[-1],
        "verdict": verdicts.get("change", "not compared"),
        "beyond_untrained": verdicts.get("change_over_untrained", "not compared"),
    }


def changes_by_pair(width_runs: pd.DataFrame, width_pairs: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (system, rate), runs in width_runs.groupby(["system", "rate"], sort=False):
        pairs = width_pairs[(width_pairs.system == system) & (width_pairs.rate == rate)]
        for models, score in product(combinations(runs.model.unique(), 2), SCORES):
            pair = "-".join(map(plots.label, models))
            labels = {"system": system.removeprefix(PREFIX), "rate": rate, "pair": pair, "score": score}
            rows.append(labels | change_of_pair(runs, pairs, models, score))
    columns = ["system", "rate", "pair", "score", "narrowest", "widest", "verdict", "beyond_untrained"]
    return pd.DataFrame(rows, columns=columns)  # a single model has no pair, and so no row


def pair_summary(changes: pd.DataFrame) -> pd.DataFrame:
    rows = {}
    for case, of_pair in changes.groupby(["system", "rate", "pair"], sort=False):
        rows[case] = {}
        for change in of_pair.itertuples():
            rows[case][change.score] = f"{change.narrowest:.2f} to {change.widest:.2f}, {change.verdict}"
        rows[case]["beyond untrained"] = of_pair.set_index("score").beyond_untrained["alignment"]
    return pd.DataFrame.from_dict(rows, orient="index")


pair_summary(changes_by_pair(width_runs, width_pairs))

# %% [markdown]
# Two seeds of one model might converge even if different models do not. Here is the same table between seeds.

# %%
summary(width_runs, width_effects, target="seeds")

# %%
say(f"These runs are of the {width_runs.profile[0]} profile. {diverged_note(width_runs, 'runs diverged')}.")

# Chaos magnifies rounding, so parts from different processors may have simulated different trajectories.
for system, persistence in width_runs.groupby("system", sort=False).persistence_mse:
    if not np.allclose(persistence, persistence.iloc[0], rtol=1e-4):
        say(f"The widths on {system} saw different draws of the data, whose luck no interval covers.")

# %% [markdown]
# All widths take the same number of steps on the same trajectories. A wider model may agree more because it forecasts
# better, or less because it has begun to overfit, and this experiment does not tell those apart from the width itself.
# Nor does it add layers, of which the authors' GRUs and transformers have two to four.
#
# ## Your turn: with the true system
#
# Models may converge on each other without converging on the state. `target` may also be `"seeds"`, and
# `draw_width_effects` takes it too.

# %%
study.show(draw_width, target="true")

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def overall_verdict(changes: pd.DataFrame) -> str:
    """Whether a score rises with the width, from a row of `width_effects` for each case."""
    rises = changes.low > 0
    if rises.all():
        return "Yes"
    if rises.mean() > 0.5:
        return "Mostly"
    if rises.any():
        return "Only in some cases"
    return "No" if (changes.high < 0).all() else "Not clearly"


def cases(changes: pd.DataFrame, verdict: str) -> str:
    """Such as "2 (MLP-GRU)": how many rows of `changes_by_pair` have that verdict, and of which pairs."""
    pairs = changes.pair[changes.verdict == verdict]
    return f"{len(pairs)} ({listing(pairs.unique())})" if len(pairs) else "none"


def answer(width_runs: pd.DataFrame, width_pairs: pd.DataFrame, width_effects: pd.DataFrame) -> list[str]:
    runs = width_runs[(width_runs.rate == "chosen") & ~width_runs.diverged]
    changes = width_effects[width_effects.comparison == "change"].dropna(subset="difference")
    by_alignment = changes[changes.measure == "alignment_models"]
    if runs.model.nunique() < 2 or by_alignment.empty:
        return []

    on_each_system = []
    for system, runs_on_system in runs.groupby("system", sort=False):
        name = name_of(system).removeprefix(PREFIX)
        on_each_system.append(f"from {narrow_to_wide(runs_on_system, 'alignment_models')} on {name}")

    by_pair = changes_by_pair(width_runs, width_pairs)
    alignment = by_pair[by_pair.score == "alignment"]
    neighbours = by_pair[by_pair.score == "knn"]
    beyond_untrained = (alignment.beyond_untrained == "higher").sum()

    return [
        f"{overall_verdict(by_alignment)}: from {runs.width.min()} features to {runs.width.max()}, the alignment "
        f"between different trained models goes {listing(on_each_system)}, at the chosen rates.",
        f"Of the {len(alignment)} cases of system, learning rate and pair of models, it clearly rises in "
        f"{cases(alignment, 'higher')}, falls in {cases(alignment, 'lower')}, and gains more than without training in "
        f"{beyond_untrained or 'none'}; the share of mutual neighbours rises in "
        f"{(neighbours.verdict == 'higher').sum()} and falls in {(neighbours.verdict == 'lower').sum()}.",
        f"Two seeds of one model go from {narrow_to_wide(runs, 'alignment_seeds')}, beside "
        f"{narrow_to_wide(runs, 'alignment_seeds_untrained')} before any training, and "
        f"{narrow_to_wide(runs, 'alignment_seeds_random')} for two random projections.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [10. Stitching](10_stitching.ipynb) — Can one model's encoder drive another's propagator and decoder, and
# does alignment predict how well?
