"""Takes over the products of a model that llama.cpp has loaded, and frees its copy of their weights."""

import ctypes
import logging
import mmap
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from ctypes import c_bool, c_size_t, c_uint32, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any, Final, NamedTuple, Protocol

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from manyslot.gpu_offload.devices import Device
from manyslot.gpu_offload.ggml.graphs import nodes
from manyslot.gpu_offload.ggml.structures import Operation, Tensor
from manyslot.gpu_offload.ggml.threads import Threads
from manyslot.gpu_offload.model import Layout
from manyslot.gpu_offload.products.matrices import QUANTISED, Matrices
from manyslot.gpu_offload.products.streaming import NEVER, streaming_from, time_both_ways
from manyslot.gpu_offload.settings import EMBEDDINGS, MAPPED_MODES, OffloadSettings
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.memory import lock
from manyslot.native.runtime.isa_choice import proven_library
from manyslot.native.tokeniser.llama_library import c_function
from manyslot.native.tokeniser.llama_log import transcribed

log = logging.getLogger(__name__)
RESERVE_GRAPH: Final = "_Z19llama_graph_reserveP13llama_contextjjj"
LARGEST_ADVISED_PASS: Final = 8192
THRESHOLD_VARIABLE: Final = "GGML_OP_OFFLOAD_MIN_BATCH"


class Loaded(Protocol):
    """A model that llama.cpp has loaded without its own repacking, and without pinning it for a GPU."""

    path: Path
    settings: OffloadSettings
    layout: Layout
    context: Any
    ids: int  # so many of a pass's tokens may have outputs


class Weight(NamedTuple):
    tensor: Tensor
    rows_per_token: float  # that each of its matrices multiplies, on average

    @property
    def nbytes(self) -> int:
        return int(self.tensor.nb[3])


@contextmanager
def our_products(model: Loaded, threads: Threads) -> Iterator[None]:
    """llama.cpp's tensors end up pointing into a mapping of the file, which the CPU's products never read.

    A GPU streams from there, and so would any operation that we do not compute.
    """
    file = GgufFile(model.path)
    weights = [weight for name, weight in _multiplied_on_cpu(model).items() if name in file.tensors]
    if not weights:
        yield
        return
    library, mapping_of = proven_library(model.settings.isa), cache(_mapping)

    def leave_in_file(tensor: Tensor) -> None:
        stored = file.tensors[tensor.name.decode()]
        if _is_left_in_file(tensor, model.settings):
            _free_pages(tensor.data, stored.nbytes)
            tensor.data = mapping_of(stored.path)[stored.offset :].ctypes.data

    matrices = Matrices([weight.tensor for weight in weights], library, threads, leave_in_file)
    if "mlock" in model.settings.load_mode:
        lock(matrices.arenas)
    sizes = len(weights), f"{sum(arena.nbytes for arena in matrices.arenas) >> 20:,}"
    log.info("Kernels: %s, for the %d quantised tensors on the CPU (%s MiB).", library.description, *sizes)
    gpus = [device for device in model.layout.devices if device.takes_streams]
    is_ours_to_choose = gpus and model.settings.streams and THRESHOLD_VARIABLE not in os.environ
    tokens = _streaming_tokens(model, weights, threads, gpus[0]) if is_ours_to_choose else None
    with streaming_from(tokens, gpus) if tokens else nullcontext():
        yield


def _multiplied_on_cpu(model: Loaded) -> dict[str, Weight]:
    """Reads llama.cpp's graphs. In that of a single token, no weight is streamed away."""
    reserve = partial(c_function(RESERVE_GRAPH, c_void_p, c_void_p, c_uint32, c_uint32, c_uint32), model.context)
    is_host, found = c_function("ggml_backend_buffer_is_host", c_bool, c_void_p), {}
    for tokens in (1, llama_cpp.llama_n_ubatch(model.context)):  # the largest comes last, for its scratch to stay
        with transcribed() as said:
            graph = reserve(tokens, 1, min(tokens, model.ids))
        if not graph:
            raise StartupError(f"llama.cpp cannot run {model.path}: {said.reason}. Lower -c, -ub or -ngl.")
        for node in (node for node in nodes(graph) if node.op in (Operation.MUL_MAT, Operation.MUL_MAT_ID)):
            tensor = Tensor.from_address(node.src[0])
            is_whole = not tensor.view_src and tensor.ne[3] == 1
            if tensor.type in QUANTISED and is_whole and tensor.buffer and is_host(tensor.buffer):
                rows_per_token = node.ne[1] / tensor.ne[2] if node.op == Operation.MUL_MAT_ID else 1
                found[tensor.name.decode()] = Weight(tensor, rows_per_token)
    return found


def _is_left_in_file(tensor: Tensor, settings: OffloadSettings) -> bool:
    """Look-ups read the embeddings too, so llama.cpp keeps a copy of those that it has read or locked."""
    return tensor.name.decode() != EMBEDDINGS or settings.load_mode in MAPPED_MODES


def _mapping(path: Path) -> NDArray[np.uint8]:
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)


def _free_pages(address: int, size_bytes: int) -> None:
    """Frees those that lie wholly within the range, be they mapped, read or locked."""
    first, end, libc = address + -address % mmap.PAGESIZE, address + size_bytes, ctypes.CDLL(None)
    pages = c_void_p(first), c_size_t(max(0, end - end % mmap.PAGESIZE - first))
    libc.munlock(*pages)
    libc.madvise(*pages, mmap.MADV_DONTNEED)


def _streaming_tokens(model: Loaded, weights: list[Weight], threads: Threads, gpu: Device) -> int:
    """Times the size of tensor that makes up most of the bytes, on the GPU that llama.cpp would stream to."""
    sizes = Counter(weight.nbytes for weight in weights)
    usual = max(weights, key=lambda weight: weight.nbytes * sizes[weight.nbytes])
    with transcribed():
        timings = time_both_ways(usual.tensor, threads, gpu)
    if _is_left_in_file(usual.tensor, model.settings):  # freeing a copy's pages would zero it
        _free_pages(usual.tensor.data, usual.nbytes)
    tokens = timings.fewest_tokens(usual.rows_per_token) if timings else NEVER
    if tokens <= llama_cpp.llama_n_ubatch(model.context):
        log.info("A pass of %d tokens or more streams them to %s, which was timed to be faster.", tokens, gpu.name)
        return tokens
    cure = "" if tokens > LARGEST_ADVISED_PASS else f" It would pay from -b and -ub {tokens}."
    log.info("No pass streams them to %s, which was timed to be slower.%s", gpu.name, cure)
    return NEVER
