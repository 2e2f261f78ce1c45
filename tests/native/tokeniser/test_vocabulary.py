"""The vocabulary agrees with llama-cpp-python's own binding, and bad input never reaches llama.cpp."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import gguf
import llama_cpp
import pytest

from manyslot.bench import random_model
from manyslot.bench.random_model import CONTROL_TOKENS
from manyslot.native.errors import StartupError
from manyslot.native.tokeniser.llama_library import ModelParams
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.errors import RequestError

TEXTS = ("", " ", "Hello, world!\n\n", "<|im_start|>user\n你好 🦩<|im_end|>", "a\0b", "1234567 " * 500)


@pytest.fixture(scope="module")
def vocabulary(smollm_q4_0):
    return Vocabulary(smollm_q4_0)


def plain(vocabulary, text):
    return vocabulary.encode(text, add_special=False, parse_special=False)


def write_vocabulary(path, model, pre=None, suppressed=()):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    if pre:
        writer.add_tokenizer_pre(pre)
    writer.add_token_list(["<unk>", "<s>", "</s>", "▁", "a", "b", "ab"])
    writer.add_token_types([2, 3, 3, 1, 1, 1, 1])
    writer.add_token_merges(["a b"])
    writer.add_array("tokenizer.ggml.suppress_tokens", list(suppressed))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def test_the_parameters_have_the_librarys_layout():
    def layout(structure):
        return ctypes.sizeof(structure), {name: getattr(structure, name).offset for name, _ in structure._fields_}

    assert layout(ModelParams) == layout(llama_cpp.llama_model_params)


def test_tokens_are_llama_cpps(vocabulary, smollm_q4_0):
    theirs = llama_cpp.Llama(str(smollm_q4_0), vocab_only=True, verbose=False)
    assert (vocabulary.size, vocabulary.bos, vocabulary.eos) == (49152, theirs.token_bos(), theirs.token_eos())
    for text in TEXTS:
        for special in (False, True):
            tokens = vocabulary.encode(text, add_special=special, parse_special=special)
            assert tokens == theirs.tokenize(text.encode(), special, special)
            assert b"".join(vocabulary.piece(token, special=True) for token in tokens) == text.encode()


def test_gpt_oss_ends_a_message_with_a_token_that_ends_no_reply(tmp_path, monkeypatch):
    monkeypatch.setattr(random_model, "CONTROL_TOKENS", (*CONTROL_TOKENS, "<|end|>", "<|return|>", "<|call|>"))
    vocabulary = Vocabulary(random_model.write_random_model(tmp_path / "model.gguf"))
    assert vocabulary.message_ends - vocabulary.end_tokens == {256 + len(CONTROL_TOKENS)}
    assert vocabulary.special_spellings["<|return|>"] in vocabulary.message_ends


def test_control_tokens(vocabulary):
    end = vocabulary.special_spellings["<|im_end|>"]
    assert end in vocabulary.end_tokens
    assert [vocabulary.piece(end, special=special) for special in (False, True)] == [b"", b"<|im_end|>"]
    assert vocabulary.is_control(end)
    assert not any(map(vocabulary.is_control, plain(vocabulary, "<|im_end|>")))


def test_suppressed_tokens_are_the_files_that_lie_in_the_vocabulary(tmp_path, vocabulary):
    path = write_vocabulary(tmp_path / "model.gguf", "llama", suppressed=[6, 4, 6, 7, -1])
    assert Vocabulary(path).suppressed_tokens == (6, 4)
    assert vocabulary.suppressed_tokens == ()


def test_infill_tokens_are_those_that_the_file_names(tmp_path):
    path = write_vocabulary(tmp_path / "model.gguf", "llama")
    named = [("tokenizer.ggml.fim_pre_token_id", 4), ("tokenizer.ggml.fim_mid_token_id", 6)]
    assert Vocabulary(path).infill_tokens == {}
    assert Vocabulary(path, named).infill_tokens == {"pre": 4, "mid": 6}


def test_threads_may_share_it(vocabulary):
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda text: plain(vocabulary, text), TEXTS * 8))
    assert together == [plain(vocabulary, text) for text in TEXTS] * 8


def test_half_a_surrogate_pair_becomes_the_replacement_character(vocabulary):
    assert plain(vocabulary, "a\ud83e b \ud83e\udda9") == plain(vocabulary, "a\ufffd b 🦩")


@pytest.mark.parametrize("token", [-1, 49152, 2**32, -(2**63)])
def test_an_id_outside_is_refused(vocabulary, token):
    with pytest.raises(RequestError, match="outside the vocabulary"):
        vocabulary.piece(token, special=True)


def test_text_that_a_vocabulary_without_bytes_cannot_spell_is_refused(tmp_path):
    vocabulary = Vocabulary(write_vocabulary(tmp_path / "model.gguf", "llama"))
    assert vocabulary.encode("ab a", add_special=True, parse_special=False) == [1, 3, 6, 3, 4]
    with pytest.raises(RequestError, match="cannot spell 'z'"):
        plain(vocabulary, "az")


def test_an_unknown_pre_tokenizer_is_refused_by_name(tmp_path, capfd):
    with pytest.raises(StartupError, match=r"model\.gguf: unknown pre-tokenizer type: 'from-the-future'"):
        Vocabulary(write_vocabulary(tmp_path / "model.gguf", "gpt2", "from-the-future"))
    assert capfd.readouterr() == ("", "")


def test_a_missing_pre_tokenizer_is_noticed(tmp_path, vocabulary):
    guessing = Vocabulary(write_vocabulary(tmp_path / "model.gguf", "gpt2"))
    assert plain(guessing, "ab") == [6]
    assert guessing.lacks_pre_tokenizer and not vocabulary.lacks_pre_tokenizer


def test_a_vocabulary_on_which_llama_cpp_would_loop_is_refused(tmp_path):
    with pytest.raises(StartupError, match="no token for the byte"):
        Vocabulary(write_vocabulary(tmp_path / "model.gguf", "rwkv"))


def test_a_model_without_a_tokeniser_is_refused(tmp_path):
    with pytest.raises(StartupError, match="no tokeniser"):
        Vocabulary(write_vocabulary(tmp_path / "model.gguf", "none"))


@pytest.mark.parametrize("length", [0, 3, 100])
def test_a_file_cut_short_is_refused(tmp_path, length):
    path = write_vocabulary(tmp_path / "model.gguf", "llama")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(StartupError, match=r"model\.gguf"):
        Vocabulary(path)
