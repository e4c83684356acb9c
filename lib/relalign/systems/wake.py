"""The cylinder wake at Re = 100: POD coefficients from Brunton, Proctor and Kutz (PNAS, 2016).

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

DT = 0.02
ARCHIVE = "pysindy==1.0.0 --hash=sha256:3f3d1448ef77579abd95c6741a7d3a3f63ced1ac58f253ca4b4198c900dc1b2c"
FILES = {
    "PODcoefficients.mat": "e9fe1d7a955faad2ff8e911199811bd1d0637c70400fbd216bc38f3134bd15cc",
    "PODcoefficients_run1.mat": "7f1f2aab392814a08d46517f772d6a2e01b92b088e5ff348610140bf421cbad0",
}
OFFLINE = f"set RELALIGN_WAKE_DIR to a folder with {' and '.join(FILES)} from pysindy 1.0.0's examples/data"


def wake_blocks(count: int, T: int, dt: float) -> np.ndarray:
    """(count, T, 3) non-overlapping blocks, in the order train, val, test.

    They are the start of the long simulation and of the short one, which gives up to two in five. They are dealt
    out in turn, so that every split gets some of both transients.
    """
    from scipy.io import loadmat

    if not np.isclose(stride := max(1, round(dt / DT)), dt / DT):
        raise InputError(f"cylinder_wake was recorded every {DT}; choose a multiple of that for dt")
    folder = wake_folder()
    runs = [np.hstack([m["alpha"][:, :2], m["alphaS"][:, :1]])[::stride] for m in (loadmat(folder / f) for f in FILES)]
    long, short = (x[: len(x) // T * T].reshape(-1, T, 3) for x in runs)
    if count > (most := len(long) + len(short)):
        raise InputError(f"cylinder_wake holds {most} such trajectories, and 3 n is {count}; lower n, T, dt or warmup")
    short = short[: max(2 * count // 5, count - len(long))]
    blocks = np.concatenate([long[: count - len(short)], short])
    return np.concatenate([blocks[split::3] for split in range(3)])


def wake_folder() -> Path:
    """A folder with both files, checked against their hashes."""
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
    return [
        name
        for name, digest in FILES.items()
        if not (folder / name).is_file() or hashlib.sha256((folder / name).read_bytes()).hexdigest() != digest
    ]


def _download(folder: Path) -> None:
    """pip follows the user's index settings, and checks the hash before it opens the archive.

    It is one of our dependencies for this reason, since an environment made by uv does not come with it.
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
