"""Finds the model that drafts for the served one, as llama-server reads -md, -hfd and --spec-type."""

import logging
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TypeVar

from manyslot.native.budget import DraftNeeds, TooLittleMemory
from manyslot.native.drafts.loader import Draft, has_head, read_draft
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.files.keys import Unsupported
from manyslot.native.settings import NativeSettings
from manyslot.server.flags.config import MODEL_DRAFTS, MTP_DRAFTS, Config
from manyslot.server.model.resolve import resolve_model

log = logging.getLogger(__name__)
Built = TypeVar("Built")


def find_draft(target: GgufFile, config: Config, settings: NativeSettings) -> Draft | None:
    """A file that the flags name must suit the model. Without a usable head of its own, the model is still served."""
    if not config.drafts or not config.most_draft_tokens:
        if config.draft_model or config.draft_repo:
            log.warning("The draft model is ignored, since --spec-type none or --spec-draft-n-max 0 is set.")
        return None
    if path := _named_path(target, config):
        try:
            prefers_head = MODEL_DRAFTS not in config.spec_types
            return read_draft(GgufFile(path), target, settings, prefers_head=prefers_head)
        except Unsupported as lack:
            log.warning("THE DRAFT MODEL %s IS IGNORED. %s.", path, lack)
        except StartupError as defect:
            is_chosen = config.draft_repo and not config.draft_model and "mtp-" in path.name
            cure = f" With --spec-type {MODEL_DRAFTS}, -hfd fetches the model instead." if is_chosen else ""
            raise StartupError(_about_the_draft(defect) + cure) from None
    elif has_head(target) and (not config.spec_types or MTP_DRAFTS in config.spec_types):
        try:
            return read_draft(target, target, settings)
        except StartupError as defect:
            log.warning("The model's MTP head is left unloaded. %s", defect)
    elif asked := [kind for kind in config.spec_types if kind in (MODEL_DRAFTS, MTP_DRAFTS)]:
        log.warning("--spec-type %s has no model to draft with. Give one with -md or -hfd.", asked[0])
    return None


def within_memory(
    target: GgufFile, draft: Draft | None, build: Callable[[DraftNeeds | None], Built]
) -> tuple[Built, Draft | None]:
    """`build` plans the memory. If too little is left, a head in the model's own file gives way."""
    try:
        return build(draft and draft.needs), draft
    except TooLittleMemory as lack:
        if not draft:
            raise
        if draft.file is not target:
            raise StartupError(f"{lack} These figures include the draft model.") from None
    built = build(None)
    log.warning("The model's MTP head is left unloaded, since its KV does not fit. A smaller -c makes room.")
    return built, None


def _about_the_draft(defect: StartupError) -> str:
    """Errors name the flags of the served model."""
    return re.sub(r"(?<!\S)(-m|-hf)(?= )", r"\1d", str(defect))


def _named_path(target: GgufFile, config: Config) -> Path | None:
    wants_head, hub = MTP_DRAFTS in config.spec_types, (config.hf_token, config.offline)
    if config.draft_repo:
        may_be_head = not config.draft_model and (wants_head or not config.spec_types)
        file = _head_in(config.draft_repo, None, *hub) if may_be_head else config.draft_model
        return resolve_model(None, config.draft_repo, file, *hub)
    if config.draft_model:
        try:
            return resolve_model(config.draft_model, None, None, *hub)
        except StartupError as defect:
            raise StartupError(_about_the_draft(defect)) from None
    if config.hf_repo and wants_head and not has_head(target):
        file = _head_in(config.hf_repo, config.hf_file, *hub)
        return resolve_model(None, config.hf_repo, file, *hub) if file else None
    return None


def _head_in(name_and_quant: str, model: str | None, token: str | None, offline: bool) -> str | None:
    """Names the repository's `mtp-` file for that model. If the hub gives no listing, the cache's will do."""
    from huggingface_hub import constants

    from manyslot.server.model.hub import choose_gguf, gguf_models
    from manyslot.server.model.repository import HubError, Repository

    name, _, quant = name_and_quant.removesuffix(":latest").partition(":")
    repository = Repository(name, token)
    files = [os.path.relpath(path, folder) for folder in repository.snapshots() for path in folder.rglob("*.gguf")]
    if not offline and not constants.HF_HUB_OFFLINE:
        with suppress(HubError):
            files = repository.list_files()
    return choose_head(files, model or choose_gguf(gguf_models(files), quant) or "", quant)


def choose_head(files: Iterable[str], model: str, quant: str) -> str | None:
    """Takes the nearest to the model's folder or above it; then the named quant, or else the nearest in bits."""

    def bits(name: str) -> int:
        found = re.search(r"[-.][A-Z_]*(\d+)\w*(-\d{5}-of-\d{5})?\.gguf$", name, re.IGNORECASE)
        return int(found[1]) if found else 0

    folders, wanted_bits = list(PurePosixPath(model or "model").parents), bits(f"-{quant}.gguf" if quant else model)

    def distance(file: str) -> tuple[int, bool, int]:
        is_named = f"-{quant.upper()}." in file.upper()
        return folders.index(PurePosixPath(file).parent), not is_named, abs(bits(file) - wanted_bits)

    heads = (file for file in files if "mtp-" in file and file.endswith(".gguf"))
    return min((file for file in heads if PurePosixPath(file).parent in folders), key=distance, default=None)
