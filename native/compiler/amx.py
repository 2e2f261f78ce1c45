"""Intel's matrix unit. It has eight registers, each of up to 16 rows by 64 bytes."""

import ctypes
import logging
import os
from collections.abc import Sequence
from functools import cache

from llvmlite import ir

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.value import I8, I16, Value, vector
from manyslot.native.compiler.x86 import Avx512Vnni

log = logging.getLogger(__name__)
REGISTER_ROWS, REGISTER_ROW_BYTES = 16, 64
CONFIGURATION_BYTES, WIDTHS_AT, HEIGHTS_AT = 64, 16, 48
SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA = 158, 0x1023, 18


class MatrixUnit:
    """Emits AMX's instructions. A register is named by its number."""

    def __init__(self, e: Emitter) -> None:
        self.e = e

    def configure(self, shapes: Sequence[tuple[Value, int]]) -> None:
        """Gives each register its rows and the bytes of a row, for this thread, until `release`."""
        e = self.e
        configuration = e.stack(CONFIGURATION_BYTES)
        e.store(configuration, e.constant(0, vector(I8, CONFIGURATION_BYTES)))
        e.store(configuration, e.constant(1, I8))  # the palette
        for register, (rows, row_bytes) in enumerate(shapes):
            e.store(configuration + (WIDTHS_AT + 2 * register), e.constant(row_bytes, I16))
            e.store(configuration + (HEIGHTS_AT + register), rows.to(I8))
        self.instruction("ldtilecfg", address=configuration)

    def release(self) -> None:
        """Spares a switch of threads 8 KiB of state, and lets an idle core sleep deeply."""
        self.instruction("tilerelease")

    def zero(self, register: int) -> None:
        self.instruction("tilezero", register)

    def load(self, register: int, address: Value, stride: int) -> None:
        self.instruction("tileloadd64", register, address=address, stride=stride)

    def store(self, register: int, address: Value, stride: int) -> None:
        self.instruction("tilestored64", register, address=address, stride=stride)

    def add_products(self, dots: int, activations: int, weights: int, *, signed: bool) -> None:
        """A row of `activations` is a token's signed bytes. A row of `weights` is a quad for each lane."""
        self.instruction("tdpbssd" if signed else "tdpbsud", dots, activations, weights)

    def instruction(self, name: str, *registers: int, address: Value | None = None, stride: int = 0) -> None:
        e = self.e
        operands = [e.constant(register, I8).raw for register in registers]
        operands += [] if address is None else [e.pointer(address, I8)]
        operands += [e.constant(stride).raw] if stride else []
        signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        e.builder.call(e.builder.module.declare_intrinsic(f"llvm.x86.{name}", (), signature), operands)


@cache
def request_permission() -> bool:
    """Linux grants it to a whole process. Without it, the first instruction that touches a register is illegal."""
    arguments = map(ctypes.c_long, (SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA))
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments) == 0:
        return True
    reason = os.strerror(ctypes.get_errno())
    log.warning("Linux refuses this CPU's AMX (%s), so it stays unused. It needs Linux 5.16 or later.", reason)
    return False


class Amx(Avx512Vnni):
    name = "amx"
    features: tuple[str, ...] = (*Avx512Vnni.features, "amx-tile", "amx-int8")

    def is_permitted(self) -> bool:
        return request_permission()

    def matrix_unit(self, e: Emitter) -> MatrixUnit:
        return MatrixUnit(e)
