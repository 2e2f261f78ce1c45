"""One budget for all that open requests hold: their bodies, their prompts and their answers so far."""

from collections import Counter
from typing import Final

from manyslot.server.errors import ApiError

LEAST_BYTES: Final = 64 << 20  # the start-up check of memory sets this aside
MOST_BYTES: Final = 2 << 30
_SMALL_REQUESTS: Final = 256  # a request is small if the budget holds so many like it


class RequestMemory:
    """Large requests may fill three quarters of it, so that they never crowd out small ones.

    A client that holds over half leaves the last eighth to other clients, and to answers that have begun.
    """

    def __init__(self) -> None:
        self.limit_bytes = LEAST_BYTES
        self.held_bytes = 0
        self.by_client: Counter[str] = Counter()  # only those with open requests

    def grow_into(self, spare_bytes: int) -> None:
        """`spare_bytes` is what the weights and a full KV pool leave."""
        self.limit_bytes = min(max(spare_bytes // 2, LEAST_BYTES), MOST_BYTES)


class Account:
    """One request's part."""

    def __init__(self, memory: RequestMemory) -> None:
        self.client = ""  # is set before it holds anything
        self._memory = memory
        self._held_bytes = 0

    def check(self, more_bytes: int, what: str, status: int = 400) -> None:
        """Refuses what would not fit even on an idle server."""
        if (needed_bytes := self._held_bytes + more_bytes) > (most_bytes := self._memory.limit_bytes * 3 // 4):
            raise ApiError(
                status,
                f"With {what}, the request takes {needed_bytes >> 20:,} MiB of memory, and one may take "
                f"{most_bytes >> 20:,} on this server. Ask for less at a time.",
            )

    def hold(self, more_bytes: int, what: str, status: int = 400, *, has_begun: bool = False) -> None:
        self.check(more_bytes, what, status)
        memory = self._memory
        is_small = (self._held_bytes + more_bytes) * _SMALL_REQUESTS <= memory.limit_bytes
        if has_begun:
            sixteenths = 16 if is_small else 15
        elif is_small:
            sixteenths = 14 if memory.by_client[self.client] > memory.limit_bytes // 2 else 16
        else:
            sixteenths = 12
        if memory.held_bytes + more_bytes > memory.limit_bytes * sixteenths // 16:
            raise ApiError(503, f"Open requests fill their {memory.limit_bytes >> 20:,} MiB. Try again shortly.")
        self._held_bytes += more_bytes
        memory.held_bytes += more_bytes
        memory.by_client[self.client] += more_bytes

    def close(self) -> None:
        memory = self._memory
        memory.held_bytes -= self._held_bytes
        memory.by_client[self.client] -= self._held_bytes
        if not memory.by_client[self.client]:
            del memory.by_client[self.client]
        self._held_bytes = 0
