"""No result is read, or stamped, as something that it is not; and a run loses nothing."""

import json
import os
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import relalign as ra
from relalign._runtime import notebooks
from relalign._runtime.cli import runner
from relalign._runtime.cli.merge_command import merge
from relalign.errors import InputError
from relalign.study import Study, plots, provenance
from relalign.study.results import Results

FORMAT_1 = Path(__file__).parent / "format1" / "study"


def stamp(study, name="runs"):
    study.save_figure(figure := plt.figure(figsize=(12, 1)), "mine", study.table(name))
    return figure.texts[-1].get_text()


def test_results_of_an_earlier_training_are_refused_with_the_notebook_to_run(lab):
    lab.train()
    lab.run("05")
    with pytest.raises(InputError, match="no current tables/anchors.csv; run notebook 06"):
        Study("smoke", lab.out).table("anchors")
    still_open = Study("smoke", lab.out)
    assert "L = 8" in stamp(still_open, "alignment")

    lab.train(L=6)
    with pytest.raises(InputError, match="no current tables/alignment.csv; run notebook 05"):
        lab.run("07")
    with pytest.raises(InputError, match="changed since it was read here; run this notebook again"):
        still_open.save_figure(plt.figure(), "mine", None)
    with pytest.raises(InputError, match="made with L 6, not 8; run notebook 03"):
        Study("smoke", lab.out, {"L": 8}).table("runs")
    with pytest.raises(InputError, match="made with profile smoke, not quick"):
        Study("quick", lab.out).table("runs")
    assert not list(lab.out.glob("figures/*")) and "L = 6" in stamp(lab.run("05").study, "alignment")
    assert "L = 8" in stamp(Study(None, lab.out / "outdated" / "1"), "alignment")  # the earlier study, whole


@pytest.mark.parametrize("writes", range(1, 5))
def test_an_interrupted_notebook_03_never_leaves_a_mixture(lab, monkeypatch, writes):
    lab.train()
    lab.run("05")
    write, calls = Results.write, []

    def fail(*args, **entry):
        calls.append(1)
        return write(*args, **entry) if len(calls) < writes else (_ for _ in ()).throw(KeyboardInterrupt)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Results, "write", fail)
        lab.train(L=6)
    with pytest.raises(InputError, match="run notebook 0[35]"):
        lab.run("07", L=6)
    assert lab.train(L=6).runs.L[0] == 6 and not (lab.out / "tables" / "alignment.csv").exists()
    assert Study(None, lab.out / "outdated" / "1").table("runs").L[0] == 8


def test_the_command_goes_on_with_a_folder_trained_without_it(lab, monkeypatch):
    lab.train(L=6)
    record = Results(lab.out).provenance()
    assert {"commit", "parameters", "versions", "hardware", "wall_seconds", "definitions"} <= record.keys()
    monkeypatch.setattr(runner, "execute", lambda _, __, given: lab.run("05", given["profile"], **given["changes"]))
    record = runner.run(None, lab.out, notebooks.select("05", False), {}).provenance()
    assert (record["profile"], record["parameters"]["L"], list(record["notebooks"])) == ("smoke", 6, ["03", "05"])
    with pytest.raises(InputError, match="L 6, not 7"):
        runner.run(None, lab.out, notebooks.select("05", False), {"L": "7"})


def test_a_definition_saved_later_does_not_turn_an_open_notebook_against_the_folder(lab):
    lab.train()
    (still_open := Study("smoke", lab.out)).table("runs")
    lab.edit("04", "return zscore(z)", "return z")
    ours = dict(vars(ra.study.define.current)), dict(ra.relative.METHODS)
    scores = Study("smoke", lab.out).table("runs").alignment_true  # as if in another kernel
    vars(ra.study.define.current).update(ours[0]), ra.relative.METHODS.update(ours[1])
    with pytest.raises(InputError, match="saved after this notebook had started"):
        still_open.table("runs")
    with pytest.raises(InputError, match="run this notebook again"):
        still_open.save_figure(plt.figure(), "mine", None)
    assert Results(lab.out).table("runs").alignment_true.equals(scores)


def test_a_model_added_since_the_training_is_not_silently_left_out(lab):
    lab.edit(
        "02", "define.models(\n    {", "define.models({'mlp': compose(MLPEncoder, Koopman, MLPDecoder)})\n(\n    {"
    )
    lab.train(models=None)
    lab.define("02", "ra.add_model('mine', like='mlp')")
    with pytest.raises(InputError, match=r"other models \(mine\); run notebook 03"):
        lab.run("05")


