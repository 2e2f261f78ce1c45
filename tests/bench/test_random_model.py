"""Generated models are real llama files: llama.cpp loads them, and their logits depend on attention."""

from dataclasses import replace

import numpy as np
import pytest

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import LOGIT_DEVIATION, QUANTS, main, matrix_kind, write_random_model
from manyslot.native.convert.quantiser import quantise
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.tokeniser.vocabulary import Vocabulary
from tests.support.models import RECURRENT_SHAPES, random_tokens
from tests.support.references import float_logits, kl_divergence, llama_cpp_logits

TOKENS = random_tokens(48, 1000)


@pytest.mark.parametrize(
    ("shape", "quant"), [*(("tiny", quant) for quant in QUANTS), ("tiny-llama-3.2", "Q4_0"), ("tiny-smollm2", "Q4_K_M")]
)
def test_llama_cpp_agrees_with_the_float_pass(tmp_path, shape, quant):
    path = write_random_model(tmp_path / "model.gguf", shape, quant)
    exact = float_logits(path, TOKENS)
    assert exact.std() == pytest.approx(LOGIT_DEVIATION, rel=0.2)
    assert kl_divergence(exact, llama_cpp_logits(path, TOKENS)) < 0.01
    assert np.mean(exact.argmax(axis=1) == TOKENS) < 0.1


def test_earlier_tokens_and_their_order_matter(tiny_model):
    reordered = [*reversed(TOKENS[:-1]), TOKENS[-1]]
    assert kl_divergence(float_logits(tiny_model, TOKENS)[-1:], float_logits(tiny_model, reordered)[-1:]) > 0.1


def test_rope_freqs_matter(tmp_path):
    shape = SHAPES["tiny-llama-3.2"]
    scaled = write_random_model(tmp_path / "scaled.gguf", shape)
    plain = write_random_model(tmp_path / "plain.gguf", replace(shape, llama3_rope=None))
    tokens = random_tokens(320, 1000)
    assert kl_divergence(float_logits(scaled, tokens), float_logits(plain, tokens)) > 0.1


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("tiny", "Q4_K_M"),
        ("tiny-smollm2", "Q4_K_M"),
        ("tiny-smollm2", "Q4_0"),
        *(pytest.param(name, "Q4_K_M", marks=[pytest.mark.slow] * ("qwen3" not in name)) for name in RECURRENT_SHAPES),
    ],
)
def test_formats_are_mixed_as_the_quantiser_mixes_them(tmp_path, name, quant):
    shape = replace(SHAPES[name], layers=12, feed_forward_width=256)
    quantise(write_random_model(tmp_path / "floats.gguf", shape, "F16"), tmp_path / "real.gguf", quant)
    real = {name: tensor for name, tensor in GgufFile(tmp_path / "real.gguf").tensors.items() if len(tensor.shape) == 2}
    ours = {name: matrix_kind(name, tensor.shape[1], shape, quant) for name, tensor in real.items()}
    assert ours == {name: tensor.kind for name, tensor in real.items()}


@pytest.mark.parametrize("size", [260, 20_000])
def test_the_vocabulary_spells_any_text(tmp_path, size):
    vocabulary = Vocabulary(write_random_model(tmp_path / "model.gguf", replace(SHAPES["tiny"], vocabulary_size=size)))
    text = "<|im_start|>a cab, 你好 🙂\n\x7f\xad<|im_end|>"
    tokens = vocabulary.encode(text, add_special=True, parse_special=True)
    assert vocabulary.size == size
    assert b"".join(vocabulary.piece(token, special=True) for token in tokens).decode() == text
    assert tokens[-1] in vocabulary.end_tokens


def test_a_seed_fixes_the_file(tmp_path):
    def written(seed):
        main(["tiny", str(tmp_path / "model.gguf"), "--quant", "q4_0", "--layers", "1", "--seed", seed])
        return (tmp_path / "model.gguf").read_bytes()

    assert written("1") == written("1") != written("2")


def test_layers_and_vocabulary_can_be_cut(tmp_path):
    main(["smollm2-135m", str(path := tmp_path / "model.gguf"), "--layers", "1", "--vocabulary", "600"])
    tensors = GgufFile(path).tensors
    assert tensors["token_embd.weight"].shape == (600, 576)
    assert {name.split(".")[1] for name in tensors if name.startswith("blk.")} == {"0"}
