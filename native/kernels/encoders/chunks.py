"""Runs the matmul over any number of tokens, a chunk at a time.

An encoder's matrices are small and its passes long. So a tile is a chunk of the tokens by a band of the output rows:
there are tiles for many workers, and a worker's share of them keeps to the same tokens from one operation to the next.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import Value
from manyslot.native.kernels.maths import exp
from manyslot.native.kernels.matmul.encode import EncodeArguments, Encoding
from manyslot.native.kernels.matmul.matmul import MatmulArguments

T = TypeVar("T")
CHUNK_TOKENS = 96
ONE_BITS = 0x3F800000
# Of formula 7.1.26 in Abramowitz and Stegun, which is within 1.5e-7 of erfc.
_ERFC_SCALE, _ERFC_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


class ChunkArguments(NamedTuple, Generic[T]):
    """These follow the `MatmulArguments`, which are those of all the tokens."""

    matmul: T  # the kernel
    activation_stride: T
    chunk_count_at: T
    rows: T


class GeluArguments(NamedTuple, Generic[T]):
    """These follow the `ChunkArguments`."""

    biases: T
    encode: T  # the kernel


def _chunk_of(
    e: Emitter, arguments: Value, tile: Value, band_rows: int
) -> tuple[MatmulArguments[Value], ChunkArguments[Value], Value, Value]:
    """Returns the matmul's arguments for this tile's chunk, the others, the chunk's tokens and the band's first row."""
    a: MatmulArguments[Value] = e.fields(arguments, MatmulArguments)
    c: ChunkArguments[Value] = e.fields(arguments + 8 * len(a), ChunkArguments)
    bands, all_tokens, chunks = (
        (c.rows + (band_rows - 1)) // band_rows,
        e.load(a.token_count_at),
        e.load(c.chunk_count_at),
    )
    first, end = (all_tokens * (tile // bands + offset) // chunks for offset in (0, 1))
    e.store(count_at := e.stack(8), end - first)
    activations, target = a.activations + first * c.activation_stride, a.target + first * a.target_stride
    own = a._replace(activations=activations, token_count_at=count_at, target=target)
    return own, c, end - first, tile % bands * band_rows


def _on_stack(e: Emitter, record: tuple[Value, ...]) -> Value:
    e.store_fields(address := e.stack(8 * len(record)), record)
    return address


@dataclass(frozen=True)
class ChunkedMatmul:
    """A band is one tile of the matmul."""

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a, c, _, first_row = _chunk_of(e, arguments, tile, isa.tile_rows)
        e.call_address(c.matmul, _on_stack(e, a), first_row // isa.tile_rows, e.parameters[2])


@dataclass(frozen=True)
class ChunkedMatmulWithGelu:
    """The target is the next matmul's activations. Only a band of floats exists at a time, on the stack."""

    encoding: Encoding

    @property
    def band_rows(self) -> int:
        return max(self.encoding.block_values, 128)

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a, c, tokens, first_row = _chunk_of(e, arguments, tile, self.band_rows)
        g: GeluArguments[Value] = e.fields(arguments + 8 * (len(a) + len(c)), GeluArguments)
        rows, stride = (c.rows - first_row).at_most(self.band_rows), 4 * self.band_rows + CACHE_LINE_BYTES
        floats, worker = e.stack(CHUNK_TOKENS * stride), e.parameters[2]
        into_floats = _on_stack(e, a._replace(target=floats - first_row * 4, target_stride=e.constant(stride)))
        with e.loop(first_row // isa.tile_rows, (first_row + rows) // isa.tile_rows) as matmul_tile:
            e.call_address(c.matmul, into_floats, matmul_tile, worker)
        target, none = a.target + first_row // self.encoding.block_values * self.encoding.block_bytes, e.constant(0)
        places = floats, e.constant(stride), rows, target, a.target_stride
        encoded = _on_stack(e, EncodeArguments(*places, none, none, e.constant(ONE_BITS), none))
        with e.loop(0, tokens) as token, e.loop(0, rows * 4, 4 * isa.lanes) as at:
            place, biases = floats + token * stride + at, e.load(g.biases + first_row * 4 + at, isa.floats)
            e.store(place, exact_gelu(isa, e.load(place, isa.floats) + biases))
        with e.loop(0, tokens) as token:
            e.call_address(g.encode, encoded, token, worker)


def exact_gelu(isa: Isa, x: Value) -> Value:
    """BERT's is x times the normal distribution function, not the approximation by tanh."""
    size = x.at_least(-x)
    t = x.like(1) / isa.fma(size, _ERFC_SCALE * 0.5**0.5, 1)
    series = x.like(_ERFC_TERMS[0] / 2)
    for term in _ERFC_TERMS[1:]:
        series = isa.fma(series, t, term / 2)
    return x.at_least(0) - series * t * size * exp(isa, x * x * -0.5)
