"""Makes ggml's CPU back end ask us about each node, as it asks its own extra buffer types."""

import ctypes
import os
from ctypes import addressof, c_size_t, c_void_p
from functools import cache
from typing import Final, NamedTuple

from manyslot.gpu_offload.ggml.back_ends import back_end_function
from manyslot.gpu_offload.ggml.callbacks import callback
from manyslot.gpu_offload.ggml.structures import BufferType, ExtensionMethods, PointerVector, TraitsMethods
from manyslot.gpu_offload.products.product import compute_forward, get_tensor_traits, work_size
from manyslot.native.tokeniser.llama_library import bound, c_function

EXTENSIONS: Final = "_Z39ggml_backend_cpu_get_extra_buffer_typesv"


class Extension(NamedTuple):
    methods: int  # of our tensors' traits
    barrier: int
    in_use: tuple[object, ...]


@cache
def extension() -> Extension:
    """It lasts as long as the process, and leaves alone every tensor that was not given our traits."""
    list_for_loading = back_end_function("CPU", "ggml_backend_dev_get_extra_bufts", c_void_p, c_void_p)
    list_for_loading(None)  # ggml copies its list once, for llama.cpp to load weights into. Ours must not be in that.
    library = _library_of(list_for_loading)
    traits = TraitsMethods(work_size=callback(work_size), compute_forward=callback(compute_forward))
    methods = ExtensionMethods(get_tensor_traits=callback(get_tensor_traits))
    instance = (c_void_p * 2)(addressof(methods), addressof(traits))
    buffer_type = BufferType(context=addressof(instance))
    _append(PointerVector.from_address(bound(library[EXTENSIONS], c_void_p)()), addressof(buffer_type))
    barrier = ctypes.cast(library.ggml_barrier, c_void_p).value or 0
    return Extension(addressof(traits), barrier, (traits, methods, instance, buffer_type))


def _library_of(function: object) -> ctypes.CDLL:
    """A portable build loads one of several CPU back ends, and keeps its symbols to itself."""
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which begins with the library's path
    ctypes.CDLL(None).dladdr(function, found)
    return ctypes.CDLL(os.fsdecode(found[0] or b""))


def _append(vector: PointerVector, pointer: int) -> None:
    old = vector.begin or 0
    items = [*(c_void_p * (((vector.end or 0) - old) // 8)).from_address(old), pointer]
    begin = c_function("_Znwm", c_void_p, c_size_t)(8 * len(items))  # operator new, since the vector frees it at exit
    (c_void_p * len(items)).from_address(begin)[:] = items
    vector.begin, vector.end, vector.end_of_storage = begin, *[begin + 8 * len(items)] * 2
