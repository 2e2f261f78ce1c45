"""Multiplies a mixer's heads by gates that its first projection gave."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value, vector
from manyslot.native.kernels.attention.codes import CHUNK_VALUES
from manyslot.native.kernels.maths import float_of, inverse_rms, silu, times_sigmoid

T = TypeVar("T")


class GateArguments(NamedTuple, Generic[T]):
    mixed: T
    mixed_stride: T
    gates: T
    gate_stride: T
    heads: T
    places: T  # of each head's gates, in bytes along their row
    norm_weights: T
    epsilon_bits: T


@dataclass(frozen=True)
class GateHeads:
    """A tile is a token, gated in place. A head that is RMS-normalised takes SiLU of its gate, others a sigmoid."""

    head_size: int
    has_norm: bool

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: GateArguments[Value] = e.fields(arguments, GateArguments)
        size, chunk = 4 * self.head_size, vector(F32, CHUNK_VALUES)
        with e.loop(0, a.heads) as head:
            mixed = a.mixed + tile * a.mixed_stride + head * size
            gates = a.gates + tile * a.gate_stride + e.load(a.places + head * 8)
            if self.has_norm:
                inverse = inverse_rms(e, isa, mixed, e.constant(self.head_size), CHUNK_VALUES, float_of(a.epsilon_bits))
            with e.loop(0, size, 4 * CHUNK_VALUES) as at:
                x, gate = e.load(mixed + at, chunk), e.load(gates + at, chunk)
                if self.has_norm:
                    e.store(mixed + at, x * inverse * e.load(a.norm_weights + at, chunk) * silu(isa, gate))
                else:
                    e.store(mixed + at, times_sigmoid(isa, x, gate))
