"""A short causal filter for each channel, whose past inputs are state."""

import math
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import Value
from manyslot.native.kernels.maths import exp, silu, softplus
from manyslot.native.kernels.matmul.encode import RUN
from manyslot.native.kernels.recurrent.states import (
    RUN_BYTES,
    TOKENS_AHEAD,
    StateChunk,
    copy,
    prefetch,
    record,
    row_of,
    snapshot_after,
)
from manyslot.slots.drafts import MOST_DRAFT_TOKENS
from manyslot.slots.runner import NO_STATE

T = TypeVar("T")
RING_TOKENS = 32
WIDEST_BAND = 64


@dataclass(frozen=True)
class FilterLayout:
    """The channels lie in bands. Each band has its past inputs together, the oldest first."""

    channels: int
    taps: int
    dilation: int = 1  # how many tokens lie from one tap to the next

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def band_channels(self) -> int:
        return math.gcd(self.channels, WIDEST_BAND)

    @property
    def bands(self) -> int:
        return self.channels // self.band_channels

    @property
    def slabs(self) -> int:
        return 0

    @property
    def slab_bytes(self) -> int:
        return 0

    @property
    def past_bytes(self) -> int:
        return 4 * self.channels * self.reach

    @property
    def draft_bytes(self) -> int:
        return 4 * self.channels * MOST_DRAFT_TOKENS


class FilterArguments(NamedTuple, Generic[T]):
    chunks: T
    snapshots: T  # for each row, the state that gets a copy after it, or NO_STATE
    past: T  # of this layer in state 0, as `drafts` is
    past_stride: T
    drafts: T
    draft_stride: T
    source: T
    source_stride: T
    target: T
    target_stride: T
    taps: T  # by band, then from the oldest tap on
    biases: T  # the rest are for a scan
    steps_at: T  # from so many bytes into a row, the channels are time steps
    decay_rates: T


@dataclass(frozen=True)
class Convolve:
    """A tile is a chunk's band of channels.

    gated: a row has B, C and X, and the result is C * filter(B * X).
    added: SiLU of the filter is added to the target.
    for scan: replayed tokens get results too. A time step takes softplus for SiLU, and its decay follows all steps.
    """

    layout: FilterLayout
    form: Literal["gated", "added", "for scan"]

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: FilterArguments[Value] = e.fields(arguments, FilterArguments)
        layout, size, reach = self.layout, 4 * self.layout.band_channels, self.layout.reach
        chunk, band = record(e, a.chunks, tile // layout.bands, StateChunk), tile % layout.bands
        first_past, taps = a.past + band * (reach * size), a.taps + band * (layout.taps * size)
        past, ring = first_past + chunk.state * a.past_stride, e.stack(RING_TOKENS * size)
        draft = a.drafts + chunk.state * a.draft_stride + band * (MOST_DRAFT_TOKENS * size)

        def input_of(token: Value) -> Value:
            return ring + (token & RING_TOKENS - 1) * size

        def source_of(token: Value) -> Value:
            return a.source + row_of(chunk, token) * a.source_stride + band * size

        def keep_past(end: Value, target: Value) -> None:
            with e.loop(0, reach) as age:
                copy(e, input_of(end - reach + age), target + age * size, size)

        for part in self._parts:
            prefetch(e, source_of(chunk.replayed) + part, size)
        with e.when(chunk.is_fresh > 0):
            copy(e, None, past, reach * size)
        with e.loop(0, reach) as age:
            copy(e, past + age * size, input_of(age - reach), size)
        with e.loop(0, chunk.tokens) as token:
            for part in self._parts:
                prefetch(e, source_of((token + TOKENS_AHEAD).at_most(chunk.tokens - 1)) + part, size)
            with e.when(token < chunk.replayed):
                copy(e, draft + token * size, input_of(token), size)
            with e.when(token >= chunk.replayed):
                self._read(e, source_of(token), input_of(token))
            with e.when(token >= chunk.stored):  # they only move towards the front, so each was read before
                copy(e, input_of(token), draft + (token - chunk.stored) * size, size)
            first, row = (
                (0, chunk.first_token + token) if self.form == "for scan" else (chunk.replayed, row_of(chunk, token))
            )
            with e.when(token >= first), e.loop(0, size, RUN_BYTES) as at:
                total = e.constant(0, RUN)
                for tap in range(layout.taps):
                    given = e.load(input_of(token + (tap * layout.dilation - reach)) + at, RUN)
                    total = isa.fma(given, e.load(taps + at + tap * size, RUN), total)
                self._write(e, isa, a, total, row, band * size + at)
            with e.when((token + 1).equals(chunk.stored)):
                keep_past(token + 1, past)
            with e.when((snapshot := snapshot_after(e, a.snapshots, chunk, token)) > NO_STATE):
                keep_past(token + 1, first_past + snapshot * a.past_stride)

    @property
    def _parts(self) -> range:
        """Says where a source row has each of a channel's operands."""
        size = 4 * self.layout.channels
        return range(0, 3 * size if self.form == "gated" else size, size)

    def _read(self, e: Emitter, source: Value, target: Value) -> None:
        with e.loop(0, 4 * self.layout.band_channels, RUN_BYTES) as at:
            x = e.load(source + at, RUN)
            e.store(target + at, x * e.load(source + at + self._parts[2], RUN) if self.form == "gated" else x)

    def _write(self, e: Emitter, isa: Isa, a: FilterArguments[Value], total: Value, row: Value, at: Value) -> None:
        target = a.target + row * a.target_stride + at
        if self.form == "gated":
            e.store(target, total * e.load(a.source + row * a.source_stride + at + self._parts[1], RUN))
        elif self.form == "added":
            e.store(target, e.load(target, RUN) + silu(isa, total))
        else:
            total += e.load(a.biases + at, RUN)
            with e.when(at < a.steps_at):
                e.store(target, silu(isa, total))
            with e.when(at >= a.steps_at):
                e.store(target, step := softplus(isa, total))
                decay = exp(isa, step * e.load(a.decay_rates + at - a.steps_at, RUN))
                e.store(target - a.steps_at + 4 * self.layout.channels, decay)
