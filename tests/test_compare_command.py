"""`relalign compare`, from files to the table and the heatmap."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from scipy.io import savemat

from relalign._runtime.cli import compare_command
from relalign._runtime.cli.flags import make_parser
from relalign.errors import InputError
from relalign.toolkit.comparison.compare import compare

Z, OTHER = np.random.default_rng(0).normal(size=(2, 120, 3))
TRIAL, TIME = np.divmod(np.arange(120), 12)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", Z)
    save_csv("b.csv", 2 * Z[:, ::-1], trial=TRIAL, time=TIME)
    savemat("c.mat", {"z": OTHER})


def save_csv(name, z, **columns):
    pd.DataFrame(z).assign(**columns).to_csv(name, sep=";", decimal=",")


def run(*arguments):
    compare_command.run(make_parser().parse_args(["compare", "--metrics", "cka", *arguments]))
    return pd.read_csv("runs/compare/alignment.csv")


@pytest.mark.slow
def test_the_command_gives_the_table_of_the_function():
    Path("trials.csv").write_text("".join(f"mouse {i}\n" for i in TRIAL))
    command = "-m relalign compare a.npy b.csv c.mat --groups trials.csv --out results"
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = compare({"a": Z, "b": 2 * Z[:, ::-1], "c": OTHER}, groups=TRIAL)
    pd.testing.assert_frame_equal(pd.read_csv("results/alignment.csv"), expected.table)
    assert imread("results/alignment.png").std() > 0
    assert Path("results/alignment.tex").read_text() == expected.to_latex()
    pdf = Path("results/alignment.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Subtype /Image" not in pdf and b"/Type3" not in pdf
    for said in ["b.csv: 120 rows x 3 channels", "'time' (time)", "10 groups", "p_value", *expected.notes]:
        assert said in done.stdout


@pytest.mark.slow
def test_resamples_and_seed_reach_the_function():
    table = run("a.npy", "c.mat", "--metrics", "cosine,knn", "--resamples", "19", "--seed", "3")
    expected = compare({"a": Z, "c": OTHER}, metrics=["cosine", "knn"], resamples=19, seed=3)
    pd.testing.assert_frame_equal(table, expected.table)
    assert run("a.npy", "c.mat", "--resamples", "0").p_value.isna().all()


@pytest.mark.slow
def test_trials_within_the_files_serve_as_groups():
    np.save("stacked.npy", Z.reshape(10, 12, 3))
    nulls = [run("a.npy", other)["null"].item() for other in ["c.mat", "b.csv", "stacked.npy"]]
    assert nulls == ["shift", "swap", "swap"]


@pytest.mark.slow
def test_names_are_distinct_and_plain():
    sources = ["a.npy", "a.npz", "x/z.npy", "y/z.npy", "=$^$.npy", "c.mat", "c.mat"]
    np.savez("a.npz", Z)
    for name in sources[2:5]:
        Path(name).parent.mkdir(exist_ok=True)
        np.save(name, Z)
    table = run(*sources)
    assert ["a.npy", *table["b"][:6]] == ["a.npy", "a.npz", "x/z", "y/z", "_^_", "c", "c (2)"]


@pytest.mark.parametrize(
    ("z", "columns", "message"),
    [
        (Z[1:], {}, "b.csv. has 120 rows and .*d.csv. has 119; give every"),
        (Z.T, {}, "'d' looks transposed"),
        (Z, {"trial": np.arange(120) // 10}, "b.csv. and .*d.csv. disagree on the trial in line 12"),
        (Z, {"trial": TRIAL[::-1]}, "disagree on the trial in line 2"),
        (Z, {"time": TIME + 1}, "disagree on the time in line 2"),
        (0 * Z + 1, {}, "'d' is constant"),
    ],
)
def test_files_that_do_not_match_are_refused(z, columns, message):
    save_csv("d.csv", z, **columns)
    with pytest.raises(InputError, match=message):
        run("b.csv", "d.csv")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.npy", "two or more"),
        ("a.npy b.csv --metrics cca", "unknown metric"),
        ("a.npy b.csv --plugins absent.py", "the plugin absent.py is not a .py file"),
        ("a.npy b.csv --resamples -1", "--resamples is -1"),
        ("a.npy " * 501, "limit of 500"),
        ("a.npy b.csv --out c.mat", "--out c.mat"),
        ("a.npy b.csv --out c.mat/deeper", "--out c.mat/deeper"),
        ("a.npy alignment.csv --out .", "an input"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_read(monkeypatch, arguments, message):
    monkeypatch.delattr(compare_command, "read_spaces")
    with pytest.raises(InputError, match=message):
        run(*arguments.split())


def test_a_plugin_adds_a_metric():
    plugin = "import numpy as np, relalign as ra\nra.add_metric('Dot', lambda a, b: np.mean(a[:, 0] * b[:, 0]))\n"
    Path("mine.py").write_text(plugin)
    table = run("a.npy", "c.mat", "--plugins", "mine.py", "--metrics", "CKA,Dot", "--resamples", "9")
    assert table.metric.tolist() == ["cka", "Dot"]
    assert table.score[1] == pytest.approx(np.mean(Z[:, 0] * OTHER[:, 0]))
    assert table.notna().all(axis=None)
