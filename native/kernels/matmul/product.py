"""A matmul as the table runs it: over part of the tokens, with one more step on its outputs while they are cached."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value, vector
from manyslot.native.kernels.maths import float_of, soft_cap
from manyslot.native.kernels.matmul.matmul import MatmulArguments

T = TypeVar("T")


class ProductArguments(NamedTuple, Generic[T]):
    """These come after the `MatmulArguments`."""

    matmul: T  # the kernel
    activation_stride: T
    parts_by_count: T  # lists into how many parts each number of tokens is cut
    operand: T  # the address of the biases, or the cap's bits


@dataclass(frozen=True)
class Product:
    """A tile is a tile of rows over one part of the tokens. Its parts are neighbours, so they share an L3."""

    step: Literal["none", "bias", "cap"]

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        whole: MatmulArguments[Value] = e.fields(arguments, MatmulArguments)
        a: ProductArguments[Value] = e.fields(arguments + 8 * len(whole), ProductArguments)
        tokens, worker = e.load(whole.token_count_at), e.parameters[2]
        parts = e.load(a.parts_by_count + tokens * 8)
        rows, own_at = e.variable(tile), e.variable(arguments)
        with e.when(parts > 1):
            first, end = (tokens * (tile % parts + after) // parts for after in (0, 1))
            e.store(count_at := e.stack(8), end - first)
            part = whole._replace(
                activations=whole.activations + first * a.activation_stride,
                token_count_at=count_at,
                target=whole.target + first * whole.target_stride,
            )
            own_at.set(e.stack(8 * len(part)))
            e.store_fields(own_at.get(), part)
            rows.set(tile // parts)
        e.call_address(a.matmul, own_at.get(), rows.get(), worker)
        own: MatmulArguments[Value] = e.fields(own_at.get(), MatmulArguments)
        if self.step == "bias":
            add_biases(e, isa, own, rows.get(), a.operand)
        elif self.step == "cap":
            _change_outputs(e, isa, own, rows.get(), lambda outputs: soft_cap(isa, outputs, float_of(a.operand)))


def add_biases(e: Emitter, isa: Isa, a: MatmulArguments[Value], tile: Value, biases_at: Value) -> None:
    biases = e.load(biases_at + tile * (4 * isa.tile_rows), vector(F32, isa.tile_rows))
    _change_outputs(e, isa, a, tile, lambda outputs: outputs + biases)


def _change_outputs(
    e: Emitter, isa: Isa, a: MatmulArguments[Value], tile: Value, change: Callable[[Value], Value]
) -> None:
    with e.loop(0, e.load(a.token_count_at)) as token:
        outputs_at = a.target + token * a.target_stride + tile * (4 * isa.tile_rows)
        e.store(outputs_at, change(e.load(outputs_at, vector(F32, isa.tile_rows))))
