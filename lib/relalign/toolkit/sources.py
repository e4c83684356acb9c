"""From text to data.

A *source* is the text by which a user names data on the command line or in notebook 01: "lorenz",
"lorenz(rho=20, T=1000)", "dysts:Chen", or the path of a recording, such as "day1.csv(time='Zeit')".
"""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from relalign.errors import InputError, check_choice
from relalign.systems import Dataset
from relalign.systems.registry import SYSTEMS, load_system
from relalign.toolkit.readers import Table, files, plain_name, read, split_source
from relalign.toolkit.readers.request import OPTIONS
from relalign.toolkit.recordings import load_recording

# Loading


def load_source(source: str, L: int, H: int, **defaults: object) -> Dataset:
    """Load the system or the recording that a source names.

    Args:
        source: a name or a path, perhaps with options in brackets.
        L: the length of a window, which decides how a recording is split.
        H: the length of the horizon, likewise.
        **defaults: options of `load_system` or of `read`. Those in the text overrule them.

    Returns:
        The data set, under the name that `source_name` gives.

    Example:
        >>> data = load_source("hopf(T=40)", L=8, H=4, n=2, T=500)
        >>> data.name, data.train.shape
        ('hopf(T=40)', torch.Size([2, 40, 2]))
    """
    name, written_options = split_options(source)
    check_system_name(name)
    options: dict = defaults | written_options
    if is_system(name):
        data = load_system(name, **options)
        if os.path.exists(name):
            data = replace(data, note=f"{name} is the system of that name; for the file or folder, write ./{name}")
    else:
        data = load_recording(read_with(name, options), L, H)
    return replace(data, name=source_name(source))


def read_with(path: str, options: dict) -> Table:
    """Read a file as `read` does, but refuse a misspelt option with the list of the real ones.

    Args:
        path: a file, "file:key" or a folder.
        options: keyword arguments of `read`.

    Returns:
        What `read` returns.

    Example:
        >>> read_with("day1.csv", {"colums": ["x"]})  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        relalign.errors.InputError: unknown option of day1.csv: 'colums'; choose from columns, ignore, ...
    """
    for option in options:
        check_choice(f"option of {path}:", option, OPTIONS)
    return read(path, **options)


def read_spaces(paths: Iterable[str | os.PathLike]) -> Iterator[tuple[str, Table]]:
    """Read files of latents, one at a time, and give each a name that no other has.

    Args:
        paths: files, each perhaps with options of `read` in brackets.

    Yields:
        The name and the contents of each file.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = Path(folder, "gru.csv")
        ...     _ = file.write_text("0.5,1.25\\n2.5,0.75\\n1.5,3.5")
        ...     [name for name, table in read_spaces([file, file])]
        ['gru', 'gru (2)']
    """
    sources = [split_options(str(path)) for path in paths]
    names = _distinct_names([path for path, _ in sources])
    for name, (path, options) in zip(names, sources, strict=True):
        yield name, read_with(path, options)


# Names


def is_system(name: str) -> bool:
    """Tell the name of a system from the path of a recording.

    Args:
        name: a source without its options.

    Returns:
        Whether it is a built-in or an added system, or begins with "dysts:".

    Example:
        >>> is_system("lorenz"), is_system("dysts:Chen"), is_system("lorenz.csv")
        (True, True, False)
    """
    return name in SYSTEMS or name.startswith("dysts:")


def check_system_name(name: str) -> None:
    """Refuse a bare word that names neither a system nor a file, since it is probably a misspelt system.

    Anything that looks like a path passes, even if it does not exist: reading it will say what is wrong.

    Args:
        name: a source without its options.

    Raises:
        InputError: with the names of the systems.

    Example:
        >>> check_system_name("recordings/day1.csv")
        >>> check_system_name("lorentz")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        relalign.errors.InputError: unknown system 'lorentz'; choose from lorenz, ...
    """
    may_be_path = not name.isidentifier() or os.path.exists(name)
    if not is_system(name) and not may_be_path:
        check_choice("system", name, [*SYSTEMS, "dysts:NAME", "or the path of a recording"])


def source_name(source: str) -> str:
    """The name under which a source appears in tables and figures.

    Args:
        source: a name or a path, perhaps with options in brackets.

    Returns:
        The system's name or the file's stem, followed by any options. A recording never takes the name of a system.

    Example:
        >>> source_name("lorenz(beta=8/3)"), source_name("data/eeg.csv"), source_name("data/hopf.csv")
        ('lorenz(beta=2.66667)', 'eeg', 'hopf_recording')
    """
    name, options = split_options(source)
    if not is_system(name):
        name = files.source_name(name)
        if name in SYSTEMS:
            name += "_recording"
    if not options:
        return name

    assignments = []
    for option, value in options.items():
        value_text = f"{value:.6g}" if isinstance(value, float) else str(value)
        assignments.append(f"{option}={value_text}")
    return plain_name(f"{name}({', '.join(assignments)})")


