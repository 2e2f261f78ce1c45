"""Writes, then renames, so that nobody reads half a file."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def appearing_whole(path: Path, *, only_writer: bool = True) -> Iterator[Path]:
    """Yields a place to write, which becomes `path` if all ends well. An only writer reuses a killed one's place."""
    partial = path.with_name(f"{path.name}{'' if only_writer else '.' + secrets.token_hex(8)}.partial")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
