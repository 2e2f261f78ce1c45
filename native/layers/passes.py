"""Runs a model's table of operations over a plan, one pass after another."""

import numpy as np
from numpy.typing import NDArray

from manyslot.native.host.memory import reserve
from manyslot.native.kernels.matmul.matmul import MatmulArguments
from manyslot.native.layers.forward import Forward, Head
from manyslot.native.runtime.pass_inputs import passes
from manyslot.native.runtime.workers import Workers
from manyslot.slots.runner import PAGE_TOKENS, BatchPlan, Outputs

HEAD_TARGET = MatmulArguments._fields.index("target")


class Passes:
    def __init__(self, graph: Forward, head: Head, workers: Workers, vocabulary: int) -> None:
        self.graph, self._head, self._workers, self._vocabulary = graph, head, workers, vocabulary
        self._logits, self._logits_at = np.empty((0, 0), np.float32), 0

    def run(self, plan: BatchPlan) -> Outputs:
        logits, hidden = self._logits_for(sum(span.logit_rows for span in plan)), [self._head.hidden[:0]]
        self._cover(max(span.first_position + len(span.tokens) for span in plan))
        logits_at = self._logits_at
        for spans in passes(plan, self.graph.inputs.most_tokens):
            logit_rows, hidden_rows = self._write(spans)
            self._head.arguments[HEAD_TARGET] = logits_at
            self._workers.run(self.graph.table)
            logits_at += logit_rows * self._head.logit_stride
            if hidden_rows:
                hidden.append(self._head.hidden[hidden_rows])
        return Outputs(logits, np.concatenate(hidden) if len(hidden) > 1 else hidden[0])

    def _cover(self, positions: int) -> None:
        if positions > self.graph.pools[0].pages * PAGE_TOKENS:
            raise ValueError("A span is longer than the pool.")
        for rotations in self.graph.rope_tables.values():
            rotations.cover(positions)

    def _write(self, spans: BatchPlan) -> tuple[int, list[int]]:
        """Readies one pass, and returns what `PassInputs.write` does."""
        rows = self.graph.inputs.write(spans)
        for write in self.graph.writers:
            write(spans)
        if self.graph.states:
            self.graph.states.begin_pass(spans)
        return rows

    def _logits_for(self, rows: int) -> NDArray[np.float32]:
        if rows > len(self._logits):
            capacity = max(2 * rows, 128)
            self._logits = reserve(capacity * self._head.logit_stride).view(np.float32).reshape(capacity, -1)
            self._logits_at = self._logits.ctypes.data
        return self._logits[:rows, : self._vocabulary]
