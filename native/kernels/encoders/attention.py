"""Attention in both directions within each input, straight from the rows that the QKV matmul wrote.

Each query owns one lane. So softmax sums nothing across lanes, no mask is needed, and a query's bits depend neither on
its neighbours nor on the width of the CPU's vectors.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value
from manyslot.native.kernels.maths import exp

T = TypeVar("T")
SEGMENT_KEYS = 128  # whose scores stay in the first-level cache
KEYS_READ_PAST_THE_END = 8  # at most. Their scores are not used.


class Queries(NamedTuple, Generic[T]):
    """Up to `Isa.tile_rows` consecutive rows of one input."""

    first_row: T
    rows: T
    first_key_row: T
    keys: T


class AttentionArguments(NamedTuple, Generic[T]):
    queries: T  # a list of `Queries`
    count_at: T  # of those
    query_rows: T
    key_rows: T
    value_rows: T
    query_biases: T  # the keys' biases add the same to all of a query's scores, and so change nothing
    value_biases: T
    target: T
    target_stride: T


@dataclass(frozen=True)
class AttendBothWays:
    """A tile is one head of one `Queries`. Neighbours share a head, whose keys and values then stay in the cache."""

    head_size: int
    row_stride: int  # a constant, so that one register addresses every key

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: AttentionArguments[Value] = e.fields(arguments, AttentionArguments)
        count = e.load(a.count_at)
        queries_at = a.queries + tile % count * (8 * len(Queries._fields))
        needed = (e.fields(queries_at, Queries).rows + (isa.lanes - 1)) // isa.lanes
        for vectors in e.each_case(needed, range(1, isa.panels + 1)):
            body = partial(self._attend, isa, vectors)
            e.subroutine(f"attend{vectors}", body, arguments, queries_at, tile // count * (4 * self.head_size))

    def _attend(self, isa: Isa, vectors: int, e: Emitter, arguments: Value, queries_at: Value, head_at: Value) -> None:
        a: AttentionArguments[Value] = e.fields(arguments, AttentionArguments)
        q: Queries[Value] = e.fields(queries_at, Queries)
        size, stride, lanes = self.head_size, self.row_stride, _Lanes(e, isa, vectors)
        queries, mixed, scores = (e.stack(lines * lanes.line_bytes) for lines in (size, size, SEGMENT_KEYS))
        with e.loop(0, vectors * isa.lanes) as lane:  # spare lanes repeat the last query
            row = a.query_rows + (q.first_row + lane.at_most(q.rows - 1)) * stride + head_at
            for index in range(size):
                e.store(queries + lane * 4 + index * lanes.line_bytes, e.load(row + 4 * index, F32))
        with e.loop(0, size) as value:
            bias = e.load(a.query_biases + head_at + value * 4, F32)
            lanes.store(queries, value, [(each + bias) * size**-0.5 for each in lanes.load(queries, value)])
            lanes.store(mixed, value, [lanes.zero] * vectors)

        largest = [e.variable(e.constant(-1e30, isa.floats)) for _ in range(vectors)]
        totals = [e.variable(lanes.zero) for _ in range(vectors)]
        with e.loop(0, q.keys, SEGMENT_KEYS) as first:
            keys, at = (q.keys - first).at_most(SEGMENT_KEYS), (q.first_key_row + first) * stride + head_at
            with e.loop(0, keys, lanes.group) as key:
                start = [[lanes.zero] * vectors] * lanes.group
                sums = lanes.add_products(start, queries, size, a.key_rows + at + key * stride, 4, stride)
                for index, line in enumerate(sums):
                    lanes.store(scores, key + index, line)
            earlier = [each.get() for each in largest]
            with e.loop(0, keys) as key:
                for most, score in zip(largest, lanes.load(scores, key), strict=True):
                    most.set(score.at_least(most.get()))
            kept = [exp(isa, before - now.get()) for before, now in zip(earlier, largest, strict=True)]
            for total, factor in zip(totals, kept, strict=True):
                total.set(total.get() * factor)
            with e.loop(0, keys) as key:
                weights = [exp(isa, x - most.get()) for x, most in zip(lanes.load(scores, key), largest, strict=True)]
                lanes.store(scores, key, weights)
                for total, weight in zip(totals, weights, strict=True):
                    total.set(total.get() + weight)
            with e.loop(0, size, lanes.group) as value:
                lines = (lanes.load(mixed, value + index) for index in range(lanes.group))
                start = [[x * factor for x, factor in zip(line, kept, strict=True)] for line in lines]
                sums = lanes.add_products(start, scores, keys, a.value_rows + at + value * 4, stride, 4)
                for index, line in enumerate(sums):
                    lanes.store(mixed, value + index, line)

        inverses = [lanes.zero.like(1) / total.get() for total in totals]
        with e.loop(0, size) as value:
            bias, line = e.load(a.value_biases + head_at + value * 4, F32), lanes.load(mixed, value)
            lanes.store(mixed, value, [isa.fma(x, inverse, bias) for x, inverse in zip(line, inverses, strict=True)])
        with e.loop(0, q.rows) as lane:
            row = a.target + (q.first_row + lane) * a.target_stride + head_at
            for index in range(size):
                e.store(row + 4 * index, e.load(mixed + lane * 4 + index * lanes.line_bytes, F32))


class _Lanes:
    """Works on lines: a few vectors, with one number for each query."""

    def __init__(self, e: Emitter, isa: Isa, vectors: int) -> None:
        self._e, self._isa, self._vectors = e, isa, vectors
        self.line_bytes, self.zero = 4 * isa.lanes * vectors, e.constant(0, isa.floats)
        self.group = 8 if isa.float_tile_tokens >= 8 else 4  # lines of sums that have room in the registers

    def load(self, lines: Value, line: Value) -> list[Value]:
        start, isa = lines + line * self.line_bytes, self._isa
        return [self._e.load(start + 4 * isa.lanes * index, isa.floats) for index in range(self._vectors)]

    def store(self, lines: Value, line: Value, content: list[Value]) -> None:
        for index, each in enumerate(content):
            self._e.store(lines + line * self.line_bytes + 4 * self._isa.lanes * index, each)

    def add_products(
        self, start: list[list[Value]], lines: Value, count: Value | int, factors: Value, step: int, apart: int
    ) -> list[list[Value]]:
        """Sum number i gains each of `count` lines in turn, line j times the float at factors + j*step + i*apart."""
        e, isa = self._e, self._isa
        sums = [[e.variable(each) for each in line] for line in start]
        with e.loop(0, count) as number:
            line, factors_at = self.load(lines, number), factors + number * step
            scalars = [e.load(factors_at + index * apart, F32) for index in range(self.group)]
            for index, vector in product(range(self.group), range(self._vectors)):
                total = sums[index][vector]
                total.set(isa.in_order(isa.fma(line[vector], scalars[index], total.get())))
        return [[total.get() for total in line] for line in sums]
