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
#     - scorecard
#     makes:
#     - metric_runs
#     - metric_pairs
#     - metric_costs
#     - metric_tests
#     name: 08d_scorecard
# ---

# %% [markdown]
# # 8d. A scorecard of measures
#
# **Which measure of similarity gives the right answer where the answer is known?**
#
# The paper's score can be moved without changing a forecast ([notebook 08f](08f_score.ipynb)), and other measures
# disagree with it and with each other. ReSi (Klabunde et al., 2024) grades measures for vision, language and graphs on
# cases that were built to have an answer. We do that for forecasters. A good measure
#
# 1. stays as it is when the latent is rewritten and no forecast changes;
# 2. scores trained pairs above pairs that have learnt nothing;
# 3. finds two seeds on one system closer than two models of different parameters;
# 4. falls steadily as more of one model's training targets are shuffled;
# 5. predicts how well one model's encoder drives another's decoder.
#
# The tests and their pass marks were fixed on Lorenz, so Lorenz is shown apart and enters no verdict. This notebook
# trains its own small models, and no other needs to have run.
#
# *From the published study. Each row is a measure, and a cell is the share of a test's comparisons that it gets right.*
# [The answer in words](#The-answer) is at the end.
#
# ![The grade of each measure in each test](../../figures/scorecard.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"systems": "dysts:Arneodo,dysts:Colpitts"}
models = None  # which of your study's models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from torch import Tensor, nn

import relalign as ra
from relalign import dynamics, metrics
from relalign.errors import InputError
from relalign.grid import Run
from relalign.relative import Method, centre, zscore
from relalign.stats import Ridge, mean_interval, ridge_predict, verdict, whiten
from relalign.study import Study, plots
from relalign.study.answers import listing
from relalign.study.reporting import diverged_note, say
from relalign.study.survey import LYAPUNOV_STEPS, size_of, stretch_length
from relalign.systems import Dataset, Windows, draw_anchors, in_batches, sample_windows, with_splits
from relalign.systems.registry import load_draw
from relalign.training import Job

study = Study(profile, out, changes, by_cosine=True, of_latents=True)  # whatever the study's metric and measurement
print(study.title)

# %% [markdown]
# ## The measures
#
# All models of one system are compared on the same windows, which we call the *bench*.


# %%
class Bench(NamedTuple):
    test: Windows  # N windows, on which models are compared
    anchors: Tensor  # m of their rows
    apart: np.ndarray  # (N, N): true where two of them do not overlap, and so may be neighbours for knn
    successive: Windows  # windows that follow each other step by step, for dsa
    train: Windows  # these two fit the stitches of test 5
    val: Windows


