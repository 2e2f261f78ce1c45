"""A GPU to plan for: one described by its data sheet, or a device of this machine, measured."""

import argparse
import math
from contextlib import closing
from ctypes import addressof, c_char_p, c_size_t, c_void_p
from typing import Final, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Kind

from manyslot.gpu_offload.devices import Device
from manyslot.gpu_offload.ggml.graphs import SmallGraph
from manyslot.gpu_offload.ggml.structures import F32
from manyslot.gpu_offload.products.streaming import least_seconds
from manyslot.native.errors import StartupError
from manyslot.native.tokeniser.llama_library import c_function
from manyslot.native.tokeniser.llama_log import transcribed

# All assumed: the fractions of a data sheet's figures that llama.cpp reaches, and PCIe 4 x16 from unpinned memory.
READS, ARITHMETIC, LINK_GB_PER_SECOND, SWITCH_SECONDS = 0.7, 0.4, 12.0, 25e-6
DESCRIBED_ADDRESS: Final = -1
COLUMNS, READ_ROWS, BATCH_TOKENS = 4096, 1 << 16, 128  # 144 MiB in Q4_0, more than a card's cache
LINK_TOKENS: Final = 1024


class Gpu(NamedTuple):
    """The rates are those that its kernels reach."""

    device: Device
    bytes_per_second: float
    operations_per_second: float
    link_bytes_per_second: float
    switch_seconds: float  # to hand a pass from the CPU to it, or back

    def __str__(self) -> str:
        source = "assumed, not measured" if self.device.address == DESCRIBED_ADDRESS else "measured just now"
        return (
            f"{self.device.name}: {self.device.free_bytes / 2**30:,.1f} GiB free, "
            f"{self.bytes_per_second / 1e9:,.1f} GB/s, {self.operations_per_second / 1e9:,.0f} GOP/s, "
            f"a link of {self.link_bytes_per_second / 1e9:,.1f} GB/s; {source}."
        )


def described_gpu(text: str) -> Gpu:
    try:
        figures = [float(part) for part in text.split(",")]
    except ValueError:
        figures = []
    if len(figures) not in (3, 4) or not all(1e-3 <= figure <= 1e6 for figure in figures):
        raise argparse.ArgumentTypeError(
            "takes a card's GiB, its GB/s, its 16-bit TFLOPS and perhaps its link's GB/s, "
            f"such as 24,1000,165; not {text!r}"
        )
    gib, gb_per_second, tflops, link, *_ = *figures, LINK_GB_PER_SECOND
    size = math.floor(gib * 2**30)
    device = Device(DESCRIBED_ADDRESS, "GPU", "as described", size, size, takes_streams=True)
    return Gpu(device, gb_per_second * 1e9 * READS, tflops * 1e12 * ARITHMETIC, link * 1e9, SWITCH_SECONDS)


def measured_gpu(device: Device) -> Gpu:
    with transcribed():
        backend = c_function("ggml_backend_dev_init", c_void_p, c_void_p, c_char_p)(device.address, None)
        try:
            (round_trip, _), (reading, read_bytes), (multiplying, _), (sending, _) = (
                _time_product(device, backend, *sizes)
                for sizes in (
                    (1, 1, False),
                    (READ_ROWS, 1, False),
                    (COLUMNS, BATCH_TOKENS, False),
                    (1, LINK_TOKENS, True),
                )
            )
        finally:
            c_function("ggml_backend_free", None, c_void_p)(backend)
    operations, sent_bytes = 2 * COLUMNS * COLUMNS * BATCH_TOKENS, 4 * COLUMNS * LINK_TOKENS
    return Gpu(device, read_bytes / reading, operations / multiplying, sent_bytes / sending, round_trip / 2)


def _time_product(device: Device, backend: int, rows: int, tokens: int, only_sends: bool) -> tuple[float, int]:
    """Returns the seconds, and the matrix's bytes. Reading the result back makes a remote device finish."""
    send, fetch = (
        c_function(f"ggml_backend_tensor_{verb}", None, c_void_p, c_void_p, c_size_t, c_size_t)
        for verb in ("set", "get")
    )
    with closing(SmallGraph(backend)) as graph:
        matrix, source = graph.tensor(Kind.Q4_0, COLUMNS, rows), graph.tensor(F32, COLUMNS, tokens)
        if not graph.finish(result := graph.call("ggml_mul_mat", matrix, source)):
            raise StartupError(f"{device.name} has too little free memory to be measured. Describe it with --gpu.")
        floats = np.ones(COLUMNS * tokens, np.float32)

        def work() -> None:
            if only_sends:
                send(addressof(source), floats.ctypes.data, 0, floats.nbytes)
            else:
                graph.compute()
            fetch(addressof(result), floats.ctypes.data, 0, floats.itemsize)

        return least_seconds(work), matrix.nb[2]
