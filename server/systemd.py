"""Tells systemd how the server is, as sd_notify(3) describes. Without NOTIFY_SOCKET it says nothing."""

import logging
import math
import os
import socket
from collections.abc import Mapping
from typing import Final

_FEEDS_PER_LIMIT: Final = 4
_EXIT_MARGIN_S: Final = 15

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
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
                notices.settimeout(1)
                notices.sendto(message.encode(), self._address)
        except OSError as error:
            if not self._warned:
                log.warning("Cannot notify systemd: %s. Check NOTIFY_SOCKET, or unset it.", error)
            self._warned = True
