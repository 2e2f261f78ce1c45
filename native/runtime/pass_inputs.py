"""Cuts a plan into passes, and writes each pass where the kernels read it."""

import math
from array import array
from collections.abc import Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from manyslot.native.host.memory import reserve
from manyslot.native.kernels.attention.kv_layout import KvLayout
from manyslot.native.kernels.attention.paged import FOLDS_ITS_OWN, QueryChunk
from manyslot.native.kernels.attention.segment import SEGMENT_TOKENS, result_bytes
from manyslot.native.runtime.table import Count, Numbers
from manyslot.slots.runner import PAGE_TOKENS, BatchPlan, Span

# How many (token, segment) results may wait to be folded. Chunks past it stay whole, with the same bits.
WAITING_RESULTS = 2048
TILES_PER_WORKER = 4


class QueryChunks:
    def __init__(self, capacity: int) -> None:
        self._fields = Numbers(capacity * len(QueryChunk._fields))
        self.address, self.count = self._fields.address, Count()

    def set(self, chunks: list[QueryChunk[int]]) -> None:
        self._fields.set([*chain(*chunks)])
        self.count.set(len(chunks))


class AttentionWork:
    """A pass's chunks of queries, for the layers that have one KV layout and one size of window."""

    def __init__(self, layout: KvLayout, window_tokens: int, most_tokens: int, workers: int) -> None:
        self.layout, self.window_tokens, self._workers = layout, window_tokens, workers
        self.chunks, self.folds = (QueryChunks(most_tokens + WAITING_RESULTS) for _ in range(2))

    def write(self, chunks: list[QueryChunk[int]]) -> None:
        pieces, folds = self.split(chunks)
        self.chunks.set(pieces)
        self.folds.set(folds)

    def split(self, chunks: list[QueryChunk[int]]) -> tuple[list[QueryChunk[int]], list[QueryChunk[int]]]:
        """A chunk that would keep one worker busy while the rest wait becomes a piece per segment, and a fold."""
        if self.window_tokens:
            chunks = [chunk._replace(first_segment=self.oldest_visible(chunk) // SEGMENT_TOKENS) for chunk in chunks]
        costs = [chunk.tokens * (chunk.end_segment - chunk.first_segment) for chunk in chunks]
        tiles = self._workers * TILES_PER_WORKER
        fair_cost = sum(costs) * self.layout.heads / tiles if self._workers > 1 else math.inf
        pieces, folds, waiting = [], [], 0
        for chunk, cost in zip(chunks, costs, strict=True):
            if cost > fair_cost and cost > chunk.tokens and waiting + cost <= WAITING_RESULTS:
                folds.append(chunk._replace(first_result=waiting))
                for segment in range(chunk.first_segment, chunk.end_segment):
                    pieces.append(chunk._replace(first_segment=segment, end_segment=segment + 1, first_result=waiting))
                    waiting += chunk.tokens
            else:
                pieces.append(chunk)
        return pieces, folds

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
                current.append(span._replace(tokens=span.tokens[:room], logit_rows=max(0, span.logit_rows - later)))
            yield current
            span = span._replace(
                first_position=span.first_position + room,
                tokens=span.tokens[room:],
                logit_rows=min(span.logit_rows, later),
            )
            current, room = [], size
        current.append(span)
        room -= len(span.tokens)
    yield current


class PassInputs:
    """`write` calls no numpy: a pass leaves the caches cold, and each distinct call then costs tens of µs."""

    def __init__(self, most_tokens: int, workers: int, vocabulary: int, pool_pages: int) -> None:
        self.most_tokens, self.workers = most_tokens, workers
        self._vocabulary, self._pool_pages = vocabulary, pool_pages
        self.tokens, self.positions, self.pages, self.output_rows, self.logit_rows = (
            Numbers(most_tokens) for _ in range(5)
        )
        self.page_tables_at = Count()
        self._page_tables, self.reached_pages = array("q"), 0
        self._attention: dict[tuple[KvLayout, int], AttentionWork] = {}
        self.results: dict[KvLayout, NDArray[np.uint8]] = {}  # of segments that wait to be folded

    def attention(self, layout: KvLayout, window_tokens: int) -> AttentionWork:
        """From now on, every pass writes this work."""
        if layout not in self.results:
            self.results[layout] = reserve(waiting_results_bytes(layout), huge_pages=False)
        if (key := (layout, window_tokens)) not in self._attention:
            self._attention[key] = AttentionWork(layout, window_tokens, self.most_tokens, self.workers)
        return self._attention[key]

    def write(self, spans: BatchPlan) -> tuple[int, list[int]]:
        """Returns how many rows of logits the pass makes, and which of its outputs are wanted as hidden states."""
        tokens: list[int] = []
        positions: list[int] = []
        token_pages: list[int] = []
        page_tables: list[int] = []
        outputs: list[int] = []
        logit_rows: list[int] = []
        hidden_rows: list[int] = []
        chunks: list[QueryChunk[int]] = []
        for _, position, span_tokens, pages, logit_count, wants_hidden, *_ in spans:
            end, row, table = position + len(span_tokens), len(tokens), len(page_tables)
            if end > len(pages) * PAGE_TOKENS or position < 0:
                raise ValueError("A span's pages do not cover its positions.")
            tokens += span_tokens
            positions += range(position, end)
            page_tables += pages
            if wants_hidden:
                hidden_rows += range(len(outputs), len(outputs) + len(span_tokens))
            outputs += range(row if wants_hidden else len(tokens) - logit_count, len(tokens))
            logit_rows += range(len(outputs) - logit_count, len(outputs))
            while position < end:
                count = min(end - position, PAGE_TOKENS - position % PAGE_TOKENS)
                token_pages += [pages[position // PAGE_TOKENS]] * count
                chunks.append(QueryChunk(row, count, position, table, 0, position // SEGMENT_TOKENS + 1, FOLDS_ITS_OWN))
                row, position = row + count, position + count
        self.reached_pages = max(page_tables) + 1
        if min(*tokens, *page_tables) < 0 or max(tokens) >= self._vocabulary or self.reached_pages > self._pool_pages:
            raise ValueError("A plan names a token or a page that does not exist.")
        self.tokens.set(tokens)
        self.positions.set(positions)
        self.pages.set(token_pages)
        self.output_rows.set(outputs)
        self.logit_rows.set(logit_rows)
        self._page_tables = array("q", page_tables)
        self.page_tables_at.set(self._page_tables.buffer_info()[0])
        for attention in self._attention.values():
            attention.write(chunks)
        return len(logit_rows), hidden_rows
