"""The MTP head of Qwen3.5 and Qwen3-Next: one more block, in the model's own file or in an `mtp-` file."""

from dataclasses import dataclass, replace

from manyslot.native.drafts.head import BORROWED, HeadForward, MtpHead
from manyslot.native.files.keys import Keys, Unsupported
from manyslot.native.layers.feed_forward import Dense, ExpertsWithShared
from manyslot.native.layers.forward import Head, Shapes, tensor_name
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.model import EMBEDDING, Model
from manyslot.native.loader import describe as describe_trunk
from manyslot.native.models.qwen.qwen35 import QwenLayer

ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next")
PROJECTION, EMBEDDING_NORM, HIDDEN_NORM = "nextn.eh_proj", "nextn.enorm", "nextn.hnorm"
# A head may lack these, and then uses the model's.
OWN_EMBEDDING, OWN_NORM, OWN_OUTPUT = "nextn.embed_tokens", "nextn.shared_head_norm", "nextn.shared_head_head"


@dataclass(frozen=True)
class QwenHead(MtpHead):
    block: int = 0
    own: tuple[str, ...] = ()

    def guess(self, g: HeadForward) -> Head:
        g.enter_only_layer(self.block)
        embeddings = g.looked_up(OWN_EMBEDDING if OWN_EMBEDDING in self.own else BORROWED + EMBEDDING)
        x = g.join(g.norm(embeddings, EMBEDDING_NORM), g.norm(g.given, HIDDEN_NORM), PROJECTION, self.width)
        self.layers[0](g, x)
        g.layer = self.block if OWN_NORM in self.own else None
        normed, g.layer = g.norm(x, OWN_NORM if OWN_NORM in self.own else "output_norm"), self.block
        return g.head(normed, OWN_OUTPUT if OWN_OUTPUT in self.own else BORROWED + self.head, 1, 0)

    def tensor_shapes(self) -> Shapes:
        (layer,), width = self.layers, self.width
        tensors = layer.tensors(width)
        tensors |= {PROJECTION: (width, 2 * width), EMBEDDING_NORM: (width,), HIDDEN_NORM: (width,)}
        tensors |= {name: (width,) if name == OWN_NORM else (self.vocabulary, width) for name in self.own}
        shapes = {tensor_name(name, self.block): shape for name, shape in tensors.items()}
        return shapes if OWN_NORM in self.own else shapes | {tensor_name("output_norm"): (width,)}

    @property
    def attention(self) -> dict[int, Attention]:
        return {self.block: super().attention[0]}


def describe(keys: Keys, target: Model) -> QwenHead:
    if keys.count("nextn_predict_layers", 0) != 1:
        raise Unsupported("has an MTP head of several blocks")
    trunk = describe_trunk(keys)
    block, present = len(trunk.layers), keys.tensors.keys()
    if not trunk.attention:
        raise Unsupported("has no layer of attention")
    mixer = replace(trunk.attention[max(trunk.attention)], fused=tensor_name("attn_qkv", block) in present)
    feed_forward = ExpertsWithShared.read(keys, block) if keys.count("expert_count", 0) else Dense.read(keys)
    return QwenHead(
        (QwenLayer(mixer, feed_forward),),
        *(trunk.width, trunk.vocabulary, trunk.trained_context, trunk.norm_epsilon, target.tied_output),
        spare_tensors=tuple(name for name in present if not name.startswith(f"blk.{block}.")),
        target_width=trunk.width,
        block=block,
        own=tuple(name for name in (OWN_EMBEDDING, OWN_NORM, OWN_OUTPUT) if tensor_name(name, block) in present),
    )
