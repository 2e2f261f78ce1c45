"""Which snapshots are worth keeping, on either back end.

A cache that cannot rewind (a recurrent state, or a window that has moved on) is reused only from a snapshot. A sequence
leaves one at its last full page, for a chat's next turn; one shortly before its prompt's end, for templates that
rewrite the reply; and one where another request's prompt parts from it.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

from manyslot.slots.runner import PAGE_TOKENS

REWRITTEN_TOKENS = 8  # at the end of a prompt or a reply, such as the tag that opens the thoughts
SPARED_ORIGINS = 2  # outdated snapshots that stay a while, in case a second request starts from them


def page_end(tokens: int) -> int:
    """Returns how many of so many tokens lie in full pages."""
    return tokens - tokens % PAGE_TOKENS


@dataclass(eq=False, slots=True, kw_only=True)
class Snapshot:
    trail: "Trail[Self]"
    tokens: int
    is_kept: bool = False  # its sequence's later snapshots do not replace it
    is_shared: bool = False  # a request has missed it, or several went on from it, as after a system prompt
    is_outdated: bool = False  # a request has gone on from it, and left a later one


Kind = TypeVar("Kind", bound=Snapshot)


@dataclass(eq=False, slots=True)
class Trail(Generic[Kind]):
    """The snapshots that one sequence has left, oldest first."""

    snapshots: list[Kind] = field(default_factory=list)
    origin: Kind | None = None  # in the ended sequence that it continues, whose snapshots its own will outdate
    anchor: Kind | None = None  # an earlier turn's, which stays as fresh as its own
    is_running: bool = True
    only_warms: bool = True  # it continues no chat and has run no reply, so it was sent for others to start from

    def start_from(self, origin: Kind) -> None:
        if not origin.is_shared and not origin.trail.is_running:
            self.only_warms = False
            self.origin = None if origin.trail.only_warms else origin

    def replaced_by(self, tokens: int) -> list[Kind]:
        """Returns the snapshots that one after so many tokens makes needless."""
        return [each for each in self.snapshots if each.tokens < tokens and not each.is_kept and not each.is_shared]

    def end(self) -> None:
        self.is_running, self.origin = False, None


class Retention(Generic[Kind]):
    """Orders snapshots for eviction: least recently used first, but before those the earlier turns of a chat."""

    def __init__(self) -> None:
        self.order: OrderedDict[Kind, None] = OrderedDict()  # the first is the next to go
        self._spared: deque[Kind] = deque()

    def add(self, snapshot: Kind) -> None:
        self.order[snapshot] = None
        snapshot.trail.snapshots.append(snapshot)

    def remove(self, snapshot: Kind) -> None:
        del self.order[snapshot]
        snapshot.trail.snapshots.remove(snapshot)

    def outdate_origin(self, trail: Trail[Kind]) -> None:
        """Precedes a new snapshot. Until a second request starts from it, a shared prompt looks like a chat's turn."""
        origin, trail.origin = trail.origin, None
        if not origin:
            return
        outdated = [each for each in origin.trail.snapshots if each is not origin]
        if not origin.is_outdated:
            origin.is_outdated = True
            self._spared.append(origin)
        elif origin in self.order:
            origin.is_shared = True
            self.order.move_to_end(origin)
        if len(self._spared) > SPARED_ORIGINS:
            outdated.append(self._spared.popleft())
        for each in outdated:
            if each in self.order and not each.is_shared:
                self.order.move_to_end(each, last=False)
        if trail.anchor and trail.anchor in self.order:
            self.order.move_to_end(trail.anchor)
