"""`relalign run`: check the request, then execute the notebooks in order. They record their own provenance."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from relalign._runtime import pairs
from relalign._runtime.atomic import writing
from relalign._runtime.cli.execute import execute, execute_together
from relalign._runtime.cli.kernels import elsewhere
from relalign.errors import InputError
from relalign.study.results import KINDS, RUNS, SURVEY, SWEEP, Results, code_record

STAND_ALONE = {"01", "02", "08e", "09f", "11", "12", "13", "14", "14b", "14c", "14d"}  # these read nothing from 03


def run(
    profile: str | None, out: Path | None, paths: dict[str, Path], changes: dict, check: Callable | None = None
) -> Results:
    """Without notebook 03 among them, the notebooks go on with the settings that the folder was trained with."""
    results, trains = Results(out or Path("runs", profile or "quick")), "03" in paths
    results.root = results.root.absolute() if Path.cwd() == pairs.NOTEBOOKS else results.root  # see `Study`
    profile = profile or (None if trains else results.provenance().get("profile")) or "quick"
    check_folder(results, [f"notebooks/{path.name}" for path in paths.values()])
    notebooks = {number: pairs.read(path) for number, path in paths.items()}  # edits from now on do not count
    with frozen_definitions():
        reads = not trains and paths.keys() - STAND_ALONE
        said, settings, inherited = elsewhere(look_ahead, profile, results.root.absolute(), changes, trains)
        if check:
            check(profile, settings)
        print(said, end="\n" * bool(said), flush=True)
        if reads and not results.path(RUNS).exists():
            raise InputError(f"{results.root} holds no finished training; run notebook 03 first, or add it to --only")
        with locked(results.root):
            if reads:
                elsewhere(bring_up_to_date, profile, results.root.absolute(), changes)
            for number, notebook in notebooks.items():
                print(f"{paths[number].stem} ...", flush=True)
                given = inherited if number < "03" else changes  # these notebooks take nothing from the folder
                parameters = {"profile": profile, "out": str(results.root), "changes": given}
                seconds = execute_into(results, paths[number].name, notebook, parameters)
                with results.editing() as record:
                    entry = record["notebooks"].get(number, {"seconds": 0, "seeds": settings["seeds"]})
                    record["notebooks"][number] = entry | {"seconds": max(seconds, entry["seconds"])} | code_record()
                print(f"{paths[number].stem} took {seconds:.0f} s", flush=True)
    return results


def look_ahead(profile: str, out: Path, changes: dict, trains: bool) -> tuple[str, dict, dict]:
    """Refuse what would fail later. Gives what there is to say, the settings, and all changes to the profile."""
    from relalign._runtime.engine.workers import connect
    from relalign.study import Study

    s = (study := Study(profile, out, changes, fresh=trains)).settings
    with connect(s.device, 1, s.scheduler):
        return study.check() if trains else "", vars(s), study.changes


def bring_up_to_date(profile: str | None, out: Path, changes: dict) -> None:
    """Refuse a training of other settings, and score it again if the method is new."""
    from relalign.study import Study

    Study(profile, out, changes).table("runs")


def execute_into(results: Results, name: str, notebook: Any, parameters: dict) -> float:
    """Keep the executed notebook, also if a cell fails, and give its seconds."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            execute(notebook, copy := Path(scratch, name), parameters)
        finally:
            if copy.exists():
                with results.editing() as record:
                    results.write(record, f"notebooks/{name}", copy.read_bytes())
    return round(time.monotonic() - start, 1)


def check_folder(results: Results, files: list[str]) -> None:
    """Refuse, before any work, a folder in which a run would meet files that it did not make."""
    record = results.provenance()
    if results.path("notebooks").resolve() == pairs.NOTEBOOKS:
        raise InputError(f"{results.root} holds the notebooks' sources; choose another --out, such as runs/mine")
    if not record["files"] and not results.path("provenance.json").exists():
        files = [f"{kind}/{path.name}" for kind in KINDS for path in results.path(kind).glob("[!.]*")]
    results.check_own(record, files)


@contextmanager
def frozen_definitions() -> Iterator[None]:
    """Every notebook of one command gets the definition cells as they were when it started."""
    with tempfile.TemporaryDirectory() as scratch:
        (cells := Path(scratch, "cells.json")).write_text(json.dumps(pairs.definition_cells()))
        os.environ[pairs.FROZEN] = str(cells)
        try:
            yield
        finally:
            del os.environ[pairs.FROZEN]


def redraw(out: Path) -> Results:
    """Draw the figures of the study in `out` again, or if there is none, the published ones."""
    check_folder(results := Results(out), [])
    os.environ["MPLBACKEND"] = "agg"  # these notebooks are not kept, so they need no pictures of their own
    files, paths = results.provenance()["files"], pairs.find()
    if SWEEP in files:
        elsewhere(bring_up_to_date, None, out.absolute(), {})
    if SWEEP in files or SURVEY in files:
        paths = {n: path for n, path in paths.items() if n == "07" and SWEEP in files or n in map(pairs.maker, files)}
    with locked(out), tempfile.TemporaryDirectory() as scratch:
        cut = {Path(scratch, path.name): figure_cells(path) for path in paths.values()}
        execute_together({path: notebook for path, notebook in cut.items() if notebook.cells}, {"out": str(out)})
    return results


def figure_cells(path: Path) -> Any:
    """A notebook cut down to the cells tagged "figure" and those that prepare them; empty if it has no figure."""
    notebook = pairs.read(path)
    tags = [set(cell.metadata.get("tags", ())) for cell in notebook.cells]
    wanted = {"parameters", "setup", "figure"} if any("figure" in own for own in tags) else set()
    notebook.cells = [cell for cell, own in zip(notebook.cells, tags, strict=True) if own & wanted]
    return notebook


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One command at a time in a folder. The system releases the lock of a killed command."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            print(f"another command is using {folder}; waiting for it to end", file=sys.stderr, flush=True)
            lock.acquire()
    try:
        for leftover in (path for kind in (*KINDS, "store") for path in folder.glob(f"{kind}/.{'?' * 32}.partial")):
            with suppress(FileNotFoundError):
                if time.time() - leftover.stat().st_mtime > 60:  # a younger one may belong to JupyterLab
                    leftover.unlink()
        yield
    finally:
        lock.release()
