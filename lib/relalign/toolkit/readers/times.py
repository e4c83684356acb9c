"""Dates as seconds, and the step of a series of times, on a clock or a calendar."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from relalign.errors import InputError
from relalign.toolkit.readers.table import as_text

UNIT = r"[mμun]?s|m?secs?|(milli|micro)?seconds?|min|minutes?|h|hours?|days?|utc"
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    rf"\d{{1,4}}[-/.](\d\d?|{MONTH})[-/.]\d{{2,4}}|\d{{4}}/\d\d?/\d|\d\d?:\d\d|\d+ days"
    r"|\d{4}[-/M]\d\d$|\d{4}[- ]?Q[1-4]$"
    rf"|(\d\d? )?{MONTH}[- ](\d\d?, )?\d{{4}}|\d{{4}} {MONTH}$",
    re.I,
)
DAY, MEAN_MONTH = 86400, 2629746
# A difference takes the finer unit of its two sides, and nanoseconds reach only from 1677 to 2262.
EPOCH = pd.Timestamp("1970-01-01", tz="UTC").as_unit("s")


def seconds(column: pd.Series, title: str, unit: str) -> np.ndarray:
    """From a column of dates or clock times, typed or as text. Its index says where each is."""
    cells = as_text(column)
    if column.dtype.kind in "mM":
        readings = [_since_1970(column)]
    else:
        cells = cells.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)  # a decimal comma in the seconds
        readings = _readings(cells)

    complete = [times for times in readings if not np.isnan(times).any()]
    if not complete:
        row = max(int(np.isnan(times).argmax()) for times in readings)  # where the best reading fails
        problem = f"{unit} {column.index[row]}, {title} is {cells.iloc[row][:40]!r}, not a time"
        raise InputError(f"{problem}; write every time as a number or as 2024-01-31 12:00:00")
    if all(np.allclose(np.diff(times), np.diff(complete[0]), atol=1e-6) for times in complete):
        return complete[0]

    # Day first and month first both fit, and disagree. Even steps under just one of them settle it.
    evenly_spaced = [times for times in complete if _has_even_steps(times)]
    if len(evenly_spaced) != 1:
        problem = f"{cells.iloc[0]!r} in {unit} {column.index[0]} may have the day or the month first"
        raise InputError(f"{problem}; write dates as 2024-01-31")
    return evenly_spaced[0]


def _has_even_steps(times: np.ndarray) -> bool:
    if len(times) <= 12:  # twelve days of one month could as well be one day of twelve months
        return False
    calendar_times = on_calendar(np.unique(times))[0]
    return bool(np.ptp(np.diff(calendar_times)) == 0)


def _readings(cells: pd.Series) -> list[np.ndarray]:
    """The seconds under each format that the first cell allows, with NaN where a cell does not fit it."""
    first = cells.iloc[0]
    if re.fullmatch(r"(\d+ days? )?\d+:\d\d(:\d\d(\.\d+)?)?|\d+ days?", first):  # a clock or a duration
        with_seconds = cells.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
        return [_since_1970(pd.to_timedelta(with_seconds, errors="coerce"))]

    cells = cells.str.replace(r"^(\d{4})[- ]?[Qq]([1-4])$", _first_month_of_quarter, regex=True)
    cells = cells.str.replace(r"^(\d{4})M?(\d\d)$", r"\1-\2", regex=True)  # 1950M01 and 195001
    readings = []
    with warnings.catch_warnings(action="ignore"):  # pandas warns about the order of day and month; we try both
        for date_format in _possible_formats(first):
            dates = pd.to_datetime(cells, format=date_format, utc=True, errors="coerce")
            if date_format == "mixed":
                # Where it sees no year, pandas 3 puts the year 1: a spreadsheet's "Jan-20" would be the 20th day.
                dates = dates.where(dates.dt.year != 1)
            readings.append(_since_1970(dates))
    return readings


def _first_month_of_quarter(year_and_quarter: re.Match) -> str:
    year, quarter = year_and_quarter.groups()
    return f"{year}-{3 * int(quarter) - 2:02}"


def _possible_formats(date: str) -> list[str]:
    """The formats, as `pd.to_datetime` names them, in which this date may be written."""
    if re.search(MONTH, date, re.I):
        return ["mixed"]
    if re.match(r"\d{4}", date):
        return ["ISO8601"]
    orders = [True] if re.match(r"\d\d?\.", date) else [True, False]  # 01.02.2024 is in February
    return [guess_datetime_format(date, dayfirst=day_first) or "ISO8601" for day_first in orders]


def _since_1970(column: pd.Series) -> np.ndarray:
    """Seconds since 1970 for dates, and the length in seconds for durations."""
    are_durations = column.dtype.kind == "m"
    durations = column if are_durations else pd.to_datetime(column, utc=True) - EPOCH
    return durations.dt.total_seconds().to_numpy()


def on_calendar(time: np.ndarray) -> tuple[np.ndarray, float, str]:
    """Rising dates as counts of months, days or business days; that unit in seconds; and a remark. Else unchanged."""
    days = np.round((time - time[0]) / DAY)
    if len(time) < 2 or np.abs(time - time[0] - DAY * days).max() > 3600 or not np.diff(days).all():  # summer time
        return time, 1, ""
    if np.diff(days).min() >= 28 and np.ptp(np.diff(days)):
        months = np.round(days * DAY / MEAN_MONTH)
        if np.abs(days - months * MEAN_MONTH / DAY).max() <= 6:
            return months, MEAN_MONTH, "months count as even steps"
    if np.median(np.diff(days)) == 1 and len(weekdays := np.unique(days % 7)) == 5:
        open_days = days // 7 * 5 + np.searchsorted(weekdays, days % 7)
        if np.diff(open_days).max() <= 5 and (closed := int(open_days[-1]) + 1 - len(days)) < 0.1 * len(days):
            return np.arange(len(days)), DAY, f"business days count as even steps, with {closed} holidays left out"
    return days, DAY, ""


def even_step(time: np.ndarray) -> float:
    """The step of even times, which may be off by their last printed digit, or by 2% of a step; or NaN."""
    steps = np.diff(time)
    dt = (time[-1] - time[0]) / len(steps)
    drift = np.abs(time - time[0] - dt * np.arange(len(time))).max()
    return np.nan if np.abs(steps - dt).max() > 0.4 * dt or drift > _last_digit(time) + 0.02 * dt else float(dt)


def _last_digit(time: np.ndarray) -> float:
    """The place value of the last digit to which the largest times were printed."""
    magnitude = np.floor(np.log10(np.abs(time).max()))
    largest = time[np.abs(time) >= 10**magnitude] / 10**magnitude
    digits = next((k for k in range(15) if np.abs(largest - largest.round(k)).max() < 4e-15), 15)
    if len(largest) < 10 and len(largest) < len(time) - 1:  # too few to tell, as in a series that ends at 10
        return 10 * _last_digit(time[np.abs(time) < 10**magnitude])
    return float(10 ** (magnitude - digits))
