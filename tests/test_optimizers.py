"""A job's optimiser, weight decay and schedule: what they compute, and that they are stored, resumed or refused."""

import collections
import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
from tiny_jobs import SMALL, Small, assert_same, job, lorenz, resumed_after_every_step, without_speed_ups
from torch import nn, optim

import relalign as ra
from relalign._runtime.engine import store
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.engine.keys import job_keys
from relalign._runtime.engine.options import options_read_in_search
from relalign._runtime.fast.guard import StandIn
from relalign._runtime.fast.step import ReplayedStep
from relalign._runtime.seeds import seeded
from relalign.errors import InputError
from relalign.grid import train
from relalign.training import batches, learning_rate, mse

pytestmark = pytest.mark.slow

BETAS = (0.9, 0.98)


def with_momentum(parameters, lr, weight_decay):
    return optim.SGD(parameters, lr, momentum=0.9, weight_decay=weight_decay)


def slower_biases(parameters, lr):
    matrices = [weight for weight in parameters if weight.ndim > 1]
    biases = [weight for weight in parameters if weight.ndim == 1]
    return optim.RMSprop([{"params": matrices}, {"params": biases, "lr": lr / 10}], lr)


def linear_decay(step, total_steps):
    return 1 - step / total_steps


def final_weights(mine):
    run = ActiveRun(mine)
    with seeded(0):
        run.finish()
    return run.state.model.state_dict()


