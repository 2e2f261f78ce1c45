"""Which file drafts, for the flags that people give llama-server."""

import re
import shlex
import shutil
from dataclasses import replace

import pytest

from manyslot.bench.head_shapes import HEAD_SHAPES
from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.native.budget import OVERHEAD_BYTES, plan_memory
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.topology import Cpu, Host
from manyslot.native.loader import read_model
from manyslot.native.settings import NativeSettings
from manyslot.server.flags.config import Config
from manyslot.server.flags.parser import parse
from manyslot.server.model import native_backend, selection
from manyslot.server.model.draft_source import choose_head, find_draft

FILES = {
    "qwen": SHAPES["tiny-qwen35"],
    "with-head": HEAD_SHAPES["tiny-qwen35-mtp"],
    "head": HEAD_SHAPES["mtp-tiny-qwen35"],
    "narrow-with-head": replace(HEAD_SHAPES["tiny-qwen35-mtp"], width=128),
    "narrow-head": replace(HEAD_SHAPES["mtp-tiny-qwen35"], width=128),
    "gemma": SHAPES["tiny-gemma4"],
    "assistant": HEAD_SHAPES["tiny-gemma4-assistant"],
    "more-tokens": replace(SHAPES["tiny"], vocabulary_size=1024 + 129),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    for name, shape in FILES.items():
        write_random_model(folder / name, shape, "Q8_0")
    content = (folder / "qwen").read_bytes()
    (folder / "other-tokens").write_bytes(content.replace(b"<|im_start|>", b"<|im_begin|>"))
    (folder / "eagle").write_bytes(content.replace(b"qwen35", b"eagle3"))
    (folder / "bad-head").write_bytes((folder / "with-head").read_bytes().replace(b".hnorm", b".xnorm"))
    (folder / "text").write_text("not a model")
    return folder


@pytest.fixture
def found(folder, monkeypatch):
    def find(line):
        config = parse(shlex.split(line), {}).config
        return find_draft(GgufFile(config.model), config, NativeSettings())

    monkeypatch.chdir(folder)
    return find


@pytest.mark.parametrize(
    ("line", "file", "is_head"),
    [
        ("-m with-head", "with-head", True),
        ("-m with-head --spec-type ngram-mod,draft-mtp", "with-head", True),
        ("-m with-head -md qwen", "qwen", False),
        ("-m qwen -md head", "head", True),
        ("-m other-tokens -md head", "head", True),
        ("-m qwen -md with-head", "with-head", True),
        ("-m qwen -md with-head --spec-type draft-simple", "with-head", False),
        ("-m qwen -md narrow-with-head", "narrow-with-head", False),
        ("-m gemma -md assistant --spec-type draft-mtp", "assistant", True),
        ("-m qwen -md gemma --spec-type ngram-simple", "gemma", False),
    ],
)
def test_the_draft_is_a_head_or_a_whole_model(found, line, file, is_head, caplog):
    draft = found(line)
    assert (draft.file.path.name, draft.is_head, caplog.text) == (file, is_head, "")


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("-m qwen", ""),
        ("-m with-head --spec-type none", ""),
        ("-m with-head --spec-type ngram-simple", ""),
        ("-m with-head --spec-draft-n-max 0", ""),
        ("-m qwen -md head --spec-type none", "The draft model is ignored"),
        ("-m qwen --spec-type draft-mtp", "has no model to draft with"),
        ("-m qwen -md eagle", "eagle IS IGNORED"),
        ("-m bad-head", "MTP head is left unloaded"),
    ],
)
def test_the_model_is_served_without_one(found, line, warning, caplog):
    assert found(line) is None
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-m qwen -md more-tokens", "cannot draft for qwen: it has 1,153 tokens, and that has 1,024. Give -md"),
        ("-m qwen -md other-tokens", r"its token 257 is '<\|im_begin\|>', not '<\|im_start\|>'. Give -md"),
        ("-m qwen -md narrow-head", "of a model 128 wide, and qwen is 256 wide"),
        ("-m qwen -md assistant", "of a model with other attention"),
        ("-m qwen -md missing", "'missing' does not exist. -md takes"),
        ("-m qwen -md text", "is not a GGUF file. Give -md a GGUF file"),
    ],
)
def test_a_file_that_cannot_draft_is_refused(found, line, message):
    with pytest.raises(StartupError, match=message):
        found(line)


@pytest.mark.parametrize("name", ["head", "assistant"])
def test_a_head_alone_is_not_served(folder, name):
    with pytest.raises(StartupError, match=r"is an MTP head, which only drafts\. Give it to -md"):
        selection.load(folder / name, Config())


