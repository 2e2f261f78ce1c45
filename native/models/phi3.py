"""Phi-3, Phi-3.5-mini, Phi-4 and Phi-4-mini."""

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.model import Layer, Model


def describe(keys: Keys) -> Model:
    layer = Layer(Attention.read(keys, neox=True, partial_rope=True, fused=True), Dense.read(keys, fused=True))
    return Model.read(keys, [layer] * keys.layers)
