"""Every tile runs exactly once, after all of the operation before it, and shares stay near their owners."""

import time
from contextlib import closing
from random import Random
from threading import Event

import numpy as np
import pytest

from manyslot.native.compiler.library import Library
from manyslot.native.host.shares import (
    FAR_VISITS,
    NEAR_VISITS,
    Seat,
    head_teams,
    node_tiles,
    parts_of_share,
    visiting_order,
)
from manyslot.native.kernels.worker_loop import NO_STEALING
from manyslot.native.runtime.table import Label, Table
from manyslot.native.runtime.workers import KERNEL, Workers

SEATS = [Seat(node, group) for node, group, count in ((0, 0, 2), (0, 1, 3), (1, 2, 1), (3, 4, 2)) for _ in range(count)]


def run_logged(seats, tile_counts, runs):
    calls, table = [], Table()
    kernel = KERNEL(lambda arguments, tile, worker: calls.append((operations[arguments], tile, worker)))
    address = np.frombuffer(kernel, np.int64)[0]
    operations = {
        table.add(Label.OTHER, address, [0], n).arguments.ctypes.data: index for index, n in enumerate(tile_counts)
    }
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


@pytest.mark.parametrize("seats", [[Seat()], SEATS, [Seat(n // 16, n // 8) for n in range(48)]], ids=len)
def test_operations_share_a_phase_and_light_ones_have_one_worker(seats):
    random, calls, table, operations = Random(1), [], Table(), {}
    kernel = KERNEL(lambda arguments, tile, worker: calls.append((*operations[arguments], tile, worker)))
    for phase in range(30):
        with table.together():
            for index in range(random.randint(1, 3)):
                tiles = 1, random.choice([0, 1, 3, 8, 61])
                entry = table.add(Label.OTHER, np.frombuffer(kernel, np.int64)[0], [0], *tiles, is_light=not phase % 3)
                operations[entry.arguments.ctypes.data] = phase, index
    with closing(Workers(Library(), seats)) as workers:
        workers.run(table)
    entries = ((*operations[entry.arguments.ctypes.data], entry) for phase in table.phases for entry in phase)
    expected = [(phase, index, tile) for phase, index, entry in entries for tile in range(entry.tiles)]
    assert [call[0] for call in calls] == [phase for phase, _, _ in expected]
    assert sorted(call[:3] for call in calls) == expected
    assert all(len({call[3] for call in calls if call[0] == phase}) <= 1 for phase in range(0, 30, 3))


def test_shares_have_each_tile_once_and_each_operation_in_proportion():
    counts = [130, 0, 400, 50]
    shares = [parts_of_share(counts, worker, 7) for worker in range(7)]
    for index, count in enumerate(counts):
        assert [tile for parts in shares for tile in parts[index]] == [*range(count)]
        assert all(abs(len(parts[index]) - count / 7) < 2 for parts in shares)


@pytest.mark.parametrize(("spin_seconds", "falls_asleep"), [(0.0, True), (600.0, False)])
def test_a_worker_sleeps_only_after_its_spin(spin_seconds, falls_asleep):
    kernel = KERNEL(lambda arguments, tile, worker: None)
    with closing(Workers(Library(), [Seat()] * 2, spin_seconds)) as workers:
        for _ in range(1000 if falls_asleep else 10):
            workers.run_tiles(np.frombuffer(kernel, np.int64)[0], np.zeros(1, np.int64), 8)
            time.sleep(0.01)
            if workers.sleeps:
                break
        assert bool(workers.sleeps) == falls_asleep


def test_a_chore_runs_once_while_the_others_work_and_a_failed_one_leaves_no_tile_undone():
    tiles, has_begun = [], Event()
    kernel = KERNEL(lambda arguments, tile, worker: (tiles.append(tile), has_begun.set()))

    def chore():
        raise LookupError(has_begun.wait(60))

    with closing(Workers(Library(), [Seat()] * 2)) as workers:
        workers.during_next_run(chore)
        with pytest.raises(LookupError, match="True"):
            workers.run_tiles(np.frombuffer(kernel, np.int64)[0], np.zeros(1, np.int64), 50)
        assert sorted(tiles) == [*range(50)]
        workers.run_tiles(np.frombuffer(kernel, np.int64)[0], np.zeros(1, np.int64), 50)
    assert len(tiles) == 100


def test_without_stealing_each_worker_runs_its_own_tile():
    calls = run_logged(SEATS, [len(SEATS) + NO_STEALING], runs=10)
    assert sorted(call[1:] for call in calls) == sorted([(worker, worker) for worker in range(len(SEATS))] * 10)


def test_a_worker_steals_from_its_group_then_its_node_then_the_rest():
    assert visiting_order(3, SEATS) == [3, 4, 2, 0, 1, 5, 6, 7]


def test_on_a_large_machine_few_workers_look_into_a_share_and_some_are_from_another_group():
    seats = [Seat(n // 24, n // 8) for n in range(192)]
    orders = [visiting_order(worker, seats) for worker in range(192)]
    assert sorted(orders[0]) == [*range(192)]
    assert max(map(len, orders[1:])) == 1 + NEAR_VISITS + FAR_VISITS
    for owner, seat in enumerate(seats):
        assert any(owner in orders[other] and seats[other] != seat for other in range(1, 192))


@pytest.mark.parametrize("heads", [1, 2, 3, 8, 12])
def test_every_node_holds_kv_whatever_the_number_of_heads(heads):
    teams = head_teams(heads, min(heads, 8), [Seat(n // 24, n // 8) for n in range(192)])
    assert [node for team in teams for node in team.nodes] == [*range(8)]
    assert [head for team in teams for head in team.heads] == [*range(heads)]
    assert all(team.heads and team.nodes for team in teams)


def test_nodes_hold_every_tile_once_in_proportion_to_their_workers():
    for count in range(40):
        assert [index for part in node_tiles(count, SEATS) for index in part] == list(range(count))
    assert [len(part) for part in node_tiles(16, SEATS)] == [10, 2, 4]
    assert [len(team.heads) for team in head_teams(16, 3, SEATS)] == [10, 2, 4]
