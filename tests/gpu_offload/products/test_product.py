"""ggml's products on our kernels, against float arithmetic on the decoded weights."""

import ctypes
from contextlib import closing, contextmanager
from ctypes import c_int, c_int64, c_size_t

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from manyslot.bench.random_model import random_matrix
from manyslot.gpu_offload.devices import start_back_ends
from manyslot.gpu_offload.ggml.graphs import SmallGraph
from manyslot.gpu_offload.ggml.structures import F32
from manyslot.gpu_offload.ggml.threads import Threads
from manyslot.gpu_offload.products.matrices import QUANTISED, Matrices
from manyslot.native.compiler.library import Library
from manyslot.native.host.shares import Seat
from manyslot.native.runtime.decoding import decode

COLUMNS, I32 = 512, 26
ONE, TWO_NODES = [Seat()], [Seat(node=0), Seat(node=0), Seat(node=1)]
TOLERANCE = 0.05  # of the outputs' spread, for the worst of them: activations are rounded to bytes


@pytest.fixture(scope="module")
def library():
    start_back_ends()
    return Library()


def array(tensor, kind=np.float32):
    content = (ctypes.c_uint8 * (tensor.nb[3] * tensor.ne[3])).from_address(tensor.data)
    return np.frombuffer(content, kind).reshape(*tensor.ne[:0:-1], -1)


class Bench:
    def __init__(self, library, threads, graph, kind, rows, matrices):
        self.library, self.threads, self.graph, self.random = library, threads, graph, np.random.default_rng(0)
        self.weights = graph.tensor(kind, COLUMNS, rows, matrices)
        blocks = random_matrix(kind, matrices * rows * COLUMNS, 1.0, self.random)
        self.content = np.concatenate([chunk.view(np.uint8).ravel() for chunk in blocks])
        self.decoded = decode(self.content.reshape(matrices * rows, -1), kind).reshape(matrices, rows, COLUMNS)

    def start(self, result, source):
        """ggml's copy of the weights is then wiped, so a right result can only be ours."""
        assert self.graph.finish(result)
        array(self.weights, np.uint8).flat = self.content
        self.matrices = Matrices([self.weights], self.library, self.threads, lambda t: array(t, np.uint8).fill(0))
        array(source)[:] = self.random.standard_normal(array(source).shape)
        array(result).fill(np.nan)
        return array(source)

    def check(self, result, expected):
        self.graph.compute()
        assert np.abs(array(result) - expected).max() <= TOLERANCE * COLUMNS**0.5 * self.decoded.std()
        return array(result).copy()


@contextmanager
def bench(library, seats, kind=Kind.Q4_0, rows=75, matrices=1):
    with closing(Threads(seats)) as threads, closing(SmallGraph(threads.backend)) as graph:
        yield Bench(library, threads, graph, kind, rows, matrices)


def multiplied(library, seats, sizes, **weights):
    with bench(library, seats, **weights) as b:
        source = b.graph.tensor(F32, COLUMNS, *sizes)
        floats = b.start(result := b.graph.call("ggml_mul_mat", b.weights, source), source)
        return b.check(result, floats @ b.decoded.repeat(source.ne[2] // len(b.decoded), axis=0).swapaxes(1, 2))


@pytest.mark.parametrize(
    ("sizes", "rows", "matrices"),
    [((1,), 64, 1), ((1,), 3, 1), ((7,), 75, 1), ((600,), 75, 1), ((5, 3, 2), 96, 1), ((5, 6, 2), 40, 3)],
)
def test_a_product_has_the_same_bits_on_any_number_of_threads(library, sizes, rows, matrices):
    alone, shared = (multiplied(library, seats, sizes, rows=rows, matrices=matrices) for seats in (ONE, TWO_NODES))
    assert (alone == shared).all()


@pytest.mark.slow
@pytest.mark.parametrize("weights", QUANTISED.values(), ids=repr)
def test_every_format(library, weights):
    multiplied(library, ONE, (40,), kind=weights.kind)


def test_a_source_may_be_a_permuted_view(library):
    with bench(library, TWO_NODES, matrices=4) as b:
        source = b.graph.tensor(F32, COLUMNS, 4, 9)
        by_head = b.graph.call("ggml_permute", source, *map(c_int, (0, 2, 1, 3)))
        floats = b.start(result := b.graph.call("ggml_mul_mat", b.weights, by_head), source)
        b.check(result, floats.swapaxes(1, 2) @ b.decoded.swapaxes(1, 2))


@pytest.mark.parametrize("seats", [ONE, TWO_NODES])
@pytest.mark.parametrize("source_rows", [1, 2, 4])
@pytest.mark.parametrize(("tokens", "experts", "lowest_id"), [(1, 9, 0), (30, 9, -1), (300, 2, 0), (3, 0, -1)])
def test_experts_multiply_the_rows_routed_to_them(library, seats, source_rows, tokens, experts, lowest_id):
    """As in llama.cpp's graphs, the ids are the first columns of a wider tensor. An id of -1 gives zeros."""
    with bench(library, seats, matrices=9) as b:
        source, ranks = b.graph.tensor(F32, COLUMNS, source_rows, tokens), b.graph.tensor(I32, 9, tokens)
        ids = b.graph.call("ggml_view_2d", ranks, c_int64(4), c_int64(tokens), c_size_t(ranks.nb[1]), c_size_t(0))
        floats = b.start(result := b.graph.call("ggml_mul_mat_id", b.weights, source, ids), source)
        array(ranks, np.int32)[:] = chosen = b.random.integers(lowest_id, experts, (tokens, 9))
        by_every_expert = np.tile(floats[0], (1, 4 // source_rows, 1)) @ b.decoded.swapaxes(1, 2)[:, None]
        expected = np.take_along_axis(by_every_expert, chosen[None, :, :4, None], axis=0)
        b.check(result, expected * (chosen[:, :4, None] >= 0))


def test_a_tensor_that_we_did_not_repack_is_left_to_ggml(library):
    multiplied(library, ONE, (1,))
    with bench(library, ONE) as b:
        source = b.graph.tensor(F32, COLUMNS, 5)
        floats = b.start(result := b.graph.call("ggml_mul_mat", b.weights, source), source)
        b.weights.extra = None
        b.graph.compute()
        assert floats.any() and not array(result).any()
