"""LFM's short convolution, a recurrent mixer whose only state is its filter's past inputs."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from manyslot.native.files.keys import Keys
from manyslot.native.kernels.recurrent.convolution import RING_TOKENS, Convolve, FilterArguments, FilterLayout
from manyslot.native.layers.forward import Forward, Projection, Shapes
from manyslot.native.layers.graph import Rows, width_limit
from manyslot.native.runtime.table import Label


def convolve(
    g: Forward,
    kernel: Convolve,
    state: int,
    taps: NDArray[np.float32],
    source: Rows,
    target: Rows,
    for_scan: tuple[int, int, int] = (0, 0, 0),
) -> None:
    """`state` is the filter's number among the states' layouts, and `taps` has a row for each channel."""
    assert g.states is not None
    layout, states = kernel.layout, g.states
    by_band = g.table.keep(taps.reshape(layout.bands, -1, layout.taps).swapaxes(1, 2).copy())
    arguments = FilterArguments(
        *(states.chunks.address, states.snapshots.address, *states.filter_places(state)),
        *(source.address, source.stride, target.address, target.stride, by_band.ctypes.data, *for_scan),
    )
    g.run(Label.FILTER, kernel, arguments, states.chunk_count, layout.bands)


def filter_limit(layout: FilterLayout) -> dict[str, bool]:
    return {f"has a filter of {layout.taps} taps over {layout.reach + 1} tokens": 0 < layout.reach < RING_TOKENS}


@dataclass(frozen=True)
class ShortConvolution:
    layout: FilterLayout

    @classmethod
    def read(cls, keys: Keys) -> Self:
        return cls(FilterLayout(keys.width, keys.count("shortconv.l_cache")))

    def __call__(self, g: Forward, normed: Rows) -> Projection:
        assert g.layer is not None
        inputs = g.project("filter inputs", normed, g.matrices("shortconv.in_proj"))
        mixed = g.rows("filter outputs", self.layout.channels, inputs.count)
        convolve(g, Convolve(self.layout, "gated"), g.layer, g.vector("shortconv.conv"), inputs, mixed)
        return Projection(g.still_wanted(mixed), g.matrices("shortconv.out_proj"))

    def tensors(self) -> Shapes:
        width = self.layout.channels
        shapes = {"in_proj": (3 * width, width), "conv": (width, self.layout.taps), "out_proj": (width, width)}
        return {f"shortconv.{name}": shape for name, shape in shapes.items()}

    def limits(self) -> dict[str, bool]:
        return width_limit(self.layout.channels) | filter_limit(self.layout)

    def buffer_floats(self, widest_row: int) -> int:
        return 4 * self.layout.channels
