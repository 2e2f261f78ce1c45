"""Sparse attention, in which an indexer with cached keys of its own chooses the blocks that each token reads."""

from dataclasses import dataclass
from typing import Self

from manyslot.native.files.keys import Keys
from manyslot.native.kernels.attention import paged, sparse
from manyslot.native.kernels.attention.kv_layout import PageArea
from manyslot.native.layers.forward import Forward, Shapes, beside
from manyslot.native.layers.graph import Rows, float_bits, width_limit
from manyslot.native.layers.mixers.attention import LARGEST_GROUP, LARGEST_HEAD, Attention
from manyslot.native.layers.rope import trained_context
from manyslot.native.runtime.attention_work import PageTables
from manyslot.native.runtime.sparse_work import EarlyQueries
from manyslot.native.runtime.table import Label

BLOCK_SIZES = (2, 4, 8, 16)
MOST_CHOSEN_TOKENS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Attention):
    indexer: sparse.Indexer
    context_tokens: int

    @classmethod
    def of(cls, keys: Keys, dense: Attention) -> Self:
        """`keys` are one layer's."""
        heads, size, tokens = (keys.count(f"attention.indexer.{key}") for key in ("head_count", "key_length", "top_k"))
        if tokens % (block := keys.count("attention.compress_ratios")):
            raise keys.error(f"is damaged: its attention chooses {tokens} tokens in blocks of {block}")
        indexer = sparse.Indexer(heads, size, block, tokens // block)
        return cls(**vars(dense), indexer=indexer, context_tokens=trained_context(keys))

    def tensors(self) -> Shapes:
        return super().tensors() | {f"indexer.{part}_norm": (self.indexer.head_size,) for part in "qk"}

    def limits(self) -> dict[str, bool]:
        indexer = self.indexer
        fits = indexer.heads <= LARGEST_GROUP and self.rope.dimensions <= indexer.head_size <= LARGEST_HEAD
        return super().limits() | {
            f"has an indexer with {indexer.heads} heads of {indexer.head_size}": fits,
            f"chooses {indexer.chosen_blocks} blocks of {indexer.block_tokens} tokens": indexer.block_tokens
            in BLOCK_SIZES
            and indexer.dense_tokens < MOST_CHOSEN_TOKENS,
            **width_limit(indexer.head_size),
        }

    def buffer_floats(self, widest_row: int) -> int:
        scores = self.context_tokens // self.indexer.block_tokens
        return super().buffer_floats(widest_row) + scores + self.indexer.chosen_blocks

    @property
    def turned_sizes(self) -> set[int]:
        return {self.head_size, self.indexer.head_size}

    @property
    def area(self) -> PageArea:
        """The KV pool has this `beside` the layer."""
        return PageArea(self.indexer.page_bytes)

    @property
    def _further(self) -> Shapes:
        size = self.indexer.head_size
        return {"indexer.q_proj": (self.indexer.heads * size, self.width), "indexer.k_proj": (size, self.width)}

    def _store_and_attend(self, g: Forward, qkv: Rows, attended: Rows) -> None:
        indexer, layer = self.indexer, self._stored_by(g)
        early = self._work(g, EarlyQueries(g.inputs.all_queries, indexer.dense_tokens))
        late, place = self._work(g, g.inputs.choosers(indexer)), g.pool_of(layer).only_place(beside(layer))
        queries = qkv.columns(sum(self._rows.values()), indexer.heads * indexer.head_size)
        arguments = sparse.IndexArguments(
            *(
                queries.address,
                queries.stride,
                g.inputs.all_queries.positions.address,
                early.tables.token_pages.address,
            ),
            g.rotations(self.rope, indexer.head_size).address,
            *(g.vector("indexer.q_norm").ctypes.data, g.vector("indexer.k_norm").ctypes.data),
            *(float_bits(g.epsilon), *place),
        )
        with g.table.together():
            self._rotate_and_store(g, qkv, early)
            g.run(
                Label.KV_STORE,
                sparse.StoreIndex(indexer, self.rope.partner_distance),
                arguments,
                qkv.count,
                is_light=True,
            )
        self._attend(g, paged.Attention(early.layout), early, qkv, attended)
        selections = self._choose(g, queries, early.tables, place)
        self._attend(g, sparse.AttendToBlocks(late.layout, indexer=indexer), late, qkv, attended, selections.address)

    def _choose(self, g: Forward, queries: Rows, tables: PageTables, place: tuple[int, int]) -> Rows:
        choosers, selections = (
            g.inputs.choosers(self.indexer),
            g.rows("selections", self.indexer.chosen_blocks + 1, queries.count),
        )
        parts = [count and -(-2 * g.workers // count) for count in range(g.inputs.most_tokens + 1)]
        arguments = sparse.ChoiceArguments(
            *(choosers.address, choosers.count.address, g.table.constant(parts)),
            *(tables.address_at.address, choosers.scores_at.address),
            *(queries.address, queries.stride, *place, selections.address),
        )
        by_count, reads = tuple(count * each for count, each in enumerate(parts)), (choosers, queries)
        g.run(Label.ATTENTION, sparse.ScoreBlocks(self.indexer), arguments, choosers.count, by_count, reads)
        g.run(Label.ATTENTION, sparse.ChooseBlocks(self.indexer), arguments, choosers.count, 1, reads, is_light=True)
        return selections
