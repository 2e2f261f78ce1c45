"""The native runner, on an invented host."""

from contextlib import closing

import pytest

from manyslot.native.gguf_file import GgufFile
from manyslot.native.host import Cpu, Host
from manyslot.native.kernels.library import host_isas
from manyslot.native.runner import NativeRunner
from manyslot.native.settings import NativeSettings
from manyslot.slots.runner import Span

# Every family has many kernels to compile, so by default only the CPU's best instruction set runs them all.
ISAS_OF_FAMILIES = [
    pytest.param(isa.name, marks=[pytest.mark.slow] * bool(rank)) for rank, isa in enumerate(host_isas())
]


def open_runner(path, workers=1, groups=1, nodes=1, available_bytes=1 << 34, pool_tokens=2048, **settings):
    cpus = tuple(Cpu(n, n, n * groups // workers, n * nodes // workers) for n in range(workers))
    return closing(NativeRunner(GgufFile(path), NativeSettings(pool_tokens, **settings), Host(cpus, available_bytes)))


def alone(runner, tokens):
    return runner.run([Span(0, 0, tokens, range(runner.pool_pages), len(tokens))]).logits.copy()
