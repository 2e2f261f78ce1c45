"""DeepSeek V2 to V3.1, GLM-4.7-Flash and Kimi K2: latent attention, and experts after a few dense layers."""

import math
from dataclasses import replace

from manyslot.native.files.keys import Keys, Unsupported
from manyslot.native.layers.feed_forward import SIGMOID, SOFTMAX, Dense, Experts, ExpertsWithShared, read_router
from manyslot.native.layers.layer_keys import by_layer, has
from manyslot.native.layers.mixers.latent import LatentAttention
from manyslot.native.layers.model import Layer, Model
from manyslot.native.layers.rope import read_rope, with_stated_ramp

GLM_VOCABULARY, GLM_LAYERS = 154880, (47, 48)


def describe(keys: Keys) -> Model:
    layers = by_layer(keys)
    # GLM's first files name no gating function, so llama.cpp too goes by their sizes.
    is_glm = len(layers) in GLM_LAYERS and keys.count("vocab_size", 0) == GLM_VOCABULARY
    router = read_router(keys, keys.count("expert_gating_func", SIGMOID if is_glm else SOFTMAX))

    def feed_forward(number: int, layer: Keys) -> Dense | ExpertsWithShared:
        if number < keys.count("leading_dense_block_count", 0):
            return Dense(keys.width, layer.count("feed_forward_length"))
        hidden = layer.count("expert_feed_forward_length")
        shared = Dense(keys.width, hidden * keys.count("expert_shared_count"))
        return ExpertsWithShared(Experts.read(layer, hidden, router), shared)

    return Model.read(keys, [Layer(read_attention(layer), feed_forward(n, layer)) for n, layer in enumerate(layers)])


def read_attention(layer: Keys) -> LatentAttention:
    if not (key_size := layer.count("attention.key_length_mla", 0)):
        raise Unsupported("caches whole keys and values in place of their latent, as files from before April 2025 do")
    latent, multiplier = layer.count("attention.kv_lora_rank"), 10 * layer.real("rope.scaling.yarn_log_multiplier", 0.0)
    rope = replace(
        # Kimi K2 was trained with a ramp of its own, which llama.cpp ignores.
        with_stated_ramp(layer, read_rope(layer, layer.count("rope.dimension_count"), neox=False)),
        yarn_log_multiplier=float(multiplier > 0),  # YaRN's magnitude then goes to the whole score, not to RoPE's part
        temperature=layer.real("attention.temperature_scale", 0.0),
        temperature_tokens=layer.count("attention.temperature_length", 1),
    )
    magnitude = rope.whole_magnitude * rope.yarn_growth(multiplier) * (1 if rope.extrapolates else rope.yarn_growth())
    return LatentAttention(
        *(layer.width, layer.count("attention.head_count"), 1, latent, rope),
        scale=magnitude * magnitude / math.sqrt(key_size),
        query_rank=0 if has(layer, "attn_q") else layer.count("attention.q_lora_rank", 0),
        plain_size=key_size - rope.dimensions,
        value_size=layer.count("attention.value_length_mla"),
    )
