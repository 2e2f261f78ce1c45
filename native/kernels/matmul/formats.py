"""Describes every weight format that llama.cpp can multiply. Those with a codebook are in `codebooks.py`."""

from functools import partial

from gguf import GGMLQuantizationType as Kind
from gguf import quants

from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, I8, I16, I32, Value, vector
from manyslot.native.files.gguf_file import AnyKind, NewerKind
from manyslot.native.kernels.matmul.codebooks import CODEBOOK_FORMATS
from manyslot.native.kernels.matmul.description import (
    HALF,
    BitReader,
    Elements,
    Floating,
    Format,
    Quantised,
    Words,
    byte,
    joined,
    look_up,
)
from manyslot.native.kernels.matmul.stripes import EVERY_BYTE, Block, Field, fields


def spread(bits: int, isa: Isa, word: Value) -> Value:
    """The word lists its weights' bits in order. Each weight's move to the byte that will hold the weight."""
    moved = word.like(0)
    for weight in range(32 // bits):
        moved |= (word >> weight * bits & (1 << bits) - 1) << (weight % 4 * 8 + weight // 4 * bits)
    return moved


def two_bit_codes(b: Block, lap: Value, quad: int) -> Value:
    """Reads Q2_K or TQ2_0."""
    return b["codes"].after(lap * 16).bits(quad % 4, quad // 4 * 2, 2)


def spread_two_bit_codes(b: Block, lap: Value, quad: int) -> Value:
    return b["codes"].after(lap * 16).bits(quad // 4, quad % 4 * 2, 2)


def recode_tq1_0(f: BitReader) -> Elements:
    """A byte is a fraction with up to five ternary digits. Three runs of bytes each give their first digits first."""
    quads = [
        ((f.e.load(f.address + at, vector(I8, 4)) * 3**digit).to(I16, signed=False) * 3 >> 8).to(I8).view(I32)
        for start, stop, digits in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
        for digit in range(digits)
        for at in range(start, stop, 4)
    ]
    return {"codes": joined(quads, 2, 8), "scale": [f.bits(52, count=16)]}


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


def e4m3_weight(b: Block) -> Value:
    """Its bits are those of a half that is 256 times smaller, except for NaN's."""
    bits = b["weight"].load().to(I16) << 7 & 0xBFFF
    return b.isa.from_half(bits.where((bits & 0x7FFF) < 0x3F80, 0x7E00)) * 256


def plain_e4m3(isa: Isa, scale: Value) -> Value:
    """As in llama.cpp, a scale's NaN means zero, and its sign is ignored."""
    return (scale & 0x7F).where(scale.compare("!=", 0x7F), 0)


Fp4 = partial(Quantised, code_bits=5, offset=12, largest=12)
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
KQuantWithBias = partial(
    Quantised,
    factor=lambda b, group: byte(six_bit_factors(b, group // 4, of_bias=False), group % 4),
    bias=lambda b: -b["minimum"].half(),
    bias_factors=partial(six_bit_factors, of_bias=True),
)
# fmt: off
PLAIN_FORMATS = (
    Floating(Kind.F32, fields(weight=Words(1)), lambda b: b["weight"].load().view(F32)),
    Floating(Kind.F16, fields(weight=HALF), lambda b: b["weight"].half()),
    Floating(Kind.BF16, fields(weight=HALF), lambda b: (b["weight"].load().to(I32, signed=False) << 16).view(F32)),
    Floating(NewerKind.F8_E4M3, fields(weight=Field(width=1)), e4m3_weight),
    Quantised(
        Kind.Q1_0, fields(scale=HALF, signs=Words(4, partial(spread, 1))), striped=False,
        code_bits=2, offset=1, codes=lambda b, lap, quad: b["signs"].after(lap * 8).bits(quad // 8, quad % 8, 1, to=1),
    ),
    Quantised(
        NewerKind.Q2_0, fields(scale=HALF, codes=Words(4, partial(spread, 2))),
        code_bits=2, offset=1, codes=spread_two_bit_codes,
    ),
    Quantised(
        Kind.TQ1_0, fields(codes=Words(16), scale=HALF), recode=recode_tq1_0,
        code_bits=2, offset=1, codes=spread_two_bit_codes,
    ),
    Quantised(
        Kind.TQ2_0, fields(codes=Words(16), scale=HALF),
        code_bits=2, offset=1, codes=two_bit_codes, group_values=16, alternates=True,
    ),
    Quantised(
        Kind.Q4_0, fields(scale=HALF, nibbles=Words(4)),
        code_bits=4, offset=8, codes=lambda b, lap, quad: b["nibbles"].nibbles(quad, 4),
    ),
    Quantised(
        Kind.Q4_1, fields(scale=HALF, bias=HALF, nibbles=Words(4)),
        code_bits=4, codes=lambda b, lap, quad: b["nibbles"].nibbles(quad, 4), bias=lambda b: b["bias"].half(),
    ),
    Quantised(
        Kind.Q5_0, fields(scale=HALF, high_bits=Words(1, partial(spread, 1)), nibbles=Words(4)),
        code_bits=5, offset=16, codes=q5_codes,
    ),
    Quantised(
        Kind.Q5_1, fields(scale=HALF, bias=HALF, high_bits=Words(1, partial(spread, 1)), nibbles=Words(4)),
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
    Fp4(
        Kind.NVFP4, fields(scales=Field(1, 4, plain_e4m3), nibbles=Words(8)), codes=partial(fp4_codes, 2),
        group_values=16, group_scale=lambda b, group: b.isa.from_half(b["scales"].load(group).to(I16) << 7) * 128,
    ),
    Quantised(
        Kind.Q2_K, fields(factors=Words(4), codes=Words(16), scale=HALF, minimum=HALF),
        code_bits=2, codes=two_bit_codes, group_values=16, alternates=True,
        factor=lambda b, group: b["factors"].load(group // 4) >> group % 4 * 8 & 15,
        bias=lambda b: -b["minimum"].half(), bias_factors=lambda b, four_groups: b["factors"].bits(four_groups, 4, 4),
    ),
    Quantised(
        Kind.Q3_K, fields(high_bits=Words(8), low_bits=Words(16), factors=Words(3), scale=HALF),
        code_bits=3, offset=4, codes=q3_k_codes, group_values=16, alternates=True, factor=q3_k_factor,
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
        group_values=16, alternates=True, factor=lambda b, group: byte(b["factors"].load(group // 4), group % 4),
    ),
)
# fmt: on
FORMATS: dict[AnyKind, Format] = {weights.kind: weights for weights in (*PLAIN_FORMATS, *CODEBOOK_FORMATS)}
