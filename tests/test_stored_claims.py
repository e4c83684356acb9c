"""Stored evidence is judged by today's claims: the published study's, and that of studies made by version 0.1.0.

tests/format2/evidence_only is a smoke study of that version without its latents, as `relalign merge` may leave one.
There, each of our own questions is recorded as a part of one of the paper's claims.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from relalign._runtime.cli.runner import figure_cells
from relalign._runtime.fingerprint import fingerprint
from relalign.errors import InputError
from relalign.study import plots
from relalign.study.results import Results, published, sha256
from relalign.study.verdicts import Claim, Part, draw_verdicts, judge, match_evidence, verdicts

EVIDENCE_ONLY = Path(__file__).parent / "format2" / "evidence_only"
FORMAT_1 = Path(__file__).parent / "format1" / "study"
OURS = {"rnns_cluster", "error_given_untrained", "rivals_rotation", "disjoint_is_chance"}


@pytest.fixture
def drawn(monkeypatch):
    """The texts of each figure that is saved."""
    figures = []

    def render(figure):
        figures.append([text.get_text() for text in figure.axes[0].texts])
        return {}

    monkeypatch.setattr(plots, "render", render)
    return figures


def test_the_published_verdicts_follow_from_the_published_evidence(notebook):
    claims, results = notebook("08").CLAIMS, published()
    evidence = results.table("claim_evidence").assign(chance_level=0.0)  # that of the paper's method
    parts = judge(claims, match_evidence(claims, evidence))
    pd.testing.assert_frame_equal(parts, results.table("claim_parts").drop(columns="profile"), rtol=1e-4)
    pd.testing.assert_frame_equal(verdicts(parts), results.table("claims").drop(columns="profile"), rtol=1e-4)


def test_the_published_differences_follow_from_their_intervals(notebook):
    claims, parts = notebook("08").CLAIMS, published().table("difference_parts")
    for row in parts.itertuples():
        claim = claims[row.claim]
        [part] = [part for part in claim.parts if part.statistic == row.statistic]
        assert row.verdict == part.decide(row.low, row.high)
        assert (row.statement, row.scope, row.rule) == (claim.statement, claim.scope(row.system), part.rule)
    deciding = [verdicts(rows) for _, rows in parts.groupby("condition", sort=False)]
    pd.testing.assert_frame_equal(pd.concat(deciding, ignore_index=True), published().table("differences"))


def test_every_published_file_is_the_one_that_the_provenance_lists():
    results = published()
    files = results.provenance()["files"]
    assert [name for name in files if sha256(results.path(name).read_bytes()) != files[name]["sha256"]] == []


def test_a_study_with_only_its_evidence_is_divided_into_claims_and_questions(lab, drawn):
    shutil.copytree(EVIDENCE_ONLY, lab.out)
    lab.run("08")
    before, after = Results(EVIDENCE_ONLY).table("claim_parts"), Results(lab.out).table("claim_parts")
    assert set(after.claim[after.scope == "ours"]) == OURS
    assert sorted(after.estimate.dropna()) == pytest.approx(sorted(before.estimate.dropna()), abs=1e-5)

    def estimates(parts, claim):
        return list(parts.estimate[(parts.claim == claim) & (parts.system == "lorenz")])

    assert estimates(before, "rnns_align") == estimates(after, "rnns_cluster") + estimates(after, "rnns_align")
    assert "Our own questions, which the paper does not ask" in drawn[0]


def test_stored_evidence_of_an_edited_statistic_is_refused(lab):
    shutil.copytree(EVIDENCE_ONLY, lab.out)
    lab.edit("08", 'lambda e: cluster(e, "gru")', 'lambda e: cluster(e, "transformer")')
    with pytest.raises(InputError, match="not of these claims"):
        lab.run("08")


def test_two_statistics_with_one_hash_are_never_taken_for_each_other():
    first, second = (lambda e: e.runs.a), (lambda e: e.runs.b)
    assert fingerprint(first, through_lib=False) == fingerprint(second, through_lib=False)
    recorded = pd.DataFrame({"claim": "mine", "part": [0, 1], "estimate": [1.0, 2.0]})
    recorded = recorded.assign(version=fingerprint(first, through_lib=False), system="lorenz")
    claim = Claim("", [Part("a", first), Part("b", second)])
    assert list(match_evidence({"mine": claim}, recorded).estimate) == [1, 2]
    assert list(match_evidence({"mine": claim}, recorded[:1]).part) == [0]
    with pytest.raises(InputError, match="not of these claims"):
        match_evidence({"renamed": claim}, recorded)


@pytest.mark.parametrize(("stem", "name"), [("08_claims", "claims"), ("08g_differences", "differences")])
def test_stored_verdicts_redraw_as_they_are(lab, drawn, stem, name):
    shutil.copytree(EVIDENCE_ONLY, lab.out)
    _, *cells = figure_cells(lab.notebooks / f"{stem}.ipynb").cells
    names = {"profile": None, "out": str(lab.out), "changes": {}}
    for cell in cells:
        exec(cell.source, names)
    stored = Results(EVIDENCE_ONLY).table(name)
    assert drawn[0].count("undecided") == (stored.verdict == "undecided").sum() > 0


def test_a_study_of_format_1_is_judged_and_drawn(lab, drawn):
    shutil.copytree(FORMAT_1, lab.out)
    lab.run("08")
    scopes = Results(lab.out).table("claims").set_index("claim").scope
    assert (scopes["relative_better"], scopes["rivals_rotation"]) == ("paper", "ours") and len(drawn) == 1


def test_verdicts_of_format_1_are_drawn_without_the_later_columns():
    columns = ["claim", "system", "estimate", "low", "high", "verdict", "statement", "statistic", "rule"]
    figure = draw_verdicts(published().table("claims")[columns][:1], "system", ["lorenz"])
    assert published().table("claims").verdict[0] in [text.get_text() for text in figure.axes[0].texts]


def test_a_cell_says_what_its_number_is():
    rows = published().table("claims").query("claim == 'rnns_align'")
    figure = draw_verdicts(rows, "system", list(rows.system))
    texts = [" ".join(text.get_text().split()) for text in figure.axes[0].texts]
    assert texts.count("(a) alignment") == len(rows) - 1 and texts.count("(b) alignment gap") == 1
    assert "(a) RNN-RNN alignment: above 0.8 (b) RNN-RNN alignment minus its lowest elsewhere: below 0" in texts
