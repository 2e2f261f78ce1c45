"""Qwen3.8-Flash-Next, text only: `qwen35moe` with streams for a residual, sparse attention and n-gram embeddings."""

from dataclasses import dataclass, replace

from manyslot.native.files.keys import Keys
from manyslot.native.kernels.attention.kv_layout import PageLayout
from manyslot.native.kernels.recurrent.states import StateLayout
from manyslot.native.layers.feed_forward import ExpertsWithShared
from manyslot.native.layers.forward import Forward, Head, Shapes, beside, tensor_name
from manyslot.native.layers.layer_keys import by_layer
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.mixers.delta_net import DeltaNet
from manyslot.native.layers.mixers.sparse import SparseAttention
from manyslot.native.layers.model import Layer, Model, Part
from manyslot.native.layers.ngrams import TOKEN_IDS, Ngrams
from manyslot.native.layers.streams import Connection, Streams
from manyslot.native.models.qwen.qwen35 import read_mixers, require_plain_rope
from manyslot.native.settings import NativeSettings


@dataclass(frozen=True)
class StreamLayer(Layer):
    mixer: Attention | DeltaNet
    feed_forward: ExpertsWithShared
    connections: tuple[Connection, Connection]  # they take the norms' place
    ngrams: Ngrams | None

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.mixer, self.feed_forward, *self.connections, *([self.ngrams] if self.ngrams else [])

    def own_tensors(self, width: int) -> Shapes:
        return {}


@dataclass(frozen=True, kw_only=True)
class Qwen4(Model):
    layers: tuple[StreamLayer, ...]
    last_connection: Connection
    ngrams: Ngrams | None

    def forward(self, g: Forward) -> Head:
        x = Streams(g, self.embed(g), self.last_connection.streams)
        looked_up = self.ngrams and self.ngrams.look_up(g)
        for layer in g.each(self.layers, self.last_storing_layer):
            if layer.ngrams and looked_up:
                layer.ngrams.add_to(g, x, looked_up)
            x.add(layer.mixer(g, x.mixed(layer.connections[0])))
            x.add(layer.feed_forward(g, x.mixed(layer.connections[1])))
        return g.head(x.mixed(self.last_connection), self.head, self.logit_scale, self.logit_cap)

    def tensor_shapes(self) -> Shapes:
        shapes = {
            name: shape for name, shape in super().tensor_shapes().items() if name != tensor_name(self.final_norm)
        }
        shapes |= {tensor_name(name): shape for name, shape in self.last_connection.tensors().items()}
        return shapes | (self.ngrams.own_tensors if self.ngrams else {})

    @property
    def state_layouts(self) -> dict[int, StateLayout]:
        return super().state_layouts | ({beside(self.ngrams.layer): self.ngrams.filter} if self.ngrams else {})

    def kv_layouts(self, settings: NativeSettings) -> dict[int, PageLayout]:
        areas = {beside(n): mixer.area for n, mixer in self.attention.items() if isinstance(mixer, SparseAttention)}
        return super().kv_layouts(settings) | areas | ({beside(self.ngrams.layer): TOKEN_IDS} if self.ngrams else {})


def describe(keys: Keys) -> Model:
    require_plain_rope(keys)
    ngrams, layers = None if keys.get("ple.layers") is None else Ngrams.read(keys), []
    for number, (layer, mixer) in enumerate(zip(by_layer(keys), read_mixers(keys, grouped=False), strict=True)):
        if isinstance(mixer, DeltaNet):
            mixer = replace(mixer, gating="norm, sigmoid")
        elif layer.count("attention.compress_ratios", 0):
            mixer = SparseAttention.of(layer, mixer)
        connections = Connection.read(layer, "hc_attn"), Connection.read(layer, "hc_ffn")
        own_ngrams = ngrams if ngrams and ngrams.layer == number else None
        layers.append(StreamLayer(mixer, ExpertsWithShared.read(layer, 0), connections, own_ngrams))
    if ngrams and not any(layer.ngrams and isinstance(layer.mixer, DeltaNet) for layer in layers):
        raise keys.error(f"is damaged: its n-grams belong to layer {ngrams.layer}, which is no recurrent layer")
    last_connection = Connection.read(keys, "output_hc", has_branch=False)
    return Qwen4(**vars(Model.read(keys, layers)), last_connection=last_connection, ngrams=ngrams)
