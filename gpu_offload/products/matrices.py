"""Repacks tensors for our matmul, each node's share into that node's memory, and hands their products to it."""

from collections.abc import Callable, Sequence
from typing import Final

import numpy as np
from numpy.typing import NDArray

from manyslot.gpu_offload.ggml.structures import Tensor
from manyslot.gpu_offload.ggml.threads import Threads
from manyslot.gpu_offload.products.extension import extension
from manyslot.gpu_offload.products.product import MOST_TILE_ROWS, Traits
from manyslot.native.compiler.emitter import CACHE_LINE_BYTES
from manyslot.native.compiler.library import Library
from manyslot.native.host.memory import reserve
from manyslot.native.host.shares import node_tiles
from manyslot.native.kernels.matmul.description import Quantised
from manyslot.native.kernels.matmul.encode import Encode, Encoding
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.kernels.matmul.on_amx import matmul_for
from manyslot.native.kernels.portions import Portion
from manyslot.native.kernels.rows import Repack, RepackArguments
from manyslot.native.layers.graph import row_stride

QUANTISED: Final = {int(kind): each for kind, each in FORMATS.items() if isinstance(each, Quantised)}


class Matrices:
    """A tensor's third axis counts its matrices. They are multiplied by our kernels for as long as this lives."""

    def __init__(
        self, tensors: Sequence[Tensor], library: Library, threads: Threads, when_read: Callable[[Tensor], None]
    ) -> None:
        assert library.isa.tile_rows <= MOST_TILE_ROWS
        self._library, self._threads, self._kept = library, threads, list[NDArray[np.int64]]()
        self._widest_row = max(tensor.ne[0] for tensor in tensors)
        node_bytes = sum(tensor.ne[2] * self._portion_bytes(tensor) for tensor in tensors)
        self.arenas = [reserve(int(size)) for size in np.atleast_1d(node_bytes)]
        self._unused_at = np.array([arena.ctypes.data for arena in self.arenas], np.int64)
        for tensor in tensors:
            portions = np.array([self._repack(tensor, matrix) for matrix in range(tensor.ne[2])], np.int64)
            traits = np.array(self._traits(tensor, portions), np.int64)
            self._kept += portions, traits
            tensor.extra = traits.ctypes.data
            when_read(tensor)

    def _shares(self, tensor: Tensor) -> list[range]:
        return node_tiles(-(-tensor.ne[1] // self._library.isa.tile_rows), self._threads.seats)

    def _portion_bytes(self, tensor: Tensor) -> NDArray[np.int64]:
        """Returns what one of its matrices takes on each node."""
        weights = QUANTISED[tensor.type]
        tile_bytes = tensor.ne[0] // weights.block_values * weights.block_bytes * self._library.isa.tile_rows
        lines = [-(-len(share) * tile_bytes // CACHE_LINE_BYTES) for share in self._shares(tensor)]
        return np.array(lines, np.int64) * CACHE_LINE_BYTES

    def _repack(self, tensor: Tensor, matrix: int) -> NDArray[np.int64]:
        shares = self._shares(tensor)
        portions = np.array([Portion(s.start, s.stop, at, 0) for s, at in zip(shares, self._unused_at, strict=True)])
        self._unused_at += self._portion_bytes(tensor)
        source = tensor.data + matrix * tensor.nb[2]
        arguments = np.array(RepackArguments(source, tensor.ne[1], tensor.nb[1], portions.ctypes.data, 0), np.int64)
        self._threads.run_tiles(self._library.address(Repack(QUANTISED[tensor.type])), arguments, shares[-1].stop)
        return portions

    def _traits(self, tensor: Tensor, portions: NDArray[np.int64]) -> Traits[int]:
        library, weights = self._library, QUANTISED[tensor.type]
        encoding = Encoding.for_weights(weights, library.isa)
        stride = row_stride(encoding.row_bytes(self._widest_row))  # each stride is another kernel to compile
        return Traits(
            methods=extension().methods,
            barrier=extension().barrier,
            workers=self._threads.workers.ctypes.data,
            encode=library.address(Encode("plain", encoding, adds=False)),
            matmul=library.address(matmul_for(library, weights, stride)),
            activation_bytes=encoding.row_bytes(tensor.ne[0]),
            activation_stride=stride,
            tile_rows=library.isa.tile_rows,
            portions=portions.ctypes.data,
            portions_stride=portions.strides[0],
        )
