"""Vectors for Numba: one value for each of LANES windows, with the arithmetic of a single number.

LLVM maps them to whatever registers the CPU has, so kernels compile quickly and rely on no auto-vectoriser.
The only liberty taken with IEEE arithmetic is the fused multiply-add, so NaN and infinity propagate.
"""

import math
import operator
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from relalign._runtime.fast.cache import keep_on_disk
from relalign._runtime.fast.replay import do

LANES = 16 if "+avx512f" in (config.CPU_FEATURES or get_host_cpu_features()) else 8  # type: ignore[attr-defined]
_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_STAMP = f"_{LANES}_{zlib.crc32(_SOURCE):x}"


def kernel(function: Callable[..., Any]) -> Any:
    """Compile at first use, and keep the result on disk. A kernel allocates nothing and checks no index."""
    # The name of the cache file. Without the stamp, it would outlive an edit of a function that this one calls.
    function.__qualname__ += _STAMP
    compiled = njit(function, **_OPTIONS)
    keep_on_disk(compiled)
    return partial(do, compiled)


def inner(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. It is kept as part of them."""
    return njit(function, no_cpython_wrapper=True, **_OPTIONS)  # type: ignore[call-overload]


class _OfFloats(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.ir = dtype, ir.VectorType(ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), LANES)
        super().__init__(f"{type(self).__name__}({dtype})")


class Vector(_OfFloats):
    """Takes + - * / with a vector or a number."""


class Rows(_OfFloats):
    """Consecutive vectors in memory: `rows[i]` is one of them, and `rows + n` starts n further on."""


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.ir))
register_model(Rows)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.ir.as_pointer()))


def _builtin(result: Callable[..., Any], *kinds: Any, name: Any = None) -> Callable[[Any], Any]:
    """Let kernels call `emit`, or the operator `name`, on these kinds of arguments. `result` gives its type."""

    def register(emit: Any) -> Any:
        def typer(*given: Any) -> Any:
            fits = len(given) == len(kinds) and all(map(isinstance, given, kinds))
            return result(*given)(*map(types.unliteral, given)) if fits else None

        template = type("Template", (AbstractTemplate,), {"key": name or emit, "generic": lambda _, a, k: typer(*a)})
        infer_global(name or emit, types.Function(template))
        lower_builtin(name or emit, *kinds)(emit)
        return emit

    return register


def _vector(context: Any, builder: Any, value: Any, kind: Any, wanted: Any) -> Any:
    """A vector as it is, or a number in every lane."""
    if isinstance(kind, Vector):
        return value
    first = builder.insert_element(wanted.ir(None), context.cast(builder, value, kind, wanted.dtype), _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))


def _arithmetic(emit: Callable[..., Any], *names: Any) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_vector(context, builder, *pair, signature.return_type) for pair in pairs))

    for name in names:
        for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            _builtin(lambda a, b: a if isinstance(a, Vector) else b, *kinds, name=name)(lower)


_INT, _FUSE = ir.IntType(32), ["contract"]
_arithmetic(lambda builder, a, b: builder.fadd(a, b, flags=_FUSE), operator.add, operator.iadd)
_arithmetic(lambda builder, a, b: builder.fsub(a, b, flags=_FUSE), operator.sub)
_arithmetic(lambda builder, a, b: builder.fmul(a, b, flags=_FUSE), operator.mul)
_arithmetic(lambda builder, a, b: builder.fdiv(a, b), operator.truediv)
_arithmetic(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a), max)


@_builtin(lambda rows, i: rows, Rows, types.Integer, name=operator.add)
def _further(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@_builtin(lambda rows, i: Vector(rows.dtype), Rows, types.Integer, name=operator.getitem)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(builder.gep(values[0], [values[1]]), align=4)


@_builtin(lambda *_: types.none, Rows, types.Integer, Vector, name=operator.setitem)
@_builtin(lambda *_: types.none, Rows, types.Integer, types.Number, name=operator.setitem)
def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = _vector(context, builder, values[2], signature.args[2], signature.args[0])
    builder.store(value, builder.gep(values[0], [values[1]]), align=4)
    return context.get_dummy_value()


@_builtin(lambda x, g, t: Rows(x.dtype), types.Array, types.Integer, types.Integer)
def at(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """at(x, g, t): the rows x[g, t] of an array (G, T, features, LANES)."""
    x = context.make_array(signature.args[0])(context, builder, values[0])
    g, t = (builder.mul(values[1 + axis], builder.extract_value(x.strides, axis)) for axis in (0, 1))
    start = builder.gep(builder.bitcast(x.data, cgutils.voidptr_t), [builder.add(g, t)])
    return builder.bitcast(start, signature.return_type.ir.as_pointer())


@_builtin(lambda x: Rows(x.dtype), types.Array)
def registers(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """registers(x): 16 vectors of x's dtype, which stay in registers if loops of fixed length index them."""
    return cgutils.alloca_once(builder, signature.return_type.ir, size=16)


@_builtin(lambda x: x.dtype, Vector)
def total(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """total(x): the sum over the lanes."""
    [x], n = values, LANES
    while n := n // 2:
        halves = (ir.VectorType(_INT, n)(list(range(start, start + n))) for start in (0, n))
        x = builder.fadd(*(builder.shuffle_vector(x, x, half) for half in halves))
    return builder.extract_element(x, _INT(0))


@_builtin(lambda x: x, Vector)
def sqrt(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = signature.return_type
    name = f"llvm.sqrt.v{LANES}f{kind.dtype.bitwidth}"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind.ir, [kind.ir]), name), values
    )


@_builtin(lambda x: x, Vector)
def exp(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """exp(x) = 2^n exp(r), with Taylor's series for |r| < 0.35. It saturates at |x| = 40, far from slow subnormals."""
    [x], bits = values, signature.return_type.dtype.bitwidth
    (mantissa, degree), whole = {32: (23, 6), 64: (52, 12)}[bits], ir.VectorType(ir.IntType(bits), LANES)

    def fma(a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=_FUSE), c, flags=_FUSE)

    for beyond, limit in (">", x.type(40.0)), ("<", x.type(-40.0)):
        x = builder.select(builder.fcmp_ordered(beyond, x, limit), limit, x)
    rounder = x.type(1.5 * 2**mantissa)  # adding it leaves n in the lowest bits
    n = fma(x, x.type(1 / math.log(2)), rounder)
    r, series = fma(builder.fsub(n, rounder), x.type(-math.log(2)), x), x.type(1 / math.factorial(degree))
    for i in reversed(range(degree)):
        series = fma(series, r, x.type(1 / math.factorial(i)))
    power = builder.add(builder.shl(builder.bitcast(n, whole), whole(mantissa)), builder.bitcast(x.type(1.0), whole))
    return builder.fmul(series, builder.bitcast(power, x.type), flags=_FUSE)


@_builtin(lambda address: types.CPointer(types.float32), types.Integer)
def floats(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """floats(address): the memory of a float32 tensor."""
    return builder.inttoptr(values[0], ir.FloatType().as_pointer())
