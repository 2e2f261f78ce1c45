"""Cuts a plan into passes, and writes each pass where the kernels read it."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from manyslot.native.host.memory import reserve
from manyslot.native.kernels.attention.kv_layout import KvLayout
from manyslot.native.kernels.attention.sparse import Indexer
from manyslot.native.runtime.attention_work import (
    AttentionWork,
    ChunkSource,
    PageTables,
    Queries,
    waiting_results_bytes,
)
from manyslot.native.runtime.kv_pool import KvPool
from manyslot.native.runtime.sparse_work import Choosers
from manyslot.native.runtime.table import Count, Numbers
from manyslot.slots.runner import BatchPlan, Span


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
        self._attention: dict[tuple[KvLayout, int, KvPool, ChunkSource], AttentionWork] = {}
        self._choosers: dict[Indexer, Choosers] = {}
        self.results: dict[KvLayout, NDArray[np.uint8]] = {}  # of segments that wait to be folded

    def queries(self, rows: Count) -> Queries:
        """`rows` counts either all tokens or the output rows."""
        return self.all_queries if rows is self.tokens.count else self.output_queries

    def choosers(self, indexer: Indexer) -> Choosers:
        return self._choosers.setdefault(indexer, Choosers(self.all_queries, indexer, self.most_tokens))

    def tables(self, pool: KvPool) -> PageTables:
        return self._tables.setdefault(pool, PageTables(pool, self.most_tokens))

    def attention(self, layout: KvLayout, window_tokens: int, pool: KvPool, queries: ChunkSource) -> AttentionWork:
        """From now on, every pass writes this work."""
        if layout not in self.results:
            self.results[layout] = reserve(waiting_results_bytes(layout), huge_pages=False)
        if (key := (layout, window_tokens, pool, queries)) not in self._attention:
            tables = self.tables(pool)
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
        for span in spans:
            _, position, span_tokens, _, logit_count, wants_hidden = span[:6]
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
