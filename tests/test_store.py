import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import IPython.display
import numpy as np
import pytest
import safetensors.torch
import torch
from tiny_jobs import SMALL, Small, assert_same, job, lorenz

import relalign as ra
from relalign import grid
from relalign._runtime.engine import job_queue, progress, store
from relalign._runtime.engine.keys import job_keys
from relalign._runtime.results.folder import Folder
from relalign.errors import InputError, Interrupted, ResourceError, TimeLimit
from relalign.grid import Run, train
from relalign.study.latents import Latents
from relalign.systems import sample_windows


def test_numpy_numbers_are_ordinary_settings(tmp_path):
    train([job(seed=np.int64(1), lr=np.float64(0.01))], tmp_path)
    assert store.load(tmp_path, job_keys([job(seed=1)], "cpu")[0])["done"]


def test_a_stored_run_is_reused(tmp_path, monkeypatch):
    [first] = train([job()], tmp_path)
    monkeypatch.setattr(job_queue, "train_all", lambda *_: pytest.fail("trained again"))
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


@pytest.mark.slow
def test_the_time_limit_saves_a_checkpoint_and_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(job_queue, "time", SimpleNamespace(time=lambda: 2 if list(tmp_path.iterdir()) else 0))
    monkeypatch.setenv("RELALIGN_DEADLINE", "1")
    with pytest.raises(TimeLimit, match="0 of 1 runs are finished"):
        train([job(steps_per_epoch=10**5)], tmp_path, checkpoint_seconds=3600)
    [checkpoint] = tmp_path.iterdir()
    assert store.load(tmp_path, checkpoint.stem)["history"].shape[0] == 1


def test_latents_stored_in_format_1_open_whole():
    folder = Folder(Path(__file__).parent / "format1")
    latents = Latents.from_bytes(folder.read("latents/lorenz.npz", folder.record()))
    assert latents.past.shape == (10, 8, 3) and latents.state.shape == (10, 3) and len(latents.anchors) == 3
    assert set(latents.trained) == set(latents.untrained) == set(latents.further) == {("mlp", 0)}
    assert folder.record()["parameters"]["L"] == 8


def test_a_run_stored_in_format_1_opens_whole(tmp_path):
    [path] = (Path(__file__).parent / "format1").glob("*.safetensors")
    shutil.copy(path, tmp_path)
    run = Run(job("ar_gru"), store.load(tmp_path, path.stem))
    assert run.summary()["epochs"] == 3 and len(run.history) == 4
    test = sample_windows(lorenz().test, 8, 6, 60)
    torch.testing.assert_close(run.model().encode(test.past), run.latents, atol=1e-4, rtol=0)


def test_the_stop_button_is_one_line_and_keeps_the_progress(tmp_path, monkeypatch):
    def stop_after_one(*args):
        yield next(train_all(*args))
        raise KeyboardInterrupt

    train_all = job_queue.train_all
    with monkeypatch.context() as patch, pytest.raises(Interrupted) as stop:
        patch.setattr(job_queue, "train_all", stop_after_one)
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


def test_a_damaged_run_of_format_1_is_refused(tmp_path):
    [path] = (Path(__file__).parent / "format1").glob("*.safetensors")
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    (tmp_path / "run").write_bytes(content)
    with pytest.raises(InputError, match="checksum is wrong"):
        store.read(tmp_path / "run")


@pytest.mark.parametrize("kept_as", ["weight", "buffer", "attribute"])
def test_a_model_that_reads_a_file_is_trained_again_when_the_file_changes(tmp_path, kept_as):
    file = str(tmp_path / "gains.npy")

    class ReadsAFile(Small):
        def __init__(self, c):
            super().__init__(c)
            gains = torch.from_numpy(np.load(file))
            if kept_as == "buffer":
                self.register_buffer("gains", gains)
            else:
                self.gains = torch.nn.Parameter(gains) if kept_as == "weight" else gains
            self.encoder.register_forward_hook(lambda *arguments: None)  # torch gives each hook a new number

        def encode(self, past):
            return super().encode(past * self.gains)

    def run_with(gain):
        np.save(file, np.full(3, gain, np.float32))
        [run] = train([job(builder=ReadsAFile)], tmp_path / "store")
        return run

    first, changed, again = run_with(1), run_with(2), run_with(1)
    assert first.key == again.key != changed.key
    assert not torch.equal(first.latents, changed.latents)


def press_stop(*arguments, **options):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "place",
    [
        "relalign._runtime.engine.checks.check_sizes",
        "relalign._runtime.engine.job_queue.job_keys",
        "relalign._runtime.engine.job_queue.connect",
        "relalign.relative.Scorer.__init__",
        "relalign.relative.Scorer.__call__",
    ],
    ids=["checks", "keys", "workers", "anchors", "scoring"],
)
def test_the_stop_button_is_one_line_around_the_loop_too(monkeypatch, tmp_path, place):
    monkeypatch.setattr(place, press_stop)
    fresh_data = replace(lorenz())  # for which no scorer is cached
    for start in (
        lambda: train([replace(job(), data=fresh_data)], tmp_path),
        lambda: train([replace(job(), data=fresh_data)])[0].summary(),
        lambda: ra.train("mlp", fresh_data, **SMALL),
    ):
        with pytest.raises(KeyboardInterrupt) as stop:
            start()
        [line] = stop.value._render_traceback_()
        assert "stopped" in line


@pytest.fixture
def cell_outputs(monkeypatch):
    """Makes this process look like a notebook's kernel. Gives all that is displayed, and each update of it."""
    shown = []
    monkeypatch.delenv("RELALIGN_COMMAND", raising=False)
    monkeypatch.setattr(IPython, "get_ipython", lambda: SimpleNamespace(kernel=object()))
    for method in ("display", "update"):
        monkeypatch.setattr(IPython.display.DisplayHandle, method, lambda self, content, raw: shown.append(content))
    return shown


def test_in_a_notebook_the_bar_comes_at_once_as_html_alone(cell_outputs, tmp_path, monkeypatch, capsys):
    shown_before_the_checks = []
    monkeypatch.setattr(grid, "check_jobs", lambda jobs: shown_before_the_checks.append(len(cell_outputs)))
    train([job(), job(seed=1)], tmp_path, label="a < b")
    assert shown_before_the_checks == [1]
    assert all(list(content) == ["text/html"] for content in cell_outputs)
    assert cell_outputs[-1]["text/html"].startswith('a &lt; b: <progress value="2" max="2">')
    assert capsys.readouterr().err == ""

    train([job()], tmp_path)
    assert cell_outputs[-1] == {"text/html": ""}  # there was nothing to train


def test_under_the_command_the_bar_goes_to_stderr(cell_outputs, monkeypatch, capsys):
    monkeypatch.setenv("RELALIGN_COMMAND", "1")
    monkeypatch.setattr(progress.TextBar, "DELAY_SECONDS", 0)
    train([job()], label="sweep")
    assert "sweep: 1/1 runs" in capsys.readouterr().err and cell_outputs == []
