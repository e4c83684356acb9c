"""Numba's cache of compiled kernels. It only saves time, so training goes on when it cannot be read or written."""

from contextlib import suppress

from numba.core.base import BaseContext
from numba.core.caching import FunctionCache
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher

from relalign._runtime.notices import say_once

NO_CACHE = "compiled kernels cannot be kept, so each process compiles its own; set NUMBA_CACHE_DIR to a writable folder"


class ForgivingCache(FunctionCache):
    """Numba's cache, which holds an "overload" for each tuple `sig` of argument types, without its exceptions."""

    def load_overload(self, sig: tuple, target_context: BaseContext) -> CompileResult | None:
        """The compiled code from the disk, or None if it must be compiled."""
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # the files are pickles, and a damaged pickle can raise anything
            with suppress(OSError):
                self.flush()  # empties the index, so that the kernel that is compiled now can be saved
            return None

    def save_overload(self, sig: tuple, data: CompileResult) -> None:
        """Write compiled code to the disk, or say once that this is not possible."""
        try:
            super().save_overload(sig, data)
        except Exception:  # a full disk, or a damaged index that could not be emptied
            say_once(NO_CACHE)


def keep_on_disk(kernel: Dispatcher) -> None:
    """Do for a Numba function what `cache=True` does, if there is a place to write to."""
    try:
        kernel._cache = ForgivingCache(kernel.py_func)  # type: ignore[attr-defined]
    except RuntimeError:  # Numba can write neither beside the source nor in the home folder
        say_once(NO_CACHE)
