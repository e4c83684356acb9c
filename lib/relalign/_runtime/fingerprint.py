"""The one hash: of a value, and of all the code that it reaches through defaults, closures and global names.

It names stored runs, tells whether a definition was edited, and records what a result was made from. Code counts by
its syntax (see `syntax.py`), and an installed library by its name, so the hash is the same on every machine.
"""

import dataclasses
import functools
import hashlib
import importlib
import importlib.metadata
import inspect
import logging
import pickle
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch

from relalign._runtime import syntax
from relalign._runtime.seeds import global_generators

# These modules change no number, and what they hold differs between machines and over time.
BOOKKEEPING = ("relalign.errors", "relalign._runtime.fingerprint", "relalign._runtime.notices")
PLAIN_TYPES = (str, bytes, int, float, complex, type(None), type(...), range, slice, torch.dtype, torch.device)


def fingerprint(value: object, *, through_lib: bool = True, known: Mapping[str, object] | None = None) -> str:
    """A hash that changes whenever `value` would behave differently.

    Args:
        value: anything: data, a function, a class, or a list of them.
        through_lib: whether relalign's own functions count by their code. If not, they count by name, so that the
            hash follows a user's edits and not an upgrade.
        known: objects that count by their name in this table, whatever they hold.

    Returns:
        32 hexadecimal digits.

    Example:
        >>> fingerprint({"lr": 0.01}) == fingerprint({"lr": 1e-2})
        True
        >>> fingerprint(lambda x: 2 * x) == fingerprint(lambda x: 3 * x)
        False
    """
    if isinstance(value, PLAIN_TYPES):
        known = None  # it cannot hold any of them, so spare the work of listing them
    return _Walk(through_lib, known or {}).hash(value)


def library_versions(value: object) -> dict[str, str]:
    """The version of each installed library that `value` reaches. A run's key includes them; a result's record not."""
    walk = _Walk(through_lib=True, known={})
    walk.describe(value)
    versions = {package: _version(package) for package in walk.libraries - sys.stdlib_module_names}
    for package in walk.unloaded_libraries - walk.libraries:
        with suppress(importlib.metadata.PackageNotFoundError):  # an optional one, or one of Python's own
            versions[package] = importlib.metadata.version(package)
    return dict(sorted(versions.items()))


@dataclasses.dataclass
class _UnloadedLibrary:
    """A module that lib imports only when it is needed. Its name stands for it, so hashing need not import it."""

    package: str
    module: str


class _Walk:
    """One pass through a value and all that it reaches."""

    def __init__(self, through_lib: bool, known: Mapping[str, object]) -> None:
        self.through_lib = through_lib
        # A run seeds the global generators, so the state in which it finds them changes nothing.
        self.known = global_generators() | dict(known)
        self.known_names = {id(value): name for name, value in self.known.items()}
        self.visited: dict[int, tuple[int, object]] = {}  # holding a value keeps its id from being reused
        self.libraries: set[str] = set()
        self.unloaded_libraries: set[str] = set()

    def hash(self, value: object) -> str:
        return hashlib.sha256(repr(self.describe(value)).encode()).hexdigest()[:32]

    def describe(self, value: object) -> object:
        """The value as nested lists of numbers and text."""
        if isinstance(value, PLAIN_TYPES):
            return value
        if id(value) in self.known_names:
            return ["known", self.known_names[id(value)]]
        if isinstance(value, tuple | list):  # by far the most common, so it is tried early
            return [type(value).__name__, getattr(value, "_fields", None), *map(self.describe, value)]
        if isinstance(value, torch.Tensor):
            return self.describe(_as_array(value))
        if isinstance(value, np.ndarray) and value.dtype == object:  # its bytes are addresses
            return self.describe(value.tolist())
        if isinstance(value, np.ndarray | np.generic):
            return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, set | frozenset):  # it has no order, so each item is walked by itself
            return sorted(_Walk(self.through_lib, self.known).hash(item) for item in value)
        if isinstance(value, _UnloadedLibrary):
            self.unloaded_libraries.add(value.package)
            return f"{value.package} {value.module}"
        if isinstance(value, CodeType):
            return syntax.outline_of_code(value)

        name = self.name_that_stands_for(value)
        if name is not None:
            return name
        if id(value) in self.visited:
            return ["again", self.visited[id(value)][0]]
        self.visited[id(value)] = (len(self.visited), value)
        return self.describe(_contents(value))

    def name_that_stands_for(self, value: object) -> str | None:
        """For a module, class or function of a library, its name. None for all whose contents must be read."""
        home = _home_and_name(value)
        if home is None:
            return None
        module, name = home
        package = module.partition(".")[0]
        if package == "relalign":
            by_name = isinstance(value, ModuleType) or not self.through_lib or module in BOOKKEEPING
            return name if by_name else None
        if _is_library(package):
            self.libraries.add(package)
            return f"{package} {name}"
        return None


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:  # which NumPy lacks
        tensor = tensor.float()
    return tensor.numpy()


