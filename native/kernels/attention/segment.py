"""What a few query rows attend to at once: one segment of positions."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value, vector
from manyslot.native.kernels.attention.kv_layout import SUBPAGE_TOKENS, KvLayout

T = TypeVar("T")
SEGMENT_TOKENS = 256
SEGMENT_SUBPAGES = SEGMENT_TOKENS // SUBPAGE_TOKENS
NO_SCORE = -1e30
SUM_LANES = 16  # softmax has so many partial sums on every CPU, or its rounding would follow the vectors' width
SCORES = vector(F32, SUM_LANES)
SCORE_ROW_BYTES = 4 * SEGMENT_TOKENS + CACHE_LINE_BYTES  # the last line is for a scale


class QueryRow(NamedTuple, Generic[T]):
    query: T
    passed: T  # the segment's positions that a sliding window has left behind, perhaps all
    visible: T  # the end of those that it may see; neither count falls from one row to the next
    result: T  # gets the weighted sum of values, then the largest score and the sum of weights


QUERY_ROW_BYTES = 8 * len(QueryRow._fields)


def result_bytes(layout: KvLayout) -> int:
    return 4 * layout.head_size + CACHE_LINE_BYTES


class Round(NamedTuple, Generic[T]):
    """A tile sweeps a segment once for each round of rows."""

    rows: T
    row_count: T
    subpages: T  # lists the addresses of this segment's subpages, then those of the segment that runs next
    scores: T
    turn: T
    rounds: T


@dataclass(frozen=True)
class Segment:
    """Every step over it has the same arithmetic for any number of rows."""

    e: Emitter
    isa: Isa
    layout: KvLayout
    has_window: bool
    round: Round[Value]

    def row(self, index: Value | int) -> QueryRow[Value]:
        row: QueryRow[Value] = self.e.fields(self.round.rows + index * QUERY_ROW_BYTES, QueryRow)
        return row

    def vectors(self, count: int) -> int:
        """Few rows need more independent sums, to hide the latency of a multiply-add."""
        return 4 if count <= 3 else self.isa.attention_vectors

    def start(self, row: QueryRow[Value], multiple: int = 1) -> Value:
        return row.passed // multiple * multiple if self.has_window else self.e.constant(0)

    def score_at(self, row: Value | int, position: Value | int) -> Value:
        return self.round.scores + position * 4 + row * SCORE_ROW_BYTES

    def subpage(self, position: Value, *, later: Value | int = 0) -> Value:
        return self.e.load(self.round.subpages + position // SUBPAGE_TOKENS * 8 + later * 8)
