"""Measures what lies outside the kernels, through the real server and engine."""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Final

import numpy as np
from numpy.typing import NDArray

from manyslot.bench.errors import BenchError
from manyslot.bench.limits import ModelCosts
from manyslot.bench.load.measures import Measures, Spread, measure
from manyslot.bench.load.servers import Program
from manyslot.bench.load.workload import Prompts, Workload, pool_tokens_for, warm_up
from manyslot.bench.reports.results import Finding
from manyslot.native.host.placement import counted

# The engine's process notes the start of each step in the file that this variable names.
STEP_LOG_VARIABLE: Final = "MANYSLOT_BENCH_STEP_LOG"
STEP_RECORD: Final = np.dtype([("at", "f8"), ("busy_seconds", "f8"), ("sequences", "i4"), ("tokens", "i4")])
MOST_STEPS = 1 << 20


def measure_overhead(
    program: Program, model: ModelCosts, workload: Workload, counts: Sequence[int]
) -> Iterator[Finding]:
    for users, measures, _ in _runs(_with_backend(program, "free"), model, workload, counts):
        summary = f"{measures.tokens_per_second:,.0f} streamed tokens/s over {users} streams, with a free model"
        values = {"users": users, "tokens_per_second": measures.tokens_per_second}
        yield Finding(model.digest, "manyslot", "overhead", summary, values)


def measure_idle(program: Program, model: ModelCosts, workload: Workload, counts: Sequence[int]) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory(prefix="manyslot-bench-") as folder:
        path = Path(folder, "steps")
        log = np.memmap(path, STEP_RECORD, "w+", shape=MOST_STEPS)
        program = _with_backend(program.with_environment(**{STEP_LOG_VARIABLE: str(path)}), "watched")
        for users, _, began in _runs(program, model, workload, counts):
            idle = idle_seconds(log[log["at"] > began], users)
            if not (spread := Spread.of(idle)):
                raise BenchError(f"The {users} users never all generated at once. Raise --new-tokens.")
            summary = (
                f"with {counted(users, 'user')}, workers stand idle for {spread.median * 1e3:.2f} ms a step "
                f"(mean {np.mean(idle) * 1e3:.2f}, p99 {spread.p99 * 1e3:.2f}, over {len(idle):,} steps)"
            )
            values = {"users": users, "steps": len(idle), "median_seconds": spread.median, "p99_seconds": spread.p99}
            yield Finding(model.digest, "manyslot", "idle", summary, values)


def idle_seconds(steps: NDArray[np.void], users: int) -> list[float]:
    """Returns the time outside kernels from one step's start to the next, wherever all users decoded in both."""
    is_full = (steps["sequences"] == users) & (steps["tokens"] == users)
    idle = np.diff(steps["at"]) - np.diff(steps["busy_seconds"])
    return list(idle[is_full[:-1] & is_full[1:]].tolist())


def _runs(
    program: Program, model: ModelCosts, workload: Workload, counts: Sequence[int]
) -> Iterator[tuple[int, Measures, float]]:
    prompts, slots = Prompts("overhead", model.vocabulary_size), max(counts)
    with program.running("-c", str(pool_tokens_for(workload, slots)), "--parallel", str(slots)) as server:
        warm_up(server.endpoint, prompts, workload.fields_json)
        for users in counts:
            began = time.perf_counter()
            measures = measure(workload, workload.send(server.endpoint, users, prompts))
            if measures.failures:
                raise BenchError(f"Requests failed, so there is no figure: {measures.failures}")
            yield users, measures, began


def _with_backend(program: Program, name: str) -> Program:
    serve = f"from manyslot.server.main import main; main(backend='manyslot.bench.modes.stand_ins:{name}')"
    return replace(program, command=(sys.executable, "-c", serve))
