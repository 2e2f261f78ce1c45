"""The loop in which workers claim the tiles of a table of operations.

A phase is one or more operations whose tiles run side by side. `phase` holds (epoch, tile count). Each worker's share
has a cursor holding (epoch, tiles claimed); a cursor from an older epoch counts as zero, so starting a phase is one
store. Finished tiles are counted up a tree (eight workers, L3 group, node, machine), so few workers write each counter.
Whoever completes the root runs the light operations that follow, and starts the next phase.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from llvmlite import ir

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter, Variable
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import I32, I64, Value
from manyslot.native.kernels.matmul.stripes import STRIPES

T = TypeVar("T")
TILE_BITS = 22
NO_STEALING = 1 << TILE_BITS - 1  # added to a tile count
TILE_MASK = NO_STEALING - 1
# Some CPUs fetch cache lines in pairs, so counters lie this far apart.
APART_BYTES = 128
# The first line is all that changes with a phase. An L3 group fetches it once, and its workers spin on their copy.
PHASE_AT, OPERATION_AT, AHEAD_AT, STOP_AT = range(0, 32, 8)
WORKERS_AT, VISITS_AT, SPIN_NS_AT = range(APART_BYTES, APART_BYTES + 24, 8)
SLEEPERS_AT, BELL_AT, FIRST_WORKER_AT = (APART_BYTES * line for line in range(2, 5))
# A worker's record is its cursor, then how often it fell asleep, then the nanoseconds that it spent under each label.
SLEEPS_AT = APART_BYTES
LABELS = APART_BYTES // 8 - 1
WORKER_BYTES = 2 * APART_BYTES
SPIN_WITHOUT_YIELD_NS = 50_000
# A worker offers its core this often, between tiles. Preempted with a tile in hand, it would hold up all the others.
YIELD_INTERVAL_NS, TILES_PER_CLOCK_READ = 400_000, 8
FUTEX_CALLS = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221}
FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE, CLOCK_MONOTONIC = 128, 129, 1
STREAMS = STRIPES + 1
AHEAD_BYTES = 16 * STREAMS  # for each worker: where each stream of its next weights starts and ends
LINES_PER_POLL = 8
NO_MORE_VISITS = -1
WHOLE_RUN, ONLY_START, ONLY_JOIN = range(3)  # worker 0 may start a table, do something else, and then join in


class Operation(NamedTuple, Generic[T]):
    """An operation is a row of a table. The first row is never run, and a row with no kernel ends the table."""

    kernel: T
    arguments: T
    count_at: T
    tiles_each: T
    tiles_by_count: T  # the address of a list that overrides `tiles_each`, or 0
    label: T
    light_tiles: T  # so few take less time than waiting for other workers would
    joined: T  # how many of the next rows are in its phase
    ahead: T  # the weights that workers fetch once they are done with it, or 0


OPERATION_BYTES = 8 * len(Operation._fields)
NO_OPERATION: Operation[int] = Operation._make([0] * len(Operation._fields))


class Counter(NamedTuple, Generic[T]):
    """Counts the finished tiles of some workers' shares, whoever ran them."""

    done: T
    first_worker: T
    end_worker: T
    parent: T  # 0 at the root


class Visit(NamedTuple, Generic[T]):
    """Each worker has a list of these, in the order in which it drains shares. An owner of NO_MORE_VISITS ends it."""

    owner: T
    counter: T


VISIT_BYTES = 8 * len(Visit._fields)


@dataclass(frozen=True)
class WorkerLoop:
    """Takes the control block, a worker's number and its part. Worker 0 runs one table and returns; the others stay."""

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        worker = Worker(e, arguments, tile, workers=e.load(arguments + WORKERS_AT), turn_ends=e.variable(0))
        worker.begin_turn()
        is_caller, seen, part = tile.equals(0), e.variable(0), e.parameters[2]
        with e.when(is_caller & (part < ONLY_JOIN)):
            worker.start_next_phase()
        with e.repeat() as leave_if:
            leave_if(part.equals(ONLY_START))
            phase = worker.read(arguments + PHASE_AT)
            leave_if(is_caller & (phase & TILE_MASK).equals(0) | (worker.read(arguments + STOP_AT) > 0))
            with e.when(phase.equals(seen.get())):
                worker.wait_while(phase)
            with e.when(phase > seen.get()):
                seen.set(phase)
                worker.work_on(phase)
                worker.read_ahead(phase)


