"""The file in which an engine's process notes the start of each step."""

from pathlib import Path
from typing import Final

import numpy as np
from numpy.typing import NDArray

STEP_LOG_VARIABLE: Final = "MANYSLOT_BENCH_STEP_LOG"
STEP_RECORD: Final = np.dtype([("at", "f8"), ("busy_seconds", "f8"), ("sequences", "i4"), ("tokens", "i4")])
MOST_STEPS = 1 << 20


def create_step_log(path: Path) -> NDArray[np.void]:
    return np.memmap(path, STEP_RECORD, "w+", shape=MOST_STEPS)


def idle_seconds(steps: NDArray[np.void], users: int) -> list[float]:
    """Returns the time outside kernels from one step's start to the next, wherever all users decoded in both."""
    is_full = (steps["sequences"] == users) & (steps["tokens"] == users)
    idle = np.diff(steps["at"]) - np.diff(steps["busy_seconds"])
    return list(idle[is_full[:-1] & is_full[1:]].tolist())
