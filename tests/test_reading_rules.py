"""Arrays are data; a table's labels match its rows or are refused; a score that few columns or rows carry says so."""

import re

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy.io import savemat
from scipy.stats import ortho_group, rankdata

import relalign as ra
from relalign import metrics
from relalign.errors import InputError
from relalign.toolkit.recordings import load_recording
from relalign.toolkit.sources import load_source

N = 300
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(3, N, 16))
A, UNRELATED, RELATED = (z / np.linalg.norm(z, axis=1, keepdims=True) for z in (*NOISE[:2], NOISE[0] + 0.7 * NOISE[2]))
SHUFFLE = RNG.permutation(N)
SCATTERED = RNG.choice(10**6, N, replace=False)
SERIES = RNG.normal(size=(1000, 2))
HOUR, DAY = 3600, 86400


def compared(a, b, **options):
    return ra.compare({"a": a, "b": b}, metrics="cka", resamples=0, **options)


def score(a, b, **options):
    return compared(a, b, **options).table.score.item()


def cka(a, b):
    """The right value, from the textbook function of two arrays."""
    return pytest.approx(metrics.cka(a, b), abs=1e-6)


def table(z, **before):
    return pd.concat([pd.DataFrame(before), pd.DataFrame(z).add_prefix("z")], axis=1)


def shuffled(frame):
    return frame.iloc[SHUFFLE].reset_index(drop=True)


def offered(action, data=None):
    """What each `ra.read` call in the refusal of an action returns, when it is run as it was printed."""
    with pytest.raises(InputError) as refusal:
        action()
    assert "\n" not in str(refusal.value)
    return [eval(call, {"ra": ra, "data": data}) for call in re.findall(r"ra\.read\(.*?\)", str(refusal.value))]


def trial_count(read):
    return 1 if read.trial is None else len(set(read.trial))


