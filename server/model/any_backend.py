"""The back end of the engine that suits the model, the flags and the machine."""

import logging
from pathlib import Path

from manyslot.native.files.gguf_file import GgufFile
from manyslot.server.flags.config import Config
from manyslot.server.model import native_backend
from manyslot.server.model.backend import Backend
from manyslot.server.model.overrides import apply_overrides
from manyslot.server.model.selection import choose_engine

log = logging.getLogger(__name__)


def load(path: Path, config: Config) -> Backend:
    file = GgufFile(path)
    for key in dict(config.overrides).keys() - file.metadata.keys():
        log.warning("--override-kv adds %r, which the file lacks. If it has no effect, check its spelling.", key)
    apply_overrides(file, config.overrides)
    if (choice := choose_engine(file, config)) is None:
        return native_backend.load(file, config)
    from manyslot.server.model import llama_cpp_backend  # brings in all of llama-cpp-python

    return llama_cpp_backend.load(file, config, choice)
