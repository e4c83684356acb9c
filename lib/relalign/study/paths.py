"""Where a notebook on a user's own files finds them, and where it writes.

JupyterLab runs a notebook in the notebook's folder, and the command runs it in the terminal's. These functions give a
relative path the same meaning in both. It starts from the running notebook's folder, from notebooks/ or from the
repository, whichever holds the file first. Only after those is the working folder tried.
"""

import glob
import os
from pathlib import Path

from relalign._runtime import notebooks
from relalign._runtime.results.opening import own_folder
from relalign.toolkit.readers import split_source
from relalign.toolkit.sources import split_options


def find_source(source: str | os.PathLike) -> str:
    """Find a file or a folder that a notebook names.

    Args:
        source: a path, perhaps followed by ":key", or by options in brackets.

    Returns:
        The same with an absolute path. If nothing is found, it is returned as it was, for `read` to refuse.

    Example:
        >>> find_source("01_systems.py(raw=True)").endswith("/notebooks/01_systems.py(raw=True)")
        True
        >>> find_source("nowhere.csv")
        'nowhere.csv'
    """
    source = os.path.expanduser(source)
    name, _ = split_options(source)
    for folder in _starting_folders():
        path, _ = split_source(os.path.join(folder, name))
        if path.exists():
            return os.path.join(folder, source)
    return source


def find_matches(pattern: str | os.PathLike) -> list[str]:
    """Find the files that match a pattern, in the first folder that holds any.

    Args:
        pattern: a path with wildcards, such as "latents/*.npy".

    Returns:
        Their absolute paths, sorted. If there are none, the pattern is taken for one source, as by `find_source`.

    Example:
        >>> [Path(path).name for path in find_matches("0[12]_*.py")]
        ['01_systems.py', '02_models.py']
    """
    for folder in _starting_folders():
        matches = glob.glob(os.path.expanduser(pattern), root_dir=folder)
        if matches:
            return [os.path.join(folder, match) for match in sorted(matches)]
    return [find_source(pattern)]


def output_folder(profile: str | None, out: str | os.PathLike | None) -> Path:
    """The folder that a notebook's parameters name, which is where a `Study` would keep its results.

    Args:
        profile: the notebook's parameter of that name.
        out: likewise.

    Returns:
        `out` if it is given. Otherwise runs/<profile> in the repository, or without a profile, runs/ itself.

    Example:
        >>> output_folder("quick", None).parts[-2:]
        ('runs', 'quick')
    """
    return own_folder(profile or "", None if out is None else Path(out)).root


def _starting_folders() -> list[Path]:
    running = notebooks.running_path()
    folders = [running.parent if running else None, notebooks.FOLDER, notebooks.CHECKOUT, Path.cwd()]
    return [folder for folder in folders if folder is not None]
