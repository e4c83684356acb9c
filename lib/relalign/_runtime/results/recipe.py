"""The function that makes a result or draws a figure: what it takes, what it may use, and the hash of its code."""

import ast
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from types import FunctionType

import pandas as pd

from relalign._runtime import definition_cells, notebooks, syntax
from relalign._runtime.fingerprint import fingerprint
from relalign._runtime.results.basis import registries
from relalign.errors import InputError
from relalign.study.latents import Latents

STUDY_DATA = (pd.DataFrame, pd.Series, Latents)


def input_names(function: Callable, options: Collection[str]) -> list[str]:
    """The results that a function takes: its arguments that have no default and are not given as options."""
    if not isinstance(function, FunctionType):
        raise InputError(f"a result or a figure is made by a function, not by a {type(function).__name__}; define one")
    parameters = inspect.signature(function).parameters
    for option in options:
        if option not in parameters:
            raise InputError(f"{function.__name__} has no argument {option!r}; add it, or leave the option out")
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    return [name for name in required if name not in options]


def check_uses_no_variables(function: Callable, study: object) -> None:
    """A notebook's variable outlives the study that it came from, so a result must not be made from one."""
    for user in _notebook_functions(function):
        defaults = [*(user.__defaults__ or ()), *(user.__kwdefaults__ or {}).values()]
        if any(isinstance(default, STUDY_DATA) for default in defaults):
            raise InputError(f"{user.__name__} has a table as a default value; take it as a plain argument")
        for name, *_ in syntax.global_names(user.__code__):
            value = user.__globals__.get(name, study)
            if value is study or not _is_variable(name, value):
                continue
            cause = f"{user.__name__} uses the variable {name!r}, which could be left over from another study"
            fix = "take it as an argument, compute it inside, or if it never changes, name it in CAPITALS"
            raise InputError(f"{cause}; {fix}")


def code_hash(function: Callable, study: object) -> str:
    """The hash of a function and of all that it uses in its notebook. The study itself is described by the basis."""
    return fingerprint(function, through_lib=False, known=registries() | {"study": study})[:16]


def saved_code_hash(notebook: notebooks.Notebook, function_name: str) -> str | None:
    """The same for the function of that name in a saved notebook. None if it has no such function.

    Only imports, definitions and constants are run, up to the statement that uses the function.
    """
    stand_in = object()
    names = definition_cells.shared_names() | {"__name__": "__main__", "study": stand_in}
    for file, statement in _statements(notebook):
        if is_definition(statement):
            with suppress(Exception):  # a constant that cannot be computed is left out, which changes the hash
                exec(compile(ast.Module([statement], []), file, "exec"), names)
        elif any(isinstance(node, ast.Name) and node.id == function_name for node in ast.walk(statement)):
            break
    function = names.get(function_name)
    return code_hash(function, stand_in) if callable(function) else None


def _is_constant_name(name: str) -> bool:
    is_a_type_alias = re.fullmatch(r"([A-Z][a-z]+)+", name) is not None
    return is_a_type_alias or (name.isupper() and len(name) > 1)  # L, H and N are sizes of one study


def _is_variable(name: str, value: object) -> bool:
    if isinstance(value, STUDY_DATA):
        return True
    if _is_constant_name(name) or inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return False
    modules = [module for module_name, module in sys.modules.copy().items() if "__main__" not in module_name]
    was_imported = any(getattr(module, "__dict__", {}).get(name, modules) is value for module in modules)
    return not was_imported


def _notebook_functions(start: Callable) -> list[FunctionType]:
    """A function, and the functions and methods of its own notebook that it reaches."""
    names = getattr(start, "__globals__", {})
    functions: list[FunctionType] = []
    waiting: list[object] = [start]
    while waiting:
        value = waiting.pop()
        if inspect.isclass(value):
            waiting += [member for member in vars(value).values() if isinstance(member, FunctionType)]
        elif isinstance(value, FunctionType) and value.__globals__ is names and value not in functions:
            functions.append(value)
            waiting += [names.get(name) for name, *_ in syntax.global_names(value.__code__)]
    return functions


def _statements(notebook: notebooks.Notebook) -> Iterator[tuple[str, ast.stmt]]:
    """Each statement of a saved notebook, with a file name under which the source of its cell can be found."""
    for count, cell in enumerate(notebooks.code_cells(notebook.path), 1):
        file = f"<cell {count} of {notebook.name}>"
        lines = cell.source.splitlines(keepends=True)
        linecache.cache[file] = (len(cell.source), None, lines, file)
        with suppress(SyntaxError):  # a cell with a magic, such as %time
            for statement in ast.parse(cell.source).body:
                yield file, statement


def is_definition(statement: ast.stmt) -> bool:
    """Whether a statement is an import, a function, a class, a TypeAlias or a CONSTANT."""
    if isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef):
        return True
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return False
    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
    return all(_is_constant_name(node.id) for node in ast.walk(target) if isinstance(node, ast.Name))
