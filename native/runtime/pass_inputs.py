"""Cuts a plan into passes, and writes each pass where the kernels read it."""

from array import array
from collections.abc import Iterable, Iterator

from manyslot.native.host.memory import reserve
from manyslot.native.kernels.attention.kv_layout import KvLayout
from manyslot.native.kernels.attention.paged import FOLDS_ITS_OWN, QueryChunk
from manyslot.native.kernels.attention.segment import SEGMENT_TOKENS, result_bytes
from manyslot.native.runtime.attention_jobs import WAITING_RESULTS, AttentionJobs
from manyslot.native.runtime.table import Count, Numbers
from manyslot.slots.runner import PAGE_TOKENS, BatchPlan, Span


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
    """No numpy here: a pass leaves the caches cold, and each distinct numpy call then costs tens of microseconds."""

    def __init__(
        self, most_tokens: int, layout: KvLayout, workers: int, vocabulary: int, pool_pages: int, windows: Iterable[int]
    ) -> None:
        self.most_tokens, self._vocabulary, self._pool_pages = most_tokens, vocabulary, pool_pages
        self.tokens, self.positions, self.pages, self.output_rows, self.logit_rows = (
            Numbers(most_tokens) for _ in range(5)
        )
        self.attention = {window: AttentionJobs(most_tokens, layout.heads, workers, window) for window in windows}
        self.page_tables_at = Count()
        self.results = reserve(WAITING_RESULTS * layout.heads * layout.group * result_bytes(layout), huge_pages=False)
        self._page_tables, self.reached_pages = array("q"), 0

    def write(self, spans: BatchPlan) -> tuple[int, list[int]]:
        """Returns how many rows of logits the pass makes, and which of its outputs are wanted as hidden states."""
        tokens: list[int] = []
        positions: list[int] = []
        token_pages: list[int] = []
        page_tables: list[int] = []
        outputs: list[int] = []
        logit_rows: list[int] = []
        hidden_rows: list[int] = []
        jobs: list[QueryChunk[int]] = []
        for _, position, span_tokens, pages, logit_count, wants_hidden in spans:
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
                jobs.append(QueryChunk(row, count, position, table, 0, position // SEGMENT_TOKENS + 1, FOLDS_ITS_OWN))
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
        for attention in self.attention.values():
            attention.write(jobs)
        return len(logit_rows), hidden_rows
