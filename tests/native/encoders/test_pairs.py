"""Q8_0 weights times an encoder's activations is exact, even where `pmaddubsw` is nearest to saturating."""

from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFWriter

from manyslot.native.compiler import library
from manyslot.native.compiler.value import I32
from manyslot.native.compiler.x86 import Avx2, Avx512Bw
from manyslot.native.encoders.graph import EncoderGraph, PassInputs
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.files.gguf_writer import PlannedTensor, write_gguf
from manyslot.native.host.shares import Seat
from manyslot.native.runtime.weights import Weights
from manyslot.native.runtime.workers import Workers
from tests.support.instruction_sets import ISAS_OF_FAMILIES, REAL_ISAS, library_of

ROWS, TOKENS = 32, 37


def in_halves(method):
    def run(self, *operands, **options):
        halves = ([each.shuffle(range(first, first + 8)) for each in operands] for first in (0, 8))
        low, high = (method(Avx2(), *half, **options).view(I32) for half in halves)
        return low.shuffle(range(16), high)

    return run


class EmulatedAvx512Bw(Avx512Bw):
    name, features, register_class = "emulated-avx512bw", Avx2.features, None
    dot4, _pair_sums = in_halves(Avx2.dot4), in_halves(Avx2._pair_sums)


WITHOUT_AVX512 = [pytest.param(EmulatedAvx512Bw.name, marks=pytest.mark.slow)] * (REAL_ISAS[0] == Avx2.name)


@pytest.mark.parametrize("isa", ISAS_OF_FAMILIES + WITHOUT_AVX512)
def test_extreme_weights_and_activations_give_exact_dots(tmp_path, monkeypatch, isa):
    monkeypatch.setattr(library, "FASTEST_FIRST", (*library.FASTEST_FIRST, EmulatedAvx512Bw()))
    random = np.random.default_rng(0)
    codes = random.choice(np.int8([-128, -127, 0, 127]), (ROWS, 32))
    codes[0], codes[1] = 127, -128
    blocks = np.hstack([np.ones((ROWS, 1), np.float16).view(np.uint8), codes.view(np.uint8)])
    write_gguf(tmp_path / "w.gguf", GGUFWriter(None, "bert"), [PlannedTensor("w", (ROWS, 32), Kind.Q8_0, [blocks])])
    # In each row the largest value or sum is 127, so the scale is 1. Halves round to even, and 63.5 + 63.5 to 128.
    pairs = np.float32([(63.5, 63.5), (-63.5, -63.5), (127, -127), (-127, 0), (1.5, 125.5), (100, 27)])
    floats = pairs[random.integers(0, len(pairs), (TOKENS, 16))].reshape(TOKENS, 32)

    kernels, inputs = library_of(isa), PassInputs(TOKENS)
    with closing(Workers(kernels, [Seat(0, 0)])) as workers:
        g = EncoderGraph(kernels, Weights(GgufFile(tmp_path / "w.gguf"), kernels, workers), inputs)
        x = g.rows("x", 32, inputs.token_count)
        products = g.project("products", x, g.weights.stack("w"))
        x.floats[:TOKENS] = floats
        inputs.token_count.set(TOKENS)
        workers.run(g.table)
    assert np.array_equal(products.floats[:TOKENS], np.rint(floats) @ codes.T)
