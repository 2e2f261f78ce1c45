"""Puts the kernels' buffers against memory that cannot be touched, so that one byte too far ends the process."""

import ctypes
import mmap
import sys

import numpy as np

from manyslot.native.host import memory
from manyslot.native.runtime import table
from manyslot.native.runtime.weights import Weights

GUARD_BYTES = 16 * mmap.PAGESIZE


def guarded(size_bytes, side):
    """Only one side can be exact: the other has the rest of its page."""
    room = size_bytes + -size_bytes % mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD_BYTES, mmap.MAP_PRIVATE | memory.MAP_NORESERVE), np.uint8)
    for guard in (whole[:GUARD_BYTES], whole[-GUARD_BYTES:]):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(GUARD_BYTES), 0)
    start = GUARD_BYTES + (room - size_bytes if side == "end" else 0)
    return whole[start : start + size_bytes]


def guarded_copy(values, side):
    copy = guarded(values.nbytes, side).view(values.dtype).reshape(values.shape)
    copy[:] = values
    return copy


def guard_buffers(monkeypatch, side):
    real_reserve, real_vector, real_numbers = memory.reserve, Weights.vector, table.Numbers.__init__

    def vector(weights, name):
        if name not in weights._vectors:
            weights._vectors[name] = guarded_copy(real_vector(weights, name), side)
        return weights._vectors[name]

    def numbers(self, capacity):
        real_numbers(self, capacity)
        cells = guarded(8 * capacity, side)
        self._cells, self.address = cells.data.cast("q"), cells.ctypes.data

    for name, module in list(sys.modules.items()):
        if name.startswith("manyslot.") and getattr(module, "reserve", None) is real_reserve:
            monkeypatch.setattr(module, "reserve", lambda size_bytes, **_: guarded(size_bytes, side))
    monkeypatch.setattr(Weights, "_allocate", lambda weights, node, size_bytes: guarded(size_bytes, side))
    monkeypatch.setattr(Weights, "vector", vector)
    monkeypatch.setattr(table.Numbers, "__init__", numbers)
