"""JupyterLab on the checkout, where either file of a paired notebook can be edited and no save loses an edit."""

from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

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
    options = {
        "ServerApp.root_dir": notebooks.CHECKOUT,
        "ServerApp.contents_manager_class": f"{__name__}.Pairs",
        "ServerApp.kernel_spec_manager_class": f"{__name__}.OwnKernels",
        "LabApp.default_url": "/lab/tree/notebooks",
        "LabApp.workspaces_dir": notebooks.CHECKOUT / "runs" / ".lab",  # the open tabs, apart from other projects'
    }
    LabApp.launch_instance([*(f"--{name}={value}" for name, value in options.items()), *flags])


class OwnKernels(KernelSpecManager):
    """Offers this interpreter alone: a registered "python3" could point to another environment."""

    def _kernel_dirs_default(self) -> list[str]:
        return []


class Pairs(AsyncTextFileContentsManager):
    """JupyterLab compares hashes before it saves, and its "File Changed" dialog drops one side of a conflict unseen.

    So a pair's hash is that of the version last opened or saved. The save then gets here, where both sides are kept.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.shown: dict[str, list[str]] = {}  # by file: the versions of its pair that its editor started from

    async def get(self, path: str, content: bool = True, require_hash: bool = False, **options: Any) -> dict:
        model = await super().get(path, content, require_hash=require_hash, **options)
        if require_hash and (versions := self.versions(file := self._get_os_path(path))):
            if content or file not in self.shown:
                self.shown[file] = versions
            model["hash"] = sha256(repr(self.shown[file]).encode()).hexdigest()
        return model

    async def save(self, model: dict, path: str = "") -> dict:
        before = self.versions(file := self._get_os_path(path))
        if before and self.shown.get(file, before) != before and model.get("format") != "base64":  # not an upload
            self.shown[file] = before  # so that the next save asks which side to take
            copy = self.keep(file, as_text(model["content"]))
            raise HTTPError(
                409,
                f"{Path(file).stem} has changed on disk since it was opened here, so this version went to {copy}. "
                "Save again to choose between the two. Whichever you drop is kept in that folder.",
            )
        saved = await super().save(model, path)
        if before and model["type"] == "file" and file.endswith(".py"):
            with suppress(Exception):  # text that is no notebook is still saved; opening or running it says why
                jupytext_command(["--quiet", "--to", "ipynb", "--update", file])
        self.shown[file] = self.versions(file)
        for text in set(before) - set(self.shown[file]):
            self.keep(file, text)
        return saved

    def versions(self, file: str) -> list[str]:
        """The cells of the .py and of the .ipynb, both as text. Empty for a file that is not of a pair."""
        py, ipynb = pair = [Path(file).parent / f"{Path(file).stem}.{suffix}" for suffix in ("py", "ipynb")]
        if (
            Path(file) not in pair
            or not py.is_relative_to(Path(self.root_dir, "notebooks"))
            or not all(map(Path.is_file, pair))
        ):
            return []
        found = [py.read_text("utf-8", "replace")]
        with suppress(Exception):  # a damaged .ipynb must still open as text, to be mended
            found.append(as_text(jupytext.read(ipynb)))
        return found

    def keep(self, file: str, text: str) -> str:
        copy = f"{KEPT}/{Path(file).stem}_{datetime.now():%Y-%m-%d_%H%M%S.%f}.py"
        write_atomic(Path(self.root_dir, copy), text.encode())
        return copy


def as_text(content: Any) -> str:
    return content if isinstance(content, str) else jupytext.writes(nbformat.from_dict(content), "py:percent")
