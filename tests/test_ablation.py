"""Ablations: what the conditions share, what is refused, and how far the intervals can be trusted."""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from ablation_calibration import false_alarms, simulated
from scipy import stats

import relalign as ra
from relalign import grid
from relalign._runtime import notebooks
from relalign._runtime.cli import flags, runner
from relalign.ablation import Ablation
from relalign.ablation.conditions import conditions, parse_vary
from relalign.ablation.effects import MEASURES, Scores, paired_effects
from relalign.ablation.planning import plan
from relalign.errors import InputError
from relalign.models import Config
from relalign.relative import PAPER_METHOD
from relalign.study import Study
from relalign.study.controls import with_controls
from relalign.systems import make_dataset
from relalign.systems.registry import load_draw
from relalign.training import Job, batches

HOPF = "hopf(n=3, T=40)"
TINY = {"L": 4, "H": 3, "k": 8, "windows": 40, "anchors": 5, "batch": 8, "steps_per_epoch": 5, "max_epochs": 2}


def tiny(models, vary, data=HOPF, seeds=1, **options):
    sizes = {name: value for name, value in TINY.items() if name not in conditions(vary)[0].values}
    return ra.ablate(data, models, vary, seeds=seeds, **sizes | options)


def only_scorer(cell):
    [scorer] = cell.scorers.values()
    return scorer


@pytest.fixture(scope="module")
def rates(tmp_path_factory):
    out = tmp_path_factory.mktemp("rates")
    return tiny(["mlp", "esn"], {"lr": [1e-3, 1e-2]}, seeds=3, ridge=1e-4, out=out), out


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(grid.JobQueue, "_train_on", lambda *_: pytest.fail("it trains"))


# The runs


@pytest.mark.slow
def test_a_row_is_the_run_that_train_gives(rates):
    result, _ = rates
    row = result.runs.set_index(["model", "seed", "lr"]).loc["mlp", 2, 1e-2]
    alone = ra.train("mlp", HOPF, seed=2, lr=1e-2, **TINY).summary()
    for measure in ("val_mse", "test_mse", "alignment_true", "alignment_untrained"):
        assert row[measure] == pytest.approx(alone[measure], rel=1e-9)


def test_an_esn_without_a_ridge_chooses_it_as_in_train():
    result = tiny("esn", {"leak": [0.5, 1]})
    assert result.runs.test_mse[1] == ra.train("esn", HOPF, leak=1, **TINY).summary()["test_mse"]


def test_the_alignments_between_runs_are_means_over_their_partners(rates):
    result, _ = rates
    cell = result.cells[1]
    first, *others = (run.latents for run in cell.runs)  # the MLP's three seeds, then the ESN's
    scores = [ra.alignment_score(first, other, only_scorer(cell).anchors) for other in others]
    row = result.runs.iloc[6]
    assert [row.alignment_seeds, row.alignment_models] == pytest.approx([np.mean(scores[:2]), np.mean(scores[2:])])


def test_a_model_that_does_not_read_the_setting_trains_once_and_has_no_effect(rates):
    result, out = rates
    assert len(list(out.glob("store/*"))) == 2 * 3 + 3
    effects = result.effects.set_index(["model", "measure"])[["difference", "low", "high"]]
    assert (effects.loc["esn"].drop("alignment_models") == 0).all(axis=None)
    assert (effects.loc["mlp", "alignment_untrained"] == 0).all()  # the conditions start from the same weights
    assert effects.high["mlp", "test_mse"] < 0


def test_the_same_call_again_trains_nothing(rates, monkeypatch):
    result, out = rates
    monkeypatch.setattr("relalign._runtime.engine.job_queue.train_all", lambda *_: pytest.fail("it trains"))
    again = tiny(["mlp", "esn"], "lr=1e-3,1e-2", seeds=3, ridge=1e-4, out=out)
    pd.testing.assert_frame_equal(again.effects, result.effects)


