"""Notebooks 11 and 12 on a reader's own files."""

import subprocess
import sys
from itertools import product

import numpy as np
import pandas as pd
import pytest

import relalign as ra
from relalign._runtime import notebooks
from relalign._runtime.cli import runner
from relalign.errors import InputError

pytestmark = pytest.mark.slow

BRIEF = {"steps_per_epoch": 10, "max_epochs": 2}


def signal(steps):
    """(steps, 2): a noisy oscillation."""
    phase = np.arange(steps)[:, None] / 3 + [0, 1]
    return np.sin(phase) + 0.1 * np.random.default_rng(0).normal(size=(steps, 2))


def open_with(lab, number, changes=None, **parameters):
    kernel = lab.open(number, **changes or {})
    kernel.parameters |= parameters
    return kernel


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(ra, "train", lambda *_, **__: pytest.fail("a model is trained"))


@pytest.fixture(params=["JupyterLab", "the command"])
def repository(request, lab, tmp_path, monkeypatch):
    """The folder that holds the lab's notebooks, with the working folder that one way of running them has."""
    monkeypatch.setattr(notebooks, "CHECKOUT", tmp_path)
    monkeypatch.chdir(lab.path("11").parent if request.param == "JupyterLab" else tmp_path)
    return tmp_path


def cells_from(kernel, name):
    """Run the parameters and the setup, and then only the cells that use a name."""
    kernel.run(["parameters", "setup"])
    for cell in notebooks.code_cells(kernel.path):
        if name in cell.source and not cell.tags:
            kernel.execute(cell.source)
    return kernel


# Notebook 11


def test_notebook_11_compares_files_and_writes_the_table(lab, tmp_path):
    files = [str(tmp_path / "a.csv"), str(tmp_path / "b.csv")]
    pd.DataFrame(signal(600)).to_csv(files[0])
    pd.DataFrame(np.tanh(signal(600))).to_csv(files[1])
    kernel = open_with(lab, "11", files=files).run(None)
    assert kernel.result.table.query("metric == 'cka'").score.item() > 0.9
    assert "a & b & cosine" in (lab.out / "compare" / "alignment.tex").read_text()


@pytest.mark.parametrize("folder", [".", "notebooks", "notebooks/your_work"])
def test_notebook_11_finds_seeds_by_a_relative_pattern_and_writes_under_runs(lab, repository, folder):
    for name, seed in product("ab", range(2)):
        np.save(repository / folder / f"{name}{seed}.npy", np.tanh((seed + 1) * signal(100)))
    files = {"a": "a?.npy", "b": ["b0.npy", "b1.npy(raw=True)"]}
    kernel = cells_from(open_with(lab, "11", files=files, profile=None, out=None), "files")
    assert any(note.startswith("seeds: 'a' 2, 'b' 2") for note in kernel.result.notes)
    assert (repository / "runs" / "compare" / "alignment.pdf").read_bytes().startswith(b"%PDF")


# Notebook 12


@pytest.mark.parametrize("folder", [".", "notebooks", "notebooks/your_work"])
def test_notebook_12_finds_a_relative_path_with_options(lab, repository, folder):
    np.save(repository / folder / "mine.npy", signal(600))
    data = cells_from(open_with(lab, "12", recording="mine.npy(difference=True)"), "read_recording").data
    assert data.name == "mine"
    assert data.differenced


@pytest.mark.parametrize("steps", [100, 300, 338])
def test_a_short_recording_is_refused_before_training_with_the_length_that_is_needed(lab, no_training, steps):
    with pytest.raises(InputError, match=f"has {steps} steps, but with L = 32 and H = 10 this notebook needs 339"):
        open_with(lab, "12", recording=signal(steps)).run(None)


def test_short_trials_are_refused_before_training(lab, no_training):
    with pytest.raises(InputError, match="holds 4 windows.*a test part of 51 steps"):
        open_with(lab, "12", recording=signal(3 * 45).reshape(3, 45, 2)).run(None)


def test_the_length_that_is_named_is_enough_and_a_result_of_read_is_read(lab):
    frame = pd.DataFrame(signal(339), columns=["x", "y"]).assign(unwanted=lambda frame: frame.x**2)
    kernel = open_with(lab, "12", BRIEF, recording=ra.read(frame, columns=["x", "y"])).run(None)
    assert "2 channels (x, y)" in kernel.data.note
    assert "observed state" in set(kernel.scores.b)


def test_a_change_of_the_window_is_applied(lab, tmp_path):
    pd.DataFrame(signal(300)).to_csv(tmp_path / "short.csv")
    kernel = open_with(lab, "12", BRIEF | {"L": 8}, recording=tmp_path / "short.csv").run(None)
    assert {run.job.config.L for run in kernel.runs.values()} == {8}
    assert kernel.spaces["raw window"].shape[1] == 8 * 2


@pytest.mark.parametrize(
    ("number", "changes", "message"),
    [
        ("12", {"seeds": 3}, "'seeds'; choose from L, H"),
        ("12", {"L": 0}, "whole number"),
        ("11", {"L": 8}, "no setting"),
    ],
)
def test_a_change_that_cannot_be_applied_is_refused(lab, no_training, number, changes, message):
    with pytest.raises(InputError, match=message):
        lab.run(number, **changes)


def test_a_model_that_learns_nothing_is_left_out_with_a_line(lab, monkeypatch, capsys):
    train = ra.train

    def ruin_the_mlp(model, data, **options):
        return train(model, data, **options, lr=1e3) if model == "mlp" else train(model, data, **options)

    monkeypatch.setattr(ra, "train", ruin_the_mlp)
    kernel = open_with(lab, "12", BRIEF | {"L": 8}, recording=signal(300)).run(None)
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Left out")]
    assert "mlp learnt nothing" in line
    assert list(kernel.runs) == ["gru", "transformer", "esn"]
    assert "GRU" in set(kernel.scores.a)


# Under the command


def test_the_command_passes_on_only_the_settings_that_a_notebook_has(lab, monkeypatch):
    passed = {}

    def note_the_changes(folder, notebook, content, parameters):
        passed[notebook.number] = parameters["changes"]
        return []

    monkeypatch.setattr(runner, "execute_into", note_the_changes)
    changes = {"L": 8, "seeds": 3, "device": "cpu"}
    runner.run("smoke", lab.out, notebooks.select("11,12,13", False), changes, go_on=False)
    assert passed == {"11": {}, "12": {"L": 8}, "13": changes, "13b": changes}


def test_the_command_refuses_a_setting_that_would_reach_no_notebook(tmp_path):
    command = [sys.executable, "-m", "relalign", "run", "--only", "12", "-p", "seeds", "3"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode != 0
    assert "notebook 12 has no setting seeds" in finished.stderr
