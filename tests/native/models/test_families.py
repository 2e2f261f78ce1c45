"""Each family gives llama.cpp's logits, and would not without any one of its features."""

import re
from contextlib import closing
from dataclasses import fields, is_dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from manyslot.bench.model_shapes import (
    GRANITE,
    SHAPES,
    Gemma4Shape,
    experts,
    in_groups,
    latent,
    streams_and_indexer,
    stretched,
)
from manyslot.bench.predict.machine import described_machine
from manyslot.bench.predict.replay import Replay
from manyslot.bench.predict.trace import Trace
from manyslot.bench.random_model import write_random_model
from manyslot.native import runner as runner_module
from manyslot.native.budget import OVERHEAD_BYTES, pass_bytes
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.topology import Host
from manyslot.native.kernels.attention.sparse import Indexer
from manyslot.native.kernels.moe import Router
from manyslot.native.layers.feed_forward import Experts
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.mixers.delta_net import DeltaNet
from manyslot.native.layers.mixers.sparse import SparseAttention
from manyslot.native.layers.model import Layer
from manyslot.native.layers.rope import LONG_DIVISORS, SHORT_DIVISORS, Rope
from manyslot.native.loader import families, read_model
from manyslot.native.settings import NativeSettings
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.flags.config import Config
from manyslot.server.model import selection
from manyslot.slots.runner import PAGE_TOKENS, Span
from tests.support.models import FAMILY_SHAPES, SLOW_SHAPES, random_tokens
from tests.support.references import kl_divergence, llama_cpp_logits
from tests.support.runners import OnePoolRunner, alone, open_runner
from tests.support.traces import matmuls_for_all_rows, trace_of

# Past the tiny models' windows (75) and original contexts (128), and into a second segment of attention.
TOKENS = random_tokens(400, 1000)
# In nats. llama.cpp rounds GELU to f16, and with quantised weights the two round activations differently.
MOST_DIVERGENCE = {"F16": 3e-6, "Q4_K_M": 5e-3}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @cache
    def path_and_logits(shape, quant="F16"):
        path = write_random_model(tmp_path_factory.mktemp("family") / "model.gguf", shape, quant)
        return path, llama_cpp_logits(path, TOKENS)

    return path_and_logits


def divergence(path, expected, **settings):
    with open_runner(path, **settings) as runner:
        return kl_divergence(expected, alone(runner, TOKENS[: len(expected)]))


def test_every_family_has_a_shape():
    assert {SHAPES[shape].family.replace("-", "_") for shape in FAMILY_SHAPES} == families().keys()


@pytest.mark.parametrize("quant", MOST_DIVERGENCE)
@pytest.mark.parametrize("shape", FAMILY_SHAPES)
def test_logits_agree_with_llama_cpp(reference, shape, quant):
    assert divergence(*reference(shape, quant)) < MOST_DIVERGENCE[quant]


def in_layers(change):
    return lambda model: replace(model, layers=tuple(change(layer, model) for layer in model.layers))


def without(path="", **changes):
    """Changes the model, or else the same part of every layer."""

    def changed(part, name, *rest):
        return replace(part, **({name: changed(getattr(part, name), *rest, "")} if name else changes))

    return in_layers(lambda layer, _: changed(layer, *path.split(".")[1:], "")) if path else lambda m: changed(m, "")


def in_mixers(has_window, change):
    def changed(layer, model):
        applies = bool(layer.mixer.window_tokens) == has_window
        return replace(layer, mixer=change(layer.mixer, model.attention)) if applies else layer

    return in_layers(changed)


def in_delta_nets(**changes):
    def changed(layer, _):
        return replace(layer, mixer=replace(layer.mixer, **changes)) if isinstance(layer.mixer, DeltaNet) else layer

    return in_layers(changed)


def in_every(kind, **changes):
    """Changes each part of that kind, wherever the model has it."""

    def changed(part):
        if isinstance(part, tuple):
            return tuple(map(changed, part))
        if not is_dataclass(part):
            return part
        own = changes if isinstance(part, kind) else {}
        return replace(part, **{field.name: changed(getattr(part, field.name)) for field in fields(part)} | own)

    return changed


def as_dense(layer, _):
    if not isinstance(layer.mixer, SparseAttention):
        return layer
    return replace(
        layer, mixer=Attention(**{field.name: getattr(layer.mixer, field.name) for field in fields(Attention)})
    )


