"""Gemma 4's MTP head, a narrow Gemma 4 in a file of its own. It has only queries, which attend to the target's KV."""

import math
from dataclasses import dataclass, replace

from manyslot.native.drafts.head import BORROWED, HeadForward, MtpHead
from manyslot.native.files.keys import Keys
from manyslot.native.layers.forward import Head, Shapes, tensor_name
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.model import EMBEDDING, Model
from manyslot.native.models import gemma4

ARCHITECTURE = "gemma4-assistant"
PRE_PROJECTION, POST_PROJECTION = "nextn.pre_projection", "nextn.post_projection"
# They narrow the search for the likeliest token, and llama.cpp does not use them either.
CLUSTERS = ("masked_embd_centroids.weight", "masked_embd_ordering")


@dataclass(frozen=True)
class GemmaAssistant(MtpHead):
    def guess(self, g: HeadForward) -> Head:
        embeddings = g.looked_up(BORROWED + EMBEDDING).scaled(math.sqrt(self.target_width))
        x = g.join(embeddings, g.given, PRE_PROJECTION, self.width)
        for layer in g.each(self.layers, last_storing=-1):
            layer(g, x)
            x *= float(g.vector(gemma4.LAYER_SCALE)[0])
        normed, hidden = g.norm(x, "output_norm"), g.rows("next hidden", self.target_width, x.rows.count)
        g.multiply(normed, g.matrices(POST_PROJECTION), hidden, adds=False)
        return g.head(normed, EMBEDDING, 1, 0)._replace(hidden=g.view(hidden))

    def tensor_shapes(self) -> Shapes:
        return super().tensor_shapes() | {
            **{tensor_name(gemma4.LAYER_SCALE, number): (1,) for number in range(len(self.layers))},
            tensor_name(PRE_PROJECTION): (self.width, 2 * self.target_width),
            tensor_name(POST_PROJECTION): (self.target_width, self.width),
        }


def describe(keys: Keys, target: Model) -> GemmaAssistant:
    # But for these keys, the file reads as a Gemma 4 whose layers have their own KV.
    own = {f"{ARCHITECTURE}.{key}" for key in ("nextn_predict_layers", "embedding_length_out")}
    own.add(f"{ARCHITECTURE}.attention.shared_kv_layers")
    plain = gemma4.describe(replace(keys, metadata={k: v for k, v in keys.metadata.items() if k not in own}))
    mixers = [reading(keys, mixer, target) for mixer in plain.attention.values()]
    return GemmaAssistant(
        tuple(replace(layer, mixer=mixer) for layer, mixer in zip(plain.layers, mixers, strict=True)),
        *(plain.width, plain.vocabulary, plain.trained_context, plain.norm_epsilon, True),
        spare_tensors=CLUSTERS,
        target_width=keys.count("embedding_length_out"),
    )


def reading(keys: Keys, mixer: Attention, target: Model) -> Attention:
    """It reads the target's last layer of its kind, from one position before its own, where its window ends."""
    stored = {
        number: other
        for number, other in target.attention.items()
        if other.kv_layer is None and (other.head_size, other.window_tokens) == (mixer.head_size, mixer.window_tokens)
    }
    if not stored:
        raise keys.error("is the MTP head of a model with other attention. Give -md the one made for this model")
    window_tokens = mixer.window_tokens and max(mixer.window_tokens - 1, 1)
    return replace(mixer, kv_layer=max(stored), kv_heads=stored[max(stored)].kv_heads, window_tokens=window_tokens)
