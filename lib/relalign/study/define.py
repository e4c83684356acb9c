"""What the definition cells of notebooks 01 to 04 and 08 call, and how they and plugins reach every other notebook."""

import io
import linecache
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

import relalign
from relalign._runtime import pairs
from relalign._runtime.engine.devices import choose_device
from relalign._runtime.fingerprint import fingerprint
from relalign.errors import InputError, blame, check_choice, check_new_name
from relalign.models import BUILT_IN, FAMILIES, MODELS, PAPER_MODELS, SEARCHES, SOLVERS, Builder
from relalign.relative import METHODS, PAPER_METHOD, Method, make_method
from relalign.study.settings import PROFILES, Settings, check_changes
from relalign.systems.registry import CHAOTIC, PAPER_SYSTEMS, PENDULUM, SYSTEMS, find_system
from relalign.toolkit.sources import is_system, split_list, split_options
from relalign.training import LOSSES, Loss, mse


@dataclass
class Definitions:
    """What the cells have said so far. The builders, losses and methods themselves are in their registries."""

    systems: dict[str, dict] = field(default_factory=lambda: {name: {} for name in PAPER_SYSTEMS})
    models: list[str] = field(default_factory=lambda: list(BUILT_IN))
    added_systems: list[str] = field(default_factory=list)  # by add_flow or add_map in a definition cell
    added_models: list[str] = field(default_factory=list)
    search: Callable[[str, int], dict] | None = None
    claims: dict[str, Any] = field(default_factory=dict)
    saved: dict[str, str] = field(default_factory=dict)  # the cells as they were on disk
    sources: dict[str, str] = field(default_factory=dict)  # the cells and plugins as they were run
    homes: dict[str, str] = field(default_factory=dict)  # the cell that calls each function below
    edited: bool = False  # whether a live cell has said something else since
    running: str = ""  # the saved cell that is being run


current = Definitions()


def systems(table: Mapping[str, Mapping[str, Any]]) -> None:
    """Set the study's systems: each name, or path of a recording, with the parameters that `load_system` gets."""
    for source, options in table.items():
        if not isinstance(options, Mapping):
            raise InputError(f"the parameters of {source} are {options!r}; give a dict, such as {{'rho': 28}}")
        name, more = split_options(source)
        if is_system(name):
            find_system(name, **{**options, **more})
    current.systems = {source: dict(options) for source, options in table.items()}
    _note_source("systems")


def models(table: Mapping[str, Builder]) -> None:
    """Set the study's models: each name with a function, or class, that builds it from the config."""
    for name, builder in table.items():
        check_new_name("model", name, ())
        if isinstance(builder, torch.nn.Module) or not callable(builder):
            raise InputError(f"the table's entry for {name} cannot build a model; give a class, or compose(...)")
        MODELS[name] = _usual(builder, PAPER_MODELS.get(name))
        FAMILIES.setdefault(name, name)
    current.models = list(table)
    _note_source("models")


def training(loss: Loss, search: Callable[[str, int], dict]) -> None:
    """Set the default loss, and the values that the sweep tries for a model at a given width."""
    if not (callable(loss) and callable(search)):
        raise InputError("the loss and the search are functions: loss(model, past, future) and search(model, width)")
    LOSSES["default"], current.search = _usual(loss, mse), search
    _note_source("training")


def method(normalize: Any = None, anchors: Any = None, similarity: Any = None, reference: Any = "state") -> Method:
    """Set the default method. `reference` is "state", "delay:N", "future", or a function of (past, future)."""
    parts = {"normalize": normalize, "anchors": anchors, "similarity": similarity, "reference": reference}
    METHODS["default"] = make_method(
        **{name: _usual(part, getattr(PAPER_METHOD, name)) for name, part in parts.items()}
    )
    _note_source("method")
    return METHODS["default"]


def claims(table: Mapping[str, Any]) -> None:
    """Set the claims that are judged, by name."""
    current.claims = dict(table)
    _note_source("claims")


