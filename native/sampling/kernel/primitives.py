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

from manyslot.native.compiler.value import F32, F64, I32, I64, ROUNDER, Value, vector
from manyslot.native.sampling.layout import BUCKET, STATE

Int32s = Annotated[Any, types.CPointer(types.int32)]
Int64s = Annotated[Any, types.CPointer(types.int64)]
Float32s = Annotated[Any, types.CPointer(types.float32)]
Float64s = Annotated[Any, types.CPointer(types.float64)]
State = Annotated[Any, numba.from_dtype(STATE)]
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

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
    """Lets compiled code call a function that is written on `Value`s, as the other kernels are."""

    def define(emit: Callable[..., Value]) -> Callable[..., Any]:
        typed = signature, lambda _context, builder, _signature, raws: emit(*(Value(builder, raw) for raw in raws)).raw
        typers = lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed  # numba counts the parameters
        return cast(Callable[..., Any], intrinsic(typers[len(signature.args) - 1]))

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
def entry_of(logit: Value, token: Value) -> Value:
    """Packs a candidate into one word: its logit above, its token below."""
    return logit.view(I32).to(I64, signed=False) << 32 | token


logit_of = primitive(types.float32(types.int64))(lambda entry: (entry >> 32).to(I32).view(F32))
token_of = primitive(types.int64(types.int64))(lambda entry: entry & 0xFFFFFFFF)
bits_of = primitive(types.int64(types.float64))(lambda number: number.view(I64))
float_of = primitive(types.float64(types.int64))(lambda bits: bits.view(F64))


@primitive(types.int64(types.int64))
def lowest_bit(mask: Value) -> Value:
    return mask.call("llvm.cttz.i64", Value(mask.builder, ir.IntType(1)(0)))


def _logits(row: Value, bucket: Value) -> Value:
    builder, kind = row.builder, vector(F32, BUCKET)
    first = builder.gep(row.raw, [(bucket * BUCKET).raw])
    return Value(builder, builder.load(builder.bitcast(first, kind.as_pointer()), align=4, typ=kind))


@primitive(types.float32(FLOAT_POINTER, types.int64))
def bucket_peak(row: Value, bucket: Value) -> Value:
    return _logits(row, bucket).fold(lambda low, high: low.where(low > high, high))


@primitive(types.boolean(FLOAT_POINTER, types.int64))
def bucket_is_finite(row: Value, bucket: Value) -> Value:
    logits = _logits(row, bucket)
    zeros = logits - logits  # NaN for an infinity too
    return zeros.equals(zeros).view(I64).equals(-1)


@primitive(types.int64(FLOAT_POINTER, types.int64, types.float32))
def lanes_at_least(row: Value, bucket: Value, threshold: Value) -> Value:
    return (_logits(row, bucket) >= threshold).view(I64)


@primitive(types.float32(FLOAT_POINTER, types.int64, types.float32))
def bucket_mass(row: Value, bucket: Value, top: Value) -> Value:
    """Sums exp(logit - top), as 2^n * 2^f. Unlike the kernels' `exp` it fuses nothing, so CPUs without FMA agree."""
    depth = _logits(row, bucket) - top
    x = depth * (1 / LN_2)
    shifted = x + ROUNDER
    f = x - (shifted - ROUNDER)
    series = f.like(POWER_OF_TWO_SERIES[-1])
    for coefficient in reversed(POWER_OF_TWO_SERIES[:-1]):
        series = series * f + coefficient
    power_of_e = (series.view(I32) + (shifted.view(I32) << 23)).view(F32)
    return power_of_e.where(depth > LOWEST_EXPONENT, 0).fold(Value.__add__)
