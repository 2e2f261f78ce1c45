"""Attention's steps over a segment whose keys or values are f16, in float32."""

from itertools import product

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES
from manyslot.native.compiler.value import F32, I16, I32, Value, vector
from manyslot.native.kernels.attention.kv_layout import SUBPAGE_TOKENS
from manyslot.native.kernels.attention.segment import NO_SCORE, SCORES, SEGMENT_SUBPAGES, SUM_LANES, Segment
from manyslot.native.kernels.maths import exp

UNROLLED_DIMENSIONS = 128  # the values of a larger head are summed in a loop, which keeps its code small
LINE_BYTES = 2 * SUBPAGE_TOKENS  # one dimension of a subpage's keys


def score_keys(s: Segment, count: int) -> None:
    e, isa, layout, rows, vectors = s.e, s.isa, s.layout, [s.row(index) for index in range(count)], s.vectors(count)
    places = [divmod(index * isa.lanes, SUBPAGE_TOKENS) for index in range(vectors)]
    prefetch_bytes, stride = 4 * SUBPAGE_TOKENS * layout.values.code_bytes, vectors * isa.lanes
    assert stride % SUM_LANES == 0, "softmax would read scores that were never written"
    with e.loop(s.start(rows[0], stride), rows[-1].visible, stride) as position:
        subpages = [s.subpage(position, later=index) for index in range(places[-1][0] + 1)]
        sums = {cell: e.variable(e.constant(0, isa.floats)) for cell in product(range(count), range(vectors))}
        with e.loop(0, layout.head_size, 4) as dimension:
            for subpage, line in product(subpages, range(0, prefetch_bytes, CACHE_LINE_BYTES)):
                e.prefetch(subpage + dimension * (prefetch_bytes // 4) + (layout.values_at + line))
            for line in range(4):
                at = dimension * LINE_BYTES + line * LINE_BYTES
                keys = [_load(s, subpages[subpage] + at + 2 * key) for subpage, key in places]
                for index, row in enumerate(rows):
                    query = e.load(row.query + dimension * 4 + 4 * line, F32).splat(isa.lanes)
                    for column, key in enumerate(keys):
                        sums[index, column].set(isa.in_order(isa.fma(key, query, sums[index, column].get())))
        for (index, column), total in sums.items():
            e.store(s.score_at(index, position + column * isa.lanes), total.get())


def weigh(s: Segment) -> None:
    """Replaces each score by exp(score - largest). Masked by select: a stale page may hold NaN."""
    e, lanes = s.e, s.e.constants(range(SUM_LANES), I32)
    with e.loop(0, s.round.row_count) as index:
        row = s.row(index)
        first, last = s.start(row, SUM_LANES), (row.visible - 1) // SUM_LANES * SUM_LANES
        _mask(s, s.score_at(index, last), lanes < (row.visible - last).to(I32))
        if s.has_window:
            with e.when(first < row.visible):
                _mask(s, s.score_at(index, first), lanes >= (row.passed - first).to(I32))
        running = e.variable(e.constant(NO_SCORE, SCORES))
        with e.loop(first, row.visible, SUM_LANES) as position:
            running.set(running.get().at_least(e.load(s.score_at(index, position), SCORES)))
        largest = running.get().fold(Value.at_least)
        total = e.variable(e.constant(0, SCORES))
        with e.loop(first, row.visible, SUM_LANES) as position:
            weights = exp(s.isa, e.load(s.score_at(index, position), SCORES) - largest)
            e.store(s.score_at(index, position), weights)
            total.set(total.get() + weights)
        e.store(row.result + 4 * s.layout.head_size, largest)
        e.store(row.result + (4 * s.layout.head_size + 4), total.get().fold(Value.__add__))


def sum_values(s: Segment, count: int) -> None:
    size, width = s.layout.head_size, s.vectors(count) * s.isa.lanes
    unrolled = size if size % UNROLLED_DIMENSIONS else UNROLLED_DIMENSIONS
    with s.e.loop(0, size, unrolled) as skipped:
        for first in range(0, unrolled, width):
            _sum_dimensions(s, count, skipped, range(first, min(unrolled, first + width), s.isa.lanes))


def _sum_dimensions(s: Segment, count: int, skipped: Value, dimensions: range) -> None:
    """`dimensions` count from `skipped`."""
    e, isa, layout, rows = s.e, s.isa, s.layout, [s.row(index) for index in range(count)]
    values_at, keys_at = skipped * 2 + layout.values_at, skipped * layout.keys.code_bytes
    sums = {cell: e.variable(e.constant(0, isa.floats)) for cell in product(range(count), dimensions)}
    key_prefetch = [
        line
        for line in range(0, layout.key_bytes, CACHE_LINE_BYTES)
        if line * layout.head_size // layout.key_bytes in range(dimensions.start, dimensions.stop)
    ]

    def add(position: Value, value_at: Value, *, masked: bool) -> None:
        values = {dimension: _load(s, value_at + 2 * dimension) for dimension in dimensions}
        for index, row in enumerate(rows):
            weight = e.load(s.score_at(index, position), F32).splat(isa.lanes)
            seen = (position < row.visible) & (position >= row.passed) if s.has_window else position < row.visible
            for dimension, value in values.items():
                before = sums[index, dimension].get()
                after = isa.fma(value, weight, before)
                sums[index, dimension].set(after.where(seen, before) if masked else after)

    def add_masked(first: Value, end: Value) -> None:
        with e.loop(first, end) as position:
            add(position, s.subpage(position) + values_at + position % SUBPAGE_TOKENS * layout.value_bytes, masked=True)

    # Every row sees the positions between these two.
    start, end = s.start(rows[-1]), rows[0].visible
    if count > 1 and s.has_window:
        add_masked(rows[0].passed, start.at_most(end))
    with e.loop(s.start(rows[-1], SUBPAGE_TOKENS), end, SUBPAGE_TOKENS) as subpage_start:
        first = subpage_start.at_least(start) if s.has_window else subpage_start
        value_at = e.variable(s.subpage(first) + values_at + (first - subpage_start) * layout.value_bytes)
        next_keys = e.variable(s.subpage(first, later=SEGMENT_SUBPAGES) + keys_at)
        with e.loop(first, end.at_most(subpage_start + SUBPAGE_TOKENS)) as position:
            for line in key_prefetch:
                e.prefetch(next_keys.get() + line)
            add(position, value_at.get(), masked=False)
            value_at.set(value_at.get() + layout.value_bytes)
            next_keys.set(next_keys.get() + layout.key_bytes)
    if count > 1:
        add_masked(end, rows[-1].visible)
    for (index, dimension), total in sums.items():
        e.store(rows[index].result + skipped * 4 + 4 * dimension, total.get())


def _load(s: Segment, address: Value) -> Value:
    return s.isa.from_half(s.e.load(address, vector(I16, s.isa.lanes)))


def _mask(s: Segment, scores: Value, seen: Value) -> None:
    s.e.store(scores, s.e.load(scores, SCORES).where(seen, NO_SCORE))
