"""Splits a model's layers among the devices, by measuring what each layout would take there."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

from manyslot.gpu_offload.devices import Device
from manyslot.gpu_offload.memory_needs import HOST, Need, memory_needs
from manyslot.gpu_offload.model import Layout, Model
from manyslot.gpu_offload.settings import OffloadSettings

LAYER_TENSOR: Final = re.compile(r"blk\.(\d{1,9})\.([^.]*)")
Room = Mapping[Device, int]  # the bytes that may be taken; a device that is left out has no limit


class Fit(NamedTuple):
    settings: OffloadSettings
    layout: Layout
    layer_devices: list[str]  # a name for each layer, then for the output head
    needs: dict[int, Need]
    matched: Mapping[str, str]  # the place of each tensor that a pattern names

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

    def place_of_layer(self, tensor: str) -> str:
        """Says where a tensor lies unless a pattern moves it."""
        if found := LAYER_TENSOR.match(tensor):
            return self.layer_devices[min(int(found[1]), len(self.layer_devices) - 1)]
        return self.layer_devices[-1] if tensor.startswith("output") else "CPU"

    def place_of(self, tensor: str) -> str:
        return self.matched.get(tensor) or self.place_of_layer(tensor)


Measure = Callable[[OffloadSettings, Layout], Fit]


def measure_on_llama_cpp(path: Path, settings: OffloadSettings, layout: Layout) -> Fit:
    with closing(Model(path, settings, layout, weights=False)) as model:
        return Fit(settings, layout, model.layer_devices, memory_needs(model), model.matched)


def proportions(settings: OffloadSettings, devices: Sequence[Device]) -> tuple[float, ...]:
    """Returns llama.cpp's own split, but fixed now: it would ask for the free memory again at every load."""
    if any(settings.tensor_split) or settings.split_mode == "tensor":
        return settings.tensor_split
    return tuple(device.free_bytes for device in devices) if all(device.total_bytes for device in devices) else ()


def most_layers(measure: Measure, wanted: Fit, room: Room) -> Fit:
    """Places as many of `wanted`'s layers as have room. Without --tensor-split, the last device is filled first."""
    settings, layout = wanted.settings, wanted.layout
    fits = {layout: wanted}

    def measured(layout: Layout) -> Fit:
        fits[layout] = fits.get(layout) or measure(settings, layout)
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


def most_experts(measure: Measure, dense: Fit, room: Room, movable: frozenset[int]) -> Fit:
    """Gives each device back the experts of its last layers, as many as it has room for. `dense` fits."""
    chosen = dense
    for name in dict.fromkeys(dense.layer_devices):
        layers = [index for index, place in enumerate(dense.layer_devices) if place == name and index in movable]
        least, most, kept = 0, len(layers), chosen.settings.cpu_expert_layers
        while least < most:
            count = (least + most + 1) // 2
            tried = measure(replace(dense.settings, cpu_expert_layers=kept - {*layers[-count:]}), dense.layout)
            chosen, least, most = (chosen, least, count - 1) if tried.short_device(room) else (tried, count, most)
    return chosen


def _put_in_front(layout: Layout, device: Device, layers: int) -> Layout:
    split = (layers, *layout.tensor_split)
    return Layout((device, *layout.devices), layers + layout.layers, layout.pool_tokens, split)
