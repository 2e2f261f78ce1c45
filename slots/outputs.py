"""Turns what the runner computed for a batch into its requests' tokens, scores, embeddings and endings."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from manyslot.slots.batch import Batch
from manyslot.slots.events import (
    Embedded,
    Ending,
    Event,
    Failed,
    Fault,
    Finish,
    Finished,
    Progress,
    Scored,
    failure,
    token_of,
)
from manyslot.slots.runner import Drawn, Outputs, Sampler, Scorer, Span
from manyslot.slots.scheduler import Scheduler
from manyslot.slots.slot import Slot

_UNDRAFTED_TOKENS = 64


class OutputProcessor:
    def __init__(self, sampler: Sampler, scheduler: Scheduler, context_tokens: int, clock: Callable[[], float]):
        self._sampler, self._scheduler = sampler, scheduler
        self._context_tokens, self._clock = context_tokens, clock

    def process(self, batch: Batch, outputs: Outputs) -> tuple[list[Event], list[Ending]]:
        """Advances the batch's slots and samples their tokens. The caller frees the slots that have an ending."""
        self._events: list[Event] = []
        self._endings: list[Ending] = []
        if batch.drafted_tokens:
            self._verify_drafts(batch, outputs.logits)
        else:
            self._scheduler.advance_decodes(batch.decoding)
            runs = self._take_chunks(batch, outputs) if batch.prefilling else {0: batch.decoding}
            for first_row, slots in runs.items():
                draws, now = self._draw(slots, outputs.logits[first_row : first_row + len(slots)]), self._clock()
                for slot, drawn in zip(slots, draws, strict=True):
                    self._take_token(slot, drawn, now)
        return self._events, self._endings

    def _take_chunks(self, batch: Batch, outputs: Outputs) -> dict[int, list[Slot]]:
        """Returns the slots that draw a token, in runs of adjacent rows under their first row, so no row is copied."""
        runs, run_start, row = {0: list(batch.decoding)}, 0, len(batch.decoding)
        hidden, now = batch.hidden_by_slot(outputs.hidden), self._clock()
        hidden.update(zip(batch.prefilling, outputs.embeddings, strict=False))
        for slot, span in zip(batch.prefilling, batch.chunks, strict=True):
            request, tokens = slot.request, len(span.tokens)
            if slot.pooler and span.wants_hidden:
                slot.pooler.add(span.first_position, hidden[slot])
            self._scheduler.advance_prefill(slot, tokens)
            if request.report_progress and slot.reported_tokens < slot.computed <= len(request.tokens):
                slot.reported_tokens = slot.computed
                self._events.append(Progress(request.id, slot.computed, now))
            row += span.logit_rows
            if slot.unscored and span.logit_rows:
                run_start = row - (not slot.pending_tokens and slot.samples)
                if not self._score(slot, span, outputs.logits[row - span.logit_rows : row]):
                    run_start = row
                    continue
            if slot.pending_tokens or slot.is_silent:
                continue
            if slot.samples:
                self._scheduler.start_decoding(slot)
                runs.setdefault(run_start, []).append(slot)
            else:
                self._endings.append(self._finish_without_tokens(slot, now))
        return runs

    def _score(self, slot: Slot, span: Span, logits: NDArray[np.float32]) -> bool:
        """Returns whether the request goes on. The prompt's last row, if it is among these, scores nothing."""
        request, done = slot.request, slot.unscored[: span.logit_rows]
        slot.unscored = slot.unscored[span.logit_rows :]
        try:
            assert isinstance(self._sampler, Scorer) and request.scoring
            tokens = slot.tokens[done.start + 1 : done.stop + 1]
            scores = self._sampler.score(logits[: len(done)], tokens, request.scoring.alternatives)
        except Exception as error:
            self._endings.append(failure(request.id, error))
            return False
        self._events.append(Scored(request.id, scores))
        return True

    def _finish_without_tokens(self, slot: Slot, now: float) -> Ending:
        if slot.pooler:
            if not np.isfinite(rows := slot.pooler.embedding()).all():
                return Failed(slot.request.id, Fault.INTERNAL, "The model's embedding of this input is not finite.")
            self._events.append(Embedded(slot.request.id, rows))
        return Finished(slot.request.id, Finish.TOKEN_LIMIT, now)

    def _verify_drafts(self, batch: Batch, logits: NDArray[np.float32]) -> None:
        """Draws as a plain step would. Where that gives the drafted token, the next row is the next step's logits."""
        first_rows = accumulate((span.logit_rows for span in batch.plan), initial=0)
        going_on, offset = list(zip(batch.decoding, batch.plan, first_rows, strict=False)), 0
        while checked := going_on:
            draws = self._draw([slot for slot, _, _ in checked], logits[[first + offset for _, _, first in checked]])
            going_on, offset, now = [], offset + 1, self._clock()
            for (slot, span, first), drawn in zip(checked, draws, strict=True):
                is_right = isinstance(drawn, Drawn) and drawn.token in span.tokens[offset : offset + 1]
                self._scheduler.advance_decodes((slot,))
                if not self._take_token(slot, drawn, now, len(span.tokens) - 1 if offset == 1 else 0, is_right):
                    continue
                if is_right and self._sampler.is_ready(slot.request.id):
                    going_on.append((slot, span, first))
                elif offset < len(span.tokens):
                    self._scheduler.forget_draft(slot)
                    if is_right:  # its grammar is too slow to follow within a step
                        slot.undrafted_until = len(slot.tokens) + _UNDRAFTED_TOKENS

    def _draw(self, slots: Sequence[Slot], logits: NDArray[np.float32]) -> Sequence[Drawn | Exception]:
        try:
            return self._sampler.draw(logits, [slot.request.id for slot in slots]) if slots else ()
        except Exception as error:  # no second try: it may have overwritten the logits, and advanced some states
            return [error] * len(slots)

    def _take_token(
        self, slot: Slot, drawn: Drawn | Exception, now: float, drafted_tokens: int = 0, was_drafted: bool = False
    ) -> bool:
        """Returns whether the request goes on."""
        request = slot.request
        if isinstance(drawn, Exception):
            self._endings.append(failure(request.id, drawn))
            return False
        token, probabilities = drawn
        slot.tokens.append(token)
        finish = None
        if token in request.stop_tokens:
            finish = Finish.STOP_TOKEN
        elif len(slot.tokens) >= slot.final_length:
            finish = Finish.CONTEXT_FULL if len(slot.tokens) >= self._context_tokens else Finish.TOKEN_LIMIT
        self._events.append(token_of((request.id, token, now, probabilities, finish, drafted_tokens, was_drafted)))
        if finish:
            self._endings.append(Finished(request.id, finish, now))
        return finish is None
