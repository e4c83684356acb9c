"""No result is read, shown or saved as something that it is not; and a run loses nothing.

Most tests are a sequence of steps that a reader could take in JupyterLab, with kernels that stay alive.
"""

import json
import os
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import relalign as ra
from relalign import relative
from relalign._runtime import notebooks
from relalign._runtime.cli import runner
from relalign._runtime.results import basis
from relalign._runtime.results import folder as folders
from relalign._runtime.results.folder import Folder
from relalign.errors import InputError, ResourceError
from relalign.study import Study

pytestmark = pytest.mark.slow

MEAN, MINIMUM = 'agg(score="mean"', 'agg(score="min"'
DRAW = """
import matplotlib.pyplot as plt
def draw(alignment):
    return plt.figure(figsize=(14, 1))
study.figure("mine", draw)
"""


def blank(runs):
    return plt.figure(figsize=(14, 1))


def contents(folder):
    """Of every result in a study's folder, and of its record."""
    files = [path for path in folder.rglob("*") if path.is_file() and "store" not in path.parts]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files if not path.name.startswith(".")}


@pytest.fixture
def command(lab, monkeypatch):
    """`relalign run --only ...`, with the notebooks run by `lab`."""

    def execute(execution, parameters):
        lab.run(execution.source.stem, parameters["profile"], **parameters["changes"])
        execution.output.write_text(json.dumps({"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": []}))

    monkeypatch.setattr(runner, "execute", execute)
    return lambda only, **changes: runner.run(None, lab.out, notebooks.select(only, False), changes, go_on=True)


# A study that changes under an open notebook


def test_results_of_an_earlier_training_are_refused_with_the_notebook_to_run(lab):
    lab.start_from("05")
    with pytest.raises(InputError, match="no current tables/anchors.csv; run notebook 06"):
        Study("smoke", lab.out).table("anchors")
    lab.train(L=6)
    with pytest.raises(InputError, match="no current tables/alignment.csv; run notebook 05"):
        Study("smoke", lab.out).table("alignment")
    with pytest.raises(InputError, match="made with L 6, not 8; run notebook 03"):
        Study("smoke", lab.out, {"L": 8}).table("runs")
    with pytest.raises(InputError, match="made with profile smoke, not quick"):
        Study("quick", lab.out).table("runs")
    earlier = Study(None, lab.out / "outdated" / "1")
    assert "L = 8" in repr(earlier) and len(earlier.table("alignment")) == 2 and earlier.latents("hopf").trained


def test_a_notebook_left_open_draws_nothing_after_a_retraining(lab, corners, capsys):
    lab.start_from("05", "06")
    left_open = lab.run("07", tags=["parameters", "setup"])
    left_open.execute(DRAW)
    assert list(lab.out.glob("figures/*"))
    lab.train(L=6)
    lab.run("05"), lab.run("06")
    left_open.run(["figure"])
    assert len(corners) == 1 and not list(lab.out.glob("figures/*"))
    assert capsys.readouterr().err.count("was made with L 6, not 8") == 8
    left_open.run(["parameters", "setup"]).execute(DRAW)
    assert "L = 8" in corners[0] and "L = 6" in corners[1]


@pytest.mark.parametrize("edit", ["profile = 'smoke'", "changes['seeds'] = 1", "out = 'elsewhere'"])
def test_a_changed_parameter_does_not_pass_off_the_published_study(lab, corners, edit):
    kernel = lab.run("07", profile=None, tags=["parameters", "setup"])
    kernel.execute(edit)
    with pytest.raises(InputError, match="has changed since `study` was opened"):
        kernel.execute(kernel.cells("figure")[-1] + DRAW)
    assert not corners


def test_a_definition_saved_later_does_not_turn_an_open_notebook_against_the_folder(lab):
    lab.start_from()
    left_open = lab.run("05")
    lab.edit("04", "return zscore(z)", "return z")
    lab.run("05")
    rescored = contents(lab.out)
    with pytest.raises(InputError, match="of 04_relative_embeddings was saved after this notebook had started"):
        left_open.run(["result"])
    assert contents(lab.out) == rescored


