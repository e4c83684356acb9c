"""Training a list of jobs: reuse what is stored, run the rest, and save progress as it comes."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor
from tqdm import tqdm

from relalign.engine import store
from relalign.engine.workers import connect, count_devices, train_all
from relalign.models import build
from relalign.training import HISTORY, Job, State, best_epoch, part


class TimeLimit(Exception):
    """Training stopped at the time limit, with its progress saved."""


@dataclass(frozen=True, eq=False)
class Run:
    """A finished job. Its latents, errors and model are those of the epoch with the best validation error."""

    job: Job
    state: State

    @property
    def history(self) -> pd.DataFrame:
        """One row per epoch, from the untrained epoch 0 on."""
        return pd.DataFrame(self.state["history"].numpy(), columns=HISTORY).reset_index(names="epoch")

    @property
    def latents(self) -> Tensor:  # (N, k), on the evaluation windows
        return self.state["latents"]

    @property
    def untrained(self) -> Tensor:  # the same before training
        return self.state["untrained"]

    def model(self) -> Any:
        model = build(self.job.model, self.job.builder, self.job.config, self.job.seed)
        model.load_state_dict(part(self.state, "best."))
        return model.eval()

    def summary(self) -> dict:
        """A run has diverged if its error became NaN or infinite, or never fell below the untrained one."""
        history, job = self.state["history"].tolist(), self.job
        best = best_epoch(history)
        return {
            "system": job.data.name,
            "model": job.model,
            "seed": job.seed,
            "epochs": len(history) - 1,
            "best_epoch": best,
            **dict(zip(HISTORY[1:], history[best][1:], strict=True)),
            "alignment_untrained": history[0][-1],
            "diverged": best == 0 or not math.isfinite(history[-1][1]),
        }


def train(
    jobs: list[Job],
    folder: Path | None = None,
    *,
    device: str = "cpu",
    workers: int = 1,
    scheduler: str = "",
    checkpoint_seconds: float = 15,
    label: str = "training",
) -> list[Run]:
    """One run per job, in order. Runs are kept in `folder`, if given. `workers=0` uses every core or GPU."""
    keys = store.job_keys(jobs, device)
    by_key = dict(zip(keys, jobs, strict=True))
    stored = {key: store.load(folder, key) if folder else None for key in by_key}
    done = {key: state for key, state in stored.items() if state is not None and state["done"]}
    work = {key: (by_key[key], state) for key, state in stored.items() if key not in done}
    available = count_devices(device)
    workers = min(workers or available, available) if device == "cuda" else workers or available
    deadline = float(os.environ.get("RELALIGN_DEADLINE", "inf"))  # set by --time-limit

    def slice_length() -> float:
        return max(0, min(checkpoint_seconds, deadline - time.time()))

    if work and slice_length():
        layout = "{desc}: {n}/{total} runs |{bar:25}| {elapsed} spent, {remaining} left"
        with (
            connect(device, min(workers, len(work)), scheduler) as client,
            tqdm(
                desc=label,
                total=len(by_key),
                initial=len(done),
                bar_format=layout,
                smoothing=0,
                mininterval=2,
            ) as bar,
        ):
            for key, state in train_all(work, client, device, slice_length):
                if folder:
                    store.save(folder, key, by_key[key], state)
                if state["done"]:
                    done[key] = state
                    bar.update()
    if len(done) < len(by_key):
        raise TimeLimit(f"{label}: {len(done)} of {len(by_key)} runs are finished")
    return [Run(job, done[key]) for key, job in zip(keys, jobs, strict=True)]
