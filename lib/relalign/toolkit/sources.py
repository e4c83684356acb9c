"""From text to data: "lorenz", "lorenz(rho=20, T=1000)", "dysts:Chen", or the path of a recording."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from relalign.errors import InputError, check_choice
from relalign.systems import Dataset
from relalign.systems.registry import SYSTEMS, load_system
from relalign.toolkit.readers import OPTIONS, Table, plain_name, read, split_source
from relalign.toolkit.readers import source_name as file_name
from relalign.toolkit.recordings import load_recording


def split_list(text: str) -> list[str]:
    """Split at commas, but not within brackets or within the name of a file that exists."""
    pieces, items = re.split(r",(?![^()]*\))", text), []
    while pieces:
        ends = [end for end in range(2, len(pieces) + 1) if _is_file(",".join(pieces[:end]).strip())]
        end = max(ends, default=1)
        items.append(",".join(pieces[:end]).strip())
        pieces = pieces[end:]
    return items


def split_options(source: str) -> tuple[str, dict[str, Any]]:
    """A name, and the options in brackets after it. A value is a Python literal, or a fraction such as 8/3."""
    is_name = "(" in source and _is_file(source) and "=" not in (split_source(source)[1] or "")
    if "(" not in source or is_name or not re.search(r"=|^[\w:]+\s*\([^.]*$", source):
        return source, {}

    def value(node: ast.expr) -> Any:
        divides = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)
        return value(node.left) / value(node.right) if divides else ast.literal_eval(node)  # type: ignore[attr-defined]

    name, _, rest = source.partition("(") if re.match(r"[\w:]+\s*\(", source) else source.rpartition("(")
    try:
        call = ast.parse(f"f({rest}", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
            raise ValueError
        return name.strip(), {str(option.arg): value(option.value) for option in call.keywords}
    except (SyntaxError, ValueError, TypeError, ZeroDivisionError):
        raise InputError(f"the options of {source!r} cannot be read; write them as in lorenz(rho=20, T=1000)") from None


def is_system(name: str) -> bool:
    return name in SYSTEMS or name.startswith("dysts:")


def source_name(source: str) -> str:
    """What tables and figures call it. A recording never takes the name of a system."""
    name, options = split_options(source)
    if not is_system(name):
        name = (stem := file_name(name)) + "_recording" * (stem in SYSTEMS)
    shown = ", ".join(f"{k}={f'{v:.6g}' if isinstance(v, float) else v}" for k, v in options.items())
    return plain_name(f"{name}({shown})") if options else name


def load_source(source: str, L: int, H: int, **defaults: Any) -> Dataset:
    """The data of a system or a recording, for windows of L + H steps. Options in the text overrule `defaults`."""
    name, options = split_options(source)
    if is_system(name):
        data = load_system(name, **defaults | options)
        if Path(name).exists():
            data = replace(data, note=f"{name} is the system of that name; for the file or folder, write ./{name}")
    elif name.isidentifier() and not Path(name).exists():
        check_choice("system", name, [*SYSTEMS, "dysts:NAME", "or the path of a recording"])
    else:
        data = load_recording(read_with(name, defaults | options), L, H)
    return replace(data, name=source_name(source))


def read_with(path: str, options: dict[str, Any]) -> Table:
    for option in options:
        check_choice(f"option of {path}:", option, OPTIONS)
    return read(path, **options)


def read_spaces(files: Iterable[Any]) -> Iterator[tuple[str, Table]]:
    """Each file, perhaps with options in brackets, under a name that no other has."""
    sources = [split_options(str(file)) for file in files]
    for name, source in zip(_distinct_names([path for path, _ in sources]), sources, strict=True):
        yield name, read_with(*source)


def _distinct_names(sources: list[str]) -> list[str]:
    """Stems; where they clash, with the suffix, the folder or a number."""
    paths = [split_source(source)[0].absolute() for source in sources]
    stems = [file_name(source) for source in sources]
    names = []
    for i, stem in enumerate(stems):
        twins = [path for path, other in zip(paths, stems, strict=True) if other == stem]
        if len(twins) > 1 and len({path.suffix for path in twins}) == len(twins):
            stem += paths[i].suffix
        elif len({path.parent for path in twins}) > 1:
            stem = plain_name(f"{paths[i].parent.name}/{stem}")
        name, copy = stem, 1
        while name in names:
            name = f"{stem} ({(copy := copy + 1)})"
        names.append(name)
    return names


def _is_file(source: str) -> bool:
    try:
        return split_source(source)[0].exists()
    except OSError:  # too long to be a name
        return False
