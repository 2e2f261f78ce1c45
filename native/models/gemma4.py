"""Gemma 4, text only. Window layers and full layers have heads of different sizes, and late ones may store no KV."""

import math
from dataclasses import dataclass, replace

from manyslot.native.files.keys import Keys, Unsupported
from manyslot.native.layers.feed_forward import Dense, Experts
from manyslot.native.layers.forward import Forward, Head, Residual, Shapes, tensor_name
from manyslot.native.layers.graph import Rows
from manyslot.native.layers.layer_embeddings import LayerEmbeddings
from manyslot.native.layers.mixers.attention import Attention, read_windows
from manyslot.native.layers.model import Layer, Model, SandwichLayer
from manyslot.native.layers.rope import read_rope

LAYER_SCALE = "layer_output_scale"
CAP_KEY, USUAL_CAP = "final_logit_softcapping", 30.0


@dataclass(frozen=True)
class DenseAndExperts:
    dense: Dense
    experts: Experts

    def __call__(self, g: Forward, normed: Rows) -> Rows:
        """Each branch, and the router, normalises the same rows with weights of its own."""
        both = g.as_floats("dense and experts", g.norm(self.dense(g, normed), "post_ffw_norm_1"))
        routed = g.norm(normed, "ffn_gate_inp.scale").scaled(1 / math.sqrt(normed.width))
        g.norm(self.experts(g, g.norm(normed, "pre_ffw_norm_2"), routed).alone(g), "post_ffw_norm_2").add_to(g, both)
        return both

    def tensors(self) -> Shapes:
        norms = ("post_ffw_norm_1", "ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_2")
        return self.dense.tensors() | self.experts.tensors() | dict.fromkeys(norms, (self.dense.width,))

    def limits(self) -> dict[str, bool]:
        return self.dense.limits() | self.experts.limits()

    def buffer_floats(self, widest_row: int) -> int:
        return self.dense.buffer_floats(widest_row) + self.experts.buffer_floats(widest_row) + 2 * self.dense.width


@dataclass(frozen=True)
class Gemma4(Model):
    embeddings: LayerEmbeddings | None = None
    scaled_layers: tuple[int, ...] = ()

    def forward(self, g: Forward) -> Head:
        x = Residual(g, self.embed(g))
        add_embedding = self.embeddings and self.embeddings.look_up(g, x)
        for number, layer in enumerate(g.each(self.layers, self.last_storing_layer)):
            layer(g, x)
            if add_embedding:
                add_embedding(number)
            if number in self.scaled_layers:
                x *= float(g.vector(LAYER_SCALE)[0])
        return g.head(g.norm(x, "output_norm"), self.head, self.logit_scale, self.logit_cap)

    def tensor_shapes(self) -> Shapes:
        scales: Shapes = {tensor_name(LAYER_SCALE, number): (1,) for number in self.scaled_layers}
        return super().tensor_shapes() | scales | (self.embeddings.tensors() if self.embeddings else {})

    @property
    def own_buffer_floats(self) -> int:
        return super().own_buffer_floats + (self.embeddings.buffer_floats if self.embeddings else 0)


def describe(keys: Keys) -> Model:
    mixers = read_mixers(keys)
    parts = zip(mixers, read_feed_forwards(keys), strict=True)
    layers: list[Layer] = [SandwichLayer(mixer, feed_forward) for mixer, feed_forward in parts]
    model = Gemma4.read(keys, layers, embedding_scale=math.sqrt(keys.width))
    # Files may keep the checkpoint's K and V for the layers that read another's.
    sharing = [number for number, mixer in enumerate(mixers) if mixer.kv_layer is not None]
    spare = (tensor_name(name, number) for number in sharing for name in ("attn_k", "attn_v", "attn_k_norm"))
    return replace(
        model,
        logit_cap=read_cap(keys),
        spare_tensors=tuple(spare),
        embeddings=LayerEmbeddings.read(keys, model.vocabulary),
        scaled_layers=tuple(n for n in range(keys.layers) if tensor_name(LAYER_SCALE, n) in keys.tensors),
    )


def read_cap(keys: Keys) -> float:
    return USUAL_CAP if keys.get(CAP_KEY) is None else keys.real(CAP_KEY, 0.0)


def read_mixers(keys: Keys) -> list[Attention]:
    full_size = keys.count("attention.key_length")
    window_size = keys.count("attention.key_length_swa")
    keys.require("attention.value_length", full_size)
    keys.require("attention.value_length_swa", window_size)
    full_rope = read_rope(keys, full_size, neox=True)
    window_rope = replace(
        full_rope,
        dimensions=keys.count("rope.dimension_count_swa", full_rope.dimensions),
        base=keys.real("rope.freq_base_swa", 10000.0),
        frequency_scale=1.0,
        divisors=None,
    )
    heads, windows = keys.count("attention.head_count"), read_windows(keys, period=6)
    storing = keys.layers - keys.count("attention.shared_kv_layers", 0)
    mixers: list[Attention] = []
    for number, (window, kv_heads) in enumerate(zip(windows, keys.counts("attention.head_count_kv"), strict=True)):
        size, rope = (window_size, window_rope) if window else (full_size, full_rope)
        fused, has_v = (tensor_name(name, number) in keys.tensors for name in ("attn_qkv", "attn_v"))
        mixer = Attention(keys.width, heads, kv_heads, size, rope, qk_norm=True, fused=fused, scale=1.0)
        mixer = replace(mixer, window_tokens=window, v_norm=True, v_from_k=not (fused or has_v))
        if number >= storing:
            source = storing - (2 if window else 1)
            if storing < 2 or (mixers[source].window_tokens, mixers[source].kv_heads) != (window, kv_heads):
                raise Unsupported("shares KV between layers of different kinds")
            mixer = replace(mixer, kv_layer=source)
        mixers.append(mixer)
    return mixers


def read_feed_forwards(keys: Keys) -> list[Dense | DenseAndExperts]:
    parts: list[Dense | DenseAndExperts] = []
    for number, hidden in enumerate(keys.counts("feed_forward_length")):
        parts.append(dense := Dense(keys.width, hidden, "gelu"))
        routed, fused = (tensor_name(name, number) in keys.tensors for name in ("ffn_gate_inp", "ffn_gate_up_exps"))
        if routed:
            experts = Experts.read(keys, keys.counts("expert_feed_forward_length")[number])
            expert = replace(experts.expert, gate="gelu", fused=fused)
            parts[-1] = DenseAndExperts(dense, replace(experts, expert=expert))
    return parts
