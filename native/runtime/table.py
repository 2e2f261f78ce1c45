"""A table of operations: which kernel, with which arguments, in how many tiles."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from manyslot.native.host.shares import parts_of_share
from manyslot.native.kernels.worker_loop import NO_OPERATION, STREAMS, Operation

T = TypeVar("T")
Streams = Callable[[range], list[tuple[int, int]]]  # where the weights of some tiles start and end


class Label(IntEnum):
    """What a profile calls an operation."""

    OTHER = 0
    PRODUCT = 1
    ATTENTION = 2
    NORM = 3
    ACTIVATION = 4
    KV_STORE = 5
    FILTER = 6
    DELTA_RULE = 7


class Count:
    """A number that kernels read, and that Python or an earlier operation may change."""

    def __init__(self, value: int = 0) -> None:
        self._cell = array("q", [value])
        self.address = self._cell.buffer_info()[0]

    def set(self, value: int) -> None:
        self._cell[0] = value

    def get(self) -> int:
        return self._cell[0]


class Numbers:
    """As `Count`, for a list of bounded length."""

    def __init__(self, capacity: int) -> None:
        cells = array("q", bytes(8 * capacity))
        self._cells, self.address, self.count = memoryview(cells), cells.buffer_info()[0], Count()

    def set(self, values: list[int]) -> None:
        self._cells[: len(values)] = array("q", values)
        self.count.set(len(values))


@dataclass(eq=False)
class Entry:
    """An operation, as Python sees it."""

    label: Label
    kernel: int
    arguments: NDArray[np.int64]  # as the kernel reads them, for changing between runs
    count: Count
    tiles: int | tuple[int, ...]  # for each of the count, or else a list by the count
    is_light: bool  # with a count of 1, one worker runs it while the others are still waiting
    streams: Streams | None = None
    followers: int = 0  # for few tokens, these do the work of its `followed_tiles` for each
    followed_tiles: int = 0

    def tiles_at(self, count: int) -> int:
        return self.tiles * count if isinstance(self.tiles, int) else self.tiles[count]

    @property
    def light_tiles(self) -> int:
        return self.tiles_at(1) if self.is_light else 0


class Table:
    """Phases run in order, each after all tiles of the one before. One with no tiles costs nothing."""

    def __init__(self, workers: int = 1) -> None:
        self.phases: list[list[Entry]] = []
        self._workers, self._is_open = workers, False
        self._kept: list[object] = []
        self._constants: dict[tuple[int, ...], NDArray[np.int64]] = {}

    def add(
        self,
        label: Label,
        kernel: int,
        arguments: Iterable[int],
        count: Count | int,
        tiles: int | tuple[int, ...] = 1,
        *,
        is_light: bool = False,
    ) -> Entry:
        count = count if isinstance(count, Count) else Count(count)
        entry = Entry(label, kernel, np.fromiter(arguments, np.int64), count, tiles, is_light)
        with self.together():
            self.phases[-1].append(entry)
        return entry

    @contextmanager
    def together(self) -> Iterator[None]:
        """What is added within is one phase, so none of it may touch what another part writes."""
        was_open, self._is_open = self._is_open, True
        if not was_open:
            self.phases.append([])
        yield
        self._is_open = was_open

    def keep(self, memory: T) -> T:
        """For as long as the table, whose operations hold only addresses."""
        self._kept.append(memory)
        return memory

    def constant(self, numbers: Iterable[int]) -> int:
        """Returns their address. Layers share equal lists, which then stay in the caches."""
        if (key := tuple(numbers)) not in self._constants:
            self._constants[key] = np.array(key, np.int64)
        return self._constants[key].ctypes.data

    @cached_property
    def address(self) -> int:
        rows = [NO_OPERATION]
        for phase, ahead in zip(self.phases, self._weights_ahead(), strict=True):
            for index, entry in enumerate(phase, 1):
                each, by_count = (entry.tiles, 0) if isinstance(entry.tiles, int) else (0, self.constant(entry.tiles))
                code = entry.kernel, entry.arguments.ctypes.data, entry.count.address
                rows.append(Operation(*code, each, by_count, entry.label, entry.light_tiles, len(phase) - index, ahead))
        return self.keep(np.array([*rows, NO_OPERATION], np.int64)).ctypes.data

    def _weights_ahead(self) -> list[int]:
        """For each phase, lists the first weights that each worker will read in a later one, for a single token."""
        addresses, streams, address = [], np.zeros((self._workers, STREAMS, 2), np.int64), 0
        for phase in reversed(self.phases):
            addresses.append(address)
            if any(entry.streams for entry in phase):
                streams, tiles = self.keep(streams.copy()), [entry.tiles_at(1) for entry in phase]
                address = streams.ctypes.data
                for worker in range(self._workers):
                    parts = zip(phase, parts_of_share(tiles, worker, self._workers), strict=True)
                    if first := next((entry.streams(part) for entry, part in parts if part and entry.streams), None):
                        streams[worker] = first
        return addresses[::-1]
