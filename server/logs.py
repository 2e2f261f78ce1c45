"""Sets up the log. The server's process writes it for both, and never waits for a disk or a pipe."""

import atexit
import io
import logging
import os
import sys
import time
from pathlib import Path
from typing import IO, Final, TextIO

from manyslot.server.config import Config
from manyslot.server.outlet import Outlet
from manyslot.slots.errors import StartupError

LAST_LINES_S: Final = 2  # how long an exit waits for a reader
_LONGEST_LINE_BYTES: Final = 1 << 16
_LEVELS: Final = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)

_outlets: list[Outlet] = []
_log_streams: list[TextIO] = []


def open_log(config: Config) -> None:
    """In the server's process. It replaces `sys.stdout` and `sys.stderr`, so libraries that print never wait either."""
    atexit.register(write_last_lines)
    sys.stderr = _open_outlet(2, "standard error")
    # On a terminal, or after `2>&1`, one outlet keeps the lines of both in order.
    sys.stdout = sys.stderr if os.path.sameopenfile(1, 2) else _open_outlet(1, "standard output")
    _log_streams.append(sys.stderr)
    if config.log_file:
        _log_streams.append(_open_outlet(_open_file(config.log_file), f"--log-file {config.log_file}"))
    configure_logging(config, *_log_streams)


def _open_outlet(descriptor: int, name: str) -> TextIO:
    _outlets.append(outlet := Outlet(descriptor, name))
    return io.TextIOWrapper(outlet, "utf-8", "backslashreplace", line_buffering=True)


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
    """Since the start, of both processes. A line counts once for each destination that missed it."""
    return sum(outlet.dropped_lines for outlet in _outlets)


def write_last_lines() -> None:
    deadline = time.monotonic() + LAST_LINES_S
    for outlet in _outlets:
        outlet.wait_until_written(deadline - time.monotonic())
