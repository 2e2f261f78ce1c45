"""What all recurrent kernels share: the parts of a state, and the chunks of tokens that advance it."""

from typing import Generic, NamedTuple, Protocol, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.value import Value
from manyslot.native.kernels.matmul.encode import RUN, RUN_VALUES
from manyslot.slots.runner import NO_STATE

T = TypeVar("T")
RUN_BYTES = 4 * RUN_VALUES
STREAMS = 4  # a core reads four streams faster than one
TOKENS_AHEAD = 4


class StateLayout(Protocol):
    """One layer's state is slabs, which are spread over the nodes, and then its filter's past inputs."""

    def __hash__(self) -> int: ...

    @property
    def slabs(self) -> int: ...

    @property
    def slab_bytes(self) -> int: ...

    @property
    def past_bytes(self) -> int: ...

    @property
    def draft_bytes(self) -> int:
        """Tentative tokens wait beside the state, as the filter's inputs."""


def state_bytes(layout: StateLayout) -> int:
    return layout.slabs * layout.slab_bytes + layout.past_bytes


class StateChunk(NamedTuple, Generic[T]):
    """A chunk is one sequence's tokens of a pass, after the tentative ones of earlier passes that they follow."""

    state: T
    is_fresh: T
    tokens: T
    replayed: T  # the first so many have no row in this pass
    stored: T  # the first so many go into the state, and the rest wait
    first_row: T
    first_token: T  # among the pass's filtered tokens


def record(e: Emitter, table: Value, index: Value, kind: type[T]) -> T:
    found: T = e.fields(table + index * (8 * len(kind._fields)), kind)  # type: ignore[attr-defined]
    return found


def row_of(chunk: StateChunk[Value], token: Value) -> Value:
    """A replayed token gets the chunk's first row."""
    return chunk.first_row + (token - chunk.replayed).at_least(0)


def snapshot_after(e: Emitter, snapshots: Value, chunk: StateChunk[Value], token: Value) -> Value:
    return e.load(snapshots + row_of(chunk, token) * 8).where(token >= chunk.replayed, NO_STATE)


def copy(e: Emitter, source: Value | None, target: Value, size_bytes: int) -> None:
    """No source means zeros."""
    with e.loop(0, size_bytes, RUN_BYTES) as at:
        e.store(target + at, e.constant(0, RUN) if source is None else e.load(source + at, RUN))


def prefetch(e: Emitter, address: Value, size_bytes: int) -> None:
    for at in range(0, size_bytes, CACHE_LINE_BYTES):
        e.prefetch(address + at)
