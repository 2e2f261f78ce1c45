"""What a person sees who starts the real command on a defective file."""

import subprocess

import pytest

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from tests.faults.answers import native_server
from tests.server.talk import complete
from tests.support.server import FROM_THIS_CHECKOUT, START_LIMIT_S

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"
DEFECTS = {
    "empty": (lambda _: b"", "is empty"),
    "pointer": (lambda _: LFS_POINTER, "Git LFS pointer"),
    "cut in the vocabulary": (lambda whole: whole[:5000], "cut short"),
    "cut by one byte": (lambda whole: whole[:-1], "cut short"),
    "a token twice": (
        lambda whole: whole.replace(b"\1\0\0\0\0\0\0\0B", b"\1\0\0\0\0\0\0\0A", 1),
        "repeats the spelling",
    ),
    "unknown pre-tokenizer": (lambda whole: whole.replace(b"smollm", b"future", 1), "pre-tokenizer type: 'future'"),
}


@pytest.mark.parametrize("defect", DEFECTS)
def test_one_message_names_the_file_and_the_defect(tiny_model, tmp_path, defect):
    spoil, cause = DEFECTS[defect]
    (path := tmp_path / "model.gguf").write_bytes(spoil(tiny_model.read_bytes()))
    command = [*FROM_THIS_CHECKOUT, "--port", "0", "-m", path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=START_LIMIT_S)
    (message,) = [line for line in ended.stderr.splitlines() if " INFO " not in line]
    assert ended.returncode == 1 and str(path) in message and cause in message


def test_a_missing_pre_tokenizer_warns_and_serves(tiny_model, tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(tiny_model.read_bytes().replace(b"tokenizer.ggml.pre", b"tokenizer.ggml.xyz", 1))
    with native_server(path, "-c", 256, "-t", 1) as server:
        assert complete(server, "hello", n_predict=4, ignore_eos=True)["tokens_predicted"] == 4
        assert complete(server, "hello", grammar='root ::= "a"')["content"] == "a"  # the engine opens the vocabulary
        warning, about_calls = [line for line in server.log().splitlines() if "WARNING" in line]
        assert "names no pre-tokenizer" in warning and "the Hermes format" in about_calls


def test_tokens_that_the_file_suppresses_are_never_drawn(tmp_path):
    tiny = SHAPES["tiny-qwen2"]
    header = tiny.header
    # Everything but the letters a to c.
    suppressed = [token for token in range(tiny.vocabulary_size) if token not in [*b"abc"]]

    class Suppressing(type(tiny)):
        def header(self, name):
            (writer := header(name)).add_array("tokenizer.ggml.suppress_tokens", suppressed)
            return writer

    path = write_random_model(tmp_path / "model.gguf", Suppressing(**vars(tiny)))
    with native_server(path, "-c", 256, "-t", 1) as server:
        reply = complete(server, "hello", n_predict=40, temperature=5, seed=1, logit_bias=[[ord("z"), 100]])
    assert (len(reply["content"]), set(reply["content"])) == (40, {*"abc"})
