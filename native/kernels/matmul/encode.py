"""Turns a token's row of floats into the activations that a weight format multiplies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, I8, I16, I32, ROUNDER_BITS, Value, vector
from manyslot.native.kernels.maths import (
    byte_scale,
    clamped_gate,
    float_of,
    gelu,
    inverse_rms,
    magnitudes,
    quantise,
    silu,
)
from manyslot.native.kernels.matmul.description import Format, Quantised, half_scale

T = TypeVar("T")
RUN_VALUES = 32
RUN = vector(F32, RUN_VALUES)


@dataclass(frozen=True)
class Encoding:
    """A block is its signed bytes, their scale, then what cancels the weights' offset or multiplies their bias."""

    block_values: int = 1  # 1 leaves floats as they are
    group_values: int = 1
    offset: int = 0
    with_sums: bool = False
    starts_as_float: bool = False

    @classmethod
    def for_weights(cls, weights: Format, isa: Isa) -> "Encoding":
        if not isinstance(weights, Quantised):
            return cls()
        offset = weights.offset_on(isa)
        # A half times `ROUNDER` is exact. Another kind of scale could overflow.
        as_float = isa.starts_as_float and offset > 0 and weights.groups == 1 and weights.scale is half_scale
        return cls(weights.block_values, weights.group_values, offset, weights.bias is not None, as_float)

    @property
    def scale_at(self) -> int:
        return self.block_values

    @property
    def extras_at(self) -> int:
        return self.block_values + 4

    @property
    def block_bytes(self) -> int:
        return 4 if self.block_values == 1 else self.extras_at + 4 * self.block_values // self.group_values

    def sum_at(self, group: int) -> int:
        """`Isa.dot2` multiplies a word of four bias factors by pairs: its even bytes, then its odd ones."""
        return 2 * (group // 4 * 4 + (0, 2, 1, 3)[group % 4])

    def row_bytes(self, values: int) -> int:
        return -(-values // self.block_values) * self.block_bytes


class EncodeArguments(NamedTuple, Generic[T]):
    source: T
    source_stride: T
    values: T
    target: T
    target_stride: T
    norm_weights: T
    epsilon_bits: T
    scale_bits: T
    operand_column: T  # how far a gate's operand lies after it


Source = Literal["plain", "normed", "silu", "gelu", "clamped", "relu2", "lone silu"]
GATES = {"silu": silu, "gelu": gelu}
WITHOUT_OPERAND: dict[str, Callable[[Isa, Value], Value]] = {
    "relu2": lambda isa, x: x.at_least(0) * x.at_least(0),
    "lone silu": silu,
}


@dataclass(frozen=True)
class Encode:
    """A tile is a token. A "normed" row is RMS-normalised first; a gated one is gate(first half) * second half."""

    source: Source
    encoding: Encoding
    adds: bool  # to the floats that are there

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: EncodeArguments[Value] = e.fields(arguments, EncodeArguments)
        read, scale = self._reader(e, isa, a, a.source + tile * a.source_stride), float_of(a.scale_bits)
        target, encoding = a.target + tile * a.target_stride, self.encoding
        if encoding.block_values == 1:
            with e.loop(0, a.values, RUN_VALUES) as column:
                run = read(column) * scale
                e.store(target + column * 4, run + e.load(target + column * 4, RUN) if self.adds else run)
            return
        # In separate loops, each block's long chain of reductions overlaps its neighbours'.
        staged_values = 256
        staged, scales = e.stack(4 * staged_values), e.stack(4 * staged_values // encoding.block_values)
        with e.loop(0, a.values, staged_values) as first:
            count = (a.values - first).at_most(staged_values)
            with e.loop(0, count // encoding.block_values) as block:
                largest = e.variable(e.constant(0, vector(I32, RUN_VALUES)))
                with e.loop(0, encoding.block_values, RUN_VALUES) as within:
                    column = block * encoding.block_values + within
                    run = read(first + column) * scale
                    e.store(staged + column * 4, run)
                    largest.set(largest.get().at_least(magnitudes(run)))
                e.store(scales + block * 4, byte_scale(largest.get()))
            with e.loop(0, count // encoding.block_values) as block:
                record = target + (first // encoding.block_values + block) * encoding.block_bytes
                floats = staged + block * (4 * encoding.block_values)
                self._write_block(e, isa, floats, e.load(scales + block * 4, F32), record)

    def _reader(self, e: Emitter, isa: Isa, a: EncodeArguments[Value], row: Value) -> Callable[[Value], Value]:
        def plain(column: Value) -> Value:
            return e.load(row + column * 4, RUN)

        if self.source == "plain":
            return plain
        if self.source == "clamped":
            return lambda column: clamped_gate(isa, plain(column), plain(column + a.operand_column))
        if activation := WITHOUT_OPERAND.get(self.source):
            return lambda column: activation(isa, plain(column))
        if gate := GATES.get(self.source):
            return lambda column: gate(isa, plain(column)) * plain(column + a.operand_column)
        inverse = inverse_rms(e, isa, row, a.values, RUN_VALUES, float_of(a.epsilon_bits))
        return lambda column: plain(column) * inverse * e.load(a.norm_weights + column * 4, RUN)

    def _write_block(self, e: Emitter, isa: Isa, floats: Value, scale: Value, record: Value) -> None:
        encoding = self.encoding
        size, extras = encoding.group_values, record + encoding.extras_at
        e.store(record + encoding.scale_at, scale)
        for group in range(encoding.block_values // size):
            codes = quantise(isa, e.load(floats + 4 * size * group, vector(F32, size)), scale)
            e.store(record + size * group, codes.to(I8))
            if encoding.offset:
                start = ROUNDER_BITS if encoding.starts_as_float else 0
                e.store(extras + 4 * group, isa.first_partial(codes, encoding.offset) + start)
            elif encoding.with_sums and encoding.block_values == size:
                e.store(extras, codes.reduce("add").to(F32))
            elif encoding.with_sums:
                e.store(extras + encoding.sum_at(group), codes.reduce("add").to(I16))
