"""Attention of a few query rows over one segment of positions, the same arithmetic for any number of rows."""

from dataclasses import dataclass
from itertools import product
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, I32, Value, vector
from manyslot.native.kernels.attention.kv_layout import SUBPAGE_TOKENS, KvLayout
from manyslot.native.kernels.maths import exp

T = TypeVar("T")
SEGMENT_TOKENS = 256
SEGMENT_SUBPAGES = SEGMENT_TOKENS // SUBPAGE_TOKENS
NO_SCORE = -1e30
SUM_LANES = 16  # softmax has so many partial sums on every CPU, or its rounding would follow the vectors' width
SCORES = vector(F32, SUM_LANES)
UNROLLED_DIMENSIONS = 128  # the values of a larger head are summed in a loop, which keeps its code small


class QueryRow(NamedTuple, Generic[T]):
    query: T
    passed: T  # the segment's positions that a sliding window has left behind, perhaps all
    visible: T  # the end of those that it may see; neither count falls from one row to the next
    result: T  # gets the weighted sum of values, then the largest score and the sum of weights


QUERY_ROW_BYTES = 8 * len(QueryRow._fields)


def result_bytes(layout: KvLayout) -> int:
    return 4 * layout.head_size + CACHE_LINE_BYTES


def emit_segment(
    layout: KvLayout, isa: Isa, count: int, has_window: bool, e: Emitter, rows_at: Value, subpages: Value
) -> None:
    """`subpages` lists the addresses of this segment's subpages, then those of the segment that runs next."""
    rows = [e.fields(rows_at + QUERY_ROW_BYTES * index, QueryRow) for index in range(count)]
    segment = Segment(e, isa, layout, has_window, rows, subpages, e.stack(4 * SEGMENT_TOKENS * count))
    segment.score_keys()
    with e.loop(0, count) as index:
        segment.weigh(e.fields(rows_at + index * QUERY_ROW_BYTES, QueryRow), index)
    unrolled = layout.head_size if layout.head_size % UNROLLED_DIMENSIONS else UNROLLED_DIMENSIONS
    with e.loop(0, layout.head_size, unrolled) as skipped:
        for first in range(0, unrolled, segment.vectors * isa.lanes):
            segment.sum_values(skipped, range(first, min(unrolled, first + segment.vectors * isa.lanes), isa.lanes))


