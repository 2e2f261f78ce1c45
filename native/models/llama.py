"""Llama 2 to 3.2, Mistral and SmolLM2; with experts, Mixtral."""

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense, Experts
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.model import Layer, Model


def describe(keys: Keys) -> Model:
    has_experts = keys.count("expert_count", 0)
    feed_forward = Experts.read(keys, keys.count("feed_forward_length")) if has_experts else Dense.read(keys)
    return Model.read(keys, [Layer(Attention.read(keys), feed_forward)] * keys.layers)
