"""The shapes that random models come in: real ones to measure speed on, and tiny ones for tests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from manyslot.native.convert.llama_shape import Llama3Rope, LlamaShape
from manyslot.native.files.gguf_writer import PlannedTensor
from manyslot.native.layers.rope import DIVISORS, LONG_DIVISORS, SHORT_DIVISORS

VALUE_TYPES: Final = {int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}


@dataclass(frozen=True)
class FamilyShape(LlamaShape):
    """With experts, `feed_forward_width` is one expert's."""

    keys: Mapping[str, Any] = field(default_factory=dict)  # further ones, without the family's prefix
    qkv_bias: bool = False
    long_rope: bool = False

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.described_shapes(*(["blk.0.attn_q.bias"] if self.qkv_bias else []))

    def derived_tensors(self) -> list[PlannedTensor]:
        pairs = self.keys.get("rope.dimension_count", self.head_size) // 2
        return [
            PlannedTensor(name, (pairs,), GGMLQuantizationType.F32, [np.linspace(1, slowest, pairs, dtype=np.float32)])
            for name, slowest in ((SHORT_DIVISORS, 2), (LONG_DIVISORS, 32))
            if self.long_rope
        ]

    def header(self, name: str) -> GGUFWriter:
        header = super().header(name)
        for key, value in self.keys.items():
            header.kv_data[0].pop(f"{self.family}.{key}", None)
            header.add_key_value(f"{self.family}.{key}", value, VALUE_TYPES[type(value)])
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
}
