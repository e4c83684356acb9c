"""`Study`, what a notebook works with: the settings of a study, its data, its training runs and its results."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from relalign import grid
from relalign._runtime import notebooks, preflight
from relalign._runtime.engine.checks import check_jobs
from relalign._runtime.notices import say_once
from relalign._runtime.resolve import as_names, changed_optimization
from relalign._runtime.results import captions, opening, recipe, rescore
from relalign._runtime.results.folder import RUNS
from relalign._runtime.results.stored import Request
from relalign.ablation import Ablation
from relalign.ablation.conditions import Vary, check_two_or_more
from relalign.ablation.planning import OptionsOf, plan
from relalign.ablation.running import train_and_score
from relalign.errors import InputError, check_choice
from relalign.grid import Run
from relalign.models import OPTIONS, SEARCHES, Config
from relalign.relative import Method, Scorer
from relalign.study import answers, define, plots, style
from relalign.study.latents import Latents
from relalign.study.search import chosen_rate, chosen_settings, search_space
from relalign.study.settings import MACHINE, OPTIMIZATION, Settings
from relalign.systems import Dataset
from relalign.toolkit.one_model import TRAINING, make_job
from relalign.training import Job


class Study:
    """One study: yours, if you give a profile, and otherwise the published one.

    A notebook makes each table with `study.result` and each figure with `study.figure`. Both take a function whose
    arguments name the tables that it needs. So the study knows what every result was made from, and refuses it once
    its settings, its definitions, its input tables or that function in a notebook have changed. After an upgrade of
    `lib` it is shown as it was made. `_runtime/results/basis.py` lists the cases.

    Args:
        profile: "smoke", "quick" or "paper", for a study of your own that trains and saves. With None, no table is
            computed again: you read the published study, or the one in `out`, and `train` stores nothing.
        out: the study's folder. None means runs/<profile>.
        changes: settings that differ from the profile, such as {"seeds": 3}. After training, `systems`, `models` and
            `seeds` choose among those that were trained.
        fresh: whether to start from the profile. Otherwise the study goes on with the settings of its folder.
        by_cosine: score by the paper's cosine in this notebook, even if the study's `metric` is another. The study's
            tables stay as they were made, and this notebook's figures name the cosine.
        of_latents: likewise, read the latent, even if the study's `measurement` is another.

    Example:
        >>> study = Study()
        >>> study.settings.L
        144
        >>> study.table("runs").model.nunique()
        11
    """

    def __init__(
        self,
        profile: str | None = None,
        out: str | Path | None = None,
        changes: Mapping[str, object] | None = None,
        *,
        fresh: bool = False,
        by_cosine: bool = False,
        of_latents: bool = False,
    ) -> None:
        # With a profile these are `LiveResults`, which compute and save. Without, `StoredResults`, which only load.
        self._results = opening.open_results(profile, out, dict(changes or {}), fresh)
        self._kernel = opening.KernelState(self._results.follows_cells)
        self._saved_definitions = preflight.definition_hashes()
        self._making: Request | None = None  # while a function of `result` or `figure` runs
        opening.remark_on(self._results)
        if by_cosine:
            opening.use_the_papers(self._results, "metric")
        if of_latents:
            opening.use_the_papers(self._results, "measurement")
        plots.use_style(self.settings.models)

    def __repr__(self) -> str:
        settings = self.settings
        counts = {"system": len(settings.systems), "model": len(settings.models), "seed": settings.seeds}
        size = " x ".join(captions.counted(count, noun) for noun, count in counts.items())
        return f"{self.title}: {size}, {' · '.join(captions.describe(self._results.basis(), self._results.own_score))}"

    # What the study is

    @property
    def title(self) -> str:
        """Such as "The published study", or "Your study in runs/quick"."""
        return self._results.title

    @property
    def profile(self) -> str:
        """The name of its profile."""
        return self._results.profile

    @property
    def settings(self) -> Settings:
        """The profile's settings, with the changes and with the systems and models that the cells define."""
        return self._results.settings

    @property
    def changes(self) -> dict[str, object]:
        """The settings that were chosen by hand, now or when the folder was trained."""
        return self._results.changes

    @property
    def data(self) -> Mapping[str, Dataset]:
        """The data set of each system, by name."""
        self._results.check_may_train()
        return self._results.data

    @property
    def systems(self) -> list[str]:
        """The names that its tables give its systems."""
        return list(self._results.data)

    @property
    def focus(self) -> str:
        """The system that notebooks work through: Lorenz, or else the first."""
        return "lorenz" if "lorenz" in self.systems else self.systems[0]

    @property
    def method(self) -> Method:
        """How it compares latent spaces: by notebook 04's definition, or by `-p method`, `metric` and `measurement`."""
        score: dict = dict(self._results.own_score)
        return replace(self._results.method, **score)

    @property
    def score_name(self) -> str:
        """Its score, in words for an axis: "alignment", with the metric and the measurement if not the paper's."""
        labels = self._results.basis()["labels"] | dict(self._results.own_score)
        return captions.score_name(labels["metric"], labels["measurement"])

    def scorer(self, latents: Latents, **parts: Any) -> Scorer:
        """The study's method on the windows of one system: `scorer(z1, z2)`, or `scorer(z)` for the true system.

        `parts` replace fields of the method, as in `study.scorer(latents, metric="cka")`.
        """
        self._results.check_scores_agree()
        method = replace(self.method, **parts)
        return Scorer(method.delayed(latents.delays), latents.past, latents.future, latents.anchors)

    def reference_name(self, system: str | None = None) -> str:
        """What stands for the true system, in words for an axis. By default, on the system in focus."""
        folder = self._results.folder
        runs = folder.table("runs") if RUNS in folder.record()["files"] else None
        return captions.reference_name(self._results.basis()["labels"]["reference"], runs, system or self.focus)

    def subset(self, systems: object = None, models: object = None) -> tuple[list[str], list[str]]:
        """The systems and models of a costly experiment.

        They are those that are named, or else those in `changes`, or else Lorenz and one model of each family.
        """
        one_of_each_family = ["mlp", "gru", "transformer", "esn", *define.current.added_models]
        chosen_systems = self._choose("system", systems, self.systems, ["lorenz"])
        chosen_models = self._choose("model", models, list(self.settings.models), one_of_each_family)
        return chosen_systems, chosen_models

    def _choose(self, kind: str, named: object, available: list[str], usual: list[str]) -> list[str]:
        if named is not None:
            names = list(as_names(named))
            for name in names or [""]:
                check_choice(kind, name, available)
            return names
        if f"{kind}s" in self.changes:
            return available
        return [name for name in usual if name in available] or available[:1]

    # Training

    def search_space(self, model: str) -> dict[str, list]:
        """The values that the sweep may try for a model, by hyperparameter."""
        space = search_space(model, self.settings.width)
        for name in OPTIMIZATION:
            fixed_value = getattr(self.settings, name)
            if name in space and fixed_value is not None:
                space[name] = [fixed_value]
        return space

    def rates(self, model: str) -> list[float]:
        """The learning rates among which full-length runs choose for a model.

        They are those of notebook 03's definition, unless the model brings its own or the search space has only one.
        """
        in_the_sweep = sorted(set(self.search_space(model).get("lr", [Job.lr])))
        if len(in_the_sweep) == 1 or "lr" in SEARCHES.get(model, {}):
            return in_the_sweep
        return list(define.current.rates) or in_the_sweep

    def chosen_rate(self, runs: pd.DataFrame) -> float:
        """The rate that notebook 03's rule picks, from the columns `lr`, `val_mse` and `diverged` of some runs."""
        return chosen_rate(runs)

    def hyperparameters(self, model: str) -> list[str]:
        """The names in a model's search space that have an effect on it. A plain GRU, for one, has no `width`."""
        names_read = preflight.names_read(self._first_candidate(self.data[self.systems[0]], model))
        return [name for name in self.search_space(model) if name in names_read]

    def job(self, data: Dataset, model: str, seed: int, **choices: object) -> Job:
        """One run under the study's settings. `choices` set fields of `Job` or `Config`, such as lr, k or L."""
        settings = self.settings
        options = {name: value for name, value in vars(settings).items() if name in (*OPTIONS, *TRAINING)}
        options["k"] = Config.k
        for name in (*OPTIMIZATION, *SEARCHES.get(model, ())):  # an added model's own values come before the study's
            options.pop(name, None)
        job = make_job(data, model, seed, **options | choices)

        optimization = changed_optimization(settings)
        if optimization and not hasattr(job.untrained_model(), "fit"):  # the ESN has no optimiser
            job = make_job(data, model, seed, **options | optimization | choices)
        return job

    def train(self, jobs: list[Job], label: str = "training") -> list[Run]:
        """The finished runs, in the order of the jobs. Your own study stores them, and reuses what it has stored."""
        if not self._results.follows_cells:
            return grid.train(jobs, label=label)
        self._results.check_may_train()
        preflight.check_definitions_are_as_saved(self._saved_definitions)
        machine = {name: getattr(self.settings, name) for name in MACHINE}
        return grid.train(jobs, self._results.folder.root / "store", label=label, method=self.method, **machine)

    def tuned_jobs(self, tuning: pd.DataFrame, systems: Sequence[str], models: Sequence[str]) -> list[Job]:
        """The jobs of the final runs: every seed of each model on each system, with what the `tuning` chose."""
        jobs = []
        for system in systems:
            for model in models:
                choices = chosen_settings(tuning, system, model)
                jobs += [self.job(self.data[system], model, seed, **choices) for seed in range(self.settings.seeds)]
        return jobs

    def ablate(
        self, jobs: Sequence[Job], vary: Vary, options: OptionsOf | None = None, label: str = "ablation"
    ) -> Ablation:
        """Train jobs under several conditions, as `ra.ablate` does. A run that the study has stored is reused.

        Args:
            jobs: the runs without any change, as from `tuned_jobs`.
            vary: the values of each name, as for `ra.ablate`.
            options: for conditions whose settings move together, or differ by model. It is called with a job and a
                keyword for each name in `vary`, which may then be any names, and returns that run's options. These
                are what `ra.ablate` can vary, or a job's `builder`, `error` or `data`. A model gets what it reads.
            label: names the progress bar.

        Returns:
            The ablation.

        Example:
            >>> study = Study(changes={"seeds": 2})
            >>> jobs = study.tuned_jobs(study.table("tuning"), ["hopf"], ["esn"])
            >>> def sized(job, size):
            ...     return {"k": size, "ridge": 1e-3 / size, "L": 8}
            >>> study.ablate(jobs, {"size": [16, 32]}, sized).runs["size"].tolist()
            [16, 16, 32, 32]
        """
        cells = plan(jobs, vary, self.method, options, self._results.data.simulated())
        return train_and_score(cells, lambda planned_jobs: self.train(planned_jobs, label))

    def check_ablation(self, vary: Vary) -> None:
        """Refuse a `vary` that `ablate` would refuse on the systems and models of `subset`. It needs no sweep."""
        check_two_or_more(vary)
        systems, models = self.subset()
        jobs = [self._first_candidate(self.data[system], model) for system in systems for model in models]
        for cell in plan(jobs, vary, self.method, None, self._results.data.simulated()):
            check_jobs(cell.jobs)

    def stored_latents(self, run: str, past: np.ndarray) -> np.ndarray:
        """(N, k): the study's measurement of a stored run, named as in the column `run`, on its evaluation windows."""
        return rescore.stored_latents(self._results.folder, run, past, self.method.measurement)

    def check(self) -> str:
        """Refuse what would fail later. Returns what was read from recordings, and what will be trained where."""
        jobs = [[self._first_candidate(data, model) for model in self.settings.models] for data in self.data.values()]
        return preflight.check_study(self.settings, self.changes, self.method, jobs)

    def loss_name(self, job: Job) -> str:
        """What a job trains on: the study's loss, or the model's "own"."""
        return preflight.loss_name(job, self.settings)

    def _first_candidate(self, data: Dataset, model: str) -> Job:
        first_values = {name: values[0] for name, values in self.search_space(model).items()}
        return self.job(data, model, 0, **first_values)

    # Results

    @overload
    def result(self, name: str, make: Callable, **options: Any) -> pd.DataFrame: ...
    @overload
    def result(self, name: list[str], make: Callable, **options: Any) -> list: ...
    def result(
        self,
        name: str | list[str],
        make: Callable,
        *,
        smoke: Mapping[str, object] | None = None,
        whole: bool = False,
        once: bool = False,
        **options: object,
    ) -> object:
        """A table of the study. Your own study computes and saves it; the published one loads it.

        Args:
            name: the table's name, or a list of names if `make` returns several tables.
            make: a function whose arguments name the tables that it needs. The argument `latents` gets each system's
                `Latents`. It may use `study`, other functions and CONSTANTS, but no variable of the notebook.
            smoke: smaller values for arguments of `make`, which the `smoke` profile uses.
            whole: whether the rows of one system depend on the others, so that `relalign merge` must not join them.
            once: whether to read the saved table while it is up to date, and not compute it again. Copies of the
                folder then share it, on any machine. It must not depend on the setting `flows`.
            **options: values for other arguments of `make`. They are recorded with the table.

        Returns:
            The table, or a list of them, as later notebooks will read it from its CSV: numbers have six digits, a
            named index has become columns, any other index is dropped, and a column `profile` is added.

        Example:
            >>> def make_matching(latents): ...  # the published study does not call it
            >>> Study().result("matching", make_matching).system[0]
            'lorenz'
        """
        names = [name] if isinstance(name, str) else list(name)
        request = self._request(names, make, options)
        request.whole = whole
        request.once = once
        request.smoke = smoke or {}
        self._making = request
        try:
            results = self._results.make(request)
        finally:
            self._making = None
        return results[0] if isinstance(name, str) else results

    def figure(
        self,
        name: str,
        draw: Callable[..., Figure],
        *,
        with_settings: bool = True,
        by_cosine: bool = False,
        on_any_system: bool = False,
        **options: object,
    ) -> None:
        """Draw a figure from tables of the study, say in its corner what they were made from, and save it.

        If a table is missing or out of date, or `draw` raises an `InputError`, it says so in one line, and the
        notebook goes on to its next figure.

        Args:
            name: of the PNG and the PDF, which a study with a folder writes into figures/. If `changes` choose
                a subset of its first table, it is saved beside those, as <name>_subset.pdf.
            draw: a function that returns the figure, and takes tables as for `result`. The corner describes the first.
            with_settings: False for a figure that does not depend on the study's settings.
            by_cosine: True for a figure that shows the paper's metric whatever the study's, so that its corner says so.
            on_any_system: True for a figure that any one system can illustrate. If the study lacks its data on the
                systems in `changes`, it is drawn on the system that the whole study has in focus, and says so.
            **options: values for other arguments of `draw`.

        Example:
            >>> def draw_errors(runs):
            ...     return runs.plot.scatter("alignment_true", "test_mse", logy=True).figure
            >>> Study().figure("errors", draw_errors)
        """
        request = self._request([name], draw, options)
        record = self._results.folder.record()
        try:
            figure, inputs, remarks = self._draw_somewhere(request, record, on_any_system)
        except InputError as refusal:
            print(f"{name} {notebooks.NOT_DRAWN} {refusal}", file=sys.stderr)
            return
        own_score = dict(self._results.own_score) | ({"metric": "cosine"} if by_cosine else {})
        phrases, warnings = captions.for_figure(self._results, inputs, record, with_settings, own_score)

        def render() -> dict[str, bytes]:
            files = plots.render(figure)
            plots.show_as_picture(figure, files["png"])
            return files

        with style.temporarily(style.REQUIRED):
            plots.stamp(figure, phrases + remarks, warnings)
            self._results.save_figure(request, render, record)

    def verdicts_to_latex(self, estimates: bool = False) -> str:
        r"""The verdicts of notebook 08 as a LaTeX table. It is saved, or left out with one line, as a figure is.

        Args:
            estimates: whether to add each estimate and its interval. The file is then claims_estimates.tex, and
                otherwise claims.tex.

        Returns:
            The table with its caption. It is empty if the verdicts are missing or out of date.

        Example:
            >>> print(Study().verdicts_to_latex().splitlines()[0])
            % Needs \usepackage{amssymb,booktabs,graphicx}
        """
        from relalign.study.claims.latex import verdicts_to_latex  # only the notebooks on claims need that package

        name = "claims_estimates" if estimates else "claims"
        self._refuse_undeclared("claims")
        record = self._results.folder.record()
        try:
            claims = self._results.read("claims", record)
        except InputError as refusal:
            print(f"{name}.tex {notebooks.NOT_DRAWN} {refusal}", file=sys.stderr)
            return ""
        phrases, warnings = captions.for_figure(self._results, {"claims": claims}, record, True, {})
        latex = verdicts_to_latex(claims, phrases + warnings, estimates)
        request = Request([name], verdicts_to_latex, inputs=["claims"], options={}, code_hash="")
        self._results.save_figure(request, lambda: {"tex": latex.encode()}, record)
        return latex

    def show(self, draw: Callable[..., Figure], **options: object) -> None:
        """Like `figure`, for a picture that is only looked at. Its corner names the study, and nothing is saved."""
        request = self._request([draw.__name__], draw, options)
        figure, _ = self._draw(request, self._results.folder.record())
        with style.temporarily(style.REQUIRED):
            plots.stamp(figure, captions.for_study(self._results, self._results.own_score))

    def conclude(self, write: Callable[..., list[str]], **options: object) -> None:
        """Show what some tables say, as a paragraph. If one is missing or out of date, a line says so instead.

        Args:
            write: a function that returns sentences, and takes tables as for `result`. A sentence with a number that
                is NaN is left out.
            **options: values for other arguments of `write`.

        Example:
            >>> def answer(runs):
            ...     return [f"There are {runs.model.nunique()} models."]
            >>> Study().conclude(answer)
            There are 11 models.
        """
        try:
            tables = {name: self.table(name) for name in recipe.input_names(write, options)}
        except InputError as refusal:
            print(f"These sentences are left out: {refusal}", file=sys.stderr)
            return
        answers.conclude(write(**tables, **options))

    def _draw_somewhere(self, request: Request, record: dict, on_any_system: bool) -> tuple[Figure, dict, list[str]]:
        """The figure, its inputs, and a remark for its corner if it had to leave the chosen systems."""
        try:
            return *self._draw(request, record), []
        except InputError:
            if not on_any_system or "systems" not in self._results.shares_wanted("runs", record):
                raise
        with self._results.on_all_systems():
            return *self._draw(request, record), [f"on {self.focus}, for lack of data on the chosen systems"]

    def _draw(self, request: Request, record: dict) -> tuple[Figure, dict]:
        inputs = {name: self._results.read(name, record) for name in request.inputs}
        style.use()  # the reader may have chosen another font size since the study was opened
        if plt.rcParams["text.usetex"]:
            say_once("The study's figures ignore text.usetex; for a LaTeX look, set font.family and mathtext.fontset.")
        open_before = set(plt.get_fignums())
        self._making = request
        try:
            with style.temporarily(style.REQUIRED):
                figure = request.function(**inputs, **request.options)
        except InputError:
            for half_drawn in set(plt.get_fignums()) - open_before:
                plt.close(half_drawn)
            raise
        finally:
            self._making = None
        if not isinstance(figure, Figure):
            kind = type(figure).__name__
            raise InputError(f"{request.function.__name__} returns a {kind}; return the figure that it draws")
        return figure, inputs

    def table(self, name: str) -> pd.DataFrame:
        """A table of the study, to look at. One that is missing or out of date is refused, with the notebook to run."""
        self._refuse_undeclared(name)
        return self._results.read(name)

    def latents(self, system: str) -> Latents:
        """One system's latents, to look at."""
        self._refuse_undeclared("latents")
        return self._results.latents(system)

    def _request(self, names: Sequence[str], function: Callable, options: dict[str, object]) -> Request:
        self._refuse_undeclared(names[0])
        inputs = recipe.input_names(function, options)
        recipe.check_uses_no_variables(function, self)
        return Request(list(names), function, inputs, options, recipe.code_hash(function, self))

    def _refuse_undeclared(self, name: str) -> None:
        """What a result is made from must show in the arguments of its function."""
        if self._making is not None:
            raise InputError(f"{self._making.function.__name__} asks the study for {name}; take it as an argument")
        self._kernel.check()
