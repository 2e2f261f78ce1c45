"""Mamba-2's selective scan, token by token. Channels lie across lanes, so no sum depends on the vectors' width."""

from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value
from manyslot.native.kernels.matmul.encode import RUN, RUN_VALUES
from manyslot.native.kernels.portions import head_tile
from manyslot.native.kernels.recurrent.convolution import WIDEST_BAND, FilterLayout
from manyslot.native.kernels.recurrent.states import (
    RUN_BYTES,
    STREAMS,
    StateChunk,
    copy,
    prefetch,
    record,
    row_of,
    snapshot_after,
)
from manyslot.slots.runner import NO_STATE

T = TypeVar("T")
HALF_SLAB = RUN_VALUES // 2  # a head is whole halves


@dataclass(frozen=True)
class ScanLayout:
    """A slab is 32 channels by `state_size`. A filtered row has x, every group's B and C, time steps and decays."""

    channels: int
    heads: int
    groups: int
    state_size: int
    taps: int

    @property
    def convolved(self) -> int:
        return self.channels + 2 * self.groups * self.state_size

    @property
    def padded_heads(self) -> int:
        return self.heads + -(self.convolved + self.heads) % WIDEST_BAND

    @property
    def filter(self) -> FilterLayout:
        """The time steps go through it too, with one tap, so that drafted tokens' wait with their other inputs."""
        return FilterLayout(self.convolved + self.padded_heads, self.taps)

    @property
    def slabs(self) -> int:
        return self.channels // RUN_VALUES

    @property
    def slab_bytes(self) -> int:
        return self.state_size * RUN_BYTES

    @property
    def past_bytes(self) -> int:
        return self.filter.past_bytes

    @property
    def draft_bytes(self) -> int:
        return self.filter.draft_bytes


class ScanArguments(NamedTuple, Generic[T]):
    chunks: T
    chunk_count_at: T
    snapshots: T
    portions: T  # of this layer's slabs
    filtered: T
    filtered_stride: T
    target: T
    target_stride: T
    skips: T  # D, for each channel


@dataclass(frozen=True)
class Scan:
    """A tile is a chunk's slab S. With t the time step: S = decay * S + t x B^T, and the output is S C + D x."""

    layout: ScanLayout

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: ScanArguments[Value] = e.fields(arguments, ScanArguments)
        layout, group_bytes = self.layout, 4 * self.layout.state_size
        item, slab, first_state, stride = head_tile(e, a.portions, tile, e.load(a.chunk_count_at), layout.slab_bytes)
        chunk, x_at = record(e, a.chunks, item, StateChunk), slab * RUN_BYTES
        b_at = slab // (layout.slabs // layout.groups) * group_bytes + 4 * layout.channels
        c_at, decays_at = b_at + layout.groups * group_bytes, 4 * layout.padded_heads
        heads = [(slab * RUN_VALUES + first) // (layout.channels // layout.heads) for first in (0, HALF_SLAB)]
        steps_at = [(head + layout.convolved) * 4 for head in heads]
        state, scratch = first_state + chunk.state * stride, e.stack(layout.slab_bytes)
        update, decay, total = (e.stack(RUN_BYTES) for _ in range(3))

        def by_channel(row: Value) -> Value:
            first, second = (e.load(row + at, F32).splat(HALF_SLAB) for at in steps_at)
            return first.shuffle(range(RUN_VALUES), second)

        with e.when(chunk.is_fresh > 0):
            copy(e, None, state, layout.slab_bytes)
        current = e.variable(state)
        with e.loop(0, chunk.tokens) as token:
            row = a.filtered + (chunk.first_token + token) * a.filtered_stride
            e.store(update, e.load(row + x_at, RUN) * by_channel(row))
            e.store(decay, by_channel(row + decays_at))
            target = state.where(token < chunk.stored, scratch)
            output = a.target + row_of(chunk, token) * a.target_stride + x_at
            operands = current.get(), target, row + b_at, row + c_at, update, decay, total
            prefetch(e, output, RUN_BYTES)
            with e.when(token + 1 < chunk.tokens):
                wanted = (x_at, RUN_BYTES), (b_at, group_bytes), (c_at, group_bytes), (steps_at[0], 4)
                for at, size_bytes in (*wanted, (steps_at[0] + decays_at, 4)):
                    prefetch(e, row + a.filtered_stride + at, size_bytes)
                e.subroutine("sweep", partial(self._sweep, isa), *operands)
            with e.when(token + 1 >= chunk.tokens):
                e.subroutine("last_sweep", partial(self._sweep, isa), *operands, state + layout.slab_bytes)
            with e.when(token >= chunk.replayed):
                e.store(output, isa.fma(e.load(row + x_at, RUN), e.load(a.skips + x_at, RUN), e.load(total, RUN)))
            current.set(target)
            with e.when((snapshot := snapshot_after(e, a.snapshots, chunk, token)) > NO_STATE):
                copy(e, target, first_state + snapshot * stride, layout.slab_bytes)

    def _sweep(self, isa: Isa, e: Emitter, *parameters: Value) -> None:
        """A chunk's last sweep is also given the following slab, which it fetches so that memory never rests."""
        source, target, b, c, update, decay, output, *following = parameters
        places, stream_bytes = range(0, RUN_BYTES, 4 * isa.lanes), self.layout.slab_bytes // STREAMS
        updates, decays = ([e.load(vector + at, isa.floats) for at in places] for vector in (update, decay))
        sums = [e.variable(e.constant(0, isa.floats)) for _ in places]
        with e.loop(0, self.layout.state_size, STREAMS) as first:
            for step in range(STREAMS):
                for slab in following:
                    prefetch(e, slab + first * (RUN_BYTES // STREAMS) + step * stream_bytes, 2 * CACHE_LINE_BYTES)
                index = first + step
                written, read = (e.load(vector + index * 4, F32) for vector in (b, c))
                for at, u, kept, total in zip(places, updates, decays, sums, strict=True):
                    cell = isa.fma(e.load(source + index * RUN_BYTES + at, isa.floats), kept, u * written)
                    e.store(target + index * RUN_BYTES + at, cell)
                    total.set(isa.in_order(isa.fma(cell, read, total.get())))
        for at, total in zip(places, sums, strict=True):
            e.store(output + at, total.get())
