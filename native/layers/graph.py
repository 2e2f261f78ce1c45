"""Appends operations on rows of floats to a table: look-ups, norms and matmuls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES
from manyslot.native.compiler.library import Kernel, Library
from manyslot.native.host.memory import reserve
from manyslot.native.kernels.delta_net import StateLayout
from manyslot.native.kernels.matmul.encode import RUN_VALUES, Encode, EncodeArguments, Encoding, Source
from manyslot.native.kernels.matmul.finish import Finish, FinishedMatmul
from manyslot.native.kernels.matmul.matmul import MatmulArguments
from manyslot.native.kernels.matmul.on_amx import matmul_for
from manyslot.native.kernels.rows import CopyRows, DecodeRows, LookUpArguments
from manyslot.native.runtime.pass_inputs import AttentionWork
from manyslot.native.runtime.table import Count, Label, Numbers, Table
from manyslot.native.runtime.weights import ExpertMatrices, Matrix
from manyslot.native.settings import LARGEST_PASS_TOKENS


def row_stride(row_bytes: int) -> int:
    """An odd number of cache lines, or the same column of every row could share one cache set."""
    return (-(-row_bytes // CACHE_LINE_BYTES) | 1) * CACHE_LINE_BYTES


def float_bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def width_limit(*widths: int) -> dict[str, bool]:
    return {f"has widths of {widths}": all(width % RUN_VALUES == 0 for width in widths)}


@dataclass(frozen=True)
class Rows:
    """`each` rows of floats per token. A `source` other than "plain", and the scale, are applied as they are read."""

    address: int
    stride: int
    width: int
    count: Count
    each: int = 1
    source: Source = "plain"
    norm_weights: int = 0
    epsilon: float = 0.0
    scale: float = 1.0

    def normed(self, weights: NDArray[np.float32], epsilon: float) -> "Rows":
        return replace(self, source="normed", norm_weights=weights.ctypes.data, epsilon=epsilon)

    def gated(self, gate: Source) -> "Rows":
        return replace(self, source=gate, width=self.width // 2)

    def scaled(self, scale: float) -> "Rows":
        return replace(self, scale=self.scale * scale)

    def add_to(self, g: "Graph", residual: "Rows") -> None:
        g.encode(self, Encoding(), residual, adds=True)


Reads = tuple[Matrix | ExpertMatrices | AttentionWork | StateLayout, Rows]


class Graph:
    def __init__(self, library: Library, most_tokens: int, widest_row: int, workers: int) -> None:
        assert most_tokens <= LARGEST_PASS_TOKENS, "the matmul has room for no more"
        self.table, self.library, self.workers = Table(), library, workers
        self._most_tokens, self._widest_row = most_tokens, widest_row
        self._buffers: dict[tuple[str, int, int], NDArray[np.uint8]] = {}

    def run(
        self,
        label: Label,
        kernel: Kernel,
        arguments: Sequence[int],
        count: Count | int,
        each: int = 1,
        reads: Reads | None = None,
    ) -> NDArray[np.int64]:
        """`reads` is what a costly operation streams from memory, and for which rows. `manyslot plan` prices it."""
        return self.table.add(label, self.library.address(kernel), arguments, count, each)

    def rows(self, name: str, width: int, count: Count, each: int = 1) -> Rows:
        """Layers share the buffer of a name."""
        stride = row_stride(4 * width)
        if (name, stride, each) not in self._buffers:
            self._buffers[name, stride, each] = reserve(self._most_tokens * each * stride)
        return Rows(self._buffers[name, stride, each].ctypes.data, stride, width, count, each)

    def view(self, rows: Rows) -> NDArray[np.float32]:
        buffer = next(buffer for buffer in self._buffers.values() if buffer.ctypes.data == rows.address)
        return buffer.view(np.float32).reshape(-1, rows.stride // 4)[:, : rows.width]

    def embed(self, stack: Sequence[Matrix], tokens: Numbers, scale: float = 1.0) -> Rows:
        rows = self.rows("residual", stack[0].columns, tokens.count)
        self.decode_rows(stack, tokens, rows)
        if scale != 1:
            self.encode(rows.scaled(scale), Encoding(), rows)
        return rows

    def decode_rows(self, stack: Sequence[Matrix], tokens: Numbers, rows: Rows) -> None:
        (matrix,) = stack
        arguments = LookUpArguments(
            matrix.portions.ctypes.data, 0, tokens.address, rows.width, rows.address, rows.stride
        )
        self.run(Label.OTHER, DecodeRows(matrix.format), arguments, rows.count)

    def select(self, name: str, rows: Rows, indices: Numbers) -> Rows:
        chosen = self.rows(name, rows.width, indices.count)
        self.copy(rows, indices.address, chosen)
        return chosen

    def copy(self, rows: Rows, indices: int, target: Rows) -> None:
        arguments = LookUpArguments(rows.address, rows.stride, indices, rows.width, target.address, target.stride)
        self.run(Label.OTHER, CopyRows(), arguments, target.count, target.each)

    def as_floats(self, name: str, rows: Rows) -> Rows:
        floats = self.rows(name, rows.width, rows.count)
        self.encode(rows, Encoding(), floats)
        return floats

    def encode(self, rows: Rows, encoding: Encoding, target: Rows, *, adds: bool = False) -> None:
        arguments = EncodeArguments(
            *(rows.address, rows.stride, rows.width, target.address, target.stride),
            *(rows.norm_weights, float_bits(rows.epsilon), float_bits(rows.scale)),
        )
        label = Label.NORM if rows.source == "normed" else Label.ACTIVATION
        self.run(label, Encode(rows.source, encoding, adds), arguments, rows.count, rows.each)

    def activations(self, name: str, matrix: Matrix, count: Count, each: int) -> Rows:
        """Room for rows as `matrix` multiplies them, measured in whole runs of floats so that they can be copied."""
        encoding = Encoding.for_weights(matrix.format, self.library.isa)
        widest, used = (
            -(-encoding.row_bytes(values) // (4 * RUN_VALUES)) * RUN_VALUES
            for values in (self._widest_row, matrix.columns)
        )
        # One stride for all widths, since each stride is another kernel to compile.
        return replace(self.rows(name, widest, count, each), width=used)

    def encoded_for(self, matrices: Sequence[Matrix], rows: Rows) -> Iterator[Rows]:
        """Each lasts until the next."""
        encoded = None
        for matrix in matrices:
            activations = self.activations("activations", matrix, rows.count, rows.each)
            if (encoding := Encoding.for_weights(matrix.format, self.library.isa)) != encoded:
                self.encode(rows, encoded := encoding, activations)
            yield activations

    def project(self, name: str, rows: Rows, matrices: Sequence[Matrix]) -> Rows:
        """The matrices' outputs, side by side."""
        target = self.rows(name, sum(matrix.rows for matrix in matrices), rows.count)
        self.multiply(rows, matrices, target, adds=False)
        return target

    def multiply(
        self,
        rows: Rows,
        matrices: Sequence[Matrix],
        target: Rows,
        *,
        adds: bool,
        times: Count | int = 1,
        cap: float = 0.0,
    ) -> NDArray[np.int64]:
        """Returns the last matmul's arguments. `times` is 0 or 1. A `cap` bounds the outputs softly."""
        column = 0
        for matrix, activations in zip(matrices, self.encoded_for(matrices, rows), strict=True):
            place = target.address + 4 * column, target.stride
            arguments: tuple[int, ...] = MatmulArguments(
                matrix.portions.ctypes.data, matrix.columns, activations.address, rows.count.address, *place, adds
            )
            kernel = matmul_for(self.library, matrix.format, activations.stride)
            if matrix.biases is not None or cap:
                operand = float_bits(cap) if matrix.biases is None else matrix.biases.ctypes.data
                arguments += Finish(self.library.address(kernel), operand)
                kernel = FinishedMatmul("cap" if matrix.biases is None else "bias")
            stored = self.run(Label.PRODUCT, kernel, arguments, times, matrix.tiles, (matrix, activations))
            column += matrix.rows
        return stored
