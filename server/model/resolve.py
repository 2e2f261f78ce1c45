"""Turns -m, -hf and -hff into the path of a GGUF file. Heavy libraries load only when they are needed."""

import os
from pathlib import Path

from manyslot.native.errors import StartupError


def resolve_model(path: str | None, repo: str | None, file: str | None, token: str | None, offline: bool) -> Path:
    if repo:
        from manyslot.server.model.hub import fetch_model

        return fetch_model(repo, file, token, offline)
    if file:
        raise StartupError(f"--hf-file {file} names a file in a hub repository. Name the repository too, with -hf.")
    if not path:
        raise StartupError(
            "No model is named. Give a GGUF file or a checkpoint folder with -m, or a hub name with -hf."
        )
    return _local_model(os.path.expanduser(path))


def may_take_long(path: str | None, repo: str | None) -> bool:
    """Says whether `resolve_model` may have to download or convert."""
    return bool(repo) or os.path.isdir(_folder_and_quant(os.path.expanduser(path or ""))[0])


def _folder_and_quant(path: str) -> tuple[str, str]:
    return (path, "") if os.path.isdir(path) else path.rpartition(":")[::2]


def _local_model(path: str) -> Path:
    if os.path.isfile(path):
        return Path(path)
    folder, quant = _folder_and_quant(path)
    if not os.path.isdir(folder):
        defect = "is not a regular file" if os.path.exists(path) else "does not exist"
        cure = "-m takes a GGUF file or a checkpoint folder, -hf a hub name"
        if path != path.strip():
            cure = "Remove the blank space or line ending around the path"
        raise StartupError(f"The model {path!r} {defect}. {cure}.")
    if not os.path.exists(os.path.join(folder, "config.json")):
        from manyslot.server.model.hub import choose_gguf, gguf_models

        chosen = choose_gguf(gguf_models(sorted(path.name for path in Path(folder).glob("*.gguf"))), "")
        example = os.path.join(folder, chosen) if chosen else "a GGUF file"
        raise StartupError(f"{folder} has no config.json, so it is not a checkpoint folder. Give -m {example} instead.")

    from manyslot.native.convert.conversion import converted

    return converted(Path(folder), Path(folder).resolve().name, quant)
