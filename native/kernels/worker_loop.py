"""The loop in which workers claim the tiles of a table of operations.

`phase` holds (epoch, tile count). Each worker's share has a cursor holding (epoch, tiles claimed); a cursor from an
older epoch counts as zero, so starting a phase is one store. Finished tiles are counted up a tree (eight workers,
L3 group, node, machine), so few workers write each counter. Whoever completes the root starts the next phase.
"""

import platform
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from llvmlite import ir

from manyslot.native.compiler.emitter import Emitter, Variable
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import I32, I64, Value

T = TypeVar("T")
TILE_BITS = 22
NO_STEALING = 1 << TILE_BITS - 1  # added to a tile count
TILE_MASK = NO_STEALING - 1
# Some CPUs fetch cache lines in pairs, so counters lie this far apart.
APART_BYTES = 128
PHASE_AT, OPERATION_AT, WORKERS_AT, VISITS_AT, STOP_AT = range(0, 40, 8)
SLEEPERS_AT, BELL_AT, FIRST_WORKER_AT = (APART_BYTES * line for line in range(1, 4))
# A worker's record is its cursor, then the nanoseconds that it spent under each label.
LABELS = APART_BYTES // 8
WORKER_BYTES = 2 * APART_BYTES
SPIN_WITHOUT_YIELD_NS, SPIN_NS = 50_000, 500_000
# A worker offers its core this often, between tiles. Preempted with a tile in hand, it would hold up all the others.
YIELD_INTERVAL_NS, TILES_PER_CLOCK_READ = 400_000, 8
FUTEX_CALLS = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221}
FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE, CLOCK_MONOTONIC = 128, 129, 1


class Operation(NamedTuple, Generic[T]):
    """An operation is a row of a table. The first row is never run, and a row with no kernel ends the table."""

    kernel: T
    arguments: T
    count_at: T
    tiles_each: T
    label: T


OPERATION_BYTES = 8 * len(Operation._fields)


class Counter(NamedTuple, Generic[T]):
    """Counts the finished tiles of some workers' shares, whoever ran them."""

    done: T
    first_worker: T
    end_worker: T
    parent: T  # 0 at the root


class Visit(NamedTuple, Generic[T]):
    """Each worker has a list of these, one for every worker, in the order in which it drains their shares."""

    owner: T
    counter: T


@dataclass(frozen=True)
class WorkerLoop:
    """Takes the control block and a worker's number. Worker 0 runs one table and returns; the others stay."""

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        worker = Worker(e, control=arguments, number=tile, turn_ends=e.variable(0))
        worker.begin_turn()
        is_caller, seen = tile.equals(0), e.variable(0)
        with e.when(is_caller):
            worker.start_next_phase()
        with e.repeat() as leave_if:
            phase = worker.read(arguments + PHASE_AT)
            leave_if(is_caller & (phase & TILE_MASK).equals(0) | (worker.read(arguments + STOP_AT) > 0))
            with e.when(phase.equals(seen.get())):
                worker.wait_while(phase)
            with e.when(phase > seen.get()):
                seen.set(phase)
                worker.work_on(phase)


