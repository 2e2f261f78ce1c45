"""The matmul kernel. A tile is a few vectors of output rows, over all tokens, in rounds of a few tokens each.

Every output adds its blocks in one order with one formula, however many tokens share the pass over the weights.
"""

from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value
from manyslot.native.kernels.matmul.description import Floating, Format, Quantised
from manyslot.native.kernels.matmul.encode import Encoding
from manyslot.native.kernels.matmul.inner_loop import FLOAT_COLUMNS, InnerLoop, Prefetcher
from manyslot.native.kernels.matmul.stripes import STRIPES, Place, Striping, tile_place
from manyslot.native.kernels.matmul.unpacked import Unpacked
from manyslot.native.kernels.portions import find_portion

T = TypeVar("T")
PREFETCH_BYTES = 2048  # over all stripes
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
        packed, many = tile_place(e, weights.striping(isa), a.portions, tile, blocks), rounds_to_unpack(weights)
        rounds = rounds_for(tokens, most, spare, many)
        # Only the first round waits for memory. Each fetches a part of the next tile, so that memory never rests.
        ahead = packed.moved(blocks.where(rounds > 1, -(-PREFETCH_BYTES // (weights.block_bytes * isa.tile_rows))))
        scales = find_portion(e, a.portions, tile).detail
        scale_at = (scales + tile * 4).where(scales > 0, 0)
        pace = (rounds + (CACHE_LINE_BYTES - 1)) // rounds.at_least(1)

        def run_rounds(place: Place, sizes: range, *, is_unpacked: bool) -> None:
            first = e.variable(0)
            with e.loop(0, rounds) as turn:
                count = (tokens - first.get()) // (rounds - turn)
                activations = a.activations + first.get() * self.activation_stride
                target = a.target + first.get() * a.target_stride + tile * (4 * isa.tile_rows)
                part = ahead.moved(blocks * turn, over=rounds)
                addresses = place.stripe, place.rest, part.stripe, part.rest, packed.stripe_distance
                call = (arguments, activations, target, *addresses, pace, scale_at)
                for size in e.each_case(count, sizes):
                    name = f"{'unpacked' if is_unpacked else 'packed'}{size}"
                    e.subroutine(name, partial(self._emit_round, isa, size, place.striping, is_unpacked), *call)
                first.set(first.get() + count)

        if not (isinstance(weights, Quantised) and gains_by_unpacking(weights, isa)):
            run_rounds(packed, range(1, most + spare + 1), is_unpacked=False)
            return
        unpacks = (rounds >= many) & (a.columns < MOST_COLUMNS_TO_UNPACK + 1)
        with e.when(unpacks.equals(0)):
            run_rounds(packed, range(1, most + spare + 1), is_unpacked=False)
        with e.when(unpacks):
            fewest = (most * (many - 1) + 1) // many
            unpacked = Unpacked(weights)
            on_stack = unpacked.on_stack(e, isa, MOST_COLUMNS_TO_UNPACK // weights.block_values, with_codes=True)
            unpacked.write_tile(e, isa, packed, on_stack, blocks)
            run_rounds(on_stack, range(fewest, most + 1), is_unpacked=True)

    def _emit_round(
        self, isa: Isa, tokens: int, striping: Striping, is_unpacked: bool, e: Emitter, *parameters: Value
    ) -> None:
        arguments, activations, target, stripe, rest, stripe_ahead, rest_ahead, distance, pace, scale_at = parameters
        a: MatmulArguments[Value] = e.fields(arguments, MatmulArguments)
        weights, encoding = self.weights, Encoding.for_weights(self.weights, isa)
        body_blocks, laps = (1, weights.laps) if isinstance(weights, Quantised) else (FLOAT_COLUMNS, 1)
        packed, fewest_rounds = weights.striping(isa), rounds_to_unpack(weights) if is_unpacked else 1
        stripes = [distance * index for index in range(STRIPES)]
        prefetchers = (
            Prefetcher(e, stripe_ahead, stripes, packed.stripe_bytes * body_blocks // laps, pace, fewest_rounds),
            Prefetcher(e, rest_ahead, [0], packed.rest_bytes * body_blocks // laps, pace, fewest_rounds),
        )
        sums = {cell: e.variable(e.constant(0, isa.floats)) for cell in isa.cells(tokens)}
        places = {(token, panel): target + a.target_stride * token + 4 * isa.lanes * panel for token, panel in sums}
        for place in list(places.values())[:: CACHE_LINE_BYTES // (4 * isa.lanes)]:
            e.prefetch(place, to_write=True)  # another core may hold the line
        activations_at, stripe_at, stride = e.variable(activations), e.variable(stripe), self.activation_stride
        rest_end = rest + a.columns // weights.block_values * striping.rest_bytes
        with e.loop(rest, rest_end, body_blocks * striping.rest_bytes) as rest_at:
            block = Place(striping, stripe_at.get(), distance, rest_at)
            body = InnerLoop(e, isa, encoding, tokens, block, activations_at.get(), stride, sums, prefetchers)
            match weights:
                case Floating():
                    body.add_floats(weights)
                case Quantised():
                    body.add_quantised(weights, is_unpacked=is_unpacked)
            activations_at.set(activations_at.get() + body_blocks * encoding.block_bytes)
            stripe_at.set(stripe_at.get() + body_blocks * striping.stripe_bytes)
        with e.when(scale_at > 0):
            for total in sums.values():
                total.set(total.get() * e.load(scale_at, F32))
        with e.when(a.adds_to_target > 0):
            for cell, total in sums.items():
                total.set(total.get() + e.load(places[cell], isa.floats))
        for cell, total in sums.items():
            e.store(places[cell], total.get())


def rounds_for(tokens: Value, most: int, spare: int, many: int) -> Value:
    """Where rounds are few, one more would slow every user, so the last takes the spare tokens instead."""
    usual, fewer = (tokens + (most - 1)) // most, (tokens + (most - 1 - spare)) // most
    return fewer.where((fewer > 0) & (fewer < many), usual)


def rounds_to_unpack(weights: Format) -> int:
    return 2 if isinstance(weights, Quantised) and weights.slow_codes else 4


def gains_by_unpacking(weights: Quantised, isa: Isa) -> bool:
    has_whole_bytes = weights.block_bytes > weights.block_values
    return weights.factor is not None or (isa.unpacks_small_blocks and not has_whole_bytes)
