"""Reads a GGUF file's metadata and tensors, trusting none of its counts.

gguf's own reader makes an array for every token, which takes many seconds on a large vocabulary.
"""

import math
import mmap
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from manyslot.native.errors import StartupError

SCALAR_CODES = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}
LENGTH = struct.Struct("<Q")
MOST_ENTRIES = 1 << 20
CUT_SHORT = "is cut short. Download or copy it again"
# They lie beside models in their repositories. The key is `general.type`.
COMPANIONS = {"mmproj": "a projector for images or sound", "imatrix": "an importance matrix", "adapter": "an adapter"}


class NewerKind(IntEnum):
    """The formats that llama.cpp reads and the gguf package does not name yet."""

    Q2_0 = 42
    F8_E4M3 = 43


AnyKind = GGMLQuantizationType | NewerKind
BLOCK_SIZES: dict[Any, tuple[int, int]] = {NewerKind.Q2_0: (64, 18), NewerKind.F8_E4M3: (1, 1), **GGML_QUANT_SIZES}
KINDS = {int(kind): kind for kind in BLOCK_SIZES}


class Defect(Exception):
    """Completes the sentence "The model file X ..."."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # as in numpy: the last axis is contiguous
    kind: AnyKind
    offset: int
    path: Path = Path()  # a split model has several

    @property
    def nbytes(self) -> int:
        block_values, block_bytes = BLOCK_SIZES[self.kind]
        return math.prod(self.shape) // block_values * block_bytes

    def slice(self, index: int) -> "Tensor":
        """It is sliced along its first axis."""
        return replace(self, shape=self.shape[1:], offset=self.offset + index * (self.nbytes // self.shape[0]))


class Strings(Sequence[str]):
    """An array of strings, decoded only if someone looks inside."""

    def __init__(self, encoded: bytes, count: int) -> None:
        self._encoded, self._count = encoded, count

    def encoded(self) -> Iterator[bytes]:
        end = 0
        for _ in range(self._count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(self._encoded, end)[0]
            yield self._encoded[start:end]

    @cached_property
    def _decoded(self) -> list[str]:
        return [string.decode(errors="replace") for string in self.encoded()]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._decoded[index]


class Cursor:
    def __init__(self, content: bytes | mmap.mmap) -> None:
        self.content, self.at = content, 0

    def take(self, count: int) -> bytes:
        if self.at + count > len(self.content):
            raise Defect(CUT_SHORT)
        self.at += count
        return self.content[self.at - count : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        return self.take(self.number("<Q")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("<I")
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self.number(self._code(kind))
        kind, count = self.number("<I"), self.number("<Q")
        if kind == GGUFValueType.STRING:
            return Strings(self._encoded_strings(count), count)
        code = self._code(kind)
        return np.frombuffer(self.take(count * struct.calcsize(code)), code)

    def _code(self, kind: GGUFValueType) -> str:
        if kind not in SCALAR_CODES:
            raise Defect(f"is damaged: its metadata has a value of the unknown type {kind}")
        return SCALAR_CODES[kind]

    def _encoded_strings(self, count: int) -> bytes:
        end, content, length_at = self.at, self.content, LENGTH.unpack_from
        if end + count * LENGTH.size > len(content):
            raise Defect(CUT_SHORT)
        try:
            for _ in range(count):
                end += length_at(content, end)[0] + 8
        except (struct.error, OverflowError):
            raise Defect(CUT_SHORT) from None
        return self.take(end - self.at)

    def tensor(self) -> Tensor:
        name, rank = self.string(), self.number("<I")
        if not 1 <= rank <= 4:
            raise Defect(f"is damaged: tensor {name[:80]!r} has {rank} dimensions")
        shape = tuple(reversed([self.number("<Q") for _ in range(rank)]))
        kind, offset = self.number("<I"), self.number("<Q")
        if kind not in KINDS:
            raise Defect(f"stores tensor {name[:80]!r} in the unknown format {kind}. Use a Q4_0 or Q4_K_M file")
        if shape[-1] % BLOCK_SIZES[kind][0]:
            raise Defect(f"is damaged: the rows of tensor {name[:80]!r} are not whole blocks")
        return Tensor(name, shape, KINDS[kind], offset)


class GgufPart:
    """One file. Raises `StartupError` unless the header is whole and every tensor lies inside the file."""

    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        try:
            if self.path.exists() and not self.path.is_file():
                raise Defect("is not a regular file. Give -m a GGUF file")
            with self.path.open("rb") as file:
                if not os.fstat(file.fileno()).st_size:
                    raise Defect("is empty. Download or copy it again")
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    self._parse(Cursor(content))
        except Defect as defect:
            raise self.error(str(defect)) from None
        except OSError as error:
            raise self.error(f"cannot be opened: {error.strerror}. Check the path given to -m") from None

    def error(self, defect: str) -> StartupError:
        return StartupError(f"The model file {self.path} {defect}.")

    def _parse(self, cursor: Cursor) -> None:
        if cursor.content[:19] == b"version https://git":
            raise Defect("is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself")
        if cursor.take(4) != b"GGUF":
            raise Defect("is not a GGUF file. Give -m a GGUF file or a checkpoint folder")
        if (version := cursor.number("<I")) not in (2, 3):
            raise Defect(f"has GGUF version {version}; only little-endian versions 2 and 3 are read. Convert it again")
        tensor_count, key_count = cursor.number("<Q"), cursor.number("<Q")
        if max(tensor_count, key_count) > MOST_ENTRIES:
            raise Defect(f"is damaged: it claims {tensor_count:,} tensors and {key_count:,} settings")
        self.metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
        tensors = [cursor.tensor() for _ in range(tensor_count)]
        alignment = self.metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise Defect("is damaged: general.alignment is not a positive number")
        start = cursor.at + -cursor.at % alignment
        self.tensors = {t.name: replace(t, offset=start + t.offset, path=self.path) for t in tensors}
        if len(self.tensors) < tensor_count:
            raise Defect("is damaged: two tensors share a name")
        end = max((tensor.offset + tensor.nbytes for tensor in self.tensors.values()), default=cursor.at)
        if end > len(cursor.content):
            raise Defect(f"has {len(cursor.content):,} of its {end:,} bytes: it {CUT_SHORT}")
        following = end + -end % alignment
        if cursor.content[following : following + 4] == b"GGUF":
            raise Defect(
                "is parts joined end to end. Give -m the first part, or join them with llama-gguf-split --merge"
            )


class GgufFile(GgufPart):
    """A whole model: the metadata of the file named, and the tensors of all its parts."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        if companion := COMPANIONS.get(str(self.metadata.get("general.type"))):
            raise self.error(f"is {companion}, not a model. Give -m the model's own file")
        count, number = self.metadata.get("split.count", 1), self.metadata.get("split.no", 0)
        if type(count) is not int or type(number) is not int:
            raise self.error("is damaged: split.count or split.no is not a whole number")
        if count > 1:
            self._add_parts(count, number)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def own_key(self, name: str) -> str:
        """The whole name of a key that is under the model's architecture."""
        return f"{self.metadata.get('general.architecture')}.{name}"

    def _add_parts(self, count: int, number: int) -> None:
        def ending(number: int) -> str:
            return f"-{number + 1:05}-of-{count:05}.gguf"

        if number:
            raise self.error(f"is part {number + 1} of {count}. Give -m the first, whose name ends in {ending(0)}")
        if not self.path.name.endswith(ending(0)):
            raise self.error(f"is the first of {count} parts, so its name must end in {ending(0)}. Rename it")
        tensors = dict(self.tensors)
        for later in range(1, count):
            if not (path := self.path.with_name(self.path.name.removesuffix(ending(0)) + ending(later))).exists():
                raise self.error(f"lacks part {later + 1} of {count}. Put {path.name} beside it")
            part = GgufPart(path)
            if str(part.metadata.get("split.no")) != str(later) or part.tensors.keys() & tensors.keys():
                raise part.error(f"is not part {later + 1} of this model. Download the parts again")
            tensors |= part.tensors
        self.tensors = tensors

    def read(self, tensor: Tensor) -> NDArray[np.uint8]:
        content = np.empty(tensor.nbytes, np.uint8)
        self.read_into(content, tensor, 0)
        return content

    def read_into(self, buffer: NDArray[np.uint8], tensor: Tensor, first_byte: int) -> None:
        # Not mapped: mapped pages would count as our memory, and a file that shrinks would kill the process.
        try:
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset + first_byte)
                if file.readinto(buffer.data) < len(buffer):
                    raise self.error("changed while it was being read. Start again once it is whole")
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None
