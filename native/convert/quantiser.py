"""Runs llama.cpp's quantiser in a child process, which can be stopped, and whose memory and aborts stay its own."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from pathlib import Path

from gguf import LlamaFileType

from manyslot.native.errors import StartupError
from manyslot.native.host.topology import read_host
from manyslot.native.tokeniser.llama_library import c_function

TENSOR_COUNTER = re.compile(r"\[ *(\d+)/ *(\d+)\]")


class QuantiseParams(ctypes.Structure):
    """Bound here, since importing `llama_cpp` needs the whole library. A test holds it to the pinned release."""

    _fields_ = (
        *((name, c_int32) for name in ("nthread", "ftype", "output_tensor_type", "token_embedding_type")),
        *((name, c_bool) for name in ("allow_requantize", "quantize_output_tensor", "only_copy", "pure")),
        *((name, c_bool) for name in ("keep_split", "dry_run")),
        *((name, c_void_p) for name in ("imatrix", "kv_overrides", "tt_overrides", "prune_layers")),
        ("max_buf_size", c_size_t),
    )


def quantise(
    source: Path, target: Path, quant: str, on_progress: Callable[[float], None] = lambda fraction: None
) -> None:
    command = [sys.executable, "-P", "-m", __name__, str(source), str(target), quant]
    last_line = ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as child:
        assert child.stderr is not None
        try:
            for line in child.stderr:
                last_line = line.strip() or last_line
                if counter := TENSOR_COUNTER.match(line):
                    on_progress(int(counter[1]) / int(counter[2]))
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        raise StartupError(
            f"llama.cpp could not quantise the model to {quant} (status {child.returncode}): {last_line}"
        )


def main(source: str, target: str, quant: str) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # if the parent is killed, our next line of log ends us too
    parameters = c_function("llama_model_quantize_default_params", QuantiseParams)()
    parameters.ftype = LlamaFileType[f"MOSTLY_{quant}"]
    parameters.nthread = read_host().most_threads
    parameters.max_buf_size = 128 << 20
    run = c_function("llama_model_quantize", c_uint32, c_char_p, c_char_p, POINTER(QuantiseParams))
    return int(run(os.fsencode(source), os.fsencode(target), parameters))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
