"""What -m may name: a path of any bytes, or by mistake a folder of GGUF files or a model's neighbour."""

import os
import shutil

import gguf
import httpx
import pytest

from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.server.model.resolve import resolve_model
from tests.support.checkpoints import write_checkpoint
from tests.support.server import running_server

LATIN_1 = os.fsdecode(b"mod\xe8le")


@pytest.mark.parametrize("engine", ["native", "llama.cpp"])
def test_a_path_that_is_not_utf_8_is_served(tiny_model, tmp_path, engine):
    path = shutil.copy(tiny_model, tmp_path / f"{LATIN_1}.gguf")
    name = f"{tmp_path}/mod\ufffdle.gguf"
    with running_server("-m", path, "-t", 1, "-c", 256, "-np", 1, "--engine", engine) as server:
        assert httpx.get(f"{server.url}/props").json()["model_path"] == name
        assert httpx.get(f"{server.url}/v1/models").json()["data"][0]["id"] == name
        reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 1}, timeout=60)
        assert reply.json()["model"] == name


def test_a_checkpoint_folder_of_such_a_name_converts(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path / "cache"))
    folder = write_checkpoint(tmp_path / "small").rename(tmp_path / LATIN_1)
    assert GgufFile(resolve_model(str(folder), None, None, None, False)).metadata["general.name"] == "mod\ufffdle"


def test_a_downloaded_repository_is_answered_with_the_name_of_its_model(tmp_path):
    parts = ("qwen-Q4_K_M-00002-of-00002", "qwen-Q4_K_M-00001-of-00002")
    for name in ("imatrix", "mmproj-F16", "mtp-qwen-Q4_K_M", "qwen-BF16", *parts):
        (tmp_path / f"{name}.gguf").touch()
    with pytest.raises(StartupError, match=f"Give -m {tmp_path}/{parts[1]}.gguf instead"):
        resolve_model(str(tmp_path), None, None, None, False)


@pytest.mark.parametrize("kind", [gguf.GGUFType.MMPROJ, gguf.GGUFType.IMATRIX, gguf.GGUFType.ADAPTER])
def test_a_models_neighbour_is_not_called_damaged(tmp_path, kind):
    writer = gguf.GGUFWriter(path := tmp_path / "neighbour.gguf", "qwen35")
    writer.add_type(kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(StartupError, match=r"not a model\. Give -m the model's own file"):
        GgufFile(path)
