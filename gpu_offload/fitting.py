"""Chooses the layers on the devices, the pool's size and how weights are loaded, before any of them is read."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Final

from manyslot.gpu_offload.devices import Device
from manyslot.gpu_offload.layer_split import (
    Fit,
    Measure,
    Room,
    measure_on_llama_cpp,
    most_experts,
    most_layers,
    proportions,
)
from manyslot.gpu_offload.model import Layout
from manyslot.gpu_offload.settings import (
    ALL_LAYERS,
    DEFAULT_MARGIN_MIB,
    EMBEDDINGS,
    EXPERTS,
    MAPPED_MODES,
    OffloadSettings,
)
from manyslot.native.budget import weights_fit
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.layers.rope import LONG_DIVISORS
from manyslot.native.runtime.weights import loaded_bytes

log = logging.getLogger(__name__)
# llama.cpp commits its whole pool at once, so one that nobody asked for stays modest.
DEFAULT_POOLS: Final = (32768, 16384, 8192, 4096)
# Even measuring a pool allocates a record for each of its cells. No model's KV is smaller than this.
LEAST_BYTES_PER_TOKEN: Final = 1024
EXPERT_TENSOR: Final = re.compile(rf"blk\.(\d{{1,9}})\.{EXPERTS}")


def default_pools(file: GgufFile) -> list[int]:
    """llama.cpp takes LongRoPE's long factors if the pool exceeds the original context. Memory must not decide that."""
    original = file.metadata.get(file.own_key("rope.scaling.original_context_length"))
    if LONG_DIVISORS not in file.tensors or not isinstance(original, int):
        return list(DEFAULT_POOLS)
    return [tokens for tokens in DEFAULT_POOLS if tokens > original] or [2 * original]


def fit(
    file: GgufFile,
    settings: OffloadSettings,
    devices: Sequence[Device],
    available_bytes: int,
    measure: Measure | None = None,
) -> Fit:
    """Layers on a device count for more than a large pool, unless -c has fixed that."""
    measure = measure or partial(measure_on_llama_cpp, file.path)
    if settings.pool_tokens * LEAST_BYTES_PER_TOKEN > available_bytes + sum(device.total_bytes for device in devices):
        raise StartupError(f"-c {settings.pool_tokens} is more than this machine's memory holds. Use a smaller -c.")
    room = _room(settings, devices) if settings.fits else {}
    if settings.fits and settings.layers is None:
        settings, devices = _with_room(settings, devices, room)
    chosen = _with_largest_pool(file, measure, settings, devices, room, available_bytes)
    if settings.layers is not None:
        chosen = _as_asked(file, measure, chosen, {device: device.free_bytes for device in room})
    elif chosen.short_device(room):
        # Every token needs all of attention and the dense weights, but only a few experts.
        if movable := expert_layers(file):
            dense = replace(settings, cpu_expert_layers=movable)
            chosen = _with_largest_pool(file, measure, dense, devices, room, available_bytes)
        if chosen.short_device(room):
            chosen = most_layers(measure, chosen, room)
        else:
            chosen = most_experts(measure, chosen, room, movable)
        if not chosen.layout.devices:
            return fit(file, settings, (), available_bytes, measure)
    return _within_host(file, measure, chosen, available_bytes)


def expert_layers(file: GgufFile) -> frozenset[int]:
    return frozenset(int(found[1]) for name in file.tensors if (found := EXPERT_TENSOR.match(name)))


def _with_largest_pool(
    file: GgufFile,
    measure: Measure,
    settings: OffloadSettings,
    devices: Sequence[Device],
    room: Room,
    available_bytes: int,
) -> Fit:
    """Returns all layers with the smallest pool, if none fits."""
    layers = ALL_LAYERS if settings.layers is None else settings.layers
    for pool_tokens in [settings.pool_tokens] if settings.pool_tokens else default_pools(file):
        layout = Layout(tuple(devices), layers, pool_tokens, proportions(settings, devices))
        chosen = _rebalanced(measure, measure(settings, layout), room)
        if not chosen.short_device(room) and chosen.host_bytes <= (available_bytes - chosen.host_weight_bytes) // 2:
            break
    return chosen


def _room(settings: OffloadSettings, devices: Sequence[Device]) -> Room:
    """Leaves out a device that does not report its memory."""
    given = settings.margins_mib
    margins = chain(given, repeat(given[0] if len(given) == 1 else DEFAULT_MARGIN_MIB))
    return {d: d.free_bytes - (mib << 20) for d, mib in zip(devices, margins, strict=False) if d.total_bytes}


