"""Stored evidence is judged by today's claims: that of merged studies, of the published one, and of version 0.1.0.

tests/format2/evidence_only is a smoke study of that version without its latents, as `relalign merge` may leave one.
There, each of our own questions is recorded as a part of one of the paper's claims.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from relalign._runtime import migration
from relalign._runtime.cli.merge_command import merge
from relalign._runtime.results.folder import Folder, checksum, published
from relalign.errors import InputError
from relalign.study import plots
from relalign.study.claims import Claim, Part, draw_verdicts, judge, match_evidence, verdicts

EVIDENCE_ONLY = Path(__file__).parent / "format2" / "evidence_only"
FORMAT_1 = Path(__file__).parent / "format1" / "study"
OURS = {"rnns_cluster", "error_given_untrained", "rivals_rotation", "disjoint_is_chance"}
REDRAW = ("parameters", "setup", "figure")


@pytest.fixture
def drawn(monkeypatch):
    """The texts of each figure that is saved."""
    figures = []

    def render(figure):
        figures.append([text.get_text() for text in figure.axes[0].texts])
        return {"png": b""}

    monkeypatch.setattr(plots, "render", render)
    return figures


def rewrite_table(root, name, table):
    """Replace a table of a folder, as if its version of relalign had written this one."""
    folder = Folder(root)
    path = folder.path(f"tables/{name}.csv")
    old_checksum = checksum(path.read_bytes())
    table.to_csv(path, index=False)
    folder.record_path.write_text(folder.record_path.read_text().replace(old_checksum, checksum(path.read_bytes())))


# The published study


def test_the_published_verdicts_follow_from_the_published_evidence(notebook):
    claims = notebook("08").CLAIMS
    evidence = published().table("claim_evidence").assign(chance_level=0.0)  # that of the paper's method
    parts = judge(claims, match_evidence(claims, evidence))
    pd.testing.assert_frame_equal(parts, published().table("claim_parts").drop(columns="profile"), rtol=1e-4)
    pd.testing.assert_frame_equal(verdicts(parts), published().table("claims").drop(columns="profile"), rtol=1e-4)


def test_the_published_differences_follow_from_their_intervals(notebook):
    claims = notebook("08").CLAIMS
    parts = published().table("difference_parts")
    for row in parts.itertuples():
        claim = claims[row.claim]
        [part] = [part for part in claim.parts if part.statistic == row.statistic]
        assert row.verdict == part.decide(row.low, row.high)
        assert (row.statement, row.scope, row.rule) == (claim.statement, claim.scope(row.system), part.rule)
    deciding = [verdicts(rows) for _, rows in parts.groupby("condition", sort=False)]
    pd.testing.assert_frame_equal(pd.concat(deciding, ignore_index=True), published().table("differences"))


def test_every_published_file_is_the_one_that_the_provenance_lists():
    folder = published()
    for file, entry in folder.record()["files"].items():
        assert checksum(folder.path(entry.get("derived_from", file)).read_bytes()) == entry["sha256"], file


def test_a_cell_says_what_its_number_is():
    rows = published().table("claims").query("claim == 'rnns_align'")
    figure = draw_verdicts(rows, "system", list(rows.system))
    texts = [" ".join(text.get_text().split()) for text in figure.axes[0].texts]
    assert texts.count("(a) alignment") == len(rows) - 1 and texts.count("(b) alignment gap") == 1
    assert "(a) RNN-RNN alignment: above 0.8 (b) RNN-RNN alignment minus its lowest elsewhere: below 0" in texts


def test_every_part_has_a_unit(notebook):
    assert all(part.unit for claim in notebook("08").CLAIMS.values() for part in claim.parts)


# Merged studies


def test_evidence_follows_its_statistic_to_another_name_and_place():
    first, second = Part("a", lambda evidence: evidence.runs.a), Part("b", lambda evidence: evidence.runs.b)
    recorded = pd.DataFrame({"part": [0, 1], "estimate": [1.0, 2.0], "version": [first.version, second.version]})
    recorded = recorded.assign(claim="mine", system="lorenz")
    matched = match_evidence({"renamed": Claim("", [second, first])}, recorded)
    assert matched[["claim", "part", "estimate"]].to_numpy().tolist() == [["renamed", 0, 2], ["renamed", 1, 1]]
    with pytest.raises(InputError, match="evidence on mine is of a statistic that these claims do not have"):
        match_evidence({"mine": Claim("", [first])}, recorded)


@pytest.mark.slow
@pytest.mark.parametrize("keeps_its_runs", [None, "hopf"])
def test_a_merged_study_is_judged_again_without_latents_until_a_statistic_changes(lab, drawn, tmp_path, keeps_its_runs):
    systems = ["hopf", "limit_cycle"]
    for system in systems:
        lab.out = tmp_path / system
        lab.start_from("08", systems=system, seeds=2)
        if system != keeps_its_runs:
            shutil.rmtree(lab.out / "store")
            shutil.rmtree(lab.out / "latents")
    lab.out = tmp_path / "joined"
    merge([tmp_path / system for system in systems], lab.out)

    joined = lab.run("08").deciding_parts
    apart = pd.concat(Folder(tmp_path / system).table("claims") for system in systems)
    both = joined.merge(apart, on=["claim", "system"], suffixes=("", "_apart"))
    assert len(both) == len(joined) == len(apart) > 0
    pd.testing.assert_series_equal(both.estimate, both.estimate_apart, check_names=False)
    assert set(both.level) == {0.975} and set(both.level_apart) == {0.95}

    lab.edit("08", '"disjoint_zero": Claim', '"disjoint_huge": Claim')
    lab.edit("08", "Disjoint anchors give an alignment near zero", "It is huge")
    lab.edit("08", '{"above": -ALIGNMENT_MARGIN, "below": ALIGNMENT_MARGIN,', '{"above": 1000,')
    edited = lab.run("08").deciding_parts.query("claim == 'disjoint_huge'")
    assert list(edited.verdict) == ["does not hold"] * 2 and set(edited.statement) == {"It is huge"}

    lab.edit("08", "floor = 1e-6", "floor = 1e-3")
    with pytest.raises(InputError, match="no current latents/"):
        lab.run("08")


@pytest.mark.slow
def test_verdicts_are_refused_after_an_edit_to_a_limit_and_the_evidence_is_not(lab, drawn):
    lab.start_from()
    lab.run("08")
    lab.run("08c")
    assert len(lab.run("08b", tags=("parameters", "setup")).study.table("differences"))

    lab.edit("08", "ALIGNMENT_MARGIN = 0.05", "ALIGNMENT_MARGIN = 0.1")
    study = lab.run("08b", tags=("parameters", "setup")).study
    assert len(study.table("claim_evidence"))
    for name in ("claims", "differences"):
        with pytest.raises(InputError, match="has changed since it made"):
            study.table(name)


# Earlier formats


def test_the_statistics_of_format_2_lead_to_todays(notebook):
    """If a statistic is rewritten and means what it meant, give migration.py its new version. If not, drop its row."""
    versions = {part.version for claim in notebook("08").CLAIMS.values() for part in claim.parts}
    assert set(migration.VERSIONS_OF_STATISTICS.values()) <= versions


@pytest.mark.slow
def test_a_study_with_only_its_evidence_is_divided_into_claims_and_questions(lab, drawn):
    shutil.copytree(EVIDENCE_ONLY, lab.out)
    after = lab.run("08").parts
    before = Folder(EVIDENCE_ONLY).table("claim_parts")
    assert set(after.claim[after.scope == "ours"]) == OURS
    assert sorted(after.estimate.dropna()) == pytest.approx(sorted(before.estimate.dropna()), abs=1e-5)

    def estimates(parts, claim):
        return list(parts.estimate[(parts.claim == claim) & (parts.system == "lorenz")])

    assert estimates(before, "rnns_align") == estimates(after, "rnns_cluster") + estimates(after, "rnns_align")
    assert "Our own questions, which the paper does not ask" in drawn[0]


@pytest.mark.slow
def test_stored_evidence_is_refused_if_its_statistic_is_edited_now(lab):
    shutil.copytree(EVIDENCE_ONLY, lab.out)
    lab.edit("08", 'cluster_gap(evidence, "gru")', 'cluster_gap(evidence, "transformer")')
    with pytest.raises(InputError, match="these claims do not have; run notebook 08 where the latents are"):
        lab.run("08")


@pytest.mark.slow
def test_stored_evidence_is_refused_if_its_statistic_had_been_edited(lab):
    shutil.copytree(EVIDENCE_ONLY, lab.out)
    evidence = pd.read_csv(lab.out / "tables" / "claim_evidence.csv")
    evidence.loc[evidence.claim == "mlps_rise", "version"] = "a" * 16
    rewrite_table(lab.out, "claim_evidence", evidence)
    with pytest.raises(InputError, match="evidence on mlps_rise .* run notebook 08 where the latents are"):
        lab.run("08")


@pytest.mark.slow
def test_a_system_without_evidence_is_refused(lab):
    shutil.copytree(EVIDENCE_ONLY, lab.out)
    evidence = pd.read_csv(lab.out / "tables" / "claim_evidence.csv")
    rewrite_table(lab.out, "claim_evidence", evidence[evidence.system == "lorenz"])
    with pytest.raises(InputError, match="no evidence was recorded on logistic_map"):
        lab.run("08")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "name"), [("08", "claims"), ("08c", "differences")])
def test_stored_verdicts_redraw_as_they_are_and_gain_their_units(lab, drawn, number, name):
    shutil.copytree(EVIDENCE_ONLY, lab.out)
    kernel = lab.open(number)
    kernel.parameters["profile"] = None
    kernel.run(REDRAW)
    stored = Folder(EVIDENCE_ONLY).table(name)
    assert drawn[0].count("undecided") == (stored.verdict == "undecided").sum() > 0
    assert stored.unit.notna().all() and "log2 ratio" in drawn[0]


@pytest.mark.slow
def test_a_study_of_format_1_is_judged_and_drawn(lab, drawn):
    shutil.copytree(FORMAT_1, lab.out)
    scopes = lab.run("08").deciding_parts.set_index("claim").scope
    assert (scopes["relative_better"], scopes["rivals_rotation"]) == ("paper", "ours") and len(drawn) == 1


def test_verdicts_of_format_1_are_drawn_without_the_later_columns():
    columns = ["claim", "system", "estimate", "low", "high", "verdict", "statement", "statistic", "rule"]
    stored = published().table("claims")[columns][:1]
    figure = draw_verdicts(migration.upgrade_table("claims", stored, {"format": 1}), "system", ["lorenz"])
    assert {stored.verdict[0], "alignment gap"} <= {text.get_text() for text in figure.axes[0].texts}
