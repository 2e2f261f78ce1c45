"""The queue that hands out slot numbers in order of arrival."""

from collections import OrderedDict
from itertools import count

from manyslot.slots.request import Request, SlotCommand


class RequestQueue:
    """A request is in here from its arrival to its end: first waiting, then holding a slot's number.

    There is one line for any slot and one for each slot asked for by number, so waiting for a busy one delays nobody.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._arrivals = count()
        # Longest idle first, so what a slot last held can be saved for as long as possible.
        self._idle = OrderedDict.fromkeys(range(slots))
        self._lines: dict[int | None, OrderedDict[int, tuple[int, Request | SlotCommand]]] = {}
        self._wanted_slot: dict[int, int | None] = {}
        self._held_slot: dict[int, int] = {}

    def __bool__(self) -> bool:
        return bool(self._held_slot or self._wanted_slot)

    def __contains__(self, request: int) -> bool:
        return request in self._held_slot or request in self._wanted_slot

    @property
    def waiting(self) -> int:
        return len(self._wanted_slot)

    def add(self, request: int, command: Request | SlotCommand) -> None:
        wanted = self._wanted_slot[request] = None if command.slot is None else command.slot % self._slots
        self._lines.setdefault(wanted, OrderedDict())[request] = next(self._arrivals), command

    def assign_next(self) -> tuple[Request | SlotCommand, int, int] | None:
        """Gives a slot to the earliest command that an idle one suits. Returns it, the number, and its arrival."""
        if not self._idle or not self._lines:
            return None
        lines = (line for wanted, line in self._lines.items() if wanted is None or wanted in self._idle)
        if not (heads := [next(iter(line.items())) for line in lines]):
            return None
        request, (arrival, command) = min(heads, key=lambda head: head[1][0])
        number = self._wanted_slot[request]
        if number is None:
            number = next((idle for idle in self._idle if idle not in self._lines), next(iter(self._idle)))
        self.remove(request)
        del self._idle[number]
        self._held_slot[request] = number
        return command, number, arrival

    def remove(self, request: int) -> None:
        """Frees its slot, or its place in line."""
        if request in self._held_slot:
            self._idle[self._held_slot.pop(request)] = None
            return
        wanted = self._wanted_slot.pop(request)
        del self._lines[wanted][request]
        if not self._lines[wanted]:
            del self._lines[wanted]
