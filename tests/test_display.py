"""A comparison as a matrix, a figure, HTML and LaTeX."""

import io

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from relalign import compare
from relalign.errors import InputError

NAMES = ["<b>$x^$ & 5%</b>", r"[a_1] \input{~}#", 7]
Z = np.random.default_rng(0).normal(size=(3, 60, 4)).cumsum(0)
RESULT = compare(dict(zip(NAMES, Z, strict=True)), resamples=19)
WALKS = np.random.default_rng(1).normal(size=(2, 300, 8)).cumsum(1)
DRIFTING = compare({"a": WALKS[0], "b": WALKS[1]}, metrics="cka")


def test_the_matrix_holds_the_tables_scores():
    matrix = RESULT.matrix("rsa")
    assert list(matrix.index) == list(matrix.columns) == NAMES and np.isnan(np.diag(matrix)).all()
    for row in RESULT.table.query("metric == 'rsa'").itertuples():
        assert matrix.loc[row.a, row.b] == matrix.loc[row.b, row.a] == row.score
    with pytest.raises(InputError, match="unknown metric of this comparison 'knn'; choose from cosine"):
        RESULT.matrix("knn")


def test_the_figure_is_vector_and_shows_names_and_scores_as_they_are():
    figure = RESULT.plot(["cka"])
    figure.savefig(svg := io.StringIO(), format="svg")
    ax = figure.axes[0]
    assert "<image" not in svg.getvalue() and [t.get_text() for t in ax.get_yticklabels()] == [*map(str, NAMES)]
    assert {t.get_position(): t.get_text() for t in ax.texts}[2.5, 0.5] == f"{RESULT.matrix('cka').iloc[0, 2]:.2f}"


def test_html_has_a_heatmap_for_each_metric_and_no_markup_of_the_users():
    page = BeautifulSoup(RESULT._repr_html_(), "html.parser")
    assert len(page.find_all("table")) == 7 and not page.find("b") and NAMES[0] in page.text
    assert page.find_all("td")[1].text == f"{RESULT.table.score[0]:.2f}" and RESULT.notes[0] in page.text


def test_latex_escapes_names():
    first = RESULT.to_latex("cka").splitlines()[4].split(" & ")
    row = RESULT.table.iloc[3]
    assert first[0] == r"\textless{}b\textgreater{}\$x\textasciicircum{}\$ \& 5\%\textless{}/b\textgreater{}"
    assert first[1] == r"{[}a\_1{]} \textbackslash{}input\{\textasciitilde{}\}\#"
    assert first[2:] == ["cka", f"${row.score:.3f}$", f"$[{row.low:.3f}, {row.high:.3f}]$", r"0.05 \\"]


def test_metrics_are_shown_in_the_order_asked_for():
    assert [ax.get_title() for ax in RESULT.plot(["rsa", "cosine"]).axes[:2]] == ["rsa", "cosine"]
    rows = RESULT.to_latex(["rsa", "cosine"]).splitlines()[4:-2]
    assert [row.split(" & ")[2] for row in rows] == ["rsa", "cosine"] * 3


@pytest.mark.parametrize("method", [RESULT.plot, RESULT.to_latex])
def test_a_dict_of_metrics_is_refused(method):
    with pytest.raises(InputError, match="metrics is a dict"):
        method({"cka": "Linear CKA"})


def test_an_invalid_test_prints_as_nan_with_its_reason():
    _reading, _, head, row = repr(DRIFTING).splitlines()[:4]
    assert head.split()[4:] == ["low", "high", "p_value", "null"]
    assert row.split()[4:] == ["NaN", "NaN", "NaN", "shift,", "invalid:", "drift"]

    page = BeautifulSoup(DRIFTING._repr_html_(), "html.parser")
    assert [cell.text for cell in page.details.find_all("td")[4:]] == ["NaN", "NaN", "NaN", "shift, invalid: drift"]
    assert page.find_all("td")[1].text.endswith("†") and "both spaces drift" in page.p.text


def test_an_invalid_test_has_no_numbers_in_latex_or_csv(tmp_path):
    latex = DRIFTING.to_latex()
    assert latex.splitlines()[4].endswith(r"& -- & --$^\dagger$ \\")
    assert r"$^\dagger$No valid p-value or interval: both spaces drift in time." in latex

    DRIFTING.to_csv(tmp_path / "table.csv")
    row = pd.read_csv(tmp_path / "table.csv").iloc[0]
    assert row[["low", "high", "p_value"]].isna().all() and row["null"] == "shift, invalid: drift"


def test_the_figure_marks_the_scores_that_have_no_valid_test():
    figure = DRIFTING.plot()
    assert [text.get_text()[-1] for text in figure.axes[0].texts] == ["†", "†"]
    assert "both spaces drift" in figure.get_supxlabel().replace("\n", " ")
    assert RESULT.plot().get_supxlabel() == ""

    noises = dict(enumerate(np.random.default_rng(2).normal(size=(12, 300, 2))))
    too_many_to_number = compare({"a": WALKS[0]}, against={"b": WALKS[1]} | noises, metrics="cka", resamples=1)
    daggers = too_many_to_number.plot().axes[0].collections[-1]
    assert daggers.get_offsets().tolist() == [[0.5, 0.5]]


def test_latex_breaks_a_long_table():
    many = compare(dict.fromkeys(range(10), Z[0]), metrics="cka", resamples=0).to_latex()
    assert many.startswith(r"\begin{longtable}{lllr}") and "dagger" not in many and "nan" not in many


def test_greek_letters_and_names_of_mixed_types():
    assert r"$\beta${-}VAE & $\Omega$" in compare({"β-VAE": Z[0], "Ω": Z[1]}, metrics="cka", resamples=0).to_latex()
    matrix = compare(dict(zip([1, None, 2.5], Z, strict=True)), metrics="cka", resamples=0).matrix()
    assert [*map(str, matrix.index)] == ["1", "None", "2.5"]
