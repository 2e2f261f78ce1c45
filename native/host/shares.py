"""Which worker, and so which NUMA node, owns which tiles and which KV heads. Pure functions of the placement."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

# A worker looks into so many others' shares, however many there are: each look costs the owner a cache miss.
NEAR_VISITS, FAR_VISITS = 7, 4
ENOUGH_TILES_PER_WORKER = 8
SETUP_TOKENS = 6  # fetching and unpacking a tile's weights takes about as long as multiplying so many


class Seat(NamedTuple):
    """This is a worker's place. Workers are numbered in this order, so a node's or an L3 group's are consecutive."""

    node: int = 0
    l3_group: int = 0
    cpu: int | None = None  # None leaves it unpinned


def share(tiles: int, owners: range, workers: int) -> range:
    """Returns the tiles that these consecutive workers take before they steal. The compiled loop does the same."""
    return range(tiles * owners.start // workers, tiles * owners.stop // workers)


def parts_of_share(tiles: Sequence[int], worker: int, workers: int) -> list[range]:
    """Each operation of a phase has so many `tiles`. A share has a like part of each, which so stays on its node."""
    left, parts = sum(tiles), []
    first, end = left * worker // workers, left * (worker + 1) // workers
    for own in tiles:
        parts.append(part := range(first * own // left, end * own // left) if own else range(0))
        first, end, left = first - part.start, end - part.stop, left - own
    return parts


@cache
def token_parts(tiles: int, tokens: int, workers: int) -> int:
    """Into how many parts to cut the tokens of a matmul whose tiles of rows alone would leave workers idle."""
    most = min(tokens // SETUP_TOKENS, ENOUGH_TILES_PER_WORKER * workers // tiles)

    def duration(parts: int) -> int:
        return -(-tiles * parts // workers) * (-(-tokens // parts) + SETUP_TOKENS)

    return min(range(1, most + 1), key=duration, default=1)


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


class Team(NamedTuple):
    """These nodes, counted among those that have workers, hold these KV heads. They take turns by huge pages."""

    nodes: range
    heads: range


def head_teams(heads: int, teams: int, seats: Sequence[Seat]) -> list[Team]:
    """Tiles of attention go team by team, so shares fall on these where they can. No team is left without a head."""
    nodes = node_workers(seats)
    result: list[Team] = []
    for team in range(teams):
        own, first = share(len(nodes), range(team, team + 1), teams), result[-1].heads.stop if result else 0
        end = round(heads * nodes[own[-1]].stop / len(seats))
        result.append(Team(own, range(first, min(max(end, first + 1), heads - (teams - 1 - team)))))
    return result


def visiting_order(worker: int, seats: Sequence[Seat]) -> list[int]:
    """A worker drains its own share, its nearest neighbours', and then a few farther off, the nearest first.

    Worker 0 visits all, so that a table ends even if no other worker gets a core.
    """
    own, count = seats[worker], len(seats)
    order = sorted(
        range(count),
        key=lambda other: (seats[other].node != own.node, seats[other][:2] != own[:2], (other - worker) % count),
    )
    near = 1 + NEAR_VISITS
    # The members of a group go to different workers, so that between them they cover whole groups.
    far = [other for other in order[near:] if (other - worker) % count % near == 0]
    return order[:near] + far[:FAR_VISITS] if worker else order
