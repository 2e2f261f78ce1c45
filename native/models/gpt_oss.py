"""gpt-oss. Every matrix of a layer has biases, every head has a sink, and every other layer has a sliding window."""

from dataclasses import dataclass, replace

from manyslot.native.files.keys import Keys
from manyslot.native.layers.feed_forward import Experts
from manyslot.native.layers.mixers.attention import Attention, read_windows
from manyslot.native.layers.model import Layer, Model


@dataclass(frozen=True)
class GptOssLayer(Layer):
    second_norm = "post_attention_norm"


def describe(keys: Keys) -> Model:
    full = Attention.read(keys, neox=True)
    full = replace(full, biased=True, output_biased=True, sinks=True)
    # As in llama.cpp, the flags change the base and the scale of the full layers alone.
    base = keys.real("rope.freq_base_swa", keys.real("rope.freq_base", 10000.0))
    rope = replace(full.rope, base=base, frequency_scale=1 / keys.real("rope.scaling.factor", 1.0))
    mixers = [replace(full, rope=rope, window_tokens=tokens) if tokens else full for tokens in read_windows(keys, 2)]
    experts = Experts.read(keys, keys.count("expert_feed_forward_length"))
    experts = replace(experts, expert=replace(experts.expert, gate="clamped"), biased=True)
    return Model.read(keys, [GptOssLayer(mixer, experts) for mixer in mixers])
