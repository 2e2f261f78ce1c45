"""A matmul with one more step on each output, taken while the tile is still in the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value, vector
from manyslot.native.kernels.maths import float_of, soft_cap
from manyslot.native.kernels.matmul.matmul import MatmulArguments

T = TypeVar("T")


class Finish(NamedTuple, Generic[T]):
    """These follow the `MatmulArguments`."""

    matmul: T  # the kernel
    operand: T  # the address of the biases, or the cap's bits


@dataclass(frozen=True)
class FinishedMatmul:
    step: Literal["bias", "cap"]

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: MatmulArguments[Value] = e.fields(arguments, MatmulArguments)
        finish: Finish[Value] = e.fields(arguments + 8 * len(a), Finish)
        e.call_address(finish.matmul, arguments, tile, e.parameters[2])
        if self.step == "bias":
            add_biases(e, isa, a, tile, finish.operand)
        else:
            _change_outputs(e, isa, a, tile, lambda outputs: soft_cap(isa, outputs, float_of(finish.operand)))


def add_biases(e: Emitter, isa: Isa, a: MatmulArguments[Value], tile: Value, biases_at: Value) -> None:
    biases = e.load(biases_at + tile * (4 * isa.tile_rows), vector(F32, isa.tile_rows))
    _change_outputs(e, isa, a, tile, lambda outputs: outputs + biases)


def _change_outputs(
    e: Emitter, isa: Isa, a: MatmulArguments[Value], tile: Value, change: Callable[[Value], Value]
) -> None:
    with e.loop(0, e.load(a.token_count_at)) as token:
        outputs_at = a.target + token * a.target_stride + tile * (4 * isa.tile_rows)
        e.store(outputs_at, change(e.load(outputs_at, vector(F32, isa.tile_rows))))
