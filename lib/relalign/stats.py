"""The statistics that the notebooks share: an interval, a whitening and a ridge regression.

Shapes: N samples, k features, d targets.
"""

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy.special import stdtrit
from torch import Tensor

from relalign.relative import zscore

Samples = Tensor | np.ndarray  # a row for each sample

PENALTIES = 10.0 ** np.arange(-8, 2)  # the ridge penalties to choose from, for z-scored inputs


# Intervals


def half_width(standard_error: float, df: float, level: float = 0.95) -> float:
    """Half the width of Student's two-sided confidence interval.

    Args:
        standard_error: that of the estimate.
        df: the degrees of freedom of the standard error.
        level: the probability that the interval covers the true value.

    Returns:
        The standard error times the quantile of Student's t. It is infinite if the standard error is unknown (NaN)
        or has no degrees of freedom, as with a single seed.

    Example:
        >>> round(half_width(1.0, df=4), 3)
        2.776
    """
    width = float(stdtrit(df, (1 + level) / 2) * standard_error)
    return np.inf if np.isnan(width) else width


def mean_interval(values: ArrayLike, level: float = 0.95, tests: int = 1) -> tuple[float, float, float]:
    """The mean of independent values, such as one for each seed, with Student's confidence interval.

    Args:
        values: those that are NaN or infinite are left out.
        level: the probability that the interval covers the true mean.
        tests: how many intervals are read together. Each is widened by Bonferroni's correction, so that all of them
            cover their means with at least the probability `level`.

    Returns:
        The mean, the lower limit and the upper limit. One value gives infinite limits, and none gives NaN.

    Example:
        >>> [round(number, 2) for number in mean_interval([1.0, 2.0, 3.0])]
        [2.0, -0.48, 4.48]
    """
    sample = pd.Series(values, dtype=float)
    sample = sample[np.isfinite(sample)]
    corrected_level = 1 - (1 - level) / tests
    mean = float(sample.mean())
    margin = half_width(sample.sem(), len(sample) - 1, corrected_level)
    return mean, mean - margin, mean + margin


def interval_text(values: ArrayLike, log: bool = False) -> str:
    """The mean of one value per seed and its 95% interval, as text.

    Args:
        values: those that are NaN are left out.
        log: whether the values are natural logarithms. The text then shows the geometric mean of the originals.

    Returns:
        "mean [low, high]". One value, or a mean that is not finite, has no interval. No values give "no value".

    Example:
        >>> interval_text([1.0, 2.0, 3.0])
        '2.00 [-0.48, 4.48]'
    """
    sample = pd.Series(values, dtype=float).dropna()
    if sample.empty:
        return "no value"
    mean, low, high = mean_interval(sample)
    excludes_zero = low > 0 or high < 0

    def as_text(number: float) -> str:
        if log:
            return f"{np.exp(number):.3g}"
        if excludes_zero and abs(number) < 0.005:  # a verdict must not rest on a limit that reads "0.00"
            return f"{number:.1g}"
        return f"{number:z.2f}"

    if len(sample) == 1 or np.isinf(sample).any():
        return as_text(sum(sample) / len(sample))
    return f"{as_text(mean)} [{as_text(low)}, {as_text(high)}]"


def verdict(differences: ArrayLike, above: str = "higher", below: str = "lower") -> str:
    """Say on which side of 0 the 95% interval of a paired difference lies.

    Args:
        differences: one for each seed. Those that are NaN are left out.
        above: what to say if the whole interval is above 0.
        below: what to say if the whole interval is below 0.

    Returns:
        `above`, `below` or "undecided"; "identical" if every difference is 0, and "no value" if there is none.

    Example:
        >>> verdict([0.9, 1.0, 1.1]), verdict([-1.0, 0.5, 2.0])
        ('higher', 'undecided')
    """
    sample = pd.Series(differences, dtype=float).dropna()
    if sample.empty:
        return "no value"
    if (sample == 0).all():
        return "identical"
    if np.isinf(sample).any():  # leaving such a seed out could reverse the verdict
        return "undecided"
    _, low, high = mean_interval(sample)
    if low > 0:
        return above
    if high < 0:
        return below
    return "undecided"


# Whitening


