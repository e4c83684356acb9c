"""Figures for some systems and models, in a reader's own style, and the verdicts as LaTeX."""

import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from matplotlib.text import Text

from relalign._runtime import notebooks
from relalign._runtime.cli import flags, publish, runner
from relalign._runtime.results.folder import Folder, published
from relalign._runtime.results.subset import narrow_table
from relalign.errors import InputError
from relalign.study import Study, plots, style
from relalign.study.claims.latex import MARKS, verdicts_to_latex

FORMAT_1 = Path(__file__).parent / "format1" / "study"
EVIDENCE_ONLY = Path(__file__).parent / "format2" / "evidence_only"
REDRAW = ("parameters", "setup", "figure")


def blank(runs):
    return plt.figure(figsize=(14, 1))


def saved(root):
    return {path.name: path.read_bytes() for path in root.glob("figures/*")}


@pytest.fixture
def drawn(monkeypatch):
    """The figures that a study saves. They are not rendered, and their files hold the text of the corner."""
    figures = []

    def render(figure):
        figures.append(figure)
        return dict.fromkeys(["png", "pdf"], " ".join(figure.texts[-1].get_text().split()).encode())

    monkeypatch.setattr(plots, "render", render)
    return figures


# A subset


@pytest.mark.slow
def test_one_system_and_two_models_of_the_published_study_give_every_figure(lab, drawn):
    lab.out.mkdir()
    for number in ("07", "08"):
        kernel = lab.open(number, systems="hopf", models="gru,esn")
        kernel.parameters["profile"] = None
        kernel.run(REDRAW)
    files = saved(lab.out)
    assert len(files) == 10 and all(re.search(r"_subset\.(pdf|tex)$", name) for name in files)
    assert all(b"subset: 1 of 8 systems, 2 of 11 models" in files[name] for name in files if name.startswith("fig"))
    assert b"on lorenz, for lack of data" in files["fig3_overview_subset.pdf"]
    assert drawn[3].axes[0].get_title() == "(a) Hopf: the score"
    for name in ("claims_subset.pdf", "claims_subset.tex"):
        assert b"computed from 11 models" in files[name] and b"2 of 11" not in files[name]


@pytest.mark.parametrize("profile", [None, "smoke"])
def test_a_subset_is_saved_beside_the_whole_figure(tmp_path, drawn, profile):
    root = shutil.copytree(EVIDENCE_ONLY, tmp_path / "study")
    Study(profile, root).figure("mine", blank)
    whole = saved(root)
    Study(profile, root, {"systems": "lorenz"}).figure("mine", blank)
    files = saved(root)
    assert b"subset: 1 of 2 systems" in files.pop("mine_subset.pdf")
    assert files == whole and b"subset" not in whole["mine.pdf"]


def test_the_whole_figure_is_kept_when_its_table_is_made_again_for_a_subset(tmp_path, drawn):
    def draw(first_run):
        return plt.figure(figsize=(14, 1))

    root = shutil.copytree(EVIDENCE_ONLY, tmp_path / "study")
    for changes in ({}, {"systems": "lorenz"}):
        study = Study("smoke", root, changes)
        study.result("first_run", lambda runs: runs[runs.system == "lorenz"][:1])  # the same table both times
        study.figure("mine", draw)
    assert b"subset" in saved(root)["mine.pdf"] and b"subset" not in saved(root / "outdated" / "1")["mine.pdf"]


def test_a_chaotic_pendulum_that_was_not_trained_goes_with_the_regular_one():
    grid = {"systems": ["lorenz", "double_pendulum"]}
    entries = {"tables/sweep.csv": {}, "tables/claims.csv": {"inputs": ["tables/sweep.csv"], "basis": "one"}}
    record = {"files": entries, "bases": {"one": {"grid": grid}}}
    table = pd.DataFrame({"system": [*grid["systems"], "double_pendulum_chaotic"]})
    kept = [len(narrow_table(table, "tables/claims.csv", record, {"systems": [name]})) for name in grid["systems"]]
    assert kept == [1, 2]


