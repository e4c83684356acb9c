"""Executing notebooks with papermill, in a kernel of this interpreter, and leaving no process behind."""

import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import nbformat
import papermill
import psutil
from dask.system import CPU_COUNT
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbformat import NotebookNode

from relalign._runtime import notebooks
from relalign._runtime.atomic import write_atomic
from relalign._runtime.cli.kernels import INLINE_BACKEND, Forking
from relalign._runtime.forking import short_temporary_path

Returned = TypeVar("Returned")
MAX_KERNELS = 4  # each takes up to 1 GB


class Execution(NamedTuple):
    source: Path  # the notebook that the cells come from
    content: NotebookNode
    output: Path  # where the executed notebook is written
    working_folder: Path | None = None
    with_pictures: bool = True  # a notebook that is not kept needs none of its own


class OwnKernel(AsyncKernelManager):
    """Ignores registered kernels, among which a user's own "python3" could point to another environment."""

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
        self.provisioner = Forking(kernel_spec=self.kernel_spec_manager.get_kernel_spec("python3"), parent=self)
        if short_temporary_path():  # a socket file needs no port
            self.sockets = tempfile.TemporaryDirectory()
            self.transport = "ipc"
            self.ip = str(Path(self.sockets.name, "kernel"))

    async def interrupt_kernel(self) -> None:  # type: ignore[override]
        """A shutdown first interrupts the kernel, and an idle kernel reports that as an error."""


def execute(execution: Execution, parameters: dict) -> None:
    """Run a notebook and write it out, also when a cell fails. Progress bars reach the terminal."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    environment = os.environ | {notebooks.RUNNING: str(execution.source), "RELALIGN_COMMAND": "1"}
    environment["MPLBACKEND"] = INLINE_BACKEND if execution.with_pictures else "agg"  # whatever the user's shell says
    process_groups = []

    class ThisNotebooksKernel(OwnKernel):
        """Only the kernel gets the notebook's variables and folder, since other threads may run other notebooks."""

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            await super().start_kernel(**options | {"env": environment, "cwd": execution.working_folder})
            process_groups.append(self.provisioner.pgid)  # type: ignore[union-attr]

    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, execution.output.name)
        if notebooks.PLAIN_STYLE in environment:  # IPython's own configuration can style figures too
            environment["IPYTHONDIR"] = scratch
        try:
            papermill.execute_notebook(
                execution.content,
                written,
                parameters,
                progress_bar=False,
                stderr_file=sys.stderr,
                request_save_on_cell_execute=False,
                kernel_name="python3",
                language="python",
                kernel_manager_class=ThisNotebooksKernel,
                coalesce_streams=True,
            )
        finally:
            for group in process_groups:  # the kernel's workers. They write atomically, so they may die at any moment
                with suppress(ProcessLookupError, PermissionError):  # either says that none is left
                    os.killpg(group, signal.SIGKILL)
            with suppress(FileNotFoundError, nbformat.reader.NotJSONError):  # if papermill could not write it
                executed = nbformat.read(written, as_version=4)
                executed.metadata.pop("jupytext", None)  # a copy is not half of a pair
                write_atomic(execution.output, nbformat.writes(executed).encode())


def execute_together(executions: list[Execution], parameters: dict) -> None:
    """Run notebooks that need nothing from each other."""

    def execute_and_report(execution: Execution) -> None:
        execute(execution, parameters)
        say(f"{execution.source.stem} is done")

    side_by_side([partial(execute_and_report, execution) for execution in executions])


def side_by_side(tasks: list[Callable[[], Returned]], cores: int = 0) -> list[Returned]:
    """Do tasks that each keep a kernel busy, on some cores or with 0 on all. After a failure, no more start."""
    has_failed = threading.Event()

    def unless_one_has_failed(task: Callable[[], Returned]) -> Returned:
        if has_failed.is_set():
            raise CancelledError
        try:
            return task()
        except BaseException:
            has_failed.set()
            raise

    with ThreadPoolExecutor(min(cores or CPU_COUNT, CPU_COUNT, MAX_KERNELS)) as pool:
        return list(pool.map(unless_one_has_failed, tasks))


def say(line: str) -> None:
    """`print` would write the end of the line apart, so that another thread's line could come between."""
    print(line + "\n", end="", flush=True)


def stop_children() -> None:
    """Kill all kernels and their workers."""
    children = psutil.Process().children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, timeout=1)
