"""Binary formats. Each lists its arrays from headers alone, so that only the chosen one is loaded."""

import math
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from relalign.data.readers.table import MAX_VALUES, Table, check_size, count, listing, plain_name
from relalign.errors import InputError

MATLAB_NUMBERS = {"double", "single", "logical"} | {f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)}


class Entry(NamedTuple):
    """An array that has not been loaded yet. `load` is None for what is not an array."""

    kind: str
    shape: tuple[int, ...] = ()
    load: Callable[[], np.ndarray] | None = None


def read_array(path: Path, key: str | None) -> Table:
    values, chosen, others = _load(path, key)
    if values.dtype.kind not in "biuf":
        raise InputError(f"the array holds {values.dtype.name} values; save real numbers")
    if not 1 <= values.ndim <= 3 or not values.size:
        raise InputError(f"the array has shape {values.shape}; save it as (rows, channels)")
    small = values.dtype.itemsize <= (4 if values.dtype.kind == "f" else 2)
    values = values.astype(np.float32 if small else np.float64, copy=False)
    if not np.isfinite([values.min(), values.max()]).all():
        place = np.unravel_index(np.isfinite(values).argmin(), values.shape)
        axes = ("trial", "row", "column") if values.ndim == 3 else ("row", "column")
        where = ", ".join(f"{axis} {i + 1}" for axis, i in zip(axes, place, strict=False))
        raise InputError(f"{values[place]} at {where}, counting from 1; fill it in or remove the row")
    values = values[:, None] if values.ndim == 1 else values
    sizes = zip(values.shape, ("trial", "row", "channel")[-values.ndim :], strict=True)
    summary = plain_name(f"{path.name}:{chosen}" if chosen else path.name)
    summary += ": " + " x ".join(count(n, noun) for n, noun in sizes)
    return Table(values, summary + (f"; set aside: {listing(others)}" if others and not key else ""))


def read_array_labels(path: Path, key: str | None) -> np.ndarray:
    labels = _load(path, key)[0].squeeze()
    if labels.ndim != 1:
        raise InputError(f"the array has shape {labels.shape}; save one label for each row")
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise InputError(f"label {np.isnan(labels).argmax() + 1} is NaN; give every row a label")
    return labels


def _load(path: Path, key: str | None) -> tuple[np.ndarray, str, list[str]]:
    """The chosen array, its key, and the keys of the others."""
    try:
        entries = FORMATS[path.suffix.lower()](path)
        key = _choose(entries, path, key)
        kind, shape, load = entries[key]
        if load is None:
            what = repr(key) if key else "the content"
            raise InputError(f"{what} is of type {kind}, which is not read; save a plain array of numbers")
        check_size(math.prod(shape))
        return load(), key, [name for name in entries if name != key]
    except (InputError, PermissionError):
        raise
    except MemoryError:
        raise InputError("the array does not fit in memory; save a subset of the rows") from None
    except Exception as error:  # each library has its own errors for a damaged file
        raise InputError(f"damaged, cut short or not a {path.suffix} file; save it again") from error


def _choose(entries: Mapping[str, Entry], path: Path, key: str | None) -> str:
    names = list(entries)
    if not names:
        raise InputError("the file holds no array; save it again")
    if key is None:
        arrays = [name for name, entry in entries.items() if math.prod(entry.shape) > 1] or names
        if len(arrays) > 1:
            example = f"{path.name}:{arrays[0]}"
            raise InputError(f"several arrays ({listing(arrays)}); pick one, as in {example!r}")
        return arrays[0]
    if names == [""]:
        raise InputError(f"the file holds one array without a name; leave out {':' + key!r}")
    if key not in entries:
        raise InputError(f"no array is named {key!r}; choose from {listing(names)}")
    return key


def _npy_entry(file: IO[bytes], load: Callable[[], np.ndarray]) -> Entry:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject or dtype.names:
        return Entry("pickled object" if dtype.hasobject else "record array", shape)
    return Entry(dtype.name, shape, load)


def _npy(path: Path) -> dict[str, Entry]:
    with path.open("rb") as file:
        return {"": _npy_entry(file, partial(np.load, path, allow_pickle=False))}


def _npz(path: Path) -> dict[str, Entry]:
    def load(member: str) -> np.ndarray:
        with np.load(path, allow_pickle=False) as arrays:
            return arrays[member]

    entries = {}
    with zipfile.ZipFile(path) as archive:
        for member in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(member) as file:
                entries[member.removesuffix(".npy")] = _npy_entry(file, partial(load, member))
    return entries


def _mat(path: Path) -> dict[str, Entry]:
    import h5py
    from scipy.io import loadmat, whosmat

    def load(name: str) -> np.ndarray:
        if is_hdf5:  # v7.3 stores MATLAB's column-major arrays with their axes reversed
            with h5py.File(path) as file:
                values = file[name][()].T
        else:
            values = loadmat(path, variable_names=[name])[name]
        return values[0] if values.ndim == 2 and len(values) == 1 else values  # MATLAB has no 1-D arrays

    def describe(item: Any) -> tuple[tuple[int, ...], str]:
        if not isinstance(item, h5py.Dataset):
            return (), "struct or sparse"
        kind = "empty" if item.attrs.get("MATLAB_empty") else item.attrs.get("MATLAB_class", "double")
        return item.shape, kind.decode() if isinstance(kind, bytes) else kind

    if is_hdf5 := h5py.is_hdf5(path):
        with h5py.File(path) as file:
            found = [(name, *describe(item)) for name, item in file.items() if not name.startswith("#")]
    else:
        found = whosmat(path)
    return {
        name: Entry(kind, shape, partial(load, name) if kind in MATLAB_NUMBERS else None) for name, shape, kind in found
    }


def _from_torch(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().to_dense()
    narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16
    return (tensor.float() if narrow else tensor).numpy().copy()


def _pt(path: Path) -> dict[str, Entry]:
    import torch

    def walk(item: Any, name: str) -> Iterator[tuple[str, Entry]]:
        if isinstance(item, torch.Tensor):
            yield name, Entry("tensor", tuple(item.shape), partial(_from_torch, item))
        elif isinstance(item, Mapping | list | tuple):
            for key, child in item.items() if isinstance(item, Mapping) else enumerate(item):
                yield from walk(child, f"{name}.{key}" if name else str(key))
        else:
            yield name, Entry(type(item).__name__)

    mappable = zipfile.is_zipfile(path)  # mapped tensors show their shapes without being loaded
    if not mappable and path.stat().st_size > 4 * MAX_VALUES:
        raise InputError("too large for torch's legacy format; save it again with a current torch")
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except pickle.UnpicklingError:
        raise InputError(
            "the file holds more than tensors, and is not unpickled; save a tensor or a dict of tensors"
        ) from None
    return dict(walk(content, ""))


def _safetensors(path: Path) -> dict[str, Entry]:
    from safetensors import safe_open

    def load(name: str) -> np.ndarray:
        with safe_open(path, framework="pt") as file:
            return _from_torch(file.get_tensor(name))

    with safe_open(path, framework="np") as file:
        names = file.keys()
        return {n: Entry("tensor", tuple(file.get_slice(n).get_shape()), partial(load, n)) for n in names}


FORMATS = {".npy": _npy, ".npz": _npz, ".mat": _mat, ".pt": _pt, ".pth": _pt, ".safetensors": _safetensors}
