"""Nemotron-H and Nemotron 2 and 3. A layer is one block: Mamba-2, attention without RoPE, or a feed-forward."""

from dataclasses import replace

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import SIGMOID, Dense, Experts, ExpertsWithShared, NarrowExperts, read_router
from manyslot.native.layers.forward import Branch, tensor_name
from manyslot.native.layers.layer_keys import by_layer, has_attention
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.mixers.mamba import Mamba
from manyslot.native.layers.model import Layer, Model, Sublayer
from manyslot.native.layers.rope import NO_ROPE


def describe(keys: Keys) -> Model:
    if keys.get(key := "attention.layer_norm_rms_epsilon") is None:
        epsilon = {f"{keys.architecture}.{key}": keys.real("attention.layer_norm_epsilon")}
        keys = replace(keys, metadata={**keys.metadata, **epsilon})
    return Model.read(keys, [Layer(read_block(layer), None) for layer in by_layer(keys)])


def read_block(layer: Keys) -> Sublayer[Branch]:
    if hidden := layer.count("feed_forward_length", 0):
        return read_experts(layer, hidden) if layer.count("expert_count", 0) else Dense(layer.width, hidden, "relu2")
    return (
        replace(Attention.read(layer, partial_rope=True), rope=NO_ROPE) if has_attention(layer) else Mamba.read(layer)
    )


def read_experts(layer: Keys, all_hidden: int) -> ExpertsWithShared | NarrowExperts:
    hidden = layer.count("expert_feed_forward_length", max(all_hidden // layer.count("expert_used_count"), 1))
    routed, width = (
        Experts.read(layer, hidden, read_router(layer, SIGMOID)),
        layer.count("moe_latent_size", layer.width),
    )
    count = layer.tensors.get(tensor_name("ffn_gate_inp", 0), (routed.count,))[0]  # pruning leaves some layers fewer
    routed = replace(routed, expert=Dense(width, hidden, "relu2"), count=count, routed_width=layer.width)
    shared = Dense(layer.width, layer.count("expert_shared_feed_forward_length"), "relu2")
    return (NarrowExperts if layer.count("moe_latent_size", 0) else ExpertsWithShared)(routed, shared)
