"""The released models' own widths and heads agree with llama.cpp, cut to one layer of each kind."""

from dataclasses import replace

import pytest

from manyslot.bench.model_shapes import SHAPES, DeltaNetShape, Gemma4Shape, HybridShape, Qwen4Shape
from manyslot.bench.random_model import write_random_model
from tests.support.models import random_tokens
from tests.support.references import kl_divergence, llama_cpp_logits
from tests.support.runners import alone, open_runner

pytestmark = pytest.mark.slow

TOKENS, WINDOW_TOKENS, MOST_EXPERTS = random_tokens(72, 1000), 40, 16
NAMES = [name for name in SHAPES if name.startswith(("gemma4", "qwen3.", "qwen3-next", "gpt-oss-20b"))]
NAMES += [name for name in SHAPES if name.startswith(("qwen3-vl", "ministral", "muse", "lfm", "nemotron", "granite"))]
NAMES += ["glm-4.7-flash", "deepseek-v3"]


def cut(shape):
    keys = {"expert_count": MOST_EXPERTS} if "expert_count" in shape.keys else {}
    shape = replace(shape, layers=2, vocabulary_size=1024, keys=shape.keys | keys)
    if "leading_dense_block_count" in shape.keys:
        shape = replace(shape, keys=shape.keys | {"leading_dense_block_count": 1})
    if "attention.sliding_window" in shape.keys:
        shape = replace(shape, keys=shape.keys | {"attention.sliding_window": WINDOW_TOKENS})
    if isinstance(shape, HybridShape):
        kinds = "".join(dict.fromkeys(shape.pattern))
        return replace(shape, layers=len(kinds), pattern=kinds)
    if isinstance(shape, Qwen4Shape):
        shape = replace(
            shape, ngram_layer=0, ngram_rows=1000, keys=shape.keys | {"attention.indexer.top_k": WINDOW_TOKENS}
        )
    if isinstance(shape, DeltaNetShape):
        return replace(shape, period=2)
    if isinstance(shape, Gemma4Shape):
        sharing = {"layers": 4, "storing_layers": 2} if shape.storing_layers else {}
        return replace(shape, period=2, window_tokens=WINDOW_TOKENS, **sharing)
    return shape


@pytest.mark.parametrize("name", NAMES)
def test_logits_agree_with_llama_cpp(tmp_path, name):
    path = write_random_model(tmp_path / "model.gguf", cut(SHAPES[name]), "MXFP4_MOE" if "oss" in name else "Q4_K_M")
    with open_runner(path, 2) as runner:
        logits = alone(runner, TOKENS)
    expected = llama_cpp_logits(path, TOKENS)
    path.unlink()
    assert kl_divergence(expected, logits) < 5e-3
