"""Hyper-connections: the residual is several streams, which a small network mixes into each branch's input."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from manyslot.native.files.keys import Keys
from manyslot.native.kernels.matmul.encode import RUN_VALUES
from manyslot.native.kernels.streams import MixArguments, MixStreams, NormStreams, StreamArguments
from manyslot.native.layers.feed_forward import Mixture
from manyslot.native.layers.followers import FOLLOWED_COLUMNS, Parts, block_start
from manyslot.native.layers.forward import Forward, Projection, Shapes
from manyslot.native.layers.graph import Rows, float_bits, width_limit
from manyslot.native.layers.layer_keys import has
from manyslot.native.runtime.table import Label

MOST_STREAMS = 16


@dataclass(frozen=True)
class Connection:
    """Its network gives a gate for each value of the streams, and one for each stream's gain from the branch."""

    name: str
    width: int
    streams: int
    rank: int
    gains: Literal["fused", "apart", "none"]

    @classmethod
    def read(cls, keys: Keys, name: str, *, has_branch: bool = True) -> Self:
        """`keys` are one layer's."""
        sizes = keys.width, keys.count("hyper_connection.count"), keys.count("hyper_connection.low_rank")
        return cls(name, *sizes, "none" if not has_branch else "apart" if has(keys, f"{name}_down") else "fused")

    @property
    def down(self) -> dict[str, int]:
        rows = {
            "fused": {"down_inject": self.rank + self.streams},
            "apart": {"down": self.rank, "inject": self.streams},
            "none": {"down": self.rank},
        }
        return {f"{self.name}_{part}": count for part, count in rows[self.gains].items()}

    def tensors(self) -> Shapes:
        values = self.streams * self.width
        down = {name: (rows, values) for name, rows in self.down.items()}
        return {f"{self.name}_norm": (values,), **down, f"{self.name}_up": (values, self.rank)}

    def limits(self) -> dict[str, bool]:
        return {f"has {self.streams} streams": 1 < self.streams <= MOST_STREAMS} | width_limit(self.width, self.rank)

    def buffer_floats(self, widest_row: int) -> int:
        return 5 * self.streams * self.width + self.rank + 2 * self.width


class Streams:
    """A branch joins them in the operation that next normalises them."""

    def __init__(self, g: Forward, embeddings: Rows, count: int) -> None:
        self._g, self.count, self._width = g, count, embeddings.width
        self.rows = g.rows("streams", count * embeddings.width, embeddings.count)
        self._waiting: Literal["none", "becomes", "adds"] = "becomes"
        self._branch = self._network = embeddings
        self._rank = 0

    def arguments(self, weights: str, branch: Rows, gates: Rows) -> StreamArguments[int]:
        normed = self._g.rows("normed streams", self.rows.width, self.rows.count)
        return StreamArguments(
            *(self.rows.address, normed.address, normed.stride, self._width),
            *(self._g.vector(weights).ctypes.data, float_bits(self._g.epsilon)),
            *(branch.address, branch.stride, gates.address, gates.stride, 0),
        )

    def normed(self, weights: str) -> Rows:
        arguments = self.arguments(weights, self._branch, self._network.columns(self._rank, self.count))
        self._g.run(
            Label.NORM, NormStreams(self.count, self._waiting), arguments, self.rows.count, self.count, is_light=True
        )
        self._waiting = "none"
        return replace(self.rows, address=arguments.normed)

    def mixed(self, connection: Connection) -> Rows:
        g, width, normed = self._g, self._width, self.normed(f"{connection.name}_norm")
        self._network = g.rows("stream network", connection.rank + RUN_VALUES, normed.count)  # the gains are last
        g.multiply(normed.scaled(1 / self.count), g.matrices(*connection.down), self._network, adds=False)
        self._rank, mixed = connection.rank, g.rows("mixed streams", width, normed.count)
        gates = g.project(
            "stream gates", self._network.columns(0, self._rank).gated("lone silu"), g.matrices(f"{connection.name}_up")
        )
        arguments = MixArguments(
            normed.address, gates.address, normed.stride, 4 * width, width, mixed.address, mixed.stride
        )

        def block(row: int, first: int) -> tuple[MixArguments[int], int]:
            moved = {name: getattr(arguments, name) + 4 * first for name in ("normed", "gates", "target")}
            return arguments._replace(width=min(FOLLOWED_COLUMNS, width - first), **moved), row

        entry = g.run(Label.ACTIVATION, MixStreams(self.count), arguments, mixed.count, is_light=True)
        g.follow(entry, Parts([gates.address], lambda row, column: (row, block_start(column % width)), block))
        return mixed

    def add(self, branch: Projection | Mixture) -> None:
        """It must be the one that read the last `mixed`."""
        g = self._g
        self._branch, self._waiting = branch.alone(g), "adds"
        if branch.count is not self.rows.count:  # it has only the rows that are still wanted
            with g.table.together():
                self.rows = g.select("last streams", self.rows, g.inputs.output_rows)
                self._network = g.select("last stream network", self._network, g.inputs.output_rows)
