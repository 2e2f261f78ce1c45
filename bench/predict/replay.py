"""Replays the tiles of a real table over a machine's workers, who claim them as the worker loop does."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from manyslot.bench.predict.costs import SAMPLE, Costs, Tile
from manyslot.bench.predict.machine import Machine
from manyslot.bench.predict.trace import Note, Trace
from manyslot.native.host.shares import node_workers, parts_of_share, visiting_order
from manyslot.native.runtime.pass_inputs import passes
from manyslot.native.runtime.table import Label
from manyslot.slots.runner import BatchPlan

PYTHON_SECONDS_PER_STEP, PYTHON_SECONDS_PER_USER = 0.3e-3, 8e-6
DEPTH_STEP = 0.02  # passes whose depths differ by less take the same time


class Phase(NamedTuple):
    """One without `waits` runs on the worker that ended the phase before it."""

    name: str
    tiles: int
    waits: int
    seconds: float  # until the next one starts
    busy_seconds: float  # of all workers
    crossing_bytes: float
    foreign_reads: int  # of cache lines that other workers write: the phase, cursors and counters


class Pass(NamedTuple):
    workers: int
    phases: Counter[Phase]  # with how often each runs
    layer_phases: int  # the most in a layer before the last, which also picks out the rows that need logits

    @property
    def seconds(self) -> float:
        return sum(phase.seconds * times for phase, times in self.phases.items())

    @property
    def busy_share(self) -> float:
        return sum(phase.busy_seconds * times for phase, times in self.phases.items()) / (self.workers * self.seconds)

    @property
    def crossing_bytes(self) -> float:
        return sum(phase.crossing_bytes * times for phase, times in self.phases.items())

    @property
    def worst(self) -> Phase:
        """The one in which workers stand idle longest, over the whole pass."""
        return max(self.phases, key=lambda p: (p.seconds * self.workers - p.busy_seconds) * self.phases[p])


class Outcome(NamedTuple):
    seconds: float
    busy_seconds: float
    ran: list[tuple[Tile, int]]  # each tile, and its worker
    cursor_reads: int


def deal(
    operations: Sequence[Sequence[Tile]], visits: Sequence[Sequence[int]], seconds_of: Callable[[Tile, float], float]
) -> Outcome:
    """Each worker drains the shares that it visits. `seconds_of` is also told how many tiles run at that time."""
    workers, counts = len(visits), [len(tiles) for tiles in operations]
    shares: list[deque[Tile]] = [deque() for _ in visits]
    for worker, own in enumerate(shares):
        for tiles, part in zip(operations, parts_of_share(counts, worker, workers), strict=True):
            own.extend(tiles[part.start : part.stop])
    has_tiles, total = [bool(own) for own in shares], sum(counts)
    mean_bytes = sum(tile.read_bytes for tiles in operations for tile in tiles) / max(total, 1)
    # When a worker is free, and how far it has looked: in a tie, an owner beats a thief.
    free = [(0.0, 0, worker) for worker in range(workers)]
    ran: list[tuple[Tile, int]] = []
    ended = busy = 0.0
    reads = 0
    while free:
        now, looked, worker = heapq.heappop(free)
        if own := shares[visits[worker][looked]]:
            tile, left = own.popleft(), total - len(ran) // workers * workers
            # In the last round, small tiles end early and leave their bandwidth to the large ones.
            running = workers if left > workers else left * min(mean_bytes / (tile.read_bytes or 1), 1)
            seconds = seconds_of(tile, max(running, 1))
            ran.append((tile, worker))
            ended, busy, reads = max(ended, now + seconds), busy + seconds, reads + (looked > 0)
            heapq.heappush(free, (now + seconds, looked, worker))
        elif looked + 1 < len(visits[worker]):
            reads += has_tiles[visits[worker][looked + 1]]
            heapq.heappush(free, (now, looked + 1, worker))
    return Outcome(ended, busy, ran, reads)


def name_of(note: Note) -> str:
    if matrix := note.matrix:
        names = "+".join(tensor.name.split(".")[-2].split("_", 1)[-1] for tensor in matrix.tensors)
        return "logits" if note.layer is None and names in ("output", "embd") else names
    label = note.entry.label
    return type(note.kernel).__name__ if label == Label.OTHER else label.name.lower().replace("_", " ")


def likeness(note: Note) -> Hashable:
    """Operations that are alike in this cost the same, in whichever layer."""
    entry, matrix = note.entry, note.matrix
    sizes = [getattr(note.arguments, size, 0) for size in ("values", "columns", "width")] if entry.is_light else []
    source: object = (matrix.format.kind, matrix.columns) if matrix else note.reads and note.reads[0]
    return name_of(note), note.kernel, entry.tiles, source, *sizes


class Replay:
    def __init__(self, trace: Trace, machine: Machine, vocabulary: int) -> None:
        self._trace, self._machine, self._costs, self._vocabulary = trace, machine, Costs(trace, machine), vocabulary
        self._visits = [visiting_order(worker, machine.seats) for worker in range(len(machine.seats))]
        self._nodes = [node for node, owners in enumerate(node_workers(machine.seats)) for _ in owners]
        numbers: dict[Hashable, int] = {}
        self._likenesses = [numbers.setdefault(tuple(map(likeness, phase)), len(numbers)) for phase in trace.phases]
        self._matmuls: dict[Hashable, Phase | None] = {}
        self._seconds: dict[Hashable, float] = {}

    def step_seconds(self, plan: BatchPlan) -> float:
        """The passes, the sampler, and Python."""
        rows = [self._costs.floats(self._vocabulary, SAMPLE)] * sum(span.logit_rows for span in plan)
        sampling = deal([rows], self._visits, self._tile_seconds).seconds
        seconds = sum(self._pass_seconds(spans) for spans in passes(plan, self._trace.inputs.most_tokens))
        return seconds + sampling + PYTHON_SECONDS_PER_STEP + PYTHON_SECONDS_PER_USER * len(plan)

    def run(self, spans: BatchPlan) -> Pass:
        self._trace.write(spans)
        replayed: dict[Hashable, Phase | None] = {}
        phases: Counter[Phase] = Counter()
        waits: Counter[int] = Counter()
        for alike, notes in zip(self._likenesses, self._trace.phases, strict=True):
            # A matmul's cost follows from its counts, so other passes can use it too.
            known = self._matmuls if all(note.matrix for note in notes) else replayed
            counts = [(note.entry.count.get(), note.reads and note.reads[1].count.get()) for note in notes]
            if (key := (alike, *counts)) not in known:
                known[key] = self._phase(notes)
            if phase := known[key]:
                phases[phase] += 1
                if notes[0].layer is not None:
                    waits[notes[0].layer] += phase.waits
        return Pass(len(self._visits), phases, max([*waits.values()][:-1] or waits.values()))

    def _pass_seconds(self, spans: BatchPlan) -> float:
        depth = sum(len(span.tokens) * (span.first_position + len(span.tokens)) for span in spans)
        sizes = len(spans), sum(len(span.tokens) for span in spans), sum(span.logit_rows for span in spans)
        if (key := (*sizes, round(math.log(depth) / DEPTH_STEP))) not in self._seconds:
            self._seconds[key] = self.run(spans).seconds
        return self._seconds[key]

    def _tile_seconds(self, tile: Tile, running: float = 1) -> float:
        """The tiles that run share the bandwidth. Reading and arithmetic overlap, least well where they are equal."""
        machine = self._machine
        bytes_per_second = min(machine.core_bytes_per_second, machine.peaks.bytes_per_second / running)
        core_operations = machine.peaks.int8_ops_per_second / len(machine.seats)
        return math.hypot(tile.read_bytes / bytes_per_second, tile.operations / core_operations)

    def _phase(self, notes: Sequence[Note]) -> Phase | None:
        works = [self._costs.work(note) for note in notes]
        operations, tails = [work.tiles for work in works], [tail for work in works for tail in work.tails]
        if not (any(operations) or tails):
            return None
        waits = any(len(tiles) > note.entry.light_tiles for note, tiles in zip(notes, operations, strict=True))
        seconds, busy, ran, reads = deal(operations, self._visits if waits else [[0]], self._tile_seconds)
        tail_seconds = [self._tile_seconds(tail) for tail in tails]
        # With few workers, most tails run while others still have tiles.
        seconds += max(*tail_seconds, sum(tail_seconds) / len(self._visits)) if tails else 0
        crossing = sum(tail.fetched_bytes for tail in tails) + sum(
            tile.fetched_bytes + tile.home_bytes * (1 - (self._nodes[worker] in tile.homes) / max(len(tile.homes), 1))
            for tile, worker in ran
        )
        # Every worker also reads the phase, and each that ran a tile adds to a counter.
        reads += (len(self._visits) + len({worker for _, worker in ran})) * waits
        name = "+".join(dict.fromkeys(name_of(note) for note, work in zip(notes, works, strict=True) if any(work)))
        seconds += self._machine.wait_seconds * waits
        return Phase(name, len(ran), waits, seconds, busy + sum(tail_seconds), crossing, reads)