def test_a_result_is_not_saved_if_its_input_is_replaced_while_it_is_made(lab):
    lab.start_from()
    study, retrain = Study("smoke", lab.out), lambda: lab.train(seeds=2)

    def count_runs(runs, meanwhile):
        meanwhile()
        return pd.DataFrame({"runs": [len(runs)]})

    with pytest.raises(InputError, match="runs.csv has been replaced since it was read here"):
        study.result("count", count_runs, meanwhile=retrain.__call__)
    assert not (lab.out / "tables" / "count.csv").exists()


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("old = study.table('runs')\ndef make(): return old", "make uses the variable 'old'"),
        ("OLD = study.table('runs')\ndef make(): return OLD", "make uses the variable 'OLD'"),
        ("L = 8\ndef size(): return L\ndef make(): return pd.DataFrame([size()])", "size uses the variable 'L'"),
        ("def make(old=study.table('runs')): return old", "has a table as a default value"),
        ("def make(): return study.table('runs')", "make asks the study for runs; take it as an argument"),
        ("def make(rnus): return rnus", "no current tables/rnus.csv"),
        ("def make(runs): return runs.test_mse", "returns a Series for mine; return a DataFrame"),
    ],
)
def test_a_result_is_made_only_from_what_it_declares(lab, cell, message):
    lab.start_from()
    kernel = lab.run("05", tags=["parameters", "setup"])
    with pytest.raises(InputError, match=message):
        kernel.execute(f"{cell}\nstudy.result('mine', make)")


# Edited and copied notebooks


def test_an_edited_analysis_is_refused_until_it_has_run(lab):
    lab.start_from("05", seeds=2)
    means = Study("smoke", lab.out).table("alignment").score
    lab.edit("05", '"""A row for each ordered pair', '"""A reworded row for each ordered pair')
    assert Study("smoke", lab.out).table("alignment").score.equals(means)

    lab.edit("05", MEAN, MINIMUM)
    with pytest.raises(InputError, match="make_alignment in 05_alignment has changed since it made tables/alignment"):
        Study("smoke", lab.out).table("alignment")
    assert len(Study("smoke", lab.out).table("embeddings"))  # which that function does not reach
    assert Study(None, lab.out).table("alignment").score.equals(means)  # as it was made
    lab.run("05")
    minima = Study("smoke", lab.out).table("alignment").score
    assert (minima <= means).all() and (minima < means).any()


def test_what_was_made_from_an_edited_result_is_refused_too(lab):
    lab.start_from("05")
    lab.edit("03", "SWEEP_SEED = 1000", "SWEEP_SEED = 1001")
    with pytest.raises(InputError, match="run_sweep in 03_training has changed"):
        Study("smoke", lab.out).table("alignment")


def test_an_edit_that_is_not_saved_holds_in_its_own_notebook_alone(lab, corners, capsys):
    lab.start_from(seeds=2)
    kernel = lab.run("05")
    kernel.execute(kernel.cells("result")[0].replace(MEAN, MINIMUM))
    assert "Save this notebook, or the others will refuse the result" in capsys.readouterr().err
    kernel.execute(DRAW)
    assert len(corners) == 1
    with pytest.raises(InputError, match="has changed since it made tables/alignment.csv, or is not saved"):
        Study("smoke", lab.out).table("alignment")
    lab.edit("05", MEAN, MINIMUM)
    assert Study("smoke", lab.out).table("alignment").equals(kernel.scores)


@pytest.mark.parametrize("name", ["05_alignment-Copy1", "05_alignment_mine", "my_ideas", "20_mine"])
def test_a_copy_shows_its_own_numbers_and_writes_nothing(lab, capsys, corners, name):
    lab.start_from("05", seeds=2)
    means = Study("smoke", lab.out).table("alignment").score
    before = contents(lab.out)
    lab.duplicate("05", name)
    lab.edit(name, MEAN, MINIMUM)
    copy = lab.run(name)
    copy.execute(DRAW + "read_back = study.table('alignment')")
    assert (copy.scores.score < means).any() and copy.read_back.equals(copy.scores)
    assert "alignment: not saved into the study, since" in capsys.readouterr().err
    assert contents(lab.out) == before and Study("smoke", lab.out).table("alignment").score.equals(means)


def test_a_copy_does_not_score_or_train_the_study_again(lab):
    lab.start_from()
    before = contents(lab.out)
    lab.duplicate("05", "05_alignment-Copy1")
    with pytest.raises(InputError, match="a copy of a notebook does not score the study again"):
        lab.run("05_alignment-Copy1", anchors=3)
    lab.duplicate("03", "03_training-Copy1")
    copy = lab.run("03_training-Copy1", **lab.TINY | {"L": 6, "device": "cpu"})
    assert set(copy.runs.L) == {6} and contents(lab.out) == before


