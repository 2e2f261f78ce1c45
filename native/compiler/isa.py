"""What an instruction set supplies to the kernels, written here in plain LLVM IR for any CPU."""

import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from llvmlite import ir

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.value import F16, F32, I8, I16, I32, Operand, Type, Value, mangled, vector

LARGEST_ACTIVATION = 127
LARGEST_HALF = 65504.0
Cell = tuple[int, int]  # a token, then a panel


class GroupOperands(NamedTuple):
    """Reads the weights that share one integer factor. Each call emits its loads, so the caller sets their order."""

    codes: Callable[[int], list[Value]]  # of a quad, for each panel
    activations_at: Callable[[int], Iterator[Value]]  # of a quad, for each token; the group's next quad follows it
    first_partial_at: Callable[[], Iterator[Value]]  # for each token, if the block has an offset
    factors: Callable[[], list[Value]]  # for each panel, from `Isa.as_factor`; empty if the format has none


class BlockOperands(NamedTuple):
    """Describes one block of a tile's weights, and the same columns of a few tokens."""

    tokens: int
    laps: int
    lap_groups: int
    group_quads: int
    signed: bool
    offset: int  # to take off every code
    largest_weight: int
    is_unpacked: bool  # so that `Isa.arrange` has had its codes
    group: Callable[[Value, int], GroupOperands]  # of a lap, and an index in it


def low_bytes(words: Value) -> Value:
    return (words << 8).shift_signed(8)