@pytest.mark.parametrize(("setting", "name"), [("systems", "hopff"), ("models", "grue")])
def test_an_unknown_name_is_refused_before_anything_is_drawn(lab, setting, name):
    refusal = f"unknown {setting[:-1]} '{name}'; choose from"
    with pytest.raises(InputError, match=refusal):
        runner.redraw(lab.out, {setting: name})
    assert not lab.out.exists()
    with pytest.raises(InputError, match=refusal):
        lab.run("07", profile=None, tags=["parameters", "setup"], **{setting: name})


def test_redraw_takes_systems_and_models_but_no_other_setting():
    def checked(line):
        args = flags.make_parser().parse_args(["run", *line.split()])
        flags.check_run(args)
        return args.changes

    assert checked("--redraw -p systems hopf -p models gru") == {"systems": "hopf", "models": "gru"}
    for line in ("--redraw -p L 8", "--redraw -p seeds 2", "--refresh -p systems hopf"):
        with pytest.raises(InputError, match="finished results"):
            checked(line)


# The reader's style


@pytest.fixture
def new_kernel(monkeypatch):
    """Matplotlib as a new process has it, with no personal matplotlibrc."""
    monkeypatch.delenv(notebooks.PLAIN_STYLE)
    monkeypatch.setattr(style, "_set_by_us", defaultdict(list))
    monkeypatch.setattr(style, "_names_in_matplotlibrc", set)
    with plt.rc_context():
        plt.rcParams._update_raw({name: plt.rcParamsDefault[name] for name in plt.rcParams if name != "backend"})
        yield


@pytest.mark.parametrize("size", [7, 10])  # 10 is Matplotlib's own default
@pytest.mark.parametrize("set_first", [True, False])
def test_a_readers_settings_win_and_the_other_sizes_follow_their_font(new_kernel, size, set_first):
    if not set_first:
        plots.use_style()
    plt.style.use({"font.size": size, "axes.titlesize": 20})
    for _ in range(2):
        plots.use_style()
        assert (plt.rcParams["font.size"], plt.rcParams["axes.titlesize"]) == (size, 20)
        assert plt.rcParams["xtick.labelsize"] == pytest.approx(size * 8 / 9)
        assert not plt.rcParams["axes.spines.top"]


def test_a_switch_that_was_set_back_stays_so(new_kernel):
    plots.use_style()
    assert not style.is_personal()
    plt.rcParams["axes.spines.top"] = True
    plots.use_style()
    assert plt.rcParams["axes.spines.top"] and style.is_personal()


@pytest.mark.slow
def test_a_matplotlibrc_wins_even_with_a_default_value_but_not_for_publishing(tmp_path, monkeypatch):
    (tmp_path / "matplotlibrc").write_text("legend.frameon: True\nfont.family: serif\n")
    script = (
        "from relalign.study import style; style.use(); print(*map(style._rc.get, ['legend.frameon', 'font.family']))"
    )

    def settings():
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip()

    assert settings() == "False ['sans-serif']"
    monkeypatch.delenv(notebooks.PLAIN_STYLE)
    assert settings() == "True ['serif']"


@pytest.mark.slow
def test_every_text_of_the_main_figures_follows_a_font_size_that_is_set_later(new_kernel, lab, drawn):
    shutil.copytree(FORMAT_1, lab.out)
    kernel = lab.run("07", tags=["parameters", "setup"])
    plt.rcParams["font.size"] = 18
    kernel.run(["figure"])
    sizes = {text.get_fontsize() for figure in drawn for text in figure.findobj(Text) if text.get_text()}
    assert len(drawn) == 8 and min(sizes) == 14


