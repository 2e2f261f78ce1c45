"""How compiled code is handed to the workers."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class TileRunner(Protocol):
    @property
    def count(self) -> int:
        """How many workers there are."""

    def run_tiles(self, kernel: int, arguments: NDArray[np.int64], tiles: int) -> None:
        """Calls `void kernel(int64 *arguments, int64 tile, int64 worker)` once a tile, and waits for all of them."""
