"""The native encoder follows BERT's formula, and an input's bits depend on that input alone."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from manyslot.native.convert.conversion import converted
from manyslot.native.encoders.bert import read_bert
from manyslot.native.encoders.runner import NativeEncoder, Readout
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.files.keys import Unsupported
from manyslot.native.settings import NativeSettings
from manyslot.slots.request import Pooling
from tests.support.encoders import (
    POSITIONS,
    VOCABULARY,
    FloatBert,
    cosines,
    llama_cpp_embeddings,
    write_bert_checkpoint,
)
from tests.support.guard_pages import guard_buffers
from tests.support.instruction_sets import ISAS_OF_FAMILIES, REAL_ISAS, library_of

# Around a vector of queries, a tile of them, a chunk of the matmul and a segment of keys.
LENGTHS = (1, 7, 16, 17, 33, 97, 129, POSITIONS)
INPUTS = [np.random.default_rng(length).integers(5, VOCABULARY, length).tolist() for length in LENGTHS]


@pytest.fixture
def convert(tmp_path, monkeypatch):
    def convert(quant, **options):
        folder = write_bert_checkpoint(tmp_path / "checkpoint", **options)
        with monkeypatch.context() as patch:  # the kernels' cache stays the user's
            patch.setenv("MANYSLOT_CACHE", str(tmp_path))
            return FloatBert(folder), converted(folder, "small", quant)

    return convert


def encoder(path, pooling, ranks=False, threads=1, isa="auto"):
    file, settings = GgufFile(path), NativeSettings(threads=threads)
    return closing(NativeEncoder(file, read_bert(file), Readout(pooling, ranks), settings, library_of(isa)))


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_every_pooling_follows_the_formula(convert, model_type):
    reference, path = convert("F32", model_type=model_type)
    hidden = [reference.hidden(tokens) for tokens in INPUTS]
    pools = {
        Pooling.NONE: lambda rows: rows,
        Pooling.MEAN: lambda rows: rows.mean(0, keepdims=True),
        Pooling.CLS: lambda rows: rows[:1],
        Pooling.LAST: lambda rows: rows[-1:],
    }
    for pooling, pool in pools.items():
        with encoder(path, pooling) as ours:
            found = [*ours.encode(INPUTS[:-2]), *ours.encode(INPUTS[-2:-1]), *ours.encode(INPUTS[-1:])]
        for rows, expected in zip(found, hidden, strict=True):
            np.testing.assert_allclose(rows, pool(expected), atol=3e-5)
    assert cosines(llama_cpp_embeddings(path, INPUTS), [rows.mean(0) for rows in hidden]).min() > 0.9999


@pytest.mark.parametrize(("model_type", "first", "separator"), [("bert", 2, 3), ("xlm-roberta", 0, 2)])
def test_a_score_is_the_classifiers_logit(convert, model_type, first, separator):
    """BERT's document has the second token type."""
    reference, path = convert("F32", model_type=model_type, ranks=True)
    queries = INPUTS[:3]
    pairs = [[first, *query, separator, *INPUTS[4], separator] for query in queries]
    types = [(np.arange(len(query) + 36) > len(query) + 1) * (model_type == "bert") * 1 for query in queries]
    with encoder(path, Pooling.CLS, ranks=True) as ours:
        scores = np.concatenate(ours.encode(pairs))
    np.testing.assert_allclose(scores[:, 0], list(map(reference.score, pairs, types)), atol=3e-5)


@pytest.mark.parametrize("isa", ISAS_OF_FAMILIES)
def test_the_bits_are_the_same_alone_and_in_any_batch(convert, isa):
    reference, path = convert("Q8_0")
    with encoder(path, Pooling.MEAN, isa=isa if isa == "portable" else REAL_ISAS[0]) as ours:
        alone = [ours.encode([tokens])[0] for tokens in INPUTS]
    assert cosines(np.concatenate(alone), [reference.hidden(tokens).mean(0) for tokens in INPUTS]).min() > 0.999
    random = np.random.default_rng(0)
    with encoder(path, Pooling.MEAN, threads=2, isa=isa) as ours:
        for _ in range(20):
            chosen = random.integers(0, len(INPUTS) - 1, 30)
            chosen = chosen[np.cumsum(np.take(LENGTHS, chosen)) <= POSITIONS]
            assert np.array_equal(ours.encode([INPUTS[index] for index in chosen]), [alone[index] for index in chosen])


@pytest.mark.slow
def test_a_file_may_mix_formats_of_large_blocks(convert):
    reference, path = convert("Q4_K_M", width=256, wide=768, heads=4)
    assert len({tensor.kind for name, tensor in GgufFile(path).tensors.items() if name.startswith("blk.1.attn")}) > 2
    with encoder(path, Pooling.MEAN) as ours:
        found = np.concatenate([ours.encode([tokens])[0] for tokens in INPUTS])
    assert cosines(found, llama_cpp_embeddings(path, INPUTS)).min() > 0.999
    assert cosines(found, [reference.hidden(tokens).mean(0) for tokens in INPUTS]).min() > 0.95


@pytest.mark.parametrize("side", ["start", "end"])
def test_the_kernels_keep_within_their_buffers(convert, monkeypatch, side):
    reference, path = convert("F32", ranks=True)
    guard_buffers(monkeypatch, side)
    with encoder(path, Pooling.CLS, ranks=True) as ours:
        [longest], shortest = ours.encode(INPUTS[-1:]), ours.encode(INPUTS[:1] * POSITIONS)
    np.testing.assert_allclose(longest, reference.score(INPUTS[-1]), atol=3e-5)
    np.testing.assert_allclose(shortest, reference.score(INPUTS[0]), atol=3e-5)


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"bert.attention.causal": True}, Unsupported, "attention.causal"),
        ({"bert.attention.head_count": 5}, Unsupported, "5 heads"),
        ({"bert.block_count": 1}, Unsupported, "has the tensor 'blk.1"),
        ({"bert.block_count": 3}, Unsupported, "lacks the tensor blk.2"),
        ({"bert.classifier.activation": "gelu"}, Unsupported, "classifier"),
        ({"bert.context_length": POSITIONS + 1}, StartupError, "damaged: tensor position_embd"),
        ({"bert.embedding_length": "wide"}, StartupError, "damaged"),
        ({"tokenizer.ggml.tokens": ["a"]}, Unsupported, "another number of tokens"),
    ],
)
def test_a_file_that_the_formula_does_not_fit_is_refused(convert, keys, error, message):
    file = GgufFile(convert("F32")[1])
    file.metadata = {**file.metadata, **keys}
    with pytest.raises(error, match=message):
        read_bert(file)


def test_a_matrix_of_one_row_may_be_stored_as_a_vector(convert):
    file = GgufFile(convert("F32", model_type="xlm-roberta", ranks=True)[1])
    expected = read_bert(file)
    for name in ("token_types.weight", "cls.output.weight"):
        file.tensors[name] = replace(file.tensors[name], shape=file.tensors[name].shape[1:])
    assert read_bert(file) == expected
