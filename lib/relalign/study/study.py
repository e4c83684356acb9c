"""`Study`, what a notebook works with: the settings of a study, its data, its training runs and its results."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from relalign._runtime import pairs
from relalign._runtime.engine.checks import check_jobs
from relalign._runtime.engine.keys import takes_loss
from relalign._runtime.engine.options import check_search, options_read_in_search
from relalign._runtime.fingerprint import fingerprint
from relalign.errors import InputError, check_choice
from relalign.grid import Run, train
from relalign.models import FAMILIES, MODELS, OPTIONS, SEARCHES, Config
from relalign.relative import METHODS, PAPER_METHOD, Method, Scorer
from relalign.study import define, plots, provenance
from relalign.study.controls import caveats
from relalign.study.datasets import Datasets
from relalign.study.estimate import estimate
from relalign.study.latents import Latents
from relalign.study.ledger import Ledger
from relalign.study.rescore import rescore
from relalign.study.results import (
    RUNS,
    SURVEY,
    SWEEP,
    Results,
    latents_file,
    of_training,
    parse_table,
    published,
    table_bytes,
    table_file,
)
from relalign.study.search import best_choices, search_space
from relalign.study.settings import MACHINE, Settings
from relalign.systems import Dataset, window_starts
from relalign.systems.catalogue import select_flows
from relalign.toolkit.one_model import TRAINING, check_reference, choose_method, make_job
from relalign.training import LOSSES, Job


class Study:
    """With a profile, or with an `out` that holds a trained study, it is `live`: it trains, reads and writes there.

    It goes on with the settings that the folder was trained with, unless it is `fresh`, as in notebooks 01 to 03.
    Otherwise it reads the published results, and writes nothing but figures, and those only if `out` is given.
    """

    def __init__(
        self, profile: str | None = None, out: Any = None, changes: Mapping | None = None, *, fresh: bool = False
    ) -> None:
        home, place = pairs.CHECKOUT or Path(), Path(out or f"runs/{profile}")
        in_lab = Path.cwd().is_relative_to(pairs.NOTEBOOKS) and place.parts[:1] == ("runs",) and not place.exists()
        folder = Results(home / place if in_lab or not out else place)  # JupyterLab works in notebooks/
        record = folder.provenance() if profile or out else {"files": {}}
        trained = bool({SWEEP, SURVEY} & record["files"].keys()) and profile in (None, record.get("profile"))
        self.live, self.changes = bool(profile or trained), dict(changes or {})
        if not self.live and changes:
            raise InputError('the published study cannot be changed; set profile = "quick" to run your own')
        self.source = folder if self.live else published()
        self.target = folder if self.live or out else None
        self._record = {} if self.live and not (trained and not (fresh and profile)) else self.source.provenance()
        self.profile = str(profile or self._record["profile"])
        self._given = {k: v for k, v in self._record.get("parameters", {}).items() if k not in MACHINE} | self.changes
        self.changes = (self._record.get("changes", {}) if self.live else {}) | self.changes

        plugins = [self._locate(path) for path in define.names(self._given.get("plugins", ()))]
        define.load(path for path in plugins if "plugins" in (changes or ()) or Path(path).exists())
        for model, family in self._record.get("families", {}).items():
            FAMILIES.setdefault(model, family)
        self.data, self._ledger = (
            Datasets(lambda: self.settings, self._locate, defined=self.live),
            Ledger(folder, self._basis),
        )
        self._as_saved = self._defined()
        plots.use_style(self.settings.models)

    def __repr__(self) -> str:
        s, place = self.settings, f"Your study in {self.source.root}" if self.live else "The published study"
        counts = {"system": len(s.systems), "model": len(s.models), "seed": s.seeds}
        size = " x ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items())
        lines = [f"{place}: {size}, {plots.basis_label(self._shown())}"]
        shown, now = self._shown(), self._basis()
        edited = provenance.training_changes(shown, now) or provenance.scoring_changes(shown, now) or self._other_grid()
        if edited and not self.live:
            lines.append('It does not follow your edited definitions; set profile = "quick" for a study that does.')
        return "\n".join(lines)

    @property
    def settings(self) -> Settings:
        return define.resolve(self.profile, self._given)

    @property
    def method(self) -> Method:
        """How this study scores: by notebook 04's definition, or `-p method`. Published results keep theirs."""
        if not self.live and self._shown()["scoring"]["method"] == "default":
            return replace(PAPER_METHOD, reference=self._shown()["scoring"]["reference"])
        return choose_method(self.settings.method, self.settings.reference)

    @property
    def reference(self) -> str:
        """What stands for the true system, in words for an axis."""
        return self.reference_of(self.focus if self.has(RUNS) else "")

    def reference_of(self, system: str) -> str:
        runs = self.source.table("runs").query("system == @system") if system else {}
        delays = runs["delays"].iloc[0] if "delays" in runs else np.nan  # only a recording has any
        kind = self.method.delayed(int(np.nan_to_num(delays))).reference
        names = {"state": "the observed state" if delays >= 1 else "the true system", "future": "the future window"}
        return "the edited reference" if callable(kind) else names.get(kind, f"a delay embedding of {kind[6:]} states")

    def loss_name(self, job: Job) -> str:
        """What a job trains on: the study's loss, or the model's own."""
        return provenance.loss_name(self.settings) if takes_loss(job) else "mse" if job.model == "esn" else "own"

    def scorer(self, latents: Latents) -> Scorer:
        """The study's method on the windows of one system: `scorer(z1, z2)`, or `scorer(z)` for the true system."""
        return Scorer(self.method.delayed(latents.delays), latents.past, latents.future, latents.anchors)

    @property
    def focus(self) -> str:
        """The system that notebooks work through: Lorenz, or else the first one that was run."""
        systems = list(self.table("sweep").system)
        return "lorenz" if "lorenz" in systems else systems[0]

    def subset(self, systems: Any = None, models: Any = None) -> tuple[list[str], list[str]]:
        """For a costly experiment: those named, else those in `changes`, else Lorenz and a model of each family."""

        def choose(kind: str, named: Any, available: list[str], usual: list[str]) -> list[str]:
            if named is None:
                usual = [name for name in usual if name in available] or available[:1]
                return available if f"{kind}s" in self.changes else usual
            names = define.names(named)
            for name in names or [""]:
                check_choice(kind, name, available)
            return list(names)

        usual = ["mlp", "gru", "transformer", "esn", *define.current.added_models]
        return choose("system", systems, list(self.data), ["lorenz"]), choose(
            "model", models, list(self.settings.models), usual
        )

    def check(self) -> str:
        """Refuse what would fail later. Says what was read from recordings, and what the training will cost."""
        s, lines = self.settings, []
        check_reference(self.method, s)
        for model in s.models:
            check_choice("model", model, MODELS)
        if "flows" in self.changes:
            select_flows(s.flows)
        for data in self.data.values():
            counts = [len(window_starts(split, s.L + s.H)) for split in (data.train, data.val, data.test)]
            if (N := min(s.windows, counts[-1])) < max(2, s.anchors):
                raise InputError(f"{data.name} has {N} test windows for {s.anchors} anchors; choose 1 to {N} anchors")
            first = {m: {name: values[0] for name, values in self.search_space(m).items()} for m in s.models}
            check_jobs(jobs := [self.job(data, model, 0, **choices) for model, choices in first.items()])
            Run(jobs[0], {}, self.method).scorer  # noqa: B018
            lines += [data.note] if data.note else []
        self._check_options_apply(jobs)
        return "\n".join([*lines, estimate(s, jobs)])

    def _check_options_apply(self, jobs: list[Job]) -> None:
        """`jobs` holds one job of each model. A setting need not reach all of them, but it must reach one."""
        for job in jobs:
            check_search(job)
        changed = [name for name in ("layers", "solver", "loss") if vars(self.settings)[name] != vars(Settings())[name]]
        for name in changed:
            if not any(name in options_read_in_search(job) for job in jobs):
                raise InputError(f"none of this study's models reads {name}, so it would change nothing; leave it out")

    def hyperparameters(self, model: str) -> list[str]:
        """The names in a model's search space that have an effect on it. A plain GRU, for one, has no `width`."""
        space = self.search_space(model)
        first_values = {name: values[0] for name, values in space.items()}
        job = self.job(next(iter(self.data.values())), model, 0, **first_values)
        check_jobs([job])
        read = options_read_in_search(job)
        return [name for name in space if name in read]

    def search_space(self, model: str) -> dict[str, list]:
        return search_space(model, self.settings.width)

    def job(self, data: Dataset, model: str, seed: int, **choices: Any) -> Job:
        """A run under the study's settings. `choices` set fields of `Job` or `Config`, such as lr, k or L."""
        shared = {name: value for name, value in vars(self.settings).items() if name in (*OPTIONS, *TRAINING)}
        usual = {
            name: value for name, value in ({"k": Config.k} | shared).items() if name not in SEARCHES.get(model, ())
        }
        return make_job(data, model, seed, **usual | choices)

    def tuned(self, system: str, model: str) -> dict:
        """The choices of the sweep's candidate with the lowest validation error."""
        return best_choices(self.table("sweep"), system, model)

    def train(self, jobs: list[Job], label: str = "training") -> list[Run]:
        """Finished runs, in the order of the jobs. A live study stores them, and reuses what it has stored."""
        if not self.live:
            return train(jobs, label=label)
        if not define.current.edited and (
            moved := [k for k, v in self._defined().items() if self._as_saved.get(k, v) != v]
        ):
            causes = "its cell is not saved, a later cell has reassigned a name that it uses, or using it changes it"
            raise InputError(
                f"the {moved[0]} is no longer what the saved cells define: {causes}; mend that, and run all"
            )
        machine, start = (
            {name: getattr(self.settings, name) for name in MACHINE},
            time.monotonic() - time.process_time(),
        )
        runs = train(jobs, self.source.root / "store", label=label, method=self.method, **machine)
        self._ledger.waited += time.monotonic() - time.process_time() - start
        return runs

    def table(self, name: str) -> pd.DataFrame:
        """A table of this study. One that is missing or out of date is refused, with the notebook to run."""
        table = parse_table(self._read(table_file(name)))
        table.attrs["file"] = table_file(name)
        return table

    def has(self, file: str) -> bool:
        """Whether the study holds a file, such as "tables/claims.csv". One of format 1 lacks some."""
        return file in self.source.provenance()["files"] and self.source.path(file).exists()

    def save_table(self, name: str, table: pd.DataFrame, whole: bool = False) -> None:
        """`whole` marks a table whose rows depend on other systems, so that a merge does not join it."""
        if self.live:
            self._write(table_file(name), table_bytes(table.assign(profile=self.profile)), whole)

    def latents(self, system: str) -> Latents:
        return Latents.from_bytes(self._read(latents_file(system)))

    def save_latents(self, system: str, latents: Latents) -> None:
        if self.live:
            self._write(latents_file(system), latents.to_bytes())

    def save_figure(self, figure: Any, name: str, table: pd.DataFrame | None, note: str = "") -> None:
        """Say in the figure's corner what `table` was made from, and write a PNG and a PDF."""
        if self.live:
            self._ledger.check_figure()
        warned = caveats(self.source.table("runs")) if table is not None and "seed" in table and self.has(RUNS) else []
        plots.stamp(figure, table, self._shown(table), note, warned)
        if self.target:
            for suffix, content in plots.render(figure).items():
                self._write(f"figures/{name}.{suffix}", content)

    def _shown(self, table: pd.DataFrame | None = None) -> dict:
        """The basis of a table as it was recorded; otherwise that of the study."""
        record, file = self.source.provenance(), table.attrs.get("file") if table is not None else None
        entry = record["files"].get(file or (None if self.live else SWEEP))
        return record["bases"][entry["basis"]] if entry else self._basis()

    def _defined(self) -> dict[str, str]:
        """What other notebooks will get from the definition cells, and so what this one must train with."""
        found = {"loss": LOSSES["default"], "method": METHODS["default"], "search space": define.current.search}
        models = {f"model {name}": MODELS[name] for name in define.current.models + define.current.added_models}
        return {name: fingerprint(value, through_lib=False) for name, value in (found | models).items()}

    def _basis(self) -> dict:
        return provenance.make_basis(self.profile, self.settings, self._locate)

    def _locate(self, path: str) -> str:
        """A relative path in a record may be relative to another working folder."""
        return path if Path(path).exists() else self._record.get("paths", {}).get(path, path)

    def _describe(self) -> dict:
        return provenance.study_record(self.profile, self.changes, self.settings)

    def _other_grid(self) -> str:
        """A system or model that the definition cells have gained or lost since the training."""
        for kind in sorted({"systems", "models"} - self.changes.keys() - self._record.get("changes", {}).keys()):
            defined = getattr(define.resolve(self.profile, {"device": "cpu"}), kind)
            if new := sorted(set(defined) ^ set(self._record.get("parameters", {}).get(kind, defined))):
                return f"{kind} ({new[0]})"
        return ""

    def _read(self, file: str) -> bytes:
        if not self.live:
            return self.source.read(file)
        if "definitions" in self._record and (other := self._other_grid()):
            raise InputError(f"{self.source.root} was trained with other {other}; run notebook 03 again")
        if of_training(file) and self._ledger.stale_scores(file):
            check_reference(self.method, self.settings)
            rescore(self.source, self.method, self._basis(), self._describe())
        return self._ledger.read(file)

    def _write(self, file: str, content: bytes, whole: bool = False) -> None:
        if self.live:
            self._ledger.write(
                file, content, lambda: self._describe() | provenance.machine_record(self.settings), whole
            )
        elif self.target:
            with self.target.editing() as record:
                self.target.write(record, file, content, published=self._record.get("commit"))
