"""The matmul kernel. A tile is a few vectors of output rows, over all tokens, in rounds of a few tokens each.

Every output adds its blocks in one order with one formula, however many tokens share the pass over the weights.
"""

from contextlib import nullcontext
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
from manyslot.native.settings import LARGEST_PASS_TOKENS

T = TypeVar("T")
STRIP_COLUMNS = 2048
PREFETCH_BYTES = 2048  # over all stripes


class MatmulArguments(NamedTuple, Generic[T]):
    portions: T
    columns: T
    activations: T
    token_count_at: T
    target: T
    target_stride: T
    adds_to_target: T


class Round(NamedTuple):
    """Where one round over one strip reads and writes. Between strips the sums wait as floats, which is exact."""

    activations: Value
    target: Value
    earlier_sums: Value  # 0 in the first strip
    later_sums: Value  # 0 in the last
    blocks: Value
    stripe: Value
    rest: Value
    stripe_ahead: Value
    rest_ahead: Value
    stripe_distance: Value
    pace: Value
    scale_at: Value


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
        tile_start = tile_place(e, weights.striping(isa), a.portions, tile, blocks)
        many = rounds_to_unpack(weights, isa)
        rounds = rounds_for(tokens, most, spare, many)
        scales = find_portion(e, a.portions, tile).detail
        scale_at = (scales + tile * 4).where(scales > 0, 0)
        pace = (rounds + (CACHE_LINE_BYTES - 1)) // rounds.at_least(1)
        carried = e.stack(LARGEST_PASS_TOKENS * 4 * isa.tile_rows)
        block_bytes = Encoding.for_weights(weights, isa).block_bytes
        near_blocks = blocks_ahead(weights, isa, tokens)

        with e.loop(0, blocks, width := strip_blocks(weights, a.columns, rounds)) as start:
            count, packed = width.at_most(blocks - start), tile_start.moved(start)
            # Only the first round waits for memory. Each fetches a part of the next strip, so that memory never rests.
            ahead = packed.moved(count.where(rounds > 1, near_blocks))

            def run_rounds(place: Place, sizes: range, *, is_unpacked: bool) -> None:
                first = e.variable(0)
                with e.loop(0, rounds) as turn:
                    round_tokens = (tokens - first.get()) // (rounds - turn)
                    part, sums_at = ahead.moved(count * turn, over=rounds), carried + first.get() * (4 * isa.tile_rows)
                    call = Round(
                        activations=a.activations + first.get() * self.activation_stride + start * block_bytes,
                        target=a.target + first.get() * a.target_stride + tile * (4 * isa.tile_rows),
                        earlier_sums=sums_at.where(start > 0, 0),
                        later_sums=sums_at.where(start + count < blocks, 0),
                        blocks=count,
                        stripe=place.stripe,
                        rest=place.rest,
                        stripe_ahead=part.stripe,
                        rest_ahead=part.rest,
                        stripe_distance=packed.stripe_distance,
                        pace=pace,
                        scale_at=scale_at,
                    )
                    for size in e.each_case(round_tokens, sizes):
                        body = partial(self._emit_round, isa, size, place.striping, is_unpacked)
                        e.subroutine(f"{'unpacked' if is_unpacked else 'packed'}{size}", body, arguments, *call)
                    first.set(first.get() + round_tokens)

            unpacks = isinstance(weights, Quantised) and gains_by_unpacking(weights, isa)
            with e.when(rounds < many) if unpacks else nullcontext():
                run_rounds(packed, range(1, most + spare + 1), is_unpacked=False)
            if isinstance(weights, Quantised) and unpacks:
                with e.when(rounds >= many):
                    unpacked = Unpacked(weights)
                    on_stack = unpacked.on_stack(e, isa, STRIP_COLUMNS // weights.block_values, with_codes=True)
                    unpacked.write_tile(e, isa, packed, on_stack, count)
                    run_rounds(on_stack, range((most * (many - 1) + 1) // many, most + 1), is_unpacked=True)

    def _emit_round(
        self, isa: Isa, tokens: int, striping: Striping, is_unpacked: bool, e: Emitter, *parameters: Value
    ) -> None:
        a: MatmulArguments[Value] = e.fields(parameters[0], MatmulArguments)
        r = Round(*parameters[1:])
        weights, encoding = self.weights, Encoding.for_weights(self.weights, isa)
        body_blocks, laps = (1, weights.laps) if isinstance(weights, Quantised) else (FLOAT_COLUMNS, 1)
        packed, fewest_rounds = weights.striping(isa), rounds_to_unpack(weights, isa) if is_unpacked else 1
        stripes = [r.stripe_distance * index for index in range(STRIPES)]
        prefetchers = (
            Prefetcher(e, r.stripe_ahead, stripes, packed.stripe_bytes * body_blocks // laps, r.pace, fewest_rounds),
            Prefetcher(e, r.rest_ahead, [0], packed.rest_bytes * body_blocks // laps, r.pace, fewest_rounds),
        )
        sums = {cell: e.variable(e.constant(0, isa.floats)) for cell in isa.cells(tokens)}
        offsets = {(token, panel): 4 * (token * isa.tile_rows + panel * isa.lanes) for token, panel in sums}
        with e.when(r.earlier_sums > 0):
            for cell, total in sums.items():
                total.set(e.load(r.earlier_sums + offsets[cell], isa.floats))
        places = {(token, panel): r.target + a.target_stride * token + 4 * isa.lanes * panel for token, panel in sums}
        for place in list(places.values())[:: CACHE_LINE_BYTES // (4 * isa.lanes)]:
            e.prefetch(place, to_write=True)  # another core may hold the line
        activations_at, stripe_at, stride = e.variable(r.activations), e.variable(r.stripe), self.activation_stride
        with e.loop(r.rest, r.rest + r.blocks * striping.rest_bytes, body_blocks * striping.rest_bytes) as rest_at:
            block = Place(striping, stripe_at.get(), r.stripe_distance, rest_at)
            body = InnerLoop(e, isa, encoding, tokens, block, activations_at.get(), stride, sums, prefetchers)
            match weights:
                case Floating():
                    body.add_floats(weights)
                case Quantised():
                    body.add_quantised(weights, is_unpacked=is_unpacked)
            activations_at.set(activations_at.get() + body_blocks * encoding.block_bytes)
            stripe_at.set(stripe_at.get() + body_blocks * striping.stripe_bytes)
        with e.when(r.later_sums > 0):
            for cell, total in sums.items():
                e.store(r.later_sums + offsets[cell], total.get())
        with e.when(r.later_sums.equals(0)):
            with e.when(r.scale_at > 0):
                for total in sums.values():
                    total.set(total.get() * e.load(r.scale_at, F32))
            with e.when(a.adds_to_target > 0):
                for cell, total in sums.items():
                    total.set(total.get() + e.load(places[cell], isa.floats))
            for cell, total in sums.items():
                e.store(places[cell], total.get())


def blocks_ahead(weights: Format, isa: Isa, tokens: Value) -> Value:
    """Says how far a single round prefetches. More tokens leave the core less room to run ahead by itself."""
    distance = ((tokens - 1) * PREFETCH_BYTES).at_least(PREFETCH_BYTES).at_most(isa.most_prefetch_bytes)
    return (distance - 1) // (weights.block_bytes * isa.tile_rows) + 1


def strip_blocks(weights: Format, columns: Value, rounds: Value) -> Value:
    """Several rounds go over a tile in strips of about equal width, each of which stays in the cache meanwhile."""
    strips = (columns + (STRIP_COLUMNS - 1)) // STRIP_COLUMNS
    step = max(weights.block_values, FLOAT_COLUMNS)
    width = (columns // step + strips - 1) // strips * step
    return width.where(rounds > 1, columns) // weights.block_values


def rounds_for(tokens: Value, most: int, spare: int, many: int) -> Value:
    """Where rounds are few, one more would slow every user, so the last takes the spare tokens instead."""
    usual, fewer = (tokens + (most - 1)) // most, (tokens + (most - 1 - spare)) // most
    return fewer.where((fewer > 0) & (fewer < many), usual)


def rounds_to_unpack(weights: Format, isa: Isa) -> int:
    if not isinstance(weights, Quantised):
        return isa.rounds_to_unpack
    if weights.slow_codes:
        return 2
    return isa.rounds_to_unpack_nibbles if weights.code_bits == 4 else isa.rounds_to_unpack


def gains_by_unpacking(weights: Quantised, isa: Isa) -> bool:
    has_whole_bytes = weights.block_bytes > weights.block_values
    return weights.factor is not None or (isa.unpacks_whole_bytes if has_whole_bytes else isa.unpacks_small_blocks)
