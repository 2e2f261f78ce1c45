"""Gemma 3, text only. Five layers in six have a sliding window, and a RoPE of their own."""

import math
from dataclasses import dataclass, replace

from manyslot.native.files.keys import Keys
from manyslot.native.layers.attention import Attention, read_windows
from manyslot.native.layers.feed_forward import Dense
from manyslot.native.layers.forward import Forward, Projection, Residual, Shapes
from manyslot.native.layers.graph import Rows
from manyslot.native.layers.model import Layer, Model, Sublayer

LAYERS_OF_27B = 62


@dataclass(frozen=True)
class GemmaLayer(Layer):
    mixer: Attention
    feed_forward: Sublayer[Projection | Rows]

    def __call__(self, g: Forward, x: Residual) -> None:
        x += g.norm(self.mixer(g, g.norm(x, "attn_norm")), "post_attention_norm")
        x += g.norm(self.feed_forward(g, g.norm(x, "ffn_norm")), "post_ffw_norm")

    def own_tensors(self, width: int) -> Shapes:
        return super().own_tensors(width) | dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (width,))


def describe(keys: Keys) -> Model:
    keys.require("final_logit_softcapping", 0)
    # No key holds the 27B model's own scale of attention, so llama.cpp too goes by its layers.
    scale = math.sqrt(keys.count("attention.head_count") / keys.width) if keys.layers == LAYERS_OF_27B else 0.0
    full, dense = Attention.read(keys, neox=True, qk_norm=True, scale=scale), Dense.read(keys, gate="gelu")
    mixers = [sliding(keys, full, tokens) if tokens else full for tokens in read_windows(keys, period=6)]
    return Model.read(keys, [GemmaLayer(mixer, dense) for mixer in mixers], embedding_scale=math.sqrt(keys.width))


def sliding(keys: Keys, full: Attention, window_tokens: int) -> Attention:
    for key in ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"):
        keys.require(key, full.head_size)
    rope = replace(full.rope, base=keys.real("rope.freq_base_swa", 10000.0), frequency_scale=1.0)
    return replace(full, rope=rope, window_tokens=window_tokens)
