"""Recordings are split without leaks, and their time steps are checked."""

from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

import relalign as ra
from relalign.errors import InputError
from relalign.study import Study
from relalign.toolkit.recordings import load_recording
from relalign.toolkit.sources import load_source, source_name

L, H = 6, 4


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def load(tmp_path, content, name="rec"):
    if isinstance(content, dict):
        pd.DataFrame(content).to_csv(path := tmp_path / f"{name}.csv", index=False)
    else:
        np.save(path := tmp_path / f"{name}.npy", content)
    return load_recording(str(path), L, H)


def originals(data):
    """The first channel of each trajectory of each split, as the whole numbers that it was saved as."""
    splits = [(split * data.std + data.mean)[..., 0] for split in (data.train, data.val, data.test)]
    return [[x[x.isfinite()].round().int().tolist() for x in split] for split in splits]


@pytest.mark.parametrize("T", [70, 73, 520])
def test_one_series_is_split_in_time_with_gaps_and_scaled_by_its_training_part(tmp_path, T):
    data = load(tmp_path, np.arange(T))
    (train,), (val,), (test,) = originals(data)
    assert (train[0], val[0] - train[-1], test[0] - val[-1], test[-1]) == (0, L + H + 1, L + H + 1, T - 1)
    assert len(val) == len(test) == (T - 20) // 5
    assert data.mean.item() == pytest.approx(np.mean(train))
    assert (data.name, data.dt) == ("rec", 1)
    assert "split in time" in data.note and "delay embedding of 6" in data.note


def test_whole_trials_of_unequal_length_go_to_one_split_each(tmp_path):
    trial = np.repeat(np.arange(10), 10 + np.arange(10))
    splits = originals(load(tmp_path, {"x": trial, "Trial": [f"run {i}" for i in trial]}))
    assert list(map(len, splits)) == [6, 2, 2]
    assert sorted(x for split in splits for x in split) == [[i] * (10 + i) for i in range(10)]


def test_two_trials_are_each_split_in_time(tmp_path):
    data = load(tmp_path, noise(2, 120, 3))
    assert (data.train.shape, data.test.shape) == ((2, 60, 3), (2, 20, 3))


def test_an_array_a_table_and_a_folder_give_the_same_data(tmp_path):
    x, folder = noise(11, 12, 2), tmp_path / "my.trials"
    folder.mkdir()
    for i, trial in enumerate(x):
        pd.DataFrame(trial, columns=["u", "v"]).to_csv(folder / f"trial{i}.csv", index=False)
    (folder / "._trial0.csv").write_bytes(b"\0")
    (folder / "notes.md").write_text("notes")
    u, v = x.transpose(2, 1, 0).reshape(2, -1)
    interleaved = {"time": np.arange(12).repeat(11), "trial": np.tile(np.arange(11), 12), "u": u, "v": v}
    expected, from_folder = load(tmp_path, x), load_recording(f"{folder}/", L, H)
    for data in [from_folder, load(tmp_path, interleaved)]:
        assert torch.equal(data.train, expected.train) and torch.equal(data.test, expected.test)
    assert from_folder.name == "my.trials"
    assert "notes.md" in from_folder.note and "._trial0" not in from_folder.note

    pd.DataFrame(x[5, :, ::-1], columns=["V", "u"]).to_csv(folder / "trial5.csv", index=False)
    assert torch.equal(load_recording(folder, L, H).train, expected.train)
    pd.DataFrame(x[0], columns=["w", "u"]).to_csv(folder / "trial5.csv", index=False)
    with pytest.raises(InputError, match=r"trial5.csv has 2 channels \(w, u\) but"):
        load_recording(str(folder), L, H)


@pytest.mark.parametrize(
    ("time", "dt"),
    [
        (np.arange(301) * 0.1, 0.1),
        ((np.arange(301) / 300).round(3), 1 / 300),
        ((np.arange(301) / 30).round(2), 1 / 30),
        ([f"{t:.4g}" for t in 7 + np.arange(301) / 30], 1 / 30),
        (1.7e9 + np.arange(301) / 1000, 0.001),
        (pd.date_range("2024", periods=301, freq="15min"), 900),
    ],
)
def test_dt_comes_from_times_even_if_rounded(tmp_path, time, dt):
    assert load(tmp_path, {"Time": time, "x": noise(301)}).dt == pytest.approx(dt, rel=1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"t": np.delete(np.arange(101), 40), "x": noise(100)}, "uneven time steps, 2 before line 42"),
        ({"t": np.r_[0:500:10, 500:1100:12], "x": noise(100)}, "uneven time steps"),
        ({"t": np.arange(100) + noise(100) / 20, "x": noise(100)}, "uneven time steps"),
        ({"t": np.r_[:50, 49:99], "x": noise(100)}, "does not rise at line 52"),
        ({"t": np.r_[:10, :10, :20:2], "trial": np.arange(30) // 10, "x": noise(30)}, "time step of 2 but"),
        ({"trial": np.arange(29) // 10, "x": noise(29)}, "trial '2' has 9 steps, fewer than L \\+ H = 10"),
        ({"trial": np.arange(60) // 10 % 3, "x": noise(60)}, "label returns in line 32"),
        (noise(69, 2), "69 steps.* needs 70"),
        (noise(3, 500), "transposed"),
        (noise(5, 3, 50), "transposed"),
        (np.c_[noise(100), np.ones(100)], "channel 2 is constant"),
    ],
)
def test_unusable_recordings_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=f"rec.*{message}"):
        load(tmp_path, content)


def test_the_name_is_the_plain_stem_and_key(tmp_path):
    np.savez(tmp_path / "=eeg.npz", left=noise(80), right=noise(80))
    source = f"{tmp_path}/=eeg.npz:left"
    assert source_name(source) == load_source(source, L, H).name == "eeg_left"


@pytest.mark.slow
def test_a_study_on_a_trend_names_its_reference_and_says_that_it_failed(lab, tmp_path, capsys):
    t = np.arange(400)
    pd.DataFrame({"co2": t / 10 + np.sin(t / 2)}).to_csv(path := tmp_path / "co2.csv")
    systems = [str(path), f"{path}(difference=True)", "logistic_map"]
    runs = lab.train(systems=systems, models="mlp").runs.set_index("system")
    assert "co2: 1 of 1 models lose to persistence" in (said := capsys.readouterr().err) and "logistic" not in said
    assert runs.outside["co2"] == 1 and runs.outside["co2(difference=True)"] == 0

    study = Study("smoke", lab.out)
    for name, steps, words in [("co2", 8, "a delay embedding of 8 states"), ("logistic_map", 1, "the true system")]:
        latents = study.latents(name)
        z, true = latents.trained["mlp", 0], latents.past[:, -steps:, 0]
        scores = [runs.alignment_true[name], study.scorer(latents)(z)]
        assert scores == pytest.approx([ra.alignment_score(z, true, latents.anchors)] * 2, abs=1e-5)
        assert study.reference_name(name) == words
    study.figure("mine", lambda runs: plt.figure(figsize=(12, 1)))
    assert "outside the training range" in plt.gcf().texts[0].get_text()


def test_figure_1_gets_every_peak_of_a_fast_oscillation(notebook):
    wave = np.sin(np.arange(2000) * 0.85)[None, :, None]
    drawn = notebook("05").first_trajectories(SimpleNamespace(trajectories=wave)).x0.to_numpy()
    assert ((drawn[1:-1] > drawn[:-2]) & (drawn[1:-1] >= drawn[2:])).sum() == 271
