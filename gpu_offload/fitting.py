"""Chooses how many layers go to the devices, and the pool's size, before any weight is read."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from itertools import groupby
from typing import Final, NamedTuple

from manyslot.gpu_offload.devices import Device
from manyslot.gpu_offload.memory_needs import HOST, Need, memory_needs
from manyslot.gpu_offload.model import Layout, Model
from manyslot.gpu_offload.settings import ALL_LAYERS, OffloadSettings
from manyslot.native.gguf_file import GgufFile
from manyslot.native.rope import LONG_DIVISORS
from manyslot.slots.errors import StartupError

# llama.cpp commits its whole pool at once, so one that nobody asked for stays modest.
DEFAULT_POOLS: Final = (32768, 16384, 8192, 4096)
# For what a GPU's libraries allocate later, outside llama.cpp's count.
DEVICE_MARGIN_BYTES: Final = 512 << 20
# Even measuring a pool allocates a record for each of its cells. No model's KV is smaller than this.
LEAST_BYTES_A_TOKEN: Final = 1024


class Fit(NamedTuple):
    layout: Layout
    layer_devices: list[str]  # a name for each layer, then for the output head
    needs: dict[int, Need]

    def short_device(self, margin_bytes: int) -> Device | None:
        """A device that reports no memory at all shares the host's."""
        devices = (device for device in self.layout.devices if device.total_bytes and any(self.needs[device.address]))
        return next((d for d in devices if sum(self.needs[d.address]) + margin_bytes > d.free_bytes), None)

    @property
    def host_bytes(self) -> int:
        """Without the weights, which can stay in their file."""
        return self.needs[HOST].kv_bytes + self.needs[HOST].scratch_bytes

    def describe(self) -> list[str]:
        lines, first = [], 0
        places = {device.name: device.address for device in self.layout.devices}
        for name, run in groupby(self.layer_devices):
            end = first + len(list(run))
            last = min(end, len(self.layer_devices) - 1) - 1
            parts = [f"layers {first}-{last}" if first < last else f"layer {first}"] if first <= last else []
            parts += ["the output head"] if end == len(self.layer_devices) else []
            weights, kv, scratch = (f"{size >> 20:,} MiB" for size in self.needs[places.get(name, HOST)])
            lines.append(f"{name}: {' and '.join(parts)}; weights {weights}, KV {kv}, scratch {scratch}.")
            first = end
        return lines


def default_pools(file: GgufFile) -> list[int]:
    """llama.cpp takes LongRoPE's long factors if the pool exceeds the original context. Memory must not decide that."""
    original = file.metadata.get(file.own_key("rope.scaling.original_context_length"))
    if LONG_DIVISORS not in file.tensors or not isinstance(original, int):
        return list(DEFAULT_POOLS)
    return [tokens for tokens in DEFAULT_POOLS if tokens > original] or [2 * original]


def fit(file: GgufFile, settings: OffloadSettings, devices: Sequence[Device], available_bytes: int) -> Fit:
    """Layers on a device count for more than a large pool, unless -c has fixed that."""

    @cache
    def measure(layers: int, pool_tokens: int) -> Fit:
        with closing(Model(file.path, settings, Layout(devices, layers, pool_tokens), weights=False)) as model:
            return Fit(model.layout, model.layer_devices, memory_needs(model))

    if settings.pool_tokens * LEAST_BYTES_A_TOKEN > available_bytes + sum(device.total_bytes for device in devices):
        raise StartupError(f"-c {settings.pool_tokens} is more than this machine's memory holds. Use a smaller -c.")
    wanted = ALL_LAYERS if settings.layers is None else settings.layers
    for pool_tokens in [settings.pool_tokens] if settings.pool_tokens else default_pools(file):
        chosen = measure(wanted, pool_tokens)
        spare_bytes = available_bytes - chosen.needs[HOST].weight_bytes
        if not chosen.short_device(DEVICE_MARGIN_BYTES) and chosen.host_bytes <= spare_bytes // 2:
            break
    margin_bytes = DEVICE_MARGIN_BYTES if settings.layers is None else 0
    if short := chosen.short_device(margin_bytes):
        counts = range(1, len(chosen.layer_devices) + 1)
        most = bisect_left(counts, True, key=lambda n: measure(n, pool_tokens).short_device(margin_bytes) is not None)
        if settings.layers is not None:
            raise StartupError(
                f"These layers need {sum(chosen.needs[short.address]) >> 20:,} MiB on {short.name} with -c "
                f"{pool_tokens}, and {short.free_bytes >> 20:,} MiB is free. The largest that fits is -ngl {most}."
            )
        if not most:
            return fit(file, settings, (), available_bytes)
        chosen = measure(most, pool_tokens)
    if chosen.host_bytes > available_bytes:
        raise StartupError(
            f"-c {pool_tokens} needs {chosen.host_bytes >> 20:,} MiB beside the weights, and "
            f"{available_bytes >> 20:,} MiB is available. Use a smaller -c, or a smaller -np for a recurrent model."
        )
    return chosen
