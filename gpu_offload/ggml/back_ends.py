"""Finds ggml's back ends, and their own functions."""

import ctypes
from ctypes import c_char_p, c_void_p
from typing import Any

from manyslot.native.tokeniser.llama_library import c_function


def back_end_function(back_end: str, name: str, result: Any, *arguments: Any) -> Any:
    """Binds a function of one of ggml's back ends, or returns None if the build lacks that one."""
    if not (found := _registry(back_end)):
        return None
    address = c_function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)(found, name.encode())
    return ctypes.CFUNCTYPE(result, *arguments)(address)


def has_back_end(name: str) -> bool:
    return bool(_registry(name))


def _registry(back_end: str) -> Any:
    return c_function("ggml_backend_reg_by_name", c_void_p, c_char_p)(back_end.encode())
