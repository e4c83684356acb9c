"""From the names in the settings to data and models: built in, added by a plugin, or read from a recording."""

import importlib.util
import sys
import traceback
from functools import cache
from pathlib import Path

import cloudpickle

from relalign.data import Dataset, window_starts
from relalign.data.recordings import load_recording
from relalign.data.systems import BUILT_IN, SYSTEMS, load_system
from relalign.errors import InputError, check_choice
from relalign.models import MODELS, Config, check_shapes
from relalign.study.settings import Settings


def load_plugins(paths: tuple[str, ...]) -> None:
    """Run Python files that call `add_flow`, `add_map` or `add_model`. Workers get their code by value."""
    for number, path in enumerate(paths):
        name = f"relalign_plugin_{number}"
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or not Path(path).is_file():
            raise InputError(f"the plugin {path} is not a .py file; check the path")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        cloudpickle.register_pickle_by_value(module)
        try:  # compiled afresh: cached bytecode misses an edit made within the same second
            exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
        except Exception as error:
            lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
            place = f"{path}, line {lines[-1]}" if lines else path
            raise InputError(f"{place}: {type(error).__name__}: {error}") from error


def load_data(source: str, L: int, H: int) -> Dataset:
    """A system by its name, or a recording by its path."""
    if source in BUILT_IN or source.startswith("dysts:"):
        return _fixed_system(source)
    if source in SYSTEMS:
        return load_system(source)
    if source.isidentifier() and not Path(source).exists():
        check_choice("system", source, [*SYSTEMS, "dysts:NAME", "or the path of a recording"])
    return load_recording(source, L, H)


@cache
def _fixed_system(name: str) -> Dataset:
    return load_system(name)


def checked_data(s: Settings) -> dict[str, Dataset]:
    """Every data set of a study by name, once it is sure that every model can train on it."""
    for model in s.models:
        check_choice("model", model, MODELS)
    datasets: dict[str, Dataset] = {}
    for source in s.systems:
        data = load_data(source, s.L, s.H)
        if datasets.setdefault(data.name, data) is not data:
            raise InputError(f"two systems are called {data.name!r}; rename one of the files")
        counts = [len(window_starts(split, s.L + s.H)) for split in (data.train, data.val, data.test)]
        if (N := min(s.windows, counts[-1])) < max(2, s.anchors):
            raise InputError(f"{data.name} has {N} test windows for {s.anchors} anchors; choose 1 to {N} anchors")
        for model in s.models:
            check_shapes(model, Config(data.d, s.L, s.H, k=s.width // 2, width=s.width))
    return datasets