def _distinct_names(sources: list[str]) -> list[str]:
    """The stem of each file. Where stems clash, the suffix tells them apart, or else the folder, or else a number."""
    paths = [split_source(source)[0].absolute() for source in sources]
    stems = [files.source_name(source) for source in sources]
    paths_by_stem: dict[str, list[Path]] = {}
    for path, stem in zip(paths, stems, strict=True):
        paths_by_stem.setdefault(stem, []).append(path)

    names: list[str] = []
    for path, stem in zip(paths, stems, strict=True):
        namesakes = paths_by_stem[stem]
        suffixes = {namesake.suffix for namesake in namesakes}
        folders = {namesake.parent for namesake in namesakes}
        if len(namesakes) > 1 and len(suffixes) == len(namesakes):
            name = stem + path.suffix
        elif len(folders) > 1:
            name = plain_name(f"{path.parent.name}/{stem}")
        else:
            name = stem
        names.append(_numbered_if_taken(name, names))
    return names


def _numbered_if_taken(name: str, taken: list[str]) -> str:
    """The first of "name", "name (2)", "name (3)" and so on that is not taken."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name} ({number})"
    return candidate


# Taking the text apart


def split_list(text: str) -> list[str]:
    """Split a list of sources at its commas, except those inside brackets or inside the name of an existing file.

    Args:
        text: sources, separated by commas.

    Returns:
        The sources, without the spaces around them.

    Example:
        >>> split_list("lorenz(rho=20, n=2), hopf")
        ['lorenz(rho=20, n=2)', 'hopf']
    """
    pieces = re.split(r",(?![^()]*\))", text)  # a comma is inside brackets if the next bracket is a closing one
    sources = []
    while pieces:
        # Take the most pieces that together name a file, or else one piece.
        taken = len(pieces)
        while taken > 1 and not _exists(",".join(pieces[:taken]).strip()):
            taken -= 1
        sources.append(",".join(pieces[:taken]).strip())
        pieces = pieces[taken:]
    return sources


def split_options(source: str) -> tuple[str, dict]:
    """Separate a source's name from the options in brackets after it. The text is parsed, and never run.

    Args:
        source: a name or a path. The value of an option is a Python literal, or a fraction such as 8/3.

    Returns:
        The name, and the options. Brackets that belong to the name of a file stay in the name.

    Example:
        >>> split_options("lorenz(rho=20, dt=1/50)")
        ('lorenz', {'rho': 20, 'dt': 0.02})
        >>> split_options("day 1 (copy).csv")
        ('day 1 (copy).csv', {})
    """
    if not _has_options(source):
        return source, {}

    # A system's options start at the first bracket. A path may hold brackets itself, so its options start at the last.
    starts_like_a_system = re.match(r"[\w:]+\s*\(", source)
    bracket = source.index("(") if starts_like_a_system else source.rindex("(")
    try:
        options = _parse_options(source[bracket:])
    except (SyntaxError, ValueError, TypeError, ZeroDivisionError):
        raise InputError(f"the options of {source!r} cannot be read; write them as in lorenz(rho=20, T=1000)") from None
    return source[:bracket].strip(), options


def _has_options(source: str) -> bool:
    """Whether the source has brackets that are meant as options, and not as a part of a file's name."""
    if "(" not in source:
        return False
    if _exists(source):
        _, key = split_source(source)
        return key is not None and "=" in key  # in "file.npz:key(raw=True)", the options pass for a part of the key
    # "lorenz(20)" has no "=", but it has no file's suffix either, so it is a mistaken attempt at options.
    looks_like_a_call = re.match(r"[\w:]+\s*\([^.]*$", source) is not None
    return "=" in source or looks_like_a_call


def _parse_options(brackets: str) -> dict:
    """Read "(a=1, b='x')" as Python reads the keyword arguments of a call."""
    call = ast.parse(f"f{brackets}", mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise ValueError("something follows the closing bracket")
    if call.args:
        raise ValueError("a value has no name")
    return {str(keyword.arg): _literal_or_fraction(keyword.value) for keyword in call.keywords}


def _literal_or_fraction(node: ast.expr) -> object:
    """The value of a Python literal, or of one literal divided by another."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        numerator = _literal_or_fraction(node.left)
        denominator = _literal_or_fraction(node.right)
        return numerator / denominator  # type: ignore[operator]  # the caller reports a TypeError
    return ast.literal_eval(node)


def _exists(source: str) -> bool:
    """Whether the text names an existing file or folder, perhaps followed by ":key"."""
    try:
        path, _ = split_source(source)
        return path.exists()
    except OSError:  # too long to be a name
        return False
