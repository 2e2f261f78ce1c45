"""The native runner, on an invented host."""

from contextlib import closing

from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.topology import Cpu, Host
from manyslot.native.runner import NativeRunner
from manyslot.native.settings import NativeSettings
from manyslot.slots.runner import Span
from tests.support.instruction_sets import library_of


class OnePoolRunner(NativeRunner):
    """For plans that are written by hand: page n stands for window page n + 1 too."""

    def __init__(self, file, settings, host=None):
        super().__init__(file, settings, host, library=library_of(settings.isa))
        self.page_bytes += self.windows.page_bytes if self.windows else 0

    def run(self, plan):
        return super().run([s._replace(window_pages=s.window_pages or [page + 1 for page in s.pages]) for s in plan])

    def read_page(self, page):
        return super().read_page(page) + (self.windows.read(page + 1) if self.windows else b"")

    def write_page(self, page, content):
        super().write_page(page, content[: self.pool.page_bytes])
        if self.windows:
            self.windows.write(page + 1, content[self.pool.page_bytes :])


def open_runner(path, workers=1, groups=1, nodes=1, available_bytes=1 << 34, pool_tokens=2048, **settings):
    cpus = tuple(Cpu(n, n, n * groups // workers, n * nodes // workers) for n in range(workers))
    return closing(OnePoolRunner(GgufFile(path), NativeSettings(pool_tokens, **settings), Host(cpus, available_bytes)))


def alone(runner, tokens):
    return runner.run([Span(0, 0, tokens, range(runner.pool_pages), len(tokens), state=0)]).logits.copy()
