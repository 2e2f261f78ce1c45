"""ggml's structures and constants. Most are internal to it, so a test holds them to the pinned release's headers."""

import ctypes
from ctypes import c_bool, c_char, c_int32, c_int64, c_size_t, c_void_p
from enum import IntEnum
from typing import Final

F32: Final = 0  # of ggml_type
OUTPUT_FLAG: Final = 2  # of ggml_tensor_flag


class Operation(IntEnum):
    MUL_MAT = 28
    MUL_MAT_ID = 29
    GET_ROWS = 39
    ROPE = 45


class Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int32),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),  # sizes, the contiguous axis first
        ("nb", c_size_t * 4),  # strides in bytes
        ("op", c_int32),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("padding", c_char * 8),
    )


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class ThreadPoolParams(ctypes.Structure):
    _fields_ = (
        ("cpumask", c_bool * 512),
        *((name, c_int32) for name in ("n_threads", "prio", "poll")),
        *((name, c_bool) for name in ("strict_cpu", "paused")),
    )


class ComputeParams(ctypes.Structure):
    """What each thread is told about an operation."""

    _fields_ = (
        *((name, c_int32) for name in ("ith", "nth")),
        ("wsize", c_size_t),
        *((name, c_void_p) for name in ("wdata", "threadpool")),
        ("use_ref", c_bool),
    )


class BufferType(ctypes.Structure):
    _fields_ = (("iface", c_void_p * 8), ("device", c_void_p), ("context", c_void_p))


class DeviceInterface(ctypes.Structure):
    """A device begins with its functions."""

    _fields_ = (("earlier", c_void_p * 11), ("offload_op", c_void_p), ("later", c_void_p * 3))


class PointerVector(ctypes.Structure):
    """A `std::vector` of pointers."""

    _fields_ = tuple((name, c_void_p) for name in ("begin", "end", "end_of_storage"))


class ExtensionMethods(ctypes.Structure):
    """The virtual functions of `ggml::cpu::extra_buffer_type`."""

    _fields_ = (("destructors", c_void_p * 2), ("supports_op", c_void_p), ("get_tensor_traits", c_void_p))


class TraitsMethods(ctypes.Structure):
    """The virtual functions of `ggml::cpu::tensor_traits`."""

    _fields_ = (("destructors", c_void_p * 2), ("work_size", c_void_p), ("compute_forward", c_void_p))
