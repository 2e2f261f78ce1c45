"""Reads a llama or mistral checkpoint folder."""

import math
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType as Kind
from gguf.utility import LocalTensor

from manyslot.native.convert.checkpoint import CONFIG_FILE, OTHER_CONVERTER, Checkpoint, positive_number, read_json
from manyslot.native.convert.llama_shape import Llama3Rope, LlamaShape
from manyslot.native.convert.tokenizer import add_tokenizer
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_writer import PlannedTensor


def read_shape(path: Path) -> LlamaShape:
    config = read_json(path)
    if (family := config.get("model_type")) not in ("llama", "mistral"):
        raise StartupError(
            f"{path} describes a {family!r} model; only llama, mistral, bert and xlm-roberta convert. {OTHER_CONVERTER}"
        )
    if config.get("quantization_config"):
        raise StartupError(f"{path} describes weights that are already quantised. Use the model's float checkpoint.")
    if config.get("hidden_act", "silu") != "silu":
        raise StartupError(f"{path} asks for the activation {config['hidden_act']!r}; a llama GGUF file implies silu.")
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        raise StartupError(f"{path} asks for attention in both directions, which does not convert. {OTHER_CONVERTER}")
    # transformers 4 writes rope_theta and rope_scaling; transformers 5 joins them as rope_parameters.
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    scaling = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else rope
    if not isinstance(rope, dict) or scaling not in ("default", "linear", "llama3"):
        raise StartupError(f"{path} asks for {scaling!r} RoPE scaling, which does not convert. {OTHER_CONVERTER}")
    number = partial(positive_number, path, config | rope)

    def count(key: str, default: int | None = None) -> int:
        return math.ceil(number(key, default))

    width, heads = count("hidden_size"), count("num_attention_heads")
    llama3_rope = None
    if scaling == "llama3":
        turns = number("low_freq_factor", 1), number("high_freq_factor", 4)
        llama3_rope = Llama3Rope(number("factor", 8), *turns, count("original_max_position_embeddings", 8192))
    return LlamaShape(
        layers=count("num_hidden_layers"),
        width=width,
        feed_forward_width=count("intermediate_size"),
        heads=heads,
        kv_heads=count("num_key_value_heads", heads),
        head_size=count("head_dim", width // heads),
        vocabulary_size=count("vocab_size"),
        context_tokens=count("max_position_embeddings", 2048),
        rope_base=number("rope_theta", 10000),
        tied_output=bool(config.get("tie_word_embeddings")),
        llama3_rope=llama3_rope,
        linear_rope_factor=number("factor") if scaling == "linear" else 1.0,
        norm_epsilon=number("rms_norm_eps", 1e-6),
    )


class LlamaCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.shape = read_shape(folder / CONFIG_FILE)
        super().__init__(folder)

    @cached_property
    def weights(self) -> Mapping[str, LocalTensor]:
        stored = self.stored_tensors(self.shape.layers)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.shape.layers)

        def gguf_name(name: str) -> str | None:
            renamed = names.get_name(name, try_suffixes=[".weight"]) or ""
            # These are copies of what the config and the embedding already say.
            is_copy = name.endswith("inv_freq") or (renamed == "output.weight" and self.shape.tied_output)
            return None if is_copy else renamed

        return self.checked(stored, gguf_name, self.shape.weight_shapes())

    def tensors(self, matrix_kind: Kind) -> list[PlannedTensor]:
        planned = self.shape.derived_tensors()
        for name, tensor in self.weights.items():
            kind = matrix_kind if len(tensor.shape) == 2 else Kind.F32
            rotated_head_size = self.shape.head_size if name.endswith(("attn_q.weight", "attn_k.weight")) else 0
            planned.append(
                PlannedTensor(name, tensor.shape, kind, self.encoded_rows(tensor, kind, 0, rotated_head_size))
            )
        return planned

    def header(self, name: str) -> gguf.GGUFWriter:
        header = self.shape.header(name)
        add_tokenizer(header, self.folder, self.shape.vocabulary_size)
        return header
