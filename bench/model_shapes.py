"""The shapes that random models come in: real ones to measure speed on, and tiny ones for tests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Final

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from manyslot.native.convert.llama_shape import Llama3Rope, LlamaShape
from manyslot.native.files.gguf_writer import PlannedTensor
from manyslot.native.layers.rope import DIVISORS, LONG_DIVISORS, SHORT_DIVISORS

VALUE_TYPES: Final = {
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    bool: GGUFValueType.BOOL,
    list: GGUFValueType.ARRAY,
}


@dataclass(frozen=True)
class FamilyShape(LlamaShape):
    """With experts, `feed_forward_width` is one expert's."""

    keys: Mapping[str, Any] = field(default_factory=dict)  # further ones, without the family's prefix
    qkv_bias: bool = False
    long_rope: bool = False
    optional: tuple[str, ...] = ()  # the tensors that a layer could do without, and has

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        optional = (f"blk.{number}.{name}" for number in range(self.layers) for name in self.optional)
        return self.described_shapes(*optional, *(["blk.0.attn_q.bias"] if self.qkv_bias else []))

    def derived_tensors(self) -> list[PlannedTensor]:
        pairs = self.keys.get("rope.dimension_count", self.head_size) // 2
        return [
            PlannedTensor(name, (pairs,), GGMLQuantizationType.F32, [np.linspace(1, slowest, pairs, dtype=np.float32)])
            for name, slowest in ((SHORT_DIVISORS, 2), (LONG_DIVISORS, 32))
            if self.long_rope
        ]

    def header(self, name: str) -> GGUFWriter:
        header = super().header(name)
        self.replace_keys(header, self.keys)
        return header

    def replace_keys(self, header: GGUFWriter, keys: Mapping[str, Any]) -> None:
        for key, value in keys.items():
            header.kv_data[0].pop(f"{self.family}.{key}", None)
            header.add_key_value(f"{self.family}.{key}", value, VALUE_TYPES[type(value)])


