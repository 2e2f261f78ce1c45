"""Reads a file's weights: vectors as floats, and matrices repacked, with each node's share in that node's arena."""

import hashlib
import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES
from manyslot.native.compiler.library import Library
from manyslot.native.files.gguf_file import GgufFile, Tensor
from manyslot.native.host.memory import reserve
from manyslot.native.host.shares import node_tiles
from manyslot.native.kernels.matmul.description import Format
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.kernels.matmul.stripes import STRIPES, Striping
from manyslot.native.kernels.portions import Portion
from manyslot.native.kernels.rows import Repack, RepackArguments
from manyslot.native.runtime.decoding import decode
from manyslot.native.runtime.file_rows import FileRows, stays_in_file
from manyslot.native.runtime.workers import Workers

log = logging.getLogger(__name__)
STAGING_BYTES = 4 << 20
PROGRESS_SECONDS = 2.0
READ_AHEAD_BYTES = 256 << 10  # half of a small L2
ROUTER_INPUT_SCALE = "ffn_gate_inp.scale"  # despite its name, Gemma 4's norm before the router


@dataclass(frozen=True)
class Matrix:
    tensors: list[Tensor]  # whose rows it holds, all of one format
    format: Format
    rows: int  # each tensor's, rounded up to whole tiles
    columns: int
    tiles: int
    parts: list[NDArray[np.uint8]]  # one per node
    portions: NDArray[np.int64]  # the same, for kernels
    biases: NDArray[np.float32] | None = None  # one for each row

    def first_streams(self, striping: Striping, tiles: range) -> list[tuple[int, int]]:
        """Where each stream of these tiles' weights starts, and how far it is worth fetching ahead."""
        first, end, address, _ = next(portion for portion in self.portions.tolist() if tiles.start < portion[1])
        blocks = self.columns // self.format.block_values
        wanted = min(len(tiles) * blocks, READ_AHEAD_BYTES // (striping.block_bytes * striping.tile_rows))
        distance, skipped = (end - first) * blocks * striping.stripe_bytes, (tiles.start - first) * blocks
        sizes = enumerate([striping.stripe_bytes] * STRIPES + [striping.rest_bytes])
        starts = ((address + index * distance + skipped * size, size) for index, size in sizes)
        return [(start, start + wanted * size) for start, size in starts]


@dataclass(frozen=True)
class ExpertMatrices:
    matrices: list[Matrix]  # one per expert, all of one shape and format
    portions: NDArray[np.int64]  # theirs, in one array
    biases: NDArray[np.float32] | None = None  # for each expert, one for each row


def repacked_bytes(tensor: Tensor) -> int:
    """A format that is recoded takes a little more than in the file."""
    weights = FORMATS.get(tensor.kind)
    return math.prod(tensor.shape) // weights.block_values * weights.block_bytes if weights else tensor.nbytes


def loaded_tensors(file: GgufFile) -> list[Tensor]:
    return [tensor for name, tensor in file.tensors.items() if not stays_in_file(file, name)]


def loaded_bytes(file: GgufFile) -> int:
    return sum(map(repacked_bytes, loaded_tensors(file)))


def scale_name(name: str) -> str:
    """Names the tensor, if a file has it, whose number multiplies this matrix. Each expert has its own number."""
    return f"{name.removesuffix('.weight')}.scale"


def runs_of_one_format(file: GgufFile, names: Iterable[str]) -> list[list[Tensor]]:
    """A vector counts as a matrix of one row."""
    tensors = (t if len(t.shape) > 1 else replace(t, shape=(1, *t.shape)) for t in (file.tensors[n] for n in names))
    return [list(run) for _, run in groupby(tensors, lambda tensor: tensor.kind)]


class Weights:
    """Matrices lie in the order in which they are asked for."""

    def __init__(self, file: GgufFile, library: Library, workers: Workers) -> None:
        self._file, self._library, self._workers = file, library, workers
        self._tile_rows = library.isa.tile_rows
        tensors = loaded_tensors(file)
        self.widest_row = max(tensor.shape[-1] for tensor in tensors if len(tensor.shape) > 1)
        self._total_bytes, self._read_bytes, self._reported_at = sum(map(repacked_bytes, tensors)), 0, time.monotonic()
        # Padding and rounding each add at most a tile to a node's share of a tensor. What is unused costs nothing.
        spare_bytes = sum(math.prod(t.shape[:-2]) * (2 * self._tile_bytes(t) + CACHE_LINE_BYTES) for t in tensors)
        self._unused = [reserve(len(share) + spare_bytes) for share in node_tiles(self._total_bytes, workers.seats)]
        self._stacks: dict[tuple[str, ...], list[Matrix]] = {}
        self._experts: list[ExpertMatrices] = []
        self._vectors: dict[str, NDArray[np.float32]] = {}
        self._scales: list[NDArray[np.float32]] = []

    @property
    def matrices(self) -> list[Matrix]:
        lists = (*self._stacks.values(), *(experts.matrices for experts in self._experts))
        return [matrix for matrices in lists for matrix in matrices]

    def vector(self, name: str) -> NDArray[np.float32]:
        if name not in self._vectors:
            tensor = self._file.tensors[name]
            self._vectors[name] = decode(self._file.read(tensor), tensor.kind).reshape(tensor.shape)
        return self._vectors[name]

    def in_file(self, name: str) -> FileRows:
        """A sample of its rows stands for it in the digest."""
        rows = FileRows(self._file.tensors[name])
        self._vectors[name] = rows.sample()
        return rows

    def stack(self, *names: str) -> list[Matrix]:
        """The tensors' rows, one after another. Neighbours of one format become one matrix, and so one operation."""
        if names not in self._stacks:
            self._stacks[names] = [self._load(run) for run in runs_of_one_format(self._file, names)]
        return self._stacks[names]

    def experts(self, *names: str) -> list[ExpertMatrices]:
        """As `stack`, for each expert. Every expert is spread over all nodes, since a token may choose any."""
        loaded = []
        for run in runs_of_one_format(self._file, names):
            matrices = [self._load([tensor.slice(index) for tensor in run], index) for index in range(run[0].shape[0])]
            loaded.append(ExpertMatrices(matrices, np.stack([matrix.portions for matrix in matrices])))
        self._experts += loaded
        return loaded

    def streams(self, matrix: Matrix, part: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        """A node's part, cut into its stripes and the rest. Each holds every tile, in order."""
        striping = matrix.format.striping(self._library.isa)
        stripe_bytes = len(part) // (striping.block_bytes * striping.tile_rows) * striping.stripe_bytes
        return np.split(part, stripe_bytes * np.arange(1, STRIPES + 1))

    def digest(self) -> str:
        """The same however the weights are spread over nodes."""
        digest = hashlib.sha256()
        for matrix in self.matrices:
            for stream in zip(*(self.streams(matrix, part) for part in matrix.parts), strict=True):
                for piece in stream:
                    digest.update(piece.data)
        for vector in self._vectors.values():
            digest.update(vector.data)
        return digest.hexdigest()

    def _tile_bytes(self, tensor: Tensor) -> int:
        return repacked_bytes(tensor) // math.prod(tensor.shape[:-1]) * self._tile_rows

    def _load(self, tensors: list[Tensor], expert: int = 0) -> Matrix:
        tile_counts, tile_bytes = [-(-t.shape[0] // self._tile_rows) for t in tensors], self._tile_bytes(tensors[0])
        shares = node_tiles(sum(tile_counts), self._workers.seats)
        parts = [self._allocate(node, len(share) * tile_bytes) for node, share in enumerate(shares)]
        self._workers.touch(parts)
        scales = self._tile_scales(tensors, tile_counts, expert)
        portions = np.array(
            [Portion(s.start, s.stop, p.ctypes.data, scales) for s, p in zip(shares, parts, strict=True)]
        )
        for index, tensor in enumerate(tensors):
            self._repack(tensor, range(sum(tile_counts[:index]), sum(tile_counts[: index + 1])), portions)
        return self._matrix(tensors, parts, portions)

    def _tile_scales(self, tensors: list[Tensor], tile_counts: list[int], expert: int) -> int:
        """Returns their address, or 0 if the file scales none of the tensors."""
        names = [scale_name(tensor.name) for tensor in tensors]
        present = {name for name in names if name in self._file.tensors and not name.endswith(ROUTER_INPUT_SCALE)}
        if not present:
            return 0
        scales = [self.vector(name)[expert] if name in present else 1 for name in names]
        self._scales.append(np.array(scales, np.float32).repeat(tile_counts))
        return self._scales[-1].ctypes.data

    def _matrix(self, tensors: list[Tensor], parts: list[NDArray[np.uint8]], portions: NDArray[np.int64]) -> Matrix:
        tiles = sum(-(-tensor.shape[0] // self._tile_rows) for tensor in tensors)
        weights, columns = FORMATS[tensors[0].kind], tensors[0].shape[1]
        return Matrix(tensors, weights, tiles * self._tile_rows, columns, tiles, parts, portions)

    def _allocate(self, node: int, size_bytes: int) -> NDArray[np.uint8]:
        unused = self._unused[node]
        assert size_bytes <= len(unused), "a tensor was loaded twice"
        self._unused[node] = unused[size_bytes + -size_bytes % CACHE_LINE_BYTES :]
        return unused[:size_bytes]

    def _repack(self, tensor: Tensor, tiles: range, portions: NDArray[np.int64]) -> None:
        kernel, row_bytes = self._library.address(Repack(FORMATS[tensor.kind])), tensor.nbytes // tensor.shape[0]
        tile_bytes = row_bytes * self._tile_rows
        chunk_tiles = max(1, STAGING_BYTES // tile_bytes)
        staging = np.empty(chunk_tiles * tile_bytes, np.uint8)
        for first in range(0, len(tiles), chunk_tiles):
            count, skipped = min(chunk_tiles, len(tiles) - first), first * tile_bytes
            chunk = staging[: min(count * tile_bytes, tensor.nbytes - skipped)]
            self._file.read_into(chunk, tensor, skipped)
            rows = len(chunk) // row_bytes
            arguments = RepackArguments(chunk.ctypes.data, rows, row_bytes, portions.ctypes.data, tiles[first])
            self._workers.run_tiles(kernel, np.array(arguments, np.int64), count)
        self._read_bytes += repacked_bytes(tensor)
        if time.monotonic() - self._reported_at > PROGRESS_SECONDS:
            log.info("Reading the weights: %d%%", 100 * self._read_bytes // self._total_bytes)
            self._reported_at = time.monotonic()
