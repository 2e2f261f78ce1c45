"""The products by which an instruction set proves itself. `python -m manyslot.native.runtime.proof NAME` runs them."""

import hashlib
import itertools
import json
import math
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from manyslot.native.compiler.amx import Amx
from manyslot.native.compiler.library import Kernel, Library
from manyslot.native.host.memory import reserve
from manyslot.native.kernels.matmul.description import Quantised
from manyslot.native.kernels.matmul.encode import Encode, EncodeArguments, Encoding
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.kernels.matmul.matmul import Matmul, MatmulArguments
from manyslot.native.kernels.matmul.on_amx import MatmulOnAmx, planes_of
from manyslot.native.kernels.portions import Portion
from manyslot.native.kernels.rows import Repack, RepackArguments
from manyslot.native.runtime.workers import KERNEL

# Between them they have an offset, a bias, a look-up, signed codes and negative factors: every primitive of a matmul.
KINDS = (Kind.Q4_0, Kind.Q4_K, Kind.IQ4_XS)
TOKEN_COUNTS = (*range(1, 8), 17, 31, 45)  # every round, then enough to unpack weights
ACTIVATION_STRIDE = 81 * 64
TIMED_KINDS, TIMED_COUNTS = (Kind.Q4_0, Kind.Q4_K), (8, 12, 16, 24, 32, 48, 64, 128, 256)
TIMED_ROWS, TIMED_COLUMNS = 512, 4096
LEAST_SPEEDUP = 1.15  # a margin for what one core cannot show: the clock falls when all of them use AMX
Way = Callable[[Quantised], Kernel]


def vector_matmul(weights: Quantised) -> Kernel:
    return Matmul(weights, ACTIVATION_STRIDE)


def amx_matmul(weights: Quantised) -> Kernel:
    return MatmulOnAmx(weights, ACTIVATION_STRIDE, fewest_tokens=1)


def noise(seed: str, *shape: int) -> NDArray[np.uint8]:
    """Is the same with any release of numpy, unlike its generators."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(math.prod(shape)), np.uint8).reshape(shape).copy()


def noisy_blocks(kind: Kind, rows: int, columns: int) -> NDArray[np.uint8]:
    weights = FORMATS[kind]
    blocks = noise(kind.name, rows, columns // weights.block_values, weights.block_bytes)
    for name in weights.fields.keys() & {"scale", "minimum"}:  # a half's upper byte holds its exponent
        blocks[..., weights.fields[name].at + 1] &= 0xAF
        blocks[..., weights.fields[name].at + 1] |= 0x20
    return blocks


class Product:
    """Holds a repacked matrix and encoded activations, and multiplies them on the calling thread."""

    def __init__(self, library: Library, kind: Kind, blocks: NDArray[np.uint8], floats: NDArray[np.float32]) -> None:
        weights = FORMATS[kind]
        assert isinstance(weights, Quantised)
        self._library, self.weights = library, weights
        rows, (tokens, self._columns) = len(blocks), floats.shape
        self.tiles = rows // library.isa.tile_rows
        self.matrix = reserve(blocks[..., 0].size * weights.block_bytes, huge_pages=False)
        self._portions = np.array(Portion(0, self.tiles, self.matrix.ctypes.data, 0), np.int64)
        repack = RepackArguments(blocks.ctypes.data, rows, blocks[0].nbytes, self._portions.ctypes.data, 0)
        self._run(Repack(self.weights), repack, self.tiles)
        self.activations = reserve(tokens * ACTIVATION_STRIDE, huge_pages=False)
        source, target = (floats.ctypes.data, floats[0].nbytes), (self.activations.ctypes.data, ACTIVATION_STRIDE)
        encode = EncodeArguments(*source, self._columns, *target, 0, 0, int(np.float32(1).view(np.int32)), 0)
        self._run(Encode("plain", Encoding.for_weights(self.weights, library.isa), False), encode, tokens)
        self._outputs = reserve(4 * tokens * rows, huge_pages=False).view(np.float32).reshape(tokens, rows)

    @classmethod
    def of_noise(cls, library: Library, kind: Kind, rows: int, columns: int, tokens: int) -> "Product":
        floats = noise("activations", tokens, 2 * columns).view("<i2").astype(np.float32)
        return cls(library, kind, noisy_blocks(kind, rows, columns), floats)

    def multiply(self, kernel: Kernel, tokens: int) -> NDArray[np.float32]:
        count, outputs = np.array(tokens, np.int64), self._outputs[:tokens]
        inputs = self._portions.ctypes.data, self._columns, self.activations.ctypes.data, count.ctypes.data
        self._run(kernel, MatmulArguments(*inputs, outputs.ctypes.data, outputs[0].nbytes, 0), self.tiles)
        return outputs

    def _run(self, kernel: Kernel, arguments: tuple[int, ...], tiles: int) -> None:
        stored = np.array(arguments, np.int64)
        call, address = KERNEL(self._library.address(kernel)), stored.ctypes.data
        for tile in range(tiles):
            call(address, tile, 0)


def ways_of(library: Library) -> list[Way]:
    return [vector_matmul, amx_matmul] if isinstance(library.isa, Amx) else [vector_matmul]


def digests_of(library: Library) -> list[str]:
    """Returns one for each way in which the set multiplies. All must equal the stored digest."""
    ways = ways_of(library)
    digests = [hashlib.sha256() for _ in ways]
    for kind in KINDS:
        product = Product.of_noise(library, kind, 64, 768, max(TOKEN_COUNTS))
        for way, digest in zip(ways, digests, strict=True):
            for tokens in TOKEN_COUNTS:
                outputs = product.multiply(way(product.weights), tokens)
                digest.update(outputs.data)
                outputs[:] = np.nan
    return [digest.hexdigest()[:16] for digest in digests]


def time_products(library: Library) -> dict[str, float]:
    """Returns the best GOP/s of one core on a cached matrix, by format, way and count of tokens."""
    gops: dict[str, float] = defaultdict(float)
    for kind in TIMED_KINDS:
        product = Product.of_noise(library, kind, TIMED_ROWS, TIMED_COLUMNS, max(TIMED_COUNTS))
        # Each way keeps its turn for some milliseconds, since AMX changes the clock for about one.
        for way, _, tokens in itertools.product(ways_of(library) * 4, range(4), TIMED_COUNTS):
            kernel, name, began = way(product.weights), timing_name(kind, way, tokens), time.perf_counter()
            product.multiply(kernel, tokens)
            gops[name] = max(gops[name], 2e-9 * TIMED_ROWS * TIMED_COLUMNS * tokens / (time.perf_counter() - began))
    return gops


def timing_name(kind: Kind, way: Way, tokens: int) -> str:
    return f"{kind.name}{' on AMX' if way is amx_matmul else ''} x {tokens}"


def where_amx_pays(gops: Mapping[str, float]) -> dict[str, int]:
    """Finds, for each kind of weights, the count of tokens from which on every count gains enough."""
    found = {}
    for kind, tokens in itertools.product(TIMED_KINDS, reversed(TIMED_COUNTS)):
        later = [count for count in TIMED_COUNTS if count >= tokens]
        rates = ([gops.get(timing_name(kind, way, count), 0) for way in (vector_matmul, amx_matmul)] for count in later)
        if all(on_amx > LEAST_SPEEDUP * on_vectors for on_vectors, on_amx in rates):
            found[planes_of(FORMATS[kind])] = tokens
    return found


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    library = Library(sys.argv[1])
    digests, gops = digests_of(library), time_products(library)
    print(json.dumps({"digests": digests, "gops": gops, "matrix_unit_tokens": where_amx_pays(gops)}))
