"""Latent attention (MLA). Each head's query is mapped to the latent, so that nothing else need be cached."""

from dataclasses import dataclass, replace

from manyslot.native.kernels.attention.codes import CHUNK_VALUES
from manyslot.native.kernels.attention.kv_layout import CACHE_TYPES, KvLayout
from manyslot.native.kernels.attention.latent import (
    AttendToLatents,
    HeadMatmul,
    HeadMatmulArguments,
    LatentArguments,
    ReadyQueries,
    StoreLatent,
)
from manyslot.native.kernels.matmul.matmul import MatmulArguments
from manyslot.native.kernels.matmul.on_amx import matmul_for
from manyslot.native.kernels.moe import grouped_tiles
from manyslot.native.kernels.portions import Portion
from manyslot.native.layers.feed_forward import slices_of
from manyslot.native.layers.followers import FOLLOWED_TOKENS, Output, Parts
from manyslot.native.layers.forward import Forward, Projection, Shapes
from manyslot.native.layers.graph import Rows, float_bits, width_limit
from manyslot.native.layers.mixers.attention import LARGEST_HEAD, MOST_GROUP_VALUES, Attention
from manyslot.native.runtime.table import Count, Label
from manyslot.native.settings import NativeSettings

MOST_HEADS = 256
LEAST_GROUP = 4  # with fewer rows, turning latents into values would take most of a tile's time
WORKERS_PER_GROUP = 4  # a context of a thousand tokens has as many segments for them


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """`head_size` is the latent's. A head's query has a plain part, and then the dimensions that RoPE turns."""

    query_rank: int  # 0 if one matrix gives the queries
    plain_size: int
    value_size: int

    def __call__(self, g: Forward, normed: Rows) -> Projection:
        assert g.layer is not None
        pool, tokens, turned, inputs = g.pool_of(g.layer), normed.count, self.rope.dimensions, g.inputs
        stored, group = pool.layouts[g.layer], self._group(g.workers)
        assert isinstance(stored, KvLayout)
        # The heads attend in groups, as if each group had a KV head, so that there are tiles for every worker.
        work = inputs.attention(replace(stored, heads=self.heads // group, group=group), 0, pool, inputs.all_queries)
        heads, attended = (
            self._packed(g, "heads", self.plain_size + turned, tokens),
            self._packed(g, "attended", self.head_size, tokens),
        )
        queries = g.rows("latent queries", self.heads * (self.head_size + turned), tokens)
        first = g.rows("query rank", self.query_rank, tokens) if self.query_rank else heads
        to_first, to_latent = g.matrices("attn_q_a" if self.query_rank else "attn_q"), g.matrices("attn_kv_a_mqa")
        encoded, rotations = g.encoded_for([*to_first, *to_latent], normed), g.rotations(self.rope, turned)
        with g.table.together():
            g.multiply(encoded, to_first, first, adds=False)
            latents = g.project("latents", encoded, to_latent)
        arguments = LatentArguments(
            *(tokens.address, inputs.all_queries.positions.address, rotations.address),
            *(latents.address, latents.stride, g.vector("attn_kv_a_norm").ctypes.data, float_bits(g.epsilon)),
            *(work.tables.token_pages.address, *pool.only_place(g.layer)),
            *(heads.address + 4 * self.plain_size, heads.stride, 4 * (self.plain_size + turned)),
            *(queries.address, queries.stride, float_bits(self.scale), rotations.temperatures_at),
        )
        with g.table.together():
            g.run(Label.KV_STORE, StoreLatent(stored), arguments, tokens, is_light=True)
            if self.query_rank:
                encoded = g.encoded_for(g.matrices("attn_q_b"), g.norm(first, "attn_q_a_norm"))
        if self.query_rank:
            g.multiply(encoded, g.matrices("attn_q_b"), heads, adds=False)
        self._multiply_heads(g, heads, "attn_k_b", queries)
        ready = g.run(Label.KV_STORE, ReadyQueries(stored), arguments, tokens, self.heads)
        size = self.head_size + turned
        g.follow(ready, Parts([queries.address], lambda row, at: (row, at // size), lambda _, head: (arguments, head)))
        self._attend(g, AttendToLatents(work.layout), work, queries, attended)
        self._multiply_heads(g, attended, "attn_v_b", values := g.rows("values", self.heads * self.value_size, tokens))
        return Projection(g.still_wanted(values), g.matrices("attn_output"))

    def tensors(self) -> Shapes:
        rank, rows, latent = self.query_rank, self.heads * (self.plain_size + self.rope.dimensions), self.head_size
        in_two_steps: Shapes = {"attn_q_a": (rank, self.width), "attn_q_a_norm": (rank,), "attn_q_b": (rows, rank)}
        return {
            **(in_two_steps if rank else {"attn_q": (rows, self.width)}),
            "attn_kv_a_mqa": (latent + self.rope.dimensions, self.width),
            "attn_kv_a_norm": (latent,),
            "attn_k_b": (self.heads, latent, self.plain_size),
            "attn_v_b": (self.heads, self.value_size, latent),
            "attn_output": (self.width, self.heads * self.value_size),
        }

    def limits(self) -> dict[str, bool]:
        latent, turned = self.head_size, self.rope.dimensions
        sizes = self.query_rank, self.plain_size, self.value_size, latent, self.heads * turned
        return {
            f"has a latent of {latent} values": latent <= LARGEST_HEAD,
            f"rotates {turned} of a head's dimensions": turned % CHUNK_VALUES == 0
            and turned <= LARGEST_HEAD
            and self.plain_size > 0,
            f"has {self.heads} heads over a latent": 1 < self.heads <= MOST_HEADS,
        } | width_limit(self.width, *sizes)

    def buffer_floats(self, widest_row: int) -> int:
        each_head = 2 * (self.plain_size + self.rope.dimensions) + 3 * self.head_size + self.value_size
        return self.heads * each_head + self.query_rank + 2 * self.head_size

    @property
    def turned_sizes(self) -> set[int]:
        return {self.rope.dimensions}

    def kv_layout(self, settings: NativeSettings) -> KvLayout:
        kind = CACHE_TYPES[settings.key_type]
        return KvLayout(self.head_size, 1, self.heads, kind, kind, self.rope.dimensions)

    def _group(self, workers: int) -> int:
        most = min(max(self.heads * WORKERS_PER_GROUP // workers, LEAST_GROUP), MOST_GROUP_VALUES // LARGEST_HEAD)
        return max(size for size in range(1, most + 1) if self.heads % size == 0)

    def _portions(self, g: Forward, layout: KvLayout) -> int:
        assert g.layer is not None
        return g.table.constant(Portion(0, layout.heads, *g.pool_of(g.layer).only_place(g.layer)))

    def _packed(self, g: Forward, name: str, size: int, tokens: Count) -> Rows:
        """With no gap between tokens, each head can be read as a row."""
        return replace(g.rows(name, self.heads * size, tokens), stride=4 * self.heads * size)

    def _multiply_heads(self, g: Forward, packed: Rows, name: str, target: Rows) -> None:
        """Each head's matrix reads the first of that head's values, and writes the first of its place in `target`."""
        (stacked,), heads, tokens, tile_rows = g.experts(name), self.heads, packed.count, g.library.isa.tile_rows
        matrix, step = stacked.matrices[0], target.width // heads
        activations = g.rows(
            f"activations for {name}", g.encoding(matrix).row_bytes(matrix.columns) // 4, tokens, heads
        )
        by_head = replace(packed, stride=packed.stride // heads, width=matrix.columns, each=heads)
        g.encode(by_head, g.encoding(matrix), activations)
        matmul, slices = matmul_for(g.library, matrix.format, heads * activations.stride), slices_of(matrix, g.workers)
        arguments = (
            *MatmulArguments(
                stacked.portions.ctypes.data,
                matrix.columns,
                activations.address,
                tokens.address,
                target.address,
                target.stride,
                0,
            ),
            *HeadMatmulArguments(
                g.library.address(matmul),
                heads,
                matrix.tiles,
                slices,
                stacked.portions.strides[0],
                activations.stride,
                4 * step,
            ),
        )
        by_count = (0, *[heads * matrix.tiles] * g.inputs.most_tokens)
        entry = g.run(Label.PRODUCT, HeadMatmul(), arguments, tokens, by_count, (stacked, activations))
        places = [(0, head * step + tile * tile_rows) for head, tile in grouped_tiles(matrix.tiles, slices, heads)]
        g.followers.offer(entry, Output(target.address, places, FOLLOWED_TOKENS))
