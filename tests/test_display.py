"""A comparison as a matrix, a figure, HTML and LaTeX."""

import io

import numpy as np
import pytest
from bs4 import BeautifulSoup

from relalign import compare
from relalign.errors import InputError

NAMES = ["<b>$x^$ & 5%</b>", r"[a_1] \input{~}#", 7]
Z = np.random.default_rng(0).normal(size=(3, 60, 4)).cumsum(0)
RESULT = compare(dict(zip(NAMES, Z, strict=True)), resamples=19)


def test_the_matrix_holds_the_tables_scores():
    matrix = RESULT.matrix("rsa")
    assert list(matrix.index) == list(matrix.columns) == NAMES and (np.diag(matrix) == 1).all()
    for row in RESULT.table.query("metric == 'rsa'").itertuples():
        assert matrix.loc[row.a, row.b] == matrix.loc[row.b, row.a] == row.score
    with pytest.raises(InputError, match="unknown metric of this comparison 'knn'; choose from cosine"):
        RESULT.matrix("knn")


def test_the_figure_is_vector_and_shows_names_and_scores_as_they_are():
    figure = RESULT.plot(["cka"])
    figure.savefig(svg := io.StringIO(), format="svg")
    ax = figure.axes[0]
    assert "<image" not in svg.getvalue() and [t.get_text() for t in ax.get_yticklabels()] == [*map(str, NAMES)]
    assert {t.get_position(): t.get_text() for t in ax.texts}[2, 0] == f"{RESULT.matrix('cka').iloc[0, 2]:.2f}"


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


def test_latex_marks_an_invalid_test_and_breaks_a_long_table():
    assert r"$^\dagger$ \\" in compare(dict(enumerate(Z.cumsum(1))), metrics="cka").to_latex()
    many = compare(dict.fromkeys(range(10), Z[0]), metrics="cka", resamples=0).to_latex()
    assert many.startswith(r"\begin{longtable}{lllr}") and "dagger" not in many and "nan" not in many


def test_greek_letters_and_names_of_mixed_types():
    assert r"$\beta${-}VAE & $\Omega$" in compare({"β-VAE": Z[0], "Ω": Z[1]}, metrics="cka", resamples=0).to_latex()
    matrix = compare(dict(zip([1, None, 2.5], Z, strict=True)), metrics="cka", resamples=0).matrix()
    assert [*map(str, matrix.index)] == ["1", "None", "2.5"]
