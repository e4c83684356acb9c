"""A seed and the settings give one result, whatever the generator, the thread or the checkpoints; or a refusal."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tiny_jobs import SMALL, Small, assert_same, job, lorenz, resumed_after_every_step, without_speed_ups
from torch import nn

import relalign as ra
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.seeds import seeded
from relalign.errors import InputError
from relalign.grid import train
from relalign.models.mlp import MLPEncoder
from relalign.relative import Scorer
from relalign.systems import in_batches
from relalign.training import mse

pytestmark = pytest.mark.slow


def disturb_the_generators():
    torch.rand(3), np.random.rand(3), random.random()


def generator_states():
    _, numpy_key, numpy_position, *_ = np.random.get_state()
    return [torch.get_rng_state().tolist(), numpy_key.tolist(), numpy_position, random.getstate()]


class DrawnByNumpy(Small):
    def __init__(self, c):
        super().__init__(c)
        self.encoder.weight.data = torch.tensor(0.1 * np.random.randn(c.k, c.L * c.d)).float()


def coin(model, past, future):
    return mse(model, past.flip(1) if random.random() < 0.5 else past, future)


def test_the_seed_covers_numpy_and_random_and_leaves_the_users_generators_alone():
    ra.add_model("mine", DrawnByNumpy)
    first = ra.train("mine", lorenz(), loss=coin, **SMALL)
    disturb_the_generators()
    before = generator_states()
    again, other = (ra.train("mine", lorenz(), seed=seed, loss=coin, **SMALL) for seed in (0, 1))
    assert generator_states() == before
    assert_same(first.state, again.state)
    assert not torch.equal(first.untrained, other.untrained)


def test_a_generator_imported_by_name_is_seeded_on_the_workers_too(capsys):
    """The pause lets a worker's heartbeat, for which Dask draws from `random`, fall between the seed and the draw."""
    names = {"__name__": "__main__", "mse": mse}
    source = "from random import random\nfrom time import sleep\nfrom numpy.random import rand\n"
    exec(source + "def loss(*batch):\n    sleep(0.06)\n    return mse(*batch) * (random() + rand())", names)
    jobs = [job(loss=names["loss"], seed=seed) for seed in (0, 1)]
    alone = train(jobs)
    disturb_the_generators()
    on_workers = train(jobs, workers=2)
    assert "trains alone" not in capsys.readouterr().err
    assert [run.key for run in alone] == [run.key for run in on_workers]
    assert_same([run.state for run in alone], [run.state for run in on_workers])


def test_the_seed_covers_a_system_a_method_and_a_model_that_samples():
    ra.add_map("walk", lambda x: 0.5 * x + np.random.randn(1), start=lambda rng: [random.random()])
    method = ra.add_method(
        "noisy", normalize=lambda z: z + torch.randn_like(z), anchors=lambda past, m: random.sample(range(len(past)), m)
    )
    past = lorenz().test[:, :4]

    def results():
        disturb_the_generators()
        return (
            ra.load_system("walk", n=1, T=9).test,
            Scorer(method, past, past, 5)(past),
            in_batches(torch.randn_like, past),
        )

    assert_same(results(), results())
    assert not torch.equal(ra.load_system("walk", seed=1, n=1, T=9).test, results()[0])


def test_threads_give_what_each_run_gives_alone():
    def one_run(seed):
        return ra.train("mlp", lorenz(), seed=seed, dropout=0.3, **SMALL | {"steps_per_epoch": 100}).state

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(one_run, range(3)))
    assert_same(together, [one_run(seed) for seed in range(3)])


class CountsInAttribute(Small):
    calls = 0

    def loss(self, past, future):
        self.calls += 1
        return mse(self, past, future) + self.encode(past).square().mean() * (self.calls > 5)


class CountsInBuffer(Small):
    def __init__(self, c):
        super().__init__(c)
        self.register_buffer("count", torch.tensor(0))

    def loss(self, past, future):
        self.count += 1
        return mse(self, past, future) + self.encode(past).square().mean() * (self.count > 5)


def test_a_counter_in_the_model_counts_on_wherever_a_checkpoint_would_fall(capsys):
    in_buffer = resumed_after_every_step(job(builder=CountsInBuffer))
    assert capsys.readouterr().err == ""
    for _ in range(2):
        in_attribute = resumed_after_every_step(job(builder=CountsInAttribute))
        assert_same(in_attribute["history"], in_buffer["history"])
    [line] = capsys.readouterr().err.splitlines()
    assert "trains without checkpoints" in line and "'calls'" in line
    assert not torch.equal(in_buffer["latents"], train([job(builder=Small)])[0].latents)


