"""Finds out, in a child process, whether this build of llama.cpp survives its own AMX kernels.

GCC 12 drops the stores that configure AMX, unless it has the flags that `make` gives it and plain `pip` does not.
"""

import logging
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from manyslot.gpu_offload.context import Context
from manyslot.gpu_offload.devices import start_back_ends
from manyslot.gpu_offload.model import Layout, Model
from manyslot.gpu_offload.settings import OffloadSettings
from manyslot.native.convert.llama_shape import LlamaShape
from manyslot.native.files.gguf_writer import PlannedTensor, write_gguf
from manyslot.native.host.shares import Seat
from manyslot.slots.runner import Span

log = logging.getLogger(__name__)
_PROGRAM: Final = f"""
import sys
from manyslot.native.tokeniser.llama_library import opened_library
opened_library()  # before llama_cpp is imported
from {__name__} import main
main(sys.argv[1])
"""
PROBE: Final = (sys.executable, "-P", "-c", _PROGRAM)
TOKENS: Final = 32  # llama.cpp uses AMX only for batches


def may_repack() -> bool:
    start_back_ends()
    return b"AMX_INT8 = 1" not in llama_cpp.llama_print_system_info() or survives(PROBE)


def survives(probe: Sequence[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        status = subprocess.run([*probe, folder], capture_output=True).returncode
    if status:
        log.warning(
            "This build of llama.cpp %s in a trial of its AMX kernels, so it runs without them, more slowly. "
            'Reinstall llama-cpp-python with CXXFLAGS="-fno-tree-dse -fno-dse" and --no-cache-dir.',
            "died of SIGILL" if status == -signal.SIGILL else f"ended with status {status}",
        )
    return not status


def write_model_of_zeros(path: Path) -> None:
    shape, tensors = LlamaShape(1, 256, 256, 4, 4, 64, 256, 256), []
    header = shape.header("probe")
    header.add_tokenizer_model("none")
    for name, sizes in shape.weight_shapes().items():
        tensor = PlannedTensor(name, sizes, GGMLQuantizationType["Q4_0" if len(sizes) > 1 else "F32"], ())
        tensors.append(tensor._replace(chunks=[np.zeros(tensor.nbytes, np.uint8)]))
    write_gguf(path, header, tensors)


def main(folder: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    write_model_of_zeros(path := Path(folder, "probe.gguf"))
    Context(Model(path, OffloadSettings(), Layout((), 0, 256)), [Seat()]).logits([Span(0, 0, [0] * TOKENS, (), 1)])
