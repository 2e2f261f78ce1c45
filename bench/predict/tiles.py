"""Counts the tiles of each phase of a generating step, and simulates who would run them."""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from manyslot.bench.predict.trace import Trace
from manyslot.native.host.shares import Seat, node_heads, node_tiles, node_workers, share, visiting_order
from manyslot.native.kernels.attention.paged import FOLDS_ITS_OWN, QueryChunk
from manyslot.native.kernels.attention.segment import SEGMENT_TOKENS
from manyslot.native.runtime.table import Label

SPEED_SPREAD = 0.1


class Phase(NamedTuple):
    name: str
    repeats: int  # in a pass
    costs: list[int]  # of each tile
    homes: list[int] | None = None  # each tile's node; None if it reads only activations, which stay in caches


class Outcome(NamedTuple):
    imbalance: float  # the time until the last worker ends, over that of a perfect split
    remote_tiles: int


def phases(trace: Trace, seats: Sequence[Seat], users: int, context_tokens: int) -> Iterator[Phase]:
    """They make up one pass in which every user has one token, which attends to `context_tokens`."""
    nodes = [seats[owners.start].node for owners in node_workers(seats)]

    def by_head(name: str, repeats: int, heads: int, item_costs: list[int]) -> Phase:
        held = zip(nodes, node_heads(heads, seats), strict=True)
        tiles = [(cost, node) for node, own in held for cost in item_costs for _ in own]
        return Phase(name, repeats, [cost for cost, _ in tiles], [node for _, node in tiles])

    matmuls: Counter[tuple[str, int]] = Counter()
    for matmul, repeats in trace.matmuls.items():
        matmuls[matmul.name, matmul.tiles * matmul.matrices_read(users)] += repeats
    for (name, count), repeats in matmuls.items():
        homes = [node for node, own in zip(nodes, node_tiles(count, seats), strict=True) for _ in own]
        yield Phase(name, repeats, [1] * count, homes)
    for each, repeats in trace.by_tiles(Label.NORM, Label.ACTIVATION).items():
        yield Phase("norm or activation", repeats, [1] * (users * each))
    for heads, repeats in trace.by_tiles(Label.KV_STORE).items():
        yield by_head("KV store", repeats, heads, [1] * users)
    for heads, repeats in trace.by_tiles(Label.FILTER).items():
        yield Phase("filter", repeats, [1] * (users * heads))
    for layout, repeats in trace.delta_rules.items():
        homes = [node for node, own in zip(nodes, node_tiles(layout.slabs, seats), strict=True) for _ in own]
        yield Phase("delta rule", repeats, [1] * (users * layout.slabs), [node for node in homes for _ in range(users)])
    last = context_tokens - 1
    chunk = QueryChunk(0, 1, last, 0, 0, last // SEGMENT_TOKENS + 1, FOLDS_ITS_OWN)
    for work, repeats in trace.attention.items():
        (pieces, folds, _), heads = work.split([chunk] * users), work.layout.heads
        oldest, of_window = work.oldest_visible(chunk), " of a window" if work.window_tokens else ""
        positions = [
            min(piece.end_segment * SEGMENT_TOKENS, context_tokens) - max(piece.first_segment * SEGMENT_TOKENS, oldest)
            for piece in pieces
        ]
        yield by_head(f"attention{of_window}", repeats, heads, positions)
        if folds:
            yield Phase(f"fold segments{of_window}", repeats, [1] * (len(folds) * heads))


def uneven_speeds(workers: int) -> list[float]:
    random = Random(0)
    return [1 + random.uniform(-SPEED_SPREAD, SPEED_SPREAD) for _ in range(workers)]


def simulate(phase: Phase, seats: Sequence[Seat], speeds: Sequence[float]) -> Outcome:
    """Each worker drains its own share, then others' in its visiting order. In a tie, an owner beats a thief."""
    workers = range(len(seats))
    shares = [deque(share(len(phase.costs), range(worker, worker + 1), len(seats))) for worker in workers]
    victims = [deque(visiting_order(worker, seats)) for worker in workers]
    # When a worker is free, and how far from home it has to look: the nearest thief is the first to arrive.
    free, ended, remote = [(0.0, 0, worker) for worker in workers], 0.0, 0
    while free:
        now, looked, worker = heapq.heappop(free)
        if own := shares[victims[worker][0]]:
            tile = own.popleft()
            remote += phase.homes is not None and phase.homes[tile] != seats[worker].node
            done = now + phase.costs[tile] / speeds[worker]
            ended = max(ended, done)
            heapq.heappush(free, (done, looked, worker))
        elif len(victims[worker]) > 1:
            victims[worker].popleft()
            heapq.heappush(free, (now, looked + 1, worker))
    return Outcome(ended * sum(speeds) / sum(phase.costs), remote)
