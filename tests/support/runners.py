"""The native runner, on an invented host."""

from contextlib import closing

from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.topology import Cpu, Host
from manyslot.native.runner import NativeRunner
from manyslot.native.settings import NativeSettings
from manyslot.slots.runner import Span


def open_runner(path, workers=1, groups=1, nodes=1, available_bytes=1 << 34, pool_tokens=2048, **settings):
    cpus = tuple(Cpu(n, n, n * groups // workers, n * nodes // workers) for n in range(workers))
    return closing(NativeRunner(GgufFile(path), NativeSettings(pool_tokens, **settings), Host(cpus, available_bytes)))


def alone(runner, tokens):
    return runner.run([Span(0, 0, tokens, range(runner.pool_pages), len(tokens), state=0)]).logits.copy()
