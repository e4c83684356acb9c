"""A results folder: its tables, latents and figures, and provenance.json, which lists what each was made from.

A file has a name such as "tables/runs.csv", and `Results.path` says where it lies on disk. Files that the list does
not hold are never written or moved.
"""

import hashlib
import json
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from itertools import count
from pathlib import Path
from urllib.parse import quote

import pandas as pd
from filelock import FileLock

from relalign._runtime import pairs
from relalign._runtime.atomic import write_atomic, writing
from relalign.errors import InputError
from relalign.study import format1
from relalign.study.file_names import path_in
from relalign.toolkit import safe_csv

FORMAT = 2
KINDS = ("tables", "latents", "figures", "notebooks")
SWEEP, RUNS = "tables/sweep.csv", "tables/runs.csv"  # the first and the last file of a training
SURVEY = "tables/survey.csv"  # notebook 14's training, which needs no other
TEXT = dict.fromkeys(
    ("system", "model", "a", "b", "profile", "run", "version"), str
)  # a recording may be called "007" or "NA"


def table_file(name: str) -> str:
    return f"tables/{name}.csv"


def latents_file(system: str) -> str:
    return f"latents/{quote(system, safe='')}.npz"


def of_training(file: str) -> bool:
    return file in (SWEEP, RUNS, table_file("history")) or file.startswith("latents/")


def table_bytes(table: pd.DataFrame) -> bytes:
    return safe_csv.to_csv(table, float_format="%.6g")


def parse_table(content: bytes) -> pd.DataFrame:
    return safe_csv.from_csv(content, dtype=TEXT, keep_default_na=False, na_values=[""])


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def remake(file: str) -> str:
    return f"run notebook {number}" if (number := pairs.maker(file)) else "run the notebook that saves it"


