"""Describes IQ1, IQ2 and IQ3, whose files give each four or eight weights as an index into a codebook.

In memory an octet, eight consecutive weights, reads as a word of nibbles: the low ones hold its first quad. A look-up
costs a load per row, so loading spells out the octets that it has room for, and puts the others' indices and signs
where a vector finds them quickly. The codebooks are those of the gguf package.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import quants

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.value import Value, integer
from manyslot.native.kernels.matmul.description import HALF, BitReader, Elements, Quantised, Words, joined, look_up
from manyslot.native.kernels.matmul.stripes import EVERY_BYTE, Block, Field, byte_bits, fields

OCTETS = range(32)  # of a block
NIBBLE_AT = (0, 8, 16, 24, 4, 12, 20, 28)  # the bit of each weight of an octet
SIGN_BITS = 0x88888888


@cache
def codebook(kind: Kind) -> tuple[int, ...]:
    """Each nibble is a magnitude's rank. In IQ1 it is half a code, and an index's top bit lowers the weights."""
    decoder: Any = getattr(quants, kind.name)
    decoder.init_grid()
    grid = decoder.grid.reshape(decoder.grid_shape).astype(np.int64)
    is_ternary = kind in (Kind.IQ1_S, Kind.IQ1_M)
    nibbles = np.vstack([4 * grid + 5, 4 * grid + 4]) if is_ternary else np.searchsorted(decoder.grid_map, grid)
    return tuple((nibbles << NIBBLE_AT[: grid.shape[1]]).sum(axis=1).tolist())


def entry(e: Emitter, kind: Kind, index: Value) -> Value:
    return e.table_entry(kind.name, codebook(kind), index)


def sign_nibbles(f: BitReader, at: int, first: int = 0, count: int = 8) -> Value:
    """Reads an octet's signs, as a 1 in each negative weight's nibble. Seven are followed by their parity."""
    octets = (signs if count == 8 else signs | signs.bit_count() % 2 << 7 for signs in range(1 << count))
    table = [sum((signs >> weight & 1) << bit for weight, bit in enumerate(NIBBLE_AT)) for signs in octets]
    return f.e.table_entry(f"signs of {count}", table, f.bits(at, first, count))


def recoded(
    f: BitReader, factors: list[Value], indices: Sequence[Value] = (), signs: Sequence[Value] = (), index_bits: int = 8
) -> Elements:
    """An element of the indices serves a lap, and a word of signs serves four octets."""
    return {
        "scale": [f.bits(0, count=16)],
        "factors": joined(factors, 4),
        "indices": joined([index.to(integer(index_bits)) for index in indices], index_bits, 8 * index_bits),
        "signs": joined(signs, 1, 4),
    }


def recode_iq1_s(f: BitReader) -> Elements:
    high = [f.bits(34 + n // 4 * 2, n % 4 * 3, 3) | f.bits(34 + n // 4 * 2, 15, 1) << 3 for n in OCTETS]
    factors = [f.bits(34 + 2 * group, 12, 3) for group in range(8)]
    return recoded(f, factors, [f.bits(2 + n) | high[n] << 8 for n in OCTETS], index_bits=12)


def recode_iq1_m(f: BitReader) -> Elements:
    factors = [f.bits(48 + group // 4 * 2, group % 4 * 3, 3) for group in range(16)]
    elements = recoded(f, factors, [f.bits(n) | f.bits(32, 4 * n, 4) << 8 for n in OCTETS], index_bits=12)
    return {**elements, "scale": joined([f.bits(at, 12, 4) for at in range(48, 56, 2)], 4)}


def recode_iq2_xxs(f: BitReader) -> Elements:
    factors = [f.bits(6 + 8 * group, 28, 4) for group in range(8)]
    signs = [sign_nibbles(f, 6 + n // 4 * 8, n % 4 * 7, 7) for n in OCTETS]
    return recoded(f, factors, [f.bits(2 + n // 4 * 8 + n % 4) for n in OCTETS], signs)


def recode_iq2_xs(f: BitReader) -> Elements:
    factors, signs = [f.bits(66, 4 * g, 4) for g in range(16)], [sign_nibbles(f, 2 + 2 * n, 9, 7) for n in OCTETS]
    return recoded(f, factors, [f.bits(2 + 2 * n, 0, 9) for n in OCTETS], signs, index_bits=9)


def recode_iq2_s(f: BitReader) -> Elements:
    factors, signs = [f.bits(74, 4 * g, 4) for g in range(16)], [sign_nibbles(f, 34 + n) for n in OCTETS]
    return recoded(f, factors, [f.bits(2 + n) | f.bits(66, 2 * n, 2) << 8 for n in OCTETS], signs, index_bits=10)


def recode_iq3_xxs(f: BitReader) -> Elements:
    """There is room to spell out half of the quads: the second of each octet."""
    signs = [sign_nibbles(f, 66 + n // 4 * 4, n % 4 * 7, 7) for n in OCTETS]
    factors = [f.bits(66 + 4 * group, 28, 4) for group in range(8)]
    second_quads = [entry(f.e, Kind.IQ3_XXS, f.bits(3 + 2 * n)) | signs[n] >> 1 & 8 * EVERY_BYTE for n in OCTETS]
    return {
        **recoded(f, factors, [f.bits(2 + 2 * n) for n in OCTETS]),
        "signs": joined([octet & EVERY_BYTE for octet in signs], 1, 8),
        "nibbles": joined(second_quads, 4, 8),
    }


def recode_iq3_s(f: BitReader) -> Elements:
    """Its weights are the odd numbers from -15 to 15, and become plain nibbles."""
    quads = [entry(f.e, Kind.IQ3_S, f.bits(2 + quad) | f.bits(66, quad, 1) << 8) for quad in range(64)]
    nibbles = [(octet | SIGN_BITS) ^ sign_nibbles(f, 74 + n) * 15 for n, octet in enumerate(joined(quads, 4, 8))]
    return {**recoded(f, [f.bits(106, 4 * group, 4) for group in range(8)]), "nibbles": nibbles}


def magnitudes(kind: Kind, b: Block, lap: Value, octet: int) -> Value:
    """Scalar loads leave the vector units free. A gather instruction is slower on AMD, and on Intel since Downfall."""
    bits = b["indices"].field.width  # eight indices take as many bytes as one has bits
    first_row, found = b["indices"].after(lap * bits).address(), b.e.constant(0, b.isa.integers)
    for lane in range(b.isa.lanes):
        index = BitReader(b.e, first_row).bits(lane * bits, octet * bits, bits)
        found = found.with_lane(lane, entry(b.e, kind, index))
    return found


def iq1_codes(b: Block, lap: Value, quad: int) -> Value:
    octet = b.once((lap, quad // 2), lambda: magnitudes(Kind.IQ1_S, b, lap, quad // 2))
    return byte_bits(octet, quad % 2 * 4, 4, to=1)


def signed_levels(kind: Kind, b: Block, nibbles: Value) -> Value:
    """A nibble's top bit is its sign."""
    levels = np.resize(getattr(quants, kind.name).grid_map, 8)
    return look_up(b, np.concatenate([levels, -levels]).tolist(), nibbles)


