"""Muse Glimmer, text only. Attention is gated. Three layers in four have a window, and only those have RoPE."""

from dataclasses import dataclass, replace

import numpy as np

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense
from manyslot.native.layers.forward import Forward
from manyslot.native.layers.graph import Rows
from manyslot.native.layers.mixers.attention import Attention, read_windows, sliding
from manyslot.native.layers.model import Model, SandwichLayer
from manyslot.native.layers.rope import NO_ROPE
from manyslot.native.models.gemma4 import read_cap

POST_EPSILON = 1e-8


@dataclass(frozen=True)
class MuseGlimmer(Model):
    def embed(self, g: Forward) -> Rows:
        ones = g.table.keep(np.ones(self.width, np.float32))
        return g.as_floats("normed embeddings", super().embed(g).normed(ones, g.epsilon))


def describe(keys: Keys) -> Model:
    gated, base = replace(Attention.read(keys, qk_norm=True), own_gate="by value"), keys.real("rope.freq_base", 10000.0)
    full, dense = replace(gated, rope=NO_ROPE), Dense.read(keys)
    mixers = [sliding(keys, gated, tokens, base) if tokens else full for tokens in read_windows(keys, period=4)]
    layers = [SandwichLayer(mixer, dense, POST_EPSILON) for mixer in mixers]
    return replace(MuseGlimmer.read(keys, layers, logit_scale=keys.real("logit_scale")), logit_cap=read_cap(keys))
