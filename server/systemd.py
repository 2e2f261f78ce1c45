"""Tells systemd how the server is, as sd_notify(3) describes. Without NOTIFY_SOCKET it says nothing."""

import asyncio
import logging
import math
import os
import socket
from collections.abc import Mapping
from typing import Final

_FEEDS_PER_LIMIT: Final = 4
_EXIT_MARGIN_S: Final = 15
_RETRY_S: Final = 0.1

log = logging.getLogger(__name__)


class Systemd:
    def __init__(self, environment: Mapping[str, str]) -> None:
        address = environment.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        limit_us = environment.get("WATCHDOG_USEC", "")
        is_ours = environment.get("WATCHDOG_PID") in (None, str(os.getpid()))
        self._watchdog_s = int(limit_us) / 1e6 if address and is_ours and limit_us.isdecimal() else 0.0
        self.feed_interval_s = self._watchdog_s / _FEEDS_PER_LIMIT or math.inf
        self._warned = False
        self._unsent: list[str] = []

    def loading(self) -> None:
        self._send("STATUS=Loading the model")

    def ready(self) -> None:
        self._send("READY=1\nSTATUS=Serving")

    def stopping(self, drain_s: float) -> None:
        self._send(f"STOPPING=1\nSTATUS=Stopping\nEXTEND_TIMEOUT_USEC={(drain_s + _EXIT_MARGIN_S) * 1e6:.0f}")

    def feed_watchdog(self) -> None:
        if self._watchdog_s:
            self._send("WATCHDOG=1")

    def _send(self, message: str) -> None:
        if self._address and message not in self._unsent:
            self._unsent.append(message)
            if len(self._unsent) == 1:  # otherwise a retry is due already
                self._flush()

    def _flush(self) -> None:
        """A busy manager's queue may be full. The event loop cannot wait for it, yet READY must not be lost."""
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
                notices.setblocking(False)
                while self._unsent:
                    notices.sendto(self._unsent[0].encode(), self._address)
                    del self._unsent[0]
        except BlockingIOError:
            asyncio.get_running_loop().call_later(_RETRY_S, self._flush)
        except OSError as error:
            self._unsent.clear()
            if not self._warned:
                log.warning("Cannot notify systemd: %s. Check NOTIFY_SOCKET, or unset it.", error)
            self._warned = True
