"""Cuts a pass's queries into the chunks that attention's tiles take."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple, Protocol

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES
from manyslot.native.host.memory import reserve
from manyslot.native.kernels.attention.kv_layout import KvLayout
from manyslot.native.kernels.attention.paged import FOLDS_ITS_OWN, NO_WHOLE, SHARED, QueryChunk, Sharer
from manyslot.native.kernels.attention.segment import SEGMENT_TOKENS, result_bytes
from manyslot.native.runtime.kv_pool import KvPool
from manyslot.native.runtime.table import Count, Numbers
from manyslot.slots.runner import PAGE_TOKENS, BatchPlan

# How many (token, segment) results may wait to be folded. Chunks past it stay whole, with the same bits.
WAITING_RESULTS = 2048
TILES_PER_WORKER = 4
LEAST_ROWS = 16  # of queries: with fewer, a tile waits for its keys and values
UNEVEN_ROWS = 1.5  # a cut by rows may leave a tile so many times a worker's share
MOST_SHARING_TOKENS = 16  # a larger chunk has enough rows of its own to pay for a read
SEGMENT_PAGES = SEGMENT_TOKENS // PAGE_TOKENS
# Workers wait while this module runs, so its loops avoid calls. This is twice as fast as `QueryChunk(...)`.
_chunk_of: Callable[[tuple[int, ...]], QueryChunk[int]] = partial(tuple.__new__, QueryChunk)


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
                page = position // PAGE_TOKENS
                stop = (page + 1) * PAGE_TOKENS
                token_pages += [pages[page]] * ((stop if stop < end else end) - position)
                position = stop
        if min(tables) < 0 or (reached_pages := max(tables) + 1) > self._pool.pages:
            raise ValueError("A plan names a page that does not exist.")
        self._pool.commit(reached_pages)
        self.token_pages.set(token_pages)
        self.pages, self._tables = tables, array("q", tables)
        self.address_at.set(self._tables.buffer_info()[0])


class ChunkSource(Protocol):
    @property
    def reads_whole_pages(self) -> bool:
        """Only then can chunks with the same pages share their reads."""

    def chunks(self, tables: PageTables) -> list[QueryChunk[int]]: ...


class Queries:
    """The rows that attend: the last so many tokens of each span."""

    reads_whole_pages = True

    def __init__(self, most_tokens: int) -> None:
        self.positions = Numbers(most_tokens)
        self.ranges: list[range] = []

    def write(self, ranges: list[range]) -> None:
        """Each span has a range of positions."""
        self.ranges = ranges
        self.positions.set([*chain(*ranges)])

    def chunks(self, tables: PageTables) -> list[QueryChunk[int]]:
        chunks, row = [], 0
        for positions, table in zip(self.ranges, tables.starts, strict=True):
            position, end = positions.start, positions.stop
            while position < end:
                room, segments = PAGE_TOKENS - position % PAGE_TOKENS, position // SEGMENT_TOKENS + 1
                count = room if position + room < end else end - position
                chunks.append(_chunk_of((row, count, position, table, 0, segments, FOLDS_ITS_OWN, NO_WHOLE)))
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

    if len({pages[chunk.page_table] for chunk in chunks}) == len(chunks):
        return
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
            yield QueryChunk(at, tokens, position, folds[0].page_table, segment, end, SHARED, NO_WHOLE)


def interleaved(*kinds: list[QueryChunk[int]]) -> list[QueryChunk[int]]:
    """Gives each worker's share as much of each kind. A worker that must steal cannot prefetch its next tile."""
    places = [((index + 0.5) / len(kind), piece) for kind in kinds for index, piece in enumerate(kind)]
    return [piece for _, piece in sorted(places)]


class Split(NamedTuple):
    pieces: list[QueryChunk[int]]
    wholes: list[QueryChunk[int]]  # each is folded by its last piece
    folds: list[QueryChunk[int]]  # these have pieces in common, and wait for `FoldSegments`
    sharers: list[Sharer[int]]


