"""A hash of values and of the code that they reach, so that an edited model never finds a stale run.

Functions and classes are hashed by their bytecode, defaults, closures and the globals that they name. That
works for a notebook cell, which has no source file, and ignores comments, docstrings and line numbers.
Installed libraries are hashed by name and version.
"""

import dis
import functools
import hashlib
import importlib
import inspect
import logging
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
PLAIN = (str, bytes, int, float, complex, type(None), type(...), range, slice, torch.dtype, torch.device)


def fingerprint(value: Any) -> str:
    return hashlib.sha256(repr(_describe(value, {})).encode()).hexdigest()


def _describe(value: Any, seen: dict[int, tuple[int, Any]]) -> Any:
    """Nested lists of plain values that change whenever `value` would behave differently."""
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, np.ndarray) and value.dtype == object:  # its bytes are addresses
        value = value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, tuple | list):
        return [_describe(item, seen) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_describe(item, dict(seen))) for item in value)
    if id(value) in seen:
        return ["again", seen[id(value)][0]]
    seen[id(value)] = len(seen), value  # holding the value keeps its id from being reused
    return _describe(_contents(value), seen)


def _contents(value: Any) -> Any:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, logging.Logger):
        return value.name
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return value.fget
    if isinstance(value, CodeType):
        operations = [
            (op.opname, value.co_consts[op.arg or 0] if op.opcode in dis.hasconst else op.argrepr)
            for op in dis.get_instructions(value)
            if op.opname != "NOP"
        ]
        return [operations, value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]]
    if isinstance(value, ModuleType):
        return [value.__name__, _version(value.__name__)]
    if inspect.isclass(value) or inspect.isroutine(value):
        module = getattr(value, "__module__", None) or "builtins"
        if _is_library(module):
            return [module, getattr(value, "__qualname__", ""), _version(module)]
    if isinstance(value, FunctionType):
        return _function(value)
    if isinstance(value, type):
        members = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith(("__", "_abc_"))}
        return [value.__bases__, {k: v for k, v in members.items() if k != "__annotate_func__"}]
    return [type(value), getattr(value, "__wrapped__", None), _state(value)]


def _function(function: FunctionType) -> list:
    names = _names(function.__code__)
    used = [function.__globals__[name] for name in _names(function.__code__, "LOAD_GLOBAL", "LOAD_NAME")
            if name in function.__globals__]  # fmt: skip
    used += [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]
    modules = [m for m in used if isinstance(m, ModuleType)]
    for name in _names(function.__code__, "IMPORT_NAME"):
        with suppress(ImportError, ValueError):  # a relative or optional import
            modules.append(importlib.import_module(name))
    for module in modules:  # `helpers.block(x)` reaches `block`, and `a.b.c` goes on through `a.b`
        if not _is_library(module.__name__):
            members = [vars(module)[name] for name in names if name in vars(module)]
            modules += [m for m in members if isinstance(m, ModuleType) and m not in modules]
            used += members
    return [function.__code__, function.__defaults__, function.__kwdefaults__, used]


def _names(code: CodeType, *opnames: str) -> list[str]:
    """The names that these operations use (all, if none is given), also in nested code."""
    own = [op.argval for op in dis.get_instructions(code) if op.opname in opnames] if opnames else code.co_names
    nested = [name for c in code.co_consts if isinstance(c, CodeType) for name in _names(c, *opnames)]
    return sorted({*own, *nested})


def _state(value: Any) -> Any:
    """What pickling would keep of an object, or else its attributes."""
    try:
        recipe = value.__reduce_ex__(4)
    except (TypeError, AttributeError, RuntimeError):
        return getattr(value, "__dict__", None)
    return recipe if isinstance(recipe, str) else [list(x) if isinstance(x, Iterator) else x for x in recipe]


def _is_library(name: str) -> bool:
    package = name.partition(".")[0]
    if package in ("relalign", "__main__") or package not in sys.modules:
        return False
    file = getattr(sys.modules[package], "__file__", None) or ""
    return package in sys.stdlib_module_names or file.startswith(LIBRARY_FOLDERS) or "-packages" in file


def _version(name: str) -> str:
    return str(getattr(sys.modules.get(name.partition(".")[0]), "__version__", ""))
