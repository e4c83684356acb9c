"""A file or a folder of recorded trials as a data set."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relalign.data import Dataset, make_dataset
from relalign.data.readers import SUFFIXES, Table, read, source_name, split_source
from relalign.data.readers.table import count, listing, printable
from relalign.errors import InputError


class Trial(NamedTuple):
    place: str  # the file, and the trial within it
    states: np.ndarray  # (T, d)
    dt: float | None


def recording_name(source: str) -> str:
    """The name shown in tables and figures: the file's stem plus the key, as plain text."""
    return source_name(source)


def load_recording(source: str, L: int, H: int) -> Dataset:
    """Split and z-score "path", "path:key" or a folder of trials, for windows of L + H steps."""
    path, key = split_source(source)
    tables, account = _read_folder(path, key) if path.is_dir() else _read_file(source)
    trials = [trial for place, table in tables.items() for trial in _trials(printable(place), table)]
    dt = _common_step(trials)
    (train, val, test), how = (_split_trials if len(trials) >= 3 else _split_in_time)(trials, L + H)
    step = "No time column, so dt = 1" if dt is None else f"dt = {dt:g}"
    note = (
        f"Read {account}. {step}. {how} Scaling comes from the training part alone. "
        "The reference for alignment is the observed state, which may be only part of the true one."
    )
    return make_dataset(recording_name(source), train, val, test, dt or 1.0, note)


def _read_file(source: str) -> tuple[dict[str, Table], str]:
    table = read(source)
    return {source: table}, table.summary


def _read_folder(folder: Path, key: str | None) -> tuple[dict[str, Table], str]:
    try:
        visible = sorted((p for p in folder.iterdir() if not p.name.startswith(".")), key=_natural_order)
    except OSError as error:
        raise InputError(f"{printable(str(folder))}: {error.strerror}; check the folder's rights") from None
    files = [p for p in visible if p.suffix.lower() in SUFFIXES and not p.is_dir()]
    if not files:
        raise InputError(f"{printable(str(folder))}: no trials; put in files of type {', '.join(SUFFIXES)}")
    tables = {str(p): read(f"{p}:{key}" if key else str(p)) for p in files}

    model = next((place for place, table in tables.items() if table.channels), str(files[0]))
    for place, table in tables.items():
        same_names = table.channels is None or _folded(table) == _folded(tables[model])
        if table.values.shape[-1] != tables[model].values.shape[-1] or not same_names:
            raise InputError(
                f"{printable(place)} has {_channels(table)} but {printable(model)} has "
                f"{_channels(tables[model])}; give every trial the same channels in the same order"
            )
    rows = sum(table.values[..., 0].size for table in tables.values())
    account = f"{count(len(files), 'file')} with {rows:,} rows in all, such as {tables[model].summary}"
    details = tables[model].summary.partition("; ")[2]
    if unlike := [t.summary for t in tables.values() if t.summary.partition("; ")[2] not in ("", details)]:
        account += f". Also {'. '.join(unlike[:8])}{' and more' if unlike[8:] else ''}"
    if skipped := [p.name for p in visible if str(p) not in tables]:
        account += f". Skipped, as not of a type that is read: {listing(skipped)}"
    return tables, account


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    """trial2 comes before trial10."""
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.name


def _folded(table: Table) -> list[str]:
    return [name.casefold() for name in table.channels or ()]


def _channels(table: Table) -> str:
    return count(table.values.shape[-1], "channel") + (f" ({listing(table.channels)})" if table.channels else "")


def _trials(place: str, table: Table) -> list[Trial]:
    *_, T, d = table.values.shape
    if d > T and table.time is None and table.trial is None:
        raise InputError(
            f"{place}: {count(T, 'step')} of {d:,} channels looks transposed; "
            "put time along the rows and channels along the columns, with fewer channels than steps"
        )
    if table.values.ndim == 3:
        return [Trial(f"{place}, trial {i + 1}", states, None) for i, states in enumerate(table.values)]
    labels = np.zeros(T) if table.trial is None else table.trial
    lines = np.arange(T) if table.lines is None else table.lines
    order = np.argsort(labels, kind="stable")
    _, starts = np.unique(labels[order], return_index=True)
    trials = []
    for rows in sorted(np.split(order, starts[1:]), key=lambda rows: rows[0]):
        where = place if table.trial is None else f"{place}, trial {str(labels[rows[0]])!r}"
        if table.time is None and (breaks := np.flatnonzero(np.diff(rows) > 1)).size:
            raise InputError(
                f"{where}: the label returns in line {lines[rows[breaks[0] + 1]]} after other trials; "
                "give each trial its own label, or add a time column"
            )
        dt = None if table.time is None or len(rows) < 2 else _step(where, table.time[rows], lines[rows])
        trials.append(Trial(where, table.values[rows], dt))
    return trials


