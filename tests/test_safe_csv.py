"""No CSV holds a formula, and every text is read back as it was given."""

import csv
import io
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import relalign as ra
from relalign._runtime.results.folder import parse_table, table_bytes
from relalign.study import Study
from relalign.toolkit.safe_csv import from_csv

FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\t=1+1", "\r=1+1", " =1+1", '=HYPERLINK("a","b")', "-"]
LOOK_ESCAPED = ["'=1+1", "''-x", "'", "'plain", "'-0.5"]


def cells(content: bytes) -> list[list[str]]:
    """As a spreadsheet splits the file."""
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))


@pytest.mark.parametrize("text", FORMULAS)
def test_a_formula_is_written_as_text_in_cells_and_column_names(text):
    content = table_bytes(pd.DataFrame({text: [text], "score": [-0.5]}))
    assert cells(content) == [[f"'{text}", "score"], [f"'{text}", "-0.5"]]


@pytest.mark.parametrize("text", [*FORMULAS, *LOOK_ESCAPED, "two\r=lines", "Запись"])
@pytest.mark.parametrize("neighbour", ["plain", "=2"])
def test_text_is_read_back_exactly(text, neighbour):
    table = pd.DataFrame({text: [text, neighbour, np.nan], "system": [neighbour, text, "-1"], "x": [-0.5, np.nan, 2]})
    pd.testing.assert_frame_equal(parse_table(table_bytes(table)), table)


def test_negative_numbers_stay_numbers_among_text_and_when_written_again():
    table = pd.DataFrame({"value": [-0.5, "=1+1", -1e-08, -3], "limit": [-np.inf, 1 / 3, -2, np.nan]})
    content = table_bytes(table)
    assert cells(content)[1:] == [["-0.5", "-inf"], ["'=1+1", "0.333333"], ["-1e-08", "-2"], ["-3", ""]]
    assert table_bytes(parse_table(content)) == content  # as merging and scoring again do


def test_categories_other_objects_and_repeated_labels_are_covered():
    table = pd.DataFrame({"a": pd.Categorical(["=x", "y"]), "b": [Fraction(-1, 3), None]}, index=[0, 0])
    table.columns = ["value", "value"]
    assert cells(table_bytes(table))[1:] == [["'=x", "'-1/3"], ["y", ""]]
    assert table.iloc[0, 0] == "=x"


def test_a_table_without_formulas_keeps_its_bytes_and_so_its_hash():
    assert table_bytes(pd.DataFrame({"system": ["a-b"], "x": [-1 / 3]})) == b"system,x\na-b,-0.333333\n"


def test_a_table_that_was_stored_without_escapes_is_read_as_it_stands():
    table = parse_table(b"system,'=name\n'=x,=1+1\n''-y,'@z\n")
    assert table.to_dict("list") == {"system": ["'=x", "''-y"], "'=name": ["=1+1", "'@z"]}


def test_a_study_saves_a_search_value_as_text_and_gives_it_back(tmp_path):
    study = Study("smoke", tmp_path)

    def make_tried():
        return pd.DataFrame({"activation": ["=1+1"], "shift": [-0.5]})

    study.result("tried", make_tried)
    assert cells((tmp_path / "tables" / "tried.csv").read_bytes())[1] == ["'=1+1", "-0.5", "smoke"]
    assert study.table("tried").iloc[0].tolist() == ["=1+1", -0.5, "smoke"]


def test_a_comparison_saves_the_names_of_its_spaces_as_text(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, 30, 3))
    result = ra.compare({"=1+1": x, "@b": y}, metrics="cka", resamples=9)
    result.to_csv(tmp_path / "alignment.csv")
    content = (tmp_path / "alignment.csv").read_bytes()
    assert cells(content)[1][:2] == ["'=1+1", "'@b"]
    pd.testing.assert_frame_equal(from_csv(content), result.table)
