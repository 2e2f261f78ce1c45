"""Keeps the open requests: bounds their number, and hands each of the engine's events to its own."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Final

from manyslot.server.errors import ApiError, as_api_error
from manyslot.server.flags.config import Config
from manyslot.server.generation.choice import Choice, SlotUse
from manyslot.server.generation.metrics import Metrics
from manyslot.server.generation.places import Places
from manyslot.server.generation.updates import Stop
from manyslot.slots.events import (
    Embedded,
    Event,
    Failed,
    Fault,
    Finish,
    Finished,
    Load,
    Moved,
    Progress,
    Report,
    Scored,
    SlotDone,
    Started,
    Token,
)
from manyslot.slots.request import Cancel, Claim, Command, SlotAction, SlotCommand

_STATUSES: Final = {Fault.BAD_REQUEST: 400, Fault.FORBIDDEN: 403, Fault.INTERNAL: 500, Fault.UNAVAILABLE: 503}


def _error_of(event: Failed) -> ApiError:
    return ApiError(_STATUSES[event.fault], event.message)


class OpenRequests:
    def __init__(self, config: Config, send: Callable[[Command], None], load: Load, model_name: str) -> None:
        self.open: dict[int, Choice] = {}  # in order of arrival
        self.last_in_slot: dict[int, Choice | SlotUse] = {}
        self.metrics = Metrics(model_name, load, self.running_and_waiting)
        self.closed: ApiError | None = None  # why nothing more is admitted
        self.capacity = config.slots + config.max_queue
        self._slots, self._places = config.slots, Places()
        self._send = send
        self._ids = itertools.count(1)
        self._slot_commands: dict[int, asyncio.Future[SlotDone]] = {}

    def new_id(self) -> int:
        return next(self._ids)

    def has_work(self) -> bool:
        return bool(self.open or self._slot_commands or self.metrics.load.running)

    def running_and_waiting(self) -> tuple[int, int]:
        """Waiting is queued or preempted. Unlike the engine's count, it includes arrivals during this step."""
        running = sum(choice.slot >= 0 and not choice.preempted for choice in self.open.values())
        return running, len(self.open) - running

    def check_room(self, count: int) -> None:
        """Refuses what no client could have."""
        if self.closed:
            raise ApiError(503, self.closed.message)
        if count > self.capacity:
            raise ApiError(
                400,
                f"The request asks for {count:,} results, but the server holds {self.capacity:,} at most "
                "(-np plus --max-queue). Send fewer at a time.",
            )

    def find_room(self, claim: Claim, count: int) -> tuple[int, list[Choice]]:
        """Returns how many of a request's results may have a place now, and whose places they take.

        A key without any place gets as many as are its due, and its other prompts follow as those finish.
        """
        self.check_room(count)
        if count <= (free := self._free_places):
            return count, []
        least, most = (count, count) if self._places.has_key(claim.key) else (1, min(count, self._slots))
        given_up = self._places.to_give_up(self.open.values(), claim, free, most)
        if free + len(given_up) < least:
            raise self._refusal()
        return min(free + len(given_up), most), given_up

    def make_room(self, claim: Claim, count: int) -> int:
        places, given_up = self.find_room(claim, count)
        for choice in given_up:
            if self._places.of_request(choice.request.claim) > 1:
                self._put_back(choice)
            else:
                choice.generation.fail(self._refusal(" This request gave its place to a client that had fewer."))
        return places

    @property
    def _free_places(self) -> int:
        return self.capacity - len(self.open) - len(self._slot_commands)

    def _refusal(self, detail: str = "") -> ApiError:
        self.metrics.totals.refused += 1
        return ApiError(
            503,
            f"The queue is full: {self.capacity - self._free_places:,} requests are open, of {self.capacity:,} at most "
            f"(-np plus --max-queue).{detail} Try again shortly.",
            reason="queue_full",
        )

    def _put_back(self, choice: Choice) -> None:
        """It is sent again under a new id, since the engine has yet to end the old one."""
        del self.open[choice.request.id]
        self._places.count(choice.request.claim, -1)
        self._send(Cancel(choice.request.id))
        choice.request = replace(choice.request, id=self.new_id())
        choice.generation.unsent.appendleft(choice)

    def admit(self, choices: Iterable[Choice]) -> None:
        for choice in choices:
            self.open[choice.request.id] = choice
            self._places.count(choice.request.claim, 1)
            self._send(choice.request)

    def cancel(self, choice: Choice) -> None:
        if self._close(choice, finished=False):
            self._send(Cancel(choice.request.id))

    def act_on_slot(
        self, action: SlotAction, slot: int, path: str, owner: int, claim: Claim
    ) -> asyncio.Future[SlotDone]:
        """Cancelling the future withdraws the command."""
        self.make_room(claim, 1)
        self._places.count(claim, 1)
        request = self.new_id()
        outcome = self._slot_commands[request] = asyncio.get_running_loop().create_future()
        self._send(SlotCommand(request, action, slot, path, owner))

        def withdraw(_: object) -> None:
            self._places.count(claim, -1)
            if self._slot_commands.pop(request, None):
                self._send(Cancel(request))

        outcome.add_done_callback(withdraw)
        return outcome

    def fail_all(self, error: ApiError) -> None:
        self.closed = error
        for choice in list(self.open.values()):
            choice.generation.fail(error)
        for outcome in self._slot_commands.values():
            if not outcome.done():
                outcome.set_exception(error)

    def take_report(self, report: Report) -> None:
        self.metrics.count_step(report)
        for requests, preempted in ((report.preempted, True), (report.resumed, False)):
            for request in requests:
                if choice := self.open.get(request):
                    choice.preempted = preempted
        for event in report.events:
            choice = self.open.get(event.request)
            if choice is None:  # a slot's command, or a request that ended here while the engine ran a step ahead
                self._end_slot_command(event)
                continue
            try:
                self._take(choice, event)
            except Exception as error:
                choice.generation.fail(as_api_error(error))

    def _take(self, choice: Choice, event: Event) -> None:
        if type(event) is Token:
            self.metrics.count_token(choice, event)
            if stop := choice.add(event):
                self._send(Cancel(event.request))
                self._finish(choice, stop, event.finish, event.at)
            return
        match event:
            case Started():
                self.last_in_slot[event.slot] = choice
                choice.start(event)
                self.metrics.count_start(choice)
            case Moved():
                self._leave_slot(choice)
                choice.slot, self.last_in_slot[event.slot] = event.slot, choice
            case Progress():
                choice.advance(event)
            case Scored() if choice.prompt_scores:
                choice.prompt_scores.add(event.scores)
            case Embedded():
                choice.embedding = event.rows
            case Finished():
                stop = Stop.TOKEN if event.reason is Finish.STOP_TOKEN else Stop.LIMIT
                self._finish(choice, stop, event.reason, event.at)
            case Failed():
                choice.generation.fail(_error_of(event))

    def _finish(self, choice: Choice, stop: Stop, finish: Finish | None, at: float) -> None:
        generation = choice.generation
        if self._close(choice, finished=True):  # or its last piece was one too many for its reader
            generation.publish(choice.result(stop, finish, at))
            if generation.unsent:
                self.admit([generation.unsent.popleft()])
            if generation.unsent and self._free_places and self._places.of_request(choice.request.claim) < self._slots:
                self.admit([generation.unsent.popleft()])  # the queue was full earlier

    def _close(self, choice: Choice, *, finished: bool) -> bool:
        if not self.open.pop(choice.request.id, None):
            return False
        self._places.count(choice.request.claim, -1)
        self._leave_slot(choice)
        self.metrics.count_end(choice, finished=finished)
        return True

    def _leave_slot(self, choice: Choice) -> None:
        if self.last_in_slot.get(choice.slot) is choice:
            self.last_in_slot[choice.slot] = choice.slot_use(is_open=False)

    def _end_slot_command(self, event: Event) -> None:
        outcome = self._slot_commands.pop(event.request, None)
        if outcome is None or outcome.done():
            return
        if isinstance(event, Failed):
            outcome.set_exception(_error_of(event))
        else:
            assert isinstance(event, SlotDone)
            outcome.set_result(event)
