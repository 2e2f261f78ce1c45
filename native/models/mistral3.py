"""Ministral 3 and Devstral 2, text only: llama with its own YaRN, and queries that grow with their position."""

from dataclasses import replace

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Dense, Experts
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.model import Layer, Model


def describe(keys: Keys) -> Model:
    attention = Attention.read(keys)
    rope, flags = attention.rope, keys.settings.rope
    rope = replace(
        rope,
        yarn_fast_turns=flags.get("yarn_fast_turns", keys.real("rope.scaling.yarn_beta_fast", rope.yarn_fast_turns)),
        yarn_slow_turns=flags.get("yarn_slow_turns", keys.real("rope.scaling.yarn_beta_slow", rope.yarn_slow_turns)),
        yarn_log_multiplier=keys.real("rope.scaling.yarn_log_multiplier", 0.0),
        temperature=keys.real("attention.temperature_scale", 0.0),
        temperature_tokens=keys.count("rope.scaling.original_context_length", keys.count("context_length")),
    )
    has_experts = keys.count("expert_count", 0)
    feed_forward = Experts.read(keys, keys.count("feed_forward_length")) if has_experts else Dense.read(keys)
    return Model.read(keys, [Layer(replace(attention, rope=rope), feed_forward)] * keys.layers)
