"""Finds which NUMA node's memory holds a matrix's tile or a KV head."""

from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.value import Value

T = TypeVar("T")


class Portion(NamedTuple, Generic[T]):
    """A portion is what one node holds. A table of them is in order, and covers every index."""

    first: T
    end: T
    address: T
    detail: T  # of KV, the stride of its pages; of a matrix, the address of a scale for each tile, or 0


def find_portion(e: Emitter, table: Value, index: Value) -> Portion[Value]:
    entry = e.variable(table)
    with e.repeat() as leave_if:
        leave_if(index < e.fields(entry.get(), Portion).end)
        entry.set(entry.get() + 8 * len(Portion._fields))
    portion: Portion[Value] = e.fields(entry.get(), Portion)
    return portion


class HeadTile(NamedTuple):
    item: Value
    head: Value
    address: Value  # of the head in page 0
    page_stride: Value


def head_tile(e: Emitter, table: Value, tile: Value, items: Value, head_bytes: int) -> HeadTile:
    """Work with a tile for each item and KV head goes node by node, so that a worker's share reads its own node."""
    portion = find_portion(e, table, tile // items)
    within, heads = tile - portion.first * items, portion.end - portion.first
    return HeadTile(
        within // heads, portion.first + within % heads, portion.address + within % heads * head_bytes, portion.detail
    )
