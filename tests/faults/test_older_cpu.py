"""An install that was compiled on a newer CPU serves, or names what is missing. It never dies of SIGILL."""

import platform
import shutil
import sys

import pytest

from manyslot.gpu_offload.devices import missing_cpu_features
from tests.server.talk import complete, speaking_to
from tests.support.server import running_server

emulated = pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs QEMU")


def test_the_build_suits_the_cpu_that_made_it():
    assert not missing_cpu_features()


@pytest.mark.slow
@emulated
def test_without_avx_the_native_engine_serves_and_llama_cpp_is_refused(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.server.START_LIMIT_S", 1200)  # it compiles under emulation
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec qemu-x86_64 -cpu Nehalem {sys.executable} "$@"\n')
    python.chmod(0o755)
    command = (python, "-c", f"import sys; sys.executable = '{python}'; from manyslot.server.main import main; main()")
    flags = ("-m", tiny_model, "-c", 256, "-t", 1)
    with running_server(*flags, "--engine", "llama.cpp", command=command, wait_until_healthy=False) as server:
        assert server.process.wait(300) == 1 and "compiled for a CPU with avx" in server.log()
    with running_server(*flags, command=command) as server, speaking_to(server):
        assert complete(server, "a cat", n_predict=3, ignore_eos=True)["tokens_predicted"] == 3
