"""Speed-ups for the CPU and for CUDA. They apply only to parts that nobody changed."""

import ast
from pathlib import Path

from relalign.fingerprint import fingerprint, outline
from relalign.training import Job, Trainer

_FILES = {p.stem: fingerprint(outline(ast.parse(p.read_bytes()))) for p in sorted(Path(__file__).parent.glob("*.py"))}


def code(device: str) -> str:
    """A hash of the speed-ups that train on this kind of device. Their rounding is part of a run's result."""
    return fingerprint({name: text for name, text in _FILES.items() if device == "cuda" or name != "cuda"})


def make_trainer(job: Job, device: str = "cpu") -> Trainer:
    """A trainer that computes what `Trainer(job, device)` does, up to rounding."""
    return Trainer(job, device)
