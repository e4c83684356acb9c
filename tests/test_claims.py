"""Notebook 08: constructed evidence gives each verdict, and each measurement meets a known answer."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import torch

import relalign as ra
from relalign.data import make_dataset
from relalign.models import Config, family
from relalign.study.results import Latents
from relalign.training import Job, Trainer

MODELS = ["mlp", "node_mlp", "gru", "ar_gru", "transformer", "node_transformer", "esn"]
CLOUD = np.random.default_rng(0).normal(size=(200, 3))


@pytest.fixture(scope="module")
def nb(notebook):
    return notebook("08")


def world(signs, system="lorenz", models=MODELS):
    """Pairs, runs and history that are as the paper says for a seed with sign 1, and the opposite for -1."""
    rng, pairs, runs, history = np.random.default_rng(0), [], [], []
    for (seed, sign), (a, b) in product(enumerate(signs), combinations(models, 2)):
        kinds = {family(a), family(b)}
        effect = 0.15 if len(kinds) == 1 else -0.2 if "esn" in kinds else -0.1 * ("transformer" in kinds)
        scores = [0.75 + sign * effect, 0.9 + sign * 0.05, 0.9, 0.1 - sign * 0.09, 0.1 - sign * 0.1]
        pairs.append([system, seed, a, b, *(scores + rng.normal(0, 1e-3, 5))])
    for (seed, sign), model in product(enumerate(signs), models):
        kind = family(model)
        end = 0.6 + sign * {"gru": 0.2, "transformer": -0.12}.get(kind, 0.05) + rng.normal(0, 1e-3)
        end += 0.01 * (-1) ** seed * ((kind == "transformer") == (sign > 0))
        start = end - {"gru": 0.01 if sign > 0 else 0.3, "mlp": sign * 0.3}.get(kind, 0.1)
        error = 0.01 * np.exp(-end + rng.normal(0, 1e-3)) if sign > 0 else np.exp(20 * end)
        runs.append([system, model, seed, end, start, error, False])
        for epoch, alignment in enumerate(np.linspace(start, end, 4)):
            history.append([system, model, seed, epoch, alignment, np.exp(-sign * alignment)])
    run, measures = ["system", "model", "seed"], ["alignment", "relative", "absolute", "drift", "disjoint"]
    return (
        pd.DataFrame(pairs, columns=["system", "seed", "a", "b", *measures]),
        pd.DataFrame(runs, columns=[*run, "alignment_true", "alignment_untrained", "test_mse", "diverged"]),
        pd.DataFrame(history, columns=[*run, "epoch", "alignment_true", "test_mse"]),
    )


def judged(nb, *worlds, only=None):
    tables = [pd.concat(parts, ignore_index=True) for parts in zip(*worlds, strict=True)]
    claims = {name: nb.CLAIMS[name] for name in only or nb.CLAIMS}
    return nb.verdicts(nb.judge(*tables, claims)).set_index("claim")


@pytest.mark.parametrize(
    "signs, verdict",
    [([1] * 5, "holds"), ([-1] * 5, "does not hold"), ([1, -1, -1, 1], "undecided"), ([1], "undecided")],
)
def test_every_claim_can_get_every_verdict(nb, signs, verdict):
    assert judged(nb, world(signs)).verdict.to_dict() == dict.fromkeys(nb.CLAIMS, verdict)


def test_the_interval_is_students_over_seeds_whatever_the_number_of_pairs(nb):
    pairs, runs, history = world([1] * 3)
    pairs["alignment"] = pairs.seed.map({0: 0.7, 1: 0.8, 2: 0.9})
    row = judged(nb, (pairs, runs, history), only=["rnns_align"]).iloc[0]
    half = 4.30265 * 0.1 / 3**0.5
    assert [row.estimate, row.low, row.high] == pytest.approx([0.8, 0.8 - half, 0.8 + half], abs=1e-5)


@pytest.mark.parametrize("sign, verdict", [(-1, "holds"), (1, "does not hold")])
def test_each_system_gets_the_papers_own_direction(nb, sign, verdict):
    worlds = world([sign] * 3, "logistic_map"), world([-sign] * 3, "hopf"), world([1] * 3, "mine")
    table = judged(nb, *worlds, only=["rnns_align", "esn_aligns_less"])
    assert set(table.index) == {"rnns_align"}
    assert list(table.verdict) == [verdict, verdict, "holds"]
    assert list(table.rule) == ["below 0", "above 0.8", "above 0.8"]


def test_one_failing_part_decides_a_claim(nb):
    pairs, runs, history = world([1] * 3)
    pairs.loc[pairs.a.str.endswith("gru") & pairs.b.str.endswith("transformer"), "alignment"] += 0.3
    row = judged(nb, (pairs, runs, history), only=["transformers_least"]).iloc[0]
    assert row.verdict == "does not hold" and row.statistic.startswith("transformer-RNN")


def test_two_seeds_cannot_decide_a_spread(nb):
    assert judged(nb, world([1, 1]), only=["transformers_vary"]).verdict.item() == "undecided"


def test_claims_without_their_models_have_no_row(nb):
    general = {"error_within", "relative_better", "anchors_settle", "disjoint_zero"}
    assert set(judged(nb, world([1] * 3, models=["mlp", "my_gru"])).index) == general | {"mlps_rise"}


def test_diverged_runs_are_left_out(nb):
    pairs, runs, history = world([1] * 4)
    lost = (runs.model.map(family) == "transformer") | ((runs.model == "mlp") & (runs.seed == 0))
    runs.loc[lost, ["diverged", "alignment_true"]] = True, -5
    pairs.loc[(pairs.a + pairs.b).str.contains("transformer"), "alignment"] = np.nan
    verdict = judged(nb, (pairs, runs, history)).verdict
    assert set(verdict.filter(like="transformers")) == {"undecided"}
    assert verdict["mlps_rise"] == verdict["mlps_cluster"] == "holds"


def test_pairs_and_controls_use_the_papers_score_and_skip_diverged_runs(nb):
    rng, anchors = np.random.default_rng(1), np.arange(20)
    names = list(product(["mlp", "gru", "mine"], [0, 1]))
    trained = {name: np.tanh(CLOUD @ rng.normal(size=(3, 4 + i))) for i, name in enumerate(names[:-1])}
    latents = Latents(CLOUD[:, None], np.zeros(200), np.arange(200), anchors, CLOUD[None], trained)
    runs = world([1, 1], models=["mlp", "gru", "mine"])[1].assign(persistence_mse=1, linear_mse=1)
    pairs = nb.pair_table(latents, runs)
    assert list(pairs.notna().all(axis=1)) == [True] * 4 + [False] * 2
    assert pairs.alignment[3] == pytest.approx(ra.alignment_score(trained["mlp", 1], trained["gru", 1], anchors))
    controls = nb.control_table(latents, runs).set_index(["model", "seed"])
    ceiling = ra.alignment_score(trained["gru", 0], trained["gru", 1], anchors)
    assert controls.ceiling["gru", 0] == pytest.approx(ceiling) and np.isnan(controls.ceiling["mine", 0])
    assert controls.alignment_others["mlp", 1] == pytest.approx(pairs.alignment[3])


def test_absolute_latents_lose_nothing_to_width_order_or_sign(nb):
    z = CLOUD @ np.random.default_rng(1).normal(size=(3, 3))
    copy, unrelated, _ = nb.matchings([z, -np.tile(z[:, ::-1], 2), CLOUD[::-1].copy()], np.arange(20))
    assert copy == pytest.approx(dict.fromkeys(copy, 1))
    assert unrelated == pytest.approx(dict.fromkeys(copy, 0.5), abs=0.06)


def test_anchor_effects_follow_appendix_c(nb):
    x, y = CLOUD[:40], np.exp(CLOUD[:40])
    effects, order = nb.anchor_effects([x, y], 10, seed=0, draws=1), np.random.default_rng(0).permutation(40)
    few, every = (ra.alignment_score(x, y, a, standardize=True) for a in (order[:16], order))
    assert effects["drift"][0, 1] == pytest.approx(abs(few - every), abs=1e-5)
    r1, r2 = (ra.relative_embedding(z, a, standardize=True) for z, a in [(x, order[:10]), (y, order[10:20])])
    cosines = (r1 * r2).sum(1) / np.linalg.norm(r1, axis=1) / np.linalg.norm(r2, axis=1)
    assert effects["disjoint"][0, 1] == pytest.approx(cosines.mean(), abs=1e-5)


@pytest.mark.parametrize("trial", [np.zeros(200), np.arange(200) // 10])
def test_the_probe_tells_lost_from_rearranged_and_cannot_memorise(nb, trial):
    assert nb.probe(CLOUD @ (np.eye(3) + 3), CLOUD, trial) > 0.99
    assert nb.probe(CLOUD[:, :2], CLOUD, trial) == pytest.approx(2 / 3, abs=0.06)
    assert nb.probe(np.random.default_rng(1).normal(size=(200, 100)), CLOUD, trial) < 0


def test_forcing_shows_each_step_the_previous_state_and_no_later_one(nb):
    torch.manual_seed(0)
    model, past = nb.Forced(Config(d=2, L=4, H=5, k=8, width=8, layers=2)).eval(), torch.randn(3, 4, 2)
    free = model(past)
    torch.testing.assert_close(model.forced(past, free)[0], free)
    changed = model.forced(past, free + (torch.arange(5) == 2)[:, None])[0]
    assert ((changed - free).abs().amax((0, 2)) > 1e-5).tolist() == [False, False, False, True, True]


def test_the_forced_twin_starts_like_the_free_one_and_is_stored(nb, tmp_path, monkeypatch):
    data = make_dataset("walks", *np.random.default_rng(0).normal(size=(3, 2, 40, 2)).cumsum(2), dt=1)
    sizes = {"batch": 8, "steps_per_epoch": 3, "max_epochs": 2, "windows": 20, "anchors": 5}
    job = Job(data, "transformer", Config(d=2, L=4, H=3, k=8, width=8), **sizes)
    run = nb.train_forced(job, tmp_path)
    torch.testing.assert_close(run.untrained, Trainer(job).evaluate()[1])
    assert run.state["step"] == 6 and not run.summary()["diverged"]
    monkeypatch.setattr(nb.store, "save", lambda *_: pytest.fail("trained again"))
    torch.testing.assert_close(nb.train_forced(job, tmp_path).latents, run.latents)


def test_agreement_is_within_a_seed_and_steadiness_between_seeds(nb):
    orders = {("cosine", 0): 1, ("cosine", 1): 1, ("cka", 0): 1, ("cka", 1): -1}
    rows = [("x", b, *key, sign * b) for key, sign in orders.items() for b in range(4)]
    table = nb.metric_agreement(pd.DataFrame(rows, columns=["a", "b", "metric", "seed", "score"]))
    assert list(table.correlation) == pytest.approx([1, 0, 0, -1])


def test_a_small_calibration(nb):
    means = nb.calibrate(2).groupby("spaces")[["significant", "covered"]].mean()
    assert means.significant["independent"] < 0.3 and means.significant["copy"] == 1
    assert (means.covered > 0.7).all()
