"""Window pages and recurrent states are counted at start-up, for the real models' shapes."""

import logging
import re
from functools import cache

import numpy as np
import pytest

from manyslot.bench.model_shapes import SHAPES
from manyslot.native.budget import OVERHEAD_BYTES, pass_bytes, plan_memory
from manyslot.native.errors import StartupError
from manyslot.native.files.keys import Keys
from manyslot.native.loader import describe
from manyslot.native.settings import NativeSettings
from manyslot.slots.runner import PAGE_TOKENS

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# From the released models' settings: bytes of full KV and of window KV for a token, the window, and a state's bytes.
SIZES = {
    "qwen3.5-0.8b": (12 * KIB, 0, 0, 19.3 * MIB),
    "qwen3.5-4b": (32 * KIB, 0, 0, 50.3 * MIB),
    "qwen3.6-27b": (64 * KIB, 0, 0, 149.6 * MIB),
    "qwen3.6-35b-a3b": (20 * KIB, 0, 0, 62.8 * MIB),
    "gemma4-e2b": (6 * KIB, 12 * KIB, 512, 0),
    "gemma4-e4b": (16 * KIB, 40 * KIB, 512, 0),
    "gemma4-12b": (16 * KIB, 320 * KIB, 1024, 0),
    "gemma4-26b-a4b": (20 * KIB, 200 * KIB, 1024, 0),
    "gemma4-31b": (80 * KIB, 800 * KIB, 1024, 0),
    "gpt-oss-20b": (24 * KIB, 24 * KIB, 128, 0),
}


@cache
def model_of(name):
    metadata = {key: entry.value for key, entry in SHAPES[name].header("").kv_data[0].items()}
    metadata |= {key: np.array(value) for key, value in metadata.items() if isinstance(value, list)}
    return describe(Keys(metadata, SHAPES[name].weight_shapes(), StartupError))


def budget_of(name, spare_bytes, **settings):
    """`spare_bytes` is what the weights, the processes and a pass's buffers leave."""
    available_bytes = spare_bytes + OVERHEAD_BYTES + pass_bytes(model_of(name), NativeSettings())
    return plan_memory(model_of(name), NativeSettings(**settings), 0, available_bytes)


def cache_bytes(name, budget):
    full, window, _, state = SIZES[name]
    return PAGE_TOKENS * (budget.pool_pages * full + budget.window_pages * window) + budget.states * state


@pytest.mark.parametrize("spare_gib", [1, 4, 20, 500])
@pytest.mark.parametrize("name", SIZES)
def test_the_defaults_fit_and_serve_a_long_request(name, spare_gib):
    budget, (*_, window_tokens, state_bytes) = budget_of(name, spare_gib * GIB), SIZES[name]
    assert spare_gib * GIB / 20 < cache_bytes(name, budget) < spare_gib * GIB
    assert budget.pool_pages * PAGE_TOKENS >= 500 * spare_gib
    assert (bool(budget.window_pages), bool(budget.states)) == (bool(window_tokens), bool(state_bytes))
    if window_tokens:  # and the dummy page
        assert min(window_tokens // PAGE_TOKENS + 1, budget.pool_pages) < budget.window_pages <= budget.pool_pages + 1
    else:
        assert 1 <= budget.most_running <= budget.states - budget.states // 4


@pytest.mark.parametrize("name", SIZES)
def test_with_memory_to_spare_there_is_room_for_every_slot_and_for_cache_ram(name):
    _, window, window_tokens, state = SIZES[name]
    budget = budget_of(name, 500 * GIB, slots=30, pool_tokens=1 << 20, snapshot_bytes=2 * GIB)
    running_bytes = 30 * (state + (window_tokens + PAGE_TOKENS) * window)
    held_bytes = cache_bytes(name, budget._replace(pool_pages=0))
    assert held_bytes == pytest.approx(running_bytes + 2 * GIB, rel=0.05)  # pages are padded
    assert budget.most_running == (30 if state else None)


@pytest.mark.parametrize("name", SIZES)
def test_the_largest_pool_leaves_room_for_one_requests_window_or_state(name):
    with pytest.raises(StartupError) as refusal:
        budget_of(name, 4 * GIB, pool_tokens=1 << 30)
    budget = budget_of(name, 4 * GIB, pool_tokens=int(re.search(r"fits is -c (\d+)", str(refusal.value))[1]))
    assert 2 * GIB < cache_bytes(name, budget) < 4 * GIB
    assert budget.states or budget.window_pages > SIZES[name][2] // PAGE_TOKENS + 1


def test_a_model_whose_one_state_does_not_fit_is_refused():
    with pytest.raises(StartupError, match="allow more memory"):
        budget_of("qwen3.6-27b", 140 * MIB)
    assert budget_of("qwen3.6-27b", 250 * MIB).most_running == 1


@pytest.mark.parametrize(
    ("name", "spare_bytes", "cache_mib", "cure"),
    [
        ("qwen3.5-4b", 4 * GIB, 0, "up to 51 MiB of --cache-ram"),
        ("qwen3.5-4b", 4 * GIB, 51, None),
        ("qwen3.6-27b", 250 * MIB, 8192, "A smaller -c"),
        ("gemma4-31b", 20 * GIB, 512, r"up to 80\d MiB of --cache-ram"),
        ("gemma4-31b", 20 * GIB, 1024, None),
        ("llama-3-8b", 4 * GIB, 0, None),
    ],
)
def test_start_up_warns_if_no_snapshot_fits(caplog, name, spare_bytes, cache_mib, cure):
    budget_of(name, spare_bytes, snapshot_bytes=cache_mib * MIB)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert [bool(re.search(f"WHOLE PROMPT.*{cure}", warning)) for warning in warnings] == ([True] if cure else [])


def test_without_snapshots_every_state_serves_a_request(caplog):
    caplog.set_level(logging.INFO)
    budget = budget_of("qwen3.5-4b", 4 * GIB, snapshot_bytes=0)
    assert 30 <= budget.most_running == budget.states
    assert f"{budget.states} for running requests and 0 for snapshots" in caplog.text
    assert "Further requests wait" in caplog.text
