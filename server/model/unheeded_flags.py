"""Warnings about the flags that the chosen engine cannot obey as they were given."""

from collections.abc import Iterator, Sequence
from typing import Final

from manyslot.gpu_offload.devices import Device
from manyslot.server.flags.config import Config
from manyslot.server.flags.parser import FLAGS
from manyslot.server.model.native_settings import native_cache_type

_DEFAULTS: Final = Config()
_FOR_GPUS: Final = (
    *("split_mode", "tensor_split", "main_gpu", "kv_offload", "fit", "fit_target_mib"),
    *("tensor_places", "cpu_experts", "cpu_expert_layers", "cpu_dense_layers"),
)


def _name(field: str) -> str:
    flag = FLAGS[field]
    return (flag.off_names or flag.names)[-1]


def _is_set(config: Config, field: str) -> bool:
    return bool(getattr(config, field) != getattr(_DEFAULTS, field))


def on_native(config: Config) -> Iterator[str]:
    cure = "--engine llama.cpp obeys it."
    for field in ("key_type", "value_type"):
        if (kind := getattr(config, field)) != (taken := native_cache_type(kind)):
            yield f"{_name(field)} {kind} becomes {taken}: the native engine has only f16 and q8_0. {cure}"
    if config.flash_attention == "off":
        yield f"--flash-attn off is ignored: the native engine has one way of computing attention. {cure}"
    if config.load_mode in ("mmap", "mmap+mlock", "dio"):
        yield f"--load-mode {config.load_mode}: the native engine reads the weights into its own memory. {cure}"
    yield from _without_gpus(config)


def on_llama_cpp(config: Config, devices: Sequence[Device]) -> Iterator[str]:
    if _is_set(config, "isa"):
        yield "--isa does not reach llama.cpp's kernels, which are chosen when it is built."
    if config.numa == "distribute":
        yield "--numa distribute spreads llama.cpp's threads over the nodes, but not its memory."
    if config.drafts and _is_set(config, "spec_types"):
        yield "--spec-type is ignored: llama.cpp's engine drafts no tokens."
    yield from _with_gpus(config, len(devices)) if devices else _without_gpus(config)


def _with_gpus(config: Config, devices: int) -> Iterator[str]:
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


def _without_gpus(config: Config) -> Iterator[str]:
    if names := [_name(field) for field in _FOR_GPUS if _is_set(config, field)]:
        yield f"Ignored, since no GPU is in use: {', '.join(names)}."
