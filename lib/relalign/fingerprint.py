"""Hashes of values and of the code that they reach: defaults, closures, and the globals that a function names.

Comments, docstrings and line numbers do not count. Installed libraries count by name.
"""

import ast
import copy
import dis
import functools
import hashlib
import importlib
import inspect
import linecache
import logging
import pickle
import sys
import sysconfig
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from relalign.seeds import global_generators

LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# These change no number, and what they hold differs between machines and over time.
BOOKKEEPING = ("relalign.errors", "relalign.fingerprint", "relalign.notices")
PLAIN = (str, bytes, int, float, complex, type(None), type(...), range, slice, torch.dtype, torch.device)
SILENT = ("NOP", "NOT_TAKEN", "RESUME", "EXTENDED_ARG", "PRECALL", "PUSH_NULL")  # vary with layout and imports
UNREAD = ("annotation", "returns", "type_comment", "ctx", "kind")  # fields of a syntax tree
CALLING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE


def fingerprint(value: Any, known: Mapping[str, object] | None = None) -> str:
    """Exact, for the keys of runs: from the bytecode that is really loaded, and with the versions of libraries.

    The objects in `known` count by their name there, whatever they hold.
    """
    if isinstance(value, PLAIN):
        known = None  # it cannot hold any of them, so spare the work of listing them
    return _Walk(exact=True, own=True, known=known).hash(value)


def digest(value: Any, own: bool = False) -> str:
    """The same on any machine, for provenance: from source text.

    relalign's code counts by name, unless `own`. With `own`, the names of local variables do not count either.
    """
    return _Walk(exact=False, own=own).hash(value)[:16]


class _Walk:
    def __init__(self, exact: bool, own: bool, known: Mapping[str, object] | None = None) -> None:
        self.exact, self.own = exact, own
        # A run seeds the global generators, so the state in which it finds them changes nothing.
        self.known = global_generators() | dict(known or {})
        self.names = {id(value): name for name, value in self.known.items()}
        self.seen: dict[int, tuple[int, Any]] = {}

    def hash(self, value: Any) -> str:
        return hashlib.sha256(repr(self.plain(value)).encode()).hexdigest()

    def plain(self, value: Any) -> Any:
        """Nested lists of plain values that change whenever `value` would behave differently."""
        if isinstance(value, PLAIN):
            return value
        if id(value) in self.names:
            return ["known", self.names[id(value)]]
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().to_dense().resolve_conj().resolve_neg()
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
        if isinstance(value, np.ndarray) and value.dtype == object:  # its bytes are addresses
            value = value.tolist()
        if isinstance(value, np.ndarray | np.generic):
            return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, tuple | list):
            return [type(value).__name__, getattr(value, "_fields", 0), *map(self.plain, value)]
        if isinstance(value, set | frozenset):
            return sorted(_Walk(self.exact, self.own, self.known).hash(item) for item in value)
        if isinstance(value, CodeType):
            return (None if self.exact else _syntax(value, self.own)) or _bytecode(value)
        if name := self.library_name(value):
            return name
        if id(value) in self.seen:
            return ["again", self.seen[id(value)][0]]
        self.seen[id(value)] = len(self.seen), value  # holding the value keeps its id from being reused
        return self.plain(self.contents(value))

    def library_name(self, value: Any) -> str | None:
        """The name of a module, class or function that a library offers under that name."""
        if isinstance(value, ModuleType):
            module = name = value.__name__
        elif inspect.isclass(value) or inspect.isroutine(value) and not isinstance(value, MethodType):
            module, name = getattr(value, "__module__", None) or "builtins", getattr(value, "__qualname__", "")
            if isinstance(value, FunctionType) and _follow(sys.modules.get(module), name.split(".")) is not value:
                return None  # made by a library, but perhaps around a user's values
            if not isinstance(getattr(value, "__self__", None), ModuleType | type | None):
                return None
        else:
            return None
        package = module.partition(".")[0]
        if package == "relalign":
            by_name = isinstance(value, ModuleType) or not self.own or module in BOOKKEEPING
            return name if by_name else None
        version = getattr(sys.modules.get(package), "__version__", "")
        return (f"{module} {name} {version}" if self.exact else f"{package} {name}") if _is_library(package) else None

    def contents(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, logging.Logger):
            return value.name
        if isinstance(value, functools.partial):
            return [value.func, value.args, list(value.keywords.items())]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod):
            return [type(value), value.__func__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, FunctionType):
            code = value.__code__
            return [code, value.__defaults__, value.__kwdefaults__, _members(value), _reached(value)]
        if isinstance(value, type | ModuleType):
            return [getattr(value, "__bases__", None), _members(value)]
        return [type(value), getattr(value, "__wrapped__", None), _state(value)]


def _members(value: Any) -> list:
    kept = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith(("__", "_abc_"))}
    return sorted(item for item in kept.items() if not item[0].startswith("__annotate"))


