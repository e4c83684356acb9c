"""`relalign run`: check the request, execute the notebooks in order, and record how the results were made."""

import dataclasses
import platform
import subprocess
import sys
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

from relalign.errors import InputError, check_choice
from relalign.execute import execute
from relalign.inputs import checked_data, load_plugins
from relalign.results import CHECKOUT, NOTEBOOKS, Results
from relalign.settings import MACHINE, Settings, resolve
from relalign.workers import connect, count_devices

LIBRARIES = ("relalign", "torch", "torchdiffeq", "numpy", "scipy", "pandas", "matplotlib", "distributed")
STAND_ALONE = ("01", "02", "11", "12", "13")  # notebooks that read nothing from 03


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
    results = Results(out or Path("runs", profile or "quick"))
    numbers, earlier = [path.name[:2] for path in notebooks], results.provenance()
    trains = "03" in numbers
    if earlier and not trains and profile in (None, earlier["profile"]):
        profile, changes = earlier["profile"], earlier["changes"] | changes
    profile = profile or "quick"
    settings = resolve(profile, changes)
    if not trains and not set(numbers) <= set(STAND_ALONE) and not results.path("tables", "runs.csv").exists():
        raise InputError(f"{results.root} holds no trained models; run notebook 03 first, or add it to --only")
    if not set(numbers) <= {"04", "05", "06", "07"}:  # those read results only
        check(settings)
    with locked(results.root):
        record = results.provenance()
        study = describe_study(profile, changes, settings)
        if not record or (trains or "03" not in record["notebooks"]) and record["parameters"] != study["parameters"]:
            record = study | {"notebooks": {}}  # what other settings left in the folder is out of date
        parameters = {"profile": profile, "out": str(results.root), "changes": changes}
        for path in notebooks:
            print(f"{path.stem} ...", flush=True)
            start = time.monotonic()
            execute(nbformat.read(path, as_version=4), results.path("notebooks", path.name), parameters)
            seconds = time.monotonic() - start
            before = record["notebooks"].get(path.name[:2], {}).get("seconds", 0)  # it made the runs that were reused
            record["notebooks"][path.name[:2]] = {
                "seconds": round(before + seconds, 1),
                "seeds": settings.seeds,
            } | describe_code()
            total = round(sum(entry["seconds"] for entry in record["notebooks"].values()), 1)
            machine = describe_machine(settings) if path.name[:2] == "03" or "hardware" not in record else {}
            results.save_provenance(record := record | machine | {"wall_seconds": total})
            print(f"{path.stem} took {seconds:.0f} s", flush=True)
    return results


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
    """Draw every figure from the published tables, by running only the cells that are tagged "figure"."""
    results = Results(out)
    with locked(out):
        for path in select_notebooks(None, everything=True):
            notebook = nbformat.read(path, as_version=4)
            tags = [set(cell.metadata.get("tags", ())) for cell in notebook.cells]
            if any("figure" in own for own in tags):
                wanted = {"parameters", "setup", "figure"}
                notebook.cells = [cell for cell, own in zip(notebook.cells, tags, strict=True) if own & wanted]
                print(f"{path.stem} ...", flush=True)
                execute(notebook, results.path("notebooks", path.name), {"out": str(out)})
    return results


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
            command = [
                "git",
                "-C",
                str(CHECKOUT),
                "describe",
                "--always",
                "--dirty",
                "--abbrev=40",
                "--exclude=*",
            ]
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
