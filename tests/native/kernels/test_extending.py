"""A new weight format is only a description, and a matrix unit is only `block_dots`. Neither touches the matmul."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from gguf import quants
from llvmlite import ir

from manyslot.native.compiler import library
from manyslot.native.compiler.isa import Isa, WidePartials
from manyslot.native.compiler.value import I8, I32, I64, Value
from manyslot.native.kernels.matmul.formats import FORMATS, HALF, Quantised, Words, byte
from manyslot.native.kernels.matmul.stripes import EVERY_BYTE, fields
from tests.native.kernels import test_matmul
from tests.native.kernels.test_matmul import COLUMNS, ROWS, Bench, assert_product, lossless_activations, random_content


def q2_k_codes(b, lap, quad):
    return b["codes"].after(lap * 16).bits(quad % 4, quad // 4 * 2, 2)


def codebook_entries(b, indices):
    """Each lane gets its own entry of four magnitudes."""
    builder = b.e.builder
    if (table := builder.module.globals.get("codebook")) is None:
        quants.IQ3_XXS.init_grid()
        entries = quants.IQ3_XXS.grid.astype(np.uint8).view(np.int32).ravel().tolist()
        table = ir.GlobalVariable(builder.module, ir.ArrayType(I32, len(entries)), "codebook")
        table.initializer, table.global_constant, table.linkage = table.value_type(entries), True, "internal"
    start, found = Value(builder, builder.ptrtoint(table, I64)), indices
    for lane in range(indices.lanes):
        found = found.with_lane(lane, b.e.load(start + indices.lane(lane).to(I64) * 4, I32))
    return found


def iq3_xxs_codes(b, lap, quad):
    magnitudes = codebook_entries(b, b["indices"].after(lap * 16).load(quad // 4) >> quad % 4 * 8 & 255)
    of_two_laps = b["signs"].after(lap // 2 * 16)
    word = of_two_laps.load(quad // 8).where((lap % 2).equals(0), of_two_laps.load(2 + quad // 8))
    seven = word >> quad % 8 // 2 * 7 & 127
    eight = seven | (seven.call(f"llvm.ctpop.v{seven.lanes}i32") & 1) << 7
    negative = (((eight >> quad % 2 * 4 & 15) * 0x204081) & EVERY_BYTE).view(I8)
    return ((magnitudes.view(I8) ^ -negative) + negative).view(I32) ^ b.isa.signed_offset * EVERY_BYTE


# fmt: off
DESCRIBED = (
    Quantised(  # sixteen groups with bias factors
        Kind.Q2_K, fields(factors=Words(4), codes=Words(16), scale=HALF, minimum=HALF),
        code_bits=2, codes=q2_k_codes, group_values=16,
        factor=lambda b, group: byte(b["factors"].bits(group // 4, 0, 4), group % 4),
        bias=lambda b: -b["minimum"].half(), bias_factors=lambda b, four_groups: b["factors"].bits(four_groups, 4, 4),
    ),
    Quantised(  # a large block with one scale and no factors
        Kind.TQ2_0, fields(codes=Words(16), scale=HALF), code_bits=2, offset=1, codes=q2_k_codes, group_values=16,
    ),
    Quantised(  # a codebook
        Kind.IQ3_XXS, fields(scale=HALF, indices=Words(16), signs=Words(8)),
        code_bits=8, codes=iq3_xxs_codes, scale=lambda b: b["scale"].half() * 0.25,
        factor=lambda b, group: (b["signs"].load(group) >> 28) * 2 + 1,
    ),
)
# fmt: on


class WholeWeights(WidePartials):
    """Works as a matrix unit would: it makes each weight whole first, and keeps one sum for the block."""

    name, panels, tile_tokens = "whole-weights", 1, 2

    def block_dots(self, e, block):
        dots = {cell: e.variable(e.constant(0, self.integers)) for cell in self.cells(block.tokens)}
        with e.loop(0, block.laps) as lap:
            for index, quad in product(range(block.lap_groups), range(block.group_quads)):
                group = block.group(lap, index)
                (codes,), (factor,) = group.codes(quad), group.factors() or [1]
                weights = [(byte(codes, column) - block.offset) * factor for column in range(4)]
                for (token, at), column in product(enumerate(group.activations_at(quad)), range(4)):
                    dots[token, 0].set(dots[token, 0].get() + weights[column] * e.load(at + column, I8).to(I32))
        return {cell: dot.get() for cell, dot in dots.items()}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """The cache's key does not cover descriptions in a test."""
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("weights", DESCRIBED, ids=repr)
def test_a_described_format_multiplies_as_the_reference_decodes(tmp_path, monkeypatch, weights):
    monkeypatch.setitem(FORMATS, weights.kind, weights)
    monkeypatch.setattr(test_matmul, "library", cache(library.Library))
    random = np.random.default_rng(0)
    blocks = random.integers(256, size=(ROWS * COLUMNS // weights.block_values, weights.block_bytes), dtype=np.uint8)
    for field in weights.fields.values():
        if field.width < 4:  # a scale's top byte, which must be neither huge nor NaN
            blocks[:, field.end - 1] = random.integers(0, 8, len(blocks)) + (40 if field.width == 2 else 120)
    bench, activations = Bench(tmp_path, "auto", weights.kind, blocks), lossless_activations()
    multiply = bench.multiplier()
    together = multiply(activations)
    assert_product(together, activations, bench.decoded)
    assert np.array_equal(multiply(activations[:3]), together[:3])


@pytest.mark.parametrize("kind", [Kind.Q4_0, Kind.Q4_K], ids=lambda kind: kind.name)
def test_dots_summed_in_another_order_give_the_same_bits(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(library, "FASTEST_FIRST", (Isa(), WholeWeights()))
    activations = np.random.default_rng(0).standard_normal((9, COLUMNS), np.float32)
    usual, other = (
        Bench(tmp_path, isa.name, kind, random_content(kind)).multiplier()(activations) for isa in library.FASTEST_FIRST
    )
    assert np.array_equal(usual, other)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"fields": fields(scale=HALF, nibbles=Words(3))}, "must fill"),
        ({"fields": fields(low=Words(2), scale=HALF, high=Words(2))}, "at one end"),
        ({"offset": 16}, "offset"),
        ({"group_values": 16}, "groups"),
        ({"bias": lambda b: b["scale"].half()}, "bias"),
    ],
)
def test_a_description_checks_itself(mistake, message):
    with pytest.raises(AssertionError, match=message):
        replace(FORMATS[Kind.Q4_0], **mistake)
