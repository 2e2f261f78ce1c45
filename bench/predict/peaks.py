"""Measures what the workers' cores can do at best: byte multiply-adds, and reads from memory."""

import time
from contextlib import closing
from typing import NamedTuple

import numpy as np

from manyslot.native.compiler.library import Library
from manyslot.native.host.memory import reserve
from manyslot.native.host.placement import place_workers
from manyslot.native.host.shares import node_tiles
from manyslot.native.host.topology import read_host
from manyslot.native.kernels.probes import DOT_CHAINS, OnlyDots, OnlyReads
from manyslot.native.runtime.workers import Workers
from manyslot.native.settings import NativeSettings

DOT_ROUNDS, TILES_PER_WORKER = 100_000, 8
READ_BYTES = 1 << 30  # more than the caches of all but the largest machines


class Peaks(NamedTuple):
    int8_ops_per_second: float
    bytes_per_second: float


class PeakMeter:
    """Holds a gibibyte until it is closed."""

    def __init__(self, threads: int = -1) -> None:
        self._library = Library()
        self._seats = place_workers(read_host(), NativeSettings(threads=threads))
        self._tiles = TILES_PER_WORKER * len(self._seats)
        self._tile_bytes = READ_BYTES // self._tiles // 4096 * 4096
        self._memory = reserve(READ_BYTES)
        with closing(Workers(self._library, self._seats)) as workers:
            workers.touch([self._memory[part.start : part.stop] for part in node_tiles(READ_BYTES, self._seats)])

    def measure(self) -> Peaks:
        """Quick enough to call beside every run: a shared host's limits change from minute to minute."""
        # Workers of its own each time, or the caller would stay pinned, and so would every process that it starts.
        with closing(Workers(self._library, self._seats)) as workers:
            dot_seconds = min(self._seconds(workers, OnlyDots(), DOT_ROUNDS) for _ in range(4))
            read_seconds = min(self._seconds(workers, OnlyReads(streams), self._tile_bytes) for streams in (1, 2, 4))
        operations = self._tiles * DOT_ROUNDS * DOT_CHAINS * self._library.isa.lanes * 8
        return Peaks(operations / dot_seconds, self._tiles * self._tile_bytes / read_seconds)

    def _seconds(self, workers: Workers, kernel: OnlyDots | OnlyReads, amount: int) -> float:
        address, began = self._library.address(kernel), time.perf_counter()
        workers.run_tiles(address, np.array([self._memory.ctypes.data, amount]), self._tiles)
        return time.perf_counter() - began

    def close(self) -> None:
        del self._memory


def measure_peaks(threads: int = -1) -> Peaks:
    """The median of several readings: what a shared host usually gives."""
    with closing(PeakMeter(threads)) as meter:
        return Peaks(*np.median([meter.measure() for _ in range(7)], axis=0).tolist())
