"""Every tile runs exactly once, after all of the operation before it, and shares stay near their owners."""

from contextlib import closing
from random import Random

import numpy as np
import pytest

from manyslot.native.compiler.library import Library
from manyslot.native.host.shares import Seat, head_teams, node_tiles, visiting_order
from manyslot.native.kernels.worker_loop import NO_STEALING
from manyslot.native.runtime.table import Label, Table
from manyslot.native.runtime.workers import KERNEL, Workers

SEATS = [Seat(node, group) for node, group, count in ((0, 0, 2), (0, 1, 3), (1, 2, 1), (3, 4, 2)) for _ in range(count)]


def run_logged(seats, tile_counts, runs):
    calls, table = [], Table()
    kernel = KERNEL(lambda arguments, tile, worker: calls.append((operations[arguments], tile, worker)))
    address = np.frombuffer(kernel, np.int64)[0]
    operations = {table.add(Label.OTHER, address, [0], n).arguments.ctypes.data: index for index, n in enumerate(tile_counts)}
    with closing(Workers(Library(), seats)) as workers:
        for _ in range(runs):
            workers.run(table)
    return calls


@pytest.mark.parametrize("seats", [[Seat()], [Seat()] * 3, SEATS, [Seat()] * 19], ids=len)
def test_each_tile_runs_once_and_in_its_turn(seats):
    tile_counts = Random(0).choices([0, 1, 2, 7, 8, 9, 50], k=40)
    calls = run_logged(seats, tile_counts, runs=5)
    expected = [(operation, tile) for operation, count in enumerate(tile_counts) for tile in range(count)] * 5
    assert [call[0] for call in calls] == [operation for operation, _ in expected]
    assert sorted(call[:2] for call in calls) == sorted(expected)


def test_without_stealing_each_worker_runs_its_own_tile():
    calls = run_logged(SEATS, [len(SEATS) + NO_STEALING], runs=10)
    assert sorted(call[1:] for call in calls) == sorted([(worker, worker) for worker in range(len(SEATS))] * 10)


def test_a_worker_steals_from_its_group_then_its_node_then_the_rest():
    assert visiting_order(3, SEATS) == [3, 4, 2, 0, 1, 5, 6, 7]


def test_nodes_hold_every_tile_once_in_proportion_to_their_workers():
    for count in range(40):
        assert [index for part in node_tiles(count, SEATS) for index in part] == list(range(count))
    assert [len(part) for part in node_tiles(16, SEATS)] == [10, 2, 4]
    assert [len(team.heads) for team in head_teams(16, 3, SEATS)] == [10, 2, 4]
