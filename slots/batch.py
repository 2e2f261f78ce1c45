"""Plans a step's mixed batch: every decoding slot gets its token, and prefill chunks or drafts spend what is left."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from manyslot.slots.drafts.drafter import Hidden
from manyslot.slots.drafts.speculator import Speculator
from manyslot.slots.events import StepCost
from manyslot.slots.prefill_budget import CostModel, PrefillBudget, StepWork, depth_of
from manyslot.slots.runner import Sampler, Span
from manyslot.slots.scheduler import Scheduler
from manyslot.slots.slot import Slot


@dataclass(slots=True)
class Batch:
    """`plan` has one span for each of `decoding`, then one for each of `prefilling`."""

    decoding: list[Slot]
    prefilling: list[Slot]
    plan: list[Span]
    drafted_tokens: int = 0
    scored_tokens: int = 0  # the rows of logits of the chunks that score their prompts

    @property
    def slots(self) -> list[Slot]:
        return self.decoding + self.prefilling

    @property
    def is_suspect(self) -> bool:
        """One of its slots is computing again what a failed batch has lost."""
        return any(slot.computed < slot.runs_alone_until for slot in self.prefilling)

    @property
    def chunks(self) -> list[Span]:
        return self.plan[len(self.decoding) :]

    @property
    def prefill_tokens(self) -> int:
        return sum([len(chunk.tokens) for chunk in self.chunks])

    def work(self) -> StepWork:
        return StepWork(
            decode_tokens=len(self.decoding),
            decode_depth=sum([span.first_position for span in self.plan[: len(self.decoding)]]),
            prefill_tokens=self.prefill_tokens,
            prefill_depth=sum([depth_of(chunk.first_position, len(chunk.tokens)) for chunk in self.chunks]),
            scored_tokens=self.scored_tokens,
        )

    def hidden_by_slot(self, hidden: Hidden) -> dict[Slot, Hidden]:
        """Cuts a run's hidden states into those of each span that wanted them."""
        own, row = {}, 0
        for slot, span in zip(self.slots, self.plan, strict=True) if len(hidden) else ():
            if span.wants_hidden:
                own[slot], row = hidden[row : row + len(span.tokens)], row + len(span.tokens)
        return own

    def cost(self, seconds: float) -> StepCost:
        return StepCost(seconds, len(self.plan), self.prefill_tokens, len(self.decoding), self.drafted_tokens)

    def one_by_one(self) -> Iterator["Batch"]:
        for slot, span in zip(self.decoding, self.plan, strict=False):
            yield Batch([slot], [], [span], len(span.tokens) - 1)
        for slot, span in zip(self.prefilling, self.chunks, strict=True):
            yield Batch([], [slot], [span])


class Planner:
    """Sizes each batch from the times of those before it."""

    def __init__(
        self,
        scheduler: Scheduler,
        sampler: Sampler,
        batch_tokens: int,
        budget_ms: float,
        speculator: Speculator | None,
        scored_rows: int,
        keeps_prompts_whole: bool = False,
    ):
        self._scheduler, self._sampler, self._scored_rows = scheduler, sampler, scored_rows
        self._batch_tokens, self._budget_ms, self._speculator = batch_tokens, budget_ms, speculator
        self._keeps_prompts_whole = keeps_prompts_whole
        self._costs = CostModel()

    def next_batch(self) -> Batch:
        is_ready = self._sampler.is_ready
        ready = [slot for slot in self._scheduler.decoding if is_ready(slot.request.id)]
        spans = [Span(slot.sequence, slot.computed, slot.tokens[-1:], slot.pages, 1) for slot in ready]
        batch, room_tokens = Batch(ready, [], spans), self._batch_tokens - len(ready)
        if self._scheduler.prefilling:
            self._add_chunks(batch, room_tokens)
        elif self._speculator and ready and self._speculator.budget.may_pay(len(ready)):
            self._add_drafts(batch, self._speculator.propose(ready, room_tokens))
        if self._speculator and (pacer := self._speculator.pacer):
            for index, (slot, span) in enumerate(zip(batch.slots, batch.plan, strict=True)):
                if pacer.wants_hidden(slot, span.first_position + len(span.tokens)):
                    batch.plan[index] = span._replace(wants_hidden=True)
        if snapshots := self._scheduler.snapshots:
            batch.plan = [
                snapshots.complete(slot.holdings, span, span.logit_rows - 1 if batch.drafted_tokens else 0)
                for slot, span in zip(batch.slots, batch.plan, strict=True)
            ]
        return batch

    def record(self, batch: Batch, seconds: float) -> None:
        """Learns what each kind of work costs. No step has both drafts and prefill."""
        if not batch.drafted_tokens:
            self._costs.record(batch.work(), seconds)
        if self._speculator and not batch.prefilling:
            self._speculator.budget.record(len(batch.plan), batch.drafted_tokens, seconds)

    def _add_chunks(self, batch: Batch, room_tokens: int) -> None:
        prefilling = self._scheduler.prefilling
        budget = PrefillBudget(self._costs, self._budget_ms, room_tokens, batch.work(), len(prefilling))
        newest_answered = -1
        for slot in prefilling:
            wanted = self._scheduler.room_for_chunk(slot)
            if slot.samples and not self._sampler.is_ready(slot.request.id):
                wanted = min(wanted, slot.pending_tokens - 1)
            plain = min(wanted, max(slot.unscored.start - slot.computed, 0)) if slot.unscored else wanted
            scored = min(wanted - plain, self._scored_rows - batch.scored_tokens)
            if not plain + scored or slot.computed < slot.stored_tokens:
                continue
            if slot.arrival < newest_answered:
                budget.hurry()  # a prompt that passed this one should not wait for a whole chunk of it after all
            end = slot.computed + budget.take(slot.computed, plain)
            scored = budget.take(end, scored, scored=True) if scored and end == slot.computed + plain else 0
            end += scored
            batch.scored_tokens += scored
            if self._keeps_prompts_whole and end < len(slot.tokens):  # the first goes whatever it costs
                end = slot.computed if batch.plan else len(slot.tokens)
            if end == slot.computed:
                break
            self._scheduler.make_room(slot, end)
            is_last = end == len(slot.tokens)
            if is_last:
                newest_answered = max(newest_answered, slot.arrival)
            wants_hidden = slot.pooler is not None and slot.pooler.wants(end)
            chunk, logit_rows = slot.tokens[slot.computed : end], scored or int(is_last and slot.samples)
            batch.plan.append(Span(slot.sequence, slot.computed, chunk, slot.pages, logit_rows, wants_hidden))
            batch.prefilling.append(slot)

    def _add_drafts(self, batch: Batch, drafts: Sequence[Sequence[int]]) -> None:
        for index, draft in enumerate(drafts):
            if draft:
                span = batch.plan[index]
                batch.plan[index] = span._replace(tokens=[*span.tokens, *draft], logit_rows=1 + len(draft))
                batch.drafted_tokens += len(draft)
