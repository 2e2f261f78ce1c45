"""Loads the sampler's kernel. Only a start that finds nothing in the cache imports numba."""

import hashlib
import logging
import os
from functools import cache
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm

from manyslot.native.compiler import value
from manyslot.native.compiler.cache import KernelCache

SYMBOL = "sample_row"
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


class SamplerCode:
    """The cache's key covers only the sampler's sources: it is slow to compile, and no model's kernel affects it."""

    def __init__(self, cpu: str, features: str) -> None:
        self.cache = KernelCache("sampler", sources(), cpu, features)
        self.address = self.cache.load(f"sampler-{_compiler_digest()}", _build_ir, SYMBOL)


@cache
def host_code() -> SamplerCode:
    llvm.initialize_native_target()
    return SamplerCode(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
