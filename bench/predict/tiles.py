"""Counts the tiles of each phase of a generating step, and simulates who would run them."""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from manyslot.bench.predict.shape import Shape
from manyslot.native.host.shares import Seat, node_heads, node_tiles, node_workers, share, visiting_order
from manyslot.native.kernels.attention.segment import SEGMENT_TOKENS
from manyslot.native.runtime.attention_jobs import TILES_A_WORKER, WAITING_RESULTS

SPEED_SPREAD = 0.1


class Phase(NamedTuple):
    name: str
    repeats: int  # in a pass
    costs: list[int]  # of each tile
    homes: list[int] | None = None  # each tile's node; None if it reads only activations, which stay in caches


class Tally(NamedTuple):
    imbalance: float  # the time until the last worker ends, over that of a perfect split
    remote_tiles: int


def phases(shape: Shape, seats: Sequence[Seat], users: int, context_tokens: int) -> Iterator[Phase]:
    """Of one pass in which every user has one token, which attends to `context_tokens`."""
    layers, heads = shape.model.layers, shape.layout.heads
    nodes = [seats[owners.start].node for owners in node_workers(seats)]

    def by_head(name: str, repeats: int, item_costs: list[int]) -> Phase:
        held = zip(nodes, node_heads(heads, seats), strict=True)
        tiles = [(cost, node) for node, own in held for cost in item_costs for _ in own]
        return Phase(name, repeats, [cost for cost, _ in tiles], [node for _, node in tiles])

    products: Counter[tuple[str, int]] = Counter()
    for product, count in shape.products.items():
        products[product.name, product.tiles * shape.matrices_and_rows(product, users)[0]] += count
    for (name, count), repeats in products.items():
        homes = [node for node, own in zip(nodes, node_tiles(count, seats), strict=True) for _ in own]
        yield Phase(name, repeats, [1] * count, homes)
    yield Phase("norm or activation", 4 * layers, [1] * users)
    yield by_head("KV store", layers, [1] * users)
    for window, repeats in shape.windows.items():
        start, of_window = (max(context_tokens - window, 0), " of a window") if window else (0, "")
        edges = range(start - start % SEGMENT_TOKENS, context_tokens, SEGMENT_TOKENS)
        segments = [min(edge + SEGMENT_TOKENS, context_tokens) - max(edge, start) for edge in edges]
        # As in attention_jobs.py: jobs are split when they are too few to even out, while their results have room.
        splits = len(seats) > 1 and len(segments) > 1 and users * heads < len(seats) * TILES_A_WORKER
        split_users = min(users, WAITING_RESULTS // len(segments)) if splits else 0
        yield by_head(
            f"attention{of_window}", repeats, segments * split_users + [sum(segments)] * (users - split_users)
        )
        if split_users:
            yield Phase(f"fold segments{of_window}", repeats, [1] * (split_users * heads))


def uneven_speeds(workers: int) -> list[float]:
    random = Random(0)
    return [1 + random.uniform(-SPEED_SPREAD, SPEED_SPREAD) for _ in range(workers)]


def simulate(phase: Phase, seats: Sequence[Seat], speeds: Sequence[float]) -> Tally:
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
    return Tally(ended * sum(speeds) / sum(phase.costs), remote)
