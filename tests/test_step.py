"""The replayed step of `fast/step.py` against the textbook's, and against itself recorded afresh."""

import functools
from dataclasses import replace

import pytest
import torch
from torch import nn

import relalign as ra
from relalign import training
from relalign._runtime.fast import make_trainer
from relalign.models import BUILT_IN, PAPER_MODELS, Config, Forecaster, compose, readout
from relalign.models.mlp import MLPDecoder, MLPEncoder
from relalign.models.propagators import Koopman
from relalign.models.recurrent import GRUEncoder, LatentGRU
from relalign.training import Job, Trainer, mse

SIZES = [  # the batch, and the config
    (19, dict(L=13, H=7, k=11, width=10, layers=2, dropout=0.2)),
    (32, dict(L=1, H=1, k=1, width=4)),
]
lorenz = functools.cache(lambda: ra.load_system("lorenz", n=3, T=60))


def job(model="mlp", B=19, sizes=SIZES[0][1], **options):
    return Job(lorenz(), model, Config(d=3, **sizes), batch=B, steps_per_epoch=4, max_epochs=1, windows=4, **options)


def finish(trainer):
    while not trainer.done:
        trainer.advance()
    return trainer.state()


@pytest.mark.parametrize(("B", "sizes"), SIZES)
@pytest.mark.parametrize("name", BUILT_IN[:-1])
def test_a_replay_has_the_textbooks_loss_and_gradients(name, B, sizes):
    """Each step on new weights, windows and dropout masks; so a value that the recording froze would show."""
    trainer, textbook = make_trainer(own := job(name, B, sizes), sealed=True), own.untrained_model()
    trainer.advance()
    for _ in range(3):
        textbook.load_state_dict(trainer.model.state_dict())
        textbook.zero_grad()
        before, seed = trainer.loss_sum.item(), trainer.noise_seed
        trainer.advance()
        torch.manual_seed(seed)
        x = trainer.rows[trainer.batch[:, None] + trainer.offsets]
        (loss := mse(textbook, x[:, : sizes["L"]], x[:, sizes["L"] :])).backward()
        assert trainer.calls and trainer.loss_sum.item() - before == pytest.approx(loss.item(), rel=1e-5)
        floor = 1e-7 * max(p.grad.norm() for p in textbook.parameters())
        for found, wanted in zip(trainer.weights, textbook.parameters(), strict=True):
            assert (found.grad - wanted.grad).norm() <= 1e-4 * wanted.grad.norm() + floor


@pytest.mark.parametrize("name", BUILT_IN)
def test_replaying_is_recording_again_at_every_step_bit_for_bit(name):
    trainer = make_trainer(job(name), sealed=True)
    while not trainer.done:
        state, trainer = trainer.state(), make_trainer(job(name), sealed=True)
        trainer.restore(state)
        trainer.advance()
    replayed = finish(make_trainer(job(name), sealed=True))
    torch.testing.assert_close(replayed, trainer.state(), rtol=0, atol=0, equal_nan=True)


def changed(change):
    def builder(c):
        change(model := PAPER_MODELS["koopman_mlp"](c))
        return model

    return {"builder": builder}


class Halved(Forecaster):
    def forward(self, past):
        return super().forward(past) / 2


@pytest.mark.parametrize(
    ("options", "replays"),
    [
        ({"builder": compose(GRUEncoder, Koopman, MLPDecoder)}, True),
        ({"builder": compose(MLPEncoder, LatentGRU, readout)}, True),
        (changed(lambda m: setattr(m, "unused", nn.Parameter(torch.ones(2)))), True),
        (changed(lambda m: setattr(m.decoder, "scale", 2.0)), True),
        (changed(lambda m: setattr(m.encoder, "scale", torch.linspace(0, 1, 39))), False),
        ({"loss": lambda *a: mse(*a).sqrt()}, False),
        (changed(lambda m: setattr(m, "loss", lambda x, y: (m(x) - y).abs().mean())), False),
        (changed(lambda m: setattr(m, "__class__", Halved)), False),
        (changed(lambda m: setattr(m, "encode", lambda x: m.encoder(x).tanh())), False),
        (changed(lambda m: setattr(m, "dropout", nn.Tanh())), False),
        (changed(lambda m: m.register_forward_hook(lambda _, x, y: 2 * y)), False),
        (changed(lambda m: m.encoder.net.__setitem__(1, nn.ReLU())), False),
        (changed(lambda m: setattr(m.encoder.net[1], "approximate", "tanh")), False),
        (changed(lambda m: m.encoder.requires_grad_(False)), False),
        (changed(lambda m: m.propagator.A.register_hook(lambda g: 0 * g)), False),
        (changed(lambda m: setattr(m.propagator, "A", nn.Parameter(m.propagator.A.T))), False),
    ],
)
def test_a_users_model_is_replayed_only_if_all_of_it_is_known(options, replays):
    trainer, textbook = make_trainer(job(**options), sealed=True), Trainer(job(**options))
    torch.testing.assert_close(finish(trainer), finish(textbook), rtol=1e-4, atol=1e-4, equal_nan=True)
    assert bool(trainer.calls) == replays


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (Forecaster, "forward", lambda self, past: self.decode(self.encode(-past))),
        (MLPEncoder, "forward", lambda self, past: self.net(past.flatten(1))),
        (training.mse, "__code__", (lambda model, past, future: (model(past) - future).abs().mean()).__code__),
    ],
)
def test_edited_code_is_not_replayed(monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    found, wanted = finish(make_trainer(job(), sealed=True)), finish(Trainer(job()))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ["mlp", "node_transformer"])
def test_a_replayed_run_diverges_without_warnings(name):
    assert not finish(make_trainer(replace(job(name), lr=1e30), sealed=True))["history"][-1, 1].isfinite()
