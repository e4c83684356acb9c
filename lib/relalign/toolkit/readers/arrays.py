"""From an array or a tensor to a `Table`. Its values are never looked at: only an option sets a column aside."""

import math
import re
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from relalign.errors import InputError
from relalign.toolkit.readers import formats, frames, roles
from relalign.toolkit.readers.bookkeeping import with_bookkeeping
from relalign.toolkit.readers.cells import Column
from relalign.toolkit.readers.request import Request
from relalign.toolkit.readers.table import Table, as_text, check_size

if TYPE_CHECKING:
    import xarray

TRIAL, TIME, CHANNEL = range(3)  # the kinds of axis, in the order that a table has them
AXES = {"trial": TRIAL, "time": TIME, "row": TIME, "sample": TIME, "channel": CHANNEL}


def from_array(source: object, request: Request, first_row: int) -> Table:
    """Read an array, a tensor, or an xarray with its coordinates. Messages count rows from `first_row`."""
    x = as_array(source)
    remarks = []
    if request.axes is not None:
        kinds = kinds_of_axes(request.axes, x.ndim)
    elif x.ndim == 3 and x.shape[1] > 1:
        kinds = [TRIAL, TIME, CHANNEL]
    else:
        kinds = [TIME] + [CHANNEL] * (x.ndim - 1)
        remarks = [f"an array of shape {x.shape} is taken as {len(x):,} rows; see axes="] if x.ndim > 2 else []

    n, T, k = (math.prod(np.compress(np.equal(kinds, kind), x.shape).tolist()) for kind in (TRIAL, TIME, CHANNEL))
    axis_order = np.argsort(kinds, kind="stable")
    values = x.transpose(axis_order).reshape(n * T, k)
    table = Table(values, np.arange(n * T) + first_row, request, is_array=True, remarks=tuple(remarks))
    if TRIAL in kinds:
        trial = None if request.trial is False else np.arange(n).repeat(T) + first_row
        table = replace(table, shape=(n, T), trial=trial)

    if hasattr(source, "coords") and hasattr(source, "dims"):
        return _with_coordinates(table, cast("xarray.DataArray", source), kinds)
    keys = (request.columns, request.ignore, request.time, request.trial, request.ids)
    names_columns = any(key is not None and key is not False for key in keys)
    return _with_chosen_columns(table) if names_columns else table


def as_array(x: object) -> Array:
    """Real numbers as float32 or float64, without a copy where that is possible."""
    if hasattr(x, "to_dense") or hasattr(x, "toarray"):  # a tensor, or one of SciPy's sparse matrices
        check_size(math.prod(x.shape))  # type: ignore[attr-defined]
        x = x.toarray() if hasattr(x, "toarray") else formats.from_torch(x)
    elif isinstance(x, list | tuple):
        x = [formats.from_torch(row) if hasattr(row, "to_dense") else row for row in x]
    elif isinstance(x, np.ma.MaskedArray) and x.mask.any():
        x = np.ma.filled(x.astype(float), np.nan)
    try:
        array = np.asarray(x)
    except (ValueError, RuntimeError):
        fix = "give rows of equal length, or a list with an array for each trial"
        raise InputError(f"it is not one table; {fix}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"it holds {array.dtype.name} values; give real numbers")
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"it has shape {array.shape}; give (rows, channels)")
    return array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64, copy=False)


def axis_names(axes: str) -> list[str]:
    """The names in the option `axes`, which is text or a list."""
    return re.findall(r"[^\s,]+", axes if isinstance(axes, str) else ",".join(map(str, np.ravel(axes))))


def kinds_of_axes(axes: str, ndim: int) -> list[int]:
    """The kind of each axis that the option `axes` names.

    Example:
        >>> kinds_of_axes("channels, time", ndim=2) == [CHANNEL, TIME]
        True
    """
    kinds = [AXES.get(name.lower().removesuffix("s"), -1) for name in axis_names(axes)]
    if -1 in kinds or kinds.count(TIME) != 1 or len(kinds) != ndim:
        raise InputError(f"axes is {axes!r}; name each of the {ndim} axes trial, time or channel, with time once")
    return kinds


def _with_chosen_columns(table: Table) -> Table:
    """Set aside the columns that the user has named as the time, the trial or the ids, or has not named as channels."""
    columns = [Column(j, None, pd.Series(x, table.rows, copy=False), "row") for j, x in enumerate(table.values.T)]
    chosen = frames.choose_columns(columns, table.request)
    table = with_bookkeeping(table, columns, chosen)
    channels = chosen.get("columns") or [column for column in columns if column.role is None]
    positions = [column.position for column in channels]
    if not positions:
        raise InputError("no channels are left; give an array with further columns")
    table = replace(table, values=table.values[:, positions], positions=positions)
    return table.remarking(*frames.remark_on_set_aside(columns, channels))


def _with_coordinates(table: Table, source: "xarray.DataArray", kinds: list[int]) -> Table:
    """An xarray's coordinates along its rows are labels, like the index of a DataFrame."""
    row_axes = [source.dims[axis] for axis in np.argsort(kinds, kind="stable") if kinds[axis] != CHANNEL]
    one_channel = source.isel({dim: 0 for dim in source.dims if dim not in row_axes}, drop=True)
    frame = one_channel.to_dataframe("", dim_order=row_axes).drop(columns="").reset_index()
    names = [name for name in frame if name in source.coords and source.coords[name].ndim]

    columns = []
    for position, name in enumerate(names):
        cells = frame[name] if frame[name].dtype.kind in "biufmM" else as_text(frame[name])
        columns.append(Column(position, str(name), cells.set_axis(table.rows), "row"))
    if table.request.columns is not None:
        raise InputError("an xarray takes no columns=; choose its channels with .sel or .isel")
    chosen = frames.choose_columns(columns, table.request)
    roles.assign_roles([column for column in columns if column.role is None], replace(table.request, raw=True))
    for column in columns:
        if column.name in row_axes[:-1]:
            column.role = "trial"
            table = replace(table, trial=None)  # these labels replace the numbers
        elif column.role is None:
            column.role = "id" if column.name == row_axes[-1] or column.cells.is_unique else "label"
    table = with_bookkeeping(table, columns, chosen)
    return table.remarking(*frames.remark_on_set_aside(columns, channels=[]))
