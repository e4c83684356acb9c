"""What travels to a worker, and what comes back.

A parcel holds jobs with their data, their code and their last checkpoints. So workers need no disk, and a worker
that dies takes only one slice of time with it.
"""

import importlib.util
import io
import marshal
import pickle
import random
import sys
import threading
import warnings
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any

import cloudpickle

from relalign._runtime import syntax
from relalign._runtime.engine.checkpoints import Unfinished
from relalign._runtime.engine.keys import portable_keys, training_code_hash
from relalign._runtime.engine.slices import train_slice
from relalign._runtime.notices import held_back
from relalign._runtime.seeds import global_generators
from relalign._runtime.tensors import Tensors

_ONE_AT_A_TIME = threading.Lock()  # the threads of one worker would catch each other's warnings
_imported_code_hash = cache(training_code_hash)  # a worker's training code never changes


class CannotTravel(Exception):
    """The workers would not run the code that this process has."""


@dataclass
class Reply:
    """What a worker sends back after a slice."""

    worker: str  # its address
    states: dict[str, Tensors]
    warning_texts: list[str]
    notices: list[str]


def pack(unfinished: Unfinished, expected_keys: list[str], device: str, seconds: float) -> bytes:
    """Make a parcel for `train_parcel`. `expected_keys` are the jobs' `portable_keys` in this process."""
    parcel = io.BytesIO()
    try:
        _Packer(parcel).dump((unfinished, expected_keys, device, seconds))
    except (TypeError, AttributeError, RuntimeError, pickle.PickleError) as error:
        raise CannotTravel(f"a definition cannot be sent to the workers ({error})") from error
    return parcel.getvalue()


def train_parcel(parcel: bytes) -> bytes:
    """On a worker: train for one slice, and return a pickled `Reply`."""
    from distributed import get_worker

    _give_dask_its_own_generator()
    with _ONE_AT_A_TIME, warnings.catch_warnings(record=True) as caught, held_back() as notices:
        try:
            unfinished, expected_keys, device, seconds = cloudpickle.loads(parcel)
        except (ImportError, AttributeError) as error:
            raise CannotTravel(f"a worker cannot load a definition ({error})") from None

        # A run is stored under a hash of its code, so the code that runs here must have that very hash.
        jobs = [job for job, _ in unfinished.values()]
        if portable_keys(jobs, _imported_code_hash(device)) != expected_keys:
            raise CannotTravel("the code in this process differs from what the workers import")
        states = train_slice(unfinished, device, seconds)

    warning_texts = [str(warning.message) for warning in caught]
    return cloudpickle.dumps(Reply(get_worker().address, states, warning_texts, notices))


class _Packer(cloudpickle.Pickler):
    """Pickles jobs so that they have the same key and the same random draws on a worker as here."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # a worker has no source for the code of a cell
            return _unpack_code, (marshal.dumps(value), syntax.outline_of_code(value))
        # After `from random import random`, a loss holds the global generator itself. No seed would reach a copy.
        for library, generator in global_generators().items():
            if value is generator:
                return _global_generator, (library,)
        return super().reducer_override(value)


def _unpack_code(packed: bytes, outline: str) -> CodeType:
    code = marshal.loads(packed)
    syntax.KNOWN_OUTLINES[code.co_filename, code] = outline
    return code


def _global_generator(library: str) -> object:
    return global_generators()[library]


@cache
def _give_dask_its_own_generator() -> None:
    """A worker's other threads draw from `random` for every heartbeat, which would shift the draws of a seeded run."""
    spec: Any = importlib.util.find_spec("random")
    second_random = importlib.util.module_from_spec(spec)  # another copy of the module has another generator
    spec.loader.exec_module(second_random)
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if package in ("dask", "distributed", "tornado") and vars(module).get("random") is random:
            vars(module)["random"] = second_random
