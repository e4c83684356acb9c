"""A results folder: its tables, latents and figures, and provenance.json, which lists what each was made from.

A file has a name such as "tables/runs.csv". Files that the list does not hold are never written or moved.
"""

import hashlib
import io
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

from relalign import pairs
from relalign.atomic import write_atomic, writing
from relalign.errors import InputError
from relalign.study import format1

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
    return table.to_csv(index=False, float_format="%.6g", lineterminator="\n").encode()


def parse_table(content: bytes) -> pd.DataFrame:
    return pd.read_csv(io.BytesIO(content), dtype=TEXT, keep_default_na=False, na_values=[""])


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

    def path(self, file: str) -> Path:
        if self.published:
            return self.root / ("" if file.startswith("figures/") else "data") / Path(file).name
        return self.root / file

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
        for file in files:
            if file not in record["files"] and self.path(file).exists():
                raise InputError(f"{self.path(file)} was not made by a run; move it away or choose another --out")

    def set_aside(self, record: dict, files: set[str]) -> None:
        """Move files to a folder of their own in outdated/, which can be read like any other study."""
        if present := sorted(file for file in files if self.path(file).exists()):
            if self.archive is None or any((self.archive / file).exists() for file in present):
                self.archive = next(f for n in count(1) if not (f := self.root / "outdated" / str(n)).exists())
            kept = Results(self.archive).provenance()
            moved = {file: record["files"][file] for file in present}
            both = {"files": kept["files"] | moved, "bases": kept["bases"] | record["bases"]}
            Results(self.archive).save_provenance(record | kept | {"notebooks": record["notebooks"]} | both)
            for file in present:
                with writing(self.archive):
                    (self.archive / file).parent.mkdir(exist_ok=True)
                    self.path(file).replace(self.archive / file)
        for file in files:
            del record["files"][file]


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