def test_a_numbered_notebook_of_ones_own_saves_results_under_new_names(lab):
    lab.start_from(seeds=2)
    lab.duplicate("05", "20_mine")
    lab.edit("20_mine", 'study.result("alignment"', 'study.result("minima"')
    lab.run("20_mine")
    assert len(Study("smoke", lab.out).table("minima")) == 4
    lab.edit("20_mine", MEAN, MINIMUM)
    with pytest.raises(InputError, match="make_alignment in 20_mine has changed"):
        Study("smoke", lab.out).table("minima")


def test_a_script_cannot_replace_a_notebooks_result_and_unrelated_tables_stay(lab):
    lab.start_from("05")
    study = Study("smoke", lab.out)
    scores = study.table("alignment")
    for name, value in [("alignment", 0), ("a", 1), ("b", 2), ("a", 3)]:
        study.result(name, lambda value: pd.DataFrame({"x": [value]}), value=value)
    assert Study("smoke", lab.out).table("alignment").equals(scores)
    assert study.table("a").x[0] == 3 and study.table("b").x[0] == 2


@pytest.mark.parametrize("newer", [".py", ".ipynb"])
def test_the_newer_file_of_a_pair_runs_and_is_named(lab, capsys, newer):
    path = lab.path("04")
    for suffix in (".py", ".ipynb"):
        shutil.copy(Path(__file__).parents[1] / "notebooks" / path.with_suffix(suffix).name, path.parent)
    assert "return zscore(z)" in repr(notebooks.definition_cells()) and not capsys.readouterr().err
    edited = path.with_suffix(newer)
    edited.write_text(edited.read_text(encoding="utf-8").replace("return zscore(z)", "return 2 * z"), encoding="utf-8")
    os.utime(edited, (2e9, 2e9))
    assert "return 2 * z" in repr(notebooks.definition_cells())
    assert f"{edited.name} differs from" in capsys.readouterr().err


# Edits to lib, to recordings and to tables


def edit_lib(monkeypatch, module, name, replacement):
    monkeypatch.setattr(module, name, replacement)
    monkeypatch.setattr(basis, "lib_fingerprint", basis.lib_fingerprint.__wrapped__)


def test_an_edit_to_the_score_in_lib_scores_the_study_again(lab, monkeypatch, capsys):
    lab.start_from("05")
    before = Study("smoke", lab.out).table("runs").alignment_true
    edit_lib(monkeypatch, relative, "unit", lambda z: z / z.abs().sum(-1, keepdim=True))
    as_it_was_made = Study(None, lab.out)
    assert as_it_was_made.table("runs").alignment_true.equals(before)
    with pytest.raises(InputError, match="the two must not be mixed"):
        as_it_was_made.scorer(as_it_was_made.latents("hopf"))

    study = Study("smoke", lab.out)
    latents, after = study.latents("hopf"), study.table("runs").alignment_true
    assert after[0] != before[0] and after[0] == pytest.approx(study.scorer(latents)(latents.trained["mlp", 0]), 1e-4)
    with pytest.raises(InputError, match="no current tables/alignment.csv"):
        study.table("alignment")


def test_runs_of_another_lib_are_shown_as_they_were_made_and_never_joined_by_new_ones(lab, monkeypatch, corners):
    lab.start_from()
    before = Study("smoke", lab.out).table("runs")
    scale = ra.systems.registry.make_dataset
    edit_lib(monkeypatch, ra.systems.registry, "make_dataset", lambda *splits: scale(*splits[:-1], 2 * splits[-1]))
    study = lab.run("05").study
    study.figure("mine", blank)
    assert study.table("runs").equals(before) and corners[0].startswith("made at commit")
    with pytest.raises(InputError, match="made by another version of lib.*; run notebook 03"):
        study.result("more", lambda runs: study.train([study.job(study.data["hopf"], "mlp", 5)]))
    lab.train().study.figure("mine", blank)
    assert corners[1].startswith("smoke profile")


