"""Offers this machine's CPU as a ggml RPC device, on a loopback port. Its arguments are that port and its threads."""

import ctypes
import sys
from ctypes import c_char_p, c_size_t, c_void_p

from manyslot.gpu_offload.devices import start_back_ends
from manyslot.gpu_offload.ggml.back_ends import back_end_function
from manyslot.native.tokeniser.llama_library import c_function

if __name__ == "__main__":
    start_back_ends()
    cpu = c_void_p(c_function("ggml_backend_dev_by_name", c_void_p, c_char_p)(b"CPU"))
    serve = back_end_function(
        "RPC", "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
    )
    serve(f"127.0.0.1:{sys.argv[1]}".encode(), None, int(sys.argv[2]), 1, ctypes.byref(cpu))
