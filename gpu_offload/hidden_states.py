"""Reads the last hidden states out of the graph that computes logits.

llama.cpp has a mode for embeddings, but reserves all its graphs again at each change of mode, and in that mode runs
the output head for every token of every prompt. Its ordinary graph keeps the states too: they are the output before
the logits. A callback finds that node. It is asked about every node of every pass, so it is not written in Python.
"""

import ctypes
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, Final

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from manyslot.native.compiler.cache import KernelCache
from manyslot.native.tokeniser.llama_library import c_function

F32, OUTPUT_FLAG = 0, 2  # of ggml_type and ggml_tensor_flag


class _Tensor(ctypes.Structure):
    """The beginning of a ggml_tensor."""

    _fields_ = (
        ("type", c_int32),
        ("buffer", c_void_p),
        ("sizes", c_int64 * 4),
        ("strides", c_size_t * 4),
        ("operation", c_int32),
        ("parameters", c_int32 * 16),
        ("flags", c_int32),
    )


# Keeps the last two outputs. It answers "no", so ggml does not stop at any node.
_NOTE_OUTPUTS: Final = f"""
define i8 @kernel(ptr %node, i8 %asks, ptr %before_last) {{
  %flags_at = getelementptr i8, ptr %node, i64 {_Tensor.flags.offset}
  %flags = load i32, ptr %flags_at
  %flag = and i32 %flags, {OUTPUT_FLAG}
  %is_output = icmp ne i32 %flag, 0
  br i1 %is_output, label %note, label %done
note:
  %last = getelementptr ptr, ptr %before_last, i64 1
  %previous = load ptr, ptr %last
  store ptr %previous, ptr %before_last
  store ptr %node, ptr %last
  br label %done
done:
  ret i8 0
}}
"""


@cache
def _callback() -> tuple[int, KernelCache]:
    """Returns the callback's address, and what keeps it loaded."""
    code = KernelCache("hidden-states", [Path(__file__)], "", "")
    return code.load("note_outputs", lambda: _NOTE_OUTPUTS), code


class HiddenStates:
    def __init__(self, context_params: Any) -> None:
        """Makes the context that these parameters will open report to this object."""
        self._outputs = (c_void_p * 2)()
        context_params.cb_eval = ctypes.cast(_callback()[0], type(context_params.cb_eval))
        context_params.cb_eval_user_data = ctypes.addressof(self._outputs)

    def of_last_pass(self, context: Any, rows: int, width: int) -> NDArray[np.float32]:
        """Returns a row for each token whose logits that pass computed."""
        llama_cpp.llama_synchronize(context)
        address, states = self._outputs[0], np.empty((rows, width), np.float32)
        tensor = _Tensor.from_address(address) if address else None
        if tensor is None or tensor.type != F32 or tensor.sizes[:] != [width, rows, 1, 1]:
            raise RuntimeError("llama.cpp's graph for this model keeps no hidden states")
        read = c_function("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
        read(address, states.ctypes.data, 0, states.nbytes)
        return states
