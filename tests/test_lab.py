"""`relalign run --lab`. An `Editor` makes the requests that JupyterLab makes to open and save a file."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jupytext
import nbformat
import pytest
import requests
from jupytext.async_contentsmanager import AsyncTextFileContentsManager
from jupytext.cli import jupytext as jupytext_command
from nbformat.v4 import new_code_cell, new_notebook, new_output
from requests.adapters import HTTPAdapter, Retry
from tornado.testing import bind_unused_port
from tornado.web import HTTPError

from relalign._runtime import notebooks
from relalign._runtime.cli import main as cli
from relalign._runtime.cli.lab import KEPT, Pairs

ROOT = Path(__file__).parents[1]
PY, IPYNB = "notebooks/20_mine.py", "notebooks/20_mine.ipynb"
DOCUMENTS = "@jupyterlab/docmanager-extension:plugin"


class Editor:
    def __init__(self, manager, path):
        self.manager, self.path, self.type = manager, path, "file" if path.endswith(".py") else "notebook"
        self.model = asyncio.run(manager.get(path, type=self.type, require_hash=True))

    def edit(self, old, new):
        self.model["content"] = json.loads(json.dumps(self.model["content"]).replace(old, new))
        return self

    def hash_on_disk(self):
        return asyncio.run(self.manager.get(self.path, content=False, require_hash=True))["hash"]

    def save(self):
        """Says whether "File Changed" was shown, and answers it with Overwrite."""
        asked = self.hash_on_disk() != self.model["hash"]
        asyncio.run(self.manager.save({key: self.model[key] for key in ("type", "format", "content")}, self.path))
        self.model["hash"] = self.hash_on_disk()
        return asked


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A contents manager on a checkout with one pair, which is also the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    Path("notebooks").mkdir()
    for name in ("pyproject.toml", "notebooks/jupytext.toml"):
        shutil.copy(ROOT / name, name)
    cells = [new_code_cell("a = 1"), new_code_cell("print(7)", outputs=[new_output("stream", text="7\n")])]
    manager = Pairs(root_dir=str(tmp_path))
    asyncio.run(manager.save({"type": "notebook", "content": new_notebook(cells=cells)}, IPYNB))
    Editor(manager, IPYNB).save()  # which completes the header
    shutil.rmtree(KEPT, ignore_errors=True)
    return manager


def first_cells():
    return [jupytext.read(file).cells[0].source for file in (PY, IPYNB)]


def kept():
    return {jupytext.read(file).cells[0].source for file in Path(KEPT).glob("20_mine_*.py")}


def test_a_save_as_text_asks_nothing_and_updates_the_notebook(lab):
    notebook, text = Editor(lab, IPYNB), Editor(lab, PY)
    notebook.model["content"].cells[1].outputs[0].text = "later\n"
    assert not notebook.save() and not kept()
    assert not text.edit("a = 1", "a = 2").save()
    assert not text.edit("a = 2", "a = 3").save()
    assert first_cells() == ["a = 3"] * 2
    assert nbformat.read(IPYNB, 4).cells[1].outputs[0].text == "later\n"


@pytest.mark.parametrize("paths", [(PY, IPYNB), (IPYNB, PY)])
def test_a_conflict_names_the_newer_side_and_keeps_all_that_is_typed_after_it(lab, paths):
    first, second = (Editor(lab, path) for path in paths)
    first.edit("a = 1", "a = 2").save()
    for old, new in [("a = 1", "a = 3"), ("a = 3", "a = 4")]:
        assert second.edit(old, new).hash_on_disk() == second.model["hash"]  # so no dialog offers to drop it
        with pytest.raises(HTTPError, match=f"the version there.* is the newer one. Yours went to {KEPT}"):
            second.save()
    assert first_cells() == ["a = 2"] * 2 and kept() == {"a = 1", "a = 3", "a = 4"}

    shutil.copy(max(Path(KEPT).iterdir()), PY)  # as the message advises
    assert not Editor(lab, IPYNB).save()
    assert first_cells() == ["a = 4"] * 2 and "a = 2" in kept()


def test_a_deleted_notebook_takes_its_script_along(lab):
    lab.delete_to_trash = False
    asyncio.run(lab.delete(IPYNB))
    assert not Path(PY).exists() and kept() == {"a = 1"}


def test_a_second_window_is_asked_and_the_first_one_s_edit_is_kept(lab):
    first, second = Editor(lab, IPYNB), Editor(lab, IPYNB)
    first.edit("a = 1", "a = 2").save()
    assert second.edit("a = 1", "a = 3").save() and "a = 2" in kept()


@pytest.mark.parametrize("path", [PY, IPYNB])
def test_an_edit_from_outside_is_not_overwritten(lab, path):
    notebook = Editor(lab, IPYNB)
    Path(path).write_text(Path(path).read_text().replace("a = 1", "a = 2"))
    with pytest.raises(HTTPError, match="changed on disk"):
        notebook.save()
    assert "a = 2" in first_cells()


def test_a_script_edited_outside_is_picked_up(lab):
    Editor(lab, IPYNB)
    Path(PY).write_text(Path(PY).read_text().replace("a = 1", "a = 2"))
    assert not Editor(lab, IPYNB).save()
    assert first_cells() == ["a = 2"] * 2


def test_a_damaged_pair_can_be_mended_as_text(lab):
    Path(IPYNB).write_text("<<<<<<< HEAD")
    assert not Editor(lab, PY).edit("a = 1", "a = 2").save()
    assert "a = 2" in Path(PY).read_text()


def test_new_notebooks_are_paired_and_executed_copies_are_not(lab):
    assert "filter: tags,-all" in Path(PY).read_text() and "jupytext_version:" not in Path(PY).read_text()
    before = Path(IPYNB).read_bytes()
    jupytext_command(["--quiet", "--to", "ipynb", "--update", PY])
    assert nbformat.read(IPYNB, 4).cells == nbformat.reads(before, 4).cells

    plain, copy = AsyncTextFileContentsManager(root_dir=lab.root_dir), Path("runs/smoke/notebooks/20_mine.ipynb")
    copy.parent.mkdir(parents=True)
    nbformat.write(new_notebook(cells=[new_code_cell("a = 1")]), copy)
    Editor(plain, copy.as_posix()).save()
    nbformat.write(new_notebook(cells=[new_code_cell("a = 2")]), copy)
    os.utime(copy, (time.time() + 60,) * 2)
    assert Editor(plain, copy.as_posix()).model["content"].cells[0].source == "a = 2"
    assert not copy.with_suffix(".py").exists()


@pytest.mark.parametrize(
    ("flags", "said"),
    [("--lab", "use a clone"), ("--lab --profile smoke", "only JupyterLab's flags"), ("--port 1", "unrecognized")],
)
def test_refusals_take_one_line(flags, said, monkeypatch, capsys):
    monkeypatch.setattr(notebooks, "CHECKOUT", None)
    monkeypatch.setattr(sys, "argv", ["relalign", "run", *flags.split()])
    assert cli.main() == 2
    [line] = capsys.readouterr().err.splitlines()
    assert said in line


@pytest.mark.slow
def test_the_server_shows_the_checkout_with_this_interpreter(tmp_path):
    (other := tmp_path / "kernels" / "python3").mkdir(parents=True)
    (other / "kernel.json").write_text(json.dumps({"argv": ["elsewhere"], "display_name": "x", "language": "python"}))
    folders = dict.fromkeys(["JUPYTER_PATH", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR"], str(tmp_path))
    socket, port = bind_unused_port()
    socket.close()
    command = [sys.executable, *f"-m relalign run --lab --no-browser --allow-root --ip=127.0.0.1 --port {port}".split()]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | folders, stderr=subprocess.PIPE, text=True) as server:
        try:
            links = (re.search(r"(http://\S+)/(lab\S*)\?token=(\w+)", line) for line in server.stderr)
            url, start, token = next(filter(None, links)).groups()
            (client := requests.Session()).trust_env = False  # no proxy
            client.mount(url, HTTPAdapter(max_retries=Retry(10, backoff_factor=0.1)))  # it prints before it listens

            def get(path, **query):
                return client.get(f"{url}/api/{path}", query | {"token": token}, timeout=60).json()

            assert get("kernelspecs")["kernelspecs"]["python3"]["spec"]["argv"][0] == sys.executable
            assert {"docs", "notebooks"} <= {entry["name"] for entry in get("contents")["content"]}
            assert start == "lab/tree/notebooks/START.md"
            documents = client.get(f"{url}/lab/api/settings/{DOCUMENTS}", {"token": token}, timeout=60).json()
            assert documents["schema"]["properties"]["defaultViewers"]["default"] == {"markdown": "Markdown Preview"}
            assert documents["settings"] == {}  # the user's own
            script = "contents/notebooks/01_systems.py"
            get(script, type="notebook")
            assert get(script, type="file", hash=1)["hash"] == get(script, content=0, hash=1)["hash"]
        finally:
            server.terminate()