def test_an_edited_recording_or_table_is_noticed(lab, tmp_path, monkeypatch):
    np.save(path := tmp_path / "Smith, 2024.npy", np.sin(np.arange(600) / 3))
    monkeypatch.chdir(tmp_path)
    assert set(lab.train(systems=path.name).runs.system) == {"Smith, 2024"}
    monkeypatch.chdir(lab.notebooks)
    (lab.out / "tables" / "history.csv").write_text("a\n1\n")
    with pytest.raises(InputError, match="not the file that its notebook wrote; run notebook 03"):
        Study("smoke", lab.out).table("history")
    np.save(path, np.sin(np.arange(600) / 4))
    with pytest.raises(InputError, match="another definition of the system Smith"):
        Study("smoke", lab.out).table("runs")


# Subsets, and studies that grow


def test_a_subset_is_drawn_and_what_the_study_lacks_is_refused(lab, corners, capsys):
    lab.train(systems="hopf,limit_cycle", models="mlp,gru,esn", seeds=2)
    lab.run("05"), lab.run("06")
    study = lab.run("07", systems="hopf", models="mlp,gru").study
    assert len(corners) == 8 and "1 system x 2 models x 2 seeds" in repr(study)
    assert set(study.table("runs").system) == {"hopf"} and set(study.table("alignment").b) == {"mlp", "gru"}
    assert {model for model, _ in study.latents("hopf").trained} == {"mlp", "gru"}

    for changes, lack in [
        ({"seeds": 3}, "3 seeds"),
        ({"systems": "lorenz"}, "lorenz"),
        ({"models": "ar_gru"}, "ar_gru"),
    ]:
        with pytest.raises(InputError, match=f"was not made with .*{lack}"):
            lab.run("05", **changes)
    with pytest.raises(InputError, match="alignment.csv sums up 2 seeds, not 1; run notebook 05"):
        Study("smoke", lab.out, {"seeds": 1}).table("alignment")
    lab.run("05", seeds=1).execute(DRAW)
    assert corners[-1].endswith("1 seed")
    with pytest.raises(InputError, match="alignment.csv was not made with 2 seeds, but with 1"):
        Study("smoke", lab.out).table("alignment")


def test_a_subset_of_the_published_study_can_be_read_but_nothing_else_changed():
    study = Study(changes={"systems": "lorenz,hopf", "models": ["mlp", "gru"], "seeds": 2})
    assert len(study.table("runs")) == 8
    with pytest.raises(InputError, match="not made with 50 seeds"):
        Study(changes={"seeds": 50}).table("runs")
    with pytest.raises(InputError, match="The published study cannot be changed"):
        Study(changes={"L": 8})
    with pytest.raises(InputError, match="It was made with another value of size"):
        Study().result("alignment", lambda size=1: None, size=2)


def test_more_seeds_that_were_interrupted_are_not_claimed(lab, corners):
    lab.start_from()
    kernel = lab.open("03", **lab.TINY | {"seeds": 50, "device": "cpu"}).run(["parameters", "setup", "definition"])
    kernel.execute(kernel.cells("result")[0])  # the sweep, but not the final runs
    later = lab.run("05")
    later.execute(DRAW)
    assert "x 1 seed" in repr(later.study) and corners[0].endswith("1 seed")


def test_a_figure_of_effects_names_the_seeds_that_they_rest_on(lab, corners):
    study = Study("smoke", lab.out, {"seeds": 10})
    study.result("effects", lambda: pd.DataFrame({"difference": [0.1, 0.2], "seeds": [3, 2]}))
    study.figure("effects", lambda effects: blank(effects))
    assert corners[-1].endswith(" 3 seeds")


def test_a_model_added_since_the_training_is_not_silently_left_out(lab):
    lab.edit("02", "define.models(", "define.models({'mlp': compose(MLPEncoder, Koopman, MLPDecoder)})\n(")
    lab.train(models=None)
    lab.define("02", "ra.add_model('mine', like='mlp')")
    with pytest.raises(InputError, match="was not made with the model mine; run notebook 03"):
        lab.run("05")


def test_the_command_extends_a_study_and_leaves_no_stale_notebook(lab, tmp_path, command, corners):
    (plugin := tmp_path / "mine.py").write_text("import relalign as ra\nra.add_model('mine', like='mlp')")
    lab.train(L=6, plugins=str(plugin), models="mlp,mine")
    record = command("04,05,06,07").record()
    assert {"commit", "parameters", "versions", "hardware", "wall_seconds", "definitions"} <= record.keys()
    with pytest.raises(InputError, match="L 6, not 7"):
        command("05", L="7")

    stored = lab.stored()
    runs = command("03,05", seeds="2").table("runs")
    assert (set(runs.system), set(runs.model), set(runs.L), len(runs)) == ({"hopf"}, {"mlp", "mine"}, {6}, 4)
    assert stored.items() < lab.stored().items()
    assert sorted(path.name[:2] for path in lab.out.glob("notebooks/*")) == ["03", "05"]
    assert not list(lab.out.glob("figures/*"))


