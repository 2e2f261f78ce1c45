"""Reads a checkpoint folder: config.json, and safetensors weights in one file or several."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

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


def positive_number(path: Path, values: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if values.get(key) is None else values[key]
    if not isinstance(value, int | float) or not 0 < value < 2**32:
        raise StartupError(f"{path} needs a positive number for {key}, and has {value!r}.")
    return value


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


class Checkpoint(ABC):
    """A subclass knows a family's config and the names of its tensors."""

    default_quant = "Q4_K_M"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        sharded = (folder / INDEX_FILE).exists() and not (folder / WEIGHTS_FILE).exists()
        self.weight_files = [
            folder / name for name in (shard_names(folder / INDEX_FILE) if sharded else [WEIGHTS_FILE])
        ]

    @cached_property
    @abstractmethod
    def weights(self) -> Mapping[str, LocalTensor]:
        """By GGUF name, checked against config.json."""

    @abstractmethod
    def tensors(self, matrix_kind: Kind) -> list[PlannedTensor]: ...

    @abstractmethod
    def header(self, name: str) -> gguf.GGUFWriter:
        """Has the model's keys and its tokenizer."""

    @property
    def stored_kind(self) -> Kind:
        return STORED_KINDS[self.weights["token_embd.weight"].dtype]

    def stored_tensors(self, layers: int) -> dict[str, LocalTensor]:
        stored = {name: tensor for path in self.weight_files for name, tensor in read_tensor_table(path).items()}
        if layers > len(stored):
            raise StartupError(f"{self.folder} has too few tensors for the {layers:,} layers of its config.")
        return stored

    def checked(
        self,
        stored: Mapping[str, LocalTensor],
        rename: Callable[[str], str | None],
        expected: Mapping[str, tuple[int, ...]],
    ) -> dict[str, LocalTensor]:
        """`rename` gives a tensor's GGUF name, or None if the model does without it."""
        found = {}
        for name, tensor in stored.items():
            if (gguf_name := rename(name)) is None:
                continue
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

    def encoded_rows(
        self, tensor: LocalTensor, kind: Kind, skipped_rows: int = 0, rotated_head_size: int = 0
    ) -> Iterator[NDArray[Any]]:
        stored_kind, together = STORED_KINDS[tensor.dtype], rotated_head_size or 1
        row_bytes = tensor.shape[-1] * gguf.GGML_QUANT_SIZES[stored_kind][1]
        chunk_bytes = max(1, CHUNK_WEIGHTS // (together * tensor.shape[-1])) * together * row_bytes
        with tensor.data_range.filename.open("rb") as file:
            file.seek(tensor.data_range.offset + skipped_rows * row_bytes)
            for start in range(skipped_rows * row_bytes, tensor.data_range.size, chunk_bytes):
                rows = np.frombuffer(file.read(min(chunk_bytes, tensor.data_range.size - start)), np.uint8)
                if rotated_head_size:
                    # A checkpoint rotates row i of a head with row i + half; GGUF's llama rotates neighbours.
                    rows = rows.reshape(-1, 2, rotated_head_size // 2, row_bytes).swapaxes(1, 2)
                rows = rows.reshape(-1, row_bytes)
                yield rows if kind == stored_kind else gguf.quantize(gguf.dequantize(rows, stored_kind), kind)
