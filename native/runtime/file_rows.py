"""A table too large to load, whose rows are read from the model's file as they are needed."""

import os
import weakref
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from manyslot.native.files.gguf_file import GgufFile, Tensor
from manyslot.native.runtime.decoding import decode

NGRAM_TABLE = "per_layer_token_embd.weight"
SAMPLED_ROWS = 1024


def stays_in_file(file: GgufFile, name: str) -> bool:
    """Gemma 4 has a tensor of the same name, which is loaded."""
    return name == NGRAM_TABLE and file.own_key("ple.layers") in file.metadata


class FileRows:
    """The file is not mapped: its pages would count as our memory, and if it shrank the process would be killed."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._row_bytes = tensor, tensor.nbytes // tensor.shape[0]

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self._tensor.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return descriptor

    def read(self, rows: Sequence[int]) -> NDArray[np.float32]:
        descriptor, size, tensor = self._descriptor, self._row_bytes, self._tensor
        offsets = [tensor.offset + row * size for row in rows]
        for offset in offsets:  # so that the disk gets all its requests at once
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        content = b"".join([os.pread(descriptor, size, offset) for offset in offsets])
        if len(content) < len(rows) * size:
            raise OSError(f"The model file {tensor.path} has shrunk while it was served. Restore it, and start again.")
        return decode(np.frombuffer(content, np.uint8).reshape(len(rows), size), tensor.kind)

    def sample(self) -> NDArray[np.float32]:
        count = self._tensor.shape[0]
        return self.read(range(0, count, -(-count // SAMPLED_ROWS)))