def test_narrowing_loses_nothing_and_no_foreign_file_is_touched(lab):
    wide = lab.train(systems="hopf,limit_cycle").runs
    (foreign := lab.out / "tables" / "mine.csv").write_text("mine")
    stored = lab.stored()
    assert set(lab.train().runs.system) == {"hopf"} and lab.stored() == stored
    assert [path.name for path in lab.out.glob("latents/*")] == ["hopf.npz"]
    earlier = Study(None, lab.out / "outdated" / "1")
    assert earlier.table("runs").equals(wide) and earlier.latents("limit_cycle").trained
    with pytest.raises(InputError, match="mine.csv was not made by a run"):
        Study("smoke", lab.out).result("mine", lambda runs: runs)
    assert foreign.read_text() == "mine"


@pytest.mark.parametrize("kind", ["notebooks", "figures", "tables"])
def test_a_folder_with_other_peoples_files_is_refused(lab, tmp_path, kind):
    home = tmp_path if kind == "notebooks" else tmp_path / "home"
    (home / kind).mkdir(parents=True, exist_ok=True)
    (home / kind / "fig1_alignment.png").write_text("mine")
    before = set(home.rglob("*"))
    with pytest.raises(InputError, match="choose another --out"):
        runner.run("smoke", home, notebooks.select(None, False), {}, go_on=False)
    with pytest.raises(InputError, match="choose another --out"):
        runner.redraw(home)
    assert set(home.rglob("*")) == before


# Damage and interruptions


@pytest.mark.parametrize("damage", ["moved away", "no bases", "cut short", "a list", "a file outside"])
def test_a_damaged_record_is_refused(lab, damage):
    lab.start_from(reference="delay:2")
    path = lab.out / "provenance.json"
    record = json.loads(path.read_text())
    damaged = {
        "no bases": json.dumps(record | {"bases": {}}),
        "cut short": path.read_text()[:500],
        "a list": "[]",
        "a file outside": json.dumps(record | {"files": {"figures/../../x": {}}}),
    }
    path.unlink() if damage == "moved away" else path.write_text(damaged[damage])
    for profile in ("smoke", None):
        with pytest.raises(InputError, match="restore provenance.json from a backup"):
            Study(profile, lab.out)


class Killed(BaseException):
    pass


def fail_at(monkeypatch, module, name, call_number, error):
    """From that call on, a function fails, as it does for a process that is dead or whose disk is full."""
    function, calls = getattr(module, name), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) >= call_number:
            raise error
        return function(*arguments)

    monkeypatch.setattr(module, name, failing)


@pytest.mark.parametrize(
    ("module", "step", "error"),
    [(folders, "write_atomic", ResourceError(28, "No space left")), (shutil, "move", Killed())],
)
def test_a_rescoring_that_is_cut_short_at_any_step_can_be_repeated(lab, tmp_path, monkeypatch, module, step, error):
    lab.start_from("05")
    Study("smoke", shutil.copytree(lab.out, tmp_path / "whole"), {"anchors": 3})
    for call_number in (1, 3, 5, 7):
        broken = shutil.copytree(lab.out, tmp_path / str(call_number))
        with monkeypatch.context() as patch, pytest.raises(type(error)):
            fail_at(patch, module, step, call_number, error)
            Study("smoke", broken, {"anchors": 3})
        Study("smoke", broken, {"anchors": 3})
        assert contents(broken) == contents(tmp_path / "whole")


@pytest.mark.parametrize("call_number", [1, 4, 9, 14])
def test_an_interrupted_notebook_03_never_leaves_a_mixture(lab, monkeypatch, call_number):
    lab.start_from("05")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        fail_at(patch, shutil, "move", call_number, Killed())
        lab.train(L=6)
    record = Folder(lab.out).record()
    assert {folders.basis_of(record, file)["settings"]["L"] for file in record["files"]} == {6}
    assert lab.train(L=6).runs.L[0] == 6 and not (lab.out / "tables" / "alignment.csv").exists()
    assert Study(None, lab.out / "outdated" / "1").table("runs").L[0] == 8