def whiten(z: Tensor, tolerance: float = 1e-6) -> Tensor:
    """Give a space uncorrelated features of variance 1. This undoes any invertible linear map, up to a rotation.

    Args:
        z: (N, k) samples.
        tolerance: a direction is dropped if its standard deviation is below this share of the largest. The default
            drops what float32's rounding leaves in an otherwise empty direction.

    Returns:
        (N, rank): the principal components of the z-scored samples. A constant space gives one column of zeros.

    Example:
        >>> z = torch.tensor([[1.0, 2, 3], [2, 1, 3], [4, 4, 8], [0, 3, 3]]).double()  # column 3 is 1 plus 2
        >>> white = whiten(z)
        >>> torch.allclose(white.T @ white / len(z), torch.eye(2).double())
        True
    """
    components, singular_values, _ = torch.linalg.svd(zscore(z), full_matrices=False)
    rank = int((singular_values > tolerance * singular_values[0]).sum())
    if rank == 0:
        return z.new_zeros(len(z), 1)
    return components[:, :rank] * len(z) ** 0.5


def soft_whiten(z: Tensor, epsilon: float = 0.1) -> Tensor:
    """Whiten inside a loss: map the z-scored samples by (covariance + epsilon I)^(-1/2), up to a rotation.

    `whiten` has no stable gradient, and a batch has too few rows to whiten every direction. Here the directions whose
    variance is below `epsilon` stay faint instead of being dropped.

    Args:
        z: (N, k) samples.
        epsilon: what is added to the variance of every direction.

    Returns:
        (N, k), with a gradient.

    Example:
        >>> z = torch.tensor([[1.0], [-1.0]])
        >>> soft_whiten(z, epsilon=3.0).flatten()  # divided by the root of 1 + 3
        tensor([ 0.5000, -0.5000])
    """
    z = (z - z.mean(0)) / (z.var(0, correction=0) + 1e-12).sqrt()
    covariance = z.T @ z / len(z) + epsilon * torch.eye(z.shape[1], device=z.device)
    root, _ = torch.linalg.cholesky_ex(covariance)  # unlike cholesky, this does not wait for a GPU to report errors
    return torch.linalg.solve_triangular(root, z.T, upper=False).T


# Ridge regression


class Ridge:
    """Ridge regression: the W and b that minimise  mean ||x W + b - y||^2 + penalty ||W||^2,  in float64.

    Along the principal axes of x the solution is a division by (variance + penalty). So the inputs are decomposed
    once, and every penalty is then cheap to try.

    Args:
        x: (N, ...) inputs. Each sample is flattened to k features.
        y: (N, ...) targets. Each sample is flattened to d values.

    Example:
        >>> x = torch.tensor([[0.0], [1.0], [2.0]])
        >>> Ridge(x, 2 * x + 1).predict(torch.tensor([[10.0]]), penalty=1e-12)
        tensor([[21.0000]], dtype=torch.float64)
    """

    def __init__(self, x: Samples, y: Samples) -> None:
        x, y = _as_rows(x), _as_rows(y)
        N, k = x.shape
        self.x_mean = x.mean(0)
        self.y_mean = y.mean(0)
        x = x - self.x_mean
        y = y - self.y_mean

        # Either way, W = axes @ (moments / (variances + penalty)).
        if k <= N:
            self.variances, self.axes = torch.linalg.eigh(x.T @ x / N)
            self.moments = (x @ self.axes).T @ y / N
        else:  # decompose the (N, N) products of the samples, since the (k, k) covariance may not fit in memory
            self.variances, sample_axes = torch.linalg.eigh(x @ x.T / N)
            self.axes = x.T @ sample_axes
            self.moments = sample_axes.T @ y / N

    def weights(self, penalty: float) -> Tensor:
        """The (k, d) matrix W."""
        return self.axes / (self.variances + penalty) @ self.moments

    def bias(self, penalty: float) -> Tensor:
        """The (d,) vector b."""
        return self.y_mean - self.x_mean @ self.weights(penalty)

    def predict(self, x: Samples, penalty: float) -> Tensor:
        """The (n, d) predictions for n new inputs."""
        return self._predict_from(self._coordinates(x), penalty)

    def best_penalty(self, x: Samples, y: Samples) -> float:
        """Of `PENALTIES`, the one with the least squared error on these validation samples."""
        coordinates = self._coordinates(x)
        y = _as_rows(y)
        errors = {penalty: (self._predict_from(coordinates, penalty) - y).square().mean() for penalty in PENALTIES}
        return float(min(errors, key=lambda penalty: float(errors[penalty])))

    def _coordinates(self, x: Samples) -> Tensor:
        """New inputs along the principal axes."""
        return (_as_rows(x) - self.x_mean) @ self.axes

    def _predict_from(self, coordinates: Tensor, penalty: float) -> Tensor:
        """Predict without forming W, which is huge for long windows of many channels."""
        return coordinates / (self.variances + penalty) @ self.moments + self.y_mean


