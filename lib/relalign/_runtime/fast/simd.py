"""The little language that the kernels are written in. To read a kernel, you need only this docstring.

Numba compiles a Python function of loops and arrays to machine code, at its first call. A CPU can apply one operation
to LANES numbers at once, 8 or 16 of them. So a kernel is written as if for a single window, and each of its "numbers"
is a `Vector` that holds the values of LANES windows. `lanes.py` lays out the arrays to match.

| in a kernel | means |
|---|---|
| `rows = at(x, g, t)` | the features of group g at step t, for an array x of shape (G, T, features, LANES) |
| `rows[i]` | feature i, as a vector. It can be assigned a vector or a number |
| `rows + n` | the same rows, from feature n on: what `rows[n:]` is for a list |
| `+`, `+=`, `-`, `*`, `/`, `max` | lane by lane, of a vector and a vector or a number. Write `0 - x` for `-x` |
| `exp(x)`, `sqrt(x)` | lane by lane |
| `total(x)` | the sum over the lanes, as a number |
| `vectors_from(x, b)` | row b of an ordinary matrix, cut into vectors of LANES numbers |
| `one_lane(rows, i, lane)` | feature i of a single window, as a number |
| `transpose(rows)` | exchanges features and lanes among the first LANES rows, in place |
| `registers(x)` | scratch rows: 16 vectors of the dtype of the array x |

A kernel allocates nothing, returns nothing and checks no index. Its caller makes the arrays that it writes to.

The rest of this file teaches these words to Numba, by giving the instructions of LLVM (Numba's compiler) for each.
LLVM maps a vector to whatever registers the CPU has, so kernels compile quickly and rely on no auto-vectoriser. The
only liberty taken with IEEE arithmetic is the fused multiply-add, so NaN and infinity propagate.
"""

import math
import operator
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global
from numba.extending import lower_builtin, models, register_model

from relalign._runtime.fast.cache import keep_on_disk
from relalign._runtime.fast.replay import do

_CPU_FEATURES = config.CPU_FEATURES or get_host_cpu_features()  # type: ignore[attr-defined]
LANES = 16 if "+avx512f" in _CPU_FEATURES else 8  # the float32 numbers that fit in one register

# For annotations. These values exist only in compiled code, so Python has no class for them.
Vector = Any
Rows = Any

_NUMBA_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",  # a division by zero gives infinity, and needs no check
    "_nrt": False,  # no memory management, since kernels allocate nothing
    "no_cfunc_wrapper": True,  # no entry point for C callers, which would only take time to compile
}
_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_CACHE_STAMP = f"_{LANES}_{zlib.crc32(_SOURCE):x}"


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Make a function that Python calls into a kernel: compiled at first use, kept on disk, and replayable."""
    # This names the cache file. Without the stamp, the file would outlive an edit of a function that this one calls.
    function.__qualname__ += _CACHE_STAMP
    compiled = njit(function, **_NUMBA_OPTIONS)
    keep_on_disk(compiled)
    return partial(do, compiled)


def inner(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call. It is kept on disk as part of them."""
    return njit(function, no_cpython_wrapper=True, **_NUMBA_OPTIONS)  # type: ignore[call-overload]


# The two types, as Numba's type inference sees them and as LLVM stores them.


class _LanesType(types.Type):
    """What the two have in common: a dtype, float32 or float64, and LLVM's type for a vector of it."""

    def __init__(self, dtype: types.Float) -> None:
        element = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
        self.dtype = dtype
        self.llvm_vector = ir.VectorType(element, LANES)
        super().__init__(f"{type(self).__name__}({dtype})")


class VectorType(_LanesType):
    """One number for each of LANES windows."""


class RowsType(_LanesType):
    """The address of consecutive vectors in memory."""


register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm_vector))
register_model(RowsType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm_vector.as_pointer()))

# An emitter runs while a kernel is compiled. It gets the types of a call in `signature` and its arguments in `values`,
# appends instructions by calling `builder`, and returns the value of the call.
Values = Sequence[ir.Value]
Emitter = Callable[[BaseContext, ir.IRBuilder, Signature, Values], ir.Value]

_INT32 = ir.IntType(32)
_MAY_FUSE = ["contract"]  # lets LLVM compute a * b + c in one instruction, with one rounding


