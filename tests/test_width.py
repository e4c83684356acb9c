"""Notebook 09g, on whether wider models converge."""

from itertools import combinations, product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import relalign as ra
from relalign._runtime.cli.merge_command import _joined_table
from relalign.errors import InputError
from relalign.study import Study
from relalign.study.settings import check_changes


@pytest.fixture
def width(notebook):
    return notebook("09g")


def tuned(width, monkeypatch, error_at, rates=(1e-3, 3e-3, 1e-2, 3e-2)):
    """The notebook's tuning of a model whose validation error is a given function of the rate."""
    real_study = Study()

    def train(jobs, label):
        def run(job):
            row = {"system": "hopf", "model": job.model, "seed": job.seed, "val_mse": error_at(job.lr)}
            return SimpleNamespace(job=job, key="", summary=lambda: row | {"diverged": False})

        return [run(job) for job in jobs]

    study = SimpleNamespace(train=train, rates=lambda model: rates, chosen_rate=real_study.chosen_rate)
    monkeypatch.setitem(width.tune.__globals__, "study", study)
    data = ra.load_system("hopf", n=1)
    return width.tune([real_study.job(data, "mlp", seed) for seed in (0, 1)])


@pytest.mark.parametrize(
    ("best", "chosen", "added"),
    [(1e-2, 1e-2, []), (1e-3, 1e-3, [3e-4]), (3e-4, 3e-4, [3e-4, 1e-4]), (1e-6, 1e-4, [3e-4, 1e-4]), (1, 0.1, [0.1])],
)
def test_the_list_of_rates_grows_while_the_choice_is_at_its_end(width, monkeypatch, best, chosen, added):
    tuning = tuned(width, monkeypatch, lambda rate: max(rate / best, best / rate))
    assert tuning.lr[tuning.chosen].tolist() == [chosen, chosen]
    assert tuning.lr[tuning.extends].unique().tolist() == added
    assert not tuning.duplicated(["seed", "lr"]).any()


def test_a_single_rate_is_not_extended(width, monkeypatch):
    assert tuned(width, monkeypatch, lambda rate: rate, rates=[2e-3]).lr.tolist() == [2e-3, 2e-3]


def test_dimensions_count_the_directions_that_vary(width):
    plane = torch.tensor([[1.0, 0, 5], [-1, 0, 5], [0, 1, 5], [0, -1, 5]])
    assert width.dimensions(plane) == pytest.approx(2)
    assert width.dimensions(plane * torch.tensor([1, 1e-3, 1])) == pytest.approx(1, abs=1e-5)


def test_the_hard_flow_is_hard_and_sampled_as_in_the_survey(width):
    system = f"dysts:{width.HARD_FLOW}"
    flows = Study().table("survey_flows").set_index("system")
    assert flows.lyapunov_time[system] == pytest.approx(width.LYAPUNOV_TIME, rel=0.15)
    errors = Study().table("survey").query("model != 'esn'").groupby("system").test_mse.median()
    assert errors[system] > errors.median()


def made_up_tables(width, score_at, models=("mlp", "gru")):
    """Three seeds of each model at two widths, in which every score is `score_at(width, suffix)`."""
    members = list(product(models, range(3)))
    runs, pairs = [], []
    for size in (16, 256):
        shared = {"system": "hopf", "rate": "chosen", "width": size}
        scores = list(product(width.SCORES, ["", "_untrained", "_random"]))
        for model, seed in members:
            row = {"model": model, "seed": seed, "val_mse": 1.0, "test_mse": 1 / size, "diverged": False}
            runs.append(shared | row | {f"{score}_true{suffix}": score_at(size, suffix) for score, suffix in scores})
        for (a, seed_a), (b, seed_b) in combinations(members, 2):
            row = {"a": a, "seed_a": seed_a, "b": b, "seed_b": seed_b}
            pairs.append(shared | row | {score + suffix: score_at(size, suffix) for score, suffix in scores})
    return pd.DataFrame(runs), pd.DataFrame(pairs)


def test_a_rise_that_a_control_shares_is_no_gain_over_it(width):
    scores = {16: {"": 0.5, "_untrained": 0.4, "_random": 0.6}, 256: {"": 0.8, "_untrained": 0.7, "_random": 0.95}}
    runs, pairs = made_up_tables(width, lambda size, suffix: scores[size][suffix])

    # A run that diverged at one width counts at neither, whatever its row holds.
    runs.loc[runs.index[-1], ["diverged", "test_mse", "knn_true"]] = [True, 1e9, -1]
    pairs.loc[(pairs.width == 256) & (pairs.b == "gru") & (pairs.seed_b == 2), "knn"] = -1

    effects = width.effects_on(runs, pairs, "knn")
    is_the_error = effects.measure == "log_test_mse"
    expected = {"change": 0.3, "change_over_untrained": 0, "change_over_random": -0.05}
    expected |= {"over_untrained": 0.1, "over_random": -0.15}
    assert len(effects[~is_the_error]) == 2 * 3 * len(expected)
    assert_allclose(effects.difference[~is_the_error], effects.comparison[~is_the_error].map(expected), atol=1e-9)
    assert_allclose(np.exp(effects.difference[is_the_error]), [1 / 16, 1 / 16])
    assert effects.groupby("model").seeds.max().to_dict() == {"gru": 2, "mlp": 3}


