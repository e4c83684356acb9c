"""Putting a site into its folder. A file there is replaced or deleted only if it is just as a report wrote it."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from relalign._runtime.atomic import write_atomic, writing
from relalign._runtime.results.folder import checksum
from relalign.errors import InputError

LIST = ".written.json"  # pairs of a path and a checksum

Written = set[tuple[str, str]]


def place(html: Path, destination: Path) -> None:
    """Copy a site over the earlier one, and delete what only that one had. After an interruption, repeat it."""
    contents = {path: (html / path).read_bytes() for path in _paths_in(html)}
    check_place(destination, contents)
    earlier = _read_list(destination)
    current = {(path, checksum(content)) for path, content in contents.items()}

    _write_list(destination, earlier | current)  # for now, each file may be of either site
    for path, content in contents.items():
        write_atomic(destination / path, content)
    for path in _paths_in(destination):
        if path not in contents and _was_written(destination, path, earlier):
            with writing(destination / path):
                (destination / path).unlink()
    _write_list(destination, current)


def check_place(destination: Path, paths: Iterable[str] = ("index.html",)) -> None:
    """Refuse a folder in which one of these paths is taken by something that no report wrote."""
    earlier = _read_list(destination)
    for path in paths:
        file = destination / path
        folders = [destination / folder for folder in Path(path).parents]
        in_the_way = [folder for folder in folders if os.path.lexists(folder) and not folder.is_dir()]
        if os.path.lexists(file) and not _was_written(destination, path, earlier):
            in_the_way.append(file)
        if in_the_way:
            raise InputError(f"{in_the_way[0]} was not made by --report, or was edited since; move it away")


def _paths_in(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def _was_written(destination: Path, path: str, written: Written) -> bool:
    file = destination / path
    return file.is_file() and not file.is_symlink() and (path, checksum(file.read_bytes())) in written


def _read_list(destination: Path) -> Written:
    file = destination / LIST
    if not file.exists():
        return set()
    with suppress(ValueError, TypeError):
        return {(path, file_checksum) for path, file_checksum in json.loads(file.read_bytes())}
    raise InputError(f"{file} is damaged, so the files of the last report are unknown; move {destination} away")


def _write_list(destination: Path, written: Written) -> None:
    write_atomic(destination / LIST, json.dumps(sorted(written), indent=0).encode())