@dataclass(frozen=True)
class HybridShape(FamilyShape):
    """`pattern` repeats, with a letter for each layer: A for attention, W for a window, and R for a recurrent mixer.

    With F, for a feed-forward, each layer is one block.
    """

    pattern: str = "RA"

    @property
    def kinds(self) -> str:
        return (self.pattern * self.layers)[: self.layers]

    def derived_tensors(self) -> list[PlannedTensor]:
        """In LFM3's full layers, half of the pairs turn."""
        divisors = np.repeat(np.array([1, 1e30], np.float32), self.head_size // 4)
        return [PlannedTensor(DIVISORS, divisors.shape, GGMLQuantizationType.F32, [divisors])] * ("W" in self.pattern)

    def header(self, name: str) -> GGUFWriter:
        header, kinds = super().header(name), self.kinds
        arrays = {"attention.head_count_kv": [self.kv_heads * (kind in "AW") for kind in kinds]}
        if "F" in self.pattern:
            arrays["feed_forward_length"] = [self.feed_forward_width * (kind == "F") for kind in kinds]
        if "W" in self.pattern:
            arrays["attention.sliding_window_pattern"] = [kind == "W" for kind in kinds]
        self.replace_keys(header, arrays)
        return header


@dataclass(frozen=True)
class Gemma4Shape(FamilyShape):
    """`kv_heads` and `head_size` are the full layers'. With experts, `feed_forward_width` is the dense branch's."""

    family: str = "gemma4"
    window_tokens: int = 1024
    window_kv_heads: int = 1
    period: int = 6  # the last of so many layers is full, and so is the model's last
    storing_layers: int = 0  # if the rest share their KV
    sharing_widening: int = 1  # of their feed-forwards
    layer_embedding_size: int = 0
    v_from_k: bool = False  # in the full layers

    @property
    def has_window(self) -> list[bool]:
        return [number % self.period > 0 and number < self.layers for number in range(1, self.layers + 1)]

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        names, scales = ["layer_output_scale.weight"], {}
        if count := self.keys.get("expert_count"):
            scales = {f"blk.{number}.ffn_down_exps.scale": (count,) for number in range(self.layers)}
            names += ["ffn_gate_inp.weight", "ffn_gate_up_exps.weight"]
        with_v = [number for number, has_window in enumerate(self.has_window) if has_window or not self.v_from_k]
        return scales | self.described_shapes(
            *(f"blk.{number}.{name}" for number in range(self.layers) for name in names),
            *(f"blk.{number}.attn_v.weight" for number in with_v),
        )

    def derived_tensors(self) -> list[PlannedTensor]:
        """A quarter of a full layer's pairs turn."""
        divisors = np.repeat(np.array([1, 1e30, 1e30, 1e30], np.float32), self.head_size // 8)
        return [PlannedTensor(DIVISORS, divisors.shape, GGMLQuantizationType.F32, [divisors])]

    def header(self, name: str) -> GGUFWriter:
        header, hidden, window_size = super().header(name), self.feed_forward_width, self.head_size // 2
        sharing = max(self.layers - self.storing_layers, 0) if self.storing_layers else 0
        for key in ("feed_forward_length", "attention.head_count_kv"):
            del header.kv_data[0][f"{self.family}.{key}"]
        header.add_feed_forward_length([hidden] * (self.layers - sharing) + [hidden * self.sharing_widening] * sharing)
        header.add_head_count_kv([self.window_kv_heads if window else self.kv_heads for window in self.has_window])
        header.add_sliding_window(self.window_tokens)
        header.add_sliding_window_pattern(self.has_window)
        header.add_key_length_swa(window_size)
        header.add_value_length_swa(window_size)
        header.add_rope_dimension_count_swa(window_size)
        header.add_shared_kv_layers(sharing)
        header.add_embedding_length_per_layer_input(self.layer_embedding_size)
        return header


@dataclass(frozen=True)
class DeltaNetShape(FamilyShape):
    """RoPE turns a quarter of a head, and one layer in every `period` has attention."""

    family: str = "qwen35"
    norm_epsilon: float = 1e-6
    period: int = 4
    key_heads: int = 16
    value_heads: int = 32
    state_size: int = 128
    fused: tuple[str, ...] = ("attn_qkv_gate", "ssm_beta_alpha")  # the tensors that stand for several

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.described_shapes(*(f"blk.{n}.{name}.weight" for n in range(self.layers) for name in self.fused))

    def header(self, name: str) -> GGUFWriter:
        header, pairs = super().header(name), self.head_size // 8
        del header.kv_data[0][f"{self.family}.rope.dimension_count"]
        header.add_rope_dimension_count(2 * pairs)
        if self.family != "qwen3next":
            header.add_rope_dimension_sections([*(len(range(turn, pairs, 3)) for turn in range(3)), 0])
        header.add_full_attention_interval(self.period)
        header.add_ssm_conv_kernel(4)
        header.add_ssm_state_size(self.state_size)
        header.add_ssm_group_count(self.key_heads)
        header.add_ssm_time_step_rank(self.value_heads)
        header.add_ssm_inner_size(self.value_heads * self.state_size)
        return header


@dataclass(frozen=True)
class Qwen4Shape(DeltaNetShape):
    """Each of the n-grams' heads has about `ngram_rows`. The released model's have 20 million, or 29 GB in all."""

    family: str = "qwen4exp"
    block_tokens: int = 4
    ngram_layer: int = 1
    ngram_heads: int = 16
    ngram_rows: int = 100_000

    def header(self, name: str) -> GGUFWriter:
        header, sizes = super().header(name), [self.ngram_rows + 2 * head + 1 for head in range(self.ngram_heads)]
        ratios = [self.block_tokens * (number % self.period == 0) for number in range(1, self.layers + 1)]
        self.replace_keys(header, {"attention.compress_ratios": ratios})
        if self.ngram_heads:
            ngrams = {"layers": [self.ngram_layer], "ngram_size": 3, "heads_per_ngram": self.ngram_heads // 2}
            ngrams |= {"conv_kernel": 4, "eos_token_id": 258}
            self.replace_keys(header, {f"ple.{key}": value for key, value in ngrams.items()})
            header.add_embedding_length_per_layer_input(self.width // self.ngram_heads)
            for key, values in {
                "layer_multipliers": [3**28, 5**19, 7**16],
                "head_offsets": [0, *accumulate(sizes[:-1])],
                "head_vocab_sizes": sizes,
            }.items():
                header.add_key_value(f"{self.family}.ple.{key}", values, GGUFValueType.ARRAY, GGUFValueType.UINT64)
        return header


def streams_and_indexer(rank: int, heads: int, head_size: int, chosen_tokens: int) -> dict[str, int]:
    indexer = {"head_count": heads, "key_length": head_size, "top_k": chosen_tokens}
    streams = {"hyper_connection.count": 4, "hyper_connection.low_rank": rank}
    return streams | {f"attention.indexer.{key}": value for key, value in indexer.items()}


def mamba(channels: int, heads: int, groups: int, state_size: int) -> dict[str, Any]:
    sizes = {"inner_size": channels, "time_step_rank": heads, "group_count": groups, "state_size": state_size}
    return {f"ssm.{key}": value for key, value in (sizes | {"conv_kernel": 4}).items()}


def latent(query_rank: int, size: int, plain_size: int, turned_size: int, value_size: int) -> dict[str, Any]:
    sizes = {"q_lora_rank": query_rank, "kv_lora_rank": size, "key_length": size + turned_size, "value_length": size}
    sizes |= {"key_length_mla": plain_size + turned_size, "value_length_mla": value_size}
    return {f"attention.{key}": value for key, value in sizes.items()} | {"rope.dimension_count": turned_size}


def by_sigmoid(count: int, chosen: int, width: int, scale: float = 0.0) -> dict[str, Any]:
    """With a `scale`, there is also a shared expert."""
    keys = experts(count, chosen) | {"expert_feed_forward_length": width, "expert_gating_func": 2}
    return keys | (
        {"expert_weights_norm": True, "expert_weights_scale": scale, "expert_shared_count": 1} if scale else {}
    )


def with_shared(count: int, chosen: int, width: int) -> dict[str, int]:
    return experts(count, chosen, width) | {"expert_shared_feed_forward_length": width}


def experts(count: int, chosen: int, width: int = 0) -> dict[str, int]:
    sizes = {"expert_count": count, "expert_used_count": chosen}
    return sizes | {"expert_feed_forward_length": width, "feed_forward_length": width * chosen} if width else sizes


def stretched(scaling: str, factor: float) -> dict[str, Any]:
    return {"rope.scaling.type": scaling, "rope.scaling.factor": factor}


# Tiny models have short windows and original contexts, so that these change the answer within a few hundred tokens.
SHORT_CONTEXT: Final = {"rope.scaling.original_context_length": 128}
TINY_GEMMA: Final = stretched("linear", 8.0) | {"attention.sliding_window": 75, "attention.sliding_window_pattern": 2}
TINY_PHI: Final = SHORT_CONTEXT | {"rope.dimension_count": 72, "rope.scaling.attn_factor": 1.2}
GRANITE: Final = {"embedding_scale": 3.0, "attention.scale": 0.07, "residual_scale": 0.4, "logit_scale": 2.0}
SHORT_LLAMA3_ROPE: Final = Llama3Rope(original_context_tokens=256)

GEMMA4_SIZES: Final = (512, 262144, 262144, 1e6, True)
GEMMA4: Final = {"final_logit_softcapping": 30.0}
SMALL_GEMMA4: Final[dict[str, Any]] = {"keys": GEMMA4, "window_tokens": 512, "layer_embedding_size": 256}
TINY_GEMMA4: Final[dict[str, Any]] = {"window_tokens": 75, "period": 2}
GPT_OSS: Final = stretched("yarn", 32.0) | {
    "rope.scaling.original_context_length": 4096,
    "attention.sliding_window": 128,
}

QWEN35_SIZES: Final = (256, 248320, 262144, 1e7)
QWEN35_MOE: Final[dict[str, Any]] = {"family": "qwen35moe", "fused": ()}  # llama.cpp loads no fused delta net of theirs
TINY_DELTA_NET: Final[dict[str, Any]] = {"period": 2, "key_heads": 2, "value_heads": 4, "state_size": 64}
TINY_SHARED: Final[dict[str, Any]] = TINY_DELTA_NET | {"keys": with_shared(20, 4, 256)}

QWEN3VL: Final = {"rope.dimension_sections": [24, 20, 20, 0], "n_deepstack_layers": 1}
MINISTRAL: Final = stretched("yarn", 16.0) | {
    "rope.scaling.original_context_length": 16384,
    "rope.scaling.yarn_log_multiplier": 1.0,
    "attention.temperature_scale": 0.1,
}
MUSE: Final = {"attention.sliding_window": 2048, "final_logit_softcapping": 20.0, "logit_scale": 0.196}
TINY_MUSE: Final = {"attention.sliding_window": 75, "final_logit_softcapping": 8.0, "logit_scale": 0.8}
LFM2: Final = {"shortconv.l_cache": 3}
LFM3: Final = {"shortconv.l_cache": 7, "attention.sliding_window": 256, "rope.freq_base_swa": 1e4}
SANDWICHED: Final[dict[str, Any]] = {"family": "lfm3", "optional": ("post_attention_norm.weight",)}
CHOICE_BIAS: Final[dict[str, Any]] = {"optional": ("exp_probs_b.bias",)}
NEMOTRON: Final = {"attention.layer_norm_epsilon": 1e-5}
TINY_NEMOTRON: Final = NEMOTRON | mamba(640, 8, 2, 64)  # heads of 80, as in Nemotron Nano 2
GRANITE_H: Final = {"embedding_scale": 12.0, "attention.scale": 1 / 128, "residual_scale": 0.22, "logit_scale": 6.0}
NO_ROPE: Final = {"rope.scaling.finetuned": False}
DEEPSEEK_YARN: Final = stretched("yarn", 40.0) | {"rope.scaling.yarn_log_multiplier": 0.1}
TINY_DEEPSEEK: Final = latent(64, 256, 32, 32, 64) | by_sigmoid(20, 4, 256, 2.5) | DEEPSEEK_YARN | SHORT_CONTEXT


def in_groups(groups: int, chosen: int, dense_layers: int) -> dict[str, int]:
    return {"expert_group_count": groups, "expert_group_used_count": chosen, "leading_dense_block_count": dense_layers}


SHAPES: Final[Mapping[str, LlamaShape]] = {
    # layers, width, feed-forward width, heads, KV heads, head size, vocabulary, context, RoPE base, tied output
    "tiny": LlamaShape(2, 256, 512, 4, 2, 64, 1024, 8192),
    "tiny-llama-2": LlamaShape(2, 256, 768, 2, 2, 128, 1000, 4096),
    "tiny-llama-3.1": LlamaShape(3, 512, 1792, 4, 1, 128, 2048, 131072, 5e5, False, SHORT_LLAMA3_ROPE),
    "tiny-llama-3.2": LlamaShape(3, 512, 1024, 8, 2, 64, 2048, 131072, 5e5, True, SHORT_LLAMA3_ROPE),
    "tiny-smollm2": LlamaShape(3, 192, 512, 3, 1, 64, 1024, 8192, 1e5, True),
    "smollm2-135m": LlamaShape(30, 576, 1536, 9, 3, 64, 49152, 8192, 1e5, True),
    "smollm2-360m": LlamaShape(32, 960, 2560, 15, 5, 64, 49152, 8192, 1e5, True),
    "smollm2-1.7b": LlamaShape(24, 2048, 8192, 32, 32, 64, 49152, 8192, 1.3e5, True),
    "llama-2-7b": LlamaShape(32, 4096, 11008, 32, 32, 128, 32000, 4096),
    "mistral-7b": LlamaShape(32, 4096, 14336, 32, 8, 128, 32768, 32768, 1e6),
    "llama-3-8b": LlamaShape(32, 4096, 14336, 32, 8, 128, 128256, 8192, 5e5),
    "llama-3.1-8b": LlamaShape(32, 4096, 14336, 32, 8, 128, 128256, 131072, 5e5, False, Llama3Rope()),
    "llama-3.2-1b": LlamaShape(16, 2048, 8192, 32, 8, 64, 128256, 131072, 5e5, True, Llama3Rope(32)),
    "llama-3.2-3b": LlamaShape(28, 3072, 8192, 24, 8, 128, 128256, 131072, 5e5, True, Llama3Rope(32)),
    "tiny-mixtral": FamilyShape(2, 256, 256, 4, 2, 64, 1024, 8192, keys=experts(8, 2)),
    "tiny-qwen2": FamilyShape(2, 256, 512, 4, 2, 64, 1024, 8192, 1e6, family="qwen2", qkv_bias=True),
    "tiny-qwen3": FamilyShape(
        2, 256, 512, 16, 2, 80, 1024, 512, 1e6, True, family="qwen3", keys=stretched("yarn", 4.0) | SHORT_CONTEXT
    ),
    "tiny-qwen3moe": FamilyShape(2, 256, 256, 4, 2, 64, 1024, 8192, family="qwen3moe", keys=experts(20, 4, 256)),
    "tiny-gemma3": FamilyShape(3, 256, 512, 2, 1, 256, 1024, 8192, 1e6, True, family="gemma3", keys=TINY_GEMMA),
    # llama.cpp expects certain tokens of a model with "phi3" in its name.
    "tiny-phi": FamilyShape(2, 768, 256, 8, 2, 96, 1024, 8192, family="phi3", keys=TINY_PHI, long_rope=True),
    "tiny-granite": FamilyShape(2, 256, 512, 4, 2, 64, 1024, 8192, 1e4, True, family="granite", keys=GRANITE),
    "tiny-gemma4": Gemma4Shape(
        *(4, 256, 256, 2, 1, 512, 1024, 8192, 1e6, True),
        keys={"final_logit_softcapping": 8.0},
        storing_layers=2,
        sharing_widening=2,
        layer_embedding_size=64,
        **TINY_GEMMA4,
    ),
    "tiny-gemma4moe": Gemma4Shape(
        *(2, 256, 512, 4, 1, 128, 1024, 8192, 1e6, True),
        keys=experts(12, 8) | {"expert_feed_forward_length": 256},
        window_kv_heads=2,
        v_from_k=True,
        **TINY_GEMMA4,
    ),
    "tiny-gpt-oss": FamilyShape(
        *(2, 256, 256, 4, 2, 64, 1024, 4096, 1.5e5),
        family="gpt-oss",
        keys=GPT_OSS | SHORT_CONTEXT | experts(20, 4, 256) | {"attention.sliding_window": 75},
    ),
    "tiny-qwen35": DeltaNetShape(3, 256, 512, 4, 2, 64, 1024, 8192, 1e4, True, **TINY_DELTA_NET),
    "tiny-qwen35moe": DeltaNetShape(
        2, 256, 256, 4, 2, 64, 1024, 8192, family="qwen35moe", fused=("ffn_gate_up_exps",), **TINY_SHARED
    ),
    "tiny-qwen3next": DeltaNetShape(2, 256, 256, 4, 2, 64, 1024, 8192, family="qwen3next", fused=(), **TINY_SHARED),
    "tiny-qwen3vl": FamilyShape(2, 256, 256, 2, 1, 128, 1024, 8192, 5e6, True, family="qwen3vl", keys=QWEN3VL),
    "tiny-qwen3vlmoe": FamilyShape(
        1, 256, 256, 2, 1, 128, 1024, 8192, 5e6, family="qwen3vlmoe", keys=QWEN3VL | experts(20, 4, 256)
    ),
    "tiny-mistral3": FamilyShape(
        2, 256, 512, 4, 2, 64, 1024, 2048, 1e6, family="mistral3", keys=MINISTRAL | SHORT_CONTEXT
    ),
    "tiny-muse": FamilyShape(
        *(2, 256, 512, 4, 2, 64, 1024, 8192),
        family="muse-glimmer",
        keys=TINY_MUSE | {"attention.sliding_window_pattern": 2},
    ),
    "tiny-lfm2": HybridShape(3, 256, 512, 4, 2, 64, 1024, 8192, 1e6, True, family="lfm2", keys=LFM2),
    "tiny-lfm2moe": HybridShape(
        *(2, 256, 512, 4, 2, 64, 1024, 8192, 1e6, True),
        family="lfm2moe",
        keys=LFM2 | by_sigmoid(20, 4, 256) | {"leading_dense_block_count": 1},
        **CHOICE_BIAS,
    ),
    "tiny-lfm3": HybridShape(
        *(3, 256, 512, 4, 2, 64, 1024, 8192, 1e6, True),
        keys=LFM3 | {"attention.sliding_window": 75},
        pattern="WRA",
        **SANDWICHED,
    ),
    "tiny-nemotron": HybridShape(
        5, 256, 512, 4, 2, 64, 1024, 8192, family="nemotron_h", keys=TINY_NEMOTRON, pattern="RFA"
    ),
    "tiny-nemotronmoe": HybridShape(
        *(3, 256, 256, 4, 2, 64, 1024, 8192),
        family="nemotron_h_moe",
        keys=TINY_NEMOTRON | by_sigmoid(20, 4, 256, 2.5) | {"expert_shared_feed_forward_length": 512},
        pattern="RAF",
        **CHOICE_BIAS,
    ),
    "tiny-granitehybrid": HybridShape(
        *(2, 256, 256, 4, 2, 64, 1024, 8192, 1e4, True),
        family="granitehybrid",
        keys=GRANITE | NO_ROPE | mamba(512, 8, 1, 32) | experts(20, 4) | {"expert_shared_feed_forward_length": 512},
    ),
    "tiny-deepseek2": FamilyShape(
        *(2, 256, 512, 8, 1, 64, 1024, 4096), family="deepseek2", keys=TINY_DEEPSEEK | in_groups(5, 2, 1), **CHOICE_BIAS
    ),
    # With few heads in the indexer, many blocks would score 0, and llama.cpp chooses among equals in no stated order.
    "tiny-qwen4exp": Qwen4Shape(
        *(3, 256, 256, 4, 2, 64, 1024, 8192),
        **TINY_DELTA_NET,
        keys=with_shared(20, 4, 256) | streams_and_indexer(32, 16, 32, 264),
        ngram_layer=0,
        ngram_heads=4,
        ngram_rows=500,
    ),
    "qwen3.5-0.8b": DeltaNetShape(24, 1024, 3584, 8, 2, *QWEN35_SIZES, True, value_heads=16),
    "qwen3.5-2b": DeltaNetShape(24, 2048, 6144, 8, 2, *QWEN35_SIZES, True, value_heads=16),
    "qwen3.5-4b": DeltaNetShape(32, 2560, 9216, 16, 4, *QWEN35_SIZES, True),
    "qwen3.5-9b": DeltaNetShape(32, 4096, 12288, 16, 4, *QWEN35_SIZES),
    "qwen3.6-27b": DeltaNetShape(64, 5120, 17408, 24, 4, *QWEN35_SIZES, value_heads=48),
    "qwen3.6-35b-a3b": DeltaNetShape(40, 2048, 512, 16, 2, *QWEN35_SIZES, **QWEN35_MOE, keys=with_shared(256, 8, 512)),
    "qwen3.5-122b-a10b": DeltaNetShape(
        48, 3072, 1024, 32, 2, *QWEN35_SIZES, **QWEN35_MOE, keys=with_shared(256, 8, 1024), value_heads=64
    ),
    "qwen3-next-80b-a3b": DeltaNetShape(
        48, 2048, 512, 16, 2, 256, 151936, 262144, 1e7, family="qwen3next", keys=with_shared(512, 10, 512), fused=()
    ),
    "qwen3-4b": FamilyShape(36, 2560, 9728, 32, 8, 128, 151936, 40960, 1e6, True, family="qwen3"),
    "qwen3-30b-a3b": FamilyShape(
        48, 2048, 768, 32, 4, 128, 151936, 40960, 1e6, family="qwen3moe", keys=experts(128, 8, 768)
    ),
    "gemma-3-4b": FamilyShape(
        *(34, 2560, 10240, 8, 4, 256, 262144, 131072, 1e6, True),
        family="gemma3",
        keys=stretched("linear", 8.0) | {"attention.sliding_window": 1024},
    ),
    "gemma4-e2b": Gemma4Shape(
        35, 1536, 6144, 8, 1, *GEMMA4_SIZES, period=5, storing_layers=15, sharing_widening=2, **SMALL_GEMMA4
    ),
    "gemma4-e4b": Gemma4Shape(
        42, 2560, 10240, 8, 2, *GEMMA4_SIZES, window_kv_heads=2, storing_layers=24, **SMALL_GEMMA4
    ),
    "gemma4-12b": Gemma4Shape(48, 3840, 15360, 16, 1, *GEMMA4_SIZES, keys=GEMMA4, window_kv_heads=8, v_from_k=True),
    "gemma4-26b-a4b": Gemma4Shape(
        *(30, 2816, 2112, 16, 2, *GEMMA4_SIZES),
        keys=GEMMA4 | experts(128, 8) | {"expert_feed_forward_length": 704},
        window_kv_heads=8,
        v_from_k=True,
    ),
    "gemma4-31b": Gemma4Shape(60, 5376, 21504, 32, 4, *GEMMA4_SIZES, keys=GEMMA4, window_kv_heads=16, v_from_k=True),
    "gpt-oss-20b": FamilyShape(
        24, 2880, 2880, 64, 8, 64, 201088, 131072, 1.5e5, family="gpt-oss", keys=GPT_OSS | experts(32, 4, 2880)
    ),
    "gpt-oss-120b": FamilyShape(
        36, 2880, 2880, 64, 8, 64, 201088, 131072, 1.5e5, family="gpt-oss", keys=GPT_OSS | experts(128, 4, 2880)
    ),
    "mixtral-8x7b": FamilyShape(32, 4096, 14336, 32, 8, 128, 32000, 32768, 1e6, keys=experts(8, 2)),
    "qwen3-vl-4b": FamilyShape(36, 2560, 9728, 32, 8, 128, 151936, 262144, 5e6, True, family="qwen3vl", keys=QWEN3VL),
    "ministral-3-3b": FamilyShape(
        26, 3072, 9216, 32, 8, 128, 131072, 262144, 1e6, True, family="mistral3", keys=MINISTRAL
    ),
    "muse-glimmer-30b": FamilyShape(52, 6656, 19968, 32, 2, 128, 202048, 131072, 5e5, family="muse-glimmer", keys=MUSE),
    "qwen3.8-flash-next": Qwen4Shape(
        *(48, 2560, 640, 24, 2, *QWEN35_SIZES),
        keys=with_shared(512, 10, 640) | streams_and_indexer(320, 4, 128, 2048),
        value_heads=48,
    ),
    "lfm2.5-1.2b": HybridShape(
        16, 2048, 8192, 32, 8, 64, 65536, 128000, 1e6, True, family="lfm2", keys=LFM2, pattern="RRARRARRARARARAR"
    ),
    "lfm2-8b-a1b": HybridShape(
        *(24, 2048, 7168, 32, 8, 64, 65536, 128000, 1e6, True),
        family="lfm2moe",
        keys=LFM2 | by_sigmoid(32, 4, 1792) | {"leading_dense_block_count": 2},
        pattern="RRAR",
        **CHOICE_BIAS,
    ),
    "lfm3-1.7b": HybridShape(
        24, 2048, 7680, 16, 4, 128, 128000, 128000, 1e6, True, keys=LFM3, pattern="RWRA", **SANDWICHED
    ),
    "nemotron-3-nano-30b-a3b": HybridShape(
        *(52, 2688, 1856, 32, 2, 128, 131072, 262144),
        family="nemotron_h_moe",
        keys=NEMOTRON
        | mamba(4096, 64, 8, 128)
        | by_sigmoid(128, 6, 1856, 2.5)
        | {"expert_shared_feed_forward_length": 3712},
        pattern="RFRFRAF" * 5 + "RFRFRFRAF" + "RF" * 4,
        **CHOICE_BIAS,
    ),
    "granite-4.0-h-tiny": HybridShape(
        *(40, 1536, 512, 12, 4, 128, 100352, 131072, 1e4, True),
        family="granitehybrid",
        keys=GRANITE_H
        | NO_ROPE
        | mamba(3072, 48, 1, 128)
        | experts(64, 6)
        | {"expert_shared_feed_forward_length": 1024},
        pattern="RRRRRARRRR",
    ),
    "glm-4.7-flash": FamilyShape(
        *(47, 2048, 10240, 20, 1, 576, 154880, 202752, 1e6),
        family="deepseek2",
        keys=latent(768, 512, 192, 64, 256) | by_sigmoid(64, 4, 1536, 1.8) | in_groups(1, 1, 1),
        **CHOICE_BIAS,
    ),
    "deepseek-v3": FamilyShape(
        *(61, 7168, 18432, 128, 1, 576, 129280, 163840),
        family="deepseek2",
        keys=latent(1536, 512, 128, 64, 128)
        | by_sigmoid(256, 8, 2048, 2.5)
        | in_groups(8, 4, 3)
        | DEEPSEEK_YARN
        | {"rope.scaling.original_context_length": 4096},
        **CHOICE_BIAS,
    ),
}