@pytest.mark.slow
def test_a_pair_that_converges_is_not_hidden_by_a_model_that_drifts_away(width):
    runs, pairs = made_up_tables(width, lambda size, suffix: 0.5, ["mlp", "gru", "transformer"])
    widest = (pairs.width == 256) & (pairs.a != pairs.b)
    pairs.loc[widest, "alignment"] = np.where(pairs.b[widest] == "transformer", 0.1, 0.7)
    pairs.loc[widest, "alignment_untrained"] = 0.8

    of_mlp = width.effects_on(runs, pairs, "alignment").query("model == 'mlp' and measure == 'alignment_models'")
    assert of_mlp.set_index("comparison").difference["change"] == pytest.approx(-0.1)
    table = width.pair_summary(width.changes_by_pair(runs, pairs)).loc["hopf", "chosen"]
    assert table.alignment.to_dict() == {
        "MLP-GRU": "0.50 to 0.70, higher",
        "MLP-Transformer": "0.50 to 0.10, lower",
        "GRU-Transformer": "0.50 to 0.10, lower",
    }
    assert table.loc["MLP-GRU", "beyond untrained"] == "lower"
    assert set(table.knn) == {"0.50 to 0.50, undecided"}


def test_no_pair_is_compared_with_one_width_or_one_model(width):
    runs, pairs = made_up_tables(width, lambda size, suffix: 0.5)
    at_one_width = width.changes_by_pair(runs[runs.width == 16], pairs[pairs.width == 16])
    assert set(at_one_width.verdict) == {"not compared"}
    assert width.pair_summary(width.changes_by_pair(runs[runs.model == "mlp"], pairs[pairs.b == "mlp"])).empty


@pytest.mark.slow
def test_the_tables_give_the_scores_and_intervals_of_an_ablation_over_the_width(width):
    small = {"L": 8, "H": 4, "windows": 60, "anchors": 10, "steps_per_epoch": 8, "max_epochs": 1}
    ablation = ra.ablate("hopf(n=4, T=60)", ["mlp", "koopman_mlp"], {"k": [4, 16]}, seeds=3, **small)
    runs, pairs = [], []
    for cell in ablation.cells:
        of_runs, of_pairs = width.score_runs(cell.runs)
        summaries = pd.DataFrame([run.summary() for run in cell.runs]).drop(columns="alignment_true")
        runs.append(summaries.join(of_runs).assign(width=cell.labels["k"]))
        pairs.append(of_pairs.assign(width=cell.labels["k"]))
    runs, pairs = pd.concat(runs), pd.concat(pairs)

    measures = ["alignment_models", "alignment_seeds", "alignment_true"]
    assert_allclose(runs[measures], ablation.runs[measures])
    assert_allclose(runs.alignment_true_untrained, ablation.runs.alignment_untrained)
    assert (pairs.alignment_random < 0.9999).all(), "each run has a projection of its own"

    effects = width.effects_on(runs, pairs, "alignment").query("comparison == 'change' and measure in @measures")
    effects = effects.set_index(["model", "measure"])[["difference", "low", "high"]]
    assert_allclose(effects, ablation.effects.set_index(["model", "measure"]).loc[effects.index, effects.columns])


def test_final_runs_reuse_those_that_chose_their_rate(smoke):
    tuning, runs = (pd.read_csv(smoke / "tables" / f"width_{name}.csv") for name in ("tuning", "runs"))
    first_seeds = runs[runs.seed == 0]
    assert set(first_seeds.run[first_seeds.rate == "chosen"]) == set(tuning.run[tuning.chosen])
    assert set(first_seeds.run[first_seeds.rate == "fixed"]) == set(tuning.run[tuning.lr == 1e-3])
    assert (runs.groupby(["model", "width"]).weights.first().unstack().diff(axis=1)[16] > 0).all()


def test_the_summary_gives_the_ends_and_each_models_verdict(width):
    runs = pd.DataFrame({"system": "dysts:Mine", "rate": "fixed", "width": [64, 16, 16, 32]})
    for score in width.SCORES:
        runs[f"{score}_models"] = [0.9, 0.4, 0.6, 0.0]
        runs[[f"{score}_models_untrained", f"{score}_models_random"]] = [0.2, 0.3]
    effects = pd.DataFrame({"model": ["mlp", "gru", "transformer"], "low": [0.1, -0.1, 0.2], "high": 0.5})
    effects = effects.assign(system="dysts:Mine", rate="fixed", comparison="change", measure="knn_models", difference=0)

    table = width.summary(runs, effects).loc["Mine", "fixed"]
    verdicts = "higher for MLP and Transformer, undecided for GRU"
    assert table.loc["knn"].tolist() == ["0.50 to 0.90", "0.20 to 0.20", "0.30 to 0.30", verdicts]
    assert table.loc["centred", "change with width"] == "not compared"


def test_widths_of_one_system_are_merged():
    def part(*widths):
        table = pd.DataFrame({"system": "hopf", "width": widths, "merge_key": [f"hopf at {size}" for size in widths]})
        return SimpleNamespace(table=lambda file: table)

    assert _joined_table("tables/width_runs.csv", [part(16, 32), part(256)]).width.tolist() == [16, 32, 256]


def test_widths_are_read_from_text_and_checked():
    assert check_changes("paper", {"widths": "256, 16,16"}) == {"widths": (256, 16)}
    assert check_changes("paper", {"widths": 64}) == {"widths": (64,)}
    for bad in ("", [], "16,wide", "12", [0]):
        with pytest.raises(InputError, match="width is"):
            check_changes("paper", {"widths": bad})
