"""Readies a token's queries and keys for its position, and writes its keys and values into its page."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, Value
from manyslot.native.kernels.attention.head_steps import HeadSteps
from manyslot.native.kernels.attention.kv_layout import SUBPAGE_TOKENS, KvLayout
from manyslot.native.kernels.maths import float_of
from manyslot.native.kernels.portions import find_portion
from manyslot.slots.runner import PAGE_TOKENS

T = TypeVar("T")


class StoreArguments(NamedTuple, Generic[T]):
    queries: T
    keys: T
    values: T
    stride: T
    positions: T
    pages: T
    rotations: T
    temperatures: T  # by position, a further scale of the queries; or 0
    portions: T  # of this layer's KV heads
    token_count_at: T
    query_bias: T
    key_bias: T
    value_bias: T
    query_norm: T
    key_norm: T
    epsilon_bits: T
    scale_bits: T
    query_spacing: T  # 2 if a head of gates follows each head of queries, or else 1


def query_scale(e: Emitter, scale_bits: Value, temperatures: Value, position: Value) -> Value:
    scale = e.variable(float_of(scale_bits))
    with e.when(temperatures > 0):
        scale.set(scale.get() * e.load(temperatures + position * 4, F32))
    return scale.get()


@dataclass(frozen=True)
class StoreKv:
    """A tile is a KV head's token. Bias, norm and RoPE work in place, and queries take on attention's scale."""

    layout: KvLayout
    partner_distance: int
    has_biases: bool
    has_norms: bool
    has_kv: bool = True  # a layer that reads another's KV has only queries
    has_value_norm: bool = False  # it has no weights

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: StoreArguments[Value] = e.fields(arguments, StoreArguments)
        layout, vector_bytes = self.layout, 4 * self.layout.head_size
        tokens = e.load(a.token_count_at)
        head, token = tile // tokens, tile % tokens
        portion = find_portion(e, a.portions, head)
        position = e.load(a.positions + token * 8)
        rotation, row, head_at = a.rotations + position * (2 * vector_bytes), token * a.stride, head * vector_bytes
        page = (
            portion.address + (head - portion.first) * layout.head_bytes + e.load(a.pages + token * 8) * portion.detail
        )
        subpage = page + position % PAGE_TOKENS // SUBPAGE_TOKENS * layout.subpage_bytes
        if self.has_kv:  # A key touches every line of its subpage's keys, and stores alone would miss one at a time.
            with e.loop(0, layout.values_at, CACHE_LINE_BYTES) as line:
                e.prefetch(subpage + line, to_write=True)

        steps, epsilon = HeadSteps(e, isa, layout, self.partner_distance), float_of(a.epsilon_bits)

        def ready(vector_at: Value, bias: Value, norm: Value, scale: Value | float) -> None:
            if self.has_biases:
                steps.add_bias(vector_at, bias)
            if self.has_norms:
                steps.normalise(vector_at, norm, epsilon)
            steps.rotate(vector_at, rotation, scale)

        scale = query_scale(e, a.scale_bits, a.temperatures, position)
        with e.loop(head_at * layout.group, (head_at + vector_bytes) * layout.group, vector_bytes) as query_at:
            query = a.queries + row + query_at * a.query_spacing
            ready(query, a.query_bias + query_at, a.query_norm, scale)
            if layout.keys.is_integer:
                steps.encode_query(query)
        if not self.has_kv:
            return
        key_at, value_at, within = a.keys + row + head_at, a.values + row + head_at, position % SUBPAGE_TOKENS
        # The values go first: they may be the keys, as those are before their norm.
        if self.has_biases:
            steps.add_bias(value_at, a.value_bias + head_at)
        steps.write_values(value_at, subpage, within, epsilon if self.has_value_norm else None)
        ready(key_at, a.key_bias + head_at, a.key_norm, 1)
        steps.write_keys(key_at, subpage, within)
