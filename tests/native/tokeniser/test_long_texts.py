"""No text crashes llama.cpp's tokeniser, and the precautions change no token."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import gguf
import llama_cpp
import pytest

from manyslot.bench.random_model import byte_spellings
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.tokeniser import vocabulary as vocabulary_module
from manyslot.native.tokeniser.vocabulary import ANY_STACK_CHARACTERS, IN_PROCESS_CHARACTERS, Vocabulary
from manyslot.server.model.vocabulary_check import check_vocabulary
from manyslot.slots.errors import RequestError
from tests.support.models import english_text

# One value of tokenizer.ggml.pre for each of llama.cpp's ways to split words.
SPLITTERS = """
    afmoe bailingmoe bloom chameleon chatglm-bpe codeshell command-r dbrx deepseek-coder deepseek-llm deepseek-v3
    default domyn-small exaone exaone-moe falcon flint gemma4 gpt-2 gpt-4o gpt3-finnish granite-docling
    granite-embed-multi-97m grok-2 hunyuan hunyuan-dense hy_v4 jais jais-2 joyai-llm k2-horizon kimi-k2 laguna llama3
    mellum2 minerva-7b minicpm5 minimax-m2 mmbert mpt nemotron-3.5-embed olmo poro-chat qwen2 qwen35 refact sarvam-moe
    seed-coder smaug-bpe smollm solar-open soprano spark2_5 stablelm2 starcoder superbpe tekken tekken-num3 tiny_aya
    trillion ufakzeka viking youtu zonos3
""".split()  # noqa: SIM905
RUNS = ("a", "A", "7", " ", "\n", " \n", "!", "公", "\u0301")


def write_bytes_vocabulary(path, splitter):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([*byte_spellings(), "aa"])
    writer.add_token_merges(["a a"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def plain(vocabulary, text):
    return vocabulary.encode(text, add_special=False, parse_special=False)


def on_small_stack(work):
    usual = threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(work).result()
    finally:
        threading.stack_size(usual)


@pytest.mark.parametrize("splitter", SPLITTERS)
@pytest.mark.parametrize("length", [ANY_STACK_CHARACTERS, pytest.param(IN_PROCESS_CHARACTERS, marks=pytest.mark.slow)])
def test_every_splitter_takes_the_longest_runs_that_are_tokenised_in_this_process(tmp_path, splitter, length):
    vocabulary = Vocabulary(write_bytes_vocabulary(tmp_path / "model.gguf", splitter))
    texts = [f"x{run * length}"[: length - 1] + "x" for run in RUNS]
    assert all(on_small_stack(lambda: [plain(vocabulary, text) for text in texts]))


@pytest.mark.parametrize("splitter", ["gpt-4o", "tekken", "deepseek-v3"])
@pytest.mark.parametrize("length", [IN_PROCESS_CHARACTERS, 2 * IN_PROCESS_CHARACTERS])
def test_runs_that_overflow_a_usual_stack_are_tokenised(tmp_path, splitter, length):
    vocabulary = Vocabulary(write_bytes_vocabulary(tmp_path / "model.gguf", splitter))
    assert plain(vocabulary, "a" * length) == [256] * (length // 2)
    for run in "A7 !":
        assert plain(vocabulary, run * length) == [ord(run)] * length


def test_a_run_that_overflows_the_deepest_stack_is_refused(tmp_path, capfd):
    vocabulary = Vocabulary(write_bytes_vocabulary(tmp_path / "model.gguf", "gpt-4o"))
    with pytest.raises(RequestError, match=r"fails on this text of 1,000,000 characters\. Break up"):
        plain(vocabulary, "A" * 1_000_000)
    assert plain(vocabulary, "aa") == [256]
    assert capfd.readouterr() == ("", "")


def test_a_run_that_takes_too_long_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary_module, "LEAST_CPU_SECONDS", 0.1)
    vocabulary = Vocabulary(write_bytes_vocabulary(tmp_path / "model.gguf", "superbpe"))
    with pytest.raises(RequestError, match="needs over"):
        plain(vocabulary, "7" * 50_000)


def test_a_splitter_that_aborts_on_spaces_is_refused(tmp_path):
    with pytest.raises(StartupError, match="split as 'whitespace'"):
        check_vocabulary(GgufFile(write_bytes_vocabulary(tmp_path / "model.gguf", "whitespace")))


def check_tokens_are_llama_cpps(path, monkeypatch):
    monkeypatch.setattr(vocabulary_module, "SPECIAL_TOKENS_AT_ONCE", 3)
    ours, theirs = Vocabulary(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    random = Random(0)
    specials = random.choices(sorted(ours.special_spellings), k=9)
    mixed = "".join(random.choices([*specials, specials[0][:-1], " ", "  ", "\n", "a", "ab ", "公园 🦩"], k=900))
    for text in (mixed, english_text()[:9000], mixed + english_text() * 3):
        for adds, parses in ((False, False), (True, False), (False, True), (True, True)):
            expected = theirs.tokenize(text.encode(), adds, parses)
            assert ours.encode(text, add_special=adds, parse_special=parses) == expected


def test_long_texts_get_llama_cpps_tokens(smollm_q4_0, monkeypatch):
    assert ANY_STACK_CHARACTERS < 9000 < IN_PROCESS_CHARACTERS < 3 * len(english_text())
    check_tokens_are_llama_cpps(smollm_q4_0, monkeypatch)


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's vocabularies")
def test_so_they_do_in_published_vocabularies(monkeypatch):
    paths = sorted(Path(os.environ["LLAMA_CPP_SOURCE"]).glob("models/ggml-vocab-*.gguf"))
    assert paths
    for path in paths:
        check_tokens_are_llama_cpps(path, monkeypatch)
