"""Ministral 3 and Devstral 2, text only: llama with its own YaRN, and queries that grow with their position."""

from dataclasses import replace

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense, Experts
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.model import Layer, Model
from manyslot.native.layers.rope import with_stated_ramp


def describe(keys: Keys) -> Model:
    attention = Attention.read(keys)
    rope = replace(
        with_stated_ramp(keys, attention.rope),
        yarn_log_multiplier=keys.real("rope.scaling.yarn_log_multiplier", 0.0),
        temperature=keys.real("attention.temperature_scale", 0.0),
        temperature_tokens=keys.count("rope.scaling.original_context_length", keys.count("context_length")),
    )
    has_experts = keys.count("expert_count", 0)
    feed_forward = Experts.read(keys, keys.count("feed_forward_length")) if has_experts else Dense.read(keys)
    return Model.read(keys, [Layer(replace(attention, rope=rope), feed_forward)] * keys.layers)
