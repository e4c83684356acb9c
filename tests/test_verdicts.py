"""Notebook 08: constructed evidence gives each verdict, and the intervals cover what they say they cover."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from relalign._runtime.fingerprint import fingerprint
from relalign.models import FAMILIES, family
from relalign.relative import PAPER_METHOD, Scorer
from relalign.study.latents import Latents
from relalign.study.measures import OF_THE_METHOD, Evidence, exchanged, gather
from relalign.study.verdicts import WEIGHED, Claim, Part, estimate, judge, verdicts, weigh

MODELS = ["mlp", "node_mlp", "gru", "ar_gru", "transformer", "node_transformer", "esn"]


@pytest.fixture(scope="module")
def claims(notebook):
    return notebook("08").CLAIMS


def world(signs, models=MODELS):
    """Evidence that is as the paper says for a seed with sign 1, and the opposite for -1."""
    rng, pairs, runs, sweep = np.random.default_rng(0), [], [], []
    for (seed, sign), (a, b) in product(enumerate(signs), combinations(models, 2)):
        kinds = {family(a), family(b)}
        effect = 0.15 if len(kinds) == 1 else -0.2 if "esn" in kinds else -0.1 * ("transformer" in kinds)
        method = [0.9 + sign * 0.05, 0.9, 0.95, 1, 0.1 - sign * 0.09, 0.1 - sign * 0.1, 0]
        pairs.append([seed, a, b, *([0.75 + sign * effect, *method] + rng.normal(0, 1e-4, 8))])
    for (seed, sign), model in product(enumerate(signs), models):
        kind = family(model)
        end = 0.6 + sign * {"gru": 0.2, "transformer": -0.12}.get(kind, 0.05) + rng.normal(0, 1e-3)
        end += 0.02 * (-1) ** seed * ((kind == "transformer") == (sum(signs) > 0)) * bool(sum(signs))
        start = end - {"gru": 0.01 if sign > 0 else 0.6, "mlp": sign * 0.3}.get(kind, -0.2) + rng.normal(0, 1e-3)
        own = 2.0 ** (-2 * sign * (kind == "transformer") + rng.normal(0, 1e-3))
        runs.append([model, seed, end, start, np.exp(-sign * end), own])
    for model, sign in zip(models, np.resize(signs, len(models)) if len(signs) > 1 else signs, strict=False):
        sweep += [[model, x, rng.normal(), np.exp(-sign * x)] for x in range(5)]
    return Evidence(
        pd.DataFrame(runs, columns=["model", "seed", "alignment_true", "alignment_untrained", "test_mse", "error"]),
        pd.DataFrame(pairs, columns=["seed", "a", "b", "alignment", *OF_THE_METHOD]),
        pd.DataFrame(sweep, columns=["model", "alignment_true", "alignment_untrained", "val_mse"]),
    )


def judged(claims, only=None, **systems):
    claims, rows = {name: claims[name] for name in only or claims}, []
    for (system, e), (name, claim) in product(systems.items(), claims.items()):
        for i, part in enumerate(claim.parts):
            if found := estimate(part.values(e)):
                measured = [
                    found.value,
                    found.variance**0.5,
                    0,
                    found.df,
                    0,
                    fingerprint(part.values, through_lib=False),
                    0,
                ]
                rows.append([name, i, *measured, system])
    return verdicts(judge(claims, pd.DataFrame(rows, columns=[*WEIGHED, "system"]))).set_index("claim")


@pytest.mark.parametrize(
    "signs, verdict",
    [([1] * 5, "holds"), ([-1] * 5, "does not hold"), ([1, -1, -1, 1], "undecided"), ([1], "undecided")],
)
def test_every_claim_can_get_every_verdict(claims, signs, verdict):
    found = judged(claims, lorenz=world(signs)).verdict.to_dict()
    assert found == dict.fromkeys(claims, verdict)


@pytest.mark.parametrize(
    "low, high, verdict",
    [(-0.04, 0.04, "does not hold"), (-0.04, 0.06, "undecided"), (-0.06, 0.04, "undecided"), (0.01, 0.02, "holds")],
)
def test_an_interval_around_zero_and_within_the_margin_does_not_hold(low, high, verdict):
    assert Part("", len, above=0, margin=0.05).decide(low, high) == verdict


def test_the_interval_is_students_and_is_corrected_for_the_systems_of_its_scope(claims):
    e = world([1] * 3)
    e.runs["alignment_untrained"] = e.runs.alignment_true - e.runs.seed.map({0: 0.1, 1: 0.2, 2: 0.3})
    table = judged(claims, ["mlps_rise"], lorenz=e, hopf=e, limit_cycle=e, mine=e)
    assert list(table.scope) == ["paper", "beyond", "beyond", "beyond"]
    for row, level in zip(table.itertuples(), [0.95, *[1 - 0.05 / 3] * 3], strict=True):
        assert [row.low, row.high] == pytest.approx(stats.ttest_1samp([0.1, 0.2, 0.3], 0).confidence_interval(level))


def test_a_cluster_is_set_against_its_nearest_family(claims):
    e = world([1] * 3)
    e.pairs.loc[e.pairs.a.str.endswith("mlp") & e.pairs.b.str.endswith("transformer"), "alignment"] = 0.92
    row = judged(claims, ["mlps_cluster"], lorenz=e).iloc[0]
    assert row.verdict == "does not hold" and row.estimate == pytest.approx(-0.02, abs=1e-3)


@pytest.mark.parametrize("logistic, verdict", [(0.7, "holds"), (0.85, "does not hold")])
def test_the_logistic_map_must_be_below_every_other_system(claims, logistic, verdict):
    worlds = {system: world([1] * 3) for system in ("lorenz", "hopf", "logistic_map", "mine")}
    for e, score in zip(worlds.values(), [0.99, 0.82, logistic, 0.1], strict=True):
        e.pairs["alignment"] += score - 0.9
    row = judged(claims, ["rnns_align"], **worlds).iloc[2]
    assert row.verdict == verdict and row.estimate == pytest.approx(logistic - 0.82, abs=1e-3)
    assert judged(claims, ["rnns_align"], logistic_map=worlds["logistic_map"]).empty


def test_one_failing_part_decides_a_claim(claims):
    e = world([1] * 3)
    e.runs.loc[e.runs.model.str.endswith("mlp"), "alignment_true"] -= 0.3
    row = judged(claims, ["transformers_lower"], lorenz=e).iloc[0]
    assert row.verdict == "does not hold" and row.statistic.endswith("minus MLPs")


def test_a_correlation_that_untrained_alignment_explains_meets_the_claim_but_not_our_question(claims):
    rng, before = np.random.default_rng(0), np.tile(np.linspace(0, 1, 60), 5)
    runs = pd.DataFrame({"model": np.tile(np.arange(60).astype(str), 5), "seed": np.arange(300) // 60})
    noisy = {name: sign * before + rng.normal(0, 0.2, 300) for name, sign in [("alignment_true", 1), ("test_mse", -1)]}
    e = Evidence(runs.assign(alignment_untrained=before, **noisy), None, None)
    table = judged(claims, ["error_across", "error_given_untrained"], lorenz=e)
    assert list(table.verdict) == ["holds", "does not hold"] and list(table.scope) == ["paper", "ours"]


def test_rnns_that_align_well_meet_the_claim_even_if_all_models_do(claims):
    e = world([1] * 3)
    e.pairs["alignment"] = 0.98
    table = judged(claims, ["rnns_align", "rnns_cluster"], lorenz=e)
    assert list(table.verdict) == ["holds", "does not hold"] and list(table.scope) == ["paper", "ours"]


def test_the_claims_on_the_method_do_not_depend_on_a_rotation_or_on_chance(claims):
    e = world([1] * 3)
    e.pairs["rotated"], e.pairs["chance"] = 0.999, 0.4
    table = judged(claims, ["relative_better", "disjoint_zero", "rivals_rotation", "disjoint_is_chance"], lorenz=e)
    assert list(table.verdict) == ["holds"] * 2 + ["does not hold"] * 2
    assert list(table.scope) == ["paper"] * 2 + ["ours"] * 2


def test_the_summary_names_the_systems_that_a_verdict_rests_on(notebook):
    describe = notebook("08").describe_claim
    rows = pd.DataFrame({"system": ["lorenz", "hopf", "mine"], "verdict": ["holds", "holds", "undecided"]})
    assert describe(rows[:1]) == "holds on lorenz"
    assert describe(rows[:2]) == "holds on all 2 systems"
    assert describe(rows) == "holds on lorenz, hopf; undecided on mine"


def test_only_a_change_between_decided_verdicts_is_a_reversal(notebook):
    usual = {"flips": "holds", "fades": "holds", "settles": "undecided", "stays": "holds"}
    changed = {"flips": "does not hold", "fades": "undecided", "settles": "holds", "stays": "holds"}
    rows = [(name, "the study", verdict) for name, verdict in usual.items()]
    rows += [(name, "shorter", verdict) for name, verdict in changed.items()]
    table = notebook("08g").changed_verdicts(pd.DataFrame(rows, columns=["claim", "condition", "verdict"]))
    assert dict(zip(table.claim, table.reversed, strict=True)) == {"flips": True, "fades": False, "settles": False}


def test_the_interval_of_a_spread_covers(notebook):
    rng, models, hits = np.random.default_rng(0), [m for m in FAMILIES if m != "esn"], []
    runs = pd.DataFrame(product(models, range(5)), columns=["model", "seed"])
    for _ in range(150):
        values = rng.normal(0, np.where(runs.model.str.endswith("transformer"), 2, 1))
        found = notebook("08").spread_ratio(Evidence(runs.assign(alignment_true=values), None, None))
        hits.append(abs(found.value - 1) < (half := stats.t.ppf(0.975, found.df) * found.variance**0.5))
    assert 0.9 < np.mean(hits) < 1 and half < 0.85


def test_claims_without_their_models_have_no_row(claims):
    general = {"error_within", "relative_better", "anchors_settle", "disjoint_zero"}
    general |= {"rivals_rotation", "disjoint_is_chance"}
    assert set(judged(claims, lorenz=world([1] * 3, ["mlp", "my_gru"])).index) == general | {"mlps_rise"}


def test_an_added_model_counts_for_the_family_that_it_joined(claims, monkeypatch):
    monkeypatch.setitem(FAMILIES, "my_gru", "gru")
    assert judged(claims, lorenz=world([1] * 3, ["mlp", "gru", "my_gru"])).verdict["rnns_align"] == "holds"


def simulate(seed, models=("mlp",), view=lambda x, rng: np.tanh(2 * x + 1), seeds=2, course=0):
    """Latents of 20 new trajectories, each around a centre of its own; and the three tables."""
    rng, trial, time = np.random.default_rng(seed), np.arange(200) // 10, np.arange(200) % 10
    x = rng.normal(size=(20, 3))[trial] + rng.normal(0, 0.3, (200, 3)) + course * np.sin(time[:, None] + [0, 1, 2])
    names = list(product(models, range(seeds)))
    trained, errors = {run: view(x, rng) for run in names}, dict.fromkeys(names, 5 + x[:, 0])
    anchors = rng.choice(200, 20, replace=False)
    latents = Latents(x[:, None], trial, time, anchors, x[None], trained, dict.fromkeys(names, x), errors=errors)
    runs = pd.DataFrame(names, columns=["model", "seed"]).assign(test_mse=np.nan, diverged=False)
    sweep = pd.DataFrame(columns=["model", "trial", "diverged", "alignment_true", "alignment_untrained", "val_mse"])
    return latents, PAPER_METHOD, (runs, runs.assign(epoch=0, test_mse=7.0), sweep)


@pytest.mark.parametrize("column, untrained", [("alignment_true", 1), ("error", 7)])
def test_random_halves_give_the_spread_over_new_test_sets_where_seeds_show_none(column, untrained):
    mine = {"mine": Claim("", [Part("", lambda e: e.runs.groupby("seed")[column].mean())])}
    new = [
        gather(latents, PAPER_METHOD, t[0], t[2], full=False).runs[column][0]
        for latents, _, t in map(simulate, range(40))
    ]
    weighed = pd.concat(weigh(mine, *simulate(seed), halves=10) for seed in range(6))
    assert (weighed.se_seeds == 0).all() and weighed.untrained.to_list() == pytest.approx([untrained] * 6)
    assert 0.65 < np.square(weighed.se_test).mean() ** 0.5 / np.std(new) < 1.5


def test_noise_does_not_pass_the_claims_on_anchors_and_a_shared_course_raises_chance(claims):
    def value(claim, **options):
        latents, _, (runs, _, sweep) = simulate(0, ["mlp", "gru"], seeds=1, **options)
        return claims[claim].parts[0].values(gather(latents, PAPER_METHOD, runs, sweep)).item()

    assert value("anchors_settle", view=lambda x, rng: rng.normal(size=x.shape)) > 0.2 > 0.05 > value("anchors_settle")
    assert value("disjoint_is_chance", course=5) > 0.5


def test_windows_are_exchanged_for_those_of_another_trajectory_at_the_same_time():
    latents = simulate(0)[0]
    partners = exchanged(latents)
    assert (latents.time[partners] == latents.time).all() and (latents.trial[partners] != latents.trial).all()


def test_diverged_runs_are_left_out():
    latents, _, (runs, _, sweep) = simulate(0, ["mlp", "gru"])
    del latents.trained["gru", 1]
    e = gather(latents, PAPER_METHOD, runs.assign(diverged=[False, False, False, True]), sweep, full=False)
    assert e.runs.iloc[3][["alignment_true", "alignment_untrained", "error"]].isna().all()
    assert e.runs.alignment_true[0] == Scorer(PAPER_METHOD, latents.past, None, latents.anchors)(
        latents.trained["mlp", 0]
    )
    assert list(e.pairs.alignment.isna()) == [False, True]