class HasItsOwnGenerator(Small):
    def __init__(self, c):
        super().__init__(c)
        self.rng = np.random.default_rng(np.random.randint(1000))

    def loss(self, past, future):
        return mse(self, past, future) * self.rng.uniform()


class AveragesOutsideItsStateDict(Small):
    def __init__(self, c):
        super().__init__(c)
        self.register_buffer("average", torch.ones(()), persistent=False)

    def loss(self, past, future):
        error = mse(self, past, future)
        self.average.lerp_(error.detach(), 0.5)
        return error / self.average


class ReplacesAWeight(Small):
    def loss(self, past, future):
        if past[0, 0, 0] > 1:
            self.decoder.bias = nn.Parameter(self.decoder.bias.detach().clone())
        return mse(self, past, future)


@pytest.mark.parametrize("builder", [HasItsOwnGenerator, AveragesOutsideItsStateDict, ReplacesAWeight])
def test_other_memory_of_a_model_is_not_lost_either(builder):
    mine = without_speed_ups(job(builder=builder))
    run = ActiveRun(mine)
    with seeded(0):
        uninterrupted = run.finish()
    assert run.unsaved_changes()
    assert_same(resumed_after_every_step(mine), uninterrupted)


class CountingLoss:
    def __init__(self):
        self.calls = 0

    def __call__(self, model, past, future):
        self.calls += 1
        return mse(model, past, future) + model.encode(past).square().mean() * (self.calls > 20)


def loss_with_a_generator():
    rng = np.random.default_rng(0)
    return lambda *batch: mse(*batch) * rng.uniform()


class CountsInItsClass(Small):
    calls = 0

    def loss(self, past, future):
        type(self).calls += 1
        return mse(self, past, future)


class DrawsUnseeded(Small):
    def __init__(self, c):
        super().__init__(c)
        self.encoder.bias.data += np.random.default_rng().normal()


class FitsAnAttribute(Small):
    def fit(self, past, future):
        self.encode = lambda past: past[:, -1, :1].expand(-1, self.c.k)


class AnnealsLate(Small):
    """Its first steps give nothing away."""

    calls = 0

    def forward(self, past):
        self.calls += self.training
        return super().forward(past) * (1 if self.calls < 4 else 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": CountingLoss()}, "changes a value outside the model.*attribute or a buffer"),
        ({"loss": loss_with_a_generator()}, "changes a value outside the model"),
        ({"builder": CountsInItsClass}, "changes a value outside the model"),
        ({"loss": lambda *batch: mse(*batch) * np.random.default_rng().uniform()}, "another result each time"),
        ({"builder": DrawsUnseeded}, "another result each time.*default_rng"),
        ({"builder": FitsAnAttribute}, "rebuilt from its state_dict; .*register_buffer"),
        ({"builder": AnnealsLate}, "forecasts depend on 'calls'.*register_buffer"),
    ],
)
def test_what_cannot_give_one_result_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        train([job(**options)])


def test_a_part_that_all_runs_would_share_is_refused_and_its_copy_is_not():
    pretrained = MLPEncoder(job().config)
    ra.add_model("shared", like="mlp", encoder=lambda c: pretrained)
    ra.add_model("copied", like="mlp", encoder=lambda c: copy.deepcopy(pretrained))
    with pytest.raises(InputError, match="one and the same weights.*deepcopy"):
        ra.train("shared", lorenz(), **SMALL)
    assert_same(ra.train("copied", lorenz(), **SMALL).state, ra.train("copied", lorenz(), **SMALL).state)


def test_a_cache_and_a_note_of_the_last_value_are_no_memory():
    masks = {}

    def loss(model, past, future):
        mask = masks.setdefault(len(past), torch.ones(len(past), 1, 1))
        model.last_error = mse(model, past * mask, future)
        return model.last_error

    found, wanted = train([job(loss=loss), job(loss=lambda *batch: mse(*batch))])
    assert_same(found.state, wanted.state)


def test_a_weight_from_qr_resumes_exactly_without_the_fast_paths():
    def orthogonal(c):
        model = Small(c)
        model.decoder.weight = nn.Parameter(torch.linalg.qr(torch.randn(c.H * c.d, c.k)).Q)
        assert not model.decoder.weight.is_contiguous()
        return model

    mine = without_speed_ups(job(builder=orthogonal))
    assert_same(resumed_after_every_step(mine), train([mine])[0].state)
