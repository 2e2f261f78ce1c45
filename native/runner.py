"""Runs batch plans on the generated kernels."""

import hashlib
import logging
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from manyslot.native.budget import plan_memory
from manyslot.native.compiler.library import Library
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.memory import lock, reserve
from manyslot.native.host.placement import place_workers
from manyslot.native.host.topology import Host, read_host
from manyslot.native.kernels.matmul.matmul import MatmulArguments
from manyslot.native.layers.forward import Forward
from manyslot.native.loader import read_model
from manyslot.native.runtime.kv_pool import KvPool
from manyslot.native.runtime.pass_inputs import PassInputs, passes
from manyslot.native.runtime.state_pool import StatePool
from manyslot.native.runtime.weights import Weights, loaded_bytes
from manyslot.native.runtime.workers import Workers
from manyslot.native.settings import NativeSettings
from manyslot.slots.runner import PAGE_TOKENS, BatchPlan, Outputs

log = logging.getLogger(__name__)
HEAD_TARGET = MatmulArguments._fields.index("target")


class NativeRunner:
    """A paged `Runner`. The thread that makes it becomes worker 0, and should be the one that runs it."""

    def __init__(self, file: GgufFile, settings: NativeSettings, host: Host | None = None) -> None:
        host = host or read_host()
        self.model = model = read_model(file, settings)
        self.budget = budget = plan_memory(model, settings, loaded_bytes(file), host.available_bytes)
        self.pool_pages = budget.pool_pages
        self.library = Library(settings.isa)
        self.workers = Workers(self.library, place_workers(host, settings))
        log.info("Kernels: %s, on %d workers.", self.library.isa.name, self.workers.count)
        self.weights = Weights(file, self.library, self.workers)
        self.pool = KvPool(model.kv_layouts(settings), self.pool_pages, self.workers)
        self.page_bytes = self.pool.page_bytes
        self.windows: KvPool | None = None
        self.states: StatePool | None = None
        if budget.window_pages:
            self.windows = KvPool(
                model.window_layouts(settings), budget.window_pages, self.workers, model.window_tokens
            )
        if budget.states:
            sizes = budget.states, settings.most_pass_tokens
            self.states = StatePool(model.state_layouts, *sizes, self.library, self.workers)
        pools = [self.pool, self.windows] if self.windows else [self.pool]
        self._inputs = PassInputs(settings.most_pass_tokens, self.workers.count, model.vocabulary)
        self._graph = Forward(self.library, self.weights, self._inputs, pools, self.states, model.norm_epsilon)
        self._head = model.forward(self._graph)
        self._logits, self._logits_at = np.empty((0, 0), np.float32), 0
        if settings.lock_memory:
            lock(part for matrix in self.weights.matrices for part in matrix.parts)

    def run(self, plan: BatchPlan) -> Outputs:
        logits, hidden = self._logits_for(sum(span.logit_rows for span in plan)), [self._head.hidden[:0]]
        reach = max(span.first_position + len(span.tokens) for span in plan)
        if reach > self.pool_pages * PAGE_TOKENS:
            raise ValueError("A span is longer than the pool.")
        for rotations in self._graph.rope_tables.values():
            rotations.cover(reach)
        logits_at = self._logits_at
        for spans in passes(plan, self._inputs.most_tokens):
            logit_rows, hidden_rows = self._inputs.write(spans)
            if self.states:
                self.states.begin_pass(spans)
            self._head.arguments[HEAD_TARGET] = logits_at
            self._head.runs.set(logit_rows > 0)
            self.workers.run(self._graph.table)
            logits_at += logit_rows * self._head.logit_stride
            if hidden_rows:
                hidden.append(self._head.hidden[hidden_rows])
        return Outputs(logits, np.concatenate(hidden) if len(hidden) > 1 else hidden[0])

    def _logits_for(self, rows: int) -> NDArray[np.float32]:
        if rows > len(self._logits):
            capacity = max(2 * rows, 128)
            self._logits = reserve(capacity * self._head.logit_stride).view(np.float32).reshape(capacity, -1)
            self._logits_at = self._logits.ctypes.data
        return self._logits[:rows, : self.model.vocabulary]

    @cached_property
    def fingerprint(self) -> str:
        """It covers every weight, the layers and the kernels' code. The first call reads all the weights."""
        layouts = [pool.layouts for pool in self._graph.pools]
        identity = f"{self.model} {layouts} {self.library.cache.digest} {self.weights.digest()}"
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
