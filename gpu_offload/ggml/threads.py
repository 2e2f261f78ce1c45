"""ggml's threads. Our kernels run on them too, since a second pool would spin on the same cores."""

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p
from typing import Final, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from manyslot.gpu_offload.ggml.back_ends import back_end_function
from manyslot.gpu_offload.ggml.callbacks import callback
from manyslot.gpu_offload.ggml.graphs import SmallGraph
from manyslot.gpu_offload.ggml.structures import F32, ThreadPoolParams
from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.value import Value
from manyslot.native.host.shares import Seat
from manyslot.native.tokeniser.llama_library import c_function

T = TypeVar("T")
MOST_THREADS: Final = ThreadPoolParams.cpumask.size
ALL_THREADS: Final = -1
KERNEL: Final = ctypes.CFUNCTYPE(None, c_int64, c_int64, c_int64)


class Job(NamedTuple, Generic[T]):
    kernel: T
    arguments: T
    tiles: T
    workers: T


def worker_number(e: Emitter, workers: Value, thread: Value, threads: Value) -> Value:
    """`workers` is `Threads.workers`. OpenMP may start fewer threads than it was asked for."""
    return e.load(workers + 8 + thread * 8).where(threads.equals(e.load(workers)), thread)


def run_share(e: Emitter, node: Value, thread: Value, threads: Value, job_at: Value) -> None:
    job: Job[Value] = e.fields(job_at, Job)
    threads &= 0xFFFFFFFF
    worker = worker_number(e, job.workers, thread & 0xFFFFFFFF, threads)
    with e.loop(job.tiles * worker // threads, job.tiles * (worker + 1) // threads) as tile:
        e.call_address(job.kernel, job.arguments, tile, worker)


class Threads:
    """Each seat gets one thread, of which the caller is one."""

    def __init__(self, seats: Sequence[Seat]) -> None:
        self.seats = seats[:MOST_THREADS]
        self.count, params = len(self.seats), ThreadPoolParams()
        c_function("ggml_threadpool_params_init", None, c_void_p, c_int)(ctypes.byref(params), self.count)
        order = list(range(self.count))
        cpus = [seat.cpu for seat in self.seats if seat.cpu is not None and seat.cpu < MOST_THREADS]
        if len(cpus) == self.count:
            params.strict_cpu = True
            for cpu in cpus:
                params.cpumask[cpu] = True
            # ggml deals the CPUs in ascending order from thread 1, and gives its caller the last.
            order.sort(key=cpus.__getitem__)
            order.insert(0, order.pop())
        self.workers = np.array([self.count, *order], np.int64)  # how many there are, then each thread's seat
        self.pool: int = back_end_function("CPU", "ggml_threadpool_new", c_void_p, c_void_p)(ctypes.byref(params))
        self.backend: int = c_function("ggml_backend_init_by_name", c_void_p, c_char_p, c_char_p)(b"CPU", None)
        back_end_function("CPU", "ggml_backend_set_n_threads", None, c_void_p, c_int)(self.backend, self.count)
        back_end_function("CPU", "ggml_backend_cpu_set_threadpool", None, c_void_p, c_void_p)(self.backend, self.pool)
        self._job, self._graph = np.zeros(len(Job._fields), np.int64), SmallGraph(self.backend)
        shape, no_sources = (c_int(F32), *[c_int64(1)] * 4), (c_void_p(), c_int(0))
        work = c_void_p(callback(run_share)), c_int(ALL_THREADS), c_void_p(self._job.ctypes.data)
        self._graph.finish(self._graph.call("ggml_custom_4d", *shape, *no_sources, *work))

    def attach(self, context: object) -> None:
        """Makes a llama.cpp context compute on these."""
        c_function("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)(context, self.pool, self.pool)
        c_function("llama_set_n_threads", None, c_void_p, c_int, c_int)(context, self.count, self.count)

    def run_tiles(self, kernel: int, arguments: NDArray[np.int64], tiles: int) -> None:
        """Each worker runs exactly its own share, so memory that it touches first lies on its node."""
        if tiles == 1:
            KERNEL(kernel)(arguments.ctypes.data, 0, 0)
        else:
            self._job[:] = Job(kernel, arguments.ctypes.data, tiles, self.workers.ctypes.data)
            self._graph.compute()

    def close(self) -> None:
        self._graph.close()
        c_function("ggml_backend_free", None, c_void_p)(self.backend)
        back_end_function("CPU", "ggml_threadpool_free", None, c_void_p)(self.pool)
