"""From a DataFrame, or the cells of a file, to a `Table`. A column is a channel unless it has another role."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from relalign.errors import InputError
from relalign.toolkit.readers import cells, gaps, roles
from relalign.toolkit.readers.bookkeeping import Chosen, with_bookkeeping
from relalign.toolkit.readers.cells import Column, Grid
from relalign.toolkit.readers.request import Request
from relalign.toolkit.readers.table import Table, as_text, listing, plain_name

SHOWN_ROLES = {"date": "time", "step": "time", "clock": "time", "counter": "index", "id": "index", "block": "label"}


def from_grid(grid: Grid, request: Request) -> Table:
    """Give each column its role, and make a table of the channels."""
    columns = []
    for position, (heading, column_cells) in enumerate(grid.frame.items()):
        name = " ".join(str(heading).split()) if grid.has_header else None
        columns.append(Column(position, name, column_cells, grid.unit))
    index = columns[: grid.index_count]
    chosen = choose_columns(columns, request)

    channels = chosen.get("columns") or _column_of_vectors(columns[grid.index_count :], request)
    _read_text(columns, channels, request, grid.separator)
    roles.assign_roles([column for column in columns if column.role is None and column not in channels], request)
    for column in index:
        if column.role is None and column not in channels:
            column.role = "id"

    # A column of vectors is an array, and the numbers beside it are only labels.
    is_array = any(column.role == "vectors" for column in channels)
    places = grid.frame.index.to_numpy()
    table = Table(np.empty((len(places), 0)), places, request, unit=grid.unit, is_array=is_array)
    table = with_bookkeeping(table, columns, chosen)
    channels = channels or [column for column in columns if column.role is None]
    if not channels:
        titles = listing([column.title for column in columns])
        raise InputError(f"no channels beside {titles}; add them, or give columns=[...]")

    table = replace(table, values=_values(channels))
    if is_array:
        table = table.remarking(f"the vectors of {listing([column.title for column in channels])}")
    elif grid.has_header:
        table = replace(table, channels=tuple(plain_name(column.name or "") for column in channels))
    else:
        table = replace(table, positions=[column.position for column in channels])
    return table.remarking(*remark_on_set_aside(columns, channels), *grid.remarks)


def choose_columns(columns: list[Column], request: Request) -> Chosen:
    """The columns that each option names. Each gets the role that its option stands for."""
    chosen = {}
    for option, role in {"columns": None, "ignore": "ignored", "time": "time", "trial": "trial", "ids": "id"}.items():
        keys = getattr(request, option)
        if keys is None or keys is False:
            continue
        is_several = isinstance(keys, Iterable) and not isinstance(keys, str)
        chosen[option] = [_find(columns, option, key) for key in (keys if is_several else [keys])]
        for column in chosen[option]:
            column.role = role
    return chosen


def _find(columns: list[Column], option: str, key: object) -> Column:
    """The column with exactly this name, or with it in another letter case, or at this position."""
    name = str(key).strip()
    matches = [column for column in columns if column.name == name]
    matches = matches or [column for column in columns if column.name and column.name.casefold() == name.casefold()]
    if not matches and isinstance(key, int | np.integer) and key is not True:
        matches = [column for column in columns if column.position == key]
    if len(matches) != 1:
        known = listing([str(column.key) for column in columns], 20)
        raise InputError(f"{option} names {key!r}, which is not one of its columns; choose from {known}")
    return matches[0]


def remark_on_set_aside(columns: list[Column], channels: list[Column]) -> list[str]:
    """The remark that names each column that is no channel, with its role."""
    channel_positions = {column.position for column in channels}
    titles = []
    for column in columns:
        if column.position not in channel_positions:
            role = SHOWN_ROLES.get(column.role or "", column.role)
            titles.append(f"{column.title} ({role})" if role else column.title)
    return [f"set aside: {listing(titles)}"] if titles else []


def _column_of_vectors(columns: list[Column], request: Request) -> list[Column]:
    """The one column that holds a vector in each cell, if there is one."""
    candidates = [column for column in columns if column.role is None and not column.is_numeric]
    with_vectors = [column for column in candidates if cells.holds_vectors(column.cells)]
    if len(with_vectors) > 1:
        readings = {f"for {column.title}": {"columns": [column.key]} for column in with_vectors[:3]}
        raise request.ambiguous("several columns hold vectors", readings)
    for column in with_vectors:
        length = cells.to_vectors(replace(column, cells=column.cells[: cells.HEAD])).shape[1]
        fraction_count = sum(other.cells.dtype.kind == "f" for other in columns)
        if fraction_count >= length:  # a short vector, such as a bounding box, may be the label
            readings = {"for the vectors": {"columns": [column.key]}, "for the numbers": {"ignore": [column.key]}}
            raise request.ambiguous(f"{column.title} holds vectors, beside as many columns of numbers", readings)
    return with_vectors


def _read_text(columns: list[Column], channels: list[Column], request: Request, separator: str) -> None:
    """Turn the columns of text that hold numbers into numbers. With known channels, the others may hold anything.

    From here on, a column holds numbers, typed dates, vectors, or the text of `as_text`, whose dtype is `object`.
    """
    for column in columns:
        if column.is_numeric or column.cells.dtype.kind in "mM" or column.role == "ignored":
            continue
        if column.cells.dtype.kind == "c":
            raise InputError(f"{column.title} holds complex numbers; give their real and imaginary parts")
        if column in channels and cells.holds_vectors(column.cells):
            column.role = "vectors"
            continue
        column.cells = as_text(column.cells)
        _check_no_totals(column)
        if (column.cells == "").all() and (not column.name or roles.named_role(column.name) == "id"):
            column.role = "empty"

    of_numbers = [column for column in columns if column.role in (None, "time") and _holds_numbers(column, channels)]
    wanted = [column for column in of_numbers if not channels or column in channels or column.role == "time"]
    of_text = [column for column in of_numbers if not column.is_numeric]
    for column in of_text:
        column.cells = cells.without_thousands_marks(column.cells)
    decimal_commas = cells.has_decimal_commas(wanted, separator)
    fix_for_missing = None if request.gaps else gaps.fix_for_missing(request)
    for column in of_text:
        if column in wanted:
            column.cells = cells.to_numbers(column, decimal_commas, fix_for_missing)
        else:
            with suppress(InputError):
                column.cells = cells.to_numbers(column, decimal_commas=True, fix_for_missing=None)


def _holds_numbers(column: Column, channels: list[Column]) -> bool:
    """Whether a column holds numbers, or text that stands for them. Labels stay text, even if they are digits."""
    if column.cells.dtype.kind != "O":
        return column.is_numeric
    if roles.named_role(column.name) in ("id", "trial", "subject", "label") and column not in channels:
        return bool(column.cells[: cells.HEAD].str.fullmatch(r"-?\d+[.,]\d+").mean() > 0.5)  # as a stock's "index" is
    return column in channels or cells.holds_numbers(column.cells)


def _check_no_totals(column: Column) -> None:
    last = column.cells.iloc[-1]
    if re.fullmatch("total|sum|mean|average", last, re.I) and (column.cells == last).sum() == 1:
        raise InputError(f"{column.unit} {column.cells.index[-1]} is a summary row ({last!r}); remove it")


def _values(channels: list[Column]) -> np.ndarray:
    """(N, k); float32 if all the channels are."""
    blocks = []
    for column in channels:
        if column.role == "vectors":
            blocks.append(cells.to_vectors(column))
        elif column.is_numeric:
            blocks.append(column.cells.to_numpy() if column.cells.dtype == np.float32 else column.numbers())
        else:
            raise InputError(f"{column.title} holds dates, which are no channel; leave it out of columns=[...]")
    return np.column_stack(blocks)