def make_bench(data: Dataset, L: int, H: int, N: int, m: int) -> Bench:
    test = sample_windows(data.test, L, H, N)
    in_other_trajectory = test.trial[:, None] != test.trial
    far_in_time = (test.time[:, None] - test.time).abs() >= L

    trajectories = data.test[:10]
    steps = 3 * N // len(trajectories)
    successive = sample_windows(trajectories[:, : L + H + steps - 1], L, H, 3 * N)  # all that fit
    return Bench(
        test,
        anchors=draw_anchors(len(test.past), m),
        apart=(in_other_trajectory | far_in_time).numpy(),
        successive=successive,
        train=sample_windows(data.train, L, H, 2 * N),
        val=sample_windows(data.val, L, H, N // 2),
    )


# %% [markdown]
# A measure *reads* something from each of two models, and *scores* the two readings. Higher is more alike. Beside the
# paper's score, `cosine`, and its `centred` and `whitened` forms, these read the latent:
#
# | measure | it asks whether two spaces |
# |---|---|
# | `cka`, centred kernel alignment | have the same inner products between windows |
# | `procrustes` | coincide after the best rotation |
# | `rsa`, representational similarity analysis | put the distances between windows in the same order |
# | `knn` | give a window the same nearest neighbours |
# | `dsa`, dynamical similarity analysis | move alike, by the eigenvalues of a fitted linear map |
#
# [docs/statistics.md](../../docs/statistics.md#metrics) defines the metrics, and
# [notebook 04](../04_relative_embeddings.ipynb) the measurements.


# %%
class Measure(NamedTuple):
    read: Callable[[nn.Module, Bench], Any]
    score: Callable[[Any, Any, Bench], float]


def read_measurement(name: str, model: nn.Module, bench: Bench) -> np.ndarray:  # (N, k)
    return ra.measure(model, bench.test.past, name).numpy()


def read_dynamics(model: nn.Module, bench: Bench) -> dynamics.LinearDynamics:
    """The costly half of `metrics.dsa`, which is needed once for a model and not once for each of its pairs."""
    z = centre(ra.measure(model, bench.successive.past).double()).numpy()
    trials = bench.successive.trial.numpy()
    return dynamics.fit(dynamics.predictable_part(z, trials), trials, dynamics.choose_delays(trials))


def by_eigenvalues(a: dynamics.LinearDynamics, b: dynamics.LinearDynamics, bench: Bench) -> float:
    modes = min(a.modes_needed, b.modes_needed)
    return dynamics.closeness(a.eigenvalues[modes], b.eigenvalues[modes])


def by_anchors(normalize: Callable[[Tensor], Tensor], a: np.ndarray, b: np.ndarray, bench: Bench) -> float:
    return ra.alignment_score(a, b, bench.anchors, method=Method(normalize=normalize))


def by_neighbours(a: np.ndarray, b: np.ndarray, bench: Bench) -> float:
    return metrics.knn(a.astype(float), b.astype(float), allowed=bench.apart)


def by_metric(name: str, a: np.ndarray, b: np.ndarray, bench: Bench) -> float:
    return metrics.call_metric(name, metrics.METRICS[name], a, b)


def by_distance(a: np.ndarray, b: np.ndarray, bench: Bench) -> float:
    variance = a.var(0).mean() + b.var(0).mean()  # without it, two models that forecast next to nothing would be close
    return -float(np.square(a - b).mean() / variance)


# %% [markdown]
# There are eleven measures and a baseline, `distance`: minus the mean squared difference between the two forecasts, as
# a share of their variance. It looks inside neither model. So a test that it passes can be passed without knowing
# anything about a latent.


# %%
def all_measures(added: Sequence[str] = ()) -> dict[str, Measure]:
    """Ours, and some metrics that were given to `ra.add_metric`."""
    latent = partial(read_measurement, "latent")
    forecast = partial(read_measurement, "forecast")
    centred_cosine = partial(by_anchors, centre)
    measures = {
        "distance": Measure(forecast, by_distance),
        "forecast": Measure(forecast, centred_cosine),
        "sensitivity": Measure(partial(read_measurement, "sensitivity"), centred_cosine),
        "pullback": Measure(partial(read_measurement, "pullback"), centred_cosine),
        "cosine": Measure(latent, partial(by_anchors, zscore)),
        "centred": Measure(latent, centred_cosine),
        "whitened": Measure(latent, partial(by_anchors, whiten)),
        "cka": Measure(latent, partial(by_metric, "cka")),
        "procrustes": Measure(latent, partial(by_metric, "procrustes")),
        "rsa": Measure(latent, partial(by_metric, "rsa")),
        "knn": Measure(latent, by_neighbours),
        "dsa": Measure(read_dynamics, by_eigenvalues),
    }
    for name in added:
        if name in measures:
            raise InputError(f"the scorecard has a measure called {name} already; give your metric another name")
        measures[name] = Measure(latent, partial(by_metric, name))
    return measures


def read_model(model: nn.Module, measures: dict[str, Measure], bench: Bench) -> dict[str, Any]:
    """By name, what each measure reads from a model. A reading that several share is taken once."""
    readers = dict.fromkeys(measure.read for measure in measures.values())
    readings = {read: read(model, bench) for read in readers}
    return {name: readings[measure.read] for name, measure in measures.items()}


def score_pair(a: dict[str, Any], b: dict[str, Any], measures: dict[str, Measure], bench: Bench) -> dict[str, float]:
    return {name: measure.score(a[name], b[name], bench) for name, measure in measures.items()}


# %% [markdown]
# **Your own metric** joins in this cell: write it as a function of two (N, k) latents, and remove the `#` from the last
# line. Then run the notebook with a `profile`. Models that your folder has stored are not trained again.


# %%
def linear_fit(a: np.ndarray, b: np.ndarray) -> float:
    """The share of the variance of b that a linear map of a explains."""
    a = a - a.mean(0)
    b = b - b.mean(0)
    residual = b - a @ np.linalg.lstsq(a, b)[0]
    return 1 - np.square(residual).sum() / np.square(b).sum()


# ra.add_metric("linear_fit", linear_fit)

# %% [markdown]
# ## Test 1: the same forecaster, with its latent rewritten
#
# For any invertible $g$, the encoder $g \circ \phi$ with the decoder $\psi \circ g^{-1}$ forecasts exactly as before.
# We build that model, and every measure reads it like any other.


# %%
class Rewritten(nn.Module):
    """The maps work in float64, so that undoing one gives the model's own float32 latent back."""

    def __init__(self, model: nn.Module, rewrite: Callable, undo: Callable) -> None:
        super().__init__()
        self.model = model
        self.rewrite = rewrite
        self.undo = undo

    def encode(self, past: Tensor) -> Tensor:
        return self.rewrite(self.model.encode(past).double())

    def decode(self, z: Tensor) -> Tensor:
        return self.model.decode(self.undo(z).float())

    def forward(self, past: Tensor) -> Tensor:
        return self.decode(self.encode(past))


# %% [markdown]
# None of the three maps is aimed at a measure, so a pass shows only that these maps do not move it:
#
# | map | what it does to the latent |
# |---|---|
# | `linear` | stretches each principal axis by a random factor between 0.1 and 10, and rotates the result at random |
# | `nonlinear` | bends each feature by $\sinh$ of twice its z-score, as notebook 08f does |
# | `silent` | adds one feature that looks like noise, a thousand times fainter than the others. The decoder drops it |


# %%
def rewritten_models(model: nn.Module, bench: Bench, seed: int) -> dict[str, Rewritten]:
    every_window = torch.cat([bench.test.past, bench.successive.past])  # so that no z-score is too large for sinh
    z = in_batches(model.encode, every_window).double()
    k = z.shape[1]
    mean = z.mean(0)
    std = z.std(0) + 1e-12
    rng = np.random.default_rng(seed)

    axes = torch.linalg.eigh((z - mean).T @ (z - mean)).eigenvectors
    factors = torch.from_numpy(10 ** rng.uniform(-1, 1, k))
    rotation = torch.linalg.qr(torch.from_numpy(rng.normal(size=(k, k)))).Q
    A = axes * factors @ rotation
    frequencies = torch.from_numpy(1000 * rng.normal(size=(k, 1)))

    def bend(z: Tensor) -> Tensor:
        return std * torch.sinh(2 * (z - mean) / std)

    def unbend(z: Tensor) -> Tensor:
        return mean + std * torch.asinh(z / std) / 2

    def add_silent_feature(z: Tensor) -> Tensor:
        noise = torch.sin((z - mean) / std @ frequencies)  # (N, 1)
        return torch.cat([z, 1e-3 * std.mean() * noise], dim=1)

    rewritten = {
        "linear": Rewritten(model, lambda z: z @ A, lambda z: z @ A.inverse()),
        "nonlinear": Rewritten(model, bend, unbend),
        "silent": Rewritten(model, add_silent_feature, lambda z: z[:, :-1]),
    }
    forecast = in_batches(model, bench.test.past)
    for name, twin in rewritten.items():
        change = (in_batches(twin, bench.test.past) - forecast).abs().max()
        assert change < 1e-4, f"the {name} map changes a forecast by {change:.0e}"
    return rewritten


# %% [markdown]
# A small case: two published MLPs on Lorenz, as trained and with the first one rewritten. The first three rows never
# read a latent, so they cannot move. `pullback` and `whitened` were made to ignore a linear map.

# %% tags=["nbval-ignore-output"]
mlp = ra.pretrained("lorenz", "mlp")
koopman_mlp = ra.pretrained("lorenz", "koopman_mlp")
small_bench = make_bench(ra.load_system("lorenz"), mlp.job.config.L, mlp.job.config.H, N=200, m=40)
measures = all_measures()

versions = {"as trained": mlp.model()} | rewritten_models(mlp.model(), small_bench, seed=0)
partner = read_model(koopman_mlp.model(), measures, small_bench)
small_case = pd.DataFrame()
for name, model in versions.items():
    small_case[name] = pd.Series(score_pair(read_model(model, measures, small_bench), partner, measures, small_bench))

moved = small_case.sub(small_case["as trained"], axis=0).abs()
assert moved.loc[["distance", "forecast", "sensitivity"]].max(axis=None) < 1e-5
assert moved.linear[["pullback", "whitened"]].max() < 1e-3
assert moved.linear[["cosine", "centred", "cka", "procrustes", "rsa", "knn"]].min() > 0.1
assert moved.silent["cosine"] > 0.005 > moved.silent["centred"]  # z-scoring makes the faint feature loud
small_case.round(3)  # that feature magnifies rounding, so its last digit may differ between processors

# %% [markdown]
# ## Test 2: models that have learnt nothing
#
# If such models score as high with each other as trained ones do, a high score is no sign of shared learning. One
# control is the network before training. The other projects the window at random, and fits only a linear read-out.
#
# `sensitivity` gets the second control for free. A linear model has the same gradient at every window, and centring
# leaves nothing of it, so it scores 0 with any model, even with itself.


# %%
class RandomProjection(nn.Module):
    """It has the width, the data and the seed of a job's own model."""

    def __init__(self, job: Job, k: int) -> None:
        super().__init__()
        L, self.H = job.config.L, job.config.H
        self.projection = torch.from_numpy(np.random.default_rng(job.seed).normal(size=(L * job.data.d, k)))
        train = sample_windows(job.data.train, L, self.H, 5000)
        val = sample_windows(job.data.val, L, self.H, job.windows)
        ridge = Ridge(self.encode(train.past), train.future)
        penalty = ridge.best_penalty(self.encode(val.past), val.future)
        self.weights = ridge.weights(penalty)
        self.bias = ridge.bias(penalty)

    def encode(self, past: Tensor) -> Tensor:
        return past.flatten(1).double() @ self.projection / len(self.projection) ** 0.5

    def decode(self, z: Tensor) -> Tensor:
        return (z @ self.weights + self.bias).unflatten(1, (self.H, -1))

    def forward(self, past: Tensor) -> Tensor:
        return self.decode(self.encode(past))


# %% [markdown]
# ## Test 3: another parameter
#
# The flows are those of [the survey](../survey/14_survey.ipynb), at its 50 steps to a Lyapunov time, in which a small
# error grows $e$-fold. They were chosen by simulation alone. We took the 71 flows that show their whole state, are no
# version of Lorenz, and have a Lyapunov time of at most three periods. We cut that list, in alphabetical order, into
# twelve equal parts. Each part gave its first flow that stays chaotic when one parameter changes by a tenth, with its
# mean within half a standard deviation and its spread within a factor of 1.5. One part has no such flow. Of several
# such changes we took the one that moves the true future most.
#
# To give a system of your own this test, add a row.


# %%
class Variant(NamedTuple):
    dt: float  # the time between two steps, under both values of the parameter
    parameter: str
    value: float  # in place of the usual one


VARIANTS = {
    "lorenz": Variant(1.1 / LYAPUNOV_STEPS, "rho", 30.8),
    "dysts:Arneodo": Variant(4.82 / LYAPUNOV_STEPS, "b", 4.05),
    "dysts:CaTwoPlus": Variant(2.79 / LYAPUNOV_STEPS, "Vm5", 55),
    "dysts:Colpitts": Variant(8.54 / LYAPUNOV_STEPS, "d", 0.072),
    "dysts:HastingsPowell": Variant(139 / LYAPUNOV_STEPS, "d1", 0.36),
    "dysts:HyperQi": Variant(0.0785 / LYAPUNOV_STEPS, "e", 29.7),
    "dysts:JerkCircuit": Variant(14 / LYAPUNOV_STEPS, "y0", 0.0234),
    "dysts:NewtonLiepnik": Variant(6.97 / LYAPUNOV_STEPS, "b", 0.1925),
    "dysts:RikitakeDynamo": Variant(8.21 / LYAPUNOV_STEPS, "a", 1.1),
    "dysts:SprottF": Variant(8.16 / LYAPUNOV_STEPS, "a", 0.45),
    "dysts:SprottQ": Variant(9.81 / LYAPUNOV_STEPS, "b", 0.45),
    "dysts:VallisElNino": Variant(1.8 / LYAPUNOV_STEPS, "b", 91.8),
}

# %% [markdown]
# Two things could give this test's answer away. Seeds that shared their training data would be alike for that reason,
# so each seed under each parameter gets its own draw of trajectories. And each draw z-scored by its own mean and
# standard deviation would make one window mean different states to different models. So all take the scaling of draw
# 0, which also supplies the bench, and on which no compared model trains.


# %%
def simulate(system: str, draw: int, T: int, other_parameter: bool = False) -> Dataset:
    variant = VARIANTS[system]
    parameters = {variant.parameter: variant.value} if other_parameter else {}
    return load_draw(system, draw, dt=variant.dt, T=T, warmup=LYAPUNOV_STEPS, **parameters)


def scaled_like(data: Dataset, standard: Dataset) -> Dataset:
    """The same states, z-scored by the mean and the standard deviation of another data set."""
    rescaled = with_splits(data, lambda x: (x * data.std + data.mean - standard.mean) / standard.std)
    return replace(rescaled, mean=standard.mean, std=standard.std, remainder=standard.remainder)


# %% [markdown]
# ## Test 4: shuffled targets
#
# A fixed share of the windows exchange their futures, in training and in validation. The best forecast then shrinks
# toward the mean, and what is left to learn it from grows noisier. The share stops short of 1, where the best forecast
# is a constant.

# %% tags=["setup"]
SHUFFLED = {"shuffled 0.2": 0.2, "shuffled 0.4": 0.4, "shuffled 0.6": 0.6, "shuffled 0.8": 0.8}


# %%
def shuffle_targets(data: Dataset, share: float, L: int, H: int, seed: int) -> Dataset:
    """Each window becomes a trajectory of its own. A larger share shuffles those of a smaller one, and more."""

    def shuffle(split: Tensor) -> Tensor:  # (n, T, d) -> (windows, L + H, d)
        windows = sample_windows(split, L, H, 20_000)
        order = np.random.default_rng(seed).permutation(len(windows.past))
        chosen = order[: round(share * len(order))]
        future = windows.future.clone()
        future[chosen] = windows.future[np.roll(chosen, 1)]
        return torch.cat([windows.past, future], dim=1)

    return replace(data, train=shuffle(data.train), val=shuffle(data.val))


# %% [markdown]
# ## Test 5: stitching
#
# A map carries the latents of a *sender* into the space of a *receiver*, which decodes them
# ([notebook 10](../open_questions/10_stitching.ipynb)). Every kind of map favours the measures that ignore just what it
# can undo. The test counts the usual kind, a linear map, which favours `whitened` and `pullback`. As checks we also
# stitch by a rotation, which favours `procrustes`, and by the nearest neighbour, which favours `knn`.


# %%
def stitched_errors(sender: nn.Module, receiver: nn.Module, bench: Bench) -> dict[str, float]:
    """The test error of each stitch. The maps are fitted on other windows."""
    source, source_val, z = [in_batches(sender.encode, part.past) for part in (bench.train, bench.val, bench.test)]
    target, target_val = [in_batches(receiver.encode, part.past) for part in (bench.train, bench.val)]

    U, singular_values, Vt = torch.linalg.svd(centre(source).T @ centre(target), full_matrices=False)
    scale = singular_values.sum() / centre(source).square().sum()
    nearest = torch.cdist(z.double(), source.double()).argmin(1)
    carried = {
        "linear_mse": torch.from_numpy(ridge_predict((source, target), (source_val, target_val), z)).float(),
        "rotation_mse": scale * (z - source.mean(0)) @ U @ Vt + target.mean(0),
        "neighbour_mse": target[nearest],
    }
    errors = {}
    for column, latents in carried.items():
        errors[column] = float((in_batches(receiver.decode, latents) - bench.test.future).square().mean())
    return errors


# %% [markdown]
# ## The models
#
# They are as small as the survey's. On each system, full-length runs on draw 0 choose a model's learning rate by the
# rule of [notebook 03](../03_training.ipynb), and that rate serves all its conditions. The ESN is left out, since no
# training reaches its latent.

# %%
CAPS = {"L": 32, "max_epochs": 32, "windows": 500, "seeds": 3}


def capped(name: str) -> int:
    """One of the profile's sizes, cut down to `CAPS`. One that you have set in `changes` is kept."""
    value = getattr(study.settings, name)
    return value if name in study.changes else min(value, CAPS[name])


def small_job(data: Dataset, model: str, seed: int, **choices: object) -> Job:
    size = {name: capped(name) for name in ("L", "max_epochs", "windows")}
    return study.job(data, model, seed, **size, **choices)


def can_be_tested(job: Job) -> bool:
    """Whether a model learns its latent by gradient, and forecasts from that latent alone."""
    model = job.untrained_model().eval()
    if hasattr(model, "fit") or not hasattr(model, "decode"):
        return False
    past = sample_windows(job.data.test, job.config.L, job.config.H, 8).past
    through_latent = in_batches(lambda batch: model.decode(model.encode(batch)), past)
    return torch.allclose(through_latent, in_batches(model, past), atol=1e-5)


def describe_run(run: Run, condition: str, seed: int) -> dict:
    summary = run.summary()
    labels = {"condition": condition, "model": run.job.model, "seed": seed, "lr": run.job.lr}
    return labels | {name: summary[name] for name in ("val_mse", "test_mse", "diverged")} | size_of(run.job)


def try_rates(data: Dataset, model_names: list[str]) -> pd.DataFrame:
    """A row for each run among which a rate is chosen."""
    jobs = []
    for model, seed in product(model_names, range(max(1, study.settings.rate_seeds))):
        jobs += [small_job(data, model, seed, lr=rate) for rate in study.rates(model)]
    runs = study.train(jobs, f"rates on {data.name}")
    return pd.DataFrame([describe_run(run, "rate", run.job.seed) for run in runs])


# %% [markdown]
# A run is named by its condition, its model and its seed. A system without a row in `VARIANTS`, such as a recording,
# keeps the study's one data set for all its runs, and gets no grade in test 3.


# %%
class Name(NamedTuple):
    condition: str
    model: str
    seed: int


def plan_jobs(system: str, standard: Dataset, rates: dict[str, float]) -> dict[Name, Job]:
    T = standard.train.shape[1]
    jobs = {}
    for seed in range(max(2, capped("seeds"))):  # a pair needs two
        # The number of a draw also seeds the initial weights, so the two parameters share neither.
        draw, other_draw = 2 * seed + 1, 2 * seed + 2
        data = scaled_like(simulate(system, draw, T), standard) if system in VARIANTS else standard
        conditions = {"trained": (data, draw)}
        for condition, share in SHUFFLED.items():
            conditions[condition] = (shuffle_targets(data, share, capped("L"), study.settings.H, draw), draw)
        if system in VARIANTS:
            other_data = scaled_like(simulate(system, other_draw, T, other_parameter=True), standard)
            conditions["parameter"] = (other_data, other_draw)

        for (condition, (its_data, its_seed)), model in product(conditions.items(), rates):
            jobs[Name(condition, model, seed)] = small_job(its_data, model, its_seed, lr=rates[model])
    return jobs


def models_to_compare(runs: dict[Name, Run], bench: Bench) -> dict[Name, nn.Module]:
    """Each run's model, and the controls and rewritten versions of the plainly trained ones."""
    forecasters = {}
    for name, run in runs.items():
        if run.diverged:
            continue
        forecasters[name] = run.model()
        if name.condition == "trained":
            versions = rewritten_models(run.model(), bench, run.job.seed)
            versions["untrained"] = run.job.untrained_model().eval()
            versions["projection"] = RandomProjection(run.job, k=run.latents.shape[1])
            forecasters |= {name._replace(condition=condition): model for condition, model in versions.items()}
    return forecasters


# %% [markdown]
# Runs with the same seed share their data, so they never form a pair, unless the parameter differs.


# %%
def is_needed(a: Name, b: Name, seed_count: int) -> bool:
    """Whether some test looks at the pair (a, b)."""
    has_next_seed = b.seed == (a.seed + 1) % seed_count
    if b.condition != "trained":
        return a.condition == b.condition and a.condition in ("untrained", "projection") and has_next_seed
    if a.condition == "trained":
        return a.seed != b.seed  # in both directions, since a stitch has one
    if a.condition == "parameter":
        return a.model == b.model
    if a.condition in SHUFFLED:
        return a.model == b.model and a.seed != b.seed
    return has_next_seed


def score_pairs(forecasters: dict[Name, nn.Module], measures: dict[str, Measure], bench: Bench) -> pd.DataFrame:
    """A row for each pair, with a column for each measure."""
    readings = {name: read_model(model, measures, bench) for name, model in forecasters.items()}
    seed_count = 1 + max(name.seed for name in forecasters)
    rows = []
    for a, b in product(forecasters, repeat=2):
        if a == b or not is_needed(a, b, seed_count):
            continue
        row = {"a": a.condition, "model_a": a.model, "seed_a": a.seed}
        row |= {"b": b.condition, "model_b": b.model, "seed_b": b.seed}
        if a.condition == "trained":
            row |= stitched_errors(forecasters[a], forecasters[b], bench)
        rows.append(row | score_pair(readings[a], readings[b], measures, bench))
    return pd.DataFrame(rows)


def time_measures(forecasters: dict[Name, nn.Module], measures: dict[str, Measure], bench: Bench) -> pd.DataFrame:
    """For one run of each model, the processor time that each measure takes to read it twice and score the pair."""
    one_of_each = {name.model: model for name, model in forecasters.items() if name.condition == "trained"}
    rows = []
    for (model_name, model), (name, measure) in product(one_of_each.items(), measures.items()):
        start = time.process_time()
        measure.score(measure.read(model, bench), measure.read(model, bench), bench)
        rows.append({"metric": name, "model": model_name, "seconds": time.process_time() - start})
    return pd.DataFrame(rows)


# %% [markdown]
# ## Every system
#
# The `paper` profile takes all of `VARIANTS`, and `quick` its first four. `systems` in `changes`, or `-p systems`,
# names others, or a block of these for one machine.


# %% tags=["result"]
def try_system(system: str, model_names: list[str], measures: dict[str, Measure], T: int) -> list[pd.DataFrame]:
    """The runs, the pairs and the costs on one system."""
    standard = simulate(system, 0, T) if system in VARIANTS else study.data[system]
    bench = make_bench(standard, capped("L"), study.settings.H, capped("windows"), study.settings.anchors)
    dynamics.dsa_package()  # these two refuse what dsa would, before anything is trained
    dynamics.choose_delays(bench.successive.trial.numpy())
    testable = [model for model in model_names if can_be_tested(small_job(standard, model, 0))]
    if not testable:
        raise InputError("the tests need a model that learns a latent and decodes it; add one, such as mlp, to models")

    tried = try_rates(standard, testable)
    rates = {model: study.chosen_rate(tried[tried.model == model]) for model in testable}
    jobs = plan_jobs(system, standard, rates)
    runs = dict(zip(jobs, study.train(list(jobs.values()), system), strict=True))
    described = pd.DataFrame([describe_run(run, name.condition, name.seed) for name, run in runs.items()])

    tables = [pd.concat([tried, described]), pd.DataFrame(), pd.DataFrame()]
    forecasters = models_to_compare(runs, bench)
    if len({name.seed for name in forecasters if name.condition == "trained"}) >= 2:  # or too many have diverged
        tables[1:] = score_pairs(forecasters, measures, bench), time_measures(forecasters, measures, bench)
    return [table.assign(system=system) for table in tables]


def make_metric_pairs(
    models: object = None,
    added: Sequence[str] = (),
    min_T: int = 500,
    max_systems: int | None = None,
    max_models: int | None = None,
) -> list[pd.DataFrame]:
    if "systems" in study.changes:
        systems = study.systems
    else:
        systems = list(VARIANTS) if study.profile == "paper" else list(VARIANTS)[:4]
    _, model_names = study.subset(models=models)
    T = stretch_length(capped("L"), study.settings.H, min_T)
    measures = all_measures(added)
    by_system = [try_system(system, model_names[:max_models], measures, T) for system in systems[:max_systems]]
    runs, pairs, costs = [pd.concat(tables) for tables in zip(*by_system, strict=True)]
    if pairs.empty:
        raise InputError("so many runs diverged that no pair is left to compare; give a lower lr, or other models")
    return [runs, pairs, costs]


metric_runs, metric_pairs, _ = study.result(
    ["metric_runs", "metric_pairs", "metric_costs"],
    make_metric_pairs,
    models=models,
    added=[name for name in metrics.METRICS if name not in metrics.BUILT_IN_METRICS],
    smoke={"min_T": 100, "max_systems": 1, "max_models": 1},
)
compared_runs = metric_runs[metric_runs.condition != "rate"]
say(f"The models are {', '.join(compared_runs.model.unique())}. {diverged_note(compared_runs)}; those enter no pair.")

# %% [markdown]
# ## The grades
#
# Measures have different scales, so only the order of their scores $s$ is used. Each test names pairs $p$ that should
# score above pairs $q$, and a measure's *grade* is the share of those comparisons that it gets right:
#
# $$\text{grade} = \operatorname*{mean}_{(p,\, q)} \big[\, s(p) > s(q) \,\big] .$$
#
# A tie counts a half, so guessing earns 0.5. Tests 2 to 4 only compare pairs of the same architectures.
#
# | test | $p$ | $q$ |
# |---|---|---|
# | 2 | two trained models | two untrained ones; or two random projections |
# | 3 | a model and another seed | that model and one of the other parameter |
# | 4 | a model, and another seed with a share of its targets shuffled | the same two, at the next larger share |
# | 5 | a receiver and a sender | that receiver and a sender that stitches worse |

# %%
STITCHES = {"stitch": "linear_mse", "stitch_rotation": "rotation_mse", "stitch_neighbour": "neighbour_mse"}
PAIR = ["model_a", "seed_a", "model_b", "seed_b"]


def pairs_of(pairs: pd.DataFrame, a: str, b: str = "trained") -> pd.DataFrame:
    return pairs[(pairs.a == a) & (pairs.b == b)]


def comparisons(higher: pd.DataFrame, lower: pd.DataFrame, same: list[str]) -> pd.DataFrame:
    """Every row of `higher` beside every row of `lower` that has the `same` values in some columns."""
    return higher.merge(lower, on=same, suffixes=("", "_lower"))


def share_right(compared: pd.DataFrame, measure: str) -> float:
    higher, lower = compared[measure], compared[f"{measure}_lower"]
    return ((higher > lower) + 0.5 * (higher == lower)).mean()


def known_orders(pairs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The comparisons of tests 2 to 5 on one system, and of their checks."""
    trained = pairs_of(pairs, "trained")
    architectures = ["model_a", "model_b"]
    orders = {}
    for control in ("untrained", "projection"):
        orders[control] = comparisons(trained, pairs_of(pairs, control, control), architectures)
        orders[f"{control}_mixed"] = comparisons(trained, pairs_of(pairs, control), architectures)
    orders["parameter"] = comparisons(trained, pairs_of(pairs, "parameter"), [*architectures, "seed_b"])

    ladder = [pairs_of(pairs, condition) for condition in ("trained", *SHUFFLED)]
    orders["shuffle"] = pd.concat([comparisons(fewer, more, PAIR) for fewer, more in pairwise(ladder)])

    senders = comparisons(trained, trained, ["model_b", "seed_b"])
    for test, error in STITCHES.items():
        orders[test] = senders[senders[error] < senders[f"{error}_lower"]]
    orders["stitch_seeds"] = orders["stitch"].query("model_a == model_a_lower")
    return orders


# %% [markdown]
# Test 1 has no higher and lower. A change of score matters as far as it would change a conclusion, so its grade is the
# share of comparisons with other trained pairs that come out the same after a rewriting. If a pair falls from 0.9 to
# 0.6, and two others stand at 0.8 and 0.5, it keeps one comparison of two. A measure that does not move earns 1, and
# one that drops below all its former scores about 0.5.


# %%
def share_kept(pairs: pd.DataFrame, rewriting: str, measure: str) -> float:
    both = pairs_of(pairs, "trained").merge(pairs_of(pairs, rewriting), on=PAIR, suffixes=("", "_rewritten"))
    before = both[measure].to_numpy()
    after = both[f"{measure}_rewritten"].to_numpy()
    is_kept = np.sign(after[:, None] - before) == np.sign(before[:, None] - before)  # (pairs, pairs)
    had_an_order = before[:, None] != before  # a pair has none with itself, or with its own mirror image
    return pd.Series(is_kept[had_an_order], dtype=float).mean()


# %% [markdown]
# Two numbers say what a measure adds to the distance between forecasts. Its `overlap` is its rank correlation with
# that baseline over the trained pairs. `beyond` is its partial rank correlation with the success of the linear stitch:
# what it predicts among the senders to one receiver, once the baseline has predicted what it can.


# %%
def beyond_distance(trained: pd.DataFrame, measure: str) -> float:
    columns = pd.DataFrame({"score": trained[measure], "success": -trained.linear_mse, "baseline": trained.distance})
    receiver = [trained.model_b, trained.seed_b]
    ranks = columns.groupby(receiver).rank()
    ranks -= ranks.groupby(receiver).transform("mean")
    if not ranks.baseline.any():  # each receiver has one sender
        return np.nan

    slopes = ranks.T @ ranks.baseline / (ranks.baseline @ ranks.baseline)
    unexplained = ranks - np.outer(ranks.baseline, slopes)
    if not unexplained.score.any() or not unexplained.success.any():  # nothing is left to predict with, or to predict
        return 0.0
    return unexplained.score.corr(unexplained.success)


def grade_measure(pairs: pd.DataFrame, measure: str) -> dict[str, float]:
    """One measure's value in each test, from the pairs of one system."""
    trained = pairs_of(pairs, "trained")
    grades = {rewriting: share_kept(pairs, rewriting, measure) for rewriting in ("linear", "nonlinear", "silent")}
    grades |= {test: share_right(compared, measure) for test, compared in known_orders(pairs).items()}
    grades["overlap"] = trained[[measure, "distance"]].corr("spearman").iloc[0, 1]
    grades["beyond"] = beyond_distance(trained, measure)
    return grades


# %% tags=["result"]
def make_metric_tests(metric_pairs: pd.DataFrame, metric_costs: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (system, measure), costs in metric_costs.groupby(["system", "metric"], sort=False):
        values = grade_measure(metric_pairs[metric_pairs.system == system], measure) | {"seconds": costs.seconds.mean()}
        rows += [[measure, test, system, value] for test, value in values.items()]
    return pd.DataFrame(rows, columns=["metric", "test", "system", "value"])


metric_tests = study.result("metric_tests", make_metric_tests)

# %% [markdown]
# ## The scorecard
#
# Each system gives one grade, and the 95% interval is over systems. A measure **passes** if its interval lies above the
# pass mark, and **fails** if it lies below. The mark is 0.95 in test 1, and otherwise 0.75, halfway from guessing to
# perfect. The intervals are not corrected for their number, so that adding a measure changes no other's verdict.

# %% tags=["setup"]
PILOT = "lorenz"
BASELINE = "distance"
TESTS = {
    1: ["linear", "nonlinear", "silent"],
    2: ["untrained", "projection"],
    3: ["parameter"],
    4: ["shuffle"],
    5: ["stitch"],
}
PASS_MARKS = {part: 0.95 if number == 1 else 0.75 for number, parts in TESTS.items() for part in parts}


def against_the_mark(low: float, high: float, mark: float) -> str:
    if low > mark:
        return "passes"
    if high < mark:
        return "fails"
    return "undecided"


def judge(grades: pd.DataFrame) -> pd.DataFrame:
    """By measure and test: the mean over systems, its interval, its verdict, and whether it beats the baseline."""
    rows = []
    for test, of_test in grades.groupby("test", sort=False):
        by_system = of_test.pivot(index="system", columns="metric", values="value")
        mark = PASS_MARKS.get(test)
        for measure in of_test.metric.unique():
            mean, low, high = mean_interval(by_system[measure])
            row = {"metric": measure, "test": test, "mean": mean, "low": low, "high": high}
            row |= {"verdict": "", "beats_baseline": False}
            if mark is not None:
                row["verdict"] = against_the_mark(low, high, mark)
                row["beats_baseline"] = verdict(by_system[measure] - by_system[BASELINE]) == "higher"
            rows.append(row)
    return pd.DataFrame(rows).set_index(["metric", "test"])


# %% tags=["figure"]
HEADINGS = {
    "linear": "1\nlinear\nmap",
    "nonlinear": "1\nnonlinear\nmap",
    "silent": "1\nsilent\nfeature",
    "untrained": "2\nuntrained\npairs",
    "projection": "2\nrandom\nprojections",
    "parameter": "3\nother\nparameter",
    "shuffle": "4\nshuffled\ntargets",
    "stitch": "5\nlinear\nstitch",
    "stitch_seeds": "stitch,\namong\nseeds",
    "overlap": "overlap\nwith the\nbaseline",
    "beyond": "stitch,\nbeyond the\nbaseline",
    "seconds": "seconds\nfor a pair",
}
ROW_NAMES = {
    "distance": "baseline: distance †",
    "forecast": "forecast †",
    "sensitivity": "sensitivity †",
    "cosine": "cosine (the paper's)",
}
SIGNS = {"passes": " ✓", "fails": " ✗"}


def colour_value(test: str, grade: float) -> float:
    """-1 for guessing, 0 at the pass mark and 1 for a perfect grade. What has no pass mark has no colour."""
    return np.interp(grade, [0.5, PASS_MARKS[test], 1], [-1, 0, 1]) if test in PASS_MARKS else np.nan


def write_cell(ax: plt.Axes, x: float, y: float, test: str, cell: pd.Series) -> None:
    if np.isnan(cell["mean"]):
        ax.text(x, y, "–", ha="center", va="center")
        return
    number = f"{cell['mean']:.2g}" if test == "seconds" else f"{cell['mean']:z.2f}"
    text = number + SIGNS.get(cell.verdict, "") + (" ▲" if cell.beats_baseline else "")
    has_interval = np.isfinite(cell.low) and test != "seconds"
    ax.text(x, y - 0.17 * has_interval, text, ha="center", va="center", size=9)
    if has_interval:
        low, high = np.clip([cell.low, cell.high], -1 if test in ("overlap", "beyond") else 0, 1)
        ax.text(x, y + 0.26, f"{low:z.2f} to {high:z.2f}", ha="center", va="center", size=7, color="0.2")


def draw_card(ax: plt.Axes, grades: pd.DataFrame, title: str) -> None:
    card = judge(grades)
    names = list(grades.metric.unique())
    colours = pd.DataFrame(np.nan, index=names, columns=list(HEADINGS))
    for name, test in product(names, HEADINGS):
        colours.loc[name, test] = colour_value(test, card["mean"][name, test])
    labels = {"xticklabels": list(HEADINGS.values()), "yticklabels": [ROW_NAMES.get(name, name) for name in names]}
    # The scale is wider than the values, so that black text can be read on every cell.
    sns.heatmap(colours, ax=ax, cmap="RdBu", vmin=-2, vmax=2, cbar=False, linewidths=1, **labels)
    for (y, name), (x, test) in product(enumerate(names), enumerate(HEADINGS)):
        write_cell(ax, x + 0.5, y + 0.5, test, card.loc[name, test])

    for edge in np.cumsum([len(parts) for parts in TESTS.values()]):
        ax.axvline(edge, color="white", lw=4)
    ax.axhline(1, color="0.2", lw=1)  # under the baseline
    ax.xaxis.tick_top()
    ax.tick_params(length=0, labelrotation=0, labelsize=9)
    ax.set(title=title, facecolor="0.96")


def draw_scorecard(metric_runs: pd.DataFrame, metric_tests: pd.DataFrame) -> plt.Figure:
    graded = metric_tests[metric_tests.system != PILOT]
    pilot = metric_tests[metric_tests.system == PILOT]
    systems = graded.system.unique()
    cards = []  # the grades, a title, and the height of a row in inches
    if len(systems) > 1:
        cards.append((graded, f"Mean over {len(systems)} systems, with its 95% interval", 0.38))
    elif len(systems) == 1:
        cards.append((graded, f"{plots.label(systems[0])} alone", 0.22))
    if len(pilot):
        cards.append((pilot, "Lorenz, on which the tests were fixed", 0.22))

    heights = [row_height * grades.metric.nunique() for grades, _, row_height in cards]
    figure = plt.figure(figsize=(10.8, sum(heights) + 0.9 * len(cards) + 0.8))
    axes = figure.subplots(len(cards), squeeze=False, height_ratios=heights)[:, 0]
    for ax, (grades, title, _) in zip(axes, cards, strict=True):
        draw_card(ax, grades, title)
    key = (
        "Tests 1 to 5: the share of comparisons that are right; blue is above the pass mark, and red below. "
        "✓ passes, ✗ fails, ▲ beats the baseline.\n"
        "† never reads the latent, and so cannot fail test 1. Sensitivity is 0 for any linear model, such as a random "
        "projection.\nAmong seeds: test 5 for senders of one architecture. The next two columns are rank correlations."
    )
    axes[-1].set_xlabel(key, size=8)
    compared_runs = metric_runs[metric_runs.condition != "rate"]
    plots.note(figure, f"{', '.join(map(plots.label, compared_runs.model.unique()))} · {diverged_note(compared_runs)}")
    return figure


study.figure("scorecard", draw_scorecard)

# %% [markdown]
# ## What it shows
#
# A measure passes a test if it passes every part of it. The measures are ranked by the number of tests that they pass,
# and then by their mean grade over the five tests.


# %%
def rank_measures(card: pd.DataFrame) -> pd.DataFrame:
    """The best first: the tests that each passes and fails, and its mean grade."""
    rows = {}
    for measure in card.index.unique("metric"):
        verdicts = {number: card.verdict[measure][parts] for number, parts in TESTS.items()}
        passed = [number for number in TESTS if (verdicts[number] == "passes").all()]
        failed = [number for number in TESTS if (verdicts[number] == "fails").any()]
        mean_grade = pd.Series([card["mean"][measure][parts].mean() for parts in TESTS.values()]).mean()
        rows[measure] = {"passed": passed, "failed": failed, "count": len(passed), "mean_grade": mean_grade}
    return pd.DataFrame.from_dict(rows, orient="index").sort_values(["count", "mean_grade"], ascending=False)


def report(grades: pd.DataFrame) -> None:
    for measure, row in rank_measures(judge(grades)).iterrows():
        tests = f"tests passed: {listing(row.passed)}; failed: {listing(row.failed)}"
        print(f"{measure}, with a mean grade of {row.mean_grade:.2f}; {tests}")

    beyond = grades[grades.test == "beyond"].pivot(index="system", columns="metric", values="value")
    informative = [measure for measure in beyond if verdict(beyond[measure]) == "higher"]
    print()
    say(f"Measures that add something to the distance in predicting a stitch, by `beyond`: {listing(informative)}.")


graded = metric_tests[metric_tests.system != PILOT]
if graded.system.nunique() >= 2:
    report(graded)

# %% [markdown]
# Read each pass against the baseline's row. `forecast` is nearly that baseline: any two accurate models agree in it,
# however they work, so its passes say little about what is inside them. [Notebook 08h](08h_choices.ipynb) shows the
# paper's claims about families under each measure but `dsa`, and
# [the manual](../../docs/statistics.md#Which-measure-to-report) says which measure to report.
#
# ## Would another form of a test change the answer?
#
# Two random projections of one window do compute nearly the same function, so one can dispute that they should score
# low. The `mixed` checks ask only that a trained model be closer to another than to a control. Next come the two
# stitches that favour other measures. Test 5 could also be passed by merely telling architectures apart, so
# `stitch_seeds` compares only senders of one architecture. Here are the mean grades, on Lorenz if there is no other
# system.

# %%
CHECKS = ["untrained", "untrained_mixed", "projection", "projection_mixed", *STITCHES, "stitch_seeds"]
shown = graded if len(graded) else metric_tests
shown.pivot_table("value", "metric", "test", sort=False, dropna=False)[CHECKS].round(2)

# %% [markdown]
# ## Your turn: a mixture of two measures
#
# `metric_pairs` keeps every score, so a measure that is made from ours needs no model. Here is the mean of `pullback`
# and `knn`.

# %%
mixed = metric_pairs.assign(mixture=(metric_pairs.pullback + metric_pairs.knn) / 2)
mixture_grades = pd.DataFrame([grade_measure(pairs, "mixture") for _, pairs in mixed.groupby("system")])
mixture_grades[list(PASS_MARKS)].mean().round(2)

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(metric_tests: pd.DataFrame) -> list[str]:
    graded = metric_tests[metric_tests.system != PILOT]
    if graded.system.nunique() < 2:
        return ["A verdict needs two systems besides Lorenz."]

    ranking = rank_measures(judge(graded))
    passing_all = ranking.index[ranking["count"] == len(TESTS)]
    best = ranking.index.drop([BASELINE, "forecast"])[0]  # those two see nothing but the forecasts

    def tests_passed(measure: str) -> str:
        passed, failed = ranking["count"][measure], len(ranking.failed[measure])
        undecided = len(TESTS) - passed - failed
        the_rest = f", with {undecided} undecided" if undecided else ""
        return f"passes {passed} of the five and fails {failed} of them{the_rest}"

    winners = listing(passing_all) if len(passing_all) else "no measure"
    verb = "pass" if len(passing_all) > 1 else "passes"
    return [
        f"Over {graded.system.nunique()} systems, {winners} {verb} all five tests.",
        f"Of the measures that look at more than the forecasts, the best is {best}, which {tests_passed(best)}; the "
        f"paper's score {tests_passed('cosine')}.",
        f"The plain distance between two models' forecasts {tests_passed(BASELINE)}.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [8e. Calibration](08e_calibration.ipynb) — Can the p-values and the intervals of `compare` be trusted?
