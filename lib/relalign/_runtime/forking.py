"""Whether processes can be forked from a server that has imported the large libraries, and talk through files."""

import os
import sys
import tempfile


def short_temporary_path() -> bool:
    """The path of a socket file may have about 100 bytes."""
    return sys.platform != "win32" and len(os.fsencode(tempfile.gettempdir())) < 60


def can_fork() -> bool:
    """Only on Linux can a process that has loaded torch and its like safely be forked."""
    return sys.platform == "linux" and short_temporary_path()
