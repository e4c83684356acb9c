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

from relalign.errors import InputError
from relalign.toolkit.readers.cells import NUMBER
from relalign.toolkit.readers.table import MAX_VALUES, check_size, listing, printable

MATLAB_NUMBERS = {"double", "single", "logical", "sparse"} | {f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)}


class Entry(NamedTuple):
    """An array that has not been loaded yet. `load` is None for what is not an array."""

    kind: str
    shape: tuple[int, ...] = ()
    load: Callable[[], Any] | None = None


def _with_list(name: str, members: dict[str, Entry]) -> dict[str, Entry]:
    """The members of a list. If they are arrays that differ at most in length, the list is an entry too."""
    loaders = [entry.load for entry in members.values() if entry.load and entry.kind != "list"]
    row_shapes = {entry.shape[1:] for entry in members.values()}
    if len(members) < 2 or len(loaders) < len(members) or len(row_shapes) > 1:
        return members
    length = sum(math.prod(entry.shape[:1]) for entry in members.values())
    return {name: Entry("list", (length, *row_shapes.pop()), lambda: [load() for load in loaders]), **members}


def load(path: Path, key: str | None) -> tuple[Any, str, list[str]]:
    """The chosen array or table, its key, and the keys of the others."""
    try:
        entries = FORMATS[path.suffix.lower()](path)
        key = _choose(entries, path, key)
        entry = entries[key]
        if entry.load is None:
            what = repr(key) if key else "the content"
            raise InputError(f"{what} is of type {entry.kind}, which is not read; save a plain array of numbers")
        check_size(math.prod(entry.shape))
        other_keys = [name for name in _outside_lists(entries) if name != key]
        return entry.load(), key, other_keys
    except (InputError, PermissionError):
        raise
    except MemoryError:
        raise InputError("the array does not fit in memory; save a subset of the rows") from None
    except Exception as error:  # each library has its own errors
        raise InputError(_why_unreadable(path, error)) from error


def _why_unreadable(path: Path, error: Exception) -> str:
    """The cause and the fix. A file is called damaged only when the fault is not known to lie elsewhere."""
    message = printable(str(error))
    if isinstance(error, ImportError):
        return f"the library that reads {path.suffix} files cannot be loaded ({message}); install or upgrade it"
    # HDF5 raises a plain OSError for most failures, so only its words tell them apart.
    if isinstance(error, BlockingIOError) or "file is already open for write" in message:
        fix = "close it there and try again; if that program has crashed, run HDF5's `h5clear -s` on the file"
        return f"another program has the file open for writing; {fix}"
    if "unable to lock file" in message:
        fix = "close it in other programs, or on a network drive set HDF5_USE_FILE_LOCKING=FALSE"
        return f"the file cannot be locked for reading; {fix}"
    return f"damaged, cut short or not a {path.suffix} file; save it again"


def _choose(entries: Mapping[str, Entry], path: Path, key: str | None) -> str:
    names = list(entries)
    if not names:
        raise InputError("the file holds no array; save it again")
    if key is None:
        readable = [name for name in _outside_lists(entries) if entries[name].load] or names[:1]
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


def _outside_lists(entries: Mapping[str, Entry]) -> list[str]:
    """The keys, without those of the members of a list that can be read as a whole."""
    lists = tuple(f"{name}." if name else "" for name, entry in entries.items() if entry.kind == "list")
    return [name for name, entry in entries.items() if entry.kind == "list" or not name.startswith(lists)]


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
            members: dict[str, Entry] = {}
            for i, member in enumerate(item.ravel("F"), 1):
                members |= walk(f"{name}.{i}", np.array(member) if item.dtype.names else member)
            yield from (members if item.dtype.names else _with_list(name, members)).items()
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

    def load_dense(name: str) -> np.ndarray:
        with h5py.File(path) as file:
            values = _decoded(_hdf5_values(file[name]), file[name].attrs)
        return _from_matlab(values.T) if matlab else values

    def load_sparse(name: str, shape: tuple[int, int]) -> np.ndarray:
        with h5py.File(path) as file:
            values = _hdf5_values(file[name]["data"])
            row_indices = _hdf5_values(file[name]["ir"])
            column_starts = _hdf5_values(file[name]["jc"])
        return _from_matlab(csc_array((values, row_indices, column_starts), shape))

    def add_entry(name: str, item: Any) -> None:
        if name.startswith("#") or "MATLAB_sparse" in item.parent.attrs:  # MATLAB's own records
            return
        if "pandas_type" in item.attrs:
            raise InputError("pandas' own HDF5 layout holds pickles, and is not read; save the table with to_parquet")
        key = name.replace("/", ".")
        matlab_class = np.asarray(item.attrs.get("MATLAB_class", "double")).astype(str).item()
        if "MATLAB_sparse" in item.attrs:
            shape = int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1
            entries[key] = Entry(matlab_class, shape, partial(load_sparse, name, shape))
        elif isinstance(item, h5py.Dataset):
            holds_numbers = matlab_class in MATLAB_NUMBERS and item.dtype.kind in "biufcV"
            is_readable = holds_numbers and not item.attrs.get("MATLAB_empty")
            kind = matlab_class if matlab else item.dtype.name
            entries[key] = Entry(kind, item.shape or (), partial(load_dense, name) if is_readable else None)

    entries: dict[str, Entry] = {}
    with h5py.File(path) as file:
        file.visititems(add_entry)
    return entries


