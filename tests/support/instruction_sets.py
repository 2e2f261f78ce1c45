"""The instruction sets to test: the CPU's own, and in emulation the VNNI sets that an x86 CPU lacks."""

import pytest

from manyslot.native.compiler import library
from manyslot.native.compiler.isa import Isa, low_bytes
from manyslot.native.compiler.value import I16, I32
from manyslot.native.compiler.x86 import Avx2, Avx512Bw, Avx512Vnni, AvxVnni


class WrittenOut:
    """Keeps a set's lanes, tiles and offsets, and spells out its three special instructions."""

    features, register_class = Avx2.features, None
    look_up, dot2 = Isa.look_up, Isa.dot2

    def dot4(self, partial, weights, activations, *, signed):
        w, a = weights.view(I16), activations.view(I16)
        even, odd = (w & 0xFF) * low_bytes(a), (w >> 8) * a.shift_signed(8)
        return partial + Isa.widen(self, even.view(I32), None) + Isa.widen(self, odd.view(I32), None)


class EmulatedAvx512(WrittenOut, Avx512Vnni):
    name = "emulated-avx512"


class EmulatedAvxVnni(WrittenOut, AvxVnni):
    name = "emulated-avx-vnni"


REAL_ISAS = [isa.name for isa in library.host_isas()]
for real, emulated in ((Avx512Vnni, EmulatedAvx512), (AvxVnni, EmulatedAvxVnni)):
    if Avx2.name in REAL_ISAS and real.name not in REAL_ISAS:
        library.FASTEST_FIRST += (emulated(),)


def quick_only_on(names):
    return [pytest.param(isa.name, marks=[pytest.mark.slow] * (isa.name not in names)) for isa in library.host_isas()]


# AVX-512BW has AVX2's logic at AVX-512's width, so its proof is enough for every day, unless it is the CPU's best.
DAILY_ISAS = [name for name in REAL_ISAS if name == REAL_ISAS[0] or name != Avx512Bw.name]
ISAS = quick_only_on(DAILY_ISAS)
# Every family has many kernels to compile, so by default only the CPU's best instruction set runs them all.
ISAS_OF_FAMILIES = quick_only_on(REAL_ISAS[:1])
