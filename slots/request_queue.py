"""Hands out slot numbers in order of arrival."""

from collections import OrderedDict
from itertools import count
from typing import NamedTuple

from manyslot.slots.request import Request, SlotCommand


class Ticket(NamedTuple):
    arrival: int
    command: Request | SlotCommand


class WaitingRoom:
    """One queue for any slot and one for each slot asked for by number, so waiting for a busy one delays nobody."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._arrivals = count()
        # Longest idle first, so what a slot last held can be saved for as long as possible.
        self._idle = OrderedDict.fromkeys(range(slots))
        self._queues: dict[int | None, OrderedDict[int, Ticket]] = {}
        self._wanted_slot: dict[int, int | None] = {}

    def __len__(self) -> int:
        return len(self._wanted_slot)

    def __contains__(self, request: int) -> bool:
        return request in self._wanted_slot

    def enter(self, request: int, command: Request | SlotCommand) -> None:
        wanted = None if command.slot is None else command.slot % self._slots
        self._wanted_slot[request] = wanted
        self._queues.setdefault(wanted, OrderedDict())[request] = Ticket(next(self._arrivals), command)

    def leave(self, request: int) -> Ticket:
        wanted = self._wanted_slot.pop(request)
        ticket = self._queues[wanted].pop(request)
        if not self._queues[wanted]:
            del self._queues[wanted]
        return ticket

    def call_next(self) -> tuple[int, Ticket] | None:
        """The earliest arrival that an idle slot suits, with that slot's number."""
        if not self._idle or not self._queues:
            return None
        heads = [
            next(iter(queue.items()))
            for wanted, queue in self._queues.items()
            if wanted is None or wanted in self._idle
        ]
        if not heads:
            return None
        request, _ = min(heads, key=lambda head: head[1].arrival)
        number = self._wanted_slot[request]
        if number is None:
            number = next((idle for idle in self._idle if idle not in self._queues), next(iter(self._idle)))
        del self._idle[number]
        return number, self.leave(request)

    def vacate(self, number: int) -> None:
        self._idle[number] = None
