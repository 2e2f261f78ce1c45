"""The n-gram table is read from the model's file as it is needed."""

import os
from dataclasses import replace

import numpy as np
import pytest

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.loader import read_model
from manyslot.native.runtime.file_rows import NGRAM_TABLE
from manyslot.native.runtime.weights import loaded_bytes
from manyslot.slots.runner import Span
from tests.support.models import random_tokens
from tests.support.references import kl_divergence, llama_cpp_logits
from tests.support.runners import alone, open_runner

END = 258
TOKENS = [END, *random_tokens(30, 1000), END, END, 5, END, 6, 7, END, *random_tokens(31, 1000)]


@pytest.fixture
def path(tmp_path):
    return write_random_model(tmp_path / "model.gguf", "tiny-qwen4exp", "F16")


def test_an_end_of_text_cuts_the_ngrams_also_between_steps_and_pages(path):
    with open_runner(path) as runner:
        whole = alone(runner, TOKENS)
        steps = [
            runner.run([Span(0, at, [token], [7, 3, 5], 1, state=1)]).logits[0].copy()
            for at, token in enumerate(TOKENS)
        ]
    assert kl_divergence(llama_cpp_logits(path, TOKENS), whole) < 3e-6
    assert np.array_equal(steps, whole)


def test_the_table_counts_for_no_memory(path, tmp_path):
    larger = write_random_model(tmp_path / "larger.gguf", replace(SHAPES["tiny-qwen4exp"], ngram_rows=5000), "F16")
    assert larger.stat().st_size > path.stat().st_size + 2e6
    assert loaded_bytes(GgufFile(larger)) == loaded_bytes(GgufFile(path))


def test_a_table_of_the_released_models_size_is_accepted(path):
    file = GgufFile(path)
    file.tensors[NGRAM_TABLE] = replace(file.tensors[NGRAM_TABLE], shape=(320_001_536, 64))
    assert read_model(file).ngrams.table_shape == (320_001_536, 64)


def test_the_file_may_be_deleted_while_it_is_served(path):
    with open_runner(path) as runner:
        expected = alone(runner, TOKENS)
    with open_runner(path) as runner:
        path.unlink()
        assert np.array_equal(alone(runner, TOKENS), expected)


def test_a_file_that_shrinks_fails_the_step_with_the_cure(path):
    with open_runner(path) as runner:
        os.truncate(path, 1000)
        with pytest.raises(OSError, match="has shrunk"):
            alone(runner, TOKENS)


def test_another_table_gives_another_fingerprint(path):
    with open_runner(path) as runner:
        before = runner.fingerprint
    table = GgufFile(path).tensors[NGRAM_TABLE]
    np.memmap(path, np.uint8, "r+", table.offset, (table.nbytes,))[:] = 0
    with open_runner(path) as runner:
        assert runner.fingerprint != before


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("head_offsets", np.array([0, 0, 0, 1 << 20]), "has the shape"),
        ("head_offsets", np.array([-1, 0, 0, 0]), "has no rows"),
        ("head_vocab_sizes", np.array([5, 0, 5, 5]), "has no rows"),
        ("layer_multipliers", np.array([3]), "too short"),
        ("layers", np.array([1]), "no recurrent layer"),
        ("layers", 0, "missing or too short"),
    ],
)
def test_keys_that_would_read_outside_the_table_are_refused(path, key, value, cause):
    file = GgufFile(path)
    file.metadata[f"qwen4exp.ple.{key}"] = value
    with pytest.raises(StartupError, match=f"is damaged.*{cause}"):
        read_model(file)
