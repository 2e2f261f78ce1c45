"""The matmul on AMX, for many tokens. Its integer dots are exact and its float steps are shared, so the bits agree.

AMX multiplies only bytes, so `factor * (code - offset)` is split into two planes of bytes, each summed over the block.
A step multiplies two halves of a round's tokens by two matrices: a panel's two planes, or else the tile's two panels.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from manyslot.native.compiler.amx import REGISTER_ROW_BYTES, REGISTER_ROWS, Amx
from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.library import Kernel, Library
from manyslot.native.compiler.value import F32, I8, I16, Value, vector
from manyslot.native.kernels.matmul.description import Format, Quantised
from manyslot.native.kernels.matmul.encode import Encoding
from manyslot.native.kernels.matmul.inner_loop import Prefetcher, Scaling
from manyslot.native.kernels.matmul.matmul import Matmul, MatmulArguments
from manyslot.native.kernels.matmul.stripes import STRIPES, Place, panels, tile_place
from manyslot.native.kernels.matmul.unpacked import Unpacked
from manyslot.native.kernels.portions import find_portion
from manyslot.native.settings import LARGEST_PASS_TOKENS

STRIP_VALUES = 256  # the columns that are unpacked at a time, so that they stay in the first-level cache
PLANE_BYTES = STRIP_VALUES // 4 * REGISTER_ROW_BYTES
TOKEN_BYTES = 2 * REGISTER_ROW_BYTES  # of a step's dots, and of a tile's sums
DOTS, ACTIVATIONS, WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)  # registers: by half of the tokens, and by matrix


def matmul_for(library: Library, weights: Format, activation_stride: int) -> Kernel:
    """Takes AMX from the count of tokens at which it was timed to pay, if there is one."""
    if isinstance(weights, Quantised) and weights.scales == 1:
        fewest_tokens = library.matrix_unit_tokens.get(planes_of(weights))
        if fewest_tokens:
            return MatmulOnAmx(weights, activation_stride, fewest_tokens)
    return Matmul(weights, activation_stride)


def planes_of(weights: Format) -> str:
    return "two planes" if isinstance(weights, Quantised) and weights.factor else "one plane"


@dataclass(frozen=True)
class MatmulOnAmx:
    weights: Quantised
    activation_stride: int
    fewest_tokens: int

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        assert isinstance(isa, Amx)
        tokens = e.load(e.fields(arguments, MatmulArguments).token_count_at)
        if self.fewest_tokens > 1:
            with e.when(tokens < self.fewest_tokens):
                Matmul(self.weights, self.activation_stride).emit(e, isa, arguments, tile)
        with e.when(tokens >= self.fewest_tokens):
            e.subroutine("on_amx", lambda e, *call: Tile(e, isa, self, *call).multiply(), arguments, tile)


class Unscaled(NamedTuple):
    """Describes the dots of the step before. The vector units scale them while AMX works on the next."""

    tokens: Value
    dots: Value  # the first token's, as are the next two
    activations: Value
    sums: Value
    header: Value


class Tile:
    def __init__(self, e: Emitter, isa: Amx, kernel: MatmulOnAmx, arguments: Value, tile: Value) -> None:
        self.e, self.isa, self.unit, self.tile = e, isa, isa.matrix_unit(e), tile
        self.weights, self.stride = kernel.weights, kernel.activation_stride
        self.a: MatmulArguments[Value] = e.fields(arguments, MatmulArguments)
        self.encoding, self.unpacked = Encoding.for_weights(self.weights, isa), Unpacked(self.weights)
        self.strip_blocks = STRIP_VALUES // self.weights.block_values
        self.chunk_values = min(self.weights.block_values, REGISTER_ROW_BYTES)  # that one instruction sums
        # Two strips' headers, since the last dots of one are scaled after the next is unpacked.
        self.headers = self.unpacked.on_stack(e, isa, 2 * self.strip_blocks, with_codes=False)
        self.planes, self.dots = e.stack(4 * PLANE_BYTES), e.stack(2 * REGISTER_ROWS * TOKEN_BYTES)
        self.sums = e.stack(LARGEST_PASS_TOKENS * TOKEN_BYTES)
        nothing = Unscaled(e.constant(0), self.dots, self.a.activations, self.sums, self.headers.rest)
        self.unscaled = [e.variable(initial) for initial in nothing]
        self.tokens = e.load(self.a.token_count_at)
        self.rounds = (self.tokens + (2 * REGISTER_ROWS - 1)) // (2 * REGISTER_ROWS)
        self.half = (self.tokens - 1) // (self.rounds * 2) + 1

    def multiply(self) -> None:
        e, blocks = self.e, self.a.columns // self.weights.block_values
        first_block = tile_place(e, self.weights.striping(self.isa), self.a.portions, self.tile, blocks)
        self.unit.configure(
            [(self.half, REGISTER_ROW_BYTES)] * 4
            + [(self.half, self.chunk_values)] * 2
            + [(e.constant(self.chunk_values // 4), REGISTER_ROW_BYTES)] * 2
        )
        with e.loop(0, self.tokens) as token:
            e.store(self.sums + token * TOKEN_BYTES, e.constant(0, vector(F32, self.isa.tile_rows)))
            for at in range(0, TOKEN_BYTES, CACHE_LINE_BYTES):
                e.prefetch(self._target(token) + at, to_write=True)  # another core may hold the line
        with e.loop(0, blocks, self.strip_blocks) as start:
            count = (blocks - start).at_most(self.strip_blocks)
            headers = self.headers.moved(start % (2 * self.strip_blocks))
            with e.loop(0, count) as block:
                self._unpack(first_block.moved(start + block), headers.moved(block), self._codes_at(block))
            prefetchers = self._prefetchers(first_block.moved(start + count))
            with e.loop(0, self.tokens, self.half * 2) as first:
                if self.weights.factor:
                    with e.loop(0, self.isa.panels) as panel:
                        planes, lanes_at = self.planes + panel * (2 * PLANE_BYTES), panel * REGISTER_ROW_BYTES
                        self._step(first, start, planes, headers.rest + lanes_at, self.sums + lanes_at, prefetchers)
                else:
                    with e.loop(0, count) as block:
                        header = headers.moved(block).rest
                        self._step(first, start + block, self._codes_at(block), header, self.sums, prefetchers)
        self.unit.release()
        self._scale_part(0, 1)
        self._write_outputs()

    def _codes_at(self, block: Value) -> Value:
        return self.planes + block * (PLANE_BYTES // self.strip_blocks)

    def _unpack(self, packed: Place, header: Place, codes_at: Value) -> None:
        e, weights = self.e, self.weights
        sources, headers, quads = panels(e, self.isa, packed), panels(e, self.isa, header), weights.group_values // 4
        for source, target in zip(sources, headers, strict=True):
            self.unpacked.write_header(source, target)
        with e.loop(0, weights.laps) as lap:
            for panel, (index, group) in product(range(self.isa.panels), enumerate(weights.lap_groups)):
                group_at = codes_at + (weights.first_group(lap) + group) * (quads * REGISTER_ROW_BYTES)
                factor = self.unpacked.factor(headers[panel], lap, group) if weights.factor else None
                for quad in range(quads):
                    planes = self._planes(weights.codes(sources[panel], lap, index * quads + quad), factor)
                    for number, plane in enumerate(planes, panel * len(planes)):
                        e.store(group_at + (number * PLANE_BYTES + quad * REGISTER_ROW_BYTES), plane)

    def _planes(self, codes: Value, factor: Value | None) -> list[Value]:
        """A weight is the first, plus the second shifted left by `_low_bits`."""
        offset, pairs = self.weights.offset_on(self.isa), codes.view(I16)
        if factor is None:
            return [codes.view(I8) - offset]
        factors = (factor & 0xFFFF | factor << 16).view(I16)
        if self.weights.bias:  # Codes and factors are unsigned, and a code times a part of the factor fits its byte.
            return [pairs * (factors & (1 << self._low_bits) - 1), pairs * (factors >> self._low_bits)]
        even, odd = ((code - offset) * factors for code in (pairs & 0xFF, pairs >> 8))
        return [even & 0xFF | odd << 8, even >> 8 | odd & 0xFF00]

    @property
    def _low_bits(self) -> int:
        return 8 - self.weights.code_bits if self.weights.bias else 8

    def _prefetchers(self, ahead: Place) -> list[Prefetcher]:
        """Each step fetches its part of the next strip."""
        e, sizes, block_steps = self.e, ahead.striping, self.isa.panels if self.weights.factor else 1
        pace = (self.rounds + (CACHE_LINE_BYTES - 1)) // self.rounds
        stripes = [ahead.stripe_distance * index for index in range(STRIPES)]
        return [
            Prefetcher(e, ahead.stripe, stripes, sizes.stripe_bytes // block_steps, pace, 1),
            Prefetcher(e, ahead.rest, [0], sizes.rest_bytes // block_steps, pace, 1),
        ]

    def _step(
        self, first: Value, block: Value, matrices: Value, header: Value, sums: Value, prefetchers: list[Prefetcher]
    ) -> None:
        unit, weights, chunks = self.unit, self.weights, self.weights.block_values // self.chunk_values
        # A half that would run past the last token moves back, and repeats some.
        starts = [(first + self.half * half).at_most(self.tokens - self.half) for half in range(2)]
        activations = self.a.activations + block * self.encoding.block_bytes
        signed = (False, not weights.bias) if weights.factor else (True, True)
        for half, matrix in product(range(2), range(2)):
            unit.zero(DOTS[half][matrix])
        for chunk in range(chunks):
            column = chunk * self.chunk_values
            for half, matrix in product(range(2), range(2)):
                if matrix == 0:
                    unit.load(ACTIVATIONS[half], activations + starts[half] * self.stride + column, self.stride)
                if half == 0:
                    at = matrix * PLANE_BYTES + column // 4 * REGISTER_ROW_BYTES
                    unit.load(WEIGHTS[matrix], matrices + at, REGISTER_ROW_BYTES)
                unit.add_products(DOTS[half][matrix], ACTIVATIONS[half], WEIGHTS[matrix], signed=signed[matrix])
            for prefetcher in prefetchers:
                prefetcher.fetch_part(chunk, chunks)
            self._scale_part(chunk, chunks)
        for half, matrix in product(range(2), range(2)):
            dots = self.dots + (starts[half] - starts[0]) * TOKEN_BYTES + matrix * REGISTER_ROW_BYTES
            unit.store(DOTS[half][matrix], dots, TOKEN_BYTES)
        stored = Unscaled(
            tokens=(self.tokens - first).at_most(self.half * 2),
            dots=self.dots + (first - starts[0]) * TOKEN_BYTES,
            activations=activations + first * self.stride,
            sums=sums + first * TOKEN_BYTES,
            header=header,
        )
        for variable, value in zip(self.unscaled, stored, strict=True):
            variable.set(value)

    def _scale_part(self, part: int, parts: int) -> None:
        e, isa, weights = self.e, self.isa, self.weights
        u = Unscaled(*(variable.get() for variable in self.unscaled))
        header = Place(self.headers.striping, u.header, u.header, u.header)
        scalings = [
            Scaling.of(weights, self.unpacked, block, 0).in_registers()
            for block in panels(e, isa, header)[: 1 if weights.factor else 2]
        ]
        with e.loop(u.tokens * part // parts, u.tokens * (part + 1) // parts) as token:
            dots = [e.load(u.dots + token * TOKEN_BYTES + at, isa.integers) for at in (0, REGISTER_ROW_BYTES)]
            if weights.factor:
                dots = [dots[0] + (dots[1] << self._low_bits)]
            activations = u.activations + token * self.stride
            token_scale = e.load(activations + self.encoding.scale_at, F32).splat(isa.lanes)
            for panel, (dot, scaling) in enumerate(zip(dots, scalings, strict=True)):
                at = u.sums + token * TOKEN_BYTES + panel * REGISTER_ROW_BYTES
                term = scaling.term(e, isa, dot, activations + self.encoding.extras_at)
                e.store(at, isa.fma(term, token_scale, e.load(at, isa.floats)))

    def _target(self, token: Value) -> Value:
        return self.a.target + token * self.a.target_stride + self.tile * TOKEN_BYTES

    def _write_outputs(self) -> None:
        e, kind = self.e, vector(F32, self.isa.tile_rows)
        scales = find_portion(e, self.a.portions, self.tile).detail
        with e.loop(0, self.tokens) as token:
            total = e.variable(e.load(self.sums + token * TOKEN_BYTES, kind))
            with e.when(scales > 0):
                total.set(total.get() * e.load(scales + self.tile * 4, F32))
            with e.when(self.a.adds_to_target > 0):
                total.set(total.get() + e.load(self._target(token), kind))
            e.store(self._target(token), total.get())
