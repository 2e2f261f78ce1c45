"""The gated feed-forwards: a dense one, and a mixture of experts (MoE)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from manyslot.native.files.keys import Keys, Unsupported
from manyslot.native.kernels import moe
from manyslot.native.kernels.matmul.on_amx import matmul_for
from manyslot.native.layers.forward import Forward, Projection, Shapes, tensor_name
from manyslot.native.layers.graph import Graph, Rows, width_limit
from manyslot.native.runtime.table import Count, Label, Numbers
from manyslot.native.runtime.weights import ExpertMatrices

Gate = Literal["silu", "gelu", "clamped"]
MOST_EXPERTS = 1024
SHARED_ROUTER = "ffn_gate_inp_shexp"


@dataclass(frozen=True)
class Dense:
    width: int
    hidden: int
    gate: Gate = "silu"
    fused: bool = False  # one tensor holds the gate and up

    @classmethod
    def read(cls, keys: Keys, *, gate: Gate = "silu", fused: bool = False) -> Self:
        keys.require("expert_count", 0)
        return cls(keys.width, keys.count("feed_forward_length"), gate, fused)

    def __call__(self, g: Forward, normed: Rows) -> Projection:
        *gate_and_up, down = self.tensors()
        return Projection(g.project("gate and up", normed, g.matrices(*gate_and_up)).gated(self.gate), g.matrices(down))

    def tensors(self) -> Shapes:
        names = ("ffn_up",) if self.fused else ("ffn_gate", "ffn_up")
        gate_and_up: Shapes = dict.fromkeys(names, (2 * self.hidden // len(names), self.width))
        return gate_and_up | {"ffn_down": (self.width, self.hidden)}

    def limits(self) -> dict[str, bool]:
        return width_limit(self.width, self.hidden)

    def buffer_floats(self, widest_row: int) -> int:
        return 2 * self.hidden


@dataclass(frozen=True)
class Experts:
    """The router picks `chosen` experts for each token, and weighs them by a softmax of their scores."""

    expert: Dense
    count: int
    chosen: int
    biased: bool = False  # the router and every matrix

    @classmethod
    def read(cls, keys: Keys, hidden: int) -> Self:
        if keys.count("expert_group_count", 0):
            keys.require("expert_group_count", 1)
        return cls(Dense(keys.width, hidden), keys.count("expert_count"), keys.count("expert_used_count"))

    def __call__(self, g: Forward, normed: Rows, routed: Rows | None = None, *more_routers: str) -> "Mixture":
        """The router reads `routed`, if its input is not the experts'. The scores of `more_routers` follow its own."""
        first, *middle, last = self._matrices
        router, gate_and_up, down = g.matrices(first, *more_routers), g.experts(*middle), g.experts(last)
        if self.biased:
            router, gate_and_up, down = g.with_biases(router), g.with_biases(gate_and_up), g.with_biases(down)
        return Mixture(self, normed, g.project("scores", routed or normed, router), gate_and_up, down)

    def tensors(self) -> Shapes:
        biases = {f"{name}.bias": shape[:-1] for name, shape in self._matrices.items() if self.biased}
        return self._matrices | biases

    @property
    def _matrices(self) -> Shapes:
        names = ("ffn_gate_up", "ffn_down") if self.expert.fused else ("ffn_gate", "ffn_up", "ffn_down")
        shapes = zip(names, self.expert.tensors().values(), strict=True)
        stacked = {f"{name}_exps": (self.count, *shape) for name, shape in shapes}
        return {"ffn_gate_inp": (self.count, self.expert.width), **stacked}

    def limits(self) -> dict[str, bool]:
        can_route = self.chosen <= self.count <= MOST_EXPERTS
        return self.expert.limits() | {f"chooses {self.chosen} of {self.count} experts": can_route}

    def buffer_floats(self, widest_row: int) -> int:
        return self.count + self.chosen * (self.expert.buffer_floats(widest_row) + self.expert.width + 2 * widest_row)


