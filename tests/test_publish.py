import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
import pytest

import relalign as ra
from relalign._runtime.cli import publish
from relalign.errors import InputError
from relalign.models import BUILT_IN, MODELS
from relalign.study import Study, plots
from relalign.study import study as study_module
from relalign.study.results import Results
from relalign.systems import sample_windows

SMALL = {"systems": "lorenz", "L": 8, "H": 5, "max_epochs": 1, "steps_per_epoch": 8}


@pytest.fixture
def target(lab, tmp_path, monkeypatch):
    """An earlier publication, made from a notebook that stands alone, and a trained study to put into it."""
    target = Results(tmp_path / "figures", published=True)
    monkeypatch.setattr(publish, "published", lambda: target)
    monkeypatch.setattr(study_module, "published", lambda: target)
    Study("paper", tmp_path / "earlier").save_table("calibration", pd.DataFrame({"run": ["old"]}))
    with monkeypatch.context() as patch:
        patch.setattr(publish, "refresh", lambda _: None)
        publish.publish(Results(tmp_path / "earlier"), [])
    lab.run("03", "quick", **{"models": "mlp", "seeds": 1, "trials": 1, "windows": 40, "anchors": 5} | SMALL)
    lab.run("05", "quick")
    return target


def test_publishing_replaces_what_was_run_and_refreshes_the_notebooks(lab, target, tmp_path):
    study = lab.run("06", "quick").study
    study.save_figure(plt.figure(figsize=(1, 1)), "fig8_logistic_map", None)
    source = f"import sys\nprint('progress', file=sys.stderr)\nopen({str(target.path('tables/runs.csv'))!r}).read()[:6]"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), path := tmp_path / "a.ipynb")
    publish.publish(study.source, [path])

    shown = Study()
    assert shown.table("runs").equals(study.table("runs")) and shown.table("calibration").run[0] == "old"
    labels = [plots.basis_label(shown._shown(shown.table(name))) for name in ("runs", "calibration")]
    assert labels[0].startswith("quick profile · L = 8") and labels[1].startswith("paper profile · L = 144")
    assert target.provenance()["commit"] == study.source.provenance()["commit"] and "paths" not in target.provenance()
    np.testing.assert_allclose(*(s.latents("lorenz").trained["mlp", 0] for s in (study, shown)), rtol=1e-3, atol=1e-6)
    saved = ra.load(target.root / "weights" / "lorenz.mlp.safetensors")
    assert saved.summary()["test_mse"] == pytest.approx(shown.table("runs").test_mse[0], rel=1e-5)
    [cell] = nbformat.read(path, as_version=4).cells
    assert cell.execution_count == 1 and [o.data["text/plain"] for o in cell.outputs] == ["'system'"]


def test_a_large_picture_is_published_smaller_and_looks_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "published", lambda: Results(tmp_path / "figures", published=True))
    monkeypatch.setattr(publish, "refresh", lambda _: None)
    monkeypatch.setattr(publish, "LARGE_PICTURE", 50_000)
    study = Study("paper", tmp_path / "run")
    for name, points in {"small": 2, "large": 300}.items():
        fig, ax = plt.subplots(figsize=(3, 3))
        ax.plot(*np.random.default_rng(0).normal(size=(2, points)), lw=0.3)
        study.save_figure(fig, name, None)
    publish.publish(study.source, [])
    small, large = (
        [side.path(f"figures/{name}.png") for side in (study.source, publish.published())]
        for name in ("small", "large")
    )
    assert small[0].read_bytes() == small[1].read_bytes() and large[1].stat().st_size < large[0].stat().st_size / 2
    np.testing.assert_allclose(*(plt.imread(path)[..., :3] for path in large), atol=0.1)


def test_an_unfinished_run_is_not_published(lab, target):
    with pytest.raises(InputError, match="lacks notebooks 06,07"):
        publish.publish(Results(lab.out), [])
    assert not target.path("tables/runs.csv").exists()


def test_the_pretrained_models_give_the_published_errors_whatever_was_edited(monkeypatch):
    rows, data = Study().table("runs").query("system == 'lorenz' and seed == 0"), ra.load_system("lorenz")
    monkeypatch.setitem(MODELS, "gru", MODELS["mlp"])
    w = sample_windows(data.test, rows.L.iloc[0], rows.H.iloc[0])
    assert tuple(rows.model) == BUILT_IN
    for row in rows.itertuples():
        forecast = ra.pretrained("lorenz", row.model).forecast(w.past.double() * data.std + data.mean)
        error = ((forecast - data.mean) / data.std - w.future).square().mean()
        assert error == pytest.approx(row.test_mse, rel=0.02, abs=1e-8)
    with pytest.raises(InputError, match="choose from lorenz"):
        ra.pretrained("hopf", "gru")
