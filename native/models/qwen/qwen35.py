"""Qwen3.5 to 3.8, dense and text only. Three layers in four are a delta net, and the fourth is gated attention."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense
from manyslot.native.layers.forward import Branch, tensor_name
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.mixers.delta_net import DeltaNet, read_recurrence
from manyslot.native.layers.model import Layer, Model, Sublayer


@dataclass(frozen=True)
class QwenLayer(Layer):
    second_norm = "post_attention_norm"


def describe(keys: Keys) -> Model:
    require_plain_rope(keys)
    return hybrid(keys, lambda layer: Dense.read(keys), grouped=False)


def hybrid(keys: Keys, feed_forward: Callable[[int], Sublayer[Branch]], *, grouped: bool) -> Model:
    mixers = enumerate(read_mixers(keys, grouped=grouped))
    return Model.read(keys, [QwenLayer(mixer, feed_forward(layer)) for layer, mixer in mixers])


def read_mixers(keys: Keys, *, grouped: bool) -> list[Attention | DeltaNet]:
    attention = replace(Attention.read(keys, neox=True, partial_rope=True, qk_norm=True), gated=True)

    def mixer(layer: int, is_recurrent: bool) -> Attention | DeltaNet:
        if is_recurrent:
            return DeltaNet.read(keys, layer, grouped=grouped)
        return replace(attention, fused=tensor_name("attn_qkv", layer) in keys.tensors)

    return [mixer(*layer) for layer in enumerate(read_recurrence(keys))]


def require_plain_rope(keys: Keys) -> None:
    """For text, interleaved M-RoPE is plain RoPE if every pair falls to one of its first three sections."""
    sections, pairs = keys.get("rope.dimension_sections"), keys.count("rope.dimension_count") // 2
    is_sound = isinstance(sections, np.ndarray) and len(sections) == 4 and min(sections) >= 0 and sum(sections) == pairs
    if not is_sound or any(3 * int(sections[turn]) + turn < pairs for turn in range(3)):
        keys.obstacles.append("has RoPE sections that leave some of a head's pairs unturned")
