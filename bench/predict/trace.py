"""Runs a model's formula over its file's header alone, and notes the operations that its table would have."""

from collections import Counter
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.library import Kernel
from manyslot.native.files.gguf_file import AnyKind, GgufFile, Tensor
from manyslot.native.host.shares import Seat
from manyslot.native.kernels.delta_net import StateLayout
from manyslot.native.layers.forward import Forward
from manyslot.native.layers.graph import Reads, Rows
from manyslot.native.layers.model import Model
from manyslot.native.runtime.kv_pool import KvPool
from manyslot.native.runtime.pass_inputs import AttentionWork, PassInputs
from manyslot.native.runtime.state_pool import StatePool
from manyslot.native.runtime.table import Count, Label
from manyslot.native.runtime.weights import ExpertMatrices, Matrix, Weights, repacked_bytes
from manyslot.native.settings import NativeSettings

NOTHING = np.empty(0, np.int64)


class MatmulSize(NamedTuple):
    """Its sizes are those of one expert. A dense matrix counts as one expert that every token chooses."""

    name: str
    kind: AnyKind
    tiles: int
    weights: int
    nbytes: int
    experts: int
    chosen: int
    outputs_only: bool  # after the last mixer, only tokens that need logits go on

    def matrices_read(self, tokens: int) -> int:
        """The experts that so many tokens read between them, if they choose at random."""
        return round(self.experts * (1 - (1 - self.chosen / self.experts) ** tokens))


class UnreadWeights(Weights):
    def __init__(self, file: GgufFile, isa: Isa) -> None:
        self._file, self._tile_rows, self._stacks, self._experts = file, isa.tile_rows, {}, []
        self.widest_row = max(tensor.shape[-1] for tensor in file.tensors.values())

    def vector(self, name: str) -> NDArray[np.float32]:
        return np.ones(self._file.tensors[name].shape, np.float32)

    def _load(self, tensors: list[Tensor], expert: int = 0) -> Matrix:
        return self._matrix(tensors, [], NOTHING)


class Trace(Forward):
    """Each counter says how often something runs in a pass."""

    def __init__(self, file: GgufFile, model: Model, settings: NativeSettings, isa: Isa, workers: int) -> None:
        self.matmuls: Counter[MatmulSize] = Counter()
        self.attention: Counter[AttentionWork] = Counter()
        self.delta_rules: Counter[StateLayout] = Counter()
        self.others: Counter[tuple[Label, int]] = Counter()  # by label and tiles per token
        no_compiler: Any = SimpleNamespace(isa=isa, matrix_unit_tokens={}, address=lambda kernel: 0)
        no_workers: Any = SimpleNamespace(seats=[Seat()])
        inputs = PassInputs(1, workers, model.vocabulary)
        pools = [KvPool(model.kv_layouts(settings) | model.window_layouts(settings), 1, no_workers)]
        states = StatePool(model.state_layouts, 1, 1, no_compiler, no_workers) if model.state_layouts else None
        super().__init__(no_compiler, UnreadWeights(file, isa), inputs, pools, states, model.norm_epsilon)
        model.forward(self)

    @property
    def operations(self) -> int:
        return self.matmuls.total() + self.attention.total() + self.delta_rules.total() + self.others.total()

    def by_tiles(self, *labels: Label) -> Counter[int]:
        """How many of the other operations with these labels have each number of tiles per token."""
        return Counter(each for label, each in self.others.elements() if label in labels)

    def run(
        self,
        label: Label,
        kernel: Kernel,
        arguments: Sequence[int],
        count: Count | int,
        each: int = 1,
        reads: Reads | None = None,
    ) -> NDArray[np.int64]:
        match reads:
            case AttentionWork() as work, _:
                self.attention[work] += 1
            case StateLayout() as layout, _:
                self.delta_rules[layout] += 1
            case Matrix() as matrix, rows:
                self._note_matmul([matrix], rows)
            case ExpertMatrices() as experts, rows:
                self._note_matmul(experts.matrices, rows)
            case None if label != Label.ATTENTION:  # most passes have no segments to fold
                self.others[label, each] += 1
        return NOTHING

    def _note_matmul(self, experts: list[Matrix], rows: Rows) -> None:
        matrix, tensors = experts[0], experts[0].tensors
        name = "+".join(t.name.split(".")[-2].split("_", 1)[-1] for t in tensors)
        sizes = matrix.tiles, matrix.rows * matrix.columns, sum(map(repacked_bytes, tensors))
        outputs_only = rows.count is not self.inputs.tokens.count
        name = "logits" if rows.count is self.inputs.logit_rows.count else name
        self.matmuls[MatmulSize(name, tensors[0].kind, *sizes, len(experts), rows.each, outputs_only)] += 1
