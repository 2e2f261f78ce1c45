"""Rotary position embedding (RoPE), under linear, YaRN and LongRoPE scaling."""

import math
from dataclasses import dataclass, replace
from decimal import ROUND_HALF_EVEN, Context, Decimal

import numpy as np
from numpy.typing import NDArray

from manyslot.native.files.keys import LARGEST_SIZE, Keys, Unsupported
from manyslot.native.host.memory import reserve

BATCH_POSITIONS = 256
SERIES_TERMS = 12
SCALINGS = ("none", "linear", "yarn", "longrope")
DIVISORS, SHORT_DIVISORS, LONG_DIVISORS = (
    f"{name}.weight" for name in ("rope_freqs", "rope_factors_short", "rope_factors_long")
)
# The last bit of numpy's and libm's powers and logarithms differs between CPUs. Decimal's is the same everywhere.
DECIMAL = Context(prec=25, rounding=ROUND_HALF_EVEN, traps=[])


def _log(x: float) -> float:
    return float(DECIMAL.ln(Decimal(x)))


def _power(base: float, exponent: float) -> float:
    return float(DECIMAL.exp(DECIMAL.multiply(DECIMAL.ln(Decimal(base)), Decimal(exponent))))


def context_under_yarn(trained_tokens: int, original_tokens: float, frequency_scale: float) -> int:
    """The original context stretched, but never less than the trained one."""
    return max(trained_tokens, int(min(original_tokens / frequency_scale, LARGEST_SIZE)))