def test_an_edited_recording_table_or_library_is_noticed(lab, tmp_path, monkeypatch, capsys):
    np.save(path := tmp_path / "Smith, 2024.npy", np.sin(np.arange(600) / 3))
    monkeypatch.chdir(tmp_path)
    assert set(lab.train(systems=path.name).runs.system) == {"Smith, 2024"}
    monkeypatch.chdir(lab.notebooks)
    monkeypatch.setattr(provenance, "_library", lambda: "newer")
    Study("smoke", lab.out).table("runs")
    assert "lib has changed since" in capsys.readouterr().err
    (lab.out / "tables" / "history.csv").write_text("a\n1\n")
    with pytest.raises(InputError, match="not the file that its notebook wrote; run notebook 03"):
        Study("smoke", lab.out).table("history")
    np.save(path, np.sin(np.arange(600) / 4))
    with pytest.raises(InputError, match="another definition of the system Smith"):
        Study("smoke", lab.out).table("runs")


def test_narrowing_loses_nothing_and_no_foreign_file_is_touched(lab):
    wide = lab.train(systems="hopf,limit_cycle").runs
    (own := lab.out / "tables" / "mine.csv").write_text("mine")
    stored = lab.stored()
    assert set(lab.train().runs.system) == {"hopf"} and lab.stored() == stored
    lab.train(L=5)
    earlier = Study(None, lab.out / "outdated" / "1")
    assert earlier.table("runs").equals(wide) and earlier.latents("limit_cycle").trained
    with pytest.raises(InputError, match="mine.csv was not made by a run"):
        Study("smoke", lab.out).save_table("mine", wide)
    assert own.read_text() == "mine"


@pytest.mark.parametrize("kind", ["notebooks", "figures", "tables"])
def test_a_folder_with_other_peoples_files_is_refused(lab, tmp_path, kind):
    (home := tmp_path if kind == "notebooks" else tmp_path / "home").joinpath(kind).mkdir(parents=True, exist_ok=True)
    (home / kind / "fig1_alignment.png").write_text("mine")
    before = set(home.rglob("*"))
    for start in (lambda: runner.run("smoke", home, notebooks.select(None, False), {}), lambda: runner.redraw(home)):
        with pytest.raises(InputError, match="choose another --out"):
            start()
    assert set(home.rglob("*")) == before


@pytest.mark.parametrize("newer", [".py", ".ipynb"])
def test_the_newer_file_of_a_pair_runs_and_is_named(lab, capsys, newer):
    path = lab.notebooks / "04_relative_embeddings.ipynb"
    shutil.copy(Path(__file__).parents[1] / "notebooks" / path.name, path)
    assert "return zscore(z)" in json.dumps(notebooks.definition_cells()) and not capsys.readouterr().err
    edited = path.with_suffix(newer)
    edited.write_text(edited.read_text(encoding="utf-8").replace("return zscore(z)", "return 2 * z"), encoding="utf-8")
    os.utime(edited, (2e9, 2e9))
    assert "return 2 * z" in json.dumps(notebooks.definition_cells())
    assert f"{edited.name} differs from" in capsys.readouterr().err


def test_merged_studies_equal_one_that_was_trained_together(lab, tmp_path):
    for name in ("hopf", "limit_cycle", "hopf,limit_cycle"):
        lab.out = tmp_path / name
        lab.train(systems=name)
        lab.run("05")
    shutil.rmtree(tmp_path / "limit_cycle" / "store")
    merge([tmp_path / "hopf", tmp_path / "limit_cycle"], tmp_path / "joined")
    joined, together = Study(None, tmp_path / "joined"), Study(None, lab.out)
    for name in ("sweep", "runs", "history", "alignment", "embeddings"):
        pd.testing.assert_frame_equal(joined.table(name), together.table(name))
    assert joined.settings.systems == ("hopf", "limit_cycle") and joined.latents("limit_cycle").trained
    assert [part["systems"] for part in joined.source.provenance()["parts"]] == [["hopf"], ["limit_cycle"]]

    lab.out = tmp_path / "other"
    for changes, message in [({"L": 6}, "L 8, not 6"), ({"seeds": 2}, "seeds 1, not 2"), ({"anchors": 6}, "anchors")]:
        lab.train(systems="limit_cycle", **changes)
        with pytest.raises(InputError, match=message):
            merge([tmp_path / "hopf", lab.out], tmp_path / "refused")
    lab.edit("03", '"leak": [0.2,', '"leak": [0.3,')
    lab.train(systems="limit_cycle")
    for folders, message in [(["hopf", "other"], "search for esn"), (["hopf", "joined"], "both hold hopf")]:
        with pytest.raises(InputError, match=message):
            merge([tmp_path / name for name in folders], tmp_path / "refused")
    with pytest.raises(InputError, match="not empty"):
        merge([tmp_path / "hopf", tmp_path / "limit_cycle"], tmp_path / "hopf")
    assert not (tmp_path / "refused").exists()


