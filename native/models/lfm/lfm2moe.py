"""LFM2 and 2.5 with experts, after a few dense layers."""

from dataclasses import replace

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense, Experts, read_router
from manyslot.native.layers.layer_keys import by_layer
from manyslot.native.layers.model import Layer, Model
from manyslot.native.models.lfm.lfm2 import FINAL_NORM, read_mixer


def describe(keys: Keys) -> Model:
    router = replace(read_router(keys, keys.count("expert_gating_func")), renormalised=True, scale=1.0)

    def feed_forward(number: int, layer: Keys) -> Dense | Experts:
        if number < keys.count("leading_dense_block_count", 0):
            return Dense(keys.width, layer.count("feed_forward_length"))
        return Experts.read(layer, layer.count("expert_feed_forward_length"), router)

    layers = [Layer(read_mixer(layer), feed_forward(number, layer)) for number, layer in enumerate(by_layer(keys))]
    return replace(Model.read(keys, layers), final_norm=FINAL_NORM)
