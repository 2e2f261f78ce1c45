"""The instruction sets of 64-bit Arm."""

import ctypes
from collections.abc import Sequence

from manyslot.native.compiler.isa import Modern, WidePartials, byte_table
from manyslot.native.compiler.value import I8, I32, Value

AT_HWCAP = 16
CAPABILITY_BITS = {"neon": 1, "dotprod": 20}


def host_features() -> frozenset[str]:
    """Asks Linux. LLVM would read /proc/cpuinfo, which is the host's under emulation."""
    capabilities = ctypes.CDLL(None).getauxval(AT_HWCAP)
    return frozenset(name for name, bit in CAPABILITY_BITS.items() if capabilities >> bit & 1)


class ArmDotProduct(WidePartials, Modern):
    name = "arm-dotprod"
    features = ("neon", "dotprod")
    lanes, panels, tile_tokens, float_tile_tokens = 4, 4, 3, 5
    attention_rows, attention_vectors = 5, 4

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        return byte_table(table, nibbles).call("llvm.aarch64.neon.tbl1.v16i8", nibbles.view(I8)).view(I32)

    def dot4(self, partial: Value, weights: Value, activations: Value, *, signed: bool) -> Value:
        return partial.call("llvm.aarch64.neon.sdot.v4i32.v16i8", weights.view(I8), activations.view(I8))
