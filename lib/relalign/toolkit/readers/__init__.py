"""One way in for files, DataFrames and arrays.

An array is data: nothing is dropped, reordered or cut because of its values. In a table, a column's role comes from its
type, its name, or from plainly counting the rows. What can be read in two ways is refused, with the call for each.

    files, formats, text                   from a path to an array, or to the cells of a table
    arrays, frames                         from those to a `Table`
    cells, roles, bookkeeping, times       the type and the role of a column; the times, trials and ids of the rows
    rows, gaps                             their order; missing values and padding

A CSV goes through `files.load` (bytes), `text.read_grid` (cells of text), `frames.from_grid` (numbers, with
`roles.assign_roles`), and `gaps.without_gaps`.
"""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from relalign.errors import InputError
from relalign.toolkit.readers import arrays, files, frames, rows, text
from relalign.toolkit.readers.cells import Grid
from relalign.toolkit.readers.files import split_source
from relalign.toolkit.readers.gaps import check_recording, without_gaps
from relalign.toolkit.readers.labels import read_labels
from relalign.toolkit.readers.request import ColumnKey, Request
from relalign.toolkit.readers.table import Table, count, listing, plain_name

__all__ = ["Table", "plain_name", "read", "read_labels", "split_source"]


def read(
    source: object,
    *,
    columns: Sequence[ColumnKey] | None = None,
    ignore: Sequence[ColumnKey] | None = None,
    time: ColumnKey | Sequence[ColumnKey] | None = None,
    trial: ColumnKey | Sequence[ColumnKey] | None = None,
    ids: ColumnKey | None = None,
    axes: str | None = None,
    header: bool | None = None,
    missing: float | Sequence[float] | None = None,
    gaps: str | None = None,
    padding: float | None = None,
    difference: bool = False,
    raw: bool = False,
) -> Table:
    """Read a file, a table or an array, as a space or as a recording. Print the result to see what was read.

    It names what a table has lost: a column that goes in even steps is set aside as a clock, and rows of one number
    that fill up short trials are left out as padding. `raw=True` keeps both.

    Args:
        source: a file, "file:key" for one of several arrays in it, a folder with a file for each trial, a DataFrame,
            an array, a tensor, or a list of trials or batches.
        columns: the channels. Here and below, a column is given by its name or by its position from 0.
        ignore: columns that are no channels, whatever they hold.
        time: the column that holds the times, or False to ignore times and ids.
        trial: the column that holds the trial labels, or False for one series.
        ids: the column by which `compare` matches the rows, or False to pair them as they stand.
        axes: those of an array, such as "channel,time" or "time,trial,channel". Several "channel" axes are flattened.
        header: whether a first line of numbers names the columns.
        missing: the number that marks a missing value, or a list of them.
        gaps: "split" ends a trial at each row with a missing value, and at each jump in time.
        padding: leave out the rows that hold nothing but this number.
        difference: take each row less the one before it in its trial, which removes a trend.
        raw: take all numbers for data, unless their column's name says otherwise.

    Returns:
        A `Table`, which `compare` takes as a space and `train` as a recording. Its `values` are (N, k) finite numbers,
        in the order of the source. Only `gaps` and `difference` sort them, by trial and time.

    Raises:
        InputError: if the data are ambiguous or broken. The message says where, and which call settles it.

    Example:
        >>> frame = pd.DataFrame({"time": [0.0, 0.5, 1.0, 1.5], "x": [1.5, 0.25, None, 2.0]})
        >>> read(frame[:2])
        data: 2 rows x 1 channel (x); set aside: column 'time' (time)
        >>> read(frame, gaps="split").trial.tolist()
        [1, 1, 2]
    """
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    request = Request(path, columns, ignore, time, trial, ids, axes, header, missing, gaps, padding, difference, raw)
    table = _read(source, request)
    if difference:
        check_recording(table)
        table = rows.differenced(table)
    return table


def _read(source: object, request: Request) -> Table:
    if not isinstance(source, str | os.PathLike):
        return _from_memory(source, request, first_row=0)
    source = os.fspath(source)
    if os.path.isdir(split_source(source)[0]):
        return _from_folder(source, request)
    with files.naming(source):
        content, name, remarks = files.load(source)
        if isinstance(content, bytes):
            is_sheet = split_source(source)[0].suffix.lower() == ".xlsx"
            table = _from_grid(text.read_grid(content, request, is_sheet), request)
        else:
            table = _from_memory(content, request, first_row=1)
    return replace(table, name=name).remarking(*remarks)


