"""What uvicorn writes a reply to, in place of the connection's own transport."""

import asyncio
from collections.abc import Callable
from typing import Final

MOST_GATHERED_BYTES: Final = 1 << 16  # flow control sees only what the transport holds


class ReplyTransport:
    """Gathers the writes of one turn of the event loop into one system call.

    That call costs as much as all of a token's Python. So a server that falls behind the engine, and finds several
    tokens for each stream, needs less time a token and catches up. Nothing waits for a later token.
    """

    def __init__(self, transport: asyncio.WriteTransport, close: Callable[[], None]) -> None:
        self.close, self.is_closing = close, transport.is_closing
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._gathered = bytearray()

    def write(self, data: bytes) -> None:
        if not self._gathered:
            self._call_soon(self.flush)
        self._gathered += data
        if len(self._gathered) > MOST_GATHERED_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._gathered:
            data, self._gathered = self._gathered, bytearray()
            if not self._transport.is_closing():
                self._transport.write(data)
