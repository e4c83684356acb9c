"""The tables of notebooks 08 to 08h, recomputed from a smoke study's latents and runs without the library's score."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import relalign as ra

FAMILIES = {
    "mlp": ["mlp", "koopman_mlp", "node_mlp"],
    "gru": ["gru", "ar_gru", "koopman_gru", "node_gru"],
    "transformer": ["transformer", "koopman_transformer", "node_transformer"],
}
SEEDS = (0, 1)

pytestmark = pytest.mark.slow


def table(smoke, name, **where):
    rows = pd.read_csv(smoke / "tables" / f"{name}.csv")
    return rows[(rows[list(where)] == pd.Series(where, dtype=object)).all(axis=1)]


def lorenz(smoke):
    """The file's arrays, and each seed's trained latents by model."""
    with np.load(smoke / "latents" / "lorenz.npz") as file:
        arrays = dict(file)
    names = [name.split("/") for name in arrays if name.startswith("trained/")]
    return arrays, [{m: arrays[f"trained/{m}/{s}"] for _, m, s in names if int(s) == seed} for seed in SEEDS]


def standard(z):
    z = z.reshape(len(z), -1).astype(float)
    return (z - z.mean(0)) / np.where(np.ptp(z, axis=0) > 0, z.std(0), 1)


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def relative(z, anchors):
    u = unit(standard(z))
    return unit(u @ u[anchors].T)


def score(a, b, anchors):
    return (relative(a, anchors) * relative(b, anchors)).sum(1).mean()


def check_part(smoke, claim, values, part=0):
    """The interval holds the spread over seeds, and more."""
    [weighed] = table(smoke, "claim_evidence", claim=claim, system="lorenz", part=part).itertuples()
    assert [weighed.estimate, weighed.se_seeds] == pytest.approx([np.mean(values), stats.sem(values)], abs=2e-3)
    row = table(smoke, "claim_parts", claim=claim, system="lorenz").iloc[part]
    half = stats.t.ppf((1 + row.level) / 2, weighed.df) * np.hypot(weighed.se_seeds, weighed.se_test)
    assert weighed.se_test > 0 and [row.estimate - row.low, row.high - row.estimate] == pytest.approx([half] * 2, 1e-3)
    return row


def test_claims_on_families_follow_from_the_latents(smoke):
    arrays, spaces = lorenz(smoke)

    def mean(z, pairs):
        return np.mean([score(z[a], z[b], arrays["anchors"]) for a, b in pairs if a in z and b in z])

    row = check_part(smoke, "rnns_align", [mean(z, combinations(FAMILIES["gru"], 2)) for z in spaces])
    before = [{m: arrays[f"untrained/{m}/{seed}"] for m in z} for seed, z in enumerate(spaces)]
    assert row.untrained == pytest.approx(np.mean([mean(z, combinations(FAMILIES["gru"], 2)) for z in before]), 1e-4)
    mlps, others = FAMILIES["mlp"], [FAMILIES["gru"], FAMILIES["transformer"], ["esn"]]
    gaps = [[mean(z, combinations(mlps, 2)) - mean(z, product(mlps, other)) for z in spaces] for other in others]
    assert check_part(smoke, "mlps_cluster", min(gaps, key=np.mean)).level == 0.975


def test_claims_on_training_follow_from_the_latents_and_errors(smoke):
    arrays, spaces = lorenz(smoke)
    errors = table(smoke, "runs", system="lorenz").set_index(["model", "seed"]).test_mse
    rises, correlations = [], []
    for seed, z in enumerate(spaces):
        after = {m: score(z[m], arrays["past"][:, -1], arrays["anchors"]) for m in z}
        before = {m: score(arrays[f"untrained/{m}/{seed}"], arrays["past"][:, -1], arrays["anchors"]) for m in z}
        rises.append(np.mean([after[m] - before[m] for m in FAMILIES["mlp"] if m in z]))
        correlations.append(stats.spearmanr(list(after.values()), [errors[m, seed] for m in z]).statistic)
    check_part(smoke, "mlps_rise", rises)
    check_part(smoke, "error_across", correlations)


def test_matching_is_the_rank_of_the_right_window_and_decides_its_claim(smoke):
    arrays, spaces = lorenz(smoke)
    rows = [np.delete(relative(z, arrays["anchors"]), arrays["anchors"], axis=0) for z in spaces[0].values()]
    scores = [s for a, b in combinations(rows, 2) for s in (a @ b.T, b @ a.T)]
    beaten = [(stats.rankdata(s, axis=1).diagonal() - 1).mean() / (len(s) - 1) for s in scores]
    matching = table(smoke, "matching", system="lorenz")
    assert matching.relative.iloc[0] == pytest.approx(np.mean(beaten), abs=1e-4)
    check_part(smoke, "relative_better", np.log2((1 - matching.relative) / (1 - matching.absolute)))
    check_part(smoke, "rivals_rotation", np.log2((1 - matching.relative) / (1 - matching.rotated)))


def test_every_claim_has_the_verdict_of_its_parts(smoke, notebook):
    claims, parts = table(smoke, "claims"), table(smoke, "claim_parts").groupby(["claim", "system"]).verdict.agg(set)
    assert list(claims.claim.unique()) == list(notebook("08").CLAIMS) and len(claims) == len(parts)
    for row in claims.itertuples():
        assert row.verdict == next(
            v for v in ("does not hold", "undecided", "holds") if v in parts[row.claim, row.system]
        )


def test_the_controls_of_one_run(smoke):
    from sklearn.linear_model import Ridge
    from sklearn.metrics import r2_score

    arrays, (first, second) = lorenz(smoke)
    z, state, anchors = first["gru"], arrays["past"][:, -1], arrays["anchors"]
    x, folds = standard(z), np.unique(arrays["trial"], return_inverse=True)[1] % 5
    predicted = np.empty(state.shape)
    for held in (folds == fold for fold in range(5)):
        predicted[held] = Ridge(1e-4 * (~held).sum()).fit(x[~held], state[~held]).predict(x[held])
    expected = {
        "alignment_true": score(z, state, anchors),
        "alignment_raw": score(arrays["past"], state, anchors),
        "alignment_others": np.mean([score(z, other, anchors) for m, other in first.items() if m != "gru"]),
        "ceiling": score(z, second["gru"], anchors),
        "probe": r2_score(state, predicted, multioutput="variance_weighted"),
    }
    [row] = table(smoke, "controls", system="lorenz", model="gru", seed=0)[list(expected)].to_dict("records")
    assert row == pytest.approx(expected, abs=1e-5)
    assert len(table(smoke, "controls")) == len(table(smoke, "runs", diverged=False))


def test_the_free_twin_is_the_studys_transformer_and_true_states_help_the_forced_one(smoke):
    columns, final = ["seed", "test_mse", "alignment_true"], table(smoke, "runs", system="lorenz", model="transformer")
    np.testing.assert_allclose(
        table(smoke, "protocol", case="trained freely", system="lorenz")[columns], final[columns], rtol=1e-5
    )
    errors = table(smoke, "protocol", case="teacher-forced").pivot(index="seed", columns="condition", values="test_mse")
    assert tuple(errors.index) == SEEDS and (errors["given the true states"] < errors["forecasts freely"]).all()


def test_both_latents_of_the_esn_come_from_its_stored_reservoir(smoke):
    arrays, (first, _) = lorenz(smoke)
    key = table(smoke, "runs", system="lorenz", model="esn", seed=0).run.item()
    esn, past = ra.load(smoke / "store" / f"{key}.safetensors").model(), torch.tensor(arrays["past"])
    states = [esn.encode(past[:, : t + 1]).numpy() for t in range(past.shape[1])]
    for condition, z in {"last state": states[-1], "time average": np.mean(states, 0)}.items():
        [row] = table(smoke, "protocol", case="lorenz", condition=condition, seed=0).itertuples()
        others = [score(z, other, arrays["anchors"]) for model, other in first.items() if model != "esn"]
        expected = [score(z, arrays["past"][:, -1], arrays["anchors"]), np.mean(others)]
        assert [row.alignment_true, row.alignment_families] == pytest.approx(expected, abs=1e-5)


def test_the_calibration_finds_every_copy_and_few_false_alarms(smoke):
    copies, independent = (table(smoke, "calibration", spaces=kind) for kind in ("copy", "independent"))
    assert len(copies) == len(independent) == 12 and (copies.significant == 1).all()
    assert independent.significant.mean() < 0.2 and min(copies.covered.mean(), independent.covered.mean()) > 0.8
    assert (copies.score.to_numpy() > 1.5 * independent.score.to_numpy()).all()


def test_the_calibration_marks_a_trend_and_finds_a_noisier_model(smoke):
    marked = table(smoke, "calibration_nulls").groupby("scenario").marked.mean()
    assert marked["trend"] == marked["drift across 10 trials"] == 1 and marked["12 random walks"] == 0
    found = table(smoke, "calibration_closer").groupby("equal").significant.mean()
    assert found[False] > 0.8 and found[True] < 0.2


def test_folds_keep_every_forecast_and_move_the_score_but_not_the_whitened_one(smoke):
    folds, runs = table(smoke, "folds"), table(smoke, "runs", system="lorenz", diverged=False)
    scores, whitened = (
        folds.pivot(index=["model", "seed"], columns="fold", values=c) for c in ("alignment", "whitened")
    )
    np.testing.assert_allclose(
        scores["none"], runs.set_index(["model", "seed"]).alignment_true[scores.index], atol=1e-3
    )
    assert (
        folds.forecast_change.max() < 1e-5 and scores.toward.median() > scores["none"].median() > scores.away.median()
    )
    assert (whitened.toward - whitened.away).abs().median() < 1e-5 < (whitened.bent - whitened["none"]).abs().median()
    arrays, (first, _) = lorenz(smoke)
    before = [arrays[f"untrained/{model}/0"] for model in first]
    [row] = table(smoke, "score_controls", spaces="untrained", seed=0).itertuples()
    assert row.between == pytest.approx(np.mean([score(*p, arrays["anchors"]) for p in combinations(before, 2)]), 1e-4)


def test_each_condition_changes_only_its_own_runs_and_the_first_is_the_study(smoke):
    errors = table(smoke, "difference_runs").pivot(index=["model", "seed"], columns="condition", values="test_mse")
    forced = errors.index.get_level_values("model").isin(FAMILIES["transformer"])
    assert list(errors["teacher forcing"] != errors["the study"]) == list(forced)
    assert (errors["8 steps"] != errors["the study"]).sum() == len(errors) - 2  # the ESN takes no steps
    here, there = table(smoke, "difference_parts", condition="the study"), table(smoke, "claim_parts", system="lorenz")
    both = here.merge(there, on=["claim", "statistic"])
    assert len(both) == len(here) > 10
    np.testing.assert_allclose(both.estimate_x, both.estimate_y, atol=1e-4)


def test_the_verdicts_under_other_choices_follow_from_the_latents(smoke):
    arrays, by_seed = lorenz(smoke)
    rnns = FAMILIES["gru"]

    def among_rnns(**method):
        pairs = [(spaces[a], spaces[b]) for spaces in by_seed for a, b in combinations(rnns, 2)]
        return np.mean([ra.alignment_score(a, b, arrays["anchors"], **method) for a, b in pairs])

    rnns_align = {"system": "lorenz", "claim": "rnns_align"}
    by_condition = table(smoke, "choice_verdicts", **rnns_align).set_index("condition").estimate
    by_measure = table(smoke, "measure_verdicts", **rnns_align).set_index("measure").estimate
    assert by_condition["centred"] == pytest.approx(among_rnns(method="centred"), abs=1e-5)
    assert by_measure["cosine"] == by_condition["the study"] != by_condition["fixed rate"]
    assert by_measure["cka"] == pytest.approx(among_rnns(metric="cka"), abs=1e-5)

    pairs = table(smoke, "measure_pairs", system="lorenz", measure="forecast")
    between_rnns = pairs[(pairs.a != pairs.b) & pairs.a.isin(rnns) & pairs.b.isin(rnns)]
    assert by_measure["forecast"] == pytest.approx(between_rnns.score.mean(), abs=1e-5)
    assert set(table(smoke, "choice_verdicts", claim="error_within").condition) == {"the study", "centred"}