def ridge_predict(train: tuple[Samples, Samples], val: tuple[Samples, Samples], x: Samples) -> np.ndarray:
    """Fit a ridge regression on z-scored inputs, choose its penalty on validation data, and predict.

    Args:
        train: the inputs and the targets to fit. Each sample is flattened.
        val: the inputs and the targets that choose the penalty.
        x: n new inputs.

    Returns:
        The (n, d) predictions.

    Example:
        >>> x = np.arange(10.0)
        >>> ridge_predict((x, 3 * x), (x + 0.5, 3 * x + 1.5), np.array([20.0])).round(3)
        array([[60.]])
    """
    x_train, y_train = train
    x_val, y_val = val
    x_train = _as_rows(x_train)
    varies = (x_train != x_train[0]).any(0)
    scale = torch.where(varies, x_train.std(0, correction=0), 1)

    ridge = Ridge(x_train / scale, y_train)
    penalty = ridge.best_penalty(_as_rows(x_val) / scale, y_val)
    return ridge.predict(_as_rows(x) / scale, penalty).numpy()


def probe(z: Samples, target: Samples, trial: ArrayLike, penalty: float = 1e-4) -> float:
    """How well a linear map reads a target from latents: the R² of a ridge regression, cross-validated in five folds.

    Neighbouring samples of a trajectory are nearly equal, so a fold holds whole trajectories. With fewer than five
    trajectories, a fold is a stretch of consecutive rows.

    Args:
        z: (N, k) latents, which are z-scored.
        target: (N, d) values to read from them.
        trial: (N,) the trajectory of each row.
        penalty: that of the ridge regression.

    Returns:
        1 for a perfect read-out, and about 0 or less for a useless one. Latents that are not finite give NaN.

    Example:
        >>> state = np.random.default_rng(0).normal(size=(100, 2))
        >>> latents = state @ np.array([[1.0, 2.0], [0.0, 1.0]])
        >>> round(probe(latents, state, trial=np.arange(100) // 10), 3)
        1.0
    """
    z, target = zscore(_as_rows(z)), _as_rows(target)
    if not z.isfinite().all():
        return np.nan

    trials, trial_numbers = np.unique(np.asarray(trial), return_inverse=True)
    stretch_numbers = 5 * np.arange(len(z)) // len(z)
    folds = trial_numbers % 5 if len(trials) >= 5 else stretch_numbers

    predicted = torch.empty_like(target)
    for fold in np.unique(folds):
        held_out = torch.from_numpy(folds == fold)
        ridge = Ridge(z[~held_out], target[~held_out])
        predicted[held_out] = ridge.predict(z[held_out], penalty)
    return r_squared(predicted, target)


def r_squared(predicted: Samples, true: Samples) -> float:
    """The share of the variance of some targets, summed over their columns, that a prediction explains.

    Args:
        predicted: (N, ...) predictions.
        true: (N, ...) targets.

    Returns:
        1 for a perfect prediction, 0 for predicting the mean, and less for a worse one.

    Example:
        >>> r_squared(np.array([0.0, 1.0, 1.0]), np.array([0.0, 1.0, 2.0]))
        0.5
    """
    predicted, true = _as_rows(predicted), _as_rows(true)
    unexplained = (predicted - true).square().sum()
    total = (true - true.mean(0)).square().sum()
    return float(1 - unexplained / total)


def _as_rows(samples: Samples) -> Tensor:
    """(N, ...) -> (N, k) in float64."""
    if not isinstance(samples, Tensor):
        samples = torch.from_numpy(np.array(samples, dtype=float, order="C"))
    return samples.detach().double().reshape(len(samples), -1)