def test_windows_of_any_length_share_their_present_their_batches_and_their_anchors():
    """Each state is its own time, in trajectories of unequal length. The rule for anchors looks at the whole window."""
    clocks = [1000.0 * trial + np.arange(T)[:, None] for trial, T in enumerate((40, 25, 8))]
    data = make_dataset("clocks", clocks, clocks, clocks, dt=1)
    method = replace(PAPER_METHOD, anchors=lambda past, m: torch.arange(m) + past.shape[1])
    job = Job(data, "mlp", Config(d=1), windows=20, anchors=5, batch=4, steps_per_epoch=3)
    cells = plan([job], {"L": [2, 9], "H": [6, 1]}, method)

    def moments(cell):
        [job] = cell.jobs
        in_batches = job.data.train.flatten()[batches(job, 0) + job.config.L - 1]
        scorer = only_scorer(cell)
        return torch.cat([in_batches.flatten(), scorer.past[:, -1, 0], scorer.anchors])

    assert [only_scorer(cell).past.shape[1] for cell in cells] == [2, 2, 9, 9]
    for cell in cells[1:]:
        assert torch.equal(moments(cell), moments(cells[0]))
    assert cells[2].jobs[0].data is data  # the longest windows lose nothing, so a stored run is found


def test_options_of_scoring_train_once(tmp_path):
    result = tiny("esn", {"reference": ["state", "future"], "anchors": [5, 9]}, ridge=1e-4, out=tmp_path)
    assert len(list(tmp_path.glob("store/*"))) == 1
    alone = ra.train("esn", HOPF, **TINY | {"anchors": 9}, ridge=1e-4, reference="future")
    assert result.runs.alignment_true.nunique() == 4
    assert result.runs.alignment_true[3] == pytest.approx(alone.summary()["alignment_true"])


def test_the_metric_and_the_measurement_can_be_varied():
    result = tiny("mlp", {"metric": ["cosine", "cka"], "measurement": ["latent", "pullback"]})
    alone = ra.train("mlp", HOPF, metric="cka", measurement="pullback", **TINY)
    assert result.runs.alignment_true.nunique() == 4
    assert result.runs.alignment_true[3] == pytest.approx(alone.summary()["alignment_true"])


def test_a_measurement_that_fails_in_a_later_condition_is_refused_before_training(no_training):
    ra.add_measurement("hidden", lambda model, past: model.hidden(past))
    with pytest.raises(InputError, match="hidden"):
        tiny("mlp", {"measurement": ["latent", "hidden"]})


def test_a_recording_is_split_once_and_two_data_sets_of_one_name_stay_apart():
    recording = np.sin(0.3 * np.arange(200))[:, None]
    short, long = tiny("esn", {"L": [3, 12]}, data=recording, ridge=1e-4).cells
    assert torch.equal(only_scorer(short).true, only_scorer(long).true)
    both = [ra.load_system("hopf", n=2, T=40, mu=mu) for mu in (0, 1)]
    assert tiny("esn", "leak=0.5,1", data=both, ridge=1e-4).runs.system.unique().tolist() == ["hopf", "hopf (2)"]


def test_a_name_that_a_system_and_a_model_share_needs_a_prefix():
    ra.add_map("decay", lambda x, leak=0.9: leak * x, start=lambda rng: rng.normal(size=1))
    with pytest.raises(InputError, match="vary system.leak or model.leak"):
        tiny("esn", {"leak": [0.5, 1]}, data="decay(n=3, T=20)")
    cells = tiny("esn", {"system.leak": [0.9, 0.8], "model.leak": [1]}, data="decay(n=3, T=20)", ridge=1e-4).cells
    assert [cell.jobs[0].config.leak for cell in cells] == [1, 1]
    assert not torch.equal(cells[0].jobs[0].data.test, cells[1].jobs[0].data.test)


# A parameter of the system


@pytest.fixture(scope="module")
def redrawn():
    return tiny(["mlp", "esn"], {"mu": [0, 1]}, data="hopf(n=3, T=40, seed=5)", seeds=3, ridge=1e-4)


def test_each_seed_is_the_run_that_train_gives_on_its_own_draw(redrawn):
    assert redrawn.runs.draw.tolist() == redrawn.runs.seed.tolist()
    for cell in redrawn.cells:
        for job in cell.jobs:
            assert torch.equal(job.data.test, ra.load_system("hopf", 5 + job.seed, n=3, T=40, **cell.labels).test)

    row = with_controls(redrawn).set_index(["model", "seed", "mu"]).loc["mlp", 2, 1]
    alone = ra.train("mlp", "hopf(n=3, T=40, seed=7, mu=1)", seed=2, **TINY)
    for measure in ("val_mse", "test_mse", "alignment_true", "alignment_untrained"):
        assert row[measure] == pytest.approx(alone.summary()[measure], rel=1e-9)
    assert row.alignment_window == pytest.approx(alone.scorer(alone.scorer.past))