def resolve(profile: str, changes: Mapping[str, Any]) -> Settings:
    """A profile's settings, with the systems and models that the cells define, and some changes."""
    changes, s = check_changes(profile, changes), PROFILES[profile]
    systems = [name for name in current.systems if not s.systems or name in s.systems or name not in PAPER_SYSTEMS]
    systems += [CHAOTIC] * (profile == "paper" and PENDULUM in systems)  # the paper can be read either way
    lists = {
        "systems": (systems or list(current.systems)[:1]) + current.added_systems,
        "models": current.models + current.added_models,
        "flows": s.flows,
        "plugins": (),
    }
    changes |= {name: names(changes.get(name, usual)) for name, usual in lists.items()}
    s = replace(s, **changes)
    for name in ("systems", "models", "flows"):
        if not getattr(s, name):
            raise InputError(f"{name} is empty; give one or more names, separated by commas")
    check_choice("solver", s.solver, SOLVERS)
    return replace(s, device=choose_device(s.device, remote=bool(s.scheduler)))


def names(value: Any) -> tuple[str, ...]:
    """From a list, or from text with commas."""
    items = value if isinstance(value, list | tuple) else split_list(str(value))
    return tuple(dict.fromkeys(filter(None, (str(item).strip() for item in items))))


def options(source: str) -> dict[str, Any]:
    """The parameters that the table of systems gives a source; "lorenz(rho=20)" starts from those of "lorenz"."""
    return current.systems.get(source, current.systems.get(split_options(source)[0], {}))


def _usual(value: Any, usual: Any) -> Any:
    """The library's own definition where a cell only restates it, so that "unedited" is a matter of identity."""
    return usual if fingerprint(value) == fingerprint(usual) else value


def _note_source(kind: str) -> None:
    if current.running:
        if (home := current.homes.setdefault(kind, current.running)) != current.running:
            raise InputError(f"{current.running} calls define.{kind}, and so does {home}; make the edit in that one")
        return
    text = "".join(linecache.getlines(sys._getframe(2).f_code.co_filename)).strip()
    current.edited |= text != current.saved.get(current.homes.get(kind, ""), "").strip()
    if _kernel_names() is not None and kind in current.homes:  # the live cell, which may not be saved yet
        current.sources[current.homes[kind]] = text
        if text not in (cell.strip() for cell in pairs.definition_cells().values()):
            print("This edit holds in this notebook. Save it, and the others will follow.", file=sys.stderr)


def load(plugins: Iterable[str] = ()) -> None:
    """Run every saved definition cell in order, then the plugins. A notebook can use the cells' names."""
    cells, earlier = pairs.definition_cells(), vars(sys.modules.get("relalign_definitions", ModuleType("")))
    vars(current).update(vars(Definitions(saved=cells)))
    shared = _module("relalign_definitions", ra=relalign, np=np, torch=torch)
    systems, searches = dict(SYSTEMS), dict(SEARCHES)  # adding a system or a model makes a new entry here
    try:
        for current.running, source in cells.items():
            with redirect_stdout(io.StringIO()):
                _run(
                    source,
                    f"<{current.running}>",
                    shared,
                    current.running,
                    "mend it and save its notebook; it must import what it uses",
                )
    finally:
        current.running = ""
    current.added_systems = [name for name, system in SYSTEMS.items() if systems.get(name) is not system]
    current.added_models = [name for name, own in SEARCHES.items() if searches.get(name) is not own]
    if (kernel := _kernel_names()) is not None:
        kernel |= {k: v for k, v in shared.items() if k[0] != "_" and (k not in kernel or kernel[k] is earlier.get(k))}

    for number, path in enumerate(plugins):
        if Path(path).suffix != ".py" or not Path(path).is_file():
            raise InputError(f"the plugin {path} is not a .py file; check the path")
        source = decode_source(Path(path).read_bytes())
        _run(source, path, _module(f"relalign_plugin_{number}", __file__=path), f"the plugin {Path(path).name}")


def _module(name: str, **names: Any) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)
    cloudpickle.register_pickle_by_value(module)  # so that workers need no copy of the file
    vars(module).update(names)
    return vars(module)


def _run(source: str, file: str, names: dict[str, Any], label: str, advice: str = "") -> None:
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for digests and tracebacks
    current.sources[label] = source
    with blame(label, advice):
        exec(compile(source, file, "exec"), names)


def _kernel_names() -> dict[str, Any] | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell.user_ns if shell else None
