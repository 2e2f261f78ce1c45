"""Appends operations on rows of floats to a table: look-ups, norms and matmuls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES
from manyslot.native.compiler.library import Kernel, Library
from manyslot.native.host.memory import reserve
from manyslot.native.host.shares import token_parts
from manyslot.native.kernels.matmul.encode import RUN_VALUES, WITHOUT_OPERAND, Encode, EncodeArguments, Encoding, Source
from manyslot.native.kernels.matmul.matmul import MatmulArguments
from manyslot.native.kernels.matmul.on_amx import matmul_for
from manyslot.native.kernels.matmul.product import Product, ProductArguments
from manyslot.native.kernels.recurrent.states import StateLayout
from manyslot.native.kernels.rows import CopyRows, DecodeRows, LookUpArguments
from manyslot.native.layers.followers import FOLLOWED_COLUMNS, FOLLOWED_TOKENS, Followers, Output, Parts, block_start
from manyslot.native.runtime.attention_work import AttentionWork
from manyslot.native.runtime.sparse_work import Choosers
from manyslot.native.runtime.table import Count, Entry, Label, Numbers, Table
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
        return replace(self, source=gate, width=self.width if gate in WITHOUT_OPERAND else self.width // 2)

    def scaled(self, scale: float) -> "Rows":
        return replace(self, scale=self.scale * scale)

    def columns(self, first: int, width: int) -> "Rows":
        return replace(self, address=self.address + 4 * first, width=width)

    @property
    def is_gated(self) -> bool:
        return self.source not in ("plain", "normed")

    def add_to(self, g: "Graph", residual: "Rows") -> None:
        g.encode(self, Encoding(), residual, adds=True)


Reads = tuple[Matrix | ExpertMatrices | AttentionWork | Choosers | StateLayout, Rows]
Encoded = dict[Encoding, Rows]  # the same rows, as different formats multiply them


class Graph:
    def __init__(self, library: Library, most_tokens: int, widest_row: int, workers: int) -> None:
        assert most_tokens <= LARGEST_PASS_TOKENS, "the matmul has room for no more"
        self.table, self.library, self.workers = Table(workers), library, workers
        self._most_tokens, self._widest_row = most_tokens, widest_row
        self._buffers: dict[tuple[str, int, int], NDArray[np.uint8]] = {}
        self.followers = Followers(self.table, library)

    def run(
        self,
        label: Label,
        kernel: Kernel,
        arguments: Sequence[int],
        count: Count | int,
        each: int | tuple[int, ...] = 1,
        reads: Reads | None = None,
        *,
        is_light: bool = False,
    ) -> Entry:
        """`reads` is what a costly operation streams from memory, and for which rows. `manyslot plan` prices it."""
        return self.table.add(label, self.library.address(kernel), arguments, count, each, is_light=is_light)

    def follow(self, entry: Entry, parts: Parts) -> None:
        self.followers.attach(entry, parts, self._most_tokens)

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
        self.run(Label.OTHER, DecodeRows(matrix.format), arguments, rows.count, is_light=True)

    def select(self, name: str, rows: Rows, indices: Numbers) -> Rows:
        chosen = self.rows(name, rows.width, indices.count)
        self.copy(rows, indices.address, chosen)
        return chosen

    def copy(self, rows: Rows, indices: int, target: Rows) -> None:
        arguments = LookUpArguments(rows.address, rows.stride, indices, rows.width, target.address, target.stride)
        self.run(Label.OTHER, CopyRows(), arguments, target.count, target.each, is_light=True)

    def as_floats(self, name: str, rows: Rows) -> Rows:
        floats = self.rows(name, rows.width, rows.count)
        self.encode(rows, Encoding(), floats)
        return floats

    def encode(self, rows: Rows, encoding: Encoding, target: Rows, *, adds: bool = False) -> None:
        arguments = EncodeArguments(
            *(rows.address, rows.stride, rows.width, target.address, target.stride),
            *(rows.norm_weights, float_bits(rows.epsilon), float_bits(rows.scale), rows.width),
        )

        def block(row: int, first: int) -> tuple[EncodeArguments[int], int]:
            source, values = rows.address + 4 * first, min(FOLLOWED_COLUMNS, rows.width - first)
            return arguments._replace(
                source=source, values=values, target=target.address + encoding.row_bytes(first)
            ), row

        kernel, label = Encode(rows.source, encoding, adds), Label.NORM if rows.source == "normed" else Label.ACTIVATION
        entry = self.run(label, kernel, arguments, rows.count, rows.each, is_light=True)
        if rows.is_gated:
            self.follow(
                entry, Parts([rows.address], lambda row, column: (row, block_start(column % rows.width)), block)
            )

    def encoding(self, matrix: Matrix) -> Encoding:
        return Encoding.for_weights(matrix.format, self.library.isa)

    def activations(self, name: str, matrices: Sequence[Matrix], count: Count, each: int) -> Encoded:
        """Room for rows as the matrices multiply them, measured in whole runs of floats so that they can be copied."""
        room = {}
        for index, encoding in enumerate(dict.fromkeys(map(self.encoding, matrices))):
            widest, used = (
                -(-encoding.row_bytes(values) // (4 * RUN_VALUES)) * RUN_VALUES
                for values in (self._widest_row, matrices[0].columns)
            )
            # One stride for all widths, since each stride is another kernel to compile.
            room[encoding] = replace(self.rows(f"{name} {index}", widest, count, each), width=used)
        return room

    def encoded_for(self, matrices: Sequence[Matrix], rows: Rows, name: str = "activations") -> Encoded:
        """They last until the next call with that name. Gated rows are encoded while others are still being read."""
        encoded = self.activations(f"gated {name}" if rows.is_gated else name, matrices, rows.count, rows.each)
        with self.table.together():
            for encoding, activations in encoded.items():
                self.encode(rows, encoding, activations)
        return encoded

    def project(self, name: str, rows: Rows | Encoded, matrices: Sequence[Matrix]) -> Rows:
        """The matrices' outputs, side by side."""
        count = (rows if isinstance(rows, Rows) else rows[self.encoding(matrices[0])]).count
        target = self.rows(name, sum(matrix.rows for matrix in matrices), count)
        self.multiply(rows, matrices, target, adds=False)
        return target

    def multiply(
        self, rows: Rows | Encoded, matrices: Sequence[Matrix], target: Rows, *, adds: bool, cap: float = 0.0
    ) -> NDArray[np.int64]:
        """Returns the last matmul's arguments. A `cap` bounds the outputs softly."""
        encoded = self.encoded_for(matrices, rows) if isinstance(rows, Rows) else rows
        isa, tiles, column = self.library.isa, sum(matrix.tiles for matrix in matrices), 0
        parts = [tokens and token_parts(tiles, tokens, self.workers) for tokens in range(self._most_tokens + 1)]
        assert max(parts[: FOLLOWED_TOKENS + 1]) == 1, "followers count whole tiles"
        with self.table.together():
            for matrix in matrices:
                activations, place = encoded[self.encoding(matrix)], (target.address + 4 * column, target.stride)
                count, matmul = activations.count, matmul_for(self.library, matrix.format, activations.stride)
                kernel = Product("bias" if matrix.biases is not None else "cap" if cap else "none")
                operand = float_bits(cap) if matrix.biases is None else matrix.biases.ctypes.data
                arguments = (
                    *MatmulArguments(
                        matrix.portions.ctypes.data, matrix.columns, activations.address, count.address, *place, adds
                    ),
                    *ProductArguments(
                        self.library.address(matmul), activations.stride, self.table.constant(parts), operand
                    ),
                )
                by_count = tuple(matrix.tiles * each for each in parts)
                entry = self.run(Label.PRODUCT, kernel, arguments, count, by_count, (matrix, activations))
                entry.streams = partial(matrix.first_streams, matrix.format.striping(isa))
                places = [(0, first) for first in range(column, column + matrix.rows, isa.tile_rows)]
                self.followers.offer(entry, Output(target.address, places, FOLLOWED_TOKENS))
                column += matrix.rows
        return entry.arguments
