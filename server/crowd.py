"""The bounds on all connections together: on their number, and on the replies that their clients have yet to read."""

from typing import Final, Protocol

MAX_UNREAD_BYTES: Final = 512 << 20


class Member(Protocol):
    def turn_away(self, reason: str) -> None: ...

    def drop(self) -> None: ...


class Crowd:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._members: set[Member] = set()
        self._idle: dict[Member, None] = {}  # those with no request open, longest idle first
        self._unread: dict[Member, int] = {}  # the bytes of each stalled reply, longest stalled first
        self._unread_bytes = 0

    def join(self, newcomer: Member) -> None:
        """Past the limit the longest idle must go, which is the newcomer if all others are busy."""
        self._members.add(newcomer)
        self._idle[newcomer] = None
        if len(self._members) > self._limit:
            surplus = next(member for member in self._idle if member not in self._unread)
            self.leave(surplus)
            surplus.turn_away(
                f"The server has {self._limit:,} connections open, which is its limit. Try again shortly."
            )

    def leave(self, member: Member) -> None:
        self._members.discard(member)
        self.note_busy(member)
        self.note_reading(member)

    def note_idle(self, member: Member) -> None:
        self._idle[member] = None

    def note_busy(self, member: Member) -> None:
        self._idle.pop(member, None)

    def note_unread(self, member: Member, size_bytes: int) -> None:
        """Past the bound, the others that have read nothing for longest are dropped."""
        self.note_reading(member)
        while self._unread and self._unread_bytes + size_bytes > MAX_UNREAD_BYTES:
            laggard = next(iter(self._unread))
            self.leave(laggard)
            laggard.drop()
        self._unread[member] = size_bytes
        self._unread_bytes += size_bytes

    def note_reading(self, member: Member) -> None:
        self._unread_bytes -= self._unread.pop(member, 0)
