"""Latent attention. A page holds one latent for each token, which every head reads both as its key and as its value."""

from dataclasses import dataclass, replace
from typing import ClassVar, Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import Value, integer, vector
from manyslot.native.kernels.attention import floats, integers
from manyslot.native.kernels.attention.codes import CHUNK, CHUNK_VALUES
from manyslot.native.kernels.attention.head_steps import HeadSteps
from manyslot.native.kernels.attention.kv_layout import SUBPAGE_TOKENS, KvLayout
from manyslot.native.kernels.attention.kv_store import query_scale
from manyslot.native.kernels.attention.paged import SUBPAGE_LIST_BYTES, Attention, Tile, call_step
from manyslot.native.kernels.attention.segment import (
    QUERY_ROW_BYTES,
    SCORE_ROW_BYTES,
    SCORES,
    SEGMENT_SUBPAGES,
    SUM_LANES,
    Round,
    Segment,
)
from manyslot.native.kernels.maths import float_of
from manyslot.native.kernels.matmul.matmul import MatmulArguments
from manyslot.native.kernels.moe import grouped_tile
from manyslot.slots.runner import PAGE_TOKENS

T = TypeVar("T")
# A round's lists of subpages come in pairs, for this segment and the next: of latents, of turned keys, and of values.
TURNED_LISTS_AT, VALUE_LISTS_AT = 2 * SUBPAGE_LIST_BYTES, 4 * SUBPAGE_LIST_BYTES


class HeadMatmulArguments(NamedTuple, Generic[T]):
    """These come after the `MatmulArguments` of head 0."""

    matmul: T  # the kernel
    heads: T
    tiles: T  # of one head
    slices: T
    portions_step: T  # from one head to the next
    activation_step: T
    target_step: T


@dataclass(frozen=True)
class HeadMatmul:
    """Multiplies each head of every token by that head's own matrix. Its tiles go as a `GroupedMatmul`'s do."""

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        first: MatmulArguments[Value] = e.fields(arguments, MatmulArguments)
        a: HeadMatmulArguments[Value] = e.fields(arguments + 8 * len(first), HeadMatmulArguments)
        head, own_tile = grouped_tile(tile, a.tiles, a.slices, a.heads)
        own = first._replace(
            portions=first.portions + head * a.portions_step,
            activations=first.activations + head * a.activation_step,
            target=first.target + head * a.target_step,
        )
        e.store_fields(own_at := e.stack(8 * len(own)), own)
        e.call_address(a.matmul, own_at, own_tile, e.parameters[2])


class LatentArguments(NamedTuple, Generic[T]):
    token_count_at: T
    positions: T
    rotations: T
    latents: T  # each is followed by the part of the key that turns
    latent_stride: T
    norm: T
    epsilon_bits: T
    pages: T
    pool: T  # this layer's place in page 0
    page_stride: T
    turning: T  # the part of head 0's query that turns
    turning_stride: T
    turning_step: T
    queries: T  # each head has its part for the latent, and room for that which turns
    query_stride: T
    scale_bits: T
    temperatures: T


@dataclass(frozen=True)
class StoreLatent:
    """A tile is a token. The two parts of its key have a scale each, since one may be a hundred times the other."""

    layout: KvLayout

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: LatentArguments[Value] = e.fields(arguments, LatentArguments)
        layout, (latent, turned) = self.layout, (HeadSteps(e, isa, half) for half in self.layout.halves)
        position, row = e.load(a.positions + tile * 8), a.latents + tile * a.latent_stride
        page, turning = a.pool + e.load(a.pages + tile * 8) * a.page_stride, row + 4 * layout.head_size
        subpage = page + position % PAGE_TOKENS // SUBPAGE_TOKENS * layout.subpage_bytes
        with e.loop(0, layout.subpage_bytes, CACHE_LINE_BYTES) as line:
            e.prefetch(subpage + line, to_write=True)
        latent.normalise(row, a.norm, float_of(a.epsilon_bits))
        latent.write_keys(row, subpage, position % SUBPAGE_TOKENS)
        turned.rotate(turning, a.rotations + position * (8 * layout.turned_size), 1)
        turned.write_keys(turning, subpage + layout.values_at, position % SUBPAGE_TOKENS)


@dataclass(frozen=True)
class ReadyQueries:
    """A tile is a head's token. It joins the query's two parts, and gives them attention's scale."""

    layout: KvLayout

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: LatentArguments[Value] = e.fields(arguments, LatentArguments)
        layout, (latent, turned) = self.layout, (HeadSteps(e, isa, half) for half in self.layout.halves)
        tokens, size = e.load(a.token_count_at), 4 * layout.head_size
        head, token = tile // tokens, tile % tokens
        position, query = (
            e.load(a.positions + token * 8),
            a.queries + token * a.query_stride + head * layout.query_bytes,
        )
        scale = query_scale(e, a.scale_bits, a.temperatures, position)
        turning = a.turning + token * a.turning_stride + head * a.turning_step
        with e.loop(query, query + size, 4 * CHUNK_VALUES) as at:
            e.store(at, e.load(at, CHUNK) * scale)
        with e.loop(0, 4 * layout.turned_size, 4 * CHUNK_VALUES) as at:
            e.store(query + size + at, e.load(turning + at, CHUNK))
        turned.rotate(query + size, a.rotations + position * (8 * layout.turned_size), scale)
        if layout.keys.is_integer:
            latent.encode_query(query)
            turned.encode_query(query + size)


