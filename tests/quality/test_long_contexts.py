"""Integer attention on trained weights, deep in a text. `make test-long-contexts` prints the figures."""

import shutil

import gguf
import numpy as np
import pytest

from manyslot.native.tokeniser.vocabulary import Vocabulary
from tests.quality.test_quality import native_logits
from tests.support.models import english_text
from tests.support.references import float_logits, kl_divergence, llama_cpp_logits

DEPTHS, SCORED_TOKENS = (512, 4096), 256
HEAD_SIZE = 64
OUTLYING_DIMENSIONS = [10, 11, 60, 61]  # two pairs that RoPE turns, one fast and one slow


def with_outlying_keys(source, path, factor):
    """Some dimensions of every key grow by `factor`, and the queries' shrink by it, which leaves the scores alone."""
    shutil.copy(source, path)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if by := {"attn_k": factor, "attn_q": 1 / factor}.get(tensor.name.split(".")[-2]):
            block_bytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]
            blocks = tensor.data.view(np.float16).reshape(
                len(tensor.data) // HEAD_SIZE, HEAD_SIZE, -1, block_bytes // 2
            )
            blocks[:, OUTLYING_DIMENSIONS, :, 0] *= by  # a block starts with its scale
    return path


@pytest.mark.slow
@pytest.mark.parametrize(("model", "outliers"), [("smollm_q4_0", 1), ("smollm_q4_0", 32), ("smollm_f16", 1)])
def test_the_default_cache_is_as_close_to_exact_arithmetic_as_llama_cpps_f16(request, tmp_path, model, outliers):
    path = with_outlying_keys(request.getfixturevalue(model), tmp_path / "model.gguf", outliers)
    text, length = english_text(("objects", "naming", "exceptions", "compound")), DEPTHS[-1] + SCORED_TOKENS
    tokens = Vocabulary(path).encode(text, add_special=True, parse_special=False)[:length]
    assert len(tokens) == length

    def at_depths(logits):
        return [np.array(logits[depth : depth + SCORED_TOKENS]) for depth in DEPTHS]

    exact = at_depths(float_logits(path, tokens))

    def divergences(name, logits):
        found = np.array([*map(kl_divergence, exact, at_depths(logits))])
        print(f"\n{model}, outliers of {outliers}, {name}: KL divergence {found} at depths {DEPTHS}")
        return found

    theirs = divergences("llama.cpp", llama_cpp_logits(path, tokens, gguf.GGMLQuantizationType.F16))
    divergences("q8_0", native_logits(path, tokens, "q8_0"))
    assert (theirs < 0.05).all(), "llama.cpp and the float pass disagree, so neither is a reference"
    assert (divergences("default", native_logits(path, tokens)) <= 1.2 * theirs).all()