def _builtin(
    *takes: type, returns: Callable[..., types.Type], spelled: Callable | None = None
) -> Callable[[Emitter], Callable[..., Any]]:
    """Let kernels call the decorated emitter by its name, or by the operator that it is `spelled` as.

    `takes` has a class of types for each argument, and `returns` maps the arguments' types to that of the result.
    """

    def register(emitter: Emitter) -> Callable[..., Any]:
        function = spelled or emitter

        class Typing(AbstractTemplate):
            key = function

            def generic(self, arguments: tuple[types.Type, ...], keywords: dict) -> Signature | None:
                """Numba asks this of each call. None tells it that the emitter does not apply."""
                if len(arguments) != len(takes) or not all(map(isinstance, arguments, takes)):
                    return None
                result = returns(*arguments)
                return Signature(result, tuple(map(types.unliteral, arguments)), recvr=None)

        infer_global(function, types.Function(Typing))
        lower_builtin(function, *takes)(emitter)
        return emitter

    return register


def _as_vector(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, kind: types.Type, wanted: _LanesType
) -> ir.Value:
    """A vector as it is, or a number copied to every lane."""
    if isinstance(kind, VectorType):
        return value
    number = context.cast(builder, value, kind, wanted.dtype)
    in_first_lane = builder.insert_element(wanted.llvm_vector(None), number, _INT32(0))
    all_from_first_lane = ir.VectorType(_INT32, LANES)(None)  # a vector of zeros
    return builder.shuffle_vector(in_first_lane, in_first_lane, all_from_first_lane)


# Arithmetic.


def _define_operator(spelled: Callable, instruction: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> None:
    """Define an operator between two vectors, or between a vector and a number in either order."""

    def emitter(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
        left = _as_vector(context, builder, values[0], signature.args[0], signature.return_type)
        right = _as_vector(context, builder, values[1], signature.args[1], signature.return_type)
        return instruction(builder, left, right)

    _builtin(VectorType, VectorType, returns=lambda left, right: left, spelled=spelled)(emitter)
    _builtin(VectorType, types.Number, returns=lambda left, right: left, spelled=spelled)(emitter)
    _builtin(types.Number, VectorType, returns=lambda left, right: right, spelled=spelled)(emitter)


_define_operator(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_MAY_FUSE))
_define_operator(operator.iadd, lambda builder, a, b: builder.fadd(a, b, flags=_MAY_FUSE))
_define_operator(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_MAY_FUSE))
_define_operator(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_MAY_FUSE))
_define_operator(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define_operator(max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))


