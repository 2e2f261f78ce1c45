"""Kernels that only move data: into the repacked layout, out of it, and between buffers."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from manyslot.native.compiler.emitter import Emitter
from manyslot.native.compiler.isa import Isa
from manyslot.native.compiler.value import F32, I8, I32, Value
from manyslot.native.files.gguf_file import BLOCK_SIZES
from manyslot.native.kernels.matmul.description import BitReader, Floating, Format, Quantised, byte
from manyslot.native.kernels.matmul.encode import RUN, RUN_VALUES
from manyslot.native.kernels.matmul.stripes import Block, tile_place

T = TypeVar("T")
SMALLEST_PAGE_BYTES = 4096


@dataclass(frozen=True)
class Touch:
    """Zeroes a byte in every page of memory. Each tile has an address and a size."""

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        start, size = e.load(arguments + tile * 16), e.load(arguments + tile * 16 + 8)
        with e.when(size > 0), e.loop(start - start % SMALLEST_PAGE_BYTES, start + size, SMALLEST_PAGE_BYTES) as page:
            e.store(page.at_least(start), e.constant(0, I8))


class RepackArguments(NamedTuple, Generic[T]):
    source: T
    rows: T
    row_bytes: T
    portions: T
    first_tile: T


@dataclass(frozen=True)
class Repack:
    """Interleaves a tile's rows field by field, losslessly. Rows past the end repeat the last."""

    weights: Format

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: RepackArguments[Value] = e.fields(arguments, RepackArguments)
        size = BLOCK_SIZES[self.weights.kind][1]
        target = tile_place(e, self.weights.striping(isa), a.portions, a.first_tile + tile, a.row_bytes // size)
        with e.loop(0, a.row_bytes, size) as block_at:
            place = target.moved(block_at // size)
            with e.loop(0, isa.tile_rows) as row:
                source = a.source + (tile * isa.tile_rows + row).at_most(a.rows - 1) * a.row_bytes + block_at
                for name, index, element in self.weights.elements(isa, BitReader(e, source)):
                    e.store(Block(e, isa, place, row)[name].address(index), element)


class LookUpArguments(NamedTuple, Generic[T]):
    source: T  # floats, or a matrix's portions
    source_stride: T  # of floats
    indices: T
    columns: T
    target: T
    target_stride: T


@dataclass(frozen=True)
class CopyRows:
    """Each tile copies one indexed row of floats."""

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: LookUpArguments[Value] = e.fields(arguments, LookUpArguments)
        source = a.source + e.load(a.indices + tile * 8) * a.source_stride
        with e.loop(0, a.columns * 4, 4 * RUN_VALUES) as at:
            e.store(a.target + tile * a.target_stride + at, e.load(source + at, RUN))


@dataclass(frozen=True)
class DecodeRows:
    """Each tile decodes one indexed row of a repacked matrix, so that tied embeddings are stored once."""

    weights: Format

    def emit(self, e: Emitter, isa: Isa, arguments: Value, tile: Value) -> None:
        a: LookUpArguments[Value] = e.fields(arguments, LookUpArguments)
        row, weights = e.load(a.indices + tile * 8), self.weights
        blocks, lane = a.columns // weights.block_values, row % isa.lanes
        first = tile_place(e, weights.striping(isa), a.source, row // isa.tile_rows, blocks)
        with e.loop(0, blocks) as index:
            block = Block(e, isa, first.moved(index), row % isa.tile_rows - lane)
            target = a.target + tile * a.target_stride + index * (4 * weights.block_values)
            if isinstance(weights, Floating):
                e.store(target, weights.weight(block).lane(lane))
            elif isinstance(weights, Quantised):
                self._decode_block(weights, block, lane, target)

    def _decode_block(self, weights: Quantised, block: Block, lane: Value, target: Value) -> None:
        e, groups, group_quads = block.e, weights.groups, weights.group_values // 4
        scales_and_biases = e.stack(8 * groups)
        for group in range(groups):
            scale = weights.scale_of(block, group % weights.scales)
            bias = weights.bias(block) if weights.bias else scale.like(0)
            if weights.factor:
                scale *= weights.factor(block, group).to(F32)
            if weights.bias_factors:
                bias *= byte(weights.bias_factors(block, group // 4), group % 4).to(F32)
            e.store(scales_and_biases + 8 * group, scale.lane(lane))
            e.store(scales_and_biases + (8 * group + 4), bias.lane(lane))
        with e.loop(0, weights.laps) as lap:
            for quad in range(len(weights.lap_groups) * group_quads):
                lap_group = weights.first_group(lap) + weights.lap_groups[quad // group_quads]
                scale, bias = (e.load(scales_and_biases + lap_group * 8 + at, F32) for at in (0, 4))
                codes = weights.codes(block, lap, quad).lane(lane).view(I8) - weights.offset_on(block.isa)
                floats = codes.to(I32).to(F32) * scale + bias
                e.store(target + (lap_group * group_quads + quad % group_quads) * 16, floats)