def _with_room(
    settings: OffloadSettings, devices: Sequence[Device], room: Room
) -> tuple[OffloadSettings, list[Device]]:
    """Even a device without layers would be given scratch, so one without room is not opened at all."""
    for device in devices:
        if device not in room:
            log.warning("%s reports no memory, so it gets no layers. -ngl N or --fit off uses it.", device.name)
        elif room[device] <= 0:
            log.warning("%s has less free memory than --fit-target leaves, so it gets no layers.", device)
    usable = [device for device in devices if room.get(device, 0) > 0]
    if not any(settings.tensor_split):
        return settings, usable
    split = {d: part for d, part in zip(devices, settings.tensor_split, strict=False) if part and d in usable}
    return replace(settings, tensor_split=tuple(split.values())), list(split)


def _rebalanced(measure: Measure, wanted: Fit, room: Room) -> Fit:
    """A split in proportion to free memory can overfill a small device while a large one has room."""
    devices = wanted.layout.devices
    has_room_in_all = sum(map(wanted.bytes_on, room)) <= sum(max(size, 0) for size in room.values())
    if len(devices) > 1 and wanted.short_device(room) and has_room_in_all:
        better = most_layers(measure, wanted, room)
        if better.offloaded_layers == wanted.offloaded_layers:
            return better
    return wanted


def _as_asked(file: GgufFile, measure: Measure, wanted: Fit, free: Room) -> Fit:
    """The layers of -ngl N may use up the margins, but none is left out."""
    if not (short := wanted.short_device(free)):
        return wanted
    most = most_layers(measure, wanted, free)
    if most.offloaded_layers < wanted.offloaded_layers:
        cure = " Without -ngl, only the experts that do not fit stay on the CPU." if expert_layers(file) else ""
        raise StartupError(
            f"These layers need {wanted.bytes_on(short) >> 20:,} MiB on {short.name} with -c "
            f"{wanted.layout.pool_tokens}, and {short.free_bytes >> 20:,} MiB is free. "
            f"The largest that fits is -ngl {most.offloaded_layers}.{cure}"
        )
    return most


def _within_host(file: GgufFile, measure: Measure, chosen: Fit, available_bytes: int) -> Fit:
    """Mapped weights are read again when the kernel has dropped them. Copied or locked ones get the process killed."""
    if chosen.host_bytes > available_bytes:
        raise StartupError(
            f"-c {chosen.layout.pool_tokens} needs {chosen.host_bytes >> 20:,} MiB beside the weights, and "
            f"{available_bytes >> 20:,} MiB is available. Use a smaller -c, or a smaller -np for a recurrent model."
        )
    held_bytes, spare_bytes = _held_bytes(file, chosen), available_bytes - chosen.host_bytes
    if weights_fit(held_bytes, spare_bytes):
        # Repacked weights are of no use to a GPU. It streams the file's, which should then come from the page cache.
        is_cached = not chosen.settings.repacks or weights_fit(held_bytes + chosen.host_weight_bytes, spare_bytes)
        if is_cached or not (chosen.settings.streams and any(device.takes_streams for device in chosen.layout.devices)):
            return chosen
        log.warning(
            "Long prompts will not stream weights to the GPU: memory has no room to cache the file beside its "
            "repacked weights. With few cores, --no-repack may read prompts faster."
        )
        return chosen._replace(settings=replace(chosen.settings, streams=False))
    load_mode = chosen.settings.load_mode
    log.warning(
        "THE MODEL DOES NOT FIT IN MEMORY: its weights take %s MiB and its KV and scratch %s MiB, of %s MiB available. "
        "The weights stay mapped in their file, unrepacked%s, and may be read from disk at every step. "
        "For speed, use a smaller file or -c, or allow more memory.",
        *(f"{size >> 20:,}" for size in (held_bytes, chosen.host_bytes, available_bytes)),
        "" if load_mode in MAPPED_MODES else f" and in spite of --load-mode {load_mode}",
    )
    return measure(replace(chosen.settings, repacks=False, load_mode="mmap"), chosen.layout)


def _held_bytes(file: GgufFile, chosen: Fit) -> int:
    """Some formats grow as they are repacked. Embeddings that are also the output head may be held in both layouts."""
    if not chosen.settings.repacks:
        return chosen.host_weight_bytes
    is_tied = EMBEDDINGS in file.tensors and "output.weight" not in file.tensors
    is_doubled = is_tied and chosen.layer_devices[-1] == "CPU" and chosen.settings.load_mode not in MAPPED_MODES
    grown_bytes = chosen.host_weight_bytes * loaded_bytes(file) // max(file.weight_bytes, 1)
    return grown_bytes + (file.tensors[EMBEDDINGS].nbytes if is_doubled else 0)
