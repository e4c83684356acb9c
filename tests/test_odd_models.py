"""A seeded property: whatever odd thing a model or a loss does, it trains to one result.

The fast paths give the textbook's numbers, a run that is resumed after every step gives those of one that never
stopped, and the weights that a user gets back have the error that was reported.
"""

import copy
import random
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from tiny_jobs import assert_same, lorenz, resumed_after_every_step
from torch import nn
from torch.nn.utils import parametrizations

from relalign.grid import train
from relalign.models import BUILT_IN, PAPER_MODELS, Config
from relalign.systems import sample_windows
from relalign.training import Job, mse

K = 6


def matrices(model):
    """(module, name) of every weight matrix. nn.GRU lists its own once more, so they cannot simply be replaced."""
    modules = [module for module in model.modules() if not isinstance(module, nn.GRU)]
    return [(m, name) for m in modules for name, weight in m.named_parameters(recurse=False) if weight.ndim == 2]


def after_encoder(model, *layers):
    model.encoder = nn.Sequential(model.encoder, *layers)


def tied(model, rng):
    first, second = nn.Linear(K, 4), nn.Linear(4, K)
    second.weight = nn.Parameter(first.weight.t())
    after_encoder(model, first, nn.Tanh(), second)


def aliased(model, rng):
    first, second = nn.Linear(K, K), nn.Linear(K, K)
    second.weight = nn.Parameter(first.weight.data)
    after_encoder(model, first, nn.Tanh(), second)


def shared(model, rng):
    layer = nn.Linear(K, K)
    after_encoder(model, layer, nn.Tanh(), layer)


def shared_inside_a_part(model, rng):
    for (one, a), (other, b) in pairwise(matrices(model)):
        if getattr(one, a).shape == getattr(other, b).shape:
            setattr(other, b, getattr(one, a))


def by_columns(model, rng):
    """The layout that QR gives."""
    module, name = rng.choice(matrices(model))
    setattr(module, name, nn.Parameter(getattr(module, name).data.T.contiguous().T))


def sliced(model, rng):
    module, name = rng.choice(matrices(model))
    setattr(module, name, nn.Parameter(getattr(module, name).data.repeat_interleave(2, 1)[:, ::2]))


def one_bias_for_all(model, rng):
    layer = rng.choice([module for module in model.modules() if type(module) is nn.Linear])
    layer.bias = nn.Parameter(torch.full((1,), 0.1))


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.randn(K // 2, dtype=torch.cfloat))

    def forward(self, z):
        return torch.view_as_real(torch.complex(*z.chunk(2, 1)) * self.factor).flatten(1)


def complex_weight(model, rng):
    after_encoder(model, Rotation())


def frozen(model, rng):
    rng.choice(list(model.parameters())).requires_grad_(False)


def spare_head(model, rng):
    model.head = nn.Linear(K, 1, bias=False)


def normalised(model, rng):
    """Without the tanh, the encoder's last bias would have no gradient but rounding, which Adam magnifies."""
    batch_norm = nn.BatchNorm1d(K, affine=False, eps=0.1)
    after_encoder(model, nn.Tanh(), batch_norm, parametrizations.spectral_norm(nn.Linear(K, K)))


def lazy(model, rng):
    after_encoder(model, nn.LazyLinear(K))


def left_in_eval_mode(model, rng):
    model.dropout.eval()


def drawn_by_numpy(model, rng):
    weight = rng.choice(list(model.parameters()))
    weight.data += torch.tensor(0.1 * np.random.randn(*weight.shape) + 0.1 * random.random()).float()


def copied(model, past, future):
    """Half of the horizon, from a copy of the propagator."""
    short = copy.copy(model.propagator)
    short.H = 2
    return short(model.encode(past)).square().sum(1).mean()


def teacher(model, past, future):
    encoder = copy.deepcopy(model.encoder).requires_grad_(False)
    return (model.encode(past) - encoder(past.flip(1))).square().mean()


def counting(model, past, future):
    model.calls = getattr(model, "calls", 0) + 1
    return model.encode(past).abs().mean() * (model.calls > 2)


def remembering(model, past, future):
    z = model.encode(past)
    before, model.previous = getattr(model, "previous", 0), z.detach().mean(0)
    return (z - before).square().mean()


def freezing(model, past, future):
    """Unlike a counter, this state is in torch's own flags."""
    if past[0, 0, 0] > 0:
        next(model.decoder.parameters()).requires_grad_(False)
    return 0


def random_weight(model, past, future):
    share = random.random() + np.random.rand() + torch.rand(())
    return share * model.encode(past).square().mean()


def path_dropout(model, past, future):
    """A dropout mask follows the layout in memory."""
    return nn.functional.dropout(model.propagator(model.encode(past))).square().mean()


def second_order(model, past, future):
    past = past.clone().requires_grad_()
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        [slope] = torch.autograd.grad(model.encode(past).sum(), past, create_graph=True)
    return slope.square().sum()


ODDITIES = [
    tied, aliased, shared, shared_inside_a_part, by_columns, sliced, one_bias_for_all, complex_weight, frozen,
    spare_head, normalised, lazy, left_in_eval_mode, drawn_by_numpy,
]  # fmt: skip
PENALTIES = [copied, teacher, counting, remembering, freezing, random_weight, path_dropout, second_order]


def odd_model(name, oddities, seed, c):
    model, rng = PAPER_MODELS[name](c), random.Random(seed)
    for oddity in sorted(oddities, key=lambda oddity: oddity is lazy):  # a lazy layer has no weights to change yet
        oddity(model, rng)
    return model


def odd_loss(penalties, model, past, future):
    extra = sum(penalty(model, past, future) for penalty in penalties)
    return mse(model, past, future) + 0.3 * extra


def odd_job(seed):
    """Each oddity and each penalty has its turn, beside others that are drawn at random."""
    rng = random.Random(seed)
    name = rng.choice(BUILT_IN[:-1])
    oddities = {ODDITIES[seed % len(ODDITIES)], *rng.sample(ODDITIES, rng.randint(0, 2))}
    oddities = [oddity for oddity in ODDITIES if oddity in oddities]
    penalties = [PENALTIES[seed % len(PENALTIES)], *rng.sample(PENALTIES, rng.randint(0, 1))]
    loss = mse if seed % 3 == 0 else partial(odd_loss, penalties)  # only the plain MSE has the replayed step
    config = Config(d=3, L=5, H=4, k=K, width=K, dropout=rng.choice([0, 0.2]))
    sizes = {"batch": rng.choice([5, 16]), "steps_per_epoch": 3, "max_epochs": 2, "windows": 12, "anchors": 4}
    return Job(
        lorenz(), name, config, seed, lr=3e-3, builder=partial(odd_model, name, oddities, seed), loss=loss, **sizes
    )


# Each oddity leads twice: once under the plain MSE, and once beside a penalty.
@pytest.mark.parametrize("seed", [seed for seed in range(42) if seed % 3 != 2])
@pytest.mark.slow
def test_an_odd_model_trains_to_one_result(seed):
    job = odd_job(seed)
    textbook_job = replace(job, config=replace(job.config, fast=False))
    fast, textbook = train([job, textbook_job])

    assert_same(fast.state["history"], textbook.state["history"], tolerance=1e-4)
    assert_same(resumed_after_every_step(job), fast.state)
    assert_same(resumed_after_every_step(textbook_job), textbook.state)

    test = sample_windows(lorenz().test, 5, 4, 12)
    assert mse(fast.model(), test.past, test.future).item() == pytest.approx(fast.summary()["test_mse"], rel=1e-4)