def _reached(function: FunctionType) -> list:
    """The values that a function names. `helpers.block(x)` reaches `block`, and not the rest of `helpers`."""
    code, found = function.__code__, []
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    own = function.__globals__.get("__name__", "").partition(".")[0] == "relalign"
    for name, *attributes in _chains(code):
        if name in function.__globals__ and not (own and name == "__file__"):  # where a clone lies changes nothing
            value = function.__globals__[name]
            while attributes and isinstance(value, ModuleType) and not _is_library(value.__name__):
                value = getattr(value, attributes.pop(0), None)
            found.append(value)
    for cell in cells.values():
        with suppress(ValueError):  # not yet assigned
            found.append(cell.cell_contents)
    for name in sorted({op.argval for op in _instructions(code) if op.opname == "IMPORT_NAME"}):
        with suppress(ImportError, ValueError):  # a relative or optional import
            found.append(module := importlib.import_module(name))
            if name.startswith("relalign"):
                used = sorted({op.argval for op in _instructions(code) if op.opcode in dis.hasname})
                found += [getattr(module, n) for n in used if callable(getattr(module, n, None))]
    return found


@functools.lru_cache(4096)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    nested = [op for inner in code.co_consts if isinstance(inner, CodeType) for op in _instructions(inner)]
    return [op for op in dis.get_instructions(code) if op.opname not in SILENT] + nested


@functools.lru_cache(4096)
def _chains(code: CodeType) -> list[tuple[str, ...]]:
    """Each global name in the code, with the attributes that follow it."""
    ops, chains = _instructions(code), set()
    for i, op in enumerate(ops):
        if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            following = takewhile(lambda later: later.opname in ("LOAD_ATTR", "LOAD_METHOD"), ops[i + 1 :])
            chains.add((op.argval, *(later.argval for later in following)))
    return sorted(chains)


@functools.lru_cache(4096)
def _bytecode(code: CodeType) -> str:
    listing = dis.Bytecode(code)
    ops = [op for op in listing if op.opname not in SILENT]
    place = functools.partial(bisect_left, [op.offset for op in ops])

    def argument(op: dis.Instruction) -> Any:
        if op.opcode in dis.hasconst:
            return code.co_consts[op.arg or 0]
        return place(op.argval) if op.opcode in dis.hasjrel else op.argval if op.opcode in dis.hasname else op.arg

    steps = [(op.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(op)) for op in ops]
    handlers = [[*map(place, entry[:3]), *entry[3:]] for entry in listing.exception_entries]  # type: ignore[attr-defined]
    return fingerprint([steps, handlers, inspect.getargs(code), code.co_kwonlyargcount, code.co_flags & CALLING])


def _syntax(code: CodeType, nameless: bool) -> list:
    """The syntax trees of the functions that start where this one does; empty if there is no source."""
    return _outlines("".join(linecache.getlines(code.co_filename)), code.co_firstlineno, nameless)


@functools.lru_cache(4096)
def _outlines(source: str, line: int, nameless: bool) -> list:
    functions = _functions(source).get(line, [])
    if nameless:
        functions = [_with_numbered_locals(function) for function in functions]
    return [[outline(function.args), outline(function.body)] for function in functions]


def _with_numbered_locals(function: ast.AST) -> ast.AST:
    """A copy in which local variables are called 0, 1, 2, as in bytecode. Callers see the arguments' names."""
    function = copy.deepcopy(function)
    arguments = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    numbers: dict[str, int] = {}
    for name in names:
        if isinstance(name.ctx, ast.Store) and name.id not in arguments:
            numbers.setdefault(name.id, len(numbers))
    for name in names:
        name.id = str(numbers.get(name.id, name.id))
    return function


@functools.lru_cache(64)
def _functions(source: str) -> dict[int, list]:
    found: dict[int, list] = {}
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                first = min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
                found.setdefault(first, []).append(node)
    return found


def outline(node: Any) -> Any:
    """A syntax tree as nested lists, without docstrings, annotations, or the empty fields that versions add."""
    if isinstance(node, list):
        return [outline(n) for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(k, outline(v)) for k, v in ast.iter_fields(node) if k not in UNREAD and v is not None and v != []]
    return [type(node).__name__, *fields]


def _follow(value: Any, names: list[str]) -> Any:
    return functools.reduce(lambda value, name: getattr(value, name, None), names, value)


def _state(value: Any) -> Any:
    """What pickling would keep of an object, or else its attributes."""
    try:
        recipe = value.__reduce_ex__(4)
    except (TypeError, AttributeError, RuntimeError, pickle.PickleError):
        return [getattr(value, "__dict__", None), getattr(value, "code", None)]  # TorchScript has only its code
    return recipe if isinstance(recipe, str) else [list(x) if isinstance(x, Iterator) else x for x in recipe]


def _is_library(name: str) -> bool:
    package = name.partition(".")[0]
    if package in ("relalign", "__main__") or package not in sys.modules:
        return False
    file = getattr(sys.modules[package], "__file__", None) or ""
    known = package in sys.stdlib_module_names or package in ("numpy", "scipy", "torch")  # wherever they are installed
    return known or file.startswith(LIBRARY_FOLDERS) or "-packages" in file or _is_installed(package, file)


@functools.cache
def _is_installed(package: str, file: str) -> bool:
    """For a library that pip has put elsewhere, as on many clusters."""
    return bool(file) and any(Path(file).parent.parent.glob(f"{package}-*.dist-info"))
