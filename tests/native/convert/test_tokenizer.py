"""A converted vocabulary splits text as the checkpoint's own tokenizer does."""

import json

import pytest
from huggingface_hub import hf_hub_download
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from manyslot.native.convert.conversion import converted
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.tokeniser.vocabulary import Vocabulary
from tests.support.checkpoints import LLAMA3_SPLIT, edit_json, write_checkpoint
from tests.support.models import SMOLLM_REPO, english_text

TEXT = english_text()[:3000] + " We'LL pay 1234567.89 for 你好, naïve 🙂!\n\n\tdone:  x"


def encode(path, text, **options):
    return Vocabulary(path).encode(text, **{"add_special": False, "parse_special": True} | options)


@pytest.fixture(scope="module")
def smollm_tokenizer():
    with open(hf_hub_download(SMOLLM_REPO, "tokenizer.json"), encoding="utf-8") as file:
        return json.load(file)


def split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [split, to_bytes]}


def test_smollm2(smollm_q4_0, smollm_tokenizer):
    text = f"<|im_start|>{TEXT}<|im_end|>"
    assert (
        encode(smollm_q4_0, text, add_special=True)
        == Tokenizer.from_str(json.dumps(smollm_tokenizer)).compile().encode(text).ids
    )


def test_llama_3s_way_of_splitting(tmp_path, cache, smollm_tokenizer):
    folder = write_checkpoint(tmp_path / "checkpoint", vocab_size=49160, tie_word_embeddings=True)
    model = smollm_tokenizer["model"] | {"ignore_merges": True}
    description = json.dumps(smollm_tokenizer | {"pre_tokenizer": split_by(LLAMA3_SPLIT), "model": model})
    (folder / "tokenizer.json").write_text(description)
    path = converted(folder, "small", "F16")
    assert GgufFile(path).metadata["tokenizer.ggml.pre"] == "llama-bpe"
    assert encode(path, TEXT) == Tokenizer.from_str(description).compile().encode(TEXT).ids


def test_an_unknown_way_of_splitting_is_refused(folder):
    description = {"model": {"type": "BPE", "vocab": {"a": 0}}, "pre_tokenizer": split_by("[aeiou]+")}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    with pytest.raises(StartupError, match=r"unknown way.*aeiou"):
        converted(folder, "small", "F16")


def test_sentencepiece_with_added_tokens(folder):
    added = {"512": {"content": "<|user|>", "special": False}, "513": {"content": "<think>", "special": False}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    path, pieces = converted(folder, "small", "F16"), SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert encode(path, TEXT, add_special=True) == pieces.encode(TEXT, add_bos=True)
    assert encode(path, "<|user|><think></s>") == [512, 513, 2]
    assert [Vocabulary(path).is_control(token) for token in (512, 513)] == [True, False]


def test_sentencepiece_given_only_as_tokenizer_json(folder):
    pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
    ids = {pieces.id_to_piece(index): index for index in range(pieces.vocab_size())}
    pairs = [[text[:cut], text[cut:]] for text in ids for cut in range(1, len(text))]
    model = {"type": "BPE", "byte_fallback": True, "vocab": ids, "merges": [p for p in pairs if set(p) <= ids.keys()]}
    added = [{"id": ids[text], "content": text, "special": True} for text in ("<unk>", "<s>", "</s>")]
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "added_tokens": added}))
    (folder / "tokenizer.model").unlink()
    assert encode(converted(folder, "small", "F16"), TEXT) == pieces.encode(TEXT)


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path, cache):
    with pytest.raises(StartupError, match="512 tokens, but the model has 400"):
        converted(write_checkpoint(tmp_path / "checkpoint", vocab_size=400), "small", "F16")
