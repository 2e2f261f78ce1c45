"""The attention mixer: it stores the new keys and values, and then attends to the pool."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from manyslot.native.files.keys import Keys, Unsupported
from manyslot.native.kernels.attention import paged
from manyslot.native.kernels.attention.codes import CHUNK_VALUES
from manyslot.native.kernels.attention.kv_layout import CACHE_TYPES, KvLayout
from manyslot.native.kernels.attention.kv_store import StoreArguments, StoreKv
from manyslot.native.layers.followers import Parts
from manyslot.native.layers.forward import Forward, Projection, Shapes, tensor_name
from manyslot.native.layers.graph import Rows, float_bits, width_limit
from manyslot.native.layers.rope import Rope, read_rope
from manyslot.native.runtime.attention_work import AttentionWork, ChunkSource
from manyslot.native.runtime.table import Label
from manyslot.native.settings import NativeSettings

LARGEST_HEAD, LARGEST_GROUP = 512, 128
MOST_GROUP_VALUES = 128 * 256  # a page's results for a group of heads lie on a worker's stack


@dataclass(frozen=True)
class Attention:
    width: int
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    biased: bool = False
    qk_norm: bool = False
    fused: bool = False  # one tensor holds Q, K and V
    scale: float = 0.0  # 0 is 1 / sqrt(head size)
    window_tokens: int = 0  # how many it attends to, its own included; 0 is all
    kv_layer: int | None = None  # the earlier layer whose KV it reads, if it has only queries of its own
    v_norm: bool = False  # it has no weights
    v_from_k: bool = False  # V is K before its norm and RoPE
    output_biased: bool = False
    sinks: bool = False  # each head has one more score, for no value
    gated: bool = False  # a head of gates follows each head of queries, and their sigmoids multiply its result
    own_gate: Literal["none", "by value", "by head"] = "none"  # such gates, from a tensor of their own

    @classmethod
    def read(
        cls,
        keys: Keys,
        *,
        neox: bool = False,
        partial_rope: bool = False,
        qk_norm: bool = False,
        fused: bool = False,
        scale: float = 0.0,
    ) -> Self:
        heads = keys.count("attention.head_count")
        head_size = keys.count("attention.key_length", max(keys.width // heads, 1))
        if keys.count("attention.value_length", head_size) != head_size:
            raise Unsupported("has keys and values of different sizes")
        rope, kv_heads = read_rope(keys, head_size, neox), keys.count("attention.head_count_kv", heads)
        if rope.dimensions != head_size and not partial_rope:
            keys.obstacles.append(f"rotates {rope.dimensions} of a head's {head_size} dimensions")
        biased = tensor_name("attn_q.bias", 0) in keys.tensors
        fused = fused or tensor_name("attn_qkv", 0) in keys.tensors
        return cls(keys.width, heads, kv_heads, head_size, rope, biased, qk_norm, fused, scale)

    def __call__(self, g: Forward, normed: Rows) -> Projection:
        qkv = g.project("qkv", normed, g.matrices(*self._qkv, *self._further))
        attended, output = g.rows("attended", self.heads * self.head_size, qkv.count), g.matrices("attn_output")
        self._store_and_attend(g, qkv, attended)
        if self.gated:
            g.gate_heads(attended, qkv, [4 * self.head_size * (2 * head + 1) for head in range(self.heads)], "sigmoid")
        if self.own_gate != "none":
            gates, size = qkv.columns(sum(self._rows.values()), 0), self._further["attn_gate"][0] // self.heads
            places = [4 * size * head for head in range(self.heads)]
            g.gate_heads(attended, gates, places, "sigmoid" if size > 1 else "lone sigmoid")
        return Projection(g.still_wanted(attended), g.with_biases(output) if self.output_biased else output)

    def tensors(self) -> Shapes:
        normed = "qk" if self.kv_layer is None else "q"
        vectors: Shapes = {f"attn_{part}_norm": (self.head_size,) for part in normed if self.qk_norm}
        vectors |= {f"{name}.bias": shape[:1] for name, shape in self._qkv.items() if self.biased}
        vectors |= {"attn_output.bias": (self.width,)} if self.output_biased else {}
        vectors |= {"attn_sinks": (self.heads,)} if self.sinks else {}
        return vectors | self._qkv | self._further | {"attn_output": (self.width, self.heads * self.head_size)}

    def limits(self) -> dict[str, bool]:
        (size, kv_heads, heads), rotated = self._sizes, self.rope.dimensions
        largest_group = min(LARGEST_GROUP, MOST_GROUP_VALUES // size)
        return {
            "has biases in gated attention": not (self.gated and self.biased),
            f"has a head size of {size}": size % CHUNK_VALUES == 0 and size <= LARGEST_HEAD,
            f"rotates {rotated} of a head's {size} dimensions": rotated <= size and rotated % 2 == 0,
            f"has {heads} heads over {kv_heads} KV heads": heads % kv_heads == 0 and heads // kv_heads <= largest_group,
        } | width_limit(self.width, heads * size, *self._rows.values())

    def buffer_floats(self, widest_row: int) -> int:
        return sum(shape[0] for shape in (self._qkv | self._further).values()) + 2 * self._rows["q"]

    @property
    def turned_sizes(self) -> set[int]:
        """RoPE has a table for vectors of each of these sizes."""
        return {self.head_size}

    def kv_layout(self, settings: NativeSettings) -> KvLayout:
        cache_types = CACHE_TYPES[settings.key_type], CACHE_TYPES[settings.value_type]
        return KvLayout(self.head_size, self.kv_heads, self.heads // self.kv_heads, *cache_types)

    @property
    def _sizes(self) -> tuple[int, int, int]:
        return self.head_size, self.kv_heads, self.heads

    @property
    def _rows(self) -> dict[str, int]:
        stored = "kv" if self.fused else "" if self.kv_layer is not None else "k" if self.v_from_k else "kv"
        queries = self.heads * self.head_size * (1 + self.gated)
        return {"q": queries} | dict.fromkeys(stored, self.kv_heads * self.head_size)

    @property
    def _qkv(self) -> Shapes:
        if self.fused:
            return {"attn_qkv": (sum(self._rows.values()), self.width)}
        return {f"attn_{part}": (rows, self.width) for part, rows in self._rows.items()}

    @property
    def _further(self) -> Shapes:
        """Their rows follow those of the values."""
        rows = {"none": 0, "by value": self.heads * self.head_size, "by head": self.heads}[self.own_gate]
        return {"attn_gate": (rows, self.width)} if rows else {}

    def _store_and_attend(self, g: Forward, qkv: Rows, attended: Rows) -> None:
        work = self._work(g, g.inputs.queries(qkv.count))
        self._rotate_and_store(g, qkv, work)
        self._attend(g, paged.Attention(work.layout, self.window_tokens > 0, self.sinks), work, qkv, attended)

    def _stored_by(self, g: Forward) -> int:
        layer = g.layer if self.kv_layer is None else self.kv_layer
        assert layer is not None
        return layer

    def _work(self, g: Forward, queries: ChunkSource) -> AttentionWork:
        pool = g.pool_of(layer := self._stored_by(g))
        stored = pool.layouts[layer]
        assert isinstance(stored, KvLayout)
        # A head that reads another model's KV may have fewer queries for it.
        layout = replace(stored, group=self.heads // self.kv_heads)
        assert (layout.head_size, layout.heads, layout.heads * layout.group) == self._sizes, "the KV does not fit"
        return g.inputs.attention(layout, self.window_tokens, pool, queries)

    def _portions(self, g: Forward, layout: KvLayout) -> int:
        return g.pool_of(layer := self._stored_by(g)).portions(layer)

    def _rotate_and_store(self, g: Forward, qkv: Rows, work: AttentionWork) -> None:
        rotations = g.rotations(self.rope, self.head_size)
        vectors = {name: g.vector(name).ctypes.data for name, shape in self.tensors().items() if len(shape) == 1}
        keys_at = 4 * self._rows["q"]
        values_at = keys_at if self.v_from_k else keys_at + 4 * self.kv_heads * self.head_size
        if fused := vectors.get("attn_qkv.bias"):
            vectors |= {"attn_q.bias": fused, "attn_k.bias": fused + keys_at, "attn_v.bias": fused + values_at}
        arguments = StoreArguments(
            queries=qkv.address,
            keys=qkv.address + keys_at,
            values=qkv.address + values_at,
            stride=qkv.stride,
            positions=g.inputs.queries(qkv.count).positions.address,
            pages=work.tables.token_pages.address,
            rotations=rotations.address,
            temperatures=rotations.temperatures_at,
            portions=self._portions(g, work.layout),
            token_count_at=qkv.count.address,
            query_bias=vectors.get("attn_q.bias", 0),
            key_bias=vectors.get("attn_k.bias", 0),
            value_bias=vectors.get("attn_v.bias", 0),
            query_norm=vectors.get("attn_q_norm", 0),
            key_norm=vectors.get("attn_k_norm", 0),
            epsilon_bits=float_bits(g.epsilon),
            scale_bits=float_bits(self.scale or 1 / math.sqrt(self.head_size)),
            query_spacing=1 + self.gated,
        )
        kernel = StoreKv(
            work.layout, self.rope.partner_distance, self.biased, self.qk_norm, self.kv_layer is None, self.v_norm
        )
        entry = g.run(Label.KV_STORE, kernel, arguments, qkv.count, self.kv_heads)
        if self.head_size % g.library.isa.tile_rows == 0:  # or else a tile would serve two heads
            g.follow(
                entry,
                Parts([qkv.address], lambda row, at: (row, self._kv_head_at(at)), lambda _, head: (arguments, head)),
            )

    def _kv_head_at(self, column: int) -> int:
        """Says to whose group a column of the projected queries, keys and values belongs."""
        queries = self._rows["q"]
        return (
            column * self.kv_heads // queries
            if column < queries
            else (column - queries) // self.head_size % self.kv_heads
        )

    def _attend(
        self,
        g: Forward,
        attention: paged.Attention,
        work: AttentionWork,
        qkv: Rows,
        attended: Rows,
        selections: int = 0,
    ) -> None:
        layout = work.layout
        for kernel, chunks in ((attention, work.chunks), (paged.FoldSegments(layout, self.sinks), work.folds)):
            arguments = paged.AttentionArguments(
                chunks=chunks.address,
                chunk_count_at=chunks.count.address,
                wholes=work.wholes.address,
                arrivals=work.arrivals.ctypes.data,
                sharers_at=work.sharers_at.address,
                page_tables_at=work.tables.address_at.address,
                queries=qkv.address,
                query_stride=qkv.stride,
                portions=self._portions(g, layout),
                results=g.inputs.results[layout].ctypes.data,
                target=attended.address,
                target_stride=attended.stride,
                window_tokens=self.window_tokens,
                sinks=g.vector("attn_sinks").ctypes.data if self.sinks else 0,
                query_step=layout.query_bytes * (1 + self.gated),
                selections=selections,
            )
            g.run(Label.ATTENTION, kernel, arguments, chunks.count, layout.heads, (work, qkv))


def sliding(keys: Keys, full: Attention, window_tokens: int, usual_base: float = 10000.0) -> Attention:
    """A window layer with a RoPE of its own, which nothing stretches."""
    for key in ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"):
        keys.require(key, full.head_size)
    rope = replace(full.rope, base=keys.real("rope.freq_base_swa", usual_base), frequency_scale=1.0)
    return replace(full, rope=rope, window_tokens=window_tokens)


def read_windows(keys: Keys, period: int) -> list[int]:
    """Each layer's `window_tokens`. Unless the file has a pattern, one layer in every `period` has no window."""
    if not (tokens := keys.count("attention.sliding_window", 0)):
        return [0] * keys.layers
    pattern = keys.get("attention.sliding_window_pattern", period)
    if type(pattern) is int:
        return [tokens if not pattern or (layer + 1) % pattern else 0 for layer in range(keys.layers)]
    if isinstance(pattern, np.ndarray) and len(pattern) == keys.layers:
        return [tokens if has_window else 0 for has_window in pattern]
    raise Unsupported("has a pattern of sliding windows that does not match its layers")
