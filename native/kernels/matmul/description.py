"""What describes a weight format: the fields of its block, and how they make weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import I32, Value, integer
from manyslot.native.files.gguf_file import BLOCK_SIZES, AnyKind
from manyslot.native.kernels.matmul.stripes import ALL_STRIPES_BYTES, WORD_BYTES, Block, Field, Striping

# A larger block is read in laps of one loop: fully unrolled, its code would overflow the micro-op cache.
LAP_VALUES = 64
HALF, Words = Field(width=2), partial(Field, WORD_BYTES)
Elements = Mapping[str, Sequence[Value]]  # of each field


class BitReader(NamedTuple):
    """Reads one row's numbers as scalars, such as those of a block as the file has it."""

    e: Emitter
    address: Value

    def bits(self, at: int, first: int = 0, count: int = 8) -> Value:
        """Takes `count` bits, from bit `first` of the little-endian number at byte `at`."""
        covering = self.e.load(self.address + (at + first // 8), integer(-(-(first % 8 + count) // 8)))
        return covering.to(I32, signed=False) >> first % 8 & (1 << count) - 1


@dataclass(frozen=True, repr=False, eq=False)
class Format:
    kind: AnyKind
    fields: Mapping[str, Field]
    _: KW_ONLY
    recode: Callable[[BitReader], Elements] | None = None  # makes the fields, losslessly, if the file has others
    striped: bool = True  # a lap must then cover a multiple of four words in each field that it moves through

    def __post_init__(self) -> None:
        widths, sizes = [field.width for field in self.fields.values()], BLOCK_SIZES[self.kind]
        assert self.recode or self.block_bytes == sizes[1], f"fields must fill a {self} block"
        assert self.block_bytes <= 1.25 * sizes[1], f"{self} must stay near its size in the file"
        in_order = widths in (sorted(widths), sorted(widths, reverse=True))
        assert in_order or not self.striped, f"{self} must have its words at one end"

    @property
    def block_values(self) -> int:
        return BLOCK_SIZES[self.kind][0]

    @property
    def block_bytes(self) -> int:
        """It is the size in memory."""
        return max(field.end for field in self.fields.values())

    def elements(self, isa: Isa, source: BitReader) -> Iterator[tuple[str, int, Value]]:
        """Yields what repacking stores for a block: a field's name, an index in it, and the element."""
        recoded = self.recode(source) if self.recode else {}
        for name, field in self.fields.items():
            for index in range(field.length):
                at, kind = field.at + index * field.width, integer(field.width)
                element = recoded[name][index].to(kind) if recoded else source.e.load(source.address + at, kind)
                yield name, index, field.prepare(isa, element) if field.prepare else element

    def striping(self, isa: Isa) -> Striping:
        """The stripes get equal numbers of words, from the end of the block that has no narrower fields."""
        words = [field for field in self.fields.values() if field.width == WORD_BYTES and self.striped]
        size = sum(field.length for field in words) * WORD_BYTES // ALL_STRIPES_BYTES * ALL_STRIPES_BYTES
        start = 0 if any(field.at == 0 for field in words) else self.block_bytes - size
        return Striping(self.fields, isa.tile_rows, range(start, start + size))

    def __repr__(self) -> str:
        return str(self.kind.name)


@dataclass(frozen=True, repr=False, eq=False)
class Floating(Format):
    weight: Callable[[Block], Value]


def half_scale(b: Block) -> Value:
    return b["scale"].half()


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Quantised(Format):
    """A weight is `scale * factor * (code - offset) + bias * bias_factor`. Each group has its own integer factors."""

    code_bits: int  # 8 means signed, and raised by `Isa.signed_offset`
    codes: Callable[[Block, Value, int], Value]  # of a lap, and a quad in it: four codes, one per byte
    offset: int = 0
    largest: int = 0  # magnitude of `code - offset`, if its bits could hold more
    scale: Callable[[Block], Value] = half_scale
    group_scale: Callable[[Block, int], Value] | None = None  # in its place, if each group has a float of its own
    group_values: int = 32
    alternates: bool = False  # whether a lap takes every other group of 128 weights, as in K-quants' groups of 16
    factor: Callable[[Block, int], Value] | None = None  # of a group
    bias: Callable[[Block], Value] | None = None
    bias_factors: Callable[[Block, int], Value] | None = None  # of four groups, one per byte
    slow_codes: bool = False  # whether reading them costs as much as a round's products

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.block_values in (32, 64, 128, 256), f"{self} has a block that activations cannot be encoded for"
        assert self.group_values == 32 or (self.group_values == 16 and self.groups >= 4), f"{self} has odd groups"
        assert not self.group_scale or not (self.laps > 1 or self.factor or self.bias), f"{self} has too many scales"
        assert self.offset < (1 if self.signed else 1 << self.code_bits), f"{self} has an offset beyond its codes"
        assert not (self.bias and (self.offset or self.signed)), f"{self} can have a bias only with plain codes"
        assert bool(self.bias_factors) == bool(self.bias and self.groups > 1), f"{self} needs a bias factor per group"
        assert not self.bias_factors or (self.factor and self.groups >= 4), f"{self} needs factors and four groups"

    @property
    def groups(self) -> int:
        return self.block_values // self.group_values

    @property
    def laps(self) -> int:
        return max(1, self.block_values // LAP_VALUES)

    @property
    def lap_groups(self) -> range:
        """Lists the groups of lap 0. Another lap's are these, plus `first_group`."""
        count = self.groups // self.laps
        return range(0, 2 * count, 2) if self.alternates else range(count)

    def first_group(self, lap: Value) -> Value:
        """Alternating groups lie in runs of 32, four of which share their bytes. A lap takes one from each run."""
        return lap // 2 * 8 + lap % 2 if self.alternates else lap * len(self.lap_groups)

    @property
    def scales(self) -> int:
        return self.groups if self.group_scale else 1

    def scale_of(self, block: Block, index: int) -> Value:
        return self.group_scale(block, index) if self.group_scale else self.scale(block)

    @property
    def signed(self) -> bool:
        return self.code_bits == 8

    @property
    def largest_weight(self) -> int:
        return self.largest or (128 if self.signed else max(self.offset, (1 << self.code_bits) - 1 - self.offset))

    def offset_on(self, isa: Isa) -> int:
        return isa.signed_offset if self.signed else self.offset


def byte(word: Value, index: int) -> Value:
    return (word << (24 - 8 * index)).shift_signed(24)


def look_up(b: Block, levels: Sequence[int], nibbles: Value) -> Value:
    """Returns signed codes."""
    return b.isa.look_up([level + b.isa.signed_offset for level in levels], nibbles)


def joined(parts: Sequence[Value], bits: int, element_bits: int = 32) -> list[Value]:
    """Packs numbers of so many bits into elements, the first lowest."""
    each = element_bits // bits
    shifted = [part << index % each * bits for index, part in enumerate(parts)]
    return [reduce(or_, shifted[first : first + each]) for first in range(0, len(parts), each)]
