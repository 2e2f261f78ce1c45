"""The pages that hold keys and values, and how many of them fit."""

import logging
import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from manyslot.native.errors import StartupError
from manyslot.native.host.memory import reserve
from manyslot.native.host.shares import node_heads
from manyslot.native.kernels.attention.kv_layout import CACHE_TYPES, KvLayout
from manyslot.native.kernels.attention.segment import result_bytes
from manyslot.native.kernels.portions import Portion
from manyslot.native.layers.rotations import table_bytes
from manyslot.native.models.architecture import Architecture
from manyslot.native.runtime.attention_jobs import WAITING_RESULTS
from manyslot.native.runtime.workers import Workers
from manyslot.native.settings import NativeSettings
from manyslot.slots.page_pool import pages_for
from manyslot.slots.runner import PAGE_TOKENS

log = logging.getLogger(__name__)
PROCESS_BYTES = 400 << 20  # both processes, with their libraries and vocabularies
REQUEST_BYTES = 64 << 20  # the least that the server lets open requests hold
OVERHEAD_BYTES = PROCESS_BYTES + REQUEST_BYTES


def kv_layout(model: Architecture, settings: NativeSettings) -> KvLayout:
    cache_types = CACHE_TYPES[settings.key_type], CACHE_TYPES[settings.value_type]
    if any(model.head_size % cache_type.values for cache_type in cache_types):
        raise StartupError(f"q8_0 cannot hold this model's heads of {model.head_size} values. Use -ctk f16 -ctv f16.")
    return KvLayout(model.head_size, model.kv_heads, model.heads // model.kv_heads, *cache_types)


def page_stride(layout: KvLayout, layers: int) -> int:
    """An odd number of heads: at a power of two, one head's pages would all compete for the same cache sets."""
    return (layers * layout.heads | 1) * layout.head_bytes


def weights_fit(weight_bytes: int, available_bytes: int) -> bool:
    return weight_bytes + OVERHEAD_BYTES < available_bytes


def pass_bytes(model: Architecture, settings: NativeSettings) -> int:
    """About what a pass's buffers hold: rows of floats for each token, and attention's waiting results."""
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    widest = max(model.width, queries, model.feed_forward)
    floats = 5 * model.width + 3 * queries + 2 * keys + model.experts + widest
    floats += model.chosen_experts * (model.width + 2 * widest) + max(model.chosen_experts, 1) * 2 * model.feed_forward
    return 4 * floats * settings.most_pass_tokens + WAITING_RESULTS * model.heads * result_bytes(
        kv_layout(model, settings)
    )


def pages_to_reserve(model: Architecture, settings: NativeSettings, weight_bytes: int, available_bytes: int) -> int:
    context_tokens = min(settings.sequence_tokens or model.trained_context, model.trained_context)
    page_bytes, buffer_bytes = page_stride(kv_layout(model, settings), model.layers), pass_bytes(model, settings)
    ropes = len(set(map(model.rope_of, range(model.layers))))

    def working_bytes(pages: int) -> int:
        rotations = ropes * table_bytes(model.head_size, min(pages * PAGE_TOKENS, context_tokens))
        logits = min(pages, settings.slots) * 4 * model.vocabulary  # a running request holds a page of its own
        return buffer_bytes + rotations + logits

    useful_tokens = settings.slots * context_tokens
    return pool_pages(settings.pool_tokens, useful_tokens, page_bytes, weight_bytes, available_bytes, working_bytes)


def pool_pages(
    asked_tokens: int,
    useful_tokens: int,
    page_bytes: int,
    weight_bytes: int,
    available_bytes: int,
    working_bytes: Callable[[int], int],
) -> int:
    """`asked_tokens` if it fits. If that is 0, what is useful, within half of the most that would fit.

    `working_bytes` is all else that the engine may come to hold with a pool of so many pages.
    """
    spare_bytes = available_bytes - weight_bytes - OVERHEAD_BYTES
    sizes = range(1, spare_bytes // page_bytes + 1)
    fitting = bisect_right(sizes, spare_bytes, key=lambda pages: pages * page_bytes + working_bytes(pages))
    server_bytes = OVERHEAD_BYTES + working_bytes(fitting)
    needs = f"The weights take {weight_bytes >> 20:,} MiB and the server {server_bytes >> 20:,} MiB"
    if fitting < 2:
        raise StartupError(
            f"{needs}, but only {available_bytes >> 20:,} MiB is available. Use a smaller file, or allow more memory."
        )
    pages = pages_for(asked_tokens) or min(pages_for(useful_tokens), fitting // 2)
    if pages > fitting:
        raise StartupError(
            f"-c {asked_tokens} needs {pages * page_bytes >> 20:,} MiB. {needs}, of {available_bytes >> 20:,} MiB "
            f"available. The largest that fits is -c {fitting * PAGE_TOKENS}."
        )
    log.info(
        "Memory: %s MiB available; weights %s MiB; KV pool %s tokens, up to %s MiB as pages are used.",
        *(f"{n:,}" for n in (available_bytes >> 20, weight_bytes >> 20, pages * PAGE_TOKENS, pages * page_bytes >> 20)),
    )
    return pages


class KvPool:
    """Each node holds its own KV heads of every page. A page holds every layer, so memory is committed page by page."""

    def __init__(self, layout: KvLayout, layers: int, pages: int, workers: Workers) -> None:
        self.layout, self._layers, self._workers, self._touched_pages = layout, layers, workers, 0
        self.page_bytes = layers * layout.heads * layout.head_bytes
        self._heads = node_heads(layout.heads, workers.seats)
        strides = [page_stride(replace(layout, heads=len(heads)), layers) if heads else 0 for heads in self._heads]
        self.parts = [reserve(pages * stride).reshape(pages, stride) for stride in strides]
        self._portions = np.array(
            [
                [
                    Portion(heads.start, heads.stop, part.ctypes.data + layer * len(heads) * layout.head_bytes, stride)
                    for heads, part, stride in zip(self._heads, self.parts, strides, strict=True)
                ]
                for layer in range(layers)
            ],
            np.int64,
        )

    def portions(self, layer: int) -> int:
        return int(self._portions[layer].ctypes.data)

    def commit(self, pages: int) -> None:
        """Before the first `pages` are written, since a worker from another node might be the first to write."""
        if pages > self._touched_pages:
            self._workers.touch([part[self._touched_pages : pages].reshape(-1) for part in self.parts])
            self._touched_pages = pages

    def read(self, page: int) -> bytes:
        """Layer by layer, then head by head, however the heads are spread over nodes."""
        return np.concatenate(self._page_parts(page), axis=1).tobytes()

    def write(self, page: int, content: bytes) -> None:
        self.commit(page + 1)
        whole = np.frombuffer(content, np.uint8).reshape(self._layers, self.layout.heads, -1)
        for heads, part in zip(self._heads, self._page_parts(page), strict=True):
            part[:] = whole[:, heads.start : heads.stop]

    def _page_parts(self, page: int) -> list[NDArray[np.uint8]]:
        shapes = [(self._layers, len(heads), self.layout.head_bytes) for heads in self._heads]
        return [part[page, : math.prod(shape)].reshape(shape) for part, shape in zip(self.parts, shapes, strict=True)]
