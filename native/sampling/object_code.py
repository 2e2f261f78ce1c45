"""Loads the sampler's kernel. Only a start that finds nothing in the cache imports numba."""

import logging
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from manyslot.native.kernel_cache import KernelCache

SYMBOL = "sample_row"


def _build_ir() -> str:
    logging.getLogger("numba").setLevel(logging.WARNING)  # or -v would print its every pass
    from manyslot.native.sampling.kernel.entry import build_ir

    return build_ir(SYMBOL)


class SamplerCode:
    """Keyed by the sampler's own sources: it is slow to compile, and no change to a model's kernels affects it."""

    def __init__(self, cpu: str, features: str) -> None:
        here = Path(__file__).parent
        self.cache = KernelCache("sampler", [here / "layout.py", *here.glob("kernel/*.py")], cpu, features)
        self.address = self.cache.load("sampler", _build_ir, SYMBOL)


@cache
def host_code() -> SamplerCode:
    llvm.initialize_native_target()
    return SamplerCode(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
