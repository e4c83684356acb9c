"""The cylinder wake at Re = 100: POD coefficients from Brunton, Proctor and Kutz (PNAS, 2016).

A proper orthogonal decomposition (POD) reduces the simulated flow past a cylinder to the amplitudes of a few modes.
The two files ship in the source archive of pysindy 1.0.0 (MIT licence), and are cached at first use.
"""

import hashlib
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from relalign._runtime.atomic import write_atomic
from relalign.errors import InputError, ResourceError

DT = 0.02  # the time between two stored snapshots
ARCHIVE = "pysindy==1.0.0 --hash=sha256:3f3d1448ef77579abd95c6741a7d3a3f63ced1ac58f253ca4b4198c900dc1b2c"
FILES = {  # the long simulation and the short one, each with its SHA-256 hash
    "PODcoefficients.mat": "e9fe1d7a955faad2ff8e911199811bd1d0637c70400fbd216bc38f3134bd15cc",
    "PODcoefficients_run1.mat": "7f1f2aab392814a08d46517f772d6a2e01b92b088e5ff348610140bf421cbad0",
}
OFFLINE = f"set RELALIGN_WAKE_DIR to a folder with {' and '.join(FILES)} from pysindy 1.0.0's examples/data"


def wake_blocks(count: int, T: int, dt: float) -> np.ndarray:
    """Cut the two simulations of the wake, a long one and a short one, into blocks that do not overlap.

    The blocks come from the start of each simulation, where its transient is. The short one gives two blocks in five,
    if it has that many. They are dealt out in turn, so that every split gets some of both transients.

    Args:
        count: the number of blocks in the three splits together.
        T: the number of steps in a block.
        dt: the time between two steps, which must be a multiple of `DT`.

    Returns:
        (count, T, 3), in the order train, val, test. The channels are the first two POD modes and the shift mode.

    Example:
        >>> wake_blocks(count=6, T=100, dt=0.04).shape
        (6, 100, 3)
    """
    stride = max(1, round(dt / DT))
    if not np.isclose(stride, dt / DT):
        raise InputError(f"cylinder_wake was recorded every {DT}; choose a multiple of that for dt")
    folder = wake_folder()
    long_blocks, short_blocks = (_read_blocks(folder / name, T, stride) for name in FILES)
    available = len(long_blocks) + len(short_blocks)
    if count > available:
        problem = f"cylinder_wake holds {available} such trajectories, and 3 n is {count}"
        raise InputError(f"{problem}; lower n, T, dt or warmup")

    wanted_from_short = max(2 * count // 5, count - len(long_blocks))  # more, if the long one has too few
    short_blocks = short_blocks[:wanted_from_short]
    long_blocks = long_blocks[: count - len(short_blocks)]
    blocks = np.concatenate([long_blocks, short_blocks])
    return np.concatenate([blocks[0::3], blocks[1::3], blocks[2::3]])


def _read_blocks(file: Path, T: int, stride: int) -> np.ndarray:
    """All (blocks, T, 3) whole blocks of one simulation, of which every `stride`-th snapshot is kept."""
    from scipy.io import loadmat  # slow to import, and only the wake needs it

    coefficients = loadmat(file)
    states = np.hstack([coefficients["alpha"][:, :2], coefficients["alphaS"][:, :1]])[::stride]
    whole_blocks = len(states) // T
    return states[: whole_blocks * T].reshape(-1, T, 3)


def wake_folder() -> Path:
    """Find the wake's two files, and check them against their hashes.

    Returns:
        The folder that RELALIGN_WAKE_DIR names. Without that variable, a folder in the user's cache, into which the
        files are downloaded at first use.

    Example:
        >>> (wake_folder() / "PODcoefficients.mat").is_file()
        True
    """
    users_folder = os.environ.get("RELALIGN_WAKE_DIR")
    folder = Path(users_folder) if users_folder else _cache_folder()
    missing = _missing(folder)
    if missing:
        raise InputError(f"{folder / missing[0]} is missing or altered; {OFFLINE}")
    return folder


def _cache_folder() -> Path:
    """The folder in the user's cache, into which the files are fetched if they are not there yet."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "relalign"
    try:
        if not _missing(folder):
            return folder
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # so that a read-only folder fails here, and not after the download
    except OSError as error:
        problem = f"the wake data cannot be kept in {folder} ({error.strerror})"
        raise ResourceError(error.errno, f"{problem}; set XDG_CACHE_HOME to a folder that you can write to") from error
    _download(folder)
    return folder


def _missing(folder: Path) -> list[str]:
    """The names of the files that the folder lacks, or holds with other contents."""
    missing = []
    for name, expected_hash in FILES.items():
        file = folder / name
        if not file.is_file() or hashlib.sha256(file.read_bytes()).hexdigest() != expected_hash:
            missing.append(name)
    return missing


def _download(folder: Path) -> None:
    """Fetch pysindy's source archive, and copy the two files from it into the folder.

    pip does the download, because it follows the user's index settings and checks the hash before it opens the
    archive. That is why pip is one of our dependencies: an environment made by uv does not come with it.
    """
    with tempfile.TemporaryDirectory() as scratch:
        requirement = Path(scratch, "requirement.txt")  # pip takes a hash only from a file
        requirement.write_text(ARCHIVE)
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "pysindy"]
        command += ["--disable-pip-version-check", "--requirement", str(requirement), "--dest", scratch]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise InputError(f"pip could not fetch the wake data ({_cause(result.stderr)}); to work offline, {OFFLINE}")
        with tarfile.open(Path(scratch, "pysindy-1.0.0.tar.gz")) as archive:
            for name in FILES:
                member = archive.extractfile(f"pysindy-1.0.0/examples/data/{name}")
                if member:
                    write_atomic(folder / name, member.read())


def _cause(pip_messages: str) -> str:
    """The first sentence of pip's last error. The lines after it hold only details and hints."""
    lines = pip_messages.strip().splitlines() or ["no message"]
    errors = [line for line in lines if line.lower().startswith("error:")]
    last_error = (errors or lines)[-1]
    return last_error.partition(". ")[0]
