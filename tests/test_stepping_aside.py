"""A fast path gives the textbook's result or steps aside, says so once, and never takes training down with it."""

import copy
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fast_parts import ALL_PARTS, PATHS, noise, small, speed_up
from numba import config, njit
from tiny_jobs import Small, assert_same, job, lorenz
from torch import nn

from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.engine.keys import job_keys
from relalign._runtime.fast.cache import keep_on_disk
from relalign._runtime.notebooks import PACKAGE
from relalign.errors import InputError
from relalign.grid import train
from relalign.models import BUILT_IN, PAPER_MODELS
from relalign.systems import sample_windows
from relalign.training import mse

pytestmark = pytest.mark.slow


def fast_and_textbook(mine):
    return train([mine, replace(mine, config=replace(mine.config, fast=False))])


def changed(name, change):
    def builder(c):
        model = PAPER_MODELS[name](c)
        change(model)
        return model

    return builder


def tied(c):
    model = Small(replace(c, H=c.L))
    model.decoder.weight = nn.Parameter(model.encoder.weight.t())
    return model


def test_tied_weights_stay_tied_so_the_model_has_the_error_that_was_reported():
    fast, textbook = fast_and_textbook(
        replace(job(builder=tied, steps_per_epoch=40), config=replace(job().config, H=8))
    )
    test = sample_windows(lorenz().test, 8, 8, 60)
    assert mse(fast.model(), test.past, test.future).item() == pytest.approx(fast.summary()["test_mse"], rel=1e-5)
    assert_same(fast.state["history"], textbook.state["history"], tolerance=1e-4)


def test_tied_weights_are_refused_on_a_device_that_would_untie_them():
    with pytest.raises(InputError, match="share their memory.*one parameter in both places"):
        ActiveRun(replace(job(builder=tied), config=replace(job().config, H=8)), "meta")


@pytest.mark.parametrize("device", PATHS)
@pytest.mark.parametrize("name", ["gru", "ar_gru", "koopman_mlp"])
def test_a_shallow_copy_of_a_part_runs_with_its_own_attributes(name, device):
    speed_up(model := small(name), device)
    short, textbook = copy.copy(model.propagator), small(name).propagator
    short.H = textbook.H = 2
    assert_same(short(noise(5, 6)), textbook(noise(5, 6)), tolerance=1e-6)
    assert model.propagator(noise(5, 6)).shape == (5, 4, 6)


@pytest.mark.parametrize("device", PATHS)
@pytest.mark.parametrize("name", ALL_PARTS)
def test_a_result_is_laid_out_like_the_textbooks_so_that_the_same_views_work(name, device):
    def order_of_axes(model):
        past = noise(5, 5, 3)
        path = model.propagator(model.encode(past))
        results = [path, model.decoder(path)]
        results += [module(past)[0] for module in model.modules() if type(module) is nn.GRU]
        return [result.dim_order() for result in results]

    speed_up(model := small(name), device)
    assert order_of_axes(model) == order_of_axes(small(name))


def time_first_view(model, past, future):
    path = model.propagator(model.encode(past))
    return mse(model, past, future) + path.transpose(0, 1).view(path.shape[1], -1)[0].square().mean()


class Oscillator(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.rate = nn.Parameter(0.1 * torch.randn(c.k, dtype=torch.cfloat))
        self.register_buffer("times", torch.arange(c.H)[:, None])

    def forward(self, z):
        return (z[:, None] * torch.exp(self.rate * self.times)).real


@pytest.mark.parametrize(
    "mine",
    [
        lambda: job("gru", builder=changed("gru", lambda m: setattr(m, "propagator", Oscillator(job().config)))),
        lambda: job("gru", builder=changed("gru", lambda m: setattr(m, "head", nn.Linear(8, 1, bias=False)))),
        lambda: job("gru", builder=changed("gru", lambda m: setattr(m, "ids", nn.Parameter(torch.arange(3), False)))),
        lambda: job("node_mlp", loss=time_first_view),
    ],
    ids=["complex", "no bias", "whole numbers", "view"],
)
def test_unusual_models_train_as_the_textbook(mine):
    fast, textbook = fast_and_textbook(mine())
    assert_same(fast.state["history"], textbook.state["history"], tolerance=1e-4)
    assert not fast.diverged


def test_a_weight_that_is_thawed_in_training_is_trained():
    def thawing(model, past, future):
        model.encoder.requires_grad_(True)
        return mse(model, past, future)

    frozen = changed("mlp", lambda model: model.encoder.requires_grad_(False))
    thawed, plain = train([job(builder=frozen, loss=thawing), job()])
    assert_same(thawed.state["history"][:, 1], plain.state["history"][:, 1], tolerance=1e-4)


def resizing(part, size):
    def loss(model, past, future):
        model.calls = getattr(model, "calls", 0) + 1
        if model.calls == 3:
            model.get_parameter(part).data = torch.zeros(size)
        return mse(model, past, future) + model.spare.sum()

    return loss


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    ("part", "size"), [("spare", (10**6,)), ("propagator.A", (900, 900)), ("decoder.cell.weight_hh", (3, 1))]
)
def test_a_weight_that_is_resized_in_training_is_an_error(part, size, fast):
    builder = changed("koopman_gru", lambda model: setattr(model, "spare", nn.Parameter(torch.zeros(2))))
    mine = job("koopman_gru", builder=builder, loss=resizing(part, size))
    with pytest.raises(InputError, match="training koopman_gru fails with RuntimeError.*(size|shape)"):
        train([replace(mine, config=replace(mine.config, fast=fast))])


