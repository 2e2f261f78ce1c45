"""Qwen2 and Qwen2.5."""

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.model import Layer, Model


def describe(keys: Keys) -> Model:
    layer = Layer(Attention.read(keys, neox=True), Dense.read(keys))
    return Model.read(keys, [layer] * keys.layers)
