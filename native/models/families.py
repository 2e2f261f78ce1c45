"""The model families that run natively. Each states only how it differs from llama; sizes come from the file."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple

from manyslot.native.files.keys import ModelSettings, Unsupported

GEMMA_27B_LAYERS = 62


class Scales(NamedTuple):
    embedding: float = 1.0
    attention: float = 0.0  # 0 is 1 / sqrt(head size)
    residual: float = 1.0  # of what each half of a layer adds
    logits: float = 1.0


@dataclass(frozen=True)
class Family:
    rotates_halves: bool = False  # RoPE pairs a dimension with one in the other half (NeoX), not with its neighbour
    may_rotate_part: bool = False
    qk_norm: bool = False
    post_norms: bool = False
    fused: bool = False  # one tensor holds Q, K and V, and one the gate and up
    gate: Literal["silu", "gelu"] = "silu"
    may_have_experts: bool = False
    has_expert_width: bool = False  # under a key of its own
    window_period: int = 0  # one layer in so many sees past the file's sliding window; 0 ignores that window
    scales: Callable[[ModelSettings], Scales] = field(default=lambda settings: Scales(), repr=False)
    # Keys that llama.cpp obeys for this family alone and we do not, each with the value that changes nothing.
    neutral_settings: tuple[tuple[str, float], ...] = field(default=(), repr=False)


def gemma_scales(settings: ModelSettings) -> Scales:
    width, is_27b = settings.count("embedding_length"), settings.count("block_count") == GEMMA_27B_LAYERS
    # No key holds the 27B model's own scale of attention, so llama.cpp too goes by its layers.
    return Scales(math.sqrt(width), math.sqrt(settings.count("attention.head_count") / width) if is_27b else 0.0)


def granite_scales(settings: ModelSettings) -> Scales:
    if settings.get("rope.scaling.finetuned", True) is not True:  # its switch for RoPE
        raise Unsupported("has no RoPE")
    return Scales(
        embedding=settings.real("embedding_scale", 1.0),
        attention=settings.real("attention.scale", 0.0),
        residual=settings.real("residual_scale", 1.0),
        logits=1 / settings.real("logit_scale"),
    )


FAMILIES: Final[Mapping[str, Family]] = {  # by general.architecture
    "llama": Family(may_have_experts=True),
    "qwen2": Family(rotates_halves=True),
    "qwen3": Family(rotates_halves=True, qk_norm=True),
    "qwen3moe": Family(rotates_halves=True, qk_norm=True, may_have_experts=True, has_expert_width=True),
    "gemma3": Family(
        rotates_halves=True,
        qk_norm=True,
        post_norms=True,
        gate="gelu",
        window_period=6,
        scales=gemma_scales,
        neutral_settings=(("final_logit_softcapping", 0),),
    ),
    "phi3": Family(rotates_halves=True, may_rotate_part=True, fused=True),
    "granite": Family(scales=granite_scales, neutral_settings=(("deepstack_mapping", -1),)),
}
