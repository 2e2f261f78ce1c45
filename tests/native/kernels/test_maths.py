"""The vector functions that the kernels write by hand, against numpy's."""

from dataclasses import dataclass

import numpy as np
import pytest

from manyslot.native.compiler.library import Library
from manyslot.native.compiler.value import F32, I16, vector
from manyslot.native.kernels.maths import exp, silu, softplus
from manyslot.native.runtime.workers import KERNEL
from tests.support.instruction_sets import ISAS

pytestmark = pytest.mark.parametrize("isa", ISAS)
FUNCTIONS = {
    "exp": exp,
    "silu": silu,
    "softplus": softplus,
    "from_half": lambda isa, x: isa.from_half(x),
    "to_half": lambda isa, x: isa.to_half(x),
}


@dataclass(frozen=True)
class Elementwise:
    function: str

    def emit(self, e, isa, arguments, tile):
        kinds = [I16 if self.function == name else F32 for name in ("from_half", "to_half")]
        sizes = [2 if kind == I16 else 4 for kind in kinds]
        with e.loop(0, tile, isa.lanes) as index:
            x = e.load(e.load(arguments) + index * sizes[0], vector(kinds[0], isa.lanes))
            e.store(e.load(arguments + 8) + index * sizes[1], FUNCTIONS[self.function](isa, x))


@pytest.fixture
def apply(isa, tmp_path, monkeypatch):
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path))

    def run(function, inputs, dtype=np.float32):
        library, outputs = Library(isa), np.empty(len(inputs), dtype)
        arguments = np.array([inputs.ctypes.data, outputs.ctypes.data])
        KERNEL(library.address(Elementwise(function)))(arguments.ctypes.data, len(inputs), 0)
        return outputs

    return run


def test_exp_and_silu(apply):
    x = np.linspace(-60, 80, 1 << 16, dtype=np.float32)
    np.testing.assert_allclose(apply("exp", x), np.exp(x.astype(float)), rtol=3e-7)
    np.testing.assert_allclose(apply("silu", x), x / (1 + np.exp(-x.astype(float))), rtol=5e-7)
    np.testing.assert_array_equal(apply("exp", np.float32([0, -61, -np.inf, np.nan] * 4)), [1, 0, 0, np.nan] * 4)


def test_half_precision_both_ways(apply):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(apply("from_half", halves), halves.astype(np.float32))
    finite = np.sort(halves[np.isfinite(halves)].astype(np.float32))
    ties = (finite + np.roll(finite, 1)) / 2
    floats = np.concatenate([finite, ties, np.nextafter(ties, 0), np.full(16, np.nan, np.float32)])
    np.testing.assert_array_equal(apply("to_half", floats, np.float16), floats.astype(np.float16))


def test_softplus(apply):
    x = np.linspace(-59, 200, 1 << 16, dtype=np.float32)
    np.testing.assert_allclose(apply("softplus", x), np.logaddexp(x.astype(np.float64), 0), rtol=1e-6)
