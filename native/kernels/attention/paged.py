"""Paged attention. Segments are folded left to right, whether one worker or several computed them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value
from manyslot.native.kernels.attention import floats, integers
from manyslot.native.kernels.attention.codes import CHUNK_VALUES, hadamard, load_chunks
from manyslot.native.kernels.attention.kv_layout import PAGE_SUBPAGES, SUBPAGE_TOKENS, KvLayout
from manyslot.native.kernels.attention.segment import (
    NO_SCORE,
    QUERY_ROW_BYTES,
    SCORE_ROW_BYTES,
    SEGMENT_SUBPAGES,
    SEGMENT_TOKENS,
    QueryRow,
    Round,
    Segment,
    result_bytes,
)
from manyslot.native.kernels.maths import exp
from manyslot.native.kernels.portions import head_tile
from manyslot.slots.runner import PAGE_TOKENS

T = TypeVar("T")
FOLDS_ITS_OWN, SHARED = -1, -2
NO_WHOLE = -1
SUBPAGE_LIST_BYTES = 8 * SEGMENT_SUBPAGES


class QueryChunk(NamedTuple, Generic[T]):
    """A chunk is consecutive tokens within one page, over some of their segments. It has one tile per KV head."""

    first_row: T
    tokens: T
    first_position: T
    page_table: T  # where its pages start among the page tables
    first_segment: T
    end_segment: T
    first_result: T  # where its tokens' results wait to be folded, or FOLDS_ITS_OWN, or SHARED
    whole: T  # the chunk that it is a piece of, if the piece that ends last is to fold that, or else NO_WHOLE


class Sharer(NamedTuple, Generic[T]):
    """A SHARED chunk's tokens are of several sequences with the same pages. Its `first_row` counts these entries."""

    row: T
    first_result: T  # of segment 0
    result_step: T  # from one segment to the next


CHUNK_BYTES, SHARER_BYTES = 8 * len(QueryChunk._fields), 8 * len(Sharer._fields)


class AttentionArguments(NamedTuple, Generic[T]):
    chunks: T
    chunk_count_at: T
    wholes: T
    arrivals: T  # a cache line for each whole's head, which counts its finished segments
    sharers_at: T  # holds their address
    page_tables_at: T  # holds their address
    queries: T
    query_stride: T
    portions: T  # of this layer's KV heads
    results: T
    target: T
    target_stride: T
    window_tokens: T
    sinks: T
    query_step: T  # in bytes, from one head to the next
    selections: T  # under sparse attention, the blocks that each row has chosen


