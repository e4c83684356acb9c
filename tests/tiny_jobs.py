"""Jobs and models that train in a few milliseconds. Tests list them as parameters, which a fixture could not serve."""

import functools
from dataclasses import replace

import torch
from torch import nn

import relalign as ra
from relalign._runtime.engine.checkpoints import to_tensors
from relalign._runtime.engine.slices import train_slice
from relalign._runtime.seeds import seeded
from relalign.models import Config
from relalign.training import Job, TrainingState, training_loop

SMALL = {"L": 8, "H": 6, "k": 8, "width": 8, "batch": 8, "steps_per_epoch": 4, "max_epochs": 2, "windows": 60}


@functools.cache
def lorenz():
    return ra.load_system("lorenz")


def job(model="mlp", dropout=0.1, **options):
    config = Config(d=3, L=8, H=6, k=8, width=8, dropout=dropout)
    sizes = {"batch": 8, "steps_per_epoch": 4, "max_epochs": 3, "windows": 60, "anchors": 10}
    return Job(lorenz(), model, config, **sizes | options)


def without_speed_ups(job):
    return replace(job, config=replace(job.config, fast=False))


def by_the_loop_alone(job):
    """The result of `training_loop` with nothing of the runtime around it."""
    state = TrainingState(job, job.untrained_model())
    with seeded(0):
        for _ in training_loop(job, state):
            pass
    return to_tensors(state)


def resumed_after_every_step(job):
    state = None
    while state is None or not state["done"]:
        state = train_slice({"run": (job, state)}, "cpu", seconds=0)["run"]
    return state


def assert_same(a, b, tolerance=0.0):
    torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)


class Small(nn.Module):
    """A user's own model."""

    def __init__(self, c):
        super().__init__()
        self.c = c
        self.encoder = nn.Linear(c.L * c.d, c.k)
        self.decoder = nn.Linear(c.k, c.H * c.d)

    def encode(self, past):
        return self.encoder(past.flatten(1)).tanh()

    def forward(self, past):
        return self.decoder(self.encode(past)).unflatten(1, (self.c.H, -1))
