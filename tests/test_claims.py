"""Notebooks 08 to 08f: each measurement meets a known answer."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

import relalign as ra
from relalign._runtime.engine import store
from relalign.ablation import with_options
from relalign.grid import train
from relalign.models import Config
from relalign.relative import PAPER_METHOD, Method, Scorer
from relalign.study import Study
from relalign.study.claims import matchings, pair_table
from relalign.study.claims.anchors import anchor_effects
from relalign.study.final_runs import all_systems, final_jobs
from relalign.study.latents import Latents
from relalign.systems import make_dataset
from relalign.systems.registry import CHAOTIC, PENDULUM
from relalign.training import Job

NUMBERS = ("alignment_true", "alignment_untrained", "test_mse", "persistence_mse", "linear_mse")
CLOUD = np.random.default_rng(0).normal(size=(200, 3))


def scorer(anchors, x=CLOUD, method=PAPER_METHOD):
    return Scorer(method, x[:, None], None, anchors)


def rbf(z, a):
    """Its width comes from all the anchors, so a column changes with the others."""
    squares = torch.cdist(z, a).square()
    return torch.exp(-4 * squares / squares.mean())


def mean_cosine(r1, r2):
    return np.mean((r1 * r2).sum(1) / np.linalg.norm(r1, axis=1) / np.linalg.norm(r2, axis=1))


def final_runs(models, seeds):
    runs = pd.DataFrame(product(models, range(seeds)), columns=["model", "seed"])
    return runs.assign(system="lorenz", **dict.fromkeys(NUMBERS, 1.0))


def test_pairs_and_controls_use_the_papers_score_and_skip_diverged_runs(notebook):
    rng, anchors = np.random.default_rng(1), np.arange(20)
    names = list(product(["mlp", "gru", "mine"], [0, 1]))
    trained = {name: np.tanh(CLOUD @ rng.normal(size=(3, 4 + i))) for i, name in enumerate(names[:-1])}
    latents = Latents(CLOUD[:, None], np.zeros(200), np.arange(200), anchors, CLOUD[None], trained)
    runs = final_runs(["mlp", "gru", "mine"], 2)
    pairs = pair_table(latents, scorer(anchors), runs)
    assert list(pairs.notna().all(axis=1)) == [True] * 4 + [False] * 2
    assert pairs.alignment[3] == pytest.approx(ra.alignment_score(trained["mlp", 1], trained["gru", 1], anchors))
    controls = notebook("08b").control_table(latents, scorer(anchors), runs).set_index(["model", "seed"])
    ceiling = ra.alignment_score(trained["gru", 0], trained["gru", 1], anchors)
    assert controls.ceiling["gru", 0] == pytest.approx(ceiling) and np.isnan(controls.ceiling["mine", 0])
    assert controls.alignment_others["mlp", 1] == pytest.approx(pairs.alignment[3])


def test_pairs_controls_and_protocol_follow_another_method_and_reference(notebook):
    rng, past = np.random.default_rng(1), np.stack([np.exp(CLOUD), CLOUD], 1)
    trained = {(model, 0): np.tanh(CLOUD @ rng.normal(size=(3, 4))) for model in ("mlp", "gru")}
    latents = Latents(past, np.zeros(200), np.arange(200), np.arange(20), CLOUD[None], trained)
    rbf_scorer = Scorer(Method(similarity=rbf, reference="delay:2"), past, None, latents.anchors)
    runs = final_runs(["mlp", "gru"], 1)
    z = [torch.tensor((x - x.mean(0)) / x.std(0)) for x in (*trained.values(), past.reshape(200, -1))]
    mlp, gru, window = (rbf(x, x[:20]).numpy() for x in z)
    assert pair_table(latents, rbf_scorer, runs, full=False).alignment.item() == pytest.approx(mean_cosine(mlp, gru))
    controls = notebook("08b").control_table(latents, rbf_scorer, runs).iloc[0]
    assert [controls.alignment_raw, controls.alignment_others] == pytest.approx([1, mean_cosine(mlp, gru)])
    scores = notebook("08c").alignments(trained["mlp", 0], "mlp", 0, latents, rbf_scorer)
    assert list(scores.values()) == pytest.approx([mean_cosine(mlp, window), mean_cosine(mlp, gru)])


def test_absolute_latents_lose_nothing_to_width_order_or_sign():
    z = CLOUD @ np.random.default_rng(1).normal(size=(3, 3))
    copy, unrelated, _ = matchings([z, -np.tile(z[:, ::-1], 2), CLOUD[::-1].copy()], scorer(np.arange(20)))
    assert copy == pytest.approx(dict.fromkeys(copy, 1))
    assert unrelated == pytest.approx(dict.fromkeys(copy, 0.5), abs=0.06)


@pytest.mark.parametrize("similarity", [PAPER_METHOD.similarity, rbf])
def test_anchor_effects_follow_appendix_c(similarity):
    def described(z, anchors):
        z = torch.tensor((z - z.mean(0)) / z.std(0))
        r = similarity(z, z[anchors]).numpy()
        return (r - r.mean(0)) / r.std(0)

    x, y, order = CLOUD[:40], np.exp(CLOUD[:40]), np.random.default_rng(0).permutation(40)
    ten_anchors = scorer(10, x, replace(PAPER_METHOD, similarity=similarity))
    effects = anchor_effects([x, y], ten_anchors, [order], seed=0, draws=1)
    assert effects["chance"][0, 1] == pytest.approx(
        mean_cosine(*(described(z, ten_anchors.anchors) for z in (x, y[order])))
    )
    few, every = (mean_cosine(described(x, a), described(y, a)) for a in (order[:16], order))
    assert effects["miss"][0, 1] == pytest.approx(abs(few - every), abs=1e-5)
    disjoint = mean_cosine(described(x, order[:10]), described(y, order[10:20]))
    assert effects["disjoint"][0, 1] == pytest.approx(disjoint, abs=1e-5)


@pytest.mark.parametrize("name", ["transformer", "koopman_transformer", "node_transformer"])
def test_forcing_shows_each_step_the_previous_state_and_no_later_one(notebook, name):
    torch.manual_seed(0)
    model = notebook("08c").Forced(Config(d=2, L=4, H=5, k=8, width=8, layers=2), name).eval()
    past = torch.randn(3, 4, 2)
    free = model(past)
    torch.testing.assert_close(model.forced(past, free), free)
    changed = model.forced(past, free + (torch.arange(5) == 2)[:, None])
    assert ((changed - free).abs().amax((0, 2)) > 1e-5).tolist() == [False, False, False, True, True]


@pytest.mark.slow
def test_the_forced_twin_starts_like_the_free_one_and_is_stored(notebook, tmp_path, monkeypatch):
    data = make_dataset("walks", *np.random.default_rng(0).normal(size=(3, 2, 40, 2)).cumsum(2), dt=1)
    sizes = {"batch": 8, "steps_per_epoch": 3, "max_epochs": 2, "windows": 20, "anchors": 5}
    job = Job(data, "transformer", Config(d=2, L=4, H=3, k=8, width=8), **sizes)
    twins = [with_options(job, notebook("08c").twin(job, forced)) for forced in (False, True)]
    free, forced = train(twins, tmp_path)
    torch.testing.assert_close(forced.untrained, free.untrained)
    assert forced.state["step"] == 6 and not forced.diverged and forced.key != free.key
    assert forced.summary()["test_mse"] != pytest.approx(notebook("08c").free_mse(forced))
    assert free.summary()["test_mse"] == pytest.approx(notebook("08c").free_mse(free))
    for run in (free, forced):
        assert Latents.of([run]).errors["transformer", 0].mean() == pytest.approx(run.summary()["test_mse"], rel=1e-4)
    monkeypatch.setattr(store, "write", lambda *_: pytest.fail("trained again"))
    torch.testing.assert_close(train([twins[1]], tmp_path)[0].latents, forced.latents)


@pytest.mark.slow
def test_the_chaotic_esn_is_tuned_again_and_its_jobs_rebuild_its_reservoir(notebook, tmp_path):
    """The sweep prefers a reservoir of one unit, which cannot win on other data."""
    study = Study("smoke", tmp_path, {"systems": PENDULUM, "models": "esn", "seeds": 1}, fresh=True)
    candidates = {"chosen": [True, False], "choices": ['{"k": 1}', '{"k": 32}']}
    tuning = pd.DataFrame(candidates).assign(system=PENDULUM, model="esn")
    [run] = study.train([study.job(study.data[PENDULUM], "esn", 0, k=1)])
    runs = pd.DataFrame([run.summary()])
    history = run.history.assign(system=PENDULUM, model="esn", seed=0)

    by_system = all_systems(study, {PENDULUM: Latents.of([run])}, runs, history, tuning)
    assert list(by_system) == [PENDULUM, CHAOTIC]
    for system, final in by_system.items():
        assert set(final.runs.system) == set(final.history.system) == {system}
    [regular] = final_jobs(study, runs, tuning, PENDULUM)
    [chaotic] = final_jobs(study, runs, tuning, CHAOTIC)
    assert (regular.config.k, chaotic.config.k) == (1, 32)

    latents = by_system[CHAOTIC].latents
    last_state = notebook("08c").time_average(chaotic.untrained_model(), latents.past, steps=1)
    np.testing.assert_allclose(last_state, latents.trained["esn", 0], atol=1e-6)


@pytest.mark.slow
def test_without_early_stopping_only_the_runs_that_were_cut_short_change(notebook):
    data = make_dataset("noise", *np.random.default_rng(0).normal(size=(3, 2, 40, 2)), dt=1)
    sizes = {"batch": 8, "steps_per_epoch": 3, "windows": 20, "anchors": 5}
    impatient = Job(data, "mlp", Config(d=2, L=4, H=3, k=8, width=8), lr=0.3, max_epochs=30, patience=1, **sizes)
    complete = replace(impatient, seed=1, patience=30)
    runs = pd.DataFrame([run.summary() for run in train([impatient, complete])])
    stopped = notebook("08c").stopped_early(runs, max_epochs=30)
    options = notebook("08c").conditions(impatient, stopped)["no early stopping"]
    assert options(impatient) == {"patience": 30} and options(complete) == {}
    assert "no early stopping" not in notebook("08c").conditions(impatient, stopped=set())


def test_the_change_by_rate_leaves_out_diverged_runs_and_those_without_a_rate(notebook):
    scores = {"alignment_true": [0.9, 0.7, 0.4, 0.0, 0.1], "alignment_untrained": 0.6}
    runs = pd.DataFrame(scores | {"lr": [0.001, 0.001, 0.1, 0.1, np.nan], "diverged": [False] * 3 + [True, False]})
    table = notebook("08b").change_by_rate(runs)
    assert table.runs.to_dict() == {0.001: 2, 0.1: 1} and list(table.change) == pytest.approx([0.2, -0.2])
    assert notebook("08b").change_by_rate(runs.drop(columns="lr")).empty


@pytest.mark.slow
def test_a_small_calibration(notebook):
    means = notebook("08e").calibrate(2).groupby("spaces")[["significant", "covered"]].mean()
    assert means.significant["independent"] < 0.3 and means.significant["copy"] == 1
    assert (means.covered > 0.7).all()


def test_the_simulated_spaces_have_unit_variance_and_the_stated_memory(notebook):
    a = notebook("08e").two_spaces(0, 2000, 2, False)["a"].reshape(2000, 2, -1)
    assert [a.var(), (a[:, 0] * a[:, 1]).mean()] == pytest.approx([1, 0.8], abs=0.04)


@pytest.mark.slow
def test_every_cell_runs_on_one_model_and_one_seed_with_the_chaotic_pendulum(lab, corners):
    lab.train(systems=PENDULUM, models="esn")
    for number in ("08", "08b", "08c", "08f", "08h", "08i"):
        study = lab.run(number, tags=None).study
    assert len(corners) == 8
    chaotic = study.table("chaotic_runs")
    assert list(chaotic.system) == [CHAOTIC] and chaotic.diverged.all()  # so small a reservoir is lost there
    assert set(study.table("controls").system) == {PENDULUM}
    assert set(study.table("protocol").condition) == {"last state", "time average", "as written"}


def test_the_link_with_the_error_takes_each_reading_of_the_esn(notebook):
    models = {"model": ["esn", "gru", "transformer", "mlp"], "alignment_true": [0.9, 0.8, 0.7, 0.6]}
    runs = pd.DataFrame(models).assign(test_mse=[1, 2, 3, 4], system="lorenz", condition="the study", diverged=False)
    readings = pd.DataFrame({"condition": ["last state", "time average"], "alignment_true": [0.9, 0.1]})
    readings = readings.assign(experiment="esn", case="lorenz")
    two_seeds = pd.DataFrame({"seed": [0, 1]})
    tables = [table.merge(two_seeds, how="cross") for table in (runs, readings)]

    link = notebook("08c").link_with_error(*tables, "lorenz").correlation["the study"]
    # The ranks 1, 4, 3, 2 against 1, 2, 3, 4 give 1 - 6 * 8 / (4 * 15).
    assert link.to_dict() == pytest.approx({"last state": -1, "time average": 0.2})
    assert notebook("08c").link_with_error(*tables, "hopf").empty
