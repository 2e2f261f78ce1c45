"""Persistent, pinned threads that run tables of operations without the GIL. The caller is worker 0."""

import contextlib
import ctypes
import logging
import os
import threading
import time
import weakref
from array import array
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from manyslot.native.compiler.library import Library
from manyslot.native.host.memory import reserve
from manyslot.native.host.shares import Seat, l3_workers, node_workers, share, visiting_order
from manyslot.native.kernels import worker_loop as loop
from manyslot.native.kernels.rows import Touch
from manyslot.native.runtime.table import Count, Label, Table

log = logging.getLogger(__name__)
LEAF_WORKERS = 8  # that share a counter of finished tiles
# The long spin outlasts any pause between two steps. Under a quota, spinning would use up the time for work.
BRIEF_SPIN_SECONDS, LONG_SPIN_SECONDS = 0.0005, 0.05
SINGLE_KERNEL, SINGLE_ARGUMENTS = (len(loop.NO_OPERATION) + field for field in range(2))  # in a table's second row
KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def pin(thread_id: int, cpu: int | None) -> bool:
    try:
        if cpu is not None:
            os.sched_setaffinity(thread_id, {cpu})
    except OSError:
        return False
    return True


def counters_and_visits(seats: Sequence[Seat]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A level of the tree that would count the same workers as the one above it is left out."""
    l3_groups = l3_workers(seats)
    leaves = [group[at : at + LEAF_WORKERS] for group in l3_groups for at in range(0, len(group), LEAF_WORKERS)]
    groups = list(dict.fromkeys([range(len(seats)), *node_workers(seats), *l3_groups, *leaves]))
    counters = reserve(len(groups) * loop.APART_BYTES, huge_pages=False).view(np.int64).reshape(len(groups), -1)
    innermost = [0] * len(seats)
    for counter, group in zip(counters, groups, strict=True):
        counter[: len(loop.Counter._fields)] = loop.Counter(0, group.start, group.stop, innermost[group.start])
        innermost[group.start : group.stop] = [counter.ctypes.data] * len(group)
    owners = np.full((len(seats), len(seats) + 1), loop.NO_MORE_VISITS, np.int64)
    for worker, own in enumerate(owners):
        order = visiting_order(worker, seats)
        own[: len(order)] = order
    return counters, np.stack(loop.Visit(owners, np.array(innermost, np.int64)[owners]), axis=-1)


class Workers:
    """Each seat gets one worker. Only one thread may call in at a time."""

    def __init__(self, library: Library, seats: Sequence[Seat], spin_seconds: float = BRIEF_SPIN_SECONDS) -> None:
        self.seats, self.count, self.busy_seconds = seats, len(seats), 0.0
        self._library, self._nodes = library, node_workers(seats)
        self._control = reserve(loop.FIRST_WORKER_AT + self.count * loop.WORKER_BYTES, huge_pages=False).view(np.int64)
        counters, visits = counters_and_visits(seats)
        self._control[loop.WORKERS_AT // 8], self._control[loop.VISITS_AT // 8] = self.count, visits.ctypes.data
        self._control[loop.SPIN_NS_AT // 8] = spin_seconds * 1e9
        self._records = self._control[loop.FIRST_WORKER_AT // 8 :].reshape(self.count, -1)
        self._tables: set[Table] = set()  # a late worker may still read ahead from one
        self._address, self._profiled_seconds = self._control.ctypes.data, 0.0
        self._loop = KERNEL(library.address(loop.WorkerLoop()))
        # A pass leaves the caches cold, and each call of numpy then costs tens of µs. So steps use plain views.
        self._cells, self._single_tiles = self._control.data, Count()
        single = loop.NO_OPERATION._replace(count_at=self._single_tiles.address, tiles_each=1, light_tiles=1)
        self._single = array("q", [*loop.NO_OPERATION, *single, *loop.NO_OPERATION])
        self._single_arguments: NDArray[np.int64] | None = None
        self._chore: Callable[[], None] | None = None
        threads = [
            threading.Thread(target=self._loop, args=(self._address, number, 0), name=f"worker {number}", daemon=True)
            for number in range(1, self.count)
        ]
        for thread in threads:
            thread.start()
        caller = threading.get_native_id(), os.sched_getaffinity(0)
        in_use = library, counters, visits, self._tables
        self.close = weakref.finalize(self, stop, self._control, self._loop, threads, caller, *in_use)
        thread_ids = [0, *(thread.native_id or 0 for thread in threads)]
        if not all([pin(thread_id, seat.cpu) for thread_id, seat in zip(thread_ids, seats, strict=True)]):
            log.warning("Workers cannot be pinned to their CPUs here. They run unpinned, which may be slower.")

    def run(self, table: Table) -> None:
        self._tables.add(table)
        self._run(table.address)

    def run_tiles(self, kernel: int, arguments: NDArray[np.int64], tiles: int) -> None:
        """Calls `void kernel(int64 *arguments, int64 tile, int64 worker)` once per tile, and waits for all."""
        assert tiles <= loop.TILE_MASK
        self._run_single(kernel, arguments, tiles)

    def during_next_run(self, chore: Callable[[], None]) -> None:
        """Worker 0 does it once the others have their first tiles, so that they do not wait for it."""
        self._chore = chore

    def touch(self, regions: Sequence[NDArray[np.uint8]]) -> None:
        """Commits one unused region per node from that node's own workers. Linux then puts it in that node's memory."""
        bounds = []
        for region, node in zip(regions, self._nodes, strict=True):
            start = region.ctypes.data
            parts = (share(len(region), range(index, index + 1), len(node)) for index in range(len(node)))
            bounds += [(start + part.start, len(part)) for part in parts]
        tiles = self.count + loop.NO_STEALING * (len(self._nodes) > 1)  # on one node, any worker will do
        self._run_single(self._library.address(Touch()), np.array(bounds, np.int64), tiles)

    def _run_single(self, kernel: int, arguments: NDArray[np.int64], tiles: int) -> None:
        self._single_tiles.set(tiles)
        self._single[SINGLE_KERNEL] = kernel
        if arguments is not self._single_arguments:
            self._single_arguments, self._single[SINGLE_ARGUMENTS] = arguments, arguments.ctypes.data
        self._run(self._single.buffer_info()[0])

    def _run(self, table_address: int) -> None:
        began = time.perf_counter()
        self._cells[loop.OPERATION_AT // 8] = table_address
        chore, self._chore = self._chore, None
        try:
            if chore:
                self._loop(self._address, 0, loop.ONLY_START)
                chore()
        finally:
            self._loop(self._address, 0, loop.ONLY_JOIN if chore else loop.WHOLE_RUN)
        self.busy_seconds += time.perf_counter() - began

    def pulse(self) -> bytes:
        """Changes with every tile that a worker claims. Any thread may ask."""
        return bytes(self._control)

    @property
    def sleeps(self) -> int:
        """How often a worker has fallen asleep."""
        return int(self._records[:, loop.SLEEPS_AT // 8].sum())

    def profile(self) -> dict[str, float]:
        """The mean seconds that a worker spent under each label, and waiting within a run, since the last call."""
        spent_ns = self._records[:, -loop.LABELS :]
        seconds = {label.name.lower(): float(spent_ns[:, label].mean()) / 1e9 for label in Label}
        seconds["waiting"] = self.busy_seconds - self._profiled_seconds - sum(seconds.values())
        spent_ns[:], self._profiled_seconds = 0, self.busy_seconds
        return seconds


def stop(
    control: NDArray[np.int64],
    run: Callable[[int, int, int], None],
    threads: list[threading.Thread],
    caller: tuple[int, set[int]],
    *in_use: object,
) -> None:
    """`in_use` is code and memory that must outlive the threads."""
    control[loop.STOP_AT // 8] = 1
    empty = Table()
    control[loop.OPERATION_AT // 8] = empty.address
    run(control.ctypes.data, 0, 0)  # wakes the sleepers
    for thread in threads:
        thread.join()
    with contextlib.suppress(OSError):
        os.sched_setaffinity(*caller)
