"""JupyterLab on the checkout, where either file of a paired notebook can be edited and no save loses an edit."""

import os
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from pathlib import Path

import jupytext
import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyterlab.labapp import LabApp
from jupytext.async_contentsmanager import AsyncTextFileContentsManager
from jupytext.cli import jupytext as jupytext_command
from tornado.web import HTTPError

from relalign._runtime import notebooks
from relalign._runtime.atomic import write_atomic
from relalign.errors import InputError

KEPT = "runs/edits"


def start(flags: list[str]) -> None:
    """`flags` are JupyterLab's own, such as --port."""
    if notebooks.CHECKOUT is None:
        raise InputError("--lab edits the notebooks of the git repository, not of the package; use a clone")
    if Path("matplotlibrc").is_file():  # a kernel starts in its notebook's folder, where it would miss this one
        os.environ["MATPLOTLIBRC"] = str(Path("matplotlibrc").absolute())
    options = {
        "ServerApp.root_dir": notebooks.CHECKOUT,
        "ServerApp.contents_manager_class": f"{__name__}.Pairs",
        "ServerApp.kernel_spec_manager_class": f"{__name__}.OwnKernels",
        "LabApp.default_url": f"/lab/tree/notebooks/{notebooks.START_PAGE.name}",
        "LabApp.workspaces_dir": notebooks.CHECKOUT / "runs" / ".lab",  # the open tabs, apart from other projects'
    }
    # Jupyter then finds labconfig/ here, so Markdown opens rendered and no dialog on news covers it.
    # Those are only defaults: the user's own settings win, and are not written to.
    config_folders = [os.environ.get("JUPYTER_CONFIG_PATH"), str(Path(__file__).parent)]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, config_folders))
    LabApp.launch_instance([*(f"--{name}={value}" for name, value in options.items()), *flags])


class OwnKernels(KernelSpecManager):
    """Offers this interpreter alone: a registered "python3" could point to another environment."""

    def _kernel_dirs_default(self) -> list[str]:
        return []


class Pairs(AsyncTextFileContentsManager):
    """Opens and saves the two files of a notebook together, and keeps every version that a save would drop.

    JupyterLab compares hashes before it saves, and its "File Changed" dialog drops one side of a conflict unseen. So
    the hash that it gets here is that of the version last opened or saved. The save then reaches `save`.
    """

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        self.opened: dict[str, list[str]] = {}  # by file: the versions of its pair that its editor started from

    async def get(self, path: str, content: bool = True, require_hash: bool = False, **options: object) -> dict:
        model = await super().get(path, content, require_hash=require_hash, **options)
        file = self._get_os_path(path)
        versions = self.versions(file) if require_hash else []
        if versions:
            if content or file not in self.opened:
                self.opened[file] = versions
            model["hash"] = sha256(repr(self.opened[file]).encode()).hexdigest()
        return model

    async def save(self, model: dict, path: str = "") -> dict:
        file = self._get_os_path(path)
        on_disk = self.versions(file)
        is_upload = model.get("format") == "base64"
        if on_disk and self.opened.get(file, on_disk) != on_disk and not is_upload:
            raise HTTPError(409, self.keep_conflicting(file, as_text(model["content"])))

        saved = await super().save(model, path)
        if on_disk and model["type"] == "file" and file.endswith(".py"):
            with suppress(Exception):  # text that is no notebook is still saved; opening or running it says why
                jupytext_command(["--quiet", "--to", "ipynb", "--update", file])
        self.opened[file] = self.versions(file)
        for replaced in set(on_disk) - set(self.opened[file]):
            self.keep(file, replaced)
        return saved

    async def delete_file(self, path: str) -> None:
        """A notebook goes together with its .py."""
        file = self._get_os_path(path)
        versions = self.versions(file) if file.endswith(".ipynb") else []
        await super().delete_file(path)
        if versions:
            self.keep(file, versions[0])
            Path(file).with_suffix(".py").unlink()

    def versions(self, file: str) -> list[str]:
        """The cells of the .py and of the .ipynb, both as text. Empty for a file that is not of a pair."""
        path = Path(file)
        if path.suffix not in (".py", ".ipynb") or not path.is_relative_to(Path(self.root_dir, "notebooks")):
            return []
        script, notebook = path.with_suffix(".py"), path.with_suffix(".ipynb")
        if not (script.is_file() and notebook.is_file()):
            return []
        versions = [script.read_text("utf-8", "replace")]
        with suppress(Exception):  # a damaged .ipynb must still open as text, to be mended
            versions.append(as_text(jupytext.read(notebook)))
        return versions

    def keep_conflicting(self, file: str, text: str) -> str:
        """Every save is kept aside until the editor is reloaded, so that nothing typed meanwhile is lost."""
        script = Path(file).with_suffix(".py")
        changed_at = max(path.stat().st_mtime for path in (script, script.with_suffix(".ipynb")))
        return (
            f"{script.stem} has changed on disk since it was opened here: the version there, of "
            f"{datetime.fromtimestamp(changed_at):%H:%M:%S}, is the newer one. Yours went to {self.keep(file, text)}. "
            f"Choose Reload in the File menu. To go on with yours instead, first copy that file over {script.name}."
        )

    def keep(self, file: str, text: str) -> str:
        copy = f"{KEPT}/{Path(file).stem}_{datetime.now():%Y-%m-%d_%H%M%S.%f}.py"
        write_atomic(Path(self.root_dir, copy), text.encode())
        return copy


def as_text(content: str | dict) -> str:
    """What an editor saves, in the form of a notebook's .py."""
    if isinstance(content, str):
        return content
    return jupytext.writes(nbformat.from_dict(content), "py:percent")
