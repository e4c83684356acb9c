"""What notebooks 08 to 08d share: the study's final runs together with the chaotic pendulum's."""

import numpy as np
import pandas as pd

from relalign.study import define
from relalign.study.controls import linear_mse, persistence_mse
from relalign.study.latents import Latents
from relalign.study.search import best_choices
from relalign.study.study import Study
from relalign.systems import Dataset, sample_windows
from relalign.systems.registry import CHAOTIC, PENDULUM, load_system
from relalign.training import Job


def all_systems(study: Study) -> tuple[dict[str, Latents], pd.DataFrame, pd.DataFrame]:
    """A live study's latents by system, runs and history.

    Outside the paper profile, whose grid has it, the chaotic pendulum is added beside the regular one. Its runs are
    trained by the first notebook that asks, and come from the store after that.
    """
    runs, history, s = study.table("runs"), study.table("history"), study.settings
    latents = {system: study.latents(system) for system in runs.system.unique()}
    if PENDULUM not in latents or CHAOTIC in set(runs.system) or study.profile == "paper":
        return latents, runs, history
    added = study.train(final_jobs(study, CHAOTIC, *runs.model.unique()), "chaotic pendulum")
    data = added[0].job.data
    windows = sample_windows(data.test, s.L, s.H, s.windows)
    errors = {"persistence_mse": persistence_mse(windows), "linear_mse": linear_mse(data, s.L, s.H, s.windows)}
    runs = pd.concat([runs, pd.DataFrame([run.summary() | errors for run in added])], ignore_index=True)
    logs = [run.history.assign(system=CHAOTIC, model=run.job.model, seed=run.job.seed) for run in added]
    return latents | {CHAOTIC: Latents.of(added)}, runs, pd.concat([history, *logs], ignore_index=True)


def final_jobs(study: Study, system: str, *models: str) -> list[Job]:
    """For each seed of those models that were run. An added chaotic pendulum borrows the regular one's settings."""
    runs = study.table("runs")
    source = system if system in set(runs.system) else PENDULUM
    like = runs[(runs.system == source) & runs.model.isin(models)]
    data = study.data[system] if source == system else load_system(system, **define.options(source))
    tuned = {model: study.tuned(source, model) for model in like.model.unique()}
    if source != system and "esn" in tuned:
        tuned["esn"] = _retune_esn(study, data)
    return [study.job(data, run.model, run.seed, **tuned[run.model]) for run in like.itertuples()]


def _retune_esn(study: Study, data: Dataset) -> dict:
    """A read-out that suits regular motion can blow up in closed loop, so the sweep's candidates are tried again."""
    sweep = study.table("sweep").query("system == @PENDULUM and model == 'esn'")
    candidates = [best_choices(row, PENDULUM, "esn") for _, row in sweep.groupby("trial")]
    tried = study.train([study.job(data, "esn", 1000, **choices) for choices in candidates], "ESN candidates")
    return candidates[np.argmin([run.summary()["val_mse"] for run in tried])]
