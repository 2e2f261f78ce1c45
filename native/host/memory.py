"""Memory for kernels: aligned, on huge pages where the host allows, and committed only when first touched."""

import contextlib
import ctypes
import logging
import mmap
import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from manyslot.native.errors import StartupError

log = logging.getLogger(__name__)
HUGE_PAGE_BYTES = 2 << 20
MAP_NORESERVE = 0x4000


def reserve(size_bytes: int, *, huge_pages: bool = True) -> NDArray[np.uint8]:
    try:
        region = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    except (OSError, OverflowError) as error:
        raise StartupError(
            f"{size_bytes >> 20:,} MiB of address space cannot be reserved ({error}). Lower -c, or raise `ulimit -v`."
        ) from None
    if huge_pages:
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(region, np.uint8)
    return whole[-whole.ctypes.data % HUGE_PAGE_BYTES :][:size_bytes]


def lock(regions: Iterable[NDArray[np.uint8]]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if any(libc.mlock(ctypes.c_void_p(region.ctypes.data), ctypes.c_size_t(region.nbytes)) for region in regions):
        log.warning("The weights cannot be locked in memory (%s). Raise `ulimit -l`.", os.strerror(ctypes.get_errno()))
