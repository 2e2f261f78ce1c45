"""Compiles functions for ggml to call, so that no Python runs within a pass."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import ir

from manyslot.gpu_offload.ggml.structures import Tensor
from manyslot.native.compiler.cache import KernelCache
from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.value import I32, I64, Value


@cache
def _code(source: str) -> KernelCache:
    """It is never unloaded, since ggml keeps the addresses."""
    return KernelCache("ggml", [Path(source), Path(__file__)], "generic", "")


@cache
def callback(body: Callable[..., Value | None], *constants: int) -> int:
    """Returns the address of the C function that `body(emitter, *constants, *parameters)` writes.

    Its parameters and its result are 64-bit integers. A narrower parameter has undefined upper bits.
    """
    count = len(inspect.signature(body).parameters) - 1 - len(constants)

    def text() -> str:
        module = ir.Module()
        e = Emitter(module, "body", count + 1)
        result = body(e, *constants, *e.parameters[:count])
        e.store(e.parameters[count], e.constant(0) if result is None else result.to(I64, signed=False))
        e.finish()
        # An emitter's function returns nothing, so another hands on what it stored.
        outer = ir.Function(module, ir.FunctionType(I64, [I64] * count), "kernel")
        builder = ir.IRBuilder(outer.append_basic_block())
        stored = builder.alloca(I64)
        builder.call(e.function, [*outer.args, builder.ptrtoint(stored, I64)])
        builder.ret(builder.load(stored))
        return str(module)

    return _code(inspect.getfile(body)).load("-".join(map(str, (body.__name__, *constants))), text)


def member(e: Emitter, address: Value, field: Any) -> Value:
    """Loads an integer or a pointer, given its field of a ctypes structure."""
    return e.load(address + field.offset, I32).to(I64) if field.size == 4 else e.load(address + field.offset)


@dataclass(frozen=True)
class Node:
    """A ggml tensor, as compiled code sees it."""

    e: Emitter
    address: Value

    def __getitem__(self, field: Any) -> Value:
        return member(self.e, self.address, field)

    def size(self, axis: int) -> Value:
        return self.e.load(self.address + (Tensor.ne.offset + 8 * axis))

    def stride(self, axis: int) -> Value:
        return self.e.load(self.address + (Tensor.nb.offset + 8 * axis))

    def source(self, index: int) -> "Node":
        return Node(self.e, self.e.load(self.address + (Tensor.src.offset + 8 * index)))

    @property
    def rows(self) -> Value:
        return self.size(1) * self.size(2) * self.size(3)

    def row(self, *indices: Value) -> Value:
        """Returns its address."""
        return sum((index * self.stride(axis) for axis, index in enumerate(indices, 1)), self[Tensor.data])