def test_a_run_meets_its_partners_on_its_own_test_windows(redrawn):
    runs = redrawn.cells[1].runs  # the MLP's three seeds, then the ESN's
    run = runs[1]
    past = run.scorer.past * run.job.data.std + run.job.data.mean  # `encode` takes the system's own units
    scores = np.array([run.scorer(run.latents, partner.encode(past)) for partner in runs])
    row = redrawn.runs.iloc[7]
    expected = [scores[[0, 2]].mean(), scores[3:].mean()]
    assert [row.alignment_seeds, row.alignment_models] == pytest.approx(expected, rel=1e-4)


def test_seeds_share_their_data_unless_the_conditions_differ_in_a_parameter():
    result = tiny("esn", {"mu": [1], "leak": [0.5, 1]}, seeds=2, ridge=1e-4)
    assert len({job.data for cell in result.cells for job in cell.jobs}) == 1
    assert "draw" not in result.runs and "on one draw of the data" in repr(result)


def test_a_condition_that_leaves_the_parameter_alone_is_drawn_again_too():
    recipe = ("hopf", {"n": 3, "T": 40})
    data = ra.load_system("hopf", **recipe[1])
    jobs = [Job(data, "mlp", Config(d=2, L=4, H=3), seed=seed, anchors=5) for seed in (0, 1)]
    usual, _ = plan(jobs, {"set": [{}, {"mu": 1}]}, PAPER_METHOD, lambda job, set: set, {"hopf": recipe})
    assert torch.equal(usual.jobs[0].data.test, data.test)
    assert torch.equal(usual.jobs[1].data.test, ra.load_system("hopf", seed=1, **recipe[1]).test)


def test_a_further_draw_of_the_skew_product_keeps_its_flow():
    """Trajectories start within about 0.1 of their flow's nominal state."""
    sizes = {"n": 4, "T": 2, "warmup": 0}
    usual, other_flow = (ra.load_system("skew_product", seed, **sizes) for seed in (0, 1))
    first, second = (load_draw("skew_product", draw, **sizes) for draw in (0, 1))
    assert torch.equal(first.test, usual.test)
    assert 0 < (second.mean - usual.mean).abs().max() < 0.3 < (other_flow.mean - usual.mean).abs().max()


def test_the_notes_name_a_system_that_cannot_be_drawn_again(capsys):
    result = tiny("esn", {"warmup": [0, 5]}, data=[HOPF, "cylinder_wake(n=2, T=40)"], seeds=2, ridge=1e-4)
    assert result.runs.draw.tolist() == [0, 1, 0, 1, 0, 0, 0, 0]
    assert "its own draw of the data.\nOn cylinder_wake(n=2, T=40), the seeds share one draw." in repr(result)
    assert capsys.readouterr().err.count("cannot be drawn again") == 1


# Refusals


@pytest.mark.parametrize(
    ("models", "vary", "options", "message"),
    [
        ("mlp", {"learning_rate": [1, 2]}, {}, "unknown setting 'learning_rate'.* lr, .* mu, "),
        (["mlp", "gru"], {"layers": [1, 2]}, {}, "none of mlp, gru reads layers"),
        ("gru", {"width": [8, 16]}, {}, "gru never reads width.* vary k"),
        ("esn", {"weight_decay": [0, 0.1]}, {}, "esn never reads weight_decay"),
        ("esn", {"max_epochs": [1, 2]}, {}, "esn never reads max_epochs"),
        ("mlp", {"lr": [0.1, 0.2], "radius": [0.5, 0.9]}, {}, "mlp never reads radius"),
        ("mlp", {"lr": [0.1, 0.2]}, {"layers": 3}, "mlp never reads layers"),
        ("esn", {"leak": [0.5, 1]}, {"optimizer": "sgd"}, "esn is fitted without gradients"),
        ("mlp", {"lr": [0.1, 0.2]}, {"lr": 0.3}, "lr is both varied and fixed"),
        ("mlp", {"lr": [0.1, 0.2]}, {"epochs": 3}, "unknown option 'epochs'"),
        ("mlp", {"lr": [0.1]}, {}, "nothing to compare"),
        ("mlp", {"lr": [0.1, 0.1]}, {}, "twice"),
        ("mlp", {"lr": [0.1, -1]}, {}, "lr is -1"),
        ("mlp", {"optimizer": ["adam", "adma"]}, {}, "unknown optimizer 'adma'"),
        ("mlp", {"L": [4, 400]}, {}, "exceeds a trajectory's 40 steps"),
        ("mlp", {"L": [2, 8]}, {"reference": "delay:4"}, "does not fit the window"),
        ("mlp", {"seed": [0, 1]}, {}, "seed cannot be varied"),
        ("mlp", {"sensor": [None, lambda data: data.test]}, {}, "does not match the data"),
        ("mlp", {"mu": [0, 1]}, {"data": ra.load_system("hopf", n=3, T=40)}, "give that system by its name"),
        ([], {"lr": [0.1, 0.2]}, {}, "unknown model"),
    ],
)
def test_what_would_fail_or_change_nothing_is_refused_before_training(models, vary, options, message, no_training):
    with pytest.raises(InputError, match=message):
        tiny(models, vary, **options)


