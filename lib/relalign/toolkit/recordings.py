"""A user's recording as a data set: its time steps are checked, and it is split so that no window leaks.

A *trial* is one recorded trajectory: T steps of d channels.
"""

from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from relalign.errors import InputError
from relalign.systems import Dataset, make_dataset
from relalign.toolkit.readers import Table, gaps, read, rows, times
from relalign.toolkit.readers.files import SUFFIXES
from relalign.toolkit.readers.table import count

MAX_CHANNELS = 2048
DELAYS = 8  # states in the delay embedding that stands for the state of a recording with one channel


class _Trial(NamedTuple):
    """One trial, whose steps are known to be even."""

    place: str  # for messages: the file, and the trial within it
    states: np.ndarray  # (T, d)
    dt: float | None = None  # None if the trial has no times
    calendar_remark: str = ""  # such as "months count as even steps"


class _Split(NamedTuple):
    """The (T, d) trajectories of each part, and a sentence that says how they were divided."""

    train: list[np.ndarray]
    val: list[np.ndarray]
    test: list[np.ndarray]
    description: str


def load_recording(source: object, L: int, H: int) -> Dataset:
    """Split a recording into training, validation and test parts, at 3 : 1 : 1, and z-score it.

    With three trials or more, each part gets whole trials. One or two trials are cut in time.

    Args:
        source: anything that `read` takes or returns.
        L: the length of a window.
        H: the length of the horizon. Every part must hold L + H steps.

    Returns:
        The data set. Its `note` says what was read and how it was split.

    Example:
        >>> trials = np.random.default_rng(0).normal(size=(10, 30, 2))
        >>> data = load_recording(trials, L=8, H=4)
        >>> len(data.train), len(data.val), len(data.test)
        (6, 2, 2)
    """
    window = L + H
    table = read(source)
    _check_shape(table, window)
    _check_trials_are_contiguous(table)
    table = rows.in_order(table)
    gaps.check_recording(table)
    table, trial_tables = _long_enough_trials(table, window)
    trials = [_as_trial(trial_table) for trial_table in trial_tables]
    table = table.remarking(*dict.fromkeys(trial.calendar_remark for trial in trials if trial.calendar_remark))
    dt = _common_step(trials)
    split = _split(trials, window, has_gaps=table.request.gaps is not None)

    # One channel is no state, so its last few samples stand for the state.
    if table.values.shape[1] == 1:
        delays = min(DELAYS, L)
        about_state = f"With one channel, a delay embedding of {delays} samples stands for the state."
    else:
        delays = 1
        about_state = "The observed state stands for the true one, of which it may be only a part."
    sentences = [
        f"Read {table}.",
        "No time column, so dt = 1." if dt is None else f"dt = {dt:g}.",
        split.description,
        "Scaling comes from the training part alone.",
        about_state,
    ]

    channels = table.channels or [str(position + 1) for position in table.positions or ()]
    data = make_dataset(_name_of(table), split.train, split.val, split.test, dt or 1.0, channels or None)
    return replace(data, note=" ".join(sentences), delays=delays, recorded=True, differenced=table.differenced)


def _name_of(table: Table) -> str:
    """The table's name without the suffix of a file format. A folder called "my.trials" keeps its whole name."""
    path = PurePath(table.name)
    return path.stem if path.suffix.lower() in SUFFIXES else table.name


def _long_enough_trials(table: Table, window: int) -> tuple[Table, list[Table]]:
    """The trials. Of those between gaps, whose lengths nobody chose, any without a whole window is left out."""
    trials = rows.trials_of(table)
    long_enough = [trial for trial in trials if len(trial.values) >= window]
    if table.request.gaps is None or len(long_enough) == len(trials):
        return table, trials
    if not long_enough:
        longest = max(len(trial.values) for trial in trials)
        problem = f"the longest stretch between gaps has {count(longest, 'step')}, fewer than L + H = {window}"
        raise InputError(f"{table.name}: {problem}; fill in the short gaps, or lower L and H")
    remark = f"left out {count(len(trials) - len(long_enough), 'trial')} of fewer than L + H = {window} steps"
    return table.remarking(remark), long_enough


# Checks


def _check_shape(table: Table, window: int) -> None:
    """Refuse data that look transposed, unless the user has named the axes; and data with too many channels."""
    T, d = table.values.shape
    has_named_axes = table.request.axes is not None
    rows_are_known_to_be_steps = has_named_axes or table.time is not None or table.trial is not None
    if d > T and not rows_are_known_to_be_steps:
        fix = 'give axes="channel,time" if it is, and axes="time,channel" if it is not'
        raise InputError(f"{table.name}: {count(T, 'step')} of {d:,} channels looks transposed; {fix}")
    if table.shape and not has_named_axes:  # a three-dimensional array
        trial_length = table.shape[1]
        if trial_length < min(d, window):
            problem = f"trials of {count(trial_length, 'step')} and {d:,} channels look transposed"
            raise InputError(f'{table.name}: {problem}; give axes="trial,channel,time", or lower L and H')
    if d > MAX_CHANNELS:
        fix = "choose some with columns=[...], or keep their principal components"
        raise InputError(f"{table.name}: {d:,} channels exceed the limit of {MAX_CHANNELS:,}; {fix}")


def _check_trials_are_contiguous(table: Table) -> None:
    """Refuse a trial label that comes back. Without times, that may be another trial or more of the same."""
    if table.trial is None or table.time is not None:
        return
    goes_back = np.diff(rows.trial_numbers(table)) < 0
    if goes_back.any():
        row = goes_back.argmax() + 1
        problem = f"trial {str(table.trial[row])!r}: the label returns in {table.where(row)}"
        raise InputError(f"{table.name}, {problem}; give each trial its own label, or add a time column")


