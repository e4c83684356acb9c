"""`--publish`: copy a run into figures/, and execute the committed notebooks again so that they show it."""

import io
import json
import tempfile
from pathlib import Path

import jupytext
import nbformat
import torch
from PIL import Image

from relalign._runtime import notebooks
from relalign._runtime.atomic import write_atomic
from relalign._runtime.cli import portable
from relalign._runtime.cli.execute import Execution, execute_together
from relalign._runtime.engine import run_files
from relalign._runtime.engine.recompute import N_TEST
from relalign._runtime.results import folder as folders
from relalign._runtime.results.folder import (
    FROM_PUBLISHED,
    RUNS,
    SWEEP,
    Folder,
    basis_of,
    checksum,
    inputs_among,
    table_file,
)
from relalign.errors import InputError
from relalign.systems.registry import BUILT_IN, find_system
from relalign.toolkit.sources import split_options

FIGURE_8 = {"figures/fig8_logistic_map.png", "figures/fig8_alignment_map.png"}  # a study has one of the two
MAX_BYTES = 50_000_000
LARGE_PICTURE = 100_000
WIDGET = "application/vnd.jupyter.widget-view+json"


def check_publishable(profile: str, parameters: dict, is_trained: bool = True) -> None:
    """A folder that is not trained holds only results with systems of their own, such as the survey."""
    folders.published()  # refuses an installed package
    systems = parameters["systems"]
    if profile == "smoke" or (is_trained and portable.SYSTEM not in systems):
        cause = f"the committed notebooks need real results on {portable.SYSTEM}"
        raise InputError(f"{cause}; publish a quick or paper run")
    if not is_trained:
        systems = [split_options(source)[0] for source in systems if not source.startswith("dysts:")]
    if parameters.get("plugins") or not set(systems) <= set(BUILT_IN):
        raise InputError("the committed notebooks must run in any clone; publish without plugins or recordings")


def publish(*sources: Folder) -> None:
    """Tables and figures that these runs did not make stay as they are; each keeps its own settings and commit."""
    target = folders.published()
    for source in sources:
        _check(source, target)
    for source in sources:
        _copy(source, target)

    size = sum(path.stat().st_size for path in target.root.rglob("*.*"))
    if size > MAX_BYTES:
        print(f"figures/ now holds {size / 1e6:.0f} MB; git keeps every version, so think before you commit it")


def _tables_and_pictures(record: dict) -> list[str]:
    return [file for file in record["files"] if file.endswith((".csv", ".png"))]


def _check(source: Folder, target: Folder) -> None:
    record = source.record()
    files = _tables_and_pictures(record)
    if FROM_PUBLISHED in record["files"].get(SWEEP, {}):
        raise InputError(f"{source.root} was started from the published weights; publish a study that was trained")
    if SWEEP in files or not files:
        _check_is_whole(source, files)
    check_publishable(record["profile"], record["parameters"], is_trained=SWEEP in files)
    _check_style(source, record)
    _check_replaces_whole_notebooks(source, files, target)


def _copy(source: Folder, target: Folder) -> None:
    record = source.record()
    is_trained = SWEEP in record["files"]
    entries = {file: record["files"][file] for file in _tables_and_pictures(record)}
    contents = {}
    for file, entry in entries.items():
        if "derived_from" not in entry:
            contents[file] = _smaller_if_large(file, source.read(file, record))
    if is_trained:
        contents[portable.LATENTS] = portable.compact_latents(source, record)
        entries[portable.LATENTS] = record["files"][portable.LATENTS] | {"compact": True}
        _publish_weights(source, record, target.root / "weights")

    for file in entries:
        entries[file] = entries[file] | {"inputs": inputs_among(entries, file, record)}
    for file, content in contents.items():
        write_atomic(target.path(file), content)
        entries[file]["sha256"] = checksum(content)
    earlier = target.record()
    head = {name: value for name, value in (record if is_trained else earlier).items() if name != "paths"}
    joined = {"bases": earlier["bases"] | record["bases"], "files": earlier["files"] | entries}
    write_atomic(target.record_path, folders.record_bytes(head | joined))


def refresh(paths: list[Path]) -> None:
    """Execute committed notebooks with their default parameters, and save both files of each pair."""
    with tempfile.TemporaryDirectory() as scratch:
        executions = [Execution(path, notebooks.read(path), Path(scratch, path.name), path.parent) for path in paths]
        execute_together(executions, {})
        for execution in executions:
            _copy_outputs(execution.output, execution.source)


