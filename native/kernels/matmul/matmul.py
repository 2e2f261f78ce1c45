"""The matrix product. A tile is a few vectors of output rows, over all tokens, in rounds of a few tokens each.

Every output adds its blocks in one order with one formula, however many tokens share the pass over the weights.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import Value
from manyslot.native.kernels.encode import Encoding
from manyslot.native.kernels.matmul.formats import Floating, Format, Quantised, panels
from manyslot.native.kernels.matmul.inner_loop import FLOAT_STEP_VALUES, Prefetcher, Step
from manyslot.native.kernels.matmul.stripes import STRIPES, Place, Striping, tile_place
from manyslot.native.kernels.matmul.unpacked import Unpacked, on_stack

T = TypeVar("T")
PREFETCH_BYTES = 2048  # over all stripes
FEWEST_ROUNDS_TO_UNPACK = 4
MOST_COLUMNS_TO_UNPACK = 16384  # more would leave the second-level cache


class MatmulArguments(NamedTuple, Generic[T]):
    portions: T
    columns: T
    activations: T
    token_count_at: T
    target: T
    target_stride: T
    adds_to_target: T


@dataclass(frozen=True)
class Matmul:
    weights: Format
    activation_stride: int  # a constant, so that one register addresses every token

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: MatmulArguments[Value] = e.fields(arguments, MatmulArguments)
        weights, tokens = self.weights, e.load(a.token_count_at)
        blocks = a.columns // weights.block_values
        is_quantised = isinstance(weights, Quantised)
        most, spare = (isa.tile_tokens, isa.spare_tokens) if is_quantised else (isa.float_tile_tokens, 0)
        packed, rounds = tile_place(e, weights.striping(isa), a.portions, tile, blocks), rounds_for(tokens, most, spare)
        # Only the first round waits for memory. Each fetches a share of the next tile, so that memory never rests.
        ahead = packed.moved(blocks.where(rounds > 1, -(-PREFETCH_BYTES // (weights.block_bytes * isa.tile_rows))))
        pace = (rounds + (CACHE_LINE_BYTES - 1)) // rounds.at_least(1)

        def run_rounds(place: Place, sizes: range, *, is_unpacked: bool) -> None:
            first = e.variable(0)
            with e.loop(0, rounds) as turn:
                count = (tokens - first.get()) // (rounds - turn)
                activations = a.activations + first.get() * self.activation_stride
                target = a.target + first.get() * a.target_stride + tile * (4 * isa.tile_rows)
                share = ahead.moved(blocks * turn, over=rounds)
                addresses = place.stripe, place.rest, share.stripe, share.rest, packed.stripe_distance
                call = (arguments, activations, target, *addresses, pace)
                for size in e.each_case(count, sizes):
                    name = f"{'unpacked' if is_unpacked else 'packed'}{size}"
                    e.subroutine(name, partial(self._emit_round, isa, size, place.striping, is_unpacked), *call)
                first.set(first.get() + count)

        if not (isinstance(weights, Quantised) and gains_by_unpacking(weights, isa)):
            run_rounds(packed, range(1, most + spare + 1), is_unpacked=False)
            return
        unpacks = (rounds >= FEWEST_ROUNDS_TO_UNPACK) & (a.columns < MOST_COLUMNS_TO_UNPACK + 1)
        with e.when(unpacks.equals(0)):
            run_rounds(packed, range(1, most + spare + 1), is_unpacked=False)
        with e.when(unpacks):
            fewest = (most * (FEWEST_ROUNDS_TO_UNPACK - 1) + 1) // FEWEST_ROUNDS_TO_UNPACK
            run_rounds(unpack(e, isa, Unpacked(weights), packed, blocks), range(fewest, most + 1), is_unpacked=True)

    def _emit_round(
        self, isa: Isa, tokens: int, striping: Striping, is_unpacked: bool, e: Emitter, *parameters: Value
    ) -> None:
        arguments, activations, target, stripe, rest, stripe_ahead, rest_ahead, distance, pace = parameters
        a: MatmulArguments[Value] = e.fields(arguments, MatmulArguments)
        weights, encoding = self.weights, Encoding.for_weights(self.weights, isa)
        blocks_a_step, laps = (1, weights.laps) if isinstance(weights, Quantised) else (FLOAT_STEP_VALUES, 1)
        packed, fewest_rounds = weights.striping(isa), FEWEST_ROUNDS_TO_UNPACK if is_unpacked else 1
        stripes = [distance * index for index in range(STRIPES)]
        prefetchers = (
            Prefetcher(e, stripe_ahead, stripes, packed.stripe_bytes * blocks_a_step // laps, pace, fewest_rounds),
            Prefetcher(e, rest_ahead, [0], packed.rest_bytes * blocks_a_step // laps, pace, fewest_rounds),
        )
        sums = {cell: e.variable(e.constant(0, isa.floats)) for cell in product(range(tokens), range(isa.panels))}
        places = {(token, panel): target + a.target_stride * token + 4 * isa.lanes * panel for token, panel in sums}
        for place in list(places.values())[:: CACHE_LINE_BYTES // (4 * isa.lanes)]:
            e.prefetch(place, to_write=True)  # another core may hold the line
        activations_at, stripe_at = e.variable(activations), e.variable(stripe)
        rest_end = rest + a.columns // weights.block_values * striping.rest_bytes
        with e.loop(rest, rest_end, blocks_a_step * striping.rest_bytes) as rest_at:
            block = Place(striping, stripe_at.get(), distance, rest_at)
            step = Step(e, isa, encoding, block, activations_at.get(), self.activation_stride, sums, prefetchers)
            match weights:
                case Floating():
                    step.add_floats(weights)
                case Quantised(factor=None):
                    step.add_block_of_32(weights, is_unpacked=is_unpacked)
                case Quantised():
                    step.add_block_of_256(weights, is_unpacked=is_unpacked)
            activations_at.set(activations_at.get() + blocks_a_step * encoding.block_bytes)
            stripe_at.set(stripe_at.get() + blocks_a_step * striping.stripe_bytes)
        with e.when(a.adds_to_target > 0):
            for cell, total in sums.items():
                total.set(total.get() + e.load(places[cell], isa.floats))
        for cell, total in sums.items():
            e.store(places[cell], total.get())


def rounds_for(tokens: Value, most: int, spare: int) -> Value:
    """Where rounds are few, one more would slow every user, so the last takes the spare tokens instead."""
    usual, fewer = (tokens + (most - 1)) // most, (tokens + (most - 1 - spare)) // most
    return fewer.where((fewer > 0) & (fewer < FEWEST_ROUNDS_TO_UNPACK), usual)


def gains_by_unpacking(weights: Quantised, isa: Isa) -> bool:
    has_whole_bytes = weights.block_bytes > weights.block_values
    return weights.factor is not None or (isa.unpacks_small_blocks and not has_whole_bytes)


def unpack(e: Emitter, isa: Isa, unpacked: Unpacked, packed: Place, blocks: Value) -> Place:
    """Unpacks a tile onto the stack."""
    weights = unpacked.weights
    tile = on_stack(e, isa, unpacked.block_bytes, MOST_COLUMNS_TO_UNPACK // weights.block_values)
    with e.loop(0, blocks) as index:
        pairs = list(zip(panels(e, isa, packed.moved(index)), panels(e, isa, tile.moved(index)), strict=True))
        for source, target in pairs:
            unpacked.write_header(source, target)
        with e.loop(0, weights.laps) as lap:
            for quad, (source, target) in product(range(weights.block_values // weights.laps // 4), pairs):
                unpacked.write_codes(source, target, lap, quad)
    return tile
