"""A model is a list of layers, each with its own mixer and feed-forward."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self, TypeVar

from manyslot.native.files.keys import Keys
from manyslot.native.kernels.attention.kv_layout import PageLayout
from manyslot.native.kernels.recurrent.states import StateLayout
from manyslot.native.layers.forward import Branch, Forward, Head, Projection, Residual, Shapes, tensor_name
from manyslot.native.layers.graph import Rows
from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.mixers.convolution import ShortConvolution
from manyslot.native.layers.mixers.delta_net import DeltaNet
from manyslot.native.layers.mixers.mamba import Mamba
from manyslot.native.layers.rope import trained_context
from manyslot.native.settings import NativeSettings

EMBEDDING, OUTPUT = "token_embd", "output"
Recurrent = DeltaNet | Mamba | ShortConvolution
B_co = TypeVar("B_co", bound=Branch, covariant=True)


class Part(Protocol):
    """What has tensors in a layer. It is a frozen dataclass: its fields go into the runner's fingerprint."""

    def tensors(self) -> Shapes:
        """Kernels take raw addresses and trust these shapes, which the loader checks against the file."""

    def limits(self) -> dict[str, bool]:
        """Whether its kernels can run it. Each key completes "cannot run a model that"."""

    def buffer_floats(self, widest_row: int) -> int:
        """About what its buffers hold per token, for the memory budget."""


class Sublayer(Part, Protocol[B_co]):
    """A mixer or a feed-forward."""

    def __call__(self, g: Forward, normed: Rows) -> B_co: ...


@dataclass(frozen=True)
class Layer:
    """A family whose formula differs has a subclass. A layer of one block calls that its mixer, whatever it is."""

    mixer: Sublayer[Branch]
    feed_forward: Sublayer[Branch] | None
    second_norm: ClassVar[str] = "ffn_norm"

    def __call__(self, g: Forward, x: Residual) -> None:
        x += self.mixer(g, g.norm(x, "attn_norm"))
        if self.feed_forward:
            x += self.feed_forward(g, g.norm(x, self.second_norm))

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.mixer, self.feed_forward) if self.feed_forward else (self.mixer,)

    def own_tensors(self, width: int) -> Shapes:
        return dict.fromkeys(("attn_norm", self.second_norm)[: len(self.parts)], (width,))

    def tensors(self, width: int) -> Shapes:
        return self.own_tensors(width) | {name: shape for part in self.parts for name, shape in part.tensors().items()}


@dataclass(frozen=True)
class SandwichLayer(Layer):
    """Each half has a norm after it too."""

    mixer: Sublayer[Projection]
    feed_forward: Sublayer[Projection | Rows]
    post_epsilon: float = 0.0  # 0 is the model's

    def __call__(self, g: Forward, x: Residual) -> None:
        x += g.norm(self.mixer(g, g.norm(x, "attn_norm")), "post_attention_norm", self.post_epsilon)
        x += g.norm(self.feed_forward(g, g.norm(x, "ffn_norm")), "post_ffw_norm", self.post_epsilon)

    def own_tensors(self, width: int) -> Shapes:
        return super().own_tensors(width) | dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (width,))


