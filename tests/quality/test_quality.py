"""The native runner is as close to exact arithmetic as llama.cpp is. `pytest -s` prints the figures."""

from contextlib import closing
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Kind

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.native.convert.quantiser import quantise
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.runner import NativeRunner
from manyslot.native.settings import NativeSettings
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.runner import PAGE_TOKENS, Span
from tests.support.models import english_text, random_tokens
from tests.support.references import float_logits, kl_divergence, llama_cpp_logits, perplexity

TEXT_TOKENS = 1024
RANDOM_TOKENS = 320  # more than one segment of attention


def native_logits(path, tokens, kv_type=NativeSettings.key_type):
    settings = NativeSettings(pool_tokens=2 * len(tokens), threads=1, key_type=kv_type, value_type=kv_type)
    pages = list(range(-(-len(tokens) // PAGE_TOKENS)))
    with closing(NativeRunner(GgufFile(path), settings)) as runner:
        rows = []
        for start in range(0, len(tokens), 64):
            chunk = tokens[start : start + 64]
            rows.extend(runner.run([Span(0, start, chunk, pages, logit_rows=len(chunk))]).logits.copy())
        return rows


def text_tokens(path):
    tokens = Vocabulary(path).encode(english_text(), add_special=True, parse_special=False)[:TEXT_TOKENS]
    assert len(tokens) == TEXT_TOKENS
    return tokens


@pytest.fixture(scope="module", params=["smollm_q4_0", "smollm_q4_k_m"])
def smollm(request):
    path = request.getfixturevalue(request.param)
    tokens = text_tokens(path)
    return path, tokens, native_logits(path, tokens), llama_cpp_logits(path, tokens, Kind.F16)


def check_divergence(path, tokens, our_logits, their_logits):
    exact = float_logits(path, tokens)
    ours, theirs = kl_divergence(exact, our_logits), kl_divergence(exact, their_logits)
    print(f"\n{path.name}: KL divergence {ours:.3g}, llama.cpp's {theirs:.3g}, ratio {ours / theirs:.2f}")
    assert theirs < 0.05, "llama.cpp and the float pass disagree, so neither is a reference"
    assert ours <= 1.2 * theirs


def test_perplexity_is_within_one_percent_of_llama_cpps(smollm):
    path, tokens, our_logits, their_logits = smollm
    ours, theirs = perplexity(our_logits, tokens), perplexity(their_logits, tokens)
    print(f"\n{path.name}: perplexity {ours:.3f}, llama.cpp's {theirs:.3f}")
    assert theirs < 40, "the converted model does not know English"
    assert ours == pytest.approx(theirs, rel=0.01)


def test_q8_0_kv_is_within_one_percent_of_the_default(smollm):
    path, tokens, default_logits, _ = smollm
    small, full = perplexity(native_logits(path, tokens, "q8_0"), tokens), perplexity(default_logits, tokens)
    print(f"\n{path.name}: perplexity {small:.3f} with q8_0 KV, {full:.3f} by default")
    assert small != full
    assert small == pytest.approx(full, rel=0.01)


def test_divergence_on_a_real_model(smollm):
    check_divergence(*smollm)


def check_generated(folder, name, shape, quant):
    path = floats = write_random_model(folder / f"{name}-F16.gguf", shape, "F16")
    if quant != "F16":
        quantise(floats, path := folder / f"{name}-{quant}.gguf", quant)
    tokens = random_tokens(RANDOM_TOKENS, shape.vocabulary_size)
    check_divergence(path, tokens, native_logits(path, tokens), llama_cpp_logits(path, tokens, Kind.F16))


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("tiny-llama-3.1", "Q4_K_M"),
        ("tiny-llama-3.1", "Q4_0"),
        ("tiny-llama-3.1", "F16"),
        ("tiny-llama-3.2", "Q4_K_M"),
        ("tiny-llama-2", "Q8_0"),
    ],
)
def test_divergence_on_generated_models(tmp_path, name, quant):
    check_generated(tmp_path, name, SHAPES[name], quant)


def test_divergence_with_linear_rope_scaling(tmp_path):
    check_generated(tmp_path, "linear", replace(SHAPES["tiny"], linear_rope_factor=4), "Q4_0")


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["Q4_0", "Q4_K_M"])
def test_divergence_on_full_width_llama_3_1_layers(tmp_path, quant):
    check_generated(tmp_path, "llama-3.1-8b", replace(SHAPES["llama-3.1-8b"], layers=2, vocabulary_size=8192), quant)