def test_a_pdf_has_truetype_text_in_any_style_and_a_styled_figure_is_not_published(new_kernel, tmp_path, capsys):
    study = Study("paper", tmp_path)
    study.result("any", lambda: pd.DataFrame({"x": [1]}))
    plt.style.use(["default", {"font.family": "serif", "text.usetex": True}])
    study.figure("mine", lambda: plt.figure(figsize=(3, 1)))
    pdf = saved(tmp_path)["mine.pdf"]
    assert b"DejaVuSerif" in pdf and b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert "ignore text.usetex" in capsys.readouterr().err and plt.rcParams["text.usetex"]
    with pytest.raises(InputError, match="mine.png was drawn in a personal Matplotlib style; first run"):
        publish._check_style(Folder(tmp_path), Folder(tmp_path).record())


# The verdicts


def cells_of(latex, statement):
    [line] = [line for line in latex.splitlines() if statement in line]
    return line.split(" & ")[1:]


def test_the_table_has_every_verdict_framed_where_the_paper_makes_the_claim():
    claims, latex = published().table("claims"), Study().verdicts_to_latex()
    papers, ours = latex.split("Further questions")
    for row in claims.itertuples():
        cells = cells_of(ours if row.scope == "ours" else papers, row.statement)
        cell = cells[list(plots.SYSTEM_NAMES).index(row.system)]
        assert MARKS[row.verdict] + "}" in cell.replace(r"\vphantom{?}", "")
        assert cell.startswith(r"\fbox") == (row.scope == "paper")
    assert "published study; paper profile" in latex and "not shown" not in latex


def test_a_subset_keeps_the_intervals_of_the_whole_study_and_says_so():
    latex = Study(changes={"systems": "hopf"}).verdicts_to_latex(estimates=True)
    assert "over up to 8 systems, including those that are not shown" in latex
    half_widths = [float(number) for number in re.findall(r"\\pm([\d.]+)", latex)]
    rows = published().table("claims").query("system == 'hopf'")
    assert half_widths == pytest.approx(list((rows.high - rows.low) / 2), abs=0.0051)


@pytest.mark.parametrize("estimates", [False, True])
def test_names_stay_text_and_many_systems_take_several_tables(estimates):
    name = "a_b & 50% #1 $x$ <y>"
    row = published().table("claims")[:1].assign(statement=name, statistic=name, low=float("nan"))
    claims = pd.concat([row.assign(system=f"{name}{number}") for number in range(11)])
    latex = verdicts_to_latex(claims, [name], estimates)
    assert latex.count(r"a\_b \& 50\% \#1 \$x\$ \textless{}y\textgreater{}") == (27 if estimates else 14)
    assert "a_b" not in latex and "nan" not in latex and latex.count(r"\caption") == 2


@pytest.mark.slow
def test_the_table_is_set_aside_and_refused_along_with_its_verdicts(lab, drawn, capsys):
    shutil.copytree(EVIDENCE_ONLY, lab.out)
    first = lab.run("08").latex
    assert saved(lab.out)["claims.tex"].decode() == first
    lab.edit("08", "above=0.8,\n", "above=5,\n")
    assert Study("smoke", lab.out).verdicts_to_latex() == ""
    assert "claims.tex is not drawn" in capsys.readouterr().err
    assert lab.run("08").latex != first
    assert first.encode() in [path.read_bytes() for path in lab.out.glob("outdated/*/figures/claims.tex")]


@pytest.mark.slow
def test_verdicts_that_were_judged_again_on_a_subset_name_their_own_correction(lab, drawn):
    shutil.copytree(EVIDENCE_ONLY, lab.out)
    kernel = lab.open("08", systems="lorenz").run(["parameters", "setup", "definition"])
    kernel.execute(kernel.cells("result")[-1])  # the verdicts alone, since this study has no latents
    kernel.run(["figure"])
    assert "subset: 1 of 2 systems" in kernel.latex and "each for a single system" in kernel.latex
    assert "not shown" not in kernel.latex
