"""Which engine serves a model: ours, unless a GPU, the model or a flag needs llama.cpp."""

import logging
from dataclasses import fields
from typing import NamedTuple

from manyslot.gpu_offload.devices import (
    Device,
    default_devices,
    find_devices,
    missing_cpu_features,
    named_devices,
    why_no_gpu,
)
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.files.keys import Unsupported
from manyslot.native.host.topology import read_host
from manyslot.native.models.architecture_reader import read_architecture
from manyslot.native.runtime.kv_pool import weights_fit
from manyslot.native.tokeniser.llama_library import opened_library
from manyslot.server.flags.config import Config, LlamaCppFlags
from manyslot.server.model import unheeded_flags
from manyslot.server.model.offload_settings import gpu_layers

log = logging.getLogger(__name__)
ALWAYS_REPACKS = "The native engine always repacks the weights, which --no-repack forbids"


class LlamaCpp(NamedTuple):
    reason: str
    devices: list[Device]


def choose_engine(file: GgufFile, config: Config) -> LlamaCpp | None:
    """None is the native engine. The file's metadata must already hold the overrides."""
    choice = _choose(file, config)
    for warning in unheeded_flags.on_llama_cpp(config, choice.devices) if choice else unheeded_flags.on_native(config):
        log.warning("%s", warning)
    if choice:
        opened_library()  # before the caller imports llama_cpp, which would take any ggml on LD_LIBRARY_PATH
    return choice


def _choose(file: GgufFile, config: Config) -> LlamaCpp | None:
    if config.engine == "native":
        if _asks_for_gpu(config):
            log.warning("NO LAYER IS OFFLOADED: --engine native runs on the CPU alone.")
        if obstacle := _native_obstacle(file, config) or (not config.repack and ALWAYS_REPACKS):
            raise StartupError(f"{obstacle}. Start without --engine native, and llama.cpp will serve it.")
        return None
    if devices := _devices(config):
        return LlamaCpp(f"it can use {', '.join(device.name for device in devices)}", devices)
    if reason := "--engine asks for it" if config.engine == "llama.cpp" else _native_obstacle(file, config):
        return LlamaCpp(reason, [])
    if not weights_fit(file.weight_bytes, read_host().available_bytes):
        return LlamaCpp("the weights do not fit in the available memory, and it can leave them in their file", [])
    if not config.repack:
        log.warning("--no-repack needs llama.cpp's engine. Without that flag the native one serves, and is faster.")
        return LlamaCpp(ALWAYS_REPACKS, [])
    return None


def _refuses_gpu(config: Config) -> bool:
    has_no_main_gpu = config.split_mode == "none" and config.main_gpu < 0
    return gpu_layers(config) == 0 or config.devices == ("none",) or has_no_main_gpu


def _asks_for_gpu(config: Config) -> bool:
    return not _refuses_gpu(config) and (gpu_layers(config) is not None or bool(config.devices + config.rpc_servers))


def _devices(config: Config) -> list[Device]:
    if _refuses_gpu(config) or (missing_cpu_features() and not _asks_for_gpu(config)):
        return []
    devices = find_devices(config.rpc_servers)
    if not devices:
        if _asks_for_gpu(config):
            log.warning("A GPU WAS ASKED FOR, BUT 0 LAYERS ARE OFFLOADED AND THE CPU SERVES. %s", why_no_gpu())
        return []
    devices = named_devices(devices, config.devices) or default_devices(devices)
    if config.split_mode != "none":
        return devices
    if config.main_gpu >= len(devices):
        raise StartupError(f"--main-gpu {config.main_gpu} names no device. They count from 0 to {len(devices) - 1}.")
    return [devices[config.main_gpu]]


def _native_obstacle(file: GgufFile, config: Config) -> str | None:
    for field in fields(LlamaCppFlags):
        if getattr(config, field.name) != field.default:
            return f"The native engine lacks {field.metadata['flag'].names[-1]}"
    try:
        read_architecture(file)
    except Unsupported as lack:
        return str(lack)
    except StartupError as defect:
        if not config.overrides:
            raise
        raise StartupError(f"With --override-kv, which may be the cause: {defect}") from None
    return None
