"""BERT, and XLM-RoBERTa, which GGUF stores as BERT once its unused first positions are cut off."""

from dataclasses import dataclass

import numpy as np

from manyslot.native.encoders.graph import EncoderGraph, Floats, Rows
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.files.keys import Keys, Unsupported
from manyslot.native.kernels.matmul.encode import RUN_VALUES
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.slots.request import Pooling

Shapes = dict[str, tuple[int, ...]]
DENSE, CLASSIFIER = "cls", "cls.output"
LARGEST_HEAD, MOST_POSITIONS, WIDEST_ROW = 256, 1 << 14, 1 << 14  # so that stacks suffice, and tiles can be counted


@dataclass(frozen=True)
class Bert:
    layers: int
    width: int
    feed_forward_width: int
    heads: int
    vocabulary: int
    positions: int
    token_types: int
    norm_epsilon: float
    has_dense: bool = False  # with tanh, before the classifier
    labels: int = 0  # of the classifier, whose first is a ranking's score

    def tensor_shapes(self) -> Shapes:
        width, wide = self.width, self.feed_forward_width
        tables = {"token_embd": self.vocabulary, "position_embd": self.positions, "token_types": self.token_types}
        in_layer = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (width, width))
        biased: Shapes = {"token_embd_norm": (width,)}
        for layer in range(self.layers):
            biased |= {f"blk.{layer}.{name}": shape for name, shape in in_layer.items()}
            biased |= {f"blk.{layer}.attn_output_norm": (width,), f"blk.{layer}.layer_output_norm": (width,)}
            biased |= {f"blk.{layer}.ffn_up": (wide, width), f"blk.{layer}.ffn_down": (width, wide)}
        if self.has_dense:
            biased[DENSE] = width, width
        if self.labels:
            biased[CLASSIFIER] = self.labels, width
        shapes: Shapes = {f"{name}.weight": (rows, width) for name, rows in tables.items()}
        for name, shape in biased.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes

    def forward(self, g: EncoderGraph, pooling: Pooling) -> Rows:
        """Returns the last hidden states, pooled."""
        stack, vector = g.weights.stack, g.weights.vector

        def norm(addends: Floats, name: str) -> None:
            g.norm(x, addends, vector(f"{name}.weight"), vector(f"{name}.bias"), self.norm_epsilon)

        x = g.embed(*stack("token_embd.weight"))
        places = vector("token_types.weight").reshape(-1, 1, self.width)[:2] + vector("position_embd.weight")
        norm(places.reshape(-1, self.width), "token_embd_norm")
        for number in range(self.layers):
            layer = f"blk.{number}"
            qkv = g.project("qkv", x, stack(*(f"{layer}.attn_{part}.weight" for part in "qkv")))
            mixed = g.attend(qkv, self.heads, vector(f"{layer}.attn_q.bias"), vector(f"{layer}.attn_v.bias"))
            if number == self.layers - 1 and pooling in (Pooling.CLS, Pooling.LAST):
                x, mixed = g.pool("pooled", x), g.pool("pooled mixed", mixed)  # no later step reads the other tokens
            g.add_product(x, mixed, *stack(f"{layer}.attn_output.weight"))
            norm(vector(f"{layer}.attn_output.bias"), f"{layer}.attn_output_norm")
            (up,), (down,) = stack(f"{layer}.ffn_up.weight"), stack(f"{layer}.ffn_down.weight")
            g.add_feed_forward(x, up, vector(f"{layer}.ffn_up.bias"), down)
            norm(vector(f"{layer}.ffn_down.bias"), f"{layer}.layer_output_norm")
        return g.pool("pooled", x) if pooling is Pooling.MEAN else x

    def classify(self, g: EncoderGraph, pooled: Rows) -> tuple[Rows, np.float32]:
        """Returns the rows whose first column is the score, and the bias that it still lacks."""
        if self.has_dense:
            pooled = g.project("dense", pooled, g.weights.stack(f"{DENSE}.weight"))
            g.tanh(pooled, g.weights.vector(f"{DENSE}.bias"))
        scores = g.project("scores", pooled, g.weights.stack(f"{CLASSIFIER}.weight"))
        return scores, g.weights.vector(f"{CLASSIFIER}.bias")[0]


def read_bert(file: GgufFile) -> Bert:
    """Accepts the model only if its formula uses all that llama.cpp would."""
    shapes = {name: _with_rows(name, tensor.shape) for name, tensor in file.tensors.items()}
    keys = Keys(file.metadata, shapes, file.error)
    if keys.architecture != "bert":
        raise Unsupported(f"has the architecture {keys.architecture!r}")

    def rows(name: str) -> int:
        return shapes.get(f"{name}.weight", (0,))[0]

    sizes = keys.layers, keys.width, keys.count("feed_forward_length"), keys.count("attention.head_count")
    tables = rows("token_embd"), keys.count("context_length"), rows("token_types")
    model = Bert(*sizes, *tables, keys.real("attention.layer_norm_epsilon"), bool(rows(DENSE)), rows(CLASSIFIER))
    keys.require("attention.causal", False)
    if keys.obstacles:
        raise Unsupported(keys.obstacles[0])
    _check_limits(file, keys, model)
    expected = model.tensor_shapes()
    if unknown := shapes.keys() - expected.keys():
        raise Unsupported(f"has the tensor {min(unknown)[:80]!r}, without which it would run wrongly")
    for name, shape in expected.items():
        if name not in shapes:
            raise Unsupported(f"lacks the tensor {name}")
        if shapes[name] != shape:
            raise file.error(f"is damaged: tensor {name} has the shape {shapes[name]}, not {shape}")
        if (kind := file.tensors[name].kind) not in FORMATS:
            raise Unsupported(f"stores {name} as {kind.name}")
    return model


def _with_rows(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama.cpp writes a matrix of one row as a vector."""
    return (1, *shape) if len(shape) == 1 and name in ("token_types.weight", f"{CLASSIFIER}.weight") else shape


def _check_limits(file: GgufFile, keys: Keys, model: Bert) -> None:
    tokens, widths = file.metadata.get("tokenizer.ggml.tokens", ()), (model.width, model.feed_forward_width)
    head_size, rest = divmod(model.width, model.heads)
    limits = {
        f"has widths of {widths}": all(width % RUN_VALUES == 0 and width <= WIDEST_ROW for width in widths),
        f"has {model.heads} heads in a width of {model.width}": not rest
        and not head_size % 8
        and head_size <= LARGEST_HEAD,
        f"has over {MOST_POSITIONS:,} positions": model.positions <= MOST_POSITIONS,
        f"has {model.vocabulary:,} embeddings for another number of tokens": hasattr(tokens, "__len__")
        and len(tokens) == model.vocabulary,
        "has a classifier of another kind": (model.labels > 0 or not model.has_dense)
        and str(keys.get("classifier.activation", "tanh")) == "tanh"
        and str(keys.get("classifier.pooling_type", 2)) == "2",
    }
    if obstacles := [feature for feature, holds in limits.items() if not holds]:
        raise Unsupported(obstacles[0])
