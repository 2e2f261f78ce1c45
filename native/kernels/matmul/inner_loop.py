"""The body of a matmul's inner loop: one block of a tile's weights, times the same block of a few tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter, Variable
from manyslot.native.compiler.isa import BlockOperands, Cell, GroupOperands, Isa
from manyslot.native.compiler.value import F32, I32, ROUNDER, Value
from manyslot.native.kernels.matmul.description import Floating, Quantised
from manyslot.native.kernels.matmul.encode import Encoding
from manyslot.native.kernels.matmul.stripes import Block, Place, panels
from manyslot.native.kernels.matmul.unpacked import Unpacked

FLOAT_COLUMNS = 4  # that the body takes of float weights, whose block is one weight


class Prefetcher:
    """Walks through some streams of the weights that come next, `pace` bytes for each cache line that a lap covers."""

    def __init__(
        self, e: Emitter, start: Value, streams: Sequence[Value | int], lap_bytes: int, pace: Value, fewest_rounds: int
    ) -> None:
        self._e, self._address, self._streams = e, e.variable(start), streams
        self._lines = -(-lap_bytes // (CACHE_LINE_BYTES * fewest_rounds))
        self._stride = pace * lap_bytes // (CACHE_LINE_BYTES * max(1, self._lines))

    def fetch_part(self, part: int, parts: int) -> None:
        count = len(self._streams)
        for fetch in range(self._lines * count * part // parts, self._lines * count * (part + 1) // parts):
            self._e.prefetch(self._address.get() + self._streams[fetch % count])
            if fetch % count == count - 1:
                self._address.set(self._address.get() + self._stride)


class Scaling(NamedTuple):
    """Turns the integer dots of one panel's block into floats."""

    scale: Value
    bias: Value | None
    bias_pairs: int  # of its groups' bias factors, if it has any
    bias_pair: Callable[[int], Value]

    @classmethod
    def of(cls, weights: Quantised, reader: Quantised | Unpacked, header: Block, part: int) -> "Scaling":
        bias = reader.bias(header) if weights.bias and reader.bias else None
        pairs = weights.groups // 2 if weights.bias_factors else 0
        return cls(reader.scale_of(header, part), bias, pairs, lambda pair: header["bias_pairs"].load(pair))

    def in_registers(self) -> "Scaling":
        return self._replace(bias_pair=[self.bias_pair(pair) for pair in range(self.bias_pairs)].__getitem__)

    def term(self, e: Emitter, isa: Isa, dot: Value, sums_at: Value) -> Value:
        """The bias multiplies the sum of a token's activations, each times its group's bias factor."""
        term = dot.to(F32) * self.scale
        if self.bias is None:
            return term
        if not self.bias_pairs:
            return isa.fma(self.bias, e.load(sums_at, F32), term)
        total = isa.sum_of_dot2(
            (self.bias_pair(pair), e.load(sums_at + 4 * pair, I32).splat(isa.lanes)) for pair in range(self.bias_pairs)
        )
        return isa.fma(self.bias, total.to(F32), term)


@dataclass(frozen=True)
class InnerLoop:
    e: Emitter
    isa: Isa
    encoding: Encoding
    tokens: int
    place: Place
    activations_at: Value
    activation_stride: int
    sums: dict[Cell, Variable]
    prefetchers: Sequence[Prefetcher]

    def add_floats(self, weights: Floating) -> None:
        isa = self.isa
        for column in range(FLOAT_COLUMNS):
            self._prefetch(column, FLOAT_COLUMNS)
            decoded = [weights.weight(block) for block in panels(self.e, isa, self.place.moved(column))]
            for token, activation in self._broadcasts(4 * column):
                for panel, weight in enumerate(decoded):
                    total = self.sums[token, panel]
                    total.set(isa.in_order(isa.fma(weight, activation, total.get())))

    def add_quantised(self, weights: Quantised, *, is_unpacked: bool) -> None:
        """The instruction set supplies exact integer dots. What follows them rounds, and is the same on every CPU."""
        e, isa, unpacked = self.e, self.isa, Unpacked(weights)
        headers = blocks = panels(e, isa, self.place)
        if weights.factor and not is_unpacked:  # the laps index the factors, so those must lie in memory
            headers = panels(e, isa, unpacked.on_stack(e, isa, 1, with_codes=False))
            for block, header in zip(blocks, headers, strict=True):
                unpacked.write_header(block, header)
        reader = unpacked if is_unpacked or weights.factor else weights
        for part in range(weights.scales):
            operands = self._operands(weights, unpacked if is_unpacked else weights, blocks, headers, part)
            dots = isa.block_dots(e, operands)
            scalings = [Scaling.of(weights, reader, header, part) for header in headers]
            for token, token_scale in self._broadcasts(self.encoding.scale_at):
                for panel, scaling in enumerate(scalings):
                    if self.encoding.starts_as_float:  # rounds once, as the plain product does
                        term = isa.fma(dots[token, panel].view(F32), scaling.scale, scaling.scale * -ROUNDER)
                    else:
                        term = scaling.term(e, isa, dots[token, panel], self._address(token, self.encoding.extras_at))
                    total = self.sums[token, panel]
                    total.set(isa.in_order(isa.fma(term, token_scale, total.get())))

    def _operands(
        self, weights: Quantised, reader: Quantised | Unpacked, blocks: list[Block], headers: list[Block], part: int
    ) -> BlockOperands:
        """They are the groups under one of the block's scales."""
        size, groups, quads = weights.group_values, weights.lap_groups, weights.group_values // 4
        count = len(groups) // weights.scales

        def group(lap: Value, index: int) -> GroupOperands:
            index += part * count
            first, number = weights.first_group(lap), groups[index]

            def codes(quad: int) -> list[Value]:
                self._prefetch(index * quads + quad, len(groups) * quads)
                return [reader.codes(block, lap, index * quads + quad) for block in blocks]

            return GroupOperands(
                codes,
                activations_at=lambda quad: self._addresses(first * size + (number * size + 4 * quad)),
                first_partial_at=lambda: self._addresses(first * 4 + (self.encoding.extras_at + 4 * number)),
                factors=lambda: [Unpacked(weights).factor(header, lap, number) for header in headers if weights.factor],
            )

        signed, offset, largest = weights.signed, self.encoding.offset, weights.largest_weight
        is_unpacked = isinstance(reader, Unpacked)
        return BlockOperands(self.tokens, weights.laps, count, quads, signed, offset, largest, is_unpacked, group)

    def _prefetch(self, part: int, parts: int) -> None:
        for prefetcher in self.prefetchers:
            prefetcher.fetch_part(part, parts)

    def _address(self, token: int, at: Value | int) -> Value:
        return self.activations_at + at + token * self.activation_stride

    def _addresses(self, at: Value | int) -> Iterator[Value]:
        return (self._address(token, at) for token in range(self.tokens))

    def _broadcasts(self, at: int) -> Iterator[tuple[int, Value]]:
        return enumerate(self.e.load(address, F32).splat(self.isa.lanes) for address in self._addresses(at))
