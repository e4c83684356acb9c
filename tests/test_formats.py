"""Calendars are even steps, and spreadsheets, Parquet, HDF5 and MATLAB's structs give the numbers that they hold."""

import errno
import struct
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.io import savemat

import relalign as ra
from relalign.errors import InputError
from relalign.toolkit.recordings import MAX_CHANNELS, load_recording
from relalign.toolkit.sources import load_source

X = np.random.default_rng(0).normal(size=(100, 2))
DAY, MONTH = 86400, 2629746
MONTHS, DAYS = (pd.date_range("1950-01-01", periods=100, freq=freq) for freq in ("MS", "D"))
BUSINESS = pd.bdate_range("2020-01-01", periods=103)


def is_x(data):
    return torch.equal(data.train, load_recording(X, 6, 4).train)


@pytest.mark.parametrize(
    "dates, dt",
    [
        (MONTHS, MONTH),
        (MONTHS + pd.offsets.MonthEnd(), MONTH),
        *((MONTHS.strftime(form), MONTH) for form in ("%Y-%m", "%Y%m", "%YM%m", "%b %Y", "%m/%d/%Y", "%Y%m%d")),
        (pd.date_range("1950", periods=100, freq="QS"), 3 * MONTH),
        (pd.period_range("1950", periods=100, freq="Q"), 3 * MONTH),
        (pd.date_range("1900", periods=100, freq="YE"), 12 * MONTH),
        (pd.date_range("1950", periods=100, freq="BME"), MONTH),
        (pd.date_range("1950", periods=100, freq="4W"), 28 * DAY),
        (DAYS.strftime("%Y%m%d").astype(int), DAY),
        (pd.date_range("2020-03-01", periods=100, tz="Europe/Berlin"), DAY),
        (BUSINESS[:100], DAY),
        (BUSINESS.delete([12, 40, 41]), DAY),
    ],
)
def test_a_calendar_is_even_whatever_its_name_and_direction(tmp_path, dates, dt):
    table = pd.DataFrame({"when": dates, "u": X[:, 0], "v": X[:, 1]})
    table[::-1].to_csv(tmp_path / "newest_first.csv", index=False)
    for source in (table, table.set_index("when"), tmp_path / "newest_first.csv"):
        assert is_x(data := load_recording(source, 6, 4)) and data.dt == pytest.approx(dt)


@pytest.mark.parametrize("freq", ["MS", "D", "YS", "h"])
def test_a_gap_in_a_calendar_is_still_refused(freq):
    dates = pd.date_range("1900", periods=101, freq=freq).delete(40)
    with pytest.raises(InputError, match="uneven time steps, .* before row 40"):
        load_recording(pd.DataFrame(X, dates), 6, 4)


def test_a_table_is_the_same_in_excel_parquet_and_hdf5(tmp_path):
    table = pd.DataFrame({"Date": MONTHS, "u": X[:, 0], "v": X[:, 1]})
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        table.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
        book.sheets["Data"]["A1"] = "Two channels, by month"
        book.book.create_sheet("Read me", 0)["A1"] = "Measured in 1950"
    table.set_index("Date").to_parquet(tmp_path / "a.parquet")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["day1/signal"], file["day1/rate"] = X, 30.0
        file["records"] = table[["u", "v"]].to_records()
    for name in ("a.xlsx", "a.xlsx:Data", "a.parquet", "a.h5:day1/signal", "a.h5:day1.signal", "a.h5:records"):
        np.testing.assert_allclose((found := ra.read(f"{tmp_path}/{name}")).values, X, rtol=1e-14)
        assert (found.time_kind == "dates") == ("h5" not in name)


def test_a_spreadsheet_names_the_row_of_a_broken_cell_and_its_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"u": [1.5, None, 2.5], "v": 1.5}).to_excel(book, sheet_name="one", startrow=1, index=False)
        pd.DataFrame(X).to_excel(book, sheet_name="two")
    for key, message in {"": r"\(one, two\); pick one", ":one": "row 4, column 'u' is empty"}.items():
        with pytest.raises(InputError, match=message):
            ra.read(f"{tmp_path}/a.xlsx{key}")


def matlab_element(kind, content):
    return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)


def matlab_object(name):
    """A variable of class opaque, as MATLAB writes a string or a table."""
    numbers = [(6, struct.pack("<II", 13, 0)), (5, struct.pack("<ii", 1, 1)), (1, b""), (6, struct.pack("<I", 1))]
    parts = [(6, struct.pack("<II", 17, 0)), (1, name), (1, b"MCOS"), (1, b"string")]
    parts.append((14, b"".join(matlab_element(*part) for part in numbers)))
    return matlab_element(14, b"".join(matlab_element(*part) for part in parts))


def test_matlabs_structs_cells_and_sparse_matrices(tmp_path):
    content = {"session": {"rates": X, "name": "m1", "deep": {"z": 2 * X}}, "spikes": sparse.csc_array(X > 1) * 1.0}
    content["trials"] = np.array([(X, 1), (3 * X, 2)], dtype=[("z", object), ("n", object)])
    savemat(path := tmp_path / "a.mat", content)
    with h5py.File(tmp_path / "b.mat", "w", userblock_size=512) as file:
        file["session/rates"], spikes = X.T, file.create_group("spikes")
        spikes.attrs["MATLAB_sparse"] = 100
        spikes["data"], spikes["ir"], spikes["jc"] = (
            getattr(content["spikes"], p) for p in ("data", "indices", "indptr")
        )
    expected = {"session.rates": X, "spikes": X > 1, "session.deep.z": 2 * X, "trials.2.z": 3 * X}
    for file, keys in {path: expected, tmp_path / "b.mat": list(expected)[:2]}.items():
        assert all(np.array_equal(ra.read(f"{file}:{key}").values, expected[key]) for key in keys)
        with pytest.raises(InputError, match="pick one, as in '..mat:session.rates'"):
            ra.read(file)


