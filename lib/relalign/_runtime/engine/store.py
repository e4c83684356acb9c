"""Runs on disk: one safetensors file each, with a header that says what it holds. Nothing is pickled."""

import hashlib
import json
import sys
from pathlib import Path

import safetensors.torch
import torch

from relalign._runtime.atomic import write_atomic, writing
from relalign.errors import InputError
from relalign.training import State

FORMAT = 2
FOR_READERS = ("alignment", "mean", "std", "probe")  # what a file holds beside the trainer's state


def write(path: Path, tensors: State, settings: dict, key: str = "") -> None:
    text = json.dumps(settings)
    metadata = {"format": str(FORMAT), "key": key, "sha256": checksum(tensors, text), "settings": text}
    write_atomic(path, safetensors.torch.save(tensors, metadata))


def read(path: Path) -> tuple[State, dict, str]:
    """The tensors, the settings and the key of a file of any format, in today's layout."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header, tensors = file.metadata() or {}, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"it is damaged, or no safetensors file ({error})") from None
    if not {"format", "key", "sha256", "settings"} <= header.keys() or not header["format"].isdigit():
        raise InputError("it holds tensors, but no run of relalign")
    if (version := int(header["format"])) > FORMAT:
        raise InputError(f"its format is {version}, so it needs a newer relalign")
    if header["sha256"] != checksum(tensors, header["settings"] if version > 1 else ""):
        raise InputError("its checksum is wrong")
    if version == 1:  # its last column was the alignment, and its loss the MSE
        tensors |= {"alignment": tensors["history"][:, 3], "history": tensors["history"][:, [0, 1, 2, 0]]}
    return tensors, json.loads(header["settings"]) | {"format": version}, header["key"]


def checksum(tensors: State, settings: str) -> str:
    digest = hashlib.sha256(settings.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def paths(folder: Path, key: str) -> tuple[Path, Path]:
    """Where a store keeps a finished run, and the checkpoint of an unfinished one."""
    return folder / f"{key}.safetensors", folder / f"{key}.checkpoint"


def load(folder: Path, key: str) -> State | None:
    """The state of the finished run, else its checkpoint, else None. A file that fails a check is set aside."""
    for path in filter(Path.is_file, paths(folder, key)):
        try:
            tensors, _, found = read(path)
            if found != key:
                raise InputError("it holds another run")
            return {name: tensor for name, tensor in tensors.items() if name not in FOR_READERS}
        except InputError as error:
            with writing(path):
                aside = path.replace(path.with_suffix(".rejected"))
            print(f"{path} is unusable ({error}); it is now {aside.name} and is recomputed", file=sys.stderr)
    return None
