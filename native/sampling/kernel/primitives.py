"""What numba lacks: raw pointers, bit casts, and vector code for one bucket of logits.

A bucket is one 64-lane vector, which LLVM splits into whatever registers the CPU has.
"""

from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar, cast, get_args, get_origin, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from manyslot.native.sampling.layout import BUCKET, STATE

Int32s = Annotated[Any, types.CPointer(types.int32)]
Int64s = Annotated[Any, types.CPointer(types.int64)]
Float32s = Annotated[Any, types.CPointer(types.float32)]
Float64s = Annotated[Any, types.CPointer(types.float64)]
State = Annotated[Any, numba.from_dtype(STATE)]
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTEGERS = ir.VectorType(F32, BUCKET), ir.VectorType(I32, BUCKET)
FLOAT_POINTER = types.CPointer(types.float32)
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
LOWEST_EXPONENT = -87.0  # below it, exp leaves float32's normal range
LN_2 = 0.6931471805599453
# The coefficients of 2^f, within 2e-7 for |f| <= 1/2.
POWER_OF_TWO_SERIES = (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)


def numba_type(hint: Any) -> Any:
    if get_origin(hint) is Annotated:
        return get_args(hint)[1]
    if get_origin(hint) is tuple:
        return types.Tuple([numba_type(part) for part in get_args(hint)])
    if issubclass(hint, tuple):
        return types.NamedTuple([numba_type(part) for part in get_type_hints(hint, include_extras=True).values()], hint)
    return types.void if hint is type(None) else numba.from_dtype(np.dtype(hint))


def signature_of(function: Callable[..., Any]) -> Any:
    hints = get_type_hints(function, include_extras=True)
    return numba_type(hints.pop("return"))(*map(numba_type, hints.values()))


def compiled(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Compiles once, for the annotated types, and without numba's runtime: the object code needs only libc."""
    options: dict[str, Any] = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Callable[Parameters, Result], numba.njit(signature_of(function), **options)(function))


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns `emit(builder, *values)` into a function of one or two arguments for compiled code."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        typed = signature, lambda _context, builder, _signature, values: emit(builder, *values)
        typer = (lambda _, first: typed) if len(signature.args) == 1 else (lambda _, first, second: typed)
        return cast(Callable[..., Any], intrinsic(typer))

    return define


def _address_of(kind: Any) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return cast(Callable[..., Any], intrinsic(lambda _, address: (kind(types.int64), emit)))


bytes_at, int32s_at, int64s_at, float32s_at, float64s_at = (
    _address_of(types.CPointer(kind)) for kind in (types.uint8, types.int32, types.int64, types.float32, types.float64)
)
state_at = _address_of(numba.from_dtype(STATE))


@primitive(types.int64(types.float32, types.int64))
def entry_of(builder: Any, logit: Any, token: Any) -> Any:
    """A candidate in one word: its logit above, its token below."""
    return builder.or_(builder.shl(builder.zext(builder.bitcast(logit, I32), I64), I64(32)), token)


@primitive(types.float32(types.int64))
def logit_of(builder: Any, entry: Any) -> Any:
    return builder.bitcast(builder.trunc(builder.lshr(entry, I64(32)), I32), F32)


@primitive(types.int64(types.int64))
def token_of(builder: Any, entry: Any) -> Any:
    return builder.and_(entry, I64(0xFFFFFFFF))


@primitive(types.int64(types.float64))
def bits_of(builder: Any, number: Any) -> Any:
    return builder.bitcast(number, I64)


@primitive(types.float64(types.int64))
def float_of(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.DoubleType())


@primitive(types.int64(types.int64))
def lowest_bit(builder: Any, mask: Any) -> Any:
    return builder.cttz(mask, ir.IntType(1)(0))


def _load(builder: Any, row: Any, bucket: Any) -> Any:
    first = builder.gep(row, [builder.mul(bucket, I64(BUCKET))])
    return builder.load(builder.bitcast(first, FLOATS.as_pointer()), align=4, typ=FLOATS)


def _splat(builder: Any, value: Any) -> Any:
    single = builder.insert_element(FLOATS(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(single, single, INTEGERS([0] * BUCKET))


def _constant(value: float) -> Any:
    return FLOATS([F32(value)] * BUCKET)


def _fold(builder: Any, vector: Any, join: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        low, high = (ir.VectorType(I32, half)(list(range(first, first + half))) for first in (0, half))
        vector = join(builder.shuffle_vector(vector, vector, low), builder.shuffle_vector(vector, vector, high))
    return builder.extract_element(vector, I32(0))


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@primitive(types.float32(FLOAT_POINTER, types.int64))
def bucket_peak(builder: Any, row: Any, bucket: Any) -> Any:
    return _fold(builder, _load(builder, row, bucket), lambda low, high: _larger(builder, low, high))


@primitive(types.boolean(FLOAT_POINTER, types.int64))
def bucket_is_finite(builder: Any, row: Any, bucket: Any) -> Any:
    logits = _load(builder, row, bucket)
    zeros = builder.fsub(logits, logits)  # NaN for an infinity too
    return builder.icmp_unsigned("==", builder.bitcast(builder.fcmp_unordered("uno", zeros, zeros), I64), I64(0))


@primitive(FLOAT_POINTER(FLOAT_POINTER, types.int64))
def bucket_at(builder: Any, row: Any, bucket: Any) -> Any:
    return builder.gep(row, [builder.mul(bucket, I64(BUCKET))])


@primitive(types.int64(FLOAT_POINTER, types.float32))
def lanes_at_least(builder: Any, bucket: Any, threshold: Any) -> Any:
    return builder.bitcast(builder.fcmp_ordered(">=", _load(builder, bucket, I64(0)), _splat(builder, threshold)), I64)


@primitive(types.float32(FLOAT_POINTER, types.float32))
def bucket_mass(builder: Any, bucket: Any, top: Any) -> Any:
    """The sum of exp(logit - top), as 2^n * 2^f. Nothing is fused, and all 64 lanes fold alike on every CPU."""
    depth = builder.fsub(_load(builder, bucket, I64(0)), _splat(builder, top))
    x = builder.fmul(depth, _constant(1 / LN_2))
    rounder = _constant(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
    shifted = builder.fadd(x, rounder)
    f = builder.fsub(x, builder.fsub(shifted, rounder))
    series = _constant(POWER_OF_TWO_SERIES[-1])
    for coefficient in reversed(POWER_OF_TWO_SERIES[:-1]):
        series = builder.fadd(builder.fmul(series, f), _constant(coefficient))
    exponent = builder.shl(builder.bitcast(shifted, INTEGERS), INTEGERS([23] * BUCKET))
    power_of_e = builder.bitcast(builder.add(builder.bitcast(series, INTEGERS), exponent), FLOATS)
    in_range = builder.fcmp_ordered(">", depth, _constant(LOWEST_EXPONENT))
    return _fold(builder, builder.select(in_range, power_of_e, _constant(0)), builder.fadd)
