"""The code that each of ggml's threads runs for a MUL_MAT or MUL_MAT_ID whose weights we have repacked.

The threads encode the source's rows, sorted by the matrix that each needs, and meet at one barrier. Then they claim
tiles of our matmul.
"""

from dataclasses import dataclass
from typing import Final, Generic, NamedTuple, TypeVar

from manyslot.gpu_offload.ggml.callbacks import Node, member
from manyslot.gpu_offload.ggml.structures import F32, ComputeParams, Operation, Tensor
from manyslot.gpu_offload.ggml.threads import worker_number
from manyslot.native.compiler.emitter import Emitter, Variable
from manyslot.native.compiler.value import I32, I64, Value
from manyslot.native.kernels.matmul.encode import EncodeArguments
from manyslot.native.kernels.matmul.matmul import MatmulArguments
from manyslot.native.settings import LARGEST_PASS_TOKENS

T = TypeVar("T")
APART_BYTES: Final = 128  # some CPUs fetch cache lines in pairs
MOST_TILE_ROWS: Final = 32
# A worker that is done helps only the next few, so that it reads few cursors and mostly its own node's memory.
SHARES_VISITED: Final = 8
ONE_AS_FLOAT: Final = 0x3F800000


class Traits(NamedTuple, Generic[T]):
    """What a repacked tensor's `extra` points to. To ggml it is a `tensor_traits`."""

    methods: T
    barrier: T  # ggml's function
    workers: T
    encode: T
    matmul: T
    activation_bytes: T  # of one row
    activation_stride: T
    tile_rows: T
    portions: T  # of the first matrix
    portions_stride: T


class Group(NamedTuple, Generic[T]):
    """Consecutive encoded rows that one matrix multiplies."""

    rows: T  # first, so that a group's address is its matmul's count of tokens
    first_row: T
    matrix: T


GROUP_BYTES: Final = 8 * len(Group._fields)


class Workspace(NamedTuple):
    """The parts of ggml's work buffer."""

    cursors: Value  # one for each worker
    counters: Value  # the worker's own: one for each matrix
    groups: Value  # the worker's own
    targets: Value  # where each encoded row's result goes
    activations: Value
    end: Value


def workspace(start: Value, traits: Traits[Value], node: Node, worker: Value, workers: Value) -> Workspace:
    def aligned(size: Value) -> Value:
        return (size + (APART_BYTES - 1)) & -APART_BYTES

    matrices = node.source(0).size(2)
    most_groups = matrices * node.size(3) + node.rows // LARGEST_PASS_TOKENS
    own_bytes, cursors = aligned(matrices * 8 + most_groups * GROUP_BYTES), aligned(start)
    counters = cursors + workers * APART_BYTES + worker * own_bytes
    targets = cursors + workers * (own_bytes + APART_BYTES)
    activations = targets + aligned(node.rows * 8)
    end = activations + node.rows * traits.activation_stride
    return Workspace(cursors, counters, counters + matrices * 8, targets, activations, end)


def get_tensor_traits(e: Emitter, extension: Value, address: Value) -> Value:
    """ggml asks this about every node. The extension's second word is the methods that mark traits as ours."""
    node, found = Node(e, address), e.variable(0)
    with e.when(node[Tensor.op].equals(Operation.MUL_MAT.value) | node[Tensor.op].equals(Operation.MUL_MAT_ID.value)):
        traits, source = node.source(0)[Tensor.extra], node.source(1)
        is_plain = source[Tensor.type].equals(F32) & source.stride(0).equals(4)
        with e.when((traits > 0) & is_plain), e.when(e.load(traits).equals(e.load(extension + 8))):
            found.set(traits)
    return found.get()


def work_size(e: Emitter, traits: Value, threads: Value, address: Value, size_at: Value) -> Value:
    space = workspace(e.constant(1), e.fields(traits, Traits), Node(e, address), e.constant(0), threads & 0xFFFFFFFF)
    e.store(size_at, space.end)
    return e.constant(1)


