"""Fetches a model from the Hugging Face hub: a GGUF file as it is, or a checkpoint to convert."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final

from huggingface_hub import constants

from manyslot.native.convert.checkpoint import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, shard_names
from manyslot.native.convert.conversion import (
    QUANTS,
    already_converted,
    checked_quant,
    converted,
    open_checkpoint,
    side_files,
)
from manyslot.native.errors import StartupError
from manyslot.server.model.repository import HubError, NotOfferedError, Repository

PREFERRED_QUANTS: Final = ("Q4_K_M", "Q8_0")
SHARD: Final = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
# Projectors, importance matrices and draft heads. Case matters: `Qwen-MTP-Q8_0.gguf` is a whole model.
COMPANIONS: Final = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")
COMPANION_FOLDER: Final = re.compile(r"(^|/)(mmproj|mtp|dflash|eagle3|dspark)/", re.IGNORECASE)

log = logging.getLogger(__name__)


def fetch_model(name_and_quant: str, file: str | None, token: str | None, offline: bool) -> Path:
    name, _, quant = name_and_quant.partition(":")
    quant = "" if quant == "latest" else quant
    repository = Repository(name, token)
    if offline or constants.HF_HUB_OFFLINE:
        if cached := _from_cache(repository, quant, file, may_convert=True):
            return cached
        wanted = file or (f"{quant} file" if quant else "model")
        lack = f"The cached copy of {name} has no {wanted}" if repository.snapshots() else f"{name} is not cached"
        raise StartupError(f"{lack}. Start once without --offline.")
    try:
        return _fetch_gguf(repository, file) if file else _from_hub(repository, quant)
    except StartupError as failure:
        if cached := _from_cache(repository, quant, file, may_convert=isinstance(failure, HubError)):
            log.warning("serving %s, which was downloaded earlier. %s", cached.name, failure)
            return cached
        raise


def _from_hub(repository: Repository, quant: str) -> Path:
    try:
        listing = repository.list_files()
    except NotOfferedError as unlisted:  # a mirror may still serve a checkpoint's files by name
        if (not quant or quant.upper() in QUANTS) and not choose_gguf(list(_cached_ggufs(repository)), quant):
            with suppress(NotOfferedError):
                return _convert(repository, fetch_checkpoint(repository, None), quant)
        raise HubError(f"{unlisted} A file that --hf-file names needs no listing.") from unlisted
    models = gguf_models(listing)
    if chosen := choose_gguf(models, quant):
        return _fetch_gguf(repository, chosen)
    if (WEIGHTS_FILE in listing or INDEX_FILE in listing) and (not models or quant.upper() in QUANTS):
        checked_quant(quant)  # before the download, not after it
        return _convert(repository, fetch_checkpoint(repository, listing), quant)
    name = repository.name
    if models:
        raise StartupError(f"{name} has no {quant} file. Name another quant, or use --hf-file: {', '.join(models)}.")
    if others := [file for file in listing if file.endswith(".gguf")]:
        raise StartupError(f"No file of {name} is named like a whole model. Use --hf-file: {', '.join(others)}.")
    raise StartupError(f"{name} has neither a GGUF file nor {WEIGHTS_FILE}. Choose a repository that has one of them.")


def _fetch_gguf(repository: Repository, file: str) -> Path:
    paths = {shard: repository.download(shard) for shard in shards_of(file)}
    return paths.get(file) or repository.download(file)


def fetch_checkpoint(repository: Repository, listing: list[str] | None) -> Path:
    def download_if_present(file: str) -> Path | None:
        if listing is not None:
            return repository.download(file) if file in listing else None
        try:
            return repository.download(file)
        except NotOfferedError:
            return None

    config = repository.download(CONFIG_FILE)
    for file in side_files(open_checkpoint(config.parent)):  # refuses what cannot be converted, before its weights come
        download_if_present(file)
    # The weights come last, so a snapshot that has them has all the rest.
    index = download_if_present(INDEX_FILE)
    for file in shard_names(index) if index else [WEIGHTS_FILE]:
        repository.download(file)
    return config.parent


def _convert(repository: Repository, folder: Path, quant: str) -> Path:
    return converted(folder, repository.name.rpartition("/")[2], quant)


def _from_cache(repository: Repository, quant: str, file: str | None, may_convert: bool) -> Path | None:
    """Looks in every snapshot: the client moves on to a new commit before any of its files has arrived."""
    if file:
        return next((folder / file for folder in repository.snapshots() if _is_whole(folder, file)), None)
    models = _cached_ggufs(repository)
    if chosen := choose_gguf(list(models), quant):
        return models[chosen]
    if quant and quant.upper() not in QUANTS:
        return None
    checkpoints = [folder for folder in repository.snapshots() if _has_checkpoint(folder)]
    for folder in checkpoints:
        with suppress(StartupError):  # a commit that does not convert
            if path := already_converted(folder, repository.name.rpartition("/")[2], quant):
                return path
    return _convert(repository, checkpoints[0], quant) if checkpoints and may_convert else None


def _cached_ggufs(repository: Repository) -> dict[str, Path]:
    """Gives the cached models by name, each from the newest snapshot that has all its shards."""
    models = {
        file: folder / file
        for folder in reversed(repository.snapshots())
        for file in gguf_models(path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf"))
        if _is_whole(folder, file)
    }
    return dict(sorted(models.items()))


def _is_whole(folder: Path, file: str) -> bool:
    return all((folder / shard).is_file() for shard in shards_of(file))


def _has_checkpoint(folder: Path) -> bool:
    try:
        weights = shard_names(folder / INDEX_FILE) if (folder / INDEX_FILE).exists() else [WEIGHTS_FILE]
    except StartupError:
        return False
    return all((folder / file).is_file() for file in (CONFIG_FILE, *weights))


def gguf_models(listing: Iterable[str]) -> list[str]:
    """Lists the whole models in the listing's order. A split model is represented by its first shard."""
    return [
        file
        for file in listing
        if file.endswith(".gguf")
        and not any(word in file.rpartition("/")[2] for word in COMPANIONS)
        and not COMPANION_FOLDER.search(file)
        and shards_of(file)[0] == file
    ]


def choose_gguf(models: list[str], quant: str) -> str | None:
    """Chooses by the pinned llama.cpp's rules."""
    # A whole word: F16 is not BF16, and Q4_0 is not Q4_0_8_8.
    patterns = [rf"(^|[/.-]){re.escape(wanted)}[.-]" for wanted in ([quant] if quant else PREFERRED_QUANTS)]
    # Where llama.cpp would give up, a quant may also follow an underscore, or name a folder.
    patterns.append(rf"(^|[/._-]){re.escape(quant)}[/.-]" if quant else "")
    return next((model for pattern in patterns for model in models if re.search(pattern, model, re.IGNORECASE)), None)


def shards_of(file: str) -> list[str]:
    if not (shard := SHARD.search(file)) or int(shard[2]) < 2:
        return [file]
    return [SHARD.sub(f"-{number:05}-of-{shard[2]}.gguf", file) for number in range(1, int(shard[2]) + 1)]
