"""A model's sizes and settings, and the tensors that follow from them. Kernels take raw addresses and trust these."""

from dataclasses import dataclass, field
from typing import NamedTuple

from manyslot.native.layers.rope import Rope
from manyslot.native.models.families import Family, Scales

EMBEDDING, OUTPUT, OUTPUT_NORM = (f"{name}.weight" for name in ("token_embd", "output", "output_norm"))
QKV_BIASES = ("attn_q.bias", "attn_k.bias", "attn_v.bias")

Shapes = dict[str, tuple[int, ...]]


def layer_tensor(layer: int, name: str) -> str:
    return f"blk.{layer}.{name}" if name.endswith(".bias") else f"blk.{layer}.{name}.weight"


class Stacks(NamedTuple):
    """A layer's matrices. Those in one stack multiply the same rows."""

    qkv: Shapes
    attention_output: Shapes
    router: Shapes
    gate_and_up: Shapes
    down: Shapes


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: int
    width: int
    feed_forward: int  # of one expert, if there are any
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    trained_context: int
    norm_epsilon: float
    tied_output: bool
    rope: Rope
    qkv_bias: bool = False
    experts: int = 0
    chosen_experts: int = 0
    scales: Scales = field(default_factory=Scales)
    window_tokens: int = 0
    window_layers: tuple[int, ...] = ()
    window_rope: Rope | None = None

    @property
    def head(self) -> str:
        return EMBEDDING if self.tied_output else OUTPUT

    def window_of(self, layer: int) -> int:
        """How many tokens it attends to, its own included; 0 is all."""
        return self.window_tokens if layer in self.window_layers else 0

    def rope_of(self, layer: int) -> Rope:
        return self.window_rope if self.window_rope and layer in self.window_layers else self.rope

    @property
    def stacks(self) -> Stacks:
        width, hidden, experts = self.width, self.feed_forward, self.experts
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        stacks = Stacks(
            qkv={"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)},
            attention_output={"attn_output": (width, queries)},
            router={},
            gate_and_up={"ffn_gate": (hidden, width), "ffn_up": (hidden, width)},
            down={"ffn_down": (width, hidden)},
        )
        if self.family.fused:
            stacks = stacks._replace(
                qkv={"attn_qkv": (queries + 2 * keys, width)}, gate_and_up={"ffn_up": (2 * hidden, width)}
            )
        if experts:
            stacks = stacks._replace(
                router={"ffn_gate_inp": (experts, width)},
                gate_and_up={f"{name}_exps": (experts, *shape) for name, shape in stacks.gate_and_up.items()},
                down={"ffn_down_exps": (experts, width, hidden)},
            )
        return stacks

    def tensor_shapes(self) -> Shapes:
        """Of every learned tensor, with rows first."""
        norms = ["attn_norm", "ffn_norm", *(["post_attention_norm", "post_ffw_norm"] if self.family.post_norms else [])]
        layer: Shapes = dict.fromkeys(norms, (self.width,))
        if self.family.qk_norm:
            layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_size,))
        if self.qkv_bias:
            heads = (self.heads, self.kv_heads, self.kv_heads)
            layer |= {name: (count * self.head_size,) for name, count in zip(QKV_BIASES, heads, strict=True)}
        for stack in self.stacks:
            layer |= stack
        return {
            **dict.fromkeys((EMBEDDING, self.head), (self.vocabulary, self.width)),
            **{layer_tensor(index, name): shape for index in range(self.layers) for name, shape in layer.items()},
            OUTPUT_NORM: (self.width,),
        }
