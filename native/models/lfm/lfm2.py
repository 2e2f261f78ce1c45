"""LFM2 and 2.5, dense. Most layers have a short convolution in place of attention."""

from dataclasses import replace

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense
from manyslot.native.layers.layer_keys import by_layer, has_attention
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.mixers.convolution import ShortConvolution
from manyslot.native.layers.model import Layer, Model

FINAL_NORM = "token_embd_norm"


def describe(keys: Keys) -> Model:
    window_tokens = keys.count("attention.sliding_window", 0)
    layers = [Layer(read_mixer(layer, window_tokens), Dense.read(layer)) for layer in by_layer(keys)]
    return replace(Model.read(keys, layers), final_norm=FINAL_NORM)


def read_mixer(layer: Keys, window_tokens: int = 0) -> Attention | ShortConvolution:
    if not has_attention(layer):
        return ShortConvolution.read(layer)
    return replace(Attention.read(layer, neox=True, qk_norm=True), window_tokens=window_tokens)
