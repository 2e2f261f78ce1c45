"""Reads the machine's peak rates between measurements."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import TYPE_CHECKING

from manyslot.bench.limits import Rates

if TYPE_CHECKING:
    from manyslot.bench.predict.peaks import PeakMeter


class Gauge:
    """The meter lives in a child, away from the process that starts the servers and times them."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.highest = Rates()
        self.read()  # compiles the probes and takes the buffer, before any server asks what memory is left

    def read(self) -> Rates:
        peaks = self._child.submit(_read, self._threads).result()
        self.highest = self.highest.raised_to(peaks)
        return peaks

    def close(self) -> None:
        self._child.submit(_close, self._threads)
        self._child.shutdown()


@cache
def _meter(threads: int) -> "PeakMeter":
    from manyslot.bench.predict.peaks import PeakMeter

    return PeakMeter(threads)


def _read(threads: int) -> Rates:
    peaks = _meter(threads).measure()
    return Rates(float(peaks.int8_ops_per_second), float(peaks.bytes_per_second))


def _close(threads: int) -> None:
    _meter(threads).close()
