"""Kernels that do one thing as fast as a core can, to measure its limits. Arguments: an address and an amount."""

from dataclasses import dataclass

from manyslot.native.compiler.emitter import CACHE_LINE_BYTES, Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import Value

DOT_CHAINS = 12
READ_AHEAD_BYTES = 2048


@dataclass(frozen=True)
class OnlyDots:
    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        memory = e.load(arguments) + tile * (DOT_CHAINS * CACHE_LINE_BYTES)
        places = [memory + CACHE_LINE_BYTES * chain for chain in range(DOT_CHAINS)]
        sums = [e.variable(e.load(place, isa.integers)) for place in places]
        weights = e.load(memory, isa.integers)
        with e.loop(0, e.load(arguments + 8)):
            for total in sums:  # Each sum is its own operand, so that no product can be hoisted.
                total.set(isa.dot4(total.get(), weights, total.get(), signed=False))
        for place, total in zip(places, sums, strict=True):
            e.store(place, total.get())


@dataclass(frozen=True)
class OnlyReads:
    streams: int

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        size = e.load(arguments + 8)
        memory, stream_bytes = e.load(arguments) + tile * size, size // self.streams
        total = e.variable(e.constant(0, isa.integers))
        with e.loop(memory, memory + stream_bytes, CACHE_LINE_BYTES) as line:
            for stream in range(self.streams):
                e.prefetch(line + stream_bytes * stream + READ_AHEAD_BYTES)
                total.set(total.get() ^ e.load(line + stream_bytes * stream, isa.integers))
        e.store(memory, total.get())
