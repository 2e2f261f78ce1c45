"""The queue that hands out slot numbers fairly. Its work for one slot does not grow with its length."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import count, islice, takewhile
from typing import NamedTuple

from manyslot.slots.events import Shortage
from manyslot.slots.fairness.holders import Holders, Holding
from manyslot.slots.fairness.shares import Group, Share, Standing
from manyslot.slots.request import Claim, Request, SlotCommand

# A client gives up a slot only if it holds so many times what the other then will. Closer ones even out as slots free.
_TIMES_MORE_TO_DISPLACE = 2


@dataclass(eq=False, slots=True)
class Ticket:
    request: int
    command: Request | SlotCommand
    claim: Claim
    arrival: int
    shares: tuple[Group, Share, Share]  # its request's, its user's and its key's
    wanted: int | None  # `id_slot`
    number: int = -1  # of the slot that it holds, or was displaced from

    @property
    def standing(self) -> tuple[Standing, Standing, Standing]:
        group, user, key = self.shares
        return key.standing, user.standing, group.standing


class Assignment(NamedTuple):
    ticket: Ticket
    displaced: Ticket | None  # has given up its slot, and is first in its own line again


class RequestQueue:
    """A request is in here from its arrival to its end: first waiting, then holding a slot's number.

    Each slot asked for by number has a line of its own, so waiting for a busy one delays nobody.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._arrivals = count()
        # Longest idle first, so what a slot last held can be saved for as long as possible.
        self._idle = OrderedDict.fromkeys(range(slots))
        self._standard, self._flex = Share(), Share()
        self._tickets: dict[int, Ticket] = {}
        self._holders: dict[int, Ticket] = {}
        self._lines: dict[Share, OrderedDict[Ticket, None]] = {}  # by group
        self._slot_lines: dict[int, OrderedDict[Ticket, None]] = {}
        self._key_slots: dict[Hashable, int] = {}  # the limits of those keys with open requests that have one
        self._settled_with: bool | None = None  # nothing has changed since nobody could be given a slot
        self.waiting_for: Counter[Shortage] = Counter()  # as of that moment, like the next
        self.next_in_line: Ticket | None = None

    def __bool__(self) -> bool:
        return bool(self._tickets)

    def __contains__(self, request: int) -> bool:
        return request in self._tickets

    @property
    def waiting(self) -> int:
        return len(self._tickets) - len(self._holders)

    def add(self, request: int, command: Request | SlotCommand) -> None:
        claim, arrival = command.claim, next(self._arrivals)
        key = (self._flex if claim.is_flex else self._standard).child(claim.key)
        user, name = key.child(claim.user), (arrival,) if claim.group is None else claim.group
        group = user.children.get(name) or user.children.setdefault(name, Group(name, user, claim.priority))
        assert isinstance(group, Group)
        self._key_slots[claim.key] = claim.key_slots or self._slots + 1
        wanted = None if command.slot is None else command.slot % self._slots
        ticket = self._tickets[request] = Ticket(request, command, claim, arrival, (group, user, key), wanted)
        group.count(open=1)
        self._join_line(ticket)

    def remove(self, request: int) -> None:
        """Frees its slot, or its place in line."""
        ticket = self._tickets.pop(request)
        self._release(ticket) if request in self._holders else self._leave_line(ticket)
        ticket.shares[0].count(open=-1)
        if ticket.claim.key not in self._standard.children and ticket.claim.key not in self._flex.children:
            del self._key_slots[ticket.claim.key]

    def assign_next(self, has_room: bool = True) -> Assignment | None:
        """Without `has_room`, idle slots stay idle, and one can only take another's place."""
        if self._settled_with == has_room:
            return None
        if not (assignment := self._choose(has_room) if self.waiting else None):
            self._settle(has_room)
            return None
        ticket, displaced = assignment
        if displaced:
            self._release(displaced)
            self._join_line(displaced).move_to_end(displaced, last=False)
        if ticket.shares[0].open > 1:
            ticket.shares[0].end_turn()
        self._leave_line(ticket)
        unwanted = (idle for idle in self._idle if idle not in self._slot_lines)
        ticket.number = next(unwanted, next(iter(self._idle))) if ticket.wanted is None else ticket.wanted
        del self._idle[ticket.number]
        self._holders[ticket.request] = ticket
        ticket.shares[0].count(held=1)
        return assignment

    def _choose(self, has_room: bool) -> Assignment | None:
        for tier in (self._standard, self._flex):
            if has_room and self._idle and (ticket := self._first_for_idle_slot(tier)):
                key = ticket.claim.key
                is_over_limit = self._held(key) >= self._key_slots[key]  # because of its own flex requests
                return Assignment(ticket, self._last_holder(self._flex.children[key]) if is_over_limit else None)
            if tier is self._standard and self._flex.held and (ticket := self._first(tier)):
                key = ticket.claim.key
                flex = self._flex.children[key] if self._held(key) >= self._key_slots[key] else self._flex
                return Assignment(ticket, self._last_holder(flex))
            if tier is self._standard and self._flex.held and (assignment := self._named_slot_from_flex()):
                return assignment
            if assignment := self._displacement(tier):
                return assignment
        return None

    def _first_for_idle_slot(self, tier: Share) -> Ticket | None:
        named = (ticket for number, line in self._slot_lines.items() if number in self._idle for ticket in line)
        tickets = [each for each in named if each.shares[2].parent is tier and not self._is_at_limit(each.shares[2])]
        if first := self._first(tier):
            tickets.append(first)
        return min(tickets, key=lambda ticket: ticket.standing, default=None)

    def _named_slot_from_flex(self) -> Assignment | None:
        """Flex may be paused for ever. Nobody passes a save or a restore, which would then act on another chat."""
        for holder in self._holders.values():
            line = self._slot_lines.get(holder.number, ()) if holder.claim.is_flex else ()
            for ticket in takewhile(lambda each: isinstance(each.command, Request), line):
                key = ticket.claim.key
                if not ticket.claim.is_flex and self._held(key) - (holder.claim.key == key) < self._key_slots[key]:
                    return Assignment(ticket, holder)
        return None

    def _first(self, share: Share) -> Ticket | None:
        """Returns the next below `share` that takes any slot."""
        if isinstance(share, Group):
            return next(iter(self._lines[share]))
        best = min(self._contenders(share), key=lambda child: child.standing, default=None)
        return self._first(best) if best else None

    def _contenders(self, share: Share) -> Iterator[Share]:
        """Of the children that wait: the best that holds no slot, and all that hold some."""
        yield from islice((child for child in share.unserved() if not self._is_at_limit(child)), 1)
        yield from (child for child in share.holding if child.waiting and not self._is_at_limit(child))

    def _displacement(self, share: Share) -> Assignment | None:
        """Looks for one that holds far more than one who waits: among keys, a key's users, or a user's requests."""
        if not share.waiting or share.held < _TIMES_MORE_TO_DISPLACE or not share.holding:
            return None
        rival = max(share.holding, key=lambda child: child.held)
        for child in self._contenders(share) if rival.held >= _TIMES_MORE_TO_DISPLACE else ():
            if rival.held >= _TIMES_MORE_TO_DISPLACE * (child.held + 1) and child.may_displace(rival):
                ticket, displaced = self._first(child), self._last_holder(rival)
                if ticket and displaced:
                    return Assignment(ticket, displaced)
        return next(filter(None, map(self._displacement, share.holding)), None)

    def _last_holder(self, share: Share) -> Ticket | None:
        return Holders(
            Holding(ticket, ticket.claim, ticket.arrival, may_go=isinstance(ticket.command, Request))
            for ticket in self._holders.values()
            if share in ticket.shares or share is ticket.shares[2].parent
        ).take()

    def _held(self, key: Hashable) -> int:
        return sum(tier.children[key].held for tier in (self._standard, self._flex) if key in tier.children)

    def _is_at_limit(self, share: Share) -> bool:
        """Only a key can be. Its flex requests never keep its others waiting."""
        if share.parent is self._standard:
            return share.held >= self._key_slots[share.name]
        return share.parent is self._flex and self._held(share.name) >= self._key_slots[share.name]

    def _settle(self, has_room: bool) -> None:
        self._settled_with, self.next_in_line = has_room, None
        self.waiting_for = waiting_for = Counter[Shortage]()
        if not self.waiting:
            return
        for key in {share.name for tier in (self._standard, self._flex) for share in tier.holding}:
            for tier, shortage in ((self._standard, Shortage.SLOTS), (self._flex, Shortage.FLEX)):
                if (share := tier.children.get(key)) and self._is_at_limit(share):
                    waiting_for[Shortage.KEY_LIMIT] += share.waiting
                    waiting_for[shortage] -= share.waiting
        waiting_for[Shortage.SLOTS] += self._standard.waiting
        waiting_for[Shortage.FLEX] += self._flex.waiting
        waiting_for[Shortage.ID_SLOT] = sum(map(len, self._slot_lines.values()))
        if not has_room:
            waiting_for[Shortage.SPEED_FLOOR] = waiting_for.pop(Shortage.SLOTS)
        self.waiting_for, self.next_in_line = +waiting_for, self._first(self._standard)

    def _join_line(self, ticket: Ticket) -> OrderedDict[Ticket, None]:
        self._settled_with = None
        if ticket.wanted is None:
            line = self._lines.setdefault(ticket.shares[0], OrderedDict())
            ticket.shares[0].count(waiting=1, displaced=ticket.number >= 0)
        else:
            line = self._slot_lines.setdefault(ticket.wanted, OrderedDict())
        line[ticket] = None
        return line

    def _leave_line(self, ticket: Ticket) -> None:
        self._settled_with = None
        if ticket.wanted is None:
            del self._lines[group := ticket.shares[0]][ticket]
            group.count(waiting=-1, displaced=-(ticket.number >= 0))
            if not group.waiting:
                del self._lines[group]
        else:
            del self._slot_lines[ticket.wanted][ticket]
            if not self._slot_lines[ticket.wanted]:
                del self._slot_lines[ticket.wanted]

    def _release(self, ticket: Ticket) -> None:
        self._settled_with = None
        del self._holders[ticket.request]
        self._idle[ticket.number] = None
        ticket.shares[0].count(held=-1)
