"""One way in for files, DataFrames and arrays. What is ambiguous or broken is refused in one line."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from relalign.errors import InputError
from relalign.toolkit.readers import formats, rows, text
from relalign.toolkit.readers.cells import to_labels
from relalign.toolkit.readers.frames import Choice, to_table
from relalign.toolkit.readers.table import Table, check_size, count, listing, plain_name, printable

__all__ = ["Table", "plain_name", "read"]

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
SUFFIXES = (*formats.FORMATS, *TEXT_SUFFIXES)
OPTIONS = ("columns", "time", "trial", "axes", "difference", "raw")
AXES = {"trial": 0, "time": 1, "row": 1, "sample": 1, "channel": 2}


def read(
    source: Any,
    *,
    columns: Any = None,
    time: Any = None,
    trial: Any = None,
    axes: str | None = None,
    difference: bool = False,
    raw: bool = False,
) -> Table:
    """Read a path, "path:key", a folder of trials, a DataFrame or an array, as a space or as a system.

    Columns that hold times, trial labels or a counter are recognised, and set aside from the channels. Print the result
    to see what was guessed. The options overrule the guesses.

    Args:
        source: a file, "file:key" for one of several arrays in it, a folder with a file for each trial, a DataFrame,
            an array or a tensor.
        columns: the channels, by name or by position from 0.
        time: the column that holds the times, or False for none.
        trial: the column that holds the trial labels, or False for none.
        axes: those of an array, such as "channel,time" or "time,trial,channel". Several "channel" axes are flattened.
        difference: take each row less the one before it in its trial, which removes a trend.
        raw: take numbers as they are, without looking for counters, padding or marks of missing values.

    Returns:
        A `Table`, which `compare` takes as a space and `train` as a recording. Its `values` are (N, k) finite numbers.

    Raises:
        InputError: if the data are ambiguous or broken. The message says where, and which option settles it.

    Example:
        >>> frame = pd.DataFrame({"time": [0.0, 0.5, 1.0], "x": [1.5, 0.25, 2.0], "y": [3.5, 1.0, 4.25]})
        >>> table = read(frame)
        >>> table.channels, table.time.tolist()
        (('x', 'y'), [0.0, 0.5, 1.0])
        >>> read(frame, columns=["y"], difference=True).values.tolist()
        [[-2.5], [3.25]]
    """
    choice = Choice(columns, time, trial, bool(raw))
    if not isinstance(source, str | os.PathLike):
        table = _from_memory(source, "data", choice, axes, first=0)
    elif split_source(source := os.fspath(source))[0].is_dir():
        table = _from_folder(*split_source(source), choice, axes)
    else:
        table = _from_file(source, choice, axes)
    return rows.differenced(table) if difference else table


def _from_file(source: str, choice: Choice, axes: str | None) -> Table:
    with _opened(source) as (content, name, said):
        if not isinstance(content, bytes):
            return _from_memory(content, name, choice, axes, first=1).saying(*said)
        sheet = split_source(source)[0].suffix.lower() in formats.FORMATS
        frame, separator, remarks = text.read_frame(content, "\t" * sheet)
        header = isinstance(frame.columns[0], str)
        base = Table(np.empty(0), frame.index.to_numpy(), "row" if sheet else "line", name, raw=choice.raw)
        return _from_frame(frame, base, choice, axes, header, separator).saying(*remarks, *said)


def _from_frame(frame: pd.DataFrame, base: Table, choice: Choice, axes: str | None, *form: Any) -> Table:
    turned = axes is not None and _roles_of(axes, 2) == [2, 1]
    table = to_table(frame, base, Choice(choice.columns, False, False, True) if turned else choice, *form)
    rows.check_values(table.saying(raw=True) if turned else table)
    if turned:
        return _from_memory(table.values, base.name, Choice(raw=choice.raw), axes, first=1).saying(*table.said)
    return table.saying(oriented=base.oriented or axes is not None)


def _from_memory(x: Any, name: str, choice: Choice, axes: str | None, first: int) -> Table:
    """`first` is the number of the first row in a message: 0 in Python, and 1 in a file."""
    if isinstance(x, Table):
        if axes or any(value is not None for value in (choice.columns, choice.time, choice.trial)):
            raise InputError("this has been read already; give the options to the first ra.read")
        return x
    if isinstance(x, np.ndarray) and x.dtype.names:
        x = pd.DataFrame(x.ravel())
    if isinstance(x, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(x)
        if frame.empty:
            raise InputError(f"the table has shape {frame.shape}; give a row for each sample")
        if header := not frame.columns.equals(pd.RangeIndex(frame.shape[1])) or not _is_default(frame.index):
            levels = [own or "" for own in frame.index.names]
            frame = frame if _is_default(frame.index) else frame.reset_index(names=levels, allow_duplicates=True)
        base = Table(np.empty(0), np.arange(len(frame)) + first, name=name, ids_from="default", raw=choice.raw)
        return _from_frame(frame, base, choice, axes, header)

    x = _as_array(x)
    said, original = [], x.shape
    if axes is not None:
        kinds = _roles_of(axes, x.ndim)
        sizes = [math.prod(n for n, own in zip(x.shape, kinds, strict=True) if own == kind) for kind in range(3)]
        x = x.transpose(np.argsort(kinds, kind="stable")).reshape(sizes[0 not in kinds :])
    elif x.ndim > 3 or x.ndim == 3 and x.shape[1] == 1:
        x, said = x.reshape(len(x), -1), [f"an array of shape {original} is taken as {len(x):,} rows; see axes="]
    shape, values = x.shape[:2] * (x.ndim == 3), x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1)
    trial = np.arange(shape[0]).repeat(shape[1]) + first if shape and choice.trial is not False else None
    base = Table(values, np.arange(len(values)) + first, "row", name, shape, trial=trial, raw=choice.raw)
    base = base.saying(*said, oriented=axes is not None)
    return _from_frame(pd.DataFrame(values, copy=False), base, choice, None, False)


def _is_default(index: pd.Index) -> bool:
    return index.names == [None] and index.equals(pd.RangeIndex(len(index)))


def _as_array(x: Any) -> np.ndarray:
    if hasattr(x, "to_dense") or hasattr(x, "toarray"):  # a tensor, or one of SciPy's sparse matrices
        check_size(math.prod(x.shape))
        x = x.toarray() if hasattr(x, "toarray") else formats.from_torch(x)
    try:
        x = x.astype(float).filled(np.nan) if np.ma.is_masked(x) else np.asarray(x)
    except (ValueError, RuntimeError):
        raise InputError("it is not one table; stack its rows, and give a DataFrame a column 'trial'") from None
    if x.dtype.kind not in "biuf":
        raise InputError(f"it holds {x.dtype.name} values; give real numbers")
    if not x.ndim or not x.size:
        raise InputError(f"it has shape {x.shape}; give (rows, channels)")
    return x.astype(np.float32 if x.dtype.itemsize <= (4 if x.dtype.kind == "f" else 2) else np.float64, copy=False)


def _roles_of(axes: Any, ndim: int) -> list[int]:
    names = re.findall(r"[^\s,]+", axes if isinstance(axes, str) else ",".join(map(str, axes)))
    kinds = [AXES.get(name.lower().removesuffix("s"), -1) for name in names]
    if -1 in kinds or kinds.count(1) != 1 or len(kinds) != ndim:
        raise InputError(f"axes is {axes!r}; name each of the {ndim} axes trial, time or channel, with time once")
    return kinds


def _from_folder(folder: Path, key: str | None, choice: Choice, axes: str | None) -> Table:
    def natural(path: Path) -> list:  # trial2 comes before trial10
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.name.casefold()))]

    def channels(table: Table) -> str:
        return count(table.values.shape[1], "channel") + (f" ({listing(table.channels)})" if table.channels else "")

    try:
        visible = sorted(sorted(p for p in folder.iterdir() if not p.name.startswith((".", "~$"))), key=natural)
    except OSError as error:
        raise InputError(f"{printable(str(folder))}: {error.strerror}; check the folder's rights") from None
    if not (files := [p for p in visible if p.suffix.lower() in SUFFIXES and not p.is_dir()]):
        raise InputError(f"{printable(str(folder))}: no trials; put in files of type {', '.join(SUFFIXES)}")
    tables = [_from_file(f"{p}:{key}" if key else str(p), choice, axes) for p in files]
    model, parts = next((table for table in tables if table.channels), tables[0]), []
    timed = next((table for table in tables if table.time is not None), model)
    for t in tables:
        names = [[name.casefold() for name in own.channels or model.channels or ()] for own in (t, model)]
        if t.values.shape[1] != model.values.shape[1] or names[0] != names[1]:
            problem = f"{t.name} has {channels(t)} but {model.name} has {channels(model)}"
            raise InputError(f"{printable(str(folder))}: {problem}; give every trial the same channels in one order")
        labels = (
            np.full(len(t.values), t.name) if t.trial is None else np.strings.add(f"{t.name}/", t.trial.astype(str))
        )
        untimed = None if timed.time is None else np.full(len(t.values), np.nan)
        parts.append(t.saying(trial=labels, time=untimed if t.time is None else t.time))
    said = [f"from {count(len(files), 'file')}", *list(dict.fromkeys(line for t in tables for line in t.said))[:8]]
    if skipped := [p.name for p in visible if p not in files]:
        said.append(f"skipped, as not of a type that is read: {listing(skipped)}")
    about = {"name": plain_name(folder.resolve().name), "channels": model.channels, "clock": timed.clock}
    return rows.joined(parts, **about, said=tuple(said))


def read_labels(source: str, N: int) -> tuple[np.ndarray, str]:
    """One label for each of N rows, and an account of what was read."""
    with _opened(source) as (content, name, _):
        if isinstance(content, bytes):
            column, remark = text.read_label_cells(content, N)
        elif (array := np.asarray(content).squeeze()).ndim == 1:
            column, remark = pd.Series(array, np.arange(len(array)) + 1), ""
        else:
            raise InputError(f"the array has shape {array.shape}; save one label for each row")
        labels, said = to_labels(column, "line" if isinstance(content, bytes) else "row")
        if len(labels) != N:
            raise InputError(f"{len(labels)} labels for {N} rows; give one label for each row")
    return labels, "; ".join([f"{name}: {N} labels in {len(np.unique(labels))} groups{remark}", *said])


def split_source(source: str) -> tuple[Path, str | None]:
    """The path and the key of "path:key". A colon within a path, as in C:\\data, is part of the path."""
    whole = Path(source).expanduser()
    if not os.path.exists(whole):  # unlike Path.exists, it does not fail on a long key
        for colon in (i for i, character in enumerate(source) if character == ":"):
            path = Path(source[:colon]).expanduser()
            if colon and (os.path.exists(path) or path.suffix.lower() in SUFFIXES):
                return path, source[colon + 1 :] or None
    return whole, None


def source_name(source: str) -> str:
    """The file's stem or the folder's name, plus the key, as plain text that also suits a file name."""
    path, key = split_source(source)
    stem = path.resolve().name if path.is_dir() else path.stem
    return plain_name(f"{stem}_{key}" if key else stem).replace("/", "_").replace("\\", "_")


@contextmanager
def _opened(source: str) -> Iterator[tuple[Any, str, list[str]]]:
    """A file's content, its name, and a remark on what else it holds. Errors from within get the name put first."""
    try:
        path, key = split_source(source)
        if not path.exists():
            raise InputError("no such file; check the path")
        if path.is_dir():
            raise InputError("this is a folder; name a file")
        if path.suffix.lower() not in SUFFIXES:
            raise InputError(f"this kind of file is not read; save it as one of {', '.join(SUFFIXES)}")
        if key and path.suffix.lower() in TEXT_SUFFIXES:
            raise InputError(f"a text file holds one table; leave out {':' + key!r}")
        if not path.stat().st_size:
            raise InputError("the file is empty; save it again")
        if path.suffix.lower() in TEXT_SUFFIXES:
            if (size := path.stat().st_size) > text.MAX_BYTES:
                raise InputError(f"{size:,} bytes of text exceed the limit of {text.MAX_BYTES:,}; save it as .npy")
            yield path.read_bytes(), plain_name(path.name), []
        else:
            content, chosen, others = formats.load(path, key)
            said = [f"also holds: {listing(others)}"] * bool(others and not key)
            yield content, plain_name(f"{path.name}:{chosen}" if chosen else path.name), said
    except InputError as error:
        raise InputError(f"{printable(source)}: {error}") from None
    except OSError as error:
        raise InputError(f"{printable(source)}: {error.strerror}; check the path and its rights") from None
