"""The sizes of a llama model, and the GGUF metadata and tensors that follow from them."""

from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_writer import PlannedTensor
from manyslot.native.files.keys import Keys

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"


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
        """Every learned tensor by its GGUF name, in the order of a checkpoint's modules."""

        def place(name: str) -> tuple[int, bool]:
            if name.startswith("blk."):
                return int(name.split(".")[1]), "ffn" in name
            return -1 if name == EMBEDDING else self.layers, name == OUTPUT

        return dict(sorted(self.described_shapes().items(), key=lambda item: place(item[0])))

    def described_shapes(self, *optional: str) -> dict[str, tuple[int, ...]]:
        """The tensors that the loader will expect of a file with this header, which has the `optional` ones."""
        from manyslot.native.loader import describe  # it loads the compiler, which finding a model does without

        metadata = {key: entry.value for key, entry in self.header("").kv_data[0].items()}
        metadata |= {key: np.array(value) for key, value in metadata.items() if isinstance(value, list)}
        present = dict.fromkeys(
            (EMBEDDING, *optional, *([] if self.tied_output else [OUTPUT])), (self.vocabulary_size,)
        )
        return describe(Keys(metadata, present, lambda defect: StartupError(f"The model {defect}."))).tensor_shapes()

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
