"""The sizes that decide what a pass costs, read from a file's header."""

from collections import Counter
from typing import NamedTuple

from gguf import GGMLQuantizationType

from manyslot.native.files.gguf_file import GgufFile, Tensor
from manyslot.native.kernels.attention.kv_layout import KvLayout
from manyslot.native.models.architecture import Architecture, layer_tensor
from manyslot.native.models.architecture_reader import read_architecture
from manyslot.native.runtime.kv_pool import kv_layout
from manyslot.native.runtime.weights import runs_of_one_format
from manyslot.native.settings import NativeSettings


class ProductSize(NamedTuple):
    """Its sizes are those of one expert, if it has any."""

    name: str
    kind: GGMLQuantizationType
    tiles: int
    weights: int
    nbytes: int
    of_experts: bool
    outputs_only: bool  # after the last attention, only tokens that need logits go on


class Shape(NamedTuple):
    model: Architecture
    layout: KvLayout
    products: Counter[ProductSize]  # how often each runs in a pass
    weight_bytes: int

    def matrices_and_rows(self, product: ProductSize, tokens: int) -> tuple[int, int]:
        """How many matrices so many tokens read, if they choose experts at random, and how many rows they multiply."""
        if not product.of_experts:
            return 1, tokens
        experts, chosen = self.model.experts, self.model.chosen_experts
        return round(experts * (1 - (1 - chosen / experts) ** tokens)), tokens * chosen

    @property
    def windows(self) -> Counter[int]:
        """How many layers have each size of window."""
        return Counter(map(self.model.window_of, range(self.model.layers)))


def read_shape(file: GgufFile, settings: NativeSettings, tile_rows: int) -> Shape:
    model = read_architecture(file, settings)
    products: Counter[ProductSize] = Counter()

    def add(name: str, tensors: list[Tensor], outputs_only: bool) -> None:
        if of_experts := len(tensors[0].shape) > 2:
            tensors = [tensor.slice(0) for tensor in tensors]
        tiles = sum(-(-tensor.shape[0] // tile_rows) for tensor in tensors)
        weights, nbytes = tiles * tile_rows * tensors[0].shape[1], sum(tensor.nbytes for tensor in tensors)
        products[ProductSize(name, tensors[0].kind, tiles, weights, nbytes, of_experts, outputs_only)] += 1

    stacks = model.stacks
    for layer in range(model.layers):
        for stack in stacks:
            for run in runs_of_one_format(file, (layer_tensor(layer, name) for name in stack)):
                name = "+".join(tensor.name.split(".")[2].split("_", 1)[1] for tensor in run)
                add(name, run, layer == model.layers - 1 and stack is not stacks.qkv)
    add("logits", [file.tensors[model.head]], outputs_only=True)
    return Shape(model, kv_layout(model, settings), products, file.weight_bytes)
