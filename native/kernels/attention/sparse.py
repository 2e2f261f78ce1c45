"""Sparse attention: an indexer scores blocks of a few positions, and a query reads the best and the unfinished one.

A token's scores, and so its choice, depend on no other row of the pass.
"""

import math
from dataclasses import dataclass
from itertools import product
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, I8, I32, I64, Value, vector
from manyslot.native.kernels.attention.codes import CHUNK, CHUNK_VALUES
from manyslot.native.kernels.attention.head_steps import HeadSteps
from manyslot.native.kernels.attention.kv_layout import CACHE_TYPES, SUBPAGE_TOKENS, KvLayout
from manyslot.native.kernels.attention.paged import Attention, Tile
from manyslot.native.kernels.attention.segment import SEGMENT_SUBPAGES, SEGMENT_TOKENS
from manyslot.native.kernels.maths import float_of, magnitudes
from manyslot.slots.runner import PAGE_TOKENS

T = TypeVar("T")
PAGES_AT_ONCE, HEADS_AT_ONCE = 2, 4  # so many sums hide the latency of a multiply-add
COUNTED_LANES = 32
BLOCKS_AHEAD = 2


@dataclass(frozen=True)
class Indexer:
    """A page has its blocks' pooled keys across lanes, and then each token's raw key but for a block's last."""

    heads: int
    head_size: int
    block_tokens: int
    chosen_blocks: int

    @property
    def page_blocks(self) -> int:
        return PAGE_TOKENS // self.block_tokens

    @property
    def page_bytes(self) -> int:
        return 4 * self.head_size * PAGE_TOKENS

    @property
    def dense_tokens(self) -> int:
        """The first so many of a sequence have no more blocks than they may choose."""
        return (self.chosen_blocks + 1) * self.block_tokens - 1

    @property
    def selection_bytes(self) -> int:
        """A selection lists the chosen blocks in order, and then the unfinished one."""
        return 4 * (self.chosen_blocks + 1)

    def score_bytes(self, position: int) -> int:
        """Returns the room for a token's scores, in whole runs of pages."""
        run = max(PAGES_AT_ONCE * self.page_blocks, COUNTED_LANES)
        return 4 * run * -(-((position + 1) // self.block_tokens) // run)


class IndexArguments(NamedTuple, Generic[T]):
    queries: T  # the token's key follows its heads
    stride: T
    positions: T
    pages: T
    rotations: T
    query_norm: T
    key_norm: T
    epsilon_bits: T
    pool: T  # this layer's place in page 0
    page_stride: T


@dataclass(frozen=True)
class StoreIndex:
    """A tile is a token. A block's last token pools it: the mean of its keys, normalised and turned to its start."""

    indexer: Indexer
    partner_distance: int

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: IndexArguments[Value] = e.fields(arguments, IndexArguments)
        indexer, size, earlier = self.indexer, 4 * self.indexer.head_size, self.indexer.block_tokens - 1
        layout = KvLayout(indexer.head_size, 1, indexer.heads, CACHE_TYPES["f16"], CACHE_TYPES["f16"])
        steps, epsilon = HeadSteps(e, isa, layout, self.partner_distance), float_of(a.epsilon_bits)
        position, page_number = e.load(a.positions + tile * 8), e.load(a.pages + tile * 8)
        queries, page = a.queries + tile * a.stride, a.pool + page_number * a.page_stride
        key, block, within = (
            queries + indexer.heads * size,
            position % PAGE_TOKENS // (earlier + 1),
            position % (earlier + 1),
        )
        raw_keys = page + (block * earlier + indexer.page_blocks) * size
        with e.loop(queries, key, size) as query:
            steps.normalise(query, a.query_norm, epsilon)
            steps.rotate(query, a.rotations + position * (2 * size), 1)
        with e.when(within < earlier):
            e.store(raw_keys + within * size, e.load(key, vector(F32, indexer.head_size)))
        with e.when(within >= earlier):
            members, pooled = [], e.stack(size)
            for back in range(earlier, 0, -1):  # another worker may not have stored a key of this pass yet
                row = (tile - back).at_least(0) * 8
                is_in_pass = e.load(a.positions + row).equals(position - back) & e.load(a.pages + row).equals(
                    page_number
                )
                members.append(
                    (key - a.stride * back).where(is_in_pass & (tile >= back), raw_keys + (earlier - back) * size)
                )
            with e.loop(0, size, 4 * CHUNK_VALUES) as at:
                first, *rest = (e.load(member + at, CHUNK) for member in (*members, key))
                e.store(pooled + at, sum(rest, first) * (1 / indexer.block_tokens))
            steps.normalise(pooled, a.key_norm, epsilon)
            steps.rotate(pooled, a.rotations + (position - earlier) * (2 * size), 1)
            with e.loop(0, size, 4) as at:
                e.store(page + block * 4 + at * indexer.page_blocks, e.load(pooled + at, F32))


class Chooser(NamedTuple, Generic[T]):
    """A token that has more blocks than it may choose."""

    row: T
    blocks: T  # those that are whole
    page_table: T
    scores_at: T  # in bytes, among all scores


class ChoiceArguments(NamedTuple, Generic[T]):
    choosers: T
    chooser_count_at: T
    parts_by_count: T  # lists into how many tiles each number of choosers cuts each one's pages
    page_tables_at: T  # holds their address
    scores_at: T  # likewise
    queries: T
    stride: T
    pool: T
    page_stride: T
    selections: T


def _chooser(e: Emitter, a: ChoiceArguments[Value], number: Value) -> tuple[Chooser[Value], Value]:
    """Also returns the address of its scores."""
    chooser: Chooser[Value] = e.fields(a.choosers + number * (8 * len(Chooser._fields)), Chooser)
    return chooser, e.load(a.scores_at) + chooser.scores_at


@dataclass(frozen=True)
class ScoreBlocks:
    """A tile is part of a chooser's pages. A block's score is the sum of the heads' rectified dots with its key."""

    indexer: Indexer

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: ChoiceArguments[Value] = e.fields(arguments, ChoiceArguments)
        indexer, size, line = self.indexer, 4 * self.indexer.head_size, vector(F32, self.indexer.page_blocks)
        parts = e.load(a.parts_by_count + e.load(a.chooser_count_at) * 8)
        chooser, scores = _chooser(e, a, tile // parts)
        table, last = e.load(a.page_tables_at) + chooser.page_table * 8, (chooser.blocks - 1) // indexer.page_blocks
        first, end = ((last // PAGES_AT_ONCE + 1) * (tile % parts + after) // parts * PAGES_AT_ONCE for after in (0, 1))
        queries, at_once = a.queries + chooser.row * a.stride, math.gcd(indexer.heads, HEADS_AT_ONCE)
        with e.loop(first, end, PAGES_AT_ONCE) as number:
            numbers = [(number + later).at_most(last) for later in range(2 * PAGES_AT_ONCE)]
            places = [a.pool + e.load(table + each * 8) * a.page_stride for each in numbers]
            pages, following = places[:PAGES_AT_ONCE], places[PAGES_AT_ONCE:]
            totals = [e.variable(e.constant(0, line)) for _ in pages]
            with e.loop(queries, queries + indexer.heads * size, at_once * size) as heads:
                dots = {cell: e.variable(e.constant(0, line)) for cell in product(range(len(pages)), range(at_once))}
                with e.loop(0, size, 4) as at:
                    for page in following:
                        e.prefetch(page + at * indexer.page_blocks)
                    keys = [e.load(page + at * indexer.page_blocks, line) for page in pages]
                    for (index, head), dot in dots.items():
                        dot.set(isa.fma(keys[index], e.load(heads + at + head * size, F32), dot.get()))
                for (index, _), dot in dots.items():
                    totals[index].set(totals[index].get() + dot.get().at_least(0))
            for index, total in enumerate(totals):
                e.store(scores + (number + index) * (4 * indexer.page_blocks), magnitudes(total.get()))


@dataclass(frozen=True)
class ChooseBlocks:
    """A tile is a chooser. It finds the least score to take bit by bit. Among equals, the earliest blocks win."""

    indexer: Indexer

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: ChoiceArguments[Value] = e.fields(arguments, ChoiceArguments)
        (chooser, scores), wanted, run = _chooser(e, a, tile), self.indexer.chosen_blocks, vector(I32, COUNTED_LANES)
        with e.loop(chooser.blocks, (chooser.blocks + (COUNTED_LANES - 1)) & -COUNTED_LANES) as padding:
            e.store(scores + padding * 4, e.constant(-1, I32))

        def count_above(bound: Value) -> Value:
            counts = e.variable(e.constant(0, run))
            with e.loop(scores, scores + chooser.blocks * 4, 4 * COUNTED_LANES) as at:
                counts.set(counts.get() - (e.load(at, run) > bound).to(I32))
            return counts.get().reduce("add").to(I64)

        least = e.variable(e.constant(0, I32))
        with e.loop(0, 31) as turn:
            tried = least.get() | e.constant(1 << 30, I32) >> turn.to(I32)
            least.set(tried.where(count_above(tried - 1) >= wanted, least.get()))
        equals, end = (
            e.variable(-count_above(least.get()) + wanted),
            e.variable(a.selections + chooser.row * self.indexer.selection_bytes),
        )
        with e.loop(0, chooser.blocks) as block:
            score = e.load(scores + block * 4, I32)
            is_wanted_equal = score.equals(least.get()) & (equals.get() > 0)
            e.store(end.get(), block.to(I32))
            end.set(end.get() + ((score > least.get()) | is_wanted_equal).to(I64, signed=False) * 4)
            equals.set(equals.get() - is_wanted_equal.to(I64, signed=False))
        e.store(end.get(), chooser.blocks.to(I32))


@dataclass(frozen=True, kw_only=True)
class AttendToBlocks(Attention):
    """A chunk is one token, whose positions count along its selection. A tile gathers each segment on its stack."""

    indexer: Indexer

    def open_segment(self, t: Tile, following: Tile, subpages: Value, segment: Value) -> None:
        e, layout, tokens = t.e, self.layout, self.indexer.block_tokens
        gathered = e.stack(SEGMENT_SUBPAGES * layout.subpage_bytes)
        with e.loop(0, 2 * SEGMENT_SUBPAGES) as index:
            e.store(subpages + index * 8, gathered + index % SEGMENT_SUBPAGES * layout.subpage_bytes)
        selection, first = t.a.selections + t.chunk.first_row * self.indexer.selection_bytes, segment * SEGMENT_TOKENS

        def place(within: Value) -> tuple[Value, Value]:
            number = (first + within).at_most(t.last_position) // tokens
            position = e.load(selection + number * 4, I32).to(I64) * tokens
            return t.subpage(position // SUBPAGE_TOKENS), position % SUBPAGE_TOKENS

        with e.loop(0, (t.last_position + 1 - first).at_most(SEGMENT_TOKENS), tokens) as within:
            target = gathered + within // SUBPAGE_TOKENS * layout.subpage_bytes, within % SUBPAGE_TOKENS
            e.subroutine("gather", self._copy_block, *place(within), *target, *place(within + BLOCKS_AHEAD * tokens))

    def _copy_block(self, e: Emitter, *parameters: Value) -> None:
        """It is given a subpage and a position in it: of the source, of the target, and of a block to fetch."""
        layout, tokens, places = (
            self.layout,
            self.indexer.block_tokens,
            list(zip(parameters[::2], parameters[1::2], strict=True)),
        )

        def move(first: int, token_bytes: int, lines: int = 1) -> None:
            source, target, ahead = (subpage + first + position * token_bytes for subpage, position in places)
            size, line_bytes = tokens * token_bytes, SUBPAGE_TOKENS * token_bytes
            piece = math.gcd(size, CACHE_LINE_BYTES)
            with e.loop(0, lines * line_bytes, line_bytes) as line, e.loop(line, line + size, piece) as at:
                e.prefetch(ahead + at)
                e.store(target + at, e.load(source + at, vector(I8, piece)))

        paired = 2 if layout.keys.is_integer else 1
        move(0, paired * layout.keys.code_bytes, layout.head_size // paired)
        move(layout.values_at, layout.head_size * layout.values.code_bytes)
        for kind, scales_at in ((layout.keys, layout.key_scales_at), (layout.values, layout.value_scales_at)):
            if kind.is_integer:
                move(scales_at, 4)
