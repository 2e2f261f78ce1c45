"""The sizes of a llama model, and the GGUF metadata and tensors that follow from them."""

from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from manyslot.native.files.gguf_writer import PlannedTensor


@dataclass(frozen=True)
class Llama3Rope:
    """Llama 3.1's long context: slow rotations are slowed by `factor`, fast ones kept, those between blended."""

    factor: float = 8.0
    slow_turns: float = 1.0  # turns over the original context
    fast_turns: float = 4.0
    original_context_tokens: int = 8192

    def divisors(self, base: float, head_size: int) -> NDArray[np.float32]:
        turns = self.original_context_tokens / (2 * np.pi) * base ** -(np.arange(0, head_size, 2) / head_size)
        kept = np.clip((turns - self.slow_turns) / (self.fast_turns - self.slow_turns), 0, 1)
        return np.asarray(1 / (kept + (1 - kept) / self.factor), np.float32)


@dataclass(frozen=True)
class LlamaShape:
    layers: int
    width: int
    feed_forward_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary_size: int
    context_tokens: int
    rope_base: float = 10000.0
    tied_output: bool = False
    llama3_rope: Llama3Rope | None = None
    linear_rope_factor: float = 1.0
    norm_epsilon: float = 1e-5
    family: str = "llama"

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every learned tensor by its GGUF name, with rows first."""
        query_width, kv_width = self.heads * self.head_size, self.kv_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
            "attn_norm": (self.width,),
            "attn_q": (query_width, self.width),
            "attn_k": (kv_width, self.width),
            "attn_v": (kv_width, self.width),
            "attn_output": (self.width, query_width),
            "ffn_norm": (self.width,),
            "ffn_gate": (self.feed_forward_width, self.width),
            "ffn_up": (self.feed_forward_width, self.width),
            "ffn_down": (self.width, self.feed_forward_width),
        }
        shapes: dict[str, tuple[int, ...]] = {"token_embd.weight": (self.vocabulary_size, self.width)}
        for index in range(self.layers):
            shapes |= {f"blk.{index}.{role}.weight": shape for role, shape in layer.items()}
        shapes["output_norm.weight"] = (self.width,)
        if not self.tied_output:
            shapes["output.weight"] = (self.vocabulary_size, self.width)
        return shapes

    def derived_tensors(self) -> list[PlannedTensor]:
        if self.llama3_rope is None:
            return []
        divisors = self.llama3_rope.divisors(self.rope_base, self.head_size)
        return [PlannedTensor("rope_freqs.weight", divisors.shape, GGMLQuantizationType.F32, [divisors])]

    def header(self, name: str) -> GGUFWriter:
        header = GGUFWriter(None, self.family)
        header.add_name(name)
        header.add_block_count(self.layers)
        header.add_context_length(self.context_tokens)
        header.add_embedding_length(self.width)
        header.add_feed_forward_length(self.feed_forward_width)
        header.add_head_count(self.heads)
        header.add_head_count_kv(self.kv_heads)
        header.add_key_length(self.head_size)
        header.add_value_length(self.head_size)
        header.add_rope_dimension_count(self.head_size)
        header.add_rope_freq_base(self.rope_base)
        header.add_layer_norm_rms_eps(self.norm_epsilon)
        header.add_vocab_size(self.vocabulary_size)
        if self.linear_rope_factor != 1:
            header.add_rope_scaling_type(RopeScalingType.LINEAR)
            header.add_rope_scaling_factor(self.linear_rope_factor)
        return header