def _check_style(source: Folder, record: dict) -> None:
    for file, entry in record["files"].items():
        if file.endswith(".png") and entry.get("personal_style"):
            fix = f"first run {notebooks.PLAIN_STYLE}=1 relalign run --redraw --out {source.root}"
            raise InputError(f"{source.path(file)} was drawn in a personal Matplotlib style; {fix}")


def _check_is_whole(source: Folder, files: list[str]) -> None:
    """The main figures, and all that they are drawn from, must be of one study."""
    present = set(files)
    if present & FIGURE_8:
        present |= FIGURE_8
    lacking = []
    for notebook in notebooks.select(None, everything=False):
        wanted = [table_file(name) for name in notebook.makes if name != "latents"]
        wanted += [f"figures/{name}.png" for name in notebook.draws]
        is_about_the_runs = bool(notebook.needs) or SWEEP in wanted
        if is_about_the_runs and not set(wanted) <= present:
            lacking.append(notebook.number)
    if lacking:
        raise InputError(f"{source.root} lacks notebooks {','.join(lacking)}; run them before publishing")


def _check_replaces_whole_notebooks(source: Folder, files: list[str], target: Folder) -> None:
    """A notebook's new tables must not stand beside an earlier table or figure of its own, as after a bare merge."""
    earlier_files = set(_tables_and_pictures(target.record())) - FIGURE_8 - set(files)
    for notebook in notebooks.find().values():
        tables = {table_file(name) for name in notebook.makes}
        if not tables & set(files):
            continue
        left_behind = earlier_files & (tables | {f"figures/{name}.png" for name in notebook.draws})
        if left_behind:
            first_alone = notebook.number if notebook.number[-1].isalpha() else f"{notebook.number}a"
            step = f"--only {first_alone}" if left_behind & tables else "--redraw"
            cause = f"{source.root} has tables of notebook {notebook.number}, but not its {max(left_behind)}"
            raise InputError(f"{cause}; first run relalign run --out {source.root} {step}")


def _publish_weights(source: Folder, record: dict, folder: Path) -> None:
    """Those of every model and system that nobody edited. The weights of an earlier study never stay behind."""
    weights = portable.final_weights(source, record)
    basis = basis_of(record, RUNS)
    earlier = {path: path.read_bytes() for path in folder.glob("*.safetensors")}
    for path in earlier:
        path.unlink()
    for (system, model, seed), run in weights.items():
        if basis["definitions"][f"model {model}"] == basis["definitions"][f"system {system}"] == "default":
            n_test = basis["settings"]["test_trajectories"] if find_system(system).is_random else 0
            # With n_test the file says how to simulate its test windows, so an installed package needs no tables.
            tensors = run.tensors | {N_TEST: torch.tensor(n_test)}
            path = run_files.weights_path(folder, system, model, seed)
            portable.write_weights(path, run._replace(tensors=tensors))
            # safetensors orders a header at random, and git would keep a second copy of a file that differs only so.
            if path in earlier and _header(earlier[path]) == _header(path.read_bytes()):
                write_atomic(path, earlier[path])


def _header(content: bytes) -> dict:
    """The header of a safetensors file. Ours has a checksum of all the rest."""
    length = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + length])


def _smaller_if_large(file: str, content: bytes) -> bytes:
    """A large picture is published in 256 colours, which takes about a third of the room."""
    if not file.endswith(".png") or len(content) <= LARGE_PICTURE:
        return content
    smaller = io.BytesIO()
    picture = Image.open(io.BytesIO(content)).convert("RGB")
    picture.quantize(kmeans=50).save(smaller, "png", optimize=True)  # without k-means, a colour bar has bands
    return smaller.getvalue()


def _copy_outputs(executed: Path, committed: Path) -> None:
    """Timings, progress bars and widgets are dropped. JupyterLab will open the code of figures and answers folded."""
    notebook = notebooks.read(committed)
    executed_cells = nbformat.read(executed, as_version=4).cells
    for number, (cell, executed_cell) in enumerate(zip(notebook.cells, executed_cells, strict=True)):
        cell.id = f"cell-{number}"
        if cell.cell_type != "code":
            continue
        if {"figure", "answer"} & set(cell.metadata.get("tags", [])):
            cell.metadata["jupyter"] = {"source_hidden": True}
        cell.execution_count = executed_cell.execution_count
        cell.outputs = []
        for output in executed_cell.outputs:
            data = output.get("data", {})
            data.pop("text/latex", None)
            if output.get("name") != "stderr" and WIDGET not in data:
                cell.outputs.append(output)
    write_atomic(committed, (nbformat.writes(notebook) + "\n").encode())
    write_atomic(committed.with_suffix(".py"), jupytext.writes(notebook, "py:percent").encode())
