"""Executing notebooks with papermill, in a kernel of this interpreter, and leaving no process behind."""

import logging
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
import papermill
import psutil
from dask.system import CPU_COUNT
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from relalign._runtime.atomic import write_atomic
from relalign._runtime.cli.kernels import Forking, short_temporary_path

MAX_KERNELS = 4  # each takes up to 1 GB


class OwnKernel(AsyncKernelManager):
    """Ignores registered kernels, among which a user's own "python3" could point to another environment."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
        self.provisioner = Forking(kernel_spec=self.kernel_spec_manager.get_kernel_spec("python3"), parent=self)
        if short_temporary_path():  # a socket file needs no port
            self.sockets = tempfile.TemporaryDirectory()
            self.transport, self.ip = "ipc", str(Path(self.sockets.name, "kernel"))

    async def interrupt_kernel(self) -> None:  # type: ignore[override]
        """A shutdown first interrupts the kernel, and an idle kernel reports that as an error."""


def execute(notebook: Any, output: Path, parameters: dict, cwd: Path | None = None) -> None:
    """Run a notebook and write it to `output`, also when a cell fails. Progress bars reach the terminal."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        partial = Path(scratch, output.name)
        try:
            papermill.execute_notebook(
                notebook, partial, parameters, cwd=cwd, progress_bar=False, stderr_file=sys.stderr,
                request_save_on_cell_execute=False, kernel_name="python3", language="python",
                kernel_manager_class=OwnKernel, coalesce_streams=True,
            )  # fmt: skip
        finally:
            stop_children(spare_servers=True)
            with suppress(FileNotFoundError, nbformat.reader.NotJSONError):  # if papermill could not write it
                executed = nbformat.read(partial, as_version=4)
                executed.metadata.pop("jupytext", None)  # a copy is not half of a pair
                write_atomic(output, nbformat.writes(executed).encode())


def execute_together(notebooks: dict[Path, Any], parameters: dict, cwd: Path | None = None) -> None:
    """Run notebooks that need nothing from each other, one to a core, and write each to its path."""
    count, context = min(MAX_KERNELS, CPU_COUNT), multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(count, context, initializer=_use_one_core)  # `execute` ends all children of its process
    try:
        tasks = {pool.submit(execute, notebook, path, parameters, cwd): path for path, notebook in notebooks.items()}
        for task in as_completed(tasks):
            task.result()
            print(f"{tasks[task].stem} is done", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


def _use_one_core() -> None:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def stop_children(spare_servers: bool = False) -> None:
    """Kill the kernel and its workers. They write atomically, so this can happen at any moment."""
    me = psutil.Process()
    servers = [
        p
        for p in me.children()
        if spare_servers and "multiprocessing" in " ".join(p.as_dict(["cmdline"])["cmdline"] or ())
    ]
    children = [child for child in me.children(recursive=True) if child not in servers]  # those fork the next kernel
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, timeout=1)