@dataclass(frozen=True)
class Model:
    layers: tuple[Layer, ...]
    width: int
    vocabulary: int
    trained_context: int
    norm_epsilon: float
    tied_output: bool
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # 0 is none
    spare_tensors: tuple[str, ...] = ()  # a file may have them, and nothing reads them
    full_windows: bool = False  # window layers keep all their KV
    final_norm: str = "output_norm"

    @classmethod
    def read(cls, keys: Keys, layers: Iterable[Layer], embedding_scale: float = 1.0, logit_scale: float = 1.0) -> Self:
        """The file's blocks past `layers` must be its MTP head, which is left unloaded."""
        layers = tuple(layers)
        keys.require("attention.causal", True)
        keys.require("nextn_predict_layers", keys.layers - len(layers))
        unloaded = tuple(f"blk.{block}." for block in range(len(layers), keys.layers))
        if keys.count("embedding_length_out", 0):
            keys.require("embedding_length_out", keys.width)
        vocabulary = keys.tensors[tensor_name(EMBEDDING)][0]
        sizes = keys.width, vocabulary, trained_context(keys), keys.real("attention.layer_norm_rms_epsilon")
        is_tied, spare = tensor_name(OUTPUT) not in keys.tensors, [n for n in keys.tensors if n.startswith(unloaded)]
        scales = embedding_scale, logit_scale
        return cls(
            layers, *sizes, is_tied, *scales, spare_tensors=tuple(spare), full_windows=keys.settings.full_windows
        )

    def forward(self, g: Forward) -> Head:
        x = Residual(g, self.embed(g))
        for layer in g.each(self.layers, self.last_storing_layer):
            layer(g, x)
        return g.head(g.norm(x, self.final_norm), self.head, self.logit_scale, self.logit_cap)

    def embed(self, g: Forward) -> Rows:
        return g.embed(g.matrices(EMBEDDING), g.inputs.tokens, self.embedding_scale)

    def tensor_shapes(self) -> Shapes:
        """Every learned tensor, by its whole name."""
        shapes: Shapes = {tensor_name(name): (self.vocabulary, self.width) for name in (EMBEDDING, self.head)}
        for number, layer in enumerate(self.layers):
            shapes |= {tensor_name(name, number): shape for name, shape in layer.tensors(self.width).items()}
        return shapes | {tensor_name(self.final_norm): (self.width,)}

    @property
    def head(self) -> str:
        return EMBEDDING if self.tied_output else OUTPUT

    @property
    def own_buffer_floats(self) -> int:
        """About what the buffers outside the sublayers hold per token."""
        return 5 * self.width

    @property
    def last_storing_layer(self) -> int:
        storing = (number for number, mixer in self.attention.items() if mixer.kv_layer is None)
        return max([*storing, *self.state_layouts])

    @property
    def parts(self) -> list[Part]:
        """Equal ones appear once."""
        return list(dict.fromkeys(part for layer in self.layers for part in layer.parts))

    @property
    def attention(self) -> dict[int, Attention]:
        """The mixers that are attention, by the number of their layer."""
        return {number: layer.mixer for number, layer in enumerate(self.layers) if isinstance(layer.mixer, Attention)}

    @property
    def state_layouts(self) -> dict[int, StateLayout]:
        """Those of the recurrent layers, by their numbers."""
        return {n: layer.mixer.layout for n, layer in enumerate(self.layers) if isinstance(layer.mixer, Recurrent)}

    @property
    def window_tokens(self) -> int:
        """What the window layers keep, in pages of their own. It is 0 if every layer keeps all its KV."""
        windows = {mixer.window_tokens for mixer in self.attention.values() if mixer.kv_layer is None}
        # The slot manager finds a cached prefix by the pages of layers that keep everything.
        if self.full_windows or 0 not in windows or len(windows) == 1:
            return 0
        longest = max(mixer.window_tokens for mixer in self.attention.values())
        return longest if longest < self.trained_context else 0

    def kv_layouts(self, settings: NativeSettings) -> dict[int, PageLayout]:
        """Those of the layers that store KV and keep all of it."""
        return self._layouts(settings, in_window_pool=False)

    def window_layouts(self, settings: NativeSettings) -> dict[int, PageLayout]:
        """Those of the layers that keep only their window."""
        return self._layouts(settings, in_window_pool=True)

    def _layouts(self, settings: NativeSettings, *, in_window_pool: bool) -> dict[int, PageLayout]:
        has_pool = self.window_tokens > 0
        return {
            number: mixer.kv_layout(settings)
            for number, mixer in self.attention.items()
            if mixer.kv_layer is None and (has_pool and mixer.window_tokens > 0) == in_window_pool
        }
