"""Says which weights went where."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from manyslot.gpu_offload.layer_split import LAYER_TENSOR, Fit
from manyslot.gpu_offload.memory_needs import HOST, Need
from manyslot.gpu_offload.settings import EXPERTS
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.topology import format_list


def describe_places(fit: Fit) -> Iterator[str]:
    """Gives a line for each place that holds layers, or tensors that were taken out of another's layers."""
    needs = {device.name: fit.needs[device.address] for device in fit.layout.devices}
    together = Need(*map(sum, zip(*needs.values(), strict=True)))  # devices that split every tensor go by one name
    needs["CPU"] = fit.needs[HOST]
    moved = {name: place for name, place in fit.matched.items() if place != fit.place_of_layer(name)}
    for place in dict.fromkeys([*fit.layer_devices, *moved.values()]):
        layers = [layer for layer, name in enumerate(fit.layer_devices[:-1]) if name == place]
        parts = [_layers(layers)] * bool(layers) + ["the output head"] * (fit.layer_devices[-1] == place)
        parts += _tensors(name for name in moved if moved[name] == place)
        weights, kv, scratch = (f"{size >> 20:,} MiB" for size in needs.get(place, together))
        yield f"{place}: {' and '.join(parts)}; weights {weights}, KV {kv}, scratch {scratch}."


def _layers(numbers: Iterable[int]) -> str:
    listed = format_list(numbers)
    return f"layer {listed}" if listed.isdecimal() else f"layers {listed}"


def _tensors(names: Iterable[str]) -> list[str]:
    """Kinds of tensor that come from the same layers are named together."""
    others: list[str] = []
    layers_of: defaultdict[str, list[int]] = defaultdict(list)
    for name in names:
        if found := LAYER_TENSOR.match(name):
            layers_of[found[2]].append(int(found[1]))
        else:
            others.append(name)
    kinds_of: defaultdict[str, list[str]] = defaultdict(list)
    for kind, layers in layers_of.items():
        kinds_of[_layers(layers)].append(kind)
    return [f"{_kinds(kinds)} of {layers}" for layers, kinds in kinds_of.items()] + others


def _kinds(kinds: list[str]) -> str:
    experts = [kind for kind in kinds if re.fullmatch(EXPERTS, kind)]
    if all(part in "".join(experts) for part in ("gate", "up", "down")):
        kinds = ["the experts", *(kind for kind in kinds if kind not in experts)]
    return ", ".join(kinds)


def first_matches(file: GgufFile, places: Sequence[tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """Gives the entry that decides each tensor's place, for those that have one."""
    with warnings.catch_warnings(action="ignore"):
        patterns = [(re.compile(entry[0]), entry) for entry in reversed(places)]
    return {name: entry for pattern, entry in patterns for name in file.tensors if pattern.search(name)}


def idle_patterns(file: GgufFile, places: Sequence[tuple[str, str]]) -> list[str]:
    """Python cannot judge one with a POSIX class."""
    used = set(first_matches(file, places).values())
    return ["=".join(entry) for entry in places if entry not in used and "[:" not in entry[0]]
