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
#     - calibration
#     - calibration_nulls
#     makes:
#     - calibration
#     - calibration_nulls
#     - calibration_closer
#     name: 08e_calibration
# ---

# %% [markdown]
# # 8e. Calibration
#
# **Can the p-values and the intervals of `compare` be trusted?**
#
# `ra.compare` ([notebook 11](../your_work/11_your_latents.ipynb)) draws its intervals and p-values from trajectories
# and seeds, as [docs/statistics.md](../../docs/statistics.md) describes. Here they are checked where the truth is
# known. This notebook needs no trained model, and none of the study's settings. Of
# [the six metrics](../../docs/statistics.md#metrics), `cosine` is the paper's.
#
# `compare` *marks* a pair of spaces whose data break the assumptions of its test, and gives NaN for that pair's p-value
# and interval. To see what those numbers would have been, this notebook calls `compare_keeping_invalid`. That is
# `compare` without the last step, so a marked pair keeps its numbers.
#
# *From the published simulations. How often `compare` finds a link between unrelated spaces, how often it finds a true
# one, and how often its intervals cover the truth.* [The answer in words](#The-answer) is at the end.
#
# ![False alarms, detections and coverage for six metrics](../../figures/calibration.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # none of the study's settings affects this notebook

# %% tags=["setup"]
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from scipy.signal import lfilter

import relalign as ra
from relalign.metrics import DEFAULT_METRICS
from relalign.study import Study, plots
from relalign.toolkit.comparison.compare import compare_keeping_invalid, point_scores

study = Study(profile, out, changes)
print(study.title)

MOST_FALSE_ALARMS = 0.08
LEAST_DETECTED = 0.95
LEAST_COVERED = 0.88


def layout_name(G: int) -> str:
    return "one series" if G == 1 else f"{G} trajectories"


# %% [markdown]
# ## Spaces with a known answer
#
# Space $a$ is noise with a memory $\phi = 0.8$, as the latents along a trajectory have:
#
# $$a_t = \phi\,a_{t-1} + \sqrt{1 - \phi^2}\,\varepsilon_t .$$
#
# Space $b$ is either *independent* noise of that kind, or a *copy*: a linear map of $a$ plus such noise.

# %%
ROWS = 200
ANCHORS = 16
MIX = np.random.default_rng(0).normal(size=(5, 8)) / 5**0.5


def two_spaces(seed: int, G: int, T: int, copy: bool, memory: float = 0.8) -> dict[str, np.ndarray]:
    """G trajectories of T steps, end to end. Each has had 30 steps to forget its start."""
    rng = np.random.default_rng([seed, G, copy])
    x = np.sqrt(1 - memory**2) * rng.normal(size=(G, T + 30, 5 + 8))  # a has 5 features, and b has 8
    for t in range(1, T + 30):
        x[:, t] += memory * x[:, t - 1]
    rows = x[:, 30:].reshape(G * T, -1)
    a = rows[:, :5]
    noise = rows[:, 5:]
    b = a @ MIX + 0.5 * noise if copy else noise
    return {"a": a, "b": b}


def trajectory_of_rows(G: int) -> np.ndarray:
    """(ROWS,): the `groups` of G trajectories of equal length."""
    return np.arange(ROWS) // (ROWS // G)


# %% [markdown]
# A p-value comes from reordering the rows of one space many times, and is the share of those orders that score as well
# as the true one. The way to reorder is the *null*, and a small case shows why it matters. Of 20 independent pairs,
# about one should have $p < 0.05$. Declaring every row a trajectory of its own makes `compare` shuffle the rows, which
# ignores their order in time. For one series it shifts them instead.


