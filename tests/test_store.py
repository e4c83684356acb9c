import errno
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from test_training import assert_same, job, lorenz

from relalign.engine import grid, store
from relalign.engine.grid import Run, train
from relalign.fingerprint import fingerprint
from relalign.models import BUILT_IN
from relalign.study.results import Results

CELL = '''
import torch
GAIN = 2.0
def squash(x, floor=-1):
    """A docstring."""
    return x.clamp(min=floor).tanh()  # a comment
class Encoder(torch.nn.Module):
    SIZE = 4
    def forward(self, x):
        return sum(GAIN * squash(part) for part in x.split(self.SIZE))
'''


def from_cell(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return fingerprint(names["Encoder"])


@pytest.mark.parametrize(
    "edit",
    [("2.0", "3.0"), ("tanh", "sin"), ("=-1", "=-2"), ("= 4", "= 5"), ("GAIN *", "GAIN +"), ("min=", "max=")],
)
def test_an_edited_cell_changes_the_key(edit):
    assert from_cell(CELL.replace(*edit)) != from_cell(CELL)


def test_comments_and_docstrings_do_not_change_the_key():
    assert from_cell("\n\n" + CELL.replace("a comment", "x").replace("A docstring", "y")) == from_cell(CELL)


@pytest.mark.parametrize(
    "value",
    [
        "__import__('random').Random(N)",
        "__import__('pandas').DataFrame({'name': [f'channel {N}'], 'gain': [1.5]})",
        "__import__('torch').eye(N).to_sparse()",
        "__import__('torch').nn.Dropout(N / 10)",
        "__import__('numpy').random.default_rng(N)",
    ],
)
def test_a_global_object_is_hashed_by_its_value(value):
    one, again, two = (from_cell(f"N = {N}; X = {value}; Encoder = lambda: X") for N in (1, 1, 2))
    assert one == again != two


def test_numpy_numbers_are_ordinary_settings(tmp_path):
    train([job(seed=np.int64(1), lr=np.float64(0.01))], tmp_path)
    assert store.load(tmp_path, store.job_keys([job(seed=1)], "cpu")[0])["done"]


@pytest.mark.parametrize("cell", ["import my_helpers\ndef Encoder(x):", "def Encoder(x):\n    import my_helpers"])
def test_an_edited_helper_module_changes_the_key(tmp_path, monkeypatch, cell):
    monkeypatch.syspath_prepend(tmp_path)
    prints = []
    for body in ("x", "2 * x"):
        (tmp_path / "my_helpers.py").write_text(f"def f(x):\n    return {body}\n")
        monkeypatch.delitem(sys.modules, "my_helpers", raising=False)
        prints.append(from_cell(f"{cell}\n    return my_helpers.f(x)"))
    assert prints[0] != prints[1]


def test_every_setting_and_the_data_are_in_the_key():
    base, data = job(), lorenz()
    numbers = {k: v for k, v in store.describe(base).items() if type(v) in (int, float)}
    jobs = [
        base,
        job("gru"),
        *(replace(base, data=replace(data, **{s: -getattr(data, s)})) for s in ("train", "val", "test")),
    ]
    for name, value in numbers.items():
        change = {name: value + 1}
        jobs.append(replace(base, **change if name in vars(base) else {"config": replace(base.config, **change)}))
    keys = store.job_keys(jobs, "cpu") + store.job_keys([base], "cuda")
    assert len(set(keys)) == len(keys) > 20


def test_keys_are_the_same_in_another_process():
    script = "from test_training import *; from relalign.engine.store import *\n"
    script += "print(*job_keys([*map(job, BUILT_IN)], 'cpu'))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent, text=True)
    train([job(name) for name in BUILT_IN])  # using the code must not change its hash
    assert printed.split() == store.job_keys([job(name) for name in BUILT_IN], "cpu")


def test_a_stored_run_is_reused(tmp_path, monkeypatch):
    [first] = train([job()], tmp_path)
    monkeypatch.setattr(grid, "train_all", lambda *_: pytest.fail("trained again"))
    assert_same(train([job()], tmp_path)[0].state, first.state)


@pytest.mark.parametrize("damage", ["truncated", "empty", "flipped bit", "foreign", "another run"])
def test_a_damaged_file_is_named_kept_and_recomputed(tmp_path, capsys, damage):
    first, _ = train([job(), job(seed=1)], tmp_path)
    path, other = (tmp_path / f"{key}.safetensors" for key in store.job_keys([job(), job(seed=1)], "cpu"))
    good = path.read_bytes()
    bad = {
        "truncated": good[:-100],
        "empty": b"",
        "flipped bit": good[:-100] + bytes([good[-100] ^ 1]) + good[-99:],
        "foreign": safetensors.torch.save({"done": torch.tensor(True)}),
        "another run": other.read_bytes(),
    }[damage]
    path.write_bytes(bad)
    assert_same(train([job()], tmp_path)[0].state, first.state)
    assert f"{path} is unusable" in capsys.readouterr().err
    assert path.with_suffix(".rejected").read_bytes() == bad


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    calls = []

    def fill_up(_):
        calls.append(1)
        if len(calls) > 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left.*checkpoint"):
        patch.setattr(os, "fsync", fill_up)
        train([job()], tmp_path, checkpoint_seconds=1e-9)
    [checkpoint] = tmp_path.iterdir()
    assert store.load(tmp_path, checkpoint.stem)["step"] == 2
    assert_same(train([job()], tmp_path)[0].state, train([job()])[0].state)


def test_the_time_limit_saves_a_checkpoint_and_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "time", SimpleNamespace(time=lambda: 2 if list(tmp_path.iterdir()) else 0))
    monkeypatch.setenv("RELALIGN_DEADLINE", "1")
    with pytest.raises(grid.TimeLimit, match="0 of 1 runs are finished"):
        train([job(steps_per_epoch=10**6)], tmp_path, checkpoint_seconds=3600)
    [checkpoint] = tmp_path.iterdir()
    assert store.load(tmp_path, checkpoint.stem)["history"].shape[0] == 1


def test_results_stored_in_format_1_open_whole():
    results = Results(Path(__file__).parent / "format1")
    latents = results.latents("lorenz")
    assert latents.past.shape == (10, 8, 3) and latents.true.shape == (10, 3) and len(latents.anchors) == 3
    assert set(latents.trained) == set(latents.untrained) == set(latents.further) == {("mlp", 0)}
    assert results.provenance()["parameters"]["L"] == 8


def test_a_run_stored_in_format_1_opens_whole(tmp_path):
    [path] = (Path(__file__).parent / "format1").glob("*.safetensors")
    shutil.copy(path, tmp_path)
    run = Run(job("ar_gru"), store.load(tmp_path, path.stem))
    assert run.summary()["epochs"] == 3 and len(run.history) == 4
    trainer = store.Trainer(run.job)
    torch.testing.assert_close(run.model().encode(trainer.test[0]), run.latents, atol=1e-4, rtol=0)
