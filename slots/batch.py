"""Plans a step's mixed batch: every decoding slot gets its token, and prefill chunks or drafts spend what is left."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from manyslot.slots.drafts.drafter import Hidden
from manyslot.slots.drafts.speculator import Speculator
from manyslot.slots.events import StepCost
from manyslot.slots.fair_order import crowds_beside, fair_order, outside
from manyslot.slots.prefill_budget import CostModel, PrefillBudget, StepWork, depth_of
from manyslot.slots.runner import Sampler, Span
from manyslot.slots.scheduler import Scheduler
from manyslot.slots.slot import Slot
from manyslot.slots.speed_floor import SpeedFloor

_SHORT_PROMPT_TOKENS = 128  # for a longer one, a step shared with a crowd is no long wait
_MOST_BYSTANDERS = 32
_ONE_ROW = Span(0, 0, (), (), logit_rows=1)[4:]  # the fields after `pages`


@dataclass(slots=True)
class Batch:
    """`plan` has one span for each of `decoding`, then one for each of `prefilling`."""

    decoding: list[Slot]
    prefilling: list[Slot]
    plan: list[Span]
    drafted_tokens: int = 0
    scored_tokens: int = 0  # the rows of logits of the chunks that score their prompts
    leaves_streams_out: bool = False  # for the sake of prompts; they get their tokens in a later step
    decode_seconds: float = 0.0  # as predicted, if it has prompts too

    @property
    def slots(self) -> list[Slot]:
        return self.decoding + self.prefilling

    @property
    def is_suspect(self) -> bool:
        """One of its slots is computing again what a failed batch has lost."""
        return bool(self.prefilling) and any(slot.computed < slot.runs_alone_until for slot in self.prefilling)

    @property
    def chunks(self) -> list[Span]:
        return self.plan[len(self.decoding) :]

    @property
    def prefill_tokens(self) -> int:
        return sum([len(chunk.tokens) for chunk in self.chunks]) if self.prefilling else 0

    def work(self) -> StepWork:
        if not self.prefilling:
            return StepWork(1, len(self.plan), sum([span.first_position for span in self.plan]))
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


def _decoding(streams: list[Slot]) -> Batch:
    heads = [(slot.sequence, slot.computed, slot.tokens[-1:], slot.pages) for slot in streams]
    return Batch(streams, [], [tuple.__new__(Span, head + _ONE_ROW) for head in heads])  # twice as fast as `Span(...)`


class StepLimits(NamedTuple):
    batch_tokens: int
    budget_ms: float
    scored_rows: int
    pass_tokens: int | None
    least_chunk_tokens: int
    keeps_prompts_whole: bool


class Planner:
    """Sizes each batch from the times of those before it."""

    def __init__(
        self,
        scheduler: Scheduler,
        sampler: Sampler,
        limits: StepLimits,
        speculator: Speculator | None,
        floor: SpeedFloor | None,
    ):
        self._scheduler, self._sampler, self._limits = scheduler, sampler, limits
        self._speculator, self._floor = speculator, floor
        self._costs = CostModel()
        self._owed_seconds = 0.0  # to prompts, by a step that ended with its pass
        self._has_rushed = False

    def next_batch(self) -> Batch:
        is_ready = self._sampler.is_ready
        streams = [slot for slot in self._scheduler.decoding if is_ready(slot.request.id)]
        prompts, is_spare = fair_order(self._scheduler.prefilling), False
        if self._scheduler.flex_slots:
            streams, prompts, is_spare = self._ration_flex(streams, prompts)
        if prompts:
            batch = self._mixed_batch(streams, prompts, is_spare)
        else:
            batch, self._owed_seconds, self._has_rushed = _decoding(streams), 0.0, False
            if self._speculator and streams and self._speculator.budget.may_pay(len(streams)):
                self._add_drafts(batch, self._speculator.propose(streams, self._limits.batch_tokens - len(streams)))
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
        work = batch.work()
        if not batch.drafted_tokens:
            self._costs.record(work, seconds)
        if self._speculator and not batch.prefilling:
            self._speculator.budget.record(len(batch.plan), batch.drafted_tokens, seconds)
        if self._floor and batch.decoding and not batch.leaves_streams_out:
            decode_seconds = batch.decode_seconds if batch.prefilling else seconds
            self._floor.record_decoding(len(batch.decoding), work.decode_depth, decode_seconds)
        if self._floor and (batch.decoding or batch.leaves_streams_out):
            self._floor.record_step(
                seconds, decoded_all=not batch.leaves_streams_out, had_prompts=bool(batch.prefilling)
            )

    def _ration_flex(self, streams: list[Slot], prompts: list[Slot]) -> tuple[list[Slot], list[Slot], bool]:
        """Beside others' prompts, flex gets nothing. Beside their streams, it gets what the step's budget leaves."""
        others = [slot for slot in streams if not slot.request.claim.is_flex]
        if other_prompts := [slot for slot in prompts if not slot.request.claim.is_flex]:
            return others, other_prompts, False
        if not others or not (prices := self._costs.prices()):
            return streams, prompts, False
        seconds = prices.seconds_of(StepWork(1, len(others), sum(slot.computed for slot in others)))
        for slot in streams:
            if slot.request.claim.is_flex:
                seconds += prices.decode_tokens + prices.decode_depth * slot.computed
                if seconds > self._limits.budget_ms / 1000:
                    return others, [], True
                others.append(slot)
        return others, prompts, True

    def _mixed_batch(self, streams: list[Slot], prompts: list[Slot], is_spare: bool) -> Batch:
        """Two kinds of step leave streams out: one for a short prompt beside a crowd, and the rest of a long step."""
        first, owed_seconds, limits, all_streams = prompts[0], self._owed_seconds, self._limits, len(streams)
        may_rush = first.pending_tokens <= _SHORT_PROMPT_TOKENS and not self._has_rushed and not is_spare
        crowds = crowds_beside(first) if may_rush else set()
        if crowds:
            streams, prompts = outside(crowds, streams), outside(crowds, prompts)
        elif owed_seconds:
            bystanders = outside({slot.shares[1] for slot in prompts}, streams)
            streams = bystanders if len(bystanders) <= _MOST_BYSTANDERS or is_spare else []
        batch, self._has_rushed = _decoding(streams), bool(crowds)
        sizes = limits.least_chunk_tokens, limits.batch_tokens - len(streams)
        budget = PrefillBudget(self._costs, limits.budget_ms, *sizes, batch.work(), len(prompts))
        batch.leaves_streams_out, batch.decode_seconds = len(streams) < all_streams, budget.decode_seconds
        if owed_seconds and not crowds:
            budget.go_on_with(owed_seconds)
        if limits.pass_tokens:  # so that a newcomer never waits for a step of many passes
            budget.end_with_a_pass(limits.pass_tokens, len(streams), limits.budget_ms / 2000)
        if is_spare:
            budget.only_within(limits.budget_ms / 1000)
        if self._floor and all_streams:
            budget.limit(self._floor.prefill_seconds)
        if not self._floor or not streams or self._floor.prefill_seconds > 0:
            self._add_chunks(batch, prompts, budget)
        if not crowds:
            may_go_on = limits.pass_tokens and limits.pass_tokens < limits.batch_tokens and all_streams and not is_spare
            self._owed_seconds = budget.owed_seconds if may_go_on and batch.prefilling else 0.0
        return batch

    def _add_chunks(self, batch: Batch, prefilling: list[Slot], budget: PrefillBudget) -> None:
        newest_answered = -1
        for slot in prefilling:
            wanted = self._scheduler.room_for_chunk(slot)
            if slot.samples and not self._sampler.is_ready(slot.request.id):
                wanted = min(wanted, slot.pending_tokens - 1)
            plain = min(wanted, max(slot.unscored.start - slot.computed, 0)) if slot.unscored else wanted
            scored = min(wanted - plain, self._limits.scored_rows - batch.scored_tokens)
            if not plain + scored or slot.computed < slot.stored_tokens:
                continue
            if slot.arrival < newest_answered:
                budget.hurry()  # a prompt that passed this one should not wait for a whole chunk of it after all
            end = slot.computed + budget.take(slot.computed, plain)
            scored = budget.take(end, scored, scored=True) if scored and end == slot.computed + plain else 0
            end += scored
            batch.scored_tokens += scored
            if self._limits.keeps_prompts_whole and end < len(slot.tokens):  # the first goes whatever it costs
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
