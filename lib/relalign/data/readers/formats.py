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
import pandas as pd

from relalign.data.readers.table import MAX_VALUES, check_size, listing
from relalign.errors import InputError

MATLAB_NUMBERS = {"double", "single", "logical", "sparse"} | {f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)}


class Entry(NamedTuple):
    """An array that has not been loaded yet. `load` is None for what is not an array."""

    kind: str
    shape: tuple[int, ...] = ()
    load: Callable[[], Any] | None = None


def load(path: Path, key: str | None) -> tuple[Any, str, list[str]]:
    """The chosen array or table, its key, and the keys of the others."""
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
        readable = [name for name, entry in entries.items() if entry.load] or names[:1]
        arrays = [name for name in readable if math.prod(entries[name].shape) > 1] or readable
        if len(arrays) > 1:
            example = f"{path.name}:{arrays[0]}"
            raise InputError(f"several arrays ({listing(arrays)}); pick one, as in {example!r}")
        return arrays[0]
    if key.strip("/").replace("/", ".") in entries:  # as HDF5 writes a path
        return key.strip("/").replace("/", ".")
    if names == [""]:
        raise InputError(f"the file holds one array without a name; leave out {':' + key!r}")
    if key not in entries:
        raise InputError(f"no array is named {key!r}; choose from {listing(names)}")
    return key


def _npy_entry(file: IO[bytes], load: Callable[[], np.ndarray]) -> Entry:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    return Entry("pickled object", shape) if dtype.hasobject else Entry(dtype.name, shape, load)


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
    """A field of a struct is `session.rates`, and a member of an array of structs or cells `trials.3`, from 1."""
    import h5py
    from scipy.io import loadmat, whosmat
    from scipy.sparse import issparse

    def walk(name: str, item: Any) -> Iterator[tuple[str, Entry]]:
        if issparse(item) or type(item) is np.ndarray and item.dtype.kind in "biufc":
            yield name, Entry("array", item.shape, partial(_from_matlab, item))
        elif type(item) is np.ndarray and item.dtype.names and item.size == 1:
            for field in item.dtype.names:
                yield from walk(f"{name}.{field}", item[field].item())
        elif type(item) is np.ndarray and item.dtype.kind in "OV":
            for i, member in enumerate(item.ravel("F"), 1):
                yield from walk(f"{name}.{i}", np.array(member) if item.dtype.names else member)
        else:
            yield name, Entry("text or object")

    def variable(name: str) -> Any:
        return loadmat(path, variable_names=[name])[name]

    if h5py.is_hdf5(path):
        return _hdf5(path, matlab=True)
    entries: dict[str, Entry] = {}
    with warnings.catch_warnings(action="ignore"):
        try:
            found = whosmat(path)
        except TypeError:  # SciPy cannot list a file that holds an object, such as a string or a table
            found = [(name, (), "struct") for name in loadmat(path)]
        for name, shape, kind in (item for item in found if not item[0].startswith("__") and item[0] != "None"):
            if kind in ("struct", "cell"):
                entries |= dict(walk(name, variable(name)))
            else:
                numbers = partial(lambda name: _from_matlab(variable(name)), name)
                entries[name] = Entry(kind, shape, numbers if kind in MATLAB_NUMBERS else None)
    return entries


def _from_matlab(values: Any) -> np.ndarray:
    values = values.toarray() if hasattr(values, "toarray") else values
    return values[0] if values.ndim == 2 and len(values) == 1 else values  # MATLAB has no 1-D arrays


def _hdf5(path: Path, matlab: bool = False) -> dict[str, Entry]:
    """Links to other files are not followed. MATLAB stores its column-major arrays with their axes reversed."""
    import h5py
    from scipy.sparse import csc_array

    def load(name: str, sparse: tuple[int, ...] = ()) -> Any:
        with h5py.File(path) as file:
            if sparse:
                return _from_matlab(csc_array(tuple(file[name][part][()] for part in ("data", "ir", "jc")), sparse))
            values = file[name][()]
        return _from_matlab(values.T) if matlab else values

    def note(name: str, item: Any) -> None:
        if name.startswith("#") or "MATLAB_sparse" in item.parent.attrs:
            return
        key, kind = name.replace("/", "."), np.asarray(item.attrs.get("MATLAB_class", "double")).astype(str).item()
        if "pandas_type" in item.attrs:
            raise InputError("pandas' own HDF5 layout holds pickles, and is not read; save the table with to_parquet")
        if "MATLAB_sparse" in item.attrs:
            shape = int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1
            entries[key] = Entry(kind, shape, partial(load, name, shape))
        elif isinstance(item, h5py.Dataset):
            plain = kind in MATLAB_NUMBERS and item.dtype.kind in "biufcV" and not item.attrs.get("MATLAB_empty")
            entries[key] = Entry(
                kind if matlab else item.dtype.name, item.shape or (), partial(load, name) if plain else None
            )

    entries: dict[str, Entry] = {}
    with h5py.File(path) as file:
        file.visititems(note)
    return entries


def _excel(path: Path) -> dict[str, Entry]:
    """A sheet becomes text, and is read like any other."""

    def load(name: str) -> bytes:
        return sheets[name].to_csv(sep="\t", header=False, index=False).encode()

    with warnings.catch_warnings(action="ignore"):
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    return {name: Entry("sheet", sheet.shape, partial(load, name)) for name, sheet in sheets.items() if sheet.size}


def _parquet(path: Path) -> dict[str, Entry]:
    from pyarrow.parquet import read_metadata

    about = read_metadata(path)
    return {"": Entry("table", (about.num_rows, about.num_columns), partial(pd.read_parquet, path))}


def from_torch(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu().to_dense()
    narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16
    return (tensor.float() if narrow else tensor).numpy()


def _pt(path: Path) -> dict[str, Entry]:
    import torch

    def walk(item: Any, name: str) -> Iterator[tuple[str, Entry]]:
        if isinstance(item, torch.Tensor):
            yield name, Entry("tensor", tuple(item.shape), lambda: from_torch(item).copy())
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
            return from_torch(file.get_tensor(name)).copy()

    with safe_open(path, framework="np") as file:
        names = file.keys()
        return {n: Entry("tensor", tuple(file.get_slice(n).get_shape()), partial(load, n)) for n in names}


FORMATS: dict[str, Callable[[Path], dict[str, Entry]]] = {
    ".npy": _npy, ".npz": _npz, ".mat": _mat, ".pt": _pt, ".pth": _pt, ".safetensors": _safetensors,
    ".h5": _hdf5, ".hdf5": _hdf5, ".xlsx": _excel, ".parquet": _parquet,
}  # fmt: skip