class Tile:
    """A tile holds a chunk's query rows for one KV head: token by token, then head by head within the group."""

    def __init__(self, e: Emitter, isa: Isa, layout: KvLayout, arguments: Value, tile: Value) -> None:
        self.e, self.isa, self.layout = e, isa, layout
        self.a: AttentionArguments[Value] = e.fields(arguments, AttentionArguments)
        chunks = e.load(self.a.chunk_count_at)
        head_bytes = 0 if layout.turned_size else layout.head_bytes  # all groups read the one latent
        self.kv = head_tile(e, self.a.portions, tile.at_most(chunks * layout.heads - 1), chunks, head_bytes)
        self.chunk: QueryChunk[Value] = e.fields(self.a.chunks + self.kv.item * CHUNK_BYTES, QueryChunk)
        self.rows: Value = self.chunk.tokens * layout.group

    def query_head(self, row: Value) -> Value:
        return self.kv.head * self.layout.group + row % self.layout.group

    def token(self, row: Value) -> Sharer[Value]:
        e, chunk, index = self.e, self.chunk, row // self.layout.group
        first_result = chunk.first_result - chunk.first_segment * chunk.tokens + index
        fields = [e.variable(field) for field in Sharer(chunk.first_row + index, first_result, chunk.tokens)]
        with e.when(chunk.first_result.equals(SHARED)):
            sharer = e.fields(e.load(self.a.sharers_at) + (chunk.first_row + index) * SHARER_BYTES, Sharer)
            for field, content in zip(fields, sharer, strict=True):
                field.set(content)
        return Sharer(*(field.get() for field in fields))

    def place(self, row: Value, buffer: Value, stride: Value, step: Value | int) -> Value:
        return buffer + self.token(row).row * stride + self.query_head(row) * step

    def waiting_result(self, row: Value, segment: Value) -> Value:
        token, heads = self.token(row), self.layout.heads * self.layout.group
        index = (token.first_result + segment * token.result_step) * heads + self.query_head(row)
        return self.a.results + index * result_bytes(self.layout)

    def prefetch_result(self, result: Value, *, to_write: bool) -> None:
        """Another core is likely to have had it last."""
        with self.e.loop(0, result_bytes(self.layout), CACHE_LINE_BYTES) as at:
            self.e.prefetch(result + at, to_write=to_write)

    @property
    def last_position(self) -> Value:
        return self.chunk.first_position + self.chunk.tokens - 1

    def subpage(self, number: Value) -> Value:
        pages = self.e.load(self.a.page_tables_at) + self.chunk.page_table * 8
        page = self.kv.address + self.e.load(pages + number // PAGE_SUBPAGES * 8) * self.kv.page_stride
        return page + number % PAGE_SUBPAGES * self.layout.subpage_bytes

    def list_subpages(self, table: Value, segment: Value) -> None:
        """Past the chunk's last position the last subpage repeats, so that whole vectors can be read."""
        last = self.last_position // SUBPAGE_TOKENS
        with self.e.loop(0, SEGMENT_SUBPAGES) as index:
            self.e.store(table + index * 8, self.subpage((segment * SEGMENT_SUBPAGES + index).at_most(last)))

    def clear(self, total: Value, row: Value, has_sinks: bool) -> None:
        """A sink is one more score, before all the others, whose value is zero."""
        with self.e.loop(0, result_bytes(self.layout), 4 * self.isa.lanes) as at:
            self.e.store(total + at, self.e.constant(0, self.isa.floats))
        largest_at = total + 4 * self.layout.head_size
        if has_sinks:
            self.e.store(largest_at, self.e.load(self.a.sinks + self.query_head(row) * 4, F32))
            self.e.store(largest_at + 4, self.e.constant(1, F32))
        else:
            self.e.store(largest_at, self.e.constant(NO_SCORE, F32))

    def fold(self, total: Value, result: Value) -> None:
        e, isa, size = self.e, self.isa, 4 * self.layout.head_size
        before, new = e.load(total + size, F32), e.load(result + size, F32)
        largest = before.at_least(new)
        factors = exp(isa, before.splat(4).with_lane(1, new) - largest)
        keep, add = factors.lane(0), factors.lane(1)
        e.store(total + size, largest)
        for at, kind in [(size + 4, F32), *((at, isa.floats) for at in range(0, size, 4 * isa.lanes))]:
            e.store(total + at, isa.fma(e.load(result + at, kind), add, e.load(total + at, kind) * keep))

    def fold_waiting_results(self, has_sinks: bool) -> None:
        e, segments, total = (
            self.e,
            (self.chunk.first_segment, self.chunk.end_segment),
            self.e.stack(result_bytes(self.layout)),
        )
        with e.loop(0, self.rows) as row:
            with e.loop(*segments) as segment:
                self.prefetch_result(self.waiting_result(row, segment), to_write=False)
            self.clear(total, row, has_sinks)
            with e.loop(*segments) as segment:
                self.fold(total, self.waiting_result(row, segment))
            self.finish(total, row)

    def finish(self, total: Value, row: Value) -> None:
        e, size = self.e, 4 * self.layout.head_size
        inverse = e.constant(1, F32) / e.load(total + (size + 4), F32)
        target = self.place(row, self.a.target, self.a.target_stride, size)
        chunks = load_chunks(e, total, self.layout.head_size)
        for index, chunk in enumerate(hadamard(e, chunks) if self.layout.values.is_spread else chunks):
            e.store(target + 4 * CHUNK_VALUES * index, chunk * inverse)


@dataclass(frozen=True)
class Attention:
    layout: KvLayout
    has_window: bool = False
    has_sinks: bool = False
    subpage_lists: ClassVar[int] = 2

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        layout, size, most = self.layout, result_bytes(self.layout), isa.attention_rows
        t, following = Tile(e, isa, layout, arguments, tile), Tile(e, isa, layout, arguments, tile + 1)
        totals, results = e.stack(PAGE_TOKENS * layout.group * size), e.stack(most * size)
        rows, subpages = e.stack(most * QUERY_ROW_BYTES), e.stack(self.subpage_lists * SUBPAGE_LIST_BYTES)
        scores = e.stack(most * SCORE_ROW_BYTES)
        folds, rounds = t.chunk.first_result.equals(FOLDS_ITS_OWN), (t.rows + (most - 1)) // most
        with e.loop(0, t.rows.where(folds, 0)) as row:
            t.clear(totals + row * size, row, self.has_sinks)
        with e.loop(t.chunk.first_segment, t.chunk.end_segment) as segment:
            self.open_segment(t, following, subpages, segment)
            first = e.variable(0)
            with e.loop(0, rounds) as turn:
                count = (t.rows - first.get()) // (rounds - turn)
                with e.loop(0, count) as index:
                    row = first.get() + index
                    visible = t.chunk.first_position + row // layout.group + 1 - segment * SEGMENT_TOKENS
                    result = (results + index * size).where(folds, t.waiting_result(row, segment))
                    with e.when(t.chunk.first_result.equals(SHARED)):
                        t.prefetch_result(result, to_write=True)
                    passed = (visible - t.a.window_tokens).at_least(0).at_most(SEGMENT_TOKENS)
                    query = t.place(row, t.a.queries, t.a.query_stride, t.a.query_step)
                    e.store_fields(
                        rows + index * QUERY_ROW_BYTES, QueryRow(query, passed, visible.at_most(SEGMENT_TOKENS), result)
                    )
                self.sweep(e, isa, Round(rows, count, subpages, scores, turn, rounds))
                with e.loop(0, count.where(folds, 0)) as index:
                    t.fold(totals + (first.get() + index) * size, results + index * size)
                first.set(first.get() + count)
        with e.loop(0, t.rows.where(folds, 0)) as row:
            t.finish(totals + row * size, row)
        with e.when(t.chunk.whole > NO_WHOLE):
            piece, t.chunk = t.chunk, e.fields(t.a.wholes + t.chunk.whole * CHUNK_BYTES, QueryChunk)
            counter_at = t.a.arrivals + (piece.whole * layout.heads + t.kv.head) * CACHE_LINE_BYTES
            done, awaited = (chunk.end_segment - chunk.first_segment for chunk in (piece, t.chunk))
            with e.when_last(counter_at, done, awaited):
                t.fold_waiting_results(self.has_sinks)

    def open_segment(self, t: Tile, following: Tile, subpages: Value, segment: Value) -> None:
        """Writes what `Round.subpages` lists."""
        t.list_subpages(subpages, segment)
        with t.e.when(segment + 1 < t.chunk.end_segment):
            t.list_subpages(subpages + SUBPAGE_LIST_BYTES, segment + 1)
        with t.e.when(segment + 1 >= t.chunk.end_segment):
            following.list_subpages(subpages + SUBPAGE_LIST_BYTES, following.chunk.first_segment)

    def sweep(self, e: Emitter, isa: Isa, round: Round[Value]) -> None:
        keys, values = (integers if kind.is_integer else floats for kind in (self.layout.keys, self.layout.values))
        segment = Segment(e, isa, self.layout, self.has_window, round)
        for count in e.each_case(round.row_count, range(1, isa.attention_rows + 1)):
            call_step(keys.score_keys, segment, count)
            call_step(values.weigh, segment)
            call_step(values.sum_values, segment, count)


def call_step(step: Callable[..., None], segment: Segment, *count: int) -> None:
    def body(callee: Emitter, *fields: Value) -> None:
        step(replace(segment, e=callee, round=Round(*fields)), *count)

    segment.e.subroutine(f"{step.__name__}{count}{segment.layout.head_size}", body, *segment.round)


@dataclass(frozen=True)
class FoldSegments:
    """Finishes the chunks that have pieces in common. The last of those would have to fold them all, alone."""

    layout: KvLayout
    has_sinks: bool = False

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        Tile(e, isa, self.layout, arguments, tile).fold_waiting_results(self.has_sinks)
