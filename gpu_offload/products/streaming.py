"""Decides from how many tokens a pass streams the CPU's weights to a GPU, and has them multiplied there.

llama.cpp does so from 32 tokens, whatever the CPU. Beside a large one, that would slow every step of 32 users.
"""

import ctypes
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from ctypes import addressof, c_bool, c_char_p, c_size_t, c_void_p
from typing import Final, NamedTuple

from manyslot.gpu_offload.devices import Device
from manyslot.gpu_offload.ggml.callbacks import Node, callback
from manyslot.gpu_offload.ggml.graphs import SmallGraph
from manyslot.gpu_offload.ggml.structures import F32, DeviceInterface, Operation, Tensor
from manyslot.gpu_offload.ggml.threads import Threads
from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.value import Value
from manyslot.native.tokeniser.llama_library import c_function

FEWEST_TOKENS: Final = 32
NEVER: Final = 1 << 62
TIMED_ROWS, TIMED_BYTES, TRIALS = 128, 64 << 20, 3


class Timings(NamedTuple):
    """The seconds that the same weights take."""

    copy: float
    row_on_cpu: float
    row_on_gpu: float

    def fewest_tokens(self, rows_per_token: float) -> int:
        """An expert gets less than a row from each token. The result is a multiple of `FEWEST_TOKENS`."""
        if self.row_on_cpu <= self.row_on_gpu:
            return NEVER
        tokens = self.copy / (self.row_on_cpu - self.row_on_gpu) / rows_per_token
        return math.ceil(tokens / FEWEST_TOKENS) * FEWEST_TOKENS


def time_both_ways(weights: Tensor, threads: Threads, device: Device) -> Timings | None:
    """Returns None if the device lacks the room or the kernel. `weights` has our traits."""
    matrices = min(weights.ne[2], max(1, TIMED_BYTES // weights.nb[2]))
    gpu = c_function("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)(device.address, None)
    with ExitStack() as stack:
        stack.callback(c_function("ggml_backend_free", None, c_void_p), gpu)
        on_cpu, on_gpu = (stack.enter_context(closing(SmallGraph(backend))) for backend in (threads.backend, gpu))
        ours, copy = (graph.tensor(weights.type, *weights.ne[:2], matrices) for graph in (on_cpu, on_gpu))
        ours.data, ours.extra = weights.data, weights.extra
        here, there = (
            graph.call("ggml_mul_mat", matrix, graph.tensor(F32, weights.ne[0], TIMED_ROWS, matrices))
            for graph, matrix in ((on_cpu, ours), (on_gpu, copy))
        )
        is_supported = c_function("ggml_backend_supports_op", c_bool, c_void_p, c_void_p)(gpu, addressof(there))
        if not (is_supported and on_cpu.finish(here) and on_gpu.finish(there)):
            return None
        send = c_function("ggml_backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)
        copy_seconds = least_seconds(lambda: send(addressof(copy), weights.data, 0, matrices * weights.nb[2]))
        return Timings(copy_seconds, *(least_seconds(graph.compute) / TIMED_ROWS for graph in (on_cpu, on_gpu)))


def least_seconds(work: Callable[[], None]) -> float:
    """The first trial also pays for page faults and for compiling shaders."""
    times = []
    for _ in range(TRIALS):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def offload_op(e: Emitter, fewest_tokens: int, device: Value, address: Value) -> Value:
    """Counts a node's tokens as ggml's GPU back ends do."""
    node = Node(e, address)
    tokens, operation = node.rows, node[Tensor.op]
    for kind, axis in ((Operation.MUL_MAT, 1), (Operation.MUL_MAT_ID, 2), (Operation.ROPE, 2)):
        tokens = node.size(axis).where(operation.equals(kind.value), tokens)
    return (tokens >= fewest_tokens) & operation.equals(Operation.GET_ROWS.value).equals(0)


@contextmanager
def streaming_from(fewest_tokens: int, devices: Sequence[Device]) -> Iterator[None]:
    """Each back end reads its own threshold once, before we can time anything. So its function is replaced."""
    with ExitStack() as stack:
        for interface in (DeviceInterface.from_address(device.address) for device in devices):
            stack.callback(setattr, interface, "offload_op", interface.offload_op)
            interface.offload_op = ctypes.c_void_p(callback(offload_op, fewest_tokens))
        yield
