"""Writes that either happen in full or leave the old file as it was."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from relalign.errors import ResourceError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the place and the fix when the disk refuses."""
    try:
        yield
    except ResourceError:
        raise
    except OSError as error:
        fix = "make room or get the right to write there, then run again"
        raise ResourceError(error.errno, f"{error.strerror}: cannot write {path}; {fix}") from error


def write_atomic(path: Path, content: bytes) -> None:
    """Write beside `path`, flush to disk, then rename over it."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
