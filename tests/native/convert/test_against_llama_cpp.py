"""Our files equal those of llama.cpp's converter, tensor by tensor and token by token.

LLAMA_CONVERTER is the path of convert_hf_to_gguf.py, and LLAMA_CONVERTER_PYTHON a Python with torch and transformers.
"""

import os
import subprocess
import sys

import numpy as np
import pytest

from manyslot.native.convert.conversion import converted
from manyslot.native.files.gguf_file import GgufFile, Strings
from manyslot.server.model.hub import fetch_checkpoint
from manyslot.server.model.repository import Repository
from tests.support.checkpoints import LLAMA3_SCALING, write_checkpoint
from tests.support.models import SMOLLM_REPO
from tests.support.references import decoded

pytestmark = [pytest.mark.slow, pytest.mark.skipif("LLAMA_CONVERTER" not in os.environ, reason="needs LLAMA_CONVERTER")]


def smollm2(_):
    repository = Repository(SMOLLM_REPO, None)
    return fetch_checkpoint(repository, repository.list_files())


def sharded_llama_3_1(folder):
    return write_checkpoint(folder, shards=3, rope_scaling=LLAMA3_SCALING)


def mistral(folder):
    linear = {"rope_type": "linear", "factor": 2.0}
    return write_checkpoint(folder, model_type="mistral", architectures=["MistralForCausalLM"], rope_scaling=linear)


def settings(file):
    """What decides a model's behaviour. A padding token's score does not: no text reaches that token."""
    found = {
        key: list(value) if isinstance(value, Strings | np.ndarray) else value
        for key, value in file.metadata.items()
        if key.startswith(("llama.", "tokenizer.")) or key in ("general.architecture", "general.file_type")
    }
    if scores := found.get("tokenizer.ggml.scores"):
        tokens = found["tokenizer.ggml.tokens"]
        found["tokenizer.ggml.scores"] = [s for s, text in zip(scores, tokens, strict=True) if "[PAD" not in text]
    return found


@pytest.mark.parametrize("make_checkpoint", [smollm2, sharded_llama_3_1, mistral])
def test_both_converters_write_the_same_model(tmp_path, cache, make_checkpoint):
    folder = make_checkpoint(tmp_path / "checkpoint")
    script = [os.environ.get("LLAMA_CONVERTER_PYTHON", sys.executable), os.environ["LLAMA_CONVERTER"]]
    subprocess.run([*script, folder, "--outtype", "f16", "--outfile", tmp_path / "theirs.gguf"], check=True)
    ours, theirs = GgufFile(converted(folder, "model", "F16")), GgufFile(tmp_path / "theirs.gguf")

    assert settings(ours) == settings(theirs)
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, tensor in ours.tensors.items():
        assert (tensor.shape, tensor.kind) == (theirs.tensors[name].shape, theirs.tensors[name].kind), name
        if name == "rope_freqs.weight":  # computed, by us in float64 and by them in float32
            np.testing.assert_allclose(decoded(ours, name), decoded(theirs, name), rtol=1e-6)
        else:
            assert np.array_equal(ours.read(tensor), theirs.read(theirs.tensors[name])), name
