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
from relalign._runtime.results import folder as folders
from relalign._runtime.results.folder import Folder, checksum, latents_file
from relalign.errors import InputError
from relalign.study import Study

pytestmark = pytest.mark.slow

LONG = "я" * 52
MANY_OPTIONS = "lorenz(" + ", ".join(f"option_{i}=0.123456" for i in range(20)) + ")"


OLD_BASIS = {"settings": {}, "definitions": {}, "scoring": {"method": "default"}, "labels": {"reference": "state"}}


def save_latents(folder, contents):
    with folder.change() as change:
        for system, content in contents.items():
            change.add(latents_file(system), content, OLD_BASIS | {"grid": {}})


def read_latents(root, system):
    return Folder(root).read(latents_file(system), Folder(root).record())


def write_old_record(root, checksums):
    files = {file: {"sha256": value, "basis": "old"} for file, value in checksums.items()}
    record = {"format": 2, "bases": {"old": OLD_BASIS | {"seeds": 1}}, "files": files}
    (root / "provenance.json").write_text(json.dumps(record))


def one_number(number):
    return pd.DataFrame({"number": [number]})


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
    results = Folder(tmp_path)
    save_latents(results, {system: f"old {system}".encode() for system in systems})
    save_latents(results, {system: f"new {system}".encode() for system in reversed(systems)})

    for age, folder in {"new": tmp_path, "old": tmp_path / "outdated" / "1"}.items():
        names = names_on_disk(folder / "latents")
        assert len({name.casefold() for name in names}) == len(names) == len(systems)
        assert max(len(name.encode()) for name in names) <= 143
        for system in systems:
            assert read_latents(folder, system) == f"{age} {system}".encode()


def test_a_name_that_fits_is_kept_and_a_long_one_stays_recognisable(tmp_path):
    save_latents(Folder(tmp_path), dict.fromkeys(["lorenz", "EEG_left", "hopf(T=50)", LONG], b""))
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
        files[f"latents/{quote(system)}.npz"] = checksum(system.encode())
    write_old_record(tmp_path, files)
    before = names_on_disk(tmp_path / "latents")

    for system in systems:
        assert read_latents(tmp_path, system) == system.encode()
    save_latents(Folder(tmp_path), {system: system.encode() for system in systems})
    assert names_on_disk(tmp_path / "latents") == before


def test_a_study_that_lists_a_file_which_it_could_not_write_goes_on(tmp_path):
    (tmp_path / "latents").mkdir()
    files = {f"latents/{quote(LONG)}.npz": checksum(b"lost")}
    write_old_record(tmp_path, files)
    save_latents(Folder(tmp_path), {LONG: b"latents"})
    assert read_latents(tmp_path, LONG) == b"latents"


def test_tables_and_figures_with_such_names_are_saved_and_published(tmp_path, monkeypatch):
    target = Folder(tmp_path / "figures", published=True)
    monkeypatch.setattr(folders, "published", lambda: target)
    study = Study("paper", tmp_path / "run")
    names = [LONG * 3, "gain", "Gain"]
    for number, name in enumerate(names):
        study.result(name, one_number, number=number)
    study.figure(LONG * 3, lambda: plt.figure(figsize=(1, 1)))
    publish.publish(Folder(tmp_path / "run"))

    assert [target.table(name).number[0] for name in names] == [0, 1, 2]
    assert len({path.name.casefold() for path in target.root.glob("data/*.csv")}) == 3
    assert target.read(f"figures/{LONG * 3}.png", target.record()).startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["beta=8/3", "../elsewhere"])
def test_a_name_with_a_slash_is_refused_and_the_study_still_opens(tmp_path, name):
    study = Study("smoke", tmp_path)
    study.result("kept", one_number, number=1)
    with pytest.raises(InputError, match="cannot name a table or a figure"):
        study.result(name, one_number, number=2)
    assert Study("smoke", tmp_path).table("kept").number[0] == 1
