"""Splits a model's layers among the devices, by measuring what each layout would take there."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from manyslot.gpu_offload.devices import Device
from manyslot.gpu_offload.memory_needs import HOST, Need, memory_needs
from manyslot.gpu_offload.model import Layout, Model
from manyslot.gpu_offload.settings import OffloadSettings
from manyslot.native.host.topology import format_list

Room = Mapping[Device, int]  # the bytes that may be taken; a device that is left out has no limit


class Fit(NamedTuple):
    settings: OffloadSettings
    layout: Layout
    layer_devices: list[str]  # a name for each layer, then for the output head
    needs: dict[int, Need]

    def bytes_on(self, device: Device) -> int:
        return sum(self.needs[device.address])

    def short_device(self, room: Room) -> Device | None:
        return next((device for device in room if self.bytes_on(device) > max(room[device], 0)), None)

    @property
    def offloaded_layers(self) -> int:
        return sum(name != "CPU" for name in self.layer_devices)

    @property
    def host_weight_bytes(self) -> int:
        return self.needs[HOST].weight_bytes

    @property
    def host_bytes(self) -> int:
        """The weights are left out, since they can stay in their file."""
        return self.needs[HOST].kv_bytes + self.needs[HOST].scratch_bytes

    def describe(self) -> list[str]:
        lines, first = [], 0
        by_name = {device.name: self.needs[device.address] for device in self.layout.devices}
        # Devices that split every tensor go by one name.
        together = Need(*map(sum, zip(*by_name.values(), strict=True)))
        by_name["CPU"] = self.needs[HOST]
        for name, run in groupby(self.layer_devices):
            end = first + len(list(run))
            last = min(end, len(self.layer_devices) - 1) - 1
            parts = [f"layers {first}-{last}" if first < last else f"layer {first}"] if first <= last else []
            parts += ["the output head"] if end == len(self.layer_devices) else []
            parts += self._kept_on_cpu() if name == "CPU" else []
            lines.append(_line(name, " and ".join(parts), by_name.get(name, together)))
            first = end
        if self.settings.places and self.layout.devices and "CPU" not in self.layer_devices:
            lines.append(_line("CPU", " and ".join(self._kept_on_cpu()) or "the embeddings", by_name["CPU"]))
        return lines

    def _kept_on_cpu(self) -> list[str]:
        """Names what stays behind of the layers on devices."""
        places, kept = enumerate(self.layer_devices[:-1]), self.settings.cpu_expert_layers
        layers = [index for index, name in places if name != "CPU" and index in kept]
        experts = f"the experts of layer{'s' * (len(layers) > 1)} {format_list(layers)}"
        is_named = self.layout.devices and any(place == "CPU" for _, place in self.settings.tensor_places)
        return [experts] * bool(layers) + ["single tensors"] * bool(is_named)


def _line(place: str, parts: str, need: Need) -> str:
    weights, kv, scratch = (f"{size >> 20:,} MiB" for size in need)
    return f"{place}: {parts}; weights {weights}, KV {kv}, scratch {scratch}."


def measure(path: Path, settings: OffloadSettings, layout: Layout) -> Fit:
    with closing(Model(path, settings, layout, weights=False)) as model:
        return Fit(settings, layout, model.layer_devices, memory_needs(model))


def proportions(settings: OffloadSettings, devices: Sequence[Device]) -> tuple[float, ...]:
    """Returns llama.cpp's own split, but fixed now: it would ask for the free memory again at every load."""
    if any(settings.tensor_split) or settings.split_mode == "tensor":
        return settings.tensor_split
    return tuple(device.free_bytes for device in devices) if all(device.total_bytes for device in devices) else ()


def most_layers(path: Path, wanted: Fit, room: Room) -> Fit:
    """Places as many of `wanted`'s layers as have room. Without --tensor-split, the last device is filled first."""
    settings, layout = wanted.settings, wanted.layout
    fits = {layout: wanted}

    def measured(layout: Layout) -> Fit:
        fits[layout] = fits.get(layout) or measure(path, settings, layout)
        return fits[layout]

    def largest(most: int, layout_for: Callable[[int], Layout]) -> int:
        def is_short(count: int) -> bool:
            return measured(layout_for(count)).short_device(room) is not None

        return bisect_left(range(1, most), True, key=is_short) if most and is_short(most) else most

    if any(settings.tensor_split) or settings.split_mode == "tensor":
        count = largest(wanted.offloaded_layers, lambda count: layout._replace(layers=count))
        return measured(layout._replace(layers=count) if count else Layout((), 0, layout.pool_tokens))
    filled = Layout((), 0, layout.pool_tokens)
    for device in reversed(layout.devices):
        with_device = partial(_put_in_front, filled, device)
        if count := largest(wanted.offloaded_layers - filled.layers, with_device):
            filled = with_device(count)
    return measured(filled)


def most_experts(path: Path, dense: Fit, room: Room, movable: frozenset[int]) -> Fit:
    """Gives each device back the experts of its last layers, as many as it has room for. `dense` fits."""
    chosen = dense
    for name in dict.fromkeys(dense.layer_devices):
        layers = [index for index, place in enumerate(dense.layer_devices) if place == name and index in movable]
        least, most, kept = 0, len(layers), chosen.settings.cpu_expert_layers
        while least < most:
            count = (least + most + 1) // 2
            tried = measure(path, replace(dense.settings, cpu_expert_layers=kept - {*layers[-count:]}), dense.layout)
            chosen, least, most = (chosen, least, count - 1) if tried.short_device(room) else (tried, count, most)
    return chosen


def _put_in_front(layout: Layout, device: Device, layers: int) -> Layout:
    split = (layers, *layout.tensor_split)
    return Layout((device, *layout.devices), layers + layout.layers, layout.pool_tokens, split)
