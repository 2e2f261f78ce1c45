"""RoPE's cosines and sines by position, computed as far as requests have reached."""

import math

import numpy as np
from numpy.typing import NDArray

from manyslot.native.host.memory import reserve
from manyslot.native.layers.rope import Rope

BATCH_POSITIONS = 256
SERIES_TERMS = 12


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
    return (positions + BATCH_POSITIONS) * 2 * head_size * 4


class Rotations:
    """For each position: a cosine for each dimension of a head, then a signed sine for its partner."""

    def __init__(
        self, rope: Rope, divisors: NDArray[np.float32] | None, head_size: int, positions: int, *, halves: bool
    ) -> None:
        self._frequencies, self._magnitude = rope.frequencies(), rope.whole_magnitude
        if divisors is not None:
            self._frequencies /= divisors
        pairs = len(self._frequencies)
        self._firsts = slice(pairs) if halves else slice(0, 2 * pairs, 2)
        self._seconds = slice(pairs, 2 * pairs) if halves else slice(1, 2 * pairs, 2)
        table = reserve(table_bytes(head_size, positions), huge_pages=False)
        self._table = table.view(np.float32).reshape(-1, 2, head_size)
        self.address, self._known = table.ctypes.data, 0

    def cover(self, positions: int) -> None:
        while self._known < positions:
            angles = np.outer(np.arange(self._known, self._known + BATCH_POSITIONS), self._frequencies)
            cosines, sines = self._table[self._known : self._known + BATCH_POSITIONS].swapaxes(0, 1)
            cosine, sine = cosines_and_sines(angles)
            cosines[:] = 1
            cosines[:, self._firsts] = cosines[:, self._seconds] = cosine * self._magnitude
            sines[:, self._seconds] = sine * self._magnitude
            sines[:, self._firsts] = -sines[:, self._seconds]
            self._known += BATCH_POSITIONS
