"""What each tile of an operation reads and computes. The rates are those of two Zen 5, Zen 3 or Ice Lake cores."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gguf import GGMLQuantizationType as Kind

from manyslot.bench.predict.machine import Machine
from manyslot.bench.predict.trace import Note, Trace
from manyslot.native.files.gguf_file import AnyKind
from manyslot.native.host.shares import Team, l3_workers, node_tiles, node_workers, share
from manyslot.native.kernels import moe
from manyslot.native.kernels.attention import latent, sparse
from manyslot.native.kernels.attention.kv_layout import SUBPAGE_TOKENS, KvLayout
from manyslot.native.kernels.attention.kv_store import StoreKv
from manyslot.native.kernels.attention.paged import SHARED, Attention, FoldSegments, QueryChunk
from manyslot.native.kernels.attention.segment import SEGMENT_TOKENS, result_bytes
from manyslot.native.kernels.head_gates import GateHeads
from manyslot.native.kernels.matmul.description import Floating
from manyslot.native.kernels.matmul.encode import Encode
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.kernels.matmul.product import Product
from manyslot.native.kernels.recurrent.convolution import Convolve
from manyslot.native.kernels.recurrent.delta_net import DeltaRule, Filter
from manyslot.native.kernels.recurrent.scan import Scan
from manyslot.native.kernels.recurrent.states import StateLayout
from manyslot.native.kernels.rows import CopyRows, DecodeRows
from manyslot.native.kernels.streams import GateNgrams, MixStreams, NormStreams
from manyslot.native.layers.feed_forward import slices_of
from manyslot.native.runtime.attention_work import AttentionWork
from manyslot.native.runtime.sparse_work import Choosers

# Fractions of the peak bandwidth.
WEIGHT_READS, KV_READS, STATE_TRAFFIC = 0.9, 0.7, 0.9
# Fractions of the peak int8 rate. Floats have a quarter of the lanes. Other formats are assumed to be like Q4_K.
FLOAT_MATMULS = 0.9 / 4
MATMULS: dict[AnyKind, float] = {Kind.Q4_0: 0.73, Kind.Q4_K: 0.62, Kind.Q6_K: 0.55}
MATMULS |= {kind: FLOAT_MATMULS for kind, weights in FORMATS.items() if isinstance(weights, Floating)}
MATMULS_WITH_AVX2 = MATMULS | {Kind.Q4_0: 0.6}
FLOAT_ATTENTION, INTEGER_ATTENTION, DELTA_RULE = 0.17, 0.3, 0.2
# The small kernels take as long for one float as so many int8 operations do at the peak.
ENCODE, GATE, COPY, DECODE, SAMPLE = 160, 330, 30, 900, 200
KV_STORE, FILTER, FOLD = 700, 700, 120
RANK, GROUP = 120, 2500
CHOOSE = 1000  # likewise, for each block that sparse attention chooses among


class Tile(NamedTuple):
    read_bytes: float  # over the fraction of the bandwidth that its kernel reaches
    operations: float  # likewise, of the int8 rate
    home_bytes: float = 0  # what it reads of weights, KV or state
    homes: range = range(0)  # the nodes that hold those, in equal parts
    fetched_bytes: float = 0  # what it is the first on its node to read of other nodes' activations


class Work(NamedTuple):
    tiles: list[Tile]
    tails: Sequence[Tile] = ()  # each runs on the worker that ends some tiles, so the phase ends after the longest


class Costs:
    def __init__(self, trace: Trace, machine: Machine) -> None:
        self._trace, self._seats = trace, machine.seats
        self._nodes, self._l3_groups = len(node_workers(machine.seats)), len(l3_workers(machine.seats))
        self._matmuls = MATMULS_WITH_AVX2 if machine.isa.name == "avx2" else MATMULS

    def work(self, note: Note) -> Work:
        """In the pass that the trace holds, in the order of the kernel's tiles."""
        count, a = note.entry.count.get(), note.arguments
        if not count:
            return Work([])
        tiles = note.entry.tiles_at(count)
        match note.kernel:
            case Product():
                return Work(self._product(note, count, tiles))
            case moe.GroupedMatmul():
                return Work(self._experts(note))
            case latent.HeadMatmul():
                return Work(self._heads(note, count, tiles))
            case sparse.ScoreBlocks() | sparse.ChooseBlocks():
                return Work(self._choices(note, note.kernel, tiles // count))
            case Attention():
                return self._attention(note)
            case FoldSegments(layout=layout):
                folds = self._attention_work(note).last_split.folds
                return Work([self._fold(note, chunk) for chunk in folds] * layout.heads)
            case DeltaRule(layout=layout):
                return Work(self._slabs(layout, products=4))
            case Scan(layout=layout):
                return Work(self._slabs(layout, products=3))
            case Convolve(layout=layout):
                each = [self.floats(len(span.tokens) * layout.band_channels, FILTER) for span in self._trace.spans]
                return Work([tile for tile in each for _ in range(layout.bands)])
            case Filter(layout=layout):
                each = [self.floats(len(span.tokens) * layout.head_size, FILTER) for span in self._trace.spans]
                return Work([tile for tile in each for _ in range(layout.filtered_heads)])
            case StoreKv(layout=layout):
                tile = self.floats((layout.group + 2) * layout.head_size, KV_STORE)
            case latent.StoreLatent(layout=layout) | latent.ReadyQueries(layout=layout):
                tile = self.floats(layout.head_size + layout.turned_size, KV_STORE)
            case sparse.StoreIndex(indexer=indexer):
                tile = self.floats((indexer.heads + 1) * indexer.head_size, KV_STORE)
            case NormStreams():
                tile = self.floats(a.width, ENCODE)
            case GateNgrams():
                tile = self.floats(3 * a.width, ENCODE)
            case MixStreams(count=streams):
                tile = self.floats(2 * streams * a.width, GATE / 2)
            case Encode(source="plain" | "normed"):
                tile = self.floats(a.values, ENCODE)
            case Encode():
                tile = self.floats(2 * a.values, GATE / 2)
            case GateHeads(head_size=size):
                tile = self.floats(2 * a.heads * size, GATE / 2)
            case CopyRows():
                tile = self.floats(a.columns, COPY)
            case DecodeRows():
                tile = Tile(0, a.columns * DECODE)
            case moe.RouteTokens(experts=experts, chosen=chosen):
                tile = self.floats(experts, chosen * RANK)
            case moe.GroupRoutes(experts=experts, chosen=chosen):
                tile = self.floats(self._trace.inputs.tokens.count.get() * chosen + experts / 2, GROUP)
            case moe.MixExperts(chosen=chosen):
                tile = self.floats(a.width * (chosen + 1), COPY)
            case _:
                raise AssertionError(f"{note.kernel} has no cost")
        if tiles:
            return Work([tile] * tiles)
        part = count * note.entry.followed_tiles / note.entry.followers
        follower = Tile(tile.read_bytes * part, tile.operations * part, fetched_bytes=tile.fetched_bytes * part)
        return Work([], [follower] * note.entry.followers)

    def floats(self, values: float, operations_each: float) -> Tile:
        """They come from the caches of workers all over the machine."""
        fetched = 4 * values if self._l3_groups > 1 else 0
        return Tile(fetched, values * operations_each, fetched_bytes=4 * values * (1 - 1 / self._nodes))

    def _rows(self, note: Note, tokens: float, parts: int, readers: float) -> list[Tile]:
        """One for each tile of rows. Its `parts` fetch the weights once, and so many `readers` the activations."""
        matrix, nodes = note.matrix, self._nodes
        assert matrix and note.reads
        weights = matrix.rows // matrix.tiles * matrix.columns
        weight_bytes = weights // matrix.format.block_values * matrix.format.block_bytes / parts
        activation_bytes = tokens * 4 * note.reads[1].width
        fetched = activation_bytes / max(readers, 1) if self._l3_groups > 1 else 0
        operations = 2 * weights * tokens / self._matmuls.get(matrix.tensors[0].kind, self._matmuls[Kind.Q4_K])
        crossing = min(activation_bytes * parts * (nodes - 1) / (matrix.tiles * parts), fetched)
        return [
            Tile(weight_bytes / WEIGHT_READS + fetched, operations, weight_bytes, range(node, node + 1), crossing)
            for node, own in enumerate(node_tiles(matrix.tiles, self._seats))
            for _ in own
        ]

    def _product(self, note: Note, tokens: int, tiles: int) -> list[Tile]:
        parts = tiles // (row_tiles := note.entry.tiles_at(1))
        sizes = [len(share(tokens, range(part, part + 1), parts)) for part in range(parts)]
        by_size = {size: self._rows(note, size, parts, row_tiles / self._l3_groups) for size in set(sizes)}
        return [by_size[size][row] for row in range(row_tiles) for size in sizes]

    def _experts(self, note: Note) -> list[Tile]:
        groups, a = self._trace.groups(note), note.arguments
        readers = a.tiles / min(a.slices, self._l3_groups)
        by_rows = {rows: self._rows(note, rows, 1, readers) for rows in set(groups)}
        return [by_rows[groups[group]][tile] for group, tile in moe.grouped_tiles(a.tiles, a.slices, len(groups))]

    def _heads(self, note: Note, tokens: int, tiles: int) -> list[Tile]:
        assert note.matrix
        own, slices = note.matrix.tiles, slices_of(note.matrix, len(self._seats))
        rows = self._rows(note, tokens, 1, own / min(slices, self._l3_groups))
        return [rows[tile] for _, tile in moe.grouped_tiles(own, slices, tiles // own)]

    def _choices(self, note: Note, kernel: sparse.ScoreBlocks | sparse.ChooseBlocks, parts: int) -> list[Tile]:
        choosers, indexer = note.reads and note.reads[0], kernel.indexer
        assert isinstance(choosers, Choosers)
        if isinstance(kernel, sparse.ChooseBlocks):
            return [self.floats(chooser.blocks, CHOOSE) for chooser in choosers.listed]
        readers, tiles = Counter(chooser.page_table for chooser in choosers.listed), []
        for chooser in choosers.listed:
            values = chooser.blocks * indexer.head_size / parts
            key_bytes = 4 * values / max(readers[chooser.page_table] / self._l3_groups, 1)
            operations = 2 * indexer.heads * values / FLOAT_ATTENTION
            tiles += [Tile(key_bytes / KV_READS, operations, key_bytes, range(self._nodes))] * parts
        return tiles

    def _attention_work(self, note: Note) -> AttentionWork:
        work = note.reads and note.reads[0]
        assert isinstance(work, AttentionWork)
        return work

    def _attention(self, note: Note) -> Work:
        work = self._attention_work(note)
        layout, (pieces, wholes, *_) = work.layout, work.last_split
        rates = (INTEGER_ATTENTION if kind.is_integer else FLOAT_ATTENTION for kind in (layout.keys, layout.values))
        pair_operations = sum(2 * layout.group * layout.head_size / rate for rate in rates)  # a multiply and an add
        pool, token_bytes, per_token = self._trace.pools[0], float(layout.key_bytes + layout.value_bytes), 0.0
        if layout.turned_size:  # its groups are neighbours, and read the same latents
            teams, per_token = [Team(range(self._nodes), range(layout.heads))], layout.head_size * COPY
            pair_operations *= 1 + layout.turned_size / (2 * layout.head_size)
            token_bytes /= min(layout.heads, len(self._seats) / self._l3_groups)
        else:
            teams = next(
                pool.teams[n]
                for n, own in pool.layouts.items()
                if isinstance(own, KvLayout) and own.heads == layout.heads
            )
        if isinstance(note.kernel, sparse.AttendToBlocks):  # a block's keys touch every line of their subpage
            token_bytes += layout.key_bytes * (SUBPAGE_TOKENS / note.kernel.indexer.block_tokens - 1)
            per_token = 2 * layout.head_size * COPY
        # One sequence's chunks read the same positions, which reach each L3 group of their head only once.
        readers = Counter((piece.page_table, piece.first_segment) for piece in pieces)
        per_group = len(pieces) * layout.heads / self._l3_groups
        sizes = []
        for piece in pieces:
            first = max(piece.first_segment * SEGMENT_TOKENS, work.oldest_visible(piece))
            end = min(piece.end_segment * SEGMENT_TOKENS, piece.first_position + piece.tokens)
            is_causal = end > piece.first_position and piece.first_result != SHARED
            pairs = piece.tokens * (end - first - is_causal * (piece.tokens - 1) / 2)
            sharing = max(min(readers[piece.page_table, piece.first_segment], per_group), 1)
            tokens = max(end - first, 0)
            sizes.append((tokens * token_bytes / sharing, max(pairs, 0) * pair_operations + tokens * per_token))
        tiles = [
            Tile(kv_bytes / KV_READS, operations, kv_bytes, team.nodes)
            for team in teams
            for kv_bytes, operations in sizes
            for _ in team.heads
        ]
        return Work(tiles, [self._fold(note, whole) for whole in wholes] * layout.heads)

    def _fold(self, note: Note, chunk: QueryChunk[int]) -> Tile:
        layout = self._attention_work(note).layout
        results = chunk.tokens * layout.group * (chunk.end_segment - chunk.first_segment)
        return self.floats(results * result_bytes(layout) / 4, FOLD)._replace(fetched_bytes=0)

    def _slabs(self, layout: StateLayout, products: int) -> list[Tile]:
        """A tile reads and writes its slab once. A token takes so many `products` a cell."""
        traffic, token_operations = 2 * layout.slab_bytes, 2 * products * (layout.slab_bytes // 4) / DELTA_RULE
        return [
            Tile(traffic / STATE_TRAFFIC, len(span.tokens) * token_operations, traffic, range(node, node + 1))
            for node, own in enumerate(node_tiles(layout.slabs, self._seats))
            for span in self._trace.spans
            for _ in own
        ]
