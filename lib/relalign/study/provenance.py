"""What results are made from. A *basis* holds a study's settings and definitions, in a form that can be compared."""

import hashlib
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from relalign import relative
from relalign._runtime.engine.devices import count_devices, gpus_in_use
from relalign._runtime.fingerprint import fingerprint
from relalign.models import BUILT_IN, MODELS, PAPER_MODELS, family
from relalign.study import define
from relalign.study.results import code_record
from relalign.study.search import search_space
from relalign.study.settings import GRID, MACHINE, SCORING, Settings
from relalign.systems import registry
from relalign.toolkit.one_model import choose_method
from relalign.toolkit.readers import split_source
from relalign.toolkit.sources import is_system, split_options
from relalign.training import LOSSES, Trainer, mse

LIBRARIES = ("relalign", "torch", "torchdiffeq", "numpy", "scipy", "pandas", "matplotlib", "distributed")


def make_basis(profile: str, s: Settings, locate: Callable[[str], str]) -> dict:
    """A definition that nobody edited is "default". One that this process does not know is left out."""
    definitions = {f"system {source}": _system(source, locate) for source in s.systems}
    for name in filter(MODELS.__contains__, s.models):
        definitions[f"model {name}"] = (
            "default" if MODELS[name] is PAPER_MODELS.get(name) else fingerprint(MODELS[name], through_lib=False)
        )
        definitions[f"search for {name}"] = fingerprint(search_space(name, s.width), through_lib=False)
    if s.loss in LOSSES:
        definitions["loss"] = "default" if LOSSES[s.loss] is mse else fingerprint(LOSSES[s.loss], through_lib=False)
    built_in = [f"system {name}" for name in registry.BUILT_IN] + [f"model {name}" for name in BUILT_IN]
    edited = [name.partition(" ")[2] for name in built_in if definitions.get(name) not in (None, "default")]

    method = choose_method(s.method, s.reference)
    parts = {name: part for name, part in vars(method).items() if name != "reference"}
    changed = {name: part for name, part in parts.items() if part is not getattr(relative.PAPER_METHOD, name)}
    reference = (
        method.reference if isinstance(method.reference, str) else fingerprint(method.reference, through_lib=False)
    )
    values = {k: v for k, v in vars(s).items() if k not in (*MACHINE, *GRID, *SCORING, "loss")}
    return {
        "settings": {"profile": profile} | values,
        "definitions": {name: value for name, value in definitions.items() if value},
        "scoring": {
            "method": fingerprint(parts, through_lib=False) if changed else "default",
            "reference": reference,
            "anchors": s.anchors,
        },
        "labels": {
            "loss": loss_name(s),
            "method": s.method
            if s.method != "default"
            else _edited(changed, fingerprint(parts, through_lib=False))
            if changed
            else "cosine",
            "reference": reference if isinstance(method.reference, str) else "edited",
            "edited": edited,
        },
        "seeds": s.seeds,
        "library": _library(),
    }


def _edited(parts: dict[str, Any], version: str) -> str:
    """Such as "edited anchors, similarity (rbf) #3fa2". The hash tells two edits of one function apart."""
    names = {part: getattr(function, "__name__", "") for part, function in parts.items()}
    shown = [f"{part} ({name})" if name.isidentifier() and part not in name else part for part, name in names.items()]
    return f"edited {', '.join(shown)} #{version[:4]}"


def loss_name(s: Settings) -> str:
    if s.loss != "default":
        return s.loss
    name = getattr(LOSSES["default"], "__name__", "")
    return (
        "mse" if LOSSES["default"] is mse else name if name.isidentifier() and name not in ("mse", "loss") else "edited"
    )


def _system(source: str, locate: Callable[[str], str]) -> str | None:
    (name, options), defined = split_options(source), define.options(source)
    if name.startswith("dysts:"):
        return fingerprint(defined, through_lib=False) if defined else "default"
    if is_system(name):
        system = registry.find_system(name, **defined | options)
        if name in registry.BUILT_IN and system.options == registry.find_system(name, **options).options:
            return "default"
        return fingerprint([system.sample, system.equations, system.options], through_lib=False)
    if not (path := split_source(locate(name))[0]).exists():
        return None
    files = sorted(p for p in path.iterdir() if p.is_file() and p.name[0] != ".") if path.is_dir() else [path]
    contents = [_contents(file, file.stat().st_mtime_ns, file.stat().st_size) for file in files]
    return fingerprint([*contents, *sorted((defined | options).items())], through_lib=False)


@cache
def _contents(file: Path, *version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@cache
def _library() -> str:
    return fingerprint(
        [Trainer, PAPER_MODELS, relative.Scorer, [registry.SYSTEMS[n] for n in registry.BUILT_IN]], through_lib=True
    )


def training_changes(old: dict, new: dict) -> list[str]:
    """Why results on the basis `old` would have to be trained again for `new`, in words."""
    found = [f"{k} {v}, not {new['settings'][k]}" for k, v in old["settings"].items() if new["settings"].get(k, v) != v]
    for name, was in old["definitions"].items():
        now = new["definitions"].get(name, was)
        built_in = name == "loss" or name.partition(" ")[2] in (*BUILT_IN, *registry.BUILT_IN)
        if now != was and (was != "format 1" or built_in and now != "default"):  # format 1 kept no added definitions
            found.append(f"another definition of the {name}")
    return found + ["a training that did not finish"] * bool(old.get("unfinished"))


def scoring_changes(old: dict, new: dict) -> list[str]:
    was, now = old["scoring"], new["scoring"]
    names = {"method": "another method", "reference": "another reference"}
    return [names.get(k, f"{k} {was[k]}, not {now[k]}") for k in was if was[k] not in (None, now[k])]


def study_record(profile: str, changes: dict, s: Settings) -> dict:
    values = {k: list(v) if isinstance(v, tuple) else v for k, v in vars(s).items() if k not in MACHINE}
    return {
        "profile": profile,
        "changes": {name: values[name] for name in changes if name in values},
        "parameters": values,
        "definitions": dict(define.current.sources),
        "families": {name: family(name) for name in s.models if name not in BUILT_IN},
        "paths": {
            p: os.path.abspath(p)
            for p in (*s.plugins, *(split_options(x)[0] for x in s.systems))
            if not is_system(p) and split_source(p)[0].exists()
        },
    }


def machine_record(s: Settings) -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        cpu = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    hardware = {
        "device": s.device,
        "on_cluster": bool(s.scheduler),
        "cpu": cpu,
        "cores": count_devices("cpu"),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "gpus": gpus_in_use(s.device, remote=bool(s.scheduler)),
        "os": platform.system(),
    }
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    return code_record() | {"versions": versions, "hardware": hardware}
