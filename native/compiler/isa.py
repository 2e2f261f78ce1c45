"""An instruction set is a handful of primitives and tile sizes. Each states only how it differs from plain IR."""

import platform
from collections.abc import Sequence

from llvmlite import ir

from manyslot.native.compiler.value import F16, F32, I8, I16, I32, Operand, Type, Value, mangled, vector

LARGEST_ACTIVATION = 127
LARGEST_HALF = 65504.0


def low_bytes(words: Value) -> Value:
    return (words << 8).shift_signed(8)


class Isa:
    """Plain LLVM vectors, for any CPU. Byte products are summed in 16-bit halves of a lane, then widened."""

    name = "portable"
    features: tuple[str, ...] = ()
    tuning: tuple[str, ...] = ()
    lanes = 4
    panels = 2  # vectors of output rows in a product's tile
    tile_tokens = 2
    spare_tokens = 0  # that a round can take beyond those, a little less efficiently
    float_tile_tokens = 4
    attention_rows, attention_vectors = 3, 4
    register_class = {"x86_64": "v", "aarch64": "w"}.get(platform.machine())
    unpacks_small_blocks = False  # as well as K-quants, for a large batch
    signed_offset = 0  # what signed weights must be raised by to suit `dot4`

    @property
    def floats(self) -> Type:
        return vector(F32, self.lanes)

    @property
    def integers(self) -> Type:
        return vector(I32, self.lanes)

    @property
    def tile_rows(self) -> int:
        return self.lanes * self.panels

    def in_order(self, value: Value) -> Value:
        """Costs no instruction, but makes the compiler compute this here. Left alone, it loads first and spills."""
        if not self.register_class:
            return value
        signature = ir.FunctionType(value.kind, [value.kind])
        return Value(value.builder, value.builder.asm(signature, "", f"={self.register_class},0", [value.raw], True))

    def fma(self, x: Value, y: Operand, total: Operand) -> Value:
        return x * y + total

    def from_half(self, halves: Value) -> Value:
        # By hand, because LLVM would call a library once a lane. No step has a denormal operand, which is slow.
        bits = halves.to(I32, signed=False)
        magnitude = bits & 0x7FFF
        normal = (magnitude << 13) + magnitude.like(112 << 23).where(magnitude < 0x7C00, 224 << 23)
        small = (magnitude.to(F32) * 2.0**-24).view(I32)
        return (small.where(magnitude < 0x400, normal) | (bits & 0x8000) << 16).view(F32)

    def to_half(self, floats: Value) -> Value:
        """Of NaN, or values within the range of half precision."""
        bits = floats.view(I32)
        magnitude = bits & 0x7FFFFFFF
        normal = (magnitude + (0xFFF - (112 << 23)) + ((magnitude >> 13) & 1)) >> 13
        small = (magnitude.view(F32) + 0.5).view(I32) - 0x3F000000
        finite = small.where(magnitude < 113 << 23, normal)
        return (finite.where(magnitude < 0x7F800000, 0x7E00) | (bits >> 16) & 0x8000).to(I16)

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        indices = nibbles.view(I8)
        found = indices.like(table[0])
        for index, entry in enumerate(table[1:], 1):
            found = found.like(entry).where(indices.equals(index), found)
        return found.view(I32)

    def dot4(self, partial: Value, weights: Value, activations: Value, *, signed: bool) -> Value:
        """Adds each lane's four byte products to a partial sum, which only `widen` can read."""
        w, a = weights.view(I16), activations.view(I16)
        return (partial.view(I16) + low_bytes(w) * low_bytes(a) + w.shift_signed(8) * a.shift_signed(8)).view(I32)

    def steps_per_partial(self, largest_weight: int) -> int:
        return 32767 // (2 * LARGEST_ACTIVATION * largest_weight)

    def first_partial(self, activations: Value, offset: int) -> Value:
        """The lane from which a partial sum starts if it is to take `offset` off every weight."""
        low, high = (
            activations.shuffle(i for i in range(activations.lanes) if i // 2 % 2 == half).reduce("add") * -offset
            for half in range(2)
        )
        return low & 0xFFFF | high << 16

    def widen(self, partial: Value, factor: Value | None) -> Value:
        total = (partial << 16).shift_signed(16) + partial.shift_signed(16)
        return total if factor is None else total * factor

    def as_factor(self, factors: Value) -> Value:
        """Small integers, as `widen` wants them."""
        return factors

    def dot2(self, total: Value, x: Value, y: Value) -> Value:
        """Adds each lane's two 16-bit products."""
        low = (x << 16).shift_signed(16) * (y << 16).shift_signed(16)
        return total + low + x.shift_signed(16) * y.shift_signed(16)


class Modern(Isa):
    """Has fused multiply-add and half-precision conversions."""

    def fma(self, x: Value, y: Operand, total: Operand) -> Value:
        return x.call(f"llvm.fma.{mangled(x.kind)}", x.like(y), x.like(total))

    def from_half(self, halves: Value) -> Value:
        return halves.view(F16).to(F32)

    def to_half(self, floats: Value) -> Value:
        return floats.to(F16).view(I16)


class WidePartials(Isa):
    """Sums byte products straight into 32 bits."""

    def steps_per_partial(self, largest_weight: int) -> int:
        return 8

    def first_partial(self, activations: Value, offset: int) -> Value:
        return activations.reduce("add") * -offset

    def widen(self, partial: Value, factor: Value | None) -> Value:
        return partial if factor is None else partial * factor

    def as_factor(self, factors: Value) -> Value:
        return factors


def byte_table(table: Sequence[int], like: Value) -> Value:
    """The table once in every 16 bytes."""
    entries = like.view(I8).like(0)
    return Value(like.builder, entries.kind(list(table) * (entries.lanes // 16)))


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


class AvxVnni(WidePartials, Avx2):
    name = "avx-vnni"
    features: tuple[str, ...] = (*Avx2.features, "prfchw", "avxvnni")
    tuning = ("fast-dpwssd",)  # or LLVM splits `dot2` in two
    spare_tokens = 0
    unpacks_small_blocks = False
    signed_offset = 128

    def dot4(self, partial: Value, weights: Value, activations: Value, *, signed: bool) -> Value:
        return partial.call(f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", weights, activations)

    def dot2(self, total: Value, x: Value, y: Value) -> Value:
        return total.call(f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", x, y)


class Avx512Vnni(AvxVnni):
    name = "avx512-vnni"
    features = (*Avx2.features, "prfchw", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
    lanes, panels, tile_tokens, float_tile_tokens = 16, 2, 6, 10
    attention_rows, attention_vectors = 6, 4

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        return byte_table(table, nibbles).call("llvm.x86.avx512.pshuf.b.512", nibbles.view(I8)).view(I32)


class ArmDotProduct(WidePartials, Modern):
    name = "arm-dotprod"
    features = ("neon", "dotprod")
    lanes, panels, tile_tokens, float_tile_tokens = 4, 4, 3, 5
    attention_rows, attention_vectors = 5, 4

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        return byte_table(table, nibbles).call("llvm.aarch64.neon.tbl1.v16i8", nibbles.view(I8)).view(I32)

    def dot4(self, partial: Value, weights: Value, activations: Value, *, signed: bool) -> Value:
        return partial.call("llvm.aarch64.neon.sdot.v4i32.v16i8", weights.view(I8), activations.view(I8))


FASTEST_FIRST = (Avx512Vnni(), AvxVnni(), Avx2(), ArmDotProduct(), Isa())
