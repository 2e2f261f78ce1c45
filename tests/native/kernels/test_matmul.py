"""Every weight format, on every instruction set that this CPU has, against llama.cpp's decoder."""

from functools import cache

import gguf
import numpy as np
import pytest

from manyslot.bench.random_model import FLOAT_KINDS, random_matrix, write_scales
from manyslot.native.files.gguf_file import BLOCK_SIZES, GgufFile
from manyslot.native.files.gguf_writer import PlannedTensor, write_gguf
from manyslot.native.host.shares import Seat
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.layers.graph import Graph
from manyslot.native.runtime.decoding import decode
from manyslot.native.runtime.table import Count, Numbers
from manyslot.native.runtime.weights import Weights
from manyslot.native.runtime.workers import Workers
from tests.support.guard_pages import guard_buffers
from tests.support.instruction_sets import ISAS, library_of
from tests.support.models import SLOW_QUANTS

ROWS, COLUMNS, TOKENS = 75, 512, 50
library = cache(library_of)
pytestmark = pytest.mark.parametrize("isa", ISAS)
every_format = pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)
some_slowly = pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, id=kind.name, marks=[pytest.mark.slow] * (kind.name in SLOW_QUANTS)) for kind in FORMATS],
)


@pytest.fixture(autouse=True)
def buffers_end_at_guard_pages(monkeypatch):
    guard_buffers(monkeypatch, "end")


class Bench:
    """One matrix, loaded as a model's would be."""

    def __init__(self, folder, isa, kind, content):
        tensor = PlannedTensor("matrix", (ROWS, COLUMNS), kind, [content])
        write_gguf(folder / "matrix.gguf", gguf.GGUFWriter(None, "llama"), [tensor])
        file = GgufFile(folder / "matrix.gguf")
        self.workers, self.graph = (
            Workers(library(isa), [Seat(node=0), Seat(node=1)]),
            Graph(library(isa), ROWS, COLUMNS, workers=2),
        )
        self.weights = Weights(file, library(isa), self.workers)
        self.matrix = self.weights.stack("matrix")
        self.decoded = decode(content.view(np.uint8).reshape(ROWS, -1), kind)

    def multiplier(self):
        count = Count()
        rows = self.graph.rows("input", COLUMNS, count)
        outputs = self.graph.view(self.graph.project("output", rows, self.matrix))

        def multiply(activations):
            outputs[:] = np.nan
            self.graph.view(rows)[: len(activations)] = activations
            count.set(len(activations))
            self.workers.run(self.graph.table)
            assert np.isnan(outputs[len(activations) :]).all()
            return outputs[: len(activations), :ROWS].copy()

        return multiply


def random_content(kind):
    return np.concatenate([*random_matrix(kind, ROWS * COLUMNS, 0.05, np.random.default_rng(kind))], axis=None)


def lossless_activations():
    random = np.random.default_rng(1)
    # Whole numbers of steps with one at the limit in every block: quantising these loses nothing.
    steps = random.integers(-127, 128, (TOKENS, COLUMNS))
    steps[:, 5::32] = 127
    return (steps * random.uniform(0.01, 2, (TOKENS, COLUMNS // 256)).repeat(256, axis=1)).astype(np.float32)


def assert_product(got, activations, decoded):
    exact = activations.astype(np.float64) @ decoded.T.astype(np.float64)
    assert (np.abs(got - exact) <= 2e-6 * np.abs(activations) @ np.abs(decoded.T) + 1e-9).all()


@every_format
def test_decoded_rows_equal_the_reference_decoder(tmp_path, isa, kind):
    bench, order = Bench(tmp_path, isa, kind, random_content(kind)), np.random.default_rng(0).permutation(ROWS)
    indices = Numbers(ROWS)
    indices.set(order)
    rows = bench.graph.embed(bench.matrix, indices)
    bench.workers.run(bench.graph.table)
    assert np.array_equal(bench.graph.view(rows), bench.decoded[order])


@some_slowly
def test_a_product_is_right_and_has_the_same_bits_for_any_number_of_tokens(tmp_path, isa, kind):
    bench, activations = Bench(tmp_path, isa, kind, random_content(kind)), lossless_activations()
    multiply = bench.multiplier()
    together = multiply(activations)
    assert_product(together, activations, bench.decoded)
    for count in range(1, TOKENS):
        assert np.array_equal(multiply(activations[-count:]), together[-count:])


@pytest.mark.parametrize("code_byte", [0x00, 0xFF, 0x80, 0x7F])
@some_slowly
def test_the_largest_codes_and_activations_do_not_overflow(tmp_path, isa, kind, code_byte):
    content = random_content(kind).view(np.uint8)
    if kind not in FLOAT_KINDS:
        content[:] = code_byte
        write_scales(kind, content.reshape(-1, BLOCK_SIZES[kind][1]), 0.01, np.random.default_rng(0))
    bench, activations = Bench(tmp_path, isa, kind, content), np.float32([[1], [-1]]).repeat(COLUMNS, axis=1)
    assert_product(bench.multiplier()(activations), activations, bench.decoded)
