"""The shapes of random models with an MTP head, and of the files that hold a head alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Final

from gguf import GGUFWriter

from manyslot.bench.model_shapes import SHAPES, TINY_GEMMA4, DeltaNetShape, Gemma4Shape
from manyslot.native.convert.llama_shape import LlamaShape


@dataclass(frozen=True)
class QwenHeadShape(DeltaNetShape):
    """The head is one more block than `layers`."""

    has_trunk: bool = True
    head_matrices: tuple[str, ...] = ()  # its own embedding and output, if it does not use the model's

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes, block, width = super().weight_shapes(), f"blk.{self.layers}.", self.width
        like = f"blk.{self.period - 1}."  # the first with attention
        head = {name.removeprefix(like): shape for name, shape in shapes.items() if name.startswith(like)}
        head |= {f"nextn.{name}.weight": (width,) for name in ("enorm", "hnorm", "shared_head_norm")}
        head |= {f"nextn.{name}.weight": (self.vocabulary_size, width) for name in self.head_matrices}
        head["nextn.eh_proj.weight"] = (width, 2 * width)
        kept = {name: shape for name, shape in shapes.items() if self.has_trunk or not name.startswith("blk.")}
        return kept | {block + name: shape for name, shape in head.items()}

    def header(self, name: str) -> GGUFWriter:
        header = super().header(name)
        del header.kv_data[0][f"{self.family}.block_count"]
        header.add_block_count(self.layers + 1)
        header.add_nextn_predict_layers(1)
        return header


@dataclass(frozen=True)
class AssistantShape(Gemma4Shape):
    """Its KV heads, head sizes and window must be those of its target."""

    family: str = "gemma4-assistant"
    target_width: int = 0

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        sizes = {name: value for name, value in vars(self).items() if name not in ("family", "target_width")}
        shapes = Gemma4Shape(**sizes).weight_shapes()
        return {name: shape for name, shape in shapes.items() if ".attn_k" not in name and ".attn_v" not in name} | {
            "nextn.pre_projection.weight": (self.width, 2 * self.target_width),
            "nextn.post_projection.weight": (self.target_width, self.width),
        }

    def header(self, name: str) -> GGUFWriter:
        header = super().header(name)
        del header.kv_data[0][f"{self.family}.attention.shared_kv_layers"]
        header.add_shared_kv_layers(self.layers)
        header.add_nextn_predict_layers(self.layers)
        header.add_embedding_length_out(self.target_width)
        return header


def with_head(name: str) -> QwenHeadShape:
    return QwenHeadShape(**vars(SHAPES[name]))


HEAD_SHAPES: Final[Mapping[str, LlamaShape]] = {
    **{f"{name}-mtp": with_head(name) for name in ("tiny-qwen35", "qwen3.5-0.8b", "qwen3.5-4b", "qwen3.6-35b-a3b")},
    "mtp-tiny-qwen35": replace(with_head("tiny-qwen35"), has_trunk=False),
    "tiny-gemma4-assistant": AssistantShape(
        2, 128, 256, 4, 1, 512, 1024, 8192, 1e6, True, target_width=256, **TINY_GEMMA4
    ),
}
