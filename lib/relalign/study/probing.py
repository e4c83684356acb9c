"""What several notebooks measure on finished runs: the windows and latents of a probe, and errors by window."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from relalign.ablation.effects import alignment_between, mean_with_partners
from relalign.grid import Run
from relalign.relative import Scorer
from relalign.systems import Dataset, Windows, in_batches, sample_windows
from relalign.training import Job


def by_system(runs: Sequence[Run]) -> list[list[Run]]:
    """Sort runs by the name of their data.

    Args:
        runs: finished runs.

    Returns:
        A list of runs for each system, in the order in which they came.

    Example:
        >>> from relalign import train
        >>> run = train("esn", "hopf", L=8, H=4, k=16, windows=100)
        >>> [len(runs) for runs in by_system([run, run])]
        [2]
    """
    systems = dict.fromkeys(run.job.data.name for run in runs)
    return [[run for run in runs if run.job.data.name == system] for system in systems]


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
    models = np.array([run.job.model for run in runs])
    converged = np.array([not run.diverged for run in runs])
    means = mean_with_partners(alignment_between(runs, scorer), models, converged, same_model=True)
    return dict(zip(runs, means.tolist(), strict=True))
