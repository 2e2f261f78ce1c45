"""Writes a GGUF file a few rows at a time, so that a model of any size needs little memory."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFWriter
from numpy.typing import NDArray

from manyslot.native.files.gguf_file import BLOCK_SIZES, AnyKind

CHUNK_WEIGHTS = 1 << 22


class PlannedTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: AnyKind
    chunks: Iterable[NDArray[Any]]  # its encoded bytes in order; a generator, unless the tensor is small

    @property
    def nbytes(self) -> int:
        block_weights, block_bytes = BLOCK_SIZES[self.kind]
        return math.prod(self.shape) // block_weights * block_bytes


def write_gguf(
    path: Path,
    header: GGUFWriter,
    tensors: Sequence[PlannedTensor],
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> None:
    """`header` holds the metadata. gguf's own writer wants each tensor whole, so it writes only the tables."""
    for tensor in tensors:
        kind: Any = tensor.kind  # only its number is written, so gguf need not know it
        header.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
    with closing(header):
        header.write_header_to_file(path)
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    total_bytes, done_bytes = sum(tensor.nbytes for tensor in tensors), 0
    with path.open("ab") as file:
        header.write_padding(file, file.tell())
        for tensor in tensors:
            written_bytes = sum(file.write(np.ascontiguousarray(chunk).data) for chunk in tensor.chunks)
            assert written_bytes == tensor.nbytes, tensor.name
            header.write_padding(file, written_bytes)
            done_bytes += written_bytes
            on_progress(done_bytes / total_bytes)
