"""Which worker, and so which NUMA node, owns which tiles and which KV heads. Pure functions of the placement."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple


class Seat(NamedTuple):
    """This is a worker's place. Workers are numbered in this order, so a node's or an L3 group's are consecutive."""

    node: int = 0
    l3_group: int = 0
    cpu: int | None = None  # None leaves it unpinned


def share(tiles: int, owners: range, workers: int) -> range:
    """Returns the tiles that these consecutive workers take before they steal. The compiled loop does the same."""
    return range(tiles * owners.start // workers, tiles * owners.stop // workers)


def runs(seats: Sequence[Seat], key: Callable[[Seat], object]) -> list[range]:
    members = (list(run) for _, run in groupby(range(len(seats)), lambda worker: key(seats[worker])))
    return [range(run[0], run[-1] + 1) for run in members]


def node_workers(seats: Sequence[Seat]) -> list[range]:
    """Returns the workers of each node that has any."""
    return runs(seats, lambda seat: seat.node)


def l3_workers(seats: Sequence[Seat]) -> list[range]:
    return runs(seats, lambda seat: (seat.node, seat.l3_group))


def node_tiles(tiles: int, seats: Sequence[Seat]) -> list[range]:
    """Returns the tiles of a matrix that each node holds: exactly its own workers' shares."""
    return [share(tiles, owners, len(seats)) for owners in node_workers(seats)]


def node_heads(heads: int, seats: Sequence[Seat]) -> list[range]:
    """Returns each node's KV heads. Tiles of attention go node by node, so shares fall on these where they can."""
    return [
        range(round(heads * owners.start / len(seats)), round(heads * owners.stop / len(seats)))
        for owners in node_workers(seats)
    ]


def visiting_order(worker: int, seats: Sequence[Seat]) -> list[int]:
    """A worker drains its own share, its L3 group's, its node's, then the rest, each from its own place on."""
    own = seats[worker]
    return sorted(
        range(len(seats)),
        key=lambda other: (seats[other].node != own.node, seats[other][:2] != own[:2], (other - worker) % len(seats)),
    )
