"""Runs batch plans on llama.cpp."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest

import numpy as np
from numpy.typing import NDArray

from manyslot.gpu_offload.context import Context
from manyslot.gpu_offload.model import Model
from manyslot.gpu_offload.sequences import Sequences
from manyslot.native.host.shares import Seat
from manyslot.slots.cache.page_pool import pages_for
from manyslot.slots.runner import BatchPlan, Outputs, Span

# In a smaller batch, ggml attends to one query at a time on the CPU, which is several times slower.
TILED_ATTENTION_TOKENS = 64


class LlamaCppRunner:
    """A `Runner` that caches by sequence. Pages only count its cells, so slot files hold tokens alone."""

    fingerprint, page_bytes = "llama.cpp", 0
    windows = states = None  # llama.cpp keeps both in its sequences

    def __init__(self, model: Model, seats: Sequence[Seat]) -> None:
        self.pool_pages = pages_for(model.layout.pool_tokens)
        self._model, self._context = model, Context(model, seats)
        self._sequences = Sequences(self._context, model.ids, model.most_running)
        self._no_hidden = np.empty((0, model.hidden_width), np.float32)
        self.fork, self.truncate, self.drop = self._sequences.fork, self._sequences.truncate, self._sequences.drop
        self.close, self.pulse = self._context.close, self._context.pulse
        self.threads = self._context.threads

    def run(self, plan: BatchPlan) -> Outputs:
        hidden = [self._hidden(piece) for span in plan if span.wants_hidden for piece in self._pieces(span)]
        logits = self._logits([span for span in plan if not span.wants_hidden])
        return Outputs(logits, np.concatenate([self._no_hidden, *hidden]))

    def _pieces(self, span: Span) -> list[Span]:
        first, end = span.first_position, span.first_position + len(span.tokens)
        pauses = self._sequences.pauses(span)
        if span.wants_hidden:
            pauses |= set(range(first, end, self._context.hidden_tokens)[1:])
        if span.logit_rows > self._model.ids:
            pauses |= set(range(end - span.logit_rows, end, self._model.ids)[1:])
        if not pauses:
            return [span]
        return [
            span._replace(
                first_position=start,
                tokens=span.tokens[start - first : stop - first],
                logit_rows=max(0, stop - max(start, end - span.logit_rows)),
            )
            for start, stop in pairwise([first, *sorted(pauses), end])
        ]

    def _hidden(self, piece: Span) -> NDArray[np.float32]:
        rows = self._context.hidden(self._with_id(piece))
        self._sequences.advance(piece)
        return rows

    def _logits(self, spans: list[Span]) -> NDArray[np.float32]:
        batches = [[piece for piece in pieces if piece] for pieces in zip_longest(*map(self._pieces, spans))]
        if not self._context.rewinds:
            batches = [sorted(batch, key=self._sequences.id_for) for batch in batches]
        batches = [part for batch in batches for part in self._within_row_limit(batch)]
        if batches == [spans]:
            return self._run_batch(spans)
        rows: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
        for batch in batches:
            ends = np.cumsum([piece.logit_rows for piece in batch])
            for piece, part in zip(batch, np.split(self._run_batch(batch).copy(), ends[:-1]), strict=True):
                rows[piece.sequence].append(part)
        none = np.empty((0, self._model.vocabulary_size), np.float32)
        return np.concatenate([none, *(part for span in spans for part in rows[span.sequence])])

    def _within_row_limit(self, pieces: list[Span]) -> Iterator[list[Span]]:
        """llama.cpp has room for a row of logits per id, and aborts on more. Only scored prompts want more."""
        start = rows = 0
        for index, piece in enumerate(pieces):
            if rows + piece.logit_rows > self._model.ids:
                yield pieces[start:index]
                start, rows = index, 0
            rows += piece.logit_rows
        yield pieces[start:]

    def _run_batch(self, pieces: list[Span]) -> NDArray[np.float32]:
        logits = self._context.logits([self._with_id(piece) for piece in pieces])
        for piece in pieces:
            self._sequences.advance(piece)
        return logits

    def _with_id(self, piece: Span) -> Span:
        return piece._replace(sequence=self._sequences.id_for(piece))

    def read_page(self, page: int) -> bytes:
        raise TypeError("llama.cpp's cache has no pages to read.")

    def write_page(self, page: int, content: bytes) -> None:
        raise TypeError("llama.cpp's cache has no pages to write.")