@_builtin(VectorType, returns=lambda x: x.dtype)
def total(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """total(x): the sum over the lanes. The upper half is added to the lower half, until one lane is left."""
    [x] = values
    half = LANES // 2
    while half >= 1:
        lane_numbers = ir.VectorType(_INT32, half)
        lower = builder.shuffle_vector(x, x, lane_numbers(list(range(half))))
        upper = builder.shuffle_vector(x, x, lane_numbers(list(range(half, 2 * half))))
        x = builder.fadd(lower, upper)
        half //= 2
    return builder.extract_element(x, _INT32(0))


@_builtin(VectorType, returns=lambda x: x)
def sqrt(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """sqrt(x): LLVM's own square root."""
    kind = signature.return_type
    name = f"llvm.sqrt.v{LANES}f{kind.dtype.bitwidth}"
    function_type = ir.FunctionType(kind.llvm_vector, [kind.llvm_vector])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


@_builtin(VectorType, returns=lambda x: x)
def exp(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """exp(x) = 2^n exp(r), where n is the whole number nearest to x / ln 2, and r = x - n ln 2 is below 0.35 in size.

    x is first clamped to [-40, 40], which keeps results far from the subnormal numbers that a CPU is slow with.
    """
    [x] = values
    bits = signature.return_type.dtype.bitwidth
    mantissa_bits = {32: 23, 64: 52}[bits]
    degree = {32: 6, 64: 12}[bits]  # of a series that is as exact as the dtype
    reals = x.type  # called with a number, either type gives a constant with that number in every lane
    integers = ir.VectorType(ir.IntType(bits), LANES)

    def multiply_add(a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return builder.fadd(builder.fmul(a, b, flags=_MAY_FUSE), c, flags=_MAY_FUSE)

    x = builder.select(builder.fcmp_ordered(">", x, reals(40.0)), reals(40.0), x)
    x = builder.select(builder.fcmp_ordered("<", x, reals(-40.0)), reals(-40.0), x)

    # A float as large as `rounder` has no fractional part. So adding it rounds, and leaves n in the lowest bits.
    rounder = reals(1.5 * 2**mantissa_bits)
    n_plus_rounder = multiply_add(x, reals(1 / math.log(2)), rounder)
    n = builder.fsub(n_plus_rounder, rounder)
    r = multiply_add(n, reals(-math.log(2)), x)

    exp_r = reals(1 / math.factorial(degree))  # Taylor's series, by Horner's rule
    for power in reversed(range(degree)):
        exp_r = multiply_add(exp_r, r, reals(1 / math.factorial(power)))

    # 2^n is the float 1.0, with n added to the bits of its exponent.
    n_as_exponent = builder.shl(builder.bitcast(n_plus_rounder, integers), integers(mantissa_bits))
    two_to_the_n = builder.add(n_as_exponent, builder.bitcast(reals(1.0), integers))
    return builder.fmul(exp_r, builder.bitcast(two_to_the_n, reals), flags=_MAY_FUSE)


# Memory. LLVM's `gep(address, [n])` is the address n elements further on.


@_builtin(types.Array, types.Integer, types.Integer, returns=lambda x, g, t: RowsType(x.dtype))
def at(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """at(x, g, t): the rows x[g, t] of an array (G, T, features, LANES)."""
    array, g, t = values
    x = context.make_array(signature.args[0])(context, builder, array)
    bytes_to_group = builder.mul(g, builder.extract_value(x.strides, 0))
    bytes_to_step = builder.mul(t, builder.extract_value(x.strides, 1))
    first_byte = builder.bitcast(x.data, cgutils.voidptr_t)
    address = builder.gep(first_byte, [builder.add(bytes_to_group, bytes_to_step)])
    return builder.bitcast(address, signature.return_type.llvm_vector.as_pointer())


@_builtin(types.Array, types.Integer, returns=lambda x, b: RowsType(x.dtype))
def vectors_from(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """vectors_from(x, b): the row x[b] of a matrix. Its address is that of x[b, 0] in any larger array."""
    return at(context, builder, signature, [*values, context.get_constant(types.intp, 0)])


@_builtin(types.Array, returns=lambda x: RowsType(x.dtype))
def registers(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """registers(x): 16 vectors of x's dtype. They stay in registers if only loops of fixed length index them."""
    return cgutils.alloca_once(builder, signature.return_type.llvm_vector, size=16)


@_builtin(RowsType, types.Integer, returns=lambda rows, n: rows, spelled=operator.add)
def _further(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """rows + n."""
    rows, n = values
    return builder.gep(rows, [n])


@_builtin(RowsType, types.Integer, returns=lambda rows, i: VectorType(rows.dtype), spelled=operator.getitem)
def _load(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """rows[i]."""
    rows, i = values
    return builder.load(builder.gep(rows, [i]), align=4)


@_builtin(RowsType, types.Integer, VectorType, returns=lambda *_: types.none, spelled=operator.setitem)
@_builtin(RowsType, types.Integer, types.Number, returns=lambda *_: types.none, spelled=operator.setitem)
def _store(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """rows[i] = value."""
    rows, i, value = values
    rows_type, _, value_type = signature.args
    vector = _as_vector(context, builder, value, value_type, rows_type)
    builder.store(vector, builder.gep(rows, [i]), align=4)
    return context.get_dummy_value()


@_builtin(RowsType, types.Integer, types.Integer, returns=lambda rows, i, lane: rows.dtype)
def one_lane(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """one_lane(rows, i, lane): a single number of rows[i]."""
    rows, i, lane = values
    number_type = signature.args[0].llvm_vector.element
    first_lane = builder.bitcast(builder.gep(rows, [i]), number_type.as_pointer())
    return builder.load(builder.gep(first_lane, [lane]))


@_builtin(RowsType, returns=lambda rows: types.none)
def transpose(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """transpose(rows): a perfect shuffle, as of the two halves of a deck of cards, done log2(LANES) times."""
    [rows] = values
    addresses = [builder.gep(rows, [_INT32(i)]) for i in range(LANES)]
    vectors = [builder.load(address, align=4) for address in addresses]

    half = LANES // 2
    alternating = [lane + offset for lane in range(LANES) for offset in (0, LANES)]  # a[0], b[0], a[1], b[1], ...
    lane_numbers = ir.VectorType(_INT32, LANES)
    for _ in range(int(math.log2(LANES))):
        shuffled = []
        for a, b in zip(vectors[:half], vectors[half:], strict=True):
            shuffled.append(builder.shuffle_vector(a, b, lane_numbers(alternating[:LANES])))
            shuffled.append(builder.shuffle_vector(a, b, lane_numbers(alternating[LANES:])))
        vectors = shuffled

    for vector, address in zip(vectors, addresses, strict=True):
        builder.store(vector, address, align=4)
    return context.get_dummy_value()


@_builtin(types.Integer, returns=lambda address: types.CPointer(types.float32))
def floats(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values) -> ir.Value:
    """floats(address): the memory of a float32 tensor, as plain numbers. Adam's kernel reaches the weights that way."""
    [address] = values
    return builder.inttoptr(address, ir.FloatType().as_pointer())
