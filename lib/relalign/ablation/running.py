"""`ra.ablate`: plan the conditions, train all their jobs at once, and score them."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from relalign import grid
from relalign._runtime.engine.devices import choose_device
from relalign._runtime.engine.options import check_search
from relalign._runtime.engine.workers import one_thread
from relalign._runtime.limits import check_size
from relalign._runtime.notices import say_once
from relalign.ablation.conditions import Condition, Vary, check_two_or_more, conditions
from relalign.ablation.planning import SCORING, Cell, plan
from relalign.ablation.result import Ablation
from relalign.errors import InputError, check_choice, check_count, stoppable
from relalign.grid import Run
from relalign.models import MODELS, OPTIONS, Config, own_defaults
from relalign.relative import METHODS
from relalign.systems import Dataset, window_starts
from relalign.toolkit.one_model import TRAINING, as_dataset, make_job, ridge_candidates
from relalign.toolkit.sources import is_system, split_options
from relalign.training import Job


def ablate(
    data: object,
    models: str | Iterable[str],
    vary: Vary,
    *,
    seeds: int = 5,
    out: str | os.PathLike | None = None,
    device: str = "auto",
    workers: int = 1,
    scheduler: str = "",
    **options: Any,
) -> Ablation:
    """Vary some settings over paired seeds, and measure what that does to the error and the alignment.

    Each run is the one that `train` would give, except that windows of different lengths are aligned on the present
    moment. So conditions share their seeds, batches, test windows and anchors. If a parameter of the system is varied,
    each seed has its own draw of the data, so that the intervals cover the luck of the trajectories too.

    Args:
        data: as for `train`, or a list of such.
        models: a model's name, or a list of them.
        vary: a list of values for each name, the baseline first. A name is an option of `train` or of a model, or a
            parameter of the system. Several names give every combination. One that no model reads is refused.
        seeds: how many runs each model gets in each condition.
        out: a folder for the runs. The same call then resumes, and a larger one trains only what is new.
        device: "auto", "cpu" or "cuda".
        workers: how many cores or GPUs to use; 0 means all.
        scheduler: the address of a Dask cluster, to train there instead.
        options: those of `train`, for all conditions. Each goes to the models that read it.

    Returns:
        The tables `runs` and `effects`, with `plot()` and `to_latex()`.

    Example:
        >>> result = ablate("hopf", "mlp", {"lr": [1e-4, 1e-2]}, seeds=3, L=8, H=4, max_epochs=1, windows=100)
        >>> effect = result.effects.set_index("measure").loc["test_mse"]
        >>> bool(effect.high < 0)  # in one epoch, the higher rate gets further
        True
    """
    check_two_or_more(vary)
    all_conditions = conditions(vary)
    names = _model_names(models)
    _check_fixed_options(options, names, all_conditions[0])
    check_count("seeds", seeds)
    check_size("workers", workers, least=0)
    folder = _store_in(out)
    device = choose_device(device, remote=bool(scheduler))

    with stoppable("the ablation"):
        # The runs before any option is set. A recording is split once, for the longest windows.
        lengths = {name: _longest(name, all_conditions, options) for name in ("L", "H")}
        sources = _sources(data)
        datasets = _named_apart([as_dataset(source, **lengths) for source in sources])
        jobs = [make_job(dataset, model, seed) for dataset in datasets for model in names for seed in range(seeds)]
        if "anchors" not in options:
            jobs = [_with_anchors_that_fit(job, lengths, options, all_conditions) for job in jobs]

        simulated = {}
        for dataset, source in zip(datasets, sources, strict=True):
            if isinstance(source, str) and is_system(split_options(source)[0]):
                simulated[dataset.name] = split_options(source)
        cells = plan(jobs, vary, METHODS["default"], simulated=simulated, fixed=options)
        for job in {job.model: job for job in cells[0].jobs}.values():
            check_search(job)

    def train(jobs: list[Job]) -> list[Run]:
        """As in `ra.train`, an ESN without a `ridge` takes the best of five on validation."""
        chosen = [*options, *(name.removeprefix("model.") for name in all_conditions[0].values)]
        candidates = [ridge_candidates(job, chosen) for job in jobs]
        machine: dict = {"device": device, "workers": workers, "scheduler": scheduler}
        all_jobs = [job for group in candidates for job in group]
        runs = iter(grid.train(all_jobs, folder, label="ablation", method=cells[0].method, **machine))
        return [min(islice(runs, len(group)), key=_validation_error) for group in candidates]

    return train_and_score(cells, train)


def train_and_score(cells: Sequence[Cell], train: Callable[[list[Job]], list[Run]]) -> Ablation:
    """Carry out a plan.

    Args:
        cells: from `plan`.
        train: gives a finished run for each job. It gets them all at once, so that every worker stays busy.

    Returns:
        The ablation.

    Example:
        >>> import relalign as ra
        >>> job = Job(ra.load_system("hopf"), "esn", Config(d=2, L=8, H=4, k=16), windows=100)
        >>> train_and_score(plan([job], {"leak": [0.5, 1]}, METHODS["default"]), grid.train).runs.leak.tolist()
        [0.5, 1.0]
    """
    runs = iter(train([job for cell in cells for job in cell.jobs]))
    trained = []
    for cell in cells:
        cell_runs = [replace(run, method=cell.method) for run in islice(runs, len(cell.jobs))]
        trained.append(replace(cell, runs=cell_runs))
    with stoppable("scoring"), one_thread():
        ablation = Ablation.of(trained)

    diverged = ablation.runs.diverged
    if diverged.any():
        say_once(f"{diverged.sum()} of {len(diverged)} runs diverged or learnt nothing. No effect counts their pairs.")
    return ablation


def _model_names(models: object) -> list[str]:
    names = list(models) if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    for name in names or [""]:
        check_choice("model", name, MODELS)
    return list(dict.fromkeys(map(str, names)))


def _check_fixed_options(options: dict[str, object], models: list[str], condition: Condition) -> None:
    own = [name for model in models for name in own_defaults(model)]
    for name in options:
        check_choice("option", name, dict.fromkeys([*OPTIONS, *own, *TRAINING, *SCORING]))
        if name in condition.values or f"model.{name}" in condition.values:
            raise InputError(f"{name} is both varied and fixed; leave out {name}={options[name]!r}")


def _store_in(out: object) -> Path | None:
    """The runs lie where a study keeps its own."""
    if out is None:
        return None
    if not isinstance(out, str | os.PathLike) or Path(out).expanduser().is_file():
        raise InputError(f'out is {out!r}, which is no folder; give one such as "runs/lr"')
    return Path(out).expanduser() / "store"


def _values_of(name: str, all_conditions: list[Condition], options: dict[str, Any], default: int) -> list[int]:
    """The values that a size takes, whether it is varied, fixed or left out."""
    values: list = []
    for condition in all_conditions:
        settings = options | {key.removeprefix("model."): value for key, value in condition.values.items()}
        values.append(settings.get(name, default))
        check_size(name, values[-1])
    return values


def _longest(name: str, all_conditions: list[Condition], options: dict[str, Any]) -> int:
    return max(_values_of(name, all_conditions, options, getattr(Config, name)))


def _with_anchors_that_fit(
    job: Job, lengths: dict[str, int], options: dict[str, Any], all_conditions: list[Condition]
) -> Job:
    """A short recording has fewer test windows than the usual number of anchors."""
    test_count = len(window_starts(job.data.test, lengths["L"] + lengths["H"]))
    windows = _values_of("windows", all_conditions, options, job.windows)
    return replace(job, anchors=min(job.anchors, test_count, *windows))


def _sources(data: object) -> list:
    """A list of names, paths or data sets is several systems. A list of arrays is the trials of one recording."""
    if isinstance(data, list | tuple) and not data:
        raise InputError("data is empty; give a system's name, a data set or a recording")
    is_several = isinstance(data, list | tuple) and any(isinstance(item, str | os.PathLike | Dataset) for item in data)
    return list(data) if is_several else [data]  # type: ignore[call-overload]


def _named_apart(datasets: list[Dataset]) -> list[Dataset]:
    """Tables tell systems apart by name, and `load_system` gives "lorenz" whatever its options."""
    named: dict[str, Dataset] = {}
    for number, dataset in enumerate(datasets, 1):
        name = f"{dataset.name} ({number})" if dataset.name in named else dataset.name
        named[name] = replace(dataset, name=name)
    return list(named.values())


def _validation_error(run: Run) -> float:
    return run.summary()["val_mse"]
