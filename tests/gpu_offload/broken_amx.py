"""The real back end, on a build of llama.cpp that claims AMX and dies if it may repack weights for it."""

import signal
import sys
from types import SimpleNamespace

import llama_cpp

from manyslot.gpu_offload import amx_probe, model
from manyslot.native.tokeniser.llama_library import llama_library
from manyslot.server.model import selection

SERVER = (sys.executable, "-c", f"from manyslot.server.main import main; main(backend='{__name__}:load')")
DYING_PROBE = (sys.executable, "-c", "import signal; signal.raise_signal(signal.SIGILL)")


def load(path, config):
    library = llama_library()

    def load_model(name, params):
        if params.use_extra_bufts and not params.no_alloc:
            signal.raise_signal(signal.SIGILL)
        return library.load_model(name, params)

    model.llama_library = lambda: SimpleNamespace(default_params=library.default_params, load_model=load_model)
    llama_cpp.llama_print_system_info = lambda: b"AMX_INT8 = 1"
    amx_probe.PROBE = DYING_PROBE
    return selection.load(path, config)
