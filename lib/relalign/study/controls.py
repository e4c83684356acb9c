"""Controls for a forecast: the errors of two simple rivals, and warnings about recordings that are hard to judge."""

from dataclasses import replace

import numpy as np
import pandas as pd

from relalign.ablation import Ablation
from relalign.ablation.draws import Draw
from relalign.relative import Scorer
from relalign.stats import ridge_predict
from relalign.systems import Dataset, Windows, sample_windows
from relalign.training import Job

LINEAR_TRAINING_WINDOWS = 5000
TOLERATED_OUTSIDE_SHARE = 0.05


def persistence_mse(windows: Windows) -> float:
    """The error of the forecast that repeats the last observed state.

    Args:
        windows: the windows to forecast.

    Returns:
        The mean squared error over windows, steps of the horizon and channels.

    Example:
        >>> import torch
        >>> ramp = torch.arange(10.0).reshape(1, 10, 1)
        >>> persistence_mse(sample_windows(ramp, L=3, H=2))  # wrong by 1, then by 2
        2.5
    """
    last_state = windows.state[:, None]  # (N, 1, d)
    return float((windows.future - last_state).square().mean())


def linear_mse(data: Dataset, L: int, H: int, N: int = 1000) -> float:
    """The test error of a linear map from the window to the horizon, fitted by ridge regression.

    Args:
        data: its training split fits the map, and its validation split chooses the penalty.
        L: the length of a window.
        H: the length of the horizon.
        N: the number of validation windows, and of test windows.

    Returns:
        The mean squared error on the same test windows on which the models are evaluated.

    Example:
        >>> from relalign.systems.registry import load_system
        >>> linear_mse(load_system("hopf"), L=16, H=4) < 1e-3
        True
    """
    train = sample_windows(data.train, L, H, LINEAR_TRAINING_WINDOWS)
    val = sample_windows(data.val, L, H, N)
    test = sample_windows(data.test, L, H, N)
    forecast = ridge_predict((train.past, train.future), (val.past, val.future), test.past)
    return float(np.square(forecast - test.future.flatten(1).numpy()).mean())


def with_controls(ablation: Ablation) -> pd.DataFrame:
    """An ablation's runs, beside three controls that saw the same data, through the same sensor if there is one.

    Args:
        ablation: from `study.ablate` or `ra.ablate`.

    Returns:
        Its table `runs`, with the alignment of the raw window (`alignment_window`), and the errors of persistence and
        of a linear forecast (`persistence_mse`, `linear_mse`). Like the runs, they are scored against the clean data.

    Example:
        >>> import relalign as ra
        >>> ablation = ra.ablate("hopf", "esn", {"L": [4, 8]}, seeds=1, H=4, k=16, windows=100, ridge=1e-4)
        >>> with_controls(ablation).persistence_mse.nunique()  # both lengths face the same test
        1
    """
    rows = []
    for cell in ablation.cells:
        controls = {draw: _controls_on(draw, scorer, cell.jobs[0]) for draw, scorer in cell.scorers.items()}
        rows += [controls[draw] for draw in cell.draws]
    return ablation.runs.join(pd.DataFrame(rows))


def _controls_on(draw: Draw, scorer: Scorer, job: Job) -> dict[str, float]:
    """The three controls on one draw of the data, with the job's sizes of windows."""
    L, H = job.config.L, job.config.H
    train = sample_windows(draw.observed.train, L, H, LINEAR_TRAINING_WINDOWS)
    val = sample_windows(draw.observed.val, L, H, max(2, job.windows // 4))
    observed = sample_windows(draw.observed.test, L, H, job.windows)
    clean = sample_windows(draw.clean.test, L, H, job.windows)

    linear_forecast = ridge_predict((train.past, train.future), (val.past, val.future), observed.past)
    return {
        "alignment_window": scorer(observed.past),
        "persistence_mse": persistence_mse(replace(clean, past=observed.past)),
        "linear_mse": np.square(linear_forecast - clean.future.flatten(1).numpy()).mean(),
    }


def outside_share(data: Dataset) -> float:
    """The share of test states that lie outside the range of the training data, as after a drift.

    A state is outside if one of its channels passes that channel's training range by more than a tenth of the range.

    Args:
        data: the data set.

    Returns:
        A share between 0 and 1.

    Example:
        >>> from relalign.systems import make_dataset
        >>> ramp = np.arange(10.0).reshape(10, 1)
        >>> outside_share(make_dataset("drift", [ramp], [ramp], [ramp + 5], dt=1.0))
        0.5
    """
    # Short trials are padded with NaN, which is no state.
    train_states = data.train[data.train.isfinite().all(-1)]
    test_states = data.test[data.test.isfinite().all(-1)]
    low, high = train_states.aminmax(dim=0)
    distance_from_middle = (test_states - (low + high) / 2).abs()
    outside = distance_from_middle > 0.6 * (high - low)  # half the range, and a tenth more
    return float(outside.any(1).float().mean())


def caveats(runs: pd.DataFrame) -> list[str]:
    """Say for which recordings the alignments may tell little about forecasting, and why.

    Args:
        runs: the study's table `runs`. Only the rows of recordings have a value in the column `outside`.

    Returns:
        A sentence for each recording on which a model loses to a simple rival, or whose test part has drifted.

    Example:
        >>> run = {"system": "eeg", "model": "gru", "test_mse": 0.5, "persistence_mse": 0.9, "linear_mse": 0.4}
        >>> caveats(pd.DataFrame([run | {"outside": 0.0}]))
        ['eeg: 1 of 1 models lose to a linear map']
    """
    if "outside" not in runs:
        return []
    sentences = []
    for recording, recording_runs in runs[runs.outside.notna()].groupby("system", sort=False):
        reasons = _reasons_for_doubt(recording_runs)
        if reasons:
            sentences.append(f"{recording}: {'; '.join(reasons)}")
    return sentences


def _reasons_for_doubt(runs: pd.DataFrame) -> list[str]:
    """The caveats of the runs on one recording."""
    controls = runs.iloc[0]  # every run of a recording has the same controls
    model_errors = runs.groupby("model").test_mse.median()
    reasons = []
    for rival, rival_error in [("persistence", controls.persistence_mse), ("a linear map", controls.linear_mse)]:
        winners = (model_errors < rival_error).sum()
        losers = len(model_errors) - winners  # this includes a model that diverged, whose error is NaN
        if losers:
            reasons.append(f"{losers} of {len(model_errors)} models lose to {rival}")
    if controls.outside > TOLERATED_OUTSIDE_SHARE:
        reasons.append(f"{controls.outside:.0%} of the test part is outside the training range (try difference=True)")
    return reasons
