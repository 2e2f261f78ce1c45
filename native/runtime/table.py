"""A table of operations: which kernel, with which arguments, in how many tiles."""

from array import array
from collections.abc import Iterable
from enum import IntEnum
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from manyslot.native.kernels.worker_loop import Operation

T = TypeVar("T")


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


class Numbers:
    """As `Count`, for a list of bounded length."""

    def __init__(self, capacity: int) -> None:
        cells = array("q", bytes(8 * capacity))
        self._cells, self.address, self.count = memoryview(cells), cells.buffer_info()[0], Count()

    def set(self, values: list[int]) -> None:
        self._cells[: len(values)] = array("q", values)
        self.count.set(len(values))


class Table:
    """Operations run in order, each after all tiles of the one before. One with no tiles costs nothing."""

    def __init__(self) -> None:
        self._operations: list[Operation[int]] = []
        self._kept: list[object] = []

    def add(
        self, label: Label, kernel: int, arguments: Iterable[int], count: Count | int, tiles_each: int = 1
    ) -> NDArray[np.int64]:
        """Returns the arguments as the kernel will read them, for changing between runs."""
        stored = self.keep(np.fromiter(arguments, np.int64))
        count = self.keep(count if isinstance(count, Count) else Count(count))
        self._operations.append(Operation(kernel, stored.ctypes.data, count.address, tiles_each, label))
        return stored

    def keep(self, memory: T) -> T:
        """For as long as the table, whose operations hold only addresses."""
        self._kept.append(memory)
        return memory

    @cached_property
    def address(self) -> int:
        nothing = Operation(0, 0, 0, 0, 0)
        return self.keep(np.array([nothing, *self._operations, nothing], np.int64)).ctypes.data
