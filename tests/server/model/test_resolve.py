"""-m and -hf find their model, through the real hub client and a small hub on loopback."""

import os
from pathlib import Path

import pytest

from manyslot.native.errors import StartupError
from manyslot.server.model.hub import choose_gguf, gguf_models
from manyslot.server.model.resolve import resolve_model
from tests.support.checkpoints import write_checkpoint


def test_a_gguf_repository_gives_one_model_and_serves_it_offline(hub):
    shards = [f"m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.publish("me/m", "m-F16.gguf", "m-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf", *shards)
    default, split, absent = hub.resolve("me/m", "me/m:q8_0", "me/m:Q2_K")
    assert [Path(default).read_text(), Path(split).read_text()] == ["m-Q4_K_M.gguf", shards[0]]
    assert hub.downloads() == ["m-Q4_K_M.gguf", *shards]
    assert "has no Q2_K file" in absent and "m-F16.gguf" in absent

    hub.requests.clear()
    cached, not_cached, unknown = hub.resolve("me/m", "me/m:F16", "me/other", offline=True)
    assert cached == default and "cached copy of me/m has no F16" in not_cached and "without --offline" in unknown
    assert not hub.requests

    hub.lists = False
    assert hub.resolve("me/m") == [default]


@pytest.mark.parametrize("lists", [True, False])
def test_a_checkpoint_repository_is_converted_once(hub, lists):
    write_checkpoint(hub.root / "me/small", shards=2)
    hub.lists = lists
    first, again = hub.resolve("me/small", "me/small")
    assert first == again and first.endswith("small-Q4_K_M.gguf")
    assert sorted(hub.downloads()) == sorted(os.listdir(hub.root / "me/small"))
    assert hub.resolve("me/small", offline=True) == [first]


def test_what_cannot_work_is_refused_before_weights_are_downloaded(hub):
    write_checkpoint(hub.root / "me/other", model_type="gpt2")
    hub.publish("me/empty", "README.md")
    hub.publish("me/gated", "m.gguf")
    expected = {
        "me/other": "'gpt2' model",
        "me/other:Q9": "Choose one of Q4_0",
        "me/empty": "neither a GGUF file nor",
        "me/gated": "is gated",
        "me/nothing": "The hub has no me/nothing",
        "../a/b": "not a hub name",
    }
    for line, message in zip(hub.resolve(*expected), expected.values(), strict=True):
        assert message in line
    assert hub.downloads() == ["config.json"]


def test_a_named_file_needs_no_listing_and_carries_the_token(hub):
    hub.publish("me/gated", "odd.gguf")
    hub.publish("me/empty")
    path, absent = hub.resolve("me/gated", "me/empty", file="odd.gguf", token="letmein")
    assert Path(path).read_text() == "odd.gguf"
    assert "me/empty has no odd.gguf" in absent
    assert not any("/api/models/" in path for _, path in hub.requests)


@pytest.mark.parametrize(
    ("files", "quant", "chosen"),
    [
        (["m-BF16.gguf", "model-F16.gguf"], "f16", "model-F16.gguf"),
        (["m-Q4_0_8_8.gguf", "m-IQ4_0.gguf"], "Q4_0", None),
        (["m.Q4_0.gguf", "m.Q8_0.gguf"], "", "m.Q8_0.gguf"),
        (["m-BF16.gguf", "m-Q4_0.gguf"], "", "m-BF16.gguf"),
        (["long-Q8_0.gguf", "m-Q8_0.gguf"], "Q8_0", "long-Q8_0.gguf"),
        (["a_q8_0.gguf", "b-q8_0.gguf"], "Q8_0", "b-q8_0.gguf"),
        (["a_q8_0.gguf"], "Q8_0", "a_q8_0.gguf"),
        *(
            ([f"{head}-m-Q8_0.gguf", "m-MXFP4.gguf"], "", "m-MXFP4.gguf")
            for head in ("eagle3", "mtp", "dflash", "dspark")
        ),
        (["imatrix_x.gguf", "m-imatrix-Q8_0.gguf", "z.gguf"], "", "z.gguf"),
        (["m-MTP-Q8_0.gguf"], "", "m-MTP-Q8_0.gguf"),
        (["imatrix/m-Q8_0.gguf"], "", "imatrix/m-Q8_0.gguf"),
        (["imatrix.gguf", "mmproj.gguf", "z.gguf"], "", "z.gguf"),
        (["Q6_K/m-00002-of-00002.gguf", "Q6_K/m-00001-of-00002.gguf"], "Q6_K", "Q6_K/m-00001-of-00002.gguf"),
    ],
)
def test_the_file_is_the_one_that_llama_cpp_picks(files, quant, chosen):
    assert choose_gguf(gguf_models(files), quant) == chosen


@pytest.mark.parametrize("quant", ["", "Q8_0", "BF16"])
def test_a_folder_of_draft_heads_is_passed_over(quant):
    """Unsloth's Gemma 4 repositories are laid out like this."""
    heads = ["MTP/gemma-4-E2B-it-BF16-MTP.gguf", "MTP/gemma-4-E2B-it-Q8_0-MTP.gguf"]
    models = ["gemma-4-E2B-it-BF16.gguf", "gemma-4-E2B-it-Q8_0.gguf"]
    listing = [*heads, *models, "mmproj-BF16.gguf", "mtp-gemma-4-E2B-it.gguf"]
    assert choose_gguf(gguf_models(listing), quant) == models[quant != "BF16"]


def test_a_local_file_is_used_and_a_folder_converted(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path / "cache"))
    folder = write_checkpoint(tmp_path / "small")
    assert resolve_model(str(tiny_model), None, None, None, False) == tiny_model
    assert resolve_model(f"{folder}:f16", None, None, None, False).name == "small-F16.gguf"


def test_local_mistakes_name_the_cure(tmp_path, tiny_model):
    for path, file, message in [
        (str(tmp_path / "absent.gguf"), None, "absent.gguf' does not exist"),
        (f"{tiny_model} ", None, "tiny.gguf ' does not exist. Remove the blank space"),
        (f"{tiny_model}\r", None, r"tiny.gguf\\r' does not exist. Remove the blank space"),
        (str(tiny_model.parent), None, "Give -m .*tiny.gguf"),
        (None, None, "No model is named"),
        (None, "m.gguf", "with -hf"),
    ]:
        with pytest.raises(StartupError, match=message):
            resolve_model(path, None, file, None, False)
