"""Each weight format, as a short description of its GGUF block.

A block is read for many rows at once, one row a lane. A word is four bytes of it; a quad is four consecutive
weights, one a byte. A weight is `scale * factor * (code - offset) + bias * bias_factor`, with factors for each group.
A block of 256 is read in four laps of one loop: fully unrolled, its code would overflow the micro-op cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import I8, I16, I32, Value, vector
from manyslot.native.kernels.matmul.stripes import DEAL_BYTES, Place, Striping

LAP_VALUES = 64
EVERY_BYTE = 0x01010101
NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Block:
    """One panel of a repacked block."""

    e: Emitter
    isa: Isa
    place: Place
    panel: int

    def field_address(self, at: int, size_bytes: int) -> Value:
        return self.place.field_address(at) + self.panel * self.isa.lanes * size_bytes

    def after(self, skipped_bytes: Value) -> "Block":
        return replace(self, place=self.place.after(skipped_bytes))

    def word(self, at: int) -> Value:
        return self.e.load(self.field_address(at, 4), self.isa.integers)

    def short(self, at: int) -> Value:
        return self.e.load(self.field_address(at, 2), vector(I16, self.isa.lanes))

    def half(self, at: int) -> Value:
        return self.isa.from_half(self.short(at))

    def bits(self, at: int, first: int, count: int, to: int = 0) -> Value:
        """In each byte of a word, `count` bits from bit `first`, moved to bit `to`."""
        word = self.word(at)
        if first + count == 8 and not to:
            return (word.view(I8) >> first).view(I32)  # one instruction with GFNI, and on Arm
        moved = word >> (first - to) if first >= to else word << (to - first)
        return moved & (((1 << count) - 1) << to) * EVERY_BYTE

    def bit(self, at: int, first: Value, to: int) -> Value:
        """As `bits`, for one bit whose place depends on the lap."""
        return (self.word(at) >> first.to(I32) << to) & (EVERY_BYTE << to)

    def nibbles(self, at: int, quad: int, run_quads: int) -> Value:
        """Low nibbles hold a run of quads, high nibbles the next run, and so on."""
        run, within = divmod(quad, run_quads)
        return self.bits(at + 4 * (run // 2 * run_quads + within), 4 * (run % 2), 4)

    def nonlinear(self, nibbles: Value) -> Value:
        return self.isa.look_up([level + self.isa.signed_offset for level in NONLINEAR_LEVELS], nibbles)


def panels(e: Emitter, isa: Isa, place: Place) -> list[Block]:
    return [Block(e, isa, place, panel) for panel in range(isa.panels)]


def byte(word: Value, index: int) -> Value:
    return (word << (24 - 8 * index)).shift_signed(24)


def spread_fifth_bits(at: int, word: Value, bits_at: int) -> Value:
    """Weight i's bit moves from bit i to the byte that will hold the weight."""
    if at != bits_at:
        return word
    spread = word.like(0)
    for weight in range(32):
        spread |= ((word >> weight) & 1) << (weight % 4 * 8 + weight // 4)
    return spread


def six_bit_factors(b: Block, four_groups: int, *, of_bias: bool) -> Value:
    """Four factors of Q4_K or Q5_K, one a byte."""
    at = 8 if of_bias else 4
    return b.bits(12, 4 * of_bias, 4) | b.bits(at, 6, 2, to=4) if four_groups else b.bits(at, 0, 6)


def q3_k_codes(b: Block, lap: Value, quad: int) -> Value:
    run, at = quad // 4, quad % 4 * 4
    return b.after(lap * 16).bits(32 + at, 2 * run, 2) | b.after(lap % 2 * 16).bit(at, lap // 2 * 4 + run, to=2)


def q5_k_codes(b: Block, lap: Value, quad: int) -> Value:
    return b.after(lap * 32).nibbles(48, quad, 8) | b.bit(16 + quad % 8 * 4, lap * 2 + quad // 8, to=4)


def q6_k_codes(b: Block, lap: Value, quad: int) -> Value:
    run, at = quad // 4, quad % 4 * 4
    low = b.after(lap // 2 * 64 + lap % 2 * 16).bits(run % 2 * 32 + at, run // 2 * 4, 4)
    return low | b.after(lap * 16).bits(128 + at, 2 * run, 2, to=4)


def q3_k_factor(b: Block, group: int) -> Value:
    four = b.bits(96 + group // 4 % 2 * 4, group // 8 * 4, 4) | b.bits(104, group // 4 * 2, 2, to=4)
    return byte(four, group % 4) - 32


def iq4_xs_factor(b: Block, group: int) -> Value:
    return ((b.word(4) >> 4 * group) & 15 | ((b.short(2).to(I32) >> 2 * group) & 3) << 4) - 32


@dataclass(frozen=True, repr=False)
class Format:
    kind: Kind
    shorts: tuple[int, ...]  # where its two-byte fields are; all else is words
    prepare: Callable[[Isa, int, Value], Value] = field(default=lambda isa, at, word: word, kw_only=True)

    @property
    def block_values(self) -> int:
        return int(GGML_QUANT_SIZES[self.kind][0])

    @property
    def block_bytes(self) -> int:
        return int(GGML_QUANT_SIZES[self.kind][1])

    def striping(self, isa: Isa) -> Striping:
        """As many whole deals of words as there are, from the end that has no short fields."""
        size = (self.block_bytes - 2 * len(self.shorts)) // DEAL_BYTES * DEAL_BYTES
        start = self.block_bytes - size if 0 in self.shorts else 0
        return Striping(self.block_bytes, isa.tile_rows, range(start, start + size))

    def __repr__(self) -> str:
        return str(self.kind.name)


@dataclass(frozen=True, repr=False)
class Floating(Format):
    weight: Callable[[Block], Value]


@dataclass(frozen=True, repr=False)
class Quantised(Format):
    code_bits: int  # 8 means signed
    codes: Callable[[Block, Value, int], Value]  # of a lap, and a quad in it
    offset: int = 0
    scale_at: int = 0
    group_values: int = 32
    factor: Callable[[Block, int], Value] | None = None
    bias: Callable[[Block], Value] | None = None
    bias_factors: Callable[[Block, int], Value] | None = None  # of four groups, one a byte

    @property
    def laps(self) -> int:
        return max(1, self.block_values // LAP_VALUES)

    @property
    def lap_groups(self) -> range:
        """The groups of lap 0. Another lap's are these, plus `first_group`."""
        count = self.block_values // self.laps // self.group_values
        return range(0, 2 * count, 2) if self.group_values == 16 else range(count)

    def first_group(self, lap: Value) -> Value:
        """Groups of 16 lie in runs of 32, four of which share their bytes. A lap takes one group from each run."""
        return lap // 2 * 8 + lap % 2 if self.group_values == 16 else lap * len(self.lap_groups)

    @property
    def signed(self) -> bool:
        return self.code_bits == 8

    @property
    def largest_weight(self) -> int:
        return 128 if self.signed else self.offset or (1 << self.code_bits) - 1

    def scale(self, block: Block) -> Value:
        return block.half(self.scale_at)

    def offset_on(self, isa: Isa) -> int:
        return isa.signed_offset if self.signed else self.offset


def k_with_bias(kind: Kind, code_bits: int, codes: Callable[[Block, Value, int], Value]) -> Quantised:
    return Quantised(
        kind,
        (0, 2),
        code_bits,
        codes,
        factor=lambda b, group: byte(six_bit_factors(b, group // 4, of_bias=False), group % 4),
        bias=lambda b: -b.half(2),
        bias_factors=lambda b, four_groups: six_bit_factors(b, four_groups, of_bias=True),
    )


ALL_FORMATS = (
    Floating(Kind.F32, (), lambda b: b.word(0).view(b.isa.floats.element)),
    Floating(Kind.F16, (0,), lambda b: b.half(0)),
    Floating(Kind.BF16, (0,), lambda b: (b.short(0).to(I32, signed=False) << 16).view(b.isa.floats.element)),
    Quantised(Kind.Q4_0, (0,), 4, lambda b, lap, quad: b.nibbles(2, quad, 4), offset=8),
    Quantised(Kind.Q4_1, (0, 2), 4, lambda b, lap, quad: b.nibbles(4, quad, 4), bias=lambda b: b.half(2)),
    Quantised(
        Kind.Q5_0,
        (0,),
        5,
        lambda b, lap, quad: b.nibbles(6, quad, 4) | b.bits(2, quad, 1, to=4),
        offset=16,
        prepare=lambda isa, at, word: spread_fifth_bits(at, word, bits_at=2),
    ),
    Quantised(
        Kind.Q5_1,
        (0, 2),
        5,
        lambda b, lap, quad: b.nibbles(8, quad, 4) | b.bits(4, quad, 1, to=4),
        bias=lambda b: b.half(2),
        prepare=lambda isa, at, word: spread_fifth_bits(at, word, bits_at=4),
    ),
    Quantised(
        Kind.Q8_0,
        (0,),
        8,
        lambda b, lap, quad: b.word(2 + 4 * quad),
        prepare=lambda isa, at, word: word ^ isa.signed_offset * EVERY_BYTE,
    ),
    Quantised(Kind.IQ4_NL, (0,), 8, lambda b, lap, quad: b.nonlinear(b.nibbles(2, quad, 4))),
    Quantised(
        Kind.IQ4_XS,
        (0, 2),
        8,
        lambda b, lap, quad: b.nonlinear(b.after(lap * 32).nibbles(8, quad, 4)),
        factor=iq4_xs_factor,
    ),
    Quantised(
        Kind.Q3_K,
        (108,),
        3,
        q3_k_codes,
        offset=4,
        scale_at=108,
        group_values=16,
        factor=q3_k_factor,
    ),
    k_with_bias(Kind.Q4_K, 4, lambda b, lap, quad: b.after(lap * 32).nibbles(16, quad, 8)),
    k_with_bias(Kind.Q5_K, 5, q5_k_codes),
    Quantised(
        Kind.Q6_K,
        (208,),
        6,
        q6_k_codes,
        offset=32,
        scale_at=208,
        group_values=16,
        factor=lambda b, group: byte(b.word(192 + group // 4 * 4), group % 4),
    ),
)
FORMATS = {weights.kind: weights for weights in ALL_FORMATS}
