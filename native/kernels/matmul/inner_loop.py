"""The body of a product's inner loop: one block of a tile's weights, times the same block of a few tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter, Variable
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, I32, Type, Value
from manyslot.native.kernels.encode import Encoding
from manyslot.native.kernels.matmul.formats import Block, Floating, Quantised, panels
from manyslot.native.kernels.matmul.stripes import Place
from manyslot.native.kernels.matmul.unpacked import BIAS_PAIRS, Unpacked, on_stack

Cell = tuple[int, int]  # a token, then a panel
Codes = Callable[[int, int], Value]  # of a panel and a quad
FLOAT_STEP_VALUES = 4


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


@dataclass(frozen=True)
class Step:
    e: Emitter
    isa: Isa
    encoding: Encoding
    place: Place
    activations_at: Value
    activation_stride: int
    sums: dict[Cell, Variable]
    prefetchers: Sequence[Prefetcher]

    def add_floats(self, weights: Floating) -> None:
        isa = self.isa
        for column in range(FLOAT_STEP_VALUES):
            self._prefetch(column, FLOAT_STEP_VALUES)
            decoded = [weights.weight(block) for block in panels(self.e, isa, self.place.moved(column))]
            for token, activation in self._broadcasts(4 * column, F32):
                for panel, weight in enumerate(decoded):
                    total = self.sums[token, panel]
                    total.set(isa.in_order(isa.fma(weight, activation, total.get())))

    def add_block_of_32(self, weights: Quantised, *, is_unpacked: bool) -> None:
        blocks, lap = panels(self.e, self.isa, self.place), self.e.constant(0)
        source = Unpacked(weights) if is_unpacked else weights
        dots = self._add_lap(weights, lap, lambda panel, quad: source.codes(blocks[panel], lap, quad), {}, None)
        self._add_scaled(
            dots,
            [source.scale(block) for block in blocks],
            [source.bias(block) for block in blocks] if weights.bias and source.bias else [],
            lambda token, _: self._broadcast(token, self.encoding.extras_at, F32),
        )

    def add_block_of_256(self, weights: Quantised, *, is_unpacked: bool) -> None:
        e, isa, unpacked = self.e, self.isa, Unpacked(weights)
        headers = blocks = panels(e, isa, self.place)
        if not is_unpacked:
            headers = panels(e, isa, on_stack(e, isa, unpacked.header_bytes, 1))
            for block, header in zip(blocks, headers, strict=True):
                unpacked.write_header(block, header)
        codes = unpacked.codes if is_unpacked else weights.codes
        dots = {cell: e.variable(e.constant(0, isa.integers)) for cell in self.sums}
        with e.loop(0, weights.laps) as lap:
            before = {cell: dot.get() for cell, dot in dots.items()}
            after = self._add_lap(weights, lap, lambda panel, quad: codes(blocks[panel], lap, quad), before, headers)
            for cell, dot in after.items():
                dots[cell].set(dot)

        def biased_sum(token: int, panel: int) -> Value:
            total = e.constant(0, isa.integers)
            for pair in range(BIAS_PAIRS):
                sums = self._broadcast(token, self.encoding.extras_at + 4 * pair)
                total = isa.dot2(total, unpacked.bias_pair(headers[panel], pair), sums)
            return total.to(F32)

        biases = [unpacked.bias(header) for header in headers] if weights.bias else []
        self._add_scaled({c: dot.get() for c, dot in dots.items()}, [*map(unpacked.scale, headers)], biases, biased_sum)

    def _add_scaled(
        self, dots: dict[Cell, Value], scales: list[Value], biases: list[Value], sum_of: Callable[[int, int], Value]
    ) -> None:
        """The only arithmetic here that rounds."""
        isa = self.isa
        for token, token_scale in self._broadcasts(self.encoding.scale_at, F32):
            for panel, scale in enumerate(scales):
                term = dots[token, panel].to(F32) * scale
                if biases:
                    term = isa.fma(biases[panel], sum_of(token, panel), term)
                total = self.sums[token, panel]
                total.set(isa.in_order(isa.fma(term, token_scale, total.get())))

    def _add_lap(
        self, weights: Quantised, lap: Value, codes: Codes, dots: dict[Cell, Value], headers: list[Block] | None
    ) -> dict[Cell, Value]:
        isa, group_quads = self.isa, weights.group_values // 4
        run_quads = min(group_quads, isa.steps_per_partial(weights.largest_weight))
        assert run_quads == group_quads or not self.encoding.offset, "an offset's partial sum would overflow"
        for first in range(0, len(weights.lap_groups) * group_quads, run_quads):
            group = weights.lap_groups[first // group_quads]
            partials = self._partial_sums(weights, lap, group, codes, range(first, first + run_quads))
            factors = [Unpacked(weights).factor(header, lap, group) for header in headers or ()]
            for cell, partial in partials.items():
                term = isa.widen(partial, factors[cell[1]] if factors else None)
                dots[cell] = isa.in_order(dots[cell] + term if cell in dots else term)
        return dots

    def _partial_sums(
        self, weights: Quantised, lap: Value, group: int, codes: Codes, quads: range
    ) -> dict[Cell, Value]:
        isa, first_group, size = self.isa, weights.first_group(lap), weights.group_values
        lap_quads = len(weights.lap_groups) * size // 4
        partials = dict.fromkeys(self.sums, self.e.constant(0, isa.integers))
        if self.encoding.offset:
            starts = dict(self._broadcasts(first_group * 4 + (self.encoding.extras_at + 4 * group)))
            partials = {(token, panel): starts[token] for token, panel in self.sums}
        for quad in quads:
            self._prefetch(quad, lap_quads)
            decoded = [codes(panel, quad) for panel in range(isa.panels)]
            for token, four in self._broadcasts(first_group * size + (group * size + 4 * quad % size)):
                for panel, code in enumerate(decoded):
                    added = isa.dot4(partials[token, panel], code, four, signed=weights.signed)
                    partials[token, panel] = isa.in_order(added)
        return partials

    def _prefetch(self, part: int, parts: int) -> None:
        for prefetcher in self.prefetchers:
            prefetcher.fetch_part(part, parts)

    def _broadcast(self, token: int, at: Value | int, element: Type = I32) -> Value:
        return self.e.load(self.activations_at + at + token * self.activation_stride, element).splat(self.isa.lanes)

    def _broadcasts(self, at: Value | int, element: Type = I32) -> Iterator[tuple[int, Value]]:
        for token in range(len(self.sums) // self.isa.panels):
            yield token, self._broadcast(token, at, element)