def by_plain_torch(mine, make_optimizer):
    """The final weights from torch's own optimiser and scheduler, on the schedule `linear_decay`."""
    model = mine.untrained_model()
    optimizer = make_optimizer(list(model.parameters()))
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: linear_decay(step, 12))
    rows = mine.data.train.flatten(0, 1)
    for starts in torch.cat([batches(mine, epoch) for epoch in range(3)]):
        windows = rows[starts[:, None] + torch.arange(8 + 6)]
        optimizer.zero_grad()
        mine.loss(model, windows[:, :8], windows[:, 8:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    return model.state_dict()


@pytest.mark.parametrize("path", ["replayed", "clipped", "textbook"])
@pytest.mark.parametrize(
    ("optimizer", "weight_decay", "torchs"),
    [
        ("adam", 0.3, partial(optim.Adam, lr=0.01, betas=BETAS, weight_decay=0.3)),
        ("adamw", 0.3, partial(optim.AdamW, lr=0.01, betas=BETAS, weight_decay=0.3)),
        ("adamw", 0, partial(optim.Adam, lr=0.01, betas=BETAS)),
        ("sgd", 0.3, partial(optim.SGD, lr=0.01, weight_decay=0.3)),
        (with_momentum, 0.3, partial(optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.3)),
        (optim.AdamW, 0, partial(optim.Adam, lr=0.01)),  # the job's 0 overrules the class's own default
        (slower_biases, 0, partial(slower_biases, lr=0.01)),
    ],
)
def test_each_optimizer_is_torchs(optimizer, weight_decay, torchs, path):
    mine = job("koopman_mlp", dropout=0, optimizer=optimizer, weight_decay=weight_decay, schedule=linear_decay)
    if path == "clipped":
        mine = replace(mine, loss=lambda *batch: 100 * mse(*batch))
    if path == "textbook":
        mine = without_speed_ups(mine)
    assert_same(final_weights(mine), by_plain_torch(mine, torchs), tolerance=2e-5)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd", with_momentum])
def test_adam_and_adamw_keep_the_replayed_step_and_all_keep_the_fast_parts(capsys, optimizer):
    run = ActiveRun(job("gru", optimizer=optimizer, weight_decay=0.1, schedule="constant"))
    assert isinstance(run.fast_step, ReplayedStep) == (optimizer in ("adam", "adamw"))
    assert isinstance(run.state.model.encoder.forward, StandIn)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
def test_weights_that_share_their_memory_decay_as_in_torch(optimizer):
    def tied(c):
        model = Small(c)
        model.decoder.weight = nn.Parameter(model.encoder.weight[:, :18].t())
        return model

    mine = job(builder=tied, optimizer=optimizer, weight_decay=0.5)
    assert_same(final_weights(mine), final_weights(without_speed_ups(mine)), tolerance=1e-6)


def test_a_schedule_gives_the_share_of_lr():
    assert {learning_rate(job(lr=0.3, schedule="constant"), step) for step in range(12)} == {0.3}
    assert learning_rate(job(lr=0.3, schedule=linear_decay), 9) == pytest.approx(0.3 / 4)


# Checkpoints


class Unusual(optim.Optimizer):
    """Keeps Python numbers, text, a list, float64 and whole-number tensors, and a count in its group."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0, "squash": torch.tanh})
        self.state["gain"] = 1 + torch.rand(())

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        group["count"] += 1
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state |= {"kind": "mean", "recent": [], "total": weight.double(), "calls": torch.tensor(2**40)}
                state["the same total"] = state["total"]
            state["recent"] = [*state["recent"][-2:], weight.grad.clone()]
            state["total"] += weight.grad
            state["calls"] += 1
            direction = sum(state["recent"]) + 0.1 * state["the same total"].float() * (state["calls"] % 3)
            weight -= group["lr"] * self.state["gain"] * group["squash"](direction) / group["count"]


TORCHS = [optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.ASGD, optim.NAdam, optim.RAdam, optim.Rprop]


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd", with_momentum, slower_biases, Unusual, *TORCHS])
def test_any_optimizer_resumes_exactly(capsys, optimizer):
    weight_decay = 0.1 if isinstance(optimizer, str) else 0
    mine = job(optimizer=optimizer, weight_decay=weight_decay, schedule=linear_decay, max_epochs=2)
    assert_same(resumed_after_every_step(mine), train([mine])[0].state)
    assert capsys.readouterr().err == ""  # so it did have checkpoints


def test_an_optimizers_state_survives_a_file(tmp_path):
    mine = job(optimizer=Unusual)
    first, second = ActiveRun(mine), ActiveRun(mine)
    with seeded(0):
        list(itertools.islice(first.loop(), 4))
        store.write(tmp_path / "key.checkpoint", first.checkpoint(), {}, "key")
        second.restore(store.load(tmp_path, "key"))
        assert_same(second.finish(), train([mine])[0].state)


class CountsInAttribute(optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        if self.calls % 2:
            super().step()


class KeepsAQueue(optim.SGD):
    def step(self):
        queue = self.state.setdefault("queue", collections.deque())
        queue.append(0)
        if len(queue) % 2:
            super().step()


@pytest.mark.parametrize(("optimizer", "name"), [(CountsInAttribute, "calls"), (KeepsAQueue, "state")])
def test_an_optimizer_whose_state_cannot_be_saved_trains_without_checkpoints(capsys, optimizer, name):
    mine = job(optimizer=optimizer)
    assert_same(resumed_after_every_step(mine), train([mine])[0].state)
    [line] = capsys.readouterr().err.splitlines()
    assert "trains without checkpoints" in line and f"'optimizer.{name}'" in line


def test_functions_travel_to_the_workers(capsys):
    jobs = [job(optimizer=lambda p, lr: optim.RMSprop(p, lr), schedule=lambda step, total: 0.9**step), job(seed=1)]
    on_workers = train(jobs, workers=2, checkpoint_seconds=1e-3)
    assert "trains alone" not in capsys.readouterr().err
    assert_same(on_workers[0].state, train(jobs[:1])[0].state)


# Keys, files and searches


def test_each_choice_is_in_the_key():
    choices = [
        {},
        {"optimizer": "adamw"},
        {"optimizer": "sgd"},
        {"optimizer": lambda p, lr: optim.SGD(p, lr, momentum=0.9)},
        {"optimizer": lambda p, lr: optim.SGD(p, lr, momentum=0.8)},
        {"weight_decay": 0.1},
        {"schedule": "constant"},
        {"schedule": lambda step, total: 0.5},
        {"schedule": lambda step, total: 0.6},
    ]
    keys = job_keys([job(**options) for options in choices], "cpu")
    assert len(set(keys)) == len(choices)
    assert job_keys([job(weight_decay=0), job(weight_decay=0.0)], "cpu") == [keys[0], keys[0]]


@pytest.mark.parametrize(
    ("options", "saved"),
    [
        ({"optimizer": "adamw", "schedule": "constant"}, ("adamw", "constant")),
        ({"optimizer": with_momentum, "schedule": linear_decay}, ("function with_momentum", "function linear_decay")),
    ],
)
def test_a_saved_run_says_how_it_was_trained(tmp_path, options, saved):
    run = ra.train("mlp", lorenz(), weight_decay=0.01, **options, **SMALL)
    run.save(tmp_path / "run")
    loaded = ra.load(tmp_path / "run")
    assert (loaded.job.optimizer, loaded.job.schedule) == saved and loaded.job.weight_decay == 0.01
    assert loaded.summary() == run.summary()


def test_a_run_that_was_saved_without_them_has_the_defaults(tmp_path):
    train([job()])[0].save(tmp_path / "run")
    tensors, settings, key = store.read(tmp_path / "run")
    for name in ("optimizer", "weight_decay", "schedule"):
        del settings[name]
    store.write(tmp_path / "run", tensors, settings, key)
    loaded = ra.load(tmp_path / "run").job
    assert (loaded.optimizer, loaded.weight_decay, loaded.schedule) == ("adam", 0, "cosine")


def test_an_added_model_can_search_over_them():
    search = {"optimizer": ["adamw", "sgd"], "weight_decay": [0.1, 0], "schedule": ["constant"]}
    ra.add_model("mine", like="mlp", search=search)
    mine = ra.train("mine", lorenz(), **SMALL).job
    assert (mine.optimizer, mine.weight_decay, mine.schedule) == ("adamw", 0.1, "constant")
    assert search.keys() <= options_read_in_search(mine)
    assert not search.keys() & options_read_in_search(job("esn"))


def test_a_model_cannot_read_them_as_its_own():
    ra.add_model("mine", lambda c: c.weight_decay, search={"weight_decay": [0.1]})
    with pytest.raises(InputError, match="weight_decay is an option of training.*another name"):
        ra.train("mine", lorenz(), **SMALL)


# Refusals

ANOTHER_MODELS = optim.SGD(nn.Linear(1, 1).parameters(), 0.1)


def counting_optimizer():
    calls = []
    return lambda parameters, lr: calls.append(1) or optim.SGD(parameters, lr)


def counting_schedule():
    calls = itertools.count(1)
    return lambda step, total_steps: 1 / next(calls)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "lion"}, "unknown optimizer 'lion'; choose from adam, adamw, sgd, or give a function"),
        ({"optimizer": ANOTHER_MODELS}, "unknown optimizer of type SGD"),
        ({"optimizer": ["adam"]}, "unknown optimizer of type list"),
        ({"optimizer": lambda parameters: optim.SGD(parameters)}, r"fails with TypeError.*\(parameters, lr\)"),
        ({"optimizer": lambda parameters, lr: None}, "returns a NoneType"),
        ({"optimizer": lambda parameters, lr: ANOTHER_MODELS}, "weights of another model"),
        ({"optimizer": lambda parameters, lr: optim.SGD(parameters[1:], lr)}, "leaves out some of the parameters"),
        ({"optimizer": lambda parameters, lr: optim.Adam(parameters)}, "does not use the lr"),
        ({"optimizer": optim.LBFGS}, "step.. fails with TypeError.*no closure"),
        ({"optimizer": counting_optimizer()}, "changes a value outside itself"),
        ({"optimizer": slower_biases, "weight_decay": 0.1}, "would not receive weight_decay=0.1"),
        ({"optimizer": partial(optim.SGD, weight_decay=0.1)}, "take it out of the partial"),
        ({"weight_decay": -1}, "weight_decay is -1; give a number of 0 or more"),
        ({"weight_decay": "0.1"}, "weight_decay is '0.1'"),
        ({"weight_decay": float("nan")}, "weight_decay is nan"),
        ({"schedule": "linear"}, "unknown schedule 'linear'; choose from cosine, constant, or give a function"),
        ({"schedule": lambda step: 1}, r"schedule fails with TypeError.*\(step, total_steps\)"),
        ({"schedule": lambda step, total: 1 / step}, "schedule fails with ZeroDivisionError"),
        ({"schedule": lambda step, total: 1 - step / 5}, "factor at step 6 is -0.19"),
        ({"schedule": lambda step, total: None}, "factor at step 0 is None"),
        ({"schedule": lambda step, total: 0}, "0 at every step"),
        ({"schedule": counting_schedule()}, "two factors for one step"),
    ],
)
def test_a_bad_choice_is_refused_in_one_line(options, message):
    with pytest.raises(InputError, match=message) as refusal:
        ra.train("mlp", lorenz(), **options, **SMALL)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("options", [{"optimizer": "sgd"}, {"weight_decay": 0.1}, {"schedule": linear_decay}])
def test_the_esn_takes_none_of_them(options):
    [name] = options
    with pytest.raises(InputError, match=f"esn is fitted without gradients, so {name} would change nothing"):
        train([job("esn", **options)])