def test_a_matrix_beside_an_object_is_read_and_a_hidden_workspace_is_not(tmp_path):
    savemat(path := tmp_path / "a.mat", {"z": X})
    path.write_bytes((plain := path.read_bytes()) + matlab_object(b"label"))
    assert np.array_equal(ra.read(path).values, X)
    workspace = [(6, struct.pack("<II", 9, 0)), (5, struct.pack("<ii", 1, 64)), (1, b""), (2, bytes(range(64)))]
    path.write_bytes(plain[:128] + matlab_element(14, b"".join(matlab_element(*part) for part in workspace)))
    with pytest.raises(InputError, match="holds no array"):
        ra.read(path)


def test_more_channels_than_steps_are_read_up_to_the_limit(tmp_path):
    rng = np.random.default_rng(0)
    assert load_recording(rng.normal(size=(40, 50, 120)), 6, 4).train.shape == (24, 50, 120)
    savemat(tmp_path / "field.mat", {"uu": rng.normal(size=(1024, 251)), "x": np.arange(1024)})
    assert load_source(f"{tmp_path}/field.mat:uu(axes='channel,time')", 6, 4).d == 1024
    with pytest.raises(InputError, match=f"exceed the limit of {MAX_CHANNELS:,}"):
        load_recording(rng.normal(size=(3, 10, MAX_CHANNELS + 1)), 6, 4)


def test_every_constant_channel_is_named():
    with pytest.raises(InputError, match="channels 'a', 'b', 'c' are constant"):
        load_recording(pd.DataFrame({"u": X[:, 0], "a": 1, "b": 0, "c": 2.5}), 6, 4)


def test_differencing_keeps_to_each_trial_and_to_the_order_of_time():
    table = pd.DataFrame(X, columns=["u", "v"]).assign(trial=np.arange(100) // 50, time=np.arange(100) % 50)
    found = ra.read(table.sort_values("time", ascending=False), difference=True)
    steps = np.diff(X.reshape(2, 50, 2), axis=1)
    assert all(np.array_equal(found.values[found.trial == str(i)], steps[i]) for i in (0, 1))


HOLD_OPEN = """
import sys, h5py
with h5py.File(sys.argv[1], "a", libver="latest") as file:
    if sys.argv[2] == "streaming":
        file.swmr_mode = True
    print("open", flush=True)
    sys.stdin.read()
"""


def save_hdf5(path, **options):
    """X as `z`, laid out as MATLAB does if the suffix is .mat."""
    is_matlab = path.suffix == ".mat"
    with h5py.File(path, "w", libver="latest", userblock_size=512 if is_matlab else 0) as file:
        file.create_dataset("z", data=X.T if is_matlab else X, **options)


@pytest.mark.parametrize("name, mode", [("a.h5", "plain"), ("a.mat", "plain"), ("a.h5", "streaming")])
def test_a_file_that_another_program_is_writing_is_not_called_damaged(tmp_path, name, mode):
    path = tmp_path / name
    save_hdf5(path)
    command = [sys.executable, "-c", HOLD_OPEN, path, mode]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        assert writer.stdout.readline() == "open\n"
        with pytest.raises(InputError, match="another program has the file open for writing; close it there"):
            ra.read(path)
    assert np.array_equal(ra.read(path).values, X)


def test_a_drive_without_locks_is_named(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(errno.ENOLCK, "Unable to open file (unable to lock file, error message = 'No locks available')")

    save_hdf5(tmp_path / "a.h5")
    monkeypatch.setattr(h5py, "File", refuse)
    with pytest.raises(InputError, match="set HDF5_USE_FILE_LOCKING=FALSE"):
        ra.read(tmp_path / "a.h5")


@pytest.mark.parametrize("name", ["a.h5", "a.mat"])
def test_a_missing_compression_filter_is_named(tmp_path, name):
    unknown_filter = 300  # HDF5 keeps 256 to 511 for tests, so no plugin has it
    with h5py.File(tmp_path / name, "w") as file:
        options = {"chunks": X.shape, "compression": unknown_filter, "allow_unknown_filter": True}
        file.create_dataset("packed", X.shape, X.dtype, **options).id.write_direct_chunk((0, 0), b"compressed")
        file.create_dataset("skipped", data=X, **options)  # lists the filter, but was written without it
    with pytest.raises(InputError, match="the HDF5 filter 300, which is not installed; pip install hdf5plugin"):
        ra.read(f"{tmp_path / name}:packed")
    assert ra.read(f"{tmp_path / name}:skipped").values.size == X.size


def test_a_broken_chunk_under_a_known_filter_is_still_damaged(tmp_path):
    save_hdf5(tmp_path / "a.h5", compression="gzip")
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["z"].id.write_direct_chunk((0, 0), b"not gzip")
    with pytest.raises(InputError, match="damaged"):
        ra.read(tmp_path / "a.h5")


def test_a_library_that_cannot_be_imported_is_named(tmp_path, monkeypatch):
    pd.DataFrame(X).to_excel(tmp_path / "a.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match="cannot be loaded .*openpyxl.*install or upgrade it"):
        ra.read(tmp_path / "a.xlsx")
