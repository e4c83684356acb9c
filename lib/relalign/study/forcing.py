"""Teacher forcing for the paper's three transformers, to measure what it changes. The study itself uses none."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from relalign.models import PAPER_MODELS, Config
from relalign.training import Job

FORCIBLE = ("transformer", "koopman_transformer", "node_transformer")


class Forced(nn.Module):
    """The transformer that spans the horizon is also given the previous state at each step."""

    def __init__(self, c: Config, name: str = "transformer") -> None:
        super().__init__()
        self.base, self.feed, self.H = PAPER_MODELS[name](c), nn.Linear(c.d, c.width), c.H
        self.plain = name == "transformer"  # there that transformer is the propagator, and otherwise the decoder

    def encode(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, k)
        return self.base.encode(past)

    def next_states(self, z: Tensor, previous: Tensor) -> Tensor:  # (B, k), (B, h, d) -> (B, h, d)
        base, h = self.base, previous.shape[1]
        net, path = (base.propagator, z[:, None]) if self.plain else (base.decoder, base.propagator(z)[:, :h])
        x = net.embed(path) + net.position[:h] + self.feed(previous)
        for block in net.blocks:
            x = block(x)
        return base.decoder(net.project(x)) if self.plain else net.project(x)

    def forced(self, past: Tensor, future: Tensor) -> Tensor:  # given the true states
        return self.next_states(self.base.dropout(self.encode(past)), torch.cat([past[:, -1:], future[:, :-1]], 1))

    def forward(self, past: Tensor) -> Tensor:  # fed its own forecasts
        z, states = self.encode(past), past[:, -1:]
        for _ in range(self.H):
            states = torch.cat([states, self.next_states(z, states)[:, -1:]], 1)
        return states[:, 1:]


def forced_mse(model: Forced, past: Tensor, future: Tensor) -> Tensor:
    return mse_loss(model.forced(past, future), future)


def twins(job: Job) -> tuple[Job, Job]:
    """The paper's model on the MSE, free and forced, with the same initial weights, settings and batches."""
    free = replace(job, builder=PAPER_MODELS[job.model], loss="mse")
    return free, replace(job, builder=partial(Forced, name=job.model), loss=forced_mse, error=forced_mse)
