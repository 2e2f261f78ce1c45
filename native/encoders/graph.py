"""What an encoder's formula is written in. It runs once, at load, and leaves a table of operations."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyslot.native.compiler.library import Kernel, Library
from manyslot.native.host.memory import reserve
from manyslot.native.kernels.encoders.attention import KEYS_READ_PAST_THE_END, AttendBothWays, AttentionArguments
from manyslot.native.kernels.encoders.chunks import (
    CHUNK_TOKENS,
    ONE_BITS,
    ChunkArguments,
    ChunkedMatmul,
    ChunkedMatmulWithGelu,
    GeluArguments,
)
from manyslot.native.kernels.encoders.pairs import encode_for, product_for
from manyslot.native.kernels.encoders.rows import (
    LayerNorm,
    LayerNormArguments,
    MeanArguments,
    MeanOfRows,
    Tanh,
    TanhArguments,
)
from manyslot.native.kernels.matmul.encode import Encode, EncodeArguments
from manyslot.native.kernels.matmul.matmul import MatmulArguments
from manyslot.native.kernels.rows import DecodeRows, LookUpArguments
from manyslot.native.layers.graph import float_bits, row_stride
from manyslot.native.runtime.table import Count, Label, Table
from manyslot.native.runtime.weights import Matrix, Weights

Floats = NDArray[np.float32]


class RowCount:
    """Counts a pass's tokens or its inputs, and the chunks that a matmul takes them in."""

    def __init__(self) -> None:
        self.rows, self.chunks = Count(), Count()

    def set(self, rows: int) -> None:
        self.rows.set(rows)
        self.chunks.set(-(-rows // CHUNK_TOKENS))


class PassInputs:
    """The inputs of one pass lie end to end, without padding."""

    def __init__(self, most_tokens: int) -> None:
        self.most_tokens = most_tokens
        self.tokens = np.zeros(most_tokens, np.int64)
        self.places = np.zeros(most_tokens, np.int64)  # each token's row among the embeddings of type and position
        self.queries = np.zeros((most_tokens, 4), np.int64)  # each a `Queries`
        self.pooled_bounds = np.zeros((most_tokens, 2), np.int64)
        self.token_count, self.input_count, self.queries_count = RowCount(), RowCount(), Count()


class Rows(NamedTuple):
    floats: Floats
    counted: RowCount

    @property
    def place(self) -> tuple[int, int]:
        """The address, and the stride."""
        return self.floats.ctypes.data, self.floats.strides[0]

    @property
    def width(self) -> int:
        return int(self.floats.shape[1])


class EncoderGraph:
    """A matmul's biases are added by the operation that reads its outputs."""

    def __init__(self, library: Library, weights: Weights, inputs: PassInputs) -> None:
        self.table, self.weights = Table(), weights
        self._library, self._inputs = library, inputs
        self._buffers: dict[tuple[str, int], Floats] = {}

    def rows(self, name: str, width: int, counted: RowCount) -> Rows:
        """Layers share the buffer of a name."""
        if (name, width) not in self._buffers:
            count = self._inputs.most_tokens + KEYS_READ_PAST_THE_END
            buffer = reserve(count * row_stride(4 * width)).view(np.float32)
            self._buffers[name, width] = buffer.reshape(count, -1)[:, :width]
        return Rows(self._buffers[name, width], counted)

    def embed(self, matrix: Matrix) -> Rows:
        x = self.rows("residual", matrix.columns, self._inputs.token_count)
        arguments = LookUpArguments(matrix.portions.ctypes.data, 0, self._inputs.tokens.ctypes.data, x.width, *x.place)
        self._run(Label.OTHER, DecodeRows(matrix.format), arguments, x.counted.rows)
        return x

    def norm(self, x: Rows, addends: Floats, weights: Floats, biases: Floats, epsilon: float) -> None:
        """`addends` is a bias, or has a row for each place that a token can have."""
        added = self._address(addends), self._inputs.places.ctypes.data, addends.strides[0] * (addends.ndim - 1)
        vectors = self._address(weights), self._address(biases)
        arguments = LayerNormArguments(*x.place, x.width, *added, *vectors, float_bits(epsilon))
        self._run(Label.NORM, LayerNorm(), arguments, x.counted.rows)

    def project(self, name: str, x: Rows, matrices: list[Matrix]) -> Rows:
        """The matrices' outputs, side by side."""
        target, column = self.rows(name, sum(matrix.rows for matrix in matrices), x.counted), 0
        for matrix in matrices:
            part = Rows(target.floats[:, column:], x.counted)
            self._multiply(self._encoded(x, matrix), matrix, part, adds=False)
            column += matrix.rows
        return target

    def add_product(self, x: Rows, rows: Rows, matrix: Matrix) -> None:
        self._multiply(self._encoded(rows, matrix), matrix, x, adds=True)

    def add_feed_forward(self, x: Rows, up: Matrix, up_biases: Floats, down: Matrix) -> None:
        widened, encode = self._activations("widened", down, x.counted), self._encode(down)
        kernel = ChunkedMatmulWithGelu(encode.encoding)
        arguments = self._matmul_arguments(self._encoded(x, up), up, widened, adds=False)
        arguments += GeluArguments(self._address(up_biases), self._library.address(encode))
        self._run(Label.PRODUCT, kernel, arguments, x.counted.chunks, -(-up.rows // kernel.band_rows))
        self._multiply(widened, down, x, adds=True)

    def attend(self, qkv: Rows, heads: int, query_biases: Floats, value_biases: Floats) -> Rows:
        width, (start, stride) = qkv.width // 3, qkv.place
        mixed = self.rows("mixed", width, qkv.counted)
        sources = start, start + 4 * width, start + 8 * width, self._address(query_biases), self._address(value_biases)
        queries, count = self._inputs.queries.ctypes.data, self._inputs.queries_count
        arguments = AttentionArguments(queries, count.address, *sources, *mixed.place)
        self._run(Label.ATTENTION, AttendBothWays(width // heads, stride), arguments, count, heads)
        return mixed

    def pool(self, name: str, x: Rows) -> Rows:
        pooled = self.rows(name, x.width, self._inputs.input_count)
        arguments = MeanArguments(*x.place, x.width, self._inputs.pooled_bounds.ctypes.data, pooled.place[0])
        self._run(Label.OTHER, MeanOfRows(), arguments, pooled.counted.rows)
        return pooled

    def tanh(self, x: Rows, biases: Floats) -> None:
        self._run(Label.ACTIVATION, Tanh(), TanhArguments(*x.place, x.width, self._address(biases)), x.counted.rows)

    def _encode(self, matrix: Matrix) -> Encode:
        return encode_for(matrix.format, self._library.isa)

    def _activations(self, name: str, matrix: Matrix, counted: RowCount) -> Rows:
        """One stride serves all widths, since each stride is another matmul to compile."""
        return self.rows(name, -(-self._encode(matrix).encoding.row_bytes(self.weights.widest_row) // 4), counted)

    def _encoded(self, x: Rows, matrix: Matrix) -> Rows:
        activations = self._activations("activations", matrix, x.counted)
        arguments = EncodeArguments(*x.place, matrix.columns, *activations.place, 0, 0, ONE_BITS, 0)
        self._run(Label.ACTIVATION, self._encode(matrix), arguments, x.counted.rows)
        return activations

    def _multiply(self, activations: Rows, matrix: Matrix, target: Rows, *, adds: bool) -> None:
        arguments = self._matmul_arguments(activations, matrix, target, adds=adds)
        self._run(Label.PRODUCT, ChunkedMatmul(), arguments, target.counted.chunks, matrix.tiles)

    def _matmul_arguments(self, activations: Rows, matrix: Matrix, target: Rows, *, adds: bool) -> tuple[int, ...]:
        (address, stride), counted = activations.place, activations.counted
        matmul = self._library.address(product_for(self._library, matrix.format, stride))
        return (
            *MatmulArguments(
                matrix.portions.ctypes.data, matrix.columns, address, counted.rows.address, *target.place, adds
            ),
            *ChunkArguments(matmul, stride, counted.chunks.address, matrix.rows),
        )

    def _address(self, floats: Floats) -> int:
        return int(self.table.keep(floats).ctypes.data)

    def _run(self, label: Label, kernel: Kernel, arguments: tuple[int, ...], count: Count, each: int = 1) -> None:
        self.table.add(label, self._library.address(kernel), arguments, count, each)
