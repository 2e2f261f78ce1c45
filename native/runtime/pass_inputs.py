"""Cuts a plan into passes, and writes each pass where the kernels read it."""

import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyslot.native.host.memory import reserve
from manyslot.native.kernels.attention.kv_layout import KvLayout
from manyslot.native.kernels.attention.paged import FOLDS_ITS_OWN, SHARED, QueryChunk, Sharer
from manyslot.native.kernels.attention.segment import SEGMENT_TOKENS, result_bytes
from manyslot.native.runtime.kv_pool import KvPool
from manyslot.native.runtime.table import Count, Numbers
from manyslot.slots.runner import PAGE_TOKENS, BatchPlan, Span

# How many (token, segment) results may wait to be folded. Chunks past it stay whole, with the same bits.
WAITING_RESULTS = 2048
TILES_PER_WORKER = 4
MOST_SHARING_TOKENS = 16  # a larger chunk has enough rows of its own to pay for a read
SEGMENT_PAGES = SEGMENT_TOKENS // PAGE_TOKENS


class QueryChunks:
    def __init__(self, capacity: int) -> None:
        self._fields = Numbers(capacity * len(QueryChunk._fields))
        self.address, self.count = self._fields.address, Count()

    def set(self, chunks: list[QueryChunk[int]]) -> None:
        self._fields.set([*chain(*chunks)])
        self.count.set(len(chunks))


