"""What a notebook works with: the settings of a study, its data, its training runs and its results."""

from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from relalign.data import Dataset
from relalign.engine.grid import Run, train
from relalign.errors import InputError, check_choice
from relalign.models import Config
from relalign.study import plots
from relalign.study.inputs import checked_data, load_plugins
from relalign.study.results import CHECKOUT, Latents, Results, published
from relalign.study.settings import MACHINE, resolve
from relalign.training import Job

TUNED = {
    "width": int,
    "k": int,
    "dropout": float,
    "lr": float,
    "radius": float,
    "leak": float,
    "ridge": float,
}


class Study:
    """With a profile, a study is `live`: it trains, and reads and writes under `out`.

    Without one it reads the published results, and writes nothing but figures, and those only if `out` is given.
    """

    def __init__(self, profile: str | None = None, out: str | None = None, changes: Mapping | None = None) -> None:
        self.live, self.changes = profile is not None, dict(changes or {})
        if profile is None:
            if changes:
                raise InputError('the published study cannot be changed; set profile = "quick" to run your own')
            self.source, self.target = published(), Results(Path(out)) if out else None
            record = self.source.provenance()
            profile = str(record.get("profile", "quick"))
            changes = {k: v for k, v in record.get("parameters", {}).items() if k not in MACHINE}
        else:
            self.source = self.target = Results(Path(out or (CHECKOUT or Path()) / "runs" / profile))
        self.profile, self.settings = profile, resolve(profile, changes or {})
        if self.live:
            load_plugins(self.settings.plugins)
        plots.use_style()

    @cached_property
    def data(self) -> dict[str, Dataset]:
        """The study's data sets by name."""
        return checked_data(self.settings)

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
            names = [name.strip() for name in (named.split(",") if isinstance(named, str) else named)]
            for name in names or [""]:
                check_choice(kind, name, available)
            return list(dict.fromkeys(names))

        return (
            choose("system", systems, list(self.data), ["lorenz"]),
            choose("model", models, list(self.settings.models), ["mlp", "gru", "transformer", "esn"]),
        )

    def job(self, data: Dataset, model: str, seed: int, **choices: Any) -> Job:
        """A run under the study's settings. `choices` set fields of `Job` or `Config`, such as lr, k or L."""
        sizes, training = ({f.name for f in fields(kind)} for kind in (Config, Job))
        values = {k: v for k, v in vars(self.settings).items() if k in sizes | training} | choices
        config = Config(data.d, **{name: values.pop(name) for name in sizes & values.keys()})
        return Job(data, model, config, seed, **values)

    def tuned(self, system: str, model: str) -> dict:
        """The choices of the sweep's trial with the lowest validation error."""
        sweep = self.table("sweep")
        trials = sweep[(sweep.system == system) & (sweep.model == model)]
        if trials.empty:
            raise InputError(f"the sweep has no {model} on {system}; run notebook 03 with them first")
        best = trials.sort_values(["diverged", "val_mse", "trial"]).iloc[0]
        return {name: kind(best[name]) for name, kind in TUNED.items() if pd.notna(best.get(name))}

    def train(self, jobs: list[Job], label: str = "training") -> list[Run]:
        """Finished runs, in the order of the jobs. A live study stores them, and reuses what it has stored."""
        if not self.live:
            return train(jobs, label=label)
        machine = {name: getattr(self.settings, name) for name in MACHINE}
        return train(jobs, self.source.root / "store", label=label, **machine)

    def table(self, name: str) -> pd.DataFrame:
        return self.source.table(name)

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        if self.live:
            self.source.save_table(name, table.assign(profile=self.profile))

    def latents(self, system: str) -> Latents:
        return self.source.latents(system)

    def save_latents(self, system: str, latents: Latents) -> None:
        if self.live:
            self.source.save_latents(system, latents)

    def save_figure(self, figure: Any, name: str, table: pd.DataFrame | None, note: str = "") -> None:
        """Name the profile and the seed count of `table` in the figure's corner, and write a PNG and a PDF."""
        runs = self.table("runs") if self.source.path("tables", "runs.csv").exists() else None
        plots.drop_crowded_ticks(figure)
        plots.stamp(figure, pd.DataFrame() if table is None else table, runs, note)
        if self.target:
            self.target.save_figure(name, figure)
