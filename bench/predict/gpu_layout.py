"""Estimates what a layout would take on a GPU that is only described, so that fitting can choose one for it."""

from manyslot.gpu_offload.layer_split import Fit, measure_on_llama_cpp
from manyslot.gpu_offload.memory_needs import HOST, Need
from manyslot.gpu_offload.model import Layout
from manyslot.gpu_offload.places import first_matches
from manyslot.gpu_offload.settings import EMBEDDINGS, OffloadSettings
from manyslot.native.files.gguf_file import GgufFile


class Estimate:
    """A `Measure` for one device. Layers are taken to have equal KV, and the device to need the CPU's scratch."""

    def __init__(self, file: GgufFile) -> None:
        self._file, self._on_cpu = file, dict[int, Fit]()

    def __call__(self, settings: OffloadSettings, layout: Layout) -> Fit:
        file, pool_tokens = self._file, layout.pool_tokens
        if pool_tokens not in self._on_cpu:
            self._on_cpu[pool_tokens] = measure_on_llama_cpp(file.path, settings, Layout((), 0, pool_tokens))
        alone = self._on_cpu[pool_tokens]._replace(settings=settings, layout=layout)
        if not layout.devices:
            return alone
        (device,), places, whole = layout.devices, len(alone.layer_devices), alone.needs[HOST]
        count = places if layout.layers < 0 else min(layout.layers, places)
        matches = first_matches(file, settings.places).items()
        split = alone._replace(
            layer_devices=["CPU"] * (places - count) + [device.name] * count,
            matched={name: "CPU" if place == "CPU" else device.name for name, (_, place) in matches},
        )
        moved_bytes = sum(tensor.nbytes for name, tensor in file.tensors.items() if split.place_of(name) != "CPU")
        head_bytes = file.tensors[EMBEDDINGS].nbytes if count and "output.weight" not in file.tensors else 0
        kv_bytes = whole.kv_bytes * max(count - 1, 0) // (places - 1) if settings.kv_offload else 0
        there = Need(moved_bytes + head_bytes, kv_bytes, whole.scratch_bytes)
        here = Need(max(whole.weight_bytes - moved_bytes, 0), whole.kv_bytes - kv_bytes, whole.scratch_bytes)
        return split._replace(needs={HOST: here, device.address: there})
