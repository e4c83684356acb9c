"""The study's look, which gives way to whatever its reader has set in Matplotlib."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib
from matplotlib.rcsetup import cycler

from relalign._runtime.notebooks import PLAIN_STYLE

BASE_FONT_SIZE = 9.0  # every other font size is written for this one, and follows a reader's `font.size`
FONT_SIZES = {
    "axes.titlesize": 10,
    "axes.labelsize": 9,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "legend.fontsize": 9,
}
CYCLE = ("#0173b2", "#de8f05", "#029e73", "#d55e00", "#cc78bc", "#ca9161", "#949494", "#56b4e9")  # "C0" to "C7"
STYLE: dict = {
    "font.size": BASE_FONT_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=CYCLE),
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4.8,
    "figure.constrained_layout.use": True,
    "figure.dpi": 80,
    "pdf.fonttype": 42,
}

# The study's own figures are drawn with these in any style.
REQUIRED = {
    "figure.constrained_layout.use": True,  # their panels and legends are placed by it
    "figure.autolayout": False,
    "pdf.fonttype": 42,  # TrueType, which journals ask for
    "text.usetex": False,  # their labels, and the names that users give, are not LaTeX
}

_rc: Any = matplotlib.rcParams
_defaults: Any = matplotlib.rcParamsDefault
_set_by_us: dict[str, list] = defaultdict(list)  # by setting, the values that `use` has given it


def use() -> None:
    """Give later figures the study's look, in every setting that the reader has left alone.

    Example:
        >>> use()
        >>> matplotlib.rcParams["font.size"]
        9.0
    """
    if PLAIN_STYLE in os.environ and not _set_by_us:
        matplotlib.rcdefaults()
        settings = STYLE | FONT_SIZES
    else:
        settings = look()
    for name, value in settings.items():
        _rc[name] = value
        _set_by_us[name].append(_rc[name])


def look() -> dict:
    """The part of the study's look that applies.

    Returns:
        Its value for each setting of Matplotlib that the reader has left alone.

    Example:
        >>> with temporarily({"font.size": 18}):
        ...     "font.size" in look(), look()["axes.titlesize"]
        (False, 20.0)
    """
    base_size = BASE_FONT_SIZE if _is_left_alone("font.size") else _rc["font.size"]
    sizes = {name: size * base_size / BASE_FONT_SIZE for name, size in FONT_SIZES.items()}
    return {name: value for name, value in (STYLE | sizes).items() if _is_left_alone(name)}


def _is_left_alone(name: str) -> bool:
    """Values are compared with `is`, which tells a reader's font size of 10 from Matplotlib's own 10."""
    if name in _set_by_us:
        return any(_rc[name] is value for value in _set_by_us[name])
    return _rc[name] is _defaults[name] and name not in _names_in_matplotlibrc()


@cache
def _names_in_matplotlibrc() -> set[str]:
    return set(matplotlib.rc_params_from_file(matplotlib.matplotlib_fname(), use_default_template=False))


def is_personal() -> bool:
    """Whether any setting differs from the study's look. A figure that is drawn so is not published.

    Example:
        >>> is_personal()
        False
    """
    if PLAIN_STYLE in os.environ:
        return False
    plain = dict(_defaults.copy()) | STYLE | FONT_SIZES
    set_by_jupyter = ("backend", "backend_fallback", "interactive")
    return any(_rc[name] != plain[name] for name in _rc if name not in set_by_jupyter)


@contextmanager
def temporarily(settings: Mapping[str, object]) -> Iterator[None]:
    """Change some settings for a block. `rc_context` would also undo what Jupyter sets up at the first figure.

    Args:
        settings: values for `rcParams`.

    Example:
        >>> with temporarily({"axes.titlepad": 1}):
        ...     matplotlib.rcParams["axes.titlepad"]
        1.0
    """
    before = {name: _rc[name] for name in settings}
    _rc.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            _rc._set(name, value)  # Matplotlib's documented way to put back the very same object
