"""The yardsticks that several notebooks set beside a score or an error, and intervals over seeds."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from relalign.systems import Dataset, Windows, sample_windows

PENALTIES = 10.0 ** np.arange(-8, 2)  # of ridge regression, per sample, on z-scored inputs


def seed_interval(values: Any) -> tuple[float, float, float]:
    """The mean of one value per seed, and Student's 95% interval. A single seed leaves it unbounded."""
    values = np.asarray(values, dtype=float)
    if len(values) < 2:
        return float(values[0]) if len(values) else np.nan, -np.inf, np.inf
    mean, half = values.mean(), stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5
    return float(mean), float(mean - half), float(mean + half)


def interval_text(values: Any, log: bool = False) -> str:
    """The mean and interval of one value per seed, as text. With `log`, the values are natural logarithms."""
    ends = np.array(seed_interval(values := pd.Series(values, dtype=float).dropna()))
    small = (np.abs(ends) < 0.005) & (ends[1] * ends[2] > 0)  # a verdict must not rest on "0.00"
    texts = (f"{np.exp(v):.3g}" if log else f"{v:.1g}" if s else f"{v:z.2f}" for v, s in zip(ends, small, strict=True))
    mean, low, high = texts
    return "no value" if values.empty else f"{mean} [{low}, {high}]" if len(values) > 1 else mean


def verdict(differences: Any, above: str = "higher", below: str = "lower") -> str:
    """On which side of 0 the interval of one difference per seed lies."""
    differences = pd.Series(differences, dtype=float).dropna()
    if not differences.any():
        return "identical" if len(differences) else "no value"
    _, low, high = seed_interval(differences)
    return above if low > 0 else below if high < 0 else "undecided"


def persistence_mse(windows: Windows) -> float:
    """The error of repeating the last observed state."""
    return float((windows.future - windows.state[:, None]).square().mean())


def ridge_predict(train: tuple[Any, Any], val: tuple[Any, Any], x: Any) -> np.ndarray:
    """Fit y on x in `train`, choose the penalty on `val`, and predict for `x`. Samples are flattened.

    One decomposition serves every penalty, where scikit-learn's Ridge would solve for each anew.
    """
    X, Y, X_val, Y_val, X_new = (np.asarray(a, dtype=float).reshape(len(a), -1) for a in (*train, *val, x))
    mean, std = X.mean(0), np.where(np.ptp(X, axis=0) > 0, X.std(0), 1)
    X, X_val, X_new = ((a - mean) / std for a in (X, X_val, X_new))
    if X.shape[1] <= len(X):
        variances, axes = np.linalg.eigh(X.T @ X / len(X))
        train_at, val_at, new_at = (a @ axes for a in (X, X_val, X_new))
    else:  # the same fit, through the products of the samples, so that memory is linear in the features
        variances, train_at = np.linalg.eigh(X @ X.T / len(X))
        val_at, new_at = (a @ X.T @ train_at for a in (X_val, X_new))
    moments, centre = train_at.T @ (Y - Y.mean(0)) / len(X), Y.mean(0)
    best = min(PENALTIES, key=lambda p: np.square(val_at / (variances + p) @ moments + centre - Y_val).mean())
    return new_at / (variances + best) @ moments + centre


def linear_mse(data: Dataset, L: int, H: int, N: int = 1000) -> float:
    """The error of a linear map from the window to the horizon, on the N evaluation windows."""
    train, val = sample_windows(data.train, L, H, 5000), sample_windows(data.val, L, H, N)
    test = sample_windows(data.test, L, H, N)
    forecast = ridge_predict((train.past, train.future), (val.past, val.future), test.past)
    return float(np.square(forecast - test.future.flatten(1).numpy()).mean())


def r_squared(predicted: Any, true: Any) -> float:
    """The share of the variance of `true`, over all its columns, that a prediction explains."""
    predicted, true = (np.asarray(a, dtype=float).reshape(len(a), -1) for a in (predicted, true))
    return float(1 - np.square(predicted - true).sum() / np.square(true - true.mean(0)).sum())


def outside_share(data: Dataset) -> float:
    """The share of test states with a channel beyond its training range, by more than a tenth of that range."""
    train, test = (split[split.isfinite().all(-1)] for split in (data.train, data.test))
    low, high = train.aminmax(dim=0)
    return float(((test - (low + high) / 2).abs() > 0.6 * (high - low)).any(1).float().mean())


def caveats(runs: pd.DataFrame) -> list[str]:
    """For each recording among the final runs, why its alignments may say little about forecasting it."""
    found = []
    for system, own in runs[runs.outside.notna()].groupby("system", sort=False) if "outside" in runs else ():
        first, errors = own.iloc[0], own.groupby("model").test_mse.median()
        rivals = {"persistence": first.persistence_mse, "a linear map": first.linear_mse}
        lost = {rival: int((~(errors < error)).sum()) for rival, error in rivals.items()}
        said = [f"{n} of {len(errors)} models lose to {rival}" for rival, n in lost.items() if n]
        if first.outside > 0.05:
            said.append(f"{first.outside:.0%} of the test part is outside the training range (try difference=True)")
        found += [f"{system}: {'; '.join(said)}"] * bool(said)
    return found
