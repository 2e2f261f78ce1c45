"""Workers and the pool fit what the process may use."""

import re
from dataclasses import replace

import pytest

from manyslot.bench.random_model import write_random_model
from manyslot.native.budget import OVERHEAD_BYTES, pass_bytes, plan_memory, pool_pages
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.placement import place_workers
from manyslot.native.host.topology import Cpu, Host
from manyslot.native.loader import read_model
from manyslot.native.settings import NativeSettings
from manyslot.slots.runner import PAGE_TOKENS
from tests.support.runners import open_runner

MIB = 1 << 20
# Two nodes of two L3 groups of two cores; CPU n + 8 is CPU n's sibling.
CPUS = tuple(Cpu(n, n % 8, n % 8 // 2, n % 8 // 4) for n in range(16))


@pytest.mark.parametrize(
    ("settings", "quota", "expected"),
    [
        ({}, None, [0, 1, 2, 3, 4, 5, 6, 7]),
        ({"threads": 2}, None, [0, 4]),
        ({"threads": 4}, None, [0, 2, 4, 6]),
        ({"numa": "isolate"}, None, [0, 1, 2, 3]),
        ({"cpus": frozenset({1, 9, 10})}, None, [1, 10]),
        ({}, 2.9, [None, None]),
        ({"threads": 48}, 0.5, [None]),
    ],
)
def test_placement(settings, quota, expected):
    assert [seat.cpu for seat in place_workers(Host(CPUS, 0, quota), NativeSettings(**settings))] == expected


def test_too_many_threads_use_what_there_is_and_say_so(caplog):
    assert sorted(seat.cpu for seat in place_workers(Host(CPUS, 0), NativeSettings(threads=48))) == list(range(16))
    assert "48 threads" in caplog.text


def test_a_mask_of_forbidden_cpus_is_refused():
    with pytest.raises(StartupError, match="--cpu-mask"):
        place_workers(Host(CPUS, 0), NativeSettings(cpus=frozenset({99})))


def pages(asked_tokens, useful_tokens=10**9, spare_mib=1000):
    return pool_pages(
        asked_tokens, useful_tokens, MIB, 300 * MIB, (300 + spare_mib) * MIB + OVERHEAD_BYTES, lambda pages: 0
    )


def test_the_default_pool_is_what_is_useful_within_half_the_spare_memory():
    assert pages(0) == 500
    assert pages(0, useful_tokens=10 * PAGE_TOKENS) == 10


def test_a_pool_that_cannot_fit_is_refused_with_the_largest_that_can():
    with pytest.raises(StartupError) as refusal:
        pages(10**6)
    largest = int(re.search(r"fits is -c (\d+)", str(refusal.value))[1])
    assert pages(largest) == 1000
    with pytest.raises(StartupError):
        pages(largest + 1)
    with pytest.raises(StartupError, match="smaller file"):
        pages(0, spare_mib=-1)


def test_the_largest_pool_leaves_room_for_ropes_tables_logits_and_requests(tmp_path):
    tiny = read_model(GgufFile(write_random_model(tmp_path / "model.gguf", "tiny-gemma3")))
    layers = tuple(replace(layer, mixer=replace(layer.mixer, window_tokens=0)) for layer in tiny.layers)
    gemma, available = replace(tiny, layers=layers, vocabulary=262144, trained_context=131072), 4096 * MIB
    with pytest.raises(StartupError) as refusal:
        plan_memory(gemma, NativeSettings(10**8), 0, available)
    largest = int(re.search(r"fits is -c (\d+)", str(refusal.value))[1])
    kv_bytes = largest * sum(layer.mixer.kv_heads * 2 * (layer.mixer.head_size * 2 + 4) for layer in gemma.layers)
    tables, logits, processes, requests = 513 * MIB, 128 * MIB, 400 * MIB, 64 * MIB
    assert 0 <= available - kv_bytes - tables - logits - processes - requests < 16 * MIB


@pytest.mark.parametrize("shape", ["tiny", "tiny-gemma3", "tiny-qwen3moe", "tiny-phi"])
def test_the_buffers_of_a_pass_are_counted(tmp_path, shape):
    with open_runner(write_random_model(tmp_path / "model.gguf", shape)) as runner:
        held = sum(buffer.nbytes for buffer in (*runner._graph._buffers.values(), *runner._inputs.results.values()))
        assert 0.9 * held < pass_bytes(runner.model, NativeSettings()) < 1.2 * held
