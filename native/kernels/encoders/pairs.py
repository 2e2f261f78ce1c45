"""Lets x86 without VNNI multiply Q8_0 in three instructions a vector, where weights of either sign need four.

`pmaddubsw` adds two products of an unsigned and a signed byte, and saturates at 32,767. Weights that are raised by 128
cannot reach that if the two activations add up to at most 128. So an encoder scales each block of activations by its
largest value or sum of a pair, on every CPU, and the integer dots stay exact.
"""

from dataclasses import dataclass

from gguf import GGMLQuantizationType as Kind

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa, WidePartials
from manyslot.native.compiler.library import Kernel, Library
from manyslot.native.compiler.value import F32, I8, I32, Value
from manyslot.native.compiler.x86 import Avx2
from manyslot.native.kernels.maths import byte_scale, magnitudes
from manyslot.native.kernels.matmul.description import Format
from manyslot.native.kernels.matmul.encode import RUN, RUN_VALUES, Encode, EncodeArguments, Encoding
from manyslot.native.kernels.matmul.matmul import Matmul
from manyslot.native.kernels.matmul.on_amx import matmul_for


class _LikeVnni(WidePartials):
    """Goes before a set that has `pmaddubsw`. The weights stay signed in memory, as that set repacked them."""

    signed_offset, starts_as_float, spare_tokens = 128, True, 0

    def dot4(self, partial: Value, weights: Value, activations: Value, *, signed: bool) -> Value:
        raised = (weights.view(I8) ^ -128).view(I32)
        pairs = super().dot4(partial.like(0), raised, activations, signed=False)
        return self.dot2(partial, pairs, partial.like(0x10001))


def _for_pairs(isa: Isa) -> Isa:
    if not isinstance(isa, Avx2) or isinstance(isa, WidePartials):
        return isa
    variant: Isa = type("ForPairs", (_LikeVnni, type(isa)), {})()
    return variant


@dataclass(frozen=True)
class EncodeInPairs(Encode):
    """Takes a plain row, and no scale."""

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: EncodeArguments[Value] = e.fields(arguments, EncodeArguments)
        row, target, blocks = (
            a.source + tile * a.source_stride,
            a.target + tile * a.target_stride,
            a.values // RUN_VALUES,
        )
        block_bytes = self.encoding.block_bytes
        # In separate loops, each block's long chain of reductions overlaps its neighbours'.
        with e.loop(0, blocks) as block:
            run = e.load(row + block * (4 * RUN_VALUES), RUN)
            sums = run + run.shuffle(lane ^ 1 for lane in range(RUN_VALUES))
            # A sum then scales to at most 127, and rounding its two terms adds at most 1.
            scale = byte_scale(magnitudes(run).at_least(magnitudes(sums)))
            e.store(target + block * block_bytes + self.encoding.scale_at, scale)
        with e.loop(0, blocks) as block:
            record = target + block * block_bytes
            scale = e.load(record + self.encoding.scale_at, F32)
            self._write_block(e, _for_pairs(isa), row + block * (4 * RUN_VALUES), scale, record)


@dataclass(frozen=True)
class MatmulOfPairs(Matmul):
    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        super().emit(e, _for_pairs(isa), arguments, tile)


def encode_for(weights: Format, isa: Isa) -> Encode:
    if weights.kind == Kind.Q8_0:
        return EncodeInPairs("plain", Encoding.for_weights(weights, _for_pairs(isa)), adds=False)
    return Encode("plain", Encoding.for_weights(weights, isa), adds=False)


def product_for(library: Library, weights: Format, activation_stride: int) -> Kernel:
    """Multiplies what `encode_for` wrote."""
    if weights.kind == Kind.Q8_0 and _for_pairs(library.isa) is not library.isa:
        return MatmulOfPairs(weights, activation_stride)
    return matmul_for(library, weights, activation_stride)
