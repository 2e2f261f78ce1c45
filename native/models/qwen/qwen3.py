"""Qwen3, dense."""

from dataclasses import replace

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.model import Layer, Model


def describe(keys: Keys) -> Model:
    layer = Layer(Attention.read(keys, neox=True, qk_norm=True), Dense.read(keys))
    model = Model.read(keys, [layer] * keys.layers)
    # A reranker's classifier, which the server applies to the last token's hidden state.
    return replace(model, spare_tensors=(*model.spare_tensors, "cls.output.weight"))
