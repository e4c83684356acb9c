"""Each notebook opens with a question, and ends with an answer from its study and a link to the next."""

import inspect
import re
from itertools import pairwise

import nbformat
import numpy as np
import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter
from markdown_it import MarkdownIt

from relalign._runtime import notebooks
from relalign.study import Study, answers

BOOK = sorted(notebooks.find().values(), key=lambda notebook: (notebook.path.parent.name == "survey", notebook.name))
PUBLISHED = [notebook for notebook in BOOK if notebook.published]
SENTENCE_END = re.compile(r"[.?](?:\s+(?=[A-Z])|$)")


def each(some_notebooks):
    return pytest.mark.parametrize("chapter", some_notebooks, ids=lambda notebook: notebook.number)


def cells_of(path):
    return nbformat.read(path, as_version=4).cells


def last_answer(path):
    *_, cell = [cell for cell in cells_of(path) if "answer" in cell.metadata.get("tags", [])]
    [output] = [output for output in cell.outputs if output.output_type == "display_data"]
    return " ".join(output.data["text/plain"].split())


@each(BOOK)
def test_it_opens_with_its_question_and_ends_with_its_answer(chapter):
    opening, *_, heading, answer, _ = cells_of(chapter.path)
    assert re.match(r"# .+\n\n\*\*[^*]+\?\*\*", opening.source)
    assert "(#The-answer)" in opening.source
    assert heading.source.endswith("## The answer")
    assert "answer" in answer.metadata.tags


@each(PUBLISHED)
def test_a_published_figure_comes_before_the_code_that_makes_it(chapter):
    pictures = {path.stem for path in (notebooks.CHECKOUT / "figures").glob("*.png")}
    shown = re.findall(r"!\[.+\]\(.*figures/(\w+)\.png\)", cells_of(chapter.path)[0].source)
    assert set(shown) <= pictures
    if pictures & set(chapter.draws) and not chapter.main:
        assert set(shown) & set(chapter.draws)


def test_each_leads_to_the_next():
    for chapter, following in pairwise(BOOK):
        [link] = re.findall(r"^\*\*Next:\*\* \[.+?\]\((.+?)\)", cells_of(chapter.path)[-1].source, re.DOTALL)
        assert (chapter.path.parent / link).resolve() == following.path.resolve()


@each(PUBLISHED)
def test_a_published_answer_has_two_or_three_sentences_with_numbers(chapter):
    text = last_answer(chapter.path)
    assert len(SENTENCE_END.findall(text)) in (2, 3)
    assert re.search(r"\d", text)


def test_every_notebook_answers_in_the_smoke_study(smoke):
    for chapter in BOOK:
        assert not re.search(r"\b(nan|inf|None)\b", last_answer(smoke / "notebooks" / chapter.path.name))


SMALL_STUDIES = {
    "the ESN alone": lambda table: table[table.filter(["model", "a", "b", "encoder", "decoder"]).eq("esn").all(axis=1)],
    "one run": lambda table: table[table.filter(["model", "a", "b", "seed"]).isin(["mlp", 0]).all(axis=1)],
    "all diverged": lambda table: table.assign(diverged=True) if "diverged" in table else table,
}


@pytest.fixture
def answer_of(notebook, monkeypatch):
    """The function that writes a notebook's answer, with the published study's settings."""

    def load(number):
        answer = notebook(number).answer
        monkeypatch.setitem(answer.__globals__, "study", Study())
        return answer

    return load


@pytest.mark.parametrize("cut", SMALL_STUDIES.values(), ids=SMALL_STUDIES)
@pytest.mark.parametrize(
    "number", ["03", "05", "06", "07", "08b", "08f", "08i", "09", "09b", "09d", "09e", "09f", "09g", "10", "14", "15"]
)
def test_a_study_with_next_to_nothing_in_it_still_gets_an_answer(answer_of, number, cut, capsys):
    answer, study = answer_of(number), Study()
    tables = {name: cut(study.table(name)) for name in inspect.signature(answer).parameters}
    answers.conclude(answer(**tables))
    assert re.fullmatch(r"[A-Z].*\.\n", capsys.readouterr().out, re.DOTALL)


def test_the_numbers_and_the_names_follow_the_table(answer_of):
    answer = answer_of("05")
    rows = [("mlp", "mlp", 0.9), ("mlp", "node_mlp", 0.8), ("gru", "mlp", 0.5), ("gru", "node_mlp", 0.3)]
    text = " ".join(answer(pd.DataFrame(rows, columns=["a", "b", "score"]).assign(untrained=0.25)))
    assert re.findall(r"\d\.\d+", text) == ["0.90", "0.80", "0.40", "0.25", "0.80", "0.30"]
    assert "least alike the GRU and the neural-ODE MLP" in text


@pytest.mark.parametrize("sign, words", [(1, "forecasts worse"), (-1, "forecasts better"), (0, "does not clearly")])
def test_the_verb_follows_the_interval(answer_of, sign, words):
    answer = answer_of("09e")
    table = pd.DataFrame({"system": "lorenz", "seed": range(3), "untrained_with_error": 0.0, "with_time": 0.0})
    table["with_error"] = 0.5 * sign + np.array([-0.01, 0, 0.01])
    assert f"A model {words}" in answer(table, Study().table("disagreement_windows"))[1]


@pytest.mark.parametrize(
    "differences, verdict",
    [
        ([2, 2, 2], "Yes"),
        ([2, 2, 0], "Mostly"),
        ([2, 0.5, 0.5], "Only in some cases"),
        ([0.5, -2, -2], "Not clearly"),
        ([-2, -2, -2], "No"),
    ],
)
def test_wider_models_are_said_to_converge_only_where_an_interval_shows_it(notebook, differences, verdict):
    changes = pd.DataFrame({"low": np.subtract(differences, 1), "high": np.add(differences, 1)})
    assert notebook("09g").overall_verdict(changes) == verdict


def test_a_missing_table_costs_one_line(capsys):
    Study().conclude(lambda no_such_table: ["Never said."])
    printed = capsys.readouterr()
    assert printed.out == "" and "no_such_table" in printed.err


@pytest.mark.parametrize("name", ["*a*_b_", "<b>x</b>", "[a](b)", "$a$", r"\(a\)"])
def test_a_users_name_stays_text(name, monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", shown.append)
    answers.conclude([f"On {name} it is 1."])
    formats, _ = DisplayFormatter().format(shown[0])
    assert formats["text/plain"] == f"On {name} it is 1."
    if "$" in name or "\\" in name:
        assert "text/markdown" not in formats
    else:
        [inline] = [token for token in MarkdownIt().parse(formats["text/markdown"]) if token.type == "inline"]
        assert [(child.type, child.content) for child in inline.children] == [("text", f"On {name} it is 1.")]
