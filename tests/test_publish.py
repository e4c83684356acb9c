import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest

import relalign as ra
from relalign._runtime.cli import publish
from relalign._runtime.results import folder as folders
from relalign._runtime.results import opening
from relalign._runtime.results.folder import Folder
from relalign._runtime.results.live import LiveResults
from relalign.errors import InputError
from relalign.models import BUILT_IN, MODELS
from relalign.study import Study
from relalign.systems import sample_windows

SMALL = {"systems": "lorenz", "L": 8, "H": 5, "max_epochs": 1, "steps_per_epoch": 8}


@pytest.fixture
def target(tmp_path, monkeypatch):
    """An empty place to publish into."""
    target = Folder(tmp_path / "figures", published=True)
    for module in (folders, opening):
        monkeypatch.setattr(module, "published", lambda: target)
    return target


@pytest.fixture
def trained(lab, target, tmp_path):
    """An earlier publication of a table that needs no training, and a trained study to put beside it."""
    Study("paper", tmp_path / "earlier").result("earlier", lambda: pd.DataFrame({"run": ["old"]}))
    publish.publish(Folder(tmp_path / "earlier"))
    lab.run("03", "quick", **{"models": "mlp", "seeds": 1, "trials": 1, "windows": 40, "anchors": 5} | SMALL)
    lab.run("05", "quick")
    return Folder(lab.out)


@pytest.mark.slow
def test_publishing_replaces_what_was_run_and_keeps_the_rest_with_its_own_settings(lab, target, trained, corners):
    lab.run("06", "quick")
    study = lab.run("07", "quick").study
    publish.publish(trained)

    shown = Study()
    assert shown.table("runs").equals(study.table("runs")) and shown.table("earlier").run[0] == "old"
    record = target.record()
    assert [folders.basis_of(record, f"tables/{name}.csv")["settings"]["L"] for name in ("runs", "earlier")] == [8, 144]
    assert record["commit"] == trained.record()["commit"] and "paths" not in record

    files = {path: path.read_bytes() for path in target.root.rglob("*.*")}
    assert any(path.suffix == ".safetensors" for path in files)
    for _ in range(3):  # git keeps every version, so publishing the same again must change no byte
        publish.publish(trained)
        assert {path: path.read_bytes() for path in target.root.rglob("*.*")} == files
    np.testing.assert_allclose(*(s.latents("lorenz").trained["mlp", 0] for s in (study, shown)), rtol=1e-3, atol=1e-6)
    saved = ra.load(target.root / "weights" / "lorenz.mlp.0.safetensors")
    assert saved.summary()["test_mse"] == pytest.approx(shown.table("runs").test_mse[0], rel=1e-5)


@pytest.mark.slow
def test_a_refreshed_notebook_keeps_its_outputs_and_pictures_but_no_progress(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")  # as on many a cluster
    source = "import sys, matplotlib.pyplot as plt\nprint('progress', file=sys.stderr)\nplt.plot([0, 1])\n6 * 7"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), path := tmp_path / "a.ipynb")
    publish.refresh([path])
    [cell] = nbformat.read(path, as_version=4).cells
    number, picture = cell.outputs
    assert cell.execution_count == 1 and number.data["text/plain"] == "42" and "image/png" in picture.data


@pytest.mark.slow
def test_a_large_picture_is_published_smaller_and_looks_the_same(tmp_path, target, monkeypatch):
    def scribble(points):
        figure, ax = plt.subplots(figsize=(3, 3))
        ax.plot(*np.random.default_rng(0).normal(size=(2, points)), lw=0.3)
        return figure

    monkeypatch.setattr(publish, "LARGE_PICTURE", 50_000)
    study = Study("paper", tmp_path / "run")
    study.result("any", lambda: pd.DataFrame({"x": [1]}))
    study.figure("small", scribble, points=2)
    study.figure("large", scribble, points=300)
    publish.publish(source := Folder(tmp_path / "run"))
    small, large = ([side.path(f"figures/{name}.png") for side in (source, target)] for name in ("small", "large"))
    assert small[0].read_bytes() == small[1].read_bytes() and large[1].stat().st_size < large[0].stat().st_size / 2
    np.testing.assert_allclose(*(plt.imread(path)[..., :3] for path in large), atol=0.1)


@pytest.mark.slow
def test_an_unfinished_run_is_not_published(target, trained):
    with pytest.raises(InputError, match="lacks notebooks 06,07"):
        publish.publish(trained)
    assert not target.path("tables/runs.csv").exists()


@pytest.mark.slow
def test_the_pretrained_models_give_the_published_errors_whatever_was_edited(monkeypatch):
    rows = Study().table("runs").query("system == 'lorenz' and seed == 0")
    data = ra.load_system("lorenz", n_test=Study().settings.test_trajectories)
    monkeypatch.setitem(MODELS, "gru", MODELS["mlp"])
    w = sample_windows(data.test, rows.L.iloc[0], rows.H.iloc[0])
    assert tuple(rows.model) == BUILT_IN
    for row in rows.itertuples():
        forecast = ra.pretrained("lorenz", row.model).forecast(w.past.double() * data.std + data.mean)
        error = ((forecast - data.mean) / data.std - w.future).square().mean()
        assert error == pytest.approx(row.test_mse, rel=0.02, abs=1e-8)
    with pytest.raises(InputError, match="choose from .*hopf.*lorenz"):
        ra.pretrained("dysts:Chen", "gru")


def make_controls():
    return pd.DataFrame({"system": ["hopf"], "error": [0.5]})


def test_further_results_are_published_together_but_never_beside_an_earlier_figure(tmp_path, target, monkeypatch):
    monkeypatch.setattr(LiveResults, "_why_not_saved", lambda *_: None)  # these stand in for notebook 08b's results
    drawn, bare = (Study("paper", tmp_path / name, {"systems": "hopf,dysts:Chen"}) for name in ("drawn", "bare"))
    for study in (drawn, bare):
        study.result("controls", make_controls)
    drawn.figure("controls", lambda: plt.figure(figsize=(1, 1)))
    Study("paper", tmp_path / "other").result("other", make_controls)

    publish.publish(Folder(tmp_path / "drawn"), Folder(tmp_path / "other"))
    assert target.record()["files"].keys() == {
        "tables/controls.csv",
        "figures/controls.png",
        "tables/other.csv",
    }
    with pytest.raises(InputError, match="but not its figures/controls.png; first run .* --redraw"):
        publish.publish(Folder(tmp_path / "bare"))


def test_a_table_that_is_not_published_says_to_set_a_profile():
    with pytest.raises(InputError, match='has no table mine; set profile = "quick"'):
        Study().result("mine", make_controls)
