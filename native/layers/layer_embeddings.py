"""Per-layer embeddings: each token has a short vector for each layer, which gates one more branch of that layer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from manyslot.native.files.keys import Keys
from manyslot.native.layers.forward import Forward, Projection, Residual, Shapes, tensor_name
from manyslot.native.layers.graph import Rows, width_limit

TABLE, PROJECTION, NORM = "per_layer_token_embd", "per_layer_model_proj", "per_layer_proj_norm"


@dataclass(frozen=True)
class LayerEmbeddings:
    layers: int
    size: int
    width: int
    vocabulary: int

    @classmethod
    def read(cls, keys: Keys, vocabulary: int) -> Self | None:
        size = keys.count("embedding_length_per_layer_input", 0)
        keys.obstacles.extend(feature for feature, holds in width_limit(size).items() if not holds)
        return cls(keys.layers, size, keys.width, vocabulary) if size else None

    def look_up(self, g: Forward, x: Residual) -> Callable[[int], None]:
        """`x` holds the scaled embeddings. The result adds a layer's branch to it, and must be called in their order.

        A token's row has a spare place and then the layers' vectors. Each layer writes its gate over the place before
        its own vector, so that the two lie as any gate and its operand do.
        """
        size, place_bytes, places = self.size, 4 * self.size, self.layers + 1

        def packed(name: str) -> Rows:
            return replace(g.rows(name, places * size, x.rows.count), stride=places * place_bytes)

        def from_place(rows: Rows, place: int, count: int) -> Rows:
            return replace(rows, address=rows.address + place * place_bytes, width=count * size)

        vectors, projected = packed("layer embeddings"), packed("projected embeddings")
        g.decode_rows(g.matrices(TABLE), g.inputs.tokens, from_place(vectors, 1, self.layers))
        g.multiply(x.rows, g.matrices(PROJECTION), from_place(projected, 1, self.layers), adds=False)
        # The formula is (norm(projected / sqrt(width)) + sqrt(size) * looked up) / sqrt(2). Its last factor waits.
        summand, total = (replace(rows, stride=place_bytes, width=size, each=places) for rows in (projected, vectors))
        summand.normed(g.vector(NORM), g.epsilon * self.width).scaled(1 / math.sqrt(size)).add_to(g, total)

        def add(layer: int) -> None:
            nonlocal vectors, x
            if vectors.count is not x.rows.count:
                vectors = g.select("wanted layer embeddings", vectors, g.inputs.output_rows)
            pair = from_place(vectors, layer, 2)
            g.multiply(x.rows, g.matrices("inp_gate"), pair, adds=False)
            x += g.norm(Projection(pair.gated("gelu").scaled(math.sqrt(size / 2)), g.matrices("proj")), "post_norm")

        return add

    def tensors(self) -> Shapes:
        """These go by their whole names."""
        values, size, width = self.layers * self.size, self.size, self.width
        shared: Shapes = {TABLE: (self.vocabulary, values), PROJECTION: (values, width), NORM: (size,)}
        own: Shapes = {"inp_gate": (size, width), "proj": (width, size), "post_norm": (width,)}
        return {tensor_name(name): shape for name, shape in shared.items()} | {
            tensor_name(name, layer): shape for layer in range(self.layers) for name, shape in own.items()
        }

    @property
    def buffer_floats(self) -> int:
        return 3 * (self.layers + 1) * self.size
