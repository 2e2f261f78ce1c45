"""Our copies of ggml's structures, against what a C++ compiler makes of the pinned release's headers."""

import ctypes
import os
import subprocess
from ctypes import addressof, c_char_p, c_void_p
from pathlib import Path

import llama_cpp
import pytest

from manyslot.gpu_offload.devices import start_back_ends
from manyslot.gpu_offload.ggml import structures as ours
from manyslot.native.tokeniser.llama_library import c_function

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")


def layout(name, structure):
    yield f"sizeof({name})", ctypes.sizeof(structure)
    for field, _ in structure._fields_:
        yield f"offsetof({name}, {field})", getattr(structure, field).offset
        yield f"sizeof({name}::{field})", getattr(structure, field).size


def compile_and_run(tmp_path, folders, headers, facts, more=""):
    lines = [f"#include <{header}>" for header in ("cstddef", "cstdio", "cstring", *headers)]
    prints = "".join(f'printf("%ld\\n", (long) ({expression}));' for expression in facts)
    (tmp_path / "facts.cpp").write_text("\n".join([*lines, more, f"int main() {{ {prints} }}"]))
    subprocess.run(["c++", "-O1", *(f"-I{folder}" for folder in folders), "facts.cpp"], cwd=tmp_path, check=True)
    printed = subprocess.check_output(tmp_path / "a.out", text=True).split()
    return dict(zip(facts, map(int, printed), strict=True))


def test_public_structures_match_the_installed_headers(tmp_path):
    facts = {f"GGML_OP_{operation.name}": operation.value for operation in ours.Operation}
    facts |= {"GGML_TYPE_F32": ours.F32, "GGML_TENSOR_FLAG_OUTPUT": ours.OUTPUT_FLAG}
    facts |= dict([*layout("ggml_tensor", ours.Tensor), *layout("ggml_init_params", ours.InitParams)])
    facts |= dict(layout("ggml_threadpool_params", ours.ThreadPoolParams))
    assert compile_and_run(tmp_path, [Path(llama_cpp.__file__).parents[1] / "include"], ["ggml.h"], facts) == facts


def test_internal_structures_match_the_loaded_library():
    """A wheel lacks their headers. The tests of products call through the others."""
    start_back_ends()
    cpu = c_function("ggml_backend_dev_by_name", c_void_p, c_char_p)(b"CPU")
    buffer_type = ours.BufferType(device=cpu)
    assert c_function("ggml_backend_buft_get_device", c_void_p, c_void_p)(addressof(buffer_type)) == cpu

    asks = c_function("ggml_backend_dev_offload_op", ctypes.c_bool, c_void_p, c_void_p)
    says_yes = ctypes.CFUNCTYPE(ctypes.c_bool, c_void_p, c_void_p)(lambda *_: True)
    device = ours.DeviceInterface()
    assert not asks(addressof(device), None)
    device.offload_op = ctypes.cast(says_yes, c_void_p)
    assert asks(addressof(device), None)


@pytest.mark.slow
@pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP_SOURCE does not name the pinned llama.cpp")
def test_internal_structures_match_the_source(tmp_path):
    facts = dict(
        [*layout("ggml_compute_params", ours.ComputeParams), *layout("ggml_backend_buffer_type", ours.BufferType)]
    )
    facts["offsetof(ggml_backend_device, iface.offload_op)"] = ours.DeviceInterface.offload_op.offset
    facts["sizeof(std::vector<void *>)"] = ctypes.sizeof(ours.PointerVector)
    for name, methods in (("tensor_traits", ours.TraitsMethods), ("extra_buffer_type", ours.ExtensionMethods)):
        facts |= {
            f"slot(&ggml::cpu::{name}::{each})": getattr(methods, each).offset for each, _ in methods._fields_[1:]
        }
    # A pointer to a virtual function holds its offset in the table, on x86 plus one.
    slot = "template <class T> long slot(T method) { long at; memcpy(&at, &method, 8); return at & ~1; }"
    folders = [Path(SOURCE, "ggml", folder) for folder in ("include", "src", "src/ggml-cpu")]
    assert compile_and_run(tmp_path, folders, ["traits.h"], facts, slot) == facts
