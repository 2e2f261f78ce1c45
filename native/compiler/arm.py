"""The instruction sets of 64-bit Arm."""

import ctypes
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import product

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import BlockOperands, Cell, GroupOperands, Modern, WidePartials, byte_table
from manyslot.native.compiler.value import I8, I16, I32, Value

AT_HWCAP, AT_HWCAP2 = 16, 26
CAPABILITY_BITS = {"neon": (AT_HWCAP, 1), "dotprod": (AT_HWCAP, 20), "i8mm": (AT_HWCAP2, 13)}
HALVES = (range(4), range(4, 8))  # of a vector of 16-bit numbers


def host_features() -> frozenset[str]:
    """Asks Linux. LLVM would read /proc/cpuinfo, which is the host's under emulation."""
    capabilities = ctypes.CDLL(None).getauxval
    return frozenset(name for name, (word, bit) in CAPABILITY_BITS.items() if capabilities(word) >> bit & 1)


class ArmDotProduct(WidePartials, Modern):
    name = "arm-dotprod"
    features: tuple[str, ...] = ("neon", "dotprod")
    lanes, panels, tile_tokens, float_tile_tokens = 4, 4, 3, 5
    attention_rows, attention_vectors = 5, 4
    unpacks_small_blocks = True

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        return byte_table(table, nibbles).call("llvm.aarch64.neon.tbl1.v16i8", nibbles.view(I8)).view(I32)

    def dot4(self, partial: Value, weights: Value, activations: Value, *, signed: bool) -> Value:
        return partial.call("llvm.aarch64.neon.sdot.v4i32.v16i8", weights.view(I8), activations.view(I8))

    def dot2_with_pair(self, total: Value, x: Value, pair: Value) -> Value:
        """Takes two indexed `smlal`. Splitting `x` is done once, for all the pairs."""
        for index, half in enumerate((x, x >> 16)):
            total = self.in_order(total + half.to(I16).to(I32) * pair.splat(2).view(I16).shuffle([index] * 4).to(I32))
        return total

    def sum_of_dot2(self, operands: Iterable[tuple[Value, Value]]) -> Value:
        """Products are summed where they stand, by `smlal`, and neighbours are added only at the end."""
        sums: list[Value] = []
        for x, y in operands:
            left, right = x.view(I16), self.in_order(y).view(I16)  # or a broadcast fills only half, and `ext` follows
            terms = [left.shuffle(half).to(I32) * right.shuffle(half).to(I32) for half in HALVES]
            sums = [self.in_order(total + term) for total, term in zip(sums, terms, strict=True)] if sums else terms
        return sums[0].call("llvm.aarch64.neon.addp.v4i32", sums[1])

    def arrange(self, first: Value, second: Value, offset: int) -> tuple[Value, Value]:
        """Both factors of `sdot` are signed, so the offset can go here."""
        return (first.view(I8) - offset).view(I32), (second.view(I8) - offset).view(I32)

    def block_dots(self, e: Emitter, block: BlockOperands) -> dict[Cell, Value]:
        return super().block_dots(e, block._replace(offset=0) if block.is_unpacked else block)

    def partial_sums(self, e: Emitter, block: BlockOperands, group: GroupOperands, quads: range) -> dict[Cell, Value]:
        """`sdot` can take its activations from one lane of a register, so one load serves four quads."""
        partials = self.first_partials(e, block, group)
        for first in quads[::4]:
            sixteens = [self.in_order(e.load(at, self.integers)) for at in group.activations_at(first)]
            for lane in range(4):
                for (panel, codes), token in product(enumerate(group.codes(first + lane)), range(block.tokens)):
                    four = sixteens[token].shuffle([lane] * 4)
                    partials[token, panel] = self.in_order(self.dot4(partials[token, panel], codes, four, signed=True))
        return partials


class ArmMatrices(ArmDotProduct):
    """`smmla` multiplies two tokens by two rows over eight columns, twice the work of `sdot`.

    Pairing the rows would use up that gain, so it runs only on unpacked tiles, where they are paired once.
    """

    name = "arm-i8mm"
    features = (*ArmDotProduct.features, "i8mm")
    tile_tokens = 4
    unpacks_whole_bytes = True

    def arrange(self, first: Value, second: Value, offset: int) -> tuple[Value, Value]:
        """Returns both quads of rows 0 and 1, then those of rows 2 and 3."""
        first, second = super().arrange(first, second, offset)
        return first.shuffle((0, 4, 1, 5), second), first.shuffle((2, 6, 3, 7), second)

    def block_dots(self, e: Emitter, block: BlockOperands) -> dict[Cell, Value]:
        if not block.is_unpacked:
            return super().block_dots(e, block)
        # Until the end, a pair's first cell holds both tokens' rows 0 and 1, and its second their rows 2 and 3.
        pairs = -(-block.tokens // 2)
        squares = {cell: e.variable(e.constant(0, self.integers)) for cell in self.cells(2 * pairs)}
        with e.loop(0, block.laps) if block.laps > 1 else nullcontext(e.constant(0)) as lap:
            for index in range(block.lap_groups):
                group = block.group(lap, index)
                partials, factors = self._squares(e, block, group, pairs), group.factors()
                for (token, panel), partial in partials.items():
                    rows = (2, 3, 2, 3) if token % 2 else (0, 1, 0, 1)
                    term = partial * factors[panel].shuffle(rows) if factors else partial
                    squares[token, panel].set(self.in_order(squares[token, panel].get() + term))
        dots: dict[Cell, Value] = {}
        for token, panel in product(range(0, block.tokens, 2), range(self.panels)):
            halves = squares[token, panel].get(), squares[token + 1, panel].get()
            dots[token, panel], dots[token + 1, panel] = self._transposed(*halves)
        return dots

    def _squares(self, e: Emitter, block: BlockOperands, group: GroupOperands, pairs: int) -> dict[Cell, Value]:
        partials = dict.fromkeys(self.cells(2 * pairs), e.constant(0, self.integers))
        for first in range(0, block.group_quads, 4):
            sixteens = [e.load(at, self.integers) for at in group.activations_at(first)]
            sixteens.append(sixteens[-1])  # an odd token is its own partner
            eights = [self._transposed(sixteens[2 * pair], sixteens[2 * pair + 1]) for pair in range(pairs)]
            for quad in range(4):
                for (panel, rows), pair in product(enumerate(group.codes(first + quad)), range(pairs)):
                    cell, tokens = (2 * pair + quad % 2, panel), eights[pair][quad // 2].view(I8)
                    added = partials[cell].call("llvm.aarch64.neon.smmla.v4i32.v16i8", tokens, rows.view(I8))
                    partials[cell] = self.in_order(added)
        return partials

    def _transposed(self, first: Value, second: Value) -> tuple[Value, Value]:
        """Returns both lower halves, and both upper. The lower are made last, since that overwrites `first`."""
        upper = self.in_order(first.shuffle((2, 3, 6, 7), second))
        return self.in_order(first.shuffle((0, 1, 4, 5), second)), upper
