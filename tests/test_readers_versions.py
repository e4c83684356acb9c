"""The readers give the same on pandas 2 and 3, whichever dtype holds the text. `.ci/newest` runs this on pandas 3."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import relalign as ra
from relalign.errors import InputError
from relalign.toolkit.readers import read_labels

X = np.random.default_rng(0).normal(size=(40, 2))
DAY = 86400
TEXT_DTYPES = {
    "object": object,
    "python": pd.StringDtype("python"),
    "pyarrow": pd.StringDtype("pyarrow"),
    "arrow": pd.ArrowDtype(pa.string()),
    "category": "category",
    "inferred": None,
}

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:relalign", "error::FutureWarning:relalign")


@pytest.fixture(params=TEXT_DTYPES)
def text_column(request):
    """Makes a column from a list of strings, in each of the ways in which pandas can hold them."""
    return lambda cells: pd.Series(cells, dtype=TEXT_DTYPES[request.param])


@pytest.mark.parametrize("cell, shown", [("", "empty"), ("NA", "'NA'"), ("#N/A", "'#N/A'")])
def test_one_missing_cell_is_refused_and_loses_no_channel(tmp_path, cell, shown):
    table = pd.DataFrame(X, columns=["u", "v"]).astype(object)
    table.loc[7, "u"] = cell
    table.to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=f"line 9, column 'u' is {shown}; fill it in"):
        ra.read(tmp_path / "a.csv")


def test_numbers_held_as_text_are_a_channel(text_column):
    cells = [f" {number}".replace(".", ",") for number in X[:, 0]]
    table = ra.read(pd.DataFrame({"u": text_column(cells), "v": np.arange(40) * 7 % 11}))
    assert table.channels == ("u", "v")
    assert np.array_equal(table.values[:, 0], X[:, 0])


def test_a_missing_number_held_as_text_is_refused(text_column):
    cells = [str(number) for number in X[:, 0]]
    cells[5] = None
    with pytest.raises(InputError, match="row 5, column 'u' is empty"):
        ra.read(pd.DataFrame({"u": text_column(cells), "v": X[:, 1]}))


def test_a_date_beside_a_clock_is_one_time(text_column):
    stamps = pd.date_range("1970-01-02", periods=40, freq="h")
    dates = text_column(list(stamps.strftime("%Y-%m-%d")))
    clock = text_column(list(stamps.strftime("%H:%M")))
    table = ra.read(pd.DataFrame({"date": dates, "time": clock, "u": X[:, 0]}))
    assert np.array_equal(table.time, DAY + 3600 * np.arange(40))


def test_a_missing_trial_number_is_refused():
    trial = np.repeat([1.0, 2.0], 20)
    trial[30] = np.nan
    with pytest.raises(InputError, match="row 30 has no trial label"):
        ra.read(pd.DataFrame({"trial": trial, "u": X[:, 0]}))


def test_a_missing_date_is_refused():
    dates = pd.Series(pd.date_range("2020", periods=40))
    dates[3] = pd.NaT
    with pytest.raises(InputError, match="row 3 has no time"):
        ra.read(pd.DataFrame({"date": dates, "u": X[:, 0]}))


@pytest.mark.parametrize("form, first", [("%b-%y", "Jan-20"), ("%b %d", "Jan 01"), ("%B", "January")])
def test_a_date_without_a_clear_year_is_refused(form, first):
    dates = list(pd.date_range("2020", periods=40, freq="MS").strftime(form))
    with pytest.raises(InputError, match=f"'{first}', not a time"):
        ra.read(pd.DataFrame({"date": dates, "u": X[:, 0]}))


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_dates_in_any_unit_are_seconds(unit):
    dates = pd.date_range("1970-01-02", periods=40, unit=unit)
    table = ra.read(pd.DataFrame({"date": dates, "u": X[:, 0]}))
    assert np.array_equal(table.time, DAY * np.arange(1, 41))


def test_dates_before_1677_are_read():
    dates = np.arange("1659-01-01", "1659-02-10", dtype="datetime64[D]").astype("datetime64[s]")
    table = ra.read(pd.DataFrame({"date": dates, "u": X[:, 0]}))
    assert np.array_equal(table.time, dates.astype(float))


def test_every_digit_of_a_text_file_is_kept(tmp_path):
    np.savetxt(tmp_path / "a.csv", X, delimiter=",")
    assert np.array_equal(ra.read(tmp_path / "a.csv").values, X)


def test_labels_under_a_title_are_read(tmp_path):
    (tmp_path / "labels.csv").write_text("Day one\ntime,trial\n0,a\n1,a\n0,b\n")
    labels, _remark = read_labels(str(tmp_path / "labels.csv"), 3)
    assert list(labels) == ["a", "a", "b"]


def test_an_array_is_not_copied_and_its_values_can_be_written():
    values = ra.read(X).values
    assert np.shares_memory(values, X)
    assert values.flags.writeable  # or torch.from_numpy warns


def test_a_data_frame_is_left_as_it_was():
    frame = pd.DataFrame(X.copy())
    ra.read(frame).values[:] = 0
    assert np.array_equal(frame.to_numpy(), X)