@dataclass
class Results:
    """The output folder of a run, or the published copy, which keeps all its data in figures/data."""

    root: Path
    published: bool = False
    archive: Path | None = None  # where this object last put outdated files

    def folder(self, kind: str) -> Path:
        """Where the files of a kind lie, such as "tables"."""
        if self.published:
            return self.root if kind == "figures" else self.root / "data"
        return self.root / kind

    def path(self, file: str) -> Path:
        """Where a file lies. Its name on disk is another if a disk could not hold the given one."""
        kind, _, name = file.rpartition("/")
        if not kind:  # provenance.json, or the folder of a kind
            return self.folder("") / name
        return path_in(self.folder(kind), name)

    def provenance(self) -> dict:
        """How the results were made, in today's format. A new folder has no files and no profile."""
        path = self.path("provenance.json")
        try:
            record: dict = json.loads(path.read_bytes()) if path.exists() else {"format": 1}
            version = int(record["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a relalign record; move it away or choose another --out") from error
        if version > FORMAT:
            raise InputError(f"{path} has format {version}; upgrade relalign or choose another --out")
        record = {"notebooks": {}, "bases": {}, "files": {}} | record
        if any(Path(file).parent.name not in KINDS or len(Path(file).parts) != 2 for file in record["files"]):
            raise InputError(f"{path} lists files outside its folder; move it away or choose another --out")
        return record if version == FORMAT else format1.migrate(record, self)

    @contextmanager
    def editing(self) -> Iterator[dict]:
        """The record, to be changed and then saved, by one process at a time."""
        with writing(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            (lock := FileLock(self.root / ".provenance.lock")).acquire()
        try:
            yield (record := self.provenance())
            self.save_provenance(record)
        finally:
            lock.release()

    def save_provenance(self, record: dict) -> None:
        used = {entry.get("basis") for entry in record["files"].values()}
        record |= {
            "format": FORMAT,
            "notebooks": dict(sorted(record["notebooks"].items())),
            "wall_seconds": round(sum(entry["seconds"] for entry in record["notebooks"].values())),
        }
        last = {"bases": {k: v for k, v in record["bases"].items() if k in used}, "files": record["files"]}
        text = json.dumps({k: v for k, v in record.items() if k not in last} | last, indent=2) + "\n"
        write_atomic(self.path("provenance.json"), text.encode())

    def read(self, file: str, record: dict | None = None) -> bytes:
        """The content of a file, if it is the one that the record lists."""
        path, entry = self.path(file), (record or self.provenance())["files"].get(file)
        if not path.is_file() or not entry and not self.published:
            raise InputError(f"{self.root} has no current {file}; {remake(file)} first")
        content = path.read_bytes()
        if not self.published and entry["sha256"] not in (None, sha256(content)):
            raise InputError(f"{path} is not the file that its notebook wrote; {remake(file)} again")
        return content

    def table(self, name: str) -> pd.DataFrame:
        return parse_table(self.read(table_file(name)))

    def write(self, record: dict, file: str, content: bytes, **entry: object) -> None:
        """Call this while `editing`. Other numbers, what was made from them, and a user's edits are moved aside."""
        self.check_own(record, [file])
        path, old = self.path(file), record["files"].get(file)
        if old:
            present = sha256(path.read_bytes()) if path.exists() else None
            differs = old["sha256"] != sha256(content) and present != sha256(content)
            if differs and (file.startswith(("tables", "latents")) or present != old["sha256"]):
                self.set_aside(record, {file} | dependents(record, file))
        record["files"][file] = {"sha256": sha256(content)} | entry
        self.save_provenance(record)  # first, so that a write that is cut short leaves no file unlisted
        write_atomic(path, content)

    def check_own(self, record: dict, files: Iterable[str]) -> None:
        """Refuse to write these files if one would lie outside its folder, or replace a file that no run made."""
        for file in files:
            name = file.partition("/")[2]
            if Path(name).name != name:
                raise InputError(f"{name!r} cannot name a table or a figure, since it is a path; leave out the slash")
            if file not in record["files"] and self.path(file).exists():
                raise InputError(f"{self.path(file)} was not made by a run; move it away or choose another --out")

    def set_aside(self, record: dict, files: set[str]) -> None:
        """Move files to a folder of their own in outdated/, which can be read like any other study."""
        present = sorted(file for file in files if self.path(file).exists())
        if present:
            archive = self._archive_with_room_for(present)
            archived = archive.provenance()
            entries = {file: record["files"][file] for file in present}
            additions = {
                "notebooks": record["notebooks"],
                "files": archived["files"] | entries,
                "bases": archived["bases"] | record["bases"],
            }
            archive.save_provenance(record | archived | additions)
            for file in present:
                destination = archive.path(file)
                with writing(archive.root):
                    destination.parent.mkdir(exist_ok=True)
                    self.path(file).replace(destination)
        for file in files:
            del record["files"][file]

    def _archive_with_room_for(self, files: list[str]) -> "Results":
        """The folder in outdated/ that was used last, or a new one if that holds any of these files already."""
        if self.archive is None or any(Results(self.archive).path(file).exists() for file in files):
            numbered_folders = (self.root / "outdated" / str(number) for number in count(1))
            self.archive = next(folder for folder in numbered_folders if not folder.exists())
        return Results(self.archive)


def dependents(record: dict, file: str) -> set[str]:
    """The files that were made from this one, directly or not."""
    found, waiting = set[str](), {file}
    while waiting:
        waiting = {name for name, e in record["files"].items() if waiting & set(e.get("inputs", ()))} - found - {file}
        found |= waiting
    return found


def code_record() -> dict:
    return {"commit": _commit(), "finished": datetime.now(UTC).isoformat(timespec="seconds")}


@cache
def _commit() -> str | None:
    """The commit of a checkout, marked "-dirty" if it has uncommitted changes."""
    if pairs.CHECKOUT:
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(
                command, cwd=pairs.CHECKOUT, capture_output=True, text=True, check=True
            ).stdout.strip()
    return None


def published() -> Results:
    if pairs.CHECKOUT is None:
        raise InputError("the published results are in the git repository, not the package; use a clone")
    return Results(pairs.CHECKOUT / "figures", published=True)
