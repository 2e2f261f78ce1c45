"""What every MTP head has: a formula that is given hidden states beside its tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from manyslot.native.compiler.library import Library
from manyslot.native.kernels.matmul.encode import Encoding
from manyslot.native.layers.forward import Forward, Head, Residual, tensor_name
from manyslot.native.layers.graph import Rows
from manyslot.native.layers.model import Model
from manyslot.native.layers.passes import Passes
from manyslot.native.runtime.kv_pool import KvPool
from manyslot.native.runtime.pass_inputs import PassInputs
from manyslot.native.runtime.weights import Matrix, Weights
from manyslot.native.runtime.workers import Workers
from manyslot.slots.drafts.drafter import Hidden
from manyslot.slots.runner import BatchPlan

BORROWED = "target."  # before a name, means the target's matrix. A head's file has copies, which stay unread


@dataclass(frozen=True)
class MtpHead(Model, ABC):
    """A head has few layers, and the width of the hidden states that it reads."""

    target_width: int = 0

    @abstractmethod
    def guess(self, g: "HeadForward") -> Head:
        """This is its formula. The hidden state that it gives stands in for the target's at the next token."""

    @property
    def own_buffer_floats(self) -> int:
        return super().own_buffer_floats + 5 * self.target_width


class HeadForward(Forward):
    def __init__(
        self,
        library: Library,
        weights: Weights,
        inputs: PassInputs,
        pools: Sequence[KvPool],
        head: MtpHead,
        target_weights: Weights,
    ) -> None:
        super().__init__(library, weights, inputs, pools, None, head.norm_epsilon)
        self._target_weights = target_weights
        self.given = self.rows("given hidden", head.target_width, inputs.tokens.count)  # the runner writes it

    def matrices(self, *names: str) -> list[Matrix]:
        if names[0].startswith(BORROWED):
            return self._target_weights.stack(tensor_name(names[0].removeprefix(BORROWED)))
        return super().matrices(*names)

    def enter_only_layer(self, number: int) -> None:
        self.layer, self._stores_last = number, True

    def looked_up(self, table: str) -> Rows:
        rows = self.rows("embeddings", self.given.width, self.given.count)
        self.decode_rows(self.matrices(table), self.inputs.tokens, rows)
        return rows

    def join(self, embeddings: Rows, hidden: Rows, projection: str, width: int) -> Residual:
        """Projects the two, side by side."""
        both = self.rows("joined", 2 * hidden.width, hidden.count)
        self.encode(embeddings, Encoding(), both)
        self.encode(hidden, Encoding(), replace(both, address=both.address + 4 * hidden.width))
        self.multiply(both, self.matrices(projection), rows := self.rows("residual", width, both.count), adds=False)
        return Residual(self, rows)


class HeadPasses(Passes):
    """Its outputs have a hidden state for each row of logits."""

    def __init__(self, graph: HeadForward, head: MtpHead, workers: Workers, vocabulary: int) -> None:
        super().__init__(graph, head.guess(graph), workers, vocabulary)
        self._given = graph.view(graph.given)

    def give(self, hidden: Hidden, positions: Sequence[int]) -> None:
        """Precedes a run, with a row and a position for each of its tokens."""
        self._cover(max(positions) + 1)
        self._hidden, self._positions = hidden, list(positions)

    def _write(self, spans: BatchPlan) -> tuple[int, list[int]]:
        (logit_rows, _), tokens = super()._write(spans), sum(len(span.tokens) for span in spans)
        self._given[:tokens] = self._hidden[:tokens]
        self.graph.inputs.all_queries.positions.set(self._positions[:tokens])
        self._hidden, self._positions = self._hidden[tokens:], self._positions[tokens:]
        if not logit_rows:  # a head stores KV in one layer at most
            self.graph.inputs.skip_attention()
        return logit_rows, list(range(logit_rows))
