"""Text as people save it gives the clean file's numbers, or one line that says what is wrong."""

import numpy as np
import pandas as pd
import pytest

from relalign.errors import InputError
from relalign.toolkit.readers import files, plain_name, read, read_labels

X = [[1.5, -2.0], [0.25, 4.0], [3.0, 0.001]]


def save(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "data.csv"
    path.write_bytes(text.encode(encoding))
    return str(path)


FORMS = {
    "no header": "1.5,-2\n0.25,4\n3,1e-3",
    "quoted": '"x","y"\n"1.5","-2"\n"0.25","4"\n"3","0.001"\n',
    "line break in a name": '"Time\n(s)",x,y\n0,1.5,-2\n1,0.25,4\n2,3,0.001\n',
    "aligned": "time (s)  x (mV)  y\n 0   1.5  -2\n 1  .25   4.\n 2   3   1D-3\n",
    "numpy header": "# t x y\n0 1.5 -2\n1 0.25 4\n2 3 0.001\n",
    "pandas columns": ",0,1\n0,1.5,-2\n1,0.25,4\n2,3,0.001\n",
    "index saved twice": ",Unnamed: 0,x,y\n0,0,1.5,-2\n1,1,0.25,4\n2,2,3,0.001\n",
    "row names of R": '"x" "y"\n"1" 1.5 -2\n"2" 0.25 4\n"3" 3 0.001\n',
    "numbered channels": "TRIAL,0,1\nt,1.5,-2\nt,0.25,4\nrun,3,0.001\n",
    "excel": "sep=;\r\nRun 3, left;;\r\n;;\r\nx;y;\r\n1,5;−2;\r\n;;\r\n0,25;4;\r\n3;0,001;\r\n",
    "spaces and decimal commas": "trial x y\nleft 1,5 -2\nleft 0,25 4\nright 3 0,001\n",
    "quoted decimal commas": 'x,y\n"1,5",-2\n"0,25",4\n3,"0,001"\n',
    "metadata and units": "Rate,1000\nDate,2024-01-31\nx,y\nmV,-\n1.5,-2\n0.25,4\n3,0.001\n",
    "title like a header": "Time series\nx y\n1.5 -2\n0.25 4\n3 0.001\n",
    "comments": "% made today\nx,y\n1.5,-2\n# 9,9\n0.25,4\n\n// end\n3,0.001\n",
    "dates without a header": "2024-01-01,1.5,-2\n2024-01-02,0.25,4\n2024-01-03,3,0.001\n",
    "empty margin": ",x,y\n,1.5,-2\n,0.25,4\n,3,0.001\n",
    "temperature beside time": "time,T,p\n0,1.5,-2\n1,0.25,4\n2,3,0.001\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_numbers(tmp_path, form):
    assert read(save(tmp_path, FORMS[form])).values.tolist() == X


@pytest.mark.parametrize(
    "text", ['x,y\n"1,234.5",1\n"2,000",2\n', "x;y\n1.234,5;1\n2.000;2\n", "x;y\n1\xa0234,5;1\n2 000;2\n"]
)
def test_marks_between_thousands_are_read_where_the_column_shows_what_they_are(tmp_path, text):
    assert read(save(tmp_path, text)).values.tolist() == [[1234.5, 1], [2000, 2]]


@pytest.mark.parametrize("seed", range(200))
def test_a_random_table_in_a_random_dialect_is_read_back(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    N, d = pick(6, 30, 260), pick(1, 2, 3, 7)
    values = rng.normal(size=(N, d)) * 10.0 ** rng.integers(-8, 9, d)
    frame = pd.DataFrame(values, columns=[f"{pick('z', 'é', 'dim_')}{j}" for j in range(d)])
    separator = pick(",", ";", "\t", " ")
    decimal = "." if separator == "," else pick(".", ",")
    header = pick(True, True, False) or (d, decimal) == (1, ",")
    time, trial = (pick(None, "numbers", "dates"), pick(False, True)) if header else (None, False)
    if time:
        stamps = np.arange(N) * 0.5 if time == "numbers" else pd.date_range("2024", periods=N, freq="500ms")
        frame.insert(rng.integers(d + 1), pick("time", "Time", "TIME", "t", "Time (s)", "Timestamp"), stamps)
    if trial:
        labels = pick([7, 3], ["left", "right arm"])
        frame.insert(pick(0, d), pick("trial", "Trial", "TRIAL", "trial_id"), np.repeat(labels, N // 2))
    index = header and separator != " " and pick(False, True)
    lines = frame.to_csv(sep=separator, decimal=decimal, header=header, index=index).splitlines()
    for _ in range(pick(0, 3)):
        lines.insert(rng.integers(len(lines) + 1), pick("", "  ", "# checked, 2 times; fine or not"))
    if header:
        lines = pick([], ["Results"], ["Latents of run 3, second try", ""]) + lines
    text = pick("\n", "\r\n", "\r").join(lines + pick([], [""]))

    table = read(save(tmp_path, text, pick("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")))

    assert np.array_equal(table.values, values)
    assert (table.time is not None, table.trial is not None) == (bool(time), trial)
    if time:
        assert np.allclose(np.diff(table.time), 0.5)
    if trial:
        assert table.trial.tolist() == np.repeat(labels, N // 2).astype(str).tolist()


def test_the_summary_says_what_was_read_and_set_aside(tmp_path):
    table = read(save(tmp_path, "A title\n,Trial,Time,x,y\n0,a,0,1.5,2\n1,a,1,3,4\n"))
    assert str(table) == (
        "data.csv: 2 rows x 2 channels (x, y); set aside: column 1 (index), column 'Trial' (trial), "
        "column 'Time' (time); skipped 1 line of titles or units"
    )


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0,1,2\n0.5,1.5,2.5\n", [[0.5, 1.5, 2.5]]),
        ("x\n1,5\n2\n", [[1.5], [2]]),
        ("x,trial\n0,run 0\n1,run 1\n5,run 1\n", [[0], [1], [5]]),
        ("x,y\n1,5\n2,6\n", [[1, 5], [2, 6]]),
        ("2024-01-01,0\n2024-01-02,3\n", [[0], [3]]),
    ],
)
def test_lines_that_could_be_a_header_or_a_row(tmp_path, text, values):
    assert read(save(tmp_path, text)).values.tolist() == values


@pytest.mark.parametrize(
    ("names", "stamps", "step"),
    [
        ("date", ["12/01/2024", "13/01/2024"], 86400),
        ("date", ["01/12/2024", "01/13/2024"], 86400),
        ("Datum", ["01.02.2024", "02.02.2024"], 86400),
        ("time", ["2024-03-31T01:30+01:00", "2024-03-31T03:30+02:00"], 3600),
        ("time", ["10:00:00.5", "10:00:01"], 0.5),
        ("Date,Time", ["2024-01-01,23:59:00", "2024-01-02,00:00:00"], 60),
    ],
)
def test_dates_become_seconds(tmp_path, names, stamps, step):
    table = read(save(tmp_path, f"{names},x\n{stamps[0]},5.5\n{stamps[1]},6.5\n"))
    assert np.diff(table.time).tolist() == [step]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1.5,2\n3,NaN\n", "line 3, column 'y' is 'NaN'"),
        ("x,y\n1.5,2\n\n3,\n4,5\n", "line 4, column 'y' is empty"),
        ("trial,x\nleft,NA\nleft,2\nleft,3\n", "line 2, column 'x' is 'NA'"),
        ("date,x\n2024-01-01,\n2024-01-02,2\n", "line 2, column 'x' is empty"),
        ("x,y\n1.5,2\n#N/A,3\n", "line 3, column 'x' is '#N/A'"),
        ('x\n1.5\n""\n2\n', "line 3, column 'x' is empty"),
        ("nan,nan\n1.5,2\n3,4\n", "line 1, column 1 is 'nan'"),
        ("x,y\nNA,NA\n1.5,2\n", "line 2, column 'x' is 'NA'"),
        ("1.5,oops\n1.5,2\n3,4\n", "line 1, column 2 is 'oops'"),
        ("x,y\noops,2.5\n1.5,2\n3,4\n", "line 2, column 'x' is 'oops'"),
        ("x,y\n1.5,2\n3,1e999\n", "line 3, column 'y'"),
        ("x,y\n1.5,2mV\n3,4mV\n", "line 2, column 'y' is '2mV', not a plain number"),
        ("time,y\n0,1.5\ninf,2.5\n", "line 3 has no time"),
        ("x,y\n1.5,2\n3,1_0\n", "line 3, column 'y'"),
        ("x,y,z\n1.5,2\n3,4,5\n6,7,8\n", "line 2, column 'z' is empty"),
        ("x,y\n1.5,2\n3,4\n5,6,7\n", "line 4 has 3 cells"),
        ("time,x,y\n0.5,1,2,3\n1.5,4,5,6\n", "line 1 names 3 columns but the rows have 4"),
        ("kind,x\ncat,1.5\ndog,2\ncat,3\ndog,1\n", "column 'kind' may tell trials apart"),
        ("1,5\n2,25\n", "two numbers or one with a decimal comma"),
        ("0,1\n0.5,0.25\n", "names of the columns or the first row"),
        ("x\ty\n1,234\t5\n2,500\t6\n", "decimals or thousands"),
        ("x;y\n1.234;5,5\n", "one decimal mark"),
        ("date,x\n01/02/2024,1.5\n02/02/2024,2\n", "day or the month first"),
        ("date,x\n2024-01-01,1.5\nsoon,2\n", "line 3, column 'date' is 'soon'"),
        ("time,timestamp,x\n0,0,1.5\n", "both look like the time"),
        ("trial,x\na,1.5\n,2\n", "line 3 has no trial label"),
        ("trial,x\nleft,1.5\nleft,2\nLeft,3\n", "line 4 has the trial 'Left'"),
        ("trial,x\na,1.5\nTotal,1.5\n", "line 3 is a summary row"),
        ('x,y\n"1.5,2\n', "quote that opens in line 2"),
        ("x,y\n", "no rows"),
        ("time\n0\n1\n", "no channels"),
        ("", "empty"),
        ("PK\x03\x04\0\0abc", "binary"),
    ],
)
def test_what_is_broken_or_ambiguous_gets_one_line(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"^\S*data\.csv: .*{message}.*\Z") as error:
        read(save(tmp_path, text))
    assert "; " in str(error.value)


def test_oversized_text_is_refused_by_its_size(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="exceed the limit"):
        read(str(tmp_path / "big.csv"))


@pytest.mark.parametrize(
    "text",
    [
        "0\n0\n1\n1\n",
        "trial 1\ntrial 1\ntrial 2\ntrial 2\n",
        "mouse\na\na\nb\nb\n",
        "0\n0\n0\n1\n1\n",
        ",0\n0,5\n1,5.0\n2,6\n3,6\n",
        "A title\ntime;Trial\n0,5;a\n1,0;a\n0,5;b\n1,0;b\n",
        "time trial\n0 a\n1 a\n0 b\n1 b\n",
        "1,1,2,2\n",
    ],
)
def test_labels_with_or_without_a_header(tmp_path, text):
    labels, _ = read_labels(save(tmp_path, text), 4)
    assert pd.factorize(labels)[0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trial\na\na\nb\n", "3 labels for 4 rows"),
        ("mouse\n1\n1\n2\n", "3 labels for 4 rows"),
        ("a\na\na\nb\nb\n", "5 labels for 4 rows"),
        ("a,x\na,y\nb,x\nb,y\n", "several columns"),
    ],
)
def test_labels_that_do_not_fit_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_labels(save(tmp_path, text), 4)


def test_names_are_plain_text():
    names = ["=SUM(A1)", "\t@ -+x", "a\nb\x1b", "$x$", "==", "größe-2"]
    assert list(map(plain_name, names)) == ["SUM(A1)", "x", "a b", "_x_", "unnamed", "größe-2"]
