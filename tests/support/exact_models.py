"""Random models whose every byte is the same on any CPU, and with any release of numpy."""

import hashlib
import math
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from manyslot.bench import random_model
from manyslot.native.files.gguf_writer import PlannedTensor, write_gguf
from manyslot.native.runtime.decoding import decode


class ExactRandom:
    """The methods of numpy's generator that random models use. numpy's own call libm, and may change."""

    def __init__(self, seed):
        self._seed = seed.encode()

    def _draw(self, size, dtype):
        self._seed += b"+"
        count = np.prod(size) * np.dtype(dtype).itemsize
        return np.frombuffer(bytearray(hashlib.shake_128(self._seed).digest(count)), dtype).reshape(size)

    def integers(self, bound, size, dtype=np.uint64):
        return self._draw(size, dtype) & dtype(bound - 1) if bound.bit_count() == 1 else self._draw(size, dtype) % bound

    def choice(self, options, size):
        return np.array(options)[self.integers(len(options), size)]

    def uniform(self, low, high, size):
        return low + (high - low) * (self._draw(size, np.uint32) / 2**32)

    def standard_normal(self, size, dtype):
        """Only the mean and the deviation are a normal distribution's."""
        return self.uniform(-math.sqrt(3), math.sqrt(3), size).astype(dtype)


@cache
def deviation_at_unit_scale(kind):
    blocks = random_model.random_blocks(kind, 1 << 14, 1.0, ExactRandom(kind.name))
    weights = decode(blocks, kind).astype(np.float64).ravel()
    return math.sqrt(math.fsum(weights * weights) / len(weights))


def write_exact_model(path, shape, quant):
    """Returns a digest of its tensors."""
    header, tensors = shape.header("exact"), shape.derived_tensors()
    random_model.add_vocabulary(header, shape.vocabulary_size, adds_bos=False)
    for name, sizes in shape.weight_shapes().items():
        random, count = ExactRandom(name), math.prod(sizes)
        if random_model.is_vector(name, sizes):
            kind, content = Kind.F32, random_model.vector_weights(name, count, shape, random)
        else:
            kind = random_model.matrix_kind(name, sizes[-1], shape, quant)
            deviation = random_model.matrix_deviation(name, sizes[-1], shape)
            if kind in random_model.FLOAT_KINDS:
                content = gguf.quantize(random.standard_normal(count, np.float32) * np.float32(deviation), kind)
            else:
                content = random_model.random_blocks(kind, count, deviation / deviation_at_unit_scale(kind), random)
        tensors.append(PlannedTensor(name, sizes, kind, [content]))
    write_gguf(path, header, tensors)
    return digest(*(chunk for tensor in tensors for chunk in tensor.chunks))


def digest(*arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
