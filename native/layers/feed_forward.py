"""The feed-forwards: a dense one, and a mixture of experts (MoE)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from manyslot.native.files.keys import Keys, Unsupported
from manyslot.native.kernels import moe
from manyslot.native.kernels.matmul.on_amx import matmul_for
from manyslot.native.layers.followers import FOLLOWED_COLUMNS, Output, Parts, block_start
from manyslot.native.layers.forward import Forward, Projection, Shapes, tensor_name
from manyslot.native.layers.graph import Encoded, Graph, Rows, float_bits, width_limit
from manyslot.native.layers.layer_keys import has
from manyslot.native.runtime.table import Count, Label, Numbers
from manyslot.native.runtime.weights import ExpertMatrices, Matrix

Gate = Literal["silu", "gelu", "clamped", "relu2"]  # a squared ReLU has no operand, and so no gate matrix
MOST_EXPERTS = 1024
LEAST_SLICE_TILES = 4  # a worker fetches a group's activations once for a slice
SHARED_ROUTER, CHOICE_BIASES = "ffn_gate_inp_shexp", "exp_probs_b.bias"
SOFTMAX, SIGMOID = 1, 2  # as `expert_gating_func` has them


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
        names = ("ffn_up",) if self.fused or self.gate == "relu2" else ("ffn_gate", "ffn_up")
        gate_and_up: Shapes = dict.fromkeys(names, (self.hidden * (1 + self.fused), self.width))
        return gate_and_up | {"ffn_down": (self.width, self.hidden)}

    def limits(self) -> dict[str, bool]:
        return width_limit(self.width, self.hidden)

    def buffer_floats(self, widest_row: int) -> int:
        return 2 * self.hidden


@dataclass(frozen=True)
class Experts:
    """The router picks `chosen` experts for each token, and weighs them."""

    expert: Dense
    count: int
    chosen: int
    biased: bool = False  # the router and every matrix
    router: moe.Router = moe.Router()  # noqa: RUF009
    routed_width: int = 0  # of the router's input, if it is not the experts'

    @classmethod
    def read(cls, keys: Keys, hidden: int, router: moe.Router | None = None) -> Self:
        """With a `router`, `keys` are one layer's, and they add its groups and its bias."""
        experts = cls(Dense(keys.width, hidden), keys.count("expert_count"), keys.count("expert_used_count"))
        if router is None:
            if keys.count("expert_group_count", 0):
                keys.require("expert_group_count", 1)
            return experts
        groups = keys.count("expert_group_count", 1)
        chosen_groups = keys.count("expert_group_used_count") if groups > 1 else 1
        router = replace(router, biased=has(keys, CHOICE_BIASES), groups=groups, chosen_groups=chosen_groups)
        return replace(experts, expert=replace(experts.expert, fused=has(keys, "ffn_gate_up_exps")), router=router)

    def __call__(
        self,
        g: Forward,
        normed: Rows,
        routed: Rows | None = None,
        shared: Dense | None = None,
        *,
        is_gated: bool = False,
    ) -> "Mixture":
        """The router reads `routed`, if its input is not the experts'. A `shared` expert runs within their phases.

        If that `is_gated`, it has a score of its own.
        """
        first, *middle, last = self._matrices
        router = g.matrices(first, SHARED_ROUTER) if is_gated else g.matrices(first)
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
        biases = (
            g.table.keep(np.pad(g.vector(CHOICE_BIASES).ravel(), (0, moe.RANK_LANES))).ctypes.data
            if self.router.biased
            else 0
        )
        routing = moe.Routing(
            *(tokens.address, scores.address, scores.stride, routes.address, routes.stride),
            *(token_of_row, groups.address, groups.count.address, outputs.address, outputs.stride),
            *(0, 0, normed.width, biases, 0, 0, 0, 0),
        )
        with together():
            if shared:
                shared_gated = g.encoded_for(shared_down, shared_hidden, "shared")
            g.run(Label.OTHER, moe.RouteTokens(self.count, self.chosen, self.router), routing, tokens, is_light=True)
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
        return Mixture(routing, self.chosen, tokens, "gated" if is_gated else "plain" if shared else "none")

    def tensors(self) -> Shapes:
        biases = {f"{name}.bias": shape[:-1] for name, shape in self._matrices.items() if self.biased}
        return self._matrices | biases | ({CHOICE_BIASES: (self.count,)} if self.router.biased else {})

    @property
    def _matrices(self) -> Shapes:
        names = ("ffn_gate_up", "ffn_down") if self.expert.fused else self.expert.tensors()
        shapes = zip(names, self.expert.tensors().values(), strict=True)
        stacked = {f"{name}_exps": (self.count, *shape) for name, shape in shapes}
        return {"ffn_gate_inp": (self.count, self.routed_width or self.expert.width), **stacked}

    def limits(self) -> dict[str, bool]:
        can_route = self.chosen <= self.count <= MOST_EXPERTS
        groups, size = self.router.groups, self.count // self.router.groups
        has_enough = groups == 1 or (
            size * groups == self.count and size > 1 and self.router.chosen_groups * size >= self.chosen
        )
        return self.expert.limits() | {
            f"chooses {self.chosen} of {self.count} experts": can_route,
            f"chooses its experts within {self.router.chosen_groups} of {groups} groups": has_enough,
        }

    def buffer_floats(self, widest_row: int) -> int:
        return self.count + self.chosen * (self.expert.buffer_floats(widest_row) + self.expert.width + 2 * widest_row)


