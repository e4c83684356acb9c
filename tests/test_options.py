"""An option is applied or refused, a size past its limit is refused at once, and `ra.train` returns a trained model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tiny_jobs import SMALL, Small, lorenz

import relalign as ra
from relalign._runtime import limits
from relalign._runtime.seeds import seeded
from relalign._runtime.unread_options import use_once
from relalign.errors import InputError
from relalign.models import BUILT_IN, MODELS, Config, build
from relalign.models.mlp import MLPEncoder
from relalign.study import Study
from relalign.study.controls import persistence_mse
from relalign.study.settings import check_changes
from relalign.systems import sample_windows

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[1] / "docs"
UNUSUAL = {"layers": 2, "solver": "euler", "width": 12, "dropout": 0.5, "radius": 0.3, "leak": 0.1, "ridge": 1.0}


@pytest.mark.parametrize("option", UNUSUAL)
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_model_takes_an_option_if_and_only_if_it_changes_the_forecast(name, option):
    past, future = lorenz().train[:, :8], lorenz().train[:, 8:14]

    def behaviour(model):
        forecast = use_once(model, past, future)[-1]
        with seeded(0):
            return torch.stack([forecast, model.train()(past)])

    sizes, unusual = {"d": 3, "L": 8, "H": 6, "k": 8}, {option: UNUSUAL[option]}
    without = behaviour(build(name, MODELS[name], Config(**sizes), seed=0))
    with_option = behaviour(build(name, MODELS[name], Config(**sizes, **unusual), seed=0))
    if torch.equal(without, with_option):
        with pytest.raises(InputError, match=f"{name} .*{option}"):
            ra.make_model(name, **sizes, **unusual)
    else:
        assert torch.equal(behaviour(ra.make_model(name, **sizes, **unusual)), with_option)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gru", {"layers": 4}, "gru never reads layers.*leave it out"),
        ("mlp", {"layers": 4}, "mlp never reads layers"),
        ("gru", {"width": 64}, "give k=64 in place of width"),
        ("esn", {"lr": 0.1}, "lr would change nothing"),
        ("esn", {"loss": lambda model, past, future: model(past).sum()}, "loss would change nothing"),
        ("small", {"dropout": 0.2}, "small never reads dropout"),
        ("narrow", {"layers": 2}, "narrow never reads layers"),
    ],
)
def test_training_refuses_an_option_that_nothing_reads(name, options, message):
    ra.add_model("small", Small)
    ra.add_model("narrow", like="mlp", encoder=lambda c: MLPEncoder(replace(c, width=4)))
    with pytest.raises(InputError, match=message):
        ra.train(name, lorenz(), **SMALL | options)


@pytest.mark.parametrize("search", [{"momentum": [0.9]}, {"layers": [1, 2]}])
def test_a_search_that_nothing_reads_is_refused(search, tmp_path):
    ra.add_model("mine", like="gru", search=search)
    message = f"searches over {next(iter(search))}, but nothing reads it"
    with pytest.raises(InputError, match=message):
        ra.train("mine", lorenz(), **SMALL)
    with pytest.raises(InputError, match=message):
        Study("smoke", tmp_path, {"systems": "hopf", "models": "mlp,mine"}).check()


class Switched(Small):
    def loss(self, past, future):
        penalty = self.c.own["beta"] * self.encode(past).square().mean() if self.c.kind == "sparse" else 0
        return (self(past) - future).square().mean() + penalty


def test_a_hyperparameter_may_be_read_by_the_loss_and_under_one_value_of_another():
    ra.add_model("mine", Switched, search={"kind": ["plain", "sparse"], "beta": [0.1, 10]})
    plain, sparse = (ra.train("mine", lorenz(), **SMALL, **more) for more in ({}, {"kind": "sparse", "beta": 1}))
    assert sparse.latents.square().mean() < plain.latents.square().mean()
    with pytest.raises(InputError, match="does not read beta with these options"):
        ra.train("mine", lorenz(), beta=10, **SMALL)


def test_a_study_records_only_what_it_applied(lab):
    lab.edit("03", '"dropout": [', '"layers": [2],\n        "dropout": [')
    lab.train(models="gru,transformer")
    for table in ("sweep", "runs"):
        rows = pd.read_csv(lab.out / "tables" / f"{table}.csv").set_index("model")
        assert rows.loc["gru", ["width", "layers"]].isna().all()
        assert rows.loc["transformer", ["width", "layers"]].tolist() == [8, 2]


@pytest.mark.parametrize("change", [{"layers": 4}, {"solver": "rk4"}])
def test_a_studys_setting_must_reach_one_of_its_models(change, tmp_path):
    with pytest.raises(InputError, match="none of this study's models reads"):
        Study("smoke", tmp_path, {"systems": "hopf", "models": "mlp,gru"} | change).check()
    Study("smoke", tmp_path, {"systems": "hopf", "models": "mlp,node_transformer"} | change).check()


@pytest.mark.parametrize(
    ("name", "value"),
    [("width", 10**5), ("batch", 10**8), ("layers", 10**6), ("seeds", 10**6), ("trials", 10**6), ("H", 10**7)],
)
def test_a_size_past_its_limit_is_refused_by_the_command_and_by_python(name, value):
    message = f"{name} is {value:,}, and its limit is {limits.LARGEST[name]:,}"
    with pytest.raises(InputError, match=message):
        check_changes("quick", {name: str(value)})
    if name not in ("seeds", "trials"):
        with pytest.raises(InputError, match=message):
            ra.train("transformer", lorenz(), **{name: value})
    if name in ("width", "layers", "H"):
        with pytest.raises(InputError, match=message):
            ra.make_model("transformer", d=3, **{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 10**6}, "k is 1,000,000"),
        ({"seed": 2**64}, "seed is .* its limit"),
        ({"seed": 1.5}, "seed is 1.5; give one whole number"),
        ({"batch": 10**4, "steps_per_epoch": 10**6}, "batch x steps_per_epoch"),
        ({"lr": float("inf")}, "lr is inf"),
        ({"dropout": 50}, "dropout is 50; give a number from 0 to 1"),
        ({"fast": "no"}, "give True or False"),
    ],
)
def test_other_values_out_of_range_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        ra.train("mlp", lorenz(), **options)


def test_the_manual_states_every_limit():
    manual = (DOCS / "your-work.md").read_text(encoding="utf-8")
    rows = [line for line in manual.splitlines() if line.startswith("| `")]
    for name, largest in limits.LARGEST.items():
        assert any(f"`{name}`" in row and f"| {largest:,} |" in row for row in rows), name


def noisy_lorenz():
    data = ra.load_system("lorenz", n=1, T=2000, dt=0.02)
    states = (data.train * data.std + data.mean).numpy()
    return states + 0.1 * states.std((0, 1)) * np.random.default_rng(0).normal(size=states.shape)


@pytest.mark.parametrize("data", [noisy_lorenz, lambda: ra.load_system("double_pendulum_chaotic")])
def test_the_esn_fits_by_default_where_a_small_ridge_blows_up(data):
    run = ra.train("esn", data := data(), L=32, windows=600)
    test = sample_windows(run.job.data.test, 32, 50, 600)
    assert run.summary()["test_mse"] < min(persistence_mse(test), run.history.test_mse[0])
    assert run.job.config.ridge > 1e-7
    with pytest.raises(InputError, match="esn learnt nothing.*larger ridge than 1e-07"):
        ra.train("esn", data, L=32, windows=600, ridge=1e-7)


def test_a_network_that_learns_nothing_is_not_returned():
    with pytest.raises(InputError, match="mlp learnt nothing on lorenz.*lower lr than 1e"):
        ra.train("mlp", lorenz(), lr=1e30, **SMALL)


@pytest.mark.parametrize("source", ["table", "text"])
def test_a_run_on_differences_takes_levels_and_gives_levels(source, tmp_path):
    steps = np.arange(1500)
    levels = (300 + 0.05 * steps + 3 * np.sin(steps / 5))[:, None]
    np.save(tmp_path / "co2.npy", levels)
    data = ra.read(levels, difference=True) if source == "table" else f"{tmp_path / 'co2.npy'}(difference=True)"
    ra.train("esn", data, L=20, H=10, k=50).save(tmp_path / "run")
    run, past = ra.load(tmp_path / "run"), levels[None, 1379:1400]

    np.testing.assert_allclose(run.forecast(past, steps=30)[0], levels[1400:1430], atol=0.05)
    np.testing.assert_allclose(run.encode(past + 1000), run.encode(past), atol=1e-5)
    with pytest.raises(InputError, match=r"give \(B, 21, 1\).*trained on differences"):
        run.forecast(past[:, 1:])


def test_the_manuals_call_gives_a_runs_own_latents_for_the_stored_windows(lab, monkeypatch):
    lab.train(systems="lorenz", models="gru")
    monkeypatch.chdir(lab.out.parent)
    page = (DOCS / "your-work.md").read_text(encoding="utf-8")
    [example] = [block.split("```")[0] for block in page.split("```python") if "lorenz.npz" in block.split("```")[0]]
    names = {}
    exec(example.replace("runs/quick", lab.out.name), names)
    np.testing.assert_allclose(names["z"], names["stored"]["trained/gru/0"], atol=1e-5)
