"""Runs batch plans on the generated kernels."""

import hashlib
import logging
from functools import cached_property

from manyslot.native.budget import DraftNeeds, plan_memory
from manyslot.native.compiler.library import Library
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.memory import lock
from manyslot.native.host.placement import place_workers
from manyslot.native.host.topology import Host, read_host
from manyslot.native.layers.forward import Forward
from manyslot.native.layers.passes import Passes
from manyslot.native.loader import read_model
from manyslot.native.runtime.isa_choice import proven_library
from manyslot.native.runtime.kv_pool import KvPool
from manyslot.native.runtime.pass_inputs import PassInputs
from manyslot.native.runtime.state_pool import StatePool
from manyslot.native.runtime.weights import Weights, loaded_bytes
from manyslot.native.runtime.workers import BRIEF_SPIN_SECONDS, LONG_SPIN_SECONDS, Workers
from manyslot.native.settings import NativeSettings
from manyslot.slots.runner import BatchPlan, Outputs

log = logging.getLogger(__name__)


class NativeRunner:
    """A paged `Runner`. The thread that makes it becomes worker 0, and should be the one that runs it."""

    def __init__(
        self,
        file: GgufFile,
        settings: NativeSettings,
        host: Host | None = None,
        draft: DraftNeeds | None = None,
        library: Library | None = None,
    ) -> None:
        host = host or read_host()
        self.model = model = read_model(file, settings)
        self.budget = budget = plan_memory(model, settings, loaded_bytes(file), host.available_bytes, draft)
        self.pool_pages = budget.pool_pages
        self.library = library or proven_library(settings.isa)
        spin_seconds = LONG_SPIN_SECONDS if host.quota_cpus is None else BRIEF_SPIN_SECONDS
        self.workers = Workers(self.library, place_workers(host, settings), spin_seconds)
        log.info("Kernels: %s, on %d workers.", self.library.description, self.workers.count)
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
        self.pools = pools = [self.pool, self.windows] if self.windows else [self.pool]
        self._inputs = PassInputs(settings.most_pass_tokens, self.workers.count, model.vocabulary)
        self._graph = Forward(self.library, self.weights, self._inputs, pools, self.states, model.norm_epsilon)
        self._passes = Passes(self._graph, model.forward(self._graph), self.workers, model.vocabulary)
        if settings.lock_memory:
            lock(part for matrix in self.weights.matrices for part in matrix.parts)

    def run(self, plan: BatchPlan) -> Outputs:
        return self._passes.run(plan)

    @cached_property
    def fingerprint(self) -> str:
        """It covers every weight, the layers and the kernels' code. The first call reads all the weights."""
        layouts = [pool.layouts for pool in self.pools]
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
