"""`relalign run --report`, on a tiny clone. CI builds the real site once, outside these tests."""

import base64
import sys
from pathlib import Path

import docutils.core
import nbformat
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

import relalign as ra
from relalign._runtime import notebooks
from relalign._runtime.cli import main as cli
from relalign._runtime.cli import report
from relalign._runtime.report import contents, docstrings, placing, reference
from relalign._runtime.report.notebook_pages import WIDGET
from relalign._runtime.results.folder import Folder
from relalign.errors import InputError

PICTURE = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
NAME = "<script>$x$ {eval-rst}`a` *a* |"
FIRST = r"""# 1. First

![published](../figures/claims.png) $x^2$ [second](more/02_second.ipynb#Your-turn:-edit)
[flags](../docs/a.md#the-runs-flags) [in JupyterLab](../docs/a.md#The-run's-flags)
[table](../figures/runs.csv) [source](../lib/relalign/errors.py) [elsewhere](https://example.invalid/page)
"""


def notebook(*cells):
    cells = [new_markdown_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    return nbformat.writes(new_notebook(cells=cells)).encode()


def code(source, *outputs, tag=""):
    return new_code_cell(source, outputs=list(outputs), metadata={"tags": [tag] if tag else []})


def write_files(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A clone with two notebooks and a page of docs. The working folder is beside it."""
    root = tmp_path / "clone"
    files = {
        "README.md": "# Readme\n",
        "CHANGELOG.md": "# Changelog\n",
        "docs/a.md": "# A page\n\n## The run's `flags`\n",
        "figures/claims.png": PICTURE + b"published",
        "figures/runs.csv": "a\n1\n",
        "notebooks/START.md": "# Start\n\n[first](01_first.ipynb) [second](more/02_second.ipynb)\n",
        "notebooks/01_first.ipynb": notebook(FIRST, code("open('executed', 'w')")),
        "notebooks/more/02_second.ipynb": notebook("# 2. Second", "## Your turn: edit"),
    }
    write_files(root, files)
    monkeypatch.setattr(notebooks, "CHECKOUT", root)
    monkeypatch.setattr(notebooks, "FOLDER", root / "notebooks")
    monkeypatch.setattr(notebooks, "START_PAGE", root / "notebooks" / "START.md")
    monkeypatch.setattr(contents, "reference_pages", list)
    monkeypatch.chdir(tmp_path)
    return root


@pytest.fixture
def command(monkeypatch):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["relalign", "run", *flags])
        return cli.main()

    return run


def make_study(out, files):
    with Folder(Path(out)).change() as change:
        change.record |= {"profile": "smoke", "parameters": {"models": [NAME, "mlp"]}}
        for file, content in files.items():
            change.add(file, content)


def read(page):
    return BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser")


def links(page):
    return {link.text: link["href"] for link in read(page).article.select("p a")}


@pytest.mark.slow
def test_the_published_site_follows_good_links_and_fails_on_each_broken_one(clone, command, capsys):
    broken = "# Readme\n\n[a](docs/absent.md) [b](docs/a.md#absent) [c](#nowhere) ![d](figures/absent.png)\n"
    write_files(clone, {"README.md": broken})
    assert command("--report") == 1
    faults = [line for line in capsys.readouterr().err.splitlines() if ".html: " in line]
    assert faults == [
        "README.html: docs/absent.md does not exist",
        "README.html: docs/a.html#absent names no heading of that page",
        "README.html: #nowhere names no heading of that page",
        "README.html: figures/absent.png does not exist",
    ]

    site = Path("runs/published/report")
    first = site / "notebooks/01_first.html"
    assert links(site / "index.html")["second"] == "notebooks/more/02_second.html"
    assert links(first)["second"] == "more/02_second.html#Your-turn:-edit"
    assert links(first)["flags"] == "../docs/a.html#the-runs-flags"
    assert (first.parent / links(first)["table"]).read_text() == "a\n1\n"
    assert "class InputError" in read(first.parent / links(first)["source"]).text
    scripts = [script["src"] for script in read(first).select("script[src]")]
    assert any("tex-svg" in script for script in scripts) and not any("//" in script for script in scripts)
    assert not list(clone.parent.rglob("executed"))


@pytest.mark.slow
def test_a_study_s_site_has_its_own_outputs_with_names_as_text_and_the_published_picture(clone, command, capsys):
    table = pd.DataFrame({"model": [NAME]})
    executed = notebook(
        FIRST,
        code("profile = None", tag="parameters"),
        code(f"changes = {NAME!r}", tag="injected-parameters"),
        code("import hidden", new_output("stream", text=NAME), tag="setup"),
        code("shown", new_output("display_data", {"text/html": table._repr_html_()})),
        code("explore()", new_output("display_data", {WIDGET: {"model_id": "1"}, "text/plain": "VBox()"})),
        code("train()", new_output("stream", name="stderr", text="sweep: 1/2 runs |# | 00:04 spent\nA warning.\n")),
    )
    files = {
        "notebooks/01_first.ipynb": executed,
        f"notebooks/20_{NAME}.ipynb": notebook(code("untitled")),
        "notebooks/21_mine.ipynb": notebook("# 21. On <script>"),
        "figures/claims.png": PICTURE + b"own",
        f"figures/{NAME}.png": PICTURE,
    }
    make_study(NAME, files)
    assert command("--out", NAME, "--report") == 0
    assert capsys.readouterr().err == ""

    site = Path(NAME, "report")
    assert not any("<script>$x" in page.read_text(encoding="utf-8") for page in site.rglob("*.html"))
    assert not any("On <script>" in page.read_text(encoding="utf-8") for page in site.rglob("*.html"))
    assert NAME in read(site / "index.html").article.text
    assert {f"20_{NAME}", "21. On <script>"} <= {link.text for link in read(site / "index.html").select("nav a")}
    overview = read(site / "study.html").article
    assert f"{NAME}, mlp" in overview.text and not overview.select(".math, em")
    assert (site / overview.select_one("img[alt=claims]")["src"]).read_bytes().endswith(b"own")

    first = site / "notebooks/01_first.html"
    page = read(first).article
    assert (first.parent / page.img["src"]).read_bytes().endswith(b"published")
    assert page.img.parent["href"] == page.img["src"]
    assert "second" in page.text and "second" not in links(first) and "flags" in links(first)
    assert [output.text.split()[-1] for output in page.select(".cell_output")] == ["|", "|", "warning."]
    assert "spent" not in page.text and len(page.select(".math")) == 1
    assert [fold.pre.text.split()[0] for fold in page.select("details")] == ["profile", "import"]
    assert not page.select("details .cell_output")


@pytest.mark.slow
def test_an_installed_package_reports_a_study_without_the_docs_and_the_published_pictures(
    clone, command, monkeypatch, capsys
):
    for name in ("docs", "figures"):
        (clone / name).rename(name)
    monkeypatch.setattr(notebooks, "CHECKOUT", None)
    assert command("--report") == 2
    assert "holds no study" in capsys.readouterr().err and not Path("runs").exists()

    make_study("mine", {"notebooks/01_first.ipynb": notebook(FIRST), "figures/claims.png": PICTURE})
    assert command("--out", "mine", "--report") == 0
    first = Path("mine/report/notebooks/01_first.html")
    assert capsys.readouterr().err == ""
    assert set(links(first)) == {"source", "elsewhere"} and read(first).article.img is None


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("", ["runs/published"]),
        ("--out mine", ["mine"]),
        ("--profile smoke", ["run", "runs/smoke"]),
        ("-p seeds 3", ["run", "runs/quick"]),
        ("--only 05 --out mine", ["run", "mine"]),
        ("--redraw", ["run", "runs/published"]),
    ],
)
def test_with_any_flag_but_out_the_run_comes_first(flags, steps, command, tmp_path, monkeypatch):
    done = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "run_command", lambda args: done.append("run") or 0)
    monkeypatch.setattr(report, "write", lambda root: done.append(str(root)) or True)
    assert command("--report", *flags.split()) == 0
    assert done == steps


def test_a_run_that_stops_keeps_its_status_and_gets_no_site(clone, command, monkeypatch):
    monkeypatch.setattr(cli, "run_command", lambda args: cli.TIME_LIMIT)
    assert command("--profile", "smoke", "--report") == cli.TIME_LIMIT
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("extra", "files", "said"),
    [
        (("absent_module",), {}, 'pip install ".[report]"'),
        ((), {"report/index.html": "mine"}, "index.html was not made by --report"),
        ((), {"report": "mine"}, "report was not made by --report"),
        ((), {f"report/{placing.LIST}": "{"}, "is damaged"),
    ],
)
def test_a_refusal_takes_one_line_and_comes_before_the_run(extra, files, said, command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(report, "EXTRA", extra)
    monkeypatch.setattr(cli, "run_command", lambda args: pytest.fail("it ran"))
    assert command("--profile", "smoke", "--out", str(write_files(tmp_path, files)), "--report") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert said in line


def texts_in(folder):
    return {file.name: file.read_text() for file in folder.glob("[!.]*")}


def test_a_new_site_replaces_only_what_the_last_one_wrote(tmp_path):
    site = tmp_path / "report"
    placing.place(write_files(tmp_path / "old", dict.fromkeys(["kept", "dropped", "edited"], "old")), site)
    write_files(site, {"edited": "mine", "notes": "mine"})
    placing.place(write_files(tmp_path / "new", {"kept": "new"}), site)
    assert texts_in(site) == {"kept": "new", "edited": "mine", "notes": "mine"}

    with pytest.raises(InputError, match="notes was not made by --report"):
        placing.place(write_files(tmp_path / "newer", {"kept": "newer", "notes": "newer"}), site)
    assert texts_in(site) == {"kept": "new", "edited": "mine", "notes": "mine"}


def test_a_site_that_was_half_written_can_be_written_again(tmp_path, monkeypatch):
    site, write = tmp_path / "report", placing.write_atomic
    placing.place(write_files(tmp_path / "old", {"a": "old", "b": "old"}), site)

    def stop_at_b(path, content):
        if path.name == "b":
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(placing, "write_atomic", stop_at_b)
        placing.place(write_files(tmp_path / "new", {"a": "new", "b": "new"}), site)
    placing.place(write_files(tmp_path / "newer", {"a": "newer"}), site)
    assert texts_in(site) == {"a": "newer"}


def test_the_reference_has_the_interface_and_the_science_but_not_the_runtime():
    text = "".join(page.text for page in reference.reference_pages())
    assert all(f"autofunction:: relalign.{name}\n" in text for name in ra.__all__)
    assert "automodule:: relalign.models.esn\n" in text and "_runtime" not in text


def test_a_docstring_keeps_its_code_formulas_and_tables():
    lines = ["Two `Run`s, |a| *b* and *.npy.", "", "    |K| * 2", "", "| a | b |", "|---|---|", "| `x` | y |"]
    docstrings.convert(None, "function", "name", None, None, lines)
    document = docutils.core.publish_doctree("\n".join(lines), settings_overrides={"halt_level": 2})
    assert [(block.tagname, block.astext().split()) for block in document] == [
        ("paragraph", ["Two", "Runs,", "|a|", "b", "and", "*.npy."]),
        ("literal_block", ["|K|", "*", "2"]),
        ("table", ["a", "b", "x", "y"]),
    ]
