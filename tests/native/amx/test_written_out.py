"""The matmul on AMX gives the vector units' bits: with its instructions written out, and on a CPU that has them."""

import platform
import re
from collections import Counter
from functools import cache

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from manyslot.bench.random_model import random_matrix, write_scales
from manyslot.native.compiler.amx import Amx
from manyslot.native.compiler.library import host_isas
from manyslot.native.files.gguf_file import BLOCK_SIZES
from manyslot.native.kernels.matmul.description import Quantised
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.kernels.matmul.matmul import Matmul
from manyslot.native.kernels.matmul.on_amx import MatmulOnAmx, matmul_for
from manyslot.native.kernels.portions import Portion
from manyslot.native.runtime.proof import Product, amx_matmul, vector_matmul
from tests.support.guard_pages import guard_buffers
from tests.support.instruction_sets import compiled_for, library_of

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
library = cache(library_of)
ROWS, COUNTS = 64, (*range(1, 36), 63, 64, 65, 97, 225, 255, 256)
DAILY_KINDS = (Kind.Q4_0, Kind.Q4_K, Kind.IQ4_XS)
KINDS = [
    pytest.param(kind, id=kind.name, marks=[pytest.mark.slow] * (kind not in DAILY_KINDS))
    for kind, weights in FORMATS.items()
    if isinstance(weights, Quantised) and weights.scales == 1
]
every_set = pytest.mark.parametrize("isa", [isa.name for isa in host_isas() if isinstance(isa, Amx)])


def random_blocks(kind):
    """Small blocks end in a part of a strip."""
    values, size = BLOCK_SIZES[kind]
    chunks = random_matrix(kind, ROWS * (768 + values), 0.05, np.random.default_rng(kind))
    return np.concatenate([*chunks], axis=None).view(np.uint8).reshape(ROWS, -1, size), 768 + values


@every_set
@pytest.mark.parametrize("kind", KINDS)
def test_any_number_of_tokens_gives_the_vector_units_bits(monkeypatch, isa, kind):
    guard_buffers(monkeypatch, "end")
    blocks, columns = random_blocks(kind)
    for count in COUNTS:
        floats = np.random.default_rng(count).standard_normal((count, columns), np.float32)
        product = Product(library(isa), kind, blocks, floats)
        outputs = product.multiply(amx_matmul(product.weights), count).copy()
        assert np.array_equal(outputs, product.multiply(vector_matmul(product.weights), count)), count


@every_set
@pytest.mark.parametrize("kind", KINDS)
def test_the_largest_codes_and_factors_fit_their_planes(isa, kind):
    blocks, columns = random_blocks(kind)
    blocks[:] = np.resize(np.uint8([0x00, 0xFF, 0x80, 0x7F]), ROWS)[:, None, None]
    write_scales(kind, blocks.reshape(-1, blocks.shape[-1]), 0.01, np.random.default_rng(0))
    product = Product(library(isa), kind, blocks, np.float32([[1], [-1]]).repeat(columns, axis=1))
    outputs = product.multiply(amx_matmul(product.weights), 2).copy()
    assert np.array_equal(outputs, product.multiply(vector_matmul(product.weights), 2))


@every_set
def test_a_tensors_own_scale_multiplies_the_finished_sums(isa):
    product, scales = Product.of_noise(library(isa), Kind.Q4_0, ROWS, 64, 20), np.float32([0.3, -7])
    expected = product.multiply(vector_matmul(product.weights), 20) * scales.repeat(ROWS // 2)
    product._portions[Portion._fields.index("detail")] = scales.ctypes.data
    assert np.array_equal(product.multiply(amx_matmul(product.weights), 20), expected)


@pytest.mark.parametrize(
    ("kind", "products"),
    [(Kind.Q4_0, {"tdpbssd": 4}), (Kind.Q4_K, {"tdpbsud": 16}), (Kind.Q6_K, {"tdpbsud": 8, "tdpbssd": 8})],
)
def test_the_real_instructions_compile_with_a_load_for_each_product(kind, products):
    assembly = compiled_for(Amx(), amx_matmul(FORMATS[kind]), "assembly")
    around = {"ldtilecfg": 1, "tilezero": 4, "tileloadd": sum(products.values()), "tilestored": 4, "tilerelease": 1}
    assert Counter(re.findall(r"^\t(\w*tile\w+|tdp\w+)", assembly, re.MULTILINE)) == products | around


def test_amx_is_taken_only_where_it_was_timed_to_pay():
    made = library_of("portable")
    made.matrix_unit_tokens = {"two planes": 16}
    assert matmul_for(made, FORMATS[Kind.Q6_K], 64) == MatmulOnAmx(FORMATS[Kind.Q6_K], 64, 16)
    assert matmul_for(made, FORMATS[Kind.Q4_0], 64) == Matmul(FORMATS[Kind.Q4_0], 64)
    made.matrix_unit_tokens = {"one plane": 16}
    assert all(matmul_for(made, FORMATS[kind], 64) == Matmul(FORMATS[kind], 64) for kind in (Kind.F16, Kind.NVFP4))
