"""Granite 3, dense: llama with four scales."""

from dataclasses import dataclass

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense, Mixture
from manyslot.native.layers.forward import Forward, Projection, Residual
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.model import Layer, Model, Sublayer


@dataclass(frozen=True)
class GraniteLayer(Layer):
    mixer: Sublayer[Projection]
    feed_forward: Sublayer[Projection | Mixture]
    residual_scale: float

    def __call__(self, g: Forward, x: Residual) -> None:
        x += self.mixer(g, g.norm(x, "attn_norm")).scaled(self.residual_scale)
        x += self.feed_forward(g, g.norm(x, "ffn_norm")).scaled(self.residual_scale)


def describe(keys: Keys) -> Model:
    if keys.get("rope.scaling.finetuned", True) is not True:  # its switch for RoPE
        keys.obstacles.append("has no RoPE")
    keys.require("deepstack_mapping", -1)
    attention = Attention.read(keys, scale=keys.real("attention.scale", 0.0))
    layer = GraniteLayer(attention, Dense.read(keys), keys.real("residual_scale", 1.0))
    return Model.read(keys, [layer] * keys.layers, keys.real("embedding_scale", 1.0), 1 / keys.real("logit_scale"))
