"""Runs batch plans on the generated kernels."""

import hashlib
import logging
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from manyslot.native.compiler.library import Library
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.memory import lock, reserve
from manyslot.native.host.placement import place_workers
from manyslot.native.host.topology import Host, read_host
from manyslot.native.kernels.matmul.matmul import MatmulArguments
from manyslot.native.layers.dense import Blocks, Rows, row_stride
from manyslot.native.layers.rotations import Rotations
from manyslot.native.models.architecture_reader import read_architecture
from manyslot.native.models.transformer import Transformer
from manyslot.native.runtime.kv_pool import KvPool, kv_layout, pages_to_reserve
from manyslot.native.runtime.pass_inputs import PassInputs, passes
from manyslot.native.runtime.table import Count
from manyslot.native.runtime.weights import Weights
from manyslot.native.runtime.workers import Workers
from manyslot.native.settings import NativeSettings
from manyslot.slots.runner import PAGE_TOKENS, BatchPlan, Outputs

log = logging.getLogger(__name__)
HEAD_TARGET = MatmulArguments._fields.index("target")


class NativeRunner:
    """A paged `Runner`. The thread that makes it becomes worker 0, and should be the one that runs it."""

    def __init__(self, file: GgufFile, settings: NativeSettings, host: Host | None = None) -> None:
        host = host or read_host()
        self.architecture = model = read_architecture(file, settings)
        layout = kv_layout(model, settings)
        self.pool_pages = pages_to_reserve(model, settings, file.weight_bytes, host.available_bytes)
        self.library = Library(settings.isa)
        self.workers = Workers(self.library, place_workers(host, settings))
        log.info("Kernels: %s, on %d workers.", self.library.isa.name, self.workers.count)
        self.weights = Weights(file, self.library, self.workers)
        self.pool = KvPool(layout, model.layers, self.pool_pages, self.workers)
        self.page_bytes = self.pool.page_bytes
        self._positions = self.pool_pages * PAGE_TOKENS
        divisors = self.weights.vector(model.rope.divisors) if model.rope.divisors else None
        self._rotations = {
            rope: Rotations(rope, divisors, model.head_size, self._positions, halves=model.family.rotates_halves)
            for rope in set(map(model.rope_of, range(model.layers)))
        }
        windows = set(map(model.window_of, range(model.layers)))
        self._inputs = PassInputs(
            settings.most_pass_tokens, layout, self.workers.count, model.vocabulary, self.pool_pages, windows
        )
        self._write_table()
        if settings.lock_memory:
            lock(part for matrix in self.weights.matrices for part in matrix.parts)

    def _write_table(self) -> None:
        inputs, model = self._inputs, self.architecture
        self._blocks = b = Blocks(self.library, inputs.most_tokens, self.weights.widest_row, self.workers.count)
        hidden = b.as_floats(
            "hidden", Transformer(b, model, self.weights, inputs, self.pool, self._rotations).forward()
        )
        self._hidden = b.view(hidden)
        (head,) = self.weights.stack(model.head)
        self._logit_stride = row_stride(4 * head.rows)
        self._logits, self._logits_at = np.empty((0, 0), np.float32), 0
        self._runs_head = Count()
        self._head_arguments = b.multiply(
            b.select("sampled", hidden, inputs.logit_rows).scaled(model.scales.logits),
            [head],
            Rows(0, self._logit_stride, head.rows, inputs.logit_rows.count),
            adds=False,
            times=self._runs_head,
        )

    def run(self, plan: BatchPlan) -> Outputs:
        logits, hidden = self._logits_for(sum(span.logit_rows for span in plan)), [self._hidden[:0]]
        reach = max(span.first_position + len(span.tokens) for span in plan)
        if reach > self._positions:
            raise ValueError("A span is longer than the pool.")
        for rotations in self._rotations.values():
            rotations.cover(reach)
        logits_at = self._logits_at
        for spans in passes(plan, self._inputs.most_tokens):
            logit_rows, hidden_rows = self._inputs.write(spans)
            self.pool.commit(self._inputs.reached_pages)
            self._head_arguments[HEAD_TARGET] = logits_at
            self._runs_head.set(logit_rows > 0)
            self.workers.run(self._blocks.table)
            logits_at += logit_rows * self._logit_stride
            if hidden_rows:
                hidden.append(self._hidden[hidden_rows])
        return Outputs(logits, np.concatenate(hidden) if len(hidden) > 1 else hidden[0])

    def _logits_for(self, rows: int) -> NDArray[np.float32]:
        if rows > len(self._logits):
            capacity = max(2 * rows, 128)
            self._logits = reserve(capacity * self._logit_stride).view(np.float32).reshape(capacity, -1)
            self._logits_at = self._logits.ctypes.data
        return self._logits[:rows, : self.architecture.vocabulary]

    @cached_property
    def fingerprint(self) -> str:
        """Of every weight, the settings and the kernels' code. The first call reads all the weights."""
        identity = f"{self.architecture} {self.pool.layout} {self.library.cache.digest} {self.weights.digest()}"
        return hashlib.sha256(identity.encode()).hexdigest()

    def fork(self, sequence: int, source: int | None, tokens: int) -> int:
        return tokens

    def truncate(self, sequence: int, tokens: int) -> None:
        """Nothing to do, here and in `drop`: a plan's page tables are all that a sequence is."""

    def drop(self, sequence: int) -> None:
        pass

    def read_page(self, page: int) -> bytes:
        return self.pool.read(page)

    def write_page(self, page: int, content: bytes) -> None:
        self.pool.write(page, content)

    def profile(self) -> dict[str, float]:
        return self.workers.profile()

    def close(self) -> None:
        self.workers.close()
