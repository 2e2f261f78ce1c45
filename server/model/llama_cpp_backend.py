"""Builds the back end of llama.cpp's kernels, under our own sampler, from the flags."""

import logging
from collections.abc import Callable, Sequence
from typing import Final

from manyslot.gpu_offload.devices import Device
from manyslot.gpu_offload.fitting import fit
from manyslot.gpu_offload.layer_split import Fit, Measure
from manyslot.gpu_offload.model import Model
from manyslot.gpu_offload.places import describe_places, idle_patterns
from manyslot.gpu_offload.products.matrices import QUANTISED
from manyslot.gpu_offload.runner import TILED_ATTENTION_TOKENS, LlamaCppRunner
from manyslot.gpu_offload.settings import OffloadSettings
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.placement import describe, place_workers
from manyslot.native.host.topology import Host, read_host
from manyslot.native.layers.rope import context_under_yarn
from manyslot.native.sampling.sampler import NativeSampler
from manyslot.server.flags.config import Config
from manyslot.server.model.backend import Backend, rope_overrides, start_loading_vocabulary
from manyslot.server.model.processors import worker_settings

_ROPE_PARAMETERS: Final = {  # the fields of `Rope`, with their names in llama_context_params
    "base": "rope_freq_base",
    "frequency_scale": "rope_freq_scale",
    "original_tokens": "yarn_orig_ctx",
    "yarn_extrapolation": "yarn_ext_factor",
    "yarn_attention": "yarn_attn_factor",
    "yarn_fast_turns": "yarn_beta_fast",
    "yarn_slow_turns": "yarn_beta_slow",
}

log = logging.getLogger(__name__)


def lay_out(
    file: GgufFile,
    config: Config,
    reason: str,
    devices: Sequence[Device],
    host: Host,
    say: Callable[[str], None],
    measure: Measure | None = None,
) -> Fit:
    """Decides where the weights and the KV go, and says so. It reads no weight."""
    say(f"Engine: llama.cpp ({reason}). Its answers may vary with the load.")
    fitted = fit(file, offload_settings(file, config), devices, host.available_bytes, measure)
    if devices and not fitted.layout.devices:
        log.warning("0 LAYERS ARE OFFLOADED: none fits in the free memory of %s.", ", ".join(map(str, devices)))
    for line in (*describe(host, worker_settings(config)), f"KV pool: {fitted.layout.pool_tokens:,} tokens."):
        say(line)
    for line in describe_places(fitted):
        say(f"  {line}")
    for pattern in idle_patterns(file, config.tensor_places) if devices else ():
        log.warning("--override-tensor %s has no effect: no tensor matches it that an earlier pattern left.", pattern)
    return fitted


def load(file: GgufFile, config: Config, reason: str, devices: Sequence[Device]) -> Backend:
    path, host = file.path, read_host()
    fitted = lay_out(file, config, reason, devices, host, lambda line: log.info("%s", line))
    vocabulary = start_loading_vocabulary(file.path, config)
    model = Model(path, fitted.settings, fitted.layout)
    if model.most_running < config.slots:
        level = logging.WARNING if config.parallel > 0 else logging.INFO
        log.log(level, "%d requests run at once on this model, and further ones wait.", model.most_running)
    runner = LlamaCppRunner(model, place_workers(host, worker_settings(config)))
    sampler = NativeSampler(runner.threads, vocabulary.result())
    description = {"name": "llama.cpp", "layer_devices": model.layer_devices}
    sizes = model.vocabulary_size, _longest_context(model, file), model.most_running
    return Backend(runner, sampler, *sizes, description, pulse=runner.pulse, least_chunk_tokens=TILED_ATTENTION_TOKENS)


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


def offload_settings(file: GgufFile, config: Config) -> OffloadSettings:
    rope = rope_overrides(config)
    # As on the native back end, --rope-scale takes the file's way of scaling, and beats a file that says "none".
    own_scaling = str(file.metadata.get(file.own_key("rope.scaling.type")))
    scaling = {"none": "linear", "yarn": "yarn"}.get(own_scaling) if "frequency_scale" in rope else None
    return OffloadSettings(
        layers=config.offloaded_layers,
        split_mode="tensor" if config.split_mode == "tensor" else "layer",  # `none` has left only one device
        tensor_split=() if config.split_mode == "none" else config.tensor_split,
        tensor_places=(*config.tensor_places, *config.places_of_shorthands),
        # Fitting may leave a device out, and a tensor that is sent to it would then have no back end.
        fits=config.fit and all(place == "CPU" for _, place in config.tensor_places),
        margins_mib=config.fit_target_mib,
        kv_offload=config.kv_offload,
        flash_attention=config.flash_attention,
        pool_tokens=config.pool_tokens,
        slots=config.parallel if config.parallel > 0 else None,
        batch_tokens=config.batch_tokens,
        pass_tokens=config.pass_tokens,
        key_type="f16" if config.key_type == "auto" else config.key_type,
        value_type="f16" if config.value_type == "auto" else config.value_type,
        load_mode=_load_mode(config),
        repacks=config.repack and any(tensor.kind in QUANTISED for tensor in file.tensors.values()),
        isa=config.isa,
        streams=config.streams_weights,
        embeddings=config.embeddings,
        adapters=config.adapters,
        overrides=config.overrides,
        rope_scaling=config.rope_scaling or scaling,
        rope={parameter: rope[name] for name, parameter in _ROPE_PARAMETERS.items() if name in rope},
    )


def _load_mode(config: Config) -> str:
    if config.mlock:
        return "mmap+mlock" if config.mmap else "mlock"
    return "none" if config.load_mode == "auto" and not config.mmap else config.load_mode