@dataclass(frozen=True)
class AttendToLatents(Attention):
    """A tile turns each segment's latents into values on its stack, once for all its rows."""

    subpage_lists: ClassVar[int] = 6

    def open_segment(self, t: Tile, following: Tile, subpages: Value, segment: Value) -> None:
        super().open_segment(t, following, subpages, segment)
        e, (plain, _) = t.e, self.layout.halves
        size = SUBPAGE_TOKENS * plain.value_bytes
        values, last = e.stack(SEGMENT_SUBPAGES * size), t.last_position // SUBPAGE_TOKENS - segment * SEGMENT_SUBPAGES
        with e.loop(0, 2 * SUBPAGE_LIST_BYTES, 8) as at:
            e.store(subpages + TURNED_LISTS_AT + at, e.load(subpages + at) + self.layout.values_at)
            e.store(subpages + VALUE_LISTS_AT + at, e.load(subpages + at))
        with e.loop(0, (last + 1).at_most(SEGMENT_SUBPAGES)) as index:
            keys, following_keys = (e.load(subpages + index * 8 + at) for at in (0, 8))
            e.subroutine("as_values", self._write_as_values, keys, values + index * size, following_keys)
            e.store(subpages + VALUE_LISTS_AT + index * 8, values + index * size - plain.values_at)

    def _write_as_values(self, e: Emitter, keys: Value, values: Value, following: Value) -> None:
        """Transposes a subpage in squares. Among integers, a square's cell is two positions by two dimensions."""
        kind, size = self.layout.keys, self.layout.head_size
        paired = 2 if kind.is_integer else 1
        line_bytes, lines = paired * SUBPAGE_TOKENS * kind.code_bytes, SUBPAGE_TOKENS // paired
        line = vector(integer(kind.code_bytes), paired * SUBPAGE_TOKENS)
        crossed = [lane & ~3 | (0, 2, 1, 3)[lane & 3] for lane in range(2 * SUBPAGE_TOKENS)]
        with e.loop(0, size // SUBPAGE_TOKENS) as square:
            for at in range(0, lines * line_bytes, CACHE_LINE_BYTES):
                e.prefetch(following + square * (lines * line_bytes) + at)
            rows = [e.load(keys + square * (lines * line_bytes) + index * line_bytes, line) for index in range(lines)]
            if kind.is_integer:
                rows = [row.shuffle(crossed).view(integer(4 * kind.code_bytes)) for row in rows]
            for index, row in enumerate(_transposed(rows)):
                e.store(values + square * line_bytes + index * paired * size * kind.code_bytes, row)
        if kind.is_integer:
            e.store(values + self.layout.key_scales_at, e.load(keys + self.layout.key_scales_at, SCORES))

    def sweep(self, e: Emitter, isa: Isa, round: Round[Value]) -> None:
        steps, (plain, turned) = integers if self.layout.keys.is_integer else floats, self.layout.halves
        rows, scores = (e.stack(isa.attention_rows * size) for size in (QUERY_ROW_BYTES, SCORE_ROW_BYTES))
        latents = Segment(e, isa, plain, False, round)
        turning = replace(
            latents,
            layout=turned,
            round=round._replace(rows=rows, scores=scores, subpages=round.subpages + TURNED_LISTS_AT),
        )
        values = replace(latents, round=round._replace(subpages=round.subpages + VALUE_LISTS_AT))
        with e.loop(0, round.row_count) as index:
            row = latents.row(index)
            e.store_fields(rows + index * QUERY_ROW_BYTES, row._replace(query=row.query + 4 * plain.head_size))
        for count in e.each_case(round.row_count, range(1, isa.attention_rows + 1)):
            call_step(steps.score_keys, latents, count)
            call_step(steps.score_keys, turning, count)
            with e.loop(0, count) as index, e.loop(0, latents.row(index).visible, SUM_LANES) as position:
                first, second = (part.score_at(index, position) for part in (latents, turning))
                e.store(first, e.load(first, SCORES) + e.load(second, SCORES))
            call_step(steps.weigh, values)
            call_step(steps.sum_values, values, count)


def _transposed(rows: list[Value]) -> list[Value]:
    """Swaps ever larger blocks across the diagonal."""
    size, bit = len(rows), 1
    while bit < size:
        upper = [size + (lane ^ bit) if lane & bit else lane for lane in range(size)]
        lower = [size + lane if lane & bit else lane | bit for lane in range(size)]
        rows = [rows[at & ~bit].shuffle(lower if at & bit else upper, rows[at | bit]) for at in range(size)]
        bit *= 2
    return rows
