"""What a function's code says, in a form that is the same on every machine and version of Python.

Comments, docstrings, annotations, line numbers and the names of local variables are left out, since they change no
result.
"""

import __future__

import ast
import copy
import dis
import functools
import linecache
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType

FunctionNode = ast.FunctionDef | ast.Lambda
IGNORED_FIELDS = ("annotation", "returns", "type_comment", "ctx", "kind")
# By file name and code. A worker is sent the entries of the code that it has no source for.
KNOWN_OUTLINES: dict[tuple[str, CodeType], str] = {}


def outline_of_code(code: CodeType) -> str:
    """The syntax tree of a function that is loaded in this process, as text.

    Without a source that compiles to this very code, as after an edit to a file that was already imported, the
    bytecode stands in. That equals no outline of a source, so such code counts as edited.
    """
    key = (code.co_filename, code)
    if key not in KNOWN_OUTLINES:
        function = _find_definition(code)
        KNOWN_OUTLINES[key] = _describe_bytecode(code) if function is None else _describe_function(function)
    return KNOWN_OUTLINES[key]


def outline(node: object, renamed: Mapping[str, str] | None = None) -> object:
    """A syntax tree as nested lists, without docstrings, annotations, or the empty fields that new Pythons add.

    `renamed` gives other names for some variables.
    """
    if isinstance(node, list):
        return [outline(item, renamed) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    if renamed and isinstance(node, ast.Name) and node.id in renamed:
        node = ast.Name(renamed[node.id])
    fields: list[object] = [type(node).__name__]
    for name, value in ast.iter_fields(node):
        if name not in IGNORED_FIELDS and value is not None and value != []:
            fields.append((name, outline(value, renamed)))
    return fields


@functools.lru_cache(4096)
def global_names(code: CodeType) -> list[tuple[str, ...]]:
    """Each global name that the code reads, with the attributes after it: `np.linalg.norm` gives all three words."""
    steps = instructions(code)
    chains = set()
    for position, step in enumerate(steps):
        if step.opname not in ("LOAD_GLOBAL", "LOAD_NAME"):
            continue
        chain = [step.argval]
        for later in steps[position + 1 :]:
            if later.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                break
            chain.append(later.argval)
        chains.add(tuple(chain))
    return sorted(chains)


@functools.lru_cache(4096)
def names_in(code: CodeType, *kinds: str) -> list[str]:
    """The names that some kinds of instruction work on. Those of "IMPORT_NAME" are the modules that it imports."""
    return sorted({step.argval for step in instructions(code) if step.opname in kinds})


@functools.lru_cache(4096)
def instructions(code: CodeType) -> list[dis.Instruction]:
    """The bytecode of a function and of those within it, without the steps that vary between Pythons."""
    steps = [step for inner in _with_inner_code(code) for step in dis.get_instructions(inner)]
    return [step for step in steps if step.opname not in ("EXTENDED_ARG", "PUSH_NULL", "NOP")]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _find_definition(code: CodeType) -> FunctionNode | None:
    """The `def` or `lambda` that the code was compiled from."""
    source = "".join(linecache.getlines(code.co_filename))
    future_flags = code.co_flags & __future__.annotations.compiler_flag
    # IPython compiles a cell one statement at a time, which gives slightly other bytecode than compiling it whole.
    if not any(code in _compiled(source, future_flags, by_statement) for by_statement in (False, True)):
        return None

    candidates = _functions_by_line(source).get(code.co_firstlineno, [])
    candidates = [node for node in candidates if getattr(node, "name", "<lambda>") == code.co_name]
    if len(candidates) > 1:
        candidates = [node for node in candidates if _body_holds(node, code)]
    return candidates[-1] if candidates else None  # of nested lambdas, the innermost comes last


@functools.lru_cache(256)
def _compiled(source: str, flags: int, by_statement: bool) -> set[CodeType]:
    """All code objects that a source compiles to. Empty if it is no plain Python."""
    found: set[CodeType] = set()
    with suppress(SyntaxError):
        statements = ast.parse(source).body
        for body in [[statement] for statement in statements] if by_statement else [statements]:
            module = compile(ast.Module(body, []), "<source>", "exec", flags, dont_inherit=True)
            found.update(_with_inner_code(module))
    return found


@functools.lru_cache(256)
def _functions_by_line(source: str) -> dict[int, list[FunctionNode]]:
    found: dict[int, list[FunctionNode]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            decorators = getattr(node, "decorator_list", [])
            first_line = min(part.lineno for part in [node, *decorators])
            found.setdefault(first_line, []).append(node)
    return found


def _body_holds(node: FunctionNode, code: CodeType) -> bool:
    """Whether all steps of the code lie within this lambda, which tells apart several on one line."""
    if not isinstance(node, ast.Lambda):
        return False
    start = (node.body.lineno, node.body.col_offset)
    end = (node.body.end_lineno or 0, node.body.end_col_offset or 0)
    places = []
    for step in dis.get_instructions(code):
        where = step.positions
        if where and where.lineno and where.col_offset and step.opname != "RETURN_VALUE":
            places.append((where.lineno, where.col_offset))
    return bool(places) and all(start <= place < end for place in places)


@functools.lru_cache(4096)
def _describe_function(function: FunctionNode) -> str:
    # Default values are hashed from the loaded function, so their text is not needed.
    function = copy.copy(function)
    function.args = copy.copy(function.args)
    function.args.defaults = []
    function.args.kw_defaults = []
    numbers = _number_local_variables(function)
    return repr([outline(function.args, numbers), outline(function.body, numbers)])


def _number_local_variables(function: FunctionNode) -> dict[str, str]:
    """Call them 0, 1, 2. Arguments keep their names, since callers may use those."""
    nodes = list(ast.walk(function))
    arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
    numbers: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id not in arguments:
            numbers.setdefault(node.id, str(len(numbers)))
    return numbers


def _describe_bytecode(code: CodeType) -> str:
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constants.append(_describe_bytecode(constant))
        elif isinstance(constant, frozenset):  # its order differs between processes
            constants.append(repr(sorted(map(repr, constant))))
        else:
            constants.append(repr(constant))
    arguments = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount]
    return repr(["bytecode", code.co_code, code.co_exceptiontable, code.co_names, arguments, constants])
