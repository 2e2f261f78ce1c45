"""The steps that take one head's vector of floats to a query's codes, or into a page."""

from dataclasses import dataclass

from manyslot.native.compiler.emitter import Emitter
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
from manyslot.native.kernels.maths import inverse_rms


@dataclass(frozen=True)
class HeadSteps:
    """All but the writes work in place."""

    e: Emitter
    isa: Isa
    layout: KvLayout
    partner_distance: int = 1  # between the two dimensions that RoPE turns together

    def add_bias(self, vector_at: Value, bias: Value) -> None:
        with self.e.loop(0, 4 * self.layout.head_size, 4 * CHUNK_VALUES) as at:
            self.e.store(vector_at + at, self.e.load(vector_at + at, CHUNK) + self.e.load(bias + at, CHUNK))

    def normalise(self, vector_at: Value, weights: Value, epsilon: Value) -> None:
        inverse = inverse_rms(
            self.e, self.isa, vector_at, self.e.constant(self.layout.head_size), CHUNK_VALUES, epsilon
        )
        with self.e.loop(0, 4 * self.layout.head_size, 4 * CHUNK_VALUES) as at:
            self.e.store(
                vector_at + at, self.e.load(vector_at + at, CHUNK) * inverse * self.e.load(weights + at, CHUNK)
            )

    def rotate(self, vector_at: Value, rotation: Value, scale: Value | float) -> None:
        size = self.layout.head_size
        firsts = range(0, size, CHUNK_VALUES)
        before = [self.e.load(vector_at + 4 * first, CHUNK) for first in firsts]
        for first, x in zip(firsts, before, strict=True):
            if self.partner_distance == 1:
                partners = x.shuffle(lane ^ 1 for lane in range(CHUNK_VALUES))
            else:
                partners = self._across_halves(before, first)
            cosines, sines = (self.e.load(rotation + 4 * at, CHUNK) for at in (first, size + first))
            self.e.store(vector_at + 4 * first, self.isa.fma(partners, sines, x * cosines) * scale)

    def _across_halves(self, chunks: list[Value], first: int) -> Value:
        """Past the dimensions that turn, the sines are 0 and any partner will do."""
        distance = self.partner_distance
        wanted = [own + distance if own < distance else own - distance for own in range(first, first + CHUNK_VALUES)]
        partners = chunks[0].like(0)
        for chunk in sorted({index // CHUNK_VALUES for index in wanted}):
            is_here = self.e.constants([index // CHUNK_VALUES for index in wanted], I32).equals(chunk)
            partners = chunks[chunk].shuffle(index % CHUNK_VALUES for index in wanted).where(is_here, partners)
        return partners

    def encode_query(self, query: Value) -> None:
        """Its floats give way to 16-bit codes, and then their scale."""
        size = self.layout.head_size
        chunks = load_chunks(self.e, query, size)
        chunks = hadamard(self.e, chunks) if self.layout.keys.is_spread else chunks
        scale = scale_of(chunks, LARGEST_WORD, bounds_length=True)
        for index, floats in enumerate(chunks):
            self.e.store(query + 2 * CHUNK_VALUES * index, rounded(self.isa, floats, scale.like(1) / scale).to(I16))
        self.e.store(query + 2 * size, scale)

    def write_keys(self, key_at: Value, subpage: Value, within: Value) -> None:
        layout, keys = self.layout, self.layout.keys
        chunks, scale_at = load_chunks(self.e, key_at, layout.head_size), subpage + layout.key_scales_at + within * 4
        codes = self._encode(keys, chunks, scale_at, is_key=True)
        lane_bytes = keys.code_bytes * (2 if keys.is_integer else 1)
        self._scatter(codes, layout.head_size * keys.code_bytes, lane_bytes, subpage, within, SUBPAGE_TOKENS)

    def write_values(self, value_at: Value, subpage: Value, within: Value, epsilon: Value | None) -> None:
        """With an `epsilon`, they are normalised, without weights."""
        layout, values, size = self.layout, self.layout.values, self.layout.head_size
        inverse = (
            1
            if epsilon is None
            else inverse_rms(self.e, self.isa, value_at, self.e.constant(size), CHUNK_VALUES, epsilon)
        )
        chunks = [floats * inverse for floats in load_chunks(self.e, value_at, size)]
        codes = self._encode(values, chunks, subpage + layout.value_scales_at + within * 4, is_key=False)
        row_bytes, first_row = size * values.code_bytes, subpage + layout.values_at
        if values.is_integer:
            self._scatter(codes, row_bytes, values.code_bytes, first_row + within // 2 * 2 * row_bytes, within % 2, 2)
        else:
            self._scatter(codes, row_bytes, 2 * CHUNK_VALUES, first_row + within * row_bytes, self.e.constant(0), 1)

    def _encode(self, kind: CacheType, chunks: list[Value], scale_at: Value, *, is_key: bool) -> Value:
        """Returns the address of the codes."""
        if kind.is_integer:
            chunks = hadamard(self.e, chunks) if kind.is_spread else chunks
            largest_code = kind.largest_key if is_key else kind.largest_value
            self.e.store(
                scale_at, scale := scale_of(chunks, largest_code, bounds_length=is_key and kind.code_bytes > 1)
            )
            chunks = [
                rounded(self.isa, floats, scale.like(1) / scale).to(integer(kind.code_bytes)) for floats in chunks
            ]
        else:
            chunks = [self.isa.to_half(floats.at_least(-LARGEST_HALF).at_most(LARGEST_HALF)) for floats in chunks]
        codes = self.e.stack(self.layout.head_size * kind.code_bytes)
        for index, chunk in enumerate(chunks):
            self.e.store(codes + index * CHUNK_VALUES * kind.code_bytes, chunk)
        return codes

    def _scatter(
        self, codes: Value, size_bytes: int, piece_bytes: int, target: Value, place: Value, places: int
    ) -> None:
        """Interleaves a position's codes with its neighbours', which other workers may be writing."""
        step = max(piece_bytes, CHUNK_VALUES)
        with self.e.loop(0, size_bytes, step) as first:
            for at in range(0, step, piece_bytes):
                piece = self.e.load(codes + first + at, integer(piece_bytes))
                self.e.store(target + place * piece_bytes + first * places + at * places, piece)
