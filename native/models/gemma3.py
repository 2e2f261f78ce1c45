"""Gemma 3, text only. Five layers in six have a sliding window, and a RoPE of their own."""

import math

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense
from manyslot.native.layers.mixers.attention import Attention, read_windows, sliding
from manyslot.native.layers.model import Model, SandwichLayer

LAYERS_OF_27B = 62


def describe(keys: Keys) -> Model:
    keys.require("final_logit_softcapping", 0)
    # No key holds the 27B model's own scale of attention, so llama.cpp too goes by its layers.
    scale = math.sqrt(keys.count("attention.head_count") / keys.width) if keys.layers == LAYERS_OF_27B else 0.0
    full, dense = Attention.read(keys, neox=True, qk_norm=True, scale=scale), Dense.read(keys, gate="gelu")
    mixers = [sliding(keys, full, tokens) if tokens else full for tokens in read_windows(keys, period=6)]
    return Model.read(keys, [SandwichLayer(mixer, dense) for mixer in mixers], embedding_scale=math.sqrt(keys.width))