def saved(tmp_path, text, name="data.csv"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


# An array is data


def in_file(suffix):
    writers = {
        ".npy": np.save,
        ".mat": lambda path, z: savemat(path, {"z": z}),
        ".pt": lambda path, z: torch.save(torch.tensor(z), path),
    }

    def save(z, folder):
        path = folder / f"{len(list(folder.iterdir()))}{suffix}"
        writers[suffix](path, z)
        return path

    return save


@pytest.fixture(params=["array", "tensor", ".npy", ".mat", ".pt"])
def given(request, tmp_path):
    """Hands an array over in one of the ways in which users do."""
    ways = {"array": lambda z, _: z, "tensor": lambda z, _: torch.tensor(z)}
    way = ways.get(request.param) or in_file(request.param)
    return lambda z: way(z, tmp_path)


def test_ranks_are_not_taken_for_ids(given):
    a, b = (rankdata(z, axis=0) for z in (NOISE[0], NOISE[0] + 0.2 * NOISE[1]))
    assert score(given(a), given(b)) == cka(a, b)
    assert score(pd.DataFrame(a), pd.DataFrame(b)) == cka(a, b)
    assert metrics.cka(a, b) > 0.95


def test_a_latent_that_is_a_ramp_is_scored_and_named(given):
    a, b = (np.c_[np.linspace(-1.4, 1.4, N), z] for z in (A, UNRELATED))
    result = compared(given(a), given(b))
    assert result.table.score.item() == cka(a, b)
    assert result.table.score.item() == pytest.approx(0.88, abs=0.01)
    assert "column 1 of 'a' and column 1 of 'b' carry the score" in result.notes[0]
    assert f"{metrics.cka(A, UNRELATED):z.3f} without" in result.notes[0]


@pytest.mark.parametrize(
    "channel",
    [
        np.arange(1000.0),
        np.arange(1000) % 50 / 10,
        np.arange(1000) // 100,
        -np.arange(1000.0),
        1950 + np.arange(1000) // 12,
    ],
    ids=["ramp", "sawtooth", "staircase", "countdown", "like years"],
)
def test_every_channel_of_an_array_is_trained_on_in_its_order(given, channel):
    x = np.c_[channel, SERIES]
    data = load_recording(given(x), 6, 4)
    assert data.train.shape == (1, 588, 3)
    np.testing.assert_allclose(data.train[0] * data.std + data.mean, x[:588], atol=1e-3)


@pytest.mark.parametrize("rows", [[0], range(0, N, 10)], ids=["one sequence", "many"])
def test_a_massive_activation_is_scored_and_named(given, rows):
    a, b = NOISE[0].copy(), NOISE[0] + NOISE[1]
    a[rows, 3] = b[rows, 7] = 480
    result = compared(given(a), given(b))
    assert result.table.score.item() == cka(a, b)
    assert any(re.match(r"rows? [01]\b.* carr", note) for note in result.notes)


def test_a_column_of_an_array_is_set_aside_when_the_user_names_it():
    x = np.c_[np.arange(1000) % 100 / 4, np.arange(1000) // 100, SERIES]
    data = load_recording(ra.read(x, time=0, trial=1), 6, 4)
    assert torch.equal(data.train, load_recording(SERIES.reshape(10, 100, 2), 6, 4).train) and data.dt == 0.25
    assert np.array_equal(ra.read(x, ignore=[0, 1]).values, SERIES)
    assert np.array_equal(ra.read(x, columns=[3, 2]).values, SERIES[:, ::-1])


def test_train_says_what_it_read_before_it_trains(capsys, monkeypatch):
    def stop(*_, **__):
        raise KeyError

    monkeypatch.setattr(ra.grid, "train", stop)
    with pytest.raises(KeyError):
        ra.train("mlp", table(SERIES, Zeit=np.arange(1000) / 4), L=6, H=4)
    assert "2 channels (z0, z1); set aside: column 'Zeit' (time)" in capsys.readouterr().out


def test_a_comparison_shows_what_it_read_before_its_scores():
    result = compared(A.reshape(10, 30, 16), table(RELATED, image_id=SCATTERED))
    for shown in (repr(result), result._repr_html_().replace("&#x27;", "'")):
        assert shown.index("10 trials x 30 rows x 16 channels") < shown.index("'image_id' (index)") < shown.index("cka")


# Columns that count


@pytest.mark.parametrize(
    "name, count",
    [
        ("sample", np.arange(1000) % 256),
        ("counter", np.arange(1000) % 8),
        ("frame", np.arange(90, 1090) % 256),
        ("ms", np.arange(1000) * 4 % 900),
    ],
)
def test_a_count_that_may_wrap_is_refused_with_a_call_for_each_reading(name, count):
    frame = table(SERIES, **{name: count})
    as_trials, as_series, *_ = offered(lambda: load_recording(frame, 6, 4), frame)
    assert trial_count(as_trials) == (np.diff(count) < 0).sum() + 1
    assert torch.equal(load_recording(as_series, 6, 4).train, load_recording(SERIES, 6, 4).train)


def test_a_counter_that_wraps_beside_a_time_is_one_series():
    frame = table(SERIES, time=np.arange(1000) / 250, sample=np.arange(1000) % 256)
    assert torch.equal(load_recording(frame, 6, 4).train, load_recording(SERIES, 6, 4).train)


@pytest.mark.parametrize(
    "column, trials",
    [
        ({"sample": np.r_[:300, :200, :500]}, 3),
        ({"Zeit": np.arange(1000) % 200 / 10}, 5),
        ({"time": np.arange(1000) % 300 / 10}, 4),
        ({"Proband": np.repeat([104, 17, 230, 8], 250)}, 4),
    ],
    ids=["uneven counts", "whole runs", "the last cut short", "levels"],
)
def test_a_first_column_that_plainly_marks_trials_does_so(column, trials):
    read = ra.read(table(SERIES, **column))
    assert trial_count(read) == trials and np.array_equal(read.values, SERIES)


def test_slow_whole_numbers_and_a_machine_at_rest_are_data():
    pressure = (1013 + 4 * np.sin(np.arange(N) / 40)).round()
    voltage = np.where(np.arange(N) % 50 < 10, 0, 230 + A[:, 0])
    assert ra.read(table(A, pressure=pressure, voltage=voltage)).channels[:2] == ("pressure", "voltage")


def test_a_measurement_named_like_an_id_is_data_with_either_decimal_mark(tmp_path):
    table(A, index=100 + NOISE[2, :, 0]).to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False)
    assert ra.read(tmp_path / "a.csv").channels[0] == "index"


@pytest.mark.parametrize(
    "frame",
    [
        table(A).assign(popularity=SHUFFLE + 1),
        table(A).assign(percentile=(SHUFFLE + 1) / N),
        table(np.c_[np.linspace(-1, 1, N), A]),
        pd.DataFrame(np.c_[np.arange(N), A]),
        table(A).assign(dose=np.repeat([5, 50, 20], 100)),
        table(A).assign(phase=np.arange(N) % 50 / 50),
    ],
    ids=["ranks", "quantiles", "a ramp among latents", "numbered columns", "levels", "sawtooth"],
)
def test_a_column_that_may_count_or_be_data_is_refused_with_a_call_for_each_reading(frame):
    as_bookkeeping, *_, as_data = offered(lambda: ra.read(frame), frame)
    assert np.array_equal(as_bookkeeping.values, A)
    assert np.array_equal(as_data.values, frame)


def test_labels_that_alternate_are_refused_unless_the_rows_have_names():
    frame = table(A, sensor=["left", "right"] * 150)
    as_trials, as_label = offered(lambda: ra.read(frame), frame)
    assert (trial_count(as_trials), trial_count(as_label)) == (2, 1)
    assert np.array_equal(ra.read(frame.assign(image_id=SCATTERED)).values, A)


# Bookkeeping is not scored


@pytest.mark.parametrize("b", [UNRELATED, RELATED], ids=["unrelated", "related"])
@pytest.mark.parametrize(
    "columns",
    [
        {"image_id": SCATTERED},
        {"label": SHUFFLE % 10},
        {"userId": SHUFFLE % 37, "Class": SHUFFLE % 2},
        {"tweet": 1_500_000_000_000_000_000 + SCATTERED},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_ids_and_labels_are_set_aside_by_their_name_or_type(columns, b):
    assert score(table(A, **columns), table(b, **columns)) == cka(A, b)


@pytest.mark.parametrize("b", [UNRELATED, RELATED], ids=["unrelated", "related"])
@pytest.mark.parametrize(
    "columns",
    [
        {"pmid": SCATTERED},
        {"digit": SHUFFLE % 10},
        {"is_spam": SHUFFLE % 2},
        {"pmid": SCATTERED, "venue": SCATTERED[::-1] // 3},
        {"posted": 1.7e9 + SCATTERED / 7},
    ],
    ids=lambda columns: "+".join(columns),
)
@pytest.mark.parametrize("form", [pd.DataFrame, np.asarray])
def test_a_column_that_both_spaces_share_is_refused_whatever_its_name(columns, b, form):
    spaces = [form(table(z, **columns)) for z in (A, b)]
    first, as_data = offered(lambda: score(*spaces), spaces[0])
    second, _ = offered(lambda: score(*spaces), spaces[1])
    assert score(first, second) == cka(A, b)
    assert score(as_data, spaces[1]) == cka(*map(np.asarray, spaces))


def test_unnamed_ids_in_two_orders_are_refused_with_the_call_that_matches_them():
    spaces = [table(A, pmid=SCATTERED), shuffled(table(RELATED, pmid=SCATTERED))]
    assert score(*(offered(lambda: score(*spaces), space)[0] for space in spaces)) == cka(A, RELATED)


def test_a_large_column_in_one_space_is_named():
    note, *_ = compared(table(A, price=100 * NOISE[2, :, 0]), RELATED).notes
    assert note.startswith("column 'price' of 'a' carries") and f"{metrics.cka(A, RELATED):.3f} without" in note


def test_sound_spaces_get_no_note_and_shared_measurements_are_scored():
    counts = RNG.poisson(1, (N, 12))
    relu = np.maximum(NOISE[0, :, :3], 0)
    for a, b in [(A, RELATED), (A, A), (counts[:, :8], counts[:, 4:]), (relu, relu**2), (A[:, :3], A[:, 1:6])]:
        result = compared(a, b)
        assert result.table.score.item() == cka(a, b) and "carr" not in " ".join(result.notes)


@pytest.mark.parametrize(
    "fillers", [[-9999, -9999, -9999, -8888], [-9.99] * 4, [-1.5] * 4, [1e20] * 4], ids=lambda fillers: str(fillers[-1])
)
def test_filled_rows_are_refused_with_their_places(fillers):
    rows = [5, 70, 71, 200]
    a, b = A.copy(), RELATED.copy()
    a[rows] = b[rows] = np.array(fillers)[:, None]
    for spaces in [(a, b), (table(a), table(b)), (a, RELATED)]:
        with pytest.raises(InputError, match="rows 5, 70, 71, 200"):
            score(*spaces)
    without, _ = offered(lambda: score(a, RELATED), a)
    assert score(without, RELATED) == cka(np.delete(A, rows, axis=0), np.delete(RELATED, rows, axis=0))


def test_many_filled_rows_are_refused_too():
    with pytest.raises(InputError, match="rows 0, 3, 6, .* and 92 more"):
        score(np.where(np.arange(N)[:, None] % 3, A, -999), RELATED)


@pytest.mark.parametrize("fill_name", ["_FillValue", "missing_value"])
def test_packed_hdf5_values_are_decoded(tmp_path, fill_name):
    packed = (A * 10_000).round().astype(np.int16)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["whole"] = packed
        file["gapped"] = np.where(np.arange(N)[:, None] == 9, np.int16(-32767), packed)
        for dataset in file.values():
            dataset.attrs.update({fill_name: np.int16([-32767]), "scale_factor": [1e-4], "add_offset": 273.0})
    np.testing.assert_allclose(ra.read(f"{tmp_path}/a.h5:whole").values, A + 273, atol=1e-4)
    [split] = offered(lambda: ra.read(f"{tmp_path}/a.h5:gapped"))
    np.testing.assert_allclose(split.values, np.delete(A, 9, axis=0) + 273, atol=1e-4)


# A column of vectors


@pytest.mark.parametrize("cell", [list, np.asarray, torch.tensor, tuple])
def test_a_column_of_vectors_is_the_space(cell):
    a, b = (pd.DataFrame({"stars": SHUFFLE % 5, "embedding": [cell(row) for row in z]}) for z in (A, UNRELATED))
    assert score(a, b) == cka(A, UNRELATED)
    assert "the vectors of column 'embedding'; set aside: column 'stars'" in str(ra.read(a))


def test_a_column_of_vectors_survives_files_and_its_rows_are_matched(tmp_path):
    reviews = [f'Review {i}, "fine"\nreally' for i in range(N)]
    frame = pd.DataFrame({"text": reviews, "stars": SHUFFLE % 5, "embedding": RELATED.tolist()})
    shuffled(frame).to_csv(tmp_path / "lists.csv", index=False)
    shuffled(frame).to_parquet(tmp_path / "lists.parquet")
    frame.assign(embedding=list(RELATED))[["embedding"]].to_csv(tmp_path / "printed.csv")
    a = frame.assign(text=[" ".join(review.split()) for review in reviews], embedding=A.tolist())
    assert score(a, tmp_path / "lists.csv") == cka(A, RELATED)
    assert score(frame.assign(embedding=A.tolist()), tmp_path / "lists.parquet") == cka(A, RELATED)
    assert score(A, tmp_path / "printed.csv") == cka(A, RELATED)
    assert score(A, pa.Table.from_pandas(frame)) == cka(A, RELATED)


def test_vectors_that_may_not_be_the_space_are_refused():
    two = pd.DataFrame({"title": A.tolist(), "body": RELATED.tolist()})
    assert [read.values.tolist() for read in offered(lambda: ra.read(two), two)] == [A.tolist(), RELATED.tolist()]
    with_boxes = table(A, box=RELATED[:, :4].tolist())
    assert [read.values.shape[1] for read in offered(lambda: ra.read(with_boxes), with_boxes)] == [4, 16]
    with pytest.raises(InputError, match="row 299, column 'v' is no vector of 16 numbers"):
        ra.read(pd.DataFrame({"v": [*A[:-1], A[-1, :5]]}))


# Labels match the rows, or are refused


@pytest.mark.parametrize(
    "ids",
    [1_500_000_000_000_000_000 + SHUFFLE, [f"{10**24 + i}" for i in SHUFFLE.tolist()], [f"{i}e3" for i in range(N)]],
    ids=["19 digits", "25 digits", "like numbers"],
)
def test_long_ids_are_matched_exactly(tmp_path, ids):
    table(A, id=ids).to_csv(tmp_path / "a.csv", index=False)
    shuffled(table(RELATED, id=ids)).to_csv(tmp_path / "b.csv", index=False)
    assert score(tmp_path / "a.csv", tmp_path / "b.csv") == cka(A, RELATED)
    assert score(table(A, id=ids), shuffled(table(RELATED, id=ids))) == cka(A, RELATED)


@pytest.mark.parametrize("name, ids", [("id", SCATTERED), ("text", np.array([f"Sentence {i}." for i in range(N)]))])
def test_a_repeated_id_is_read_and_is_refused_only_if_the_orders_differ(name, ids):
    columns = {name: ids[np.r_[0, 0, 2:N]]}
    assert score(table(A, **columns), table(RELATED, **columns)) == cka(A, RELATED)
    with pytest.raises(InputError, match=f"different orders, and '{ids[0]}' is there twice"):
        score(table(A, **columns), shuffled(table(RELATED, **columns)))


@pytest.mark.parametrize(
    "encoding, separator, line_end",
    [("utf-8-sig", ",", "\r\n"), ("utf-16", "\t", "\r\n"), ("cp1252", ";", "\r"), ("utf-32", "|", "\n")],
)
def test_ids_and_groups_match_across_encodings_separators_and_line_ends(tmp_path, encoding, separator, line_end):
    frame = pd.DataFrame({"Größe": [f"café {i}, süß" for i in range(N)], "vecteur": RELATED.tolist()})
    groups = pd.DataFrame({"trial": [f"séance {i // 30}" for i in range(N)]})
    for name, content in {"b.csv": shuffled(frame), "groups.csv": groups}.items():
        content.to_csv(tmp_path / name, sep=separator, index=False, encoding=encoding, lineterminator=line_end)
    a = table(A, Größe=frame["Größe"].str.normalize("NFD"))
    assert score(a, tmp_path / "b.csv", groups=tmp_path / "groups.csv") == cka(A, RELATED)


def test_the_ids_that_both_have_are_used_before_each_ones_own():
    words = [f"word {i}" for i in range(N)]
    a = table(A, id=np.arange(N), image_id=SCATTERED, word=words)
    b = shuffled(table(RELATED, word=words)).assign(id=np.arange(N))
    assert score(a, b) == cka(A, RELATED)
    assert score(a.set_index("word").rename_axis(None)[[f"z{j}" for j in range(16)]], b) == cka(A, RELATED)


@pytest.mark.parametrize(
    "of_a, of_b, message",
    [
        ({"label": SHUFFLE % 10}, {"label": np.arange(N) % 10}, "disagree on the label"),
        ({"class": np.arange(N) // 30}, {"class": SHUFFLE // 30}, "disagree on the class"),
        ({"class": np.arange(N) // 30}, {"class": np.arange(N)[::-1] // 30}, "disagree on the trial"),
        ({"file": [f"a/{i}" for i in range(N)]}, {"file": [f"b/{i}" for i in range(N)]}, "different ids"),
        ({"id": np.arange(N) + 1}, {"id": SHUFFLE}, "different ids"),
    ],
)
def test_labels_that_fail_to_match_are_refused_with_the_call_that_ignores_them(of_a, of_b, message):
    a, b = table(A, **of_a), table(RELATED, **of_b)
    with pytest.raises(InputError, match=message):
        score(a, b)
    assert score(a, *offered(lambda: score(a, b), b)) == cka(A, RELATED)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(SCATTERED, name="gene"),
        pd.Index(SCATTERED / 7),
        pd.Index([(i, i) for i in range(N)], tupleize_cols=False),
    ],
    ids=["named", "fractions", "tuples"],
)
def test_an_index_is_never_a_channel(index):
    a, b = (table(z).set_axis(index) for z in (A, RELATED))
    assert score(a, b.iloc[SHUFFLE]) == cka(A, RELATED)


def test_the_coordinates_of_an_xarray_match_its_rows():
    xr = pytest.importorskip("xarray")
    for coordinates in [
        {"stimulus": [f"image {i}" for i in range(N)]},
        {"stimulus": SCATTERED},
        {"photo": ("stimulus", SCATTERED), "kind": ("stimulus", SHUFFLE % 3), "layer": 3},
    ]:
        a, b = (xr.DataArray(z, dims=("stimulus", "unit"), coords=coordinates) for z in (A, RELATED))
        assert score(a, b[SHUFFLE]) == cka(A, RELATED)
        assert score(a, ra.read(b[SHUFFLE].T, axes="channel,sample")) == cka(A, RELATED)

    coordinates = {"mouse": list("abcdefghij"), "time": np.arange(30) / 4}
    a, b = (xr.DataArray(z.reshape(10, 30, 16), coordinates, ("mouse", "time", "unit")) for z in (A, RELATED))
    assert score(a, b[::-1, ::-1]) == cka(A, RELATED)
    assert load_recording(a, 6, 4).dt == 0.25


# Lists


def test_the_channels_of_a_list_of_tables_are_matched_by_name():
    trials = [pd.DataFrame(x, columns=["x", "y"]) for x in np.split(SERIES, 5)]
    trials[3] = trials[3][["y", "x"]]
    assert np.array_equal(ra.read(trials).values, SERIES)
    trials[1] = trials[1].rename(columns={"y": "w"})
    with pytest.raises(InputError, match=r"member 1 has 2 channels \(x, w\) but member 0 has"):
        ra.read(trials)


@pytest.mark.parametrize("member", [np.asarray, torch.tensor, pd.DataFrame, ra.read])
def test_a_list_of_trials_of_unequal_length_is_read(member):
    lengths = [100, 250, 30, 400, 220]
    trials = [member(x) for x in np.split(SERIES, np.cumsum(lengths)[:-1])]
    expected = load_recording(table(SERIES, trial=np.repeat(range(5), lengths)), 6, 4)
    np.testing.assert_allclose(load_recording(trials, 6, 4).train, expected.train, atol=1e-6)


def test_lists_of_vectors_are_rows_if_their_lengths_agree_and_trials_if_not():
    assert np.array_equal(ra.read(list(torch.tensor(A, requires_grad=True))).values, A)
    read = ra.read([SERIES[:40, 0], SERIES[40:100, 0]])
    assert np.array_equal(read.values, SERIES[:100, :1]) and trial_count(read) == 2


@pytest.mark.parametrize("batch", [64, 50])
def test_batches_are_joined(tmp_path, batch):
    batches = torch.tensor(A).split(batch)
    torch.save(list(batches), tmp_path / "list.pt")
    torch.save({"epoch": 3, "z": batches}, tmp_path / "dict.pt")
    cells = np.empty(len(batches), object)
    cells[:] = [x.numpy() for x in batches]
    savemat(tmp_path / "cells.mat", {"z": cells})
    for source in (batches, tmp_path / "list.pt", tmp_path / "dict.pt", tmp_path / "cells.mat"):
        assert score(source, RELATED) == cka(A, RELATED)
    assert np.array_equal(ra.read(f"{tmp_path}/list.pt:1").values, batches[1])
    assert trial_count(ra.read(torch.tensor(A).reshape(30, 10, 16).split(8))) == 30


def test_batches_of_two_sizes_get_the_call_that_joins_them():
    a, b = torch.tensor(A).split(64), torch.tensor(RELATED).split(32)
    assert score(a, *offered(lambda: score(a, b), b)) == cka(A, RELATED)


def test_seeds_in_a_list_are_not_taken_for_trials():
    a, b = ([A @ ortho_group.rvs(16, random_state=3 * model + seed) for seed in range(3)] for model in (0, 1))
    for other in (b, A):
        with pytest.raises(InputError, match=r"give seeds as a dict, such as dict\(enumerate"):
            score(a, other)
    with pytest.raises(InputError, match="give seeds as a dict"):
        score([table(z) for z in a], [table(z) for z in b])
    assert score(dict(enumerate(a)), dict(enumerate(b))) == pytest.approx(1)
    assert score(ra.read(a), ra.read(b)) == cka(np.concatenate(a), np.concatenate(b))


def test_layers_along_the_second_axis_are_not_taken_for_steps():
    a, b = RNG.normal(size=(2, N, 6, 16)) + 1.5 * RNG.normal(size=(2, 1, 6, 16))
    (as_trials, as_layers), (_, of_b) = (offered(lambda: score(a, b), z) for z in (a, b))
    assert score(as_layers, of_b) == cka(a.reshape(N, -1), b.reshape(N, -1))
    assert abs(score(as_layers, of_b)) < 0.02 and score(as_trials, b) > 0.5
    for other in (b[:, :4], b[:, 0]):
        assert offered(lambda other=other: score(a, other), a)[0].values.shape == (N, 96)


# The first lines of a text file


@pytest.mark.parametrize("header", ["3,7,12,15", "450,400,700,550", "10,20"])
def test_whole_numbers_above_decimals_are_refused_with_a_call_for_each_reading(tmp_path, header):
    z = 300 * A[:, : header.count(",") + 1]
    np.savetxt(tmp_path / "a.csv", z, delimiter=",", header=header, comments="")
    as_names, as_row = offered(lambda: ra.read(tmp_path / "a.csv"))
    assert np.array_equal(as_names.values, z) and ",".join(as_names.channels) == header
    assert len(as_row.values) == N + 1


@pytest.mark.parametrize(
    "text, values",
    [
        ("word,x,y\nfa,0,1\nso,0.5,2.5\nla,1.5,3.5\n", [[0, 1], [0.5, 2.5], [1.5, 3.5]]),
        ("word,x,y,z\ndo,1,2,3\nso,0.5,2.5,1\n", [[1, 2, 3], [0.5, 2.5, 1]]),
        ("note,x,y\nfa,0,1\nso,5,2\n", [[0, 1], [5, 2]]),
        ("time,3,7\n0.0,1.5,2.5\n0.5,3.5,4.5\n", [[1.5, 2.5], [3.5, 4.5]]),
        (",3,7\n0,1.5,2.5\n1,3.5,4.5\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("0 1 5\n0.5 1.5 2.5\n1.0 3.5 4.5\n", [[0, 1, 5], [0.5, 1.5, 2.5], [1, 3.5, 4.5]]),
        ('"# made today, by hand",\nx,y\n1.5,2.5\n"# checked, twice",\n3.5,4.5\n', [[1.5, 2.5], [3.5, 4.5]]),
        ('"% a; b";\nx;y\n1,5;2,5\n"// the ""end""";\n', [[1.5, 2.5]]),
    ],
)
def test_headers_rows_and_comments_are_told_apart(tmp_path, text, values):
    assert ra.read(saved(tmp_path, text)).values.tolist() == values


@pytest.mark.parametrize("last_line", ['"","","Min","Avg"', '"Smp","Smp","Min","Avg"', ",,Min,Avg"])
def test_a_campbell_file_has_its_names_in_the_second_line(tmp_path, last_line):
    lines = ['"TOA5","Tower","CR1000","1234","CR1000.Std.32","CPU:met.CR1","5678","Hourly"']
    lines += ['"TIMESTAMP","RECORD","BattV","AirTC"', '"TS","RN","Volts","Deg C"', last_line]
    stamps = pd.date_range("2024", periods=100, freq="h")
    lines += [f'"{stamps[i]}",{i + 17},{SERIES[i, 0]},{SERIES[i, 1]}' for i in range(100)]
    read = ra.read(saved(tmp_path, "\r\n".join(lines), "met.dat"))
    assert read.channels == ("BattV", "AirTC") and np.array_equal(read.values, SERIES[:100])
    assert load_recording(read, 6, 4).dt == HOUR


@pytest.mark.parametrize("separator, first_line", [(" ", ""), (" ", f"{N} 16\n"), ("\t", "")])
@pytest.mark.parametrize(
    "odd_words", [["2010", '"'], ["#", "%", "##ing", "//"], ["nan", "-", ",", "3.5", '"the', "10:30", "(", "time"]]
)
def test_word_vectors_keep_every_word(tmp_path, separator, first_line, odd_words):
    words = np.array([*odd_words, *(f"w{i}" for i in range(N - len(odd_words)))])

    def save(name, z, order):
        lines = [separator.join([words[i], *map(str, z[i])]) + "\n" for i in order]
        return saved(tmp_path, first_line + "".join(lines), name)

    assert score(save("a.txt", A, range(N)), save("b.txt", RELATED, SHUFFLE)) == cka(A, RELATED)


def test_a_message_names_the_files_own_column(tmp_path):
    months = np.arange(N)
    x = np.c_[1958 + months // 12, months % 12 + 1, 1958 + (months + 0.5) / 12, 315 + months / 4 + NOISE[0, :, 0]]
    for value, message in [(-99.99, "line 8, column 4 is -99.99"), (np.nan, "line 8, column 4 is 'nan'")]:
        x[7, 3] = value
        np.savetxt(tmp_path / "co2.txt", x)
        with pytest.raises(InputError, match=message):
            ra.read(tmp_path / "co2.txt")
    np.savetxt(tmp_path / "flat.txt", np.c_[months, A[:, 0], np.ones(N)])
    with pytest.raises(InputError, match="channel '3' is constant"):
        load_recording(tmp_path / "flat.txt", 6, 4)


# Dates in parts


@pytest.mark.parametrize(
    "start, freq, parts, dt",
    [
        ("2023-12-20", "h", ["year", "month", "day", "hour"], HOUR),
        ("2023-02-10", "D", ["year", "month", "day"], DAY),
        ("2023-06-01", "10min", ["year", "month", "day", "hour", "minute"], 600),
        ("1950-01-01", "QS", ["year", "quarter"], 3 * 2629746),
    ],
)
@pytest.mark.parametrize("form", ["named", "reversed", "in German", "no header"])
def test_the_parts_of_a_date_are_its_time(tmp_path, start, freq, parts, dt, form):
    stamps = pd.date_range(start, periods=N, freq=freq)
    frame = table(SERIES[:N], **{part: getattr(stamps, part) for part in parts})
    if form == "reversed":
        frame = frame.iloc[::-1, ::-1][[*parts[::-1], "z0", "z1"]]
    if form == "in German":
        frame.columns = [*["Jahr", "Monat", "Tag", "Stunde", "Min."][: len(parts)], "z0", "z1"]
    frame.to_csv(tmp_path / "a.csv", index=False, header=form != "no header")
    data = load_recording(tmp_path / "a.csv", 6, 4)
    assert torch.equal(data.train, load_recording(SERIES[:N], 6, 4).train) and data.dt == pytest.approx(dt)


def test_an_hour_goes_with_a_date_and_a_heart_rate_does_not():
    stamps = pd.date_range("2024", periods=N, freq="h")
    read = ra.read(table(A, date=stamps.strftime("%Y-%m-%d"), hour=stamps.hour, HR=60 + SHUFFLE % 40, min=SHUFFLE % 9))
    assert set(np.diff(read.time)) == {HOUR} and read.channels[:2] == ("HR", "min")


# Gaps


def weather(tmp_path):
    """Hourly rows with an empty cell, a missing day and a second empty cell soon after; and the stretches between."""
    frame = table(SERIES, time=pd.date_range("2024", periods=1000, freq="h"))
    frame.loc[[200, 430, 700], "z1"] = np.nan
    frame.drop(range(400, 424)).to_csv(tmp_path / "weather.csv", index=False)
    return tmp_path / "weather.csv", [SERIES[:200], SERIES[201:400], SERIES[431:700], SERIES[701:]]


def test_the_first_refusal_of_a_gap_gives_the_call_that_reads_the_recording(tmp_path):
    path, stretches = weather(tmp_path)
    [read] = offered(lambda: load_recording(path, 6, 4))
    data = load_recording(read, 6, 4)
    np.testing.assert_array_equal(data.train, load_recording(stretches, 6, 4).train)
    assert load_source(f"{path}(gaps='split')", 6, 4).note == data.note
    assert data.dt == HOUR and "into 5 trials" in data.note and "left out 1 trial of fewer than" in data.note


@pytest.mark.parametrize(
    "clock",
    [
        {"time": np.arange(N) / 30},
        {"frame": np.arange(N)},
        {"when": pd.date_range("1950", periods=N, freq="MS")},
        {"when": pd.bdate_range("2020", periods=N)},
    ],
    ids=["seconds", "frames", "months", "business days"],
)
def test_a_jump_in_any_clock_ends_a_trial(clock):
    frame = table(A, **clock).drop(range(100, 110)).reset_index(drop=True)
    [read] = offered(lambda: load_recording(frame, 6, 4), frame)
    assert read.trial.tolist() == [1] * 100 + [2] * 190
    assert len(load_recording(read, 6, 4).train) == 2


def test_gaps_keep_to_each_trial_and_no_difference_spans_one():
    x = SERIES[:60].reshape(2, 30, 2).copy()
    x[0, 10, 0], x[1, :3], x[1, -1] = np.inf, np.nan, -9999
    read = ra.read(x, gaps="split", missing=-9999, difference=True)
    stretches = [x[0, :10], x[0, 11:], x[1, 3:-1]]
    assert np.array_equal(read.values, np.concatenate([np.diff(stretch, axis=0) for stretch in stretches]))
    assert trial_count(read) == 3


def test_a_gap_in_one_space_is_left_out_of_all():
    a, b = (table(z, time=np.arange(N) / 4) for z in (A, RELATED))
    a.loc[5, "z0"] = b.loc[90, "z3"] = np.nan
    expected = cka(np.delete(A, [5, 90], axis=0), np.delete(RELATED, [5, 90], axis=0))
    assert score(ra.read(a, gaps="split"), ra.read(b, gaps="split")) == expected


def test_a_missing_time_or_an_empty_line_is_a_gap(tmp_path):
    with_times = "date,x\n2024-01-01,1.5\n2024-01-02,2.5\n,9.5\n2024-01-04,3.5\n"
    for text in (with_times, "x,y\n1.5,1\n2.5,2\n,\n3.5,4\n"):
        read = ra.read(saved(tmp_path, text), gaps="split")
        assert read.values[:, 0].tolist() == [1.5, 2.5, 3.5] and read.trial.tolist() == [1, 1, 2]


def test_one_long_stretch_among_short_ones_is_split_in_time():
    x = SERIES.copy()
    x[[20, 40, 60, 80], 0] = np.nan
    data = load_recording(ra.read(x, gaps="split"), 6, 4)
    steps = [int(split[..., 0].isfinite().sum()) for split in (data.train, data.val, data.test)]
    assert steps == [541 + 20 + 3 * 19, 179, 179]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"gaps": "fill"}, "unknown treatment of gaps 'fill'; choose from split"),
        ({"missing": "NA"}, "give the number that marks"),
        ({"padding": True}, "give the number that fills"),
        ({"header": "yes"}, "give True or False"),
        ({"ignore": ["w"]}, "ignore names 'w', which is not one of its columns"),
        ({"gaps": "split", "missing": 7}, "every row has a missing value, most in column 'dead'"),
    ],
)
def test_bad_options_get_one_line(options, message):
    with pytest.raises(InputError, match=message):
        ra.read(table(A, dead=np.full(N, 7)), **options)


def test_trials_that_all_start_at_rest_keep_their_first_rows():
    rng = np.random.default_rng(0)
    trials = []
    for number, length in enumerate([20, 25, 31]):
        path = np.vstack([[0, 0], rng.normal(size=(length - 1, 2)).cumsum(0)])
        trials.append(pd.DataFrame(path, columns=["x", "y"]).assign(trial=number, time=np.arange(length)))
    assert len(ra.read(pd.concat(trials, ignore_index=True)).values) == 76
