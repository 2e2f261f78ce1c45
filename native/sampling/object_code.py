"""Loads the sampler's kernel. Only a start that finds nothing in the cache imports numba."""

import ctypes
import hashlib
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm

from manyslot.native.compiler import value
from manyslot.native.compiler.cache import KernelCache

SYMBOL = "sample_row"
PR_SET_PDEATHSIG = 1
FOLDER = Path(__file__).parent
NUMBA_SETTINGS_WITHOUT_EFFECT = {"NUMBA_NUM_THREADS", "NUMBA_THREADING_LAYER", "NUMBA_CACHE_DIR"}


def sources() -> list[Path]:
    return [FOLDER / "object_code.py", FOLDER / "layout.py", Path(value.__file__), *(FOLDER / "kernel").rglob("*.py")]


def _compiler_digest() -> str:
    """numba writes the IR, and optimises it as its environment says."""
    settings = sorted(
        (name, setting)
        for name, setting in os.environ.items()
        if name.startswith("NUMBA_") and name not in NUMBA_SETTINGS_WITHOUT_EFFECT
    )
    releases = [version(package) for package in ("numba", "llvmlite", "numpy")]
    return hashlib.sha256(ascii((releases, settings)).encode()).hexdigest()[:16]


def _build_ir() -> str:
    logging.getLogger("numba").setLevel(logging.WARNING)  # or -v would print its every pass
    from manyslot.native.sampling.kernel.entry import build_ir

    return build_ir(SYMBOL)


def _cache_and_name(cpu: str, features: str) -> tuple[KernelCache, str]:
    return KernelCache("sampler", sources(), cpu, features), f"sampler-{_compiler_digest()}"


def _host_target() -> tuple[str, str]:
    llvm.initialize_native_target()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


class SamplerCode:
    """The cache's key covers only the sampler's sources: it is slow to compile, and no model's kernel affects it."""

    def __init__(self, cpu: str, features: str) -> None:
        self.cache, name = _cache_and_name(cpu, features)
        self.address = self.cache.load(name, _build_ir, SYMBOL)


@cache
def host_code() -> SamplerCode:
    return SamplerCode(*_host_target())


@contextmanager
def compiling_beside() -> Iterator[None]:
    """Has a child fill the cache meanwhile, since that takes as long as all else in a first start.

    Enter before the workers start, or the child inherits worker 0's one CPU. If it fails, `host_code` compiles.
    """
    kernels, name = _cache_and_name(*_host_target())
    try:
        kernels.directory.mkdir(parents=True, exist_ok=True)
        is_of_use = os.access(kernels.directory, os.W_OK) and not (kernels.directory / f"{name}.o").exists()
    except OSError:
        is_of_use = False
    if not is_of_use:
        yield
        return
    logging.getLogger(__name__).info("Compiling the sampler for this CPU, once.")
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        try:
            yield
        except BaseException:
            child.kill()
            raise


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    host_code()
