"""How one head's keys and values lie in a page: in subpages of 16 positions, keys across lanes, then values by row."""

from dataclasses import dataclass

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import LARGEST_HALF, Isa
from manyslot.native.compiler.value import F32, I8, I16, Value, vector
from manyslot.native.kernels.maths import byte_scale, magnitudes, quantise
from manyslot.slots.runner import PAGE_TOKENS

SUBPAGE_TOKENS = 16
PAGE_SUBPAGES = PAGE_TOKENS // SUBPAGE_TOKENS


@dataclass(frozen=True)
class Half:
    """This is f16. Every cache type stores a head's vector as blocks: `values` codes, then a scale if it has one."""

    values = 16
    code_bytes, scale_bytes = 2, 0

    @property
    def block_bytes(self) -> int:
        return self.values * self.code_bytes + self.scale_bytes

    def encode(self, isa: Isa, floats: Value) -> tuple[Value, Value | None]:
        return isa.to_half(floats.at_least(-LARGEST_HALF).at_most(LARGEST_HALF)), None

    def scales(self, e: Emitter, isa: Isa, address: Value, count: int) -> Value | None:
        return isa.from_half(e.load(address, vector(I16, count) if count > 1 else I16)) if self.scale_bytes else None

    def decode(self, e: Emitter, isa: Isa, codes_at: Value, scale: Value | None) -> Value:
        if scale is None:
            return isa.from_half(e.load(codes_at, vector(I16, isa.lanes)))
        return e.load(codes_at, vector(I8, isa.lanes)).to(F32) * scale


@dataclass(frozen=True)
class Q8(Half):
    values = 32
    code_bytes, scale_bytes = 1, 2

    def encode(self, isa: Isa, floats: Value) -> tuple[Value, Value | None]:
        scale = byte_scale(magnitudes(floats))
        return quantise(isa, floats, scale).to(I8), isa.to_half(scale.at_most(LARGEST_HALF))


CACHE_TYPES = {"f16": Half(), "q8_0": Q8()}


@dataclass(frozen=True)
class KvLayout:
    head_size: int
    heads: int
    group: int  # query heads per KV head
    keys: Half
    values: Half

    @property
    def key_bytes(self) -> int:
        return self.head_size // self.keys.values * self.keys.block_bytes

    @property
    def value_bytes(self) -> int:
        return self.head_size // self.values.values * self.values.block_bytes

    @property
    def values_at(self) -> int:
        return SUBPAGE_TOKENS * self.key_bytes

    @property
    def subpage_bytes(self) -> int:
        return SUBPAGE_TOKENS * (self.key_bytes + self.value_bytes)

    @property
    def head_bytes(self) -> int:
        return PAGE_SUBPAGES * self.subpage_bytes
