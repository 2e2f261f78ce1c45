"""Builds the native back end, of our own kernels, from the flags."""

import logging
from dataclasses import replace
from functools import partial

from manyslot.native.drafts.runner import NativeDraftRunner
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.placement import describe
from manyslot.native.host.topology import read_host
from manyslot.native.runner import NativeRunner
from manyslot.native.sampling.object_code import compiling_beside
from manyslot.native.sampling.sampler import NativeSampler
from manyslot.native.settings import NativeSettings
from manyslot.server.flags.config import MODEL_DRAFTS, MTP_DRAFTS, NGRAM_DRAFTS, Config
from manyslot.server.model.backend import Backend, rope_overrides, start_loading_vocabulary
from manyslot.server.model.draft_source import find_draft, within_memory
from manyslot.server.model.processors import worker_settings

log = logging.getLogger(__name__)


def load(file: GgufFile, config: Config) -> Backend:
    settings = native_settings(config)
    draft = find_draft(file, config, settings)
    host = read_host()
    for line in describe(host, settings):
        log.info("%s", line)
    vocabulary = start_loading_vocabulary(file.path, config)
    with compiling_beside():
        runner, draft = within_memory(file, draft, partial(NativeRunner, file, settings, host))
        drafter = draft and NativeDraftRunner(draft, runner).drafter()
    sampler = NativeSampler(runner.workers, vocabulary.result())
    sizes = vocabulary.result().size, runner.model.trained_context, runner.budget.most_running
    draft_types = (NGRAM_DRAFTS,) if config.drafts else ()
    backend = Backend(runner, sampler, *sizes, draft_types=draft_types, pulse=runner.workers.pulse)
    during_next_run = runner.workers.during_next_run if runner.workers.count > 1 else None
    backend = backend._replace(pass_tokens=settings.most_pass_tokens, during_next_run=during_next_run)
    if not draft:
        return backend
    log.info("Drafts: %s%s, while they pay.", "the MTP head in " if draft.is_head else "", draft.file.path.name)
    cache_bytes = runner.pool_pages * draft.needs.page_bytes + draft.needs.state_bytes
    both_types = *draft_types, MTP_DRAFTS if draft.is_head else MODEL_DRAFTS
    return backend._replace(draft_types=both_types, drafter=drafter, draft_cache_bytes=cache_bytes)


def native_settings(config: Config) -> NativeSettings:
    return replace(
        worker_settings(config),
        pool_tokens=config.pool_tokens,
        slots=config.slots,
        sequence_tokens=min(config.request_limits(config.pool_tokens), default=0),
        snapshot_bytes=config.snapshot_bytes,
        full_windows=config.full_windows,
        pass_tokens=config.pass_tokens,
        isa=config.isa,
        key_type=native_cache_type(config.key_type),
        value_type=native_cache_type(config.value_type),
        draft_key_type=native_cache_type(config.draft_key_type),
        draft_value_type=native_cache_type(config.draft_value_type),
        lock_memory=config.mlock or "mlock" in config.load_mode,
        rope=rope_overrides(config),
    )


def native_cache_type(asked: str) -> str:
    """Of llama.cpp's types the native back end has two, and this picks the nearer in size."""
    return "i16" if asked == "auto" else "f16" if asked in ("f32", "f16", "bf16") else "q8_0"