FEATURES = {
    "qwen2 bias": without("layer.mixer", biased=False),
    "qwen2 halves": without("layer.mixer.rope", neox=False),
    "qwen3 halves": without("layer.mixer.rope", neox=False),
    "qwen3 norms": without("layer.mixer", qk_norm=False),
    "qwen3 YaRN": without("layer.mixer.rope", scaling="linear"),
    "qwen3 YaRN's ramp": without("layer.mixer.rope", original_tokens=512),
    "qwen3 YaRN's magnitude": without("layer.mixer.rope", magnitude=1 / (1 + 0.1 * np.log(4))),
    "qwen3moe halves": without("layer.mixer.rope", neox=False),
    "qwen3moe norms": without("layer.mixer", qk_norm=False),
    "qwen3moe last choice": without("layer.feed_forward", chosen=3),
    "mixtral last choice": without("layer.feed_forward", chosen=1),
    "gemma3 halves": without("layer.mixer.rope", neox=False),
    "gemma3 norms": without("layer.mixer", qk_norm=False),
    "gemma3 post norms": in_layers(lambda layer, _: Layer(layer.mixer, layer.feed_forward)),
    "gemma3 GELU": without("layer.feed_forward", gate="silu"),
    "gemma3 embedding scale": without(embedding_scale=1.0),
    "gemma3 window": without("layer.mixer", window_tokens=0),
    "gemma3 window's last token": in_mixers(True, lambda mixer, _: replace(mixer, window_tokens=74)),
    "gemma3 window's RoPE": in_mixers(True, lambda mixer, mixers: replace(mixer, rope=mixers[1].rope)),
    "gemma3 global layer": in_mixers(False, lambda _, mixers: mixers[0]),
    "gemma3 linear scaling": without("layer.mixer.rope", frequency_scale=1.0),
    "phi halves": without("layer.mixer.rope", neox=False),
    "phi long factors": without("layer.mixer.rope", divisors=SHORT_DIVISORS),
    "phi magnitude": without("layer.mixer.rope", magnitude=1.0),
    "qwen35 key heads in turn": in_delta_nets(grouped=True),
    "qwen35moe key heads in turn": in_delta_nets(grouped=True),
    "qwen35moe last choice": without("layer.feed_forward.routed", chosen=3),
    "qwen35moe shared expert": in_layers(lambda layer, _: replace(layer, feed_forward=layer.feed_forward.routed)),
    "qwen3next grouped heads": in_delta_nets(grouped=False),
    "granite embedding scale": without(embedding_scale=1.0),
    "granite attention scale": without("layer.mixer", scale=0.0),
    "granite residual scale": without("layer", residual_scale=1.0),
    "granite logit scale": without(logit_scale=1.0),
    "gemma4 cap": without(logit_cap=0.0),
    "gemma4 layer embeddings": without(embeddings=None),
    "gemma4 layer scales": without(scaled_layers=()),
    "gemma4 V norm": without("layer.mixer", v_norm=False),
    "gemma4 attention scale": without("layer.mixer", scale=0.0),
    "gemma4 proportional RoPE": without("layer.mixer.rope", divisors=None),
    "gemma4 window's last token": in_mixers(True, lambda mixer, _: replace(mixer, window_tokens=74)),
    "gemma4moe usual cap": without(logit_cap=0.0),
    "gemma4moe GELU": without("layer.feed_forward.experts.expert", gate="silu"),
    "gemma4moe window's own V": without("layer.mixer", v_from_k=True),
    "gpt-oss sinks": without("layer.mixer", sinks=False),
    "gpt-oss QKV biases": without("layer.mixer", biased=False),
    "gpt-oss output bias": without("layer.mixer", output_biased=False),
    "gpt-oss expert biases": without("layer.feed_forward", biased=False),
    "gpt-oss gate": without("layer.feed_forward.expert", gate="silu"),
    "gpt-oss YaRN": without("layer.mixer.rope", scaling="linear"),
    "gpt-oss window's last token": in_mixers(True, lambda mixer, _: replace(mixer, window_tokens=74)),
    "mistral3 temperature": in_every(Rope, temperature=0.0),
    "mistral3 YaRN's magnitude": in_every(Rope, yarn_log_multiplier=0.0),
    "muse gate": in_every(Attention, own_gate="none"),
    "muse no RoPE in full layers": in_mixers(False, lambda mixer, mixers: replace(mixer, rope=mixers[0].rope)),
    "muse cap": without(logit_cap=0.0),
    "muse logit scale": without(logit_scale=1.0),
    "lfm2 halves": in_every(Rope, neox=False),
    "lfm2moe sigmoid": in_every(Router, sigmoid=False),
    "lfm2moe choice bias": in_every(Router, biased=False),
    "lfm3 gate": in_every(Attention, own_gate="none"),
    "lfm3 window": in_every(Attention, window_tokens=0),
    "lfm3 unturned pairs": in_every(Rope, divisors=None),
    "nemotron no RoPE": in_every(Rope, dimensions=64),
    "nemotronmoe scale": in_every(Router, scale=1.0),
    "nemotronmoe renormalised": in_every(Router, renormalised=False),
    "granitehybrid no RoPE": in_every(Rope, dimensions=64),
    "granitehybrid residual scale": without("layer", residual_scale=1.0),
    "granitehybrid last choice": in_every(Experts, chosen=3),
    "deepseek2 groups": in_every(Router, groups=1),
    "deepseek2 choice bias": in_every(Router, biased=False),
    "deepseek2 YaRN's magnitude": in_every(Rope, yarn_log_multiplier=0.0),
    "qwen4exp sparse attention": in_layers(as_dense),
    "qwen4exp last block": in_every(Indexer, chosen_blocks=65),
    "qwen4exp sigmoid": in_delta_nets(gating="norm, silu"),
    "qwen4exp n-grams": without("layer", ngrams=None),
}


