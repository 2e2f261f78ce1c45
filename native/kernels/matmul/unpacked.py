"""A block with every code and factor in a whole byte or word, ready to multiply.

Unpacking takes up to a third of a K-quant product's instructions, so a large batch does it once for all its tokens.
"""

from dataclasses import dataclass

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value
from manyslot.native.kernels.matmul.formats import LAP_VALUES, Block, Quantised
from manyslot.native.kernels.matmul.stripes import Place, Striping

SCALE_AT, BIAS_AT, BIAS_PAIRS_AT, FACTORS_AT = 0, 4, 8, 24
BIAS_PAIRS = 4


def on_stack(e: Emitter, isa: Isa, block_bytes: int, blocks: int) -> Place:
    """Room for some blocks of a tile. It stays in the cache, so it needs no stripes."""
    nowhere = e.constant(0)
    return Place(Striping(block_bytes, isa.tile_rows), nowhere, nowhere, e.stack(blocks * block_bytes * isa.tile_rows))


@dataclass(frozen=True)
class Unpacked:
    """Its fields are interleaved as a repacked block's are. The header is all but the codes."""

    weights: Quantised

    @property
    def header_bytes(self) -> int:
        if not self.weights.factor:
            return BIAS_PAIRS_AT
        return FACTORS_AT + 4 * self.weights.block_values // self.weights.group_values

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.weights.block_values

    def write_header(self, source: Block, target: Block) -> None:
        weights, isa = self.weights, source.isa
        fields = {SCALE_AT: weights.scale(source)}
        if weights.bias:
            fields[BIAS_AT] = weights.bias(source)
        if weights.bias_factors:
            for pair in range(BIAS_PAIRS):
                fields[BIAS_PAIRS_AT + 4 * pair] = weights.bias_factors(source, pair // 2) >> 8 * (pair % 2) & 0xFF00FF
        if weights.factor:
            for group in range(weights.block_values // weights.group_values):
                fields[FACTORS_AT + 4 * group] = isa.as_factor(weights.factor(source, group))
        for at, content in fields.items():
            source.e.store(target.field_address(at, 4), content)

    def write_codes(self, source: Block, target: Block, lap: Value, quad: int) -> None:
        place = target.after(lap * LAP_VALUES).field_address(self.header_bytes + 4 * quad, 4)
        source.e.store(place, self.weights.codes(source, lap, quad))

    def codes(self, block: Block, lap: Value, quad: int) -> Value:
        return block.after(lap * LAP_VALUES).word(self.header_bytes + 4 * quad)

    def factor(self, header: Block, lap: Value, group: int) -> Value:
        return header.after(self.weights.first_group(lap) * 4).word(FACTORS_AT + 4 * group)

    def scale(self, header: Block) -> Value:
        return header.word(SCALE_AT).view(F32)

    def bias(self, header: Block) -> Value:
        return header.word(BIAS_AT).view(F32)

    def bias_pair(self, header: Block, pair: int) -> Value:
        """Two groups' bias factors, in the order of `PAIRED_GROUPS`."""
        return header.word(BIAS_PAIRS_AT + 4 * pair)
