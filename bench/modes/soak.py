"""A long, unruly load on a small pool, after which the server must be as it was. A twin is spared it."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Iterator
from random import Random
from tempfile import TemporaryDirectory
from typing import Final

import uvloop

from manyslot.bench.errors import BenchError
from manyslot.bench.limits import ModelCosts
from manyslot.bench.load.client import Endpoint, Exchange
from manyslot.bench.load.drift import repeats, speed_ratio
from manyslot.bench.load.memory import MIB
from manyslot.bench.load.replies import Response, get, send
from manyslot.bench.load.servers import Program, Server
from manyslot.bench.load.workload import Prompts, Workload
from manyslot.bench.modes.soak_requests import answer_in, bad_request, good_request, strains
from manyslot.bench.reports.results import Finding
from manyslot.server.flags.config import NGRAM_DRAFTS
from manyslot.server.http.listeners import allow_many_connections

SIZING: Final = ("-c", "5120", "-np", "32", "--max-queue", "150", "--metrics", "--sse-ping-interval", "1")
DIFFERENT_REQUESTS: Final = 5000
BURST_CONNECTIONS: Final = 1000
WARM_UP_FRACTION: Final = 0.15
STRAIN_PAUSE_SECONDS: Final = 10.0
SPEED_SECONDS: Final = 10.0
TOLERANCE: Final = 0.05
CHECKS: Final = 6


class Crowd:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._random = endpoint, Random(0)
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.answers: dict[int, set[str]] = {}

    async def visit(self, clients: int, seconds: float) -> None:
        async def client(until: float) -> None:
            while time.monotonic() < until:
                act = self._random.choices([self.ask, self.leave, self.stall, self.blunder], [80, 10, 2, 8])[0]
                await act(self._random.randrange(DIFFERENT_REQUESTS))

        async def strainer(name: str, until: float) -> None:
            while time.monotonic() < until:
                await self.strain(name)
                await asyncio.sleep(self._random.uniform(0, STRAIN_PAUSE_SECONDS))

        until = time.monotonic() + seconds
        await asyncio.gather(
            *(client(until) for _ in range(clients)), *(strainer(name, until) for name in strains(self._random))
        )

    async def burst(self) -> None:
        await asyncio.gather(*map(self.ask, range(BURST_CONNECTIONS)))

    async def ask(self, number: int, exchange: Exchange | None = None) -> None:
        await (exchange := exchange or good_request(self._endpoint, number)).run()
        response = Response(exchange)
        if response.status in (429, 503):  # TGI's dialect says 429
            self.outcomes["refused"] += 1
            await asyncio.sleep(1)
        elif (answer := answer_in(response)) is None:
            self.faults[response.failure or "an error event"] += 1
        else:
            self.outcomes["answered"] += 1
            self.answers.setdefault(number, set()).add(answer)

    async def leave(self, number: int) -> None:
        exchange = good_request(self._endpoint, number)
        running = asyncio.create_task(exchange.run())
        moment = asyncio.create_task(exchange.streaming.wait())  # in mid-stream, unless it gives up in the queue
        await asyncio.wait([moment], timeout=self._random.choice([0.01, 1, 60]))
        exchange.hang_up()
        await asyncio.gather(running, moment)
        self.outcomes["left"] += 1

    async def stall(self, number: int) -> None:
        exchange = good_request(self._endpoint, number)
        exchange.unread_seconds = self._random.uniform(1, 10)
        await self.ask(number, exchange)

    async def blunder(self, number: int) -> None:
        await (exchange := bad_request(self._endpoint, number)).run()
        if (response := Response(exchange)).status in (*range(400, 500), 503):
            self.outcomes["bad"] += 1
        else:
            self.faults[f"a bad request got {response.failure or 'an answer'}"] += 1

    async def strain(self, name: str) -> None:
        strain = strains(self._random)[name]
        running = asyncio.create_task((exchange := strain.exchange(self._endpoint)).run())
        if strain.hangs_up:
            await asyncio.wait([running], timeout=0.05)
            exchange.hang_up()
        await running
        if strain.hangs_up or (response := Response(exchange)).status in (*strain.statuses, 503):
            self.outcomes["at or past a limit"] += 1
        else:
            self.faults[f"{name} got {response.failure or 'an answer'}"] += 1


def soak(program: Program, model: ModelCosts, clients: int, seconds: float) -> Iterator[Finding]:
    def finding(name: str, holds: bool, summary: str, **values: float) -> Finding:
        return Finding(model.digest, "manyslot", f"soak-{name}", summary, values, holds)

    allow_many_connections()  # for the bursts
    drafting = program.with_flags("--spec-type", NGRAM_DRAFTS)
    with (
        TemporaryDirectory() as folder,
        drafting.running(*SIZING, "--slot-save-path", folder, "--embeddings", "--pooling", "last") as server,
        drafting.running(*SIZING) as twin,
    ):
        crowd, memory = Crowd(server.endpoint), server.memory
        assert memory
        uvloop.run(crowd.visit(clients, seconds * WARM_UP_FRACTION))
        uvloop.run(crowd.burst())
        speed_before = _speed_beside(twin, server, model)
        bytes_before, files_before = memory.anonymous_bytes(), memory.open_files()
        uvloop.run(crowd.visit(clients, seconds * (1 - WARM_UP_FRACTION)))
        uvloop.run(crowd.burst())
        speed = _speed_beside(twin, server, model) / speed_before
        grown_bytes, files = memory.anonymous_bytes() - bytes_before, memory.open_files()
        pool = json.loads(get(server.endpoint, "/status").body)["pool"]
    counts = ", ".join(f"{count:,} {name}" for name, count in (crowd.outcomes + crowd.faults).items())
    yield finding("replies", not crowd.faults, f"{counts}, with two bursts of {BURST_CONNECTIONS:,} connections")
    yield finding(
        "pages", not pool["held_pages"], f"{pool['held_pages']} pages are held, {pool['cached_pages']} cached"
    )
    yield finding("files", files <= files_before, f"{files} descriptors are open, and {files_before} after warm-up")
    summary = f"{grown_bytes / MIB:+.1f} MiB on the {bytes_before / MIB:,.0f} after warm-up"
    yield finding("memory", grown_bytes <= bytes_before * TOLERANCE, summary, grown_bytes=grown_bytes)
    yield finding("speed", speed >= 1 - TOLERANCE, f"{speed:.1%} of that after warm-up", speed_ratio=speed)
    with program.running(*SIZING, "--no-cache-prompt") as fresh:
        alone = {number: answer_in(send(good_request(fresh.endpoint, number))) for number in crowd.answers}
    changed = sum(answers != {alone[number]} for number, answers in crowd.answers.items())
    summary = f"{changed} of {len(crowd.answers):,} different requests ever had another answer than alone"
    yield finding("answers", bool(crowd.answers) and not changed, summary)


def _speed_beside(twin: Server, server: Server, model: ModelCosts) -> float:
    def seconds_of(endpoint: Endpoint) -> float:
        began = time.perf_counter()
        replies = Workload(24, 40).send(endpoint, 8, Prompts("speed", model.vocabulary_size))
        if failure := max(reply.failure for reply in replies):
            raise BenchError(f"A request failed after the load: {failure}")
        return time.perf_counter() - began

    return speed_ratio(server.endpoint, twin.endpoint, seconds_of, repeats(SPEED_SECONDS, 3, 1000))