def marked(shape, *parameters):
    return pytest.param(*parameters, marks=[pytest.mark.slow] * (shape in SLOW_SHAPES))


@pytest.mark.parametrize("feature", [marked(f"tiny-{feature.split()[0]}", feature) for feature in FEATURES])
def test_without_a_feature_they_do_not(reference, feature, monkeypatch):
    monkeypatch.setattr(runner_module, "read_model", lambda *given: FEATURES[feature](read_model(*given)))
    assert divergence(*reference(f"tiny-{feature.split()[0]}")) > 10 * MOST_DIVERGENCE["F16"]


def test_nor_with_the_whole_of_a_head_rotated(tmp_path, monkeypatch):
    path = write_random_model(tmp_path / "model.gguf", replace(SHAPES["tiny-phi"], long_rope=False), "F16")
    expected, whole = llama_cpp_logits(path, TOKENS[:100]), without("layer.mixer.rope", dimensions=96)
    assert divergence(path, expected) < MOST_DIVERGENCE["F16"]
    monkeypatch.setattr(runner_module, "read_model", lambda *given: whole(read_model(*given)))
    assert divergence(path, expected) > 10 * MOST_DIVERGENCE["F16"]


def test_weights_larger_than_memory_are_left_to_llama_cpp(reference, monkeypatch):
    file = GgufFile(reference("tiny-qwen3moe")[0])
    assert selection.choose_backend(file, Config(gpu_layers="0")) is None
    monkeypatch.setattr(selection, "read_host", lambda: Host((), OVERHEAD_BYTES + 1000))
    assert "do not fit" in selection.choose_backend(file, Config(gpu_layers="0")).reason


DEEPSEEK_V2_LITE = in_groups(1, 1, 1) | {"attention.q_lora_rank": 0, "rope.scaling.yarn_log_multiplier": 0.0707}
DEEPSEEK_V2_LITE |= {"expert_gating_func": 0, "expert_weights_norm": False, "expert_shared_count": 2}


