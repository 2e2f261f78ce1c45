"""exp, log and pow from additions, multiplications and divisions, whose bits IEEE 754 fixes.

The C library picks its own formulas by the CPU, and one differing bit can change a drawn token.
These are good to 13 digits.
"""

import math

from manyslot.native.sampling.kernel.primitives import LN_2, bits_of, compiled, float_of

LN_2_HIGH, LN_2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first has bits to spare for an exact product
ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
LOWEST_EXPONENT, HIGHEST_EXPONENT = -708.0, 709.0  # between them, exp is a normal number
FRACTION_BITS, EXPONENT_BIAS = 52, 1023
SMALLEST_NORMAL = 1 / 2**1022
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
EXP_SERIES = tuple(1 / math.factorial(power) for power in range(12))
ATANH_SERIES = tuple(1 / odd for odd in range(21, 0, -2))


@compiled
def exp(x: float) -> float:
    """2^n * exp(r), with a Taylor series for |r| <= ln(2) / 2, summed in pairs so that few steps wait for others."""
    shifted = x * (1 / LN_2) + ROUNDER
    n = shifted - ROUNDER
    r = x - n * LN_2_HIGH - n * LN_2_LOW
    c, r2 = EXP_SERIES, r * r
    r4 = r2 * r2
    low = c[0] + c[1] * r + (c[2] + c[3] * r) * r2
    middle = c[4] + c[5] * r + (c[6] + c[7] * r) * r2
    high = c[8] + c[9] * r + (c[10] + c[11] * r) * r2
    result = (low + (middle + high * r4) * r4) * float_of((bits_of(shifted) + EXPONENT_BIAS) << FRACTION_BITS)
    return 0.0 if x < LOWEST_EXPONENT else math.inf if x > HIGHEST_EXPONENT else float(result)


@compiled
def log(x: float) -> float:
    """n * ln(2) + 2 * atanh((m - 1) / (m + 1)), where x = 2^n * m and m lies within a factor of sqrt(2) of 1."""
    if not 0 < x < math.inf:
        return -math.inf if x == 0 else x if x > 0 else math.nan
    lift = FRACTION_BITS if x < SMALLEST_NORMAL else 0
    bits = bits_of(x * (1 << lift))
    n = (bits - SQRT_HALF_BITS) >> FRACTION_BITS
    m = float_of(bits - (n << FRACTION_BITS))
    s, series = (m - 1) / (m + 1), 0.0
    for coefficient in ATANH_SERIES:
        series = series * (s * s) + coefficient
    return float((n - lift) * LN_2 + 2 * s * series)


@compiled
def power(base: float, exponent: float) -> float:
    """For a base that is not negative."""
    return 1.0 if exponent == 0 or base == 1 else exp(exponent * log(base))
