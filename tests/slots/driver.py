"""Plays the server's part: sends commands to an engine, steps it, and keeps what each client has heard."""

from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from itertools import count
from random import Random

from manyslot.slots.cache.page_pool import pages_for
from manyslot.slots.engine import Engine, EngineSettings
from manyslot.slots.events import Embedded, Failed, Finished, Scored, SlotDone, Started, Token
from manyslot.slots.request import Request, SlotAction, SlotCommand
from manyslot.slots.runner import PAGE_TOKENS
from tests.slots.fakes import (
    POISON,
    VOCABULARY,
    FakeSampler,
    FakeStates,
    FakeWindows,
    PagedRunner,
    SnapshotRunner,
    answer_alone,
)


def text(seed, tokens, vocabulary=POISON):
    return tuple(Random(seed).choices(range(vocabulary), k=tokens))


class Disk(Executor):
    """Does each task at once or, if it is slow, at the next `catch_up`."""

    def __init__(self):
        self.is_slow, self._tasks = False, []

    def submit(self, work):
        self._tasks.append((future := Future(), work))
        if not self.is_slow:
            self.catch_up()
        return future

    def catch_up(self):
        while self._tasks:
            future, work = self._tasks.pop(0)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)


@dataclass
class Client:
    id: int
    command: Request | SlotCommand
    sent_at: float
    events: list = field(default_factory=list)
    ending: Finished | Failed | SlotDone | None = None

    def heard(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def tokens(self):
        return [event.token for event in self.heard(Token)]

    @property
    def conversation(self):
        return (*self.command.tokens, *self.tokens)

    @property
    def started(self):
        (started,) = self.heard(Started)
        return started

    @property
    def scores(self):
        """For each scored token: its log-probability, its rank, and the alternatives with theirs."""
        rows = (zip(*(column.tolist() for column in event.scores), strict=True) for event in self.heard(Scored))
        return [(logprob, rank, tuple(zip(*top, strict=True))) for chunk in rows for logprob, rank, *top in chunk]

    @property
    def embedding(self):
        (embedded,) = self.heard(Embedded)
        return embedded.rows

    @property
    def first_token_seconds(self):
        return self.heard(Token)[0].at - self.sent_at


class Driver:
    def __init__(
        self, runner, sampler=None, slots=16, vocabulary_size=VOCABULARY, context_tokens=None, machine=None, **settings
    ):
        self.runner = runner
        self.sampler = sampler or FakeSampler()
        self.machine = machine or runner.machine
        self.context_tokens = context_tokens or runner.pool_pages * PAGE_TOKENS
        self.settings = EngineSettings(slots, self.context_tokens, vocabulary_size, **settings)
        self.disk = Disk()
        self.engine = Engine(runner, self.sampler, self.settings, self.machine, self.machine.sleep, self.disk)
        self.clients = {}
        self.reports = []
        self._ids = count()

    @classmethod
    def paged(cls, pool_tokens=4096, machine=None, **settings):
        return cls(PagedRunner(pool_tokens // PAGE_TOKENS, machine), **settings)

    @classmethod
    def with_snapshots(cls, kind, pool_tokens=4096, sequences=64, window_tokens=128, **settings):
        """There are window pages or states for so many sequences."""
        windows = FakeWindows(1 + sequences * (pages_for(window_tokens) + 1), window_tokens)
        layers = {"windowed": {"windows": windows}, "recurrent": {"states": FakeStates(sequences)}}
        return cls(SnapshotRunner(pool_tokens // PAGE_TOKENS, **layers[kind]), **settings)

    def send(self, tokens, max_new_tokens=4, **fields):
        request = Request(next(self._ids), tuple(tokens), max_new_tokens=max_new_tokens, **fields)
        return self._accept(request.id, request)

    def send_action(self, action, slot, path="", owner=0):
        command = SlotCommand(next(self._ids), SlotAction(action), slot, str(path), owner)
        return self._accept(command.request, command)

    def ask(self, tokens, max_new_tokens=4, **fields):
        return self.run_until_ended(self.send(tokens, max_new_tokens, **fields))

    def act(self, action, slot, path="", owner=0):
        return self.run_until_ended(self.send_action(action, slot, path, owner)).ending

    def step(self):
        report = self.engine.step()
        self.reports.append(report)
        for event in report.events:
            client = self.clients[event.request]
            assert client.ending is None, f"{event} follows {client.ending}"
            client.events.append(event)
            if isinstance(event, Finished | Failed | SlotDone):
                client.ending = event
        return report

    def run_until(self, condition, most_steps=20_000):
        for _ in range(most_steps):
            if condition():
                return
            self.step()
        raise AssertionError("a request starved")

    def run_until_ended(self, client):
        self.run_until(lambda: client.ending)
        return client

    def run(self):
        self.run_until(lambda: not self.engine.busy)

    def alone(self, client):
        return answer_alone(client.command, self.context_tokens)

    @property
    def prompt_tokens(self):
        return sum(report.step.prompt_tokens for report in self.reports)

    @property
    def preempted(self):
        return [request for report in self.reports for request in report.preempted]

    def _accept(self, request, command):
        self.clients[request] = Client(request, command, self.machine.now)
        self.engine.accept(command)
        return self.clients[request]