@dataclass(frozen=True)
class Worker:
    e: Emitter
    control: Value
    number: Value
    turn_ends: Variable

    def read(self, address: Value) -> Value:
        return Value(self.e.builder, self.e.builder.load_atomic(self.e.pointer(address, I64), "seq_cst", 8))

    def change(self, operation: str, address: Value, operand: Value | int) -> Value:
        """Changes a word atomically, and returns what was there before."""
        pointer = self.e.pointer(address, I64)
        return Value(
            self.e.builder, self.e.builder.atomic_rmw(operation, pointer, address.like(operand).raw, "seq_cst")
        )

    def swap_if(self, address: Value, expected: Value, new: Value) -> Value:
        builder = self.e.builder
        outcome = builder.cmpxchg(self.e.pointer(address, I64), expected.raw, new.raw, "acq_rel", "acquire")
        return Value(builder, builder.extract_value(outcome, 1))

    def record(self, worker: Value) -> Value:
        return self.control + FIRST_WORKER_AT + worker * WORKER_BYTES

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

    def share_start(self, phase: Value, worker: Value) -> Value:
        return (phase & TILE_MASK) * worker // self.e.load(self.control + WORKERS_AT)

    def work_on(self, phase: Value) -> None:
        """Takes its own share first, then what the others have left."""
        e, visit_bytes = self.e, 8 * len(Visit._fields)
        list_bytes = e.load(self.control + WORKERS_AT) * visit_bytes
        visit_at = e.variable(e.load(self.control + VISITS_AT) + self.number * list_bytes)
        end = visit_at.get() + list_bytes.where((phase & NO_STEALING).equals(0), visit_bytes)
        with e.repeat() as leave_if:
            leave_if((visit_at.get() >= end) | (self.read(self.control + PHASE_AT) > phase))
            visit: Visit[Value] = e.fields(visit_at.get(), Visit)
            first, stop = self.share_start(phase, visit.owner), self.share_start(phase, visit.owner + 1)
            visit_at.set(visit_at.get() + visit_bytes)
            with e.when(first < stop), e.when(self.drain_share(phase, visit, first, stop)):
                visit_at.set(visit_at.get() - visit_bytes)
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
                operation = self.operation()
                e.call_address(operation.kernel, operation.arguments, first + claimed, self.number)
                completed.set(completed.get() + 1)
                with e.when((completed.get() % TILES_PER_CLOCK_READ).equals(0)):
                    now.set(self.now_ns())
            leave_if(now.get() > self.turn_ends.get())
        with e.when(completed.get() > 0):
            now.set(self.now_ns())
            spent_at = self.record(self.number) + APART_BYTES + self.operation().label * 8
            e.store(spent_at, e.load(spent_at) + now.get() - began.get())
            self.count_finished(phase, visit.counter, completed.get())
        return now.get() > self.turn_ends.get()

    def count_finished(self, phase: Value, first_counter: Value, completed: Value) -> None:
        e, counter_at, tiles = self.e, self.e.variable(first_counter), self.e.variable(completed)
        with e.repeat() as leave_if:
            done = self.change("add", counter_at.get(), tiles.get()) + tiles.get()
            counter: Counter[Value] = e.fields(counter_at.get(), Counter)
            leave_if(done < self.share_start(phase, counter.end_worker) - self.share_start(phase, counter.first_worker))
            e.store(counter_at.get(), e.constant(0))
            counter_at.set(counter.parent)
            tiles.set(done)
            leave_if(counter.parent.equals(0))
        with e.when(counter_at.get().equals(0)):
            self.start_next_phase()

    def operation(self) -> Operation[Value]:
        operation: Operation[Value] = self.e.fields(self.e.load(self.control + OPERATION_AT), Operation)
        return operation

    def start_next_phase(self) -> None:
        e, tiles = self.e, self.e.variable(0)
        with e.repeat() as leave_if:
            e.store(self.control + OPERATION_AT, e.load(self.control + OPERATION_AT) + OPERATION_BYTES)
            operation = self.operation()
            leave_if(operation.kernel.equals(0))
            tiles.set(e.load(operation.count_at) * operation.tiles_each)
            leave_if(tiles.get() > 0)
        epoch = (self.read(self.control + PHASE_AT) >> TILE_BITS) + 1
        self.change("xchg", self.control + PHASE_AT, epoch << TILE_BITS | tiles.get())
        with e.when(self.read(self.control + SLEEPERS_AT) > 0):
            self.change("xchg", self.control + SLEEPERS_AT, 0)
            self.change("add", self.control + BELL_AT, 1)
            self.futex(FUTEX_WAKE_PRIVATE, 2**31 - 1)

    def wait_while(self, phase: Value) -> None:
        """Spins, then offers its core to whoever wants it, then sleeps."""
        e, began = self.e, self.now_ns()
        with e.repeat() as leave_if:
            leave_if(self.read(self.control + PHASE_AT) > phase)
            waited = self.now_ns() - began
            with e.when(waited > SPIN_WITHOUT_YIELD_NS):
                self.offer_core()
            leave_if(waited > SPIN_NS)
        with e.when(self.read(self.control + PHASE_AT).equals(phase)):
            bell = self.read(self.control + BELL_AT)
            self.change("xchg", self.control + SLEEPERS_AT, 1)
            with e.when(self.read(self.control + PHASE_AT).equals(phase) & self.read(self.control + STOP_AT).equals(0)):
                self.futex(FUTEX_WAIT_PRIVATE, bell & 0xFFFFFFFF)
            self.begin_turn()
