"""A build that dies in its AMX kernels is found out, and serves without them."""

import os
import shutil

from markupsafe import _speedups

from manyslot.gpu_offload.amx_probe import PROBE, survives
from manyslot.native.tokeniser.llama_library import library_path
from tests.gpu_offload import broken_amx
from tests.gpu_offload.test_server import greedy, manyslot
from tests.support.server import running_server


def test_our_build_passes_the_probe_and_plans_beside_another_programs_ggml(models, tmp_path, monkeypatch):
    for library in library_path().parent.glob("lib*.so*"):
        shutil.copy(_speedups.__file__, tmp_path / library.name)  # loads, but has none of the functions
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    assert survives(PROBE)
    assert "CPU: layers" in manyslot("plan", "-m", models["llama"], "--engine", "llama.cpp", "-ngl", 0).stdout


def test_an_illegal_instruction_is_named_with_the_cure(caplog):
    assert not survives(broken_amx.DYING_PROBE)
    assert "died of SIGILL" in caplog.text and "-fno-tree-dse" in caplog.text


def test_a_server_whose_probe_died_warns_and_serves(models):
    with running_server("-m", models["llama"], "-c", 512, "--engine", "llama.cpp", command=broken_amx.SERVER) as server:
        assert len(greedy(server, [1, 2, 3])) == 12
        assert "died of SIGILL in a trial of its AMX kernels, so it runs without them" in server.log()
