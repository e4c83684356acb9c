"""Runs on disk: one safetensors file each, with a header that says what it holds. Nothing is pickled."""

import hashlib
import json
import sys
from pathlib import Path

import safetensors.torch
import torch

from relalign._runtime.atomic import write_atomic, writing
from relalign._runtime.migration import upgrade_run
from relalign._runtime.tensors import Tensors
from relalign.errors import InputError

FORMAT = 2
FOR_READERS = ("alignment", "mean", "std", "probe")  # what a file holds beside the state of training


def write(path: Path, tensors: Tensors, settings: dict, key: str = "") -> None:
    """Write the whole file or nothing."""
    settings_text = json.dumps(settings)
    header = {"format": str(FORMAT), "key": key, "sha256": checksum(tensors, settings_text), "settings": settings_text}
    write_atomic(path, safetensors.torch.save(tensors, header))


def read(path: Path) -> tuple[Tensors, dict, str]:
    """The tensors, the settings and the key of a file, in today's layout."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise InputError(f"it is damaged, or no safetensors file ({error})") from None

    has_our_header = {"format", "key", "sha256", "settings"} <= header.keys() and header["format"].isdigit()
    if not has_our_header:
        raise InputError("it holds tensors, but no run of relalign")
    if int(header["format"]) > FORMAT:
        raise InputError(f"its format is {header['format']}, so it needs a newer relalign")
    tensors, header = upgrade_run(tensors, header, checksum)
    if header["sha256"] != checksum(tensors, header["settings"]):
        raise InputError("its checksum is wrong")
    return tensors, json.loads(header["settings"]), header["key"]


def checksum(tensors: Tensors, settings_text: str) -> str:
    """A hash of a file's contents, by which damage is noticed."""
    digest = hashlib.sha256(settings_text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def paths(folder: Path, key: str) -> tuple[Path, Path]:
    """Where a store keeps a finished run, and the checkpoint of an unfinished one."""
    return folder / f"{key}.safetensors", folder / f"{key}.checkpoint"


def load(folder: Path, key: str) -> Tensors | None:
    """The state of the finished run, else its checkpoint, else None. A file that fails a check is set aside."""
    for path in paths(folder, key):
        if not path.is_file():
            continue
        try:
            tensors, _, stored_key = read(path)
            if stored_key != key:
                raise InputError("it holds another run")
        except InputError as error:
            _set_aside(path, str(error))
            continue
        return {name: tensor for name, tensor in tensors.items() if name not in FOR_READERS}
    return None


def _set_aside(path: Path, problem: str) -> None:
    with writing(path):
        new_path = path.replace(path.with_suffix(".rejected"))
    print(f"{path} is unusable ({problem}); it is now {new_path.name} and is recomputed", file=sys.stderr)