# What a picture and a header say


def test_the_published_study_keeps_its_own_method_and_is_never_stale(lab, capsys):
    before = Study().table("alignment")
    assert "does not follow your edited" not in capsys.readouterr().err
    lab.edit("04", "return zscore(z)", "return z")
    lab.edit("01", '"rho": 28', '"rho": 20')
    lab.edit("05", MEAN, MINIMUM)
    study = Study()
    assert study.table("alignment").equals(before) and "does not follow your edited" in capsys.readouterr().err
    assert "method: cosine" in repr(study) and "edited" not in repr(study)
    latents = study.latents("lorenz")
    z = latents.trained["gru", 0]
    assert study.scorer(latents)(z) == pytest.approx(ra.alignment_score(z, latents.state, latents.anchors))


@pytest.mark.parametrize(
    "name, kept, notebook, old, new",
    [
        ("metric", "cka", "04", 'metric="cosine"', 'metric="rsa"'),
        ("method", "centred", "04", "return zscore(z)", "return z"),
        ("loss", "mse", "03", "return mse_loss(", "return 2 * mse_loss("),
        ("schedule", "cosine", "03", 'schedule="cosine"', 'schedule="constant"'),
    ],
)
def test_a_kept_setting_that_hides_an_edit_is_named(lab, capsys, name, kept, notebook, old, new):
    def remarks(**changes):
        capsys.readouterr()
        Study("smoke", lab.out, changes)
        return capsys.readouterr().err

    lab.train(**{name: kept})
    assert "has no effect" not in remarks()
    lab.edit(notebook, old, new)
    assert f"kept {name} = {kept} from an earlier run, so your edit to notebook {notebook} has no effect" in remarks()
    assert "has no effect" not in remarks(**{name: "default"})


def test_every_picture_names_its_study_and_the_header_mentions_ones_own(lab, tmp_path, monkeypatch, capsys):
    lab.start_from()
    for profile, start in {None: "published study · paper profile", "smoke": "your study in study/"}.items():
        plt.close("all")
        lab.run("05", profile, tags=None)
        corners = [plt.figure(number).texts[-1].get_text() for number in plt.get_fignums()]
        assert len(corners) == 2 and all(corner.startswith(start) for corner in corners)

    (tmp_path / "figures").symlink_to(notebooks.CHECKOUT / "figures")
    shutil.copytree(lab.out, tmp_path / "runs" / "smoke")
    monkeypatch.setattr(notebooks, "CHECKOUT", tmp_path)
    Study()
    assert "You also have a study of your own, in runs/smoke" in capsys.readouterr().err
    with pytest.raises(InputError, match="runs/smokee holds no study; check `out`"):
        Study(None, tmp_path / "runs" / "smokee")


def test_scoring_by_another_plugin_keeps_the_record_of_the_first(lab, tmp_path):
    (tmp_path / "a.py").write_text("import relalign as ra\nra.add_loss('l1', lambda m, x, y: (m(x) - y).abs().mean())")
    (tmp_path / "b.py").write_text("import relalign as ra\nra.add_method('dot', similarity=lambda z, a: z @ a.T)")
    lab.train(plugins=str(tmp_path / "a.py"), loss="l1")
    Study("smoke", lab.out, {"plugins": f"{tmp_path / 'b.py'}", "method": "dot"}).table("runs")
    assert {"the plugin a.py", "the plugin b.py"} <= Folder(lab.out).record()["definitions"].keys()
    study = Study("smoke", lab.out)
    assert "loss: l1 · method: dot" in repr(study) and len(study.settings.plugins) == 2


def test_a_result_keeps_the_keys_of_a_groupby_and_the_names_of_its_rows(tmp_path):
    def make_means():
        errors = pd.DataFrame({"model": ["gru", "gru", "mlp"], "error": [1.0, 3.0, 5.0]})
        return errors.groupby("model").mean(), pd.DataFrame({"error": {"gru": 2.0}}), errors[1:]

    means, named, plain = Study("smoke", tmp_path).result(["means", "named", "plain"], make_means)
    assert means.values.tolist() == [["gru", 2.0, "smoke"], ["mlp", 5.0, "smoke"]]
    assert named.values.tolist() == [["gru", 2.0, "smoke"]]
    assert list(plain) == ["model", "error", "profile"]
