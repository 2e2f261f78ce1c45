"""The engine: commands go in, and each step runs one mixed batch and reports what came of it."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from manyslot.slots.batch import Batch
from manyslot.slots.cost_model import CostModel
from manyslot.slots.draft_budget import DraftBudget
from manyslot.slots.drafter import Drafter
from manyslot.slots.events import (
    Embedded,
    Event,
    Failed,
    Fault,
    Finish,
    Finished,
    Load,
    Progress,
    Report,
    SlotDone,
    Started,
    StepCost,
    failure,
)
from manyslot.slots.pooling import Pooler
from manyslot.slots.prompt_budget import PromptBudget
from manyslot.slots.request import Cancel, Command, Request, SlotCommand
from manyslot.slots.runner import PAGE_TOKENS, Runner, Sampler, Span
from manyslot.slots.scheduler import Scheduler
from manyslot.slots.slot import Slot
from manyslot.slots.slot_store import SlotStore
from manyslot.slots.token_drawer import TokenDrawer
from manyslot.slots.waiting_room import WaitingRoom

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.001

Ending = Finished | Failed | SlotDone


@dataclass(frozen=True)
class EngineSettings:
    slots: int
    context_tokens: int  # of one request; the pool's size caps it
    vocabulary_size: int
    batch_tokens: int = 2048
    step_budget_ms: float = 50.0
    most_running: int | None = None  # if the runner holds fewer sequences than there are slots
    drafts: bool = False

    @property
    def running_slots(self) -> int:
        """How many can run at once. Each needs a token of the batch."""
        return min(self.slots, self.batch_tokens, self.most_running or self.slots)


class Engine:
    """The caller owns the loop: `accept` whatever has come, then `step`, for as long as `busy`."""

    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        settings: EngineSettings,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
        disk: Executor | None = None,
    ) -> None:
        self._runner = runner
        self._sampler = sampler
        self._settings = settings
        self._clock = clock
        self._sleep = sleep
        self._context_tokens = min(settings.context_tokens, runner.pool_pages * PAGE_TOKENS)
        self._room = WaitingRoom(settings.slots)
        self._slots: dict[int, Slot] = {}
        self._costs, self._draft_budget = CostModel(), DraftBudget()
        self._events: list[Event] = []
        # Every running request must be able to have a token in each step.
        self.scheduler = Scheduler(runner, settings.running_slots)
        disk = disk or ThreadPoolExecutor(1, "slot files")
        self.store = SlotStore(runner, self.scheduler, disk, self._context_tokens, settings.vocabulary_size)
        self._drawer = TokenDrawer(sampler, self.scheduler, self._context_tokens, clock, self._events.append, self._end)

    @property
    def busy(self) -> bool:
        return bool(self._slots or self._events or self._room or self.store.transfers)

    @property
    def load(self) -> Load:
        scheduler, pool = self.scheduler, self.scheduler.pool
        waiting = len(self._room) + len(scheduler.waiting)
        return Load(scheduler.running, waiting, pool.size, pool.size - pool.available, len(pool.idle))

    def accept(self, command: Command) -> None:
        """Whatever comes of it is in the next report."""
        if isinstance(command, Cancel):
            self._cancel(command.request)
        elif isinstance(command, SlotCommand):
            self._room.enter(command.request, command)
        elif defect := self._defect(command.tokens):
            self._events.append(Failed(command.id, Fault.BAD_REQUEST, defect))
        else:
            self._room.enter(command.id, command)

    def step(self) -> Report:
        self._fill_idle_slots()
        preempted = self.scheduler.preempt_newest_until_next_tokens_fit()
        preempted_ids = tuple(slot.request.id for slot in preempted if slot.started)
        resumed_ids = self._announce(self.scheduler.admit_while_pages_last())
        if outcome := self.store.advance():
            self._end(outcome)
        batch = self._plan()
        cost = StepCost()
        if batch.plan:
            cost = self._run_measured(batch)
        elif (self._slots or self.store.transfers) and not self._events:
            self._sleep(_POLL_SECONDS)  # all wait for grammars or the disk, whose threads need the core
        events = self._events.copy()
        self._events.clear()
        return Report(events, self.load, cost, preempted_ids, resumed_ids)

    def _defect(self, tokens: Sequence[int]) -> str | None:
        vocabulary_size = self._settings.vocabulary_size
        if not tokens:
            return "The prompt is empty. Send at least one token."
        if len(tokens) >= self._context_tokens:
            return (
                f"The prompt has {len(tokens):,} tokens, but the context holds {self._context_tokens:,} for prompt "
                "and answer together. Shorten the prompt, or start the server with a larger -c."
            )
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < vocabulary_size:
                return f"The prompt holds token {token}, but this model's ids run from 0 to {vocabulary_size - 1}."
        return None

    def _cancel(self, request: int) -> None:
        ending = Finished(request, Finish.CANCELLED, self._clock())
        if request in self._room:
            self._room.leave(request)
            self._events.append(ending)
        elif request in self._slots or request in self.store.transfers:
            self._end(ending)

    def _fill_idle_slots(self) -> None:
        while called := self._room.call_next():
            number, (arrival, command) = called
            if isinstance(command, SlotCommand):
                ending = self.store.begin(command._replace(slot=number), arrival)
            else:
                ending = self._open(command, number, arrival)
            if ending:
                self._events.append(ending)
                self._room.vacate(number)

    def _open(self, request: Request, number: int, arrival: int) -> Failed | None:
        prompt_tokens = len(request.tokens)
        slot = Slot(request, number, arrival, final_length=self._context_tokens)
        if request.pooling is not None:
            slot.pooler, slot.final_length = Pooler(request.pooling, prompt_tokens), prompt_tokens
        elif request.max_new_tokens is not None:
            slot.final_length = min(slot.final_length, prompt_tokens + request.max_new_tokens)
        if slot.samples:
            slot.drafter = Drafter(slot.tokens) if self._settings.drafts else None
            try:
                self._sampler.open(request)
            except Exception as error:
                return failure(request.id, error)
        self._slots[request.id] = slot
        self.scheduler.add(slot)
        return None

    def _announce(self, admitted: Sequence[Slot]) -> tuple[int, ...]:
        """Returns the requests that had started before."""
        resumed = []
        for slot in admitted:
            if slot.started:
                resumed.append(slot.request.id)
            elif slot.request.id in self._slots:  # a restore says nothing until it is done
                slot.started = True
                self._events.append(Started(slot.request.id, slot.number, slot.computed, self._clock()))
        return tuple(resumed)

    def _plan(self) -> Batch:
        batch = Batch.of_next_tokens(self.scheduler.generating, self._sampler.is_ready)
        room_tokens = self._settings.batch_tokens - len(batch.plan)
        if prompting := self.scheduler.prompting:
            budget = PromptBudget(self._costs, self._settings.step_budget_ms, room_tokens, batch.work(), len(prompting))
            batch.add_prompts(prompting, budget, self._sampler.is_ready)
        elif self._settings.drafts and batch.plan and self._draft_budget.may_pay(len(batch.plan)):
            batch.add_drafts(self._draft_budget, self.scheduler, room_tokens)
        return batch

    def _run_measured(self, batch: Batch) -> StepCost:
        work, drafted_tokens = batch.work(), batch.drafted_tokens
        began = self._clock()
        ran_at_once = self._run(batch)
        seconds = self._clock() - began
        if ran_at_once and not drafted_tokens:
            self._costs.record(work, seconds)
        if ran_at_once and not batch.prompting:
            self._draft_budget.record(len(batch.plan), drafted_tokens, seconds)
        return StepCost(seconds, len(batch.plan), int(work.prompt_tokens), len(batch.generating), drafted_tokens)

    def _run(self, batch: Batch) -> bool:
        """If the runner fails, each slot is tried alone, so that only one which fails by itself is lost."""
        try:
            logits, hidden = self._runner.run(batch.plan)
        except Exception as error:
            for span in batch.plan:
                self._runner.truncate(span.sequence, span.first_position)
            if len(batch.plan) == 1:
                self._end(failure((batch.generating or batch.prompting)[0].request.id, error))
            else:
                _log.warning("A batch of %d requests failed (%r); running them one by one.", len(batch.plan), error)
                for single in batch.one_by_one():
                    self._run(single)
            return False
        if batch.drafted_tokens:
            self._drawer.draw_along_drafts(batch, logits)
        else:
            self._take_outputs(batch, logits, hidden)
        return True

    def _take_outputs(self, batch: Batch, logits: NDArray[np.float32], hidden: NDArray[np.float32]) -> None:
        sampling, now = list(batch.generating), self._clock()
        for slot in batch.generating:
            self.scheduler.advance_one_token(slot)
        for slot, span in zip(batch.prompting, batch.chunks, strict=True):
            if slot.pooler and span.wants_hidden:
                slot.pooler.add(span.first_position, hidden[: len(span.tokens)])
                hidden = hidden[len(span.tokens) :]
            self._take_chunk(slot, span, now)
            sampling += [slot] * span.logit_rows
        self._drawer.draw_one_each(sampling, logits)

    def _take_chunk(self, slot: Slot, span: Span, now: float) -> None:
        request = slot.request
        self.scheduler.advance_prompt(slot, len(span.tokens))
        if request.report_progress and slot.reported_tokens < slot.computed <= len(request.tokens):
            slot.reported_tokens = slot.computed
            self._events.append(Progress(request.id, slot.computed, now))
        if slot.pending_tokens or request.id in self.store.transfers:
            return
        if slot.samples:
            self.scheduler.start_generating(slot)
        elif slot.pooler and not np.isfinite(rows := slot.pooler.embedding()).all():
            self._end(Failed(request.id, Fault.INTERNAL, "The model's embedding of this input is not finite."))
        else:
            if slot.pooler:
                self._events.append(Embedded(request.id, rows))
            self._end(Finished(request.id, Finish.TOKEN_LIMIT, now))

    def _end(self, ending: Ending) -> None:
        self._events.append(ending)
        if ending.request in self.store.transfers:
            self._room.vacate(self.store.close(ending.request))
            return
        slot = self._slots.pop(ending.request)
        self.store.remember(slot)
        self.scheduler.remove(slot)
        if slot.samples:
            self._sampler.close(ending.request)
        self._room.vacate(slot.number)
