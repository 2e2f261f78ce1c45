"""How fast each pair of a head's dimensions turns with position, under linear, YaRN and LongRoPE scaling."""

from dataclasses import dataclass
from decimal import ROUND_HALF_EVEN, Context, Decimal

import numpy as np
from numpy.typing import NDArray

from manyslot.native.files.keys import LARGEST_SIZE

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
        return self.magnitude * (1 + 0.1 * _log(max(1 / self._slowdown, 1)))

    def frequencies(self) -> NDArray[np.float64]:
        """In radians a position, before `divisors`."""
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
