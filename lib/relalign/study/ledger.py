"""One notebook's reads and writes: nothing out of date is read, and all that is written says what it came from."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from relalign._runtime import pairs
from relalign._runtime.fingerprint import fingerprint
from relalign.errors import InputError
from relalign.study import define
from relalign.study.provenance import scoring_changes, training_changes
from relalign.study.results import RUNS, SURVEY, SWEEP, Results, code_record, dependents, of_training, remake, sha256

AGAIN = "run this notebook again from its first cell"
SAVED = f"a definition cell was saved after this notebook had started; {AGAIN}"


@dataclass
class Ledger:
    results: Results
    basis: Callable[[], dict]  # a function, since a live cell can change a definition at any time
    seen: dict[str, str | None] = field(default_factory=dict)  # the hash of each file that was read or written
    waited: float = 0.0  # seconds that workers have trained since the last write
    clock: float = field(default_factory=time.process_time)
    remarked: bool = False

    def stale_scores(self, file: str) -> bool:
        """Whether a file lacks only the present method. If it is of another training, it is refused."""
        record, now = self.results.provenance(), self.basis()
        if file not in record["files"]:
            return False
        made = record["bases"][record["files"][file]["basis"]]
        training, scoring = training_changes(made, now), scoring_changes(made, now)
        if (training or scoring) and _missed_a_cell():
            raise InputError(SAVED)
        if training:
            fix = "run notebook 03 again, then those after it" if SWEEP in record["files"] else remake(file)
            raise InputError(f"{self.results.path(file)} was made with {' and '.join(training[:3])}; {fix}")
        if made.get("library", now["library"]) != now["library"] and not self.remarked:
            self.remarked = True
            note = f"lib has changed since these runs were trained, at commit {str(record.get('commit'))[:7]}"
            trainer = "03" if SWEEP in record["files"] else pairs.maker(file)
            print(f"{note}; they are shown as they were, until notebook {trainer} runs again", file=sys.stderr)
        return bool(scoring)

    def read(self, file: str) -> bytes:
        if self.stale_scores(file):
            raise InputError(f"{self.results.path(file)} was made with another method; {remake(file)} again")
        record = self.results.provenance()
        content = self.results.read(file, record)
        self.seen[file] = record["files"][file]["sha256"]
        return content

    def write(self, file: str, content: bytes, study: Callable[[], dict], whole: bool = False) -> None:
        """`study` describes the folder if this file starts a training, or is its first."""
        now = self.basis()
        with self.results.editing() as record:
            self.results.check_own(record, [file])
            files, later = record["files"], dependents(record, file) | {file}
            inputs = [] if file == SWEEP else [name for name in self.seen if name not in later]
            self.check_inputs(record, inputs)
            if file == SWEEP:
                self._start_training(record, content, now)
            if file == SWEEP or "profile" not in record or file == SURVEY and SWEEP not in files:
                record |= study()
            trained = {"seeds": record["parameters"].get("seeds")} if SWEEP in inputs or RUNS in inputs else {}
            entry = enter(record, now | trained) | {"inputs": inputs} | ({"whole": True} if whole else {})
            if number := pairs.maker(file):
                seconds = record["notebooks"].get(number, {}).get("seconds", 0) + self._lap()
                record["notebooks"][number] = {"seconds": round(seconds, 1), "seeds": now["seeds"]} | code_record()
            self.results.write(record, file, content, **entry)
        self.seen = {name: sha for name, sha in self.seen.items() if name in files}
        if of_training(file) or file in self.seen:  # these files hold together; others count only once they are read
            self.seen[file] = sha256(content)

    def check_figure(self) -> None:
        self.check_inputs(self.results.provenance(), list(self.seen))
        if _missed_a_cell():
            raise InputError(SAVED)

    def check_inputs(self, record: dict, inputs: list[str]) -> None:
        """What is in this notebook's memory may have been overtaken by another notebook, or by a live edit."""
        files, now = record["files"], self.basis()
        for name in inputs:
            if name not in files or files[name]["sha256"] != self.seen[name] or _differs(record, name, now):
                raise InputError(f"{name} or its definitions have changed since it was read here; {AGAIN}")

    def _start_training(self, record: dict, sweep: bytes, now: dict) -> None:
        """Move aside all that belongs to another study, while the record still describes that one."""
        files, bases = record["files"], record["bases"]
        others = {name for name, entry in files.items() if "basis" in entry and _differs(record, name, now)}
        retrained = SWEEP in files and training_changes(bases[files[SWEEP]["basis"]], now)
        if SWEEP in files and files[SWEEP]["sha256"] != sha256(sweep):
            others |= {SWEEP} | dependents(record, SWEEP)
        self.results.set_aside(record, others)
        if others:
            print(f"The earlier results are now in {self.results.archive}", file=sys.stderr)
            last = "02" if retrained else "03"  # the time of runs that are reused still counts
            record["notebooks"] = {number: entry for number, entry in record["notebooks"].items() if number <= last}
        record.pop("parts", None)  # of a merged study
        self.seen.clear()

    def _lap(self) -> float:
        """Working time since the last write. Unlike the clock's, it leaves out the time that a notebook stood idle."""
        seconds, self.clock, self.waited = time.process_time() - self.clock + self.waited, time.process_time(), 0
        return seconds


def enter(record: dict, basis: dict) -> dict:
    """Add a basis to a record, and give what a file's entry says of it."""
    record["bases"][name := fingerprint(basis, through_lib=False)] = basis
    return {"basis": name, "commit": code_record()["commit"]}


def _differs(record: dict, file: str, now: dict) -> bool:
    made = record["bases"][record["files"][file]["basis"]]
    return bool(training_changes(made, now) or scoring_changes(made, now))


def _missed_a_cell() -> bool:
    """Whether a definition cell was saved since this notebook started, in a form that it has not run."""
    known = define.current.saved, define.current.sources
    return any(
        text.strip() not in (k.get(name, "").strip() for k in known) for name, text in pairs.definition_cells().items()
    )