@pytest.mark.parametrize(
    "vary", [{}, None, "lr", "lr=", "lr=1,,2", "k=1,2;k=3", {"lr": 0.1}, {"loss": "mse"}, {"k": []}]
)
def test_a_malformed_vary_is_refused(vary):
    with pytest.raises(InputError, match="^vary "):
        conditions(vary)


def test_vary_as_text():
    expected = {"k": [8, 16], "fast": [True, False], "reference": ["state", "delay:4"], "beta": [2.5, 8 / 3]}
    assert parse_vary("k=8,16, fast = True,False; reference=state,delay:4 beta=2.5,8/3") == expected
    assert [condition.labels["loss"] for condition in conditions({"loss": [lambda: 0, lambda: 1]})] == [
        "lambda",
        "lambda 2",
    ]


# The intervals


def effects_of(first, later):
    return pd.DataFrame(paired_effects(first, later)).set_index(["model", "measure"])


def test_a_measure_of_single_runs_gets_the_paired_t_interval_without_the_diverged_pairs():
    first, later = simulated(np.random.default_rng(0), seeds=5)
    later.runs.loc[0, ["diverged", "test_mse"]] = True, np.inf
    first.runs.loc[1, "diverged"] = True
    effect = effects_of(first, later).loc[0, "test_mse"]
    expected = stats.ttest_rel(later.runs.test_mse[2:5], first.runs.test_mse[2:5]).confidence_interval()
    assert [effect.low, effect.high, effect.seeds] == pytest.approx([*expected, 3])


def test_alignments_that_are_sums_of_two_runs_own_parts_get_the_interval_of_those_parts():
    first, _ = simulated(np.random.default_rng(0), seeds=5)
    parts = np.random.default_rng(1).normal(size=(3, 5))  # (models, seeds)
    later = Scores(first.runs, first.between + parts.reshape(-1, 1) + parts.reshape(1, -1))
    effects = effects_of(first, later).loc[0]
    independent = {"alignment_seeds": 2 * parts[0], "alignment_models": parts[0] + parts[1:].mean(0)}
    for measure, by_seed in independent.items():
        expected = stats.ttest_1samp(by_seed, 0).confidence_interval()
        assert effects.loc[measure, ["low", "high"]].tolist() == pytest.approx(list(expected))


@pytest.mark.parametrize(("seeds", "unbounded"), [(1, MEASURES), (2, ["alignment_seeds"]), (3, [])])
def test_too_few_seeds_give_no_finite_interval(seeds, unbounded):
    effects = effects_of(*simulated(np.random.default_rng(0), seeds)).loc[0]
    assert list(effects.index[~np.isfinite(effects.low)]) == list(unbounded)


@pytest.mark.slow
@pytest.mark.parametrize("draw", [simulated, partial(simulated, spread=1.0, diverging=0.1)], ids=["plain", "rough"])
def test_by_chance_alone_at_most_8_percent_of_the_intervals_exclude_zero(draw):
    assert false_alarms(draw, seeds=5, repeats=300).between(0.005, 0.08).all()


# Showing it


def test_the_figure_shows_the_intervals_of_the_table(rates):
    result, _ = rates
    runs_ax, effects_ax = result.plot("alignment_seeds").axes
    assert sorted(runs_ax.collections[0].get_offsets()[:, 1]) == pytest.approx(sorted(result.runs.alignment_seeds))
    drawn = [bars.get_segments()[0][:, 1] for bars in effects_ax.collections]
    np.testing.assert_allclose(drawn, result.effects.query("measure == 'alignment_seeds'")[["low", "high"]])


