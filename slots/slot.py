"""The state of a request that has its slot: its tokens, how many of them are computed, and its pages."""

from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from manyslot.slots.cache.page_pool import SharedPage
from manyslot.slots.cache.snapshots import Holdings
from manyslot.slots.events import Shortage
from manyslot.slots.fairness.shares import Share
from manyslot.slots.request import Pooling, Request
from manyslot.slots.runner import PAGE_TOKENS


@dataclass(eq=False, slots=True)
class Slot:
    request: Request
    number: int
    arrival: int
    final_length: int  # where the token limit or the context ends it
    tokens: "array[int]" = field(init=False)  # the prompt, then every token drawn
    pooler: "Pooler | None" = None
    is_silent: bool = False  # it has no events, and whoever gave it to the scheduler takes it out again
    stored_tokens: int = 0  # so many are read from a slot file instead of computed
    holdings: Holdings = field(default_factory=Holdings)  # empty but on a model with windows or recurrent layers
    shares: tuple[Share, Share, Share] = (Share(), Share(), Share())  # its request's, its user's and its key's

    started: bool = False
    reported_tokens: int = 0
    unscored: range = range(0)  # the positions whose logits have yet to score the prompt's next token
    undrafted_until: int = 0  # it gets no drafts before it has so many tokens
    runs_alone_until: int = 0  # a batch failed while it computed the tokens before this position

    # While it runs. Preemption takes these away.
    sequence: int = -1
    computed: int = 0
    charged: int = 0  # the tokens before this position were cached, or have been counted for its client
    pages: list[int] = field(default_factory=list)
    shared: list[SharedPage] = field(default_factory=list)  # the first of `pages`, those in the prefix cache
    patience_tokens: int = 0  # how many tokens of shorter prompts may still pass it

    # While it waits for pages.
    leader: "Slot | None" = None  # is computing a prefix that this one shares
    awaited_pages: int = 0
    refused_in_state: tuple[int, int] | None = None
    shortage: Shortage | None = None  # why it was refused

    def __post_init__(self) -> None:
        self.tokens = array("I", self.request.tokens)
        if scoring := self.request.scoring:
            self.unscored = range(scoring.first_position - 1, len(self.tokens) - 1)

    def charge(self) -> None:
        _, user, key = self.shares
        user.charge(self.computed - self.charged)
        key.charge(self.computed - self.charged)
        self.charged = self.computed

    @property
    def samples(self) -> bool:
        return self.pooler is None and self.request.max_new_tokens != 0

    @property
    def pending_tokens(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable_tokens(self) -> int:
        """The last token is always computed, for its logits; so is any other whose logits or hidden state is wanted."""
        if not self.request.cache_prompt:
            return 0
        last = self.unscored.start if self.unscored else len(self.tokens) - 1
        return min(last, self.pooler.next_position) if self.pooler else last

    @property
    def may_grow(self) -> bool:
        return self.final_length - 1 > len(self.pages) * PAGE_TOKENS


class Pooler:
    """Gathers a prompt's hidden states into its embedding. A position computed again after a preemption counts once."""

    def __init__(self, pooling: Pooling, prompt_tokens: int) -> None:
        self._pooling = pooling
        self._prompt_tokens = prompt_tokens
        self._end = 1 if pooling is Pooling.CLS else prompt_tokens
        self._rows: list[NDArray[np.float32]] = []
        self._total: NDArray[np.float64] = np.zeros(1)
        self.next_position = prompt_tokens - 1 if pooling is Pooling.LAST else 0

    def wants(self, end_position: int) -> bool:
        return self.next_position < end_position

    def add(self, first_position: int, hidden: NDArray[np.float32]) -> None:
        assert first_position <= self.next_position
        rows = hidden[self.next_position - first_position : self._end - first_position]
        if self._pooling is Pooling.MEAN:
            for row in rows:  # one by one, so that the sum does not depend on where the chunks end
                self._total = self._total + row
        else:
            self._rows.append(rows.copy())
        self.next_position += len(rows)
        if self.next_position == self._end:
            self.next_position = self._prompt_tokens

    def embedding(self) -> NDArray[np.float32]:
        if self._pooling is Pooling.MEAN:
            return (self._total / self._prompt_tokens).astype(np.float32)[np.newaxis]
        return np.concatenate(self._rows)
