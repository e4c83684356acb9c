"""Kernels forked from one process that has imported the large libraries, and so saves each a few seconds."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from jupyter_client.provisioning import LocalProvisioner

LIBRARIES = ["ipykernel.kernelapp", "torch", "pandas", "matplotlib.pyplot", "scipy.integrate", "numba", "seaborn"]


def short_temporary_path() -> bool:
    """The path of a socket file may have about 100 bytes."""
    return sys.platform != "win32" and len(os.fsencode(tempfile.gettempdir())) < 60


def can_fork() -> bool:
    """Only on Linux can a process that has loaded these libraries safely be forked."""
    return sys.platform == "linux" and short_temporary_path()


def server() -> Any:
    (context := multiprocessing.get_context("forkserver")).set_forkserver_preload(LIBRARIES)
    return context


def elsewhere(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a forked process, so that the command itself never holds torch in memory."""
    if not can_fork():
        return function(*arguments)
    with ProcessPoolExecutor(1, server(), initializer=_move_in, initargs=(dict(os.environ), os.getcwd())) as pool:
        return pool.submit(function, *arguments).result()


class Forking(LocalProvisioner):
    async def launch_kernel(self, cmd: list[str], **options: Any) -> Any:
        if not can_fork():
            return await super().launch_kernel(cmd, **options)
        kernel: Any = Kernel(cmd[cmd.index("-f") :], options["env"], options.get("cwd") or os.getcwd())
        self.process, self.pid, self.pgid = kernel, kernel.pid, kernel.pid
        return self.connection_info


class Kernel:
    """A forked kernel, with the methods of `subprocess.Popen` that Jupyter calls."""

    stdin = stdout = stderr = None

    def __init__(self, flags: list[str], environment: dict[str, str], folder: str) -> None:
        self.child = server().Process(target=_serve, args=(flags, dict(environment), folder))
        self.child.start()
        self.pid, self.wait, self.kill, self.terminate = (
            self.child.pid,
            self.child.join,
            self.child.kill,
            self.child.terminate,
        )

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
    from ipykernel.kernelapp import IPKernelApp

    _move_in(environment, folder)
    pandas.options.display.max_columns = 20  # these two libraries were imported before there was a kernel to detect
    matplotlib.rcParams["backend"] = environment.get("MPLBACKEND") or "module://matplotlib_inline.backend_inline"
    IPKernelApp.launch_instance(flags, parent_handle=os.getppid())
