"""`--publish`: copy a run into figures/, and execute the committed notebooks again so that they show it."""

import dataclasses
import tempfile
from pathlib import Path

import jupytext
import nbformat
import numpy as np

from relalign.atomic import write_atomic
from relalign.cli.execute import execute_together
from relalign.data.systems import BUILT_IN
from relalign.errors import InputError
from relalign.study.results import NOTEBOOKS, Latents, Results, published

SYSTEM, SEEDS = "lorenz", 2  # whose latents are published, for the notebooks to work through
MAX_BYTES = 25_000_000
WIDGET = "application/vnd.jupyter.widget-view+json"


def check_publishable(profile: str, parameters: dict) -> None:
    published()
    if profile == "smoke" or SYSTEM not in parameters["systems"]:
        raise InputError(f"the committed notebooks need real results on {SYSTEM}; publish a quick or paper run")
    if parameters["plugins"] or not set(parameters["systems"]) <= set(BUILT_IN):
        raise InputError("the committed notebooks must run in any clone; publish without plugins or recordings")


def publish(results: Results, notebooks: list[Path]) -> None:
    """Tables and figures that this run did not make stay as they are; each names its own profile."""
    record, target = results.provenance(), published()
    if missing := [
        n for n in ("03", "04", "05", "06", "07") if n not in record.get("notebooks", ()) or "training" in record
    ]:
        raise InputError(f"{results.root} lacks notebooks {','.join(missing)}; run them before publishing")
    check_publishable(record["profile"], record["parameters"])
    files = {target.path("tables", p.name): p for p in results.path("tables", "").glob("*.csv")}
    files |= {target.path("figures", p.name): p for p in results.path("figures", "").glob("*.png")}
    target.save_latents(SYSTEM, compact(results.latents(SYSTEM)))
    for destination, path in files.items():
        write_atomic(destination, path.read_bytes())
    target.save_provenance(record | {"notebooks": target.provenance().get("notebooks", {}) | record["notebooks"]})
    if (size := sum(path.stat().st_size for path in target.root.rglob("*.*"))) > MAX_BYTES:
        print(f"figures/ now holds {size / 1e6:.0f} MB; git keeps every version, so think before you commit it")
    print("executing the committed notebooks ...", flush=True)
    refresh(notebooks)


def compact(latents: Latents) -> Latents:
    def half(runs: dict) -> dict:
        return {run: z.astype(np.float16) for run, z in runs.items() if run[1] < SEEDS}

    return dataclasses.replace(latents, trained=half(latents.trained), further=half(latents.further), untrained={})


def refresh(paths: list[Path]) -> None:
    """Execute committed notebooks with their default parameters, and save them with the new outputs."""
    with tempfile.TemporaryDirectory() as scratch:
        execute_together({Path(scratch, path.name): jupytext.read(path) for path in paths}, {}, cwd=NOTEBOOKS)
        for path in paths:
            copy_outputs(Path(scratch, path.name), path)


def copy_outputs(executed: Path, committed: Path) -> None:
    """Timings, progress bars and widgets are dropped."""
    notebook = jupytext.read(committed)
    for cell, result in zip(notebook.cells, nbformat.read(executed, as_version=4).cells, strict=True):
        if cell.cell_type == "code":
            cell.execution_count = result.execution_count
            cell.outputs = [o for o in result.outputs if o.get("name") != "stderr" and WIDGET not in o.get("data", {})]
            for output in cell.outputs:
                output.get("data", {}).pop("text/latex", None)
    write_atomic(committed, (nbformat.writes(notebook) + "\n").encode())
