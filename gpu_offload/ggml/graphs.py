"""Builds and runs small ggml graphs of our own, and reads llama.cpp's."""

from collections.abc import Iterator
from ctypes import addressof, c_int, c_int64, c_void_p
from typing import Any, Final

from manyslot.gpu_offload.ggml.structures import InitParams, Tensor
from manyslot.native.tokeniser.llama_library import c_function

ROOM_BYTES: Final = 1 << 20  # for a graph and the records of its tensors


def nodes(graph: int) -> Iterator[Tensor]:
    for index in range(c_function("ggml_graph_n_nodes", c_int, c_void_p)(graph)):
        yield Tensor.from_address(c_function("ggml_graph_node", c_void_p, c_void_p, c_int)(graph, index))


class SmallGraph:
    """One operation and its tensors, on one back end."""

    def __init__(self, backend: int) -> None:
        self._backend, self._buffer = backend, None
        self._context = c_function("ggml_init", c_void_p, InitParams)(InitParams(ROOM_BYTES, None, True))
        self._graph = c_function("ggml_new_graph", c_void_p, c_void_p)(self._context)

    def call(self, function: str, *arguments: Any) -> Tensor:
        """Calls a function that makes a tensor. Arguments are tensors or ctypes values."""
        values = [c_void_p(addressof(each)) if isinstance(each, Tensor) else each for each in arguments]
        return Tensor.from_address(c_function(function, c_void_p, c_void_p, *map(type, values))(self._context, *values))

    def tensor(self, kind: int, *sizes: int) -> Tensor:
        return self.call("ggml_new_tensor", c_int(kind), c_int(len(sizes)), (c_int64 * len(sizes))(*sizes))

    def finish(self, result: Tensor) -> bool:
        """Gives zeroed memory to the tensors that have no data. Returns whether the back end had room."""
        c_function("ggml_build_forward_expand", None, c_void_p, c_void_p)(self._graph, addressof(result))
        allocate = c_function("ggml_backend_alloc_ctx_tensors", c_void_p, c_void_p, c_void_p)
        self._buffer = allocate(self._context, self._backend)
        if self._buffer:
            c_function("ggml_backend_buffer_clear", None, c_void_p, c_int)(self._buffer, 0)
        return bool(self._buffer)

    def compute(self) -> None:
        if status := c_function("ggml_backend_graph_compute", c_int, c_void_p, c_void_p)(self._backend, self._graph):
            raise RuntimeError(f"ggml failed to compute a graph, with status {status}")

    def close(self) -> None:
        c_function("ggml_backend_buffer_free", None, c_void_p)(self._buffer)
        c_function("ggml_free", None, c_void_p)(self._context)
