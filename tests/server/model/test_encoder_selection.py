"""A GPU serves an encoder by default, unless llama.cpp would compute another formula than its makers'."""

from types import SimpleNamespace

import pytest

from manyslot.native.convert.conversion import converted
from manyslot.native.files.gguf_file import GgufFile
from manyslot.server.flags.parser import parse
from manyslot.server.model import selection
from tests.support.encoders import write_bert_checkpoint


@pytest.mark.parametrize(
    ("model_type", "ranks", "flags", "is_offloaded"),
    [
        ("bert", False, "", True),
        ("xlm-roberta", True, "", True),
        ("bert", True, "", False),
        ("bert", True, "-ngl 99", True),
    ],
)
def test_only_a_flag_offloads_a_bert_reranker(tmp_path, monkeypatch, model_type, ranks, flags, is_offloaded):
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path))
    monkeypatch.setattr(selection, "_devices", lambda config: [SimpleNamespace(name="GPU0")])
    file = GgufFile(converted(write_bert_checkpoint(tmp_path / "checkpoint", model_type, ranks), "small", "F16"))
    assert bool(selection.choose_backend(file, parse(flags.split(), {}).config)) == is_offloaded
