"""Gives each user of a step the likelier of its drafts, and as much of it as pays."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from manyslot.slots.drafts.budget import DraftBudget
from manyslot.slots.drafts.drafter import DraftModel
from manyslot.slots.drafts.lookup import Lookup
from manyslot.slots.drafts.pacer import Pacer
from manyslot.slots.scheduler import Scheduler
from manyslot.slots.slot import Slot


class Speculator:
    def __init__(self, scheduler: Scheduler, model: DraftModel | None, clock: Callable[[], float]) -> None:
        """Without a `model`, drafts come from n-gram lookup alone."""
        self._scheduler, self._lookups = scheduler, dict[Slot, Lookup]()
        self.budget = DraftBudget()
        self.pacer = model and Pacer(model, scheduler, self.budget, clock)

    def propose(self, slots: Sequence[Slot], most_tokens: int) -> list[Sequence[int]]:
        """Returns nothing, or a draft for each slot, which may be empty. The slot has pages for it."""
        lookups = {slot: self._lookup(slot) for slot in slots}
        rivals = {slot: lookups[slot].first_chance for slot in slots}
        if not self.pacer and max(rivals.values()) < self.budget.least_chance(len(slots)):
            return []
        rooms = {slot: min(self._room(slot), most_tokens) for slot in slots}
        chances: dict[Slot, Iterable[float]] = {slot: islice(lookups[slot].chances(), rooms[slot]) for slot in slots}
        guessed = {}
        if self.pacer:
            for slot, draft in self.pacer.propose(rooms, rivals).items():
                if draft.chances and draft.chances[0] > rivals[slot]:
                    guessed[slot], chances[slot] = [guess.token for guess in draft.guesses], draft.chances
        drafts: list[Sequence[int]] = [()] * len(slots)
        for index, count in enumerate(self.budget.allot(list(chances.values()), most_tokens)):
            if count:
                self._scheduler.make_room(slot := slots[index], len(slot.tokens) + count)
                drafts[index] = guessed[slot][:count] if slot in guessed else lookups[slot].draft(count)
        return drafts

    def forget(self, slot: Slot) -> None:
        """The slot is ending, or has been preempted."""
        self._lookups.pop(slot, None)
        if self.pacer:
            self.pacer.forget(slot)

    def _lookup(self, slot: Slot) -> Lookup:
        if slot not in self._lookups:
            self._lookups[slot] = Lookup(slot.tokens)
        self._lookups[slot].catch_up()
        return self._lookups[slot]

    def _room(self, slot: Slot) -> int:
        return self._scheduler.room_for_draft(slot) if len(slot.tokens) >= slot.undrafted_until else 0
