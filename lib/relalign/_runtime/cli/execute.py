"""Executing notebooks with papermill, in a kernel of this interpreter, and leaving no process behind."""

import logging
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import nbformat
import papermill
import psutil
from dask.system import CPU_COUNT
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbformat import NotebookNode

from relalign._runtime import notebooks
from relalign._runtime.atomic import write_atomic
from relalign._runtime.cli.kernels import Forking, short_temporary_path

MAX_KERNELS = 4  # each takes up to 1 GB


class Execution(NamedTuple):
    source: Path  # the notebook that the cells come from
    content: NotebookNode
    output: Path  # where the executed notebook is written
    working_folder: Path | None = None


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
    for_the_kernel = {notebooks.RUNNING: str(execution.source), "RELALIGN_COMMAND": "1"}
    os.environ.update(for_the_kernel)
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, execution.output.name)
        try:
            papermill.execute_notebook(
                execution.content,
                written,
                parameters,
                cwd=execution.working_folder,
                progress_bar=False,
                stderr_file=sys.stderr,
                request_save_on_cell_execute=False,
                kernel_name="python3",
                language="python",
                kernel_manager_class=OwnKernel,
                coalesce_streams=True,
            )
        finally:
            for name in for_the_kernel:
                del os.environ[name]
            stop_children(spare_servers=True)
            with suppress(FileNotFoundError, nbformat.reader.NotJSONError):  # if papermill could not write it
                executed = nbformat.read(written, as_version=4)
                executed.metadata.pop("jupytext", None)  # a copy is not half of a pair
                write_atomic(execution.output, nbformat.writes(executed).encode())


def execute_together(executions: list[Execution], parameters: dict) -> None:
    """Run notebooks that need nothing from each other, one to a core."""
    # Each needs a process of its own, since `execute` ends all children of its process.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(min(MAX_KERNELS, CPU_COUNT), context, initializer=_use_one_core)
    try:
        tasks = {pool.submit(execute, execution, parameters): execution for execution in executions}
        for task in as_completed(tasks):
            task.result()
            print(f"{tasks[task].source.stem} is done", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


def stop_children(spare_servers: bool = False) -> None:
    """Kill the kernel and its workers. They write atomically, so this can happen at any moment."""
    this_process = psutil.Process()
    servers = list(filter(_is_a_server, this_process.children())) if spare_servers else []
    children = [child for child in this_process.children(recursive=True) if child not in servers]
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, timeout=1)


def _is_a_server(process: psutil.Process) -> bool:
    """Whether it is one of multiprocessing's own, which fork the next kernel."""
    command_line = process.as_dict(["cmdline"])["cmdline"] or []
    return "multiprocessing" in " ".join(command_line)


def _use_one_core() -> None:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
