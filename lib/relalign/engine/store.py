"""Training runs on disk: one safetensors file per run, named after everything that determines it."""

import dataclasses
import functools
import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from relalign.atomic import write_atomic
from relalign.fingerprint import fingerprint
from relalign.training import Job, State, Trainer

FORMAT = 1


def job_keys(jobs: list[Job], device: str) -> list[str]:
    """A hash of the data, the model's code, the trainer's code, the settings and the kind of device."""
    once = functools.cache(fingerprint)  # jobs share their data and builders
    data = functools.cache(lambda d: fingerprint([d.train, d.val, d.test]))
    parts = [[once(Trainer), once(job.builder), data(job.data), describe(job), device] for job in jobs]
    return [fingerprint(part)[:32] for part in parts]


def describe(job: Job) -> dict:
    """The job's settings as plain values."""
    settings = {k: v for k, v in vars(job).items() if k not in ("data", "config", "builder")}
    settings |= dataclasses.asdict(job.config)
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in settings.items()}


def save(folder: Path, key: str, job: Job, state: State) -> None:
    """Store a finished run, or the checkpoint of an unfinished one."""
    settings = json.dumps({"system": job.data.name} | describe(job))
    metadata = {"format": str(FORMAT), "key": key, "sha256": checksum(state), "settings": settings}
    result, checkpoint = _paths(folder, key)
    write_atomic(result if state["done"] else checkpoint, safetensors.torch.save(state, metadata))
    if state["done"]:
        checkpoint.unlink(missing_ok=True)


def load(folder: Path, key: str) -> State | None:
    """The finished run, else its checkpoint, else None. A file that fails a check is named and set aside."""
    for path in _paths(folder, key):
        try:
            return read(path, key)
        except FileNotFoundError:
            continue
        except (ValueError, safetensors.SafetensorError) as error:
            aside = path.replace(path.with_suffix(".rejected"))
            print(f"{path} is unusable ({error}); it is now {aside.name} and is recomputed", file=sys.stderr)
    return None


def read(path: Path, key: str) -> State:
    content = path.read_bytes()
    state = safetensors.torch.load(content)
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    if metadata.get("format") != str(FORMAT):
        raise ValueError(f"its format is {metadata.get('format')}, not {FORMAT}")
    if metadata.get("key") != key:
        raise ValueError("it holds another run")
    if metadata.get("sha256") != checksum(state):
        raise ValueError("its checksum is wrong")
    return state


def checksum(state: State) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _paths(folder: Path, key: str) -> tuple[Path, Path]:
    return folder / f"{key}.safetensors", folder / f"{key}.checkpoint"
