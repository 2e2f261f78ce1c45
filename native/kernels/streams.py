"""The kernels of a residual that is several streams side by side."""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value
from manyslot.native.kernels.maths import float_of, inverse_rms, sigmoid, times_sigmoid
from manyslot.native.kernels.matmul.encode import RUN, RUN_VALUES

T = TypeVar("T")
RUN_BYTES = 4 * RUN_VALUES
LEAST_MATCH = 1e-6


class StreamArguments(NamedTuple, Generic[T]):
    streams: T
    normed: T
    stride: T  # of both
    width: T  # of one stream
    norm_weights: T
    epsilon_bits: T
    branch: T
    branch_stride: T
    gates: T
    gate_stride: T
    key_norm: T  # only for n-grams


def _normalise(e: Emitter, isa: Isa, a: StreamArguments[Value], source: Value, target: Value, weights: Value) -> None:
    inverse = inverse_rms(e, isa, source, a.width, RUN_VALUES, float_of(a.epsilon_bits))
    with e.loop(0, a.width * 4, RUN_BYTES) as at:
        e.store(target + at, e.load(source + at, RUN) * inverse * e.load(weights + at, RUN))


@dataclass(frozen=True)
class NormStreams:
    """A tile is a token's stream. It first becomes the branch, or adds it with twice the sigmoid of its gate."""

    count: int
    branch: Literal["none", "becomes", "adds"]

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: StreamArguments[Value] = e.fields(arguments, StreamArguments)
        token, first = tile // self.count, tile % self.count * a.width * 4
        stream, branch = a.streams + token * a.stride + first, a.branch + token * a.branch_stride
        if self.branch == "adds":
            weight = sigmoid(isa, e.load(a.gates + token * a.gate_stride + tile % self.count * 4, F32)) * 2
        if self.branch != "none":
            with e.loop(0, a.width * 4, RUN_BYTES) as at:
                run = e.load(branch + at, RUN)
                e.store(stream + at, isa.fma(run, weight, e.load(stream + at, RUN)) if self.branch == "adds" else run)
        _normalise(e, isa, a, stream, a.normed + token * a.stride + first, a.norm_weights + first)


class MixArguments(NamedTuple, Generic[T]):
    normed: T
    gates: T
    stride: T  # of both
    stream_bytes: T
    width: T  # of what a tile writes
    target: T
    target_stride: T


@dataclass(frozen=True)
class MixStreams:
    """A tile is a token. It takes the mean of the normalised streams, each value times the sigmoid of its gate."""

    count: int

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: MixArguments[Value] = e.fields(arguments, MixArguments)
        with e.loop(0, a.width * 4, RUN_BYTES) as at:
            total = e.variable(e.constant(0, RUN))
            with e.loop(0, self.count) as stream:
                place = tile * a.stride + stream * a.stream_bytes + at
                total.set(total.get() + times_sigmoid(isa, e.load(a.normed + place, RUN), e.load(a.gates + place, RUN)))
            e.store(a.target + tile * a.target_stride + at, total.get() * (1 / self.count))


@dataclass(frozen=True)
class GateNgrams:
    """A tile is a token's stream. `gates` are keys: as well as its own matches `normed`, the stream gains the branch.

    What it gained, normalised, then takes the place of `normed`.
    """

    count: int

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: StreamArguments[Value] = e.fields(arguments, StreamArguments)
        token, first = tile // self.count, tile % self.count * a.width * 4
        stream, normed = (rows + token * a.stride + first for rows in (a.streams, a.normed))
        key, value = a.gates + token * a.gate_stride + first, a.branch + token * a.branch_stride
        _normalise(e, isa, a, key, key, a.key_norm + first)
        dots = e.variable(e.constant(0, RUN))
        with e.loop(0, a.width * 4, RUN_BYTES) as at:
            dots.set(isa.fma(e.load(key + at, RUN), e.load(normed + at, RUN), dots.get()))
        match = dots.get().fold(Value.__add__) / a.width.to(F32).call("llvm.sqrt.f32")
        root = match.at_least(-match).at_least(LEAST_MATCH).call("llvm.sqrt.f32")
        gate = sigmoid(isa, root.where(match > 0, (-root).where(match < 0, match)))
        with e.loop(0, a.width * 4, RUN_BYTES) as at:
            e.store(normed + at, gained := e.load(value + at, RUN) * gate)
            e.store(stream + at, e.load(stream + at, RUN) + gained)
        _normalise(e, isa, a, normed, normed, a.norm_weights + first)
