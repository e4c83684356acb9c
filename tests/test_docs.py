"""The README and the docs: their generated passages are current, their examples run, and their links resolve."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from quotes import pages, published, writing
from quotes.pages import PAGES, PASSAGE
from quotes.published import ROOT
from relalign._runtime import notebooks

PASSAGES = [passage for page in PAGES for passage in PASSAGE.finditer(page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("passage", PASSAGES, ids=lambda passage: passage["name"])
@pytest.mark.slow
def test_a_generated_passage_is_current(passage):
    advice = f"run `python docs/quotes`; to reword {passage['name']}, edit that function in docs/quotes first"
    assert passage["text"] == pages.generate(passage["name"]), advice


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_marks_of_passages_come_in_pairs(page):
    assert not pages.MARK.search(PASSAGE.sub("", page.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    ("page", "start", "end"),
    [("README.md", "## Three findings", "## Your own"), ("docs/findings.md", "## The study", None)],
)
def test_the_results_hold_no_number_that_is_not_generated(page, start, end):
    text = (ROOT / page).read_text(encoding="utf-8")
    results = text[text.index(start) : text.index(end) if end else None]
    assert re.findall(r".*\d.*", PASSAGE.sub("", results)) == []


def marked(name, text="Outdated.\n"):
    return f"<!-- generated: {name} -->\n{text}<!-- end -->\n"


def change_claims(monkeypatch, tmp_path, **columns):
    """Publish a table of claims with other values in these columns."""
    data = shutil.copytree(published.DATA, tmp_path / "data")
    published.table("claims").assign(**columns).to_csv(data / "claims.csv")
    monkeypatch.setattr(published, "DATA", data)


def test_rewriting_follows_the_tables_and_leaves_the_rest_of_the_page(monkeypatch, tmp_path):
    change_claims(monkeypatch, tmp_path, verdict="holds", estimate=-0.99)
    page = tmp_path / "page.md"
    page.write_text("Before.\n\n" + marked("verdicts.central_claim") + "\nAfter.\n")

    assert pages.rewrite([page]) == 0
    current = marked("verdicts.central_claim", pages.generate("verdicts.central_claim"))
    assert page.read_text() == "Before.\n\n" + current + "\nAfter.\n"
    assert "-0.99" in page.read_text()


@pytest.mark.parametrize(
    ("columns", "reason"),
    [({"verdict": "undecided"}, "no longer support"), ({"verdict": "holds", "low": np.nan}, "lack one of its numbers")],
)
def test_a_passage_without_support_is_named_and_kept_while_others_are_rewritten(
    columns, reason, monkeypatch, tmp_path, capsys
):
    change_claims(monkeypatch, tmp_path, **columns)
    page = tmp_path / "page.md"
    page.write_text(marked("verdicts.central_claim") + marked("verdicts.claims_table"))

    assert pages.rewrite([page]) == 1
    assert re.search(f"page.md: verdicts.central_claim: .*{reason}", capsys.readouterr().err)
    current_table = marked("verdicts.claims_table", pages.generate("verdicts.claims_table"))
    assert page.read_text() == marked("verdicts.central_claim") + current_table


def test_a_lost_end_mark_costs_no_text():
    page = "<!-- generated: verdicts.totals -->\nOutdated.\n\nWritten by hand.\n\n" + marked("verdicts.claims_table")
    text, [problem] = pages.updated(page)
    assert "Written by hand." in text
    assert "verdicts.totals" in problem


def test_the_map_refuses_a_notebook_without_a_question(tmp_path, monkeypatch):
    monkeypatch.setattr(notebooks, "FOLDER", tmp_path)
    (tmp_path / "20_mine.py").write_text("# %% [markdown]\n# # 20. Mine\n#\n# **Why\n# not?**\n")
    assert "- [20. Mine](20_mine.ipynb) — Why not?" in pages.generate("start.notebook_map")
    (tmp_path / "20_mine.py").write_text("# %% [markdown]\n# # 20. Mine\n")
    with pytest.raises(writing.PassageError, match="20_mine does not open with"):
        pages.generate("start.notebook_map")


def test_wrapping_starts_no_list_by_accident():
    sentence = "x" * (writing.WIDTH - 4) + " for 1. So it is."
    assert writing.wrap(sentence).splitlines()[1] == "for 1. So it is."


def test_the_readme_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    z = np.random.default_rng(0).normal(size=(200, 4))
    for name, array in {"a": z, "b": np.tanh(np.c_[z, z]), "trials": np.arange(200) // 10}.items():
        np.save(f"{name}.npy", array)
    names = {}
    exec((ROOT / "README.md").read_text(encoding="utf-8").split("```python")[1].split("```")[0], names)
    assert (names["result"].table.p_value < 0.05).all()


@pytest.mark.slow
def test_the_readmes_ablation_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec((ROOT / "README.md").read_text(encoding="utf-8").split("```python")[2].split("```")[0], names)
    assert set(names["result"].runs.lr) == {1e-3, 1e-2} and (tmp_path / "rate.pdf").exists()


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_a_page_starts_with_an_example(page):
    first_lines = page.read_text(encoding="utf-8").splitlines()[:5]
    assert any(line.startswith("```") for line in first_lines)


def first_example(page, heading):
    """The first block of Python after a heading of a page of the docs."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return text.split(heading)[1].split("```python")[1].split("```")[0]


def test_the_example_of_what_is_read_prints_what_the_page_says(capsys):
    example = first_example("your-work.md", "## What is read")
    exec(example, {})
    assert " ".join(re.findall(r"(?m)^# (.*)", example)) == capsys.readouterr().out.strip()


@pytest.mark.slow
def test_the_example_of_one_model_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(first_example("your-work.md", "## Train one model"), names)
    assert names["future"].shape == (5, 200, 3) and names["latents"].shape == (5, 32)


@pytest.mark.slow
def test_the_two_ways_to_score_a_measurement_run_and_agree():
    page = (ROOT / "docs" / "changing.md").read_text(encoding="utf-8")
    *steps, by_function, by_scorer = page.split("```python")[-1].split("```")[0].strip().splitlines()
    names = {}
    exec("\n".join(steps), names)
    assert eval(by_function, names) == pytest.approx(eval(by_scorer, names))


@pytest.mark.slow
def test_the_example_of_the_recommended_measures_computes_those_that_were_graded():
    names = {}
    exec(first_example("statistics.md", "## Which measure to report"), names)
    graded = published.notebook("08d").all_measures()
    bench = SimpleNamespace(test=names["lorenz"], anchors=names["lorenz"].anchors)

    def score(name):
        measure = graded[name]
        return measure.score(*(measure.read(run.model(), bench) for run in names["runs"]), bench)

    assert -names["distance"].item() == pytest.approx(score("distance"), rel=0.01)
    assert names["trained"] == pytest.approx(score("sensitivity"))


def prose(page):
    """A page without its blocks of code, where a line may look like a heading or a link."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
