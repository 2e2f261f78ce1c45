"""The back end of llama.cpp's kernels, under our own sampler."""

import logging
from collections.abc import Callable
from dataclasses import replace

from manyslot.gpu_offload.amx_probe import may_repack
from manyslot.gpu_offload.fitting import fit
from manyslot.gpu_offload.layer_split import Fit
from manyslot.gpu_offload.model import Model
from manyslot.gpu_offload.runner import LlamaCppRunner
from manyslot.native.compiler.library import Library
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.placement import describe, place_workers
from manyslot.native.host.shares import Seat
from manyslot.native.host.topology import Host, read_host
from manyslot.native.layers.rope import context_under_yarn
from manyslot.native.runtime.workers import Workers
from manyslot.native.sampling.sampler import NativeSampler
from manyslot.server.flags.config import Config
from manyslot.server.model.backend import Backend
from manyslot.server.model.native_settings import native_settings
from manyslot.server.model.offload_settings import offload_settings
from manyslot.server.model.sampler_vocabulary import start_loading_vocabulary
from manyslot.server.model.selection import LlamaCpp

log = logging.getLogger(__name__)


def lay_out(file: GgufFile, config: Config, choice: LlamaCpp, host: Host, say: Callable[[str], None]) -> Fit:
    say(f"Engine: llama.cpp ({choice.reason}). Its answers may vary with the load.")
    fitted = fit(file, offload_settings(file, config), choice.devices, host.available_bytes)
    if choice.devices and not fitted.layout.devices:
        log.warning("0 LAYERS ARE OFFLOADED: none fits in the free memory of %s.", ", ".join(map(str, choice.devices)))
    if "mlock" in fitted.settings.load_mode and (unlocked_mib := -(-fitted.repacked_bytes >> 20)):
        log.warning("llama.cpp does not lock the %s MiB that it repacks. --no-repack locks all.", f"{unlocked_mib:,}")
    for line in (*describe(host, native_settings(config)), f"KV pool: {fitted.layout.pool_tokens:,} tokens."):
        say(line)
    for line in fitted.describe():
        say(f"  {line}")
    return fitted


def load(file: GgufFile, config: Config, choice: LlamaCpp) -> Backend:
    path, host = file.path, read_host()
    fitted = lay_out(file, config, choice, host, lambda line: log.info("%s", line))
    vocabulary = start_loading_vocabulary(file, config)
    model = Model(path, replace(fitted.settings, repacks=fitted.settings.repacks and may_repack()), fitted.layout)
    if model.most_running < config.slots:
        level = logging.WARNING if config.parallel > 0 else logging.INFO
        log.log(level, "%d requests run at once on this model, and further ones wait.", model.most_running)
    seats = sorted(place_workers(host, native_settings(config)), key=lambda seat: seat.cpu or 0)
    runner = LlamaCppRunner(model, seats)
    # ggml pins its caller to the last CPU, and our worker 0 is that same thread.
    workers = Workers(Library(config.isa), [Seat(cpu=seat.cpu) for seat in (seats[-1], *seats[:-1])])
    sampler = NativeSampler(workers, vocabulary.result())
    engine = {"name": "llama.cpp", "layer_devices": model.layer_devices}
    sizes = model.vocabulary_size, _longest_context(model, file), model.most_running
    return Backend(runner, sampler, *sizes, engine, pulse=runner.pulse)


def _longest_context(model: Model, file: GgufFile) -> int:
    """YaRN stretches the trained context. Nothing stretches a table of learned positions."""
    rope = model.settings.rope
    if learned := file.tensors.get("position_embd.weight"):
        return min(model.trained_tokens, learned.shape[0])
    if not model.rotates or model.settings.rope_scaling != "yarn" or "rope_freq_scale" not in rope:
        return model.trained_tokens
    in_file = file.metadata.get(file.own_key("rope.scaling.original_context_length"))
    original_tokens = rope.get("yarn_orig_ctx") or in_file or model.trained_tokens
    return context_under_yarn(model.trained_tokens, original_tokens, rope["rope_freq_scale"])
