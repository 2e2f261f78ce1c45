"""Sets up the log. The server's process writes it for both, and never waits for a disk or a pipe."""

import atexit
import io
import json
import logging
import os
import select
import sys
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import IO, Any, Final, TextIO

from manyslot.native.errors import StartupError
from manyslot.server.flags.config import Config

MAX_WAITING_BYTES: Final = 1 << 20
LAST_LINES_S: Final = 2  # how long an exit waits for a reader
REQUEST_FIELDS: Final = "request"  # the key, in a record's `extra`, of what its JSON also holds
_LONGEST_LINE_BYTES: Final = 1 << 16
_LEVELS: Final = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
_JSON_LEVELS: Final = {logging.DEBUG: "debug", logging.INFO: "info", logging.WARNING: "warn"}  # llama-server's
_JSON_START: Final = '{"type": '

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


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level, request = _JSON_LEVELS.get(record.levelno, "error"), getattr(record, REQUEST_FIELDS, None)
        return _json_line(level, super().format(record), request)


def _json_line(level: str, message: str, request: dict[str, Any] | None = None) -> str:
    now = datetime.now().astimezone().isoformat(timespec="milliseconds")
    return json.dumps(
        {"type": "request" if request else "log", "time": now, "level": level, "msg": message, **(request or {})}
    )


_writers: list[QueuedWriter] = []
_log_streams: list[TextIO] = []


def open_log(config: Config) -> None:
    """Replaces the server's `sys.stdout` and `sys.stderr` too, so that libraries that print never wait either."""
    atexit.register(write_last_lines)
    sys.stderr = _open_writer(2, "standard error")
    # On a terminal, or after `2>&1`, one writer keeps the lines of both in order.
    sys.stdout = sys.stderr if os.path.sameopenfile(1, 2) else _open_writer(1, "standard output")
    _log_streams.append(sys.stdout if config.log_json else sys.stderr)
    if config.log_file:
        _log_streams.append(_open_writer(_open_file(config.log_file), f"--log-file {config.log_file}"))
    configure_logging(config, *_log_streams)


def reopen_log_file(config: Config) -> None:
    """Raises `StartupError`, and then goes on with the old file."""
    if config.log_file:
        descriptor = _open_file(config.log_file)
        os.dup2(descriptor, _log_streams[-1].fileno(), inheritable=False)  # atomic, so its thread may be writing
        os.close(descriptor)


def announce(config: Config, text: str) -> None:
    """Prints what scripts wait for, at any verbosity."""
    print(_json_line("info", text) if config.log_json else text, flush=True)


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
    handlers = [logging.StreamHandler(stream) for stream in streams]
    formatter = _JsonFormatter() if config.log_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    for handler in handlers:
        handler.setFormatter(formatter)
    logging.basicConfig(level=max(_LEVELS[verbosity], logging.WARNING), handlers=handlers, force=True)  # for libraries
    logging.getLogger("manyslot").setLevel(_LEVELS[verbosity])


def relay(output: IO[bytes]) -> None:
    """Copies another process's output into the log, until it ends."""
    is_json = any(isinstance(handler.formatter, _JsonFormatter) for handler in logging.getLogger().handlers)
    while line := output.readline(_LONGEST_LINE_BYTES):
        text = line.decode(errors="backslashreplace").removesuffix("\n")
        if is_json and not text.startswith(_JSON_START):  # a C library's
            text = _json_line("info", text)
        for stream in _log_streams:
            stream.write(f"{text}\n")


def dropped_lines() -> int:
    """Counts those of both processes since the start. A line counts once for each destination that missed it."""
    return sum(writer.dropped_lines for writer in _writers)


def write_last_lines() -> None:
    deadline = time.monotonic() + LAST_LINES_S
    for writer in _writers:
        writer.wait_until_written(deadline - time.monotonic())
