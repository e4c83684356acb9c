"""Dates as seconds, and the step of a series of times, on a clock or a calendar."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from relalign.errors import InputError
from relalign.toolkit.readers.cells import MISSING, MONTH, Column, are_whole, to_labels

UNIT = r"[mμun]?s|m?secs?|(milli|micro)?seconds?|min|minutes?|h|hours?|days?|utc"
TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
DAY, MEAN_MONTH = 86400, 2629746
LENGTHS = {"hour": 3600, "minute": 60, "second": 1}
# A difference takes the finer unit of its two sides, and nanoseconds reach only from 1677 to 2262.
EPOCH = pd.Timestamp("1970-01-01", tz="UTC").as_unit("s")


def is_time_of_day(column: Column) -> bool:
    """Whether a column holds text such as 12:30."""
    return not column.is_numeric and TIME_OF_DAY.match(str(column.cells.iloc[0])) is not None


def are_written_dates(x: np.ndarray) -> bool:
    """Whether these numbers are all days as in 20240131, or all months as in 202401."""
    x = x[np.isfinite(x)]
    if not len(x) or x.min() < 1e5 or not are_whole(x) or len(np.unique(x)) < 8:
        return False
    if x.min() >= 1e7 and np.isin(x % 100, range(1, 32)).all():
        x = x // 100
    elif np.ptp(x) < 100:  # within one year, they may as well count something else
        return False
    return bool(x.max() < 2.3e5 and np.isin(x % 100, range(1, 13)).all())


def days_from_parts(parts: dict[str, np.ndarray]) -> np.ndarray:
    """The seconds since 1970 at which each day begins, from its year, and its quarter, month or day if they are known.

    Example:
        >>> days_from_parts({"year": np.array([1970.0]), "month": np.array([2.0]), "day": np.array([3.0])}) / DAY
        array([33.])
    """
    month = parts.get("month", 3 * parts.get("quarter", 1) - 2)
    months_since_1970 = 12 * (parts["year"] - 1970) + month - 1
    first_of_month = np.nan_to_num(months_since_1970).astype(int).astype("datetime64[M]").astype("datetime64[s]")
    time = first_of_month.astype(float) + DAY * (parts.get("day", 1) - 1)
    return np.where(np.isnan(months_since_1970), np.nan, time)


def seconds(column: Column) -> np.ndarray:
    """From a column of dates or times of day: typed, as text, or as numbers like 20240131. A missing one is NaN."""
    if column.cells.dtype.kind in "mM":
        return _since_1970(column.cells)
    text = to_labels(column.cells).str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)  # a comma in the seconds
    is_present = ~text.str.fullmatch(MISSING).to_numpy(bool)
    time = np.full(len(text), np.nan)
    if is_present.any():
        time[is_present] = _parse(replace(column, cells=text[is_present]))
    return time


def _parse(column: Column) -> np.ndarray:
    """The seconds of a column of text, under the one format that fits all its cells."""
    readings = _readings(column.cells)
    complete = [times for times in readings if not np.isnan(times).any()]
    if not complete:
        index = max(int(np.isnan(times).argmax()) for times in readings)  # where the best reading fails
        problem = f"{column.place(index)} is {column.cells.iloc[index][:40]!r}, not a time"
        raise InputError(f"{problem}; write every time as a number or as 2024-01-31 12:00:00")
    if all(np.allclose(np.diff(times), np.diff(complete[0]), atol=1e-6) for times in complete):
        return complete[0]

    # Day first and month first both fit, and disagree. Even steps under just one of them settle it.
    evenly_spaced = [times for times in complete if _has_even_steps(times)]
    if len(evenly_spaced) != 1:
        problem = f"{column.cells.iloc[0]!r} in {column.place(0)} may have the day or the month first"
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
    if re.fullmatch(r"\d\d?:\d\d(:\d\d)? ?[AP]M", first, re.I):
        return [_since_1970(pd.to_datetime("1970-01-01 " + cells, format="mixed", errors="coerce"))]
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
    if np.median(np.diff(days)) == 1 and len(weekdays := np.unique(days % 7)) == 5 and days[-1] >= 7:
        open_days = days // 7 * 5 + np.searchsorted(weekdays, days % 7)
        steps = np.diff(open_days)
        holidays = int((steps[steps <= 5] - 1).sum())  # a closure of a week or more stays a gap
        if holidays < 0.1 * len(days):
            business_days = np.cumsum([0, *np.where(steps <= 5, 1, steps)])
            return business_days, DAY, f"business days count as even steps, with {holidays} holidays left out"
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
