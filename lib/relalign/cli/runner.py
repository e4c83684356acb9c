"""`relalign run`: check the request, execute the notebooks in order, and record how the results were made."""

import dataclasses
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import filelock
import nbformat
import psutil
import torch

from relalign.cli.execute import execute, execute_together
from relalign.engine.workers import connect, count_devices
from relalign.errors import InputError, check_choice
from relalign.study.inputs import checked_data, load_plugins
from relalign.study.results import CHECKOUT, NOTEBOOKS, Results
from relalign.study.settings import MACHINE, Settings, resolve

LIBRARIES = ("relalign", "torch", "torchdiffeq", "numpy", "scipy", "pandas", "matplotlib", "distributed")
STAND_ALONE = ("01", "02", "11", "12", "13")  # notebooks that read nothing from 03
GRID = ("systems", "models", "seeds", "plugins")  # which runs there are, not how each is trained


def select_notebooks(only: str | None, everything: bool) -> list[Path]:
    found = {path.name[:2]: path for path in sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))}
    if only is None:
        return [path for number, path in found.items() if everything or number <= "07"]
    numbers = sorted({item.strip().partition("_")[0].zfill(2) for item in only.split(",")})
    for number in numbers:
        check_choice("notebook", number, found)
    return [found[number] for number in numbers]


def run(profile: str | None, out: Path | None, notebooks: list[Path], changes: dict) -> Results:
    """Without notebook 03 among them, the notebooks go on with the settings that the folder was trained with."""
    results, numbers = Results(out or Path("runs", profile or "quick")), [path.name[:2] for path in notebooks]
    trains, earlier = "03" in numbers, results.provenance()
    settings = resolve(profile or "quick", changes)
    if not trains and not set(numbers) <= set(STAND_ALONE):
        check_trained(results, profile, {name: getattr(settings, name) for name in changes})
    if earlier and not trains and profile in (None, earlier["profile"]):
        profile, changes = earlier["profile"], earlier["changes"] | changes
    profile = profile or "quick"
    settings = resolve(profile, changes)
    if not set(numbers) <= {"04", "05", "06", "07"}:  # those read results only
        check(settings)
    with locked(results.root):
        record, study = results.provenance(), describe_study(profile, changes, settings)
        if not record or trains and not shares_runs(record, study):
            record = study | {"notebooks": {}}
        if trains:
            results.save_provenance(record := record | study | {"training": True})
            began = results.path("", "provenance.json").stat().st_mtime  # the disk's clock may not be ours
        for path, number in zip(notebooks, numbers, strict=True):
            print(f"{path.stem} ...", flush=True)
            start, old_runs = time.monotonic(), results.runs_checksum()
            parameters = {"profile": profile, "out": str(results.root), "changes": changes}
            execute(nbformat.read(path, as_version=4), results.path("notebooks", path.name), parameters)
            seconds, done = time.monotonic() - start, record["notebooks"]
            before = done.get(number, {}).get("seconds", 0)  # that time made the runs which were now reused
            done[number] = {"seconds": round(before + seconds, 1), "seeds": settings.seeds} | describe_code()
            if number == "03":
                del record["training"]
                if old_runs not in (None, results.runs_checksum()):
                    results.set_aside(older_than=began)
                    done = {n: entry for n, entry in done.items() if n in numbers and n <= number}
            record |= describe_machine(settings) if number == "03" or "hardware" not in record else {}
            results.save_provenance(record := record | {"notebooks": done})
            print(f"{path.stem} took {seconds:.0f} s", flush=True)
    return results


def shares_runs(record: dict, study: dict) -> bool:
    """Whether the recorded study differs at most in its grid, so that its runs and their time carry over."""
    return all(record["parameters"].get(k) == v for k, v in study["parameters"].items() if k not in GRID)


def check_trained(results: Results, profile: str | None, changes: dict) -> None:
    """Later notebooks need a finished notebook 03, and cannot change how it trained."""
    record, advice = results.provenance(), "run notebook 03 first, or add it to --only"
    if results.runs_checksum() is None or "training" in record:
        raise InputError(f"{results.root} holds no finished training; {advice}")
    if "03" in record.get("notebooks", ()):
        trained = {"profile": record["profile"]} | record["parameters"]
        for name, value in (changes | {"profile": profile or record["profile"]}).items():
            if name not in (*MACHINE, *GRID) and value != trained[name]:
                raise InputError(f"{results.root} was trained with {name} {trained[name]}, not {value}; {advice}")


def check(settings: Settings) -> None:
    """Refuse what would fail later, and say what was read from recordings."""
    load_plugins(settings.plugins)
    for data in checked_data(settings).values():
        if data.note:
            print(data.note)
    with connect(settings.device, 1, settings.scheduler) as client:
        if client and not client.nthreads():
            print(f"{settings.scheduler} has no workers yet; training starts when the first one joins")


def redraw(out: Path) -> Results:
    """Draw every figure from the published tables."""
    os.environ["MPLBACKEND"] = "agg"  # these notebooks are not kept, so they need no pictures of their own
    with locked(out), tempfile.TemporaryDirectory() as scratch:
        cut = {Path(scratch, path.name): figure_cells(path) for path in select_notebooks(None, everything=True)}
        execute_together({path: notebook for path, notebook in cut.items() if notebook.cells}, {"out": str(out)})
    return Results(out)


def figure_cells(path: Path) -> nbformat.NotebookNode:
    """A notebook cut down to the cells tagged "figure" and those that prepare them; empty if it has no figure."""
    notebook = nbformat.read(path, as_version=4)
    tags = [set(cell.metadata.get("tags", ())) for cell in notebook.cells]
    wanted = {"parameters", "setup", "figure"} if any("figure" in own for own in tags) else set()
    notebook.cells = [cell for cell, own in zip(notebook.cells, tags, strict=True) if own & wanted]
    return notebook


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One command at a time in a folder. The system releases the lock of a killed command."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        print(f"another command is using {folder}; waiting for it to end", file=sys.stderr, flush=True)
        lock.acquire()
    try:
        for leftover in folder.glob(f"*/.{'?' * 32}.partial"):
            with suppress(FileNotFoundError):
                if time.time() - leftover.stat().st_mtime > 60:  # a younger one may belong to JupyterLab
                    leftover.unlink()
        yield
    finally:
        lock.release()


def describe_study(profile: str, changes: dict, settings: Settings) -> dict:
    values = {k: list(v) if isinstance(v, tuple) else v for k, v in dataclasses.asdict(settings).items()}
    return {
        "profile": profile,
        "changes": {name: values[name] for name in changes if name not in MACHINE},
        "parameters": {name: value for name, value in values.items() if name not in MACHINE},
    }


def describe_code() -> dict:
    """The commit of a checkout, marked "-dirty" if it has uncommitted changes."""
    commit = None
    if CHECKOUT:
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(CHECKOUT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return {"commit": commit, "finished": datetime.now(UTC).isoformat(timespec="seconds")}


def describe_machine(settings: Settings) -> dict:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        cpu = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    hardware = {
        "device": settings.device,
        "on_cluster": bool(settings.scheduler),
        "cpu": cpu,
        "cores": count_devices("cpu"),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        "os": platform.system(),
    }
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    return describe_code() | {"versions": versions, "hardware": hardware}
