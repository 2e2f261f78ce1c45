"""Figures from invented times, against sums done by hand."""

from dataclasses import replace

import pytest

from manyslot.bench.limits import ModelCosts, Rates, read_layer_windows
from manyslot.bench.load.measures import LeastWork, Spread, measure
from manyslot.bench.load.replies import Reply
from manyslot.bench.load.workload import Workload
from manyslot.bench.model_shapes import SHAPES, latent
from manyslot.bench.modes.sweep import kv_scale
from manyslot.bench.random_model import write_random_model
from tests.gpu_offload.models import write_family

TWO_USERS = [Reply(0, [1, 2, 3], prompt_tokens=10), Reply(1, [4, 4.5, 5], prompt_tokens=10)]


def test_a_run_of_two_users():
    measures = measure(Workload(10, 3), TWO_USERS)
    assert (measures.seconds, measures.tokens_per_second, measures.user_tokens_per_second) == (5, 6 / 5, 1.5)
    assert measures.first_token_seconds == Spread(2, pytest.approx(2.98))
    assert measures.inter_token_seconds == Spread(0.75, 1)
    assert measures.served_users == 1
    assert measures.work == LeastWork(tokens=24, sampled_tokens=6, steps=3, kv_reads=2 * (11 + 12))


def test_a_slow_stream_is_not_served():
    assert measure(Workload(10, 3, served_tokens_per_second=1.1), TWO_USERS).served_users == 0


def test_a_failed_request_costs_time_and_earns_no_tokens():
    measures = measure(Workload(10, 3), [TWO_USERS[0], replace(TWO_USERS[1], failure="cut")])
    assert (measures.tokens_per_second, measures.failures) == (3 / 5, {"cut": 1})


def test_one_token_out_measures_prompts():
    assert measure(Workload(512, 1), [Reply(1, [3], prompt_tokens=512)]).tokens_per_second == 256


def test_a_shared_prefix_is_needed_once():
    work = measure(Workload(4, 3, shared_tokens=6), TWO_USERS).work
    assert (work.tokens, work.kv_reads) == (6 + 2 * 4 + 4, 2 * 6 + 2 * (5 + 6))


@pytest.mark.parametrize(
    ("window_tokens", "own_reads", "shared_reads"),
    [(3, 3 + 3, 0), (5, 5 + 5, 0), (8, 5 + 6, 3 + 2), (11, 5 + 6, 6 + 5), (12, 5 + 6, 6 + 6)],
)
def test_a_layer_reads_only_its_window(window_tokens, own_reads, shared_reads):
    work = measure(Workload(4, 3, shared_tokens=6), TWO_USERS, [window_tokens]).work
    assert work.kv_reads == 2 * own_reads + shared_reads


def test_a_models_windows_count_for_the_layers_that_have_them(tmp_path):
    windows = read_layer_windows(write_random_model(tmp_path / "gemma.gguf", "tiny-gemma3"))
    assert windows == (75, 0, 75)
    assert measure(Workload(1000, 3), TWO_USERS[:1], windows).work.kv_reads == (2 * (75 + 75) + 1001 + 1002) / 3
    assert read_layer_windows(write_family(tmp_path / "mamba.gguf", "mamba")) == ()


def test_deep_users_are_timed_only_while_all_generate():
    early, late = Reply(0, [1, 1.1, 10, 11, 12]), Reply(0, [10.25, 11.25, 12.25, 12.3, 12.4])
    measures = measure(Workload(2000, 5, deep=True), [early, late])
    assert (measures.seconds, measures.tokens_per_second, measures.work.tokens) == (1.75, 2, 3.5)
    assert measure(Workload(10, 3, deep=True), TWO_USERS).failures == {"the users never all generated at once": 2}


