"""Readies a token's queries and keys for its position, and writes its keys and values into its page."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import LARGEST_HALF, Isa
from manyslot.native.compiler.value import I16, I32, Value, integer
from manyslot.native.kernels.attention.codes import (
    CHUNK,
    CHUNK_VALUES,
    LARGEST_WORD,
    hadamard,
    load_chunks,
    rounded,
    scale_of,
)
from manyslot.native.kernels.attention.kv_layout import SUBPAGE_TOKENS, CacheType, KvLayout
from manyslot.native.kernels.maths import float_of, inverse_rms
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

        def ready(vector_at: Value, bias: Value, norm: Value, scale: Value | float) -> None:
            self._add_bias(e, vector_at, bias)
            self._normalise(e, isa, vector_at, norm, float_of(a.epsilon_bits))
            self._rotate(e, isa, vector_at, rotation, scale)

        with e.loop(head_at * layout.group, (head_at + vector_bytes) * layout.group, vector_bytes) as query_at:
            query = a.queries + row + query_at * a.query_spacing
            ready(query, a.query_bias + query_at, a.query_norm, float_of(a.scale_bits))
            if layout.keys.is_integer:
                self._encode_query(e, isa, query)
        if not self.has_kv:
            return
        key_at, value_at, within = a.keys + row + head_at, a.values + row + head_at, position % SUBPAGE_TOKENS
        # The values go first: they may be the keys, as those are before their norm.
        self._add_bias(e, value_at, a.value_bias + head_at)
        self._write_values(e, isa, value_at, subpage, within, float_of(a.epsilon_bits))
        ready(key_at, a.key_bias + head_at, a.key_norm, 1)
        self._write_keys(e, isa, key_at, subpage, within)

    def _add_bias(self, e: Emitter, vector_at: Value, bias: Value) -> None:
        if self.has_biases:
            with e.loop(0, 4 * self.layout.head_size, 4 * CHUNK_VALUES) as at:
                e.store(vector_at + at, e.load(vector_at + at, CHUNK) + e.load(bias + at, CHUNK))

    def _normalise(self, e: Emitter, isa: Isa, vector_at: Value, weights: Value, epsilon: Value) -> None:
        if self.has_norms:
            inverse = inverse_rms(e, isa, vector_at, e.constant(self.layout.head_size), CHUNK_VALUES, epsilon)
            with e.loop(0, 4 * self.layout.head_size, 4 * CHUNK_VALUES) as at:
                e.store(vector_at + at, e.load(vector_at + at, CHUNK) * inverse * e.load(weights + at, CHUNK))

    def _rotate(self, e: Emitter, isa: Isa, vector_at: Value, rotation: Value, scale: Value | float) -> None:
        size = self.layout.head_size
        firsts = range(0, size, CHUNK_VALUES)
        before = [e.load(vector_at + 4 * first, CHUNK) for first in firsts]
        for first, x in zip(firsts, before, strict=True):
            if self.partner_distance == 1:
                partners = x.shuffle(lane ^ 1 for lane in range(CHUNK_VALUES))
            else:
                partners = self._across_halves(e, before, first)
            cosines, sines = (e.load(rotation + 4 * at, CHUNK) for at in (first, size + first))
            e.store(vector_at + 4 * first, isa.fma(partners, sines, x * cosines) * scale)

    def _across_halves(self, e: Emitter, chunks: list[Value], first: int) -> Value:
        """Past the dimensions that turn, the sines are 0 and any partner will do."""
        distance = self.partner_distance
        wanted = [own + distance if own < distance else own - distance for own in range(first, first + CHUNK_VALUES)]
        partners = chunks[0].like(0)
        for chunk in sorted({index // CHUNK_VALUES for index in wanted}):
            is_here = e.constants([index // CHUNK_VALUES for index in wanted], I32).equals(chunk)
            partners = chunks[chunk].shuffle(index % CHUNK_VALUES for index in wanted).where(is_here, partners)
        return partners

    def _encode_query(self, e: Emitter, isa: Isa, query: Value) -> None:
        """Its floats give way to 16-bit codes, and then their scale."""
        size = self.layout.head_size
        chunks = load_chunks(e, query, size)
        chunks = hadamard(e, chunks) if self.layout.keys.is_spread else chunks
        scale = scale_of(chunks, LARGEST_WORD)
        for index, floats in enumerate(chunks):
            e.store(query + 2 * CHUNK_VALUES * index, rounded(isa, floats, scale.like(1) / scale).to(I16))
        e.store(query + 2 * size, scale)

    def _write_keys(self, e: Emitter, isa: Isa, key_at: Value, subpage: Value, within: Value) -> None:
        layout, keys = self.layout, self.layout.keys
        chunks, scale_at = load_chunks(e, key_at, layout.head_size), subpage + layout.key_scales_at + within * 4
        codes = self._encode(e, isa, keys, keys.largest_key, chunks, scale_at)
        lane_bytes = keys.code_bytes * (2 if keys.is_integer else 1)
        self._scatter(e, codes, layout.head_size * keys.code_bytes, lane_bytes, subpage, within, SUBPAGE_TOKENS)

    def _write_values(
        self, e: Emitter, isa: Isa, value_at: Value, subpage: Value, within: Value, epsilon: Value
    ) -> None:
        layout, values, size = self.layout, self.layout.values, self.layout.head_size
        inverse = inverse_rms(e, isa, value_at, e.constant(size), CHUNK_VALUES, epsilon) if self.has_value_norm else 1
        chunks = [floats * inverse for floats in load_chunks(e, value_at, size)]
        codes = self._encode(
            e, isa, values, values.largest_value, chunks, subpage + layout.value_scales_at + within * 4
        )
        row_bytes, first_row = size * values.code_bytes, subpage + layout.values_at
        if values.is_integer:
            self._scatter(
                e, codes, row_bytes, values.code_bytes, first_row + within // 2 * 2 * row_bytes, within % 2, 2
            )
        else:
            self._scatter(e, codes, row_bytes, 2 * CHUNK_VALUES, first_row + within * row_bytes, e.constant(0), 1)

    def _encode(
        self, e: Emitter, isa: Isa, kind: CacheType, largest_code: int, chunks: list[Value], scale_at: Value
    ) -> Value:
        """Returns the address of the codes."""
        if kind.is_integer:
            chunks = hadamard(e, chunks) if kind.is_spread else chunks
            e.store(scale_at, scale := scale_of(chunks, largest_code))
            chunks = [rounded(isa, floats, scale.like(1) / scale).to(integer(kind.code_bytes)) for floats in chunks]
        else:
            chunks = [isa.to_half(floats.at_least(-LARGEST_HALF).at_most(LARGEST_HALF)) for floats in chunks]
        codes = e.stack(self.layout.head_size * kind.code_bytes)
        for index, chunk in enumerate(chunks):
            e.store(codes + index * CHUNK_VALUES * kind.code_bytes, chunk)
        return codes

    def _scatter(
        self, e: Emitter, codes: Value, size_bytes: int, piece_bytes: int, target: Value, place: Value, places: int
    ) -> None:
        """Interleaves a position's codes with its neighbours', which other workers may be writing."""
        step = max(piece_bytes, CHUNK_VALUES)
        with e.loop(0, size_bytes, step) as first:
            for at in range(0, step, piece_bytes):
                piece = e.load(codes + first + at, integer(piece_bytes))
                e.store(target + place * piece_bytes + first * places + at * places, piece)
