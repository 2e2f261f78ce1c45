"""The slot manager's view of a model that drafts: a `Drafter` follows the slots, and its `DraftRunner` computes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from manyslot.slots.drafts import MOST_DRAFT_TOKENS
from manyslot.slots.runner import BatchPlan, StatePool
from manyslot.slots.slot import Slot

Hidden = NDArray[np.float32]  # a row for each token


class Guess(NamedTuple):
    token: int  # one of the target's, whatever the drafter's logits are
    confidence: float  # its probability to the drafter, from 0 to 1


class DraftRunner(Protocol):
    """Its pages have the numbers of the target's, so it needs no pool of its own to share or preempt."""

    @property
    def states(self) -> StatePool | None: ...

    def run(
        self, plan: BatchPlan, hidden: Hidden | None = None, positions: Sequence[int] = ()
    ) -> tuple[list[Guess], Hidden]:
        """Returns the likeliest token and a hidden state for each row of logits.

        A head is given a row of `hidden` for each token. `positions`, if any, are RoPE's for each token, and the spans
        then say only what a token sees and where its KV goes.
        """


class Drafter(Protocol):
    """If a call fails or guesses nonsense, only time is lost. Any steps may pass without a call."""

    def reads_hidden(self, is_prompt: bool) -> bool:
        """Says whether it drafts from the target's hidden states of such tokens."""

    def follow(self, hidden: Mapping[Slot, Hidden]) -> None:
        """Takes the target's hidden states of the last tokens that each slot has computed."""

    def backlog(self, slot: Slot) -> int | None:
        """So many tokens must be computed before a first guess. None if it cannot draft for this slot now."""

    def catch_up(self, slot: Slot, tokens: int) -> None:
        """Computes so much of the backlog, though never its last token."""

    def propose(self, slots: Sequence[Slot], depth: int) -> Sequence[Guess]:
        """Guesses one token for each slot in one pass, after its tokens and the `depth` that were just guessed for it.

        A draft follows a call of `backlog`. The slots have pages for the tokens before the guess.
        """

    def forget(self, slot: Slot) -> None:
        """The slot is losing its pages, or a call has failed. This one must not."""


class DraftModel(NamedTuple):
    drafter: Drafter
    most_tokens: int = MOST_DRAFT_TOKENS
    least_confidence: float = 0.0
