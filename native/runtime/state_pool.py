"""The recurrent states of running sequences, and their snapshots."""

import math
from collections.abc import Mapping
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES
from manyslot.native.compiler.library import Library
from manyslot.native.host.memory import reserve
from manyslot.native.host.shares import node_tiles
from manyslot.native.kernels.portions import Portion
from manyslot.native.kernels.recurrent.states import StateChunk, StateLayout
from manyslot.native.kernels.rows import CopyRows, LookUpArguments
from manyslot.native.runtime.table import Count, Numbers
from manyslot.native.runtime.workers import Workers
from manyslot.slots.drafts import MOST_DRAFT_TOKENS
from manyslot.slots.runner import NO_STATE, BatchPlan, Span


class StatePool:
    """Each node holds its own slabs of every state. Memory is committed state by state."""

    def __init__(
        self, layouts: Mapping[int, StateLayout], count: int, most_tokens: int, library: Library, workers: Workers
    ) -> None:
        """`layouts` has the recurrent layers, by their numbers. All that have slabs have the same ones.

        To be read and written, a state is cut into equal `layers`, which share out the filters of any other kind.
        """
        counted = {number: each for number, each in layouts.items() if each.slabs} or layouts
        ((slabs, self._slab_bytes),) = {(each.slabs, each.slab_bytes) for each in counted.values()}
        self.count, self.layers = count, len(counted)
        self._library, self._workers, self._touched_states = library, workers, 0
        self._indices = {number: index for index, number in enumerate(counted)}
        shares = node_tiles(slabs, workers.seats)
        self._parts = [self._reserve(len(own) * self._slab_bytes) for own in shares]
        *past_at, past_bytes = accumulate((each.past_bytes for each in layouts.values()), initial=0)
        *drafts_at, draft_bytes = accumulate((each.draft_bytes for each in layouts.values()), initial=0)
        self._offsets = dict(zip(layouts, zip(past_at, drafts_at, strict=True), strict=True))
        self._past = self._reserve(past_bytes / self.layers)
        self._drafts = self._reserve(draft_bytes / self.layers, huge_pages=False)  # most of it is never written
        self.layer_bytes: int = slabs * self._slab_bytes + self._past.shape[2]
        self._portions = np.array(
            [
                [
                    Portion(own.start, own.stop, *_place(part, index))
                    for own, part in zip(shares, self._parts, strict=True)
                ]
                for index in range(self.layers)
            ]
        )
        self._waiting: dict[int, range] = {}  # by state: the positions of its tentative tokens
        self.chunks, self.chunk_count = Numbers(most_tokens * len(StateChunk._fields)), Count()
        self.snapshots = Numbers(most_tokens)

    def _reserve(self, least_bytes: float, *, huge_pages: bool = True) -> NDArray[np.uint8]:
        layer_bytes = math.ceil(least_bytes / CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        memory = reserve(self.count * self.layers * layer_bytes, huge_pages=huge_pages)
        return memory.reshape(self.count, self.layers, layer_bytes)

    def portions(self, layer: int) -> int:
        return int(self._portions[self._indices[layer]].ctypes.data)

    def filter_places(self, layer: int) -> tuple[int, int, int, int]:
        """Returns the address and stride of the layer's past inputs, and then those of its drafts."""
        (past, past_stride), (drafts, draft_stride) = _place(self._past, 0), _place(self._drafts, 0)
        past_at, drafts_at = self._offsets[layer]
        return past + past_at, past_stride, drafts + drafts_at, draft_stride

    def begin_pass(self, spans: BatchPlan) -> None:
        """Writes the pass's chunks where the kernels read them."""
        fields: list[int] = []
        snapshots: list[int] = []
        filtered_tokens = 0
        for span in spans:
            position, count, row = span.first_position, len(span.tokens), len(snapshots)
            replayed, stored = self._advance(span)
            fields += StateChunk(span.state, position == 0, replayed + count, replayed, stored, row, filtered_tokens)
            filtered_tokens += replayed + count
            snapshots += [NO_STATE] * count
            for tokens, target in span.snapshots:
                if position < tokens <= position + count:
                    self._overwrite(target)
                    snapshots[row + tokens - position - 1] = target
        self.chunks.set(fields)
        self.chunk_count.set(len(spans))
        self.snapshots.set(snapshots)

    def _advance(self, span: Span) -> tuple[int, int]:
        """Returns how many waiting tokens come before the span, and how many of those and its own are to be stored."""
        self._commit(span.state)
        position, end = span.first_position, span.first_position + len(span.tokens)
        waiting = self._waiting.get(span.state) if position else None
        if waiting is not None and not waiting.start <= position <= waiting.stop:
            raise ValueError(
                f"A span starts at {position}, but its state has reached {waiting.start} and cannot rewind."
            )
        start = position if waiting is None else waiting.start
        # A pass may begin within a draft, and the tokens before it are then tentative too.
        stored_end = end - span.tentative_tokens if span.tentative_tokens < len(span.tokens) else start
        if not 0 <= end - stored_end <= MOST_DRAFT_TOKENS:
            raise ValueError(f"A state has room for {MOST_DRAFT_TOKENS} tentative tokens.")
        self._waiting[span.state] = range(stored_end, end)
        return position - start, stored_end - start

    def copy(self, source: int, target: int) -> None:
        self._overwrite(target)
        kernel, slab_bytes = self._library.address(CopyRows()), self._slab_bytes
        for part in self._parts if slab_bytes else ():
            slabs = np.arange(part[source].size // slab_bytes)
            arguments = LookUpArguments(
                part[source].ctypes.data,
                slab_bytes,
                slabs.ctypes.data,
                slab_bytes // 4,
                part[target].ctypes.data,
                slab_bytes,
            )
            self._workers.run_tiles(kernel, np.array(arguments, np.int64), len(slabs))
        self._past[target] = self._past[source]

    def read(self, state: int, layer: int) -> bytes:
        """The bytes are the same however the slabs are spread over nodes."""
        return b"".join(part[state, layer].data for part in (*self._parts, self._past))

    def write(self, state: int, layer: int, content: bytes) -> None:
        self._overwrite(state)
        rest = np.frombuffer(content, np.uint8)
        for part in (*self._parts, self._past):
            part[state, layer], rest = rest[: part.shape[2]], rest[part.shape[2] :]

    def _overwrite(self, state: int) -> None:
        self._commit(state)
        self._waiting.pop(state, None)

    def _commit(self, state: int) -> None:
        """Before a state is written, since a worker from another node might be the first to write."""
        if not 0 <= state < self.count:
            raise ValueError("A plan names a state that does not exist.")
        if state >= self._touched_states:
            self._workers.touch([part[self._touched_states : state + 1].reshape(-1) for part in self._parts])
            self._touched_states = state + 1


def _place(memory: NDArray[np.uint8], layer: int) -> tuple[int, int]:
    return memory[0, layer].ctypes.data, memory[0].nbytes
