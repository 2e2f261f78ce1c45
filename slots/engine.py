"""The engine: commands go in, and each step runs one mixed batch and reports what came of it."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

from manyslot.slots.batch import Batch, Planner, StepLimits
from manyslot.slots.drafts.drafter import DraftModel
from manyslot.slots.drafts.speculator import Speculator
from manyslot.slots.events import (
    Ending,
    Event,
    Failed,
    Fault,
    Finish,
    Finished,
    Load,
    Moved,
    Report,
    Shortage,
    Started,
    StepCost,
    failure,
)
from manyslot.slots.fairness.request_queue import RequestQueue, Ticket
from manyslot.slots.outputs import OutputProcessor
from manyslot.slots.prefill_budget import LEAST_CHUNK_TOKENS
from manyslot.slots.request import Cancel, Command, Pooling, Request, SlotCommand
from manyslot.slots.runner import PAGE_TOKENS, Runner, Sampler
from manyslot.slots.scheduler import Scheduler
from manyslot.slots.slot import Pooler, Slot
from manyslot.slots.slot_store import SlotStore
from manyslot.slots.speed_floor import SpeedFloor

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.001


@dataclass(frozen=True)
class EngineSettings:
    slots: int
    context_tokens: int  # of one request; the pool's size caps it
    vocabulary_size: int
    batch_tokens: int = 2048
    step_budget_ms: float = 50.0
    most_running: int | None = None  # if the runner holds fewer sequences than there are slots
    drafts: bool = False
    draft_model: DraftModel | None = None  # drafts beside the n-gram lookup
    snapshot_bytes: int = 8 << 30  # of window pages and states that no running request holds
    snapshots_per_request: int = 32
    scored_rows: int = 64  # of logits in one step, over all prompts that are scored
    encodes: bool = False  # the runner takes only whole prompts, and gives only their embeddings
    pass_tokens: int | None = None  # the runner cuts a larger batch into passes, so a step may as well end there
    min_tokens_per_second: float = 0.0  # of each stream
    least_chunk_tokens: int = LEAST_CHUNK_TOKENS  # of prompts in one step, however deep they are

    @property
    def running_slots(self) -> int:
        """So many can run at once, since each must be able to have a token in every batch."""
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
        self._runner, self._sampler, self._settings = runner, sampler, settings
        self._clock, self._sleep = clock, sleep
        self._context_tokens = min(settings.context_tokens, runner.pool_pages * PAGE_TOKENS)
        self._slots: dict[int, Slot] = {}  # by request
        self._displaced: dict[int, Slot] = {}  # back in the queue, with their tokens so far and their samplers
        self._next_in_line: tuple[Ticket | None, int] = None, 0  # and the pages that it wants
        self._floor = SpeedFloor(settings.min_tokens_per_second) if settings.min_tokens_per_second else None
        self._events: list[Event] = []
        self._queue = RequestQueue(settings.slots)
        snapshot_limits = settings.snapshot_bytes, settings.snapshots_per_request
        limit = Shortage.STATES if runner.states and settings.running_slots == settings.most_running else Shortage.BATCH
        self.scheduler = scheduler = Scheduler(runner, settings.running_slots, limit, *snapshot_limits)
        self._speculator = Speculator(scheduler, settings.draft_model, clock) if settings.drafts else None
        limits = StepLimits(
            settings.batch_tokens,
            settings.step_budget_ms,
            settings.scored_rows,
            settings.pass_tokens,
            settings.least_chunk_tokens,
            settings.encodes,
        )
        self._planner = Planner(scheduler, sampler, limits, self._speculator, self._floor)
        self._processor = OutputProcessor(sampler, scheduler, self._context_tokens, clock)
        disk = disk or ThreadPoolExecutor(1, "slot files")
        self.store = SlotStore(runner, scheduler, disk, self._context_tokens, settings.vocabulary_size)

    def step(self) -> Report:
        """Admits requests, plans a batch, runs it, samples its tokens and reports."""
        preempted = self._assign_slots() + self.scheduler.preempt_until_next_tokens_fit()
        admitted, made_room = self.scheduler.admit_while_pages_last()
        for slot in (preempted := preempted + made_room):
            self._stop_drafting(slot)
        resumed = self._announce(admitted)
        if ending := self.store.advance():
            self._end(ending)

        planning_began = self._clock()  # a draft model runs now
        batch = self._planner.next_batch()
        if not batch.plan:
            if self._queue and not self._events:
                self._sleep(_POLL_SECONDS)  # all wait for grammars or the disk, whose threads need the core
            return self._report(StepCost(), preempted, resumed)

        began = self._clock()
        if batch.is_suspect:
            self._run_one_by_one(batch)
        elif self._run_and_sample(batch):
            self._planner.record(batch, self._clock() - began)
        return self._report(batch.cost(self._clock() - planning_began), preempted, resumed)

    def accept(self, command: Command) -> None:
        """Whatever comes of it is in the next report."""
        if isinstance(command, Cancel):
            if command.request in self._queue:
                self._end(Finished(command.request, Finish.CANCELLED, self._clock()))
        elif isinstance(command, SlotCommand):
            self._queue.add(command.request, command)
        elif defect := self._defect(command.tokens):
            self._events.append(Failed(command.id, Fault.BAD_REQUEST, defect))
        else:
            self._queue.add(command.id, command)

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._events)

    @property
    def load(self) -> Load:
        scheduler, pool = self.scheduler, self.scheduler.pool
        waiting = self._queue.waiting + len(scheduler.waiting)
        pages = pool.size, pool.size - pool.available, len(pool.idle)
        load = scheduler.running, waiting, *pages, scheduler.shortage
        waiting_for = self._waiting_for() if waiting else {}
        if not (cache := scheduler.snapshots):
            return Load(*load, waiting_for=waiting_for)
        snapshots = cache.windows.usage, cache.states.usage, len(cache.snapshots), cache.cached_bytes
        return Load(*load, *snapshots, waiting_for)

    def _waiting_for(self) -> dict[Shortage, int]:
        """Busy slots are to blame only if the next in line could run with one more."""
        scheduler, counts = self.scheduler, self._queue.waiting_for.copy()
        if (ticket := self._queue.next_in_line) is not self._next_in_line[0]:
            request = ticket and ticket.command
            self._next_in_line = ticket, scheduler.pages_wanted(request) if isinstance(request, Request) else 0
        lacks_pages = self._next_in_line[1] > scheduler.pool.available
        if shortage := scheduler.shortage or (Shortage.KV_PAGES if lacks_pages else None):
            counts[shortage] += counts.pop(Shortage.SLOTS, 0)
        counts[Shortage.SHARED_PREFIX] = followers = min(scheduler.followers, len(scheduler.waiting))
        counts[scheduler.shortage or Shortage.KV_PAGES] += len(scheduler.waiting) - followers
        return {shortage: count for shortage, count in counts.items() if count > 0}

    def _defect(self, tokens: Sequence[int]) -> str | None:
        vocabulary_size = self._settings.vocabulary_size
        if not tokens:
            return "The prompt is empty. Send at least one token."
        if len(tokens) + (not self._settings.encodes) > self._context_tokens:
            return (
                f"The prompt has {len(tokens):,} tokens, but the context holds {self._context_tokens:,} for prompt "
                "and answer together. Shorten the prompt, or start the server with a larger -c."
            )
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < vocabulary_size:
                return f"The prompt holds token {token}, but this model's ids run from 0 to {vocabulary_size - 1}."
        return None

    def _assign_slots(self) -> list[Slot]:
        """Returns the slots that lost their pages along with their numbers."""
        preempted = []
        while assignment := self._queue.assign_next(self._has_room()):
            ticket, displaced = assignment
            if displaced:
                slot = self._displaced[displaced.request] = self._slots.pop(displaced.request)
                preempted += [slot] if slot.pages else []
                self.scheduler.remove(slot)
            if returning := self._displaced.pop(ticket.request, None):
                self._move(returning, ticket.number)
            elif isinstance(ticket.command, Request):
                self._open(ticket.command, ticket)
            elif ending := self.store.begin(ticket.command._replace(slot=ticket.number), ticket):
                self._end(ending)
        return preempted

    def _has_room(self) -> bool:
        if not self._floor or not self._queue.waiting:
            return True
        streams = (slot for slot in self._slots.values() if slot.final_length > len(slot.request.tokens) + 1)
        return self._floor.has_room_beside([len(slot.tokens) for slot in streams])

    def _move(self, slot: Slot, number: int) -> None:
        slot.number, self._slots[slot.request.id] = number, slot
        self.scheduler.add(slot)
        if slot.started:
            self._events.append(Moved(slot.request.id, number))

    def _open(self, request: Request, ticket: Ticket) -> None:
        prompt_tokens = len(request.tokens)
        slot = Slot(request, ticket.number, ticket.arrival, self._context_tokens, shares=ticket.shares)
        if pooling := Pooling.NONE if self._settings.encodes else request.pooling:
            slot.pooler, slot.final_length = Pooler(pooling, prompt_tokens), prompt_tokens
        elif request.max_new_tokens is not None:
            slot.final_length = min(slot.final_length, prompt_tokens + request.max_new_tokens)
        if slot.samples:
            try:
                self._sampler.open(request)
            except Exception as error:
                self._end(failure(request.id, error))
                return
        self._slots[request.id] = slot
        self.scheduler.add(slot)

    def _announce(self, admitted: Sequence[Slot]) -> tuple[int, ...]:
        """Reports the start of the new requests, and returns those that resume after a preemption."""
        resumed = []
        for slot in admitted:
            if slot.started:
                resumed.append(slot.request.id)
            elif not slot.is_silent:
                slot.started, slot.reported_tokens = True, slot.computed
                self._events.append(Started(slot.request.id, slot.number, slot.computed, self._clock()))
        return tuple(resumed)

    def _run_and_sample(self, batch: Batch) -> bool:
        """Returns whether the batch ran."""
        try:
            outputs = self._runner.run(batch.plan)
        except Exception as error:
            self._recover(batch, error)
            return False
        events, endings = self._processor.process(batch, outputs)
        self._events += events
        if self._speculator and (pacer := self._speculator.pacer):
            starts = {slot: span.first_position for slot, span in zip(batch.slots, batch.plan, strict=True)}
            hidden = batch.hidden_by_slot(outputs.hidden).items()
            pacer.follow(starts, {slot: rows[: slot.computed - starts[slot]] for slot, rows in hidden if slot.samples})
        for ending in endings:
            self._end(ending)
        return True

    def _recover(self, batch: Batch, error: Exception) -> None:
        """Undoes a failed batch and runs each slot alone, so that only one which fails by itself is lost."""
        rewound = [self.scheduler.undo(slot, span) for slot, span in zip(batch.slots, batch.plan, strict=True)]
        if len(batch.plan) == 1:
            self._end(failure(batch.slots[0].request.id, error))
            return
        _log.warning("A batch of %d requests failed (%r); running them one by one.", len(batch.plan), error)
        if all(rewound):  # or else later steps do, from their snapshots
            self._run_one_by_one(batch)

    def _run_one_by_one(self, batch: Batch) -> None:
        for single in batch.one_by_one():
            self._run_and_sample(single)

    def _end(self, ending: Ending) -> None:
        """Frees whatever the request holds, whether it is waiting, running or moving a file."""
        self._events.append(ending)
        self.store.close(ending.request)
        if slot := self._slots.pop(ending.request, None):
            self.store.remember(slot)
            self.scheduler.remove(slot)
            self._stop_drafting(slot)
        if (slot := slot or self._displaced.pop(ending.request, None)) and slot.samples:
            self._sampler.close(ending.request)
        self._queue.remove(ending.request)

    def _stop_drafting(self, slot: Slot) -> None:
        if self._speculator:
            self._speculator.forget(slot)

    def _report(self, cost: StepCost, preempted: Sequence[Slot], resumed: tuple[int, ...]) -> Report:
        events, self._events = self._events, []
        return Report(events, self.load, cost, tuple([slot.request.id for slot in preempted if slot.started]), resumed)
