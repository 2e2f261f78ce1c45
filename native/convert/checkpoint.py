"""Reads a llama checkpoint folder: config.json, and safetensors weights in one file or several."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from manyslot.native.convert.llama_shape import Llama3Rope, LlamaShape
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_writer import CHUNK_WEIGHTS, PlannedTensor

CONFIG_FILE: Final = "config.json"
WEIGHTS_FILE: Final = "model.safetensors"
INDEX_FILE: Final = "model.safetensors.index.json"
OTHER_CONVERTER: Final = "Use a GGUF file of this model, or make one with llama.cpp's convert_hf_to_gguf.py."
STORED_KINDS: Final = {"F32": Kind.F32, "F16": Kind.F16, "BF16": Kind.BF16}


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. A checkpoint folder needs this file.") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not text in UTF-8 ({error}). Save it as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object. Download it again.")
    return content


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise StartupError(f"{index} must have a weight_map that names files in its own folder. Download it again.")
    return sorted(set(names))


def read_shape(path: Path) -> LlamaShape:
    config = read_json(path)
    if (family := config.get("model_type")) not in ("llama", "mistral"):
        raise StartupError(f"{path} describes a {family!r} model; only llama and mistral convert. {OTHER_CONVERTER}")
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
    values = config | rope

    def number(key: str, default: float | None = None) -> float:
        value = default if values.get(key) is None else values[key]
        if not isinstance(value, int | float) or not 0 < value < 2**32:
            raise StartupError(f"{path} needs a positive number for {key}, and has {value!r}.")
        return value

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


def read_tensor_table(path: Path) -> Mapping[str, LocalTensor]:
    try:
        tensors = SafetensorsLocal(path).tensors
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. The checkpoint needs this file.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(
            f"{path} is not a safetensors file: it is damaged, or a Git LFS pointer. Download it again."
        ) from error
    needed_bytes = max((tensor.data_range.offset + tensor.data_range.size for tensor in tensors.values()), default=0)
    if (size_bytes := path.stat().st_size) < needed_bytes:
        raise StartupError(f"{path} is cut short: {size_bytes:,} bytes of {needed_bytes:,}. Download it again.")
    return tensors


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shape = read_shape(folder / CONFIG_FILE)
        sharded = (folder / INDEX_FILE).exists() and not (folder / WEIGHTS_FILE).exists()
        self.weight_files = [
            folder / name for name in (shard_names(folder / INDEX_FILE) if sharded else [WEIGHTS_FILE])
        ]

    @cached_property
    def weights(self) -> Mapping[str, LocalTensor]:
        """By GGUF name, checked against config.json."""
        stored = {name: tensor for path in self.weight_files for name, tensor in read_tensor_table(path).items()}
        if self.shape.layers > len(stored):
            raise StartupError(f"{self.folder} has too few tensors for the {self.shape.layers:,} layers of its config.")
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.shape.layers)
        expected = self.shape.weight_shapes()
        found = {}
        for name, tensor in stored.items():
            gguf_name = names.get_name(name, try_suffixes=[".weight"])
            if name.endswith("inv_freq") or (gguf_name == "output.weight" and self.shape.tied_output):
                continue  # copies of what the config and the embedding already say
            if gguf_name not in expected or tensor.dtype not in STORED_KINDS:
                raise StartupError(
                    f"{self.folder} has {name} ({tensor.dtype}), which does not convert. {OTHER_CONVERTER}"
                )
            planned = PlannedTensor(gguf_name, expected[gguf_name], STORED_KINDS[tensor.dtype], [])
            if (tensor.shape, tensor.data_range.size) != (planned.shape, planned.nbytes):
                raise StartupError(
                    f"{self.folder} has {name} as {tensor.shape} in {tensor.data_range.size:,} bytes, but its config "
                    f"implies {planned.shape} in {planned.nbytes:,}. Take all the files from one checkpoint."
                )
            found[gguf_name] = tensor
        if missing := [name for name in expected if name not in found]:
            raise StartupError(f"{self.folder} has no weights for {missing[0]}. Download the checkpoint again.")
        return {name: found[name] for name in expected}

    @property
    def stored_kind(self) -> Kind:
        return STORED_KINDS[self.weights["token_embd.weight"].dtype]

    def tensors(self, matrix_kind: Kind) -> list[PlannedTensor]:
        planned = self.shape.derived_tensors()
        for name, tensor in self.weights.items():
            kind = matrix_kind if len(tensor.shape) == 2 else Kind.F32
            rotated = name.endswith(("attn_q.weight", "attn_k.weight"))
            planned.append(PlannedTensor(name, tensor.shape, kind, self.encoded_rows(tensor, kind, rotated)))
        return planned

    def encoded_rows(self, tensor: LocalTensor, kind: Kind, rotated: bool) -> Iterator[NDArray[Any]]:
        stored_kind, head_size = STORED_KINDS[tensor.dtype], self.shape.head_size
        row_bytes = tensor.shape[-1] * gguf.GGML_QUANT_SIZES[stored_kind][1]
        chunk_bytes = max(1, CHUNK_WEIGHTS // (head_size * tensor.shape[-1])) * head_size * row_bytes
        with tensor.data_range.filename.open("rb") as file:
            file.seek(tensor.data_range.offset)
            for start in range(0, tensor.data_range.size, chunk_bytes):
                rows = np.frombuffer(file.read(min(chunk_bytes, tensor.data_range.size - start)), np.uint8)
                if rotated:
                    # A checkpoint rotates row i of a head with row i + half; GGUF's llama rotates neighbours.
                    rows = rows.reshape(-1, 2, head_size // 2, row_bytes).swapaxes(1, 2)
                rows = rows.reshape(-1, row_bytes)
                yield rows if kind == stored_kind else gguf.quantize(gguf.dequantize(rows, stored_kind), kind)
