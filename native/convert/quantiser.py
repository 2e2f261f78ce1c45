"""Runs llama.cpp's quantiser in a child process, which can be stopped, and whose memory and aborts stay its own."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from manyslot.native.errors import StartupError
from manyslot.native.host.topology import read_host
from manyslot.native.tokeniser.llama_library import opened_library

TENSOR_COUNTER = re.compile(r"\[ *(\d+)/ *(\d+)\]")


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
    opened_library()  # first, or llama_cpp could bind another program's libggml
    import llama_cpp

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # if the parent is killed, our next line of log ends us too
    llama_cpp.llama_log_set(llama_cpp.llama_log_callback(0), ctypes.c_void_p())  # straight to stderr
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    parameters.nthread = read_host().most_threads
    parameters.max_buf_size = 128 << 20
    return int(llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.pointer(parameters)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
