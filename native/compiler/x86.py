"""The instruction sets of x86-64. Each states only how it differs from the one before."""

from collections.abc import Sequence

import llvmlite.binding as llvm

from manyslot.native.compiler.isa import Modern, WidePartials, byte_table
from manyslot.native.compiler.value import I8, I16, I32, Value, vector


class Avx2(Modern):
    name = "avx2"
    features: tuple[str, ...] = ("avx2", "fma", "f16c", "bmi2")
    lanes, panels, tile_tokens, float_tile_tokens = 8, 2, 5, 6
    attention_rows, attention_vectors = 6, 2
    spare_tokens = 1
    unpacks_small_blocks = True

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        return byte_table(table, nibbles).call("llvm.x86.avx2.pshuf.b", nibbles.view(I8)).view(I32)

    def dot4(self, partial: Value, weights: Value, activations: Value, *, signed: bool) -> Value:
        w, a = weights.view(I8), activations.view(I8)
        if signed:  # Raised by 128 instead, a pair of products could saturate.
            w, a = w.call("llvm.x86.avx2.psign.b", w), a.call("llvm.x86.avx2.psign.b", w)
        return (partial.view(I16) + w.call("llvm.x86.avx2.pmadd.ub.sw", a, result=vector(I16, 16))).view(I32)

    def widen(self, partial: Value, factor: Value | None) -> Value:
        return self._pair_sums(partial, partial.like(0x10001) if factor is None else factor)

    def as_factor(self, factors: Value) -> Value:
        return factors & 0xFFFF | factors << 16

    def dot2(self, total: Value, x: Value, y: Value) -> Value:
        return total + self._pair_sums(x, y)

    def _pair_sums(self, x: Value, y: Value) -> Value:
        return x.view(I16).call("llvm.x86.avx2.pmadd.wd", y.view(I16), result=self.integers)


class Avx512Bw(Avx2):
    name = "avx512bw"
    features: tuple[str, ...] = (*Avx2.features, "prfchw", "avx512f", "avx512bw", "avx512dq", "avx512vl")
    lanes, panels, tile_tokens, float_tile_tokens = 16, 2, 6, 10
    attention_rows, attention_vectors = 6, 4

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        return byte_table(table, nibbles).call("llvm.x86.avx512.pshuf.b.512", nibbles.view(I8)).view(I32)

    def dot4(self, partial: Value, weights: Value, activations: Value, *, signed: bool) -> Value:
        w, a = weights.view(I8), activations.view(I8)
        if signed:  # `vpsignb` has no form of this width, so a mask moves the signs
            w, a = (w.like(0) - w).where(w < 0, w), (a.like(0) - a).where(w < 0, a)
        return (partial.view(I16) + w.call("llvm.x86.avx512.pmaddubs.w.512", a, result=vector(I16, 32))).view(I32)

    def _pair_sums(self, x: Value, y: Value) -> Value:
        return x.view(I16).call("llvm.x86.avx512.pmaddw.d.512", y.view(I16), result=self.integers)


class AvxVnni(WidePartials, Avx2):
    name = "avx-vnni"
    features: tuple[str, ...] = (*Avx2.features, "prfchw", "avxvnni")
    tuning = ("fast-dpwssd",)  # or LLVM splits `dot2` in two
    spare_tokens = 0
    unpacks_small_blocks = False
    signed_offset = 128
    starts_as_float = True

    def dot4(self, partial: Value, weights: Value, activations: Value, *, signed: bool) -> Value:
        return partial.call(f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", weights, activations)

    def dot2(self, total: Value, x: Value, y: Value) -> Value:
        return total.call(f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", x, y)


class Avx512Vnni(AvxVnni, Avx512Bw):
    name = "avx512-vnni"
    features: tuple[str, ...] = (*Avx512Bw.features, "avx512vnni")
    extras = ("avx512vbmi", "gfni")
    if llvm.get_host_cpu_name().startswith("znver"):  # it reads packed codes on pipes that the products leave idle
        rounds_to_unpack, rounds_to_unpack_nibbles = 8, 16
    most_prefetch_bytes = 8192