def test_sparse_gradients_are_refused_before_training():
    def loss(model, past, future):
        return mse(model, past, future) + model.table(torch.tensor([0])).sum()

    builder = changed("mlp", lambda model: setattr(model, "table", nn.Embedding(3, 2, sparse=True)))
    with pytest.raises(InputError, match="sparse=False"):
        train([job(builder=builder, loss=loss)])


def test_the_papers_models_take_every_fast_path_without_a_word(capsys):
    train([job(name) for name in BUILT_IN] + [job(name, loss=lambda *batch: mse(*batch)) for name in BUILT_IN])
    assert "plain PyTorch" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "workers", "line"),
    [
        (lambda m: m.encoder.requires_grad_(False), 2, "GRUEncoder runs as plain PyTorch.*a frozen weight"),
        (lambda m: m.encoder.gru.register_forward_hook(lambda *_: None), 1, "GRUEncoder runs as .*a hook"),
        (lambda m: setattr(m.encoder, "gru", nn.GRU(3, 8, 2, batch_first=True)), 1, "GRUEncoder runs .*other weights"),
    ],
)
def test_a_part_that_steps_aside_says_why_once(capsys, change, workers, line):
    builder = changed("gru", change)
    train([job("gru", builder=builder, loss=lambda *batch: mse(*batch), seed=seed) for seed in (0, 1)], workers=workers)
    [said] = [text for text in capsys.readouterr().err.splitlines() if "plain PyTorch" in text]
    assert re.search(line, said)


def in_another_process(lib, **environment):
    """Train a small MLP with the package in the folder `lib`. Gives its key and error, and what it printed."""
    script = (
        "from tiny_jobs import job; from relalign.grid import train;"
        "[run] = train([job('mlp')]); print(run.key, run.summary()['test_mse'])"
    )
    environment = os.environ | {"PYTHONPATH": str(lib)} | environment
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    key, error = done.stdout.split()
    return key, float(error), done.stderr


def test_an_edit_to_the_loop_that_keeps_its_bytecode_changes_the_key_and_stops_the_fast_step(tmp_path):
    """test_keys.py has the other case: renaming a variable is no edit."""
    shutil.copytree(PACKAGE, tmp_path / "relalign")
    loop_file = tmp_path / "relalign" / "training.py"
    source, edits = re.subn(r"( +)optimizer.step\(\)\n", r"\g<0>\1pass\n", loop_file.read_text())
    loop_file.write_text(source)
    assert edits

    key, _, said = in_another_process(tmp_path)
    assert [key] != job_keys([job("mlp")], "cpu") and "its code was edited" in said


def test_a_patch_of_torch_changes_the_key(monkeypatch):
    before = job_keys([job("node_mlp"), job("gru")], "cpu")
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sin())
    with_tanh, without = job_keys([job("node_mlp"), job("gru")], "cpu")
    assert with_tanh != before[0] and without == before[1]


def add_one(x):
    return x + 1


def compiled_anew():
    kernel = njit(add_one)
    keep_on_disk(kernel)
    assert kernel(1) == 2
    return kernel


@pytest.mark.parametrize(("suffix", "content"), [("nbi", b""), ("nbc", b""), ("nbi", b"\x80\x04junk")])
def test_a_damaged_cache_of_kernels_is_written_anew(tmp_path, monkeypatch, suffix, content):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    compiled_anew()
    [file] = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(content)
    assert not compiled_anew().stats.cache_hits
    assert compiled_anew().stats.cache_hits


def test_training_needs_no_place_to_write(tmp_path):
    """Even the administrator cannot make a folder where a file is."""
    shutil.copytree(PACKAGE, tmp_path / "relalign", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "relalign" / "_runtime" / "fast" / "__pycache__").touch()
    (tmp_path / "home").touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    _, error, said = in_another_process(tmp_path, **nowhere)
    assert error == train([job("mlp")])[0].summary()["test_mse"]
    assert said.count("NUMBA_CACHE_DIR") == 1 and "plain PyTorch" not in said