# %%
def false_alarms(G: int, groups: np.ndarray | None, memory: float = 0.8) -> int:
    """How many of 20 pairs of independent spaces have p < 0.05, marked or not."""
    count = 0
    for seed in range(20):
        spaces = two_spaces(seed, G, ROWS // G, copy=False, memory=memory)
        result = compare_keeping_invalid(spaces, groups=groups, metrics="cka", resamples=39)
        count += result.table.p_value.item() < 0.05
    return count


shuffled = false_alarms(1, groups=np.arange(ROWS))
shifted = false_alarms(1, groups=None)
print(f"false alarms in 20 pairs: {shuffled} with the rows shuffled, {shifted} with the series shifted")
assert shuffled >= 15
assert shifted <= 3

# %% [markdown]
# ## Every metric, in four scenarios
#
# The spaces are independent or copies, and come as 20 trajectories or as one series. An interval should cover the
# large-sample value: for independent spaces 0 (for `top1`, one over the number of anchors), and for copies the mean
# score of large samples.


# %% tags=["result"]
def calibrate(trials: int = 400) -> pd.DataFrame:
    """How often p < 0.05, and how often the interval covers the large-sample value, for each metric."""
    large_samples = []
    for seed in range(1 + trials // 15):
        spaces = two_spaces(seed, 5000, 1, copy=True)
        large_samples.append(point_scores(spaces, anchors=ANCHORS, seed=seed))
    value_for_copies = pd.concat(large_samples).groupby("metric").score.mean()
    value_for_independent = {metric: 1 / ANCHORS if metric == "top1" else 0 for metric in DEFAULT_METRICS}

    tables = []
    for G, copy, seed in product((20, 1), (False, True), range(trials)):
        spaces = two_spaces(seed, G, ROWS // G, copy)
        groups = trajectory_of_rows(G)
        table = compare_keeping_invalid(spaces, groups=groups, anchors=ANCHORS, resamples=99, seed=seed).table
        true_value = table.metric.map(value_for_copies if copy else value_for_independent)
        table["significant"] = table.p_value < 0.05
        table["covered"] = true_value.between(table.low, table.high)
        tables.append(table.assign(trajectories=G, spaces="copy" if copy else "independent"))
    scenarios = pd.concat(tables).groupby(["spaces", "trajectories", "metric"], sort=False)
    return scenarios[["significant", "covered", "score"]].mean().assign(trials=trials).reset_index()


calibration = study.result("calibration", calibrate, smoke={"trials": 4})

# %% [markdown]
# These four scenarios are sound, so a mark here is a mistake, and it costs the user a p-value and an interval. A mark
# comes from statistical tests for drifts and cycles, which have false alarms of their own. How often?


# %%
def marked_share(G: int, copy: bool, trials: int) -> float:
    """The share of pairs for which `compare` gives no p-value. All metrics share a mark, so one metric is enough."""
    groups = trajectory_of_rows(G)
    marked = []
    for seed in range(trials):
        spaces = two_spaces(seed, G, ROWS // G, copy)
        result = ra.compare(spaces, groups=groups, metrics="cka", resamples=1, seed=seed)
        marked.append(np.isnan(result.table.p_value.item()))
    return float(np.mean(marked))


for G in (20, 1):
    print(f"marked, of 20 pairs of copies as {layout_name(G)}: {marked_share(G, copy=True, trials=20):.0%}")

# %% [markdown]
# Twenty pairs can only show that it is rare. [The manual](../../docs/statistics.md#calibration) gives the count for
# `trials=400`.

# %% [markdown]
# ## Where a null may fail
#
# Two spaces can be independent and still beat every reordering: both drift, or both cycle at one period. No test can
# tell that from alignment, so `compare` must mark it. What counts is a small p-value of a pair that is *not* marked,
# since only that reaches a user. Each space has 300 rows.
#
# One series with a memory and 200 features must be marked too. It is stationary, but too short for so many features:
# the break where the shifted series meets its own start then biases the null. The last three scenarios are sound, and
# should seldom be marked.

# %%
TIME = np.linspace(0, 1, 300)[:, None]
TEN_TRIALS = np.arange(300) // 30  # the trial of each row
TWELVE_WALKS = np.repeat(range(12), [10, 14, 17, 19, 22, 24, 26, 28, 29, 30, 32, 49])


def noise(rng: np.random.Generator, k: int = 8, memory: float = 0) -> np.ndarray:
    """(300, k), after 100 steps in which it forgets its start."""
    return lfilter([1], [1, -memory], rng.normal(size=(400, k)), axis=0)[100:]


def drift(rng: np.random.Generator, size: float) -> np.ndarray:
    return noise(rng) + size * noise(rng).cumsum(0)


def trend(rng: np.random.Generator, course: np.ndarray) -> np.ndarray:
    """Noise that follows a (300, 1) course in a random direction."""
    return noise(rng) + course * rng.normal(size=8)


def cycle(rng: np.random.Generator) -> np.ndarray:
    """A period of 70 rows, with a random phase for each feature."""
    return np.sin(2 * np.pi * 300 * TIME / 70 + rng.uniform(0, 2 * np.pi, 8)) + 0.3 * noise(rng)


def twelve_walks(rng: np.random.Generator) -> np.ndarray:
    return pd.DataFrame(noise(rng)).groupby(TWELVE_WALKS).cumsum().to_numpy()


def ten_trials(rng: np.random.Generator) -> np.ndarray:
    return np.vstack([noise(rng, memory=0.8)[:30] for _ in range(10)])


# %%
SCENARIOS = {  # how a space is drawn, and its groups
    "drift across 10 trials": (lambda rng: drift(rng, 0.2), TEN_TRIALS),
    "faint drift across trials": (lambda rng: drift(rng, 0.03), TEN_TRIALS),
    "trend": (lambda rng: trend(rng, 3 * TIME), None),
    "faint trend": (lambda rng: trend(rng, 0.5 * TIME), None),
    "transient": (lambda rng: trend(rng, 5 * np.exp(-TIME / 0.02)), None),
    "one random walk": (lambda rng: noise(rng).cumsum(0), None),
    "one period": (cycle, None),
    "memory, 200 features": (lambda rng: noise(rng, k=200, memory=0.8), None),
    "12 random walks": (twelve_walks, TWELVE_WALKS),
    "memory, 10 trials": (ten_trials, TEN_TRIALS),
    "memory, one series": (lambda rng: noise(rng, memory=0.8), None),
}


# %% tags=["result"]
def strain_nulls(trials: int = 300) -> pd.DataFrame:
    """For each scenario and metric: how often p <= 0.05, a pair is marked, and p <= 0.05 without a mark."""
    options = {"metrics": [*DEFAULT_METRICS, "knn"], "anchors": ANCHORS, "resamples": 39}
    tables = []
    for number, (scenario, (draw, groups)) in enumerate(SCENARIOS.items()):
        for seed in range(trials):
            rng = np.random.default_rng([number, seed])
            spaces = {"a": draw(rng), "b": draw(rng)}
            result = compare_keeping_invalid(spaces, groups=groups, seed=seed, **options)
            tables.append(result.table.assign(scenario=scenario))

    rows = pd.concat(tables, ignore_index=True)
    rows["significant"] = rows.p_value <= 0.05
    rows["marked"] = rows["null"].str.contains("invalid")
    rows["unmarked"] = rows.significant & ~rows.marked
    rows["reaches_zero"] = rows.low <= 0
    scenarios = rows.groupby(["scenario", "metric"], sort=False)
    return scenarios[["significant", "marked", "unmarked", "reaches_zero"]].mean().assign(trials=trials).reset_index()


calibration_nulls = study.result("calibration_nulls", strain_nulls, smoke={"trials": 1})
calibration_nulls.groupby("scenario", sort=False)[["marked"]].mean().map("{:.0%}".format)

# %% [markdown]
# ## Paired differences
#
# `closer("a", "b", than="c")` asks whether $a$ aligns better with $b$ than with $c$. Here three models each copy one
# state, with noise whose size differs from seed to seed. If $b$ and $c$ are drawn alike, the true difference is 0, and
# every small p-value is a false alarm. In the last scenario $c$ is twice as noisy, which should be found.


# %%
def noisy_models(seed: int, G: int, seed_count: int, noise_ratio: float) -> list[dict[int, np.ndarray]]:
    """The seeds of three models that copy one state. The third has `noise_ratio` times the noise of the others."""
    rng = np.random.default_rng([G, seed_count, seed])
    state = two_spaces(seed, G, ROWS // G, copy=False)["a"] @ MIX
    spread_between_seeds = 0.2 if seed_count > 1 else 0
    noise_sizes = 0.7 * rng.lognormal(0, spread_between_seeds, (3, seed_count))
    noise_sizes[2] *= noise_ratio

    def noisy_copy(noise_size: float) -> np.ndarray:
        return state + noise_size * two_spaces(rng.integers(2**31), G, ROWS // G, copy=False)["b"]

    models = []
    for sizes in noise_sizes:
        models.append({number: noisy_copy(size) for number, size in enumerate(sizes)})
    return models


# %% tags=["result"]
def calibrate_closer(trials: int = 400) -> pd.DataFrame:
    """How often `closer` has p < 0.05, and how often its interval covers 0, for each scenario and metric."""
    scenarios = [(20, 1, 1), (1, 1, 1), (20, 2, 1), (1, 3, 1), (20, 5, 1), (20, 5, 2)]  # G, seeds, noise ratio
    options = {"metrics": [*DEFAULT_METRICS, "knn"], "anchors": ANCHORS, "resamples": 1}
    tables = []
    for (G, seed_count, noise_ratio), seed in product(scenarios, range(trials)):
        a, b, c = noisy_models(seed, G, seed_count, noise_ratio)
        groups = trajectory_of_rows(G)
        result = compare_keeping_invalid({"a": a}, against={"b": b, "c": c}, groups=groups, seed=seed, **options)
        table = result.closer("a", "b", than="c")
        table["significant"] = table.p_value < 0.05
        table["covered"] = (table.low <= 0) & (table.high >= 0)
        tables.append(table.assign(trajectories=G, seeds=seed_count, equal=noise_ratio == 1))
    shares = pd.concat(tables).groupby(["equal", "trajectories", "seeds", "metric"], sort=False)
    return shares[["significant", "covered"]].mean().assign(trials=trials).reset_index()


calibration_closer = study.result("calibration_closer", calibrate_closer, smoke={"trials": 1})

# %% [markdown]
# ## The figures
#
# The first shows the four sound scenarios. A dotted line is the limit that every point must respect.


# %% tags=["figure"]
def draw_calibration(calibration: pd.DataFrame) -> plt.Figure:
    panels = [
        ("independent", "significant", "p < 0.05", MOST_FALSE_ALARMS),
        ("copy", "significant", "p < 0.05", LEAST_DETECTED),
        ("independent", "covered", "interval covers", LEAST_COVERED),
        ("copy", "covered", "interval covers", LEAST_COVERED),
    ]
    figure, axes = plots.panels(4, 4, size=(2.3, 2.2), sharey=True)
    for ax, (kind, column, title, limit) in zip(axes, panels, strict=True):
        rows = calibration[calibration.spaces == kind]
        rows = rows.assign(percent=100 * rows[column], layout=rows.trajectories.map(layout_name))
        is_last = ax is axes[-1]
        layouts = {"hue": "layout", "hue_order": rows.sort_values("trajectories").layout.unique(), "legend": is_last}
        sns.stripplot(rows, x="percent", y="metric", dodge=True, jitter=False, ax=ax, **layouts)
        ax.axvline(100 * limit, color="0.3", ls=":", label="limit")
        ax.set(title=f"{kind}:\n{title}", xlabel="% of repetitions", ylabel="")
        ax.margins(x=0.15)
    axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    plots.note(figure, f"simulated spaces, {calibration.trials[0]} repetitions of each scenario")
    return figure


study.figure("calibration", draw_calibration, with_settings=False)

# %% [markdown]
# The second shows the false alarms where a null may fail, and those of `closer`. A grey dot counts marked pairs too,
# and a blue tick only those whose p-value `compare` reports. The ticks must stay left of the dotted line.


# %% tags=["figure"]
def draw_false_alarms(calibration_nulls: pd.DataFrame, calibration_closer: pd.DataFrame) -> plt.Figure:
    figure, (left, right) = plt.subplots(1, 2, figsize=(9.5, 3.4))
    tick = {"marker": "|", "ls": "", "color": "C0", "ms": 9, "mew": 1.5}

    scenarios = calibration_nulls.scenario
    left.plot(100 * calibration_nulls.significant, scenarios, "o", color="0.75", label="if nothing were withheld")
    left.plot(100 * calibration_nulls.unmarked, scenarios, label="what compare reports", **tick)
    left.set(title="independent spaces", xlabel="% with p ≤ 0.05, a point for each metric")
    left.legend(loc="lower right")

    equal_models = calibration_closer[calibration_closer.equal]
    seeds = equal_models.seeds.map(lambda count: "one seed" if count == 1 else f"{count} seeds")
    layouts = equal_models.trajectories.map(layout_name) + ", " + seeds
    right.plot(100 * equal_models.significant, layouts, **tick)
    right.set(title="closer(a, b, than=c), where b and c are equal", xlabel="% with p < 0.05, a point for each metric")

    for ax in (left, right):
        ax.axvline(100 * MOST_FALSE_ALARMS, color="0.3", ls=":")
        ax.invert_yaxis()
    repetitions = f"{calibration_nulls.trials[0]} and {calibration_closer.trials[0]}"
    plots.note(figure, f"simulated spaces, {repetitions} repetitions of each scenario")
    return figure


study.figure("calibration_nulls", draw_false_alarms, with_settings=False)

# %% [markdown]
# ## What it shows

# %%
false_alarm_rate = calibration.significant[calibration.spaces == "independent"].max()
detection_rate = calibration.significant[calibration.spaces == "copy"].min()
coverage = calibration.covered.min()
print(f"At worst, over all metrics and scenarios, in {calibration.trials[0]} repetitions of {ROWS} rows each:")
print(f"  {false_alarm_rate:.1%} of independent pairs have p < 0.05, where at most {MOST_FALSE_ALARMS:.0%} may;")
print(f"  {detection_rate:.1%} of copies do, where at least {LEAST_DETECTED:.0%} must;")
print(f"  {coverage:.1%} of the 95% intervals cover, where at least {LEAST_COVERED:.0%} must.")

strained_rate = calibration_nulls.significant.max()
unmarked_rate = calibration_nulls.unmarked.max()
on_walks = calibration_nulls.query("scenario == '12 random walks' and metric in ['cka', 'procrustes']")
walk_coverage = on_walks.reaches_zero.min()
print(f"Where a null may fail, up to {strained_rate:.0%} are false alarms, {unmarked_rate:.1%} unmarked.")
print(f"For 12 random walks, {walk_coverage:.1%} of the intervals of cka and procrustes reach 0.")

equal_models = calibration_closer[calibration_closer.equal]
closer_rate = equal_models.significant.max()
closer_coverage = equal_models.covered.min()
closer_detection_rate = calibration_closer[~calibration_closer.equal].significant.min()
print(f"closer: at worst {closer_rate:.1%} false alarms, and {closer_coverage:.1%} of intervals cover;")
print(f"  with five seeds it finds twice the noise in {closer_detection_rate:.0%} or more.")

if calibration.trials[0] >= 100:
    assert max(false_alarm_rate, unmarked_rate, closer_rate) <= MOST_FALSE_ALARMS
    assert detection_rate >= LEAST_DETECTED
    assert min(coverage, walk_coverage, closer_coverage) >= LEAST_COVERED
else:
    print("These are too few repetitions to judge by.")

# %% [markdown]
# The limits leave room for the chance error of a few hundred repetitions. Meeting them shows that `compare` is
# calibrated for series of a few features that forget their past well within their length, and that it marks the other
# kinds tried here. Other kinds may escape the marks. Except for the unmarked false alarms, these rates count marked
# pairs too. From `compare` itself a user gets no more false alarms than these, and misses the few copies that are
# marked.
#
# ## Your turn: a longer memory
#
# With $\phi$ near 1 a series drifts, and no shift of it looks like an independent draw. Separate trajectories can
# still be swapped. The count includes marked pairs, for which `compare` would give NaN. Try other values, or put a
# process like your own data into `two_spaces`.

# %%
for G in (1, 20):
    count = false_alarms(G, trajectory_of_rows(G), memory=0.999)
    print(f"false alarms in 20 pairs, as {layout_name(G)}: {count}")

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(calibration: pd.DataFrame, calibration_nulls: pd.DataFrame) -> list[str]:
    false_alarms = calibration.significant[calibration.spaces == "independent"].max()
    detected = calibration.significant[calibration.spaces == "copy"].min()
    meets_the_limits = (
        max(false_alarms, calibration_nulls.unmarked.max()) <= MOST_FALSE_ALARMS
        and detected >= LEAST_DETECTED
        and calibration.covered.min() >= LEAST_COVERED
    )
    return [
        f"{'Yes,' if meets_the_limits else 'Not'} by these simulations: on sound data and with the worst metric, "
        f"{false_alarms:.1%} of unrelated pairs get a p-value below 0.05, where 5% would be right, and {detected:.0%} "
        f"of related pairs are detected.",
        f"The 95% intervals cover the true value at least {calibration.covered.min():.1%} of the time.",
        f"Further scenarios add drifts, cycles and many features; there compare withholds the p-values that it cannot "
        f"vouch for, and in none do more than {calibration_nulls.unmarked.max():.1%} of the pairs give a false alarm.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [8f. What does the score measure?](08f_score.ipynb) — If two models forecast exactly alike, must they get
# the same alignment?
