"""What an encoder does to whole rows of floats: LayerNorm, pooling, and its classifier's tanh."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value
from manyslot.native.kernels.maths import float_of, inverse_rms, soft_cap
from manyslot.native.kernels.matmul.encode import RUN, RUN_VALUES

T = TypeVar("T")


class LayerNormArguments(NamedTuple, Generic[T]):
    rows: T
    stride: T
    values: T
    addends: T  # rows of floats, one of which is added first
    addend_indices: T  # for each row
    addend_stride: T  # 0 gives every row the same: a bias
    weights: T
    biases: T
    epsilon_bits: T


@dataclass(frozen=True)
class LayerNorm:
    """A tile is a row, which changes in place."""

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: LayerNormArguments[Value] = e.fields(arguments, LayerNormArguments)
        row, addend = a.rows + tile * a.stride, a.addends + e.load(a.addend_indices + tile * 8) * a.addend_stride
        total = e.variable(e.constant(0, RUN))
        with e.loop(0, a.values * 4, 4 * RUN_VALUES) as at:
            e.store(row + at, run := e.load(row + at, RUN) + e.load(addend + at, RUN))
            total.set(total.get() + run)
        mean = total.get().fold(Value.__add__) / a.values.to(F32)
        with e.loop(0, a.values * 4, 4 * RUN_VALUES) as at:
            e.store(row + at, e.load(row + at, RUN) - mean)
        inverse = inverse_rms(e, isa, row, a.values, RUN_VALUES, float_of(a.epsilon_bits))
        with e.loop(0, a.values * 4, 4 * RUN_VALUES) as at:
            run = e.load(row + at, RUN) * inverse
            e.store(row + at, isa.fma(run, e.load(a.weights + at, RUN), e.load(a.biases + at, RUN)))


class MeanArguments(NamedTuple, Generic[T]):
    rows: T
    stride: T  # of the target too
    values: T
    bounds: T  # for each mean, its first row and the one after its last
    target: T


@dataclass(frozen=True)
class MeanOfRows:
    """A tile is a mean. That of one row is a copy."""

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: MeanArguments[Value] = e.fields(arguments, MeanArguments)
        first, end = e.load(a.bounds + tile * 16), e.load(a.bounds + tile * 16 + 8)
        with e.loop(0, a.values * 4, 4 * RUN_VALUES) as at:
            total = e.variable(e.constant(0, RUN))
            with e.loop(first, end) as row:
                total.set(total.get() + e.load(a.rows + row * a.stride + at, RUN))
            e.store(a.target + tile * a.stride + at, total.get() / (end - first).to(F32))


class TanhArguments(NamedTuple, Generic[T]):
    rows: T
    stride: T
    values: T
    biases: T


@dataclass(frozen=True)
class Tanh:
    """A tile is a row, which gets its biases first and changes in place."""

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: TanhArguments[Value] = e.fields(arguments, TanhArguments)
        row = a.rows + tile * a.stride
        with e.loop(0, a.values * 4, 4 * RUN_VALUES) as at:
            e.store(row + at, soft_cap(isa, e.load(row + at, RUN) + e.load(a.biases + at, RUN), e.constant(1, F32)))