def _decoded(values: np.ndarray, attributes: Mapping) -> np.ndarray:
    """The numbers that packed values stand for, by the conventions of netCDF, with NaN for a missing one."""
    marks = [mark for name in ("_FillValue", "missing_value") for mark in np.ravel(attributes.get(name, []))]
    if values.dtype.kind not in "iuf" or not (marks or "scale_factor" in attributes or "add_offset" in attributes):
        return values
    scale = np.ravel(attributes.get("scale_factor", np.float32(1)))[0]
    offset = np.ravel(attributes.get("add_offset", np.float32(0)))[0]
    return np.where(np.isin(values, np.array(marks, values.dtype)), np.nan, values * (scale * 1.0) + offset)


def _hdf5_values(dataset: Any) -> np.ndarray:
    """All of an h5py dataset, or the name of the compression filter that is missing to read it."""
    from h5py.h5z import filter_avail

    try:
        return dataset[()]
    except OSError as error:
        # Only a failure shows that a filter is needed: the writer may have listed one and skipped it.
        properties = dataset.id.get_create_plist()
        for position in range(properties.get_nfilters()):
            number, _flags, _options, name = properties.get_filter(position)
            if filter_avail(number):
                continue
            short_name = printable(name.decode(errors="replace")).partition(";")[0]  # many go on with a web address
            title = f"{number} ({short_name[:60]})" if short_name else str(number)
            problem = f"it is compressed with the HDF5 filter {title}, which is not installed"
            fix = "pip install hdf5plugin and set HDF5_PLUGIN_PATH to its folder `plugins`, or save the file with gzip"
            raise InputError(f"{problem}; {fix}") from error
        raise


def _excel(path: Path) -> dict[str, Entry]:
    """A sheet becomes text, and is read like any other."""

    def load(name: str) -> bytes:
        return sheets[name].to_csv(sep="\t", header=False, index=False).encode()

    with warnings.catch_warnings(action="ignore"):
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    entries = {}
    for name, sheet in sheets.items():
        # Its size is its count of numbers, so that a sheet of notes is passed over as a lone number is.
        number_count = sum(bool(NUMBER.fullmatch(str(cell))) for cell in sheet.to_numpy().ravel())
        if sheet.size:
            entries[name] = Entry("sheet", (number_count,), partial(load, name))
    return entries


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
            members: dict[str, Entry] = {}
            for key, child in item.items() if isinstance(item, Mapping) else enumerate(item):
                members |= walk(child, f"{name}.{key}" if name else str(key))
            is_pair = isinstance(item, tuple) and len(item) == 2  # more often inputs and targets than two batches
            are_batches = not isinstance(item, Mapping) and not is_pair and all(map(torch.is_tensor, item))
            yield from (_with_list(name, members) if are_batches else members).items()
        else:
            yield name, Entry(type(item).__name__)

    mappable = zipfile.is_zipfile(path)  # mapped tensors show their shapes without being loaded
    if not mappable and path.stat().st_size > 4 * MAX_VALUES:
        raise InputError("too large for torch's legacy format; save it again with a current torch")
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):  # newer versions of torch refuse it, whatever it holds
            problem = "the file is damaged, or in torch's legacy format, which this torch no longer reads safely"
            fix = "if you trust it, load it with torch.load(..., weights_only=False) and save it again"
        else:
            problem = "the file holds more than tensors, and is not unpickled"
            fix = "save a tensor or a dict of tensors"
        raise InputError(f"{problem}; {fix}") from None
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
