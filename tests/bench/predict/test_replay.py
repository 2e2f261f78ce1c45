"""The replay deals the real table's tiles as the workers do, and finds large machines busy."""

from contextlib import closing
from dataclasses import replace
from itertools import chain

import pytest

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.predict.costs import Costs, Tile
from manyslot.bench.predict.loads import replay_loads
from manyslot.bench.predict.machine import described_machine
from manyslot.bench.predict.replay import Replay, deal
from manyslot.bench.predict.trace import Trace
from manyslot.bench.random_model import write_random_model
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.shares import FAR_VISITS, NEAR_VISITS, Seat, visiting_order
from manyslot.native.host.topology import Cpu, Host
from manyslot.native.kernels.moe import GroupedMatmul
from manyslot.native.loader import read_model
from manyslot.native.runner import NativeRunner
from manyslot.native.settings import NativeSettings
from manyslot.slots.runner import Span
from tests.support.hollow import write_hollow_model

TWO_NODES = [Seat(0, 0), Seat(0, 0), Seat(1, 1), Seat(1, 1)]


@pytest.mark.parametrize(
    ("durations", "seconds", "thieves"),
    [
        ([1] * 8, 2, {}),
        ([1] * 5, 2, {}),  # the owner takes the odd tile
        ([3, 1, 1, 1, 2, 1, 2, 1], 3, {1: 1}),
        ([4, 1, 4, 1, 1, 1, 1, 1], 4, {1: 2, 3: 3}),  # only the other node can help
    ],
)
def test_workers_take_their_own_tiles_and_then_what_is_left(durations, seconds, thieves):
    tiles = [Tile(number, duration) for number, duration in enumerate(durations)]
    visits = [visiting_order(worker, TWO_NODES) for worker in range(4)]
    outcome = deal([tiles], visits, lambda tile, running: tile.operations)
    owners = [next(w for w in range(4) if number < len(tiles) * (w + 1) // 4) for number in range(len(tiles))]
    assert (outcome.seconds, outcome.busy_seconds) == (seconds, sum(durations))
    assert {tile.read_bytes: worker for tile, worker in outcome.ran} == dict(enumerate(owners)) | thieves


@pytest.mark.parametrize("shape", ["tiny-llama-3.2", "tiny-qwen35moe"])
def test_the_replay_has_the_tiles_of_the_table_that_runs(tmp_path, shape):
    file, settings = GgufFile(write_random_model(tmp_path / "model.gguf", shape)), NativeSettings(pool_tokens=1024)
    host = Host(tuple(Cpu(n, n, n // 4, n // 8) for n in range(16)), 1 << 34)
    with closing(NativeRunner(file, settings, host)) as runner:
        isa, seats = runner.library.isa, runner.workers.seats
        trace = Trace(file, runner.model, settings, isa, seats)
        costs = Costs(trace, described_machine("genoa-48-nps4", settings)._replace(isa=isa, seats=seats))
        users = [Span(user, 599, [1], range(user, user + 20), 1, state=user) for user in range(4)]
        for spans in (users[:1], users[1:], [Span(4, 512, [*range(200)], range(30), 1, state=4)]):
            runner.run(spans)
            trace.write(spans)
            real = [phase for phase in runner._graph.table.phases if phase]
            assert [*map(len, trace.phases)] == [*map(len, real)]
            for note, entry in zip(chain(*trace.phases), chain(*real), strict=True):
                # How many experts several tokens reach is the router's choice, which the replay draws at random.
                if spans == users[:1] or not isinstance(note.kernel, GroupedMatmul):
                    assert len(costs.work(note).tiles) == entry.tiles_at(entry.count.get())


def replayed(path, machine_name):
    file, settings = GgufFile(path), NativeSettings()
    machine, model = described_machine(machine_name, settings), read_model(file)
    replay = Replay(Trace(file, model, settings, machine.isa, machine.seats), machine, model.vocabulary)
    return list(replay_loads(replay, settings.most_pass_tokens).values())


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["genoa-48-nps4", "genoa-192-nps4"])
@pytest.mark.parametrize(("shape", "phases"), [("llama-3-8b", 5), ("qwen3.6-35b-a3b", 8)])
def test_large_machines_are_kept_busy(tmp_path, shape, phases, machine):
    lone, *others = replayed(write_hollow_model(tmp_path / "model.gguf", shape), machine)
    assert lone.layer_phases <= phases
    assert min(one.busy_share for one in others) >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "machine", "share"),
    [
        ("llama-3-8b", "genoa-48-nps4", 0.8),
        ("llama-3-8b", "genoa-192-nps4", 0.7),
        ("qwen3.6-35b-a3b", "genoa-48-nps4", 0.8),
        pytest.param(
            *("qwen3.6-35b-a3b", "genoa-192-nps4", 0.5),
            marks=pytest.mark.xfail(strict=True, reason="0.48: the router, filter and attention have too few tiles"),
        ),
    ],
)
def test_one_user_keeps_a_large_machine_busy(tmp_path, shape, machine, share):
    assert replayed(write_hollow_model(tmp_path / "model.gguf", shape), machine)[0].busy_share >= share


def test_reads_of_other_workers_lines_grow_no_faster_than_the_workers(tmp_path):
    path = write_hollow_model(tmp_path / "model.gguf", replace(SHAPES["llama-3-8b"], layers=2, vocabulary_size=4096))
    for machine in ("genoa-48-nps4", "genoa-192-nps4"):
        for one in replayed(path, machine):
            # Beside its visits: the phase, a counter, and now and then a stolen tile or worker 0's round of all.
            assert max(phase.foreign_reads for phase in one.phases) <= one.workers * (NEAR_VISITS + FAR_VISITS + 5)