@dataclass(frozen=True)
class Worker:
    e: Emitter
    control: Value
    number: Value
    workers: Value
    turn_ends: Variable

    def read(self, address: Value) -> Value:
        return Value(self.e.builder, self.e.builder.load_atomic(self.e.pointer(address, I64), "seq_cst", 8))

    def swap_if(self, address: Value, expected: Value, new: Value) -> Value:
        builder = self.e.builder
        outcome = builder.cmpxchg(self.e.pointer(address, I64), expected.raw, new.raw, "acq_rel", "acquire")
        return Value(builder, builder.extract_value(outcome, 1))

    def record(self, worker: Value) -> Value:
        return self.control + FIRST_WORKER_AT + worker * WORKER_BYTES

    def tally(self, at: Value | int, amount: Value | int) -> None:
        address = self.record(self.number) + at
        self.e.store(address, self.e.load(address) + amount)

    def spend(self, operation_at: Value, nanoseconds: Value) -> None:
        self.tally(self.operation(operation_at).label * 8 + (SLEEPS_AT + 8), nanoseconds)

    def now_ns(self) -> Value:
        time = self.e.stack(16)
        self.e.constant(CLOCK_MONOTONIC, I32).call("clock_gettime", time)
        return self.e.load(time) * 1_000_000_000 + self.e.load(time + 8)

    def begin_turn(self) -> None:
        self.turn_ends.set(self.now_ns() + YIELD_INTERVAL_NS)

    def offer_core(self) -> None:
        builder = self.e.builder
        builder.call(builder.module.declare_intrinsic("sched_yield", fnty=ir.FunctionType(I32, [])), [])
        self.begin_turn()

    def futex(self, operation: int, value: Value | int) -> None:
        call, no_timeout = self.e.constant(FUTEX_CALLS[platform.machine()]), self.e.constant(0)
        call.call("syscall", self.control + BELL_AT, call.like(operation), call.like(value), no_timeout)

    def has_ended(self, phase: Value) -> Value:
        return self.read(self.control + PHASE_AT) > phase

    def share_start(self, phase: Value, worker: Value) -> Value:
        return (phase & TILE_MASK) * worker // self.workers

    def work_on(self, phase: Value) -> None:
        """Takes its own share first, then what its neighbours have left."""
        e = self.e
        own = e.load(self.control + VISITS_AT) + self.number * (self.workers + 1) * VISIT_BYTES
        visit_at = e.variable(own)
        with e.repeat() as leave_if:
            visit: Visit[Value] = e.fields(visit_at.get(), Visit)
            is_barred = ((phase & NO_STEALING) > 0) & (visit_at.get() > own)
            leave_if(visit.owner.equals(NO_MORE_VISITS) | is_barred | self.has_ended(phase))
            first, stop = self.share_start(phase, visit.owner), self.share_start(phase, visit.owner + 1)
            visit_at.set(visit_at.get() + VISIT_BYTES)
            with e.when(first < stop), e.when(self.drain_share(phase, visit, first, stop)):
                visit_at.set(visit_at.get() - VISIT_BYTES)
                with e.when((self.read(self.control + PHASE_AT) & TILE_MASK) > 0):
                    self.offer_core()

    def drain_share(self, phase: Value, visit: Visit[Value], first: Value, end: Value) -> Value:
        """Stops early if the worker's turn is over, and returns whether it is."""
        e, epoch, cursor_at = self.e, phase >> TILE_BITS, self.record(visit.owner)
        completed, began, now = e.variable(0), e.variable(0), e.variable(0)
        with e.repeat() as leave_if:
            cursor = self.read(cursor_at)
            claimed = (cursor & TILE_MASK).where((cursor >> TILE_BITS).equals(epoch), 0)
            leave_if((cursor >> TILE_BITS > epoch) | (first + claimed >= end))
            with e.when(self.swap_if(cursor_at, cursor, epoch << TILE_BITS | claimed + 1)):
                with e.when(completed.get().equals(0)):
                    began.set(self.now_ns())
                # Read only now: while we hold a tile, the phase cannot end and the table cannot change.
                self.run_tile(phase & TILE_MASK, first, end, claimed)
                completed.set(completed.get() + 1)
                with e.when((completed.get() % TILES_PER_CLOCK_READ).equals(0)):
                    now.set(self.now_ns())
            leave_if(now.get() > self.turn_ends.get())
        with e.when(completed.get() > 0):
            now.set(self.now_ns())
            self.spend(e.load(self.control + OPERATION_AT), now.get() - began.get())
            self.count_finished(phase, visit.counter, completed.get())
        return now.get() > self.turn_ends.get()

    def run_tile(self, *share: Value) -> None:
        """A share has a like part of each of the phase's operations, as in `host.shares.parts_of_share`."""
        e = self.e
        tiles, first, end, index = map(e.variable, share)
        at = e.variable(e.load(self.control + OPERATION_AT))
        with e.repeat() as leave_if:
            leave_if(self.operation(at.get()).joined.equals(0))
            own = self.tiles_of(at.get())
            own_first, own_end = (bound.get() * own // tiles.get() for bound in (first, end))
            is_here = index.get() < own_end - own_first
            first.set(own_first.where(is_here, first.get() - own_first))
            leave_if(is_here)
            end.set(end.get() - own_end)
            index.set(index.get() - (own_end - own_first))
            tiles.set(tiles.get() - own)
            at.set(at.get() + OPERATION_BYTES)
        operation = self.operation(at.get())
        e.call_address(operation.kernel, operation.arguments, first.get() + index.get(), self.number)

    def count_finished(self, phase: Value, first_counter: Value, completed: Value) -> None:
        e, counter_at, tiles = self.e, self.e.variable(first_counter), self.e.variable(completed)
        with e.repeat() as leave_if:
            done = e.atomic("add", counter_at.get(), tiles.get()) + tiles.get()
            counter: Counter[Value] = e.fields(counter_at.get(), Counter)
            leave_if(done < self.share_start(phase, counter.end_worker) - self.share_start(phase, counter.first_worker))
            e.store(counter_at.get(), e.constant(0))
            counter_at.set(counter.parent)
            tiles.set(done)
            leave_if(counter.parent.equals(0))
        with e.when(counter_at.get().equals(0)):
            self.start_next_phase()

    def operation(self, at: Value) -> Operation[Value]:
        operation: Operation[Value] = self.e.fields(at, Operation)
        return operation

    def tiles_of(self, at: Value) -> Value:
        e, operation = self.e, self.operation(at)
        count = e.load(operation.count_at)
        tiles = e.variable(count * operation.tiles_each)
        with e.when(operation.tiles_by_count > 0):
            tiles.set(e.load(operation.tiles_by_count + count * 8))
        return tiles.get()

    def after_phase(self, first: Value) -> Value:
        return first + (self.operation(first).joined + 1) * OPERATION_BYTES

    @contextmanager
    def each_operation(self, first: Value) -> Iterator[Value]:
        with self.e.loop(first, self.after_phase(first), OPERATION_BYTES) as at:
            yield at

    def start_next_phase(self) -> None:
        e, tiles = self.e, self.e.variable(0)
        first = e.variable(e.load(self.control + OPERATION_AT))
        with e.repeat() as leave_if:
            first.set(self.after_phase(first.get()))
            leave_if(self.operation(first.get()).kernel.equals(0))
            excess = e.variable(0)
            with self.each_operation(first.get()) as at:
                tiles.set(tiles.get() + (own := self.tiles_of(at)))
                excess.set(excess.get().at_least(own - self.operation(at).light_tiles))
            leave_if(excess.get() > 0)
            with e.when(tiles.get() > 0):
                self.run_alone(first.get())
                tiles.set(0)
        epoch = (self.read(self.control + PHASE_AT) >> TILE_BITS) + 1
        e.store(self.control + AHEAD_AT, self.operation(first.get()).ahead)
        e.store(self.control + OPERATION_AT, first.get())
        e.atomic("xchg", self.control + PHASE_AT, epoch << TILE_BITS | tiles.get())
        with e.when(self.read(self.control + SLEEPERS_AT) > 0):
            e.atomic("xchg", self.control + SLEEPERS_AT, 0)
            e.atomic("add", self.control + BELL_AT, 1)
            self.futex(FUTEX_WAKE_PRIVATE, 2**31 - 1)

    def run_alone(self, first: Value) -> None:
        began = self.now_ns()
        with self.each_operation(first) as at, self.e.loop(0, self.tiles_of(at)) as tile:
            self.e.call_address(self.operation(at).kernel, self.operation(at).arguments, tile, self.number)
        self.spend(first, self.now_ns() - began)

    def read_ahead(self, phase: Value) -> None:
        """Fetches its next weights until the phase ends, so that memory does not rest while workers wait."""
        e, ahead = self.e, self.read(self.control + AHEAD_AT)
        own = ahead + self.number * AHEAD_BYTES
        with e.when(ahead > 0), e.loop(own, own + AHEAD_BYTES, 16) as stream:
            address, end = e.variable(e.load(stream)), e.load(stream + 8)
            with e.repeat() as leave_if:
                leave_if((address.get() >= end) | self.has_ended(phase))
                for line in range(LINES_PER_POLL):
                    e.prefetch(address.get() + line * CACHE_LINE_BYTES, level=2)
                address.set(address.get() + LINES_PER_POLL * CACHE_LINE_BYTES)

    def wait_while(self, phase: Value) -> None:
        """Spins, then offers its core to whoever wants it, then sleeps."""
        e, began = self.e, self.now_ns()
        with e.repeat() as leave_if:
            leave_if(self.has_ended(phase))
            waited = self.now_ns() - began
            with e.when(waited > SPIN_WITHOUT_YIELD_NS):
                self.offer_core()
            leave_if(waited > e.load(self.control + SPIN_NS_AT))
        with e.when(self.read(self.control + PHASE_AT).equals(phase)):
            bell = self.read(self.control + BELL_AT)
            e.atomic("xchg", self.control + SLEEPERS_AT, 1)
            with e.when(self.read(self.control + PHASE_AT).equals(phase) & self.read(self.control + STOP_AT).equals(0)):
                self.tally(SLEEPS_AT, 1)
                self.futex(FUTEX_WAIT_PRIVATE, bell & 0xFFFFFFFF)
            self.begin_turn()
