"""Where a repacked matrix keeps each field of a block, and how a kernel reads it: many rows at once, one per lane.

A core reads four distant streams faster than one, since its prefetcher follows each. So a quantised block's words are
dealt in turn to four stripes. A node's portion of a matrix holds those one after another, then the rest of its blocks.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Final, NamedTuple

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import I8, I32, Value, integer, vector
from manyslot.native.kernels.portions import find_portion

STRIPES: Final = 4
WORD_BYTES: Final = 4
ALL_STRIPES_BYTES: Final = STRIPES * WORD_BYTES  # a word for each
EVERY_BYTE: Final = 0x01010101


class Field(NamedTuple):
    """A field is an array within a block. Repacking interleaves the rows of a tile element by element."""

    width: int  # of an element, in bytes
    length: int = 1
    prepare: Callable[[Isa, Value], Value] | None = None  # a lossless change to each element, made while repacking
    at: int = 0

    @property
    def end(self) -> int:
        return self.at + self.width * self.length


def fields(**in_order: Field) -> dict[str, Field]:
    """Lays the fields end to end."""
    starts = accumulate((field.end for field in in_order.values()), initial=0)
    return {name: field._replace(at=at) for (name, field), at in zip(in_order.items(), starts, strict=False)}


@dataclass(frozen=True)
class Striping:
    """`stripe_bytes` and `rest_bytes` are those of one block of a whole tile."""

    fields: Mapping[str, Field]
    tile_rows: int
    striped: range = range(0)  # of the block's bytes

    @property
    def block_bytes(self) -> int:
        return max(field.end for field in self.fields.values())

    @property
    def stripe_bytes(self) -> int:
        return len(self.striped) // STRIPES * self.tile_rows

    @property
    def rest_bytes(self) -> int:
        return (self.block_bytes - len(self.striped)) * self.tile_rows


@dataclass(frozen=True)
class Place:
    """Holds the addresses of one block of a tile."""

    striping: Striping
    stripe: Value  # the address in the first one
    stripe_distance: Value
    rest: Value

    def moved(self, blocks: Value | int, *, over: Value | int = 1) -> "Place":
        count, sizes = self.rest.like(blocks), self.striping
        stripe, rest = self.stripe + count * sizes.stripe_bytes // over, self.rest + count * sizes.rest_bytes // over
        return replace(self, stripe=stripe, rest=rest)

    def after(self, skipped_bytes: Value) -> "Place":
        """Moves within the block. In striped fields, `skipped_bytes` must be a multiple of ALL_STRIPES_BYTES."""
        rows = self.striping.tile_rows
        stripe, rest = self.stripe + skipped_bytes * (rows // STRIPES), self.rest + skipped_bytes * rows
        return replace(self, stripe=stripe, rest=rest)

    def field_address(self, at: int) -> Value:
        """Finds the element at byte `at` of a block, for the tile's first row. The other rows follow it."""
        striped, rows = self.striping.striped, self.striping.tile_rows
        if at not in striped:
            return self.rest + (at if at < striped.start else at - len(striped)) * rows
        word, stripe = divmod((at - striped.start) // WORD_BYTES, STRIPES)
        return self.stripe + self.stripe_distance * stripe + word * WORD_BYTES * rows


def tile_place(e: Emitter, striping: Striping, table: Value, tile: Value, blocks: Value) -> Place:
    """Finds a tile's first block, in a matrix whose rows have `blocks`."""
    portion = find_portion(e, table, tile)
    distance = (portion.end - portion.first) * blocks * striping.stripe_bytes
    first = Place(striping, portion.address, distance, portion.address + distance * STRIPES)
    return first.moved((tile - portion.first) * blocks)


@dataclass(frozen=True)
class Block:
    """Reads one panel of a repacked block. `block[name]` is one of its fields."""

    e: Emitter
    isa: Isa
    place: Place
    first_row: Value | int  # of the panel, within the tile

    def __getitem__(self, name: str) -> "FieldReader":
        return FieldReader(self, self.place, self.place.striping.fields[name])

    def once(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Shares a costly value among the quads that need it. LLVM would repeat its loads."""
        if key not in self._computed:
            self._computed[key] = compute()
        return self._computed[key]

    @cached_property
    def _computed(self) -> dict[Hashable, Value]:
        return {}


def panels(e: Emitter, isa: Isa, place: Place) -> list[Block]:
    return [Block(e, isa, place, row) for row in range(0, isa.tile_rows, isa.lanes)]


def byte_bits(word: Value, first: int, count: int, to: int = 0) -> Value:
    """Takes `count` bits from bit `first` in each byte of a word, and moves them to bit `to`."""
    if first + count == 8 and not to:
        return (word.view(I8) >> first).view(I32)  # one instruction with GFNI, and on Arm
    moved = word >> (first - to) if first >= to else word << (to - first)
    return moved & (((1 << count) - 1) << to) * EVERY_BYTE


class FieldReader(NamedTuple):
    block: Block
    place: Place
    field: Field

    def after(self, skipped_bytes: Value) -> "FieldReader":
        return self._replace(place=self.place.after(skipped_bytes))

    def address(self, element: int = 0) -> Value:
        assert element in range(self.field.length), "the field has no such element"
        width = self.field.width
        return self.place.field_address(self.field.at + element * width) + self.block.first_row * width

    def load(self, element: int = 0) -> Value:
        return self.block.e.load(self.address(element), vector(integer(self.field.width), self.block.isa.lanes))

    def half(self) -> Value:
        return self.block.isa.from_half(self.load())

    def bits(self, element: int, first: int, count: int, to: int = 0) -> Value:
        return byte_bits(self.load(element), first, count, to)

    def bit(self, element: int, first: Value, to: int) -> Value:
        """Works as `bits` does, for one bit whose place depends on the lap."""
        return (self.load(element) >> first.to(I32) << to) & (EVERY_BYTE << to)

    def nibbles(self, quad: int, run_quads: int) -> Value:
        """Low nibbles hold a run of quads, high nibbles the next run, and so on."""
        run, within = divmod(quad, run_quads)
        return self.bits(run // 2 * run_quads + within, 4 * (run % 2), 4)
