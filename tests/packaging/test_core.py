"""The core of llama.cpp, which `make run` builds first, does all that the native engine asks of the whole."""

import ctypes
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import zipfile
from collections import defaultdict
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.native.convert.conversion import FLOAT_TYPES, QUANTS
from manyslot.native.convert.quantiser import quantise
from manyslot.native.tokeniser import llama_library
from scripts.llama_wheel import CORE, ROOT, kept_wheel
from tests.support.server import running_server

BETWEEN_CASES = "\n__ggml_vocab_test__\n"
PRINT_TOKENS = """
import json, sys
from manyslot.native.tokeniser.llama_library import has_engine
from manyslot.native.tokeniser.vocabulary import Vocabulary

vocabulary, texts = Vocabulary(sys.argv[1]), json.load(sys.stdin)
tokens = [[vocabulary.encode(text, add_special=on, parse_special=on) for text in texts] for on in (False, True)]
pieces = [vocabulary.piece(token, special=True).hex() for token in range(vocabulary.size)]
print(json.dumps([has_engine(), tokens, pieces, sorted(vocabulary.end_tokens)]))
"""


def test_the_core_exports_every_function_that_is_called_outside_llama_cpps_engine(monkeypatch):
    bound = defaultdict(SimpleNamespace)
    monkeypatch.setattr(llama_library, "opened_library", lambda: bound)
    monkeypatch.setattr(ctypes, "PyDLL", lambda _: bound)
    llama_library.LlamaLibrary(Path())
    sources = "".join(path.read_text() for folder in ("native", "server") for path in (ROOT / folder).rglob("*.py"))
    called = {*bound, *re.findall(r'(?:c_function\(\s*|opened_library\(\)\[)"(\w+)"', sources)}
    assert called >= {"llama_tokenize", "llama_model_quantize", "ggml_get_type_traits"}
    exports = re.findall(r"(\w+\*?);", (CORE / "exports.map").read_text())
    assert {name for name in called if not any(fnmatch(name, export) for export in exports)} == set()


@pytest.fixture(scope="module")
def core_folder(tmp_path_factory):
    with zipfile.ZipFile(kept_wheel(Path(sys.executable), core=True)) as wheel:
        return Path(wheel.extract("llama_cpp/lib/libllama.so", tmp_path_factory.mktemp("core"))).parent


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="LLAMA_CPP_SOURCE names no checkout of llama.cpp")
def test_tokens_are_llama_cpps_on_every_vocabulary_that_it_ships(core_folder):
    def tokenised(path, texts, **variables):
        command, given = [sys.executable, "-c", PRINT_TOKENS, path], json.dumps(texts)
        return json.loads(subprocess.check_output(command, input=given, text=True, env=os.environ | variables))

    models = Path(os.environ["LLAMA_CPP_SOURCE"], "models")
    vocabularies = sorted(models.glob("ggml-vocab-*.gguf"))
    assert vocabularies
    for path in vocabularies:
        inputs, outputs = Path(f"{path}.inp"), Path(f"{path}.out")
        cases = (inputs if inputs.exists() else models / "ggml-vocab-qwen2.gguf.inp").read_bytes().decode()
        texts = cases.removesuffix(BETWEEN_CASES).split(BETWEEN_CASES)
        has_engine, *ours = tokenised(path, texts, LLAMA_CPP_LIB_PATH=str(core_folder))
        assert not has_engine and [True, *ours] == tokenised(path, texts), path.name
        if outputs.exists():
            assert ours[0][0] == [[*map(int, line.split())] for line in outputs.read_text().splitlines()], path.name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "quant"), [*((2, quant) for quant in QUANTS if quant not in FLOAT_TYPES), (80, "Q4_K_M")]
)
def test_the_quantiser_writes_the_same_bytes(core_folder, tmp_path, monkeypatch, layers, quant):
    """llama.cpp takes a Llama of 80 layers for the 70B, and gives it another mix."""
    floats = write_random_model(tmp_path / "floats.gguf", replace(SHAPES["tiny"], layers=layers), "F16")
    quantise(floats, whole := tmp_path / "whole.gguf", quant)
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(core_folder))
    quantise(floats, core := tmp_path / "core.gguf", quant)
    assert core.read_bytes() == whole.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "reason"), [("--engine llama.cpp", "--engine"), ("--rpc 127.0.0.1:{}", "--rpc")])
def test_an_install_that_make_run_did_not_set_up_is_told_what_it_lacks(core_folder, tiny_model, flags, reason):
    command = [sys.executable, "-m", "manyslot.server.main", "-m", tiny_model, "--port", "0"]
    environment = os.environ | {"LLAMA_CPP_LIB_PATH": str(core_folder)}
    with socket.create_server(("127.0.0.1", 0)) as ours:
        command += flags.format(ours.getsockname()[1]).split()
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 1
    assert re.search(rf"error: llama.cpp's engine is needed \({reason} .*`make install`", ended.stderr)


@pytest.mark.slow
def test_a_new_clone_serves_from_the_core_and_installs_the_rest_when_it_is_needed(tmp_path, tiny_model):
    clone, wheels = tmp_path / "clone", tmp_path / "cache" / "wheels"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    fresh = {"MANYSLOT_CACHE": str(wheels.parent), "PYTHONPATH": "", "MAKEFLAGS": ""}

    def keep(core):
        folder = kept_wheel(Path(sys.executable), core=core).parent
        shutil.copytree(folder, wheels / folder.name)

    def serve(*command):
        with running_server(command=command, cwd=tmp_path, env=fresh, wait_until_healthy=False) as server:
            url = server.wait_for(lambda: re.search(r"Serving .* at (\S+)", server.log()), "its start")[1]
            body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "ignore_eos": True}
            reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()
            assert reply["usage"]["completion_tokens"] == 8
            return httpx.get(f"{url}/props").json()["engine"]["name"], "The server then starts again" in server.log()

    keep(core=True)
    assert serve("sh", "-c", f'exec make -C {clone} run ARGS="-m {tiny_model} $*"', "sh") == ("native", False)
    keep(core=False)
    assert serve(clone / ".venv/bin/manyslot", "-m", tiny_model, "--engine", "llama.cpp") == ("llama.cpp", True)
