"""Logits are the same bits on every CPU: those whose digests are stored, and which a reference confirms.

After a change that is meant to alter the arithmetic, `python -m tests.native.test_digests` stores new digests.
"""

import json
import tempfile
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from manyslot.bench.model_shapes import SHAPES
from manyslot.native.compiler.isa import Modern
from manyslot.native.compiler.library import Library, host_isas
from manyslot.native.convert.llama_shape import LlamaShape
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.kernels.matmul.matmul import STRIP_COLUMNS
from manyslot.native.layers.rope import Rope, cosines_and_sines
from manyslot.native.loader import read_model
from manyslot.native.runtime import proof
from manyslot.native.runtime.isa_choice import STORED_DIGEST
from manyslot.slots.runner import Span
from tests.support.exact_models import ExactRandom, digest, write_exact_model
from tests.support.instruction_sets import ONLY_PROVED, REAL_ISAS
from tests.support.models import FAMILY_SHAPES, SLOW_QUANTS, SLOW_SHAPES
from tests.support.references import decoded, float_logits, kl_divergence, llama_cpp_logits
from tests.support.runners import open_runner

DIGESTS = Path(__file__).with_name("digests.json")
FLOATS = ("F16", "BF16", "F32")
# Every tile of tokens, then enough rounds to unpack weights. The last come late, where attention has several segments.
CHUNKS = (*range(1, 14), 17, 31, 1, 2, 5, 1)


class Case(NamedTuple):
    shape: LlamaShape
    quant: str
    tokens: int = 160
    keys: str = "i16"
    values: str = "i16"

    @property
    def most_divergence(self):
        """In nats. Quantised weights meet quantised activations."""
        return 5e-3 if self.quant not in FLOATS else 2e-3 if "q8_0" in (self.keys, self.values) else 1e-5


TINY = SHAPES["tiny"]
WIDE = replace(TINY, layers=1, feed_forward_width=16384 + 256, vocabulary_size=300)
CASES = {
    **{kind.name: Case(TINY, kind.name) for kind in FORMATS},
    **{f"wide-{kind.name}": Case(WIDE, kind.name) for kind in FORMATS},
    # Past two segments of attention; and for the families, past a segment that their window has left behind.
    **{f"kv-{k}-{v}": Case(TINY, "F16", 600, k, v) for k, v in product(("i16", "f16", "q8_0"), repeat=2)},
    **{
        f"{name.removeprefix('tiny-')}-{quant}": Case(SHAPES[name], quant, 400)
        for name in (*FAMILY_SHAPES, "tiny-llama-2", "tiny-llama-3.2", "tiny-smollm2")
        for quant in ("F16", "Q4_K_M")
    },
    # Its quantised activations turn the least difference into another choice of experts, so both sides round KV alike.
    "qwen3moe-Q4_K_M": Case(SHAPES["tiny-qwen3moe"], "Q4_K_M", 400, "f16", "f16"),
    "gemma3-kv-f16": Case(SHAPES["tiny-gemma3"], "F16", 400, "f16", "f16"),
    "gemma3-kv-q8_0": Case(SHAPES["tiny-gemma3"], "F16", 400, "q8_0", "q8_0"),
    "gemma4-kv-q8_0": Case(SHAPES["tiny-gemma4"], "F16", 400, "q8_0", "q8_0"),
    **{
        f"{name}-kv-{kind}": Case(SHAPES[f"tiny-{name}"], "F16", 400, kind, kind)
        for name, kind in product(("deepseek2", "qwen4exp"), ("f16", "q8_0"))
    },
}
# `portable` has no fused multiply-add, so it rounds differently.
ISAS = [isa.name for isa in host_isas() if isinstance(isa, Modern)]
# Compiling is what takes time. Other tests have compiled most of these kernels for the CPU's best set, but not for the
# other sets, nor for wide rows.
QUICK_ON_EVERY_SET = ("Q8_0", "mixtral-Q4_K_M", "gemma3-kv-q8_0")
DAILY_PROOFS = {REAL_ISAS[0], *ONLY_PROVED}
QUICK_AND_WIDE = ("wide-F16", "wide-Q4_K")
SLOW_CASES = {*SLOW_QUANTS, *(f"{name.removeprefix('tiny-')}-Q4_K_M" for name in SLOW_SHAPES)}
SLOW_CASES |= {name for name in CASES if name.startswith(("deepseek2-kv", "qwen4exp-kv"))}


def marks_of(name, isa=REAL_ISAS[0]):
    if (name, isa) == ("mixtral-Q4_K_M", "emulated-amx") and "avx512-vnni" in REAL_ISAS:  # experts, where that is cheap
        return []
    is_cheap = (
        isa == REAL_ISAS[0] and name not in SLOW_CASES and (name in QUICK_AND_WIDE or not name.startswith("wide-"))
    )
    return [] if is_cheap or (name in QUICK_ON_EVERY_SET and isa not in ONLY_PROVED) else [pytest.mark.slow]


