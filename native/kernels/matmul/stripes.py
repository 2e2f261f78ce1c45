"""Where a repacked matrix keeps each field of a block.

A core reads four distant streams faster than one, since its prefetcher follows each. So a quantised block's words are
dealt in turn to four stripes. A node's portion of a matrix holds those one after another, then the rest of its blocks.
"""

from dataclasses import dataclass, replace
from typing import Final

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.value import Value
from manyslot.native.kernels.portions import find_portion

STRIPES: Final = 4
WORD_BYTES: Final = 4
DEAL_BYTES: Final = STRIPES * WORD_BYTES


@dataclass(frozen=True)
class Striping:
    """Its sizes are of one block of a whole tile."""

    block_bytes: int
    tile_rows: int
    striped: range = range(0)  # of the block's bytes

    @property
    def stripe_bytes(self) -> int:
        return len(self.striped) // STRIPES * self.tile_rows

    @property
    def rest_bytes(self) -> int:
        return (self.block_bytes - len(self.striped)) * self.tile_rows


@dataclass(frozen=True)
class Place:
    """Of one block of a tile."""

    striping: Striping
    stripe: Value  # the address in the first one
    stripe_distance: Value
    rest: Value

    def moved(self, blocks: Value | int, *, over: Value | int = 1) -> "Place":
        count, sizes = self.rest.like(blocks), self.striping
        stripe, rest = self.stripe + count * sizes.stripe_bytes // over, self.rest + count * sizes.rest_bytes // over
        return replace(self, stripe=stripe, rest=rest)

    def after(self, skipped_bytes: Value) -> "Place":
        """Within the block. Striped fields can be skipped only in whole deals."""
        rows = self.striping.tile_rows
        stripe, rest = self.stripe + skipped_bytes * (rows // STRIPES), self.rest + skipped_bytes * rows
        return replace(self, stripe=stripe, rest=rest)

    def field_address(self, at: int) -> Value:
        """Of the field at byte `at` of a GGUF block, for the tile's first row. The other rows follow it."""
        striped, rows = self.striping.striped, self.striping.tile_rows
        if at not in striped:
            return self.rest + (at if at < striped.start else at - len(striped)) * rows
        deal, stripe = divmod((at - striped.start) // WORD_BYTES, STRIPES)
        return self.stripe + self.stripe_distance * stripe + deal * WORD_BYTES * rows


def tile_place(e: Emitter, striping: Striping, table: Value, tile: Value, blocks: Value) -> Place:
    """Of a tile's first block, in a matrix whose rows have `blocks`."""
    portion = find_portion(e, table, tile)
    distance = (portion.end - portion.first) * blocks * striping.stripe_bytes
    first = Place(striping, portion.address, distance, portion.address + distance * STRIPES)
    return first.moved((tile - portion.first) * blocks)
