"""Decodes a tensor of any format to floats, with llama.cpp's own code."""

import ctypes
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from manyslot.native.files.gguf_file import BLOCK_SIZES, AnyKind
from manyslot.native.tokeniser.llama_library import opened_library


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_values", c_int64),
        ("interleaved_values", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantised", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


def decode(content: NDArray[np.uint8], kind: AnyKind) -> NDArray[np.float32]:
    """The last axis holds whole blocks. The format must be one of `FORMATS`."""
    if kind == GGMLQuantizationType.F32:
        return content.view(np.float32)
    traits_of = opened_library()["ggml_get_type_traits"]
    traits_of.restype = ctypes.POINTER(TypeTraits)
    (block_values, block_bytes), content = BLOCK_SIZES[kind], np.ascontiguousarray(content)
    floats = np.empty((*content.shape[:-1], content.shape[-1] // block_bytes * block_values), np.float32)
    traits_of(int(kind)).contents.to_float(content.ctypes.data, floats.ctypes.data, floats.size)
    return floats
