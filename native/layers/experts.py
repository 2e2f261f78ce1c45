"""A layer of experts: each token chooses some, and each expert then multiplies all its tokens at once."""

from collections.abc import Iterable, Iterator, Sequence

from manyslot.native.kernels.encode import Source
from manyslot.native.kernels.matmul.matmul import Matmul
from manyslot.native.kernels.moe import (
    ROUTE_BYTES,
    Group,
    GroupedMatmul,
    GroupedMatmulArguments,
    GroupRoutes,
    MixExperts,
    RouteTokens,
    Routing,
)
from manyslot.native.layers.dense import Blocks, Rows
from manyslot.native.runtime.table import Count, Label, Numbers
from manyslot.native.runtime.weights import Experts


def add_experts(
    b: Blocks,
    residual: Rows,
    normed: Rows,
    scores: Rows,
    chosen: int,
    gate_and_up: Sequence[Experts],
    gate: Source,
    down: Sequence[Experts],
) -> None:
    tokens, experts = normed.count, len(down[0].matrices)
    routes = b.rows("routes", chosen * ROUTE_BYTES // 4, tokens)
    token_of_row = b.rows("token of row", 2, tokens, chosen).address
    groups = b.table.keep(Numbers(experts * len(Group._fields)))
    outputs = b.rows("expert outputs", residual.width, tokens, chosen)
    routing = Routing(
        *(tokens.address, scores.address, scores.stride, routes.address, routes.stride),
        *(token_of_row, groups.address, groups.count.address),
        *(outputs.address, outputs.stride, residual.address, residual.stride, residual.width),
    )

    def grouped() -> Iterator[Rows]:
        matrices = [part.matrices[0] for part in gate_and_up]
        for matrix, activations in zip(matrices, b.encoded_for(matrices, normed), strict=True):
            copies = b.activations("activations by expert", matrix, tokens, chosen)
            b.copy(activations, token_of_row, copies)
            yield copies

    b.run(Label.OTHER, RouteTokens(experts, chosen), routing, tokens)
    b.run(Label.OTHER, GroupRoutes(experts, chosen), routing, 1)
    hidden = b.rows("expert gate and up", sum(part.matrices[0].rows for part in gate_and_up), tokens, chosen)
    multiply(b, grouped(), gate_and_up, hidden, groups.address, groups.count)
    gated = b.encoded_for([part.matrices[0] for part in down], hidden.gated(gate))
    multiply(b, gated, down, outputs, groups.address, groups.count)
    b.run(Label.OTHER, MixExperts(chosen), routing, tokens)


def multiply(
    b: Blocks, inputs: Iterable[Rows], parts: Sequence[Experts], target: Rows, groups: int, group_count: Count
) -> None:
    column = 0
    for part, activations in zip(parts, inputs, strict=True):
        matrix = part.matrices[0]
        arguments = GroupedMatmulArguments(
            matmul=b.library.address(Matmul(matrix.format, activations.stride)),
            groups=groups,
            group_count_at=group_count.address,
            portions=part.portions.ctypes.data,
            portions_stride=part.portions.strides[0],
            tiles=matrix.tiles,
            workers=b.workers,
            columns=matrix.columns,
            activations=activations.address,
            activation_stride=activations.stride,
            target=target.address + 4 * column,
            target_stride=target.stride,
        )
        b.run(Label.PRODUCT, GroupedMatmul(), arguments, group_count, matrix.tiles)
        column += matrix.rows
