"""Notebooks 08 to 08e: constructed evidence gives each verdict, and each measurement meets a known answer."""

from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import torch

import relalign as ra
from relalign.data import make_dataset
from relalign.engine import store
from relalign.grid import train
from relalign.models import FAMILIES, Config, family
from relalign.relative import PAPER, Method, Scorer
from relalign.study import Study
from relalign.study.evidence import CHAOTIC, PENDULUM, all_systems, final_jobs, probe
from relalign.study.latents import Latents
from relalign.training import Job

MODELS = ["mlp", "node_mlp", "gru", "ar_gru", "transformer", "node_transformer", "esn"]
CLOUD = np.random.default_rng(0).normal(size=(200, 3))


@pytest.fixture(scope="module")
def nb(notebook):
    return notebook("08")


def scorer(anchors, x=CLOUD, method=PAPER):
    return Scorer(method, x[:, None], None, anchors)


def rbf(z, a):
    """Its width comes from all the anchors, so a column changes with the others."""
    squares = torch.cdist(z, a).square()
    return torch.exp(-4 * squares / squares.mean())


def mean_cosine(r1, r2):
    return np.mean((r1 * r2).sum(1) / np.linalg.norm(r1, axis=1) / np.linalg.norm(r2, axis=1))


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


def test_an_added_model_counts_for_the_family_that_it_joined(nb, monkeypatch):
    monkeypatch.setitem(FAMILIES, "my_gru", "gru")
    assert judged(nb, world([1] * 3, models=["gru", "my_gru"])).verdict["rnns_align"] == "holds"


def test_epochs_without_latents_are_passed_over(nb):
    pairs, runs, history = world([1] * 3)
    thinned = history.assign(alignment_true=history.alignment_true.mask(history.epoch == 2))
    full, thin = (judged(nb, (pairs, runs, h), only=["rnns_stay", "error_within"]) for h in (history, thinned))
    pd.testing.assert_frame_equal(full, thin)


def test_diverged_runs_are_left_out(nb):
    pairs, runs, history = world([1] * 4)
    lost = (runs.model.map(family) == "transformer") | ((runs.model == "mlp") & (runs.seed == 0))
    runs.loc[lost, ["diverged", "alignment_true"]] = True, -5
    pairs.loc[(pairs.a + pairs.b).str.contains("transformer"), "alignment"] = np.nan
    verdict = judged(nb, (pairs, runs, history)).verdict
    assert set(verdict.filter(like="transformers")) == {"undecided"}
    assert verdict["mlps_rise"] == verdict["mlps_cluster"] == "holds"


def test_pairs_and_controls_use_the_papers_score_and_skip_diverged_runs(nb, notebook):
    rng, anchors = np.random.default_rng(1), np.arange(20)
    names = list(product(["mlp", "gru", "mine"], [0, 1]))
    trained = {name: np.tanh(CLOUD @ rng.normal(size=(3, 4 + i))) for i, name in enumerate(names[:-1])}
    latents = Latents(CLOUD[:, None], np.zeros(200), np.arange(200), anchors, CLOUD[None], trained)
    runs = world([1, 1], models=["mlp", "gru", "mine"])[1].assign(persistence_mse=1, linear_mse=1)
    pairs = nb.pair_table(latents, scorer(anchors), runs)
    assert list(pairs.notna().all(axis=1)) == [True] * 4 + [False] * 2
    assert pairs.alignment[3] == pytest.approx(ra.alignment_score(trained["mlp", 1], trained["gru", 1], anchors))
    controls = notebook("08b").control_table(latents, scorer(anchors), runs).set_index(["model", "seed"])
    ceiling = ra.alignment_score(trained["gru", 0], trained["gru", 1], anchors)
    assert controls.ceiling["gru", 0] == pytest.approx(ceiling) and np.isnan(controls.ceiling["mine", 0])
    assert controls.alignment_others["mlp", 1] == pytest.approx(pairs.alignment[3])


def test_pairs_controls_and_protocol_follow_another_method_and_reference(nb, notebook):
    rng, past = np.random.default_rng(1), np.stack([np.exp(CLOUD), CLOUD], 1)
    trained = {(model, 0): np.tanh(CLOUD @ rng.normal(size=(3, 4))) for model in ("mlp", "gru")}
    latents = Latents(past, np.zeros(200), np.arange(200), np.arange(20), CLOUD[None], trained)
    own = Scorer(Method(similarity=rbf, reference="delay:2"), past, None, latents.anchors)
    runs = world([1], models=["mlp", "gru"])[1].assign(persistence_mse=1, linear_mse=1)
    z = [torch.tensor((x - x.mean(0)) / x.std(0)) for x in (*trained.values(), past.reshape(200, -1))]
    mlp, gru, window = (rbf(x, x[:20]).numpy() for x in z)
    assert nb.pair_table(latents, own, runs, full=False).alignment.item() == pytest.approx(mean_cosine(mlp, gru))
    controls = notebook("08b").control_table(latents, own, runs).iloc[0]
    assert [controls.alignment_raw, controls.alignment_others] == pytest.approx([1, mean_cosine(mlp, gru)])
    found = notebook("08c").geometry(trained["mlp", 0], "mlp", 0, latents, own)
    assert list(found.values()) == pytest.approx([mean_cosine(mlp, window), mean_cosine(mlp, gru)])


def test_absolute_latents_lose_nothing_to_width_order_or_sign(nb):
    z = CLOUD @ np.random.default_rng(1).normal(size=(3, 3))
    copy, unrelated, _ = nb.matchings([z, -np.tile(z[:, ::-1], 2), CLOUD[::-1].copy()], scorer(np.arange(20)))
    assert copy == pytest.approx(dict.fromkeys(copy, 1))
    assert unrelated == pytest.approx(dict.fromkeys(copy, 0.5), abs=0.06)


