"""Binary formats give the same numbers, unpickle nothing, and are measured before they are loaded."""

import io
import os
import pickle
import zipfile

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy.io import savemat

from relalign.errors import InputError
from relalign.toolkit.readers import read, read_labels, table

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


def save_mat73(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, x in arrays.items():
            file.create_dataset(name, data=x.T).attrs["MATLAB_class"] = np.bytes_("single")


def tensors(arrays):
    return {name: torch.tensor(x) for name, x in arrays.items()}


WRITERS = {
    "a.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "v5.mat": savemat,
    "v73.mat": save_mat73,
    "a.pt": lambda path, arrays: torch.save(tensors(arrays), path),
    "legacy.pt": lambda path, arrays: torch.save(tensors(arrays), path, _use_new_zipfile_serialization=False),
    "a.safetensors": lambda path, arrays: save_file(tensors(arrays), path),
}


def torch_reads_its_legacy_format():
    """With `weights_only=True`, torch 2.14 does and 2.16 does not."""
    file = io.BytesIO()
    torch.save(torch.ones(1), file, _use_new_zipfile_serialization=False)
    file.seek(0)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


@pytest.fixture(params=WRITERS)
def save(request, tmp_path):
    if request.param == "legacy.pt" and not torch_reads_its_legacy_format():
        pytest.skip("this torch refuses the format, which has a test of its own")

    def save(**arrays):
        WRITERS[request.param](tmp_path / request.param, arrays)
        return str(tmp_path / request.param)

    return save


@pytest.mark.parametrize("x", [X, X.reshape(3, 2, 3)])
def test_each_format_gives_the_same_float32(save, x):
    values = read(save(z=x)).values
    assert values.dtype == np.float32 and np.array_equal(values, x.reshape(6, 3))


def test_a_key_picks_among_several_arrays(save):
    path = save(a=X, b=2 * X)
    assert np.array_equal(read(f"{path}:b").values, 2 * X)
    with pytest.raises(InputError, match=r"several arrays \(a, b\); pick one"):
        read(path)
    with pytest.raises(InputError, match="no array is named 'c'; choose from a, b"):
        read(f"{path}:c")


def test_a_vector_is_one_channel_and_a_scalar_beside_it_is_set_aside(save):
    result = read(save(z=X[:, 0].copy(), rate=np.ones(1, np.float32)))
    assert result.values.shape == (6, 1)
    assert str(result).endswith(":z: 6 rows x 1 channel; also holds: rate")


def test_each_format_is_held_to_the_limit(save, monkeypatch):
    monkeypatch.setattr(table, "MAX_VALUES", 999)
    with pytest.raises(InputError, match="1,000 numbers exceed|too large"):
        read(save(z=np.ones((100, 10), np.float32)))


def test_a_cut_file_is_refused(save):
    path = save(z=np.random.default_rng(0).normal(size=(500, 3)))
    os.truncate(path, os.path.getsize(path) // 2)
    with pytest.raises(InputError, match="cut short"):
        read(path)


def test_a_legacy_file_that_torch_refuses_names_its_format(tmp_path):
    if torch_reads_its_legacy_format():
        pytest.skip("needs a newer torch, as in .ci/newest")
    WRITERS["legacy.pt"](tmp_path / "legacy.pt", {"z": X})
    with pytest.raises(InputError, match="legacy format.*save it again"):
        read(tmp_path / "legacy.pt")


def test_the_limit_is_judged_from_the_header_alone(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (2_000_000, 768)}
    with (tmp_path / "big.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(tmp_path / "big.npz", "w") as archive:
        archive.write(tmp_path / "big.npy", "z.npy")
    with h5py.File(tmp_path / "big.mat", "w") as file:
        file.create_dataset("z", (768, 2_000_000), "f4", chunks=True)
    for name in ["big.npy", "big.npz", "big.mat"]:
        with pytest.raises(InputError, match="1,536,000,000 numbers exceed the limit"):
            read(str(tmp_path / name))
    table.check_size(1_000_000 * 768)


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.save(tmp_path / "a.npy", np.array([Marker(), Marker()]))
    np.savez(tmp_path / "a.npz", z=np.array([Marker(), Marker()]))
    torch.save({"z": Marker()}, tmp_path / "a.pt")
    for name in ["a.npy", "a.npz", "a.pt"]:
        with pytest.raises(InputError, match="pickled"):
            read(str(tmp_path / name))
    assert not (tmp_path / "unpickled").exists()


def test_tensors_as_a_training_script_leaves_them(tmp_path):
    z = torch.tensor(X).bfloat16().requires_grad_()
    torch.save({"epoch": 3, "latents": {"test": z}}, tmp_path / "a.pt")
    for key in ["", ":latents.test"]:
        assert np.array_equal(read(f"{tmp_path}/a.pt{key}").values, z.detach().float().numpy())


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.where(np.arange(18).reshape(6, 3) == 13, np.nan, X), "NaN or an infinity in row 5, column 2"),
        (X * 1j, "complex64 values"),
        (np.zeros((0, 3)), r"shape \(0, 3\)"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, x, message):
    np.save(tmp_path / "a.npy", x)
    with pytest.raises(InputError, match=f"a.npy: .*{message}"):
        read(str(tmp_path / "a.npy"))


def test_paths(tmp_path):
    np.savez(tmp_path / "12:30.npz", z=X, ids=["a", "a", "b"])
    (tmp_path / "a.pkl").write_text("x")
    assert np.array_equal(read(f"{tmp_path}/12:30.npz:z").values, X)
    assert read_labels(f"{tmp_path}/12:30.npz:ids", 3)[0].tolist() == ["a", "a", "b"]
    for name, message in [("b.npz:z", "no such file"), ("a.pkl", "not read")]:
        with pytest.raises(InputError, match=message):
            read(f"{tmp_path}/{name}")


def test_a_key_longer_than_a_file_name_is_found(tmp_path):
    key = "я" * 150
    np.savez(tmp_path / "k.npz", **{key: np.eye(3), "other": np.ones((3, 3))})
    assert np.array_equal(read(f"{tmp_path / 'k.npz'}:{key}").values, np.eye(3))