@pytest.mark.parametrize(
    ("shape", "changes", "settings"),
    [
        ("tiny-gemma3", {"layers": 62, "head_size": 64, "feed_forward_width": 32}, {}),  # the 27B's scale
        ("tiny-gemma3", {"layers": 7}, {"attention.sliding_window_pattern": 6, "rope.freq_base_swa": 300.0}),
        ("tiny-gemma3", {}, stretched("yarn", 4.0) | {"attention.sliding_window": 3}),
        ("tiny-gemma3", {}, {"attention.sliding_window": 0}),
        ("tiny-qwen35", {"fused": ("attn_qkv",), "value_heads": 6}, {}),
        ("tiny-qwen3next", {"fused": ("ssm_in",)}, {}),  # as its first files are
        ("tiny-phi", {}, {"attention.sliding_window": 20}),  # which llama.cpp ignores
        ("tiny-mixtral", {"qkv_bias": True, "long_rope": True}, {"rope.scaling.type": "longrope"}),
        ("tiny-gemma4", {"storing_layers": 0}, {"rope.freq_base_swa": 300.0, "final_logit_softcapping": 0.0}),
        ("tiny-gpt-oss", {"layers": 3}, {"rope.freq_base_swa": 300.0, "attention.sliding_window_pattern": 3}),
        ("tiny-mistral3", {}, experts(8, 2) | {"rope.scaling.yarn_log_multiplier": 0.4}),
        ("tiny-lfm2", {}, {"attention.sliding_window": 20}),
        ("tiny-lfm3", {"optional": ()}, {}),
        ("tiny-nemotronmoe", {"layers": 6}, {"moe_latent_size": 64, "expert_used_count": [0, 0, 4, 0, 0, 2]}),
        ("tiny-granitehybrid", {}, experts(0, 0) | {"rope.scaling.finetuned": True, "ssm.group_count": 4}),
        ("tiny-granitehybrid", {}, {"expert_shared_feed_forward_length": 0}),
        ("tiny-deepseek2", {"optional": ("attn_q.weight", "ffn_gate_up_exps.weight")}, DEEPSEEK_V2_LITE),
        (
            "tiny-deepseek2",
            {},
            {"attention.temperature_scale": 0.2, "attention.temperature_length": 50} | in_groups(1, 1, 2),
        ),
        ("tiny-deepseek2", {}, {"rope.scaling.yarn_log_multiplier": 0.0}),
        (
            "tiny-qwen4exp",
            {"fused": ("hc_attn_down", "hc_ffn_down"), "block_tokens": 2},
            streams_and_indexer(64, 18, 64, 40),
        ),
        ("tiny-qwen4exp", {"ngram_heads": 0, "block_tokens": 16, "layers": 2}, {"attention.indexer.top_k": 32}),
    ],
)
def test_rarer_settings_agree_too(tmp_path, shape, changes, settings):
    shape = replace(SHAPES[shape], **changes, keys={**SHAPES[shape].keys, **settings})
    path = write_random_model(tmp_path / "model.gguf", shape, "F16")
    tokens = TOKENS[: 40 if shape.layers > 7 else 200]
    assert divergence(path, llama_cpp_logits(path, tokens)) < 10 * MOST_DIVERGENCE["F16"]


def test_an_mtp_block_is_left_unloaded(tmp_path):
    path = write_random_model(tmp_path / "model.gguf", replace(SHAPES["tiny-qwen35"], layers=4), "F16")
    shorter = write_random_model(tmp_path / "shorter.gguf", "tiny-qwen35", "F16")
    (file := GgufFile(path)).metadata["qwen35.nextn_predict_layers"] = 1
    assert read_model(file).layers == read_model(GgufFile(shorter)).layers


@pytest.mark.parametrize("name", ["tiny-deepseek2", "tiny-nemotronmoe", "tiny-qwen4exp"])
def test_so_it_is_in_the_newer_families(tmp_path, name):
    shape = SHAPES[name]
    file = GgufFile(write_random_model(tmp_path / "model.gguf", replace(shape, layers=shape.layers + 1), "F16"))
    shorter = GgufFile(write_random_model(tmp_path / "shorter.gguf", shape, "F16"))
    file.metadata[f"{shape.family}.nextn_predict_layers"] = 1
    assert read_model(file).layers == read_model(shorter).layers


def test_kimi_k2_keeps_the_ramp_that_it_was_trained_with(tmp_path):
    """By YaRN's formula, a pair turns once in 4,096 tokens at 32 ln(4096 / 2 pi) / ln(50,000), which is 19.2."""
    keys = latent(96, 128, 64, 64, 64) | stretched("yarn", 32.0) | {"rope.freq_base": 5e4}
    keys |= {"rope.scaling.original_context_length": 4096, "rope.scaling.yarn_beta_fast": 1.0}
    shape = replace(SHAPES["tiny-deepseek2"], keys=SHAPES["tiny-deepseek2"].keys | keys)
    rope, pairs = (
        read_model(GgufFile(write_random_model(tmp_path / "model.gguf", shape))).attention[0].rope,
        np.arange(32),
    )
    assert np.allclose(rope.frequencies(), 5e4 ** (-pairs / 32) / np.where(pairs < 20, 1, 32), atol=0)


