"""Follows the memory and files of a process with all its descendants."""

import threading
from contextlib import suppress
from pathlib import Path

import psutil

from manyslot.native.host.topology import read_fields

MIB = 1 << 20


class MemoryWatch:
    """Samples rarely, since it shares the server's cores. Linux's high-water marks catch what falls in between."""

    def __init__(self, pid: int, interval_seconds: float = 0.5) -> None:
        self._root = psutil.Process(pid)
        self._marks: dict[int, int] = {}
        self._peak_bytes = 0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, args=(interval_seconds,), daemon=True)
        self._thread.start()

    def resident_bytes(self) -> int:
        """Library pages that the processes share count once for each."""
        resident = highest = 0
        with self._lock:
            for process in self._processes():
                with suppress(psutil.Error):
                    now, mark = process.memory_info().rss, _status_bytes(process.pid, "VmHWM")
                    resident += now
                    highest += max(now, mark) if mark > self._marks.get(process.pid, 0) else now
                    self._marks[process.pid] = mark
            self._peak_bytes = max(self._peak_bytes, highest)
        return resident

    def peak_bytes(self) -> int:
        """The peak counts from the start of the processes."""
        self.resident_bytes()
        return self._peak_bytes

    def anonymous_bytes(self) -> int:
        """These include swapped ones. Unlike resident bytes, they do not fall when Linux drops a library's pages."""
        return sum(_status_bytes(process.pid, name) for process in self._processes() for name in ("RssAnon", "VmSwap"))

    def open_files(self) -> int:
        return sum(process.num_fds() for process in self._processes())

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _processes(self) -> list[psutil.Process]:
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.Error:
            return []

    def _follow(self, interval_seconds: float) -> None:
        while not self._closed.wait(interval_seconds):
            self.resident_bytes()


def _status_bytes(pid: int, name: str) -> int:
    return int(read_fields(Path(f"/proc/{pid}/status")).get(name, 0)) << 10
