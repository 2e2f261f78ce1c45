"""Chooses the back end: the native one, unless a GPU, the model or a flag needs llama.cpp."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Final, NamedTuple

from manyslot.gpu_offload.devices import (
    Device,
    default_devices,
    find_devices,
    missing_cpu_features,
    named_devices,
    why_no_gpu,
)
from manyslot.native.budget import weights_fit
from manyslot.native.drafts.loader import is_head_alone
from manyslot.native.encoders.bert import read_bert
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.files.keys import Unsupported
from manyslot.native.host.topology import read_host
from manyslot.native.loader import read_model
from manyslot.native.runtime.weights import loaded_bytes
from manyslot.native.tokeniser.llama_library import require_engine
from manyslot.server.flags.config import Config, DraftFlags, LlamaCppFlags
from manyslot.server.flags.parser import FLAGS
from manyslot.server.model import encoder_backend, native_backend
from manyslot.server.model.backend import Backend
from manyslot.server.model.facts import apply_overrides, is_encoder, needs_token_types, read_facts

ALWAYS_REPACKS: Final = "The native engine always repacks the weights, which --no-repack forbids"
_DEFAULTS: Final = Config()
_FOR_GPUS: Final = (
    *("split_mode", "tensor_split", "main_gpu", "kv_offload", "fit", "fit_target_mib"),
    *("tensor_places", "cpu_experts", "cpu_expert_layers", "cpu_dense_layers", "streams_weights"),
)

log = logging.getLogger(__name__)


class LlamaCpp(NamedTuple):
    reason: str
    devices: list[Device]


def load(path: Path, config: Config) -> Backend:
    """Builds the back end that suits the model, the flags and the machine."""
    file = GgufFile(path)
    for key in dict(config.overrides).keys() - file.metadata.keys():
        log.warning("--override-kv adds %r, which the file lacks. If it has no effect, check its spelling.", key)
    apply_overrides(file, config.overrides)
    selected = choose_backend(file, config)
    config = replace(config, embeddings=read_facts(file, config).embeds)
    if is_encoder(file):
        return encoder_backend.load(file, config, selected)
    if selected is None:
        return native_backend.load(file, config)
    from manyslot.server.model import llama_cpp_backend  # brings in all of llama-cpp-python

    return llama_cpp_backend.load(file, config, *selected)


def choose_backend(file: GgufFile, config: Config) -> LlamaCpp | None:
    """Returns None for the native back end, and warns of the flags that the chosen one cannot obey as given.

    The file's keys must already hold the overrides.
    """
    if is_head_alone(file):
        raise file.error("is an MTP head, which only drafts. Give it to -md, and the model that it was made for to -m")
    selected = _choose(file, config)
    if selected:
        require_engine(selected.reason)
    for warning in _unheeded_by_llama_cpp(config, selected.devices) if selected else _unheeded_natively(config):
        log.warning("%s", warning)
    return selected


def _choose(file: GgufFile, config: Config) -> LlamaCpp | None:
    if config.backend == "native":
        if _asks_for_gpu(config):
            log.warning("NO LAYER IS OFFLOADED: --engine native runs on the CPU alone.")
        if obstacle := _native_obstacle(file, config) or (not config.repack and ALWAYS_REPACKS):
            raise StartupError(f"{obstacle}. Start without --engine native, and llama.cpp will serve it.")
        return None
    # llama.cpp would give other scores, so only a flag sends such a model to a GPU.
    stays = needs_token_types(file, config) and not _asks_for_gpu(config) and config.backend != "llama.cpp"
    if devices := [] if stays else _devices(config):
        return LlamaCpp(f"it can use {', '.join(device.name for device in devices)}", devices)
    if reason := "--engine asks for it" if config.backend == "llama.cpp" else _native_obstacle(file, config):
        return LlamaCpp(reason, [])
    if not weights_fit(loaded_bytes(file), read_host().available_bytes):
        return LlamaCpp("the weights do not fit in the available memory, and it can leave them in their file", [])
    if not config.repack:
        log.warning("--no-repack needs llama.cpp's engine. Without that flag the native one serves, and is faster.")
        return LlamaCpp(ALWAYS_REPACKS, [])
    return None


def _refuses_gpu(config: Config) -> bool:
    has_no_main_gpu = config.split_mode == "none" and config.main_gpu < 0
    return config.offloaded_layers == 0 or config.devices == ("none",) or has_no_main_gpu


def _asks_for_gpu(config: Config) -> bool:
    return not _refuses_gpu(config) and (
        config.offloaded_layers is not None or bool(config.devices + config.rpc_servers)
    )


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
        if _is_set(config, field.name):
            return f"The native engine lacks {_name(field.name)}"
    try:
        (read_bert if is_encoder(file) else read_model)(file)
    except Unsupported as lack:
        return str(lack)
    except StartupError as defect:
        if not config.overrides:
            raise
        raise StartupError(f"With --override-kv, which may be the cause: {defect}") from None
    return None


def _unheeded_natively(config: Config) -> Iterator[str]:
    cure = "--engine llama.cpp obeys it."
    for field in ("key_type", "value_type", "draft_key_type", "draft_value_type"):
        if (kind := getattr(config, field)) not in ("auto", taken := native_backend.native_cache_type(kind)):
            change = f"{_name(field)} {kind} becomes {taken}: the native engine has only auto, f16 and q8_0."
            yield change if field.startswith("draft") else f"{change} {cure}"
    if config.flash_attention == "off":
        yield f"--flash-attn off is ignored: the native engine has one way of computing attention. {cure}"
    if config.load_mode in ("mmap", "mmap+mlock", "dio"):
        yield f"--load-mode {config.load_mode}: the native engine reads the weights into its own memory. {cure}"
    yield from _unheeded_without_gpus(config)


def _unheeded_by_llama_cpp(config: Config, devices: Sequence[Device]) -> Iterator[str]:
    if _is_set(config, "isa") and not config.repack:
        yield "--isa does not reach llama.cpp's own kernels, which --no-repack asks for."
    if config.numa == "distribute":
        yield "--numa distribute spreads llama.cpp's threads and repacked weights over the nodes, but not its KV."
    for field in (each.name for each in fields(DraftFlags)):
        if config.drafts and _is_set(config, field):
            yield f"{_name(field)} is ignored: llama.cpp's engine drafts no tokens. Only the native one does."
    for field in ("cache_mib", "checkpoints"):
        if _is_set(config, field):
            yield f"{_name(field)} is ignored: llama.cpp's engine keeps as many snapshots as -np leaves room for."
    yield from _unheeded_with_gpus(config, len(devices)) if devices else _unheeded_without_gpus(config)


def _unheeded_with_gpus(config: Config, devices: int) -> Iterator[str]:
    if config.split_mode == "row":
        yield (
            "--split-mode row becomes layer: this llama.cpp cannot split by row on CUDA, ROCm, Vulkan or RPC. "
            "--split-mode tensor makes the GPUs share each layer."
        )
    if config.main_gpu and config.split_mode != "none":
        yield "--main-gpu is ignored: it counts only with --split-mode none."
    for field in ("tensor_split", "fit_target_mib"):
        if len(getattr(config, field)) > devices:
            yield f"{_name(field)} has more values than there are GPUs in use ({devices}). The last are ignored."


def _unheeded_without_gpus(config: Config) -> Iterator[str]:
    if names := [_name(field) for field in _FOR_GPUS if _is_set(config, field)]:
        yield f"Ignored, since no GPU is in use: {', '.join(names)}."


def _name(field: str) -> str:
    flag = FLAGS[field]
    return (flag.off_names or flag.names)[-1]


def _is_set(config: Config, field: str) -> bool:
    return bool(getattr(config, field) != getattr(_DEFAULTS, field))
