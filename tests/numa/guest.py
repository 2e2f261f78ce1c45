"""Asks a kernel with two NUMA nodes where a runner's pages lie. `make test-numa` runs it, first outside the guest."""

import ctypes
import mmap
import os
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from manyslot.native.compiler.library import Library
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.placement import describe, place_workers
from manyslot.native.host.shares import node_tiles, node_workers, share
from manyslot.native.host.topology import read_host
from manyslot.native.runner import NativeRunner
from manyslot.native.settings import NativeSettings
from manyslot.slots.runner import PAGE_TOKENS, Span

SETTINGS = NativeSettings(pool_tokens=1024, isa="portable")
LEAST_LOCAL, ONE_HEAD_TOKENS = 0.95, 32768
SET_MEMPOLICY, MOVE_PAGES, INTERLEAVE = 238, 279, 3  # on x86-64
# Far apart, so that the pool's first huge page is not the only one used.
PLAN = [Span(user, 0, [user + 1, 7], [page], 1) for user, page in enumerate(range(0, 1024 // PAGE_TOKENS, 8))]


def system_call(*arguments):
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def page_nodes(regions):
    """The node of each page that has been written. Without targets, move_pages only reports."""
    starts = (np.arange(part.ctypes.data, part.ctypes.data + part.nbytes, mmap.PAGESIZE) for part in regions)
    addresses = np.concatenate(list(starts))
    nodes = np.empty(len(addresses), np.int32)
    system_call(MOVE_PAGES, 0, len(addresses), addresses.ctypes.data, 0, nodes.ctypes.data, 0)
    return nodes[nodes >= 0]


def own_weights(runner, seats, worker):
    node = next(index for index, owners in enumerate(node_workers(seats)) if worker in owners)
    for matrix in runner.weights.matrices:
        tiles, first = share(matrix.tiles, range(worker, worker + 1), len(seats)), node_tiles(matrix.tiles, seats)[node]
        for stream in runner.weights.streams(matrix, matrix.parts[node]):
            start, tile_bytes = tiles.start - first.start, len(stream) // max(1, len(first))
            yield stream[start * tile_bytes : (start + len(tiles)) * tile_bytes]


def local_fraction(what, regions, node):
    nodes = page_nodes(regions)
    assert len(nodes) >= 50, f"{what} have only {len(nodes)} pages"
    print(f"  {what}: {np.mean(nodes == node):.1%} of {len(nodes):,} pages on node {node}", flush=True)
    return np.mean(nodes == node)


def least_local(folder, seats):
    with closing(NativeRunner(GgufFile(folder / "model.gguf"), SETTINGS, library=Library())) as runner:
        assert np.array_equal(runner.run(PLAN).logits, np.load(folder / "logits.npy")), "the logits differ"
        pins = [os.sched_getaffinity(thread.native_id) for thread in threading.enumerate()]
        assert pins == [{seat.cpu} for seat in seats], f"the workers run on {pins}"
        weights = [
            local_fraction(f"worker {worker}'s weights", own_weights(runner, seats, worker), seat.node)
            for worker, seat in enumerate(seats)
        ]
        kv = [
            local_fraction(f"node {node}'s KV heads", [part[span.pages[0]] for span in PLAN], node)
            for node, part in enumerate(runner.pool.parts)
        ]
    return min(weights), min(kv)


def check_one_head(folder):
    """With fewer KV heads than nodes, the nodes share a head's pages."""
    settings = replace(SETTINGS, pool_tokens=ONE_HEAD_TOKENS)
    with closing(NativeRunner(GgufFile(folder / "one-head.gguf"), settings, library=Library())) as runner:
        runner.pool.commit(runner.pool_pages)
        assert np.array_equal(runner.run(PLAN).logits, np.load(folder / "one-head.npy")), "the logits differ"
        assert 0.4 < local_fraction("one head's KV pages", runner.pool.parts, 0) < 0.6, "a node holds too little KV"


def prepare(folder):
    from manyslot.bench.model_shapes import SHAPES
    from manyslot.bench.random_model import write_random_model

    shape = replace(SHAPES["tiny-llama-3.2"], layers=8, kv_heads=4)
    model = write_random_model(folder / "model.gguf", shape, "Q4_0")
    with closing(NativeRunner(GgufFile(model), replace(SETTINGS, threads=1), library=Library())) as runner:
        np.save(folder / "logits.npy", runner.run(PLAN).logits)
    model = write_random_model(folder / "one-head.gguf", replace(shape, layers=4, kv_heads=1), "Q4_0")
    with closing(NativeRunner(GgufFile(model), replace(SETTINGS, threads=1), library=Library())) as runner:
        np.save(folder / "one-head.npy", runner.run(PLAN).logits)


def check(folder):
    host = read_host()
    seats = place_workers(host, SETTINGS)
    print(*describe(host, SETTINGS), sep="\n", flush=True)
    assert [seat.node for seat in seats] == [0, 0, 1, 1]
    assert min(least_local(folder, seats)) >= LEAST_LOCAL, "memory lies far from its workers"
    check_one_head(folder)

    print("With pages dealt to the nodes in turn instead of by first touch, the same check must fail:")
    both_nodes = np.array([0b11])
    system_call(SET_MEMPOLICY, INTERLEAVE, both_nodes.ctypes.data, 64)
    assert max(least_local(folder, seats)) < LEAST_LOCAL, "the check cannot tell near from far"
    print("The logits equal those of one worker on the host.")


if __name__ == "__main__":
    {"prepare": prepare, "check": check}[sys.argv[1]](Path(sys.argv[2]))