def test_the_published_study_keeps_its_own_method_and_is_never_stale(lab):
    before = Study().table("alignment")
    assert "edited" not in repr(Study())
    lab.define("02", "ra.add_model('mine', like='mlp')")
    assert "does not follow your edited" in repr(Study())
    lab.edit("04", "return zscore(z)", "return z")
    lab.edit("01", '"rho": 28', '"rho": 20')
    assert (study := Study()).table("alignment").equals(before) and "does not follow your edited" in repr(study)
    assert "method: cosine" in stamp(study) and "edited" not in stamp(study)
    latents = study.latents("lorenz")
    z = latents.trained["gru", 0]
    assert study.scorer(latents)(z) == pytest.approx(ra.alignment_score(z, latents.state, latents.anchors))


@pytest.mark.parametrize("trained_by", ["the command", "JupyterLab"])
def test_a_folder_of_format_1_opens_and_redraws(lab, monkeypatch, trained_by):
    shutil.copytree(FORMAT_1, lab.out)
    if trained_by == "JupyterLab":
        (lab.out / "provenance.json").unlink()
    (lab.out / "tables" / "saved_by_a_reader.csv").write_text("x,profile\n7,smoke\n")
    assert Study("smoke", lab.out).table("saved_by_a_reader").x[0] == 7
    lab.run("05"), lab.run("06")
    for name in ("runs", "alignment", "anchors"):
        then, now = (Results(folder).table(name) for folder in (FORMAT_1, lab.out))
        pd.testing.assert_frame_equal(then, now[then.columns], rtol=0, atol=2e-6)
    stamps = []
    monkeypatch.setattr(plots, "render", lambda figure: stamps.append(figure.texts[-1].get_text()) or {})
    lab.run("07", until="## Figure 2" if trained_by == "JupyterLab" else "## Your turn")
    assert stamps and all(text.startswith("smoke profile · L = 8") for text in stamps)
    with pytest.raises(InputError, match="format 1, which kept no latents of other epochs; run notebook 03"):
        Study("smoke", lab.out, {"reference": "delay:2"}).table("runs")
    lab.edit("01", '"hopf": {"mu": 0', '"hopf": {"mu": 1')
    with pytest.raises(InputError, match="another definition of the system hopf"):
        Study("smoke", lab.out).table("runs")


def test_a_study_in_which_nothing_learns_says_so_and_is_drawn(lab, tmp_path, monkeypatch, capsys):
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).normal(size=(900, 2)))
    assert lab.train(systems=str(tmp_path / "noise.npy"), models="esn").runs.diverged.all()
    monkeypatch.setattr(plots, "render", lambda figure: {"png": b""})
    for number in ("04", "05", "06", "07"):
        lab.run(number)
    assert "No run learnt anything on noise" in capsys.readouterr().out and len(list(lab.out.glob("figures/*"))) == 8


def test_a_stamp_counts_the_seeds_that_were_trained_and_unrelated_tables_stay(lab):
    lab.train()
    study = lab.run("05", seeds=5).study
    assert stamp(study, "alignment").endswith("1 seed")
    for name, value in [("a", 1), ("b", 2), ("a", 3)]:
        study.save_table(name, pd.DataFrame({"x": [value]}))
    assert study.table("b").x[0] == 2


def test_scoring_by_another_plugin_keeps_the_record_of_the_first(lab, tmp_path):
    (tmp_path / "a.py").write_text("import relalign as ra\nra.add_loss('l1', lambda m, x, y: (m(x) - y).abs().mean())")
    (tmp_path / "b.py").write_text("import relalign as ra\nra.add_method('dot', similarity=lambda z, a: z @ a.T)")
    lab.train(plugins=str(tmp_path / "a.py"), loss="l1")
    Study("smoke", lab.out, {"plugins": str(tmp_path / "b.py"), "method": "dot"}).table("runs")
    assert {"the plugin a.py", "the plugin b.py"} <= Results(lab.out).provenance()["definitions"].keys()
    assert "loss: l1 · method: dot" in repr(study := Study("smoke", lab.out)) and len(study.settings.plugins) == 2


def test_the_tables_of_format_1_draw_all_eight_figures_as_they_are(lab, monkeypatch):
    shutil.copytree(FORMAT_1, lab.out)
    drawn = []
    monkeypatch.setattr(plots, "render", lambda figure: drawn.append(figure) or {})
    lab.run("07", until="## Your turn")
    assert len(drawn) == 8 and drawn[7].axes[0].get_title() == "Hopf, trained"
