"""Kernels forked from one process that has imported the large libraries, and so saves each a few seconds."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.context import ForkServerContext
from typing import Any, TypeVar

from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.provisioning import LocalProvisioner

from relalign._runtime.forking import can_fork

INLINE_BACKEND = "module://matplotlib_inline.backend_inline"  # puts figures into a notebook's outputs
LIBRARIES = [
    "ipykernel.kernelapp",
    "scipy.integrate",
    "seaborn",
    "relalign.study.study",
    "relalign._runtime.fast.step",
]
Returned = TypeVar("Returned")


def server() -> ForkServerContext:
    """Processes that are started from it have the large libraries imported already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    return context


def elsewhere(function: Callable[..., Returned], *arguments: object) -> Returned:
    """Call a function in a forked process, so that the command itself never holds torch in memory."""
    if not can_fork():
        return function(*arguments)
    with ProcessPoolExecutor(1, server(), initializer=_move_in, initargs=(dict(os.environ), os.getcwd())) as pool:
        return pool.submit(function, *arguments).result()


class Forking(LocalProvisioner):
    """Tells Jupyter to start a kernel by forking the server."""

    async def launch_kernel(self, cmd: list[str], **options: Any) -> KernelConnectionInfo:
        if not can_fork():
            return await super().launch_kernel(cmd, **options)
        kernel_flags = cmd[cmd.index("-f") :]
        kernel = ForkedKernel(kernel_flags, options["env"], options.get("cwd") or os.getcwd())
        self.process = kernel  # type: ignore[assignment]
        self.pid = self.pgid = kernel.pid
        return self.connection_info


class ForkedKernel:
    """A kernel's process, with the methods of `subprocess.Popen` that Jupyter calls."""

    stdin = stdout = stderr = None

    def __init__(self, flags: list[str], environment: dict[str, str], folder: str) -> None:
        self.child = server().Process(target=_serve, args=(flags, dict(environment), folder))
        self.child.start()
        self.pid = self.child.pid
        self.wait = self.child.join
        self.kill = self.child.kill
        self.terminate = self.child.terminate

    def poll(self) -> int | None:
        return self.child.exitcode

    def send_signal(self, number: int) -> None:
        if self.pid and self.poll() is None:
            os.kill(self.pid, number)


def _move_in(environment: dict[str, str], folder: str) -> None:
    """Take on the caller's surroundings, and end, with all descendants, when the caller does."""

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os.killpg(0, signal.SIGKILL)

    gc.freeze()  # else each collection would walk, and so copy, all objects of the libraries
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _serve(flags: list[str], environment: dict[str, str], folder: str) -> None:
    import matplotlib
    import pandas
    from ipykernel.ipkernel import IPythonKernel
    from ipykernel.kernelapp import IPKernelApp

    _move_in(environment, folder)
    pandas.options.display.max_columns = 20  # these two libraries were imported before there was a kernel to detect
    matplotlib.rcParams["backend"] = environment.get("MPLBACKEND") or INLINE_BACKEND
    # The whole group of processes is ended from outside. The kernel would wait seconds for its workers' server.
    IPythonKernel._process_children = lambda kernel: []  # type: ignore[method-assign, assignment]
    IPKernelApp.launch_instance(flags, parent_handle=os.getppid())
