"""Describes each weight format: the fields of its GGUF block, and how they make weights. See docs/kernels.md."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Kind

from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, I32, Value
from manyslot.native.kernels.matmul.stripes import (
    ALL_STRIPES_BYTES,
    EVERY_BYTE,
    WORD_BYTES,
    Block,
    Field,
    Striping,
    fields,
)

# A larger block is read in laps of one loop: fully unrolled, its code would overflow the micro-op cache.
LAP_VALUES = 64
HALF, Words = Field(width=2), partial(Field, WORD_BYTES)


@dataclass(frozen=True, repr=False, eq=False)
class Format:
    kind: Kind
    fields: Mapping[str, Field]

    def __post_init__(self) -> None:
        widths = [field.width for field in self.fields.values()]
        assert max(field.end for field in self.fields.values()) == self.block_bytes, f"fields must fill a {self} block"
        assert widths in (sorted(widths), sorted(widths, reverse=True)), f"{self} must have its words at one end"

    @property
    def block_values(self) -> int:
        return int(GGML_QUANT_SIZES[self.kind][0])

    @property
    def block_bytes(self) -> int:
        return int(GGML_QUANT_SIZES[self.kind][1])

    def striping(self, isa: Isa) -> Striping:
        """The stripes get equal numbers of words, from the end of the block that has no narrower fields."""
        words = [field for field in self.fields.values() if field.width == WORD_BYTES]
        size = sum(field.length for field in words) * WORD_BYTES // ALL_STRIPES_BYTES * ALL_STRIPES_BYTES
        start = 0 if any(field.at == 0 for field in words) else self.block_bytes - size
        return Striping(self.fields, isa.tile_rows, range(start, start + size))

    def __repr__(self) -> str:
        return str(self.kind.name)


@dataclass(frozen=True, repr=False, eq=False)
class Floating(Format):
    weight: Callable[[Block], Value]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Quantised(Format):
    """A weight is `scale * factor * (code - offset) + bias * bias_factor`. Each group has its own integer factors."""

    code_bits: int  # 8 means signed, and raised by `Isa.signed_offset`
    codes: Callable[[Block, Value, int], Value]  # of a lap, and a quad in it: four codes, one per byte
    offset: int = 0
    largest: int = 0  # magnitude of `code - offset`, if its bits could hold more
    scale: Callable[[Block], Value] = lambda b: b["scale"].half()
    group_values: int = 32
    factor: Callable[[Block, int], Value] | None = None  # of a group
    bias: Callable[[Block], Value] | None = None
    bias_factors: Callable[[Block, int], Value] | None = None  # of four groups, one per byte

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.block_values in (32, 64, 128, 256), f"{self} has a block that activations cannot be encoded for"
        assert self.group_values == 32 or (self.group_values, self.block_values) == (16, 256), f"{self} has odd groups"
        assert self.offset < (1 if self.signed else 1 << self.code_bits), f"{self} has an offset beyond its codes"
        assert not (self.bias and (self.offset or self.signed)), f"{self} can have a bias only with plain codes"
        assert bool(self.bias_factors) == bool(self.bias and self.groups > 1), f"{self} needs a bias factor per group"
        assert not self.bias_factors or (self.factor and self.groups >= 4), f"{self} needs factors and four groups"

    @property
    def groups(self) -> int:
        return self.block_values // self.group_values

    @property
    def laps(self) -> int:
        return max(1, self.block_values // LAP_VALUES)

    @property
    def lap_groups(self) -> range:
        """Lists the groups of lap 0. Another lap's are these, plus `first_group`."""
        count = self.groups // self.laps
        return range(0, 2 * count, 2) if self.group_values == 16 else range(count)

    def first_group(self, lap: Value) -> Value:
        """Groups of 16 lie in runs of 32, four of which share their bytes. A lap takes one group from each run."""
        return lap // 2 * 8 + lap % 2 if self.group_values == 16 else lap * len(self.lap_groups)

    @property
    def signed(self) -> bool:
        return self.code_bits == 8

    @property
    def largest_weight(self) -> int:
        return self.largest or (128 if self.signed else max(self.offset, (1 << self.code_bits) - 1 - self.offset))

    def offset_on(self, isa: Isa) -> int:
        return isa.signed_offset if self.signed else self.offset


def byte(word: Value, index: int) -> Value:
    return (word << (24 - 8 * index)).shift_signed(24)


def look_up(b: Block, levels: Sequence[int], nibbles: Value) -> Value:
    return b.isa.look_up([level + b.isa.signed_offset for level in levels], nibbles)


