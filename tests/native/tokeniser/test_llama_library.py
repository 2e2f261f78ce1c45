"""llama.cpp's libraries come from our own installation, whatever else the host has."""

import os
import shutil
import subprocess
import sys

import pytest
from markupsafe import _speedups

from manyslot.native.tokeniser.llama_library import library_path

SHOW_LOADED = "print(*{line.split()[-1] for line in open('/proc/self/maps') if '/libggml' in line})"


@pytest.mark.parametrize(
    "loading",
    [
        "from manyslot.native.tokeniser.llama_library import llama_library; llama_library()",
        "from manyslot.native.tokeniser.llama_library import opened_library; opened_library(); import llama_cpp",
    ],
)
def test_another_programs_libraries_on_the_search_path_are_left_alone(tmp_path, loading):
    ours = library_path().parent
    for library in ours.glob("lib*.so*"):
        shutil.copy(_speedups.__file__, tmp_path / library.name)  # loads, but has none of the functions
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    child = subprocess.run(
        [sys.executable, "-c", f"{loading}; {SHOW_LOADED}"],
        env=os.environ | {"LD_LIBRARY_PATH": search_path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert child.returncode == 0, child.stderr
    assert {os.path.dirname(path) for path in child.stdout.split()} == {str(ours.resolve())}
