"""Training the study's models on variants of its data, such as noisy ones, and scoring those runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from relalign.grid import Run
from relalign.relative import Scorer
from relalign.stats import ridge_predict
from relalign.study.controls import LINEAR_TRAINING_WINDOWS, persistence_mse
from relalign.study.search import best_choices
from relalign.study.study import Study
from relalign.systems import Dataset, Windows, in_batches, sample_windows
from relalign.training import Job

# Training


def with_splits(data: Dataset, change: Callable[[Tensor], Tensor]) -> Dataset:
    """A variant of a data set, in which one function has changed the training, validation and test trajectories.

    Args:
        data: the original.
        change: takes and returns the z-scored (n, T, d) trajectories of one split.

    Returns:
        The variant. It keeps the name and the scaling of the original.

    Example:
        >>> from relalign import load_system
        >>> with_splits(load_system("hopf"), lambda x: x[:, :40]).test.shape[1]
        40
    """
    return replace(data, train=change(data.train), val=change(data.val), test=change(data.test))


def train_tuned(
    study: Study, sweep: pd.DataFrame, cases: Sequence[tuple[Dataset, int]], models: Sequence[str], label: str
) -> list[list[Run]]:
    """Train every model and seed on each case, with the hyperparameters that were tuned on the original system.

    A case that equals the main study's is not trained again, since its runs are in the study's store.

    Args:
        study: gives the number of seeds and the other settings.
        sweep: the study's table of that name.
        cases: each is a data set that bears the name of one of the study's systems, and a window length L.
        models: their names.
        label: for the progress bar.

    Returns:
        For each case, its runs in the order of the models and then of the seeds.

    Example:
        >>> study = Study(changes={"seeds": 1})
        >>> [[run]] = train_tuned(study, study.table("sweep"), [(study.data["hopf"], 4)], ["esn"], "short windows")
        >>> run.job.config.L
        4
    """
    jobs = []
    for data, L in cases:
        for model in models:
            choices = best_choices(sweep, data.name, model)
            jobs += [study.job(data, model, seed, L=L, **choices) for seed in range(study.settings.seeds)]
    runs = study.train(jobs, label)  # all at once, so that every worker stays busy

    per_case = len(models) * study.settings.seeds
    return [runs[i * per_case : (i + 1) * per_case] for i in range(len(cases))]


# Scoring


def probe_windows(data: Dataset, job: Job) -> list[Windows]:
    """The windows on which a probe is fitted, its penalty is chosen, and it is scored.

    Args:
        data: the job's data, or a variant of it with trajectories of the same lengths.
        job: gives the shape and the number of the windows.

    Returns:
        Training, validation and test windows. The last are those on which the job is evaluated.

    Example:
        >>> from relalign import load_system, train
        >>> job = train("esn", load_system("hopf"), L=8, H=4, k=16, windows=100).job
        >>> [len(windows.past) for windows in probe_windows(job.data, job)]
        [100, 25, 100]
    """
    L, H = job.config.L, job.config.H
    return [
        sample_windows(data.train, L, H, job.windows),
        sample_windows(data.val, L, H, max(2, job.windows // 4)),
        sample_windows(data.test, L, H, job.windows),
    ]


def probe_latents(encode: Callable[[Tensor], Tensor], windows: Sequence[Windows], test_latents: Tensor) -> list[Tensor]:
    """An encoder's latents of the three sets of `probe_windows`.

    Args:
        encode: maps (B, L, d) to (B, k).
        windows: training, validation and test windows.
        test_latents: (N, k), which the run has kept. Using these gives exactly the scores of the main study.

    Returns:
        The training, validation and test latents.

    Example:
        >>> from relalign import load_system, train
        >>> run = train("esn", load_system("hopf"), L=8, H=4, k=16, windows=100)
        >>> windows = probe_windows(run.job.data, run.job)
        >>> [tuple(z.shape) for z in probe_latents(run.model().encode, windows, run.latents)]
        [(100, 16), (25, 16), (100, 16)]
    """
    train, val, _ = windows
    return [in_batches(encode, train.past).float(), in_batches(encode, val.past).float(), test_latents]


def identify(run: Run) -> dict[str, object]:
    """The columns with which a run's row begins.

    Args:
        run: a finished run.

    Returns:
        Its system, model and seed, and whether it diverged.

    Example:
        >>> from relalign import load_system, train
        >>> identify(train("esn", load_system("hopf"), L=8, H=4, k=16, windows=100))
        {'system': 'hopf', 'model': 'esn', 'seed': 0, 'diverged': False}
    """
    return {"system": run.job.data.name, "model": run.job.model, "seed": run.job.seed, "diverged": run.diverged}


def squared_errors(run: Run, past: Tensor, future: Tensor) -> np.ndarray:
    """The squared error of a run's forecasts, averaged over the horizon.

    Args:
        run: a finished run.
        past: (N, L, d) windows to forecast from.
        future: (N, H, d) targets.

    Returns:
        (N, d): an error for each window and channel.

    Example:
        >>> from relalign import load_system, train
        >>> run = train("esn", load_system("hopf"), L=8, H=4, k=16, windows=100)
        >>> *_, test = probe_windows(run.job.data, run.job)
        >>> squared_errors(run, test.past, test.future).shape
        (100, 2)
    """
    forecast = in_batches(run.model(), past)
    return (forecast - future).square().mean(1).double().numpy()


def alignment_between_seeds(runs: Sequence[Run], scorer: Scorer) -> dict[Run, float]:
    """Each run's mean alignment with the other seeds of its model.

    Args:
        runs: runs that share their evaluation windows.
        scorer: the method on those windows.

    Returns:
        The mean by run. It is NaN for a run that diverged, or whose model has no other seed that did not.

    Example:
        >>> from relalign import load_system, train
        >>> hopf = load_system("hopf")
        >>> first, second = [train("esn", hopf, seed=seed, L=8, H=4, k=16, windows=100) for seed in (0, 1)]
        >>> means = alignment_between_seeds([first, second], first.scorer)
        >>> abs(means[first] - first.scorer(first.latents, second.latents)) < 1e-9
        True
    """
    converged = [run for run in runs if not run.diverged]
    scores = scorer.matrix(run.latents for run in converged)
    means = dict.fromkeys(runs, np.nan)
    for i, run in enumerate(converged):
        other_seeds = [j for j, other in enumerate(converged) if j != i and other.job.model == run.job.model]
        if other_seeds:
            means[run] = float(scores[i, other_seeds].mean())
    return means


def score_runs(runs: Sequence[Run], clean: Dataset) -> pd.DataFrame:
    """Score runs that saw a variant of some data against the original, beside controls that saw the same variant.

    Args:
        runs: runs that share their data and their windows.
        clean: the original, whose states are the targets of the forecasts and the reference of the alignment.

    Returns:
        A row for each run, with its `test_mse` and its alignment: with the reference (`alignment_true`), the same
        before training (`alignment_untrained`), and with its other seeds (`alignment_seeds`). The controls are the
        same in every row: the raw window's `alignment_window`, `persistence_mse` and `linear_mse`.

    Example:
        >>> from relalign import load_system, train
        >>> run = train("esn", load_system("hopf"), L=8, H=4, k=16, windows=100)
        >>> [row] = score_runs([run], clean=run.job.data).itertuples()
        >>> abs(row.alignment_true - run.summary()["alignment_true"]) < 1e-6  # the variant is the original
        True
    """
    job = runs[0].job
    L, H = job.config.L, job.config.H
    _, val, observed = probe_windows(job.data, job)
    truth = sample_windows(clean.test, L, H, job.windows)
    method = runs[0].method.delayed(min(clean.delays, L))
    scorer = Scorer(method, truth.past, truth.future, job.anchors)

    train = sample_windows(job.data.train, L, H, LINEAR_TRAINING_WINDOWS)
    linear_forecast = ridge_predict((train.past, train.future), (val.past, val.future), observed.past)
    controls = {
        "alignment_window": scorer(observed.past),
        "persistence_mse": persistence_mse(replace(truth, past=observed.past)),
        "linear_mse": np.square(linear_forecast - truth.future.flatten(1).numpy()).mean(),
    }

    between_seeds = alignment_between_seeds(runs, scorer)
    rows = []
    for run in runs:
        if job.data is clean:
            test_mse = run.summary()["test_mse"]
        else:  # the run's own test error is against the variant's targets
            test_mse = squared_errors(run, observed.past, truth.future).mean()
        scores = {
            "test_mse": test_mse,
            "alignment_true": scorer(run.latents),
            "alignment_untrained": scorer(run.untrained),
            "alignment_seeds": between_seeds[run],
        }
        rows.append(identify(run) | scores | controls)
    return pd.DataFrame(rows)
