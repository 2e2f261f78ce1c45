"""The kernels of a gated delta net: a short causal filter, and then the delta rule, token by token.

A head's state is a matrix whose values lie across lanes. Every sum runs down the lanes, key by key, so its order
depends neither on the vector width nor on how a sequence is cut into chunks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value
from manyslot.native.kernels.maths import exp, float_of, sigmoid, silu, softplus
from manyslot.native.kernels.matmul.encode import RUN, RUN_VALUES
from manyslot.native.kernels.portions import head_tile
from manyslot.native.kernels.recurrent.states import (
    RUN_BYTES,
    STREAMS,
    TOKENS_AHEAD,
    StateChunk,
    copy,
    prefetch,
    record,
    snapshot_after,
)
from manyslot.slots.drafts import MOST_DRAFT_TOKENS
from manyslot.slots.runner import NO_STATE

T = TypeVar("T")


@dataclass(frozen=True)
class DeltaLayout:
    """One layer's state: each value head's matrix in slabs of 32 values by all keys, then the filter's past inputs."""

    head_size: int
    key_heads: int
    value_heads: int
    taps: int

    @property
    def filtered_heads(self) -> int:
        """The queries come first, then the keys, then the values."""
        return 2 * self.key_heads + self.value_heads

    @property
    def slabs(self) -> int:
        return self.value_heads * self.head_size // RUN_VALUES

    @property
    def slab_bytes(self) -> int:
        return self.head_size * RUN_BYTES

    @property
    def past_bytes(self) -> int:
        return self.filtered_heads * (self.taps - 1) * 4 * self.head_size

    @property
    def entry_bytes(self) -> int:
        """An entry is one token of one head. A value head's ends in its beta and its decay."""
        return 4 * self.head_size + CACHE_LINE_BYTES

    @property
    def draft_bytes(self) -> int:
        """Tentative tokens wait as the entries that the filter was given."""
        return self.filtered_heads * MOST_DRAFT_TOKENS * self.entry_bytes


class Head(NamedTuple, Generic[T]):
    """A table of these says where a file's layout puts each filtered head, in bytes along a projected row."""

    at: T
    beta_at: T  # the rest are a value head's
    alpha_at: T
    key_head: T


class DeltaArguments(NamedTuple, Generic[T]):
    chunks: T
    chunk_count_at: T
    snapshots: T  # for each row, the state that gets a copy after it, or NO_STATE
    portions: T  # of this layer's slabs
    past: T  # of this layer in state 0, as `drafts` is
    past_stride: T
    drafts: T
    draft_stride: T
    heads: T
    projected: T
    projected_stride: T
    filtered: T  # entries: by chunk, then by head, then by token
    target: T
    target_stride: T
    taps: T  # by head, then from the oldest tap on
    decay_rates: T
    decay_biases: T
    epsilon_bits: T


def first_entry(layout: DeltaLayout, a: DeltaArguments[Value], chunk: StateChunk[Value], head: Value) -> Value:
    return a.filtered + (chunk.first_token * layout.filtered_heads + head * chunk.tokens) * layout.entry_bytes


