"""Speed-ups for the CPU and for CUDA. They apply only to parts that nobody changed."""

import ast
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from relalign.fast import guard, launches
from relalign.fingerprint import fingerprint, outline
from relalign.training import Job, Trainer

_FILES = {p.stem: fingerprint(outline(ast.parse(p.read_bytes()))) for p in sorted(Path(__file__).parent.glob("*.py"))}


def code(device: str) -> str:
    """A hash of the speed-ups that train on this kind of device. Their rounding is part of a run's result."""
    return fingerprint({name: text for name, text in _FILES.items() if device == "cuda" or name != "cuda"})


def make_trainer(job: Job, device: str = "cpu") -> Trainer:
    """A trainer that computes what `Trainer(job, device)` does, up to rounding."""
    trainer = Trainer(job, device)
    if job.config.fast:
        gru = {(guard.GRUEncoder, "forward"): _gru_encoder} if device == "cpu" else {}
        guard.install(trainer.model, {**launches.PATHS, **gru})
    return trainer


def _gru_encoder(m: Any, past: Any) -> Any:
    cell = SimpleNamespace(**{name.removesuffix("_l0"): p for name, p in m.gru.named_parameters()})
    return launches.unroll(cell, past.new_zeros(len(past), m.gru.hidden_size), past.shape[1], past)[:, -1].contiguous()
