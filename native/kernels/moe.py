"""The kernels of a MoE layer. A token's experts, and the order of their sum, depend on that token alone."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, Literal, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, I32, I64, Value, vector
from manyslot.native.kernels.maths import exp, float_of, sigmoid
from manyslot.native.kernels.matmul.encode import RUN, RUN_VALUES
from manyslot.native.kernels.matmul.matmul import MatmulArguments
from manyslot.native.kernels.matmul.product import add_biases

T = TypeVar("T")
# A route is an expert, the row that it gets once rows are grouped, and a weight.
EXPERT_AT, ROW_AT, WEIGHT_AT, ROUTE_BYTES = 0, 8, 16, 24
TAKEN = -(2**31)
RANK_LANES, LAST_NUMBER = 16, 0xFFFF
RANKED = vector(F32, RANK_LANES)
LEAST_TOTAL = 2.0**-14  # of the chosen weights, as in llama.cpp
Shared = Literal["none", "plain", "gated"]  # a gated shared expert is weighted by the sigmoid of its score


class Routing(NamedTuple, Generic[T]):
    token_count_at: T
    scores: T
    score_stride: T
    routes: T
    route_stride: T
    token_of_row: T
    groups: T
    group_count_at: T
    outputs: T
    output_stride: T
    residual: T
    residual_stride: T
    width: T
    choice_biases: T
    scale_bits: T  # of the whole sum
    shared_scores: T  # the rest are of a shared expert
    shared: T
    shared_stride: T


class Group(NamedTuple, Generic[T]):
    """A group is the consecutive rows of one expert that has any."""

    rows: T  # first, so that a group's address is its matmul's count of tokens
    first_row: T
    expert: T


GROUP_BYTES = 8 * len(Group._fields)


@dataclass(frozen=True)
class Router:
    """How scores choose and weight experts. By default the best are weighted by the softmax of their scores."""

    sigmoid: bool = False  # in place of the softmax
    renormalised: bool = True  # the chosen weights add up to 1, before `scale`
    scale: float = 1.0
    biased: bool = False  # each expert has a bias that counts in the choice, and not in its weight
    groups: int = 1
    chosen_groups: int = 1  # those whose two best experts have the largest sum

    @property
    def ranks_raw_scores(self) -> bool:
        return self.renormalised and not (self.sigmoid or self.biased or self.groups > 1)


@dataclass(frozen=True)
class RouteTokens:
    """A tile is a token."""

    experts: int
    chosen: int
    router: Router

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: Routing[Value] = e.fields(arguments, Routing)
        scores, routes = a.scores + tile * a.score_stride, a.routes + tile * a.route_stride
        padded = self.experts + -self.experts % RANK_LANES  # as the scores are, to whole tiles
        ranks, routes_end = e.stack(4 * padded), routes + self.chosen * ROUTE_BYTES
        router, shares, merits = self.router, scores, scores
        if not router.ranks_raw_scores:
            shares, merits = e.stack(4 * padded), e.stack(4 * padded)
            self._write_shares(e, isa, scores, shares, padded)
            with e.loop(0, 4 * padded, 4 * RANK_LANES) as at:
                bias = e.load(a.choice_biases + at, RANKED) if router.biased else 0
                e.store(merits + at, e.load(shares + at, RANKED) + bias)
            if router.groups > 1:
                self._rule_out_groups(e, merits)
        # Integers in the order of the floats, so that even NaN scores give distinct experts that exist.
        with e.loop(0, 4 * padded, 4 * RANK_LANES) as at:
            bits = e.load(merits + at, vector(I32, RANK_LANES))
            e.store(ranks + at, (bits ^ (bits.shift_signed(31) & 0x7FFFFFFF)).at_least(TAKEN + 1))
        for padding in range(self.experts, padded):
            e.store(ranks + padding * 4, e.constant(TAKEN, I32))
        total = e.variable(e.constant(0, F32))
        with e.loop(routes, routes_end, ROUTE_BYTES) as route:
            best = e.variable(e.constant(0, vector(I64, RANK_LANES)))
            with e.loop(0, padded, RANK_LANES) as first:
                # The rank is above the number, so that among equals the lowest number wins.
                high = (e.load(ranks + first * 4, vector(I32, RANK_LANES)) ^ TAKEN).to(I64, signed=False) << 16
                best.set(
                    best.get().at_least(
                        high | e.constants(range(LAST_NUMBER, LAST_NUMBER - RANK_LANES, -1), I64) - first
                    )
                )
            expert = best.get().reduce("umax") & LAST_NUMBER ^ LAST_NUMBER
            e.store(ranks + expert * 4, e.constant(TAKEN, I32))
            e.store(route + EXPERT_AT, expert)
            weight, top = (e.load(shares + e.load(at + EXPERT_AT) * 4, F32) for at in (route, routes))
            if router.ranks_raw_scores:
                weight = exp(isa, (weight - top).splat(4)).lane(0)
            e.store(route + WEIGHT_AT, weight)
            total.set(total.get() + weight)
        with e.loop(routes + WEIGHT_AT, routes_end, ROUTE_BYTES) as weight_at:
            divisor = total.get().at_least(LEAST_TOTAL) if router.renormalised else 1
            e.store(weight_at, e.load(weight_at, F32) / divisor * router.scale)

    def _write_shares(self, e: Emitter, isa: Isa, scores: Value, shares: Value, padded: int) -> None:
        def run(first: Value) -> Value:
            exists = e.constants(range(RANK_LANES), I32) + first.to(I32) < self.experts
            return e.load(scores + first * 4, RANKED).where(exists, -math.inf)

        if self.router.sigmoid:
            with e.loop(0, padded, RANK_LANES) as first:
                e.store(shares + first * 4, sigmoid(isa, run(first)))
            return
        largest, total = e.variable(e.constant(-math.inf, RANKED)), e.variable(e.constant(0, RANKED))
        with e.loop(0, padded, RANK_LANES) as first:
            largest.set(largest.get().at_least(run(first)))
        with e.loop(0, padded, RANK_LANES) as first:
            e.store(shares + first * 4, powers := exp(isa, run(first) - largest.get().fold(Value.at_least)))
            total.set(total.get() + powers)
        with e.loop(shares, shares + 4 * padded, 4 * RANK_LANES) as at:
            e.store(at, e.load(at, RANKED) / total.get().fold(Value.__add__))

    def _rule_out_groups(self, e: Emitter, merits: Value) -> None:
        groups, size = self.router.groups, 4 * self.experts // self.router.groups
        sums, nothing = e.stack(4 * groups), e.constant(-math.inf, F32)
        with e.loop(0, groups) as group:
            best, second = e.variable(nothing), e.variable(nothing)
            with e.loop(0, size, 4) as at:
                merit = e.load(merits + group * size + at, F32)
                second.set(second.get().at_least(merit.at_most(best.get())))
                best.set(best.get().at_least(merit))
            e.store(sums + group * 4, best.get() + second.get())
        with e.loop(0, groups) as group:
            own, better = e.load(sums + group * 4, F32), e.variable(0)
            with e.loop(0, groups) as other:
                theirs = e.load(sums + other * 4, F32)
                better.set(
                    better.get() + ((theirs > own) | (theirs.equals(own) & (other < group))).to(I64, signed=False)
                )
            with e.when(better.get() >= self.router.chosen_groups), e.loop(0, size, 4) as at:
                e.store(merits + group * size + at, nothing)


@dataclass(frozen=True)
class GroupRoutes:
    """A single tile sorts all tokens' routes by expert, with a counting sort."""

    experts: int
    chosen: int

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: Routing[Value] = e.fields(arguments, Routing)
        tokens, counters = e.load(a.token_count_at), e.stack(8 * self.experts)

        def count(token: Value, index: Value) -> tuple[Value, Value]:
            """Returns the route, and what its expert's counter was."""
            route = a.routes + token * a.route_stride + index * ROUTE_BYTES
            counter = counters + e.load(route + EXPERT_AT) * 8
            before = e.load(counter)
            e.store(counter, before + 1)
            return route, before

        with e.loop(0, self.experts) as expert:
            e.store(counters + expert * 8, e.constant(0))
        with e.loop(0, tokens) as token, e.loop(0, self.chosen) as index:
            count(token, index)
        groups, first_row = e.variable(0), e.variable(0)
        with e.loop(0, self.experts) as expert:
            rows = e.load(counters + expert * 8)
            e.store(counters + expert * 8, first_row.get())
            with e.when(rows > 0):
                e.store_fields(a.groups + groups.get() * GROUP_BYTES, Group(rows, first_row.get(), expert))
                groups.set(groups.get() + 1)
                first_row.set(first_row.get() + rows)
        e.store(a.group_count_at, groups.get())
        with e.loop(0, tokens) as token, e.loop(0, self.chosen) as index:
            route, row = count(token, index)
            e.store(route + ROW_AT, row)
            e.store(a.token_of_row + row * 8, token)


