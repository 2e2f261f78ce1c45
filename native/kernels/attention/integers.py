"""Attention's steps over a segment whose keys or values are integer codes. Its sums of 16-bit products are exact."""

import math
from itertools import product
from operator import add

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Variable
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, I16, I32, ROUNDER, Value, integer, vector
from manyslot.native.kernels.attention.codes import LARGEST_WORD, LEAST_SCALE, rounded
from manyslot.native.kernels.attention.kv_layout import SUBPAGE_TOKENS, CacheType
from manyslot.native.kernels.attention.segment import (
    NO_SCORE,
    SCORES,
    SEGMENT_SUBPAGES,
    SEGMENT_TOKENS,
    SUM_LANES,
    QueryRow,
    Segment,
)

Sums = dict[tuple[int, int], Variable]  # by row, then vector
UNROLLED_PAIRS = 2
LEAST_EXPONENT = -40.0
# A minimax fit of 2^x from -1/2 to 1/2, highest power first.
POWER_OF_TWO = (0.00958285, 0.05590643, 0.24024099, 0.69312419, 1.0)


class Prefetcher:
    """Reads ahead in one half of the subpages, its keys or its values, while the other half is multiplied.

    Several rounds share the next segment out between them, so that memory is busy in all of them.
    """

    def __init__(self, s: Segment, kind: CacheType, half_at: int, steps: int, *, is_next: bool) -> None:
        """A round takes so many `steps` over a subpage."""
        rounds, size_bytes = s.round.rounds, SUBPAGE_TOKENS * s.layout.head_size * kind.code_bytes
        self._s, self._lines = s, range(0, -(-size_bytes // steps), CACHE_LINE_BYTES)
        self._later = SEGMENT_SUBPAGES if is_next else rounds.like(SEGMENT_SUBPAGES).where(rounds > 1, 0)
        self._step = (rounds * steps + (size_bytes - 1)) // (rounds * steps)
        self._first, self._scales_at = s.round.turn * steps * self._step + half_at, half_at + size_bytes

    def begin(self, position: Value) -> Value:
        subpage = self._s.subpage(position, later=self._later)
        self._s.e.prefetch(subpage + self._scales_at)
        return subpage + self._first

    def step(self, start: Value, number: Value) -> None:
        for line in self._lines:
            self._s.e.prefetch(start + number * self._step + line)


def score_keys(s: Segment, count: int) -> None:
    """A lane holds two dimensions of one position."""
    e, isa, layout, rows, vectors = s.e, s.isa, s.layout, [s.row(index) for index in range(count)], s.vectors(count)
    places = [divmod(index * isa.lanes, SUBPAGE_TOKENS) for index in range(vectors)]
    lane_bytes, stride, steps = 2 * layout.keys.code_bytes, vectors * isa.lanes, layout.head_size // 2 // UNROLLED_PAIRS
    assert stride % SUM_LANES == 0, "softmax would read scores that were never written"
    ahead = Prefetcher(s, layout.values, layout.values_at, steps, is_next=False)
    # Side by side, the queries need one register between them.
    queries = e.stack(count * 2 * layout.head_size)
    for index, row in enumerate(rows):
        e.store(queries + index * 2 * layout.head_size, e.load(row.query, vector(I16, layout.head_size)))
    with e.loop(s.start(rows[0], stride), rows[-1].visible, stride) as position:
        firsts = [position + first for first in range(0, stride, SUBPAGE_TOKENS)]
        subpages, starts, sums = [*map(s.subpage, firsts)], [*map(ahead.begin, firsts)], _zeros(s, count, vectors)
        with e.loop(0, steps) as step:
            for start in starts:
                ahead.step(start, step)
            for pair in (step * UNROLLED_PAIRS + pair for pair in range(UNROLLED_PAIRS)):
                line = pair * (SUBPAGE_TOKENS * lane_bytes)
                keys = [_pairs(s, layout.keys, subpages[subpage] + line + key * lane_bytes) for subpage, key in places]
                _multiply(s, sums, keys, [queries + pair * 4 + index * 2 * layout.head_size for index in range(count)])
        for column, (subpage, key) in enumerate(places):
            scales = e.load(subpages[subpage] + (layout.key_scales_at + 4 * key), isa.floats)
            for index, row in enumerate(rows):
                score = sums[index, column].get().to(F32) * scales * e.load(row.query + 2 * layout.head_size, F32)
                e.store(s.score_at(index, position + column * isa.lanes), score)


def weigh(s: Segment) -> None:
    """Replaces a row's scores by 16-bit codes of exp(score - largest) times the value's scale, under one scale.

    What a row may not see gets a code of 0, so that whatever a stale page holds adds nothing.
    """
    first, last = s.row(0), s.row(s.round.row_count - 1)
    sees_all = (first.visible - s.start(last)).equals(SEGMENT_TOKENS)
    for is_whole in s.e.each_case(sees_all.to(I32, signed=False), range(2)):
        start, end = (0, SEGMENT_TOKENS) if is_whole else (s.start(first, SUM_LANES), last.visible)
        _weigh_between(s, start, end, masked=not is_whole)


def _weigh_between(s: Segment, start: Value | int, end: Value | int, *, masked: bool) -> None:
    """Each stage takes all the rows, since a row's next stage would have to wait for a sum across lanes."""
    e, isa, layout = s.e, s.isa, s.layout
    largest_at, most_codes = 4 * layout.head_size, 0.999 * 2**31 / layout.values.largest_value - SEGMENT_TOKENS

    def if_seen(value: Value, row: QueryRow[Value], position: Value, otherwise: float) -> Value:
        if not masked:
            return value
        lanes = e.constants(range(SUM_LANES), I32) + position.to(I32)
        return value.where((lanes < row.visible.to(I32)) & (lanes >= s.start(row).to(I32)), otherwise)

    # One vector's exponential is a long chain, so a whole segment takes four side by side.
    width = SUM_LANES if masked else max(SUM_LANES, 4 * isa.lanes)
    wide, parts = vector(F32, width), range(0, width, SUM_LANES)
    with e.loop(0, s.round.row_count) as index:
        row, running = s.row(index), e.variable(e.constant(NO_SCORE, wide))
        with e.loop(start, end, width) as position:
            scores = if_seen(e.load(s.score_at(index, position), wide), row, position, NO_SCORE)
            running.set(scores.where(scores > running.get(), running.get()))
        e.store(row.result + largest_at, running.get().fold(Value.at_least))
    with e.loop(0, s.round.row_count) as index:
        row, (total, mass, heaviest) = s.row(index), (e.variable(e.constant(0, SCORES)) for _ in range(3))
        largest = e.load(row.result + largest_at, F32)
        with e.loop(start, end, width) as position:
            powers = _exp(isa, e.load(s.score_at(index, position), wide) - largest)
            for part in parts:
                weights = if_seen(powers.shuffle(range(part, part + SUM_LANES)), row, position, 0)
                scales = e.load(s.subpage(position, later=part // SUBPAGE_TOKENS) + layout.value_scales_at, SCORES)
                e.store(s.score_at(index, position + part), scaled := if_seen(weights * scales, row, position, 0))
                total.set(total.get() + weights)
                mass.set(mass.get() + scaled)
                heaviest.set(heaviest.get().at_least(scaled))
        e.store(row.result + (largest_at + 4), total.get().fold(add))
        scale = (heaviest.get().fold(Value.at_least) * (1 / LARGEST_WORD)).at_least(LEAST_SCALE / LARGEST_WORD)
        e.store(s.score_at(index, SEGMENT_TOKENS), (mass.get().fold(add) * (1 / most_codes)).at_least(scale))
    with e.loop(0, s.round.row_count) as index:
        inverse = e.constant(1, F32) / e.load(s.score_at(index, SEGMENT_TOKENS), F32)
        with e.loop(start, end, width) as position:
            codes = rounded(isa, e.load(s.score_at(index, position), wide), inverse)
            e.store(s.score_at(index, 0) + position * 2, codes.to(I16))


def sum_values(s: Segment, count: int) -> None:
    """A lane holds two positions of one dimension."""
    size, width = s.layout.head_size, s.vectors(count) * s.isa.lanes
    subpage_steps = SUBPAGE_TOKENS // 2 // UNROLLED_PAIRS
    ahead = Prefetcher(s, s.layout.keys, 0, -(-size // width) * subpage_steps, is_next=True)
    with s.e.loop(0, size // width) as sweep:
        _sum_dimensions(s, count, sweep * width, width, ahead, sweep * subpage_steps)
    if size % width:
        sweep = s.e.constant(size // width)
        _sum_dimensions(s, count, sweep * width, size % width, ahead, sweep * subpage_steps)


def _sum_dimensions(s: Segment, count: int, first: Value, width: int, ahead: Prefetcher, steps_before: Value) -> None:
    e, isa, layout = s.e, s.isa, s.layout
    lane_bytes, sums = 2 * layout.values.code_bytes, _zeros(s, count, width // isa.lanes)
    with e.loop(s.start(s.row(0), SUBPAGE_TOKENS), s.row(count - 1).visible, SUBPAGE_TOKENS) as position:
        values_at, start = s.subpage(position) + layout.values_at + first * lane_bytes, ahead.begin(position)
        with e.loop(0, SUBPAGE_TOKENS // 2 // UNROLLED_PAIRS) as step:
            ahead.step(start, steps_before + step)
            for pair in (step * UNROLLED_PAIRS + pair for pair in range(UNROLLED_PAIRS)):
                line = values_at + pair * (layout.head_size * lane_bytes)
                values = [_pairs(s, layout.values, line + at * lane_bytes) for at in range(0, width, isa.lanes)]
                _multiply(s, sums, values, [s.score_at(index, pair) + position * 2 for index in range(count)])
    for index in range(count):
        target, scale = s.row(index).result + first * 4, e.load(s.score_at(index, SEGMENT_TOKENS), F32)
        for column in range(width // isa.lanes):
            e.store(target + 4 * isa.lanes * column, sums[index, column].get().to(F32) * scale)


def _zeros(s: Segment, rows: int, vectors: int) -> Sums:
    return {cell: s.e.variable(s.e.constant(0, s.isa.integers)) for cell in product(range(rows), range(vectors))}


def _pairs(s: Segment, kind: CacheType, address: Value) -> Value:
    codes = s.e.load(address, vector(integer(kind.code_bytes), 2 * s.isa.lanes))
    return codes.to(I16).view(I32)


def _multiply(s: Segment, sums: Sums, vectors: list[Value], pairs_at: list[Value]) -> None:
    for index, at in enumerate(pairs_at):
        pair = s.e.load(at, I32)
        for column, codes in enumerate(vectors):
            sums[index, column].set(s.isa.in_order(s.isa.dot2_with_pair(sums[index, column].get(), codes, pair)))


def _exp(isa: Isa, x: Value) -> Value:
    """Within 5e-6 of the truth, which is finer than the codes, at two thirds of the cost of `maths.exp`."""
    bounded, rounder = x.at_least(LEAST_EXPONENT), x.like(ROUNDER + 127)  # 127 is the bias of a float's exponent
    shifted = isa.fma(bounded, 1 / math.log(2), rounder)
    rest, series = isa.fma(bounded, 1 / math.log(2), rounder - shifted), x.like(POWER_OF_TWO[0])
    for coefficient in POWER_OF_TWO[1:]:
        series = isa.fma(series, rest, coefficient)
    return series * (shifted.view(I32) << 23).view(F32)