@pytest.mark.parametrize(
    ("shape", "layer_weights", "head_weights", "kv_bytes"),
    [
        ("tiny", 2 * 256 * (2 * 256 + 2 * 128 + 3 * 512), 1024 * 256, 2 * 2 * 128 * 2),
        ("tiny-smollm2", 3 * 192 * (2 * 192 + 2 * 64 + 3 * 512), 1024 * 192, 3 * 2 * 64 * 2),  # a tied head
    ],
)
def test_a_models_cost_comes_from_its_tensors(tmp_path, shape, layer_weights, head_weights, kv_bytes):
    model = ModelCosts.read(write_random_model(tmp_path / "model.gguf", shape, "Q8_0"))
    weight_bytes = (layer_weights + head_weights) * 34 // 32
    assert model.rates(LeastWork(tokens=10, sampled_tokens=3, steps=2, kv_reads=50), 2) == Rates(
        10 * layer_weights + 3 * head_weights, weight_bytes + 25 * kv_bytes
    )


@pytest.mark.parametrize("shape", ["tiny-qwen35", "tiny-qwen3next"])
def test_a_recurrent_layer_costs_its_state_and_no_kv(tmp_path, shape):
    model = ModelCosts.read(write_random_model(tmp_path / "model.gguf", replace(SHAPES[shape], layers=3)))
    assert model.kv_bytes_per_token == 2 * 128 * 2
    past_inputs = 3 * (2 + 2 + 4) * 64  # of the heads of q, k and v
    assert model.rates(LeastWork(sampled_tokens=3), 1).bytes_per_second == 3 * 2 * (4 * 64 * 64 + past_inputs) * 4


def costs_of(tmp_path, name, keys=(), **changes):
    shape = replace(SHAPES[name], **changes, keys=SHAPES[name].keys | dict(keys))
    return ModelCosts.read(write_random_model(tmp_path / "model.gguf", shape, "Q8_0"))


@pytest.mark.parametrize(
    ("shape", "kv_values", "state_values"),
    [
        ("tiny-lfm2", 2 * 128, 2 * 256 * 2),  # two filters of 3 taps
        ("tiny-granitehybrid", 2 * 128, 512 * 32 + 3 * (512 + 2 * 32)),  # x, B and C pass a filter of 4 taps
    ],
)
def test_a_filters_past_inputs_are_state(tmp_path, shape, kv_values, state_values):
    model = costs_of(tmp_path, shape)
    assert (model.kv_bytes_per_token, model.state_bytes) == (2 * kv_values, 4 * state_values)


def test_latent_attention_caches_its_latent_and_multiplies_every_head(tmp_path):
    model = costs_of(tmp_path, "tiny-deepseek2", latent(96, 128, 64, 32, 64), layers=1)
    assert model.kv_bytes_per_token == 2 * (128 + 32)
    queries, heads = 96 * 256 + 8 * (64 + 32) * 96, 8 * 128 * (64 + 64)
    assert model.layer_weights == queries + (128 + 32) * 256 + heads + 256 * 8 * 64 + 3 * 256 * 512


def test_each_layer_costs_the_experts_that_it_chooses(tmp_path):
    fewer, more = (
        costs_of(tmp_path, "tiny-nemotronmoe", {"expert_used_count": chosen}, layers=6)
        for chosen in ([0, 0, 4, 0, 0, 1], 4)
    )
    assert more.layer_weights - fewer.layer_weights == 3 * 2 * 256 * 256


def test_layers_that_share_kv_cost_only_sampled_tokens(tmp_path):
    shape = SHAPES["tiny-gemma4"]
    whole, storing = (
        ModelCosts.read(write_random_model(tmp_path / f"{layers}.gguf", replace(shape, layers=layers), "Q8_0"))
        for layers in (shape.layers, shape.storing_layers)
    )
    prompt, decoded = LeastWork(tokens=10), LeastWork(tokens=1, sampled_tokens=1)
    assert whole.rates(prompt, 1) == storing.rates(prompt, 1)
    assert whole.rates(decoded, 1).int8_ops_per_second == 2 * whole.weight_bytes * 32 // 34


def test_a_smaller_kv_type_reads_fewer_bytes():
    assert kv_scale(["-t", "2"]) == 1
    assert kv_scale(["-ctk", "q8_0", "--cache-type-v", "q8_0"]) == 34 / 64