def _step(place: str, time: np.ndarray, lines: np.ndarray) -> float:
    """The step of evenly spaced times. They may be off by their last printed digit, or by 2% of a step."""
    steps = np.diff(time)
    if (steps <= 0).any():
        raise InputError(
            f"{place}: the time does not rise at line {lines[(steps <= 0).argmax() + 1]}; sort the rows by "
            "time, add a 'trial' column if a new trial starts there, or rename the column if it is no time"
        )
    dt = (time[-1] - time[0]) / len(steps)
    drift = np.abs(time - time[0] - dt * np.arange(len(time))).max()
    if np.abs(steps - dt).max() > 0.4 * dt or drift > _last_digit(time) + 0.02 * dt:
        usual = np.median(steps)
        worst = np.abs(steps - usual).argmax()
        raise InputError(
            f"{place}: uneven time steps, {steps[worst]:g} before line {lines[worst + 1]} but usually "
            f"{usual:g}; resample to an even step, or start a new trial at each gap"
        )
    return float(f"{dt:.7g}")


def _last_digit(time: np.ndarray) -> float:
    """The place value of the last digit to which the largest times were printed."""
    magnitude = np.floor(np.log10(np.abs(time).max()))
    largest = time[np.abs(time) >= 10**magnitude] / 10**magnitude
    digits = next((k for k in range(15) if np.abs(largest - largest.round(k)).max() < 4e-15), 15)
    if len(largest) < 10 and len(largest) < len(time) - 1:  # too few to tell, as in a series that ends at 10
        return 10 * _last_digit(time[np.abs(time) < 10**magnitude])
    return float(10 ** (magnitude - digits))


def _common_step(trials: list[Trial]) -> float | None:
    timed = [(trial.dt, trial.place) for trial in trials if trial.dt is not None]
    if not timed:
        return None
    (least, here), (most, there) = min(timed), max(timed)
    if most > 1.01 * least:
        raise InputError(f"{there} has a time step of {most:g} but {here} has {least:g}; resample to one step")
    return float(np.median([dt for dt, _ in timed]))


def _split_trials(trials: list[Trial], window: int) -> tuple[list[list[np.ndarray]], str]:
    """Whole trials, shuffled in a fixed way so that a file sorted by condition does not bias the parts."""
    for place, states, _ in trials:
        if len(states) < window:
            raise InputError(
                f"{place} has {count(len(states), 'step')}, fewer than L + H = {window}; "
                "remove the trial or lower L and H"
            )
    held = max(1, round(len(trials) / 5))
    order = np.random.default_rng(0).permutation(len(trials))
    parts = [[trials[i].states for i in sorted(part)] for part in np.split(order, [-2 * held, -held])]
    how = f"Whole trials were split: {len(parts[0])} to training, {held} to validation and {held} to test."
    return parts, how


def _split_in_time(trials: list[Trial], window: int) -> tuple[list[list[np.ndarray]], str]:
    """Each series as training, gap, validation, gap, test, where the parts are 3 : 1 : 1."""
    parts: list[list[np.ndarray]] = [[], [], []]
    for place, states, _ in trials:
        held = (len(states) - 2 * window) // 5
        if held < window:
            raise InputError(
                f"{place} has {count(len(states), 'step')}, but to be split in time with L + H = {window} "
                f"it needs {7 * window:,}; record more, give 3 or more trials, or lower L and H"
            )
        parts[0].append(states[: -2 * (held + window)])
        parts[1].append(states[-2 * held - window : -held - window])
        parts[2].append(states[-held:])
    train, val, test = (sum(map(len, part)) for part in parts)
    return parts, (
        f"{'The series' if len(trials) == 1 else 'Each of the 2 trials'} was split in time, with gaps of "
        f"{window} steps: {train:,} steps to training, {val:,} to validation and {test:,} to test."
    )
