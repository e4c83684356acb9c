"""The measurements: each says what is read from a model, as a row of numbers for each of N windows.

A model's latent can be stretched or bent, and the next layer can undo that, without any change to a forecast. The
measurements differ in how much of such a change they see:

    latent        z = encode(past), as in the paper               sees all of it
    pullback      z, in the metric that the decoder gives it      ignores an invertible linear map of z
    sensitivity   the gradient of the forecast to the window      ignores any invertible map of z
    forecast      the forecast itself                             ignores any invertible map of z

`MEASUREMENTS` is the one list of them, and `add_measurement` adds one of your own.

Shapes: N windows of L past and H future steps, d channels, k latent features. Windows are z-scored, as models see them.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from relalign._runtime.relative_checks import as_measured, as_windows
from relalign._runtime.seeds import seeded
from relalign.errors import InputError, blame, check_choice, check_new_name
from relalign.models.base import Model
from relalign.systems import in_batches

Measurement = Callable[[Model, Tensor], Tensor | np.ndarray]  # a model and (N, L, d) windows -> (N, k)

BATCH = 128  # windows whose gradients are taken in one pass
JACOBIAN_ROWS = 8  # that each window adds to the decoder's metric


def latent(model: Model, past: Tensor) -> Tensor:
    """The paper's measurement: what the encoder makes of each window.

    Args:
        model: has a method `encode`.
        past: (N, L, d) windows.

    Returns:
        (N, k).

    Example:
        >>> from relalign.models import make_model
        >>> latent(make_model("mlp", d=3, L=8, H=4, k=5), torch.zeros(10, 8, 3)).shape
        torch.Size([10, 5])
    """
    return in_batches(model.encode, past)


def pullback(model: Model, past: Tensor, around: Tensor | None = None) -> Tensor:
    """The centred latent, in coordinates where a step is as long as the change that it makes to the forecast.

        pullback = (z - mean z) G^(1/2),   where G is `decoder_metric`

    Replacing z by z A, and the decoder by one that undoes A, only rotates the result. A direction that the decoder
    ignores has no length. Compare Yu et al. (2025), "Relative Geodesic Representations".

    Args:
        model: has the methods `encode` and `decode`.
        past: (N, L, d) windows.
        around: the windows over which the mean and G are taken, if not `past` itself.

    Returns:
        (N, k). It is NaN if G is not finite, as for a model that has diverged.

    Example:
        The forecast is three times the first feature, and ignores the second.

        >>> from types import SimpleNamespace
        >>> model = SimpleNamespace(encode=lambda past: past[:, -1], decode=lambda z: 3 * z[:, None, :1])
        >>> pullback(model, torch.tensor([[[1.0, 7]], [[3.0, 9]]])).abs().round().tolist()
        [[3.0, 0.0], [3.0, 0.0]]
    """
    if not hasattr(model, "decode"):
        raise InputError("the pullback needs the model's method decode; add that, or choose another measurement")
    z = latent(model, past)
    z_around = z if around is None else latent(model, around)

    G = decoder_metric(model, z_around)
    if not G.isfinite().all():
        return torch.full_like(z, torch.nan)
    eigenvalues, axes = torch.linalg.eigh(G)
    root = axes * eigenvalues.clamp(min=0).sqrt() @ axes.T  # rounding can make an eigenvalue of 0 negative
    centred = z.double() - z_around.double().mean(0)
    return (centred @ root).to(z.dtype)


@torch.enable_grad()
def decoder_metric(model: Model, z: Tensor, rows: int = JACOBIAN_ROWS) -> Tensor:
    """G = mean J^T J, where J is the (H d, k) Jacobian of the decoder at a latent.

    J^T J is a sum over the rows of J, and each row costs a backward pass. So each latent gives only a few of its rows,
    and successive latents take the H d rows in turn. That is an estimate of G, but its invariance is exact.

    Args:
        model: has a method `decode`.
        z: (N, k) latents.
        rows: how many rows each latent gives. With H d or more, G is exact.

    Returns:
        (k, k), in float64.

    Example:
        >>> from types import SimpleNamespace
        >>> model = SimpleNamespace(decode=lambda z: z * torch.tensor([2.0, 3]))
        >>> decoder_metric(model, torch.ones(5, 2)).tolist()
        [[4.0, 0.0], [0.0, 9.0]]
    """
    N, k = z.shape
    G = z.new_zeros(k, k, dtype=torch.float64)
    for numbers in torch.arange(N).split(BATCH):
        z_batch = z[numbers].detach().requires_grad_()
        outputs = model.decode(z_batch).flatten(1)  # (B, H d)
        output_count = outputs.shape[1]
        rows = min(rows, output_count)
        order = torch.randperm(output_count, generator=torch.Generator().manual_seed(0))  # mixes near and far steps

        for turn in range(rows):
            chosen = order[(numbers * rows + turn) % output_count]  # (B,): one output for each latent
            # An output depends on its own latent alone, so the gradient of the sum holds a row of each Jacobian.
            total = outputs[torch.arange(len(numbers)), chosen].sum()
            [gradients] = torch.autograd.grad(total, z_batch, retain_graph=True)  # (B, k)
            G += output_count / rows * gradients.double().T @ gradients.double()
    return G / N


@torch.enable_grad()
def sensitivity(model: Model, past: Tensor) -> Tensor:
    """Which parts of each window the forecast rests on: the gradient of one random projection of it.

        sensitivity = d <v, forecast> / d past,   with one random (H, d) array v of length 1 for all models and windows

    Args:
        model: maps (B, L, d) to (B, H, d), with a gradient.
        past: (N, L, d) windows.

    Returns:
        (N, L d).

    Example:
        Persistence reads only the last of three states.

        >>> sensitivity(lambda past: past[:, -1:], torch.zeros(1, 3, 1)).abs()
        tensor([[0., 0., 1.]])
    """
    gradients = []
    for batch in past.split(BATCH):
        windows = batch.detach().requires_grad_()
        outputs = model(windows).flatten(1)  # (B, H d)
        v = torch.randn(outputs.shape[1], generator=torch.Generator().manual_seed(0)).to(outputs)
        projections = outputs @ (v / v.norm())  # (B,)
        gradients += torch.autograd.grad(projections.sum(), windows)
    return torch.cat(gradients).flatten(1)


def forecast(model: Model, past: Tensor) -> Tensor:
    """What the model predicts from each window. Any two accurate models agree in this, however they work.

    Args:
        model: maps (B, L, d) to (B, H, d).
        past: (N, L, d) windows.

    Returns:
        (N, H d).

    Example:
        >>> forecast(lambda past: 2 * past[:, -1:], torch.ones(1, 3, 2))
        tensor([[2., 2.]])
    """
    return in_batches(model, past).flatten(1)


MEASUREMENTS: dict[str, Measurement] = {
    "latent": latent,
    "pullback": pullback,
    "sensitivity": sensitivity,
    "forecast": forecast,
}
BUILT_IN_MEASUREMENTS = tuple(MEASUREMENTS)
# The features of these share one unit, so their sizes are part of what is measured, and z-scoring would erase that.
IN_ONE_UNIT = ("pullback", "sensitivity", "forecast")


def measure(
    model: Model, past: Tensor | np.ndarray, measurement: str = "latent", *, around: Tensor | np.ndarray | None = None
) -> Tensor:
    """Read a measurement from a model. The random generators are seeded, so there is one answer.

    Args:
        model: a torch module in evaluation mode, such as `run.model()`.
        past: (N, L, d) windows in z-scored units, such as `study.latents("lorenz").past`.
        measurement: "latent", "pullback", "sensitivity", "forecast", or a name given to `add_measurement`.
        around: the coordinates of the pullback depend on all the windows. Give the windows of an earlier call here, to
            place further ones in the same coordinates. No other measurement reads it.

    Returns:
        (N, k), a row for each window.

    Example:
        >>> from relalign.models import make_model
        >>> model = make_model("gru", d=3, L=8, H=4, k=5).eval()
        >>> [measure(model, torch.zeros(10, 8, 3), name).shape[1] for name in BUILT_IN_MEASUREMENTS]
        [5, 5, 24, 12]
    """
    check_choice("measurement", measurement, MEASUREMENTS)
    function = MEASUREMENTS[measurement]
    windows = as_windows(past, model)
    advice = "it must map a model and (N, L, d) windows to (N, k)"
    if measurement in ("pullback", "sensitivity"):
        advice = "the model must fit these windows, and its forecast must have a gradient"

    with blame(f"the measurement {measurement}", advice), seeded(0), torch.no_grad():
        if measurement == "pullback" and around is not None:
            return pullback(model, windows, as_windows(around, model))
        return as_measured(function(model, windows), len(windows), measurement)


def add_measurement(name: str, function: Measurement) -> None:
    """Add something to read from a model, which `-p measurement NAME` and `measure` then select.

    Args:
        name: letters, digits and underscores. Adding a name again replaces the earlier function.
        function: takes a model in evaluation mode and a tensor of (N, L, d) z-scored windows, and gives (N, k); further
            axes are flattened. A row should depend on its own window alone. Gradients are off, unless it turns them on
            with `torch.enable_grad()`.

    Returns:
        Nothing. The function is now `MEASUREMENTS[name]`.

    Example:
        >>> add_measurement("next_state", lambda model, past: model(past)[:, 0])
        >>> from relalign.models import make_model
        >>> measure(make_model("mlp", d=3, L=8, H=4).eval(), torch.zeros(10, 8, 3), "next_state").shape
        torch.Size([10, 3])
    """
    check_new_name("measurement", name, ("default", *BUILT_IN_MEASUREMENTS))
    if not callable(function):
        raise InputError(f"the measurement {name} is a {type(function).__name__}; give a function of (model, past)")
    MEASUREMENTS[name] = function
