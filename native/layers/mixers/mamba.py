"""Mamba-2, a recurrent mixer: each channel keeps a short vector, which every token decays and adds to."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from manyslot.native.files.keys import Keys
from manyslot.native.kernels.matmul.encode import RUN_VALUES
from manyslot.native.kernels.recurrent.convolution import Convolve
from manyslot.native.kernels.recurrent.scan import HALF_SLAB, Scan, ScanArguments, ScanLayout
from manyslot.native.layers.followers import Output
from manyslot.native.layers.forward import Forward, Projection, Shapes
from manyslot.native.layers.graph import Rows, width_limit
from manyslot.native.layers.mixers.convolution import convolve, filter_limit
from manyslot.native.runtime.table import Label
from manyslot.slots.drafts import MOST_DRAFT_TOKENS

LARGEST_STATE = 1024


@dataclass(frozen=True)
class Mamba:
    width: int
    layout: ScanLayout

    @classmethod
    def read(cls, keys: Keys) -> Self:
        names = ("inner_size", "time_step_rank", "group_count", "state_size", "conv_kernel")
        return cls(keys.width, ScanLayout(*(keys.count(f"ssm.{name}") for name in names)))

    def __call__(self, g: Forward, normed: Rows) -> Projection:
        assert g.states is not None and g.layer is not None
        layout, states, channels = self.layout, g.states, self.layout.channels
        # It has the gates, and then the filter's inputs, with room for their padding.
        projected = g.rows("scan inputs", channels + layout.filter.channels, normed.count)
        g.multiply(normed, g.matrices("ssm_in"), projected, adds=False)
        filtered = self._filtered(g, projected.columns(channels, layout.filter.channels))
        mixed, skips = (
            g.rows("scan outputs", channels, normed.count),
            g.vector("ssm_d").repeat(channels // layout.heads),
        )
        arguments = ScanArguments(
            *(states.chunks.address, states.chunk_count.address, states.snapshots.address, states.portions(g.layer)),
            *(filtered.address, filtered.stride, mixed.address, mixed.stride, g.table.keep(skips).ctypes.data),
        )
        scan = g.run(Label.DELTA_RULE, Scan(layout), arguments, states.chunk_count, layout.slabs, (layout, mixed))
        g.followers.offer(scan, Output(mixed.address, [(0, first) for first in range(0, channels, RUN_VALUES)]))
        g.gate_heads(
            mixed, projected, [*range(0, 4 * channels, 4 * channels // layout.groups)], "silu, norm", "ssm_norm"
        )
        return Projection(g.still_wanted(mixed), g.matrices("ssm_out"))

    def tensors(self) -> Shapes:
        layout = self.layout
        return {
            "ssm_in": (layout.channels + layout.convolved + layout.heads, self.width),
            "ssm_conv1d": (layout.convolved, layout.taps),
            "ssm_conv1d.bias": (layout.convolved,),
            "ssm_dt.bias": (layout.heads,),
            **dict.fromkeys(("ssm_a", "ssm_d"), (layout.heads, 1)),
            "ssm_norm": (layout.groups, layout.channels // layout.groups),
            "ssm_out": (self.width, layout.channels),
        }

    def limits(self) -> dict[str, bool]:
        channels, heads, groups, size = (
            self.layout.channels,
            self.layout.heads,
            self.layout.groups,
            self.layout.state_size,
        )
        is_whole = not (channels % (heads * HALF_SLAB) or channels % (groups * RUN_VALUES) or heads % groups)
        return {
            f"has {channels} recurrent channels in {heads} heads and {groups} groups": is_whole,
            f"has a recurrent state of {size} values": size % HALF_SLAB == 0 and size <= LARGEST_STATE,
            **filter_limit(self.layout.filter),
            **width_limit(self.width),
        }

    def buffer_floats(self, widest_row: int) -> int:
        return 2 * (self.layout.channels + self.layout.filter.channels) + self.layout.padded_heads

    def _filtered(self, g: Forward, inputs: Rows) -> Rows:
        assert g.layer is not None
        layout, padding = self.layout, np.zeros(self.layout.padded_heads - self.layout.heads, np.float32)
        newest_alone = np.eye(layout.taps, dtype=np.float32)[[-1] * layout.padded_heads]
        taps = np.concatenate([g.vector("ssm_conv1d"), newest_alone])
        biases = g.table.keep(
            np.concatenate([g.vector("ssm_conv1d.bias"), g.vector("ssm_dt.bias"), padding], axis=None)
        )
        rates = g.table.keep(np.concatenate([g.vector("ssm_a"), padding], axis=None))
        filtered = g.rows("filtered", inputs.width + layout.padded_heads, inputs.count, 1 + MOST_DRAFT_TOKENS)
        for_scan = biases.ctypes.data, 4 * layout.convolved, rates.ctypes.data
        convolve(g, Convolve(layout.filter, "for scan"), g.layer, taps, inputs, filtered, for_scan)
        return filtered
