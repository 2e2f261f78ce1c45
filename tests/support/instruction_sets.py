"""The instruction sets to test: the CPU's own, and AVX-512's kernels in emulation where it has only AVX2."""

import pytest

from manyslot.native.kernels import library
from manyslot.native.kernels.isa import Avx2, Avx512Vnni, Isa, low_bytes
from manyslot.native.kernels.value import I16, I32


class EmulatedAvx512(Avx512Vnni):
    """The same lanes, tiles and offsets, with its three instructions written out. Its tuning keeps its cache apart."""

    name, features, register_class = "emulated-avx512", Avx2.features, None
    look_up, dot2 = Isa.look_up, Isa.dot2

    def dot4(self, partial, weights, activations, *, signed):
        w, a = weights.view(I16), activations.view(I16)
        even, odd = (w & 0xFF) * low_bytes(a), (w >> 8) * a.shift_signed(8)
        return partial + Isa.widen(self, even.view(I32), None) + Isa.widen(self, odd.view(I32), None)


REAL_ISAS = [isa.name for isa in library.host_isas()]
library.FASTEST_FIRST += (EmulatedAvx512(),) if "avx2" in REAL_ISAS and Avx512Vnni.name not in REAL_ISAS else ()


def quick_only_on(names):
    return [pytest.param(isa.name, marks=[pytest.mark.slow] * (isa.name not in names)) for isa in library.host_isas()]


ISAS = quick_only_on(REAL_ISAS)
# Every family has many kernels to compile, so by default only the CPU's best instruction set runs them all.
ISAS_OF_FAMILIES = quick_only_on(REAL_ISAS[:1])