class GroupedMatmulArguments(NamedTuple, Generic[T]):
    matmul: T  # the kernel
    groups: T
    group_count_at: T
    portions: T  # of expert 0
    portions_stride: T
    tiles: T  # of one expert
    slices: T
    columns: T
    activations: T
    activation_stride: T
    target: T
    target_stride: T
    biases: T  # of expert 0


@dataclass(frozen=True)
class GroupedMatmul:
    """Tiles go slice by slice of the rows, then group by group. So shares are even, and lie on their own nodes."""

    has_biases: bool = False

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: GroupedMatmulArguments[Value] = e.fields(arguments, GroupedMatmulArguments)
        number, own_tile = grouped_tile(tile, a.tiles, a.slices, e.load(a.group_count_at))
        group_at = a.groups + number * GROUP_BYTES
        group: Group[Value] = e.fields(group_at, Group)
        matmul = MatmulArguments(
            portions=a.portions + group.expert * a.portions_stride,
            columns=a.columns,
            activations=a.activations + group.first_row * a.activation_stride,
            token_count_at=group_at,
            target=a.target + group.first_row * a.target_stride,
            target_stride=a.target_stride,
            adds_to_target=e.constant(0),
        )
        e.store_fields(matmul_at := e.stack(8 * len(matmul)), matmul)
        e.call_address(a.matmul, matmul_at, own_tile, e.parameters[2])
        if self.has_biases:
            add_biases(e, isa, matmul, own_tile, a.biases + group.expert * a.tiles * (4 * isa.tile_rows))