def spread_fifth_bits(isa: Isa, word: Value) -> Value:
    """Weight i's bit moves from bit i to the byte that will hold the weight."""
    spread = word.like(0)
    for weight in range(32):
        spread |= ((word >> weight) & 1) << (weight % 4 * 8 + weight // 4)
    return spread


def q5_codes(b: Block, lap: Value, quad: int) -> Value:
    return b["nibbles"].nibbles(quad, 4) | b["high_bits"].bits(0, quad, 1, to=4)


def q3_k_codes(b: Block, lap: Value, quad: int) -> Value:
    run, word = divmod(quad, 4)
    low = b["low_bits"].after(lap * 16).bits(word, 2 * run, 2)
    return low | b["high_bits"].after(lap % 2 * 16).bit(word, lap // 2 * 4 + run, to=2)


def q3_k_factor(b: Block, group: int) -> Value:
    four = b["factors"].bits(group // 4 % 2, group // 8 * 4, 4) | b["factors"].bits(2, group // 4 * 2, 2, to=4)
    return byte(four, group % 4) - 32


def q4_k_codes(b: Block, lap: Value, quad: int) -> Value:
    return b["nibbles"].after(lap * 32).nibbles(quad, 8)


def q5_k_codes(b: Block, lap: Value, quad: int) -> Value:
    return q4_k_codes(b, lap, quad) | b["high_bits"].bit(quad % 8, lap * 2 + quad // 8, to=4)


def six_bit_factors(b: Block, four_groups: int, *, of_bias: bool) -> Value:
    """Reads four factors of Q4_K or Q5_K, one per byte."""
    factors, word = b["factors"], int(of_bias)
    return factors.bits(2, 4 * word, 4) | factors.bits(word, 6, 2, to=4) if four_groups else factors.bits(word, 0, 6)


def q6_k_codes(b: Block, lap: Value, quad: int) -> Value:
    run, word = divmod(quad, 4)
    low = b["nibbles"].after(lap // 2 * 64 + lap % 2 * 16).bits(run % 2 * 8 + word, run // 2 * 4, 4)
    return low | b["high_bits"].after(lap * 16).bits(word, 2 * run, 2, to=4)


def iq4_xs_factor(b: Block, group: int) -> Value:
    low = (b["low_factors"].load() >> 4 * group) & 15
    return (low | ((b["high_factors"].load().to(I32) >> 2 * group) & 3) << 4) - 32


def fp4_codes(run_quads: int, b: Block, lap: Value, quad: int) -> Value:
    """The levels are raised to be unsigned, which spares AVX2 an instruction for each product."""
    return b.isa.look_up([level + 12 for level in quants.MXFP4.kvalues], b["nibbles"].nibbles(quad, run_quads))


def float_exponent(isa: Isa, exponent: Value) -> Value:
    """MXFP4's two smallest scales become zero. They are denormal, and so slow, and blocks of zeros have them."""
    return (exponent - 1).where(exponent.compare("!=", 0), 0)


Fp4 = partial(Quantised, code_bits=5, offset=12, largest=12)
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
KQuantWithBias = partial(
    Quantised,
    factor=lambda b, group: byte(six_bit_factors(b, group // 4, of_bias=False), group % 4),
    bias=lambda b: -b["minimum"].half(),
    bias_factors=partial(six_bit_factors, of_bias=True),
)
# fmt: off
ALL_FORMATS = (
    Floating(Kind.F32, fields(weight=Words(1)), lambda b: b["weight"].load().view(F32)),
    Floating(Kind.F16, fields(weight=HALF), lambda b: b["weight"].half()),
    Floating(Kind.BF16, fields(weight=HALF), lambda b: (b["weight"].load().to(I32, signed=False) << 16).view(F32)),
    Quantised(
        Kind.Q4_0, fields(scale=HALF, nibbles=Words(4)),
        code_bits=4, offset=8, codes=lambda b, lap, quad: b["nibbles"].nibbles(quad, 4),
    ),
    Quantised(
        Kind.Q4_1, fields(scale=HALF, bias=HALF, nibbles=Words(4)),
        code_bits=4, codes=lambda b, lap, quad: b["nibbles"].nibbles(quad, 4), bias=lambda b: b["bias"].half(),
    ),
    Quantised(
        Kind.Q5_0, fields(scale=HALF, high_bits=Words(1, spread_fifth_bits), nibbles=Words(4)),
        code_bits=5, offset=16, codes=q5_codes,
    ),
    Quantised(
        Kind.Q5_1, fields(scale=HALF, bias=HALF, high_bits=Words(1, spread_fifth_bits), nibbles=Words(4)),
        code_bits=5, codes=q5_codes, bias=lambda b: b["bias"].half(),
    ),
    Quantised(
        Kind.Q8_0, fields(scale=HALF, codes=Words(8, lambda isa, word: word ^ isa.signed_offset * EVERY_BYTE)),
        code_bits=8, codes=lambda b, lap, quad: b["codes"].load(quad),
    ),
    Quantised(
        Kind.IQ4_NL, fields(scale=HALF, nibbles=Words(4)),
        code_bits=8, codes=lambda b, lap, quad: look_up(b, IQ4_LEVELS, b["nibbles"].nibbles(quad, 4)),
    ),
    Quantised(
        Kind.IQ4_XS, fields(scale=HALF, high_factors=Field(width=2), low_factors=Words(1), nibbles=Words(32)),
        code_bits=8, codes=lambda b, lap, quad: look_up(b, IQ4_LEVELS, b["nibbles"].after(lap * 32).nibbles(quad, 4)),
        factor=iq4_xs_factor,
    ),
    Fp4(
        Kind.MXFP4, fields(exponent=Field(1, prepare=float_exponent), nibbles=Words(4)),
        codes=partial(fp4_codes, 4), scale=lambda b: (b["exponent"].load().to(I32, signed=False) << 23).view(F32),
    ),
    Quantised(
        Kind.Q3_K, fields(high_bits=Words(8), low_bits=Words(16), factors=Words(3), scale=HALF),
        code_bits=3, offset=4, codes=q3_k_codes, group_values=16, factor=q3_k_factor,
    ),
    KQuantWithBias(
        Kind.Q4_K, fields(scale=HALF, minimum=HALF, factors=Words(3), nibbles=Words(32)),
        code_bits=4, codes=q4_k_codes,
    ),
    KQuantWithBias(
        Kind.Q5_K, fields(scale=HALF, minimum=HALF, factors=Words(3), high_bits=Words(8), nibbles=Words(32)),
        code_bits=5, codes=q5_k_codes,
    ),
    Quantised(
        Kind.Q6_K, fields(nibbles=Words(32), high_bits=Words(16), factors=Words(4), scale=HALF),
        code_bits=6, offset=32, codes=q6_k_codes,
        group_values=16, factor=lambda b, group: byte(b["factors"].load(group // 4), group % 4),
    ),
)
# fmt: on
FORMATS = {weights.kind: weights for weights in ALL_FORMATS}