def compute_forward(e: Emitter, traits_at: Value, params: Value, address: Value) -> Value:
    traits: Traits[Value] = e.fields(traits_at, Traits)
    node, workers = Node(e, address), member(e, params, ComputeParams.nth)
    worker = worker_number(e, traits.workers, member(e, params, ComputeParams.ith), workers)
    space = workspace(member(e, params, ComputeParams.wdata), traits, node, worker, workers)
    product = Product(e, traits, node, worker, workers, space, groups=e.variable(0))
    with e.when(node[Tensor.op].equals(Operation.MUL_MAT.value)):
        product.encode_in_order()
    with e.when(node[Tensor.op].equals(Operation.MUL_MAT_ID.value)):
        product.encode_by_expert()
    e.store(space.cursors + worker * APART_BYTES, e.constant(0))
    e.call_address(traits.barrier, member(e, params, ComputeParams.threadpool))
    with e.when(product.groups.get() > 0), e.loop(0, workers.at_most(SHARES_VISITED)) as visit:
        product.drain_share((worker + visit) % workers)
    return e.constant(1)


@dataclass(frozen=True)
class Product:
    """Every worker lists all groups for itself, which costs less than another barrier."""

    e: Emitter
    traits: Traits[Value]
    node: Node
    worker: Value
    workers: Value
    space: Workspace
    groups: Variable  # their count

    def share(self, items: Value, owner: Value) -> tuple[Value, Value]:
        return items * owner // self.workers, items * (owner + 1) // self.workers

    def activations(self, row: Value) -> Value:
        return self.space.activations + row * self.traits.activation_stride

    def encode(self, floats: Value, row: Value) -> None:
        e, zero = self.e, self.e.constant(0)
        arguments = EncodeArguments(
            source=floats,
            source_stride=zero,
            values=self.node.source(1).size(0),
            target=self.activations(row),
            target_stride=zero,
            norm_weights=zero,
            epsilon_bits=zero,
            scale_bits=e.constant(ONE_AS_FLOAT),
            operand_column=zero,
        )
        e.store_fields(at := e.stack(8 * len(arguments)), arguments)
        e.call_address(self.traits.encode, at, zero, self.worker)

    def add_groups(self, matrix: Value, first_row: Value, rows: Value) -> None:
        with self.e.loop(0, rows, LARGEST_PASS_TOKENS) as done:
            group = Group((rows - done).at_most(LARGEST_PASS_TOKENS), first_row + done, matrix)
            self.e.store_fields(self.space.groups + self.groups.get() * GROUP_BYTES, group)
            self.groups.set(self.groups.get() + 1)

    def encode_in_order(self) -> None:
        """Several matrices, such as one for each head, take equal runs of the source's third axis."""
        e, node, matrices = self.e, self.node, self.node.source(0).size(2)
        run = node.rows.where(matrices.equals(1), node.size(1) * node.size(2) // matrices)
        with e.loop(0, node.rows, run) as first_row:
            self.add_groups(first_row // run % matrices, first_row, run)
        with e.loop(*self.share(node.rows, self.worker)) as row:
            plane = row // node.size(1)
            indices = row % node.size(1), plane % node.size(2), plane // node.size(2)
            self.encode(node.source(1).row(*indices), row)
            e.store(self.space.targets + row * 8, node.row(*indices))

    def encode_by_expert(self) -> None:
        """A counting sort. A token's experts may share one source row. An expert of -1 gives a row of zeros."""
        e, node, source, ids = self.e, self.node, self.node.source(1), self.node.source(2)
        experts, chosen, tokens, counters = node.source(0).size(2), node.size(1), node.size(2), self.space.counters

        def counter_of(token: Value, index: Value) -> tuple[Value, Value]:
            expert = e.load(ids.row(token) + index * ids.stride(0), I32).to(I64, signed=False)
            return counters + expert * 8, expert < experts

        counters.call("memset", e.constant(0), experts * 8)
        with e.loop(0, tokens) as token, e.loop(0, chosen) as index:
            counter, exists = counter_of(token, index)
            with e.when(exists):
                e.store(counter, e.load(counter) + 1)
        first_row = e.variable(0)
        with e.loop(0, experts) as expert:
            rows = e.load(counters + expert * 8)
            e.store(counters + expert * 8, first_row.get())
            self.add_groups(expert, first_row.get(), rows)
            first_row.set(first_row.get() + rows)
        first, end = self.share(source.rows, self.worker)
        with e.loop(0, tokens) as token, e.loop(0, source.size(1)) as within:
            number, encoded = token * source.size(1) + within, e.variable(0)
            is_own = (number >= first) & (number < end)
            with e.loop(within, chosen, source.size(1)) as index:
                counter, exists = counter_of(token, index)
                with e.when(is_own & exists.equals(0)):
                    node.row(index, token).call("memset", e.constant(0), node.size(0) * 4)
                with e.when(exists):
                    e.store(counter, (row := e.load(counter)) + 1)
                    with e.when(is_own):
                        e.store(self.space.targets + row * 8, node.row(index, token))
                        with e.when(encoded.get() > 0):
                            self.activations(row).call("memcpy", encoded.get(), self.traits.activation_bytes)
                        with e.when(encoded.get().equals(0)):
                            self.encode(source.row(within, token), row)
                            encoded.set(self.activations(row))

    def drain_share(self, owner: Value) -> None:
        """A share is the same slice of every group's matrix: even however uneven the groups, and on its owner's node.

        Its first and last tile may be its own for only some groups. It is claimed group by group, to read in streams.
        """
        e, groups, cursor = self.e, self.groups.get(), self.space.cursors + owner * APART_BYTES
        tiles = (self.node.size(0) + self.traits.tile_rows - 1) // self.traits.tile_rows
        first, end = self.share(tiles * groups, owner)
        first_tile = first // groups
        width = (end + groups - 1) // groups - first_tile
        with e.repeat() as leave_if:
            claim = Value(e.builder, e.builder.atomic_rmw("add", e.pointer(cursor, I64), I64(1), "monotonic"))
            leave_if(claim >= width * groups)
            group, tile = claim // width, first_tile + claim % width
            with e.when((tile * groups + group >= first) & (tile * groups + group < end)):
                self.multiply(self.space.groups + group * GROUP_BYTES, tile)

    def multiply(self, group_at: Value, tile: Value) -> None:
        """Experts' results, and a last tile that reaches past the matrix, go to their places by way of the stack."""
        e, node, traits = self.e, self.node, self.traits
        group: Group[Value] = e.fields(group_at, Group)
        tile_bytes, staged = traits.tile_rows * 4, e.stack(LARGEST_PASS_TOKENS * MOST_TILE_ROWS * 4)
        kept_bytes = (node.size(0) * 4 - tile * tile_bytes).at_most(tile_bytes)
        is_direct = node[Tensor.op].equals(Operation.MUL_MAT.value) & kept_bytes.equals(tile_bytes)
        arguments = MatmulArguments(
            portions=traits.portions + group.matrix * traits.portions_stride,
            columns=node.source(0).size(0),
            activations=self.activations(group.first_row),
            token_count_at=group_at,
            target=node.row(group.first_row).where(is_direct, staged - tile * tile_bytes),
            target_stride=node.stride(1).where(is_direct, tile_bytes),
            adds_to_target=e.constant(0),
        )
        e.store_fields(at := e.stack(8 * len(arguments)), arguments)
        e.call_address(traits.matmul, at, tile, self.worker)
        with e.when(is_direct.equals(0)), e.loop(0, group.rows) as row:
            target = e.load(self.space.targets + (group.first_row + row) * 8)
            (target + tile * tile_bytes).call("memcpy", staged + row * tile_bytes, kept_bytes)