@dataclass(frozen=True)
class Segment:
    e: Emitter
    isa: Isa
    layout: KvLayout
    has_window: bool
    rows: list[QueryRow[Value]]
    subpages: Value
    scores: Value

    @property
    def vectors(self) -> int:
        """Few rows need more independent sums, to hide the latency of a multiply-add."""
        return 4 if len(self.rows) <= 3 else self.isa.attention_vectors

    def start(self, row: QueryRow[Value], multiple: int = 1) -> Value:
        return row.passed // multiple * multiple if self.has_window else self.e.constant(0)

    def score_at(self, row: Value | int, position: Value) -> Value:
        return self.scores + position * 4 + row * (4 * SEGMENT_TOKENS)

    def subpage(self, position: Value, *, later: int = 0) -> Value:
        return self.e.load(self.subpages + position // SUBPAGE_TOKENS * 8 + 8 * later)

    def score_keys(self) -> None:
        e, isa, layout, keys = self.e, self.isa, self.layout, self.layout.keys
        line_bytes, block_bytes = SUBPAGE_TOKENS * keys.code_bytes, SUBPAGE_TOKENS * keys.block_bytes
        places = [divmod(index * isa.lanes, SUBPAGE_TOKENS) for index in range(self.vectors)]
        value_prefetch = layout.values_at, SUBPAGE_TOKENS * layout.value_bytes // (layout.head_size // 4)
        stride = self.vectors * isa.lanes
        assert stride % SUM_LANES == 0, "softmax would read scores that were never written"
        with e.loop(self.start(self.rows[0], stride), self.rows[-1].visible, stride) as position:
            subpages = [self.subpage(position, later=index) for index in range(places[-1][0] + 1)]
            cells = product(range(len(self.rows)), range(self.vectors))
            sums = {cell: e.variable(e.constant(0, isa.floats)) for cell in cells}
            with e.loop(0, layout.head_size // keys.values) as block, e.loop(0, keys.values, 4) as within:
                block_at, dimension = block * block_bytes, block * keys.values + within
                for subpage, line in product(subpages, range(0, value_prefetch[1], CACHE_LINE_BYTES)):
                    e.prefetch(subpage + dimension // 4 * value_prefetch[1] + (value_prefetch[0] + line))
                scales = [
                    keys.scales(e, isa, subpages[subpage] + block_at + (keys.values * line_bytes + 2 * key), isa.lanes)
                    for subpage, key in places
                ]
                lines_at = block_at + within * line_bytes
                for line in range(4):
                    decoded = [
                        keys.decode(
                            e, isa, subpages[subpage] + lines_at + (line * line_bytes + key * keys.code_bytes), scale
                        )
                        for (subpage, key), scale in zip(places, scales, strict=True)
                    ]
                    for index, row in enumerate(self.rows):
                        query = e.load(row.query + dimension * 4 + 4 * line, isa.floats.element).splat(isa.lanes)
                        for column, key_vector in enumerate(decoded):
                            total = sums[index, column]
                            total.set(isa.in_order(isa.fma(key_vector, query, total.get())))
            for (index, column), total in sums.items():
                e.store(self.score_at(index, position + column * isa.lanes), total.get())

    def weigh(self, row: QueryRow[Value], index: Value) -> None:
        """Replaces each score by exp(score - largest). Masked by select: a stale page may hold NaN."""
        e, isa = self.e, self.isa
        first, last = self.start(row, SUM_LANES), (row.visible - 1) // SUM_LANES * SUM_LANES
        lanes = e.constants(range(SUM_LANES), I32)

        def mask(position: Value, seen: Value) -> None:
            e.store(
                self.score_at(index, position), e.load(self.score_at(index, position), SCORES).where(seen, NO_SCORE)
            )

        mask(last, lanes < (row.visible - last).to(I32))
        if self.has_window:
            with e.when(first < row.visible):
                mask(first, lanes >= (row.passed - first).to(I32))
        running = e.variable(e.constant(NO_SCORE, SCORES))
        with e.loop(first, row.visible, SUM_LANES) as position:
            running.set(running.get().at_least(e.load(self.score_at(index, position), SCORES)))
        largest = running.get().fold(Value.at_least)
        total = e.variable(e.constant(0, SCORES))
        with e.loop(first, row.visible, SUM_LANES) as position:
            weights = exp(isa, e.load(self.score_at(index, position), SCORES) - largest)
            e.store(self.score_at(index, position), weights)
            total.set(total.get() + weights)
        e.store(row.result + 4 * self.layout.head_size, largest)
        e.store(row.result + (4 * self.layout.head_size + 4), total.get().fold(Value.__add__))

    def sum_values(self, skipped: Value, dimensions: range) -> None:
        """`dimensions` count from `skipped`, which is whole blocks."""
        e, isa, layout, values = self.e, self.isa, self.layout, self.layout.values
        values_at = skipped // values.values * values.block_bytes + layout.values_at
        keys_at = skipped // layout.keys.values * layout.keys.block_bytes
        sums = {cell: e.variable(e.constant(0, isa.floats)) for cell in product(range(len(self.rows)), dimensions)}
        key_lines = range(0, layout.key_bytes, CACHE_LINE_BYTES)
        key_prefetch = [
            line
            for line in key_lines
            if line * layout.head_size // layout.key_bytes in range(dimensions.start, dimensions.stop)
        ]

        def add(position: Value, value_at: Value, *, masked: bool) -> None:
            decoded = {}
            for dimension in dimensions:
                block, within = divmod(dimension, values.values)
                block_at = value_at + block * values.block_bytes
                scale = values.scales(e, isa, block_at + values.values * values.code_bytes, 1)
                decoded[dimension] = values.decode(e, isa, block_at + within * values.code_bytes, scale)
            for index, row in enumerate(self.rows):
                weight = e.load(self.score_at(index, position), isa.floats.element).splat(isa.lanes)
                seen = (
                    (position < row.visible) & (position >= row.passed) if self.has_window else position < row.visible
                )
                for dimension, value in decoded.items():
                    before = sums[index, dimension].get()
                    after = isa.fma(value, weight, before)
                    sums[index, dimension].set(after.where(seen, before) if masked else after)

        def add_masked(first: Value, end: Value) -> None:
            with e.loop(first, end) as position:
                value_at = self.subpage(position) + values_at + position % SUBPAGE_TOKENS * layout.value_bytes
                add(position, value_at, masked=True)

        # Every row sees the positions between these two.
        start, end = self.start(self.rows[-1]), self.rows[0].visible
        if len(self.rows) > 1 and self.has_window:
            add_masked(self.rows[0].passed, start.at_most(end))
        with e.loop(self.start(self.rows[-1], SUBPAGE_TOKENS), end, SUBPAGE_TOKENS) as subpage_start:
            first = subpage_start.at_least(start) if self.has_window else subpage_start
            value_at = e.variable(self.subpage(first) + values_at + (first - subpage_start) * layout.value_bytes)
            next_keys = e.variable(self.subpage(first, later=SEGMENT_SUBPAGES) + keys_at)
            with e.loop(first, end.at_most(subpage_start + SUBPAGE_TOKENS)) as position:
                for line in key_prefetch:
                    e.prefetch(next_keys.get() + line)
                add(position, value_at.get(), masked=False)
                value_at.set(value_at.get() + layout.value_bytes)
                next_keys.set(next_keys.get() + layout.key_bytes)
        if len(self.rows) > 1:
            add_masked(end, self.rows[-1].visible)
        for (index, dimension), total in sums.items():
            e.store(self.rows[index].result + skipped * 4 + 4 * dimension, total.get())
