"""Makes glibc give freed memory back, so that a server does not stay at the size of its heaviest moment."""

import ctypes
from contextlib import suppress
from typing import Final

_M_MMAP_THRESHOLD: Final = -3
_M_ARENA_MAX: Final = -8
_LARGE_BYTES: Final = 256 << 10
_LIBC: Final = ctypes.CDLL(None)


def unmap_large_buffers() -> None:
    """By default glibc keeps buffers as large as the largest yet freed, in an arena for each thread."""
    with suppress(AttributeError):  # another C library
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        _LIBC.mallopt(_M_ARENA_MAX, 2)


def trim_heap() -> None:
    """It takes milliseconds, so it is for idle moments."""
    with suppress(AttributeError):
        _LIBC.malloc_trim(0)
