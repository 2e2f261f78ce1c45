"""The back end of our own kernels."""

import logging

from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.placement import describe
from manyslot.native.host.topology import read_host
from manyslot.native.runner import NativeRunner
from manyslot.native.sampling.sampler import NativeSampler
from manyslot.server.flags.config import Config
from manyslot.server.model.backend import Backend
from manyslot.server.model.facts import vocabulary_size
from manyslot.server.model.native_settings import native_settings
from manyslot.server.model.sampler_vocabulary import start_loading_vocabulary

log = logging.getLogger(__name__)


def load(file: GgufFile, config: Config) -> Backend:
    host, settings = read_host(), native_settings(config)
    for line in describe(host, settings):
        log.info("%s", line)
    vocabulary = start_loading_vocabulary(file, config)
    runner = NativeRunner(file, settings, host)
    sampler = NativeSampler(runner.workers, vocabulary.result())
    sizes = vocabulary_size(file), runner.architecture.trained_context
    return Backend(runner, sampler, *sizes, checks_drafts=True, pulse=runner.workers.pulse)
