"""Read numbers from files as people save them. What is ambiguous or broken is refused in one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from relalign.data.readers.arrays import FORMATS, read_array, read_array_labels
from relalign.data.readers.labels import read_text_labels
from relalign.data.readers.table import Table, plain_name, printable
from relalign.data.readers.text import read_text
from relalign.errors import InputError

__all__ = ["Table", "plain_name", "read"]

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
SUFFIXES = (*FORMATS, *TEXT_SUFFIXES)


def read(source: str) -> Table:
    """Read "path" or "path:key". Errors name the file, the place and the fix."""
    with _opened(source) as (path, key):
        return read_array(path, key) if path.suffix.lower() in FORMATS else read_text(path)


def read_labels(source: str, N: int) -> tuple[np.ndarray, str]:
    """One label for each of N rows, and an account of what was read."""
    with _opened(source) as (path, key):
        is_array = path.suffix.lower() in FORMATS
        labels, remark = (read_array_labels(path, key), "") if is_array else read_text_labels(path, N)
        if len(labels) != N:
            raise InputError(f"{len(labels)} labels for {N} rows; give one label for each row")
    return labels, f"{plain_name(path.name)}: {N} labels in {len(np.unique(labels))} groups{remark}"


def split_source(source: str) -> tuple[Path, str | None]:
    """The path and the key of "path:key". A colon within a path, as in C:\\data, is part of the path."""
    whole = Path(source).expanduser()
    if not whole.exists():
        for colon in (i for i, character in enumerate(source) if character == ":"):
            path = Path(source[:colon]).expanduser()
            if colon and (path.exists() or path.suffix.lower() in SUFFIXES):
                return path, source[colon + 1 :] or None
    return whole, None


def source_name(source: str) -> str:
    """The file's stem or the folder's name, plus the key, as plain text that also suits a file name."""
    path, key = split_source(source)
    stem = path.resolve().name if path.is_dir() else path.stem
    return plain_name(f"{stem}_{key}" if key else stem).replace("/", "_").replace("\\", "_")


@contextmanager
def _opened(source: str) -> Iterator[tuple[Path, str | None]]:
    """Check what can be checked from outside, and put the file's name before any error from within."""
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
        yield path, key
    except InputError as error:
        raise InputError(f"{printable(source)}: {error}") from None
    except OSError as error:
        raise InputError(f"{printable(source)}: {error.strerror}; check the path and its rights") from None
