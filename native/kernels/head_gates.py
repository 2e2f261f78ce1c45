"""Multiplies a mixer's heads by gates that its first projection gave."""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value, vector
from manyslot.native.kernels.attention.codes import CHUNK_VALUES
from manyslot.native.kernels.maths import float_of, inverse_rms, silu, times_sigmoid

T = TypeVar("T")
# A "lone sigmoid" is one gate for a whole head. After "silu, norm", each head has norm weights of its own.
Gating = Literal["sigmoid", "lone sigmoid", "norm, silu", "norm, sigmoid", "silu, norm"]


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
    """A tile is a token, gated in place."""

    head_size: int
    gating: Gating

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: GateArguments[Value] = e.fields(arguments, GateArguments)
        size, chunk = 4 * self.head_size, vector(F32, CHUNK_VALUES)
        with e.loop(0, a.heads) as head:
            mixed = a.mixed + tile * a.mixed_stride + head * size
            gates = a.gates + tile * a.gate_stride + e.load(a.places + head * 8)
            weights = a.norm_weights + head * size if self.gating == "silu, norm" else a.norm_weights
            for step in self.gating.split(", "):
                if step == "norm":
                    count, epsilon = e.constant(self.head_size), float_of(a.epsilon_bits)
                    inverse = inverse_rms(e, isa, mixed, count, CHUNK_VALUES, epsilon)
                with e.loop(0, size, 4 * CHUNK_VALUES) as at:
                    x = e.load(mixed + at, chunk)
                    if step == "norm":
                        x = x * inverse * e.load(weights + at, chunk)
                    elif step == "silu":
                        x *= silu(isa, e.load(gates + at, chunk))
                    else:
                        x = times_sigmoid(
                            isa, x, e.load(gates + at, chunk) if step == "sigmoid" else x.like(e.load(gates, F32))
                        )
                    e.store(mixed + at, x)
