"""Times a server from its start to its first token, with the kernel cache empty and then filled."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from manyslot.bench.errors import BenchError
from manyslot.bench.limits import ModelCosts
from manyslot.bench.load.memory import MIB
from manyslot.bench.load.servers import Program
from manyslot.bench.load.workload import Prompts, Workload
from manyslot.bench.reports.results import Finding


def measure_startup(program: Program, model: ModelCosts) -> Iterator[Finding]:
    """The user's own cache is left alone."""
    _read_seconds(program.model)  # both starts, and the timed read, then find the file in the page cache
    read_seconds = _read_seconds(program.model)
    with tempfile.TemporaryDirectory(prefix="manyslot-bench-") as cache:
        program = program.with_environment(MANYSLOT_CACHE=cache)
        for name in ("cold-start", "warm-start"):
            with program.running() as server:
                [reply] = Workload(8, 1).send(server.endpoint, 1, Prompts(name, model.vocabulary_size))
                assert server.memory
                peak_bytes = server.memory.peak_bytes()
            if reply.failure:
                raise BenchError(f"The first request failed: {reply.failure}")
            seconds = reply.token_times[0] - server.started_at
            summary = (
                f"first token after {seconds:.2f} s (reading the file takes {read_seconds:.2f} s); peak memory "
                f"{peak_bytes / MIB:,.0f} MiB, {(peak_bytes - model.file_bytes) / MIB:,.0f} more than the file"
            )
            values = {"seconds": seconds, "read_seconds": read_seconds, "peak_memory_bytes": peak_bytes}
            yield Finding(model.digest, "manyslot", name, summary, values)


def _read_seconds(path: Path) -> float:
    buffer, began = bytearray(16 * MIB), time.perf_counter()
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return time.perf_counter() - began
