"""An encoder's checkpoint converts with what sentence-transformers says of it, or is refused in one line."""

import json

import pytest
from gguf import GGMLQuantizationType as Kind
from gguf import PoolingType

from manyslot.native.convert.conversion import converted
from manyslot.native.errors import StartupError
from manyslot.native.files.encoder_keys import MOST_TOKENS_KEY, NORMALISES_KEY
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.tokeniser.vocabulary import Vocabulary
from tests.support.encoders import UNIGRAMS, WORD_PIECES, write_bert_checkpoint


def modules(*names):
    return [{"type": f"sentence_transformers.models.{name}"} for name in ("Transformer", "Pooling", *names)]


def checkpoint(tmp_path, files, **options):
    folder = write_bert_checkpoint(tmp_path / "checkpoint", **options)
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        earlier = json.loads((folder / name).read_text()) if (folder / name).exists() else None
        (folder / name).write_text(json.dumps(earlier | content if earlier else content))
    return folder


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, PoolingType.CLS),
        ({"pooling_mode_lasttoken": True}, PoolingType.LAST),
        ({"pooling_mode": "mean"}, PoolingType.MEAN),
    ],
)
def test_pooling_normalising_and_the_limit_are_kept(tmp_path, cache, pooling, expected):
    files = {"modules.json": modules(), "1_Pooling/config.json": pooling}
    folder = checkpoint(tmp_path, files | {"sentence_bert_config.json": {"max_seq_length": 64}})
    keys = GgufFile(converted(folder, "small", "F16")).metadata
    assert (keys["bert.pooling_type"], keys[NORMALISES_KEY], keys[MOST_TOKENS_KEY]) == (expected, False, 64)
    (folder / "modules.json").write_text(json.dumps(modules("Normalize")))
    assert GgufFile(converted(folder, "small", "F16")).metadata[NORMALISES_KEY] is True


def test_the_default_is_q8_0(tmp_path, cache):
    file = GgufFile(converted(checkpoint(tmp_path, {}), "small"))
    assert file.tensors["blk.0.ffn_up.weight"].kind == Kind.Q8_0


@pytest.mark.parametrize(
    ("options", "files", "pieces", "between"),
    [
        ({}, {}, ["[CLS]", "a", "##b", "e", "[SEP]"], ["[SEP]"]),
        ({}, {"tokenizer_config.json": {"do_lower_case": False}}, ["[CLS]", "A", "##b", "[UNK]", "[SEP]"], ["[SEP]"]),
        ({"model_type": "xlm-roberta"}, {}, ["<s>", "▁A", "b", "▁", "<unk>", "</s>"], ["</s>", "</s>"]),
    ],
)
def test_texts_and_pairs_get_their_tokens(tmp_path, cache, options, files, pieces, between):
    vocabulary = Vocabulary(converted(checkpoint(tmp_path, files, **options), "small", "F16"))
    spellings = UNIGRAMS if options else WORD_PIECES
    assert [spellings[token] for token in vocabulary.encode("Ab é", add_special=True, parse_special=True)] == pieces
    assert [spellings[token] for token in vocabulary.pair_separators] == between


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"hidden_act": "relu"}}, "'relu'"),
        ({"config.json": {"position_embedding_type": "rotary"}}, "positions"),
        ({"config.json": {"architectures": ["BertForSequenceClassification"], "id2label": None}}, "several labels"),
        ({"config.json": {"architectures": ["BertForSequenceClassification"]}}, "no weights for cls.output"),
        ({"config.json": {"hidden_size": 64}}, "its config implies"),
        ({"config.json": {"num_hidden_layers": 1}}, "layer.1"),
        ({"config.json": {"vocab_size": None}}, "vocab_size"),
        ({"modules.json": modules("Dense")}, "Dense"),
        ({"modules.json": [1]}, "malformed"),
        ({"modules.json": modules()}, "1_Pooling"),
        ({"modules.json": modules(), "1_Pooling/config.json": {"pooling_mode_max_tokens": True}}, "'max'"),
        ({"tokenizer.json": {"model": {"type": "BPE"}}}, "no WordPiece or Unigram"),
        ({"tokenizer_config.json": {"cls_token": "[GONE]"}}, "malformed"),
    ],
)
def test_what_would_convert_wrongly_is_refused(tmp_path, cache, files, message):
    with pytest.raises(StartupError, match=message):
        converted(checkpoint(tmp_path, files), "small", "F16")
