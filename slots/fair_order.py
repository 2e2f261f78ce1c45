"""Orders the prompts of several clients, so that each gets an even share of the time for prompts."""

from collections.abc import Sequence

from manyslot.slots.fairness.shares import Share
from manyslot.slots.slot import Slot

# A client's turn lasts a whole prompt up to this length. Short turns would make all prompts of a burst finish last.
QUANTUM_TOKENS = 2048
_TIMES_MORE_IN_A_CROWD = 4


def fair_order(slots: list[Slot]) -> list[Slot]:
    """Sorts by the count that each prompt's client will have after it, as weighted fair queueing does.

    Each client's own prompts keep their order, and flex comes last.
    """
    if not slots or len({slot.shares[1] for slot in slots}) < 2:
        return slots
    for level in (1, 2):  # users, then keys
        counts: dict[Share, float] = {}
        finish = {}
        for slot in slots:
            share = slot.shares[level]
            counts[share] = counts.get(share, share.tokens) + min(slot.pending_tokens, QUANTUM_TOKENS)
            finish[slot] = slot.request.claim.is_flex, counts[share]
        slots = sorted(slots, key=finish.__getitem__)
    return slots


def crowds_beside(slot: Slot) -> set[Share]:
    """Returns the other keys, users and many-prompt requests that hold several times as many slots as its own."""
    return {
        sibling
        for share in slot.shares
        if share.parent and share.parent.held > _TIMES_MORE_IN_A_CROWD * share.held
        for sibling in share.parent.holding
        if sibling.held >= _TIMES_MORE_IN_A_CROWD * share.held
    }


def outside(crowds: set[Share], slots: Sequence[Slot]) -> list[Slot]:
    return [slot for slot in slots if crowds.isdisjoint(slot.shares)]
