"""`manyslot plan --tiles`: replays one pass of each typical load, and says where the workers stand idle."""

from collections.abc import Iterator
from typing import Any

from manyslot.bench.predict.replay import Pass, Phase, Replay
from manyslot.slots.cache.page_pool import pages_for
from manyslot.slots.runner import BatchPlan, Span

CONTEXT_TOKENS, CROWD, DEPTHS = 1000, 100, (0, 8192)
SUMMARY = "load", "ms", "phases a layer", "busy share", "MB across nodes", "worst phase"
DETAIL = "phase", "times", "tiles", "waits", "µs", "busy share", "KB across nodes", "reads of others' lines"


def loads(pass_tokens: int) -> Iterator[tuple[str, BatchPlan]]:
    pages = pages_for(CONTEXT_TOKENS)
    for users in (1, min(CROWD, pass_tokens)):
        spans = [Span(n, CONTEXT_TOKENS - 1, [0], range(n * pages, (n + 1) * pages), 1) for n in range(users)]
        yield f"{users} user{'s' * (users > 1)} at {CONTEXT_TOKENS:,} tokens", spans
    for depth in DEPTHS:
        chunk = Span(0, depth, [0] * pass_tokens, range(pages_for(depth + pass_tokens)))
        yield f"{pass_tokens:,} prompt tokens at depth {depth:,}", [chunk]


def replay_loads(replay: Replay, pass_tokens: int) -> dict[str, Pass]:
    return {load: replay.run(spans) for load, spans in loads(pass_tokens)}


def busy_share(phase: Phase, workers: int) -> float:
    return phase.busy_seconds / (workers * phase.seconds)


def summary_row(load: str, one: Pass) -> list[str]:
    figures = f"{one.seconds * 1e3:,.2f}", str(one.layer_phases), f"{one.busy_share:.2f}"
    return [load, *figures, f"{one.crossing_bytes / 1e6:,.1f}", one.worst.name]


def detail_rows(one: Pass) -> list[list[str]]:
    return [
        [
            *(phase.name, str(times), f"{phase.tiles:,}", "yes" if phase.waits else "no"),
            *(f"{phase.seconds * 1e6:,.1f}", f"{busy_share(phase, one.workers):.2f}"),
            *(f"{phase.crossing_bytes / 1e3:,.0f}", f"{phase.foreign_reads:,}"),
        ]
        for phase, times in one.phases.items()
    ]


def as_json(load: str, one: Pass) -> dict[str, Any]:
    phases = [
        phase._asdict() | {"times": times, "busy_share": busy_share(phase, one.workers)}
        for phase, times in one.phases.items()
    ]
    return {
        "load": load,
        "busy_share": one.busy_share,
        "seconds": one.seconds,
        "phases_per_layer": one.layer_phases,
        "crossing_bytes": one.crossing_bytes,
        "worst_phase": one.worst.name,
        "phases": phases,
    }