@dataclass(frozen=True)
class Mixture:
    """The `Branch` of a layer's experts, whose outputs are still to be weighted and summed."""

    routing: moe.Routing[int]
    chosen: int
    count: Count
    shared: moe.Shared
    scale: float = 1.0

    def scaled(self, scale: float) -> "Mixture":
        return replace(self, scale=self.scale * scale)

    def add_to(self, g: Graph, residual: Rows, *, adds: bool = True) -> None:
        routing = self.routing._replace(
            residual=residual.address, residual_stride=residual.stride, scale_bits=float_bits(self.scale)
        )
        kernel = moe.MixExperts(self.chosen, self.shared, adds)

        def block(row: int, first: int) -> tuple[moe.Routing[int], int]:
            moved = {name: getattr(routing, name) + 4 * first for name in ("outputs", "residual", "shared")}
            return routing._replace(width=min(FOLLOWED_COLUMNS, routing.width - first), **moved), 0

        entry = g.run(Label.OTHER, kernel, routing, self.count, is_light=True)
        g.follow(entry, Parts([routing.outputs, routing.shared], lambda _, column: (0, block_start(column)), block))

    def alone(self, g: Graph) -> Rows:
        """The branch by itself, for a formula that does more with it."""
        self.add_to(g, mixed := g.rows("mixture", self.routing.width, self.count), adds=False)
        return mixed


@dataclass(frozen=True)
class ExpertsWithShared:
    """Every token also takes one shared expert."""

    routed: Experts
    shared: Dense
    is_gated: bool = False  # by the sigmoid of a score of its own

    @classmethod
    def read(cls, keys: Keys, layer: int) -> Self:
        hidden, shared = (keys.count(f"expert_{kind}feed_forward_length", 0) for kind in ("", "shared_"))
        if not (hidden and shared):
            raise Unsupported("does not give its experts' width")
        routed = Experts.read(keys, hidden)
        expert = replace(routed.expert, fused=tensor_name("ffn_gate_up_exps", layer) in keys.tensors)
        return cls(replace(routed, expert=expert), Dense(keys.width, shared), is_gated=True)

    def __call__(self, g: Forward, normed: Rows) -> Mixture:
        return self.routed(g, normed, shared=self.shared, is_gated=self.is_gated)

    def tensors(self) -> Shapes:
        gate: Shapes = {SHARED_ROUTER: (self.shared.width,)} if self.is_gated else {}
        return self.routed.tensors() | gate | shared_matrices(self.shared)

    def limits(self) -> dict[str, bool]:
        return self.routed.limits() | self.shared.limits()

    def buffer_floats(self, widest_row: int) -> int:
        return self.routed.buffer_floats(widest_row) + self.shared.buffer_floats(widest_row) + self.shared.width


@dataclass(frozen=True)
class NarrowExperts:
    """The routed experts work at a smaller width, to which the rows are projected and from which they return."""

    routed: Experts
    shared: Dense

    def __call__(self, g: Forward, normed: Rows) -> "Both":
        *names, name = shared_matrices(self.shared)
        narrowing, shared_up = g.matrices("ffn_latent_down"), g.matrices(*names)
        encoded = g.encoded_for([*narrowing, *shared_up], normed)
        with g.table.together():
            narrow, hidden = g.project("narrow", encoded, narrowing), g.project("gate and up", encoded, shared_up)
        mixed = Projection(self.routed(g, narrow, normed).alone(g), g.matrices("ffn_latent_up"))
        return Both(mixed, Projection(hidden.gated(self.shared.gate), g.matrices(name)))

    def tensors(self) -> Shapes:
        down = self.routed.expert.width, self.shared.width
        return (
            self.routed.tensors()
            | {"ffn_latent_down": down, "ffn_latent_up": down[::-1]}
            | shared_matrices(self.shared)
        )

    def limits(self) -> dict[str, bool]:
        return self.routed.limits() | self.shared.limits()

    def buffer_floats(self, widest_row: int) -> int:
        return self.routed.buffer_floats(widest_row) + self.shared.buffer_floats(widest_row) + 2 * self.shared.width


@dataclass(frozen=True)
class Both:
    first: Projection
    second: Projection

    @property
    def count(self) -> Count:
        return self.first.count

    def add_to(self, g: Graph, residual: Rows) -> None:
        self.first.add_to(g, residual)
        self.second.add_to(g, residual)


def read_router(keys: Keys, function: int) -> moe.Router:
    """For the families that state their own."""
    if function not in (SOFTMAX, SIGMOID):
        raise Unsupported(f"scores its experts by function {function}")
    is_renormalised = keys.get("expert_weights_norm") is True
    return moe.Router(function == SIGMOID, is_renormalised, keys.real("expert_weights_scale", 1.0))


def slices_of(matrix: Matrix, workers: int) -> int:
    return max(min(workers, matrix.tiles // LEAST_SLICE_TILES), 1)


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
                slices=slices_of(matrix, g.workers),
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
