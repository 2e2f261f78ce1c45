"""The back end of the engine that suits the model, the flags and the machine."""

from pathlib import Path

from manyslot.native.gguf_file import GgufFile
from manyslot.server.config import Config
from manyslot.server.engine import native_backend
from manyslot.server.engine.backend import Backend
from manyslot.server.engine.selection import choose_engine


def load(path: Path, config: Config) -> Backend:
    file = GgufFile(path)
    if (choice := choose_engine(file, config)) is None:
        return native_backend.load(file, config)
    from manyslot.server.engine import llama_cpp_backend  # brings in all of llama-cpp-python

    return llama_cpp_backend.load(file, config, choice)