def test_a_small_effect_on_the_error_is_not_hidden_by_a_large_one(rates):
    sizes = np.array([1e-4, 1.0])
    effects = rates[0].effects.query("measure == 'test_mse'").assign(difference=sizes, low=sizes / 2, high=2 * sizes)
    _, effects_ax = Ablation(rates[0].runs, effects).plot("test_mse").axes
    zero, small, large = effects_ax.yaxis.get_transform().transform(np.array([0, *sizes]))
    assert small - zero > (large - zero) / 10


def test_a_users_text_stays_text_and_diverged_runs_are_counted(rates):
    def renamed(table):
        return table.assign(lr=table.lr.map({1e-3: r"$\bad{ 5%", 1e-2: "a_b & $c$"}), model=table.model + "_1")

    result = Ablation(renamed(rates[0].runs).assign(diverged=np.arange(12) == 0), renamed(rates[0].effects))
    result.plot("test_mse").draw_without_rendering()  # a formula would fail here
    latex = result.to_latex()
    assert r"mlp\_1 & a\_b \& \$c\$ & $\mathbf{-" in latex and r"esn\_1 & a\_b \& \$c\$ & $0$" in latex
    assert r"\$\textbackslash{}bad\{ 5\%" in latex and "1 of 12 runs diverged" in latex


def test_latex_resolves_a_narrow_interval_and_a_small_limit(rates):
    numbers = {"difference": [0.8031, 0.02], "low": [0.8019, 3e-6], "high": [0.8043, 0.04]}
    effects = rates[0].effects.query("measure == 'test_mse'").assign(**numbers)
    latex = Ablation(rates[0].runs, effects).to_latex("test_mse")
    assert "[0.8019, 0.8043]" in latex and r"[3.0{\cdot}10^{-6}, 0.040]" in latex


# In a study


@pytest.mark.slow
def test_a_study_reuses_its_runs_under_conditions_that_differ_by_model(lab):
    lab.train()
    stored = lab.stored()
    study = Study("smoke", lab.out)
    jobs = study.tuned_jobs(study.table("tuning"), ["hopf"], ["mlp", "esn"])

    def scaled(job, factor):
        return {"k": job.config.k * factor, "width": job.config.width * factor, "lr": job.lr / factor, "dropout": 0.0}

    usual, doubled = study.ablate(jobs, {"factor": [1, 2]}, scaled).cells
    assert [run.key for run in usual.runs] == study.table("runs").run.tolist()
    assert stored.items() <= lab.stored().items() and len(lab.stored()) == len(stored) + 2
    assert [(job.config.k, job.lr) for job in doubled.jobs] == [
        (2 * jobs[0].config.k, jobs[0].lr / 2),
        (2 * jobs[1].config.k, jobs[1].lr),
    ]
    with pytest.raises(InputError, match="runs of one condition differ in L"):
        study.ablate(jobs, {"factor": [1, 2]}, lambda job, factor: {"L": 2 if job.model == "mlp" else 4})

    kernel = lab.open("15")
    kernel.parameters["vary"] = "mu=0,0.5"
    kernel.run()
    runs = study.table("ablation_runs")
    assert runs.test_mse[runs.mu == 0].tolist() == study.table("runs").test_mse.tolist()
    assert (lab.out / "figures" / "ablation.pdf").exists()


@pytest.mark.parametrize(
    ("only", "vary", "message"), [("03,15", "lr=1,2 rat=1,2", "unknown setting 'rat'"), ("03", "lr=1,2", "add 15")]
)
def test_the_command_refuses_a_bad_vary_before_the_study_trains(lab, only, vary, message):
    with pytest.raises(InputError, match=message):
        runner.run("smoke", lab.out, notebooks.select(only, False), lab.TINY, go_on=True, vary=vary)
    assert not lab.out.exists()


def test_vary_is_no_setting_of_the_study_and_may_be_given_twice(monkeypatch):
    monkeypatch.setattr(
        sys,
        "argv",
        ["relalign", "run", "--only", "15", "-p", "vary", "lr=1,2", "-p", "seeds", "3", "-p", "vary", "k=4,8"],
    )
    args = flags.parse()
    flags.check_run(args)
    assert args.changes == {"seeds": "3"} and parse_vary(args.vary) == {"lr": [1, 2], "k": [4, 8]}
