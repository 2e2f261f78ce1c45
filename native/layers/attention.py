"""A layer's attention: store the new keys and values, then attend to the pool."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyslot.native.kernels.attention.kv_store import StoreArguments, StoreKv
from manyslot.native.kernels.attention.paged import Attention, AttentionArguments, FoldSegments
from manyslot.native.layers.dense import Blocks, Rows, float_bits
from manyslot.native.runtime.kv_pool import KvPool
from manyslot.native.runtime.pass_inputs import PassInputs
from manyslot.native.runtime.table import Label


class AttentionLayer(NamedTuple):
    number: int
    scale: float
    window_tokens: int
    rotations: int
    partner_distance: int  # between the two dimensions that turn together
    biases: Sequence[NDArray[np.float32]]  # of queries, keys and values, or none
    norms: Sequence[NDArray[np.float32]]  # of queries and keys, or none
    epsilon: float


def attend(b: Blocks, qkv: Rows, layer: AttentionLayer, pool: KvPool, inputs: PassInputs) -> Rows:
    layout, portions, work = pool.layout, pool.portions(layer.number), inputs.attention[layer.window_tokens]
    kv_width = layout.heads * layout.head_size
    mixed = b.rows("attended", kv_width * layout.group, qkv.count)
    query_bias, key_bias, value_bias = [bias.ctypes.data for bias in layer.biases] or [0] * 3
    query_norm, key_norm = [norm.ctypes.data for norm in layer.norms] or [0] * 2
    stored = StoreArguments(
        queries=qkv.address,
        keys=qkv.address + 4 * mixed.width,
        values=qkv.address + 4 * (mixed.width + kv_width),
        stride=qkv.stride,
        positions=inputs.positions.address,
        pages=inputs.pages.address,
        rotations=layer.rotations,
        portions=portions,
        token_count_at=qkv.count.address,
        query_bias=query_bias,
        key_bias=key_bias,
        value_bias=value_bias,
        query_norm=query_norm,
        key_norm=key_norm,
        epsilon_bits=float_bits(layer.epsilon),
        scale_bits=float_bits(layer.scale),
    )
    store = StoreKv(layout, layer.partner_distance, bool(layer.biases), bool(layer.norms))
    b.run(Label.KV_STORE, store, stored, qkv.count, layout.heads)
    for kernel, jobs in ((Attention(layout, layer.window_tokens > 0), work.jobs), (FoldSegments(layout), work.folds)):
        arguments = AttentionArguments(
            chunks=jobs.address,
            chunk_count_at=jobs.count.address,
            page_tables_at=inputs.page_tables_at.address,
            queries=qkv.address,
            query_stride=qkv.stride,
            portions=portions,
            results=inputs.results.ctypes.data,
            target=mixed.address,
            target_stride=mixed.stride,
            window_tokens=layer.window_tokens,
        )
        b.run(Label.ATTENTION, kernel, arguments, jobs.count, layout.heads)
    return mixed
