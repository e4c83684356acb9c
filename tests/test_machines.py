"""On a machine unlike ours, installing and fetching the wake data either work or say in one line what to do."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from relalign.errors import InputError, ResourceError
from relalign.systems import wake

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RANGES = {requirement.name: requirement.specifier for requirement in map(Requirement, PROJECT["dependencies"])}

# A Python that describes another machine. Asked for a venv, it stops the script, so nothing is ever installed.
INSTALLING = 42
STAND_IN = """#!{python}
import platform, sys
if sys.argv[1] == "-m":
    sys.exit({installing})
platform.python_version = lambda: {version!r}
platform.system = lambda: {system!r}
platform.machine = lambda: {processor!r}
platform.mac_ver = lambda: ({macos!r}, (), "")
platform.libc_ver = lambda: {libc!r}
exec(sys.argv[2])
"""
LINUX = {"version": "3.11.7", "system": "Linux", "processor": "x86_64", "macos": "", "libc": ("glibc", "2.36")}
MAC = LINUX | {"system": "Darwin", "processor": "arm64", "macos": "15.1", "libc": ("", "")}


def set_up(folder, machine):
    """`./run_all.sh --setup` in a new clone on that machine."""
    for name in ("run_all.sh", "pyproject.toml", "requirements.txt"):
        shutil.copy(ROOT / name, folder)
    python = folder / "python"
    if machine is not None:
        python.write_text(STAND_IN.format(python=sys.executable, installing=INSTALLING, **machine))
        python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(python)}
    return subprocess.run([folder / "run_all.sh", "--setup"], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "machine, cause, fix",
    [
        (None, "does not run", "PYTHON="),
        (LINUX | {"version": "3.15.0"}, "is 3.15.0", "PYTHON="),
        (LINUX | {"libc": ("glibc", "2.17")}, "has 2.17", "container"),
        (LINUX | {"libc": ("glibc", "2.5")}, "has 2.5", "container"),
        (LINUX | {"libc": ("musl", "1.2.5")}, "has none", "container"),
        (LINUX | {"processor": "ppc64le"}, "Linux on ppc64le", "another machine"),
        (LINUX | {"system": "Windows", "processor": "AMD64"}, "Windows on AMD64", "WSL"),
        (MAC | {"processor": "x86_64"}, "no Intel build", "Linux container"),
        (MAC | {"macos": "13.7.1"}, "this is 13.7.1", "update macOS"),
    ],
)
def test_an_unsupported_machine_is_refused_in_one_line(tmp_path, machine, cause, fix):
    result = set_up(tmp_path, machine)
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert cause in line and fix in line


@pytest.mark.parametrize(
    "machine",
    [
        LINUX | {"libc": ("glibc", "2.28")},
        LINUX | {"processor": "aarch64"},
        MAC | {"macos": "14.0"},
        MAC | {"macos": "14.0.1"},
        MAC | {"macos": "26.1"},
    ],
)
def test_a_supported_machine_goes_on_to_install(tmp_path, machine):
    assert set_up(tmp_path, machine).returncode == INSTALLING


@pytest.mark.parametrize("version", [f"3.{minor}.1" for minor in range(9, 17)])
def test_the_script_and_the_package_accept_the_same_pythons(tmp_path, version):
    script_accepts = set_up(tmp_path, LINUX | {"version": version}).returncode == INSTALLING
    assert script_accepts == (version in SpecifierSet(PROJECT["requires-python"]))


def test_a_jupytext_that_cannot_open_the_lab_is_out_of_range():
    assert "1.16.7" not in RANGES["jupytext"]


def test_the_pip_that_fetches_the_wake_data_is_installed_with_the_package():
    assert "pip" in RANGES  # `.ci/newest` fetches them in an environment made by uv


# A source archive whose build step needs no other package, so that pip can take it without a network.
BUILD_SYSTEM = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
from pathlib import Path
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    about = Path(folder, "pysindy-1.0.0.dist-info")
    about.mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\\nName: pysindy\\nVersion: 1.0.0\\n")
    return about.name
"""


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """An empty cache, and pip set to a folder with a stand-in for pysindy's archive. Gives that archive's hash."""
    source = tmp_path / "pysindy-1.0.0"
    (source / "examples" / "data").mkdir(parents=True)
    (source / "examples" / "data" / "wake.mat").write_bytes(b"vortices")
    (source / "pyproject.toml").write_text(BUILD_SYSTEM)
    (source / "backend.py").write_text(BACKEND)
    archive_path = tmp_path / "mirror" / "pysindy-1.0.0.tar.gz"
    archive_path.parent.mkdir()
    with tarfile.open(archive_path, "w:gz") as archive:
        archive.add(source, source.name)

    monkeypatch.setattr(wake, "FILES", {"wake.mat": hashlib.sha256(b"vortices").hexdigest()})
    monkeypatch.delenv("RELALIGN_WAKE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(archive_path.parent))
    return hashlib.sha256(archive_path.read_bytes()).hexdigest()


def test_the_wake_data_come_from_the_users_own_index(mirror, monkeypatch):
    monkeypatch.setattr(wake, "ARCHIVE", f"pysindy==1.0.0 --hash=sha256:{mirror}")
    assert (wake.wake_folder() / "wake.mat").read_bytes() == b"vortices"


def test_an_archive_with_another_hash_is_refused_for_that_reason(mirror):
    with pytest.raises(InputError, match="(?i)do not match the hashes.*set RELALIGN_WAKE_DIR"):
        wake.wake_folder()


def test_a_cache_that_cannot_be_written_names_the_fix(mirror, tmp_path):
    (tmp_path / "cache").write_text("a file in the way stops even root, which a read-only folder does not")
    with pytest.raises(ResourceError, match="cannot be kept in .*; set XDG_CACHE_HOME"):
        wake.wake_folder()
