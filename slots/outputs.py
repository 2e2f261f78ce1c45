"""Turns rows of logits into requests' next tokens, and ends the requests that those tokens finish."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from manyslot.slots.batch import Batch
from manyslot.slots.events import Failed, Finish, Finished, Token, failure
from manyslot.slots.runner import Drawn, Sampler
from manyslot.slots.scheduler import Scheduler
from manyslot.slots.slot import Slot


@dataclass(frozen=True)
class TokenDrawer:
    sampler: Sampler
    scheduler: Scheduler
    context_tokens: int
    clock: Callable[[], float]
    report: Callable[[Token], None]
    end: Callable[[Finished | Failed], None]

    def draw_one_each(self, slots: Sequence[Slot], logits: NDArray[np.float32]) -> None:
        draws, now = self._draw(slots, logits), self.clock()
        for slot, drawn in zip(slots, draws, strict=True):
            self._take(slot, drawn, now)

    def draw_along_drafts(self, batch: Batch, logits: NDArray[np.float32]) -> None:
        """Draws as a plain step would. Where that gives the drafted token, the next row is the next step's logits."""
        first_rows = accumulate((span.logit_rows for span in batch.plan), initial=0)
        going_on, offset = list(zip(batch.generating, batch.plan, first_rows, strict=False)), 0
        while checked := going_on:
            draws = self._draw([slot for slot, _, _ in checked], logits[[first + offset for _, _, first in checked]])
            going_on, offset, now = [], offset + 1, self.clock()
            for (slot, span, first), drawn in zip(checked, draws, strict=True):
                is_right = isinstance(drawn, Drawn) and drawn.token in span.tokens[offset : offset + 1]
                self.scheduler.advance_one_token(slot)
                if not self._take(slot, drawn, now, len(span.tokens) - 1 if offset == 1 else 0, is_right):
                    continue
                if is_right and self.sampler.is_ready(slot.request.id):
                    going_on.append((slot, span, first))
                elif offset < len(span.tokens):
                    self.scheduler.forget_draft(slot)
                    if is_right and slot.drafter:  # its grammar is too slow to follow within a step
                        slot.drafter.rest()

    def _draw(self, slots: Sequence[Slot], logits: NDArray[np.float32]) -> Sequence[Drawn | Exception]:
        try:
            return self.sampler.draw(logits, [slot.request.id for slot in slots]) if slots else ()
        except Exception as error:  # no second try: it may have overwritten the logits, and advanced some states
            return [error] * len(slots)

    def _take(
        self, slot: Slot, drawn: Drawn | Exception, now: float, drafted_tokens: int = 0, was_drafted: bool = False
    ) -> bool:
        """Whether the request goes on."""
        request = slot.request
        if isinstance(drawn, Exception):
            self.end(failure(request.id, drawn))
            return False
        token, probabilities = drawn
        slot.tokens.append(token)
        finish = None
        if token in request.stop_tokens:
            finish = Finish.STOP_TOKEN
        elif len(slot.tokens) >= slot.final_length:
            finish = Finish.CONTEXT_FULL if len(slot.tokens) >= self.context_tokens else Finish.TOKEN_LIMIT
        self.report(Token(request.id, token, now, probabilities, finish, drafted_tokens, was_drafted))
        if finish:
            self.end(Finished(request.id, finish, now))
        return finish is None
