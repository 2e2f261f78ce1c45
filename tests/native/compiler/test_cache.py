"""A second start compiles nothing, and no state of the cache stops a start."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import manyslot
from manyslot.bench.random_model import write_random_model
from manyslot.native.compiler.cache import KernelCache
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.library import Library, host_isas
from manyslot.native.compiler.value import F32
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.kernels.rows import CopyRows
from manyslot.native.runner import NativeRunner
from manyslot.native.runtime.workers import KERNEL
from manyslot.native.settings import ISA_NAMES, NativeSettings
from manyslot.slots.runner import Span


def test_a_second_start_compiles_only_what_was_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path / "cache"))
    file = GgufFile(write_random_model(tmp_path / "model.gguf", "tiny", "Q8_0"))

    def start():
        with closing(NativeRunner(file, NativeSettings(pool_tokens=64), library=Library())) as runner:
            return runner.library.cache.compiled, runner.run([Span(0, 0, [1, 2, 3], [0], 1)]).logits.copy()

    compiled, logits = start()
    objects = sorted(tmp_path.glob("cache/kernels/*/*"))
    assert compiled == len(objects) > 5
    assert start()[0] == 0
    objects[1].write_bytes(objects[1].read_bytes()[:-9])
    objects[2].write_bytes(b"")
    compiled, again = start()
    assert compiled == 2
    assert np.array_equal(again, logits)


def test_an_unwritable_cache_warns_and_works(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path / "file"))
    assert Library().address(CopyRows())
    assert "MANYSLOT_CACHE" in caplog.text


def test_a_full_disk_and_then_two_starts_at_once_leave_a_whole_cache(tmp_path):
    start = """
import resource, sys
from manyslot.native.compiler.library import Library
from manyslot.native.kernels.rows import CopyRows, Touch
from manyslot.native.kernels.worker_loop import WorkerLoop
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
library = Library()
assert all(map(library.address, (CopyRows(), Touch(), WorkerLoop())))
print(library.cache.compiled)
"""

    def started(*largest_files):
        env = os.environ | {"MANYSLOT_CACHE": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
        commands = [[sys.executable, "-c", start, str(size)] for size in largest_files]
        starts = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for command in commands]
        return [int(process.communicate()[0]) for process in starts]

    assert started(100) == [3] and not list(tmp_path.glob("kernels/*/*"))
    assert sum(started(-1, -1)) >= 3
    assert started(-1) == [0] and len(list(tmp_path.glob("kernels/*/*"))) == 3


def test_other_cpu_features_have_another_cache():
    assert KernelCache("kernels", [], "generic", "").digest != KernelCache("kernels", [], "generic", "+avx2").digest


@pytest.mark.parametrize(
    ("edited", "matters"),
    [("slots/runner.py", True), ("native/kernels/deeper/tiles.py", True), ("server/api/app.py", False)],
)
def test_the_key_covers_subfolders_and_what_kernels_import_from_elsewhere(tmp_path, edited, matters):
    package = tmp_path / "manyslot"
    shutil.copytree(Path(manyslot.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    show = [sys.executable, "-c", "from manyslot.native.compiler.library import Library; print(Library().cache.digest)"]
    (package / edited).parent.mkdir(exist_ok=True)
    with (package / edited).open("a") as source:
        source.write("PAGE_TOKENS = 64\n")
    digest = subprocess.check_output(show, env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True).strip()
    assert (digest != Library().cache.digest) == matters


def test_the_key_covers_the_instruction_sets_sizes(monkeypatch):
    before = Library("portable").cache.digest
    monkeypatch.setattr(Isa, "tile_tokens", 3)
    assert Library("portable").cache.digest != before


@dataclass(frozen=True)
class Constant:
    value: float

    def emit(self, e, isa, arguments, tile):
        e.store(arguments, e.constant(self.value, F32))


def test_kernels_that_differ_in_a_sign_or_a_dot_are_kept_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path))
    library, written = Library(), np.zeros(1, np.float32)
    for value in (1.5, -1.5, 1.5e-20, 1.5e20):
        KERNEL(library.address(Constant(value)))(written.ctypes.data, 0, 0)
        assert written[0] == np.float32(value)


def test_an_instruction_set_that_the_cpu_lacks_is_refused():
    lacking = set(ISA_NAMES) - {"auto"} - {isa.name for isa in host_isas()}
    with pytest.raises(StartupError, match=r"cannot run --isa.*portable"):
        Library(min(lacking))
