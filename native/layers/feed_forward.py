"""The gated feed-forwards: a dense one, and a mixture of experts (MoE)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from manyslot.native.files.keys import Keys, Unsupported
from manyslot.native.kernels import moe
from manyslot.native.kernels.matmul.on_amx import matmul_for
from manyslot.native.layers.followers import FOLLOWED_COLUMNS, Output, Parts, block_start
from manyslot.native.layers.forward import Forward, Projection, Shapes, tensor_name
from manyslot.native.layers.graph import Encoded, Graph, Rows, width_limit
from manyslot.native.runtime.table import Count, Label, Numbers
from manyslot.native.runtime.weights import ExpertMatrices, Matrix

Gate = Literal["silu", "gelu", "clamped"]
MOST_EXPERTS = 1024
LEAST_SLICE_TILES = 4  # a worker fetches a group's activations once for a slice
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

    def __call__(self, g: Forward, normed: Rows, routed: Rows | None = None, shared: Dense | None = None) -> "Mixture":
        """The router reads `routed`, if its input is not the experts'. A `shared` expert runs within their phases."""
        first, *middle, last = self._matrices
        router = g.matrices(first, SHARED_ROUTER) if shared else g.matrices(first)
        gate_and_up, down, tokens, together = g.experts(*middle), g.experts(last), normed.count, g.table.together
        if self.biased:
            router, gate_and_up, down = g.with_biases(router), g.with_biases(gate_and_up), g.with_biases(down)
        shared_up: list[Matrix] = []
        if shared:
            *names, name = shared_matrices(shared)
            shared_up, shared_down = g.matrices(*names), g.matrices(name)
        with together():
            encoded = g.encoded_for([*one_of_each(gate_and_up), *shared_up, *([] if routed else router)], normed)
            for_router = g.encoded_for(router, routed, "routed") if routed else encoded
        with together():
            scores = g.project("scores", for_router, router)
            if shared:
                shared_hidden = g.project("gate and up", encoded, shared_up).gated(shared.gate)

        routes = g.rows("routes", self.chosen * moe.ROUTE_BYTES // 4, tokens)
        token_of_row = g.rows("token of row", 2, tokens, self.chosen).address
        groups = g.table.keep(Numbers(self.count * len(moe.Group._fields)))
        outputs = g.rows("expert outputs", normed.width, tokens, self.chosen)
        routing = moe.Routing(
            *(tokens.address, scores.address, scores.stride, routes.address, routes.stride),
            *(token_of_row, groups.address, groups.count.address, outputs.address, outputs.stride),
            *(0, 0, normed.width, 0, 0, 0),
        )
        with together():
            if shared:
                shared_gated = g.encoded_for(shared_down, shared_hidden, "shared")
            g.run(Label.OTHER, moe.RouteTokens(self.count, self.chosen), routing, tokens, is_light=True)
        g.run(Label.OTHER, moe.GroupRoutes(self.count, self.chosen), routing, 1, is_light=True)
        by_expert = g.activations("activations by expert", one_of_each(gate_and_up), tokens, self.chosen)
        with together():
            for encoding, copies in by_expert.items():
                g.copy(encoded[encoding], token_of_row, copies)

        hidden = g.rows(
            "expert gate and up", sum(matrix.rows for matrix in one_of_each(gate_and_up)), tokens, self.chosen
        )
        grouped_matmul(g, by_expert, gate_and_up, hidden, groups)
        gated = g.encoded_for(one_of_each(down), hidden.gated(self.expert.gate))
        with together():
            grouped_matmul(g, gated, down, outputs, groups)
            if shared:
                output = g.project("shared output", shared_gated, shared_down)
                score_at = scores.address + 4 * (scores.width - g.library.isa.tile_rows)  # it has the last tile
                routing = routing._replace(shared_scores=score_at, shared=output.address, shared_stride=output.stride)
        return Mixture(routing, self.chosen, tokens)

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
    """The `Branch` of a layer's experts, whose outputs are still to be weighted and summed."""

    routing: moe.Routing[int]
    chosen: int
    count: Count

    def add_to(self, g: Graph, residual: Rows, *, adds: bool = True) -> None:
        routing = self.routing._replace(residual=residual.address, residual_stride=residual.stride)
        kernel = moe.MixExperts(self.chosen, routing.shared > 0, adds)

        def block(row: int, first: int) -> tuple[moe.Routing[int], int]:
            moved = {name: getattr(routing, name) + 4 * first for name in ("outputs", "residual", "shared")}
            return routing._replace(width=min(FOLLOWED_COLUMNS, routing.width - first), **moved), 0

        entry = g.run(Label.OTHER, kernel, routing, self.count, is_light=True)
        g.follow(entry, Parts([routing.outputs, routing.shared], lambda _, column: (0, block_start(column)), block))

    def rows(self, g: Graph) -> Rows:
        """The branch by itself, for a formula that does more with it."""
        self.add_to(g, mixed := g.rows("mixture", self.routing.width, self.count), adds=False)
        return mixed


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

    def __call__(self, g: Forward, normed: Rows) -> Mixture:
        return self.routed(g, normed, shared=self.shared)

    def tensors(self) -> Shapes:
        return self.routed.tensors() | {SHARED_ROUTER: self.router_shape} | shared_matrices(self.shared)

    def limits(self) -> dict[str, bool]:
        return self.routed.limits() | self.shared.limits()

    def buffer_floats(self, widest_row: int) -> int:
        return self.routed.buffer_floats(widest_row) + self.shared.buffer_floats(widest_row) + self.shared.width


def shared_matrices(shared: Dense) -> Shapes:
    return {f"{name}_shexp": shape for name, shape in shared.tensors().items()}


def one_of_each(parts: Sequence[ExpertMatrices]) -> list[Matrix]:
    return [part.matrices[0] for part in parts]


def grouped_matmul(g: Graph, encoded: Encoded, parts: Sequence[ExpertMatrices], target: Rows, groups: Numbers) -> None:
    """Tokens are grouped by expert, and each multiplies all its tokens at once."""
    column = 0
    with g.table.together():
        for part, matrix in zip(parts, one_of_each(parts), strict=True):
            activations = encoded[g.encoding(matrix)]
            arguments = moe.GroupedMatmulArguments(
                matmul=g.library.address(matmul_for(g.library, matrix.format, activations.stride)),
                groups=groups.address,
                group_count_at=groups.count.address,
                portions=part.portions.ctypes.data,
                portions_stride=part.portions.strides[0],
                tiles=matrix.tiles,
                slices=max(min(g.workers, matrix.tiles // LEAST_SLICE_TILES), 1),
                columns=matrix.columns,
                activations=activations.address,
                activation_stride=activations.stride,
                target=target.address + 4 * column,
                target_stride=target.stride,
                biases=0 if part.biases is None else part.biases.ctypes.data,
            )
            kernel = moe.GroupedMatmul(has_biases=part.biases is not None)
            entry = g.run(Label.PRODUCT, kernel, arguments, groups.count, matrix.tiles, (part, activations))
            order = moe.grouped_tiles(matrix.tiles, arguments.slices, target.each)  # a lone token's groups are its rows
            places = [(group, column + tile * g.library.isa.tile_rows) for group, tile in order]
            g.followers.offer(entry, Output(target.address, places))
            column += matrix.rows