@dataclass(frozen=True)
class Mixture:
    """The `Branch` of a layer's experts. Tokens are grouped by expert, and each multiplies all its tokens at once."""

    experts: Experts
    normed: Rows
    scores: Rows
    gate_and_up: Sequence[ExpertMatrices]
    down: Sequence[ExpertMatrices]

    @property
    def count(self) -> Count:
        return self.normed.count

    def add_to(self, g: Graph, residual: Rows) -> None:
        self._mix(g, residual, adds=True)

    def rows(self, g: Graph) -> Rows:
        """The branch by itself, for a formula that does more with it."""
        self._mix(g, mixed := g.rows("mixture", self.normed.width, self.count), adds=False)
        return mixed

    def _mix(self, g: Graph, residual: Rows, *, adds: bool) -> None:
        tokens, experts, chosen = self.count, self.experts.count, self.experts.chosen
        routes = g.rows("routes", chosen * moe.ROUTE_BYTES // 4, tokens)
        token_of_row = g.rows("token of row", 2, tokens, chosen).address
        groups = g.table.keep(Numbers(experts * len(moe.Group._fields)))
        outputs = g.rows("expert outputs", residual.width, tokens, chosen)
        routing = moe.Routing(
            *(tokens.address, self.scores.address, self.scores.stride, routes.address, routes.stride),
            *(token_of_row, groups.address, groups.count.address),
            *(outputs.address, outputs.stride, residual.address, residual.stride, residual.width),
        )

        def grouped() -> Iterator[Rows]:
            matrices = [part.matrices[0] for part in self.gate_and_up]
            for matrix, activations in zip(matrices, g.encoded_for(matrices, self.normed), strict=True):
                copies = g.activations("activations by expert", matrix, tokens, chosen)
                g.copy(activations, token_of_row, copies)
                yield copies

        g.run(Label.OTHER, moe.RouteTokens(experts, chosen), routing, tokens)
        g.run(Label.OTHER, moe.GroupRoutes(experts, chosen), routing, 1)
        hidden = g.rows("expert gate and up", sum(part.matrices[0].rows for part in self.gate_and_up), tokens, chosen)
        grouped_matmul(g, grouped(), self.gate_and_up, hidden, groups)
        gated = g.encoded_for([part.matrices[0] for part in self.down], hidden.gated(self.experts.expert.gate))
        grouped_matmul(g, gated, self.down, outputs, groups)
        g.run(Label.OTHER, moe.MixExperts(chosen, adds), routing, tokens)


@dataclass(frozen=True)
class ExpertsWithShared:
    """Every token also takes one shared expert, which is weighted by the sigmoid of a score of its own."""

    routed: Experts
    shared: Dense
    router_shape: tuple[int, ...]  # the converter writes a matrix of one row, and the quantiser a vector

    @classmethod
    def read(cls, keys: Keys, layer: int) -> Self:
        hidden, shared = (keys.count(f"expert_{kind}feed_forward_length", 0) for kind in ("", "shared_"))
        if not (hidden and shared):
            raise Unsupported("does not give its experts' width")
        routed, row = Experts.read(keys, hidden), (1, keys.width)
        expert = replace(routed.expert, fused=tensor_name("ffn_gate_up_exps", layer) in keys.tensors)
        router_shape = row if keys.tensors.get(tensor_name(SHARED_ROUTER, layer)) == row else row[1:]
        return cls(replace(routed, expert=expert), Dense(keys.width, shared), router_shape)

    def __call__(self, g: Forward, normed: Rows) -> "MixtureWithShared":
        *gate_and_up, down = self._shared_matrices
        mixture = self.routed(g, normed, None, SHARED_ROUTER)
        hidden = g.project("gate and up", normed, g.matrices(*gate_and_up)).gated(self.shared.gate)
        return MixtureWithShared(mixture, g.project("shared output", hidden, g.matrices(down)))

    def tensors(self) -> Shapes:
        return self.routed.tensors() | {SHARED_ROUTER: self.router_shape} | self._shared_matrices

    def limits(self) -> dict[str, bool]:
        return self.routed.limits() | self.shared.limits()

    def buffer_floats(self, widest_row: int) -> int:
        return self.routed.buffer_floats(widest_row) + self.shared.buffer_floats(widest_row) + self.shared.width

    @property
    def _shared_matrices(self) -> Shapes:
        return {f"{name}_shexp": shape for name, shape in self.shared.tensors().items()}


@dataclass(frozen=True)
class MixtureWithShared:
    """The `Branch` of `ExpertsWithShared`. The shared expert's score begins the last tile of the router's."""

    mixture: Mixture
    shared: Rows

    @property
    def count(self) -> Count:
        return self.mixture.count

    def add_to(self, g: Graph, residual: Rows) -> None:
        self.mixture.add_to(g, residual)
        scores = self.mixture.scores
        arguments = moe.SharedArguments(
            *(scores.address + 4 * (scores.width - g.library.isa.tile_rows), scores.stride),
            *(self.shared.address, self.shared.stride, residual.address, residual.stride, residual.width),
        )
        g.run(Label.OTHER, moe.AddSharedExpert(), arguments, self.count)


def grouped_matmul(
    g: Graph, inputs: Iterable[Rows], parts: Sequence[ExpertMatrices], target: Rows, groups: Numbers
) -> None:
    column = 0
    for part, activations in zip(parts, inputs, strict=True):
        matrix = part.matrices[0]
        arguments = moe.GroupedMatmulArguments(
            matmul=g.library.address(matmul_for(g.library, matrix.format, activations.stride)),
            groups=groups.address,
            group_count_at=groups.count.address,
            portions=part.portions.ctypes.data,
            portions_stride=part.portions.strides[0],
            tiles=matrix.tiles,
            workers=g.workers,
            columns=matrix.columns,
            activations=activations.address,
            activation_stride=activations.stride,
            target=target.address + 4 * column,
            target_stride=target.stride,
            biases=0 if part.biases is None else part.biases.ctypes.data,
        )
        kernel = moe.GroupedMatmul(has_biases=part.biases is not None)
        g.run(Label.PRODUCT, kernel, arguments, groups.count, matrix.tiles, (part, activations))
        column += matrix.rows
