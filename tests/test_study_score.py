"""A study is scored by another metric or measurement without training, and its figures say which they show."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import relalign as ra
from relalign import metrics
from relalign.errors import InputError
from relalign.study import Study, plots

pytestmark = pytest.mark.slow

TRAINING_TABLES = ("sweep", "runs", "history")
DEFINITION = 'method = define.method(normalize, choose_anchors, similarity, reference="state", '
PAPERS_SCORE = 'metric="cosine", measurement="latent")'
ADDITIONS = """
from relalign.metrics import cka
ra.add_metric("percent", lambda a, b: 100 * cka(a, b))
ra.add_measurement("next_state", lambda model, past: model(past)[:, 0])
"""


def results(lab):
    files = [*(f"tables/{name}.csv" for name in TRAINING_TABLES), "latents/hopf.npz"]
    return {file: (lab.out / file).read_bytes() for file in files}


def model_of(lab, key):
    return ra.load(lab.out / "store" / f"{key}.safetensors").model()


def test_a_measurement_is_read_from_the_stored_weights_as_notebook_03_would_read_it(lab):
    lab.start_from()
    stored, by_latent = lab.stored(), results(lab)

    study = Study("smoke", lab.out, {"measurement": "pullback"})
    latents, runs = study.latents("hopf"), study.table("runs")
    pulled = ra.measure(model_of(lab, runs.run[0]), latents.past, "pullback")
    np.testing.assert_allclose(latents.trained["mlp", 0], pulled, atol=1e-6)
    expected = ra.alignment_score(pulled, latents.state, latents.anchors, method="centred")
    assert runs.alignment_true[0] == pytest.approx(expected, abs=1e-5)
    assert set(latents.paths) == set(latents.further) == set(latents.trained)

    by_pullback = results(lab)
    lab.train(measurement="pullback")
    assert results(lab) == by_pullback != by_latent
    Study("smoke", lab.out, {"measurement": "latent"})
    assert results(lab) == by_latent and lab.stored() == stored


def test_a_metric_and_a_measurement_of_the_definition_cell_reach_every_figure(lab, corners, monkeypatch):
    lab.start_from(seeds=2)
    stored = lab.stored()
    lab.edit("04", DEFINITION + PAPERS_SCORE, f'{ADDITIONS}{DEFINITION}metric="percent", measurement="next_state")')
    scores = lab.run("05").scores.set_index(["a", "b"]).score
    lab.run("06")
    figures, render = [], plots.render
    monkeypatch.setattr(plots, "render", lambda figure: figures.append(figure) or render(figure))
    study = lab.run("07").study
    assert lab.stored() == stored

    past = torch.tensor(study.latents("hopf").past)
    keys = study.table("runs").query("model == 'mlp'").run
    next_states = [model_of(lab, key)(past)[:, 0].detach().double().numpy() for key in keys]
    assert scores["mlp", "mlp"] == pytest.approx(100 * metrics.cka(*next_states), abs=1e-3)  # between its two seeds

    assert all("measurement: next_state" in corner for corner in corners)
    assert ["metric: percent" in corner for corner in corners] == [True, True, False, False, True, True, True, True]
    [colour_bar] = figures[0].axes[-1].child_axes
    assert colour_bar.get_ylabel().split() == ["alignment", "(percent", "of", "next_state)"]
    assert colour_bar.get_ylim() == pytest.approx((scores.min(), scores.max()))

    before = study.table("runs").alignment_true
    lab.edit("04", "100 * cka", "10 * cka")
    pd.testing.assert_series_equal(Study("smoke", lab.out).table("runs").alignment_true, before / 10, atol=1e-4)


def test_a_notebook_on_the_papers_score_uses_it_and_says_so(lab, capsys):
    lab.train(metric="cka", measurement="forecast")
    study = Study("smoke", lab.out, by_cosine=True, of_latents=True)
    assert "in place of the study's cka" in capsys.readouterr().err
    assert "cka" not in repr(study) and "forecast" not in repr(study) and study.score_name == "alignment"
    [run] = study.train([study.job(study.data["hopf"], "mlp", 0)])
    expected = ra.alignment_score(run.measure("latent"), run.scorer.true, run.scorer.anchors)
    assert run.summary()["alignment_true"] == pytest.approx(expected, abs=1e-5)

    as_made = Study(None, lab.out)
    assert (as_made.method.metric, as_made.method.measurement) == ("cka", "forecast")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric": "ckaa"}, "unknown metric 'ckaa'; choose from cosine, rank, top1, cka, rsa, procrustes, knn$"),
        ({"metric": "dsa"}, "dsa needs rows at even steps in time"),
        ({"measurement": "z"}, "unknown measurement 'z'; choose from latent, pullback, sensitivity, forecast$"),
    ],
)
def test_an_unknown_name_is_refused_with_the_choices_before_any_training(lab, changes, message):
    with pytest.raises(InputError, match=message):
        lab.train(**changes)
    assert not lab.stored()


def test_a_measurement_without_the_weights_is_refused_and_nothing_is_lost(lab):
    lab.start_from()
    before = results(lab)
    shutil.rmtree(lab.out / "store")
    study = Study("smoke", lab.out, {"measurement": "forecast"})
    for read in (lambda: study.table("runs"), lambda: study.latents("hopf")):
        with pytest.raises(InputError, match="another measurement needs the weights in .*store, so run notebook 03"):
            read()
    assert results(lab) == before and len(Study("smoke", lab.out).table("runs")) == 2


def test_format_2_is_measured_from_its_weights_and_back(lab, monkeypatch):
    shutil.copytree(Path(__file__).parent / "format2" / "study", lab.out)
    monkeypatch.chdir(lab.out)  # where its plugin lies
    stored, as_made = lab.stored(), Study(None, lab.out)
    original, original_runs = as_made.latents(as_made.focus), as_made.table("runs")

    study = Study("smoke", lab.out, {"measurement": "forecast", "metric": "cka"})
    forecasts = model_of(lab, original_runs.run[0])(torch.tensor(original.past)).flatten(1).detach().double().numpy()
    expected = metrics.cka(forecasts, original.state.astype(float))
    assert study.table("runs").alignment_true[0] == pytest.approx(expected, abs=1e-5)

    # Reading the latent from the weights gives what that release stored, also before training.
    ra.add_measurement("again", lambda model, past: model.encode(past))
    again = Study("smoke", lab.out, {"measurement": "again", "metric": "cosine"}).latents(study.focus)
    for kind in ("trained", "untrained", "candidates", "paths", "further"):
        for run, z in getattr(original, kind).items():
            np.testing.assert_allclose(getattr(again, kind)[run], z, atol=1e-4)
    assert lab.stored() == stored
