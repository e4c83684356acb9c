"""A study's files can be named after any text: long, in any script, or alike but for letter case."""

import json
import shutil
from urllib.parse import quote

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from relalign._runtime.cli import publish
from relalign._runtime.cli.merge_command import merge
from relalign.errors import InputError
from relalign.study import Study
from relalign.study.results import Results, latents_file, sha256

LONG = "я" * 52
MANY_OPTIONS = "lorenz(" + ", ".join(f"option_{i}=0.123456" for i in range(20)) + ")"


def save_latents(results: Results, contents: dict[str, bytes]) -> None:
    with results.editing() as record:
        for system, content in contents.items():
            results.write(record, latents_file(system), content)


def names_on_disk(folder) -> list[str]:
    return sorted(path.name for path in folder.iterdir())


def recording(folder, name: str, period: float) -> str:
    phase = np.arange(900) / period
    np.save(folder / f"{name}.npy", np.c_[np.sin(phase), np.cos(phase)])
    return str(folder / f"{name}.npy")


def test_recordings_with_long_and_like_names_train_score_again_and_merge(lab, tmp_path):
    first_part = [recording(tmp_path, LONG, period=5), recording(tmp_path, "Rec", period=6)]
    lab.train(systems=",".join(first_part), models="mlp")
    shutil.move(lab.out, tmp_path / "first")
    lab.train(systems=recording(tmp_path, "rec", period=7), models="mlp")
    merge([tmp_path / "first", lab.out], tmp_path / "joined")

    assert len({name.casefold() for name in names_on_disk(tmp_path / "joined" / "latents")}) == 3
    joined = Study("smoke", tmp_path / "joined", {"anchors": 4})  # other anchors, so the runs are scored again
    for system, part in {LONG: tmp_path / "first", "Rec": tmp_path / "first", "rec": lab.out}.items():
        latents = joined.latents(system)
        assert len(latents.anchors) == 4
        np.testing.assert_array_equal(latents.past, Study("smoke", part).latents(system).past)


@pytest.mark.parametrize(
    "systems",
    [
        [LONG, LONG + "ы"],
        [MANY_OPTIONS, MANY_OPTIONS.replace("option_19", "option_20")],
        ["a" + "観測" * 40, "🙂" * 60],
        ["eeg", "EEG", "Eeg"],
        ["hopf(t=50)", "hopf(T=50)"],
    ],
)
def test_each_system_has_a_file_of_its_own_on_any_disk_also_once_outdated(tmp_path, systems):
    results = Results(tmp_path)
    save_latents(results, {system: f"old {system}".encode() for system in systems})
    save_latents(results, {system: f"new {system}".encode() for system in reversed(systems)})

    for age, folder in {"new": tmp_path, "old": tmp_path / "outdated" / "1"}.items():
        names = names_on_disk(folder / "latents")
        assert len({name.casefold() for name in names}) == len(names) == len(systems)
        assert max(len(name.encode()) for name in names) <= 143
        for system in systems:
            assert Results(folder).read(latents_file(system)) == f"{age} {system}".encode()


def test_a_name_that_fits_is_kept_and_a_long_one_stays_recognisable(tmp_path):
    save_latents(Results(tmp_path), dict.fromkeys(["lorenz", "EEG_left", "hopf(T=50)", LONG], b""))
    *usual, shortened = names_on_disk(tmp_path / "latents")
    assert usual == ["EEG_left.npz", "hopf%28T%3D50%29.npz", "lorenz.npz"]
    assert shortened.startswith("я" * 50 + "~") and shortened.endswith(".npz")


def test_a_stored_study_opens_under_the_file_names_that_it_has(tmp_path):
    """Earlier releases named every file by percent-encoding, up to the 255 bytes that the disk allowed."""
    (tmp_path / "latents").mkdir()
    (tmp_path / "latents" / "Probe").touch()
    tells_case_apart = not (tmp_path / "latents" / "probe").exists()
    systems = ["я" * 40, "Rec", "rec"] if tells_case_apart else ["я" * 40, "Rec"]
    files = {}
    for system in systems:
        (tmp_path / "latents" / f"{quote(system)}.npz").write_bytes(system.encode())
        files[f"latents/{quote(system)}.npz"] = {"sha256": sha256(system.encode())}
    (tmp_path / "provenance.json").write_text(json.dumps({"format": 2, "files": files}))
    before = names_on_disk(tmp_path / "latents")

    for system in systems:
        assert Results(tmp_path).read(latents_file(system)) == system.encode()
    save_latents(Results(tmp_path), {system: system.encode() for system in systems})
    assert names_on_disk(tmp_path / "latents") == before


def test_a_study_that_lists_a_file_which_it_could_not_write_goes_on(tmp_path):
    (tmp_path / "latents").mkdir()
    files = {f"latents/{quote(LONG)}.npz": {"sha256": sha256(b"lost")}}
    (tmp_path / "provenance.json").write_text(json.dumps({"format": 2, "files": files}))
    save_latents(Results(tmp_path), {LONG: b"latents"})
    assert Results(tmp_path).read(latents_file(LONG)) == b"latents"


def test_tables_and_figures_with_such_names_are_saved_and_published(tmp_path, monkeypatch):
    target = Results(tmp_path / "figures", published=True)
    monkeypatch.setattr(publish, "published", lambda: target)
    monkeypatch.setattr(publish, "refresh", lambda _: None)
    study = Study("paper", tmp_path / "run")
    names = [LONG * 3, "gain", "Gain"]
    for number, name in enumerate(names):
        study.save_table(name, pd.DataFrame({"number": [number]}))
    study.save_figure(plt.figure(figsize=(1, 1)), LONG * 3, None)
    publish.publish(study.source, [])

    assert [target.table(name).number[0] for name in names] == [0, 1, 2]
    assert len({path.name.casefold() for path in target.root.glob("data/*.csv")}) == 3
    assert target.read(f"figures/{LONG * 3}.png").startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["beta=8/3", "../elsewhere"])
def test_a_name_with_a_slash_is_refused_and_the_study_still_opens(tmp_path, name):
    study = Study("smoke", tmp_path)
    study.save_table("kept", pd.DataFrame({"x": [1]}))
    with pytest.raises(InputError, match="cannot name a table or a figure"):
        study.save_table(name, pd.DataFrame({"x": [2]}))
    assert Study("smoke", tmp_path).table("kept").x[0] == 1
