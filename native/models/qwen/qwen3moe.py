"""Qwen3 with experts."""

from manyslot.native.files.keys import Keys, Unsupported
from manyslot.native.layers.feed_forward import Experts
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.model import Layer, Model


def describe(keys: Keys) -> Model:
    if not (hidden := keys.count("expert_feed_forward_length", 0)):
        raise Unsupported("does not give its experts' width")
    layer = Layer(Attention.read(keys, neox=True, qk_norm=True), Experts.read(keys, hidden))
    return Model.read(keys, [layer] * keys.layers)
