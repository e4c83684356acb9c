"""Notebooks that are edited, copied and run cell by cell as in JupyterLab, with no command around them.

The kernels live in this process. Each keeps its own variables and registries, as a real one would.
"""

import ast
import functools
import json
import linecache
import shutil
import sys
import uuid
from contextlib import contextmanager
from unittest import mock

from relalign import measurements, metrics, models, relative, training
from relalign._runtime import definition_cells, notebooks
from relalign._runtime.results.recipe import is_definition
from relalign.study import define
from relalign.systems import registry

TAGS = ("parameters", "setup", "definition", "result", "figure")
FINISHED_STUDIES = {}  # the files of each, by the arguments of `Lab.start_from`


def registries():
    tables = [models.MODELS, models.SEARCHES, models.FAMILIES, training.LOSSES, relative.METHODS, registry.SYSTEMS]
    return [*tables, metrics.METRICS, measurements.MEASUREMENTS, vars(define.current)]


def set_registries(state):
    for table, entries in zip(registries(), state, strict=True):
        table.clear()
        table.update(entries)


@functools.cache
def without_outputs(originals):
    """The content of each notebook in a folder, by its path there."""
    contents = {}
    for original in originals.rglob("[0-9]*.ipynb"):
        if ".ipynb_checkpoints" not in original.parts:
            notebook = json.loads(original.read_bytes())
            for cell in notebook["cells"]:
                cell.update({"outputs": []} if "outputs" in cell else {})
            contents[original.relative_to(originals)] = json.dumps(notebook).encode()
    return contents


def read_files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_files(folder, contents):
    for path, content in contents.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


class Kernel:
    """An open notebook. Its variables are its attributes."""

    def __init__(self, path, parameters, state):
        self.path, self.parameters, self.state = path, parameters, state
        self.names = {"__name__": "__main__"}
        self.definitions = None

    def __getattr__(self, name):
        try:
            return self.names[name]
        except KeyError:
            raise AttributeError(name) from None

    @contextmanager
    def active(self):
        set_registries(self.state)
        sys.modules.pop(definition_cells.MODULE, None)
        if self.definitions:
            sys.modules[definition_cells.MODULE] = self.definitions
        try:
            with (
                mock.patch.object(notebooks, "kernel_names", lambda: self.names),
                mock.patch.object(notebooks, "running_path", lambda: self.path.resolve()),
            ):
                yield
        finally:
            self.state = [dict(table) for table in registries()]
            self.definitions = sys.modules.get(definition_cells.MODULE)

    def execute(self, source, only_definitions=False):
        """Run text as a cell, one statement at a time as IPython does."""
        file = f"<{uuid.uuid4().hex}>"
        linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
        with self.active():
            for statement in ast.parse(source).body:
                if is_definition(statement) or not only_definitions:
                    exec(compile(ast.Module([statement], []), file, "exec"), self.names)

    def cells(self, tag):
        """The saved cells with a tag."""
        return [cell.source for cell in notebooks.code_cells(self.path) if tag in cell.tags]

    def run(self, tags=TAGS):
        """Run the saved cells that have one of the tags, or with None every cell. Of the rest, only definitions."""
        for cell in notebooks.code_cells(self.path):
            is_chosen = tags is None or bool(set(tags) & set(cell.tags))
            self.execute(cell.source, only_definitions=not is_chosen)
            if is_chosen and "parameters" in cell.tags:
                self.names |= self.parameters
        return self


class Lab:
    TINY = {"systems": "hopf", "models": "mlp,esn", "seeds": 1, "trials": 1, "windows": 40, "anchors": 5}

    def __init__(self, folder, originals):
        self.notebooks, self.out = folder / "notebooks", folder / "study"
        self.clean_state = [dict(table) for table in registries()]
        self.is_edited = False
        write_files(self.notebooks, without_outputs(originals))

    def path(self, name):
        """Of the notebook with this number, or with this whole name."""
        paths = list(self.notebooks.rglob(f"{name}.ipynb")) or sorted(self.notebooks.rglob(f"{name}_*.ipynb"))
        return min(paths, key=lambda path: len(path.name))

    def edit(self, name, old, new):
        with self._editing(name) as cells:
            assert any(old in cell["source"] for cell in cells), old
            for cell in cells:
                cell["source"] = cell["source"].replace(old, new)

    def add_cell(self, name, source, tag):
        with self._editing(name) as cells:
            cell = {"cell_type": "code", "id": uuid.uuid4().hex[:8], "execution_count": None, "outputs": []}
            cells.append(cell | {"metadata": {"tags": [tag]}, "source": source})

    def define(self, name, source):
        """Append a definition cell of the reader's own."""
        self.add_cell(name, source, "definition")

    def duplicate(self, name, new_name):
        shutil.copy(self.path(name), self.path(name).with_stem(new_name))

    def open(self, name, profile="smoke", **changes):
        """A new kernel, which has run nothing."""
        parameters = {"profile": profile, "out": str(self.out) if profile else None, "changes": changes}
        return Kernel(self.path(name), parameters, self.clean_state)

    def run(self, name, profile="smoke", tags=TAGS, **changes):
        return self.open(name, profile, **changes).run(tags)

    def train(self, **changes):
        """Notebook 03 at the smallest size. A change of None leaves a setting to the profile."""
        changes = self.TINY | {"device": "cpu"} | changes
        return self.run("03", **{name: value for name, value in changes.items() if value is not None})

    def start_from(self, *analyses, **changes):
        """The folder that `train(**changes)` and then the notebooks `analyses` leave.

        It is made once, and copied for every later test. So call this before you edit a notebook or patch lib.
        """
        assert not self.is_edited and not self.out.exists()
        key = (analyses, *sorted(changes.items()))
        if key in FINISHED_STUDIES:
            write_files(self.out, FINISHED_STUDIES[key])
            return
        if analyses:
            self.start_from(*analyses[:-1], **changes)
            self.run(analyses[-1])
        else:
            self.train(**changes)
        FINISHED_STUDIES[key] = read_files(self.out)
        set_registries(self.clean_state)  # as a test that gets a copy finds them

    def stored(self):
        return {path.name: path.stat().st_mtime_ns for path in self.out.glob("store/*")}

    @contextmanager
    def _editing(self, name):
        notebook = json.loads(self.path(name).read_bytes())
        for cell in notebook["cells"]:
            cell["source"] = "".join(cell["source"])
        yield notebook["cells"]
        self.is_edited = True
        self.path(name).write_text(json.dumps(notebook))
        notebooks._parse_json.cache_clear()  # two edits may fall within one tick of the disk's clock
