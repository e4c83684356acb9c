"""Counters, ids, times, trials, padding and fill values are used, set aside or refused, and are never silently data."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.signal import lfilter

import relalign as ra
from relalign.errors import InputError
from relalign.toolkit.readers import text
from relalign.toolkit.recordings import load_recording

N = 200
RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(2, N, 3))
NEAR, SHUFFLE = A + 0.3 * B, RNG.permutation(N)
SMOOTH = lfilter([1], [1, -0.95], RNG.normal(size=(2, N, 3)), axis=1)
TRIAL, STEP = np.divmod(np.arange(N), 20)


def frame(z, **before):
    return pd.concat([pd.DataFrame(before), pd.DataFrame(z, columns=list("xyz"))], axis=1)


def cka(a, b, **options):
    return ra.compare({"a": a, "b": b}, metrics="cka", resamples=39, **options)


def same(found, expected, said=""):
    pd.testing.assert_frame_equal(found.table, expected.table)
    assert said in " ".join(found.notes)


@pytest.mark.parametrize(
    "column",
    [
        *({name: np.arange(1, N + 1)} for name in ("rownames", "X", "...1", "cell_id", "Unnamed: 0")),
        {"Zeit": np.arange(N) * 0.25},
        {"t_rounded": (np.arange(N) / 30).round(2)},
        {"nr": np.delete(np.arange(N + 9), np.arange(5, 95, 10))},
        {"countdown": 5000 - 10 * np.arange(N)},
        {"barcode": [f"cell{i}" for i in range(N)]},
    ],
    ids=lambda column: next(iter(column)),
)
def test_a_counter_is_set_aside_whatever_its_name_and_way_in(tmp_path, column):
    a, b = frame(A, **column), frame(B, **column)
    order = slice(None, None, -1 if "countdown" in column else 1)
    a.to_csv(tmp_path / "a.csv", index=False)
    b.to_csv(tmp_path / "b.csv")
    for given in [(a, b), (tmp_path / "a.csv", str(tmp_path / "b.csv"))]:
        same(cka(*given), cka(A[order], B[order]), f"column {next(iter(column))!r}")


def test_a_file_without_a_header_loses_its_counter_too_unless_the_user_keeps_it(tmp_path):
    for name, z in {"a": A, "b": B}.items():
        np.savetxt(tmp_path / f"{name}.txt", np.c_[np.arange(N), z])
    same(cka(tmp_path / "a.txt", tmp_path / "b.txt"), cka(A, B), "column 1 (index)")
    assert cka(*(ra.read(tmp_path / f"{name}.txt", raw=True) for name in "ab")).table.score[0] > 0.99


def test_what_pandas_reads_gives_what_its_file_gives(tmp_path):
    for name, z in {"a": A, "b": B}.items():
        frame(z, time=STEP / 10, trial=TRIAL).to_csv(tmp_path / f"{name}.csv")
    files, expected = [tmp_path / "a.csv", tmp_path / "b.csv"], cka(A, B, groups=TRIAL)
    same(cka(*files), expected, "the 10 trials of 'a'")
    same(cka(*(pd.read_csv(file, **text.EXACT_FLOATS) for file in files)), expected)
    same(cka(frame(A, trial=TRIAL, time=STEP).set_index(["trial", "time"]), B), expected)


@pytest.mark.parametrize("ids", [np.arange(N) + 7, SHUFFLE * 13 + 1000, [f"n{i}" for i in SHUFFLE]])
def test_rows_are_matched_by_their_ids_or_their_index(ids):
    a, b, expected = frame(A, id=ids), frame(NEAR, id=ids).iloc[SHUFFLE], cka(A, NEAR)
    same(cka(a, b.reset_index(drop=True)), expected, "matched to 'a' by their ids")
    same(cka(a.set_index("id").rename_axis(None), b.set_index("id").rename_axis(None)), expected)
    with pytest.raises(InputError, match="different orders, and 'c' has none"):
        ra.compare({"a": a, "b": b, "c": B})


def test_a_shuffled_frame_is_matched_to_one_with_the_default_index():
    same(cka(frame(A), frame(NEAR).iloc[SHUFFLE]), cka(A, NEAR))
    assert cka(frame(A), frame(NEAR, id=SHUFFLE)).table.score[0] > 0.9  # a default index is no claim about ids
    with pytest.raises(InputError, match="by a column of ids and by an index"):
        cka(frame(A, id=np.arange(N)), frame(NEAR).iloc[SHUFFLE])


def test_ids_that_only_overlap_are_refused_and_counters_that_start_elsewhere_are_not():
    with pytest.raises(InputError, match="'a' and 'b' have different ids, such as '0', which only one has"):
        cka(frame(A, id=3 * np.arange(N)), frame(B, id=3 * np.arange(N) + 30))
    same(cka(frame(A, id=np.arange(N)), frame(B, id=np.arange(N) + 1)), cka(A, B))


@pytest.mark.parametrize("name", ["time", "Zeit"])
@pytest.mark.parametrize("other", [SHUFFLE, np.arange(N)[::-1]])
def test_shuffled_series_get_the_p_value_of_sorted_ones(name, other):
    a, b = (frame(z, **{name: np.arange(N) / 4}) for z in SMOOTH)
    found = cka(a.iloc[SHUFFLE].reset_index(drop=True), b.iloc[other].reset_index(drop=True))
    same(found, cka(*SMOOTH), "order of their times")
    assert found.table.p_value[0] > 0.05


def test_a_temperature_called_t_does_not_order_the_rows():
    assert ra.read(frame(A, T=SMOOTH[0, :, 0])).channels == ("T", "x", "y", "z")


@pytest.mark.parametrize(
    "columns, trials",
    [
        ({"YEAR": 1700 + np.arange(N)}, False),
        ({"Zeit": np.arange(N) * 0.1, "time_hr": np.arange(N) / 36000}, False),
        ({"subject": TRIAL * 3 + 101}, True),
        ({"animal": [f"mouse {i}" for i in TRIAL], "Bild": STEP}, True),
        ({"subject": TRIAL // 2, "trial": TRIAL % 2}, True),
        ({"": STEP}, True),
        ({"time": STEP}, True),
        ({"year": 1990 + np.arange(N) // 12, "month": np.arange(N) % 12 + 1}, False),
    ],
)
def test_a_recording_keeps_only_its_channels(columns, trials):
    found, expected = (load_recording(x, 6, 4) for x in (frame(A, **columns), A.reshape(-1, 20, 3) if trials else A))
    assert torch.equal(found.train, expected.train) and torch.equal(found.test, expected.test)
    assert "set aside" in found.note


def test_a_panel_sorted_by_time_is_a_trial_for_each_subject():
    panel = frame(A, time=STEP, country=[f"land {i}" for i in TRIAL]).sort_values("time", kind="stable")
    assert torch.equal(load_recording(panel, 6, 4).train, load_recording(A.reshape(10, 20, 3), 6, 4).train)


def test_an_index_is_held_to_what_a_time_column_is():
    assert torch.equal(load_recording(frame(A).iloc[SHUFFLE], 6, 4).train, load_recording(A, 6, 4).train)
    with pytest.raises(InputError, match="uneven index steps, 11 before row 50.*time=False"):
        load_recording(gapped := frame(A).drop(range(50, 60)), 6, 4)
    assert load_recording(ra.read(gapped, time=False), 6, 4).d == 3


def test_the_user_overrules_the_guesses():
    table = frame(A, Zeit=np.cumsum(np.abs(B[:, 0])), who=np.arange(N) % 2, remark="fine", run=B[:, 1].round())
    found = ra.read(table, columns=["y", "run"], time="zeit", trial="who")
    np.testing.assert_array_equal(found.values, table[["y", "run"]])
    assert np.array_equal(found.time, table.Zeit) and set(found.trial) == {"0", "1"}
    with pytest.raises(InputError, match="time names 'Time', which is not one of its columns; choose from Zeit"):
        ra.read(table, time="Time")


@pytest.mark.parametrize("column", [TRIAL % 2, np.cumsum(np.abs(B[:, 0]))], ids=["switches", "rises"])
def test_a_channel_that_does_not_plainly_count_is_data(column):
    assert ra.read(frame(A, u=column)).channels == ("u", "x", "y", "z")


def test_spike_counts_and_one_hot_codes_are_data():
    for z in (RNG.poisson(0.05, (N, 40)), np.eye(4)[np.arange(N) // 50], RNG.integers(0, 1000, (N, 3))):
        for source in (z, pd.DataFrame(z)):
            assert np.array_equal((table := ra.read(source)).values, z) and not table.remarks


def test_labels_that_differ_only_in_case_and_a_header_of_numbers_are_said(tmp_path):
    assert "'left' and 'Left' count as two" in str(ra.read(frame(A, trial=np.where(TRIAL < 6, "left", "Left"))))
    np.savetxt(tmp_path / "a.csv", A, delimiter=",", header="1,2,3", comments="")
    assert np.array_equal((table := ra.read(tmp_path / "a.csv")).values, A) and "line 1 is taken for the" in str(table)


@pytest.mark.parametrize("filler, front", [(0, False), (-1, False), (0, True)])
def test_padding_is_left_out_of_a_table_and_of_an_array_on_request(filler, front):
    kept = (19 - STEP if front else STEP) < 11 + TRIAL
    a, b = (np.where(kept[:, None], z, filler) for z in (A, B))
    expected = cka(A[kept], B[kept], groups=TRIAL[kept])
    same(cka(frame(a, trial=TRIAL), frame(b, trial=TRIAL)), expected, "pad the trials")
    same(cka(*(ra.read(z.reshape(10, 20, 3), padding=filler) for z in (a, b))), expected, "pad the trials")
    same(cka(ra.read(a, padding=filler), B, groups=TRIAL), expected)
    ragged = load_recording(frame(A, trial=TRIAL)[kept].reset_index(drop=True), 6, 4)
    assert torch.equal(load_recording(ra.read(a.reshape(10, 20, 3), padding=filler), 6, 4).mean, ragged.mean)

    for use in (lambda x: cka(x, B), lambda x: load_recording(x, 6, 4), lambda x: ra.read(x, difference=True)):
        with pytest.raises(InputError, match=rf"like padding; give ra.read\(data, .*padding={filler}"):
            use(a.reshape(10, 20, 3))


@pytest.mark.parametrize("mark", [-9999, 1e9, 9.97e36, -99.99, 32767])
def test_a_mark_for_a_missing_value_is_refused_with_its_row(mark):
    a = np.where((np.arange(N)[:, None] == 17) & (np.arange(3) > 0), mark, A + 20 * (mark == -99.99))
    with pytest.raises(InputError, match="'a': row 17 would carry the score, filled with"):
        cka(a, B)
    with pytest.raises(InputError, match="'a': row 17, column 'y' is .* missing value"):
        cka(frame(a), B)
    with pytest.raises(InputError, match="row 17, column 2 is .* missing value"):
        load_recording(a, 6, 4)
    assert ra.read(frame(a), raw=True).values[17, 1] == mark


def test_heavy_tails_are_data():
    assert not ra.read(frame(1000 * np.exp(2 * A))).remarks


def test_shapes_that_are_not_trials():
    expected = cka(*SMOOTH)
    same(cka(SMOOTH[0][:, None], SMOOTH[1][:, None]), expected, "taken as 200 rows")
    same(cka(SMOOTH[0].reshape(N, 3, 1, 1), torch.tensor(SMOOTH[1]).to_sparse()), expected)
    same(cka(sparse.csr_array(SMOOTH[0]), ra.read(SMOOTH[1].T, axes="channel,time")), expected)
    a, b = A.reshape(10, 20, 3), NEAR.reshape(10, 20, 3).transpose(1, 0, 2)
    with pytest.raises(InputError, match="10 trials of 20 rows and 'b' 20 of 10"):
        cka(a, b, groups=TRIAL)
    same(cka(a, ra.read(b, axes="time,trial,channel")), cka(A, NEAR, groups=TRIAL))


def test_saturated_units_count_as_constant_also_after_text(tmp_path):
    a, b = (np.c_[A, 1 - 2.0**-24 * RNG.integers(2, size=(N, 8))].astype(np.float32) for _ in range(2))
    pd.DataFrame(b).to_csv(tmp_path / "b.csv")
    for other in (b, tmp_path / "b.csv"):
        assert ra.compare({"a": a, "b": other}, metrics="cosine", resamples=1).table.score[0] > 0.9999


def test_distance_matrices_are_said():
    a, b = (np.linalg.norm(z[:40, None] - z[:40], axis=-1) for z in (A, B))
    assert sum("matrix of distances" in note for note in cka(a, b).notes) == 2
