"""Applies --override-kv to the metadata that we read ourselves. llama.cpp is given the overrides directly."""

from collections.abc import Sequence

from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.tokeniser.llama_library import Override


def apply_overrides(file: GgufFile, overrides: Sequence[Override]) -> None:
    """Refuses those that llama.cpp would pass over, so that all who read the model agree."""
    for key, value in dict(overrides).items():
        stored = file.metadata.get(key, value)
        if not isinstance(stored, int | float | str):
            raise StartupError(f"--override-kv cannot replace {key}, which is a list in this file. Start without it.")
        if type(stored) is not type(value):
            kind, given = type(stored).__name__, type(value).__name__
            raise StartupError(f"--override-kv {key}: expected {kind} but got {given}. Write {key}={kind}:VALUE.")
    file.metadata = {**file.metadata, **dict(overrides)}
