"""Granite 4.0-H: Granite with Mamba-2 in most layers, usually no RoPE, and perhaps experts."""

from dataclasses import replace

from manyslot.native.files.keys import Keys
from manyslot.native.kernels.moe import Router
from manyslot.native.layers.feed_forward import Dense, Experts, ExpertsWithShared
from manyslot.native.layers.layer_keys import by_layer, has_attention
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.mixers.mamba import Mamba
from manyslot.native.layers.model import Model
from manyslot.native.layers.rope import NO_ROPE
from manyslot.native.models.granite import GraniteLayer


def describe(keys: Keys) -> Model:
    scale = keys.real("residual_scale", 1.0)
    layers = [GraniteLayer(read_mixer(layer), read_feed_forward(layer), scale) for layer in by_layer(keys)]
    return Model.read(keys, layers, keys.real("embedding_scale", 1.0), 1 / keys.real("logit_scale", 1.0))


def read_mixer(layer: Keys) -> Attention | Mamba:
    if not has_attention(layer):
        return Mamba.read(layer)
    attention = Attention.read(layer, partial_rope=True, scale=layer.real("attention.scale", 0.0))
    has_rope = layer.get("rope.scaling.finetuned", True) is True  # Granite's switch for it
    return attention if has_rope else replace(attention, rope=NO_ROPE)


def read_feed_forward(layer: Keys) -> Dense | Experts | ExpertsWithShared:
    if not layer.count("expert_count", 0):
        return Dense.read(layer)
    routed = Experts.read(layer, layer.count("feed_forward_length"), Router())
    shared = layer.count("expert_shared_feed_forward_length", 0)
    return ExpertsWithShared(routed, Dense(layer.width, shared)) if shared else routed
