"""Where manyslot keeps what it can make again."""

import os
from pathlib import Path


def cache_directory() -> Path:
    if chosen := os.environ.get("MANYSLOT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "manyslot"
