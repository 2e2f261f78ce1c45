"""Each family gives llama.cpp's logits, and would not without any one of its features."""

import re
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from manyslot.bench.model_shapes import GRANITE, SHAPES, Gemma4Shape, stretched
from manyslot.bench.predict.trace import Trace
from manyslot.bench.random_model import write_random_model
from manyslot.native import runner as runner_module
from manyslot.native.budget import OVERHEAD_BYTES, pass_bytes
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.topology import Host
from manyslot.native.layers.delta_net import DeltaNet
from manyslot.native.layers.model import Layer
from manyslot.native.layers.rope import LONG_DIVISORS, SHORT_DIVISORS
from manyslot.native.loader import families, read_model
from manyslot.native.settings import NativeSettings
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.flags.config import Config
from manyslot.server.model import selection
from manyslot.slots.runner import PAGE_TOKENS, Span
from tests.support.models import FAMILY_SHAPES, random_tokens
from tests.support.references import kl_divergence, llama_cpp_logits
from tests.support.runners import OnePoolRunner, alone, open_runner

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
    assert {SHAPES[shape].family.replace("-", "_") for shape in FAMILY_SHAPES} == families()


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
}


@pytest.mark.parametrize("feature", FEATURES)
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


UNREAD_SETTINGS = {
    **{"vision.block_count": 27, "vision.attention.layer_norm_epsilon": 1e-6, "mm.tokens_per_image": 256},
    **{f"rope.scaling.yarn_{name}": 3.0 for name in ("beta_fast", "beta_slow", "ext_factor", "attn_factor")},
    **{"rope.scaling.yarn_log_multiplier": 0.1, "rope.scaling.alpha": 9.0, "attn_logit_softcapping": 2.0},
    **{"expert_gating_func": 2, "expert_weights_scale": 2.5, "attention.max_alibi_bias": 8.0},
    **{"attention.clamp_kqv": 0.5, "attention.layer_norm_epsilon": 0.5, "from_the_future": "yes"},
}


@pytest.mark.parametrize("name", FAMILY_SHAPES)
def test_keys_that_llama_cpp_ignores_for_a_family_are_ignored(tmp_path, name):
    unread = UNREAD_SETTINGS | (GRANITE if name != "tiny-granite" else {})
    unread |= {"final_logit_softcapping": 2.0} if "gemma" not in name else {}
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
        trace = Trace(GgufFile(path), runner.model, NativeSettings(), runner.library.isa, 1)
        plan = [Span(0, 0, TOKENS[:300], range(10), 45), Span(1, 0, TOKENS[:70], range(10, 13))]
        plan.append(Span(2, 0, TOKENS[:97], range(13, 17), 1))
        assert np.array_equal(runner.run(plan).logits, expected[[*range(255, 300), 96]])
    for_all_rows = Counter(matmul.name for matmul in trace.matmuls.elements() if not matmul.outputs_only)
    assert (for_all_rows["q+k+v"], for_all_rows["q"], for_all_rows["down"]) == (2, 0, 1)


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
