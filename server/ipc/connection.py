"""The server's end of the link to the engine. It never blocks the event loop."""

import asyncio
import logging
import pickle
from collections.abc import Callable
from typing import Any

from manyslot.native.errors import StartupError
from manyslot.server.ipc.frames import Ready, Unframer, frame, unpack
from manyslot.slots.events import Load, Report
from manyslot.slots.request import Command

log = logging.getLogger(__name__)


class EngineConnection(asyncio.Protocol):
    on_report: Callable[[Report], None]  # set before the first command

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[Ready] = self._loop.create_future()
        self.lost: asyncio.Future[None] = self._loop.create_future()
        self._unframer = Unframer()
        self._commands: list[Command] = []
        self._load = Load()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._write: Callable[[bytes], None] = transport.write  # type: ignore[attr-defined]

    def data_received(self, data: bytes) -> None:
        for content in self._unframer.feed(data):
            try:
                self._take(pickle.loads(content))
            except Exception:  # the transport would close the link, and so end every request
                log.exception("A message from the engine met a bug in the server")

    def _take(self, message: list[Any] | Ready | StartupError) -> None:
        if isinstance(message, list):
            report = unpack(message, self._load)
            self._load = report.load
            self.on_report(report)
        elif self.ready.cancelled():
            pass
        elif isinstance(message, StartupError):
            self.ready.set_exception(message)
        else:
            self.ready.set_result(message)

    def connection_lost(self, error: Exception | None) -> None:
        self.lost.set_result(None)

    def send(self, command: Command) -> None:
        """The commands of one turn of the loop travel together, and so join the same step."""
        if not self._commands:
            self._loop.call_soon(self._flush)
        self._commands.append(command)

    def _flush(self) -> None:
        commands, self._commands = self._commands, []
        if not self.lost.done():
            self._write(frame(commands))