def test_an_output_smaller_than_the_vocabulary_is_left_to_llama_cpp(tmp_path):
    file = GgufFile(write_random_model(tmp_path / "model.gguf", "tiny-qwen3vl"))
    file.tensors["output.weight"] = replace(file.tensors["token_embd.weight"], shape=(500, 256))
    with pytest.raises(StartupError, match=r"The native engine cannot run.*smaller than its vocabulary"):
        read_model(file)


UNREAD_SETTINGS = {
    **{"vision.block_count": 27, "vision.attention.layer_norm_epsilon": 1e-6, "mm.tokens_per_image": 256},
    **{f"rope.scaling.yarn_{name}": 3.0 for name in ("beta_fast", "beta_slow", "ext_factor", "attn_factor")},
    **{"rope.scaling.yarn_log_multiplier": 0.1, "rope.scaling.alpha": 9.0, "attn_logit_softcapping": 2.0},
    **{"expert_gating_func": 2, "expert_weights_scale": 2.5, "attention.max_alibi_bias": 8.0},
    **{"attention.clamp_kqv": 0.5, "attention.layer_norm_epsilon": 0.5, "from_the_future": "yes"},
}


READ_SETTINGS = {
    **dict.fromkeys(("tiny-granite", "tiny-granitehybrid"), GRANITE),
    **dict.fromkeys(("tiny-gemma3", "tiny-gemma4", "tiny-gemma4moe"), ("final_logit_softcapping",)),
    **dict.fromkeys(("tiny-nemotron", "tiny-nemotronmoe"), ("expert_weights_scale",)),
    "tiny-mistral3": [f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "log_multiplier")],
    "tiny-muse": ("final_logit_softcapping", "logit_scale"),
    "tiny-deepseek2": (
        "expert_weights_scale",
        *(f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "log_multiplier")),
    ),
}


@pytest.mark.parametrize("name", FAMILY_SHAPES)
def test_keys_that_llama_cpp_ignores_for_a_family_are_ignored(tmp_path, name):
    settings = UNREAD_SETTINGS | GRANITE | {"final_logit_softcapping": 2.0}
    unread = {key: value for key, value in settings.items() if key not in READ_SETTINGS.get(name, ())}
    shape = replace(SHAPES[name], keys=SHAPES[name].keys | unread)
    path = write_random_model(tmp_path / "model.gguf", shape, "F16")
    assert divergence(path, llama_cpp_logits(path, TOKENS[:140])) < MOST_DIVERGENCE["F16"]


@pytest.mark.parametrize(
    ("flags", "divisors"),
    [
        ({}, LONG_DIVISORS),
        ({"rope": {"original_tokens": 9000}}, LONG_DIVISORS),
        ({"pool_tokens": 129}, LONG_DIVISORS),
        ({"pool_tokens": 128}, SHORT_DIVISORS),
        ({"pool_tokens": 4096, "sequence_tokens": 100}, SHORT_DIVISORS),
    ],
)
def test_long_rope_follows_the_flags(reference, flags, divisors):
    model = read_model(GgufFile(reference("tiny-phi")[0]), NativeSettings(**flags))
    assert {mixer.rope.divisors for mixer in model.attention.values()} == {divisors}


def test_long_rope_does_not_follow_free_memory(reference):
    path, expected = reference("tiny-phi")
    buffers = pass_bytes(read_model(GgufFile(path)), NativeSettings())
    memory = OVERHEAD_BYTES + buffers + path.stat().st_size + (700 << 10)
    with open_runner(path, pool_tokens=0, available_bytes=memory) as runner:
        assert runner.pool_pages * PAGE_TOKENS <= 128
        assert kl_divergence(expected[:60], alone(runner, TOKENS[:60])) < MOST_DIVERGENCE["F16"]


def test_layers_that_share_kv_may_keep_their_own_k_and_v_in_the_file(tmp_path, monkeypatch):
    shapes = SHAPES["tiny-gemma4"].weight_shapes()
    shapes |= {name.replace("blk.0", "blk.2"): shapes[name] for name in shapes if re.match("blk.0.attn_[kv]", name)}
    monkeypatch.setattr(Gemma4Shape, "weight_shapes", lambda _: shapes)
    path = write_random_model(tmp_path / "model.gguf", "tiny-gemma4", "F16")
    assert "blk.2.attn_k_norm.weight" in GgufFile(path).tensors
    assert divergence(path, llama_cpp_logits(path, TOKENS[:40])) < MOST_DIVERGENCE["F16"]


