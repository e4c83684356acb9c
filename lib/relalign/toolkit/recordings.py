"""A table of recorded trials as a data set."""

from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from relalign.errors import InputError
from relalign.systems import Dataset, make_dataset
from relalign.toolkit.readers import SUFFIXES, Table, read, rows, times
from relalign.toolkit.readers.table import count

MAX_CHANNELS = 2048
DELAYS = 8  # states in the delay embedding that stands for the state of a recording with one channel


class Trial(NamedTuple):
    place: str  # the file, and the trial within it
    states: np.ndarray  # (T, d)
    dt: float | None


def load_recording(source: Any, L: int, H: int) -> Dataset:
    """Split and z-score anything that `read` takes or returns, for windows of L + H steps."""
    table = read(source)
    _check_shape(table, L + H)
    parts = rows.trials_of(table)
    _check_blocks(table)
    trials, remarks = zip(*map(_trial, parts), strict=True)
    dt, single = _common_step(list(trials)), table.values.shape[1] == 1
    (train, val, test), how = (_split_trials if len(trials) >= 3 else _split_in_time)(list(trials), L + H)
    sentences = [
        f"Read {table.saying(*filter(None, dict.fromkeys(remarks)), *parts[0].said[len(table.said) :])}.",
        "No time column, so dt = 1." if dt is None else f"dt = {dt:g}.",
        f"{how} Scaling comes from the training part alone.",
        f"With one channel, a delay embedding of {min(DELAYS, L)} samples stands for the state."
        if single
        else "The observed state stands for the true one, of which it may be only a part.",
    ]
    name = path.stem if (path := PurePath(table.name)).suffix.lower() in SUFFIXES else table.name
    data = make_dataset(name, train, val, test, dt or 1.0, channels=table.channels)
    delays = min(DELAYS, L) if single else 1
    return replace(data, note=" ".join(sentences), delays=delays, recorded=True, differenced=table.differenced)


def _check_shape(table: Table, window: int) -> None:
    T, d = table.values.shape
    if d > T and table.time is None and table.trial is None and not table.oriented:
        fix = 'give axes="channel,time" if it is, and axes="time,channel" if it is not'
        raise InputError(f"{table.name}: {count(T, 'step')} of {d:,} channels looks transposed; {fix}")
    if table.shape and table.shape[1] < min(d, window) and not table.oriented:
        problem = f"trials of {count(table.shape[1], 'step')} and {d:,} channels look transposed"
        raise InputError(f'{table.name}: {problem}; give axes="trial,channel,time", or lower L and H')
    if d > MAX_CHANNELS:
        fix = "choose some with columns=[...], or keep their principal components"
        raise InputError(f"{table.name}: {d:,} channels exceed the limit of {MAX_CHANNELS:,}; {fix}")


def _check_blocks(table: Table) -> None:
    """Without times, a label that comes back may be another trial or more of the same."""
    if table.trial is not None and table.time is None and (back := np.diff(rows.codes(table.trial, 0)) < 0).any():
        problem = (
            f"trial {str(table.trial[back.argmax() + 1])!r}: the label returns in {table.where(back.argmax() + 1)}"
        )
        raise InputError(f"{table.name}, {problem}; give each trial its own label, or add a time column")


def _trial(t: Table) -> tuple[Trial, str]:
    """One trial, once its steps are known to be even; and a remark on its calendar."""
    place, time = t.name if t.trial is None else f"{t.name}, trial {str(t.trial[0])!r}", rows.clock(t)
    if time is None or np.isnan(time).any() or len(time) < 2:
        return Trial(place, t.values, None), ""
    word, otherwise = "index" if t.time is None else "time", "or give time=False to take the rows as they stand"
    if not (np.diff(time) > 0).all():
        problem = f"{place}: the {word} does not rise at {t.where((np.diff(time) <= 0).argmax() + 1)}"
        raise InputError(f"{problem}; remove repeated rows, add a 'trial' column if a trial starts there, {otherwise}")
    time, unit, remark = times.on_calendar(time) if t.clock == "dates" else (time, 1, "")
    if np.isnan(dt := times.even_step(time)):
        usual = np.median(steps := np.diff(time))
        worst = np.abs(steps - usual).argmax()
        problem = f"{place}: uneven {word} steps, {steps[worst]:g} before {t.where(worst + 1)} but usually {usual:g}"
        raise InputError(f"{problem}; resample to an even step, start a new trial at each gap, {otherwise}")
    return Trial(place, t.values, None if t.time is None else float(f"{dt * unit:.7g}")), remark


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
