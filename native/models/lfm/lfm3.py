"""LFM3: LFM2 with window layers, a gate for each head, and perhaps a norm after each half of a layer."""

from dataclasses import replace

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense
from manyslot.native.layers.layer_keys import by_layer, has
from manyslot.native.layers.mixers.attention import Attention, read_windows, sliding
from manyslot.native.layers.model import Layer, Model, SandwichLayer
from manyslot.native.models.lfm.lfm2 import read_mixer


def describe(keys: Keys) -> Model:
    layers = []
    for layer, window_tokens in zip(by_layer(keys), read_windows(keys, period=1), strict=False):
        if isinstance(mixer := read_mixer(layer), Attention):
            mixer = replace(mixer, own_gate="by head")
            if window_tokens:
                mixer = sliding(layer, replace(mixer, rope=replace(mixer.rope, divisors=None)), window_tokens)
        layers.append((SandwichLayer if has(layer, "post_attention_norm") else Layer)(mixer, Dense.read(layer)))
    return Model.read(keys, layers)