def test_layers_that_share_kv_run_only_for_the_rows_that_are_wanted(reference):
    path = reference("tiny-gemma4")[0]
    with open_runner(path, workers=2, pass_tokens=50) as runner:
        expected = alone(runner, TOKENS)
        trace = trace_of(path, runner)
        plan = [Span(0, 0, TOKENS[:300], range(10), 45), Span(1, 0, TOKENS[:70], range(10, 13))]
        plan.append(Span(2, 0, TOKENS[:97], range(13, 17), 1))
        assert np.array_equal(runner.run(plan).logits, expected[[*range(255, 300), 96]])
    for_all_rows = matmuls_for_all_rows(trace)
    assert (for_all_rows["q+k+v"], for_all_rows["q"], for_all_rows["down"]) == (2, 0, 1)


@pytest.mark.parametrize("shape", FAMILY_SHAPES)
def test_a_plan_prices_every_operation(reference, shape):
    file, machine = GgufFile(reference(shape)[0]), described_machine("genoa-48-nps4", NativeSettings())
    model = read_model(file)
    replay = Replay(Trace(file, model, NativeSettings(), machine.isa, machine.seats), machine, model.vocabulary)
    early, late, prompt = (
        replay.run([Span(0, position, [0] * tokens, range(200), 1)])
        for position, tokens in ((9, 1), (6000, 1), (6000, 99))
    )
    assert 0 < early.seconds < late.seconds < prompt.seconds


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "groups", "nodes"), [(48, 1, 1), (192, 24, 8)])
@pytest.mark.parametrize("shape", ["tiny-deepseek2", "tiny-qwen4exp", "tiny-nemotronmoe", "tiny-lfm3"])
def test_many_workers_cut_a_layer_otherwise_and_give_the_same_bits(reference, shape, workers, groups, nodes):
    path = reference(shape, "Q4_K_M")[0]
    with open_runner(path) as runner:
        expected = alone(runner, TOKENS)
    with open_runner(path, workers, groups, nodes) as runner:
        for start, end in pairwise([0, 1, 300, 301, 304, 400]):
            logits = runner.run([Span(0, start, TOKENS[start:end], range(13), end - start, state=0)]).logits
            assert np.array_equal(logits, expected[start:end])


def test_nan_reaches_no_neighbour_through_the_experts(reference):
    with open_runner(reference("tiny-qwen3moe")[0]) as runner:
        expected = alone(runner, TOKENS[:9])
        runner.write_page(9, b"\xff" * runner.page_bytes)
        logits = runner.run([Span(0, 5, [7], [9], 1), Span(1, 0, TOKENS[:9], [1], 9)]).logits
        assert np.isnan(logits[0]).all() and np.array_equal(logits[1:], expected)