@pytest.mark.parametrize("similarity", [PAPER.similarity, rbf])
def test_anchor_effects_follow_appendix_c(nb, similarity):
    def described(z, anchors):
        z = torch.tensor((z - z.mean(0)) / z.std(0))
        r = similarity(z, z[anchors]).numpy()
        return (r - r.mean(0)) / r.std(0)

    x, y, order = CLOUD[:40], np.exp(CLOUD[:40]), np.random.default_rng(0).permutation(40)
    effects = nb.anchor_effects([x, y], scorer(10, x, replace(PAPER, similarity=similarity)), seed=0, draws=1)
    few, every = (mean_cosine(described(x, a), described(y, a)) for a in (order[:16], order))
    assert effects["drift"][0, 1] == pytest.approx(abs(few - every), abs=1e-5)
    disjoint = mean_cosine(described(x, order[:10]), described(y, order[10:20]))
    assert effects["disjoint"][0, 1] == pytest.approx(disjoint, abs=1e-5)


@pytest.mark.parametrize("trial", [np.zeros(200), np.arange(200) // 10])
def test_the_probe_tells_lost_from_rearranged_and_cannot_memorise(trial):
    assert probe(CLOUD @ (np.eye(3) + 3), CLOUD, trial) > 0.99
    assert probe(CLOUD[:, :2], CLOUD, trial) == pytest.approx(2 / 3, abs=0.06)
    assert probe(np.random.default_rng(1).normal(size=(200, 100)), CLOUD, trial) < 0


def test_forcing_shows_each_step_the_previous_state_and_no_later_one(notebook):
    torch.manual_seed(0)
    model, past = notebook("08c").Forced(Config(d=2, L=4, H=5, k=8, width=8, layers=2)).eval(), torch.randn(3, 4, 2)
    free = model(past)
    torch.testing.assert_close(model.forced(past, free), free)
    changed = model.forced(past, free + (torch.arange(5) == 2)[:, None])
    assert ((changed - free).abs().amax((0, 2)) > 1e-5).tolist() == [False, False, False, True, True]


def test_the_forced_twin_starts_like_the_free_one_and_is_stored(notebook, tmp_path, monkeypatch):
    data = make_dataset("walks", *np.random.default_rng(0).normal(size=(3, 2, 40, 2)).cumsum(2), dt=1)
    sizes = {"batch": 8, "steps_per_epoch": 3, "max_epochs": 2, "windows": 20, "anchors": 5}
    job = Job(data, "transformer", Config(d=2, L=4, H=3, k=8, width=8), **sizes)
    twins = notebook("08c").twins(job)
    free, forced = train(list(twins), tmp_path)
    torch.testing.assert_close(forced.untrained, free.untrained)
    assert forced.state["step"] == 6 and not forced.diverged and forced.key != free.key
    assert forced.summary()["test_mse"] != pytest.approx(notebook("08c").free_mse(forced))
    assert free.summary()["test_mse"] == pytest.approx(notebook("08c").free_mse(free))
    monkeypatch.setattr(store, "write", lambda *_: pytest.fail("trained again"))
    torch.testing.assert_close(train([twins[1]], tmp_path)[0].latents, forced.latents)


def test_the_chaotic_esn_is_tuned_again_and_its_jobs_rebuild_its_reservoir(notebook, tmp_path):
    """The sweep prefers a reservoir of one unit, which cannot win on other data."""
    study = Study("smoke", tmp_path, {"systems": PENDULUM, "models": "esn", "seeds": 1}, fresh=True)
    sweep = {"trial": [0, 1], "val_mse": [0.1, 0.2], "choices": ['{"k": 1}', '{"k": 32}']}
    study.save_table("sweep", pd.DataFrame(sweep).assign(system=PENDULUM, model="esn", diverged=False))
    [run] = study.train([study.job(study.data[PENDULUM], "esn", 0, k=1)])
    study.save_latents(PENDULUM, Latents.of([run]))
    study.save_table("history", run.history.assign(system=PENDULUM, model="esn", seed=0))
    study.save_table("runs", pd.DataFrame([run.summary()]))

    latents, runs, history = all_systems(study)
    assert list(latents) == list(runs.system) == list(history.system.unique()) == [PENDULUM, CHAOTIC]
    [regular], [chaotic] = (final_jobs(study, system, "esn") for system in latents)
    assert (regular.config.k, chaotic.config.k) == (1, 32)
    last = notebook("08c").time_average(chaotic.untrained_model(), latents[CHAOTIC].past, steps=1)
    np.testing.assert_allclose(last, latents[CHAOTIC].trained["esn", 0], atol=1e-6)


def test_agreement_is_within_a_seed_and_steadiness_between_seeds(notebook):
    orders = {("cosine", 0): 1, ("cosine", 1): 1, ("cka", 0): 1, ("cka", 1): -1}
    rows = [("x", b, *key, sign * b) for key, sign in orders.items() for b in range(4)]
    table = notebook("08d").metric_agreement(pd.DataFrame(rows, columns=["a", "b", "metric", "seed", "score"]))
    assert list(table.correlation) == pytest.approx([1, 0, 0, -1])


def test_a_small_calibration(notebook):
    means = notebook("08e").calibrate(2).groupby("spaces")[["significant", "covered"]].mean()
    assert means.significant["independent"] < 0.3 and means.significant["copy"] == 1
    assert (means.covered > 0.7).all()


def test_the_simulated_spaces_have_unit_variance_and_the_stated_memory(notebook):
    a = notebook("08e").two_spaces(0, 2000, 2, False)["a"].reshape(2000, 2, -1)
    assert [a.var(), (a[:, 0] * a[:, 1]).mean()] == pytest.approx([1, 0.8], abs=0.04)
