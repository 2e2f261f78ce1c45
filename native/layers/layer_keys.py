"""A file's keys as each layer sees them, for families whose layers differ."""

from collections import ChainMap
from dataclasses import replace
from typing import Any

import numpy as np

from manyslot.native.files.keys import Keys
from manyslot.native.layers.forward import tensor_name

BY_LAYER = (
    *("attention.head_count", "attention.head_count_kv", "attention.compress_ratios"),
    *("feed_forward_length", "expert_feed_forward_length", "expert_used_count"),
)


def by_layer(keys: Keys) -> list[Keys]:
    """Each has one number in place of an array, and calls its own tensors block 0. MTP blocks are left out."""
    arrays = {f"{keys.architecture}.{key}": keys.get(key) for key in BY_LAYER if isinstance(keys.get(key), np.ndarray)}
    for key, values in arrays.items():
        if len(values) != keys.layers:
            raise keys.error(f"is damaged: {key} does not match its layers")
    shared = {name: shape for name, shape in keys.tensors.items() if not name.startswith("blk.")}

    def view(number: int) -> Keys:
        own: Any = {key: values[number].item() for key, values in arrays.items()}
        whole: Any = keys.metadata
        prefix = f"blk.{number}."
        tensors = {
            f"blk.0.{n.removeprefix(prefix)}": shape for n, shape in keys.tensors.items() if n.startswith(prefix)
        }
        return replace(keys, metadata=ChainMap(own, whole), tensors=shared | tensors)

    return [view(number) for number in range(keys.layers - keys.count("nextn_predict_layers", 0))]


def has(layer: Keys, name: str) -> bool:
    return tensor_name(name, 0) in layer.tensors


def has_attention(layer: Keys) -> bool:
    return not np.array_equal(layer.get("attention.head_count_kv"), 0)
