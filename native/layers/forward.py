"""What a model's formula is written in. The formula runs once, at load, and leaves a table of operations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from manyslot.native.compiler.library import Library
from manyslot.native.kernels.head_gates import GateArguments, GateHeads, Gating
from manyslot.native.kernels.matmul.encode import Encoding
from manyslot.native.layers.followers import Parts
from manyslot.native.layers.graph import Graph, Rows, float_bits, row_stride
from manyslot.native.layers.rope import Rope, Rotations
from manyslot.native.runtime.file_rows import FileRows
from manyslot.native.runtime.kv_pool import KvPool
from manyslot.native.runtime.pass_inputs import PassInputs
from manyslot.native.runtime.state_pool import StatePool
from manyslot.native.runtime.table import Count, Label
from manyslot.native.runtime.weights import ExpertMatrices, Matrix, Weights
from manyslot.slots.runner import PAGE_TOKENS, BatchPlan

T = TypeVar("T")
M = TypeVar("M", Matrix, ExpertMatrices)
Shapes = dict[str, tuple[int, ...]]  # of tensors by name, with rows first


def tensor_name(name: str, layer: int | None = None) -> str:
    whole = name if name.endswith((".bias", ".scale", "ssm_a", "ssm_d")) else f"{name}.weight"
    return whole if layer is None else f"blk.{layer}.{whole}"


def beside(layer: int) -> int:
    """Numbers what a layer keeps in the KV pool or the states, beside what its mixer keeps under its own number."""
    return -1 - layer


class Head(NamedTuple):
    """The end of a pass. The runner points `arguments` at room for the logits."""

    hidden: NDArray[np.float32]
    arguments: NDArray[np.int64]
    logit_stride: int


class Forward(Graph):
    """A graph that knows the model's weights and the pass's inputs. Within a layer, tensors go by their short names."""

    def __init__(
        self,
        library: Library,
        weights: Weights,
        inputs: PassInputs,
        pools: Sequence[KvPool],
        states: StatePool | None,
        epsilon: float,
    ) -> None:
        """The first of `pools` has the layers that keep all their KV."""
        super().__init__(library, inputs.most_tokens, weights.widest_row, inputs.workers)
        self.inputs, self.pools, self.epsilon, self._weights = inputs, pools, epsilon, weights
        self.states = states
        self.rope_tables: dict[tuple[Rope, int], Rotations] = {}
        self.layer: int | None = None
        self.writers: list[Callable[[BatchPlan], None]] = []  # they ready further inputs before each pass
        self._stores_last = False

    def each(self, layers: Sequence[T], last_storing: int) -> Iterator[T]:
        """The layers after number `last_storing` keep nothing for later tokens."""
        for number, layer in enumerate(layers):
            self.layer, self._stores_last = number, number == last_storing
            yield layer
        self.layer = None

    def vector(self, name: str) -> NDArray[np.float32]:
        return self._weights.vector(tensor_name(name, self.layer))

    def matrices(self, *names: str) -> list[Matrix]:
        return self._weights.stack(*(tensor_name(name, self.layer) for name in names))

    def experts(self, *names: str) -> list[ExpertMatrices]:
        return self._weights.experts(*(tensor_name(name, self.layer) for name in names))

    def in_file(self, name: str) -> FileRows:
        return self._weights.in_file(name)

    def with_biases(self, stack: Sequence[M]) -> list[M]:
        """Their matmuls will add the biases that are named after their tensors."""
        biased = []
        for part in stack:
            matrix = part if isinstance(part, Matrix) else part.matrices[0]
            vectors = [self._weights.vector(t.name.removesuffix("weight") + "bias") for t in matrix.tensors]
            joined = np.concatenate(vectors, axis=-1)
            padded = np.pad(joined, [(0, 0)] * (joined.ndim - 1) + [(0, matrix.rows - joined.shape[-1])])
            biased.append(replace(part, biases=self.table.keep(padded)))
        return biased

    def pool_of(self, layer: int) -> KvPool:
        return next(pool for pool in self.pools if layer in pool.layouts)

    def rotations(self, rope: Rope, head_size: int) -> Rotations:
        if (rope, head_size) not in self.rope_tables:
            divisors = self._weights.vector(rope.divisors) if rope.divisors else None
            self.rope_tables[rope, head_size] = Rotations(rope, divisors, head_size, self.pools[0].pages * PAGE_TOKENS)
        return self.rope_tables[rope, head_size]

    def norm(self, x: "Residual | Projection | Rows", weights: str, epsilon: float = 0.0) -> Rows:
        if isinstance(x, Projection):
            x = x.alone(self)
        return (x.rows if isinstance(x, Residual) else x).normed(self.vector(weights), epsilon or self.epsilon)

    def gate_heads(self, mixed: Rows, gates: Rows, places: list[int], gating: Gating, norm: str | None = None) -> None:
        """`places` says where a row of `gates` has each head's, in bytes."""
        arguments = GateArguments(
            *(mixed.address, mixed.stride, gates.address, gates.stride),
            *(len(places), self.table.constant(places)),
            *(self.vector(norm).ctypes.data if norm else 0, float_bits(self.epsilon)),
        )
        size = mixed.width // len(places)

        def head(row: int, number: int) -> tuple[GateArguments[int], int]:
            moved = arguments._replace(mixed=mixed.address + 4 * size * number, places=arguments.places + 8 * number)
            weights = arguments.norm_weights + 4 * size * number * (gating == "silu, norm")
            return moved._replace(heads=1, norm_weights=weights), row

        entry = self.run(Label.ACTIVATION, GateHeads(size, gating), arguments, mixed.count, is_light=True)
        self.follow(entry, Parts([mixed.address], lambda row, column: (row, column // size), head))

    def still_wanted(self, rows: Rows) -> Rows:
        """A mixer calls this once its state is stored. After the last to store any, only wanted rows go on."""
        return self.select("last mixed", rows, self.inputs.output_rows) if self._stores_last else rows

    def head(self, normed: Rows, weights: str, scale: float, cap: float) -> Head:
        hidden, (matrix,) = self.as_floats("hidden", normed), self.matrices(weights)
        sampled = self.select("sampled", hidden, self.inputs.logit_rows).scaled(scale)
        logits = Rows(0, row_stride(4 * matrix.rows), matrix.rows, sampled.count)
        arguments = self.multiply(sampled, [matrix], logits, adds=False, cap=cap)
        return Head(self.view(hidden), arguments, logits.stride)


class Branch(Protocol):
    """What joins the residual. Its last operation waits until then, so that the sum is fused into its store."""

    @property
    def count(self) -> Count: ...

    def add_to(self, g: Graph, residual: Rows) -> None: ...


@dataclass(frozen=True)
class Projection:
    """A `Branch` that ends in a matmul."""

    rows: Rows
    matrices: list[Matrix]

    @property
    def count(self) -> Count:
        return self.rows.count

    def scaled(self, scale: float) -> "Projection":
        return replace(self, rows=self.rows.scaled(scale))

    def add_to(self, g: Graph, residual: Rows) -> None:
        g.multiply(self.rows, self.matrices, residual, adds=True)

    def alone(self, g: Graph) -> Rows:
        """The branch by itself, for a formula that does more with it."""
        return g.project("branch", self.rows, self.matrices)


class Residual:
    def __init__(self, g: Forward, rows: Rows) -> None:
        self._g, self.rows = g, rows

    def __iadd__(self, branch: Branch) -> Self:
        if branch.count is not self.rows.count:  # it has only the rows that are still wanted
            self.rows = self._g.select("last residual", self.rows, self._g.inputs.output_rows)
        branch.add_to(self._g, self.rows)
        return self

    def __imul__(self, scale: float) -> Self:
        self._g.encode(self.rows.scaled(scale), Encoding(), self.rows)
        return self
