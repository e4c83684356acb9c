"""The statistics of notebooks 14 to 14e on cases with known answers, and their tables in the smoke run."""

import gc
import shutil
import weakref
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import relalign as ra
from relalign._runtime.cli.merge_command import merge
from relalign.errors import InputError
from relalign.grid import train
from relalign.models import Config
from relalign.relative import PAPER_METHOD, Scorer
from relalign.study import Study, define, survey
from relalign.study.rate_runs import runs_at_each_rate
from relalign.systems import sample_windows
from relalign.systems.catalogue import flow_names
from relalign.training import Job

pytestmark = pytest.mark.usefixtures("orbits_solved_once")


def table(smoke, name):
    return pd.read_csv(smoke / "tables" / f"{name}.csv")


def test_only_a_group_of_flows_is_in_memory():
    class Data:
        name = "flow"

    alive, most = weakref.WeakSet(), []

    def datasets():
        for _ in range(3 * survey.FLOWS_IN_MEMORY + 1):
            gc.collect(0)
            alive.add(data := Data())
            most.append(len(alive))
            yield data

    study = SimpleNamespace(train=lambda jobs, label: [SimpleNamespace(job=job) for job in jobs])
    found = survey.train_by_flow(study, datasets(), lambda data: [SimpleNamespace(data=data)] * 2, len)
    assert found == [2] * len(most) and max(most) <= survey.FLOWS_IN_MEMORY + 1


def test_the_sizes_are_capped_unless_they_are_set(notebook, tmp_path):
    capped_size = notebook("14").capped_size
    assert capped_size(Study("paper", tmp_path)) == {"L": 32, "max_epochs": 32, "seeds": 2}
    assert capped_size(Study("quick", tmp_path, {"L": 64, "seeds": 3})) == {"L": 64, "max_epochs": 8, "seeds": 3}