class Isa:
    """A subclass states how a CPU differs. This one sums byte products in 16-bit halves of a lane, then widens them."""

    name = "portable"
    features: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()  # features to use if the CPU has them
    tuning: tuple[str, ...] = ()
    lanes = 4
    panels = 2  # vectors of output rows in a matmul's tile
    tile_tokens = 2  # in one round
    spare_tokens = 0  # that a round can take beyond those, a little less efficiently
    float_tile_tokens = 4
    attention_rows, attention_vectors = 3, 4
    register_class = {"x86_64": "v", "aarch64": "w"}.get(platform.machine())
    unpacks_small_blocks = False  # as well as K-quants, for a large batch
    unpacks_whole_bytes = False  # too, only to `arrange` them
    rounds_to_unpack, rounds_to_unpack_nibbles = 4, 4  # from which that pays
    most_prefetch_bytes = 2048
    starts_as_float = False  # whether `first_partial` passes unchanged into a dot, and so can carry `ROUNDER_BITS`
    signed_offset = 0  # what signed weights must be raised by to suit `dot4`

    @property
    def floats(self) -> Type:
        return vector(F32, self.lanes)

    @property
    def integers(self) -> Type:
        return vector(I32, self.lanes)

    @property
    def tile_rows(self) -> int:
        return self.lanes * self.panels

    def is_permitted(self) -> bool:
        """Asks the operating system, on a CPU that has the features."""
        return True

    def in_order(self, value: Value) -> Value:
        """Costs no instruction, but makes the compiler compute this here. Left alone, it loads first and spills."""
        if not self.register_class:
            return value
        signature = ir.FunctionType(value.kind, [value.kind])
        return Value(value.builder, value.builder.asm(signature, "", f"={self.register_class},0", [value.raw], True))

    def fma(self, x: Value, y: Operand, total: Operand) -> Value:
        return x * y + total

    def from_half(self, halves: Value) -> Value:
        # By hand, because LLVM would call a library once a lane. Nothing has a denormal operand, which is slow.
        bits = halves.to(I32, signed=False)
        magnitude = bits & 0x7FFF
        normal = (magnitude << 13) + magnitude.like(112 << 23).where(magnitude < 0x7C00, 224 << 23)
        small = (magnitude.to(F32) * 2.0**-24).view(I32)
        return (small.where(magnitude < 0x400, normal) | (bits & 0x8000) << 16).view(F32)

    def to_half(self, floats: Value) -> Value:
        """The values must be NaN, or within the range of half precision."""
        bits = floats.view(I32)
        magnitude = bits & 0x7FFFFFFF
        normal = (magnitude + (0xFFF - (112 << 23)) + ((magnitude >> 13) & 1)) >> 13
        small = (magnitude.view(F32) + 0.5).view(I32) - 0x3F000000
        finite = small.where(magnitude < 113 << 23, normal)
        return (finite.where(magnitude < 0x7F800000, 0x7E00) | (bits >> 16) & 0x8000).to(I16)

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        indices = nibbles.view(I8)
        found = indices.like(table[0])
        for index, entry in enumerate(table[1:], 1):
            found = found.like(entry).where(indices.equals(index), found)
        return found.view(I32)

    def arrange(self, first: Value, second: Value, offset: int) -> tuple[Value, Value]:
        """Returns what an unpacked tile stores for two neighbouring quads of a panel's codes."""
        return first, second

    def block_dots(self, e: Emitter, block: BlockOperands) -> dict[Cell, Value]:
        """Sums factor * (code - offset) * activation over a block, in 32 bits, for each token and row.

        The sums are exact, so a matrix unit may override this and add in any order without changing a logit.
        """
        if block.laps == 1:
            return self._add_lap(e, block, e.constant(0), {})
        dots = {cell: e.variable(e.constant(0, self.integers)) for cell in self.cells(block.tokens)}
        with e.loop(0, block.laps) as lap:
            for cell, dot in self._add_lap(e, block, lap, {cell: dot.get() for cell, dot in dots.items()}).items():
                dots[cell].set(dot)
        return {cell: dot.get() for cell, dot in dots.items()}

    def cells(self, tokens: int) -> Iterator[Cell]:
        return product(range(tokens), range(self.panels))

    def _add_lap(self, e: Emitter, block: BlockOperands, lap: Value, dots: dict[Cell, Value]) -> dict[Cell, Value]:
        quads = min(block.group_quads, self.quads_per_partial(block.largest_weight))
        assert quads == block.group_quads or not block.offset, "an offset's partial sum would overflow"
        for index, first in product(range(block.lap_groups), range(0, block.group_quads, quads)):
            group = block.group(lap, index)
            partials = self.partial_sums(e, block, group, range(block.group_quads)[first : first + quads])
            factors = group.factors()
            for cell, partial in partials.items():
                term = self.widen(partial, factors[cell[1]] if factors else None)
                dots[cell] = self.in_order(dots[cell] + term if cell in dots else term)
        return dots

    def first_partials(self, e: Emitter, block: BlockOperands, group: GroupOperands) -> dict[Cell, Value]:
        if not block.offset:
            return dict.fromkeys(self.cells(block.tokens), e.constant(0, self.integers))
        starts = [e.load(at, I32).splat(self.lanes) for at in group.first_partial_at()]
        return {(token, panel): starts[token] for token, panel in self.cells(block.tokens)}

    def partial_sums(self, e: Emitter, block: BlockOperands, group: GroupOperands, quads: range) -> dict[Cell, Value]:
        partials = self.first_partials(e, block, group)
        for quad in quads:
            codes = group.codes(quad)
            for token, at in enumerate(group.activations_at(quad)):
                four = e.load(at, I32).splat(self.lanes)
                for panel, code in enumerate(codes):
                    added = self.dot4(partials[token, panel], code, four, signed=block.signed)
                    partials[token, panel] = self.in_order(added)
        return partials

    def dot4(self, partial: Value, weights: Value, activations: Value, *, signed: bool) -> Value:
        """Adds each lane's four byte products to a partial sum, which only `widen` can read."""
        w, a = weights.view(I16), activations.view(I16)
        return (partial.view(I16) + low_bytes(w) * low_bytes(a) + w.shift_signed(8) * a.shift_signed(8)).view(I32)

    def quads_per_partial(self, largest_weight: int) -> int:
        return 32767 // (2 * LARGEST_ACTIVATION * largest_weight)

    def first_partial(self, activations: Value, offset: int) -> Value:
        """Returns the lane from which a partial sum starts if it is to take `offset` off every weight."""
        low, high = (
            activations.shuffle(i for i in range(activations.lanes) if i // 2 % 2 == half).reduce("add") * -offset
            for half in range(2)
        )
        return low & 0xFFFF | high << 16

    def widen(self, partial: Value, factor: Value | None) -> Value:
        total = (partial << 16).shift_signed(16) + partial.shift_signed(16)
        return total if factor is None else total * factor

    def as_factor(self, factors: Value) -> Value:
        """Puts small integers in the form that `widen` wants."""
        return factors

    def dot2(self, total: Value, x: Value, y: Value) -> Value:
        """Adds each lane's two 16-bit products."""
        low = (x << 16).shift_signed(16) * (y << 16).shift_signed(16)
        return total + low + x.shift_signed(16) * y.shift_signed(16)

    def dot2_with_pair(self, total: Value, x: Value, pair: Value) -> Value:
        """Is `dot2` with the same two numbers in every lane. A kernel multiplies one `x` by several pairs."""
        return self.dot2(total, x, pair.splat(self.lanes))

    def sum_of_dot2(self, operands: Iterable[tuple[Value, Value]]) -> Value:
        total = None
        for x, y in operands:
            total = self.dot2(x.like(0) if total is None else total, x, y)
        assert total is not None
        return total


class Modern(Isa):
    """Has fused multiply-add and half-precision conversions."""

    def fma(self, x: Value, y: Operand, total: Operand) -> Value:
        return x.call(f"llvm.fma.{mangled(x.kind)}", x.like(y), x.like(total))

    def from_half(self, halves: Value) -> Value:
        return halves.view(F16).to(F32)

    def to_half(self, floats: Value) -> Value:
        return floats.to(F16).view(I16)


class WidePartials(Isa):
    """Sums byte products straight into 32 bits."""

    def quads_per_partial(self, largest_weight: int) -> int:
        return 8

    def first_partial(self, activations: Value, offset: int) -> Value:
        return activations.reduce("add") * -offset

    def widen(self, partial: Value, factor: Value | None) -> Value:
        return partial if factor is None else partial * factor

    def as_factor(self, factors: Value) -> Value:
        return factors


def byte_table(table: Sequence[int], like: Value) -> Value:
    """Repeats the table in every 16 bytes."""
    entries = like.view(I8).like(0)
    return Value(like.builder, entries.kind(list(table) * (entries.lanes // 16)))
