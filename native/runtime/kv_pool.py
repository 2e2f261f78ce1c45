"""The pages that hold keys and values."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise, zip_longest

import numpy as np
from numpy.typing import NDArray

from manyslot.native.host.memory import HUGE_PAGE_BYTES, reserve
from manyslot.native.host.shares import head_teams, node_workers
from manyslot.native.kernels.attention.kv_layout import PageLayout
from manyslot.native.kernels.portions import Portion
from manyslot.native.runtime.workers import Workers

MOST_PADDING_BYTES = 16 << 10


def page_stride(layouts: Collection[PageLayout]) -> int:
    """An odd number of units: at a power of two, one head's pages would all compete for the same cache sets."""
    unit = math.gcd(*(layout.head_bytes for layout in layouts))
    size_bytes = sum(layout.heads * layout.head_bytes for layout in layouts)
    if not size_bytes or size_bytes // unit % 2:
        return size_bytes
    while unit > MOST_PADDING_BYTES and unit % 2 == 0:
        unit //= 2
    return size_bytes + unit


class KvPool:
    """Each team of nodes holds its own KV heads of every page. A page has every layer, so it is committed at once."""

    def __init__(self, layouts: Mapping[int, PageLayout], pages: int, workers: Workers, window_tokens: int = 0) -> None:
        """`layouts` has the layers that store KV, by their numbers. With `window_tokens`, this is a `WindowPool`."""
        self.window_tokens = window_tokens
        self.layouts, self.pages, self._workers, self._touched_pages = layouts, pages, workers, 0
        self.page_bytes = sum(layout.heads * layout.head_bytes for layout in layouts.values())
        self._nodes = len(node_workers(workers.seats))
        count = min([self._nodes, *(layout.heads for layout in layouts.values())])
        self.teams = {number: head_teams(layout.heads, count, workers.seats) for number, layout in layouts.items()}
        self.parts: list[NDArray[np.uint8]] = []
        self._part_nodes = [team.nodes for team in next(iter(self.teams.values()))]
        portions, columns = [], []
        for teams in zip(*self.teams.values(), strict=True):
            heads = [team.heads for team in teams]
            held = [replace(layout, heads=len(own)) for layout, own in zip(layouts.values(), heads, strict=True)]
            stride = page_stride(held)
            self.parts.append(part := reserve(pages * stride).reshape(pages, stride))
            edges = [0, *accumulate(layout.heads * layout.head_bytes for layout in held)]
            starts = zip(heads, edges[:-1], strict=True)
            portions.append([Portion(own.start, own.stop, part.ctypes.data + at, stride) for own, at in starts])
            columns.append([part[:, start:end] for start, end in pairwise(edges)])
        self._portions = dict(zip(layouts, np.array(portions, np.int64).swapaxes(0, 1).copy(), strict=True))
        self._columns: list[NDArray[np.uint8]] = [column for layer in zip(*columns, strict=True) for column in layer]

    def portions(self, layer: int) -> int:
        return int(self._portions[layer].ctypes.data)

    def only_place(self, layer: int) -> tuple[int, int]:
        """Returns the address in page 0, and the stride of the pages, of what has a single head."""
        ((_, _, address, stride),) = self._portions[layer].tolist()
        return address, stride

    def area(self, layer: int) -> NDArray[np.uint8]:
        """The same, for Python: a row for each page."""
        (_,) = self.parts
        return self._columns[list(self.layouts).index(layer)]

    def commit(self, pages: int) -> None:
        """Before the first `pages` are written, since a worker from another node might be the first to write."""
        if pages <= self._touched_pages:
            return
        regions: list[list[NDArray[np.uint8]]] = [[] for _ in range(self._nodes)]
        for part, nodes in zip(self.parts, self._part_nodes, strict=True):
            memory, start, end = part.reshape(-1), self._touched_pages * part.shape[1], pages * part.shape[1]
            turn_bytes = HUGE_PAGE_BYTES if len(nodes) > 1 else end
            for turn in range(start // turn_bytes, -(-end // turn_bytes)):
                own = memory[max(start, turn * turn_bytes) : min(end, (turn + 1) * turn_bytes)]
                regions[nodes[turn % len(nodes)]].append(own)
        for one_each in zip_longest(*regions, fillvalue=memory[:0]):
            self._workers.touch(one_each)
        self._touched_pages = pages

    def read(self, page: int) -> bytes:
        """Layer by layer, then head by head, however the heads are spread over nodes."""
        return np.concatenate([column[page] for column in self._columns]).tobytes()

    def write(self, page: int, content: bytes) -> None:
        self.commit(page + 1)
        rest = np.frombuffer(content, np.uint8)
        for column in self._columns:
            column[page], rest = rest[: column.shape[1]], rest[column.shape[1] :]