class PageTables:
    """The pages that a pass reads and writes in one pool."""

    def __init__(self, pool: KvPool, most_tokens: int) -> None:
        self.token_pages, self.address_at = Numbers(most_tokens), Count()
        self.starts: list[int] = []  # of each span's table, as if it began at position 0
        self.pages: list[int] = []  # the tables, one after another
        self._pool, self._tables = pool, array("q")

    def write(self, spans: BatchPlan) -> None:
        tables: list[int] = []
        token_pages: list[int] = []
        self.starts, window_tokens = [], self._pool.window_tokens
        for span in spans:
            position, pages = span.first_position, span.window_pages if window_tokens else span.pages
            end = position + len(span.tokens)
            if end > len(pages) * PAGE_TOKENS or position < 0:
                raise ValueError("A span's pages do not cover its positions.")
            unread = max(position + 1 - window_tokens, 0) // SEGMENT_TOKENS * SEGMENT_PAGES if window_tokens else 0
            self.starts.append(len(tables) - unread)
            tables += pages[unread:]
            while position < end:
                count = min(end - position, PAGE_TOKENS - position % PAGE_TOKENS)
                token_pages += [pages[position // PAGE_TOKENS]] * count
                position += count
        if min(tables) < 0 or (reached_pages := max(tables) + 1) > self._pool.pages:
            raise ValueError("A plan names a page that does not exist.")
        self._pool.commit(reached_pages)
        self.token_pages.set(token_pages)
        self.pages, self._tables = tables, array("q", tables)
        self.address_at.set(self._tables.buffer_info()[0])


class Queries:
    """The rows that attend: the last so many tokens of each span."""

    def __init__(self, most_tokens: int) -> None:
        self.positions = Numbers(most_tokens)
        self._ranges: list[range] = []

    def write(self, ranges: list[range]) -> None:
        """Each span has a range of positions."""
        self._ranges = ranges
        self.positions.set([*chain(*ranges)])

    def chunks(self, tables: PageTables) -> list[QueryChunk[int]]:
        chunks, row = [], 0
        for positions, table in zip(self._ranges, tables.starts, strict=True):
            position = positions.start
            while position < positions.stop:
                count = min(positions.stop - position, PAGE_TOKENS - position % PAGE_TOKENS)
                chunks.append(QueryChunk(row, count, position, table, 0, position // SEGMENT_TOKENS + 1, FOLDS_ITS_OWN))
                row, position = row + count, position + count
        return chunks


def shared_runs(chunks: list[QueryChunk[int]], pages: Sequence[int]) -> Iterator[tuple[list[int], range]]:
    """Finds which small chunks have which whole segments in common. A run comes before those that branch off it."""

    def by_pages(indices: list[int], segment: int) -> list[list[int]]:
        groups: dict[tuple[int, ...], list[int]] = {}
        for index in indices:
            if segment + 1 < chunks[index].end_segment:
                first = chunks[index].page_table + segment * SEGMENT_PAGES
                groups.setdefault(tuple(pages[first : first + SEGMENT_PAGES]), []).append(index)
        return [group for group in groups.values() if len(group) > 1]

    small = [index for index, chunk in enumerate(chunks) if chunk.tokens <= MOST_SHARING_TOKENS]
    unexplored = [(group, 0) for group in by_pages(small, 0)]
    while unexplored:
        group, first = unexplored.pop()
        end = first + 1
        while (branches := by_pages(group, end)) == [group]:
            end += 1
        yield group, range(first, end)
        unexplored += [(branch, end) for branch in branches]


def shared_pieces(
    folds: list[QueryChunk[int]], segments: range, most_cost: float, sharers: list[Sharer[int]]
) -> Iterator[QueryChunk[int]]:
    """Appends the chunks' tokens to `sharers`. A page's worth of them keeps a core busy on a segment."""
    first, position = len(sharers), segments.stop * SEGMENT_TOKENS  # from there, the segments are seen whole
    for chunk in folds:
        sharers += (Sharer(chunk.first_row + at, chunk.first_result + at, chunk.tokens) for at in range(chunk.tokens))
    for at in range(first, len(sharers), PAGE_TOKENS):
        tokens = min(PAGE_TOKENS, len(sharers) - at)
        step = max(int(min(most_cost / tokens, len(segments))), 1)
        for segment in segments[::step]:
            end = min(segment + step, segments.stop)
            yield QueryChunk(at, tokens, position, folds[0].page_table, segment, end, SHARED)


def interleaved(*kinds: list[QueryChunk[int]]) -> list[QueryChunk[int]]:
    """Gives each worker's share as much of each kind. A worker that must steal cannot prefetch its next tile."""
    places = [((index + 0.5) / len(kind), piece) for kind in kinds for index, piece in enumerate(kind)]
    return [piece for _, piece in sorted(places)]


class Split(NamedTuple):
    pieces: list[QueryChunk[int]]
    folds: list[QueryChunk[int]]
    sharers: list[Sharer[int]]


class AttentionWork:
    """A pass's chunks of queries, for the layers that have the same KV layout, window, pool and rows."""

    def __init__(
        self, layout: KvLayout, window_tokens: int, tables: PageTables, queries: Queries, most_tokens: int, workers: int
    ) -> None:
        self.layout, self.window_tokens, self._workers = layout, window_tokens, workers
        self.tables, self.queries = tables, queries
        self.chunks, self.folds = (QueryChunks(most_tokens + WAITING_RESULTS) for _ in range(2))
        self.sharers_at, self._sharers = Count(), array("q")

    def write(self) -> None:
        pieces, folds, sharers = self.split(self.queries.chunks(self.tables), self.tables.pages)
        self.chunks.set(pieces)
        self.folds.set(folds)
        self._sharers = array("q", chain(*sharers))
        self.sharers_at.set(self._sharers.buffer_info()[0])

    def split(self, chunks: list[QueryChunk[int]], pages: Sequence[int] = ()) -> Split:
        """A chunk that would keep one worker busy while the rest wait becomes a piece per segment, and a fold.

        So do chunks whose first segments are the same `pages`, and these have their pieces in common.
        """
        if self.window_tokens:
            chunks = [chunk._replace(first_segment=self.oldest_visible(chunk) // SEGMENT_TOKENS) for chunk in chunks]
        costs = [chunk.tokens * (chunk.end_segment - chunk.first_segment) for chunk in chunks]
        tiles = self._workers * TILES_PER_WORKER
        fair_cost = sum(costs) * self.layout.heads / tiles if self._workers > 1 else math.inf
        runs = list(shared_runs(chunks, pages)) if pages and not self.window_tokens else []
        shared_ends = {index: segments.stop for indices, segments in runs for index in indices}
        pieces, folds, waiting = [], {}, 0
        for index, (chunk, cost) in enumerate(zip(chunks, costs, strict=True)):
            first, end = shared_ends.get(index, chunk.first_segment), chunk.end_segment
            is_long = chunk.tokens * (end - first) > max(fair_cost, chunk.tokens)
            if (is_long or index in shared_ends) and waiting + cost <= WAITING_RESULTS:
                folds[index], step = chunk._replace(first_result=waiting), 1 if is_long else end - first
                for segment in range(first, end, step):
                    result = waiting + (segment - chunk.first_segment) * chunk.tokens
                    pieces.append(
                        chunk._replace(first_segment=segment, end_segment=segment + step, first_result=result)
                    )
                waiting += cost
            else:
                pieces.append(chunk)
        shared: list[QueryChunk[int]] = []
        sharers: list[Sharer[int]] = []
        for indices, segments in runs:
            members = [folds[index] for index in indices if index in folds]
            shared += shared_pieces(members, segments, fair_cost / 2, sharers)
        return Split(interleaved(pieces, shared) if shared else pieces, list(folds.values()), sharers)

    def oldest_visible(self, chunk: QueryChunk[int]) -> int:
        return max(chunk.first_position + 1 - self.window_tokens, 0) if self.window_tokens else 0


def waiting_results_bytes(layout: KvLayout) -> int:
    return WAITING_RESULTS * layout.heads * layout.group * result_bytes(layout)


def passes(plan: BatchPlan, most_tokens: int) -> Iterator[BatchPlan]:
    """Passes of even size, since a small last one would cost a whole read of the weights for little."""
    total = sum(len(span.tokens) for span in plan)
    if total <= most_tokens:
        yield plan
        return
    size = -(-total // -(-total // most_tokens))
    current: list[Span] = []
    room = size
    for span in plan:
        while len(span.tokens) > room:
            later = len(span.tokens) - room
            if room:
                rows, tentative = max(0, span.logit_rows - later), max(0, span.tentative_tokens - later)
                current.append(span._replace(tokens=span.tokens[:room], logit_rows=rows, tentative_tokens=tentative))
            yield current
            span = span._replace(
                first_position=span.first_position + room,
                tokens=span.tokens[room:],
                logit_rows=min(span.logit_rows, later),
                tentative_tokens=min(span.tentative_tokens, later),
            )
            current, room = [], size
        current.append(span)
        room -= len(span.tokens)
    yield current


class PassInputs:
    """`write` calls no numpy: a pass leaves the caches cold, and each distinct call then costs tens of µs."""

    def __init__(self, most_tokens: int, workers: int, vocabulary: int) -> None:
        self.most_tokens, self.workers, self._vocabulary = most_tokens, workers, vocabulary
        self.tokens, self.output_rows, self.logit_rows = (Numbers(most_tokens) for _ in range(3))
        self.all_queries, self.output_queries = Queries(most_tokens), Queries(most_tokens)
        self._tables: dict[KvPool, PageTables] = {}
        self._attention: dict[tuple[KvLayout, int, KvPool, Queries], AttentionWork] = {}
        self.results: dict[KvLayout, NDArray[np.uint8]] = {}  # of segments that wait to be folded

    def attention(self, layout: KvLayout, window_tokens: int, pool: KvPool, rows: Count) -> AttentionWork:
        """From now on, every pass writes this work. `rows` counts either all tokens or the output rows."""
        queries = self.all_queries if rows is self.tokens.count else self.output_queries
        if layout not in self.results:
            self.results[layout] = reserve(waiting_results_bytes(layout), huge_pages=False)
        if (key := (layout, window_tokens, pool, queries)) not in self._attention:
            tables = self._tables.setdefault(pool, PageTables(pool, self.most_tokens))
            self._attention[key] = AttentionWork(layout, window_tokens, tables, queries, self.most_tokens, self.workers)
        return self._attention[key]

    def write(self, spans: BatchPlan) -> tuple[int, list[int]]:
        """Returns how many rows of logits the pass makes, and which of its outputs are wanted as hidden states."""
        tokens: list[int] = []
        positions: list[range] = []
        output_positions: list[range] = []
        outputs: list[int] = []
        logit_rows: list[int] = []
        hidden_rows: list[int] = []
        for _, position, span_tokens, _, logit_count, wants_hidden, *_ in spans:
            end, wanted = position + len(span_tokens), len(span_tokens) if wants_hidden else logit_count
            tokens += span_tokens
            positions.append(range(position, end))
            output_positions.append(range(end - wanted, end))
            if wants_hidden:
                hidden_rows += range(len(outputs), len(outputs) + wanted)
            outputs += range(len(tokens) - wanted, len(tokens))
            logit_rows += range(len(outputs) - logit_count, len(outputs))
        if min(tokens) < 0 or max(tokens) >= self._vocabulary:
            raise ValueError("A plan names a token that does not exist.")
        for tables in self._tables.values():
            tables.write(spans)
        self.tokens.set(tokens)
        self.all_queries.write(positions)
        self.output_queries.write(output_positions)
        self.output_rows.set(outputs)
        self.logit_rows.set(logit_rows)
        for attention in self._attention.values():
            attention.write()
        return len(logit_rows), hidden_rows

    def skip_attention(self) -> None:
        """The pass that was just written only stores KV: nothing reads what its queries would find."""
        for attention in self._attention.values():
            attention.chunks.set([])
            attention.folds.set([])
