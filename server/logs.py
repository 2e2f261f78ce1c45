"""Sets up the log. The server's process writes it for both, and never waits for a disk or a pipe."""

import atexit
import io
import logging
import os
import select
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any, Final, TextIO

from manyslot.native.errors import StartupError
from manyslot.server.flags.config import Config

MAX_WAITING_BYTES: Final = 1 << 20
LAST_LINES_S: Final = 2  # how long an exit waits for a reader
_LONGEST_LINE_BYTES: Final = 1 << 16
_LEVELS: Final = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)

log = logging.getLogger(__name__)


class QueuedWriter(io.RawIOBase):
    """Queues whole lines for a thread. Those that find no room, or that the write refuses, are dropped and counted."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        self.dropped_lines = 0
        self._descriptor = descriptor
        self._waiting = bytearray()  # includes what is being written
        self._changed = threading.Condition()
        threading.Thread(target=self._drain, name=name, daemon=True).start()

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

    def _drain(self) -> None:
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


_writers: list[QueuedWriter] = []
_log_streams: list[TextIO] = []


def open_log(config: Config) -> None:
    """Replaces the server's `sys.stdout` and `sys.stderr` too, so that libraries that print never wait either."""
    atexit.register(write_last_lines)
    sys.stderr = _open_writer(2, "standard error")
    # On a terminal, or after `2>&1`, one writer keeps the lines of both in order.
    sys.stdout = sys.stderr if os.path.sameopenfile(1, 2) else _open_writer(1, "standard output")
    _log_streams.append(sys.stderr)
    if config.log_file:
        _log_streams.append(_open_writer(_open_file(config.log_file), f"--log-file {config.log_file}"))
    configure_logging(config, *_log_streams)


def _open_writer(descriptor: int, name: str) -> TextIO:
    _writers.append(writer := QueuedWriter(descriptor, name))
    return io.TextIOWrapper(writer, "utf-8", "backslashreplace", line_buffering=True)


def _open_file(path: str) -> int:
    try:
        access = os.O_RDWR if Path(path).is_fifo() else os.O_WRONLY  # or opening a named pipe would wait for a reader
        return os.open(path, access | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise StartupError(f"Cannot write --log-file {path}: {error.strerror}.") from None


def configure_logging(config: Config, *streams: TextIO) -> None:
    verbosity = 0 if config.log_disable else 4 if config.verbose else min(max(config.verbosity, 0), 4)
    logging.basicConfig(
        level=max(_LEVELS[verbosity], logging.WARNING),  # for libraries
        format="%(asctime)s %(levelname)s %(message)s",
        handlers=map(logging.StreamHandler, streams),
        force=True,
    )
    logging.getLogger("manyslot").setLevel(_LEVELS[verbosity])


def relay(output: IO[bytes]) -> None:
    """Copies another process's output into the log, until it ends."""
    while line := output.readline(_LONGEST_LINE_BYTES):
        text = line.decode(errors="backslashreplace").removesuffix("\n")
        for stream in _log_streams:
            stream.write(f"{text}\n")


def dropped_lines() -> int:
    """Counts those of both processes since the start. A line counts once for each destination that missed it."""
    return sum(writer.dropped_lines for writer in _writers)


def write_last_lines() -> None:
    deadline = time.monotonic() + LAST_LINES_S
    for writer in _writers:
        writer.wait_until_written(deadline - time.monotonic())