def iq2_codes(kind: Kind, b: Block, lap: Value, quad: int) -> Value:
    def nibbles() -> Value:
        signs = b["signs"].after(lap * 8).load(quad // 8) << 3 - quad // 2 % 4
        return magnitudes(kind, b, lap, quad // 2) | signs & SIGN_BITS

    return signed_levels(kind, b, byte_bits(b.once((lap, quad // 2), nibbles), quad % 2 * 4, 4))


def iq3_xxs_codes(b: Block, lap: Value, quad: int) -> Value:
    if quad % 2:
        return signed_levels(Kind.IQ3_XXS, b, b["nibbles"].after(lap * 16).nibbles(quad // 2, 1))
    signs = b["signs"].after(lap * 4).bits(0, quad // 2, 1, to=3)
    return signed_levels(Kind.IQ3_XXS, b, magnitudes(Kind.IQ3_XXS, b, lap, quad // 2) | signs)


def odd_factor(b: Block, group: int) -> Value:
    return (b["factors"].load(group // 8) >> group % 8 * 4 & 15) * 2 + 1


def eighth(b: Block) -> Value:
    return b["scale"].half() * 0.125


Indexed = partial(Quantised, factor=odd_factor, scale=eighth, striped=False, slow_codes=True)
Iq1 = partial(Indexed, code_bits=5, offset=9, largest=9, codes=iq1_codes)  # -1, 0 or 1, give or take an eighth
Iq2 = partial(Indexed, code_bits=8, largest=max(quants.IQ2_S.grid_map))
# fmt: off
CODEBOOK_FORMATS = (
    Iq1(Kind.IQ1_S, fields(scale=HALF, factors=Words(1), indices=Field(12, 4)), recode=recode_iq1_s),
    Iq1(
        Kind.IQ1_M, fields(scale=HALF, factors=Words(2), indices=Field(12, 4)),
        recode=recode_iq1_m, group_values=16,
    ),
    Iq2(
        Kind.IQ2_XXS, fields(scale=HALF, factors=Words(1), indices=Field(8, 4), signs=Words(8)),
        recode=recode_iq2_xxs, codes=partial(iq2_codes, Kind.IQ2_XXS),
    ),
    Iq2(
        Kind.IQ2_XS, fields(scale=HALF, factors=Words(2), indices=Field(9, 4), signs=Words(8)),
        recode=recode_iq2_xs, codes=partial(iq2_codes, Kind.IQ2_XS), group_values=16,
    ),
    Iq2(
        Kind.IQ2_S, fields(scale=HALF, factors=Words(2), indices=Field(10, 4), signs=Words(8)),
        recode=recode_iq2_s, codes=partial(iq2_codes, Kind.IQ2_S), group_values=16,
    ),
    Indexed(
        Kind.IQ3_XXS, fields(scale=HALF, factors=Words(1), indices=Field(8, 4), signs=Words(4), nibbles=Words(16)),
        recode=recode_iq3_xxs, scale=lambda b: b["scale"].half() * 0.25,
        code_bits=8, largest=max(quants.IQ3_XXS.grid_map), codes=iq3_xxs_codes,
    ),
    Quantised(
        Kind.IQ3_S, fields(scale=HALF, factors=Words(1), nibbles=Words(32)), recode=recode_iq3_s, factor=odd_factor,
        code_bits=5, offset=15, largest=15,
        codes=lambda b, lap, quad: b["nibbles"].after(lap * 32).bits(quad // 2, quad % 2 * 4, 4, to=1),
    ),
)
# fmt: on
