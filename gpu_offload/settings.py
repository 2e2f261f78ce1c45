"""The flags of the llama.cpp back end. Importing this loads no library."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Final

from manyslot.native.tokeniser.llama_library import Override

# In the order of llama.cpp's enums.
SPLIT_MODES: Final = ("none", "layer", "row", "tensor")
ROPE_SCALINGS: Final = ("none", "linear", "yarn")
LOAD_MODES: Final = ("none", "mmap", "mlock", "mmap+mlock", "dio")
MAPPED_MODES: Final = ("auto", "mmap")
ALL_LAYERS: Final = -1
EXPERTS: Final = r"ffn_(gate|up|gate_up|down)_(ch)?exps"
DENSE_FEED_FORWARD: Final = r"ffn_(gate|up|down)\."
MOST_LAYERS: Final = 512  # that llama.cpp loads
EMBEDDINGS: Final = "token_embd.weight"
# For what a GPU's libraries allocate later, outside llama.cpp's count.
DEFAULT_MARGIN_MIB: Final = 1024


@dataclass(frozen=True)
class OffloadSettings:
    layers: int | None = None  # None takes as many as fit
    split_mode: str = "layer"  # or tensor
    tensor_split: tuple[float, ...] = ()
    tensor_places: tuple[tuple[str, str], ...] = ()  # a pattern of names, and CPU or a device; the first match wins
    cpu_expert_layers: frozenset[int] = frozenset()  # fitting keeps their experts on the CPU, after those patterns
    fits: bool = True  # whether the devices' free memory limits the layout
    margins_mib: tuple[int, ...] = (DEFAULT_MARGIN_MIB,)  # left free on each device; a single one is for all
    kv_offload: bool = True
    flash_attention: str = "auto"

    pool_tokens: int = 0  # 0 sizes the pool from memory
    slots: int | None = None  # None leaves it to the kind of model
    batch_tokens: int = 2048
    pass_tokens: int = 512
    key_type: str = "f16"
    value_type: str = "f16"
    load_mode: str = "auto"
    repacks: bool = True  # whether our kernels multiply the quantised matrices on the CPU
    isa: str = "auto"
    streams: bool = True  # whether a large pass may send the CPU's weights to a GPU
    embeddings: bool = False

    adapters: tuple[tuple[str, float], ...] = ()  # a LoRA file, and its scale
    overrides: tuple[Override, ...] = ()
    rope_scaling: str | None = None
    rope: Mapping[str, float] = field(default_factory=dict)  # by their names in llama_context_params

    @property
    def places(self) -> tuple[tuple[str, str], ...]:
        return (*self.tensor_places, *kept_on_cpu(EXPERTS, self.cpu_expert_layers))


def kept_on_cpu(names: str, layers: Collection[int]) -> tuple[tuple[str, str], ...]:
    numbers = r"\d+" if len(layers) >= MOST_LAYERS else "|".join(map(str, sorted(layers)))
    return ((rf"blk\.({numbers})\.{names}", "CPU"),) if layers else ()
