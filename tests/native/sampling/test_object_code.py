"""The kernel is compiled once, and a cache that cannot be used costs only time."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from manyslot.native import sampling
from manyslot.native.files.cache_folder import cache_directory
from manyslot.native.sampling import object_code

SAMPLE = """
import sys
from manyslot.native.sampling.sampler import NativeSampler
from tests.native.sampling.harness import InlineWorkers, draw, open_request
sampler = NativeSampler(InlineWorkers(), None)
print(draw(sampler, range(100), open_request(sampler, top_k=1)).token, "numba" in sys.modules)
"""


def start(cache, root, first=""):
    environment = os.environ | {"MANYSLOT_CACHE": str(cache)}
    return subprocess.check_output([sys.executable, "-c", first + SAMPLE], env=environment, cwd=root, text=True)


def test_a_second_start_does_not_even_import_numba(pytestconfig):
    object_code.host_code()
    assert start(cache_directory(), pytestconfig.rootpath) == "99 False\n"


@pytest.mark.slow
def test_a_first_start_compiles(tmp_path, pytestconfig):
    assert [start(tmp_path, pytestconfig.rootpath) for _ in range(2)] == ["99 True\n", "99 False\n"]


@pytest.mark.slow
def test_a_child_compiles_beside_a_first_start(tmp_path, pytestconfig):
    beside = "from manyslot.native.sampling.object_code import compiling_beside\nwith compiling_beside(): pass"
    assert start(tmp_path, pytestconfig.rootpath, beside) == "99 False\n"


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Loads a stand-in for the kernel from an empty cache, and counts what was compiled."""
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(object_code, "_build_ir", lambda: f"define void @{object_code.SYMBOL}() {{ ret void }}")

    def load(cpu="generic"):
        code = object_code.SamplerCode(cpu, "")
        assert code.address
        return code.cache.compiled

    return load


def test_code_for_another_cpu_is_not_used(compilations):
    assert [compilations(), compilations(), compilations(llvm.get_host_cpu_name())] == [1, 0, 1]


def test_code_from_another_compiler_is_not_used(compilations, monkeypatch):
    counts = [compilations()]
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    counts.append(compilations())
    monkeypatch.setenv("NUMBA_OPT", "0")
    counts.append(compilations())
    version = object_code.version
    monkeypatch.setattr(object_code, "version", lambda package: "99" if package == "numba" else version(package))
    assert [*counts, compilations()] == [1, 0, 1, 1]


def test_the_key_covers_every_module_that_the_kernel_imports():
    keyed = {source.resolve() for source in object_code.sources()}
    assert Path(object_code.__file__).resolve() in keyed
    imported = {
        Path(find_spec(name).origin).resolve()
        for source in keyed - {Path(object_code.__file__).resolve()}
        for name in re.findall(r"^from (manyslot[\w.]+)", source.read_text(), re.MULTILINE)
    }
    assert imported - keyed == {Path(sampling.__file__).resolve()}  # for `layout`


def test_a_damaged_cache_is_replaced(compilations, tmp_path):
    compilations()
    (stored,) = tmp_path.rglob("*.o")
    stored.write_bytes(stored.read_bytes()[:-40])
    assert [compilations(), compilations()] == [1, 0]


def test_an_unwritable_cache_only_warns(compilations, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert compilations() == 1
    assert "MANYSLOT_CACHE" in caplog.text
