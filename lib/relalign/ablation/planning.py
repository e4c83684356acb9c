"""The plan of an ablation: for each system and condition, its data, its test windows and its jobs.

Whatever would fail, or would change nothing, is refused here, before any training.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from relalign._runtime.engine.checks import check_sizes
from relalign._runtime.engine.optimizer_checks import check_trains_by_gradient
from relalign._runtime.engine.options import check_options, options_read
from relalign._runtime.notices import say_once
from relalign.ablation.conditions import Condition, Label, Vary, conditions
from relalign.ablation.draws import Draw, Recipe, Request, make_draws
from relalign.errors import InputError, blame, check_choice, enough_memory
from relalign.grid import Run, check_scorable
from relalign.models import OPTIONS
from relalign.relative import Method, Scorer
from relalign.systems import Dataset, sample_windows
from relalign.systems.registry import find_system
from relalign.toolkit.one_model import OTHER, TRAINING, choose_method
from relalign.training import Job

Options = dict[str, Any]
OptionsOf = Callable[..., Mapping[str, object]]  # (job, a keyword for each varied name) -> the options of that run
Simulated = Mapping[str, Recipe]  # by a data set's name

JOB_FIELDS = (*TRAINING, "builder", "error")
SCORING = tuple(name for name in OTHER if name != "device")
DATA = ("data", "sensor")
SYSTEM = "system."  # marks a parameter of the system
SHARED = ("L", "H", "windows", "anchors", *SCORING, *DATA)  # the runs of one condition are compared on the same windows
EPOCHS = ("steps_per_epoch", "max_epochs", "patience")
OTHER_COLUMNS = ("system", "model", "seed", "draw", "diverged", "measure", "difference", "low", "high", "seeds")


@dataclass(frozen=True, eq=False)
class Cell:
    """One system under one condition: all its models and seeds.

    Attributes:
        system: the name of the data set.
        labels: the value of each varied name.
        jobs: one for each model and seed.
        draws: the data of each job. They are all one, unless a parameter of the system is varied.
        method: how the runs are scored.
        scorers: for each draw, that method on its clean test windows.
        runs: the finished jobs, once they are trained.

    Example:
        >>> import relalign as ra
        >>> result = ra.ablate("hopf", "esn", {"k": [8, 16]}, seeds=2, L=8, H=4, windows=100, ridge=1e-4)
        >>> [(cell.labels, len(cell.runs)) for cell in result.cells]
        [({'k': 8}, 2), ({'k': 16}, 2)]
    """

    system: str
    labels: dict[str, Label]
    jobs: list[Job]
    draws: list[Draw]
    method: Method
    scorers: dict[Draw, Scorer]
    runs: Sequence[Run] = ()


@dataclass(eq=False)
class _Draft:
    """A cell that is still being planned."""

    condition: Condition
    baseline: list[Job]  # the jobs as they would be without the ablation
    options: list[Options]  # what the condition sets for each of them
    draws: dict[int, Draw] = field(default_factory=dict)  # by seed

    def jobs(self, read: Mapping[str, set[str]] | None = None) -> list[Job]:
        """With `read`, each model gets only the options that it reads."""
        jobs = []
        for job, options in zip(self.baseline, self.options, strict=True):
            kept = {name: value for name, value in options.items() if read is None or name in read[job.model]}
            data = self.draws[job.seed].observed if self.draws else job.data
            jobs.append(with_options(job, kept | {"data": data}))
        return jobs


def plan(
    jobs: Sequence[Job],
    vary: Vary,
    method: Method,
    options_of: OptionsOf | None = None,
    simulated: Simulated | None = None,
    fixed: Mapping[str, object] | None = None,
) -> list[Cell]:
    """Put each job under each condition.

    A model that does not read an option is left without it. Its job then stays the same, and trains once.

    Args:
        jobs: the runs without any change: one for each system, model and seed.
        vary: the values of each varied name.
        method: how runs are scored, unless a condition changes it.
        options_of: gives the options of one job under one condition. By default, the varied names are the options.
        simulated: how to simulate each system again, so that its parameters can be varied.
        fixed: options of the models and their training that hold in every condition.

    Returns:
        A cell for each system and condition.

    Example:
        >>> from relalign import load_system
        >>> from relalign.models import Config
        >>> job = Job(load_system("hopf"), "mlp", Config(d=2, L=8, H=4))
        >>> [cell.jobs[0].lr for cell in plan([job], "lr=1e-3,1e-2", Method())]
        [0.001, 0.01]
    """
    if not jobs:
        raise InputError("there are no jobs to ablate; choose one or more systems and models")
    simulated = simulated or {}
    fixed = dict(fixed or {})
    all_conditions = conditions(vary)
    _check_names_are_free(all_conditions[0].labels)
    model_options = [*OPTIONS, *JOB_FIELDS, *dict.fromkeys(name for job in jobs for name in job.config.own)]

    # 1. What each condition sets, and the data that follow from it.
    drafts_by_system: dict[str, list[_Draft]] = {}
    for system in dict.fromkeys(job.data.name for job in jobs):
        baseline = [job for job in jobs if job.data.name == system]
        parameters = list(find_system(simulated[system][0]).options) if system in simulated else []
        drafts = []
        for condition in all_conditions:
            chosen = [_chosen_options(job, condition, options_of) for job in baseline]
            resolved = [_resolve_names(options, model_options, parameters, system) for options in chosen]
            drafts.append(_Draft(condition, baseline, [fixed | options for options in resolved]))
        _make_data(drafts, simulated.get(system))
        drafts_by_system[system] = drafts

    # 2. Which of those options each model reads.
    all_drafts = [draft for drafts in drafts_by_system.values() for draft in drafts]
    read = _options_read_by_model(all_drafts, model_options, fixed)
    _check_varied_are_read(all_drafts, read, fixed, each_name=options_of is None)
    _check_fixed_are_read(all_drafts[0], read, fixed)

    # 3. The jobs, and how they are scored.
    cells = []
    for system, drafts in drafts_by_system.items():
        cells += _make_cells(system, drafts, read, method)
    return cells


def with_options(job: Job, options: Mapping[str, Any]) -> Job:
    """A job with some options changed.

    Args:
        job: the original.
        options: fields of `Job` or `Config`, or the model's own hyperparameters. Other names are passed over.

    Returns:
        The new job.

    Example:
        >>> from relalign import load_system
        >>> from relalign.models import Config
        >>> job = with_options(Job(load_system("hopf"), "mlp", Config(d=2)), {"lr": 0.1, "k": 4})
        >>> job.lr, job.config.k
        (0.1, 4)
    """

    def changed(present: Mapping[str, object], names: Collection[str]) -> Options:
        # An equal value is left as it is. A stored run with dropout=0 is then found under dropout=0.0 as well.
        return {name: value for name, value in options.items() if name in names and value != present[name]}

    data = options.get("data", job.data)
    own = job.config.own | changed(job.config.own, job.config.own)
    config = replace(job.config, d=data.d, own=own, **changed(vars(job.config), OPTIONS))
    return replace(job, data=data, config=config, **changed(vars(job), JOB_FIELDS))


# Names


def _check_names_are_free(names: Collection[str]) -> None:
    for name in names:
        if name in ("system", "model", "seed"):
            raise InputError(f"{name} cannot be varied, since every condition has all {name}s; choose those apart")
        if name in OTHER_COLUMNS:
            raise InputError(f"{name} is a column of an ablation's tables; vary {SYSTEM}{name} or model.{name}")


def _chosen_options(job: Job, condition: Condition, options_of: OptionsOf | None) -> Mapping[str, object]:
    if options_of is None:
        return condition.values
    advice = f"it takes (job, {', '.join(condition.values)}) and returns a dict"
    with blame("the function that gives the options", advice):
        return dict(options_of(job, **condition.values))


def _resolve_names(options: Mapping[str, object], of_models: list[str], of_system: list[str], system: str) -> Options:
    """Mark the parameters of the system with `SYSTEM`. A name that could be either kind needs a prefix."""
    of_runs = [*of_models, *SCORING, *DATA]
    resolved = {}
    for name, value in options.items():
        owner, _, plain_name = str(name).rpartition(".")
        if owner == "system" or (name in of_system and name not in of_runs):
            check_choice(f"parameter of {system}:", plain_name, of_system)
            resolved[SYSTEM + plain_name] = value
        elif owner == "model":
            check_choice("option", plain_name, of_models)
            resolved[plain_name] = value
        elif name in of_system:
            raise InputError(f"both {system} and a model have a {name}; vary {SYSTEM}{name} or model.{name}")
        elif name in of_runs:
            resolved[name] = value
        else:
            shown = [known for known in [*of_runs, *of_system] if known not in ("builder", "error", "data")]
            hint = "" if of_system else ". To vary a parameter of a system, give that system by its name"
            raise InputError(f"unknown setting {name!r} on {system}; choose from {', '.join(shown)}{hint}")
    return resolved


# Data


def _make_data(drafts: list[_Draft], recipe: Recipe | None) -> None:
    """Give each condition on one system its draws."""
    requests = []
    for draft in drafts:
        _check_shared_options(draft)
        config, options = draft.jobs()[0].config, draft.options[0]
        if "data" in options and not isinstance(options["data"], Dataset):
            kind = type(options["data"]).__name__
            raise InputError(f"the option data is a {kind}; give a data set, as from load_system")
        parameters = _system_parameters(options)
        requests.append(Request(config.L, config.H, parameters, options.get("data"), options.get("sensor")))

    baseline = drafts[0].baseline
    seeds = dict.fromkeys(job.seed for job in baseline)
    for draft, draws in zip(drafts, make_draws(requests, seeds, baseline[0].data, recipe), strict=True):
        draft.draws = draws


def _system_parameters(options: Options) -> Options:
    return {name.removeprefix(SYSTEM): value for name, value in options.items() if name.startswith(SYSTEM)}


def _check_shared_options(draft: _Draft) -> None:
    """Runs are compared with each other, so a condition gives them all the same windows."""
    shared = []
    for job, options in zip(draft.jobs(), draft.options, strict=True):
        check_sizes(job)
        of_job = {"L": job.config.L, "H": job.config.H, "windows": job.windows, "anchors": job.anchors}
        shared.append(of_job | {name: options[name] for name in options if name in SHARED or name.startswith(SYSTEM)})
    for other in shared[1:]:
        for name in shared[0] | other:
            if shared[0].get(name) != other.get(name):
                problem = f"the runs of one condition differ in {name}, so they could not be compared"
                raise InputError(f"{problem}; give all models and seeds the same")


# Options that would change nothing


def _options_read_by_model(drafts: list[_Draft], model_options: list[str], fixed: Options) -> dict[str, set[str]]:
    """The options that have an effect on each model in any condition."""
    names = {name for draft in drafts for options in draft.options for name in options}
    in_doubt = names.intersection(model_options) - {"builder", "error", *SHARED}
    read = {job.model: names - in_doubt for draft in drafts for job in draft.baseline}

    for draft in drafts:
        one_job_per_model = {job.model: job for job in draft.jobs()}
        for model, job in one_job_per_model.items():
            if in_doubt <= read[model]:
                continue
            with enough_memory("lower batch, L, k or width"):
                read[model] |= options_read(job)
            if "lr" in read[model]:  # a model that is fitted in one call has no epochs
                read[model].update(EPOCHS)
    return read


def _check_varied_are_read(drafts: list[_Draft], read: dict[str, set[str]], fixed: Options, each_name: bool) -> None:
    """Some model must read each varied name. Of the options that a function gives, some model must read one."""
    names = dict.fromkeys(name for draft in drafts for options in draft.options for name in options)
    varied = [name for name in names if name not in fixed]
    unread = [name for name in varied if not any(name in of_model for of_model in read.values())]
    if unread and (each_name or unread == varied):
        subject = f"{next(iter(read))} never reads" if len(read) == 1 else f"none of {', '.join(read)} reads"
        fix = "vary k, the size of the latent" if unread[0] == "width" else "vary another setting, or another model"
        raise InputError(f"{subject} {unread[0]}, so varying it would change nothing; {fix}")

    for model, of_model in read.items():
        for name in varied:
            if each_name and name not in of_model:
                say_once(f"{model} never reads {name}, so its runs are the same at every value of it.")


def _check_fixed_are_read(draft: _Draft, read: dict[str, set[str]], fixed: Options) -> None:
    """A fixed option that no model reads is refused as `ra.train` refuses it."""
    unread = {name: value for name, value in fixed.items() if not any(name in names for names in read.values())}
    if unread:
        for job in {job.model: job for job in draft.jobs(read)}.values():
            job = with_options(job, unread)
            check_trains_by_gradient(job)
            check_options(job, unread)


# Scoring


def _make_cells(system: str, drafts: list[_Draft], read: dict[str, set[str]], usual_method: Method) -> list[Cell]:
    """Making the scorers now refuses a method that could not score the runs later."""
    jobs_by_draft = [draft.jobs(read) for draft in drafts]
    shortest_L = min(jobs[0].config.L for jobs in jobs_by_draft)
    chosen_anchors: dict[tuple, Tensor] = {}
    cells = []
    for draft, jobs in zip(drafts, jobs_by_draft, strict=True):
        job, options = jobs[0], draft.options[0]
        method = _method_with(options, usual_method)
        draws = [draft.draws[job.seed] for job in jobs]
        scorers = {}
        for draw in dict.fromkeys(draws):
            windows = sample_windows(draw.clean.test, job.config.L, job.config.H, job.windows)

            # A rule that looks at the windows could choose other anchors at another L. So the first choice is kept.
            moments = (id(options.get("data")), repr(_system_parameters(options)), draw.number, job.windows)
            choice = (moments, method.anchors, job.anchors)
            delayed = method.delayed(min(draw.clean.delays, shortest_L))  # the same reference at every L
            scorers[draw] = Scorer(delayed, windows.past, windows.future, chosen_anchors.get(choice, job.anchors))
            chosen_anchors[choice] = scorers[draw].anchors
        check_scorable(jobs, scorers[draws[0]])
        cells.append(Cell(system, draft.condition.labels, jobs, draws, method, scorers))
    return cells


def _method_with(options: Options, usual: Method) -> Method:
    """Each option of scoring is the condition's, or else the usual one."""
    choices = {name: options.get(name, getattr(usual, name)) for name in SCORING if name != "method"}
    return choose_method(options.get("method", usual), choices.pop("reference"), **choices)