@pytest.fixture
def loaded(found, monkeypatch):
    """The host has 1 GiB."""

    def load(line):
        config = parse(shlex.split(f"{line} -t 1 -np 1"), {}).config
        backend = native_backend.load(GgufFile(config.model), config)
        backend.runner.close()
        return backend

    monkeypatch.setattr(native_backend, "read_host", lambda: Host((Cpu(0, 0, 0, 0),), 1 << 30))
    return load


def test_a_head_that_nobody_asked_for_gives_way_to_the_pool(loaded, caplog):
    with pytest.raises(StartupError) as refusal:
        loaded("-m with-head -c 99999999 --spec-type none")
    largest = re.search(r"fits is (-c \d+)", str(refusal.value))[1]
    assert loaded(f"-m with-head {largest}").drafter is None and "MTP head is left unloaded" in caplog.text
    with pytest.raises(StartupError, match=r"The largest that fits is .* include the draft model"):
        loaded(f"-m qwen -md head {largest}")


@pytest.mark.parametrize(
    ("line", "types"),
    [
        ("-m with-head", ("ngram-simple", "draft-mtp")),
        ("-m qwen -md gemma", ("ngram-simple", "draft-simple")),
        ("-m qwen --spec-type draft-mtp", ("ngram-simple",)),
        ("-m with-head --spec-type none", ()),
    ],
)
def test_the_types_that_are_reported_are_those_in_use(loaded, line, types):
    assert loaded(f"{line} -c 64").draft_types == types


def test_slot_files_are_the_same_with_a_head_and_without(loaded):
    drafting, plain = loaded("-m with-head -c 64"), loaded("-m with-head -c 64 --spec-type none")
    assert drafting.drafter and drafting.runner.fingerprint == plain.runner.fingerprint


def test_its_weights_and_kv_are_counted_at_start(found):
    def pages(draft):
        model, room = read_model(GgufFile("qwen")), OVERHEAD_BYTES + (4 << 30)
        return plan_memory(model, NativeSettings(slots=1 << 12), 0, room, draft and draft.needs).pool_pages

    head = found("-m qwen -md head")
    assert 0.45 < pages(head) / pages(None) < 0.6  # the model and its head each have one layer of KV
    heavy = head._replace(needs=head.needs._replace(weight_bytes=2 << 30))
    assert pages(heavy) / pages(head) == pytest.approx(0.5, abs=0.05)
    assert head.needs.weight_bytes < GgufFile("head").weight_bytes - 1024 * 256  # the embedding is the model's


@pytest.mark.parametrize(
    ("files", "model", "quant", "chosen"),
    [
        ("m-Q4_K_M mtp-m-BF16 mtp-m-Q8_0 mtp-m-Q4_0", "m-Q4_K_M", "", "mtp-m-Q4_0"),
        ("mtp-m-Q4_0 mtp-m-Q4_K_M", "m-Q4_K_M", "q4_k_m", "mtp-m-Q4_K_M"),
        ("mtp-m-Q4_0 mtp-m-Q8_0 mtp-m-BF16", "", "UD-Q6_K_XL", "mtp-m-Q4_0"),
        ("mtp-m-Q8_0 a/mtp-m-F16 b/mtp-m-Q8_0", "a/m-Q8_0-00001-of-00002", "", "a/mtp-m-F16"),
        ("m-MTP-Q8_0 heads/mtp-m-Q8_0", "m-MTP-Q8_0", "", None),
    ],
)
def test_a_repositorys_head_is_chosen_by_llama_cpps_rules(files, model, quant, chosen):
    names = [f"{name}.gguf" for name in files.split()]
    assert choose_head(names, model and f"{model}.gguf", quant) == (chosen and f"{chosen}.gguf")


def test_the_hub_gives_a_head_only_when_asked(found, folder, hub, monkeypatch, tmp_path):
    hub.publish("org/model")
    for name, source in {"m-Q8_0": "qwen", "mtp-m-Q8_0": "head", "mtp-m-F16": "text", "small": "gemma"}.items():
        shutil.copy(folder / source, hub.root / "org/model" / f"{name}.gguf")
    for name, value in {"MODEL_ENDPOINT": hub.url, "LLAMA_CACHE": tmp_path / "cache", "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    assert found("-m qwen -hf org/model") is None and not hub.requests
    for flags in ("-hf org/model --spec-type draft-mtp", "-hfd org/model", "-hfd org/model --offline"):
        assert found(f"-m qwen {flags}").file.path.name == "mtp-m-Q8_0.gguf"
    assert found("-m qwen -hfd org/model --spec-type draft-simple").file.path.name == "m-Q8_0.gguf"
    assert found("-m qwen -hfd org/model -md small.gguf").file.path.name == "small.gguf"
