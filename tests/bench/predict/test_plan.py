"""`manyslot plan`: its machines, its output and its refusals."""

import json
import re
import subprocess

import pytest

from manyslot.bench.head_shapes import HEAD_SHAPES
from manyslot.bench.predict.burst import CountedWindows, Stopwatch, predict_burst
from manyslot.bench.predict.machine import SHIPPED, described_machine
from manyslot.bench.random_model import write_random_model
from manyslot.native.errors import StartupError
from manyslot.native.host.placement import place_workers
from manyslot.native.host.shares import l3_workers
from manyslot.native.settings import NativeSettings
from manyslot.slots.engine import EngineSettings
from tests.support.server import FROM_THIS_CHECKOUT, running_server
from tests.support.topologies import genoa


def plan(*flags):
    return subprocess.run([*FROM_THIS_CHECKOUT, "plan", *map(str, flags)], capture_output=True, text=True)


@pytest.mark.parametrize(("nps", "gb_per_second"), [(1, 6 * 50), (4, 2 * 92)])
def test_the_shipped_genoa_is_placed_like_its_sysfs_tree(tmp_path, nps, gb_per_second):
    machine = described_machine(f"genoa-48-nps{nps}", NativeSettings())
    seats = place_workers(genoa(nps).read(tmp_path, range(48)), NativeSettings())
    assert [(seat.node, seat.cpu) for seat in machine.seats] == [(seat.node, seat.cpu) for seat in seats]
    assert l3_workers(machine.seats) == l3_workers(seats)
    assert machine.peaks == (48 * 384e9, gb_per_second * 1e9)


def test_smt_siblings_add_nothing_to_the_peaks():
    whole, doubled = (described_machine("genoa-192-nps4", NativeSettings(threads=n)) for n in (-1, 384))
    assert (len(whole.seats), len(doubled.seats), whole.peaks) == (192, 384, doubled.peaks)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("version = 1", "version = 2", "version must be 1"),
        ("nodes = 2", "nodes = 2.5", "nodes must be a positive integer"),
        ("nodes = 2", "", "'nodes' is missing"),
        ("nodes = 2", "node = 2", "'node' is unknown"),
        ("= 384", "= nan", "core_int8_gops must be"),
        ('"0-47"', '"0-384"', "cpuset must be"),
        ('"avx512-vnni"', '"sse2"', "isa must be one of"),
        ("version = 1", "version", "line 3"),
    ],
)
def test_a_bad_description_is_refused(tmp_path, right, wrong, complaint):
    (path := tmp_path / "machine.toml").write_text((SHIPPED / "genoa-48-nps1.toml").read_text().replace(right, wrong))
    with pytest.raises(StartupError, match=complaint):
        described_machine(str(path), NativeSettings())


def test_tiles_are_printed_and_saved_for_each_load(tiny_model):
    planned = plan("-m", tiny_model, "--machine", "genoa-48-nps4", "--users", 1, "--tiles", "--json")
    passes = json.loads(planned.stdout)["passes"]
    depths = [f"256 prompt tokens at depth {depth}" for depth in ("0", "8,192")]
    assert [one["load"] for one in passes] == ["1 user at 1,000 tokens", "100 users at 1,000 tokens", *depths]
    for one in passes:
        assert 0 < one["busy_share"] < 1
        assert re.search(rf"{one['load']} \|.* {one['busy_share']:.2f} \|", planned.stderr)


def test_a_burst_waits_for_slots():
    def burst(slots):
        return predict_burst(4, 8, 5, EngineSettings(slots, 64, 10), Stopwatch(16, lambda plan: 1.0))

    assert burst(slots=1) == (1, 1, 8.5, 16)
    assert burst(slots=4).tokens_per_second > 3


def test_a_burst_waits_for_windows():
    def last_first_token(window_pages):
        stopwatch = Stopwatch(64, lambda plan: 1.0, CountedWindows(window_pages, 64))
        return predict_burst(4, 100, 20, EngineSettings(4, 128, 10), stopwatch).last_first_token_seconds

    assert last_first_token(64) < 20 < 3 * 20 < last_first_token(4)


@pytest.mark.parametrize(
    ("shape", "line"),
    [
        ("tiny", "KV pool"),
        pytest.param("tiny-gemma3", "Window pool", marks=pytest.mark.slow),
        pytest.param("tiny-qwen35", "Recurrent states: 2 for running", marks=pytest.mark.slow),
    ],
)
def test_a_plan_says_what_start_up_says(tmp_path, shape, line):
    def placement_and_budget(text):
        return re.findall(r"(?:Placement: |Node \d|HTTP and side|weights [\d,]+ MiB; KV|Window pool|Recurrent).*", text)

    flags = ("-m", write_random_model(tmp_path / "model.gguf", shape), "-t", 1, "-np", 2, "-ctk", "q8_0")
    planned = plan(*flags)
    with running_server(*flags) as server:
        assert sorted(placement_and_budget(planned.stdout)) == sorted(placement_and_budget(server.log()))
    assert "KV pool 16,384 tokens" in planned.stdout and line in planned.stdout
    assert re.findall(r"^\| +(\d+) \|", planned.stdout, re.MULTILINE) == ["1", "3", "10", "30", "100"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--machine", "nowhere"], "genoa-48-nps1"),
        (["--machine", "genoa-48-nps1", "-c", 2**31 - 1], "The largest that fits"),
        (["--machine", "genoa-48-nps1", "-c", 64], "Raise -c"),
        (["--machine", "genoa-48-nps1", "--kv-unified-per-slot", 64], "Raise --kv-unified-per-slot"),
        (["--machine", "genoa-48-nps1", "-c", 200_000, "--prompt-tokens", 150_000], "trained context is"),
        (["--users", "1,0"], "whole numbers"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(tiny_model, flags, complaint):
    refused = plan("-m", tiny_model, *flags)
    assert refused.returncode
    assert complaint in refused.stderr
    assert "Traceback" not in refused.stderr


def test_as_at_start_up_the_models_own_head_gives_way_to_the_pool(tmp_path):
    path = write_random_model(tmp_path / "model.gguf", HEAD_SHAPES["tiny-qwen35-mtp"])
    flags = ("-m", path, "--machine", "genoa-48-nps1", "--users", 1)
    largest = re.search(r"fits is -c (\d+)", plan(*flags, "-c", 2**31 - 1).stderr)[1]
    planned = plan(*flags, "-c", largest)
    assert not planned.returncode and "MTP head is left unloaded" in planned.stdout


def test_another_machine_is_planned_only_for_the_native_engine(tiny_model, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(tiny_model.read_bytes().replace(b"llama", b"other"))
    assert "architecture 'other'. Leave out --machine" in plan("-m", path, "--machine", "genoa-48-nps1").stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_machines_file_may_have_a_byte_order_mark(tmp_path, encoding):
    (path := tmp_path / "mine.toml").write_text((SHIPPED / "genoa-48-nps1.toml").read_text(), encoding, newline="\r\n")
    assert described_machine(str(path), NativeSettings()) == described_machine("genoa-48-nps1", NativeSettings())


def test_a_described_gpu_gets_a_layout_and_a_verdict(tiny_model):
    done = plan("-m", tiny_model, "--machine", "genoa-48-nps1", "--gpu", "8,1,0.01", "--users", "1,10", "--json")
    assert "GPU: layers 0-1 and the output head;" in done.stderr and "slows it" in done.stderr
    assert [(row["users"], row["verdict"]) for row in json.loads(done.stdout)["gpu"]] == [
        (n, "slows it") for n in (1, 10)
    ]