@pytest.mark.parametrize(
    ("shape", "key", "value", "cause"),
    [
        ("tiny-gemma3", "gemma3.final_logit_softcapping", 30.0, "softcapping"),
        ("tiny-gemma3", "gemma3.attention.sliding_window_pattern", np.array([True]), "does not match its layers"),
        ("tiny-granite", "granite.rope.scaling.finetuned", False, "has no RoPE"),
        ("tiny-gemma3", "gemma3.attention.key_length_swa", 128, "key_length_swa"),
        ("tiny-granite", "granite.deepstack_mapping", np.array([-1, 1]), "deepstack_mapping"),
        ("tiny-granite", "granite.expert_count", 8, "expert_count"),
        ("tiny-qwen3moe", "qwen3moe.expert_group_count", 4, "expert_group_count"),
        ("tiny-qwen3moe", "qwen3moe.expert_used_count", 21, "chooses 21 of 20"),
        ("tiny-gemma4", "gemma4.attention.shared_kv_layers", 1, "layers of different kinds"),
        ("tiny-gemma4", "gemma4.attention.shared_kv_layers", 9, "layers of different kinds"),
        ("tiny-gemma4", "gemma4.attention.value_length_swa", 128, "value_length_swa"),
        ("tiny-gemma4", "gemma4.embedding_length_per_layer_input", 48, "widths"),
        ("tiny-qwen35", "qwen35.rope.dimension_sections", np.array([4, 2, 2, 0]), "unturned"),
        ("tiny-qwen35", "qwen35.attention.recurrent_layers", np.array([True] * 3), "no layer of attention"),
        ("tiny-qwen35", "qwen35.attention.recurrent_layers", np.array([True]), "does not match its layers"),
        ("tiny-qwen35", "qwen35.ssm.group_count", 3, "4 value heads over 3 key heads"),
        ("tiny-qwen35", "qwen35.ssm.inner_size", 512, "inner_size"),
        ("tiny-qwen35", "qwen35.nextn_predict_layers", 3, "no layer of attention"),
        ("tiny-deepseek2", "deepseek2.attention.key_length_mla", 0, "in place of their latent"),
        ("tiny-deepseek2", "deepseek2.expert_gating_func", 4, "function 4"),
        ("tiny-deepseek2", "deepseek2.expert_group_count", 3, "2 of 3 groups"),
        ("tiny-deepseek2", "deepseek2.attention.kv_lora_rank", 1024, "latent of 1024"),
        ("tiny-lfm3", "lfm3.shortconv.l_cache", 33, "33 taps"),
        ("tiny-lfm3", "lfm3.attention.head_count_kv", 0, "no layer of attention"),
        ("tiny-nemotronmoe", "nemotron_h_moe.ssm.time_step_rank", 16, "640 recurrent channels in 16 heads"),
        ("tiny-qwen4exp", "qwen4exp.attention.compress_ratios", 3, "blocks of 3"),
        ("tiny-qwen4exp", "qwen4exp.ple.layers", np.array([0, 2]), "several layers"),
        ("tiny-qwen2", "qwen2.nextn_predict_layers", 1, "nextn_predict_layers"),
        ("tiny-qwen2", "qwen2.attention.value_length", 32, "different sizes"),
        ("tiny-qwen2", "prism.hadamard.version", 1, "hadamard"),
    ],
)
def test_a_setting_that_a_family_lacks_is_left_to_llama_cpp(reference, shape, key, value, cause):
    file = GgufFile(reference(shape)[0])
    file.metadata[key] = value
    with pytest.raises(StartupError, match=f"The native engine cannot run.*{cause}"):
        read_model(file)


@pytest.mark.parametrize(
    ("key", "value", "changes_kv"),
    [
        ("gemma3.rope.freq_base", 5e5, True),
        ("gemma3.rope.freq_base_swa", 300.0, True),
        ("gemma3.rope.scaling.factor", 2.0, True),
        ("gemma3.attention.sliding_window", 9, True),
        ("gemma3.attention.sliding_window_pattern", 3, True),
        ("gemma3.attention.layer_norm_rms_epsilon", 0.1, True),
        ("tokenizer.ggml.add_bos_token", True, False),
    ],
)
def test_an_override_changes_the_fingerprint_if_it_changes_kv(reference, key, value, changes_kv):
    def fingerprint_and_page(overrides):
        file = GgufFile(reference("tiny-gemma3")[0])
        file.metadata.update(overrides)
        with closing(OnePoolRunner(file, NativeSettings(64, threads=1))) as runner:
            alone(runner, TOKENS[:PAGE_TOKENS])
            return runner.fingerprint, runner.read_page(0)

    before, after = fingerprint_and_page({}), fingerprint_and_page({key: value})
    assert (before[0] != after[0], before[1] != after[1]) == (changes_kv, changes_kv)


def test_the_file_is_not_needed_after_loading(reference, tmp_path):
    path = write_random_model(tmp_path / "model.gguf", "tiny-phi", "F16")
    with open_runner(path) as runner:
        vocabulary = Vocabulary(path)
        path.unlink()
        assert kl_divergence(reference("tiny-phi")[1], alone(runner, TOKENS)) < MOST_DIVERGENCE["F16"]
        assert runner.fingerprint
    assert vocabulary.encode("\n" * 40_000, add_special=True, parse_special=True) == [ord("\n")] * 40_000


def test_q8_0_holds_heads_of_80_values(reference):
    path, expected = reference("tiny-qwen3")
    with open_runner(path, key_type="q8_0", value_type="q8_0") as runner:
        assert kl_divergence(expected, alone(runner, TOKENS)) < 2e-3
