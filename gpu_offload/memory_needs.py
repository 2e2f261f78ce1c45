"""What a model and its context take on each device, by llama.cpp's own count.

Only a C++ function tells, and it returns a `std::map`. The structures below are that map in libstdc++.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from ctypes import c_bool, c_int, c_size_t, c_void_p
from typing import NamedTuple

from manyslot.gpu_offload.devices import TENSOR_SPLIT
from manyslot.gpu_offload.model import Layout, Model
from manyslot.native.errors import StartupError
from manyslot.native.tokeniser.llama_library import c_function

HOST = 0
BREAKDOWN = "_Z26llama_get_memory_breakdownPK13llama_context"
LINKS = tuple((name, c_void_p) for name in ("colour", "parent", "left", "right"))


class Need(NamedTuple):
    weight_bytes: int = 0
    kv_bytes: int = 0
    scratch_bytes: int = 0


class _Map(ctypes.Structure):
    _fields_ = (("comparison", c_size_t), *LINKS, ("size", c_size_t))


class _Node(ctypes.Structure):
    _fields_ = (*LINKS, ("buffer_type", c_void_p), ("sizes", c_size_t * len(Need._fields)))


def _nodes(address: int | None) -> Iterator[_Node]:
    if address:
        yield (node := _Node.from_address(address))
        yield from _nodes(node.left)
        yield from _nodes(node.right)


def memory_needs(model: Model) -> defaultdict[int, Need]:
    """The keys are the addresses of the layout's devices, and `HOST`."""
    try:
        breakdown = c_function(BREAKDOWN, _Map, c_void_p)(model.context)
        c_function("_ZSt18_Rb_tree_incrementPSt18_Rb_tree_node_base", None)
    except AttributeError:
        raise StartupError("This llama.cpp was not built with libstdc++. Build it again with g++.") from None
    needs: defaultdict[int, Need] = defaultdict(Need)
    # The count leaves out the buffer that logits are copied to.
    needs[HOST] = Need(scratch_bytes=4 * model.ids * model.vocabulary_size)
    for node in _nodes(breakdown.parent):
        for place, fraction in _places(node.buffer_type, model.layout).items():
            sizes = (round(fraction * size) for size in node.sizes)
            needs[place] = Need(*map(sum, zip(needs[place], sizes, strict=True)))
    return needs


def _places(buffer_type: int, layout: Layout) -> dict[int, float]:
    """Returns where buffers of this type lie, and what fraction of them lies there."""
    if c_function("ggml_backend_buft_is_host", c_bool, c_void_p)(buffer_type):
        return {HOST: 1}
    addresses = [device.address for device in layout.devices]
    device = c_function("ggml_backend_buft_get_device", c_void_p, c_void_p)(buffer_type)
    if device and c_function("ggml_backend_dev_type", c_int, c_void_p)(device) == TENSOR_SPLIT:
        # A lower bound: small tensors, and some scratch, are on every device.
        split = dict(zip(addresses, layout.tensor_split, strict=False))
        split = split if any(split.values()) else dict.fromkeys(addresses, 1)
        return {address: part / sum(split.values()) for address, part in split.items()}
    return {device if device in addresses else HOST: 1}
