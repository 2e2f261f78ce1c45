"""A damaged vocabulary is refused or tokenises. llama.cpp fails by aborting, so a child process does the work."""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from random import Random

import gguf
import pytest

from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.model.vocabulary_check import check_vocabulary
from manyslot.slots.errors import RequestError
from tests.fuzz.damage import damaged, naming, runs, seeds

TEXT = "".join(map(chr, range(0x200))) + " ab <s> <|im_end|>\n🦩語"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def write_pieces(path, byte_tokens, words, model="llama"):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    writer.add_token_list(["<unk>", "<s>", "</s>", *byte_tokens, *words])
    writer.add_token_types([2, 3, 3] + [6] * len(byte_tokens) + [1] * len(words))
    writer.add_bos_token_id(1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def tokenises(path):
    try:
        check_vocabulary(GgufFile(path))
        vocabulary = Vocabulary(path)
        vocabulary.encode("".join(vocabulary.characters or TEXT), add_special=True, parse_special=True)
    except (StartupError, RequestError):
        return False
    for token in range(vocabulary.size):
        vocabulary.piece(token, special=True)
    return True


@runs
def test_bytes_of_a_vocabulary(tiny_model, tmp_path, count):
    outcomes, path = Counter(), tmp_path / "model.gguf"
    contents = [write_pieces(path, tokens, ["▁", "a", "b", "ab", "▁a"]).read_bytes() for tokens in (BYTES, [])]
    contents += [write_pieces(path, [], [f"▁{n}" for n in range(110)], model).read_bytes() for model in ("bert", "t5")]
    contents.append(tiny_model.read_bytes())
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        for seed in seeds(count):
            content = contents[seed % len(contents)]
            end = len(content.partition(b"token_embd.weight")[0])
            path.write_bytes(damaged(content, range(content.index(b"tokenizer.ggml.model"), end), Random(seed)))
            with naming(seed):
                outcomes[child.submit(tokenises, path).result()] += 1
    assert outcomes.total() == 1 or min(outcomes[True], outcomes[False]) > count // 30


@pytest.mark.parametrize(
    ("byte_tokens", "words", "defect"),
    [
        (BYTES, ["a", "a\0b"], "token 260 repeats the spelling b'a'"),
        ([*BYTES[:-1], "<0xFf>"], ["a"], "byte token 258 is spelt b'<0xFf>'"),
        (BYTES[:10], ["a", " "], "no token spells a space"),
    ],
)
def test_what_would_abort_llama_cpp_is_named(tmp_path, byte_tokens, words, defect):
    with pytest.raises(StartupError, match=defect):
        check_vocabulary(GgufFile(write_pieces(tmp_path / "model.gguf", byte_tokens, words)))


def test_a_byte_token_among_word_pieces_is_named(tmp_path):
    with pytest.raises(StartupError, match="has a byte token, 3"):
        check_vocabulary(GgufFile(write_pieces(tmp_path / "model.gguf", BYTES[:1], ["a"], "bert")))
