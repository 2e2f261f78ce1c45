"""Builds a model's real table of operations from its file's header alone, and writes passes into its inputs."""

import sys
from collections import Counter
from collections.abc import Sequence
from random import Random
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.library import Kernel
from manyslot.native.files.gguf_file import GgufFile, Tensor
from manyslot.native.host.shares import Seat
from manyslot.native.kernels.moe import GroupedMatmul
from manyslot.native.layers.forward import Forward
from manyslot.native.layers.graph import Reads
from manyslot.native.layers.model import Model
from manyslot.native.runtime.file_rows import FileRows
from manyslot.native.runtime.kv_pool import KvPool
from manyslot.native.runtime.pass_inputs import PassInputs
from manyslot.native.runtime.state_pool import StatePool
from manyslot.native.runtime.table import Count, Entry, Label
from manyslot.native.runtime.weights import ExpertMatrices, Matrix, Weights
from manyslot.native.settings import NativeSettings
from manyslot.slots.runner import BatchPlan

NOTHING = np.empty(0, np.int64)


class Note(NamedTuple):
    """What the formula said of an operation."""

    entry: Entry
    kernel: Kernel
    arguments: Any  # with their names
    reads: Reads | None
    layer: int | None

    @property
    def matrix(self) -> Matrix | None:
        """Of experts, the first one's."""
        source = self.reads and self.reads[0]
        return (
            source.matrices[0] if isinstance(source, ExpertMatrices) else source if isinstance(source, Matrix) else None
        )


class UnreadWeights(Weights):
    def __init__(self, file: GgufFile, isa: Isa) -> None:
        self._file, self._tile_rows, self._stacks, self._experts = file, isa.tile_rows, {}, []
        self.widest_row = max(tensor.shape[-1] for tensor in file.tensors.values())

    def vector(self, name: str) -> NDArray[np.float32]:
        return np.ones(self._file.tensors[name].shape, np.float32)

    def in_file(self, name: str) -> FileRows:
        return FileRows(self._file.tensors[name])

    def _load(self, tensors: list[Tensor], expert: int = 0) -> Matrix:
        return self._matrix(tensors, [], NOTHING)


class UnwrittenPool(KvPool):
    def commit(self, pages: int) -> None:
        pass


class Trace(Forward):
    def __init__(self, file: GgufFile, model: Model, settings: NativeSettings, isa: Isa, seats: Sequence[Seat]) -> None:
        self.spans: BatchPlan = []
        self._notes: dict[Entry, Note] = {}
        no_compiler: Any = SimpleNamespace(isa=isa, matrix_unit_tokens={}, address=lambda kernel: 0)
        no_threads: Any = SimpleNamespace(seats=seats)
        inputs = PassInputs(settings.most_pass_tokens, len(seats), model.vocabulary)
        pool = UnwrittenPool(model.kv_layouts(settings) | model.window_layouts(settings), 1, no_threads)
        states = StatePool(model.state_layouts, 1, 1, no_compiler, no_threads) if model.state_layouts else None
        super().__init__(no_compiler, UnreadWeights(file, isa), inputs, [pool], states, model.norm_epsilon)
        model.forward(self)
        pool.pages = sys.maxsize
        self.phases = [[self._notes[entry] for entry in phase] for phase in self.table.phases if phase]

    def run(
        self,
        label: Label,
        kernel: Kernel,
        arguments: Sequence[int],
        count: Count | int,
        each: int | tuple[int, ...] = 1,
        reads: Reads | None = None,
        *,
        is_light: bool = False,
    ) -> Entry:
        entry = super().run(label, kernel, arguments, count, each, reads, is_light=is_light)
        self._notes[entry] = Note(entry, kernel, arguments, reads, self.layer)
        return entry

    def write(self, spans: BatchPlan) -> None:
        """Sets every count as the runner and the kernels would."""
        self.spans = spans
        self.inputs.write(spans)
        if self.states:
            self.states.chunk_count.set(len(spans))
        self._groups: dict[tuple[int, int, int], list[int]] = {}
        for note in self._notes.values():
            if isinstance(note.kernel, GroupedMatmul):
                note.entry.count.set(len(self.groups(note)))

    def groups(self, note: Note) -> list[int]:
        """Says how many rows each expert gets that gets any, if tokens choose at random."""
        assert note.reads
        experts, inputs = note.reads
        assert isinstance(experts, ExpertMatrices)
        tokens, count, chosen = key = inputs.count.get(), len(experts.matrices), inputs.each
        if key not in self._groups:
            random = Random(0)
            rows = Counter(expert for _ in range(tokens) for expert in random.sample(range(count), chosen))
            self._groups[key] = [rows[expert] for expert in sorted(rows)]
        return self._groups[key]
