"""The gated delta net, a recurrent mixer: in place of KV, each head keeps one matrix that every token corrects."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from manyslot.native.files.keys import Keys, Unsupported
from manyslot.native.kernels.head_gates import Gating
from manyslot.native.kernels.matmul.encode import RUN_VALUES
from manyslot.native.kernels.recurrent.delta_net import DeltaArguments, DeltaLayout, DeltaRule, Filter, Head
from manyslot.native.layers.followers import Output
from manyslot.native.layers.forward import Forward, Projection, Shapes, tensor_name
from manyslot.native.layers.graph import Rows, float_bits, width_limit
from manyslot.native.runtime.table import Label
from manyslot.slots.drafts import MOST_DRAFT_TOKENS

LARGEST_HEAD, MOST_TAPS = 256, 8
# The tensor that gives a token's queries. `ssm_in` has each key head's query, key, values and gates side by side.
Inputs = Literal["attn_qkv", "attn_qkv_gate", "ssm_in"]
# The tensor that gives its betas. `ssm_ba` has each key head's betas and alphas side by side.
Betas = Literal["ssm_beta", "ssm_beta_alpha", "ssm_ba"]


@dataclass(frozen=True)
class DeltaNet:
    width: int
    layout: DeltaLayout
    inputs: Inputs
    betas: Betas
    grouped: bool  # neighbouring value heads share a key head; otherwise the key heads take turns
    gating: Gating = "norm, silu"

    @classmethod
    def read(cls, keys: Keys, layer: int, *, grouped: bool) -> Self:
        def has(name: str) -> bool:
            return tensor_name(name, layer) in keys.tensors

        sizes = (keys.count(f"ssm.{key}") for key in ("state_size", "group_count", "time_step_rank", "conv_kernel"))
        layout = DeltaLayout(*sizes)
        keys.require("ssm.inner_size", layout.value_heads * layout.head_size)
        if grouped:
            return cls(keys.width, layout, "ssm_in" if has("ssm_in") else "attn_qkv", "ssm_ba", grouped)
        inputs: Inputs = "attn_qkv_gate" if has("attn_qkv_gate") else "attn_qkv"
        return cls(keys.width, layout, inputs, "ssm_beta_alpha" if has("ssm_beta_alpha") else "ssm_beta", grouped)

    def __call__(self, g: Forward, normed: Rows) -> Projection:
        assert g.states is not None and g.layer is not None
        layout, states = self.layout, g.states
        projected = g.project("delta inputs", normed, g.matrices(*self._projections))
        mixed = g.rows("delta outputs", self._values, projected.count)
        filtered = g.rows(
            "filtered", layout.filtered_heads * layout.entry_bytes // 4, mixed.count, 1 + MOST_DRAFT_TOKENS
        )
        heads, gates = self._places(g.library.isa.tile_rows)
        taps = g.vector("ssm_conv1d").reshape(-1, layout.head_size, layout.taps).swapaxes(1, 2)
        arguments = DeltaArguments(
            *(states.chunks.address, states.chunk_count.address, states.snapshots.address),
            *(states.portions(g.layer), *states.filter_places(g.layer)),
            heads=g.table.keep(np.array(heads, np.int64)).ctypes.data,
            projected=projected.address,
            projected_stride=projected.stride,
            filtered=filtered.address,
            target=mixed.address,
            target_stride=mixed.stride,
            taps=g.table.keep(taps.copy()).ctypes.data,
            decay_rates=g.vector("ssm_a").ctypes.data,
            decay_biases=g.vector("ssm_dt.bias").ctypes.data,
            epsilon_bits=float_bits(g.epsilon),
        )
        g.run(Label.FILTER, Filter(layout), arguments, states.chunk_count, layout.filtered_heads)
        rule = g.run(Label.DELTA_RULE, DeltaRule(layout), arguments, states.chunk_count, layout.slabs, (layout, mixed))
        g.followers.offer(rule, Output(mixed.address, [(0, slab * RUN_VALUES) for slab in range(layout.slabs)]))
        g.gate_heads(mixed, projected, gates, self.gating, "ssm_norm")
        return Projection(g.still_wanted(mixed), g.matrices("ssm_out"))

    def tensors(self) -> Shapes:
        layout = self.layout
        return {
            **{name: (rows, self.width) for name, rows in self._projections.items()},
            "ssm_conv1d": (layout.filtered_heads * layout.head_size, layout.taps),
            **dict.fromkeys(("ssm_a", "ssm_dt.bias"), (layout.value_heads,)),
            "ssm_norm": (layout.head_size,),
            "ssm_out": (self.width, self._values),
        }

    def limits(self) -> dict[str, bool]:
        size, key_heads, value_heads = self.layout.head_size, self.layout.key_heads, self.layout.value_heads
        return {
            f"has recurrent heads of {size} values": size % RUN_VALUES == 0 and size <= LARGEST_HEAD,
            f"has {value_heads} value heads over {key_heads} key heads": value_heads % key_heads == 0,
            f"has a filter of {self.layout.taps} taps": 1 < self.layout.taps <= MOST_TAPS,
        } | width_limit(self.width)

    def buffer_floats(self, widest_row: int) -> int:
        return (
            sum(self._projections.values()) + self.layout.filtered_heads * self.layout.entry_bytes // 4 + self._values
        )

    @property
    def _values(self) -> int:
        return self.layout.value_heads * self.layout.head_size

    @property
    def _projections(self) -> dict[str, int]:
        """Each tensor's rows."""
        filtered, heads = self.layout.filtered_heads * self.layout.head_size, self.layout.value_heads
        apart = self.inputs == "attn_qkv"
        inputs = {"attn_qkv": filtered, "attn_gate": self._values} if apart else {self.inputs: filtered + self._values}
        return inputs | (
            {"ssm_beta": heads, "ssm_alpha": heads} if self.betas == "ssm_beta" else {self.betas: 2 * heads}
        )

    def _places(self, tile_rows: int) -> tuple[list[Head[int]], list[int]]:
        """Returns where a projected row has each filtered head, and each value head's gates."""
        key_heads, value_heads, size = self.layout.key_heads, self.layout.value_heads, 4 * self.layout.head_size
        group = value_heads // key_heads
        order = np.arange(2 * (key_heads + value_heads))
        if self.inputs == "ssm_in":
            order = np.concatenate(np.split(order.reshape(key_heads, -1), [1, 2, 2 + group], axis=1), axis=None)
        starts = (order * size).tolist()
        # So many betas come before as many alphas. A tensor of betas alone is padded to whole tiles.
        run = {"ssm_ba": group, "ssm_beta_alpha": value_heads}.get(self.betas, value_heads + -value_heads % tile_rows)
        heads = [Head(at, 0, 0, 0) for at in starts[: 2 * key_heads]]
        for head, at in enumerate(starts[2 * key_heads : -value_heads]):
            beta_at = len(order) * size + 4 * (head + head // run * run)
            heads.append(Head(at, beta_at, beta_at + 4 * run, head // group if self.grouped else head % key_heads))
        return heads, starts[-value_heads:]


def read_recurrence(keys: Keys) -> list[bool]:
    """Says which layers are recurrent, and leaves out the MTP blocks that follow them."""
    layers = range(keys.layers - keys.count("nextn_predict_layers", 0))
    stated = keys.get("attention.recurrent_layers")
    if stated is None:
        return [(layer + 1) % keys.count("full_attention_interval", 4) != 0 for layer in layers]
    if isinstance(stated, np.ndarray) and len(stated) == keys.layers:
        return [bool(stated[layer]) for layer in layers]
    raise Unsupported("has a pattern of recurrent layers that does not match its layers")