def _from_folder(source: str, request: Request) -> Table:
    folder, key = split_source(source)
    with files.naming(str(folder)):
        paths, skipped = files.files_of(folder)
    trials = [_read(f"{path}:{key}" if key else path, request) for path in paths]
    with files.naming(str(folder)):
        table = rows.joined({plain_name(path.name): trial for path, trial in zip(paths, trials, strict=True)})
    remarks = [f"from {count(len(paths), 'file')}", *table.remarks]
    if skipped:
        remarks.append(f"skipped, as not of a type that is read: {listing(skipped)}")
    return replace(table, name=plain_name(folder.resolve().name), remarks=tuple(remarks))


def _from_memory(x: object, request: Request, first_row: int) -> Table:
    """Messages count rows from `first_row`, which is 0 in Python and 1 in a file."""
    if isinstance(x, Table):
        if request.options().keys() - {"difference", "raw"}:
            raise InputError("this has been read already; give the options to the first ra.read")
        return replace(x, request=replace(x.request, raw=True)) if request.raw else x
    if isinstance(x, list | tuple) and _holds_trials(x):
        return _from_list(x, request, first_row)

    if isinstance(x, np.ndarray) and x.dtype.names:  # its fields are named columns
        x = pd.DataFrame({name: list(x.ravel()[name]) for name in x.dtype.names})
    elif hasattr(x, "to_pandas") and not hasattr(x, "dims"):  # a table of Polars, Arrow or Hugging Face
        x = x.to_pandas()
    if not isinstance(x, pd.DataFrame | pd.Series):
        return without_gaps(arrays.from_array(x, request, first_row))

    frame = pd.DataFrame(x)
    if frame.empty:
        raise InputError(f"the table has shape {frame.shape}; give a row for each sample")
    has_default_index = frame.index.names == [None] and frame.index.equals(pd.RangeIndex(len(frame)))
    index_count = 0 if has_default_index else frame.index.nlevels
    if not has_default_index:
        frame = frame.reset_index(names=[name or "" for name in frame.index.names], allow_duplicates=True)
    frame.index = pd.RangeIndex(first_row, first_row + len(frame))
    table = _from_grid(Grid(frame, index_count=index_count), request)
    return replace(table, has_default_index=has_default_index and len(table.values) == len(frame))


def _from_grid(grid: Grid, request: Request) -> Table:
    if request.axes is not None and arrays.kinds_of_axes(request.axes, 2) == [arrays.CHANNEL, arrays.TIME]:
        # Each row is a channel. So the numbers are read as they stand, and get their roles once they are turned.
        as_they_stand = Request(request.path, request.columns, trial=False, gaps=request.gaps, raw=True)
        numbers = frames.from_grid(grid, as_they_stand)
        turned = pd.DataFrame(numbers.values.T, index=np.arange(numbers.values.shape[1]) + 1)
        grid = Grid(turned, has_header=False, unit="step", remarks=numbers.remarks)
        request = replace(request, columns=None)
    return without_gaps(frames.from_grid(grid, request))


def _holds_trials(members: Sequence) -> bool:
    """Whether a list holds arrays, tables or files. A list of vectors of one length is one array, row by row."""
    if any(isinstance(member, str | os.PathLike | Table) for member in members):
        return True
    shapes = {tuple(getattr(member, "shape", ())) for member in members}
    return () not in shapes and (len(shapes) > 1 or any(len(shape) > 1 for shape in shapes))


def _from_list(members: Sequence, request: Request, first_row: int) -> Table:
    """Each member is a trial. A batch of independent rows may be taken for one, and a batch of trials holds several."""
    member_request = request
    if request.axes is not None and len(arrays.axis_names(request.axes)) > getattr(members[0], "ndim", 2):
        outer_axis, *inner_axes = arrays.axis_names(request.axes)  # the first name is that of the list itself
        if arrays.kinds_of_axes(request.axes, len(inner_axes) + 1)[0] != arrays.TRIAL:
            return _from_memory(arrays.as_array(members), request, first_row)
        member_request = replace(request, axes=",".join(inner_axes))

    tables = {}
    for number, member in enumerate(members):
        with files.naming(f"member {number}"):
            tables[f"member {number}"] = _read(member, Request() if isinstance(member, Table) else member_request)
    table = rows.joined(tables)
    table = replace(table, name="data", request=request, rows=np.arange(len(table.values)) + first_row, unit="row")
    table = replace(table, member_lengths=tuple(len(member.values) for member in tables.values()))
    return table.remarking(f"joined from a list of {len(members)}")