def test_the_scores_of_known_spaces(notebook):
    generator = torch.Generator().manual_seed(0)
    past, future, noise = (torch.randn(200, *shape, generator=generator) for shape in [(4, 3), (5, 3), (3,)])
    sheared = past[:, -1] @ torch.tensor([[1, 1, 1], [0, 0.2, 0], [0, 0, 0.2]])
    latents, models = [past[:, -1], sheared, future.flatten(1), noise], ["mlp", "mlp", "gru", "esn"]
    scorer = Scorer(PAPER_METHOD, past, future, 50)
    found, between = notebook("14").score_spaces(latents, models, scorer, future, torch.arange(200) // 10)
    for measure in ("alignment", "centred", "whitened", "knn"):
        assert [found[f"{measure}_true"][0], found[f"{measure}_future"][2]] == pytest.approx([1, 1])
    assert found["whitened_true"][1] == pytest.approx(1) and max(found["alignment_true"][1], found["knn_true"][1]) < 0.8
    for measure, pairs in between.items():
        assert found[f"{measure}_models"] == pytest.approx([*pairs[:2, 2], pairs[2, :2].mean(), pairs[3, :3].mean()])


def test_a_nearly_silent_feature_lowers_the_papers_score_and_not_the_centred_one(notebook):
    generator = torch.Generator().manual_seed(0)
    past, noise = torch.randn(200, 4, 3, generator=generator), torch.randn(200, 9, generator=generator)
    latents = [torch.cat([past[:, -1], 1e-3 * noise], 1)]
    scorer = Scorer(PAPER_METHOD, past, past, 50)
    found, _ = notebook("14").score_spaces(latents, ["mlp"], scorer, past, torch.arange(200) // 10)
    assert found["alignment_true"][0] < 0.7 and found["centred_true"][0] == pytest.approx(1, abs=1e-3)


def test_a_networks_rate_is_the_lowest_that_is_nearly_as_good_over_the_tuning_flows(notebook, monkeypatch):
    is_chosen = notebook("14").is_chosen
    monkeypatch.setitem(is_chosen.__globals__, "study", Study())
    runs = pd.DataFrame(product([0, 1], [1e-3, 3e-3, 1e-2], ["easy", "hard"]), columns=["candidate", "lr", "system"])
    # At 3e-3 the second candidate's geometric mean is 1.41 times its best. The hard flow alone would choose 1e-2.
    runs = runs.assign(val_mse=[5.0] * 6 + [0.04, 4, 0.01, 2, 0.01, 1], diverged=False)
    assert runs[is_chosen(runs)].index.tolist() == [8, 9]
    runs.loc[8, "diverged"] = True
    assert runs[is_chosen(runs)].index.tolist() == [10, 11]


def test_the_esn_is_chosen_by_its_failures_and_then_by_its_validation_error(notebook):
    def esn(val_mse, test_mse):
        history = pd.DataFrame({"val_mse": [1, val_mse], "test_mse": [1, test_mse]})
        summary = {"model": "esn", "val_mse": min(1, val_mse), "diverged": val_mse >= 1}
        return SimpleNamespace(job=SimpleNamespace(model="esn"), history=history, summary=lambda: summary)

    def best(errors_by_ridge):
        runs = [esn(error, test_mse=1 / error) for errors in errors_by_ridge for error in errors]
        choices = [{"ridge": ridge} for ridge, errors in enumerate(errors_by_ridge) for _ in errors]
        kept, settings = notebook("14").keep_the_best(runs, choices)
        ridge = settings["esn"]["ridge"]
        assert kept == runs[2 * ridge : 2 * ridge + 2]
        return ridge

    assert best([(1e-6, 2), (0.3, 0.3), (0.1, 0.2), (np.nan, 1e-6)]) == 2
    assert best([(900, 900), (3, 4), (50, 2)]) == 1


def test_a_failed_esn_has_the_error_of_its_fit_and_all_its_scores(notebook, monkeypatch):
    nb = notebook("14")
    monkeypatch.setitem(nb.score_flow.__globals__, "study", Study())
    data = ra.load_system("hopf", n=4, T=60)
    noise = torch.randn(data.val.shape, generator=torch.Generator().manual_seed(0))
    data = replace(data, val=noise, test=-noise)  # unlike all that the read-out was fitted on
    config = Config(d=2, L=8, H=4, k=16, ridge=1e-14)
    esn, other_seed = train([Job(data, "esn", config, seed, windows=100, anchors=10) for seed in (0, 1)])
    runs, pairs = nb.score_flow([esn, other_seed], {"esn": {}})

    model = esn.model()
    fitted_on, test = sample_windows(data.train, 8, 4, 51), sample_windows(data.test, 8, 4, 100)
    model.fit(fitted_on.past, fitted_on.future)
    row = runs.iloc[0]
    assert row.diverged and row.scored and row.test_mse > 1.1 * esn.summary()["test_mse"]
    assert row.test_mse == pytest.approx((model(test.past) - test.future).square().mean().item(), rel=1e-2)
    assert pairs.alignment.item() == pytest.approx(esn.scorer(esn.latents, other_seed.latents))
    assert row.alignment_future == pytest.approx(esn.scorer(esn.latents, test.future))
    assert not nb.is_scored(replace(esn, method=replace(esn.method, measurement="forecast")))


def test_a_constant_latent_has_no_neighbours_and_stops_nothing(notebook):
    past, future = torch.randn(100, 6, 2, generator=torch.Generator().manual_seed(0)).split(3, 1)
    latents, scorer = [torch.ones(100, 4), past[:, -1]], Scorer(PAPER_METHOD, past, future, 20)
    found, _ = notebook("14").score_spaces(latents, ["mlp", "gru"], scorer, future, torch.arange(100) // 10)
    assert found["knn_true"] == pytest.approx([np.nan, 1], nan_ok=True) and found["rank"] == [1, 2]
    assert found["alignment_true"] == pytest.approx([0, 1]) and found["probe"] == pytest.approx([0, 1], abs=0.1)


def test_the_rank_correlation_removes_what_is_given_and_covers(notebook):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        given = pd.Series(rng.normal(size=100))
        x, y = (0.7 * given + rng.normal(size=100) for _ in range(2))
        r, low, high = notebook("14").partial_correlation(x, y, given)
        covered.append(low < 0 < high)
    residuals = [v.rank() - np.polyval(np.polyfit(given.rank(), v.rank(), 1), given.rank()) for v in (x, y)]
    assert r == pytest.approx(np.corrcoef(residuals)[0, 1]) and 0.9 < np.mean(covered) < 0.99


def made_up_runs(flows=30):
    grid = product([f"dysts:{i}" for i in range(flows)], ["mlp", "gru", "transformer", "esn"], range(2))
    return pd.DataFrame(grid, columns=["system", "model", "seed"]).assign(diverged=False, scored=True)


@pytest.mark.slow
def test_claims_are_judged_over_flows(notebook):
    define.load()
    runs, rng = made_up_runs(8), np.random.default_rng(0)
    runs["alignment_untrained"], runs["test_mse"] = rng.normal(0.8, 0.01, len(runs)), rng.lognormal(size=len(runs))
    runs["alignment_true"] = runs.alignment_untrained + 0.1 * (runs.model == "mlp") - 0.2 * (runs.model == "gru")
    pairs = runs[["system", "model"]].drop_duplicates()
    pairs = pairs.merge(pairs, on="system").set_axis(["system", "a", "b"], axis=1).query("a <= b")
    pairs["alignment_untrained"] = rng.normal(0.8, 0.01, len(pairs))
    pairs["alignment"] = pairs.alignment_untrained + 0.1 * ((pairs.a == "mlp") & (pairs.b == "mlp"))
    found = notebook("14e").carried_over(define.current.claims, runs, pairs, PAPER_METHOD)
    assert found.estimate[["mlps_rise", "rnns_stay"]].tolist() == pytest.approx([0.1, -0.2])
    assert (found.verdict[["mlps_rise", "mlps_cluster"]] == "holds").all() and abs(found.untrained.mlps_cluster) < 0.02
    assert (found.verdict[["rnns_stay", "transformers_lower", "rnns_cluster"]] == "does not hold").all()
    assert list(found.index[~found.of_the_paper]) == ["rnns_cluster", "error_given_untrained"]
    assert not {"error_within", "anchors_settle"} & set(found.index)


def test_a_claim_on_training_is_never_met_by_untrained_models(notebook):
    claims = {name: notebook("08").CLAIMS[name] for name in ("rnns_stay", "rnns_start_high", "transformers_lower")}
    runs = made_up_runs(3).assign(test_mse=0.1)
    runs["alignment_untrained"] = runs.model.map({"mlp": 0.5, "gru": 0.9, "transformer": 0.7, "esn": 0.9})
    runs["alignment_true"] = runs.model.map({"mlp": 0.8, "gru": 0.9, "transformer": 0.7, "esn": 0.9})
    no_pairs = pd.DataFrame(columns=["system", "a", "b", "alignment", "alignment_untrained"])
    found = notebook("14e").carried_over(claims, runs, no_pairs, PAPER_METHOD)
    assert (found.verdict == "holds").all()
    assert list(found.index[found.met_untrained]) == ["rnns_start_high"]


def test_each_rate_is_judged_on_its_own_networks_with_the_surveys_esn(notebook):
    claims = {name: notebook("08").CLAIMS[name] for name in ("mlps_rise", "error_across", "mlps_cluster")}
    survey = made_up_runs(3).assign(alignment_untrained=0.5, alignment_true=0.99, test_mse=1e-6)
    networks = survey[survey.model != "esn"].drop(columns="scored")
    networks = networks.assign(test_mse=networks.model.map({"gru": 0.1, "transformer": 0.2, "mlp": 0.3}))
    slow = networks.assign(rate=0.001, alignment_true=0.9 - networks.test_mse)
    fast = networks.assign(rate=0.1, alignment_true=0.5 - networks.test_mse)
    no_pairs = pd.DataFrame(columns=["system", "a", "b", "alignment", "alignment_untrained"])

    found = notebook("14e").verdicts_by_rate(claims, survey, no_pairs, pd.concat([slow, fast]), PAPER_METHOD)
    assert found.loc["mlps_rise"].to_dict() == {0.001: "holds", 0.1: "does not hold"}
    assert (found.loc["error_across"] == "holds").all()  # a correlation needs the ESN as its fourth model
    assert "mlps_cluster" not in found.index


def test_a_failed_esn_counts_in_the_claims_and_a_diverged_network_does_not(notebook):
    runs = made_up_runs(1).assign(alignment_untrained=0.5, test_mse=0.1)
    runs.loc[runs.model == "esn", ["diverged", "test_mse"]] = True, 1e4
    runs.loc[runs.model == "gru", ["diverged", "scored"]] = True, False
    no_pairs = pd.DataFrame(columns=["system", "alignment_untrained"])
    [evidence], _ = notebook("14e").evidence_by_flow(runs, no_pairs)
    assert evidence.runs.groupby("model").error.max().to_dict() == {"esn": 1e4, "mlp": 0.1, "transformer": 0.1}


def test_the_claims_under_another_score_read_none_of_the_papers(notebook):
    runs = pd.DataFrame({"centred_true": [0.9], "centred_true_untrained": 0.8, "centred_chance": 0.1})
    pairs = pd.DataFrame({"centred": [0.7], "centred_untrained": 0.6})
    runs, pairs = notebook("14e").scored_by("centred", runs, pairs)
    assert runs.filter(like="alignment").iloc[0].to_dict() == {
        "alignment_true": 0.9,
        "alignment_untrained": 0.8,
        "alignment_chance": 0.1,
    }
    assert (pairs.alignment.item(), pairs.alignment_untrained.item()) == (0.7, 0.6)


def test_alignment_predicts_only_what_the_family_the_flow_and_the_error_do_not(notebook):
    runs, rng = made_up_runs(100), np.random.default_rng(0)
    shared = runs.model.factorize()[0] / 3 + 5 * runs.system.factorize()[0]
    error, own, *noise = rng.normal(size=(4, len(runs)))
    runs = runs.assign(error=error, x=shared + error / 2 + own, idle=shared + error / 2 + noise[0])
    runs["caused"] = runs.idle - own + noise[1]
    _, low, high = notebook("14b").within_flows(runs, "x", "idle", ["error"])
    assert -0.2 < low < 0 < high < 0.2 and notebook("14b").within_flows(runs, "x", "idle", [])[1] > 0
    r, _, high = notebook("14b").within_flows(runs, "x", "caused", ["error"])
    ranks = runs.groupby("system")[["x", "caused", "error"]].rank().to_numpy()
    design = np.c_[ranks[:, 2], pd.get_dummies(runs[["system", "model"]], dtype=float)]
    left = ranks[:, :2] - design @ np.linalg.lstsq(design, ranks[:, :2])[0]
    assert r == pytest.approx(np.corrcoef(left.T)[0, 1]) and high < -0.3


def test_the_distances_of_known_orbits(notebook):
    nb, rng = notebook("14b"), np.random.default_rng(0)
    x, y = rng.normal(size=(4, 200, 1)), rng.exponential(size=(4, 200, 1))
    assert nb.sliced_wasserstein(x, y) == pytest.approx(stats.wasserstein_distance(x.ravel(), y.ravel()))
    phase = 0.2 * np.arange(200) + rng.uniform(0, 6, (4, 1))
    circle = np.stack([np.cos(phase), np.sin(phase)], -1)
    truth = nb.Loop(1, circle)
    same = nb.distances(nb.Loop(0.5, circle[::-1]), truth)
    assert same == pytest.approx({"lyapunov": 0.5, "exponent": 0.5, "distribution": 0, "dsa": 0}, abs=0.01)
    assert nb.distances(nb.Loop(-3, 0 * circle), truth)["dsa"] == 1
    for escaped in (11 * circle, np.nan * circle):
        assert nb.distances(nb.Loop(1, escaped), truth)["distribution"] == np.inf


def test_a_closed_loop_has_the_exponent_of_its_model_whatever_the_horizon(notebook):
    data = ra.load_system("hopf", n=2, T=60)
    for H in (10, 50):

        def model(past, H=H):  # every step stretches a gap, and nothing else, by e^(1/50)
            return past[:, -1:] * torch.exp(torch.arange(1, H + 1) / 50)[:, None]

        job = SimpleNamespace(config=SimpleNamespace(L=4, H=H), data=SimpleNamespace(test=0 * data.test))
        exponent, states = notebook("14b").model_loop(SimpleNamespace(model=lambda m=model: m, job=job), duration=13)
        assert exponent == pytest.approx(1, abs=1e-3) and states.shape == (10, 150, 2)


def test_the_terms_are_those_of_the_equation(notebook):
    nb, model = notebook("14c"), ra.make_model("mlp", d=3, L=8, H=4)
    past, future = torch.randn(32, 12, 3, generator=torch.Generator().manual_seed(0)).split([8, 4], 1)
    error, z = (model(past) - future).square().mean().item(), model.encode(past).detach()
    own, other = (ra.alignment_score(z, state, range(32)) for state in (past[:, -1], past[:, -1].roll(1, 0)))
    losses = [nb.pushed(model, past, future, term=term, method=PAPER_METHOD).item() for term in nb.TERMS]
    assert losses == pytest.approx([error * (2 - own), error * (1 + own), error * (2 - other)], rel=1e-4)
    white = nb.soft_whiten(z[:, :5].double(), epsilon=0)
    np.testing.assert_allclose(white.T @ white / 32, np.eye(5), atol=1e-5)


@pytest.mark.parametrize(
    ("moved", "factors", "expected"),
    [
        (0.2, {"raise": 0.5, "lower": 4, "shuffled": 2}, ["holds", "holds"]),
        (0.2, {"raise": 1, "lower": 2, "shuffled": 2}, ["does not hold"] * 2),  # any term would hurt as much
        (0.0, {"raise": 0.5, "lower": 4, "shuffled": 2}, ["not tested"] * 2),
    ],
)
def test_a_cause_must_move_its_score_and_beat_the_control(notebook, moved, factors, expected):
    nb, rng = notebook("14c"), np.random.default_rng(0)
    runs = pd.concat([made_up_runs(10).assign(loss=loss) for loss in nb.all_losses()], ignore_index=True)
    term, level = runs.loss.str.split("_").str[0], 10.0 ** -runs.system.factorize()[0]
    runs["test_mse"] = level * term.map(factors).fillna(1) * rng.lognormal(0, 0.1, len(runs))
    score = 0.6 + term.map({"raise": moved, "lower": -moved}).fillna(0) + rng.normal(0, 0.01, len(runs))
    runs.loc[0, ["diverged", "test_mse"]] = True, 1e9
    found = nb.effects(runs.assign(plain=score, whitened=score)).loc["plain"]
    for name, words in zip(["raise", "lower"], expected, strict=True):
        assert nb.conclusion(found.loc[name].verdict).startswith(words)
    assert found.estimate.iloc[1] == pytest.approx(np.log2(factors["raise"]), abs=0.05)


def test_a_rate_is_judged_within_flows_whose_runs_all_converged(notebook):
    nb, rng = notebook("14d"), np.random.default_rng(0)
    runs = pd.concat([made_up_runs(10).assign(rate=rate) for rate in (1e-3, 3e-3, 1e-2, 3e-2)], ignore_index=True)
    runs["test_mse"] = 10.0 ** -runs.system.factorize()[0] / runs.rate
    for name, gain in {"alignment": np.where(runs.rate < 1e-2, 0.1, -0.2), "centred": 0.1, "knn": 0}.items():
        runs[f"{name}_models_untrained"] = rng.uniform(0.3, 0.8, len(runs))
        runs[f"{name}_models"] = runs[f"{name}_models_untrained"] + gain + rng.normal(0, 0.005, len(runs))
    runs.loc[0, ["diverged", "test_mse", "alignment_models"]] = True, 1e9, -1
    found = nb.gains_by_rate(runs, PAPER_METHOD)
    score = found.loc["the study's score"]
    assert score["error factor"].tolist() == pytest.approx([30, 10, 3, 1])
    assert score["flows above"].tolist() == [9, 9, 0, 0]
    assert score.estimate.tolist() == pytest.approx([0.1, 0.1, -0.2, -0.2], abs=0.005)
    assert found.verdict.tolist() == ["holds"] * 2 + ["does not hold"] * 2 + ["holds"] * 4 + ["does not hold"] * 4


def test_a_latent_is_scored_against_the_others_and_never_itself(notebook):
    past = torch.randn(200, 2, 3, generator=torch.Generator().manual_seed(0))
    a, b = past.unbind(1)
    scorers, trial = {"alignment": Scorer(PAPER_METHOD, past, None, 50)}, torch.arange(200) // 10
    apart = notebook("14d").with_the_others([a, b], scorers, trial).iloc[0]
    found = notebook("14d").with_the_others([a, 2 * a, b], scorers, trial)
    np.testing.assert_allclose(found, [(1 + apart) / 2, (1 + apart) / 2, apart], atol=1e-5)
    assert (apart.abs() < 0.2).all() and notebook("14d").with_the_others([a], scorers, trial).isna().all(axis=None)


def test_the_smoke_survey_has_the_columns_of_the_study_and_lists_what_it_dropped(smoke):
    runs, flows = table(smoke, "survey"), table(smoke, "survey_flows").set_index("system")
    assert set(table(smoke, "runs")) <= set(runs) and len(runs) == 2 * 4 * 2
    assert flows.dropped.dropna().to_dict() == {"dysts:KawczynskiStrizhak": "is not chaotic from the catalogue's start"}
    assert not set(runs.system) & set(table(smoke, "survey_sweep").system)
    chosen = table(smoke, "survey_sweep").query("chosen")
    assert set(zip(chosen.model, chosen.choices, strict=True)) == set(
        runs.query("model != 'esn'")[["model", "choices"]].itertuples(index=False, name=None)
    )
    kept = runs[~runs.diverged]
    np.testing.assert_allclose(kept.alignment_true_untrained, kept.alignment_untrained, atol=1e-5)
    row = kept.iloc[0]
    assert ra.load(smoke / "store" / f"{row.run}.safetensors").summary()["test_mse"] == pytest.approx(
        row.test_mse, 1e-5
    )


def test_the_later_notebooks_use_the_surveys_own_runs(smoke):
    runs, dynamics, pushed = (table(smoke, name) for name in ("survey", "dynamics", "intervention"))
    assert set(dynamics.run) == set(runs.run[~runs.diverged])
    both = dynamics.merge(runs, on="run")
    np.testing.assert_allclose(both.alignment_future_x, both.alignment_future_y, atol=1e-5)
    assert set(pushed.run[pushed.loss == "mse"]) == set(pushed.run) & set(runs.run) and pushed.run.is_unique
    rates = table(smoke, "rates")
    at_the_surveys_rate = rates.lr == rates.model.map(runs.groupby("model").lr.first())
    assert set(rates.run[at_the_surveys_rate]) == set(rates.run) & set(runs.run) and rates.run.is_unique
    assert rates.groupby("lr").size().to_dict() == dict.fromkeys([1e-3, 3e-3, 1e-2, 3e-2], 3 * 2)
    alignment = pushed.groupby("loss").plain.mean()
    assert alignment.lower_plain < alignment.mse < alignment.raise_plain


def test_the_later_notebooks_take_the_size_of_their_runs_from_the_survey(tmp_path):
    row = {"system": "hopf", "model": "mlp", "L": 12, "max_steps": 40, "choices": '{"lr": 0.5}'}
    rows = pd.DataFrame([row | {"seed": seed} for seed in range(3)] + [row | {"system": "lorenz", "seed": 0}])
    study = Study("smoke", tmp_path)  # which has L = 8, 16 steps and two seeds
    jobs = survey.surveyed_jobs(study, rows, ra.load_system("hopf", n=2))
    assert [job.seed for job in jobs] == [0, 1, 2]
    assert survey.size_of(jobs[0]) == {"L": 12, "H": 10, "batch": 16, "max_steps": 40}


def test_rates_are_tried_at_full_length_with_the_first_seeds_or_else_briefly(tmp_path):
    in_full = runs_at_each_rate(Study("smoke", tmp_path, {"rate_seeds": 2}), "mlp", max_epochs=5)
    grid = product([1e-3, 3e-3, 1e-2, 3e-2], [0, 1])
    assert in_full == [{"lr": rate, "seed": seed, "max_epochs": 5} for rate, seed in grid]
    [brief] = runs_at_each_rate(Study("smoke", tmp_path, {"lr": 0.5}), "mlp", max_epochs=5)
    assert brief == {"lr": 0.5, "seed": 1000, "max_epochs": 1, "steps_per_epoch": 10}  # a quarter of 5 x 8


def test_a_block_without_any_seventh_flow_is_refused_by_the_costly_experiments():
    rows = pd.DataFrame({"system": [f"dysts:{name}" for name in flow_names()[1:7]]})
    with pytest.raises(InputError, match="--only 14a,14b"):
        survey.some_flows(rows, ["1/12"])


@pytest.mark.slow
@pytest.mark.parametrize("number", ["14", "14b", "14c", "14d", "14e"])
def test_a_notebook_announces_the_surveys_size_and_not_the_main_studys(lab, capsys, number):
    tags = ["parameters", "setup"] if number == "14e" else ["parameters", "setup", "result"]
    lab.run(number, profile=None, tags=tags)
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.startswith("The published study")
    assert "at L = 32 with 2,048 batches" in printed
    assert "144" not in printed


@pytest.mark.slow
def test_an_edited_claim_is_judged_on_the_published_survey(lab):
    part = "Part('error', lambda evidence: evidence.runs.groupby('seed').test_mse.mean(), below=1)"
    lab.edit("08", "define.claims(CLAIMS)", f"define.claims({{'errors_are_small': Claim('Small errors', [{part}])}})")
    assert lab.run("14e", profile=None).carried.verdict["errors_are_small"] == "holds"


@pytest.mark.slow
def test_the_surveys_figure_gives_whole_names_in_legible_type(notebook):
    study = Study()
    longest = max(study.table("survey").system, key=len)
    one_flow = study.table("survey").query("system == @longest")
    figure = notebook("14").draw_survey(one_flow, study.table("survey_flows"))
    texts = [text for ax in figure.axes for text in ax.texts]
    assert any(longest.removeprefix("dysts:") in "".join(text.get_text().split()) for text in texts)
    assert min(text.get_size() for text in texts) >= 8


@pytest.mark.slow
def test_the_corner_takes_the_size_from_a_flow_that_was_not_dropped(tmp_path, corners):
    def make_dynamics():
        return pd.DataFrame({"system": ["dysts:Chen", "dysts:Chua"], "L": [None, 16], "max_steps": [None, 5]})

    study = Study("smoke", tmp_path)
    study.result("mine", make_dynamics)
    study.figure("mine", lambda mine: plt.figure())
    assert "L = 16" in corners[0]


SMALL_SURVEY = {"models": "mlp", "seeds": 1, "trials": 1, "device": "cpu"}
WITHOUT_FIGURES = ["parameters", "setup", "result"]


@pytest.mark.slow
def test_a_table_that_is_made_once_is_made_again_only_when_it_is_out_of_date(tmp_path, capsys):
    def make_mine(size=1):
        print("computed")
        return pd.DataFrame({"size": [size]})

    def is_computed(changes, make=make_mine, **options):
        Study("smoke", tmp_path, changes).result("mine", make, once=True, **options)
        return "computed\n" in capsys.readouterr().out

    assert is_computed({})
    assert not is_computed({"flows": "2/12", "workers": 2})
    assert is_computed({"L": 8})  # the profile's own value, but now set by hand
    assert is_computed({"L": 9}) and not is_computed({})
    (tmp_path / "tables" / "mine.csv").write_text("size\n5\n")
    assert is_computed({})
    assert is_computed({}, size=2)
    assert is_computed({}, lambda size: print("computed") or pd.DataFrame({"size": [-size]}), size=2)


@pytest.mark.slow
def test_parts_of_a_survey_merge_into_the_whole(smoke, lab, tmp_path):
    for flow in ("Chen", "Rucklidge"):
        lab.out = tmp_path / flow
        lab.run("14", tags=WITHOUT_FIGURES, flows=flow, models="gru", device="cpu")
    merge([tmp_path / "Chen", tmp_path / "Rucklidge"], tmp_path / "both")

    study = Study(None, tmp_path / "both")
    assert study.settings.flows == ("Chen", "Rucklidge")
    shown = ["system", "seed", "test_mse", "knn_true", "alignment_future"]
    whole = table(smoke, "survey").query("model == 'gru'").reset_index()
    pd.testing.assert_frame_equal(study.table("survey")[shown], whole[shown], rtol=1e-3)
    assert len(study.table("survey_sweep")) == 4  # every part tried the four rates on the same flow
    assert len(study.table("survey_flows")) == 2
    with pytest.raises(InputError, match="both hold dysts:Chen"):
        merge([tmp_path / "Chen", tmp_path / "both"], tmp_path / "twice")


@pytest.mark.slow
def test_blocks_that_are_merged_without_their_stores_are_shown_and_not_trained(lab, tmp_path, corners, monkeypatch):
    names = flow_names()
    flows = ["BurkeShaw", "SprottE"]  # two of every seventh, which 14c and 14d take
    for flow in flows:
        lab.out = tmp_path / flow
        if flow != flows[0]:  # it starts from the first block's tuning
            shutil.copytree(tmp_path / flows[0], lab.out)
        block = f"{names.index(flow) + 1}/{len(names)}"
        for number in ("14", "14b", "14c", "14d"):
            lab.run(number, tags=WITHOUT_FIGURES, flows=block, **SMALL_SURVEY)
        tuning_runs = {f"{run}.safetensors" for run in table(lab.out, "survey_sweep").run}
        assert tuning_runs & lab.stored().keys() == (tuning_runs if flow == flows[0] else set())
        shutil.rmtree(lab.out / "store")
    lab.out = tmp_path / "both"
    merge([tmp_path / flow for flow in flows], lab.out)

    def refuse_to_train(*_, **__):
        raise RuntimeError("it trains")

    monkeypatch.setattr(Study, "train", refuse_to_train)
    for number in ("14", "14b", "14c", "14d", "14e"):
        lab.run(number, workers=1)
    assert ["2 flows" in corner for corner in corners] == [True] * 4
    for name in ("survey", "dynamics", "intervention", "rates"):
        assert list(table(lab.out, name).system.unique()) == [f"dysts:{flow}" for flow in flows]

    with pytest.raises(RuntimeError, match="it trains"):
        lab.run("14", flows="Chua")
    lab.edit("14c", "w: float = 1", "w: float = 2")
    with pytest.raises(InputError, match="make_intervention in 14c_intervention has changed"):
        lab.run("14c", tags=["parameters", "setup"]).execute("study.table('intervention')")
    with pytest.raises(RuntimeError, match="it trains"):
        lab.run("14c")
