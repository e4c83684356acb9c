"""What notebooks 14 to 14d share: which flows are surveyed, their data, their jobs, and intervals over flows."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

import relalign as ra
from relalign._runtime.engine.workers import one_thread
from relalign.errors import InputError
from relalign.grid import Run
from relalign.relative import Method
from relalign.study.claims import Part, recorded_chance
from relalign.study.study import Study
from relalign.systems import Dataset, make_dataset
from relalign.systems.catalogue import Flow, Unusable, flow_names
from relalign.training import Job

STEPS = 50  # to a Lyapunov time
CAPS = {"L": 32, "max_epochs": 32, "seeds": 2}
GROUP = 8  # flows that are in memory at once


def lyapunov_time(flow: Flow, periods: int = 500) -> float:
    """From the growth of a small gap over two halves of an orbit. On a regular one it stays below about e^7."""
    halves = flow.growth(flow.start, 50 + periods, flow.period)[50:].reshape(2, -1).sum(1)
    if halves.max() < 10:
        raise Unusable("is not chaotic from the catalogue's start")
    if halves.min() < max(10, halves.max() / 2):
        raise Unusable("has no steady exponent")
    return float(f"{periods * flow.period / halves.sum():.3g}")


def flow_data(flow: Flow, time: float, n: int = 20, T: int = 500) -> Dataset:
    """3 n stretches of one orbit, a Lyapunov `time` apart, dealt at random into the three splits."""
    states = flow.orbit(flow.start, 10 * STEPS + 3 * n * (STEPS + T), time / STEPS)[10 * STEPS :]
    if flow.growth(states[-1], 40, time).sum() < 10:  # a quarter of what is expected
        raise Unusable("leaves its chaos")
    x = flow.observe(states)
    first, second = np.array_split(x, 2)
    if (np.abs(first.mean(0) - second.mean(0)) >= 1.5 * x.std(0)).any():  # a steady drift gives 1.73
        raise Unusable("has a coordinate that drifts or stands still")
    stretches = x.reshape(3 * n, STEPS + T, -1)[np.random.default_rng(0).permutation(3 * n), STEPS:]
    train, val, test = map(list, np.split(stretches, 3))
    return make_dataset(f"dysts:{flow.name}", train, val, test, time / STEPS)


def sizes(study: Study) -> dict[str, int]:
    """The profile's, cut down to `CAPS` unless you have set them."""
    s = vars(study.settings)
    return {name: s[name] if name in study.changes else min(s[name], cap) for name, cap in CAPS.items()}


def data_of(study: Study, flow: Flow, time: float) -> Dataset:
    T = max(100 if study.profile == "smoke" else 500, 2 * (sizes(study)["L"] + study.settings.H))
    return flow_data(flow, time, T=T)


def surveyed(study: Study, systems: Iterable[str]) -> Iterator[Dataset]:
    """The data of some rows of the survey, made again one at a time."""
    times = study.table("survey_flows").set_index("system").lyapunov_time
    return (data_of(study, Flow(system.removeprefix("dysts:")), times[system]) for system in systems)


def some_flows(study: Study, survey: pd.DataFrame) -> Iterator[Dataset]:
    """Every seventh flow of the catalogue, if the survey kept it; of flows that were given by name, the first two."""
    flows, in_blocks = list(survey.system.unique()), any("/" in item for item in study.settings.flows)
    if not (chosen := [flow for flow in flows if flow[6:] in flow_names()[::7]] if in_blocks else flows[:2]):
        raise InputError("this block of the catalogue holds none of every seventh flow; use --only 14a,14b for it")
    return surveyed(study, chosen[:1] if study.profile == "smoke" else chosen)


def jobs_on(study: Study, data: Dataset, choices: Mapping[str, dict], **more: Any) -> list[Job]:
    """Every seed of each model, with its hyperparameters."""
    size = sizes(study)
    seeds = size.pop("seeds")
    return [study.job(data, m, seed, **size | own | more) for m, own in choices.items() for seed in range(seeds)]


def choices_of(survey: pd.DataFrame, system: str) -> dict[str, dict]:
    return {row.model: json.loads(row.choices) for row in survey[survey.system == system].itertuples()}


def train_by_flow(
    study: Study, datasets: Iterable[Dataset], plan: Callable[[Dataset], list[Job]], score: Callable[[list[Run]], Any]
) -> list:
    """`score` of each flow's runs. Only a `GROUP` of flows is held, and trained, at a time."""
    found, waiting = [], iter(datasets)
    while group := [data for _, data in zip(range(GROUP), waiting, strict=False)]:
        runs = study.train([job for data in group for job in plan(data)], f"{group[0].name} to {group[-1].name}")
        with one_thread():
            found += [score([run for run in runs if run.job.data is data]) for data in group]
        del runs, group
    return found


def mutual_neighbours(spaces: Sequence[Any], trial: Any) -> np.ndarray:
    """(n, n): `compare`'s knn between every two spaces. A constant one has no neighbours, and gives NaN."""
    names = [*map(str, range(len(spaces)))]
    varied = {name: ra.read(z, raw=True) for name, z in zip(names, spaces, strict=True) if (z != z[0]).any()}
    found = ra.compare(varied, groups=trial, metrics=["knn"], resamples=0).matrix("knn") if len(varied) > 1 else None
    return pd.DataFrame(found, dtype=float).reindex(names, columns=names).to_numpy()


def size_of(job: Job) -> dict[str, int]:
    return {"L": job.config.L, "H": job.config.H, "batch": job.batch, "max_steps": job.max_epochs * job.steps_per_epoch}


def describe_survey(table: pd.DataFrame) -> str:
    first, counts = table.iloc[0], table[["system", "model", "seed"]].nunique()
    size = "{system} flows x {model} models x {seed} seeds".format(**counts).replace(" 1 seeds", " 1 seed")
    return f"{size}, at L = {first.L:g} with {first.max_steps:,g} batches of {first.batch:g} ({first.profile} profile)"


def mean_chance(table: pd.DataFrame, measure: str, method: Method) -> float:
    """The chance level that scales a rule over flows.

    Args:
        table: rows of `survey` or `rates`, or their means by flow.
        measure: "alignment", "whitened" or "knn".
        method: the study's.

    Returns:
        The mean of the recorded levels, or NaN if there are none. Mutual neighbours do not use the study's method,
        so their rule is always as written, which is that for a level of 0.
    """
    if measure == "knn":
        return 0.0
    return float(recorded_chance(table, f"{measure}_chance", method).mean())


def ruled(part: Part, interval: tuple[float, float, float]) -> dict[str, Any]:
    return dict(zip(("estimate", "low", "high"), interval, strict=True)) | {"verdict": part.decide(*interval[1:])}