def tokens_of(case):
    return ExactRandom("tokens").integers(case.shape.vocabulary_size, case.tokens).tolist()


def outputs(path, case, isa, chunks=(), workers=1):
    """Every token's logits and hidden state. The prompt ends in `chunks`, each a step of its own."""
    tokens, edges = tokens_of(case), [0, *accumulate(chunks, initial=case.tokens - sum(chunks))]
    with open_runner(path, workers, isa=isa, key_type=case.keys, value_type=case.values) as runner:
        pages = range(runner.pool_pages)
        spans = (Span(0, start, tokens[start:end], pages, end - start, True, state=0) for start, end in pairwise(edges))
        steps = [[array.copy() for array in runner.run([span])[:2]] for span in spans]
    return [np.concatenate(arrays) for arrays in zip(*steps, strict=True)]


def confirmed_digest(path, case):
    is_plain_llama = type(case.shape) is LlamaShape
    tokens, kv_type = tokens_of(case), Kind.F16 if case.keys == "f16" else Kind.F32
    expected = float_logits(path, tokens) if is_plain_llama else llama_cpp_logits(path, tokens, kv_type)
    logits, hidden = outputs(path, case, REAL_ISAS[0])
    file = GgufFile(path)
    head = decoded(file, "token_embd.weight" if case.shape.tied_output else "output.weight")
    from_hidden = hidden @ head.T * (model := read_model(file)).logit_scale
    if cap := model.logit_cap:
        from_hidden = cap * np.tanh(from_hidden / cap)
    assert kl_divergence(expected, logits) < case.most_divergence
    assert kl_divergence(expected, from_hidden) < case.most_divergence
    return digest(logits, hidden)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    digests = json.loads(DIGESTS.read_text())

    @cache
    def model_and_digest(name):
        path = tmp_path_factory.mktemp("digests") / "model.gguf"
        weights = write_exact_model(path, CASES[name].shape, CASES[name].quant)
        assert weights == digests[name]["weights"], "The model itself was built differently; no kernel has run yet."
        return path, digests[name]["outputs"]

    return model_and_digest


@pytest.mark.parametrize(("name", "isa"), [pytest.param(*pair, marks=marks_of(*pair)) for pair in product(CASES, ISAS)])
def test_outputs_have_their_stored_digest(stored, name, isa):
    path, expected = stored(name)
    assert digest(*outputs(path, CASES[name], isa)) == expected
    assert digest(*outputs(path, CASES[name], isa, CHUNKS, workers=2)) == expected


@pytest.mark.skipif(not ISAS, reason="needs fused multiply-add")
@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in CASES])
def test_a_reference_confirms_the_outputs_of_each_digest(stored, name):
    path, expected = stored(name)
    assert confirmed_digest(path, CASES[name]) == expected


def test_wide_matrices_have_a_first_a_middle_and_a_last_strip():
    assert WIDE.feed_forward_width > 2 * STRIP_COLUMNS


def confirmed_proof():
    for kind in proof.KINDS:
        blocks = proof.noisy_blocks(kind, 64, 768)
        floats = np.where(proof.noise("signs", 45, 768) < 128, np.float32(-1), np.float32(1))  # quantised without loss
        product, weights = proof.Product(Library(), kind, blocks, floats), gguf.dequantize(blocks.reshape(64, -1), kind)
        error = product.multiply(proof.vector_matmul(product.weights), 45) - floats @ weights.T.astype(np.float64)
        assert (np.abs(error) < 2e-6 * np.abs(weights).sum(axis=1)).all()
    (only,) = set(proof.digests_of(Library()))
    return only


@pytest.mark.skipif(not ISAS, reason="needs fused multiply-add")
def test_a_reference_confirms_the_proof():
    assert confirmed_proof() == STORED_DIGEST.read_text().strip()


@pytest.mark.parametrize(
    "isa", [pytest.param(isa, marks=[pytest.mark.slow] * (isa not in DAILY_PROOFS)) for isa in ISAS]
)
def test_the_proof_has_its_stored_digest(isa):
    assert set(proof.digests_of(Library(isa))) == {STORED_DIGEST.read_text().strip()}


def test_ropes_formulas_are_accurate_and_give_stored_bits():
    frequencies = Rope(128, 5e5).frequencies()
    np.testing.assert_allclose(frequencies, 5e5 ** -(np.arange(64) / 64), rtol=1e-15)
    angles = np.outer(np.arange(0, 1 << 20, 997), frequencies)
    np.testing.assert_allclose(cosines_and_sines(angles), [np.cos(angles), np.sin(angles)], rtol=0, atol=1e-9)
    assert digest(*cosines_and_sines(angles)) == "ede2a85328f0cc31"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path, digests = Path(folder, "model.gguf"), {}
        for name, case in CASES.items():
            weights = write_exact_model(path, case.shape, case.quant)
            digests[name] = {"weights": weights, "outputs": confirmed_digest(path, case)}
    DIGESTS.write_text(json.dumps(digests, indent=1) + "\n")
    STORED_DIGEST.write_text(confirmed_proof() + "\n")
