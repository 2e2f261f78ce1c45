"""Measures how speed grows with threads, beside the peer and beside what `manyslot plan` predicts."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace

from manyslot.bench.errors import BenchError
from manyslot.bench.load.servers import Program
from manyslot.bench.load.workload import Workload, pool_tokens_for
from manyslot.bench.modes.sweep import Sweep, Target
from manyslot.bench.reports.comparison import Point, curves
from manyslot.bench.reports.results import Finding, Results
from manyslot.native.host.placement import counted


def doubling_up_to(threads: int) -> list[int]:
    return [*(1 << power for power in range((threads - 1).bit_length())), threads]


def measure_threads(sweep: Sweep, counts: Sequence[int]) -> Iterator[Finding]:
    """Runs the sweep, whose first target is manyslot, once for each count of threads."""
    assert sweep.model
    first_speeds: dict[tuple[Workload, int], float] = {}
    for threads in counts:
        targets = [_with_threads(target, threads) for target in sweep.targets]
        results = Results("", threads)
        replace(sweep, targets=targets).run([], results.runs.append)
        for curve in curves(results):
            predicted = _predictions(targets[0], curve.workload, sweep.user_counts)
            for point in curve.points:
                (run,) = point.subjects
                if run.measures.failures:
                    raise BenchError(f"With {counted(threads, 'thread')}: {next(iter(run.measures.failures))}")
                first = first_speeds.setdefault((curve.workload, point.users), run.measures.tokens_per_second)
                summary, values = _describe(point, first, counts[0], predicted.get(point.users))
                name = f"{curve.workload}, {counted(point.users, 'user')}, {counted(threads, 'thread')}"
                yield Finding(sweep.model.digest, run.target, name, summary, {"threads": threads, **values})


def _with_threads(target: Target, threads: int) -> Target:
    assert isinstance(target.source, Program)
    return replace(target, source=replace(target.source, threads=threads))


def _predictions(target: Target, workload: Workload, user_counts: Sequence[int]) -> dict[int, float]:
    """Total tokens/s by users. `plan` makes none for prompts alone, or for a model that llama.cpp runs."""
    program, slots = target.source, max(user_counts)
    assert isinstance(program, Program)
    if workload.times_prompts:
        return {}
    flags = program.flags(["-c", str(pool_tokens_for(workload, slots)), "--parallel", str(slots)])
    lengths = "--prompt-tokens", str(workload.prompt_tokens), "--new-tokens", str(workload.new_tokens)
    users = "--users", ",".join(map(str, user_counts))
    command = [*program.command, "plan", "-m", str(program.model), *flags, *lengths, *users, "--json"]
    planned = subprocess.run(command, capture_output=True, text=True)
    if planned.returncode:
        raise BenchError(f"manyslot plan failed: {planned.stderr.strip().splitlines()[-1]}")
    return {row["users"]: row["tokens_per_second"] for row in json.loads(planned.stdout).get("predictions", [])}


def _describe(point: Point, first: float, first_threads: int, predicted: float | None) -> tuple[str, dict[str, float]]:
    (run,) = point.subjects
    speed = run.measures.tokens_per_second
    values = {"users": point.users, "tokens_per_second": speed}
    parts = [f"{speed:,.1f} {run.workload.unit}", f"{speed / first:.2f}x that of {counted(first_threads, 'thread')}"]
    if (peer := point.best_peer) and (ratio := point.speed_ratio(run)):
        values |= {"peer_tokens_per_second": peer.measures.tokens_per_second, "peer_ratio": ratio}
        parts.append(f"{ratio:.2f}x {peer.target}'s {peer.measures.tokens_per_second:,.1f}")
    if predicted:
        values["predicted_tokens_per_second"] = predicted
        parts.append(f"{speed / predicted:.2f}x the {predicted:,.1f} that plan predicts")
    return "; ".join(parts), values
