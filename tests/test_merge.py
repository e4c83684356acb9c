"""`relalign merge` gives the study that training all systems together would, or refuses."""

import shutil

import pandas as pd
import pytest

from relalign._runtime.cli.merge_command import merge
from relalign._runtime.results import basis
from relalign._runtime.results.folder import Folder
from relalign.errors import InputError, ResourceError
from relalign.models import mlp
from relalign.study import Study


def train_into(lab, folder, systems, **changes):
    lab.out = folder
    lab.start_from("05", systems=systems, **changes)
    return folder


def train_after_an_edit(lab, folder, systems):
    lab.out = folder
    lab.train(systems=systems)
    lab.run("05")
    return folder


@pytest.mark.slow
def test_merged_studies_equal_one_that_was_trained_together(lab, tmp_path):
    parts = [train_into(lab, tmp_path / system, system) for system in ("hopf", "limit_cycle")]
    together = Study("smoke", train_into(lab, tmp_path / "together", "hopf,limit_cycle"))
    shutil.rmtree(parts[1] / "store")
    merge(parts, tmp_path / "joined")

    joined = Study("smoke", tmp_path / "joined")
    for name in ("sweep", "runs", "history", "alignment", "embeddings"):
        pd.testing.assert_frame_equal(joined.table(name), together.table(name))
    assert joined.systems == ["hopf", "limit_cycle"] and joined.latents("limit_cycle").trained
    assert [part["systems"] for part in Folder(tmp_path / "joined").record()["parts"]] == [["hopf"], ["limit_cycle"]]
    with pytest.raises(InputError, match="both hold hopf"):
        merge([parts[0], tmp_path / "joined"], tmp_path / "refused")
    with pytest.raises(InputError, match="not empty"):
        merge(parts, parts[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"L": 6}, "L 8, not 6"),
        ({"seeds": 2}, "seeds 1, not 2"),
        ({"anchors": 6}, "anchors"),
        ({"models": "mlp"}, "models"),
    ],
)
@pytest.mark.slow
def test_parts_with_other_settings_are_refused(lab, tmp_path, changes, message):
    parts = [train_into(lab, tmp_path / "a", "hopf"), train_into(lab, tmp_path / "b", "limit_cycle", **changes)]
    with pytest.raises(InputError, match=message):
        merge(parts, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("edited", ["search for esn", "another version of lib", "another version of the notebook"])
@pytest.mark.slow
def test_parts_made_by_other_code_are_refused(lab, tmp_path, monkeypatch, edited):
    first = train_into(lab, tmp_path / "a", "hopf")
    if edited == "search for esn":
        lab.edit("03", '"leak": [0.2,', '"leak": [0.3,')
    elif edited == "another version of the notebook":
        lab.edit("03", "untrained_seeds: int = 20", "untrained_seeds: int = 2")
    else:
        forward = mlp.MLPEncoder.forward
        monkeypatch.setattr(mlp.MLPEncoder, "forward", lambda self, past: forward(self, past).tanh())
        monkeypatch.setattr(basis, "lib_fingerprint", basis.lib_fingerprint.__wrapped__)
    with pytest.raises(InputError, match=edited):
        merge([first, train_after_an_edit(lab, tmp_path / "b", "limit_cycle")], tmp_path / "refused")


@pytest.mark.slow
def test_tables_of_two_versions_of_an_analysis_are_not_joined(lab, tmp_path, capsys):
    first = train_into(lab, tmp_path / "a", "hopf")
    lab.edit("05", 'agg(score="mean"', 'agg(score="min"')
    merge([first, train_after_an_edit(lab, tmp_path / "b", "limit_cycle")], tmp_path / "joined")
    assert "alignment.csv cannot be joined from these parts; run notebook 05" in capsys.readouterr().err
    assert sorted(path.stem for path in tmp_path.glob("joined/tables/[ae]*")) == ["embeddings"]


@pytest.mark.slow
def test_a_merge_that_is_cut_short_can_be_repeated(lab, tmp_path, monkeypatch):
    def disk_is_full(*arguments, **options):
        raise OSError(28, "No space left on device")

    parts = [train_into(lab, tmp_path / system, system) for system in ("hopf", "limit_cycle")]
    with monkeypatch.context() as patch, pytest.raises(ResourceError, match="No space left"):
        patch.setattr(shutil, "copytree", disk_is_full)
        merge(parts, tmp_path / "joined")
    assert not (tmp_path / "joined").exists()
    (tmp_path / ".joined.merging" / "tables").mkdir(parents=True)  # as a killed merge leaves it
    (tmp_path / ".joined.merging" / "tables" / "runs.csv").write_text("half")
    merge(parts, tmp_path / "joined")
    assert len(Study("smoke", tmp_path / "joined").table("runs")) == 4 and not list(tmp_path.glob(".joined*"))


@pytest.mark.slow
def test_a_merged_study_without_runs_or_latents_shows_its_tables_until_their_code_changes(lab, tmp_path):
    parts = [train_into(lab, tmp_path / system, system) for system in ("hopf", "limit_cycle")]
    for part in parts:
        shutil.rmtree(part / "store")
        shutil.rmtree(part / "latents")
    merge(parts, tmp_path / "joined")
    lab.out = tmp_path / "joined"
    assert set(lab.run("05").scores.system) == {"hopf", "limit_cycle"}
    lab.edit("05", 'agg(score="mean"', 'agg(score="min"')
    with pytest.raises(InputError, match="no current latents/hopf.npz; run notebook 03"):
        lab.run("05")
