"""The instruction sets to test: the CPU's own, and in emulation AMX and the VNNI sets that an x86 CPU lacks."""

from functools import partial

import pytest
from llvmlite import ir

from manyslot.native.compiler import library
from manyslot.native.compiler.amx import Amx, MatrixUnit
from manyslot.native.compiler.cache import KernelCache
from manyslot.native.compiler.isa import Isa, low_bytes
from manyslot.native.compiler.value import I8, I16, I32, I64, vector
from manyslot.native.compiler.x86 import Avx2, Avx512Bw, Avx512Vnni, AvxVnni
from manyslot.native.kernels.matmul.description import byte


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


class WrittenOutUnit(MatrixUnit):
    """Follows Intel's description of each instruction, on the stack. It traps wherever the CPU would."""

    def __init__(self, e):
        super().__init__(e)
        self.configuration, self.registers = e.stack(64), e.stack(8 * 1024)
        e.store(self.configuration, e.constant(0, I8))

    def instruction(self, name, *registers, address=None, stride=0):
        e = self.e
        if name == "ldtilecfg":
            e.store(self.configuration, e.load(address, vector(I8, 64)))
            for rows, row_bytes, _ in map(self.shape, range(8)):
                self.require((rows < 17) & (row_bytes < 65) & (rows > 0).equals(row_bytes > 0))
            return
        self.require(e.load(self.configuration, I8).equals(1))
        if name == "tilerelease":
            e.store(self.configuration, e.constant(0, I8))
            return
        shapes = [self.shape(register) for register in registers]
        for rows, row_bytes, _ in shapes:
            self.require((rows > 0) & (row_bytes % 4).equals(0))
        rows, row_bytes, at = shapes[0]
        if name == "tilezero":
            e.subroutine(name, zero_register, at)
        elif name == "tileloadd64":
            e.subroutine("tilezero", zero_register, at)
            e.subroutine("copy", copy_rows, at, e.constant(64), address, e.constant(stride), rows, row_bytes)
        elif name == "tilestored64":
            e.subroutine("copy", copy_rows, address, e.constant(stride), at, e.constant(64), rows, row_bytes)
        else:
            (left_rows, left_bytes, left), (right_rows, right_bytes, right) = shapes[1:]
            assert len(set(registers)) == 3
            self.require(left_rows.equals(rows) & right_bytes.equals(row_bytes) & left_bytes.equals(right_rows * 4))
            signed = {"tdpbssd": True, "tdpbsud": False}[name]
            e.subroutine(name, partial(add_products, signed), at, left, right, rows, right_rows)

    def shape(self, register):
        rows = self.e.load(self.configuration + (48 + register), I8)
        row_bytes = self.e.load(self.configuration + (16 + 2 * register), I16)
        return rows.to(I64, signed=False), row_bytes.to(I64, signed=False), self.registers + 1024 * register

    def require(self, condition):
        self.e.subroutine("require", trap_unless, condition.to(I64, signed=False))


def trap(e):
    e.builder.call(e.builder.module.declare_intrinsic("llvm.trap", (), ir.FunctionType(ir.VoidType(), [])), [])


def trap_unless(e, condition):
    with e.when(condition.equals(0)):
        trap(e)


def zero_register(e, register):
    with e.loop(register, register + 1024, 64) as row:
        e.store(row, e.constant(0, vector(I8, 64)))


def copy_rows(e, target, target_stride, source, source_stride, rows, row_bytes):
    with e.loop(0, rows) as row, e.loop(0, row_bytes, 4) as at:
        e.store(target + row * target_stride + at, e.load(source + row * source_stride + at, I32))


def add_products(signed, e, sums, left, right, rows, quads):
    with e.loop(0, rows * 64, 64) as row, e.loop(0, quads) as quad:
        total, words = e.load(sums + row, vector(I32, 16)), e.load(right + quad * 64, vector(I32, 16))
        for index in range(4):
            weights = byte(words, index) if signed else words >> 8 * index & 0xFF
            total += weights * e.load(left + row + quad * 4 + index, I8).to(I32)
        e.store(sums + row, total)


REAL_ISAS = [isa.name for isa in library.host_isas()]
for real, emulated in ((Avx512Vnni, EmulatedAvx512), (AvxVnni, EmulatedAvxVnni)):
    if Avx2.name in REAL_ISAS and real.name not in REAL_ISAS:
        library.FASTEST_FIRST += (emulated(),)


class EmulatedAmx(*([] if Avx512Vnni.name in REAL_ISAS else [WrittenOut]), Amx):
    name = "emulated-amx"
    features = Avx512Vnni.features if Avx512Vnni.name in REAL_ISAS else Avx2.features
    is_permitted = Isa.is_permitted

    def matrix_unit(self, e):
        return WrittenOutUnit(e)


if Avx2.name in REAL_ISAS:
    library.FASTEST_FIRST += (EmulatedAmx(),)


def library_of(isa="auto"):
    """Skips the proof, and takes AMX from a count of tokens that leaves the vector units some to unpack for."""
    made = library.Library(isa)
    if isinstance(made.isa, Amx):
        made.matrix_unit_tokens = {"one plane": 47, "two planes": 47}
    return made


def compiled_for(isa, kernel, form):
    """Returns "object" code or "assembly" for a set of this architecture, which the CPU need not have."""
    cache = KernelCache(
        "kernels", [], "generic", ",".join(f"+{name}" for name in (*isa.features, *isa.tuning, *isa.extras))
    )
    return getattr(cache._machine(), f"emit_{form}")(cache._optimised(library.module_text(kernel, isa)))


def quick_only_on(names):
    return [pytest.param(isa.name, marks=[pytest.mark.slow] * (isa.name not in names)) for isa in library.host_isas()]


# Unless they are the CPU's best, these only repeat other sets' logic, so their proof is enough for every day.
ONLY_PROVED = {Avx512Bw.name, Avx512Vnni.name, EmulatedAmx.name} - {REAL_ISAS[0]}
ISAS = quick_only_on(set(REAL_ISAS) - ONLY_PROVED)
# Every family has many kernels to compile, so by default only the CPU's best instruction set runs them all.
ISAS_OF_FAMILIES = quick_only_on(REAL_ISAS[:1])
