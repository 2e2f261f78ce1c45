"""A file or pipe that a thread of its own writes to, so that nobody else waits for it."""

import io
import logging
import os
import select
import threading
from typing import Any, Final

MAX_WAITING_BYTES: Final = 1 << 20

log = logging.getLogger(__name__)


class Outlet(io.RawIOBase):
    """Takes whole lines. Those that find no room, or that the descriptor refuses, are dropped and counted."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        self.dropped_lines = 0
        self._descriptor = descriptor
        self._waiting = bytearray()  # includes what is being written
        self._changed = threading.Condition()
        threading.Thread(target=self._pour, name=name, daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, lines: Any) -> int:
        with self._changed:
            if len(self._waiting) < MAX_WAITING_BYTES:
                self._waiting += lines
                self._changed.notify_all()
            else:
                self.dropped_lines += bytes(lines).count(b"\n")
        return len(lines)

    def wait_until_written(self, limit_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, limit_s)

    def _pour(self) -> None:
        has_complained, reported_lines = False, 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                lines = bytes(self._waiting)
            unwritten, error = self._write_all(lines)
            with self._changed:
                del self._waiting[: len(lines)]
                self.dropped_lines += unwritten.count(b"\n")
                self._changed.notify_all()
            if error and not has_complained:
                has_complained = True
                log.warning("Cannot write to %s: %s. Its lines are dropped meanwhile.", self.name, error.strerror)
            elif not error and (gap := self.dropped_lines - reported_lines):
                reported_lines += gap
                log.warning("%s lines were dropped while %s took none.", f"{gap:,}", self.name)

    def _write_all(self, lines: bytes) -> tuple[bytes, OSError | None]:
        """Returns what was not written, and why."""
        while lines:
            try:
                lines = lines[os.write(self._descriptor, lines) :]
            except BlockingIOError:  # whoever shares the descriptor may have made it non-blocking
                room = select.poll()
                room.register(self._descriptor, select.POLLOUT)
                room.poll()
            except OSError as error:
                return lines, error
        return b"", None