def _home_and_name(value: object) -> tuple[str, str] | None:
    """The module that offers a value, and the name under which it does."""
    if isinstance(value, ModuleType):
        return value.__name__, value.__name__
    if isinstance(value, MethodType) or not (inspect.isclass(value) or inspect.isroutine(value)):
        return None
    if not isinstance(getattr(value, "__self__", None), ModuleType | type | None):
        return None  # a method of an object, such as `tensor.add`

    module = getattr(value, "__module__", None) or "builtins"
    name = getattr(value, "__qualname__", "")
    if isinstance(value, FunctionType):
        offered: object = sys.modules.get(module)
        for word in name.split("."):
            offered = getattr(offered, word, None)
        if offered is not value:
            return None  # made by a library, but perhaps around a user's values
    return module, name


def _contents(value: object) -> object:
    """What determines the behaviour of a value that no name stands for."""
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
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, FunctionType):
        defaults = [value.__defaults__, value.__kwdefaults__]
        return [value.__code__, defaults, _members(value), _named_by(value), _imported_by(value)]
    if isinstance(value, type | ModuleType):
        return [getattr(value, "__bases__", None), _members(value), _dataclass_fields(value)]
    return [type(value), getattr(value, "__wrapped__", None), _pickled_state(value)]


def _members(owner: object) -> list[tuple[str, object]]:
    """The attributes of a class, module or function, without those that Python adds by itself."""
    members = []
    for name, member in sorted(vars(owner).items()):
        is_pythons = name.startswith(("__", "_abc_")) and not callable(member)
        if is_pythons or name.startswith("__annotate") or _is_generated(owner, name, member):
            continue
        members.append((name, member))
    return members


def _is_generated(owner: object, name: str, member: object) -> bool:
    """Whether `dataclass` wrote this method. Each version of Python writes them differently."""
    if not dataclasses.is_dataclass(owner) or not isinstance(member, FunctionType):
        return False
    return name == "__replace__" or inspect.unwrap(member).__code__.co_filename == "<string>"


def _dataclass_fields(owner: object) -> list:
    if not dataclasses.is_dataclass(owner):
        return []
    return [(field.name, field.default_factory) for field in dataclasses.fields(owner)]


def _is_in_lib(function: FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] == "relalign"


def _named_by(function: FunctionType) -> list[object]:
    """The globals and closure of a function. `helpers.block(x)` reaches `block`, and not the rest of `helpers`."""
    in_lib = _is_in_lib(function)
    values = []
    for name, *attributes in syntax.global_names(function.__code__):
        if name not in function.__globals__ or (in_lib and name == "__file__"):  # where a clone lies changes nothing
            continue
        value = function.__globals__[name]
        while attributes and isinstance(value, ModuleType) and not _is_library(value.__name__):
            value = getattr(value, attributes.pop(0), None)
        values.append(value)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            values.append(cell.cell_contents)
    return values


def _imported_by(function: FunctionType) -> list[object]:
    """The modules that a function imports in its body. Of relalign's, also the functions that it names."""
    code = function.__code__
    values: list[object] = []
    for name in syntax.names_in(code, "IMPORT_NAME"):
        if _is_in_lib(function) and not name.startswith("relalign"):
            values.append(_UnloadedLibrary(name.partition(".")[0], name))
            continue
        with suppress(ImportError, ValueError):  # a relative or optional import
            module = importlib.import_module(name)
            values.append(module)
            if name.startswith("relalign"):
                words = syntax.names_in(code, "IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD")
                values += [getattr(module, word) for word in words if callable(getattr(module, word, None))]
    return values


def _pickled_state(value: object) -> object:
    """What pickling would keep of an object, or else its attributes."""
    try:
        recipe = value.__reduce_ex__(4)
    except (TypeError, AttributeError, RuntimeError, pickle.PickleError):
        return [getattr(value, "__dict__", None), getattr(value, "code", None)]  # TorchScript has only its code
    if isinstance(recipe, str):
        return recipe
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]


def _is_library(module_name: str) -> bool:
    """Whether a module came with Python or from an installer. Any other is the user's, and may be edited."""
    package = module_name.partition(".")[0]
    if package in ("relalign", "__main__") or package not in sys.modules:
        return False
    if package in sys.stdlib_module_names or package in ("numpy", "scipy", "torch"):
        return True
    return _is_installed(package, getattr(sys.modules[package], "__file__", None) or "")


@functools.cache
def _is_installed(package: str, file: str) -> bool:
    if not file:
        return False
    path = Path(file)
    if path.is_relative_to(sysconfig.get_path("stdlib")) or {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return any(path.parent.parent.glob(f"{package}-*.dist-info"))  # put elsewhere by pip, as on many clusters


def _version(package: str) -> str:
    """A library without `__version__` has one in its installer's record. Failing that, its code stands for it."""
    module = sys.modules[package]
    if isinstance(getattr(module, "__version__", None), str):
        return str(module.__version__)
    distributions = _distributions().get(package)
    if distributions:
        return " ".join(importlib.metadata.version(name) for name in distributions)
    file = Path(module.__file__ or "")
    files = sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]
    return fingerprint([path.read_bytes() for path in files])


_distributions = functools.cache(importlib.metadata.packages_distributions)
