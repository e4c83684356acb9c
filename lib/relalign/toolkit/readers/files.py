"""Paths: the key within one, the name that it goes by, the files of a folder, and what a file holds."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from relalign.errors import InputError
from relalign.toolkit.readers import formats
from relalign.toolkit.readers.table import listing, plain_name, printable

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
SUFFIXES = (*formats.FORMATS, *TEXT_SUFFIXES)
MAX_TEXT_BYTES = 2_000_000_000


def split_source(source: str) -> tuple[Path, str | None]:
    """The path and the key of "path:key". A colon within a path, as in C:\\data, is part of the path.

    Example:
        >>> path, key = split_source("eeg.npz:left")
        >>> path.name, key
        ('eeg.npz', 'left')
    """
    whole = Path(source).expanduser()
    if os.path.exists(whole):  # unlike Path.exists, it does not fail on a long key
        return whole, None
    for colon in re.finditer("(?<=.):", source):
        path = Path(source[: colon.start()]).expanduser()
        if os.path.exists(path) or path.suffix.lower() in SUFFIXES:
            return path, source[colon.end() :] or None
    return whole, None


def source_name(source: str) -> str:
    """The file's stem or the folder's name, plus the key, as plain text that also suits a file name."""
    path, key = split_source(source)
    stem = path.resolve().name if path.is_dir() else path.stem
    return plain_name(f"{stem}_{key}" if key else stem).replace("/", "_").replace("\\", "_")


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Put the name of a file, or of a member of a list, before any refusal from within."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{printable(place)}: {error}") from None
    except OSError as error:
        raise InputError(f"{printable(place)}: {error.strerror}; check the path and its rights") from None


def load(source: str) -> tuple[object, str, list[str]]:
    """What a file holds, its name, and a remark on what else is in it. Text and sheets come as bytes."""
    path, key = split_source(source)
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError("no such file; check the path")
    if path.is_dir():
        raise InputError("this is a folder; name a file")
    if suffix not in SUFFIXES:
        raise InputError(f"this kind of file is not read; save it as one of {', '.join(SUFFIXES)}")
    size = path.stat().st_size
    if size == 0:
        raise InputError("the file is empty; save it again")

    if suffix in TEXT_SUFFIXES:
        if key:
            raise InputError(f"a text file holds one table; leave out {':' + key!r}")
        if size > MAX_TEXT_BYTES:
            raise InputError(f"{size:,} bytes of text exceed the limit of {MAX_TEXT_BYTES:,}; save it as .npy")
        return path.read_bytes(), plain_name(path.name), []
    content, chosen_key, other_keys = formats.load(path, key)
    name = plain_name(f"{path.name}:{chosen_key}" if chosen_key else path.name)
    return content, name, [f"also holds: {listing(other_keys)}"] if other_keys and not key else []


def files_of(folder: Path) -> tuple[list[Path], list[str]]:
    """The files that can be read, with trial2 before trial10, and the names of the others. Hidden ones are ignored."""

    def natural_order(path: Path) -> tuple[list, str]:
        pieces = re.split(r"(\d+)", path.name.casefold())  # text and numbers in turn
        return [int(piece) if piece.isdecimal() else piece for piece in pieces], path.name

    visible = sorted((path for path in folder.iterdir() if not path.name.startswith((".", "~$"))), key=natural_order)
    files = [path for path in visible if path.suffix.lower() in SUFFIXES and not path.is_dir()]
    if not files:
        raise InputError(f"no trials; put in files of type {', '.join(SUFFIXES)}")
    return files, [path.name for path in visible if path not in files]
