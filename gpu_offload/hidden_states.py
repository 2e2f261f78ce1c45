"""Reads the last hidden states out of the graph that computes logits.

llama.cpp has a mode for embeddings, but reserves all its graphs again at each change of mode, and in that mode runs
the output head for every token of every prompt. Its ordinary graph keeps the states too: they are the output before
the logits. A callback finds that node. It is asked about every node of every pass, so it is not written in Python.
"""

import ctypes
from ctypes import c_size_t, c_void_p
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from manyslot.gpu_offload.ggml.callbacks import Node, callback
from manyslot.gpu_offload.ggml.structures import F32, OUTPUT_FLAG, Tensor
from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.value import Value
from manyslot.native.tokeniser.llama_library import c_function


def note_outputs(e: Emitter, address: Value, asks: Value, before_last: Value) -> None:
    """Keeps the last two outputs. It answers "no", so ggml does not stop at any node."""
    with e.when((Node(e, address)[Tensor.flags] & OUTPUT_FLAG) > 0):
        e.store(before_last, e.load(before_last + 8))
        e.store(before_last + 8, address)


class HiddenStates:
    def __init__(self, context_params: Any) -> None:
        """Makes the context that these parameters will open report to this object."""
        self._outputs = (c_void_p * 2)()
        context_params.cb_eval = ctypes.cast(callback(note_outputs), type(context_params.cb_eval))
        context_params.cb_eval_user_data = ctypes.addressof(self._outputs)

    def of_last_pass(self, context: Any, rows: int, width: int) -> NDArray[np.float32]:
        """Returns a row for each token whose logits that pass computed."""
        llama_cpp.llama_synchronize(context)
        address, states = self._outputs[0], np.empty((rows, width), np.float32)
        tensor = Tensor.from_address(address) if address else None
        if tensor is None or tensor.type != F32 or tensor.ne[:] != [width, rows, 1, 1]:
            raise RuntimeError("llama.cpp's graph for this model keeps no hidden states")
        read = c_function("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
        read(address, states.ctypes.data, 0, states.nbytes)
        return states
