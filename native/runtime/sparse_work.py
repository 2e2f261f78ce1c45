"""Parts a pass's queries under sparse attention: early tokens read all before them, and later ones choose blocks."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from manyslot.native.host.memory import reserve
from manyslot.native.kernels.attention.paged import FOLDS_ITS_OWN, NO_WHOLE, QueryChunk
from manyslot.native.kernels.attention.segment import SEGMENT_TOKENS
from manyslot.native.kernels.attention.sparse import Chooser, Indexer
from manyslot.native.runtime.attention_work import PageTables, Queries
from manyslot.native.runtime.table import Count, Numbers


@dataclass(frozen=True)
class EarlyQueries:
    queries: Queries
    end: int  # of their positions
    reads_whole_pages = True

    def chunks(self, tables: PageTables) -> list[QueryChunk[int]]:
        early = (chunk for chunk in self.queries.chunks(tables) if chunk.first_position < self.end)
        return [chunk._replace(tokens=min(chunk.tokens, self.end - chunk.first_position)) for chunk in early]


class Choosers:
    """`chunks` also writes them where the indexer's kernels read them."""

    reads_whole_pages = False

    def __init__(self, queries: Queries, indexer: Indexer, most_tokens: int) -> None:
        self._queries, self._indexer = queries, indexer
        self._fields, self._scores = Numbers(most_tokens * len(Chooser._fields)), np.empty(0, np.uint8)
        self.address, self.count, self.scores_at = self._fields.address, Count(), Count()
        self.listed: list[Chooser[int]] = []

    def chunks(self, tables: PageTables) -> list[QueryChunk[int]]:
        indexer, chunks, first_row, score_bytes = self._indexer, [], 0, 0
        self.listed = []
        for positions, table in zip(self._queries.ranges, tables.starts, strict=True):
            for position in range(max(positions.start, indexer.dense_tokens), positions.stop):
                row, (blocks, unfinished) = (
                    first_row + position - positions.start,
                    divmod(position + 1, indexer.block_tokens),
                )
                last = indexer.chosen_blocks * indexer.block_tokens + unfinished - 1
                chunks.append(QueryChunk(row, 1, last, table, 0, last // SEGMENT_TOKENS + 1, FOLDS_ITS_OWN, NO_WHOLE))
                self.listed.append(Chooser(row, blocks, table, score_bytes))
                score_bytes += indexer.score_bytes(position)
            first_row += len(positions)
        if score_bytes > len(self._scores):
            self._scores = reserve(2 * score_bytes, huge_pages=False)
            self.scores_at.set(self._scores.ctypes.data)
        self._fields.set([*chain(*self.listed)])
        self.count.set(len(self.listed))
        return chunks