@dataclass(frozen=True)
class Filter:
    """A tile is a chunk's head of queries, keys or values. It gives the entries that the delta rule reads."""

    layout: DeltaLayout

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: DeltaArguments[Value] = e.fields(arguments, DeltaArguments)
        layout, size, earlier = self.layout, 4 * self.layout.head_size, self.layout.taps - 1
        chunk, number = record(e, a.chunks, tile // layout.filtered_heads, StateChunk), tile % layout.filtered_heads
        head, value_head = record(e, a.heads, number, Head), number - 2 * layout.key_heads
        first_past = a.past + number * (earlier * size)
        past = first_past + chunk.state * a.past_stride
        draft = a.drafts + chunk.state * a.draft_stride + number * (MOST_DRAFT_TOKENS * layout.entry_bytes)

        def given(token: Value, in_row: Value = head.at, in_entry: int = 0) -> Value:
            """Returns where a token's input is: in the state if it precedes the chunk, in the draft, or in a row."""
            row = a.projected + (chunk.first_row + token - chunk.replayed) * a.projected_stride + in_row
            waiting = (draft + token * layout.entry_bytes + in_entry).where(token < chunk.replayed, row)
            stored: Value = past + (token + earlier) * size
            return stored.where(token < 0, waiting)

        def beta_and_alpha(token: Value) -> list[Value]:
            return [e.load(given(token, *at), F32) for at in ((head.beta_at, size), (head.alpha_at, size + 4))]

        def keep_past(end: Value, target: Value) -> None:
            with e.loop(0, earlier) as age:
                copy(e, given(end - earlier + age), target + age * size, size)

        with e.when(chunk.is_fresh > 0):
            copy(e, None, past, earlier * size)
        prefetch(e, past + earlier * size, earlier * size)
        with e.loop(0, chunk.tokens) as token:
            prefetch(e, given((token + TOKENS_AHEAD).at_most(chunk.tokens - 1)), size)
            entry = first_entry(layout, a, chunk, number) + token * layout.entry_bytes
            squares = self._convolve(e, isa, lambda tap: given(token + (tap - earlier)), a.taps, number, entry)
            with e.when(value_head < 0):
                self._normalise(e, entry, squares + float_of(a.epsilon_bits), is_query=number < layout.key_heads)
            with e.when(value_head >= 0):
                beta, alpha = (scalar.splat(4) for scalar in beta_and_alpha(token))
                rate, bias = (e.load(at + value_head * 4, F32) for at in (a.decay_rates, a.decay_biases))
                e.store(entry + size, sigmoid(isa, beta).lane(0))
                e.store(entry + (size + 4), exp(isa, softplus(isa, alpha + bias) * rate).lane(0))
            with e.when((snapshot := snapshot_after(e, a.snapshots, chunk, token)) > NO_STATE):
                keep_past(token + 1, first_past + snapshot * a.past_stride)
        # Inputs only move towards the front, so each is read before it is overwritten.
        keep_past(chunk.stored, past)
        with e.loop(chunk.stored, chunk.tokens) as token:
            entry = draft + (token - chunk.stored) * layout.entry_bytes
            copy(e, given(token), entry, size)
            for index, scalar in enumerate(beta_and_alpha(token)):
                e.store(entry + (size + 4 * index), scalar)

    def _convolve(
        self, e: Emitter, isa: Isa, input_of: Callable[[int], Value], taps: Value, head: Value, entry: Value
    ) -> Value:
        """Returns the sum of the squares of what it stores."""
        size, squares = 4 * self.layout.head_size, e.variable(e.constant(0, RUN))
        inputs, weights = [input_of(tap) for tap in range(self.layout.taps)], taps + head * (self.layout.taps * size)
        with e.loop(0, size, RUN_BYTES) as at:
            total = e.constant(0, RUN)
            for tap, given in enumerate(inputs):
                total = isa.fma(e.load(given + at, RUN), e.load(weights + at + tap * size, RUN), total)
            e.store(entry + at, total := silu(isa, total))
            squares.set(isa.fma(total, total, squares.get()))
        return squares.get().fold(Value.__add__)

    def _normalise(self, e: Emitter, entry: Value, squares: Value, is_query: Value) -> None:
        """Queries also take on the output's scale."""
        scale = squares.like(self.layout.head_size**-0.5).where(is_query, 1) / squares.call("llvm.sqrt.f32")
        with e.loop(entry, entry + 4 * self.layout.head_size, RUN_BYTES) as at:
            e.store(at, e.load(at, RUN) * scale)


@dataclass(frozen=True)
class DeltaRule:
    """A tile is a chunk's slab. It stays in the first-level cache, so memory sees it once each way.

    With S the slab: S *= decay; u = beta * (v - S k); S += u k^T; and the output is S q. One sweep over the slab does
    all that, and also finds S k for the next token.
    """

    layout: DeltaLayout

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: DeltaArguments[Value] = e.fields(arguments, DeltaArguments)
        layout, size, entry_bytes = self.layout, 4 * self.layout.head_size, self.layout.entry_bytes
        item, slab, first_state, stride = head_tile(e, a.portions, tile, e.load(a.chunk_count_at), layout.slab_bytes)
        chunk, within = record(e, a.chunks, item, StateChunk), slab * RUN_BYTES % size
        value_head = slab * RUN_BYTES // size + 2 * layout.key_heads
        key_head = record(e, a.heads, value_head, Head).key_head
        queries, keys, values = (
            first_entry(layout, a, chunk, head) for head in (key_head, key_head + layout.key_heads, value_head)
        )
        state, scratch = first_state + chunk.state * stride, e.stack(layout.slab_bytes)
        update, recalled, unwanted, decay = (e.stack(RUN_BYTES) for _ in range(4))
        with e.when(chunk.is_fresh > 0):
            copy(e, None, state, layout.slab_bytes)
        following, current = state + layout.slab_bytes, e.variable(state)
        e.subroutine("recall", partial(self._recall, isa), state, keys, recalled, following)
        with e.loop(0, chunk.tokens) as token:
            query, key, value = (first + token * entry_bytes for first in (queries, keys, values))
            e.store(decay, factor := e.load(value + (size + 4), F32))
            error = isa.fma(e.load(recalled, RUN), -factor, e.load(value + within, RUN))
            e.store(update, error * e.load(value + size, F32))
            row = a.target + (chunk.first_row + token - chunk.replayed) * a.target_stride + slab * RUN_BYTES
            target, output = state.where(token < chunk.stored, scratch), row.where(token >= chunk.replayed, unwanted)
            operands = current.get(), target, query, key, update, decay, output
            with e.when(token + 1 < chunk.tokens):
                for address, size_bytes in ((value + within, RUN_BYTES), (value + size, 8)):
                    prefetch(e, address + 2 * entry_bytes, size_bytes)
                prefetch(e, output, RUN_BYTES)
                e.subroutine("sweep", partial(self._sweep, isa, False), *operands, recalled)
            with e.when(token + 1 >= chunk.tokens):
                e.subroutine("last_sweep", partial(self._sweep, isa, True), *operands, following)
            current.set(target)
            with e.when((snapshot := snapshot_after(e, a.snapshots, chunk, token)) > NO_STATE):
                copy(e, target, first_state + snapshot * stride, layout.slab_bytes)

    def _fetch_following(self, e: Emitter, following: Value, key: Value, *, half: int) -> None:
        """The first and the last loop over a slab each fetch half of the next, so that memory never rests."""
        stream_bytes = self.layout.slab_bytes // STREAMS
        for stream in range(STREAMS):
            e.prefetch(following + key * (CACHE_LINE_BYTES // STREAMS) + (2 * stream + half) * stream_bytes // 2)

    def _recall(self, isa: Isa, e: Emitter, slab: Value, key: Value, recalled: Value, following: Value) -> None:
        total = e.variable(e.constant(0, RUN))
        with e.loop(0, self.layout.head_size, STREAMS) as first:
            self._fetch_following(e, following, first, half=0)
            for index in (first + step for step in range(STREAMS)):
                total.set(isa.fma(e.load(slab + index * RUN_BYTES, RUN), e.load(key + index * 4, F32), total.get()))
        e.store(recalled, total.get())

    def _sweep(self, isa: Isa, is_last: bool, e: Emitter, *parameters: Value) -> None:
        """The last parameter is where S k goes, or after a chunk's last token the following slab."""
        source, target, query, key, update, decay_at, output, further = parameters
        places, decay = range(0, RUN_BYTES, 4 * isa.lanes), e.load(decay_at, F32)
        updates = [e.load(update + at, isa.floats) for at in places]
        outputs, recalled = ([e.variable(e.constant(0, isa.floats)) for _ in places] for _ in range(2))
        with e.loop(0, self.layout.head_size, STREAMS) as first:
            if is_last:
                self._fetch_following(e, further, first, half=1)
            for index in (first + step for step in range(STREAMS)):
                q, k, next_k = (e.load(at + index * 4, F32) for at in (query, key, key + self.layout.entry_bytes))
                for at, u, output_sum, recalled_sum in zip(places, updates, outputs, recalled, strict=True):
                    cell = isa.fma(u, k, e.load(source + index * RUN_BYTES + at, isa.floats) * decay)
                    e.store(target + index * RUN_BYTES + at, cell)
                    output_sum.set(isa.in_order(isa.fma(cell, q, output_sum.get())))
                    if not is_last:
                        recalled_sum.set(isa.in_order(isa.fma(cell, next_k, recalled_sum.get())))
        for at, output_sum, recalled_sum in zip(places, outputs, recalled, strict=True):
            e.store(output + at, output_sum.get())
            if not is_last:
                e.store(further + at, recalled_sum.get())