def grouped_tile(tile: Value, tiles: Value, slices: Value, groups: Value) -> tuple[Value, Value]:
    """Is one entry of `grouped_tiles`."""
    owner = ((tile // groups + 1) * slices - 1) // tiles
    first, end = tiles * owner // slices, tiles * (owner + 1) // slices
    within = tile - first * groups
    return within // (end - first), first + within % (end - first)


def grouped_tiles(tiles: int, slices: int, groups: int) -> list[tuple[int, int]]:
    """Lists the group, and the tile of its matrix, for each tile of a `GroupedMatmul`."""
    edges = [tiles * index // slices for index in range(slices + 1)]
    return [(group, tile) for first, end in pairwise(edges) for group in range(groups) for tile in range(first, end)]


@dataclass(frozen=True)
class MixExperts:
    """A tile is a token. It adds its experts' weighted outputs to the residual: the best first, a shared one last."""

    chosen: int
    shared: Shared
    adds: bool  # or else the sum starts from zero

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: Routing[Value] = e.fields(arguments, Routing)
        residual = a.residual + tile * a.residual_stride
        routes = [a.routes + tile * a.route_stride + index * ROUTE_BYTES for index in range(self.chosen)]
        terms = [(a.outputs + e.load(at + ROW_AT) * a.output_stride, e.load(at + WEIGHT_AT, F32)) for at in routes]
        if self.shared != "none":
            score_at = a.shared_scores + tile * a.score_stride
            weight = sigmoid(isa, e.load(score_at, F32)) if self.shared == "gated" else e.constant(1, F32)
            terms.append((a.shared + tile * a.shared_stride, weight))
        terms = [(output, weight * float_of(a.scale_bits)) for output, weight in terms]
        # All outputs are read side by side, since each comes from other cores' caches.
        with e.loop(0, a.width * 4, 4 * RUN_VALUES) as at:
            total = e.load(residual + at, RUN) if self.adds else e.constant(0, RUN)
            for output, weight in terms:
                total = isa.fma(e.load(output + at, RUN), weight, total)
            e.store(residual + at, total)
