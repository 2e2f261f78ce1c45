"""Puts servers through workloads at rising numbers of users, taking turns at every point."""

import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import count, pairwise

import psutil

from manyslot.bench.gauge import Gauge
from manyslot.bench.limits import ModelCosts
from manyslot.bench.load.client import Endpoint
from manyslot.bench.load.drift import repeats
from manyslot.bench.load.measures import measure
from manyslot.bench.load.memory import MIB, MemoryWatch
from manyslot.bench.load.replies import get
from manyslot.bench.load.servers import Program, Server
from manyslot.bench.load.workload import Prompts, Workload, pool_tokens_for, rounded_up, warm_up
from manyslot.bench.reports.progress import progress_bar
from manyslot.bench.reports.results import Run
from manyslot.native.host.placement import counted
from manyslot.slots.runner import PAGE_TOKENS

SMALLEST_COMMON_VOCABULARY = 32_000
MOST_REPEATS = 25
SERVER_OVERHEAD_BYTES = 1024 * MIB
USABLE_MEMORY_FRACTION = 0.85
KV_BITS = {"f32": 32, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}


@dataclass(frozen=True)
class Target:
    """A program to start, or a server that is running already."""

    name: str
    source: Program | Endpoint
    is_peer: bool = False
    pid: int | None = None  # of a running server, for its memory

    @contextmanager
    def running(self, sizing: Sequence[str]) -> Iterator[Server]:
        if isinstance(self.source, Program):
            with self.source.running(*sizing) as server:
                yield server
        else:
            with closing(MemoryWatch(self.pid)) if self.pid else nullcontext() as memory:
                yield Server(self.source, memory)


@dataclass(frozen=True)
class Launch:
    """One start of a group of servers, and the points that they run before they stop."""

    workload: Workload
    points: dict[int, list[Target]]  # who runs at each count of users
    slots: int
    pool_tokens: int
    seed: int

    @property
    def sizing(self) -> list[str]:
        return ["-c", str(self.pool_tokens), "--parallel", str(self.slots)]


