"""A new weight format is only a description, and a matrix unit is only `block_dots`. Neither touches the matmul."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from manyslot.native.compiler import library
from manyslot.native.compiler.isa import Isa, WidePartials
from manyslot.native.compiler.value import I8, I32
from manyslot.native.kernels.matmul.description import HALF, Words, byte
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.kernels.matmul.stripes import fields
from tests.native.kernels.test_matmul import COLUMNS, Bench, random_content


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
