"""Vector functions whose bits depend only on their inputs."""

import math

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import LARGEST_ACTIVATION, Isa
from manyslot.native.compiler.value import F32, I32, ROUNDER, ROUNDER_BITS, Value, vector

# Below this, products with the result could be denormal, which costs some CPUs a hundred cycles each.
LEAST_EXPONENT = -60.0
LN2_HIGH = 0.693359375


def exp(isa: Isa, x: Value) -> Value:
    """The result is within 3e-7 of the truth up to x = 88, exactly 1 at 0, and 0 below `LEAST_EXPONENT`."""
    bounded = x.at_least(LEAST_EXPONENT)
    shifted = isa.fma(bounded, 1 / math.log(2), ROUNDER)
    twos = shifted - ROUNDER
    rest = isa.fma(twos, LN2_HIGH - math.log(2), isa.fma(twos, -LN2_HIGH, bounded))
    series = rest.like(1 / 720)
    for power in reversed(range(6)):
        series = isa.fma(series, rest, 1 / math.factorial(power))
    return x.like(0).where(x < LEAST_EXPONENT, series * ((shifted.view(I32) + 127) << 23).view(F32))


def silu(isa: Isa, x: Value) -> Value:
    return times_sigmoid(isa, x, x)


def gelu(isa: Isa, x: Value) -> Value:
    """This is the usual form with tanh, which is a sigmoid of twice its argument."""
    return times_sigmoid(isa, x, isa.fma(x * x, 0.044715, 1) * x * math.sqrt(8 / math.pi))


def clamped_gate(isa: Isa, gate: Value, up: Value) -> Value:
    """This is gpt-oss's."""
    gate = gate.at_most(7.0)
    return times_sigmoid(isa, gate, gate * 1.702) * (up.at_least(-7.0).at_most(7.0) + 1)


def soft_cap(isa: Isa, x: Value, cap: Value) -> Value:
    """Returns cap * tanh(x / cap)."""
    power = exp(isa, (x * (cap.like(2) / cap)).at_most(80.0))
    return (power - 1) / (power + 1) * cap


def times_sigmoid(isa: Isa, x: Value, of: Value) -> Value:
    return x / (exp(isa, (-of).at_most(80.0)) + 1)


def sigmoid(isa: Isa, x: Value) -> Value:
    return times_sigmoid(isa, x.like(1), x) if x.lanes > 1 else sigmoid(isa, x.splat(4)).lane(0)


def softplus(isa: Isa, x: Value) -> Value:
    """This is ln(1 + e^x). With y = e^-|x|, ln(1 + y) is twice the series of atanh(y / (2 + y))."""
    small = exp(isa, (-x).at_most(x))
    ratio = small / (small + 2)
    series = ratio.like(2 / 15)
    for power in range(13, 0, -2):
        series = isa.fma(series, ratio * ratio, 2 / power)
    return isa.fma(series, ratio, x.at_least(0))


def float_of(argument: Value) -> Value:
    """Arguments are integers, so a float travels as its bits."""
    return argument.to(I32).view(F32)


def inverse_rms(e: Emitter, isa: Isa, floats: Value, count: Value, lanes: int, epsilon: Value) -> Value:
    squares = e.variable(e.constant(0, vector(F32, lanes)))
    with e.loop(floats, floats + count * 4, 4 * lanes) as at:
        run = e.load(at, vector(F32, lanes))
        squares.set(isa.fma(run, run, squares.get()))
    mean = squares.get().fold(Value.__add__) / count.to(F32) + epsilon
    return mean.like(1) / mean.call("llvm.sqrt.f32")


def magnitudes(floats: Value) -> Value:
    """Returns integers, which order alike and put NaN on top, so that a NaN reaches its block's scale."""
    return floats.view(I32) & 0x7FFFFFFF


def byte_scale(magnitude_bits: Value) -> Value:
    """Returns the scale that makes the largest of these values 127."""
    return magnitude_bits.reduce("umax").view(F32).at_least(1e-20) * (1 / LARGEST_ACTIVATION)


def quantise(isa: Isa, floats: Value, scale: Value) -> Value:
    return isa.fma(floats, scale.like(1) / scale, ROUNDER).view(I32) - ROUNDER_BITS
