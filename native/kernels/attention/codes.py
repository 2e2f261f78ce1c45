"""Turns one head's vector of floats into integer codes and their scale."""

import math
from functools import reduce
from operator import add

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, I32, ROUNDER, Value, vector
from manyslot.native.kernels.maths import magnitudes

CHUNK_VALUES = 16
CHUNK = vector(F32, CHUNK_VALUES)
LARGEST_WORD = 32767
# By Cauchy-Schwarz, the dot product of two vectors of codes no longer than this fits 32 bits, rounding included.
LONGEST_CODES = 46_000
LEAST_SCALE = 1e-12  # keeps products with it from being denormal


def load_chunks(e: Emitter, address: Value, head_size: int) -> list[Value]:
    return [e.load(address + 4 * first, CHUNK) for first in range(0, head_size, CHUNK_VALUES)]


def hadamard(e: Emitter, chunks: list[Value]) -> list[Value]:
    """Spreads each dimension over the largest power of two of them. It keeps dot products, and is its own inverse."""
    for bit in (1, 2, 4, 8):
        signs = e.constants([-1 if lane & bit else 1 for lane in range(CHUNK_VALUES)], I32).to(F32)
        chunks = [x.shuffle(lane ^ bit for lane in range(CHUNK_VALUES)) + x * signs for x in chunks]
    bit = 1
    while len(chunks) % (2 * bit) == 0:
        chunks = [chunks[at ^ bit] - x if at & bit else chunks[at ^ bit] + x for at, x in enumerate(chunks)]
        bit *= 2
    return [x * (1 / math.sqrt(bit * CHUNK_VALUES)) for x in chunks]


def scale_of(chunks: list[Value], largest_code: int, *, bounds_length: bool) -> Value:
    """It is NaN if any float is."""
    largest = reduce(Value.at_least, map(magnitudes, chunks)).reduce("umax").view(F32)
    scale = (largest * (1 / largest_code)).at_least(LEAST_SCALE)
    if not bounds_length:
        return scale
    length = reduce(add, (x * x for x in chunks)).fold(add).call("llvm.sqrt.f32")
    return scale.at_least(length * (1 / LONGEST_CODES))


def rounded(isa: Isa, floats: Value, inverse_scale: Value) -> Value:
    """The codes are the low 16 bits of each lane."""
    return isa.fma(floats, inverse_scale, ROUNDER).view(I32)
