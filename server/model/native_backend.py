"""Builds the native back end, of our own kernels, from the flags."""

import logging
from dataclasses import replace

from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.placement import describe
from manyslot.native.host.topology import read_host
from manyslot.native.runner import NativeRunner
from manyslot.native.sampling.sampler import NativeSampler
from manyslot.native.settings import NativeSettings
from manyslot.server.flags.config import Config
from manyslot.server.model.backend import Backend, rope_overrides, start_loading_vocabulary
from manyslot.server.model.processors import worker_settings

log = logging.getLogger(__name__)


def load(file: GgufFile, config: Config) -> Backend:
    host, settings = read_host(), native_settings(config)
    for line in describe(host, settings):
        log.info("%s", line)
    vocabulary = start_loading_vocabulary(file.path, config)
    runner = NativeRunner(file, settings, host)
    sampler = NativeSampler(runner.workers, vocabulary.result())
    sizes = vocabulary.result().size, runner.model.trained_context
    return Backend(runner, sampler, *sizes, runner.budget.most_running, checks_drafts=True, pulse=runner.workers.pulse)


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
        lock_memory=config.mlock or "mlock" in config.load_mode,
        rope=rope_overrides(config),
    )


def native_cache_type(asked: str) -> str:
    """Picks the nearer in size of the two that the native back end has."""
    return "f16" if asked in ("f32", "f16", "bf16") else "q8_0"