def _as_trial(table: Table) -> _Trial:
    """The rows of one trial, once its times, or else its counter, are found to rise in even steps."""
    place = table.name
    if table.trial is not None:
        place += f", trial {str(table.trial[0])!r}"
    clock = rows.clock(table)
    if clock is None or np.isnan(clock).any() or len(clock) < 2:
        return _Trial(place, table.values)

    clock_name = "index" if table.time is None else "time"
    last_resort = "or give time=False to take the rows as they stand"
    rises = np.diff(clock) > 0
    if not rises.all():
        problem = f"the {clock_name} does not rise at {table.where(rises.argmin() + 1)}"
        fix = "remove repeated rows, add a 'trial' column if a trial starts there"
        raise InputError(f"{place}: {problem}; {fix}, {last_resort}")

    unit = 1.0
    calendar_remark = ""
    if table.time_kind == "dates":  # months and business days are even steps, though their lengths in seconds differ
        clock, unit, calendar_remark = times.on_calendar(clock)
    step = times.even_step(clock)
    if np.isnan(step):
        problem = f"uneven {clock_name} steps, {_oddest_step(table, clock)}"
        fix = "resample to an even step"
        if table.request.gaps is None:
            fix += f", end a trial at each gap with {table.request.call(gaps='split')}"
        raise InputError(f"{place}: {problem}; {fix}, {last_resort}")

    dt = None if table.time is None else float(f"{step * unit:.7g}")  # seven digits, so that 0.1 reads as 0.1
    return _Trial(place, table.values, dt, calendar_remark)


def _oddest_step(table: Table, clock: np.ndarray) -> str:
    """For a message: the step that is furthest from the usual one, and where it is."""
    steps = np.diff(clock)
    usual = np.median(steps)
    oddest = np.abs(steps - usual).argmax()
    return f"{steps[oddest]:g} before {table.where(oddest + 1)} but usually {usual:g}"


def _common_step(trials: list[_Trial]) -> float | None:
    """The time step that the trials share to within 1%, or None if none has times."""
    steps_and_places = [(trial.dt, trial.place) for trial in trials if trial.dt is not None]
    if not steps_and_places:
        return None
    shortest, place_of_shortest = min(steps_and_places)
    longest, place_of_longest = max(steps_and_places)
    if longest > 1.01 * shortest:
        problem = f"{place_of_longest} has a time step of {longest:g} but {place_of_shortest} has {shortest:g}"
        raise InputError(f"{problem}; resample to one step")
    return float(np.median([step for step, _ in steps_and_places]))


# Splitting


def _split(trials: list[_Trial], window: int, has_gaps: bool) -> _Split:
    """Deal out three trials or more, and cut fewer in time. Those between gaps may be too unequal to deal out."""
    if not has_gaps:
        return _split_trials(trials, window) if len(trials) >= 3 else _split_in_time(trials, window)

    long = [trial for trial in trials if len(trial.states) >= 7 * window]
    if len(trials) >= 3:
        split = _split_trials(trials, window)
        train, val, test = (sum(map(len, part)) for part in (split.train, split.val, split.test))
        is_balanced = train >= 0.4 * (train + val + test) and min(val, test) >= 0.1 * train
        if is_balanced or not long:
            return split
    split = _split_in_time(long or trials, window)
    short = [trial.states for trial in trials if len(trial.states) < 7 * window]
    if not short:
        return split
    description = f"{split.description} Training also has {count(len(short), 'shorter trial')}."
    return split._replace(train=split.train + short, description=description)


def _split_trials(trials: list[_Trial], window: int) -> _Split:
    """Deal out whole trials. They are shuffled, in a fixed way, so that a file sorted by condition biases no part."""
    for trial in trials:
        if len(trial.states) < window:
            problem = f"{trial.place} has {count(len(trial.states), 'step')}, fewer than L + H = {window}"
            raise InputError(f"{problem}; remove the trial or lower L and H")

    held_out = max(1, round(len(trials) / 5))  # for validation, and as many for testing
    order = np.random.default_rng(0).permutation(len(trials))
    train = [trials[i].states for i in sorted(order[: -2 * held_out])]
    val = [trials[i].states for i in sorted(order[-2 * held_out : -held_out])]
    test = [trials[i].states for i in sorted(order[-held_out:])]
    description = f"Whole trials were split: {len(train)} to training, {held_out} to validation and {held_out} to test."
    return _Split(train, val, test, description)


def _split_in_time(trials: list[_Trial], window: int) -> _Split:
    """Cut each trial into training, a gap, validation, a gap, and test. A gap is as long as a window."""
    train, val, test = [], [], []
    for trial in trials:
        T = len(trial.states)
        held_out = (T - 2 * window) // 5  # steps for validation, and as many for testing
        if held_out < window:
            raise InputError(
                f"{trial.place} has {count(T, 'step')}, but to be split in time with L + H = {window} "
                f"it needs {7 * window:,}; record more, give 3 or more trials, or lower L and H"
            )
        test_start = T - held_out
        val_end = test_start - window
        val_start = val_end - held_out
        train_end = val_start - window
        train.append(trial.states[:train_end])
        val.append(trial.states[val_start:val_end])
        test.append(trial.states[test_start:])

    subject = "The series" if len(trials) == 1 else f"Each of the {len(trials)} trials"
    train_steps = sum(len(states) for states in train)
    held_out_steps = sum(len(states) for states in test)
    description = (
        f"{subject} was split in time, with gaps of {window} steps: "
        f"{train_steps:,} steps to training, {held_out_steps:,} to validation and {held_out_steps:,} to test."
    )
    return _Split(train, val, test, description)