class AttentionWork:
    """A pass's chunks of queries, for the layers that have the same KV layout, window, pool and rows."""

    def __init__(
        self,
        layout: KvLayout,
        window_tokens: int,
        tables: PageTables,
        queries: ChunkSource,
        most_tokens: int,
        workers: int,
    ) -> None:
        self.layout, self.window_tokens, self._workers = layout, window_tokens, workers
        self.tables, self.queries = tables, queries
        self.chunks = QueryChunks(most_tokens + WAITING_RESULTS)
        self.wholes, self.folds = QueryChunks(most_tokens), QueryChunks(most_tokens)
        self.arrivals = reserve(most_tokens * layout.heads * CACHE_LINE_BYTES, huge_pages=False)
        self.sharers_at, self._sharers = Count(), array("q")

    def write(self) -> None:
        pages = self.tables.pages if self.queries.reads_whole_pages else ()
        pieces, wholes, folds, sharers = self.last_split = self.split(self.queries.chunks(self.tables), pages)
        self.chunks.set(pieces)
        self.wholes.set(wholes)
        self.folds.set(folds)
        self._sharers = array("q", chain(*sharers))
        self.sharers_at.set(self._sharers.buffer_info()[0])

    def split(self, chunks: list[QueryChunk[int]], pages: Sequence[int] = ()) -> Split:
        """A chunk that would keep one worker busy while the rest wait is cut: by its rows, or else by its segments.

        Chunks whose first segments are the same `pages` have their pieces of those in common.
        """
        if self.window_tokens:
            chunks = [chunk._replace(first_segment=self.oldest_visible(chunk) // SEGMENT_TOKENS) for chunk in chunks]
        costs = [tokens * (end - first) for _, tokens, _, _, first, end, _, _ in chunks]
        share_cost = sum(costs) * self.layout.heads / self._workers if self._workers > 1 else math.inf
        fair_cost = share_cost / TILES_PER_WORKER
        runs = list(shared_runs(chunks, pages)) if pages and not self.window_tokens else []
        if not runs and max(costs, default=0) <= max(fair_cost, 1):
            return Split(chunks, [], [], [])
        shared_ends = {index: segments.stop for indices, segments in runs for index in indices}
        pieces: list[QueryChunk[int]] = []
        wholes: list[QueryChunk[int]] = []
        folds, waiting = {}, 0
        for index, chunk in enumerate(chunks):
            parts, most_cost, is_sharing = [chunk], fair_cost, index in shared_ends
            if chunk.tokens * self.layout.group >= 2 * LEAST_ROWS and not is_sharing:
                parts, most_cost = self._by_rows(chunk, share_cost), share_cost * UNEVEN_ROWS
            for part in parts:
                row, tokens, position, table, oldest, end, _, _ = part
                first, cost = shared_ends.get(index, oldest), tokens * (end - oldest)
                count = min(math.ceil(tokens * (end - first) / most_cost), end - first) or 1
                if (count == 1 and not is_sharing) or waiting + cost > WAITING_RESULTS:
                    pieces.append(part)
                    continue
                whole = QueryChunk(row, tokens, position, table, oldest, end, waiting, NO_WHOLE)
                number = NO_WHOLE if is_sharing else len(wholes)
                for start, stop in pairwise([first + (end - first) * cut // count for cut in range(count + 1)]):
                    result = waiting + (start - oldest) * tokens
                    pieces.append(QueryChunk(row, tokens, position, table, start, stop, result, number))
                if is_sharing:
                    folds[index] = whole
                else:
                    wholes.append(whole)
                waiting += cost
        shared: list[QueryChunk[int]] = []
        sharers: list[Sharer[int]] = []
        for indices, segments in runs:
            members = [folds[index] for index in indices if index in folds]
            shared += shared_pieces(members, segments, fair_cost / 2, sharers)
        return Split(interleaved(pieces, shared) if shared else pieces, wholes, list(folds.values()), sharers)

    def _by_rows(self, chunk: QueryChunk[int], share_cost: float) -> list[QueryChunk[int]]:
        """Aims at the same whole number of tiles for every worker."""
        row, tokens, position, *rest = chunk
        shares = tokens * (chunk.end_segment - chunk.first_segment) / share_cost
        most = tokens // -(-LEAST_ROWS // self.layout.group)
        counts = [round(shares * tiles) for tiles in range(1, TILES_PER_WORKER + 1)]
        count = max([count for count in counts if count <= most], default=most) or 1
        cuts = pairwise([tokens * cut // count for cut in range(count + 1)])
        return [QueryChunk(row + start, stop - start, position + start, *rest) for start, stop in cuts]

    def oldest_visible(self, chunk: QueryChunk[int]) -> int:
        return max(chunk.first_position + 1 - self.window_tokens, 0) if self.window_tokens else 0


def waiting_results_bytes(layout: KvLayout) -> int:
    return WAITING_RESULTS * layout.heads * layout.group * result_bytes(layout)
