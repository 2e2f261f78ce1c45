"""A block with every code and factor in a whole byte or word, ready to multiply.

Unpacking takes up to a third of a K-quant matmul's instructions, so a large batch does it once for all its tokens.
"""

from dataclasses import dataclass
from itertools import product

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value
from manyslot.native.kernels.matmul.description import LAP_VALUES, Quantised, Words
from manyslot.native.kernels.matmul.stripes import Block, Place, Striping, fields, panels


@dataclass(frozen=True)
class Unpacked:
    """Its fields are interleaved as a repacked block's are. The header is all but the codes."""

    weights: Quantised

    def on_stack(self, e: Emitter, isa: Isa, blocks: int, *, with_codes: bool) -> Place:
        """Makes room for some blocks of a tile. It stays in the cache, so it needs no stripes."""
        weights, nowhere = self.weights, e.constant(0)
        layout = fields(
            scale=Words(weights.scales),
            bias=Words(1),
            bias_pairs=Words(weights.groups // 2 if weights.bias_factors else 4 * bool(weights.factor)),
            factors=Words(weights.groups if weights.factor else 0),
            codes=Words(weights.block_values // 4 if with_codes else 0),
        )
        striping = Striping(layout, isa.tile_rows)
        return Place(striping, nowhere, nowhere, e.stack(blocks * striping.rest_bytes))

    def write_tile(self, e: Emitter, isa: Isa, packed: Place, tile: Place, blocks: Value) -> None:
        weights = self.weights
        with e.loop(0, blocks) as index:
            pairs = list(zip(panels(e, isa, packed.moved(index)), panels(e, isa, tile.moved(index)), strict=True))
            for source, target in pairs:
                self.write_header(source, target)
            with e.loop(0, weights.laps) as lap:
                for quad, (source, target) in product(range(0, weights.block_values // weights.laps // 4, 2), pairs):
                    first, second = weights.codes(source, lap, quad), weights.codes(source, lap, quad + 1)
                    for at, codes in enumerate(isa.arrange(first, second, weights.offset_on(isa)), quad):
                        e.store(target["codes"].after(lap * LAP_VALUES).address(at), codes)

    def write_header(self, source: Block, target: Block) -> None:
        weights = self.weights
        header = {("scale", index): weights.scale_of(source, index) for index in range(weights.scales)}
        if weights.bias:
            header["bias", 0] = weights.bias(source)
        if weights.bias_factors:  # two per word, paired as `Encoding.sum_at` pairs the activations' sums
            for pair in range(weights.groups // 2):
                header["bias_pairs", pair] = weights.bias_factors(source, pair // 2) >> 8 * (pair % 2) & 0xFF00FF
        if weights.factor:
            for group in range(weights.groups):
                header["factors", group] = source.isa.as_factor(weights.factor(source, group))
        for (name, element), content in header.items():
            source.e.store(target[name].address(element), content)

    def codes(self, block: Block, lap: Value, quad: int) -> Value:
        return block["codes"].after(lap * LAP_VALUES).load(quad)

    def factor(self, header: Block, lap: Value, group: int) -> Value:
        return header["factors"].after(self.weights.first_group(lap) * 4).load(group)

    def scale_of(self, header: Block, index: int) -> Value:
        return header["scale"].load(index).view(F32)

    def bias(self, header: Block) -> Value:
        return header["bias"].load().view(F32)
