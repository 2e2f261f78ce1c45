"""A request that has its slot: its tokens, how many of them are computed, and its pages."""

from array import array
from dataclasses import dataclass, field

from manyslot.slots.drafter import Drafter
from manyslot.slots.page_pool import SharedPage
from manyslot.slots.pooling import Pooler
from manyslot.slots.request import Request
from manyslot.slots.runner import PAGE_TOKENS


@dataclass(eq=False, slots=True)
class Slot:
    request: Request
    number: int
    arrival: int
    final_length: int  # where the token limit or the context ends it
    tokens: "array[int]" = field(init=False)  # the prompt, then every token drawn
    pooler: Pooler | None = None
    drafter: Drafter | None = None
    stored_tokens: int = 0  # so many are read from a slot file instead of computed

    started: bool = False
    reported_tokens: int = 0

    # While it runs. Preemption takes these away.
    sequence: int = -1
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    shared: list[SharedPage] = field(default_factory=list)  # the first of `pages`, those in the prefix cache
    patience_tokens: int = 0  # how many tokens of shorter prompts may still pass it

    # While it waits for pages.
    leader: "Slot | None" = None  # is computing a prefix that this one shares
    awaited_pages: int = 0
    refused_in_state: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        self.tokens = array("I", self.request.tokens)

    @property
    def samples(self) -> bool:
        return self.pooler is None and self.request.max_new_tokens != 0

    @property
    def pending_tokens(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable_tokens(self) -> int:
        """The last token is always computed, for its logits; so is every token whose hidden state is wanted."""
        if not self.request.cache_prompt:
            return 0
        last = len(self.tokens) - 1
        return min(last, self.pooler.next_position) if self.pooler else last

    @property
    def may_grow(self) -> bool:
        return self.final_length - 1 > len(self.pages) * PAGE_TOKENS