class WarmServer:
    """A target that has started and answered its warm-up."""

    def __init__(
        self, target: Target, server: Server, launch: Launch, model: ModelCosts | None, layer_windows: Sequence[int]
    ) -> None:
        self.target, self._server, self._launch, self._model = target, server, launch, model
        self._layer_windows = layer_windows
        self._flags = target.source.flags(launch.sizing) if isinstance(target.source, Program) else []
        self._vocabulary_size = model.vocabulary_size if model else _ask_vocabulary_size(server.endpoint)
        self._cached_tokens = self._kv_tokens = 0
        warm_up(server.endpoint, Prompts(f"{launch.seed} warm-up", self._vocabulary_size), launch.workload.fields_json)

    def fill_cache(self, users: int) -> None:
        replace(self._launch.workload, new_tokens=1).send(self._server.endpoint, users, self._prompts(users, 0))

    def run(self, users: int, repeat: int) -> Run:
        launch, workload, server = self._launch, self._launch.workload, self._server
        prompts = self._prompts(users, 0 if workload.deep else repeat)
        measures = measure(workload, workload.send(server.endpoint, users, prompts), self._layer_windows)
        if not (workload.deep and repeat):
            self._count_pages(users)
        return Run(
            model=self._model.digest if self._model else "",
            workload=workload,
            users=users,
            target=self.target.name,
            is_peer=self.target.is_peer,
            flags=self._flags,
            seed=launch.seed,
            measures=measures,
            peak_memory_bytes=server.memory.peak_bytes() if server.memory else None,
            kv_tokens=min(self._kv_tokens, launch.pool_tokens) if self._flags else None,
            kv_scale=kv_scale(self._flags),
        )

    def _prompts(self, users: int, repeat: int) -> Prompts:
        return Prompts(f"{self._launch.seed} {self._launch.workload!r} {users} {repeat}", self._vocabulary_size)

    def _count_pages(self, users: int) -> None:
        """Only full pages stay cached. The next run takes the others again, so they must not add up."""
        workload = self._launch.workload
        shared_tokens = workload.shared_tokens // PAGE_TOKENS * PAGE_TOKENS
        own_tokens = workload.sequence_tokens - 1 - shared_tokens
        held_tokens = shared_tokens + users * rounded_up(own_tokens, PAGE_TOKENS)
        self._kv_tokens = max(self._kv_tokens, self._cached_tokens + held_tokens)
        self._cached_tokens += shared_tokens + users * (own_tokens // PAGE_TOKENS * PAGE_TOKENS)


@dataclass(frozen=True)
class Sweep:
    targets: Sequence[Target]
    workloads: Sequence[Workload]
    user_counts: Sequence[int]
    model: ModelCosts | None
    seed: int
    rounds: int = 1
    restarts: bool = False  # a fresh server for every point
    slots: int | None = None
    pool_tokens: int | None = None
    point_seconds: float = 0.0  # a point is repeated for this long
    gauge: Gauge | None = None
    layer_windows: Sequence[int] = ()  # in tokens; 0 is the whole context

    def launches(self, known: Sequence[Run]) -> Iterator[Launch]:
        """A peer skips the points that it has finished in `known`."""
        done = {(run.target, run.workload, run.users) for run in known if run.is_peer and not run.measures.failures}
        groups = [[users] for users in self.user_counts] if self.restarts else [list(self.user_counts)]
        seeds = count(self.seed)  # a running server is visited more than once, and must have nothing cached
        for _ in range(self.rounds):
            for workload in self.workloads:
                for group in groups:
                    slots = self.slots or max(group)
                    pool_tokens = self.pool_tokens or pool_tokens_for(workload, slots)
                    for together in self._fitting_together(pool_tokens):
                        due = {n: [t for t in together if (t.name, workload, n) not in done] for n in group}
                        if points := {users: targets for users, targets in due.items() if targets}:
                            yield Launch(workload, points, slots, pool_tokens, next(seeds))

    def run(self, known: Sequence[Run], record: Callable[[Run], None]) -> None:
        launches = list(self.launches(known))
        with progress_bar(sum(len(launch.points) for launch in launches)) as bar:
            for launch in launches:
                bar.begin(str(launch.workload))
                with self._started(launch) as servers:
                    for users, targets in launch.points.items():
                        present = [server for server in servers if server.target in targets]
                        for run in self._runs(present, launch.workload, users):
                            record(run)
                            bar.note(_describe(run))
                        bar.advance()

    def _fitting_together(self, pool_tokens: int) -> list[list[Target]]:
        """Targets run all together if memory allows; else each peer with the server under test; else each alone."""
        fitting = len(self.targets)
        if model := self.model:
            server_bytes = model.file_bytes + pool_tokens * model.kv_bytes_per_token + SERVER_OVERHEAD_BYTES
            fitting = int(psutil.virtual_memory().available * USABLE_MEMORY_FRACTION // server_bytes)
        if fitting >= len(self.targets):
            return [list(self.targets)]
        first, *others = self.targets
        if fitting >= 2 and not first.is_peer:
            return [[first, other] for other in others]
        return [[target] for target in self.targets]

    @contextmanager
    def _started(self, launch: Launch) -> Iterator[list[WarmServer]]:
        needed = [target for target in self.targets if any(target in due for due in launch.points.values())]
        with ExitStack() as stack:
            yield [
                WarmServer(t, stack.enter_context(t.running(launch.sizing)), launch, self.model, self.layer_windows)
                for t in needed
            ]

    def _runs(self, servers: Sequence[WarmServer], workload: Workload, users: int) -> Iterator[Run]:
        order = [*servers[1:2], servers[0], *servers[2:]]  # the server under test runs next to both peers
        if workload.deep:
            for server in order:
                server.fill_cache(users)
        before = self.gauge.read() if self.gauge else None
        for repeat in repeats(self.point_seconds, 1, MOST_REPEATS):
            turn = secrets.token_hex(6)
            for server in order:
                run = server.run(users, repeat)
                after = self.gauge.read() if self.gauge else None
                yield replace(run, turn=turn, peaks=before.raised_to(after) if before and after else None)
                before = after
            order.reverse()  # so that a steady drift favours neither side


def _describe(run: Run) -> str:
    measures = run.measures
    failed = f", {sum(measures.failures.values())} failed" if measures.failures else ""
    speed = f"{measures.tokens_per_second:,.1f} {run.workload.unit} over {measures.seconds:.1f} s"
    return f"{run.target}: {run.workload}, {counted(run.users, 'user')}: {speed}{failed}"


def kv_scale(flags: Sequence[str]) -> float:
    bits = {"k": 16.0, "v": 16.0}
    for flag, value in pairwise(flags):
        if flag in ("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"):
            bits[flag[-1]] = KV_BITS.get(value, 16)
    return sum(bits.values()) / 32


def _ask_vocabulary_size(endpoint: Endpoint) -> int:
    with suppress(ValueError, LookupError, TypeError):
        return int(json.loads(get(endpoint, "/v1/models").body)["data"][0]["meta"]["n_vocab"])
    return SMALLEST_COMMON_VOCABULARY
