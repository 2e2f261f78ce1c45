"""Qwen3-VL, text only, which is Qwen3.

M-RoPE gives a text token one position in all its sections, so every pair turns as usual. That is how the model was
trained. llama.cpp leaves two of the slowest pairs unturned.
"""

from manyslot.native.files.keys import Keys
from manyslot.native.layers.forward import tensor_name
from manyslot.native.layers.model import Model
from manyslot.native.models.qwen import qwen3


def describe(keys: Keys) -> Model:
    model = qwen3.describe(keys)
    if keys.tensors[tensor_name(model.head)][0] < model.vocabulary:  # as Qwen3-ForcedAligner's is
        keys.obstacles.append("has an output smaller than its vocabulary")
    return model
