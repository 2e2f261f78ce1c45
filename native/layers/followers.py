"""Hangs a small operation on the tiles of the phase before it, for passes of few tokens."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES
from manyslot.native.compiler.library import Library
from manyslot.native.kernels.followers import Followed, FollowedArguments, Follower
from manyslot.native.runtime.table import Entry, Table

# Up to here, a follower is quicker than a phase for which every worker waits.
FOLLOWED_TOKENS = 4
FOLLOWED_COLUMNS = 256  # the largest block of activations


class Output(NamedTuple):
    """What an operation writes, in a pass of up to `most_tokens`."""

    address: int
    places: Sequence[tuple[int, int]]  # for each tile: which of a token's rows, and the first column
    most_tokens: int = 1


class Parts(NamedTuple):
    """How an operation on the rows at `addresses` falls into followers."""

    addresses: Sequence[int]
    part_at: Callable[[int, int], tuple[int, int]]  # gives the part that needs a row's column
    call: Callable[[int, int], tuple[Sequence[int], int]]  # gives a part's arguments, and its `Follower.place`


def block_start(column: int) -> int:
    return column - column % FOLLOWED_COLUMNS


class Followers:
    def __init__(self, table: Table, library: Library) -> None:
        self._table, self._library = table, library
        self._outputs: dict[Entry, Output] = {}

    def offer(self, entry: Entry, output: Output) -> None:
        self._outputs[entry] = output

    def attach(self, entry: Entry, parts: Parts, largest_pass: int) -> None:
        """Does nothing unless the phase before `entry` has offered those rows. Each operation takes one follower."""
        table = self._table
        before = next(filter(None, table.phases[-2::-1]), [])
        offers = ((other, self._outputs[other]) for other in before if other in self._outputs)
        if not (sources := {other: output for other, output in offers if output.address in parts.addresses}):
            return
        needs = {other: [parts.part_at(*place) for place in output.places] for other, output in sources.items()}
        awaited, most = (
            Counter(p for each in needs.values() for p in each),
            min(o.most_tokens for o in sources.values()),
        )
        memory = table.keep(np.zeros((len(awaited) + 1) * CACHE_LINE_BYTES, np.uint8))
        lines = memory[-memory.ctypes.data % CACHE_LINE_BYTES :][: len(awaited) * CACHE_LINE_BYTES]
        addresses = {}
        for line, (part, count) in zip(lines.view(np.int64).reshape(len(awaited), -1), awaited.items(), strict=True):
            arguments, place = parts.call(*part)
            line[: len(Follower._fields)] = Follower(0, count, entry.kernel, table.constant(arguments), place)
            addresses[part] = line.ctypes.data
        for other, needed in needs.items():
            followers = table.keep(np.array([addresses[part] for part in needed], np.int64))
            own = other.kernel, table.keep(other.arguments).ctypes.data
            other.arguments = np.array(FollowedArguments(*own, entry.count.address, most, followers.ctypes.data))
            other.kernel = self._library.address(Followed())
            del self._outputs[other]
        entry.followed_tiles, entry.followers = entry.tiles_at(1), len(awaited)
        entry.tiles = tuple(entry.tiles_at(tokens) * (tokens > most) for tokens in range(largest_pass + 1))
