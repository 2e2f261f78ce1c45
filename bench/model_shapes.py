"""The shapes that random models come in: real ones to measure speed on, and tiny ones for tests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from manyslot.native.convert.llama_shape import Llama3Rope, LlamaShape
from manyslot.native.files.gguf_writer import PlannedTensor
from manyslot.native.layers.rope import LONG_DIVISORS, SHORT_DIVISORS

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
    "qwen3-4b": FamilyShape(36, 2560, 9728, 32, 8, 128, 151936, 40960, 1e6, True, family="qwen3"),
    "qwen3-30b-a3b": FamilyShape(
        48, 2048, 768, 32, 4, 128, 151936, 40960, 1e6, family="qwen3moe", keys=experts(128, 8, 768)
    ),
    "gemma-3-4b": FamilyShape(
        *(34, 2560, 10240, 8, 4, 256, 262144, 131072, 1e6, True),
        family="gemma3",
        keys=stretched("linear", 8.0) | {"attention.sliding_window": 1024},
    ),
    "mixtral-8x7b": FamilyShape(32, 4096, 14336, 32, 8, 128, 32000, 32768, 1e6, keys=experts(8, 2)),
}