@dataclass(frozen=True)
class Rope:
    dimensions: int  # those of a head that turn
    base: float
    original_tokens: int = 1  # the context before any stretching
    scaling: str = "linear"
    frequency_scale: float = 1.0
    magnitude: float = 1.0
    divisors: str | None = None  # the tensor that slows each pair
    yarn_extrapolation: float = -1.0  # if negative, all under YaRN and none otherwise
    yarn_attention: float = 1.0  # counts only without extrapolation, as in llama.cpp
    yarn_fast_turns: float = 32.0  # over the original context; a faster pair is not slowed
    yarn_slow_turns: float = 1.0
    neox: bool = False  # a dimension turns with one in the other half, not with its neighbour
    yarn_log_multiplier: float = 0.0  # YaRN's magnitude is divided by what so many times its logarithm would give
    temperature: float = 0.0  # queries grow by so much for each logarithm of the `temperature_tokens` gone by
    temperature_tokens: int = 1

    @property
    def partner_distance(self) -> int:
        return self.dimensions // 2 if self.neox else 1

    @property
    def _slowdown(self) -> float:
        return 1.0 if self.scaling == "none" else self.frequency_scale

    @property
    def _extrapolation(self) -> float:
        return float(self.scaling == "yarn") if self.yarn_extrapolation < 0 else self.yarn_extrapolation

    @property
    def whole_magnitude(self) -> float:
        if not self._extrapolation:
            return self.magnitude * self.yarn_attention
        return self.magnitude * self.yarn_growth() / self.yarn_growth(self.yarn_log_multiplier)

    def yarn_growth(self, multiplier: float = 1.0) -> float:
        return 1 + 0.1 * multiplier * _log(max(1 / self._slowdown, 1))

    @property
    def extrapolates(self) -> bool:
        return self._extrapolation != 0

    def frequencies(self) -> NDArray[np.float64]:
        """In radians per position, before `divisors`."""
        pairs = np.arange(self.dimensions // 2)
        kept = self._extrapolation * self._share_of_fast(pairs) if self._extrapolation else 0.0
        unscaled = np.array([_power(self.base, exponent) for exponent in -pairs / len(pairs)])
        return np.asarray(unscaled * (kept + (1 - kept) * self._slowdown))

    def _share_of_fast(self, pairs: NDArray[np.int64]) -> NDArray[np.float64]:
        turns = np.array([self.yarn_fast_turns, self.yarn_slow_turns])
        with np.errstate(divide="ignore"):
            logs = np.array([_log(positions) for positions in self.original_tokens / (2 * np.pi * turns)])
            fast, slow = len(pairs) * logs / _log(self.base)
        first, last = np.clip(np.floor(fast), 0, 1e9), min(np.ceil(slow), self.dimensions - 1)
        return np.asarray(1 - np.clip((pairs - first) / max(last - first, 1e-3), 0, 1))


NO_ROPE = Rope(0, 10000.0)


def read_rope(keys: Keys, head_size: int, neox: bool) -> Rope:
    """The file's RoPE, as the flags change it."""
    settings, stated = keys.settings, _stated_rope(keys, head_size)
    rope = replace(stated, **settings.rope)
    if "frequency_scale" in settings.rope and "scaling" not in settings.rope and rope.scaling != "yarn":
        rope = replace(rope, scaling="linear")  # the flag beats a file that says "none"
    # What the flags allow a request, and never what memory did: LongRoPE's choice changes every answer.
    most_tokens = min(filter(None, (trained_context(keys), settings.pool_tokens, settings.sequence_tokens)))
    names = (DIVISORS, LONG_DIVISORS if most_tokens > stated.original_tokens else SHORT_DIVISORS)
    return replace(rope, neox=neox, divisors=next((name for name in names if name in keys.tensors), None))


def with_stated_ramp(keys: Keys, rope: Rope) -> Rope:
    """YaRN's ramp as the file has it, unless a flag sets it. Most families ignore these keys."""
    flags = keys.settings.rope
    return replace(
        rope,
        yarn_fast_turns=flags.get("yarn_fast_turns", keys.real("rope.scaling.yarn_beta_fast", rope.yarn_fast_turns)),
        yarn_slow_turns=flags.get("yarn_slow_turns", keys.real("rope.scaling.yarn_beta_slow", rope.yarn_slow_turns)),
    )


def trained_context(keys: Keys) -> int:
    """YaRN by flag lengthens it."""
    rope, tokens = replace(_stated_rope(keys, 0), **keys.settings.rope), keys.count("context_length")
    if "frequency_scale" in keys.settings.rope and rope.scaling == "yarn":
        return context_under_yarn(tokens, rope.original_tokens, rope.frequency_scale)
    return tokens


def _stated_rope(keys: Keys, head_size: int) -> Rope:
    if (scaling := str(keys.get("rope.scaling.type", "linear"))) not in SCALINGS:
        raise Unsupported(f"uses {scaling[:40]!r} RoPE scaling")
    factor_key = "rope.scale_linear" if keys.get("rope.scaling.factor") is None else "rope.scaling.factor"
    return Rope(
        dimensions=keys.count("rope.dimension_count", head_size),
        base=keys.real("rope.freq_base", 10000.0),
        original_tokens=keys.count("rope.scaling.original_context_length", keys.count("context_length")),
        scaling=scaling,
        frequency_scale=1 / keys.real(factor_key, 1.0),
        magnitude=keys.real("rope.scaling.attn_factor", 1.0),
    )


def cosines_and_sines(angles: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Taylor's series, in steps that IEEE 754 rounds one way: numpy's own `cos` and `sin` differ between CPUs."""
    reduced = angles - np.rint(angles / math.tau) * math.tau
    square, (cosines, sines) = reduced * reduced, np.zeros((2, *angles.shape))
    for term in reversed(range(SERIES_TERMS)):
        for series, power in ((cosines, 2 * term), (sines, 2 * term + 1)):
            series *= square
            series += (-1) ** term / math.factorial(power)
    return cosines, sines * reduced


def table_bytes(head_size: int, positions: int) -> int:
    return (positions + BATCH_POSITIONS) * (2 * head_size + 1) * 4


class Rotations:
    """For each position: a cosine for each dimension of a head, then a signed sine for its partner.

    The table is computed only as far as requests have reached.
    """

    def __init__(self, rope: Rope, divisors: NDArray[np.float32] | None, head_size: int, positions: int) -> None:
        self._frequencies, self._magnitude = rope.frequencies(), rope.whole_magnitude
        if divisors is not None:
            self._frequencies /= divisors
        pairs = len(self._frequencies)
        self._firsts = slice(pairs) if rope.neox else slice(0, 2 * pairs, 2)
        self._seconds = slice(pairs, 2 * pairs) if rope.neox else slice(1, 2 * pairs, 2)
        table, rows = reserve(table_bytes(head_size, positions), huge_pages=False), positions + BATCH_POSITIONS
        floats, self._temperatures = np.split(table.view(np.float32), [-rows])
        self._table, self._rope = floats.reshape(rows, 2, head_size), rope
        self.address, self._known = table.ctypes.data, 0
        self.temperatures_at = self._temperatures.ctypes.data if rope.temperature else 0

    def cover(self, positions: int) -> None:
        while self._known < positions:
            angles = np.outer(np.arange(self._known, self._known + BATCH_POSITIONS), self._frequencies)
            cosines, sines = self._table[self._known : self._known + BATCH_POSITIONS].swapaxes(0, 1)
            cosine, sine = cosines_and_sines(angles)
            cosines[:] = 1
            cosines[:, self._firsts] = cosines[:, self._seconds] = cosine * self._magnitude
            sines[:, self._seconds] = sine * self._magnitude
            sines[:, self._firsts] = -sines[:, self._seconds]
            if temperature := self._rope.temperature:
                laps = [(self._known + at) // self._rope.temperature_tokens for at in range(BATCH_POSITIONS)]
                scales = {lap: 1 + temperature * _log(lap + 1) for lap in set(laps)}
                self._temperatures[self._known : self._known + BATCH_POSITIONS] = [scales[lap] for lap in laps]
            self._known += BATCH_POSITIONS
