"""`--publish`: copy a run into figures/, and execute the committed notebooks again so that they show it."""

import dataclasses
import io
import tempfile
from pathlib import Path

import jupytext
import nbformat
import numpy as np
from PIL import Image

import relalign as ra
from relalign._runtime import notebooks
from relalign._runtime.atomic import write_atomic
from relalign._runtime.cli.execute import Execution, execute_together
from relalign._runtime.results import folder as folders
from relalign._runtime.results.folder import RUNS, SWEEP, Folder, basis_of, checksum, latents_file, table_file
from relalign.errors import InputError
from relalign.study.latents import ByRun, Latents
from relalign.systems.registry import BUILT_IN

# The latents that are published, for the notebooks to work through.
SYSTEM = "lorenz"
SEEDS = 2

FIGURE_8 = {"figures/fig8_logistic_map.png", "figures/fig8_alignment_map.png"}  # a study has one of the two
MAX_BYTES = 30_000_000
LARGE_PICTURE = 1_200_000
WIDGET = "application/vnd.jupyter.widget-view+json"


def check_publishable(profile: str, parameters: dict) -> None:
    folders.published()  # refuses an installed package
    if profile == "smoke" or SYSTEM not in parameters["systems"]:
        raise InputError(f"the committed notebooks need real results on {SYSTEM}; publish a quick or paper run")
    if parameters.get("plugins") or not set(parameters["systems"]) <= set(BUILT_IN):
        raise InputError("the committed notebooks must run in any clone; publish without plugins or recordings")


def publish(source: Folder) -> None:
    """Tables and figures that this run did not make stay as they are; each keeps its own settings and commit."""
    record, target = source.record(), folders.published()
    files = [file for file in record["files"] if file.endswith((".csv", ".png"))]
    is_trained = SWEEP in files  # otherwise the folder holds only results that need no training
    if is_trained or not files:
        _check_is_whole(source, files)
    check_publishable(record["profile"], record["parameters"])
    _check_style(source, record)

    contents = {}
    for file in files:
        if "derived_from" not in record["files"][file]:
            contents[file] = _smaller_if_large(file, source.read(file, record))
    if is_trained:
        latents = Latents.from_bytes(source.read(latents_file(SYSTEM), record))
        contents[latents_file(SYSTEM)] = _compact(latents).to_bytes(compressed=True)
        _publish_weights(source, record, target.root / "weights")

    earlier = target.record()
    head = {name: value for name, value in (record if is_trained else earlier).items() if name != "paths"}
    entries = earlier["files"]
    for file, content in contents.items():
        write_atomic(target.path(file), content)
        entries[file] = record["files"][file] | {"sha256": checksum(content)}
    joined = {"bases": earlier["bases"] | record["bases"], "files": entries}
    write_atomic(target.record_path, folders.record_bytes(head | joined))

    size = sum(path.stat().st_size for path in target.root.rglob("*.*"))
    if size > MAX_BYTES:
        print(f"figures/ now holds {size / 1e6:.0f} MB; git keeps every version, so think before you commit it")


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


def _publish_weights(source: Folder, record: dict, weights: Path) -> None:
    """The first seed of each unedited model, for `ra.pretrained`. Those of an earlier study never stay behind."""
    for earlier in weights.glob("*.safetensors"):
        earlier.unlink()
    runs = source.table("runs", record)
    definitions = basis_of(record, RUNS)["definitions"]
    for row in runs[(runs.system == SYSTEM) & (runs.seed == 0) & ~runs.diverged].to_dict("records"):
        path = source.root / "store" / f"{row.get('run')}.safetensors"
        if not path.exists():
            print(f"{source.root / 'store'} lacks {row['model']}, so its weights are not published")
        elif definitions[f"model {row['model']}"] == "default":
            run = ra.load(path)
            without_epochs = {name: tensor for name, tensor in run.state.items() if not name.startswith("epoch.")}
            dataclasses.replace(run, state=without_epochs).save(weights / f"{SYSTEM}.{row['model']}.safetensors")


def _compact(latents: Latents) -> Latents:
    def in_half_precision(by_run: ByRun) -> ByRun:
        return {(model, seed): z.astype(np.float16) for (model, seed), z in by_run.items() if seed < SEEDS}

    return dataclasses.replace(
        latents,
        trained=in_half_precision(latents.trained),
        further=in_half_precision(latents.further),
        paths=in_half_precision(latents.paths),
        untrained={},
        errors={},
        candidates={},
    )


def _smaller_if_large(file: str, content: bytes) -> bytes:
    """A large picture is published in 256 colours, which takes about a third of the room."""
    if not file.endswith(".png") or len(content) <= LARGE_PICTURE:
        return content
    smaller = io.BytesIO()
    Image.open(io.BytesIO(content)).convert("RGB").quantize().save(smaller, "png", optimize=True)
    return smaller.getvalue()


def _copy_outputs(executed: Path, committed: Path) -> None:
    """Timings, progress bars and widgets are dropped."""
    notebook = notebooks.read(committed)
    executed_cells = nbformat.read(executed, as_version=4).cells
    for number, (cell, executed_cell) in enumerate(zip(notebook.cells, executed_cells, strict=True)):
        cell.id = f"cell-{number}"
        if cell.cell_type != "code":
            continue
        cell.execution_count = executed_cell.execution_count
        cell.outputs = []
        for output in executed_cell.outputs:
            data = output.get("data", {})
            data.pop("text/latex", None)
            if output.get("name") != "stderr" and WIDGET not in data:
                cell.outputs.append(output)
    write_atomic(committed, (nbformat.writes(notebook) + "\n").encode())
    write_atomic(committed.with_suffix(".py"), jupytext.writes(notebook, "py:percent").encode())
