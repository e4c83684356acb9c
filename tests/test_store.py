import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from test_training import assert_same, job

from relalign import grid
from relalign._runtime.engine import store
from relalign._runtime.engine.keys import job_keys
from relalign.errors import Interrupted, ResourceError
from relalign.grid import Run, train
from relalign.study.latents import Latents
from relalign.study.results import Results
from relalign.training import Trainer


def test_numpy_numbers_are_ordinary_settings(tmp_path):
    train([job(seed=np.int64(1), lr=np.float64(0.01))], tmp_path)
    assert store.load(tmp_path, job_keys([job(seed=1)], "cpu")[0])["done"]


def test_a_stored_run_is_reused(tmp_path, monkeypatch):
    [first] = train([job()], tmp_path)
    monkeypatch.setattr(grid, "train_all", lambda *_: pytest.fail("trained again"))
    assert_same(train([job()], tmp_path)[0].state, first.state)


@pytest.mark.parametrize("damage", ["truncated", "empty", "flipped bit", "foreign", "another run"])
def test_a_damaged_file_is_named_kept_and_recomputed(tmp_path, capsys, damage):
    first, _ = train([job(), job(seed=1)], tmp_path)
    path, other = (tmp_path / f"{key}.safetensors" for key in job_keys([job(), job(seed=1)], "cpu"))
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

    with monkeypatch.context() as patch, pytest.raises(ResourceError, match="No space left.*checkpoint; make room"):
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
    latents = Latents.from_bytes(results.read("latents/lorenz.npz"))
    assert latents.past.shape == (10, 8, 3) and latents.true.shape == (10, 3) and len(latents.anchors) == 3
    assert set(latents.trained) == set(latents.untrained) == set(latents.further) == {("mlp", 0)}
    assert results.provenance()["parameters"]["L"] == 8


def test_a_run_stored_in_format_1_opens_whole(tmp_path):
    [path] = (Path(__file__).parent / "format1").glob("*.safetensors")
    shutil.copy(path, tmp_path)
    run = Run(job("ar_gru"), store.load(tmp_path, path.stem))
    assert run.summary()["epochs"] == 3 and len(run.history) == 4
    trainer = Trainer(run.job)
    torch.testing.assert_close(run.model().encode(trainer.test[0]), run.latents, atol=1e-4, rtol=0)


def test_the_stop_button_is_one_line_and_keeps_the_progress(tmp_path, monkeypatch):
    def press_stop(*args):
        yield next(train_all(*args))
        raise KeyboardInterrupt

    train_all = grid.train_all
    with monkeypatch.context() as patch, pytest.raises(Interrupted) as stop:
        patch.setattr(grid, "train_all", press_stop)
        train([job(), job(seed=1)], tmp_path)
    [line] = stop.value._render_traceback_()
    assert "1 of 2 runs to go; progress is kept" in line and len(list(tmp_path.iterdir())) == 1


def test_a_store_that_cannot_be_written_is_one_line(tmp_path):
    (tmp_path / "store").write_text("a file")
    with pytest.raises(ResourceError, match="cannot write .*store"):
        train([job()], tmp_path / "store")


def test_too_little_memory_is_one_line():
    with pytest.raises(ResourceError, match="too little memory; lower batch"):
        train([job(loss=lambda *batch: torch.zeros(2**44))])
