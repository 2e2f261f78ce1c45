"""RoPE's cosines and sines by position, computed as far as requests have reached."""

import numpy as np
from numpy.typing import NDArray

from manyslot.native.memory import reserve
from manyslot.native.rope import Rope

# Always computed in the same batches, so that a position's bits cannot depend on who asked first.
BATCH_POSITIONS = 256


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
            cosines[:] = 1
            cosines[:, self._firsts] = cosines[:, self._seconds] = np.cos(angles) * self._magnitude
            sines[:, self._seconds] = np.sin(angles) * self._magnitude
            sines[:, self._firsts] = -sines[:, self._seconds]
            self._known += BATCH_POSITIONS
